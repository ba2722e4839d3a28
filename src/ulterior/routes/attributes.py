"""A network's attributes by name, its own and the built-in ones, as columns for expressions."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np

from ulterior.core.errors import InputError
from ulterior.core.text import listing, name_key, spelling, suggestion
from ulterior.core.types import Floats
from ulterior.model.expressions import Column, Rows, parse, quoted, take, text_column
from ulterior.routes.geometry import turn_sides
from ulterior.routes.network import Attribute, Network, by_attribute, is_blank

LINK_SIZE = "link_size"
_OF_TURNS = ("u_turn", "left_turn", "right_turn")
BUILT_IN = ("constant", *_OF_TURNS, "exits")
_FILL = ", or give a value: --fill {}=VALUE (fill= in Python)"


def link_numbers(network: Network, name: str) -> Floats:
    """Return a link attribute that must be a number for every link."""
    return parse(quoted(name)).numbers(network_rows(network, False))


def attribute_name(network: Network, name: str, others: Sequence[str] = ()) -> str:
    """Return how the network spells `name`. A user's column wins over a built-in feature."""
    matches = attributes_called(network, name)
    if len(matches) > 1:
        raise InputError(f"{len(matches)} columns are called {name!r}; rename all but one.")
    if not matches:
        if spelling(name, network.by_destination.attributes if network.by_destination else ()):
            raise InputError(
                f"{name} has a value for each link and destination, so only a feature can use it. "
                "To change it everywhere, scale that feature's weight."
            )
        hint = suggestion(name, [*_own_names(network), *BUILT_IN, *others])
        raise InputError(
            f"There is no attribute {name!r}.{hint} {choices_in(network)} A feature may also use "
            f"{LINK_SIZE}, or a traveller's column (in Python, give attributes= or columns=)."
        )
    return matches[0]


def filled(network: Network, fill: Mapping[str, Any] | None) -> Network:
    """Return the network with a value in the blanks of each of these attributes."""
    for given, value in by_attribute(fill):
        name = attribute_name(network, given)
        if (old := _attribute(network, name)).dtype.kind == "U":
            new = np.where(is_blank(old), str(value), old)
        else:
            try:
                new = np.where(np.isfinite(old), old, float(value))
            except (TypeError, ValueError) as error:
                raise InputError(f"{name} holds numbers; {value!r} cannot fill it.") from error
        of_turns = needs_turns(network, [name])
        network = network.with_attributes({name: new}, "turn" if of_turns else "link")
    return network


def defined(network: Network, expressions: Mapping[str, str] | None) -> Network:
    """Return the network with an attribute for each expression: of turns, if it uses theirs."""
    for name, text in by_attribute(expressions):
        if taken := [own for own in attributes_called(network, name) if own in _own_names(network)]:
            raise InputError(f"The network already has {taken[0]!r}. Define another name.")
        of_turns = needs_turns(network, (expression := parse(str(text))).names)
        values = expression.numbers(network_rows(network, of_turns))
        network = network.with_attributes({name: values}, "turn" if of_turns else "link")
    return network


def _own_names(network: Network) -> list[str]:
    return [*network.link_attributes, *network.turn_attributes, *network.unreadable]


def choices_in(network: Network) -> str:
    """Return a sentence that lists the attributes."""
    return f"The choices are {listing(dict.fromkeys([*_own_names(network), *BUILT_IN]), 30)}."


def attributes_called(network: Network, name: str) -> list[str]:
    """Return those that `name` could stand for."""

    def alike(names: Sequence[str]) -> list[str]:
        # A leading minus is a sign, though a hyphen within a name is passed over.
        key = name_key(name), name.lstrip().startswith("-")
        return [text for text in names if (name_key(text), text.startswith("-")) == key]

    own = _own_names(network)
    return [text for text in own if text == name] or alike(own) or alike(BUILT_IN)


def needs_turns(network: Network, names: Sequence[str]) -> bool:
    """Return whether any of these attributes belongs to turns."""
    found = {attribute_name(network, name) for name in names} - {*network.link_attributes}
    return bool(found & {*network.turn_attributes, *_OF_TURNS})


def network_rows(network: Network, of_turns: bool) -> Rows:
    """Return the links; or the turns, each with the attributes of the link that it enters."""

    @cache
    def column(name: str) -> Column:
        values = _attribute(network, attribute_name(network, name))
        if (is_of_turns := needs_turns(network, [name])) and not of_turns:
            raise InputError(f"{name} belongs to turns; give an attribute of links.")
        found = text_column(values) if values.dtype.kind == "U" else values
        return found if is_of_turns == of_turns else take(found, network.turns[1])

    def place(row: Any) -> str:
        if not of_turns:
            return f"for link {network.links[row]!r}"
        return "for the turn from {!r} to {!r}".format(
            *network.links.values[network.turns[:, row]].tolist()
        )

    return Rows(network.turns.shape[1] if of_turns else len(network.links), column, place, _FILL)


def _attribute(network: Network, name: str) -> Attribute:
    if name in network.unreadable:
        raise InputError(network.unreadable[name])
    if name in (own := network.turn_attributes | network.link_attributes):
        return own[name]
    if name == "constant":
        return np.ones(len(network.links))
    if name == "exits":
        return np.bincount(network.turns[0], minlength=len(network.links)).astype(np.float64)
    tails, heads = network.link_ends(name)
    before, after = network.turns
    chosen = heads[after] == tails[before]
    if name != "u_turn":
        chosen = ~chosen & (turn_sides(network, name) == (1 if name == "left_turn" else -1))
    return np.asarray(chosen, np.float64)
