"""Which way a trip, or a turn, takes a two-way link.

Such a link is two: "7", from its from-node, and "7:reverse". Where a user writes just 7, either
may be meant; "7:forward" is the first alone.
"""

from typing import NamedTuple

import numpy as np

from ulterior.core.arrays import members, segment_of
from ulterior.core.native.jit import kernel
from ulterior.core.types import Bools, Ints
from ulterior.routes.network import Network

BOTH_WAYS = (
    "can be taken either way here. Write its direction after its label, as '7:forward' or "
    "'7:reverse' for link 7."
)


class Oriented(NamedTuple):
    """Each step's link; and the steps that cannot follow the last, or can in both directions."""

    links: Ints
    gaps: Ints
    unsure: Ints


def orient(network: Network, start: Ints, links: Ints, is_open: Bools) -> Oriented:
    """Return sequences of links, with those that are `is_open` reversed where they must be.

    A sequence that is unbroken as it stands is left so. A link of −1 is unknown, and passed over.
    """
    is_later = np.ones(len(links), np.bool_)
    is_later[start[:-1][np.diff(start) > 0]] = False
    later = np.flatnonzero(is_later)
    gaps = later[~network.can_turn(links[later - 1], links[later])]
    if not (len(gaps) and is_open.any()):
        return Oriented(links, gaps, gaps[:0])
    offsets, steps = members(start, np.unique(segment_of(start)[gaps]))
    ways = np.array([links[steps], np.where(is_open, network.opposites[links], -1)[steps]])
    before, after = np.broadcast_arrays(np.roll(ways, 1, axis=1)[:, None], ways)
    joins = network.can_turn(before, after) & (before >= 0) & (after >= 0)
    way, is_gap, is_unsure = _only_ways(offsets, np.ascontiguousarray(ways >= 0), joins.copy())
    links = links.copy()
    links[steps] = ways[way, np.arange(len(steps))]
    return Oriented(links, steps[is_gap], steps[is_unsure])


@kernel
def _only_ways(start: Ints, exists: Bools, joins: Bools) -> tuple[Ints, Bools, Bools]:
    """`joins[a, b, s]` says whether step s in direction b can follow the last in direction a."""
    n = exists.shape[1]
    way, is_gap, is_unsure = np.zeros(n, np.int64), np.zeros(n, np.bool_), np.zeros(n, np.bool_)
    reached = exists.copy()
    for trip in range(len(start) - 1):
        first, last = start[trip], start[trip + 1] - 1
        for s in range(first + 1, last + 1):
            for b in range(2):
                reached[b, s] = (reached[0, s - 1] and joins[0, b, s]) or (
                    reached[1, s - 1] and joins[1, b, s]
                )
            if not (reached[0, s] or reached[1, s]):
                is_gap[s] = True
                break
        else:
            for s in range(last, first - 1, -1):
                forward = reached[0, s] and (s == last or joins[0, way[s + 1], s + 1])
                backward = reached[1, s] and (s == last or joins[1, way[s + 1], s + 1])
                way[s], is_unsure[s] = not forward, forward and backward
    return way, is_gap, is_unsure


def turns_between(network: Network, before: Ints, after: Ints, is_open: Bools) -> Oriented:
    """Return `orient` for pairs of links, with a row of `links` for each side and faults by pair.

    `is_open` has a row for each side too.
    """
    pairs = np.column_stack([before, after]).ravel()
    found = orient(network, np.arange(0, len(pairs) + 1, 2), pairs, is_open.T.ravel())
    return Oriented(found.links.reshape(-1, 2).T, found.gaps // 2, found.unsure // 2)
