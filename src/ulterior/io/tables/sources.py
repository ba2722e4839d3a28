"""Opens any file or data frame in DuckDB, by the reader of its kind, and words its failures."""

import os
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeAlias

import duckdb

from ulterior.core.database import write_table as write_table
from ulterior.core.errors import InputError
from ulterior.core.formats import Format, format_of
from ulterior.core.resources import ran_out
from ulterior.io.tables.csv_files import open_csv
from ulterior.io.tables.frames import (
    Opened,
    open_feather,
    open_frame,
    open_statistical,
    open_workbook,
)
from ulterior.io.tables.parquet import RowRange, open_parquet

TableSource: TypeAlias = Any
"""A file of any kind that `formats` reads, a folder of Parquet files, a pandas, Polars or Arrow
frame, or a {column: values} mapping."""


def is_path(source: TableSource) -> bool:
    return isinstance(source, str | os.PathLike)


def has_suffix(source: TableSource, suffix: str) -> bool:
    return is_path(source) and Path(source).suffix.lower() == suffix


def stored_format(source: TableSource) -> Format | None:
    """Return the format of a file or a folder, and None for anything else."""
    is_stored = is_path(source) and (Path(source).is_file() or Path(source).is_dir())
    return format_of(Path(source)) if is_stored else None


def open_source(
    connection: duckdb.DuckDBPyConnection,
    source: TableSource,
    name: str,
    role: str,
    required: Collection[set[str]],
) -> Opened:
    """Return the source's rows. `role` and `required` pick the sheet of a workbook."""
    # Objects are then read by their text. Otherwise a sample decides their type, and rounds others.
    connection.execute("SET pandas_analyze_sample = 0; SET TimeZone = 'UTC'")
    if isinstance(source, RowRange):
        return source.open(connection)
    if not is_path(source):
        return open_frame(connection, source, name)
    if not (path := Path(source)).exists():
        raise InputError(f"{name} does not exist.")
    match kind := stored_format(path):
        case None:
            raise InputError(f"{name} is a pipe or a device; save the table to a file first.")
        case "csv":
            return Opened(open_csv(connection, path), None)
        case "parquet":
            return open_parquet(connection, path)
        case "feather":
            return open_feather(connection, path)
        case "workbook":
            return open_workbook(connection, path, role, required)
    return open_statistical(connection, path, kind)


@contextmanager
def reading(name: str) -> Iterator[None]:
    """Turn DuckDB's long reports about the table called `name` into one short message."""
    try:
        yield
    except duckdb.Error as error:
        if ran_out(error):
            raise MemoryError(str(error)) from error
        report = str(error)
        if "Error when sniffing" in report:
            raise InputError(
                f"Cannot make out the rows of {name}: its line ends may be of mixed kinds, or its "
                "quotes unbalanced. Save it again as CSV."
            ) from error
        if re.search("unicode|utf-?8|utf-?16", report.partition("Possible")[0], re.IGNORECASE):
            raise InputError(f"{name} is not UTF-8 text; save it as CSV (UTF-8).") from error
        lines = report.partition("Possible")[0].split("Error: ", 1)[-1].splitlines()
        cause = "; ".join(line.strip().rstrip(".")[:160] for line in lines[:3] if line.strip())
        raise InputError(f"Cannot read {name}: {cause}.") from error
    except (PermissionError, FileNotFoundError, IsADirectoryError) as error:
        raise InputError(f"Cannot open {error.filename or name}: {error.strerror}.") from error
    except RuntimeError as error:
        if "interrupted" in str(error).lower():
            raise KeyboardInterrupt from error
        raise
