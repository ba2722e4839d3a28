"""From each trace's lattice to its best route, its fixes' places, and their probabilities."""

from typing import NamedTuple

import numpy as np

from ulterior.core.native.jit import lean_kernel, scalar
from ulterior.core.types import Bools, Floats, Ints
from ulterior.routes.traces.candidates import log_share
from ulterior.routes.traces.costs import Roads
from ulterior.routes.traces.lattice import NONE, Lattice, empty_lattice, order_nodes, sum_routes
from ulterior.routes.traces.viterbi import Fixes, Search, empty_search, grow_lattice

BEAMS = 6.0, 25.0
"""A trace that breaks within the first is searched again with the second."""

_FIRST_ROOM = 2**15


class Placed(NamedTuple):
    """Routes, end to end; and for each fix its step in `links` or `NONE`, and the metres `along`.

    Attributes:
        is_first, chances: Whether each step begins a route, and its probability.
        squares: The expected square of each fix's distance across its road; 0 if it is left out.
    """

    links: Ints
    is_first: Bools
    chances: Floats
    steps: Ints
    along: Floats
    squares: Floats


def decode(roads: Roads, fixes: Fixes) -> Placed:
    """Return the most likely routes of some traces."""
    n_links, n_fixes, room = len(roads.lengths), len(fixes.points), _FIRST_ROOM
    search, flows = empty_search(n_links, len(fixes.misfits), n_fixes), np.zeros(n_links)
    routes = [np.empty(4 * n_fixes, kind) for kind in (np.int32, np.bool_, np.float64)]
    places = np.full(n_fixes, NONE), np.full(n_fixes, np.nan), np.zeros(n_fixes)
    done = np.zeros(2, np.int64)
    while True:
        found, lattice = Placed._make([*routes, *places]), empty_lattice(room)
        if _decode(roads, fixes, BEAMS, lattice, search, flows, found, done):
            return Placed._make([*(each[: done[1]].copy() for each in routes), *places])
        room *= 4
        routes = [np.resize(each, max(len(each), room)) for each in routes]


@lean_kernel
def _decode(
    roads: Roads,
    fixes: Fixes,
    beams: tuple[float, float],
    lattice: Lattice,
    search: Search,
    flows: Floats,
    found: Placed,
    done: Ints,
) -> bool:
    """Go on filling in `found`. Return False if that, or the lattice, needs more room.

    `done` counts the traces, and the steps, that are written. `flows` is zero for each link.
    """
    count = end = 0
    for trace in range(done[0], len(fixes.start) - 1):
        low, high = fixes.start[trace], fixes.start[trace + 1]
        for beam in beams:
            end = grow_lattice(roads, fixes, low, high, beam, lattice, search)
            if end == NONE:
                return False
            count, is_whole = _survey_route(lattice, end)
            if is_whole:
                break
        if done[1] + count > len(found.links):
            return False
        done[0], done[1] = trace + 1, done[1] + count
        n_nodes = order_nodes(lattice, end, beams[0])
        _weigh_placings(roads, fixes, low, high, lattice, n_nodes)
        sum_routes(lattice, n_nodes)
        _write_route(fixes, lattice, n_nodes, done[1], flows, found)
    return True


@scalar
def _begins_link(lattice: Lattice, at: int) -> bool:
    node = lattice.nodes[at]
    is_placed = node["candidate"] != NONE
    return bool(lattice.nodes[node["best"]]["link"] == NONE if is_placed else node["link"] != NONE)


@scalar
def _survey_route(lattice: Lattice, at: int) -> tuple[int, bool]:
    """Return the best route's number of links, and whether it is unbroken."""
    count = n_off = 0
    while at != NONE:
        count += _begins_link(lattice, at)
        n_off += lattice.nodes[at]["link"] == NONE
        at = lattice.nodes[at]["best"]
    return count, n_off == 2


@scalar
def _weigh_placings(
    roads: Roads, fixes: Fixes, low: int, high: int, lattice: Lattice, count: int
) -> None:
    """Give each place of a fix its `log_share`, so that a route counts once however it is cut."""
    near, noise = fixes.near, fixes.noise
    for at in lattice.scratch[:count, 0]:
        node = lattice.nodes[at]
        candidate = node["candidate"]
        if candidate != NONE and low < node["fix"] < high - 1:
            along, beyond = near.along[candidate] / noise, near.beyond[candidate] / noise
            node["log_mass"] = log_share(along, beyond, roads.lengths[node["link"]] / noise)


@scalar
def _write_route(
    fixes: Fixes, lattice: Lattice, count: int, step: int, flows: Floats, found: Placed
) -> None:
    """Write the best route into `found`, backward from `step`."""
    nodes, near, order = lattice.nodes, fixes.near, lattice.scratch[:count, 0]
    for at in order:
        node = nodes[at]
        if _begins_link(lattice, at):
            flows[node["link"]] += node["flow"]
        candidate = node["candidate"]
        if candidate != NONE:
            across = near.distances[candidate] ** 2 - near.beyond[candidate] ** 2
            found.squares[node["fix"]] += node["flow"] * across
    at = order[-1]
    while at != NONE:
        node = nodes[at]
        if node["candidate"] != NONE:
            found.steps[node["fix"]] = step - 1
            found.along[node["fix"]] = near.along[node["candidate"]]
        if _begins_link(lattice, at):
            step -= 1
            found.links[step], found.is_first[step] = node["link"], node["candidate"] != NONE
            found.chances[step] = min(flows[node["link"]], 1)
        at = node["best"]
    for at in order:
        flows[nodes[at]["link"]] = 0
