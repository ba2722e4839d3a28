"""Matches whatever carries labels by those labels, and never by position.

Every argument with an entry for each state, action, link, arm or feature goes through `by_label`.
Labels are a mapping's keys, a pandas index, or a column named after the axis, such as `state` or
`link_id`. Arrays and lists have none, and nor has pandas' default index.
"""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ulterior.core.errors import InputError
from ulterior.core.frames import (
    BY_POSITION,
    columns_of,
    index_of,
    is_frame,
    is_pandas,
    plain_array,
    without_row_numbers,
)
from ulterior.core.text import counted, name_key
from ulterior.core.types import Ints
from ulterior.model.labels import Labels, label_array

Axes: TypeAlias = Mapping[str, Labels | Sequence[Any]]
"""What each axis is called, and its labels in order: {"state": mdp.states, "action": ...}."""

_Axis: TypeAlias = tuple[str, Labels]


def by_label(name: str, values: Any, axes: Axes, *, fill: Any = None) -> Any:
    """Return labelled `values` as an array in the order of `axes`, and others as they are.

    The array spans as many of the axes as `values` does. A second axis may be a frame's headers,
    a second level of its index or column of keys, or the keys of inner mappings.

    Args:
        name: The argument's name, for messages.
        fill: What stands where no value is given: one value, or an array of the result's shape.
            By default that is an error. An unknown or repeated label always is.

    Example:
        >>> by_label("l2", {"time": 2, "cost": 1}, {"feature": ["cost", "time"]})
        array([1, 2])
    """
    if not is_labelled(values):
        return values
    along = _checked(axes)
    if isinstance(values, Mapping):
        return _from_mapping(name, values, along, fill)
    keys, columns = _split(name, values, along)
    if is_frame(values) and len(keys) == 1 < len(along):
        headers = [header for header, _ in columns]
        if len(headers) > 1 or along[1][1].find(headers)[0] >= 0:
            keys.append(_labels_in(name, headers, along[1]))
            cells = np.column_stack([plain_array(column) for _, column in columns])
            return _placed(name, cells, keys, along, fill, crossed=True)
    if len(columns) != 1:
        raise InputError(
            f"{name} has {counted(len(columns), 'column')} of values; give the one that is meant."
        )
    return _placed(name, plain_array(columns[0][1]), keys, along, fill)


def columns_by_label(name: str, frame: Any, axes: Axes, *, fill: Any = None) -> list[Any]:
    """Return (header, array) for each column of values of a frame or a {header: values} mapping.

    Rows are placed as `by_label` places them, or left as they are if nothing labels them.
    """
    along = _checked(axes)
    keys, columns = _split(name, frame, along)
    arrays = [(header, plain_array(column)) for header, column in columns]
    if not arrays:
        raise InputError(f"{name} has no column of values.")
    if all(key is None for key in keys):
        return arrays
    rows = _placed(name, np.arange(len(arrays[0][1])), keys, along, None if fill is None else -1)
    if rows.min() >= 0:
        return [(header, array[rows]) for header, array in arrays]
    return [(header, np.where(rows < 0, fill, array[rows])) for header, array in arrays]


def by_header(name: str, frame: Any, what: str, labels: Labels | Sequence[Any]) -> Any:
    """Return a frame's rows as they stand, with a column for each of `labels` in that order.

    For an argument with a row for each decision. Anything but a frame is returned as it is.
    """
    if not is_frame(frame):
        return frame
    columns, along = columns_of(frame), _checked({what: labels})
    headers = _labels_in(name, [header for header, _ in columns], along[0])
    order = _placed(name, np.arange(len(columns)), [headers], along, None)
    return np.column_stack([plain_array(columns[at][1]) for at in order])


def is_labelled(values: Any) -> bool:
    """Return whether `values` is of a kind that can carry labels."""
    return isinstance(values, Mapping) or is_pandas(values) or is_frame(values)


def has_keys(values: Any) -> bool:
    """Return whether `values` is a mapping, or has an index other than pandas' count from 0."""
    return isinstance(values, Mapping) or any(
        title is not None or not np.array_equal(level, np.arange(len(level)))
        for title, level in index_of(values)
    )


def _checked(axes: Axes) -> list[_Axis]:
    return [
        (what, labels if isinstance(labels, Labels) else Labels(len(labels), label_array(labels)))
        for what, labels in axes.items()
    ]


def _from_mapping(name: str, values: Mapping[Any, Any], axes: list[_Axis], fill: Any) -> Any:
    keys: list[Any] = [list(values)]
    cells = list(values.values())
    if len(axes) > 1 and cells and all(isinstance(key, tuple) and len(key) == 2 for key in values):
        keys = [list(level) for level in zip(*values, strict=True)]
    elif len(axes) > 1 and cells and all(map(is_labelled, cells)):
        keys = [[outer for outer, row in values.items() for _ in row.items()]]
        keys.append([inner for row in cells for inner, _ in row.items()])
        cells = [cell for row in cells for _, cell in row.items()]
    try:
        array = np.array(cells)
    except ValueError as error:
        raise InputError(f"{name} must give every {axes[0][0]} the same shape.") from error
    return _placed(name, array, keys, axes, fill)


