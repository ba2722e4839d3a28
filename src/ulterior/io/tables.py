"""The one reader of tables. It yields columns of labels and of numbers, and never guesses.

DuckDB does the work on every row; Python sees only whole arrays and the distinct labels. Queries
name columns by position, so nothing from a user's file becomes SQL.
"""

import itertools
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ulterior.core import progress
from ulterior.core.arrays import renumber
from ulterior.core.database import FORMULA_GUARD, connect
from ulterior.core.errors import InputError, counted, listing, suggestion
from ulterior.core.types import Floats, Ints
from ulterior.io import cells
from ulterior.io.sources import RowRange, TableSource, is_csv, is_path, open_source, reading
from ulterior.model.labels import BLANK, LabelColumn, Labels

_ROWS_SEARCHED_FOR_HEADER = 50
_ROWS_JUDGED = 10_000


def header_key(header: str) -> str:
    """Return the form in which headers are compared: "Next State" is next_state."""
    return re.sub(r"[\s_-]+", "", header).casefold()


class Table:
    """A table whose header has been found; `read` fetches its columns.

    Args:
        source: A file or a data frame.
        role: What the table is, such as "steps": its name in messages if it is not a file.
        required: Columns that it must have. Any title above the row that names them is skipped.
        columns: The user's own names for columns, as {our name: theirs}. One mapping may serve
            several tables: an entry applies where the table has that column.

    Attributes:
        name: The table's name in messages.
        headers: The column names as they were written.
    """

    def __init__(
        self,
        source: TableSource,
        role: str,
        required: Sequence[str] = (),
        columns: Mapping[str, str] | None = None,
    ) -> None:
        named = is_path(source) or isinstance(source, RowRange)
        self.name = str(source) if named else f"the {role} table"
        self._path = Path(source) if is_csv(source) else None
        self._renames = {header_key(ours): theirs for ours, theirs in (columns or {}).items()}
        self._connection = connect()
        with reading(self.name):
            opened = open_source(self._connection, source, self.name)
            self._is_text = [str(kind) == "VARCHAR" for kind in opened.types]
            self._rows = opened.project(
                ", ".join(f"#{n + 1} AS c{n}" for n in range(len(opened.columns)))
            )
            self._skipped, written = (
                self._find_header(required) if self._path else (0, opened.columns)
            )
        self._written = [re.sub(FORMULA_GUARD, r"\1", (text or "").strip()) for text in written]
        self.headers = [header for header in self._written if header]
        self._positions: dict[str, list[int]] = {}
        for position, header in enumerate(self._written):
            self._positions.setdefault(header_key(header), []).append(position)
        for name in required:
            self._position(name)

    def _find_header(self, required: Sequence[str]) -> tuple[int, Sequence[str]]:
        """Return the first row that names the most required columns, and the rows up to it."""
        top = self._rows.limit(_ROWS_SEARCHED_FOR_HEADER).fetchall()
        if not top:
            raise InputError(f"{self.name} is empty.")
        wanted = {header_key(name) for name in [*required, *self._renames.values()]}
        found = [len(wanted & {header_key(cell or "") for cell in row}) for row in top]
        if not any(found):  # With nothing to go by, a title is a row with a single cell.
            found = [sum(bool(cell) for cell in row) > 1 for row in top]
        best = found.index(max(found))
        return best + 1, top[best]

    def _matches(self, name: str) -> list[int]:
        theirs = self._renames.get(header_key(name), name)
        matches = self._positions.get(header_key(theirs)) or self._positions.get(header_key(name))
        exact = [position for position in matches or [] if self._written[position] == theirs]
        return exact or matches or []

    def _position(self, name: str) -> int:
        matches = self._matches(name)
        if len(matches) > 1:
            raise InputError(f"{self.name} has {len(matches)} columns called {name!r}; rename one.")
        if not matches:
            theirs = self._renames.get(header_key(name), name)
            raise InputError(
                f"{self.name} has no column {theirs!r}; its columns are "
                f"{listing(map(repr, self.headers), 12)}.{suggestion(theirs, self.headers)} "
                f"To use another in its place: --column {name}=YOURS (columns= in Python)."
            )
        return matches[0]

    def has(self, name: str) -> bool:
        """Return whether there is such a column."""
        return bool(self._matches(name))

    def header(self, name: str) -> str:
        """Return a column's header as it was written."""
        return self._written[self._position(name)]

    def others(self, *names: str) -> list[str]:
        """Return the headers of every column but these, in the table's order."""
        taken = {position for name in names for position in self._matches(name)}
        return [text for at, text in enumerate(self._written) if text and at not in taken]

    def is_text(self, name: str) -> bool:
        """Return whether most of a column's first filled cells are not numbers."""
        position = self._position(name)
        number = cells.number_sql(f"c{position}", self._is_text[position])
        with reading(self.name):
            cells_seen = self._rows.filter(f"trim(c{position}::VARCHAR) <> ''")
            values = cells_seen.limit(_ROWS_JUDGED).project(number).fetchnumpy().popitem()[1]
        values = np.asarray(values)[bool(self._skipped) :]  # Without the header.
        return bool(2 * np.sum(values == cells.NOT_A_NUMBER) > np.sum(~np.isnan(values)))

    def read(
        self,
        labels: Sequence[str] = (),
        numbers: Sequence[str] = (),
        *,
        blank_ok: Collection[str] = (),
        infinite_ok: Collection[str] = (),
    ) -> "Columns":
        """Return these columns, without the rows in which every cell is blank.

        A blank cell is an error unless its column is in `blank_ok`; it is then `BLANK` or NaN.
        """
        progress.report(f"Reading {self.name}")
        label_at = {name: self._position(name) for name in labels}
        number_at = {name: self._position(name) for name in numbers}
        with reading(self.name):
            commas_possible = {
                f"c{at}": name for name, at in number_at.items() if self._is_text[at]
            }
            lexicons = cells.survey(
                self._connection, self._rows, set(label_at.values()), commas_possible, self.name
            )
            shapes, *arrays = self._fetch(
                [self._row_shape_sql()]
                + [lexicons[at].code_sql for at in label_at.values()]
                + [cells.number_sql(f"c{at}", self._is_text[at]) for at in number_at.values()]
            )
        kept = None if shapes.all() else np.flatnonzero(shapes)
        if kept is not None:
            shapes, arrays = shapes[kept], [array[kept] for array in arrays]
        if not len(shapes):
            raise InputError(f"{self.name} has a header but no rows.")
        read = Columns(self, len(shapes), {}, {}, kept)
        if shapes.max() > 1:
            raise read.fault(
                shapes.argmax(),
                "there are more cells than headers. Quote any cell that holds the separator.",
            )
        for name, at in label_at.items():
            read.labels[name] = _label_column(read, name, arrays.pop(0), lexicons[at])
            if name not in blank_ok and read.labels[name].codes.min() == BLANK:
                raise read.fault(read.labels[name].codes.argmin(), f"{self.header(name)} is blank.")
        for name in number_at:
            read.numbers[name] = arrays.pop(0)
            _check_numbers(read, name, name in blank_ok, name in infinite_ok)
        return read

    def _row_shape_sql(self) -> str:
        """Return SQL that gives 0 for a blank row, 2 for one that overflows the header, else 1."""
        filled = [f"trim(c{at}::VARCHAR) <> ''" for at in range(len(self._written))]
        n_named = max(at for at, header in enumerate(self._written) if header) + 1
        cases = [f"WHEN {test} THEN 2" for test in filled[n_named:]]
        cases += [f"WHEN {test} THEN 1" for test in filled[:n_named]]
        return f"(CASE {' '.join(cases)} ELSE 0 END)::TINYINT"

    def _fetch(self, expressions: Sequence[str]) -> list[Any]:
        named = ", ".join(f"{sql} AS v{n}" for n, sql in enumerate(expressions))
        fetched = self._rows.project(named).fetchnumpy()
        return [np.asarray(array)[self._skipped :] for array in fetched.values()]

    def cell(self, record: int, name: str) -> str:
        """Return a cell's text, for a message. `record` counts from the one below the header."""
        text = self._rows.project(f"c{self._position(name)}::VARCHAR")
        return str(text.limit(1, self._skipped + record).fetchall()[0][0])

    def place(self, record: int) -> str:
        """Return where a record is, for a message: its line in a text file, else its row."""
        if self._path is None or self._path.suffix in (".gz", ".zst"):
            return f"{self.name}, row {self._skipped + record + 1}"
        with self._path.open(errors="replace") as file:
            # DuckDB passes over empty lines without counting them.
            lines = (number for number, line in enumerate(file, 1) if line != "\n")
            line = next(itertools.islice(lines, self._skipped + record, None), record)
        return f"{self.name}, row {line}"


