"""Whole fits, with standard errors, from arrays in memory unless a case says so."""

import json
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
from scipy import sparse

import ulterior as ul
from benchmarks.harness import (
    best_time,
    compare,
    real_data,
    run_cases,
    run_process,
    seconds,
)
from benchmarks.irl.baseline import PlainMatching, plain_fit
from benchmarks.irl.counted import counted
from benchmarks.irl.peers import against_peer
from benchmarks.irl.workloads import simulated
from ulterior.imitate.maxent.decisions import Decisions
from ulterior.imitate.maxent.objective import RewardObjective, WeightObjective

COMMAND = Path(sys.executable).with_name("ulterior")
SCALE = [sys.executable, "-m", "benchmarks.irl.scale"]


def fit(work, estimator="matching"):
    mdp, shown = ul.MDP(work.transitions, horizon=work.horizon), ul.Demonstrations(*work[-2:])
    return ul.maxent_irl(mdp, work.features, shown, estimator=estimator)


def econirl():
    ours, found = best_time(partial(fit, simulated(32)), 10)
    against_peer("Whole fit, 32 × 32", ours, found, "econirl_mce", 2, 100)


def imitation():
    ours, found = best_time(partial(fit, simulated(32)), 10)
    against_peer("Whole fit, 32 × 32", ours, found, "imitation_mce", 1, 100)


def against_plain(n, n_features):
    work, repeats = simulated(n, n_features), 5 if n <= 32 else 2 if n * n_features <= 1024 else 1
    fit(simulated(8))
    ours, found = best_time(partial(fit, work), 2 * repeats + 1, warm=False)
    theirs, (weights, _) = best_time(partial(plain_fit, work), repeats, warm=False)
    assert np.abs(PlainMatching(work)(found.weights)[1]).max() < 1e-6
    assert np.abs(weights - found.weights).max() < 1e-5
    compare(f"Whole fit, {n} × {n}, {n_features} features", ours, "plain NumPy", theirs, 4)
    likelihood, _ = best_time(partial(fit, work, "likelihood"), repeats, warm=False)
    print(f"  by the likelihood: {seconds(likelihood)}")


def grids():
    for n, n_features in [(32, 8), (64, 8), (128, 8), (32, 64), (64, 64)]:
        against_plain(n, n_features)


def large_grids():
    for n, n_features in [(256, 8), (128, 64)]:
        against_plain(n, n_features)


def one_pass():
    work = simulated(128)
    mdp = ul.MDP(work.transitions, horizon=work.horizon)
    rewards = RewardObjective(Decisions.of(mdp, ul.Demonstrations(*work[-2:])), "matching")
    objective = WeightObjective(rewards, ul.Features.of(work.features, mdp.pairs))
    ours, gradient = best_time(lambda: objective.at(work.weights).gradient, 10)
    theirs, (_, plain) = best_time(partial(PlainMatching(work), work.weights))
    np.testing.assert_allclose(-gradient / len(work.states), plain, atol=1e-8)
    compare("One backward and forward pass, 128 × 128", ours, "plain NumPy", theirs, 2)


def tables(folder):
    return {name: f"{folder}/{name}.csv" for name in ("transitions", "features")}


def fit_command(folder, *options):
    named = [part for name, path in tables(folder).items() for part in (f"--{name}", path)]
    return [COMMAND, "fit", f"{folder}/steps.csv", *named, *options, "--json"]


def buses():
    if (data := real_data()) is None:
        return
    read = ul.fit_tables(data / "rust_bus/steps.csv", discount=0.9999, **tables(data / "rust_bus"))
    moves = read.mdp.pair_transitions.toarray().reshape(90, 2, 90)
    features, episodes = read.features.matrix.reshape(90, 2, 2), list(read.demonstrations)

    def from_arrays():
        shown = ul.Demonstrations(*zip(*episodes, strict=True))
        return ul.maxent_irl(ul.MDP(moves, discount=0.9999), features, shown)

    ours, found = best_time(from_arrays, 20)
    against_peer("Rust's buses from arrays", ours, found, "econirl_nfxp", 2, 100)


def command():
    if (data := real_data()) is None:
        return
    with tempfile.TemporaryDirectory() as cache:
        arguments = fit_command(data / "rust_bus", "--discount", 0.9999)
        first, *later = (run_process(arguments, {"NUMBA_CACHE_DIR": cache}) for _ in range(5))
    assert abs(json.loads(first.output)["log_likelihood"] + 300.2502) < 1e-4
    warm = seconds(min(run.seconds for run in later))
    print(
        f"`ulterior fit` on Rust's buses: {warm} (target 1.5 s); first {first.seconds:.1f} s (15 s)"
    )


def long_log():
    with tempfile.TemporaryDirectory() as folder:
        true = run_process([*SCALE, "prepare_log", folder]).json
        run = run_process(fit_command(folder, "--discount", 0.95))
    found = json.loads(run.output)
    weights, errors = (np.array(list(found[key].values())) for key in ("weights", "std_errors"))
    assert (np.abs(weights - true) < 4 * errors).all()
    print(f"20 million rows of CSV: {run.seconds:.1f} s (target 15 s), {run.peak_gb:.2f} GB (2 GB)")


def million_state_report():
    n = 1000 * 1000
    ahead = np.column_stack([np.arange(n) - 1, np.arange(n) + 1000]).ravel() % n
    mdp = ul.MDP(sparse.csr_array((np.ones(2 * n), ahead, np.arange(2 * n + 1))), horizon=10)
    shown = ul.simulate(mdp, np.full((n, 2), 0.5), 10_000, seed=0)
    with tempfile.TemporaryDirectory() as folder:
        saved, page = Path(folder, "fit"), Path(folder, "page.html")
        ul.maxent_irl(mdp, np.random.default_rng(0).random((n, 3)), shown).save(saved)
        run = run_process([COMMAND, "report", saved, "--grid", "1000x1000", "--out", page])
        size = page.stat().st_size / 1e6
    print(f"Report on 1,000,000 states: {seconds(run.seconds)}, {size:.1f} MB (target 5 MB)")


def million_states():
    with tempfile.NamedTemporaryFile(suffix=".npz") as file:
        run_process([*SCALE, "prepare_million", file.name])
        run = run_process([*SCALE, "fit_million", file.name])
    assert run.json["z"] < 4
    print(
        f"1,000,000 states, horizon 200: {run.json['seconds']:.0f} s (target 300 s), "
        f"{run.peak_gb:.2f} GB (3 GB), {run.json['steps']} steps"
    )


run_cases(
    [
        grids,
        large_grids,
        one_pass,
        econirl,
        imitation,
        buses,
        counted,
        command,
        long_log,
        million_states,
        million_state_report,
    ]
)
