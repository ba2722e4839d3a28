"""Several sets of weights in one vector, some shared among the sets and some not."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from ulterior.analyse.studies import require_fit
from ulterior.analyse.study import Study
from ulterior.core.errors import InputError
from ulterior.core.text import counted, listing
from ulterior.core.types import Floats, Ints
from ulterior.estimate.conditioning import Conditioning
from ulterior.estimate.estimation import MOST_WEIGHTS_FOR_MATRIX
from ulterior.estimate.objective import Curvature, Objective
from ulterior.estimate.results import Fit
from ulterior.imitate.maxent.fit import MaxEntFit
from ulterior.model.labels import Labels
from ulterior.routes.fitting import RouteFit

_TOO_ALIKE = 1e-4  # A Hessian cannot tell apart features that differ by less than this share.


@dataclass(frozen=True)
class Stack:
    """Set k's weights are `stacked[index[k]]`. `origin` is each stacked weight's feature."""

    names: tuple[str, ...]
    index: Ints
    origin: Ints

    @classmethod
    def of(cls, fit: Fit, sets: Sequence[str], vary: str | Sequence[str] | None) -> Self:
        """Give each set its own weights for `vary`: by default, all that are not fixed."""
        if fit.converged:
            fit.require_sound()
        if isinstance(fit, RouteFit) and fit.model.features.offsets:
            raise InputError("Offsets cannot vary among travellers; fit without them first.")
        varies = ~fit.is_fixed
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

    def conditioning(self, fit: Fit, study: Study) -> Conditioning:
        """Have `study` set the features well apart, and return that for the stacked weights."""
        varies = self.index[0] != self.index[1]
        found = study.condition(fit.is_free)
        for at, used, _ in found.changes:
            if varies[at] and (shared := [fit.names[k] for k in used if k >= 0 and not varies[k]]):
                if found.least_left < _TOO_ALIKE:
                    raise InputError(
                        f"{fit.names[at]} is all but a multiple of {listing(shared)}, so it cannot "
                        "vary without that. Let both vary, or measure it from a nearer origin."
                    )
                return study.condition(fit.is_free & varies).stacked(self.index)
        return found.stacked(self.index)

    def start(self, fit: Fit, study: Study, conditioning: Conditioning) -> Floats:
        """Return the conditioned weights at which every set is like the pooled fit.

        One that ran off goes back to 0 if it can, as it has no curvature left to steer by.
        """
        if fit.unbounded:
            tamed = conditioning.inward(np.where(fit.is_unbounded, 0, fit.weights)[self.origin])
            if study.log_probabilities(tamed[self.index[0]]) is not None:
                return tamed
        return conditioning.inward(fit.weights[self.origin])

    def spread(self, values: Floats, k: int) -> Floats:
        """Return set k's values, along the last axis, in their places in the stack."""
        stacked = np.zeros((*values.shape[:-1], len(self.names)))
        stacked[..., self.index[k]] = values
        return stacked


@dataclass(frozen=True)
class StackedObjective:
    """The sum of each set's objective, at its own weights. What follows the weights is shared."""

    stack: Stack
    parts: Sequence[Objective]

    @property
    def curvature_cost(self) -> float:
        return self.parts[0].curvature_cost

    def evaluate(self, weights: Floats) -> tuple[float, Floats] | None:
        value, gradient = 0.0, np.zeros(len(weights))
        count = len(self.stack.names)
        for part, index in zip(self.parts, self.stack.index, strict=True):
            if (found := part.evaluate(np.append(weights[index], weights[count:]))) is None:
                return None
            value += found[0]
            gradient[index] += found[1][: len(index)]
            gradient[count:] += found[1][len(index) :]
        return value, gradient

    def curvature(self, weights: Floats) -> Curvature:
        return self._added("curvature", weights)

    def information(self, weights: Floats) -> Curvature:
        return self._added("information", weights)

    def _added(self, kind: str, weights: Floats) -> Curvature:
        total = Curvature(np.zeros((len(weights), len(weights))), np.zeros(len(weights)))
        for part, index in zip(self.parts, self.stack.index, strict=True):
            matrix, noise = getattr(part, kind)(weights[index])
            if matrix.ndim == 1:
                raise InputError("This model is too large to let its weights vary.")
            total.matrix[np.ix_(index, index)] += matrix
            total.noise[index] += noise
        return total


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class StackedFit(Fit):
    """Weights for each of several groups or classes.

    Attributes:
        pooled: The fit with one set of weights for everyone.
        labels: The groups or classes.
        index: Where each one's weights stand, shape (labels, features).
    """

    pooled: Fit
    labels: Labels
    index: Ints

    def weights_of(self, label: Any) -> dict[str, float]:
        """Return the weights of one group or class, by feature: what `what_if` takes."""
        weights = self.weights[self.index[self.labels.index(label, "group")]]
        return dict(zip(self.pooled.names, weights.tolist(), strict=True))

    def likelihood_fault(self) -> str | None:
        sampled = require_fit(self.pooled).sampled
        return "it has sampling weights" if sampled else super().likelihood_fault()

    def fault(self) -> str | None:
        stale = self.nuisance is None and self.converged and self.pooled.converged
        return (stale and self.pooled.fault()) or super().fault()


def base_of(fit: Fit) -> MaxEntFit | RouteFit:
    """Return the fit that holds the model and the data: of groups or classes, the pooled one."""
    return require_fit(fit.pooled if isinstance(fit, StackedFit) else fit)


def log_probabilities_by_group(
    study: Study, codes: Ints, groups: Ints, weights: Floats, nuisance: Floats
) -> Floats:
    """Return each observation's log probability, by `weights[k]` if its code is `groups[k]`."""
    logs = np.zeros(len(codes))
    for code, its_weights in zip(groups, weights, strict=True):
        own = np.asarray(study.log_probabilities(np.append(its_weights, nuisance)))
        logs[codes == code] = own[codes == code]
    return logs
