"""The stochastic user equilibrium: link flows x that are the loading y at their own delays d(x).

With V(d) the travellers' total logsum in units of time, it is the least of the convex function

    Φ(d) = V(d) + Σ over links of ∫ x(d) dd,        whose gradient is x(d) − y(d).

That is the dual of Fisk's (1980) program. The links' part is known exactly. The loading's is not,
so it is modelled as y − B Δd, where B is learnt from the loadings so far by quasi-Newton updates.
Each step solves the equilibrium of that model, and costs one loading.
"""

from collections import deque
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ulterior.core.errors import ConvergenceError
from ulterior.core.progress import report
from ulterior.core.text import counted
from ulterior.core.threads import one_blas_thread
from ulterior.core.types import Floats

GAP, MAX_LOADINGS = 1e-4, 1000

_SECANTS_KEPT, _MOST_REFUSALS = 40, 6
_NEWTON_STEPS, _NEWTON_ACCURACY = 50, 1e-3
_NEARLY_QUADRATIC, _LEAST_RATE = 1e-4, 1e-30


class Delays(NamedTuple):
    """The Bureau of Public Roads' curve for each link: d(x) = scale × (x / capacity)^power."""

    scale: Floats
    capacity: Floats
    power: Floats

    def at(self, flows: Floats) -> Floats:
        return self.scale * (np.maximum(flows, 0) / self.capacity) ** self.power

    def slopes(self, flows: Floats) -> Floats:
        return self.power * self.at(flows) / np.maximum(flows, 1e-100)

    def integrals(self, flows: Floats) -> Floats:
        """Return ∫ x(d) dd, up to the delay at these flows."""
        return self.at(flows) * flows * self.power / (self.power + 1)


class Equilibrium(NamedTuple):
    """`flows` are the loading at `delays`, so they balance exactly. `gap` is that of `flows`."""

    flows: Floats
    delays: Floats
    gap: float
    loadings: int


def gap_between(flows: Floats, loaded: Floats) -> float:
    """Return the share of all link flow that would move if it were loaded at its own delays."""
    return float(np.abs(loaded - flows).sum() / (flows.sum() or 1))


def equilibrate(
    load: Callable[[Floats], Floats],
    delays: Delays,
    sensitivity: float,
    gap: float = GAP,
    max_loadings: int = MAX_LOADINGS,
    start: Floats | None = None,
) -> Equilibrium:
    """Return flows whose `gap_between` is at most `gap`.

    Args:
        load: Gives the links' flows at given delays.
        sensitivity: Roughly what a unit of delay costs a traveller, for the first step.
        start: Flows to start from. By default, none.
    """
    x = np.zeros(len(delays.scale)) if start is None else start
    y, response = load(delays.at(x)), _Response(sensitivity)
    loadings, refusals, needed, reached = 1, 0, gap, 1.0
    while loadings < max_loadings:
        report("Finding the equilibrium", f"gap {reached:.2g} after {loadings:,} loadings")
        trial = x + 0.5 ** max(refusals - 1, 0) * (response.step(delays, x, y) - x)
        loaded, loadings = load(delays.at(trial)), loadings + 1
        response.learn(delays.at(trial) - delays.at(x), y, loaded)
        if refusals < _MOST_REFUSALS and not _is_better(delays, x, y, trial, loaded):
            refusals += 1
            continue
        x, y, refusals = trial, loaded, 0
        if (own := gap_between(y, x)) <= needed:
            # It is y that balances at every node, so its gap is the one to state.
            again, loadings = load(delays.at(y)), loadings + 1
            if (reached := gap_between(y, again)) <= gap:
                return Equilibrium(y, delays.at(x), reached, loadings)
            response.learn(delays.at(y) - delays.at(x), y, again)
            needed = 0.7 * own * gap / reached
        reached = own * gap / needed if needed else reached
    load_ratio = (y / delays.capacity)[delays.at(y).argmax()]
    raise ConvergenceError(
        f"The equilibrium's gap is still about {reached:.2g} after {counted(loadings, 'loading')}. "
        f"The most delayed link carries {load_ratio:.2g} times its capacity. "
        "Check that the demand and the capacities are for the same period, and that delay has a "
        "negative weight; or allow a larger --gap, or more --max-loadings (gap= and max_loadings= "
        "in Python)."
    )


