"""Simulated GPS traces along known trips, to try a method where the truth is known."""

import numpy as np

from ulterior.core.arrays import offsets_of, segment_of
from ulterior.core.checks import check_choice, check_positive, check_share
from ulterior.core.errors import InputError
from ulterior.core.types import Floats, Ints, Seed
from ulterior.routes.network import Place
from ulterior.routes.projection import lengths_of, metric_lines
from ulterior.routes.traces.candidates import points_along
from ulterior.routes.traces.traces import Traces
from ulterior.routes.trips import Trips

_METRES_A_SECOND = 10.0


def simulate_traces(
    trips: Trips,
    spacing: float = 100.0,
    noise: float = 10.0,
    *,
    unevenness: float = 0.2,
    correlation: float = 0.0,
    ends: Place = "link",
    seed: Seed = None,
) -> Traces:
    """Return noisy fixes along each trip, taken at a steady interval while the speed varies.

    Args:
        spacing: The mean metres travelled between fixes. The mean speed is 10 m a second.
        noise: The standard deviation of a fix's error in metres, east and north alike.
        unevenness: The standard deviation of the metres between fixes, over their mean. They are
            gamma variables, so 0 is a fixed spacing and 1 puts fixes wholly at random.
        correlation: That of each error with the one before.
        ends: With "link", a trace begins anywhere on its first link and ends anywhere on its last.
            With "node", it runs from the first node to the last.
    """
    check_choice("ends", ends, ("link", "node"))
    spacing = check_positive("spacing", spacing)
    noise = check_positive("noise", noise, or_zero=True)
    unevenness = check_positive("unevenness", unevenness, or_zero=True)
    if check_share("correlation", correlation, ends=True) == 1:
        raise InputError("correlation is 1; give a number from 0 to below 1.")
    generator, lines = np.random.default_rng(seed), metric_lines(trips.network, "A trace")[0]
    lengths = lengths_of(lines)[trips.links]
    reached = np.append(0, np.cumsum(lengths))  # Along all the trips, put end to end.
    first, last = trips.start[:-1], trips.start[1:] - 1
    unseen = generator.random((2, len(trips))) * lengths[[first, last]] * (ends == "link")
    low, high = np.sort([reached[first] + unseen[0], reached[last + 1] - unseen[1]], axis=0)
    start, gone = _distances(high - low, spacing, unevenness, generator)
    trip = segment_of(start)
    step = (np.searchsorted(reached, low[trip] + gone) - 1).clip(first[trip], last[trip])
    points = points_along(lines, trips.links[step], low[trip] + gone - reached[step])
    intervals = np.arange(len(trip)) - start[trip] + 0.0
    intervals[start[1:] - 1] += np.diff(gone)[start[1:] - 2] / spacing - 1
    return Traces(
        network=trips.network,
        ids=trips.ids,
        start=start,
        times=intervals * spacing / _METRES_A_SECOND,
        points=points + noise * _errors(len(trip), correlation, generator),
        weights=trips.weights,
        weight_kind=trips.weight_kind,
        columns={name: trips.column(name) for name in trips.columns},
    )


def _distances(
    totals: Floats, spacing: float, unevenness: float, generator: np.random.Generator
) -> tuple[Ints, Floats]:
    """Return where each trip's fixes start, and how far along it they are, both ends included."""
    expected = totals / spacing
    drawn = offsets_of((expected + 6 * unevenness * np.sqrt(expected) + 4).astype(np.int64))
    shape, trip = max(unevenness, 1e-6) ** -2, segment_of(drawn)
    gone = np.cumsum(generator.gamma(shape, spacing / shape, drawn[-1]))
    gone -= gone[drawn[trip]]
    kept = gone < totals[trip]
    kept[drawn[:-1]] = kept[drawn[1:] - 1] = True
    gone[drawn[1:] - 1] = totals
    return offsets_of(np.bincount(trip[kept])), gone[kept]


def _errors(count: int, correlation: float, generator: np.random.Generator) -> Floats:
    """Return an autoregressive series of unit variance, east and north."""
    shocks = generator.standard_normal((count, 2))
    if not correlation:
        return shocks
    from scipy.signal import lfilter

    shocks[1:] *= np.sqrt(1 - correlation**2)
    return np.ascontiguousarray(lfilter([1], [1, -correlation], shocks, axis=0))
