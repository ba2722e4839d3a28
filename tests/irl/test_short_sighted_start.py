"""A fit that is led by a short-sighted model ends where one without the lead does."""

import numpy as np
import pytest
from scipy import optimize, sparse
from worlds import expert, grid

import ulterior as ul
from ulterior.estimate.optimiser import Lead, maximise
from ulterior.imitate.maxent import objective
from ulterior.imitate.maxent.decisions import Decisions
from ulterior.imitate.maxent.objective import RewardObjective, WeightObjective

SIDE, HORIZON = 6, 49
FEATURES = np.random.default_rng(0).normal(size=(SIDE**2, 3))


def simulated(features=FEATURES, weights=(0.4, -0.3, 0.2), **options):
    mdp = ul.MDP(grid(SIDE), horizon=HORIZON, **options)
    return mdp, ul.simulate(mdp, expert(mdp, features, np.array(weights)), 100, seed=0)


@pytest.fixture
def passes(monkeypatch):
    """Makes small problems take the lead too, and lists the horizon of each pass."""
    horizons, at = [], WeightObjective.at
    monkeypatch.setattr(objective, "_WORK_OF_A_FIT", -np.inf)
    monkeypatch.setattr(
        WeightObjective,
        "at",
        lambda self, w: horizons.append(self.rewards.mdp.horizon) or at(self, w),
    )
    return horizons


def both_ways(passes, *arguments, **options):
    """The fit, checked against that without a lead, and how many whole passes it saved."""
    led = ul.maxent_irl(*arguments, **options)
    assert min(passes) == 7
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(WeightObjective, "short_sighted", lambda _: None)
        n_led = passes.count(HORIZON)
        plain = ul.maxent_irl(*arguments, **options)
    np.testing.assert_allclose(led.weights, plain.weights, atol=1e-9)
    np.testing.assert_allclose(led.std_errors, plain.std_errors, rtol=1e-5)
    assert (led.unidentified, led.unbounded) == (plain.unidentified, plain.unbounded)
    return led, passes.count(HORIZON) - 2 * n_led


@pytest.mark.parametrize("estimator", ["likelihood", "matching"])
@pytest.mark.parametrize("options", [{}, {"l2": 30.0}, {"fixed": {"x1": -0.3}}], ids=str)
def test_it_saves_passes_and_changes_no_result(passes, estimator, options):
    mdp, shown = simulated(discount=0.99)
    assert both_ways(passes, mdp, FEATURES, shown, estimator=estimator, **options)[1] > 0


def test_a_missing_constant_is_still_found(passes):
    with_constant = np.c_[FEATURES, np.ones(SIDE**2)]
    mdp, shown = simulated(with_constant, (0.4, -0.3, 0.2, -1.5), terminal=[0])
    assert both_ways(passes, mdp, FEATURES, shown)[0].constant_test.rejects


def test_unidentified_and_unbounded_weights_are_still_named(passes):
    mdp, twice = ul.MDP(grid(SIDE), horizon=HORIZON), np.c_[FEATURES, FEATURES[:, 0]]
    assert both_ways(passes, mdp, twice, simulated()[1])[0].unidentified == ("x0", "x3")
    passes.clear()
    by_pair = np.dstack([np.tile(FEATURES[:, :1], 4), np.tile([0, 0, 0, 1], (SIDE**2, 1))])
    shown = simulated(by_pair, (0.4, -100))[1]
    assert both_ways(passes, mdp, by_pair, shown)[0].unbounded == ("x1",)


@pytest.mark.parametrize("kind", [np.array, sparse.csr_array])
def test_a_weight_runs_off_though_its_feature_is_nearly_out_of_sight(passes, kind):
    ahead = np.clip(np.arange(25)[:, None] + [0, 0, -1, 1], 0, 24)
    moves = 0.4 * np.eye(25)[ahead] + 0.6 * np.eye(25)[ahead].mean(axis=1, keepdims=True)
    features = np.c_[np.eye(25)[-1], np.random.default_rng(0).normal(size=25)]
    mdp = ul.MDP(moves, 0.05 * features[:, 0], horizon=400, start=np.eye(25)[13])
    shown = ul.simulate(mdp, ul.soft_value_iteration(mdp).policy, 30, steps=1, seed=0)
    assert "x0" in ul.maxent_irl(mdp, kind(features), shown).unbounded
    assert min(passes) == 20


def test_a_led_fit_goes_on_from_its_checkpoint(passes, tmp_path):
    mdp, shown = simulated()
    with pytest.warns(ul.ConvergenceWarning):
        cut = ul.maxent_irl(mdp, FEATURES, shown, max_iterations=1, checkpoint=tmp_path / "kept")
    resumed = ul.maxent_irl(mdp, FEATURES, shown, checkpoint=tmp_path / "kept")
    np.testing.assert_array_equal(resumed.trace[:2], cut.trace)
    np.testing.assert_allclose(resumed.weights, ul.maxent_irl(mdp, FEATURES, shown).weights, 1e-8)


@pytest.mark.parametrize("astray", [-1, 1e3])
@pytest.mark.parametrize("scale", [1e-6, 1, 1e9])
def test_a_lead_that_is_wrong_does_no_harm(astray, scale):
    mdp, shown = simulated()
    rewards = RewardObjective(Decisions.of(mdp, shown))
    whole, start = WeightObjective(rewards, ul.Features.of(FEATURES, mdp.pairs)), np.zeros(3)
    best = optimize.root(lambda weights: whole.at(weights).gradient, start, tol=1e-12).x
    curvature = whole.at(start).curvature()
    curvature = curvature._replace(matrix=scale * curvature.matrix)
    top = maximise(whole, start, lead=Lead(astray * best, curvature, curvature))
    assert top.is_clear(start)
    np.testing.assert_allclose(top.point.weights, best, 1e-8)
