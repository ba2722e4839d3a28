"""Fits an offset for each of the `Stretches`."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import sparse

from ulterior.core.arrays import sums_by
from ulterior.core.checks import check_count
from ulterior.core.cluster.parts import RayAddress
from ulterior.core.errors import InputError
from ulterior.core.files import FilePath
from ulterior.core.threads import one_blas_thread
from ulterior.core.types import Floats, Sparse
from ulterior.estimate.conditioning import Conditioning
from ulterior.estimate.estimates import Estimate
from ulterior.estimate.estimation import FitSpecification, estimate
from ulterior.estimate.objective import Curvature, Objective, Point, finite_at
from ulterior.routes.fitting import RouteFit, Specification
from ulterior.routes.likelihood import conditioned
from ulterior.routes.network import Network
from ulterior.routes.shards import StoredTrips
from ulterior.routes.stretches import Stretches
from ulterior.routes.trips import Trips

_AIM_FOR_AN_OFFSET = 1e-7
_SHARE_ENDING = 0.03  # Of the trips on a stretch, about how many end there.
_SHARE_OF_POISSON = 0.05  # The ends of a trip decide most of its turns.


@dataclass(frozen=True, kw_only=True)
class PathSpecification(Specification):
    """It finds the stretches in the trips that it fits; see `fit` for the fields."""

    longest_stretch: int = 2
    fewest_trips: int = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("longest_stretch", self.longest_stretch, least=2)
        check_count("fewest_trips", self.fewest_trips)

    def stretches(self, trips: Trips) -> Stretches:
        counts = np.sign(trips.weights) if trips.sampled else trips.weights
        sizes = int(self.longest_stretch), int(self.fewest_trips)
        return Stretches.driven(trips.network, trips.start, trips.links, counts, *sizes)

    def fit(
        self,
        trips: Trips | StoredTrips,
        guess: Floats | None = None,
        *,
        checkpoint: FilePath | None = None,
        ray: RayAddress = None,
    ) -> RouteFit:
        """Any offsets in `guess` are those of the features' own stretches."""
        features, n_named = self.features, len(self.features.names)
        if features.offsets == "path":
            found = self.stretches(whole_trips(trips))
            if guess is not None and features.stretches is not None and len(guess) > n_named:
                offsets = found.carried(features.stretches, guess[n_named:])
                guess = np.append(guess[:n_named], offsets)
            features = replace(features, stretches=found)
        chosen = replace(self, features=features)
        return Specification.fit(chosen, trips, guess, checkpoint=checkpoint, ray=ray)

    def estimated(
        self,
        objective: Objective,
        start: Floats,
        network: Network,
        conditioning: Conditioning,
        checkpoint: FilePath | None,
    ) -> Estimate:
        if (stretches := self.features.stretches) is None:
            return super().estimated(objective, start, network, conditioning, checkpoint)
        plain = self.features.without_offsets()
        links, turns, _ = conditioned(plain.matrices(network), network, conditioning)
        named = sparse.vstack([links] if turns is None else [links, turns], "csr")
        named = named.multiply(~plain.differs).tocsr()
        named.resize(len(stretches), len(plain.names))  # The links and the turns come first.
        penalties = self.penalty * np.sqrt(stretches.lengths)
        decoupled = _Decoupled(objective, stretches, penalties, named, start)
        names = plain.names + ("",) * (len(decoupled.start) - len(plain.names))
        chosen = FitSpecification(
            fixed=self.fixed,
            l2=self.l2 * (np.arange(len(names)) < len(plain.names)),
            errors="none",
            max_iterations=self.max_iterations,
        )
        aim = _AIM_FOR_AN_OFFSET * self.penalty * len(stretches)
        with one_blas_thread():
            found = estimate(
                decoupled, names, decoupled.start, chosen, checkpoint=checkpoint, aim=aim
            )
        weights = decoupled.weights(found.weights)
        penalty = 0.5 * float(penalties @ weights[len(plain.names) :] ** 2)
        return conditioning.restored(
            replace(found, weights=weights, objective=found.objective + penalty)
        )


