"""A stand-in for a sample whose solves are dear: its log-probabilities, to second order."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from ulterior.core.types import Floats, Ints
from ulterior.estimate.objective import Curvature, Point
from ulterior.estimate.samples import Expansion, Sample


@dataclass(frozen=True, eq=False, kw_only=True)
class QuadraticSample(Sample):
    """It serves a search, whose answer the true sample must then confirm."""

    expansion: Expansion

    @classmethod
    def of(cls, sample: Sample, at: Floats) -> Self | None:
        """Return None if the sample offers no expansion, or its sums diverge here."""
        expansion = sample.expanded(at)
        return expansion and cls(units=sample.units, expansion=expansion)

    def objective(self, weights: Floats | None = None) -> "_Quadratic":
        weights = self.weights if weights is None else weights
        centre, *terms = self.expansion
        return _Quadratic(Expansion(centre, *(np.tensordot(weights, each, 1) for each in terms)))

    def log_probabilities(self, at: Floats) -> Floats:
        return _value_and_gradient(self.expansion, at)[0]

    def gradients(self, at: Floats, weights: Floats) -> Floats:
        return self.units.totals(weights[:, None] * _value_and_gradient(self.expansion, at)[1])

    def repeated(self, counts: Floats) -> Any:
        raise NotImplementedError

    def marks(self) -> Ints:
        raise NotImplementedError


@dataclass(frozen=True)
class _Quadratic:
    total: Expansion

    def at(self, weights: Floats) -> Point:
        value, gradient = _value_and_gradient(self.total, weights)
        curvature = Curvature(-self.total.hessians, np.zeros(len(weights)))
        return Point(weights, float(value), gradient, lambda: curvature, lambda: curvature)


def _value_and_gradient(expansion: Expansion, at: Floats) -> tuple[Floats, Floats]:
    centre, logs, gradients, hessians = expansion
    move = at - centre
    turn = (hessians.reshape(-1, len(move)) @ move).reshape(gradients.shape)
    return logs + (gradients + turn / 2) @ move, gradients + turn
