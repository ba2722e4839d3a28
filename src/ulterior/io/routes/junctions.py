"""Finds where the lines of a map meet, if it has no node ids."""

from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph
from scipy.spatial import KDTree

from ulterior.core.arrays import distinct, offsets_of, segment_of
from ulterior.core.types import Bools, Floats, Ints
from ulterior.routes.geometry import Lines
from ulterior.routes.projection import lengths_of

_REACH = 1e-3  # Of the median line's length: ends that miss by less are joined.


class Pieces(NamedTuple):
    """Stretches of lines. Piece n is from point `first[n]` to point `last[n]` of line `of[n]`."""

    of: Ints
    first: Ints
    last: Ints

    def lines(self, points: Floats) -> Lines:
        start = offsets_of(self.last - self.first + 1)
        return Lines(
            start, points[np.arange(start[-1]) + (self.first - start[:-1])[segment_of(start)]]
        )


def pieces_of(start: Ints, is_cut: Bools) -> Pieces:
    """Return the stretches of some lines between their ends and the points that are `is_cut`."""
    is_stop, line = is_cut.copy(), segment_of(start)
    is_stop[start[:-1]] = is_stop[start[1:] - 1] = True
    stops = np.flatnonzero(is_stop)
    within = line[stops[1:]] == line[stops[:-1]]
    return Pieces(line[stops[1:]][within], stops[:-1][within], stops[1:][within])


def ranks_within(groups: Ints) -> Ints:
    """Return each element's position in its group, where `groups` is sorted."""
    return np.arange(len(groups)) - np.searchsorted(groups, groups)


def cut_at_junctions(lines: Lines) -> tuple[Pieces, Ints]:
    """Return the lines from junction to junction, and two rows of their nodes, numbered from 1.

    Lines meet where they share a point. Those that only cross, as at a bridge, do not.
    """
    ends = np.append(lines.start[:-1], lines.start[1:] - 1)
    place = _places(lines, ends)
    line, n = segment_of(lines.start), np.int64(place.max()) + 1
    moves = place[1:] != place[:-1]
    steps = np.array([place[:-1], place[1:]])[:, moves & (line[1:] == line[:-1])]
    # By its neighbours, since the two directions of a street share all their points.
    neighbours = distinct(np.append(steps[0] * n + steps[1], steps[1] * n + steps[0]))[0]
    is_junction = np.bincount(neighbours // n, minlength=n) > 2
    is_junction[place[ends]] = True
    stay = np.cumsum(np.append(True, moves | (line[1:] != line[:-1])))  # A point may repeat.
    is_cut = is_junction[place] & np.append(True, moves) & ~np.isin(stay, stay[ends])
    pieces = pieces_of(lines.start, is_cut)
    nodes = np.unique(place[[pieces.first, pieces.last]].ravel(), return_inverse=True)[1]
    return pieces, nodes.reshape(2, -1) + 1


def _places(lines: Lines, ends: Ints) -> Ints:
    """Return a number for each point, which it shares with any end that is within reach."""
    spots, place = np.unique(lines.points @ [1, 1j], return_inverse=True)
    points, tips = np.column_stack([spots.real, spots.imag]), distinct(place[ends])[0]
    reach = _REACH * float(np.median(lengths_of(lines)))
    near = KDTree(points[tips]).sparse_distance_matrix(KDTree(points), reach, output_type="ndarray")
    return parts_of(np.array([tips[near["i"]], near["j"]]), len(points))[place]


def parts_of(ends: Ints, n_nodes: int) -> Ints:
    """Return the connected part to which each node belongs, whichever way the links run."""
    joined = sparse.coo_array((np.ones(ends.shape[1]), tuple(ends)), (n_nodes, n_nodes))
    return np.asarray(csgraph.connected_components(joined, directed=False)[1], np.int64)


def drawn_backwards(lines: Lines, ends: Ints) -> Bools:
    """Return the lines that meet more of their neighbours if they run from head to tail."""
    tips = lines.tips()
    place = (
        np.unique(np.nan_to_num(tips @ [1, 1j]).ravel(), return_inverse=True)[1].reshape(-1, 2).T
    )
    ways = np.array([ends, ends[::-1]]) * np.int64(place.size) + place
    _, which, counts = np.unique(ways.ravel(), return_inverse=True, return_counts=True)
    ahead, back = counts[which].reshape(2, 2, -1).sum(axis=1)
    return np.asarray(back > ahead)
