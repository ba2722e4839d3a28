"""Two-way links: which way a trip or a turn takes one, and which ways a changed attribute holds.

Such a link is two: "7", from its from-node, and "7:reverse". Where a user writes just 7, either
may be meant; "7:forward" is the first alone.
"""

from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ulterior.core.arrays import as_floats, members, segment_of
from ulterior.core.errors import InputError
from ulterior.core.native.jit import kernel
from ulterior.core.text import name_key
from ulterior.core.types import Bools, Ints
from ulterior.model.checking.alignment import by_label, is_labelled
from ulterior.routes.network import FORWARD, Attribute, Network, as_attribute, by_turn

BOTH_WAYS = (
    "can be taken either way here. Write its direction after its label, as '7:forward' or "
    "'7:reverse' for link 7."
)


class Oriented(NamedTuple):
    """Each step's link; and the steps that cannot follow the last, or can in both directions."""

    links: Ints
    gaps: Ints
    unsure: Ints


def orient(network: Network, start: Ints, links: Ints, is_open: Bools) -> Oriented:
    """Return sequences of links, with those that are `is_open` reversed where they must be.

    A sequence that is unbroken as it stands is left so. A link of −1 is unknown, and passed over.
    """
    is_later = np.ones(len(links), np.bool_)
    is_later[start[:-1][np.diff(start) > 0]] = False
    later = np.flatnonzero(is_later)
    gaps = later[~network.can_turn(links[later - 1], links[later])]
    if not (len(gaps) and is_open.any()):
        return Oriented(links, gaps, gaps[:0])
    offsets, steps = members(start, np.unique(segment_of(start)[gaps]))
    ways = np.array([links[steps], np.where(is_open, network.opposites[links], -1)[steps]])
    before, after = np.broadcast_arrays(np.roll(ways, 1, axis=1)[:, None], ways)
    joins = network.can_turn(before, after) & (before >= 0) & (after >= 0)
    way, is_gap, is_unsure = _only_ways(offsets, np.ascontiguousarray(ways >= 0), joins.copy())
    links = links.copy()
    links[steps] = ways[way, np.arange(len(steps))]
    return Oriented(links, steps[is_gap], steps[is_unsure])


@kernel
def _only_ways(start: Ints, exists: Bools, joins: Bools) -> tuple[Ints, Bools, Bools]:
    """`joins[a, b, s]` says whether step s in direction b can follow the last in direction a."""
    n = exists.shape[1]
    way, is_gap, is_unsure = np.zeros(n, np.int64), np.zeros(n, np.bool_), np.zeros(n, np.bool_)
    reached = exists.copy()
    for trip in range(len(start) - 1):
        first, last = start[trip], start[trip + 1] - 1
        for s in range(first + 1, last + 1):
            for b in range(2):
                after_forward = reached[0, s - 1] and joins[0, b, s]
                reached[b, s] = after_forward or (reached[1, s - 1] and joins[1, b, s])
            if not (reached[0, s] or reached[1, s]):
                is_gap[s] = True
                break
        else:
            for s in range(last, first - 1, -1):
                forward = reached[0, s] and (s == last or joins[0, way[s + 1], s + 1])
                backward = reached[1, s] and (s == last or joins[1, way[s + 1], s + 1])
                way[s], is_unsure[s] = not forward, forward and backward
    return way, is_gap, is_unsure


def turns_between(network: Network, before: Ints, after: Ints, is_open: Bools) -> Oriented:
    """Return `orient` for pairs of links, with a row of `links` for each side and faults by pair.

    `is_open` has a row for each side too.
    """
    pairs = np.column_stack([before, after]).ravel()
    found = orient(network, np.arange(0, len(pairs) + 1, 2), pairs, is_open.T.ravel())
    return Oriented(found.links.reshape(-1, 2).T, found.gaps // 2, found.unsure // 2)


def with_changes(network: Network, name: str, values: Any) -> Network:
    """Return the network with an attribute's values replaced: all, or those that are labelled."""
    of: Literal["link", "turn"] = "link" if name in network.link_attributes else "turn"
    old = (network.turn_attributes | network.link_attributes).get(name)
    if old is None:
        raise InputError(f"{name} is built in, and cannot be changed.")
    if of == "link" and is_labelled(values):
        new = _on_links(network, name, values)
    elif (given := by_turn(name, values)) is not None:
        new = old.copy()
        new[_turns(network, given.first, given.second)] = _like(old, name, of, given.values)
    else:
        new = _like(old, name, of, values)
    return network.with_attributes({name: new}, of)


def _like(old: Attribute, name: str, of: str, values: Any) -> Attribute:
    """Return new values of the same kind as the `old`."""
    new = as_attribute(values)
    if old.dtype.kind != "U":
        return as_floats(name, new)
    if len(unknown := np.setdiff1d(new.astype(str), old)):
        raise InputError(f"No {of} had {name} {unknown[0].item()!r}, so that has no weight.")
    return new


def _on_links(network: Network, name: str, values: Any) -> Attribute:
    """A two-way link's value holds both ways, but for a direction that is given its own."""
    old, labels = network.link_attributes[name], network.links.values
    forward = np.flatnonzero(network.opposites >= 0)
    reverse = network.opposites[forward]
    if len(forward):
        labels = np.append(labels, np.char.add(labels[forward], FORWARD))
    cells = by_label(name, values, {"link": labels}, fill=np.array(...))  # type: ignore[dict-item]
    given = np.flatnonzero([cell is not ... for cell in cells])
    new = np.append(old, old[forward])
    new[given] = _like(old, name, "link", cells[given].tolist())
    both = np.isin(forward, given) & ~np.isin(reverse, given)
    new[reverse[both]] = new[forward[both]]
    is_grade = name_key(name) == "grade" and old.dtype.kind != "U"
    if is_grade and np.array_equal(old[reverse], -old[forward], equal_nan=True):
        new[reverse[both]] *= -1  # Uphill is downhill on the way back.
    alone = given[given >= len(old)]
    new[forward[alone - len(old)]] = new[alone]
    return new[: len(old)]


def _turns(network: Network, from_links: NDArray[Any], to_links: NDArray[Any]) -> Ints:
    before, after = (network.indices("link", labels) for labels in (from_links, to_links))
    is_open = np.array([network.find("link", labels)[1] for labels in (from_links, to_links)])
    turns, gaps, unsure = turns_between(network, before, after, is_open)
    if len(gaps):
        ends = from_links[gaps[0]].item(), to_links[gaps[0]].item()
        raise InputError("There is no turn from {!r} to {!r}.".format(*ends))
    if len(unsure):
        raise InputError(f"Link {from_links[unsure[0]].item()!r} {BOTH_WAYS}")
    return network.find_turns(*turns)
