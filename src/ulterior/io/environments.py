"""Reads the model that a Gymnasium toy-text environment publishes as `P`."""

from typing import Any

import numpy as np

from ulterior.core.errors import InputError
from ulterior.core.types import Bools, Floats, Ints
from ulterior.learn.simulator import Recipe
from ulterior.model.assembly import rows_from_entries
from ulterior.model.batches import counting_from
from ulterior.model.mdp import MDP
from ulterior.model.pairs import END


def from_gymnasium(env: Any, *, discount: float | None = None, horizon: int | None = None) -> MDP:
    """Return the MDP of a toy-text environment, or of its id, such as "FrozenLake-v1".

    A state that is entered only by moves that end the episode is terminal. Any other move that
    ends it earns its reward and leads nowhere. The time limit is not part of the model: for that,
    give `horizon=env.spec.max_episode_steps`.

    Example:
        >>> from_gymnasium("FrozenLake-v1", discount=0.99)
        MDP(16 states, 4 actions, 128 transitions, discount=0.99)
    """
    inner: Any = (Recipe(env)() if isinstance(env, str) else env).unwrapped
    if not hasattr(inner, "P"):
        raise InputError(
            f"{type(inner).__name__} does not publish its transitions as `P`, as toy-text "
            "environments do. To learn from it by acting, use ulterior.learn."
        )
    seen, taken = inner.observation_space, inner.action_space
    labels = counting_from(seen.start, seen.n), counting_from(taken.start, taken.n)
    state, action, probability, ahead, reward, ends = _moves(inner.P)
    state, ahead = (values.astype(np.int64) - labels[0][0] for values in (state, ahead))
    start = getattr(inner, "initial_state_distrib", None)
    terminal = _terminal(state, ahead, ends > 0, start, len(labels[0]))
    rows = rows_from_entries(
        state,
        action.astype(np.int64) - labels[1][0],
        np.where((ends > 0) & ~terminal[ahead], END, ahead),
        probability,
        reward * ~terminal[state],
        labels,
    )
    return MDP.from_rows(rows, discount=discount, horizon=horizon, start=start, terminal=terminal)


def _moves(model: Any) -> Floats:
    """Return the columns state, action, probability, next state, reward and terminated."""
    return np.array(
        [
            (state, action, *move)
            for state, choices in _items(model)
            for action, moves in _items(choices)
            for move in moves
            if move[0] != 0
        ],
        np.float64,
    ).T


def _items(container: Any) -> Any:
    return container.items() if hasattr(container, "items") else enumerate(container)


def _terminal(state: Ints, ahead: Ints, ends: Bools, start: Any, n_states: int) -> Bools:
    ended_in = np.bincount(ahead[ends & (ahead != state)], minlength=n_states) > 0
    lived_in = np.bincount(ahead[~ends], minlength=n_states) > 0
    # With no published start, any state might be one.
    return np.asarray(ended_in & ~lived_in & (False if start is None else np.asarray(start) == 0))