def _split(name: str, values: Any, axes: list[_Axis]) -> tuple[list[Any], list[Any]]:
    """Return the labels along each axis that has some (None: in order), and the other columns."""
    is_series = is_pandas(values) and not is_frame(values)
    columns = [(values.name, values)] if is_series else without_row_numbers(columns_of(values))
    levels = index_of(values)
    found: dict[int, Any] = {}
    for at, (what, _) in enumerate(axes):
        spellings = name_key(what), name_key(f"{what}_id")
        for place in (levels,) if is_series else (levels, columns):
            named = [n for n, (header, _) in enumerate(place) if name_key(str(header)) in spellings]
            if named:
                found[at] = place.pop(named[0])[1]
    # Beside a column of keys, an index without a name only numbers the rows.
    if len(levels) == len(index_of(values)) and 0 in found:
        levels = []
    if len(found) + len(levels) > len(axes):
        wanted = " and ".join(what for what, _ in axes)
        raise InputError(f"{name} has more levels in its index than {wanted}. Drop the others.")
    for at in [at for at in range(len(axes)) if at not in found][: len(levels)]:
        title, level = levels.pop(0)
        found[at] = level if title is not None else _labels_in(name, level, axes[at])
    return [found.get(at) for at in range(max(found, default=0) + 1)], columns


def _labels_in(name: str, keys: Any, axis: _Axis) -> Any:
    """Return `keys`, or None if they are only pandas' count from 0."""
    (what, labels), array = axis, np.asarray(keys)
    if array.dtype.kind not in "iu" or not np.array_equal(array, np.arange(len(array))):
        return keys
    found = labels.find(array)
    if (found >= 0).all() and len(array) != len(labels):
        return keys
    if (found >= 0).all() and (found != array).any():
        raise InputError(
            f"{name} is numbered from 0, which could mean positions or the labels of the {what}s. "
            f"To match by label, name the index {what!r}, or give a dictionary. {BY_POSITION}"
        )
    return None


def _placed(
    name: str,
    cells: NDArray[Any],
    keys: list[Any],
    axes: list[_Axis],
    fill: Any,
    *,
    crossed: bool = False,
) -> NDArray[Any]:
    """Return `cells` where their keys say. `crossed` keys label the rows and columns of a grid."""
    lengths = cells.shape[:2] if crossed else (len(cells),) * len(keys)
    where = [_positions(name, *each) for each in zip(keys, lengths, axes, strict=False)]
    shape = tuple(len(labels) for _, labels in axes[: len(keys)])
    flat = np.ravel_multi_index(np.ix_(*where) if crossed else tuple(where), shape).ravel()
    cells = cells.reshape(len(flat), *cells.shape[2 if crossed else 1 :])
    counts = np.bincount(flat, minlength=int(np.prod(shape)))

    def place(position: Any) -> str:
        at = np.unravel_index(position, shape)
        return ", ".join(f"{what} {of[n]!r}" for (what, of), n in zip(axes, at, strict=False))

    if counts.max() > 1:
        raise InputError(f"{name} gives {place(counts.argmax())} twice. Keep one.")
    if (n_missing := len(counts) - len(flat)) and fill is None:
        others = f" (nor for {counted(n_missing - 1, 'other')})" * (n_missing > 1)
        raise InputError(f"{name} has no value for {place(counts.argmin())}{others}. Add it.")
    shape += cells.shape[1:]
    if not len(flat):
        return np.array(np.broadcast_to(fill, shape))
    rows = np.zeros(len(counts), np.int64)
    rows[flat] = np.arange(len(flat))
    placed = cells[rows].reshape(shape)
    given = counts.reshape(shape[: len(keys)] + (1,) * (cells.ndim - 1)) > 0
    return np.where(given, placed, fill) if n_missing else placed


def _positions(name: str, keys: Any, length: int, axis: _Axis) -> Ints:
    what, labels = axis
    if keys is None:
        if length != len(labels):
            raise InputError(
                f"{name} has {length:,} entries for {counted(len(labels), what)}, and does not "
                f"say whose they are. Give it a column {what!r}."
            )
        return np.arange(length)
    if len(wanted := label_array(keys)) != length:
        raise InputError(f"{name}: every column must have the same length.")
    found = labels.find(wanted)
    if len(unknown := np.flatnonzero(found < 0)):
        label = wanted[unknown[0]].item()
        advice = labels.suggest(label) or f" {BY_POSITION}" * (len(unknown) > 1)
        raise InputError(f"{name}: there is no {what} {label!r}.{advice}")
    return found
