"""Times QuantEcon's three methods on a saved model. Runs in QuantEcon's own environment."""

import json
import multiprocessing
import sys
from functools import partial
from pathlib import Path

import numpy as np
from quantecon.markov import DiscreteDP
from scipy import sparse

from benchmarks.harness import best_time

TOL = 1e-6


def load(folder: Path, discount: float) -> DiscreteDP:
    rewards = np.load(folder / "rewards.npy")
    if (folder / "transitions.npy").exists():
        return DiscreteDP(rewards, np.load(folder / "transitions.npy"), discount)
    available = np.isfinite(rewards)
    rows = sparse.csr_matrix(sparse.load_npz(folder / "transitions.npz"))[available.ravel()]
    return DiscreteDP(rewards[available], rows, discount, *np.nonzero(available))


def in_time(work, limit: float) -> bool:
    """Return whether `work` finishes within `limit` seconds, in a copy of this process."""
    trial = multiprocessing.get_context("fork").Process(target=work)
    trial.start()
    trial.join(limit)
    late = trial.is_alive()
    trial.kill()
    trial.join()
    return not late


def main(folder: Path, discount: float, methods: list[str]) -> None:
    problem = load(folder, discount)
    problem.solve("modified_policy_iteration", max_iter=2)  # Compiles what all three share.
    best = {"seconds": np.inf}
    for method in methods:
        # Its values are within half of epsilon.
        solve = partial(problem.solve, method, epsilon=2 * TOL, max_iter=10**6)
        # Its policy iteration may never stop on ties, or fill memory with its factors.
        if best["seconds"] < np.inf and not in_time(solve, 1.5 * best["seconds"] + 0.1):
            continue
        once, _ = best_time(solve, 1, warm=False)
        seconds, result = best_time(solve, int(np.clip(0.5 / once, 1, 200)), warm=False)
        if (seconds := min(once, seconds)) < best["seconds"]:
            best = {"seconds": seconds, "method": method}
            np.save(folder / "values.npy", result.v)
    print(json.dumps(best))


if __name__ == "__main__":
    main(Path(sys.argv[1]), float(sys.argv[2]), sys.argv[3:])
