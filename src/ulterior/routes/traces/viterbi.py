"""The most likely route of each trace, in a hidden Markov model (Newson and Krumm, 2009).

A route and a placing of the fixes on it cost

    Σ the costs of links and turns  +  Σ λ × the metres between fixes  +  Σ (distance / noise)² / 2,

with more for a fix that is passed over, for leaving the map, and for going too fast. λ is one over
the straight distance between two fixes, since a long way round would have been seen on the way.

All of that adds up along the route. So one A* search, from all the places of a fix at once, finds
the best way to every place of the next, and no table of distances is needed. It drops whatever
costs `beam` more than the best.
"""

import math
from typing import NamedTuple

import numpy as np

from ulterior.core.native.jit import scalar
from ulterior.core.types import Floats, Ints
from ulterior.routes.traces.candidates import Candidates
from ulterior.routes.traces.cleaning import MOST_OUTLIERS, square_apart
from ulterior.routes.traces.costs import HEAD_X, HEAD_Y, LENGTH, RATE, Roads
from ulterior.routes.traces.lattice import (
    ARCS,
    NODES,
    NONE,
    QUEUED,
    Lattice,
    add_node,
    is_full,
    offer,
)

UNUSED, LEAVING, OVERRUN = 10.0, 20.0, 20.0
"""The cost of a fix left out, of leaving the map, and of going twice as far as time allowed."""

DETOUR = 2.0
"""A metre that no route accounts for costs as much as this many."""

_TURNING = 0.005  # The cost of a metre as the crow flies, beyond that of a straight road.
_N_BUCKETS, _BUCKETS_IN_A_NAT = 1024, 1.0


class Fixes(NamedTuple):
    """Trace t has the fixes from `start[t]` up to `start[t + 1]`.

    Attributes:
        usual, most: The metres from the fix before that are usual, and that there was time for.
        misfits: The cost of placing a fix at each of the candidates.
    """

    start: Ints
    points: Floats
    usual: Floats
    most: Floats
    near: Candidates
    misfits: Floats
    noise: float


class Search(NamedTuple):
    """What a search writes in, apart from the lattice.

    Attributes:
        entered, candidate_on: Each link's latest node and candidate, which may be out of date.
        placed: Each candidate's node, or `NONE`.
        best: Each fix's node of least cost, or `NONE`.
        buckets: The queue: the last entry in `Lattice.scratch` of each narrow range of costs.
    """

    entered: Ints
    candidate_on: Ints
    placed: Ints
    best: Ints
    buckets: Ints


def empty_search(n_links: int, n_candidates: int, n_fixes: int) -> Search:
    sizes = n_links, n_links, n_candidates, n_fixes, _N_BUCKETS
    return Search._make(np.zeros(size, np.int32) for size in sizes)


class _Step(NamedTuple):
    """The search for a fix's places, from those of an earlier one.

    Attributes:
        rate: λ.
        extra, most: The cost of the fixes that are passed over, and the metres there is time for.
        fine: The cost of each metre beyond those.
        misfit: The least of this fix's.
        floor, scale: A cost falls in the bucket (cost − floor) × scale.
    """

    fix: int
    x: float
    y: float
    first_node: int
    rate: float
    extra: float
    most: float
    fine: float
    misfit: float
    beam: float
    floor: float
    scale: float


@scalar
def grow_lattice(
    roads: Roads, fixes: Fixes, low: int, high: int, beam: float, lattice: Lattice, search: Search
) -> int:
    """Search through one trace, and return the node at which every route ends."""
    nodes = lattice.nodes
    lattice.used[NODES] = lattice.used[ARCS] = lattice.used[QUEUED] = 0
    last = off = add_node(lattice, NONE, NONE, low)
    nodes[off]["cost"], giving_up = 0.0, UNUSED  # After `last`, with no later fix placed.
    for fix in range(low, high):
        apart = math.sqrt(square_apart(fixes.points, max(fix - 1, low), fix))
        rate = 1 / (apart + 2 * fixes.noise)
        if fix > low:
            metres = min(max(apart, min(fixes.usual[fix], 3 * apart)), fixes.most[fix])
            jump = DETOUR * (roads.mean_rate + rate) * metres
            still_off, off = off, add_node(lattice, NONE, NONE, fix)
            offer(lattice, off, still_off, nodes[still_off]["cost"] + UNUSED + jump)
            before = search.best[fix - 1]
            if before != NONE:
                offer(lattice, off, before, nodes[before]["cost"] + LEAVING + jump)
                if nodes[before]["cost"] < giving_up:
                    last, giving_up = before, nodes[before]["cost"]
            giving_up += UNUSED + jump
        _place_fix(roads, fixes, low, fix, off, rate, beam, lattice, search)
        if is_full(lattice):
            return NONE
    end = add_node(lattice, NONE, NONE, high)
    offer(lattice, end, last, giving_up)
    for candidate in range(fixes.near.start[high - 1], fixes.near.start[high]):
        node = search.placed[candidate]
        if node != NONE and not is_full(lattice):
            offer(lattice, end, node, nodes[node]["cost"])
    return NONE if is_full(lattice) else end


