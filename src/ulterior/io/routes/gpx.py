"""Reads GPX files (versions 1.0 and 1.1) as a table of fixes."""

import gzip
import zlib
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np

from ulterior.core.errors import InputError
from ulterior.io.tables.sources import is_path, reading

_SUFFIXES = ".gpx", ".gpx.gz"


def gpx_files(source: Any) -> dict[str, Path]:
    """Return a GPX file, or those in a folder and below it, by name. Anything else has none."""
    if not is_path(source):
        return {}
    path = Path(source)
    files = {f.relative_to(path): f for f in path.rglob("*")} if path.is_dir() else {}
    return {
        name.as_posix()[: name.as_posix().lower().rindex(".gpx")]: file
        for name, file in sorted((files or {Path(path.name): path}).items())
        if name.name.lower().endswith(_SUFFIXES) and not name.name.startswith(".")
    }


def gpx_table(files: dict[str, Path]) -> tuple[dict[str, Any], dict[str, int]]:
    """Return trip_id, name, type, time, lon and lat; and the points that are left out.

    Each track is a trace, called after its file, and numbered if the file has several. A file with
    no tracks gives its routes.
    """
    traces, lengths, fixes, n_waypoints = [], [], [], 0
    for name, file in files.items():
        root = _parsed(file)
        own = root.tag.removesuffix("gpx")  # Its namespace.
        found = [(each, list(each.iter(f"{own}trkpt"))) for each in root.iterfind(f"{own}trk")]
        if not any(points for _, points in found):
            found = [(each, each.findall(f"{own}rtept")) for each in root.iterfind(f"{own}rte")]
        n_waypoints += len(root.findall(f"{own}wpt"))
        for number, (track, points) in enumerate(found, 1):
            label = name if len(found) == 1 else f"{name}-{number}"
            traces.append([label, *(track.findtext(own + tag, "") for tag in ("name", "type"))])
            lengths.append(len(points))
            time = f"{own}time"
            fixes += [(p.findtext(time, ""), p.get("lon", ""), p.get("lat", "")) for p in points]
    if not fixes:
        raise InputError(f"{next(iter(files.values()))} holds no track and no route.")
    cells = [*np.repeat(np.array(traces, object), lengths, axis=0).T, *np.array(fixes, object).T]
    table = dict(zip(("trip_id", "name", "type", "time", "lon", "lat"), cells, strict=True))
    if not any(table["time"]):
        del table["time"]
    return table, {"waypoint": n_waypoints}


def _parsed(file: Path) -> ElementTree.Element:
    with reading(str(file)):
        content = file.read_bytes()
    try:
        content = gzip.decompress(content) if file.suffix.lower() == ".gz" else content
        root = ElementTree.fromstring(content.lstrip())
    except (ElementTree.ParseError, gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{file} is damaged, or is not a GPX file ({error}).") from error
    if not root.tag.endswith("gpx"):
        raise InputError(f"{file} is XML, but not GPX.")
    return root
