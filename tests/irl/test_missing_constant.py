"""The test for a missing constant, on simulated stays in a ward."""

import json
from dataclasses import replace

import numpy as np
import pytest
from scipy import sparse

import ulterior as ul
from benchmarks.coverage import constant
from benchmarks.coverage.constant import NAMES, TRUE, fitted, ward
from ulterior.cli.app import main


def test_a_missing_constant_is_told_everywhere_and_the_remedy_works(tmp_path):
    fitted(np.random.default_rng(0), -1.5, 3000).save(tmp_path / "fit")
    fit = ul.load(tmp_path / "fit")
    assert abs(fit.weights[0] - TRUE[0]) > 5 * fit.std_errors[0]
    warning = fit.caveats()[0]
    assert "shorten" in warning
    assert "--constant" in warning
    assert fit.finding().startswith(warning)
    assert "MISSING" in fit.summary()
    assert fit.as_json()["constant_test"]["p_value"] < 1e-6
    ul.report.write_page(fit, tmp_path / "page.html")
    assert "A constant for each step seems to be missing" in (tmp_path / "page.html").read_text()
    mended = fit.refit(constant=True)
    assert mended.names == (*NAMES, "constant")
    assert mended.constant_test is None
    assert (abs(mended.weights - [*TRUE, -1.5]) < 3 * mended.std_errors).all()
    assert mended.refit().names == mended.names


def test_each_answer_that_rests_on_the_weights_repeats_the_warning():
    fit = fitted(np.random.default_rng(0), -1.5, 1000)
    shown, analyse = fit.demonstrations, ul.analyse
    fit = fit.refit(shown.replace(groups={"half": (shown.episode_of % 2, ul.model.Labels(2))}))
    simpler, warning = fit.refit(fixed={NAMES[0]: 0}), fit.constant_test.warning()
    for answer in (
        analyse.ratios(fit, NAMES[0]),
        analyse.what_if(fit, scale={NAMES[0]: 2}),
        analyse.bootstrap(fit, 2),
        analyse.by_group(fit, "half"),
        analyse.latent_classes(fit, vary=NAMES[0], starts=1),
        analyse.compare([simpler, fit]),
        analyse.likelihood_ratio(simpler, fit),
        analyse.profile_discount(fit),
    ):
        assert warning in " ".join(answer.caveats()), answer.title()
    assert warning not in analyse.ratios(fit.refit(constant=True), NAMES[0]).caveats()


@pytest.mark.parametrize("setting", constant.SETTINGS)
def test_it_changes_no_weight_and_agrees_with_a_fitted_constant(setting):
    """Near the null, the score test and Wald's are the same test."""
    options = constant.SETTINGS[setting] | {"stays": 20_000, "truth": -0.1}
    fit, held, free = (
        fitted(np.random.default_rng(1), **options | changes)
        for changes in ({}, {"constant": False}, {"constant": True, "l2": 0})
    )
    assert held.constant_test is None
    np.testing.assert_allclose(fit.weights, held.weights, atol=1e-5)
    np.testing.assert_allclose(fit.covariance, held.covariance, rtol=1e-3)
    assert fit.constant_test.statistic == pytest.approx(free.statistics[-1], rel=0.15, abs=0.1)


@pytest.mark.parametrize("setting", ["given", "given, clusters"])
def test_its_size_and_power(setting):
    trials = [constant.TRIALS[setting](np.random.default_rng([3, k])) for k in range(100)]
    size, power = np.mean([list(each.values()) for each in trials], axis=0)
    assert 0.01 <= size <= 0.1
    assert power >= 0.8


def test_it_is_not_made_where_no_constant_can_be_missing():
    mdp, features, policy = ward(-1.5)
    log = ul.simulate(mdp, policy, 500, steps=500, seed=0)
    staying = np.repeat(1.0 * ~mdp.terminal[:, None, None], 2, axis=1)
    dead = 1 - staying - features[..., :1]
    # With a discount, paying for both ways to end is paying for each step.
    for column, options in (staying, {}), (staying, {"fixed": {"x3": 0}}), (dead, {}):
        wider = np.concatenate([features, column], axis=2)
        assert ul.maxent_irl(mdp, wider, log, **options).constant_test is None
        assert len(ul.maxent_irl(mdp, wider, log, constant=True).names) == 4
    assert ul.maxent_irl(mdp.replace(discount=0), features, log).constant_test is None
    by_chance = ul.MDP([[[0.7, 0.3]] * 2, [[0, 1]] * 2], discount=0.9, terminal=[1])
    shown = ul.Demonstrations([[0, 0, 0, 1]], [[0, 1, 1]])
    assert ul.maxent_irl(by_chance, [[[0], [1]], [[0], [0]]], shown).constant_test is None


def test_sparse_and_duplicate_features_give_the_same_statistic():
    fit = fitted(np.random.default_rng(0), -0.5)
    matrix = sparse.csr_array(fit.features.matrix[:, [0, 1, 2, 2]])
    twice = fit.refit(features=replace(fit.features, matrix=matrix, names=(*NAMES, "again")))
    assert twice.constant_test.statistic == pytest.approx(fit.constant_test.statistic, rel=1e-4)


def test_the_command_adds_or_removes_it(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    fit = fitted(np.random.default_rng(0), -1.5)
    ul.io.write_steps(fit.demonstrations, fit.mdp, "steps.csv")
    ul.io.write_features(fit.features, "features.csv")
    ul.io.write_transitions(fit.mdp, "moves.csv")
    command = "fit steps.csv --features features.csv --transitions moves.csv --discount 0.97"
    found = []
    for option in "", "--constant", "--no-constant":
        assert not main(f"{command} --terminal 8 --terminal 9 --json {option}".split())
        printed = json.loads(capsys.readouterr().out)
        found.append(("constant_test" in printed, "constant" in printed["weights"]))
    assert found == [(True, False), (False, True), (False, False)]


def test_a_refit_adds_it_beside_a_penalty_by_name_and_holds_it_again():
    fit = fitted(np.random.default_rng(0), -1.5).refit(l2={NAMES[0]: 2.0})
    free = fit.refit(constant=True)
    assert free.l2.tolist() == [2, 0, 0, 0]
    np.testing.assert_allclose(free.refit(constant=False).weights, [*fit.weights, 0], atol=1e-5)
