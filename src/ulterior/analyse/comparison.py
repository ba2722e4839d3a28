"""Which of several fits to the same data is better, and which discount?"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from scipy.special import chdtrc, fdtrc

from ulterior.analyse.results import Analysis
from ulterior.core.errors import InputError
from ulterior.core.intervals import critical_value
from ulterior.core.progress import report
from ulterior.core.text import counted, listing, number
from ulterior.estimate.estimation import quietly
from ulterior.estimate.fit import Fit
from ulterior.estimate.linear_fit import LinearFit

_GRID = (0, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.85, 0.9, 0.95, 0.98, 0.99, 0.999, 0.9999)
_NO_GAIN = 1e-4
_ROUNDING, _ROUNDING_OF_JOINT_FITS = 1e-6, 1e-2


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class LikelihoodRatio(Analysis):
    """Twice the gain in log-likelihood, over any design effect, and its p-value."""

    statistic: float
    degrees_of_freedom: int
    p_value: float

    def as_json(self) -> dict[str, Any]:
        names = ("statistic", "degrees_of_freedom", "p_value")
        return super().as_json() | {name: getattr(self, name) for name in names}


def compare(fits: Mapping[str, Fit] | Sequence[Fit]) -> Analysis:
    """Return fits of the same data in one table: their weights, errors, AIC and BIC.

    Each fit has two columns: its name for the figures, and "NAME error" for the standard errors.
    """
    if not isinstance(fits, Mapping):
        fits = {f"fit {n}": fit for n, fit in enumerate(fits, 1)}
    if len(fits) < 2:
        raise InputError("Give at least two fits to compare.")
    named = _of_same_data(fits)
    features = list(dict.fromkeys(name for fit in named.values() for name in fit.names))
    columns: dict[str, Any] = {"term": [*features, "log-likelihood", "parameters", "AIC", "BIC"]}
    for name, fit in named.items():
        index = {feature: at for at, feature in enumerate(fit.names)}
        rows = [index.get(feature, -1) for feature in features]
        scores = [fit.log_likelihood, fit.n_parameters, fit.aic, fit.bic]
        columns[name] = np.append(np.append(fit.weights, np.nan)[rows], scores)
        columns[f"{name} error"] = np.append(np.append(fit.std_errors, np.nan)[rows], [np.nan] * 4)
    if len(columns) < 1 + 2 * len(named):
        raise InputError("The fits' names clash with other headers of the table; rename them.")
    faults = {name: fit.likelihood_fault() for name, fit in named.items()}
    ranked = {name: fit for name, fit in named.items() if not faults[name]}
    notes = [f"{name} has no AIC or BIC, as {why}." for name, why in faults.items() if why]
    notes += [f"{name}: {said}" for name, fit in named.items() for said in fit.misfits()]
    return Analysis(
        heading="Which model?",
        statement=_preference(ranked),
        columns=columns,
        notes=tuple(notes),
    )


def _preference(ranked: Mapping[str, LinearFit]) -> str:
    if len(ranked) < 2:
        return "These fits cannot be ranked by likelihood. Compare them on held-out data."
    clauses = []
    for criterion in ("aic", "bic"):
        (best, name), (second, _), *_ = sorted(
            (getattr(f, criterion), n) for n, f in ranked.items()
        )
        clauses.append(f"{criterion.upper()} prefers {name}, by {second - best:,.1f}")
    return f"{'; '.join(clauses)}. A gap under 2 is slight, and one over 10 is strong."


def likelihood_ratio(first: Fit, second: Fit) -> LikelihoodRatio:
    """Test the simpler of two fits, given in either order, against the one that contains it.

    If their discounts differ, the discount counts as one more weight of the better fit. With robust
    errors or counted transitions, the statistic is divided by its design effect.
    """
    fits = _of_same_data({"The first fit": first, "The second fit": second})
    for name, fit in fits.items():
        if fault := fit.likelihood_fault():
            raise InputError(f"{name} cannot be tested by its likelihood: {fault}.")
        if not fit.is_regular:
            raise InputError("This test is not valid for a number of classes. Compare their BIC.")
    simple, full = sorted(fits.values(), key=lambda fit: (fit.n_parameters, fit.log_likelihood))
    discounts = {simple.base.discount, full.base.discount}
    freedom = full.n_parameters - simple.n_parameters + (len(discounts) > 1)
    gain = full.log_likelihood - simple.log_likelihood
    if not freedom or gain < -(_ROUNDING if simple.nuisance is None else _ROUNDING_OF_JOINT_FITS):
        raise InputError(
            "Neither fit is a special case of the other, so this test does not apply. Compare "
            "their AIC, or how they predict."
        )
    effect = design_effect(simple, full)
    statistic = max(2 * gain, 0.0) / effect.factor
    p_value = tail_beyond(statistic, freedom, effect.freedom)
    verdict = "reject" if p_value < 0.05 else "do not reject"
    notes = ["The test takes the better fit's discount as estimated."] * (len(discounts) > 1)
    if not _contains_by_name(full, simple):
        notes.append(
            "By their features' names, the simpler model is no special case of the fuller. The "
            "p-value holds only if it is one."
        )
    return LikelihoodRatio(
        heading="Likelihood-ratio test",
        statement=(
            f"At the 5% level the data {verdict} the simpler model: the statistic is "
            f"{statistic:,.2f} on {counted(freedom, 'degree')} of freedom, p = "
            f"{number(p_value, 2)}."
        ),
        columns={
            "model": ["simpler", "fuller"],
            "parameters": [simple.n_parameters, simple.n_parameters + freedom],
            "log_likelihood": [simple.log_likelihood, full.log_likelihood],
        },
        about=effect.facts(),
        notes=(*notes, *full.misfits()),
        statistic=statistic,
        degrees_of_freedom=freedom,
        p_value=p_value,
    )


class DesignEffect(NamedTuple):
    """What to divide a statistic by; and if that rests on few units, their degrees of freedom."""

    factor: float = 1.0
    freedom: float | None = None
    cause: str = ""

    def facts(self) -> dict[str, str]:
        return {"Design effect": f"{self.factor:.3g}, for {self.cause}"} if self.cause else {}


def tail_beyond(statistic: float, restrictions: int, freedom: float | None) -> float:
    """Return the p-value of a chi-squared statistic, or by F if its scale has this `freedom`."""
    if freedom is None:
        return float(chdtrc(restrictions, statistic))
    return float(fdtrc(restrictions, freedom, statistic / restrictions))


def design_effect(simple: LinearFit, full: LinearFit) -> DesignEffect:
    """Return how much more their likelihood ratio varies than chi-squared allows.

    It does where observations come in clusters, and where many transitions are fitted beside the
    weights. Under the simpler model, the units' gains in log-likelihood have a sum of squares equal
    to the statistic if the likelihood tells the whole story. What they have beyond that is the
    design effect. Dividing by it is exact for one restriction, and errs on the safe side for
    several (Pace, Salvan and Sartori, 2011).
    """
    fits = simple, full
    robust = any(fit.errors == "robust" or fit.cluster for fit in fits)
    if not robust and all(fit.nuisance is None for fit in fits):
        return DesignEffect()
    samples = [fit.base.sample_of(by=full.cluster or simple.cluster) for fit in fits]
    if not samples[0].has_same_rows(samples[1]):
        raise InputError(
            "This test sets the fits side by side, row by row, and theirs are in different orders. "
            "Fit both from the same table."
        )
    sample = samples[full.nuisance is not None]
    before, terms = (
        sample.terms(fit.log_probabilities(own), fit.nuisance, robust)
        for fit, own in zip(fits, samples, strict=True)
    )
    gains = terms.rows - before.rows
    copies = np.ones(len(terms.rows)) if terms.copies is None else terms.copies
    gain, count = float(copies @ gains), terms.n_units
    if count < 2:
        raise InputError(f"This test needs several independent units (by {terms.unit}).")
    spread = float(copies @ (gains - gain / count) ** 2) * count / (count - 1)
    factor = spread / (2 * gain) if gain > _NO_GAIN else 1.0
    causes = [f"errors that are robust by {terms.unit}"] * robust
    causes += ["transitions that were counted"] * (sample.nuisance is not None)
    factor = (factor if robust else max(factor, 1.0)) * full.widening_for_bias
    return DesignEffect(factor, count - 1 if robust else None, " and ".join(causes))


def _contains_by_name(full: LinearFit, simple: LinearFit) -> bool:
    """Whatever the simpler fit uses, the fuller must fit, or hold alike."""
    large, small = full.base, simple.base
    held = dict.fromkeys(large.names, 0.0) | dict.fromkeys(small.names, math.nan) | small.fixed
    allowed = dict.fromkeys(small.names, 0.0) | dict.fromkeys(large.names) | large.fixed
    return all(value is None or held[name] == value for name, value in allowed.items())


def _of_same_data(given: Mapping[str, Fit]) -> dict[str, LinearFit]:
    """Return the fits, or raise unless their likelihoods compare."""
    fits = {name: LinearFit.checked(fit) for name, fit in given.items()}
    (first, reference), *others = fits.items()
    for name, fit in others:
        if why := fit.base.difference_from(reference.base):
            raise InputError(f"{first} and {name} {why}, so do not compare.")
    return fits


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
