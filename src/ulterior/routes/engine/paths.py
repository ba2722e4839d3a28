"""Routes as arcs of the graph of states, in batches that share destinations; and their sampling.

Sampling is exact. From state i toward destination d, the arc to j has probability
M[i, j] Z[j, d] / Z[i, d]. A whole column of Z would cost a pass over the network for each
destination. Instead, a supernode's part of the column is worked out when a route first comes near
it, which needs only its ancestors.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ulterior.core.arrays import members, offsets_of
from ulterior.core.native.extended import Numbers, as_float, over, plus, times
from ulterior.core.native.intrinsics import window
from ulterior.core.native.jit import kernel, lean_inner
from ulterior.core.progress import report
from ulterior.core.threads import map_threads
from ulterior.core.types import Bools, Floats, Ints
from ulterior.routes.engine.dense import dot
from ulterior.routes.engine.elimination import factors_of
from ulterior.routes.engine.graph import DivergenceError
from ulterior.routes.engine.journeys import NONE, Journeys
from ulterior.routes.engine.tree import Tree

_STATES_IN_A_BATCH, _FEWEST_GOALS, _MOST_JOURNEYS = 5_000_000, 8, 2_000
_LONGEST_ROUTE = 10_000_000


class Paths(NamedTuple):
    """Path p serves journey `journeys[p]`, by the arcs `arcs[start[p] : start[p + 1]]`."""

    journeys: Ints
    start: Ints
    arcs: Ints

    def links(self, journeys: Journeys) -> tuple[Ints, Ints]:
        """Return the same as links: where each route starts, and the links."""
        links, start = journeys.arc_links[self.arcs], self.start
        if journeys.ends.origin == "link":
            links = np.insert(links, start[:-1], journeys.origins[self.journeys])
            start = start + np.arange(len(start))
        real = links != NONE
        return offsets_of(real)[start], links[real]


def find_paths(task: str, journeys: Journeys, find: Callable[..., Paths], copies: int = 1) -> Paths:
    """Return the paths of every journey, in order, where each is asked for `copies` times.

    `find(number, starts, goals, destinations)` serves a batch, whose journeys it numbers from 0.
    """
    ends = np.array([journeys.starts, journeys.goals, journeys.destinations], np.int64)
    which = np.repeat(np.argsort(journeys.goals, kind="stable"), copies)
    goal_number = np.cumsum(np.diff(journeys.goals[which], prepend=NONE) != 0)
    most_goals = max(_STATES_IN_A_BATCH // journeys.graph.n_states, _FEWEST_GOALS)
    batch_of = goal_number // most_goals + np.arange(len(which)) // _MOST_JOURNEYS
    batches = np.split(which, np.flatnonzero(np.diff(batch_of)) + 1)

    def run(number: int) -> Paths:
        report(task, fraction=number / len(batches))
        paths = find(number, *ends.take(batches[number], axis=1))
        return paths._replace(journeys=batches[number][paths.journeys])

    return in_order(map_threads(run, range(len(batches))))[0]


def in_order(found: list[Paths]) -> tuple[Paths, Ints]:
    """Return all these paths in the order of their journeys, and where each one stood."""
    served = np.concatenate([paths.journeys for paths in found])
    order = np.argsort(served, kind="stable")
    lengths = np.concatenate([np.diff(paths.start) for paths in found])
    start, steps = members(offsets_of(lengths), order)
    return Paths(
        served[order], start, np.concatenate([paths.arcs for paths in found])[steps]
    ), order


class _Arcs(NamedTuple):
    """The graph's arcs, and where its states stand in the tree."""

    start: Ints
    heads: Ints
    weights: Numbers
    passes: Ints
    rank: Ints
    supernode_of: Ints


class _Column(NamedTuple):
    """Z[·, goal] in the supernodes that are `known`, and room to work out more."""

    totals: Numbers
    known: Bools
    pending: Ints
    scratch: Numbers


