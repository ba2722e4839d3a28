"""Observed or sampled trips, each a sequence of links; and the ends that they are given."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import sparse

from ulterior.core.archive.file import Saveable
from ulterior.core.arrays import as_floats, members, offsets_of, segment_of
from ulterior.core.checks import check_choice
from ulterior.core.errors import InputError
from ulterior.core.exports import Exportable
from ulterior.core.frames import is_pandas, plain_array
from ulterior.core.text import counted, suggestion
from ulterior.core.types import ArrayColumns, Bools, Floats, Ints, Sparse
from ulterior.estimate.samples import Units
from ulterior.model.checking.alignment import by_label, is_labelled
from ulterior.model.demonstrations import WeightKind
from ulterior.model.labels import LabelColumn, Labels, label_array
from ulterior.routes.attributes import link_numbers
from ulterior.routes.features import FeatureMatrices
from ulterior.routes.network import Network, Place, as_attribute, is_blank
from ulterior.routes.travellers import named_columns
from ulterior.routes.two_way import BOTH_WAYS, orient

_DROP = "To leave out such trips: --drop-broken (drop_broken=True in Python)."
_HOLES = "To sum over the routes across such holes: --gaps (gaps=True in Python). "


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class TripRecords(Exportable):
    """What is known of some trips apart from where they went, which each subclass adds.

    Attributes:
        ids: Each trip's label.
        start: Where each trip's links, sightings or fixes begin, and then where the last's end.
        weights: How many trips each counts as; and `weight_kind`, if stated, says why.
        columns: Anything else that is known about each trip, by name.
        n_dropped: How many broken trips were left out when these were read.
        reading: The options of their reader, so that further trips can be read alike.
    """

    network: Network
    ids: NDArray[Any]
    start: Ints
    weights: Floats
    weight_kind: WeightKind | None = None
    columns: dict[str, NDArray[Any]] = field(default_factory=dict)
    n_dropped: int = 0
    reading: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for name in "ids", "weights":
            if (shape := np.shape(vars(self)[name])) != (len(self),):
                raise _not_one_each(name, shape, len(self))
        if not isinstance(self.columns, dict):
            vars(self)["columns"] = named_columns(self.columns)

    def __len__(self) -> int:
        return len(self.start) - 1

    def select(self, which: ArrayLike | slice) -> Self:
        """Return some trips, by a mask, a slice or positions, which may repeat."""
        if is_pandas(which) and np.asarray(which).dtype.kind == "b":
            which = self.in_order("The mask", which)
        chosen = np.arange(len(self))[which if isinstance(which, slice) else np.asarray(which)]
        if not len(chosen):
            raise InputError("No trips were selected.")
        return replace(
            self,
            ids=self.ids[chosen],
            weights=self.weights[chosen],
            columns={name: self.column(name)[chosen] for name in self.columns},
            **self._selected(chosen),
        )

    def _selected(self, chosen: Ints) -> dict[str, Any]:
        """Return the subclass's own fields, for these trips alone."""
        raise NotImplementedError

    def weighted(self, weights: ArrayLike, kind: WeightKind | None = None) -> Self:
        """Return the same trips, each counted as often as its weight says.

        Args:
            kind: "frequency" if each is a count of identical trips that were observed, or
                "sampling" for inverse probabilities of being in the sample; see `sampled`.
        """
        values = as_floats("weights", self.in_order("weights", weights))
        if values.shape != (len(self),) or not (np.isfinite(values) & (values >= 0)).all():
            raise InputError(f"Give a weight of 0 or more for each of the {len(self):,} trips.")
        if kind is not None:
            check_choice("kind", kind, ("frequency", "sampling"))
        return replace(self, weights=values, weight_kind=kind)

    @property
    def sampled(self) -> bool:
        """Whether each trip is one observation, however much it weighs.

        That is so for weights of no stated kind too: to mistake expansion factors for counts
        would make errors far too small, and the opposite mistake only makes them cautious.
        """
        if self.weight_kind is None:
            return bool(((self.weights != 0) & (self.weights != 1)).any())
        return self.weight_kind == "sampling"

    def in_order(self, name: str, values: Any) -> NDArray[Any]:
        """Return an array with a value for each trip. Any labels are matched with the `ids`."""
        if is_labelled(values):
            values = by_label(name, values, {"trip": Labels(len(self), self.ids)})
        try:
            array = plain_array(values)
        except ValueError as error:
            raise InputError(f"{name} holds lists. Give one value for each trip.") from error
        return as_attribute(array) if array.dtype.hasobject else array

    def column(self, name: str) -> NDArray[Any]:
        """Return one of `columns`, once it is seen to have a value for each trip."""
        if name not in self.columns:
            raise InputError(
                f"The trips have no column {name!r}.{suggestion(name, list(self.columns))} Name "
                f"it when you read them: --group {name} (groups= in Python)."
            )
        values = self.in_order(name, self.columns[name])
        if values.shape != (len(self),):
            raise _not_one_each(f"column {name!r}", values.shape, len(self))
        return values

    def groups(self, name: str) -> LabelColumn:
        """Return a column as the label of each trip's group, such as its traveller."""
        if name == "trip_id" and name not in self.columns:
            return LabelColumn.of(self.ids)
        values = self.column(name)
        if (blank := is_blank(as_attribute(values))).any():
            raise InputError(
                f"{name} is blank for trip {self.ids[blank.argmax()].item()!r}, and for "
                f"{blank.sum():,} in all. Give each trip a value, or leave those trips out."
            )
        return LabelColumn.of(values)

    def units(self, by: str | None) -> Units:
        """Return the trips as independent units, or the groups in a column."""
        each = LabelColumn(np.arange(len(self)), Labels(len(self), self.ids))
        column = self.groups(by) if by else each
        return Units.of(
            by or "trip", column, self.weights, clustered=bool(by), sampled=self.sampled
        )


