"""Opens a GIS file or a GeoDataFrame as columns, shapes and a coordinate system."""

import json
import warnings
import zipfile
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ulterior.core.database import connect
from ulterior.core.errors import InputError, UlteriorWarning
from ulterior.core.extras import geo
from ulterior.core.frames import columns_with_index, plain_array
from ulterior.core.text import listing, name_key
from ulterior.io.routes.gis import CENTRE, Shapes, from_shapely, shapes_of
from ulterior.io.tables.parquet import geo_note, open_parquet
from ulterior.io.tables.sources import is_path, reading
from ulterior.routes.crs import System, system_of

# GDAL goes by a file's contents, and some of its other formats point to remote data.
_BEGINNINGS = {".shp": b"\0\0\x27\x0a", ".gpkg": b"SQLite format 3", ".fgb": b"fgb"}
_USUAL_NAMES = {
    "LINESTRING": ("links", "link", "edges", "roads", "streets"),
    "POINT": ("nodes", "node"),
    CENTRE: ("zones", "zone", "taz"),
}


@dataclass(frozen=True)
class Layer:
    """A row for each feature of a map.

    Attributes:
        name: Its name in messages.
        ids: The features' own ids, if the format has them.
    """

    name: str
    columns: dict[str, NDArray[Any]]
    shapes: Shapes
    system: System
    ids: NDArray[Any] | None = None


def has_layers(path: Path) -> bool:
    return path.suffix.lower() in (".gpkg", ".zip")


def open_layer(source: Any, kind: str = "LINESTRING", layer: str | None = None) -> Layer | None:
    """Return a map's lines, or its points; None if `source` is no map."""
    suffix = Path(source).suffix.lower() if is_path(source) else ""
    with reading(str(source) if suffix else "the map"):
        if suffix in _BEGINNINGS or suffix == ".zip":
            return _by_gdal(Path(source), kind, layer)
        if suffix in (".geojson", ".json"):
            return _from_geojson(Path(source), kind)
        if suffix in (".parquet", ".geoparquet", ".pq") and Path(source).is_file():
            return _from_geoparquet(Path(source), kind)
    return _from_geopandas(source, kind) if hasattr(type(source), "crs") else None


def _chosen(path: Path, names: list[str], kind: str, layer: str | None) -> str:
    """Return the layer that is asked for, or the only one, or the one with the usual name."""
    keys = [name_key(PurePosixPath(name).stem if "." in name else name) for name in names]
    wanted = _USUAL_NAMES[kind] if layer is None else (name_key(layer),)
    found = [n for n, key in zip(names, keys, strict=True) if key in wanted or n == layer]
    if len(found := names if layer is None and len(names) == 1 else found) == 1:
        return found[0]
    what = {"POINT": "points", CENTRE: "shapes"}.get(kind, "lines")
    if not names:
        is_zip = path.suffix.lower() == ".zip"
        raise InputError(f"{path} holds no layer of {what}." + " Unpack it." * is_zip)
    way = (
        "Name one: --layer NAME (layer= in Python)" if what == "lines" else "Save that layer alone"
    )
    raise InputError(f"{path} has {what} in {listing(map(repr, names), 12)}. {way}.")


def _datasets(path: Path) -> dict[str, str]:
    """Return GDAL's name for the file, or for each GIS file in a zip archive."""
    if path.suffix.lower() != ".zip":
        with path.open("rb") as file:
            found = {path.name: (str(path.absolute()), file.read(16))}
    else:
        with zipfile.ZipFile(path) as archive:
            found = {
                name: (f"/vsizip/{{{path.absolute()}}}/{name}", archive.open(name).read(16))
                for name in archive.namelist()
                if Path(name).suffix.lower() in _BEGINNINGS and not Path(name).name.startswith(".")
            }
    for name, (_, start) in found.items():
        if not start.startswith(_BEGINNINGS[suffix := Path(name).suffix.lower()]):
            raise InputError(f"Cannot read {path}: {name} is damaged, or is no {suffix} file.")
    return {name: dataset for name, (dataset, _) in found.items()}


