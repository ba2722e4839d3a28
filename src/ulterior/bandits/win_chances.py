"""The chance that Thompson sampling picks an arm, by quadrature.

Arm i wins with chance ∫ f_i Π_{j≠i} F_j, for its posterior density f and the others' distribution
functions F. In the angle θ, where the mean is sin²θ, every Beta posterior is a smooth bell no
wider than about 1 / √(2 (a + b)), so Simpson's rule needs few steps whatever the counts.
"""

import math

import numpy as np

from ulterior.bandits.rules import ACTIVE, posterior
from ulterior.core.jit import inner, kernel
from ulterior.core.types import Floats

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
    """Return the chance that `arm` has the highest posterior draw, to about one part in 10⁴."""
    rivals = np.flatnonzero(table[ACTIVE])
    a, b, log_scale, width, top = np.empty((5, len(rivals)))
    own, bottom = 0, 0.0
    for j, rival in enumerate(rivals):
        own = j if rival == arm else own
        a[j], b[j] = posterior(table, int(rival))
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
