"""Opens a Parquet file, or a folder of them as Arrow would see it: whole, or a range of rows."""

import glob
import itertools
import json
import re
from dataclasses import dataclass
from functools import reduce
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import duckdb

from ulterior.core.database import connect
from ulterior.core.errors import InputError
from ulterior.io.tables.frames import Opened, counted_indexes

_NOTES = re.compile(r"(readme|licen[cs]e)(\..*)?|.*\.(md|crc)", re.IGNORECASE)
_NO_VALUE = "__HIVE_DEFAULT_PARTITION__"
_WHOLE = re.compile(r"0|-?[1-9][0-9]{0,17}")


def open_parquet(connection: duckdb.DuckDBPyConnection, path: Path) -> Opened:
    """Return every file's rows in turn, with each column at the widest of its types.

    Folders called key=value add the column `key`, and so does an index that pandas saved as a rule.
    """
    files = [str(file.absolute()) for file in (_files_in(path) if path.is_dir() else [path])]
    if not files:
        raise InputError(f"{path} is a folder that holds no Parquet files.")
    variables = (f"parquet{n}" for n in itertools.count())

    def bound(value: Any) -> str:
        """Return SQL for a value, so that nothing from a user's file becomes SQL."""
        connection.execute(f"SET VARIABLE {(name := next(variables))} = ?", [value])
        return f"getvariable('{name}')"

    every_file = bound([glob.escape(file) for file in files])
    schema = f"SELECT file_name, name, type = 'FLOAT' FROM parquet_schema({every_file})"
    names, singles = set(), dict.fromkeys(files, frozenset[str]())
    for file, name, is_single in connection.sql(schema).fetchall():
        names.add(name)
        singles[file] |= {name} if is_single else set()
    notes = f"SELECT file_name, value FROM parquet_kv_metadata({every_file}) WHERE key = 'pandas'"
    indexes = {file: counted_indexes(note) for file, note in connection.sql(notes).fetchall()}
    keys = {file: _partition_of(Path(file).relative_to(path.absolute())) for file in files}
    # DuckDB would round one file's integers to another's 32-bit floats, so those are read apart.
    runs = []
    for _, group in itertools.groupby(files, singles.get):
        run = list(group)
        added = _added_columns(
            [keys[f] for f in run], [indexes.get(f, {}) for f in run], names, bound
        )
        rows = connection.sql(
            f"SELECT {', '.join(['*', *added.values()])} FROM read_parquet("
            f"{bound([glob.escape(file) for file in run])}, union_by_name = true, "
            "hive_partitioning = false)"
        )
        # DuckDB tells T from t by a suffix.
        own = rows.columns[: len(rows.columns) - len(added)]
        headers = [name if name in names else re.sub(r"_\d+$", "", name) for name in own]
        runs.append(Opened(rows, [*headers, *added]))
    return runs[0] if len(runs) == 1 else _stacked(runs)


def geo_note(connection: duckdb.DuckDBPyConnection, path: Path) -> Any:
    """Return what a GeoParquet file says of its geometry; None for plain Parquet."""
    query = "SELECT value FROM parquet_kv_metadata(?) WHERE key = 'geo'"
    found = connection.execute(query, [glob.escape(str(path.absolute()))]).fetchone()
    return found and json.loads(found[0])


def _files_in(folder: Path) -> list[Path]:
    """Return the files in natural order: part-2 comes before part-10."""

    def natural(file: Path) -> list[list[Any]]:
        pieces = (re.split(r"(\d+)", part) for part in file.parts)
        return [[int(text) if at % 2 else text for at, text in enumerate(each)] for each in pieces]

    files = []
    for entry in sorted(sorted(folder.iterdir()), key=natural):
        if entry.name.startswith((".", "_")) or _NOTES.fullmatch(entry.name):
            continue
        if entry.is_dir():
            files += _files_in(entry)
            continue
        with entry.open("rb") as file:
            if file.read(4) != b"PAR1":
                raise InputError(
                    f"{entry} is not a Parquet file, and a folder is read as one Parquet table. "
                    "Name a single file, or move this one out."
                )
        files.append(entry)
    return files


def _partition_of(file: Path) -> dict[str, str | None]:
    pairs = [map(unquote, part.split("=", 1)) for part in file.parts[:-1] if "=" in part]
    return {key: None if value == _NO_VALUE else value for key, value in pairs}


def _added_columns(
    keys: list[dict[str, str | None]],
    indexes: list[dict[str, tuple[int, int]]],
    own: set[str],
    bound: Any,
) -> dict[str, str]:
    """Return SQL for the columns that each file's folders and its pandas index give it."""
    added = {}
    for name in dict.fromkeys(key for each in keys for key in each if key not in own):
        values = [each.get(name) for each in keys]
        kind = "BIGINT" if all(_WHOLE.fullmatch(value or "0") for value in values) else "VARCHAR"
        added[name] = f"({bound(values)}::{kind}[])[file_index::BIGINT + 1]"
    for name in dict.fromkeys(key for each in indexes for key in each if key not in own):
        rules = bound([list(each.get(name, (None, None))) for each in indexes])
        rule = f"{rules}[file_index::BIGINT + 1]"
        added[name] = f"{rule}[1] + {rule}[2] * file_row_number"
    return added


def _stacked(runs: list[Opened]) -> Opened:
    headers = list(dict.fromkeys(header for run in runs for header in run.headers or ()))

    def aligned(run: Opened) -> duckdb.DuckDBPyRelation:
        cells = {
            header: f"#{at + 1}" + "::DOUBLE" * (str(kind) == "FLOAT")
            for at, (header, kind) in enumerate(zip(run.headers or (), run.rows.types, strict=True))
        }
        return run.rows.project(", ".join(cells.get(header, "NULL") for header in headers))

    return Opened(reduce(duckdb.DuckDBPyRelation.union, map(aligned, runs)), headers)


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
    with connect() as connection:
        whole = open_parquet(connection, path)
        values = whole.rows.project(_column(whole, column).alias("value"))
        query = "FROM seen USING SAMPLE reservoir(20000 ROWS) REPEATABLE (0)"
        drawn: Any = values.filter("value IS NOT NULL").query("seen", query)
        return sorted(value for (value,) in drawn.fetchall())


def _column(table: Opened, header: str) -> duckdb.Expression:
    """By position, so that nothing from a user's file becomes SQL."""
    headers = [name.strip() for name in table.headers or ()]
    return duckdb.SQLExpression(f"#{headers.index(header) + 1}")
