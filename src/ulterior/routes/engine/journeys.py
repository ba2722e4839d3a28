"""Turns journeys on a network into pairs of states in a graph.

If turns matter, a state is a link and an arc is a turn. Otherwise a state is a node and an arc is
a link, which makes a far smaller graph. An origin or a destination of the other kind gets a state
of its own: a *source* or a *sink*.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import sparse

from ulterior.core.archive.file import Saveable
from ulterior.core.arrays import grouped, members, positions_in, segment_of
from ulterior.core.checks import check_choice
from ulterior.core.types import Bools, Floats, Ints, Sparse
from ulterior.routes.engine.arrivals import Doors, FirstArrivals
from ulterior.routes.engine.graph import Graph
from ulterior.routes.engine.sums import RouteSums
from ulterior.routes.features import FeatureMatrices
from ulterior.routes.network import Network, Place
from ulterior.routes.trips import Trips

NONE = -1

_LEAST_LOOP = 1e-12  # Where loops are rarer than this, rounding hides them beside staying.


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

    def features_of(self, trips: Trips, features: FeatureMatrices) -> Sparse:
        """Return the sum of the features that each trip earns: a sparse row for each."""

        def summed(steps: Bools, rows: Ints, matrix: Sparse) -> Sparse:
            start = trips.start - np.arange(len(trips) + 1) * (not steps[0])
            shape = len(trips), matrix.shape[0]
            return sparse.csr_array((np.ones(len(rows)), rows, start), shape) @ matrix

        later = ~trips.is_first
        chosen = later | (self.origin == "node")
        earned = summed(chosen, trips.links[chosen], features.links)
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


class _Arcs(NamedTuple):
    graph: Graph
    links: Ints
    turns: Ints


class Journeys:
    """The sums over routes between given origins and destinations, as indices into a network.

    Attributes:
        graph: The graph of states.
        arc_links: The link that each arc enters, or `NONE`.
        starts, goals: Each journey's first and last state.
    """

    def __init__(
        self,
        network: Network,
        features: FeatureMatrices,
        ends: Ends,
        origins: Ints,
        destinations: Ints,
    ) -> None:
        self.network, self.ends, self._features = network, ends, features
        self.origins, self.destinations = origins, destinations
        by_turn = features.turns is not None or network.given_turns is not None
        state: Place = "link" if by_turn else "node"
        sinks = np.unique(destinations if ends.destination != state else destinations[:0])
        sources = np.unique(origins if ends.origin != state else origins[:0])
        if ends.first_arrival and not by_turn:
            sources = np.union1d(sources, sinks)
        self._state, self._sources, self._n_own = state, sources, len(network.labels(state))
        self.graph, self.arc_links, self._arc_turns = _arcs(network, state, sources, sinks)
        self.starts, self.goals = origins, destinations
        if ends.origin != state:
            self.starts = self._n_own + np.searchsorted(sources, origins)
        if ends.destination != state:
            self.goals = self._n_own + len(sources) + np.searchsorted(sinks, destinations)

    @cached_property
    def sums(self) -> RouteSums:
        if not self.ends.first_arrival:
            return RouteSums(self.graph, self.starts, self.goals)
        more = self._first_arrivals.pairs
        return RouteSums(self.graph, *map(np.append, (self.starts, self.goals), more))

    @cached_property
    def design(self) -> Sparse:
        """Each arc's features."""

        def rows(matrix: Sparse, which: Ints) -> Sparse:
            nothing = sparse.csr_array((1, matrix.shape[1]))  # The last row, which `NONE` selects.
            return sparse.vstack([matrix, nothing], format="csr")[which]

        links, turns = self._features
        design = rows(links, self.arc_links)
        return design if turns is None else design + rows(turns, self._arc_turns)

    @cached_property
    def stays(self) -> Bools:
        """Which journeys lead from a node to the same node."""
        between_nodes = self.ends.origin == self.ends.destination == "node"
        return np.asarray(between_nodes & (self.origins == self.destinations))

    @cached_property
    def arc_passes(self) -> Ints:
        """The destination whose journeys may not take each arc, as it leads past it; or `NONE`."""
        tails, heads, n_own = self.graph.tails, self.graph.heads, self._n_own
        passes = np.full(len(tails), NONE)
        if not self.ends.first_arrival:
            return passes
        if self.ends.destination == self._state:
            return np.where(tails < n_own, tails, passes)
        if self._state == "link":
            turning = self._arc_turns != NONE
            passes[turning] = self.network.link_ends("A node destination")[1][tails[turning]]
            return passes
        passes[:] = self.arc_links
        passes[tails >= n_own] = self._sources[tails[tails >= n_own] - n_own]
        return np.where(heads < n_own, passes, NONE)

    def values(self, rewards: Floats) -> Floats:
        """Return each journey's log Z, its expected utility, given each arc's reward."""
        if self.ends.first_arrival:
            return self._on_first_arrival(rewards, np.zeros(len(self.starts)))[0]
        return self.sums.log_totals(rewards)

    def flows(self, rewards: Floats, counts: Floats) -> tuple[Floats, Floats]:
        """Return the `values`, and each arc's expected flow if `counts` make each journey."""
        if self.ends.first_arrival:
            values, counts = self._on_first_arrival(rewards, counts)
            return values, self.sums.flows(rewards, counts)[1]
        return self.sums.flows(rewards, counts)

    def of_trips(self, values: Floats) -> tuple[Floats, Floats]:
        """Return `values` given that some link is taken, and the factor on each journey's flow.

        A journey that `stays` may take none, but a trip that was observed always takes one.
        """
        given, factors = values.copy(), np.ones(len(values))
        circling = self.stays & (values > _LEAST_LOOP)
        going = -np.expm1(-values[circling])
        given[circling], factors[circling] = values[circling] + np.log(going), 1 / going
        return given, factors

    def _on_first_arrival(self, rewards: Floats, counts: Floats) -> tuple[Floats, Floats]:
        """Return the values, and the signed counts for `sums` that give their flows."""
        logs = self.sums.log_totals(rewards)[len(counts) :]
        values, gradient = self._first_arrivals.values(logs, np.where(self.stays, 0, counts))
        return np.where(self.stays, 0, values), np.append(np.zeros(len(counts)), gradient)

    @cached_property
    def _first_arrivals(self) -> FirstArrivals:
        places, first, which = np.unique(self.destinations, return_index=True, return_inverse=True)
        start: Ints = np.arange(len(places) + 1)
        entered = left = self.goals[first]
        if self._state == "link" and self.ends.destination == "node":
            heads = self.network.link_ends("A node destination")[1]
            into_start, into = grouped(heads, len(self.network.labels("node")))
            start, doors = members(into_start, places)
            entered = left = into[doors]
        elif self._state != self.ends.destination:
            left = self._n_own + np.searchsorted(self._sources, places)
        return FirstArrivals(Doors(start, entered, left), self.starts, which)


