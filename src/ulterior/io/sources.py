"""Opens files and data frames in DuckDB."""

import glob
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import duckdb

from ulterior.core.database import PARQUET_SUFFIXES, connect, from_mapping
from ulterior.core.database import write_table as write_table
from ulterior.core.errors import InputError

TableSource: TypeAlias = Any
"""A CSV or Parquet file, a folder of Parquet files, a pandas, Polars or Arrow frame, or a
{column: values} mapping."""

_WORKBOOK_SUFFIXES = (".xls", ".xlsx", ".ods", ".numbers")


@dataclass(frozen=True)
class RowRange:
    """The rows of a Parquet data set in which `low` ≤ `column` < `high`. None is no limit."""

    path: Path
    column: str
    low: Any
    high: Any

    def open(self, connection: duckdb.DuckDBPyConnection) -> duckdb.DuckDBPyRelation:
        rows = open_source(connection, self.path, str(self.path))
        values = _column(rows, self.column)
        if self.low is not None:
            rows = rows.filter(values >= duckdb.ConstantExpression(self.low))
        if self.high is not None:
            below = values < duckdb.ConstantExpression(self.high)
            rows = rows.filter(below if self.low is not None else below | values.isnull())
        return rows

    def __str__(self) -> str:
        limits = {"from": self.low, "below": self.high}
        said = [f"{word} {limit}" for word, limit in limits.items() if limit is not None]
        return f"{self.path} ({self.column} {', '.join(said)})" if said else str(self.path)


def sampled_values(path: Path, column: str) -> list[Any]:
    """Return a few thousand of a Parquet column's values, drawn evenly, in order."""
    with connect() as connection, reading(str(path)):
        rows = open_source(connection, path, str(path))
        values = rows.project(_column(rows, column).alias("value")).filter("value IS NOT NULL")
        query = "FROM seen USING SAMPLE reservoir(20000 ROWS) REPEATABLE (0)"
        drawn: Any = values.query("seen", query)
        return sorted(value for (value,) in drawn.fetchall())


def _column(rows: duckdb.DuckDBPyRelation, header: str) -> duckdb.Expression:
    """By position, so that nothing from a user's file becomes SQL."""
    return duckdb.SQLExpression(f"#{[name.strip() for name in rows.columns].index(header) + 1}")


def is_path(source: TableSource) -> bool:
    return isinstance(source, str | os.PathLike)


def is_csv(source: TableSource) -> bool:
    if not is_path(source):
        return False
    return not (Path(source).is_dir() or Path(source).suffix.lower() in PARQUET_SUFFIXES)


def open_source(
    connection: duckdb.DuckDBPyConnection, source: TableSource, name: str
) -> duckdb.DuckDBPyRelation:
    """Return the source's rows. Those of a CSV file are all text, and include its header."""
    if isinstance(source, RowRange):
        return source.open(connection)
    if isinstance(source, Mapping):
        return from_mapping(connection, source, name)
    if not is_path(source):
        if not hasattr(source, "__arrow_c_stream__"):
            raise InputError(f"{name} is a {type(source).__name__}; give a file or a data frame.")
        return connection.register("frame", source).table("frame")
    path = Path(source).absolute()
    if not path.exists():
        raise InputError(f"{name} does not exist.")
    if not (path.is_file() or path.is_dir()):
        raise InputError(f"{name} is a pipe or a device; save the table to a file first.")
    if path.suffix.lower() in _WORKBOOK_SUFFIXES:
        raise InputError(f"{name} is a workbook; save the sheet as CSV (UTF-8).")
    pattern = glob.escape(str(path))
    if not is_csv(source):
        return connection.read_parquet(f"{pattern}/**/*.parquet" if path.is_dir() else pattern)
    # Left to choose a header, the reader silently skips every line before a ragged one.
    return connection.read_csv(
        pattern,
        header=False,
        parallel=not _has_quotes(path),
        all_varchar=True,
        null_padding=True,
        quotechar='"',
        escapechar='"',
        comment="",
        hive_partitioning=False,
    )


def _has_quotes(path: Path) -> bool:
    """A quoted cell may span lines, and DuckDB cannot then pad short rows on several threads."""
    with path.open("rb") as file:
        return any(b'"' in block for block in iter(lambda: file.read(1 << 20), b""))


@contextmanager
def reading(name: str) -> Iterator[None]:
    """Turn DuckDB's long reports about the table called `name` into one short message."""
    try:
        yield
    except duckdb.Error as error:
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
    except RuntimeError as error:
        if "interrupted" in str(error).lower():
            raise KeyboardInterrupt from error
        raise
