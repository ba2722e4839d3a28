"""Reads the model that a Gymnasium toy-text environment publishes as `P`, through its wrappers."""

import copy
import warnings
from collections import deque
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

import gymnasium as gym
import numpy as np

from ulterior.core.errors import InputError, UlteriorWarning
from ulterior.core.types import Bools, Ints
from ulterior.io.environment_checks import Published, Trial, mismatch
from ulterior.learn.simulator import RECORDERS, Recipe, layers, time_limit
from ulterior.model.checking.assembly import rows_from_entries
from ulterior.model.mdp import MDP
from ulterior.model.pairs import END
from ulterior.model.policies.batches import counting_from


def from_gymnasium(
    env: Any, *, discount: float | None = None, horizon: int | None = None, check: bool = True
) -> MDP:
    """Return the MDP of a toy-text environment, or of its id, such as "FrozenLake-v1".

    Its table `P` is put through any wrappers that transform rewards, actions or observations. The
    environment is then run, and refused if it departs from that table. It is left as it was found.

    A state that is entered only by moves that end the episode is terminal. Any other move that
    ends it earns its reward and leads nowhere.

    Args:
        env: An environment, its id, or a function that makes it.
        discount, horizon: With neither, the horizon is the environment's time limit.
        check: If false, take `P` as it stands, whatever the wrappers and `step` do.

    Example:
        >>> from_gymnasium("FrozenLake-v1", discount=0.99)
        MDP(16 states, 4 actions, 128 transitions, discount=0.99)
    """
    if isinstance(env, str) or callable(env):
        with closing(Recipe(env)() if isinstance(env, str) else env()) as made:
            return from_gymnasium(made, discount=discount, horizon=horizon, check=check)
    table, limit = _published(env), time_limit(env)
    if check:
        with _borrowed(env) as running:
            if runs := type(env.unwrapped).step is not gym.Env.step:  # Some are a table alone.
                running.reset(seed=0)
            table = _through_wrappers(table, running)
            if runs:
                trial = Trial(running, table)
                table, limit = table._replace(start=trial.start), trial.run() or limit
    if horizon is None and discount is None:
        horizon = limit
    mdp = _mdp(table, discount, horizon)
    if limit and horizon and horizon > limit:
        warnings.warn(
            f"horizon is {horizon}, but the environment stops after {limit} steps.",
            UlteriorWarning,
            stacklevel=2,
        )
    return mdp


def _published(env: Any) -> Published:
    if isinstance(env, gym.vector.VectorEnv) or not hasattr(env, "unwrapped"):
        raise InputError(f"Give one Gymnasium environment or its id, not a {type(env).__name__}.")
    inner, name = env.unwrapped, type(env.unwrapped).__name__
    spaces = inner.observation_space, inner.action_space
    if not hasattr(inner, "P") or not all(isinstance(s, gym.spaces.Discrete) for s in spaces):
        raise InputError(
            f"{name} does not publish its transitions as `P`, with Discrete spaces, as toy-text "
            "environments do. To learn from it by acting, use ulterior.learn."
        )
    try:
        moves = [
            (state, action, *move)
            for state, choices in _items(inner.P)
            for action, outcomes in _items(choices)
            for move in outcomes
            if move[0] != 0
        ]
        state, action, probability, ahead, reward, ends = np.array(moves, np.float64).T
    except (IndexError, TypeError, ValueError) as error:
        raise InputError(
            f"In {name}, P[state][action] must list (probability, next state, reward, terminated)."
        ) from error
    state, action, ahead = (values.astype(np.int64) for values in (state, action, ahead))
    start = getattr(inner, "initial_state_distrib", None)
    states, actions = (np.arange(space.start, space.start + space.n) for space in spaces)
    return Published(states, actions, start, state, action, probability, ahead, reward, ends > 0)


def _items(container: Any) -> Any:
    return container.items() if hasattr(container, "items") else enumerate(container)


@contextmanager
def _borrowed(env: Any) -> Iterator[Any]:
    """Yield `env` with its rendering and recording off, and put its attributes back afterwards.

    A copy would not do, since a wrapper's function may look at the original.
    """
    active = [layer for layer in layers(env) if type(layer).__name__ not in RECORDERS]
    found = [dict(vars(layer)) for layer in active]
    try:
        for layer, within in zip(active, [*active[1:], None], strict=True):
            for name, value in list(vars(layer).items()):
                if isinstance(value, list | dict | set | deque | np.ndarray):
                    vars(layer)[name] = copy.copy(value)
            vars(layer).update({"render_mode": None} if within is None else {"env": within})
        yield active[0]
    finally:
        for layer, attributes in zip(active, found, strict=True):
            vars(layer).clear()
            vars(layer).update(attributes)


def _through_wrappers(table: Published, env: Any) -> Published:
    """Apply the wrappers that say what they do. Whether that is all they do is tested later."""
    for wrapper in layers(env)[-2::-1]:
        states, actions = (_values(wrapper, kind) for kind in ("observation", "action"))
        if isinstance(wrapper, gym.RewardWrapper):
            rewards, which = np.unique(table.reward, return_inverse=True)
            given = np.array([float(wrapper.reward(reward)) for reward in rewards.tolist()])
            table = table._replace(reward=given[which])
        if isinstance(wrapper, gym.ActionWrapper):
            rows = [np.flatnonzero(table.action == wrapper.action(a)) for a in actions.tolist()]
            moves: Any = [column[np.concatenate(rows)] for column in table[3:]]
            table = Published(table.states, actions, table.start, *moves)
            table = table._replace(action=np.repeat(actions, list(map(len, rows))))
        if isinstance(wrapper, gym.ObservationWrapper):
            shown = [int(wrapper.observation(state)) for state in table.states.tolist()]
            table = table.renamed(np.array(shown))
        if not (np.array_equal(np.sort(table.states), states) and set(table.actions) == {*actions}):
            raise mismatch(env, f"{type(wrapper).__name__} gives it other states or actions")
    return table


def _values(wrapper: Any, kind: str) -> Ints:
    if not isinstance(space := getattr(wrapper, f"{kind}_space"), gym.spaces.Discrete):
        raise mismatch(wrapper, f"{type(wrapper).__name__} makes each {kind} a {space}")
    return np.arange(space.start, space.start + space.n)


def _mdp(table: Published, discount: float | None, horizon: int | None) -> MDP:
    first, n_states = table.states.min(), len(table.states)
    state, ahead = table.state - first, table.ahead - first
    start = None if table.start is None else np.asarray(table.start)[np.argsort(table.states)]
    terminal = _terminal(state, ahead, table.ends, start, n_states)
    rows = rows_from_entries(
        state,
        table.action - table.actions[0],
        np.where(table.ends & ~terminal[ahead], END, ahead),
        table.probability,
        table.reward * ~terminal[state],
        (counting_from(first, n_states), counting_from(table.actions[0], len(table.actions))),
    )
    return MDP.from_rows(rows, discount=discount, horizon=horizon, start=start, terminal=terminal)


def _terminal(state: Ints, ahead: Ints, ends: Bools, start: Any, n_states: int) -> Bools:
    ended_in = np.bincount(ahead[ends & (ahead != state)], minlength=n_states) > 0
    lived_in = np.bincount(ahead[~ends], minlength=n_states) > 0
    # With no known start, any state might be one.
    return np.asarray(ended_in & ~lived_in & (False if start is None else start == 0))
