"""Groups and latent classes, on simulated mixtures."""

import weakref
from pathlib import Path

import numpy as np
import pytest
from scipy.special import logsumexp
from worlds import differences, expert

import ulterior as ul
from ulterior import analyse
from ulterior.analyse.populations.expansions import StandIn
from ulterior.plan.soft_values import sweeps_for

BOLD, TIMID = [1.5, 0.0, 0.5], [0.2, -2.0, 0.5]


@pytest.mark.parametrize("errors", ["hessian", "robust"])
def test_groups_with_nothing_shared_equal_separate_fits(walkers, errors):
    parts = {"bold": walkers.episodes(BOLD, 80), "timid": walkers.episodes(TIMID, 80, seed=1)}
    pooled = walkers.fit(
        [*parts["bold"], *parts["timid"]], {"kind": np.repeat(list(parts), 80)}, errors=errors
    )
    found = analyse.by_group(pooled, "kind")
    for index, (label, episodes) in zip(found.index, parts.items(), strict=True):
        alone = walkers.fit(episodes, errors=errors)
        assert list(found.weights_of(label).values()) == pytest.approx(alone.weights, abs=1e-6)
        small_sample = np.sqrt(160 / 159 * 79 / 80) if errors == "robust" else 1
        np.testing.assert_allclose(found.std_errors[index], alone.std_errors * small_sample, 1e-5)
    assert found.differences()["mud"] < 1e-6 < 0.05 < found.differences()["north"]
    assert analyse.likelihood_ratio(pooled, found).degrees_of_freedom == 3


def test_groups_of_trips_share_the_weights_that_do_not_vary(drivers):
    parts = drivers.trips(-14, -0.2, 400), drivers.trips(-14, -1.5, 400, seed=1)
    found = analyse.by_group(drivers.fit(*parts), "part", vary="left_turn")
    assert found.names == ("length_km", "left_turn [0]", "left_turn [1]", "u_turn")
    assert (np.abs(found.weights - [-14, -0.2, -1.5, -3]) < 3 * found.std_errors).all()
    models = [ul.routes.RouteModel.of(drivers.city, found.weights_of(part)) for part in (0, 1)]
    total = sum(m.log_probabilities(part).sum() for m, part in zip(models, parts, strict=True))
    assert found.log_likelihood == pytest.approx(total)


def test_latent_classes_recover_a_mixture_of_two(walkers):
    episodes = [*walkers.episodes(BOLD, 280), *walkers.episodes(TIMID, 120, seed=1)]
    pooled = walkers.fit(episodes)
    found = analyse.latent_classes(pooled, 2, vary=["goal", "mud"])
    truth = [1.5, 0.2, 0.0, -2.0, 0.5, np.log(3 / 7)]
    assert found.converged
    assert (np.abs(found.weights - truth) < 3 * found.std_errors).all()
    assert np.mean(found.membership["class"] == np.repeat([1, 2], [280, 120])) > 0.9
    assert found.bic < pooled.bic
    states, actions = np.array(episodes).transpose(1, 0, 2)

    def log_likelihood(at):
        logs = []
        for index, odds in zip(found.index, [0, at[-1]], strict=True):
            policy = expert(walkers.mdp, walkers.features, at[index])
            chances = np.array([policy.probabilities(t) for t in range(20)])
            logs.append(np.log(chances[np.arange(20), states, actions]).sum(axis=1) + odds)
        return np.sum(logsumexp(logs, axis=0) - np.logaddexp(0, at[-1]))

    assert found.log_likelihood == pytest.approx(log_likelihood(found.weights))
    hessian = differences(lambda at: differences(log_likelihood, at, 1e-4), found.weights, 1e-4)
    np.testing.assert_allclose(found.std_errors, np.sqrt(-np.linalg.inv(hessian).diagonal()), 1e-3)


def test_latent_classes_of_travellers_who_each_make_several_trips(drivers):
    parts = [drivers.trips(-14, -2.5 if at % 3 else 0.0, 12, seed=at) for at in range(60)]
    found = analyse.latent_classes(drivers.fit(*parts), vary="left_turn", by="part")
    assert (np.abs(found.weights - [-14, -2.5, 0, -3, -np.log(2)]) < 3 * found.std_errors).all()
    assert np.mean(found.membership["class"] == np.where(np.arange(60) % 3, 1, 2)) > 0.9


def test_frequency_weights_count_as_separate_members(walkers):
    episodes = [*walkers.episodes(BOLD, 40), *walkers.episodes(TIMID, 20, seed=1)]
    weighted = analyse.latent_classes(walkers.fit(episodes, frequency_weights=[2] * 60), starts=1)
    repeated = analyse.latent_classes(walkers.fit(episodes * 2), starts=1)
    np.testing.assert_allclose(weighted.weights, repeated.weights, atol=1e-4)
    np.testing.assert_allclose(weighted.std_errors, repeated.std_errors, rtol=1e-3)


def test_one_class_is_preferred_where_there_is_one(walk_fit):
    assert analyse.latent_classes(walk_fit, starts=1).bic > walk_fit.bic
    with pytest.raises(ul.InputError, match="--group income"):
        analyse.by_group(walk_fit, "income")


