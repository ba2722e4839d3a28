"""Why a log's episodes stop: the record was cut, or the episode ended.

A decider who can end an episode weighs that in each choice. Reading such a log as cut hides the
main consequence of those choices, so a log that looks like one must say which it is.
"""

import math
from collections.abc import Callable
from statistics import NormalDist

import numpy as np

from ulterior.core.arrays import distinct, sums_by
from ulterior.core.errors import InputError
from ulterior.core.types import Bools, Floats, Ints
from ulterior.model.demonstrations import ENDED, UNKNOWN, Demonstrations
from ulterior.model.mdp import MDP

_LEVELS = 4e-3, 5e-4, 5e-4  # How often chance may single out an action, a pair, a state.
_CLEAR_EXCESS = 5.0  # In standard deviations, over them all.
_HARMLESS = 0.25  # In standard errors.
_MOST_ROWS_TESTED = 2_000_000


def outcomes(log: Demonstrations, horizon: int | None, terminal: Bools) -> Ints:
    """Return what followed each row: a state, `ENDED` or `UNKNOWN`."""
    if log.episodes != "ended":
        return log.next_states
    ahead = np.where(_stops(log, terminal), np.int32(ENDED), log.next_states)
    if horizon is not None and log.ordered:  # There every episode stops, whatever was chosen.
        ahead[log.steps == horizon - 1] = UNKNOWN
    return ahead


def check_ends_countable(log: Demonstrations, terminal: Bools) -> None:
    """Raise if a log of ended episodes shows too little of the steps that went on."""
    if log.episodes != "ended":
        return
    stops, deciding = _stops(log, terminal), ~terminal[log.states]
    unknown = deciding & (log.next_states == UNKNOWN)
    # A step before a gap cannot be counted though it went on, which makes ending look likelier.
    n_gaps, n_ends = np.sum(unknown & ~stops), np.sum(deciding & stops)
    is_blank = not log.ordered and unknown[deciding].all()
    if is_blank or n_gaps * math.sqrt(n_ends) > _HARMLESS * deciding.sum():
        raise InputError(
            f"The log does not say what follows {n_gaps or n_ends:,} steps, so the chance of "
            "ending cannot be counted. Give each row's next_state, blank only at an end."
        )


def check_stops(log: Demonstrations, mdp: MDP) -> None:
    """Raise if the choices seem to end episodes, and the MDP does not let them."""
    if log.episodes == "cut" or mdp.discount == 0 or mdp.horizon == 1:
        return
    if log.episodes is None:
        lengths = np.diff(log.offsets)
        if log.ordered and lengths.min() == lengths.max():
            return
        if (stride := math.ceil(log.n_steps / _MOST_ROWS_TESTED)) > 1:
            log = log.select(np.arange(0, log.n_episodes, stride))
    pairs, stops = mdp.pairs.find(log.states, log.actions), _stops(log, mdp.terminal)
    # Where the MDP lets an episode end, a stop needs no other explanation.
    if log.ordered:
        unable = ~mdp.may_end[mdp.rows_at(log.steps, pairs)]
    else:
        unable = mdp.may_end.reshape(-1, len(mdp.pairs)).sum(axis=0)[pairs] == 0
    if log.episodes is None:  # But a count would have missed it.
        unable |= mdp.is_counted[pairs]
    if mdp.horizon is not None and log.ordered:
        unable &= log.steps != mdp.horizon - 1
    if log.weights is not None:
        unable &= log.weights > 0
    if not (stops & unable).any():
        return
    if log.episodes == "ended":
        row = (stops & unable).argmax()
        raise InputError(
            f"{log.describe(row)}: the episode ends after {mdp.pairs.describe(pairs[row])}, but "
            "the transitions give that no way to end. Give them a state where episodes end, and "
            "declare it terminal (--terminal); or leave them out, to be counted."
        )
    ahead = log.next_states
    at_risk = unable & np.where(ahead >= 0, ~mdp.terminal[ahead], ahead != ENDED)
    if sign := _sign_of_choice(
        log, mdp, np.flatnonzero(at_risk & ~mdp.terminal[log.states]), pairs, stops
    ):
        raise InputError(
            f"The choices seem to decide where episodes stop: {sign}. If each episode ended with "
            "its last row, say --episodes ended. If it went on unrecorded, and the decider did not "
            "weigh that, say --episodes cut. (In Python, episodes= where the log is read or made.)"
        )


