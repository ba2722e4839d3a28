"""What a route earns: features of the links that it enters and the turns that it makes."""

import itertools
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Self, TypeAlias

import numpy as np
from scipy import sparse

from ulterior.core.archive.file import Saveable
from ulterior.core.checks import check_choice
from ulterior.core.errors import InputError
from ulterior.core.text import counted, listing, name_key, suggestion
from ulterior.core.types import Floats, Sparse
from ulterior.model.labels import label_key
from ulterior.routes.geometry import turn_sides
from ulterior.routes.network import Attribute, Network, is_blank

Offsets: TypeAlias = Literal["link", "turn"]

Factor: TypeAlias = tuple[str, str | None]
"""An attribute, and None for its value or a category for whether it is that one."""

BUILT_IN = ("constant", "u_turn", "left_turn", "right_turn")
_BLANK = "(blank)"
_MOST_CATEGORIES = 200


class FeatureMatrices(NamedTuple):
    """Sparse, with a column for each weight. `turns` is None if no feature needs it."""

    links: Sparse
    turns: Sparse | None


@dataclass(frozen=True)
class RouteFeatures(Saveable):
    """A recipe for the features, which can be followed again when attributes change.

    Attributes:
        terms: Each named feature, as a product of factors.
        offsets: Whether each link, or each turn, also has a weight of its own, after those.
        baselines: For each text attribute, the category that the others are compared with.
    """

    terms: tuple[tuple[Factor, ...], ...]
    offsets: Offsets | None = None
    baselines: tuple[Factor, ...] = ()

    @classmethod
    def of(
        cls, network: Network, names: str | Sequence[str], offsets: Offsets | None = None
    ) -> Self:
        """Return the features with these names: "length", "type", "type=path" or "length*type".

        A text attribute gives a feature for each category but its commonest.
        """
        if offsets is not None:
            check_choice("offsets", offsets, ("link", "turn"))
        names = names.split(",") if isinstance(names, str) else names
        terms: list[tuple[Factor, ...]] = []
        baselines: list[Factor] = []
        for name in filter(None, map(str.strip, names)):
            parts = [name] if _matches(network, name) else name.split("*")
            terms += itertools.product(*(_factors(network, part, baselines) for part in parts))
        if not terms:
            raise InputError(f"Name at least one feature. {_choices(network)}")
        return cls(tuple(dict.fromkeys(terms)), offsets, tuple(dict.fromkeys(baselines)))

    @property
    def names(self) -> tuple[str, ...]:
        """The named features: all but the offsets."""
        return tuple(
            "*".join(name if level is None else f"{name}={level}" for name, level in term)
            for term in self.terms
        )

    def matrices(self, network: Network) -> FeatureMatrices:
        """Return every link's and every turn's features."""
        columns = {name: _column(network, name) for term in self.terms for name, _ in term}
        # A blank is allowed where it is a category of its own.
        categorical = {name for name, _ in self.baselines}
        categorical |= {name for term in self.terms for name, level in term if level == _BLANK}
        by_turn = self.offsets == "turn" or any(column.of_turns for column in columns.values())
        sizes = len(network.links), network.turns.shape[1] if by_turn else 0
        blocks: tuple[list[Sparse], list[Sparse]] = [], []

        def append(of_turns: bool, block: Sparse) -> None:
            blocks[of_turns].append(block)
            blocks[not of_turns].append(sparse.csc_array((sizes[not of_turns], block.shape[1])))

        for term in self.terms:
            of_turns = any(columns[name].of_turns for name, _ in term)
            product = np.ones(sizes[of_turns])
            for name, level in term:
                values = columns[name].numbers(level, blank_ok=name in categorical)
                product *= values[network.turns[1]] if of_turns > columns[name].of_turns else values
            rows = np.flatnonzero(product)
            append(
                of_turns, sparse.csc_array((product[rows], rows, [0, len(rows)]), (len(product), 1))
            )
        if self.offsets is not None:
            of_turns = self.offsets == "turn"
            append(of_turns, sparse.eye_array(sizes[of_turns], format="csc"))
        links, turns = (sparse.hstack(kind, format="csc").tocsr() for kind in blocks)
        return FeatureMatrices(links, turns if by_turn else None)


