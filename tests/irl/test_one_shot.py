"""Choices with no future: McFadden's logit, from tables and from arrays."""

import json

import numpy as np
import pytest
from scipy import optimize, sparse

import ulterior as ul
from ulterior import analyse
from ulterior.model.features import Features
from ulterior.plan import equations
from ulterior.plan.soft import myopic
from ulterior.plan.soft.kernels import Cells
from ulterior.plan.soft.stationary import StationarySweeps
from ulterior.plan.soft_values import sweeps_for

MODES, TRUE = np.array(["bus", "car", "train"]), np.array([-1.0, 0.5])


class Survey:
    """Simulated people, who each choose five times between the car and one or two other modes."""

    def __init__(self, n, seed=0, first=0, modes=MODES):
        rng = np.random.default_rng(seed)
        self.x, self.available = rng.normal(size=(n, 3, 2)), np.ones((n, 3), bool)
        self.available[np.arange(n), rng.choice([0, 2], n)] = rng.random(n) < 0.6
        self.chosen = (self.logs(TRUE) + rng.gumbel(size=(n, 3))).argmax(axis=1)
        sets, options = self.available.nonzero()
        self.features = {"state": first + sets, "action": modes[options]}
        self.features |= dict(zip(["cost", "comfort"], self.x[sets, options].T, strict=True))
        self.steps = {"episode": np.arange(n) // 5, "state": first + np.arange(n)}
        self.steps |= {"action": modes[self.chosen], "half": np.arange(n) // 5 % 2}

    def logs(self, weights):
        utility = np.where(self.available, self.x @ weights, -np.inf)
        return utility - np.logaddexp.reduce(utility, axis=1, keepdims=True)

    def log_likelihood(self, weights):
        return self.logs(weights)[np.arange(len(self.x)), self.chosen].sum()

    def fit(self, **options):
        return ul.fit_tables(self.steps, features=self.features, **options or {"discount": 0})


@pytest.mark.parametrize("timing", [{"discount": 0}, {"horizon": 1}, {"discount": 0, "horizon": 9}])
def test_tables_need_no_transitions(timing):
    fit = (survey := Survey(300)).fit(**timing)
    best = optimize.minimize(
        lambda w: -survey.log_likelihood(w), TRUE, method="Nelder-Mead", tol=1e-9
    )
    np.testing.assert_allclose(fit.weights, best.x, atol=1e-6)
    chances = np.exp(survey.logs(best.x))[..., None]
    centred = survey.x - (chances * survey.x).sum(axis=1, keepdims=True)
    information = np.einsum("sai,saj->ij", chances * centred, centred)
    np.testing.assert_allclose(fit.covariance, np.linalg.inv(information), rtol=1e-5)
    assert "one-shot choices in 300 choice sets" in fit.summary()


def test_arrays_and_matching_give_the_same_fit():
    survey = Survey(300)
    fit, mdp = survey.fit(discount=0, errors="robust"), ul.MDP.one_shot(survey.available)
    log = ul.Demonstrations(np.arange(300).reshape(-1, 5), survey.chosen.reshape(-1, 5))
    draws = ul.Demonstrations.unordered(np.arange(300), survey.chosen)
    matched = ul.maxent_irl(mdp, survey.x, log, estimator="matching")
    np.testing.assert_allclose(matched.std_errors, fit.std_errors)
    for other in matched, ul.maxent_irl(mdp, sparse.csr_array(survey.x.reshape(-1, 2)), draws):
        np.testing.assert_allclose(other.weights, fit.weights)


@pytest.mark.parametrize(
    ("available", "message"),
    [([1, 1], "has shape"), ([[1, 2]], r"\[0, 1\] is 2"), ([[1, 1], [0, 0]], "State 1 offers no")],
)
def test_bad_availability_is_named(available, message):
    with pytest.raises(ul.InputError, match=message):
        ul.MDP.one_shot(available)


@pytest.mark.parametrize(
    ("state", "action", "message"),
    [(9, "a", "row 2: state 9 is not in the options"), (1, "c", "'c' is unavailable in state 1")],
)
def test_a_choice_that_was_not_on_offer_is_named(state, action, message):
    features = {"state": [1, 1, 2, 2], "action": list("abac"), "x": [1, 0, 0, 1]}
    with pytest.raises(ul.InputError, match=message):
        ul.fit_tables({"state": [2, state], "action": ["a", action]}, features=features, horizon=1)


def test_moves_are_still_counted_unless_that_would_hide_an_option():
    steps = {"state": [0, 0, 1, 1, 0, 1, 0], "action": list("abababa")}
    features = {"state": [0, 0, 1, 1], "action": list("abab"), "x": [1, 0, 1, 0]}
    steps["action"][5] = "a"
    fit = ul.fit_tables(steps, features=features, discount=0)
    assert fit.mdp.counts.sum() == 6
    assert fit.weights[0] == pytest.approx(np.log(5 / 2))
    features = {"state": [0, 0, 0, 1, 1, 1], "action": list("abcabc"), "x": [1, 0, 0] * 2}
    assert ul.fit_tables(steps, features=features, discount=0).weights == pytest.approx(np.log(5))


@pytest.mark.parametrize("first", [0, 1000])
def test_held_out_choice_sets_bring_their_own_options(first):
    fit = Survey(300).fit()
    new = Survey(100, 1, first, np.array(["tram", "car", "bike"]))
    data = ul.io.read_like(fit, new.steps, features=new.features | {"unused": new.features["cost"]})
    expected = new.log_likelihood(fit.weights)
    assert fit.log_likelihood_of(data) == pytest.approx(expected)
    assert analyse.check(fit, data)["log_likelihood"][0] == pytest.approx(expected)
    shares = analyse.action_shares(fit, data)
    tram = list(shares["action"]).index("tram")
    assert shares["expected"][tram] == pytest.approx(np.exp(new.logs(fit.weights))[:, 0].mean())
    totals = np.einsum("sa,sai->i", np.exp(new.logs(fit.weights)), new.x)
    np.testing.assert_allclose(analyse.feature_counts(fit, data)["expected"], totals)


def test_every_analysis_answers(tmp_path):
    survey = Survey(300)
    survey.fit(discount=0, groups=["half"]).save(tmp_path / "fit")
    fit = ul.load(tmp_path / "fit")
    changed = analyse.what_if(fit, scale={"cost": 2})
    shares = np.exp(survey.logs(fit.weights * [2, 1])).mean(axis=0)
    found = dict(zip(changed["quantity"], changed["after"], strict=True))
    np.testing.assert_allclose([found[f"share of {mode}"] for mode in MODES], shares)
    survey.available[:, 2] = False
    closed = ul.MDP.one_shot(survey.available, actions=MODES)
    shares = np.exp(survey.logs(fit.weights)).mean(axis=0)
    changed = analyse.what_if(fit, transitions=closed)
    np.testing.assert_allclose(changed["after"][list(found).index("share of bus")], shares[0])
    simpler = fit.refit(fixed={"comfort": 0})
    for result in (
        analyse.check(fit),
        analyse.choice_rates(fit),
        analyse.ratios(fit, "cost"),
        analyse.bootstrap(fit, replicates=20),
        analyse.by_group(fit, "half"),
        analyse.latent_classes(fit, 2, starts=1),
        analyse.compare({"both": fit, "cost": simpler}),
    ):
        assert result.summary()
    assert analyse.likelihood_ratio(simpler, fit).p_value < 1e-3
    with pytest.raises(ul.InputError, match="no future"):
        fit.discounted(0.5)


def test_the_commands(tmp_path, monkeypatch, capsys):
    from ulterior.cli.app import main

    monkeypatch.chdir(tmp_path)
    for name, survey in ("old", Survey(300)), ("new", new := Survey(100, 1)):
        ul.io.write_table(survey.steps, f"{name}.csv")
        ul.io.write_table(survey.features, f"{name}_options.csv")
    held_out = "new.csv --features new_options.csv"
    for command in (
        "fit old.csv --features old_options.csv --horizon 1 --out a.fit",
        f"report a.fit --out a.html --held-out {held_out}",
        "what-if a.fit --features old_options.csv",
        f"counts a.fit {held_out}",
        f"check a.fit {held_out} --json",
    ):
        capsys.readouterr()
        assert not main(command.split())
    scored = json.loads(capsys.readouterr().out)["log_likelihood"][0]
    assert scored == pytest.approx(new.log_likelihood(ul.load("a.fit").weights))
    assert "held out from the fit" in (tmp_path / "a.html").read_text()


@pytest.mark.parametrize("by", ["cells", "positive masses"])
def test_the_engine_agrees_with_the_equations_and_the_general_engine(by, monkeypatch):
    monkeypatch.setattr(myopic, "_NUMBERS_AT_A_TIME", 1)
    survey, rng, n = Survey(900), np.random.default_rng(0), 900
    survey.x[7] = 1
    moves = sparse.csr_array(
        (survey.available.ravel() * 1.0, (np.arange(3 * n), [0] * 3 * n)), (3 * n, n)
    )
    mdp = ul.MDP(moves, 300 * survey.x[..., 0] ** 5, discount=0, terminal=[7])
    values, policy = equations.soft_backup(equations.arrays_of(mdp), np.zeros(n))
    solution = ul.soft_value_iteration(mdp)
    np.testing.assert_allclose(solution.values, values, atol=1e-12)
    np.testing.assert_allclose(solution.policy.probabilities()[8:], policy[8:], atol=1e-12)

    features, cells = (
        Features.of(survey.x, mdp.pairs),
        Cells(np.arange(0, n, 2), rng.normal(size=450)),
    )
    probes = np.arange(0, len(mdp.pairs), 7)
    results = []
    for sweeps in sweeps_for(mdp), StationarySweeps(mdp):
        sweeps.solve(features.rewards(TRUE))
        found = [sweeps.flows(cells), *sweeps.differentiate(features, cells, by, probes)]
        results.append([*found, *sweeps.likelihood(Cells(probes, 1.0 + probes % 3))])
    assert isinstance(sweeps_for(mdp), myopic.MyopicSweeps)
    for ours, theirs in zip(*results, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-9)
