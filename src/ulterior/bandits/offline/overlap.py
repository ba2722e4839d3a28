"""How well a log covers the choices of the policy that is evaluated on it.

The importance weight w = π(a|x) / p has the mean 1 if the logger could take every arm that the
policy takes. A mean that falls short reveals choices that the log misses.
"""

import math
from dataclasses import dataclass

import numpy as np

from ulterior.bandits.log import Log, RewardVectors
from ulterior.bandits.ridge import fit_tuned_ridge
from ulterior.core.errors import InputError
from ulterior.core.intervals import lower_bound, upper_bound
from ulterior.core.text import listing
from ulterior.core.types import Floats, Ints
from ulterior.model.labels import Labels
from ulterior.model.policies.adapters import require_table

_TOLERATED_SHARE = 0.01  # Of choices that the log misses; they widen the intervals all the same.
_SUSPICIOUS, _CONCLUSIVE = 1e-2, 1e-5  # Chances of so poor a mean weight in a sound log.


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
