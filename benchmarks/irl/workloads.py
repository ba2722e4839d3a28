"""Simulated experts on slippery grids."""

from typing import NamedTuple

import numpy as np
from scipy import sparse

import ulterior as ul

SLIP = 0.2


class Workload(NamedTuple):
    transitions: sparse.csr_array
    horizon: int
    features: np.ndarray
    weights: np.ndarray
    states: np.ndarray  # (episodes, horizon + 1)
    actions: np.ndarray


def grid(n):
    """Transitions (S·4, S) of an n × n grid, where a move is random with probability `SLIP`."""
    row, column = np.divmod(np.arange(n * n, dtype=np.int32), n)
    steps = [(-1, 0), (1, 0), (0, -1), (0, 1)]
    ahead = np.stack([(row + r).clip(0, n - 1) * n + (column + c).clip(0, n - 1) for r, c in steps])
    chances = np.tile((SLIP / 4 + (1 - SLIP) * np.eye(4)).ravel(), n * n)
    offsets = np.arange(0, 16 * n * n + 1, 4, dtype=np.int32)
    return sparse.csr_array((chances, np.tile(ahead.T, 4).ravel(), offsets))


def simulated(n, n_features=8, horizon=None, episodes=500, seed=0):
    rng, horizon, transitions = np.random.default_rng(seed), horizon or 2 * n, grid(n)
    features = rng.normal(size=(n * n, n_features))
    weights = rng.normal(size=n_features) * 0.5 / np.sqrt(n_features)
    mdp = ul.MDP(transitions, features @ weights, horizon=horizon)
    shown = ul.simulate(mdp, ul.soft_value_iteration(mdp).policy, episodes, seed=rng)
    states, actions, ahead = (
        column.reshape(episodes, horizon)
        for column in (shown.states, shown.actions, shown.next_states)
    )
    return Workload(transitions, horizon, features, weights, np.c_[states, ahead[:, -1]], actions)
