"""A fit with 100,000 states and 50 steps that varies with the step, beside its stationary twin.

Each case has its own process, for the sake of its peak memory. The decisions are simulated.
"""

import json
import sys
import time

import numpy as np
from scipy import sparse

import ulterior as ul
from benchmarks.harness import run_process, seconds

HORIZON, ACTIONS, WEIGHTS = 50, 3, np.array([1.0, -0.5, 0.3, -1.0, 0.5])
CASES = "stationary", "one feature varies", "a feature and the transitions vary"


def fit_one(case, n_states):
    rng, rows = np.random.default_rng(0), np.arange(n_states * ACTIONS)
    ahead = (rows[:, None] // ACTIONS + 7 * (rows[:, None] % ACTIONS) + [-1, 0, 1]) % n_states
    ahead, starts = ahead.ravel().astype(np.int32), 3 * np.arange(len(rows) + 1, dtype=np.int32)

    def moves(slip):
        return sparse.csr_array((np.tile([slip, 1 - 2 * slip, slip], len(rows)), ahead, starts))

    slips = np.linspace(0.05, 0.3, HORIZON)
    mdp = ul.MDP(list(map(moves, slips)) if case == CASES[2] else moves(0.2), horizon=HORIZON)
    named = {name: rng.normal(size=(n_states, ACTIONS)) for name in "abcde"}
    if case != CASES[0]:
        named["e"] = named["e"] * np.linspace(0, 2, HORIZON)[:, None, None]
    features = ul.Features.of(named, mdp.pairs)
    del named
    expert = ul.soft_value_iteration(mdp.replace(pair_rewards=features.rewards(WEIGHTS))).policy
    log = ul.simulate(mdp, expert, n_states // 5, seed=0)
    del expert
    began, cpu = time.perf_counter(), time.process_time()
    fit = ul.maxent_irl(mdp, features, log)
    assert (np.abs(fit.weights - WEIGHTS) < 4 * fit.std_errors).all()
    return time.perf_counter() - began, time.process_time() - cpu


if __name__ == "__main__":
    if len(sys.argv) > 1:
        fit_one(sys.argv[1], 200)  # Loads the kernels.
        print(json.dumps(fit_one(sys.argv[1], 100_000)))
    for case in CASES if len(sys.argv) == 1 else ():
        run = run_process([sys.executable, "-m", "benchmarks.irl.by_step", case])
        wall, cpu = run.json
        print(f"{case}: {seconds(wall)} ({seconds(cpu)} of CPU), {run.peak_gb:.2f} GB at the peak")