def _not_one_each(what: str, shape: tuple[int, ...], count: int) -> InputError:
    return InputError(
        f"The trips' {what} has shape {shape}. Give one value for each of the {count:,} trips."
    )


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Trips(TripRecords):
    """Unbroken trips on a network. Make them with `read_trips` or `Trips.of`.

    Attributes:
        start, links: Trip t takes `links[start[t] : start[t + 1]]`, as indices into the network.
        given_as: Whether they were written as links or as nodes.
    """

    links: Ints
    given_as: Place = "link"

    @classmethod
    def of(
        cls,
        network: Network,
        sequences: Iterable[Sequence[Any]],
        given_as: Place = "link",
        *,
        drop_broken: bool = False,
        parallel: str | None = None,
    ) -> "Trips":
        """Return trips from lists of link labels, or node labels; see `read_trips` for options.

        The keys of a dictionary, or the index of a Series, are the trips' ids.
        """
        return join_stops(network, *listed_stops(sequences, given_as), drop_broken, parallel)

    def __getitem__(self, trip: int) -> list[Any]:
        """Return the labels of a trip's links."""
        trip = range(len(self))[trip]
        links = self.links[self.start[trip] : self.start[trip + 1]]
        return list(self.network.links.values[links].tolist())

    def _selected(self, chosen: Ints) -> dict[str, Any]:
        start, steps = members(self.start, chosen)
        return {"start": start, "links": self.links[steps]}

    @cached_property
    def is_first(self) -> Bools:
        """Which of `links` begin a trip."""
        first = np.zeros(len(self.links), np.bool_)
        first[self.start[:-1]] = True
        return first

    def origins(self, place: Place) -> Ints:
        """Return each trip's first link, or its first node."""
        links = self.links[self.start[:-1]]
        return links if place == "link" else self.network.link_ends("A node origin")[0][links]

    def arrivals(self, place: Place) -> Ints:
        """Return the link, or the node, that each step reaches."""
        if place == "link":
            return self.links
        return self.network.link_ends("A node destination")[1][self.links]

    def destinations(self, place: Place) -> Ints:
        """Return each trip's last link, or its last node."""
        return self.arrivals(place)[self.start[1:] - 1]

    def title(self) -> str:
        return f"The steps of {counted(len(self), 'trip')}"

    def table(self) -> ArrayColumns:
        """Return a row for each step: trip_id, step, link_id, and the trip's other `columns`."""
        trip = segment_of(self.start)
        steps = {
            "trip_id": self.ids[trip],
            "step": np.arange(len(trip)) - self.start[trip],
            "link_id": self.network.links.values[self.links],
        }
        return steps | {name: self.column(name)[trip] for name in self.columns if name not in steps}

    def __repr__(self) -> str:
        return f"Trips({counted(len(self), 'trip')}, {counted(len(self.links), 'link')})"


