"""Awkward models. Each takes a size, and returns an MDP, its features and the episodes to draw."""

from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

import ulterior as ul


class Shape(NamedTuple):
    mdp: ul.MDP
    features: Any
    episodes: int
    steps: int


def _shape(
    successors: Any, episodes: int, steps: int, n_features: int = 3, **options: Any
) -> Shape:
    """`successors` is (S, A, K), all equally likely; or a sparse matrix."""
    if not sparse.issparse(moves := successors):
        n_states, n_actions, width = successors.shape
        starts = np.arange(0, successors.size + 1, width)
        rows = np.full(successors.size, 1 / width), successors.ravel(), starts
        moves = sparse.csr_array(rows, (n_states * n_actions, n_states))
    rng, n_states = np.random.default_rng(0), moves.shape[1]
    features = rng.normal(size=(n_states, moves.shape[0] // n_states, n_features))
    rewards = features @ rng.normal(size=n_features) / np.sqrt(n_features)
    return Shape(ul.MDP(moves, rewards, **{"discount": 0.95} | options), features, episodes, steps)


def _random(n_states: int) -> Any:
    return np.random.default_rng(1).integers(n_states, size=(n_states, 3, 3))


def tiny(size: float) -> Shape:
    return _shape(_random(max(round(10 * size), 3)), round(200 * size), 10)


def actions(size: float) -> Shape:
    """One state with 10,000 actions."""
    return _shape(np.zeros((1, round(10_000 * size), 1), int), round(1000 * size), 10)


def chain(size: float) -> Shape:
    """30,000 states in a row."""
    states = np.arange(round(30_000 * size))[:, None, None]
    ahead = np.clip(states + np.array([[-1, 0], [0, 1]]), 0, len(states) - 1)
    return _shape(ahead, round(1000 * size), 30, discount=0.999)


def hub(size: float) -> Shape:
    """One state leads to 100,000 others, which return or stay."""
    n = round(100_000 * size)
    spokes = np.column_stack([np.zeros(n, int), np.arange(1, n + 1)]).ravel()
    columns = np.r_[np.arange(1, n + 1), 0, spokes]
    starts = np.r_[0, np.arange(n, 3 * n + 2)]
    chances = np.r_[np.full(n, 1 / n), np.ones(2 * n + 1)]
    return _shape(sparse.csr_array((chances, columns, starts)), round(1000 * size), 30)


def features(size: float) -> Shape:
    """500 features."""
    return _shape(_random(max(round(500 * size), 500)), round(1000 * size), 30, n_features=500)


def horizon(size: float) -> Shape:
    """A horizon of 10,000."""
    return _shape(_random(30), 10, round(10_000 * size), horizon=round(10_000 * size), discount=1)


def labels(size: float) -> Shape:
    """30,000 states with text labels, and successors that lie far apart."""
    names = [f"zone {at:x}" for at in range(round(30_000 * size))]
    return _shape(
        _random(len(names)), round(1000 * size), 30, states=names, actions=["a", "b", "c"]
    )


def episodes(size: float) -> Shape:
    """A million episodes of two steps."""
    return _shape(_random(50), round(1_000_000 * size), 2)


SHAPES = [tiny, actions, chain, hub, features, horizon, labels, episodes]
