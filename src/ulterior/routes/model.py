"""A recursive logit model with known weights, and what it predicts; see `equations`."""

import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import softmax

from ulterior.core.arrays import as_floats, positions_in, segment_of, sums_by
from ulterior.core.checks import check_count
from ulterior.core.errors import InputError, UlteriorWarning, UnboundedError
from ulterior.core.exports import Exportable
from ulterior.core.frames import is_frame, is_pandas, plain_array, same_rows
from ulterior.core.resources import require_memory
from ulterior.core.text import counted
from ulterior.core.types import ArrayColumns, Floats, Ints, Seed
from ulterior.model.checking.alignment import by_label, is_labelled
from ulterior.model.labels import label_array
from ulterior.routes.engine.graph import DivergenceError
from ulterior.routes.engine.journeys import NONE, Journeys, divergence
from ulterior.routes.engine.paths import Paths, sample_paths
from ulterior.routes.engine.search import best_paths
from ulterior.routes.features import FeatureMatrices, RouteFeatures, attribute_name, link_numbers
from ulterior.routes.network import PAIR_KEYS, Network, Place, by_attribute, paired, rearranged
from ulterior.routes.results import Demand, Flows, Score
from ulterior.routes.trips import Ends, Trips
from ulterior.routes.two_way import with_changes


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class RouteModel(Exportable):
    """P(route | its ends) = exp(weights · the route's features) / Z.

    Origins and destinations are labels of links or of nodes, as `ends` says; see `between`.

    Attributes:
        weights: Those of the named features, and then any offsets.
        closed: Links that cannot be entered.
        undetermined: Features whose weights the data did not fix.
        destination_counts: How many of the fitted trips went to each link, or node.
    """

    network: Network
    features: RouteFeatures
    weights: Floats
    ends: Ends
    closed: tuple[int, ...] = ()
    undetermined: tuple[str, ...] = ()
    destination_counts: Floats | None = None

    @classmethod
    def of(cls, network: Network, weights: Mapping[str, float], ends: Ends | None = None) -> Self:
        """Return the model with these weights, by feature. Its ends are links by default."""
        weights = dict(weights.items())
        features = RouteFeatures.of(network, list(weights))
        values = as_floats("weights", list(weights.values()))
        if len(features.terms) != len(values) or not np.isfinite(values).all():
            raise InputError("Give one finite weight for each feature, or for each name=category.")
        return cls(network=network, features=features, weights=values, ends=ends or Ends())

    def between(self, origin: Place, destination: Place) -> Self:
        """Return the model for journeys from a "link" or a "node" to a "link" or a "node"."""
        counts = self.destination_counts if destination == self.ends.destination else None
        ends = Ends(origin, destination, self.ends.first_arrival)
        return replace(self, ends=ends, destination_counts=counts)

    def changed(
        self,
        *,
        close: Any = (),
        attributes: Mapping[str, Mapping[Any, Any] | ArrayLike] | None = None,
    ) -> Self:
        """Return the model after closing some links, and changing attributes.

        Each attribute takes all its new values, or just some: {link: value}, or for an attribute
        of turns, {(from_link, to_link): value}. A Series or a frame is matched by its labels too.
        A two-way link, 7, closes or changes both ways; "7:forward" and "7:reverse" name just one.
        """
        network = self.network
        for name, values in by_attribute(attributes):
            name = attribute_name(network, name)
            self._check_effect_known(name)
            network = with_changes(network, name, values)
        closed = network.indices("link", labels := _labels(close))
        closed = np.append(closed, network.opposites[closed[network.find("link", labels)[1]]])
        return replace(self, network=network, closed=(*self.closed, *closed.tolist()))

    def offsets(self) -> ArrayColumns:
        """Return each link's offset, or each turn's."""
        links, values = self.network.links.values, self.weights[len(self.features.terms) :]
        if self.features.offsets is None:
            raise InputError("This model was fitted without offsets.")
        if self.features.offsets == "link":
            return {"link_id": links, "offset": values}
        before, after = self.network.turns
        return {"from_link": links[before], "to_link": links[after], "offset": values}

    def log_probabilities(self, trips: Trips) -> Floats:
        """Return each trip's log-probability given its ends; −inf if the model forbids it."""
        with self._journeys(*self.ends.of(trips := self.own(trips))) as (journeys, rewards):
            return self._log_probabilities(trips, journeys, rewards)

    def score(self, trips: Trips, length: str | None = None) -> Score:
        """Return how well this model predicts `trips`, which are best held out from its fit.

        `length` is the attribute by which routes overlap. By default, every link counts alike.
        """
        trips, network = self.own(trips), self.network
        lengths = np.ones(len(network.links)) if length is None else link_numbers(network, length)
        with self._journeys(*self.ends.of(trips)) as (journeys, rewards):
            logs = self._log_probabilities(trips, journeys, rewards)
            paths = best_paths(journeys, rewards, 1)
        return Score.of(trips, logs, paths.journeys, *paths.links(journeys), lengths)

    def likely_routes(self, origins: Any, destinations: Any, count: int = 1) -> Trips:
        """Return the `count` most likely routes of each pair, or as many as there are, best first.

        Their `columns` are origin, destination, rank (from 1) and probability.
        """
        count = check_count("count", count)
        with self._journeys(*self._places(origins, destinations)) as (journeys, rewards):
            values = self._values_of_routes(journeys, rewards, count)
            paths = best_paths(journeys, rewards, count)
        pairs = paths.journeys
        earned = np.bincount(segment_of(paths.start), rewards[paths.arcs], len(pairs))
        rank = np.arange(len(pairs)) - np.searchsorted(pairs, pairs) + 1
        chances = np.exp(earned - values[pairs])
        return self._as_trips(journeys, paths, rank=rank, probability=chances)

    def sample(
        self, origins: Any, destinations: Any, count: int = 1, *, seed: Seed = None
    ) -> Trips:
        """Draw `count` routes for each pair. Their `columns` are origin and destination."""
        count = check_count("count", count)
        with self._journeys(*self._places(origins, destinations)) as (journeys, rewards):
            self._values_of_routes(journeys, rewards, count)
            paths = sample_paths(journeys, rewards, count, np.random.default_rng(seed))
        return self._as_trips(journeys, paths)

    def flows(self, origins: Any, destinations: Any = None, demands: ArrayLike = 1.0) -> Flows:
        """Return the expected flow on every link when `demands` travel between the pairs.

        In place of all three, give a `Demand`, such as `read_demand` returns. Demand from a node
        to itself stays within its zone: it loads no links, and its expected utility is 0.
        """
        if isinstance(origins, Demand):
            model = self.between(*origins.places)
            return model.flows(origins.origins, origins.destinations, origins.demands)
        ends = {"origins": origins, "destinations": destinations}
        if is_pandas(demands) and any(map(is_pandas, ends.values())):
            origins, destinations, demands = same_rows(ends | {"demands": demands})
            demands = plain_array(demands)
        places = self._places(origins, destinations)
        counts = _amounts("demands", self._by_pair(demands, places), len(places[0]))
        return self.loaded(self.planned(*places), counts)

    def planned(self, origins: Ints, destinations: Ints) -> Journeys:
        """Return the journeys between places by index. They serve this model at any weights."""
        return Journeys(self.network, self._matrices, self.ends, origins, destinations)

    def loaded(self, journeys: Journeys, counts: Floats) -> Flows:
        """Return the `flows` when `counts` make each of the `planned` journeys."""
        with self._rewards(journeys) as rewards:
            values, arc_flows = journeys.flows(rewards, np.where(journeys.stays, 0, counts))
            values = np.where(journeys.stays, 0, values)
            served = np.where(np.isfinite(values), counts, 0)
            if stranded := np.count_nonzero(counts > served):
                message = f"No route joins {counted(stranded, 'pair')}; their demand is left out."
                warnings.warn(message, UlteriorWarning, stacklevel=3)
        n_links, totals = len(self.network.links), arc_flows @ journeys.design
        flows = np.bincount(journeys.arc_links - NONE, arc_flows, n_links + 1)[1:]
        if self.ends.origin == "link":
            flows += np.bincount(journeys.origins, served, n_links)
        return Flows(
            links={"link_id": self.network.links.values, "flow": np.maximum(flows, 0)},
            pairs=self._ends_table(journeys) | {"demand": counts, "expected_utility": values},
            features=dict(zip(self.features.names, totals.tolist(), strict=False)),
            within_zones=float(counts[journeys.stays].sum()),
        )

    def destination_probabilities(
        self,
        beginnings: Trips,
        destinations: Any = None,
        prior: ArrayLike = 1.0,
        *,
        top: int | None = None,
    ) -> ArrayColumns:
        """Return the probability of each destination, given how each trip has begun.

        By Bayes' rule, it is proportional to prior(d) × Z[last link, d] / Z[origin, d]. By default
        the candidates are the fitted trips' destinations, in proportion to their counts. Each
        trip's rows are the likeliest first, and only its `top` few if that is given.
        """
        trips, ends = self.own(beginnings), self.ends
        candidates, shares = self._candidates(destinations, prior)
        shape = len(trips), len(candidates)
        kept = None if top is None else check_count("top", top)
        require_memory(400.0 * shape[0] * shape[1], "Every trip and destination", "Give fewer.")

        def values(place: Place, origins: Ints) -> Floats:
            pairs = np.repeat(origins, shape[1]), np.tile(candidates, shape[0])
            with self.between(place, ends.destination)._journeys(*pairs) as (journeys, rewards):
                return journeys.values(rewards).reshape(shape)

        onward = values("link", trips.destinations("link"))
        whole = values(ends.origin, trips.origins(ends.origin))
        logs = onward - np.where(np.isfinite(whole), whole, np.inf) + np.log(shares)
        if ends.first_arrival:
            which, places = ends.passed(trips)
            passed = positions_in(candidates, places)
            logs[which[passed >= 0], passed[passed >= 0]] = -np.inf
        if (lost := np.isinf(logs.max(axis=1))).any():
            raise InputError(f"Trip {trips.ids[lost.argmax()].item()!r} can reach no destination.")
        order = np.argsort(-logs, axis=1, kind="stable")[:, :kept]
        return {
            "trip_id": np.repeat(trips.ids, order.shape[1]),
            "destination": self.network.labels(ends.destination).values[candidates[order.ravel()]],
            "probability": np.take_along_axis(softmax(logs, axis=1), order, 1).ravel(),
        }

    def own(self, trips: Trips) -> Trips:
        """Return `trips` on this model's network, matching their links by label."""
        if not isinstance(trips, Trips):
            raise InputError(
                f"This needs whole Trips, not {type(trips).__name__}. A fit to sightings or to "
                "traces takes those in its own score and routes_of."
            )
        if trips.network.links is self.network.links:
            return replace(trips, network=self.network)
        used, which = np.unique(trips.links, return_inverse=True)
        links = self.network.indices("link", trips.network.links.values[used])[which]
        if not (self.network.can_turn(links[:-1], links[1:]) | trips.is_first[1:]).all():
            raise InputError("These trips make turns that the model's network does not have.")
        return replace(trips, network=self.network, links=links)

    def title(self) -> str:
        return f"Route choice from a {self.ends.origin} to a {self.ends.destination}"

    def table(self) -> ArrayColumns:
        """Return each named feature's weight. Any others are the `offsets`."""
        names = self.features.names
        return {"feature": np.array(names), "weight": self.weights[: len(names)]}

    def __repr__(self) -> str:
        named = zip(self.features.names, self.weights, strict=False)
        return f"RouteModel({', '.join(f'{name}: {weight:.6g}' for name, weight in named)})"

    @cached_property
    def _matrices(self) -> FeatureMatrices:
        return self.features.matrices(self.network)

    @contextmanager
    def _journeys(self, origins: Ints, destinations: Ints) -> Iterator[tuple[Journeys, Floats]]:
        with self._rewards(journeys := self.planned(origins, destinations)) as rewards:
            yield journeys, rewards

    @contextmanager
    def _rewards(self, journeys: Journeys) -> Iterator[Floats]:
        """Yield the rewards of the journeys' arcs, and explain any divergence."""
        rewards = journeys.design @ self.weights
        rewards[np.isin(journeys.arc_links, self.closed)] = -np.inf
        try:
            yield rewards
        except DivergenceError:
            raise UnboundedError(divergence(journeys, rewards)) from None

    def _log_probabilities(self, trips: Trips, journeys: Journeys, rewards: Floats) -> Floats:
        ends, values = self.ends, journeys.of_trips(journeys.values(rewards))[0]
        shut = np.isin(trips.links, self.closed) & (~trips.is_first | (ends.origin == "node"))
        forbidden = ends.forbids(trips) | np.logical_or.reduceat(shut, trips.start[:-1])
        earned = ends.features_of(trips, self._matrices) @ self.weights
        return np.where(forbidden, -np.inf, earned - values)

    def _places(self, origins: Any, destinations: Any) -> tuple[Ints, Ints]:
        """Return the indices of the pairs' ends. A single label serves every pair."""
        origins, destinations = same_rows({"origins": origins, "destinations": destinations})
        starts = self.network.indices(self.ends.origin, _labels(origins))
        goals = self.network.indices(self.ends.destination, _labels(destinations))
        n_pairs = max(len(starts), len(goals))
        if not n_pairs or {len(starts), len(goals)} - {1, n_pairs}:
            raise InputError(f"There are {len(starts):,} origins and {len(goals):,} destinations.")
        return np.resize(starts, n_pairs), np.resize(goals, n_pairs)

    def _by_pair(self, demands: Any, places: tuple[Ints, Ints]) -> Any:
        """Return labelled demands in the pairs' order: by both ends, or by the one that varies."""
        kinds = self.ends.origin, self.ends.destination
        if not is_labelled(demands):
            return demands
        if (given := paired(demands, PAIR_KEYS)) is not None:
            starts, goals = map(self.network.indices, kinds, given[:2])
            n = np.int64(len(self.network.labels(kinds[1])))
            fault = "demands must have one value for each pair, and for no other."
            return rearranged(given.values, starts * n + goals, places[0] * n + places[1], fault)
        for side in 1, 0:
            if np.ptp(places[1 - side]) == 0:
                labels = self.network.labels(kinds[side]).values[places[side]]
                return by_label("demands", demands, {PAIR_KEYS[side]: labels.tolist()})
        return by_label("demands", demands, {"pair": range(len(places[0]))})

    def _ends_table(self, journeys: Journeys) -> ArrayColumns:
        return {
            "origin": self.network.labels(self.ends.origin).values[journeys.origins],
            "destination": self.network.labels(self.ends.destination).values[journeys.destinations],
        }

    def _values_of_routes(self, journeys: Journeys, rewards: Floats, count: int) -> Floats:
        """Return the journeys' values, unless one has no route or `count` of each is too many."""
        n_routes = count * len(journeys.goals)
        require_memory(1000.0 * n_routes, f"Listing {n_routes:,} routes", "Ask for fewer.")
        values = journeys.values(rewards)
        faults = {"there is none": np.isinf(values), "they are the same node": journeys.stays}
        for why, faulty in faults.items():
            if faulty.any():
                start, goal = (v[faulty.argmax()] for v in self._ends_table(journeys).values())
                raise InputError(
                    f"Cannot give a route from {self.ends.origin} {start.item()!r} to "
                    f"{self.ends.destination} {goal.item()!r}: {why}."
                )
        return values

    def _as_trips(self, journeys: Journeys, paths: Paths, **more: Any) -> Trips:
        pairs, (start, links) = paths.journeys, paths.links(journeys)
        ends = {name: labels[pairs] for name, labels in self._ends_table(journeys).items()}
        return Trips(
            network=self.network,
            ids=np.arange(len(pairs)),
            start=start,
            links=links,
            weights=np.ones(len(pairs)),
            given_as=self.ends.origin,
            columns=ends | more,
        )

    def _candidates(self, destinations: Any, prior: ArrayLike) -> tuple[Ints, Floats]:
        counts, known = self.destination_counts, self.network.labels(self.ends.destination)
        if is_pandas(destinations) and is_pandas(prior):
            prior = plain_array(same_rows({"destinations": destinations, "prior": prior})[1])
        if destinations is None and is_labelled(prior):
            prior = by_label("prior", prior, {"destination": known}, fill=0.0)
            counts = _amounts("prior", prior, len(known))
        elif destinations is None and np.ndim(prior):
            raise InputError("Give the destinations that the prior is for.")
        elif destinations is not None:
            listed = self.network.indices(self.ends.destination, _labels(destinations))
            prior = by_label("prior", prior, {"destination": known.values[listed].tolist()})
            counts = sums_by(listed, _amounts("prior", prior, len(listed)))
        if counts is None or not counts.any():
            raise InputError("Give the possible destinations, with a prior that is not all zero.")
        return np.flatnonzero(counts), counts[counts > 0]

    def _check_effect_known(self, attribute: str) -> None:
        users = self.features.users(self.network, attribute)
        if not users:
            raise InputError(f"This model does not use {attribute}, so a change has no effect.")
        if loose := [feature for feature in users if feature in self.undetermined]:
            raise InputError(
                f"The data did not fix the weight of {loose[0]}, so the effect of changing "
                f"{attribute} is unknown. Refit with that weight held at a value."
            )


def _labels(labels: Any) -> Any:
    if is_frame(labels):
        raise InputError("Give one column of labels, not a frame. read_demand reads a whole table.")
    single = isinstance(labels, str) or not isinstance(labels, Iterable)
    return label_array([labels] if single else labels)


def _amounts(name: str, amounts: ArrayLike, count: int) -> Floats:
    values = as_floats(name, amounts)
    if values.shape not in [(), (count,)] or not (np.isfinite(values) & (values >= 0)).all():
        raise InputError(f"{name} must be one number of 0 or more, or {count:,} of them.")
    return np.broadcast_to(values, count).copy()
