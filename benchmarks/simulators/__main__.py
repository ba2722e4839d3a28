"""Inverse RL from one demonstration, without its actions, under one set of defaults.

Seed k is shown episode k. Some cases need `pip install mujoco imageio box2d pygame-ce`.
"""

import time
from collections.abc import Callable, Iterable
from functools import partial
from statistics import median
from typing import Any

import ulterior as ul
from benchmarks.harness import compare, peer_python, real_data, run_cases, run_process
from benchmarks.simulators import tasks
from benchmarks.simulators.tasks import ENDLESS, expert_of, mean_return, random_return, score

SEEDS, GAIL_SEEDS, GOOD = range(5), 3, 0.9


def timed(work: Callable[[], Any]) -> tuple[Any, float]:
    began = time.perf_counter()
    return work(), time.perf_counter() - began


def show(title: str, values: Iterable[float], form: str = ".2f") -> None:
    print(f"  {title}: {', '.join(format(value, form) for value in values)}", flush=True)


def fit(env_id: str, seed: int, steps: int | None = None) -> tuple[Any, float]:
    shown = expert_of(env_id).observations(seed)
    return timed(partial(ul.imitate.sampled_irl, env_id, shown, steps=steps, seed=seed))


def imitate(env_id: str, steps: int | None, fresh_steps: int, transfer: bool = True) -> list[float]:
    """Fit each seed, and train afresh on its reward. Return the seconds that the fits took."""
    print(
        f"{env_id}: expert {expert_of(env_id).mean_return:.0f}, random {random_return(env_id):.0f}"
    )
    fit(env_id, 0, 1)  # Compiles.
    fits, seconds = zip(*(fit(env_id, seed, steps) for seed in SEEDS), strict=True)
    show("score", (score(env_id, each.policy) for each in fits))
    show("steps", (each.steps for each in fits), ",")
    show("seconds", seconds, ".1f")

    def afresh(env: str, seed: int, reward: Any) -> Any:
        return ul.learn.train(env, reward=reward, steps=fresh_steps, seed=100 + seed).policy

    rewards = [(seed, each.reward) for seed, each in enumerate(fits)]
    show(f"fresh, in {fresh_steps:,} steps", (score(env_id, afresh(env_id, *r)) for r in rewards))
    if transfer:
        twin = f"Changed{env_id}"
        true = [mean_return(twin, afresh(twin, seed, None)) for seed in SEEDS]
        show("changed: returns on the true reward", true, ".0f")
        show(
            "changed: of their median",
            (score(twin, afresh(twin, *r), median(true)) for r in rewards),
        )
    return list(seconds)


def seconds_to_good(env_id: str, seed: int) -> float:
    """Return the time of the shortest fit that is good, as GAIL too is stopped by an oracle."""
    for steps in range(16_384, 700_000, 16_384):
        found, seconds = fit(env_id, seed, steps)
        if score(env_id, found.policy) >= GOOD:
            return seconds
    return float("inf")


def beside_gail(env_id: str, peer_id: str, target: float) -> None:
    alone = imitate(env_id, None, 100_000)
    ours = [seconds_to_good(env_id, seed) for seed in SEEDS]
    show("seconds to 0.9", ours)
    low, high = random_return(env_id), expert_of(env_id).mean_return
    packages = ["imitation==1.0.1", "seals", "setuptools<80"]
    python = peer_python("imitation", "3.11", ["torch==2.13.0"], packages)
    path = f"{real_data()}/demonstrations/{tasks.FILES[env_id]}.npz"
    command = [python, "-W", "ignore", "-m", "benchmarks.simulators.peer_gail", peer_id, path]
    runs = run_process(
        [*command, low + GOOD * (high - low), GAIL_SEEDS], {"TQDM_DISABLE": "1"}
    ).json
    print(f"  GAIL: {runs}")
    theirs = median(run["seconds"] for run in runs)
    compare("  To 0.9", median(ours), "GAIL", theirs, target)
    compare("  Until it stops by itself", median(alone), "GAIL to 0.9", theirs)


def pendulum() -> None:
    beside_gail("Pendulum-v1", "Pendulum-v1", 20)


def cartpole() -> None:
    beside_gail(ENDLESS, "seals/CartPole-v0", 10)


def cheetah() -> None:
    imitate("HalfCheetah-v5", 590_000, 400_000)


def hopper() -> None:
    imitate("Hopper-v5", None, 1_000_000)


def held_out() -> None:
    """Two environments on which nothing was tuned."""
    imitate("Acrobot-v1", None, 100_000, transfer=False)
    imitate("InvertedDoublePendulum-v5", None, 300_000, transfer=False)


def training() -> None:
    """The defaults of `train`, judged by fresh episodes of the policy as it draws."""
    budgets = {ENDLESS: 100_000, "LunarLander-v3": 300_000, "HalfCheetah-v5": 390_000}
    for env_id, steps in (budgets | {"Taxi-v4": 100_000}).items():
        runs = [timed(partial(ul.learn.train, env_id, steps=steps, seed=seed)) for seed in SEEDS]
        count = 5000 if env_id == "Taxi-v4" else 30
        seen = [ul.learn.evaluate(env_id, run.policy, count, seed=10**6) for run, _ in runs]
        print(f"train, {env_id}, {steps:,} steps")
        show("return", (each.mean for each in seen), ".0f")
        show("seconds", (seconds for _, seconds in runs), ".1f")
        if env_id == "Taxi-v4":
            show("undelivered, of 5,000", ((each.lengths == 200).sum() for each in seen), "d")


def training_hopper() -> None:
    """The time until `train` confirms 2,500, within about five minutes' steps."""
    for seed in SEEDS:
        limits = {"steps": 5_500_000, "target_return": 2500, "seed": seed}
        run, seconds = timed(partial(ul.learn.train, "Hopper-v5", **limits))
        seen = ul.learn.evaluate("Hopper-v5", run.policy, 30, seed=10**6).mean
        print(f"train, Hopper-v5: {seen:.0f} in {run.steps:,} steps, {seconds:.0f} s", flush=True)


run_cases([pendulum, cartpole, cheetah, hopper, held_out, training, training_hopper])
