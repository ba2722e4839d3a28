"""Fits the reward behind observed trips: MaxEnt IRL, or the recursive logit model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ulterior.core import text
from ulterior.core.errors import InputError, check_positive, counted
from ulterior.core.types import Floats
from ulterior.estimate.estimation import MAX_ITERATIONS, estimate, hold
from ulterior.estimate.inference import ErrorKind
from ulterior.estimate.results import Estimate, Fit
from ulterior.routes.features import Offsets, RouteFeatures
from ulterior.routes.journeys import Ends
from ulterior.routes.likelihood import RouteLikelihood
from ulterior.routes.model import RouteModel
from ulterior.routes.network import Network, Place
from ulterior.routes.start import feasible_start
from ulterior.routes.trips import Trips


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class RouteFit(Fit):
    """Fitted weights of route features.

    Attributes:
        model: Predicts routes and flows. It holds the network, the features and any offsets.
        trips: The trips that were fitted.
        penalty: The L2 penalty on the offsets.
    """

    model: RouteModel
    trips: Trips
    penalty: float

    @property
    def network(self) -> Network:
        return self.model.network

    def refit(self, trips: Trips | None = None, *, errors: ErrorKind | None = None) -> "RouteFit":
        """Fit the same model to other trips on this network, starting from these weights."""
        trips = self.trips if trips is None else self.model.own(trips)
        settings = _Settings(self.fixed, float(self.l2.max()), self.penalty, errors or self.errors)
        return _fit(trips, self.model.features, self.model.ends, settings, self.model.weights)

    def title(self) -> str:
        return "Route choice by maximum entropy (recursive logit)"

    def facts(self) -> dict[str, str]:
        ends, trips = self.model.ends, self.trips
        dropped = f", after dropping {trips.n_dropped:,} broken" * (trips.n_dropped > 0)
        facts = {
            "Network": counted(len(self.network.links), "link"),
            "Trips": f"{len(trips):,}{dropped}",
            "Each trip": f"from a {ends.origin} to a {ends.destination}"
            + ", ending on first arrival" * ends.first_arrival,
        }
        if kind := self.model.features.offsets:
            count = counted(len(self.model.weights) - len(self.names), kind)
            facts["Offsets"] = f"{count}, with a penalty of {text.number(self.penalty)}"
        return facts | super().facts()

    def caveats(self) -> list[str]:
        said = super().caveats()
        if self.model.features.offsets:
            said.append(
                "The offsets can stand in for any feature, so the weights have no standard errors. "
                "Judge this model on held-out trips."
            )
        return said + [
            f"The weights of {name} are relative to its commonest category, {level!r}."
            for name, level in self.model.features.baselines
        ]

    def as_json(self) -> dict[str, Any]:
        return super().as_json() | {"n_trips": len(self.trips), "n_dropped": self.trips.n_dropped}


def fit(
    trips: Trips,
    features: str | Sequence[str],
    *,
    origin: Place | None = None,
    destination: Place | None = None,
    first_arrival: bool = False,
    offsets: Offsets | None = None,
    penalty: float = 1.0,
    fixed: Mapping[str, float] | None = None,
    l2: float = 0.0,
    errors: ErrorKind = "hessian",
    max_iterations: int = MAX_ITERATIONS,
) -> RouteFit:
    """Return the weights under which `trips` are most likely.

    A route's probability, given its ends, is proportional to exp(weights · its features). Every
    route on the trips' network counts, with loops, and the sum over them is exact.

    Args:
        features: Attributes of links or turns; `constant`, `u_turn`, `left_turn`, `right_turn`;
            "name=category"; or products of these, as "length*surface".
        origin, destination: "link" or "node"; see `Ends`. By default, what the trips were given as.
        first_arrival: Whether a trip must end the first time that it reaches its destination.
        offsets: Also fit a reward for each "link" or each "turn", less ½ `penalty` × its square.
        fixed: Weights to hold at given values, by name.
        l2: A like penalty on the named features' weights.
        errors: "hessian", "robust" (by trip), "outer-product" or "none".
    """
    recipe = RouteFeatures.of(trips.network, features, offsets)
    ends = Ends(origin or trips.given_as, destination or trips.given_as, first_arrival)
    l2, penalty = check_positive("l2", l2, or_zero=True), check_positive("penalty", penalty)
    return _fit(trips, recipe, ends, _Settings(fixed or {}, l2, penalty, errors, max_iterations))


@dataclass(frozen=True)
class _Settings:
    fixed: Mapping[str, float]
    l2: float
    penalty: float
    errors: ErrorKind
    max_iterations: int = MAX_ITERATIONS


def _fit(
    trips: Trips,
    features: RouteFeatures,
    ends: Ends,
    settings: _Settings,
    start: Floats | None = None,
) -> RouteFit:
    if not trips.weights.any():
        raise InputError("Every trip has a weight of zero.")
    likelihood = RouteLikelihood.of(trips, features, ends)
    n_named, n_weights = len(features.names), likelihood.design.shape[1]
    if start is None or likelihood.log_probabilities(start) is None:
        start = _start(likelihood, features.names, settings)
    found = estimate(
        likelihood,
        features.names + ("",) * (n_weights - n_named),
        start,
        fixed=settings.fixed,
        l2=np.repeat([settings.l2, settings.penalty], [n_named, n_weights - n_named]),
        errors="none" if features.offsets else settings.errors,
        scores=likelihood.scores,
        max_iterations=settings.max_iterations,
    )
    n_places = len(trips.network.labels(ends.destination))
    model = RouteModel(
        network=trips.network,
        features=features,
        weights=found.weights,
        ends=ends,
        undetermined=found.unidentified + found.unbounded,
        destination_counts=np.bincount(likelihood.journeys.destinations, trips.weights, n_places),
    )
    return RouteFit(
        **vars(_without_offsets(found, n_named)),
        log_likelihood=found.objective,
        n_observations=float(trips.weights.sum()),
        model=model,
        trips=trips,
        penalty=settings.penalty,
    )


def _start(likelihood: RouteLikelihood, names: Sequence[str], settings: _Settings) -> Floats:
    """Return feasible weights. Offsets start at zero, from the best fit without them."""
    held, free = hold(np.zeros(len(names)), names, settings.fixed)
    start = np.zeros(likelihood.design.shape[1])
    if len(start) == len(names):
        return feasible_start(likelihood, held, free)
    named = likelihood.restricted(np.arange(len(start)) < len(names), start)
    first = feasible_start(named, held, free)
    best = estimate(named, names, first, fixed=settings.fixed, l2=settings.l2, errors="none")
    start[: len(names)] = best.weights
    return start


def _without_offsets(found: Estimate, n_named: int) -> Estimate:
    by_weight = ("names", "weights", "is_fixed", "is_unidentified", "is_unbounded", "l2")
    return replace(found, **{name: getattr(found, name)[:n_named] for name in by_weight})
