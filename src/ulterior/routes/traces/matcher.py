"""Runs the search over many traces, on all threads, and estimates what it needs from a sample."""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from ulterior.core.arrays import members, offsets_of
from ulterior.core.native.jit import lean_kernel
from ulterior.core.progress import report
from ulterior.core.threads import map_threads, thread_count
from ulterior.core.types import Floats, Ints
from ulterior.routes.geometry import Lines
from ulterior.routes.traces.candidates import Candidates, Grid, grid_of, near_links
from ulterior.routes.traces.cleaning import cut, paces, thin
from ulterior.routes.traces.costs import Roads
from ulterior.routes.traces.decoding import Placed, decode
from ulterior.routes.traces.ends import share_at_nodes, write_misfits
from ulterior.routes.traces.lattice import NONE
from ulterior.routes.traces.viterbi import Fixes

REACH = 5.0
"""A fix may be placed this many times the noise from where it was taken."""

LEAST_NOISE, FIRST_NOISE, MOST_NOISE = 2.0, 15.0, 200.0

_FIXES_IN_A_PART, _PARTS_IN_A_ROUND = 16_000, 8
_LEAST_SAMPLED, _MOST_SAMPLED, _FIXES_IN_A_WINDOW, _ENDS_SAMPLED = 700, 20_000, 30, 500


class Stretches(NamedTuple):
    """Fixes with no long gap in them. Stretch s has those from `start[s]` up to `start[s + 1]`."""

    start: Ints
    times: Floats | None
    points: Floats

    def take(self, start: Ints, fixes: Ints) -> "Stretches":
        times = None if self.times is None else self.times[fixes]
        return Stretches(start, times, self.points.take(fixes, axis=0))

    def thinned(self, noise: float) -> tuple["Stretches", Ints, Ints]:
        """Return one fix of each run, which fixes those are, and where the runs start."""
        stands, runs = thin(self.start, self.points, noise)
        kept = np.flatnonzero(stands)
        return self.take(np.searchsorted(kept, self.start), kept), kept, runs


