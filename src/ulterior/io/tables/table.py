"""The one reader of tables. Nothing is dropped, cast or guessed in silence.

DuckDB does the work on every row; Python sees only whole arrays and the distinct labels. Queries
name columns by position, so nothing from a user's file becomes SQL.
"""

import itertools
import re
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from enum import IntEnum
from functools import cached_property
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from ulterior.core import progress
from ulterior.core.database import FORMULA_GUARD
from ulterior.core.errors import InputError, UlteriorWarning
from ulterior.core.frames import index_of, is_row_number, may_number_rows
from ulterior.core.text import name_key
from ulterior.core.types import Floats, Ints
from ulterior.io.tables import cells, frames, numerals, records, sources
from ulterior.io.tables.columns import Header, check_headers, check_keys, columns_in
from ulterior.io.tables.frames import ROWS_SEARCHED_FOR_HEADER, Opened, held_columns
from ulterior.io.tables.parquet import RowRange
from ulterior.io.tables.records import Records
from ulterior.io.tables.sources import TableSource, is_path, open_source, reading, stored_format
from ulterior.model.labels import BLANK, Labels

_ROWS_JUDGED = 10_000
_NUMERIC = re.compile(r"U?(TINY|SMALL|BIG|HUGE)?INT(EGER)?|BOOLEAN|DECIMAL\(.*\)|FLOAT|DOUBLE")
_TOTAL = r"(?i) *((grand|sub)[ -]?)?(totals?|totale|sum|summe|gesamt) *:? *"
_ROUNDING_OF_TOTALS = 0.005

_Scan: TypeAlias = tuple[Mapping[int, cells.Coder], Ints, list[Any]]


