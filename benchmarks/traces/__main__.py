"""Map matching beside fastmm: `python -m benchmarks.traces [case...]`. All fixes are simulated."""

import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np

import ulterior as ul
from benchmarks.harness import best_time, compare, real_data, run_cases, run_process, seconds
from benchmarks.traces import workloads
from benchmarks.traces.peer import TABLES, TUNED, reach_for, run_fastmm, tuned
from benchmarks.traces.workloads import NOISE, SPACINGS, recall_and_precision, shared_metres
from ulterior.routes import Match, Traces, Trips, match, simulate_traces


def scores(truth: Trips, found: Trips | Match) -> str:
    """Return recall and precision by length, and the precision that our confidence expects."""
    trips = found.trips if isinstance(found, Match) else found
    said = "{:.4f}, {:.4f}".format(*recall_and_precision(truth, trips))
    if isinstance(found, Match):
        expected = np.average(found.probabilities, weights=shared_metres(truth, trips)[0])
        said += f" (expected {expected:.4f})"
    return said


def beside_fastmm(city: str, *spacings: int) -> None:
    for name, trips, model in workloads.known_routes(city):
        for spacing in spacings:
            traces = simulate_traces(trips, spacing, NOISE, seed=1)
            repeats = 5 if city == "Shanghai" else 1
            ours, found = best_time(lambda traces=traces: match(traces), repeats)
            peer = run_fastmm(traces, [TUNED[name, spacing]], reach_for(spacing), TABLES, repeats)[
                0
            ]
            compare(f"{name}, {spacing} m, {traces!r}", ours, "fastmm", peer.seconds, 2)
            print(
                f"  recall, precision: {scores(trips, found)}; fastmm {scores(trips, peer.trips)}"
            )
            print(f"  under the fitted model: {scores(trips, match(traces, model=model))}")


def shanghai() -> None:
    beside_fastmm("Shanghai", *SPACINGS)


def shanghai_in_full() -> None:
    """Five times the routes, over which the estimate of the noise counts for less."""
    for name, trips, _ in [*workloads.known_routes("Shanghai")][:1]:
        for spacing in SPACINGS:
            traces = simulate_traces(workloads.repeated(trips, 5 * len(trips)), spacing, seed=1)
            ours = best_time(lambda traces=traces: match(traces), 3)[0]
            peer = run_fastmm(traces, [TUNED[name, spacing]], reach_for(spacing), TABLES, 3)[0]
            compare(f"{name}, {spacing} m, {traces!r}", ours, "fastmm", peer.seconds, 2)


def lausanne() -> None:
    beside_fastmm("Lausanne", *SPACINGS)


def learned_turns() -> None:
    """Match Shanghai's test routes under a fit, with turn offsets, to its training routes."""
    for _, trips, _ in [*workloads.known_routes("Shanghai")][:1]:
        seen = ul.io.read_trips(real_data() / "shanghai_taxi" / "trips_train.csv", trips.network)
        fit = ul.routes.fit(seen, "length_m,constant,u_turn", offsets="turn")
        for spacing in SPACINGS:
            found = match(simulate_traces(trips, spacing, NOISE, seed=1), model=fit)
            print(f"Shanghai, under turn offsets, {spacing} m: {scores(trips, found)}")


def with_outliers(traces: Traces, share: float, metres: float) -> Traces:
    generator, shape = np.random.default_rng(0), traces.points.shape
    errors = generator.normal(0, metres, shape) * (generator.random((shape[0], 1)) < share)
    return replace(traces, points=traces.points + errors)


def other_fixes() -> None:
    """Fixes of other kinds on Shanghai's real routes. fastmm is tuned to each, on these traces."""
    for _, trips, _ in [*workloads.known_routes("Shanghai")][:1]:
        trips = trips.select(slice(1000))
        plain = simulate_traces(trips, seed=1)
        for name, traces in {
            "ends at nodes": simulate_traces(trips, ends="node", seed=1),
            "spaced at random": simulate_traces(trips, unevenness=1, seed=1),
            "3 m of noise": simulate_traces(trips, noise=3, seed=1),
            "25 m of noise": simulate_traces(trips, noise=25, seed=1),
            "errors correlated by 0.9": simulate_traces(trips, correlation=0.9, seed=1),
            "every 20 m, correlated by 0.9": simulate_traces(trips, 20, correlation=0.9, seed=1),
            "3% of fixes off by 300 m": with_outliers(plain, 0.03, 300),
        }.items():
            found = match(traces)
            setting = tuned(trips, traces, 1500, noise=max(found.noise, NOISE))
            peer = run_fastmm(traces, [setting], 1500)[0].trips
            print(f"{name}: {scores(trips, found)}; fastmm {scores(trips, peer)}", flush=True)


def large_city() -> None:
    """The table is counted here, though not the reading of the network on either side."""
    traces, truth = workloads.city_traces(200_000), workloads.city_trips()
    truth = workloads.repeated(truth, len(traces))
    ours, found = best_time(lambda: match(traces), 3)
    work = f"{len(truth.network.links):,} links, {traces!r}"
    for reach in (reach_for(100), 1500):
        peer = run_fastmm(traces, [TUNED["Shanghai, simulated routes", 100]], reach)[0]
        compare(work, ours, "fastmm", peer.seconds, 2)
        total = peer.seconds + peer.table_seconds
        compare("  the same", ours, f"with its table to {reach:g} m,", total, 10)
        print(f"  recall, precision: {scores(truth, found)}; fastmm {scores(truth, peer.trips)}")


def scale() -> None:
    """The whole command, from one CSV file to another."""
    traces = workloads.city_traces(10_000_000)
    match(traces.select(slice(10)))  # Compiles.
    with tempfile.TemporaryDirectory() as name:
        gps, links, nodes, out = (Path(name, f"{n}.csv") for n in ("gps", "links", "nodes", "out"))
        for table, path in [(traces.network.table(), links), (traces.network.node_table(), nodes)]:
            ul.io.write_table(table, path)
        ul.io.write_table(dict(list(traces.table().items())[:4]), gps)
        command = ["routes", "match", gps, "--links", links, "--nodes", nodes, "--out", out]
        run = run_process([sys.executable, "-m", "ulterior", *command, "--json"])
    print(
        f"{run.json['n_fixes']:,} fixes on {len(traces.network.links):,} links: "
        f"{seconds(run.seconds)} and {run.peak_gb:.1f} GB (targets 120 s and 8 GB)"
    )


def tuning() -> None:
    """Print the settings for `TUNED`, found on other fixes than those that are scored."""
    for name, trips, _ in workloads.known_routes():
        some = trips.select(slice(3000) if "Shanghai" in name else slice(None, None, 9))
        for spacing in SPACINGS:
            traces = simulate_traces(some, spacing, NOISE, seed=0)
            print(name, spacing, tuned(some, traces, reach_for(spacing), TABLES), flush=True)


if __name__ == "__main__":
    usual = [shanghai, shanghai_in_full, lausanne, learned_turns, other_fixes, large_city, scale]
    run_cases([*usual, tuning] if sys.argv[1:] else usual)
