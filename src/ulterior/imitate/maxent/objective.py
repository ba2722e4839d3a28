"""An estimator's objective: first in the reward of each pair, then in the weights of features."""

from dataclasses import replace
from functools import cached_property, partial
from typing import Literal, TypeAlias

import numpy as np
from scipy import sparse

from ulterior.core.checks import check_choice
from ulterior.core.native.simd import WIDTH, padded
from ulterior.core.types import Bools, Floats, Ints
from ulterior.estimate.conditioning import Conditioning
from ulterior.estimate.estimation import MOST_WEIGHTS_FOR_MATRIX
from ulterior.estimate.objective import Curvature
from ulterior.imitate.maxent import contrasts
from ulterior.imitate.maxent.decisions import Decisions, tally
from ulterior.model.features import Features
from ulterior.model.mdp import MDP
from ulterior.model.policies.tabular import TabularPolicy
from ulterior.plan.soft.kernels import Cells
from ulterior.plan.soft.sweeps import NO_KEYS, Derivatives, Likelihood
from ulterior.plan.soft_values import soft_policy, sweeps_for

Estimator: TypeAlias = Literal["likelihood", "matching"]
ESTIMATORS = ("likelihood", "matching")

_MOST_NUMBERS_FOR_MATRIX = 4e8
_SQUARED_ROUNDING = 1e-20


class RewardObjective:
    """totals · r − Σ sources · V, as a function of the reward r of each pair.

    Both estimators take this form, and one backward and one forward sweep give its gradient.

    Args:
        estimator: By default the likelihood, unless the times that it needs are unknown.
    """

    def __init__(self, decisions: Decisions, estimator: Estimator | None = None) -> None:
        self.estimator = estimator or ("likelihood" if decisions.timed else "matching")
        check_choice("estimator", self.estimator, ESTIMATORS)
        self.mdp, self.decisions = decisions.mdp, decisions
        self.contrast = (
            contrasts.likelihood(decisions.tallied)
            if self.estimator == "likelihood"
            else contrasts.matching(decisions)
        )
        self.sweeps = sweeps_for(self.mdp)  # First, as it refuses a job that is too large.
        self.totals, self.sources = _collect(self.contrast)

    def evaluate(self, pair_rewards: Floats) -> tuple[float, Floats] | None:
        """Return the value and its gradient, or None if the soft values diverge."""
        self._move_back()
        if (values := self.sweeps.solve(pair_rewards, self.sources.keys)) is None:
            return None
        # einsum, since BLAS would wake threads that then compete with the sweeps for the cores.
        value = np.einsum("i,i", self.totals, pair_rewards)
        value -= np.einsum("i,i", self.sources.values, values)
        return float(value), self.totals - self.sweeps.flows(self.sources)

    def with_moves(self, pair_rewards: Floats, probabilities: Floats) -> Likelihood | None:
        """Return the likelihood if the transitions had these probabilities."""
        if not self.follow(pair_rewards, probabilities):
            return None
        seen = self.decisions.tallied
        return self.sweeps.likelihood(Cells(seen.keys, seen.weights))

    def follow(self, pair_rewards: Floats, probabilities: Floats, closely: bool = False) -> bool:
        """Solve under these probabilities, if there are any. Return whether V is finite."""
        if not len(probabilities):
            self._move_back()
            return self.sweeps.solve(pair_rewards) is not None
        self.sweeps.move(probabilities)
        return self.sweeps.follow(pair_rewards, closely)

    def _move_back(self) -> None:
        if self.sweeps.mdp.pair_transitions.data is not self.mdp.pair_transitions.data:
            self.sweeps.move(self.mdp.pair_transitions.data)

    def log_probabilities(self, times: Ints, pairs: Ints) -> Floats:
        """Return log π(a|s) of these decisions, as last solved."""
        logs = np.maximum(self.sweeps.policy_of(times, pairs), 1e-300)
        return np.log(logs, out=logs)

    def solved(self, pair_rewards: Floats) -> tuple[MDP, TabularPolicy]:
        """Return the MDP with the rewards that were last evaluated, and their soft policy."""
        mdp = self.sweeps.mdp.replace(pair_rewards=pair_rewards)
        return mdp, soft_policy(mdp, self.sweeps)


def _collect(contrast: contrasts.Contrast) -> tuple[Floats, Cells]:
    """Rewrite each Q as r + γ P V, and gather the coefficients of r and of V."""
    decisions, mdp, q = contrast.decisions, contrast.decisions.mdp, contrast.q
    n_states, n_pairs, n_times = mdp.n_states, len(mdp.pairs), mdp.horizon or 1
    times, pairs = decisions.split(q.keys)
    totals = np.bincount(pairs, q.weights, n_pairs).astype(np.float64)
    totals += np.bincount(contrast.rewards.keys, contrast.rewards.weights, n_pairs)
    keys, weights = [decisions.cells(contrast.values.keys)], [contrast.values.weights]
    if len(pairs):
        taken = sparse.csr_array((q.weights, (times, pairs)), shape=(n_times, n_pairs))
        arrived = taken @ mdp.pair_transitions
        delay = int(mdp.horizon is not None)
        within = arrived.indptr[: n_times + 1 - delay]
        later = np.repeat(np.arange(delay, n_times) * n_states, np.diff(within))
        keys.append(later + arrived.indices[: len(later)])
        weights.append(-mdp.discount * arrived.data[: len(later)])
    if contrast.start_shares is not None:
        keys.append(np.arange(n_states))
        weights.append(contrast.start_shares.sum() * contrasts.opening_distribution(decisions))
    return totals, Cells(*tally(np.concatenate(keys), np.concatenate(weights), n_times * n_states))


