"""The multi-armed decision rules. Live use and the simulator both run these very kernels.

A bandit's state is a `table` with one column for each arm, and a short array of `settings`.
Rewards reach the kernels scaled to [0, 1]. An arm's pulls run ahead of its count of rewards while
some are late; bonuses use the pulls, so that a batch of choices spreads over the plausible arms.
"""

import math
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from ulterior.core.native.jit import brief_kernel, inner, kernel, lean
from ulterior.core.types import Floats, Seed

Stream: TypeAlias = NDArray[np.uint64]
"""A random stream: one 64-bit counter (SplitMix64; Steele, Lea and Flood, 2014). Handing a NumPy
generator to a kernel would cost more than the whole decision that it serves."""

N_ROWS = 7
ACTIVE, PULLS, COUNT, TOTAL, LATECOMER, FIRST_MEAN, SCORE = range(N_ROWS)
"""The rows of a table, as saved files hold it. FIRST_MEAN is that of an arm's first N rewards."""

N_SETTINGS = 6
RULE, N_ACTIVE, TIME, HORIZON, DELTA, N_EXPLORE = range(N_SETTINGS)
EXPLORE_THEN_COMMIT, UCB, KL_UCB, THOMPSON = range(4)

Pull: TypeAlias = tuple[int, float]
"""An arm's index, and its chance among the arms that tied for the best score."""

_ALMOST_ONE = 1 - 1e-12


@brief_kernel
def pull_explore_then_commit(table: Floats, settings: Floats, stream: Stream) -> Pull:
    """Pull each of the K arms N times, and from then on arg max μ̂(i), the best of those tries."""
    exploring = False
    for arm in range(table.shape[1]):
        if table[ACTIVE, arm]:
            exploring |= table[PULLS, arm] < settings[N_EXPLORE] or not table[COUNT, arm]
    for arm in range(table.shape[1]):
        score = -table[PULLS, arm] if exploring else table[FIRST_MEAN, arm]
        table[SCORE, arm] = score if table[ACTIVE, arm] else -np.inf
    return _pull_best(table, settings, stream)


@brief_kernel
def pull_ucb(table: Floats, settings: Floats, stream: Stream) -> Pull:
    """Pull arg max μ̂(i) + √(ln(KT/δ) / N(i)), after Auer, Cesa-Bianchi and Fischer (2002)."""
    rounds = max(settings[HORIZON], settings[TIME] + 1)
    level = math.log(settings[N_ACTIVE] * rounds / settings[DELTA])
    for arm in range(table.shape[1]):
        # An untried arm divides by zero, and so scores infinity.
        bound = _mean(table, arm) + math.sqrt(level / table[PULLS, arm])
        table[SCORE, arm] = bound if table[ACTIVE, arm] else -np.inf
    return _pull_best(table, settings, stream)


@brief_kernel
def pull_kl_ucb(table: Floats, settings: Floats, stream: Stream) -> Pull:
    """Pull the arm of the highest q with N(i) KL(μ̂(i), q) ≤ ln t (Garivier and Cappé, 2011)."""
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


@brief_kernel
def pull_thompson(table: Floats, settings: Floats, stream: Stream) -> Pull:
    """Pull the arm with the highest draw from its posterior (Thompson, 1933)."""
    for arm in range(table.shape[1]):
        if not table[ACTIVE, arm]:
            table[SCORE, arm] = -np.inf
        elif table[LATECOMER, arm] and not table[PULLS, arm]:
            table[SCORE, arm] = np.inf
        else:
            a, b = _posterior(table, arm)
            table[SCORE, arm] = beta(a, b, stream)
    return _pull_best(table, settings, stream)


PULL_BY_RULE = pull_explore_then_commit, pull_ucb, pull_kl_ucb, pull_thompson
"""Live use calls its own rule directly, and so waits for only that one to compile."""


