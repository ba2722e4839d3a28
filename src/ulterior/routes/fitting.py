"""A fit of route choice to whole trips, and the specification that makes one."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, Literal, Self

import numpy as np

from ulterior.core.arrays import segment_of, sums_by
from ulterior.core.checks import check_positive
from ulterior.core.cluster.parts import RayAddress
from ulterior.core.errors import InputError, UnboundedError
from ulterior.core.files import FilePath
from ulterior.core.text import counted, number
from ulterior.core.types import Bools, Floats
from ulterior.estimate.conditioning import AS_GIVEN, Conditioning, Design
from ulterior.estimate.estimates import Estimate
from ulterior.estimate.estimation import FitSpecification, estimate
from ulterior.estimate.fit import OTHER_CHOICES, OTHER_DATA, Fit, Uses, totals_agree
from ulterior.estimate.linear_fit import NUDGE, LinearFit, Unseen, largest_sizes
from ulterior.estimate.objective import Objective
from ulterior.estimate.optimiser import MAX_ITERATIONS
from ulterior.estimate.outcomes import Counterfactual
from ulterior.estimate.samples import Predictions, Sample
from ulterior.routes.counterfactuals import WHAT_IF_GAP, counterfactual, quiet_flows
from ulterior.routes.features import RouteFeatures
from ulterior.routes.likelihood import COST_OF_A_LOOP, RouteLikelihood, feasible_start
from ulterior.routes.model import RouteModel
from ulterior.routes.network import Network
from ulterior.routes.results import Demand, Score
from ulterior.routes.samples import TripSample
from ulterior.routes.shards import StoredTrips, Tally, fingerprint, fingerprints_match, sharded
from ulterior.routes.traffic.building import carried
from ulterior.routes.traffic.traffic import Congestion, changed_model
from ulterior.routes.trips import Ends, Trips, reads_sampling_weights
from ulterior.routes.varied.likelihood import likelihood_of, named_design
from ulterior.routes.varied.reference import FirstStage, following

# Sizes beyond which a job takes more than some seconds.
_MOST_LINKS_TO_SOLVE, _MOST_LINKS_TO_REFIT, _MOST_TRIPS_TO_REFIT = 300_000, 50_000, 100_000
_MOST_SOLVED_APART, _PASSES_IN_A_CHECK = 3e7, 30
_MOST_SEARCHED = 3e7  # Accuracy takes a search of the network for each destination.


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class RouteFit(LinearFit):
    """Fitted weights of route features.

    Attributes:
        model: Predicts routes and flows. It holds the network, the features and any offsets.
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

    why_not = "routes have no states and no discount. action_shares compares the use of links"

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
        kept = self.kept_trips
        return reads_sampling_weights(self.reading) if kept is None else kept.sampled

    @property
    def has_sample(self) -> bool:
        return self.kept_trips is not None

    @property
    def needed_columns(self) -> tuple[str, ...]:
        return tuple(self.model.own_columns(self.kept_trips.columns if self.kept_trips else ()))

    @property
    def unrewarded(self) -> tuple[str, ...]:
        return self.names[len(self.model.features.rewarded) :]

    def require_divisor(self, name: str) -> None:
        if name in self.unrewarded:
            raise InputError(
                f"Cannot divide by {name!r}: it sets a scale, and is no part of the reward."
            )

    def sample_of(self, data: Any = None, by: str | None = None) -> TripSample:
        if not isinstance(data, Trips | None):
            raise InputError(f"Give Trips, or what read_like returns, not a {type(data).__name__}.")
        trips = self.trips if data is None else self.model.own(data)
        units = trips.units(by or (self.cluster if data is None else None))
        return TripSample(units=units, conditioner=self.conditioning, trips=trips, model=self.model)

    def routes_of(self, data: Any) -> Trips:
        """Return the routes of data like the fitted ones: the likeliest, where they are unknown."""
        return self.model.own(data)

    def log_probabilities_of(self, data: Any) -> Floats:
        """Return the log-probability of each trip in data like the fitted ones, given its ends."""
        return self.model.log_probabilities(data)

    def score(self, data: Any, length: str | None = None) -> Score:
        """Return how well it predicts data like the fitted ones; see `RouteModel.score`."""
        return self.model.score(data, length)

    def difference_from(self, other: Fit) -> str:
        if not isinstance(other, RouteFit) or type(other) is not type(self):
            return OTHER_DATA
        if not self.has_same_trips(other):
            return OTHER_DATA
        if len({(fit.model.ends.origin, fit.model.ends.destination) for fit in (self, other)}) > 1:
            return OTHER_DATA
        sizes = {(len(fit.network.links), fit.network.turns.shape[1]) for fit in (self, other)}
        return OTHER_CHOICES * (len(sizes) > 1)

    def has_same_trips(self, other: "RouteFit") -> bool:
        """Return whether both were fitted to the same routes, with the same weight on each."""
        if self._fingerprint is not None and other._fingerprint is not None:
            return fingerprints_match(self._fingerprint, other._fingerprint)
        # A file may hold nothing of its trips but how many went to each destination.
        return totals_agree(self.model.destination_counts, other.model.destination_counts)

    @cached_property
    def _fingerprint(self) -> Floats | None:
        return self.stored_fingerprint if self.kept_trips is None else fingerprint(self.kept_trips)

    @property
    def demand(self) -> Demand:
        """The fitted trips' ends and weights, for `model.flows`."""
        ends, trips = self.model.ends, self.trips
        origins = self.network.labels(ends.origin).values[trips.origins(ends.origin)]
        goals = self.network.labels(ends.destination).values[trips.destinations(ends.destination)]
        columns = {name: trips.column(name) for name in self.needed_columns}
        return Demand((ends.origin, ends.destination), origins, goals, trips.weights, columns)

    def refit(self, trips: Trips | None = None, **changes: Any) -> "RouteFit":
        """Fit again from these weights: to other trips, or with `changes` to the specification.

        Example: `fit.refit(fit.trips.weighted(counts, "frequency"), errors="none")`.
        """
        trips = self.trips if trips is None else self.model.own(trips)
        specification = replace(self.specification, **changes)
        alike = specification.features == self.specification.features
        return specification.fit(trips, self.model.weights if alike else None)

    def resampled(self, sample: Sample, counts: Floats) -> Self:
        """The sample's likelihood is used again, as it has planned the network's elimination."""
        features = self.model.features
        if self.specification.features != features or features.stretches:  # They were fitted too.
            return super().resampled(sample, counts)
        trips, chosen = sample.repeated(counts), replace(self.specification, errors="none")
        start = sample.conditioning.inward(self.model.weights)
        found = chosen.estimate(sample.objective(trips.weights), start)
        found = sample.conditioning.restored(found)
        return self.checked(chosen.result(found, trips, Tally.of(trips, chosen.ends)))

    def with_parameters(self, parameters: Floats) -> Self:
        return replace(self, weights=parameters, model=replace(self.model, weights=parameters))

    def score_each(self, sample: Any, wanted: Floats) -> Predictions:
        found, chosen = Predictions(*np.zeros((2, len(wanted)))), wanted > 0
        scored = self.model.score(sample.trips.select(chosen)).trips
        found.logs[chosen], found.hits[chosen] = scored["log_probability"], scored["exact"]
        return found

    def uses(self, sample: Any) -> Uses:
        trips = _counted(sample.trips)
        expected = self.model.flows(replace(self, kept_trips=trips).demand).links["flow"]
        return Uses("link", self.network.links, self._observed_flows(trips), expected)

    def _observed_flows(self, trips: Trips) -> Floats:
        return sums_by(trips.links, trips.weights[segment_of(trips.start)], len(self.network.links))

    def feature_counts(self, sample: Any) -> tuple[Floats, Floats]:
        whole = likelihood_of(_counted(sample.trips), self.model.features, self.model.ends)
        named = slice(len(self.names))
        return (whole.counts @ whole.earned)[named], whole.expected(self.model.weights)[named]

    def counterfactual(  # type: ignore[override]
        self,
        close: Any = (),
        attributes: Any = None,
        demand: Demand | None = None,
        change: Any = None,
        over: Any = None,
        add: Network | None = None,
        fill: Any = None,
        demand_factor: float = 1.0,
        routes: Any = None,
        congested: str | None = None,
        capacity: str | float | None = None,
        gap: float | None = None,
        max_loadings: int | None = None,
    ) -> Counterfactual:
        fitted = self.model.changed(fill=fill).with_routes(routes)
        congestion = Congestion.of(
            congested, WHAT_IF_GAP, capacity=capacity, gap=gap, max_loadings=max_loadings
        )
        return counterfactual(
            fitted,
            changed_model(
                fitted, congestion, close=close, attributes=attributes, add=add, fill=fill
            ),
            Demand.checked(self.demand if demand is None else demand).times(demand_factor),
            is_observed=demand is None,
            is_exact=bool(self.is_fixed.all()),
            change=change,
            over=over,
            congestion=congestion,
        )

    def worlds(self, **changes: Any) -> Counterfactual:
        """Link size's reference moves with the weights, if both were fitted to these trips."""
        is_staged = self.specification.features.lacks_reference and self.errors == "robust"
        if not (is_staged and self.has_sample and self.covariance is not None):
            return super().worlds(**changes)

        def at(reference: tuple[float, ...]) -> Counterfactual:
            features = replace(self.model.features, reference_weights=reference)
            moved = replace(self, model=replace(self.model, features=features))
            return moved.counterfactual(**changes)

        return following(at, self.model.features.reference_weights, lambda: self._joint_axes)

    @cached_property
    def _joint_axes(self) -> Floats:
        anchored, _, first = self.specification.from_simpler(self.trips)
        if first is None:  # The reference had no errors, so it stays as it is.
            return np.pad(
                self.error_axes(), ((0, len(anchored.features.reference_weights)), (0, 0))
            )
        plain = replace(anchored, errors="hessian", cluster=None).fit(self.trips, self.weights)
        units = self.trips.units(self.cluster)
        return first.joint_axes(self.trips, units, self.weights, plain.error_axes())

    def design(self) -> Design:
        return self.specification.design(self.network, self.kept_trips)

    def variable(self) -> Bools:
        if self.model.features.offsets:
            raise InputError("Offsets cannot vary among travellers; fit without them first.")
        return super().variable()

    def unseen_direction(self) -> Unseen | None:
        """With offsets, it is a move of the weights that they stand in for, and that they undo."""
        recipe, count = self.model.features, len(self.names)
        if not recipe.offsets:
            return super().unseen_direction()
        sizes = largest_sizes(self.conditioning(~self.is_fixed).features(*self.design()))
        loose = np.isin(self.names, self.specification.stand_ins(self.network))
        move = loose * np.random.default_rng(0).uniform(0.5, 1, count) / sizes
        links, turns, stretches = recipe.matrices(self.network)
        rewards = links[:, :count] @ move
        if recipe.offsets == "turn" and turns is not None:
            rewards = rewards[self.network.turns[1]] + turns[:, :count] @ move
        elif stretches is not None and turns is not None:  # The links and the turns come first.
            rewards = np.append(rewards, turns[:, :count] @ move)
            rewards = np.pad(rewards, (0, len(stretches) - len(rewards)))
        return Unseen.along(np.append(move, -rewards), sizes)

    def require_fixed_flows(self, model: RouteModel, demand: Demand) -> None:
        """Raise if the flows after a change rest on a loose weight."""
        can_look = self.has_sample or not self.l2.any()  # With a penalty, that needs the trips.
        if can_look and (unseen := self.unseen_direction()):
            move = NUDGE * carried(model.features, unseen.direction, self.network, model.network)
            both = model, replace(model, weights=model.weights + move)
            found, nudged = (quiet_flows(each, demand).links["flow"] for each in both)
            if np.abs(nudged - found).max() > NUDGE * unseen.precision * found.max():
                raise unseen.refusal(self)

    def is_quick(self, job: Literal["solve", "refit"]) -> bool:
        if self.model.features.varies:  # It may take a solve of the network for each trip.
            most = _MOST_SOLVED_APART if job == "solve" else _MOST_SOLVED_APART / _PASSES_IN_A_CHECK
            if len(self.network.links) * self.n_trips > most:
                return False
        if (n_links := len(self.network.links)) > _MOST_LINKS_TO_REFIT or job == "solve":
            return job == "solve" and n_links <= _MOST_LINKS_TO_SOLVE
        few = self.n_trips <= _MOST_TRIPS_TO_REFIT and not self.model.features.offsets
        return few and n_links * min(self.n_trips, n_links) <= _MOST_SEARCHED

    def likelihood_fault(self) -> str | None:
        if self.model.features.offsets:
            return "it has penalised offsets"
        return super().likelihood_fault()

    @property
    def leanings(self) -> tuple[str, str]:
        if self.unrewarded:  # A nest's scale is no taste.
            return super().leanings
        return "Travellers favour {}.", "Travellers avoid {}."

    def title(self) -> str:
        return (
            f"Route choice by maximum entropy ({'nested ' * bool(self.unrewarded)}recursive logit)"
        )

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
        if (reference := self.model.features.reference) is not None:
            at = zip(reference.names, self.model.features.reference_weights, strict=True)
            facts["Link size at"] = ", ".join(f"{name}={number(weight, 4)}" for name, weight in at)
        if kind := self.model.features.offsets:
            count = counted(len(self.model.weights) - len(self.names), kind)
            count = str(self.model.features.stretches or count)
            facts["Offsets"] = f"{count}, with a penalty of {number(self.specification.penalty)}"
        return facts | super().facts()

    def caveats(self) -> list[str]:
        said = super().caveats()
        if self.model.features.offsets:
            said.append(
                "The offsets can stand in for any feature, so the weights have no standard errors. "
                "Judge this model on held-out trips."
            )
        if self.specification.features.lacks_reference and self.errors in (
            "hessian",
            "outer-product",
        ):
            said.append(
                "These errors do not allow for link size's reference weights having been fitted "
                "to the same trips, and so may be too small. Robust ones do."
            )
        kept = self.kept_trips
        unstated = self.reading.get("weight") if kept is None else not kept.weight_kind
        if self.sampled and unstated and self.errors not in ("hessian", "outer-product"):
            said.append(
                "The trips' weights are taken as sampling weights. If each is a count of identical "
                "trips that were observed, the errors are smaller: give --frequency-weights "
                '(frequency_weights=, or weighted(counts, "frequency"), in Python).'
            )
        return said + self._circling + self.model.features.remarks()

    @cached_property
    def _circling(self) -> list[str]:
        """Warn if the weights stopped at the edge of divergence, and not where the trips put them.

        The model then makes up its totals by going round one short loop again and again. That
        cannot be if it also matches the number of links, by a constant or by offsets.
        """
        features, trips = self.model.features, self.kept_trips
        if trips is None or "constant" in self.names or features.offsets or self.is_fixed.all():
            return []
        if not (self.converged and self.is_quick("solve")):
            return []
        try:
            links, expected = self.network.links, quiet_flows(self.model, self.demand).links["flow"]
        except UnboundedError:  # Matched routes were not fitted, and may reach a further loop.
            return []
        excess, total = expected - 2 * self._observed_flows(trips), trips.weights.sum()
        if excess[link := int(excess.argmax())] < total:
            return []
        return [
            "Do not rely on these weights: a loop that costs next to nothing has set them. The "
            f"model goes round it so often that the average trip takes link {links[link]!r} "
            f"{number(expected[link] / total, 2)} times. {COST_OF_A_LOOP}"
        ]

    def as_json(self) -> dict[str, Any]:
        more: dict[str, Any] = {"n_trips": self.n_trips, "n_dropped": self.n_dropped}
        if (reference := self.model.features.reference) is not None:
            more["link_size_at"] = dict(
                zip(reference.names, self.model.features.reference_weights, strict=True)
            )
        if self.model.features.offsets:
            more["penalty"] = self.specification.penalty
        if stretches := self.model.features.stretches:
            more |= {"longest_stretch": stretches.longest, "fewest_trips": stretches.fewest}
        return super().as_json() | more


