"""Models large enough to take each of the paths that `solve` can switch to."""

import numpy as np
import pytest
from planning.oracles import from_moves, plain_values, slippery_moves
from scipy import sparse

import ulterior as ul
from ulterior.plan import equations
from ulterior.plan.hard import krylov

pytestmark = pytest.mark.filterwarnings("error::ulterior.core.errors.ConvergenceWarning")


def grid(discount, side=40):
    rewards = -1.0 * (np.arange(side * side) > 0)
    return from_moves(slippery_moves(side), [0.8, 0.1, 0.1], rewards, discount=discount, terminal=0)


def lake(discount, side=30):
    holes = np.random.default_rng(0).random(side * side) < 0.08
    holes[0] = True
    rewards = np.eye(1, side * side)[0]
    return from_moves(slippery_moves(side), 1 / 3, rewards, discount=discount, terminal=holes)


def bumpy(discount, side=30):
    rewards = np.random.default_rng(0).normal(size=(side * side, 4))
    return from_moves(slippery_moves(side), [0.8, 0.1, 0.1], rewards, discount=discount)


def garnet(discount, shape=(500, 5, 4)):
    rng = np.random.default_rng(0)
    successors, chances = rng.integers(shape[0], size=shape), rng.random(shape)
    chances /= chances.sum(axis=2, keepdims=True)
    return from_moves(successors, chances, rng.normal(size=shape[:2]), discount=discount)


def deterministic(discount):
    return garnet(discount, (2000, 3, 1))


def dense(discount):
    return garnet(discount, (40, 30, 300))


def queue(discount, size=400):
    length = np.arange(size)
    steps = np.clip(length[:, None, None] + np.tile([-1, 0, 1], (2, 1)), 0, size - 1)
    costs = length[:, None] / 50 + [0, 2]
    return from_moves(steps, [[0.3, 0.4, 0.3], [0.5, 0.2, 0.3]], -costs, discount=discount)


def assert_optimal(found):
    """The policy earns the values, and no action improves on what it earns."""
    mdp = found.mdp
    earned = plain_values(mdp, found.policy.chosen)
    assert np.abs(earned - found.values).max() <= found.error_bound + 1e-12 * np.abs(earned).max()
    q = equations.q_values(equations.arrays_of(mdp), earned)
    assert (q - earned[:, None]).max() <= 1e-6 * (1 - mdp.discount) + 1e-10


@pytest.mark.parametrize("solver", [ul.solve, ul.policy_iteration])
@pytest.mark.parametrize("discount", [0.9, 0.999])
@pytest.mark.parametrize("model", [grid, lake, bumpy, garnet, deterministic, dense, queue])
def test_discounted(model, discount, solver):
    assert_optimal(solver(model(discount)))


@pytest.mark.parametrize("model", [grid, lake])
def test_total_reward(model):
    found = ul.solve(model(1.0))
    mdp = found.mdp
    np.testing.assert_allclose(ul.evaluate_policy(mdp, found.policy).values, found.values, 0, 1e-8)
    q = equations.q_values(equations.arrays_of(mdp), found.values)
    assert (q - found.values[:, None]).max() < 1e-10


@pytest.mark.parametrize("model", [bumpy, garnet, deterministic, dense, queue])
def test_average_reward_solves_the_optimality_equation(model):
    found = ul.solve(model(0.5), average=True)
    q = equations.q_values(equations.arrays_of(found.mdp), found.relative_values)
    np.testing.assert_allclose(q.max(axis=1) - found.values, found.relative_values, 0, 1e-6)
    np.testing.assert_allclose(found.q, q - found.values[:, None], rtol=0, atol=1e-9)


def test_total_reward_is_proved_where_a_policy_can_dawdle_almost_for_ever():
    found = ul.solve(lake(1.0, side=100))
    earned = ul.evaluate_policy(found.mdp, found.policy).values
    assert np.abs(earned - found.values).max() <= found.error_bound < 1e-8
    # Sweeps from the policy's own values rise toward the optimal ones, and never past them.
    arrays, rising = equations.arrays_of(found.mdp), earned[:, None]
    for _ in range(1000):
        rising = equations.optimality_backup(arrays, rising)
    assert (rising.max(axis=1) - found.values).max() <= found.error_bound


