"""Simulated models of several shapes, as plain arrays that both libraries accept."""

from typing import Any, NamedTuple

import numpy as np
from scipy import sparse, stats


class Model(NamedTuple):
    """Transitions (S, A, S) or sparse (S·A, S); rewards (S, A), −inf where unavailable."""

    transitions: Any
    rewards: np.ndarray
    discount: float


def _from_successors(successors, probabilities, rewards, discount) -> Model:
    """Build a model from arrays (S, A, K) of each pair's K successors and their probabilities."""
    n_states, n_actions, width = successors.shape
    probabilities = np.broadcast_to(probabilities, successors.shape).flatten()
    if not np.isfinite(rewards).all():
        probabilities *= np.repeat(np.isfinite(rewards), width)
    starts = np.arange(0, successors.size + 1, width, dtype=np.int32)
    columns = successors.astype(np.int32, copy=False).ravel()
    matrix = sparse.csr_array((probabilities, columns, starts), (n_states * n_actions, n_states))
    matrix.sum_duplicates()
    matrix.eliminate_zeros()
    return Model(matrix, rewards, discount)


def garnet(n_states=100_000, n_actions=8, n_successors=8) -> Model:
    """Random successors, probabilities and rewards."""
    rng = np.random.default_rng(0)
    successors = rng.integers(n_states, size=(n_states, n_actions, n_successors), dtype=np.int32)
    probabilities = rng.dirichlet(np.ones(n_successors), (n_states, n_actions))
    return _from_successors(successors, probabilities, rng.random((n_states, n_actions)), 0.99)


def grid(side=300) -> Model:
    """0.8 ahead and 0.1 to each side, −1 a step, and an absorbing goal in the last corner."""
    row, column = np.divmod(np.arange(side * side), side)
    moves = [
        np.clip(row + down, 0, side - 1) * side + np.clip(column + right, 0, side - 1)
        for down, right in [(-1, 0), (0, 1), (1, 0), (0, -1)]
    ]
    successors = np.transpose(moves)[:, (np.arange(4)[:, None] + [0, 1, 3]) % 4].copy()
    rewards = np.full((side * side, 4), -1.0)
    successors[-1], rewards[-1] = side * side - 1, 0
    return _from_successors(successors, [0.8, 0.1, 0.1], rewards, 0.999)


def shuffled(model: Model) -> Model:
    """The same sparse model with its states in random order."""
    n_states, n_actions = model.rewards.shape
    order = np.random.default_rng(0).permutation(n_states)
    rows = (order[:, None] * n_actions + np.arange(n_actions)).ravel()
    matrix = model.transitions[rows][:, order].sorted_indices()
    return Model(matrix, model.rewards[order], model.discount)


def dense(n_states=1000, n_actions=20) -> Model:
    """Every state can follow every pair."""
    rng = np.random.default_rng(0)
    transitions = rng.random((n_states, n_actions, n_states))
    transitions /= transitions.sum(axis=2, keepdims=True)
    return Model(transitions, rng.random((n_states, n_actions)), 0.95)


def taxi() -> Model:
    """Gymnasium's Taxi, with one more state in which finished episodes rest."""
    import gymnasium as gym

    table = gym.make("Taxi-v4").unwrapped.P
    rest = len(table)
    successors, rewards = np.full((rest + 1, 6, 1), rest), np.zeros((rest + 1, 6))
    for state, action in np.ndindex(rest, 6):
        [(_, reached, rewards[state, action], ended)] = table[state][action]
        successors[state, action] = rest if ended else reached
    return _from_successors(successors, 1.0, rewards, 0.99)


def queue(buffer=100) -> Model:
    """Two queues in tandem. Each server picks a rate; waiting and effort both cost."""
    size = buffer + 1
    state = np.arange(size * size)
    first, second = np.divmod(state, size)
    arrives = np.where(first < buffer, state + size, state)
    passes = np.where((first > 0) & (second < buffer), state - size + 1, state)
    leaves = np.where(second > 0, state - 1, state)
    successors = np.repeat(np.stack([arrives, passes, leaves, state], axis=1)[:, None], 9, axis=1)
    rates = np.array([(0.3, a, b) for a in (0.15, 0.25, 0.35) for b in (0.15, 0.25, 0.35)])
    probabilities = np.column_stack([rates, np.maximum(1 - rates.sum(axis=1), 0)])
    costs = (first + 2 * second)[:, None] / 10 + 30 * (rates[:, 1:] ** 2).sum(axis=1)
    return _from_successors(successors, probabilities, -costs, 0.999)


def inventory(capacity=400, most_ordered=100) -> Model:
    """Poisson demand, lost sales, and a fixed cost for each order."""
    demand = np.arange(50)
    chances = stats.poisson.pmf(demand, 20) / stats.poisson.cdf(demand[-1], 20)
    order = np.arange(most_ordered + 1)
    stock = np.arange(capacity + 1)[:, None] + order
    sold = np.minimum(stock[..., None], demand)
    rewards = 5 * sold @ chances - 2 * order - 30 * (order > 0) - 0.1 * stock
    left = np.minimum(stock[..., None] - sold, capacity)
    return _from_successors(left, chances, np.where(stock <= capacity, rewards, -np.inf), 0.98)


def growth(n_points=1000) -> Model:
    """Optimal growth with log utility: the action is next period's capital."""
    capital = np.linspace(1e-6, 2, n_points)
    eaten = capital[:, None] ** 0.65 - capital
    rewards = np.log(eaten, out=np.full(eaten.shape, -np.inf), where=eaten > 0)
    successors = np.tile(np.arange(n_points)[:, None], (n_points, 1, 1))
    return _from_successors(successors, 1.0, rewards, 0.95)


def replacement(n_levels=5000) -> Model:
    """A machine wears by a random amount, costs more to run as it does, and can be replaced."""
    wear = np.arange(n_levels)
    start = np.stack([wear, np.zeros_like(wear)], axis=1)
    successors = np.minimum(start[..., None] + np.arange(5), n_levels - 1)
    costs = 0.002 * start + [0, 300]
    return _from_successors(successors, [0.2, 0.35, 0.25, 0.15, 0.05], -costs, 0.9995)
