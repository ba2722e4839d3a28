"""Reads a network: from tables in our own layout or in GMNS, from TNTP, a map or a graph."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from ulterior.core.errors import InputError
from ulterior.core.text import name_key
from ulterior.core.types import Bools, Floats, Ints
from ulterior.io.routes.columns import (
    AXES,
    GEOMETRY,
    as_flags,
    axes_of,
    first_of,
    points_of,
    read_column,
    texts_of,
)
from ulterior.io.routes.gis import parse_lines
from ulterior.io.routes.graphs import from_networkx, read_graphml
from ulterior.io.routes.layers import has_layers, open_layer
from ulterior.io.routes.links import LinkRows, read_links, with_turns
from ulterior.io.routes.maps import layer_of_table, links_in, nodes_in
from ulterior.io.routes.osm import is_extract, read_osm
from ulterior.io.routes.scenarios import read_by_destination
from ulterior.io.routes.tntp import read_tntp_links, read_tntp_nodes
from ulterior.io.tables.columns import family_of, shared_columns
from ulterior.io.tables.records import Records
from ulterior.io.tables.sources import TableSource, has_suffix, is_path
from ulterior.io.tables.table import Table
from ulterior.routes.attributes import defined, filled
from ulterior.routes.crs import System, first_stated, reprojected, system_of
from ulterior.routes.geometry import Lines, with_lines
from ulterior.routes.network import Network
from ulterior.routes.projection import lengths_of, metric_lines


def read_network(
    links: Any = None,
    turns: TableSource | None = None,
    nodes: TableSource | None = None,
    *,
    by_destination: TableSource | None = None,
    geometry: TableSource | None = None,
    crs: Any = None,
    layer: str | None = None,
    mode: Literal["drive", "bike", "walk"] | None = None,
    columns: Mapping[str, str] | None = None,
    fill: Mapping[str, Any] | None = None,
    define: Mapping[str, str] | None = None,
) -> Network:
    """Read a network.

    Args:
        links: A table of link_id, from_node, to_node and attributes; a GMNS link table, or the
            folder that holds it; a .tntp file; a NetworkX or OSMnx graph, or its GraphML; a map of
            lines (shapefile, GeoPackage, GeoJSON, GeoParquet or GeoDataFrame); or an OpenStreetMap
            extract. A map or a graph gains the attribute `length_m`.
        turns: A table of from_link, to_link and attributes, which are then the only turns; or a
            GMNS movement table.
        nodes: A table of node_id, with lon and lat or x and y, and perhaps zone_id and
            is_centroid; a GMNS node table; a .tntp file; or a map of points.
        by_destination: A table of link_id, destination (a link, node or zone) and numbers, which
            features may use. A pair without a row has 0, unless each destination lists every link.
        geometry: A GMNS geometry table. By default, any geometry.csv beside the links.
        crs: "degrees", "planar", or a code such as "EPSG:4326". By default, coordinates are
            degrees if they are called lon and lat, or if their file, graph or config.csv says so.
        layer: Which layer of a GeoPackage, or shapefile in a zip archive, holds the links.
        mode: Whose streets to take from an OpenStreetMap extract. By default, "drive".
        columns: Your own names for columns, as {our name: yours}.
        fill: A value for the blanks of an attribute, by name. A blank is otherwise an error, if
            the attribute is used.
        define: New attributes, each an expression of the others and of those before it:
            {"minutes": "0.06 * length_m / maxspeed"}.
    """
    if links is None and turns is None:
        raise InputError("Give a table of links (--links), of turns (--turns), or both.")
    if is_path(links) and (file := Path(links, "link.csv")).is_file():
        links = file
        turns = _beside(file, "movement.csv") if turns is None else turns
        nodes = _beside(file, "node.csv") if nodes is None else nodes
    with shared_columns(_of_networks(columns or {})):
        network, found = _read_links(links, layer, mode, columns, turns, nodes)
        systems, listed = [system_of(crs), found.system], None
        if turns is not None:
            network, listed = with_turns(network, Table(turns, "turns", columns=columns))
        assert network is not None
        if nodes is not None:
            network = _read_nodes(network, nodes, columns, found.system)
        if found.rows is not None and network.nodes is not None:
            shapes = _beside(links, "geometry.csv") if geometry is None else geometry
            network = _with_shapes(network, found, shapes)
        network = _with_centroids(network, listed)
        if by_destination is not None:
            table = Table(by_destination, "links by destination", ["link_id"], columns)
            network = replace(network, by_destination=read_by_destination(table, network))
    if network.coordinates is not None:
        system = first_stated(*systems, System(network.degrees, network.crs))
        if system.degrees is None and found.table is not None and found.table.has("from_node_id"):
            system = _configured(nodes, links)
        network = _with_system(network, system)
        if found.is_map:
            network = _with_lengths(network)
    return defined(filled(network, fill), define)


class _Found(NamedTuple):
    """What is known of the links' source. A map's `lines` are by record of its `table`."""

    is_map: bool = False
    system: System = System()
    table: Table | None = None
    rows: LinkRows | None = None
    lines: Lines | None = None


def _read_links(
    source: Any, layer: str | None, mode: str | None, columns: Any, turns: Any, nodes: Any
) -> tuple[Network | None, _Found]:
    is_osm = is_path(source) and is_extract(Path(source))
    if mode is not None and not is_osm:
        raise InputError("A mode picks the streets of an OpenStreetMap extract; leave it out here.")
    if layer is not None and not (is_path(source) and has_layers(Path(source))):
        raise InputError("Only a GeoPackage or a zip archive has layers; leave the layer out.")
    if source is None:
        return None, _Found()
    if is_osm:
        return read_osm(Path(source), mode or "drive"), _Found(True)
    if hasattr(source, "is_multigraph"):
        return from_networkx(source), _Found(True)
    if has_suffix(source, ".graphml"):
        return read_graphml(Path(source)), _Found(True)
    if has_suffix(source, ".tntp"):
        return read_tntp_links(Path(source)), _Found()
    if (drawn := open_layer(source, "LINESTRING", layer)) is None:
        table = Table(source, "links", ["link_id"], columns)
        if turns is not None or (drawn := layer_of_table(table)) is None:
            rows = read_links(table, turns is None)
            return rows.network, _Found(table=table, rows=rows)
    table, lines = links_in(drawn, columns, turns is not None, nodes is not None)
    rows = read_links(table, turns is None)
    return rows.network, _Found(True, drawn.system, table, rows, lines)


def _read_nodes(network: Network, source: Any, columns: Any, of_links: System) -> Network:
    """Return the network with its nodes, in the links' coordinates if both state theirs."""
    if (layer := open_layer(source, "POINT")) is None:
        source = read_tntp_nodes(Path(source)) if has_suffix(source, ".tntp") else source
        network = _with_nodes(network, Table(source, "nodes", ["node_id"], columns))
    else:
        network = _with_nodes(network, *nodes_in(layer, columns))
        if layer.system.degrees is not None:
            network = replace(network, **layer.system._asdict())
    if network.coordinates is None or not (any(of_links) and (network.degrees or network.crs)):
        return network
    points = reprojected(network.coordinates, network.crs, of_links.crs)
    return replace(network, coordinates=points, **of_links._asdict())