@dataclass(frozen=True)
class Ends(Saveable):
    """What a trip is conditioned on.

    Attributes:
        origin: "link" if its first link is given, and earns nothing; "node" if that is chosen.
        destination: Whether it must end with a given link, or at a given node by any link.
        first_arrival: Whether it must end on first reaching that, or may pass it and come back.
    """

    origin: Place = "link"
    destination: Place = "link"
    first_arrival: bool = False

    def __post_init__(self) -> None:
        check_choice("origin", self.origin, ("link", "node"))
        check_choice("destination", self.destination, ("link", "node"))

    def of(self, trips: Trips) -> tuple[Ints, Ints]:
        """Return each trip's origin and destination."""
        return trips.origins(self.origin), trips.destinations(self.destination)

    def features_of(self, trips: Trips, features: FeatureMatrices) -> Sparse:
        """Return the sum of the features that each trip earns: a sparse row for each."""

        def summed(steps: Bools, rows: Ints, matrix: Sparse) -> Sparse:
            start = trips.start - np.arange(len(trips) + 1) * (not steps[0])
            shape = len(trips), matrix.shape[0]
            return sparse.csr_array((np.ones(len(rows)), rows, start), shape) @ matrix

        later = ~trips.is_first
        chosen = later | (self.origin == "node")
        earned = summed(chosen, trips.links[chosen], features.links)
        if (stretches := features.stretches) is not None:
            ending = stretches.along(trips.start, trips.links)[chosen]
            distinct, which = np.unique(ending, return_inverse=True)
            earned += summed(chosen, which, stretches.earned(distinct, earned.shape[1]))
        if features.turns is None:
            return earned
        turns = trips.network.find_turns(trips.links[:-1][later[1:]], trips.links[later])
        return earned + summed(later, turns, features.turns)

    def passed(self, trips: Trips) -> tuple[Ints, Ints]:
        """Return every (trip, link or node) at which a trip could have ended, but went on."""
        went_on = ~np.roll(trips.is_first, -1)
        which, places = segment_of(trips.start)[went_on], trips.arrivals(self.destination)[went_on]
        if self.origin == self.destination == "node":
            return np.append(which, range(len(trips))), np.append(places, trips.origins("node"))
        return which, places

    def forbids(self, trips: Trips) -> Bools:
        """Return which trips pass their destination where that is not allowed."""
        forbidden = np.zeros(len(trips), np.bool_)
        if self.first_arrival:
            which, places = self.passed(trips)
            forbidden[which[places == trips.destinations(self.destination)[which]]] = True
        return forbidden


def reads_sampling_weights(reading: Mapping[str, Any]) -> bool:
    """Return whether trips that are read with these options of `read_trips` are `sampled`."""
    return bool(reading.get("sampling_weights") or reading.get("weight"))


@dataclass(frozen=True)
class Stops:
    """Trips as they were written: the label of stop s is `labels[codes[s]]`."""

    ids: NDArray[Any]
    start: Ints
    labels: NDArray[Any]
    codes: Ints
    given_as: Place

    def label(self, stop: int) -> Any:
        return self.labels[self.codes[stop]].item()


def listed_stops(
    sequences: Iterable[Sequence[Any]], given_as: Place
) -> tuple[Stops, Callable[[int], str]]:
    """Return lists of labels as stops, and a function that says where a stop is."""
    ids = None
    if isinstance(sequences, Mapping) or is_pandas(sequences):
        named: Any = sequences
        ids, sequences = label_array(named.keys()), [each for _, each in named.items()]
    lists = [list(sequence) for sequence in sequences]
    labels = label_array(label for sequence in lists for label in sequence)
    start = offsets_of(np.array([len(sequence) for sequence in lists], np.int64))
    ids = np.arange(len(lists)) if ids is None else ids
    stops = Stops(ids, start, labels, np.arange(len(labels)), given_as)

    def place(stop: int) -> str:
        trip = np.searchsorted(start, stop, "right") - 1
        return f"Trip {stops.ids[trip].item()!r}, step {stop - start[trip]}"

    if not lists or not all(lists):
        raise InputError("Give at least one trip, and no empty ones.")
    return stops, place


