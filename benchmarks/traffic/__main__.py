"""Traffic assignment: `python -m benchmarks.traffic [case...]`."""

import sys
import tempfile
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np

import ulterior as ul
from benchmarks.harness import (
    best_time,
    compare,
    peer_python,
    real_data,
    run_cases,
    run_process,
    seconds,
)
from benchmarks.traffic.region import WEIGHTS, imbalance, region
from ulterior.core.threads import thread_count
from ulterior.estimate.outcomes import Member
from ulterior.routes.traffic.equilibrium import gap_between
from ulterior.routes.traffic.traffic import Congestion, Traffic

TIME = "free_flow_time"
AVERAGING = (1.5, 0.05), (1.5, 0.3)
"""What the divisor of the step gains when the residual grows, and when it falls: the best of six
settings on these networks, and one from the middle of the range of Liu, He and He (2009)."""


def published(data: Path, name: str) -> tuple[ul.routes.Network, ul.routes.Demand]:
    network = ul.io.read_network(data / "tntp" / f"{name}_net.tntp")
    return network, ul.io.read_demand(data / "tntp" / f"{name}_trips.tntp", network)


def aequilibrae(network: ul.routes.Network, demand: ul.routes.Demand) -> dict:
    python = peer_python("aequilibrae", "3.12", ["aequilibrae<2"])
    matrix, own = np.zeros((demand.origins.max(),) * 2), network.link_attributes
    matrix[demand.origins - 1, demand.destinations - 1] = demand.demands
    tails, heads = network.labels("node").values[np.array(network.link_ends("A peer"))]
    problem = {"a_node": tails, "b_node": heads, "time": own[TIME], "demand": matrix}
    problem |= {name: own[name] for name in ("capacity", "b", "power")}
    with tempfile.TemporaryDirectory() as folder:
        np.savez(
            file := Path(folder, "problem.npz"), **problem, has_centroids=network.centroids.any()
        )
        script = Path(__file__).with_name("peer_aequilibrae.py")
        return run_process([python, script, file, thread_count()]).json


def chicago() -> None:
    """Each to its own gap of 1e-4, from arrays. The peer's preparation is not timed; ours is."""
    if not (data := real_data()):
        return
    network, demand = published(data, "ChicagoSketch")
    theirs = aequilibrae(network, demand)
    assert theirs["gap"] <= 1e-4
    assert imbalance(network, demand, np.array(theirs["flows"])) < 1e-6
    for weight in -0.1, -0.5, -2, -20:
        assign = partial(ul.routes.assign, network, demand, weights={TIME: weight}, congested=TIME)
        ours, found = best_time(assign, 2, warm=weight == -0.1)
        assert imbalance(network, demand, found.links["flow"]) < 1e-10
        work = f"Chicago Sketch at {weight:g} a minute, in {found.loadings} loadings"
        compare(work, ours, "AequilibraE", theirs["seconds"], 2)
        apart = gap_between(found.links["flow"], np.array(theirs["flows"]))
        print(f"  its flows are {apart:.1%} from the deterministic ones")


def averaged(found: ul.routes.Assignment, demand: ul.routes.Demand, gains: tuple) -> int:
    """Return the loadings that self-regulated averaging takes to the same gap, and check it."""
    traffic, network = Traffic(found.model, demand), found.network
    delays, everyone = Congestion(TIME).delays(network), [Member(found.model.weights, 1.0)]
    traffic.keep()

    def load(flows: np.ndarray) -> np.ndarray:
        times = network.link_attributes[TIME] + delays.at(flows)
        traffic.change(network.with_attributes({TIME: times}), {})
        return traffic.link_flows(traffic.load(everyone))

    flows, divisor, last, loadings = load(0 * found.links["flow"]), 1.0, np.inf, 2
    while gap_between(flows, loaded := load(flows)) > 1e-6:
        residual = np.linalg.norm(loaded - flows)
        divisor += gains[0] if residual >= last else gains[1]
        flows, last, loadings = flows + (loaded - flows) / divisor, residual, loadings + 1
    assert gap_between(flows, found.links["flow"]) < 1e-4
    return loadings


def loadings() -> None:
    if not (data := real_data()):
        return
    for name in "SiouxFalls", "Winnipeg", "ChicagoSketch":
        network, demand = published(data, name)
        for weight in (-0.1, -0.5, -2, -20)[: 4 if name == "SiouxFalls" else 3]:
            found = ul.routes.assign(
                network, demand, weights={TIME: weight}, congested=TIME, gap=1e-6
            )
            counts = [averaged(found, demand, gains) for gains in AVERAGING]
            theirs = " and ".join(f"{n:,} ({n / found.loadings:.1f}×)" for n in counts)
            work = f"{name} at {weight:g} a minute, to 1e-6: {found.loadings} loadings"
            print(f"{work}; averaging {theirs} (target 5×)", flush=True)


def every_pair() -> None:
    """One loading, from arrays and then from files. The targets are 10 s and 2 GB."""
    network, demand = region()
    with tempfile.TemporaryDirectory() as name:
        tables = {"links.csv": network.table(), "nodes.csv": network.node_table()}
        for file, table in (tables | {"demand.parquet": demand.table()}).items():
            ul.io.write_table(table, Path(name, file))
        del demand
        for features, routes in product(WEIGHTS, ["efficient", "all"]):
            run = run_process([sys.executable, "-m", "benchmarks.traffic.region", features, routes])
            weights = ",".join(f"{feature}={w}" for feature, w in WEIGHTS[features].items())
            words = f"routes assign {name}/demand.parquet --links {name}/links.csv --nodes "
            words += f"{name}/nodes.csv --weights {weights} --routes {routes} --out {name}/out.csv"
            command = run_process([sys.executable, "-m", "ulterior", *words.split()])
            print(
                f"Every pair, features of {features}, {routes} routes: {seconds(run.json)} and "
                f"{run.peak_gb:.2f} GB; the command {seconds(command.seconds)} and "
                f"{command.peak_gb:.2f} GB",
                flush=True,
            )


run_cases([chicago, loadings, every_pair])
