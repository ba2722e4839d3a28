"""Trips with one row each, whose links or nodes are listed in one cell: "4_7_9", or [4, 7, 9]."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ulterior.core.arrays import offsets_of
from ulterior.core.errors import InputError
from ulterior.core.types import Ints
from ulterior.io.routes.columns import first_of
from ulterior.io.tables.records import Records
from ulterior.io.tables.table import Table
from ulterior.routes.network import Network, Place

_COLUMNS: dict[str, tuple[Place, ...]] = {
    **dict.fromkeys(["link_id", "links", "link_ids", "link_sequence"], ("link",)),
    **dict.fromkeys(["node_id", "nodes", "node_ids", "node_sequence"], ("node",)),
    **dict.fromkeys(["path", "route"], ("link", "node")),
}
_PLAIN = "link_id", "node_id"
_SEPARATORS = ",", ";", "|", "->", "→", ">", "_", " ", "-", "/"
_CELLS_JUDGED = 200


class Layout(NamedTuple):
    """The column of a trip's stops, what they are, and what parts them if a cell lists several."""

    column: str
    given_as: Place
    separator: str | None = None


def layout_of(table: Table, network: Network) -> Layout:
    """Return how a table gives its trips.

    Labels may themselves hold spaces or dashes, so the separator is the one that yields most
    labels that the network has.
    """
    # A mapping of node_id may be meant for the table of nodes.
    column = "link_id" if table.has("link_id") else first_of(table, ["node_id", *_COLUMNS])
    column = column or "link_id"
    cells = list(filter(None, table.texts(column, _CELLS_JUDGED)))
    kinds = _COLUMNS[column][: 2 if network.nodes is not None else 1]
    if not cells or (column in _PLAIN and all(map(str.isdigit, cells))):
        return Layout(column, kinds[0])
    whole = [None] * (column in _PLAIN)
    marks = [mark for mark in _SEPARATORS if any(mark in cell for cell in cells)] or [","]

    def share_known(layout: Layout) -> float:
        mark = layout.separator
        labels = np.array([label for cell in cells for label in _split(cell, mark)], np.str_)
        return float(np.mean(network.find(layout.given_as, labels)[0] >= 0)) if len(labels) else 0

    best = [
        max((Layout(column, kind, mark) for mark in [*whole, *marks]), key=share_known)
        for kind in kinds
    ]
    if len(best) > 1 and share_known(best[0]) == share_known(best[1]) > 0:
        header = table.header(column)
        raise InputError(
            f"{table.name}: the labels under {header} could be links or nodes. Say which: --column "
            f"links={header} or --column nodes={header} (columns= in Python)."
        )
    return max(best, key=share_known)


def read_lists(
    table: Table, read: Records, layout: Layout, rows: Ints
) -> tuple[Ints, NDArray[np.str_], Ints]:
    """Return where each of these rows' stops start, the distinct labels, and each stop's."""
    cells, index = table.texts(layout.column), dict[str, int]()
    lists = [
        [index.setdefault(label, len(index)) for label in _split(cell, layout.separator)]
        for cell in (cells[read.record(row)] for row in rows)
    ]
    lengths = np.array([len(stops) for stops in lists])
    if not lengths.all():
        raise read.fault(rows[lengths.argmin()], f"{table.header(layout.column)} is blank.")
    codes = np.fromiter((code for stops in lists for code in stops), np.int32, lengths.sum())
    return offsets_of(lengths), np.array(list(index), np.str_), codes


def _split(cell: str, separator: str | None) -> list[str]:
    if separator is None:
        return [cell]
    text = cell.strip().strip("[](){}").strip().removeprefix(separator).removesuffix(separator)
    parts = text.split() if separator == " " else text.split(separator)
    return [part.strip().strip("'\"") for part in parts] if text else []
