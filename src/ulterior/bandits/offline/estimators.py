"""Any scikit-learn classifier or regressor as an oracle."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ulterior.bandits.log import RewardVectors
from ulterior.core.errors import InputError
from ulterior.core.estimators import seeded_clone
from ulterior.core.types import Floats, Ints
from ulterior.model.policies.adapters import one_hot

_FEW_ROWS = 20


@dataclass(frozen=True)
class PredictedArm:
    """Scores 1 for the arm that a fitted classifier predicts."""

    estimator: Any
    n_arms: int

    def scores(self, contexts: Floats) -> Floats:
        return one_hot(self.estimator.predict(contexts).ravel(), self.n_arms)


@dataclass(frozen=True)
class PredictedRewards:
    """Scores each arm by its own fitted regressor, or by a constant."""

    models: list[Any]

    def scores(self, contexts: Floats) -> Floats:
        scores = np.empty((len(contexts), len(self.models)))
        for arm, model in enumerate(self.models):
            scores[:, arm] = model if isinstance(model, float) else model.predict(contexts).ravel()
        return scores


@dataclass(frozen=True)
class EstimatorOracle:
    """Fits clones of `estimator`.

    A reward vector has one entry that is not zero, so a classifier that minimises its errors
    with the label a and the weight r̂[a] solves the problem exactly. A regressor is fitted to
    each arm's rewards with the weights 1 / p.
    """

    estimator: Any

    def fit(self, vectors: RewardVectors) -> PredictedArm | PredictedRewards:
        from sklearn.base import is_classifier

        contexts, actions, rewards, weights, arms = vectors
        if not contexts.shape[1]:
            raise InputError("A scikit-learn estimator needs contexts, and there are none.")
        if not is_classifier(self.estimator):
            return self.fit_rewards(vectors)
        rows = np.flatnonzero(rewards)
        gains = rewards[rows] * weights[rows]
        if (fitted := self._fitted(contexts[rows], actions[rows], gains)) is None:
            return PredictedRewards(np.bincount(actions, rewards * weights, len(arms)).tolist())
        return PredictedArm(fitted, len(arms))

    def fit_rewards(self, vectors: RewardVectors) -> PredictedRewards:
        """Return a regression of each arm's reward; an arm with no rows scores −∞."""
        models = []
        for rows in vectors.rows_by_arm():
            rewards, weights = vectors.rewards[rows], vectors.weights[rows]
            model = self._fitted(vectors.contexts[rows], rewards, weights)
            if model is None:
                model = float(np.average(rewards, weights=weights)) if len(rows) else -np.inf
            models.append(model)
        return PredictedRewards(models)

    def _fitted(self, contexts: Floats, targets: Floats | Ints, weights: Floats) -> Any:
        """Return a fitted clone, or None if the rows are too few or too alike to fit."""
        if len(np.unique(targets)) < 2:
            return None
        # The same rows must give the same fit, or a reloaded bandit would go its own way.
        estimator = seeded_clone(self.estimator, 0)
        try:
            if keyword := _weight_keyword(estimator):
                return estimator.fit(contexts, targets, **{keyword: weights / weights.mean()})
            rows = _resampled(weights)
            estimator.fit(contexts[rows], targets[rows]).predict(contexts[:1])
        except ValueError:
            # Such as fewer rows than neighbours or folds. A lasting fault shows with more rows.
            if len(targets) >= _FEW_ROWS:
                raise
            return None
        return estimator


def _weight_keyword(estimator: Any) -> str | None:
    from sklearn.utils.validation import has_fit_parameter

    if hasattr(estimator, "steps"):
        name, last = estimator.steps[-1]
        return (keyword := _weight_keyword(last)) and f"{name}__{keyword}"
    return "sample_weight" if has_fit_parameter(estimator, "sample_weight") else None


def _resampled(weights: Floats) -> Ints:
    """Return as many rows as there are, each repeated in proportion to its weight."""
    running = weights.cumsum()
    marks = (np.arange(len(weights)) + 0.5) * running[-1] / len(weights)
    return np.asarray(running.searchsorted(marks))
