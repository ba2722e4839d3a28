"""Checks on single arguments: choices, counts, sizes and shares."""

import math
import numbers
from collections.abc import Sequence
from typing import Any

from ulterior.core.errors import InputError
from ulterior.core.text import listing


def check_choice(name: str, value: object, choices: Sequence[str]) -> None:
    """Raise unless `value` is one of `choices`."""
    if value not in choices:
        raise InputError(f"{name} is {value!r}; choose from {listing(map(repr, choices), 20)}.")


def _is_real(value: object) -> bool:
    return isinstance(value, numbers.Real)


def check_count(name: str, value: Any, least: int = 1) -> int:
    """Return `value` as an int, or raise unless it is a whole number of at least `least`."""
    if not (_is_real(value) and least <= value < math.inf and value % 1 == 0):
        raise InputError(f"{name} is {value!r}; give a whole number of at least {least}.")
    return int(value)


def check_positive(name: str, value: Any, *, or_zero: bool = False) -> float:
    """Return `value` as a float, or raise unless it is finite and above (or at) zero."""
    if not (_is_real(value) and 0 <= value < math.inf and (value or or_zero)):
        bound = "of 0 or more" if or_zero else "above 0"
        raise InputError(f"{name} is {value!r}; give a finite number {bound}.")
    return float(value)


def check_share(name: str, value: Any, *, ends: bool = False) -> float:
    """Return `value`, which must lie between 0 and 1, or with `ends` may also equal either."""
    if not (_is_real(value) and 0 <= value <= 1 and (ends or value % 1)):
        span = "from 0 to 1" if ends else "above 0 and below 1"
        raise InputError(f"{name} is {value!r}; give a number {span}.")
    return float(value)
