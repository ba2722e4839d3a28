"""Behaviour cloning (Pomerleau, 1989): imitation as supervised learning.

    π̂ = arg min_π Σ_i loss(π, s_i, a*_i),    loss(π, s, a*) = −ln π(a*|s)

`most_likely` minimises that loss over our own policies, and `EstimatorPolicy` leaves it to
scikit-learn. `behavior_cloning` scores either on held-out rows, and DAgger uses both too.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from numbers import Real
from typing import TYPE_CHECKING, Any, NamedTuple, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ulterior.core.arrays import distinct, spread_order
from ulterior.core.errors import InputError
from ulterior.core.exports import Columns, Exportable
from ulterior.core.text import counted, number
from ulterior.core.types import Bools, Floats, Seed
from ulterior.estimate.estimation import estimate_network
from ulterior.estimate.objective import Point
from ulterior.estimate.optimiser import EarlyStopping
from ulterior.imitate.cloning.examples import Examples
from ulterior.model.policies.distributions import (
    Categorical,
    Distribution,
    Noise,
    distribution_for_data,
    distribution_for_space,
)
from ulterior.model.policies.encoding import Encoder
from ulterior.model.policies.estimators import asking, is_classifier, seeded_clone
from ulterior.model.policies.masks import masked, masks_at
from ulterior.model.policies.parametric import HIDDEN, BatchedPolicy, ParametricPolicy, make_policy

if TYPE_CHECKING:
    from ulterior.learn.simulator import Recipe

LEAST_COUNT = 1e-6
"""What an action that was never seen counts as, so that every loss is finite."""

PRIOR = 0.1
"""The total loss gains this times ½‖θ‖², so that θ stays finite where the actions are separable."""

_CHECKED_SHARE = 0.1
_FEWEST_ROWS_TO_CHECK = 40
_ROWS_WORTH_A_TRIAL = 30_000
_GAIN_THAT_COUNTS = 2e-3
_LOSS_THAT_COUNTS = 0.01
_FEWEST_EPISODES_TO_SPLIT = 3
_RUNS = 100
_MOST_RESTARTS_IF_SORTED = 10


def most_likely(
    policy: ParametricPolicy, inputs: NDArray[Any], draws: Any, masks: Bools | None = None
) -> ParametricPolicy:
    """Return the policy that minimises −Σ ln π(a|s), starting from the one given.

    A table gets each state's frequencies, and any other policy is fitted by L-BFGS. A network
    could learn its rows by heart, so it stops when a tenth of them, kept aside, no longer gains.

    Args:
        masks: The actions among which each of `draws` was chosen.
    """
    rows = _Rows(inputs, draws, masks)
    is_table = policy.family == "tabular" and isinstance(policy.distribution, Categorical)
    if is_table and (masks is None or _follows_from(inputs, masks)):
        cells = inputs * policy.distribution.n_outputs + draws
        counts = np.bincount(cells, minlength=len(policy.parameters))
        return policy.with_parameters(np.log(counts + LEAST_COUNT))
    if len(draws) > _ROWS_WORTH_A_TRIAL:  # Most of the way can be gone on a few of the rows.
        policy = most_likely(policy, *rows.at(_evenly(len(draws), 1 / 6, math.sqrt(2))))
    patience = EarlyStopping(_GAIN_THAT_COUNTS) if policy.family == "neural" else None
    if patience and len(draws) >= _FEWEST_ROWS_TO_CHECK:
        aside = _evenly(len(draws), _CHECKED_SHARE, (1 + math.sqrt(5)) / 2)
        watch = partial(_mean_log_likelihood, policy, rows.at(aside))
        patience = EarlyStopping(_GAIN_THAT_COUNTS, _LOSS_THAT_COUNTS, watch)
        rows = rows.at(~aside)
    objective = _MeanLogPosterior(policy, rows)
    return policy.with_parameters(estimate_network(objective, policy.parameters, patience)[0])


class _Rows(NamedTuple):
    inputs: NDArray[Any]
    draws: Any
    masks: Bools | None

    def at(self, rows: Bools) -> "_Rows":
        return _Rows(self.inputs[rows], self.draws[rows], masks_at(self.masks, rows))


def _follows_from(states: NDArray[Any], masks: Bools) -> bool:
    """Return whether each state always has the same mask. Only then are frequencies the answer."""
    _, first, inverse = np.unique(states, return_index=True, return_inverse=True)
    return bool((masks[first][inverse] == masks).all())


def allowing(masks: Bools | None, draws: Any) -> Bools | None:
    """Return masks that also allow what the expert did, whose loss would otherwise be infinite."""
    return None if masks is None else masks | np.equal.outer(draws, np.arange(masks.shape[1]))


def _evenly(count: int, share: float, irrational: float) -> NDArray[np.bool_]:
    """Return a mask that follows no period in the rows, and stays the same as rows are added."""
    return np.arange(count) * irrational % 1 < share


def _mean_log_likelihood(policy: ParametricPolicy, rows: _Rows, parameters: Floats) -> float:
    return float(policy.with_parameters(parameters).log_likelihood_for(*rows).mean())


@dataclass(frozen=True)
class _MeanLogPosterior:
    """Σ ln π(a|s) less the prior's term, for each row, as an `Objective` in the parameters."""

    policy: ParametricPolicy
    rows: _Rows

    def at(self, weights: Floats) -> Point:
        inputs, draws, masks = self.rows
        moved, n_rows = self.policy.with_parameters(weights), len(draws)
        logs, score = moved.distribution.log_likelihood(moved.outputs(inputs, masks), draws)
        value = logs.sum(dtype=np.float64) - PRIOR * (weights @ weights) / 2
        gradient = moved.jacobian(inputs).pull(score) - PRIOR * weights
        return Point.plain(weights, float(value) / n_rows, gradient / n_rows)


