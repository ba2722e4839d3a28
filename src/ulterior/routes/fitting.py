"""Fits the reward behind observed trips: MaxEnt IRL, or the recursive logit model."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np

from ulterior.core import text
from ulterior.core.archive import Saveable
from ulterior.core.arrays import sums_by
from ulterior.core.errors import InputError, check_choice, check_count, check_positive, counted
from ulterior.core.progress import report
from ulterior.core.types import Floats
from ulterior.estimate.estimation import MAX_ITERATIONS, estimate, hold
from ulterior.estimate.inference import ERROR_KINDS, ErrorKind, Scores
from ulterior.estimate.objective import Objective
from ulterior.estimate.results import Estimate, Fit
from ulterior.routes.features import Offsets, RouteFeatures
from ulterior.routes.journeys import Ends
from ulterior.routes.likelihood import RouteLikelihood
from ulterior.routes.model import RouteModel
from ulterior.routes.network import Network, Place
from ulterior.routes.results import Demand
from ulterior.routes.start import feasible_start
from ulterior.routes.trips import Trips

_PENALTIES_TO_TRY = 64 * 0.25 ** np.arange(7)
_ONE_HELD_OUT_IN = 5


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class RouteFit(Fit):
    """Fitted weights of route features.

    Attributes:
        model: Predicts routes and flows. It holds the network, the features and any offsets.
        trips: The trips that were fitted, and how they were read.
        specification: What was fitted, and how.
    """

    model: RouteModel
    trips: Trips
    specification: "Specification"

    @property
    def network(self) -> Network:
        return self.model.network

    @property
    def demand(self) -> Demand:
        """The fitted trips' ends and weights, for `model.flows`."""
        ends, trips = self.model.ends, self.trips
        origins = self.network.labels(ends.origin).values[trips.origins(ends.origin)]
        goals = self.network.labels(ends.destination).values[trips.destinations(ends.destination)]
        return Demand((ends.origin, ends.destination), origins, goals, trips.weights)

    def refit(self, trips: Trips | None = None, **changes: Any) -> "RouteFit":
        """Fit again from these weights: to other trips, or with `changes` to the specification.

        Example: `fit.refit(fit.trips.weighted(counts), errors="none")`.
        """
        trips = self.trips if trips is None else self.model.own(trips)
        specification = replace(self.specification, **changes)
        alike = specification.features == self.model.features
        return specification.fit(trips, self.model.weights if alike else None)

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
            facts["Offsets"] = (
                f"{count}, with a penalty of {text.number(self.specification.penalty)}"
            )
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
        more: dict[str, Any] = {"n_trips": len(self.trips), "n_dropped": self.trips.n_dropped}
        if self.model.features.offsets:
            more["penalty"] = self.specification.penalty
        return super().as_json() | more


