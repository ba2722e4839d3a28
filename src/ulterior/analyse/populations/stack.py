"""Several sets of weights in one vector, and the likelihood where each observation's is known."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Self

import numpy as np
from scipy import sparse

from ulterior.analyse.populations.population import PopulationFit
from ulterior.core.arrays import groups_of, segment_of
from ulterior.core.errors import InputError
from ulterior.core.text import counted, listing
from ulterior.core.types import Bools, Floats, Ints, Sparse
from ulterior.estimate.joint import Nuisance
from ulterior.estimate.linear_fit import LinearFit, Quotients
from ulterior.estimate.objective import MOST_WEIGHTS_FOR_MATRIX, Curvature, Objective, Point, Scores
from ulterior.estimate.samples import Choices, Sample
from ulterior.model.labels import LabelColumn, Labels

_TOO_ALIKE = 1e-4  # A Hessian cannot tell apart features that differ by less than this share.


@dataclass(frozen=True)
class Stack:
    """Set k's weights are `stacked[index[k]]`. Some are shared among the sets, and some not."""

    names: tuple[str, ...]
    index: Ints

    @classmethod
    def of(cls, features: Sequence[str], sets: Sequence[str], varies: Bools) -> Self:
        """Give each set a weight of its own for each feature that `varies`."""
        widths = np.where(varies, len(sets), 1)
        if widths.sum() > MOST_WEIGHTS_FOR_MATRIX:
            raise InputError(
                f"That makes {counted(widths.sum(), 'weight')}, and the limit is "
                f"{MOST_WEIGHTS_FOR_MATRIX:,}. Let fewer vary, or merge some categories."
            )
        names = [
            f"{name} [{label}]" if varying else name
            for name, varying in zip(features, varies, strict=True)
            for label in (sets if varying else sets[:1])
        ]
        return cls(tuple(names), widths.cumsum() - widths + np.outer(range(len(sets)), varies))

    @property
    def varies(self) -> Bools:
        return np.asarray(self.index[0] != self.index[1])

    def varying(self, features: Sequence[str]) -> list[str]:
        return [features[at] for at in np.flatnonzero(self.varies).tolist()]

    @property
    def origin(self) -> Ints:
        """Each stacked weight's feature."""
        return np.repeat(np.arange(len(self.varies)), np.where(self.varies, len(self.index), 1))

    def conditioned(self, fit: LinearFit, sample: Sample) -> Sample:
        """Return the sample with a conditioning that every set can share."""
        varies, found = self.varies, sample.conditioning
        for at, used, _ in found.changes:
            if varies[at] and (shared := [fit.names[k] for k in used if k >= 0 and not varies[k]]):
                if found.least_left < _TOO_ALIKE:
                    raise InputError(
                        f"{fit.names[at]} is all but a multiple of {listing(shared)}, so it cannot "
                        "vary without that. Let both vary, or measure it from a nearer origin."
                    )
                return replace(sample, conditioner=partial(fit.conditioning, fit.is_free & varies))
        return sample

    def blended(self, blend: Floats) -> Sparse:
        """Return the matrix that takes the stacked weights to this mix of the sets."""
        sets, width = np.flatnonzero(blend), self.index.shape[1]
        places = np.tile(np.arange(width), len(sets)), self.index[sets].ravel()
        return sparse.csr_array((np.repeat(blend[sets], width), places), (width, len(self.names)))


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class StackedFit(PopulationFit):
    """Weights for each of several groups, times or classes.

    Attributes:
        labels: Those groups, times or classes.
        index: Where each one's weights stand, shape (labels, features).
    """

    labels: Labels
    index: Ints

    @property
    def stack(self) -> Stack:
        return Stack(self.names[: self.index.max() + 1], self.index)

    @property
    def origin(self) -> Ints:
        return self.stack.origin

    @property
    def vary(self) -> list[str]:
        """The features whose weights differ."""
        return self.stack.varying(self.pooled.names)

    def weights_of(self, label: Any) -> dict[str, float]:
        """Return the weights of one group or class, by feature."""
        weights = self.weights[self.index[self.labels.index(label, "group")]]
        return dict(zip(self.pooled.names, weights.tolist(), strict=True))

    def require_divisor(self, name: str) -> None:
        self.pooled.require_divisor(name)

    def quotients(self, per: str) -> Quotients:
        """Each set's weights are divided by its own weight of `per`."""
        if per in self.names or per not in self.pooled.names:
            chosen = np.flatnonzero(np.arange(len(self.origin)) != self.position(per))
            return Quotients.of(self, chosen, np.full(len(chosen), self.position(per)))
        divisors = self.index[:, at := self.pooled.position(per)]
        sets = [self.names[place].removeprefix(per) for place in divisors]
        names = [name + label for name in np.delete(self.pooled.names, at) for label in sets]
        tops = np.delete(self.index, at, axis=1).T.ravel()
        return Quotients.of(self, tops, np.resize(divisors, len(tops)))._replace(names=names)


