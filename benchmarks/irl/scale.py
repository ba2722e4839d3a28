"""The large jobs, each of which the suite runs as a process of its own to measure its memory."""

import json
import sys
import time

import numpy as np

import ulterior as ul
from benchmarks.irl.workloads import Workload, grid, simulated


def prepare_million(path):
    np.savez(path, **simulated(1000, horizon=200)._replace(transitions=0)._asdict())


def fit_million(path):
    work, transitions = Workload(**np.load(path)), grid(1000)
    started = time.perf_counter()
    mdp = ul.MDP(transitions, horizon=int(work.horizon))
    del transitions
    fit = ul.maxent_irl(mdp, work.features, ul.Demonstrations(work.states, work.actions))
    seconds, distances = (
        time.perf_counter() - started,
        (fit.weights - work.weights) / fit.std_errors,
    )
    print(json.dumps({"seconds": seconds, "steps": fit.iterations, "z": np.abs(distances).max()}))


def prepare_log(folder):
    work = simulated(32, episodes=1)
    mdp = ul.MDP(work.transitions, work.features @ work.weights, discount=0.95)
    log = ul.simulate(mdp, ul.soft_value_iteration(mdp).policy, 200_000, steps=100, seed=0)
    columns = {"episode": log.episode_of, "step": log.steps, "state": log.states}
    ul.io.write_table(columns | {"action": log.actions}, f"{folder}/steps.csv")
    ul.io.write_transitions(mdp, f"{folder}/transitions.csv")
    ul.io.write_features(ul.Features.of(work.features, mdp.pairs), f"{folder}/features.csv")
    print(json.dumps(work.weights.tolist()))


if __name__ == "__main__":
    globals()[sys.argv[1]](sys.argv[2])
