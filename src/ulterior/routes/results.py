"""Predicted traffic, as tables."""

from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ulterior.core.errors import InputError

Table: TypeAlias = dict[str, NDArray[Any]]
"""Columns by name. `write_table`, pandas and Polars all take one."""


@dataclass(frozen=True, eq=False)
class Flows:
    """Where a demand travels.

    Attributes:
        links: link_id, and flow: the expected number of times that the link is travelled.
        pairs: origin, destination, demand, and expected_utility: log Z, or −inf with no route.
    """

    links: Table
    pairs: Table

    @property
    def unserved(self) -> float:
        """The demand between pairs that no route joins, which is in no flow."""
        return float(self.pairs["demand"][np.isinf(self.pairs["expected_utility"])].sum())

    def compared_with(self, before: "Flows") -> "Flows":
        """Return these flows and utilities with two more columns each: *_before and *_change."""
        same = [("links", "link_id"), ("pairs", "origin"), ("pairs", "destination")]
        if not all(np.array_equal(vars(self)[t][key], vars(before)[t][key]) for t, key in same):
            raise InputError("Only flows on the same links, between the same pairs, compare.")
        return Flows(
            _compared(self.links, before.links, "flow"),
            _compared(self.pairs, before.pairs, "expected_utility"),
        )


def _compared(after: Table, before: Table, name: str) -> Table:
    differs = after[name] != before[name]  # A pair that never had a route has not changed.
    change = np.subtract(after[name], before[name], out=np.zeros(len(differs)), where=differs)
    return after | {f"{name}_before": before[name], f"{name}_change": change}
