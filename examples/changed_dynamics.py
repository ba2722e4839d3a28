"""A recovered reward carries over to new dynamics, where a cloned policy fails. Simulated.

Walkers pass a wall through its gate on their way to a goal. Then the gate moves.
"""

import numpy as np
from matplotlib import pyplot

import ulterior as ul

SIDE, WALL, GOAL = 7, 3, 3
CELLS = np.array(list(np.ndindex(SIDE, SIDE)))


def world(gate):
    steps = [(-1, 0), (1, 0), (0, -1), (0, 1)]
    ahead = np.clip(CELLS[:, None] + steps, 0, SIDE - 1)
    blocked = (ahead[..., 0] == WALL) & (ahead[..., 1] != gate)
    arrivals = np.where(blocked, np.arange(len(CELLS))[:, None], ahead @ [SIDE, 1])
    below = CELLS[:, 0] > WALL
    return ul.MDP(np.eye(len(CELLS))[arrivals], horizon=25, start=below / below.sum())


goal = {"goal": np.arange(len(CELLS)) == GOAL}
before, after = (world(gate).replace(rewards=3.0 * goal["goal"]) for gate in (0, SIDE - 1))
walks = ul.simulate(before, ul.soft_value_iteration(before).policy, 300, seed=0)

fit = ul.maxent_irl(before, goal, walks)
replanned = ul.analyse.what_if(fit, transitions=after).policy
clone = ul.behavior_cloning(walks.states, walks.actions, policy="tabular", seed=0).policy

policies = {
    "expert": ul.soft_value_iteration(after).policy,
    "recovered reward": replanned,
    "clone": clone,
}
figure, axes = pyplot.subplots(1, 3, figsize=(9, 3.3), layout="constrained")
for ax, (name, policy) in zip(axes, policies.items(), strict=True):
    visits = ul.occupancy(after, policy).sum(axis=1)
    print(f"{name}: {visits[GOAL]:.1f} steps at the goal")
    is_wall = (CELLS[:, 0] == WALL) & (CELLS[:, 1] != SIDE - 1)
    ax.imshow(np.sqrt(np.where(is_wall, np.nan, visits)).reshape(SIDE, SIDE))
    ax.set(title=name, xticks=[], yticks=[])
figure.suptitle("Where each walks once the gate has moved from left to right")
figure.savefig("changed_dynamics.png")
