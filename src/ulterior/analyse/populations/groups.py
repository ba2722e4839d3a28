"""Weights that differ between known categories of episodes or trips."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from ulterior.analyse.comparison import tail_beyond
from ulterior.analyse.populations.population import (
    fields_for,
    specification_for,
    tamed_weights,
    varying,
)
from ulterior.analyse.populations.stack import Stack, StackedFit, StackedSample
from ulterior.core.arrays import sums_by
from ulterior.core.errors import InputError
from ulterior.core.text import listing, number, p_value
from ulterior.core.threads import one_blas_thread
from ulterior.core.types import Floats, Ints
from ulterior.estimate.estimates import Estimate
from ulterior.estimate.estimation import estimate
from ulterior.estimate.fit import Fit
from ulterior.estimate.linear_fit import LinearFit
from ulterior.estimate.objective import Scores
from ulterior.estimate.outcomes import Member, Newcomers
from ulterior.estimate.samples import Predictions, Sample, UnansweredError
from ulterior.model.labels import LabelColumn, Labels


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class GroupFit(StackedFit):
    """Weights named "feature [category]", and shared ones. `column` holds the categories."""

    column: str

    @property
    def sorted_by(self) -> str:
        return self.column

    def sorted_out(self, sample: Sample | Newcomers) -> tuple[Floats, Ints]:
        """Return the `blends` and `levels` of a `StackedSample`."""
        codes, labels = self._column_in(sample)
        levels = self.labels.find(labels.values)[codes]
        if (unknown := (levels < 0) & (sample.weights > 0)).any():
            label = labels[codes[unknown.argmax()]]
            raise InputError(f"The fit has no weights for {self.column} {label!r}.")
        return np.eye(len(self.labels)), np.maximum(levels, 0)

    def _column_in(self, sample: Sample | Newcomers) -> LabelColumn:
        column = sample.column(self.column)
        assert column is not None
        return column

    def sample_of(self, data: Any = None, by: str | None = None) -> StackedSample:
        inner = self.stack.conditioned(self.pooled, self.pooled.sample_of(data, by))
        return StackedSample.of(inner, self.stack, *self.sorted_out(inner))

    def kinds(self, parameters: Floats, sample: Sample | None) -> Iterator[Member]:
        """Where no episode has one set of weights, each counts by its share of the decisions."""
        if sample is not None:
            return self._kinds(parameters, *self.sorted_out(sample))
        blends, levels, changes_on_the_way = self._own
        kinds = self._kinds(parameters, blends, levels)
        return (
            (Member(own, self.mean_share(of)) for own, of in kinds) if changes_on_the_way else kinds
        )

    def kinds_among(self, newcomers: Newcomers, parameters: Floats) -> Iterator[Member]:
        if newcomers.column(self.column) is None:
            return super().kinds_among(newcomers, parameters)
        return self._kinds(parameters, *self.sorted_out(newcomers))

    def _kinds(self, parameters: Floats, blends: Floats, levels: Ints) -> Iterator[Member]:
        stack, count = self.stack, len(self.names)
        sets, shared = parameters[stack.index], parameters[count:]
        for level in np.flatnonzero(np.bincount(levels)):
            own = np.where(stack.varies, blends[level] @ sets, sets[0])
            yield Member(np.append(own, shared), 1.0 * (levels == level))

    @cached_property
    def _own(self) -> tuple[Floats, Ints, bool]:
        """Its own data `sorted_out`, and whether they change on the way."""
        blends, levels = self.sorted_out(sample := self.base.sample_of())
        return blends, levels, bool((np.diff(levels)[sample.follows] != 0).any())

    @property
    def _changes_on_the_way(self) -> bool:
        """Whether an episode's weights change within it, while its choices lead it on."""
        return self._own[2]

    @property
    def usual_over(self) -> str | None:
        return "observed" if self._changes_on_the_way else self.pooled.usual_over

    def require_over(self, over: str) -> None:
        if over in ("episode", "step") and self._changes_on_the_way:
            raise UnansweredError(
                f"No one policy runs through an episode, as the weights go by {self.column} "
                "within it, unforeseen. Ask over the observed states, or the long run."
            )
        self.pooled.require_over(over)

    def log_probabilities(self, sample: Sample) -> Floats:
        parts = (
            share * fit.log_probabilities(sample.plain.part(np.asarray(share) > 0))
            for fit, share in self.member_fits(sample)
        )
        return np.asarray(sum(parts))

    def score_each(self, sample: Sample, wanted: Floats) -> Predictions:
        found = np.zeros((2, len(wanted)))
        for member, share in self.member_fits(sample):
            if (own := share * wanted > 0).any():
                found[:, own] = np.array(member.score_each(sample.plain, share * wanted))[:, own]
        return Predictions(*found)

    def resampled(self, sample: Any, counts: Floats) -> Self:
        pooled = self.pooled.resampled(sample.inner, counts)
        again = replace(self, pooled=pooled).sample_of()
        return replace(self, **fields_for(pooled, fit_stack(pooled, again, with_errors=False)))

    def refitted(self, pooled: LinearFit, with_errors: bool) -> Self:
        return self.checked(_by_group(pooled, self.column, self.vary, with_errors))

    def differences(self) -> dict[str, float]:
        """Return, for each feature that varies, the p-value of Wald's test that it does not."""
        return differences_in(self, self.pooled.names, self.index)

    def title(self) -> str:
        return f"Weights by {self.column}"

    def finding(self) -> str:
        said = verdicts(self, "differs", f"difference by {self.column}")
        return said or "The data cannot compare the categories' weights."


