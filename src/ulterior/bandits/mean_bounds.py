"""Confidence bounds on a mean, for samples whose rare large values may not have shown up.

Gaffke's bound (2005) adds one value at the largest that is possible, and takes a quantile of the
mean under uniformly random (Dirichlet) weights. For values of 0 and 1 it is Clopper and Pearson's
exact bound, and in large samples it is the normal one.
"""

import math
from statistics import NormalDist

import numpy as np

from ulterior.core.types import Floats

_LOG_GAPS = -45.0, 12.0
_BANDS = 2**14  # Near-equal values are merged, so that the root-finding is quick on any log.


def upper_bound(values: Floats, largest: float, risk: float) -> float:
    """Return a bound that the true mean exceeds with probability at most `risk` (¼ or less)."""
    from scipy.optimize import brentq

    values = np.append(values, largest)
    top, span, n = values.max(), np.ptp(values), len(values)
    if span == 0:
        return float(top)
    depths, shares = _merged((top - values) / span)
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

    found = brentq(lambda log_gap: tilt(log_gap)[1] - wanted, *_LOG_GAPS, xtol=1e-6)
    return float(top - span * tilt(found)[0])


def _merged(depths: Floats) -> tuple[Floats, Floats]:
    """Return the mean and the share of each narrow band of depths; 0 has a band to itself."""
    bands = np.ceil(depths * _BANDS).astype(np.int64)
    counts = np.bincount(bands)
    used = np.flatnonzero(counts)
    return np.bincount(bands, depths)[used] / counts[used], counts[used] / len(depths)


def lower_bound(values: Floats, smallest: float, risk: float) -> float:
    """Return a bound that the true mean falls below with probability at most `risk`."""
    return -upper_bound(-values, -smallest, risk)
