"""Trips that were seen only here and there, as by cameras: lists of links or nodes with holes."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from ulterior.core.arrays import grouped, members, offsets_of, segment_of
from ulterior.core.text import counted
from ulterior.core.types import ArrayColumns, Bools, Ints
from ulterior.routes.engine.journeys import turn_graph
from ulterior.routes.engine.sums import are_joined
from ulterior.routes.network import FORWARD, Network, Place
from ulterior.routes.trips import Faults, Stops, TripRecords, listed_stops


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Sightings(TripRecords):
    """Where each trip was seen. Make them with `read_trips(..., gaps=True)` or `Sightings.of`.

    Attributes:
        start, places: Trip t was seen at `places[start[t] : start[t + 1]]`, in that order.
        given_as: Whether those are indices of links or of nodes.
        is_open: Which are two-way links that may have been taken in either direction.
    """

    places: Ints
    is_open: Bools
    given_as: Place = "link"

    @classmethod
    def of(
        cls,
        network: Network,
        sequences: Iterable[Sequence[Any]],
        given_as: Place = "link",
        *,
        drop_broken: bool = False,
    ) -> "Sightings":
        """Return sightings from lists of link labels, or node labels, as for `Trips.of`."""
        return sighted(network, *listed_stops(sequences, given_as), drop_broken)

    def _selected(self, chosen: Ints) -> dict[str, Any]:
        start, steps = members(self.start, chosen)
        return {"start": start, "places": self.places[steps], "is_open": self.is_open[steps]}

    def on(self, network: Network) -> Self:
        """Return them on another network, matching their places by label."""
        used, which = np.unique(self.places, return_inverse=True)
        labels = self.network.labels(self.given_as).values[used]
        places = network.indices(self.given_as, labels)[which]
        is_open = self.is_open & (network.opposites[places] >= 0 if self.is_open.any() else False)
        return replace(self, network=network, places=places, is_open=is_open)

    def options(self) -> tuple[Ints, Ints]:
        """Return where each sighting's options start, and the links that it may have been on."""
        return _options(self.network, self.given_as, self.places, self.is_open)

    def marks(self) -> tuple[NDArray[Any], ...]:
        """Return arrays that are equal only for the same sightings."""
        return self.start, self.network.labels(self.given_as).values[self.places], self.is_open

    def title(self) -> str:
        return f"The sightings of {counted(len(self), 'trip')}"

    def table(self) -> ArrayColumns:
        """Return a row for each: trip_id, step, link_id or node_id, and the trip's `columns`."""
        trip, labels = (
            segment_of(self.start),
            self.network.labels(self.given_as).values[self.places],
        )
        if self.given_as == "link" and labels.dtype.kind == "U":
            is_forward = ~self.is_open & (self.network.opposites[self.places] >= 0)
            labels = np.char.add(labels, np.where(is_forward, FORWARD, ""))
        steps = {"trip_id": self.ids[trip], "step": np.arange(len(trip)) - self.start[trip]}
        steps[f"{self.given_as}_id"] = labels
        return steps | {name: self.column(name)[trip] for name in self.columns if name not in steps}

    def __repr__(self) -> str:
        return f"Sightings({counted(len(self), 'trip')}, {counted(len(self.places), 'sighting')})"


def sighted(
    network: Network, stops: Stops, place: Callable[[int], str], drop_broken: bool
) -> Sightings:
    """Check that some route leads from each stop to the next. `place` locates a fault.

    A trip that was seen at only one node took no link that is known, and is left out.
    """
    kind, faults = stops.given_as, Faults(stops, place, drop_broken)
    (places, is_open), trip_of, broken = faults.found_in(network), faults.trip_of, faults.broken
    later = np.flatnonzero((np.diff(trip_of) == 0) & (np.diff(places) != 0)) + 1
    later = later[~broken[trip_of[later]]]
    before = _options(network, kind, places[later - 1], is_open[later - 1], leaving=True)
    after = _options(network, kind, places[later], is_open[later])
    step = segment_of(before[0])
    offsets, onward = members(after[0], step)
    back = segment_of(offsets)
    joins = are_joined(turn_graph(network), before[1][back], after[1][onward])

    def apart(stop: int) -> str:
        return f"no route leads from {kind} {stops.label(stop - 1)!r} to {stops.label(stop)!r}."

    faults.refuse(later[np.bincount(step[back], joins, len(later)) == 0], apart)
    if kind == "node":
        broken |= np.bincount(trip_of[later], minlength=len(broken)) == 0
        faults.refuse(stops.start[: int(broken.all())], lambda _: "the trip has only one node.")
    return Sightings(
        network=network,
        ids=stops.ids[~broken],
        start=offsets_of(np.diff(stops.start)[~broken]),
        places=places[~broken[trip_of]].astype(np.int32),
        is_open=is_open[~broken[trip_of]],
        weights=np.ones(np.count_nonzero(~broken)),
        given_as=kind,
        n_dropped=int(broken.sum()),
    )


def _options(
    network: Network, kind: Place, places: Ints, is_open: Bools, leaving: bool = False
) -> tuple[Ints, Ints]:
    """A trip is seen at a node on any link that enters it, or on any that is `leaving` it."""
    if kind == "link":
        ways = np.column_stack([places, np.where(is_open, network.opposites[places], -1)])
        return offsets_of(1 + is_open), ways[ways >= 0]
    ends = network.link_ends("A trip given as nodes")[0 if leaving else 1]
    first, links = grouped(ends, len(network.labels("node")))
    start, chosen = members(first, places)
    return start, links[chosen]
