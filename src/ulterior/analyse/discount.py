"""Which discount do the data favour? Its profile likelihood."""

import math
from bisect import bisect
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ulterior.analyse.comparison import DesignEffect, design_effect
from ulterior.analyse.results import Analysis
from ulterior.core.errors import InputError
from ulterior.core.intervals import critical_value
from ulterior.core.progress import report
from ulterior.core.text import listing
from ulterior.core.types import Floats
from ulterior.estimate.estimation import quietly
from ulterior.estimate.fit import Fit
from ulterior.estimate.linear_fit import LinearFit
from ulterior.estimate.optimiser import MAX_ITERATIONS

_GRID = (0, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.85, 0.9, 0.95, 0.98, 0.99, 0.999, 0.9999)
_FEW_STEPS = 7


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class DiscountProfile(Analysis):
    """The best log-likelihood and weights at each discount.

    Attributes:
        discount: The most likely one, or NaN if the data cannot tell any two apart.
        interval: The least and the greatest that a likelihood-ratio test does not reject.
        cutoff: The log-likelihood below which it does.
    """

    discount: float
    interval: tuple[float, float]
    cutoff: float

    def as_json(self) -> dict[str, Any]:
        return super().as_json() | {"best_discount": self.discount, "interval": self.interval}


def profile_discount(fit: Fit, level: float = 0.95) -> DiscountProfile:
    """Return the discount that the data favour: from 0 to 0.9999, or to 1 with a horizon."""
    fit = LinearFit.checked(fit)
    if fit.discount is None:
        raise fit.refusal("estimate a discount")
    if fault := fit.likelihood_fault():
        raise InputError(f"The discount cannot be judged by this fit's likelihood: {fault}.")
    profile, grid = _Profile(fit), [*_GRID, *[1.0] * (fit.horizon is not None)]
    for discount in sorted(grid, key=lambda each: abs(each - (fit.discount or 0))):
        profile(discount)
    best = profile.best(grid)
    grid, effect, drop = sorted({*grid, best}), DesignEffect(), critical_value(level) ** 2 / 2
    logs, weights = np.array([*map(profile, grid)]), [profile.found[at].weights for at in grid]
    if fit.errors == "robust" or any(profile.found[at].has_nuisance for at in grid):
        # Measured where it matters: at the discount that is nearest to being rejected.
        edge = grid[np.argmin(np.abs(np.log(np.maximum(profile(best) - logs, 1e-12) / drop)))]
        effect = design_effect(profile.fit_at(edge), profile.fit_at(best))
        drop = effect.factor * critical_value(level, effect.freedom) ** 2 / 2
    interval = profile.interval(grid, best, drop)
    is_fixed = interval != (grid[0], grid[-1])
    unfinished = [f"{at:.6g}" for at, found in sorted(profile.found.items()) if not found.converged]
    named = zip(fit.names, np.transpose(weights), strict=True)
    return DiscountProfile(
        heading="The discount",
        statement=_statement(best, interval, grid[-1], level, is_fixed),
        columns={"discount": np.array(grid, np.float64), "log_likelihood": logs}
        | {f"weight of {name}": column for name, column in named},
        about=effect.facts(),
        notes=(
            "A discount is told from a reward only by the form that the features give the reward. "
            "Other features may favour another discount.",
            *[f"The refits did not converge at: {listing(unfinished)}."] * bool(unfinished),
            *fit.misfits(),
        ),
        discount=best if is_fixed else math.nan,
        interval=interval,
        cutoff=profile(best) - drop,
    )


class _Refit(NamedTuple):
    """What is kept of a fit at one discount. A weight that it does not fix is NaN.

    `is_smooth` is False if its neighbours' weights did not lead to its own.
    """

    log_likelihood: float
    weights: Floats
    converged: bool
    has_nuisance: bool
    is_smooth: bool


