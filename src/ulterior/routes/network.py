"""A network of links, the turns between them, and what is known about each."""

import copy
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, Self, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ulterior.core.archive import Saveable
from ulterior.core.arrays import grouped, members, positions_in, segment_of
from ulterior.core.errors import InputError
from ulterior.core.memory import require_memory
from ulterior.core.text import counted
from ulterior.core.types import ArrayColumns, Bools, Floats, Ints
from ulterior.model.labels import Labels, label_array

Place: TypeAlias = Literal["link", "node"]

Attribute: TypeAlias = NDArray[Any]
"""Numbers, with NaN for a blank; or text, with "" for a blank."""


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Network(Saveable):
    """Directed links. Make one with `read_network`, or from arrays with `Network.of`.

    Attributes:
        links, nodes: Their labels. A network given as turns alone has no nodes.
        tails, heads: The node at which each link begins, and ends.
        given_turns: The turns that are allowed, as rows of from-links and to-links, in order.
            If None, every pair of links that meet is a turn.
        unreadable: For each column that could not be read, why. It is an error only if used.
        coordinates: Each node's longitude and latitude, or x and y; NaN if unknown.
        bend_start, bends: The points between each link's two nodes, if it is not straight.
    """

    links: Labels
    nodes: Labels | None = None
    tails: Ints | None = None
    heads: Ints | None = None
    given_turns: Ints | None = None
    link_attributes: dict[str, Attribute] = field(default_factory=dict)
    turn_attributes: dict[str, Attribute] = field(default_factory=dict)
    unreadable: dict[str, str] = field(default_factory=dict)
    coordinates: Floats | None = None
    bend_start: Ints | None = None
    bends: Floats | None = None

    @classmethod
    def of(
        cls,
        from_nodes: Iterable[Any],
        to_nodes: Iterable[Any],
        attributes: Mapping[str, ArrayLike] | None = None,
        *,
        links: Iterable[Any] | None = None,
    ) -> Self:
        """Return the network with a link from each of `from_nodes` to each of `to_nodes`.

        Links are labelled from 0, unless `links` gives their labels.
        """
        tails, heads = label_array(from_nodes), label_array(to_nodes)
        if len(tails) != len(heads) or not len(tails):
            raise InputError(f"There are {len(tails):,} from-nodes and {len(heads):,} to-nodes.")
        names, ends = np.unique(np.concatenate([tails, heads]), return_inverse=True)
        return cls(
            links=Labels.of(links, len(tails), "link"),
            nodes=Labels(len(names), names),
            tails=ends[: len(tails)],
            heads=ends[len(tails) :],
        ).with_attributes(attributes or {})

    def with_attributes(
        self, attributes: Mapping[str, ArrayLike], of: Literal["link", "turn"] = "link"
    ) -> Self:
        """Return this network with some attributes of links, or of turns, added or replaced."""
        columns = {name: as_attribute(values) for name, values in attributes.items()}
        count = len(self.links) if of == "link" else self.turns.shape[1]
        for name, column in columns.items():
            if column.shape != (count,):
                raise InputError(f"{name} has shape {column.shape}, for {counted(count, of)}.")
        _ = self.graphs  # The copy has the same shape, so it shares the plans made for that.
        changed, owner = copy.copy(self), f"{of}_attributes"
        unreadable = {name: why for name, why in self.unreadable.items() if name not in columns}
        vars(changed).update({owner: vars(self)[owner] | columns, "unreadable": unreadable})
        return changed

    def table(self) -> ArrayColumns:
        """Return the links table: link_id, from_node and to_node if known, and the attributes."""
        table = {"link_id": self.links.values}
        if self.nodes is not None:
            table |= {"from_node": self.nodes.values[self.tails]}
            table |= {"to_node": self.nodes.values[self.heads]}
        return table | self.link_attributes

    def node_table(self) -> ArrayColumns:
        """Return the nodes table: node_id, and lon and lat if known."""
        table = {"node_id": self.labels("node").values}
        if self.coordinates is not None:
            table["lon"], table["lat"] = self.coordinates.T
        return table

    @cached_property
    def graphs(self) -> dict[Any, Any]:
        """The graphs of states that were last built on this network; see `journeys`."""
        return {}

    def link_ends(self, need: str) -> tuple[Ints, Ints]:
        """Return `tails` and `heads`, or say that `need` cannot be met without them."""
        if self.tails is None or self.heads is None:
            raise InputError(f"{need} needs a links table with from_node and to_node.")
        return self.tails, self.heads

    def labels(self, place: Place) -> Labels:
        """Return the labels of the links, or of the nodes."""
        if place == "link":
            return self.links
        self.link_ends("Naming a node")
        assert self.nodes is not None
        return self.nodes

    def indices(self, place: Place, labels: Iterable[Any]) -> Ints:
        """Return the indices of some links or nodes, or name one that does not exist."""
        known, wanted = self.labels(place), label_array(labels)
        found = known.find(wanted)
        if (found < 0).any():
            known.index(wanted[found.argmin()].item(), place)
        return found

    @cached_property
    def turns(self) -> Ints:
        """Every turn, in order: a row of from-links and a row of to-links."""
        if self.given_turns is not None:
            return self.given_turns
        tails, heads = self.link_ends("Finding the turns")
        leaving_start, leaving = grouped(tails, len(self.labels("node")))
        n_turns = np.diff(leaving_start)[heads].sum()
        require_memory(
            200.0 * n_turns,
            f"A network of {counted(n_turns, 'turn')}",
            "Leave out turn features, and turns are not needed.",
        )
        start, after = members(leaving_start, heads)
        return np.array([segment_of(start), leaving[after]])

    def find_turns(self, before: Ints, after: Ints) -> Ints:
        """Return the index of the turn between each pair of links, or −1."""
        n = np.int64(len(self.links))
        return positions_in(self.turns[0] * n + self.turns[1], before * n + after)

    def can_turn(self, before: Ints, after: Ints) -> Bools:
        """Return whether each link of `after` may follow its link of `before`."""
        if self.given_turns is not None:
            return self.find_turns(before, after) >= 0
        tails, heads = self.link_ends("Following a trip")
        return np.asarray(heads[before] == tails[after])

    def __repr__(self) -> str:
        sizes = [counted(len(self.links), "link")]
        if self.nodes is not None:
            sizes.append(counted(len(self.nodes), "node"))
        if self.given_turns is not None:
            sizes.append(counted(self.given_turns.shape[1], "turn"))
        names = [*self.link_attributes, *self.turn_attributes]
        return f"Network({', '.join(sizes)}; attributes: {', '.join(names) or 'none'})"


def as_attribute(values: ArrayLike) -> Attribute:
    """Return numbers if every value is one or is missing, and otherwise text."""
    array = np.array(values)
    if array.dtype.kind == "U":
        return array
    try:
        return array.astype(np.float64)
    except (TypeError, ValueError):
        return np.array(["" if item is None or item != item else str(item) for item in array])


def is_blank(attribute: Attribute) -> Bools:
    return np.asarray(attribute == "" if attribute.dtype.kind == "U" else np.isnan(attribute))
