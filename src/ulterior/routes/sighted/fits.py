"""A fit of route choice to sightings, and the specification that makes one."""

from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Literal, Self

import numpy as np
from scipy.special import expit

from ulterior.core.arrays import segment_of, sums_by
from ulterior.core.cluster.parts import RayAddress
from ulterior.core.errors import InputError
from ulterior.core.files import FilePath
from ulterior.core.progress import report
from ulterior.core.types import Floats
from ulterior.estimate.conditioning import Conditioning
from ulterior.estimate.estimates import Estimate
from ulterior.estimate.fit import Uses
from ulterior.estimate.objective import Curvature, Objective, Point, Scores
from ulterior.estimate.samples import Predictions, Units
from ulterior.routes.attributes import link_numbers
from ulterior.routes.fitting import RouteFit, Specification
from ulterior.routes.results import Score
from ulterior.routes.shards import Tally
from ulterior.routes.sighted.likelihood import Observer, SightedLikelihood
from ulterior.routes.sighted.samples import SightedSample, beside_likeliest, filled_in, predictions
from ulterior.routes.sighted.sensors import SensorKinds, Sensors
from ulterior.routes.sightings import Sightings
from ulterior.routes.trips import Ends, TripRecords, Trips

_MOST_SIGHTINGS_TO_REFIT = 50_000


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class SightedFit(RouteFit):
    """Weights fitted to trips that were seen only here and there.

    Its `trips` are the likeliest routes, which serve for maps and as a demand, and were not fitted.

    Attributes:
        seen: What was fitted.
        observer_parameters: Those of the `Observer`, which were fitted beside the weights.
        bias: What has been taken from the likelihood's best weights, and so is added back in it.
    """

    specification: "SightedSpecification"
    seen: Any
    observer_parameters: Floats
    bias: Floats | None = None

    def sample_of(self, data: Any = None, by: str | None = None) -> Any:
        seen = self.seen if data is None else self.specification.prepared(data, self)
        observer = self.specification.observer(seen, self.seen)
        whole = SightedLikelihood.seen(seen, observer, self.model.features)
        base = 0.0 if self.bias is None else whole.design @ self.bias
        return SightedSample(
            units=seen.units(by or (self.cluster if data is None else None)),
            conditioner=self.conditioning,
            seen=seen,
            likelihood=replace(whole, base=base, held=self.observer_parameters),
            fitted=self.model.weights,
        )

    def routes_of(self, data: Any) -> Trips:
        sample = self.sample_of(data)
        return self.specification.routes(sample.seen, sample.likelihood, self.model.weights)

    def log_probabilities_of(self, data: Any) -> Floats:
        return np.asarray(self.sample_of(data).likelihood.log_probabilities(self.model.weights))

    def score(self, data: Any, length: str | None = None) -> Score:
        """A trip's overlap is the share of its sightings that the most likely route passes."""
        sample = self.sample_of(data)
        whole, seen = sample.likelihood, sample.seen
        logs, options, is_passed = beside_likeliest(whole, self.model.weights)
        trip, sizes = segment_of(whole.trellis.trip_start), np.ones(len(options))
        if length is not None and whole.observer.origin == "link":
            sizes = link_numbers(self.network, length)[whole.observer.links[options]]
        exact, totals = np.bincount(trip, ~is_passed) == 0, sums_by(trip, sizes)
        overlap = np.divide(sums_by(trip, sizes * is_passed), totals, 1.0 * exact, where=totals > 0)
        table = {"trip_id": seen.ids, "weight": seen.weights, "log_probability": logs}
        return Score(table | {"exact": exact, "overlap": overlap}, seen.n_dropped)

    def has_same_trips(self, other: RouteFit) -> bool:
        """Return whether both were fitted to the same sightings, in the same order."""
        return (
            isinstance(other, SightedFit)
            and type(self.seen) is type(other.seen)
            and self.specification.sensors == other.specification.sensors
            and np.array_equal(self.seen.weights, other.seen.weights)
            and all(map(np.array_equal, self.seen.marks(), other.seen.marks()))
        )

    def refit(self, trips: Any = None, **changes: Any) -> RouteFit:
        specification = replace(self.specification, **changes)
        seen = self.seen if trips is None else specification.prepared(trips, self)
        alike = specification.features == self.model.features
        return specification.fit(seen, self.model.weights if alike else None)

    def resampled(self, sample: Any, counts: Floats) -> Self:
        seen, chosen = sample.repeated(counts), replace(self.specification, errors="none")
        start = np.append(sample.conditioning.inward(self.model.weights), self.observer_parameters)
        penalties = sample.likelihood.observer.penalties
        found, parameters = chosen.jointly(sample.objective(seen.weights), start, penalties)
        routes = self.trips.weighted(seen.weights, seen.weight_kind)
        found = sample.conditioning.restored(found)
        return self.checked(
            replace(chosen.sighted_result(found, parameters, seen, routes), bias=self.bias)
        )

    def score_each(self, sample: Any, wanted: Floats) -> Predictions:
        return predictions(sample.likelihood, self.model.weights)

    def uses(self, sample: Any) -> Uses:
        """A link counts as observed by the chance that it was taken, given the sightings."""
        found, links = sample.posterior(self.model.weights), self.network.links
        entered, begun = sample.likelihood.journeys.arc_links, found.starts[: len(links)]
        counts = (begun + sums_by(entered, of, len(links)) for of in (found.flows, found.expected))
        return Uses("link", links, *counts)

    def feature_counts(self, sample: Any) -> tuple[Floats, Floats]:
        found, design = sample.posterior(self.model.weights), sample.likelihood.design
        named = slice(len(self.names))
        return (found.flows @ design)[named], (found.expected @ design)[named]

    def is_quick(self, job: Literal["solve", "refit"]) -> bool:
        few = job == "solve" or self.seen.start[-1] <= _MOST_SIGHTINGS_TO_REFIT
        return bool(few and super().is_quick(job))

    def detection(self) -> dict[str, float]:
        """Return the chance that a passing trip is seen, on each kind of link."""
        names = SensorKinds.of(self.seen, self.specification.sensors).names
        return dict(zip(names, expit(self.observer_parameters).tolist(), strict=False))

    def how_seen(self) -> tuple[dict[str, str], dict[str, Any]]:
        """Return the facts of the sightings: for the summary, and for JSON."""
        kind, count, chances = self.model.ends.origin, int(self.seen.start[-1]), self.detection()
        facts = {
            "Each trip": f"from the first {kind} at which it was seen to the last",
            "Sightings": f"{count:,}, with every route between them summed over",
            "Chance of being seen": "; ".join(f"{p:.1%} {where}" for where, p in chances.items()),
        }
        return facts, {"n_sightings": count, "detection": chances}

    def facts(self) -> dict[str, str]:
        facts, own = super().facts(), self.how_seen()[0]
        return {"Network": "", "Trips": ""} | own | {k: v for k, v in facts.items() if k not in own}

    def as_json(self) -> dict[str, Any]:
        return super().as_json() | self.how_seen()[1]