@dataclass(frozen=True, eq=False, repr=False)
class EstimatorPolicy(BatchedPolicy):
    """A policy that asks a scikit-learn estimator, with numbers standardised and labels one-hot.

    It draws from a classifier's `predict_proba` if there is one, and otherwise takes the
    prediction. A regressor of one output is fitted to each number of the action. Until it is
    fitted, it acts at random.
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
        from sklearn.multioutput import MultiOutputRegressor

        # Many classifiers refuse a single class, which is all that a first round may show.
        lone = isinstance(self.distribution, Categorical) and draws.min() == draws.max()
        estimator = DummyClassifier() if lone else clone(self.estimator)
        is_flat = (
            draws.size == len(draws) and estimator.__sklearn_tags__().target_tags.single_output
        )
        with asking(estimator, f"{counted(len(draws), 'row')} of standardised numbers"):
            try:
                estimator.fit(inputs, draws.ravel() if is_flat else draws)
            except ValueError:  # A search's tags do not say whether it takes several outputs.
                if is_flat:
                    raise
                estimator = MultiOutputRegressor(self.estimator).fit(inputs, draws)
            estimator.predict(inputs[:1])  # Only now does one find that it has too few neighbours.
        return replace(self, fitted=estimator)

    def draw_for(
        self, inputs: Floats, rng: Noise | None, masks: Bools | None = None
    ) -> NDArray[Any]:
        if isinstance(choices := self.distribution, Categorical):
            logits = np.log(np.maximum(self._chances(inputs), 1e-300))
            return choices.draw(masked(logits, masks), rng)
        if self.fitted is None:
            return choices.draw(np.zeros((len(inputs), 2 * choices.n_outputs)), rng)
        return np.reshape(self.fitted.predict(inputs), (len(inputs), -1))

    def log_likelihood_for(
        self, inputs: Floats, draws: Any, masks: Bools | None = None
    ) -> Floats | None:
        """Return ln π(a|s) for each input and its draw; None for a regressor, which has none."""
        if not isinstance(choices := self.distribution, Categorical):
            return None
        logs = choices.log_probabilities(masked(self._logits(inputs), masks))
        return np.asarray(logs[np.arange(len(draws)), draws])

    def _logits(self, inputs: Floats) -> Floats:
        return np.log(self._chances(inputs) + LEAST_COUNT)

    def _chances(self, inputs: Floats) -> Floats:
        chances = np.zeros((len(inputs), self.distribution.n_outputs))
        if self.fitted is None:
            chances[:] = 1 / self.distribution.n_outputs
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
    if not hasattr(choice, "fit"):
        raise InputError(
            f"policy is a {type(choice).__name__}. Give 'tabular', 'linear', 'neural' or a "
            "scikit-learn estimator, such as RandomForestClassifier()."
        )
    return not is_classifier("policy", choice)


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


def fitted(
    learner: Learner, inputs: NDArray[Any], draws: Any, masks: Bools | None = None
) -> Learner:
    """Return the learner fitted to these rows. An estimator cannot learn under their masks."""
    if isinstance(learner, EstimatorPolicy):
        return learner.fitted_to(inputs, draws)
    return most_likely(learner, inputs, draws, masks)


def error_of(distribution: Distribution, guesses: Any, draws: Any) -> float:
    """Return the share of discrete guesses that are wrong, or else the root mean square error."""
    if isinstance(distribution, Categorical):
        return float(np.mean(guesses != draws))
    misses = (distribution.to_actions(guesses) - distribution.to_actions(draws)).astype(np.float64)
    return float(np.sqrt(np.mean(misses**2)))


@dataclass(frozen=True, eq=False, repr=False)
class Cloning(Exportable):
    """A cloned policy, and how well it predicts decisions that it had not seen.

    The held-out figures come from a first fit without those rows, and are NaN if there are none.
    The policy then learns from every row.

    Attributes:
        training_loss, held_out_loss: The mean of −ln π(a|s); for a regressor, the squared error.
        training_error, held_out_error: The share of greedy actions that differ from the expert's;
            for continuous actions, the root mean square difference.
        baseline_error: The held-out error of always taking the commonest, or the mean, action.
        by_episode: Whether whole episodes were held out.
        env_id, recipe: The environment of the decisions and how to make it, if that is known.
    """

    policy: Learner
    n_decisions: int
    n_held_out: int
    by_episode: bool
    training_loss: float
    training_error: float
    held_out_loss: float
    held_out_error: float
    baseline_error: float
    env_id: str | None = None
    recipe: "Recipe | None" = None

    def table(self) -> Columns:
        discrete = isinstance(self.policy.distribution, Categorical)
        squared = isinstance(self.policy, EstimatorPolicy) and not discrete
        headers = ["scored", "rows", "mean squared error" if squared else "negative log-likelihood"]
        headers += ["share wrong" if discrete else "RMS error"]
        rows = [("training", self.n_decisions, self.training_loss, self.training_error)]
        if self.n_held_out:
            rows += [("held out", self.n_held_out, self.held_out_loss, self.held_out_error)]
            rows += [("one action always", self.n_held_out, np.nan, self.baseline_error)]
        return dict(zip(headers, zip(*rows, strict=True), strict=True))

    def title(self) -> str:
        return "Behaviour cloning"

    def finding(self) -> str:
        error = self.held_out_error if self.n_held_out else self.training_error
        rows = "held-out decisions" if self.n_held_out else "the decisions that it learned from"
        if isinstance(self.policy.distribution, Categorical):
            found = f"The clone takes the expert's action in {1 - error:.1%} of {rows}."
            baseline = f"Always taking the commonest action scores {1 - self.baseline_error:.1%}."
        else:
            found = f"The clone's actions are off by {number(error, 3)} (RMS) on {rows}."
            baseline = f"The mean action is off by {number(self.baseline_error, 3)}."
        return f"{found} {baseline}" if self.n_held_out else found

    def facts(self) -> dict[str, str]:
        return {"Policy": repr(self.policy)}

    def caveats(self) -> list[str]:
        said = ["The policy's own mistakes lead to states that no row shows: evaluate it too."]
        if self.n_held_out and not self.by_episode:
            said += ["Rows were held out, not whole episodes: give the episodes if you know them."]
        return said

    def as_json(self) -> dict[str, Any]:
        figures = {name: value for name, value in vars(self).items() if name != "recipe"}
        return figures | {"policy": repr(self.policy)}

    def __repr__(self) -> str:
        return f"Cloning({self.policy!r}, held_out_loss={self.held_out_loss:.4g})"


def behavior_cloning(
    observations: Any,
    actions: Any = None,
    *,
    policy: Any = "auto",
    hidden: Sequence[int] = HIDDEN,
    episodes: Any = None,
    holdout: float = 0.1,
    continuous: bool | None = None,
    env: Any = None,
    seed: Seed = None,
) -> Cloning:
    """Learn the policy that best predicts an expert's action from the observation.

    Args:
        observations: A row for each decision: an array, a list or a data frame. Text is a label,
            and so is an observation that is one integer. With no `actions`, this is `Examples`,
            `Episodes`, `Trajectories` or `Demonstrations`. The action masks of `Episodes` are
            learned under.
        policy, hidden: A family, as for `make_policy`, which minimises the negative log-likelihood;
            or any scikit-learn classifier or regressor.
        episodes: Each row's episode, so that whole episodes can be held out.
        holdout: The share of the decisions on which the held-out loss is measured.
        continuous: Whether actions are quantities. By default they are labels if they are text,
            integers or single whole numbers.
        env: A Gymnasium id or environment. Its spaces then say what the observations and actions
            can be, including those that the expert never showed.

    Example:
        >>> clone = behavior_cloning(["wet", "dry", "wet"], ["bus", "walk", "bus"])
        >>> clone.policy.act("dry", greedy=True)
        'walk'
    """
    if not (isinstance(holdout, Real) and 0 <= holdout < 1):
        raise InputError(f"holdout is {holdout!r}; give a share from 0 to below 1, such as 0.1.")
    data, rng = Examples.of(observations, actions, episodes), np.random.default_rng(seed)
    if env is not None:
        data = _in_spaces(data, env)
    if continuous is None:
        continuous = is_regressor(policy)
    distribution = data.distribution or distribution_for_data(data.actions, continuous)
    encoder = data.encoder or Encoder.for_data(data.observations)
    learner = untrained(policy, encoder, distribution, hidden, rng).having_seen(data.observations)
    inputs, draws = learner.inputs(data.observations), distribution.to_draws(data.actions)
    rows = _Rows(inputs, draws, _masks_in(observations, distribution, draws))
    watched = inputs[:, : encoder.n_numbers] if encoder.n_numbers else inputs
    held, by_episode = _held_out(data, watched, holdout, rng)
    held_out, baseline = (np.nan, np.nan), np.nan
    if held.any():
        learner = fitted(learner, *rows.at(~held))
        held_out = _score(learner, rows.at(held))
        baseline = error_of(distribution, _usual(draws[~held]), draws[held])
    learner = fitted(learner, *rows)
    sizes, training = (len(data), int(held.sum())), _score(learner, rows)
    return Cloning(
        learner, *sizes, by_episode, *training, *held_out, baseline, data.env_id, data.recipe
    )


def _masks_in(source: Any, distribution: Distribution, draws: Any) -> Bools | None:
    """Return the masks of `Episodes`, with a column for each of the clone's own actions."""
    masks = getattr(source, "masks", None) if hasattr(source, "last_observations") else None
    if masks is None or not isinstance(distribution, Categorical):
        return None
    if masks.shape[1] != distribution.n_outputs or (draws != source.draws).any():
        columns = np.full(distribution.n_outputs, -1)
        columns[draws] = source.draws
        masks = masks[:, columns] | (columns < 0)
    return allowing(masks, draws)


