"""Reads what a route model is asked about: demand, possible destinations, changed attributes."""

import re
import shlex
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ulterior.core.arrays import grouped
from ulterior.core.checks import check_choice
from ulterior.core.errors import InputError
from ulterior.core.frames import is_pandas
from ulterior.core.text import name_key
from ulterior.core.types import Bools, Floats, Ints
from ulterior.io.routes.columns import (
    AXES,
    beyond_ours,
    first_of,
    links_in,
    points_of,
    read_attributes,
    table_of_travellers,
    texts_of,
)
from ulterior.io.routes.places import Zones, nearest_nodes, read_zones
from ulterior.io.routes.tntp import read_tntp_demand
from ulterior.io.tables.columns import FIRST_COLUMN, shared_columns
from ulterior.io.tables.records import Records
from ulterior.io.tables.sources import TableSource, has_suffix
from ulterior.io.tables.table import Table
from ulterior.model.labels import Labels, label_key
from ulterior.routes.by_destination import ByDestination
from ulterior.routes.crs import DEGREES, System
from ulterior.routes.network import FORWARD, Network, Place, is_blank
from ulterior.routes.results import Demand

Kind: TypeAlias = Literal["link", "node", "zone"]

_KINDS: dict[Kind, str] = {"link": "link", "node": "node", "zone": "zone|taz"}
_ROLES = {
    "origin": ("origin", "o", "orig", "from"),
    "destination": ("destination", "d", "dest", "to"),
}
_PREFIXES_OF_POINTS = {"origin": ("start", "pickup"), "destination": ("end", "dropoff")}
_MARGINS = "total", "totals", "grand total"
_AMOUNTS = {"demand": ("demand", "volume", "total", "trips", "flow"), "prior": ("prior",)}
_REMARKS = re.compile("(remark|note|comment|description|reason)s?", re.IGNORECASE)


def read_demand(
    source: TableSource,
    network: Network,
    *,
    places: Kind | None = None,
    zones: Any = None,
    columns: Mapping[str, str] | None = None,
) -> Demand:
    """Read a table of origin, destination and an optional demand; an OD matrix; or a .tntp file.

    Where the labels could be those of links, nodes or zones, say which: by `places`, or by headers
    such as origin_node, destination_link or o_zone_id. A zone's demand is that of its centroid.
    Ends that are given as origin_lon, origin_lat and so on go to the nearest junctions.
    Any other columns, such as an income or an hour, are kept as `Demand.columns`.

    Args:
        zones: Where the zones are, if the network does not say: a map of polygons or points, or a
            table of zone_id, lon and lat. Each stands at the junction nearest to its centre.
    """
    if not isinstance(network, Network):
        raise InputError(f"Give the demand's Network, not a {type(network).__name__}.")
    if zones is not None and places not in (None, "zone"):
        raise InputError(f"A demand between {places}s needs no zones. Leave out one of the two.")
    source = read_tntp_demand(Path(source)) if has_suffix(source, ".tntp") else source
    if is_pandas(frame := source) and frame.ndim == 2 and _is_indexed_by_origin(frame):
        source = frame.rename_axis(frame.index.name or "origin")
    with nullcontext() if zones is None else shared_columns(columns):
        mapped = None if zones is None else read_zones(zones, network, columns)
        table = table_of_travellers(source, "demand", columns, own := beyond_ours(columns))
    ends = [_column_for(table, role)[0] for role in _ROLES]
    is_listed = any(map(table.has, ends))
    if not is_listed and all(axes := [_axes_for(table, role) for role in _ROLES]):
        read, demands = _read_amounts(table, [], ends := [*axes[0], *axes[1]], "demand")
        origins, goals = (_nodes_near(read, each, network) for each in axes)
        kinds: list[Place] = ["node", "node"]
    elif not table.has(ends[1]) and (headers := _destinations_across(table)):
        return _read_matrix(table, headers, network, places, mapped)
    else:
        found = _read_places(table, network, [*_ROLES], "demand", places, mapped)
        kinds, (origins, goals), demands = found
    own = [*filter(table.is_mapped, own)]
    names = [*table.others(*ends, *own, first_of(table, _AMOUNTS["demand"]) or "demand"), *own]
    others, faults = read_attributes(table, names)
    others |= read_attributes(table, list(faults), dict.fromkeys(faults, True))[0]
    return Demand((kinds[0], kinds[1]), origins, goals, demands, others)


