"""The compiled Bellman backup, V(s) ← max_a Q(s, a).

`Bellman` is `equations.optimality_backup` on all threads, which skips the actions that provably
cannot win. `maximising` makes a backup from any other formula for Q.
"""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ulterior.core.arrays import EPSILON
from ulterior.core.native.jit import kernel, lean, scalar
from ulterior.core.threads import map_threads
from ulterior.core.types import Floats, Ints
from ulterior.plan.hard.problem import Problem

_LEAST_WORK_TO_SHARE = 300_000
_LEAST_WORK_TO_COPY = 2_000_000
_WIDEST_COPY = 32
_MOST_PARTS = 64
_LONG_ROW = 12


def maximising(q_of: Callable[[Any, Any], float]) -> Callable[[Any, Any, Any], tuple[float, Any]]:
    """Return a compiled `back_up(first, stop, given)`, for use in kernels.

    Among the choices from `first` up to `stop`, it returns the highest `q_of(choice, given)` and
    the first choice to earn it. Choices are unsigned, which makes indexing quicker.
    """

    @lean
    def back_up(first: Any, stop: Any, given: Any) -> tuple[float, Any]:
        best, winner = -np.inf, np.uint64(first)
        for choice in range(np.uint64(first), np.uint64(stop)):
            q = q_of(choice, given)
            if q > best:
                best, winner = q, np.uint64(choice)
        return best, winner

    return back_up


class Backup(NamedTuple):
    """One backup of V: the new `values`, and the lowest and highest residual, `values` − V.

    Where episodes can end, having ended counts as a state whose residual is 0.

    Attributes:
        n_switched: How many states changed their action.
        rounding: The most that rounding can have moved any new value or residual.
    """

    values: Floats
    lowest: float
    highest: float
    n_switched: int
    rounding: float

    @property
    def span(self) -> float:
        return self.highest - self.lowest

    @property
    def largest(self) -> float:
        """The largest residual of either sign."""
        return max(self.highest, -self.lowest)


class _Copies(NamedTuple):
    """Copies of the rows that the policy takes, side by side and padded to one `width`.

    In a large model, reading them where they lie is four times slower. Width 0 means no copies.
    """

    pairs: Ints
    rewards: Floats
    successors: Ints
    probabilities: Floats
    width: int


def _room_for_rows(n_states: int, width: int) -> _Copies:
    pairs, size = np.full(n_states, -1, np.int32), n_states * width
    return _Copies(pairs, np.empty(n_states), np.empty(size, np.uint32), np.empty(size), width)


_NO_COPIES = _room_for_rows(0, 0)


