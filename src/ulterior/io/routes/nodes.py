"""Reads a table of nodes: their coordinates, their zones, and which of them are centroids."""

import re
from dataclasses import replace
from typing import Any

import numpy as np

from ulterior.core.errors import InputError
from ulterior.core.text import name_key
from ulterior.core.types import Bools, Floats, Ints
from ulterior.io.routes.columns import first_of, read_flags, texts_of
from ulterior.io.routes.lines import parse_lines
from ulterior.io.tables.records import Records
from ulterior.io.tables.table import Table
from ulterior.routes.network import Network

_IN_DEGREES = [(x, y) for x in ("lon", "longitude", "lng", "long") for y in ("lat", "latitude")]
_PLAIN = [("x", "y"), ("x_coord", "y_coord"), ("easting", "northing")]
# EPSG gives the codes from 4001 to 4999 to geographic systems, and a few later ones.
_GEOGRAPHIC = re.compile(
    r"degrees|(\D*|urn:.*:)(4\d{3}|6318|6668|7844)|\D*(crs|wgs) ?84|(nad|etrs|gda) ?\d+"
    r"|.*longlat.*|geog(cs|crs)\[.*",
    re.DOTALL,
)


def is_geographic(crs: Any) -> bool | None:
    """Return whether a coordinate system, such as "EPSG:4326", is in degrees; None for none."""
    if crs is None or not (text := str(crs).strip().lower()):
        return None
    if hasattr(crs, "is_geographic"):
        return bool(crs.is_geographic)
    if _GEOGRAPHIC.fullmatch(text) or text.endswith("crs84"):
        return True
    if text != "planar" and not re.search(r"\d", text):
        raise InputError(f"crs is {crs!r}. Give 'degrees', 'planar', or a code such as EPSG:4326.")
    return False


def with_nodes(network: Network, table: Table) -> Network:
    """Return the network with whatever the table says of its nodes."""
    pairs = [list(pair) for pair in _IN_DEGREES + _PLAIN if all(map(table.has, pair))]
    axes = max(pairs, key=lambda pair: sum(map(table.is_mapped, pair)), default=[])
    kinds = [name for name in ("zone_id", "node_type") if table.has(name)]
    flag = first_of(table, ["is_centroid", "centroid"])
    read = table.read(["node_id", *kinds], axes, blank_ok=[*axes, *kinds])
    codes, labels = read.labels["node_id"]
    order = read.distinct_order(codes, table.header("node_id"))
    rows = np.append(order, -1)[labels.find(network.labels("node").values)]
    if rows.max() < 0:
        node = network.labels("node")[0]
        raise InputError(f"{table.name} has none of the links' nodes, such as {node!r}.")
    if (points := _points(table, read, axes, is_needed=not (kinds or flag))) is not None:
        degrees = _are_degrees(read, points) if tuple(axes) in _IN_DEGREES else None
        points = np.vstack([points, [np.nan, np.nan]])[rows]
        network = replace(network, coordinates=points, degrees=degrees)
    if "zone_id" in kinds:
        network = replace(network, zones=np.append(texts_of(read, "zone_id"), "")[rows])
    marked = np.zeros(read.n_rows, np.bool_) if flag is None else read_flags(table, flag, 0) > 0
    if "node_type" in kinds:
        kind = np.char.lower(texts_of(read, "node_type"))
        marked |= (np.char.find(kind, "centroid") >= 0) & ~np.char.startswith(kind, "non")
    if flag is None and not marked.any():
        return network
    earlier = False if network.centroids is None else network.centroids
    return replace(network, centroids=np.append(marked, False)[rows] | earlier)


def _points(table: Table, read: Records, axes: list[str], is_needed: bool) -> Floats | None:
    if signed := [axis for axis in axes if read.cell(0, axis).rstrip().endswith((" S", " W"))]:
        raise read.fault(0, f"{table.header(signed[0])} needs a minus sign in place of S or W.")
    if axes:
        return np.column_stack([read.numbers[axis] for axis in axes])
    if table.has("geometry"):
        return parse_lines(table, read, "geometry", "POINT").tips()[:, 0]
    halves = {name_key(axis) for pair in _IN_DEGREES + _PLAIN for axis in pair}
    if is_needed or any(name_key(header) in halves for header in table.headers):
        raise InputError(
            f"{table.name} has no coordinates; its columns are {', '.join(table.headers)}. Name "
            "those in degrees with --column lon=YOURS --column lat=YOURS, or planar ones with "
            "--column x=YOURS --column y=YOURS (columns= in Python)."
        )
    return None


def _are_degrees(read: Records, points: Floats) -> bool:
    """Columns called lon and lat hold degrees, unless they are far too large for that."""
    sizes = np.nan_to_num(np.abs(points))
    if (sizes > 360).any():
        return False
    if (beyond := sizes[:, 1] > 90).any():
        raise read.fault(
            beyond.argmax(),
            f"the latitude is {points[beyond.argmax(), 1]:g}, beyond the pole. Swap the two "
            "columns; or call them x and y, if they are planar.",
        )
    return True


def with_centroids(network: Network, listed_turns: Ints | None) -> Network:
    """Return the network without the turns that pass through a centroid."""
    centroids = network.centroids
    if centroids is None and network.zones is not None:
        centroids = _numbered_as_their_zones(network, listed_turns)
    if centroids is None or not centroids.any():
        return replace(network, centroids=centroids)
    is_allowed = ~centroids[network.link_ends("A centroid")[1][network.turns[0]]]
    return replace(
        network,
        centroids=centroids,
        given_turns=network.turns.compress(is_allowed, axis=1),
        turn_attributes={name: v[is_allowed] for name, v in network.turn_attributes.items()},
    )


def _numbered_as_their_zones(network: Network, listed_turns: Ints | None) -> Bools | None:
    """Return the centroids of a GMNS network that marks them only by giving them their zone's id.

    They are junctions instead if any link joins two of them, or where a turn is listed.
    """
    (tails, heads), own = network.link_ends("A zone"), network.own_nodes_of_zones()
    if own is None or (own[tails] & own[heads]).any():
        return None
    if listed_turns is not None:
        own[heads[listed_turns[0]]] = False
    return own
