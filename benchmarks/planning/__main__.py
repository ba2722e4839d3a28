"""`ulterior.solve`, with no method named, beside the best of QuantEcon's three."""

import sys
import tempfile
from pathlib import Path

import numpy as np
from scipy import sparse

import ulterior as ul
from benchmarks.harness import best_time, compare, peer_python, run_cases, run_process, seconds
from benchmarks.planning import models

TOL = 1e-6
METHODS = ("modified_policy_iteration", "policy_iteration", "value_iteration")


def time_quantecon(model: models.Model, methods: list[str]) -> tuple[dict, np.ndarray]:
    python = peer_python("quantecon", "3.12", ["quantecon"])
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        np.save(folder / "rewards.npy", model.rewards)
        if sparse.issparse(model.transitions):
            sparse.save_npz(folder / "transitions.npz", model.transitions, compressed=False)
        else:
            np.save(folder / "transitions.npy", model.transitions)
        command = [python, "-m", "benchmarks.planning.peer", folder, model.discount, *methods]
        return run_process(command).json, np.load(folder / "values.npy")


def side_by_side(name: str, model: models.Model, target: float = 2, first: int = 0) -> None:
    """Time both. QuantEcon starts with `METHODS[first]`, and drops the others once they lag."""

    def build() -> ul.MDP:
        return ul.MDP(model.transitions, model.rewards, discount=model.discount)

    building, mdp = best_time(build, 2)
    once, _ = best_time(lambda: ul.solve(mdp, TOL), 1)
    ours, found = best_time(lambda: ul.solve(mdp, TOL), int(np.clip(0.5 / once, 2, 200)))
    peer, values = time_quantecon(model, [*METHODS[first:], *METHODS[:first]])
    gap = np.abs(values - found.values).max()
    assert found.error_bound <= TOL
    assert gap <= 2 * TOL, gap
    compare(name, ours, f"QuantEcon's {peer['method']}", peer["seconds"], target)
    print(
        f"    MDP built in {seconds(building)}; {found.method}; "
        f"error bound {found.error_bound:.1e}; the answers differ by {gap:.1e}"
    )


def garnet() -> None:
    side_by_side("Garnet", models.garnet())


def grid() -> None:
    side_by_side("Grid", models.grid(), target=5, first=2)


def shuffled_grid() -> None:
    side_by_side("Grid, shuffled", models.shuffled(models.grid()), target=5, first=2)


def dense() -> None:
    side_by_side("Dense", models.dense())


def taxi() -> None:
    side_by_side("Taxi", models.taxi())


def queue() -> None:
    side_by_side("Tandem queue", models.queue(), first=1)


def inventory() -> None:
    side_by_side("Inventory", models.inventory())


def growth() -> None:
    side_by_side("Optimal growth", models.growth())


def replacement() -> None:
    side_by_side("Machine replacement", models.replacement(), first=1)


def ten_million() -> None:
    run = run_process([sys.executable, "-m", "benchmarks.planning.scale"])
    verdict = "met" if run.peak_gb < 6 else "MISSED"
    print(f"{run.output.strip()}; peak {run.peak_gb:.2f} GB (target 6 GB: {verdict})")


run_cases(
    [garnet, grid, shuffled_grid, dense, taxi, queue, inventory, growth, replacement, ten_million]
)
