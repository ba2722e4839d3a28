"""Live decisions and the simulator, beside SMPyBandits and Vowpal Wabbit."""

import math
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.datasets import load_digits

import ulterior as ul
from benchmarks.bandits import workloads
from benchmarks.bandits.workloads import HORIZON, LIVE_ROUNDS, MEANS, N_SEEDS
from benchmarks.harness import best_time, compare, peer_python, run_cases, run_process, seconds


def ask_peer(case: str, *arguments: Any) -> dict[str, float]:
    python = peer_python("bandits", "3.11", ["smpybandits", "scipy<1.14", "vowpalwabbit"])
    return run_process([python, "-m", "benchmarks.bandits.peer", case, *arguments]).json


def live() -> None:
    payouts = workloads.payouts()

    def play() -> float:
        bandit, total = ul.UCB(len(MEANS), horizon=LIVE_ROUNDS, seed=0), 0.0
        for rewards in payouts:
            arm = bandit.choose()
            bandit.update(arm, rewards[arm])
            total += rewards[arm]
        return total / len(payouts)

    def play_in_numpy() -> float:
        """The formula alone: no checks, lock, late rewards or fair ties."""
        level = math.log(len(MEANS) * LIVE_ROUNDS / 0.05)
        pulls, totals, total = np.full(len(MEANS), 1e-9), np.zeros(len(MEANS)), 0.0
        for rewards in payouts:
            arm = (totals / pulls + np.sqrt(level / pulls)).argmax()
            pulls[arm] += 1
            totals[arm] += rewards[arm]
            total += rewards[arm]
        return total / len(payouts)

    (ours, reward), (bare, its_reward) = best_time(play, 15), best_time(play_in_numpy, 15)
    work = f"UCB, {LIVE_ROUNDS:,} live rounds"
    compare(work, ours, "a bare NumPy loop", bare, target=2)
    print(f"  mean reward {reward:.3f}; NumPy {its_reward:.3f}")
    peer = ask_peer("smpybandits_live")
    compare(work, ours, "SMPyBandits", peer["seconds"], target=4)
    print(f"  mean reward {reward:.3f}; SMPyBandits {peer['reward']:.3f}")


def simulator() -> None:
    bandit = ul.UCB(len(MEANS), horizon=HORIZON)
    ours, result = best_time(
        lambda: ul.bandits.simulate(bandit, MEANS, HORIZON, n_seeds=N_SEEDS, seed=0)
    )
    peer = ask_peer("smpybandits_simulator")
    work = f"Simulating UCB, {N_SEEDS} seeds × {HORIZON:,} rounds"
    compare(work, ours, "SMPyBandits", peer["seconds"], target=200)
    print(f"  regret {result['UCB'].mean[-1]:.0f}; SMPyBandits {peer['regret']:.0f}")


def digits() -> None:
    images, classes = load_digits(return_X_y=True)
    images, answers = images / 16, classes.tolist()
    with tempfile.TemporaryDirectory() as folder:
        np.savez(path := Path(folder) / "digits.npz", images=images, classes=classes)
        peer = ask_peer("vowpal_wabbit_digits", path)

    def play(kind: Any, seed: int) -> float:
        bandit, order, total = kind(10, seed=seed), workloads.passes(len(answers), seed), 0
        for row in order:
            arm = bandit.choose(images[row])
            reward = arm == answers[row]
            bandit.update(arm, reward)
            total += reward
        return total / len(order)

    for kind, wanted in (ul.bandits.EpsilonGreedy, peer["reward"]), (ul.bandits.LinUCB, 0.90):
        ours, reward = workloads.over_shuffles(partial(play, kind))
        compare(f"Digits, {kind.__name__}", ours, "Vowpal Wabbit", peer["seconds"], target=2)
        print(
            f"  mean reward {reward:.3f}; Vowpal Wabbit {peer['reward']:.3f} "
            f"(target {wanted:.3f}: {'met' if reward >= wanted else 'MISSED'})"
        )


def large_log() -> None:
    """The commands on a simulated log of a million decisions, 20 arms and 10 features."""
    rng = np.random.default_rng(0)
    contexts, actions = rng.normal(size=(1_000_000, 10)), rng.integers(20, size=1_000_000)
    logits = np.einsum("nd,nd->n", contexts, rng.normal(size=(20, 10))[actions]) / 3 - 2
    rewards = rng.logistic(size=len(logits)) < logits
    log = ul.bandits.Log.of(actions, rewards, np.full(len(actions), 1 / 20), contexts)
    context = ",".join(f"x{n}" for n in range(10))
    with tempfile.TemporaryDirectory() as folder:
        table, policy = Path(folder) / "log.parquet", Path(folder) / "policy.ul"
        ul.io.write_bandit_log(log, table)
        for command in (
            ["learn", table, "--context", context, "--out", policy],
            ["evaluate", table, "--context", context, "--policy", "uniform"],
        ):
            run = run_process([sys.executable, "-m", "ulterior", "bandit", *command])
            print(f"bandit {command[0]}, 1M rows: {seconds(run.seconds)}, {run.peak_gb:.2f} GB")


def first_call() -> None:
    """A whole process that makes one decision, with an empty and then a filled Numba cache."""
    script = "import ulterior as ul; b = ul.UCB(3); b.update(b.choose(), 1)"
    with tempfile.TemporaryDirectory() as cache:
        for state in "compiling", "cached":
            run = run_process([sys.executable, "-c", script], {"NUMBA_CACHE_DIR": cache})
            print(f"First UCB decision, {state}: {seconds(run.seconds)}")


run_cases([live, simulator, digits, large_log, first_call])
