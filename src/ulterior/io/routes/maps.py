"""Makes a table of links from a map's layer: with ids, with nodes, and with directions."""

import re
import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ulterior.core.arrays import sums_by
from ulterior.core.errors import InputError, UlteriorWarning
from ulterior.core.text import counted, listing, name_key
from ulterior.core.types import Ints
from ulterior.io.routes.columns import GEOMETRY, first_of
from ulterior.io.routes.gis import shapes_of
from ulterior.io.routes.junctions import cut_at_junctions, drawn_backwards, parts_of, ranks_within
from ulterior.io.routes.layers import Layer
from ulterior.io.routes.links import HEADS, TAILS, have_opposites, states_ways
from ulterior.io.routes.tags import plain_values
from ulterior.io.tables.table import Table
from ulterior.model.labels import label_key
from ulterior.routes.crs import System
from ulterior.routes.geometry import Lines
from ulterior.routes.network import as_attribute
from ulterior.routes.projection import lengths_of

_OTHER_ENDS = [
    ("u", "v"),
    ("source", "target"),
    ("fnode", "tnode"),
    ("start_node", "end_node"),
    ("tnidf", "tnidt"),
]
_LIKE_AN_ID = re.compile(r"(link|edge|segment|seg|road|object|[fgn])?id")
_ADDS_UP = re.compile(
    r"(shape|st|link|seg|travel|freeflow|ft|tf)?((len|leng|length|dist|distance|time|cost)"
    r"(m|mi|ft|s|sec|min|h)?|(len|length|time)?(km|miles|met(er|re)s|seconds|minutes|hours))"
)
_CLOSED = 2
_ONE_WAY = dict.fromkeys(["1", "yes", "true", "y", "t", "ft", "ab", "forward"], 1)
_ONE_WAY |= dict.fromkeys(["-1", "tf", "ba", "reverse", "backward"], -1)
_ONE_WAY |= dict.fromkeys(["", "0", "no", "false", "n", "f", "b", "both"], 0)
_ONE_WAY |= dict.fromkeys(["reversible", "alternating"], 0)


class Drawn(NamedTuple):
    """A table with a line, or a point, for each row."""

    table: Table
    lines: Lines


def layer_of_table(table: Table) -> Layer | None:
    """Return a table of links as a layer, if it has geometry in place of nodes."""
    if first_of(table, [*TAILS, *HEADS]) or not (name := first_of(table, GEOMETRY)):
        return None
    read = table.read(["link_id"])
    rows = read.records(np.arange(read.n_rows))
    headers = [table.header("link_id"), table.header(name), *table.others("link_id", name)]
    columns = {header: np.array(table.texts(header), object)[rows] for header in headers}
    shapes = shapes_of(columns[headers[1]].tolist(), lambda row: f"{read.place(row)}: {headers[1]}")
    return Layer(table.name, columns, shapes, System())


def _table(layer: Layer, role: str, cells: Mapping[str, Any], names: Any) -> Table:
    """The first column is never blank, so no row is taken for a blank one and left out."""
    if not (n_rows := len(next(iter(cells.values()), layer.shapes.start[1:]))):
        raise InputError(f"{layer.name} has no {role}.")
    return Table({"Unnamed: 0": np.arange(n_rows), **cells}, role, (), names, name=layer.name)


def points_in(layer: Layer, role: str, names: Mapping[str, str] | None) -> Drawn:
    """Return a layer of points as a table."""
    return Drawn(_table(layer, role, layer.columns, names), layer.shapes.lines())


def nodes_in(layer: Layer, names: Mapping[str, str] | None) -> Drawn:
    """Return a layer of nodes as a table that has node_id."""
    table, lines = points_in(layer, "nodes", names)
    if table.has("node_id"):
        return Drawn(table, lines)
    own = first_of(table, ["osmid", "id"])
    ids = layer.columns[table.header(own)] if own else layer.ids
    cells = layer.columns | ({} if ids is None else {"node_id": ids})
    return Drawn(_table(layer, "nodes", cells, names), lines)


