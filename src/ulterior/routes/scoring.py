"""How well a model predicts trips."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from ulterior.core import text
from ulterior.core.arrays import positions_in, segment_of
from ulterior.core.exports import Exportable
from ulterior.core.types import ArrayColumns, Floats, Ints
from ulterior.routes.trips import Trips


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
        on_route = positions_in(
            np.sort(route_of * n_links + links), trip_of * n_links + trips.links
        )
        travelled = lengths[trips.links]
        whole = np.bincount(trip_of, travelled)
        shared = np.bincount(trip_of, travelled * (on_route >= 0))
        exact = np.bincount(route_of, minlength=n_trips) == np.diff(trips.start)
        differs = trips.links[exact[trip_of]] != links[exact[route_of]]
        exact[trip_of[exact[trip_of]][differs]] = False
        overlap = np.divide(shared, whole, out=exact.astype(float), where=whole != 0)
        table = {"trip_id": trips.ids, "weight": trips.weights, "log_probability": logs}
        return cls(table | {"exact": exact, "overlap": overlap}, trips.n_dropped)

    def _mean(self, column: str) -> float:
        counted = self.trips["weight"] > 0
        return float(np.average(self.trips[column][counted], weights=self.trips["weight"][counted]))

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

    def as_json(self) -> dict[str, Any]:
        means = {name: getattr(self, name) for name in ("log_probability", "exact", "overlap")}
        return {"n_trips": len(self.trips["weight"]), "n_dropped": self.n_dropped} | means

    def summary(self) -> str:
        dropped = f", after dropping {self.n_dropped:,} broken" * (self.n_dropped > 0)
        return (
            f"Trips                          {len(self.trips['weight']):,}{dropped}\n"
            f"Log-probability for each trip  {text.number(self.log_probability, 5)}\n"
            f"Took the most likely route     {self.exact:.1%}\n"
            f"Overlap with that route        {self.overlap:.1%}"
        )
