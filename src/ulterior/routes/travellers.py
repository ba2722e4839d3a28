"""What features may use besides the network: who makes a journey, and where it begins and ends."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np

from ulterior.core.errors import InputError
from ulterior.core.frames import columns_of, is_frame, is_pandas
from ulterior.core.text import counted, listing, spelling
from ulterior.core.types import ArrayColumns, Ints
from ulterior.model.expressions import Column, Rows, is_text, quoted, take, text_column
from ulterior.model.labels import BLANK, LabelColumn
from ulterior.model.recipe import check_spelled_as
from ulterior.routes.network import PAIR_KEYS, Attribute, Network, Place, as_attribute

_NUMERAL = re.compile(r"[-+$€£]?[\d.,' ]*\d")


@dataclass(frozen=True, eq=False)
class Travellers:
    """One for each journey.

    An attribute x of the link or node at which a journey ends is `destination_x`; `origin_x` too.

    Attributes:
        places: Whether the origins, and the destinations, are links or nodes.
        ends: The origins and the destinations, as indices into the network.
        own: The names of their own columns, such as an income, which `fetch` returns.
        ids: The trips' labels, if they are trips.
    """

    network: Network
    places: tuple[Place, Place]
    ends: tuple[Ints, Ints]
    own: tuple[str, ...]
    fetch: Callable[[str], Any]
    ids: Any = None

    @classmethod
    def of(
        cls, network: Network, places: tuple[Place, Place], ends: tuple[Ints, Ints], columns: Any
    ) -> Self:
        """Return those with these `columns`: a frame, or a dictionary of arrays or of values."""
        given = named_columns(columns)
        return cls(network, places, ends, tuple(given), given.__getitem__)

    @classmethod
    def of_trips(cls, trips: Any, ends: Any) -> Self:
        """Return those of some trips; or if their ends are not at hand, any at all."""
        places, columns = (ends.origin, ends.destination), getattr(trips, "columns", {})
        if not hasattr(trips, "origins"):
            return cls.anywhere(trips.network, places, {n: trips.column(n) for n in columns})
        return cls(trips.network, places, ends.of(trips), (*columns,), trips.column, trips.ids)

    @classmethod
    def anywhere(cls, network: Network, places: tuple[Place, Place], columns: Any = None) -> Self:
        """Return enough travellers to show every value that an end, or a column, can have."""
        given = cls.of(network, places, (np.zeros(0, int),) * 2, columns)
        sizes = [len(network.labels(place)) for place in places]
        count = max(*sizes, *(np.size(given.fetch(name)) for name in given.own))
        ends = np.arange(count) % sizes[0], np.arange(count) % sizes[1]
        return cls(network, places, ends, given.own, lambda n: np.resize(given.fetch(n), count))

    def __len__(self) -> int:
        return len(self.ends[0])

    @property
    def names(self) -> list[str]:
        return [*self.own, *self._of_ends]

    def rows(self, which: Ints) -> Rows:
        """Return some of them, for expressions."""
        return Rows(
            len(which), lambda n: take(self.column(n), which), lambda r: self.place(which[r])
        )

    def column(self, name: str) -> Column:
        if name not in self._columns:
            values = self.values(name)
            self._columns[name] = text_column(values) if values.dtype.kind == "U" else values
        return self._columns[name]

    def place(self, row: int) -> str:
        if self.ids is not None:
            return f"for trip {self.ids[row].item()!r}"
        sides = zip(self.places, self.ends, strict=True)
        return "for the journey from {} to {}".format(
            *(f"{kind} {self.network.labels(kind)[at[row]]!r}" for kind, at in sides)
        )

    def values(self, name: str) -> Attribute:
        if (found := spelling(name, self.names)) is None:
            raise InputError(_missing(name, self.places, self.own, self.ids is not None))
        if found not in self.own:
            values, at = self._of_ends[found]
            return as_attribute(values)[at]
        values = as_attribute(np.atleast_1d(self.fetch(found)))
        if values.shape not in [(1,), (len(self),)]:
            raise InputError(
                f"{found} has shape {values.shape}. Give one value, or one for each of "
                f"{counted(len(self), 'pair')}."
            )
        return np.broadcast_to(values, len(self))

    def check_numbers(self, name: str) -> None:
        """Raise if a column is text, but mostly of numbers: each would become a category."""
        column: Any = self.column(name)
        if not is_text(column):
            return
        codes, labels = column
        is_word = np.array([not _NUMERAL.fullmatch(label) for label in labels] + [False])[codes]
        if 2 * is_word.sum() < np.sum(codes != BLANK):
            row = int(is_word.argmax() if is_word.any() else codes.argmax())
            raise InputError(
                f"{name} is the text {labels[codes[row]]!r} {self.place(row)}, though it seems to "
                "hold numbers. Make each a number (in Python, read it with attributes=); or fit a "
                f"weight for each value, with category({quoted(name)})."
            )

    def check_spelled_as(self, name: str, texts: Sequence[str]) -> None:
        """Raise if a column writes any of `texts` in another way."""
        column: Any = self.column(name)
        if is_text(column):
            rows = self.rows(np.arange(len(self)))
            check_spelled_as(name, column, LabelColumn.of(texts).labels, rows)

    @cached_property
    def _columns(self) -> dict[str, Column]:
        return {}

    @cached_property
    def _of_ends(self) -> dict[str, tuple[Attribute, Ints]]:
        network, found = self.network, dict[str, tuple[Attribute, Ints]]()
        for side, role in enumerate(PAIR_KEYS):
            tables: list[tuple[ArrayColumns, Ints]] = []
            nodes: Ints | None = self.ends[side]
            if self.places[side] == "link":
                links: ArrayColumns = {"link_id": network.links.values}
                tables.append((links | network.link_attributes, self.ends[side]))
                outer = (network.tails, network.heads)[side]
                nodes = None if outer is None else outer[self.ends[side]]
            if nodes is not None:
                tables.insert(0, (network.node_table(), nodes))
            for table, at in tables:
                found |= {f"{role}_{name}": (values, at) for name, values in table.items()}
        return found


def named_columns(columns: Any) -> dict[str, Any]:
    """Return a frame, one of its rows, a mapping or None as a dictionary."""
    if is_frame(columns) or isinstance(columns, Mapping):
        return {str(name): values for name, values in columns_of(columns)}
    if not (columns is None or is_pandas(columns)):
        raise InputError('Give columns as a frame, or by name: {"income": [1, 2]}.')
    return {} if columns is None else {str(name): value for name, value in columns.items()}


def _missing(name: str, places: tuple[Place, Place], own: Sequence[str], are_trips: bool) -> str:
    for role, place in zip(PAIR_KEYS, places, strict=True):
        if name.startswith(f"{role}_") and place == "node":
            return f"This model uses {name}, which a node lacks. Give each {role} as a link."
    has = f" They have only {listing(own, 8)}." * bool(own)
    if are_trips:
        return (
            f"This model uses each trip's {name}, and these trips have no such column.{has} Name "
            "it when you read them (attributes= in Python)."
        )
    return (
        f"This model uses each traveller's {name}, which was not given.{has} Add that column to "
        "the table of pairs (columns= in Python)."
    )
