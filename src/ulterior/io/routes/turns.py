"""Reads a table of turns, or of GMNS movements."""

from dataclasses import replace

import numpy as np

from ulterior.core.arrays import groups_of, sums_by
from ulterior.core.text import name_key
from ulterior.core.types import Ints
from ulterior.io.routes.columns import attributes_beside, first_of, links_in, united
from ulterior.io.tables.records import Records
from ulterior.io.tables.table import Table
from ulterior.model.labels import BLANK
from ulterior.routes.network import Attribute, Network, is_blank
from ulterior.routes.two_way import BOTH_WAYS, turns_between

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
