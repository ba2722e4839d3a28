"""Totals for scattered pairs: climb the tree from both ends of each, and see where they meet."""

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ulterior.core.jit import kernel
from ulterior.core.threads import map_threads
from ulterior.core.types import Floats, Ints
from ulterior.routes import elimination
from ulterior.routes.arithmetic import Numbers
from ulterior.routes.elimination import DESTINATION, ORIGIN, Layout
from ulterior.routes.graph import Factors
from ulterior.routes.tree import WORK_FOR_ENTRY, Plan

_NUMBERS_IN_A_BATCH = 4_000_000
_LEAST_SHARED_WORK = 1e7
_SIDES = ORIGIN, DESTINATION


class _Side(NamedTuple):
    """The distinct origins of a batch, or its destinations. Each has a row, in the tree's order."""

    columns: Ints
    layout: Layout
    parts: list[list[Ints]]


class _Batch(NamedTuple):
    pairs: Ints
    sides: list[_Side]
    rows: Ints
    n_shared: Ints


class Climbs:
    """Climbs in batches, so that those which pass through a block share one matrix product.

    A climb visits only its ancestors, so it is stored as a short row, with a column for each of
    their states from the root down. Two rows then agree on the columns of the ancestors they share.
    """

    def __init__(self, plan: Plan, ends: Ints) -> None:
        self._plan, self._ends = plan, plan.rank[ends]
        self._widths = np.diff(plan.tree.state_start)
        self._row_length = int((plan.tree.depth + self._widths).max())
        self._memory: Numbers = np.empty(0)

    @cached_property
    def work(self) -> float:
        tree = self._plan.tree
        n_boundary = np.diff(tree.boundary_start)
        sizes = self._widths + n_boundary
        n_rows = sum(
            side.layout.end_row - side.layout.first_row
            for batch in self._batches
            for side in batch.sides
        )
        climbing = np.sum(n_rows * sizes * (3.0 * self._widths + WORK_FOR_ENTRY))
        meeting = sum(batch.n_shared.sum() for batch in self._batches) * WORK_FOR_ENTRY
        restoring = np.sum(sizes**2 * (2.0 * self._widths + WORK_FOR_ENTRY))
        return float(climbing + meeting + restoring)

    def run(self, factors: Factors, counts: Floats | None) -> tuple[Floats, Floats]:
        logs = np.empty(self._ends.shape[1])
        for batch in self._batches:
            reach, d_reach = self._rows_for(batch, factors)
            totals = self._climb(batch, factors, reach)
            logs[batch.pairs] = factors.checked_logs(totals)
            if counts is not None:
                seeds = counts[batch.pairs].astype(factors.kind)
                self._descend(batch, factors, reach, d_reach, totals, seeds)
        return logs, np.empty(0) if counts is None else factors.arc_flows()

    def _climb(self, batch: _Batch, factors: Factors, reach: list[Numbers]) -> Numbers:
        def climb(side: int) -> None:
            columns, layout, parts = batch.sides[side]
            reach[side].fill(0)
            reach[side][np.arange(len(columns)), columns] = 1
            for wave in parts:
                for blocks in wave:
                    elimination.climb(
                        self._plan.tree, blocks, factors.values, side, layout, reach[side]
                    )

        self._for_both_sides(climb)
        totals = np.empty(len(batch.pairs), factors.kind)
        elimination.meet(reach[ORIGIN], reach[DESTINATION], batch.rows, batch.n_shared, totals)
        return totals

    def _descend(
        self,
        batch: _Batch,
        factors: Factors,
        reach: list[Numbers],
        d_reach: list[Numbers],
        totals: Numbers,
        counts: Numbers,
    ) -> None:
        derivatives = factors.derivatives  # The two sides add to separate parts of it.

        def descend(side: int) -> None:
            _, layout, parts = batch.sides[side]
            d_reach[side].fill(0)
            elimination.part(
                side, reach[1 - side], batch.rows, batch.n_shared, totals, counts, d_reach[side]
            )
            for wave in parts[::-1]:
                for blocks in wave:
                    arrays = reach[side], d_reach[side], derivatives
                    elimination.descend(
                        self._plan.tree, blocks, factors.values, side, layout, *arrays
                    )

        self._for_both_sides(descend)

    def _for_both_sides(self, run: Callable[[int], None]) -> None:
        if self.work < _LEAST_SHARED_WORK:
            for side in _SIDES:
                run(side)
        else:
            map_threads(run, _SIDES)

    def _rows_for(self, batch: _Batch, factors: Factors) -> tuple[list[Numbers], list[Numbers]]:
        """Return room for each side's climbs, and for their derivatives."""
        if self._memory.dtype != factors.kind or not self._memory.size:
            most = max(len(side.columns) for batch in self._batches for side in batch.sides)
            self._memory = np.empty((2, len(_SIDES), most, self._row_length), factors.kind)
        reach, d_reach = (
            [room[side, : len(batch.sides[side].columns)] for side in _SIDES]
            for room in self._memory
        )
        return reach, d_reach

    @cached_property
    def _batches(self) -> list[_Batch]:
        plan, tree = self._plan, self._plan.tree
        column_of = (tree.depth - tree.state_start[:-1])[plan.block_of] + np.arange(len(plan.rank))
        boundary_column = column_of[tree.boundary].astype(np.uint32)

        def side_of(states: Ints) -> _Side:
            first_row = np.searchsorted(states, tree.state_start[plan.first_below])
            end_row = np.searchsorted(states, tree.state_start[1:])
            parts = [
                [blocks[end_row[blocks] > first_row[blocks]] for blocks in wave]
                for wave in plan.waves
            ]
            layout = Layout(first_row, end_row, tree.depth, boundary_column)
            return _Side(column_of[states], layout, parts)

        batches = []
        most_rows = max(_NUMBERS_IN_A_BATCH // self._row_length, 1)
        for near in _split(np.arange(self._ends.shape[1]), self._ends[ORIGIN], most_rows):
            for pairs in _split(near, self._ends[DESTINATION, near], most_rows):
                ends = self._ends[:, pairs]
                states, rows = zip(*(np.unique(e, return_inverse=True) for e in ends), strict=True)
                n_shared = _shared_columns(
                    tree.parent, tree.depth + self._widths, *plan.block_of[ends]
                )
                sides = [side_of(distinct) for distinct in states]
                batches.append(_Batch(pairs, sides, np.column_stack(rows), n_shared))
        return batches


def _split(pairs: Ints, states: Ints, most: int) -> Iterator[Ints]:
    """Yield `pairs` in even groups, each with at most `most` distinct and nearby `states`."""
    distinct, position = np.unique(states, return_inverse=True)
    n_groups = -(-len(distinct) // most)
    group = position * n_groups // len(distinct)
    return (pairs[group == index] for index in range(n_groups))


@kernel
def _shared_columns(parent: Ints, end_column: Ints, origins: Ints, destinations: Ints) -> Ints:
    """Return how many states the common ancestors of each pair of blocks hold."""
    counts = np.full(len(origins), 0)
    for pair in range(len(origins)):
        low, high = origins[pair], destinations[pair]
        while low != high and low >= 0:
            low, high = parent[min(low, high)], max(low, high)
        counts[pair] = end_column[low] if low >= 0 else 0
    return counts
