"""GPS traces: where each traveller was seen, and when."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from ulterior.core.arrays import as_floats, members, offsets_of, segment_of
from ulterior.core.errors import InputError
from ulterior.core.frames import same_rows
from ulterior.core.text import counted
from ulterior.core.types import ArrayColumns, Floats, Ints
from ulterior.model.labels import labels_of_rows
from ulterior.routes.network import Network
from ulterior.routes.projection import Plane
from ulterior.routes.trips import TripRecords


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Traces(TripRecords):
    """Fixes near a network. Make them with `read_traces`, `Traces.of` or `simulate_traces`.

    Attributes:
        start: Trace t has the fixes from `start[t]` up to `start[t + 1]`, and at least one.
        times: Each fix's time in seconds, which never falls within a trace; None if unknown.
        points: Each fix's place in metres, on the network's `Plane`; shape (fixes, 2).
        left_out: How many fixes have been left out so far, by reason, such as "blank".
    """

    times: Floats | None
    points: Floats
    left_out: dict[str, int] = field(default_factory=dict)

    @classmethod
    def of(
        cls,
        network: Network,
        trip_ids: Iterable[Any],
        times: ArrayLike | None,
        x: ArrayLike,
        y: ArrayLike,
        *,
        degrees: bool | None = None,
    ) -> Self:
        """Return traces from arrays with a value for each fix. Blank fixes are left out.

        Args:
            times: Seconds, or dates and times. With None, each trace's fixes must be in order.
            x, y: By default, in the network's own coordinates.
            degrees: True if they are longitude and latitude, whatever the network's are.
        """
        trip_ids, times, x, y = same_rows({"trip_ids": trip_ids, "times": times, "x": x, "y": y})
        labels, seconds = labels_of_rows("trip_ids", trip_ids), _seconds(times)
        given = [as_floats("x", x), as_floats("y", y)] + ([] if seconds is None else [seconds])
        if any(np.shape(values) != labels.shape for values in given):
            raise InputError(f"Give a time, an x and a y for each of the {len(labels):,} fixes.")
        table = np.column_stack(given)
        if not len(rows := np.flatnonzero(np.isfinite(table).all(axis=1))):
            raise InputError("Give at least one fix that is not blank.")
        if (degrees or network.degrees) and (wild := np.abs(table[rows, 1]) > 90).any():
            row = rows[wild.argmax()]
            raise InputError(
                f"Row {row} has the latitude {table[row, 1]:g}. Give the longitude first, and both "
                "in degrees."
            )
        ids, trace = np.unique(labels[rows], return_inverse=True)
        table = table[rows[np.lexsort([*table[rows, 2:].T, trace])]]
        plane = Plane.of(network, "Placing traces")
        return cls(
            network=network,
            ids=ids,
            start=offsets_of(np.bincount(trace)),
            times=None if seconds is None else table[:, 2].copy(),
            points=(plane.from_degrees if degrees else plane.from_own)(table[:, :2].copy()),
            weights=np.ones(len(ids)),
            left_out={"blank": n_blank} if (n_blank := len(labels) - len(rows)) else {},
        )

    def _selected(self, chosen: Ints) -> dict[str, Any]:
        return self.with_fixes(*members(self.start, chosen))

    def with_fixes(self, start: Ints, fixes: Ints) -> dict[str, Any]:
        """Return the fields of traces that have only these of the fixes."""
        times = None if self.times is None else self.times[fixes]
        return {"start": start, "times": times, "points": self.points[fixes]}

    def coordinates(self, points: Floats) -> ArrayColumns:
        """Return points in metres as lon and lat; or as x and y, on a plane of unknown place."""
        if (plane := Plane.of(self.network)).middle is None:
            return dict(zip(("x", "y"), points.T, strict=True))
        return dict(zip(("lon", "lat"), plane.to_degrees(points).T, strict=True))

    def title(self) -> str:
        return f"The fixes of {counted(len(self), 'trace')}"

    def table(self) -> ArrayColumns:
        """Return a row for each fix: trip_id, time, lon, lat, and the trace's other `columns`."""
        trace = segment_of(self.start)
        times = {} if self.times is None else {"time": self.times}
        fixes = {"trip_id": self.ids[trace]} | times | self.coordinates(self.points)
        return fixes | {
            name: self.column(name)[trace] for name in self.columns if name not in fixes
        }

    def __repr__(self) -> str:
        return f"Traces({counted(len(self), 'trace')}, {counted_fixes(len(self.points))})"


def counted_fixes(count: int) -> str:
    return f"{count:,} fix{'es' * (count != 1)}"


def _seconds(times: Any) -> Floats | None:
    if times is None:
        return None
    kind = getattr(getattr(times, "dtype", None), "kind", None) or np.asarray(times).dtype.kind
    if kind not in "mM":
        return as_floats("times", times)
    nanoseconds = np.asarray(times, f"{kind}8[ns]").view("m8[ns]")
    return np.asarray(nanoseconds / np.timedelta64(1, "s"))
