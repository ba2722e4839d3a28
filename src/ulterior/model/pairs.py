"""Which actions each state offers."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from ulterior.core.archive.file import Saveable
from ulterior.core.arrays import as_floats, offsets_of, positions_in, segment_of
from ulterior.core.errors import InputError
from ulterior.core.frames import BY_POSITION, is_frame
from ulterior.core.resources import require_memory
from ulterior.core.types import Bools, Floats, Ints
from ulterior.model.labels import Labels

END = -1
"""The action of a terminal state's only pair."""


@dataclass(frozen=True, eq=False)
class Pairs(Saveable):
    """The available (state, action) pairs, numbered by state and then by action.

    Every algorithm works on vectors with one entry for each pair, so memory follows the choices
    that exist. A terminal state has one pair, which ends the episode whatever the action.

    Attributes:
        offsets: State s owns the pairs `offsets[s]` to `offsets[s + 1] − 1`; int64, shape (S + 1,).
        actions: Each pair's action index, or `END`; int32.
    """

    offsets: Ints
    actions: Ints
    state_labels: Labels
    action_labels: Labels

    @classmethod
    def offered(cls, available: Any, states: Any, actions: Any) -> Self:
        """Return the pairs that a user's mask (S, A) marks, under these labels or None."""
        if is_frame(available):
            raise InputError(f"available is a table, and must be an array. {BY_POSITION}")
        mask = as_floats("available", available)
        if mask.ndim != 2 or not mask.size:
            raise InputError(
                f"available has shape {mask.shape}; give (choice sets, actions). If every action "
                "is always on offer, give np.ones of that shape."
            )
        if len(odd := np.argwhere((mask != 0) & (mask != 1))):
            raise InputError(f"available{odd[0].tolist()} is {mask[*odd[0]]:g}; give 1 or 0.")
        labels = Labels.of(states, len(mask), "state"), Labels.of(actions, mask.shape[1], "action")
        if not (counts := np.count_nonzero(mask, axis=1)).all():
            raise InputError(f"State {labels[0][counts.argmin()]!r} offers no action. Give it one.")
        return cls(offsets_of(counts), mask.nonzero()[1].astype(np.int32), *labels)

    def __len__(self) -> int:
        return len(self.actions)

    @property
    def n_states(self) -> int:
        return len(self.state_labels)

    @property
    def n_actions(self) -> int:
        return len(self.action_labels)

    @property
    def axes(self) -> dict[str, Labels]:
        """The labels of an (S, A) array's axes, as `alignment.by_label` takes them."""
        return {"state": self.state_labels, "action": self.action_labels}

    @cached_property
    def states(self) -> Ints:
        """Each pair's state index."""
        return segment_of(self.offsets)

    @cached_property
    def terminal(self) -> Bools:
        """Whether each state is terminal."""
        terminal: Bools = self.actions[self.offsets[:-1]] == END
        return terminal

    def same_as(self, other: "Pairs") -> bool:
        """Return whether both have the same pairs under the same labels."""
        mine, theirs = (
            (pairs.offsets, pairs.actions, pairs.state_labels.values, pairs.action_labels.values)
            for pairs in (self, other)
        )
        return self is other or all(map(np.array_equal, mine, theirs))

    def find(self, states: Ints, actions: Ints) -> Ints:
        """Return the pair of each (state index, action index), or −1 if it is unavailable."""
        first = self.offsets[states]
        # Where a state offers every action, the pair is found without a search.
        found = np.minimum(first + np.maximum(actions, 0), self.offsets[1:][states] - 1)
        there = self.actions[found]
        missed = np.flatnonzero((there != actions) & (there != END))
        if len(missed):
            width = np.int64(self.n_actions + 1)
            keys = self.states * width + self.actions
            found[missed] = positions_in(keys, states[missed] * width + actions[missed])
        return found

    def describe(self, pair: int | np.integer[Any]) -> str:
        """Return "state 'a', action 'b'", for a message."""
        state, action = self.state_labels[self.states[pair]], self.actions[pair]
        if action == END:
            return f"terminal state {state!r}"
        return f"state {state!r}, action {self.action_labels[action]!r}"

    def action_names(self, actions: Ints) -> NDArray[np.str_]:
        """Return the labels of these action indices as text, with "(ends)" in a terminal state."""
        return np.append(self.action_labels.values.astype(str), "(ends)")[actions]

    def sum_by_state(self, values: Floats) -> Floats:
        """Add up each state's pairs along the last axis."""
        return np.add.reduceat(values, self.offsets[:-1], axis=-1)

    def any_by_state(self, marks: Bools) -> Bools:
        """Return whether any of each state's pairs is marked, along the last axis."""
        return np.asarray(np.logical_or.reduceat(marks, self.offsets[:-1], axis=-1))

    def to_grid(self, values: Floats, fill: float, *, share: bool = False) -> Floats:
        """Return values (..., pairs) as (..., S, A), with `fill` at unavailable pairs.

        A terminal state's value stands under every action, or with `share` is split among them.
        """
        shape = (*values.shape[:-1], self.n_states, self.n_actions)
        if len(self) == self.n_states * self.n_actions:
            return values.reshape(shape)
        require_memory(
            8.0 * np.prod(shape, dtype=float),
            f"An array of shape {shape}",
            "Use the form with one number for each available pair.",
        )
        grid = np.full(shape, fill)
        grid[..., self.states, self.actions] = values
        ending = values[..., self.offsets[:-1][self.terminal], None]
        grid[..., self.terminal, :] = ending / self.n_actions if share else ending
        return grid

    def from_grid(self, grid: Floats) -> Floats:
        """Return masses (..., S, A) as (..., pairs): the reverse of `to_grid` with `share`."""
        values = grid[..., self.states, self.actions]
        values[..., self.offsets[:-1][self.terminal]] = grid[..., self.terminal, :].sum(axis=-1)
        stray = np.array(grid)
        stray[..., self.states, self.actions] = stray[..., self.terminal, :] = 0
        if stray.any():
            *_, state, action = np.argwhere(stray)[0]
            raise InputError(
                f"Action {self.action_labels[action]!r} is unavailable in state "
                f"{self.state_labels[state]!r}, so its probability there must be 0."
            )
        return values
