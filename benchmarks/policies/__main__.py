"""Time to a target return beside Stable-Baselines3, and cloning and DAgger beside imitation."""

import sys
import time
from collections.abc import Callable
from functools import partial
from statistics import mean
from typing import Any

import ulterior as ul
from benchmarks.harness import compare, peer_python, run_cases, run_process, seconds
from benchmarks.policies import workloads
from benchmarks.policies.workloads import SEEDS, TARGETS

TORCH = ["torch==2.13.0"]
Runs = list[dict[str, Any]]


def ask_stable_baselines(name: str, env_id: str) -> Any:
    packages = ["stable-baselines3==2.9.2", "sb3-contrib"]
    python = peer_python("stable-baselines3", "3.11", TORCH, packages)
    return run_process([python, "-m", "benchmarks.policies.peer_gradients", name, env_id]).json


def ask_imitation(case: str) -> Runs:
    python = peer_python("imitation", "3.11", TORCH, ["imitation==1.0.1"])
    command = [python, "-W", "ignore", "-m", "benchmarks.policies.peer_imitation", case]
    return run_process(command, {"HF_DATASETS_DISABLE_PROGRESS_BARS": "1"}).json


def greedy_return(env_id: str, policy: Any, seed: int) -> float:
    return workloads.mean_return(env_id, partial(policy.act_batch, greedy=True), seed)


def solve(env_id: str, seed: int) -> dict[str, Any]:
    training, spent, reached, steps = None, 0.0, False, workloads.STEPS_BETWEEN_CHECKS
    while not reached and (training is None or training.steps < workloads.MOST_STEPS):
        began = time.perf_counter()
        if training is None:
            training = ul.learn.train(env_id, policy="neural", steps=steps, seed=seed)
        else:
            training = training.resume(steps=steps)
        spent += time.perf_counter() - began
        reached = greedy_return(env_id, training.policy, seed) >= TARGETS[env_id]
    return {"seconds": spent, "steps": training.steps, "reached": reached}


def start_up(env_id: str) -> tuple[float, float]:
    """Return the seconds that a new process spends on imports, and then on compiling."""
    script = (
        "from time import perf_counter as now; t0 = now(); import jax, ulterior as ul; "
        f"train = ul.learn.train; t1 = now(); train({env_id!r}, steps=1); t2 = now(); "
        f"train({env_id!r}, steps=1); print([t1 - t0, 2 * t2 - t1 - now()])"
    )
    return run_process([sys.executable, "-c", script]).json


def listed(runs: Runs, key: str) -> str:
    return ", ".join(
        f"{run[key]:,.0f}{'' if run.get('reached', 1) else ' (unsolved)'}" for run in runs
    )


def mean_seconds(runs: Runs) -> float:
    return mean(run["seconds"] for run in runs)


def race(env_id: str, peers: dict[str, str]) -> None:
    importing, compiling = start_up(env_id)
    ul.learn.train(env_id, steps=1)
    ours = [solve(env_id, seed) for seed in SEEDS]
    for name, title in peers.items():
        peer = ask_stable_baselines(name, env_id)
        compare(f"NPG, {env_id}", mean_seconds(ours), title, mean_seconds(peer["runs"]), target=2)
        print(f"  steps {listed(ours, 'steps')}; {title} {listed(peer['runs'], 'steps')}")
        print(
            f"  imports {seconds(importing)} and compiling {seconds(compiling)}; "
            f"{title} imports {seconds(peer['importing'])}"
        )


def cartpole() -> None:
    race("CartPole-v1", {"ppo": "tuned PPO", "trpo": "tuned TRPO", "trpo-plain": "default TRPO"})


def acrobot() -> None:
    race("Acrobot-v1", {"trpo": "tuned TRPO"})


def pendulum() -> None:
    race("Pendulum-v1", {"trpo": "tuned TRPO"})


def imitate(case: str, title: str, prepare: Callable[[int, int], Callable[[], Any]]) -> None:
    theirs, ours = ask_imitation(case), []
    prepare(99, 500)()
    for seed, peer in zip(SEEDS, theirs, strict=True):
        work, began = prepare(seed, peer["labels"]), time.perf_counter()
        policy, spent = work().policy, time.perf_counter() - began
        ours.append({"seconds": spent, "return": greedy_return("CartPole-v1", policy, seed)})
    compare(title, mean_seconds(ours), "imitation", mean_seconds(theirs), target=3)
    print(f"  labels {listed(theirs, 'labels')}")
    print(f"  returns {listed(ours, 'return')}; imitation {listed(theirs, 'return')}")


def cloning() -> None:
    def prepare(seed: int, _labels: int) -> Callable[[], Any]:
        return partial(ul.behavior_cloning, *workloads.demonstrations(seed), seed=seed)

    imitate("cloning", "Cloning 10 episodes", prepare)


def dagger() -> None:
    def prepare(seed: int, labels: int) -> Callable[[], Any]:
        return partial(ul.dagger, "CartPole-v1", workloads.balance, labels, seed=seed)

    imitate("dagger", "DAgger", prepare)


def reliability() -> None:
    """The defaults on five seeds, until fresh episodes of the drawing policy confirm the target."""
    cases = [("npg", env_id) for env_id in TARGETS]
    for algorithm, env_id in [
        *cases,
        ("reinforce", "CartPole-v1"),
        ("actor-critic", "CartPole-v1"),
    ]:
        train = partial(ul.learn.train, env_id, algorithm, target_return=TARGETS[env_id])
        runs = [train(seed=seed).as_json() for seed in range(5)]
        solved = sum(run["reached"] for run in runs)
        print(f"{algorithm}, {env_id}: {solved} of 5 seeds; steps {listed(runs, 'steps')}")


run_cases([cartpole, acrobot, pendulum, cloning, dagger, reliability])
