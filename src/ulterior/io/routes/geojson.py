"""Writes links and routes as GeoJSON, for any map, and reads links and nodes from it."""

import json
import math
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ulterior.core.errors import InputError
from ulterior.core.files import FilePath, replacing
from ulterior.core.frames import columns_of, is_frame, is_pandas, plain_array, same_rows
from ulterior.core.text import name_key
from ulterior.io.tables.sources import is_path
from ulterior.model.checking.alignment import by_label
from ulterior.model.labels import label_key
from ulterior.routes.geometry import link_lines
from ulterior.routes.network import Network
from ulterior.routes.trips import Trips


def is_geojson(source: Any) -> bool:
    return is_path(source) and Path(source).suffix.lower() == ".geojson"


def read_geojson(path: Path, key: str) -> tuple[dict[str, list[str]], str]:
    """Return a column for each property and for the geometry; and the coordinate system.

    Features that have no id of any kind are numbered from 1, under `key`.
    """
    try:
        collection = json.loads(path.read_bytes())
        features = collection["features"]
        rows = [
            {k: v for k, v in each.items() if k in ("id", "geometry")} | (each["properties"] or {})
            for each in features
        ]
        crs = collection["crs"]["properties"]["name"] if collection.get("crs") else "degrees"
    except OSError as error:
        raise InputError(f"Cannot open {path}: {error.strerror}.") from error
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise InputError(f"{path} is not a GeoJSON collection of features ({error}).") from error

    def text(cell: Any) -> str:
        return "" if cell is None else cell if isinstance(cell, str) else json.dumps(cell)

    names = dict.fromkeys(name for row in rows for name in row)
    table = {name: [text(row.get(name)) for row in rows] for name in names}
    numbers = [str(number) for number in range(1, len(rows) + 1)]
    ids = [
        [*map(label_key, table[name])]
        for name in names
        if name_key(name) in ("id", "fid", "objectid")
    ]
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
        warnings.warn(message, stacklevel=3)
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
