"""What a policy would have earned, judged from the log of another.

The importance weight w = π(a|x) / propensity has the mean 1 if the logger could take every arm that
the policy takes. A mean that falls short reveals choices that the log misses. The estimators work
with rewards scaled to [0, 1].
"""

import math
from dataclasses import asdict, astuple, dataclass, replace
from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np

from ulterior.bandits.log import Log, RewardVectors
from ulterior.bandits.offline.oracles import Classifier, EstimatorOracle, LinearScores
from ulterior.bandits.ridge import fit_tuned_ridge
from ulterior.core import progress
from ulterior.core.archive.file import Saveable
from ulterior.core.arrays import as_floats
from ulterior.core.checks import check_share
from ulterior.core.errors import InputError
from ulterior.core.exports import Columns, Exportable, interval_columns
from ulterior.core.intervals import effective_count, lower_bound, upper_bound
from ulterior.core.text import counted, listing, number, span
from ulterior.core.types import Floats, Ints
from ulterior.model.checking.alignment import by_header
from ulterior.model.labels import Labels
from ulterior.model.policies.adapters import probabilities_of, require_table
from ulterior.model.policies.estimators import is_classifier

_METHODS = {
    "importance_weighted": "importance weighting",
    "self_normalized": "self-normalised",
    "doubly_robust": "doubly robust",
}
_FEW_EFFECTIVE_ROWS = 100
_RISK_FOR_SAFE_BOUNDS = 0.1
_CUTS = 0.2, 0.4, 0.6, 0.8
_CELLS_AT_ONCE = 2**20
_TOLERATED_SHARE = 0.01  # Of choices that the log misses; they widen the intervals all the same.
_SUSPICIOUS, _CONCLUSIVE = 1e-2, 1e-5  # Chances of so poor a mean weight in a sound log.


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
        value, low, high = astuple(self.doubly_robust)
        interval = f"{100 * self.level:g}% interval: {span(low, high)}"
        found = f"The policy would earn {value:.4g} for each decision (doubly robust; {interval})."
        if np.isnan(value):
            found = f"The log cannot fix what the policy would earn ({interval})."
        return f"{found} The logging policy earned {number(self.logged_mean, 4)}."

    def facts(self) -> dict[str, str]:
        return {
            "Decisions": f"{self.n_rows:,}",
            "Effective sample size": f"{self.effective_sample_size:,.0f}",
            "Largest weight": number(self.max_weight, 4),
        }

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


@dataclass(frozen=True)
class Overlap:
    """The importance weights, and what they leave out.

    Attributes:
        covered: The policy's probabilities, with 0 for each arm that the logger cannot have taken.
        missed: For each row, the probability so left out.
        largest: The largest weight that could occur; infinite if there is no telling.
        judged: Whether propensities vary with the row, so that `largest` rests on those seen.
        gap: Why the log cannot fix the policy's value, or None if it can.
    """

    weights: Floats
    covered: Floats
    missed: Floats
    largest: float
    judged: bool
    gap: str | None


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


class MeanOfTerms(NamedTuple):
    """A `value`, whose error is that of the mean of `terms` = `expected` + w (r − `logged`).

    Those are a prediction of each row's reward: under the policy, and for the arm that was logged.
    """

    value: float
    terms: Floats
    expected: Floats
    logged: Floats


def importance_weighted(log: Log, overlap: Overlap) -> MeanOfTerms:
    """Return the mean of w r (Horvitz and Thompson, 1952), which is unbiased."""
    zero = log.reward_range[0] / np.subtract(*log.reward_range)  # A reward of 0, scaled.
    return _corrected(log, overlap, zero * (1 - overlap.missed), np.full(len(log), zero))


def self_normalized(log: Log, overlap: Overlap) -> MeanOfTerms:
    """Return Σ w r / Σ w (Swaminathan and Joachims, 2015), or NaN if every weight is 0."""
    weights = overlap.weights
    value = float(weights @ log.scaled_rewards / (weights.sum() or 1.0))
    estimate = _corrected(log, overlap, value * (1 - overlap.missed), np.full(len(log), value))
    return estimate._replace(value=value if weights.any() else math.nan)


def doubly_robust(log: Log, overlap: Overlap, model: Any) -> MeanOfTerms:
    """Return the mean of Σ_b π(b|x) r̂(x, b) + w (r − r̂(x, a)) (Dudík, Langford and Li, 2011)."""
    return _corrected(log, overlap, *_predictions(log, overlap.covered, model))