class WeightObjective:
    """A `RewardObjective` for r = w · φ, with the curvatures that `estimate` asks for.

    For a likelihood, `evaluate` also takes the transitions' probabilities after the weights.

    Attributes:
        probes: Sorted keys time * pairs + pair, for which `information` leaves ∇Q and ∇V in
            `slopes`.
    """

    def __init__(self, rewards: RewardObjective, features: Features) -> None:
        self.rewards, mdp = rewards, rewards.mdp
        n_numbers = padded(len(features)) * (features.matrix.shape[0] + 2.0 * mdp.n_states)
        self.has_matrix = len(features) <= MOST_WEIGHTS_FOR_MATRIX and (
            n_numbers <= _MOST_NUMBERS_FOR_MATRIX or not sparse.issparse(features.matrix)
        )
        if not (mdp.can_end or sparse.issparse(features.matrix)):
            # A shift of every reward changes nothing here, but a large one would cost precision.
            usual = features.of_pairs(np.array([rewards.totals.argmax()]))
            features = replace(features, matrix=features.matrix - usual)
        self.features, self.probes = features, NO_KEYS

    @property
    def curvature_cost(self) -> float:
        blocks = padded(len(self.features)) / WIDTH
        if self.rewards.mdp.horizon is None:
            return 0.5 + blocks / 4 + blocks**2 / 50
        # Outer products are taken in every state for matching, but only where visited otherwise.
        return blocks * (1.5 + blocks * (0.4 if self.rewards.estimator == "matching" else 0.1))

    def evaluate(self, weights: Floats) -> tuple[float, Floats] | None:
        count = len(self.features)
        pair_rewards = self.features.rewards(weights[:count])
        if len(weights) > count:
            if (found := self.rewards.with_moves(pair_rewards, weights[count:])) is None:
                return None
            return found.value, np.append(
                self.features.totals(found.by_reward), found.by_transition
            )
        if (result := self.rewards.evaluate(pair_rewards)) is None:
            return None
        return result[0], self.features.totals(result[1])

    def log_probabilities(self, at: Floats, times: Ints, pairs: Ints) -> Floats | None:
        """Return those of these decisions, at what `evaluate` takes; None if V diverges."""
        count = len(self.features)
        if not self.rewards.follow(self.features.rewards(at[:count]), at[count:], closely=True):
            return None
        return self.rewards.log_probabilities(times, pairs)

    def curvature(self, weights: Floats) -> Curvature:
        if not self.has_matrix:
            return self._rough_diagonal
        differentiate = partial(self.rewards.sweeps.differentiate, self.features)
        if self.rewards.estimator == "likelihood":
            return _as_curvature(differentiate(self._visits, "cells"))  # The Fisher matrix.
        return _as_curvature(differentiate(self.rewards.sources, "positive masses"))

    def information(self, weights: Floats) -> Curvature:
        sweeps, sources = self.rewards.sweeps, self.rewards.sources
        found = sweeps.differentiate(self.features, sources, "masses", self.probes)
        self.slopes = found.q_slopes, found.value_slopes
        return _as_curvature(found)

    @cached_property
    def _visits(self) -> Cells:
        decisions, mdp = self.rewards.decisions.tallied, self.rewards.mdp
        n_cells = (mdp.horizon or 1) * mdp.n_states
        return Cells(*tally(decisions.cells(decisions.keys), decisions.weights, n_cells))

    @cached_property
    def _rough_diagonal(self) -> Curvature:
        """Each feature's sum of squares over the decisions, as if every pair were seen a little."""
        totals = np.abs(self.rewards.totals)
        squares = replace(self.features, matrix=self.features.matrix**2)
        diagonal = squares.totals(totals + totals.mean())
        return Curvature(diagonal, np.zeros(len(diagonal)))


def idle_reward(features: Features, mdp: MDP) -> Floats | None:
    """Return, for each row of the features, a reward that changes no choice: it adds 1 to V."""
    states = mdp.pairs.states if features.by_pair else np.arange(mdp.n_states)
    if not mdp.can_end:
        return np.ones(len(states))
    if mdp.horizon is not None or mdp.ending[~mdp.terminal[mdp.pairs.states]].any():
        return None
    return np.where(mdp.terminal[states], 1, 1 - mdp.discount)


def conditioned(features: Features, mdp: MDP, usable: Bools) -> tuple[Features, Conditioning]:
    """Return the features as they are fitted; see `Conditioning`."""
    conditioning = Conditioning.of(features.matrix, usable, idle := idle_reward(features, mdp))
    return replace(features, matrix=conditioning.features(features.matrix, idle)), conditioning


def _as_curvature(found: Derivatives) -> Curvature:
    return Curvature(found.covariance, _SQUARED_ROUNDING * found.sizes)
