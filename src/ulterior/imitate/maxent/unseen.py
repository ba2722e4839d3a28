"""Judges a fit that takes the pairs which its log lacks to be unavailable.

Some of them may be missing by chance. Those can be seen through the pairs that were chosen just
once: whatever is added up over these has the same mean as over the choices that were due and never
came (Good, 1953). So each gets a twin that is due once and is never chosen, and the change in the
weights measures what the absences have done to them.
"""

import numpy as np

from ulterior.core.arrays import sums_by
from ulterior.core.errors import InputError
from ulterior.core.text import counted, number
from ulterior.core.types import Bools, Floats
from ulterior.estimate.estimates import Estimate
from ulterior.imitate.maxent.decisions import Decisions
from ulterior.imitate.maxent.objective import RewardObjective, WeightObjective
from ulterior.model.counting import REMEDIES_FOR_UNSEEN
from ulterior.model.features import Features

_HARMLESS = 0.25  # In standard errors.


def check_unseen(decisions: Decisions, fitted: tuple[Features, Estimate] | None = None) -> None:
    """Raise if chance absences could move the `fitted` weights; with none, if there may be any."""
    if not (n_unseen := decisions.mdp.n_unseen) or not (once := _chosen_once(decisions)).any():
        return
    effect = "bias the reward"
    if fitted is not None and decisions.timed:
        shifts = _shifts(decisions, once, *fitted) * min(n_unseen / once.sum(), 1)
        if shifts.max() <= _HARMLESS:
            return
        name = fitted[1].names[shifts.argmax()]
        effect = f"move the weight of {name!r} by about {number(shifts.max(), 2)} standard errors"
    raise InputError(
        f"The {counted(n_unseen, 'pair')} that the log never takes cannot be taken as unavailable. "
        f"It takes {once.sum():,} others only once, so some are likely to be missing by chance, "
        f"and that would {effect}. {REMEDIES_FOR_UNSEEN}"
    )


def _chosen_once(decisions: Decisions) -> Bools:
    """Return which decisions are the only ones of their pair."""
    pairs, shown = decisions.split(decisions.keys)[1], decisions.shown
    counts = decisions.weights
    if shown is not None and shown.weight_kind == "sampling":
        counts = np.sign(counts)
    return np.asarray((sums_by(pairs, counts)[pairs] < 1.5) & (counts > 0))


def _shifts(decisions: Decisions, once: Bools, features: Features, found: Estimate) -> Floats:
    """Return how many standard errors the twins would move each weight."""
    objective = WeightObjective(rewards := RewardObjective(decisions), features)
    if (before := objective.at(found.weights)) is None:
        return np.full(len(features), np.inf)
    (fisher, noise), states = before.curvature(), decisions.mdp.pairs.states
    times, pairs = decisions.split(decisions.keys)
    visits = sums_by(states[pairs], decisions.weights)[states[pairs[once]]]
    chances = objective.solved(found.weights).sweeps.policy_of(times[once], pairs[once])
    # Two options that are alike act as one with a higher reward.
    pair_rewards = objective.features.rewards(found.weights)
    twins = decisions.weights[once] / visits / chances.clip(1e-300)
    pair_rewards[..., pairs[once]] += np.log1p(twins)
    if (after := rewards.at(pair_rewards)) is None:
        return np.full(len(features), np.inf)
    diagonal = (fisher if fisher.ndim == 1 else fisher.diagonal()) + found.l2
    free = ~found.is_fixed & (diagonal > noise)
    units = np.where(free, diagonal, np.inf) ** -0.5
    pull = units * (objective.features.totals(after.by_reward) - before.gradient)
    if fisher.ndim == 1:
        return np.asarray(np.abs(pull))
    covariance = np.linalg.pinv((fisher + np.diag(found.l2)) * units * units[:, None], 1e-10)
    shifts = np.abs(covariance @ pull) / np.sqrt(np.abs(covariance.diagonal()) + 1e-300)
    return np.where(free & ~found.is_undetermined, shifts, 0)
