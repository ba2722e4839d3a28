"""Reward-sensitive classification: find the policy π that maximises Σ_i r̂_i[π(x_i)]."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Literal, Protocol

import numpy as np

from ulterior.bandits.log import RewardVectors
from ulterior.bandits.offline.estimators import EstimatorOracle
from ulterior.bandits.offline.ridge import fit_tuned_ridge
from ulterior.bandits.online.ridge import OnlineRidge
from ulterior.core.archive.file import Saveable
from ulterior.core.arrays import as_floats
from ulterior.core.checks import check_positive
from ulterior.core.errors import InputError
from ulterior.core.types import Floats
from ulterior.model.labels import Labels
from ulterior.model.policies.adapters import probabilities_of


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


def as_oracle(oracle: Any) -> Oracle:
    """Return an oracle for an `Oracle`, a scikit-learn estimator or a list of policies."""
    if isinstance(oracle, list | tuple):
        return PolicySearch(oracle)
    if isinstance(oracle, type) or not hasattr(oracle, "fit"):
        raise InputError(
            f"oracle is {oracle!r}; give LinearOracle(), a scikit-learn estimator, a list of "
            "policies, or an object with a method fit(vectors)."
        )
    return EstimatorOracle(oracle) if hasattr(oracle, "get_params") else oracle
