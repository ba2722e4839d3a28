"""Logit loading over efficient routes (Dial, 1971).

Let D(i) be the least cost from state i to a destination. The arc from i to j is *efficient* if
D(j) < D(i), or if they tie and j is fewer links from the end. A route of such arcs cannot loop, so
in order of D one pass gives the logsums, and one pass back the flows:

    V(i) = log Σ exp(r(i, j) + V(j))            over the efficient arcs from i
    flow(i, j) = through(i) × exp(r(i, j) + V(j) − V(i))

where through(i) is the demand from i and the flow into it. The arcs are chosen once, at given
costs, so that values and flows are smooth in the rewards r.
"""

import math
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ulterior.core.arrays import grouped, offsets_of, renumber
from ulterior.core.native.jit import kernel, scalar
from ulterior.core.progress import report
from ulterior.core.threads import map_threads
from ulterior.core.types import Bools, Floats, Ints

_TIE = 1e-9  # Costs tie within this share of a usual arc's: 0.1 + 0.2 must equal 0.3.
_ROUNDED_UP = 1 + 2.0**-51  # Keeps a step from vanishing beside a huge cost.
_ARCS_IN_A_BATCH, _BATCHES_AT_ONCE = 300_000, 16
_MOST_ARCS_KEPT = 250_000_000


class _Arcs(NamedTuple):
    """The arcs in order of their tails, and again in order of their heads."""

    start: Ints
    tails: Ints
    heads: Ints
    into_start: Ints
    into_tails: Ints
    into_costs: Floats


