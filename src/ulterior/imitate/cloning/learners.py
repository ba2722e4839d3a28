"""The supervised learners of cloning and DAgger: our own policies, or scikit-learn's estimators."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ulterior.core.errors import InputError
from ulterior.core.seeds import seeded_clone
from ulterior.core.types import Floats
from ulterior.estimate.estimation import estimate_network
from ulterior.estimate.objective import Point
from ulterior.estimate.optimiser import EarlyStopping
from ulterior.model.policies.distributions import Categorical, Distribution, Noise
from ulterior.model.policies.encoding import Encoder
from ulterior.model.policies.parametric import BatchedPolicy, ParametricPolicy, make_policy

LEAST_COUNT = 1e-6
"""What an action that was never seen counts as, so that every loss is finite."""

PRIOR = 0.1
"""The total loss gains this times ½‖θ‖², so that θ stays finite where the actions are separable."""

_CHECKED_SHARE = 0.1
_FEWEST_ROWS_TO_CHECK = 40
_ROWS_WORTH_A_TRIAL = 30_000
_GAIN_THAT_COUNTS = 2e-3
_LOSS_THAT_COUNTS = 0.01


def most_likely(policy: ParametricPolicy, inputs: NDArray[Any], draws: Any) -> ParametricPolicy:
    """Return the policy that minimises −Σ ln π(a|s), starting from the one given.

    A table gets each state's frequencies, and any other policy is fitted by L-BFGS. A network
    could learn its rows by heart, so it stops when a tenth of them, kept aside, no longer gains.
    """
    if policy.family == "tabular" and isinstance(policy.distribution, Categorical):
        cells = inputs * policy.distribution.n_outputs + draws
        counts = np.bincount(cells, minlength=len(policy.parameters))
        return policy.with_parameters(np.log(counts + LEAST_COUNT))
    if len(draws) > _ROWS_WORTH_A_TRIAL:  # Most of the way can be gone on a few of the rows.
        few = _evenly(len(draws), 1 / 6, math.sqrt(2))
        policy = most_likely(policy, inputs[few], draws[few])
    patience = EarlyStopping(_GAIN_THAT_COUNTS) if policy.family == "neural" else None
    if patience and len(draws) >= _FEWEST_ROWS_TO_CHECK:
        aside = _evenly(len(draws), _CHECKED_SHARE, (1 + math.sqrt(5)) / 2)
        watch = partial(_mean_log_likelihood, policy, inputs[aside], draws[aside])
        patience = EarlyStopping(_GAIN_THAT_COUNTS, _LOSS_THAT_COUNTS, watch)
        inputs, draws = inputs[~aside], draws[~aside]
    objective = _MeanLogPosterior(policy, inputs, draws)
    return policy.with_parameters(estimate_network(objective, policy.parameters, patience)[0])


def _evenly(count: int, share: float, irrational: float) -> NDArray[np.bool_]:
    """Return a mask that follows no period in the rows, and stays the same as rows are added."""
    return np.arange(count) * irrational % 1 < share


def _mean_log_likelihood(
    policy: ParametricPolicy, inputs: Any, draws: Any, parameters: Floats
) -> float:
    outputs = policy.with_parameters(parameters).outputs(inputs)
    return float(policy.distribution.log_likelihood(outputs, draws)[0].mean())


@dataclass(frozen=True)
class _MeanLogPosterior:
    """Σ ln π(a|s) less the prior's term, for each row, as an `Objective` in the parameters."""

    policy: ParametricPolicy
    inputs: NDArray[Any]
    draws: Any

    def at(self, weights: Floats) -> Point:
        moved, n_rows = self.policy.with_parameters(weights), len(self.draws)
        logs, score = moved.distribution.log_likelihood(moved.outputs(self.inputs), self.draws)
        value = logs.sum(dtype=np.float64) - PRIOR * (weights @ weights) / 2
        gradient = moved.jacobian(self.inputs).pull(score) - PRIOR * weights
        return Point.plain(weights, float(value) / n_rows, gradient / n_rows)


