"""Small environments whose answers are known."""

import gymnasium as gym
import numpy as np


class Table(gym.Env):
    """Draws from arrays, and ends after each step with probability `ending`."""

    def __init__(self, transitions, rewards, ending):
        self.cumulative, self.rewards, self.ending = transitions.cumsum(axis=2), rewards, ending
        self.observation_space, self.action_space = map(gym.spaces.Discrete, rewards.shape)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = 0
        return 0, {}

    def step(self, action):
        reward, (move, end) = self.rewards[self.state, action], self.np_random.random(2)
        self.state = int(np.searchsorted(self.cumulative[self.state, action], move))
        return self.state, float(reward), bool(end < self.ending), False, {}


class OneState(gym.Env):
    """Pays `rewards[action]` for the actions −1, 0 and 1, until a time limit of five steps."""

    observation_space = gym.spaces.Discrete(1, start=7)
    action_space = gym.spaces.Discrete(3, start=-1)

    def __init__(self, rewards=(1.0, 1.0, 1.0)):
        self.rewards = dict(zip((-1, 0, 1), rewards, strict=True))

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return 7, {}

    def step(self, action):
        self.time += 1
        return 7, self.rewards[action], False, self.time == 5, {}


def balance(observations):
    """A scripted CartPole expert, for one observation or many."""
    return (np.asarray(observations) @ [0.1, 0.5, 3.0, 1.0] > 0).astype(int)
