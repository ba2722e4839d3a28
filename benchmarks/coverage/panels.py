"""Fits of simulated panels, whose states are three variables."""

from functools import partial

import ulterior as ul
from benchmarks.coverage.steps import of_weights
from benchmarks.panels import workloads


def fleet(n_machines, shape, rng):
    """Wear moves by increments and a reset, the price by counted shares, and the size never."""
    fit = ul.fit_panel(workloads.fleet(n_machines, 20, shape, rng), workloads.model(shape[0]))
    found = of_weights(fit, workloads.TRUE.values())
    found["weight of wear bias"] = fit.weights[2] - workloads.TRUE["wear"], fit.std_errors[2]
    found["test of the transitions rejects"] = fit.transition_test.p_value < 0.05
    return found


TRIALS = {
    "counted, 60 states, 3,000 steps": partial(fleet, 150, (10, 3, 2)),
    "counted, 1,000 states, 10,000 steps": partial(fleet, 500, (20, 10, 5)),
}