def _arcs(network: Network, state: Place, sources: Ints, sinks: Ints) -> _Arcs:
    """Return the graph of states, or the last one if it is the same: ordering one is slow."""
    key = state, sources.tobytes(), sinks.tobytes()
    if (arcs := network.graphs.get(key)) is None:
        n_own = len(network.labels(state))
        n_states = n_own + len(sources) + len(sinks)
        groups = _arc_groups(network, state, n_own, sources, sinks)
        table = np.hstack([np.array(np.broadcast_arrays(*group), np.int32) for group in groups])
        tails, heads, links, turns = table.take(np.argsort(table[0], kind="stable"), axis=1)
        arcs = _Arcs(Graph(n_states, tails, heads), links, turns)
        network.graphs.clear()
        network.graphs[key] = arcs
    return arcs


def _arc_groups(
    network: Network, state: Place, n_own: int, sources: Ints, sinks: Ints
) -> list[tuple[Ints, Ints, Ints | int, Ints | int]]:
    """Return groups of arcs: their tails, their heads, the links they enter, and their turns."""
    groups: list[tuple[Ints, Ints, Ints | int, Ints | int]] = []
    source, sink = n_own + np.arange(len(sources)), n_own + len(sources) + np.arange(len(sinks))
    if state == "link":
        before, after = network.turns
        groups.append((before, after, after, np.arange(len(before))))
        if not len(sources) + len(sinks):
            return groups
    tails, heads = network.link_ends("A node origin or destination")
    if state == "link":
        leaving, arriving = positions_in(sources, tails), positions_in(sinks, heads)
        first, last = np.flatnonzero(leaving >= 0), np.flatnonzero(arriving >= 0)
        groups.append((source[leaving[first]], first, first, NONE))
        groups.append((last, sink[arriving[last]], NONE, NONE))
    else:
        groups.append((tails, heads, np.arange(len(tails)), NONE))
        groups.append((source, heads[sources], NONE, NONE))
        groups.append((tails[sinks], sink, sinks, NONE))
    _, as_source, as_sink = np.intersect1d(sources, sinks, return_indices=True)
    return [*groups, (source[as_source], sink[as_sink], NONE, NONE)]  # Already there.
