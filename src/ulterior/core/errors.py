"""The errors and warnings that users are meant to see."""

import difflib
import math
import numbers
from collections.abc import Iterable, Sequence
from typing import Any, SupportsInt


class UlteriorError(Exception):
    """A fault that the user can mend. The command line prints it without a traceback."""


class InputError(UlteriorError, ValueError):
    """Bad input. The message gives the place, the value and the remedy."""


class UnboundedError(InputError):
    """The total reward asked for is infinite or undefined."""


class TooLargeError(UlteriorError, MemoryError):
    """A job that would not fit in memory, refused before it starts."""


class ConvergenceError(UlteriorError, RuntimeError):
    """An iteration reached its cap with no usable answer."""


class ConvergenceWarning(UserWarning):
    """An iteration stopped early; the result says so too."""


def listing(items: Iterable[object], most: int = 5) -> str:
    """Return "a, b, c and 4 more": the first few items, for a message."""
    texts = [str(item) for item in items]
    if len(texts) > most:
        return f"{', '.join(texts[:most])} and {len(texts) - most:,} more"
    return " and ".join(filter(None, [", ".join(texts[:-1]), *texts[-1:]]))


def counted(count: SupportsInt, noun: str) -> str:
    """Return "1 state" or "1,200 states"."""
    return f"{int(count):,} {noun}{'' if int(count) == 1 else 's'}"


def suggestion(text: str, known: Sequence[str]) -> str:
    """Return " Did you mean 'x'?" for the nearest known text, or "" if none is near."""
    by_folded = {name.casefold(): name for name in known}
    nearest = difflib.get_close_matches(text.casefold(), by_folded, n=1, cutoff=0.5)
    return f" Did you mean {by_folded[nearest[0]]!r}?" if nearest else ""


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
