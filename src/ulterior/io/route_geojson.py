"""Writes links and routes as GeoJSON, for any map."""

import json
import math
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from ulterior.core.errors import InputError
from ulterior.core.files import FilePath, replacing
from ulterior.routes.geometry import in_degrees, link_lines
from ulterior.routes.network import Network
from ulterior.routes.trips import Trips


def write_geojson(
    shapes: Network | Trips, path: FilePath, properties: Mapping[str, Any] | None = None
) -> None:
    """Write a line for each trip, or for each link, with columns of `properties`.

    Trips carry their own columns. For a network, a `link_id` column says which links to write.
    """
    columns = {name: np.asarray(values) for name, values in (properties or {}).items()}
    if isinstance(shapes, Trips):
        own = {name: shapes.column(name) for name in shapes.columns}
        network, columns = shapes.network, {"trip_id": shapes.ids} | own | columns
        chains = np.split(shapes.links, shapes.start[1:-1])
    else:
        network, columns = shapes, {"link_id": shapes.links.values} | columns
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
    if not in_degrees(coordinates):
        message = "The coordinates are not longitude and latitude; tell the map their projection."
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
