"""The forward-backward algorithm (Baum and others, 1970) over where a trip may have been.

Each sighting has a few *options*, which are states of the graph. A *step* joins an option to one
of the next sighting's, and its weight is that of a *pair* of states, which many steps share. The
weight of a whole trip also depends on its first and last option together, so the forward and
backward variables have a column for each first option.
"""

from typing import Any, NamedTuple, Self

import numpy as np

from ulterior.core.arrays import members, offsets_of, segment_of
from ulterior.core.native.extended import (
    EXTENDED,
    PLAIN,
    Numbers,
    as_float,
    from_logs,
    over,
    plus,
    times,
)
from ulterior.core.native.intrinsics import keep_scalar, spaced, window
from ulterior.core.native.jit import inline, kernel, lean_kernel
from ulterior.core.native.simd import padded
from ulterior.core.resources import require_memory
from ulterior.core.threads import map_threads
from ulterior.core.types import Floats, Ints
from ulterior.routes.engine.dense import add_multiple, clear, dot

_STEPS_IN_A_PART, _MOST_PARTS = 100_000, 4  # Each part has its own counts of the pairs.
_LEAST_PLAIN_SCALE = 1e-200  # Below this, what has underflowed might matter.


class Trellis(NamedTuple):
    """Trips, their sightings, and the options of those.

    Attributes:
        trip_start: Each trip's sightings, and `option_start` each sighting's options.
        states: Each option's.
        step_start, steps: The pair of each step into a sighting, in a row for each earlier option.
        end_start: Each trip's *ends*, which pair each of its first options with each of its last.
    """

    trip_start: Ints
    option_start: Ints
    states: Ints
    step_start: Ints
    steps: Ints
    end_start: Ints

    @classmethod
    def of(cls, trip_start: Ints, option_start: Ints, states: Ints) -> tuple[Self, Ints]:
        """Return it, and the two states of each distinct pair, in order of the first."""
        sizes = np.diff(option_start)
        before = np.roll(sizes, 1)
        before[trip_start[:-1]] = 0
        step_start = offsets_of(before * sizes)
        require_memory(
            8.0 * step_start[-1],
            f"Summing over {step_start[-1]:,} steps between sightings",
            "Fit a sample of the trips.",
        )
        end_start = offsets_of(sizes[trip_start[:-1]] * sizes[trip_start[1:] - 1])
        steps, states = np.empty(step_start[-1], np.uint32), states.astype(np.int32, copy=False)
        trellis = cls(trip_start, option_start, states, step_start, steps, end_start)
        counts, seconds = _number_pairs(trellis, segment_of(option_start))
        return trellis, np.array([segment_of(offsets_of(counts)), seconds])


def end_options(trip_start: Ints, option_start: Ints) -> Ints:
    """Return the first and the last option of every trip's ends."""
    start, firsts = members(option_start, trip_start[:-1])
    start, lasts = members(option_start, (trip_start[1:] - 1)[segment_of(start)])
    return np.array([firsts[segment_of(start)], lasts])


class Weights(NamedTuple):
    """What a way through the trellis multiplies; or how often each is expected to be taken.

    Attributes:
        pairs, ends: The logarithm of each one's weight. Kernels take the weights themselves.
        options: A factor for each option.
        stays: For each option, a weight that is added to any step into it from the same state.
    """

    pairs: Numbers
    ends: Numbers
    options: Floats
    stays: Floats


class _Room(NamedTuple):
    """Memory for one trip: its variables, each step's weight, and each sighting's scale."""

    forward: Numbers
    backward: Numbers
    steps: Numbers
    scales: Numbers
    ones: Numbers


