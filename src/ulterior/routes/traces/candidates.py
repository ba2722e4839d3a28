"""The links near each fix, from a grid of cells that lists the segments near each cell."""

import math
from typing import NamedTuple

import numpy as np

from ulterior.core.arrays import offsets_of, segment_of
from ulterior.core.native.jit import lean_kernel, scalar
from ulterior.core.threads import map_threads
from ulterior.core.types import Floats, Ints
from ulterior.routes.geometry import Lines

_FIXES_IN_A_PART = 20_000
_MOST_CELLS_ALONG_LINES = 2_000_000
_FAR = 3.0
_ROW_STRIDE = 40_503  # Odd, and far from a power of two, so that rows seldom share buckets.


class Grid(NamedTuple):
    """A spatial index, in which one cell lists every segment within `radius` of a point in it.

    Cells are hashed into buckets, so empty country takes no memory.

    Attributes:
        start, listed: Bucket b holds the segments `listed[start[b] : start[b + 1]]`, in order.
        segments: Each one's x, y, direction (east, north), length, and place along its link.
        links: Each segment's link.
    """

    radius: float
    cell: float
    start: Ints
    listed: Ints
    segments: Floats
    links: Ints


class Candidates(NamedTuple):
    """Fix f is near the links from `start[f]` up to `start[f + 1]`, which are in order.

    Attributes:
        along: The metres from the link's tail to its point that is nearest to the fix.
        distances: The metres from that point to the fix.
        beyond: The part of that which is in line with the link: below 0 before it, above 0 past it.
    """

    start: Ints
    links: Ints
    along: Floats
    distances: Floats
    beyond: Floats


def grid_of(lines: Lines, radius: float) -> Grid:
    """Return the index of lines in metres, for finding those within `radius` of a point."""
    segments, links = _segments(lines)
    total = float(segments[:, 4].sum())
    cell = max(radius, total / len(segments) / 2, total / _MOST_CELLS_ALONG_LINES)
    start = np.zeros(2 ** int(np.log2(4 * total / cell + 1024) + 1) + 1, np.int64)
    grid = Grid(float(radius), float(cell), start, np.empty(0, np.int32), segments, links)
    _list_segments(grid)
    np.cumsum(start, out=start)
    _list_segments(grid := grid._replace(listed=np.empty(start[-1], np.int32)))
    return grid


