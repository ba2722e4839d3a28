"""Ridge regression for each arm: tuned on a whole log, or kept current reward by reward."""

import math
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from ulterior.bandits.log import RewardVectors
from ulterior.core import progress
from ulterior.core.archive.file import Saveable
from ulterior.core.native.jit import inline, kernel
from ulterior.core.resources import require_memory
from ulterior.core.types import Floats, Ints

_PENALTIES = 10.0 ** np.arange(-1, 6.1, 0.5)
_INTERCEPT_SCALE = 10.0  # A larger column is shrunk less: arms differ more often than slopes do.


class TunedRidge(NamedTuple):
    """The fit, and its prediction for each row's own arm when that row is left out of it."""

    coefficients: Floats
    left_out: Floats


def fit_tuned_ridge(vectors: RewardVectors) -> TunedRidge:
    """Return coefficients of shape (arms, d + 1) in the contexts' own units, the intercept last.

    Features are standardised first, so their units do not matter, and the penalty is chosen by
    leave-one-out error. Every arm, intercept included, is shrunk toward the mean reward of the
    whole log, which matters where rewards are rare.
    """
    contexts, _, rewards, weights, arms = vectors
    size = contexts.shape[1] + 1
    n_floats = 4.0 * size**2 + len(_PENALTIES) * (len(rewards) + len(arms) * size)
    require_memory(8 * n_floats, f"A regression on {size - 1:,} features", "Use fewer features.")
    centre, spread = contexts.mean(axis=0), contexts.std(axis=0)
    spread[spread <= 1e-12 * np.abs(centre)] = np.inf  # A constant says nothing.
    overall = np.average(rewards, weights=weights)

    paths = np.zeros((len(arms), size, len(_PENALTIES)))
    misses = np.empty((len(rewards), len(_PENALTIES)))
    for arm, rows in enumerate(vectors.rows_by_arm()):
        progress.report("Fitting the rewards", fraction=arm / len(arms))
        if len(rows):
            design = np.full((len(rows), size), _INTERCEPT_SCALE)
            design[:, :-1] = (contexts[rows] - centre) / spread
            paths[arm], misses[rows] = _ridge_path(design, rewards[rows] - overall, weights[rows])

    best = np.einsum("n,np,np->p", weights, misses, misses).argmin()
    slopes = paths[:, :-1, best] / spread
    intercepts = overall + _INTERCEPT_SCALE * paths[:, -1, best] - slopes @ centre
    return TunedRidge(np.column_stack([slopes, intercepts]), rewards - misses[:, best])


def _ridge_path(design: Floats, targets: Floats, weights: Floats) -> tuple[Floats, Floats]:
    """Return the coefficients and the leave-one-out residuals, a column for each penalty."""
    root = np.sqrt(weights / weights.mean())[:, None]
    design *= root
    eigenvalues, axes = np.linalg.eigh(design.T @ design)
    rotated = design @ axes
    inverse = 1 / (eigenvalues[:, None] + _PENALTIES)
    solutions = inverse * (rotated.T @ (root * targets[:, None]))
    residuals = targets[:, None] - rotated @ solutions / root
    return axes @ solutions, residuals / (1 - rotated**2 @ inverse)


@dataclass
class OnlineRidge(Saveable):
    """Ridge regression for each arm, brought up to date in O(d²) by each reward.

    An arm keeps the triangular factor [R | z] of its weighted rows [x, 1 | reward], so that
    RᵀR = ridge · I + Σ weight · x xᵀ and the coefficients solve R θ = z. Givens rotations of each
    row into it stay accurate with features of any scale, where updating an inverse does not.
    `factors` has shape (arms, d + 1, d + 2); `coefficients` (arms, d + 1), intercept last.
    """

    ridge: float
    factors: Floats
    coefficients: Floats

    @classmethod
    def start(cls, n_arms: int, n_features: int, ridge: float) -> Self:
        size = n_features + 1
        job = f"A linear model of {n_features:,} features for {n_arms:,} arms"
        require_memory(8.0 * n_arms * size**2, job, "Use fewer features.")
        prior = math.sqrt(ridge) * np.eye(size, size + 1)
        return cls(ridge, np.tile(prior, (n_arms, 1, 1)), np.zeros((n_arms, size)))

    def add_arm(self) -> None:
        fresh = self.start(1, self.coefficients.shape[1] - 1, self.ridge)
        self.factors = np.concatenate([self.factors, fresh.factors])
        self.coefficients = np.concatenate([self.coefficients, fresh.coefficients])

    def learn(self, arm: int, context: Floats, reward: float, weight: float) -> None:
        _learn(self.factors, self.coefficients, arm, context, reward, weight)

    def learn_many(self, arms: Ints, contexts: Floats, rewards: Floats, weights: Floats) -> None:
        batch = max(1, 10**8 // self.factors[0].size)  # Short calls keep Ctrl-C prompt.
        for start in range(0, len(arms), batch):
            at = slice(start, start + batch)
            rows = arms[at], contexts[at], rewards[at], weights[at]
            _learn_many(self.factors, self.coefficients, *rows)

    def scores(self, context: Floats, alpha: float) -> Floats:
        """Return each arm's θ · x + alpha √(xᵀ (RᵀR)⁻¹ x)."""
        scores = np.empty(len(self.factors))
        _score(self.factors, self.coefficients, context, alpha, scores)
        return scores


@inline
def _fill_row(row: Floats, context: Floats) -> None:
    for j in range(len(context)):
        row[j] = context[j]
    row[len(context)] = 1


@kernel
def _learn(
    factors: Floats, coefficients: Floats, arm: int, context: Floats, reward: float, weight: float
) -> None:
    factor, theta, size = factors[arm], coefficients[arm], factors.shape[1]
    row = np.empty(size + 1)
    _fill_row(row, context)
    row[size] = reward
    row *= math.sqrt(weight)
    for i in range(size):
        if row[i] != 0:
            length = math.sqrt(factor[i, i] ** 2 + row[i] ** 2)
            cosine, sine = factor[i, i] / length, row[i] / length
            for j in range(np.uint64(i), np.uint64(size + 1)):
                kept = factor[i, j]
                factor[i, j] = cosine * kept + sine * row[j]
                row[j] = cosine * row[j] - sine * kept
    for i in range(size - 1, -1, -1):
        known = 0.0
        for j in range(np.uint64(i + 1), np.uint64(size)):
            known += factor[i, j] * theta[j]
        theta[i] = (factor[i, size] - known) / factor[i, i]


@kernel
def _learn_many(
    factors: Floats,
    coefficients: Floats,
    arms: Ints,
    contexts: Floats,
    rewards: Floats,
    weights: Floats,
) -> None:
    for n in range(len(arms)):
        _learn(factors, coefficients, arms[n], contexts[n], rewards[n], weights[n])


@kernel
def _score(
    factors: Floats, coefficients: Floats, context: Floats, alpha: float, scores: Floats
) -> None:
    size = factors.shape[1]
    row = np.empty(size)
    for arm in range(len(factors)):
        _fill_row(row, context)
        mean = variance = 0.0
        for j in range(size):
            mean += coefficients[arm, j] * row[j]
        for i in range(size if alpha else 0):  # Solves Rᵀ y = x, for the variance y · y.
            if row[i] != 0:
                y = row[i] / factors[arm, i, i]
                variance += y * y
                for j in range(np.uint64(i + 1), np.uint64(size)):
                    row[j] -= y * factors[arm, i, j]
        scores[arm] = mean + alpha * math.sqrt(variance)