def test_a_weight_that_ran_off_is_still_unbounded_in_groups():
    actions = np.tile([0, 1, 1, 0, 1], (20, 1))
    log = ul.Demonstrations(0 * actions, actions, groups={"half": np.arange(20) % 2})
    fit = ul.maxent_irl(ul.MDP([[[1.0]] * 3], discount=0.5), np.eye(3)[None, :, 1:], log)
    found = analyse.by_group(fit, "half", "x0")
    assert found.unbounded == fit.unbounded == ("x1",)
    np.testing.assert_allclose(found.std_errors[:2], np.sqrt(1 / 20 + 1 / 30), rtol=1e-4)


def test_fractional_frequency_weights_count_in_a_group_as_in_a_fit_of_its_own(walkers):
    episodes, counts = walkers.episodes([1.0, -1.0, 0.5], 60), np.linspace(1.5, 4, 60)
    pooled = walkers.fit(episodes, {"side": np.arange(60) // 30}, counts, errors="robust")
    grouped = analyse.by_group(pooled, "side")
    alone = walkers.fit(episodes[:30], None, counts[:30], errors="robust")
    # They differ only in the factor n / (n − 1).
    np.testing.assert_allclose(grouped.std_errors[grouped.index[0]], alone.std_errors, rtol=0.01)


def test_the_search_for_classes_keeps_no_work_spaces_in_its_points(walk_fit, monkeypatch):
    alive, most = weakref.WeakSet(), []

    def watched(mdp):
        alive.add(sweeps := sweeps_for(mdp))
        most.append(len(alive))
        return sweeps

    monkeypatch.setattr("ulterior.imitate.maxent.objective.sweeps_for", watched)
    analyse.latent_classes(walk_fit, 3, vary="mud", starts=1)
    assert max(most) <= 1 + 2 * 3  # The sample's, the EM step's, and one evaluation's.


def test_a_populations_checks_are_those_of_its_members(walkers):
    parts = walkers.episodes(BOLD, 60), walkers.episodes(TIMID, 40, seed=1)
    pooled = walkers.fit([*parts[0], *parts[1]], {"kind": np.repeat([0, 1], [60, 40])})
    groups, alone = analyse.by_group(pooled, "kind"), list(map(walkers.fit, parts))
    expected = sum(analyse.feature_counts(fit)["expected"] for fit in alone)
    np.testing.assert_allclose(analyse.feature_counts(groups)["expected"], expected, rtol=1e-5)
    ratios = np.ravel([analyse.ratios(fit, "north")["high_95"] for fit in alone], "F")
    np.testing.assert_allclose(analyse.ratios(groups, "north")["high_95"], ratios, 1e-4, 1e-5)
    for fit in groups, analyse.latent_classes(pooled, starts=1):
        scored = analyse.check(fit, pooled.demonstrations)
        assert scored.log_likelihood == pytest.approx(fit.log_likelihood)


def test_mixtures_can_hold_groups():
    """The same model is a mixture of a plain fit that has a feature for each group."""
    rng = np.random.default_rng(0)
    x, person = rng.normal(size=2000), np.arange(2000) // 10
    slopes = np.where(person % 3, 3.0, -1.0)
    table = {"episode": person, "x": x, "side": person % 2}
    table["action"] = 1 * (slopes * x + table["side"] + rng.logistic(size=2000) > 0)
    plain, by_hand = (
        ul.fit_panel(table, {"discount": 0, "features": {"x": {1: "x"}} | more}, groups=["side"])
        for more in ({"c": {1: "1"}}, {"c0": {1: "side == 0"}, "c1": {1: "side == 1"}})
    )
    groups = analyse.by_group(plain, "side", "c")
    for mix in analyse.latent_classes, analyse.random_weights:
        nested, flat = mix(groups, vary="x"), mix(by_hand, vary="x")
        np.testing.assert_allclose(nested.weights, flat.weights, atol=1e-4)
        np.testing.assert_allclose(nested.std_errors, flat.std_errors, rtol=1e-3)
        changes = (analyse.what_if(fit, shift={"x": 1})["change"][:3] for fit in (nested, flat))
        np.testing.assert_allclose(*changes, atol=1e-5)


def test_a_stand_in_follows_the_true_log_probabilities_near_the_fit(drive_fit):
    sample, move = drive_fit.sample_of(), np.array([-1.0, 0.2, 0.5])
    true, here = (sample.log_probabilities(drive_fit.weights + each) for each in (move, 0))
    found = StandIn.of(sample, drive_fit.weights).log_probabilities(drive_fit.weights + move)
    assert np.abs(found - true).mean() < 0.02 * np.abs(true - here).mean()


def test_careers_in_classes_give_schooling_by_age_before_and_after_a_subsidy(real_data):
    model = Path(__file__).parents[2] / "examples" / "models" / "careers.toml"
    fit = ul.fit_panel(real_data / "careers" / "panel.csv", model)
    types = analyse.latent_classes(fit, vary=["school", "white", "blue"], starts=1)
    curve = analyse.what_if(types, shift={"school": 0.5}, over="step", steps=8, show="share of 1")
    steps, actions = fit.demonstrations.steps, fit.mdp.actions.values[fit.demonstrations.actions]
    observed = [np.mean(actions[steps == step] == 1) for step in range(8)]
    assert types.bic < fit.bic
    np.testing.assert_allclose(curve["before"], observed, atol=0.1)
    assert (curve["low_95"] > 0).all()