def _with_lengths(network: Network) -> Network:
    """Return a map's network with `length_m`, if it lacks that, or with why it cannot have it."""
    if "lengthm" in map(name_key, [*network.link_attributes, *network.unreadable]):
        return network
    assert network.coordinates is not None
    fault = network.unreadable.get("geometry")
    if network.degrees is None or np.isnan(network.coordinates).any():
        fault = "Give every node's coordinates, and their --crs (crs= in Python)."
    if fault:
        why = f"length_m cannot be measured. {fault}"
        return replace(network, unreadable=network.unreadable | {"length_m": why})
    return network.with_attributes({"length_m": lengths_of(metric_lines(network)[0])})


def _of_networks(columns: Mapping[str, str]) -> dict[str, str]:
    """Return a mapping without the entries that can only be meant for trips or for demand."""
    keys = {role: {*map(name_key, names.split())} for role, names in family_of("links").items()}
    others = set().union(*keys.values()) - keys["links"] - keys["turns"] - keys["nodes"]
    return {ours: theirs for ours, theirs in columns.items() if name_key(str(ours)) not in others}


def _beside(source: Any, name: str) -> Path | None:
    """Return another table of the GMNS data set that `source` belongs to."""
    return file if is_path(source) and (file := Path(source).parent / name).is_file() else None


def _configured(*sources: Any) -> System:
    """Return the coordinate system in the configuration of a GMNS data set."""
    for file in filter(None, (_beside(source, "config.csv") for source in sources)):
        if (table := Table(file, "config")).has("crs"):
            return system_of(next(iter(table.texts("crs", 1)), None))
    return System()


def _with_system(network: Network, system: System) -> Network:
    assert network.coordinates is not None
    if system.degrees and (beyond := (np.abs(network.coordinates) > [360, 90]).any(axis=1)).any():
        node, (x, y) = network.labels("node")[beyond.argmax()], network.coordinates[beyond.argmax()]
        raise InputError(
            f"The coordinates are said to be in degrees, but node {node!r} is at {x:g}, {y:g}. Put "
            "the longitude first; or if they are planar, give --crs planar or their code "
            "(crs= in Python)."
        )
    return replace(network, **system._asdict())


