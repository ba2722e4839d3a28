"""The k most likely routes of a journey, loops included.

Dijkstra's search from the destination gives the best way on from every state. Any other route is a
series of *detours* from that tree, each with a known extra cost, so routes can be listed in order:
each one found offers every detour that leaves it after its own last.
"""

import heapq
import itertools

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

from ulterior.core.arrays import offsets_of
from ulterior.core.progress import report
from ulterior.core.types import Floats, Ints
from ulterior.routes.arithmetic import to_logs
from ulterior.routes.elimination import DESTINATION
from ulterior.routes.graph import Graph
from ulterior.routes.journeys import Journeys


def best_routes(journeys: Journeys, rewards: Floats, k: int) -> list[list[Ints]]:
    """Return, for each journey, the arcs of its `k` best routes."""
    graph, costs = journeys.graph, _costs(journeys, rewards)
    by_head = np.argsort(graph.heads, kind="stable")
    backwards = graph.tails[by_head], offsets_of(np.bincount(graph.heads, minlength=graph.n_states))
    found: list[list[Ints]] = [[] for _ in journeys.goals]
    goal = None
    for done, journey in enumerate(np.argsort(journeys.goals).tolist()):
        if journeys.goals[journey] != goal:
            report("Finding routes", fraction=done / len(found))
            goal, usable = journeys.goals[journey], costs
            if journeys.ends.first_arrival:
                usable = np.where(journeys.arcs_past(journey), np.inf, costs)
            arcs = sparse.csr_array((usable[by_head], *backwards), (graph.n_states,) * 2)
            tree = _BestWays(graph, usable, *csgraph.dijkstra(arcs, True, goal, True))
        found[journey] = tree.routes_from(journeys.starts[journey], k)
    return found


def _costs(journeys: Journeys, rewards: Floats) -> Floats:
    """Return costs that are never negative, and that rank a journey's routes as `rewards` do.

    With u = log Σ_d Z[·, d], no arc has reward + u[head] above u[tail], and u cancels along a route.
    """
    graph, costs = journeys.graph, np.where(journeys.sums.useful, -rewards, np.inf)
    if (costs >= 0).all():
        return costs
    factors = journeys.sums.factors(rewards)
    totals = np.ones((1, graph.n_states), factors.kind)
    factors.solve(DESTINATION, totals)
    potential = to_logs(totals[0])[graph.plan.rank]
    return np.maximum(costs + potential[graph.tails] - potential[graph.heads], 0)


class _BestWays:
    """The best way from every state to one goal."""

    def __init__(self, graph: Graph, costs: Floats, remaining: Floats, following: Ints) -> None:
        self._graph, self._costs, self._remaining = graph, costs, remaining
        on_tree = graph.heads == following[graph.tails]
        on_tree &= costs + remaining[graph.heads] <= remaining[graph.tails]  # Of parallel arcs.
        self._best_arc = np.full(graph.n_states, -1)
        self._best_arc[graph.tails[on_tree]] = np.flatnonzero(on_tree)

    def routes_from(self, start: int, k: int) -> list[Ints]:
        routes: list[Ints] = []
        order = itertools.count()  # Breaks ties.
        # An offer is its extra cost, and a route to follow for some arcs before taking a detour.
        offers: list[tuple[float, int, list[int], int, int]] = []
        extra, arcs, state = 0.0, [], start
        while True:
            fixed = len(arcs)
            states = [state]
            while (arc := self._best_arc.item(states[-1])) >= 0:
                arcs.append(arc)
                states.append(self._graph.heads.item(arc))
            routes.append(np.array(arcs, np.int64))
            if len(routes) == k:
                return routes
            for kept, state in enumerate(states, fixed):
                for cost, detour in self._detours(state):
                    heapq.heappush(offers, (extra + cost, next(order), arcs, kept, detour))
            if not offers:
                return routes
            extra, _, arcs, kept, detour = heapq.heappop(offers)
            arcs, state = [*arcs[:kept], detour], self._graph.heads.item(detour)

    def _detours(self, state: int) -> list[tuple[float, int]]:
        graph, remaining = self._graph, self._remaining
        return [
            (cost - remaining.item(state), arc)
            for arc in range(graph.arc_start[state], graph.arc_start[state + 1])
            if arc != self._best_arc.item(state)
            and (cost := self._costs.item(arc) + remaining.item(graph.heads.item(arc))) < np.inf
        ]
