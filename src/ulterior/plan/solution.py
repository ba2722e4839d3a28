"""The result that every planner returns."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ulterior.core.exports import Columns, Exportable
from ulterior.core.text import counted, number
from ulterior.core.types import Floats
from ulterior.model.mdp import MDP
from ulterior.model.policies.tabular import TabularPolicy


@dataclass(frozen=True, eq=False, repr=False)
class Solution(Exportable):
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
            return self.mdp.pair_q(self.relative_values) - self.values[self.mdp.pairs.states]
        return self.mdp.ruling_out(self.mdp.pair_q(self.next_values), 0)

    @property
    def q(self) -> Floats:
        """Q at time 0, of shape (S, A), with −inf for unavailable actions."""
        return self.mdp.pairs.to_grid(self.pair_q, float("-inf"))

    def action_labels(self) -> list[Any]:
        """Return each state's most probable action at time 0, or None in a terminal state."""
        labels = [*self.mdp.actions, None]
        return [labels[action] for action in self.policy.greedy_actions(0).tolist()]

    def state_columns(self) -> Columns:
        """Return each state, and its most probable action at time 0."""
        actions = self.mdp.pairs.action_names(self.policy.greedy_actions(0))
        return {"state": self.mdp.states.values, "action": actions}

    def table(self) -> Columns:
        return {**self.state_columns(), self._quantity: self.values}

    @property
    def _quantity(self) -> str:
        return "value" if self.relative_values is None else "average"

    def title(self) -> str:
        return "Values and policy"

    def finding(self) -> str:
        start, name = self.mdp.start, self._quantity
        if start is None:
            low, high = number(self.values.min()), number(self.values.max())
            found = f"The {name}s run from {low} to {high}."
        else:
            value = float(start[start > 0] @ self.values[start > 0])
            found = f"The {name} at the start is {number(value)}."
        timing = f" at time 0 of {self.mdp.horizon:,}" if self.mdp.horizon else ""
        return f"{found} No state's {name}{timing} is off by more than {self.error_bound:.2g}."

    def facts(self) -> dict[str, str]:
        return {"Method": f"{self.method}, {counted(self.iterations, 'iteration')}"}

    def caveats(self) -> list[str]:
        return list(self.mdp.notes)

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