class Table(Header):
    """A table whose header has been found; `read` fetches its columns.

    Args:
        source: A file or a data frame.
        role: What the table is, such as "steps": its name in messages if it is not a file.
        required: Columns that it must have. Any title above the row that names them is skipped.
        columns: The user's own names for columns, as {our name: theirs}, or "" for a column that
            the table is not to have. To give several tables one mapping, see `shared_columns`.
        known: Labels that are known from elsewhere. If "total" is one, its rows are no totals.
        name: Its name in messages, if it is a frame that came from a file.
    """

    def __init__(
        self,
        source: TableSource,
        role: str,
        required: Sequence[str] = (),
        columns: Mapping[str, str] | None = None,
        known: Collection[Labels] = (),
        name: str | None = None,
    ) -> None:
        named = is_path(source) or isinstance(source, RowRange)
        self.name = name or (str(source) if named else f"the {role} table")
        columns = {str(k): "" if v is None else str(v) for k, v in (columns or {}).items()}
        check_keys(columns, role)
        wanted = [
            {name_key(name), name_key(columns.get(name) or name)}
            for name in required or columns_in(role)
        ]
        self._source, self._role, self._wanted, self._known = source, role, wanted, known
        self._said: set[str] = set()
        self._skipped, self._points_in_doubt = 0, False
        # Queries take longer than a small fit, so plain columns in memory are read without them.
        held = held_columns(source) or []
        self._held = [values for _, values in held]
        with reading(self.name):
            self._path = Path(source) if stored_format(source) == "csv" else None
            if (written := [header for header, _ in held] or self._opened.headers) is None:
                names = [*required, *columns.values(), *columns_in(role)]
                self._skipped, written = self._find_header(names)
        self._header_cells = written
        written = [re.sub(FORMULA_GUARD, r"\1", (text or "").strip()) for text in written]
        super().__init__(self.name, written, columns)
        unnamed = any(title is None and of.dtype.kind == "O" for title, of in index_of(source))
        if not self.headers:
            raise InputError(f"{self.name} is empty.")
        for name in required:
            if not self.has(name) and unnamed:
                raise InputError(
                    f"{self.name} has no column {name!r}, and its index has no name. If the index "
                    f"is the {name}, name it: .rename_axis({name!r})."
                )
            self._position(name)
        check_headers(columns, role, self.name, self.headers)

    @cached_property
    def _connection(self) -> Any:
        return sources.connection_for(self._source)

    @cached_property
    def _opened(self) -> Opened:
        with reading(self.name):
            return open_source(self._connection, self._source, self.name, self._role, self._wanted)

    @cached_property
    def _is_text(self) -> list[bool]:
        with reading(self.name):
            return [not _NUMERIC.fullmatch(str(kind)) for kind in self._opened.rows.types]

    @cached_property
    def _rows(self) -> Any:
        rows = self._opened.rows
        with reading(self.name):
            return rows.project(
                ", ".join(_plain_sql(at, str(of)) for at, of in enumerate(rows.types))
            )

    def _find_header(self, names: Sequence[str]) -> tuple[int, list[str]]:
        """Return the first row that names the most of these columns, and the rows up to it."""
        top = self._rows.limit(ROWS_SEARCHED_FOR_HEADER).fetchall()
        if not top:
            raise InputError(f"{self.name} is empty.")
        if (path := self._path) and len(top[0]) == 1:  # As DuckDB reads a file it cannot split.
            sources.check_quotes(path, paired=True)
        semicolons = path is not None and sources.has_semicolons(path)
        self._points_in_doubt = numerals.may_group_by_points(itertools.chain(*top), semicolons)
        wanted = {name_key(name) for name in names if name}
        keyed = (name_key("\0".join(filter(None, row))).split("\0") for row in top)  # For speed.
        found = [len(wanted.intersection(keys)) for keys in keyed]
        if not any(found):  # With nothing to go by, a title is a row with only a first cell.
            found = [any(row[1:]) for row in top]
        best = found.index(max(found))
        return best + 1, list(top[best])

    def others(self, *names: str) -> list[str]:
        """Return the headers of every column but these and a saved row number, in order."""

        def numbers_rows(at: int) -> bool:
            if not may_number_rows(header := self._written[at]):
                return False
            numbers = self._numbers_at([at])[0]
            return is_row_number(header, numbers[~np.isnan(numbers)], is_first=at == 0)

        return [self._written[at] for at in self._other_positions(names) if not numbers_rows(at)]

    def require_headers(self) -> None:
        """Raise if a column has cells and no header. The first may: it numbers the rows."""
        for at in [at for at, header in enumerate(self._written) if at and not header]:
            (filled,) = self._fetch([f"coalesce(trim(c{at}::VARCHAR) <> '', false)"])
            if filled.any() and any(self._written[at:]):
                place = self.place(filled.argmax())
                raise InputError(f"{place}: column {at + 1} has no header. Name it.")

    def is_text(self, name: str, *, units: bool = True) -> bool:
        """Return whether most of a column's first filled cells are not numbers.

        With `units`, a quantity such as "5 km" counts as a number.
        """
        at = self._position(name)
        if self._held and frames.holds_numbers(self._held[at]):
            return False
        if at in self._opened.value_labels or not self._is_text[at]:
            return at in self._opened.value_labels
        if all(self._is_text) and at in self._plain_numbers:
            return False
        with reading(self.name):
            below = self._rows.limit(2**62, self._skipped).project(f"trim(c{at}) AS cell")
            first = below.filter("cell <> ''").limit(_ROWS_JUDGED)
            fetched = first.project(f"cell, {numerals.quick_sql('cell', True)}").fetchnumpy()
            texts, plain = fetched.values()
            if not (plain == numerals.NOT_A_NUMBER).any():
                return False
            seen = self._connection.register("seen", {"cell": texts}).table("seen")
            read = numerals.careful(seen, "cell", hashed=False)
        return numerals.are_words(texts.tolist(), read, units=units)

    @cached_property
    def _plain_numbers(self) -> set[int]:
        """The columns in which all the cells that are judged are plain numbers, by one query."""
        # The columns are stacked, since an expression for each of hundreds takes long to plan.
        stacked = f"unnest([*COLUMNS(*)]) AS cell, unnest(range({len(self._is_text)})) AS place"
        plain = "count(CASE WHEN NOT contains(cell, '_') THEN TRY_CAST(cell AS DOUBLE) END)"
        wanted = f"CASE WHEN count(*) < {_ROWS_JUDGED} THEN count(cell) ELSE count(*) END"
        with reading(self.name):
            first = self._rows.limit(_ROWS_JUDGED, self._skipped).project(stacked)
            found = first.aggregate(f"place, {plain} = {wanted}", "place").fetchall()
        return {place for place, is_plain in found if is_plain}

    def texts(self, name: str, most: int | None = None) -> list[str]:
        """Return a column's first `most` cells as written, one for each record; "" for a blank."""
        sql = f"coalesce(c{self._position(name)}::VARCHAR, '')"
        return list(self._fetch([sql], None if most is None else most + self._skipped)[0])

    def read(
        self,
        labels: Sequence[str] = (),
        numbers: Sequence[str] = (),
        *,
        times: Sequence[str] = (),
        within: str | None = None,
        blank_ok: Collection[str] = (),
        infinite_ok: Collection[str] = (),
        may_go_unused: bool = False,
    ) -> Records:
        """Return these columns, without any row that is blank, a repeated header or a total.

        Args:
            times: Columns of numbers that may instead hold dates or times, which become seconds.
            within: The column of labels, such as the episode, within which `times` order the rows.
            blank_ok: The columns in which a blank is no error, but `BLANK` or NaN.
            may_go_unused: Leave it to whatever uses the labels to doubt their spelling.
        """
        progress.report(f"Reading {self.name}")
        label_at = {name: self._position(name) for name in labels}
        number_at = {name: self._position(name) for name in [*numbers, *times]}
        with reading(self.name):
            positions = [*label_at.values()], [*number_at.values()]
            held = self._from_memory(*positions)
            coders, shapes, arrays = held or self._scan(
                *positions, self._columns_of_integers(positions[0])
            )
            if (kept := self._data_rows(shapes)) is not None:
                arrays = [array[kept] for array in arrays]
            read = Records(self, len(shapes if kept is None else kept), {}, {}, kept)
            if not read.n_rows:
                raise InputError(f"{self.name} has a header but no rows.")
            for name, at in label_at.items():
                texts = None if held else self._opened.value_labels.get(at)
                read.labels[name] = records.labels_of(read, name, arrays.pop(0), coders[at], texts)
                if not may_go_unused:
                    records.remark_on_case(read, name)
                if name not in blank_ok and (codes := read.labels[name].codes).min() == BLANK:
                    raise read.fault(codes.argmin(), f"{self.header(name)} is blank.")
            read.numbers.update(zip(number_at, arrays, strict=True))
            if not held:
                texts_at = {name: f"c{at}" for name, at in number_at.items() if self._is_text[at]}
                rows = slice(self._skipped, None) if kept is None else kept + self._skipped
                again = records.Rereader(read, self._rows, rows, texts_at)
                for name in times:
                    again.as_times(name, within)
                again.as_numbers(self._points_in_doubt, typed=numbers if self._path else ())
            for name in number_at:
                records.check_numbers(read, name, name in blank_ok, name in infinite_ok)
        return read

    def _from_memory(self, label_at: Sequence[int], number_at: Sequence[int]) -> _Scan | None:
        """Return what `_scan` would, if the columns are plain and every row is plainly data."""
        if not (self._held and all(self._written)):
            return None
        held = {at: frames.plain_column(self._held[at]) for at in {0, *label_at, *number_at}}
        if not all(isinstance(held[at], np.ndarray) for at in number_at):
            return None
        if not _begins_data(held[0], self._header_cells[0]):
            return None
        coders: dict[int, cells.Coder] = {}
        arrays: list[Any] = []
        for at in label_at:
            if isinstance(column := held[at], frames.Texts):
                listed = self._connection.sql("SELECT unnest(?) AS raw", params=[column.distinct])
                coders[at], column = cells.Lexicon(listed), column.codes
            elif column is not None and (whole := cells.WholeNumbers(at)).can_take(column):
                coders[at] = whole
            else:
                return None
            arrays.append(column)
        arrays += [np.array(held[at], np.float64) for at in number_at]
        return coders, np.full(len(self._held[0]), Shape.DATA, np.int8), arrays

    def _columns_of_integers(self, positions: Sequence[int]) -> dict[int, cells.WholeNumbers]:
        """Return a reader for each column whose first rows hold nothing but integers."""
        trials = {at: cells.WholeNumbers(at) for at in positions}
        sql = [trial.code_sql for trial in trials.values()]
        found = {}
        for (at, trial), codes in zip(trials.items(), self._fetch(sql, _ROWS_JUDGED), strict=True):
            if len(codes) and trial.has_read(codes):
                is_small = (np.abs(codes[codes != trial.blank]) < 2**30).all()
                found[at] = cells.WholeNumbers(at, 32) if is_small else trial
        return found

    def _scan(
        self,
        label_at: Sequence[int],
        number_at: Sequence[int],
        plain: Mapping[int, cells.WholeNumbers],
    ) -> _Scan:
        """Return how labels were coded, the rows' shapes, and the codes and then the numbers.

        The label columns `plain` are taken to hold only integers, unless they turn out not to.
        """
        self._connection.execute("SET VARIABLE written = ?::VARCHAR[]", [self._header_cells])
        coders: dict[int, cells.WholeNumbers | cells.Surveyed] = dict(plain)
        coders |= cells.survey(self._connection, self._rows, {*label_at} - {*plain})
        doubt, codes = self._points_in_doubt, [coders[at].code_sql for at in label_at]
        numbers = [numerals.quick_sql(f"c{at}", self._is_text[at], doubt) for at in number_at]
        shapes, *arrays = self._fetch([_shape_sql(self._written, self._is_text), *codes, *numbers])
        read = {at: each for at, each in plain.items() if each.has_read(arrays[label_at.index(at)])}
        return (coders, shapes, arrays) if read == plain else self._scan(label_at, number_at, read)

    def _data_rows(self, shapes: Ints) -> Ints | None:
        """Return the records that hold data, or None if all do."""
        if len(shapes) and shapes.max() == Shape.TOO_LONG:
            raise InputError(
                f"{self.place(int(shapes.argmax()))}: there are more cells than headers. Quote any "
                "cell that holds the separator."
            )
        if len(totals := np.flatnonzero(shapes == Shape.TOTAL)):
            first = int(totals[0])
            as_text = self._rows.project("COLUMNS(*)::VARCHAR")
            (texts,) = as_text.limit(1, self._skipped + first).fetchall()
            row = [cell if name else None for cell, name in zip(texts, self._written, strict=True)]
            data, row = np.flatnonzero(shapes == Shape.DATA), row if any(row) else ["Total"]
            word = next(filter(None, row))
            is_new = all(labels.find([word])[0] < 0 for labels in self._known)
            verdict = is_new and _are_totals(totals, data, row, self._numbers_at)
            if verdict is None:
                raise InputError(
                    f"{self.place(first)} looks like a total of other rows. Delete it; or "
                    "if it is data, give it another label."
                )
            if verdict:
                self.say(f"{self.place(first)} is a total, and is left out.")
                shapes[totals] = Shape.BLANK
        return None if shapes.all() else np.flatnonzero(shapes)

    def _numbers_at(self, positions: Sequence[int]) -> Floats:
        """Return a row for each of these columns as numbers, with NaN for any cell that is none."""
        with reading(self.name):
            read = numerals.careful_columns(self._rows, [f"c{at}::VARCHAR" for at in positions])
        numbers = read.values[self._skipped :].T
        return np.where(numbers == numerals.NOT_A_NUMBER, np.nan, numbers)

    def _fetch(self, expressions: Sequence[str], most: int | None = None) -> list[Any]:
        if not expressions:
            return []
        named = ", ".join(f"{sql} AS v{n}" for n, sql in enumerate(expressions))
        rows = self._rows if most is None else self._rows.limit(most)
        with reading(self.name):
            fetched = rows.project(named).fetchnumpy()
        return [np.asarray(array)[self._skipped :] for array in fetched.values()]

    def say(self, remark: str) -> None:
        """Tell the user, once, how something was read."""
        if remark not in self._said:
            self._said.add(remark)
            warnings.warn(remark, UlteriorWarning, stacklevel=1)

    def cell(self, record: int, name: str) -> str:
        """Return a cell's text, for a message. `record` counts from the one below the header."""
        text = self._rows.project(f"c{self._position(name)}::VARCHAR")
        return str(text.limit(1, self._skipped + record).fetchall()[0][0])

    def place(self, record: int) -> str:
        """Return where a record is, for a message: its line in a text file, else its row."""
        row = self._skipped + record
        return f"{self.name}, row {sources.line_of(self._path, row) if self._path else row + 1}"


