"""Gauss-Seidel value iteration, outward from the goal: each backup sees the ones before it.

States are ordered by their distance to the goal. A window of them is swept again and again: its
head moves out by one level for each sweep, and its tail drops the states that have settled. A
state is then backed up a few dozen times, however far the goal is, and the window stays in cache.
"""

from typing import Any, NamedTuple

import numpy as np

from ulterior.core.arrays import members
from ulterior.core.native.jit import kernel, scalar
from ulterior.core.types import Bools, Floats, Ints
from ulterior.plan.hard.backups import maximising
from ulterior.plan.hard.problem import Problem, from_parts

_MOST_LEVELS_IN_WINDOW = 64
_SWEEPS_TO_HALVE = 4
_ENTRIES_WORTH_COPYING = range(100_000, 40_000_000)  # Fewer are in cache; more cost memory.
_WORK_PER_CALL = 200_000_000  # Between calls, Ctrl-C is heard.


class _Work(NamedTuple):
    """Level k is the states `order[starts[k]:starts[k + 1]]`."""

    problem: Problem
    order: Ints
    starts: Ints
    values: Floats
    chosen: Ints
    settled: float


def spread_from_goal(problem: Problem, values: Floats, chosen: Ints, settled: float) -> None:
    """Raise `values` toward the optimal ones in place.

    It works best from below. `chosen` follows along, and a state counts as settled once a backup
    moves it by no more than `settled`. Nothing is proved here: a plain backup must check it.
    """
    order, starts = outward_order(problem, values)
    if len(problem.successors) not in _ENTRIES_WORTH_COPYING:
        _spread(_Work(problem, order, starts, values, chosen, settled))
        return
    # However the states are numbered, the window is then one run of memory.
    copy, pairs = _renumbered(problem, order)
    ordered, taken = values[order], np.empty_like(chosen)
    _spread(_Work(copy, np.arange(len(order), dtype=order.dtype), starts, ordered, taken, settled))
    values[order], chosen[order] = ordered, pairs[taken]


def sweep_both_ways(problem: Problem, order: Ints, values: Floats, chosen: Ints) -> None:
    """Raise `values` in place, by a sweep of every state in `order` and one back. `chosen` follows.

    Along a corridor, a round of policy iteration carries news one step, and these carry it all
    the way, whichever way it must go.
    """
    for each in order, order[::-1].copy():
        _sweep(_Work(problem, each, np.array([0, len(order)]), values, chosen, 0.0), 0, 1)


def outward_order(problem: Problem, values: Floats) -> tuple[Ints, Ints]:
    """Return the states by their distance to the best ones, and where each level starts."""
    backed = _backed_up(problem, values)
    top = backed.max()
    return _search_backward(problem, backed >= top - 1e-9 * abs(top))


def _renumbered(problem: Problem, order: Ints) -> tuple[Problem, Ints]:
    """Return a copy with its states in `order` and its successors unsorted, and its pairs."""
    offsets, pairs = members(problem.offsets, order)
    rank = np.empty(len(order), np.int32)
    rank[order] = np.arange(len(order))
    rows = problem.matrix()[pairs]
    rows.indices = rank[rows.indices]
    return from_parts(offsets, rows, problem.rewards[pairs], problem), pairs


def _spread(work: _Work) -> None:
    tail = head = 0
    while head < len(work.starts) - 1:
        tail, head = _roll(work, tail, head)
    # Once the head has arrived, go on for as long as that is quicker than the alternatives.
    changes = [np.inf] * _SWEEPS_TO_HALVE
    while True:
        tail, change = _sweep(work, tail, head)
        if not work.settled < change < changes[-_SWEEPS_TO_HALVE] / 2:
            break
        changes.append(change)


