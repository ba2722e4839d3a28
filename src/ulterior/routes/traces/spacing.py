"""How far apart fixes are, and the bias that comes of their being more even than random.

The sums over routes are exact for fixes that fall at random. A receiver takes them at a steady
interval, so it misses fewer short detours than that supposes, and more long ones. The bias is found
by a parametric bootstrap (Efron and Tibshirani, 1993, chapter 10): draw routes from the fit, take
fixes as evenly as the real ones, and see how far a fit to those falls from a fit to the routes.
"""

from dataclasses import replace
from typing import Any, NamedTuple, Self

import numpy as np
from scipy.linalg import eigh

from ulterior.core.arrays import offsets_of, segment_of, sums_by
from ulterior.core.types import Bools, Floats, Ints, Sparse
from ulterior.estimate.conditioning import Conditioning
from ulterior.estimate.estimates import Estimate
from ulterior.routes.projection import lengths_of, metric_lines
from ulterior.routes.traces.simulation import simulate_traces
from ulterior.routes.traces.traces import Traces
from ulterior.routes.trips import Trips

_RATIO = 3.0  # Of one pace's spacing to the last one's.
_RAREST = 0.02  # The share of fixes that a pace must have, as each takes an elimination.
_QUARTILES = 1.349  # How many standard deviations apart a normal distribution's are.
_FIXES_TO_SIMULATE, _FEWEST_COPIES, _MOST_COPIES = 400_000, 0.1, 6.0
_WIDEST = 1.0  # A standard error, as a change in the reward of a typical turn.


class Paces(NamedTuple):
    """Traces in classes, within each of which fixes are about as far apart.

    Attributes:
        of_trace: Each trace's class.
        rates: Each class's fixes for each metre.
        unevenness: The standard deviation of each class's gaps in metres, over their mean.
    """

    of_trace: Ints
    rates: Floats
    unevenness: Floats

    @classmethod
    def of(cls, start: Ints, gone: Floats, least: float) -> Self:
        """Return those of traces whose fixes have `gone` so far, taking `least` metres at least."""
        trace, gaps = segment_of(start), np.maximum(np.diff(gone, append=0), least)
        gaps[start[1:] - 1] = 0
        metres = sums_by(trace, gaps)
        spacings = np.log(sums_by(trace, gaps**2) / metres)[trace]
        classes = ((spacings - np.median(spacings)) / np.log(_RATIO)).round()
        classes = classes[start[:-1]].clip(*np.quantile(classes, [_RAREST, 1 - _RAREST]).round())
        of_trace = np.unique(classes, return_inverse=True)[1].astype(np.int32)
        gaps[start[1:] - 2] = 0  # A trace's last gap is cut short, by half on average.
        rates = sums_by(of_trace, np.diff(start) - 1.5) / sums_by(of_trace, metres)
        spreads = [_spread(gaps[(of_trace[trace] == at) & (gaps > 0)]) for at in range(len(rates))]
        return cls(of_trace, rates, np.array(spreads))

    @property
    def usual_unevenness(self) -> float:
        return float(self.unevenness[self.of_trace].mean())


def _spread(gaps: Floats) -> float:
    """Quartiles are little moved by the few gaps in which the matcher has missed a detour."""
    if not len(gaps):
        return 1.0
    return min(float(np.ptp(np.quantile(gaps, [0.25, 0.75])) / _QUARTILES / gaps.mean()), 1.0)


def to_simulate(traces: Traces, size: float) -> Ints:
    """Return which traces to imitate, as often as each weighs: many times over, if they are few."""
    copies = np.clip(_FIXES_TO_SIMULATE / len(traces.points), _FEWEST_COPIES, _MOST_COPIES)
    count, reached = int(np.ceil(size * copies * len(traces))), np.cumsum(traces.weights)
    return np.asarray(np.searchsorted(reached, (np.arange(count) + 0.5) * reached[-1] / count))


def traces_like(
    routes: Trips,
    n_fixes: Ints,
    paces: Paces,
    noise: float,
    least: float,
    generator: np.random.Generator,
) -> Traces:
    """Return fixes along the routes, as even as their pace's. In all they are as many as `n_fixes`,
    once those within `least` metres of a route's end are passed over."""
    lengths = lengths_of(metric_lines(routes.network)[0])[routes.links]
    ends = lengths[routes.start[:-1]] + lengths[routes.start[1:] - 1]
    metres, parts = np.add.reduceat(lengths, routes.start[:-1]) - ends / 2 - least, []
    for pace in np.unique(paces.of_trace):
        own, unevenness = paces.of_trace == pace, paces.unevenness[pace]
        gaps = np.sum(n_fixes[own] - 1.5 - unevenness**2 / 2)  # By the renewal theorem.
        spacing = max(metres[own].sum() / max(gaps, 1), least)
        some = routes.select(own)
        parts.append(simulate_traces(some, spacing, noise, unevenness=unevenness, seed=generator))
    names = "ids", "times", "points", "weights"
    joined: Any = {name: np.concatenate([vars(part)[name] for part in parts]) for name in names}
    start = offsets_of(np.concatenate([np.diff(part.start) for part in parts]))
    return replace(parts[0], **joined, start=start, columns={})


class Sharp(NamedTuple):
    """The moves of the weights that the data fix well, each a standard error long.

    Along any other, a simulation would say nothing that is not lost in the error.

    Attributes:
        axes: A column for each.
        readings: A row for each, which measures a change in the weights along it.
    """

    axes: Floats
    readings: Floats

    @classmethod
    def of(
        cls, information: Floats, design: Sparse, free: Bools, conditioning: Conditioning
    ) -> Self:
        """Return them, given both matrices in the conditioned features, and which are `free`.

        The `information` goes on to further parameters, which may move too.
        """
        count, own = len(free), information[: len(free)]
        others = np.linalg.pinv(information[count:, count:])
        profile = (own[:, :count] - own[:, count:] @ others @ own[:, count:].T)[np.ix_(free, free)]
        squares = (design.T @ design).toarray()[np.ix_(free, free)] / design.shape[0]
        squares += np.diag(np.where(squares.diagonal() > 0, 1e-9 * squares.diagonal(), 1))
        sizes, moves = eigh(profile, squares)
        moves, roots = moves[:, sizes > _WIDEST**-2], np.sqrt(sizes[sizes > _WIDEST**-2])
        embedding = np.eye(count)[:, free]
        readings = (squares @ moves * roots).T @ embedding.T @ conditioning.inward(np.eye(count))
        return cls(conditioning.outward(embedding @ moves / roots), readings)

    def bias(self, seen: Estimate, whole: Estimate) -> Floats:
        """Return it, from the fits to some simulated routes as they were `seen` and `whole`."""
        gaps = np.where(whole.is_unbounded, 0, seen.weights - whole.weights)
        return np.asarray(self.axes @ (self.readings @ gaps))

    def noise(self, seen: Estimate, whole: Estimate) -> Floats:
        """Return columns whose outer products add up to the covariance of that `bias`.

        As the second fit is efficient, that is the difference of theirs (Hausman, 1978).
        """
        variance = np.zeros((len(self.readings),) * 2)
        for sign, found in (1, seen), (-1, whole):
            if found.covariance is not None:
                root = self.readings @ found.error_axes()
                variance += sign * root @ root.T
        sizes, turn = np.linalg.eigh(variance)
        return np.asarray(self.axes @ turn * np.sqrt(np.maximum(sizes, 0)))
