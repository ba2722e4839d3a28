"""Ridge regression for each arm, with its penalty chosen by leave-one-out error.

Features are standardised first, so their units do not matter. Every arm, intercept included, is
shrunk toward the mean reward of the whole log, which matters where rewards are rare.
"""

from typing import NamedTuple

import numpy as np

from ulterior.bandits.log import RewardVectors
from ulterior.core import progress
from ulterior.core.resources import require_memory
from ulterior.core.types import Floats

_PENALTIES = 10.0 ** np.arange(-1, 6.1, 0.5)
_INTERCEPT_SCALE = 10.0  # A larger column is shrunk less: arms differ more often than slopes do.


class TunedRidge(NamedTuple):
    """The fit, and its prediction for each row's own arm when that row is left out of it."""

    coefficients: Floats
    left_out: Floats


def fit_tuned_ridge(vectors: RewardVectors) -> TunedRidge:
    """Return coefficients of shape (arms, d + 1) in the contexts' own units, the intercept last."""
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
