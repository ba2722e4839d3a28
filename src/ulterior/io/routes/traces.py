"""Reads GPS traces: from a table, a map of points, or GPX."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ulterior.core.arrays import distinct, offsets_of
from ulterior.core.checks import as_list
from ulterior.core.errors import InputError
from ulterior.core.stamps import DAY, seconds_of_digits, unix_ticks
from ulterior.core.text import listing, name_key
from ulterior.core.types import Floats, Ints
from ulterior.io.routes.columns import GEOMETRY, axes_of, first_of, points_of
from ulterior.io.routes.gis import parse_lines
from ulterior.io.routes.gpx import gpx_files, gpx_table
from ulterior.io.routes.layers import open_layer
from ulterior.io.routes.maps import points_in
from ulterior.io.routes.trips import WEIGHTS, one_for_each, values_of
from ulterior.io.tables.records import Records
from ulterior.io.tables.table import Table
from ulterior.model.demonstrations import pick_weights
from ulterior.model.labels import BLANK, LabelColumn, Labels
from ulterior.routes.crs import DEGREES, System, first_stated, system_of
from ulterior.routes.network import Network
from ulterior.routes.projection import Plane
from ulterior.routes.traces.traces import Traces

TRACE_OPTIONS = "columns", "crs", *WEIGHTS
"""Those options of `read_traces` by which further traces are read alike."""


def _with_ids(words: str) -> list[str]:
    return [word + end for word in words.split() for end in ("_id", "", "_no")]


_TRIPS = _with_ids("trip trace trajectory traj journey ride order activity track")
_TRAVELLERS = _with_ids("agent vehicle veh car taxi bike device user person participant")
_TIMES = """time timestamp datetime gps_time time_utc utc_time utc recorded_at unix_time epoch
    timestamp_ms time_ms time_s seconds ts t date""".split()  # noqa: SIM905
_ORDERS = "step", "seq", "sequence"
_LIKE_A_TIME = re.compile(r".*(time|date|stamp|zeit|heure|fecha).*")
_CLOCK = re.compile(r"\s*(1899-12-31 )?\d\d?:\d\d")
_FAR = 10_000.0  # Metres beyond the network's edge.


def read_traces(
    source: Any,
    network: Network,
    *,
    crs: Any = None,
    columns: Mapping[str, str] | None = None,
    frequency_weights: str | None = None,
    sampling_weights: str | None = None,
    weight: str | None = None,
    groups: Sequence[str] = (),
) -> Traces:
    """Read GPS fixes: a table of trip_id, time, lon and lat; a map of points; or GPX.

    A time is a date and time, a Unix time, or seconds. Without one, each trace's rows are taken to
    be in order. Fixes that are blank or off the globe are left out, and counted in `left_out`.

    Args:
        source: A table, a GIS file or GeoDataFrame of points, a GPX file, or a folder of those.
        crs: The system of the fixes, such as "EPSG:32632". By default lon and lat are WGS 84, and
            x and y are in the network's own coordinates.
        columns, frequency_weights, sampling_weights, weight, groups: As for `read_trips`.
    """
    stated, kind = pick_weights(frequency_weights or None, sampling_weights or None)
    weighted_by = pick_weights(stated, weight or None)[0]
    groups = as_list(groups)
    table, drawn, system, left_out = _opened(source, columns)
    keys, times, (axes, are_degrees) = _keys(table), _times(table), axes_of(table)
    if drawn is not None and not any(map(table.is_mapped, axes)):
        axes = []
    elif axes:
        system = DEGREES if are_degrees else System()
    order = [] if times else [name for name in _ORDERS if table.has(name)][:1]
    numbers = [*axes, *order, *filter(None, [weighted_by])]
    read = table.read(
        [*dict.fromkeys([*keys, *groups])],
        numbers,
        times=times,
        within=keys[0] if keys else None,
        blank_ok={*keys, *groups, *axes, *times},
        infinite_ok=axes,
    )
    given = _points(table, read, axes) if axes or drawn is None else drawn
    system = first_stated(system_of(crs), system)
    codes, ids = _trace_of(table, read, keys)
    seconds = _seconds(read, times) if times else None
    degrees = bool(network.degrees if system.degrees is None else system.degrees)
    is_kept = _usable(read, codes, seconds, given, degrees, left_out)
    rows = _in_order(np.flatnonzero(is_kept), codes, read.numbers[order[0]] if order else seconds)
    used, trace = distinct(codes[rows])
    start = offsets_of(np.bincount(trace))
    weights = read.not_negative(weighted_by) if weighted_by else None
    options = dict(columns or {}), crs and str(crs), frequency_weights, sampling_weights, weight

    def by_trace(name: str, values: Any) -> Any:
        return one_for_each(read, name, values, rows, start)

    kept = {name: read.labels[name] for name in groups}
    return Traces(
        network=network,
        ids=ids.values[used],
        start=start,
        times=None if seconds is None else seconds[rows],
        points=_placed(table.name, given.take(rows, axis=0), system, network),
        weights=np.ones(len(used)) if weights is None else by_trace(str(weighted_by), weights),
        weight_kind=kind,
        columns={n: values_of(column)[by_trace(n, column.codes)] for n, column in kept.items()},
        left_out={why: count for why, count in left_out.items() if count},
        reading=dict(zip(TRACE_OPTIONS, options, strict=True)),
    )


def _opened(source: Any, columns: Any) -> tuple[Table, Floats | None, System, dict[str, int]]:
    """Return the table; a map's points and their system; and what is left out already."""
    if files := gpx_files(source):
        cells, left_out = gpx_table(files)
        return Table(cells, "traces", (), columns, name=str(source)), None, System(), left_out
    if (layer := open_layer(source, "POINT")) is None:
        return Table(source, "traces", (), columns), None, System(), {}
    table, lines = points_in(layer, "traces", columns)
    if not len(lines.points):
        raise InputError(f"{layer.name} has no points. Give a point, with its time, for each fix.")
    return table, lines.tips()[:, 0], layer.system, {}


