"""`plan.equations` against enumeration and closed forms, and then each engine against it."""

import itertools

import numpy as np
import pytest
from hypothesis import assume, given, settings, strategies
from planning.oracles import small_mdps
from scipy.special import logsumexp
from worlds import differences, grid, mdp_of, small_worlds, trajectories

import ulterior as ul
from ulterior.core.errors import ConvergenceWarning
from ulterior.learn.model_based.guarantees import Assumptions, value_bounds
from ulterior.plan import equations as eq

LONG = 700  # 0.95 ** LONG is below rounding.
ANY_WORLD = small_worlds(horizons=[1, 2, 5, None])


def close(actual, expected, atol=1e-12):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=atol)


def by_hand(world):
    """The world's own dense arrays, with no help from the package."""
    transitions, rewards, discount, _, terminal, start = world
    return eq.ArrayMDP(transitions * ~terminal[:, None, None], rewards, discount, start, terminal)


def random_policies(arrays, count, seed=0):
    odds = np.random.default_rng(seed).random((count, *arrays.rewards.shape))
    odds = np.where(arrays.terminal[:, None], 1, odds * np.isfinite(arrays.rewards))
    return odds / odds.sum(axis=-1, keepdims=True)


def random_features(arrays):
    features = np.random.default_rng(1).normal(size=(*arrays.rewards.shape, 3))
    return np.where(arrays.terminal[:, None, None], features[:, :1], features)


def enumerated(world, policies):
    """Each state's expected return and entropy, and P_h(s, a), by listing every trajectory."""
    _, rewards, discount, _, _, start = world
    returns, entropies = np.zeros((2, len(start)))
    visits = np.zeros(policies.shape)
    for first in range(len(start)):
        for chance, steps in trajectories(world, policies, first):
            for time, state, action in steps:
                returns[first] += chance * discount**time * rewards[state, action or 0]
                if action is None:
                    visits[time, state] += chance * start[first] / rewards.shape[1]
                    continue
                entropies[first] -= chance * discount**time * np.log(policies[time, state, action])
                visits[time, state, action] += chance * start[first]
    return returns, entropies, visits


def first_q(arrays, policies):
    q = arrays.rewards
    for policy in policies[:0:-1]:
        q = eq.expectation_backup(arrays, policy, q)
    return q


# The equations, against enumeration and closed forms


@given(small_worlds())
def test_backups_and_occupancy_agree_with_listing_every_trajectory(world):
    arrays = by_hand(world)
    policies = random_policies(arrays, world[3])
    returns, _, visits = enumerated(world, policies)
    close(eq.state_values(policies[0], first_q(arrays, policies)), returns)
    close(eq.visits_by_step(arrays, policies), visits)
    earned = eq.state_values(eq.occupancy(arrays, policies), arrays.rewards).sum()
    close(earned, arrays.start @ returns)


@given(small_worlds())
def test_soft_values_are_the_return_plus_the_entropy_which_no_other_policy_beats(world):
    arrays = by_hand(world)
    values, policies = eq.soft_value_iteration(arrays, world[3])
    close(values, sum(enumerated(world, policies)[:2]))
    nearby = 0.99 * policies + 0.01 * random_policies(arrays, world[3])
    close(earned := eq.soft_policy_evaluation(arrays, nearby), sum(enumerated(world, nearby)[:2]))
    assert (earned <= values + 1e-13).all()


def test_with_deterministic_moves_a_path_has_odds_of_exp_its_reward():
    rewards = np.random.default_rng(0).normal(size=(4, 4))
    world = grid(2, slip=0), rewards, 1.0, 3, np.zeros(4, bool), None
    values, policies = eq.soft_value_iteration(by_hand(world), 3)
    totals, logs = [], []
    for _, steps in trajectories(world, np.ones(policies.shape), 0):
        counts = np.zeros(policies.shape)
        counts[*np.transpose(steps)] = 1
        totals.append((counts * rewards).sum())
        logs.append(eq.log_likelihood(policies, counts))
    close(values[0], logsumexp(totals))
    close(logs, totals - logsumexp(totals))


@given(small_worlds(horizons=[None]))
def test_value_and_policy_iteration_find_the_best_of_all_deterministic_policies(world):
    arrays = by_hand(world)
    states, best = np.arange(len(arrays.rewards)), -np.inf
    for actions in itertools.product(*map(np.flatnonzero, np.isfinite(arrays.rewards))):
        system = np.eye(len(states)) - arrays.discount * arrays.transitions[states, actions]
        best = np.maximum(best, np.linalg.solve(system, arrays.rewards[states, actions]))
    close(eq.value_iteration(arrays, LONG).max(axis=1), best)
    policy = eq.policy_iteration(arrays, 10)
    close(eq.state_values(policy, eq.policy_evaluation(arrays, policy)), best)


