"""The multifrontal factorisation of I − M (Duff and Reid, 1983), its solves, and their adjoints.

M[i, j] is the weight of the arc from i to j, and Z = (I − M)⁻¹ sums the weight of every route.
Eliminating a supernode P with boundary B replaces the routes through it by shortcuts, which are
the Schur complement:

    loops   = (I − M[P, P])⁻¹       the routes that stay inside the supernode
    exits   = M[P, B]
    entries = M[B, P] loops
    M[B, B] += entries exits

A forward solve from an origin follows `loops` and `exits` up the elimination tree; one from a
destination follows `entries` backwards. Every route has a highest supernode, so Z[o, d] is the dot
product of the two solves over the ancestors that they share. Nothing but a pivot is ever
subtracted, so even the tiniest Z has full precision.

`backward_solve` and each `*_adjoint` are reverse-mode derivatives. An array named `d_x` holds the
derivative of the final result with respect to x.
"""

from typing import Any, NamedTuple

import numpy as np

from ulterior.core.native.extended import Numbers, as_float, over, plus, times
from ulterior.core.native.intrinsics import corner, keep_scalar, prefetch, spaced, window
from ulterior.core.native.jit import inline, lean_kernel
from ulterior.core.native.simd import WIDTH, padded
from ulterior.core.types import Floats, Ints
from ulterior.routes.engine.dense import (
    SMALLEST_PIVOT,
    add_multiple,
    clear,
    copy,
    dot,
    multiply,
    multiply_add,
    sum_powers,
)
from ulterior.routes.engine.tree import Tree

ORIGIN, DESTINATION = 0, 1
_STEPS_AHEAD, _MOST_PREFETCHED = 2, 256


class Layout(NamedTuple):
    """How a matrix holds some solves, one in each row.

    Attributes:
        supernodes: The supernodes that any of them passes through, children first.
        first_row, end_row: The rows that pass through each of those.
        column: For every supernode of the tree, the column of its first state.
        boundary_column: The column of each state in `Tree.boundary`.
    """

    supernodes: Ints
    first_row: Ints
    end_row: Ints
    column: Ints
    boundary_column: Ints


def scratch_for(tree: Tree, kind: np.dtype[Any], n_rows: int) -> Numbers:
    """Return the room that a forward or a backward solve needs."""
    return np.empty(n_rows * padded(tree.longest_side), kind)


@inline
def shape_of(tree: Tree, supernode: int) -> tuple[int, int]:
    """Return the number of states in a supernode, and in its boundary."""
    n_own = tree.state_start[supernode + 1] - tree.state_start[supernode]
    return n_own, tree.boundary_start[supernode + 1] - tree.boundary_start[supernode]


@inline
def factors_of(tree: Tree, factors: Numbers, supernode: int) -> tuple[Numbers, Numbers, Numbers]:
    """Return its loops (P × P), exits (P × B) and transposed entries (P × B)."""
    p, b = shape_of(tree, supernode)
    start = tree.factor_start[supernode]
    loops, exits = window(factors, start, p, p), window(factors, start + p * p, p, b)
    return loops, exits, window(factors, start + p * (p + b), p, b)


@inline
def _ask_for(tree: Tree, factors: Numbers, supernodes: Ints, step: int) -> None:
    """Prefetch a step's factors. A small supernode takes less time to use than to load."""
    if 0 <= step < len(supernodes):
        start, end = tree.factor_start[supernodes[step]], tree.factor_start[supernodes[step] + 1]
        for at in range(start, min(end, start + _MOST_PREFETCHED), WIDTH):
            prefetch(factors, at)


@inline
def _update_of(tree: Tree, workspace: Numbers, supernode: int) -> tuple[Numbers, Ints]:
    """Return a supernode's Schur complement, and its places in the parent's front."""
    p, b = shape_of(tree, supernode)
    places = window(tree.place_in_parent, tree.boundary_start[supernode], 1, b)[0]
    return corner(window(workspace, tree.front_at[supernode], p + b, p + b), p, p, b, b), places


