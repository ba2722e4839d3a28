"""Soft dynamic programming as three operations, which every use of soft values is built from.

These are the equations of `plan.equations`, compiled. With V_h(s) = log Σ_a exp Q_h(s, a) and π its
softmax policy, for signed *sources* m_h(s):

    solve          V and π, backward in time
    flows          Σ_h π_h λ_h, where λ_h = m_h + γ Pᵀ(π λ)_{h−1}: the gradient of Σ m·V in r
    differentiate  Σ λ · Cov_π(∇Q): its Hessian in the weights of a linear reward

With no horizon there is one time, 0, and each sweep is a linear system. With one, V_H is the MDP's
final values, and r, P and φ may each vary with h. Gradients in r have the shape that r has.

Where the transitions are fitted too, `likelihood` gives Σ c log π for choices c. Its gradient in r
is the choices less their flows, x; and in P(s' | s, a) it is γ Σ_h x_h(s, a) V_{h+1}(s').
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from ulterior.core.arrays import unsigned
from ulterior.core.native.simd import WIDTH, aligned_zeros, padded
from ulterior.core.resources import require_memory
from ulterior.core.types import Floats, Ints
from ulterior.model.features import Features
from ulterior.model.mdp import MDP
from ulterior.plan.soft import kernels
from ulterior.plan.soft.kernels import Cells
from ulterior.plan.soft.layout import Layout

Weighting: TypeAlias = Literal["cells", "masses", "positive masses"]
"""What weighs each state's covariance: the cells as given, or the λ that flows from them."""

Precision: TypeAlias = Literal["exact", "close", "rough"]
"""The error in V: rounding; next to none; or a small share of its change since the last solve."""

NO_KEYS: Ints = np.zeros(0, np.int64)
NO_CELLS = Cells(NO_KEYS, np.zeros(0))


class Derivatives(NamedTuple):
    """The result of `differentiate`.

    Attributes:
        covariance: Σ weight · Cov_π(∇Q), shape (d, d).
        sizes: Σ |weight| · (∇V)², shape (d,).
        q_gradients, value_gradients: ∇Q of each probed pair, and ∇V of its state: (probes, d).
    """

    covariance: Floats
    sizes: Floats
    q_gradients: Floats
    value_gradients: Floats


class Likelihood(NamedTuple):
    """Σ choices · log π, and its gradient in each pair's reward and each transition's chance."""

    value: float
    by_reward: Floats
    by_transition: Floats


class _Problem(NamedTuple):
    pair_rewards: Floats
    probabilities: Floats
    precision: Precision

    def answers(self, other: "_Problem") -> bool:
        """Return whether its solution is the other's too."""
        is_same = self.probabilities is other.probabilities and self.precision == "exact"
        return is_same and np.array_equal(self.pair_rewards, other.pair_rewards)


@dataclass(frozen=True)
class SoftValues:
    """One solution of the soft Bellman equation. `values` is V at the keys that were asked for."""

    values: Floats
    _problem: _Problem
    _work_space: "Sweeps"

    @property
    def sweeps(self) -> "Sweeps":
        """The work space with this solution in it: solved again, if another has used it since."""
        if self._work_space._problem is not self._problem:
            self._work_space._load(self._problem, NO_KEYS)
        return self._work_space


