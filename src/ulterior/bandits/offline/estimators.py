"""The importance-weighted estimators of a policy's mean reward, and their intervals.

The weights are w = π(a|x) / propensity, and rewards are scaled to [0, 1].
"""

import math
from dataclasses import replace
from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np

from ulterior.bandits.log import Log
from ulterior.bandits.offline.oracles import Classifier, EstimatorOracle, LinearScores
from ulterior.bandits.offline.overlap import Overlap
from ulterior.bandits.ridge import fit_tuned_ridge
from ulterior.core import progress
from ulterior.core.arrays import as_floats
from ulterior.core.errors import InputError
from ulterior.core.intervals import effective_count, lower_bound, upper_bound
from ulterior.core.types import Floats
from ulterior.model.checking.alignment import by_header

_RISK_FOR_SAFE_BOUNDS = 0.1
_CUTS = 0.2, 0.4, 0.6, 0.8
_CELLS_AT_ONCE = 2**20


class Estimate(NamedTuple):
    """A `value`, whose error is that of the mean of `terms` = `expected` + w (r − `logged`).

    Those are a prediction of each row's reward: under the policy, and for the arm that was logged.
    """

    value: float
    terms: Floats
    expected: Floats
    logged: Floats


def importance_weighted(log: Log, overlap: Overlap) -> Estimate:
    """Return the mean of w r (Horvitz and Thompson, 1952), which is unbiased."""
    zero = log.reward_range[0] / np.subtract(*log.reward_range)  # A reward of 0, scaled.
    return _corrected(log, overlap, zero * (1 - overlap.missed), np.full(len(log), zero))


def self_normalized(log: Log, overlap: Overlap) -> Estimate:
    """Return Σ w r / Σ w (Swaminathan and Joachims, 2015), or NaN if every weight is 0."""
    weights = overlap.weights
    value = float(weights @ log.scaled_rewards / (weights.sum() or 1.0))
    estimate = _corrected(log, overlap, value * (1 - overlap.missed), np.full(len(log), value))
    return estimate._replace(value=value if weights.any() else math.nan)


def doubly_robust(log: Log, overlap: Overlap, model: Any) -> Estimate:
    """Return the mean of Σ_b π(b|x) r̂(x, b) + w (r − r̂(x, a)) (Dudík, Langford and Li, 2011)."""
    return _corrected(log, overlap, *_predictions(log, overlap.covered, model))


def _corrected(log: Log, overlap: Overlap, expected: Floats, logged: Floats) -> Estimate:
    terms = expected + overlap.weights * (log.scaled_rewards - logged)
    return Estimate(terms.mean(), terms, expected, logged)


def estimates(log: Log, overlap: Overlap, reward_model: Any, risk: float) -> Floats:
    """Return a row (value, low, high) for each of the three estimators; each end has this risk."""
    rewards, weights, clusters = log.scaled_rewards, overlap.weights, log.clusters
    # Two bounds hold whatever the logger was: E[w r] ≤ value ≤ 1 − E[w (1 − r)]. They cap the
    # others, which grow with the largest weight, at the price of a small share of the risk.
    safe_risk = risk * (1 if overlap.largest == math.inf else _RISK_FOR_SAFE_BOUNDS)
    floor = lower_bound(weights * rewards, 0.0, safe_risk, clusters)
    ceiling = 1 - lower_bound(weights * (1 - rewards), 0.0, safe_risk, clusters)
    if overlap.gap is not None:
        return np.tile([np.nan, *sorted(np.clip([floor, ceiling], 0, 1))], (3, 1))

    rows, deviate = [], NormalDist().inv_cdf(1 - risk)
    for value, terms, expected, logged in (
        importance_weighted(log, overlap),
        self_normalized(log, overlap),
        doubly_robust(log, overlap, reward_model),
    ):
        # Where the weights happen to run high, the caps alone would pinch the interval shut.
        margin = deviate * terms.std() / effective_count(terms, clusters, risk) ** 0.5
        low, high = min(floor, terms.mean() - margin), max(ceiling, terms.mean() + margin)
        if overlap.largest < math.inf:
            least = (expected - overlap.largest * logged.clip(min=0)).min()
            most = (expected + overlap.largest * (1 - logged).clip(min=0)).max()
            low = max(low, lower_bound(terms, least, risk - safe_risk, clusters))
            high = min(high, upper_bound(terms + overlap.missed, most, risk - safe_risk, clusters))
        rows.append([value, *np.clip([low, high], 0, 1)])
    return np.array(rows)


def _predictions(log: Log, target: Floats, model: Any) -> tuple[Floats, Floats]:
    """Return each row's predicted reward under the policy `target`, and for its logged arm.

    No row is predicted by a fit to itself. `model` is None, a scikit-learn regressor, or an array.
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