def read_destinations(
    source: TableSource,
    network: Network,
    *,
    places: Kind | None = None,
    columns: Mapping[str, str] | None = None,
) -> tuple[Place, NDArray[Any], Floats]:
    """Read a table of destination and an optional prior; return their kind, labels and priors."""
    table = Table(source, "destinations", columns=columns)
    (kind,), (labels,), priors = _read_places(table, network, ["destination"], "prior", places)
    return kind, labels, priors


def read_changes(
    source: TableSource, network: Network, *, columns: Mapping[str, str] | None = None
) -> dict[str, dict[Any, Any]]:
    """Read new values for `RouteModel.changed`. A blank cell changes nothing.

    The table has link_id, or from_link and to_link, and then a column for each attribute. A
    two-way link's row holds for both directions, unless its reverse has a row too. A column of
    `remarks`, `notes` or `comments` is passed over.
    """
    table = Table(source, "changes", columns=columns)
    keys = ["from_link", "to_link"] if table.has("from_link") else ["link_id"]
    read = table.read(keys)
    links, is_open = zip(*(links_in(read, key, network) for key in keys), strict=True)
    read.distinct_order(links[0] * np.int64(len(network.links)) + links[-1], "change")
    own = {name_key(n): v for n, v in (network.link_attributes | network.turn_attributes).items()}
    names = [n for n in table.others(*keys) if name_key(n) in own or not _REMARKS.fullmatch(n)]
    if not names:
        raise InputError(f"{table.name} changes nothing; add a column for an attribute.")
    table.require_headers()
    is_text = {n: own[name_key(n)].dtype.kind == "U" for n in names if name_key(n) in own}
    attributes, faults = read_attributes(table, names, is_text)
    if faults:
        raise InputError(next(iter(faults.values())))
    if len(keys) == 1:
        is_open = (is_open[0] & ~np.isin(network.opposites[links[0]], links[0]),)
    written = [network.links.values[column].astype(object) for column in links]
    for labels, column, either in zip(written, links, is_open, strict=True):
        if (is_forward := (network.opposites[column] >= 0) & ~either).any():
            labels[is_forward] += FORWARD
    changes = {}
    for name, values in attributes.items():
        filled = ~is_blank(values)
        ends = [labels[filled].tolist() for labels in written]
        changed = ends[0] if len(keys) == 1 else zip(*ends, strict=True)
        changes[name] = dict(zip(changed, values[filled].tolist(), strict=True))
    return changes


