"""The columns that were read from a table, and the checks that name the first cell at fault."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

import duckdb
import numpy as np

from ulterior.core.arrays import distinct
from ulterior.core.errors import InputError
from ulterior.core.stamps import DAY
from ulterior.core.text import counted
from ulterior.core.types import Floats, Ints
from ulterior.io.tables import cells, numerals
from ulterior.io.tables.numerals import NOT_A_NUMBER, Numerals
from ulterior.model.labels import BLANK, LabelColumn, Labels

_TRUTHS = dict.fromkeys(["true", "yes", "t", "y", "1"], 1) | {"-1": -1}
_TRUTHS |= dict.fromkeys(["false", "no", "f", "n", "0"], 0)


class Source(Protocol):
    """As much of a `Table` as a message needs."""

    name: str

    def header(self, name: str) -> str: ...

    def place(self, record: int) -> str: ...

    def cell(self, record: int, name: str) -> str: ...

    def say(self, remark: str) -> None: ...


@dataclass(frozen=True)
class Records:
    """A table's rows, as columns by the names that they were asked for.

    Attributes:
        dated: The columns of `numbers` that held dates or times, and now hold seconds.
    """

    table: Source
    n_rows: int
    labels: dict[str, LabelColumn]
    numbers: dict[str, Floats]
    _records: Ints | None
    dated: set[str] = field(default_factory=set)

    def record(self, row: int | np.integer[Any]) -> int:
        """Return a row's position in the source, where blank rows count."""
        return int(row if self._records is None else self._records[row])

    def records(self, rows: Ints) -> Ints:
        """Return the positions of several rows."""
        return rows if self._records is None else self._records[rows]

    def select(self, rows: Ints) -> "Records":
        """Return only these rows."""
        labels = {
            n: LabelColumn(c[rows], known).compacted() for n, (c, known) in self.labels.items()
        }
        numbers = {name: values[rows] for name, values in self.numbers.items()}
        return Records(self.table, len(rows), labels, numbers, self.records(rows), self.dated)

    def place(self, row: int | np.integer[Any]) -> str:
        """Return "steps.csv, row 12", for a message."""
        return self.table.place(self.record(row))

    def cell(self, row: int | np.integer[Any], name: str) -> str:
        """Return a cell as it was written, for a message."""
        return self.table.cell(self.record(row), name)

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
            hint = known.suggest(label)
            if known.find([code := self.cell(row, name)])[0] >= 0:
                hint = f" It is the value label of {code}: label both tables, or neither."
            raise self.fault(
                row, f"{self.table.header(name)} {label!r} is not in {where}{others}.{hint}"
            )
        return np.append(found, BLANK).astype(np.int32)[codes]

    def flags(self, name: str, blank: float = np.nan) -> Floats:
        """Return a column as numbers, with 1 for yes, 0 for no, and infinity for other words."""
        if name in self.numbers:
            return np.where(np.isnan(self.numbers[name]), blank, self.numbers[name])
        codes, words = self.labels[name]
        return np.array([*(_TRUTHS.get(str(w).lower(), np.inf) for w in words), blank])[codes]

    def whole_numbers(self, name: str) -> Ints:
        """Return a column of numbers as integers, or name a row that holds a fraction."""
        values = self.numbers[name]
        whole = np.clip(values, -(2**53), 2**53).astype(np.int64)
        if (wrong := whole != values).any():
            row = wrong.argmax()
            header = self.table.header(name)
            raise self.fault(row, f"{header} is {values[row]:g}; give a whole number below 2⁵³.")
        return whole

    def not_negative(self, name: str) -> Floats:
        """Return a column of numbers, or name the first row that is below zero."""
        values = self.numbers[name]
        if (negative := values < 0).any():
            row, header = negative.argmax(), self.table.header(name)
            raise self.fault(row, f"{header} is {values[row]:g}; give 0 or more.")
        return values

    def distinct_order(self, keys: Ints, what: str) -> Ints:
        """Return the order that sorts the rows by `keys`, or name a row that repeats one."""
        order = np.argsort(keys, kind="stable")
        if len(repeats := np.flatnonzero(np.diff(keys[order]) == 0)):
            first, second = order[repeats[0] : repeats[0] + 2]
            raise self.fault(second, f"this {what} is also at {self.place(first)}. Keep one row.")
        return order


_FEW_LABELS = 1000  # Among more, ids may well differ only in case.


def labels_of(
    read: Records, name: str, codes: Ints, coder: cells.Coder, texts: Mapping[float, str] | None
) -> LabelColumn:
    """Return a column of labels. `texts` are what its numbers stand for, if its file says."""
    used, codes = distinct(codes)
    for fault, doubted in coder.doubts(used).items():
        if doubted.any():
            row = doubted[codes].argmax()
            raise read.fault(row, f"{read.table.header(name)} {read.cell(row, name)!r} {fault}")
    recoded, labels = coder.labels(used)
    if texts is not None:
        renamed, labels = LabelColumn.of([texts[label] for label in labels])
        recoded = np.append(renamed, np.int32(BLANK))[recoded]
    return LabelColumn(recoded[codes], labels)


def remark_on_case(read: Records, name: str) -> None:
    """Say so if two of a column's labels differ only in case."""
    labels = read.labels[name].labels
    if labels.values.dtype.kind == "U" and len(labels) <= _FEW_LABELS:
        first: dict[str, str] = {}
        for label in labels:
            if (other := first.setdefault(label.casefold(), label)) != label and len(label) > 2:
                read.table.say(f"{read.table.name}: {other!r} and {label!r} are two labels.")
                break


