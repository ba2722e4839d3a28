"""The log-likelihood of trips whose rewards differ, or that follow the nested model."""

from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any, Self

import numpy as np

from ulterior.core.types import Bools, Floats
from ulterior.estimate.conditioning import AS_GIVEN, Conditioning, Design
from ulterior.estimate.objective import Curvature, Point, Scores
from ulterior.estimate.samples import Expansion
from ulterior.routes.engine.graph import DivergenceError
from ulterior.routes.engine.journeys import NONE
from ulterior.routes.engine.walks import Walks
from ulterior.routes.features import RouteFeatures
from ulterior.routes.likelihood import (
    RouteLikelihood,
    design_of,
    positive,
    require_allowed,
    too_many_for_matrix,
    without_noise,
)
from ulterior.routes.network import Network
from ulterior.routes.travel import Loading
from ulterior.routes.travellers import Travellers
from ulterior.routes.trips import Ends, Trips
from ulterior.routes.varied.methods import travel_of
from ulterior.routes.varied.segments import across_travellers
from ulterior.routes.varied.travel import IteratedTravel, VariedTravel

_FAINT = 1e-9  # Curvature below this share of a feature's sum of squares may be rounding.


def likelihood_of(
    trips: Trips, features: RouteFeatures, ends: Ends, conditioning: Conditioning = AS_GIVEN
) -> RouteLikelihood:
    """Return the likelihood of `trips` on their network, in the conditioned features."""
    kind = VariedLikelihood if features.varies else RouteLikelihood
    return kind.of(trips, features, ends, conditioning)


def named_design(
    features: RouteFeatures, ends: Ends, network: Network, trips: Trips | None = None
) -> Design:
    """Return the named features, by whose sizes and likenesses rounding is judged."""
    named = features.without_offsets()
    design = design_of(named.matrices(network), network, entering=ends.origin == "node")
    if not features.variables:
        return design
    travellers = None if trips is None else Travellers.of_trips(trips, ends)
    return across_travellers(design, named, travellers)


@dataclass(frozen=True, eq=False, kw_only=True)
class VariedLikelihood(RouteLikelihood):
    """It need not be concave if it is nested. Its `design` only shows each feature's typical size.

    The `travel` is in the features as they were given, so it is the weights that are conditioned.

    Attributes:
        held: The conditioned weights, of which the `free` ones are the arguments.
        left: The share of its size that conditioning left to each feature.
        is_cost: Which features may be made costs, to find a start.
    """

    travel: VariedTravel
    walks: Walks
    conditioning: Conditioning
    held: Floats
    free: Bools
    left: Floats
    is_cost: Bools
    toll: float = 0.0

    @classmethod
    def of(
        cls,
        trips: Trips,
        features: RouteFeatures,
        ends: Ends,
        conditioning: Conditioning = AS_GIVEN,
    ) -> Self:
        require_allowed(trips, ends)
        travel: Any = travel_of(features, ends, Travellers.of_trips(trips, ends))
        journeys, (earned, walks) = travel.journeys, travel.follow(trips)
        design, n = journeys.design, len(features.terms)
        differs, left = np.pad(features.differs, (0, design.shape[1] - n)), np.ones(design.shape[1])
        own = walks.matrix(design.shape[0]) @ design
        sizes, plain, net = (
            each.sum(axis=0) for each in (abs(earned), abs(own), earned.multiply(own.sign()))
        )
        typical = np.divide(
            np.copysign(sizes, net), plain, left.copy(), where=differs & (sizes * plain > 0)
        )
        if conditioning.changes:
            given = named_design(features, ends, trips.network, trips)
            squares = (
                each.power(2).sum(axis=0) for each in (conditioning.features(*given), given[0])
            )
            after, before = squares
            left[:n] = np.sqrt(np.divide(after, before, np.ones(n), where=after > 0))
        design = design.multiply(typical * left).tocsr()
        is_cost = (left == 1) & ~(differs & (np.abs(net) < (1 - 1e-9) * sizes))
        if features.n_nests:
            design += travel.nests[journeys.graph.tails]
            is_cost[n - features.n_nests : n] = False
        return cls(
            journeys,
            design,
            conditioning.features(earned),
            trips.weights,
            too_many_for_matrix(features),
            travel=travel,
            walks=walks,
            conditioning=conditioning,
            held=np.zeros(len(left)),
            free=np.ones(len(left), np.bool_),
            left=left,
            is_cost=is_cost,
        )

    def restricted(self, free: Bools, weights: Floats, toll: float = 0.0) -> Self:
        still_free = self.free.copy()
        still_free[self.free] = free
        held, left, is_cost = self._conditioned(weights), self.left[free], self.is_cost[free]
        changes: Any = {
            "free": still_free,
            "toll": self.toll + toll,
            "left": left,
            "is_cost": is_cost,
        }
        return replace(super().restricted(free, weights), held=held, **changes)

    def rewards(self, weights: Floats) -> Floats:
        return self.travel.rewards(self._own(weights), self._tolls)

    def unit_costs(self) -> Floats:
        return super().unit_costs() * self.is_cost

    def _point(self, weights: Floats, found: Loading) -> Point:
        """The iteration gives derivatives far more cheaply than differences would."""
        point, travel = super()._point(weights, found), self.travel
        if self.diagonal or not isinstance(travel, IteratedTravel):
            return point

        @cache
        def bends() -> tuple[Curvature, Floats]:
            directions = np.zeros((len(self.free), len(weights)))
            directions[self.free] = np.eye(len(weights))
            place = self._own(weights), self.counts, self.walks, self._tolls
            try:
                matrix, scores = travel.bends(*place, self.conditioning.outward(directions).T)
            except DivergenceError:
                raise self.about_to_diverge(weights) from None
            return without_noise(matrix, _FAINT * (np.abs(found.flows) @ self._squares)), scores

        return point._replace(
            curvature=lambda: positive(bends()[0]),
            information=lambda: bends()[0],
            scores=lambda: Scores(bends()[1], "trip", self.counts),
            curvature_cost=1 + len(weights) / 8,
        )

    def expected(self, weights: Floats) -> Floats:
        """In the nested model, these are not what the gradient sets against the observed totals."""
        factors = self.journeys.of_trips(self.travel.values(own := self._own(weights)))[1]
        return self._inward(self.travel.load(own, self.counts * factors).totals)

    def expanded(self, weights: Floats, spreads: Floats) -> Expansion | None:
        """Iterated values are too coarse for third differences."""
        return (
            None if isinstance(self.travel, IteratedTravel) else super().expanded(weights, spreads)
        )

    def _observe(self, weights: Floats, counts: Floats | None) -> Loading:
        found = self.travel.observed(self._own(weights), counts, self.walks, self._tolls)
        if counts is None:
            return found
        return found._replace(totals=self._inward(found.totals))

    def _inward(self, totals: Floats) -> Floats:
        return np.asarray(self.conditioning.features(totals[None])[0, self.free])

    def _conditioned(self, weights: Floats) -> Floats:
        whole = self.held.copy()
        whole[self.free] = weights
        return whole

    def _own(self, weights: Floats) -> Floats:
        return self.conditioning.outward(self._conditioned(weights))

    @cached_property
    def _tolls(self) -> Floats | float:
        return self.toll and -self.toll * (self.journeys.arc_links != NONE)

    def _noise(self, flows: Floats) -> Floats:
        """Totals are rounded before they are conditioned."""
        return super()._noise(flows) * np.maximum(0.01 / self.left, 1)
