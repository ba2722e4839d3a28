"""Checks on single arguments: choices, names, counts, sizes, shares and the range of rewards."""

import math
import numbers
import sys
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

from ulterior.core.arrays import as_floats
from ulterior.core.errors import InputError
from ulterior.core.text import listing


def check_choice(name: str, value: object, choices: Sequence[str]) -> None:
    """Raise unless `value` is one of `choices`."""
    if value not in choices:
        raise InputError(f"{name} is {value!r}; choose from {listing(map(repr, choices), 20)}.")


def as_list(names: str | Iterable[str] | None) -> list[str]:
    """Return a name, several or none as a list."""
    return [names] if isinstance(names, str) else [] if names is None else list(names)


def _is_real(value: object) -> bool:
    return isinstance(value, numbers.Real)


def check_count(name: str, value: Any, least: int = 1) -> int:
    """Return `value` as an int, or raise unless it is a whole number of at least `least`."""
    if not (_is_real(value) and least <= value < math.inf and value % 1 == 0):
        raise InputError(f"{name} is {value!r}; give a whole number of at least {least}.")
    return int(value)


def check_positive(name: str, value: Any, *, or_zero: bool = False) -> float:
    """Return `value` as a float, or raise unless it is finite and above (or at) zero."""
    if not (_is_real(value) and 0 <= value <= sys.float_info.max and (value or or_zero)):
        bound = "of 0 or more" if or_zero else "above 0"
        raise InputError(f"{name} is {value!r}; give a finite number {bound}.")
    return float(value)


def check_share(name: str, value: Any, *, ends: bool = False) -> float:
    """Return `value`, which must lie between 0 and 1, or with `ends` may also equal either."""
    if not (_is_real(value) and 0 <= value <= 1 and (ends or value % 1)):
        span = "from 0 to 1" if ends else "above 0 and below 1"
        raise InputError(f"{name} is {value!r}; give a number {span}.")
    return float(value)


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