def _in_spaces(data: Examples, env: Any) -> Examples:
    from ulterior.learn.simulator import simulating

    if isinstance(env, str) and data.recipe:
        env = data.recipe.for_id(env)
    with simulating(env) as simulator:
        encoder = Encoder.for_space(simulator.observation_space)
        distribution = distribution_for_space(simulator.action_space)
    recipe = simulator.recipe
    data = replace(data.as_plain_rows(), env_id=recipe.id if recipe else None, recipe=recipe)
    return replace(data, encoder=encoder, distribution=distribution)


def _held_out(
    data: Examples, inputs: Any, share: float, rng: np.random.Generator
) -> tuple[Bools, bool]:
    """Return the rows to hold out, and whether they are whole episodes."""
    if data.episodes is not None and share:
        episodes, episode_of = distinct(data.episodes)
        if len(episodes) >= _FEWEST_EPISODES_TO_SPLIT:
            count = min(max(round(share * len(episodes)), 1), len(episodes) - 1)
            is_held = np.zeros(len(episodes), np.bool_)
            is_held[spread_order(len(episodes), rng)[:count]] = True
            return is_held[episode_of], True
    # Successive decisions are alike, so a single row would be predicted from its neighbours.
    n_runs = len(data) if _is_sorted(inputs) else min(_RUNS, len(data))
    ranks = spread_order(n_runs, rng).argsort()[np.arange(len(data)) * n_runs // len(data)]
    return ranks.argsort(kind="stable").argsort() < int(share * len(data)), False


def _is_sorted(inputs: Any) -> bool:
    """Return whether some column hardly ever turns back: a run would then be a whole region."""
    rises, falls = (inputs[1:] > inputs[:-1]).sum(axis=0), (inputs[1:] < inputs[:-1]).sum(axis=0)
    steady = np.minimum(rises, falls) <= _MOST_RESTARTS_IF_SORTED
    return bool((steady & (rises + falls > 0)).any())


def _usual(draws: Any) -> Any:
    return np.bincount(draws).argmax() if draws.ndim == 1 else draws.mean(axis=0, keepdims=True)


def _score(learner: Learner, rows: _Rows) -> tuple[float, float]:
    """Return the loss and the error, as in `Cloning`."""
    error = error_of(
        learner.distribution, learner.draw_for(rows.inputs, None, rows.masks), rows.draws
    )
    logs = learner.log_likelihood_for(*rows)
    return error**2 if logs is None else -float(logs.mean()), error