class _Profile:
    """The best log-likelihood as a function of the discount. `found` holds each refit so far."""

    def __init__(self, fit: LinearFit) -> None:
        self._fit, self.found, self._few_steps = fit, dict[float, _Refit](), 0

    def __call__(self, discount: float) -> float:
        if discount not in self.found:
            fit = (near := self._continued(discount)) or self.fit_at(discount, errors="none")
            self._few_steps = self._few_steps or max(fit.iterations // 2, _FEW_STEPS)
            self.found[discount] = _Refit(
                fit.log_likelihood,
                np.where(fit.is_undetermined, np.nan, fit.weights),
                fit.converged,
                has_nuisance=fit.nuisance is not None,
                is_smooth=near is not None or not self.found,
            )
        return self.found[discount].log_likelihood

    def fit_at(self, discount: float, **options: Any) -> LinearFit:
        report("Profiling the discount", f"trying {discount:.6g}")
        with quietly():
            return self._fit.discounted(discount, **options)

    def _continued(self, discount: float) -> LinearFit | None:
        """Return the fit from its neighbours' weights, unless it should begin from scratch.

        Near a discount of 1 there can be several maxima. So beyond all its neighbours it must end
        in a few steps, and between two it must not fall below both. A population, or counted
        transitions, have starts of their own.
        """
        known, found = sorted(self.found), self.found
        at = bisect(known, discount)
        beside = [found[each] for each in known[max(at - 1, 0) : at + 1]]
        is_plain = self._fit is self._fit.base and not any(each.has_nuisance for each in beside)
        if not (is_plain and beside and (len(beside) == 2 or beside[0].is_smooth)):
            return None
        weights = np.transpose([found[each].weights for each in known])
        start = np.array([np.interp(discount, known, column) for column in weights])
        if np.isnan(start).any():
            return None
        most, least = self._few_steps, -math.inf
        if len(beside) == 2:
            most, least = MAX_ITERATIONS, min(each.log_likelihood for each in beside)
        fit = self.fit_at(discount, errors="none", initial=start, max_iterations=most)
        is_top = fit.converged and not fit.undetermined and fit.log_likelihood >= least
        return fit if is_top else None

    def best(self, grid: list[float]) -> float:
        """Return the most likely discount, between the neighbours of the grid's."""
        from scipy.optimize import minimize_scalar

        top = int(np.argmax([*map(self, grid)]))
        around = grid[max(top - 1, 0)], grid[min(top + 1, len(grid) - 1)]
        near = {"xatol": 1e-4 * (around[1] - around[0])}
        inner = minimize_scalar(lambda at: -self(at), bounds=around, method="bounded", options=near)
        return float(inner.x if -inner.fun > self(grid[top]) + 1e-7 else grid[top])

    def interval(self, grid: list[float], best: float, drop: float) -> tuple[float, float]:
        """Return the least and the greatest discount that lose no more than `drop`."""
        from scipy.optimize import brentq

        def excess(discount: float) -> float:
            """The root of the loss is nearly a straight line, on which a search ends sooner."""
            return math.sqrt(max(self(best) - self(discount), 0)) - math.sqrt(drop)

        def end(inside: int, outside: int) -> float:
            if not 0 <= outside < len(grid):
                return float(grid[inside])
            return float(brentq(excess, grid[inside], grid[outside], xtol=1e-7))

        kept = [at for at, discount in enumerate(grid) if excess(discount) <= 0]
        low, high = end(kept[0], kept[0] - 1), end(kept[-1], kept[-1] + 1)
        # Near 0 a weight can grow as the discount falls, so that only 0 itself is rejected.
        return low if low > 1e-5 else 0.0, high


def _statement(
    best: float, interval: tuple[float, float], most: float, level: float, is_fixed: bool
) -> str:
    (low, high), sure = interval, f"{100 * level:g}%"
    if not is_fixed:
        return f"The data cannot fix the discount: at {sure}, none from 0 to {most:g} is rejected."
    if best == most:
        return (
            f"The data put the discount at {low:.4g} or more ({sure} interval). They give no upper "
            f"limit: the likelihood rises all the way to {most:g}."
        )
    return f"The most likely discount is {best:.4g} ({sure} interval: {low:.4g} to {high:.4g})."