@dataclass(frozen=True, eq=False, repr=False)
class EstimatorPolicy(BatchedPolicy):
    """A policy that asks a scikit-learn estimator, with numbers standardised and labels one-hot.

    It draws from a classifier's `predict_proba` if there is one, and otherwise takes the
    prediction. Until it is fitted, it acts at random.
    """

    encoder: Encoder
    distribution: Distribution
    estimator: Any
    fitted: Any = None

    def having_seen(self, observations: Any) -> Self:
        return replace(self, encoder=self.encoder.having_seen(observations), fitted=None)

    def inputs(self, observations: Any) -> Floats:
        return self.encoder.features(observations)

    def fitted_to(self, inputs: Floats, draws: NDArray[Any]) -> Self:
        """Return the policy with a fresh copy of the estimator, fitted to these rows."""
        from sklearn.base import clone
        from sklearn.dummy import DummyClassifier

        # Many classifiers refuse a single class, which is all that a first round may show.
        lone = isinstance(self.distribution, Categorical) and draws.min() == draws.max()
        estimator = DummyClassifier() if lone else clone(self.estimator)
        estimator.fit(inputs, draws.ravel() if draws.size == len(draws) else draws)
        return replace(self, fitted=estimator)

    def draw_for(self, inputs: Floats, rng: Noise | None) -> NDArray[Any]:
        if isinstance(choices := self.distribution, Categorical):
            return choices.draw(np.log(np.maximum(self._chances(inputs, choices), 1e-300)), rng)
        if self.fitted is None:
            return choices.draw(np.zeros((len(inputs), 2 * choices.n_outputs)), rng)
        return np.reshape(self.fitted.predict(inputs), (len(inputs), -1))

    def log_likelihood_for(self, inputs: Floats, draws: Any) -> Floats | None:
        """Return ln π(a|s) for each input and its draw; None for a regressor, which has none."""
        if not isinstance(choices := self.distribution, Categorical):
            return None
        return np.asarray(self._smoothed_logs(inputs, choices)[np.arange(len(draws)), draws])

    def _log_probabilities(self, observations: Any, choices: Categorical) -> Floats:
        return self._smoothed_logs(self.inputs(observations), choices)

    def _smoothed_logs(self, inputs: Floats, choices: Categorical) -> Floats:
        return choices.log_probabilities(np.log(self._chances(inputs, choices) + LEAST_COUNT))

    def _chances(self, inputs: Floats, choices: Categorical) -> Floats:
        chances = np.zeros((len(inputs), choices.n_outputs))
        if self.fitted is None:
            chances[:] = 1 / choices.n_outputs
        elif hasattr(self.fitted, "predict_proba"):
            chances[:, self.fitted.classes_] = self.fitted.predict_proba(inputs)
        else:
            chances[np.arange(len(inputs)), self.fitted.predict(inputs)] = 1
        return chances

    def saved_fields(self) -> dict[str, Any]:
        raise InputError(
            f"A policy made of a {type(self.estimator).__name__} cannot be saved: saved files hold "
            "data, and never code. Use a tabular, linear or neural policy."
        )

    def __repr__(self) -> str:
        return f"EstimatorPolicy({self.estimator!r})"


Learner: TypeAlias = ParametricPolicy | EstimatorPolicy


def is_regressor(choice: Any) -> bool | None:
    """Return whether `choice` is a regressor or a classifier, or None if it is no estimator."""
    if isinstance(choice, str):
        return None
    if not all(hasattr(choice, method) for method in ("fit", "predict", "__sklearn_tags__")):
        raise InputError(
            f"policy is a {type(choice).__name__}. Give 'tabular', 'linear', 'neural' or a "
            "scikit-learn estimator, such as RandomForestClassifier()."
        )
    from sklearn import base

    return not base.is_classifier(choice)


def untrained(
    choice: Any,
    encoder: Encoder,
    distribution: Distribution,
    hidden: Sequence[int],
    rng: np.random.Generator,
) -> Learner:
    """Return the learner for a family's name or a scikit-learn estimator."""
    if (regressor := is_regressor(choice)) is None:
        return make_policy(encoder, distribution, choice, hidden=hidden, seed=rng)
    if regressor == isinstance(distribution, Categorical):
        kind, remedy = ("discrete", "classifier") if regressor else ("continuous", "regressor")
        raise InputError(f"The actions are {kind}: give a {remedy}, not {type(choice).__name__}.")
    return EstimatorPolicy(encoder, distribution, seeded_clone(choice, int(rng.integers(2**31))))


def fitted(learner: Learner, inputs: NDArray[Any], draws: Any) -> Learner:
    """Return the learner fitted to these rows."""
    if isinstance(learner, EstimatorPolicy):
        return learner.fitted_to(inputs, draws)
    return most_likely(learner, inputs, draws)


def error_of(distribution: Distribution, guesses: Any, draws: Any) -> float:
    """Return the share of discrete guesses that are wrong, or else the root mean square error."""
    if isinstance(distribution, Categorical):
        return float(np.mean(guesses != draws))
    misses = (distribution.to_actions(guesses) - distribution.to_actions(draws)).astype(np.float64)
    return float(np.sqrt(np.mean(misses**2)))
