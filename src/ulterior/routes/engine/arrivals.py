"""Sums over the routes that end the first time they reach their destination.

A destination is reached through its *doors*: the links into a node, where turns matter, and
otherwise just itself. Any route to a door is a first arrival at some door and then a route between
doors, so Z[o, doors] = F[o, doors] Z[doors, doors], and the sum wanted is that of F's row. With
one door, that is Z[o, d] / Z[d, d].
"""

from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import splu

from ulterior.core.arrays import members, segment_of
from ulterior.core.types import Floats, Ints


class Doors(NamedTuple):
    """Destination d has the doors `start[d]` to `start[d + 1]`, as states to enter and leave."""

    start: Ints
    entered: Ints
    left: Ints


class FirstArrivals:
    """Finds the journeys' values from the logs of Z between `pairs` of states."""

    def __init__(self, doors: Doors, starts: Ints, destinations: Ints) -> None:
        offsets, self._door = members(doors.start, destinations)
        self._journey, self._n_journeys = segment_of(offsets), len(starts)
        offsets, after = members(doors.start, segment_of(doors.start))
        self._between = segment_of(offsets), after
        self._n_doors = len(doors.entered)
        self.pairs = (
            np.append(starts[self._journey], doors.left[self._between[0]]),
            doors.entered[np.append(self._door, after)],
        )

    def values(self, logs: Floats, counts: Floats) -> tuple[Floats, Floats]:
        """Return the values, and the gradient of counts · values with respect to `logs`."""
        journey, door, (before, after) = self._journey, self._door, self._between
        scale = np.full(self._n_journeys, np.finfo(float).min)
        np.maximum.at(scale, journey, logs[: len(door)])
        to_door, returns = np.exp(logs[: len(door)] - scale[journey]), np.exp(logs[len(door) :])
        factors = splu(sparse.csc_array((returns, self._between), (self._n_doors,) * 2))
        worth = factors.solve(np.ones(self._n_doors))
        totals = np.bincount(journey, to_door * worth[door], self._n_journeys)
        reached = totals > 0
        totals = np.where(reached, totals, 1)
        shares = to_door * (counts / totals)[journey]
        arrivals = factors.solve(np.bincount(door, shares, self._n_doors).astype(float), "T")
        gradient = np.append(shares * worth[door], -arrivals[before] * returns * worth[after])
        return np.where(reached, scale + np.log(totals), -np.inf), gradient
