"""One shape at each size: `python -m benchmarks.shapes.sweep SHAPE [SIZE ...]`. Prints JSON."""

import json
import sys
import tempfile
import warnings
from pathlib import Path

from benchmarks.shapes import (
    acting,
    choices,
    counterfactuals,
    maps,
    matching,
    models,
    panels,
    sightings,
    steps,
    traffic,
    trips,
)
from benchmarks.shapes.clock import Clock

SIZES = 0.1, 1, 10
OTHERS = {
    each.__name__: each
    for each in (
        trips.city,
        trips.richer,
        trips.incomes,
        matching.matching,
        sightings.sighted,
        maps.maps,
        acting.arms,
        acting.environments,
        panels.fleet,
        choices.survey,
        choices.catalogue,
        choices.diaries,
        choices.pantry,
        counterfactuals.responses,
        traffic.assignment,
    )
}
_TOO_SLOW_TO_GROW = 8.0


def run(name: str, size: float, too_slow: set[str]) -> dict[str, tuple[float, float]]:
    with tempfile.TemporaryDirectory() as folder:
        timed = Clock(Path(folder), too_slow)
        if name in OTHERS:
            OTHERS[name](timed, size)
        else:
            steps.every_job(timed, getattr(models, name)(size), with_refits=size < 10)
    return timed.records


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    name, too_slow, found = sys.argv[1], set(), {}
    run(name if name in OTHERS else "tiny", 0.1 if name in OTHERS else 1, set())  # Loads the code.
    for size in list(map(float, sys.argv[2:])) or SIZES:
        found[f"{size:g}"] = records = run(name, size, too_slow)
        too_slow |= {job for job, (seconds, _) in records.items() if seconds > _TOO_SLOW_TO_GROW}
    print(json.dumps(found))
