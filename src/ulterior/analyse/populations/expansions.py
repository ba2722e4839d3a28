"""A stand-in for a sample whose solves are dear, from its derivatives at one set of weights.

A logsum is a cumulant generating function. Along one weight it is taken as that of a scaled Poisson
count, which has the same three derivatives: a parabola in u, where u² = 2 (exp(sδ) − 1 − sδ) / s².
A parabola in the move δ itself would be far out for a rare feature, such as a U-turn.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np

from ulterior.core.types import Floats, Ints
from ulterior.estimate.objective import Curvature, Point
from ulterior.estimate.samples import Expansion, Sample

_SHRINKAGE = 1e-3  # Toward the usual skew, where an observation's is lost in rounding.
_LEAST, _MOST = 1e-5, 30.0


@dataclass(frozen=True, eq=False, kw_only=True)
class StandIn(Sample):
    """It serves only to choose where a search of the true sample begins."""

    expansion: Expansion

    @classmethod
    def of(cls, sample: Sample, at: Floats) -> Self | None:
        """Return None if the sample offers no expansion."""
        expansion = sample.expanded(at)
        return expansion and cls(units=sample.units, expansion=expansion)

    @cached_property
    def _skews(self) -> Floats:
        both = self.expansion.thirds, np.einsum("nii->ni", self.expansion.hessians)
        thirds, seconds = (each + _SHRINKAGE * each.mean(axis=0) for each in both)
        return np.asarray(thirds / np.where(seconds < 0, seconds, np.inf))

    def error_at(self, at: Floats) -> float:
        """Return about how far out the total log-probability may be: its part of third order."""
        sizes = np.abs(self.weights @ self.expansion.thirds)
        return float(sizes @ np.abs(at - self.expansion.at) ** 3 / 6)

    def terms_at(self, at: Floats) -> tuple[Floats, Floats, Floats]:
        """Return each observation's log-probability, its gradient, and how its spreads grow."""
        centre, logs, gradients, hessians, _ = self.expansion
        tilts = np.minimum(self._skews * (move := at - centre), _MOST)
        rises = np.expm1(tilts := np.where(np.abs(tilts) < _LEAST, _LEAST, tilts))
        stretches = np.sqrt(2 * (rises - tilts)) / np.abs(tilts)  # u / δ
        turns = np.einsum("nij,nj->ni", hessians, stretches * move)
        logs = logs + (gradients + turns * stretches / 2) @ move
        gradients = gradients + turns * rises / (tilts * stretches)
        return np.minimum(logs, 0), gradients * (logs < 0)[:, None], np.sqrt(rises + 1)

    def objective(self, weights: Floats | None = None) -> "_Total":
        return _Total(self, self.weights if weights is None else weights)

    def log_probabilities(self, at: Floats) -> Floats:
        return self.terms_at(at)[0]

    def gradients(self, at: Floats, weights: Floats) -> Floats:
        return self.units.totals(weights[:, None] * self.terms_at(at)[1])

    def repeated(self, counts: Floats) -> Any:
        raise NotImplementedError

    def marks(self) -> Ints:
        raise NotImplementedError


@dataclass(frozen=True)
class _Total:
    sample: StandIn
    counts: Floats

    def at(self, weights: Floats) -> Point:
        logs, gradients, growth = self.sample.terms_at(weights)

        def curvature() -> Curvature:
            hessians = self.sample.expansion.hessians
            matrix = np.einsum("n,nij,ni,nj->ij", self.counts, hessians, growth, growth)
            return Curvature(-matrix, np.zeros(len(weights)))

        value, gradient = float(self.counts @ logs), self.counts @ gradients
        return Point(weights, value, gradient, curvature, curvature)
