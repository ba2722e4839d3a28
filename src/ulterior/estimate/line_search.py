"""Finds how far to go along a direction of ascent."""

from collections.abc import Callable
from typing import NamedTuple

from ulterior.core.types import Floats

_SUFFICIENT_RISE = 1e-4
_STILL_STEEP = 0.7
_ROUNDING = 1e-9
_MOST_TRIALS = 60
_LONGEST = 100.0


class Point(NamedTuple):
    weights: Floats
    value: float
    gradient: Floats


def line_search(
    evaluate: Callable[[Floats], Point | None], origin: Point, direction: Floats
) -> Point | None:
    """Return a better point along `direction`, trying its full length first; or None."""
    slope = float(origin.gradient @ direction)
    length, best, shortened = 1.0, None, False
    for _ in range(_MOST_TRIALS):
        trial = evaluate(origin.weights + length * direction)
        if trial is not None and _is_better(trial, origin, length * direction):
            if best is not None and trial.value <= best.value:
                break
            best = trial
            steep = trial.gradient @ direction > _STILL_STEEP * slope
            if shortened or not steep or length > _LONGEST:
                break
            length *= 3
        elif best is not None:
            break
        else:
            shortened = True
            length *= 0.5 if trial is None else _parabola(origin, trial, length * slope)
    return best


def _is_better(trial: Point, origin: Point, step: Floats) -> bool:
    promised, rise = float(origin.gradient @ step), trial.value - origin.value
    rounding = _ROUNDING * (1 + abs(origin.value))
    if promised > rounding:
        return rise >= _SUFFICIENT_RISE * promised
    # So near the top, values differ by less than their rounding, but slopes can still be trusted.
    return rise > -10 * rounding and float(trial.gradient @ step) > -0.8 * promised


def _parabola(origin: Point, trial: Point, promised: float) -> float:
    """Return the share of a failed step at which a parabola through both points peaks."""
    shortfall = promised - (trial.value - origin.value)
    return min(max(0.5 * promised / shortfall, 0.1), 0.5) if shortfall > 0 else 0.5