@dataclass(frozen=True, eq=False)
class Matcher:
    """A network that is ready for fixes of some noise.

    Attributes:
        at_nodes: The share of traces' ends that lie at a node, and not just anywhere on a link.
    """

    lines: Lines
    roads: Roads
    grid: Grid
    noise: float
    at_nodes: float = 0.0

    @classmethod
    def of(cls, lines: Lines, roads: Roads, noise: float) -> Self:
        return cls(lines, roads, grid_of(lines, REACH * noise), noise)

    def with_noise(self, noise: float) -> Self:
        if self.grid.radius / 2 <= REACH * noise <= self.grid.radius:
            return replace(self, noise=noise)
        return replace(self, grid=grid_of(self.lines, 1.1 * REACH * noise), noise=noise)

    def with_fitted_noise(self, fixes: Stretches) -> Self:
        """Return the matcher whose noise best explains a sample of `fixes`, by the EM algorithm."""
        fixes = fixes.thinned(FIRST_NOISE / 3)[0]
        start = cut(fixes.start, slice(None, None, _FIXES_IN_A_WINDOW))
        every = max(min(fixes.start[-1] // _LEAST_SAMPLED, 50), fixes.start[-1] // _MOST_SAMPLED, 1)
        chosen = np.arange(0, len(start) - 1, every)
        sample, matcher = fixes.take(*members(start, chosen)), self
        for _ in range(10):
            placed = matcher.place(sample.thinned(matcher.noise)[0])
            is_placed, before = placed.steps != NONE, matcher.noise
            # A few fixes say little, so the first guess counts as two more.
            squares = placed.squares[is_placed].sum() + 2 * FIRST_NOISE**2
            noise = np.sqrt(squares / (is_placed.sum() + 2)) if is_placed.any() else 2 * before
            matcher = matcher.with_noise(float(np.clip(noise, LEAST_NOISE, MOST_NOISE)))
            if abs(matcher.noise / before - 1) < 0.08:
                break
        return matcher

    def with_fitted_ends(self, fixes: Stretches) -> Self:
        """Return the matcher whose `at_nodes` best explains where the traces begin and end."""
        every = len(fixes.start) // _ENDS_SAMPLED + 1
        ends = fixes.points[
            np.column_stack([fixes.start[:-1], fixes.start[1:] - 1])[::every].ravel()
        ]
        share = share_at_nodes(self.lines, self.roads.lengths, ends, self.near(ends), self.noise)
        return replace(self, at_nodes=share)

    def near(self, points: Floats) -> Candidates:
        return near_links(self.grid._replace(radius=REACH * self.noise), points)

    def place(self, fixes: Stretches) -> Placed:
        """Return the most likely routes of fixes that have been thinned."""
        usual, most = paces(*fixes)
        most += REACH * self.noise
        size = min(_FIXES_IN_A_PART, max(len(usual) // 12, _LEAST_SAMPLED // 2 + 50))
        cuts = np.searchsorted(fixes.start, np.arange(0, len(usual), size))
        cuts = np.unique(np.append(cuts, len(fixes.start) - 1))

        def place(part: int) -> Placed:
            start = fixes.start[cuts[part] : cuts[part + 1] + 1]
            own = slice(start[0], start[-1])
            return self._decode(start - start[0], fixes.points[own], usual[own], most[own])

        parts: list[Placed] = []
        while len(parts) < len(cuts) - 1:
            if parts:
                report("Matching traces", fraction=len(parts) / len(cuts))
            waiting = range(len(parts), len(cuts) - 1)[: _PARTS_IN_A_ROUND * thread_count()]
            parts += map_threads(place, waiting)
        firsts = offsets_of(np.array([len(part.links) for part in parts]))
        for part, first in zip(parts, firsts, strict=False):
            part.steps[part.steps != NONE] += first
        return Placed._make(map(np.concatenate, zip(*parts, strict=True)))

    def _decode(self, start: Ints, points: Floats, usual: Floats, most: Floats) -> Placed:
        near, roads = self.near(points), self.roads
        misfits, noise = np.empty(len(near.links)), self.noise
        write_misfits(self.lines, roads.lengths, start, points, near, noise, self.at_nodes, misfits)
        return decode(roads, Fixes(start, points, usual, most, near, misfits, noise))

    def place_runs(self, points: Floats, kept: Ints, runs: Ints, placed: Placed) -> Placed:
        """Return `placed` with every fix of each run, each at its nearest point of the route."""
        if len(kept) == len(points):
            return placed
        steps, along = placed.steps.repeat(sizes := np.diff(runs)), placed.along.repeat(sizes)
        is_other = steps != NONE
        is_other[kept] = False
        others, firsts = np.flatnonzero(is_other), np.flatnonzero(placed.is_first)

        def limit(run: Ints, by: int) -> Ints:
            """Return the step of the run beside each, if that is on its route; or else its own."""
            both = placed.steps[[run, (run + by).clip(0, len(kept) - 1)]]
            own, other = np.searchsorted(firsts, both, "right")
            return np.asarray(np.where(own == other, both[1], both[0]))

        def project(fixes: Ints) -> None:
            near, run = self.near(points[fixes]), np.searchsorted(runs, fixes, "right") - 1
            _project(near, fixes, limit(run, -1), limit(run, 1), placed.links, steps, along)

        map_threads(project, np.array_split(others, len(others) // _FIXES_IN_A_PART + 1))
        return placed._replace(steps=steps, along=along)


@lean_kernel
def _project(
    near: Candidates, fixes: Ints, low: Ints, high: Ints, links: Ints, steps: Ints, along: Floats
) -> None:
    for at, fix in enumerate(fixes):
        least, own = np.inf, steps[fix]
        for step in range(low[at], high[at] + 1):
            for candidate in range(near.start[at], near.start[at + 1]):
                # Of the two ways along a street, the one nearer in the route wins.
                distance = near.distances[candidate] + 1e-3 * abs(step - own)
                if near.links[candidate] == links[step] and distance < least:
                    least, steps[fix], along[fix] = distance, step, near.along[candidate]
