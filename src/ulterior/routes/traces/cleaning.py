"""What is done to fixes before any route is sought: cutting at gaps, thinning, and timing."""

import math

import numpy as np

from ulterior.core.native.jit import lean_kernel, scalar
from ulterior.core.types import Bools, Floats, Ints
from ulterior.routes.traces.traces import Traces

MOST_OUTLIERS = 3
"""In a row. After more, a trace is taken to have left the map."""

_TOP_SPEED = 50.0  # In metres a second, unless the traces often go faster.
_LEAST_GAP, _INTERVALS_IN_A_GAP = 300.0, 5
_FAST, _LEEWAY = 0.9, 1.5  # A quantile of the speeds, and how much faster one may go.
_MOST_SAMPLED = 10_000


def default_gap(traces: Traces) -> float:
    """Return five minutes in seconds, or five of the usual intervals if that is longer."""
    if traces.times is None:
        return math.inf
    intervals = np.diff(traces.times)
    intervals[traces.start[1:-1] - 1] = 0
    return max(_LEAST_GAP, _INTERVALS_IN_A_GAP * float(_quantiles(intervals, [0.5])[0]))


def cut_at_gaps(traces: Traces, max_gap: float) -> Ints:
    """Return where each stretch of fixes without a longer gap starts."""
    if traces.times is None:
        return traces.start
    return cut(traces.start, np.flatnonzero(np.diff(traces.times) > max_gap) + 1)


def cut(start: Ints, places: Ints | slice) -> Ints:
    """Return the offsets of segments that are also cut at these places."""
    begins = np.zeros(start[-1] + 1, np.bool_)
    begins[start] = begins[places] = True
    return np.flatnonzero(begins)


def paces(start: Ints, times: Floats | None, points: Floats) -> tuple[Floats, Floats]:
    """Return the metres that are usual since the fix before each, and that there was time for.

    There was time to go somewhat faster than most traces ever do, or than this one was going.
    """
    speeds, intervals = np.zeros((2, len(points)))
    clock = np.arange(len(points), dtype=np.float64) if times is None else times
    _find_speeds(start, np.ascontiguousarray(clock), points, speeds, intervals)
    usual, fast = _quantiles(speeds, [0.5, _FAST])
    fast *= 1 + 3 / (np.count_nonzero(speeds) or 1)  # A few steps say little of what is fast.
    most = _LEEWAY * speeds.clip(fast, max(fast, _TOP_SPEED)) * intervals
    most[(intervals == 0) | (times is None)] = np.inf
    return usual * intervals, most


@lean_kernel
def _find_speeds(
    start: Ints, times: Floats, points: Floats, speeds: Floats, intervals: Floats
) -> None:
    """A step counts only as far as it is not soon undone, since outliers go out and come back."""
    for trace in range(len(start) - 1):
        low, high = start[trace], start[trace + 1]
        # Clocks are often coarse, and loggers stamp a burst of fixes alike.
        mean = (times[high - 1] - times[low]) / (high - 1 - low)
        for fix in range(low + 1, high if mean > 0 else low):
            least = np.inf
            for more in range(MOST_OUTLIERS + 1):
                least = min(least, square_apart(points, max(fix - 1 - more, low), fix))
                least = min(least, square_apart(points, fix - 1, min(fix + more, high - 1)))
            intervals[fix] = max(times[fix] - times[fix - 1], mean)
            speeds[fix] = math.sqrt(least) / intervals[fix]
        if high - low > 4:  # Nothing can show that an end comes back.
            speeds[low + 1] = min(speeds[low + 1], speeds[low + 2])
            speeds[high - 1] = min(speeds[high - 1], speeds[high - 2])


@scalar
def square_apart(points: Floats, one: int, other: int) -> float:
    east, north = points[one, 0] - points[other, 0], points[one, 1] - points[other, 1]
    return float(east * east + north * north)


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


def _quantiles(values: Floats, shares: list[float]) -> Floats:
    """Return quantiles of a sample of the values that are above 0."""
    sample = values[values > 0]
    sample = sample[:: len(sample) // _MOST_SAMPLED + 1]
    return np.quantile(sample if len(sample) else 0.0, shares, method="lower")
