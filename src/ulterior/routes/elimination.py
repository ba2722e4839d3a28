"""The kernels that sum over all routes, by eliminating one block of states after another.

M[i, j] is the weight of the arc from i to j, and Z = (I − M)⁻¹ = I + M + M² + … sums the weight
of every route. Eliminating a block P with boundary B replaces the routes through it by shortcuts:

    loops   = (I − M[P, P])⁻¹       the routes that stay inside the block
    exits   = M[P, B]
    entries = M[B, P] loops
    M[B, B] += entries exits

To *climb* from an origin is to follow `loops` and `exits` up the tree; from a destination, to
follow `entries` backwards. Every route has a highest block, so Z[o, d] is the dot product of the
two climbs over the ancestors that they share. Nothing but a pivot is ever subtracted, so even the
tiniest Z has full precision.

`descend` and `restore` are `climb` and `eliminate` differentiated in reverse. An array named
`d_x` holds the derivative of the final result with respect to x.
"""

from typing import NamedTuple

import numpy as np

from ulterior.core.jit import inline, kernel
from ulterior.core.types import Floats, Ints
from ulterior.routes.arithmetic import Numbers, as_float, over, plus, times
from ulterior.routes.dense import (
    SMALLEST_PIVOT,
    add_multiple,
    clear,
    copy,
    dot,
    multiply,
    multiply_add,
    sum_powers,
)
from ulterior.routes.intrinsics import window
from ulterior.routes.tree import WIDEST_BLOCK, Tree

ORIGIN, DESTINATION = 0, 1
_ROWS_AT_ONCE = 128


class Layout(NamedTuple):
    """How a matrix holds many climbs, one in each row.

    Attributes:
        first_row, end_row: The rows that pass through each block.
        column: The column of each block's first state.
        boundary_column: The column of each state in `Tree.boundary`.
    """

    first_row: Ints
    end_row: Ints
    column: Ints
    boundary_column: Ints


@inline
def shape_of(tree: Tree, block: int) -> tuple[int, int]:
    """Return the number of states in a block, and in its boundary."""
    return (
        tree.state_start[block + 1] - tree.state_start[block],
        tree.boundary_start[block + 1] - tree.boundary_start[block],
    )


@inline
def factors_of(tree: Tree, factors: Numbers, block: int) -> tuple[Numbers, Numbers, Numbers]:
    """Return a block's loops (P × P), exits (P × B) and transposed entries (P × B)."""
    p, b = shape_of(tree, block)
    start = tree.factor_start[block]
    return (
        window(factors, start, p, p),
        window(factors, start + p * p, p, b),
        window(factors, start + p * (p + b), p, b),
    )


@inline
def _front_of(tree: Tree, workspace: Numbers, block: int) -> Numbers:
    p, b = shape_of(tree, block)
    front: Numbers = window(workspace, tree.front_at[block], p + b, p + b)
    return front


@inline
def _shortcuts_of(tree: Tree, workspace: Numbers, block: int) -> tuple[Numbers, Ints]:
    """Return the boundary's corner of a block's front, and its places in the parent's front."""
    p, b = shape_of(tree, block)
    places = window(tree.place_in_parent, tree.boundary_start[block], 1, b)[0]
    return _front_of(tree, workspace, block)[p:, p:], places


@kernel
def eliminate(
    tree: Tree, blocks: Ints, weights: Numbers, factors: Numbers, workspace: Numbers
) -> float:
    """Fill in the factors of `blocks`. Return the first pivot that is not positive, or else 1."""
    for block in blocks:
        front = _front_of(tree, workspace, block)
        clear(front)
        for entry in range(tree.arc_start[block], tree.arc_start[block + 1]):
            place = tree.arc_row[entry], tree.arc_column[entry]
            front[place] = plus(front[place], weights[tree.arcs[entry]])
        for entry in range(tree.child_start[block], tree.child_start[block + 1]):
            shortcuts, places = _shortcuts_of(tree, workspace, tree.children[entry])
            for i in range(len(places)):
                row = front[places[i]]
                for j in range(len(places)):
                    row[places[j]] = plus(row[places[j]], shortcuts[i, j])

        loops, exits, entries = factors_of(tree, factors, block)
        p = len(loops)
        copy(loops, front[:p, :p])
        pivot = sum_powers(loops)
        if not pivot > SMALLEST_PIVOT:
            return pivot
        copy(exits, front[:p, p:])
        multiply(entries, loops.T, front[p:, :p].T)
        multiply_add(front[p:, p:], entries.T, exits)
    return 1.0


@kernel
def restore(
    tree: Tree,
    blocks: Ints,
    weights: Numbers,
    factors: Numbers,
    d_factors: Numbers,
    workspace: Numbers,
    d_log_weights: Floats,
) -> None:
    """Carry the derivatives of the factors back to the arcs, leaving `d_factors` zero."""
    for block in blocks[::-1]:
        loops, exits, entries = factors_of(tree, factors, block)
        d_loops, d_exits, d_entries = factors_of(tree, d_factors, block)
        p, b = exits.shape
        d_front = _front_of(tree, workspace, block)  # Its parent has set the boundary's corner.
        copy(d_front[:p, :p], d_loops)
        copy(d_front[:p, p:], d_exits)
        d_all_entries = window(d_exits, 0, b, p)  # Reuses room that is now free.
        copy(d_all_entries, d_entries.T)
        multiply_add(d_all_entries, d_front[p:, p:], exits.T)
        multiply(d_front[p:, :p], d_all_entries, loops.T)
        multiply_add(d_front[:p], entries, d_front[p:])
        clear(window(d_loops, 0, 1, p * (p + 2 * b)))

        for entry in range(tree.arc_start[block], tree.arc_start[block + 1]):
            arc, d_weight = tree.arcs[entry], d_front[tree.arc_row[entry], tree.arc_column[entry]]
            d_log_weights[arc] = as_float(times(weights[arc], d_weight))
        for entry in range(tree.child_start[block], tree.child_start[block + 1]):
            d_shortcuts, places = _shortcuts_of(tree, workspace, tree.children[entry])
            for i in range(len(places)):
                row = d_front[places[i]]
                for j in range(len(places)):
                    d_shortcuts[i, j] = row[places[j]]


