"""Reads the links, where a row may stand for both directions, and the turns or GMNS movements."""

import re
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ulterior.core.arrays import groups_of, sums_by
from ulterior.core.errors import InputError
from ulterior.core.text import name_key
from ulterior.core.types import Bools, Ints
from ulterior.io.routes.columns import (
    as_flags,
    attributes_beside,
    first_of,
    links_in,
    read_column,
    set_aside_signed,
    united,
)
from ulterior.io.tables.records import Records
from ulterior.io.tables.table import Table
from ulterior.model.labels import BLANK, Labels
from ulterior.routes.network import REVERSE, TO_CENTROID, Attribute, Network, is_blank
from ulterior.routes.two_way import BOTH_WAYS, turns_between

TAILS = "from_node", "from_node_id", "a_node", "init_node"
HEADS = "to_node", "to_node_id", "b_node", "term_node"
_BOTH, _BACKWARD = 0, -1
_WORDS_FOR_WAYS = {"b", "both", "bothways", "twoway", "bidirectional", "ba", "tf"}
_WORDS_FOR_WAYS |= {"0", "true", "false", "yes", "no"}
_ONE_WAY = re.compile(r"(?:(ab|ba)[_ ])?(.+?)(?:[_ :](ab|ba|forward|backward))?", re.IGNORECASE)


class LinkRows(NamedTuple):
    """A network, with the row of each link and whether the link runs against its row."""

    network: Network
    read: Records
    rows: Ints
    backwards: Bools


def read_links(table: Table, needs_nodes: bool) -> LinkRows:
    """Return the links in order of label, and then the reverse of each that is two-way."""
    tail, head = first_of(table, TAILS), first_of(table, HEADS)
    ends = [tail or TAILS[0], head or HEADS[0]] if needs_nodes or tail or head else []
    read = table.read(["link_id", *ends])
    codes, links = read.labels["link_id"]
    rows = read.distinct_order(codes, table.header("link_id"))
    nodes, joined = united(read, *ends) if ends else (None, None)
    ways, stated_by = (np.ones(read.n_rows, int), []) if joined is None else _ways(table, joined)
    keys = "link_id", *ends, *stated_by, "dir_flag", TO_CENTROID
    attributes, unreadable = attributes_beside(table, *keys)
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
            marked = joined[1, as_flags(read_column(table, TO_CENTROID)) > 0]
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


def _ways(table: Table, ends: Ints) -> tuple[Ints, list[str]]:
    """Return 1 for each row that runs forward, −1 backward and 0 both ways; and what says so."""
    ways, stated_by = np.ones(ends.shape[1], int), []
    if name := _direction_column(table):
        ways, stated_by = as_flags(read_column(table, name), np.nan, signed=True), [name]
        for way, meaning in (_BOTH, "both ways"), (_BACKWARD, "only from the to-node"):
            if have_opposites(ends, ways == way, ways != _BACKWARD):
                raise InputError(
                    f"{table.name}: a {table.header(name)} of {way} means {meaning}, but most such "
                    "links also have a row for the way back. If it means something else: "
                    f"--column {name}=."
                )
    if table.has("directed"):
        ways = ways * (as_flags(read_column(table, "directed"), 1, signed=True) != 0)
        return ways, [*stated_by, "directed"]
    for hint, ours in [] if stated_by else [("oneway", "direction"), ("dir_flag", "directed")]:
        if table.has(hint):
            codes, labels = table.read([hint], blank_ok=[hint]).labels[hint]
            words = np.char.lower(labels.values.astype(str))
            is_both = np.append(np.isin(words, ["0", "0.0", "false", "no"]), False)[codes]
            if is_both.any() and not have_opposites(ends, is_both):
                raise InputError(
                    f"{table.name}: {table.header(hint)} suggests that {is_both.sum():,} of the "
                    "links are two-way, but they have no row for the way back. If they are: "
                    f"--column {ours}={table.header(hint)} (columns= in Python). If each row is "
                    f"one direction: --column {hint}=."
                )
    return ways, stated_by


def states_ways(table: Table) -> bool:
    """Return whether a table has a column that says which ways its links run."""
    return table.has("directed") or _direction_column(table) is not None


def _direction_column(table: Table) -> str | None:
    names = filter(table.has, ("direction", "dir"))
    return first_of(
        table, [n for n in names if table.is_mapped(n) or _are_ways(read_column(table, n), n)]
    )


def _are_ways(read: Records, name: str) -> bool:
    """Return whether a column says which ways a link runs, and is no bearing or compass point."""
    if read.labels:
        return any(name_key(str(word)) in _WORDS_FOR_WAYS for word in read.labels[name].labels)
    sizes = np.abs(read.numbers[name][~np.isnan(read.numbers[name])])
    return len(sizes) > 0 and bool(sizes.max() <= 3 or np.median(sizes) <= 1)


