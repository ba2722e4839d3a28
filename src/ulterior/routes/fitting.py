"""Fits the reward behind observed trips: MaxEnt IRL, or the recursive logit model."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, Literal

import numpy as np

from ulterior.core.archive.file import Saveable
from ulterior.core.checks import check_choice, check_count, check_positive
from ulterior.core.cluster.parts import RayAddress
from ulterior.core.errors import InputError
from ulterior.core.files import FilePath
from ulterior.core.progress import report
from ulterior.core.seeds import spread_order
from ulterior.core.text import counted, number
from ulterior.core.types import Bools, Floats
from ulterior.estimate.conditioning import AS_GIVEN, Conditioning
from ulterior.estimate.estimation import MAX_ITERATIONS, estimate, hold
from ulterior.estimate.inference import ERROR_KINDS, ErrorKind, Scores
from ulterior.estimate.objective import Objective
from ulterior.estimate.results import Estimate, Fit
from ulterior.routes.features import Offsets, RouteFeatures
from ulterior.routes.fingerprints import fingerprint, fingerprints_match
from ulterior.routes.likelihood import RouteLikelihood, by_move, on_entering
from ulterior.routes.model import RouteModel
from ulterior.routes.network import Network, Place
from ulterior.routes.results import Demand
from ulterior.routes.shards import StoredTrips, Tally, sharded
from ulterior.routes.start import feasible_start
from ulterior.routes.trips import Ends, Trips, reads_sampling_weights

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
        stored_fingerprint: Stands for trips that were not kept; see `has_same_trips`.
    """

    model: RouteModel
    specification: "Specification"
    kept_trips: Trips | None
    n_trips: int
    n_dropped: int
    reading: dict[str, Any]
    stored_fingerprint: Floats | None = None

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
    def sampled(self) -> bool:
        """Whether the trips have sampling weights."""
        kept = self.kept_trips
        return reads_sampling_weights(self.reading) if kept is None else kept.sampled

    @property
    def cluster(self) -> str | None:
        """The column by which errors are clustered, if not by trip."""
        return self.specification.cluster

    def has_same_trips(self, other: "RouteFit") -> bool:
        """Return whether both were fitted to the same routes, with the same weight on each."""
        if self._fingerprint is not None and other._fingerprint is not None:
            return fingerprints_match(self._fingerprint, other._fingerprint)
        # A file may hold nothing of its trips but how many went to each destination.
        ours, theirs = (np.sort(c[c > 0]) for c in (self._arrivals, other._arrivals))
        return ours.shape == theirs.shape and np.allclose(ours, theirs)

    @cached_property
    def _fingerprint(self) -> Floats | None:
        return self.stored_fingerprint if self.kept_trips is None else fingerprint(self.kept_trips)

    @property
    def _arrivals(self) -> Floats:
        return np.asarray(self.model.destination_counts)

    @property
    def demand(self) -> Demand:
        """The fitted trips' ends and weights, for `model.flows`."""
        ends, trips = self.model.ends, self.trips
        origins = self.network.labels(ends.origin).values[trips.origins(ends.origin)]
        goals = self.network.labels(ends.destination).values[trips.destinations(ends.destination)]
        return Demand((ends.origin, ends.destination), origins, goals, trips.weights)

    def refit(self, trips: Trips | None = None, **changes: Any) -> "RouteFit":
        """Fit again from these weights: to other trips, or with `changes` to the specification.

        Example: `fit.refit(fit.trips.weighted(counts, "frequency"), errors="none")`.
        """
        trips = self.trips if trips is None else self.model.own(trips)
        specification = replace(self.specification, **changes)
        alike = specification.features == self.model.features
        return specification.fit(trips, self.model.weights if alike else None)

    def likelihood_fault(self) -> str | None:
        if self.model.features.offsets:
            return "it has penalised offsets"
        return "it has sampling weights" if self.sampled else super().likelihood_fault()

    def title(self) -> str:
        return "Route choice by maximum entropy (recursive logit)"

    def facts(self) -> dict[str, str]:
        ends = self.model.ends
        dropped = f", after dropping {self.n_dropped:,} broken" * (self.n_dropped > 0)
        weighted = ", with frequency weights" * (self.n_observations != self.n_trips)
        weighted = ", with sampling weights" if self.sampled else weighted
        facts = {
            "Network": counted(len(self.network.links), "link"),
            "Trips": f"{self.n_trips:,}{weighted}{dropped}",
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
        kept = self.kept_trips
        if self.sampled and self.errors in ("hessian", "outer-product"):
            said.append("These errors are not valid with sampling weights; robust ones are.")
        elif self.sampled and (
            self.reading.get("weight") if kept is None else not kept.weight_kind
        ):
            said.append(
                "The trips' weights are taken as sampling weights. If each is a count of identical "
                "trips that were observed, the errors are smaller: give --frequency-weights "
                '(frequency_weights=, or weighted(counts, "frequency"), in Python).'
            )
        return said + self.model.features.remarks()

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
    errors: ErrorKind | None = None,
    cluster: str | None = None,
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
        penalty: "auto" takes the one that best predicts a fifth of the trips from the others.
        fixed: Weights to hold at given values, by name.
        l2: A like penalty on the named features' weights.
        errors: "hessian", "outer-product", "robust" or "none". The default is the inverse Hessian
            where that is valid, and robust errors for sampling weights or a `cluster`.
        cluster: The column of the trips by which robust errors are clustered, if not by trip.
        checkpoint: A file that is written after each step. If it exists, the fit goes on from it.
        ray: The address of a Ray cluster, whose machines then share the trips.
    """
    recipe = RouteFeatures.of(trips.network, features, offsets)
    ends = Ends(origin or trips.given_as, destination or trips.given_as, first_arrival)
    given = 1.0 if penalty == "auto" else penalty
    held = {} if fixed is None else dict(fixed.items())
    specification = Specification(recipe, ends, held, l2, given, errors, max_iterations, cluster)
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
    errors: ErrorKind | None = None
    max_iterations: int = MAX_ITERATIONS
    cluster: str | None = None

    def __post_init__(self) -> None:
        check_positive("l2", self.l2, or_zero=True)
        check_positive("penalty", self.penalty)
        if self.errors is not None:
            check_choice("errors", self.errors, ERROR_KINDS)
        if self.cluster is not None and self.errors in ("hessian", "outer-product"):
            raise InputError(f"Only robust errors can be clustered, not {self.errors!r} ones.")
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
        valid: ErrorKind = "robust" if trips.sampled or self.cluster else "hessian"
        chosen = replace(self, errors=self.errors or valid)
        sampled, cluster = trips.sampled and chosen.errors == "robust", self.cluster
        conditioning = self.conditioning(trips.network)
        likelihood = partial(self.likelihood, conditioning=conditioning)
        guess = None if guess is None else conditioning.inward(guess)
        with sharded(trips, likelihood, self.ends, ray, sampled=sampled, cluster=cluster) as whole:
            start = whole.start(partial(self.start, guess=guess))
            found = conditioning.restored(chosen.estimate(whole, start, whole.scores, checkpoint))
            stored = None if isinstance(trips, Trips) else whole.fingerprint()
        return replace(self.result(found, trips, whole.tally), stored_fingerprint=stored)

    def likelihood(self, trips: Trips, conditioning: Conditioning = AS_GIVEN) -> RouteLikelihood:
        return RouteLikelihood.of(trips, self.features, self.ends, conditioning)

    def conditioning(self, network: Network, usable: Bools | None = None) -> Conditioning:
        """Return what sets the named features well apart. By default, any free one is `usable`."""
        names = self.features.names
        if usable is None:
            usable = hold(np.zeros(len(names)), names, self.fixed)[1] & (self.l2 == 0)
        named = replace(self.features, offsets=None).matrices(network)
        entering = self.ends.origin == "node"
        idle = on_entering(named) if entering else None
        return Conditioning.of(by_move(named, network, entering), usable, idle)

    def stand_ins(self, network: Network) -> tuple[str, ...]:
        """Return the fitted features that the offsets could stand in for."""
        if (kind := self.features.offsets) is None:
            return ()
        names, turns = self.features.names, self.features.matrices(network).turns
        of_turns = (
            np.zeros(len(names)) if kind == "turn" or turns is None else abs(turns).sum(axis=0)
        )
        return tuple(
            n
            for n, apart in zip(names, of_turns, strict=False)
            if not apart and n not in self.fixed
        )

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
            errors="none" if n_offsets else self.errors or "hessian",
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
            undetermined=found.undetermined + self.stand_ins(trips.network),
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
    rest, held_out = _split_off(trips, specification.cluster)
    # Expansion factors multiply the likelihood, and tell no more than the trips do.
    scale = trips.weights[trips.weights > 0].mean() if trips.sampled else 1.0
    best, best_score = None, -np.inf
    for penalty in (scale * _PENALTIES_TO_TRY).tolist():
        report("Choosing the penalty", f"trying {penalty:g}")
        guess = None if best is None else best.model.weights
        tried = replace(specification, penalty=penalty).fit(rest, guess, ray=ray)
        score = float(held_out.weights @ tried.model.log_probabilities(held_out))
        if best is not None and not score > best_score:
            break
        best, best_score = tried, score
    assert best is not None
    return best


def _split_off(trips: Trips, cluster: str | None) -> tuple[Trips, Trips]:
    """Return the trips without a fifth of their independent units, and those units.

    A row that counts several trips is shared out. Held out whole, its route would be unseen.
    """
    if cluster is None and not trips.sampled:
        order, held = spread_order(len(trips), seed=0), np.zeros(len(trips))
        held[order] = np.diff(np.cumsum(trips.weights[order]) // _ONE_HELD_OUT_IN, prepend=0)
        held = np.minimum(held, trips.weights)
    else:
        units = np.arange(len(trips)) if cluster is None else trips.groups(cluster).codes
        order = spread_order(int(units.max()) + 1, seed=0)
        held = trips.weights * np.isin(units, order[: len(order) // _ONE_HELD_OUT_IN])
    if not held.any():
        raise InputError(
            f"Choosing a penalty needs {_ONE_HELD_OUT_IN} or more independent units (by "
            f"{cluster or 'trip'}); give one."
        )
    rest, held_out = (trips.weighted(w).select(w > 0) for w in (trips.weights - held, held))
    return rest, held_out


def _without_offsets(found: Estimate, n_named: int) -> Estimate:
    by_weight = ("names", "weights", "is_fixed", "is_unidentified", "is_unbounded", "l2")
    return replace(found, **{name: getattr(found, name)[:n_named] for name in by_weight})
