"""Finds a way for a fit's weights to move that its data cannot see, if there is one."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import numpy as np
from scipy import sparse

from ulterior.core.errors import InputError
from ulterior.core.progress import report
from ulterior.core.text import listing
from ulterior.core.types import Bools, Floats
from ulterior.estimate.conditioning import AS_GIVEN, Conditioning, Design
from ulterior.estimate.estimates import Estimate
from ulterior.estimate.inference import directions_of
from ulterior.estimate.objective import Curvature, Objective, finite_at

NUDGE = 0.01
"""How far to go along an unseen direction, to learn whether an answer changes."""

_STEP_IN_REWARD = 1e-4
_MOST_PRODUCTS = 2000
_PRECISE, _ITERATED = 1e-4, 1e-3


class Unseen(NamedTuple):
    """A move of the weights that changes a reward by about 1, and no fitted choice.

    Attributes:
        direction: For a route model with offsets, it goes on into those.
        moved: Which of the named weights it changes.
        precision: How much of it may be no more than rounding.
    """

    direction: Floats
    moved: Bools
    precision: float

    @classmethod
    def along(
        cls,
        direction: Floats | None,
        sizes: Floats,
        conditioning: Conditioning = AS_GIVEN,
        precision: float = _PRECISE,
    ) -> Self | None:
        """Return the move along a direction in conditioned features of these sizes, if any."""
        if direction is None:
            return None
        moved = abs(direction[: len(sizes)]) * sizes > precision
        named = conditioning.outward(moved.astype(np.float64)) != 0
        return cls(conditioning.outward(direction), named, precision) if moved.any() else None

    def refusal(self, found: Estimate) -> InputError:
        """Return the error for an answer that changes along it."""
        loose = found.undetermined or np.array(found.names)[self.moved]
        return InputError(
            f"The answer depends on weights that the data did not fix: {listing(loose)}. Hold them "
            "at values that you can defend (--fix, or fixed= in Python), and fit again."
        )


def unseen_direction(
    found: Estimate, design: Callable[[], Design], maximand: Callable[[Conditioning], Objective]
) -> Unseen | None:
    """Return a mix of all the moves that the data cannot see, if there are any.

    A penalty picks a point along these, but that makes it no finding.
    """
    known, free = None if found.l2.any() else found.flat_directions, ~found.is_fixed
    if known is not None and not known.size:
        return None
    conditioning = Conditioning.of(features := design(), free)
    sizes = largest_sizes(conditioning.features(*features))
    if known is not None:
        return Unseen.along(_mixed(conditioning.inward(known), sizes), sizes, conditioning)
    objective, at = maximand(conditioning), conditioning.inward(found.weights)
    matrix, noise = finite_at(objective, at).curvature()
    if matrix.ndim == 1:
        direction = _unseen_part(objective, at, sizes, free, matrix)
        return Unseen.along(direction, sizes, conditioning, _ITERATED)
    own = Curvature(matrix[np.ix_(free, free)], noise[free])
    flat = np.eye(len(at))[:, free] @ directions_of(own, own, 0 * at[free]).null
    return Unseen.along(_mixed(flat, sizes), sizes, conditioning)


def largest_sizes(matrix: Any) -> Floats:
    """Return each feature's largest size, or else 1."""
    largest = abs(matrix).max(axis=0)
    sizes = largest.toarray() if sparse.issparse(largest) else largest
    return np.where(sizes > 0, sizes, 1)


def _mixed(columns: Floats, sizes: Floats) -> Floats | None:
    if not columns.shape[1]:
        return None
    scaled = columns / np.abs(sizes[:, None] * columns).max(axis=0)
    return np.asarray(scaled @ np.random.default_rng(0).uniform(0.5, 1, columns.shape[1]))


def _unseen_part(
    objective: Objective, at: Floats, sizes: Floats, free: Bools, diagonal: Floats
) -> Floats:
    """Return a random move less the part that changes the gradient, with no Hessian ever formed."""
    from scipy.sparse.linalg import LinearOperator, minres

    units = np.where(free & (diagonal > 0), diagonal, np.inf) ** -0.5
    move = free * np.random.default_rng(0).normal(size=len(at)) / sizes

    def bend(direction: Floats) -> Floats:
        report("Looking for weights that the data do not fix")
        step = _STEP_IN_REWARD / max(np.abs(direction * sizes).max(), 1e-300)
        ahead, behind = (finite_at(objective, at + side * direction) for side in (step, -step))
        return np.asarray(units * (behind.gradient - ahead.gradient) / (2 * step))

    hessian = LinearOperator((len(at),) * 2, lambda vector: bend(units * vector), dtype=float)
    seen = minres(hessian, bend(move), rtol=1e-11, maxiter=_MOST_PRODUCTS)[0]
    return np.asarray(move - units * seen)
