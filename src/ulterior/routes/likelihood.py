"""The log-likelihood of trips, Σ weight × (reward of the route taken − log Z[o, d])."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Self

import numpy as np
from scipy import sparse

from ulterior.core.errors import InputError, UnboundedError
from ulterior.core.progress import report
from ulterior.core.types import Bools, Floats, Sparse
from ulterior.estimate.conditioning import AS_GIVEN, Conditioning, Design
from ulterior.estimate.objective import MOST_WEIGHTS_FOR_MATRIX, Curvature, Point, Scores
from ulterior.estimate.optimiser import maximise
from ulterior.estimate.samples import Expansion
from ulterior.routes.engine.graph import DivergenceError
from ulterior.routes.engine.journeys import MEND_A_FREE_LOOP, NONE, Journeys, worst_loop
from ulterior.routes.features import FeatureMatrices, RouteFeatures
from ulterior.routes.network import Network
from ulterior.routes.travel import Loading, Travel
from ulterior.routes.trips import Ends, Trips

# Steps for differences, as a change in a typical trip's reward. A central difference is then right
# to about eight figures, and a one-sided one to five.
_CENTRAL_STEP, ONE_SIDED_STEP = 1e-4, 1e-5
_STEP_TO_EXPAND = 2e-3  # Third differences lose three times as many figures to rounding.
_ROUNDING = 1e-13

_COSTS_TO_TRY = 0.25 * 2 ** np.arange(7)
_SHARES_OF_TOLL = (0, 1 / 8, *(1 - 0.5 ** np.arange(1, 9)))
_SMALLEST_TOLL, _MOST_ROUNDS, _STEPS_IN_A_ROUND = 1e-5, 60, 3
_MARGIN, _LARGEST_TOLL = 1.25, 1e6

COST_OF_A_LOOP = "Most maps have such short loops: the feature 'constant' gives each a cost."


@dataclass(frozen=True, eq=False)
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

    @classmethod
    def of(
        cls,
        trips: Trips,
        features: RouteFeatures,
        ends: Ends,
        conditioning: Conditioning = AS_GIVEN,
    ) -> Self:
        """Return the likelihood of `trips` on their network, in the conditioned features."""
        require_allowed(trips, ends)
        matrices = features.matrices(trips.network)
        if conditioning.changes:
            matrices = conditioned(matrices, trips.network, conditioning)
        places = trips.origins(ends.origin), trips.destinations(ends.destination)
        journeys = Journeys(trips.network, matrices, ends, *places)
        earned = ends.features_of(trips, matrices)
        return cls(journeys, journeys.design, earned, trips.weights, too_many_for_matrix(features))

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

    def at(self, weights: Floats) -> Point | None:
        try:
            found = self._observe(weights, self.counts)
        except DivergenceError:
            return None
        return self._point(weights, found) if np.isfinite(found.values).all() else None

    def _point(self, weights: Floats, found: Loading) -> Point:
        values, flows, totals = found
        trip_means: list[Floats] = []  # Left by a covariance, whose differences give them too.
        covariance = partial(self._covariance, weights, found, trip_means)
        return Point(
            weights,
            float(np.sum(self.counts * (self.earned @ weights - values))),
            self._observed - totals,
            curvature=partial(self._diagonal, flows) if self.diagonal else covariance,
            information=partial(covariance, central=True),
            scores=partial(self._scores, weights, flows, trip_means),
            curvature_cost=0.1 if self.diagonal else float(len(weights)),
        )

    def expected(self, weights: Floats) -> Floats:
        """Return each feature's expected total."""
        return self._observe(weights, self.counts).totals

    def spreads(self, weights: Floats) -> Floats:
        """Return about how much each feature varies among a trip's routes."""
        return self._scales(self._observe(weights, self.counts).flows)

    def expanded(self, weights: Floats, spreads: Floats) -> Expansion | None:
        """Return each trip's log-probability and its derivatives, from differences of values."""
        steps = _STEP_TO_EXPAND / spreads
        moves, bends = np.diag(steps), np.empty((len(self.counts), len(steps), len(steps)))
        try:
            here = self._values(weights)
            up, down, far = (
                np.array([self._values(weights + move) - here for move in times * moves])
                for times in (1, -1, -2)
            )
            for i, j in zip(*np.tril_indices(len(steps), -1), strict=True):
                both = self._values(weights - moves[i] - moves[j]) - here
                bends[:, i, j] = bends[:, j, i] = both - down[i] - down[j]
        except DivergenceError:
            return None
        np.einsum("nii->in", bends)[:] = up + down
        thirds = (up + 3 * down - far).T
        return Expansion(
            weights,
            self.earned @ weights - here,
            self.earned.toarray() - ((up - down).T / 2 - thirds / 6) / steps,
            -bends / np.outer(steps, steps),
            -thirds / steps**3,
        )

    def unit_costs(self) -> Floats:
        """Return weights that make each feature cost about 1 where it occurs; 0 if it may pay."""
        journeys, design = self.journeys, self.design
        useful = journeys.graph.arcs_between(journeys.starts, journeys.goals).astype(np.float64)
        total, size, count = useful @ design, useful @ abs(design), useful @ (design != 0)
        one_sign = np.abs(total) > 0.5 * size
        return np.where(one_sign, -count / np.where(one_sign, total, 1), 0.0)

    def about_to_diverge(self, weights: Floats) -> UnboundedError:
        return UnboundedError(
            "The best weights lie where the sum over routes is about to diverge: going round "
            f"{worst_loop(self.journeys, self.rewards(weights))[0]} costs next to nothing. "
            f"{COST_OF_A_LOOP} {MEND_A_FREE_LOOP}"
        )

    def _values(self, weights: Floats) -> Floats:
        return self._observe(weights, None).values

    def _observe(self, weights: Floats, counts: Floats | None) -> Loading:
        return Travel(self.journeys, self.design, self.base).observed(weights, counts, None)

    def _diagonal(self, flows: Floats) -> Curvature:
        """Return the curvature as if each arc's count were Poisson."""
        return Curvature(np.abs(flows) @ self._squares, np.zeros(self.design.shape[1]))

    def _scores(self, weights: Floats, flows: Floats, trip_means: list[Floats]) -> Scores:
        if not trip_means:
            steps = _CENTRAL_STEP / self._scales(flows)
            trip_means.append(self._differences(self._values, weights, steps, None))
        return Scores(self.earned.toarray() - trip_means[0], "trip", self.counts)

    def _covariance(
        self,
        weights: Floats,
        found: Loading,
        trip_means: list[Floats],
        central: bool = False,
    ) -> Curvature:
        """Return the covariance of the features, which is the derivative of their mean.

        Means are differenced, not gradients, so that a feature that has all but vanished keeps
        its precision.
        """

        def joined(at: Loading) -> Floats:
            return np.append(at.totals, at.values)

        steps = (_CENTRAL_STEP if central else ONE_SIDED_STEP) / self._scales(found.flows)
        here, load = None if central else joined(found), partial(self._observe, counts=self.counts)
        both = self._differences(lambda at: joined(load(at)), weights, steps, here)
        matrix, trip_means[:] = both[: len(weights)], [both[len(weights) :]]
        return without_noise(matrix, self._noise(found.flows) / steps)

    def _noise(self, flows: Floats) -> Floats:
        """Return how much of each feature's total may be rounding."""
        return np.asarray(_ROUNDING * (np.abs(flows) @ self._sizes))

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
            raise self.about_to_diverge(at)

        return np.column_stack([column(index) for index in range(len(at))])

    def _scales(self, flows: Floats) -> Floats:
        """Return about how much each feature varies among routes, or on one arc if that is more."""
        squares, sizes = np.abs(flows) @ self._squares, np.abs(flows) @ self._sizes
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


