"""Sorts the directions of weight space into those that the data fix and those left flat.

Curvature is always measured against the curvature at the start of the fit, which frees every
threshold here from the features' units and the number of observations. A direction that was flat
from the start is *unidentified*. One that has become flat is *unbounded*: the fit gains ever less
by following it, and would follow it for ever.
"""

from dataclasses import dataclass

import numpy as np

from ulterior.core.types import Bools, Floats
from ulterior.estimate.objective import Curvature

COLLAPSED = 1e-9
"""The share of its first curvature below which a direction no longer matters."""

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