def _is_better(delays: Delays, x: Floats, y: Floats, trial: Floats, loaded: Floats) -> bool:
    """Return whether Φ falls, by the trapezium rule on its gradient; or else the gap does."""
    change, gap = delays.at(trial) - delays.at(x), gap_between(y, x)
    if gap < _NEARLY_QUADRATIC:  # The exact integrals would be lost in rounding.
        links = np.sum((x + trial) * change) / 2
    else:
        links = np.sum(delays.integrals(trial) - delays.integrals(x))
    return bool(links <= (y + loaded) @ change / 2) or gap_between(loaded, trial) < gap


class _Response:
    """B = diag(h) + Uᵀ diag(signs) U: how the loading falls as the delays rise.

    In a logit, a link loses flow in proportion to what it has, which gives h. Each secant, a change
    of the delays with the fall that it caused, then corrects B by an SR1 or a BFGS update.
    """

    def __init__(self, sensitivity: float) -> None:
        self._rate = 0.3 * sensitivity
        self._secants: deque[tuple[Floats, Floats]] = deque(maxlen=_SECANTS_KEPT)

    def learn(self, change: Floats, before: Floats, after: Floats) -> None:
        if (curvature := change @ (before - after)) > 0:
            self._secants.append((change, before - after))
            self._rate = float(curvature / (change**2 @ (before + after) / 2))
        else:  # Nobody gave way, as on an only road.
            self._rate = max(self._rate / 10, _LEAST_RATE)

    def step(self, delays: Delays, x: Floats, y: Floats) -> Floats:
        """Return z = y − B (d(z) − d(x)), by Newton's method with Woodbury's identity."""
        with one_blas_thread():
            (h, u, signs), now = self._matrix(y), delays.at(x)

            def residual(z: Floats) -> Floats:
                change = delays.at(z) - now
                return np.asarray(y - z - h * change - (signs * (u @ change)) @ u)

            z, left = x, y - x
            for _ in range(_NEWTON_STEPS):
                damping = 1 / (1 + h * (slopes := delays.slopes(z)))
                weighted = u * (slopes * damping)
                try:
                    mix = np.linalg.solve(np.diag(signs) + weighted @ u.T, weighted @ left)
                except np.linalg.LinAlgError:  # Huge delays can make the secants dependent.
                    self._secants.clear()
                    break
                move, size = damping * (left - mix @ u), np.linalg.norm(left)
                while np.linalg.norm(left := residual(z + move)) > size and (z + move != z).any():
                    move /= 2
                z = z + move
                if np.linalg.norm(left) <= _NEWTON_ACCURACY * np.linalg.norm(y - x):
                    break
        return np.maximum(z, 0)

    def _matrix(self, y: Floats) -> tuple[Floats, Floats, Floats]:
        h = self._rate * (y + 1e-6 * y.mean())
        u, signs, n = np.empty((2 * len(self._secants), len(y))), np.ones(2 * _SECANTS_KEPT), 0
        for change, fall in self._secants:
            expected = h * change + (signs[:n] * (u[:n] @ change)) @ u[:n]
            missed = fall - expected
            if missed @ change > 0.01 * np.sqrt((missed**2 @ (1 / h)) * (change**2 @ h)):
                u[n], n = missed / np.sqrt(missed @ change), n + 1
            elif fall @ change > 1e-8 * (expected @ change) > 0:
                u[n : n + 2] = [each / np.sqrt(each @ change) for each in (fall, expected)]
                signs[n + 1], n = -1, n + 2
        return h, u[:n], signs[:n]
