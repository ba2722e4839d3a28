"""What is done to fixes before any route is sought: cutting at gaps, thinning, and timing."""

import math

import numpy as np

from ulterior.core.arrays import segment_of, sums_by
from ulterior.core.native.jit import lean_kernel
from ulterior.core.types import Bools, Floats, Ints
from ulterior.routes.traces.traces import Traces

_LEAST_GAP, _INTERVALS_IN_A_GAP = 300.0, 5
_FAST, _LEEWAY = 0.9, 1.5  # A quantile of the speeds, and how much faster one may go.
_MOST_SAMPLED = 10_000


def default_gap(traces: Traces) -> float:
    """Return five minutes in seconds, or five of the usual intervals if that is longer."""
    if traces.times is None:
        return math.inf
    intervals = np.delete(np.diff(traces.times), traces.start[1:-1] - 1)
    return max(_LEAST_GAP, _INTERVALS_IN_A_GAP * _quantile(intervals[intervals > 0], 0.5))


def cut_at_gaps(traces: Traces, max_gap: float) -> Ints:
    """Return where each stretch of fixes without a longer gap starts."""
    if traces.times is None:
        return traces.start
    return np.union1d(traces.start, np.flatnonzero(np.diff(traces.times) > max_gap) + 1)


def paces(start: Ints, times: Floats | None, points: Floats) -> tuple[Floats, Floats]:
    """Return the metres that are usual since the fix before each, and that there was time for.

    A speed is judged beside all the traces' speeds, and beside its neighbours in its own trace.
    """
    apart = np.append(0, np.hypot(*np.diff(points, axis=0).T))
    apart[start[:-1]] = 0
    if times is None:
        return np.minimum(_quantile(apart[apart > 0], 0.5), apart), np.full(len(apart), np.inf)
    intervals, trace = np.append(0, np.diff(times)), segment_of(start)
    intervals[start[:-1]] = 0
    # Clocks are often coarse, and loggers stamp a burst of fixes alike.
    means = sums_by(trace, intervals) / np.maximum(np.diff(start) - 1, 1)
    intervals = np.maximum(intervals, means[trace])
    speeds = np.divide(apart, intervals, out=np.zeros(len(apart)), where=intervals > 0)
    known = speeds[speeds > 0]
    # An outlier spoils two steps in a row, so at most one of these three.
    before, after = np.roll(speeds, 2), np.roll(speeds, -2)
    local = np.clip(speeds, np.minimum(before, after), np.maximum(before, after))
    most = _LEEWAY * np.maximum(local, _quantile(known, _FAST)) * intervals
    usual = np.minimum(_quantile(known, 0.5) * intervals, apart)
    return usual, np.where(intervals > 0, most, np.inf)


def thin(start: Ints, points: Floats, noise: float) -> tuple[Bools, Ints]:
    """Return which fixes stand for a run that the noise cannot tell apart, and where runs start.

    Such runs come of standing still, or of frequent fixes. Left in, their noise reads as movement.
    """
    stands, begins = np.zeros(len(points), np.bool_), np.zeros(len(points) + 1, np.bool_)
    _mark_runs(start, points, noise, stands, begins)
    begins[-1] = True
    return stands, np.flatnonzero(begins)


@lean_kernel
def _mark_runs(start: Ints, points: Floats, noise: float, stands: Bools, begins: Bools) -> None:
    for trace in range(len(start) - 1):
        low, high = start[trace], start[trace + 1]
        first = low
        while first < high:
            x, y, end = points[first, 0], points[first, 1], first + 1
            while end < high:
                # The longer a run is, the surer its middle, and the likelier a stray fix in it.
                east, north = points[end, 0] - x, points[end, 1] - y
                if east**2 + north**2 > (min(1.5 + (end - first) / 2, 4.5) * noise) ** 2:
                    break
                end += 1
                x, y = x + east / (end - first), y + north / (end - first)
            chosen, least = first, np.inf
            for fix in range(first, end):
                square = (points[fix, 0] - x) ** 2 + (points[fix, 1] - y) ** 2
                if square < least:
                    chosen, least = fix, square
            chosen = low if first == low else high - 1 if end == high else chosen
            stands[chosen] = begins[first] = True
            first = end


def _quantile(values: Floats, share: float) -> float:
    sample = values[:: len(values) // _MOST_SAMPLED + 1]
    return float(np.quantile(sample, share)) if len(sample) else 0.0