def read_by_destination(table: Table, network: Network) -> ByDestination:
    """Read numbers by link and destination. A two-way link's row is as in `read_changes`."""
    header, kind = _column_for(table, "destination")
    if not (names := [n for n in table.others("link_id", header) if not _REMARKS.fullmatch(n)]):
        raise InputError(f"{table.name} has no attribute; add a column of numbers.")
    own = {name_key(name) for name in network.link_attributes | network.turn_attributes}
    if taken := [name for name in names if name_key(name) in own]:
        raise InputError(
            f"{table.name}: the network has an attribute {taken[0]!r} too. Rename one."
        )
    table.require_headers()
    read = table.read(["link_id", header], names)
    place, goals = _places_in(read, header, kind or _only_kind(read, network, [header]), network)
    (links, is_open), n = links_in(read, "link_id", network), np.int64(len(network.links))
    read.distinct_order(keys := goals * n + links, "link and destination")
    rows: Ints = np.arange(len(keys))

    def add(backward: Ints, is_either: Bools) -> tuple[Ints, Ints]:
        new = is_either[rows] & ~np.isin(backward, keys)
        return np.append(keys, backward[new]), np.append(rows, rows[new])

    keys, rows = add(goals * n + network.opposites[links], is_open)
    if place == "link":  # A two-way destination may be reached in either direction too.
        keys, rows = add(
            network.opposites[keys // n] * n + keys % n, links_in(read, header, network)[1]
        )
    start, order = grouped(keys // n, len(network.labels(place)))
    attributes = {name: read.numbers[name][rows[order]] for name in names}
    is_whole = bool(np.isin(np.diff(start), [0, int(n)]).all())
    return ByDestination(place, start, (keys[order] % n).astype(np.int32), attributes, is_whole)


def _axes_for(table: Table, role: str) -> list[str]:
    """Return the columns of the origins' or the destinations' coordinates, or none."""
    prefixes = *_ROLES[role], *_PREFIXES_OF_POINTS[role]
    pairs = ([f"{prefix}_{axis}" for axis in pair] for prefix in prefixes for pair in AXES)
    return next((pair for pair in pairs if all(map(table.has, pair))), [])


def _nodes_near(read: Records, axes: list[str], network: Network) -> NDArray[Any]:
    system = DEGREES if axes[1].partition("_")[2].startswith("lat") else System()
    nodes = nearest_nodes(read, points_of(read, axes), system, network)
    return network.labels("node").values[nodes]


def _is_indexed_by_origin(frame: Any) -> bool:
    """Return whether a frame's first column is a destination's, so that its index has the origins.

    Labels that count from 0 may be no labels at all, unless both axes have the same.
    """
    if frame.empty or frame.index.nlevels > 1:
        return False
    if not (label_key(first := frame.columns[0]).isdecimal() or first in frame.index):
        return False
    if any(np.array_equal(axis, np.arange(len(axis))) for axis in frame.axes):
        return {*map(label_key, frame.index)} == {*map(label_key, frame.columns)}
    return True


def _destinations_across(table: Table) -> list[str]:
    """Return a matrix's headers; or none, unless most of them are labels in the first column."""
    others = table.headers[bool(table.header(FIRST_COLUMN)) :]
    headers = [header for header in others if header.casefold() not in _MARGINS]
    rows = {*map(label_key, table.texts(FIRST_COLUMN))}
    return headers if 2 * sum(label_key(each) in rows for each in headers) > len(headers) else []


def _read_matrix(
    table: Table, headers: list[str], network: Network, places: Kind | None, zones: Zones | None
) -> Demand:
    """Read a row for each origin and a column for each destination. A blank has no trips."""
    written, toward = table.header(corner := FIRST_COLUMN), _ROLES["destination"]
    if label_key(written).isdecimal() or re.split(r"[\W_]", written.lower())[0] in toward:
        raise InputError(
            f"{table.name} looks like a matrix, but its first column is called {written!r}. Give "
            "a row for each origin, with its label in a first column called origin; or list the "
            "pairs, under the headers origin, destination and demand."
        )
    read = table.read([corner], headers, blank_ok=headers)
    is_margin = np.isin(np.char.lower(texts_of(read, corner)), _MARGINS)
    read = read.select(np.flatnonzero(~is_margin)) if is_margin.any() else read
    read.distinct_order(read.labels[corner].codes, "origin")
    across = Table({"destination": headers}, "demand", name=f"The header of {table.name}")
    stated = "zone" if zones else places or _kind_in(written)
    kind = stated or _only_kind(read, network, [corner])
    if kind == "link" and not stated:  # Zones and links are both numbered from 0 or 1.
        raise InputError(
            f"{table.name} is a matrix, but not between the network's nodes. Give a map of its "
            "zones: --zones FILE (zones= in Python). If it is between links: --places link."
        )
    place, origins = _places_in(read, corner, kind, network, zones)
    goals = _places_in(across.read(["destination"]), "destination", kind, network, zones)[1]
    for header in headers:
        np.nan_to_num(read.numbers[header], copy=False)
    amounts = np.column_stack([read.not_negative(header) for header in headers])
    (rows, columns), labels = amounts.nonzero(), network.labels(place).values
    ends = labels[origins[rows]], labels[goals[columns]]
    return Demand((place, place), *ends, amounts[rows, columns])


def _places_in(
    read: Records, header: str, kind: Kind, network: Network, zones: Zones | None = None
) -> tuple[Place, Ints]:
    if zones is not None:
        return "node", zones.nodes[read.indices(header, zones.labels, zones.name)]
    if kind == "link":
        return kind, links_in(read, header, network)[0]
    if kind == "zone":
        return "node", _centroids(read, header, network)
    return kind, read.indices(header, network.labels(kind), "the nodes")


def _read_amounts(
    table: Table, labels: Sequence[str], numbers: Sequence[str], amount: str
) -> tuple[Records, Floats]:
    """Return these columns, and the column `amount`. If there is no other, each row counts 1."""
    column = None if table.is_denied(amount) else first_of(table, _AMOUNTS[amount])
    read = table.read(labels, [*numbers, *filter(None, [column])])
    if not (column or table.is_denied(amount)) and (others := table.others(*labels, *numbers)):
        raise InputError(
            f"{table.name} has no column {amount!r}. If that is {others[0]!r}, say so: "
            f"--column {shlex.quote(f'{amount}={others[0]}')} (columns= in Python). To count each "
            f"row as 1: --column {amount}=."
        )
    return read, read.not_negative(column) if column else np.ones(read.n_rows)


def _read_places(
    table: Table,
    network: Network,
    roles: Sequence[str],
    amount: str,
    places: Kind | None,
    zones: Zones | None = None,
) -> tuple[list[Place], list[NDArray[Any]], Floats]:
    """Return what the column of each of `roles` holds, its labels, and the column `amount`."""
    if places is not None:
        check_choice("places", places, tuple(_KINDS))
    headers, stated = zip(*(_column_for(table, role) for role in roles), strict=True)
    read, amounts = _read_amounts(table, headers, [], amount)
    unstated = [header for header, kind in zip(headers, stated, strict=True) if kind is None]
    kinds: list[Place] = []
    labels = []
    for header, kind in zip(headers, stated, strict=True):
        if kind is None or (kind, places) == ("zone", "node"):
            kind = "zone" if zones else places or _only_kind(read, network, unstated)
        place, found = _places_in(read, header, kind, network, zones if kind == "zone" else None)
        kinds.append(place)
        labels.append(network.labels(place).values[found])
    return kinds, labels, amounts


def _column_for(table: Table, role: str) -> tuple[str, Kind | None]:
    """Return the column of origins or of destinations, and what its header says that they are."""
    named = {
        f"{prefix}_{word}{suffix}": kind
        for prefix in _ROLES[role]
        for kind, words in _KINDS.items()
        for word in words.split("|")
        for suffix in ("", "_id")
    }
    ours = [f"{role}_{kind}" for kind in _KINDS]
    if (name := first_of(table, [*ours, role, *named]) or role) in ours:
        return name, named[name]
    return name, _kind_in(table.header(name)) if table.has(name) else None


def _kind_in(header: str) -> Kind | None:
    return next((kind for kind, words in _KINDS.items() if re.search(words, header.lower())), None)


def _nodes_of_zones(network: Network, zones: NDArray[Any]) -> Ints:
    """Return the node that stands for each zone; −1 if it has none, and −2 if several might."""
    nodes = network.labels("node")
    same = nodes.find(zones)
    is_marked = np.zeros(len(nodes), np.bool_) if network.centroids is None else network.centroids
    if network.zones is None:
        return np.where((same >= 0) & is_marked[same], same, -1)
    names, zone_of = np.unique(network.zones, return_inverse=True)
    able = np.flatnonzero(is_marked | ~np.isin(zone_of, zone_of[is_marked]))
    node_of = np.full(len(names) + 1, -1)
    node_of[zone_of[able]] = np.where(np.bincount(zone_of[able])[zone_of[able]] > 1, -2, able)
    found = node_of[Labels(len(names), names).find(zones)]
    if network.own_nodes_of_zones() is None:
        return found
    # Where zones are numbered as their nodes, so are the external stations, which are in no zone.
    return np.where((same < 0) | ((found >= 0) & is_marked[found]), found, same)


def _centroids(read: Records, header: str, network: Network) -> Ints:
    codes, zones = read.labels[header]
    found = _nodes_of_zones(network, zones.values)[codes]
    if (found < 0).any():
        row = np.argmax(found < 0)
        why = (
            "has several nodes, and not one centroid. Mark one as is_centroid in the nodes table"
            if found[row] == -2
            else "has no node. Give a map of the zones: --zones FILE (zones= in Python); or the "
            "nodes' zones, as zone_id in a nodes table (--nodes); or if "
            "zones are numbered as their nodes, give --places node (places= in Python)"
        )
        raise read.fault(row, f"zone {zones[codes[row]]!r} {why}.")
    return found


def _only_kind(read: Records, network: Network, headers: Sequence[str]) -> Kind:
    """Return whether these columns name links, nodes or zones, unless they could name several."""
    if network.nodes is None:
        return "link"
    labels = np.concatenate([read.labels[header].labels.values for header in headers])
    found: dict[Kind, Ints] = {
        "link": network.find("link", labels)[0],
        "node": network.nodes.find(labels),
    }
    if network.zones is not None and (zones := _nodes_of_zones(network, labels)).max() != -1:
        found |= {} if np.array_equal(zones, found["node"]) else {"zone": zones}
    unknown = {kind: np.sum(indices == -1) for kind, indices in found.items()}
    if len(possible := [kind for kind, count in unknown.items() if not count]) > 1:
        name = "origin" if headers[0] == FIRST_COLUMN else headers[0]
        raise InputError(
            f"{read.table.name}: the labels under {name} could be "
            f"{' or '.join(f'{kind}s' for kind in possible)}. Call the column "
            f"{' or '.join(f'{name}_{kind}' for kind in possible)}, or give --places "
            "(places= in Python). For zones that the network lacks, give a map: --zones FILE."
        )
    return min(unknown, key=unknown.__getitem__)
