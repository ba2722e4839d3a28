"""Bandits and trainings that are saved midway, and how they go on.

To record both, run this with a release on the path and a new folder of `saved/` as its argument.
"""

import json
import sys
from pathlib import Path

import numpy as np

import ulterior as ul
from ulterior import bandits, learn

ARMS, OPTIONS = ["a", "b", "c"], {"reward_range": (-1, 3), "log": True, "seed": 1}


def play(bandit, rounds, rng):
    """Return each decision's arm and propensity. Every reward comes three rounds late."""
    decisions = []
    for context in rng.random((rounds, 2)):
        decisions.append(bandit.decide(context)[1:])
        if len(bandit.pending) > 3:
            bandit.credit(bandit.pending[0], 3.0 * rng.random() - (decisions[-1][0] != "b"))
    return decisions


def begun():
    made = {
        "ExploreThenCommit": bandits.ExploreThenCommit(ARMS, n_explore=15, **OPTIONS),
        "UCB": bandits.UCB(ARMS, horizon=500, delta=0.3, **OPTIONS),
        "KLUCB": bandits.KLUCB(ARMS, **OPTIONS),
        "ThompsonSampling": bandits.ThompsonSampling(ARMS, **OPTIONS),
        "LinUCB": bandits.LinUCB(ARMS, alpha=0.4, ridge=2.0, **OPTIONS),
        "EpsilonGreedy": bandits.EpsilonGreedy(ARMS, epsilon=0.3, **OPTIONS),
        "EpsilonGreedy-refitted": bandits.EpsilonGreedy(
            ARMS, epsilon=None, oracle=bandits.LinearOracle(), refit_every=7, **OPTIONS
        ),
        "ContextualExploreThenCommit": bandits.ContextualExploreThenCommit(
            ARMS, n_explore=30, **OPTIONS
        ),
    }
    for bandit in made.values():
        play(bandit, 20, rng := np.random.default_rng(2))
        bandit.add_arm("d")
        bandit.retire_arm("a")
        play(bandit, 15, rng)
    small = {"steps": 300, "batch_steps": 100, "seed": 1}
    for algorithm in ("reinforce", "actor-critic", "npg"):
        made[algorithm] = learn.train("CartPole-v1", algorithm, policy="linear", **small)
    made["npg-neural"] = learn.train("CartPole-v1", "npg", hidden=(3,), **small)
    return made


def continued(live):
    """Return what happens next, as {name: values}."""
    if isinstance(live, learn.Training):
        after = live.resume(steps=400)
        found = after.curve._asdict() | {"parameters": after.learner.parameters}
        found["kept_parameters"] = after.policy.parameters
    else:
        arms, propensities = zip(*play(live, 50, np.random.default_rng(3)), strict=True)
        log = live.log(pending=0)
        found = {"arms": arms, "propensities": propensities, "pending": live.pending}
        found |= {"logged_actions": log.actions, "means": live.table()["mean_reward"]}
        found["logged_sums"] = [log.rewards.sum(), log.propensities.sum(), log.contexts.sum()]
    return {name: np.asarray(values).tolist() for name, values in found.items()}


if __name__ == "__main__":
    (folder := Path(sys.argv[1])).mkdir()
    lines = []
    for name, live in begun().items():
        live.save(path := folder / f"{name}.ul")
        lines.append(f"{json.dumps(name)}: {json.dumps(continued(live))}")
        assert lines[-1].endswith(json.dumps(continued(ul.load(path))))
    (folder / "continued.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
    for lock in folder.glob(".*.lock"):
        lock.unlink()
