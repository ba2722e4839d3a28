"""The forward-backward algorithm (Baum and others, 1970) over where a trip may have been.

Each sighting has a few *options*, which are states of the graph. A *step* joins an option to one
of the next sighting's, and its weight is that of a *pair* of states, which many steps share. The
weight of a whole trip also depends on its first and last option together, so the forward and
backward variables have a column for each first option.
"""

from typing import NamedTuple, Self

import numpy as np

from ulterior.core.arrays import members, offsets_of, segment_of
from ulterior.core.native.intrinsics import keep_scalar, spaced
from ulterior.core.native.jit import inline, kernel, lean_kernel
from ulterior.core.native.simd import padded
from ulterior.core.resources import require_memory
from ulterior.core.threads import map_threads
from ulterior.core.types import Floats, Ints
from ulterior.routes.engine.dense import add_multiple, clear, dot

_STEPS_IN_A_PART, _MOST_PARTS = 100_000, 4  # Each part has its own counts of the pairs.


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
        pairs, ends: The logarithm of each one's weight.
        options: A factor for each option.
        stays: For each option, a weight that is added to any step into it from the same state.
    """

    pairs: Floats
    ends: Floats
    options: Floats
    stays: Floats


def forward_backward(
    trellis: Trellis, weights: Weights, counts: Floats | None = None, by_option: bool = True
) -> tuple[Floats, Weights]:
    """Return the logarithm of each trip's total weight; and, given `counts` of the trips, how often
    each pair and end is expected to be taken, and if `by_option`, each option and stay."""
    reached, nothing = trellis.step_start[trellis.trip_start], np.empty(0)
    n_parts = min(reached[-1] // _STEPS_IN_A_PART + 1, _MOST_PARTS)
    cuts = np.searchsorted(reached[:-1], np.arange(n_parts + 1) * (reached[-1] + 1) / n_parts)
    wanted = [counts is not None] * 2 + [counts is not None and by_option] * 2
    taken = Weights(*(np.zeros(len(of) * want) for of, want in zip(weights, wanted, strict=True)))
    logs, n_options = np.empty(len(reached) - 1), np.diff(trellis.option_start[trellis.trip_start])
    widest = padded(int(np.diff(trellis.option_start)[trellis.trip_start[:-1]].max()))

    def run(part: int) -> Floats:
        own = taken._replace(pairs=np.zeros(len(taken.pairs))) if part else taken
        rooms = np.empty((2, n_options.max() * widest))
        steps, units = np.empty(np.diff(reached).max()), np.empty(n_options.max())
        given, trips = nothing if counts is None else counts, (cuts[part], cuts[part + 1])
        _sum_trips(trellis, weights, *trips, given, rooms[0], rooms[1], steps, units, logs, own)
        return own.pairs

    for pairs in map_threads(run, range(n_parts))[1:]:
        np.add(taken.pairs, pairs, out=taken.pairs)
    return logs, taken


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
    forward_room: Floats,
    backward_room: Floats,
    steps: Floats,
    units: Floats,
    logs: Floats,
    taken: Weights,
) -> None:
    start = trellis.option_start
    for trip in range(first_trip, end_trip):
        first, last = trellis.trip_start[trip], trellis.trip_start[trip + 1] - 1
        base, n_first = start[first], start[first + 1] - start[first]
        final, n_last = start[last] - base, start[last + 1] - start[last]
        forward = spaced(forward_room, final + n_last, n_first)
        backward = spaced(backward_room, final + n_last, n_first)
        log = _forward(trellis, weights, first, last, forward, steps, units)

        ends, top, total = trellis.end_start[trip], -1e300, 0.0
        for end in range(ends, ends + n_first * n_last):
            top = max(top, weights.ends[end])
        clear(backward)
        for a in range(n_first):
            for b in range(n_last):
                backward[final + b, a] = np.exp(weights.ends[ends + a * n_last + b] - top)
                total += backward[final + b, a] * forward[final + b, a]
        logs[trip] = log + top + np.log(total) if total > 0 else -np.inf
        if len(counts) and counts[trip] != 0 and total > 0:
            for a in range(n_first):
                for b in range(n_last):
                    backward[final + b, a] *= counts[trip] / total
                    share = backward[final + b, a] * forward[final + b, a]
                    taken.ends[ends + a * n_last + b] = share
            _backward(trellis, weights, first, last, forward, backward, steps, units, taken)


@inline
def _forward(
    trellis: Trellis,
    weights: Weights,
    first: int,
    last: int,
    forward: Floats,
    steps: Floats,
    units: Floats,
) -> float:
    """Fill in a trip's `forward` variables, and return the logarithm of what they are scaled by.

    It leaves each step's weight in `steps`, and each sighting's scale in `units`.
    """
    start, states, log = trellis.option_start, trellis.states, 0.0
    base, first_step, total = start[first], trellis.step_start[first], 1.0
    for step in range(trellis.step_start[last + 1] - first_step):
        keep_scalar()  # In a loop of their own, these reads wait for memory side by side.
        steps[step] = weights.pairs[trellis.steps[first_step + step]]
    clear(forward)
    for a in range(forward.shape[1]):
        forward[a, a] = weights.options[base + a]
    for sighting in range(first + 1, last + 1):
        step, top = trellis.step_start[sighting] - first_step, -1e300
        for a in range(start[sighting - 1], start[sighting]):
            for b in range(start[sighting], start[sighting + 1]):
                top = max(top, steps[step], 0.0 if states[a] == states[b] else top)
                step += 1
        step, log = trellis.step_start[sighting] - first_step, log + top + np.log(total)
        unit = units[sighting - first] = np.exp(min(-top, 0.0)) / total
        for a in range(start[sighting - 1], start[sighting]):
            for b in range(start[sighting], start[sighting + 1]):
                weight = steps[step] = np.exp(steps[step] - top) / total
                if states[a] == states[b]:
                    weight += unit * weights.stays[b]
                add_multiple(forward, b - base, weight * weights.options[b], forward, a - base)
                step += 1
        total = 0.0
        for b in range(start[sighting] - base, start[sighting + 1] - base):
            for a in range(forward.shape[1]):
                keep_scalar()
                total += forward[b, a]
    return log


@inline
def _backward(
    trellis: Trellis,
    weights: Weights,
    first: int,
    last: int,
    forward: Floats,
    backward: Floats,
    steps: Floats,
    units: Floats,
    taken: Weights,
) -> None:
    """Carry a trip's `backward` variables from its last sighting, and add up what is `taken`."""
    start, states = trellis.option_start, trellis.states
    base, first_step = start[first], trellis.step_start[first]
    for sighting in range(last, first, -1):
        step = trellis.step_start[sighting] - first_step
        for a in range(start[sighting - 1], start[sighting]):
            for b in range(start[sighting], start[sighting + 1]):
                share = dot(forward, a - base, backward, b - base) * weights.options[b]
                weight, steps[step] = steps[step], steps[step] * share
                if states[a] == states[b]:
                    stay = units[sighting - first] * weights.stays[b]
                    weight += stay
                    if len(taken.stays):
                        taken.stays[b] = stay * share
                add_multiple(backward, a - base, weight * weights.options[b], backward, b - base)
                step += 1
    for step in range(trellis.step_start[last + 1] - first_step):
        keep_scalar()
        taken.pairs[trellis.steps[first_step + step]] += steps[step]
    for b in range(len(forward) if len(taken.options) else 0):
        taken.options[base + b] = dot(forward, b, backward, b)
