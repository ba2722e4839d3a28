"""What GIS tools exchange: coordinate systems, well-known text, GeoJSON and OSMnx graphs."""

import json
import math
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ulterior.core.arrays import offsets_of
from ulterior.core.errors import InputError, UlteriorWarning
from ulterior.core.files import FilePath, replacing
from ulterior.core.frames import columns_of, is_frame, is_pandas, plain_array, same_rows
from ulterior.core.text import name_key
from ulterior.io.routes.columns import set_aside_signed
from ulterior.io.tables.records import Records
from ulterior.io.tables.sources import reading
from ulterior.io.tables.table import Table
from ulterior.model.checking.alignment import by_label
from ulterior.model.labels import label_array, label_key
from ulterior.routes.geometry import Lines, link_lines, with_lines
from ulterior.routes.network import Attribute, Network, as_attribute
from ulterior.routes.trips import Trips

_WKT = re.compile(
    r"(?:SRID=\d+;)?(?:MULTI)?(LINESTRING|POINT)\s*[ZM]*\s*(?:EMPTY|\((.*)\))",
    re.IGNORECASE | re.DOTALL,
)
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


def parse_lines(table: Table, read: Records, name: str, kind: str = "LINESTRING") -> Lines:
    """Return a line for each row, which is empty for a blank cell."""
    cells, shapes = table.texts(name), []
    for row in range(read.n_rows):
        try:
            shapes.append(_points_of(cells[read.record(row)], kind))
        except InputError as error:
            raise read.fault(row, f"{table.header(name)} {error}") from error
    return _lines_of(shapes)