@scalar
def _place_fix(
    roads: Roads,
    fixes: Fixes,
    low: int,
    fix: int,
    off: int,
    rate: float,
    beam: float,
    lattice: Lattice,
    search: Search,
) -> None:
    """Find the best way to each of a fix's places: from the last few fixes, or from off the map."""
    nodes, near, misfit = lattice.nodes, fixes.near, np.inf
    search.best[fix] = NONE
    for candidate in range(near.start[fix], near.start[fix + 1]):
        search.candidate_on[near.links[candidate]], search.placed[candidate] = candidate, NONE
        misfit = min(misfit, fixes.misfits[candidate])
    if misfit == np.inf:
        return
    x, y, first_node = fixes.points[fix, 0], fixes.points[fix, 1], lattice.used[NODES]
    limit, extra, most = nodes[off]["cost"] + misfit + beam, 0.0, 0.0
    for source in range(fix - 1, max(low, fix - 1 - MOST_OUTLIERS) - 1, -1):
        most += fixes.most[source + 1]
        apart = math.sqrt(square_apart(fixes.points, source, fix))
        if search.best[source] != NONE:
            floor = nodes[search.best[source]]["cost"] + extra + misfit
            fine = OVERRUN / most
            floor += (roads.least_rate + rate) * apart + fine * max(apart - most, 0)
            if floor <= limit:
                scale = min(_BUCKETS_IN_A_NAT, (_N_BUCKETS - 1) / (limit - floor))
                step = _Step(
                    fix, x, y, first_node, rate, extra, most, fine, misfit, beam, floor, scale
                )
                limit = _search(roads, fixes, source, step, limit, lattice, search)
        saved = min(apart, fixes.usual[source + 1])
        extra += UNUSED + DETOUR * (roads.mean_rate + rate) * saved
    least = np.inf
    for candidate in range(near.start[fix], near.start[fix + 1]):
        cost = nodes[off]["cost"] + fixes.misfits[candidate]
        if cost <= limit:
            _place(fixes, fix, candidate, off, cost, lattice, search)
        node = search.placed[candidate]
        if node != NONE and nodes[node]["cost"] < least:
            search.best[fix], least = node, nodes[node]["cost"]


@scalar
def _search(
    roads: Roads,
    fixes: Fixes,
    source: int,
    step: _Step,
    limit: float,
    lattice: Lattice,
    search: Search,
) -> float:
    """Search from the places of the fix `source`. Return the `limit` on costs, which only falls."""
    nodes, near, queue = lattice.nodes, fixes.near, lattice.scratch
    lattice.used[QUEUED] = 0
    for bucket in range(_bucket_of(step, limit, 0) + 1):
        search.buckets[bucket] = NONE
    for candidate in range(near.start[source], near.start[source + 1]):
        at, link = search.placed[candidate], near.links[candidate]
        if at == NONE or nodes[at]["cost"] > nodes[search.best[source]]["cost"] + step.beam:
            continue
        cost, along = nodes[at]["cost"] + step.extra, near.along[candidate]
        same = _candidate_on(fixes, step.fix, link, search)
        if same != NONE:
            gone = near.along[same] - along  # Noise alone can take a fix backward.
            total = cost + roads.links[link, RATE] * gone + step.rate * abs(gone)
            total += (min(gone, 0) / fixes.noise) ** 2 / 4 + step.fine * max(gone - step.most, 0)
            total += fixes.misfits[same]
            if total <= limit:
                _place(fixes, step.fix, same, at, total, lattice, search)
                limit = min(limit, total + step.beam)
        entry = cost - (roads.links[link, RATE] + step.rate) * along
        key = _key(roads, step, link, entry, -step.most - along)
        if key <= limit:
            _enqueue(at, _bucket_of(step, key, 0), lattice, search)
    bucket, last = 0, _bucket_of(step, limit, 0)
    while bucket <= last:
        entry_at = search.buckets[np.uint64(bucket)]
        if entry_at == NONE:
            bucket += 1
            continue
        at, search.buckets[bucket] = queue[entry_at, 0], queue[entry_at, 1]
        if nodes[at]["is_waiting"]:
            nodes[at]["is_waiting"] = False
            limit = _turn_from(roads, fixes, at, step, bucket, limit, lattice, search)
            last = _bucket_of(step, limit, 0)
    return limit