def _keys(table: Table) -> list[str]:
    """Return the column of traces, if there is one; and then that of travellers, if another."""
    if table.is_denied("trip_id"):
        return []
    found = [first_of(table, names) for names in (_TRIPS, _TRAVELLERS)]
    keys = list({table.header(name): name for name in reversed(found) if name}.values())[::-1]
    return keys or ["id"] * table.has("id")


def _times(table: Table) -> list[str]:
    """Return the column of times, if there is one; after that of dates, if it needs them."""
    if table.is_denied("time"):
        return []
    if (name := first_of(table, _TIMES)) is None:
        if likely := [text for text in table.headers if _LIKE_A_TIME.fullmatch(name_key(text))]:
            raise InputError(
                f"{table.name} has no column 'time', but it has {likely[0]!r}. If that is the "
                f"time: --column time={likely[0]} (columns= in Python). If not: --column time=."
            )
        return []
    is_clock = any(map(_CLOCK.match, table.texts(name, 100)))
    return ["date", name] if is_clock and table.has("date") and name != "date" else [name]


def _points(table: Table, read: Records, axes: list[str]) -> Floats:
    if axes:
        return points_of(read, axes)
    if name := first_of(table, GEOMETRY):
        return parse_lines(table, read, name, "POINT").tips()[:, 0]
    raise InputError(
        f"{table.name} has no lon and lat; its columns are {listing(map(repr, table.headers), 12)}."
        " Name them: --column lon=YOURS --column lat=YOURS (columns= in Python)."
    )


