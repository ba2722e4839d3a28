"""Reads the TNTP files in which traffic assignment test networks are published."""

import math
import re
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ulterior.core.errors import InputError
from ulterior.core.types import Bools, Floats
from ulterior.io.tables.sources import reading
from ulterior.routes.network import Network

_LINK_COLUMNS = (
    *("init_node", "term_node", "capacity", "length", "free_flow_time"),
    *("b", "power", "speed", "toll", "link_type"),
)
_SPELLINGS = {
    "init_node": r"(init|tail|from)(_node)?",
    "term_node": r"(term|head|to)(_node)?",
    "free_flow_time": r"fftt|fft",
    "b": r"alpha",
    "power": r"beta",
    "speed": r"speed_limit|ff_speed",
    "link_type": r"type",
}
_PHRASE = r"\w+ node|free flow time|speed limit|(?:ff|critical) speed|link type|\S+"
_ENTRY = re.compile(r"\s*(\d+)\s*[:,]\s*(\d*\.?\d*(?:[eE][-+]?\d+)?(?<=[\d.]))\s*")
_TOLERANCE_OF_TOTAL = 1e-4


class _File(NamedTuple):
    """The numbers among the metadata, and each line of data or comment with its number."""

    path: Path
    metadata: dict[str, float]
    lines: list[tuple[int, str]]

    def fault(self, number: int, message: str) -> InputError:
        return InputError(f"{self.path}, line {number}: {message}")


def read_tntp_links(path: Path) -> Network:
    """Return the network, or the flows, with links labelled from 1 and the header's attributes."""
    file = _open(path)
    columns = _columns(file, _LINK_COLUMNS)
    n_links = len(columns["init_node"])
    if n_links != (stated := file.metadata.get("NUMBER OF LINKS", n_links)):
        raise InputError(f"{path} says that it has {stated:,.0f} links, but has {n_links:,}.")
    tails, heads = (columns.pop(end).astype(np.int64) for end in _LINK_COLUMNS[:2])
    network = Network.of(tails, heads, columns, links=np.arange(1, n_links + 1))
    nodes = network.labels("node").values
    is_zone = (nodes >= 1) & (nodes <= file.metadata.get("NUMBER OF ZONES", 0))
    centroids = (nodes < file.metadata.get("FIRST THRU NODE", 0)) | is_zone & _dead_ends(network)
    zones = np.where(is_zone, nodes.astype(str), "") if is_zone.any() else None
    return replace(network, centroids=centroids, zones=zones)


def _dead_ends(network: Network) -> Bools:
    """Return the nodes with one neighbour. To pass through one is only to go there and back."""
    ends = np.array(network.link_ends("A zone"))
    return np.asarray(np.bincount(np.unique(np.hstack([ends, ends[::-1]]), axis=1)[0]) == 1)


def read_tntp_nodes(path: Path) -> dict[str, Floats]:
    """Return the column node_id, and the others by their headers: x and y, as a rule."""
    columns = _columns(_open(path), ("node", "x", "y"))
    return {"node_id": columns.pop("node")} | columns


def read_tntp_demand(path: Path) -> dict[str, list[str]]:
    """Return the columns origin_node, destination_node and demand."""
    file, origin, rows = _open(path), None, []
    for number, line in file.lines:
        if line.lstrip().startswith("~"):
            continue
        if heading := re.match(r"(?i)\s*origin\s+(\d+)", line):
            origin, line = heading[1], line[heading.end() :]
        for entry in filter(str.strip, line.split(";")):
            if (pair := _ENTRY.fullmatch(entry)) is None or origin is None:
                why = f"{entry.strip()[:40]!r} is not 'destination : demand' below an 'Origin'."
                raise file.fault(number, why)
            rows.append((origin, pair[1], pair[2]))
    if not rows:
        raise InputError(f"{path} lists no demand under any 'Origin'.")
    total = sum(float(row[2]) for row in rows)
    stated = file.metadata.get("TOTAL OD FLOW", total)
    if not math.isclose(total, stated, rel_tol=_TOLERANCE_OF_TOTAL, abs_tol=0.5):
        raise InputError(
            f"{path} says that its total is {stated:,.10g}, but lists {total:,.10g}. If no part of "
            "it is missing, correct or remove <TOTAL OD FLOW>."
        )
    headers = "origin_node", "destination_node", "demand"
    return dict(zip(headers, map(list, zip(*rows, strict=True)), strict=True))


def _open(path: Path) -> _File:
    with reading(str(path)):
        text = path.read_text("utf-8-sig", errors="replace")
    stated = re.findall(r"<(.+?)>[ \t]*(\d+\.?\d*(?:[eE]\+?\d+)?)", text)
    lines = enumerate(text.replace("<ORIGINAL HEADER>", "").splitlines(), 1)
    kept = [(number, line) for number, line in lines if line.strip(" \t;")[:1] not in ("", "<")]
    return _File(path, {key.upper(): float(value) for key, value in stated}, kept)


def _names(header: str) -> list[str]:
    """Return a header's names without their units, and in the usual spelling."""
    text = re.sub(r"\(.*?\)|[~;]", "", header).strip().lower()
    cells = text.split("\t") if "\t" in text else re.findall(_PHRASE, text)
    names = ["_".join(cell.split()) for cell in cells if cell.strip()]
    return [next((k for k, v in _SPELLINGS.items() if re.fullmatch(v, n)), n) for n in names]


def _columns(file: _File, standard: tuple[str, ...]) -> dict[str, Floats]:
    """Return the columns by the last header above the rows; with none, in the standard order."""
    is_row = [bool(re.match(r"\s*[-+.\d]", line)) for _, line in file.lines]
    if not any(is_row):
        raise InputError(f"{file.path} has no rows.")
    top = is_row.index(True)
    rows = [(number, line) for number, line in file.lines[top:] if line.lstrip()[0] != "~"]
    width = max(len(line.replace(";", " ").split()) for _, line in rows[:20])
    names, n_keys = list(standard[:width]), 1 + (standard == _LINK_COLUMNS)
    for number, line in file.lines[:top]:
        header = [name.removesuffix("_id") for name in _names(line)]
        if tuple(header[:n_keys]) == standard[:n_keys]:
            is_partial = len(header) < width and tuple(header) == standard[: len(header)]
            names = list(standard[:width]) if is_partial else header
        elif line.lstrip()[0] != "~" and not file.metadata.get("NUMBER OF LINKS"):
            raise file.fault(number, f"this is not a header that begins with {standard[0]}.")
    if len(set(names)) < max(len(names), n_keys):
        raise InputError(f"{file.path} needs a header that names each of its columns once.")
    table = np.array([_cells(file, number, line, len(names), n_keys) for number, line in rows])
    return dict(zip(names, table.T, strict=True))


def _cells(file: _File, number: int, line: str, width: int, n_keys: int) -> list[float]:
    cells = line.replace(";", " ").split()
    if len(cells) < width:  # Only the tabs show where a cell is blank.
        tabbed = line.lstrip().rstrip(" ;").split("\t")
        cells = tabbed[:width] if len(tabbed) - line.rstrip(" ;").endswith("\t") == width else cells
    if len(cells) != width:
        raise file.fault(number, f"there are {len(cells)} cells, for {width} columns.")
    try:
        return [*map(int, cells[:n_keys]), *(float(c.strip() or "nan") for c in cells[n_keys:])]
    except ValueError as error:
        raise file.fault(number, f"{error}.") from error