def forward_backward(
    trellis: Trellis, weights: Weights, counts: Floats | None = None, by_option: bool = True
) -> tuple[Floats, Weights]:
    """Return the logarithm of each trip's total weight, and how often `counts` of the trips are
    expected to take each pair and end; and if `by_option`, each option and stay."""
    tops = np.maximum(np.maximum.reduceat(weights.ends, trellis.end_start[:-1]), -1e300)
    ends = weights.ends - np.repeat(tops, np.diff(trellis.end_start))
    wanted = [counts is not None] * 2 + [counts is not None and by_option] * 2
    for kind in PLAIN, EXTENDED:
        numbers = weights._replace(pairs=from_logs(weights.pairs, kind), ends=from_logs(ends, kind))
        taken = Weights(*(np.zeros(len(of) * on) for of, on in zip(weights, wanted, strict=True)))
        logs = _in_parts(trellis, numbers, np.empty(0) if counts is None else counts, taken)
        if np.isfinite(logs).all() and np.isfinite(taken.pairs.sum()):
            break
    return logs + tops, taken


def _in_parts(trellis: Trellis, weights: Weights, counts: Floats, taken: Weights) -> Floats:
    reached, kind = trellis.step_start[trellis.trip_start], weights.pairs.dtype
    n_parts = min(reached[-1] // _STEPS_IN_A_PART + 1, _MOST_PARTS)
    cuts = np.searchsorted(reached[:-1], np.arange(n_parts + 1) * (reached[-1] + 1) / n_parts)
    logs, firsts = np.empty(len(reached) - 1), trellis.trip_start[:-1]
    n_options = np.diff(trellis.option_start[trellis.trip_start]).max()
    width = padded(int((trellis.option_start[firsts + 1] - trellis.option_start[firsts]).max()))
    sizes = n_options * width, n_options * width, np.diff(reached).max(), n_options, width
    least = _LEAST_PLAIN_SCALE if kind == PLAIN else 0.0

    def run(part: int) -> Floats:
        own = taken._replace(pairs=np.zeros(len(taken.pairs))) if part else taken
        room = _Room(*(np.ones(size, kind) for size in sizes))
        _sum_trips(trellis, weights, cuts[part], cuts[part + 1], counts, least, room, logs, own)
        return own.pairs

    for pairs in map_threads(run, range(n_parts))[1:]:
        np.add(taken.pairs, pairs, out=taken.pairs)
    return logs


@kernel
def _number_pairs(trellis: Trellis, sighting_of: Ints) -> tuple[Ints, Ints]:
    """Fill in the steps. Return how many pairs begin at each state, and where each pair ends."""
    states, start, n_states = trellis.states, trellis.option_start, trellis.states.max() + 1
    latest, earlier = np.full(n_states, -1), np.empty(len(states), np.int32)
    for option in range(len(states)):  # Each state's options, as a linked list.
        earlier[option], latest[states[option]] = latest[states[option]], option
    counts, numbers = np.full(n_states, 0), np.full(n_states, -1)
    seconds, n_pairs = np.empty(len(trellis.steps), np.int32), 0  # Most is never touched.
    for state in range(n_states):
        option, first_pair = latest[state], n_pairs
        while option >= 0:
            onward = sighting_of[option] + 1
            if (
                onward < len(start) - 1
                and trellis.step_start[onward + 1] > trellis.step_start[onward]
            ):
                size = start[onward + 1] - start[onward]
                row = trellis.step_start[onward] + (option - start[onward - 1]) * size
                for column in range(size):
                    second = states[start[onward] + column]
                    if numbers[second] < first_pair:
                        numbers[second], seconds[n_pairs] = n_pairs, second
                        n_pairs += 1
                    trellis.steps[row + column] = numbers[second]
            option = earlier[option]
        counts[state] = n_pairs - first_pair
    return counts, seconds[:n_pairs]


@lean_kernel
def _sum_trips(
    trellis: Trellis,
    weights: Weights,
    first_trip: int,
    end_trip: int,
    counts: Floats,
    least: float,
    room: _Room,
    logs: Floats,
    taken: Weights,
) -> None:
    """A trip's total is −inf if at any sighting its weight falls by a factor of `least`."""
    start = trellis.option_start
    for trip in range(first_trip, end_trip):
        first, last = trellis.trip_start[trip], trellis.trip_start[trip + 1] - 1
        base, n_first = start[first], start[first + 1] - start[first]
        final, n_last, ends = (
            start[last] - base,
            start[last + 1] - start[last],
            trellis.end_start[trip],
        )
        forward = spaced(room.forward, final + n_last, n_first)
        backward = spaced(room.backward, final + n_last, n_first)
        log = _forward(trellis, weights, first, last, least, forward, room)
        clear(backward)
        total = backward[0, 0]
        for end in range(n_first * n_last):
            b, a = final + end % n_last, end // n_last
            backward[b, a] = weights.ends[ends + end]
            total = plus(total, times(backward[b, a], forward[b, a]))
        logs[trip] = log + _log(total) if total.real > least else -np.inf
        if len(counts) and counts[trip] != 0 and logs[trip] > -np.inf:
            for end in range(n_first * n_last):
                b, a = final + end % n_last, end // n_last
                backward[b, a] = times(over(backward[b, a], total), counts[trip])
                taken.ends[ends + end] = as_float(times(backward[b, a], forward[b, a]))
            _backward(trellis, weights, first, last, forward, backward, room, taken)


@inline
def _log(number: Any) -> Any:
    return np.log(number.real) + number.imag * np.log(2.0)


@inline
def _forward(
    trellis: Trellis,
    weights: Weights,
    first: int,
    last: int,
    least: float,
    forward: Numbers,
    room: _Room,
) -> float:
    """Fill in a trip's `forward` variables, and return the logarithm of what they are scaled by."""
    start, states, steps = trellis.option_start, trellis.states, room.steps
    base, ones, log = start[first], window(room.ones, 0, 1, forward.shape[1]), 0.0
    for step in range(trellis.step_start[last + 1] - trellis.step_start[first]):
        keep_scalar()  # In a loop of their own, these reads wait for memory side by side.
        steps[step] = weights.pairs[trellis.steps[trellis.step_start[first] + step]]
    clear(forward)
    for a in range(forward.shape[1]):
        forward[a, a] = weights.options[base + a]
    step, total = 0, ones[0, 0]
    for sighting in range(first + 1, last + 1):
        scale = room.scales[sighting - first] = over(ones[0, 0], total)
        for a in range(start[sighting - 1], start[sighting]):
            for b in range(start[sighting], start[sighting + 1]):
                weight = plus(steps[step], weights.stays[b] * (states[a] == states[b]))
                weight, step = times(times(weight, weights.options[b]), scale), step + 1
                add_multiple(forward, b - base, weight, forward, a - base)
        log, total = log + _log(total), dot(forward, start[sighting] - base, ones, 0)
        for b in range(start[sighting] + 1, start[sighting + 1]):
            total = plus(total, dot(forward, b - base, ones, 0))
        if not total.real > least:
            return -np.inf
    return log


@inline
def _backward(
    trellis: Trellis,
    weights: Weights,
    first: int,
    last: int,
    forward: Numbers,
    backward: Numbers,
    room: _Room,
    taken: Weights,
) -> None:
    """Carry a trip's `backward` variables from its last sighting, and add up what is `taken`."""
    start, states, steps = trellis.option_start, trellis.states, room.steps
    base, first_step = start[first], trellis.step_start[first]
    for sighting in range(last, first, -1):
        step = trellis.step_start[sighting] - first_step
        for a in range(start[sighting - 1], start[sighting]):
            for b in range(start[sighting], start[sighting + 1]):
                factor = times(room.scales[sighting - first], weights.options[b])
                share = times(dot(forward, a - base, backward, b - base), factor)
                weight = plus(steps[step], weights.stays[b] * (states[a] == states[b]))
                add_multiple(backward, a - base, times(weight, factor), backward, b - base)
                steps[step], step = times(steps[step], share), step + 1
                if len(taken.stays) and states[a] == states[b]:
                    taken.stays[b] = as_float(times(share, weights.stays[b]))
    for step in range(trellis.step_start[last + 1] - first_step):
        keep_scalar()
        taken.pairs[trellis.steps[first_step + step]] += as_float(steps[step])
    for b in range(len(forward) if len(taken.options) else 0):
        taken.options[base + b] = as_float(dot(forward, b, backward, b))
