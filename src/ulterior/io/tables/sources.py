"""Opens files and data frames in DuckDB."""

import os
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import duckdb

from ulterior.core.database import connect
from ulterior.core.database import write_table as write_table
from ulterior.core.errors import InputError
from ulterior.core.formats import format_of
from ulterior.core.resources import ran_out
from ulterior.io.tables.csv_files import open_csv
from ulterior.io.tables.frames import Opened, open_frame
from ulterior.io.tables.parquet import open_parquet
from ulterior.io.tables.workbooks import open_feather, open_statistical, open_workbook

TableSource: TypeAlias = Any
"""A file of any kind that `formats` reads, a folder of Parquet files, a pandas, Polars or Arrow
frame, or a {column: values} mapping."""


@dataclass(frozen=True)
class RowRange:
    """The rows of a Parquet data set in which `low` ≤ `column` < `high`. None is no limit."""

    path: Path
    column: str
    low: Any
    high: Any

    def open(self, connection: duckdb.DuckDBPyConnection) -> Opened:
        whole = open_parquet(connection, self.path)
        rows, values = whole.rows, _column(whole, self.column)
        if self.low is not None:
            rows = rows.filter(values >= duckdb.ConstantExpression(self.low))
        if self.high is not None:
            below = values < duckdb.ConstantExpression(self.high)
            rows = rows.filter(below if self.low is not None else below | values.isnull())
        return Opened(rows, whole.headers)

    def __str__(self) -> str:
        limits = {"from": self.low, "below": self.high}
        said = [f"{word} {limit}" for word, limit in limits.items() if limit is not None]
        return f"{self.path} ({self.column} {', '.join(said)})" if said else str(self.path)


def sampled_values(path: Path, column: str) -> list[Any]:
    """Return a few thousand of a Parquet column's values, drawn evenly, in order."""
    with connect() as connection, reading(str(path)):
        whole = open_parquet(connection, path)
        values = whole.rows.project(_column(whole, column).alias("value")).filter(
            "value IS NOT NULL"
        )
        query = "FROM seen USING SAMPLE reservoir(20000 ROWS) REPEATABLE (0)"
        drawn: Any = values.query("seen", query)
        return sorted(value for (value,) in drawn.fetchall())


def _column(table: Opened, header: str) -> duckdb.Expression:
    """By position, so that nothing from a user's file becomes SQL."""
    return duckdb.SQLExpression(
        f"#{[name.strip() for name in table.headers or ()].index(header) + 1}"
    )


def is_path(source: TableSource) -> bool:
    return isinstance(source, str | os.PathLike)


def is_csv(source: TableSource) -> bool:
    return is_path(source) and Path(source).is_file() and format_of(Path(source)) == "csv"


def is_parquet(source: TableSource) -> bool:
    """Return whether `source` is a folder or a Parquet file, of which a part can be read alone."""
    if not (is_path(source) and (Path(source).is_file() or Path(source).is_dir())):
        return False
    return format_of(Path(source)) == "parquet"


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
    if not (path.is_file() or path.is_dir()):
        raise InputError(f"{name} is a pipe or a device; save the table to a file first.")
    match kind := format_of(path):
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
    except (PermissionError, FileNotFoundError) as error:
        raise InputError(f"Cannot open {error.filename or name}: {error.strerror}.") from error
    except RuntimeError as error:
        if "interrupted" in str(error).lower():
            raise KeyboardInterrupt from error
        raise
