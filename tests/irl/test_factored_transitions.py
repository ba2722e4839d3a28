"""Transitions that are products of counted distributions enter the one likelihood."""

import numpy as np
import pytest
from scipy.optimize import minimize
from scipy.special import softmax
from worlds import differences

import ulterior as ul
from ulterior.model.factors import Factors
from ulterior.plan import equations

# A wear from 0 to 3 rises by 0, 1 or 2 after any repair, and a price of 0 or 1 follows a chain.
WEAR, PRICE = np.divmod(np.arange(8), 2)
STATE, ACTION, RISE, NEXT_PRICE = np.indices((8, 2, 3, 2)).reshape(4, -1)
AHEAD = 2 * np.minimum(WEAR[STATE] * (1 - ACTION) + RISE, 3) + NEXT_PRICE
OUTCOMES = np.c_[RISE, 3 + 2 * PRICE[STATE] + NEXT_PRICE]
FEATURES = np.stack([np.c_[-WEAR, 0 * WEAR], np.c_[0 * PRICE, -1.0 - PRICE]], axis=-1)
TRUE = np.array([0.5, 0.3, 0.2, 0.8, 0.2, 0.3, 0.7])


def transitions(chances):
    dense = np.zeros((8, 2, 8))
    np.add.at(dense, (STATE, ACTION, AHEAD), chances[OUTCOMES].prod(axis=1))
    return dense


def simulated(timing, believed=TRUE):
    """Return a log, and the MDP that is counted from it."""
    rng, true = np.random.default_rng(0), ul.MDP(transitions(believed), FEATURES @ [2, 2], **timing)
    policy, states, rows = ul.soft_value_iteration(true).policy, rng.integers(8, size=100), []
    for step in range(6):
        repairs = rng.random(100) < policy.pair_probabilities(step)[2 * states + 1]
        rises, prices = (
            rng.choice(3, 100, p=TRUE[:3]),
            rng.random(100) < TRUE[4 + 2 * PRICE[states]],
        )
        rows.append([states, repairs, rises, 3 + 2 * PRICE[states] + prices])
        states = 2 * np.minimum(WEAR[states] * ~repairs + rises, 3) + prices
    states, actions, *seen = np.array(rows).transpose(1, 2, 0)
    seen = np.reshape(seen, (2, -1))
    counts, cells = np.bincount(seen.ravel()).astype(float), np.flatnonzero(transitions(TRUE))
    entries = np.searchsorted(cells, (2 * STATE + ACTION) * 8 + AHEAD)
    factors = Factors(np.array([0, 3, 5, 7]), counts, TRUE, entries, OUTCOMES, seen)
    return ul.Demonstrations(states, actions), true.with_factors(factors.recounted(np.ones(600)))


@pytest.mark.parametrize("timing", [{"discount": 0.9}, {"horizon": 6}])
def test_the_fit_is_the_maximum_of_a_plain_joint_likelihood(timing):
    # A decider who expects other moves pulls the fitted ones well away from their counts.
    log, counted = simulated(timing, np.array([0.01, 0.01, 0.98, 0.02, 0.98, 0.98, 0.02]))
    choices = np.zeros((counted.horizon or 200, 8, 2))
    np.add.at(choices, (log.steps * bool(counted.horizon), log.states, log.actions), 1)

    def chances_at(x):
        return np.concatenate([softmax(np.append(0, z)) for z in (x[2:4], x[4], x[5])])

    def loss(x):
        mdp = equations.ArrayMDP(transitions(chances_at(x)), FEATURES @ x[:2], counted.discount)
        policies = equations.soft_value_iteration(mdp, len(choices))[1]
        of_counts = counted.factors.counts @ np.log(chances_at(x))
        return -equations.log_likelihood(policies, choices) - of_counts

    best = minimize(loss, [1, 1, 0, 0, 0, 0], jac="3-point", tol=1e-7).x
    fit = ul.maxent_irl(counted, FEATURES, log)
    np.testing.assert_allclose(fit.weights, best[:2], atol=1e-3)
    np.testing.assert_allclose(fit.mdp.probabilities, chances_at(best), atol=1e-4)
    assert np.abs(fit.mdp.probabilities - counted.probabilities).max() > 1e-3
    np.testing.assert_allclose(
        fit.mdp.pair_transitions.toarray().reshape(8, 2, 8), transitions(fit.nuisance)
    )


def test_the_gradient_agrees_with_finite_differences():
    mdp = simulated({"discount": 0.8})[1]
    pull = np.random.default_rng(0).normal(size=len(mdp.entries))
    expected = differences(lambda at: mdp.with_probabilities(at).entries @ pull, mdp.probabilities)
    np.testing.assert_allclose(mdp.factors.gradient(pull), expected, atol=1e-7)


def test_every_question_is_answered_and_agrees_with_the_bootstrap(tmp_path):
    log, counted = simulated({"discount": 0.8})
    ul.maxent_irl(counted, FEATURES, log, errors="robust").save(tmp_path / "fit")
    fit = ul.load(tmp_path / "fit")
    np.testing.assert_allclose(ul.analyse.bootstrap(fit, 100).std_errors, fit.std_errors, rtol=0.25)
    same, given = (ul.analyse.what_if(fit, scale={"x1": 2}, transitions=t) for t in (None, fit.mdp))
    np.testing.assert_allclose(given["high_95"], same["high_95"], rtol=1e-4)
    assert ul.analyse.likelihood_ratio(fit.refit(fixed={"x0": 0}), fit).p_value < 1e-6
    assert ul.analyse.check(fit).bits > -1
