"""The log-likelihood of sightings: a sum over every route that could have given them.

Let a trip pass link j unseen with the chance q[j], and let U be the sum over routes Z of
`routes.equations` with each link's weight multiplied by that. The routes that are seen on the
links k₀, …, kₙ and nowhere between then have the total probability

    Π (U − I)[kᵢ₋₁, kᵢ] × e[kᵢ] / Z[k₀, kₙ],

where e is the chance of the sighting, over q. A trip may also be seen twice without leaving its
link, which adds a term to the diagonal. Any stretch of a route follows the model between its own
two ends, so nothing need be known of the trip before k₀ or after kₙ.

Where a sighting leaves its link in doubt, the links are summed over too. The ends then need a
prior, which is in proportion to Z[k₀, kₙ] to some power. At 0, trips begin in any direction, and
may have to turn round at once. At 1 they begin as if they were already on their way.
"""

from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
from scipy import sparse

from ulterior.core.arrays import first_largest, segment_of, sums_by
from ulterior.core.types import Floats, Ints
from ulterior.estimate.conditioning import Conditioning
from ulterior.estimate.objective import Curvature, Point, Scores
from ulterior.routes.engine.graph import DivergenceError, Graph
from ulterior.routes.engine.journeys import Journeys
from ulterior.routes.engine.sums import RouteSums, are_joined
from ulterior.routes.features import FeatureMatrices, RouteFeatures
from ulterior.routes.likelihood import (
    ONE_SIDED_STEP,
    RouteLikelihood,
    positive,
    too_many_for_matrix,
    without_noise,
)
from ulterior.routes.network import Place
from ulterior.routes.sighted.trellis import Trellis, Weights, end_options, forward_backward
from ulterior.routes.trips import Ends, TripRecords


class Chances(NamedTuple):
    """What an observer adds to the routes' weights; or the derivatives in their logarithms.

    Attributes:
        unseen: log q, with a row for each pace and a column for each link.
        options, stays: As in `trellis.Weights`: e, and what is added to the diagonal of U − I.
        power: That of Z in the prior of the ends.
    """

    unseen: Floats
    options: Floats
    stays: Floats
    power: float


class Observer(Protocol):
    """How routes come to be seen, given some parameters of its own.

    Attributes:
        trip_start, option_start, links: Each trip's sightings, and the links that each may be on.
        origin: "node" if a trip's first option is the node that it leaves, and no link.
        paces: For each trip, its row of `Chances.unseen`.
        end_logs: The logarithms of two factors for each of the trips' ends: in their likelihood,
            and in their prior.
        start, penalties: A first guess at the parameters, and a slight L2 penalty on each.
        by_option: Whether the chances of the options depend on the parameters.
    """

    trip_start: Ints
    option_start: Ints
    links: Ints
    origin: Place
    paces: Ints
    end_logs: tuple[Floats | float, Floats | float]
    start: Floats
    penalties: Floats
    by_option: bool

    def chances(self, parameters: Floats) -> Chances: ...

    def gradient(self, parameters: Floats, derivatives: Chances) -> Floats: ...


class Crossings:
    """The sums U − I over the routes between the pairs of a trellis, at each pace."""

    def __init__(self, graph: Graph, pairs: Ints, n_paces: int) -> None:
        self._cuts = np.searchsorted(pairs[0], np.arange(n_paces + 1) * graph.n_states)
        origins, goals = pairs % graph.n_states
        self._loops, self._n_arcs = np.flatnonzero(origins == goals), len(graph.heads)
        joined = are_joined(graph, origins, goals)  # One that is not would need extended floats.
        self._is_used = [self._at(pace, joined) for pace in range(n_paces)]
        self._sums = {
            pace: RouteSums(graph, self._at(pace, origins)[used], self._at(pace, goals)[used])
            for pace, used in enumerate(self._is_used)
            if used.any()
        }

    def logs(self, rewards: Floats) -> Floats:
        """Return each pair's, given the rewards of the arcs at each pace."""
        logs = np.full(self._cuts[-1], -np.inf)
        for pace, sums in self._sums.items():
            self._at(pace, logs)[self._is_used[pace]] = sums.log_totals(rewards[pace])
        with np.errstate(divide="ignore"):
            logs[self._loops] = np.log(np.expm1(np.maximum(logs[self._loops], 0)))
        return logs

    def flows(self, rewards: Floats, logs: Floats, counts: Floats) -> Floats:
        """Return each arc's flow at each pace, when the pairs are crossed `counts` times."""
        loops = self._loops[counts[self._loops] != 0]
        counts[loops] *= 1 + np.exp(-logs[loops])  # Some routes of U stay where they are.
        flows = np.zeros((len(self._is_used), self._n_arcs))
        for pace, sums in self._sums.items():
            flows[pace] = sums.flows(rewards[pace], self._at(pace, counts)[self._is_used[pace]])[1]
        return flows

    def _at(self, pace: int, values: Any) -> Any:
        return values[self._cuts[pace] : self._cuts[pace + 1]]


