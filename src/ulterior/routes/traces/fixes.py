"""How a route comes to give GPS fixes, for `routes.sighted` to sum over the routes between them.

A fix is the vehicle's place plus normal noise. Its chance on a link is that density, integrated
along the link. Two fixes on one link must also be in order.

A long way round is less likely than a short one to go without a fix. If fixes fell at random, at a
rate λ for each metre, a link would be passed unseen with the chance exp(−λ × its length). That form
keeps the sums exact, so it is used for any traces, and `spacing` then corrects the weights.
"""

import math
from dataclasses import dataclass, fields
from functools import cached_property, partial
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtr

from ulterior.core.arrays import members, offsets_of, segment_of, sums_by
from ulterior.core.native.jit import kernel, lean_kernel, scalar
from ulterior.core.threads import map_threads
from ulterior.core.types import Bools, Floats, Ints
from ulterior.routes.network import Place
from ulterior.routes.projection import lengths_of, metric_lines
from ulterior.routes.sighted.likelihood import Chances
from ulterior.routes.sighted.trellis import end_options
from ulterior.routes.traces.candidates import Candidates, Grid, grid_of, near_links
from ulterior.routes.traces.matching import USED, Match
from ulterior.routes.traces.spacing import Paces
from ulterior.routes.traces.traces import Traces
from ulterior.routes.trips import Trips

_REACH, _LEAST_PROGRESS = 5.5, 4.0  # In standard deviations of the noise.
_LEAST_METRES = 40.0  # Fixes closer than this say no more about the route.
_LEAST_SHARE = 1e-4  # Of a fix's density, for a link to be one of its options.
_BACKWARD = 1e-6  # The least chance of two fixes on a link being out of order.
_LARGEST_TILT = 300.0  # Keeps a very long link's chance of being unseen within a float.
_FIXES_IN_A_PART = 50_000


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Fixes(Traces):
    """The fixes that a fit uses: those that the matcher kept, and that show some progress.

    Attributes:
        routes: The matcher's, one for each trace. They give the pace, and a start for the fit.
        links, gone: Each fix's link on that route, and the metres from the route's beginning.
        noise: The standard deviation of a fix's error in metres.
        notes: What was split or left out.
    """

    routes: Trips
    links: Ints
    gone: Floats
    noise: float
    notes: tuple[str, ...] = ()

    @classmethod
    def matched(cls, found: Match) -> Self:
        routes, cleaned, used = found.trips, found.cleaned, found.statuses == USED
        lengths = lengths_of(metric_lines(routes.network)[0])[routes.links]
        before, steps = np.cumsum(lengths) - lengths, found.steps[used]
        before -= before[routes.start[:-1]][segment_of(routes.start)]
        gone = before[steps] + found.along[used]
        kept = np.flatnonzero(_show_progress(cleaned.start, gone, least_progress(found.noise)))
        own = {field.name: getattr(cleaned, field.name) for field in fields(Traces)}
        return cls(
            **own | cleaned.with_fixes(np.searchsorted(kept, cleaned.start), kept),
            routes=routes,
            links=routes.links[steps[kept]],
            gone=gone[kept],
            noise=found.noise,
            notes=tuple(found.caveats()),
        )

    def _selected(self, chosen: Ints) -> dict[str, Any]:
        fixes = members(self.start, chosen)[1]
        own = {"links": self.links[fixes], "gone": self.gone[fixes]}
        return super()._selected(chosen) | own | {"routes": self.routes.select(chosen)}

    @cached_property
    def paces(self) -> Paces:
        return Paces.of(self.start, self.gone, _LEAST_METRES)

    def marks(self) -> tuple[NDArray[Any], ...]:
        """Return arrays that are equal only for the same fixes, with the same noise."""
        return self.start, self.points, np.array(self.noise)


def least_progress(noise: float) -> float:
    """Return the metres that a vehicle must go for another fix to count."""
    return max(_LEAST_PROGRESS * noise, _LEAST_METRES)


@kernel
def _show_progress(start: Ints, gone: Floats, least: float) -> Bools:
    """Return each trace's ends, and the fixes that are `least` metres on from the last such.

    The noise of a vehicle at rest would otherwise look like turning round and round.
    """
    kept = np.zeros(len(gone), np.bool_)
    for trace in range(len(start) - 1):
        latest, last = start[trace], start[trace + 1] - 1
        kept[latest] = kept[last] = True
        for fix in range(latest + 1, last):
            if gone[fix] >= gone[latest] + least and gone[last] >= gone[fix] + least:
                kept[fix], latest = True, fix
    return kept