class _Decoupled:
    """The likelihood less the offsets' penalty, in coordinates that are nearly independent.

    Every trip on a stretch is on its suffix too, so their offsets can all but stand in for each
    other, and for the `named` features of the links and turns. That would take the optimiser
    hundreds of steps to sort out. If the arcs' counts were Poisson, the curvature would be a
    tree's, whose Cholesky factor is this: when a stretch's reward rises through its suffix or its
    features, its own offset gives back as much as its trips would not bear.

    A stretch's offset may also rise as those of its ways on fall, and only the trips that end there
    will notice. Each such *potential* is a further coordinate, so that it can take long steps.
    """

    def __init__(
        self,
        whole: Objective,
        stretches: Stretches,
        penalties: Floats,
        named: Sparse,
        start: Floats,
    ) -> None:
        self._whole, self._stretches, self._named = whole, stretches, named
        self._n_named = n_named = named.shape[1]
        self._penalties = np.pad(penalties, (n_named, 0))
        poisson = _SHARE_OF_POISSON * finite_at(whole, start).curvature().diagonal
        driven, held = poisson[n_named:], poisson[n_named:].copy()
        for level in stretches.levels[:0:-1]:
            passed_on = held[level] * penalties[level] / (held[level] + penalties[level])
            held += sums_by(stretches.suffixes[level], passed_on - driven[level], len(held))
        held = np.maximum(held, 0)
        self._given_back = held / (held + penalties)
        left = (self._given_back * penalties) @ named.power(2)
        self._shaping = shaping = stretches.shaping()
        loose = (penalties + _SHARE_ENDING * driven / 2) @ shaping.power(2)
        diagonal = np.concatenate(
            [np.where(left > 0, left, poisson[:n_named]), held + penalties, loose]
        )
        self._curvature = Curvature(diagonal, np.zeros(len(diagonal)))
        self.start = np.pad(start, (0, len(loose)))

    def weights(self, coordinates: Floats) -> Floats:
        size, suffixes = len(self._penalties), self._stretches.suffixes
        moves = (coordinates - self.start)[:size]
        offsets = moves[self._n_named :]
        rises = np.append(self._named @ moves[: self._n_named], 0)  # The last is for no suffix.
        for level in self._stretches.levels:
            rises[level] += rises[suffixes[level]]
            offsets[level] -= self._given_back[level] * rises[level]
            rises[level] += offsets[level]
        offsets += self._shaping @ coordinates[size:]
        return self.start[:size] + moves

    def at(self, coordinates: Floats) -> Point | None:
        if (point := self._whole.at(weights := self.weights(coordinates))) is None:
            return None
        pull, suffixes = self._penalties * weights, self._stretches.suffixes
        gradient, by_rise = point.gradient - pull, np.zeros(len(suffixes) + 1)
        by_offset = gradient[self._n_named :]
        by_potential = by_offset @ self._shaping
        for level in self._stretches.levels[::-1]:  # The adjoint of `weights`.
            by_offset[level] += by_rise[level]
            by_rise[level] -= self._given_back[level] * by_offset[level]
            np.add.at(by_rise, suffixes[level], by_rise[level].copy())
        gradient[: self._n_named] += by_rise[:-1] @ self._named
        value, gradient = (
            point.value - 0.5 * float(pull @ weights),
            np.append(gradient, by_potential),
        )
        return Point(coordinates, value, gradient, lambda: self._curvature, lambda: self._curvature)


def whole_trips(trips: Any) -> Trips:
    """Return `trips` if stretches can be found in them."""
    if not isinstance(trips, Trips):
        raise InputError(
            "Path offsets need whole trips, from read_trips, in which to find the stretches that "
            "are often driven. `routes match` makes those of traces; or take turn offsets."
        )
    return trips
