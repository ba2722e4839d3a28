import numpy as np
import pytest
from hypothesis import given
from scipy import sparse
from worlds import grid, mdp_of, small_worlds

import ulterior as ul
from ulterior.core.errors import UnboundedError
from ulterior.plan import equations
from ulterior.plan.soft import finite as sweeps_finite


@given(small_worlds(horizons=[None]))
def test_no_horizon_is_the_limit_of_a_long_one(world):
    mdp = mdp_of(world)
    solution = ul.soft_value_iteration(mdp)
    values, _ = equations.soft_value_iteration(equations.arrays_of(mdp), 800)
    assert np.abs(solution.values - values).max() <= solution.error_bound + 1e-13
    summed = ul.occupancy(mdp, solution.policy, steps=700)
    np.testing.assert_allclose(ul.occupancy(mdp, solution.policy), summed, atol=1e-11)


@pytest.mark.parametrize("horizon", [1, 10, 10_000])
def test_zero_reward_and_two_actions_is_worth_log_two_a_step(horizon):
    mdp = ul.MDP(np.full((3, 2, 3), 1 / 3), horizon=horizon)
    np.testing.assert_allclose(ul.soft_value_iteration(mdp).values, horizon * np.log(2), 1e-12)


@pytest.mark.parametrize("timing", [{"horizon": 47}, {"discount": 0.9999}])
def test_rewards_of_a_thousand_do_not_overflow(timing):
    mdp = ul.MDP(np.ones((1, 2, 1)), [[1000, -1000]], **timing)
    solution = ul.soft_value_iteration(mdp)
    assert solution.values[0] == pytest.approx(1000 * timing.get("horizon", 10_000))
    np.testing.assert_allclose(solution.policy.probabilities(0), [[1, 0]], atol=1e-300)


def test_temperature_moves_between_the_best_and_the_uniform_policy():
    mdp = ul.MDP(np.ones((1, 2, 1)), [[1, 0]], discount=0.5)
    for temperature in (0.01, 1, 50):
        expected = 2 * temperature * np.logaddexp(1 / temperature, 0)
        assert ul.soft_value_iteration(mdp, temperature).values[0] == pytest.approx(expected)


def test_total_reward_is_a_geometric_series_or_an_error_that_names_the_state():
    def world(cost):
        moves = [[[1, 0], [0, 1]], [[0, 0], [0, 0]]]
        labels = {"states": ["wait", "done"], "terminal": "done"}
        return ul.MDP(moves, [[cost, 0], [2, 2]], discount=1, **labels)

    assert ul.soft_value_iteration(world(-1)).values[0] == pytest.approx(2 - np.log(1 - 1 / np.e))
    with pytest.raises(UnboundedError, match="'wait'"):
        ul.soft_value_iteration(world(0.1))


@pytest.mark.parametrize("timing", [{"horizon": 12}, {"discount": 0.95}])
def test_a_model_large_enough_for_threads_agrees_with_the_equations_at_any_thread_count(
    timing, monkeypatch
):
    rng, n_states = np.random.default_rng(0), 6001
    ahead = rng.integers(n_states, size=(n_states * 3, 4))
    places = np.arange(n_states * 3).repeat(4), ahead.ravel()
    matrix = sparse.csr_array((np.full(ahead.size, 0.25), places), shape=(n_states * 3, n_states))
    mdp = ul.MDP(matrix, rng.normal(size=(n_states, 3)), **timing)
    values, _ = equations.soft_value_iteration(equations.arrays_of(mdp), mdp.horizon or 600)
    found = []
    for threads in "13":
        monkeypatch.setenv("ULTERIOR_THREADS", threads)
        found.append(ul.soft_value_iteration(mdp).values)
    np.testing.assert_array_equal(*found)
    np.testing.assert_allclose(found[0], values, atol=1e-10)


def test_a_horizon_in_checkpoint_segments_gives_the_same_fit(monkeypatch):
    rng = np.random.default_rng(0)
    mdp, features = ul.MDP(grid(4), horizon=23, discount=0.97), rng.normal(size=(16, 3))
    shown = ul.simulate(mdp, np.full((16, 4), 0.25), 60, steps=17, seed=0)
    whole = [ul.maxent_irl(mdp, features, shown, estimator=e) for e in ("likelihood", "matching")]
    monkeypatch.setattr(sweeps_finite, "SEGMENT_BYTES", 4000)
    monkeypatch.setattr(sweeps_finite, "_MOST_BYTES_WHOLE", 0)
    for fit in whole:
        again = ul.maxent_irl(mdp, features, shown, estimator=fit.estimator)
        np.testing.assert_allclose(again.weights, fit.weights, atol=1e-10)
        np.testing.assert_allclose(again.std_errors, fit.std_errors, atol=1e-10)
        np.testing.assert_allclose(np.asarray(again.policy), np.asarray(fit.policy), atol=1e-10)


@given(small_worlds(horizons=[3]))
def test_simulated_visits_follow_the_occupancy(world):
    mdp = mdp_of(world)
    policy, n_episodes = ul.soft_value_iteration(mdp).policy, 20_000
    shown = ul.simulate(mdp, policy, n_episodes, seed=0)
    seen = np.zeros((3, len(mdp.pairs)))
    np.add.at(seen, (shown.steps, mdp.pairs.find(shown.states, shown.actions)), 1 / n_episodes)
    expected = ul.occupancy(mdp, policy, "per-step", by_pair=True)
    assert (np.abs(seen - expected) <= 5 * np.sqrt(expected / n_episodes) + 2 / n_episodes).all()


def test_simulation_repeats_with_its_seed_and_refuses_endless_episodes():
    mdp, uniform = ul.MDP(grid(3), discount=0.9), np.full((9, 4), 0.25)
    first, second = (ul.simulate(mdp, uniform, 5, steps=40, seed=3) for _ in range(2))
    np.testing.assert_array_equal(first.states, second.states)
    assert [len(episode.states) for episode in first] == [40] * 5
    with pytest.raises(UnboundedError, match="steps="):
        ul.simulate(mdp, uniform, 5)


@pytest.mark.parametrize("discount", [0.99, 1.0])
def test_a_long_chain_agrees_with_the_same_chain_shuffled(discount):
    rng, n = np.random.default_rng(0), 300
    moves = np.zeros((n, 2, n))
    for action, steps in enumerate([(-2, 1), (0, 3)]):
        for step in steps:
            moves[np.arange(n), action, np.clip(np.arange(n) + step, 0, n - 1)] += 0.5
    rewards, order = -1 - rng.random(n), rng.permutation(n)
    found = []
    for at in (np.arange(n), order):
        mdp = ul.MDP(moves[at][..., at], rewards[at], discount=discount, terminal=at == n - 1)
        best = ul.soft_value_iteration(mdp)
        found.append(np.column_stack([best.values, ul.occupancy(mdp, best.policy)]))
    np.testing.assert_allclose(found[0][order], found[1], rtol=1e-8, atol=1e-12)
