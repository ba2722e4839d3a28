"""Published answers, and inputs on which planners commonly go wrong."""

import gymnasium as gym
import numpy as np
import pytest
from planning.oracles import from_moves, linear_program, slippery_moves

import ulterior as ul
from ulterior.core.errors import ConvergenceWarning, InputError, UnboundedError

pytestmark = pytest.mark.filterwarnings("error::ulterior.core.errors.ConvergenceWarning")

every_solver = pytest.mark.parametrize(
    "solver", [ul.solve, ul.value_iteration, ul.policy_iteration]
)


def assert_close(actual, expected, atol=1e-6):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=atol)


def forest():
    wait = [[0.1, 0.9, 0], [0.1, 0, 0.9], [0.1, 0, 0.9]]
    transitions = np.stack([wait, [[1, 0, 0]] * 3], axis=1)
    return ul.MDP(transitions, [[0, 0], [0, 1], [4, 2]], discount=0.9)


def inventory():
    """Puterman, Markov Decision Processes, section 3.2."""
    order = np.arange(4)
    stock = order[:, None] + order
    sold, chances = np.minimum(stock[..., None], [0, 1, 2]), [0.25, 0.5, 0.25]
    rewards = 8 * sold @ chances - (order > 0) * (4 + 2 * order) - stock
    left = np.minimum(stock[..., None] - sold, 3)
    return from_moves(left, chances, np.where(stock <= 3, rewards, -np.inf), horizon=3)


def jumping_grid():
    """Sutton and Barto, Reinforcement Learning, example 3.5."""
    successors = slippery_moves(5)[..., :1]
    rewards = -1.0 * (successors[..., 0] == np.arange(25)[:, None])
    successors[1], rewards[1], successors[3], rewards[3] = 21, 10, 13, 5
    return from_moves(successors, 1.0, rewards, discount=0.9)


def gambler(chance):
    """A stake of 0 is allowed, and ties with the best stake without ever winning."""
    capital, stake = np.ogrid[:101, :51]
    successors = np.clip(np.stack([capital + stake, capital - stake], axis=-1), 0, 100)
    rewards = np.where(stake <= np.minimum(capital, 100 - capital), capital == 100, -np.inf)
    return from_moves(successors, [chance, 1 - chance], rewards, discount=1, terminal=[0, 100])


def moves(table, **options):
    """A deterministic, undiscounted MDP from each state's (next state, reward) for each action."""
    table = np.array(table, float)
    return from_moves(table[..., :1].astype(int), 1.0, table[..., 1], discount=1, **options)


@every_solver
def test_two_states(solver):
    mdp = ul.MDP([[[0.5, 0.5], [0, 1]], [[0, 1], [0, 1]]], [[5, 10], [-1, -np.inf]], discount=0.95)
    found = solver(mdp)
    assert_close(found.values, [-60 / 7, -20])
    assert_close(found.q, [[-60 / 7, -9], [-20, -np.inf]])
    assert found.policy.act(0) == 0


@every_solver
def test_inventory_over_three_months(solver):
    found = solver(inventory())
    assert_close(found.values, np.array([67, 129, 194, 227]) / 16, 1e-12)
    assert [found.policy.act(0, step=step) for step in range(3)] == [3, 2, 0]


def test_inventory_in_the_long_run():
    assert_close(ul.solve(inventory().replace(horizon=None), average=True).values, 2.204545, 2e-6)


def test_backward_induction_keeps_every_shorter_horizon():
    history = ul.plan.backward_induction(inventory(), history=True).history
    assert_close([stage.values for stage in history[:2]], [[0, 5, 6, 5], [2, 6.25, 10, 10.5]])


@every_solver
def test_forest_values_are_within_tol(solver):
    assert_close(solver(forest()).values, [26.244, 29.484, 33.484])
    assert_close(solver(forest(), 0.01).values, [26.244, 29.484, 33.484], 0.01)


@every_solver
def test_jumping_grid(solver):
    top_row = [21.977485, 24.419428, 21.977485, 19.419428, 17.477485]
    assert_close(solver(jumping_grid()).values[:5], top_row, 1.5e-6)


def test_jumping_grid_under_the_uniform_policy():
    values = ul.evaluate_policy(jumping_grid(), np.full((25, 4), 0.25)).values
    assert_close(values[:5], [3.308996, 8.789292, 4.427619, 5.322368, 1.492179])


@every_solver
def test_gambler(solver):
    found = solver(gambler(0.4))
    assert_close(found.values[[25, 50, 75, 99]], [0.16, 0.4, 0.64, 0.964333])
    assert_close(ul.evaluate_policy(found.mdp, found.policy).values, found.values, 1e-10)


@pytest.mark.parametrize("chance", [0.5, 0.6])
def test_gambler_with_better_odds_matches_the_ruin_formula(chance):
    odds, capital = (1 - chance) / chance, np.arange(101)
    expected = capital / 100 if odds == 1 else (1 - odds**capital) / (1 - odds**100)
    assert_close(ul.solve(gambler(chance)).values, expected, 1e-9)


@every_solver
@pytest.mark.parametrize(
    ("name", "timing", "expected"),
    [
        ("FrozenLake-v1", {"discount": 0.99}, 0.542026),
        ("FrozenLake-v1", {"discount": 1}, 14 / 17),
        ("FrozenLake-v1", {"horizon": 100}, 0.744190),
        ("FrozenLake8x8-v1", {"discount": 0.99}, 0.414640),
        ("FrozenLake8x8-v1", {"discount": 1}, 1),
        ("FrozenLake8x8-v1", {"horizon": 200}, 0.913220),
    ],
)
def test_frozen_lake(solver, name, timing, expected):
    mdp = ul.from_gymnasium(gym.make(name), **timing)
    found = solver(mdp)
    assert_close(found.values[0], expected, 1.5e-6)
    assert_close(ul.evaluate_policy(mdp, found.policy).values, found.values)