@pytest.mark.parametrize("discount", [0.0, 0.5, 0.999])
def test_a_cycle_of_two_states_is_a_geometric_series(discount):
    cycle = eq.ArrayMDP(np.array([[[0.0, 1]], [[1, 0]]]), np.array([[1.0], [0]]), discount)
    expected = np.array([[1], [discount]]) / (1 - discount**2)
    close(eq.policy_evaluation(cycle, np.ones((2, 1))), expected, 1e-9)
    close(eq.value_iteration(cycle, 6), expected * (1 - discount**6))


def test_huge_rewards_do_not_overflow_and_an_unavailable_action_is_not_free():
    arrays = eq.ArrayMDP(np.ones((1, 3, 1)), np.array([[1000, 1000, -np.inf]]), 1)
    values, policies = eq.soft_value_iteration(arrays, 5)
    close(values, 5 * (1000 + np.log(2)))
    close(policies[0], [[0.5, 0.5, 0]])
    assert eq.state_values(np.full((1, 3), 1 / 3), arrays.rewards) == -np.inf


@given(small_worlds())
def test_the_gap_in_features_is_the_gradient_of_the_dual(world):
    arrays, horizon, weights = by_hand(world), world[3], np.array([0.3, -1, 0.5])
    features, expert = random_features(arrays), eq.occupancy(arrays, random_policies(arrays, 2))

    def solved(at):
        return eq.soft_value_iteration(eq.with_linear_reward(arrays, features, at), horizon)

    def dual(at):
        return (expert * (features @ at)).sum() - arrays.start @ solved(at)[0]

    learner = eq.occupancy(arrays, solved(weights)[1])
    close(eq.feature_matching_gradient(features, expert, learner), differences(dual, weights), 1e-7)
    close(eq.lagrangian(arrays, features, expert, solved(weights)[1], weights), dual(weights))


def test_an_array_that_lacks_an_axis_is_refused_and_not_broadcast():
    mdp = ul.MDP(grid(2), horizon=4)  # S = A = H, so every wrong reading would broadcast.
    arrays, square, cube = eq.arrays_of(mdp), np.full((4, 4), 0.25), np.full((4, 4, 4), 0.25)
    for name, call in [
        ("policies has shape", lambda: eq.occupancy(arrays, square)),
        ("policies has shape", lambda: eq.soft_policy_evaluation(arrays, square)),
        ("features has shape", lambda: eq.with_linear_reward(arrays, square, np.ones(4))),
        ("features is a dict", lambda: list(eq.maxent_irl(arrays, {}, square, 4, 1.0, 1))),
        ("expert has shape", lambda: list(eq.maxent_irl(arrays, cube, cube, 4, 1.0, 1))),
    ]:
        with pytest.raises(ul.InputError, match=name):
            call()
    close(eq.occupancy(arrays, ul.solve(mdp).policy), ul.occupancy(mdp, ul.solve(mdp).policy))


def test_the_iteration_recovers_the_weights_of_an_exact_expert():
    arrays = eq.arrays_of(ul.MDP(grid(3), horizon=5))
    features, true = random_features(arrays), np.array([0.3, -1, 0.5])
    _, policies = eq.soft_value_iteration(eq.with_linear_reward(arrays, features, true), 5)
    *_, last = eq.maxent_irl(arrays, features, eq.occupancy(arrays, policies), 5, 1.0, 200)
    close(last[0], true, 1e-8)
    close(last[1], policies, 1e-8)


# The same code on other arrays


def everything(arrays, features):
    _, policies = eq.soft_value_iteration(arrays, 3)
    expert = eq.occupancy(arrays, policies)
    *_, (weights, fitted) = eq.maxent_irl(arrays, features, expert, 3, 0.5, 2)
    q = eq.expectation_backup(arrays, eq.policy_iteration(arrays, 2), eq.value_iteration(arrays, 2))
    saddle = eq.lagrangian(
        arrays, features, expert, eq.mixture(arrays, [fitted, policies]), weights
    )
    return expert, weights, eq.log_likelihood(fitted, policies), q, saddle


def awkward_mdp():
    rewards = np.random.default_rng(0).normal(size=(9, 4))
    rewards[2, 1], rewards[8] = -np.inf, 2
    return ul.MDP(grid(3), rewards, discount=0.9, terminal=8)


