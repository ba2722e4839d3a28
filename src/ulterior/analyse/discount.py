"""Which discount do the data favour? Its profile likelihood."""

import math
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from ulterior.analyse.comparison import DesignEffect, design_effect
from ulterior.analyse.results import Analysis
from ulterior.core.errors import InputError
from ulterior.core.intervals import critical_value
from ulterior.core.progress import report
from ulterior.core.text import listing
from ulterior.estimate.estimation import quietly
from ulterior.estimate.fit import Fit
from ulterior.estimate.linear_fit import LinearFit

_GRID = (0, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.85, 0.9, 0.95, 0.98, 0.99, 0.999, 0.9999)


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
    from scipy.optimize import brentq, minimize_scalar

    fit = LinearFit.checked(fit)
    if fit.discount is None:
        raise fit.refusal("estimate a discount")
    if fault := fit.likelihood_fault():
        raise InputError(f"The discount cannot be judged by this fit's likelihood: {fault}.")
    drop, unfinished = critical_value(level) ** 2 / 2, []

    def fit_at(discount: float, **options: Any) -> LinearFit:
        report("Profiling the discount", f"trying {discount:.6g}")
        with quietly():
            return fit.discounted(discount, **options)

    @cache
    def refit(discount: float) -> tuple[float, Any, bool]:
        found = fit_at(discount, errors="none")
        unfinished.extend([f"{discount:.6g}"] * (not found.converged))
        weights = np.where(found.is_undetermined, np.nan, found.weights)
        return found.log_likelihood, weights, found.nuisance is not None

    grid = [*_GRID, *[1.0] * (fit.horizon is not None)]
    top = int(np.argmax([refit(discount)[0] for discount in grid]))
    around = grid[max(top - 1, 0)], grid[min(top + 1, len(grid) - 1)]
    near = {"xatol": 1e-4 * (around[1] - around[0])}
    inner = minimize_scalar(lambda at: -refit(at)[0], bounds=around, method="bounded", options=near)
    best = float(inner.x if -inner.fun > refit(grid[top])[0] + 1e-7 else grid[top])
    grid, effect = sorted({*grid, best}), DesignEffect()
    if fit.errors == "robust" or any(refit(discount)[2] for discount in grid):
        # Measured where it matters: at the discount that is nearest to being rejected.
        falls = np.array([refit(best)[0] - refit(discount)[0] for discount in grid])
        edge = grid[np.argmin(np.abs(np.log(np.maximum(falls, 1e-12) / drop)))]
        effect = design_effect(fit_at(edge), fit_at(best))
        drop = effect.factor * critical_value(level, effect.freedom) ** 2 / 2
    cutoff = refit(best)[0] - drop
    kept = [at for at, discount in enumerate(grid) if refit(discount)[0] >= cutoff]

    def end(inside: int, outside: int) -> float:
        if not 0 <= outside < len(grid):
            return float(grid[inside])
        return float(
            brentq(lambda at: refit(at)[0] - cutoff, grid[inside], grid[outside], xtol=1e-7)
        )

    interval = end(kept[0], kept[0] - 1), end(kept[-1], kept[-1] + 1)
    # Near 0 a weight can grow as the discount falls, so that only 0 itself is rejected.
    interval = interval if interval[0] > 1e-5 else (0.0, interval[1])
    is_fixed = interval != (grid[0], grid[-1])
    logs, weights, _ = map(np.array, zip(*map(refit, grid), strict=True))
    return DiscountProfile(
        heading="The discount",
        statement=_statement(best, interval, grid[-1], level, is_fixed),
        columns={"discount": np.array(grid, np.float64), "log_likelihood": logs}
        | {f"weight of {name}": column for name, column in zip(fit.names, weights.T, strict=True)},
        about=effect.facts(),
        notes=(
            "A discount is told from a reward only by the form that the features give the reward. "
            "Other features may favour another discount.",
            *[f"The refits did not converge at: {listing(unfinished)}."] * bool(unfinished),
            *fit.misfits(),
        ),
        discount=best if is_fixed else math.nan,
        interval=interval,
        cutoff=cutoff,
    )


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
