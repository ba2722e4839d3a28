"""Weights that differ between known categories of episodes or trips."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np

from ulterior.analyse.comparison import tail_beyond
from ulterior.core.arrays import sums_by
from ulterior.core.errors import InputError
from ulterior.core.text import counted, listing, number
from ulterior.core.types import Floats, Ints
from ulterior.estimate.estimates import Estimate
from ulterior.estimate.estimation import FitSpecification, estimate
from ulterior.estimate.fit import Fit
from ulterior.estimate.linear_fit import LinearFit
from ulterior.estimate.objective import MOST_WEIGHTS_FOR_MATRIX, Curvature, Objective, Point, Scores
from ulterior.estimate.samples import Sample
from ulterior.model.labels import Labels

_TOO_ALIKE = 1e-4  # A Hessian cannot tell apart features that differ by less than this share.


@dataclass(frozen=True)
class Stack:
    """Several sets of weights in one vector, some shared among the sets and some not.

    Set k's weights are `stacked[index[k]]`. `origin` is each stacked weight's feature.
    """

    names: tuple[str, ...]
    index: Ints
    origin: Ints

    @classmethod
    def of(cls, fit: LinearFit, sets: Sequence[str], vary: str | Sequence[str] | None) -> Self:
        """Give each set its own weights for `vary`: by default, all that are not fixed."""
        if fit.converged:
            fit.require_sound()
        varies = fit.variable()
        if vary is not None:
            chosen = [fit.position(name) for name in ([vary] if isinstance(vary, str) else vary)]
            varies = np.isin(np.arange(len(fit.names)), chosen)
        if not varies.any() or (varies & fit.is_fixed).any():
            raise InputError("Name at least one weight to vary, and none that is held fixed.")
        widths = np.where(varies, len(sets), 1)
        if widths.sum() > MOST_WEIGHTS_FOR_MATRIX:
            raise InputError(
                f"That makes {counted(widths.sum(), 'weight')}, and the limit is "
                f"{MOST_WEIGHTS_FOR_MATRIX:,}. Let fewer vary, or merge some categories."
            )
        names = [
            f"{name} [{label}]" if varying else name
            for name, varying in zip(fit.names, varies, strict=True)
            for label in (sets if varying else sets[:1])
        ]
        index = widths.cumsum() - widths + np.outer(np.arange(len(sets)), varies)
        return cls(tuple(names), index, np.repeat(np.arange(len(widths)), widths))

    def conditioned(self, fit: LinearFit, sample: Sample) -> Sample:
        """Return the sample with a conditioning that every set can share."""
        varies, found = self.index[0] != self.index[1], sample.conditioning
        for at, used, _ in found.changes:
            if varies[at] and (shared := [fit.names[k] for k in used if k >= 0 and not varies[k]]):
                if found.least_left < _TOO_ALIKE:
                    raise InputError(
                        f"{fit.names[at]} is all but a multiple of {listing(shared)}, so it cannot "
                        "vary without that. Let both vary, or measure it from a nearer origin."
                    )
                return replace(sample, conditioner=partial(fit.conditioning, fit.is_free & varies))
        return sample

    def start(self, fit: LinearFit, sample: Sample) -> Floats:
        """Return the conditioned weights at which every set is like the pooled fit.

        One that ran off goes back to 0 if it can, as it has no curvature left to steer by.
        """
        conditioning = sample.conditioning.stacked(self.index)
        if fit.unbounded:
            tamed = conditioning.inward(np.where(fit.is_unbounded, 0, fit.weights)[self.origin])
            if sample.log_probabilities(tamed[self.index[0]]) is not None:
                return tamed
        return conditioning.inward(fit.weights[self.origin])

    def specification(self, fit: LinearFit, sample: Sample) -> FitSpecification:
        """Return the pooled fit's choices, for a likelihood in the stacked weights."""
        robust = sample.units.sampled or fit.errors == "robust"
        return FitSpecification(
            fixed=fit.fixed, l2=fit.l2[self.origin], errors="robust" if robust else "hessian"
        )

    def fields(self, fit: LinearFit, sample: Sample, found: Estimate) -> dict[str, Any]:
        """Return those of a `StackedFit` but its labels, given the conditioned estimate."""
        own = vars(sample.conditioning.stacked(self.index).restored(found))
        shared = {"specification": fit.specification, "n_observations": fit.n_observations}
        return (
            own | shared | {"log_likelihood": found.objective, "pooled": fit, "index": self.index}
        )


