"""Opens pandas, Polars and Arrow frames, and dictionaries, so that all give the same values."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import duckdb
import numpy as np

from ulterior.core.database import from_columns
from ulterior.core.errors import InputError
from ulterior.core.frames import columns_of, columns_with_index, headers_of, is_pandas

# What DuckDB cannot take from Polars or Arrow, by the start of the type's name.
_FOREIGN = ("Object", "Int128", "UInt128", "Float16", "halffloat", "decimal256", "extension")


@dataclass(frozen=True)
class Opened:
    """A table's rows in DuckDB.

    Attributes:
        headers: Each column's name; None if the rows are all text, and the header is among them.
        value_labels: By position, the text that each of a column's numbers stands for.
    """

    rows: duckdb.DuckDBPyRelation
    headers: list[str] | None
    value_labels: dict[int, dict[float, str]] = field(default_factory=dict)


def open_frame(connection: duckdb.DuckDBPyConnection, frame: Any, name: str) -> Opened:
    """Return the columns of a frame or mapping. A named index comes first among them."""
    if hasattr(type(frame), "collect_schema"):  # Polars, lazy or not.
        frame = frame.lazy().collect()
    if isinstance(frame, np.ndarray) and frame.dtype.names:
        frame = {header: frame[header] for header in frame.dtype.names}
    if isinstance(frame, Mapping):
        columns = columns_of(frame)
        rows = from_columns(connection, [values for _, values in columns], name)
        return Opened(rows, [str(header) for header, _ in columns])
    if is_pandas(frame):
        return _from_pandas(connection, frame.to_frame() if frame.ndim == 1 else frame)
    if hasattr(type(frame), "get_columns") or hasattr(type(frame), "rename_columns"):
        return _from_arrow(connection, frame)
    if not hasattr(frame, "__arrow_c_stream__"):
        raise InputError(f"{name} is a {type(frame).__name__}; give a file or a data frame.")
    # A stream can be read only once.
    (stream := connection.register("stream", frame).table("stream")).create("frame")
    return Opened(connection.table("frame"), stream.columns)


def _from_pandas(connection: duckdb.DuckDBPyConnection, frame: Any) -> Opened:
    columns = columns_with_index(frame)
    plain = {f"c{at}": _plain(values) for at, (_, values) in enumerate(columns)}
    import pandas as pd

    rows = connection.register("frame", pd.DataFrame(plain, copy=False)).table("frame")
    return Opened(rows, [header for header, _ in columns])


def _plain(column: Any) -> Any:
    """Return a pandas column without its index, and as objects unless DuckDB reads it exactly."""
    import pandas as pd

    kind = column.dtype
    if isinstance(kind, pd.CategoricalDtype):
        is_read = kind.categories.inferred_type == "string"
    elif isinstance(kind, np.dtype):
        is_read = kind.kind in "biufmM" and kind.isnative
    else:
        is_read = kind.kind in "biufM" and not isinstance(kind, pd.SparseDtype)
        is_read |= isinstance(kind, pd.StringDtype)
    if is_read:
        return column.array
    cells = np.asarray(column.array.astype(object))
    if len(cells) and isinstance(cells[0], np.ndarray):  # NumPy prints a long array with "...".
        cells = np.frompyfunc(lambda cell: np.asarray(cell).tolist(), 1, 1)(cells)
    return pd.Series(cells, dtype=object, copy=False)


def _from_arrow(connection: duckdb.DuckDBPyConnection, frame: Any) -> Opened:
    headers, columns = list(map(str, headers_of(frame))), {}
    is_polars = hasattr(frame, "get_columns")
    for at, (_, column) in enumerate(columns_of(frame)):
        if any(kind in str(column.dtype if is_polars else column.type) for kind in _FOREIGN):
            cells = column.to_list() if is_polars else column.to_pylist()
            column = [None if cell is None else str(cell) for cell in cells]
        columns[f"c{at}"] = column
    if not is_polars and (note := (frame.schema.metadata or {}).get(b"pandas")):
        for title, (start, step) in counted_indexes(note, len(frame)).items():
            if title not in headers:
                columns[f"c{len(headers)}"] = start + step * np.arange(len(frame))
                headers.append(title)
    plain = type(frame)(columns) if is_polars else type(frame).from_pydict(columns)
    return Opened(connection.register("frame", plain).table("frame"), headers)


def counted_indexes(note: bytes, n_rows: int | None = None) -> dict[str, tuple[int, int]]:
    """Return the start and step of each named index that pandas saved as a rule, not a column."""
    rules = [each for each in json.loads(note).get("index_columns", []) if isinstance(each, dict)]
    return {
        str(rule["name"]): (rule["start"], rule["step"])
        for rule in rules
        if rule.get("name") is not None
        and n_rows in (None, len(range(rule["start"], rule["stop"], rule["step"])))
    }
