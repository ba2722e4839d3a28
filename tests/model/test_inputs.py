import numpy as np
import pytest
from scipy import sparse
from worlds import grid

import ulterior as ul
from ulterior.model.counting import recount

CHAIN = ul.MDP([[[1, 0], [0, 1]], [[0, 1], [0, 0]]], horizon=3)


def test_sparse_and_dense_input_make_the_same_model_which_owns_its_arrays():
    dense = grid(3)
    matrix = sparse.csr_array(dense.reshape(36, 9))
    models = [ul.MDP(moves, discount=0.9) for moves in (dense, matrix, matrix.tocoo())]
    matrix.data[:] = dense[:] = 0
    for model in models:
        np.testing.assert_allclose(model.pair_transitions.toarray(), grid(3).reshape(36, 9))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ul.MDP(grid(2)), "Give a discount"),
        (lambda: ul.MDP(grid(2), discount=1.5), "from 0 to 1"),
        (lambda: ul.MDP(grid(2), horizon=2.5), "whole number"),
        (lambda: ul.MDP(grid(3).transpose(1, 0, 2), horizon=2), r"axes \(state, action"),
        (lambda: ul.MDP(grid(2) / 2, horizon=2), "state 0, action 0 sum to 0.5"),
        (lambda: ul.MDP(grid(2), [0, np.nan, 0, 0], horizon=2), "state 1, action 0 is nan"),
        (lambda: ul.MDP(grid(2), horizon=2, states="aabc"), "Two states have the label 'a'"),
        (lambda: ul.MDP(grid(2), horizon=2, terminal=[4]), "no terminal state 4"),
        (lambda: ul.MDP(grid(2), horizon=2, start=[1, 1, 0, 0]), "sum to 2"),
        (lambda: ul.Demonstrations([0, 1], [0, 1]), "wrap it in a list"),
        (lambda: ul.Demonstrations([[0, 1, 2]], [[0]]), "3 states and 1 action"),
        (lambda: ul.Demonstrations([[0.5]], [[0]]), "not an index"),
        (lambda: ul.Demonstrations([[0]], [[0]], frequency_weights=[-1]), "weight is -1"),
        (lambda: ul.from_gymnasium("CartPole-v1", discount=0.9), "does not publish"),
    ],
)
def test_a_bad_model_is_refused_with_the_cause(make, message):
    with pytest.raises(ul.InputError, match=message):
        make()


@pytest.mark.parametrize(
    ("states", "actions", "message"),
    [
        ([0, 1], [0, 0], "episode 1, step 0: .* cannot lead to 1"),
        ([0, 1], [1, 1], "episode 1, step 1: action 1 is unavailable"),
        ([-1], [0], "state index -1"),
        ([0], [2], "action index 2"),
        ([0] * 4, [0] * 4, "at time 3, but a horizon of 3"),
    ],
)
def test_a_bad_demonstration_is_refused_with_its_place(states, actions, message):
    with pytest.raises(ul.InputError, match=message):
        ul.maxent_irl(CHAIN, [[0], [1]], ul.Demonstrations([[0], states], [[0], actions]))


@pytest.mark.parametrize(
    ("features", "message"), [([[0], [np.inf]], "'x0' is inf at state 1"), ([0, 1, 2], "shape")]
)
def test_bad_features_are_refused(features, message):
    with pytest.raises(ul.InputError, match=message):
        ul.maxent_irl(CHAIN, features, ul.Demonstrations([[0]], [[0]]))


def test_gymnasiums_endings_stop_the_reward():
    # The shortest safe walk is 13 steps of −1, and the goal does not absorb in the table.
    cliff = ul.from_gymnasium("CliffWalking-v1", discount=1)
    assert ul.solve(cliff).values @ cliff.start == pytest.approx(-13)


def test_counting_a_long_simulated_log_recovers_the_transitions_and_can_be_redone():
    mdp, uniform = ul.MDP(grid(3), discount=0.9), np.full((9, 4), 0.25)
    few, many = (ul.simulate(mdp, uniform, n, steps=100, seed=0) for n in (10, 2000))
    counted = ul.count_mdp(many, discount=0.9)
    assert counted.counts.sum() == 200_000
    assert abs(counted.pair_transitions - mdp.pair_transitions).max() < 0.02
    redone = recount(ul.count_mdp(few, discount=0.9), many)
    assert abs(redone.pair_transitions - counted.pair_transitions).max() < 1e-15


def test_moves_out_of_a_hub_are_checked():
    moves = np.zeros((600, 1, 600))
    moves[0, 0, 1::2], moves[1:, 0, 0] = 1 / 300, 1
    mdp, features = ul.MDP(moves, horizon=2), np.ones((600, 1))

    def fit(arrivals):
        episodes = [[0, arrival, 0] for arrival in arrivals]
        return ul.maxent_irl(mdp, features, ul.Demonstrations(episodes, [[0, 0]] * len(episodes)))

    assert fit(range(1, 600, 2)).n_observations == 600
    for impossible in (0, 2, 598):
        with pytest.raises(ul.InputError, match=f"cannot lead to {impossible}"):
            fit([1, impossible])
