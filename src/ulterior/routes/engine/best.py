"""The k most likely routes of a journey, loops included.

A search from the destination gives the best way on from every state. Any other route is a
series of *detours* from that tree, each with a known extra cost, so routes can be listed in order:
each one found offers every detour that leaves it after its own last.
"""

import heapq

import numpy as np

from ulterior.core.arrays import grouped
from ulterior.core.native.extended import to_logs
from ulterior.core.native.jit import inner, kernel
from ulterior.core.types import Floats, Ints
from ulterior.routes.engine.elimination import DESTINATION
from ulterior.routes.engine.journeys import NONE, Journeys
from ulterior.routes.engine.paths import Paths, check_room, find_paths
from ulterior.routes.engine.search import Arcs, BestWays, bearings_of, grow_tree

_STATES_CLEARED_IN_A_STEP = 1000


def best_paths(journeys: Journeys, rewards: Floats, k: int) -> Paths:
    """Return each journey's `k` best paths, best first, or as many as there are."""
    check_room(k * len(journeys.goals))
    graph, costs = journeys.graph, _costs(journeys, rewards)
    into = grouped(graph.heads, graph.n_states)
    bearings = bearings_of(graph, costs, journeys.goals)
    passes = journeys.arc_passes
    arcs = Arcs(graph.arc_start, graph.tails, graph.heads, costs, passes, *into, bearings)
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
    arcs: Arcs, starts: Ints, goals: Ints, destinations: Ints, k: int
) -> tuple[Ints, Ints, Ints]:
    """Return each route's journey, where its arcs start, and the arcs. Equal goals are adjacent."""
    n_states = len(arcs.start) - 1
    tree = BestWays(np.empty(n_states), np.empty(n_states, np.int64))
    served, start, taken = [0][:0], [0], [0][:0]
    spent, is_whole = 0, False
    for journey, goal in enumerate(goals):
        if journey and goal != goals[journey - 1]:
            spent, is_whole = 0, False
        origin, destination, slack = starts[journey], destinations[journey], 0.0
        while True:
            reach = np.inf
            if not is_whole:
                # Once the searches toward a goal have cost half a whole tree, grow that for all.
                is_whole = slack == np.inf or 2 * spent > n_states
                aim = NONE if is_whole else origin
                reach, work = grow_tree(arcs, tree, goal, destination, aim, slack)
                spent += work + n_states // _STATES_CLEARED_IN_A_STEP
            last = _append_routes(arcs, tree, origin, goal, destination, k, start, taken)
            if last <= reach:
                break
            # A better route may lie beyond the tree, but none that is worse than the last.
            slack = max(last - tree.remaining[origin], 2 * slack) + 1e-9 * last
            while len(start) > len(served) + 1:
                start.pop()
            while len(taken) > start[-1]:
                taken.pop()
        while len(served) + 1 < len(start):
            served.append(journey)
    return np.array(served), np.array(start), np.array(taken)


@inner
def _append_routes(
    arcs: Arcs,
    tree: BestWays,
    origin: int,
    goal: int,
    destination: int,
    k: int,
    start: list[int],
    taken: list[int],
) -> float:
    """Append the `k` best routes in `tree`. Return the last one's cost, or ∞ if it has fewer."""
    remaining, best_arc = tree
    # An offer is a cost, a stretch of `taken` to follow, and then a detour.
    offers, cost = [(remaining[origin], 0, 0, NONE)], np.inf
    for rank in range(k):
        if not offers or offers[0][0] == np.inf:
            return np.inf
        cost, first, end, detour = heapq.heappop(offers)
        state = origin
        for step in range(first, end):
            taken.append(taken[step])
        if detour != NONE:
            taken.append(detour)
            state = arcs.heads[detour]
        while True:
            for arc in range(arcs.start[state], arcs.start[state + 1] * (rank + 1 < k)):
                if arc != best_arc[state] and arcs.passes[arc] != destination:
                    extra = arcs.costs[arc] + remaining[arcs.heads[arc]] - remaining[state]
                    heapq.heappush(offers, (cost + extra, start[-1], len(taken), arc))
            if state == goal:
                break
            taken.append(best_arc[state])
            state = arcs.heads[best_arc[state]]
        start.append(len(taken))
    return cost
