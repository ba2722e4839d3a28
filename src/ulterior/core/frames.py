"""The columns and indexes of pandas, Polars and Arrow objects, without importing any of them."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ulterior.core.errors import InputError

BY_POSITION = "To match by position, pass a plain array (.to_numpy())."

# What pandas, Polars, Arrow and R call the row numbers that they save with a table.
_NAMELESS = re.compile(r"Unnamed: 0(\.\d+)?|__index_level_\d+__|\.\.\.1")
_COUNTER = re.compile(r"index|level_0|row_?(nr|number|names?|id)", re.IGNORECASE)


def is_frame(values: Any) -> bool:
    """Return whether `values` is a pandas, Polars or Arrow table."""
    return hasattr(type(values), "columns")


def is_pandas(values: Any) -> bool:
    """Return whether `values` is a pandas frame or Series, and so has an index."""
    return hasattr(type(values), "iloc")


def headers_of(frame: Any) -> list[Any]:
    """Return the names of the columns of a frame, or of a {header: values} mapping."""
    if isinstance(frame, Mapping):
        return list(frame)
    return list(frame.column_names if hasattr(type(frame), "column_names") else frame.columns)


def columns_of(frame: Any) -> list[tuple[Any, Any]]:
    """Return each column of a frame or a mapping with its header. Headers may repeat."""
    if isinstance(frame, Mapping):
        return list(zip(frame, same_rows(frame), strict=True))
    if is_pandas(frame):
        return list(frame.items())
    columns = frame.get_columns() if hasattr(frame, "get_columns") else frame.columns
    return list(zip(headers_of(frame), columns, strict=True))


def index_of(values: Any) -> list[tuple[Any, Any]]:
    """Return each level of a pandas index with its name, which is None if it has none."""
    if not is_pandas(values):
        return []
    return [(name, values.index.get_level_values(at)) for at, name in enumerate(values.index.names)]


def columns_with_index(frame: Any) -> list[tuple[str, Any]]:
    """Return `columns_of(frame)` after any named levels of its index, with headers as text."""
    levels = [(title, level) for title, level in index_of(frame) if title is not None]
    columns = columns_of(frame)
    columns[:0] = [level for level in levels if level[0] not in dict(columns)]
    return [
        (" ".join(map(str, header)).strip() if isinstance(header, tuple) else str(header), values)
        for header, values in columns
    ]


def may_number_rows(header: Any) -> bool:
    """Return whether a header is one that tools give to row numbers."""
    return bool(_NAMELESS.fullmatch(str(header)) or _COUNTER.fullmatch(str(header)))


def is_row_number(header: Any, values: Any, *, is_first: bool = False) -> bool:
    """Return whether a column is only the number that each row had when its table was saved.

    One with a name such as `index` must also hold each row's own whole number; and unless it is
    the first column, those must run from 0 or from 1.
    """
    if not _COUNTER.fullmatch(str(header)):
        return may_number_rows(header)
    if (numbers := np.asarray(values)).dtype.kind not in "iuf" or numbers.ndim != 1:
        return False
    if not len(ordered := np.unique(numbers)) == len(numbers) > 0 or (ordered % 1).any():
        return False
    return bool(ordered[0] >= 0 and (is_first or ordered[-1] - len(ordered) < ordered[0] <= 1))


def without_row_numbers(columns: list[tuple[Any, Any]]) -> list[tuple[Any, Any]]:
    """Return (header, values) for each of `columns` but a saved row number."""
    return [each for at, each in enumerate(columns) if not is_row_number(*each, is_first=at == 0)]


def plain_array(values: Any) -> NDArray[Any]:
    """Return a NumPy array in which a missing value is NaN among floats, and otherwise None."""
    if type(values) is np.ndarray:
        return values
    if isinstance(values, np.ma.MaskedArray):
        missing, array = np.ma.getmaskarray(values), values.data
    elif hasattr(type(values), "isna"):
        missing, array = np.asarray(values.isna()), np.asarray(values)
    else:
        return np.asarray(values)
    if not missing.any():
        return np.asarray(array)
    if array.dtype.kind == "f" and array.ndim == 1 and values.dtype.kind != "f":
        array = np.asarray(values.astype(object))  # As floats, long ids would lose digits.
    if array.dtype.kind == "f":
        return np.where(missing, np.nan, array)
    return np.where(missing, None, array.astype(object))  # type: ignore[call-overload, no-any-return]


def same_rows(arguments: Mapping[str, Any]) -> list[Any]:
    """Return arguments that describe the same rows, with every pandas one in the first's order.

    Rows are matched by the index, as pandas would. Anything else is returned as it is.
    """
    indexed = [name for name, values in arguments.items() if is_pandas(values)]
    matched = dict(arguments)
    for name in indexed[1:]:
        wanted, own = arguments[indexed[0]].index, arguments[name].index
        if own.equals(wanted):
            continue
        if not (own.is_unique and wanted.is_unique and own.symmetric_difference(wanted).empty):
            raise InputError(
                f"{indexed[0]} and {name} have different indexes, so their rows cannot be "
                f"matched. Take both from one frame. {BY_POSITION}"
            )
        matched[name] = arguments[name].reindex(wanted)
    return list(matched.values())