class _Column(NamedTuple):
    network: Network
    name: str
    values: Attribute
    of_turns: bool

    def numbers(self, level: str | None = None, blank_ok: bool = False) -> Floats:
        """Return the values, or 1 where they are the category `level`."""
        is_text = self.values.dtype.kind == "U"
        blank = is_blank(self.values)
        if blank.any() and not (blank_ok and is_text):
            raise InputError(
                f"{self.name} is blank for {self.place(blank)}, and a blank is not zero. "
                f"Fill it in, or give a value: --fill {self.name}=VALUE (fill= in Python)."
            )
        if level is not None:
            return np.asarray(self.values == self.category(level), np.float64)
        if is_text:
            raise InputError(f"{self.name} holds text, where numbers are needed.")
        if (infinite := np.isinf(self.values)).any():
            raise InputError(
                f"{self.name} is infinite for {self.place(infinite)}. Give a value in its place: "
                f"--fill {self.name}=VALUE (fill= in Python)."
            )
        return self.values

    def category(self, level: str) -> str | float:
        if self.values.dtype.kind == "U":
            return "" if level == _BLANK else level
        try:
            return float(level)
        except ValueError as error:
            raise InputError(f"{self.name} holds numbers, and {level!r} is not one.") from error

    def place(self, faulty: Any) -> str:
        links, first = self.network.links, faulty.argmax()
        others = f" and {counted(faulty.sum() - 1, 'other')}" * int(faulty.sum() > 1)
        if not self.of_turns:
            return f"link {links[first]!r}{others}"
        before, after = self.network.turns[:, first]
        return f"the turn from {links[before]!r} to {links[after]!r}{others}"


def link_numbers(network: Network, name: str) -> Floats:
    """Return a link attribute that must be a number for every link."""
    column = _column(network, attribute_name(network, name))
    if column.of_turns:
        raise InputError(f"{name} belongs to turns; give an attribute of links.")
    return column.numbers()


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
        return [text for text in names if name_key(text) == name_key(name)]

    own = _own_names(network)
    return [text for text in own if text == name] or alike(own) or alike(BUILT_IN)


def _factors(network: Network, text: str, baselines: list[Factor]) -> list[Factor]:
    """Return the factors that one part of a feature's name stands for."""
    name, _, level = (text, "", "") if _matches(network, text) else text.partition("=")
    name = attribute_name(network, name.strip())
    if name not in _own_names(network) and not level:
        return [(name, None)]
    column = _column(network, name)
    if column.values.dtype.kind == "U":
        _check_spellings(column, label_key(level))
    if level := label_key(level):
        if not (column.values == column.category(level)).any():
            hint = suggestion(level, np.unique(column.values).astype(str).tolist())
            raise InputError(f"{name} is never {level!r}.{hint}")
        return [(name, level)]
    if column.values.dtype.kind != "U":
        return [(name, None)]
    found, counts = np.unique(column.values, return_counts=True)
    if not 1 < len(found) <= _MOST_CATEGORIES:
        raise InputError(
            f"{name} is text with {counted(len(found), 'different value')}, and categories must "
            f"number from 2 to {_MOST_CATEGORIES}. Name those that matter, as {name}={found[-1]}."
        )
    factors: list[Factor] = [(name, level or _BLANK) for level in found.tolist()]
    baselines.append(factors.pop(counts.argmax()))
    return factors


def _check_spellings(column: _Column, level: str) -> None:
    """Raise if a category, or the one that is wanted, is written in two ways.

    Single letters are codes, in which case may matter.
    """

    def plain(text: str) -> str:
        words = unicodedata.normalize("NFKC", text).casefold().rstrip(".").split()
        return " ".join(words) if len(text) > 1 else text

    seen: dict[str, str] = {}
    for text in np.unique(column.values).tolist():
        other = seen.setdefault(key := plain(text), text)
        if other != text and (not level or key == plain(level)):
            raise InputError(
                f"{column.name} is {other!a} for {column.place(column.values == other)}, but "
                f"{text!a} for {column.place(column.values == text)}. Spell them alike; or if they "
                "are two categories, rename one."
            )


def _column(network: Network, name: str) -> _Column:
    if name in network.unreadable:
        raise InputError(network.unreadable[name])
    if name in network.link_attributes:
        return _Column(network, name, network.link_attributes[name], False)
    if name in network.turn_attributes:
        return _Column(network, name, network.turn_attributes[name], True)
    if name == "constant":
        return _Column(network, name, np.ones(len(network.links)), False)
    tails, heads = network.link_ends(name)
    before, after = network.turns
    chosen = heads[after] == tails[before]
    if name != "u_turn":
        chosen = ~chosen & (turn_sides(network, name) == (1 if name == "left_turn" else -1))
    return _Column(network, name, chosen.astype(np.float64), True)
