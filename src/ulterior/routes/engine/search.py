"""The k most likely routes of a journey, loops included.

A search from the destination gives the best way on from every state. Any other route is a
series of *sidetracks* from that tree, each with a known extra cost (Eppstein, 1998), so routes can
be listed in order: each one found offers every sidetrack that leaves it after its own last.

The search is A*. If the costs to and from a few far-flung *landmarks* are known, the triangle
inequality gives a floor under the cost between any two states (Goldberg and Harrelson, 2005). A
search that adds that floor to its keys keeps to a narrow corridor, and is still exact.
"""

import heapq
from typing import NamedTuple

import numpy as np
from scipy.sparse import csgraph

from ulterior.core.native.extended import to_logs
from ulterior.core.native.jit import inner, kernel, lean
from ulterior.core.types import Floats, Ints
from ulterior.routes.engine.elimination import DESTINATION
from ulterior.routes.engine.graph import Graph
from ulterior.routes.engine.journeys import NONE, Journeys
from ulterior.routes.engine.paths import Paths, find_paths

_MOST_LANDMARKS, _GOALS_FOR_A_LANDMARK = 8, 8
_STATES_CLEARED_IN_A_STEP = 1000
_UNREACHED = 1e30  # Finite, so that two of them cancel.


class _Arcs(NamedTuple):
    """The arcs, which are in order of their tails; `into` lists them in order of their heads.

    Attributes:
        potentials: For each state, its cost from each landmark and minus its cost to each. No
            entry rises by more than an arc's cost along that arc.
    """

    start: Ints
    tails: Ints
    heads: Ints
    costs: Floats
    passes: Ints
    into_start: Ints
    into: Ints
    potentials: Floats


def best_paths(journeys: Journeys, rewards: Floats, k: int) -> Paths:
    """Return each journey's `k` best paths, best first, or as many as there are."""
    graph, costs = journeys.graph, _costs(journeys, rewards)
    arcs = _arcs_of(graph, costs, journeys.arc_passes, journeys.goals)
    return find_paths("Finding routes", journeys, lambda _, *at: Paths(*_list_routes(arcs, k, *at)))


def rehearse() -> None:
    """Compile the kernel, by searching a graph of one state."""
    none = np.zeros(0, np.int64)
    _list_routes(_arcs_of(Graph(1, none, none), np.zeros(0), none, none), 1, none, none, none)


def _arcs_of(graph: Graph, costs: Floats, passes: Ints, goals: Ints) -> _Arcs:
    tails, heads, passes = (np.asarray(x, np.int32) for x in (graph.tails, graph.heads, passes))
    potentials = _potentials(graph, costs, goals)
    return _Arcs(graph.arc_start, tails, heads, costs, passes, *graph.into, potentials)


def _costs(journeys: Journeys, rewards: Floats) -> Floats:
    """Return costs that are never negative, and that rank a journey's routes as `rewards` do.

    With u = log Σ_d Z[·, d], no arc has reward + u[head] above u[tail], and along a route u
    cancels.
    """
    if (rewards <= 0).all():
        return -rewards
    graph, costs = journeys.graph, np.where(journeys.sums.useful, -rewards, np.inf)
    if (costs >= 0).all():
        return costs
    factors = journeys.sums.factors(rewards)
    totals = np.ones((1, graph.n_states), factors.kind)
    factors.solve(DESTINATION, totals)
    logs = to_logs(totals[0])[graph.plan.rank]
    return np.maximum(costs + logs[graph.tails] - logs[graph.heads], 0)


@kernel
def _list_routes(
    arcs: _Arcs, k: int, starts: Ints, goals: Ints, destinations: Ints
) -> tuple[Ints, Ints, Ints]:
    """Return each route's journey, where its arcs start, and the arcs. Equal goals are adjacent."""
    n_states = len(arcs.start) - 1
    # For each state, the least cost to the goal that is known, and the arc that begins it.
    tree = remaining, _ = np.empty(n_states), np.empty(n_states, np.int64)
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
                reach, work = _grow_tree(arcs, tree, goal, destination, aim, slack)
                spent += work + n_states // _STATES_CLEARED_IN_A_STEP
            last = _append_routes(arcs, tree, origin, goal, destination, k, start, taken)
            if last <= reach:
                break
            # A better route may lie beyond the tree, but none that is worse than the last.
            slack = max(last - remaining[origin], 2 * slack) + 1e-9 * last
            while len(start) > len(served) + 1:
                start.pop()
            while len(taken) > start[-1]:
                taken.pop()
        while len(served) + 1 < len(start):
            served.append(journey)
    return np.array(served), np.array(start), np.array(taken)


