"""Turns journeys on a network into pairs of states in a graph, and explains a sum that diverges.

If turns matter, a state is a link and an arc is a turn. Otherwise a state is a node and an arc is
a link, which makes a far smaller graph. An origin or a destination of the other kind gets a state
of its own: a *source* or a *sink*. With offsets for `stretches`, a link has a further state for
each context in which it is driven, and every destination is a sink.
"""

import copy
from functools import cached_property
from typing import NamedTuple, TypeAlias

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph
from scipy.sparse.linalg import splu

from ulterior.core.arrays import members, positions_in, segment_of
from ulterior.core.text import listing, number
from ulterior.core.types import Bools, Floats, Ints, Sparse
from ulterior.routes.engine.graph import Graph
from ulterior.routes.engine.sums import RouteSums
from ulterior.routes.features import FeatureMatrices
from ulterior.routes.network import Network, Place
from ulterior.routes.stretches import Stretches
from ulterior.routes.trips import Ends

NONE = -1

_LEAST_LOOP = 1e-12  # Where loops are rarer than this, rounding hides them beside staying.
_POWER_ITERATIONS, _LARGEST_REWARD, _FREE = 200, 300.0, -1e-6

MEND_A_FREE_LOOP = (
    "If a node on it stands for a zone, mark it is_centroid in the nodes table, so that no route "
    "passes through it. Otherwise correct those links' attributes, or remove one of the links."
)


class Journeys:
    """The sums over routes between given origins and destinations, as indices into a network.

    Attributes:
        graph: The graph of states.
        arc_links, arc_turns: The link that each arc enters, and the turn that it makes; or `NONE`.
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
        self.network, self.ends, self.features = network, ends, features
        self.origins, self.destinations = origins, destinations
        by_turn = features.turns is not None or network.given_turns is not None
        state: Place = "link" if by_turn else "node"
        stretches = features.stretches
        has_sinks = ends.destination != state or stretches is not None
        sinks = np.unique(destinations if has_sinks else destinations[:0])
        sources = np.unique(origins if ends.origin != state else origins[:0])
        if ends.first_arrival and not by_turn:
            sources = np.union1d(sources, sinks)
        self._state, self._sources = state, sources
        arcs = _arcs(network, _States(state, sources, sinks, ends.destination, stretches))
        self.graph, self.arc_links, self.arc_turns = arcs
        self._n_own = self.graph.n_states - len(sources) - len(sinks)
        self.starts, self.goals = origins, destinations
        if ends.origin != state:
            self.starts = self._n_own + np.searchsorted(sources, origins)
        if has_sinks:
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

        links, turns, stretches = self.features
        design = rows(links, self.arc_links)
        if stretches is not None:
            left = np.where(self.arc_turns == NONE, NONE, self.graph.tails)
            design += stretches.earned(
                stretches.completed(self.network, left, self.arc_links), links.shape[1]
            )
        return design if turns is None else design + rows(turns, self.arc_turns)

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
        if self._state == "link":
            left = self.network.turns[0, self.arc_turns[turning := self.arc_turns != NONE]]
            passes[turning] = _arrivals(self.network, self.ends.destination, left)
            return passes
        if self.ends.destination == "node":
            return np.where(tails < n_own, tails, passes)
        passes[:] = self.arc_links
        passes[tails >= n_own] = self._sources[tails[tails >= n_own] - n_own]
        return np.where(heads < n_own, passes, NONE)

    def between(self, starts: Ints, goals: Ints) -> "Journeys":
        """Return other journeys on the same graph, by their states. They may pass their goals."""
        other = copy.copy(self)
        other.origins = other.starts = starts
        other.destinations = other.goals = goals
        other.sums = RouteSums(self.graph, starts, goals)
        return other

    def only(self, which: Ints) -> "Journeys":
        """Return some of these journeys, on the same graph and with the same `design`."""
        _ = self.design, self.arc_passes
        other = copy.copy(self)
        for name in "origins", "destinations", "starts", "goals":
            vars(other)[name] = vars(self)[name][which]
        for name in "sums", "stays", "_first_arrivals":
            vars(other).pop(name, None)
        return other

    def values(self, rewards: Floats) -> Floats:
        """Return each journey's value function log Z, its logsum, given each arc's reward."""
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
    def _first_arrivals(self) -> "_FirstArrivals":
        places, first, which = np.unique(self.destinations, return_index=True, return_inverse=True)
        start: Ints = np.arange(len(places) + 1)
        entered = left = self.goals[first]
        if self._state == "link" and entered[0] >= self._n_own:
            into_start, into = self.graph.into
            tails = self.graph.tails[into]
            own = np.flatnonzero(tails < self._n_own)  # A source may lead straight to a sink too.
            start, doors = members(np.searchsorted(own, into_start), entered)
            entered = left = tails[own[doors]]
        elif self._state != self.ends.destination:
            left = self._n_own + np.searchsorted(self._sources, places)
        return _FirstArrivals(start, entered, left, self.starts, which)


class _States(NamedTuple):
    """What a graph's states stand for. They are its own, then the `sources`, then the `sinks`."""

    own: Place
    sources: Ints
    sinks: Ints
    destination: Place = "link"
    stretches: Stretches | None = None