@scalar
def _turn_from(
    roads: Roads,
    fixes: Fixes,
    tail: int,
    step: _Step,
    bucket: int,
    limit: float,
    lattice: Lattice,
    search: Search,
) -> float:
    """Drive to the end of a node's link, and take each turn there. Return the new `limit`."""
    nodes, near, node = lattice.nodes, fixes.near, lattice.nodes[tail]
    before, cost, overrun = node["link"], node["cost"], node["overrun"] + 0.0
    rest = roads.links[before, LENGTH]
    if node["candidate"] != NONE:
        cost, overrun, rest = cost + step.extra, -step.most, rest - near.along[node["candidate"]]
    cost, overrun = cost + (roads.links[before, RATE] + step.rate) * rest, overrun + rest
    for turn in range(roads.start[before], roads.start[before + 1]):
        link, entry, placing = roads.onto[turn], cost + roads.turn_costs[turn], np.inf
        candidate = _candidate_on(fixes, step.fix, link, search)
        if candidate != NONE:
            along = near.along[candidate]
            placing = entry + (roads.links[link, RATE] + step.rate) * along
            placing += fixes.misfits[candidate] + step.fine * max(overrun + along, 0)
        key = _key(roads, step, link, entry, overrun)
        if min(key, placing) > limit or is_full(lattice):
            continue
        at = search.entered[link]
        is_recent = step.first_node <= at < lattice.used[NODES]
        if not (is_recent and nodes[at]["link"] == link and nodes[at]["candidate"] == NONE):
            at = search.entered[link] = add_node(lattice, link, NONE, step.fix)
        if offer(lattice, at, tail, entry):
            nodes[at]["overrun"] = overrun
            if placing <= limit:
                _place(fixes, step.fix, candidate, at, placing, lattice, search)
                limit = min(limit, placing + step.beam)
            if key <= limit:
                _enqueue(at, _bucket_of(step, key, bucket), lattice, search)
    return limit


@scalar
def _key(roads: Roads, step: _Step, link: int, entry: float, overrun: float) -> float:
    """Return the cost of placing the fix after driving the whole of `link`, or somewhat less.

    It allows for some turning on the way, which may prove too much, but by half the beam at most.
    """
    length = roads.links[link, LENGTH]
    east, north = roads.links[link, HEAD_X] - step.x, roads.links[link, HEAD_Y] - step.y
    metres = math.sqrt(east * east + north * north)
    ahead = (roads.least_rate + step.rate) * metres + step.fine * max(overrun + length + metres, 0)
    ahead += min(_TURNING * metres, step.beam / 2)
    return float(entry + (roads.links[link, RATE] + step.rate) * length + ahead + step.misfit)


@scalar
def _bucket_of(step: _Step, key: float, least: int) -> int:
    return max(int((key - step.floor) * step.scale), least)


@scalar
def _enqueue(node: int, bucket: int, lattice: Lattice, search: Search) -> None:
    if not is_full(lattice):
        at, lattice.nodes[node]["is_waiting"] = lattice.used[QUEUED], True
        lattice.scratch[at, 0], lattice.scratch[at, 1] = node, search.buckets[bucket]
        search.buckets[bucket], lattice.used[QUEUED] = at, at + 1


@scalar
def _candidate_on(fixes: Fixes, fix: int, link: int, search: Search) -> int:
    at = search.candidate_on[link]
    is_recent = fixes.near.start[fix] <= at < fixes.near.start[fix + 1]
    return at if is_recent and fixes.near.links[at] == link else NONE


@scalar
def _place(
    fixes: Fixes, fix: int, candidate: int, tail: int, cost: float, lattice: Lattice, search: Search
) -> None:
    if not is_full(lattice):
        if search.placed[candidate] == NONE:
            link = fixes.near.links[candidate]
            search.placed[candidate] = add_node(lattice, link, candidate, fix)
        offer(lattice, search.placed[candidate], tail, cost)
