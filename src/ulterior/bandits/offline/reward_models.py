"""Predictions of the reward for the doubly robust estimate, each made without its own row."""

from dataclasses import replace
from typing import Any

import numpy as np

from ulterior.bandits.log import Log
from ulterior.bandits.offline.estimators import EstimatorOracle
from ulterior.bandits.offline.oracles import Classifier, LinearScores
from ulterior.bandits.offline.ridge import fit_tuned_ridge
from ulterior.core import progress
from ulterior.core.arrays import as_floats
from ulterior.core.errors import InputError
from ulterior.core.types import Floats
from ulterior.model.checking.alignment import by_header

_CUTS = 0.2, 0.4, 0.6, 0.8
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
    given = as_floats("reward_model", by_header("reward_model", model, "arm", log.arms))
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
    both = np.empty((2, len(log)))
    for fold, held in enumerate(folds := log.split(_CUTS, seed=0)):
        progress.report("Fitting the rewards", fraction=fold / len(folds))
        if len(held):
            rest = log.take(np.concatenate(folds[:fold] + folds[fold + 1 :]))
            model = EstimatorOracle(regressor).fit_rewards(rest.reward_vectors())
            both[:, held] = _predict(model, log.take(held), target[held])
    return both[0], both[1]
