"""Finishes the columns of a table that has been scanned, and names the first cell at fault."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

import duckdb
import numpy as np

from ulterior.core.arrays import distinct
from ulterior.core.types import Ints
from ulterior.io.tables import cells, dates, numerals
from ulterior.io.tables.numerals import NOT_A_NUMBER, Numerals
from ulterior.io.tables.records import Records
from ulterior.model.labels import BLANK, LabelColumn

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
        found = dates.readings(self.rows, self.columns[name], read.cell(first, name))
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
        if kinds[0] == dates.TIME_OF_DAY:
            owners = read.labels[within].codes if within else np.zeros(read.n_rows, np.int32)
            if (late := dates.after_midnight(seconds, owners)) is not None:
                raise read.fault(
                    late,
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
