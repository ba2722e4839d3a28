"""A private DuckDB database, and the one writer of tables."""

import os
import re
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import duckdb
import numpy as np

from ulterior.core.errors import InputError
from ulterior.core.files import FilePath, replacing
from ulterior.core.formats import format_to_write
from ulterior.core.frames import columns_with_index, plain_array
from ulterior.core.resources import free_memory
from ulterior.core.threads import thread_count

FORMULA_GUARD = "^'([=+@-])"
"""Matches the apostrophe by which `write_table` keeps a spreadsheet from running a label."""

_FORMULA = re.compile(r"[=+@\t\r]|-(?![0-9.,]+$)")


def connect() -> duckdb.DuckDBPyConnection:
    """Return a private in-memory database that downloads nothing and leaves no files."""
    return _start(threads=thread_count(), memory_limit=f"{max(int(free_memory()), 2**26)}B")


def connect_shared() -> duckdb.DuckDBPyConnection:
    """Return a connection for a small table, which takes less time to read than `connect` does.

    All share one database, so create only TEMP objects, which go when the connection does.
    """
    connection = _shared(os.getpid()).cursor()
    return connection.execute("SET enable_progress_bar = false")


@cache
def _shared(process: int) -> duckdb.DuckDBPyConnection:
    """It starts no threads and remembers no files. A forked child starts one of its own."""
    return _start(threads=1, enable_external_file_cache=False, disable_database_invalidation=True)


def _start(**settings: Any) -> duckdb.DuckDBPyConnection:
    connection = duckdb.connect(
        config={
            "autoinstall_known_extensions": False,
            "temp_directory": "",
            # A second pool, sized by the machine. Local files are read no faster with it, and under
            # `ulimit -v` one of its threads that finds no room aborts the process.
            "async_threads": 0,
            **settings,
        }
    )
    connection.execute("SET enable_progress_bar = false")
    # Its time grows as the square of the columns, and a table may have hundreds of features.
    connection.execute("SET disabled_optimizers = 'common_subexpressions'")
    return connection


def from_columns(
    connection: duckdb.DuckDBPyConnection, columns: Sequence[Any], name: str
) -> duckdb.DuckDBPyRelation:
    """Return lists, arrays or Series side by side, as the columns c0, c1 and so on."""
    arrays = {f"c{at}": _readable(values) for at, values in enumerate(columns)}
    shapes = {array.shape for array in arrays.values()}
    if len(shapes) != 1 or len(shapes.pop()) != 1:
        raise InputError(f"{name}: every column must be a flat list of the same length.")
    return connection.register("frame", arrays).table("frame")


def _readable(values: Any) -> Any:
    """Return an array of a type that DuckDB takes, in which no value has been cast to another."""
    # NumPy would turn the integers of Polars or Arrow into floats, to make room for NaN.
    if hasattr(values, "null_count"):
        values = values.to_list() if hasattr(values, "to_list") else values.to_pylist()
    if isinstance(values, list | tuple):
        kinds = {*map(type, values)}
        if not (kinds in ({float}, {bool}) or (kinds == {int} and max(values) < 2**63)):
            cells = (cell.tolist() if isinstance(cell, np.ndarray) else cell for cell in values)
            return np.fromiter(cells, object, len(values))
    if (array := plain_array(values)).ndim > 1:
        return _readable(array.tolist())
    if array.dtype.kind in "mM":
        return array.astype(f"{array.dtype.kind}8[us]")
    if array.dtype.kind in "biuf" and array.ndim:
        return np.ascontiguousarray(array, array.dtype.newbyteorder("="))
    return (array.astype(str) if array.dtype.kind == "S" else array).astype(object)


def write_table(columns: Mapping[str, Any], path: FilePath) -> None:
    """Write {header: values} atomically: as Parquet if the suffix says so, and otherwise as CSV.

    In a CSV file, text that a spreadsheet would run as a formula gains a leading apostrophe,
    which ulterior's reader drops again.
    """
    kind, named = format_to_write(Path(path)), columns_with_index(columns)
    headers, arrays = [header for header, _ in named], [_readable(values) for _, values in named]
    if kind != "parquet":
        headers, arrays = list(map(as_text, headers)), list(map(_guarded, arrays))
    elif len({header.lower() for header in headers}) < len(headers):  # DuckDB would rename one.
        raise InputError(
            f"Cannot write {path}: two of its headers differ at most in case. Rename one, or end "
            "the name with .csv."
        )
    with replacing(path) as draft, connect() as connection:
        connection.execute(f"SET pandas_analyze_sample = {2**62}")  # Every object has a say.
        rows = from_columns(connection, arrays, str(path))
        try:  # DuckDB's own draft would outlive a kill, and would not have the file's permissions.
            if kind == "parquet":
                aliases = (duckdb.ColumnExpression(f"c{n}").alias(h) for n, h in enumerate(headers))
                rows.select(*aliases).write_parquet(str(draft), use_tmp_file=False)
            else:  # As a row of cells, the headers are written as they are.
                lines = connection.values([*headers]).union(rows.project("COLUMNS(*)::VARCHAR"))
                separator = "\t" if kind == "tsv" else ","
                lines.write_csv(str(draft), header=False, sep=separator, use_tmp_file=False)
        except duckdb.IOException as error:
            raise OSError(str(error).rpartition(": ")[2]) from error
        except RuntimeError as error:
            connection.interrupt()  # Or closing it would wait for the rest to be written.
            raise_if_interrupted(error)
            raise


def raise_if_interrupted(error: RuntimeError) -> None:
    """Raise Ctrl-C as Python does, if that is what DuckDB reports."""
    if "interrupted" in str(error).lower():
        raise KeyboardInterrupt from error


def as_text(text: str) -> str:
    """Return `text` in the form that a spreadsheet shows and does not run."""
    return f"'{text}" if _FORMULA.match(text) else text


def _guarded(array: Any) -> Any:
    if array.dtype != object or not array.ndim:
        return array
    cells = [as_text(cell) if isinstance(cell, str) else cell for cell in array.tolist()]
    return np.fromiter(cells, object, len(cells))
