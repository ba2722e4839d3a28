"""Route choice beside the usual method on SciPy: `python -m benchmarks.routes [case...]`."""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np

import ulterior as ul
from benchmarks.harness import best_time, compare, real_data, run_cases, run_process, seconds
from benchmarks.routes import baseline, workloads
from benchmarks.routes.orderings import compare_orderings
from ulterior.routes import RouteLikelihood, RouteModel, Trips

PEER = "SciPy LU"


def baseline_seconds(
    model: RouteModel, trips: Trips, n_timed: int | None, repeats: int, plain: bool = False
) -> float:
    """Time one evaluation by the baseline, and check its answer against ours.

    With `n_timed`, it solves for only that many destinations, and that part is scaled up.
    """
    goals = np.unique(trips.destinations(model.ends.destination))
    timed = np.random.default_rng(0).permutation(goals)[:n_timed]
    some = trips.select(np.isin(trips.destinations(model.ends.destination), timed))
    likelihood = RouteLikelihood.of(some, model.features, model.ends)
    journeys, rewards = likelihood.journeys, likelihood.rewards(model.weights)
    answers = [
        baseline.evaluate(journeys.graph, rewards, journeys.starts, journeys.goals, plain)
        for _ in range(repeats)
    ]
    values, flows = journeys.flows(rewards, some.weights)
    np.testing.assert_allclose(values, answers[0].log_totals, rtol=1e-9, atol=1e-9)
    np.testing.assert_allclose(flows, answers[0].flows, rtol=1e-7, atol=1e-9)
    return min(answer.factoring + answer.solving * len(goals) / len(timed) for answer in answers)


def one_evaluation(
    work: str, model: RouteModel, trips: Trips, target: float, n_timed: int | None = None
) -> None:
    likelihood = RouteLikelihood.of(trips, model.features, model.ends)
    ours = best_time(lambda: likelihood.at(model.weights), 7)[0]
    theirs = baseline_seconds(model, trips, n_timed, repeats=3 if ours < 0.1 else 1)
    peer = f"{PEER}, scaled from {n_timed} destinations," if n_timed else PEER
    compare(f"Likelihood and gradient, {work}", ours, peer, theirs, target)
    if target > 1:
        theirs = baseline_seconds(model, trips, n_timed, repeats=1, plain=True)
        compare("  the same", ours, f"{peer} one by one on one core,", theirs)


def lausanne() -> None:
    if data := real_data():
        network = ul.io.read_network(data / "lausanne" / "links.csv")
        model = RouteModel.of(network, workloads.LAUSANNE_WEIGHTS)
        trips = workloads.random_trips(model, 5_000)
        one_evaluation("Lausanne, 5,000 random pairs", model, trips, 400, n_timed=128)


def lattice() -> None:
    model = workloads.city(285_000)
    work = f"lattice of {len(model.network.links):,} links, 10,000 pairs"
    one_evaluation(work, model, workloads.random_trips(model, 10_000), 300, n_timed=32)


def few_destinations() -> None:
    model = workloads.city(70_000)
    for count in (1, 4, 32):
        trips = workloads.random_trips(model, 50_000, count)
        one_evaluation(f"70,000 links, 50,000 trips to {count} of them", model, trips, 1)


def dense() -> None:
    model = workloads.web(5_000, 120_000)
    trips = workloads.random_trips(model, 20_000, 1_000)
    work = "5,000 nodes and 120,000 random links, 20,000 trips to 1,000 nodes"
    one_evaluation(work, model, trips, 1, n_timed=32)


def borlange() -> None:
    if not (data := real_data()):
        return
    features = "travel_time,left_turn,link_constant,u_turn"

    def read() -> Trips:
        network = ul.io.read_network(turns=data / "borlange" / "turns.csv")
        return ul.io.read_trips(data / "borlange" / "trips.csv", network)

    fresh = [read() for _ in range(8)]  # So that each fit also orders its network.
    ours, fit = best_time(lambda: ul.routes.fit(fresh.pop(), features), 7)
    theirs = baseline_seconds(fit.model, fit.trips, None, repeats=7)
    compare("Whole Borlänge fit with errors", ours, f"one evaluation by {PEER}", theirs, 1)


def orderings() -> None:
    if data := real_data():
        for name, file, trip_file, features in workloads.REAL_FITS:
            network = ul.io.read_network(**{Path(file).stem: data / name / file})
            fit = ul.routes.fit(ul.io.read_trips(data / name / trip_file, network), features)
            compare_orderings(f"{name}, its own trips", fit.model, fit.trips)
        trips = workloads.random_trips(fit.model, 5_000)
        compare_orderings(f"{name}, 5,000 random pairs", fit.model, trips)
    model = workloads.city(285_000)
    work = f"lattice of {len(model.network.links):,} links, 10,000 pairs"
    compare_orderings(work, model, workloads.random_trips(model, 10_000))


def million() -> None:
    """Fit from files, by the command, in a process whose time and memory are measured."""
    model = workloads.city(1_000_000, workloads.CITY_WEIGHTS | {"length_km": -12.0})
    network, trips = model.network, workloads.random_trips(model, 20_000)
    utilities = model.flows(*map(trips.columns.get, ("origin", "destination"))).pairs
    with tempfile.TemporaryDirectory() as folder:
        links, steps = Path(folder, "links.parquet"), Path(folder, "trips.parquet")
        ul.io.write_table(network.table(), links)
        ul.io.write_table(trips.table(), steps)
        command = ["routes", "fit", steps, "--links", links, "--json", "--features"]
        run = run_process(
            [sys.executable, "-m", "ulterior", *command, ",".join(model.features.names)]
        )
    found = json.loads(run.output)
    below = np.count_nonzero(utilities["expected_utility"] < -708)
    print(
        f"Whole fit, {len(network.links):,} links, {len(trips):,} trips ({below:,} with V below "
        f"−708): {seconds(run.seconds)}, {run.peak_gb:.1f} GB (target: 600 s, 8 GB)"
    )
    for name, true in zip(model.features.names, model.weights, strict=True):
        print(
            f"  {name}: {found['weights'][name]:.4f} ± {found['std_errors'][name]:.4f}; true {true}"
        )


def path_offsets() -> None:
    """The commands, with everything chosen on the training file. The test file is only scored."""
    if not (data := real_data()):
        return
    city, command = data / "shanghai_taxi", [sys.executable, "-m", "ulterior", "routes"]
    with tempfile.TemporaryDirectory() as folder:
        options = f"--features length_m,constant,u_turn --offsets path --json --out {folder}/fit"
        tables = city / "trips_train.csv", "--links", city / "links.csv"
        run = run_process([*command, "fit", *tables, *options.split()])
        fit = ul.load(Path(folder, "fit"))
    score = fit.score(ul.io.read_trips(city / "trips_test.csv", fit.network), "length_m")
    print(
        f"Shanghai with path offsets: {score.log_probability:.3f} a trip (target −2.85), "
        f"{score.exact:.1%} exact (52%), in {seconds(run.seconds)} (120 s) and {run.peak_gb:.2f} GB"
        f"\n  {fit.facts()['Offsets']}\n{score}"
    )


run_cases([lausanne, lattice, few_destinations, dense, borlange, path_offsets, orderings, million])
