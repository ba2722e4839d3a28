"""Latent classes: weights that differ between kinds of decider that no column names."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Self

import numpy as np
from scipy.linalg import block_diag
from scipy.special import log_softmax, softmax

from ulterior.analyse.populations.expansions import QuadraticSample
from ulterior.analyse.populations.mixture import (
    SHARE_OF_KNOWN,
    Components,
    Mixture,
    MixtureFit,
    fit_mixture,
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
from ulterior.core.text import counted, listing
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
_MOST_EXPANSIONS, _MOST_HALVINGS = 30, 10
_LITTLE_GAIN = 1e-4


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
        sample = replace(self, pooled=pooled).sample_of()
        stack = _stack(pooled, self.n_classes, self.vary)
        return self.checked(_Search.of(pooled, sample, stack, with_errors).fit(_STARTS, 0))

    def title(self) -> str:
        return f"{self.n_classes} latent classes"

    def finding(self) -> str:
        shares = listing(f"{share:.1%}" for share in self.shares)
        return f"The classes hold {shares} of the sample.{self.against_pooled('one class')}"

    def caveats(self) -> list[str]:
        local = "A mixture can have several local maxima. This is the best of the starts tried."
        return [*super().caveats(), local]

    def as_json(self) -> dict[str, Any]:
        return super().as_json() | {"shares": self.shares, "membership": self.membership.table()}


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
    sample = fit.sample_of(by=by)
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
        stand_in, tried = QuadraticSample.of(self.sample, own), list[Estimate]()
        for split in self._splits(stand_in or self.sample, own, starts, seed):
            report("Finding classes", f"start {len(tried) + 1} of {starts}")
            tried.append(self._short_ascent(stand_in or self.sample, own, split))
        best = max(tried, key=lambda found: found.trace[-1]).weights
        if stand_in:
            best = self._refined(own, tried)
        found = self.finished(best)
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

    def _refined(self, own: Floats, tried: list[Estimate]) -> Floats:
        """Go on from starts that were found on an expansion, by expanding where each class is."""
        alike = np.append(own[self.stack.origin], np.zeros(len(self.stack.index) - 1))
        reached = [self._toward(alike, -np.inf, found.weights) for found in tried]
        at, value = max(reached, key=lambda each: each[1])
        rough = replace(self.chosen, errors="none", max_iterations=100)
        for done in range(_MOST_EXPANSIONS):
            report("Finding classes", f"step {done + 1}")
            near: Any = [QuadraticSample.of(self.sample, each) for each in at[self.stack.index]]
            if not all(near):
                break
            with quietly():
                found = estimate(self.mixture(*near), self.names, at, rough)
            if found.trace[-1] - found.trace[0] < _LITTLE_GAIN:
                return self._toward(at, value - 1e-6, found.weights)[0]
            at, value = self._toward(at, value, found.weights)
        return at

    def _toward(self, at: Floats, value: float, goal: Floats) -> tuple[Floats, float]:
        """Return the goal, or a nearer point if the true likelihood is no better there."""
        mixture, factors = self.mixture(self.sample), self.sample.units.factors
        for _ in range(_MOST_HALVINGS):
            if (joint := mixture.joint_logs(goal)) is not None:
                reached = factors @ np.logaddexp.reduce(joint) - self.chosen.l2 @ goal**2 / 2
                if reached > value:
                    return goal, float(reached)
            goal = (at + goal) / 2
        return at, value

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