def links_in(
    layer: Layer, names: Mapping[str, str] | None, has_turns: bool, has_nodes: bool
) -> Drawn:
    """Return a layer of lines as a table that has link_id, and the links' nodes and directions."""
    cells = {
        name: np.array(plain_values(name, values.tolist()), object)
        if values.dtype == object or name_key(name) == "maxspeed"
        else values
        for name, values in layer.columns.items()
    }
    table = _table(layer, "links", cells, names)
    if not table.has("link_id"):
        cells = {"link_id": _ids(layer, table)} | cells
    key = table.header("link_id") if table.has("link_id") else "link_id"
    given = _node_columns(table)
    if given is None and has_turns:  # Those say which links meet.
        return Drawn(_table(layer, "links", cells, names), layer.shapes.lines())
    if given is None and has_nodes:
        raise InputError(
            f"{layer.name} has no from_node and to_node for the nodes table to refer to. Name "
            "them: --column from_node=YOURS --column to_node=YOURS; or leave the nodes out."
        )
    if given is None:
        cells, lines, ends = _joined(layer, cells, key)
    else:
        both = np.concatenate([cells[header].astype(str) for header in given])
        ends = np.unique(both, return_inverse=True)[1].reshape(2, -1)
        lines = layer.shapes.lines()
        if not table.has("dir_flag"):
            lines = lines.take(np.arange(ends.shape[1]), drawn_backwards(lines, ends))
        if not first_of(table, TAILS):
            cells |= {"from_node": cells.pop(given[0]), "to_node": cells.pop(given[1])}
    if (ways := _ways(table, cells, ends, is_plain=given is None)) is not None:
        if len(kept := np.flatnonzero(ways != _CLOSED)) < len(ways):
            table.say(f"{layer.name}: {len(ways) - len(kept):,} closed links are left out.")
        spare = "dir" if table.has("direction") or table.is_denied("direction") else "direction"
        cells = {name: values[kept] for name, values in (cells | {spare: ways}).items()}
        lines = lines.take(kept, kept < 0)
    return Drawn(_table(layer, "links", cells, names), lines)


def _ids(layer: Layer, table: Table) -> NDArray[Any]:
    """Return labels for a layer without link_id: its features' own ids, or as a graph's edges."""
    if layer.ids is None and all(map(table.has, keys := ("u", "v", "key"))):
        rows = zip(*(layer.columns[table.header(key)].tolist() for key in keys), strict=True)
        return np.array(["-".join(map(label_key, row)) for row in rows], object)
    ids = np.arange(len(layer.shapes.start) - 1) if layer.ids is None else layer.ids
    others = [
        header
        for header, values in layer.columns.items()
        if _LIKE_AN_ID.fullmatch(name_key(header)) and len({*values.tolist()}) == len(ids)
        if not np.array_equal(as_attribute(values), as_attribute(ids))
    ]
    if others:
        table.say(
            f"{layer.name} has no link_id, so its links have their features' numbers, from "
            f"{ids[0]}. To label them by {others[0]}: --column link_id={others[0]} (columns= in "
            "Python)."
        )
    return ids


def _node_columns(table: Table) -> tuple[str, str] | None:
    """Return the headers of the links' two ends. In OSMnx's files, u and v may be swapped."""
    tail, head = first_of(table, TAILS), first_of(table, HEADS)
    if tail or head:
        return table.header(tail or TAILS[0]), table.header(head or HEADS[0])
    pairs = [("from", "to")] * table.has("u") + _OTHER_ENDS
    found = [(table.header(a), table.header(b)) for a, b in pairs if table.has(a) and table.has(b)]
    return found[0] if found else None


