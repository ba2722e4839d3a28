"""Sums over all the routes between pairs of states, and the expected flow on each arc.

There are two ways to get from the factors to the totals of some pairs. Each has its `work`, roughly
in multiplications, and a `run` that returns each pair's log Z and, given counts, the arcs' flows.
A third, in `matrix`, serves pairs that fill much of a large table of origins by destinations.
"""

from collections.abc import Iterator
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import csgraph

from ulterior.core.arrays import grouped, offsets_of, renumber, segment_of, sums_by
from ulterior.core.native.extended import EXTENDED, PLAIN, Numbers, from_logs
from ulterior.core.native.jit import kernel
from ulterior.core.threads import map_threads
from ulterior.core.types import Bools, Floats, Ints
from ulterior.routes.engine import elimination
from ulterior.routes.engine.elimination import DESTINATION, ORIGIN, Layout
from ulterior.routes.engine.graph import LOWEST_PLAIN_LOG, Factors, Graph, OutOfRangeError
from ulterior.routes.engine.matrix import MatrixSolves
from ulterior.routes.engine.tree import WORK_FOR_ENTRY

_NUMBERS_IN_A_BATCH = 40_000_000
_NUMBERS_IN_A_SHEET, _FEWEST_IN_A_SHEET = 50_000, 128  # A sheet should stay in a core's cache.
_LEAST_SHARED_WORK, _WORK_FOR_MEETING = 1e7, 12
_NUMBERS_IN_FULL_ROWS, _FEWEST_ROWS, _MOST_ROWS, _BATCHES_AT_ONCE = 1_000_000, 4, 128, 16
_PAIRS_IN_A_PART = 2_500
_FEWEST_IN_A_MATRIX, _FEWEST_ON_A_SIDE, _MOST_CELLS_FOR_A_PAIR = 100_000, 100, 6
_SIDES = ORIGIN, DESTINATION


class RouteSums:
    """log Z[o, d] for a fixed list of pairs, at any rewards, where Z sums exp(reward) over routes.

    Arcs that lie on no route from an origin to a destination are ignored, so a cycle among them
    cannot make a sum diverge. Methods raise `DivergenceError` if one does. An instance keeps its
    working memory between calls, so it serves one thread at a time.
    """

    def __init__(self, graph: Graph, origins: Ints, destinations: Ints) -> None:
        self.graph = graph
        self._method, self._pair_of, ends = _method_for(graph, origins, destinations)
        self.useful = graph.arcs_between(*ends)
        self._factors: Factors | None = None
        self._kind: np.dtype[Any] = PLAIN

    def log_totals(self, rewards: Floats) -> Floats:
        """Return log Z for each pair, which is −inf where there is no route."""
        return self._run(rewards, None)[0]

    def flows(self, rewards: Floats, counts: Floats) -> tuple[Floats, Floats]:
        """Return log Z, and the gradient of counts · log Z with respect to the arcs' rewards.

        That is the expected number of times that each arc is taken, when `counts` trips are made
        between the pairs.
        """
        return self._run(rewards, sums_by(self._pair_of, counts, self._method.n_pairs))

    def factors(self, rewards: Floats) -> Factors:
        """Return the factors at `rewards`, in a kind of number that can hold every pair's total."""
        self.log_totals(rewards)
        assert self._factors is not None
        return self._factors

    def release(self) -> None:
        """Give back the working memory, which the next call makes again."""
        self._factors = None

    def _run(self, rewards: Floats, counts: Floats | None) -> tuple[Floats, Floats]:
        rewards = np.where(self.useful, rewards, -np.inf)
        try:
            logs, flows = self._run_in(self._kind, rewards, counts)
        except OutOfRangeError:
            logs, flows = self._run_in(EXTENDED, rewards, counts)
        # The next rewards are likely to be close to these.
        self._kind = PLAIN if max(logs.max(), -logs.min()) < -LOWEST_PLAIN_LOG else EXTENDED
        return logs[self._pair_of], flows

    def _run_in(
        self, kind: np.dtype[Any], rewards: Floats, counts: Floats | None
    ) -> tuple[Floats, Floats]:
        factors, self._factors = self._factors, None  # Half-done work is never used again.
        if factors is None or factors.kind != kind:
            del factors
            factors = Factors(self.graph, kind)
        factors.update(rewards)
        logs, flows = self._method.run(factors, counts)
        if kind == PLAIN and not np.isfinite(flows).all():
            raise OutOfRangeError
        self._factors = factors
        return logs, flows


