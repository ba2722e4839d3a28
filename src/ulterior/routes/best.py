"""The k most likely routes of a journey, loops included.

Dijkstra's search from the destination gives the best way on from every state. Any other route is a
series of *detours* from that tree, each with a known extra cost, so routes can be listed in order:
each one found offers every detour that leaves it after its own last.
"""

import heapq
from typing import NamedTuple

import numpy as np

from ulterior.core.arrays import grouped
from ulterior.core.jit import inner, kernel
from ulterior.core.types import Floats, Ints
from ulterior.routes.arithmetic import to_logs
from ulterior.routes.elimination import DESTINATION
from ulterior.routes.journeys import NONE, Journeys
from ulterior.routes.paths import Paths, check_room, find_paths


class _Arcs(NamedTuple):
    """The arcs, which are in order of their tails; `into` lists them in order of their heads."""

    start: Ints
    tails: Ints
    heads: Ints
    costs: Floats
    passes: Ints
    into_start: Ints
    into: Ints


def best_paths(journeys: Journeys, rewards: Floats, k: int) -> Paths:
    """Return each journey's `k` best paths, best first, or as many as there are."""
    check_room(k * len(journeys.goals))
    graph, costs = journeys.graph, _costs(journeys, rewards)
    into = grouped(graph.heads, graph.n_states)
    arcs = _Arcs(graph.arc_start, graph.tails, graph.heads, costs, journeys.arc_passes, *into)
    ends = np.array([journeys.starts, journeys.goals, journeys.destinations], np.int64)

    def find(_: int, batch: Ints) -> Paths:
        starts, goals, places = ends.take(batch, axis=1)
        served, start, taken = _list_routes(arcs, starts, goals, places, k)
        return Paths(batch[served], start, taken)

    return find_paths("Finding routes", journeys, np.arange(ends.shape[1]), find)


def _costs(journeys: Journeys, rewards: Floats) -> Floats:
    """Return costs that are never negative, and that rank a journey's routes as `rewards` do.

    With u = log Σ_d Z[·, d], no arc has reward + u[head] above u[tail], and along a route u
    cancels.
    """
    graph, costs = journeys.graph, np.where(journeys.sums.useful, -rewards, np.inf)
    if (costs >= 0).all():
        return costs
    factors = journeys.sums.factors(rewards)
    totals = np.ones((1, graph.n_states), factors.kind)
    factors.solve(DESTINATION, totals)
    potential = to_logs(totals[0])[graph.plan.rank]
    return np.maximum(costs + potential[graph.tails] - potential[graph.heads], 0)


@kernel
def _list_routes(
    arcs: _Arcs, starts: Ints, goals: Ints, destinations: Ints, k: int
) -> tuple[Ints, Ints, Ints]:
    """Return each route's journey, where its arcs start, and the arcs. Equal goals are adjacent."""
    remaining, best_arc = np.empty(len(arcs.start) - 1), np.empty(len(arcs.start) - 1, np.int64)
    served, start, taken = [0][:0], [0], [0][:0]
    for journey, goal in enumerate(goals):
        if journey == 0 or goal != goals[journey - 1]:
            # The best route needs the tree only as far as its origin; detours may go anywhere.
            needed = starts[goals == goal] if k == 1 else np.arange(len(remaining))
            _grow_tree(arcs, goal, destinations[journey], needed, remaining, best_arc)
        # An offer is an extra cost, a stretch of `taken` to follow, and then a detour.
        offers = [(remaining[starts[journey]], 0, 0, NONE)]
        for rank in range(k):
            if not offers or offers[0][0] == np.inf:
                break
            cost, first, end, detour = heapq.heappop(offers)
            state = starts[journey]
            for step in range(first, end):
                taken.append(taken[step])
            if detour != NONE:
                taken.append(detour)
                state = arcs.heads[detour]
            while True:
                for arc in range(arcs.start[state], arcs.start[state + 1] * (rank + 1 < k)):
                    if arc != best_arc[state] and arcs.passes[arc] != destinations[journey]:
                        extra = arcs.costs[arc] + remaining[arcs.heads[arc]] - remaining[state]
                        heapq.heappush(offers, (cost + extra, start[-1], len(taken), arc))
                if state == goal:
                    break
                taken.append(best_arc[state])
                state = arcs.heads[best_arc[state]]
            served.append(journey)
            start.append(len(taken))
    return np.array(served), np.array(start), np.array(taken)


@inner
def _grow_tree(
    arcs: _Arcs, goal: int, destination: int, needed: Ints, remaining: Floats, best_arc: Ints
) -> None:
    """Set the least cost to `goal`, and the arc to take, until all `needed` states have theirs."""
    remaining.fill(np.inf)
    remaining[goal], best_arc[goal] = 0, NONE
    frontier, n_known = [(0.0, goal)], 0
    while frontier and n_known < len(needed):
        cost, state = heapq.heappop(frontier)
        while n_known < len(needed) and remaining[needed[n_known]] <= cost:
            n_known += 1
        if cost > remaining[state]:
            continue
        for entry in range(arcs.into_start[state], arcs.into_start[state + 1]):
            arc = arcs.into[entry]
            tail = arcs.tails[arc]
            if cost + arcs.costs[arc] < remaining[tail] and arcs.passes[arc] != destination:
                remaining[tail], best_arc[tail] = cost + arcs.costs[arc], arc
                heapq.heappush(frontier, (remaining[tail], tail + 0))
