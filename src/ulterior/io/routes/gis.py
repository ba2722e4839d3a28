"""Shapes as GIS tools exchange them: well-known text, Shapely's objects and GeoJSON."""

import json
import math
import re
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ulterior.core.arrays import offsets_of, segment_of
from ulterior.core.errors import InputError, UlteriorWarning
from ulterior.core.extras import geo
from ulterior.core.files import FilePath, replacing
from ulterior.core.frames import columns_of, is_frame, is_pandas, plain_array, same_rows
from ulterior.core.types import Ints
from ulterior.io.tables.records import Records
from ulterior.io.tables.table import Table
from ulterior.model.checking.alignment import by_label
from ulterior.routes.crs import reprojected
from ulterior.routes.geometry import Lines, link_lines
from ulterior.routes.network import Network
from ulterior.routes.traffic.assignment import Assignment
from ulterior.routes.trips import Trips

_WKT = re.compile(
    r"(?:SRID=\d+;)?(?:MULTI)?(LINESTRING|POINT)\s*[ZM]*\s*(?:EMPTY|\((.*)\))",
    re.IGNORECASE | re.DOTALL,
)
_DECIMALS = 8  # Of a degree: a millimetre.

CENTRE = ""
"""The `kind` that takes a shape of any kind, as the point at its centre of area."""


class Shapes(NamedTuple):
    """Row n of a table has the `parts` from `start[n]` to `start[n + 1]`, or none."""

    start: Ints
    parts: Lines

    def lines(self) -> Lines:
        """Return a line for each row, with its parts end to end."""
        return Lines(self.parts.start[self.start], self.parts.points)

    def rows(self) -> Ints:
        """Return each part's row."""
        return segment_of(self.start)


def from_shapely(geometries: Any, kind: str = "LINESTRING") -> Shapes:
    """Return an array of Shapely's objects. One that is not of this `kind` has no parts."""
    shapely = geo("shapely", "Reading a map")
    geometries = np.array(geometries, object)
    if kind == CENTRE:
        geometries, kind = shapely.centroid(geometries), "POINT"
    several = shapely.get_num_geometries(geometries) > 1
    if kind == "LINESTRING":  # Parts are stored in any order.
        geometries[several] = shapely.line_merge(geometries[several], directed=True)
    parts, rows = shapely.get_parts(geometries, return_index=True)
    kept = (shapely.get_type_id(parts) == shapely.GeometryType[kind]) & ~shapely.is_empty(parts)
    parts, counts = parts[kept], np.bincount(rows[kept], minlength=len(geometries))
    start = offsets_of(shapely.get_num_coordinates(parts))
    return Shapes(offsets_of(counts), Lines(start, shapely.get_coordinates(parts)))


def parse_lines(table: Table, read: Records, name: str, kind: str = "LINESTRING") -> Lines:
    """Return a line for each row, which is empty for a blank cell."""
    texts = table.texts(name)
    cells = [texts[read.record(row)] for row in range(read.n_rows)]
    return shapes_of(cells, lambda row: f"{read.place(row)}: {table.header(name)}", kind).lines()


def shapes_of(
    cells: Sequence[Any], place: Callable[[int], str], kind: str = "LINESTRING"
) -> Shapes:
    """Return shapes from well-known text, GeoJSON or objects. `place` names a row in an error."""
    if kind == CENTRE:
        shapely = geo("shapely", "Reading a map")
        readers = [shapely.from_geojson if isinstance(c, dict) else shapely.from_wkt for c in cells]
        texts = [json.dumps(cell) if isinstance(cell, dict) else cell for cell in cells]
        return from_shapely([by(t, "ignore") for by, t in zip(readers, texts, strict=True)], kind)
    counts, lengths, numbers = [], [], []
    for row, cell in enumerate(cells):
        try:
            counts.append(len(parts := _parts_of(cell, kind)))
            for part in parts:
                if len(part) == 1 and kind != "POINT":
                    raise ValueError
                lengths.append(len(part))
                numbers += [float(point[axis]) for point in part for axis in (0, 1)]
        except (ValueError, LookupError, TypeError, NotImplementedError) as error:
            fault = f"{place(row)} is {str(cell)[:40]!r}; give a {kind} in well-known text."
            raise InputError(fault) from error
    points = np.array(numbers, np.float64).reshape(-1, 2)
    start, part_start = (offsets_of(np.array(each, np.int64)) for each in (counts, lengths))
    return Shapes(start, Lines(part_start, points))


def _parts_of(shape: Any, kind: str) -> list[Any]:
    if hasattr(shape, "geoms"):
        return [list(part.coords) for part in shape.geoms]
    if hasattr(shape, "coords"):
        return [points] if (points := list(shape.coords)) else []
    if isinstance(shape, dict):
        parts = shape["coordinates"]
        while parts and not (isinstance(parts[0], list) and isinstance(parts[0][0], list)):
            parts = [parts]
        return list(parts)
    if not (text := "" if shape is None else str(shape).strip()):
        return []
    if text.startswith("{"):
        return _parts_of(json.loads(text), kind)
    if not ((found := _WKT.fullmatch(text)) and found[1].upper() == kind):
        raise ValueError
    bodies = (body.strip("(), \n") for body in (found[2] or "").split(")"))
    return [[point.split() for point in body.split(",")] for body in bodies if body]


def write_geojson(
    shapes: Network | Trips | Assignment,
    path: FilePath,
    properties: Mapping[str, Any] | None = None,
) -> None:
    """Write a line for each trip, or for each link, with columns of `properties`.

    Trips carry their own columns. For a network, a `link_id` column says which links to write.
    An assignment's links carry its flows, and any delays.
    """
    given: Any = {} if properties is None else properties
    columns: dict[str, Any] = dict(columns_of(given) if is_frame(given) else given)
    if isinstance(shapes, Assignment):
        columns = shapes.links | columns
        shapes = shapes.network
    if not isinstance(shapes, Network | Trips):
        raise InputError(
            f"Give a network, trips or an assignment to draw, not a {type(shapes).__name__}. For "
            "flows, give their network and then properties=flows.links."
        )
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
    if network.crs:  # GeoJSON is always in WGS 84.
        coordinates = reprojected(coordinates, network.crs, None).round(_DECIMALS)
    elif not network.degrees:
        message = (
            "The coordinates are not known to be degrees, so a GIS will misplace this map. Give "
            "the network's --crs, such as EPSG:32632, with the geo extra installed."
        )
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
