"""Many observations or actions as one array, whatever their layout."""

from collections import Counter
from collections.abc import Mapping, Sequence
from decimal import Decimal
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from ulterior.core.archive.file import Saveable
from ulterior.core.arrays import distinct
from ulterior.core.errors import InputError
from ulterior.core.frames import (
    columns_of,
    index_of,
    is_frame,
    is_pandas,
    plain_array,
    without_row_numbers,
)
from ulterior.core.text import listing
from ulterior.core.types import Ints
from ulterior.model.labels import Labels, labels_of_rows

_FEW = 64


def as_batch(items: Any, names: Sequence[str] = ()) -> NDArray[Any]:
    """Return an array with a row for each item.

    Dicts and tuples stay objects. A data frame, or a {name: column} mapping, gives named fields:
    `names` if there are any, and otherwise every column but a saved row number.
    """
    if type(items) is np.ndarray:
        return items
    if isinstance(items, list | tuple):
        if items and names and is_pandas(items[0]) and items[0].index.dtype.kind != "i":
            items = [dict(row.items()) for row in items]
        if items and isinstance(items[0], Mapping | tuple):
            return np.fromiter(items, object, len(items))
    elif isinstance(items, Mapping) or is_frame(items):
        return _with_fields(_chosen_columns(items, names))
    try:
        return plain_array(items)
    except ValueError as error:
        raise InputError(
            "Every row must have the same shape. Lay episodes of different lengths end to end."
        ) from error


def _chosen_columns(frame: Any, names: Sequence[str]) -> dict[str, NDArray[Any]]:
    columns = [(str(header), values) for header, values in columns_of(frame)]
    if names:
        levels = [(str(title), level) for title, level in index_of(frame)]
        columns += [level for level in levels if level[0] not in dict(columns)]
    chosen = (
        [each for each in columns if each[0] in names] if names else without_row_numbers(columns)
    )
    if len(dict(chosen)) < len(chosen):
        repeated = Counter(header for header, _ in chosen).most_common(1)[0][0]
        raise InputError(f"Two columns are called {repeated!r}; rename one.")
    if missing := [name for name in names if name not in dict(chosen)]:
        raise InputError(f"The observations have no column {listing(map(repr, missing))}.")
    return {header: as_column(header, values) for header, values in chosen}


def as_column(name: str, values: Any) -> NDArray[Any]:
    """Return `values` as numbers or as text, and never as objects. A missing one is an error."""
    column = as_batch(values)
    if column.dtype != object:
        return column
    if column.ndim != 1 or (len(column) and np.ndim(column[0])):
        return as_batch([np.asarray(row).tolist() for row in column])
    cells = [float(cell) if isinstance(cell, Decimal) else cell for cell in column]
    return labels_of_rows(name, cells)


def _with_fields(columns: Mapping[str, NDArray[Any]]) -> NDArray[Any]:
    lengths = {column.shape[:1] for column in columns.values()}
    if len(lengths) != 1 or lengths == {()}:
        raise InputError("There must be at least one column, and all of the same length.")
    layout = [(name, column.dtype, column.shape[1:]) for name, column in columns.items()]
    batch = np.empty(lengths.pop(), layout)
    for name, column in columns.items():
        batch[name] = column
    return batch


class SavesBatches(Saveable):
    """Saves each batch of dicts or tuples as a list, since a file holds no array of objects."""

    def saved_fields(self) -> dict[str, Any]:
        return {name: _listed(value) for name, value in super().saved_fields().items()}

    @classmethod
    def from_saved_fields(cls, fields: dict[str, Any]) -> Self:
        batches = {name: as_batch(rows) for name, rows in fields.items() if isinstance(rows, list)}
        return cls(**fields | batches)


def _listed(value: Any) -> Any:
    if getattr(value, "dtype", None) != np.dtype(object):
        return value
    return [
        tuple(row) if isinstance(row, np.ndarray) and row.dtype == object else row for row in value
    ]


def positions_among(labels: Labels, values: NDArray[Any]) -> Ints:
    """Return `labels.find(values)`, matching each distinct value only once."""
    if values.dtype.kind in "bu":
        values = values.astype(np.int64)
    if len(values) <= _FEW or values.dtype == object:
        return labels.find(values)
    seen, inverse = distinct(values)
    return labels.find(seen)[inverse]


def counting_from(start: Any, count: Any) -> Labels:
    """Return the labels of Gymnasium's `Discrete(count, start=start)`."""
    return Labels(int(count), np.arange(int(start), int(start + count)) if start else None)
