"""Rows that have been read from a table, and that can say where in it a fault lies."""

from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from ulterior.core.errors import InputError
from ulterior.core.text import counted
from ulterior.core.types import Floats, Ints
from ulterior.model.labels import BLANK, LabelColumn, Labels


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

    def select(self, rows: Ints) -> "Records":
        """Return only these rows."""
        labels = {
            n: LabelColumn(c[rows], known).compacted() for n, (c, known) in self.labels.items()
        }
        numbers = {name: values[rows] for name, values in self.numbers.items()}
        records = rows if self._records is None else self._records[rows]
        return Records(self.table, len(rows), labels, numbers, records, self.dated)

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