def _plain_sql(at: int, kind: str) -> str:
    """Return SQL for a column as numbers or as text, in which NaN is a blank."""
    if kind in ("FLOAT", "DOUBLE"):
        return f"CASE WHEN NOT isnan(#{at + 1}) THEN #{at + 1} END AS c{at}"
    return f"#{at + 1}{'' if _NUMERIC.fullmatch(kind) else '::VARCHAR'} AS c{at}"


class Shape(IntEnum):
    """What a row is. A `TOTAL` only begins with that word, which may yet be a label."""

    BLANK = 0
    DATA = 1
    TOTAL = 2
    TOO_LONG = 3


def _begins_data(first: frames.PlainColumn, header: str) -> bool:
    """Return whether the first column alone shows that every row's `Shape` is `DATA`."""
    if isinstance(first, frames.Texts):
        odd = (
            text < "!" or text == header or re.fullmatch(_TOTAL, text) for text in first.distinct
        )
        return not any(odd)
    return first is not None and not np.isnan(first).any()


def _shape_sql(headers: Sequence[str], is_text: Sequence[bool]) -> str:
    """Return SQL for each row's `Shape`. The SQL variable `written` lists the header's cells."""
    n_named = max(at for at, header in enumerate(headers) if header) + 1
    named = [at for at in range(n_named) if headers[at]]
    # Comparisons are quick, and settle nearly every cell before a pattern is tried.
    filled = [
        f"CASE WHEN c{at} >= '!' THEN true ELSE trim(c{at}, ' \t') <> '' END"
        if text
        else f"c{at} IS NOT NULL"
        for at, text in enumerate(is_text)
    ]
    written = "getvariable('written')"
    again = " AND ".join(f"c{at} = {written}[{at + 1}]" if is_text[at] else "false" for at in named)
    cases = [f"WHEN {test} THEN {Shape.TOO_LONG:d}" for test in filled[n_named:]]
    cases += [f"WHEN {again} THEN {Shape.BLANK:d}"] * (len(named) > 1)
    for at in [*named, *(at for at in range(n_named) if not headers[at])]:
        shape = f"{Shape.DATA:d}"
        if is_text[at]:
            is_other = f"c{at} BETWEEN '!' AND 'G' OR c{at} BETWEEN 'U' AND 'g'"
            shape = f"""CASE WHEN {is_other} THEN {shape}
                WHEN regexp_full_match(c{at}, '{_TOTAL}') THEN {Shape.TOTAL:d} ELSE {shape} END"""
        cases.append(f"WHEN {filled[at]} THEN {shape}")
    return f"(CASE {' '.join(cases)} ELSE {Shape.BLANK:d} END)::TINYINT"


def _are_totals(
    rows: Ints, data: Ints, cells: Sequence[Any], numbers: Callable[[list[int]], Floats]
) -> bool | None:
    """Return whether the `rows` that begin with "Total" are totals of `data`; None if in doubt.

    Args:
        cells: The text of the first of `rows`, or None for a blank.
        numbers: Gives the columns at some positions as numbers, with NaN for any other cell.
    """
    word, *filled = [at for at, cell in enumerate(cells) if cell and cell.strip()]
    if not len(data):
        return False
    labels, *amounts = numbers([word, *filled] if len(rows) == 1 else [word])
    among_numbers = not np.isnan(labels[data]).any()
    if len(rows) > 1:
        return None if among_numbers else False
    stated = np.array([column[rows[0]] for column in amounts])
    sums = np.array([np.nansum(column[data]) for column in amounts])
    agree = np.abs(stated - sums) <= _ROUNDING_OF_TOTALS * np.abs(sums)
    adds_up, is_last = len(data) > 1 and (agree & (sums != 0)).any(), rows[0] > data[-1]
    if is_last and (among_numbers or not filled or (adds_up and agree.all())):
        return True
    return None if among_numbers or (adds_up and (is_last or agree.all())) else False
