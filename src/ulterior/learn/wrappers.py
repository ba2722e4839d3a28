"""What the layers of a Gymnasium environment say about it."""

from collections.abc import Callable
from numbers import Integral
from typing import Any

import gymnasium as gym
from gymnasium.vector import VectorEnv, VectorWrapper
from gymnasium.wrappers import TimeLimit

RECORDERS = ("DataCollector", "HumanRendering", "RecordVideo", "RenderCollection")
"""Wrappers that only show or store the steps that pass through them."""


def layers(env: Any) -> list[Any]:
    """Return the wrappers from the outermost in, and last the environment itself."""
    return [env, *layers(env.env)] if isinstance(env, gym.Wrapper | VectorWrapper) else [env]


def time_limit(env: Any) -> int | None:
    """Return the most steps that an episode can have, if the environment states it.

    `spec.max_episode_steps` is the last resort. It knows only the outermost `TimeLimit`, and none
    on an unregistered environment, and a vector environment's is the registry's.
    """
    inner = env.unwrapped
    if isinstance(inner, VectorEnv) and (each := _limits_of_copies(inner)):
        return None if None in each else max(filter(None, each))
    limits = [layer._max_episode_steps for layer in layers(env) if isinstance(layer, TimeLimit)]
    limits += [vars(layer).get("max_episode_steps") for layer in layers(env)]
    stated = [limit for limit in limits if isinstance(limit, Integral) and limit > 0]
    if stated or not env.spec:
        return min(map(int, stated), default=None)
    limit = env.spec.kwargs.get("max_episode_steps", env.spec.max_episode_steps)
    return limit if limit and limit > 0 else None


def _limits_of_copies(envs: Any) -> list[int | None]:
    if isinstance(envs, gym.vector.SyncVectorEnv):
        return [time_limit(env) for env in envs.envs]
    if isinstance(envs, gym.vector.AsyncVectorEnv):
        # Its copies live in other processes. Gymnasium too makes one more here, to read its spaces.
        return [_limit_of_new(make) for make in dict.fromkeys(envs.env_fns)]
    return []


def _limit_of_new(make: Callable[[], Any]) -> int | None:
    with make() as env:
        return time_limit(env)
