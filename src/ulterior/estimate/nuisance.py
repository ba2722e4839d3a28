"""Weights fitted together with very many other parameters, which have data of their own.

Holding such parameters at their own estimates is a regression on noisy regressors: the weights
shrink, and their errors are too small. So one likelihood is maximised over both. Its Hessian is
far too large to form. The weights' errors need only the curvature of their profile, which
conjugate gradients find from differences of the gradient.
"""

import math
from collections.abc import Callable, Iterator
from typing import Protocol

import numpy as np

from ulterior.core import progress
from ulterior.core.resources import require_memory
from ulterior.core.types import Floats
from ulterior.estimate.inference import Scores
from ulterior.estimate.line_search import Point
from ulterior.estimate.objective import Curvature, Objective

_STEP = 1e-3  # For differences. Every coordinate is in units of about one standard error.
_CURVATURE_TOLERANCE = 1e-2
_MOST_PRODUCTS = 200
_MOST_ROUNDS = 8


class Nuisance(Protocol):
    """Parameters, in coordinates where their own data put them at 0 with a variance of 1.

    Attributes:
        hidden_noise: The noise that their data are too few to show, over the noise that they do.
    """

    size: int
    hidden_noise: float

    def parameters(self, coordinates: Floats) -> tuple[Floats, float]:
        """Return the parameters, and their own log-likelihood less its maximum."""

    def gradient(self, parameters: Floats, slopes: Floats) -> Floats:
        """Return that one's gradient, plus that of a function with these `slopes` in them."""


class JointLikelihood:
    """An `Objective` in steps of the weights along `basis`, and then the nuisance's coordinates.

    Args:
        objective: It takes the weights followed by the nuisance's parameters.
        origin: The weights from which steps are taken.
        basis: Columns, each about one standard error long.
        penalty: Each weight's L2 penalty.
    """

    curvature_cost = 0.0

    def __init__(
        self,
        objective: Objective,
        nuisance: Nuisance,
        origin: Floats,
        basis: Floats,
        penalty: Floats,
    ) -> None:
        self._objective, self._nuisance, self._penalty = objective, nuisance, penalty
        self._origin, self.basis = origin, basis
        self.n_steps, self.hidden_noise = basis.shape[1], nuisance.hidden_noise
        self.size = self.n_steps + nuisance.size

    def weights(self, at: Floats) -> Floats:
        return self._origin + self.basis @ at[: self.n_steps]

    def arguments(self, at: Floats) -> Floats:
        """Return what the objective takes: the weights, and then the parameters."""
        return np.append(self.weights(at), self._nuisance.parameters(at[self.n_steps :])[0])

    def evaluate(self, at: Floats) -> tuple[float, Floats] | None:
        weights, coordinates = self.weights(at), at[self.n_steps :]
        parameters, own = self._nuisance.parameters(coordinates)
        if (found := self._objective.evaluate(np.concatenate([weights, parameters]))) is None:
            return None
        pull, slopes = self._penalty * weights, found[1][len(weights) :]
        by_step = (found[1][: len(weights)] - pull) @ self.basis
        gradient = [by_step, self._nuisance.gradient(parameters, slopes)]
        return found[0] + own - 0.5 * float(pull @ weights), np.concatenate(gradient)

    def curvature(self, at: Floats) -> Curvature:
        return Curvature(np.ones(self.size), np.zeros(self.size))

    information = curvature

    def point(self, at: Floats) -> Point:
        """Evaluate it within a whisker of a point where it is finite."""
        found = self.evaluate(at)
        return Point(at, *(found or (math.nan, np.full(self.size, np.nan))))

    def settled(self, at: Floats) -> Point:
        """Like `point`, from anywhere. An objective may leave a small share of each move undone."""
        return [self.point(at) for _ in range(3)][-1]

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
                if not self._straighten(top, rows[at], bends[at]):
                    return None
        return None

    def _straighten(self, top: Point, row: Floats, bend: Floats) -> bool:
        """Give `row` the least curvature, by conjugate gradients in its nuisance's part."""
        residual, search, before = bend[self.n_steps :], np.zeros(self.size), math.inf
        for _ in range(_MOST_PRODUCTS):
            if (left := float(residual @ residual)) <= 0.5 * _CURVATURE_TOLERANCE * (row @ bend):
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
        """Return each unit's slope along each tangent. `terms` gives their log-likelihoods."""
        here = terms(self.arguments(at))
        require_memory(16.0 * len(tangents) * len(here.rows), "The scores", "Use fewer features.")
        slopes = np.empty((len(tangents), len(here.rows)))
        for slope, tangent in zip(slopes, tangents, strict=True):
            step = _STEP / math.sqrt(tangent @ tangent)
            slope[:] = (terms(self.arguments(at + step * tangent)).rows - here.rows) / step
        return here._replace(rows=slopes.T)

    def wobbles(self, top: Point, count: int) -> Iterator[Floats]:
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
            if (left := math.sqrt(image @ image)) * abs(shares[-1]) < 0.02 * math.sqrt(
                shares @ shares
            ):
                break
            vectors.append(image / left)
        return np.append(skipped, length * (shares @ np.array(vectors[: len(shares)])))