def near_links(grid: Grid, points: Floats) -> Candidates:
    """Return the links within the grid's radius of each point."""

    def search(part: Floats) -> Candidates:
        room = _most_candidates(grid, part)
        start = np.zeros(len(part) + 1, np.int64)
        found = Candidates(start, np.empty(room, np.int32), *np.empty((3, room)))
        _find_candidates(grid, part, found)
        return Candidates._make([start, *(values[: start[-1]] for values in found[1:])])

    points = np.ascontiguousarray(points)
    if len(points) <= _FIXES_IN_A_PART:
        return search(points)
    starts, *rest = zip(
        *map_threads(search, np.array_split(points, len(points) // _FIXES_IN_A_PART)), strict=True
    )
    start = offsets_of(np.concatenate([np.diff(start) for start in starts]))
    return Candidates(start, *map(np.concatenate, rest))


def points_along(lines: Lines, links: Ints, along: Floats) -> Floats:
    """Return the point that lies `along` metres from the tail of each of `links`."""
    reached = np.append(0, np.cumsum(np.hypot(*np.diff(lines.points, axis=0).T)))
    at = np.minimum(reached[lines.start[links]] + along, reached[lines.start[links + 1] - 1])
    return np.column_stack([np.interp(at, reached, axis) for axis in lines.points.T])


@scalar
def log_share(along: float, beyond: float, length: float) -> float:
    """Return the log of the share of a fix's error along a road that falls on one link of it.

    The arguments are a candidate's, in units of the noise. With exp(−distance² / 2) as a factor,
    the share is the chance of the fix, summed over every place on the link.
    """
    if _FAR < along < length - _FAR:
        return 0.0
    outside = abs(beyond) * (min(along, length - along) < 1e-6)  # Not so at a bend.
    low = outside if outside else -along
    share = math.erfc(low / 2**0.5)
    if low + length < max(low, 0) + 2 * _FAR:
        share -= math.erfc((low + length) / 2**0.5)
    return math.log(max(share / 2, 1e-30)) + outside**2 / 2


def _segments(lines: Lines) -> tuple[Floats, Ints]:
    line = segment_of(lines.start)
    first = np.flatnonzero(line[1:] == line[:-1])
    steps = lines.points[first + 1] - lines.points[first]
    lengths = np.hypot(*steps.T)
    before = np.cumsum(lengths) - lengths
    before -= before[(lines.start[:-1] - np.arange(len(lines.start) - 1))[line[first]]]
    directions = steps / np.where(lengths > 0, lengths, 1)[:, None]
    return np.column_stack([lines.points[first], directions, lengths, before]), line[first]


@scalar
def _bucket(grid: Grid, column: int, row: int) -> int:
    return (column + _ROW_STRIDE * row) & (len(grid.start) - 2)


@scalar
def _bucket_at(grid: Grid, x: float, y: float) -> int:
    return _bucket(grid, int(np.floor(x / grid.cell)), int(np.floor(y / grid.cell)))


@lean_kernel
def _list_segments(grid: Grid) -> None:
    """Count each bucket's segments; or if there is room to list them, do so, from the last."""
    radius, cell, segments = grid.radius, grid.cell, grid.segments
    for at in range(len(segments) - 1, -1, -1):
        x, y, length = segments[at, 0], segments[at, 1], segments[at, 4]
        east, north = segments[at, 2] * length, segments[at, 3] * length
        bottom, top = y + min(north, 0) - radius, y + max(north, 0) + radius
        for row in range(int(np.floor(bottom / cell)), int(np.floor(top / cell)) + 1):
            enters, leaves = 0.0, east  # Where the segment is within reach of this row.
            if north != 0:
                enters = east * min(max((row * cell - radius - y) / north, 0), 1)
                leaves = east * min(max((row * cell + cell + radius - y) / north, 0), 1)
            left, right = x + min(enters, leaves) - radius, x + max(enters, leaves) + radius
            for column in range(int(np.floor(left / cell)), int(np.floor(right / cell)) + 1):
                bucket = _bucket(grid, column, row)
                grid.start[bucket] += -1 if len(grid.listed) else 1
                if len(grid.listed):
                    grid.listed[grid.start[bucket]] = at


@lean_kernel
def _most_candidates(grid: Grid, points: Floats) -> int:
    total = 1
    for fix in range(len(points)):
        bucket = _bucket_at(grid, points[fix, 0], points[fix, 1])
        total += grid.start[bucket + 1] - grid.start[bucket]
    return total


@lean_kernel
def _find_candidates(grid: Grid, points: Floats, found: Candidates) -> None:
    segments, count = grid.segments, 0
    for fix in range(len(points)):
        x, y, last = points[fix, 0], points[fix, 1], -1
        bucket, least = _bucket_at(grid, x, y), 0.0
        for entry in range(grid.start[bucket], grid.start[bucket + 1]):
            at = grid.listed[entry]
            east, north = x - segments[at, 0], y - segments[at, 1]
            abreast = east * segments[at, 2] + north * segments[at, 3]
            along = min(max(abreast, 0), segments[at, 4])
            square = (east - along * segments[at, 2]) ** 2 + (north - along * segments[at, 3]) ** 2
            if square <= grid.radius**2 and (grid.links[at] != last or square < least):
                count += grid.links[at] != last
                last, least = grid.links[at], square
                found.links[count - 1], found.along[count - 1] = last, segments[at, 5] + along
                found.distances[count - 1], found.beyond[count - 1] = square**0.5, abreast - along
        found.start[fix + 1] = count
