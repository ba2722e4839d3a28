"""The test for a missing constant, on simulated stays in a ward whose length the care decides."""

from functools import cache, partial

import numpy as np

import ulterior as ul
from benchmarks.coverage.steps import with_groups

N_STATES, HOME, DEAD = 10, 8, 9
NAMES = ("survival", "treatment", "severity")
TRUE = np.array([3.0, -0.7, -0.8])


@cache
def ward(constant, discount=0.97, horizon=None):
    """Return the MDP, its features, and the policy when each step also earns `constant`."""
    rng = np.random.default_rng(0)
    moves = rng.dirichlet(np.ones(HOME), (N_STATES, 2))
    ends = rng.uniform(0.02, [[0.08, 0.08], [0.3, 0.15]], (N_STATES, 2, 2))
    moves = np.concatenate([moves * (1 - ends.sum(axis=2, keepdims=True)), ends], axis=2)
    staying = np.arange(N_STATES) < HOME
    features = np.zeros((N_STATES, 2, 3))
    features[HOME, :, 0], features[staying, 1, 1] = 1, 1
    features[staying, :, 2] = np.linspace(0, 1, HOME)[:, None]
    timing = {"discount": discount, "horizon": horizon}
    mdp = ul.MDP(moves, **timing, start=staying / HOME, terminal=[HOME, DEAD])
    rewards = features @ TRUE + constant * staying[:, None]
    return mdp, features, ul.soft_value_iteration(mdp.replace(rewards=rewards)).policy


def fitted(rng, truth=0.0, stays=1000, timing=(), counted=False, sample=None, **options):
    """Fit stays in which each step earns `truth`. `sample` makes what is fitted of the log."""
    mdp, features, policy = ward(truth, *timing)
    log = ul.simulate(mdp, policy, stays, steps=mdp.horizon or 500, seed=rng)
    log = log if sample is None else sample(log, rng)
    if counted:
        mdp = ul.count_mdp(log, discount=mdp.discount, horizon=mdp.horizon, terminal=[HOME, DEAD])
    return ul.maxent_irl(mdp, features, log, names=NAMES, **options)


def surveyed(log, rng):
    """Stays that begin with treatment are a fifth as likely to be kept."""
    chances = np.where(log.actions[log.offsets[:-1]] == 1, 0.2, 1)
    kept = np.flatnonzero(rng.random(len(log)) < chances)
    log = log.select(kept)
    return log.replace(weights=1 / chances[kept][log.episode_of], weight_kind="sampling")


def copied(log, rng):
    """Each patient's stay is recorded three times."""
    patients = np.repeat(np.arange(len(log)), 3)
    return with_groups(log.select(patients), groups={"patient": patients})


def size(rng, **setting):
    return {"test of the constant rejects": fitted(rng, **setting).constant_test.rejects}


def trial(rng, **setting):
    found = fitted(rng, -1.0, **setting).constant_test
    return size(rng, **setting) | {"a constant of −1 is found": found.rejects}


SETTINGS = {
    "given": {},
    "given, discount 1": {"timing": (1.0,)},
    "given, horizon 20": {"timing": (1.0, 20)},
    "given, a penalty": {"l2": 20.0},
    "given, robust errors": {"errors": "robust"},
    "given, clusters": {"sample": copied, "cluster": "patient"},
    "given, sampling weights": {"sample": surveyed, "stays": 3000},
    "given, matching": {"estimator": "matching", "stays": 10_000},
    "counted": {"counted": True, "stays": 3000},
    "counted, horizon 20": {"counted": True, "stays": 3000, "timing": (1.0, 20)},
    "counted, clusters": {"counted": True, "stays": 3000, "sample": copied, "cluster": "patient"},
    "counted, sampling weights": {"counted": True, "sample": surveyed, "stays": 10_000},
}
TRIALS = {name: partial(trial, **setting) for name, setting in SETTINGS.items()}