def check_numbers(read: Records, name: str, blank_ok: bool, infinite_ok: bool) -> None:
    """Raise unless every cell of a column is a finite number, or what else is allowed."""
    values, header = read.numbers[name], read.table.header(name)
    wrong = values == NOT_A_NUMBER
    if not infinite_ok:
        wrong |= np.isinf(values)
    if wrong.any():
        text = read.cell(row := wrong.argmax(), name)
        raise read.fault(row, f"{header} is {text!r}, not a plain finite number.")
    if not blank_ok and (blank := np.isnan(values)).any():
        raise read.fault(blank.argmax(), f"{header} is blank or not a number.")


@dataclass(frozen=True)
class Rereader:
    """Reads again the columns of numbers whose text was not all plain.

    Attributes:
        kept: Which of `rows` are those of `read`.
        columns: The SQL name of each column of numbers that is stored as text.
    """

    read: Records
    rows: duckdb.DuckDBPyRelation
    kept: Ints | slice
    columns: dict[str, str]

    def as_times(self, name: str, within: str | None) -> None:
        """Turn a column into seconds, if it holds dates or times."""
        read, header = self.read, self.read.table.header(name)
        filled = ~np.isnan(read.numbers[name])
        if read.numbers[name][first := filled.argmax()] != NOT_A_NUMBER:
            return
        found = numerals.readings_as_time(self.rows, self.columns[name], read.cell(first, name))
        failures = {kind: np.isnan(each[self.kept]) & filled for kind, each in found.items()}
        kinds = [kind for kind, failed in failures.items() if not failed.any()]
        if found and not kinds:
            row = max(failed.argmax() for failed in failures.values())
            raise read.fault(
                row,
                f"{header} is {read.cell(row, name)!r}, which is no date or time like the first. "
                "Write them all in one way, such as 2026-01-31 08:30.",
            )
        if not kinds:
            return
        seconds = found[kinds[0]][self.kept]
        other = found["month first"][self.kept] if "month first" in kinds else seconds
        if (differs := filled & (seconds != other)).any():
            raise read.fault(
                row := differs.argmax(),
                f"in the {header} {read.cell(row, name)!r}, the day or the month could come "
                "first. Write dates with the year first, as 2026-01-31.",
            )
        if kinds[0] == numerals.TIME_OF_DAY and seconds.max() < DAY and "date" not in read.numbers:
            owners = read.labels[within].codes if within else np.zeros(read.n_rows, np.int32)
            order = np.lexsort((seconds, owners))
            leaps = (np.diff(seconds[order]) > DAY / 2) & (np.diff(owners[order]) == 0)
            if leaps.any():
                raise read.fault(
                    late := order[leaps.argmax()],
                    f"the {header} {read.cell(late, name)!r} could come first, or after midnight. "
                    "Give each time its date, as 2026-01-31 08:30.",
                )
        read.numbers[name] = seconds
        read.dated.add(name)

    def as_numbers(self, points_in_doubt: bool, typed: Collection[str]) -> None:
        """Read decimal commas, separators of thousands and units, if any column has them.

        In the columns `typed`, which no file stored as numbers, a plain 1.024 may stand for 1024.
        """
        read = self.read
        names = [name for name in self.columns if name not in read.dated]
        is_odd = any(numerals.may_be_thousands(read.numbers[name]) for name in typed)
        if not (is_odd or any((read.numbers[name] == NOT_A_NUMBER).any() for name in names)):
            return
        whole = numerals.careful_columns(self.rows, [self.columns[name] for name in names])
        columns = list(map(Numerals, *(part[self.kept].T for part in whole)))
        if doubt := numerals.settle_marks(columns, points_in_doubt or is_odd):
            name, row = names[doubt[0]], doubt[1]
            raise read.fault(
                row,
                f"in {read.cell(row, name).strip()!r}, the mark could be a decimal mark or could "
                "separate thousands. Save the numbers with no separator of thousands; or if it is "
                "a decimal mark, show that by one more decimal, a 0.",
            )
        for name, column in zip(names, columns, strict=True):
            read.numbers[name] = np.ascontiguousarray(column.values)
            if column.units.any() and not (column.values == NOT_A_NUMBER).any():
                self._check_unit(name, column)

    def _check_unit(self, name: str, column: Numerals) -> None:
        """One unit throughout is the column's own. Several, or a scale such as %, are an error."""
        read, header = self.read, self.read.table.header(name)
        text = read.cell(first := column.units.astype(bool).argmax(), name)
        one = self.rows.limit(1).select(duckdb.ConstantExpression(text).alias("cell"))
        if numerals.is_scale(unit := numerals.careful(one, "cell", hashed=False).units[0]):
            raise read.fault(first, f"{header} is {text!r}. Write the number out, without {unit}.")
        differs = (column.units != column.units[first]) & (np.abs(column.values) > 0)
        if differs.any():
            raise read.fault(
                row := differs.argmax(),
                f"{header} is {read.cell(row, name)!r}, but {text!r} at {read.place(first)}. Give "
                "the whole column one unit.",
            )
        read.table.say(f"{read.table.name}: {header} is read as numbers, in the unit {unit!r}.")
