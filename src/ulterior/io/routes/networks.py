"""Reads a network: from tables in our own layout or in GMNS, from TNTP or GeoJSON, or a graph."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ulterior.core.errors import InputError
from ulterior.core.text import name_key
from ulterior.io.routes.columns import GEOMETRY, first_of, read_flags
from ulterior.io.routes.geojson import is_geojson, read_geojson
from ulterior.io.routes.graphs import from_networkx
from ulterior.io.routes.lines import parse_lines
from ulterior.io.routes.links import LinkRows, read_links
from ulterior.io.routes.nodes import is_geographic, with_centroids, with_nodes
from ulterior.io.routes.tntp import is_tntp, read_tntp_links, read_tntp_nodes
from ulterior.io.routes.turns import with_turns
from ulterior.io.tables.renames import family_of, shared_columns
from ulterior.io.tables.sources import TableSource, is_path
from ulterior.io.tables.table import Table
from ulterior.routes.features import attribute_name
from ulterior.routes.geometry import Lines, with_lines
from ulterior.routes.network import Network, is_blank


def read_network(
    links: Any = None,
    turns: TableSource | None = None,
    nodes: TableSource | None = None,
    *,
    geometry: TableSource | None = None,
    crs: Any = None,
    columns: Mapping[str, str] | None = None,
    fill: Mapping[str, Any] | None = None,
) -> Network:
    """Read a network.

    Args:
        links: A table of link_id, from_node, to_node and attributes; a GMNS link table, or the
            folder that holds it; a .tntp or .geojson file; or a NetworkX or OSMnx graph.
        turns: A table of from_link, to_link and attributes, which are then the only turns; or a
            GMNS movement table.
        nodes: A table of node_id, with lon and lat or x and y, and perhaps zone_id and
            is_centroid; a GMNS node table; or a .tntp or .geojson file.
        geometry: A GMNS geometry table. By default, any geometry.csv beside the links.
        crs: "degrees", "planar", or a code such as "EPSG:4326". By default, coordinates are
            degrees if they are called lon and lat, or if their file, graph or config.csv says so.
        columns: Your own names for columns, as {our name: yours}.
        fill: A value for the blanks of an attribute, by name. A blank is otherwise an error, if
            the attribute is used.
    """
    if links is None and turns is None:
        raise InputError("Give a table of links (--links), of turns (--turns), or both.")
    if is_path(links) and (file := Path(links, "link.csv")).is_file():
        links = file
        turns = _beside(file, "movement.csv") if turns is None else turns
        nodes = _beside(file, "node.csv") if nodes is None else nodes
    with shared_columns(_of_networks(columns or {})):
        network, table, rows, stated = None, None, None, [is_geographic(crs)]

        def opened(source: Any, role: str, key: str) -> Table:
            if is_geojson(source):
                source, its_crs = read_geojson(Path(source), key)
                stated.append(is_geographic(its_crs))
            elif hasattr(type(source), "crs"):  # A GeoDataFrame.
                stated.append(is_geographic(source.crs))
            return Table(source, role, [key], columns)

        if hasattr(links, "is_multigraph"):
            network = from_networkx(links)
        elif is_tntp(links):
            network = read_tntp_links(Path(links))
        elif links is not None:
            rows = read_links(table := opened(links, "links", "link_id"), turns is None)
            network = rows.network
        listed = None
        if turns is not None:
            network, listed = with_turns(network, Table(turns, "turns", columns=columns))
        assert network is not None
        if nodes is not None:
            source = read_tntp_nodes(Path(nodes)) if is_tntp(nodes) else nodes
            network = with_nodes(network, opened(source, "nodes", "node_id"))
        if table is not None and rows is not None and network.nodes is not None:
            shapes = _beside(links, "geometry.csv") if geometry is None else geometry
            network = _with_shapes(network, table, rows, shapes)
    if network.coordinates is not None:
        degrees = next((each for each in [*stated, network.degrees] if each is not None), None)
        if degrees is None and table is not None and table.has("from_node_id"):
            degrees = _configured(nodes, links)
        network = _with_degrees(network, degrees)
    return _filled(with_centroids(network, listed), {} if fill is None else fill)


def _of_networks(columns: Mapping[str, str]) -> dict[str, str]:
    """Return a mapping without the entries that can only be meant for trips or for demand."""
    keys = {role: {*map(name_key, names.split())} for role, names in family_of("links").items()}
    others = set().union(*keys.values()) - keys["links"] - keys["turns"] - keys["nodes"]
    return {ours: theirs for ours, theirs in columns.items() if name_key(str(ours)) not in others}


def _beside(source: Any, name: str) -> Path | None:
    """Return another table of the GMNS data set that `source` belongs to."""
    return file if is_path(source) and (file := Path(source).parent / name).is_file() else None


def _configured(*sources: Any) -> bool | None:
    """Return whether the configuration of a GMNS data set says that it is in degrees."""
    for file in filter(None, (_beside(source, "config.csv") for source in sources)):
        if (table := Table(file, "config")).has("crs"):
            return is_geographic(next(iter(table.texts("crs", 1)), None))
    return None


def _with_degrees(network: Network, degrees: bool | None) -> Network:
    assert network.coordinates is not None
    if degrees and (beyond := (np.abs(network.coordinates) > [360, 90]).any(axis=1)).any():
        node, (x, y) = network.labels("node")[beyond.argmax()], network.coordinates[beyond.argmax()]
        raise InputError(
            f"The coordinates are said to be in degrees, but node {node!r} is at {x:g}, {y:g}. Put "
            "the longitude first; or if they are planar, give --crs planar (crs= in Python)."
        )
    return replace(network, degrees=degrees)


def _with_shapes(network: Network, table: Table, links: LinkRows, shapes: Any) -> Network:
    """Return the network with its links' geometry. A fault in that matters only if it is used."""
    try:
        if (lines := _lines_by_row(table, links, shapes)) is None or not len(lines.points):
            return network
        drawn = np.zeros(links.read.n_rows, int)
        if table.has("dir_flag"):
            drawn = read_flags(table, "dir_flag", 0, signed=True)
        lines = lines.take(links.rows, (drawn[links.rows] < 0) != links.backwards)
        return with_lines(network, lines, drawn[links.rows] != 0)
    except InputError as error:
        return replace(network, unreadable=network.unreadable | {"geometry": str(error)})


def _lines_by_row(table: Table, links: LinkRows, shapes: Any) -> Lines | None:
    """Return each row's own geometry, or else that of its geometry_id."""
    name, n_rows = first_of(table, GEOMETRY), links.read.n_rows
    own = parse_lines(table, links.read, name) if name else None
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


def _filled(network: Network, fill: Mapping[str, Any]) -> Network:
    for name, value in fill.items():
        name = attribute_name(network, name)
        if name in network.unreadable:
            raise InputError(network.unreadable[name])
        for owner in network.link_attributes, network.turn_attributes:
            if name not in owner:
                continue
            if (old := owner[name]).dtype.kind == "U":
                owner[name] = np.where(is_blank(old), str(value), old)
                continue
            try:
                owner[name] = np.where(np.isfinite(old), old, float(value))
            except ValueError as error:
                raise InputError(f"{name} holds numbers; {value!r} cannot fill it.") from error
    return network