class EfficientSums:
    """log Z for a fixed list of pairs of states, where Z sums exp(reward) over efficient routes.

    Args:
        tails, heads: The arcs, in order of their tails.
        costs: Each arc's, which is finite and not negative.
    """

    def __init__(
        self, n_states: int, tails: Ints, heads: Ints, costs: Floats, starts: Ints, goals: Ints
    ) -> None:
        # A tiny cost for each arc breaks ties in favour of fewer links.
        self._tie = _TIE * float(np.median(costs[costs > 0])) if costs.any() else 1.0
        into_start, into = grouped(heads, n_states)
        start = offsets_of(np.bincount(tails, minlength=n_states))
        indices: Any = [start, tails, heads, into_start, tails[into]]
        self._arcs = _Arcs._make([*(x.astype(np.uint32) for x in indices), costs[into] + self._tie])
        self.goals, goal_of = renumber(goals, n_states)
        small = goal_of.astype(np.min_scalar_type(len(self.goals)))  # Those sort by radix.
        self.pair_start, self.pairs = grouped(small, len(self.goals))
        self._starts = starts.astype(np.uint32)[self.pairs]
        self._batch = max(_ARCS_IN_A_BATCH // max(len(tails), n_states), 1)
        self._kept: dict[int, tuple[Ints, Ints]] = {}
        self._room = 0

    def keep(self, share: float) -> None:
        """From now on, remember as many destinations' arcs as this share of the memory allows."""
        kept = sum(len(arcs) for _, arcs in self._kept.values())
        self._room = int(share * _MOST_ARCS_KEPT) - kept

    def efficient(self, number: int) -> Bools:
        """Return which arcs are efficient toward `goals[number]`, as far out as its origins."""
        is_efficient = np.zeros(len(self._arcs.tails), np.bool_)
        is_efficient[self._search(slice(number, number + 1))[1]] = True
        return is_efficient

    def flows(self, rewards: Floats, counts: Floats | None) -> tuple[Floats, Floats]:
        """Return each pair's log Z and, if `counts` make each journey, each arc's flow."""
        logs, flows = np.empty(len(self.pairs)), np.zeros(len(rewards))
        firsts = range(0, len(self.goals), self._batch)
        run = partial(self._run, rewards, counts, logs)
        for at in range(0, len(firsts), _BATCHES_AT_ONCE):
            if not self._room:
                report("Loading the demand", fraction=at / len(firsts))
            flows += sum(map_threads(run, firsts[at : at + _BATCHES_AT_ONCE]))
        return logs, flows

    def _search(self, goals: slice) -> tuple[Ints, Ints]:
        pair_start = self.pair_start[goals.start : goals.stop + 1]
        return _efficient_arcs(self._arcs, self._tie, self.goals[goals], pair_start, self._starts)

    def _run(self, rewards: Floats, counts: Floats | None, logs: Floats, first: int) -> Floats:
        """Fill in the logs of the pairs toward some goals, and return their flows."""
        goals = slice(first, first + self._batch)
        start, arcs = self._kept.get(first) or self._search(goals)
        if first not in self._kept and len(arcs) < self._room:
            self._kept[first], self._room = (start, arcs.copy()), self._room - len(arcs)
        pair_start = self.pair_start[first : goals.stop + 1]
        own = slice(pair_start[0], pair_start[-1])
        demands = np.zeros(0) if counts is None else counts[self.pairs[own]]
        journeys = self.goals[goals], pair_start - pair_start[0], self._starts[own], demands
        logs[self.pairs[own]], flows = _load(self._arcs, start, arcs, rewards, *journeys)
        return flows


@kernel
def _load(
    graph: _Arcs,
    start: Ints,
    arcs: Ints,
    rewards: Floats,
    goals: Ints,
    pair_start: Ints,
    origins: Ints,
    demands: Floats,
) -> tuple[Floats, Floats]:
    """Return each pair's logsum and, given demands, the arcs' flows."""
    n_states = len(graph.start) - 1
    logs, flows = np.empty(len(origins)), np.zeros(len(rewards))
    values, through = np.empty(n_states), np.empty(n_states)
    for number, goal in enumerate(goals):
        values.fill(-np.inf)
        values[goal] = 0
        for arc in arcs[start[number] : start[number + 1]]:
            tail, onward = graph.tails[arc], rewards[arc] + values[graph.heads[arc]]
            values[tail] = _log_sum(values[tail], onward)
        through.fill(0)
        for pair in range(pair_start[number], pair_start[number + 1]):
            logs[pair] = values[origins[pair]]
            if len(demands) and logs[pair] > -np.inf:
                through[origins[pair]] += demands[pair]
        for arc in arcs[start[number] : start[number + 1] * (len(demands) > 0)][::-1]:
            tail, head = graph.tails[arc], graph.heads[arc]
            if through[tail] > 0:
                flow = through[tail] * math.exp(rewards[arc] + values[head] - values[tail])
                through[head] += flow
                flows[arc] += flow
    return logs, flows


@scalar
def _log_sum(a: float, b: float) -> float:
    low, high = min(a, b), max(a, b)
    return high + math.log(1 + math.exp(low - high)) if low > high - 37 else high


@kernel
def _efficient_arcs(
    graph: _Arcs, tie: float, goals: Ints, pair_start: Ints, origins: Ints
) -> tuple[Ints, Ints]:
    """Return where each goal's efficient arcs start, and the arcs: nearest the goal first.

    It is Dijkstra's search, back from the goal until it has reached all its origins.
    """
    n_states, n_arcs = len(graph.start) - 1, len(graph.tails)
    start, arcs = np.zeros(len(goals) + 1, np.int64), np.empty(len(goals) * n_arcs + 1, np.uint32)
    least, is_origin = np.empty(n_states), np.zeros(n_states, np.bool_)
    keys, states = np.empty(n_arcs + 2), np.empty(n_arcs + 2, np.uint32)
    count = 0
    for number, goal in enumerate(goals):
        waiting = 0
        is_origin.fill(False)
        for origin in origins[pair_start[number] : pair_start[number + 1]]:
            waiting += not is_origin[origin]
            is_origin[origin] = True
        least.fill(np.inf)
        least[goal], size = 0, _push(keys, states, 0, 0.0, goal)
        while size and waiting:
            cost, state = keys[1], states[1]
            size = _pop(keys, states, size)
            if cost > least[state] or not (is_origin[state] or _is_entered(graph, least, state)):
                continue
            waiting -= is_origin[state]
            for arc in range(graph.start[state], graph.start[state + 1]):
                arcs[count] = arc
                count += cost - least[graph.heads[arc]] > tie / 2
            for entry in range(graph.into_start[state], graph.into_start[state + 1]):
                tail, total = graph.into_tails[entry], cost * _ROUNDED_UP + graph.into_costs[entry]
                if total < least[tail]:
                    least[tail] = total
                    if is_origin[tail] or _is_entered(graph, least, tail):
                        size = _push(keys, states, size, total, tail)
        start[number + 1] = count
    return start, arcs[:count]


@scalar
def _is_entered(graph: _Arcs, least: Floats, state: int) -> bool:
    """Whether an efficient arc may lead here. None does to a link that heads the wrong way."""
    farthest = 0.0
    for entry in range(graph.into_start[state], graph.into_start[state + 1]):
        farthest = max(farthest, least[graph.into_tails[entry]])
    return bool(farthest > least[state])


# A binary heap in two arrays, from 1. It is several times quicker than `heapq` on tuples.


@scalar
def _push(keys: Floats, states: Ints, size: int, key: float, state: int) -> int:
    _rise(keys, states, size + 1, key, state)
    return size + 1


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