@dataclass(frozen=True)
class Specification(FitSpecification):
    """Everything that defines a fit but its trips; see `fit` for the fields."""

    features: RouteFeatures
    ends: Ends
    penalty: float = field(default=1.0, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_positive("l2", self.l2, or_zero=True)
        check_positive("penalty", self.penalty)
        self.is_fitted(self.features.names)  # Checks the names.

    def fit(
        self,
        trips: Trips | StoredTrips,
        guess: Floats | None = None,
        *,
        checkpoint: FilePath | None = None,
        ray: RayAddress = None,
    ) -> RouteFit:
        """Fit `trips`, starting from `guess` (weights, then any offsets) if that is feasible."""
        if guess is not None and not self.features.lacks_reference:
            return self._fit(trips, guess, checkpoint, ray)
        anchored, simpler, first = self.from_simpler(trips, ray)
        found = anchored._fit(trips, simpler if guess is None else guess, checkpoint, ray, first)
        # A refit finds its own reference weights, if these were found.
        return replace(found, specification=self)

    def _fit(
        self,
        trips: Trips | StoredTrips,
        guess: Floats | None,
        checkpoint: FilePath | None,
        ray: RayAddress,
        first: FirstStage | None = None,
    ) -> RouteFit:
        chosen = replace(self, errors=self.error_kind(not (trips.sampled or first)))
        sampled, cluster = trips.sampled and chosen.errors == "robust", self.cluster
        usable = self.is_free(self.features.names)
        conditioning = Conditioning.of(self.design(trips.network, trips), usable)
        likelihood = partial(self.likelihood, conditioning=conditioning)
        guess = None if guess is None else conditioning.inward(guess)
        kept: Any = {"sampled": sampled, "cluster": cluster, "columns": self.features.variables}
        with sharded(trips, likelihood, self.ends, ray, **kept) as whole:
            if first is not None and chosen.errors == "robust":
                whole.first_stage = replace(first, conditioning=conditioning)
            start = whole.start(partial(self.start, guess=guess))
            found = chosen.estimated(whole, start, trips.network, conditioning, checkpoint)
            stored = None if isinstance(trips, Trips) else whole.fingerprint()
        return replace(self.result(found, trips, whole.tally), stored_fingerprint=stored)

    def estimated(
        self,
        objective: Objective,
        start: Floats,
        network: Network,
        conditioning: Conditioning,
        checkpoint: FilePath | None,
    ) -> Estimate:
        """Return the `estimate` in the features' own weights, given a conditioned objective."""
        return conditioning.restored(self.estimate(objective, start, checkpoint))

    def likelihood(self, trips: Trips, conditioning: Conditioning = AS_GIVEN) -> RouteLikelihood:
        return likelihood_of(trips, self.features, self.ends, conditioning)

    def design(self, network: Network, trips: Any = None) -> Design:
        """Return the named features."""
        return named_design(
            self.features, self.ends, network, trips if isinstance(trips, Trips) else None
        )

    def from_simpler(
        self, trips: Any, ray: RayAddress = None
    ) -> tuple[Self, Floats | None, FirstStage | None]:
        """Fit without link size or nests, which is quick.

        Returns:
            This specification, with that fit as link size's reference if it had none; named weights
            to start from; and in that case, how well the reference is known.
        """
        features, simple = self.features, self.features.simplified()
        if is_reference := features.lacks_reference:
            simple.with_some_feature()
        if len(simple.terms) in (0, len(features.terms)):
            return self, None, None
        fixed = {name: value for name, value in self.fixed.items() if name in simple.names}
        how: Any = {"errors": "hessian", "cluster": None, "max_iterations": MAX_ITERATIONS}
        found = replace(self, features=simple, fixed=fixed, **how).fit(trips, ray=ray)
        guess, first = np.zeros(len(features.terms)), None
        guess[np.isin(features.names, simple.names)] = found.weights
        if is_reference:
            features = features.with_reference(simple, found.weights)
            if found.covariance is not None and (axes := found.error_axes()).size:
                first = FirstStage(features, self.ends, axes, found.n_observations)
        return replace(self, features=features), guess, first

    def stand_ins(self, network: Network) -> tuple[str, ...]:
        """Return the fitted features that the offsets could stand in for."""
        if (kind := self.features.offsets) is None:
            return ()
        names, turns = self.features.names, self.features.matrices(network).turns
        is_apart = np.zeros(len(names), np.bool_)
        if kind == "link" and turns is not None:
            is_apart = abs(turns).sum(axis=0)[: len(names)] > 0
        is_apart |= self.features.differs | ~np.isin(names, self.features.rewarded)
        return tuple(np.array(names)[~is_apart & self.is_fitted(names)].tolist())

    def start(self, likelihood: RouteLikelihood, guess: Floats | None = None) -> Floats:
        """Return feasible weights. Offsets start at zero, from the best fit without them."""
        names, start = self.features.names, np.zeros(likelihood.design.shape[1])
        if guess is not None:
            guess = self.with_fixed(np.pad(guess, (0, len(start) - len(guess))), names)
            if likelihood.log_probabilities(guess) is not None:
                return guess
        held, free = self.with_fixed(np.zeros(len(names)), names), self.is_fitted(names)
        if len(start) == len(names):
            return feasible_start(likelihood, held, free)
        named = likelihood.restricted(np.arange(len(start)) < len(names), start)
        first = feasible_start(named, held, free)
        rough = replace(self, errors="none", max_iterations=MAX_ITERATIONS)
        start[: len(names)] = estimate(named, names, first, rough).weights
        return start

    def estimate(
        self,
        objective: Objective,
        start: Floats,
        checkpoint: FilePath | None = None,
        more: Sequence[float] | Floats = (),
    ) -> Estimate:
        """Maximise `objective` from a feasible `start`. Offsets have empty names.

        So have any parameters after those, which have the L2 penalties in `more`.
        """
        names = self.features.names
        n_offsets = len(start) - len(names) - len(more)
        chosen = FitSpecification(
            fixed=self.fixed,
            l2=np.append(np.repeat([self.l2, self.penalty], [len(names), n_offsets]), more),
            errors="none" if n_offsets else self.error_kind(),
            max_iterations=self.max_iterations,
        )
        names += ("",) * (len(start) - len(names))
        return estimate(objective, names, start, chosen, checkpoint=checkpoint)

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
            **vars(found.first(len(self.features.names))),
            log_likelihood=found.objective,
            n_observations=float(tally.destination_counts.sum()),
            model=model,
            specification=self,
            kept_trips=trips if isinstance(trips, Trips) else None,
            n_trips=tally.n_trips,
            n_dropped=tally.n_dropped,
            reading=trips.reading,
        )


def _counted(trips: Trips) -> Trips:
    """One group's weights need not converge for the travellers of another."""
    return trips.select(trips.weights > 0) if trips.weights.any() else trips