@inline
def _rows_of(matrix: Numbers, first: int, end: int) -> Numbers:
    length = matrix.shape[1]
    rows: Numbers = window(matrix, first * length, min(end - first, _ROWS_AT_ONCE), length)
    return rows


@inline
def _scratch_for(tree: Tree, blocks: Ints, like: Numbers) -> Numbers:
    longest = WIDEST_BLOCK
    for block in blocks:
        longest = max(longest, shape_of(tree, block)[1])
    return np.empty(_ROWS_AT_ONCE * longest, like.dtype)


@kernel
def climb(
    tree: Tree, blocks: Ints, factors: Numbers, side: int, layout: Layout, reach: Numbers
) -> None:
    """Carry each row of `reach` up through `blocks`, from an origin or from a destination."""
    scratch = _scratch_for(tree, blocks, reach)
    for block in blocks:
        loops, exits, entries = factors_of(tree, factors, block)
        onward = exits if side == ORIGIN else entries
        p, b = onward.shape
        columns = window(layout.boundary_column, tree.boundary_start[block], 1, b)[0]
        for first in range(layout.first_row[block], layout.end_row[block], _ROWS_AT_ONCE):
            rows = _rows_of(reach, first, layout.end_row[block])
            own = rows[:, layout.column[block] : layout.column[block] + p]
            if side == ORIGIN:
                looped = window(scratch, 0, len(rows), p)
                multiply(looped, own, loops)
                copy(own, looped)
            passed_on = window(scratch, 0, len(rows), b)
            multiply(passed_on, own, onward)
            for i in range(len(rows)):
                row = rows[i]
                for j in range(b):
                    row[columns[j]] = plus(row[columns[j]], passed_on[i, j])


@kernel
def descend(
    tree: Tree,
    blocks: Ints,
    factors: Numbers,
    side: int,
    layout: Layout,
    reach: Numbers,
    d_reach: Numbers,
    d_factors: Numbers,
) -> None:
    """Carry each row of `d_reach` down through `blocks`, and add to `d_factors` unless empty."""
    scratch = _scratch_for(tree, blocks, reach)
    for block in blocks[::-1]:
        loops, exits, entries = factors_of(tree, factors, block)
        d_loops, d_exits, d_entries = factors_of(tree, d_factors, block)
        onward, d_onward = (exits, d_exits) if side == ORIGIN else (entries, d_entries)
        p, b = onward.shape
        columns = window(layout.boundary_column, tree.boundary_start[block], 1, b)[0]
        start, end = layout.column[block], layout.column[block] + p
        for first in range(layout.first_row[block], layout.end_row[block], _ROWS_AT_ONCE):
            d_rows = _rows_of(d_reach, first, layout.end_row[block])
            own = _rows_of(reach, first, layout.end_row[block])[:, start:end]
            d_own, d_passed_on = d_rows[:, start:end], window(scratch, 0, len(own), b)
            for i in range(len(own)):
                d_row = d_rows[i]
                for j in range(b):
                    d_passed_on[i, j] = d_row[columns[j]]
            multiply_add(d_own, d_passed_on, onward.T)
            if len(d_factors):
                multiply_add(d_onward, own.T, d_passed_on)
            if side == ORIGIN:
                d_looped = window(scratch, 0, len(own), p)
                copy(d_looped, d_own)
                multiply(d_own, d_looped, loops.T)
                if len(d_factors):
                    multiply_add(d_loops, own.T, d_own)


@kernel
def meet(
    origins: Numbers, destinations: Numbers, rows: Ints, n_shared: Ints, totals: Numbers
) -> None:
    """Set each pair's total: its two climbs, in `rows[pair]`, multiplied where they overlap."""
    left = window(origins, 0, len(origins), origins.shape[1])
    right = window(destinations, 0, len(destinations), destinations.shape[1])
    for pair in range(len(rows)):
        totals[pair] = dot(left, rows[pair, ORIGIN], right, rows[pair, DESTINATION], n_shared[pair])


@kernel
def part(
    side: int,
    others: Numbers,
    rows: Ints,
    n_shared: Ints,
    totals: Numbers,
    counts: Numbers,
    d_reach: Numbers,
) -> None:
    """The reverse of `meet` for one side, where the result is Σ counts × log totals."""
    out = window(d_reach, 0, len(d_reach), d_reach.shape[1])
    source = window(others, 0, len(others), others.shape[1])
    for pair in range(len(rows)):
        if totals[pair].real != 0:
            d_total = over(counts[pair], totals[pair])
            shared = out[:, : n_shared[pair]]
            add_multiple(shared, rows[pair, side], d_total, source, rows[pair, 1 - side])


@kernel
def add_arc_flows(
    tails: Ints, heads: Ints, weights: Numbers, before: Numbers, after: Numbers, flows: Floats
) -> None:
    """flows[arc] += Σ over rows of before[row, tail] × weights[arc] × after[row, head]."""
    for row in range(len(before)):
        for arc in range(len(flows)):
            onward = times(weights[arc], after[row, heads[arc]])
            flows[arc] += as_float(times(before[row, tails[arc]], onward))
