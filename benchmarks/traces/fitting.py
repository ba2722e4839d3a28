"""Weights from GPS traces and from lists with holes, beside those from the whole routes.

python -m benchmarks.traces.fitting [accuracy | holes | scale]
"""

import json
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import ulterior as ul
from benchmarks import harness
from benchmarks.routes.workloads import CITY_WEIGHTS
from benchmarks.traces import peer, workloads
from ulterior.core.arrays import offsets_of, segment_of
from ulterior.routes import RouteFit, Sightings, Trips

MOST_ERRORS, MOST_SHARE = 3, 0.05
MOST_SECONDS, MOST_GB = 900, 8


def show(name: str, fit: RouteFit, whole: RouteFit, judged: bool = False) -> None:
    """Print each weight, and how far it is from the whole routes': in per cent and in errors."""
    gaps = fit.weights - whole.weights
    shares, errors = gaps / np.abs(whole.weights), gaps / fit.std_errors
    cells = zip(fit.weights, shares, errors, strict=True)
    line = "".join(f"{w:11.4g} ({share:+6.1%}, {z:+5.1f})" for w, share, z in cells)
    is_near = (np.abs(shares) <= MOST_SHARE) | (np.abs(errors) <= MOST_ERRORS)
    print(f"  {name:28}{line}{('  MISSED', '  met')[bool(is_near.all())] * judged}", flush=True)


def whole_fits(city: str = ""):
    for name, trips, model in workloads.known_routes(city):
        whole = ul.routes.fit(trips, model.features.names)
        cells = zip(whole.names, whole.weights, whole.std_errors, strict=True)
        print(f"{name}, {len(trips):,}:", "; ".join(f"{n} {w:.4g} ± {e:.2g}" for n, w, e in cells))
        yield name, trips, whole


def accuracy() -> None:
    for name, trips, whole in whole_fits():
        for spacing in workloads.SPACINGS:
            beside_matchers(name, trips, whole, spacing)


def beside_matchers(name: str, trips: Trips, whole: RouteFit, spacing: float) -> None:
    traces = ul.routes.simulate_traces(trips, spacing, workloads.NOISE, seed=1)
    show(f"{spacing} m", fit := ul.routes.fit(traces, whole.names), whole, "simulated" in name)
    show("  match, then a fit", ul.routes.fit(fit.trips, whole.names), whole)
    setting, reach = peer.TUNED[name, spacing], peer.reach_for(spacing)
    theirs = peer.run_fastmm(traces, [setting], reach, peer.TABLES)[0].trips
    show("  fastmm, then a fit", ul.routes.fit(theirs, whole.names), whole)


def sightings(trips: Trips, is_seen: np.ndarray) -> Sightings:
    counts = np.bincount(segment_of(trips.start)[is_seen], minlength=len(trips))
    return Sightings(
        network=trips.network,
        ids=trips.ids[counts > 0],
        weights=trips.weights[counts > 0],
        start=offsets_of(counts[counts > 0]),
        places=trips.links[is_seen],
        is_open=np.zeros(counts.sum(), np.bool_),
    )


def holes() -> None:
    generator = np.random.default_rng(0)
    for name, trips, whole in whole_fits():
        luck = generator.random(len(trips.links))
        sites = generator.random(len(trips.network.links))[trips.links]
        for how, is_seen in {
            "5% of links lost": luck > 0.05,
            "70% lost": luck > 0.7,
            "Sensors on 20% of links": sites < 0.2,
            "Those, missing 1 trip in 5": (sites < 0.2) & (luck > 0.2),
        }.items():
            fit = ul.routes.fit(sightings(trips, is_seen), whole.names)
            show(how, fit, whole, "simulated" in name)


def scale(n_fixes: int = 10_000_000, n_links: int = 300_000) -> None:
    """The traces are saved first, so that the fit's process holds nothing else."""
    with tempfile.TemporaryDirectory() as folder:
        workloads.city_traces(n_fixes, n_links=n_links).save(path := Path(folder, "traces.ul"))
        run = harness.run_process([sys.executable, "-m", __spec__.name, "fit", path])
    whole = ul.routes.fit(workloads.city_trips(n_links), list(CITY_WEIGHTS))
    met = run.seconds <= MOST_SECONDS and run.peak_gb <= MOST_GB
    print(f"{run.json}\nThe whole routes give {whole.weights.round(4)}")
    print(f"{run.seconds:.0f} s, {run.peak_gb:.1f} GB (target: {'met' if met else 'MISSED'})")


def _fit(path: str) -> None:
    traces, started = ul.load(path), time.perf_counter()
    found = ul.routes.fit(traces, list(CITY_WEIGHTS)).as_json()
    sizes = {"links": len(traces.network.links), "fixes": len(traces.points)}
    kept = {name: found[name] for name in ("weights", "std_errors", "converged", "iterations")}
    print(json.dumps(sizes | kept | {"seconds to fit": round(time.perf_counter() - started)}))


if __name__ == "__main__":
    if sys.argv[1:2] == ["fit"]:
        _fit(sys.argv[2])
    else:
        harness.run_cases([accuracy, holes, scale])