@given(small_worlds())
def test_arrays_of_an_mdp_give_what_the_dense_arrays_give(world):
    assume(world[2] < 1)
    features = random_features(dense := by_hand(world))
    found = everything(eq.arrays_of(mdp_of(world)), features)
    for ours, expected in zip(found, everything(dense, features), strict=True):
        close(ours, expected)


@pytest.fixture
def jax():
    jax = pytest.importorskip("jax")
    before = jax.config.jax_enable_x64
    jax.config.update("jax_enable_x64", True)
    yield jax
    jax.config.update("jax_enable_x64", before)


@pytest.mark.parametrize("is_sparse", [False, True])
def test_jax_compiles_the_equations_and_gets_the_same_numbers(jax, is_sparse):
    from jax.experimental.sparse import BCOO

    features = random_features(arrays := eq.arrays_of(awkward_mdp()))
    moves = arrays.transitions.toarray().reshape(9, 4, 9)
    moves = BCOO.from_scipy_sparse(arrays.transitions) if is_sparse else moves
    found = jax.jit(everything)(arrays._replace(transitions=moves), features)
    for ours, expected in zip(found, everything(arrays, features), strict=True):
        close(ours, expected)


def test_jax_differentiates_the_soft_value_into_the_occupancy(jax):
    arrays = eq.arrays_of(awkward_mdp())
    dense = arrays._replace(transitions=arrays.transitions.toarray())

    def value(rewards):
        return dense.start @ eq.soft_value_iteration(dense._replace(rewards=rewards), 4)[0]

    expected = eq.occupancy(arrays, eq.soft_value_iteration(arrays, 4)[1])
    close(jax.jit(jax.grad(value))(dense.rewards), expected)


# The engines, against the equations


@given(ANY_WORLD)
def test_the_soft_sweeps(world):
    arrays, horizon = by_hand(world), world[3]
    found = ul.soft_value_iteration(mdp_of(world))
    values, policies = eq.soft_value_iteration(arrays, horizon or LONG)
    close(found.values, values, 1e-12 if horizon else 1e-11)
    close(found.policy.probabilities(), policies if horizon else policies[0])
    close(eq.soft_backup(arrays, found.next_values)[0], values)


@given(ANY_WORLD)
def test_evaluation_and_occupancy(world):
    arrays, mdp = by_hand(world), mdp_of(world)
    policies = random_policies(arrays, mdp.horizon or 1)
    if mdp.horizon:
        given, q = policies, first_q(arrays, policies)
        visits = eq.visits_by_step(arrays, policies)
        close(ul.occupancy(mdp, given, "per-step"), visits, 1e-13)
        close(ul.occupancy(mdp, given, "average"), visits.mean(axis=0), 1e-13)
    else:
        given, q = policies[0], eq.policy_evaluation(arrays, policies[0])
        policies = [given] * LONG
    found = ul.evaluate_policy(mdp, given)
    close(found.q, q)
    close(found.values, eq.state_values(policies[0], q))
    close(ul.occupancy(mdp, given), eq.occupancy(arrays, policies))


@pytest.mark.parametrize("solver", [ul.solve, ul.value_iteration, ul.policy_iteration])
@pytest.mark.parametrize("horizon", [4, None])
@settings(max_examples=20)
@given(mdp=small_mdps(discounts=(0.0, 0.5, 0.9)))
def test_the_hard_solvers(solver, horizon, mdp):
    found = solver(mdp.replace(horizon=horizon))
    close(found.q, eq.value_iteration(eq.arrays_of(mdp), horizon or 400), found.error_bound + 1e-11)


@given(ANY_WORLD)
def test_the_robust_backup_of_a_model_that_is_known_exactly(world):
    found = ul.policy_iteration(mdp := mdp_of(world))
    assumed = Assumptions(0.05, (-1, 1), rewards_known=True, from_log=False)
    best = eq.value_iteration(by_hand(world), mdp.horizon or LONG).max(axis=1)
    close(value_bounds(found, np.zeros(len(mdp.pairs)), assumed), [best, best], 1e-10)


def test_the_optimistic_backup_once_every_pair_has_been_tried():
    lock = ul.learn.CombinationLock(4, 2, seed=0)
    explored = ul.learn.ucbvi(lock, 200, seed=0)
    best = eq.value_iteration(eq.arrays_of(ul.from_gymnasium(lock, check=False)), 4).max(axis=1)
    close(explored.values[:4], best[:4])


