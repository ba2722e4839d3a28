"""The inputs that both sides get."""

import time
from collections.abc import Callable

import numpy as np

MEANS = [0.05, 0.15, 0.25, 0.35, 0.45, 0.55, 0.65, 0.75, 0.85, 0.95]
LIVE_ROUNDS = 30_000
HORIZON, N_SEEDS = 10_000, 40
SHUFFLES = 5


def payouts() -> list[list[float]]:
    """Return what each Bernoulli arm would pay in each live round."""
    draws = np.random.default_rng(0).random((LIVE_ROUNDS, len(MEANS)))
    return (draws < MEANS).astype(float).tolist()


def passes(n_rows: int, seed: int) -> list[int]:
    """Return three shuffled passes over the rows."""
    rng = np.random.default_rng(seed)
    return np.concatenate([rng.permutation(n_rows) for _ in range(3)]).tolist()


def over_shuffles(play: Callable[[int], float]) -> tuple[float, float]:
    """Return the shortest time and the mean reward of `play(seed)` over several seeds."""
    times, rewards = [], []
    for seed in range(SHUFFLES):
        started = time.perf_counter()
        rewards.append(play(seed))
        times.append(time.perf_counter() - started)
    return min(times), float(np.mean(rewards))
