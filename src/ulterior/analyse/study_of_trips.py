"""A `Study` of trips on a network."""

from dataclasses import replace
from functools import cached_property

import numpy as np

from ulterior.analyse.choices import Choices, Predictions
from ulterior.analyse.study import Study
from ulterior.core.arrays import grouped, members, offsets_of, segment_of, sums_by
from ulterior.core.errors import InputError
from ulterior.core.types import Bools, Floats, Ints
from ulterior.estimate.conditioning import AS_GIVEN, Conditioning
from ulterior.model.labels import LabelColumn, Labels
from ulterior.routes.fitting import RouteFit
from ulterior.routes.likelihood import RouteLikelihood
from ulterior.routes.shards import Tally
from ulterior.routes.trips import Trips


class StudyOfTrips(Study):
    observation = "trip"
    _conditioning = AS_GIVEN

    def __init__(self, fit: RouteFit, data: Trips | None, by: str | None) -> None:
        if not isinstance(data, Trips | None):
            raise InputError(f"Give Trips, or what read_like returns, not a {type(data).__name__}.")
        self.fit, self.trips = fit, fit.trips if data is None else fit.model.own(data)
        each = LabelColumn(np.arange(len(self.trips)), Labels(len(self.trips), self.trips.ids))
        by = by or (fit.cluster if data is None else None)
        units, sampled = each if by is None else self.column(by), self.trips.sampled
        super().__init__(
            self.trips.weights, by or "trip", units, clustered=bool(by), sampled=sampled
        )

    def column(self, name: str) -> LabelColumn:
        return self.trips.groups(name)

    def marks(self) -> Ints:
        return self.trips.start

    def condition(self, usable: Bools) -> Conditioning:
        self._conditioning = self.fit.specification.conditioning(self.fit.network, usable)
        vars(self).pop("_whole", None)
        return self._conditioning

    def refit(self, counts: Floats) -> RouteFit:
        if "_conditioning" not in vars(self):
            self.condition(self.fit.is_free)
        weights = self.weights_for(counts)
        trips = self.trips.weighted(weights, "sampling" if self.sampled else "frequency")
        specification = replace(self.fit.specification, errors="none")
        start = self._conditioning.inward(self.fit.model.weights)
        found = self._conditioning.restored(
            specification.estimate(self.objective(trips.weights), start)
        )
        return specification.result(found, trips, Tally.of(trips, specification.ends))

    def choices(self) -> Choices:
        return self._choices

    @cached_property
    def _choices(self) -> Choices:
        """A traveller stands on a link, or at first perhaps on a node, and goes on or stops."""
        trips, ends, n_links = self.trips, self.fit.model.ends, len(self.fit.network.links)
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

    def predictions(self, fit: RouteFit, wanted: Floats) -> Predictions:
        found, chosen = Predictions(*np.zeros((2, len(wanted)))), wanted > 0
        scored = fit.model.score(self.trips.select(chosen)).trips
        found.logs[chosen], found.hits[chosen] = scored["log_probability"], scored["exact"]
        return found

    def feature_counts(self) -> tuple[Floats, Floats]:
        whole, named = self._whole, slice(len(self.fit.names))
        expected = whole.flows(self.fit.model.weights) @ whole.design
        return (self.weights @ whole.earned)[named], expected[named]

    def link_counts(self) -> tuple[Floats, Floats]:
        """Return how often each link was travelled, and how often the fit expects it to be."""
        trips, model = self.trips, self.fit.model
        counts = sums_by(
            trips.links, self.weights[segment_of(trips.start)], len(model.network.links)
        )
        return counts, model.flows(replace(self.fit, kept_trips=trips).demand).links["flow"]

    def objective(self, weights: Floats) -> RouteLikelihood:
        return self._whole.reweighted(weights)

    def log_probabilities(self, at: Floats) -> Floats | None:
        return self._whole.log_probabilities(at)

    def gradients(self, at: Floats, weights: Floats) -> Floats:
        rows = self._whole.scores(at).rows
        return np.column_stack([self.by_unit(weights * column) for column in rows.T])

    @cached_property
    def _whole(self) -> RouteLikelihood:
        return self.fit.specification.likelihood(self.trips, self._conditioning)
