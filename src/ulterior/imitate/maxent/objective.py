"""An estimator's objective: first in the reward of each pair, then in the weights of features.

Its gradient in the weights is `plan.equations`' gap in feature counts, from the compiled sweeps.
"""

import copy
import math
from collections.abc import Callable
from dataclasses import replace
from functools import cache, cached_property, partial
from typing import Literal, NamedTuple, Self, TypeAlias

import numpy as np
from scipy import sparse

from ulterior.core.arrays import dense
from ulterior.core.native.simd import WIDTH, padded
from ulterior.core.types import Floats, Ints
from ulterior.estimate.conditioning import Conditioning, Design
from ulterior.estimate.objective import MOST_WEIGHTS_FOR_MATRIX, Curvature, Point, Scores
from ulterior.estimate.samples import Units
from ulterior.imitate.maxent import contrasts
from ulterior.imitate.maxent.decisions import Decisions, tally
from ulterior.model.features import Features
from ulterior.model.mdp import MDP
from ulterior.plan.soft.kernels import Cells
from ulterior.plan.soft.sweeps import NO_KEYS, Derivatives, Precision, SoftValues, Sweeps
from ulterior.plan.soft_values import solve_or_raise, sweeps_for

Estimator: TypeAlias = Literal["likelihood", "matching"]

_MOST_NUMBERS_FOR_MATRIX = 4e8
_SQUARED_ROUNDING = 1e-20
_ROWS_OF_A_DESIGN = 1 << 15
_LONG_HORIZON = 36
_WORK_OF_A_FIT, _WORK_OF_A_DECISION = 4e6, 60  # Besides the sweeps, in transitions visited.


class RewardPoint(NamedTuple):
    """A value, with its gradient in each pair's reward and in any probabilities that were given."""

    value: float
    by_reward: Floats
    by_transition: Floats
    solved: SoftValues


class RewardObjective:
    """totals · r − Σ sources · V, as a function of the reward r of each pair, or step and pair.

    Both estimators take this form, and one backward and one forward sweep give its gradient.
    """

    def __init__(
        self,
        decisions: Decisions,
        estimator: Estimator = "likelihood",
        sweeps: Sweeps | None = None,
    ) -> None:
        self.mdp, self.decisions, self.estimator = decisions.mdp, decisions, estimator
        self.contrast = (
            contrasts.likelihood(decisions.tallied)
            if estimator == "likelihood"
            else contrasts.matching(decisions)
        )
        self.sweeps = sweeps or sweeps_for(self.mdp)  # First, as it refuses too large a job.
        self._is_shared = sweeps is not None
        self.totals, self.sources = self.contrast.collected()
        self.final_part = self.contrast.final_part()

    @cached_property
    def totals_by_step(self) -> Cells:
        return self.contrast.totals_by_step()

    def at(self, pair_rewards: Floats, probabilities: Floats | None = None) -> RewardPoint | None:
        """Return None if V diverges. Only a likelihood takes the transitions' `probabilities`."""
        if probabilities is not None:
            if self._is_shared:  # A rough solve only corrects the last, which must then be near.
                self.sweeps, self._is_shared = sweeps_for(self.mdp), False
            if not (solved := self.sweeps.solve(pair_rewards, NO_KEYS, probabilities, "rough")):
                return None
            seen, factors = self.decisions.tallied, solved.sweeps.mdp.factors
            value, by_reward, by_entry = solved.sweeps.likelihood(Cells(seen.keys, seen.weights))
            by_probability = by_entry if factors is None else factors.gradient(by_entry)
            return RewardPoint(value, by_reward, by_probability, solved)
        if (solved := self.sweeps.solve(pair_rewards, self.sources.keys)) is None:
            return None
        # einsum, since BLAS would wake threads that then compete with the sweeps for the cores.
        keys, totals = self.totals_by_step if pair_rewards.ndim == 2 else (slice(None), self.totals)
        value = self.final_part + np.einsum("i,i", totals, pair_rewards.ravel()[keys])
        value -= np.einsum("i,i", self.sources.values, solved.values)
        gradient = solved.sweeps.flows(self.sources)
        np.negative(gradient, out=gradient).ravel()[keys] += totals
        return RewardPoint(float(value), gradient, np.zeros(0), solved)


