"""Checks on the arguments that several parts of the package take."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from ulterior.core.arrays import as_floats
from ulterior.core.checks import check_count
from ulterior.core.errors import InputError
from ulterior.core.frames import headers_of, is_frame, is_pandas
from ulterior.core.resources import require_memory
from ulterior.core.text import listing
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


def names_in(contexts: Any) -> list[str] | None:
    """Return the features' names in a frame, a Series or a mapping, or in a list of such rows."""
    keys = _keys_of(contexts[0] if isinstance(contexts, list | tuple) and contexts else contexts)
    return None if keys is None else list(map(str, keys))


def _keys_of(values: Any) -> list[Any] | None:
    if is_frame(values):
        keys = headers_of(values)
    elif isinstance(values, Mapping) or is_pandas(values):
        keys = list(values.keys())
    else:
        return None
    return None if keys == list(range(len(keys))) else keys  # pandas' own count names nothing.


def in_order(context: Any, names: Sequence[str] | None) -> Any:
    """Return a context's values, or a frame's columns, in the order of `names` if it has names."""
    if (keys := _keys_of(context)) is None:
        return list(context.values()) if isinstance(context, Mapping) else context
    if len(by_name := {str(key): key for key in keys}) < len(keys):
        raise InputError("The context names a feature twice. Keep one.")
    if missing := [name for name in names or () if name not in by_name]:
        raise InputError(
            f"The context lacks {listing(map(repr, missing))}; it has {listing(map(repr, keys))}."
        )
    return [context[by_name[name]] for name in names or by_name]


def check_contexts(
    contexts: Any, n_features: int | None = None, names: Sequence[str] | None = None
) -> Floats:
    """Return `contexts` as an array of finite numbers with one row for each decision.

    If they name their features, those in `names` are taken, in that order.
    """
    if (own := names_in(contexts)) and isinstance(contexts, list | tuple):
        contexts = [in_order(row, names or own) for row in contexts]
    elif own and np.ndim(next(iter(columns := in_order(contexts, names)))):
        named = zip(names or own, columns, strict=True)
        contexts = as_floats("contexts", [as_floats(*each) for each in named]).T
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
