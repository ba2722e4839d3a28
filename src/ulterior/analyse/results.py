"""The form that every analysis gives its answer in."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ulterior.core.exports import Columns, Exportable, largest_rows, n_rows

_RANKED_ROWS = 10


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Analysis(Exportable):
    """A table, and what it shows in words. `analysis["name"]` is a column of the table.

    A long table shows the rows where the column `ranked_by` is largest in size, or else its first.
    The columns that are `unshown` are only exported.
    """

    heading: str
    statement: str
    columns: dict[str, Any]
    about: dict[str, str] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    ranked_by: str | None = None
    unshown: tuple[str, ...] = ()

    def __getitem__(self, column: str) -> NDArray[Any]:
        return np.asarray(self.columns[column])

    def title(self) -> str:
        return self.heading

    def finding(self) -> str:
        return self.statement

    def table(self) -> Columns:
        return self.columns

    def shown_rows(self, table: Columns) -> Columns:
        table = {header: values for header, values in table.items() if header not in self.unshown}
        if self.ranked_by is None or n_rows(table) <= _RANKED_ROWS:
            return super().shown_rows(table)
        return largest_rows(table, np.abs(self[self.ranked_by]), _RANKED_ROWS)

    def facts(self) -> dict[str, str]:
        return self.about

    def caveats(self) -> list[str]:
        return list(self.notes)
