"""Reads a table of links, in which a row may stand for both directions."""

import re
from typing import NamedTuple

import numpy as np

from ulterior.core.errors import InputError
from ulterior.core.text import name_key
from ulterior.core.types import Bools, Ints
from ulterior.io.routes.columns import attributes_beside, first_of, read_flags, united
from ulterior.io.tables.records import Records
from ulterior.io.tables.table import Table
from ulterior.model.labels import Labels
from ulterior.routes.network import REVERSE, TO_CENTROID, Attribute, Network

_TAILS = "from_node", "from_node_id", "a_node", "init_node"
_HEADS = "to_node", "to_node_id", "b_node", "term_node"
_BOTH, _BACKWARD = 0, -1
_WORDS_FOR_WAYS = {"b", "both", "bothways", "twoway", "bidirectional", "ba", "tf"}
_ONE_WAY = re.compile(r"(?:(ab|ba)[_ ])?(.+?)(?:[_ :](ab|ba|forward|backward))?", re.IGNORECASE)
_SIGNED = re.compile(
    r"(?i)(grade|gradient|slope|incline|climb|rise|bearing)(_(pct|percent|deg|m|ft))?"
)


class LinkRows(NamedTuple):
    """A network, with the row of each link and whether the link runs against its row."""

    network: Network
    read: Records
    rows: Ints
    backwards: Bools


def read_links(table: Table, needs_nodes: bool) -> LinkRows:
    """Return the links in order of label, and then the reverse of each that is two-way."""
    tail, head = first_of(table, _TAILS), first_of(table, _HEADS)
    ends = [tail or _TAILS[0], head or _HEADS[0]] if needs_nodes or tail or head else []
    read = table.read(["link_id", *ends])
    codes, links = read.labels["link_id"]
    rows = read.distinct_order(codes, table.header("link_id"))
    nodes, joined = united(read, *ends) if ends else (None, None)
    ways, stated_by = (np.ones(read.n_rows, int), []) if joined is None else _ways(table, joined)
    attributes, unreadable = attributes_beside(
        table, "link_id", *ends, *stated_by, "dir_flag", TO_CENTROID
    )
    if len(two_way := np.flatnonzero(ways[rows] == _BOTH)):
        names = links.values.astype(str)
        names = np.append(names, np.char.add(names[two_way], REVERSE))
        links = Labels.of(names, len(names), "link")
    backwards = np.append(ways[rows] == _BACKWARD, np.ones(len(two_way), np.bool_))
    rows = np.append(rows, rows[two_way])
    attributes = {name: values[rows] for name, values in attributes.items()}
    if backwards.any():
        _give_each_way_its_own(attributes, unreadable, backwards)
        unsure = table.others()
        if "directed" in stated_by and table.has("grade") and not table.is_text("grade"):
            unsure.remove(grade := table.header("grade"))  # GMNS defines it along the link.
            if grade in attributes:
                attributes[grade] = np.where(backwards, -attributes[grade], attributes[grade])
        unreadable |= set_aside_signed(attributes, unsure)
    tails = heads = centroids = None
    if nodes is not None and joined is not None:
        tails, heads = np.where(backwards, joined[::-1, rows], joined[:, rows])
        if table.has(TO_CENTROID):
            marked = joined[1, read_flags(table, TO_CENTROID, 0) > 0]
            centroids = np.isin(np.arange(len(nodes)), marked)
    network = Network(
        links=links,
        nodes=nodes,
        tails=tails,
        heads=heads,
        link_attributes=attributes,
        unreadable=unreadable,
        centroids=centroids,
    )
    return LinkRows(network, read, rows, backwards)


def set_aside_signed(attributes: dict[str, Attribute], names: list[str]) -> dict[str, str]:
    """Remove those of `names` that are likely to differ on the way back, and return why."""
    signed = [n for n in names if n in attributes and _SIGNED.fullmatch(n)]
    signed = [name for name in signed if attributes[name].dtype.kind != "U"]
    for name in signed:
        del attributes[name]
    return {
        name: f"{name} has one value for both directions of a link, and may not be the same on "
        f"the way back. Give each direction its own link, or columns {name}_ab and {name}_ba."
        for name in signed
    }


