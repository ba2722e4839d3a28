"""Reads the TNTP files in which traffic assignment test networks are published."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np

from ulterior.core.errors import InputError
from ulterior.core.types import Floats
from ulterior.io.sources import TableSource, is_path
from ulterior.routes.network import Network

# The format fixes the order of the columns; the files' own headers vary.
_LINK_COLUMNS = ("capacity", "length", "free_flow_time", "b", "power", "speed", "toll", "link_type")


def is_tntp(source: TableSource) -> bool:
    return is_path(source) and Path(source).suffix.lower() == ".tntp"


def read_tntp_links(path: Path) -> Network:
    """Return the network, with links labelled from 1. No route passes through a zone."""
    metadata, rows = _read(path, least_columns=2)
    if len(rows) != (stated := metadata.get("NUMBER OF LINKS", len(rows))):
        raise InputError(f"{path} says that it has {stated:,} links, but has {len(rows):,}.")
    tails, heads = rows[:, :2].T.astype(np.int64)
    attributes = dict(zip(_LINK_COLUMNS, rows[:, 2:].T, strict=False))
    network = Network.of(tails, heads, attributes, links=np.arange(1, len(rows) + 1))
    through = heads >= metadata.get("FIRST THRU NODE", 0)
    if through.all():
        return network
    return replace(network, given_turns=network.turns.compress(through[network.turns[0]], axis=1))


def read_tntp_nodes(path: Path) -> dict[str, Floats]:
    """Return the columns node_id, x and y."""
    return dict(zip(("node_id", "x", "y"), _read(path, least_columns=3)[1].T, strict=False))


def read_tntp_demand(path: Path) -> dict[str, list[str]]:
    """Return the columns origin_node, destination_node and demand."""
    _, *parts = re.split(r"(?i)origin\s+(\S+)", _text(path))
    rows = [
        (origin, destination, demand)
        for origin, entries in zip(parts[::2], parts[1::2], strict=True)
        for destination, demand in re.findall(r"([^\s;]+)\s*:\s*([^\s;]+)", entries)
    ]
    if not rows:
        raise InputError(f"{path} lists no demand under any 'Origin'.")
    headers = "origin_node", "destination_node", "demand"
    return dict(zip(headers, map(list, zip(*rows, strict=True)), strict=True))


def _text(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig", errors="replace")
    except OSError as error:
        raise InputError(f"Cannot open {path}: {error.strerror}.") from error


def _read(path: Path, least_columns: int) -> tuple[dict[str, int], Floats]:
    """Return the whole numbers among the metadata, and the rows."""
    text = _text(path)
    metadata = {key.upper(): int(value) for key, value in re.findall(r"<(.+?)>[ \t]*(\d+)", text)}
    rows: list[list[float]] = []
    for number, line in enumerate(text.splitlines(), 1):
        cells = line.replace(";", " ").split()
        if not cells or cells[0][0] in "<~" or (not rows and cells[0][0].isalpha()):
            continue
        try:
            rows.append([float(cell) for cell in cells])
        except ValueError as error:
            raise InputError(f"{path}, line {number}: {error}.") from error
        if len(cells) != (needed := max(len(rows[0]), least_columns)):
            raise InputError(f"{path}, line {number}: there are {len(cells)} cells, not {needed}.")
    if not rows:
        raise InputError(f"{path} has no rows.")
    return metadata, np.array(rows)