@lean_kernel
def eliminate(
    tree: Tree,
    supernodes: Ints,
    weights: Numbers,
    factors: Numbers,
    workspace: Numbers,
    scratch: Numbers,
) -> float:
    """Fill in these factors. Return the first pivot that is not positive, or else 1."""
    for step, supernode in enumerate(supernodes):
        _ask_for(tree, factors, supernodes, step + _STEPS_AHEAD)
        loops, exits, entries = factors_of(tree, factors, supernode)
        p, b = exits.shape
        front = window(workspace, tree.front_at[supernode], p + b, p + b)
        clear(front)
        for entry in range(tree.arc_start[supernode], tree.arc_start[supernode + 1]):
            keep_scalar()
            place = tree.arc_row[entry], tree.arc_column[entry]
            front[place] = plus(front[place], weights[tree.arcs[entry]])
        for entry in range(tree.child_start[supernode], tree.child_start[supernode + 1]):
            shortcuts, places = _update_of(tree, workspace, tree.children[entry])
            for i in range(len(places)):
                row = front[places[i]]
                for j in range(len(places)):
                    keep_scalar()
                    row[places[j]] = plus(row[places[j]], shortcuts[i, j])

        powers = spaced(scratch, p, p)
        copy(powers, corner(front, 0, 0, p, p))
        pivot = sum_powers(powers)
        if not pivot > SMALLEST_PIVOT:
            return pivot
        copy(loops, powers)
        copy(exits, corner(front, 0, p, p, b))
        multiply(entries, loops.T, corner(front, p, 0, b, p).T)
        multiply_add(corner(front, p, p, b, b), entries.T, exits)
    return 1.0


@lean_kernel
def eliminate_adjoint(
    tree: Tree,
    supernodes: Ints,
    weights: Numbers,
    factors: Numbers,
    d_factors: Numbers,
    workspace: Numbers,
    d_log_weights: Floats,
) -> None:
    """Carry the derivatives of the factors back to the arcs, leaving `d_factors` zero."""
    for step in range(len(supernodes) - 1, -1, -1):
        supernode = supernodes[step]
        _ask_for(tree, factors, supernodes, step - _STEPS_AHEAD)
        _ask_for(tree, d_factors, supernodes, step - _STEPS_AHEAD)
        loops, exits, entries = factors_of(tree, factors, supernode)
        d_loops, d_exits, d_entries = factors_of(tree, d_factors, supernode)
        p, b = exits.shape
        # The parent has set the boundary's corner of this.
        d_front = window(workspace, tree.front_at[supernode], p + b, p + b)
        copy(d_front, d_loops)
        copy(corner(d_front, 0, p, p, b), d_exits)
        d_all_entries = window(d_exits, 0, b, p)  # Reuses room that is now free.
        copy(d_all_entries, d_entries.T)
        multiply_add(d_all_entries, corner(d_front, p, p, b, b), exits.T)
        multiply(corner(d_front, p, 0, b, p), d_all_entries, loops.T)
        multiply_add(corner(d_front, 0, 0, p, p + b), entries, corner(d_front, p, 0, b, p + b))
        clear(window(d_loops, 0, 1, p * (p + 2 * b)))

        for entry in range(tree.arc_start[supernode], tree.arc_start[supernode + 1]):
            keep_scalar()
            arc, d_weight = tree.arcs[entry], d_front[tree.arc_row[entry], tree.arc_column[entry]]
            d_log_weights[arc] = as_float(times(weights[arc], d_weight))
        for entry in range(tree.child_start[supernode], tree.child_start[supernode + 1]):
            d_shortcuts, places = _update_of(tree, workspace, tree.children[entry])
            for i in range(len(places)):
                row = d_front[places[i]]
                for j in range(len(places)):
                    keep_scalar()
                    d_shortcuts[i, j] = row[places[j]]


@inline
def _rows_of(tree: Tree, layout: Layout, step: int, matrix: Numbers) -> tuple[Numbers, Numbers]:
    """Return the rows that pass through a supernode: whole, and just its own columns."""
    supernode, first, length = layout.supernodes[step], layout.first_row[step], matrix.shape[1]
    rows = window(matrix, first * length, layout.end_row[step] - first, length)
    width = shape_of(tree, supernode)[0]
    return rows, corner(rows, 0, layout.column[supernode], len(rows), width)


