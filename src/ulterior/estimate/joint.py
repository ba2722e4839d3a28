"""Weights fitted together with very many other parameters, which have data of their own.

Holding such parameters at their own estimates is a regression on noisy regressors: the weights
shrink, and their errors are too small. So one likelihood is maximised over both. Its Hessian is
far too large to form. The weights' errors need only the curvature of their profile, which
conjugate gradients find from differences of the gradient.

The inverse of the profile's curvature is too small where the nuisance's parameters are many beside
their data (Bekker, 1994). A sandwich of it with the scores along the profile is not.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, Protocol

import numpy as np

from ulterior.core import progress
from ulterior.core.resources import require_memory
from ulterior.core.types import Floats
from ulterior.estimate.estimates import Estimate
from ulterior.estimate.inference import covariance_of
from ulterior.estimate.objective import Objective, Point, Scores
from ulterior.estimate.optimiser import CheckpointFile, maximise

_STEP = 1e-3  # For differences. Every coordinate is in units of about one standard error.
_CURVATURE_TOLERANCE = 1e-2
_TEST_TOLERANCE = 0.05  # A score test's variance may be too large by about this share.
_MOST_PRODUCTS = 200
_MOST_ROUNDS = 8


class Nuisance(Protocol):
    """Parameters, in coordinates where their own data put them at 0 with a variance of 1.

    Attributes:
        counts: How often each outcome in those data was seen.
        hidden_noise: The noise that their data are too few to show, over the noise that they do.
    """

    size: int
    counts: Floats
    hidden_noise: float

    def parameters(self, coordinates: Floats) -> tuple[Floats, float]:
        """Return the parameters, and their own log-likelihood less its maximum."""

    def gradient(self, parameters: Floats, by_parameter: Floats) -> Floats:
        """Return that one's gradient, plus that of a function with this gradient in them."""

    def logs(self, parameters: Floats) -> Floats:
        """Return each outcome's log-probability, less what it is at their own estimates."""