def require_allowed(trips: Trips, ends: Ends) -> None:
    if (forbidden := ends.forbids(trips)).any():
        raise InputError(
            f"Trip {trips.ids[forbidden.argmax()].item()!r} passes its destination before it "
            f"ends ({forbidden.sum():,} in all do), which first arrival forbids. Drop that "
            "option, or those trips."
        )


def too_many_for_matrix(features: RouteFeatures) -> bool:
    return features.offsets is not None or len(features.terms) > MOST_WEIGHTS_FOR_MATRIX


def design_of(matrices: FeatureMatrices, network: Network, entering: bool) -> Design:
    """Return the features of each turn with its link; and if trips are `entering`, of each link.

    A reward for entering the network changes no choice.
    """
    if matrices.turns is None:
        return Design(matrices.links)
    turns = matrices.turns + matrices.links[network.turns[1]]
    if not entering:
        return Design(turns)
    enters = np.repeat([1.0, 0.0], [matrices.links.shape[0], turns.shape[0]])
    return Design(sparse.vstack([matrices.links, turns], "csr"), enters)


def conditioned(
    given: FeatureMatrices, network: Network, conditioning: Conditioning
) -> FeatureMatrices:
    """Return the features in which the weights are sought."""
    links = conditioning.features(given.links, np.ones(given.links.shape[0]))
    if given.turns is None:
        return FeatureMatrices(links, None)
    whole = conditioning.features(design_of(given, network, entering=False).matrix)
    return given._replace(links=links, turns=whole - links[network.turns[1]])


