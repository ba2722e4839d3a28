"""How much more a likelihood ratio varies than the chi-squared distribution allows.

It does where observations come in clusters, and where many transitions are fitted beside the
weights. Under the simpler model, the units' gains in log-likelihood have a sum of squares equal to
the ratio's statistic if the likelihood tells the whole story. What they have beyond that is the
design effect. Dividing by it is exact for one restriction, and errs on the safe side for several
(Pace, Salvan and Sartori, 2011).
"""

from typing import NamedTuple

import numpy as np
from scipy.special import chdtrc, fdtrc

from ulterior.analyse.stacking import StackedFit, base_of, log_probabilities_by_group
from ulterior.analyse.studies import study_of
from ulterior.analyse.study import Study
from ulterior.core.errors import InputError
from ulterior.core.types import Floats
from ulterior.estimate.results import Fit

_NO_GAIN = 1e-4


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


def design_effect(simple: Fit, full: Fit) -> DesignEffect:
    """Return the design effect of the test of `simple` against `full`."""
    fits = simple, full
    bases = [base_of(fit) for fit in fits]
    robust = any(
        fit.errors == "robust" or base.cluster for fit, base in zip(fits, bases, strict=True)
    )
    if not robust and all(fit.nuisance is None for fit in fits):
        return DesignEffect()
    studies = [study_of(base, by=bases[1].cluster or bases[0].cluster) for base in bases]
    if not studies[0].has_same_rows(studies[1]):
        raise InputError(
            "This test sets the fits side by side, row by row, and theirs are in different orders. "
            "Fit both from the same table."
        )
    study = studies[full.nuisance is not None]
    before, after = map(_log_probabilities, fits, studies)
    terms = study.terms(after - before, robust)
    if study.moves is not None:
        old, new = (0 if fit.nuisance is None else study.moves.logs(fit.nuisance) for fit in fits)
        terms = study.with_moves(terms, np.asarray(new - old), robust)
    copies = np.ones(len(terms.rows)) if terms.copies is None else terms.copies
    gain, count = float(copies @ terms.rows), terms.n_units
    if count < 2:
        raise InputError(f"This test needs several independent units (by {terms.unit}).")
    spread = float(copies @ (terms.rows - gain / count) ** 2) * count / (count - 1)
    factor = spread / (2 * gain) if gain > _NO_GAIN else 1.0
    causes = [f"errors that are robust by {terms.unit}"] * robust
    causes += ["transitions that were counted"] * (study.moves is not None)
    factor = (factor if robust else max(factor, 1.0)) * full.widening_for_bias
    return DesignEffect(factor, count - 1 if robust else None, " and ".join(causes))


def _log_probabilities(fit: Fit, study: Study) -> Floats:
    """Return each observation's, under a fit of the study's model or of its groups."""
    tail = np.zeros(0) if fit.nuisance is None else fit.nuisance
    if not isinstance(fit, StackedFit):
        return np.asarray(study.log_probabilities(np.append(fit.weights, tail)))
    codes, labels = study.column(getattr(fit, "column", ""))
    groups = labels.find(fit.labels.values)
    return log_probabilities_by_group(study, codes, groups, fit.weights[fit.index], tail)
