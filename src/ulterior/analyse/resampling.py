"""The bootstrap: how the weights vary when whole episodes or trips are drawn again."""

from dataclasses import dataclass
from statistics import NormalDist
from typing import Any

import numpy as np

from ulterior.analyse.results import Analysis
from ulterior.core.checks import check_count, check_share
from ulterior.core.cluster.parts import RayAddress, map_parts
from ulterior.core.errors import InputError
from ulterior.core.exports import interval_columns
from ulterior.core.intervals import critical_value
from ulterior.core.progress import report
from ulterior.core.text import listing
from ulterior.core.types import Floats, Seed
from ulterior.estimate.estimation import quietly
from ulterior.estimate.fit import Fit
from ulterior.estimate.linear_fit import LinearFit
from ulterior.estimate.samples import Sample

_FEWEST_UNITS = 8  # With fewer, even the extreme refits do not reach far enough.


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Bootstrap(Analysis):
    """Each weight, with its standard error and percentile interval over the refits.

    Attributes:
        draws: The weights of each refit, shape (replicates, d). One that ran off is infinite, and
            one that its sample could not fix is NaN.
    """

    draws: Floats

    @property
    def std_errors(self) -> Floats:
        return self["std_error"]

    def as_json(self) -> dict[str, Any]:
        return super().as_json() | {"draws": self.draws}


def bootstrap(
    fit: Fit,
    replicates: int = 200,
    *,
    by: str | None = None,
    level: float = 0.95,
    seed: Seed = 0,
    ray: RayAddress = None,
) -> Bootstrap:
    """Refit to samples of the episodes, or trips, drawn with replacement.

    Transitions that were counted from the log are counted and fitted again in each sample. A pair
    that a sample lacks keeps the whole log's count. The percentiles are widened as Student's t
    widens the normal (Hesterberg, 2015), since few units would otherwise cover too seldom.

    Args:
        by: A kept column, such as the person, whose observations are drawn together.
        ray: The address of a Ray cluster, which then shares the refits.
    """
    fit, level = LinearFit.checked(fit), check_share("level", level)
    sample = fit.sample_of(by=by)
    sample.units.require(_FEWEST_UNITS, "A bootstrap")
    if fit.converged:
        fit.require_sound()
    if sample.nuisance is not None and sample.outcomes is None:
        raise InputError(
            "The transitions were counted from other steps than those fitted, so a bootstrap "
            "cannot draw them again. The fit's own errors allow for them."
        )
    seeds = np.random.default_rng(seed).spawn(check_count("replicates", replicates, 2))
    draws = np.empty((replicates, len(fit.names)))
    for done, weights in enumerate(map_parts(_replicate, (fit, sample), seeds, ray)):
        draws[done] = weights
        report("Bootstrapping", fraction=(done + 1) / replicates)
    settled = np.isfinite(draws).all(axis=0)
    errors = np.where(settled & ~fit.is_fixed, np.where(settled, draws, 0).std(0, ddof=1), np.nan)
    # A weight that its sample could not fix might have been anywhere, so it widens both ends.
    unfixed = np.isnan(draws)
    count = sample.units.copies.sum()
    tail = NormalDist().cdf(-critical_value(level, count - 1) * (count / (count - 1)) ** 0.5)
    low = np.quantile(np.where(unfixed, -np.inf, draws), tail, 0, method="lower")
    high = np.quantile(np.where(unfixed, np.inf, draws), 1 - tail, 0, method="higher")
    if fit.possible_bias is not None:
        # A sample's counts are thinner still, so its weights fall short of the fit's as those may
        # of the truth. The interval reaches that far the other way too.
        middle = np.median(np.where(np.isfinite(draws), draws, fit.weights), axis=0)
        shift = fit.weights - middle + fit.possible_bias
        low, high = low + np.minimum(shift, 0), high + np.maximum(shift, 0)
    return Bootstrap(
        heading="Bootstrap",
        statement=_statement(errors / fit.std_errors),
        about={"Refits": f"{replicates:,}, by {sample.units.name} ({count:,.0f} of them)"},
        columns={"feature": fit.names, "weight": fit.weights, "std_error": errors}
        | interval_columns(low, high, level)
        | {"std_error_of_fit": fit.std_errors},
        notes=(*_notes(np.array(fit.names)[~settled], draws), *fit.caveats()),
        draws=draws,
    )


def _replicate(whole: tuple[LinearFit, Sample], rng: np.random.Generator) -> Floats:
    (fit, sample), copies = whole, whole[1].units.copies
    counts = rng.multinomial(int(copies.sum()), copies / copies.sum())
    with quietly():
        fit = fit.resampled(sample, counts.astype(np.float64))
    weights = np.where(fit.is_unbounded, np.copysign(np.inf, fit.weights), fit.weights)
    return np.where(fit.is_unidentified | (not fit.converged), np.nan, weights)


def _statement(ratios: Floats) -> str:
    if not len(known := ratios[np.isfinite(ratios)]):
        return "Each interval holds the middle of the refitted weights."
    span = " to ".join(dict.fromkeys(f"{end:.2f}" for end in (known.min(), known.max())))
    return f"The bootstrap's standard errors are {span} times the fit's own."


def _notes(unsettled: Any, draws: Floats) -> tuple[str, ...]:
    count = np.count_nonzero(~np.isfinite(draws).all(axis=1))
    return (
        f"In {count:,} of {len(draws):,} samples, no one finite weight was best for: "
        f"{listing(unsettled)}. These have no standard error, and their intervals allow for it.",
    ) * bool(count)
