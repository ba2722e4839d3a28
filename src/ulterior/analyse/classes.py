"""Latent classes: weights that differ between kinds of decider that no column names."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial
from typing import Any

import numpy as np
from scipy.linalg import block_diag
from scipy.special import log_softmax, logsumexp, softmax

from ulterior.analyse.groups import Stack, StackedFit, StackedObjective
from ulterior.analyse.results import Analysis
from ulterior.core.checks import check_count
from ulterior.core.progress import report
from ulterior.core.text import counted, listing
from ulterior.core.types import Floats, Ints, Seed
from ulterior.estimate.estimates import Estimate
from ulterior.estimate.estimation import FitSpecification, estimate, quietly
from ulterior.estimate.fit import Fit
from ulterior.estimate.linear_fit import LinearFit
from ulterior.estimate.objective import Curvature, Point, Scores, finite_at
from ulterior.estimate.samples import Sample, Units
from ulterior.model.labels import Labels

_MOST_STEPS_FROM_A_START = 7
_SHARE_OF_KNOWN = 1e-3
_LEAST_SHARE = 1e-12
_MOST_STEPS = 100


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class ClassFit(StackedFit):
    """Weights named "feature [class k]", shared ones, and each class's log odds against the first.

    Attributes:
        shares: Of the classes, which are numbered from 1, the largest first.
        membership: A table of each episode or trip, its likeliest class, and its chance of each.
    """

    shares: Floats
    membership: Analysis

    is_regular = False

    def title(self) -> str:
        return f"{len(self.shares)} latent classes"

    def finding(self) -> str:
        sizes = (
            f"The classes hold {listing(f'{share:.1%}' for share in self.shares)} of the sample."
        )
        if np.isnan(gain := self.pooled.bic - self.bic):
            return sizes
        preferred = "them to one class" if gain > 0 else "one class to them"
        return f"{sizes} BIC prefers {preferred}, by {abs(gain):,.1f}."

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
    starts: int = 4,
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
    stack = Stack.of(fit, [f"class {k + 1}" for k in range(n_classes)], vary)
    sample, chosen = stack.conditioned(fit, sample), stack.specification(fit, sample)
    mixture, pooled, tried = _Mixture(sample, stack), stack.start(fit, sample), list[Estimate]()
    starts, rng = check_count("starts", starts), np.random.default_rng(seed)
    for split in _splits(mixture, pooled, starts, rng):
        report("Finding classes", f"start {len(tried) + 1} of {starts}")
        tried.append(_short_ascent(mixture, pooled, split, chosen))
    nuisance = sample.nuisance
    found = estimate(
        mixture,
        mixture.names,
        max(tried, key=lambda found: found.trace[-1]).weights,
        replace(mixture.extended(chosen), max_iterations=_MOST_STEPS * (3 if nuisance else 1)),
        nuisance=(lambda _: nuisance) if nuisance else None,
        terms=partial(mixture.terms, robust=chosen.errors == "robust"),
    )
    shares, joint = np.exp(mixture.log_shares(found.weights)), mixture.joint_logs(found.parameters)
    order = np.argsort(-shares, kind="stable")
    return ClassFit(
        **stack.fields(fit, sample, found.mapped(partial(mixture.reordered, order))),
        labels=Labels(n_classes, np.arange(1, n_classes + 1)),
        shares=shares[order],
        membership=_membership(sample.units, softmax(joint, axis=1)[:, order]),
    )


@dataclass(frozen=True)
class _Mixture:
    """The mixture's log-likelihood, as an `Objective` in the stacked weights and the log odds.

    Any probabilities of counted transitions follow those, and all classes share them.

    Attributes:
        known: If given, the search is steered by the outer product of the units' gradients and a
            little of this. That keeps the classes apart, whereas from a rough start Newton's steps
            tend to end on the ridge where all are alike.
    """

    sample: Sample
    stack: Stack
    known: Curvature | None = None
    _latest: dict[bytes, Point | None] = field(default_factory=dict, init=False)

    @cached_property
    def names(self) -> tuple[str, ...]:
        odds = (f"log odds of class {k + 1}" for k in range(1, len(self.stack.index)))
        return *self.stack.names, *odds

    @cached_property
    def within(self) -> Floats:
        """Each observation's weight within one copy of its unit."""
        units = self.sample.units
        return units.weights / np.where(units.factors > 0, units.factors, 1.0)[units.codes]

    def extended(self, chosen: FitSpecification) -> FitSpecification:
        """Return the choices for the stacked weights, with no penalty on the log odds."""
        return replace(chosen, l2=np.append(chosen.l2, np.zeros(len(self.stack.index) - 1)))

    def log_shares(self, at: Floats) -> Floats:
        return np.asarray(log_softmax(np.append(0, at[len(self.stack.names) : len(self.names)])))

    def joint_logs(self, at: Floats) -> Floats | None:
        """Return the log-probability of each unit's choices together with each class."""
        joint = np.tile(self.log_shares(at), (len(self.sample.units), 1))
        for k, index in enumerate(self.stack.index):
            own = np.append(at[index], at[len(self.names) :])
            if (logs := self.sample.log_probabilities(own)) is None:
                return None
            joint[:, k] += self.sample.units.totals(self.within * logs)
        return joint

    def terms(self, at: Floats, robust: bool) -> Scores:
        """Return the log-likelihood of each unit, and of the counted outcomes."""
        sample, units = self.sample, self.sample.units
        choices = units.scores(units.factors * logsumexp(self.joint_logs(at), axis=1))
        return sample.with_outcomes(choices, at[len(self.names) :], robust)

    def complete(self, posterior: Floats) -> StackedObjective:
        """Return what EM's M step maximises: the likelihood with units shared among the classes."""
        units = self.sample.units
        parts = [self.sample.objective(units.weights * p[units.codes]) for p in posterior.T]
        return StackedObjective(self.stack, parts)

    def _completed(self, at: Floats, posterior: Floats) -> Point | None:
        """Return `complete` at a point. Only the latest is kept: it holds all the work space."""
        if (key := at.tobytes()) not in self._latest:
            self._latest.clear()
            odds = slice(len(self.stack.names), len(self.names))
            self._latest[key] = self.complete(posterior).at(np.delete(at, odds))
        return self._latest[key]

    def at(self, weights: Floats) -> Point | None:
        if (joint := self.joint_logs(weights)) is None:
            return None
        posterior = np.maximum(softmax(joint, axis=1), _LEAST_SHARE)
        units = self.sample.units
        # Fisher's identity: the gradient is that of the objective which the posterior weights.
        if (weighted := self._completed(weights, posterior)) is None:
            return None
        surplus = units.factors @ (posterior - np.exp(self.log_shares(weights)))
        unit_scores = cache(partial(self._unit_scores, weights, posterior))

        def complete() -> Point:
            point = self._completed(weights, posterior)
            assert point is not None  # It was finite above.
            return point

        def information() -> Curvature:  # By Louis's formula.
            known = self.with_odds(complete().information(), weights)
            return Curvature(known.matrix - unit_scores()[1], known.noise)

        def curvature() -> Curvature:
            rows, lost = unit_scores()
            if known := self.known:
                steer = rows.T @ (units.factors[:, None] * rows)
            else:
                known = self.with_odds(complete().curvature(), weights)
                steer = _curving_down(known.matrix, lost)
            return Curvature(steer + _SHARE_OF_KNOWN * known.matrix, known.noise)

        return Point(
            weights,
            float(units.factors @ logsumexp(joint, axis=1)),
            np.insert(weighted.gradient, len(self.stack.names), surplus[1:]),
            curvature,
            information,
            scores=lambda: units.scores(units.factors[:, None] * unit_scores()[0]),
            curvature_cost=2.0,
        )

    def _unit_scores(self, at: Floats, posterior: Floats) -> tuple[Floats, Floats]:
        """Return each unit's gradient, and the information lost by not knowing the classes."""
        shares, factors = np.exp(self.log_shares(at)), self.sample.units.factors
        means, squares = np.zeros((len(factors), len(at))), np.zeros((len(at), len(at)))
        for k, (chances, index) in enumerate(zip(posterior.T, self.stack.index, strict=True)):
            rows = np.zeros_like(means)
            rows[:, index] = self.sample.gradients(at[index], self.within)
            rows[:, len(self.stack.names) :] = ((np.arange(len(shares)) == k) - shares)[1:]
            means += chances[:, None] * rows
            squares += rows.T @ ((factors * chances)[:, None] * rows)
        return means, squares - means.T @ (factors[:, None] * means)

    def with_odds(self, of_weights: Curvature, at: Floats) -> Curvature:
        """Return the curvature if classes were known. It gives EM's steps, which can crawl."""
        shares = np.exp(self.log_shares(at))[1:]
        of_odds = self.sample.units.factors.sum() * (np.diag(shares) - np.outer(shares, shares))
        noise = np.append(of_weights.noise, 0 * shares)
        return Curvature(block_diag(of_weights.matrix, of_odds), noise)

    def reordered(self, order: Ints, at: Floats) -> Floats:
        """Return the same mixture with its classes in this order, for a vector or each column."""
        weights, odds = np.split(at.copy(), [len(self.stack.names)])
        weights[self.stack.index] = at[self.stack.index[order]]
        logs = np.insert(odds, 0, 0, axis=0)[order]
        return np.concatenate([weights, logs[1:] - logs[0]])


