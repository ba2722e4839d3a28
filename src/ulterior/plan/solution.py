"""The result that every planner returns."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ulterior.core.archive import Saveable
from ulterior.core.errors import counted
from ulterior.core.text import number, paragraphs, table
from ulterior.core.types import Floats
from ulterior.model.mdp import MDP
from ulterior.model.policy import TabularPolicy


@dataclass(frozen=True, eq=False, repr=False)
class Solution(Saveable):
    """Values and a policy for an MDP, with a bound on how wrong the values can be.

    Attributes:
        values: Each state's value at time 0, shape (S,).
        next_values: The values at time 1 if there is a horizon, and otherwise `values` again.
        error_bound: No entry of `values` is further than this from the true one.
        method: The algorithm that was used.
        history: The iterates that led here, if they were asked for.
        relative_values: Only for the long-run average, which `values` then holds: how much more
            than its average each state earns in all, up to a constant.
    """

    mdp: MDP
    values: Floats
    next_values: Floats
    policy: TabularPolicy
    error_bound: float
    iterations: int
    method: str
    history: tuple["Solution", ...] = ()
    relative_values: Floats | None = None

    @cached_property
    def pair_q(self) -> Floats:
        """Q at time 0, with one entry for each available pair."""
        if self.relative_values is not None:
            ahead: Floats = self.mdp.pair_transitions @ self.relative_values
            return self.mdp.pair_rewards - self.values[self.mdp.pairs.states] + ahead
        expected: Floats = self.mdp.pair_transitions @ self.next_values
        return self.mdp.pair_rewards + self.mdp.discount * expected

    @property
    def q(self) -> Floats:
        """Q at time 0, of shape (S, A), with −inf for unavailable actions."""
        return self.mdp.pairs.to_grid(self.pair_q, float("-inf"))

    def action_labels(self) -> list[Any]:
        """Return each state's most probable action at time 0, or None in a terminal state."""
        labels = [*self.mdp.actions, None]
        return [labels[action] for action in self.policy.greedy_actions(0).tolist()]

    def state_table(self, columns: Mapping[str, Floats], most_rows: int) -> str:
        """Return the first states, their actions and these numbers, as a plain-text table."""
        shown = [values[:most_rows] for values in columns.values()]
        rows = [
            (str(state), "(ends)" if action is None else str(action), *(number(v, 8) for v in row))
            for state, action, *row in zip(
                self.mdp.states, self.action_labels(), *shown, strict=False
            )
        ]
        n_hidden = self.mdp.n_states - len(rows)
        more = f"\n... and {counted(n_hidden, 'more state')}" * (n_hidden > 0)
        return table(("state", "action", *columns), rows, 2) + more

    def summary(self, most_rows: int = 30) -> str:
        """Return the first states' values and actions as a table, and how far to trust them."""
        name = "value" if self.relative_values is None else "average"
        timing = f" at time 0 of {self.mdp.horizon:,}" if self.mdp.horizon else ""
        proof = (
            f"Every {name}{timing} is within {self.error_bound:.2g} of the true one "
            f"({self.method}, {counted(self.iterations, 'iteration')})."
        )
        listed = self.state_table({name: self.values}, most_rows)
        return f"{listed}\n\n{paragraphs([proof, *self.mdp.notes])}"

    def as_json(self) -> dict[str, Any]:
        """Return the values and actions at time 0 by state label, and how far to trust them."""
        columns = {"values": self.values.tolist(), "policy": self.action_labels()}
        if self.relative_values is not None:
            columns["relative_values"] = self.relative_values.tolist()
        states = list(self.mdp.states)
        return {
            **{name: dict(zip(states, column, strict=True)) for name, column in columns.items()},
            "error_bound": self.error_bound,
            "method": self.method,
            "iterations": self.iterations,
            "notes": list(self.mdp.notes),
        }

    def __repr__(self) -> str:
        return f"Solution({self.method}, {self.mdp!r}, error_bound={self.error_bound:.2g})"
