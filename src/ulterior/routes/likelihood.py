"""The log-likelihood of trips: Σ weight × (reward of the route taken − log Z[o, d])."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np
from scipy import sparse

from ulterior.core.errors import InputError, UnboundedError
from ulterior.core.types import Bools, Floats, Sparse
from ulterior.estimate.conditioning import AS_GIVEN, Conditioning
from ulterior.estimate.estimation import MOST_WEIGHTS_FOR_MATRIX
from ulterior.estimate.inference import Scores
from ulterior.estimate.objective import Curvature
from ulterior.routes.engine.graph import DivergenceError
from ulterior.routes.engine.journeys import MEND_A_FREE_LOOP, NONE, Journeys, worst_loop
from ulterior.routes.features import FeatureMatrices, RouteFeatures
from ulterior.routes.network import Network
from ulterior.routes.trips import Ends, Trips

# Steps for differences, as a change in a typical trip's reward. A central difference is then right
# to about eight figures, and a one-sided one to five.
_CENTRAL_STEP, _ONE_SIDED_STEP = 1e-4, 1e-5
_ROUNDING = 1e-13


@dataclass(eq=False)
class RouteLikelihood:
    """An `Objective`, concave in the weights. It is a plain sum, so shards of trips add up.

    Attributes:
        design: Each arc's features.
        earned: Each trip's features, summed along its route.
        counts: Each trip's weight.
        base: A reward on each arc that no weight multiplies.
        diagonal: Whether there are too many weights for a matrix of curvature.
    """

    journeys: Journeys
    design: Sparse
    earned: Sparse
    counts: Floats
    diagonal: bool = False
    base: Floats | float = 0.0
    _last: tuple[Floats, Floats] | None = field(default=None, init=False)

    @classmethod
    def of(
        cls,
        trips: Trips,
        features: RouteFeatures,
        ends: Ends,
        conditioning: Conditioning = AS_GIVEN,
    ) -> Self:
        """Return the likelihood of `trips` on their network, in the conditioned features."""
        if (forbidden := ends.forbids(trips)).any():
            raise InputError(
                f"Trip {trips.ids[forbidden.argmax()].item()!r} passes its destination before it "
                f"ends ({forbidden.sum():,} in all do), which first arrival forbids. Drop that "
                "option, or those trips."
            )
        matrices = features.matrices(trips.network)
        if conditioning.changes:
            matrices = _conditioned(matrices, trips.network, conditioning)
        places = trips.origins(ends.origin), trips.destinations(ends.destination)
        journeys = Journeys(trips.network, matrices, ends, *places)
        diagonal = features.offsets is not None or len(features.terms) > MOST_WEIGHTS_FOR_MATRIX
        earned = ends.features_of(trips, matrices)
        return cls(journeys, journeys.design, earned, trips.weights, diagonal)

    def reweighted(self, counts: Floats) -> Self:
        """Return the likelihood with other weights on the trips. The two share working memory."""
        return replace(self, counts=counts)

    def restricted(self, free: Bools, weights: Floats, toll: float = 0.0) -> Self:
        """Return it, up to a constant, as a function of the `free` weights, with a toll a link."""
        base = self.rewards(np.where(free, 0, weights)) - toll * (self.journeys.arc_links != NONE)
        columns = np.flatnonzero(free)
        return replace(
            self,
            design=self.design[:, columns],
            earned=self.earned[:, columns],
            diagonal=len(columns) > MOST_WEIGHTS_FOR_MATRIX,
            base=base,
        )

    def rewards(self, weights: Floats) -> Floats:
        return np.asarray(self.design @ weights + self.base)

    def log_probabilities(self, weights: Floats) -> Floats | None:
        """Return each trip's, or None where the sums diverge."""
        try:
            return np.asarray(self.earned @ weights - self._values(weights))
        except DivergenceError:
            return None

    def evaluate(self, weights: Floats) -> tuple[float, Floats] | None:
        try:
            values, flows = self._values_and_flows(weights)
        except DivergenceError:
            return None
        if not np.isfinite(values).all():
            return None
        self._last = weights.copy(), flows
        value = np.sum(self.counts * (self.earned @ weights - values))
        return float(value), self._observed - flows @ self.design

    def flows(self, weights: Floats) -> Floats:
        """Return each arc's expected flow."""
        if self._last is not None and np.array_equal(self._last[0], weights):
            return self._last[1]
        return self._values_and_flows(weights)[1]

    def _values(self, weights: Floats) -> Floats:
        return self.journeys.of_trips(self.journeys.values(self.rewards(weights)))[0]

    def _values_and_flows(self, weights: Floats) -> tuple[Floats, Floats]:
        journeys, rewards = self.journeys, self.rewards(weights)
        if not journeys.stays.any():
            return journeys.flows(rewards, self.counts)
        values, factors = journeys.of_trips(journeys.values(rewards))
        return values, journeys.flows(rewards, self.counts * factors)[1]

    @property
    def curvature_cost(self) -> float:
        return 0.1 if self.diagonal else float(self.design.shape[1])

    def curvature(self, weights: Floats) -> Curvature:
        if self.diagonal:  # As if each arc's count were Poisson.
            squares = np.abs(self.flows(weights)) @ self._squares
            return Curvature(squares, np.zeros(len(weights)))
        return self._covariance(weights, central=False)

    def information(self, weights: Floats) -> Curvature:
        return self._covariance(weights, central=True)

    def scores(self, weights: Floats) -> Scores:
        """Return each trip's gradient."""
        expected = self._differences(
            self._values, weights, _CENTRAL_STEP / self._scales(weights), None
        )
        return Scores(self.earned.toarray() - expected, "trip", self.counts)

    def _covariance(self, weights: Floats, central: bool) -> Curvature:
        """Return the covariance of the features, which is the derivative of their mean.

        Means are differenced, not gradients, so that a feature that has all but vanished keeps
        its precision.
        """

        def means(at: Floats) -> Floats:
            return np.asarray(self.flows(at) @ self.design)

        steps = (_CENTRAL_STEP if central else _ONE_SIDED_STEP) / self._scales(weights)
        matrix = self._differences(means, weights, steps, None if central else means(weights))
        noise = _ROUNDING * (np.abs(self.flows(weights)) @ self._sizes) / steps
        return Curvature(_without_noise((matrix + matrix.T) / 2, noise), noise)

    def _differences(
        self, function: Callable[[Floats], Floats], at: Floats, steps: Floats, here: Floats | None
    ) -> Floats:
        """Return the Jacobian: by central differences, or one-sided ones from the value `here`."""

        def column(index: int) -> Floats:
            for shrink in (1, 1e-2, 1e-4):
                step = np.zeros(len(at))
                step[index] = steps[index] * shrink
                try:
                    if here is not None:
                        return np.asarray((here - function(at - step)) / step[index])
                    return np.asarray(
                        (function(at + step) - function(at - step)) / (2 * step[index])
                    )
                except DivergenceError:
                    continue
            raise UnboundedError(
                "The best weights lie where the sum over routes is about to diverge: going round "
                f"{worst_loop(self.journeys, self.rewards(at))[0]} costs next to nothing. "
                + MEND_A_FREE_LOOP
            )

        return np.column_stack([column(index) for index in range(len(at))])

    def _scales(self, weights: Floats) -> Floats:
        """Return about how much each feature varies among routes, or on one arc if that is more."""
        flows = np.abs(self.flows(weights))
        squares, sizes = flows @ self._squares, flows @ self._sizes
        on_an_arc = squares / np.where(sizes > 0, sizes, 1)
        scales = np.maximum(np.sqrt(squares / (self.counts.sum() or 1)), on_an_arc)
        return np.where(scales > 0, scales, 1.0)

    @cached_property
    def _observed(self) -> Floats:
        return np.asarray(self.counts @ self.earned)

    @cached_property
    def _sizes(self) -> Sparse:
        return abs(self.design)

    @cached_property
    def _squares(self) -> Sparse:
        return self.design.power(2)


