"""The least cost from states to a goal, by Dijkstra's search, aimed at one origin by landmarks.

If the costs to and from a few far-flung *landmarks* are known, the triangle inequality gives a
floor under the cost between any two states (Goldberg and Harrelson, 2005). A search that adds that
floor to its keys keeps to a narrow corridor, and is still exact.
"""

import heapq
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

from ulterior.core.native.jit import inner, lean
from ulterior.core.types import Floats, Ints
from ulterior.routes.engine.graph import Graph
from ulterior.routes.engine.journeys import NONE

_MOST_LANDMARKS, _GOALS_FOR_A_LANDMARK = 8, 8
_UNREACHED = 1e30  # Finite, so that two of them cancel.


class Arcs(NamedTuple):
    """The arcs, which are in order of their tails; `into` lists them in order of their heads.

    Attributes:
        bearings: For each state, its cost from each landmark and minus its cost to each. No entry
            rises by more than an arc's cost along that arc.
    """

    start: Ints
    tails: Ints
    heads: Ints
    costs: Floats
    passes: Ints
    into_start: Ints
    into: Ints
    bearings: Floats


class BestWays(NamedTuple):
    """For each state, the least cost to the goal that is known, and the arc that begins it."""

    remaining: Floats
    best_arc: Ints


def bearings_of(graph: Graph, costs: Floats, goals: Ints) -> Floats:
    """Return `Arcs.bearings`, with as many landmarks as these goals' searches will repay."""
    goals = np.unique(goals)
    count = min(len(goals) // _GOALS_FOR_A_LANDMARK, _MOST_LANDMARKS)
    if count == 0:
        return np.empty((graph.n_states, 0))
    shape = graph.n_states, graph.n_states
    forward = sparse.csr_array((costs, graph.heads, graph.arc_start), shape)
    backward, bearings = forward.T.tocsr(), np.empty((graph.n_states, 2 * count))
    # Each landmark is the state that is farthest from those before it, and leads somewhere.
    goes_on = np.bincount(graph.tails, np.isfinite(costs), graph.n_states) > 0
    apart = csgraph.dijkstra(backward, indices=goals[0])
    for at in range(count):
        landmark = np.where(np.isfinite(apart) & goes_on, apart, -1).argmax()
        away, back = (csgraph.dijkstra(arcs, indices=landmark) for arcs in (forward, backward))
        bearings[:, 2 * at], bearings[:, 2 * at + 1] = away, -back
        apart = np.minimum(apart, away) if at else np.where(np.isfinite(away), away, apart)
    return bearings.clip(-_UNREACHED, _UNREACHED)


@lean
def _least_cost(bearings: Floats, origin: int, state: int) -> float:
    floor = 0.0
    for column in range(bearings.shape[1] if origin != NONE else 0):
        floor = max(floor, bearings[state, column] - bearings[origin, column])
    return floor


@inner
def grow_tree(
    arcs: Arcs, tree: BestWays, goal: int, destination: int, origin: int, slack: float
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
                key = total + _least_cost(arcs.bearings, origin, tail)
                heapq.heappush(frontier, (key, total, tail))
    return np.inf, work