_ArcGroups: TypeAlias = list[tuple[Ints, Ints, Ints | int, Ints | int]]
"""Groups of arcs: their tails, their heads, the links that they enter, and their turns."""


def turn_graph(network: Network) -> Graph:
    """Return the graph whose states are the links, and whose arcs are the turns, in order."""
    return _arcs(network, _States("link", np.zeros(0, np.int64), np.zeros(0, np.int64)))[0]


def _arcs(network: Network, states: _States) -> tuple[Graph, Ints, Ints]:
    """Return the graph of states, and its arcs' links and turns. It is kept, with its ordering."""
    own, sources, sinks, destination, stretches = states
    shape = sources, sinks, *(() if stretches is None else (stretches.before, stretches.links))
    key = own, destination, *(array.tobytes() for array in shape)
    arcs: tuple[Graph, Ints, Ints] | None = network.graphs.get(key)
    if arcs is None:
        n_own = len(network.labels(own)) + (0 if stretches is None else len(stretches.contexts))
        source, sink = np.split(n_own + np.arange(len(sources) + len(sinks)), [len(sources)])
        groups = (_between_links if own == "link" else _between_nodes)(
            network, states, source, sink
        )
        if own != destination:  # A journey may be there already.
            _, as_source, as_sink = np.intersect1d(sources, sinks, return_indices=True)
            groups.append((source[as_source], sink[as_sink], NONE, NONE))
        table = np.hstack([np.array(np.broadcast_arrays(*group), np.int32) for group in groups])
        tails, heads, links, turns = table.take(np.argsort(table[0], kind="stable"), axis=1)
        arcs = Graph(n_own + len(sources) + len(sinks), tails, heads), links, turns
        network.graphs.clear()
        network.graphs[key] = arcs
    return arcs


def _between_links(network: Network, states: _States, source: Ints, sink: Ints) -> _ArcGroups:
    links: Ints
    if (stretches := states.stretches) is None:
        links, turns = np.arange(len(network.links)), np.arange(network.turns.shape[1])
        groups: _ArcGroups = [(network.turns[0], network.turns[1], network.turns[1], turns)]
    else:
        links, groups = stretches.state_links(network), [stretches.moves(network)]
    if len(source):
        leaving = positions_in(states.sources, network.link_ends("A node origin")[0])
        first = np.flatnonzero(leaving >= 0)
        groups.append((source[leaving[first]], first, first, NONE))
    if len(sink):
        arriving = positions_in(states.sinks, _arrivals(network, states.destination, links))
        last = np.flatnonzero(arriving >= 0)
        groups.append((last, sink[arriving[last]], NONE, NONE))
    return groups


def _between_nodes(network: Network, states: _States, source: Ints, sink: Ints) -> _ArcGroups:
    tails, heads = network.link_ends("A node origin or destination")
    return [
        (tails, heads, np.arange(len(tails)), NONE),
        (source, heads[states.sources], NONE, NONE),
        (tails[states.sinks], sink, states.sinks, NONE),
    ]


def _arrivals(network: Network, destination: Place, links: Ints) -> Ints:
    """Return the destination that each link reaches: itself, or its last node."""
    return links if destination == "link" else network.link_ends("A node destination")[1][links]


