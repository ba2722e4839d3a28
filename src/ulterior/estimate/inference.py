"""How well the data fix the weights: their covariance, and which of them are not fixed at all."""

from collections.abc import Callable
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from ulterior.core.types import Bools, Floats
from ulterior.estimate.directions import directions_of
from ulterior.estimate.objective import Curvature

ErrorKind: TypeAlias = Literal["hessian", "outer-product", "robust", "none"]
ERROR_KINDS = ("hessian", "outer-product", "robust", "none")

_CLEARLY_CURVED = 1e-4
_FLAT = 1e-7
_ROWS_AT_A_TIME = 1 << 13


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


class Identification(NamedTuple):
    """The directions that the data fix, those they do not, and the weights that those move."""

    firm: Floats
    flat: Floats
    unidentified: Bools
    unbounded: Bools


def identify(
    information: Curvature, first: Curvature, travel: Floats, curvature: Callable[[], Curvature]
) -> Identification:
    """Split weight space at a maximum. `curvature` is called only if there is any doubt."""
    found = directions_of(information, first, travel)
    if found.null.size or (found.curvatures < _CLEARLY_CURVED).any():
        # Along a bent ridge the exact Hessian is only nearly singular; this one is exactly so.
        found = directions_of(curvature(), first, travel)
    collapsed = found.collapsed(_FLAT)
    flat = np.hstack([found.null, found.basis[:, collapsed]])
    loose = found.moved_by(flat)
    unidentified = loose
    if collapsed.any():
        at_first = directions_of(first, first, travel)
        if flat.shape[1] > at_first.null.shape[1]:
            unidentified = loose & at_first.moved_by(at_first.null)
            unbounded = ~unidentified & loose
            if not unbounded.any():  # The weights that run off are also collinear with others.
                unbounded = found.moved_by(found.basis[:, collapsed])
            return Identification(found.basis[:, ~collapsed], flat, unidentified, unbounded)
    return Identification(found.basis[:, ~collapsed], flat, unidentified, np.zeros_like(loose))


def covariance_of(
    kind: ErrorKind, information: Floats, firm: Floats, scores: Scores | None
) -> Floats | None:
    """Return the weights' covariance along the `firm` directions, or None if it has no inverse."""
    if scores is not None and kind == "outer-product":
        inner = _inverse(scores.outer_product(firm))
    else:
        inner = _inverse(firm.T @ information @ firm)
    if inner is not None and scores is not None and kind == "robust":
        if scores.n_units <= max(firm.shape[1], 1):
            return None
        small_sample = scores.n_units / (scores.n_units - 1)
        inner = small_sample * inner @ scores.outer_product(firm) @ inner
    return None if inner is None else firm @ inner @ firm.T


def _inverse(matrix: Floats) -> Floats | None:
    values, vectors = np.linalg.eigh(matrix)
    if len(values) and values[0] <= 1e-14 * abs(values[-1]):
        return None
    return np.asarray((vectors / values) @ vectors.T)
