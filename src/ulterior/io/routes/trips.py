"""Reads trips as sequences of links or of nodes: all at once, or in a shard for each worker."""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ulterior.core.arrays import offsets_of, segment_of
from ulterior.core.checks import as_list
from ulterior.core.errors import InputError
from ulterior.core.files import FilePath
from ulterior.core.text import listing
from ulterior.core.types import Ints
from ulterior.io.routes.columns import first_of, read_attributes, table_of_travellers
from ulterior.io.steps.timeline import sort_rows
from ulterior.io.tables.columns import shared_columns
from ulterior.io.tables.parquet import RowRange, sampled_values
from ulterior.io.tables.records import Records
from ulterior.io.tables.sources import TableSource, reading, stored_format
from ulterior.io.tables.table import Table
from ulterior.model.demonstrations import pick_weights
from ulterior.model.labels import BLANK, LabelColumn, Labels
from ulterior.routes.features import columns_used
from ulterior.routes.network import Network, Place, as_attribute
from ulterior.routes.shards import Loader
from ulterior.routes.sightings import Sightings, sighted
from ulterior.routes.trips import Stops, Trips, join_stops, reads_sampling_weights

WEIGHTS = "frequency_weights", "sampling_weights", "weight"
READING_OPTIONS = "columns", "drop_broken", "parallel", "gaps", *WEIGHTS
"""Those options of `read_trips` by which further trips are read alike."""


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
    attributes: Sequence[str] = (),
    gaps: bool = False,
) -> Any:
    """Read `Trips` from a table of trip_id, step, and link_id or node_id; or with a row for each.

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
        attributes: Likewise, those for features to use. They are read as a link's attributes are,
            so 1.5 and 1.50 are one number, where in `groups` they would be two labels.
        gaps: The lists have holes, as cameras and sensors give. This returns `Sightings`, and only
            a pair that no route joins is broken.
    """
    given = dict(columns or {}), drop_broken, parallel, gaps, frequency_weights, sampling_weights
    options = dict(zip(READING_OPTIONS, [*given, weight], strict=True))
    stated, kind = pick_weights(frequency_weights or None, sampling_weights or None)
    weight = pick_weights(stated, weight or None)[0]  # Of no kind, and refused beside the others.
    groups, attributes = as_list(groups), as_list(attributes)
    groups += attributes
    try:
        table = table_of_travellers(source, "trips", columns, groups, ["trip_id"])
    except InputError:  # Trips with one row each need no ids.
        table = table_of_travellers(source, "trips", columns, groups)
    if absent := [name for name in attributes if not table.has(name)]:
        raise InputError(
            f"{table.name} has no column {absent[0]!r}, which the features use. Its columns are "
            f"{listing(map(repr, table.headers), 12)}. To use one of those: --column "
            f"{absent[0]}=YOURS (columns= in Python)."
        )
    layout, numbers = _layout_of(table, network), [] if weight is None else [weight]
    if layout.separator is None:
        table.require_if_plain("step", *groups, *numbers)
        keys, times = ["trip_id", layout.column], ["step"] * table.has("step")
    else:
        keys, times = ["trip_id"] * table.has("trip_id"), []
    labels, blank_ok = [*dict.fromkeys([*keys, *groups])], {*groups} - {*keys, *numbers}
    read = table.read(labels, numbers, times=times, within="trip_id", blank_ok=blank_ok)
    trip_of, ids = read.labels["trip_id"] if keys else (np.arange(read.n_rows), Labels(read.n_rows))
    if layout.separator is None:
        start = offsets_of(np.bincount(trip_of))
        order, twins = sort_rows(trip_of, read.numbers.get("step"), start)
        if twins:
            raise read.fault(
                twins[1],
                f"this trip and step are also at {read.place(twins[0])}. Keep one; or if each "
                "trip's rows are in order as they stand, --column step= leaves the steps out.",
            )
        rows = np.arange(read.n_rows)[order] if isinstance(order, slice) else order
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
        stops = Stops(ids.values, *_read_lists(table, read, layout, rows), layout.given_as)
        rows = rows[segment_of(stops.start)]

    def place(stop: int) -> str:
        trip = trip_of[row := rows[stop]]
        step = read.cell(row, "step").removesuffix(".0") if times else stop - stops.start[trip]
        return f"{read.place(row)} (trip {ids[trip]!r}, step {step})"

    def by_trip(name: str, values: NDArray[Any]) -> NDArray[Any]:
        return one_for_each(read, name, values, rows, stops.start)[ids.find(trips.ids)]

    trips: Trips | Sightings
    if gaps:
        trips = sighted(network, stops, place, drop_broken)
    else:
        trips = join_stops(network, stops, place, drop_broken, parallel)
    if weight is not None:
        trips = trips.weighted(by_trip(weight, read.not_negative(weight)), kind)
    kept = {name: read.labels[name] for name in groups}
    kept |= {name: _as_numbers(table, name, kept[name]) for name in attributes}
    return replace(
        trips,
        columns={n: values_of(column)[by_trip(n, column.codes)] for n, column in kept.items()},
        reading=options | ({"attributes": attributes} if attributes else {}),
    )