@every_solver
@pytest.mark.parametrize("discount", [0.99, 1])
def test_taxi_is_full_of_ties_and_stops(solver, discount):
    mdp = ul.from_gymnasium(gym.make("Taxi-v4"), discount=discount)
    found = solver(mdp)
    assert_close(found.values, linear_program(mdp))
    assert found.iterations < 30


@every_solver
def test_a_high_discount_meets_no_cap(solver):
    assert_close(solver(ul.MDP([[[1]]], [[1]], discount=0.999)).values, 1000)
    swapping = ul.MDP([[[0, 1]], [[1, 0]]], [[1], [0]], discount=0.999)
    assert_close(solver(swapping).values, np.array([1, 0.999]) / (1 - 0.999**2))


@every_solver
@pytest.mark.parametrize("discount", [0.9, 1])
def test_all_rewards_zero(solver, discount):
    found = solver(from_moves(slippery_moves(4), 1 / 3, None, discount=discount))
    assert not found.values.any()
    assert found.error_bound == 0


@every_solver
def test_a_free_loop_tied_with_moving_on_is_not_taken(solver):
    found = solver(moves([[(0, 0), (1, 0)], [(1, 0), (2, 1)], [(2, 0), (2, 0)]], terminal=2))
    assert found.values.tolist() == [1, 1, 0]
    assert found.policy.greedy_actions()[:2].tolist() == [1, 1]


@every_solver
def test_a_free_loop_is_taken_where_leaving_costs(solver):
    found = solver(moves([[(1, 5), (0, 0)], [(2, -6), (2, -6)], [(2, 0), (2, 0)]], terminal=2))
    assert found.values.tolist() == [0, -6, 0]
    assert found.policy.act(0) == 1


@every_solver
def test_a_slow_exit(solver):
    mdp = ul.MDP([[[0.9, 0.1]], [[0, 1]]], [[-10], [0]], discount=1)
    assert_close(solver(mdp).values, [-100, 0], 1e-10)


@every_solver
def test_shaping_rewards_that_cancel_around_a_cycle(solver):
    mdp = moves([[(1, 0.1), (1, 0.1)], [(0, -0.1), (2, 5)], [(2, 0), (2, 0)]], terminal=2)
    found = solver(mdp)
    assert_close(found.values, [5.1, 5, 0], 1e-12)
    assert found.policy.act(1) == 1


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ([[(2, 0), (1, 0)], [(1, 1), (2, 9)]], "infinite: .* return to state 'b'"),
        ([[(2, 0), (1, 0)], [(1, -1), (1, -2)]], "state 'b' the episode can never end"),
        ([[(1, 1), (1, 1)], [(0, -1), (2, -5)]], "state 'a' .* undefined"),
    ],
)
def test_a_total_that_does_not_exist_names_a_state(table, message):
    with pytest.raises(UnboundedError, match=message):
        ul.solve(moves([*table, [(2, 0), (2, 0)]], states="abz", terminal="z"))


def test_the_average_may_depend_on_the_start():
    table = [[(1, 100), (2, 0)], [(1, 1), (1, 0)], [(3, 4), (1, 9)], [(2, 0), (3, 1.5)]]
    found = ul.solve(moves(table), average=True)
    assert_close(found.values, [2, 1, 2, 2])
    assert found.policy.greedy_actions().tolist() == [1, 0, 0, 0]


def test_a_row_that_sums_to_half_and_a_nan_reward_name_their_pair():
    with pytest.raises(InputError, match=r"state 1, action 0 sum to 0\.5"):
        ul.MDP([[[0, 1]], [[0.5, 0]]], discount=0.9)
    with pytest.raises(InputError, match="state 1, action 0 is nan"):
        ul.MDP([[[0, 1]], [[1, 0]]], [[0], [np.nan]], discount=0.9)


def test_thirds_typed_as_decimals_are_accepted_and_said():
    found = ul.solve(ul.MDP(np.full((3, 1, 3), 0.333), [1, 1, 1], discount=0.99))
    assert_close(found.values, 100)
    assert "rescaled" in found.summary()


def test_a_cap_is_never_met_quietly():
    swapping = ul.MDP([[[0, 1]], [[1, 0]]], [[1], [0]], discount=0.999)
    with pytest.warns(ConvergenceWarning, match="max_iterations"):
        found = ul.value_iteration(swapping, max_iterations=250)
    assert found.iterations == 250
    assert 1 < abs(found.values[0] - 1 / (1 - 0.999**2)) <= found.error_bound


@every_solver
def test_a_tol_below_rounding_stops_and_warns(solver):
    with pytest.warns(ConvergenceWarning, match="Rounding"):
        found = solver(forest(), 1e-20)
    assert_close(found.values, [26.244, 29.484, 33.484], found.error_bound + 1e-13)
    assert found.error_bound < 1e-11


def test_bad_arguments():
    with pytest.raises(InputError, match="tol is 0"):
        ul.solve(forest(), 0)
    with pytest.raises(InputError, match="no horizon"):
        ul.solve(inventory(), average=True)
    with pytest.raises(InputError, match="needs a horizon"):
        ul.plan.backward_induction(forest())
