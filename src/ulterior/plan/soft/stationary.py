"""The soft sweeps with no horizon: Newton's method on the Bellman equation, and linear systems."""

from collections.abc import Callable

import numpy as np

from ulterior.core.arrays import EPSILON
from ulterior.core.native.simd import aligned_zeros
from ulterior.core.types import Floats, Ints
from ulterior.model.features import Features
from ulterior.model.mdp import MDP
from ulterior.plan.chains import ChainSystem
from ulterior.plan.soft import kernels
from ulterior.plan.soft.kernels import Cells
from ulterior.plan.soft.newton import NEAR_ROUNDING, NewtonSweeps, first_policy
from ulterior.plan.soft.sweeps import NO_KEYS, Likelihood, Precision, Weighting

_SHARE_OF_CHANGE = 1e-4
_CLOSE = 1e-12
_STILL_SERVES = 0.1  # An earlier policy's system is kept while each use leaves less than this.
_MOST_CORRECTIONS = 12
_MOST_STATES_ALWAYS_RENEWED = 64


class StationarySweeps(NewtonSweeps):
    """Each solve starts from the last one's policy, so a small change of rewards is quick."""

    def __init__(self, mdp: MDP) -> None:
        super().__init__(mdp)
        self._system = ChainSystem(mdp)
        self._values = aligned_zeros(2, self._layout.width)
        self._slot_policy = aligned_zeros(1, self._layout.n_slots)
        self._policy = first_policy(mdp)
        self._factored: Floats | None = None
        self._masses, self._is_solved = np.zeros(mdp.n_states), False

    def _solve(self, pair_rewards: Floats, keys: Ints, precision: Precision) -> Floats | None:
        is_near = precision != "exact" and self._follow(pair_rewards, precision == "close")
        return self._values[1].take(keys) if is_near or self._newton(pair_rewards) else None

    def _newton(self, pair_rewards: Floats) -> bool:
        """Solve from the last policy, and say whether V is finite."""
        self._rewards = self._layout.to_slots(pair_rewards, -np.inf)
        self._largest, self._is_solved = np.abs(pair_rewards).max(), False
        self._values.fill(0)
        surprise = -np.log(np.maximum(self._policy, 1e-300))
        gain = self.mdp.pairs.sum_by_state(self._policy * (pair_rewards + surprise))
        if (policy := self._iterate(self._policy, gain)) is not None:
            self._use(policy)
            self._policy, self._is_solved = policy, True
        return self._is_solved

    def _improve(
        self, policy: Floats, gain: Floats, slack: float
    ) -> tuple[Floats, Floats, float, float]:
        backed_up, values = self._values[:, : self.mdp.n_states]
        self._use(policy)
        values += self._system.solve(gain, slack=slack)
        self._backward(self._rewards, self._values, self._slot_policy)
        policy, gain = self._slot_policy[0, self._layout.slots], backed_up - values
        return policy, gain, np.abs(gain).max(), 1 + self._largest + np.abs(values).max()

    def _episode_lengths(self, policy: Floats, slack: float) -> tuple[float, float]:
        self._use(policy)
        steps = self._system.solve(np.ones(self.mdp.n_states), slack=slack)
        return steps.min(), steps.max()

    def _highest_state(self) -> int:
        return int(self._values[0, : self.mdp.n_states].argmax())

    def _move(self, mdp: MDP) -> None:
        super()._move(mdp)
        self._system.move(mdp)
        self._factored = None

    def _follow(self, pair_rewards: Floats, closely: bool) -> bool:
        """Correct the last solution for a small change. Return whether that was enough."""
        rewards, sound = self._layout.to_slots(pair_rewards, -np.inf), self._policy
        backed_up, values = self._values[:, : self.mdp.n_states]

        def residual() -> Floats:
            self._backward(rewards, self._values, self._slot_policy)
            self._policy = self._slot_policy[0, self._layout.slots]
            return np.asarray(backed_up - values)

        if self._is_solved and self._correct(values, residual, False, closely):
            return True
        self._policy = sound
        return False

    def likelihood(self, choices: Cells) -> Likelihood:
        mdp, masses, policy = self.mdp, self._masses, self._policy
        matrix, taken = mdp.pair_transitions, np.zeros(len(mdp.pairs))
        taken[choices.keys] = choices.values
        visits, arriving, surplus = mdp.pairs.sum_by_state(taken), matrix.T, np.empty(len(taken))

        def residual() -> Floats:
            np.subtract(taken, policy * masses[mdp.pairs.states], out=surplus)
            return np.asarray(visits - mdp.discount * (arriving @ surplus) - masses)

        if not self._correct(masses, residual, transposed=True, closely=not masses.any()):
            self._use(policy)
            masses[:] = 0
            masses += self._system.solve(residual(), transposed=True)
            residual()
        backed_up, values = self._values[:, : mdp.n_states]
        value = np.einsum("i,i", choices.values, np.log(np.maximum(policy[choices.keys], 1e-300)))
        value += np.einsum("i,i", visits - masses, backed_up - values)  # For what V still lacks.
        gradients = np.repeat(mdp.discount * surplus, np.diff(matrix.indptr))
        return Likelihood(float(value), surplus, gradients * values.take(matrix.indices))

    def _correct(
        self, unknown: Floats, residual: Callable[[], Floats], transposed: bool, closely: bool
    ) -> bool:
        """Shrink the residual of `unknown`, in place, with the system at hand while that serves."""
        goal, scale, previous = 0.0, 0.0, np.inf
        for _ in range(_MOST_CORRECTIONS):
            if not np.isfinite(size := np.abs(left := residual()).max()):
                break
            if not goal:
                scale = 1 + max(np.abs(unknown).max(), size)
                goal = min(_SHARE_OF_CHANGE * size, _CLOSE * scale if closely else np.inf)
            if size <= max(goal, 8 * EPSILON * scale):
                return True
            is_stale = size > _STILL_SERVES * previous
            if is_stale and size < NEAR_ROUNDING * scale:
                return True
            if is_stale or (previous == np.inf and len(unknown) <= _MOST_STATES_ALWAYS_RENEWED):
                self._use(self._policy)
            slack = max(0.2 * goal / size, 1e-3 if previous == np.inf else 0)
            unknown += self._system.solve(left, transposed=transposed, slack=slack)
            previous = size
        return False

    def _use(self, policy: Floats) -> None:
        if self._factored is not policy:
            self._system.set_policy(policy)
            self._factored = policy

    def policy_at(self, step: int, pairs: slice = slice(None)) -> Floats:
        return self._policy[pairs]

    def policy_of(self, steps: Ints, pairs: Ints) -> Floats:
        return np.asarray(self._policy[pairs])

    def values_ahead(self) -> Floats:
        return np.array(self._values[1, : self.mdp.n_states])

    def flows(self, sources: Cells) -> Floats:
        return np.asarray(self._policy * self._weights(sources, "masses")[self.mdp.pairs.states])

    def flows_by_step(self, sources: Cells) -> Floats:
        return self.flows(sources)[None]

    def _weights(self, cells: Cells, by: Weighting) -> Floats:
        given = np.zeros(self.mdp.n_states)
        given[cells.keys] = cells.values
        if by == "cells":
            return given
        self._use(self._policy)
        masses = self._system.solve(given, transposed=True)
        return masses if by == "masses" else np.maximum(masses, 0)

    def _sweep_derivative(
        self, features: Features, work: kernels.Tangents, cells: Cells, by: Weighting
    ) -> None:
        # From ∇V = 0, one step gives the expected features; from the true ∇V, all that is wanted.
        weights = self._weights(cells, by)[None]
        self._use(self._policy)
        self._derivative(0, self._slot_policy, 0 * weights, work._replace(probes=NO_KEYS))
        used = work.gradients[0].any(axis=0)
        if used.any():
            work.gradients[1][:, used] = self._system.solve(work.gradients[0][:, used])
        self._derivative(0, self._slot_policy, weights, work)
