"""Checks on the arguments that several parts of the package take."""

import math
import numbers
from collections.abc import Iterable
from typing import Any, TypeAlias

import numpy as np

from ulterior.core.arrays import as_floats
from ulterior.core.errors import InputError, check_count
from ulterior.core.memory import require_memory
from ulterior.core.types import Floats
from ulterior.model.labels import Labels

Arms: TypeAlias = int | Iterable[Any]
"""A number of arms, which are then labelled from 0, or their labels."""

Range: TypeAlias = tuple[float, float]

LARGEST_CONTEXT = 1e100
"""Beyond this, the sums of squares in a regression could overflow."""


def check_arms(arms: Arms) -> list[Any]:
    """Return the arms' distinct labels, as plain Python values."""
    if isinstance(arms, str) or not isinstance(arms, Iterable):
        count = check_count("The number of arms", arms)
        require_memory(500.0 * count, f"A bandit with {count:,} arms", "Use fewer.")
        return list(range(count))
    labels = [label.item() if isinstance(label, np.generic) else label for label in arms]
    if not labels:
        raise InputError("There are no arms; give at least one.")
    for label in labels:
        if not isinstance(label, str | int | float) or label != label:
            raise InputError(f"The arm {label!r} is not a label; use text or a number.")
    Labels.of(labels, len(labels), "arm")
    return labels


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


def check_contexts(contexts: Any, n_features: int | None = None) -> Floats:
    """Return `contexts` as an array of finite numbers with one row for each decision."""
    rows = as_floats("contexts", contexts)
    if rows.ndim != 2 or n_features not in (None, rows.shape[1]):
        expected = "features" if n_features is None else n_features
        raise InputError(f"contexts has shape {rows.shape}; expected (decisions, {expected}).")
    if not (usable := np.abs(rows) < LARGEST_CONTEXT).all():
        row, feature = np.argwhere(~usable)[0]
        raise InputError(
            f"Feature {feature} of context {row} is {rows[row, feature]}; "
            f"give a number smaller than {LARGEST_CONTEXT:g}."
        )
    return np.ascontiguousarray(rows)
