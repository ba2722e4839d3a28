"""Simulated trips that are seen only here and there, for the coverage of a fit's intervals."""

from collections.abc import Callable
from functools import partial

import numpy as np

import ulterior as ul
from benchmarks.coverage.trips import TRUTH, _draw, _intervals
from benchmarks.traces.fitting import sightings


def holes(sited: float, working: float, rng: np.random.Generator) -> dict[str, bool]:
    """A share of the links is `sited` with sensors, which see a share of the trips."""
    trips = _draw(rng, 800)
    has_sensor = rng.random(len(trips.network.links)) < sited
    is_seen = has_sensor[trips.links] & (rng.random(len(trips.links)) < working)
    return _intervals(ul.routes.fit(sightings(trips, is_seen), list(TRUTH)))


def traces(spacing: float, unevenness: float, rng: np.random.Generator) -> dict[str, bool]:
    fixes = ul.routes.simulate_traces(_draw(rng, 500), spacing, unevenness=unevenness, seed=rng)
    return _intervals(ul.routes.fit(fixes, list(TRUTH)))


TRIALS: dict[str, Callable[[np.random.Generator], dict[str, bool]]] = {
    "half of the links lost": partial(holes, 1.0, 0.5),
    "sensors on 40% of the links": partial(holes, 0.4, 0.9),
    "traces, every 100 m ± 20%": partial(traces, 100, 0.2),
    "traces, every 250 m ± 50%": partial(traces, 250, 0.5),
}
