"""The combination lock: a problem that dithering cannot solve."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec

from ulterior.core.checks import check_count
from ulterior.core.errors import InputError
from ulterior.core.types import Seed


class CombinationLock(gym.Env[Any, Any]):
    """A lock that opens only for one sequence of `length` actions.

    The state is the number of right actions in a row, and a wrong one sends it back to 0. Opening
    the lock earns 1 and ends the episode; nothing else earns anything. An episode is cut off after
    `length` steps, so a random policy opens it once in `n_actions ** length` episodes.

    Attributes:
        combination: The right action in each state, drawn from `seed`.
        P, initial_state_distrib: The model, in the form that `from_gymnasium` reads.

    Example:
        >>> lock = CombinationLock(length=3, n_actions=2, seed=0)
        >>> _ = lock.reset()
        >>> [lock.step(action)[1] for action in lock.combination]
        [0.0, 0.0, 1.0]
    """

    def __init__(self, length: int = 20, n_actions: int = 4, *, seed: Seed = None) -> None:
        self.length = length = check_count("length", length)
        n_actions = check_count("n_actions", n_actions)
        self.combination = tuple(
            np.random.default_rng(seed).integers(n_actions, size=length).tolist()
        )
        self.observation_space = gym.spaces.Discrete(length + 1)
        self.action_space = gym.spaces.Discrete(n_actions)
        self.spec = EnvSpec("CombinationLock-v0", max_episode_steps=length)
        self.P = {
            state: {action: [(1.0, *self._outcome(state, action))] for action in range(n_actions)}
            for state in range(length + 1)
        }
        self.initial_state_distrib = np.eye(1, length + 1)[0]
        self._state = self._steps = 0

    def _outcome(self, state: int, action: int) -> tuple[int, float, bool]:
        if state == self.length:
            return state, 0.0, True
        reached = state + 1 if action == self.combination[state] else 0
        return reached, float(reached == self.length), reached == self.length

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[int, dict[str, Any]]:
        super().reset(seed=seed)
        self._state = self._steps = 0
        return 0, {}

    def step(self, action: int) -> tuple[int, float, bool, bool, dict[str, Any]]:
        if (outcomes := self.P[self._state].get(int(action))) is None:
            raise InputError(f"The action is {action!r}; give 0 to {len(self.P[0]) - 1}.")
        _, self._state, reward, opened = outcomes[0]
        self._steps += 1
        return self._state, reward, opened, self._steps >= self.length and not opened, {}
