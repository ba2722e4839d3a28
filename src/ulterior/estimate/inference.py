"""How well the data fix the weights: their covariance, and which of them are not fixed at all.

Curvature is always measured against the curvature at the start of the fit, which frees every
threshold here from the features' units and the number of observations. A direction that was flat
from the start is *unidentified*. One that has become flat is *unbounded*: the fit gains ever less
by following it, and would follow it for ever.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from ulterior.core.types import Bools, Floats
from ulterior.estimate.objective import Curvature, Scores

COLLAPSED = 1e-9
"""The share of its first curvature below which a direction no longer matters."""

_CLEARLY_CURVED = 1e-4
_COLLINEAR = 1e-11
_NEGLIGIBLE_GAIN = 1e-2
_NEGLIGIBLE_LOADING = 1e-4


@dataclass(frozen=True)
class Directions:
    """A basis of weight space in which the curvature is diagonal.

    Attributes:
        basis: Columns along which there is, or was, some curvature; shape (d, k).
        curvatures: The present curvature along each, as a share of the present plus the first.
        travelled: How far the fit has moved along each.
        null: Columns along which there never was any; shape (d, d − k).
        units: For each weight, a change that has about the same effect on the fit.
    """

    basis: Floats
    curvatures: Floats
    travelled: Floats
    null: Floats
    units: Floats

    @property
    def is_clear(self) -> bool:
        """Whether every direction is curved beyond doubt."""
        return not (self.null.size or (self.curvatures < _CLEARLY_CURVED).any())

    def collapsed(self, below: float = COLLAPSED) -> Bools:
        """Return which columns are so flat that even the whole way travelled changes nothing."""
        size = np.abs(self.curvatures)
        return (size < below) & (size * self.travelled**2 < _NEGLIGIBLE_GAIN)

    def moved_by(self, columns: Floats) -> Bools:
        """Return which weights change along some combination of `columns`."""
        orthonormal = np.linalg.qr(columns / self.units[:, None])[0]
        return np.asarray(np.linalg.norm(orthonormal, axis=1) > _NEGLIGIBLE_LOADING)


def directions_of(present: Curvature, first: Curvature, travel: Floats) -> Directions:
    """Diagonalise `present`, which may be indefinite, against `first`."""
    diagonal = first.matrix.diagonal() + np.abs(present.matrix.diagonal())
    noise = first.noise + present.noise
    alive = diagonal > noise
    units = np.ones(len(diagonal))
    units[alive] = diagonal[alive] ** -0.5
    scaling = np.outer(units * alive, units * alive)
    scaled = present.matrix * scaling
    values, vectors = np.linalg.eigh(scaled)
    total = first.matrix * scaling + (vectors * np.abs(values)) @ vectors.T
    sizes, axes = np.linalg.eigh(total)
    kept = sizes > _COLLINEAR + (noise * scaling.diagonal()) @ axes**2
    whitening = axes[:, kept] * alive[:, None] / np.sqrt(sizes[kept])
    curvatures, rotation = np.linalg.eigh(whitening.T @ scaled @ whitening)
    basis = whitening @ rotation
    travelled = basis.T @ total @ (travel / units)
    return Directions(
        units[:, None] * basis, curvatures, travelled, units[:, None] * axes[:, ~kept], units
    )


ErrorKind: TypeAlias = Literal["hessian", "outer-product", "robust", "none"]
ERROR_KINDS = ("hessian", "outer-product", "robust", "none")

_FLAT = 1e-7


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
    if not found.is_clear:
        # Along a bent ridge the exact Hessian is only nearly singular; this one is exactly so.
        found = directions_of(curvature(), first, travel)
    collapsed = found.collapsed(_FLAT)
    flat = np.hstack([found.null, found.basis[:, collapsed]])
    loose = found.moved_by(flat)
    unidentified, unbounded = loose, np.zeros_like(loose)
    if collapsed.any():
        at_first = directions_of(first, first, travel)
        if flat.shape[1] > at_first.null.shape[1]:
            unidentified = loose & at_first.moved_by(at_first.null)
            unbounded = ~unidentified & loose
            if not unbounded.any():  # The weights that run off are also collinear with others.
                unbounded = found.moved_by(found.basis[:, collapsed])
    return Identification(found.basis[:, ~collapsed], flat, unidentified, unbounded)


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


def omitted_direction(curvature: Floats, fitted: Bools) -> Floats:
    """Return the move that raises the last weight by 1, while the `fitted` ones make up for it.

    To first order the score along it does not depend on the error in those, nor on their penalty:
    it is that of Neyman's (1959) C(α) test, which at a maximum is Rao's (1948) score test.
    """
    diagonal = curvature.diagonal()
    units = np.where(fitted & (diagonal > 0), diagonal, np.inf) ** -0.5
    inverse = np.linalg.pinv(curvature * units * units[:, None], _COLLINEAR, hermitian=True)
    return np.asarray(np.eye(len(units))[-1] - units * (inverse @ (units * curvature[-1])))


def _inverse(matrix: Floats) -> Floats | None:
    values, vectors = np.linalg.eigh(matrix)
    if len(values) and values[0] <= 1e-14 * abs(values[-1]):
        return None
    return np.asarray((vectors / values) @ vectors.T)
