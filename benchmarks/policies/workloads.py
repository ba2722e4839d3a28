"""What both sides are given, and how both are judged. Needs only NumPy and Gymnasium."""

from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np

TARGETS = {"CartPole-v1": 475.0, "Acrobot-v1": -100.0, "Pendulum-v1": -250.0}
SEEDS = (0, 1, 2)
STEPS_BETWEEN_CHECKS = 2048
MOST_STEPS = 200_000


def mean_return(env_id: str, act: Callable[[Any], Any], seed: int, episodes: int = 20) -> float:
    """Return the mean over fresh episodes of a function from observations to actions."""
    envs = [gym.make(env_id, disable_env_checker=True) for _ in range(episodes)]
    running = {env: env.reset(seed=10**6 + seed * episodes + n)[0] for n, env in enumerate(envs)}
    total = 0.0
    while running:
        for env, action in zip(list(running), act(np.array(list(running.values()))), strict=True):
            running[env], reward, terminated, truncated, _ = env.step(action)
            total += float(reward)
            if terminated or truncated:
                del running[env]
    return total / episodes


def balance(observations: Any) -> Any:
    """A scripted CartPole expert, for one observation or an array of them. It scores 500."""
    return (observations @ np.array([0.1, 0.5, 3.0, 1.0]) > 0).astype(np.int64)


def demonstrations(seed: int, episodes: int = 10) -> tuple[Any, Any]:
    """Return the observations and actions of the scripted expert's episodes, end to end."""
    env, seen = gym.make("CartPole-v1"), []
    for episode in range(episodes):
        observation, ended = env.reset(seed=seed * episodes + episode)[0], False
        while not ended:
            seen.append(observation)
            observation, _, terminated, truncated, _ = env.step(int(balance(observation)))
            ended = terminated or truncated
    return np.array(seen), balance(np.array(seen))