def _by_gdal(path: Path, kind: str, layer: str | None) -> Layer:
    pyogrio, shapely = (geo(module, f"Reading {path.name}") for module in ("pyogrio", "shapely"))
    try:
        layers = {
            name if file.lower().endswith(".gpkg") else file: (dataset, name)
            for file, dataset in _datasets(path).items()
            for name, shape in pyogrio.list_layers(dataset)
            if shape and (kind in shape.upper() or "Curve" in shape or shape == "Unknown")
        }
        dataset, name = layers[_chosen(path, list(layers), kind, layer)]
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Measured .* geometry")
            about, ids, shapes, columns = pyogrio.raw.read(
                dataset, name, force_2d=True, return_fids=True, datetime_as_string=True
            )
    except (pyogrio.errors.DataSourceError, pyogrio.errors.DataLayerError) as error:
        if ".shx" in str(error):
            raise InputError(f"{path} needs its .shx and .dbf files beside it.") from error
        raise InputError(f"Cannot read {path}: {error}") from error
    except (zipfile.BadZipFile, UnicodeDecodeError) as error:
        raise InputError(f"Cannot read {path}: {error}.") from error
    if path.suffix.lower() == ".shp" and not len(columns):
        warnings.warn(f"{path} has no .dbf file of attributes.", UlteriorWarning, stacklevel=1)
    named = dict(zip(about["fields"].tolist(), columns, strict=True))
    found = from_shapely(shapely.from_wkb(shapes, on_invalid="ignore"), kind)
    return Layer(str(path), named, found, system_of(about["crs"]), ids)


def _from_geopandas(frame: Any, kind: str) -> Layer:
    table = frame.to_frame() if frame.ndim == 1 else frame
    columns = {
        header: plain_array(values)
        for header, values in columns_with_index(table)
        if str(values.dtype) != "geometry"
    }
    ids = frame.index.to_numpy() if frame.index.nlevels == 1 and frame.index.is_unique else None
    shapes = from_shapely(frame.geometry.array, kind)
    return Layer("the GeoDataFrame", columns, shapes, system_of(frame.crs), ids)


def _from_geoparquet(path: Path, kind: str) -> Layer | None:
    """DuckDB gives its geometry as well-known text."""
    with connect() as connection:
        if (note := geo_note(connection, path)) is None:
            return None
        opened, drawn = open_parquet(connection, path), note["primary_column"]
        cells = (
            f"#{at + 1}{'::VARCHAR' * (str(of) not in ('BIGINT', 'INTEGER', 'DOUBLE'))} AS c{at}"
            for at, of in enumerate(opened.rows.types)
        )
        fetched = opened.rows.project(", ".join(cells)).fetchnumpy().values()
    columns = dict(zip(opened.headers or (), map(plain_array, fetched), strict=True))
    shapes = shapes_of(columns[drawn].tolist(), lambda row: f"{path}, row {row + 1}: {drawn}", kind)
    crs = note["columns"][drawn].get("crs", "degrees")
    if isinstance(crs, dict):
        crs = "{authority}:{code}".format(**crs["id"]) if "id" in crs else json.dumps(crs)
    columns = {name: values for name, values in columns.items() if name not in note["columns"]}
    return Layer(str(path), columns, shapes, system_of(crs), columns.pop("__index_level_0__", None))


def _from_geojson(path: Path, kind: str) -> Layer:
    """Features that have no ids are numbered from 1."""
    try:
        collection = json.loads(path.read_bytes())
        features = collection["features"]
        rows = [
            {k: v for k, v in each.items() if k == "id"} | (each.get("properties") or {})
            for each in features
        ]
        drawn = [each.get("geometry") or {} for each in features]
        drawn = [each if kind in each.get("type", "").upper() else None for each in drawn]
        drawn = [None if _is_one_point(each) else each for each in drawn]
        crs = collection["crs"]["properties"]["name"] if collection.get("crs") else "degrees"
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise InputError(f"{path} is not a GeoJSON collection of features ({error}).") from error

    def text(cell: Any) -> str:
        return "" if cell is None else cell if isinstance(cell, str) else json.dumps(cell)

    names = dict.fromkeys(name for row in rows for name in row)
    columns = {name: np.array([text(row.get(name)) for row in rows], object) for name in names}
    shapes = shapes_of(drawn, lambda row: f"{path}, feature {row + 1}: its geometry", kind)
    has_ids = "id" in columns and len({*columns["id"]} - {""}) == len(rows)
    ids = columns["id"] if has_ids else np.arange(1, len(rows) + 1)
    return Layer(str(path), columns, shapes, system_of(crs), ids)


def _is_one_point(shape: Any) -> bool:
    return bool(shape and shape["type"] == "LineString" and len(shape["coordinates"]) == 1)