@lean
def pull(table: Floats, settings: Floats, stream: Stream) -> Pull:
    """Call the rule that the settings name, from another kernel."""
    if settings[RULE] == UCB:
        return pull_ucb(table, settings, stream)
    if settings[RULE] == EXPLORE_THEN_COMMIT:
        return pull_explore_then_commit(table, settings, stream)
    if settings[RULE] == KL_UCB:
        return pull_kl_ucb(table, settings, stream)
    return pull_thompson(table, settings, stream)


@brief_kernel
def record_reward(table: Floats, settings: Floats, stream: Stream, arm: int, reward: float) -> None:
    """Add a reward to an arm's record."""
    table[COUNT, arm] += 1
    table[TOTAL, arm] += reward
    if table[COUNT, arm] > table[PULLS, arm]:  # Earlier data, from no decision of this bandit's.
        table[PULLS, arm] += 1
        settings[TIME] += 1
    if table[COUNT, arm] <= settings[N_EXPLORE]:
        # The jitter settles a tie at random, once, so that a commitment stays one.
        table[FIRST_MEAN, arm] = _mean(table, arm) + 1e-13 * uniform(stream)


@lean
def _mean(table: Floats, arm: int) -> float:
    """Return an arm's mean reward; until one arrives, the best possible."""
    return table[TOTAL, arm] / table[COUNT, arm] if table[COUNT, arm] else 1.0


@lean
def _pull_best(table: Floats, settings: Floats, stream: Stream) -> Pull:
    arm, ties = _pick_best(table[SCORE], stream)
    table[PULLS, arm] += 1
    settings[TIME] += 1
    return arm, 1 / ties


@lean
def _nth_at_least(scores: Floats, floor: float, n: int) -> int:
    for arm in range(len(scores)):
        if scores[arm] >= floor:
            if n == 0:
                return arm
            n -= 1
    return 0


@lean
def _pick_best(scores: Floats, stream: Stream) -> tuple[int, int]:
    """Return an arm with the highest score, drawn evenly from those that tie, and their number."""
    top, best = scores[0], 0
    for arm in range(1, len(scores)):
        if scores[arm] > top:
            top, best = scores[arm], arm
    ties = 0
    for arm in range(len(scores)):
        ties += scores[arm] == top
    if ties > 1:
        best = _nth_at_least(scores, top, int(uniform(stream) * ties))
    return best, ties


@brief_kernel
def pick(scores: Floats, active: Floats, epsilon: float, stream: Stream) -> tuple[int, float]:
    """Return the best active arm or, with chance `epsilon`, any; and the chance of that choice.

    Overwrites `scores`.
    """
    lowest, n_active = -1e300, 0
    for arm in range(len(scores)):
        scores[arm] = max(lowest, scores[arm]) if active[arm] else -np.inf
        n_active += active[arm] > 0
    best, ties = _pick_best(scores, stream)
    chosen = best
    if epsilon > 0 and uniform(stream) < epsilon:
        chosen = _nth_at_least(scores, lowest, int(uniform(stream) * n_active))
    return chosen, epsilon / n_active + (1 - epsilon) / ties * (scores[chosen] == scores[best])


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


@lean
def _posterior(table: Floats, arm: int) -> tuple[float, float]:
    """Return the parameters of an arm's Beta posterior, from a uniform prior."""
    return 1 + table[TOTAL, arm], 1 + (table[COUNT, arm] - table[TOTAL, arm])


def new_streams(seed: Seed, *shape: int) -> Stream:
    """Return independent streams in an array of `shape`; with no shape, one stream."""
    return np.random.default_rng(seed).integers(2**64, size=(*shape, 1), dtype=np.uint64)


@lean
def uniform(stream: Stream) -> float:
    """Draw from the open interval (0, 1)."""
    stream[0] += np.uint64(0x9E3779B97F4A7C15)
    bits = stream[0]
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    bits ^= bits >> np.uint64(31)
    return float(np.int64(bits >> np.uint64(11) | np.uint64(1))) * 2.0**-53