class _FirstArrivals:
    """The values of routes that end on first reaching their destination, from log Z of `pairs`.

    A destination is reached through its *doors*: the states that lead to its sink, where turns
    matter, and otherwise just itself. Any route to a door is a first passage to some door and then
    a route between doors, so Z[o, doors] = F[o, doors] Z[doors, doors], and the sum wanted is that
    of F's row. With one door, that is Z[o, d] / Z[d, d].

    Destination d has the doors `start[d]` to `start[d + 1]`, as the states `entered` and `left`.
    """

    def __init__(self, start: Ints, entered: Ints, left: Ints, origins: Ints, goals: Ints) -> None:
        offsets, self._door = members(start, goals)
        self._journey, self._n_journeys = segment_of(offsets), len(origins)
        offsets, after = members(start, segment_of(start))
        self._between, self._n_doors = (segment_of(offsets), after), len(entered)
        firsts = np.append(origins[self._journey], left[self._between[0]])
        self.pairs = firsts, entered[np.append(self._door, after)]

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


def divergence(journeys: Journeys, rewards: Floats) -> str:
    """Return why the sums diverge at these rewards of the arcs, and what would mend that.

    It never suggests a cost for every link. One that is just enough to make the sums converge
    leaves the loop nearly free, so that traffic goes round and round it.
    """
    loop, reward = worst_loop(journeys, rewards)
    if reward > _FREE:
        gain = f"earns {number(reward, 3)}" if reward > -_FREE else "costs nothing"
        signs = " Check the signs of the weights." * (reward > -_FREE)
        return f"The sum over routes diverges: going round {loop} {gain}.{signs} {MEND_A_FREE_LOOP}"
    return (
        "The sum over routes diverges: routes with loops multiply faster than their cost grows, "
        f"most of all around {loop}, which costs only {number(-reward, 3)}. Check that the weights "
        "suit the attributes' units, and that any zone's node is marked is_centroid in the nodes "
        "table; or fit the weights to trips on this network."
    )


def worst_loop(journeys: Journeys, rewards: Floats) -> tuple[str, float]:
    """Return the loop that is nearest to diverging, or furthest past it, and its reward."""
    arcs, network = _worst_cycle(journeys, rewards), journeys.network
    links = journeys.arc_links[arcs]
    loop = f"the loop of link{'s' * (len(links) > 1)} {_named(network.links.values[links])}"
    if network.nodes is not None and network.heads is not None:
        nodes = _named(network.nodes.values[network.heads[links]])
        loop += f" (through node{'s' * (len(links) > 1)} {nodes})"
    return loop, float(rewards[arcs].sum())


def _named(labels: np.ndarray) -> str:
    return listing(map(repr, labels.tolist()), 8)


def _worst_cycle(journeys: Journeys, rewards: Floats) -> Ints:
    """Return the arcs of the cycle that endless routes are drawn to.

    Power iteration finds the leading eigenvector of M, which is what grows without limit. The
    likeliest arc under it is then followed until a state repeats.
    """
    graph = journeys.graph
    live = np.flatnonzero(journeys.sums.useful & (rewards > -np.inf))

    def matrix(arcs: Ints) -> sparse.csr_array:
        weights = np.exp(np.clip(rewards[arcs], -_LARGEST_REWARD, _LARGEST_REWARD))
        places = graph.tails[arcs], graph.heads[arcs]
        return sparse.csr_array((weights, places), (graph.n_states, graph.n_states))

    part = csgraph.connected_components(matrix(live), connection="strong")[1]
    live = live[part[graph.tails[live]] == part[graph.heads[live]]]
    moves, worth = matrix(live), np.ones(graph.n_states)
    for _ in range(_POWER_ITERATIONS):
        worth += moves @ worth
        worth /= worth.max()
    scores = np.full(len(rewards), -np.inf)
    scores[live] = rewards[live] + np.log(np.maximum(worth[graph.heads[live]], 1e-300))
    state, taken = graph.tails[live[worth[graph.tails[live]].argmax()]], dict[int, int]()
    while state not in taken:
        first, end = graph.arc_start[state : state + 2]
        taken[state] = first + scores[first:end].argmax()
        state = graph.heads[taken[state]]
    return np.array(list(taken.values())[list(taken).index(state) :])