def fit(
    trips: Trips,
    features: str | Sequence[str],
    *,
    origin: Place | None = None,
    destination: Place | None = None,
    first_arrival: bool = False,
    offsets: Offsets | None = None,
    penalty: float | Literal["auto"] = 1.0,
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
        penalty: "auto" takes the one that best predicts every fifth trip from the others.
        fixed: Weights to hold at given values, by name.
        l2: A like penalty on the named features' weights.
        errors: "hessian", "robust" (by trip), "outer-product" or "none".
    """
    recipe = RouteFeatures.of(trips.network, features, offsets)
    ends = Ends(origin or trips.given_as, destination or trips.given_as, first_arrival)
    given = 1.0 if penalty == "auto" else penalty
    held = dict(fixed or {})
    specification = Specification(recipe, ends, held, l2, given, errors, max_iterations)
    if penalty == "auto" and offsets is not None:
        return _with_best_penalty(specification, trips).refit(trips)
    return specification.fit(trips)


@dataclass(frozen=True)
class Specification(Saveable):
    """Everything that defines a fit but its trips; see `fit` for the fields.

    `fit` is `likelihood`, `start`, `estimate` and `result` in turn. They are apart so that another
    objective, such as a sum of likelihoods over shards of trips, can take the same steps.
    """

    features: RouteFeatures
    ends: Ends
    fixed: Mapping[str, float] = field(default_factory=dict)
    l2: float = 0.0
    penalty: float = 1.0
    errors: ErrorKind = "hessian"
    max_iterations: int = MAX_ITERATIONS

    def __post_init__(self) -> None:
        check_positive("l2", self.l2, or_zero=True)
        check_positive("penalty", self.penalty)
        check_choice("errors", self.errors, ERROR_KINDS)
        check_count("max_iterations", self.max_iterations)
        hold(np.zeros(len(self.features.names)), self.features.names, self.fixed)

    def fit(self, trips: Trips, guess: Floats | None = None) -> RouteFit:
        """Fit `trips`, starting from `guess` (weights, then any offsets) if that is feasible."""
        if not trips.weights.any():
            raise InputError("Every trip has a weight of zero.")
        likelihood = self.likelihood(trips)
        found = self.estimate(likelihood, self.start(likelihood, guess), likelihood.scores)
        return self.result(found, trips)

    def likelihood(self, trips: Trips) -> RouteLikelihood:
        return RouteLikelihood.of(trips, self.features, self.ends)

    def start(self, likelihood: RouteLikelihood, guess: Floats | None = None) -> Floats:
        """Return feasible weights. Offsets start at zero, from the best fit without them."""
        names, start = self.features.names, np.zeros(likelihood.design.shape[1])
        if guess is not None:
            guess = hold(guess, names + ("",) * (len(start) - len(names)), self.fixed)[0]
            if likelihood.log_probabilities(guess) is not None:
                return guess
        held, free = hold(np.zeros(len(names)), names, self.fixed)
        if len(start) == len(names):
            return feasible_start(likelihood, held, free)
        named = likelihood.restricted(np.arange(len(start)) < len(names), start)
        first = feasible_start(named, held, free)
        best = estimate(named, names, first, fixed=self.fixed, l2=self.l2, errors="none")
        start[: len(names)] = best.weights
        return start

    def estimate(
        self, objective: Objective, start: Floats, scores: Callable[[Floats], Scores] | None = None
    ) -> Estimate:
        """Maximise `objective` from a feasible `start`. Offsets have empty names."""
        names = self.features.names
        n_offsets = len(start) - len(names)
        return estimate(
            objective,
            names + ("",) * n_offsets,
            start,
            fixed=self.fixed,
            l2=np.repeat([self.l2, self.penalty], [len(names), n_offsets]),
            errors="none" if n_offsets else self.errors,
            scores=scores,
            max_iterations=self.max_iterations,
        )

    def result(self, found: Estimate, trips: Trips) -> RouteFit:
        """Return the fit for what `estimate` found on `trips`."""
        place = self.ends.destination
        n_places = len(trips.network.labels(place))
        model = RouteModel(
            network=trips.network,
            features=self.features,
            weights=found.weights,
            ends=self.ends,
            undetermined=found.unidentified + found.unbounded,
            destination_counts=sums_by(trips.destinations(place), trips.weights, n_places),
        )
        return RouteFit(
            **vars(_without_offsets(found, len(self.features.names))),
            log_likelihood=found.objective,
            n_observations=float(trips.weights.sum()),
            model=model,
            trips=trips,
            specification=self,
        )


def _with_best_penalty(specification: Specification, trips: Trips) -> RouteFit:
    """Lower the penalty until held-out trips are predicted worse; return the best fit so far."""
    is_held_out = np.arange(len(trips)) % _ONE_HELD_OUT_IN == _ONE_HELD_OUT_IN - 1
    if not is_held_out.any():
        raise InputError(f"Choosing a penalty needs {_ONE_HELD_OUT_IN} trips or more; give one.")
    rest, held_out = trips.select(~is_held_out), trips.select(is_held_out)
    best, best_score = None, -np.inf
    for penalty in _PENALTIES_TO_TRY.tolist():
        report("Choosing the penalty", f"trying {penalty:g}")
        guess = None if best is None else best.model.weights
        tried = replace(specification, penalty=penalty).fit(rest, guess)
        score = float(held_out.weights @ tried.model.log_probabilities(held_out))
        if best is not None and not score > best_score:
            break
        best, best_score = tried, score
    assert best is not None
    return best


def _without_offsets(found: Estimate, n_named: int) -> Estimate:
    by_weight = ("names", "weights", "is_fixed", "is_unidentified", "is_unbounded", "l2")
    return replace(found, **{name: getattr(found, name)[:n_named] for name in by_weight})