class WeightObjective:
    """A `RewardObjective` for r = w · φ. Any probabilities of transitions follow the weights.

    Args:
        units: Those of the decisions, among which the scores are split. By default, for a
            likelihood, each decision is one.
    """

    def __init__(
        self, rewards: RewardObjective, features: Features, units: Units | None = None
    ) -> None:
        self.rewards, self.units, mdp = rewards, units, rewards.mdp
        n_numbers = padded(len(features)) * (features.matrix.shape[0] + 2.0 * mdp.n_states)
        self._has_matrix = len(features) <= MOST_WEIGHTS_FOR_MATRIX and (
            n_numbers <= _MOST_NUMBERS_FOR_MATRIX or not sparse.issparse(features.matrix)
        )
        if not (mdp.can_end or sparse.issparse(features.matrix)):
            # A shift of every reward changes nothing here, but a large one would cost precision.
            usual = features.of_pairs(np.array([rewards.totals.argmax()]))
            features = replace(features, matrix=features.matrix - usual)
        self.features = self._steering = features
        self._least_noise: Floats | float = 0.0

    def widened(self, features: Features) -> Self:
        """Return it with more features after its own, whose weights are to be held fixed."""
        wider = copy.copy(self)
        wider.features = features
        if padded(len(features)) == padded(len(self.features)):  # They fill idle SIMD lanes.
            wider._steering = features
        return wider

    def short_sighted(self) -> "WeightObjective | None":
        """Return the likelihood of deciders who look only √H steps ahead, if it would save time.

        Its top is usually near this one's, and its passes cost a small share of these.
        """
        mdp, seen, horizon = self.rewards.mdp, self.rewards.decisions, self.rewards.mdp.horizon or 0
        saved = self._curvature_cost * horizon * (mdp.pair_transitions.nnz + 2 * len(mdp.pairs))
        if horizon < _LONG_HORIZON or saved < _WORK_OF_A_FIT + _WORK_OF_A_DECISION * len(seen.keys):
            return None
        if mdp.varies or self.features.by_step or not (seen.timed and self._has_matrix):
            return None
        if (sweeps := self.rewards.sweeps.shortened(ahead := math.isqrt(horizon))) is None:
            return None
        times, pairs = seen.split(seen.keys)
        keys = np.maximum(times - (horizon - ahead), 0) * len(mdp.pairs) + pairs
        discount = mdp.discount if self.rewards.estimator == "matching" else 1
        decisions = Decisions(sweeps.mdp, keys, seen.weights * discount**times)
        short = type(self)(RewardObjective(decisions, "likelihood", sweeps), self._steering)
        short = short.widened(self.features)
        # Its curvature is the yardstick by which weights are seen to run off, and is none for a
        # feature that is nearly out of sight. So it must fix each feature's reward to about ±1.
        short._least_noise = dense(abs(self.features.matrix).max(axis=0)).ravel() ** 2
        return short

    def at(self, weights: Floats) -> Point | None:
        if (found := self._evaluated(weights)) is None:
            return None
        value, gradient, solved = found
        exact: Callable[[bool], Derivatives] = partial(self._differentiated, solved)
        exact = cache(exact) if self.units else exact  # One sweep then serves both of its uses.
        return Point(
            weights,
            value,
            gradient,
            curvature=partial(self._curvature, solved),
            information=lambda: self._padded(exact(bool(self.units))),
            scores=lambda: self._scores(exact(True)),
            curvature_cost=self._curvature_cost,
        )

    def solved(self, weights: Floats) -> SoftValues:
        """Return the soft values at these weights, or raise if they are infinite."""
        pair_rewards, probabilities = self._split(weights)
        return solve_or_raise(self.rewards.sweeps, pair_rewards, NO_KEYS, probabilities)

    def log_probabilities(self, weights: Floats, times: Ints, pairs: Ints) -> Floats | None:
        """Return log π(a|s) of these decisions, or None if V diverges."""
        pair_rewards, probabilities = self._split(weights)
        precision: Precision = "exact" if probabilities is None else "close"
        if not (
            solved := self.rewards.sweeps.solve(pair_rewards, NO_KEYS, probabilities, precision)
        ):
            return None
        logs = np.maximum(solved.sweeps.policy_of(times, pairs), 1e-300)
        return np.log(logs, out=logs)

    def scored(self) -> tuple[Decisions, Units]:
        """Return the decisions among which the objective is split, and their units."""
        decisions = self.rewards.decisions
        if self.units is None:
            return decisions.tallied, Units.separate("decision", decisions.tallied.weights)
        return decisions, self.units

    def _evaluated(self, weights: Floats) -> tuple[float, Floats, SoftValues] | None:
        """Return the value, its gradient and the soft values; or None if those diverge."""
        if (found := self.rewards.at(*self._split(weights))) is None:
            return None
        gradient = np.concatenate([self.features.totals(found.by_reward), found.by_transition])
        return found.value, gradient, found.solved

    def _split(self, weights: Floats) -> tuple[Floats, Floats | None]:
        own, probabilities = weights[: len(self.features)], weights[len(self.features) :]
        return self.features.rewards(own), probabilities if len(probabilities) else None

    @property
    def _curvature_cost(self) -> float:
        blocks = padded(len(self._steering)) / WIDTH
        if self.rewards.mdp.horizon is None:
            return 0.5 + blocks / 4 + blocks**2 / 50
        # Outer products are taken in every state for matching, but only where visited otherwise.
        return blocks * (1.5 + blocks * (0.4 if self.rewards.estimator == "matching" else 0.1))

    def _curvature(self, solved: SoftValues) -> Curvature:
        if not self._has_matrix:
            return self._rough_diagonal
        differentiate = partial(solved.sweeps.differentiate, self._steering)
        if self.rewards.estimator == "likelihood":
            return self._padded(differentiate(self._visits, "cells"))  # The Fisher matrix.
        return self._padded(differentiate(self.rewards.sources, "positive masses"))

    def _differentiated(self, solved: SoftValues, with_scores: bool) -> Derivatives:
        probes = self._split_contrast.probes if with_scores else NO_KEYS
        return solved.sweeps.differentiate(self.features, self.rewards.sources, "masses", probes)

    def _padded(self, found: Derivatives) -> Curvature:
        matrix, noise = found.covariance, _SQUARED_ROUNDING * found.sizes
        if lacking := len(self.features) - len(noise):
            matrix, noise = np.pad(matrix, (0, lacking)), np.pad(noise, (0, lacking))
        return Curvature(matrix, np.maximum(noise, self._least_noise))

    def _scores(self, found: Derivatives) -> Scores:
        units = self.scored()[1]
        return units.scores(self._split_contrast.gradients(units, self.features, found))

    @cached_property
    def _split_contrast(self) -> contrasts.Contrast:
        """The objective in terms that each belong to one unit."""
        is_likelihood = self.rewards.estimator == "likelihood"
        return contrasts.likelihood(self.scored()[0]) if is_likelihood else self.rewards.contrast

    @cached_property
    def _visits(self) -> Cells:
        decisions, mdp = self.rewards.decisions.tallied, self.rewards.mdp
        n_cells = (mdp.horizon or 1) * mdp.n_states
        return Cells(*tally(decisions.cells(decisions.keys), decisions.weights, n_cells))

    @cached_property
    def _rough_diagonal(self) -> Curvature:
        """Each feature's sum of squares over the decisions, as if every pair were seen a little."""
        totals = np.abs(self.rewards.totals)
        totals, squares = totals + totals.mean(), self.features.mapped(lambda matrix: matrix**2)
        if n_steps := squares.n_steps:
            totals = np.broadcast_to(totals / n_steps, (n_steps, len(totals)))
        diagonal = squares.totals(totals)
        return Curvature(diagonal, np.zeros(len(diagonal)))


