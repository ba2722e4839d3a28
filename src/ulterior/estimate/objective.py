"""What a model must offer so that its weights can be fitted and their errors found."""

from collections.abc import Callable
from typing import NamedTuple, Protocol, Self

import numpy as np

from ulterior.core.types import Floats

MOST_WEIGHTS_FOR_MATRIX = 1024
"""With more weights than this, an objective's curvature should be a diagonal."""

_ROWS_AT_A_TIME = 1 << 13


class Objective(Protocol):
    """A log-likelihood, or the like: a sum over observations, to be maximised over d weights."""

    def at(self, weights: Floats) -> "Point | None":
        """Evaluate it, or return None where the model's sums diverge."""


def finite_at(objective: Objective, weights: Floats) -> "Point":
    """Evaluate it where its sums are known to converge."""
    point = objective.at(weights)
    assert point is not None
    return point


class Curvature(NamedTuple):
    """Minus a Hessian, or a stand-in for it.

    Attributes:
        matrix: Shape (d, d); or just a diagonal, (d,), where a matrix would be too large.
        noise: For each weight, how much of its diagonal entry could be rounding alone. A weight
            whose entry is no larger has no effect on the fit.
    """

    matrix: Floats
    noise: Floats

    @property
    def diagonal(self) -> Floats:
        return self.matrix if self.matrix.ndim == 1 else self.matrix.diagonal()


class Scores(NamedTuple):
    """The objective's gradient, split among independent units such as episodes.

    Attributes:
        rows: Each unit's gradient, shape (units, d).
        unit: What a unit is, for the summary: "episode", say.
        copies: How many identical units each row stands for, if not one.
    """

    rows: Floats
    unit: str
    copies: Floats | None = None

    @property
    def n_units(self) -> float:
        return float(len(self.rows) if self.copies is None else self.copies.sum())

    def outer_product(self, basis: Floats) -> Floats:
        """Return Σ g gᵀ over the units, in the coordinates of `basis`."""
        total = np.zeros((basis.shape[1],) * 2)
        for first in range(0, len(self.rows), _ROWS_AT_A_TIME):
            block = slice(first, first + _ROWS_AT_A_TIME)
            rows = self.rows[block] @ basis
            total += rows.T @ (rows if self.copies is None else rows * self.copies[block, None])
        return total


class Point(NamedTuple):
    """An objective at some weights. What is dear to compute is a function, to call at any time.

    Attributes:
        curvature: A cheap, never indefinite stand-in for minus the Hessian, to steer the search.
            It must be zero along any direction that cannot change the fit, as Fisher's matrix is.
        information: Minus the exact Hessian. Never called if `curvature` gives only a diagonal.
        scores: The gradient split among independent units, for robust or outer-product errors.
        curvature_cost: Roughly how many evaluations one call of `curvature` costs.
        whole: If some weights are held fixed, the point of the objective in which they are not.
    """

    weights: Floats
    value: float
    gradient: Floats
    curvature: Callable[[], Curvature]
    information: Callable[[], Curvature]
    scores: Callable[[], Scores] | None = None
    curvature_cost: float = 1.0
    whole: "Point | None" = None

    @classmethod
    def plain(cls, weights: Floats, value: float, gradient: Floats) -> Self:
        """Return a point of an objective that knows nothing of its curvature."""

        def identity() -> Curvature:
            return Curvature(np.ones(len(weights)), np.zeros(len(weights)))

        return cls(weights, value, gradient, identity, identity)
