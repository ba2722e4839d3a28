"""Checks on the arguments that several parts of the package take."""

from collections.abc import Iterable
from typing import Any, TypeAlias

import numpy as np

from ulterior.core.arrays import as_floats
from ulterior.core.checks import check_count
from ulterior.core.errors import InputError
from ulterior.core.memory import require_memory
from ulterior.core.types import Floats
from ulterior.model.labels import Labels

Arms: TypeAlias = int | Iterable[Any]
"""A number of arms, which are then labelled from 0, or their labels."""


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
