"""The peers' side, run in their own environment. Each case prints one line of JSON."""

import contextlib
import json
import os
import sys
import time

import numpy as np

from benchmarks.bandits import workloads
from benchmarks.harness import best_time


def smpybandits_live() -> dict[str, float]:
    from SMPyBandits.Policies import UCB

    payouts = workloads.payouts()

    def play() -> float:
        policy, total = UCB(len(workloads.MEANS)), 0.0
        policy.startGame()
        for rewards in payouts:
            arm = policy.choice()
            policy.getReward(arm, rewards[arm])
            total += rewards[arm]
        return total / len(payouts)

    seconds, reward = best_time(play, repeats=3)
    return {"seconds": seconds, "reward": reward}


def smpybandits_simulator() -> dict[str, float]:
    """Its best setting is a process for each core; starting them is left out of the timing."""
    from SMPyBandits.Arms import Bernoulli
    from SMPyBandits.Environment import Evaluator
    from SMPyBandits.Policies import UCB

    # It seeds its workers with NumPy's integers, which `random.seed` refuses from Python 3.11 on.
    randint = np.random.randint
    np.random.randint = lambda *args, **options: np.asarray(randint(*args, **options)).tolist()

    def simulate(horizon: int) -> tuple[float, float]:
        evaluator = Evaluator(
            {
                "horizon": horizon,
                "repetitions": workloads.N_SEEDS,
                "n_jobs": -1,
                "verbosity": 0,
                "environment": [{"arm_type": Bernoulli, "params": workloads.MEANS}],
                "policies": [{"archtype": UCB, "params": {}}],
            }
        )
        started = time.perf_counter()
        evaluator.startAllEnv()
        return time.perf_counter() - started, float(evaluator.getCumulatedRegret(0)[-1])

    simulate(100)
    seconds, regret = simulate(workloads.HORIZON)
    return {"seconds": seconds, "regret": regret}


def vowpal_wabbit_digits(path: str) -> dict[str, float]:
    """Each row's text is made beforehand, and parsed once for both predicting and learning."""
    import vowpalwabbit

    digits = np.load(path)
    classes = digits["classes"].tolist()
    shared = [
        "shared |U " + " ".join(f"{n}:{value:g}" for n, value in enumerate(row) if value)
        for row in digits["images"]
    ]
    actions = [f"|A arm{arm}" for arm in range(10)]

    def play(seed: int) -> float:
        learner = vowpalwabbit.Workspace("--cb_explore_adf -q UA --epsilon 0.1 --quiet")
        order, total = workloads.passes(len(classes), seed), 0
        draws = np.random.default_rng(seed).random(len(order)).tolist()
        for row, draw in zip(order, draws, strict=True):
            example = learner.parse([shared[row], *actions])
            arm, chance = _sample(learner.predict(example), draw)
            reward = arm == classes[row]
            example[arm + 1].set_label_string(f"0:{-reward}:{chance}")
            learner.learn(example)
            learner.finish_example(example)
            total += reward
        return total / len(order)

    seconds, reward = workloads.over_shuffles(play)
    return {"seconds": seconds, "reward": reward}


def _sample(chances: list[float], draw: float) -> tuple[int, float]:
    for arm, chance in enumerate(chances):
        if (draw := draw - chance) < 0:
            return arm, chance
    return len(chances) - 1, chances[-1]


if __name__ == "__main__":
    # SMPyBandits chats, and so do the processes that it starts.
    with os.fdopen(os.dup(1), "w") as answer:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        with contextlib.redirect_stderr(sys.stdout):
            json.dump(globals()[sys.argv[1]](*sys.argv[2:]), answer)
