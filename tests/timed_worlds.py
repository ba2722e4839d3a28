"""A small model that varies with the step, and the same with its states copied for each step."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

import ulterior as ul

H, S, A = 5, 11, 3
WEIGHTS = np.array([0.7, -0.5, 0.4])
PARTS = "transitions", "features", "availability", "final values", "terminal"


@dataclass
class TimedWorld:
    """Only the `parts` that are named vary, or exist. The copy of state s at step h is h S + s."""

    parts: tuple[str, ...] = PARTS
    discount: float = 0.9
    seed: int = 0

    def __post_init__(self):
        rng = np.random.default_rng(self.seed)
        moves = rng.random((H, S, A, S)) * (rng.random((H, S, A, S)) < 0.3)
        moves[..., 1] += 0.1
        layers = [0, 1, 1, 0, 4] if "transitions" in self.parts else [0] * H
        self.moves = (moves / moves.sum(axis=-1, keepdims=True))[layers]
        self.features = np.repeat(rng.normal(size=(1, S, A, 3)), H, axis=0)
        if "features" in self.parts:
            self.features[..., 1:] += rng.normal(size=(H, S, A, 2))
        self.terminal = [S - 1] * ("terminal" in self.parts)
        self.features[:, self.terminal] = self.features[:, self.terminal, :1]
        self.closed = (rng.random((H, S, A)) < 0.25) & ("availability" in self.parts)
        self.closed[:, np.arange(S), np.arange(S) % A] = self.closed[:, self.terminal] = False
        self.rewards = np.where(self.closed, -np.inf, self.features @ WEIGHTS)
        self.final = 2 * rng.normal(size=S) if "final values" in self.parts else None
        self.start = np.append(rng.dirichlet(np.ones(S - 1)), 0)

    @cached_property
    def mdp(self):
        timing = {"discount": self.discount, "horizon": H, "final_values": self.final}
        return ul.MDP(self.moves, self.rewards, **timing, start=self.start, terminal=self.terminal)

    @cached_property
    def salvage(self):
        """The final values, as what the last step earns in expectation: (H S, A)."""
        earned = np.zeros((H, S, A))
        if self.final is not None:
            earned[-1] = self.discount * self.moves[-1] @ self.final
            earned[-1, self.terminal] = 0
        return earned.reshape(H * S, A)

    @cached_property
    def copied(self):
        moves = np.zeros((H, S, A, H, S))
        for step in range(H):
            moves[step, :, :, min(step + 1, H - 1)] = self.moves[step]
        return ul.MDP(
            moves.reshape(H * S, A, H * S),
            self.rewards.reshape(H * S, A) + self.salvage,
            discount=self.discount,
            horizon=H,
            start=np.pad(self.start, (0, (H - 1) * S)),
            terminal=[step * S + state for step in range(H) for state in self.terminal],
        )

    def copied_log(self, log):
        ahead = np.minimum(log.steps + 1, H - 1) * S + log.next_states
        ahead = np.where(log.next_states < 0, log.next_states, ahead)
        return log.replace(states=log.steps * S + log.states, next_states=ahead)

    def copied_features(self, features):
        """Return them with one more, x3, whose weight is to be held at 1."""
        return np.dstack([features.reshape(H * S, A, -1), self.salvage])


def on_time(by_step):
    """Return an array (H, H S, ...) over the copies as (H, S, ...), each copy at its own step."""
    return by_step.reshape(H, H, S, *by_step.shape[2:])[np.arange(H), np.arange(H)]


WORLDS = [TimedWorld(), TimedWorld(PARTS[:-1], 1.0), *(TimedWorld((part,)) for part in PARTS[:-1])]