def _method_for(
    graph: Graph, origins: Ints, destinations: Ints
) -> "tuple[TreeSolves | FullSolves | MatrixSolves, Ints, Any]":
    """Return the quickest method, each pair's place among its own, and the pairs' ends."""
    if len(origins) >= _FEWEST_IN_A_MATRIX:
        rank, n = graph.plan.rank.astype(np.int32), graph.n_states
        (starts, row), (goals, column) = renumber(rank[origins], n), renumber(rank[destinations], n)
        n_cells, side = len(starts) * len(goals), min(len(starts), len(goals))
        if n_cells <= _MOST_CELLS_FOR_A_PAIR * len(origins) and side >= _FEWEST_ON_A_SIDE:
            cells, wanted = row * np.int64(len(goals)) + column, np.zeros(n_cells, np.bool_)
            wanted[cells], states = True, np.argsort(rank)
            method = MatrixSolves(graph, (starts, goals), wanted)
            return method, cells, (states[starts], states[goals])
    keys = origins.astype(np.int64) * graph.n_states + destinations
    distinct, pair_of = np.unique(keys, return_inverse=True)
    ends = np.array(np.divmod(distinct, graph.n_states))
    methods: list[TreeSolves | FullSolves] = [TreeSolves(graph, ends), FullSolves(graph, ends)]
    return min(methods, key=lambda method: method.work), pair_of, ends


def are_joined(graph: Graph, origins: Ints, destinations: Ints) -> Bools:
    """Return whether any route leads from each of `origins` to its destination."""
    arcs = graph.matrix(np.ones(len(graph.heads)))
    part = csgraph.connected_components(arcs, connection="strong")[1]
    joined: Bools = part[origins] == part[destinations]
    if len(unsure := np.flatnonzero(~joined)):
        toll = np.log1p(np.diff(graph.arc_start).max())  # Enough for the sums to converge.
        sums = RouteSums(graph, origins[unsure], destinations[unsure])
        joined[unsure] = np.isfinite(sums.log_totals(np.full(len(graph.heads), -toll)))
    return joined