@lean
def _gamma(shape: float, stream: Stream) -> float:
    """Draw from Gamma(shape), for shape ≥ 1 (Marsaglia and Tsang, 2000)."""
    d = shape - 1 / 3
    c = 1 / math.sqrt(9 * d)
    while True:
        x, y = 2 * uniform(stream) - 1, 2 * uniform(stream) - 1
        radius = x * x + y * y
        if radius >= 1:
            continue
        normal = x * math.sqrt(-2 * math.log(radius) / radius)
        v, u = (1 + c * normal) ** 3, uniform(stream)
        if v > 0 and (
            u < 1 - 0.0331 * normal**4 or math.log(u) < normal**2 / 2 + d * (1 - v + math.log(v))
        ):
            return d * v


@lean
def beta(a: float, b: float, stream: Stream) -> float:
    """Draw from Beta(a, b), for a and b of at least 1."""
    first = _gamma(a, stream)
    return first / (first + _gamma(b, stream))


_REACH = 8  # Widths from a bell's centre, beyond which its mass is negligible.
_STEPS_PER_WIDTH = 8


@inner
def _fill_densities(angle: float, a: Floats, b: Floats, log_scale: Floats, out: Floats) -> None:
    log_sin = math.log(max(math.sin(angle), 1e-300))
    log_cos = math.log(max(math.cos(angle), 1e-300))
    for j in range(len(a)):
        out[j] = math.exp(log_scale[j] + (2 * a[j] - 1) * log_sin + (2 * b[j] - 1) * log_cos)


@kernel
def win_chance(table: Floats, arm: int) -> float:
    """Return the chance that `arm` has the highest posterior draw, to about one part in 10⁴.

    That is ∫ f_i Π_{j≠i} F_j, for its posterior density f and the others' distribution functions F.
    In the angle θ, where the mean is sin²θ, every Beta posterior is a smooth bell no wider than
    about 1 / √(2 (a + b)), so Simpson's rule needs few steps whatever the counts.
    """
    rivals = np.flatnonzero(table[ACTIVE])
    a, b, log_scale, width, top = np.empty((5, len(rivals)))
    own, bottom = 0, 0.0
    for j, rival in enumerate(rivals):
        own = j if rival == arm else own
        a[j], b[j] = _posterior(table, int(rival))
        log_beta = math.lgamma(a[j]) + math.lgamma(b[j]) - math.lgamma(a[j] + b[j])
        log_scale[j] = math.log(2) - log_beta
        width[j] = 1 / math.sqrt(2 * (a[j] + b[j]))
        centre = math.atan(math.sqrt((a[j] - 0.5) / (b[j] - 0.5)))
        top[j] = min(centre + _REACH * width[j], math.pi / 2)
        bottom = max(bottom, centre - _REACH * width[j])

    # Walk down from the top, where every F is 1, to where the leader's has reached 0.
    upper, middle, lower = np.empty((3, len(rivals)))
    below = np.ones(len(rivals))
    angle, chance = top.max(), 0.0
    _fill_densities(angle, a, b, log_scale, upper)
    while angle > bottom:
        step = angle - bottom
        for j in range(len(rivals)):
            step = min(step, max(width[j] / _STEPS_PER_WIDTH, angle - top[j]))
        _fill_densities(angle - step / 2, a, b, log_scale, middle)
        _fill_densities(angle - step, a, b, log_scale, lower)
        at_upper, at_middle, at_lower = upper[own], middle[own], lower[own]
        for j in range(len(rivals)):
            if j != own:
                at_upper *= below[j]
                at_middle *= below[j] - step / 24 * (5 * upper[j] + 8 * middle[j] - lower[j])
                below[j] -= step / 6 * (upper[j] + 4 * middle[j] + lower[j])
                at_lower *= below[j]
        chance += step / 6 * (at_upper + 4 * at_middle + at_lower)
        angle = bottom if step == angle - bottom else angle - step
        upper, lower = lower, upper
    return min(max(chance, 1e-12), 1.0)
