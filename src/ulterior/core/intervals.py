"""Confidence intervals: critical values, ratios, and bounds on a mean with rare large values.

Gaffke's bound (2005) adds one value at the largest that is possible, and takes a quantile of the
mean under uniformly random (Dirichlet) weights. For values of 0 and 1 it is Clopper and Pearson's
exact bound, and in large samples it is the normal one.
"""

import math
from statistics import NormalDist
from typing import Any

import numpy as np

from ulterior.core.checks import check_share
from ulterior.core.types import Floats, Ints


def critical_value(level: float, degrees_of_freedom: float | None = None) -> float:
    """Return the standard errors to each side: by Student's t, or with no freedom the normal."""
    below = (1 + check_share("level", level)) / 2
    if degrees_of_freedom is None:
        return NormalDist().inv_cdf(below)
    from scipy.special import stdtrit

    return float(stdtrit(degrees_of_freedom, below))


def fieller(ratio: Floats, errors: Floats, covariance: Any, of_divisor: Any, sure: float) -> Floats:
    """Return the ends, (2, n), of each r for which numerator − r × divisor might be zero.

    They lean toward what a smaller divisor would give, and are infinite if it might be zero.

    Args:
        errors: Each ratio's standard error by the delta method.
        covariance: Each one's with the log of its divisor, whose own error is `of_divisor`.
        sure: The critical value.
    """
    sides, firmness = np.array([[-1.0], [1.0]]), 1 - (sure * of_divisor) ** 2
    lean, firm = sure**2 * covariance, np.where(firmness > 0, firmness, np.nan)
    ends = ratio + (sides * np.sqrt(lean**2 + firm * (sure * errors) ** 2) - lean) / firm
    return np.asarray(np.where(firmness <= 0, sides * np.inf, ends))


_LOG_GAPS = -45.0, 12.0
_BANDS = 2**14  # Near-equal values are merged, so that the root-finding is quick on any log.


def mean_interval(values: Floats, least: float, most: float, level: float) -> tuple[float, float]:
    """Return Student's interval, widened to allow for an unseen value at `least` and at `most`.

    Student's alone is too narrow where values are skewed, or a rare one has not shown up.
    """
    mean, risk = float(values.mean()), min((1 - level) / 2, 0.25)
    reach = critical_value(level, len(values) - 1) * values.std(ddof=1) / math.sqrt(len(values))
    return (
        min(lower_bound(values, least, risk), float(mean - reach)),
        max(upper_bound(values, most, risk), float(mean + reach)),
    )


def upper_bound(values: Floats, largest: float, risk: float, clusters: Ints | None = None) -> float:
    """Return a bound that the true mean exceeds with probability at most `risk` (¼ or less).

    Values with the same number in `clusters` may be alike, and then count as fewer.
    """
    from scipy.optimize import brentq

    n = 1 + effective_count(values, clusters, risk)
    top = values.max(initial=largest)
    if (span := top - values.min(initial=largest)) == 0:
        return float(top)
    depths, shares = _merged((top - values) / span)
    depths, shares = np.append(depths, (top - largest) / span), np.append(shares * (n - 1), 1) / n
    wanted = NormalDist().inv_cdf(1 - risk)

    # The quantile comes from Barndorff-Nielsen's saddlepoint approximation r*. A candidate mean u
    # tilts the weights in proportion to 1 / (gap + depth), and each gap above 0 gives one u.
    def tilt(log_gap: float) -> tuple[float, float]:
        """Return how far u lies below the top, and the normal deviate of its tail probability."""
        weights = 1 / (math.exp(log_gap) + depths)
        weights /= shares @ weights
        excess = weights - 1
        r = math.sqrt(max(2 * n * float(shares @ (excess - np.log(weights))), 1e-300))
        v = math.sqrt(max(n * float(shares @ excess**2), 1e-300))
        return float(shares @ (weights * depths)), r + math.log(v / r) / r if r > 1e-3 else r

    if tilt(_LOG_GAPS[0])[1] < wanted:  # So few values rule nothing out.
        return float(top)
    found = brentq(lambda log_gap: tilt(log_gap)[1] - wanted, *_LOG_GAPS, xtol=1e-6)
    return float(top - span * tilt(found)[0])


def effective_count(values: Floats, clusters: Ints | None, risk: float) -> float:
    """Return how many independent values would fix the mean as well as these do."""
    if clusters is None or len(values) < 2 or not np.ptp(values):
        return len(values)
    sizes = np.bincount(clusters)
    if sizes.max() == len(values):
        return 1
    # The jackknife's variance, with Student's t on the number of clusters that carry the mean.
    deviations = values - values.mean()
    shifts = np.bincount(clusters, deviations) / (len(values) - sizes)
    loads = np.bincount(clusters, np.abs(deviations))
    freedom = max(float(loads.sum() ** 2 / (loads @ loads)) - 1, 1.0)
    widening = critical_value(1 - 2 * risk, freedom) / critical_value(1 - 2 * risk)
    variance = max(widening**2 * (shifts @ shifts), values.var() / len(values))
    return max(float(values.var() / variance), 1)


def _merged(depths: Floats) -> tuple[Floats, Floats]:
    """Return the mean and the share of each narrow band of depths; 0 has a band to itself."""
    bands = np.ceil(depths * _BANDS).astype(np.int64)
    counts = np.bincount(bands)
    used = np.flatnonzero(counts)
    return np.bincount(bands, depths)[used] / counts[used], counts[used] / len(depths)


def lower_bound(
    values: Floats, smallest: float, risk: float, clusters: Ints | None = None
) -> float:
    """Return a bound that the true mean falls below with probability at most `risk`."""
    return -upper_bound(-values, -smallest, risk, clusters)