def design_of(features: Features, mdp: MDP) -> Design:
    """Return the features, with any reward that changes no choice: it adds 1 to V."""
    (steps, rows), idle = sampled_rows(features), _idle_reward(features, mdp)
    matrix = features.of_rows(rows, steps) if features.by_step else features.matrix
    return Design(matrix, None if idle is None else idle[rows])


def sampled_rows(features: Features) -> tuple[Ints | int, Ints | slice]:
    """Return the steps and the rows of features that a design holds.

    It only shows how large and how alike they are. So if they vary with the step, it holds each
    row at a few steps, and each column at its extremes.
    """
    if not (n_steps := features.n_steps):
        return 0, slice(None)
    count = min(_ROWS_OF_A_DESIGN // (n_rows := features.matrix.shape[0]) + 1, n_steps)
    shifts = np.random.default_rng(0).integers(n_steps, size=n_rows)
    steps = (np.arange(count)[:, None] * n_steps // count + shifts) % n_steps
    extremes = [(each.argmin(), each.argmax()) for each in features.by_step.values()]
    return np.divmod(np.append(steps * n_rows + np.arange(n_rows), extremes), n_rows)


def _idle_reward(features: Features, mdp: MDP) -> Floats | None:
    states = mdp.pairs.states if features.by_pair else np.arange(mdp.n_states)
    if not mdp.can_end or mdp.discount == 0:
        return np.ones(len(states))
    if mdp.horizon is not None or mdp.ending[~mdp.terminal[mdp.pairs.states]].any():
        return None
    return np.where(mdp.terminal[states], 1, 1 - mdp.discount)


def conditioned(features: Features, mdp: MDP, conditioning: Conditioning) -> Features:
    """Return the features as they are fitted."""
    if not conditioning.changes:
        return features
    return features.mapped(partial(conditioning.features, idle=_idle_reward(features, mdp)))