@dataclass(frozen=True)
class StackedObjective:
    """The sum of each set's objective, at its own weights. What follows the weights is shared."""

    stack: Stack
    parts: Sequence[Objective]
    scores: Callable[[Floats], Scores] | None = None

    def at(self, weights: Floats) -> Point | None:
        points, gradient, count = [], np.zeros(len(weights)), len(self.stack.names)
        for part, index in zip(self.parts, self.stack.index, strict=True):
            if (point := part.at(np.append(weights[index], weights[count:]))) is None:
                return None
            gradient[index] += point.gradient[: len(index)]
            gradient[count:] += point.gradient[len(index) :]
            points.append(point)
        return Point(
            weights,
            sum(point.value for point in points),
            gradient,
            curvature=lambda: self._added([point.curvature() for point in points]),
            information=lambda: self._added([point.information() for point in points]),
            scores=self.scores and partial(self.scores, weights),
            curvature_cost=points[0].curvature_cost,
        )

    def _added(self, curvatures: list[Curvature]) -> Curvature:
        count = len(self.stack.names)
        total = Curvature(np.zeros((count, count)), np.zeros(count))
        for (matrix, noise), index in zip(curvatures, self.stack.index, strict=True):
            if matrix.ndim == 1:
                raise InputError("This model is too large to let its weights vary.")
            total.matrix[np.ix_(index, index)] += matrix
            total.noise[index] += noise
        return total


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class StackedFit(LinearFit):
    """Weights for each of several groups or classes.

    Attributes:
        pooled: The fit with one set of weights for everyone.
        labels: The groups or classes.
        index: Where each one's weights stand, shape (labels, features).
    """

    pooled: LinearFit
    labels: Labels
    index: Ints

    why_not = (
        "it has several sets of weights. Ask its `pooled` fit, or give `weights_of` to what_if"
    )

    @property
    def base(self) -> LinearFit:
        return self.pooled

    @property
    def has_sample(self) -> bool:
        return False

    @property
    def sampled(self) -> bool:
        return self.pooled.sampled

    def unseen_direction(self) -> None:
        """Those that it did not find when it was fitted are not looked for."""

    def weights_of(self, label: Any) -> dict[str, float]:
        """Return the weights of one group or class, by feature: what `what_if` takes."""
        weights = self.weights[self.index[self.labels.index(label, "group")]]
        return dict(zip(self.pooled.names, weights.tolist(), strict=True))

    def misfits(self) -> list[str]:
        return [f"Of the pooled fit: {said}" for said in self.pooled.misfits()]

    def caveats(self) -> list[str]:
        return [*self.misfits(), *super().caveats()]

    def fault(self) -> str | None:
        stale = self.nuisance is None and self.converged and self.pooled.converged
        return (stale and self.pooled.fault()) or super().fault()


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class GroupFit(StackedFit):
    """Weights named "feature [category]", and shared ones. `column` holds the categories."""

    column: str

    def log_probabilities(self, sample: Sample) -> Floats:
        codes, labels = sample.column(self.column)
        each = (
            sample.log_probabilities_of(self.weights[index], self.nuisance) for index in self.index
        )
        return _by_own_group(each, codes, labels.find(self.labels.values))

    def differences(self) -> dict[str, float]:
        """Return, for each feature that varies, the p-value of Wald's test that it does not."""
        found: dict[str, float] = {}
        if self.covariance is None:
            return found
        errors, error_axes = self.std_errors, self.error_axes()
        for name, index in zip(self.pooled.names, self.index.T, strict=True):
            if index[0] != index[1] and np.isfinite(errors[index]).all():
                gaps, axes = np.diff(self.weights[index]), np.diff(error_axes[index], axis=0)
                statistic = gaps @ np.linalg.pinv(axes @ axes.T) @ gaps
                found[name] = tail_beyond(statistic, len(gaps), self.degrees_of_freedom)
        return found

    def title(self) -> str:
        return f"Weights by {self.column}"

    def finding(self) -> str:
        tests = sorted((p, name) for name, p in self.differences().items())
        differing, alike = (
            listing(f"{name} (p = {number(p, 2)})" for p, name in tests if (p < 0.05) == differs)
            for differs in (True, False)
        )
        clauses = [
            f"The weight differs by {self.column} for {differing}." * bool(differing),
            f"The data show no difference in {alike}." * bool(alike),
        ]
        return " ".join(filter(None, clauses)) or "The data cannot compare the categories' weights."


def by_group(fit: Fit, column: str, vary: str | Sequence[str] | None = None) -> GroupFit:
    """Fit again by maximum likelihood, with weights of its own for each category in `column`.

    Args:
        column: One that was kept with the fit, by `groups=` when its data were read.
        vary: The features whose weights differ, by default all. The rest are shared.
    """
    fit = LinearFit.checked(fit)
    sample = fit.sample_of()
    codes, labels = sample.column(column)
    if len(seen := np.flatnonzero(sums_by(codes, sample.weights))) < 2:
        raise InputError(f"Every {sample.observation} has the same {column}, so none can differ.")
    stack = Stack.of(fit, [str(labels[code]) for code in seen], vary)
    sample, chosen = stack.conditioned(fit, sample), stack.specification(fit, sample)

    def weights_in(code: np.intp) -> Floats:
        return np.asarray(sample.weights * (codes == code))

    def scores(at: Floats) -> Scores:
        gradients = np.zeros((len(sample.units), len(at)))
        for code, index in zip(seen, stack.index, strict=True):
            gradients[:, index] += sample.gradients(at[index], weights_in(code))
        return sample.units.scores(gradients)

    def terms(at: Floats) -> Scores:
        shared = at[len(stack.names) :]
        each = (sample.log_probabilities(np.append(at[index], shared)) for index in stack.index)
        return sample.terms(_by_own_group(each, codes, seen), shared, chosen.errors == "robust")

    found = estimate(
        StackedObjective(stack, [sample.objective(weights_in(code)) for code in seen], scores),
        stack.names,
        stack.start(fit, sample),
        chosen,
        nuisance=(lambda _: nuisance) if (nuisance := sample.nuisance) else None,
        terms=terms,
    )
    categories = Labels(len(seen), labels.values[seen])
    return GroupFit(**stack.fields(fit, sample, found), labels=categories, column=column)


def _by_own_group(logs: Iterable[Any], codes: Ints, groups: Ints) -> Floats:
    """Return each observation's entry in the `logs` of the group whose code it has."""
    own = np.zeros(len(codes))
    for code, its_logs in zip(groups, logs, strict=True):
        own[codes == code] = its_logs[codes == code]
    return own