def _ways(table: Table, ends: Ints) -> tuple[Ints, list[str]]:
    """Return 1 for each row that runs forward, −1 backward and 0 both ways; and what says so."""
    ways, stated_by = np.ones(ends.shape[1], int), []
    if name := first_of(table, [n for n in ("direction", "dir") if _holds_ways(table, n)]):
        ways, stated_by = read_flags(table, name, None, signed=True), [name]
        for way, meaning in (_BOTH, "both ways"), (_BACKWARD, "only from the to-node"):
            if _have_opposites(ends, ways == way, ways != _BACKWARD):
                raise InputError(
                    f"{table.name}: a {table.header(name)} of {way} means {meaning}, but most such "
                    "links also have a row for the way back. If it means something else: "
                    f"--column {name}=."
                )
    if table.has("directed"):
        ways = ways * (read_flags(table, "directed", 1, signed=True) != 0)
        return ways, [*stated_by, "directed"]
    for hint, ours in [] if stated_by else [("oneway", "direction"), ("dir_flag", "directed")]:
        if table.has(hint):
            codes, labels = table.read([hint], blank_ok=[hint]).labels[hint]
            words = np.char.lower(labels.values.astype(str))
            is_both = np.append(np.isin(words, ["0", "0.0", "false", "no"]), False)[codes]
            if is_both.any() and not _have_opposites(ends, is_both):
                raise InputError(
                    f"{table.name}: {table.header(hint)} suggests that {is_both.sum():,} of the "
                    "links are two-way, but they have no row for the way back. If they are: "
                    f"--column {ours}={table.header(hint)} (columns= in Python). If each row is "
                    f"one direction: --column {hint}=."
                )
    return ways, stated_by


def _holds_ways(table: Table, name: str) -> bool:
    """Return whether a column says which ways a link runs, and is no bearing or compass point."""
    if table.is_mapped(name) or not table.has(name):
        return table.has(name)
    if not table.is_text(name):
        numbers = table.read(numbers=[name], blank_ok=[name]).numbers[name]
        sizes = np.abs(numbers[~np.isnan(numbers)])
        return len(sizes) > 0 and bool(sizes.max() <= 3 or np.median(sizes) <= 1)
    words = {
        name_key(str(word)) for word in table.read([name], blank_ok=[name]).labels[name].labels
    }
    return bool(words & (_WORDS_FOR_WAYS | {"0", "true", "false", "yes", "no"}))


def _have_opposites(ends: Ints, which: Bools, among: Bools | bool = True) -> bool:
    """Return whether most of some rows have another that joins their nodes the other way."""
    tails, heads, n = *ends, np.int64(ends.max()) + 1
    others = (tails * n + heads)[among & (tails != heads)]
    has_opposite = np.isin((heads * n + tails)[which], others)
    return bool(2 * has_opposite.sum() > len(has_opposite))


def _give_each_way_its_own(
    attributes: dict[str, Attribute], unreadable: dict[str, str], backwards: Bools
) -> None:
    """Replace pairs of columns such as lanes_ab and lanes_ba by one attribute, lanes."""
    sides: dict[str, dict[bool, str]] = {}
    for name in [*attributes, *unreadable]:
        if (parts := _ONE_WAY.fullmatch(name)) and (side := parts[1] or parts[3]):
            sides.setdefault(parts[2], {})[side.lower().startswith("ba")] = name
    for stem, names in sides.items():
        merged = f"{stem}_by_direction" if stem in attributes or stem in unreadable else stem
        found = {side: attributes.pop(name) for side, name in names.items() if name in attributes}
        if faults := [unreadable.pop(name) for name in names.values() if name in unreadable]:
            unreadable[merged] = faults[0]
            continue
        is_text = any(values.dtype.kind == "U" for values in found.values())
        blank: str | float = "" if is_text else np.nan
        back, ahead = (found.get(side, np.array(blank)) for side in (True, False))
        if is_text:
            back, ahead = (np.where(v == v, v.astype(str), "") for v in (back, ahead))
        attributes[merged] = np.where(backwards, back, ahead)
