"""Opens any file or data frame in DuckDB, by the reader of its kind, and words its failures."""

import csv
import glob
import gzip
import io
import itertools
import os
import re
import zlib
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeAlias

import duckdb

from ulterior.core.database import connect, connect_shared, raise_if_interrupted
from ulterior.core.database import write_table as write_table
from ulterior.core.errors import InputError
from ulterior.core.formats import COMPRESSED, Format, format_of
from ulterior.core.resources import ran_out
from ulterior.io.tables.frames import (
    FEW_ROWS,
    Opened,
    open_feather,
    open_frame,
    open_statistical,
    open_workbook,
    pyarrow_for,
)
from ulterior.io.tables.parquet import RowRange, open_parquet

TableSource: TypeAlias = Any
"""A file of any kind that `formats` reads, a folder of Parquet files, a pandas, Polars or Arrow
frame, or a {column: values} mapping."""

_TOP = 100
_FEW_BYTES = 2_000_000
_SEPARATORS = ",;\t|"
_OTHER_BYTES = bytes(set(range(256)) - set(b'"\n\r'))  # All but quotes and line breaks.
_FIRST_ROW = re.compile(rb'(?:[^"\r\n]|"[^"]*")*(\r?\n)')


def is_path(source: TableSource) -> bool:
    return isinstance(source, str | os.PathLike)


def has_suffix(source: TableSource, suffix: str) -> bool:
    return is_path(source) and Path(source).suffix.lower() == suffix


def stored_format(source: TableSource) -> Format | None:
    """Return the format of a file or a folder, and None for anything else."""
    is_stored = is_path(source) and (Path(source).is_file() or Path(source).is_dir())
    return format_of(Path(source)) if is_stored else None


def connection_for(source: TableSource) -> duckdb.DuckDBPyConnection:
    """Return a database of the source's own, unless it is too small for DuckDB to use threads."""
    if is_path(source):
        is_plain = stored_format(source) == "csv" and Path(source).suffix not in COMPRESSED
        is_small = is_plain and Path(source).stat().st_size < _FEW_BYTES
    else:
        column = next(iter(source.values()), ()) if isinstance(source, Mapping) else source
        shape: Any = (len(column),) if isinstance(column, list) else getattr(column, "shape", ())
        is_small = len(shape) > 0 and shape[0] < FEW_ROWS
    return connect_shared() if is_small else connect()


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
        raise_if_interrupted(error)
        raise


def open_csv(connection: duckdb.DuckDBPyConnection, path: Path) -> duckdb.DuckDBPyRelation:
    """Return every row as text, the header and any title among them."""
    ending: dict[str, Any] = {}
    # DuckDB cannot pad short rows on several threads if a cell spans lines.
    if may_span := _has_unpaired_quote(path):
        check_quotes(path)
        with _unpacked(path) as file:  # It would take a break within a header for the line end.
            if row := _FIRST_ROW.match(file.read(1 << 16)):
                ending["lineterminator"] = r"\n" if row[1] == b"\n" else r"\r\n"
    # Left to choose a header, the reader silently skips every line before a ragged one.
    return connection.read_csv(
        glob.escape(str(path.absolute())),
        header=False,
        parallel=not may_span,
        all_varchar=True,
        null_padding=True,
        quotechar='"',
        escapechar='"',
        comment="",
        hive_partitioning=False,
        **ending,
    )


@contextmanager
def _unpacked(path: Path) -> Iterator[Any]:
    """Yield a file's bytes. DuckDB would take a .zst that is cut short for a shorter table."""
    opener: Any = {".gz": gzip.open, ".zst": _open_zstandard}.get(path.suffix, open)
    try:
        with opener(path, "rb") as file:
            yield file
    except (EOFError, OSError, zlib.error) as error:
        if getattr(error, "errno", None):
            raise
        raise InputError(f"{path} is damaged or cut short ({error}). Copy it again.") from error


def _open_zstandard(path: Path, _: str) -> Any:
    return io.BufferedReader(pyarrow_for(f"{path} is compressed by Zstandard").input_stream(path))


def _has_unpaired_quote(path: Path) -> bool:
    """Return whether any line holds an odd number of quotes."""
    with _unpacked(path) as file:
        blocks = iter(lambda: file.read(1 << 20) + file.readline(), b"")
        marks = (block.translate(None, _OTHER_BYTES) for block in blocks if b'"' in block)
        return any(2 * each.count(b'""') != each.count(b'"') for each in marks)


def _lines(path: Path) -> Iterator[str]:
    with _unpacked(path) as file, io.TextIOWrapper(file, "utf-8-sig", "replace") as text:
        yield from text


def check_quotes(path: Path, *, paired: bool = False) -> None:
    """Raise if a quote is never closed, or only rows later. `paired` checks the others too."""
    lines = _lines(path)
    top = list(itertools.islice(lines, _TOP))
    separator = _separator_in(top)
    numbered = enumerate(itertools.chain(top, lines), 1)
    for number, line in numbered:
        if '"' not in line or not (paired or line.count('"') % 2):
            continue
        following, seen = itertools.tee(text for _, text in numbered)
        onward = itertools.chain([line], following)
        reader = csv.reader(onward, delimiter=separator, skipinitialspace=True, strict=True)
        try:
            width = len(next(reader))
            taken = list(itertools.islice(seen, reader.line_num - 1))
            swallows = _are_rows(line, taken, separator, width)
            fault = f"takes in the rows down to {number + len(taken)}" * swallows
        except csv.Error:
            fault = "is not closed where its cell ends"
        if fault:
            raise InputError(
                f"{path}, row {number}: a quote {fault}, in {line.strip()[:80]!r}. Remove it; or "
                "put the whole cell in quotes, and double each quote within it."
            )


def _separator_in(lines: list[str]) -> str:
    return max(_SEPARATORS, key=lambda mark: sum(mark in line for line in lines))


def has_semicolons(path: Path) -> bool:
    """Return whether semicolons separate the cells, as where the comma is the decimal mark."""
    return _separator_in(list(itertools.islice(_lines(path), _TOP))) == ";"


def _are_rows(first: str, others: list[str], separator: str, width: int) -> bool:
    """Return whether the lines within a cell look like the row that it began in, not like prose."""

    def shape(line: str) -> list[tuple[bool, bool]]:
        starts = [cell.lstrip('"-')[:1] for cell in line.split(separator)]
        return [(start.isdigit(), start == " ") for start in starts]

    shapes = [shape(line) for line in others if line.strip()]
    alike = [
        each for each in shapes if len(each) == width and (len(shapes) > 2 or each == shape(first))
    ]
    return width > 1 and 2 * len(alike) > len(shapes)


def line_of(path: Path, row: int) -> int:
    """Return the line on which a row begins. DuckDB does not count empty lines."""
    lines = (number for number, line in enumerate(_lines(path), 1) if line != "\n")
    return next(itertools.islice(lines, row, None), row + 1)