def sample_paths(
    journeys: Journeys, rewards: Floats, count: int, generator: np.random.Generator
) -> Paths:
    """Return `count` random paths for each journey."""
    graph, factors, plan = journeys.graph, journeys.sums.factors(rewards), journeys.graph.plan
    weights, passes = factors.weights, journeys.arc_passes
    arcs = _Arcs(graph.arc_start, graph.heads, weights, passes, plan.rank, plan.supernode_of)
    seed, n = int(generator.integers(2**63)), len(plan.tree.parent)

    def draw(number: int, starts: Ints, goals: Ints, places: Ints) -> Paths:
        totals, scratch = np.zeros((2, graph.n_states), factors.kind)
        column = _Column(totals, np.zeros(n, np.bool_), np.empty(n, np.int64), scratch)
        stream = np.random.default_rng([seed, number])
        start, taken = _walk(plan.tree, factors.values, arcs, column, starts, goals, places, stream)
        if len(start) <= len(starts):
            raise DivergenceError  # Or all but: a route passed `_LONGEST_ROUTE` links.
        return Paths(np.arange(len(starts)), start, taken)

    return find_paths("Sampling routes", journeys, draw, copies=count)


@kernel
def _walk(
    tree: Tree,
    factors: Numbers,
    arcs: _Arcs,
    column: _Column,
    starts: Ints,
    goals: Ints,
    destinations: Ints,
    stream: np.random.Generator,
) -> tuple[Ints, Ints]:
    """Return where each route starts, and their arcs; fewer if one would not end."""
    start, taken, totals = [0], [0][:0], column.totals
    for trip, goal in enumerate(goals):
        if trip == 0 or goal != goals[trip - 1]:
            _forward(tree, factors, column, arcs.rank[goal], arcs.supernode_of[arcs.rank[goal]])
        state = starts[trip]
        _backward(tree, factors, column, arcs.supernode_of[arcs.rank[state]])
        for _ in range(_LONGEST_ROUTE):
            # Whatever chance the arcs leave over is that of stopping, which only the goal has.
            chance, chosen = stream.random(), NONE
            for arc in range(arcs.start[state], arcs.start[state + 1]):
                there = arcs.rank[arcs.heads[arc]]
                if not column.known[arcs.supernode_of[there]]:
                    _backward(tree, factors, column, arcs.supernode_of[there])
                onward = times(arcs.weights[arc], totals[there])
                share = as_float(over(onward, totals[arcs.rank[state]]))
                if share > 0:
                    chance, chosen = chance - share, arc
                    if chance < 0:
                        break
            if state == goal and chance >= 0:
                start.append(len(taken))
                break
            taken.append(chosen)
            state = arcs.heads[chosen]
            if arcs.passes[chosen] == destinations[trip]:  # Not a first arrival, so draw again.
                state = starts[trip]
                del taken[start[-1] :]
        else:
            break
    return np.array(start), np.array(taken)


@lean_inner
def _forward(tree: Tree, factors: Numbers, column: _Column, goal: int, supernode: int) -> None:
    """Forget the last goal, and solve up the tree from this one."""
    totals, top = column.totals, supernode
    for other in range(len(column.known)):
        if column.known[other]:
            column.known[other] = False
            for state in range(tree.state_start[other], tree.state_start[other + 1]):
                totals[state] = 0
    totals[goal] = 1
    while top >= 0:
        entries, boundary = factors_of(tree, factors, top)[2], tree.boundary_start[top]
        for i in range(entries.shape[0]):
            own = totals[tree.state_start[top] + i]
            for j in range(entries.shape[1]):
                later = tree.boundary[boundary + j]
                totals[later] = plus(totals[later], times(own, entries[i, j]))
        top = tree.parent[top]
    _backward(tree, factors, column, supernode)


@lean_inner
def _backward(tree: Tree, factors: Numbers, column: _Column, supernode: int) -> None:
    """Work out the totals of a supernode, after those of any ancestors that are not yet known."""
    totals, n_pending = column.totals, 0
    while supernode >= 0 and not column.known[supernode]:
        column.known[supernode], column.pending[n_pending] = True, supernode
        supernode, n_pending = tree.parent[supernode], n_pending + 1
    for turn in range(n_pending - 1, -1, -1):
        supernode = column.pending[turn]
        loops, exits, _ = factors_of(tree, factors, supernode)
        (p, b), first = exits.shape, tree.state_start[supernode]
        leaving, beyond = window(column.scratch, 0, 1, p), window(column.scratch, p, 1, b)
        for j in range(b):
            beyond[0, j] = totals[tree.boundary[tree.boundary_start[supernode] + j]]
        for i in range(p):
            leaving[0, i] = plus(totals[first + i], dot(exits, i, beyond, 0))
        for i in range(p):
            totals[first + i] = dot(loops, i, leaving, 0)
