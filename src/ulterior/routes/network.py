"""A network of links and turns, its attributes, and values that are labelled by pairs."""

import copy
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from typing import Any, Literal, NamedTuple, Self, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ulterior.core.archive.file import Saveable
from ulterior.core.arrays import grouped, members, offsets_of, positions_in, segment_of
from ulterior.core.errors import InputError
from ulterior.core.frames import (
    BY_POSITION,
    columns_of,
    headers_of,
    index_of,
    is_frame,
    is_pandas,
    plain_array,
    same_rows,
)
from ulterior.core.resources import require_memory
from ulterior.core.text import counted
from ulterior.core.types import ArrayColumns, Bools, Floats, Ints
from ulterior.model.checking.alignment import by_label, is_labelled
from ulterior.model.labels import Labels, label_array, labels_of_rows
from ulterior.routes.by_destination import ByDestination

Place: TypeAlias = Literal["link", "node"]

Attribute: TypeAlias = NDArray[Any]
"""Numbers, with NaN for a blank; or text, with "" for a blank."""

FORWARD, REVERSE = ":forward", ":reverse"
"""What follows the label of a two-way link to name one of its directions; see `two_way`."""

TURN_KEYS, PAIR_KEYS = ("from_link", "to_link"), ("origin", "destination")

TO_CENTROID = "to_centroid"
"""The column in which a table of links marks those that end at a centroid."""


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
        degrees: Whether those are longitude and latitude; None, which counts as not, if unstated.
        crs: Their coordinate system, as a code or as well-known text. None for WGS 84's longitude
            and latitude, and for a plane whose place on Earth is unknown.
        bend_start, bends: The points between each link's two nodes, if it is not straight.
        tips: Where each link's own line begins and ends, beside its nodes; NaN if it has none.
        centroids: Which nodes stand for zones. `given_turns` lets no route pass through them.
        zones: Each node's zone, as text.
        by_destination: Attributes of links that depend on where a traveller is going.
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
    tips: Floats | None = None
    degrees: bool | None = None
    crs: str | None = None
    centroids: Bools | None = None
    zones: Attribute | None = None
    by_destination: ByDestination | None = None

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
        given = {} if attributes is None else attributes
        if any(map(is_pandas, ends := [from_nodes, to_nodes, links])):  # The index numbers rows.
            rows = dict(zip(["from_nodes", "to_nodes", "links"], ends, strict=True))
            columns = dict(columns_of(given) if is_frame(given) else given)
            from_nodes, to_nodes, links, *matched = same_rows(rows | columns)
            plain = (plain_array(values) if is_pandas(values) else values for values in matched)
            given = dict(zip(columns, plain, strict=True))
        tails = labels_of_rows("from_nodes", from_nodes)
        heads = labels_of_rows("to_nodes", to_nodes)
        if len(tails) != len(heads) or not len(tails):
            raise InputError(f"There are {len(tails):,} from-nodes and {len(heads):,} to-nodes.")
        names, nodes = np.unique(np.concatenate([tails, heads]), return_inverse=True)
        return cls(
            links=Labels.of(links, len(tails), "link"),
            nodes=Labels(len(names), names),
            tails=nodes[: len(tails)],
            heads=nodes[len(tails) :],
        ).with_attributes(given)

    def with_attributes(
        self, attributes: Mapping[str, ArrayLike], of: Literal["link", "turn"] = "link"
    ) -> Self:
        """Return this network with some attributes of links, or of turns, added or replaced.

        A frame, Series or dictionary is matched by its labels: link_id, or from_link and to_link.
        """
        named = by_attribute(attributes)
        columns = {name: as_attribute(self._in_order(name, values, of)) for name, values in named}
        count = len(self.links) if of == "link" else self.turns.shape[1]
        for name, column in columns.items():
            if column.shape != (count,):
                raise InputError(f"{name} has shape {column.shape}, for {counted(count, of)}.")
        _ = self.graphs  # The copy has the same shape, so it shares the plans made for that.
        changed, owner = copy.copy(self), f"{of}_attributes"
        unreadable = {name: why for name, why in self.unreadable.items() if name not in columns}
        vars(changed).update({owner: vars(self)[owner] | columns, "unreadable": unreadable})
        return changed

    def _in_order(self, name: str, values: Any, of: Literal["link", "turn"]) -> Any:
        if of == "link":
            return by_label(name, values, {"link": self.links})
        if (given := by_turn(name, values)) is None:
            return values
        turns = self.find_turns(*(self.indices("link", labels) for labels in given[:2]))
        fault = f"{name} must give one value for each turn; turn_table() lists them."
        return rearranged(given.values, turns, np.arange(self.turns.shape[1]), fault)

    def table(self) -> ArrayColumns:
        """Return the links table: link_id, from_node and to_node if known, and the attributes.

        It also marks links into centroids, and has any geometry, for `read_network` to read back.
        """
        table = {"link_id": self.links.values}
        if self.nodes is not None:
            table |= {"from_node": self.nodes.values[self.tails]}
            table |= {"to_node": self.nodes.values[self.heads]}
        table |= self.link_attributes
        if self.centroids is not None and self.centroids.any():
            table[TO_CENTROID] = self.centroids[self.heads].astype(np.int64)
        if self.tips is not None:
            start, points = self.lines()
            texts = [f"{x!r} {y!r}" for x, y in points.tolist()]
            shapes = [f"LINESTRING ({', '.join(texts[a:b])})" for a, b in pairwise(start.tolist())]
            table["geometry"] = np.where(np.isnan(self.tips[:, 0, 0]), "", np.array(shapes, object))
        return table

    def turn_table(self) -> ArrayColumns:
        """Return the turns table: from_link, to_link and the attributes."""
        ends = dict(zip(TURN_KEYS, self.links.values[self.turns], strict=True))
        return ends | self.turn_attributes

    def node_table(self) -> ArrayColumns:
        """Return node_id and, if known, lon and lat (or x and y), zone_id and is_centroid."""
        table = {"node_id": self.labels("node").values}
        if self.coordinates is not None:
            axes = ("lon", "lat") if self.degrees else ("x", "y")
            table |= dict(zip(axes, self.coordinates.T, strict=True))
        if self.zones is not None:
            table["zone_id"] = self.zones
        if self.centroids is not None:
            table["is_centroid"] = self.centroids.astype(np.int64)
        return table

    def lines(self) -> tuple[Ints, Floats]:
        """Return where each link's points start, and the points, in a network with coordinates."""
        assert self.coordinates is not None
        tips = self.coordinates[np.column_stack(self.link_ends("A link's shape"))]
        if self.tips is not None:
            tips = np.where(np.isnan(self.tips), tips, self.tips)
        bend_start = np.zeros(len(tips) + 1, int) if self.bend_start is None else self.bend_start
        start = offsets_of(np.diff(bend_start) + 2)
        points = np.empty((start[-1], 2))
        points[start[:-1]], points[start[1:] - 1] = tips[:, 0], tips[:, 1]
        if self.bends is not None:
            points[np.arange(len(self.bends)) + 2 * segment_of(bend_start) + 1] = self.bends
        return start, points

    def own_nodes_of_zones(self) -> Bools | None:
        """Return the nodes that have their zone's id, if most zones have such a node."""
        if self.zones is None:
            return None
        own = np.asarray(self.zones == self.labels("node").values.astype(str))
        return own if 2 * own.sum() > len(np.unique(self.zones[self.zones != ""])) else None

    @cached_property
    def opposites(self) -> Ints:
        """For the forward direction of each two-way link, its reverse; for any other link, −1."""
        labels, opposites = self.links.values, np.full(len(self.links), -1)
        if labels.dtype.kind == "U":
            reverse = np.flatnonzero(np.char.endswith(labels, REVERSE))
            forward = self.links.find([n.removesuffix(REVERSE) for n in labels[reverse].tolist()])
            opposites[forward[forward >= 0]] = reverse[forward >= 0]
        return opposites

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

    def find(self, place: Place, labels: NDArray[Any]) -> tuple[Ints, Bools]:
        """Return each label's index or −1, and whether it leaves a link's direction open."""
        found = self.labels(place).find(labels)
        if place == "node":
            return found, np.zeros(len(found), np.bool_)
        is_open = (found >= 0) & (self.opposites[found] >= 0)
        if labels.dtype.kind == "U" and len(others := np.flatnonzero(found < 0)):
            bare = [label.removesuffix(FORWARD) for label in labels[others].tolist()]
            found[others] = self.links.find(bare)
        return found, is_open

    def indices(self, place: Place, labels: Iterable[Any]) -> Ints:
        """Return the indices of some links or nodes, or name one that does not exist."""
        known, wanted = self.labels(place), label_array(labels)
        found = self.find(place, wanted)[0]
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
        if self.centroids is not None and self.centroids.any():
            sizes.append(counted(int(self.centroids.sum()), "centroid"))
        if self.given_turns is not None:
            sizes.append(counted(self.given_turns.shape[1], "turn"))
        names = [*self.link_attributes, *self.turn_attributes]
        return f"Network({', '.join(sizes)}; attributes: {', '.join(names) or 'none'})"