def _corrected(log: Log, overlap: Overlap, expected: Floats, logged: Floats) -> MeanOfTerms:
    terms = expected + overlap.weights * (log.scaled_rewards - logged)
    return MeanOfTerms(terms.mean(), terms, expected, logged)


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
    if is_classifier("reward_model", regressor):
        raise InputError("reward_model is a classifier; give a regressor, also for clicks.")
    both = np.empty((2, len(log)))
    for fold, held in enumerate(folds := log.split(_CUTS, seed=0)):
        progress.report("Fitting the rewards", fraction=fold / len(folds))
        if len(held):
            rest = log.take(np.concatenate(folds[:fold] + folds[fold + 1 :]))
            model = EstimatorOracle(regressor).fit_rewards(rest.reward_vectors())
            both[:, held] = _predict(model, log.take(held), target[held])
    return both[0], both[1]


def measure_overlap(log: Log, target: Floats, min_propensity: float | None) -> Overlap:
    """Compare the policy's probabilities `target`, of shape (rows, arms), with the log."""
    chosen = target[np.arange(len(log)), log.actions]
    weights = chosen / log.propensities
    rarest = np.full(len(log.arms), min_propensity or np.inf)
    np.minimum.at(rarest, log.actions, log.propensities)
    likeliest = target.max(axis=0)
    unseen = np.flatnonzero(np.isinf(rarest) & (likeliest > 0))
    covered, missed = _split_by_cover(log, target, chosen, unseen)
    # The arms not taken share the logger's remaining probability, so one weighs at least this.
    free = log.propensities < 1
    untaken = (1 - missed - chosen)[free] / (1 - log.propensities[free])
    largest = max(1.0, (likeliest / rarest).max(), untaken.max(initial=0))

    totals, gap = weights + missed, None
    _refuse_excess(totals, log.clusters)
    if missed.mean() > _TOLERATED_SHARE:
        gap = f"{missed.mean():.1%} of the policy's choices are of arms that " + (
            f"the log never shows ({listing(map(repr, log.arms.values[unseen].tolist()))})"
            if target[:, unseen].sum() >= missed.sum() / 2
            else "the logger could not have taken, as its own choice had the propensity 1"
        )
    elif not min_propensity and upper_bound(totals, largest, _SUSPICIOUS, log.clusters) < 1 - 1e-6:
        if upper_bound(totals, largest, _CONCLUSIVE, log.clusters) < 1 - _TOLERATED_SHARE:
            gap = (
                f"the importance weights average {weights.mean():.3g}, not 1, so the policy takes "
                "arms that the logger seldom or never could"
            )
        largest = math.inf
    judged = min_propensity is None and bool((log.propensities > rarest[log.actions]).any())
    if gap or min_propensity == 0 or (judged and _has_blind_spot(log, totals, largest)):
        largest = math.inf
    return Overlap(weights, covered, missed, largest, judged, gap)


def _split_by_cover(
    log: Log, target: Floats, chosen: Floats, unseen: Ints
) -> tuple[Floats, Floats]:
    """Return `Overlap.covered` and `Overlap.missed`."""
    forced = np.flatnonzero((log.propensities == 1) & (chosen < 1))
    if not (len(unseen) or len(forced)):
        return target, np.zeros(len(log))
    require_table(*target.shape)
    covered = target.copy()
    covered[:, unseen] = covered[forced] = 0
    covered[forced, log.actions[forced]] = chosen[forced]
    return covered, np.maximum(1 - covered.sum(axis=1), 0)


def _has_blind_spot(log: Log, weights: Floats, largest: float) -> bool:
    """Return whether the weights fall short of 1 in some region of the contexts."""
    if not log.contexts.shape[1] or largest == math.inf:
        return False
    # A rule such as "never under 18", or "never on a phone", leaves a feature's end without weight.
    seen = (weights > 0)[:, None]
    beyond = max(
        (side < side.min(axis=0, where=seen, initial=np.inf)).sum(axis=0).max()
        for side in (log.contexts, -log.contexts)
    )
    if 2 * log.contexts.shape[1] * (1 - 1 / largest) ** beyond < _SUSPICIOUS:
        return True
    as_one_arm = np.zeros(len(weights), np.int64), weights, np.ones(len(weights)), Labels(1)
    suspect = fit_tuned_ridge(RewardVectors(log.contexts, *as_one_arm)).left_out < 0.5
    clusters = None if log.clusters is None else log.clusters[suspect]
    return upper_bound(weights[suspect], largest, _SUSPICIOUS, clusters) < 1 - 1e-6


def _refuse_excess(weights: Floats, clusters: Ints | None) -> None:
    if lower_bound(weights, 0.0, _CONCLUSIVE / 100, clusters) > 1 + _TOLERATED_SHARE:
        raise InputError(
            f"The importance weights average {weights.mean():.3g}, where a sound log gives about "
            "1. Either the propensities are too small, or the log was filtered after the fact, or "
            "the policy was fitted to these very rows; evaluate it on others."
        )
