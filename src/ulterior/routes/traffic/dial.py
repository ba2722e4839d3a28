"""Logit loading over efficient routes (Dial, 1971).

Let D(i) be the least cost from state i to a destination. The arc from i to j is *efficient* if
D(j) < D(i), or if they tie and j is fewer links from the end. A route of such arcs cannot loop. So
with M = exp(reward), one pass in order of D gives the sums over routes Z, and one back the flow X
through each state:

    Z(i) = Σ M(i, j) Z(j)                    over the efficient arcs from i, with 1 at the end
    X(j) = Σ flow(i, j) + demand(j)          over the efficient arcs into j
    flow(i, j) = X(i) M(i, j) Z(j) / Z(i)

The arcs are chosen once, at given costs, so that the logsums log Z and the flows are smooth in the
rewards. The sums are in extended floats, so a long route's weight does not underflow.
"""

from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ulterior.core.arrays import grouped, renumber
from ulterior.core.native.extended import (
    EXTENDED,
    Numbers,
    as_float,
    from_logs,
    over,
    plus,
    times,
    to_logs,
)
from ulterior.core.native.jit import lean_kernel, scalar
from ulterior.core.progress import report
from ulterior.core.threads import map_threads
from ulterior.core.types import Floats, Ints

_TIE = 1e-9  # Costs tie within this share of a usual arc's: 0.1 + 0.2 must equal 0.3.
_ROUNDED_UP = 1 + 2.0**-51  # Keeps a step from vanishing beside a huge cost.
_ARCS_IN_A_BATCH, _MOST_GOALS_IN_A_BATCH, _BATCHES_AT_ONCE = 2_000_000, 64, 16
_MOST_ARCS_KEPT = 250_000_000
_ORIGIN, _REACHED = 1, 2


class _Arcs(NamedTuple):
    """The arcs into state j are those from `start[j]` to `start[j + 1]`."""

    start: Ints
    tails: Ints
    heads: Ints
    costs: Floats


class _Batch(NamedTuple):
    """The pairs toward goal g are those from `start[g]` to `start[g + 1]`, from these `origins`."""

    goals: Ints
    start: Ints
    origins: Ints


