"""Reads a network from tables of links, turns and nodes, in our own layout or in GMNS."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ulterior.core.errors import InputError
from ulterior.core.text import name_key
from ulterior.core.types import Ints
from ulterior.io.records import Records
from ulterior.io.route_graphs import from_networkx
from ulterior.io.route_tntp import is_tntp, read_tntp_links, read_tntp_nodes
from ulterior.io.sources import TableSource
from ulterior.io.tables import Table
from ulterior.model.labels import Labels
from ulterior.routes.features import attribute_name
from ulterior.routes.network import Attribute, Network, is_blank

_LINK_ENDS = [("from_node", "to_node"), ("from_node_id", "to_node_id")]
_TURN_ENDS = [("from_link", "to_link"), ("ib_link_id", "ob_link_id")]
_COORDINATES = [("lon", "lat"), ("longitude", "latitude"), ("x_coord", "y_coord"), ("x", "y")]
_NOT_ATTRIBUTES = ("geometry", "wkt")


def read_network(
    links: Any = None,
    turns: TableSource | None = None,
    nodes: TableSource | None = None,
    *,
    columns: Mapping[str, str] | None = None,
    fill: Mapping[str, Any] | None = None,
) -> Network:
    """Read a network.

    Args:
        links: A table of link_id, from_node, to_node and attributes; a GMNS link table; a .tntp
            file; or a NetworkX or OSMnx graph.
        turns: A table of from_link, to_link and attributes, or a GMNS movement table. If given,
            these are the only turns.
        nodes: A table of node_id, lon and lat; a GMNS node table; or a .tntp file.
        columns: Your own names for columns, as {our name: yours}.
        fill: A value for the blanks of an attribute, by name. A blank is otherwise an error, if
            the attribute is used.
    """
    if links is None and turns is None:
        raise InputError("Give a table of links (--links), of turns (--turns), or both.")
    network = None
    if hasattr(links, "is_multigraph"):
        network = from_networkx(links)
    elif is_tntp(links):
        network = read_tntp_links(Path(links))
    elif links is not None:
        network = _read_links(Table(links, "links", ["link_id"], columns), turns is None)
    if turns is not None:
        network = _with_turns(network, Table(turns, "turns", columns=columns))
    assert network is not None
    if nodes is not None:
        source = read_tntp_nodes(Path(nodes)) if is_tntp(nodes) else nodes
        network = _with_coordinates(network, Table(source, "nodes", ["node_id"], columns))
    return _filled(network, fill or {})


def read_attributes(
    table: Table, names: Sequence[str]
) -> tuple[dict[str, Attribute], dict[str, str]]:
    """Return columns as numbers or as text, and the fault of each that is neither."""
    try:
        texts = [name for name in names if table.is_text(name)]
        read = table.read(texts, [name for name in names if name not in texts], blank_ok=names)
    except InputError as error:
        if len(names) == 1:
            return {}, {names[0]: str(error)}
        alone = [read_attributes(table, [name]) for name in names]
        found, faults = (
            {k: v for part in parts for k, v in part.items()} for parts in zip(*alone, strict=True)
        )
        return found, faults
    for name, (codes, labels) in read.labels.items():
        read.numbers[name] = np.append(labels.values.astype(str), "")[codes]
    return {name: read.numbers[name] for name in names}, {}


def _first_present(table: Table, choices: Sequence[tuple[str, str]]) -> tuple[str, str]:
    return next((pair for pair in choices if all(map(table.has, pair))), choices[0])


def _attributes_beside(table: Table, *keys: str) -> tuple[dict[str, Attribute], dict[str, str]]:
    names = [name for name in table.others(*keys) if name_key(name) not in _NOT_ATTRIBUTES]
    return read_attributes(table, names) if names else ({}, {})


def _united(read: Records, first: str, second: str) -> tuple[Labels, Ints]:
    """Return the labels that are in either column, and the two columns as indices into those."""
    (left, left_labels), (right, right_labels) = read.labels[first], read.labels[second]
    both = np.concatenate([left_labels.values, right_labels.values])
    names, index = np.unique(both, return_inverse=True)
    return Labels(len(names), names), np.array([index[left], index[len(left_labels) + right]])


def _read_links(table: Table, needs_nodes: bool) -> Network:
    ends = _first_present(table, _LINK_ENDS)
    has_nodes = needs_nodes or any(map(table.has, ends))
    read = table.read(["link_id", *ends] if has_nodes else ["link_id"])
    codes, links = read.labels["link_id"]
    order = read.distinct_order(codes, table.header("link_id"))
    attributes, unreadable = _attributes_beside(table, "link_id", *ends)
    attributes = {name: values[order] for name, values in attributes.items()}
    network = Network(links=links, link_attributes=attributes, unreadable=unreadable)
    if not has_nodes:
        return network
    nodes, (tails, heads) = _united(read, *ends)
    network = replace(network, nodes=nodes, tails=tails[order], heads=heads[order])
    if ends == _LINK_ENDS[1] and table.has("directed"):
        codes, labels = table.read(["directed"], blank_ok=["directed"]).labels["directed"]
        is_false = np.isin(np.char.lower(labels.values.astype(str)), ["0", "false", "no"])
        return _with_reverses(network, np.flatnonzero(np.append(is_false, False)[codes[order]]))
    return network


def _with_reverses(network: Network, two_way: Ints) -> Network:
    """Return the network with an opposite link, "label:reverse", for each of `two_way`."""
    if not len(two_way):
        return network
    tails, heads = network.link_ends("A two-way link")
    names = network.links.values.astype(str)
    names = np.append(names, np.char.add(names[two_way], ":reverse"))
    return replace(
        network,
        links=Labels.of(names, len(names), "link"),
        tails=np.append(tails, heads[two_way]),
        heads=np.append(heads, tails[two_way]),
        link_attributes={k: np.append(v, v[two_way]) for k, v in network.link_attributes.items()},
    )


def _with_turns(network: Network | None, table: Table) -> Network:
    keys = _first_present(table, _TURN_ENDS)
    read = table.read(keys)
    if network is None:
        links, turns = _united(read, *keys)
        network = Network(links=links)
    else:
        turns = np.array([read.indices(key, network.links, "the links") for key in keys], np.int64)
    if network.nodes is not None and not (meet := network.can_turn(*turns)).all():
        before, after = (network.links[link] for link in turns[:, meet.argmin()])
        raise read.fault(meet.argmin(), f"link {after!r} does not begin where {before!r} ends.")
    order = read.distinct_order(turns[0] * len(network.links) + turns[1], "turn")
    attributes, unreadable = _attributes_beside(table, *keys)
    return replace(
        network,
        given_turns=turns.take(order, axis=1),
        turn_attributes={name: values[order] for name, values in attributes.items()},
        unreadable=network.unreadable | unreadable,
    )


def _with_coordinates(network: Network, table: Table) -> Network:
    axes = _first_present(table, _COORDINATES)
    read = table.read(["node_id"], axes, blank_ok=axes)
    codes, labels = read.labels["node_id"]
    points = np.column_stack([read.numbers[axis] for axis in axes])
    points = points[read.distinct_order(codes, table.header("node_id"))]
    found = labels.find(network.labels("node").values)
    return replace(network, coordinates=np.vstack([points, [np.nan, np.nan]])[found])


def _filled(network: Network, fill: Mapping[str, Any]) -> Network:
    for name, value in fill.items():
        name = attribute_name(network, name)
        if name in network.unreadable:
            raise InputError(network.unreadable[name])
        for owner in network.link_attributes, network.turn_attributes:
            if name in owner:
                try:
                    value = str(value) if owner[name].dtype.kind == "U" else float(value)
                except ValueError as error:
                    raise InputError(f"{name} holds numbers; {value!r} cannot fill it.") from error
                owner[name] = np.where(is_blank(owner[name]), value, owner[name])
    return network
