"""Small models, and slow but obvious mathematics to check the fast code against."""

import numpy as np
from hypothesis import strategies as st

import ulterior as ul
from ulterior.plan import equations


def grid(n, slip=0.2):
    """Transitions (S, 4, S) of an n × n grid, where a move is random with probability `slip`."""
    moves = np.zeros((n * n, 4, n * n))
    for state in range(n * n):
        row, column = divmod(state, n)
        for action, (down, right) in enumerate([(-1, 0), (1, 0), (0, -1), (0, 1)]):
            moves[
                state, action, np.clip(row + down, 0, n - 1) * n + np.clip(column + right, 0, n - 1)
            ] = 1
    return (1 - slip) * moves + slip * moves.mean(axis=1, keepdims=True)


def expert(mdp, features, weights):
    """The soft-optimal policy for r = weights · features."""
    return ul.soft_value_iteration(mdp.replace(rewards=np.asarray(features) @ weights)).policy


@st.composite
def small_worlds(draw, horizons=(1, 2, 3, 4)):
    """(transitions, rewards, discount, horizon, terminal, start), with some actions unavailable."""
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    n_states, n_actions = draw(st.integers(2, 4)), draw(st.integers(1, 3))
    transitions = rng.random((n_states, n_actions, n_states)) ** 2
    transitions *= rng.random(transitions.shape) < 0.6
    transitions[..., 0] += transitions.sum(axis=2) == 0
    transitions /= transitions.sum(axis=2, keepdims=True)
    rewards = rng.normal(size=(n_states, n_actions))
    rewards[:, 1:][rng.random((n_states, n_actions - 1)) < 0.2] = -np.inf
    terminal = np.arange(n_states) < draw(st.integers(0, n_states - 1))
    rewards[terminal] = rewards[terminal, :1]
    horizon = draw(st.sampled_from(horizons))
    discount = draw(st.sampled_from([0.0, 0.6, 0.95] + [1.0] * (horizon is not None)))
    return transitions, rewards, discount, horizon, terminal, rng.dirichlet(np.ones(n_states))


def mdp_of(world):
    transitions, rewards, discount, horizon, terminal, start = world
    return ul.MDP(
        transitions, rewards, discount=discount, horizon=horizon, terminal=terminal, start=start
    )


def trajectories(world, policy, state, time=0):
    """Every (probability, [(time, state, action), ...]) from `state`; a terminal action is None."""
    transitions, _, _, horizon, terminal, _ = world
    if time == horizon:
        yield 1.0, []
    elif terminal[state]:
        yield 1.0, [(time, state, None)]
    else:
        for action in np.flatnonzero(policy[time, state]):
            for ahead in np.flatnonzero(transitions[state, action]):
                chance = policy[time, state, action] * transitions[state, action, ahead]
                for rest, steps in trajectories(world, policy, ahead, time + 1):
                    yield chance * rest, [(time, state, action), *steps]


def log_policies(world, rewards):
    """log π (H, S, A) for these rewards, by `equations`. With no horizon, H is 1."""
    mdp = mdp_of(world).replace(rewards=rewards)
    _, policies = equations.soft_value_iteration(equations.arrays_of(mdp), mdp.horizon or 800)
    with np.errstate(divide="ignore"):
        return np.where(mdp.terminal[:, None], 0.0, np.log(policies[: mdp.horizon or 1]))


def differences(function, at, step=1e-5):
    """The derivative of `function` by central differences, with `at`'s axis first."""
    shifts = step * np.eye(len(at))
    return np.array([(function(at + h) - function(at - h)) / (2 * step) for h in shifts])
