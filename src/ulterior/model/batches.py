"""Many observations or actions as one array, whatever their layout."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ulterior.core.arrays import distinct
from ulterior.core.errors import InputError
from ulterior.core.types import Ints
from ulterior.model.labels import Labels, label_array

_FEW = 64


def as_batch(items: Any) -> NDArray[Any]:
    """Return an array with a row for each item.

    Dicts and tuples stay objects. A data frame, or a {name: column} mapping, gives named fields.
    """
    if isinstance(items, np.ndarray):
        return items
    if isinstance(items, list | tuple):
        if items and isinstance(items[0], Mapping | tuple):
            return np.fromiter(items, object, len(items))
    elif isinstance(items, Mapping) or hasattr(items, "columns"):
        names = (
            items if isinstance(items, Mapping) else getattr(items, "column_names", items.columns)
        )
        return _with_fields({str(name): as_column(str(name), items[name]) for name in names})
    try:
        return np.asarray(items)
    except ValueError as error:
        raise InputError(
            "Every row must have the same shape. Lay episodes of different lengths end to end."
        ) from error


def as_column(name: str, values: Any) -> NDArray[Any]:
    """Return `values` as numbers or as text, and never as objects. A missing one is an error."""
    column = as_batch(values)
    if column.dtype != object:
        return column
    if column.ndim != 1 or (len(column) and np.ndim(column[0])):
        return as_batch([np.asarray(row).tolist() for row in column])
    texts = column.astype(str)
    for row in np.flatnonzero(np.isin(texts, ["None", "nan", "<NA>"])):
        if not isinstance(column[row], str):
            raise InputError(f"Row {row} of {name} is missing. Fill it in, or drop the row.")
    return label_array(column)


def _with_fields(columns: Mapping[str, NDArray[Any]]) -> NDArray[Any]:
    lengths = {column.shape[:1] for column in columns.values()}
    if len(lengths) != 1 or lengths == {()}:
        raise InputError("There must be at least one column, and all of the same length.")
    layout = [(name, column.dtype, column.shape[1:]) for name, column in columns.items()]
    batch = np.empty(lengths.pop(), layout)
    for name, column in columns.items():
        batch[name] = column
    return batch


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
