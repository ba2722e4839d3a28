"""Reads the shapes of links, from well-known text or GeoJSON in a table's cells."""

import json
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from ulterior.core.arrays import offsets_of
from ulterior.core.errors import InputError
from ulterior.io.tables.records import Records
from ulterior.io.tables.table import Table
from ulterior.routes.geometry import Lines

_WKT = re.compile(
    r"(?:SRID=\d+;)?(?:MULTI)?(LINESTRING|POINT)\s*[ZM]*\s*(?:EMPTY|\((.*)\))",
    re.IGNORECASE | re.DOTALL,
)


def parse_lines(table: Table, read: Records, name: str, kind: str = "LINESTRING") -> Lines:
    """Return a line for each row, which is empty for a blank cell."""
    cells, shapes = table.texts(name), []
    for row in range(read.n_rows):
        try:
            shapes.append(points_of(cells[read.record(row)], kind))
        except InputError as error:
            raise read.fault(row, f"{table.header(name)} {error}") from error
    return lines_of(shapes)


def lines_of(shapes: Sequence[Sequence[float]]) -> Lines:
    """Return lines from what `points_of` gives."""
    lengths = np.array([len(shape) // 2 for shape in shapes])
    numbers = np.array([number for shape in shapes for number in shape], np.float64)
    return Lines(offsets_of(lengths), numbers.reshape(-1, 2))


def points_of(shape: Any, kind: str = "LINESTRING") -> list[float]:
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