def by_group(fit: Fit, column: str, vary: str | Sequence[str] | None = None) -> GroupFit:
    """Fit again by maximum likelihood, with weights of its own for each category in `column`.

    Args:
        column: One that was kept with the fit, by `groups=` when its data were read.
        vary: The features whose weights differ, by default all. The rest are shared.
    """
    return _by_group(LinearFit.checked(fit), column, vary)


def _by_group(
    fit: LinearFit, column: str, vary: str | Sequence[str] | None, with_errors: bool = True
) -> GroupFit:
    varies, sample = varying(fit, vary), fit.sample_of()
    codes, labels = sample.column(column)
    if len(seen := np.flatnonzero(sums_by(codes, sample.weights))) < 2:
        raise InputError(f"Every {sample.observation} has the same {column}, so none can differ.")
    stack = Stack.of(fit.names, [str(labels[code]) for code in seen], varies)
    levels = np.searchsorted(seen, codes).clip(max=len(seen) - 1)
    sample = StackedSample.of(stack.conditioned(fit, sample), stack, np.eye(len(seen)), levels)
    return GroupFit(
        **fields_for(fit, fit_stack(fit, sample, with_errors)),
        labels=Labels(len(seen), labels.values[seen]),
        index=stack.index,
        column=column,
    )


@one_blas_thread()
def fit_stack(fit: LinearFit, sample: StackedSample, with_errors: bool) -> Estimate:
    """Maximise the sample's likelihood, from where every set is like the pooled `fit`."""
    origin, nuisance = sample.stack.origin, sample.nuisance
    chosen = specification_for(fit, sample, fit.l2[origin], with_errors)

    def terms(at: Floats) -> Scores:
        logs = np.asarray(sample.log_probabilities(at))
        return sample.terms(logs, at[len(origin) :], chosen.errors == "robust")

    found = estimate(
        sample.objective(),
        sample.stack.names,
        sample.conditioning.inward(tamed_weights(fit, sample.inner)[origin]),
        chosen,
        nuisance=(lambda _: nuisance) if nuisance else None,
        terms=terms,
    )
    return sample.conditioning.restored(found)


def differences_in(found: Estimate, features: Sequence[str], index: Ints) -> dict[str, float]:
    """Return the p-value of Wald's test that a feature's weights are equal, if it has several."""
    tests: dict[str, float] = {}
    if found.covariance is None:
        return tests
    errors, error_axes = found.std_errors, found.error_axes()
    for name, places in zip(features, index.T, strict=True):
        if places[0] != places[1] and np.isfinite(errors[places]).all():
            gaps, axes = np.diff(found.weights[places]), np.diff(error_axes[places], axis=0)
            statistic = gaps @ np.linalg.pinv(axes @ axes.T) @ gaps
            tests[name] = tail_beyond(statistic, len(gaps), found.degrees_of_freedom)
    return tests


def verdicts(fit: Any, verb: str, noun: str) -> str:
    """Return, in words, which weights differ by those tests, and between what ends."""

    def ends(p: float, name: str) -> str:
        weights = fit.weights[fit.index[:, fit.pooled.position(name)]]
        first, last = (
            f"{number(weights[at], 3)} at {fit.column} = {fit.labels[at]}"
            for at in sorted([weights.argmin(), weights.argmax()])
        )
        return f"The weight of {name} {verb}, from {first} to {last} ({p_value(p)})."

    tests = sorted((p, name) for name, p in fit.differences().items())
    differing = [(p, name) for p, name in tests if p < 0.05]
    said = [ends(*test) for test in differing[:3]]
    if more := listing(name for _, name in differing[3:]):
        said.append(f"The same goes for {more}.")
    if alike := listing(f"{name} ({p_value(p)})" for p, name in tests[len(differing) :]):
        said.append(f"The data show no {noun} in the weight of {alike}.")
    return " ".join(said)
