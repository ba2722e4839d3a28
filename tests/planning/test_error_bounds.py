"""Properties of the solvers on random models, against exact arithmetic and a linear program."""

import itertools
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from planning.oracles import (
    ALMOST_ONE,
    distance,
    exact_optimum,
    exact_q,
    exact_values,
    linear_program,
    small_mdps,
)

import ulterior as ul
from ulterior.core.errors import UnboundedError

pytestmark = pytest.mark.filterwarnings("error::ulterior.core.errors.ConvergenceWarning")

SOLVERS = [ul.solve, ul.value_iteration, ul.policy_iteration]
ORACLE_ERROR = 1e-25
many = settings(max_examples=150)


@given(small_mdps(discounts=(0.0, 0.5, 0.9, 0.99)))
def test_solvers_agree_with_a_linear_program(mdp):
    expected = linear_program(mdp)
    for solver in SOLVERS:
        np.testing.assert_allclose(solver(mdp).values, expected, rtol=0, atol=1e-6)


@pytest.mark.parametrize("solver", SOLVERS)
@given(mdp=small_mdps(), tol=st.sampled_from([30, 0.1, 1e-6]))
def test_discounted_values_and_policy_are_within_the_bound(solver, mdp, tol):
    found, discount = solver(mdp, tol), Fraction(mdp.discount)
    assert found.error_bound <= tol
    assert distance(found.values, exact_optimum(mdp, discount)) <= found.error_bound
    earned = exact_values(mdp, found.policy.chosen, discount)
    assert distance(found.values, earned) <= found.error_bound


@pytest.mark.parametrize("solver", SOLVERS)
@many
@given(mdp=small_mdps(discounts=[1.0], rewards=(-7.3, -3, -1, 0, 0, 0, 0.1)))
def test_total_reward_is_within_the_bound_or_truly_infinite(solver, mdp):
    optimum = exact_optimum(mdp, ALMOST_ONE)
    if max(abs(optimum)) > 1e20:
        with pytest.raises(UnboundedError, match=r"state \d"):
            solver(mdp)
        return
    found = solver(mdp)
    earned = exact_values(mdp, found.policy.chosen, ALMOST_ONE)
    assert found.error_bound < 1e-8
    assert distance(found.values, optimum) <= found.error_bound + ORACLE_ERROR
    assert distance(found.values, earned) <= found.error_bound + ORACLE_ERROR


@many
@given(small_mdps(), st.sampled_from([0.1, 1e-6]))
def test_average_reward_is_within_the_bound(mdp, tol):
    found = ul.solve(mdp, tol, average=True)
    for values in (
        exact_optimum(mdp, ALMOST_ONE),
        exact_values(mdp, found.policy.chosen, ALMOST_ONE),
    ):
        assert distance(found.values, (1 - ALMOST_ONE) * values) <= found.error_bound + ORACLE_ERROR
    taken = found.pair_q[found.policy.chosen]
    np.testing.assert_allclose(taken, found.relative_values, rtol=0, atol=2 * tol)


@given(small_mdps(discounts=(0.3, 1.0)), st.integers(1, 6))
def test_backward_induction_is_within_the_bound(mdp, horizon):
    found, discount = ul.solve(mdp.replace(horizon=horizon)), Fraction(mdp.discount)
    best = earned = np.zeros(mdp.n_states, object)
    for chosen in found.policy.chosen[::-1]:
        best = np.maximum.reduceat(exact_q(mdp, best, discount), mdp.pairs.offsets[:-1])
        earned = exact_q(mdp, earned, discount)[chosen]
    assert max(distance(found.values, best), distance(found.values, earned)) <= found.error_bound
    np.testing.assert_allclose(found.q.max(axis=1), found.values, rtol=0, atol=1e-10)


@given(small_mdps(discounts=(0.5, 0.9)))
def test_value_iteration_contracts_by_the_discount(mdp):
    discount = Fraction(mdp.discount)
    optimum = exact_optimum(mdp, discount)
    best_q = exact_q(mdp, optimum, discount).astype(float)
    history = ul.value_iteration(mdp, history=True).history
    errors = [np.abs(best_q).max()] + [np.abs(step.pair_q - best_q).max() for step in history]
    for before, after in itertools.pairwise(errors):
        assert after <= mdp.discount * before + 1e-11
    np.testing.assert_array_equal(history[0].pair_q, mdp.pair_rewards)
    assert all(distance(step.values, optimum) <= step.error_bound for step in history)


def worth_nothing():
    """After one round every value is 0, and two actions of the first state tie."""
    eighths = [
        [[0, 8, 0, 0], [0, 4, 4, 0], [8, 0, 0, 0]],
        [[4, 0, 0, 4], [0, 8, 0, 0], [0, 8, 0, 0]],
        [[0, 8, 0, 0], [0, 0, 0, 8], [3, 0, 4, 1]],
        [[3, 2, 0, 3], [0, 0, 8, 0], [0, 0, 8, 0]],
    ]
    rewards = [[-1, 0, 0], [-1, 0, -np.inf], [-1, 0, -1], [0, 0, -np.inf]]
    return ul.MDP(np.divide(eighths, 8), np.array(rewards), discount=0.9)


@example(worth_nothing())
@given(small_mdps())
def test_policy_iteration_improves_monotonically(mdp):
    first = mdp.pairs.actions[mdp.pairs.offsets[:-1]]
    history = ul.policy_iteration(mdp, initial_policy=first, history=True).history
    np.testing.assert_array_equal(history[0].policy.greedy_actions(), first)
    values = [exact_values(mdp, step.policy.chosen, Fraction(mdp.discount)) for step in history]
    for before, after in itertools.pairwise(values):
        assert (after >= before).all()
        assert (after > before).any()
    assert all(distance(step.values, v) < 1e-6 for step, v in zip(history, values, strict=True))