def have_opposites(
    ends: Ints, which: Bools, among: Bools | bool = True, share: float = 0.5
) -> bool:
    """Return whether most of some rows have another that joins their nodes the other way."""
    tails, heads, n = *ends, np.int64(ends.max()) + 1
    others = (tails * n + heads)[among & (tails != heads)]
    has_opposite = np.isin((heads * n + tails)[which], others)
    return bool(has_opposite.sum() > share * len(has_opposite))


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


_BEFORE, _AFTER = ("from_link", "ib_link_id"), ("to_link", "ob_link_id")
_OF_LANES = "mvmt_id", "node_id", "start_ib_lane", "end_ib_lane", "start_ob_lane", "end_ob_lane"


def with_turns(network: Network | None, table: Table) -> tuple[Network, Ints]:
    """Return the network with the table's turns, and those that it lists, as two rows of links.

    A table of turns is the whole graph. A table of movements speaks only of the nodes that it
    names; at any other, every turn is allowed but going straight back.
    """
    keys = [first_of(table, names) or names[0] for names in (_BEFORE, _AFTER)]
    of_movements = first_of(table, ["ib_link_id", "ob_link_id", "mvmt_id"]) is not None
    has_node = of_movements and table.has("node_id")
    read = table.read(keys + ["node_id"] * has_node, blank_ok=["node_id"])
    if network is None:
        links, listed = united(read, *keys)
        network = Network(links=links)
    else:
        listed = _listed(network, read, keys)
    n, turns = np.int64(len(network.links)), listed
    if not of_movements:
        read.distinct_order(listed[0] * n + listed[1], "turn")
    elif network.tails is not None and network.heads is not None:
        before, after = network.turns
        at_others = ~np.isin(network.heads[before], network.heads[listed[0]])
        onward = network.heads[after] != network.tails[before]
        turns = np.hstack([listed, network.turns[:, at_others & onward]])
    distinct, turn_of = np.unique(turns[0] * n + turns[1], return_inverse=True)
    columns, faults = attributes_beside(table, *keys, *_OF_LANES * of_movements)
    taken = {name_key(name) for name in [*network.link_attributes, *network.unreadable]}
    attributes, unreadable = {}, dict(network.unreadable)
    for name in [*columns, *faults]:
        # GMNS gives movements and links several of the same columns.
        ours = f"turn_{name}" if of_movements and name_key(name) in taken else name
        merged = faults.get(name) or _by_turn(read, name, columns[name], turn_of, len(distinct))
        if isinstance(merged, str):
            unreadable[ours] = merged
        else:
            attributes[ours] = merged
    given = np.array(np.divmod(distinct, n))
    changed = replace(network, given_turns=given, turn_attributes=attributes, unreadable=unreadable)
    return changed, listed


def _listed(network: Network, read: Records, keys: list[str]) -> Ints:
    """Return each row's two links, with any that is two-way in the direction that is meant."""
    sides = [links_in(read, key, network) for key in keys]
    turns, is_open = map(np.array, zip(*sides, strict=True))
    if network.nodes is None:
        return turns
    if "node_id" in read.labels:
        at = read.indices("node_id", network.nodes, "the links' ends")
        for side, ends in enumerate(network.link_ends("A movement")[::-1]):
            is_turned = is_open[side] & (at != BLANK) & (ends[turns[side]] != at)
            turns[side, is_turned] = network.opposites[turns[side, is_turned]]
            if (astray := (at != BLANK) & (ends[turns[side]] != at)).any():
                link, node = read.cell(row := astray.argmax(), keys[side]), network.nodes[at[row]]
                verb = "begin" if side else "end"
                raise read.fault(row, f"link {link!r} does not {verb} at node {node!r}.")
        is_open &= at == BLANK
    turns, gaps, unsure = turns_between(network, turns[0], turns[1], is_open)
    if len(gaps):
        before, after = (read.cell(gaps[0], key) for key in keys)
        raise read.fault(gaps[0], f"link {after!r} does not begin where {before!r} ends.")
    if len(unsure):
        raise read.fault(unsure[0], f"link {read.cell(unsure[0], keys[0])!r} {BOTH_WAYS}")
    return turns


def _by_turn(
    read: Records, name: str, values: Attribute, turn_of: Ints, n_turns: int
) -> Attribute | str:
    """Return each turn's value from the rows of its lanes, or else why it has none."""
    filled = np.flatnonzero(~is_blank(values))
    merged = np.full(n_turns, "" if values.dtype.kind == "U" else np.nan, values.dtype)
    merged[turn_of[filled]] = values[filled]
    if name_key(name) == "capacity" and values.dtype.kind != "U":
        return np.where(np.isnan(merged), np.nan, sums_by(turn_of[filled], values[filled], n_turns))
    differs = filled[merged[turn_of[filled]] != values[filled]]
    if len(differs) and values.dtype.kind != "U":
        why = f"{name} differs among this turn's lanes. Give them one value."
        return str(read.fault(differs[0], why))
    if not len(differs):
        return merged
    texts, mixed = merged.tolist(), filled[np.isin(turn_of[filled], turn_of[differs])]
    for turn, rows in groups_of(turn_of[mixed]):
        texts[turn] = "|".join(np.unique(values[mixed[rows]]).tolist())
    return np.array(texts)
