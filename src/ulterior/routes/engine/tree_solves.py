"""Totals for scattered pairs: climb the tree from both ends of each, and see where they meet."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from ulterior.core.arrays import grouped, offsets_of, segment_of
from ulterior.core.native.extended import Numbers
from ulterior.core.native.jit import kernel
from ulterior.core.threads import map_threads
from ulterior.core.types import Floats, Ints
from ulterior.routes.engine import elimination
from ulterior.routes.engine.elimination import DESTINATION, ORIGIN, Layout
from ulterior.routes.engine.graph import Factors
from ulterior.routes.engine.tree import WORK_FOR_ENTRY, Plan

_NUMBERS_IN_A_BATCH = 40_000_000
_NUMBERS_IN_A_SHEET, _FEWEST_IN_A_SHEET = 50_000, 128  # A sheet should stay in a core's cache.
_LEAST_SHARED_WORK, _WORK_FOR_MEETING = 1e7, 12
_SIDES = ORIGIN, DESTINATION


class _Sheet(NamedTuple):
    """A matrix of climbs from nearby origins, or destinations, with a row for each.

    Attributes:
        start: Where it lies in the batch's memory.
        ones: Where each climb begins, within the sheet.
        meetings: Its pairs; see `elimination.part`.
    """

    side: int
    start: int
    shape: tuple[int, int]
    ones: Ints
    layout: Layout
    meetings: Ints

    def within(self, memory: Numbers, start: int) -> Numbers:
        return memory[start : start + self.shape[0] * self.shape[1]].reshape(self.shape)


class _Batch(NamedTuple):
    """Pairs whose climbs are all in memory at once."""

    pairs: Ints
    row_at: Ints
    n_shared: Ints
    sheets: list[_Sheet]
    size: int


class Climbs:
    """Climbs in sheets, so that those which pass through a block share one matrix product.

    A climb visits only its ancestors, so it is stored as a short row, with a column for each of
    their states from the root down. Two rows then agree on the columns of the ancestors they share.
    """

    def __init__(self, plan: Plan, ends: Ints) -> None:
        tree = plan.tree
        self._plan, self._ends = plan, plan.rank[ends]
        self._widths = np.diff(tree.state_start)
        self._end_column = tree.depth + self._widths
        self._sheet_rows = max(
            _NUMBERS_IN_A_SHEET // int(self._end_column.max()), _FEWEST_IN_A_SHEET
        )
        self._memory: Numbers = np.empty(0)

    @cached_property
    def work(self) -> float:
        sizes = self._widths + np.diff(self._plan.tree.boundary_start)
        for_a_row = sizes * (3.0 * self._widths + WORK_FOR_ENTRY)
        layouts = (sheet.layout for batch in self._batches for sheet in batch.sheets)
        climbing = sum((at.end_row - at.first_row) @ for_a_row[at.blocks] for at in layouts)
        meeting = sum(batch.n_shared.sum() for batch in self._batches) * _WORK_FOR_MEETING
        restoring = np.sum(sizes**2 * (2.0 * self._widths + WORK_FOR_ENTRY))
        return float(climbing + meeting + restoring)

    def run(self, factors: Factors, counts: Floats | None) -> tuple[Floats, Floats]:
        if self._memory.dtype != factors.kind or not self._memory.size:
            self._memory = np.empty(max(batch.size for batch in self._batches), factors.kind)
        logs = np.empty(self._ends.shape[1])
        for batch in self._batches:
            self._for_each(partial(self._climb, factors), batch.sheets)
            totals = np.empty(len(batch.pairs), factors.kind)
            elimination.meet(self._memory, batch.row_at, batch.n_shared, totals)
            logs[batch.pairs] = factors.checked_logs(totals)
            if counts is not None:
                seeds = counts[batch.pairs].astype(factors.kind)
                # Sheets of one side add to the same derivatives, so only the two sides run at once.
                sides = [[sheet for sheet in batch.sheets if sheet.side == side] for side in _SIDES]
                descend = partial(self._descend, factors, factors.derivatives, totals, seeds)
                self._for_each(descend, sides)
        return logs, np.empty(0) if counts is None else factors.arc_flows()

    def _climb(self, factors: Factors, sheet: _Sheet) -> None:
        tree, reach = self._plan.tree, sheet.within(self._memory, sheet.start)
        reach.fill(0)
        reach.put(sheet.ones, 1)
        scratch = elimination.scratch_for(tree, factors.kind, len(reach))
        elimination.climb(tree, factors.values, sheet.side, sheet.layout, reach, scratch)

    def _descend(
        self,
        factors: Factors,
        d_factors: Numbers,
        totals: Numbers,
        counts: Numbers,
        sheets: list[_Sheet],
    ) -> None:
        tree = self._plan.tree
        scratch = elimination.scratch_for(tree, factors.kind, self._sheet_rows)
        room = np.empty(self._sheet_rows * self._end_column.max(), factors.kind)
        for sheet in sheets:
            reach, d_reach = sheet.within(self._memory, sheet.start), sheet.within(room, 0)
            d_reach.fill(0)
            elimination.part(self._memory, sheet.meetings, totals, counts, d_reach)
            arrays = reach, scratch, d_reach, d_factors
            elimination.descend(tree, factors.values, sheet.side, sheet.layout, *arrays)

    def _for_each(self, run: Callable[[Any], None], parts: Sequence[Any]) -> None:
        if self.work < _LEAST_SHARED_WORK:
            for part in parts:
                run(part)
        else:
            map_threads(run, parts)

    @cached_property
    def _batches(self) -> list[_Batch]:
        most_rows = max(_NUMBERS_IN_A_BATCH // int(self._end_column.max()), 1)
        return [
            self._batch(pairs)
            for near in _split(np.arange(self._ends.shape[1]), self._ends[ORIGIN], most_rows)
            for pairs in _split(near, self._ends[DESTINATION, near], most_rows)
        ]

    def _batch(self, pairs: Ints) -> _Batch:
        plan, ends = self._plan, self._ends.take(pairs, axis=1)
        n_shared = _shared_columns(plan.tree.parent, self._end_column, *plan.block_of[ends])
        row_at, placed, size = np.empty(ends.shape, np.int64), [], 0
        for side in _SIDES:
            distinct, row = np.unique(ends[side], return_inverse=True)
            layouts = self._layouts(distinct)
            start, by_sheet = grouped(row // self._sheet_rows, len(layouts))
            for number, layout in enumerate(layouts):
                states = distinct[number * self._sheet_rows :][: self._sheet_rows]
                own = by_sheet[start[number] : start[number + 1]]
                length = int(self._end_column[layout.blocks].max())
                row_at[side, own] = size + row[own] % self._sheet_rows * length
                ones = np.arange(len(states)) * length + self._column_of[states]
                placed.append(_Sheet(side, size, (len(states), length), ones, layout, own))
                size += len(states) * length

        def with_meetings(sheet: _Sheet) -> _Sheet:
            own, side = sheet.meetings, sheet.side
            columns = own, row_at[side, own] - sheet.start, row_at[1 - side, own], n_shared[own]
            return sheet._replace(meetings=np.column_stack(columns))

        return _Batch(pairs, row_at, n_shared, list(map(with_meetings, placed)), size)

    def _layouts(self, states: Ints) -> list[Layout]:
        """Return the layout of each sheet, for climbs from `states`, which are in order."""
        tree, most = self._plan.tree, self._sheet_rows
        first_row = np.searchsorted(states, tree.state_start[self._plan.first_below])
        end_row = np.searchsorted(states, tree.state_start[1:])
        # Each block is a step in every sheet that its rows reach into.
        start = offsets_of(
            np.where(end_row > first_row, (end_row - 1) // most - first_row // most + 1, 0)
        )
        blocks = segment_of(start).astype(np.int64)
        sheet = first_row[blocks] // most + np.arange(start[-1]) - start[blocks]
        rows = np.clip(np.array([first_row[blocks], end_row[blocks]]) - sheet * most, 0, most)
        start, order = grouped(sheet, 0)
        return [
            Layout(blocks[steps], rows[0, steps], rows[1, steps], tree.depth, self._boundary_column)
            for steps in np.split(order, start[1:-1])
        ]

    @cached_property
    def _column_of(self) -> Ints:
        plan, tree = self._plan, self._plan.tree
        return (tree.depth - tree.state_start[:-1])[plan.block_of] + np.arange(len(plan.rank))

    @cached_property
    def _boundary_column(self) -> Ints:
        return self._column_of[self._plan.tree.boundary].astype(np.uint32)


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