@dataclass(frozen=True)
class StackedObjective:
    """A sum of objectives, each at a linear map of the weights. What follows those is shared."""

    maps: Sequence[Sparse]
    parts: Sequence[Objective]
    scores: Callable[[Floats], Scores] | None = None

    def at(self, weights: Floats) -> Point | None:
        points, gradient = [], np.zeros(len(weights))
        for part, own in zip(self.parts, self.maps, strict=True):
            if (point := part.at(mapped(own, weights))) is None:
                return None
            gradient[: own.shape[1]] += point.gradient[: own.shape[0]] @ own
            gradient[own.shape[1] :] += point.gradient[own.shape[0] :]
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
        count = self.maps[0].shape[1]
        total = Curvature(np.zeros((count, count)), np.zeros(count))
        for curvature, own in zip(curvatures, self.maps, strict=True):
            total.matrix[:] += own.T @ whole(curvature) @ own
            total.noise[:] += curvature.noise @ own.power(2)
        return total


def mapped(matrix: Sparse, parameters: Floats) -> Floats:
    """Return the parameters with the weights, which come first, multiplied by `matrix`."""
    weights, shared = np.split(parameters, [matrix.shape[1]])
    return np.append(matrix @ weights, shared)


def whole(curvature: Curvature) -> Floats:
    if curvature.matrix.ndim == 1:
        raise InputError("This model is too large to let its weights vary.")
    return curvature.matrix


@dataclass(frozen=True, eq=False, kw_only=True)
class StackedSample(Sample):
    """The observations of `inner`, each under a known mix of the sets of a stack.

    Attributes:
        blends: The mixes, shape (levels, sets): for groups, the identity.
        levels: Each observation's mix.
    """

    inner: Sample
    stack: Stack
    blends: Floats
    levels: Ints

    @classmethod
    def of(cls, inner: Sample, stack: Stack, blends: Floats, levels: Ints) -> Self:
        return cls(
            units=inner.units,
            conditioner=partial(inner.conditioning.stacked, stack.index),
            inner=inner,
            stack=stack,
            blends=blends,
            levels=levels,
        )

    @cached_property
    def _maps(self) -> list[Sparse]:
        """For each level, from its own conditioned weights to those of `inner`."""
        outward = self.conditioning.outward(np.eye(len(self.stack.names)))
        inward = self.inner.conditioning.inward
        return [sparse.csr_array(inward(self.stack.blended(b) @ outward)) for b in self.blends]

    @cached_property
    def _parts(self) -> list[Sample]:
        """One level's weights need not even converge for the observations of another."""
        return [self.inner.part(self.levels == level) for level in range(len(self.blends))]

    def _shared_out(self, weights: Floats) -> Iterator[tuple[Sparse, Sample, Floats]]:
        for level in np.unique(self.levels[weights != 0]):
            yield self._maps[level], self._parts[level], weights * (self.levels == level)

    def part(self, wanted: Bools) -> Self:
        inner = self.inner.part(wanted)
        return self if inner is self.inner else replace(self, inner=inner)

    def objective(self, weights: Floats | None = None) -> StackedObjective:
        weights = self.weights if weights is None else weights
        parts = [(own, each.objective(part)) for own, each, part in self._shared_out(weights)]
        maps, objectives = zip(*parts, strict=True)
        return StackedObjective(
            maps, objectives, lambda at: self.units.scores(self.gradients(at, weights))
        )

    def log_probabilities(self, at: Floats) -> Floats | None:
        logs = np.zeros(len(self.levels))
        for level, rows in groups_of(self.levels):
            if (
                found := self._parts[level].log_probabilities(mapped(self._maps[level], at))
            ) is None:
                return None
            logs[rows] = found[rows]
        return logs

    def gradients(self, at: Floats, weights: Floats) -> Floats:
        parts = self._shared_out(weights)
        return np.asarray(sum(each.gradients(own @ at, part) @ own for own, each, part in parts))

    def alternatives(self) -> tuple[Ints, Floats] | None:
        if (found := self.inner.alternatives()) is None:
            return None
        features = np.zeros((len(found[1]), len(self.stack.names)))
        for level, rows in groups_of(self.levels[segment_of(found[0])]):
            features[rows] = found[1][rows] @ self._maps[level]
        return found[0], features

    def repeated(self, counts: Floats) -> Any:
        return self.inner.repeated(counts)

    def marks(self) -> Ints:
        return self.inner.marks()

    def column(self, name: str) -> LabelColumn:
        return self.inner.column(name)

    @property
    def observation(self) -> str:  # type: ignore[override]
        return self.inner.observation

    @property
    def plain(self) -> Sample:
        return self.inner.plain

    @property
    def choices(self) -> Choices:
        return self.inner.choices

    @property
    def nuisance(self) -> Nuisance | None:
        return self.inner.nuisance

    @property
    def outcomes(self) -> Ints | None:
        return self.inner.outcomes
