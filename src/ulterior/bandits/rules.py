"""The multi-armed decision rules. Live use and the simulator both run these very kernels.

A bandit's state is a `table` with one column for each arm, and a short array of `settings`.
Rewards reach the kernels scaled to [0, 1]. An arm's pulls run ahead of its count of rewards while
some are late; bonuses use the pulls, so that a batch of choices spreads over the plausible arms.
"""

import math
from typing import TypeAlias

import numpy as np

from ulterior.bandits.draws import Stream, beta, pick_best, uniform
from ulterior.core.jit import lean, lean_kernel
from ulterior.core.types import Floats

N_ROWS = 7
ACTIVE, PULLS, COUNT, TOTAL, LATECOMER, VERDICT, SCORE = range(N_ROWS)
"""The rows of a table. VERDICT is the mean that explore-then-commit goes by."""

N_SETTINGS = 6
RULE, N_ACTIVE, TIME, HORIZON, DELTA, N_EXPLORE = range(N_SETTINGS)
EXPLORE_THEN_COMMIT, UPPER_BOUND, KL_UPPER_BOUND, THOMPSON = range(4)

Pull: TypeAlias = tuple[int, float]
"""An arm's index, and its chance among the arms that tied for the best score."""

_ALMOST_ONE = 1 - 1e-12


@lean
def _mean(table: Floats, arm: int) -> float:
    """Return an arm's mean reward; until one arrives, the best possible."""
    return table[TOTAL, arm] / table[COUNT, arm] if table[COUNT, arm] else 1.0


@lean
def _pull_best(table: Floats, settings: Floats, stream: Stream) -> Pull:
    arm, ties = pick_best(table[SCORE], stream)
    table[PULLS, arm] += 1
    settings[TIME] += 1
    return arm, 1 / ties


@lean_kernel
def pull_upper_bound(table: Floats, settings: Floats, stream: Stream) -> Pull:
    """Pull the arm with the highest mean + √(ln(KT/δ) / pulls)."""
    rounds = max(settings[HORIZON], settings[TIME] + 1)
    level = math.log(settings[N_ACTIVE] * rounds / settings[DELTA])
    for arm in range(table.shape[1]):
        # An untried arm divides by zero, and so scores infinity.
        bound = _mean(table, arm) + math.sqrt(level / table[PULLS, arm])
        table[SCORE, arm] = bound if table[ACTIVE, arm] else -np.inf
    return _pull_best(table, settings, stream)


@lean_kernel
def pull_explore_then_commit(table: Floats, settings: Floats, stream: Stream) -> Pull:
    """Pull the least tried arm until each has had its tries, and then the best of those tries."""
    exploring = False
    for arm in range(table.shape[1]):
        if table[ACTIVE, arm]:
            exploring |= table[PULLS, arm] < settings[N_EXPLORE] or not table[COUNT, arm]
    for arm in range(table.shape[1]):
        score = -table[PULLS, arm] if exploring else table[VERDICT, arm]
        table[SCORE, arm] = score if table[ACTIVE, arm] else -np.inf
    return _pull_best(table, settings, stream)


@lean
def _divergence(p: float, q: float) -> float:
    """Return the Kullback–Leibler divergence of a coin p from a coin q, for p < q < 1."""
    return p * math.log(max(p, 1e-300) / q) + (1 - p) * math.log((1 - p) / (1 - q))


@lean
def _kl_bound(mean: float, level: float, to_beat: float) -> float:
    """Return the largest q with KL(mean, q) ≤ level, or 0 if that is clearly below `to_beat`."""
    if mean >= _ALMOST_ONE or level == 0:
        return mean
    if mean < to_beat < 1 and _divergence(mean, to_beat) > level * (1 + 1e-6):
        return 0.0
    # From Pinsker's bound, Newton's steps on a convex function descend straight to the root.
    q = min(mean + math.sqrt(level / 2), _ALMOST_ONE)
    while True:
        excess = _divergence(mean, q) - level
        lower = q - excess * q * (1 - q) / (q - mean)
        if excess <= 1e-10 * level or not lower < q:
            return q
        q = lower


@lean_kernel
def pull_kl_bound(table: Floats, settings: Floats, stream: Stream) -> Pull:
    """Pull the arm with the highest q for which pulls × KL(mean, q) ≤ ln t."""
    log_time, n_arms = math.log(max(settings[TIME], 1.0)), table.shape[1]
    # The last winner usually wins again, and its bound spares most of the others' root-finding.
    leader, best = int(table[SCORE].argmax()), 0.0
    for turn in range(leader, leader + n_arms):
        arm = turn - n_arms if turn >= n_arms else turn
        if not table[ACTIVE, arm]:
            table[SCORE, arm] = -np.inf
        elif not table[PULLS, arm]:
            table[SCORE, arm] = np.inf
        else:
            table[SCORE, arm] = _kl_bound(_mean(table, arm), log_time / table[PULLS, arm], best)
            best = max(best, table[SCORE, arm])
    return _pull_best(table, settings, stream)


@lean
def posterior(table: Floats, arm: int) -> tuple[float, float]:
    """Return the parameters of an arm's Beta posterior, from a uniform prior."""
    return 1 + table[TOTAL, arm], 1 + (table[COUNT, arm] - table[TOTAL, arm])


@lean_kernel
def pull_posterior_draw(table: Floats, settings: Floats, stream: Stream) -> Pull:
    """Pull the arm with the highest draw from its posterior."""
    for arm in range(table.shape[1]):
        if not table[ACTIVE, arm]:
            table[SCORE, arm] = -np.inf
        elif table[LATECOMER, arm] and not table[PULLS, arm]:
            table[SCORE, arm] = np.inf
        else:
            a, b = posterior(table, arm)
            table[SCORE, arm] = beta(a, b, stream)
    return _pull_best(table, settings, stream)


PULL_BY_RULE = pull_explore_then_commit, pull_upper_bound, pull_kl_bound, pull_posterior_draw
"""Live use calls its own rule directly, and so waits for only that one to compile."""


@lean
def pull(table: Floats, settings: Floats, stream: Stream) -> Pull:
    """Call the rule that the settings name, from another kernel."""
    if settings[RULE] == UPPER_BOUND:
        return pull_upper_bound(table, settings, stream)
    if settings[RULE] == EXPLORE_THEN_COMMIT:
        return pull_explore_then_commit(table, settings, stream)
    if settings[RULE] == KL_UPPER_BOUND:
        return pull_kl_bound(table, settings, stream)
    return pull_posterior_draw(table, settings, stream)


@lean_kernel
def record_reward(table: Floats, settings: Floats, stream: Stream, arm: int, reward: float) -> None:
    """Add a reward to an arm's record."""
    table[COUNT, arm] += 1
    table[TOTAL, arm] += reward
    if table[COUNT, arm] > table[PULLS, arm]:  # Earlier data, from no decision of this bandit's.
        table[PULLS, arm] += 1
        settings[TIME] += 1
    if table[COUNT, arm] <= settings[N_EXPLORE]:
        # The jitter settles a tie at random, once, so that a commitment stays one.
        table[VERDICT, arm] = _mean(table, arm) + 1e-13 * uniform(stream)
