"""Puts the ends of a demand on a network, when they are points or the zones of a map."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

from ulterior.core.errors import InputError
from ulterior.core.text import counted, listing
from ulterior.core.types import Floats, Ints
from ulterior.io.routes.columns import GEOMETRY, axes_of, first_of, points_of
from ulterior.io.routes.gis import CENTRE, parse_lines
from ulterior.io.routes.layers import open_layer
from ulterior.io.routes.maps import points_in
from ulterior.io.tables.records import Records
from ulterior.io.tables.table import Table
from ulterior.model.labels import Labels
from ulterior.routes.crs import DEGREES, System
from ulterior.routes.network import Network
from ulterior.routes.projection import Plane

_ZONE_IDS = "zone_id", "zone", "taz_id", "taz", "id", "name"
_FAR, _ELSEWHERE = 1_000.0, 50_000.0  # In metres from the nearest junction.


class Zones(NamedTuple):
    """Each zone's trips begin and end at one of the `nodes`. `name` is their table's."""

    name: str
    labels: Labels
    nodes: Ints


def read_zones(source: Any, network: Network, columns: Mapping[str, str] | None) -> Zones:
    """Read a map of polygons or points, or a table of zone_id with coordinates or a geometry."""
    if (layer := open_layer(source, CENTRE)) is None:
        table, drawn = Table(source, "nodes", columns=columns), None
    else:
        table, drawn = points_in(layer, "nodes", columns)
    key = first_of(table, _ZONE_IDS) or "zone_id"
    axes, are_degrees = axes_of(table) if drawn is None else ([], False)
    read, system = table.read([key], axes), layer.system if layer else System()
    if axes:
        points, system = points_of(read, axes), DEGREES if are_degrees else system
    elif drawn is not None:
        points = drawn.tips()[:, 0]
    elif shape := first_of(table, GEOMETRY):
        points = parse_lines(table, read, shape, CENTRE).tips()[:, 0]
    else:
        raise InputError(
            f"{table.name} does not say where its zones are; its columns are "
            f"{listing(map(repr, table.headers), 12)}. Give lon and lat, or a map of the zones."
        )
    codes, labels = read.labels[key]
    order = read.distinct_order(codes, table.header(key))
    return Zones(table.name, labels, nearest_nodes(read, points, system, network)[order])


def nearest_nodes(read: Records, points: Floats, system: System, network: Network) -> Ints:
    """Return the junction nearest to each row's point, among those that all reach each other.

    A nearer one on a slip road at the map's edge, or on an island, would strand the demand.
    """
    from scipy.spatial import KDTree

    plane, nodes = Plane.of(network, "Placing a demand by its coordinates"), _connected(network)
    if (blank := np.isnan(points).any(axis=1)).any():
        raise read.fault(blank.argmax(), "it has no shape. Draw one, or leave it out.")
    assert network.coordinates is not None
    with np.errstate(invalid="ignore"):
        metres = np.nan_to_num(plane.from_system(points, system), nan=1e9, posinf=1e9, neginf=1e9)
    apart, nearest = KDTree(plane.from_own(network.coordinates[nodes])).query(metres)
    if apart[row := apart.argmax()] > _ELSEWHERE:
        raise read.fault(
            row,
            f"{points[row, 0]:.10g}, {points[row, 1]:.10g} is more than {_ELSEWHERE / 1000:g} km "
            "from the network. Give the longitude and then the latitude, in columns called so; or "
            "x and y in the network's own coordinates.",
        )
    if n_far := np.count_nonzero(apart > _FAR):
        read.table.say(
            f"{read.place(row)}: the nearest junction is {apart[row] / 1000:.1f} km away. It is "
            f"more than {_FAR / 1000:g} km for {counted(n_far, 'place')}."
        )
    return np.asarray(nodes[nearest])


def _connected(network: Network) -> Ints:
    """Return the nodes of the largest set of links among which every route can be driven."""
    (tails, _), turns = network.link_ends("Placing a demand"), network.turns
    graph = sparse.coo_array((np.ones(turns.shape[1]), turns), (len(tails),) * 2)
    part = csgraph.connected_components(graph, connection="strong")[1]
    sizes = np.bincount(part)
    if sizes.max() < len(tails) / 10:  # Such as one corridor's carriageway, which has no loops.
        return np.arange(len(network.labels("node")))
    return np.unique(tails[part == sizes.argmax()])
