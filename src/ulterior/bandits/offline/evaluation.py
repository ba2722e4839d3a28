"""What a policy would have earned, judged from the log of another."""

import math
from dataclasses import asdict, astuple, dataclass
from typing import Any

import numpy as np

from ulterior.bandits.log import Log
from ulterior.bandits.offline.estimators import estimates
from ulterior.bandits.offline.overlap import Overlap, measure_overlap
from ulterior.core.archive.file import Saveable
from ulterior.core.checks import check_share
from ulterior.core.errors import InputError
from ulterior.core.exports import Columns, Exportable, interval_columns
from ulterior.core.text import counted
from ulterior.model.policies.adapters import probabilities_of

_METHODS = {
    "importance_weighted": "importance weighting",
    "self_normalized": "self-normalised",
    "doubly_robust": "doubly robust",
}
_FEW_EFFECTIVE_ROWS = 100


@dataclass(frozen=True)
class RewardEstimate(Saveable):
    """A mean reward, or NaN if the log cannot fix it, with a confidence interval."""

    value: float
    low: float
    high: float


@dataclass(frozen=True)
class OffPolicyValue(Exportable):
    """Three estimates of a policy's mean reward, from the weights w = π(a|x) / propensity.

    Attributes:
        importance_weighted: The mean of w r, which is unbiased.
        self_normalized: Σ w r / Σ w, which usually varies less.
        doubly_robust: A reward model's prediction, plus the mean of w × the model's error.
        level: The confidence level of the intervals.
        effective_sample_size: (Σ w)² / Σ w².
        logged_mean: The mean reward of the logger itself.
        supported: False if the policy takes arms of which the log says too little. Then there are
            no estimates, and the intervals allow those choices any reward.
    """

    importance_weighted: RewardEstimate
    self_normalized: RewardEstimate
    doubly_robust: RewardEstimate
    level: float
    n_rows: int
    effective_sample_size: float
    mean_weight: float
    max_weight: float
    logged_mean: float
    supported: bool
    notes: tuple[str, ...]

    def as_json(self) -> dict[str, Any]:
        """Return every field as plain values."""
        return asdict(self)

    def table(self) -> Columns:
        value, low, high = zip(*(astuple(getattr(self, field)) for field in _METHODS), strict=True)
        columns = {"estimate": list(_METHODS.values()), "mean_reward": value}
        return columns | interval_columns(low, high, self.level)

    def title(self) -> str:
        return "A policy's mean reward, estimated from a log"

    def finding(self) -> str:
        return (
            f"{counted(self.n_rows, 'decision')}; effective sample size "
            f"{self.effective_sample_size:,.0f}; largest weight {self.max_weight:.4g}. "
            f"The logger's own mean reward was {self.logged_mean:.4g}."
        )

    def caveats(self) -> list[str]:
        return list(self.notes)


def evaluate(
    log: Log,
    policy: Any,
    *,
    level: float = 0.95,
    reward_model: Any = None,
    min_propensity: float | None = None,
) -> OffPolicyValue:
    """Estimate the mean reward that `policy` would have earned in the log's contexts.

    Each interval allows for a reward at either end of the range on a row with the largest
    possible weight, whether or not one was logged.

    Args:
        log: Decisions to which the policy was not fitted.
        policy: "uniform"; {arm: probability}; probabilities of shape (arms,) or (rows, arms); a
            function from a context to an arm; or a policy with `action_probabilities` or `act`.
        level: The confidence level, at least 0.5.
        reward_model: For the doubly robust estimate. By default a ridge regression for each arm,
            which predicts each row from the others. Or a scikit-learn regressor, which is
            cross-fitted, or predictions of shape (rows, arms) that were made from other data.
        min_propensity: The least probability that the logger could give any arm, if that is known.
            By default it is judged from the log. With 0 the intervals assume nothing about it.
    """
    if check_share("level", level) < 0.5:
        raise InputError(f"level is {level}; give a confidence level such as 0.95.")
    if not len(log):
        raise InputError("The log has no decisions.")
    if log.clusters is not None and not np.ptp(log.clusters):
        raise InputError(
            "The decisions to judge by are all of one cluster (user). Give more, or take the rows "
            "as independent: --cluster none (cluster=None)."
        )
    if min_propensity is not None:
        least = log.propensities.min()
        if check_share("min_propensity", min_propensity, ends=True) > least * (1 + 1e-6):
            raise InputError(f"min_propensity is {min_propensity:g}, but the log holds {least:g}.")
    contexts = policy.contexts_of(log) if hasattr(policy, "contexts_of") else log.contexts
    overlap = measure_overlap(log, probabilities_of(policy, contexts, log.arms), min_propensity)
    weights, (low, high) = overlap.weights, log.reward_range
    effective = weights.sum() ** 2 / (weights @ weights or 1.0)
    rows = low + (high - low) * estimates(log, overlap, reward_model, (1 - level) / 2)
    return OffPolicyValue(
        **{name: RewardEstimate(*row) for name, row in zip(_METHODS, rows.tolist(), strict=True)},
        level=level,
        n_rows=len(log),
        effective_sample_size=float(effective),
        mean_weight=float(weights.mean()),
        max_weight=float(weights.max()),
        logged_mean=float(log.rewards.mean()),
        supported=overlap.gap is None,
        notes=_notes(overlap, effective) + _note_on_clusters(log),
    )


def _note_on_clusters(log: Log) -> tuple[str, ...]:
    if log.clusters is None:
        return ()
    n_clusters = counted(np.count_nonzero(np.bincount(log.clusters)), "cluster")
    return (f"The intervals allow for rows that are alike within each of {n_clusters} (users).",)


def _notes(overlap: Overlap, effective: float) -> tuple[str, ...]:
    if overlap.gap is not None:
        return (
            f"The log cannot fix this policy's value: {overlap.gap}. The bounds allow those "
            "choices any reward.",
        )
    notes = []
    if (share := overlap.missed.mean()) > 1e-9:
        notes.append(
            f"{100 * share:.2g}% of the policy's choices are of arms that the logger did not or "
            "could not take. The intervals allow those any reward."
        )
    if overlap.largest == math.inf:
        notes.append(
            f"The weights average {overlap.weights.mean():.3g}. The intervals allow any reward "
            "for a shortfall from 1, which may be choices that the logger seldom makes."
        )
    elif overlap.judged:
        notes.append(
            f"Going by the propensities in the log, the intervals take {overlap.largest:.4g} as "
            "the largest possible weight. If the logger could be surer still, give "
            "min_propensity= (--min-propensity)."
        )
    if effective < _FEW_EFFECTIVE_ROWS:
        notes.append("Few rows carry the estimates: go by the intervals.")
    return tuple(notes)