class JointLikelihood:
    """An `Objective` in steps of the weights along `basis`, and then the nuisance's coordinates.

    Args:
        objective: It takes the weights followed by the nuisance's parameters.
        origin: The weights from which steps are taken.
        basis: Columns, dense or sparse, each about one standard error long.
        penalty: Each weight's L2 penalty.
    """

    def __init__(
        self,
        objective: Objective,
        nuisance: Nuisance,
        origin: Floats,
        basis: Any,
        penalty: Floats,
    ) -> None:
        self._objective, self._nuisance, self._penalty = objective, nuisance, penalty
        self._origin, self.basis = origin, basis
        self.n_steps, self.hidden_noise = basis.shape[1], nuisance.hidden_noise
        self.size = self.n_steps + nuisance.size

    def arguments(self, steps: Floats) -> Floats:
        """Return what the objective takes: the weights, and then the parameters."""
        weights = self._origin + self.basis @ steps[: self.n_steps]
        return np.append(weights, self._nuisance.parameters(steps[self.n_steps :])[0])

    def at(self, steps: Floats) -> Point | None:
        weights = self._origin + self.basis @ steps[: self.n_steps]
        parameters, own = self._nuisance.parameters(steps[self.n_steps :])
        if (point := self._objective.at(np.concatenate([weights, parameters]))) is None:
            return None
        pull = self._penalty * weights
        by_weight, by_parameter = point.gradient[: len(weights)], point.gradient[len(weights) :]
        parts = [(by_weight - pull) @ self.basis, self._nuisance.gradient(parameters, by_parameter)]
        value = point.value + own - 0.5 * float(pull @ weights)
        return Point.plain(steps, value, np.concatenate(parts))

    def point(self, steps: Floats) -> Point:
        """Evaluate it within a whisker of a point where it is finite."""
        return self.at(steps) or Point.plain(steps, math.nan, np.full(self.size, np.nan))

    def settled(self, steps: Floats) -> Point:
        """Like `point`, from anywhere. An objective may leave a small share of each move undone."""
        return [self.point(steps) for _ in range(3)][-1]

    def bend(self, top: Point, direction: Floats) -> Floats:
        """Return minus the Hessian at `top`, times `direction`."""
        step = _STEP / math.sqrt(direction @ direction)
        return (top.gradient - self.point(top.weights + step * direction).gradient) / step

    def tangents(self, top: Point) -> Floats | None:
        """Return rows along which the nuisance stays at its best as the weights move.

        The profile's curvature along them is the identity. None means that `top` is no maximum.
        """
        from scipy.linalg import eigh

        count = self.n_steps
        require_memory(32.0 * count * self.size, "The standard errors", "Use fewer features.")
        rows = np.eye(count, self.size)
        bends = np.array([self.bend(top, row) for row in rows]).reshape(rows.shape)
        for _ in range(_MOST_ROUNDS):
            # A tangent's curvature is too large by about the square of its residual.
            curvature, residuals = rows @ bends.T, bends[:, count:]
            try:
                errors, turn = eigh(residuals @ residuals.T, (curvature + curvature.T) / 2)
            except (np.linalg.LinAlgError, ValueError):
                return None
            if not len(unfinished := np.flatnonzero(errors > _CURVATURE_TOLERANCE)):
                return np.asarray(turn.T @ rows)
            rows, bends = turn.T @ rows, turn.T @ bends
            for done, at in enumerate(unfinished):
                progress.report("Standard errors", fraction=done / len(unfinished))
                if not self._straighten(top, rows[at], bends[at], _CURVATURE_TOLERANCE / 2):
                    return None
        return None

    def _straighten(self, top: Point, row: Floats, bend: Floats, tolerance: float) -> bool:
        """Give `row` the least curvature, by conjugate gradients in its nuisance's part."""
        residual, search, before = bend[self.n_steps :], np.zeros(self.size), math.inf
        for _ in range(_MOST_PRODUCTS):
            if (left := float(residual @ residual)) <= tolerance * abs(row @ bend):
                return True
            search *= left / before
            search[self.n_steps :] -= residual
            image, before = self.bend(top, search), left
            if not (curvature := search @ image) > 0:
                break
            row += left / curvature * search
            bend += left / curvature * image
        return False

    def scores(self, at: Floats, tangents: Floats, terms: Callable[[Floats], Scores]) -> Scores:
        """Return each unit's derivative along each tangent. `terms` gives their log-likelihoods."""
        here = terms(self.arguments(at))
        require_memory(16.0 * len(tangents) * len(here.rows), "The scores", "Use fewer features.")
        rates = np.empty((len(tangents), len(here.rows)))
        for rate, tangent in zip(rates, tangents, strict=True):
            step = _STEP / math.sqrt(tangent @ tangent)
            rate[:] = (terms(self.arguments(at + step * tangent)).rows - here.rows) / step
        return here._replace(rows=rates.T)

    def score_test(
        self, top: Point, tangents: Floats, move: Floats, terms: Callable[[Floats], Scores]
    ) -> float:
        """Return z for a `move` of the weights outside `basis`, with all else left at its best."""
        count, basis = self.n_steps, np.column_stack([self.basis, move])
        wider = JointLikelihood(self._objective, self._nuisance, self._origin, basis, 0 * move)
        top, row = wider.point(np.insert(top.weights, count, 0)), np.eye(1, wider.size, count)[0]
        wider._straighten(top, row, bend := wider.bend(top, row), _TEST_TOLERANCE)
        tangents = np.insert(tangents, count, 0, axis=1)
        row -= (tangents @ bend) @ tangents
        variance = wider.scores(top.weights, row[None], terms).outer_product(np.eye(1))
        return float(top.gradient @ row) / math.sqrt(variance.item())

    def error_moves(self, top: Point, count: int) -> Iterator[Floats]:
        """Yield moves of the nuisance alone, whose outer products add up to its covariance.

        That is exact for at most `count` coordinates, and otherwise true on average.
        """
        size, rng = self._nuisance.size, np.random.default_rng(0)
        for index in range(min(size, count)):
            if size <= count:
                yield self._whitened(top, np.eye(size)[index])
            else:
                yield self._whitened(top, rng.choice([-1.0, 1.0], size) / math.sqrt(count))

    def _whitened(self, top: Point, noise: Floats) -> Floats:
        """Return `noise` over the root of the nuisance's curvature, by Lanczos's method."""
        length, skipped = math.sqrt(noise @ noise), np.zeros(self.n_steps)
        vectors, small, shares = [noise / length], np.zeros((_MOST_PRODUCTS + 1,) * 2), np.zeros(0)
        for at in range(_MOST_PRODUCTS):
            image = self.bend(top, np.append(skipped, vectors[at]))[self.n_steps :]
            for back in range(max(at - 1, 0), at + 1):
                small[back, at] = vectors[back] @ image
                image -= small[back, at] * vectors[back]
            sizes, axes = np.linalg.eigh(small[: at + 1, : at + 1], "U")
            # The nuisance's own data give every direction some curvature but a redundant one.
            shares = axes @ (axes[0] / np.sqrt(np.maximum(sizes, 0.1)))
            left = math.sqrt(image @ image)
            if left * abs(shares[-1]) < 0.02 * math.sqrt(shares @ shares):
                break
            vectors.append(image / left)
        return np.append(skipped, length * (shares @ np.array(vectors[: len(shares)])))