@dataclass(frozen=True)
class Columns:
    """Columns read from a table, by the names that they were asked for."""

    table: Table
    n_rows: int
    labels: dict[str, LabelColumn]
    numbers: dict[str, Floats]
    _records: Ints | None

    def record(self, row: int | np.integer[Any]) -> int:
        """Return a row's position in the source, where blank rows count."""
        return int(row if self._records is None else self._records[row])

    def select(self, rows: Ints) -> "Columns":
        """Return only these rows."""
        labels = {
            n: LabelColumn(c[rows], known).compacted() for n, (c, known) in self.labels.items()
        }
        numbers = {name: values[rows] for name, values in self.numbers.items()}
        records = rows if self._records is None else self._records[rows]
        return Columns(self.table, len(rows), labels, numbers, records)

    def place(self, row: int | np.integer[Any]) -> str:
        """Return "steps.csv, row 12", for a message."""
        return self.table.place(self.record(row))

    def fault(self, row: int | np.integer[Any], message: str) -> InputError:
        """Return an error that names the table and the row."""
        return InputError(f"{self.place(row)}: {message}")

    def indices(self, name: str, known: Labels, where: str) -> Ints:
        """Return a column of labels as indices into `known`, the labels of the table `where`."""
        codes, labels = self.labels[name]
        found = known.find(labels.values)
        if len(unknown := np.flatnonzero(found < 0)):
            row = np.isin(codes, unknown).argmax()
            label = labels[codes[row]]
            others = f" (nor {counted(len(unknown) - 1, 'other label')})" * (len(unknown) > 1)
            raise self.fault(
                row,
                f"{self.table.header(name)} {label!r} is not in {where}{others}."
                f"{known.suggest(label)}",
            )
        return np.append(found, BLANK).astype(np.int32)[codes]

    def whole_numbers(self, name: str) -> Ints:
        """Return a column of numbers as integers, or name a row that holds a fraction."""
        values = self.numbers[name]
        whole = np.clip(values, -(2**53), 2**53).astype(np.int64)
        if (wrong := whole != values).any():
            row = wrong.argmax()
            header = self.table.header(name)
            raise self.fault(row, f"{header} is {values[row]:g}; give a whole number below 2⁵³.")
        return whole


def _label_column(read: Columns, name: str, codes: Ints, lexicon: cells.Lexicon) -> LabelColumn:
    used, codes = renumber(codes, lexicon.size)
    rounded = lexicon.rounded[used]
    if rounded.any():
        row = rounded[codes].argmax()
        raise read.fault(
            row,
            f"{read.table.header(name)} {read.table.cell(read.record(row), name)!r} looks like a "
            "long id that a spreadsheet rounded. Export the column as text.",
        )
    recoded, labels = lexicon.labels(used)
    return LabelColumn(recoded[codes], labels)


def _check_numbers(read: Columns, name: str, blank_ok: bool, infinite_ok: bool) -> None:
    values = read.numbers[name]
    wrong = values == cells.NOT_A_NUMBER
    if not infinite_ok:
        wrong |= np.isinf(values)
    if wrong.any():
        text = read.table.cell(read.record(row := wrong.argmax()), name)
        raise read.fault(row, f"{read.table.header(name)} is {text!r}, not a plain finite number.")
    if not blank_ok and (blank := np.isnan(values)).any():
        raise read.fault(blank.argmax(), f"{read.table.header(name)} is blank or not a number.")