@scalar
def _q(pair: Any, given: Any) -> float:
    """Return (r + γ Σ P V over the other states) / (1 − γ P(stay)): staying put, solved exactly."""
    (_, row_starts, successors, probabilities, rewards, discount, _), state, values = given
    ahead = stay = 0.0
    for entry in range(np.uint64(row_starts[pair]), np.uint64(row_starts[pair + np.uint64(1)])):
        if successors[entry] == state:
            stay = probabilities[entry]
        else:
            ahead += probabilities[entry] * values[successors[entry]]
    q: float = rewards[pair] + discount * ahead
    if stay:
        q = q / (1 - discount * stay) if discount * stay < 1 else -np.inf
    return q


_best_q = maximising(_q)


@scalar
def _back_up(problem: Problem, state: Any, values: Floats) -> tuple[float, Any]:
    first, stop = problem.offsets[state], problem.offsets[state + np.uint64(1)]
    return _best_q(first, stop, (problem, state, values))


@kernel
def _backed_up(problem: Problem, values: Floats) -> Floats:
    backed = np.empty_like(values)
    for state in range(np.uint64(len(values))):
        backed[state] = _back_up(problem, state, values)[0]
    return backed


@kernel
def _sweep(work: _Work, tail: int, head: int) -> tuple[int, float]:
    """Back up the levels from `tail` up to `head`; return the next tail and the largest change."""
    problem, order, starts, values, chosen, settled = work
    largest, next_tail = 0.0, tail
    for level in range(tail, head):
        for place in range(np.uint64(starts[level]), np.uint64(starts[level + 1])):
            state = np.uint64(order[place])
            best, chosen[state] = _back_up(problem, state, values)
            largest = max(largest, abs(best - values[state]))
            values[state] = best
        if largest <= settled:
            next_tail = level  # It stays in the window, since the level above may yet move it.
    return next_tail, largest


@kernel
def _roll(work: _Work, tail: int, head: int) -> tuple[int, int]:
    """Move the window outward for a while, and return its new tail and head."""
    problem, order, starts, _, _, _ = work
    budget = _WORK_PER_CALL * len(order) // (len(problem.successors) + len(problem.rewards))
    while head < len(starts) - 1 and budget >= 0:
        head += 1
        tail = max(tail, head - _MOST_LEVELS_IN_WINDOW)
        budget -= starts[head] - starts[tail]
        tail, _ = _sweep(work, tail, head)
    return tail, head


@kernel
def _search_backward(problem: Problem, seen: Bools) -> tuple[Ints, Ints]:
    """Search breadth first from the states `seen`; return the order, and where each level starts.

    Those that cannot reach one join the first level, since nothing later bears on their values.
    """
    offsets, row_starts, successors, _, _, _, _ = problem
    n_states, n_found, n_levels = len(seen), 0, 0
    order, starts = np.empty(n_states, np.uint32), np.zeros(n_states + 2, np.int64)
    # CSR lists of the states that can move to each state. SciPy's would double a small solve.
    bounds, sources = np.zeros(n_states + 2, np.uint32), np.empty(len(successors), np.uint32)
    for successor in successors:
        bounds[successor + 2] += 1
    for state in range(n_states):
        bounds[state + 2] += bounds[state + 1]
    for state in range(n_states):
        for entry in range(row_starts[offsets[state]], row_starts[offsets[state + 1]]):
            sources[bounds[successors[entry] + 1]] = state
            bounds[successors[entry] + 1] += 1
        order[n_found] = state
        n_found += seen[state]
    while starts[n_levels] < n_found:
        n_levels += 1
        starts[n_levels] = n_found
        for place in range(starts[n_levels - 1], n_found):
            for entry in range(bounds[order[place]], bounds[order[place] + 1]):
                source = sources[entry]
                if not seen[source]:
                    seen[source], order[n_found] = True, source
                    n_found += 1
    others = np.flatnonzero(~seen)[::-1].astype(np.uint32)
    starts[1:] += len(others)
    return np.concatenate((others, order[:n_found])), starts[: n_levels + 1]
