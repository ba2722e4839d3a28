"""The routes that a search has kept for one trace, and the probability of each of their parts.

A node is a link that is entered between two fixes, a fix that is placed on a link, or a stretch
off the map. Each lists the arcs that lead into it, with the least cost of arriving by that arc.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ulterior.core.native.jit import scalar
from ulterior.core.resources import require_memory
from ulterior.core.types import Ints

NONE = -1
NODES, ARCS, QUEUED = range(3)
_NEW, _OPEN, _LISTED, _SUMMED = range(4)
_SPARE = 16  # Room for the nodes off the map, which are made without asking.

_NODE = np.dtype(
    [
        ("cost", "f8"),  # The least, of any route to here.
        (
            "overrun",
            "f4",
        ),  # The metres travelled since the last fix, less those there was time for.
        ("link", "i4"),  # NONE, off the map.
        ("candidate", "i4"),  # NONE, unless a fix is placed here.
        ("fix", "i4"),
        ("best", "i4"),  # The node before, on the route of least cost.
        ("arc", "i4"),
        ("state", "i2"),
        ("is_waiting", "i2"),
        ("flow", "f4"),  # The probability of passing through here.
        ("log_mass", "f8"),  # The weight of all routes to here, over that of the best.
        ("total", "f8"),  # Of the weights that its arcs are left with.
    ]
)
_ARC = np.dtype([("cost", "f8"), ("tail", "i4"), ("next", "i4")])


class Lattice(NamedTuple):
    """Nodes and arcs, with `used` counting those of each that are filled.

    Attributes:
        scratch: Two columns, for the search's queue and then for the order of the sums.
    """

    nodes: NDArray[Any]
    arcs: NDArray[Any]
    scratch: Ints
    used: Ints


def empty_lattice(size: int) -> Lattice:
    needed = size * (_NODE.itemsize + _ARC.itemsize + 8)
    require_memory(needed, "Matching so long a trace", "Cut it into trips, or give less noise.")
    scratch = np.empty((size, 2), np.int32)
    return Lattice(np.empty(size, _NODE), np.empty(size, _ARC), scratch, np.zeros(3, np.int64))


@scalar
def is_full(lattice: Lattice) -> bool:
    return bool(max(lattice.used[ARCS], lattice.used[QUEUED]) + _SPARE > len(lattice.arcs))


@scalar
def add_node(lattice: Lattice, link: int, candidate: int, fix: int) -> int:
    at: int = lattice.used[NODES]
    node = lattice.nodes[at]
    node["link"], node["candidate"], node["fix"] = link, candidate, fix
    node["cost"], node["best"], node["arc"] = np.inf, NONE, NONE
    node["state"], node["is_waiting"], node["flow"] = _NEW, False, 0
    lattice.used[NODES] += 1
    return at


@scalar
def offer(lattice: Lattice, head: int, tail: int, cost: float) -> bool:
    """Note that `head` can be reached from `tail` for `cost`. Return whether that is the best."""
    node, arcs = lattice.nodes[head], lattice.arcs
    at = node["arc"] + 0
    while at != NONE and arcs[at]["tail"] != tail:
        at = arcs[at]["next"]
    if at == NONE:
        at = lattice.used[ARCS]
        lattice.used[ARCS] += 1
        arcs[at]["tail"], arcs[at]["next"], arcs[at]["cost"] = tail, node["arc"], cost
        node["arc"] = at
    arcs[at]["cost"] = min(arcs[at]["cost"], cost)
    if cost >= node["cost"]:
        return False
    node["cost"], node["best"] = cost, tail
    return True


@scalar
def order_nodes(lattice: Lattice, end: int, beam: float) -> int:
    """List the nodes that lead to `end` in the first column of `scratch`, and return how many.

    The search is depth first and takes the best arc first. So every arc runs forward in the list,
    but for those that close a loop, which the sums leave out.
    """
    nodes, arcs, scratch = lattice.nodes, lattice.arcs, lattice.scratch
    scratch[0, 1], depth, count, nodes[end]["total"] = end, 0, 0, 0
    while depth >= 0:
        node = nodes[scratch[depth, 1]]
        node["state"], tail, at, excess = _OPEN, node["best"], node["arc"], node["total"]
        while at != NONE and nodes[tail]["state"] != _NEW:
            excess = node["total"] + arcs[at]["cost"] - node["cost"]
            if excess <= beam and not _closes_loop(lattice, arcs[at]["tail"]):
                tail = arcs[at]["tail"]
            at = arcs[at]["next"]
        if tail != NONE and nodes[tail]["state"] == _NEW:
            depth += 1
            scratch[depth, 1], nodes[tail]["total"] = tail, excess
        else:
            scratch[count, 0], node["log_mass"], node["state"] = scratch[depth, 1], 0, _LISTED
            depth, count = depth - 1, count + 1
    return count


@scalar
def _closes_loop(lattice: Lattice, at: int) -> bool:
    while lattice.nodes[at]["state"] == _NEW:
        at = lattice.nodes[at]["best"]
    return bool(lattice.nodes[at]["state"] == _OPEN)


@scalar
def sum_routes(lattice: Lattice, count: int) -> None:
    """Find the `flow` of the nodes that `order_nodes` listed, by a forward and a backward pass.

    A node's `log_mass` begins as any factor that is its own. An arc's `cost` ends as its weight
    among the arcs into its head.
    """
    nodes, arcs, order = lattice.nodes, lattice.arcs, lattice.scratch[:count, 0]
    for head in order:
        node, top, total = nodes[head], -np.inf, 0.0
        at = node["arc"]
        while at != NONE:
            arc, tail = arcs[at], nodes[arcs[at]["tail"]]
            is_before = tail["state"] == _SUMMED
            arc["cost"] = tail["log_mass"] + node["cost"] - arc["cost"] if is_before else -np.inf
            top, at = max(top, arc["cost"]), arc["next"]
        at = node["arc"] if top > -np.inf else NONE
        while at != NONE:
            arc = arcs[at]
            arc["cost"] = 1.0 if arc["cost"] == top else math.exp(arc["cost"] - top)
            total, at = total + arc["cost"], arc["next"]
        if node["arc"] != NONE:
            node["log_mass"] += top if total == 1 else top + math.log(total)
        node["state"], node["total"] = _SUMMED, total
    nodes[order[-1]]["flow"] = 1
    for head in order[::-1]:
        node = nodes[head]
        at = node["arc"] if node["flow"] > 0 else NONE
        while at != NONE:
            nodes[arcs[at]["tail"]]["flow"] += node["flow"] * arcs[at]["cost"] / node["total"]
            at = arcs[at]["next"]
