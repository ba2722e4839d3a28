"""A kind of fit that the library has never heard of meets every analysis, through `Fit` alone.

It is a logistic regression, so closed forms check the answers. CONTRIBUTING.md points here.
"""

from dataclasses import dataclass, replace

import numpy as np
import pytest
from scipy.special import expit, log_expit

import ulterior as ul
from ulterior import analyse
from ulterior.estimate import (
    Choices,
    Counterfactual,
    Curvature,
    FitSpecification,
    LinearFit,
    Point,
    Sample,
    Units,
    World,
    estimate,
)
from ulterior.model.labels import LabelColumn, Labels

NAMES = ("constant", "dose")


@dataclass(frozen=True, eq=False, kw_only=True)
class Answers(Sample):
    """Rows of a table with the columns x, yes, person and count."""

    observation = "answer"
    rows: dict

    def at(self, weights):
        x, chances = self.rows["x"], expit(self.rows["x"] @ weights)
        matrix = x.T @ (x * (self.weights * chances * (1 - chances))[:, None])
        gradients = self.gradients(weights, self.weights)
        return Point(
            weights,
            self.weights @ self.log_probabilities(weights),
            gradients.sum(axis=0),
            curvature=lambda: Curvature(matrix, np.zeros(len(weights))),
            information=lambda: Curvature(matrix, np.zeros(len(weights))),
            scores=lambda: self.units.scores(gradients),
        )

    def objective(self, weights=None):
        return (
            self if weights is None else replace(self, units=replace(self.units, weights=weights))
        )

    def log_probabilities(self, at):
        return log_expit(np.where(self.rows["yes"], 1, -1) * (self.rows["x"] @ at))

    def gradients(self, at, weights):
        misses = weights * (self.rows["yes"] - expit(self.rows["x"] @ at))
        return self.units.totals(misses[:, None] * self.rows["x"])

    def repeated(self, counts):
        return self.rows | {"count": self.units.weights_for(counts)}

    def marks(self):
        return self.rows["yes"]

    def column(self, name):
        return LabelColumn.of(self.rows[name])

    @property
    def choices(self):
        each, options = np.arange(len(self.weights)), np.tile([0, 1], len(self.weights))
        actions = LabelColumn(options, Labels.of(["no", "yes"], 2, "action"))
        offsets = np.arange(0, len(options) + 1, 2)
        return Choices(offsets, (options,), 2 * each + self.rows["yes"], each, actions)


def answers(rows, by=None):
    column = LabelColumn.of(rows[by] if by else np.arange(len(rows["yes"])))
    units = Units.of(by or "answer", column, rows["count"], clustered=bool(by), sampled=False)
    return Answers(units=units, rows=rows)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class LogitFit(LinearFit):
    rows: dict

    def sample_of(self, data=None, by=None):
        return answers(data or self.rows, by or self.cluster)

    def refit(self, data=None, **changes):
        return logit(data or self.rows, replace(self.specification, **changes))

    def chances(self, sample):
        return expit(np.outer(sample.rows["x"] @ self.weights, [-1, 1])).ravel()

    def counterfactual(self, x=None):
        old = self.rows["x"]
        return Counterfactual(Doses(old), Doses(old if x is None else x), "episode", self.weights)


@dataclass
class Doses(World):
    x: np.ndarray

    def amounts(self, member):
        odds = self.x @ member.parameters
        means = {"value": np.logaddexp(0, odds).mean(), "share of yes": expit(odds).mean()}
        return {name: member.share * mean for name, mean in means.items()}


def logit(rows, specification):
    found = estimate(answers(rows, specification.cluster), NAMES, np.zeros(2), specification)
    sizes = {"log_likelihood": found.objective, "n_observations": rows["count"].sum()}
    return LogitFit(**vars(found), **sizes, specification=specification, rows=rows)


@pytest.fixture(scope="module")
def fit():
    """Simulated: 200 people answer 20 times each, and a dose moves one in two the other way."""
    rng, person = np.random.default_rng(0), np.repeat(np.arange(200), 20)
    dose, side = rng.integers(2, size=len(person)), person % 2
    yes = rng.random(len(person)) < expit(0.3 + np.where(side, 2.0, -1.0) * dose)
    rows = {"x": np.c_[np.ones(len(dose)), dose], "yes": yes.astype(int), "person": person}
    return logit(rows | {"side": side, "count": np.ones(len(dose))}, FitSpecification())


def log_odds_ratio(rows, kept=slice(None)):
    """Return it, and Woolf's standard error."""
    table = np.bincount(2 * rows["x"][kept, 1].astype(int) + rows["yes"][kept])
    return np.log(table) @ [1, -1, -1, 1], np.sqrt((1 / table).sum())


def test_it_is_fitted_tested_and_resampled(fit):
    weight, error = log_odds_ratio(fit.rows)
    assert (fit.weights[1], fit.std_errors[1]) == pytest.approx((weight, error), rel=1e-5)
    assert analyse.bootstrap(fit, 100).std_errors[1] == pytest.approx(error, rel=0.25)
    assert analyse.ratios(fit, "constant")["ratio"] == pytest.approx(weight / fit.weights[0])
    rate, simple = fit.rows["yes"].mean(), fit.refit(fixed={"dose": 0})
    gain = fit.log_likelihood - 4000 * (rate * np.log(rate) + (1 - rate) * np.log(1 - rate))
    assert analyse.likelihood_ratio(simple, fit).statistic == pytest.approx(2 * gain)
    assert "AIC prefers fit 2" in analyse.compare([simple, fit]).finding()


def test_it_predicts(fit):
    assert analyse.check(fit, fit.rows).log_likelihood == pytest.approx(fit.log_likelihood)
    assert analyse.check(fit, by="person").log_likelihood < fit.log_likelihood
    assert analyse.action_shares(fit)["expected"][1] == pytest.approx(fit.rows["yes"].mean())


def test_it_answers_a_what_if(fit):
    dosed = fit.rows["x"][:, 1] == 1
    found = analyse.what_if(fit, x=np.ones((1, 2)))
    assert found["after"][1] == pytest.approx(fit.rows["yes"][dosed].mean())


def test_its_weights_vary_by_group_and_by_class(fit):
    by_side = analyse.by_group(fit, "side")
    for side in (0, 1):
        expected = log_odds_ratio(fit.rows, fit.rows["side"] == side)[0]
        assert by_side.weights_of(side)["dose"] == pytest.approx(expected, rel=1e-5)
    classes = analyse.latent_classes(fit, vary="dose", by="person")
    found = sorted(classes.weights_of(k)["dose"] for k in (1, 2))
    np.testing.assert_allclose(found, [-1, 2], atol=0.3)


def test_observations_need_not_be_choices_from_menus(fit, tmp_path, monkeypatch):
    monkeypatch.delattr(Answers, "choices")
    assert analyse.likelihood_ratio(fit.refit(fixed={"dose": 0}), fit).degrees_of_freedom == 1
    ul.report.write_page(fit, tmp_path / "page.html")
    for question in (analyse.check, analyse.action_shares):
        with pytest.raises(ul.InputError, match="needs choices from menus"):
            question(fit)


def test_it_is_reported_without_what_it_cannot_answer(fit, tmp_path):
    ul.report.write_page(fit, tmp_path / "page.html")
    assert "Does it predict?" in (tmp_path / "page.html").read_text()
    for question in (analyse.feature_counts, analyse.choice_rates, analyse.profile_discount):
        with pytest.raises(ul.InputError, match="A LogitFit cannot"):
            question(fit)