def _lines_of(shapes: Sequence[Sequence[float]]) -> Lines:
    """Return lines from what `_points_of` gives."""
    lengths = np.array([len(shape) // 2 for shape in shapes])
    numbers = np.array([number for shape in shapes for number in shape], np.float64)
    return Lines(offsets_of(lengths), numbers.reshape(-1, 2))


def _points_of(shape: Any, kind: str = "LINESTRING") -> list[float]:
    """Return x and y of each point in turn, from text or from an object such as Shapely's."""
    try:
        if hasattr(shape, "coords"):
            points = list(shape.coords)
        elif not (text := "" if shape is None else str(shape).strip()):
            return []
        elif text.startswith("{"):
            points = _flattened(json.loads(text)["coordinates"])
        elif (found := _WKT.fullmatch(text)) and found[1].upper() == kind:
            body = (found[2] or "").replace("(", "").replace(")", "")
            points = [point.split() for point in body.split(",") if body]
        else:
            raise ValueError
        if len(points) == 1 and kind != "POINT":
            raise ValueError
        return [float(point[axis]) for point in points for axis in (0, 1)]
    except (ValueError, LookupError, TypeError, NotImplementedError) as error:
        raise InputError(f"is {str(shape)[:40]!r}; give a {kind} in well-known text.") from error


def _flattened(coordinates: list[Any]) -> list[Any]:
    if coordinates and not isinstance(coordinates[0], list):
        return [coordinates]
    return [point for part in coordinates for point in _flattened(part)]


def read_geojson(path: Path, key: str) -> tuple[dict[str, list[str]], str]:
    """Return a column for each property and for the geometry; and the coordinate system.

    Features that have no id of any kind are numbered from 1, under `key`.
    """
    with reading(str(path)):
        content = path.read_bytes()
    try:
        collection = json.loads(content)
        features = collection["features"]
        rows = [
            {k: v for k, v in each.items() if k in ("id", "geometry")} | (each["properties"] or {})
            for each in features
        ]
        crs = collection["crs"]["properties"]["name"] if collection.get("crs") else "degrees"
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise InputError(f"{path} is not a GeoJSON collection of features ({error}).") from error

    def text(cell: Any) -> str:
        return "" if cell is None else cell if isinstance(cell, str) else json.dumps(cell)

    names = dict.fromkeys(name for row in rows for name in row)
    table = {name: [text(row.get(name)) for row in rows] for name in names}
    numbers = [str(number) for number in range(1, len(rows) + 1)]
    ids = [[*map(label_key, table[n])] for n in names if name_key(n) in ("id", "fid", "objectid")]
    if name_key(key) not in map(name_key, names) and all(column == numbers for column in ids):
        table[key] = numbers
    return table, crs


def write_geojson(
    shapes: Network | Trips, path: FilePath, properties: Mapping[str, Any] | None = None
) -> None:
    """Write a line for each trip, or for each link, with columns of `properties`.

    Trips carry their own columns. For a network, a `link_id` column says which links to write.
    """
    given: Any = {} if properties is None else properties
    columns = dict(columns_of(given) if is_frame(given) else given)
    if isinstance(shapes, Trips):
        own = {name: shapes.column(name) for name in shapes.columns}
        columns = {name: shapes.in_order(name, values) for name, values in columns.items()}
        network, columns = shapes.network, {"trip_id": shapes.ids} | own | columns
        chains = np.split(shapes.links, shapes.start[1:-1])
    else:
        network, links = shapes, columns.get("link_id", shapes.links.values)
        if is_pandas(links):
            columns = dict(zip(columns, map(plain_array, same_rows(columns)), strict=True))
        axes = {"link": plain_array(links := columns.get("link_id", links)).tolist()}
        columns = {"link_id": links} | columns
        columns = {
            n: plain_array(v if n == "link_id" else by_label(n, v, axes))
            for n, v in columns.items()
        }
        chains = list(network.indices("link", columns["link_id"])[:, None])
    if any(len(values) != len(chains) for values in columns.values()):
        raise InputError(f"Every property needs {len(chains):,} values, one for each line.")
    with replacing(path) as draft, draft.open("w", encoding="utf-8") as file:
        file.write('{"type": "FeatureCollection", "features": [')
        for index, feature in enumerate(_features(network, chains, columns)):
            file.write(",\n"[index == 0 :] + json.dumps(feature, ensure_ascii=False))
        file.write("\n]}\n")


def _features(
    network: Network, chains: Any, columns: Mapping[str, Any]
) -> Iterator[dict[str, Any]]:
    offsets, coordinates = link_lines(network, "A map")
    if not network.degrees:
        message = "The coordinates are not known to be degrees; tell the map their projection."
        warnings.warn(message, UlteriorWarning, stacklevel=3)
    start, points = offsets.tolist(), coordinates.tolist()
    rows = zip(*(values.tolist() for values in columns.values()), strict=True)
    for chain, row in zip(chains, rows, strict=True):
        line = [points[start[chain[0]]]]
        for link in chain.tolist():
            line += points[start[link] + 1 : start[link + 1]]
        cells = [None if isinstance(v, float) and not math.isfinite(v) else v for v in row]
        yield {
            "type": "Feature",
            "geometry": {"type": "LineString", "coordinates": line},
            "properties": dict(zip(columns, cells, strict=True)),
        }


def from_networkx(graph: Any) -> Network:
    """Return a graph's edges as links labelled "u-v", or "u-v-key" in a multigraph.

    An undirected edge gives a link each way. The nodes' `x` and `y` are their coordinates, in
    the graph's `crs`, and an edge's `geometry` is its shape.
    """
    directed = graph if graph.is_directed() else graph.to_directed(as_view=True)
    edges = list(directed.edges(data=True, **{"keys": True} if graph.is_multigraph() else {}))
    if not edges:
        raise InputError("The graph has no edges.")
    labels = dict(zip(graph.nodes, label_array(graph.nodes).tolist(), strict=True))
    tails, heads = ([labels[edge[end]] for edge in edges] for end in (0, 1))
    links = ["-".join(map(str, edge[:-1])) for edge in edges]
    attributes, unreadable = {}, {}
    for name in dict.fromkeys(name for edge in edges for name in edge[-1] if name != "geometry"):
        try:
            attributes[str(name)] = _attribute(name, links, [edge[-1].get(name) for edge in edges])
        except InputError as error:
            unreadable[str(name)] = str(error)
    if directed is not graph:
        unreadable |= set_aside_signed(attributes, list(attributes))
    network = replace(Network.of(tails, heads, attributes, links=links), unreadable=unreadable)

    nodes = {labels[node]: at for node, at in graph.nodes(data=True)}
    for axes, crs in [(("x", "y"), graph.graph.get("crs")), (("lon", "lat"), "degrees")]:
        points = [[nodes[label].get(axis) for axis in axes] for label in network.labels("node")]
        if not np.isnan(coordinates := np.array(points, np.float64)).all():
            network = replace(network, coordinates=coordinates, degrees=is_geographic(crs))
            break
    shapes = []
    for link, edge in zip(links, edges, strict=True):
        try:
            shapes.append(_points_of(edge[-1].get("geometry")))
        except InputError as error:
            raise InputError(f"The geometry of edge {link!r} {error}") from error
    if not any(shapes):
        return network
    return with_lines(network, _lines_of(shapes), np.full(len(links), directed is graph))


def _attribute(name: str, links: list[str], values: list[Any]) -> Attribute:
    """Return numbers, which OpenStreetMap often writes as text; or else text."""
    cells = np.array([_merged(value) for value in values], object)
    column = as_attribute(cells)
    if column.dtype.kind != "U":
        return column
    is_number = {
        text: as_attribute(np.array([text], object)).dtype.kind != "U" for text in set(column)
    }
    words = [index for index, text in enumerate(column) if text and not is_number[text]]
    if 2 * len(words) < np.count_nonzero(column != ""):
        raise InputError(
            f"{name} is a number for most links, but {values[words[0]]!r} for {links[words[0]]!r}. "
            "Give each edge one number."
        )
    return column


def _merged(value: Any) -> Any:
    """OSMnx lists the values of the ways that it joined into one edge, in no set order."""
    is_several = isinstance(value, list | set | tuple)
    return "|".join(sorted(set(map(str, value)))) if is_several else value
