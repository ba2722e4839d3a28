"""Choosing between models: tests, criteria, ratios, the bootstrap and the discount."""

import math

import numpy as np
import pytest
from scipy import stats

import ulterior as ul
from ulterior import analyse


def test_zurcher_looks_ahead(buses):
    myopic = buses.refit(mdp=buses.mdp.replace(discount=0))
    for pair in [(myopic, buses), (buses, myopic)]:
        test = analyse.likelihood_ratio(*pair)
        assert (round(test.statistic, 2), test.degrees_of_freedom) == (12.78, 1)
    profile = analyse.profile_discount(buses)
    assert profile.discount == profile.interval[1] == 0.9999
    assert "no upper limit" in profile.finding()


def test_criteria_and_the_test_follow_their_definitions(walk_fit):
    simple = walk_fit.refit(fixed={"north": 0.4})
    test = analyse.likelihood_ratio(simple, walk_fit)
    statistic = 2 * (walk_fit.log_likelihood - simple.log_likelihood)
    assert test.p_value == pytest.approx(stats.chi2.sf(statistic, 1))
    assert not test.caveats()
    table = analyse.compare({"simple": simple, "full": walk_fit})
    likelihood = simple.log_likelihood
    expected = [likelihood, 2, 4 - 2 * likelihood, 2 * math.log(3000) - 2 * likelihood]
    np.testing.assert_allclose(table["simple"], [*simple.weights, *expected])
    np.testing.assert_allclose(table["full error"][:3], walk_fit.std_errors)


def test_invalid_comparisons_are_refused(walkers, walk_fit):
    other = walkers.fit(walkers.episodes([1.0, -1.0, 0.5], 150, seed=1))
    with pytest.raises(ul.InputError, match="different data"):
        analyse.compare([walk_fit, other])
    with pytest.raises(ul.InputError, match="penalty"):
        analyse.likelihood_ratio(walk_fit, walk_fit.refit(l2=1.0))
    with pytest.raises(ul.InputError, match="special case"):
        analyse.likelihood_ratio(*(walk_fit.refit(fixed={name: 0}) for name in ("mud", "north")))


def test_a_ratios_interval_ends_where_walds_test_begins_to_reject(drive_fit):
    found = analyse.ratios(drive_fit, "length_km")
    assert found["ratio"][0] == pytest.approx(drive_fit.weights[1] / drive_fit.weights[0])
    for end in (found["low_95"][0], found["high_95"][0]):
        contrast = np.array([-end, 1, 0])
        size = contrast @ drive_fit.weights / math.sqrt(contrast @ drive_fit.covariance @ contrast)
        assert abs(size) == pytest.approx(stats.norm.ppf(0.975))


def test_a_divisor_that_may_be_zero_gives_no_finite_interval(walkers):
    fit = walkers.fit(walkers.episodes([1.0, -1.0, 0.0], 40, seed=1))
    assert fit.p_values[2] > 0.05
    assert np.isinf(analyse.ratios(fit, "north")["high_95"]).all()


def test_the_bootstrap_agrees_with_the_errors_of_a_true_model(walk_fit, drive_fit):
    for fit in (walk_fit, drive_fit):
        found = analyse.bootstrap(fit, 150)
        np.testing.assert_allclose(found.std_errors, fit.std_errors, rtol=0.25)
        assert ((found["low_95"] < fit.weights) & (fit.weights < found["high_95"])).all()
    np.testing.assert_array_equal(analyse.bootstrap(drive_fit, 3).draws, found.draws[:3])


def test_the_errors_and_the_bootstrap_carry_the_uncertainty_of_counted_transitions():
    # Acting raises the chance of the good state only a little, so that effect is hard to count.
    moves = np.array([[[0.6, 0.4], [0.4, 0.6]]] * 2)
    mdp, good = ul.MDP(moves, [0.0, 8.0], discount=0.9), [[0.0], [1.0]]
    policy = ul.soft_value_iteration(mdp).policy

    def fit(seed):
        log = ul.simulate(mdp, policy, 200, steps=25, seed=seed)
        return ul.maxent_irl(ul.count_mdp(log, discount=0.9), good, log)

    fits = [fit(seed) for seed in range(100)]
    truth = np.std([each.weights[0] for each in fits])
    assert np.median([each.std_errors[0] for each in fits]) == pytest.approx(truth, rel=0.2)
    found = np.median([analyse.bootstrap(each, 60).std_errors[0] for each in fits[:5]])
    assert found == pytest.approx(truth, rel=0.3)


def test_a_weight_that_runs_off_in_some_samples_gets_an_open_interval():
    coin = ul.MDP([[[1.0], [1.0]]], discount=0.5)
    draws = ul.Demonstrations.unordered([0] * 40, [1] + [0] * 39)
    found = analyse.bootstrap(ul.maxent_irl(coin, [[[0], [1]]], draws), 50)
    assert (found["low_95"][0], np.isnan(found.std_errors[0])) == (-np.inf, True)


def test_the_profile_finds_a_simulated_discount(walkers):
    fit = walkers.fit(walkers.episodes([1.0, -1.0, 0.5], 1000))
    profile = analyse.profile_discount(fit)
    low, high = profile.interval
    assert 0.8 < low < 0.9 < high < 0.97
    best, *ends = (
        fit.refit(mdp=fit.mdp.replace(discount=at)).log_likelihood
        for at in (profile.discount, low, high)
    )
    np.testing.assert_allclose(2 * (best - np.array(ends)), stats.chi2.ppf(0.95, 1), rtol=1e-3)


def test_choices_with_no_consequences_cannot_fix_the_discount():
    coin = ul.MDP([[[1.0], [1.0]]], discount=0.5)
    fit = ul.maxent_irl(coin, [[[0], [1]]], ul.Demonstrations([[0] * 4], [[1, 1, 1, 0]]))
    profile = analyse.profile_discount(fit)
    assert math.isnan(profile.discount)
    assert profile.finding().startswith("The data cannot fix the discount")


def test_a_likelihood_ratio_allows_for_clusters(walkers):
    episodes, people = walkers.episodes([1.0, -1.0, 0.5], 300), np.repeat(np.arange(300), 4)
    once = walkers.fit(episodes)
    repeated = walkers.fit([episodes[at] for at in people], {"person": people}, cluster="person")
    tests = [analyse.likelihood_ratio(f.refit(fixed={"north": 0.4}), f) for f in (once, repeated)]
    assert tests[1].statistic == pytest.approx(tests[0].statistic, rel=0.25)
    wald = ((repeated.weights[2] - 0.4) / repeated.std_errors[2]) ** 2
    assert tests[1].statistic == pytest.approx(wald, rel=0.1)
    widths = [np.ptp(analyse.profile_discount(fit).interval) for fit in (once, repeated)]
    assert widths[1] == pytest.approx(widths[0], rel=0.2)


def test_fits_of_different_trips_are_refused(drivers, drive_fit):
    trips = drive_fit.trips
    ends = drive_fit.demand.origins, drive_fit.demand.destinations
    others = drive_fit.refit(drive_fit.model.sample(*ends, seed=1), fixed={"u_turn": -3})
    assert len(others.trips) == len(trips)
    with pytest.raises(ul.InputError, match="different data"):
        analyse.likelihood_ratio(others, drive_fit)
