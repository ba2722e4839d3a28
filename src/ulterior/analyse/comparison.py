"""Which of several fits to the same data is better?"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ulterior.analyse.classes import ClassFit
from ulterior.analyse.design_effects import design_effect, tail_beyond
from ulterior.analyse.results import Analysis
from ulterior.analyse.stacking import base_of
from ulterior.core.arrays import sums_by
from ulterior.core.errors import InputError
from ulterior.core.text import counted, number
from ulterior.core.types import Floats
from ulterior.estimate.results import Fit
from ulterior.imitate.maxent.counted_moves import has_counted_moves
from ulterior.imitate.maxent.decisions import Decisions
from ulterior.imitate.maxent.fit import MaxEntFit
from ulterior.routes.fitting import RouteFit

_ROUNDING, _ROUNDING_OF_JOINT_FITS = 1e-6, 1e-2
_OTHER_DATA = "were fitted to different data"
_OTHER_CHOICES = "have different choices on offer"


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
    named = (
        dict(fits) if isinstance(fits, Mapping) else {f"fit {n}": f for n, f in enumerate(fits, 1)}
    )
    if len(named) < 2:
        raise InputError("Give at least two fits to compare.")
    _require_same_data(named)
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
    return Analysis(
        heading="Which model?",
        statement=_preference(ranked),
        columns=columns,
        notes=tuple(f"{name} has no AIC or BIC, as {why}." for name, why in faults.items() if why),
    )


def _preference(ranked: Mapping[str, Fit]) -> str:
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
    fits = {"The first fit": first, "The second fit": second}
    _require_same_data(fits)
    for name, fit in fits.items():
        if fault := fit.likelihood_fault():
            raise InputError(f"{name} cannot be tested by its likelihood: {fault}.")
        if isinstance(fit, ClassFit):
            raise InputError("This test is not valid for a number of classes. Compare their BIC.")
    simple, full = sorted([first, second], key=lambda fit: (fit.n_parameters, fit.log_likelihood))
    bases = base_of(simple), base_of(full)
    discounts = {base.mdp.discount for base in bases if isinstance(base, MaxEntFit)}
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
        notes=tuple(notes),
        statistic=statistic,
        degrees_of_freedom=freedom,
        p_value=p_value,
    )


def _contains_by_name(full: Fit, simple: Fit) -> bool:
    """Whatever the simpler fit uses, the fuller must fit, or hold alike."""
    large, small = base_of(full), base_of(simple)
    held = dict.fromkeys(large.names, 0.0) | dict.fromkeys(small.names, math.nan) | small.fixed
    allowed = dict.fromkeys(small.names, 0.0) | dict.fromkeys(large.names) | large.fixed
    return all(value is None or held[name] == value for name, value in allowed.items())


def _require_same_data(fits: Mapping[str, Fit]) -> None:
    (first, reference), *others = ((name, base_of(fit)) for name, fit in fits.items())
    for name, fit in others:
        if isinstance(fit, RouteFit) and isinstance(reference, RouteFit):
            why = _difference_in_trips(fit, reference)
        elif isinstance(fit, MaxEntFit) and isinstance(reference, MaxEntFit):
            why = _difference_in_steps(fit, reference)
        else:
            why = _OTHER_DATA
        if why:
            raise InputError(f"{first} and {name} {why}, so do not compare.")


def _difference_in_trips(one: RouteFit, other: RouteFit) -> str:
    ends, other_ends = one.model.ends, other.model.ends
    same_ends = (ends.origin, ends.destination) == (other_ends.origin, other_ends.destination)
    if not same_ends or not one.has_same_trips(other):
        return _OTHER_DATA
    sizes = [(len(fit.network.links), fit.network.turns.shape[1]) for fit in (one, other)]
    return "" if sizes[0] == sizes[1] else _OTHER_CHOICES


def _difference_in_steps(one: MaxEntFit, other: MaxEntFit) -> str:
    same_states = set(one.mdp.states) == set(other.mdp.states)
    ours, theirs = (_totals(fit, by_state=same_states) for fit in (one, other))
    for mine, its, why in zip(ours, theirs, (_OTHER_DATA, _OTHER_CHOICES), strict=True):
        if not _alike(mine, its):
            return why
    if has_counted_moves(one.mdp) or has_counted_moves(other.mdp):
        counts = one.mdp.counts, other.mdp.counts
        if counts[0] is None or counts[1] is None or not _alike(counts[0], counts[1]):
            return "differ in which transitions they count, and their likelihoods include those"
    return ""


def _totals(fit: MaxEntFit, by_state: bool) -> tuple[Floats, Floats]:
    """Return how often each action, or each pair, was taken; and how often it was on offer."""
    seen, pairs = Decisions.of(fit.mdp, fit.demonstrations).tallied, fit.mdp.pairs
    taken = sums_by(seen.split(seen.keys)[1], seen.weights, len(pairs))
    offered = pairs.sum_by_state(taken)[pairs.states]
    if by_state:
        return taken, offered
    return sums_by(pairs.actions + 1, taken), sums_by(pairs.actions + 1, offered)


def _alike(ours: Floats, theirs: Floats) -> bool:
    """Return whether two sets of totals agree, in whatever order their labels were."""
    ours, theirs = np.sort(ours[ours > 0]), np.sort(theirs[theirs > 0])
    return ours.shape == theirs.shape and np.allclose(ours, theirs, rtol=1e-9)
