"""Reads trips, as sequences of links or of nodes."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ulterior.core.arrays import offsets_of, segment_of
from ulterior.core.errors import InputError
from ulterior.core.types import Ints
from ulterior.io.routes.trip_lists import layout_of, read_lists
from ulterior.io.tables.records import Records
from ulterior.io.tables.sources import TableSource
from ulterior.io.tables.table import Table
from ulterior.model.demonstrations import WeightKind
from ulterior.model.labels import BLANK, LabelColumn, Labels
from ulterior.routes.network import Network, as_attribute
from ulterior.routes.trips import Stops, Trips, join_stops

_WEIGHT_KINDS: dict[str, WeightKind | None] = {
    "frequency_weights": "frequency",
    "sampling_weights": "sampling",
    "weight": None,
}


def read_trips(
    source: TableSource,
    network: Network,
    *,
    columns: Mapping[str, str] | None = None,
    drop_broken: bool = False,
    parallel: str | None = None,
    frequency_weights: str | None = None,
    sampling_weights: str | None = None,
    weight: str | None = None,
    groups: Sequence[str] = (),
) -> Trips:
    """Read a table of trip_id, step, and link_id or node_id; or one with a row for each trip.

    A `step` may be a date or a time. Without it, each trip's rows are taken to be in order. A trip
    in one row lists its `links` or its `nodes` in a cell, as "4 7 9", "4_7_9" or [4, 7, 9]; without
    trip_id, such trips are numbered from 0.

    Args:
        columns: Your own names for columns, as {our name: yours}.
        drop_broken: Leave out, and count, trips with a gap or an unknown label.
        parallel: For trips given as nodes: where several links join two nodes, take the one with
            the least of this attribute.
        frequency_weights: The column that says how many identical trips each one stands for.
        sampling_weights: The column of inverse probabilities of being in the sample, such as a
            survey's expansion factors.
        weight: A column of weights of no stated kind, which are taken as sampling weights.
        groups: Further columns, each with one value for a trip, to carry as `Trips.columns`.
    """
    reading = reading_of(
        columns, drop_broken, parallel, frequency_weights, sampling_weights, weight
    )
    (weight, kind), groups = _weights_in(reading), [groups] if isinstance(groups, str) else groups
    table = _opened(source, columns)
    layout, numbers = layout_of(table, network), [] if weight is None else [weight]
    if layout.separator is None:
        table.require_if_plain("step", *groups, *numbers)
        keys, times = ["trip_id", layout.column], ["step"] * table.has("step")
    else:
        keys, times = ["trip_id"] * table.has("trip_id"), []
    labels, blank_ok = [*dict.fromkeys([*keys, *groups])], {*groups} - {*keys, *numbers}
    read = table.read(labels, numbers, times=times, within="trip_id", blank_ok=blank_ok)
    trip_of, ids = read.labels["trip_id"] if keys else (np.arange(read.n_rows), Labels(read.n_rows))
    if layout.separator is None:
        rows, start = _in_order(read), offsets_of(np.bincount(trip_of))
        codes, written = read.labels[layout.column]
        stops = Stops(ids.values, start, written.values, codes[rows], layout.given_as)
    else:
        if len(ids) < read.n_rows:
            raise read.fault(
                np.argmax(np.bincount(trip_of)[trip_of] > 1),
                f"this trip has several rows, though {table.header(layout.column)} seems to list "
                "whole trips. Keep one; or if each row is a step: --column link_id=YOURS.",
            )
        rows = np.argsort(trip_of)
        stops = Stops(ids.values, *read_lists(table, read, layout, rows), layout.given_as)
        rows = rows[segment_of(stops.start)]

    def place(stop: int) -> str:
        trip = trip_of[row := rows[stop]]
        step = read.cell(row, "step").removesuffix(".0") if times else stop - stops.start[trip]
        return f"{read.place(row)} (trip {ids[trip]!r}, step {step})"

    def by_trip(name: str, values: NDArray[Any]) -> NDArray[Any]:
        first = values[rows[stops.start[:-1]]]
        if (differs := first[trip_of] != values).any():
            raise read.fault(differs.argmax(), f"{name} changes within a trip; give it one value.")
        return first[ids.find(trips.ids)]

    trips = join_stops(network, stops, place, drop_broken, parallel)
    if weight is not None:
        trips = trips.weighted(by_trip(weight, read.not_negative(weight)), kind)
    kept = {name: read.labels[name] for name in groups}
    return replace(
        trips,
        columns={n: _values_of(column)[by_trip(n, column.codes)] for n, column in kept.items()},
        reading=reading,
    )


def _opened(source: TableSource, columns: Mapping[str, str] | None) -> Table:
    try:
        return Table(source, "trips", ["trip_id"], columns)
    except InputError:  # Trips with one row each need no ids.
        return Table(source, "trips", columns=columns)


def reading_of(
    columns: Mapping[str, str] | None = None,
    drop_broken: bool = False,
    parallel: str | None = None,
    frequency_weights: str | None = None,
    sampling_weights: str | None = None,
    weight: str | None = None,
    **_others: Any,
) -> dict[str, Any]:
    """Return those options of `read_trips` by which further trips are read alike.

    The others, such as the `keep` that a saved fit may hold, chose the fit's own trips.
    """
    return {
        "columns": dict(columns or {}),
        "drop_broken": drop_broken,
        "parallel": parallel,
        "frequency_weights": frequency_weights,
        "sampling_weights": sampling_weights,
        "weight": weight,
    }


def _weights_in(reading: Mapping[str, Any]) -> tuple[str | None, WeightKind | None]:
    """Return the column of weights, if there is one, and their kind, if it is stated."""
    given = [(reading[name], kind) for name, kind in _WEIGHT_KINDS.items() if reading[name]]
    if len(given) > 1:
        raise InputError("Give frequency weights or sampling weights, not both.")
    return given[0] if given else (None, None)


def _values_of(column: LabelColumn) -> NDArray[Any]:
    """Return what each code stands for, with a blank last: numbers, unless they merge labels."""
    labels = column.labels.values
    if labels.dtype.kind != "U" and column.codes.min() != BLANK:
        return labels
    numbers = as_attribute(np.array([*labels.tolist(), None], object))
    return numbers if len(np.unique(numbers)) > len(labels) else np.append(labels.astype(str), "")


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
            raise read.fault(
                second,
                f"this trip and step are also at {read.place(first)}. Keep one; or if each trip's "
                "rows are in order as they stand, --column step= leaves the steps out.",
            )
    return order