def _curving_down(known: Floats, lost: Floats) -> Floats:
    """Return the information, with every direction made to curve down."""
    units = np.sqrt(np.where(known.diagonal() > 0, known.diagonal(), 1))
    sizes, axes = np.linalg.eigh((known - lost) / units / units[:, None])
    axes *= units[:, None]
    return np.asarray((axes * np.abs(sizes)) @ axes.T)


def _short_ascent(
    mixture: _Mixture, pooled: Floats, posterior: Floats, chosen: FitSpecification
) -> Estimate:
    """Return where a step of EM from these classes, and a few more of the search, lead."""
    rough, complete = replace(chosen, errors="none", max_iterations=2), mixture.complete(posterior)
    with quietly():
        first = estimate(complete, mixture.stack.names, pooled, rough).weights
        sizes = np.log(mixture.sample.units.factors @ posterior)
        start = np.append(first, sizes[1:] - sizes[0])
        known = mixture.with_odds(finite_at(complete, first).curvature(), start)
        rough = replace(mixture.extended(rough), max_iterations=_MOST_STEPS_FROM_A_START)
        return estimate(replace(mixture, known=known), mixture.names, start, rough)


def _splits(
    mixture: _Mixture, pooled: Floats, count: int, rng: np.random.Generator
) -> Iterator[Floats]:
    """Yield first guesses of the classes, from how each unit pulls on the pooled weights.

    A random split would start beside the saddle at which all classes are alike.
    """
    sample, n_classes, index = mixture.sample, len(mixture.stack.index), mixture.stack.index
    pulls = sample.gradients(pooled[index[0]], mixture.within)[:, index[0] != index[1]]
    pulls = pulls / np.maximum(pulls.std(axis=0), 1e-6)
    direction = np.linalg.eigh(pulls.T @ pulls)[1][:, -1]
    for _ in range(count):
        order = np.argsort(pulls @ direction, kind="stable")
        sizes, classes = sample.units.factors[order], np.empty(len(order), np.int64)
        share_below = (sizes.cumsum() - sizes / 2) / sizes.sum()
        classes[order] = np.minimum(n_classes * share_below, n_classes - 1)
        yield 0.9 * np.eye(n_classes)[classes] + 0.1 / n_classes
        direction = rng.normal(size=len(direction))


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
