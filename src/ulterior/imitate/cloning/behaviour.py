"""Behaviour cloning (Pomerleau, 1989): imitation as supervised learning.

    π̂ = arg min_π Σ_i loss(π, s_i, a*_i),    loss(π, s, a*) = −ln π(a*|s)

`learners` holds that loss and its minimisation, and this module the held-out scores around them.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import TYPE_CHECKING, Any

import numpy as np

from ulterior.core.arrays import distinct
from ulterior.core.errors import InputError
from ulterior.core.exports import Columns, Exportable
from ulterior.core.seeds import spread_order
from ulterior.core.text import counted
from ulterior.core.types import Bools, Seed
from ulterior.imitate.cloning.examples import Examples
from ulterior.imitate.cloning.learners import (
    EstimatorPolicy,
    Learner,
    error_of,
    fitted,
    is_regressor,
    untrained,
)
from ulterior.model.policies.distributions import (
    Categorical,
    distribution_for_data,
    distribution_for_space,
)
from ulterior.model.policies.encoding import Encoder
from ulterior.model.policies.parametric import HIDDEN

if TYPE_CHECKING:
    from ulterior.learn.simulator import Recipe

_FEWEST_EPISODES_TO_SPLIT = 3
_RUNS = 100
_MOST_RESTARTS_IF_SORTED = 10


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
        return f"{self.policy!r}, cloned from {counted(self.n_decisions, 'decision')}."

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
            `Episodes` or `Demonstrations`.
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
    watched = inputs[:, : encoder.n_numbers] if encoder.n_numbers else inputs
    held, by_episode = _held_out(data, watched, holdout, rng)
    held_out, baseline = (np.nan, np.nan), np.nan
    if held.any():
        learner = fitted(learner, inputs[~held], draws[~held])
        held_out = _score(learner, inputs[held], draws[held])
        baseline = error_of(distribution, _usual(draws[~held]), draws[held])
    learner = fitted(learner, inputs, draws)
    sizes, training = (len(data), int(held.sum())), _score(learner, inputs, draws)
    return Cloning(
        learner, *sizes, by_episode, *training, *held_out, baseline, data.env_id, data.recipe
    )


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


def _score(learner: Learner, inputs: Any, draws: Any) -> tuple[float, float]:
    """Return the loss and the error, as in `Cloning`."""
    error = error_of(learner.distribution, learner.draw_for(inputs, None), draws)
    logs = learner.log_likelihood_for(inputs, draws)
    return error**2 if logs is None else -float(logs.mean()), error