@lean_kernel
def forward_solve(
    tree: Tree, factors: Numbers, side: int, layout: Layout, reach: Numbers, scratch: Numbers
) -> None:
    """Carry each row of `reach` up the tree, from an origin or from a destination."""
    for step, supernode in enumerate(layout.supernodes):
        _ask_for(tree, factors, layout.supernodes, step + _STEPS_AHEAD)
        loops, exits, entries = factors_of(tree, factors, supernode)
        p, b = exits.shape
        columns = window(layout.boundary_column, tree.boundary_start[supernode], 1, b)[0]
        rows, own = _rows_of(tree, layout, step, reach)
        if side == ORIGIN:
            looped = spaced(scratch, len(rows), p)
            multiply(looped, own, loops)
            copy(own, looped)
        passed_on = spaced(scratch, len(rows), b)
        multiply(passed_on, own, exits if side == ORIGIN else entries)
        for i in range(len(rows)):
            for j in range(b):
                keep_scalar()
                rows[i, columns[j]] = plus(rows[i, columns[j]], passed_on[i, j])


@lean_kernel
def backward_solve(
    tree: Tree,
    factors: Numbers,
    side: int,
    layout: Layout,
    reach: Numbers,
    scratch: Numbers,
    d_reach: Numbers,
    d_factors: Numbers,
) -> None:
    """The adjoint of `forward_solve`: carry `d_reach` down the tree, and add to any `d_factors`."""
    for step in range(len(layout.supernodes) - 1, -1, -1):
        supernode = layout.supernodes[step]
        _ask_for(tree, factors, layout.supernodes, step - _STEPS_AHEAD)
        _ask_for(tree, d_factors, layout.supernodes, step - _STEPS_AHEAD)
        loops, exits, entries = factors_of(tree, factors, supernode)
        d_loops, d_exits, d_entries = factors_of(tree, d_factors, supernode)
        onward, d_onward = (exits, d_exits) if side == ORIGIN else (entries, d_entries)
        p, b = onward.shape
        columns = window(layout.boundary_column, tree.boundary_start[supernode], 1, b)[0]
        own = _rows_of(tree, layout, step, reach)[1]
        d_rows, d_own = _rows_of(tree, layout, step, d_reach)
        d_passed_on = spaced(scratch, len(own), b)
        for i in range(len(own)):
            for j in range(b):
                keep_scalar()
                d_passed_on[i, j] = d_rows[i, columns[j]]
        multiply_add(d_own, d_passed_on, onward.T)
        if len(d_factors):
            multiply_add(d_onward, own.T, d_passed_on)
        if side == ORIGIN:
            d_looped = spaced(scratch, len(own), p)
            copy(d_looped, d_own)
            multiply(d_own, d_looped, loops.T)
            if len(d_factors):
                multiply_add(d_loops, own.T, d_own)


@lean_kernel
def dot_pairs(reach: Numbers, row_at: Ints, n_shared: Ints, totals: Numbers) -> None:
    """Set each pair's total: the solves at `row_at[pair]`, multiplied where they overlap."""
    for pair, count in enumerate(n_shared):
        from_origin = window(reach, row_at[pair, ORIGIN], 1, count)
        totals[pair] = dot(from_origin, 0, window(reach, row_at[pair, DESTINATION], 1, count), 0)


@lean_kernel
def dot_pairs_adjoint(
    reach: Numbers, meetings: Ints, totals: Numbers, counts: Numbers, d_reach: Numbers
) -> None:
    """The adjoint of `dot_pairs` for some rows, if the result is Σ counts × log totals.

    A meeting is a pair, where its row is in `d_reach`, where its other row is, and their overlap.
    """
    for at in range(len(meetings)):
        pair, count = meetings[at, 0], meetings[at, 3]
        if totals[pair].real != 0:
            d_row = window(d_reach, meetings[at, 1], 1, count)
            other = window(reach, meetings[at, 2], 1, count)
            add_multiple(d_row, 0, over(counts[pair], totals[pair]), other, 0)


@lean_kernel
def add_arc_flows(
    tails: Ints, heads: Ints, weights: Numbers, before: Numbers, after: Numbers, flows: Floats
) -> None:
    """flows[arc] += Σ over rows of before[row, tail] × weights[arc] × after[row, head]."""
    for row in range(len(before)):
        for arc in range(len(flows)):
            keep_scalar()
            onward = times(weights[arc], after[row, heads[arc]])
            flows[arc] += as_float(times(before[row, tails[arc]], onward))
