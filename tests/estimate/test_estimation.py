"""The shared optimiser and inference, on logistic regression and other known maxima."""

import numpy as np
import pytest
from scipy.optimize import minimize
from scipy.special import expit, log_expit

from ulterior import InputError
from ulterior.core.errors import ConvergenceWarning
from ulterior.estimate import Curvature, FitSpecification, Point, Scores, estimate


class Logistic:
    def __init__(self, x, y, diagonal=False):
        self.x, self.y, self.diagonal = x, y, diagonal

    def at(self, weights):
        x, margins = self.x, self.x @ weights
        misses = self.y - expit(margins)

        def information():
            matrix = x.T @ (x * (expit(margins) * expit(-margins))[:, None])
            return Curvature(matrix.diagonal() if self.diagonal else matrix, np.zeros(len(weights)))

        value = log_expit(np.where(self.y, margins, -margins)).sum()
        scores = Scores(x * misses[:, None], "row")
        return Point(weights, value, x.T @ misses, information, information, lambda: scores)


def sample(n=500, weights=(1.0, -2.0, 0.5)):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(n, len(weights)))
    return x, rng.random(n) < expit(x @ np.array(weights))


def fit(x, y, diagonal=False, **options):
    model = Logistic(x, y, diagonal)
    names = list("abcdefgh"[: x.shape[1]])
    return estimate(model, names, np.zeros(len(names)), FitSpecification(**options))


def test_two_by_two_table_gives_the_log_odds_ratio_and_woolfs_error():
    counts = [30, 10, 15, 45]
    x = np.repeat([[1, 0], [1, 0], [1, 1], [1, 1]], counts, axis=0).astype(float)
    found = fit(x, np.repeat([True, False, True, False], counts))
    assert found.weights[1] == pytest.approx(np.log((15 / 45) / (30 / 10)), rel=1e-10)
    assert found.std_errors[1] == pytest.approx(np.sqrt(sum(1 / n for n in counts)), rel=1e-5)


@pytest.mark.parametrize("diagonal", [False, True])
def test_penalised_maximum_agrees_with_scipy(diagonal):
    x, y = sample()
    model = Logistic(x, y)
    expected = minimize(lambda w: 1.5 * w @ w - model.at(w).value, np.zeros(3), tol=1e-9).x
    found = fit(x, y, diagonal, l2=3.0)
    np.testing.assert_allclose(found.weights, expected, atol=1e-4)
    assert found.converged
    assert found.objective == pytest.approx(model.at(found.weights).value)


def test_units_of_the_features_change_nothing_else():
    x, y = sample()
    scales = np.array([1e-8, 1.0, 1e8])
    plain, scaled = fit(x, y), fit(x * scales, y)
    np.testing.assert_allclose(scaled.weights * scales, plain.weights, rtol=1e-9)
    np.testing.assert_allclose(scaled.std_errors * scales, plain.std_errors, rtol=1e-5)


def test_collinear_weights_are_named_and_the_rest_are_unchanged():
    x, y = sample()
    found = fit(np.column_stack([x, x[:, 0] - 3 * x[:, 1], np.zeros(len(y))]), y)
    assert found.unidentified == ("a", "b", "d", "e")
    assert found.weights[2] == pytest.approx(fit(x, y).weights[2], rel=1e-8)
    assert found.std_errors[2] == pytest.approx(fit(x, y).std_errors[2], rel=1e-5)


def test_one_runaway_weight_leaves_the_fit_of_the_other_rows():
    x, y = sample()
    never = (np.arange(len(y)) < 40) & ~y
    found, rest = fit(np.column_stack([x, never]), y), fit(x[~never], y[~never])
    assert (found.unbounded, found.unidentified, found.converged) == (("d",), (), True)
    np.testing.assert_allclose(found.weights[:3], rest.weights, rtol=1e-6)
    np.testing.assert_allclose(found.std_errors, [*rest.std_errors, np.nan], rtol=1e-5)


def test_one_exception_in_a_million_is_not_a_runaway():
    y = np.arange(1_000_000) > 0
    found = fit(np.ones((len(y), 1)), y)
    assert found.unbounded == ()
    assert found.weights[0] == pytest.approx(np.log(999_999))


def test_perfect_separation_stops_with_finite_weights_that_classify():
    x, _ = sample()
    y = x @ [1.0, -2.0, 0.5] > 0
    found = fit(x, y)
    assert found.unbounded == ("a", "b", "c")
    np.testing.assert_array_equal(x @ found.weights > 0, y)


def test_fixed_weight_is_an_offset():
    x, y = sample()
    model = Logistic(x, y)
    expected = minimize(lambda w: -model.at(np.r_[w[0], -1, w[1]]).value, [0, 0], tol=1e-9).x
    found = fit(x, y, fixed={"b": -1})
    np.testing.assert_allclose(found.weights, [expected[0], -1, expected[1]], atol=1e-5)
    assert found.fixed == {"b": -1}
    assert np.isnan(found.std_errors).tolist() == [False, True, False]


def test_every_weight_may_be_fixed():
    x, y = sample()
    found = fit(x, y, fixed={"a": 0, "b": 0, "c": 0})
    assert found.objective == pytest.approx(-len(y) * np.log(2))


def test_robust_and_outer_product_errors_follow_their_formulas():
    x, y = sample()
    plain = fit(x, y)
    rows = Logistic(x, y).at(plain.weights).scores().rows
    meat = rows.T @ rows
    sandwich = plain.covariance @ meat @ plain.covariance * 500 / 499
    np.testing.assert_allclose(fit(x, y, errors="robust").covariance, sandwich, rtol=1e-6)
    np.testing.assert_allclose(fit(x, y, errors="outer-product").covariance, np.linalg.inv(meat))


def test_a_start_at_a_minimum_is_left():
    class TwoPeaks:
        def at(self, w):
            return Point(
                w,
                -((w[0] ** 2 - 1) ** 2),
                -4 * w * (w**2 - 1),
                curvature=lambda: Curvature(np.array([[8.0]]), np.zeros(1)),
                information=lambda: Curvature(np.array([12 * w**2 - 4]), np.zeros(1)),
            )

    assert abs(
        estimate(TwoPeaks(), ["w"], np.zeros(1), FitSpecification()).weights[0]
    ) == pytest.approx(1)


def test_the_iteration_cap_is_never_quiet():
    with pytest.warns(ConvergenceWarning):
        assert not fit(*sample(), max_iterations=1).converged


def test_a_mistyped_fixed_name_is_an_error():
    with pytest.raises(InputError, match="no feature 'z'"):
        fit(*sample(), fixed={"z": 1})
