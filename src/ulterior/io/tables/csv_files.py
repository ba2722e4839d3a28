"""Opens CSV files, and finds the stray quotes by which one cell would swallow other rows."""

import csv
import glob
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import duckdb

from ulterior.core.errors import InputError
from ulterior.core.formats import COMPRESSED

_TOP = 100
_SEPARATORS = ",;\t|"
_OTHER_BYTES = bytes(set(range(256)) - set(b'"\n\r'))  # All but quotes and line breaks.


def open_csv(connection: duckdb.DuckDBPyConnection, path: Path) -> duckdb.DuckDBPyRelation:
    """Return every row as text, the header and any title among them."""
    # DuckDB cannot pad short rows on several threads if a cell spans lines.
    if may_span := _has_unpaired_quote(connection, path):
        check_quotes(connection, path)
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
    )


def _has_unpaired_quote(connection: duckdb.DuckDBPyConnection, path: Path) -> bool:
    """Return whether any line holds an odd number of quotes."""
    if path.suffix in COMPRESSED:
        odd = """contains(line, '"') AND (strlen(line) - strlen(replace(line, '"', ''))) % 2"""
        return bool(_unpacked(connection, path, f"WHERE {odd} LIMIT 1").fetchall())
    with path.open("rb") as file:
        blocks = iter(lambda: file.read(1 << 20) + file.readline(), b"")
        marks = (block.translate(None, _OTHER_BYTES) for block in blocks if b'"' in block)
        return any(2 * each.count(b'""') != each.count(b'"') for each in marks)


def _lines(connection: duckdb.DuckDBPyConnection, path: Path) -> Iterator[str]:
    if path.suffix not in COMPRESSED:
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            yield from file
        return
    lines = _unpacked(connection, path)
    while block := lines.fetchmany(10_000):
        yield from (f"{line or ''}\n" for (line,) in block)


def _unpacked(connection: duckdb.DuckDBPyConnection, path: Path, clause: str = "") -> Any:
    """Return a cursor over the lines of a compressed file."""
    options = "auto_detect = false, columns = {line: 'VARCHAR'}, delim = '\x01', quote = ''"
    query = f"FROM read_csv(?, {options}, hive_partitioning = false) {clause}"
    return connection.cursor().execute(query, [glob.escape(str(path.absolute()))])


def check_quotes(
    connection: duckdb.DuckDBPyConnection, path: Path, *, paired: bool = False
) -> None:
    """Raise if a quote is never closed, or only rows later. `paired` checks the others too."""
    lines = _lines(connection, path)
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


def has_semicolons(connection: duckdb.DuckDBPyConnection, path: Path) -> bool:
    """Return whether semicolons separate the cells, as where the comma is the decimal mark."""
    return _separator_in(list(itertools.islice(_lines(connection, path), _TOP))) == ";"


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
    if path.suffix in COMPRESSED:
        return row + 1
    with path.open(errors="replace") as file:
        lines = (number for number, line in enumerate(file, 1) if line != "\n")
        return next(itertools.islice(lines, row, None), row + 1)