class Posterior(NamedTuple):
    """What the sightings say of the trips, at some weights.

    Attributes:
        logs: Each trip's log-likelihood.
        flows: How often each arc was taken, given the sightings; and `expected`, given the ends.
        starts: How often a trip began in each state.
        gradient: That of the log-likelihood, in the weights and then the observer's parameters.
    """

    logs: Floats
    flows: Floats
    expected: Floats
    starts: Floats
    gradient: Floats


@dataclass(frozen=True, eq=False, kw_only=True)
class SightedLikelihood(RouteLikelihood):
    """An `Objective`, which need not be concave. Its `journeys` are the trips' possible ends.

    The weights may be followed by the observer's parameters, which are otherwise those `held`.
    Nothing is known to be `earned`. `shut` is −inf for the ends that no route joins, and else 0.
    """

    observer: Observer
    trellis: Trellis
    crossings: Crossings
    shut: Floats
    held: Floats

    @classmethod
    def seen(cls, trips: TripRecords, observer: Observer, features: RouteFeatures) -> Self:
        """Return the likelihood of what the observer saw of these trips."""
        network, counts = trips.network, trips.weights
        matrices = features.matrices(network)
        if matrices.turns is None:  # A sighting is on a link, so states must be links.
            turns = sparse.csr_array((network.turns.shape[1], matrices.links.shape[1]))
            matrices = FeatureMatrices(matrices.links, turns)
        ends = end_options(observer.trip_start, observer.option_start)
        journeys = Journeys(network, matrices, Ends(observer.origin), *observer.links[ends])
        graph, states, n_paces = journeys.graph, observer.links, int(observer.paces.max()) + 1
        if observer.origin == "node":
            states = states.copy()
            states[ends[0]] = journeys.starts
        if n_paces > 1:
            sizes = np.diff(observer.option_start[observer.trip_start])
            states = states + np.repeat(observer.paces * graph.n_states, sizes)
        trellis, pairs = Trellis.of(observer.trip_start, observer.option_start, states)
        joined = are_joined(graph, journeys.starts, journeys.goals)
        if not joined.all():  # As in `Crossings`. Those journeys stay where they are instead.
            goals = np.where(joined, journeys.goals, journeys.starts)
            journeys = journeys.between(journeys.starts, goals)
        n_weights = journeys.design.shape[1]
        return cls(
            journeys,
            journeys.design,
            sparse.csr_array((len(counts), n_weights)),
            counts,
            too_many_for_matrix(features),
            observer=observer,
            trellis=trellis,
            crossings=Crossings(graph, pairs, n_paces),
            shut=np.where(joined, 0, -np.inf),
            held=observer.start,
        )

    def conditioned(self, conditioning: Conditioning) -> Self:
        enters = self.journeys.graph.tails >= len(self.journeys.network.links)
        return replace(self, design=conditioning.features(self.design, enters.astype(np.float64)))

    def with_rewards(self, rewards: Floats) -> Self:
        """Return it for any rewards of the arcs, as a function of no weights."""
        return replace(self, design=self.design[:, :0], base=rewards)

    def log_probabilities(self, weights: Floats) -> Floats | None:
        try:
            return self._logs(weights)
        except DivergenceError:
            return None

    def posterior(self, weights: Floats) -> Posterior:
        """Raises `DivergenceError` where the sums diverge."""
        rewards, tilted, parameters, chances = self._rewards(weights)
        trellis_weights, values, normalisers, prior = self._weights(rewards, tilted, chances)
        by_option = self.observer.by_option and len(weights) > self.design.shape[1]
        logs, taken = forward_backward(self.trellis, trellis_weights, self.counts, by_option)
        by_pace = self.crossings.flows(tilted, trellis_weights.pairs, taken.pairs)
        prior *= self.counts[self._trip_of_end]
        of_ends = chances.power * prior + (1 - chances.power) * taken.ends
        flows, expected = by_pace.sum(axis=0), self.journeys.flows(rewards, of_ends)[1]
        gradient = (flows - expected) @ self.design
        if len(weights) > len(gradient):
            n_links = chances.unseen.shape[1]
            entered = np.array([sums_by(self.journeys.arc_links, row, n_links) for row in by_pace])
            by_power = float((taken.ends - prior) @ values)
            slopes = Chances(entered, taken.options, taken.stays, by_power)
            gradient = np.append(gradient, self.observer.gradient(parameters, slopes))
        starts = sums_by(self.journeys.starts, taken.ends, self.journeys.graph.n_states)
        return Posterior(logs - normalisers, flows, expected, starts, gradient)

    def gradients(self, weights: Floats) -> Floats:
        """Return each trip's, in the weights alone."""
        steps = 10 * ONE_SIDED_STEP / self._scales(self.posterior(weights).flows)
        return self._differences(self._logs, weights, steps, None)

    def unseen(self, weights: Floats) -> Floats:
        """Return each arc's reward with the chance of passing unseen, at each pace."""
        return self._rewards(weights)[1]

    def shares(self, weights: Floats, by_option: bool = True) -> tuple[Floats, Weights]:
        """Return each trip's log-likelihood, and the probabilities of its ends and options."""
        rewards, tilted, _, chances = self._rewards(weights)
        trellis_weights, _, normalisers, _ = self._weights(rewards, tilted, chances)
        ones = np.ones(len(self.counts))
        logs, taken = forward_backward(self.trellis, trellis_weights, ones, by_option)
        return logs - normalisers, taken

    def likeliest(self, weights: Floats) -> tuple[Floats, Ints, Ints]:
        """Return each trip's log-likelihood and likeliest journey, and each sighting's option."""
        (logs, taken), trellis = self.shares(weights), self.trellis
        ends = first_largest(taken.ends, trellis.end_start)
        return logs, ends, first_largest(taken.options, trellis.option_start)

    def at(self, weights: Floats) -> Point | None:
        try:
            found = self.posterior(weights)
        except DivergenceError:
            return None
        if not np.isfinite(found.logs).all():
            return None
        bends = cache(partial(self._bends, weights, found))

        def scores() -> Scores:
            return Scores(bends()[1], "trip", self.counts)

        def information() -> Curvature:
            return bends()[0]

        def curvature() -> Curvature:
            return self._rough(weights, found) if self.diagonal else positive(information())

        value, cost = float(self.counts @ found.logs), 0.1 if self.diagonal else float(len(weights))
        return Point(weights, value, found.gradient, curvature, information, scores, cost)

    @cached_property
    def _trip_of_end(self) -> Ints:
        return segment_of(self.trellis.end_start)

    def _rewards(self, weights: Floats) -> tuple[Floats, Floats, Floats, Chances]:
        """Return the arcs' rewards; those with the chance of passing unseen; and their source."""
        own, parameters = np.split(weights, [self.design.shape[1]])
        parameters = parameters if len(parameters) else self.held
        rewards, chances = self.rewards(own), self.observer.chances(parameters)
        return rewards, rewards + chances.unseen[:, self.journeys.arc_links], parameters, chances

    def _weights(
        self, rewards: Floats, tilted: Floats, chances: Chances
    ) -> tuple[Weights, Floats, Floats, Floats]:
        """Return the trellis's weights, log Z of the ends, and their prior: total and shares."""
        values, start, trip = (
            self.journeys.values(rewards),
            self.trellis.end_start,
            self._trip_of_end,
        )
        (in_likelihood, in_prior), shut = self.observer.end_logs, self.shut
        prior = chances.power * values + in_prior + shut
        top = np.maximum(np.maximum.reduceat(prior, start[:-1]), np.finfo(float).min)
        prior = np.exp(prior - top[trip])
        totals = np.maximum(sums_by(trip, prior), 1)
        ends = (chances.power - 1) * values + in_likelihood + shut
        weights = Weights(self.crossings.logs(tilted), ends, chances.options, chances.stays)
        return weights, values, top + np.log(totals), prior / totals[trip]

    def _logs(self, weights: Floats) -> Floats:
        rewards, tilted, _, chances = self._rewards(weights)
        trellis_weights, _, normalisers, _ = self._weights(rewards, tilted, chances)
        return np.asarray(forward_backward(self.trellis, trellis_weights)[0] - normalisers)

    def _bends(self, weights: Floats, found: Posterior) -> tuple[Curvature, Floats]:
        """Return minus the Hessian, and each trip's gradient, from the same differences."""

        def joined(at: Posterior) -> Floats:
            return np.append(-at.gradient, at.logs)

        flows, n_more = found.flows + np.abs(found.expected), len(weights) - self.design.shape[1]
        steps = ONE_SIDED_STEP / np.append(self._scales(flows / 2), np.ones(n_more))
        both = self._differences(lambda w: joined(self.posterior(w)), weights, steps, joined(found))
        noise = np.append(self._noise(flows), np.zeros(n_more)) / steps
        matrix, rows = np.split(both, [len(weights)])
        return without_noise(matrix, noise), rows

    def _rough(self, weights: Floats, found: Posterior) -> Curvature:
        """Return a diagonal, for a model with too many weights for a matrix."""
        diagonal = self._diagonal(found.expected).matrix
        for at in range(len(diagonal), len(weights)):
            moved = self.posterior(weights + ONE_SIDED_STEP * (np.arange(len(weights)) == at))
            diagonal = np.append(
                diagonal, abs(moved.gradient[at] - found.gradient[at]) / ONE_SIDED_STEP
            )
        return Curvature(diagonal, np.zeros(len(diagonal)))