def _as_numbers(table: Table, name: str, column: LabelColumn) -> LabelColumn:
    """Return a column of labels as numbers, if its text is that of numbers."""
    if column.labels.values.dtype.kind != "U":
        return column
    values = read_attributes(table, [name])[0].get(name)
    if values is None or values.dtype.kind == "U":
        return column
    found, codes = np.unique(values, return_inverse=True)
    return LabelColumn(codes, Labels(len(found), found))


def one_for_each(
    read: Records, name: str, values: NDArray[Any], rows: Ints, start: Ints
) -> NDArray[Any]:
    """Return each trip's value of a column. Trip t has `rows[start[t] : start[t + 1]]`."""
    first: NDArray[Any] = values[rows[start[:-1]]]
    if len(wrong := rows[np.repeat(first, np.diff(start)) != values[rows]]):
        raise read.fault(wrong.min(), f"{name} changes within a trip; give it one value.")
    return first


def columns_in_features(
    source: TableSource, network: Network, features: Sequence[str], columns: Any = None
) -> list[str]:
    """Return the columns of a table of trips that these features use, for `attributes`."""
    return columns_used(network, features, Table(source, "trips", columns=columns).others())


def values_of(column: LabelColumn) -> NDArray[Any]:
    """Return what each code stands for, with a blank last: numbers, unless they merge labels."""
    labels = column.labels.values
    if labels.dtype.kind != "U" and column.codes.min() != BLANK:
        return labels
    numbers = as_attribute(np.array([*labels.tolist(), None], object))
    return numbers if len(np.unique(numbers)) > len(labels) else np.append(labels.astype(str), "")


_COLUMNS: dict[str, tuple[Place, ...]] = {
    **dict.fromkeys(["link_id", "links", "link_ids", "link_sequence"], ("link",)),
    **dict.fromkeys(["node_id", "nodes", "node_ids", "node_sequence"], ("node",)),
    **dict.fromkeys(["path", "route"], ("link", "node")),
}
_PLAIN = "link_id", "node_id"
_SEPARATORS = ",", ";", "|", "->", "→", ">", "_", " ", "-", "/"
_CELLS_JUDGED = 200


class _Layout(NamedTuple):
    """The column of a trip's stops, what they are, and what parts them if a cell lists several."""

    column: str
    given_as: Place
    separator: str | None = None


def _layout_of(table: Table, network: Network) -> _Layout:
    """Return how a table gives its trips.

    Labels may themselves hold spaces or dashes, so the separator is the one that yields most
    labels that the network has.
    """
    # A mapping of node_id may be meant for the table of nodes.
    column = "link_id" if table.has("link_id") else first_of(table, ["node_id", *_COLUMNS])
    column = column or "link_id"
    cells = list(filter(None, table.texts(column, _CELLS_JUDGED)))
    kinds = _COLUMNS[column][: 2 if network.nodes is not None else 1]
    if not cells or (column in _PLAIN and all(map(str.isdigit, cells))):
        return _Layout(column, kinds[0])
    whole = [None] * (column in _PLAIN)
    marks = [mark for mark in _SEPARATORS if any(mark in cell for cell in cells)] or [","]

    def share_known(layout: _Layout) -> float:
        mark = layout.separator
        labels = np.array([label for cell in cells for label in _split(cell, mark)], np.str_)
        return float(np.mean(network.find(layout.given_as, labels)[0] >= 0)) if len(labels) else 0

    best = [
        max((_Layout(column, kind, mark) for mark in [*whole, *marks]), key=share_known)
        for kind in kinds
    ]
    if len(best) > 1 and share_known(best[0]) == share_known(best[1]) > 0:
        header = table.header(column)
        raise InputError(
            f"{table.name}: the labels under {header} could be links or nodes. Say which: --column "
            f"links={header} or --column nodes={header} (columns= in Python)."
        )
    return max(best, key=share_known)