@dataclass(frozen=True)
class SightedSpecification(Specification):
    """Everything that defines a fit but its sightings; see `routes.fit` for the fields."""

    sensors: str | None = field(default=None, kw_only=True)

    kind_of_fit: ClassVar[type[SightedFit]] = SightedFit

    def __post_init__(self) -> None:
        super().__post_init__()
        remedy = "That takes whole trips, which `routes match` makes of traces."
        self.features.require_plain("A fit to sightings or to traces", remedy)

    def prepared(self, data: Any, fit: SightedFit | None = None) -> Any:
        """Return data as this kind of fit holds them; if they are for a `fit`, on its network."""
        if fit is None:
            return data
        if not isinstance(data, Sightings) or data.given_as != fit.seen.given_as:
            raise InputError(
                f"Give Sightings of {fit.seen.given_as}s, as were fitted; read_like reads them."
            )
        return data.on(fit.network)

    def observer(self, seen: Any, fitted: Any) -> Observer:
        """Return how these came to be `seen`, by the same means as those that are `fitted`."""
        return Sensors(seen, SensorKinds.of(fitted, self.sensors), own=seen is fitted)

    def routes(self, seen: Any, likelihood: SightedLikelihood, weights: Floats) -> Trips:
        """Return each trip's likeliest route."""
        report("Filling in the likeliest routes")
        start, links = filled_in(likelihood, weights)
        records = {name: vars(seen)[name] for name in TripRecords.__dataclass_fields__}
        records["start"] = start
        return Trips(**records, links=links, given_as=seen.given_as)

    def first_guess(self, seen: Any) -> Floats | None:
        """Return weights from which to start, if any are known to be near the best."""
        return None

    def fit(
        self,
        trips: Any,
        guess: Floats | None = None,
        *,
        checkpoint: FilePath | None = None,
        ray: RayAddress = None,
    ) -> RouteFit:
        return self.maximised(trips, guess, checkpoint, ray)[0]

    def maximised(
        self, trips: Any, guess: Floats | None, checkpoint: FilePath | None, ray: RayAddress
    ) -> tuple[SightedFit, SightedLikelihood, list[Curvature]]:
        """Return the fit, its likelihood, and any information matrix that was found at the top."""
        kind: Any = getattr(trips, "given_as", "link")
        if self.ends != Ends(kind, kind):
            raise InputError(
                f"Such a trip is known only from the first {kind} at which it was seen to the "
                "last, and may have gone further. Leave out origin, destination and first_arrival."
            )
        if ray is not None:
            raise InputError("A fit to sightings or to traces runs on one machine. Leave out ray.")
        if not trips.weights.any():
            raise InputError("Every trip has a weight of zero.")
        trips = self.prepared(trips)
        chosen = replace(self, errors=self.error_kind(not trips.sampled))
        usable = self.is_free(self.features.names)
        conditioning = Conditioning.of(self.design(trips.network), usable)
        guess = self.first_guess(trips) if guess is None else guess
        report("Listing the steps between sightings")
        given = SightedLikelihood.seen(trips, self.observer(trips, trips), self.features)
        whole = _InUnits(given.conditioned(conditioning), trips.units(self.cluster))
        start = self.start(whole.likelihood, None if guess is None else conditioning.inward(guess))
        start, penalties = np.append(start, given.held), given.observer.penalties
        found, held = chosen.jointly(whole, start, penalties, checkpoint)
        found = conditioning.restored(found)
        routes = self.routes(trips, given := replace(given, held=held), found.weights)
        return self.sighted_result(found, held, trips, routes), given, whole.information

    def jointly(
        self,
        objective: Objective,
        start: Floats,
        penalties: Floats,
        checkpoint: FilePath | None = None,
    ) -> tuple[Estimate, Floats]:
        """Return the weights, and the observer's parameters, for whose errors theirs allow."""
        found = self.estimate(objective, start, checkpoint, penalties)
        count = len(start) - len(penalties)
        return found.first(count), found.weights[count:]

    def sighted_result(
        self, found: Estimate, parameters: Floats, seen: Any, routes: Trips
    ) -> SightedFit:
        plain = self.result(found, routes, Tally.of(routes, self.ends))
        return self.kind_of_fit(**vars(plain), seen=seen, observer_parameters=parameters)


@dataclass(frozen=True)
class _InUnits:
    """An objective whose scores are those of the independent `units`. It keeps its last Hessian."""

    likelihood: SightedLikelihood
    units: Units
    information: list[Curvature] = field(default_factory=list)

    def at(self, weights: Floats) -> Point | None:
        if (point := self.likelihood.at(weights)) is None or (by_trip := point.scores) is None:
            return point

        def scores() -> Scores:
            rows = self.units.weights[:, None] * by_trip().rows
            return self.units.scores(self.units.totals(rows))

        def information() -> Curvature:
            self.information[:] = [point.information()]
            return self.information[0]

        return point._replace(scores=scores, information=information)
