"""Where traces begin and end, which decides whether a link that is barely reached was taken.

Some sources cut their traces at junctions, and others anywhere. So an end lies at a node with some
chance, which is estimated from the ends themselves.
"""

import math

import numpy as np

from ulterior.core.arrays import segment_of, sums_by
from ulterior.core.native.jit import lean_kernel
from ulterior.core.types import Floats, Ints
from ulterior.routes.geometry import Lines
from ulterior.routes.traces.candidates import Candidates, log_share

_TURN_REFUND, _BARELY = 0.2, 3.0  # A cost, and a distance in units of the noise.


def share_at_nodes(
    lines: Lines, lengths: Floats, ends: Floats, near: Candidates, noise: float
) -> float:
    """Return the share of `ends`, a first and a last fix by turns, that lie at nodes, by EM."""

    def chances(at_nodes: float) -> Floats:
        start, misfits = np.arange(0, len(ends) + 1, 2), np.empty(len(near.links))
        write_misfits(lines, lengths, start, ends, near, noise, at_nodes, misfits)
        return sums_by(segment_of(near.start), np.exp(-misfits))

    anywhere, at_node, share = chances(0.0), chances(1.0), 0.5
    ratios = at_node[anywhere > 0] / anywhere[anywhere > 0]
    for _ in range(20):
        share = ((share * ratios / (share * ratios + 1 - share)).sum() + 0.2) / (len(ratios) + 2)
    return float(share)


@lean_kernel
def write_misfits(
    lines: Lines,
    lengths: Floats,
    start: Ints,
    points: Floats,
    near: Candidates,
    noise: float,
    at_nodes: float,
    misfits: Floats,
) -> None:
    """Write minus the log of a fix's chance at each of its candidates, but for a constant."""
    for at in range(len(misfits)):
        misfits[at] = (near.distances[at] / noise) ** 2 / 2
    for end in range(2 * len(start) - 2):
        is_last = end % 2
        fix = start[end // 2 + is_last] - is_last
        for at in range(near.start[fix], near.start[fix + 1]):
            link, along = near.links[at], near.along[at] / noise
            length, corner = lengths[link] / noise, lines.start[link + is_last] - is_last
            east = (lines.points[corner, 0] - points[fix, 0]) / noise
            north = (lines.points[corner, 1] - points[fix, 1]) / noise
            at_node = length / math.sqrt(2 * math.pi) * math.exp(-(east**2 + north**2) / 2)
            anywhere = log_share(along, near.beyond[at] / noise, length)
            anywhere -= (near.distances[at] / noise) ** 2 / 2
            # Routes are weighed given their ends, so a link that is barely reached owes no turn.
            driven = along if is_last else length - along
            anywhere += _TURN_REFUND * max(1 - driven / _BARELY, 0)
            # Halfway between every metre being as likely an end, and every link.
            weight = math.sqrt(10 / max(length, 1))
            chance = (1 - at_nodes) * math.exp(anywhere) + at_nodes * at_node
            misfits[at] = -math.log(weight * chance)
