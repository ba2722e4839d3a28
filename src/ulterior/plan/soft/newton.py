"""Newton's method on the soft Bellman equation, which is soft policy iteration (Rust, 1987)."""

from abc import abstractmethod
from typing import Any

import numpy as np

from ulterior.core import progress
from ulterior.core.arrays import EPSILON
from ulterior.core.errors import ConvergenceError, UnboundedError
from ulterior.core.types import Floats
from ulterior.model.mdp import MDP
from ulterior.plan.hard.problem import from_mdp, heading_for_end
from ulterior.plan.soft.sweeps import Sweeps

NEAR_ROUNDING = 1e-11

_LONGEST_EPISODE = 1e11  # Beyond this, rounding cannot tell a finite total from an infinite one.
_LOOSE_SOLVE = 1e-7
_SLOW_ENOUGH_TO_REPORT = 1e6  # In transitions.


class NewtonSweeps(Sweeps):
    """A work space with no horizon. Its policies and gains are arrays of the engine's own kind.

    Attributes:
        iterations: The Newton steps of the last solve.
        error_bound: How far its values can be from the true ones.
        worst_state: After a solve that diverged, a state whose value shows it.
    """

    iterations, error_bound, worst_state = 0, np.inf, 0

    @abstractmethod
    def _improve(self, policy: Any, gain: Any, slack: float) -> tuple[Any, Any, float, float]:
        """Add (I − γ P_π)⁻¹ gain to V, and back it up.

        Return the new policy; the gain T V − V; its largest size; and that of the terms in it.
        """

    @abstractmethod
    def _episode_lengths(self, policy: Any, slack: float) -> tuple[float, float]:
        """Return the least and the most steps that are expected from any state."""

    @abstractmethod
    def _highest_state(self) -> int:
        """Return the state with the highest value so far."""

    def _iterate(self, policy: Any, gain: Any) -> Any:
        """From V = 0 and a policy's reward and entropy, return the best policy; None if V = ∞."""
        previous = np.inf
        for iteration in range(1, 1000 + self.mdp.n_states):
            self.iterations = iteration
            if (duration := self._duration(policy)) is None:
                return None
            policy, gain, residual, size = self._improve(policy, gain, _LOOSE_SOLVE / duration)
            if not np.isfinite(residual):
                return None
            if residual <= 4 * EPSILON * size or previous / 2 < residual < NEAR_ROUNDING * size:
                break
            previous = residual
            if len(self.mdp.entries) > _SLOW_ENOUGH_TO_REPORT:
                progress.report("Soft values", f"step {iteration}, residual {residual:.2g}")
        else:
            raise ConvergenceError(f"Soft values stopped short, at a residual of {residual:.2g}.")
        if (duration := self._duration(policy)) is None:
            return None
        self.error_bound = 2 * duration * (residual + 8 * EPSILON * size)
        return policy

    def _duration(self, policy: Any) -> float | None:
        """Return the policy's longest discounted episode, or None if it is endless."""
        if self.mdp.discount < 1:
            return 1 / (1 - self.mdp.discount)
        least, most = self._episode_lengths(policy, 1e-9)
        if least > 0.5 and most < _LONGEST_EPISODE:
            return float(most)
        self.worst_state = self._highest_state()
        return None


def first_policy(mdp: MDP) -> Floats:
    """Return a policy whose value is finite, whatever the rewards."""
    if mdp.discount < 1:
        return np.asarray(1 / np.diff(mdp.pairs.offsets)[mdp.pairs.states])
    chosen = heading_for_end(from_mdp(mdp), mdp.ending)
    if chosen.min() < 0:
        raise UnboundedError(
            f"With discount 1 and no horizon every episode must be able to end, but from state "
            f"{mdp.states[chosen.argmin()]!r} none can. Declare the states where episodes end "
            "terminal, or give a horizon or a discount below 1."
        )
    return np.bincount(chosen, minlength=len(mdp.pairs)).astype(np.float64)
