"""What a route earns: features of the links that it enters and the turns that it makes."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, Literal, NamedTuple, Self, TypeAlias

import numpy as np
from scipy import sparse

from ulterior.core.checks import check_choice
from ulterior.core.errors import InputError
from ulterior.core.text import listing, name_key, suggestion
from ulterior.core.types import Floats, Sparse
from ulterior.model.expressions import Column, Rows, parse, quoted, split_outside, take, text_column
from ulterior.model.labels import label_key
from ulterior.model.recipe import Factor, FeatureRecipe
from ulterior.routes.geometry import turn_sides
from ulterior.routes.network import Attribute, Network

Offsets: TypeAlias = Literal["link", "turn"]

BUILT_IN = ("constant", "u_turn", "left_turn", "right_turn")
_FILL = ", or give a value: --fill {}=VALUE (fill= in Python)"
_IS = r"(?<![<>=!])=(?!=)"
_WORDS = re.compile(r"(?!.*\b(and|or|not|in)\b)\s*[^\W\d][\w ]*")


class FeatureMatrices(NamedTuple):
    """Sparse, with a column for each weight. `turns` is None if no feature needs it."""

    links: Sparse
    turns: Sparse | None


@dataclass(frozen=True)
class RouteFeatures(FeatureRecipe):
    """A recipe for the features, which can be followed again when attributes change.

    Attributes:
        offsets: Whether each link, or each turn, also has a weight of its own, after those.
    """

    offsets: Offsets | None = None

    @classmethod
    def of(
        cls, network: Network, names: str | Sequence[str], offsets: Offsets | None = None
    ) -> Self:
        """Return the features with these names: "length", "type=path", "log(length)*type".

        A text attribute gives a feature for each category but its commonest.
        """
        if offsets is not None:
            check_choice("offsets", offsets, ("link", "turn"))
        names = split_outside(names) if isinstance(names, str) else names
        products = [(None, _factors(network, name.strip())) for name in names if name.strip()]
        if not products:
            raise InputError(f"Name at least one feature. {_choices(network)}")
        rows = cache(lambda of_turns: _rows(network, of_turns))
        found = FeatureRecipe.found(products, lambda part: rows(_of_turns(network, part.names)))
        return cls(**vars(found), offsets=offsets)

    def users(self, network: Network, attribute: str) -> list[str]:
        """Return the features that depend on an attribute."""
        return [
            name
            for at, name in enumerate(self.names)
            if attribute in (attribute_name(network, used) for used in self.uses(at))
        ]

    def matrices(self, network: Network) -> FeatureMatrices:
        """Return every link's and every turn's features."""
        by_turn = [_of_turns(network, self.uses(at)) for at in range(len(self.names))]

        def matrix(of_turns: bool) -> Sparse:
            rows = _rows(network, of_turns)
            own = self.columns(rows, [at for at, kind in enumerate(by_turn) if kind == of_turns])
            blocks = [
                sparse.csc_array(next(own)[:, None] if kind == of_turns else (rows.count, 1))
                for kind in by_turn
            ]
            if self.offsets == ("turn" if of_turns else "link"):
                blocks.append(sparse.eye_array(rows.count, format="csc"))
            elif self.offsets is not None:
                blocks.append(sparse.csc_array((rows.count, _rows(network, not of_turns).count)))
            return sparse.hstack(blocks, format="csc").tocsr()

        needs_turns = any(by_turn) or self.offsets == "turn"
        return FeatureMatrices(matrix(False), matrix(True) if needs_turns else None)


def link_numbers(network: Network, name: str) -> Floats:
    """Return a link attribute that must be a number for every link."""
    if _of_turns(network, [name]):
        raise InputError(f"{name} belongs to turns; give an attribute of links.")
    return parse(quoted(name)).numbers(_rows(network, False))


def attribute_name(network: Network, name: str) -> str:
    """Return how the network spells `name`. A user's column wins over a built-in feature."""
    matches = _matches(network, name)
    if len(matches) > 1:
        raise InputError(f"{len(matches)} columns are called {name!r}; rename all but one.")
    if not matches:
        hint = suggestion(name, [*_own_names(network), *BUILT_IN])
        raise InputError(f"There is no attribute {name!r}.{hint} {_choices(network)}")
    return matches[0]


def _own_names(network: Network) -> list[str]:
    return [*network.link_attributes, *network.turn_attributes, *network.unreadable]


def _choices(network: Network) -> str:
    return f"The choices are {listing(dict.fromkeys([*_own_names(network), *BUILT_IN]), 30)}."


def _matches(network: Network, name: str) -> list[str]:
    def alike(names: Sequence[str]) -> list[str]:
        # A leading minus is a sign, though a hyphen within a name is passed over.
        key = name_key(name), name.lstrip().startswith("-")
        return [text for text in names if (name_key(text), text.startswith("-")) == key]

    own = _own_names(network)
    return [text for text in own if text == name] or alike(own) or alike(BUILT_IN)


def _factors(network: Network, text: str) -> list[Factor]:
    """Return a feature's factors. In a plain product, names and `a=b` need no quotes."""
    factors: list[Factor] = []
    for part in [text] if _matches(network, text) else split_outside(text, r"(?<!\*)\*(?!\*)"):
        name, *category = [part] if _matches(network, part) else split_outside(part, _IS)
        if _matches(network, name) or _WORDS.fullmatch(name):
            name = quoted(attribute_name(network, name.strip()))
        elif parse(name).kind in ("or", "and", "comparison", "sum") or parse(name).value == "not":
            return [(text, None)]
        if category and not "=".join(category).strip():
            raise InputError(f"In {text!r}, no category follows the =. Give one, or drop the =.")
        factors.append((name.strip(), label_key("=".join(category)) or None))
    return factors


def _of_turns(network: Network, names: Sequence[str]) -> bool:
    found = {attribute_name(network, name) for name in names} - {*network.link_attributes}
    return bool(found & {*network.turn_attributes, *BUILT_IN[1:]})


def _rows(network: Network, of_turns: bool) -> Rows:
    """Return the links; or the turns, each with the attributes of the link that it enters."""

    @cache
    def column(name: str) -> Column:
        values = _attribute(network, attribute_name(network, name))
        found = text_column(values) if values.dtype.kind == "U" else values
        return found if _of_turns(network, [name]) == of_turns else take(found, network.turns[1])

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
    tails, heads = network.link_ends(name)
    before, after = network.turns
    chosen = heads[after] == tails[before]
    if name != "u_turn":
        chosen = ~chosen & (turn_sides(network, name) == (1 if name == "left_turn" else -1))
    return np.asarray(chosen, np.float64)
