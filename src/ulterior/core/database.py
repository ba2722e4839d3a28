"""A private DuckDB database, and the one writer of tables."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import duckdb
import numpy as np

from ulterior.core.errors import InputError
from ulterior.core.files import FilePath, replacing
from ulterior.core.threads import thread_count

FORMULA_GUARD = "^'([=+@-])"
"""Matches the apostrophe by which `write_table` keeps a spreadsheet from running a label."""

_FORMULA = re.compile(r"[=+@\t\r]|-(?![0-9.,]+$)")
PARQUET_SUFFIXES = (".parquet", ".pq")


def connect() -> duckdb.DuckDBPyConnection:
    """Return a private in-memory database that downloads nothing and leaves no files."""
    connection = duckdb.connect(
        config={
            "autoinstall_known_extensions": False,
            "temp_directory": "",
            "threads": thread_count(),
        }
    )
    connection.execute("SET enable_progress_bar = false")
    # Its time grows as the square of the columns, and a table may have hundreds of features.
    connection.execute("SET disabled_optimizers = 'common_subexpressions'")
    return connection


def from_mapping(
    connection: duckdb.DuckDBPyConnection, columns: Mapping[str, Any], name: str
) -> duckdb.DuckDBPyRelation:
    arrays = {str(header): np.ascontiguousarray(values) for header, values in columns.items()}
    shapes = {array.shape for array in arrays.values()}
    if len(shapes) != 1 or len(shapes.pop()) != 1:
        raise InputError(f"{name}: every column must be a flat list of the same length.")
    plain = {k: v.astype(object) if v.dtype.kind == "U" else v for k, v in arrays.items()}
    return connection.register("frame", plain).table("frame")


def write_table(columns: Mapping[str, Any], path: FilePath) -> None:
    """Write {header: values} atomically: as Parquet if the suffix says so, and otherwise as CSV.

    In a CSV file, text that a spreadsheet would run as a formula gains a leading apostrophe,
    which ulterior's reader drops again.
    """
    as_csv = Path(path).suffix.lower() not in PARQUET_SUFFIXES
    if as_csv:
        columns = {as_text(header): _guarded(values) for header, values in columns.items()}
    with replacing(path) as draft, connect() as connection:
        relation = from_mapping(connection, columns, str(path))
        try:
            (relation.write_csv if as_csv else relation.write_parquet)(str(draft))
        except duckdb.IOException as error:
            raise OSError(str(error).rpartition(": ")[2]) from error


def as_text(text: str) -> str:
    """Return `text` in the form that a spreadsheet shows and does not run."""
    return f"'{text}" if _FORMULA.match(text) else text


def _guarded(values: Any) -> Any:
    array = np.asarray(values)
    if array.dtype.kind not in "UO":
        return array
    cells = [as_text(cell) if isinstance(cell, str) else cell for cell in array.tolist()]
    return np.array(cells, object)