class Receivers:
    """An `Observer`. Its one parameter is the power in the prior of the ends, less a half."""

    origin: Place = "link"
    by_option = False

    def __init__(self, fixes: Fixes) -> None:
        self.start, self.penalties = np.zeros(1), np.full(1, 4.0)  # The power is from 0 to 1.
        lines = metric_lines(fixes.network, "Fitting traces")[0]
        lengths, (self.paces, rates, _) = lengths_of(lines), fixes.paces
        grid = grid_of(lines, _REACH * fixes.noise)
        cuts = np.unique(np.searchsorted(fixes.start, range(0, len(fixes.gone), _FIXES_IN_A_PART)))
        parts = np.split(np.arange(len(fixes)), cuts[(cuts > 0) & (cuts < len(fixes))])
        found = map_threads(partial(_options, fixes, grid, rates[self.paces]), parts)
        sizes, self.links, densities, stays, along = map(np.concatenate, zip(*found, strict=True))
        self.trip_start, self.option_start = fixes.start, offsets_of(sizes)
        unseen = -np.minimum(np.multiply.outer(rates, lengths), _LARGEST_TILT)
        self._chances = Chances(unseen, densities, stays, 0.5)

        # The sums count all of the last link as passed unseen, and none of the first.
        options = end_options(self.trip_start, self.option_start)
        trip = np.searchsorted(self.option_start[fixes.start], options[0], "right") - 1
        links = self.links[options]
        left = unseen[self.paces[trip], links] * (1 - along.T / np.maximum(lengths[links], 1e-9))
        self.end_logs: tuple[Floats | float, Floats | float] = (
            left[0] - left[1],
            np.log(densities[options]).sum(axis=0),
        )

    def chances(self, parameters: Floats) -> Chances:
        return self._chances._replace(power=0.5 + float(parameters[0]))

    def gradient(self, parameters: Floats, derivatives: Chances) -> Floats:
        return np.array([derivatives.power])


class _Options(NamedTuple):
    """The links that some fixes may have been on.

    Attributes:
        sizes: How many options each fix has.
        densities, stays: As in `Chances`.
        along: The metres along the first and the last link of each of the traces' ends.
    """

    sizes: Ints
    links: Ints
    densities: Floats
    stays: Floats
    along: Floats


def _options(fixes: Fixes, grid: Grid, rates: Floats, traces: Ints) -> _Options:
    start = fixes.start[traces[0] : traces[-1] + 2]
    own, start = slice(start[0], start[-1]), start - start[0]
    near, points = near_links(grid, fixes.points[own]), fixes.points[own]
    densities, fix = np.empty(len(near.links)), segment_of(near.start)
    segment_start = np.searchsorted(grid.links, np.arange(len(fixes.network.links) + 1))
    _integrate(grid.segments, segment_start, near, points, fixes.noise, densities)
    is_likely = densities > _LEAST_SHARE * sums_by(fix, densities)[fix]
    # With the matcher's link among them, some route is sure to join the options.
    kept = np.flatnonzero(is_likely | (near.links == fixes.links[own][fix]))
    fix, links, along, densities = fix[kept], near.links[kept], near.along[kept], densities[kept]
    sizes = np.bincount(fix, minlength=len(points))
    per_metre = rates[traces][segment_of(start)]
    per_metre[start[:-1]] = per_metre[start[1:] - 1] = 1
    keys = fix * np.int64(len(fixes.network.links)) + links
    earlier = np.searchsorted(keys, keys - len(fixes.network.links))  # Matters only if the same.
    stays = np.maximum(ndtr((along - along[earlier]) / (fixes.noise * math.sqrt(2))), _BACKWARD)
    ends = along[end_options(start, offsets_of(sizes))].T
    return _Options(sizes, links, np.maximum(densities, 1e-30) * per_metre[fix], stays, ends)


@lean_kernel
def _integrate(
    segments: Floats, start: Ints, near: Candidates, points: Floats, noise: float, out: Floats
) -> None:
    """Integrate the density of each fix along each link that is `near` it; see `Grid.segments`."""
    for fix in range(len(points)):
        for option in range(near.start[fix], near.start[fix + 1]):
            total, link = 0.0, near.links[option]
            for at in range(start[link], start[link + 1]):
                east, north = points[fix, 0] - segments[at, 0], points[fix, 1] - segments[at, 1]
                ahead = (east * segments[at, 2] + north * segments[at, 3]) / noise
                aside = (east * segments[at, 3] - north * segments[at, 2]) / noise
                beyond = ahead - segments[at, 4] / noise
                if abs(aside) < 2 * _REACH and ahead > -2 * _REACH and beyond < 2 * _REACH:
                    total += math.exp(-0.5 * aside**2) * (_tail(beyond) - _tail(ahead))
            out[option] = total / (noise * math.sqrt(2 * math.pi))


@scalar
def _tail(z: float) -> float:
    return 0.5 * math.erfc(z / math.sqrt(2))
