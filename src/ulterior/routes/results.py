"""The demand for travel, and the traffic that it makes."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ulterior.core.errors import InputError
from ulterior.core.exports import Exportable
from ulterior.core.markup import Columns, largest_rows
from ulterior.core.text import counted, number
from ulterior.core.types import ArrayColumns, Floats
from ulterior.routes.network import Place

_LINKS_SHOWN = 10


class Demand(NamedTuple):
    """How many travel from each origin to its destination, which are `places`: links or nodes."""

    places: tuple[Place, Place]
    origins: NDArray[Any]
    destinations: NDArray[Any]
    demands: Floats


@dataclass(frozen=True, eq=False, repr=False)
class Flows(Exportable):
    """Where a demand travels.

    Attributes:
        links: link_id, and flow: the expected number of times that the link is travelled.
        pairs: origin, destination, demand, and expected_utility: log Z, or −inf with no route.
        features: The expected total of each named feature, over all the demand.
        within_zones: The demand from a node to itself, which is in no flow.
    """

    links: ArrayColumns
    pairs: ArrayColumns
    features: dict[str, float]
    within_zones: float = 0.0

    def title(self) -> str:
        return "Expected flows"

    def table(self) -> ArrayColumns:
        return self.links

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
            self.features,
            self.within_zones,
        )

    def as_json(self) -> dict[str, Any]:
        return vars(self) | {"unserved": self.unserved}

    def shown_rows(self, table: Columns) -> Columns:
        """Return the links with the most flow or, if compared, the most change."""
        sizes = np.abs(table.get("flow_change", table["flow"]))
        return largest_rows(table, sizes, _LINKS_SHOWN)

    def finding(self) -> str:
        demand, compared = self.pairs["demand"], "flow_change" in self.links
        said = [f"A demand of {demand.sum():,.10g} between {counted(len(demand), 'pair')}."]
        if self.within_zones:
            said.append(f"{self.within_zones:,.10g} of it stays within a zone, and loads no links.")
        if self.unserved:
            said.append(f"No route serves {self.unserved:,.10g} of it.")
        if compared:
            change = self.pairs["expected_utility_change"]
            served = np.isfinite(change)
            said.append(
                "The expected utility of those who still travel changes by "
                f"{number(float(demand[served] @ change[served]))} in all."
            )
        return " ".join([*said, "The largest changes:" if compared else "The busiest links:"])


def _compared(after: ArrayColumns, before: ArrayColumns, name: str) -> ArrayColumns:
    differs = after[name] != before[name]  # A pair that never had a route has not changed.
    change = np.subtract(after[name], before[name], out=np.zeros(len(differs)), where=differs)
    return after | {f"{name}_before": before[name], f"{name}_change": change}
