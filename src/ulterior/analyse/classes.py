"""Latent classes: weights that differ between kinds of decider that no column names."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.linalg import block_diag
from scipy.special import log_softmax, logsumexp, softmax

from ulterior.analyse.results import Analysis
from ulterior.analyse.stacking import Stack, StackedFit, StackedObjective
from ulterior.analyse.studies import study_of
from ulterior.analyse.study import Study, quietly
from ulterior.core.checks import check_count
from ulterior.core.progress import report
from ulterior.core.text import counted, listing
from ulterior.core.types import Floats, Seed
from ulterior.estimate.estimation import estimate
from ulterior.estimate.objective import Curvature
from ulterior.estimate.results import Fit
from ulterior.model.labels import Labels

_MOST_STEPS_FROM_A_START = 25
_STEPS_ON_ONE_CURVATURE = 10.0
_LEAST_SHARE = 1e-12


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class ClassFit(StackedFit):
    """Weights named "feature [class k]", shared ones, and each class's log odds against the first.

    Attributes:
        shares: Of the classes, which are numbered from 1, the largest first.
        membership: A table of each episode or trip, its likeliest class, and its chance of each.
    """

    shares: Floats
    membership: Analysis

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

    From each start it takes steps of EM, sped up by L-BFGS (Lange, 1995). The best is then finished
    by Newton's method, which gives the errors.

    Args:
        vary: The features whose weights differ, by default all. The rest are shared.
        by: A kept column, such as the person, all of whose observations share a class.
    """
    study, n_classes = study_of(fit, by=by), check_count("n_classes", n_classes, 2)
    study.require_units(2 * n_classes, f"A mixture of {n_classes}")
    stack = Stack.of(fit, [f"class {k + 1}" for k in range(n_classes)], vary)
    mixture, tried = _Mixture(fit, study, stack), list[tuple[float, Floats]]()
    for split in _splits(mixture, check_count("starts", starts), np.random.default_rng(seed)):
        report("Finding classes", f"start {len(tried) + 1} of {starts}")
        tried.append(mixture.climb(split))
    start = max(tried, key=lambda found: found[0])[1]
    for _ in range(2):  # Newton's method may change which class is the largest.
        found = estimate(
            mixture,
            mixture.names,
            mixture.largest_first(start),
            fixed=fit.fixed,
            l2=mixture.l2,
            errors=study.errors_like(fit),
            scores=lambda at: study.scores(
                study.unit_weights[:, None] * mixture.unit_scores(at)[0]
            ),
        )
        shares, start = np.exp(mixture.log_shares(found.weights)), found.weights
        if (np.diff(shares) <= 0).all():
            break
    return ClassFit(
        **vars(found),
        log_likelihood=found.objective,
        n_observations=fit.n_observations,
        pooled=fit,
        labels=Labels(n_classes, np.arange(1, n_classes + 1)),
        index=stack.index,
        shares=shares,
        membership=_membership(study, mixture.posterior),
    )


