"""The one reader of tables. It yields columns of labels and of numbers, and never guesses.

DuckDB does the work on every row; Python sees only whole arrays and the distinct labels. Queries
name columns by position, so nothing from a user's file becomes SQL.
"""

import itertools
import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ulterior.core import progress
from ulterior.core.arrays import distinct
from ulterior.core.database import FORMULA_GUARD, connect
from ulterior.core.errors import InputError
from ulterior.core.text import listing, name_key, suggestion
from ulterior.core.types import Ints
from ulterior.io import cells
from ulterior.io.records import Records
from ulterior.io.sources import RowRange, TableSource, is_csv, is_path, open_source, reading
from ulterior.model.labels import BLANK, LabelColumn

_ROWS_SEARCHED_FOR_HEADER = 50
_ROWS_JUDGED = 10_000
_Coder = cells.Lexicon | cells.WholeNumbers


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
        self._renames = {name_key(ours): theirs for ours, theirs in (columns or {}).items()}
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
            self._positions.setdefault(name_key(header), []).append(position)
        for name in required:
            self._position(name)

    def _find_header(self, required: Sequence[str]) -> tuple[int, Sequence[str]]:
        """Return the first row that names the most required columns, and the rows up to it."""
        top = self._rows.limit(_ROWS_SEARCHED_FOR_HEADER).fetchall()
        if not top:
            raise InputError(f"{self.name} is empty.")
        wanted = {name_key(name) for name in [*required, *self._renames.values()]}
        found = [len(wanted & {name_key(cell or "") for cell in row}) for row in top]
        if not any(found):  # With nothing to go by, a title is a row with a single cell.
            found = [sum(bool(cell) for cell in row) > 1 for row in top]
        best = found.index(max(found))
        return best + 1, top[best]

    def _matches(self, name: str) -> list[int]:
        theirs = self._renames.get(name_key(name), name)
        matches = self._positions.get(name_key(theirs)) or self._positions.get(name_key(name))
        exact = [position for position in matches or [] if self._written[position] == theirs]
        return exact or matches or []

    def _position(self, name: str) -> int:
        matches = self._matches(name)
        if len(matches) > 1:
            raise InputError(f"{self.name} has {len(matches)} columns called {name!r}; rename one.")
        if not matches:
            theirs = self._renames.get(name_key(name), name)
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
    ) -> Records:
        """Return these columns, without the rows in which every cell is blank.

        A blank cell is an error unless its column is in `blank_ok`; it is then `BLANK` or NaN.
        """
        progress.report(f"Reading {self.name}")
        label_at = {name: self._position(name) for name in labels}
        number_at = {name: self._position(name) for name in numbers}
        with reading(self.name):
            plain = self._columns_of_integers([*label_at.values()])
            coders, shapes, arrays = self._scan([*label_at.values()], number_at, plain)
        kept = None if shapes.all() else np.flatnonzero(shapes)
        if kept is not None:
            shapes, arrays = shapes[kept], [array[kept] for array in arrays]
        if not len(shapes):
            raise InputError(f"{self.name} has a header but no rows.")
        read = Records(self, len(shapes), {}, {}, kept)
        if shapes.max() > 1:
            raise read.fault(
                shapes.argmax(),
                "there are more cells than headers. Quote any cell that holds the separator.",
            )
        for name, at in label_at.items():
            read.labels[name] = _label_column(self, read, name, arrays.pop(0), coders[at])
            if name not in blank_ok and read.labels[name].codes.min() == BLANK:
                raise read.fault(read.labels[name].codes.argmin(), f"{self.header(name)} is blank.")
        for name in number_at:
            read.numbers[name] = arrays.pop(0)
            _check_numbers(self, read, name, name in blank_ok, name in infinite_ok)
        return read

    def _columns_of_integers(self, positions: Sequence[int]) -> dict[int, cells.WholeNumbers]:
        """Return a reader for each column whose first rows hold nothing but integers."""
        trials = {at: cells.WholeNumbers(at) for at in positions}
        firsts = (
            self._fetch([trial.code_sql for trial in trials.values()], _ROWS_JUDGED)
            if trials
            else []
        )
        found = {}
        for (at, trial), codes in zip(trials.items(), firsts, strict=True):
            if len(codes) and trial.has_read(codes):
                is_small = (np.abs(codes[codes != trial.blank]) < 2**30).all()
                found[at] = cells.WholeNumbers(at, 32) if is_small else trial
        return found

    def _scan(
        self,
        label_at: Sequence[int],
        number_at: Mapping[str, int],
        plain: Mapping[int, cells.WholeNumbers],
    ) -> tuple[dict[int, _Coder], Ints, list[Any]]:
        """Return how labels were coded, the rows' shapes, and the codes and then the numbers.

        The label columns `plain` are taken to hold only integers, unless they turn out not to.
        """
        texts = {f"c{at}": name for name, at in number_at.items() if self._is_text[at]}
        coders: dict[int, _Coder] = dict(plain)
        coders |= cells.survey(
            self._connection, self._rows, {*label_at} - {*plain}, texts, self.name
        )
        shapes, *arrays = self._fetch(
            [self._row_shape_sql()]
            + [coders[at].code_sql for at in label_at]
            + [cells.number_sql(f"c{at}", self._is_text[at]) for at in number_at.values()]
        )
        held = {at: each for at, each in plain.items() if each.has_read(arrays[label_at.index(at)])}
        return (coders, shapes, arrays) if held == plain else self._scan(label_at, number_at, held)

    def _row_shape_sql(self) -> str:
        """Return SQL that gives 0 for a blank row, 2 for one that overflows the header, else 1."""
        filled = [f"trim(c{at}::VARCHAR) <> ''" for at in range(len(self._written))]
        n_named = max(at for at, header in enumerate(self._written) if header) + 1
        cases = [f"WHEN {test} THEN 2" for test in filled[n_named:]]
        cases += [f"WHEN {test} THEN 1" for test in filled[:n_named]]
        return f"(CASE {' '.join(cases)} ELSE 0 END)::TINYINT"

    def _fetch(self, expressions: Sequence[str], most: int | None = None) -> list[Any]:
        named = ", ".join(f"{sql} AS v{n}" for n, sql in enumerate(expressions))
        rows = self._rows if most is None else self._rows.limit(most)
        fetched = rows.project(named).fetchnumpy()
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


def _label_column(
    table: Table, read: Records, name: str, codes: Ints, coder: _Coder
) -> LabelColumn:
    used, codes = distinct(codes)
    rounded = coder.rounded(used)
    if rounded.any():
        row = rounded[codes].argmax()
        raise read.fault(
            row,
            f"{table.header(name)} {table.cell(read.record(row), name)!r} looks like a "
            "long id that a spreadsheet rounded. Export the column as text.",
        )
    recoded, labels = coder.labels(used)
    return LabelColumn(recoded[codes], labels)


def _check_numbers(
    table: Table, read: Records, name: str, blank_ok: bool, infinite_ok: bool
) -> None:
    values = read.numbers[name]
    wrong = values == cells.NOT_A_NUMBER
    if not infinite_ok:
        wrong |= np.isinf(values)
    if wrong.any():
        text = table.cell(read.record(row := wrong.argmax()), name)
        raise read.fault(row, f"{table.header(name)} is {text!r}, not a plain finite number.")
    if not blank_ok and (blank := np.isnan(values)).any():
        raise read.fault(blank.argmax(), f"{table.header(name)} is blank or not a number.")
