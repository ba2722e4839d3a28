"""Trips as analyses see them: a sample to score, and choices from menus."""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Self

import numpy as np

from ulterior.core.arrays import grouped, members, offsets_of, segment_of
from ulterior.core.types import Bools, Floats, Ints
from ulterior.estimate.objective import Point, finite_at
from ulterior.estimate.samples import Choices, Expansion, Sample
from ulterior.model.labels import LabelColumn
from ulterior.routes.likelihood import RouteLikelihood
from ulterior.routes.model import RouteModel
from ulterior.routes.trips import Trips
from ulterior.routes.varied.likelihood import likelihood_of

_MOST_WEIGHTS_TO_EXPAND = 12  # It takes a pass for each pair of weights.


@dataclass(frozen=True, eq=False, kw_only=True)
class TripSample(Sample):
    """Trips on a network. If it is a `part`, its likelihood is of those that it is `among`."""

    observation = "trip"
    trips: Trips
    model: RouteModel
    among: Bools | None = None

    def objective(self, weights: Floats | None = None) -> RouteLikelihood:
        if weights is None:
            return self._whole
        return replace(self._whole, counts=weights if self.among is None else weights[self.among])

    def part(self, wanted: Bools) -> Self:
        if not self.model.features.variables:  # One elimination serves them all.
            return self
        among = wanted if self.among is None else wanted & self.among
        return replace(self, among=among, conditioner=partial(getattr, self, "conditioning"))

    def log_probabilities(self, at: Floats) -> Floats | None:
        if self.among is not None and not self.among.any():
            return np.zeros(len(self.among))
        found = self._whole.log_probabilities(at)
        return None if found is None else self._padded(found)

    def gradients(self, at: Floats, weights: Floats) -> Floats:
        return self.gradients_beside(finite_at(self._whole, at), weights)

    def repeated(self, counts: Floats) -> Trips:
        kind: Any = "sampling" if self.units.sampled else "frequency"
        return self.trips.weighted(self.units.weights_for(counts), kind)

    def scaled(self, factors: Floats | float) -> Self:
        trips = self.trips.weighted(self.weights * factors, self.trips.weight_kind)
        return replace(super().scaled(factors), trips=trips)

    def gradients_beside(self, point: Point, weights: Floats) -> Floats:
        assert point.scores is not None
        return self.units.totals(weights[:, None] * self._padded(point.scores().rows))

    def expanded(self, at: Floats) -> Expansion | None:
        if len(at) > _MOST_WEIGHTS_TO_EXPAND:
            return None
        return self._whole.expanded(at, self._spreads)

    @cached_property
    def _spreads(self) -> Floats:
        return self._whole.spreads(self.conditioning.inward(self.model.weights))

    def column(self, name: str) -> LabelColumn:
        return self.trips.groups(name)

    def marks(self) -> Ints:
        return self.trips.start

    @cached_property
    def _whole(self) -> RouteLikelihood:
        trips = self.trips if self.among is None else self.trips.select(self.among)
        return likelihood_of(trips, self.model.features, self.model.ends, self.conditioning)

    def _padded(self, rows: Floats) -> Floats:
        if self.among is None:
            return rows
        every = np.zeros((len(self.among), *rows.shape[1:]))
        every[self.among] = rows
        return every

    @cached_property
    def choices(self) -> Choices:
        """A traveller stands on a link, or at first perhaps on a node, and goes on or stops."""
        trips, ends, n_links = self.trips, self.model.ends, len(self.trips.network.links)
        stop, trip_of = n_links, segment_of(trips.start)
        places, onward = trips.links.astype(np.int64), np.roll(trips.links, -1)
        onward[trips.start[1:] - 1] = stop
        before, after = trips.network.turns
        arrivals: Ints = np.arange(n_links)
        if ends.destination == "node":
            arrivals = trips.network.link_ends("A node destination")[1]
        if ends.origin == "node":
            tails = trips.network.link_ends("A node origin")[0]
            before, after = np.append(before, n_links + tails), np.append(after, np.arange(n_links))
            places = np.append(places, n_links + trips.origins("node"))
            onward = np.append(onward, trips.links[trips.start[:-1]])
            trip_of = np.append(trip_of, np.arange(len(trips)))
        n_places = n_links + len(trips.network.nodes or ())
        goals = trips.destinations(ends.destination).astype(np.int64)[trip_of]
        situations, menu = np.unique(goals * n_places + places, return_inverse=True)
        goal, place = np.divmod(situations, n_places)
        arrived = (place < n_links) & (arrivals[np.minimum(place, n_links - 1)] == goal)
        first, order = grouped(before, n_places)
        starts, ways = members(first, place)
        menus, options = segment_of(starts), after[order[ways]]
        allowed = ~(arrived & ends.first_arrival)[menus]
        entries = np.append(menus[allowed], np.flatnonzero(arrived)) * (stop + 1)
        entries += np.append(options[allowed], np.full(arrived.sum(), stop))
        entries.sort()
        menus, options = np.divmod(entries, stop + 1)
        moves = np.where(options == stop, -1, place[menus] * stop + options)
        # Wraps around on a vast network, where a rare clash of keys does a baseline no harm.
        toward = moves + (goal[menus] + 1) * np.int64(n_places * stop + 1)
        taken = np.minimum(np.searchsorted(entries, menu * (stop + 1) + onward), len(entries) - 1)
        return Choices(offsets_of(np.bincount(menus)), (moves, toward), taken, trip_of)