class EfficientSums:
    """log Z for a fixed list of pairs of states, where Z sums exp(reward) over efficient routes.

    Args:
        costs: Each arc's, which is finite and not negative.

    Attributes:
        goals, pair_start, pairs: The distinct goals, and the pairs in order of those.
    """

    def __init__(
        self, n_states: int, tails: Ints, heads: Ints, costs: Floats, starts: Ints, goals: Ints
    ) -> None:
        # A tiny cost for each arc breaks ties in favour of fewer links.
        self._tie = _TIE * float(np.median(costs[costs > 0])) if costs.any() else 1.0
        start, self._order = grouped(heads, n_states)
        indices = [each.astype(np.uint32) for each in (start, tails[self._order], np.sort(heads))]
        self._arcs = _Arcs._make([*indices, costs[self._order] + self._tie])
        self.goals, goal_of = renumber(goals, n_states)
        small = goal_of.astype(np.min_scalar_type(len(self.goals)))  # Those sort by radix.
        self.pair_start, self.pairs = grouped(small, len(self.goals))
        self._origins, self._n_states = starts.astype(np.uint32)[self.pairs], n_states
        self._size = int(np.clip(_ARCS_IN_A_BATCH // (len(tails) + 1), 1, _MOST_GOALS_IN_A_BATCH))
        self._kept: dict[int, tuple[Ints, Ints]] = {}
        self._room = 0

    def keep(self, share: float) -> None:
        """From now on, remember as many destinations' arcs as this share of the memory allows."""
        kept = sum(len(arcs) for _, arcs in self._kept.values())
        self._room = int(share * _MOST_ARCS_KEPT) - kept

    def efficient(self, number: int) -> Ints:
        """Return the efficient arcs toward `goals[number]`: all that its pairs can take."""
        return self._order[self._search(self._batch(number, 1)[0])[1]]

    def flows(self, rewards: Floats, counts: Floats | None) -> tuple[Floats, Floats]:
        """Return each pair's log Z and, if `counts` make each journey, each arc's flow."""
        logs, flows = np.empty(len(self.pairs)), np.zeros(len(rewards))
        firsts = range(0, len(self.goals), self._size)
        run = partial(self._run, from_logs(rewards[self._order], EXTENDED), counts, logs)
        for at in range(0, len(firsts), _BATCHES_AT_ONCE):
            if not self._kept:
                report("Loading the demand", fraction=at / len(firsts))
            flows[self._order] += sum(map_threads(run, firsts[at : at + _BATCHES_AT_ONCE]))
        return logs, flows

    def _batch(self, first: int, count: int) -> tuple[_Batch, Ints]:
        """Return some goals with their origins, and which pairs those are."""
        start = self.pair_start[first : first + count + 1]
        goals, own = self.goals[first : first + count], slice(start[0], start[-1])
        batch = _Batch(goals.astype(np.uint32), start - start[0], self._origins[own])
        return batch, self.pairs[own]

    def _search(self, batch: _Batch) -> tuple[Ints, Ints]:
        n_arcs, start = len(self._order), np.zeros(len(batch.goals) + 1, np.int64)
        arcs = np.empty(len(batch.goals) * n_arcs + 1, np.uint32)
        states = np.empty(self._n_states), np.empty(self._n_states, np.uint8)
        heap = np.empty(n_arcs + 2), np.empty(n_arcs + 2, np.uint32)  # An arc pushes at most once.
        _find_efficient(self._arcs, self._tie, batch, start, arcs, *states, *heap)
        return start, arcs[: start[-1]]

    def _run(self, weights: Numbers, counts: Floats | None, logs: Floats, first: int) -> Floats:
        """Fill in the logs of the pairs toward some goals, and return their flows."""
        batch, pairs = self._batch(first, self._size)
        start, arcs = self._kept.get(first) or self._search(batch)
        # Threads may overrun the room by a batch each, which changes no result.
        if first not in self._kept and len(arcs) < self._room:
            self._room -= len(arcs)
            self._kept[first] = start, arcs.copy()
        demands = np.zeros(0) if counts is None else counts[pairs]
        totals, flows = np.empty(len(pairs), EXTENDED), np.zeros(len(weights))
        room = (
            np.empty(self._n_states, EXTENDED),
            np.empty(len(weights), EXTENDED),
            np.empty(self._n_states),
        )
        _load(self._arcs, weights, batch, start, arcs, demands, *room, totals, flows)
        logs[pairs] = to_logs(totals)
        return flows


@lean_kernel
def _load(
    graph: _Arcs,
    weights: Numbers,
    batch: _Batch,
    start: Ints,
    arcs: Ints,
    demands: Numbers,
    sums: Numbers,
    terms: Numbers,
    through: Floats,
    totals: Numbers,
    flows: Floats,
) -> None:
    """Set each pair's Z in `totals` and, given demands, add to the arcs' flows. X is `through`."""
    for number, goal in enumerate(batch.goals):
        for state in range(len(sums)):
            sums[state] = through[state] = 0
        sums[goal], first = 1, start[number]
        for at in range(first, start[number + 1]):
            arc = arcs[at]
            terms[at - first] = times(weights[arc], sums[graph.heads[arc]])
            sums[graph.tails[arc]] = plus(sums[graph.tails[arc]], terms[at - first])
        for pair in range(batch.start[number], batch.start[number + 1]):
            origin = batch.origins[pair]
            totals[pair] = sums[origin]
            if len(demands):
                through[origin] += demands[pair]
        if len(demands):
            for at in range(start[number + 1] - 1, first - 1, -1):
                arc, term = arcs[at], terms[at - first]
                tail = graph.tails[arc]
                flow = through[tail] * as_float(over(term, sums[tail])) if term.real else 0.0
                through[graph.heads[arc]] += flow
                flows[arc] += flow


@lean_kernel
def _find_efficient(
    graph: _Arcs,
    tie: float,
    batch: _Batch,
    start: Ints,
    arcs: Ints,
    least: Floats,
    marks: Ints,
    keys: Floats,
    states: Ints,
) -> None:
    """List each goal's efficient arcs from `start[goal]`, in order of D at their heads.

    It is Dijkstra's search, back from the goal until it has reached every origin. An arc into the
    state in hand is efficient unless its tail is already known to be as near. At the end, those
    from states that were not reached are dropped, since no origin leads to them.
    """
    count = 0
    for number, goal in enumerate(batch.goals):
        for state in range(len(least)):
            least[state], marks[state] = np.inf, 0
        waiting = 0
        for pair in range(batch.start[number], batch.start[number + 1]):
            waiting += marks[batch.origins[pair]] != _ORIGIN
            marks[batch.origins[pair]] = _ORIGIN
        least[goal], keys[1], states[1], size = 0, 0, goal, 1
        while size and waiting:
            cost, state = keys[1], states[1]
            size = _pop(keys, states, size)
            if cost > least[state]:
                continue
            waiting, marks[state] = waiting - (marks[state] == _ORIGIN), _REACHED
            for arc in range(graph.start[state], graph.start[state + 1]):
                tail, total = graph.tails[arc], cost * _ROUNDED_UP + graph.costs[arc]
                arcs[count] = arc
                count += least[tail] - cost > tie / 2
                if total < least[tail]:
                    least[tail] = total
                    if _is_entered(graph, least, tail) or marks[tail] == _ORIGIN:
                        size += 1
                        _rise(keys, states, size, total, tail)
        count, listed = start[number], count
        for at in range(count, listed):
            arcs[count] = arcs[at]
            count += marks[graph.tails[arcs[at]]] == _REACHED
        start[number + 1] = count


@scalar
def _is_entered(graph: _Arcs, least: Floats, state: int) -> bool:
    """Whether an efficient arc may lead here. None does to a link that heads the wrong way."""
    farthest = 0.0
    for arc in range(graph.start[state], graph.start[state + 1]):
        farthest = max(farthest, least[graph.tails[arc]])
    return bool(farthest > least[state])


# A binary heap in two arrays, from 1. It is several times quicker than `heapq` on tuples.


@scalar
def _rise(keys: Floats, states: Ints, hole: Any, key: float, state: int) -> None:
    at, one = np.uint64(hole), np.uint64(1)
    while at > one and keys[at >> one] > key:
        keys[at], states[at] = keys[at >> one], states[at >> one]
        at >>= one
    keys[at], states[at] = key, state


@scalar
def _pop(keys: Floats, states: Ints, size: int) -> int:
    """The hole sinks to the bottom with no branch to mispredict, and the last entry fills it."""
    at, one, last = np.uint64(1), np.uint64(1), np.uint64(size)
    while at + at < last:
        child = at + at + np.uint64(keys[at + at + one] < keys[at + at])
        keys[at], states[at] = keys[child], states[child]
        at = child
    _rise(keys, states, at, keys[last], states[last])
    return size - 1
