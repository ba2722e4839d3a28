"""Predictions of the reward for the doubly robust estimate, each made without its own row."""

from dataclasses import replace
from typing import Any

import numpy as np

from ulterior.bandits.estimators import EstimatorOracle
from ulterior.bandits.log import Log
from ulterior.bandits.oracles import Classifier, LinearScores
from ulterior.bandits.tuned_ridge import fit_tuned_ridge
from ulterior.core import progress
from ulterior.core.arrays import as_floats
from ulterior.core.errors import InputError
from ulterior.core.types import Floats

_FOLDS = 5
_CELLS_AT_ONCE = 2**20


def predict_rewards(log: Log, target: Floats, model: Any) -> tuple[Floats, Floats]:
    """Return each row's predicted reward under the policy `target`, and for its logged arm.

    Both are on the scale [0, 1]. `model` is None, a scikit-learn regressor, or an array.
    """
    # Each arm's rewards are predicted best with every row weighted alike.
    log = replace(log, propensities=np.ones(len(log)))
    if model is None:
        return _leave_one_out(log, target)
    if hasattr(model, "get_params"):
        return _cross_fitted(log, target, model)
    given = as_floats("reward_model", model)
    if given.shape != target.shape or not np.isfinite(given).all():
        raise InputError(
            f"reward_model must be a regressor, or finite predictions of shape {target.shape}."
        )
    low, high = log.reward_range
    return _combine((given - low) / (high - low), log, target)


def _combine(predictions: Floats, log: Log, target: Floats) -> tuple[Floats, Floats]:
    clipped = predictions.clip(0, 1)
    return np.einsum("na,na->n", target, clipped), clipped[np.arange(len(log)), log.actions]


def _predict(model: Classifier, log: Log, target: Floats) -> Floats:
    both = np.empty((2, len(log)))
    batch = max(1, _CELLS_AT_ONCE // len(log.arms))
    for start in range(0, len(log), batch):
        part = log.take(rows := slice(start, start + batch))
        both[:, rows] = _combine(model.scores(part.contexts), part, target[rows])
    return both


def _leave_one_out(log: Log, target: Floats) -> tuple[Floats, Floats]:
    fit = fit_tuned_ridge(log.reward_vectors())
    expected, in_sample = _predict(LinearScores(fit.coefficients), log, target)
    # A row enters the regression of its own arm only.
    logged = fit.left_out.clip(0, 1)
    return expected + target[np.arange(len(log)), log.actions] * (logged - in_sample), logged


def _cross_fitted(log: Log, target: Floats, regressor: Any) -> tuple[Floats, Floats]:
    from sklearn.base import is_classifier

    if is_classifier(regressor):
        raise InputError("reward_model is a classifier; give a regressor, also for clicks.")
    both, order = np.empty((2, len(log))), log.shuffled_rows(seed=0)
    for fold in range(min(_FOLDS, len(log))):
        progress.report("Fitting the rewards", fraction=fold / _FOLDS)
        held = np.arange(len(log)) % _FOLDS == fold
        model = EstimatorOracle(regressor).fit_rewards(log.take(order[~held]).reward_vectors())
        both[:, order[held]] = _predict(model, log.take(order[held]), target[order[held]])
    return both[0], both[1]
