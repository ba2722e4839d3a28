"""Sums over the routes from every one of some origins to every one of some destinations.

Z[o, d] is the dot product of two forward solves, over the supernodes above both ends; see
`elimination`. In the tree's order, the origins below a supernode are adjacent, and so are the
destinations. Each supernode therefore adds one matrix product to one block of Z.
"""

import numpy as np

from ulterior.core.native.extended import Numbers, from_logs
from ulterior.core.native.intrinsics import corner, window
from ulterior.core.native.jit import inline, lean_kernel
from ulterior.core.threads import map_threads
from ulterior.core.types import Bools, Floats, Ints
from ulterior.routes.engine import elimination
from ulterior.routes.engine.dense import multiply_add
from ulterior.routes.engine.elimination import DESTINATION, ORIGIN, Layout
from ulterior.routes.engine.graph import Factors, Graph

_ROWS_IN_A_PART = 128
_SIDES = ORIGIN, DESTINATION


class MatrixSolves:
    """Elimination-tree solves for a matrix of pairs, which is given and returned flat.

    Args:
        ends: The distinct origins and the distinct destinations, by their rank in the tree.
        wanted: Which pairs matter. The others' logs are left at 0.
    """

    def __init__(self, graph: Graph, ends: tuple[Ints, Ints], wanted: Bools) -> None:
        plan, tree = graph.plan, graph.plan.tree
        self._tree, self._ends, self._widths = tree, ends, np.diff(tree.state_start)
        self._wanted, self.n_pairs = wanted.reshape(len(ends[ORIGIN]), -1), len(wanted)
        shift = tree.depth - tree.state_start[:-1]
        self._column_of = shift[plan.supernode_of] + np.arange(graph.n_states)
        self._columns = tree.depth, self._column_of[tree.boundary].astype(np.uint32)
        self._longest = int((tree.depth + self._widths).max())
        bounds = np.array([tree.state_start[plan.first_below], tree.state_start[1:]])
        self._below = [np.searchsorted(states, bounds) for states in ends]

    def run(self, factors: Factors, counts: Floats | None) -> tuple[Floats, Floats]:
        reach = [np.zeros((len(states), self._longest), factors.kind) for states in self._ends]
        parts = [(side, first) for side in _SIDES for first in self._firsts(side)]
        map_threads(lambda part: self._forward(factors, reach[part[0]], *part), parts)
        logs = np.zeros(self._wanted.shape)
        seeds = np.zeros(logs.shape, factors.kind)

        def meet(first: int) -> None:
            rows = slice(first, first + _ROWS_IN_A_PART)
            totals, wanted = seeds[rows], self._wanted[rows]
            _meet(self._blocks(ORIGIN, first), reach[ORIGIN][rows], reach[DESTINATION], totals)
            logs[rows][wanted] = factors.checked_logs(totals[wanted])
            if counts is not None:
                inverse = np.where(np.isfinite(logs[rows]), -logs[rows], -np.inf)
                totals[:] = from_logs(inverse, factors.kind)
                with np.errstate(over="ignore"):
                    totals.real *= counts.reshape(logs.shape)[rows]

        map_threads(meet, self._firsts(ORIGIN))
        if counts is None:
            return logs.ravel(), np.empty(0)
        # Parts of one side add to the same derivatives, so only the two sides run at once.
        map_threads(lambda side: self._backward(factors, reach, seeds, side), _SIDES)
        return logs.ravel(), factors.arc_flows()

    def _firsts(self, side: int) -> range:
        return range(0, len(self._ends[side]), _ROWS_IN_A_PART)

    def _layout(self, side: int, first: int) -> Layout:
        rows = np.clip(self._below[side] - first, 0, _ROWS_IN_A_PART)
        supernodes = np.flatnonzero(rows[1] > rows[0])
        return Layout(supernodes, rows[0, supernodes], rows[1, supernodes], *self._columns)

    def _blocks(self, side: int, first: int) -> Ints:
        """Return the first and the number of each block's rows, other side's rows, and columns."""
        supernodes, row, end, column, _ = self._layout(side, first)
        other, last = self._below[1 - side][:, supernodes]
        sizes = row, end - row, other, last - other, column[supernodes], self._widths[supernodes]
        return np.column_stack(sizes).compress(last > other, axis=0)

    def _forward(self, factors: Factors, reach: Numbers, side: int, first: int) -> None:
        own, states = (each[first : first + _ROWS_IN_A_PART] for each in (reach, self._ends[side]))
        own[np.arange(len(own)), self._column_of[states]] = 1
        scratch = elimination.scratch_for(self._tree, factors.kind, len(own))
        layout = self._layout(side, first)
        elimination.forward_solve(self._tree, factors.values, side, layout, own, scratch)

    def _backward(self, factors: Factors, reach: list[Numbers], seeds: Numbers, side: int) -> None:
        scratch = elimination.scratch_for(self._tree, factors.kind, _ROWS_IN_A_PART)
        for first in self._firsts(side):
            rows = slice(first, first + _ROWS_IN_A_PART)
            own, theirs = reach[side][rows], reach[1 - side]
            own_seeds = seeds[rows] if side == ORIGIN else seeds[:, rows].T.copy()
            d_own = np.zeros(own.shape, own.dtype)
            _meet_adjoint(self._blocks(side, first), own_seeds, theirs, d_own)
            arrays = self._layout(side, first), own, scratch, d_own, factors.derivatives
            elimination.backward_solve(self._tree, factors.values, side, *arrays)


@lean_kernel
def _meet(blocks: Ints, own: Numbers, theirs: Numbers, totals: Numbers) -> None:
    """totals += own @ theirs.T, in each block."""
    a, b, out = _windows(own, theirs, totals)
    for i, m, j, n, k, p in blocks:
        multiply_add(corner(out, i, j, m, n), corner(a, i, k, m, p), corner(b, j, k, n, p).T)


@lean_kernel
def _meet_adjoint(blocks: Ints, d_totals: Numbers, theirs: Numbers, d_own: Numbers) -> None:
    """d_own += d_totals @ theirs, in each block."""
    a, b, out = _windows(d_totals, theirs, d_own)
    for i, m, j, n, k, p in blocks:
        multiply_add(corner(out, i, k, m, p), corner(a, i, j, m, n), corner(b, j, k, n, p))


@inline
def _windows(a: Numbers, b: Numbers, c: Numbers) -> tuple[Numbers, Numbers, Numbers]:
    """A `corner` must be taken of a `window`, whose type allows for its strides."""
    return window(a, 0, *a.shape), window(b, 0, *b.shape), window(c, 0, *c.shape)