class _Mixture:
    """The mixture's log-likelihood, as an `Objective` in the stacked weights and the log odds.

    Attributes:
        posterior: Each unit's chance of each class, at the weights that were last evaluated.
    """

    def __init__(self, fit: Fit, study: Study, stack: Stack) -> None:
        self.fit, self.study, self.stack, self.n_classes = fit, study, stack, len(stack.index)
        odds = [f"log odds of class {k + 1}" for k in range(1, self.n_classes)]
        self.names, self.l2 = (
            (*stack.names, *odds),
            np.append(fit.l2[stack.origin], [0] * len(odds)),
        )
        whole = np.where(study.unit_weights > 0, study.unit_weights, 1)
        self.within = study.weights / whole[study.units.codes]
        # Its curvature is that of known classes, which only the optimiser's own steps correct.
        self.curvature_cost = _STEPS_ON_ONE_CURVATURE

    def log_shares(self, at: Floats) -> Floats:
        return np.asarray(log_softmax(np.append(0, at[len(self.stack.names) :])))

    def expect(self, at: Floats) -> float | None:
        """The E step: set the posterior, and the objective it weights. Return the likelihood."""
        joint = np.tile(self.log_shares(at), (len(self.study.copies), 1))
        for k, index in enumerate(self.stack.index):
            if (logs := self.study.log_probabilities(at[index])) is None:
                return None
            joint[:, k] += self.study.by_unit(self.within * logs)
        self._assign(softmax(joint, axis=1))
        return float(self.study.unit_weights @ logsumexp(joint, axis=1))

    def _assign(self, posterior: Floats) -> None:
        study, self.posterior = self.study, np.maximum(posterior, _LEAST_SHARE)
        parts = [study.objective(study.weights * p[study.units.codes]) for p in self.posterior.T]
        self._complete = StackedObjective(self.stack, parts)

    def climb(self, posterior: Floats) -> tuple[float, Floats]:
        """Return the log-likelihood and weights after a short climb from these classes."""
        fit, stack = self.fit, self.stack
        self._assign(posterior)
        rough: dict[str, Any] = {"fixed": fit.fixed, "errors": "none"}
        with quietly():
            start, l2 = fit.weights[stack.origin], fit.l2[stack.origin]
            first = estimate(self._complete, stack.names, start, l2=l2, max_iterations=2, **rough)
            sizes = np.log(self.study.unit_weights @ self.posterior)
            start = np.append(first.weights, sizes[1:] - sizes[0])
            found = estimate(
                self,
                self.names,
                start,
                l2=self.l2,
                max_iterations=_MOST_STEPS_FROM_A_START,
                **rough,
            )
        return found.trace[-1], found.weights

    def largest_first(self, at: Floats) -> Floats:
        """Return the same mixture, with its classes in order of size."""
        logs, ordered = self.log_shares(at), at.copy()
        order = np.argsort(-logs, kind="stable")
        ordered[self.stack.index] = at[self.stack.index[order]]
        ordered[len(self.stack.names) :] = logs[order[1:]] - logs[order[0]]
        return ordered

    def evaluate(self, weights: Floats) -> tuple[float, Floats] | None:
        if (value := self.expect(weights)) is None:
            return None
        # Fisher's identity: the gradient is that of the objective which the posterior weights.
        if (complete := self._complete.evaluate(weights[: len(self.stack.names)])) is None:
            return None
        surplus = self.study.unit_weights @ (self.posterior - np.exp(self.log_shares(weights)))
        return value, np.append(complete[1], surplus[1:])

    def unit_scores(self, at: Floats) -> tuple[Floats, Floats]:
        """Return each unit's gradient, and the information lost by not knowing the classes."""
        shares, weights = np.exp(self.log_shares(at)), self.study.unit_weights
        means, squares = np.zeros((len(weights), len(at))), np.zeros((len(at), len(at)))
        for k, chances in enumerate(self.posterior.T):
            rows = self.stack.spread(self.study.gradients(at[self.stack.index[k]], self.within), k)
            odds = (np.arange(self.n_classes) == k) - shares
            rows = np.hstack([rows, np.tile(odds[1:], (len(rows), 1))])
            means += chances[:, None] * rows
            squares += rows.T @ ((weights * chances)[:, None] * rows)
        return means, squares - means.T @ (weights[:, None] * means)

    def curvature(self, weights: Floats) -> Curvature:
        return self._with_odds(self._complete.curvature(weights[: len(self.stack.names)]), weights)

    def information(self, weights: Floats) -> Curvature:
        """By Louis's formula."""
        known = self._with_odds(
            self._complete.information(weights[: len(self.stack.names)]), weights
        )
        return Curvature(known.matrix - self.unit_scores(weights)[1], known.noise)

    def _with_odds(self, of_weights: Curvature, at: Floats) -> Curvature:
        shares = np.exp(self.log_shares(at))[1:]
        of_odds = self.study.unit_weights.sum() * (np.diag(shares) - np.outer(shares, shares))
        return Curvature(
            block_diag(of_weights.matrix, of_odds), np.append(of_weights.noise, 0 * shares)
        )


def _splits(mixture: _Mixture, count: int, rng: np.random.Generator) -> Iterator[Floats]:
    """Yield first guesses of the classes, from how each unit pulls on the pooled weights.

    A random split would start EM beside the saddle at which all classes are alike.
    """
    study, n_classes, index = mixture.study, mixture.n_classes, mixture.stack.index
    pulls = study.gradients(mixture.fit.weights, mixture.within)[:, index[0] != index[1]]
    pulls = pulls / np.maximum(pulls.std(axis=0), 1e-6)
    direction = np.linalg.eigh(pulls.T @ pulls)[1][:, -1]
    for _ in range(count):
        order = np.argsort(pulls @ direction, kind="stable")
        sizes, classes = study.unit_weights[order], np.empty(len(order), np.int64)
        share_below = (sizes.cumsum() - sizes / 2) / sizes.sum()
        classes[order] = np.minimum(n_classes * share_below, n_classes - 1)
        yield 0.9 * np.eye(n_classes)[classes] + 0.1 / n_classes
        direction = rng.normal(size=len(direction))


def _membership(study: Study, posterior: Floats) -> Analysis:
    used = study.copies > 0
    chances = posterior[used]
    return Analysis(
        heading="Membership of the classes",
        statement=(
            f"Of {counted(len(chances), study.unit)}, {np.mean(chances.max(axis=1) > 0.9):.0%} "
            "belong to one class with a chance above 90%."
        ),
        columns={study.unit: study.units.labels.values[used], "class": chances.argmax(axis=1) + 1}
        | {f"chance_{k}": column for k, column in enumerate(chances.T, 1)},
    )
