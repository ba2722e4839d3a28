"""The protocol that every policy follows, and policies held as tables."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

import numpy as np

from ulterior.core.archive.file import Saveable
from ulterior.core.arrays import first_largest, groups_of
from ulterior.core.errors import InputError
from ulterior.core.resources import require_memory
from ulterior.core.types import Floats, Ints, Seed
from ulterior.model.pairs import END, Pairs
from ulterior.model.policies.masks import allowed_by


@runtime_checkable
class Policy(Protocol):
    """What every algorithm returns, and what every evaluator and expert slot accepts."""

    def act(
        self, observation: Any, *, step: int | None = None, greedy: bool = False, seed: Seed = None
    ) -> Any:
        """Draw an action, or with `greedy` return the most probable one.

        A policy that depends on time requires `step`, counted from 0; others ignore it. For a
        repeatable sequence of draws, pass the same `numpy.random.Generator` as `seed` each time.
        """


class TabularPolicy(Saveable, ABC):
    """A policy over the pairs of an MDP. It observes state labels and answers in action labels.

    `numpy.asarray(policy)` and `policy.probabilities()` give it as an array.
    """

    pairs: Pairs

    @property
    @abstractmethod
    def horizon(self) -> int | None:
        """The number of steps it covers if it depends on time, and otherwise None."""

    @abstractmethod
    def _probabilities_at(self, step: int) -> Floats: ...

    def _choices(self, state: int, step: int) -> Floats:
        first, stop = self.pairs.offsets[state : state + 2]
        return self._probabilities_at(step)[first:stop]

    def _checked(self, step: int | None) -> int:
        if self.horizon is None:
            return 0
        if not isinstance(step, int | np.integer) or not 0 <= step < self.horizon:
            raise InputError(
                f"This policy depends on time: give step= from 0 to {self.horizon - 1}, not {step}."
            )
        return int(step)

    def pair_probabilities(self, step: int | None = None) -> Floats:
        """Return π(a|s) at `step`, with one entry for each available pair."""
        return self._probabilities_at(self._checked(step))

    def probabilities_of(self, steps: Ints, pairs: Ints) -> Floats:
        """Return π(a|s) for each of `pairs`, at the matching one of `steps`."""
        if self.horizon is None:
            return self._probabilities_at(0)[pairs]
        found = np.empty(len(pairs))
        for step, rows in groups_of(steps):
            found[rows] = self.pair_probabilities(step)[pairs[rows]]
        return found

    def probabilities(self, step: int | None = None) -> Floats:
        """Return π(a|s) as (S, A); or (H, S, A) if it depends on time and no step is given."""
        if step is not None or self.horizon is None:
            return self.pairs.to_grid(self.pair_probabilities(step), 0.0, share=True)
        require_memory(16.0 * self.horizon * len(self.pairs), "This policy", "Ask for one step.")
        return np.stack([self.probabilities(step) for step in range(self.horizon)])

    def greedy_actions(self, step: int | None = None) -> Ints:
        """Return each state's most probable action index (the first on a tie; −1 if terminal)."""
        return self.pairs.actions[first_largest(self.pair_probabilities(step), self.pairs.offsets)]

    def act(
        self,
        observation: Any,
        *,
        step: int | None = None,
        greedy: bool = False,
        seed: Seed = None,
        mask: Any = None,
    ) -> Any:
        """Return an action's label for the state labelled `observation`; see `Policy.act`.

        Args:
            mask: Whether each of the MDP's actions is allowed. If the policy would take none of
                those, it takes them equally often.
        """
        state = self.pairs.state_labels.index(observation, "state")
        choices = self._choices(state, self._checked(step))
        if mask is not None:
            choices = self._within(mask, state, choices)
        choice = choices.argmax()
        if not greedy and choices[choice] < 1:
            running = choices.cumsum()
            draw = np.random.default_rng(seed).random() * running[-1]
            choice = running.searchsorted(draw, side="right")
        action = self.pairs.actions[self.pairs.offsets[state] + choice]
        return self.pairs.action_labels[0 if action == END else action]

    def _within(self, mask: Any, state: int, choices: Floats) -> Floats:
        actions = self.pairs.actions[slice(*self.pairs.offsets[state : state + 2])]
        allowed = allowed_by([mask], 1, self.pairs.n_actions)[0, actions] | (actions == END)
        if not allowed.any():
            label = self.pairs.state_labels[state]
            raise InputError(f"The action mask allows no action that state {label!r} has.")
        kept = choices * allowed if choices[allowed].any() else allowed
        return np.asarray(kept / kept.sum())

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Floats:
        return np.array(self.probabilities(), dtype)

    def __repr__(self) -> str:
        timing = f", horizon={self.horizon}" if self.horizon else ""
        return f"{type(self).__name__}({self.pairs.n_states:,} states{timing})"


@dataclass(frozen=True, eq=False, repr=False)
class StochasticPolicy(TabularPolicy):
    """A policy given by `table`: each pair's probability, of shape (pairs,) or (H, pairs)."""

    pairs: Pairs
    table: Floats

    @property
    def horizon(self) -> int | None:
        return len(self.table) if self.table.ndim == 2 else None

    def _probabilities_at(self, step: int) -> Floats:
        return self.table[step] if self.horizon else self.table


@dataclass(frozen=True, eq=False, repr=False)
class DeterministicPolicy(TabularPolicy):
    """A policy given by `chosen`: the pair that each state takes, of shape (S,) or (H, S)."""

    pairs: Pairs
    chosen: Ints

    @property
    def horizon(self) -> int | None:
        return len(self.chosen) if self.chosen.ndim == 2 else None

    def _chosen_at(self, step: int) -> Ints:
        return self.chosen[step] if self.horizon else self.chosen

    def _probabilities_at(self, step: int) -> Floats:
        probabilities = np.zeros(len(self.pairs))
        probabilities[self._chosen_at(step)] = 1
        return probabilities

    def _choices(self, state: int, step: int) -> Floats:
        owned = np.arange(*self.pairs.offsets[state : state + 2])
        return np.asarray(owned == self._chosen_at(step)[state], np.float64)

    def greedy_actions(self, step: int | None = None) -> Ints:
        return self.pairs.actions[self._chosen_at(self._checked(step))]
