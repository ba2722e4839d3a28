"""Usage: python -m benchmarks.coverage [SAMPLES [WORD ...]], for the settings with every word."""

import sys
import warnings
from collections import defaultdict

import numpy as np

from benchmarks.coverage import (
    acting,
    constant,
    counterfactuals,
    panels,
    populations,
    richer_routes,
    sightings,
    steps,
    traffic,
    trips,
)

LEAST_COVERAGE, LEAST_POWER, LARGEST_SIZE, LARGEST_BIAS = 0.90, 0.80, 0.09, 0.25


def outcomes(trial, samples):
    """Return each quantity's outcome in every sample. Sample k always has the same seed."""
    found = defaultdict(list)
    with warnings.catch_warnings(action="ignore"):
        for seed in range(samples):
            for name, outcome in trial(np.random.default_rng([7, seed])).items():
                found[name].append(outcome)
    return found


def judged(name, values):
    """Return a quantity's figure as text, and whether it meets its target."""
    if name.endswith("bias"):
        errors, sizes = np.transpose(values)
        bias = errors.mean() / np.nanmean(sizes)
        return f"{bias:+.2f} errors", abs(bias) < LARGEST_BIAS
    share = np.mean(values)
    least = {"covers": LEAST_COVERAGE, "found": LEAST_POWER}.get(name.split()[-1])
    return f"{share:.1%}", share <= LARGEST_SIZE if least is None else share >= least


def main(samples=400, *words):
    routes = trips, richer_routes, sightings
    for part in (steps, constant, panels, *routes, counterfactuals, populations, acting, traffic):
        for setting, trial in part.TRIALS.items():
            title = f"{part.__name__.rpartition('.')[2]}: {setting}"
            if all(word in title for word in words):
                print(title, flush=True)
                for name, values in outcomes(trial, int(samples)).items():
                    figure, met = judged(name, values)
                    print(f"  {name:48} {figure:>12} of {len(values)}{'' if met else '  MISSED'}")


if __name__ == "__main__":
    main(*sys.argv[1:])
