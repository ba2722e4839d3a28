"""Values that a frame, Series or dictionary labels by a pair: of links, or of a journey's ends."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ulterior.core.errors import InputError
from ulterior.core.frames import (
    BY_POSITION,
    columns_of,
    headers_of,
    index_of,
    is_frame,
    is_pandas,
    plain_array,
)
from ulterior.core.types import Ints
from ulterior.model.checking.alignment import is_labelled
from ulterior.model.labels import label_array

TURN_KEYS, PAIR_KEYS = ("from_link", "to_link"), ("origin", "destination")


class Paired(NamedTuple):
    first: NDArray[Any]
    second: NDArray[Any]
    values: NDArray[Any]


def by_attribute(attributes: Any) -> list[tuple[str, Any]]:
    """Return each attribute's name and values, which keep the keys of a frame that they are in."""
    if not is_frame(attributes):
        return [] if attributes is None else list(attributes.items())
    headers = headers_of(attributes)
    keys = [name for name in headers if name in ("link", "link_id", *TURN_KEYS)]
    pick = attributes.__getitem__ if is_pandas(attributes) else attributes.select
    return [(name, pick([*keys, name])) for name in headers if name not in keys]


def paired(values: Any, keys: tuple[str, str]) -> Paired | None:
    """Return values with their two labels: a dictionary's keys, two columns or a double index."""
    if isinstance(values, Mapping):
        if not all(isinstance(key, tuple) and len(key) == 2 for key in values):
            return None
        first, second = (label_array(key[side] for key in values) for side in (0, 1))
        return Paired(first, second, np.array(list(values.values())))
    levels = index_of(values)
    columns = dict(columns_of(values)) if is_frame(values) else {None: values}
    named = dict(levels) | columns
    pair = [named[key] for key in keys] if {*keys} <= {*named} else [each for _, each in levels]
    cells = [column for header, column in columns.items() if header not in keys]
    if len(pair) != 2 or len(cells) != 1:
        return None
    first, second = (label_array(plain_array(labels)) for labels in pair)
    return Paired(first, second, plain_array(cells[0]))


def by_turn(name: str, values: Any) -> Paired | None:
    """Return values that are labelled by turn, or None if they have no labels."""
    if (found := paired(values, TURN_KEYS)) is None and is_labelled(values):
        raise InputError(
            f"{name} belongs to turns; name each by its from_link and to_link. {BY_POSITION}"
        )
    return found


def rearranged(values: NDArray[Any], keys: Ints, wanted: Ints, fault: str) -> NDArray[Any]:
    """Return `values` in the order of `wanted`, which must be their `keys` in some order."""
    ours, theirs = np.argsort(keys, kind="stable"), np.argsort(wanted, kind="stable")
    if not np.array_equal(keys[ours], wanted[theirs]):
        raise InputError(fault)
    return values[ours[np.argsort(theirs)]]