class Sweeps(ABC):
    """The work space for one MDP, whose own rewards are ignored. Use it from one thread.

    It has room for one solution. Call `solve`, and ask the rest through `SoftValues.sweeps`.

    Attributes:
        mdp: With the transitions' probabilities of the solution that it holds.
    """

    def __init__(self, mdp: MDP) -> None:
        self.mdp = self._given = mdp
        self._problem: _Problem | None = None
        self._prepared: tuple[Features, kernels.Tangents] | None = None

    def solve(
        self,
        pair_rewards: Floats,
        keys: Ints = NO_KEYS,
        probabilities: Floats | None = None,
        precision: Precision = "exact",
    ) -> SoftValues | None:
        """Return the solution for these rewards, or None if V is infinite.

        Args:
            keys: Where V is wanted: sorted, and each time * S + state.
            probabilities: In place of the MDP's own.
        """
        own = self._given.probabilities
        problem = _Problem(pair_rewards, own if probabilities is None else probabilities, precision)
        if not len(keys) and self._problem and self._problem.answers(problem):
            return SoftValues(np.zeros(0), self._problem, self)
        values = self._load(problem, keys)
        return None if values is None else SoftValues(values, problem, self)

    def _load(self, problem: _Problem, keys: Ints) -> Floats | None:
        self._problem = None  # Stays so if the solve diverges or is interrupted.
        if problem.probabilities is not self.mdp.probabilities:
            self._move(self._given.with_probabilities(problem.probabilities))
        if (values := self._solve(problem.pair_rewards, keys, problem.precision)) is not None:
            self._problem = problem
        return values

    def _move(self, mdp: MDP) -> None:
        self.mdp = mdp
        self._layout.move(mdp)

    @abstractmethod
    def _solve(self, pair_rewards: Floats, keys: Ints, precision: Precision) -> Floats | None: ...

    @abstractmethod
    def policy_at(self, step: int, pairs: slice = slice(None)) -> Floats:
        """Return π at `step` for a range of pairs."""

    @abstractmethod
    def flows(self, sources: Cells) -> Floats:
        """Return each pair's discounted flow, summed over time unless the rewards vary."""

    @abstractmethod
    def flows_by_step(self, sources: Cells) -> Floats:
        """Return each pair's discounted flow at each time, shape (H or 1, pairs)."""

    @abstractmethod
    def policy_of(self, steps: Ints, pairs: Ints) -> Floats:
        """Return π for each of `pairs`, at the matching one of `steps`."""

    @abstractmethod
    def values_ahead(self) -> Floats:
        """Return V as a first choice sees it, one step on."""

    @abstractmethod
    def likelihood(self, choices: Cells) -> Likelihood:
        """Return the log-likelihood of choices, whose keys are time * pairs + pair."""

    def shortened(self, horizon: int) -> "Sweeps | None":
        """Return a work space for the MDP with a shorter horizon, if making one is cheap."""
        return None

    def _sweep_derivative(
        self, features: Features, work: kernels.Tangents, cells: Cells, by: Weighting
    ) -> None:
        raise NotImplementedError  # An engine writes either this or `differentiate`.

    def differentiate(
        self, features: Features, cells: Cells, by: Weighting, probes: Ints = NO_KEYS
    ) -> Derivatives:
        """Return derivatives in the weights; `probes` are sorted keys time * pairs + pair."""
        if self._prepared is None or self._prepared[0] is not features:
            self._prepared = features, self._room_for(features)
        work, count = self._prepared[1], len(features)
        for array in (work.gradients, work.covariances, work.sizes):
            array.fill(0)
        require_memory(16.0 * len(probes) * padded(count), "The scores", "Use Hessian errors.")
        work = work._replace(probes=probes, probed=np.empty((len(probes), 2, padded(count))))
        self._sweep_derivative(features, work, cells, by)
        lower = np.tril(work.covariances.sum(axis=0)[:count, :count])
        return Derivatives(
            lower + np.tril(lower, -1).T,
            work.sizes.sum(axis=0)[:count],
            work.probed[:, 0, :count],
            work.probed[:, 1, :count],
        )

    def _room_for(self, features: Features) -> kernels.Tangents:
        width, pairs, n_rows = padded(len(features)), self.mdp.pairs, features.matrix.shape[0]
        n_parts, queue = len(self._state_parts) - 1, kernels.QUEUE + np.diff(pairs.offsets).max()
        require_memory(
            8.0 * width * (n_rows + 2 * pairs.n_states + n_parts * (width + int(queue))),
            f"The curvature of {len(features):,} features over {pairs.n_states:,} states",
            "Use fewer features.",
        )
        table = aligned_zeros(n_rows, width)
        table[:, : len(features)] = features.at(0).dense()
        rows = np.arange(n_rows, dtype=np.int32) if features.by_pair else pairs.states
        return kernels.Tangents(
            features=table,
            feature_rows=unsigned(rows),
            gradients=aligned_zeros(2, pairs.n_states, width),
            queues=aligned_zeros(n_parts, queue, width),
            queue_weights=aligned_zeros(n_parts, queue + 2 * WIDTH),
            covariances=aligned_zeros(n_parts, width, width),
            sizes=aligned_zeros(n_parts, width + 4 * WIDTH),
            probes=NO_KEYS,
            probed=np.empty((0, 2, width)),
        )

    @cached_property
    def _layout(self) -> Layout:
        return Layout(self._given)

    @cached_property
    def _state_parts(self) -> Ints:
        return np.minimum(self._layout.groups.parts * WIDTH, self.mdp.n_states)

    def _backward(
        self,
        rewards: Floats,
        values: Floats,
        policy: Floats,
        steps: range = range(1),
        segment_start: int = 0,
    ) -> None:
        """Back up over some `steps` of a segment, which share their transitions and rewards."""
        layout = self._layout
        transitions = layout.transitions[self.mdp.layer_at(segment_start + steps.start)]
        arguments = (
            layout.groups,
            transitions,
            self.mdp.discount,
            rewards,
            values,
            policy,
            layout.rooms,
        )
        layout.sweep(kernels.backward, steps, *arguments, reverse=True)

    def _derivative(
        self,
        segment_start: int,
        policy: Floats,
        weights: Floats,
        work: kernels.Tangents,
        steps: range = range(1),
    ) -> None:
        """Carry ∇V over some `steps` of a segment, which share their transitions and features."""
        matrix = self.mdp.transitions_at(segment_start + steps.start)
        blocks = work.features.shape[1] / WIDTH
        self._layout.sweep(
            kernels.derivative,
            steps,
            self._state_parts,
            self.mdp.pairs.offsets,
            unsigned(self._layout.slots),
            kernels.Rows(unsigned(matrix.indptr), unsigned(matrix.indices), matrix.data),
            self.mdp.discount,
            segment_start,
            policy,
            weights,
            work,
            reverse=True,
            cost=blocks * (3 + blocks / 2),
        )