_AIM, _AIM_FOR_EACH = 1e-5, 1e-9  # A last Newton step then settles the weights.
_MOST_STEPS = 1000


def fit_jointly(
    joint: JointLikelihood,
    first: Estimate,
    max_iterations: int,
    terms: Callable[[Floats], Scores] | None,
    file: CheckpointFile | None,
    tested: Floats | None = None,
) -> Estimate:
    """Go on from the `first` weights, which are the best for the nuisance's own estimates.

    Any `tested` move of a fixed weight, and of the others with it, gets a score test.
    """
    steps = min(max_iterations - first.iterations, _MOST_STEPS)
    aim = max(_AIM, _AIM_FOR_EACH * joint.size)
    top = maximise(
        joint, np.zeros(joint.size), steps, checkpoint=file and file.next_stage(), aim=aim
    )
    assert top is not None
    point, found, is_top = top.point, first, top.converged
    if top.converged and first.errors != "none" and first.flat_directions is not None:
        assert terms is not None
        if (tangents := joint.tangents(point := joint.point(point.weights))) is not None:
            axes = joint.basis @ tangents[:, : joint.n_steps].T
            found = _with_sandwich(first, axes, joint.scores(point.weights, tangents, terms))
            if tested is not None and found.covariance is not None:
                found = replace(found, omitted_z=joint.score_test(point, tangents, tested, terms))
            point = joint.point(point.weights + (tangents @ point.gradient) @ tangents)
        is_top = tangents is not None
    weights, nuisance = np.split(joint.arguments(point.weights), [len(first.names)])
    # Allowing for the noise that shows has moved the weights. The rest would move them on.
    bias = joint.hidden_noise * (weights - first.weights)
    trace = np.append(first.trace, top.trace[1:])
    return replace(
        found,
        weights=weights,
        covariance=None if found.covariance is None else _widened(found.covariance, bias),
        nuisance=nuisance,
        possible_bias=bias,
        objective=point.value + 0.5 * float(first.l2 @ weights**2),
        converged=is_top,
        iterations=len(trace) - 1,
        trace=trace,
    )


def _with_sandwich(found: Estimate, axes: Floats, scores: Scores) -> Estimate:
    """Return it with errors, from scores along `axes`, in which the curvature is the identity."""
    identity = np.eye(axes.shape[1])
    if found.errors == "robust":
        spread = covariance_of("robust", identity, identity, scores)
        return found.with_errors(None if spread is None else axes @ spread @ axes.T, scores)
    spread = scores.outer_product(identity) + axes.T @ (found.l2[:, None] * axes)
    # Where choices are rare the scores' spread is noisy, and counting never adds to what is known.
    sizes, turn = np.linalg.eigh(spread)
    wider = axes @ turn * np.sqrt(np.maximum(sizes, 1))
    return found.with_errors(wider @ wider.T, None)


def _widened(covariance: Floats, bias: Floats) -> Floats:
    """Return the covariance in which the error along `bias` is greater by the size of that."""
    units = np.sqrt(np.where(covariance.diagonal() > 0, covariance.diagonal(), 1))
    scaled = np.linalg.pinv(covariance / units / units[:, None], hermitian=True)
    in_errors = math.sqrt(abs((bias / units) @ scaled @ (bias / units)))
    return covariance + (1 + 2 / max(in_errors, 1e-12)) * np.outer(bias, bias)