def _stops(log: Demonstrations, terminal: Bools) -> Bools:
    """Return the rows after which the record stops, with no sign that the episode ended."""
    if not log.ordered:
        return np.asarray(log.next_states == UNKNOWN)
    last = log.offsets[1:][np.diff(log.offsets) > 0] - 1
    ahead, stops = log.next_states[last], np.zeros(log.n_steps, np.bool_)
    stops[last] = np.where(ahead >= 0, ~terminal[ahead], ahead == UNKNOWN)
    return stops


def _sign_of_choice(log: Demonstrations, mdp: MDP, rows: Ints, pairs: Ints, stops: Bools) -> str:
    """Return where stops gather more than the episodes' ages explain, as a log-rank test does."""
    steps, pairs, of_pairs = log.steps[rows], pairs[rows], mdp.pairs
    ages = distinct(steps - log.steps[log.offsets[log.episode_of[rows]]])[1]
    weights: Floats = np.ones(len(rows))
    if log.weights is not None:  # A sampling weight makes a row no more evidence.
        weights = (
            log.weights[rows] if log.weight_kind == "frequency" else np.sign(log.weights[rows])
        )
    seen = weights * stops[rows]
    due = weights * _shares(seen, weights, ages)[ages]
    observed, expected = (sums_by(pairs, each, len(of_pairs)) for each in (seen, due))
    # Cohorts that are followed for different times differ in their states too. So actions are
    # compared within a state, and states only away from the times at which a whole cohort stops.
    expected *= _shares(observed, expected, of_pairs.states)[of_pairs.states]
    gradual = ~(_at_spikes(seen, weights, ages) | _at_spikes(seen, weights, distinct(steps)[1]))
    due = gradual * weights * _shares(gradual * seen, gradual * weights, ages)[ages]
    actions, states = np.maximum(of_pairs.actions, 0), of_pairs.states[pairs]
    # Given how many stop in a state, those after each of its actions are hypergeometric.
    in_state, at_risk = of_pairs.sum_by_state(expected), sums_by(states, weights, mdp.n_states)
    variances = expected * (1 - expected / np.maximum(in_state, 1e-300)[of_pairs.states])
    variances *= np.clip((at_risk - in_state) / np.maximum(at_risk - 1, 1), 0, 1)[of_pairs.states]
    views: list[tuple[Callable[[int], str], Ints, Floats, Floats, Floats]] = [
        (lambda at: f"action {mdp.actions[at]!r}", actions, observed, expected, variances),
        (of_pairs.describe, np.arange(len(of_pairs)), observed, expected, expected),
        (lambda at: f"state {mdp.states[at]!r}", states, gradual * seen, due, due),
    ]
    for level, (describe, keys, *counts) in zip(_LEVELS, views, strict=True):
        found, even, spread = (sums_by(keys, each) for each in counts)
        if (at := _outlier(found, even, spread, level)) is not None:
            return (
                f"{found[at]:,.0f} stop after {describe(at)}, where chance would give about "
                f"{even[at]:,.0f}"
            )
    return ""


def _outlier(found: Floats, even: Floats, variances: Floats, level: float) -> int | None:
    """Return the count that most exceeds its due, if one does clearly or they all stray."""
    if not len(over := np.flatnonzero((found > even) & (variances > 1e-9))):
        return None
    # The root of Poisson's deviance is near normal even for small counts.
    deviances = 2 * (found[over] * np.log(found[over] / even[over]) - (found - even)[over])
    sizes = np.sqrt(np.abs(deviances) * even[over] / variances[over])
    is_clear = NormalDist().cdf(-sizes.max()) * np.count_nonzero(variances) < level
    # Poisson counts give this a mean of 0 and a variance of about 1, however sparse they are.
    excess = np.sum((found - even) ** 2 - found) / math.sqrt(2 * (even @ even) + 4)
    return int(over[sizes.argmax()]) if is_clear or excess > _CLEAR_EXCESS else None


def _shares(parts: Floats, wholes: Floats, keys: Ints) -> Floats:
    return sums_by(keys, parts) / np.maximum(sums_by(keys, wholes), 1e-300)


def _at_spikes(seen: Floats, weights: Floats, times: Ints) -> Bools:
    """Return the rows at times when far more episodes stop than just before or after."""
    hazards, at_risk = _shares(seen, weights, times), sums_by(times, weights)
    padded = np.pad(hazards, 2)
    nearby = np.max([padded[shift:][: len(hazards)] for shift in (0, 1, 3, 4)], axis=0)
    return np.asarray((hazards * at_risk > 3 * nearby * at_risk + 2)[times])