def _trace_of(table: Table, read: Records, keys: list[str]) -> LabelColumn:
    """Return each row's trace. Where travellers share trip ids, it is labelled by both."""
    if not keys or (keys == ["id"] and len(read.labels["id"].labels) == read.n_rows):
        if not table.is_denied("trip_id"):
            table.say(
                f"{table.name} has no trip_id, so it is read as one trace. If a column tells "
                "traces apart: --column trip_id=YOURS (columns= in Python)."
            )
        return LabelColumn(np.zeros(read.n_rows, np.int32), Labels(1))
    codes, ids = trips = read.labels[keys[0]]
    if len(keys) == 1:
        return trips
    whose, travellers = read.labels[keys[1]]
    known = (codes != BLANK) & (whose != BLANK)
    pairs, pair_of = distinct(whose[known] * np.int64(len(ids)) + codes[known])
    if len(pairs) <= len(ids):
        return trips
    first, second = travellers.values[pairs // len(ids)], ids.values[pairs % len(ids)]
    labels = np.char.add(np.char.add(first.astype(str), "/"), second.astype(str))
    table.say(
        f"{table.name}: a {table.header(keys[0])} has more than one {table.header(keys[1])}, so "
        f"traces are labelled by both, as {labels[0]}."
    )
    codes = np.full(read.n_rows, BLANK)
    codes[known] = pair_of
    return LabelColumn(codes, Labels(len(labels), labels))


def _seconds(read: Records, names: list[str]) -> Floats:
    """Return times in seconds. The size of plain numbers tells their unit."""
    values = read.numbers[name := names[-1]]
    if len(names) == 2:
        if "date" not in read.dated:
            return seconds_of_digits(read.numbers["date"] * 1e6) + values
        return read.numbers["date"] // DAY * DAY + values
    sample = values[:: len(values) // 1000 + 1]
    if name in read.dated or not len(sample := sample[~np.isnan(sample)]):
        return values
    if 1.9e13 < (usual := np.median(sample)) < 2.2e13:
        return seconds_of_digits(values)
    if (ticks := unix_ticks(usual, usual) or 1) > 1:
        return values / ticks
    steps = np.abs(np.diff(values[:1000]))
    if 3e4 < usual < 6e4 and (steps > 0).any() and np.median(steps[steps > 0]) < 0.009:
        return np.round((values - 25_569) * DAY, 3)  # A spreadsheet's days, from 1900.
    return values / 1000 if re.search(r"(?i)[\W_]ms\W?$", read.table.header(name)) else values


def _usable(
    read: Records,
    codes: Ints,
    seconds: Floats | None,
    points: Floats,
    degrees: bool,
    left_out: dict[str, int],
) -> Any:
    """Return which rows to keep, and add the others to `left_out`."""
    x, y = points.T
    is_kept = (codes != BLANK) & np.isfinite(x) & np.isfinite(y)
    is_kept &= True if seconds is None else np.isfinite(seconds)
    left_out["blank"] = len(is_kept) - int(is_kept.sum())
    if not is_kept.any():
        raise InputError(f"{read.table.name}: every fix has a blank trip_id, time or place.")
    is_wild = is_kept & degrees & ((np.abs(x) > 360) | (np.abs(y) > 90))
    if 2 * is_wild.sum() > is_kept.sum():
        raise read.fault(
            row := is_wild.argmax(),
            f"{x[row]:.10g}, {y[row]:.10g} is no longitude and latitude. Swap the two if need be; "
            "or give their system, such as --gps-crs EPSG:32632 (crs= in Python).",
        )
    left_out["off the globe"] = int(is_wild.sum())
    return is_kept & ~is_wild


def _in_order(rows: Ints, codes: Ints, times: Floats | None) -> Ints:
    """Return rows by trace and time. They usually are in order of both, or of one."""
    if (np.diff(codes[rows]) < 0).any():
        rows = rows[np.argsort(codes[rows], kind="stable")]
    if times is None or not ((np.diff(times[rows]) < 0) & (np.diff(codes[rows]) == 0)).any():
        return rows
    return rows[np.lexsort((times[rows], codes[rows]))]


def _placed(name: str, given: Floats, system: System, network: Network) -> Floats:
    """Return points in metres on the network's plane, unless none is anywhere near it."""
    plane = Plane.of(network, "Placing traces")
    assert network.coordinates is not None
    nodes = plane.from_own(network.coordinates)
    low, high = nodes.min(axis=0) - _FAR, nodes.max(axis=0) + _FAR

    def any_near(points: Floats) -> bool:
        return bool(((points > low) & (points < high)).all(axis=1).any())

    with np.errstate(invalid="ignore"):
        points = plane.from_system(given, system)
        if np.isfinite(points).all() and (any_near(points[::100]) or any_near(points)):
            return points
        is_swapped = any_near(plane.from_system(given[:, ::-1], system))
    remedy = "Give the system of the fixes: --gps-crs degrees, or a code (crs= in Python)."
    if system.degrees:
        remedy = "Check that it is of the same place, and that its own --crs is right."
    raise InputError(
        f"{name}: the fixes, such as {given[0, 0]:.10g}, {given[0, 1]:.10g}, do not lie on the "
        f"network. {'Their two coordinates are swapped.' if is_swapped else remedy}"
    )
