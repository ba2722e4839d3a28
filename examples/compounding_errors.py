"""A clone's mistakes compound with the horizon, and DAgger's do not. Simulated.

A driver follows a track of five segments. A wrong turn leaves the track, and a step off it costs 1
until the driver turns back, which takes the one right action among thirty. The expert is never off
the track, so a clone never sees how to get back. Both learners get as many labels, and both slip
once in a hundred steps.
"""

import gymnasium as gym
import numpy as np
from matplotlib import pyplot

import ulterior as ul

SEGMENTS, ACTIONS, SLIP, LABELS = 5, 30, 0.01, 1000
OFF, TURN_BACK = SEGMENTS, ACTIONS - 1


class Track(gym.Env):
    observation_space = gym.spaces.Discrete(SEGMENTS + 1)
    action_space = gym.spaces.Discrete(ACTIONS)

    def __init__(self, horizon, slip=SLIP):
        self.horizon, self.slip = horizon, slip

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = self.time = 0
        return self.state, {}

    def step(self, action):
        right = action == expert(self.state) and self.np_random.random() >= self.slip
        self.time += 1
        self.state = self.time % SEGMENTS if right else OFF
        return self.state, -float(self.state == OFF), False, self.time == self.horizon, {}


def expert(state):
    return TURN_BACK if state == OFF else state


shown = ul.learn.collect_episodes(Track(100, slip=0), expert, LABELS // 100, seed=0)
learners = {
    "cloning": ul.behavior_cloning(shown.observations, shown.actions, env=Track(100), seed=0),
    "DAgger": ul.dagger(lambda: Track(100), expert, LABELS, seed=0),
}
horizons = np.array([10, 20, 40, 80])
_, ax = pyplot.subplots(layout="constrained")
for name, learned in learners.items():
    costs = [
        -ul.learn.evaluate(lambda h=h: Track(h), learned.policy, 1000, greedy=True, seed=0).mean
        for h in horizons
    ]
    power = np.polyfit(np.log(horizons), np.log(costs), 1)[0]
    print(f"{name}: the cost grows as the horizon to the power {power:.1f}")
    ax.plot(horizons, costs, marker="o", label=name)
ax.set(xlabel="horizon", ylabel="steps off the track")
ax.legend()
ax.figure.savefig("compounding_errors.png")
