"""The range in which rewards are said to lie."""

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
