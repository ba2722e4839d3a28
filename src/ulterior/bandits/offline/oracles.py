"""Reward-sensitive classification: find the policy π that maximises Σ_i r̂_i[π(x_i)]."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Literal, Protocol

import numpy as np

from ulterior.bandits.log import RewardVectors
from ulterior.bandits.ridge import OnlineRidge, fit_tuned_ridge
from ulterior.core.archive.file import Saveable
from ulterior.core.arrays import as_floats
from ulterior.core.checks import check_positive
from ulterior.core.errors import InputError
from ulterior.core.text import counted
from ulterior.core.types import Floats, Ints
from ulterior.model.labels import Labels
from ulterior.model.policies.adapters import one_hot, probabilities_of
from ulterior.model.policies.estimators import asking, is_classifier, seeded_clone


class Classifier(Protocol):
    """An oracle's answer. Its policy takes the arm with the highest score, at random on a tie."""

    def scores(self, contexts: Floats) -> Floats:
        """Return an array of shape (contexts, arms)."""


class Oracle(Protocol):
    """Solves, or approximates, the reward-sensitive classification problem."""

    def fit(self, vectors: RewardVectors) -> Classifier:
        """Return a classifier that earns as much as it can on `vectors`."""


@dataclass(frozen=True, eq=False)
class LinearScores(Saveable):
    """Linear scores. `coefficients` has a row for each arm, with the intercept last."""

    coefficients: Floats

    def scores(self, contexts: Floats) -> Floats:
        return contexts @ self.coefficients[:, :-1].T + self.coefficients[:, -1]


@dataclass(frozen=True)
class LinearOracle(Saveable):
    """The built-in oracle: least squares on the reward vectors, θ_a = A_a⁻¹ Σ_i r̂_i[a] x_i.

    A_a = ridge · I + Σ x xᵀ / p, over the rows where a was taken. That estimates Σ x xᵀ over all
    rows with the same weights as r̂ carries, so most of their noise cancels.

    Args:
        ridge: A number is a penalty on the features as they are, and lets a live bandit learn from
            each reward at once. "auto" standardises them and chooses by leave-one-out error.
    """

    ridge: float | Literal["auto"] = "auto"

    def __post_init__(self) -> None:
        if self.ridge != "auto":
            check_positive("ridge", self.ridge)

    def fit(self, vectors: RewardVectors) -> LinearScores:
        contexts, actions, rewards, weights, arms = vectors
        if self.ridge == "auto":
            coefficients = fit_tuned_ridge(vectors).coefficients
        else:
            model = OnlineRidge.start(len(arms), contexts.shape[1], self.ridge)
            model.learn_many(actions, contexts, rewards, weights)
            coefficients = model.coefficients
        coefficients[np.bincount(actions, minlength=len(arms)) == 0, -1] = -np.inf
        return LinearScores(coefficients)


@dataclass(frozen=True)
class BestInList:
    """The winner of a `PolicySearch`: its `index` in the list, and every policy's total reward."""

    policy: Any
    index: int
    totals: Floats
    arms: Labels

    def scores(self, contexts: Floats) -> Floats:
        return probabilities_of(self.policy, contexts, self.arms)


class PolicySearch:
    """The exact oracle for a finite list of policies, each a function from a context to an arm."""

    def __init__(self, policies: Iterable[Callable[[Floats], Any]]) -> None:
        self.policies = list(policies)
        if not self.policies:
            raise InputError("The list of policies is empty.")
        for index, policy in enumerate(self.policies):
            if not (callable(policy) or hasattr(policy, "act")):
                raise InputError(f"Policy {index} is {policy!r}; give a function of the context.")

    def fit(self, vectors: RewardVectors) -> BestInList:
        rows = np.flatnonzero(vectors.rewards)  # The other vectors are all zero.
        contexts, actions = vectors.contexts[rows], vectors.actions[rows]
        gains, each = (vectors.rewards * vectors.weights)[rows], np.arange(len(rows))
        totals = np.array(
            [
                probabilities_of(policy, contexts, vectors.arms)[each, actions] @ gains
                for policy in self.policies
            ]
        )
        best = int(totals.argmax())
        return BestInList(self.policies[best], best, totals, vectors.arms)


def scores_of(classifier: Classifier, contexts: Floats, n_arms: int) -> Floats:
    """Return a classifier's scores, checked, since it may be a user's own."""
    scores = as_floats("The oracle's scores", classifier.scores(contexts))
    if scores.shape != (len(contexts), n_arms) or np.isnan(scores).any():
        raise InputError(
            f"The oracle's scores have shape {scores.shape}; "
            f"expected {len(contexts), n_arms}, with no NaN."
        )
    return scores


def as_oracle(oracle: Any, seed: int = 0) -> Oracle:
    """Return an oracle for an `Oracle`, a scikit-learn estimator or a list of policies."""
    if isinstance(oracle, list | tuple):
        return PolicySearch(oracle)
    if isinstance(oracle, type) or not hasattr(oracle, "fit"):
        raise InputError(
            f"oracle is {oracle!r}; give LinearOracle(), a scikit-learn estimator, a list of "
            "policies, or an object with a method fit(vectors)."
        )
    return EstimatorOracle(oracle, seed) if hasattr(oracle, "get_params") else oracle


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
    """Any scikit-learn classifier or regressor as an oracle, which fits clones of it.

    A reward vector has one entry that is not zero, so a classifier that minimises its errors
    with the label a and the weight r̂[a] solves the problem exactly. A regressor is fitted to
    each arm's rewards with the weights 1 / p.

    Attributes:
        seed: For whatever is random in the estimator. The same rows must give the same fit, or a
            reloaded bandit would go its own way.
    """

    estimator: Any
    seed: int = 0

    def __post_init__(self) -> None:
        is_classifier("oracle", self.estimator)

    def fit(self, vectors: RewardVectors) -> PredictedArm | PredictedRewards:
        contexts, actions, rewards, weights, arms = vectors
        if not contexts.shape[1]:
            raise InputError("A scikit-learn estimator needs contexts, and there are none.")
        if not is_classifier("oracle", self.estimator):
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
        estimator = seeded_clone(self.estimator, self.seed)
        try:
            with asking(estimator, counted(len(targets), "context")):
                if keyword := _weight_keyword(estimator):
                    return estimator.fit(contexts, targets, **{keyword: weights / weights.mean()})
                rows = _resampled(weights)
                estimator.fit(contexts[rows], targets[rows]).predict(contexts[:1])
        except InputError:
            # Such as fewer rows than neighbours or folds. A lasting fault shows with more rows.
            if len(targets) >= _FEW_ROWS:
                raise
            return None
        return estimator


def predicts_rewards(oracle: Oracle) -> bool:
    """Return whether the scores of its classifiers are rewards, and not merely a ranking."""
    if not isinstance(oracle, EstimatorOracle):
        return isinstance(oracle, LinearOracle)
    return not is_classifier("oracle", oracle.estimator)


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