def by_move(matrices: FeatureMatrices, network: Network, entering: bool) -> Sparse:
    """Return the features of each turn with its link; and if trips are `entering`, of each link."""
    if matrices.turns is None:
        return matrices.links
    turns = matrices.turns + matrices.links[network.turns[1]]
    return sparse.vstack([matrices.links, turns], "csr") if entering else turns


def on_entering(matrices: FeatureMatrices) -> Floats | None:
    """Return the rows of `by_move` that enter the network: a reward on them changes nothing."""
    if matrices.turns is None:
        return None
    return np.repeat([1.0, 0.0], [matrices.links.shape[0], matrices.turns.shape[0]])


def _conditioned(
    given: FeatureMatrices, network: Network, conditioning: Conditioning
) -> FeatureMatrices:
    links = conditioning.features(given.links, np.ones(given.links.shape[0]))
    if given.turns is None:
        return FeatureMatrices(links, None)
    whole = conditioning.features(by_move(given, network, entering=False))
    return FeatureMatrices(links, whole - links[network.turns[1]])


def _without_noise(matrix: Floats, noise: Floats) -> Floats:
    """Return `matrix` with no curvature at all along directions where it is only rounding."""
    units = np.sqrt(np.where(noise > 0, noise, 1))
    values, vectors = np.linalg.eigh(matrix / units / units[:, None])
    faint = vectors[:, np.abs(values) < 1] * units[:, None]
    return np.asarray(matrix - (faint * values[np.abs(values) < 1]) @ faint.T)