def without_noise(matrix: Floats, noise: Floats) -> Curvature:
    """Return a Jacobian as a curvature, with none along directions where it is only rounding."""
    matrix, units = (matrix + matrix.T) / 2, np.sqrt(np.where(noise > 0, noise, 1))
    values, vectors = np.linalg.eigh(matrix / units / units[:, None])
    faint = vectors[:, np.abs(values) < 1] * units[:, None]
    return Curvature(matrix - (faint * values[np.abs(values) < 1]) @ faint.T, noise)


def positive(curvature: Curvature) -> Curvature:
    """Return it with the sign changed along any direction in which it bends the wrong way."""
    units = np.sqrt(np.where(curvature.diagonal != 0, np.abs(curvature.diagonal), 1))
    values, vectors = np.linalg.eigh(curvature.matrix / units / units[:, None])
    wrong = vectors[:, values < 0] * units[:, None]
    return curvature._replace(matrix=curvature.matrix - 2 * (wrong * values[values < 0]) @ wrong.T)


def feasible_start(likelihood: RouteLikelihood, held: Floats, free: Bools) -> Floats:
    """Return `held` with its `free` weights set so that the likelihood is finite.

    The sum over routes converges when every cycle costs enough, which is seldom so at zero. Usually
    it is enough to make every feature a cost. Failing that, a toll on each link makes any weights
    feasible, and is then lowered to zero while the weights follow.
    """
    report("Finding starting weights")
    costs = likelihood.unit_costs()
    for cost in _COSTS_TO_TRY:
        if likelihood.log_probabilities(np.where(free, cost * costs, held)) is not None:
            # Just inside the edge, routes circle for ever and Newton's steps are tiny.
            safer = np.where(free, _MARGIN * cost * costs, held)
            if likelihood.log_probabilities(safer) is not None:
                return safer
    return _lower_toll(likelihood, np.where(free, costs, held), free)


def _lower_toll(likelihood: RouteLikelihood, weights: Floats, free: Bools) -> Floats:
    def converges(toll: float) -> bool:
        tolled = likelihood.restricted(free, weights, toll)
        return tolled.log_probabilities(weights[free]) is not None

    # At this toll, the weights of the arcs that leave any state add up to less than 1.
    most_choices = np.diff(likelihood.journeys.graph.arc_start).max()
    toll = max(likelihood.rewards(weights).max(), 0) + np.log(most_choices) + 1
    while not converges(toll) and toll < _LARGEST_TOLL:  # Other travellers may earn more.
        toll *= 4
    for _ in range(_MOST_ROUNDS):
        tolled = likelihood.restricted(free, weights, toll)
        if free.any() and (top := maximise(tolled, weights[free], _STEPS_IN_A_ROUND)):
            weights[free] = top.point.weights
        lower = next((toll * share for share in _SHARES_OF_TOLL if converges(toll * share)), toll)
        if lower == 0:
            return weights
        if lower == toll or lower < _SMALLEST_TOLL:
            break
        toll = lower
    loop = worst_loop(likelihood.journeys, likelihood.rewards(weights))[0]
    raise UnboundedError(
        f"No weights make the sum over routes converge: going round {loop} costs too little, as on "
        f"a cycle of zero length. {MEND_A_FREE_LOOP} If real trips go round it, add the feature "
        f"'constant'{'' if free.all() else ', or fix fewer weights'}."
    )
