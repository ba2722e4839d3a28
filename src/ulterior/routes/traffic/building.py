"""Adds links to a network. The old links and nodes keep their indices."""

from dataclasses import replace
from typing import Any

import numpy as np

from ulterior.core.arrays import offsets_of
from ulterior.core.errors import InputError
from ulterior.core.text import name_key
from ulterior.core.types import Floats, Ints
from ulterior.model.labels import label_key
from ulterior.routes.features import RouteFeatures
from ulterior.routes.network import Attribute, Network, is_blank


def with_links(network: Network, new: Network) -> Network:
    """Return the network with the links of `new`, which join it at the nodes of the same labels.

    An attribute that they lack is blank, as is each attribute of their turns.
    """
    if not isinstance(new, Network):
        raise InputError("Give the new links as a Network, from read_network or Network.of.")
    old_ends, new_ends = (np.array(each.link_ends("Adding links")) for each in (network, new))
    if (is_taken := network.find("link", new.links.values)[0] >= 0).any():
        raise InputError(
            f"The network already has a link {new.links[is_taken.argmax()]!r}. Give each new link "
            "a link_id of its own."
        )
    nodes = network.labels("node").followed_by(new.labels("node"))
    placed, n_nodes = nodes.find(new.labels("node").values), len(network.labels("node"))
    _check_placed(network, new, placed)
    tails, heads = np.hstack([old_ends, placed[new_ends]])
    theirs = {name_key(name): values for name, values in new.link_attributes.items()}
    if faults := [why for name, why in new.unreadable.items() if name in network.link_attributes]:
        raise InputError(faults[0])
    attributes = {
        name: _joined(name, values, theirs.get(name_key(name), np.full(len(new.links), np.nan)))
        for name, values in network.link_attributes.items()
    }
    links, more = network.links.followed_by(new.links), len(nodes) - n_nodes
    wider = replace(
        network,
        links=links,
        nodes=nodes,
        tails=tails,
        heads=heads,
        given_turns=None,
        link_attributes=attributes,
        centroids=_padded(network.centroids, more, False),
        zones=_padded(network.zones, more, ""),
        **_shapes(network, new, placed, more),
    )
    _check_joined(wider, n_nodes)
    return _with_turns(wider, network)


def carried(features: RouteFeatures, weights: Floats, old: Network, wider: Network) -> Floats:
    """Return the weights for the wider network, where a new link or turn has an offset of 0."""
    if wider.links is old.links:
        return weights
    for name, values in old.link_attributes.items():
        if values.dtype.kind == "U" and features.users(old, name):
            theirs = {*wider.link_attributes[name][len(values) :].tolist()} - {""}
            if unknown := [text for text in sorted(theirs) if text not in values]:
                raise InputError(f"No link had {name} {unknown[0]!r}, so that has no weight.")
    named, offsets = np.split(weights, [len(features.names)])
    if features.offsets == "link":
        return np.append(weights, np.zeros(len(wider.links) - len(old.links)))
    if features.offsets == "turn":
        return np.append(named, _on_turns(offsets, old, wider, 0.0))
    return weights


def _joined(name: str, old: Attribute, new: Attribute) -> Attribute:
    if old.dtype.kind == "U":
        return np.append(old, np.where(is_blank(new), "", [*map(label_key, new.tolist())]))
    if new.dtype.kind == "U":
        raise InputError(f"{name} holds numbers, but a new link has {str(max(new))!r}.")
    return np.append(old, new)


def _padded(values: Any, count: int, blank: Any) -> Any:
    if values is None:
        return None
    return np.concatenate([values, np.full((count, *values.shape[1:]), blank)])


def _shapes(network: Network, new: Network, placed: Ints, n_new_nodes: int) -> dict[str, Any]:
    """A new link is straight unless it has a line. A new node lies where `new` puts it."""
    points = _padded(network.coordinates, n_new_nodes, np.nan)
    if points is None:
        return {}
    if new.coordinates is not None:
        points[placed] = np.where(np.isnan(points[placed]), new.coordinates, points[placed])
    if network.tips is None and new.tips is None:
        return {"coordinates": points}
    tips, counts, bends = [], [], []
    for each in network, new:
        count = len(each.links)
        tips.append(np.full((count, 2, 2), np.nan) if each.tips is None else each.tips)
        counts.append(np.zeros(count, int) if each.bend_start is None else np.diff(each.bend_start))
        bends.append(np.zeros((0, 2)) if each.bends is None else each.bends)
    lines = {"tips": np.vstack(tips), "bend_start": offsets_of(np.hstack(counts))}
    return lines | {"bends": np.vstack(bends), "coordinates": points}


def _check_placed(network: Network, new: Network, placed: Ints) -> None:
    """A map without node ids has its nodes numbered from 1, and those are not the network's."""
    if new.coordinates is None:
        return
    labels, shared = new.labels("node"), np.flatnonzero(placed < len(network.labels("node")))
    if (points := network.coordinates) is None:
        is_astray = np.array_equal(labels.values, 1 + np.arange(len(labels))) & (shared >= 0)
    else:
        tails, heads = network.link_ends("Adding links")
        lengths = np.hypot(*(points[tails] - points[heads]).T)
        reach = np.median(lengths[lengths > 0]) / 2 if (lengths > 0).any() else np.inf
        is_astray = np.hypot(*(points[placed[shared]] - new.coordinates[shared]).T) > reach
    if is_astray.any():
        node = labels[shared[is_astray.argmax()]]
        raise InputError(
            f"A new link's line does not seem to end at the network's node {node!r}. Give each new "
            "link the network's own from_node and to_node, and any line in its coordinates."
        )


def _check_joined(wider: Network, n_old_nodes: int) -> None:
    """A mistyped node would make a link that nobody can use."""
    tails, heads = wider.link_ends("Adding links")
    for node in range(n_old_nodes, len(nodes := wider.labels("node"))):
        before, after = {*tails[heads == node].tolist()}, {*heads[tails == node].tolist()}
        if not (before and after and len(before | after) > 1):
            raise InputError(
                f"A new link meets node {nodes[node]!r}, which is not in the network, and through "
                "which no route could pass. Correct its label, or add the links on from it."
            )


def _with_turns(wider: Network, old: Network) -> Network:
    """A new link has every turn but through a centroid; nor straight back, if turns are listed."""
    (before, after), (tails, heads) = wider.turns, wider.link_ends("Adding links")
    if old.given_turns is not None:
        is_open = np.ones(len(before), np.bool_)
        if wider.centroids is not None:
            is_open = ~wider.centroids[heads[before]]
        is_new = np.maximum(before, after) >= len(old.links)
        if np.sum(is_open & ~is_new) > old.turns.shape[1]:
            is_open &= heads[after] != tails[before]
        turns = np.hstack([old.turns, wider.turns[:, is_open & is_new]])
        wider = replace(wider, given_turns=turns.take(np.lexsort(turns[::-1]), axis=1))
    attributes = {
        name: _on_turns(values, old, wider, "" if values.dtype.kind == "U" else np.nan)
        for name, values in old.turn_attributes.items()
    }
    return replace(wider, turn_attributes=attributes)


def _on_turns(values: Attribute, old: Network, wider: Network, blank: Any) -> Attribute:
    spread = np.full(wider.turns.shape[1], blank, values.dtype)
    spread[wider.find_turns(*old.turns)] = values
    return spread
