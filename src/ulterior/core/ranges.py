"""Checks on numbers that must lie in a range: rewards, shares and levels."""

import math
import numbers
from typing import Any, TypeAlias

from ulterior.core.arrays import as_floats
from ulterior.core.errors import InputError

Range: TypeAlias = tuple[float, float]


def check_range(reward_range: Any) -> Range:
    """Return the lowest and highest possible rewards."""
    ends = as_floats("reward_range", reward_range)
    if ends.shape != (2,) or not -math.inf < ends[0] < ends[1] < math.inf:
        raise InputError(f"reward_range is {reward_range!r}; give finite (lowest, highest).")
    return float(ends[0]), float(ends[1])


def reward_fault(reward: Any, reward_range: Range) -> str:
    """Return why `reward` is refused."""
    if not isinstance(reward, numbers.Real) or not math.isfinite(reward):
        return f"the reward is {reward}; give a finite number."
    return (
        f"the reward is {reward}, outside the range {reward_range[0]:g} to {reward_range[1]:g}. "
        "State the true range with reward_range= (--reward-range LOW HIGH)."
    )


def check_share(name: str, value: Any, *, ends: bool = False) -> float:
    """Return `value`, which must lie between 0 and 1, or with `ends` may also equal either."""
    if not (isinstance(value, numbers.Real) and 0 <= float(value) <= 1 and (ends or value % 1)):
        span = "from 0 to 1" if ends else "above 0 and below 1"
        raise InputError(f"{name} is {value!r}; give a number {span}.")
    return float(value)
