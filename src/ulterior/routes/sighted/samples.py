"""Sightings as analyses see them, and the routes that best explain them."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from ulterior.core.arrays import members, offsets_of, positions_in, segment_of, sums_by
from ulterior.core.types import Bools, Floats, Ints
from ulterior.estimate.objective import Point
from ulterior.estimate.samples import Predictions, Sample
from ulterior.model.labels import LabelColumn
from ulterior.routes.engine.search import best_paths
from ulterior.routes.sighted.likelihood import Posterior, SightedLikelihood
from ulterior.routes.trips import TripRecords

_NO_WEIGHTS = np.zeros(0)


@dataclass(frozen=True, eq=False, kw_only=True)
class SightedSample(Sample):
    """Trips that were `seen` here and there. The observer's parameters stay as they were fitted.

    Attributes:
        likelihood: In the features as they were given, of which `fitted` are the weights.
    """

    observation = "trip"
    seen: TripRecords
    likelihood: SightedLikelihood
    fitted: Floats

    def objective(self, weights: Floats | None = None) -> SightedLikelihood:
        return replace(self._whole, counts=self.weights if weights is None else weights)

    def log_probabilities(self, at: Floats) -> Floats | None:
        return self._whole.log_probabilities(at)

    def gradients(self, at: Floats, weights: Floats) -> Floats:
        return self.units.totals(weights[:, None] * self._whole.gradients(at))

    def gradients_beside(self, point: Point, weights: Floats) -> Floats:
        assert point.scores is not None  # They come from the same differences as its curvature.
        return self.units.totals(weights[:, None] * point.scores().rows)

    def repeated(self, counts: Floats) -> TripRecords:
        kind: Any = "sampling" if self.units.sampled else "frequency"
        return self.seen.weighted(self.units.weights_for(counts), kind)

    def column(self, name: str) -> LabelColumn:
        return self.seen.groups(name)

    def marks(self) -> Ints:
        return self.likelihood.trellis.trip_start

    def posterior(self, weights: Floats, counts: Floats | None = None) -> Posterior:
        """Return what the sightings say, at these weights of the features as they were given."""
        counts = self.weights if counts is None else counts
        return replace(self.likelihood, counts=counts).posterior(weights)

    def rivals(self, seen: Any, training: Floats, wanted: Floats) -> list[Predictions]:
        """Sightings are no choices from menus, so each rival is summed over routes as the fit is.

        Cloning takes each turn, or stops, as often as the trips `seen` are thought to have. Both
        it and chance are told where the trip ends.
        """
        found, graph = seen.posterior(seen.fitted, training), self.likelihood.journeys.graph
        theirs, n_links = seen.likelihood.journeys.graph, len(self.seen.network.links)
        visits = found.starts + sums_by(theirs.heads, found.flows, theirs.n_states)
        chance = 1 / (np.diff(graph.arc_start) + 1)[graph.tails]
        turns = slice(graph.arc_start[n_links])  # Any other arcs leave the first nodes.
        shares = chance.copy()
        shares[turns] = (found.flows[turns] + chance[turns]) / (visits[graph.tails[turns]] + 1)
        rivals = (self.likelihood.with_rewards(np.log(each)) for each in (shares, chance))
        return [predictions(rival, _NO_WEIGHTS) for rival in rivals]

    @cached_property
    def _whole(self) -> SightedLikelihood:
        return self.likelihood.conditioned(self.conditioning)


def predictions(likelihood: SightedLikelihood, weights: Floats) -> Predictions:
    """A guess counts as right if it passes every sighting."""
    logs, _, is_passed = beside_likeliest(likelihood, weights)
    return Predictions(logs, np.logical_and.reduceat(is_passed, likelihood.trellis.trip_start[:-1]))


def beside_likeliest(likelihood: SightedLikelihood, weights: Floats) -> tuple[Floats, Ints, Bools]:
    """Return each trip's log-likelihood; and for each sighting, its likeliest option and whether
    the most likely route between the trip's ends passes any of its options."""
    trellis, whole = likelihood.trellis, likelihood.journeys
    logs, ends, options = likelihood.likeliest(weights)
    journeys = whole.between(whole.starts[ends], whole.goals[ends])
    paths, n = best_paths(journeys, likelihood.rewards(weights), 1), np.int64(whole.graph.n_states)
    passed = paths.journeys[segment_of(paths.start)] * n + whole.graph.heads[paths.arcs]
    passed = np.sort(np.append(passed, np.arange(len(ends)) * n + journeys.starts))
    trip = segment_of(trellis.option_start[trellis.trip_start])
    is_on = positions_in(passed, trip * n + trellis.states % n) >= 0
    return logs, options, np.logical_or.reduceat(is_on, trellis.option_start[:-1])


def filled_in(likelihood: SightedLikelihood, weights: Floats) -> tuple[Ints, Ints]:
    """Return where each trip's links start, and the links: through each sighting's likeliest
    option, by the likeliest way of going unseen from one to the next. There must be one pace."""
    trellis, whole = likelihood.trellis, likelihood.journeys
    states, n_links = trellis.states[likelihood.likeliest(weights)[2]], len(whole.network.links)
    before, is_first = np.roll(states, 1), np.isin(np.arange(len(states)), trellis.trip_start)
    is_link, n = states < n_links, np.int64(whole.graph.n_states)
    is_next = (before < n_links) & whole.network.can_turn(before % n_links, states % n_links)
    holes = np.flatnonzero(~is_first & ~is_next & (before != states))
    # A sighting adds a stretch of `links`: itself alone, nothing, or the path that leads to it.
    start = offsets_of(is_link & (is_first | (before != states)))
    links, stretch = states[np.diff(start) > 0], np.arange(len(states))
    if len(holes):
        keys, which = np.unique(before[holes] * n + states[holes], return_inverse=True)
        paths = best_paths(whole.between(*np.divmod(keys, n)), likelihood.unseen(weights)[0], 1)
        found = positions_in(paths.journeys, which)
        stretch[holes[found >= 0]] = len(states) + found[found >= 0]
        start = np.append(start[:-1], start[-1] + paths.start)
        links = np.append(links, whole.arc_links[paths.arcs])
    start, steps = members(start, stretch)
    return start[trellis.trip_start], links[steps].astype(np.int32)
