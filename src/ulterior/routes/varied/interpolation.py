"""Travel whose rewards depend on one number that differs for nearly everyone, such as an income.

The rewards are linear in that number, so a journey's value is an analytic function of it. The
network is eliminated at a few Chebyshev points, and each journey's value is interpolated at its
own number. The flows are the interpolant's exact derivatives: each journey is shared among the
points by its weights in the interpolation. So the work no longer grows as travellers × links.
"""

from collections.abc import Iterator
from functools import cache
from typing import Any

import numpy as np
from numpy.polynomial import chebyshev

from ulterior.core.native.simd import WIDTH
from ulterior.core.types import Floats, Ints, Sparse
from ulterior.routes.engine.walks import Walks
from ulterior.routes.travel import Loading, Part
from ulterior.routes.varied.travel import IteratedTravel, SegmentedTravel

_POINTS = np.array([6, 9, 12, 16, 20, 26, 34, 46, 64, 92, 140, 220])
_FIRST_POINTS = 16
_PRECISION = 1e-11  # The last terms of the series, as a share of the largest value.
_WIDEST = 100  # One extreme traveller's values may loosen that so far beyond the median's.
_LAST_TERMS = 2  # A series may have only odd terms, or only even ones.


class _TooSharpError(ArithmeticError):
    """Some value bends too sharply for the points that are worth taking."""


class InterpolatedTravel(SegmentedTravel):
    """A batch's journeys differ only in their `numbers`. Its leaders have the least and the most.

    Args:
        exact: The same journeys. It gives their routes, and any values that bend too sharply.
        batch_of: Each journey's batch.
    """

    def __init__(self, exact: IteratedTravel, batch_of: Ints, numbers: Floats) -> None:
        super().__init__(exact.journeys, exact.segments, exact.base, batch_of)
        self._exact, self._positions = exact, np.zeros(len(numbers))
        self._n_points = np.full(len(self.batches), _FIRST_POINTS)
        for batch, which in enumerate(self.batches):
            own = numbers[which]
            self.leaders[batch] = which[[own.argmin(), own.argmax()]]
            self._positions[which] = (own - own.min()) / (np.ptp(own) or 1)

    def values(self, weights: Floats, extra: Floats | float = 0.0) -> Floats:
        try:
            return super().values(weights, extra)
        except _TooSharpError:
            return self._exact.values(weights, extra)

    def load(self, weights: Floats, counts: Floats, extra: Floats | float = 0.0) -> Loading:
        try:
            return super().load(weights, counts, extra)
        except _TooSharpError:
            return self._exact.load(weights, counts, extra)

    def parts(self, weights: Floats) -> Iterator[Part]:
        return self._exact.parts(weights)

    def earned(self, walks: Walks) -> Sparse:
        least, most = (self._earned(walks, self.column + end) for end in (0, 1))
        return (least + (most - least).multiply(self._positions[:, None])).tocsr()

    def _solve(self, weights: Floats, counts: Floats | None, extra: Any, batch: int) -> Loading:
        """Begin with as many points as sufficed last time, since the weights are probably near."""
        allowed = _POINTS[max(self._exact.n_solves / len(self.batches), _FIRST_POINTS) >= _POINTS]
        while True:
            n_points = self._n_points[batch]
            found, n_terms = self._interpolate(weights, counts, extra, batch, n_points)
            enough = allowed[allowed >= n_terms + _LAST_TERMS]
            if n_points in enough:
                # Points that changed with every small step would make the values jitter.
                self._n_points[batch] = min(n_points, enough[:2].max())
                return found
            if n_points == allowed[-1]:
                raise _TooSharpError
            self._n_points[batch] = allowed[allowed > n_points][0]

    def _interpolate(
        self, weights: Floats, counts: Floats | None, extra: Any, batch: int, n_points: int
    ) -> tuple[Loading, int]:
        """Return a batch's loading, and how many terms of its values' series matter."""
        which, leaders, journeys = self.batches[batch], self.leaders[batch], self._own[batch]
        blends, to_series = _chebyshev(n_points)
        shares = (chebyshev.chebvander(2 * self._positions[which] - 1, n_points - 1) @ to_series).T
        ends = self._rewards(leaders, weights)[:-WIDTH]
        values, flows = np.empty((n_points, len(which))), np.zeros((2, len(ends)))
        for point, blend in enumerate(blends):
            rewards = ends @ blend + (self.base + extra)
            if counts is None:
                values[point] = journeys.values(rewards)
            else:
                values[point], own = journeys.flows(rewards, counts[which] * shares[point])
                flows += blend[:, None] * own
        if not self._keeps_factors:
            journeys.sums.release()
        has_route = np.isfinite(values).all(axis=0)
        values[:, ~has_route] = 0
        terms, found = np.abs(to_series @ values).max(axis=1), np.einsum("ij,ij->j", shares, values)
        size = min(1 + terms[0], _WIDEST * (1 + np.median(np.abs(found))))
        n_terms = np.flatnonzero(terms > _PRECISION * size).max(initial=0) + 1
        found[~has_route] = -np.inf
        return self.loading(leaders, found, flows.T), int(n_terms)


@cache
def _chebyshev(n_points: int) -> tuple[Floats, Floats]:
    """Return each point as a blend of the two ends, and the matrix from values there to terms."""
    points = chebyshev.chebpts2(n_points)
    blends = np.column_stack([1 - points, 1 + points]) / 2
    return blends, np.linalg.inv(chebyshev.chebvander(points, n_points - 1)).astype(np.float64)
