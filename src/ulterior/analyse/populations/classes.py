"""Latent classes: weights that differ between kinds of decider that no column names."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Self

import numpy as np
from scipy.linalg import block_diag
from scipy.special import log_softmax, logsumexp, softmax

from ulterior.analyse.populations.expansions import StandIn
from ulterior.analyse.populations.mixture import (
    SHARE_OF_KNOWN,
    Components,
    Mixture,
    MixtureFit,
    fit_mixture,
    people_of,
)
from ulterior.analyse.populations.population import (
    fields_for,
    specification_for,
    tamed_weights,
    varying,
)
from ulterior.analyse.populations.stack import Stack, StackedFit, StackedObjective
from ulterior.analyse.results import Analysis
from ulterior.core.checks import check_count
from ulterior.core.progress import report
from ulterior.core.text import counted, listing, number
from ulterior.core.threads import one_blas_thread
from ulterior.core.types import Floats, Ints, Seed
from ulterior.estimate.estimates import Estimate
from ulterior.estimate.estimation import FitSpecification, estimate, quietly
from ulterior.estimate.fit import Fit
from ulterior.estimate.linear_fit import LinearFit
from ulterior.estimate.objective import Curvature, Point, finite_at
from ulterior.estimate.samples import Sample, Units
from ulterior.model.labels import Labels

_STARTS = 4
_MOST_STEPS_FROM_A_START = 7
_MOST_ROUNDS, _STEPS_TO_TRY = 8, (16, 6, 2)
_CLOSE_ENOUGH, _LITTLE_GAIN = 1e-4, 1e-2


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class ClassFit(MixtureFit, StackedFit):
    """Weights named "feature [class k]", shared ones, and each class's log odds against the first.

    Attributes:
        shares: Of the classes, which are numbered from 1, the largest first.
        membership: A table of each episode or trip, its likeliest class, and its chance of each.
    """

    shares: Floats
    membership: Analysis

    @property
    def person(self) -> str:
        return next(iter(self.membership.columns))

    @property
    def n_classes(self) -> int:
        return len(self.shares)

    def mixed(self, weights: Floats) -> tuple[Floats, Floats]:
        return weights[self.index], softmax(np.append(0, weights[len(self.origin) :]))

    def continued(self, pooled: LinearFit, sample: Sample) -> Self:
        """The classes keep their order, so that refits compare."""
        search = _Search.of(pooled, sample, self.stack, with_errors=False)
        found = search.finished(search.conditioning.inward(self.weights))
        found = search.conditioning.restored(found)
        return replace(self, **fields_for(pooled, found), shares=self.mixed(found.weights)[1])

    def refitted(self, pooled: LinearFit, with_errors: bool) -> Self:
        sample = replace(self, pooled=pooled).people_of()
        stack = _stack(pooled, self.n_classes, self.vary)
        return self.checked(_Search.of(pooled, sample, stack, with_errors).fit(_STARTS, 0))

    def title(self) -> str:
        return f"{self.n_classes} latent classes"

    def finding(self) -> str:
        def described(label: Any, share: float) -> str:
            own = self.weights_of(label)
            weights = listing((f"{name} {number(own[name], 3)}" for name in self.vary), 3)
            return f"Class {label} is {share:.0%} of the sample, with weights {weights}."

        return " ".join(map(described, self.labels, self.shares)) + self.against_pooled("one class")

    def caveats(self) -> list[str]:
        local = "A mixture can have several local maxima. This is the best of the starts tried."
        return [*super().caveats(), local]

    def as_json(self) -> dict[str, Any]:
        return super().as_json() | {"shares": self.shares, "membership": self.membership.table()}


@one_blas_thread()
def latent_classes(
    fit: Fit,
    n_classes: int = 2,
    *,
    vary: str | Sequence[str] | None = None,
    by: str | None = None,
    starts: int = _STARTS,
    seed: Seed = 0,
) -> ClassFit:
    """Fit a mixture in which each episode, or trip, belongs to one of several unseen classes.

    Each start is a step of EM and a short ascent. The best is then finished by Newton's method,
    which gives the errors.

    Args:
        vary: The features whose weights differ, by default all. The rest are shared.
        by: A kept column, such as the person, all of whose observations share a class.
    """
    fit, n_classes = LinearFit.checked(fit), check_count("n_classes", n_classes, 2)
    sample = people_of(fit, by)
    sample.units.require(2 * n_classes, f"A mixture of {n_classes}")
    search = _Search.of(fit, sample, _stack(fit, n_classes, vary))
    return search.fit(check_count("starts", starts), seed)


def _stack(fit: LinearFit, n_classes: int, vary: str | Sequence[str] | None) -> Stack:
    return Stack.of(fit.names, [f"class {k + 1}" for k in range(n_classes)], varying(fit, vary))


@dataclass(frozen=True)
class _Search:
    """The search over the stacked weights, conditioned, and then the classes' log odds."""

    pooled: LinearFit
    sample: Sample
    stack: Stack
    chosen: FitSpecification

    @classmethod
    def of(cls, fit: LinearFit, sample: Sample, stack: Stack, with_errors: bool = True) -> Self:
        l2 = np.append(fit.l2[stack.origin], np.zeros(len(stack.index) - 1))
        chosen = specification_for(fit, sample, l2, with_errors)
        return cls(fit, stack.conditioned(fit, sample), stack, chosen)

    @cached_property
    def names(self) -> tuple[str, ...]:
        odds = (f"log odds of class {k + 1}" for k in range(1, len(self.stack.index)))
        return *self.stack.names, *odds

    @cached_property
    def conditioning(self) -> Any:
        return self.sample.conditioning.stacked(self.stack.index)

    def components(self, at: Floats) -> Components:
        index, count = self.stack.index, len(self.stack.names)
        log_shares = log_softmax(np.append(0, at[count:]))
        slopes, odds = np.zeros((2, len(index), len(at)))
        np.put_along_axis(slopes, index, 1, axis=1)
        odds[:, count:] = (np.eye(len(index)) - np.exp(log_shares))[:, 1:]
        spread = odds.T @ (np.exp(log_shares)[:, None] * odds)
        rows = np.append(self.stack.origin, np.zeros(len(index) - 1, np.int64))
        return Components(at[index], log_shares, rows, slopes, odds, lambda _, n: -n.sum() * spread)

    def mixture(self, *samples: Sample) -> Mixture:
        return Mixture(samples, self.components, len(self.names))

    def fit(self, starts: int, seed: Seed) -> ClassFit:
        own = self.sample.conditioning.inward(tamed_weights(self.pooled, self.sample))
        found = self._quickly(own, starts, seed)
        if found is None:
            tried = self._ascents(self.sample, own, starts, seed)
            found = self.finished(max(tried, key=lambda each: each.trace[-1]).weights)
        shares = np.exp(self.components(found.weights).log_shares)
        order = np.argsort(-shares, kind="stable")
        posterior = softmax(self.mixture(self.sample).joint_logs(found.parameters), axis=0)
        found = self.conditioning.restored(found.mapped(partial(self._reordered, order)))
        return ClassFit(
            **fields_for(self.pooled, found),
            labels=Labels(len(order), np.arange(1, len(order) + 1)),
            index=self.stack.index,
            shares=shares[order],
            membership=_membership(self.sample.units, posterior[order].T),
        )

    def _ascents(self, sample: Sample, own: Floats, starts: int, seed: Seed) -> Iterator[Estimate]:
        for done, split in enumerate(self._splits(sample, own, starts, seed)):
            report("Finding classes", f"start {done + 1} of {starts}")
            yield self._short_ascent(sample, own, split)

    def _quickly(self, own: Floats, starts: int, seed: Seed) -> Estimate | None:
        """Try the starts on a stand-in. It holds only near the pooled weights, so return None if
        the classes are far enough apart for BIC to prefer them.
        """
        if (stand_in := StandIn.of(self.sample, own)) is None:
            return None
        ends = [found.weights for found in self._ascents(stand_in, own, starts, seed)]
        gains = list(map(self._gain, ends))
        if not -np.inf < max(gains) < 1:
            return None
        found = self.finished(self._refined(stand_in, ends[np.argmax(gains)], max(gains)))
        return found if self._gain(found.weights) < 1 else None

    def _refined(self, first: StandIn, at: Floats, gain: float) -> Floats:
        """Climb on stand-ins, made afresh wherever a class has gone. Mixtures take many steps."""
        near: list[Any] = [first] * len(self.stack.index)
        for done in range(_MOST_ROUNDS):
            report("Finding classes", f"round {done + 1}")
            shares = np.exp(self.components(at).log_shares)
            for k, own in enumerate(at[self.stack.index]):
                if shares[k] * near[k].error_at(own) > _CLOSE_ENOUGH:
                    near[k] = StandIn.of(self.sample, own) or near[k]
            for steps in _STEPS_TO_TRY:
                with quietly():
                    rough = replace(self.chosen, errors="none", max_iterations=steps)
                    found = estimate(self.mixture(*near), self.names, at, rough)
                if (reached := self._gain(found.weights)) > gain:
                    break
            else:
                break
            at, gain = found.weights, reached
            if np.ptp(found.trace) < _LITTLE_GAIN:
                break
        return at

    def finished(self, start: Floats) -> Estimate:
        return fit_mixture(self.mixture(self.sample), self.sample, self.names, start, self.chosen)

    def _splits(self, sample: Sample, own: Floats, count: int, seed: Seed) -> Iterator[Floats]:
        """Yield first guesses of the classes, from how each unit pulls on the pooled weights.

        A random split would start beside the saddle at which all classes are alike.
        """
        n_classes, rng = len(self.stack.index), np.random.default_rng(seed)
        pulls = sample.gradients(own, sample.units.within)[:, self.stack.varies]
        pulls = pulls / np.maximum(pulls.std(axis=0), 1e-6)
        direction = np.linalg.eigh(pulls.T @ pulls)[1][:, -1]
        for _ in range(count):
            order = np.argsort(pulls @ direction, kind="stable")
            sizes, classes = sample.units.factors[order], np.empty(len(order), np.int64)
            share_below = (sizes.cumsum() - sizes / 2) / sizes.sum()
            classes[order] = np.minimum(n_classes * share_below, n_classes - 1)
            yield 0.9 * np.eye(n_classes)[classes] + 0.1 / n_classes
            direction = rng.normal(size=len(direction))

    def _short_ascent(self, sample: Sample, own: Floats, posterior: Floats) -> Estimate:
        """Return where a step of EM from these classes, and a few more of the search, lead."""
        stack, units = self.stack, sample.units
        parts = [sample.objective(units.weights * p[units.codes]) for p in posterior.T]
        complete = StackedObjective(list(map(stack.blended, np.eye(len(parts)))), parts)
        rough = replace(self.chosen, errors="none", max_iterations=_MOST_STEPS_FROM_A_START)
        with quietly():
            em = replace(rough, l2=rough.l2[: len(stack.names)], max_iterations=2)
            first = estimate(complete, stack.names, own[stack.origin], em).weights
            sizes = np.log(units.factors @ posterior)
            start = np.append(first, sizes[1:] - sizes[0])
            matrix, noise = finite_at(complete, first).curvature()
            known = block_diag(matrix, 0 * np.eye(len(sizes) - 1))
            known -= self.components(start).bend(first, units.factors)
            steered = _Steered(
                self.mixture(sample), Curvature(known, np.append(noise, 0 * sizes[1:]))
            )
            return estimate(steered, self.names, start, rough)

    def _gain(self, at: Floats) -> float:
        """Return the true log-likelihood over the pooled fit's, in units of BIC's price for it."""
        if (joint := self.mixture(self.sample).joint_logs(at)) is None:
            return -np.inf
        units, n_more = self.sample.units, len(at) - len(self.pooled.names)
        gain = units.factors @ logsumexp(joint, axis=0) - self.pooled.log_likelihood
        return float(2 * gain / units.overstatement / (n_more * np.log(units.copies.sum())))

    def _reordered(self, order: Ints, at: Floats) -> Floats:
        """Return the same mixture with its classes in this order, for a vector or each column."""
        weights, odds = np.split(at.copy(), [len(self.stack.names)])
        weights[self.stack.index] = at[self.stack.index[order]]
        logs = np.insert(odds, 0, 0, axis=0)[order]
        return np.concatenate([weights, logs[1:] - logs[0]])


@dataclass(frozen=True)
class _Steered:
    """A mixture, steered by the outer product of the units' gradients and a little of `known`.

    That keeps the classes apart, whereas from a rough start Newton's steps tend to end on the
    ridge where all are alike.
    """

    mixture: Mixture
    known: Curvature

    def at(self, weights: Floats) -> Point | None:
        if (point := self.mixture.at(weights)) is None:
            return None

        def curvature() -> Curvature:
            assert point.scores is not None
            steer = point.scores().outer_product(np.eye(len(weights)))
            steer /= self.mixture.units.overstatement
            return Curvature(steer + SHARE_OF_KNOWN * self.known.matrix, self.known.noise)

        return point._replace(curvature=curvature, information=curvature)


def _membership(units: Units, posterior: Floats) -> Analysis:
    used = units.copies > 0
    chances = posterior[used]
    return Analysis(
        heading="Membership of the classes",
        statement=(
            f"Of {counted(len(chances), units.name)}, {np.mean(chances.max(axis=1) > 0.9):.0%} "
            "belong to one class with a chance above 90%."
        ),
        columns={units.name: units.labels.values[used], "class": chances.argmax(axis=1) + 1}
        | {f"chance_{k}": column for k, column in enumerate(chances.T, 1)},
    )
