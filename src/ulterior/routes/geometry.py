"""Where links lie, and the angles at which they meet."""

import warnings
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ulterior.core.arrays import members, offsets_of, segment_of
from ulterior.core.errors import InputError, UlteriorWarning
from ulterior.core.types import Bools, Floats, Ints
from ulterior.routes.crs import reprojected
from ulterior.routes.network import Network

_SLIGHTEST_TURN, _SHARPEST_TURN = 40.0, 177.0  # In degrees.
_LONG_LINK_IN_DEGREES = 0.2


class Lines(NamedTuple):
    """Line n is `points[start[n] : start[n + 1]]`, and may be empty."""

    start: Ints
    points: Floats

    def take(self, which: Ints, backwards: Bools) -> "Lines":
        """Return some of the lines, with those that are `backwards` turned round."""
        start, chosen = members(self.start, which)
        mirrors = (self.start[which] + self.start[which + 1] - 1)[line := segment_of(start)]
        return Lines(start, self.points[np.where(backwards[line], mirrors - chosen, chosen)])

    def tips(self) -> Floats:
        """Return each line's first and last point, or NaN; shape (lines, 2, 2)."""
        ends = np.column_stack([self.start[:-1], self.start[1:] - 1])
        ends[np.diff(self.start) == 0] = -1
        return np.vstack([self.points, [np.nan, np.nan]]).take(ends, axis=0)


def with_lines(network: Network, lines: Lines, is_sure: Bools) -> Network:
    """Return the network with a line for each link, turned to run from its tail to its head.

    A node without coordinates takes the end of a line: if possible one that `is_sure` to be drawn
    the right way already.
    """
    nodes, tips = np.column_stack(network.link_ends("A link's shape")), lines.tips()
    drawn = np.flatnonzero(np.diff(lines.start))
    drawn = drawn[np.argsort(is_sure[drawn], kind="stable")]
    points = np.full((len(network.labels("node")), 2), np.nan)
    points[nodes[drawn]] = tips[drawn]
    if network.coordinates is not None:
        points = np.where(np.isnan(network.coordinates), points, network.coordinates)
    ahead, back = (np.abs(way - points[nodes]).sum(axis=(1, 2)) for way in (tips, tips[:, ::-1]))
    if np.median(np.minimum(ahead, back)[drawn]) > np.ptp(points[nodes[drawn]], (0, 1)).sum() > 0:
        raise InputError(
            "The links' geometry lies far from their nodes. Give both in the same coordinates."
        )
    lines = lines.take(np.arange(len(nodes)), back < ahead)
    is_bend = np.ones(len(lines.points), np.bool_)
    is_bend[lines.start[drawn]] = is_bend[lines.start[drawn + 1] - 1] = False
    return replace(
        network,
        coordinates=points,
        bend_start=offsets_of(np.maximum(np.diff(lines.start) - 2, 0)),
        bends=lines.points[is_bend],
        tips=lines.tips(),
    )


def link_lines(network: Network, need: str) -> Lines:
    """Return where each link's points start, and the points. `need` is named in any error."""
    network.link_ends(need)
    if fault := network.unreadable.get("geometry"):
        warnings.warn(f"The links are drawn straight. {fault}", UlteriorWarning, stacklevel=2)
    if network.coordinates is None:
        raise InputError(
            f"{need} needs coordinates: give --nodes, with node_id, and lon and lat or x and y."
        )
    if (unknown := np.isnan(network.coordinates).any(axis=1)).any():
        node = network.labels("node")[unknown.argmax()]
        raise InputError(f"{need} needs coordinates, and node {node!r} has none.")
    return Lines(*network.lines())


def turn_sides(network: Network, need: str) -> Ints:
    """Return 1 for each left turn, −1 for each right turn, and 0 for the rest."""
    if fault := network.unreadable.get("geometry"):
        raise InputError(f"{need} needs the links' shapes. {fault}")
    lines = link_lines(network, need)
    if network.crs:  # Not every projection keeps angles.
        return _sides(
            network, Lines(lines.start, reprojected(lines.points, network.crs, None)), True
        )
    sides = _sides(network, lines, bool(network.degrees))
    in_doubt = network.degrees is None and might_be_degrees(lines)
    if in_doubt and (n_changed := np.sum(sides != _sides(network, lines, True))):
        warnings.warn(
            "The coordinates are taken as planar, since nothing says that they are degrees. If "
            f"they are, {n_changed:,} turns are misjudged: give --crs degrees (crs= in Python). "
            "If not, --crs planar silences this.",
            UlteriorWarning,
            stacklevel=2,
        )
    return sides


def might_be_degrees(lines: Lines) -> bool:
    spans = np.abs(np.diff(lines.tips(), axis=1)).sum(axis=2)
    in_range = (np.abs(lines.points) <= [180, 90]).all()
    return bool(in_range and np.median(spans) < _LONG_LINK_IN_DEGREES)


def _sides(network: Network, lines: Lines, degrees: bool) -> Ints:
    (start, points), n_links = lines, len(network.links)
    segments = np.diff(points, axis=0)
    if degrees:  # Meridians draw together toward the poles.
        segments[:, 0] = ((segments[:, 0] + 180) % 360 - 180) * np.cos(np.radians(points[1:, 1]))
    segments[start[1:-1] - 1] = 0  # From one line to the next.
    moves = np.flatnonzero(segments.any(axis=1))  # A repeated point has no direction.
    directions = np.append(segments[moves, 0] + 1j * segments[moves, 1], 0)
    counts = np.bincount(segment_of(start)[moves], minlength=n_links)
    first, end = offsets_of(counts)[:-1], offsets_of(counts)[1:]
    leaving, arriving = (directions[at] * (counts > 0) for at in (first, end - 1))
    before, after = network.turns
    # A link of no length has no direction, and counts as straight on; + 0 clears a −0.
    angles = np.angle(leaving[after] * arriving[before].conj() + 0, deg=True)
    is_turn = (np.abs(angles) > _SLIGHTEST_TURN) & (np.abs(angles) < _SHARPEST_TURN)
    return np.asarray(np.sign(angles) * is_turn, np.int64)
