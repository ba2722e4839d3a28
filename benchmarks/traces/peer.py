"""fastmm, run in an environment of its own, and tuned."""

import itertools
import json
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks.harness import PEERS, peer_python, run_process
from benchmarks.traces.workloads import recall_and_precision
from ulterior.core.arrays import offsets_of
from ulterior.core.threads import thread_count
from ulterior.routes import Traces, Trips
from ulterior.routes.projection import lengths_of, metric_lines


class Setting(NamedTuple):
    """Its own options, and `trim`: an end link is dropped if fewer metres of it were travelled."""

    max_candidates: int = 8
    candidate_search_radius: float = 50.0
    gps_error: float = 50.0
    reverse_tolerance: float = 0.0
    trim: float = 0.0


TUNED = {
    ("Shanghai, real routes", 100): Setting(8, 40, 30, 20, 6),
    ("Shanghai, real routes", 400): Setting(8, 40, 30, 20, 10),
    ("Shanghai, real routes", 800): Setting(8, 40, 30, 20, 10),
    ("Shanghai, simulated routes", 100): Setting(8, 40, 20, 20, 10),
    ("Shanghai, simulated routes", 400): Setting(8, 40, 20, 20, 10),
    ("Shanghai, simulated routes", 800): Setting(8, 40, 30, 20, 10),
    ("Lausanne, real routes", 100): Setting(32, 40, 45, 20, 0.01),
    ("Lausanne, real routes", 400): Setting(32, 40, 30, 0, 0.01),
    ("Lausanne, real routes", 800): Setting(16, 40, 45, 0, 0.01),
    ("Lausanne, simulated routes", 100): Setting(32, 55, 20, 20, 0.01),
    ("Lausanne, simulated routes", 400): Setting(16, 40, 45, 0, 3),
    ("Lausanne, simulated routes", 800): Setting(8, 40, 30, 0, 0.01),
}
"""What `python -m benchmarks.traces tuning` finds."""

TABLES = PEERS / "fastmm-tables"


class Outcome(NamedTuple):
    trips: Trips
    seconds: float
    table_seconds: float


def run_fastmm(
    traces: Traces,
    settings: Sequence[Setting],
    reach: float,
    tables: Path | None = None,
    repeats: int = 1,
) -> list[Outcome]:
    """Match on every core, with a table of distances up to `reach`. Routes have a trace_id.

    The folder `tables` keeps that table for later runs. A time is the least of `repeats`.
    """
    python = peer_python("fastmm", "3.12", ["fastmm==0.3.2", "numpy"])
    network, lines = traces.network, metric_lines(traces.network)[0]
    distinct = list(dict.fromkeys(setting[:-1] for setting in settings))
    options = json.dumps([dict(zip(Setting._fields, own, strict=False)) for own in distinct])
    with tempfile.TemporaryDirectory() as name:
        folder, script = Path(name), Path(__file__).with_name("peer_fastmm.py")
        ends = {"tails": network.tails, "heads": network.heads}
        shapes = {"line_start": lines.start, "line_points": lines.points}
        np.savez(folder / "input.npz", start=traces.start, points=traces.points, **ends, **shapes)
        arguments = folder, tables or folder, reach, options, thread_count(), repeats
        times = run_process([python, script, *arguments]).json
        found = [dict(np.load(folder / f"{number}.npz")) for number in range(len(distinct))]
    numbers, lengths = [distinct.index(setting[:-1]) for setting in settings], lengths_of(lines)
    return [
        Outcome(_trips(traces, found[n], lengths, each.trim), times["matching"][n], times["table"])
        for n, each in zip(numbers, settings, strict=True)
    ]


def _trips(traces: Traces, found: dict[str, Any], lengths: np.ndarray, trim: float) -> Trips:
    start, links, trace = offsets_of(found["sizes"]), found["links"], found["trace"]
    first, last = start[:-1], start[1:] - 1
    stays, can_trim = np.ones(len(links), np.bool_), found["sizes"] > 2
    stays[first[can_trim & (lengths[links[first]] - found["ends"][0] < trim)]] = False
    stays[last[can_trim & (found["ends"][1] < trim)]] = False
    return Trips(
        network=traces.network,
        ids=np.arange(len(trace)),
        start=offsets_of(stays)[start],
        links=links[stays].astype(np.int32),
        weights=traces.weights[trace],
        columns={"trace_id": traces.ids[trace]},
    )


def reach_for(spacing: float) -> float:
    """Return how far the table must go for hardly any two fixes to be farther apart."""
    return 1.8 * spacing + 100


def tuned(
    truth: Trips, traces: Traces, reach: float, tables: Path | None = None, noise: float = 10.0
) -> Setting:
    """Return the setting with the best sum of recall and precision on these traces."""

    def sized(*metres: float) -> list[float]:
        return [each * noise / 10 for each in metres]

    def best(*choices: Sequence[float]) -> Setting:
        settings = [
            Setting(*each) for each in itertools.product(*choices, sized(0, 0.01, 3, 6, 10, 20))
        ]
        outcomes = run_fastmm(traces, settings, reach, tables)
        scores = np.array([sum(recall_and_precision(truth, each.trips)) for each in outcomes])
        return settings[np.flatnonzero(scores >= scores.max() - 2e-4)[0]]  # The quickest of these.

    error = best([32], sized(50), sized(10, 15, 20, 30, 45, 70), [0]).gps_error
    return best((8, 16, 32), sized(40, 55), [error], sized(0, 20))
