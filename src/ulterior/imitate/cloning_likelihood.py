"""Fits a parametric policy to an expert's actions by maximum likelihood."""

import math
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ulterior.core.types import Floats
from ulterior.imitate.descent import Patience, descend
from ulterior.model.distributions import Categorical
from ulterior.model.parametric import ParametricPolicy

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
    patience = Patience(_GAIN_THAT_COUNTS) if policy.family == "neural" else None
    if patience and len(draws) >= _FEWEST_ROWS_TO_CHECK:
        aside = _evenly(len(draws), _CHECKED_SHARE, (1 + math.sqrt(5)) / 2)
        watch = partial(_mean_loss, policy, inputs[aside], draws[aside])
        patience = Patience(_GAIN_THAT_COUNTS, _LOSS_THAT_COUNTS, watch)
        inputs, draws = inputs[~aside], draws[~aside]
    objective = partial(_loss_and_gradient, policy, inputs, draws)
    found = descend(f"Cloning {len(draws):,} rows", objective, policy.parameters, patience)
    return policy.with_parameters(found.parameters)


def _evenly(count: int, share: float, irrational: float) -> NDArray[np.bool_]:
    """Return a mask that follows no period in the rows, and stays the same as rows are added."""
    return np.arange(count) * irrational % 1 < share


def _mean_loss(policy: ParametricPolicy, inputs: Any, draws: Any, parameters: Floats) -> float:
    outputs = policy.with_parameters(parameters).outputs(inputs)
    return -float(policy.distribution.log_likelihood(outputs, draws)[0].mean())


def _loss_and_gradient(
    policy: ParametricPolicy, inputs: NDArray[Any], draws: Any, parameters: Floats
) -> tuple[float, Floats]:
    moved = policy.with_parameters(parameters)
    logs, score = moved.distribution.log_likelihood(moved.outputs(inputs), draws)
    loss = PRIOR * (parameters @ parameters) / 2 - logs.sum(dtype=np.float64)
    gradient = PRIOR * parameters - moved.jacobian(inputs).pull(score)
    return loss / len(draws), gradient / len(draws)