@given(small_worlds(horizons=[None]))
def test_each_iterate_of_the_textbook_solvers(world):
    arrays, mdp = by_hand(world), mdp_of(world)
    for count, step in enumerate(ul.value_iteration(mdp, history=True).history[:5], 1):
        close(step.q, eq.value_iteration(arrays, count))
    for count, step in enumerate(ul.policy_iteration(mdp, history=True).history):
        close(step.q, eq.policy_evaluation(arrays, eq.policy_iteration(arrays, count)))


@pytest.mark.parametrize("timing", [{"horizon": 6, "discount": 1}, {"horizon": 6}, {}])
def test_each_iterate_of_the_gradient_solver_and_their_mixture(timing):
    rewards = np.zeros((9, 4))
    rewards[2, 1] = -np.inf
    mdp = ul.MDP(grid(3), rewards, start=0, **{"discount": 0.8} | timing)
    arrays, horizon = eq.arrays_of(mdp), mdp.horizon or 300
    features = random_features(arrays)
    expert = eq.occupancy(arrays, random_policies(arrays, horizon))
    with pytest.warns(ConvergenceWarning):
        fit = ul.maxent_irl(
            mdp, features, expert, solver="gradient", step_size=0.5, max_iterations=6
        )
    weights, policies = zip(*eq.maxent_irl(arrays, features, expert, horizon, 0.5, 6), strict=True)
    close(fit.iterates, weights)
    mixed = np.mean([eq.occupancy(arrays, each) for each in policies], axis=0)
    close(ul.occupancy(mdp, fit.policy), mixed)
    close(eq.occupancy(arrays, eq.mixture(arrays, policies)), mixed)


@settings(max_examples=25)
@given(world=small_worlds(), records_arrivals=strategies.booleans())
def test_every_trajectory_weighted_by_its_chance_has_the_policys_occupancy(world, records_arrivals):
    *_, horizon, _, start = world
    policies, states, actions, chances = random_policies(by_hand(world), horizon), [], [], []
    for first in np.flatnonzero(start):
        for chance, steps in trajectories(world, policies, first):
            states.append([state for _, state, _ in steps])
            actions.append([action or 0 for *_, action in steps])
            if steps[-1][2] is None and len(steps) > 1 and not records_arrivals:
                actions[-1].pop()
            chances.append(chance * start[first])
    shown, mdp = ul.Demonstrations(states, actions, sampling_weights=chances), mdp_of(world)
    for kind in ("discounted", "average", "per-step"):
        close(ul.occupancy(mdp, shown, kind), ul.occupancy(mdp, policies, kind))


def test_with_no_horizon_an_episodes_visits_are_discounted_from_its_own_start():
    mdp = ul.MDP(np.full((2, 1, 2), 0.5), discount=0.5)
    shown = ul.Demonstrations([[0, 1, 1], [1]], [[0, 0, 0], [0]], first_step=[2020, 7])
    close(ul.occupancy(mdp, shown), [[1 / 2], [(0.5 + 0.25 + 1) / 2]])
    with_empty = ul.Demonstrations([[0], [0, 1, 1], [1], [0]], [[], [0, 0, 0], [0], []])
    close(ul.occupancy(mdp, with_empty), ul.occupancy(mdp, shown))
    with pytest.raises(ul.InputError, match="no times"):
        ul.occupancy(mdp, ul.Demonstrations.unordered([0], [0]))


@pytest.mark.parametrize("horizon", [5, None])
def test_a_fit_stands_where_the_likelihood_has_no_gradient_and_knows_its_curvature(horizon):
    mdp = awkward_mdp().replace(horizon=horizon, discount=0.7)
    features = random_features(arrays := eq.arrays_of(mdp))
    shown = ul.simulate(mdp, ul.soft_value_iteration(mdp).policy, 50, steps=5, seed=0)
    counts = np.zeros((horizon or 1, 9, 4))
    cells = shown.steps * bool(horizon), shown.states, shown.actions
    np.add.at(counts, cells, ~mdp.terminal[shown.states])

    def likelihood(at):
        rewarded = eq.with_linear_reward(arrays, features, at)
        _, policies = eq.soft_value_iteration(rewarded, horizon or 100)
        return eq.log_likelihood(policies[: len(counts)], counts)

    fit = ul.maxent_irl(mdp, features, shown)
    close(fit.log_likelihood, likelihood(fit.weights), 1e-9)
    close(differences(likelihood, fit.weights), 0, 1e-5)
    hessian = differences(lambda at: differences(likelihood, at, 1e-3), fit.weights, 1e-3)
    np.testing.assert_allclose(fit.covariance, np.linalg.inv(-hessian), rtol=1e-4)
