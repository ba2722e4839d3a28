"""The protocol that every policy follows, and policies held as tables."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

import numpy as np

from ulterior.core.archive.file import Saveable
from ulterior.core.arrays import as_floats, first_largest, groups_of
from ulterior.core.errors import InputError
from ulterior.core.frames import headers_of, is_frame
from ulterior.core.resources import require_memory
from ulterior.core.types import Floats, Ints, Seed
from ulterior.model.checking.alignment import by_header, by_label, is_labelled
from ulterior.model.checking.assembly import SUM_TOLERANCE
from ulterior.model.labels import Labels, label_array
from ulterior.model.pairs import END, Pairs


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
        self, observation: Any, *, step: int | None = None, greedy: bool = False, seed: Seed = None
    ) -> Any:
        """Return an action's label for the state labelled `observation`; see `Policy.act`."""
        state = self.pairs.state_labels.index(observation, "state")
        choices = self._choices(state, self._checked(step))
        choice = choices.argmax()
        if not greedy and choices[choice] < 1:
            running = choices.cumsum()
            draw = np.random.default_rng(seed).random() * running[-1]
            choice = running.searchsorted(draw, side="right")
        action = self.pairs.actions[self.pairs.offsets[state] + choice]
        return self.pairs.action_labels[0 if action == END else action]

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


@runtime_checkable
class _Tabulates(Protocol):
    def over_pairs(self, pairs: Pairs) -> TabularPolicy: ...


@runtime_checkable
class _KnowsProbabilities(Protocol):
    def action_probabilities(self, observations: Any) -> Floats: ...


def as_tabular(policy: Any, pairs: Pairs, horizon: int | None) -> TabularPolicy:
    """Return any policy as a table over `pairs`, checked for use with `horizon`.

    Accepts a `TabularPolicy`; probabilities (S, A) or (H, S, A); action indices (S,); a function
    or mapping from state label to action label; probabilities in a frame, by label; or a policy
    with `action_probabilities(observations)`.
    """
    tabular = _convert(policy, pairs)
    if tabular.horizon is not None and tabular.horizon != horizon:
        raise InputError(
            f"The policy covers {tabular.horizon} steps, but the MDP's horizon is {horizon}."
        )
    return tabular


def _convert(policy: Any, pairs: Pairs) -> TabularPolicy:
    if isinstance(policy, TabularPolicy):
        if policy.pairs.same_as(pairs):
            return policy
        return _from_probabilities(_relabelled(policy, pairs), pairs)
    if is_labelled(policy):
        return _from_labelled(policy, pairs)
    if isinstance(policy, _Tabulates):
        return policy.over_pairs(pairs)
    if isinstance(policy, _KnowsProbabilities):
        rows = policy.action_probabilities(pairs.state_labels.values)
        rows = by_header("The policy's probabilities", rows, "action", pairs.action_labels)
        return _from_probabilities(as_floats("The policy's probabilities", rows), pairs)
    if callable(policy):
        actions = [
            END if ends else pairs.action_labels.index(policy(state), "action")
            for state, ends in zip(pairs.state_labels, pairs.terminal, strict=True)
        ]
        return _from_actions(np.array(actions), pairs)
    if isinstance(policy, Policy):
        raise InputError(
            "An exact answer needs the policy's probabilities: give it a method "
            "action_probabilities(observations), or pass a function if it is deterministic."
        )
    table = as_floats("policy", policy)
    if table.shape == (pairs.n_states,) and not (table % 1).any():
        return _from_actions(table.astype(np.int64), pairs)
    return _from_probabilities(table, pairs)


def _from_labelled(policy: Any, pairs: Pairs) -> TabularPolicy:
    """Return the policy of a frame or mapping: an action for each state, or probabilities."""
    lists_actions = is_frame(policy) and {*headers_of(policy)} - {"state"} == {"action"}
    axes = {"state": pairs.state_labels} if lists_actions else pairs.axes
    table = by_label("policy", policy, axes, fill=np.array(None))
    if table.ndim > 1:  # What is left out is never done; the sums are checked.
        return _from_probabilities(np.nan_to_num(as_floats("policy", table)), pairs)
    deciding = np.flatnonzero(~pairs.terminal)
    taken = label_array(table[deciding].tolist())
    found = pairs.action_labels.find(taken)
    if (indices := Labels(pairs.n_actions).find(taken)).min(initial=0) >= 0:
        if found.min(initial=0) >= 0 and (found != indices).any():
            raise InputError(
                "The policy's numbers could be the actions' labels or their indices. Give a "
                "function from state to label, or a plain array of indices."
            )
        found = indices
    if len(unknown := np.flatnonzero(found < 0)):
        state, action = pairs.state_labels[deciding[unknown[0]]], table[deciding[unknown[0]]]
        fault = "no action" if action is None else f"the unknown action {str(action)!r}"
        raise InputError(f"The policy has {fault} in state {state!r}.")
    actions = np.full(pairs.n_states, END)
    actions[deciding] = found
    return _from_actions(actions, pairs)


def _relabelled(policy: TabularPolicy, pairs: Pairs) -> Floats:
    """Return the probabilities of a policy made for another MDP, matched up by label."""
    states = policy.pairs.state_labels.find(pairs.state_labels.values)
    actions = policy.pairs.action_labels.find(pairs.action_labels.values)
    if states.min() < 0:
        raise InputError(
            f"The policy does not cover state {pairs.state_labels[states.argmin()]!r}."
        )
    return policy.probabilities()[..., states, :][..., actions] * (actions >= 0)


def _from_actions(actions: Ints, pairs: Pairs) -> DeterministicPolicy:
    known = np.where((actions >= 0) & (actions < pairs.n_actions), actions, END)
    chosen = pairs.find(np.arange(pairs.n_states), known)
    if chosen[state := chosen.argmin()] < 0:
        raise InputError(
            f"The policy takes action index {actions[state]} in state "
            f"{pairs.state_labels[state]!r}, where it is unavailable."
        )
    return DeterministicPolicy(pairs, chosen)


def _from_probabilities(grid: Floats, pairs: Pairs) -> StochasticPolicy:
    expected = (pairs.n_states, pairs.n_actions)
    if grid.ndim not in (2, 3) or grid.shape[-2:] != expected:
        raise InputError(
            f"policy has shape {grid.shape}. Give probabilities of shape {expected}, with a "
            "leading axis for time if they depend on it, or one action index for each state."
        )
    table = pairs.from_grid(grid)
    table[..., pairs.actions == END] = 1
    totals = pairs.sum_by_state(np.where(table >= 0, table, np.nan))
    if len(bad := np.argwhere(~(np.abs(totals - 1) <= SUM_TOLERANCE))):
        raise InputError(
            f"The policy's probabilities in state {pairs.state_labels[bad[0, -1]]!r} are "
            f"{grid[tuple(bad[0])]}; they must be 0 or more and sum to 1."
        )
    return StochasticPolicy(pairs, table / totals[..., pairs.states])