class Bellman:
    """The optimality operator T of one problem, with the greedy policy of its latest backup.

    It remembers a ceiling on each pair's Q. Between backups, no Q can rise by more than the
    discount times the largest rise in V; a pair whose ceiling is still below its state's best is
    not computed again. This is action elimination (Hastings, 1976), and the result is that of a
    full backup.

    Attributes:
        chosen: Each state's greedy pair. A state keeps its pair on a tie.
        first: The backup of V = 0, which needs no transitions.
        has_goal: Whether episodes can end, or some state can never be left.
    """

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        n_states = problem.n_states
        self.chosen: Ints = np.empty(n_states, np.int32)
        self._ceilings = np.empty(len(problem.rewards))  # Less `_drift`, which they all share.
        self._drift = self._rounding = 0.0
        self._previous = np.zeros(n_states)
        self._work = len(problem.successors) + len(problem.rewards)
        values = np.empty(n_states)
        lows, highs, lengths, traps = self._run(_begin, self._work, self._ceilings, values)
        self._longest_row = max(lengths)
        is_even = self._longest_row <= min(3 * self._work / len(self._ceilings), _WIDEST_COPY)
        worth_copying = is_even and self._work > _LEAST_WORK_TO_COPY
        self._copies = _room_for_rows(n_states, self._longest_row) if worth_copying else _NO_COPIES
        self.has_goal = problem.can_end or any(traps)
        self.first = self._summary(values, lows, highs, n_states, 0.0)

    def improve(self, values: Floats) -> Backup:
        """Return T `values`, and make `chosen` greedy for `values`."""
        rise, size = _track(values, self._previous)
        rise = max(rise, 0.0) if self.problem.can_end else rise
        # The margin keeps the ceilings true in spite of rounding.
        margin = self._rounding + 2 * self.rounding(size + abs(rise) + abs(self._drift))
        self._drift += self.problem.discount * rise + margin
        backed = np.empty_like(values)
        lows, highs, switched = self._run(
            _improve, self._work, self._copies, self._ceilings, self._drift, values, backed
        )
        backup = self._summary(backed, lows, highs, sum(switched), size)
        self._rounding = backup.rounding
        return backup

    def follow(self, values: Floats) -> Backup:
        """Return the backup of `values` under the policy `chosen`."""
        backed = np.empty_like(values)
        work = self._work * len(values) // len(self._ceilings)
        lows, highs, sizes = self._run(_follow, work, self._copies, values, backed)
        return self._summary(backed, lows, highs, 0, max(sizes))

    def rounding(self, size: float) -> float:
        """Return the worst rounding error of one backup, among numbers no larger than `size`."""
        return float((self._longest_row + 4) * EPSILON / 2 * size)

    def _summary(self, values: Floats, lows: Any, highs: Any, switched: int, size: float) -> Backup:
        low, high = min(lows), max(highs)
        if self.problem.can_end:
            low, high = min(low, 0.0), max(high, 0.0)
        return Backup(values, low, high, switched, self.rounding(size + max(high, -low)))

    def _run(self, sweep: Callable[..., Any], work: int, *arguments: Any) -> Any:
        """Run a kernel over ranges of states, and return a tuple for each of its results."""
        problem, chosen = self.problem, self.chosen
        if work < _LEAST_WORK_TO_SHARE:
            return zip(sweep(problem, 0, len(chosen), chosen, *arguments))
        n_parts = min(4 * (work // _LEAST_WORK_TO_SHARE), _MOST_PARTS)
        edges = [len(chosen) * part // n_parts for part in range(n_parts + 1)]
        results = map_threads(
            lambda part: sweep(problem, *part, chosen, *arguments), list(itertools.pairwise(edges))
        )
        return zip(*results, strict=True)


@lean
def _expected(
    row_starts: Ints, successors: Ints, probabilities: Floats, pair: Any, values: Floats
) -> float:
    one = np.uint64(1)
    start, stop = np.uint64(row_starts[pair]), np.uint64(row_starts[pair + one])
    length = stop - start
    if length < _LONG_ROW or successors[stop - one] - successors[start] != length - one:
        return sparse_dot(probabilities, successors, start, stop, values)
    first, total = np.uint64(successors[start]), 0.0  # An unbroken run needs no indices.
    for step in range(length):
        total += probabilities[start + step] * values[first + step]
    return total


@scalar
def sparse_dot(weights: Floats, columns: Ints, start: Any, stop: Any, vector: Floats) -> float:
    """Return the sum of `weights[k] * vector[columns[k]]` for k from `start` up to `stop`."""
    total = 0.0
    for entry in range(np.uint64(start), np.uint64(stop)):
        total += weights[entry] * vector[columns[entry]]
    return total


@lean
def _chosen_q(problem: Problem, copies: _Copies, state: Any, pair: Any, values: Floats) -> float:
    """Return the Q of the pair that `state` takes, by way of its copy if copies are kept."""
    _, row_starts, successors, probabilities, rewards, discount, _ = problem
    if not copies.width:
        ahead = _expected(row_starts, successors, probabilities, pair, values)
        return float(rewards[pair] + discount * ahead)
    first = np.int64(state) * copies.width
    if copies.pairs[state] != pair:
        copies.pairs[state], copies.rewards[state] = pair, rewards[pair]
        for slot in range(copies.width):
            entry = row_starts[pair] + slot
            exists = entry < row_starts[pair + np.uint64(1)]
            copies.successors[first + slot] = successors[entry] if exists else 0
            copies.probabilities[first + slot] = probabilities[entry] if exists else 0.0
    ahead = sparse_dot(copies.probabilities, copies.successors, first, first + copies.width, values)
    return float(copies.rewards[state] + discount * ahead)


@kernel
def _begin(
    problem: Problem, begin: int, end: int, chosen: Ints, ceilings: Floats, backed: Floats
) -> tuple[float, float, int, bool]:
    """Back up V = 0. Also find the longest row, and whether some state cannot be left."""
    offsets, row_starts, successors, _, rewards, _, _ = problem
    lowest, highest, longest, trap = np.inf, -np.inf, 0, False
    for state in range(begin, end):
        first, stop = np.uint64(offsets[state]), np.uint64(offsets[state + 1])
        best, winner = -np.inf, first
        for pair in range(first, stop):
            reward = ceilings[pair] = rewards[pair]
            winner = np.uint64(pair) if reward > best else winner
            best = max(best, reward)
            length: Any = np.int64(row_starts[pair + np.uint64(1)] - row_starts[pair])
            longest = max(longest, length)
        chosen[state], backed[state] = winner, best
        lowest, highest = min(lowest, best), max(highest, best)
        if row_starts[stop] - row_starts[first] == stop - first:
            entry = np.int64(row_starts[first])
            while entry < row_starts[stop] and successors[entry] == state:
                entry += 1
            trap |= entry == row_starts[stop]
    return lowest, highest, longest, trap


@kernel
def _track(values: Floats, previous: Floats) -> tuple[float, float]:
    """Return the largest rise since `previous` and the largest size, and update `previous`."""
    rise, size = -np.inf, 0.0
    for state in range(len(values)):
        rise = max(rise, values[state] - previous[state])
        size = max(size, abs(values[state]))
        previous[state] = values[state]
    return rise, size


@kernel
def _improve(
    problem: Problem,
    begin: int,
    end: int,
    chosen: Ints,
    copies: _Copies,
    ceilings: Floats,
    drift: float,
    values: Floats,
    backed: Floats,
) -> tuple[float, float, int]:
    # Action elimination has a loop of its own: through `maximising` it is up to a fifth slower.
    offsets, row_starts, successors, probabilities, rewards, discount, _ = problem
    lowest, highest, n_switched = np.inf, -np.inf, 0
    for state in range(np.uint64(begin), np.uint64(end)):
        winner = kept = np.uint64(chosen[state])
        best = _chosen_q(problem, copies, state, kept, values)
        ceilings[kept] = to_beat = best - drift
        for pair in range(np.uint64(offsets[state]), np.uint64(offsets[state + np.uint64(1)])):
            if ceilings[pair] >= to_beat and pair != kept:
                ahead = _expected(row_starts, successors, probabilities, pair, values)
                q = rewards[pair] + discount * ahead
                ceilings[pair] = q - drift
                if q > best:
                    best, winner, to_beat = q, np.uint64(pair), q - drift
        n_switched += winner != kept
        chosen[state], backed[state] = winner, best
        lowest, highest = min(lowest, best - values[state]), max(highest, best - values[state])
    return lowest, highest, n_switched


@kernel
def _follow(
    problem: Problem,
    begin: int,
    end: int,
    chosen: Ints,
    copies: _Copies,
    values: Floats,
    backed: Floats,
) -> tuple[float, float, float]:
    lowest, highest, size = np.inf, -np.inf, 0.0
    for state in range(np.uint64(begin), np.uint64(end)):
        q = backed[state] = _chosen_q(problem, copies, state, np.uint64(chosen[state]), values)
        lowest, highest = min(lowest, q - values[state]), max(highest, q - values[state])
        size = max(size, abs(values[state]))
    return lowest, highest, size