def as_attribute(values: ArrayLike) -> Attribute:
    """Return numbers if every value is one or is missing, and otherwise text."""
    array = np.array(plain_array(values))
    if array.dtype.kind == "U":
        return array
    try:
        return array.astype(np.float64)
    except (TypeError, ValueError):
        return np.array(["" if item is None or item != item else str(item) for item in array])


def is_blank(attribute: Attribute) -> Bools:
    return np.asarray(attribute == "" if attribute.dtype.kind == "U" else np.isnan(attribute))


class Paired(NamedTuple):
    first: NDArray[Any]
    second: NDArray[Any]
    values: NDArray[Any]


def by_attribute(attributes: Any) -> list[tuple[str, Any]]:
    """Return each attribute's name and values, which keep the keys of a frame that they are in."""
    if not is_frame(attributes):
        return [] if attributes is None else list(attributes.items())
    headers = headers_of(attributes)
    keys = [name for name in headers if name in ("link", "link_id", *TURN_KEYS)]
    pick = attributes.__getitem__ if is_pandas(attributes) else attributes.select
    return [(name, pick([*keys, name])) for name in headers if name not in keys]


def paired(values: Any, keys: tuple[str, str]) -> Paired | None:
    """Return values with their two labels: a dictionary's keys, two columns or a double index."""
    if isinstance(values, Mapping):
        if not all(isinstance(key, tuple) and len(key) == 2 for key in values):
            return None
        first, second = (label_array(key[side] for key in values) for side in (0, 1))
        return Paired(first, second, np.array(list(values.values())))
    levels = index_of(values)
    columns = dict(columns_of(values)) if is_frame(values) else {None: values}
    named = dict(levels) | columns
    pair = [named[key] for key in keys] if {*keys} <= {*named} else [each for _, each in levels]
    cells = [column for header, column in columns.items() if header not in keys]
    if len(pair) != 2 or len(cells) != 1:
        return None
    first, second = (label_array(plain_array(labels)) for labels in pair)
    return Paired(first, second, plain_array(cells[0]))


def by_turn(name: str, values: Any) -> Paired | None:
    """Return values that are labelled by turn, or None if they have no labels."""
    if (found := paired(values, TURN_KEYS)) is None and is_labelled(values):
        raise InputError(
            f"{name} belongs to turns; name each by its from_link and to_link. {BY_POSITION}"
        )
    return found


def rearranged(values: NDArray[Any], keys: Ints, wanted: Ints, fault: str) -> NDArray[Any]:
    """Return `values` in the order of `wanted`, which must be their `keys` in some order."""
    ours, theirs = np.argsort(keys, kind="stable"), np.argsort(wanted, kind="stable")
    if not np.array_equal(keys[ours], wanted[theirs]):
        raise InputError(fault)
    return values[ours[np.argsort(theirs)]]
