"""A fit with several sets of weights, which answers each question through its members."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, Literal, Self

import numpy as np

from ulterior.core.checks import as_list
from ulterior.core.errors import InputError
from ulterior.core.types import Bools, Floats, Ints
from ulterior.estimate.conditioning import Design
from ulterior.estimate.estimates import Estimate
from ulterior.estimate.estimation import FitSpecification
from ulterior.estimate.fit import Uses
from ulterior.estimate.linear_fit import LinearFit, Unseen, largest_sizes
from ulterior.estimate.outcomes import Member, Newcomers
from ulterior.estimate.samples import Sample

_MOST_MEMBERS_TO_REFIT, _MOST_MEMBERS_TO_SOLVE = 8, 512
_ALWAYS_READ = "step", "episode", "trip_id"


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class PopulationFit(LinearFit):
    """Weights that differ among those who decide. `pooled` is the fit in which they do not.

    A kind of population writes `kinds`, `origin`, `sorted_by` and `refitted`.
    """

    pooled: LinearFit

    opens_with_finding = True

    def kinds(self, parameters: Floats, sample: Sample | None) -> Iterator[Member]:
        """Yield parameters for `pooled`, with their shares: of each observation, if given some."""
        raise NotImplementedError

    @property
    def origin(self) -> Ints:
        """The pooled fit's feature behind each of the first weights. The rest are of no feature."""
        raise NotImplementedError

    @property
    def sorted_by(self) -> str | None:
        """The column that says which observations go together, or None for the usual units."""
        raise NotImplementedError

    def refitted(self, pooled: LinearFit, with_errors: bool) -> Self:
        """Fit the same kind of population from scratch, on another pooled fit."""
        raise NotImplementedError

    # Its members.

    def members(self, parameters: Floats, observed: bool = False) -> Iterator[Member]:
        return self.members_in(self.sample_of() if observed else None, parameters)

    def members_in(self, sample: Sample | None, parameters: Floats) -> Iterator[Member]:
        """Like `kinds`, with parameters for the `base`: a pooled fit may have groups of its own."""
        for own, share in self.kinds(parameters, sample):
            if isinstance(self.pooled, PopulationFit):
                inner = self.pooled.members_in(sample, own)
                yield from (Member(theirs, share * part) for theirs, part in inner)
            else:
                yield Member(own, share)

    def members_among(self, newcomers: Newcomers, parameters: Floats) -> Iterator[Member]:
        for own, share in self.kinds_among(newcomers, parameters):
            for theirs, part in self.pooled.members_among(newcomers, own):
                yield Member(theirs, share * part)

    def kinds_among(self, newcomers: Newcomers, parameters: Floats) -> Iterator[Member]:
        """Where nothing tells their kind, newcomers are mixed as the fitted deciders were."""
        for own, share in self.kinds(parameters, None):
            yield Member(own, self.mean_share(share))

    def member_fits(self, sample: Sample | None) -> Iterator[tuple[LinearFit, Floats | float]]:
        """Yield the `base` at each member's weights, and the member's share."""
        for parameters, share in self.members_in(sample, self.parameters):
            if np.any(share):
                yield self.base.with_parameters(parameters), share

    def _summed(self, question: str, sample: Sample) -> list[Any]:
        """Return the base's answer, whose last two parts are counts, summed over the members."""
        totals: Any = 0, 0
        for member, share in self.member_fits(sample):
            *labels, observed, expected = getattr(member, question)(sample.plain.scaled(share))
            totals = totals[0] + observed, totals[1] + expected
        return [*labels, *totals]

    def entry_counts(self, sample: Sample) -> tuple[Floats, Floats]:
        return tuple(self._summed("entry_counts", sample))

    def feature_counts(self, sample: Sample) -> tuple[Floats, Floats]:
        return tuple(self._summed("feature_counts", sample))

    def uses(self, sample: Sample) -> Uses:
        return Uses(*self._summed("uses", sample))

    # What it shares with the pooled fit.

    @property
    def base(self) -> LinearFit:  # type: ignore[override]
        return self.pooled.base

    @property
    def has_sample(self) -> bool:
        return self.pooled.has_sample

    @property
    def sampled(self) -> bool:
        return self.pooled.sampled

    @property
    def variables(self) -> Any:
        return self.pooled.variables

    @property
    def discount(self) -> float | None:
        return self.pooled.discount

    @property
    def horizon(self) -> int | None:
        return self.pooled.horizon

    @property
    def needed_columns(self) -> tuple[str, ...]:
        column = self.sorted_by
        own = () if column is None or column in _ALWAYS_READ else (column,)
        return tuple(dict.fromkeys(own + self.pooled.needed_columns))

    def action_name(self, action: Any) -> str:
        return self.pooled.action_name(action)

    def refusal(self, question: str) -> Any:
        return self.pooled.refusal(question)

    def covering(self, data: Any) -> Self:
        if (wider := self.pooled.covering(data)) is self.pooled:
            return self
        return replace(self, pooled=wider, nuisance=None)  # It has transitions of its own.

    def refit(self, data: Any = None, /, **changes: Any) -> Self:
        """Fit again, given what the pooled fit's `refit` takes."""
        pooled = LinearFit.checked(self.pooled.refit(data, **changes))
        return self.refitted(pooled, changes.get("errors") != "none")

    def discounted(self, discount: float, **changes: Any) -> Self:
        pooled = self.pooled.discounted(discount, **changes)
        return self.refitted(pooled, changes.get("errors") != "none")

    def is_quick(self, job: Literal["solve", "refit"]) -> bool:
        count = sum(1 for _ in islice(self.members(self.parameters), _MOST_MEMBERS_TO_SOLVE + 1))
        if count <= _MOST_MEMBERS_TO_REFIT:
            return self.pooled.is_quick(job)
        return job == "solve" and count <= _MOST_MEMBERS_TO_SOLVE and self.base.is_quick("refit")

    def design(self) -> Design:
        sizes = np.ones(len(self.names))
        sizes[: len(self.origin)] = largest_sizes(self.pooled.design().matrix)[self.origin]
        return Design(np.diag(sizes))

    def unseen_direction(self) -> Unseen | None:
        """Under a penalty, only one along which every member moves alike is looked for."""
        if not self.l2.any():
            return super().unseen_direction()
        if (unseen := self.pooled.unseen_direction()) is None:
            return None
        direction, moved = np.zeros(len(self.names)), np.zeros(len(self.names), np.bool_)
        direction[: len(self.origin)] = unseen.direction[self.origin]
        moved[: len(self.origin)] = unseen.moved[self.origin]
        return Unseen(direction, moved, unseen.precision)

    def misfits(self) -> list[str]:
        return [f"Of the pooled fit: {said}" for said in self.pooled.misfits()]

    def caveats(self) -> list[str]:
        return [*self.misfits(), *super().caveats()]

    def fault(self) -> str | None:
        stale = self.nuisance is None and self.converged and self.pooled.converged
        return (stale and self.pooled.fault()) or super().fault()


