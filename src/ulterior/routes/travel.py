"""Journeys under a model: at any weights, their values, their flows and their routes' chances."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from ulterior.core.types import Bools, Floats, Ints, Sparse
from ulterior.routes.engine.journeys import Journeys
from ulterior.routes.trips import Trips


class Loading(NamedTuple):
    """Each journey's value; and the derivatives of Σ counts × values.

    Attributes:
        flows: Those in the arcs' rewards, which are the arcs' expected flows.
        totals: Those in the weights, which are the features' expected totals.
    """

    values: Floats
    flows: Floats
    totals: Floats


class Part(NamedTuple):
    """Some journeys, on which a route has the chance exp(its `rewards` − their `log_totals`)."""

    which: Ints
    journeys: Journeys
    rewards: Floats
    log_totals: Floats


class Travel:
    """Journeys that all have the same rewards. An `extra` is a further reward on each arc.

    `varied.travel` has the kinds whose rewards differ, and the nested model.

    Attributes:
        design: Each arc's features.
        base: A reward on each arc that no weight multiplies: −inf where it is closed.
    """

    is_uniform = True

    def __init__(self, journeys: Journeys, design: Sparse, base: Floats | float = 0.0) -> None:
        self.journeys, self.design, self.base = journeys, design, base

    def rewards(self, weights: Floats, extra: Floats | float = 0.0) -> Floats:
        return np.asarray(self.design @ weights + (self.base + extra))

    def values(self, weights: Floats, extra: Floats | float = 0.0) -> Floats:
        """Return each journey's logsum, which is −inf if it has no route."""
        return self.journeys.values(self.rewards(weights, extra))

    def load(self, weights: Floats, counts: Floats, extra: Floats | float = 0.0) -> Loading:
        values, flows = self.journeys.flows(self.rewards(weights, extra), counts)
        return Loading(values, flows, flows @ self.design)

    def parts(self, weights: Floats) -> Iterator[Part]:
        journeys, rewards = self.journeys, self.rewards(weights)
        yield Part(np.arange(len(journeys.starts)), journeys, rewards, journeys.values(rewards))

    def forbids(self, trips: Trips) -> Bools:
        """Return which trips, one for each journey, take a route that is not on offer."""
        return self.journeys.ends.forbids(trips)

    def follow(self, trips: Trips) -> tuple[Sparse, Any]:
        """Return the features that each journey's trip earns, and the `walks` for `observed`."""
        return self.journeys.ends.features_of(trips, self.journeys.features), None

    def observed(
        self, weights: Floats, counts: Floats | None, walks: Any, extra: Floats | float = 0.0
    ) -> Loading:
        """Like `load`, for trips: a value is the reward of the route less its log-probability."""
        if counts is not None and not self.journeys.stays.any():
            return self.load(weights, counts, extra)
        values, factors = self.journeys.of_trips(self.values(weights, extra))
        if counts is None:
            return Loading(values, np.zeros(0), np.zeros(0))
        return self.load(weights, counts * factors, extra)._replace(values=values)
