"""Changes the attributes of some links or turns, for asking what would happen."""

from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from ulterior.core.arrays import as_floats
from ulterior.core.errors import InputError
from ulterior.core.text import name_key
from ulterior.core.types import Ints
from ulterior.model.checking.alignment import by_label, is_labelled
from ulterior.routes.keys import by_turn
from ulterior.routes.network import FORWARD, Attribute, Network, as_attribute
from ulterior.routes.two_way import BOTH_WAYS, turns_between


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