def test_the_average_along_a_chain_of_one_way_doors():
    states = np.arange(600)[:, None, None]
    successors = np.concatenate([states ^ 1, np.minimum(states + 2, 598 + states % 2)], axis=1)
    rewards = np.random.default_rng(0).random((600, 2)) * [1, 0]
    found = ul.solve(from_moves(successors, 1.0, rewards, discount=1), average=True)
    in_each_room = rewards[:, 0].reshape(-1, 2).mean(axis=1)
    best_ahead = np.maximum.accumulate(in_each_room[::-1])[::-1]
    np.testing.assert_allclose(found.values, best_ahead.repeat(2), rtol=0, atol=1e-6)


def test_the_numbering_of_the_states_changes_nothing():
    order = np.random.default_rng(0).permutation(100 * 100)
    moves, rewards = np.argsort(order)[slippery_moves(100)[order]], -1.0 * (order > 0)
    shuffled = from_moves(moves, [0.8, 0.1, 0.1], rewards, discount=0.999, terminal=order == 0)
    assert_optimal(found := ul.solve(shuffled))
    np.testing.assert_allclose(found.values, ul.solve(grid(0.999, 100)).values[order], 0, 2e-6)


def test_the_method_follows_the_model():
    assert ul.solve(garnet(0.99)).method == "modified policy iteration"
    assert ul.solve(grid(0.99)).method == "modified policy iteration with Gauss-Seidel"
    assert ul.solve(queue(0.99)).method == "modified policy iteration with BiCGSTAB"


def test_direct_solves_take_over_if_iteration_fails(monkeypatch):
    monkeypatch.setattr(krylov, "_MOST_ITERATIONS", 1)
    found = ul.solve(bumpy(0.999))
    assert "direct" in found.method
    assert_optimal(found)


def test_threads_change_nothing(monkeypatch):
    mdp, found = garnet(0.9, (40_000, 8, 6)), []
    for threads in "13":
        monkeypatch.setenv("ULTERIOR_THREADS", threads)
        found.append(ul.solve(mdp))
    np.testing.assert_array_equal(found[0].values, found[1].values)
    np.testing.assert_array_equal(found[0].policy.chosen, found[1].policy.chosen)
    np.testing.assert_allclose(found[0].q.max(axis=1), found[0].values, rtol=0, atol=1e-7)


def test_solving_leaves_nothing_on_the_model():
    mdp = grid(0.99)
    before = set(vars(mdp)), set(vars(mdp.pairs))
    ul.solve(mdp)
    assert (set(vars(mdp)), set(vars(mdp.pairs))) == before


@pytest.mark.parametrize("average", [False, True])
def test_a_solution_survives_saving(tmp_path, average):
    mdp = queue(0.9, size=5)
    found = ul.solve(mdp, average=True) if average else ul.policy_iteration(mdp, history=True)
    found.save(tmp_path / "best.ult")
    loaded = ul.load(tmp_path / "best.ult")
    np.testing.assert_array_equal(loaded.q, found.q)
    assert (loaded.summary(), len(loaded.history)) == (found.summary(), len(found.history))
    np.testing.assert_array_equal(
        ul.solve(loaded.mdp, average=average).q, ul.solve(mdp, average=average).q
    )


@pytest.mark.parametrize("shuffled", [False, True])
def test_a_long_corridor_with_random_rewards_takes_few_rounds(shuffled):
    rng, n = np.random.default_rng(0), 5000
    names = rng.permutation(n) if shuffled else np.arange(n)
    ahead = names[np.clip(np.arange(n)[:, None, None] + [[-1, 0], [0, 1]], 0, n - 1)]
    rows = np.repeat(2 * names[:, None] + [0, 1], 2)
    moves = sparse.csr_array((np.full(4 * n, 0.5), (rows, ahead.ravel())))
    mdp = ul.MDP(moves, rng.normal(size=(n, 2)), discount=0.999)
    found, exact = ul.solve(mdp), ul.policy_iteration(mdp)
    np.testing.assert_allclose(found.values, exact.values, rtol=0, atol=1e-6)
    assert found.iterations < exact.iterations / 2