def _read_lists(
    table: Table, read: Records, layout: _Layout, rows: Ints
) -> tuple[Ints, NDArray[np.str_], Ints]:
    """Return where each of these rows' stops start, the distinct labels, and each stop's."""
    cells, index = table.texts(layout.column), dict[str, int]()
    lists = [
        [index.setdefault(label, len(index)) for label in _split(cell, layout.separator)]
        for cell in (cells[read.record(row)] for row in rows)
    ]
    lengths = np.array([len(stops) for stops in lists])
    if not lengths.all():
        raise read.fault(rows[lengths.argmin()], f"{table.header(layout.column)} is blank.")
    codes = np.fromiter((code for stops in lists for code in stops), np.int32, lengths.sum())
    return offsets_of(lengths), np.array(list(index), np.str_), codes


def _split(cell: str, separator: str | None) -> list[str]:
    if separator is None:
        return [cell]
    text = cell.strip().strip("[](){}").strip().removeprefix(separator).removesuffix(separator)
    parts = text.split() if separator == " " else text.split(separator)
    return [part.strip().strip("'\"") for part in parts] if text else []


@dataclass(frozen=True)
class TripFiles:
    """A data set of which only the header has been read; see `open_trips`."""

    path: Path
    network: Network
    given_as: Place
    reading: dict[str, Any]
    id_column: str
    groups: Sequence[str] = ()

    @property
    def sampled(self) -> bool:
        return reads_sampling_weights(self.reading)

    def loaders(self, count: int) -> list[Loader]:
        """Return a shard for each of at most `count` ranges of trip ids, of about equal size.

        A range holds whole trips however the files are cut, and where the rows are in order of
        trip, Parquet's statistics let a worker pass over the others unread.
        """
        with reading(str(self.path)):
            ids = sampled_values(self.path, self.id_column) if count > 1 else []
        cuts = {ids[len(ids) * part // count] for part in range(1, count) if ids} - set(ids[:1])
        options: dict[str, Any] = self.reading | {"groups": self.groups}
        return [
            partial(_read_part, RowRange(self.path, self.id_column, *ends), **options)
            for ends in pairwise([None, *sorted(cuts), None])
        ]


def _read_part(rows: RowRange, network: Network, **options: Any) -> Trips:
    with shared_columns({}):  # The mapping, which may be for the network too, has been checked.
        trips: Trips = read_trips(rows, network, **options)
    return trips


def open_trips(
    path: FilePath, network: Network, *, groups: Sequence[str] = (), **options: Any
) -> TripFiles:
    """Return trips for `routes.fit` that this process need never hold.

    The `options` are as for `read_trips`. Name among the `groups` any column to cluster by.

    Args:
        path: A Parquet file or a folder of them, which every machine can see at this same path.
    """
    if stored_format(path) != "parquet":
        raise InputError("Workers read their own trips only from a Parquet file or folder.")
    if options.get("gaps"):
        raise InputError("Sensors are judged from all the trips at once; use read_trips for gaps.")
    if options.get("attributes"):
        raise InputError("Features that use a column need all of it at once; use read_trips.")
    (given := inspect.signature(read_trips).bind(path, network, **options)).apply_defaults()
    options = {name: given.arguments[name] for name in READING_OPTIONS}
    options["columns"] = dict(options["columns"] or {})
    table = Table(path, "trips", ["trip_id"], options["columns"])
    id_column, given_as = table.header("trip_id"), _layout_of(table, network).given_as
    return TripFiles(Path(path).absolute(), network, given_as, options, id_column, groups)