def varying(fit: LinearFit, vary: str | Sequence[str] | None) -> Bools:
    """Return which weights `vary` names: by default, all that are not fixed."""
    if fit.converged:
        fit.require_sound()
    varies = fit.variable()
    if vary is not None:
        chosen = [fit.position(name) for name in as_list(vary)]
        varies = np.isin(np.arange(len(fit.names)), chosen)
    if not varies.any() or (varies & fit.is_fixed).any():
        raise InputError("Name at least one weight to vary, and none that is held fixed.")
    return varies


def tamed_weights(fit: LinearFit, sample: Sample) -> Floats:
    """Return the fit's weights as a start.

    One that ran off goes back to 0 if it can, as it has no curvature left to steer by.
    """
    tamed = np.where(fit.is_unbounded, 0, fit.weights)
    if fit.unbounded and sample.log_probabilities(sample.conditioning.inward(tamed)) is not None:
        return tamed
    return fit.weights


def specification_for(
    fit: LinearFit, sample: Sample, l2: Floats, with_errors: bool = True
) -> FitSpecification:
    """Return the pooled fit's choices, for a likelihood in weights with these penalties."""
    errors: Any = "robust" if sample.units.sampled or fit.errors == "robust" else "hessian"
    return FitSpecification(fixed=fit.fixed, l2=l2, errors=errors if with_errors else "none")


def fields_for(fit: LinearFit, found: Estimate) -> dict[str, Any]:
    """Return the fields that every population has, given its pooled fit and its estimate."""
    shared = {"specification": fit.specification, "n_observations": fit.n_observations}
    return vars(found) | shared | {"log_likelihood": found.objective, "pooled": fit}
