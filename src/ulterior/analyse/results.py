"""The form that every analysis gives its answer in."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ulterior.core.archive import Saveable
from ulterior.core.exports import Exportable
from ulterior.core.markup import Columns


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Analysis(Saveable, Exportable):
    """A table, and what it shows in words. `analysis["name"]` is a column of the table."""

    heading: str
    statement: str
    columns: dict[str, Any]
    about: dict[str, str] = field(default_factory=dict)
    notes: tuple[str, ...] = ()

    def __getitem__(self, column: str) -> NDArray[Any]:
        return np.asarray(self.columns[column])

    def title(self) -> str:
        return self.heading

    def finding(self) -> str:
        return self.statement

    def table(self) -> Columns:
        return self.columns

    def facts(self) -> dict[str, str]:
        return self.about

    def caveats(self) -> list[str]:
        return list(self.notes)
