"""Networks with known routes on them, and how much of those a matcher finds."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache

import numpy as np
from scipy.spatial import KDTree

import ulterior as ul
from benchmarks.harness import real_data
from benchmarks.routes import workloads
from ulterior.core.arrays import segment_of
from ulterior.routes import RouteModel, Traces, Trips
from ulterior.routes.projection import lengths_of, metric_lines

SHANGHAI_WEIGHTS = {"length_m": -0.005036359, "constant": -0.425104, "u_turn": -1.552136}
_LEAST_ROUTES = 2000
SPACINGS, NOISE = (100, 400, 800), 10.0


def known_routes(city: str = "") -> Iterator[tuple[str, Trips, RouteModel]]:
    """Yield each city's real routes, then simulated ones, with the model fitted to the real."""
    data = real_data()
    for name, folder, file, weights in [
        ("Shanghai", "shanghai_taxi", "trips_test.csv", SHANGHAI_WEIGHTS),
        ("Lausanne", "lausanne", "trips.csv", workloads.LAUSANNE_WEIGHTS),
    ]:
        if not data or city not in name:
            continue
        network = ul.io.read_network(data / folder / "links.csv", nodes=data / folder / "nodes.csv")
        real, model = (
            ul.io.read_trips(data / folder / file, network),
            RouteModel.of(network, weights),
        )
        ends = (network.links.values[links] for links in model.ends.of(real))
        count = 1 + _LEAST_ROUTES // len(real)
        yield f"{name}, real routes", repeated(real, count * len(real)), model
        yield f"{name}, simulated routes", model.sample(*ends, count, seed=0), model


def repeated(trips: Trips, count: int) -> Trips:
    """Return `count` trips, going round these as often as it takes, each with an id of its own."""
    return replace(trips.select(np.arange(count) % len(trips)), ids=np.arange(count))


@cache
def city_trips(n_links: int = 300_000, n_trips: int = 20_000) -> Trips:
    """Return simulated trips of some 5 km on a generated city."""
    model, generator = workloads.city(n_links), np.random.default_rng(0)
    start, points = metric_lines(model.network)[0]
    tails = points[start[:-1]]
    goals = np.resize(generator.choice(len(tails), n_trips // 100 + 1, replace=False), n_trips)
    origins = KDTree(tails).query(tails[goals] + generator.normal(0, 3000, (n_trips, 2)))[1]
    return model.sample(origins[origins != goals], goals[origins != goals], seed=1)


def city_traces(n_fixes: int, spacing: float = 100.0, n_links: int = 300_000) -> Traces:
    """Return at least `n_fixes` on the generated city. Routes repeat, with fresh noise."""
    trips = city_trips(n_links)
    metres = lengths_of(metric_lines(trips.network)[0])[trips.links].sum() / len(trips)
    some = repeated(trips, int(1.01 * n_fixes * spacing / metres) + 1)
    return ul.routes.simulate_traces(some, spacing, NOISE, seed=2)


def shared_metres(truth: Trips, found: Trips) -> tuple[np.ndarray, np.ndarray, float]:
    """Return for each step of `found` its metres and whether it is right; and the true metres.

    A link that is taken twice must have been travelled twice.
    """
    lengths = lengths_of(metric_lines(truth.network)[0])
    order = np.argsort(truth.ids)
    own = order[np.searchsorted(truth.ids, found.columns["trace_id"], sorter=order)]

    def keys(trips: Trips, trip: np.ndarray) -> np.ndarray:
        pairs = trip[segment_of(trips.start)] * len(lengths) + trips.links
        ranks, order = np.empty(len(pairs), np.int64), np.argsort(pairs, kind="stable")
        ranks[order] = np.arange(len(pairs)) - np.searchsorted(pairs[order], pairs[order])
        return pairs * 1000 + ranks

    is_right = np.isin(keys(found, own), keys(truth, np.arange(len(truth))))
    return lengths[found.links], is_right, float(lengths[truth.links].sum())


def recall_and_precision(truth: Trips, found: Trips) -> tuple[float, float]:
    """Return the shares of the true routes' length that is found, and of the found that is true."""
    metres, is_right, true_metres = shared_metres(truth, found)
    return metres @ is_right / true_metres, metres @ is_right / metres.sum()