class FullSolves:
    """Finds whole columns of Z, for the destinations; or whole rows, if the origins are fewer.

    Each is a forward and a backward solve through every supernode. One more, from the pairs' other
    ends, gives the flows without differentiating the elimination.
    """

    def __init__(self, graph: Graph, ends: Ints) -> None:
        tree, rank = graph.plan.tree, graph.plan.rank.astype(np.uint32)
        self._n_states, self.n_pairs, ends = graph.n_states, ends.shape[1], graph.plan.rank[ends]
        distinct = [np.unique(states, return_inverse=True) for states in ends]
        n_origins, n_destinations = (len(states) for states, _ in distinct)
        self._side = ORIGIN if n_origins < n_destinations else DESTINATION
        (self._hubs, self._hub_of), self._others = distinct[self._side], ends[1 - self._side]
        rows = min(_NUMBERS_IN_FULL_ROWS // graph.n_states, -(-len(self._hubs) // 2))
        self._rows = int(np.clip(rows, _FEWEST_ROWS, _MOST_ROWS))
        self._arc_ends = rank[graph.tails], rank[graph.heads]
        scattered = 2 * len(tree.boundary) + len(tree.arcs) + 2 * graph.n_states
        self.work = len(self._hubs) * (3.0 * tree.factor_start[-1] + scattered * WORK_FOR_ENTRY)

    def run(self, factors: Factors, counts: Floats | None) -> tuple[Floats, Floats]:
        logs = np.empty(len(self._others))
        flows = np.zeros(0 if counts is None else len(factors.weights))
        firsts = range(0, len(self._hubs), self._rows)
        run_batch = partial(self._run_batch, factors, counts, logs)
        for start in range(0, len(firsts), _BATCHES_AT_ONCE):
            flows += sum(map_threads(run_batch, firsts[start : start + _BATCHES_AT_ONCE]))
        return logs, flows

    def _run_batch(
        self, factors: Factors, counts: Floats | None, logs: Floats, first: int
    ) -> Floats:
        """Fill in the logs of the pairs at some hubs, and return their flows."""
        hubs = self._hubs[first : first + self._rows]
        pairs = np.flatnonzero((self._hub_of >= first) & (self._hub_of < first + len(hubs)))
        places = self._hub_of[pairs] - first, self._others[pairs]
        totals = np.zeros((len(hubs), self._n_states), factors.kind)
        totals[np.arange(len(hubs)), hubs] = 1
        factors.solve(self._side, totals)
        logs[pairs] = found = factors.checked_logs(totals[places])
        if counts is None:
            return np.zeros(0)

        seeds = from_logs(np.where(np.isfinite(found), -found, -np.inf), factors.kind)
        with np.errstate(over="ignore"):
            seeds.real *= counts[pairs]
        visits = np.zeros(totals.shape, factors.kind)
        visits[places] = seeds
        factors.solve(1 - self._side, visits)
        before, after = (totals, visits) if self._side == ORIGIN else (visits, totals)
        flows = np.zeros(len(factors.weights))
        elimination.add_arc_flows(*self._arc_ends, factors.weights, before, after, flows)
        return flows


class _Sheet(NamedTuple):
    """A matrix of forward solves from nearby origins, or destinations, with a row for each.

    Attributes:
        start: Where it lies in the batch's memory.
        ones: Where each solve begins, within the sheet.
        meetings: Its pairs; see `elimination.dot_pairs_adjoint`.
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
    """Pairs whose solves are all in memory at once."""

    pairs: Ints
    row_at: Ints
    n_shared: Ints
    sheets: list[_Sheet]
    size: int


class TreeSolves:
    """Elimination-tree solves from both ends of each pair, for pairs that share few ends.

    A forward solve from one state visits only its ancestors, so it is stored as a short row, with a
    column for each of their states from the root down. Two rows then agree on the columns of the
    ancestors they share. Rows are solved in sheets, so that a supernode takes one matrix product.
    """

    def __init__(self, graph: Graph, ends: Ints) -> None:
        plan, tree = graph.plan, graph.plan.tree
        self._plan, self._ends, self.n_pairs = plan, plan.rank[ends], ends.shape[1]
        self._widths = np.diff(tree.state_start)
        self._end_column = tree.depth + self._widths
        self._longest = int(self._end_column.max())
        self._sheet_rows = max(_NUMBERS_IN_A_SHEET // self._longest, _FEWEST_IN_A_SHEET)
        self._memory: Numbers = np.empty(0)
        shift = tree.depth - tree.state_start[:-1]
        self._column_of = shift[plan.supernode_of] + np.arange(graph.n_states)
        self._boundary_column = self._column_of[tree.boundary].astype(np.uint32)
        most_rows = max(_NUMBERS_IN_A_BATCH // self._longest, 1)
        self._batches = [
            self._batch(pairs)
            for near in _split(np.arange(ends.shape[1]), self._ends[ORIGIN], most_rows)
            for pairs in _split(near, self._ends[DESTINATION, near], most_rows)
        ]

    @cached_property
    def work(self) -> float:
        sizes = self._widths + np.diff(self._plan.tree.boundary_start)
        for_a_row = sizes * (3.0 * self._widths + WORK_FOR_ENTRY)
        layouts = (sheet.layout for batch in self._batches for sheet in batch.sheets)
        solving = sum((at.end_row - at.first_row) @ for_a_row[at.supernodes] for at in layouts)
        meeting = (
            sum(batch.n_shared.sum(dtype=float) for batch in self._batches) * _WORK_FOR_MEETING
        )
        adjoint = np.sum(sizes**2 * (2.0 * self._widths + WORK_FOR_ENTRY))
        return float(solving + meeting + adjoint)

    def run(self, factors: Factors, counts: Floats | None) -> tuple[Floats, Floats]:
        if self._memory.dtype != factors.kind or not self._memory.size:
            self._memory = np.empty(max(batch.size for batch in self._batches), factors.kind)
        logs = np.empty(self._ends.shape[1])
        each: Any = map if self.work < _LEAST_SHARED_WORK else map_threads
        for batch in self._batches:
            list(each(partial(self._forward, factors), batch.sheets))
            totals = np.empty(len(batch.pairs), factors.kind)
            firsts = range(0, len(totals), _PAIRS_IN_A_PART)
            list(each(partial(self._meet, batch, totals), firsts))
            logs[batch.pairs] = factors.checked_logs(totals)
            if counts is not None:
                seeds = counts[batch.pairs].astype(factors.kind)
                # Sheets of one side add to the same derivatives, so only the two sides run at once.
                sides = [[sheet for sheet in batch.sheets if sheet.side == side] for side in _SIDES]
                list(each(partial(self._backward, factors, totals, seeds), sides))
        return logs, np.empty(0) if counts is None else factors.arc_flows()

    def _forward(self, factors: Factors, sheet: _Sheet) -> None:
        tree, reach = self._plan.tree, sheet.within(self._memory, sheet.start)
        reach.fill(0)
        reach.put(sheet.ones, 1)
        scratch = elimination.scratch_for(tree, factors.kind, len(reach))
        elimination.forward_solve(tree, factors.values, sheet.side, sheet.layout, reach, scratch)

    def _meet(self, batch: _Batch, totals: Numbers, first: int) -> None:
        part = slice(first, first + _PAIRS_IN_A_PART)
        elimination.dot_pairs(self._memory, batch.row_at[part], batch.n_shared[part], totals[part])

    def _backward(
        self, factors: Factors, totals: Numbers, counts: Numbers, sheets: list[_Sheet]
    ) -> None:
        tree = self._plan.tree
        scratch = elimination.scratch_for(tree, factors.kind, self._sheet_rows)
        room = np.empty(self._sheet_rows * self._longest, factors.kind)
        for sheet in sheets:
            reach, d_reach = sheet.within(self._memory, sheet.start), sheet.within(room, 0)
            d_reach.fill(0)
            elimination.dot_pairs_adjoint(self._memory, sheet.meetings, totals, counts, d_reach)
            arrays = reach, scratch, d_reach, factors.derivatives
            elimination.backward_solve(tree, factors.values, sheet.side, sheet.layout, *arrays)

    def _batch(self, pairs: Ints) -> _Batch:
        plan, ends = self._plan, self._ends.take(pairs, axis=1)
        n_shared = _shared_columns(plan.tree.parent, self._end_column, *plan.supernode_of[ends])
        row_at, placed, size = np.empty(ends.shape, np.int32), [], 0
        for side in _SIDES:
            distinct, row = np.unique(ends[side], return_inverse=True)
            layouts = self._layouts(distinct)
            start, by_sheet = grouped(row // self._sheet_rows, len(layouts))
            for number, layout in enumerate(layouts):
                states = distinct[number * self._sheet_rows :][: self._sheet_rows]
                own = by_sheet[start[number] : start[number + 1]]
                length = int(self._end_column[layout.supernodes].max())
                row_at[side, own] = size + row[own] % self._sheet_rows * length
                ones = np.arange(len(states)) * length + self._column_of[states]
                placed.append(_Sheet(side, size, (len(states), length), ones, layout, own))
                size += len(states) * length

        def with_meetings(sheet: _Sheet) -> _Sheet:
            own, side = sheet.meetings, sheet.side
            columns = own, row_at[side, own] - sheet.start, row_at[1 - side, own], n_shared[own]
            return sheet._replace(meetings=np.stack(columns, axis=1, dtype=np.int32))

        return _Batch(pairs, row_at.T.copy(), n_shared, list(map(with_meetings, placed)), size)

    def _layouts(self, states: Ints) -> list[Layout]:
        """Return the layout of each sheet, for solves from `states`, which are in order."""
        tree, most = self._plan.tree, self._sheet_rows
        first_row = np.searchsorted(states, tree.state_start[self._plan.first_below])
        end_row = np.searchsorted(states, tree.state_start[1:])
        # Each supernode is a step in every sheet that its rows reach into.
        n_sheets = (end_row - 1) // most - first_row // most + 1
        start = offsets_of(np.where(end_row > first_row, n_sheets, 0))
        supernodes = segment_of(start).astype(np.int64)
        sheet = first_row[supernodes] // most + np.arange(start[-1]) - start[supernodes]
        rows = np.clip(
            np.array([first_row[supernodes], end_row[supernodes]]) - sheet * most, 0, most
        )
        start, order = grouped(sheet, 0)
        steps, columns = np.split(order, start[1:-1]), (tree.depth, self._boundary_column)
        return [Layout(supernodes[at], rows[0, at], rows[1, at], *columns) for at in steps]


def _split(pairs: Ints, states: Ints, most: int) -> Iterator[Ints]:
    """Yield `pairs` in even groups, each with at most `most` distinct and nearby `states`."""
    distinct, position = np.unique(states, return_inverse=True)
    n_groups = -(-len(distinct) // most)
    group = position * n_groups // len(distinct)
    return (pairs[group == index] for index in range(n_groups))


@kernel
def _shared_columns(parent: Ints, end_column: Ints, origins: Ints, destinations: Ints) -> Ints:
    """Return how many states the common ancestors of each pair of supernodes hold."""
    counts = np.zeros(len(origins), np.int32)
    for pair in range(len(origins)):
        low, high = origins[pair], destinations[pair]
        while low != high and low >= 0:
            low, high = parent[min(low, high)], max(low, high)
        counts[pair] = end_column[low] if low >= 0 else 0
    return counts