def _joined(
    layer: Layer, cells: dict[str, NDArray[Any]], key: str
) -> tuple[dict[str, NDArray[Any]], Lines, Ints]:
    """Return the table, lines and nodes of the links from junction to junction."""
    parts, n_rows = layer.shapes.parts, len(cells[key])
    if not len(parts.points) or not np.isfinite(parts.points).all():
        raise InputError(f"{layer.name} has neither from_node and to_node, nor lines to join.")
    pieces, ends = cut_at_junctions(parts)
    rows, lines = layer.shapes.rows()[pieces.of], pieces.lines(parts.points)
    cells = {name: values[rows] for name, values in cells.items()}
    counts, remarks = np.bincount(rows, minlength=n_rows), []
    if n_empty := np.count_nonzero(counts == 0):
        remarks.append(f"Left out, for having no line: {counted(n_empty, 'feature')}.")
    if n_cut := np.count_nonzero(counts > 1):
        lengths, labels = (
            lengths_of(lines),
            np.array([*map(label_key, cells[key].tolist())], object),
        )
        shares = lengths / np.maximum(sums_by(rows, lengths)[rows], 1e-300)
        suffixes = np.char.mod("-%d", ranks_within(rows) + 1).astype(object)
        cells[key] = np.where(counts[rows] > 1, labels + suffixes, labels)
        amounts = {n: as_attribute(v) for n, v in cells.items() if _ADDS_UP.fullmatch(name_key(n))}
        amounts = {name: v * shares for name, v in amounts.items() if v.dtype.kind == "f"}
        cells |= amounts
        shared = f", which share out {listing(amounts)}" * bool(amounts)
        example = cells[key][np.argmax(counts[rows] > 1)]
        remarks.append(
            f"Cut at junctions: {counted(n_cut, 'line')}, into links like {example}{shared}."
        )
    sizes = np.bincount(parts_of(ends, ends.max() + 1)[ends[0]])
    if sizes.max() < 0.9 * len(rows):
        remarks.append(
            f"Lines meet only where they share a point, and just {sizes.max():,} of the "
            f"{len(rows):,} links join up. Snap them together in a GIS, or give node ids."
        )
    if remarks:
        warnings.warn(f"{layer.name}: {' '.join(remarks)}", UlteriorWarning, stacklevel=1)
    return cells | {"from_node": ends[0], "to_node": ends[1]}, lines, ends


def _ways(table: Table, cells: Mapping[str, Any], ends: Ints, is_plain: bool) -> Ints | None:
    """Return each link's `direction`, unless the table has that, or a row for each way."""
    if states_ways(table):
        return None
    if table.has("oneway"):
        header = table.header("oneway")
        texts, which = np.unique(cells[header].astype(str), return_inverse=True)
        words = ["" if text in ("None", "nan") else label_key(text).lower() for text in texts]
        meanings = _ONE_WAY | ({"f": 1, "t": -1} if "b" in words else {})  # Geofabrik's.
        meanings |= {"n": _CLOSED} if {"ft", "tf"} & {*words} else {}  # ArcGIS's.
        ways = np.array([meanings.get(word, np.nan) for word in words])[which]
        if have_opposites(ends, ways == 0) or (ways == 1).all():
            return None
        if np.isnan(ways).any():
            raise InputError(
                f"{table.name}: {header} is {str(texts[which[np.isnan(ways).argmax()]])!r}. Give "
                "yes, no or -1; or if it means something else, --column oneway= leaves it out."
            )
        return ways.astype(np.int64)
    if not is_plain or table.is_denied("direction") or _has_both_ways(ends):
        return None
    table.say(
        f"{table.name} does not say which way its lines run, so all are two-way. If a column says: "
        "--column oneway=YOURS. If each runs only as it is drawn: --column direction=."
    )
    return np.zeros(ends.shape[1], np.int64)


def _has_both_ways(ends: Ints) -> bool:
    """Return whether more links have one for the way back than crescents would explain."""
    return have_opposites(ends, np.ones(ends.shape[1], np.bool_), share=0.2)
