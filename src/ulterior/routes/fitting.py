"""Fits the reward behind observed trips: MaxEnt IRL, or the recursive logit model."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal

import numpy as np

from ulterior.core.archive import Saveable
from ulterior.core.checks import check_choice, check_count, check_positive
from ulterior.core.errors import InputError
from ulterior.core.files import FilePath
from ulterior.core.parts import RayAddress
from ulterior.core.progress import report
from ulterior.core.text import counted, number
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
from ulterior.routes.shards import StoredTrips, Tally, sharded
from ulterior.routes.start import feasible_start
from ulterior.routes.trips import Trips

_PENALTIES_TO_TRY = 64 * 0.25 ** np.arange(7)
_ONE_HELD_OUT_IN = 5


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class RouteFit(Fit):
    """Fitted weights of route features.

    Attributes:
        model: Predicts routes and flows. It holds the network, the features and any offsets.
        specification: What was fitted, and how.
        kept_trips: The fitted trips, unless workers read them for themselves.
        n_dropped: How many broken trips were left out.
        reading: The options with which the trips were read.
    """

    model: RouteModel
    specification: "Specification"
    kept_trips: Trips | None
    n_trips: int
    n_dropped: int
    reading: dict[str, Any]

    @property
    def trips(self) -> Trips:
        """The trips that were fitted."""
        if self.kept_trips is None:
            raise InputError(
                "This fit does not hold its trips, as workers read them for themselves. Give trips "
                "or a demand of your own; or fit a sample of the trips, read by read_trips."
            )
        return self.kept_trips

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

    def likelihood_fault(self) -> str | None:
        if self.model.features.offsets:
            return "it has penalised offsets"
        return super().likelihood_fault()

    def title(self) -> str:
        return "Route choice by maximum entropy (recursive logit)"

    def facts(self) -> dict[str, str]:
        ends = self.model.ends
        dropped = f", after dropping {self.n_dropped:,} broken" * (self.n_dropped > 0)
        facts = {
            "Network": counted(len(self.network.links), "link"),
            "Trips": f"{self.n_trips:,}{dropped}",
            "Each trip": f"from a {ends.origin} to a {ends.destination}"
            + ", ending on first arrival" * ends.first_arrival,
        }
        if kind := self.model.features.offsets:
            count = counted(len(self.model.weights) - len(self.names), kind)
            facts["Offsets"] = f"{count}, with a penalty of {number(self.specification.penalty)}"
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
        more: dict[str, Any] = {"n_trips": self.n_trips, "n_dropped": self.n_dropped}
        if self.model.features.offsets:
            more["penalty"] = self.specification.penalty
        return super().as_json() | more


def fit(
    trips: Trips | StoredTrips,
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
    checkpoint: FilePath | None = None,
    ray: RayAddress = None,
) -> RouteFit:
    """Return the weights under which `trips` are most likely.

    A route's probability, given its ends, is proportional to exp(weights · its features). Every
    route on the trips' network counts, with loops, and the sum over them is exact.

    Args:
        trips: From `io.read_trips`; or from `io.open_trips`, for each worker to read its own.
        features: Attributes of links or turns; `constant`, `u_turn`, `left_turn`, `right_turn`;
            "name=category"; or products of these, as "length*surface".
        origin, destination: "link" or "node"; see `Ends`. By default, what the trips were given as.
        first_arrival: Whether a trip must end the first time that it reaches its destination.
        offsets: Also fit a reward for each "link" or each "turn", less ½ `penalty` × its square.
        penalty: "auto" takes the one that best predicts every fifth trip from the others.
        fixed: Weights to hold at given values, by name.
        l2: A like penalty on the named features' weights.
        errors: "hessian", "robust" (by trip), "outer-product" or "none".
        checkpoint: A file that is written after each step. If it exists, the fit goes on from it.
        ray: The address of a Ray cluster, whose machines then share the trips.
    """
    recipe = RouteFeatures.of(trips.network, features, offsets)
    ends = Ends(origin or trips.given_as, destination or trips.given_as, first_arrival)
    given = 1.0 if penalty == "auto" else penalty
    held = dict(fixed or {})
    specification = Specification(recipe, ends, held, l2, given, errors, max_iterations)
    if penalty == "auto" and offsets is not None:
        best = _with_best_penalty(specification, trips, ray)
        return best.specification.fit(trips, best.model.weights, checkpoint=checkpoint, ray=ray)
    return specification.fit(trips, checkpoint=checkpoint, ray=ray)


@dataclass(frozen=True)
class Specification(Saveable):
    """Everything that defines a fit but its trips; see `fit` for the fields."""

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

    def fit(
        self,
        trips: Trips | StoredTrips,
        guess: Floats | None = None,
        *,
        checkpoint: FilePath | None = None,
        ray: RayAddress = None,
    ) -> RouteFit:
        """Fit `trips`, starting from `guess` (weights, then any offsets) if that is feasible."""
        with sharded(trips, self.features, self.ends, ray) as likelihood:
            start = likelihood.start(partial(self.start, guess=guess))
            found = self.estimate(likelihood, start, likelihood.scores, checkpoint)
        return self.result(found, trips, likelihood.tally)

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
        self,
        objective: Objective,
        start: Floats,
        scores: Callable[[Floats], Scores] | None = None,
        checkpoint: FilePath | None = None,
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
            checkpoint=checkpoint,
        )

    def result(self, found: Estimate, trips: Trips | StoredTrips, tally: Tally) -> RouteFit:
        """Return the fit for what `estimate` found on `trips`."""
        model = RouteModel(
            network=trips.network,
            features=self.features,
            weights=found.weights,
            ends=self.ends,
            undetermined=found.undetermined,
            destination_counts=tally.destination_counts,
        )
        return RouteFit(
            **vars(_without_offsets(found, len(self.features.names))),
            log_likelihood=found.objective,
            n_observations=float(tally.destination_counts.sum()),
            model=model,
            specification=self,
            kept_trips=trips if isinstance(trips, Trips) else None,
            n_trips=tally.n_trips,
            n_dropped=tally.n_dropped,
            reading=trips.reading,
        )


def _with_best_penalty(
    specification: Specification, trips: Trips | StoredTrips, ray: RayAddress
) -> RouteFit:
    """Lower the penalty until held-out trips are predicted worse; return the best fit so far."""
    if not isinstance(trips, Trips):
        raise InputError("Choose the penalty on a sample that read_trips can hold, and give it.")
    is_held_out = np.arange(len(trips)) % _ONE_HELD_OUT_IN == _ONE_HELD_OUT_IN - 1
    if not is_held_out.any():
        raise InputError(f"Choosing a penalty needs {_ONE_HELD_OUT_IN} trips or more; give one.")
    rest, held_out = trips.select(~is_held_out), trips.select(is_held_out)
    best, best_score = None, -np.inf
    for penalty in _PENALTIES_TO_TRY.tolist():
        report("Choosing the penalty", f"trying {penalty:g}")
        guess = None if best is None else best.model.weights
        tried = replace(specification, penalty=penalty).fit(rest, guess, ray=ray)
        score = float(held_out.weights @ tried.model.log_probabilities(held_out))
        if best is not None and not score > best_score:
            break
        best, best_score = tried, score
    assert best is not None
    return best


def _without_offsets(found: Estimate, n_named: int) -> Estimate:
    by_weight = ("names", "weights", "is_fixed", "is_unidentified", "is_unbounded", "l2")
    return replace(found, **{name: getattr(found, name)[:n_named] for name in by_weight})