class Faults:
    """Marks the trips that are `broken`, or refuses the first. `place` locates a stop."""

    def __init__(self, stops: Stops, place: Callable[[int], str], drop_broken: bool) -> None:
        self._stops, self._place, self._drop_broken = stops, place, drop_broken
        self.trip_of, self.broken = segment_of(stops.start), np.zeros(len(stops.ids), np.bool_)

    def refuse(self, faulty: Ints, why: Callable[[int], str], remedy: str = "") -> None:
        self.broken[self.trip_of[faulty]] = True
        if len(faulty) and (not self._drop_broken or self.broken.all()):
            drop = "Every trip is broken." if self.broken.all() else _DROP
            raise InputError(f"{self._place(faulty[0])}: {why(faulty[0])} {remedy}{drop}")

    def found_in(self, network: Network) -> tuple[Ints, Bools]:
        """Return each stop's index, or −1; and whether it leaves a link's direction open."""
        stops, known = self._stops, network.labels(self._stops.given_as)
        found, is_open = network.find(stops.given_as, stops.labels)

        def unknown(stop: int) -> str:
            label = stops.label(stop)
            return f"there is no {stops.given_as} {label!r}.{known.suggest(label)}"

        self.refuse(np.flatnonzero(found[stops.codes] < 0), unknown)
        return found[stops.codes], is_open[stops.codes]


def join_stops(
    network: Network,
    stops: Stops,
    place: Callable[[int], str],
    drop_broken: bool,
    parallel: str | None,
) -> Trips:
    """Check that each stop can follow the last, and return the trips. `place` locates a fault."""
    kind, faults = stops.given_as, Faults(stops, place, drop_broken)
    (indices, is_open), trip_of, broken = faults.found_in(network), faults.trip_of, faults.broken

    def gap(stop: int) -> str:
        why = ""
        if network.centroids is not None and network.heads is not None:
            node = indices[stop - 1] if kind == "node" else network.heads[indices[stop - 1]]
            why = ", as no route passes through a centroid" * bool(network.centroids[node])
        return f"{kind} {stops.label(stop)!r} cannot follow {kind} {stops.label(stop - 1)!r}{why}."

    steps, links = np.arange(len(indices)), indices  # Each step's stop, and its link.
    if kind == "node":
        lone = stops.start[:-1][np.diff(stops.start) == 1]
        faults.refuse(lone, lambda _: "the trip has only one node.")
        steps = np.flatnonzero(np.diff(trip_of) == 0) + 1
        links, has_twin = _links_between(network, indices[steps - 1], indices[steps], parallel)
        faults.refuse(steps[links < 0], gap, _HOLES)
        if (has_twin := has_twin & ~broken[trip_of[steps]]).any():
            stop = steps[has_twin.argmax()]
            raise InputError(
                f"{place(stop)}: several links lead from node {stops.label(stop - 1)!r} to "
                f"{stops.label(stop)!r}. Give trips as links, or take the link with the least of "
                "an attribute: --parallel length (parallel= in Python)."
            )
    start = stops.start - np.arange(len(stops.start)) * (kind == "node")
    is_open = is_open[steps] if is_open.any() else is_open[:0]
    links, gaps, unsure = orient(network, start, links, is_open)
    faults.refuse(steps[gaps], gap, _HOLES)
    if len(unsure := steps[unsure][~broken[trip_of[steps[unsure]]]]):
        raise InputError(f"{place(unsure[0])}: link {stops.label(unsure[0])!r} {BOTH_WAYS}")
    return Trips(
        network=network,
        ids=stops.ids[~broken],
        start=offsets_of(np.diff(stops.start)[~broken] - (kind == "node")),
        links=links[~broken[trip_of[steps]]].astype(np.int32),
        weights=np.ones(np.count_nonzero(~broken)),
        given_as=kind,
        n_dropped=int(broken.sum()),
    )


def _links_between(
    network: Network, before: Ints, after: Ints, parallel: str | None
) -> tuple[Ints, Bools]:
    """Return the link between each pair of nodes, or −1; and whether another would do as well."""
    tails, heads = network.link_ends("A trip given as nodes")
    n = np.int64(len(network.labels("node")))
    keys, wanted = tails * n + heads, before * n + after
    order = np.lexsort([keys] if parallel is None else [link_numbers(network, parallel), keys])
    ordered = np.append(keys[order], [n * n, n * n + 1])
    found = np.searchsorted(ordered, wanted)
    exists = (ordered[found] == wanted) & (before >= 0) & (after >= 0)
    links = np.where(exists, np.append(order, -1)[found], -1)
    return links, exists & (ordered[found + 1] == wanted) & (parallel is None)