@inner
def _append_routes(
    arcs: _Arcs,
    tree: tuple[Floats, Ints],
    origin: int,
    goal: int,
    destination: int,
    k: int,
    start: list[int],
    taken: list[int],
) -> float:
    """Append the `k` best routes in `tree`. Return the last one's cost, or ∞ if it has fewer."""
    remaining, best_arc = tree
    # An offer is a cost, a stretch of `taken` to follow, and then a sidetrack.
    offers, cost = [(remaining[origin], 0, 0, NONE)], np.inf
    for rank in range(k):
        if not offers or offers[0][0] == np.inf:
            return np.inf
        cost, first, end, sidetrack = heapq.heappop(offers)
        state = origin
        for step in range(first, end):
            taken.append(taken[step])
        if sidetrack != NONE:
            taken.append(sidetrack)
            state = arcs.heads[sidetrack]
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


def _potentials(graph: Graph, costs: Floats, goals: Ints) -> Floats:
    """Return `_Arcs.potentials`, with as many landmarks as these goals' searches will repay."""
    goals = np.unique(goals)
    count = min(len(goals) // _GOALS_FOR_A_LANDMARK, _MOST_LANDMARKS)
    if count == 0:
        return np.empty((graph.n_states, 0))
    forward = graph.matrix(costs)
    backward, potentials = forward.T.tocsr(), np.empty((graph.n_states, 2 * count))
    # Each landmark is the state that is farthest from those before it, and leads somewhere.
    goes_on = np.bincount(graph.tails, np.isfinite(costs), graph.n_states) > 0
    apart = csgraph.dijkstra(backward, indices=goals[0])
    for at in range(count):
        landmark = np.where(np.isfinite(apart) & goes_on, apart, -1).argmax()
        away, back = (csgraph.dijkstra(arcs, indices=landmark) for arcs in (forward, backward))
        potentials[:, 2 * at], potentials[:, 2 * at + 1] = away, -back
        apart = np.minimum(apart, away) if at else np.where(np.isfinite(away), away, apart)
    return potentials.clip(-_UNREACHED, _UNREACHED)


@lean
def _least_cost(potentials: Floats, origin: int, state: int) -> float:
    floor = 0.0
    for column in range(potentials.shape[1] if origin != NONE else 0):
        floor = max(floor, potentials[state, column] - potentials[origin, column])
    return floor


@inner
def _grow_tree(
    arcs: _Arcs, tree: tuple[Floats, Ints], goal: int, destination: int, origin: int, slack: float
) -> tuple[float, int]:
    """Fill in `tree` for every route from `origin` that is within `slack` of the best.

    With `NONE` for the origin, fill in all of it.

    Returns:
        The cost up to which the tree holds every route from the origin, and the work done.
    """
    remaining, best_arc = tree
    remaining.fill(np.inf)
    remaining[goal], best_arc[goal] = 0, NONE
    frontier, work = [(0.0, 0.0, goal)], 0
    while frontier:
        key, cost, state = heapq.heappop(frontier)
        if origin != NONE and key >= remaining[origin] + slack:
            return key, work
        if cost > remaining[state]:
            continue
        work += 1
        for entry in range(arcs.into_start[state], arcs.into_start[state + 1]):
            arc = arcs.into[entry]
            tail, total = arcs.tails[arc] + 0, cost + arcs.costs[arc]
            if total < remaining[tail] and arcs.passes[arc] != destination:
                remaining[tail], best_arc[tail] = total, arc
                key = total + _least_cost(arcs.potentials, origin, tail)
                heapq.heappush(frontier, (key, total, tail))
    return np.inf, work
