"""Random draws inside kernels, and the step from arms' scores to a choice.

A stream is one 64-bit counter in an array (SplitMix64; Steele, Lea and Flood, 2014). Handing a
NumPy generator to a kernel would cost more than the whole decision that it serves.
"""

import math
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from ulterior.core.jit import lean, lean_kernel
from ulterior.core.types import Floats, Seed

Stream: TypeAlias = NDArray[np.uint64]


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


@lean
def _nth_at_least(scores: Floats, floor: float, n: int) -> int:
    for arm in range(len(scores)):
        if scores[arm] >= floor:
            if n == 0:
                return arm
            n -= 1
    return 0


@lean
def pick_best(scores: Floats, stream: Stream) -> tuple[int, int]:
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


@lean_kernel
def pick(scores: Floats, active: Floats, epsilon: float, stream: Stream) -> tuple[int, float]:
    """Return the best active arm or, with chance `epsilon`, any; and the chance of that choice.

    Overwrites `scores`.
    """
    lowest, n_active = -1e300, 0
    for arm in range(len(scores)):
        scores[arm] = max(lowest, scores[arm]) if active[arm] else -np.inf
        n_active += active[arm] > 0
    best, ties = pick_best(scores, stream)
    chosen = best
    if epsilon > 0 and uniform(stream) < epsilon:
        chosen = _nth_at_least(scores, lowest, int(uniform(stream) * n_active))
    return chosen, epsilon / n_active + (1 - epsilon) / ties * (scores[chosen] == scores[best])
