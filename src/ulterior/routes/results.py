"""The demand for travel, the flows that it makes, and how well a model predicts trips."""

import math
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from ulterior.core.arrays import as_floats, positions_in, segment_of
from ulterior.core.checks import check_choice, check_positive
from ulterior.core.errors import InputError
from ulterior.core.exports import Columns, Exportable, largest_rows
from ulterior.core.frames import plain_array
from ulterior.core.text import counted, number, spelling
from ulterior.core.types import ArrayColumns, Bools, Floats, Ints
from ulterior.estimate.outcomes import Newcomers
from ulterior.model.checking.alignment import is_labelled
from ulterior.model.labels import LabelColumn
from ulterior.routes.network import PAIR_KEYS, Place, as_attribute, is_blank
from ulterior.routes.travellers import named_columns
from ulterior.routes.trips import Trips

_LINKS_SHOWN = 10


@dataclass(frozen=True, eq=False, repr=False)
class Demand(Exportable):
    """How many travel from each origin to its destination, which are `places`: links or nodes.

    Attributes:
        columns: Anything else that is known about each row, by name: an income, or an hour.
    """

    places: tuple[Place, Place]
    origins: NDArray[Any]
    destinations: NDArray[Any]
    demands: Floats
    columns: dict[str, NDArray[Any]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if isinstance(self.places, str) or np.shape(self.places) != (2,):
            raise InputError('Say what the origins and the destinations are: ("node", "node").')
        for place in self.places:
            check_choice("places", place, ("link", "node"))
        count = max(math.prod(_shape(ends)) for ends in (self.origins, self.destinations))
        rows = {name: vars(self)[name] for name in ("origins", "destinations", "demands")}
        if not is_labelled(self.demands):
            rows["demands"] = as_floats("demands", self.demands)
        columns = named_columns(self.columns).items()
        vars(self).update(
            {name: _for_each(name, values, count) for name, values in rows.items()},
            columns={name: _for_each(f"column {name!r}", of, count) for name, of in columns},
        )

    @staticmethod
    def checked(demand: Any) -> "Demand":
        if not isinstance(demand, Demand):
            raise InputError(
                "Give a Demand, which read_demand makes of a file, a frame or columns."
            )
        return demand

    def select(self, which: Bools) -> Self:
        """Return some of its rows."""
        rows = self.origins, self.destinations, self.demands
        columns = {name: plain_array(values)[which] for name, values in self.columns.items()}
        origins, goals, demands = (plain_array(values)[which] for values in rows)
        return type(self)(self.places, origins, goals, demands, columns)

    def times(self, factor: float) -> Self:
        """Return it multiplied: from a sample to everybody, or from a day to an hour."""
        check_positive("demand_factor", factor)
        return self if factor == 1 else replace(self, demands=np.multiply(self.demands, factor))

    def title(self) -> str:
        return "Demand for travel"

    def table(self) -> ArrayColumns:
        """Return the table that `read_demand` reads, whose headers say what the places are."""
        headers = f"origin_{self.places[0]}", f"destination_{self.places[1]}", "demand"
        own = dict(zip(headers, (self.origins, self.destinations, self.demands), strict=True))
        return own | {name: values for name, values in self.columns.items() if name not in own}

    def finding(self) -> str:
        return _total(self.demands)

    @property
    def newcomers(self) -> Newcomers:
        """Its rows, for a fit with groups to sort out."""
        return Newcomers(np.asarray(self.demands), self._labels)

    def _labels(self, name: str) -> LabelColumn | None:
        if (own := spelling(name, self.columns)) is None:
            return None
        if (blank := is_blank(as_attribute(self.columns[own]))).any():
            raise InputError(f"{own} is blank in row {blank.argmax() + 1:,} of the demand.")
        return LabelColumn.of(self.columns[own])


def _shape(values: Any) -> tuple[int, ...]:
    return np.shape(values if hasattr(values, "shape") else np.array(values, object))


def _for_each(name: str, values: Any, count: int) -> Any:
    """Return a value for each of a demand's pairs. Labelled ones are matched when they are used."""
    if (shape := _shape(values)) == (count,) or is_labelled(values):
        return values
    if shape not in [(), (1,)]:
        raise InputError(
            f"The demand has {counted(count, 'pair')}, but its {name} has shape {shape}. Give one "
            "value, or one for each."
        )
    return np.repeat(values, count)


@dataclass(frozen=True, eq=False, repr=False)
class Flows(Exportable):
    """Where a demand travels.

    Attributes:
        links: link_id, and flow: the expected number of times that the link is travelled.
        pairs: origin, destination, demand, and expected_utility: the logsum; −inf with no route.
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

    def compared_with(self, before: "Flows") -> Self:
        """Return these flows and utilities with two more columns each: *_before and *_change.

        Links that have been added since had no flow before.
        """
        old, new = before.links["link_id"], self.links["link_id"]
        ends = [(self.pairs[key], before.pairs[key]) for key in PAIR_KEYS]
        if not all(_same(*labels) for labels in [*ends, (new[: len(old)], old)]):
            raise InputError("Only flows on the same links, between the same pairs, compare.")
        flows = {"flow": np.pad(before.links["flow"], (0, len(new) - len(old)))}
        pairs = _compared(self.pairs, before.pairs, "expected_utility")
        return replace(self, links=_compared(self.links, flows, "flow"), pairs=pairs)

    def as_json(self) -> dict[str, Any]:
        return vars(self) | {"unserved": self.unserved}

    def shown_rows(self, table: Columns) -> Columns:
        """Return the links with the most flow or, if compared, the most change."""
        sizes = np.abs(table.get("flow_change", table["flow"]))
        return largest_rows(table, sizes, _LINKS_SHOWN)

    def finding(self) -> str:
        demand, compared = self.pairs["demand"], "flow_change" in self.links
        said = [_total(demand)]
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
        flows = self.links["flow_change" if compared else "flow"]
        if flows.any():
            most = np.abs(flows).argmax()
            link, flow = self.links["link_id"][most], number(flows[most], 4)
            said.append(
                f"The flow changes most on link {link}, by {flow}."
                if compared
                else f"The busiest link, {link}, carries {flow}."
            )
        return " ".join(said)


def _total(demands: Floats) -> str:
    pairs = counted(len(demands), "origin-destination pair")
    return f"The demand is {np.sum(demands):,.10g}, over {pairs}."


def _same(ours: NDArray[Any], theirs: NDArray[Any]) -> bool:
    """One added link whose label is text makes them all so."""
    return np.array_equal(ours, theirs.astype(str) if ours.dtype.kind == "U" else theirs)


def _compared(after: ArrayColumns, before: ArrayColumns, name: str) -> ArrayColumns:
    differs = after[name] != before[name]  # A pair that never had a route has not changed.
    change = np.subtract(after[name], before[name], out=np.zeros(len(differs)), where=differs)
    return after | {f"{name}_before": before[name], f"{name}_change": change}


@dataclass(frozen=True, eq=False, repr=False)
class Score(Exportable):
    """Each trip beside the model's most likely route between the same ends.

    Attributes:
        trips: trip_id; weight; log_probability; exact: whether the two routes are the same; and
            overlap: the share of the trip's length that lies on the most likely route.
        n_dropped: How many broken trips were left out when these were read.
    """

    trips: ArrayColumns
    n_dropped: int = 0

    @classmethod
    def of(
        cls, trips: Trips, logs: Floats, routed: Ints, start: Ints, links: Ints, lengths: Floats
    ) -> Self:
        """Compare trip `routed[r]` with the route `links[start[r] : start[r + 1]]`."""
        n_trips, n_links = len(trips), np.int64(len(lengths))
        trip_of, route_of = segment_of(trips.start), routed[segment_of(start)]
        routes, taken = route_of * n_links + links, trip_of * n_links + trips.links
        travelled = lengths[trips.links]
        whole = np.bincount(trip_of, travelled)
        shared = np.bincount(trip_of, travelled * (positions_in(np.sort(routes), taken) >= 0))
        exact = np.bincount(route_of, minlength=n_trips) == np.diff(trips.start)
        differs = trips.links[exact[trip_of]] != links[exact[route_of]]
        exact[trip_of[exact[trip_of]][differs]] = False
        overlap = np.divide(shared, whole, out=exact.astype(float), where=whole != 0)
        table = {"trip_id": trips.ids, "weight": trips.weights, "log_probability": logs}
        return cls(table | {"exact": exact, "overlap": overlap}, trips.n_dropped)

    def _mean(self, column: str) -> float:
        counts = self.trips["weight"] > 0
        return float(np.average(self.trips[column][counts], weights=self.trips["weight"][counts]))

    @property
    def log_probability(self) -> float:
        """The mean for each trip."""
        return self._mean("log_probability")

    @property
    def exact(self) -> float:
        """The share of trips that took the most likely route."""
        return self._mean("exact")

    @property
    def overlap(self) -> float:
        """The mean share of a trip's length that lies on the most likely route."""
        return self._mean("overlap")

    def title(self) -> str:
        return "Each trip beside the most likely route"

    def table(self) -> ArrayColumns:
        return self.trips

    def finding(self) -> str:
        return (
            f"{self.exact:.1%} of the trips took the most likely route. On average, "
            f"{self.overlap:.1%} of a trip lies on it."
        )

    def as_json(self) -> dict[str, Any]:
        means = {name: getattr(self, name) for name in ("log_probability", "exact", "overlap")}
        return {"n_trips": len(self.trips["weight"]), "n_dropped": self.n_dropped} | means

    def summary(self) -> str:
        dropped = f", after dropping {self.n_dropped:,} broken" * (self.n_dropped > 0)
        return (
            f"Trips                          {len(self.trips['weight']):,}{dropped}\n"
            f"Log-probability for each trip  {number(self.log_probability, 5)}\n"
            f"Took the most likely route     {self.exact:.1%}\n"
            f"Overlap with that route        {self.overlap:.1%}"
        )