def _with_shapes(network: Network, found: _Found, shapes: Any) -> Network:
    """Return the network with its links' geometry. A fault in that matters only if it is used."""
    table, links = found.table, found.rows
    assert table is not None
    assert links is not None
    try:
        lines = _lines_by_row(table, links, found.lines, shapes)
        if lines is None or not len(lines.points):
            return network
        drawn = np.zeros(links.read.n_rows, int)
        if table.has("dir_flag"):
            drawn = as_flags(read_column(table, "dir_flag"), signed=True)
        lines = lines.take(links.rows, (drawn[links.rows] < 0) != links.backwards)
        return with_lines(network, lines, drawn[links.rows] != 0)
    except InputError as error:
        return replace(network, unreadable=network.unreadable | {"geometry": str(error)})


def _lines_by_row(table: Table, links: LinkRows, own: Lines | None, shapes: Any) -> Lines | None:
    """Return each row's own geometry, or else that of its geometry_id."""
    name, n_rows = first_of(table, GEOMETRY), links.read.n_rows
    if name and not (own and len(own.points)):
        own = parse_lines(table, links.read, name)
    if not table.has("geometry_id"):
        return own
    read = table.read(["geometry_id"], blank_ok=["geometry_id"])
    own = own or Lines(np.zeros(n_rows + 1, int), np.zeros((0, 2)))
    rows = np.flatnonzero((np.diff(own.start) == 0) & (read.labels["geometry_id"].codes >= 0))
    if not len(rows):
        return own
    if shapes is None:
        raise InputError(
            f"{table.name} refers to a geometry table. Put geometry.csv beside it (or give "
            "geometry= in Python); or for straight links, --column geometry_id= leaves that out."
        )
    listed = Table(shapes, "geometry", ["geometry_id", "geometry"])
    keys = listed.read(["geometry_id"])
    codes, labels = keys.labels["geometry_id"]
    found = read.select(rows).indices("geometry_id", labels, listed.name)
    which, others = np.arange(n_rows), parse_lines(listed, keys, "geometry")
    which[rows] = n_rows + keys.distinct_order(codes, "geometry_id")[found]
    start = np.append(own.start, own.start[-1] + others.start[1:])
    return Lines(start, np.vstack([own.points, others.points])).take(which, which < 0)


def _with_nodes(network: Network, table: Table, drawn: Lines | None = None) -> Network:
    """Return the network with whatever the table says of its nodes."""
    axes, say_degrees = axes_of(table)
    places = drawn.tips()[:, 0] if drawn and len(drawn.points) else None
    axes = axes if places is None or any(map(table.is_mapped, axes)) else []
    kinds = [name for name in ("zone_id", "node_type") if table.has(name)]
    flag = first_of(table, ["is_centroid", "centroid"])
    read = table.read(["node_id", *kinds], axes, blank_ok=[*axes, *kinds])
    codes, labels = read.labels["node_id"]
    order = read.distinct_order(codes, table.header("node_id"))
    rows = np.append(order, -1)[labels.find(network.labels("node").values)]
    if rows.max() < 0:
        node = network.labels("node")[0]
        raise InputError(f"{table.name} has none of the links' nodes, such as {node!r}.")
    points = _points(table, read, axes, not (kinds or flag)) if axes or places is None else places
    if points is not None:
        degrees = _are_degrees(read, points) if axes and say_degrees else None
        points = np.vstack([points, [np.nan, np.nan]])[rows]
        network = replace(network, coordinates=points, degrees=degrees)
    if "zone_id" in kinds:
        network = replace(network, zones=np.append(texts_of(read, "zone_id"), "")[rows])
    marked = as_flags(read_column(table, flag)) > 0 if flag else np.zeros(read.n_rows, np.bool_)
    if "node_type" in kinds:
        kind = np.char.lower(texts_of(read, "node_type"))
        marked |= (np.char.find(kind, "centroid") >= 0) & ~np.char.startswith(kind, "non")
    if flag is None and not marked.any():
        return network
    earlier = False if network.centroids is None else network.centroids
    return replace(network, centroids=np.append(marked, False)[rows] | earlier)


def _points(table: Table, read: Records, axes: list[str], is_needed: bool) -> Floats | None:
    if axes:
        return points_of(read, axes)
    if table.has("geometry"):
        return parse_lines(table, read, "geometry", "POINT").tips()[:, 0]
    halves = {name_key(axis) for pair in AXES for axis in pair}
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


def _with_centroids(network: Network, listed_turns: Ints | None) -> Network:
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
