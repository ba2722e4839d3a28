"""The log-likelihood of a mixture of classes, and a short climb of it from a first guess."""

from typing import Any

import numpy as np
from scipy.linalg import block_diag
from scipy.special import log_softmax, logsumexp, softmax

from ulterior.analyse.stacking import Stack, StackedObjective
from ulterior.analyse.study import Study, quietly
from ulterior.core.types import Floats, Ints
from ulterior.estimate.estimation import estimate
from ulterior.estimate.inference import Scores
from ulterior.estimate.objective import Curvature
from ulterior.estimate.results import Fit

_MOST_STEPS_FROM_A_START = 7
_SHARE_OF_KNOWN = 1e-3
_LEAST_SHARE = 1e-12


class ClassLikelihood:
    """The mixture's log-likelihood, as an `Objective` in the stacked weights and the log odds.

    Any probabilities of counted transitions follow those, and all classes share them.

    Attributes:
        pooled: The stacked weights at which every class is like the pooled fit.
        posterior: Each unit's chance of each class, at the weights that were last evaluated.
    """

    def __init__(self, fit: Fit, study: Study, stack: Stack, pooled: Floats) -> None:
        self.pooled = pooled
        self.fit, self.study, self.stack, self.n_classes = fit, study, stack, len(stack.index)
        odds = [f"log odds of class {k + 1}" for k in range(1, self.n_classes)]
        self.names, self.l2 = (
            (*stack.names, *odds),
            np.append(fit.l2[stack.origin], [0] * len(odds)),
        )
        whole = np.where(study.unit_weights > 0, study.unit_weights, 1)
        self.within = study.weights / whole[study.units.codes]
        self.curvature_cost = 2.0

    def log_shares(self, at: Floats) -> Floats:
        return np.asarray(log_softmax(np.append(0, at[len(self.stack.names) : len(self.names)])))

    def _joint(self, at: Floats) -> Floats | None:
        """Return the log-probability of each unit's choices together with each class."""
        joint = np.tile(self.log_shares(at), (len(self.study.copies), 1))
        for k, index in enumerate(self.stack.index):
            own = np.append(at[index], at[len(self.names) :])
            if (logs := self.study.log_probabilities(own)) is None:
                return None
            joint[:, k] += self.study.by_unit(self.within * logs)
        return joint

    def terms(self, at: Floats, robust: bool) -> Scores:
        """Return the log-likelihood of each unit, and of the counted outcomes."""
        study = self.study
        assert study.moves is not None
        choices = study.scores(study.unit_weights * logsumexp(self._joint(at), axis=1))
        return study.with_moves(choices, study.moves.logs(at[len(self.names) :]), robust)

    def expect(self, at: Floats) -> float | None:
        """The E step: set the posterior, and the objective it weights. Return the likelihood."""
        if (joint := self._joint(at)) is None:
            return None
        self._assign(softmax(joint, axis=1))
        return float(self.study.unit_weights @ logsumexp(joint, axis=1))

    def _assign(self, posterior: Floats) -> None:
        study, self.posterior = self.study, np.maximum(posterior, _LEAST_SHARE)
        parts = [study.objective(study.weights * p[study.units.codes]) for p in self.posterior.T]
        self._complete = StackedObjective(self.stack, parts)

    def reordering(self, order: Ints) -> Floats:
        """Return the matrix that gives the same mixture, with its classes in this order."""
        identity, count = np.eye(len(self.names)), len(self.stack.names)
        matrix, logs = identity.copy(), np.vstack([np.zeros(len(identity)), identity[count:]])
        matrix[self.stack.index] = identity[self.stack.index[order]]
        matrix[count:] = logs[order[1:]] - logs[order[0]]
        return matrix

    def evaluate(self, weights: Floats) -> tuple[float, Floats] | None:
        if (value := self.expect(weights)) is None:
            return None
        # Fisher's identity: the gradient is that of the objective which the posterior weights.
        count, shared = len(self.stack.names), weights[len(self.names) :]
        if (complete := self._complete.evaluate(np.append(weights[:count], shared))) is None:
            return None
        surplus = self.study.unit_weights @ (self.posterior - np.exp(self.log_shares(weights)))
        return value, np.insert(complete[1], count, surplus[1:])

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
        """The information, with every direction made to curve down."""
        known, noise = self.known_curvature(weights)
        units = np.sqrt(np.where(known.diagonal() > 0, known.diagonal(), 1))
        sizes, axes = np.linalg.eigh(
            (known - self.unit_scores(weights)[1]) / units / units[:, None]
        )
        axes *= units[:, None]
        return Curvature((axes * np.abs(sizes)) @ axes.T + _SHARE_OF_KNOWN * known, noise)

    def known_curvature(self, at: Floats) -> Curvature:
        """As if classes were known. It gives the steps of EM, which crawl where they overlap."""
        return self._with_odds(self._complete.curvature(at[: len(self.stack.names)]), at)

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


class FirstClimb(ClassLikelihood):
    """Steers by the outer product of the units' gradients, which keeps the classes apart.

    From a rough start, Newton's steps tend to end on the ridge where all classes are alike.
    """

    _known: Curvature | None = None

    def curvature(self, weights: Floats) -> Curvature:
        self._known = self._known or self.known_curvature(weights)
        rows = self.unit_scores(weights)[0]
        outer = rows.T @ (self.study.unit_weights[:, None] * rows)
        return Curvature(outer + _SHARE_OF_KNOWN * self._known.matrix, self._known.noise)

    def climb(self, posterior: Floats) -> tuple[float, Floats]:
        """Return the log-likelihood and weights after a short climb from these classes."""
        fit, stack = self.fit, self.stack
        self._assign(posterior)
        rough: dict[str, Any] = {"fixed": fit.fixed, "errors": "none"}
        with quietly():
            start, l2 = self.pooled, fit.l2[stack.origin]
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
