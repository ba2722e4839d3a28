"""Reads trips, as sequences of links or of nodes."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ulterior.core.arrays import offsets_of
from ulterior.core.errors import InputError
from ulterior.core.types import Ints
from ulterior.io.records import Records
from ulterior.io.route_networks import read_attributes
from ulterior.io.sources import TableSource
from ulterior.io.tables import Table
from ulterior.routes.network import Network, Place
from ulterior.routes.trips import Stops, Trips, join_stops


def read_trips(
    source: TableSource,
    network: Network,
    *,
    columns: Mapping[str, str] | None = None,
    drop_broken: bool = False,
    parallel: str | None = None,
    weight: str | None = None,
    groups: Sequence[str] = (),
) -> Trips:
    """Read a table of trip_id, step, and link_id or node_id.

    Without `step`, each trip's rows are taken to be in order.

    Args:
        columns: Your own names for columns, as {our name: yours}.
        drop_broken: Leave out, and count, trips with a gap or an unknown label.
        parallel: For trips given as nodes: where several links join two nodes, take the one with
            the least of this attribute.
        weight: A column that says how many trips each counts as.
        groups: Further columns, each with one value for a trip, to carry as `Trips.columns`.
    """
    table = Table(source, "trips", ["trip_id"], columns)
    given_as = listed_as(table)
    stop = f"{given_as}_id"
    numbers = ["step"] * table.has("step") + [weight] * (weight is not None)
    read = table.read(["trip_id", stop], list(filter(None, numbers)))
    trip_of, ids = read.labels["trip_id"]
    order, start = _in_order(read), offsets_of(np.bincount(trip_of))
    codes, labels = read.labels[stop]

    def place(position: int) -> str:
        row = order[position]
        step = read.numbers["step"][row] if table.has("step") else position - start[trip_of[row]]
        return f"{read.place(row)} (trip {ids[trip_of[row]]!r}, step {step:.15g})"

    def by_trip(name: str, values: NDArray[Any]) -> NDArray[Any]:
        first = values[order[start[:-1]]]
        if (differs := (first[trip_of] != values) & (values == values)).any():
            raise read.fault(differs.argmax(), f"{name} changes within a trip; give it one value.")
        return first[ids.find(trips.ids)]

    stops = Stops(ids.values, start, labels.values, codes[order], given_as)
    trips = join_stops(network, stops, place, drop_broken, parallel)
    kept, faults = read_attributes(table, groups) if groups else ({}, {})
    if faults:
        raise InputError(next(iter(faults.values())))
    if weight is not None:
        trips = trips.weighted(by_trip(weight, read.not_negative(weight)))
    return replace(
        trips,
        columns={name: by_trip(name, values) for name, values in kept.items()},
        reading=reading_of(columns, drop_broken, parallel, weight),
    )


def reading_of(
    columns: Mapping[str, str] | None = None,
    drop_broken: bool = False,
    parallel: str | None = None,
    weight: str | None = None,
    **_others: Any,
) -> dict[str, Any]:
    """Return those options of `read_trips` by which further trips are read alike.

    The others, such as the `keep` that a saved fit may hold, chose the fit's own trips.
    """
    renames = dict(columns or {})
    return {"columns": renames, "drop_broken": drop_broken, "parallel": parallel, "weight": weight}


def listed_as(table: Table) -> Place:
    """Return whether a table of trips lists links or nodes."""
    return "node" if table.has("node_id") and not table.has("link_id") else "link"


def _in_order(read: Records) -> Ints:
    """Return the rows by trip and then by step."""
    trip_of, steps = read.labels["trip_id"].codes, read.numbers.get("step")
    order = np.argsort(trip_of, kind="stable")
    if steps is None:
        return order
    same_trip = np.diff(trip_of[order]) == 0
    if (same_trip & (np.diff(steps[order]) <= 0)).any():
        order = np.lexsort([steps, trip_of])
        if (repeats := same_trip & (np.diff(steps[order]) == 0)).any():
            first, second = order[repeats.argmax() :][:2]
            raise read.fault(second, f"this trip and step are also at {read.place(first)}.")
    return order
