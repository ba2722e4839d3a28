"""What `python -m benchmarks.cluster` times, once it is fenced in."""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import ulterior as ul
from benchmarks.cluster.nodes import ADDRESS, cluster
from benchmarks.harness import best_time, compare, run_cases
from benchmarks.routes import workloads
from ulterior.core.cluster.workers import traffic

N_LINKS, N_TRIPS = 30_000, 650_000


def one_against_two(work: str, warm_up: Callable[[], Any], job: Callable[[], Any]) -> list[Any]:
    times, results = {1: [], 2: []}, {}
    for count in (1, 2, 1, 2):  # In turn, and the best of each, as a machine's speed drifts.
        with cluster(count):
            warm_up()
            traffic.clear()
            spent, results[count] = best_time(job, 1, warm=False)
        times[count].append(spent)
    compare(f"{work}, two workers", min(times[2]), "one worker", min(times[1]), 1.7)
    return list(results.values())


def simulated(n_links: int, n_trips: int) -> Any:
    model = workloads.city(n_links)
    return workloads.random_trips(model, n_trips, n_links // 2), model.features.names


def routes() -> None:
    (trips, features), small = simulated(N_LINKS, N_TRIPS), simulated(1000, 1000)
    with tempfile.TemporaryDirectory() as folder:
        wanted = ("trip_id", "step", "link_id")
        steps = {name: column for name, column in trips.table().items() if name in wanted}
        ul.io.write_table(steps, path := Path(folder, "trips.parquet"))
        one, two = one_against_two(
            f"Routes fit, {len(trips.network.links):,} links, {len(trips):,} trips from Parquet",
            lambda: ul.routes.fit(*small, ray=ADDRESS),
            lambda: ul.routes.fit(ul.io.open_trips(path, trips.network), features, ray=ADDRESS),
        )
    np.testing.assert_allclose(two.weights, one.weights, rtol=1e-7)
    moved = traffic["sent"] + traffic["received"]
    once = 2 * two.model.destination_counts.nbytes
    print(
        f"  {len(trips.links):,} rows; {traffic['placed']:,} bytes placed once and {once:,} of "
        f"counts returned; then {(moved - once) / two.iterations:,.0f} in each of "
        f"{two.iterations} steps"
    )


def bootstrap() -> None:
    fit, count = ul.routes.fit(*simulated(10_000, 5_000)), 200
    one, two = one_against_two(
        f"Bootstrap, {count} refits",
        lambda: ul.analyse.bootstrap(fit, 16, ray=ADDRESS),
        lambda: ul.analyse.bootstrap(fit, count, ray=ADDRESS),
    )
    np.testing.assert_allclose(two.draws, one.draws, rtol=1e-7)
    moved = (traffic["sent"] + traffic["received"]) / count
    print(f"  {traffic['placed']:,} bytes placed once; then {moved:,.0f} for each refit")


run_cases([routes, bootstrap])
