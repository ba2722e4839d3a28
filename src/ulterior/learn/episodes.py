"""Episodes laid end to end, and rewards that stand in for an environment's own."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ulterior.core.archive.file import Saveable
from ulterior.core.arrays import as_floats, offsets_of, segment_of
from ulterior.core.errors import InputError
from ulterior.core.exports import Columns, Exportable
from ulterior.core.text import counted, number
from ulterior.core.types import Bools, Floats, Ints
from ulterior.model.policies.encoding import SavesBatches
from ulterior.model.policies.masks import joined_masks

OfSteps: TypeAlias = Callable[[Any, Any, Any], Any]
"""A function of observations, actions and next observations, each with a row for every step."""


@dataclass(frozen=True, eq=False)
class UserFunction(Saveable):
    """A function of the user's. A file holds no code, so once loaded it has only its `remedy`."""

    remedy: str
    function: OfSteps | None = None

    def __call__(self, observations: Any, actions: Any, next_observations: Any) -> Any:
        if self.function is None:
            raise InputError(f"A saved file holds no Python function. {self.remedy}")
        steps = observations, actions, next_observations
        return self.function(*(None if rows is None else rows.copy() for rows in steps))

    def saved_fields(self) -> dict[str, Any]:
        return {"remedy": self.remedy, "function": None}


class WholeReward(Saveable, ABC):
    """A reward that is more than a function of each step, as one that was learned is."""

    weights: Floats

    @abstractmethod
    def __call__(self, observations: Any, actions: Any, next_observations: Any) -> Floats: ...

    @abstractmethod
    def at_endings(self, last_observations: Any) -> Floats:
        """Return what an episode earns by ending in each of these, beside its last step."""

    @abstractmethod
    def check_space(self, observation_space: Any) -> None:
        """Raise unless the reward is for such observations."""

    @property
    @abstractmethod
    def training_settings(self) -> dict[str, Any]:
        """What `train` takes by default along with this reward."""


def check_reward(reward: Any, observation_space: Any) -> None:
    """Raise unless `reward` is None, or can stand in for that of an environment."""
    if not (reward is None or callable(reward)):
        remedy = " Use its .reward." if callable(getattr(reward, "reward", None)) else ""
        raise InputError(f"A {type(reward).__name__} is not a reward, nor a function.{remedy}")
    if isinstance(reward, WholeReward):
        reward.check_space(observation_space)


class EndToEnd(SavesBatches):
    """Episodes with T rows of `observations` for T steps, and each one's last observation apart."""

    observations: NDArray[Any]
    actions: NDArray[Any] | None
    last_observations: NDArray[Any]
    lengths: Ints

    def __len__(self) -> int:
        return len(self.lengths)

    @cached_property
    def offsets(self) -> Ints:
        """Episode e holds the rows `offsets[e]` to `offsets[e + 1]` − 1."""
        return offsets_of(self.lengths)

    @property
    def last_rows(self) -> Ints:
        """The row of each episode's last step."""
        return self.offsets[1:] - 1

    @cached_property
    def episodes(self) -> Ints:
        """Each row's episode."""
        return segment_of(self.offsets)

    @cached_property
    def times(self) -> Ints:
        """Each row's step within its episode, from 0."""
        return np.arange(len(self.observations)) - self.offsets[self.episodes]

    @cached_property
    def next_observations(self) -> NDArray[Any]:
        """The observation that followed each row's."""
        kind = np.result_type(self.observations, self.last_observations)
        following = np.roll(self.observations, -1, axis=0).astype(kind, copy=False)
        following[self.last_rows] = self.last_observations
        return following

    @property
    def transitions(self) -> tuple[Any, Any, Any]:
        """The arguments of a function of steps: observations, actions and next observations."""
        return self.observations, self.actions, self.next_observations


@dataclass(frozen=True, eq=False, repr=False)
class Episodes(EndToEnd, Exportable):
    """Episodes laid end to end: T observations, actions and rewards, and a last observation.

    Attributes:
        draws: The actions as the policy drew them, before any relabelling or clipping.
        lengths, last_observations: One entry for each episode.
        terminated: Whether each episode reached an end, and was not merely cut by a time limit.
        masks: Whether the environment allowed each action at each step, if it said. The columns
            are the policy's actions, or else the action space's, and `draws` are their positions.
    """

    observations: NDArray[Any]
    actions: NDArray[Any]
    draws: NDArray[Any]
    rewards: Floats
    lengths: Ints
    last_observations: NDArray[Any]
    terminated: Bools
    masks: Bools | None = None

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        names = [field.name for field in fields(cls) if field.name != "masks"]
        columns = {name: np.concatenate([getattr(part, name) for part in parts]) for name in names}
        masks = joined_masks([part.masks for part in parts], [len(part.rewards) for part in parts])
        return cls(**columns, masks=masks)

    @property
    def returns(self) -> Floats:
        """Each episode's total reward, undiscounted."""
        return np.add.reduceat(self.rewards, self.offsets[:-1])

    def sum_ahead(self, values: Floats, decay: float) -> Floats:
        """Return Σ_k decay^k values[t + k] for each row t, up to the end of its episode."""
        sums, carried = values.astype(np.float64), np.full(len(values), float(decay))
        carried[self.last_rows] = 0
        reach = 1
        while reach < self.lengths.max():  # Each pass doubles the number of terms in every sum.
            sums[:-reach] += carried[:-reach] * sums[reach:]
            carried[:-reach] *= carried[reach:]
            reach *= 2
        return sums

    def rewarded_by(self, reward: OfSteps) -> Self:
        """Return these episodes with `reward` in place of the environment's."""
        given = as_floats("reward", reward(*self.transitions))
        if given.size != len(self.rewards):
            raise InputError(
                f"For {counted(len(self.rewards), 'step')}, the reward gave shape {given.shape}. "
                "It takes arrays with a row for each step, and gives a number for each."
            )
        rewards = given.flatten()
        if isinstance(reward, WholeReward) and (ended := self.terminated).any():
            rewards[self.last_rows[ended]] += reward.at_endings(self.last_observations[ended])
        return replace(self, rewards=rewards)

    def table(self) -> Columns:
        """Return a row for each episode."""
        columns = {"episode": np.arange(1, len(self) + 1), "return": self.returns}
        return columns | {"length": self.lengths, "terminated": self.terminated}

    def title(self) -> str:
        return "A policy's episodes"

    def finding(self) -> str:
        episodes = counted(len(self), "episode")
        return f"The mean return is {number(self.returns.mean(), 5)} over {episodes}."

    def __repr__(self) -> str:
        return f"Episodes({len(self):,} episodes, {len(self.rewards):,} steps)"
