"""Draws routes exactly, one arc at a time.

From state i toward destination d, the arc to j has probability M[i, j] Z[j, d] / Z[i, d]. A whole
column of Z would cost a pass over the network for each destination. Instead, a block's part of the
column is worked out when a route first comes near it, which needs only the block's ancestors.
"""

from typing import NamedTuple

import numpy as np

from ulterior.core.native.extended import Numbers, as_float, over, plus, times
from ulterior.core.native.intrinsics import window
from ulterior.core.native.jit import inner, kernel
from ulterior.core.types import Bools, Floats, Ints
from ulterior.routes.engine.dense import dot
from ulterior.routes.engine.elimination import factors_of
from ulterior.routes.engine.graph import DivergenceError
from ulterior.routes.engine.journeys import NONE, Journeys
from ulterior.routes.engine.paths import Paths, check_room, find_paths
from ulterior.routes.engine.tree import Tree

_LONGEST_ROUTE = 10_000_000


class _Arcs(NamedTuple):
    """The graph's arcs, and where its states stand in the tree."""

    start: Ints
    heads: Ints
    weights: Numbers
    passes: Ints
    rank: Ints
    block_of: Ints


class _Column(NamedTuple):
    """Z[·, goal] in the blocks that are `known`, and room to work out more."""

    totals: Numbers
    known: Bools
    pending: Ints
    scratch: Numbers


def sample_paths(
    journeys: Journeys, rewards: Floats, count: int, generator: np.random.Generator
) -> Paths:
    """Return `count` random paths for each journey."""
    check_room(count * len(journeys.goals))
    graph, factors, plan = journeys.graph, journeys.sums.factors(rewards), journeys.graph.plan
    arcs = _Arcs(
        graph.arc_start, graph.heads, factors.weights, journeys.arc_passes, plan.rank, plan.block_of
    )
    ends = np.array([journeys.starts, journeys.goals, journeys.destinations], np.int64)
    seed, n_blocks = int(generator.integers(2**63)), len(plan.tree.parent)

    def draw(number: int, batch: Ints) -> Paths:
        totals, scratch = np.zeros((2, graph.n_states), factors.kind)
        column = _Column(
            totals, np.zeros(n_blocks, np.bool_), np.empty(n_blocks, np.int64), scratch
        )
        dice = np.random.default_rng([seed, number])
        starts, goals, places = ends.take(batch, axis=1)
        start, taken = _walk(plan.tree, factors.values, arcs, column, starts, goals, places, dice)
        if len(start) <= len(batch):
            raise DivergenceError  # Or all but: a route passed `_LONGEST_ROUTE` links.
        return Paths(batch, start, taken)

    return find_paths("Sampling routes", journeys, np.repeat(np.arange(ends.shape[1]), count), draw)


@kernel
def _walk(
    tree: Tree,
    factors: Numbers,
    arcs: _Arcs,
    column: _Column,
    starts: Ints,
    goals: Ints,
    destinations: Ints,
    dice: np.random.Generator,
) -> tuple[Ints, Ints]:
    """Return where each route starts, and their arcs; fewer if one would not end."""
    start, taken, totals = [0], [0][:0], column.totals
    for trip, goal in enumerate(goals):
        if trip == 0 or goal != goals[trip - 1]:
            _aim(tree, factors, column, arcs.rank[goal], arcs.block_of[arcs.rank[goal]])
        state = starts[trip]
        _reveal(tree, factors, column, arcs.block_of[arcs.rank[state]])
        for _ in range(_LONGEST_ROUTE):
            # Whatever chance the arcs leave over is that of stopping, which only the goal has.
            chance, chosen = dice.random(), NONE
            for arc in range(arcs.start[state], arcs.start[state + 1]):
                there = arcs.rank[arcs.heads[arc]]
                if not column.known[arcs.block_of[there]]:
                    _reveal(tree, factors, column, arcs.block_of[there])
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
                while len(taken) > start[-1]:
                    taken.pop()
        else:
            break
    return np.array(start), np.array(taken)


@inner
def _aim(tree: Tree, factors: Numbers, column: _Column, goal: int, block: int) -> None:
    """Forget the last goal, and climb from this one."""
    totals, top = column.totals, block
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
                state = tree.boundary[boundary + j]
                totals[state] = plus(totals[state], times(own, entries[i, j]))
        top = tree.parent[top]
    _reveal(tree, factors, column, block)


@inner
def _reveal(tree: Tree, factors: Numbers, column: _Column, block: int) -> None:
    """Work out the totals of a block, after those of any ancestors that are not yet known."""
    totals, n_pending = column.totals, 0
    while block >= 0 and not column.known[block]:
        column.known[block], column.pending[n_pending] = True, block
        block, n_pending = tree.parent[block], n_pending + 1
    for turn in range(n_pending - 1, -1, -1):
        block = column.pending[turn]
        loops, exits, _ = factors_of(tree, factors, block)
        (p, b), first = exits.shape, tree.state_start[block]
        leaving, beyond = window(column.scratch, 0, 1, p), window(column.scratch, p, 1, b)
        for j in range(b):
            beyond[0, j] = totals[tree.boundary[tree.boundary_start[block] + j]]
        for i in range(p):
            leaving[0, i] = plus(totals[first + i], dot(exits, i, beyond, 0))
        for i in range(p):
            totals[first + i] = dot(loops, i, leaving, 0)
