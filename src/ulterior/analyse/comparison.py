"""Which of several fits to the same data is better, and which discount?"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy.special import chdtrc, fdtrc

from ulterior.analyse.results import Analysis
from ulterior.core import text
from ulterior.core.errors import InputError
from ulterior.core.text import counted
from ulterior.estimate.fit import Fit
from ulterior.estimate.linear_fit import LinearFit
from ulterior.estimate.samples import UnansweredError
from ulterior.routes.model import RouteModel

_NO_GAIN = 1e-4
_MANY_TERMS = 25
_ROUNDING, _ROUNDING_OF_JOINT_FITS, _ERROR_OF_SIMULATION = 1e-6, 1e-2, 1.0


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
    scores_of = "log-likelihood {:,.2f}, {:.0f} parameters, AIC {:,.1f}, BIC {:,.1f}".format
    is_long = len(features) > _MANY_TERMS  # A summary then stops short of the last rows.
    return Analysis(
        heading="Which model?",
        about={name: scores_of(*columns[name][-4:]) for name in ranked if is_long},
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
    errors or counted transitions, the statistic is divided by its design effect. Random weights are
    tested by a mixture of chi-squared distributions (Stram and Lee, 1994).
    """
    fits = _of_same_data({"The first fit": first, "The second fit": second})
    for name, fit in fits.items():
        if fault := fit.likelihood_fault():
            raise InputError(f"{name} cannot be tested by its likelihood: {fault}.")
    if len({fit.n_classes for fit in fits.values()}) > 1:
        raise UnansweredError(
            "This test is not valid for a number of classes, since the weights of a class with no "
            "members could be anything. Compare their BIC."
        )
    simple, full = sorted(fits.values(), key=lambda fit: (fit.n_parameters, fit.log_likelihood))
    discounts = {simple.base.discount, full.base.discount}
    freedom = full.n_parameters - simple.n_parameters + (len(discounts) > 1)
    gain = full.log_likelihood - simple.log_likelihood
    rounding = _ROUNDING if simple.nuisance is None else _ROUNDING_OF_JOINT_FITS
    if not freedom or gain < -(_ERROR_OF_SIMULATION if full.n_variances else rounding):
        raise InputError(
            "Neither fit is a special case of the other, so this test does not apply. Compare "
            "their AIC, or how they predict."
        )
    effect = design_effect(simple, full)
    statistic = max(2 * gain, 0.0) / effect.factor
    p_value = tail_beyond(statistic, freedom, effect.freedom)
    if at_edge := full.n_variances > simple.n_variances:
        # A variance cannot fall below 0. This is exact for one, and too high for more.
        fewer = tail_beyond(statistic, freedom - 1, effect.freedom) if freedom > 1 else 0.0
        p_value = (p_value + fewer) / 2
    verdict = "reject" if p_value < 0.05 else "do not reject"
    notes = ["The test takes the better fit's discount as estimated."] * (len(discounts) > 1)
    notes += ["The p-value allows for a variance of 0 being the least there can be."] * at_edge
    if not _contains_by_name(full, simple):
        notes.append(
            "By their features' names, the simpler model is no special case of the fuller. The "
            "p-value holds only if it is one."
        )
    return LikelihoodRatio(
        heading="Likelihood-ratio test",
        statement=(
            f"At the 5% level the data {verdict} the simpler model: the statistic is "
            f"{statistic:,.2f} on {counted(freedom, 'degree')} of freedom, "
            f"{text.p_value(p_value)}."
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
    samples = [fit.sample_of(by=full.unit_column or simple.unit_column) for fit in fits]
    if not samples[0].has_same_rows(samples[1]):
        raise InputError(
            "This test sets the fits side by side, row by row, and theirs are in different orders. "
            "Fit both from the same table."
        )
    sample = samples[full.nuisance is not None]
    by_unit = robust or full.unit_column is not None
    before, terms = (
        sample.terms(fit.log_probabilities(own), fit.nuisance, by_unit)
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
    large, small = (getattr(fit.base, "pooled", fit.base) for fit in (full, simple))
    held = dict.fromkeys(large.names, 0.0) | dict.fromkeys(small.names, math.nan) | small.fixed
    allowed = dict.fromkeys(small.names, 0.0) | dict.fromkeys(large.names) | large.fixed
    return all(value is None or held[name] == value for name, value in allowed.items())


def _of_same_data(given: Mapping[str, Fit]) -> dict[str, LinearFit]:
    """Return the fits, or raise unless their likelihoods compare."""
    if any(isinstance(fit, RouteModel) for fit in given.values()):
        raise InputError(
            "Given weights were fitted to no trips. Score them on some with check; or to compare "
            "or test them, fit with every weight held (--fix, or fixed= in Python)."
        )
    fits = {name: LinearFit.checked(fit) for name, fit in given.items()}
    (first, reference), *others = fits.items()
    for name, fit in others:
        if why := fit.base.difference_from(reference.base):
            raise InputError(f"{first} and {name} {why}, so do not compare.")
    return fits
