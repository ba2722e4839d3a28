"""The result that every planner returns."""

from dataclasses import dataclass
from functools import cached_property

from ulterior.core.archive import Saveable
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
    """

    mdp: MDP
    values: Floats
    next_values: Floats
    policy: TabularPolicy
    error_bound: float
    iterations: int
    method: str

    @cached_property
    def pair_q(self) -> Floats:
        """Q at time 0, with one entry for each available pair."""
        expected: Floats = self.mdp.pair_transitions @ self.next_values
        return self.mdp.pair_rewards + self.mdp.discount * expected

    @property
    def q(self) -> Floats:
        """Q at time 0, of shape (S, A), with −inf for unavailable actions."""
        return self.mdp.pairs.to_grid(self.pair_q, float("-inf"))

    def __repr__(self) -> str:
        return f"Solution({self.method}, {self.mdp!r}, error_bound={self.error_bound:.2g})"
