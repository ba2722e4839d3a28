"""A recursive logit model with known weights, and what it predicts; see `equations`."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse
from scipy.special import softmax

from ulterior.core.arrays import positions_in, segment_of, sums_by
from ulterior.core.checks import check_choice, check_count
from ulterior.core.errors import InputError, UlteriorWarning, UnboundedError
from ulterior.core.exports import Exportable
from ulterior.core.resources import require_memory
from ulterior.core.text import counted
from ulterior.core.types import ArrayColumns, Bools, Floats, Ints, Seed
from ulterior.routes.attributes import attribute_name, filled, link_numbers
from ulterior.routes.engine.graph import DivergenceError
from ulterior.routes.engine.journeys import NONE, Journeys, divergence
from ulterior.routes.engine.paths import Paths, in_order, sample_paths
from ulterior.routes.engine.search import best_paths
from ulterior.routes.engine.walks import Walks
from ulterior.routes.features import FeatureMatrices, RouteFeatures
from ulterior.routes.network import Network, Place, by_attribute
from ulterior.routes.pairs import (
    candidates_of,
    columns_by_pair,
    demands_of,
    listed,
    places_of,
)
from ulterior.routes.results import Demand, Flows, Score
from ulterior.routes.traffic.building import carried, with_links
from ulterior.routes.traffic.efficient import ROUTES, EfficientTravel, Routes, fault_with_efficient
from ulterior.routes.travel import Loading, Part, Travel
from ulterior.routes.travellers import Travellers
from ulterior.routes.trips import Ends, Trips
from ulterior.routes.two_way import with_changes
from ulterior.routes.varied.methods import travel_of
from ulterior.routes.varied.travel import IteratedTravel


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class RouteModel(Exportable):
    """P(route | its ends) = exp(weights · the route's features) / Z.

    Origins and destinations are labels of links or of nodes, as `ends` says; see `between`.
    If its features use a traveller's income, say, a prediction needs `columns={"income": …}`, with
    one value, or one for each pair.

    Attributes:
        weights: Those of the named features, and then any offsets.
        closed: Links that cannot be entered.
        undetermined: Features whose weights the data did not fix.
        destination_counts: How many of the fitted trips went to each link, or node.
        routes: Those that Z sums over; see `with_routes`.
    """

    network: Network
    features: RouteFeatures
    weights: Floats
    ends: Ends
    closed: tuple[int, ...] = ()
    undetermined: tuple[str, ...] = ()
    destination_counts: Floats | None = None
    routes: Routes = "all"

    @classmethod
    def of(
        cls,
        network: Network,
        weights: Mapping[str, float],
        ends: Ends | None = None,
        *,
        columns: Any = None,
        link_size_at: Mapping[str, float] | None = None,
    ) -> Self:
        """Return the model with these weights, by feature. Its ends are links by default.

        Args:
            weights: That of "exits [nest]" makes it nested by exits, as `fit` names them.
            columns: Examples of any travellers' columns that the features use.
            link_size_at: As for `fit`. By default, the other features' weights.
        """
        ends = ends or Ends()
        travellers = Travellers.anywhere(network, (ends.origin, ends.destination), columns)
        features, values = RouteFeatures.weighted(network, weights, travellers, link_size_at)
        if features.lacks_reference:
            simple = features.simplified().with_some_feature()
            features = features.with_reference(
                simple, values[np.isin(features.names, simple.names)]
            )
        return cls(network=network, features=features, weights=values, ends=ends)

    def between(self, origin: Place, destination: Place) -> Self:
        """Return the model for journeys from a "link" or a "node" to a "link" or a "node"."""
        counts = self.destination_counts if destination == self.ends.destination else None
        ends = Ends(origin, destination, self.ends.first_arrival)
        return replace(self, ends=ends, destination_counts=counts)

    def with_routes(self, routes: Routes | None) -> Self:
        """Return the model over "all" routes, loops included; or over the "efficient" ones.

        Each step of an efficient route lowers the least cost to go, so their sum cannot diverge.
        """
        check_choice("routes", routes := routes or self.routes, ROUTES)
        if routes == "efficient" and (fault := fault_with_efficient(self.features)):
            raise InputError(f"{fault}, so this model cannot be loaded over efficient ones.")
        return self if routes == self.routes else replace(self, routes=routes)

    def changed(
        self,
        *,
        close: Any = (),
        attributes: Mapping[str, Mapping[Any, Any] | ArrayLike] | None = None,
        add: Network | None = None,
        fill: Mapping[str, Any] | None = None,
    ) -> Self:
        """Return the model after adding the links of a network, closing some, or changing them.

        Each attribute takes all its new values, or just some: {link: value}, or for an attribute
        of turns, {(from_link, to_link): value}. A Series or a frame is matched by its labels too.
        A two-way link, 7, closes or changes both ways; "7:forward" and "7:reverse" name just one.
        `fill` gives a value for the blanks of an attribute, on old links and new.
        """
        network = filled(self.network, fill)
        if add is not None:
            wider, counts = filled(with_links(network, add), fill), self.destination_counts
            if counts is not None:
                counts = np.pad(counts, (0, len(wider.labels(self.ends.destination)) - len(counts)))
            weights = carried(self.features, self.weights, network, wider)
            built = replace(self, network=wider, weights=weights, destination_counts=counts)
            return built.changed(close=close, attributes=attributes)
        for name, values in by_attribute(attributes):
            name = attribute_name(network, name)
            self._check_effect_known(name)
            network = with_changes(network, name, values)
        closed = (*self.closed, *self.links_named(close).tolist())
        return replace(self, network=network, closed=closed)

    def links_named(self, labels: Any) -> Ints:
        """Return the indices of one link or several, with both directions of a two-way one."""
        network, labels = self.network, listed(labels)
        links = network.indices("link", labels)
        return np.append(links, network.opposites[links[network.find("link", labels)[1]]])

    def offsets(self) -> ArrayColumns:
        """Return each link's offset, each turn's, or each stretch's."""
        links, values = self.network.links.values, self.weights[len(self.features.terms) :]
        if self.features.offsets is None:
            raise InputError("This model was fitted without offsets.")
        if self.features.stretches is not None:
            return self.features.stretches.table(self.network) | {"offset": values}
        if self.features.offsets == "link":
            return {"link_id": links, "offset": values}
        before, after = self.network.turns
        return {"from_link": links[before], "to_link": links[after], "offset": values}

    def log_probabilities(self, trips: Trips) -> Floats:
        """Return each trip's log-probability given its ends; −inf if the model forbids it."""
        trips = self.own(trips)
        return self._log_probabilities(trips, self._travel(Travellers.of_trips(trips, self.ends)))

    def score(self, trips: Trips, length: str | None = None) -> Score:
        """Return how well this model predicts `trips`, which are best held out from its fit.

        `length` is the attribute by which routes overlap. By default, every link counts alike.
        """
        trips, network = self.own(trips), self.network
        lengths = np.ones(len(network.links)) if length is None else link_numbers(network, length)
        travel = self._travel(Travellers.of_trips(trips, self.ends))
        logs = self._log_probabilities(trips, travel)
        paths = self._paths(travel, lambda part: best_paths(part.journeys, part.rewards, 1))[0]
        return Score.of(trips, logs, paths.journeys, *paths.links(travel.journeys), lengths)

    def likely_routes(
        self, origins: Any, destinations: Any, count: int = 1, *, columns: Any = None
    ) -> Trips:
        """Return the `count` most likely routes of each pair, or as many as there are, best first.

        Their `columns` are origin, destination, rank (from 1), probability, and any that are given.
        """
        count = check_count("count", count)
        travellers = self._named_travellers(origins, destinations, columns)
        paths, logs, journeys = self._routes(travellers, count, partial(best_paths, k=count))
        rank = np.arange(len(logs)) - np.searchsorted(paths.journeys, paths.journeys) + 1
        return self._as_trips(travellers, journeys, paths, rank=rank, probability=np.exp(logs))

    def sample(
        self,
        origins: Any,
        destinations: Any,
        count: int = 1,
        *,
        columns: Any = None,
        seed: Seed = None,
    ) -> Trips:
        """Draw `count` routes for each pair. Their `columns` are its ends, and any given."""
        count = check_count("count", count)
        travellers = self._named_travellers(origins, destinations, columns)
        draw = partial(sample_paths, count=count, generator=np.random.default_rng(seed))
        paths, _, journeys = self._routes(travellers, count, draw)
        return self._as_trips(travellers, journeys, paths)

    def flows(
        self,
        origins: Any,
        destinations: Any = None,
        demands: ArrayLike = 1.0,
        *,
        columns: Any = None,
    ) -> Flows:
        """Return the expected flow on every link when `demands` travel between the pairs.

        In place of them all, give a `Demand`, such as `read_demand` returns; any `columns` then
        replace its own. Demand from a node to itself stays within its zone: it loads no links, and
        its expected utility is 0.
        """
        if isinstance(demand := origins, Demand):
            model = self.between(*demand.places)
            columns = demand.columns | columns_by_pair(demand.origins, demand.destinations, columns)
            return model.flows(demand.origins, demand.destinations, demand.demands, columns=columns)
        starts, goals, counts = self.counted(origins, destinations, demands)
        columns = columns_by_pair(origins, destinations, columns)
        return self.loaded(self.planned(starts, goals, columns), counts)

    def counted(self, origins: Any, destinations: Any, demands: Any) -> tuple[Ints, Ints, Floats]:
        """Return the indices of the pairs' ends, and each pair's demand."""
        return demands_of(self.network, self.ends, origins, destinations, demands)

    def planned(
        self, origins: Ints, destinations: Ints, columns: Any = None, *, by_turn: bool = False
    ) -> Travel:
        """Return the travel between places by index. It serves this model at any weights.

        `by_turn` gives each turn arcs of its own, even if no feature needs that.
        """
        return self._travel(self._travellers(origins, destinations, columns), by_turn=by_turn)

    @contextmanager
    def diverging(self, travel: Travel) -> Iterator[None]:
        """Explain any divergence of the sums for this travel."""
        try:
            yield
        except DivergenceError:
            why = divergence(travel.journeys, travel.rewards(self.weights))
            raise UnboundedError(why) from None

    def loaded(self, travel: Travel, counts: Floats) -> Flows:
        """Return the `flows` when `counts` make each of the `planned` journeys."""
        with self.diverging(travel):
            loading = travel.load(self.weights, np.where(travel.journeys.stays, 0, counts))
        return self.reported(travel, loading, counts)

    def link_flows(self, travel: Travel, arc_flows: Floats, served: Floats) -> Floats:
        """Return the flow on each link, with that of the `served` journeys that begin on it."""
        journeys, n_links = travel.journeys, len(self.network.links)
        flows = sums_by(journeys.arc_links - NONE, arc_flows, n_links + 1)[1:]
        if self.ends.origin == "link":
            flows += np.bincount(journeys.origins, served, n_links)
        return np.maximum(flows, 0)

    def reported(self, travel: Travel, loading: Loading, counts: Floats) -> Flows:
        """Return a loading by link and by pair, and warn of any demand that it leaves out."""
        journeys, totals = travel.journeys, loading.totals
        values = np.where(journeys.stays, 0, loading.values)
        served = np.where(np.isfinite(values), counts, 0)
        if stranded := np.count_nonzero(counts > served):
            message = f"No route joins {counted(stranded, 'pair')}; their demand is left out."
            warnings.warn(message, UlteriorWarning, stacklevel=4)
        flows = self.link_flows(travel, loading.flows, served)
        return Flows(
            links={"link_id": self.network.links.values, "flow": flows},
            pairs=self._ends_table(journeys) | {"demand": counts, "expected_utility": values},
            features=dict(zip(self.features.rewarded, totals.tolist(), strict=False)),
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
        usual = self.destination_counts
        candidates, shares = candidates_of(self.network, ends, destinations, prior, usual)
        shape = len(trips), len(candidates)
        kept = None if top is None else check_count("top", top)
        require_memory(400.0 * shape[0] * shape[1], "Every trip and destination", "Give fewer.")
        logs = self._beginnings(trips, candidates) + np.log(shares)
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

    def own_columns(self, names: Iterable[str]) -> list[str]:
        """Return those of a trip's, or a demand's, columns that the features use."""
        return [name for name in names if self.features.variable(name)]

    def title(self) -> str:
        ends = f"from a {self.ends.origin} to a {self.ends.destination}"
        return f"Route choice {ends}" + ", over efficient routes" * (self.routes == "efficient")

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

    def _travellers(self, origins: Ints, destinations: Ints, columns: Any) -> Travellers:
        places = self.ends.origin, self.ends.destination
        return Travellers.of(self.network, places, (origins, destinations), columns)

    def _named_travellers(self, origins: Any, destinations: Any, columns: Any) -> Travellers:
        places = places_of(self.network, self.ends, origins, destinations)
        return self._travellers(*places, columns_by_pair(origins, destinations, columns))

    def _travel(
        self, travellers: Travellers, iterate: bool = False, by_turn: bool = False
    ) -> Travel:
        links, turns, _ = matrices = self._matrices
        if by_turn and turns is None:
            nothing = sparse.csr_array((self.network.turns.shape[1], links.shape[1]))
            matrices = matrices._replace(turns=nothing)
        travel = travel_of(
            self.features, self.ends, travellers, self.closed, matrices, iterate=iterate
        )
        return EfficientTravel(travel, self.weights) if self.routes == "efficient" else travel

    def _log_probabilities(self, trips: Trips, travel: Travel) -> Floats:
        earned, walks = travel.follow(trips)
        with self.diverging(travel):
            values = travel.observed(self.weights, None, walks).values
        forbidden = travel.forbids(trips) | self._enters_closed(trips)
        logs = np.minimum(earned @ self.weights - values, 0)  # An only route may round to above 0.
        return np.where(forbidden, -np.inf, logs)

    def _enters_closed(self, trips: Trips) -> Bools:
        shut = np.isin(trips.links, self.closed) & (~trips.is_first | (self.ends.origin == "node"))
        return np.asarray(np.logical_or.reduceat(shut, trips.start[:-1]))

    def _beginnings(self, trips: Trips, candidates: Ints) -> Floats:
        """Return the log-probability of each trip's beginning toward each candidate, or that less
        a number for each trip."""
        which, goals = np.divmod(np.arange(len(trips) * len(candidates)), len(candidates))
        origins, goals = trips.origins(self.ends.origin)[which], candidates[goals]
        columns = {name: trips.column(name)[which] for name in self.own_columns(trips.columns)}
        iterate = self.features.varies or self.features.stretches is not None
        if iterate or self.routes == "efficient":
            travel = self._travel(self._travellers(origins, goals, columns), iterate)
            walks = Walks.of(travel.journeys, trips.select(which), whole=False)
            assert isinstance(travel, IteratedTravel | EfficientTravel)
            with self.diverging(travel):
                logs = travel.beginnings(self.weights, walks)
            return np.where(np.isfinite(logs), logs, -np.inf).reshape(len(trips), -1)

        def values(place: Place, origins: Ints) -> Floats:
            travel = self.between(place, self.ends.destination).planned(origins, goals)
            with self.diverging(travel):
                return travel.values(self.weights).reshape(len(trips), -1)

        whole = values(self.ends.origin, origins)
        onward = values("link", trips.destinations("link")[which])
        return onward - np.where(np.isfinite(whole), whole, np.inf)

    def _ends_table(self, journeys: Journeys) -> ArrayColumns:
        return {
            "origin": self.network.labels(self.ends.origin).values[journeys.origins],
            "destination": self.network.labels(self.ends.destination).values[journeys.destinations],
        }

    def _paths(self, travel: Travel, find: Callable[[Part], Paths]) -> tuple[Paths, Floats]:
        """Return the paths that are found in every part, in order; and their log-probabilities."""
        found, logs = [], []
        with self.diverging(travel):
            for part in travel.parts(self.weights):
                paths = find(part)
                earned = sums_by(
                    segment_of(paths.start), part.rewards[paths.arcs], len(paths.journeys)
                )
                logs.append(earned - part.log_totals[paths.journeys])
                found.append(paths._replace(journeys=part.which[paths.journeys]))
        paths, order = in_order(found)
        return paths, np.concatenate(logs)[order]

    def _routes(
        self, travellers: Travellers, count: int, find: Callable[[Journeys, Floats], Paths]
    ) -> tuple[Paths, Floats, Journeys]:
        """Return `_paths`, unless a journey has no route or `count` of each is too many."""
        n_routes, travel = count * len(travellers), self._travel(travellers)
        require_memory(1000.0 * n_routes, f"Listing {n_routes:,} routes", "Ask for fewer.")

        def checked(part: Part) -> Paths:
            none, stays = np.isinf(part.log_totals), part.journeys.stays
            for why, faulty in {"there is none": none, "they are the same node": stays}.items():
                if faulty.any():
                    ends = self._ends_table(part.journeys).values()
                    start, goal = (labels[faulty.argmax()].item() for labels in ends)
                    raise InputError(
                        f"Cannot give a route from {self.ends.origin} {start!r} to "
                        f"{self.ends.destination} {goal!r}: {why}."
                    )
            return find(part.journeys, part.rewards)

        return *self._paths(travel, checked), travel.journeys

    def _as_trips(
        self, travellers: Travellers, journeys: Journeys, paths: Paths, **more: Any
    ) -> Trips:
        pairs, (start, links) = paths.journeys, paths.links(journeys)
        ends = {name: labels[pairs] for name, labels in self._ends_table(journeys).items()}
        own = {name: travellers.values(name)[pairs] for name in self.own_columns(travellers.own)}
        return Trips(
            network=self.network,
            ids=np.arange(len(pairs)),
            start=start,
            links=links,
            weights=np.ones(len(pairs)),
            given_as=self.ends.origin,
            columns=ends | more | own,
        )

    def _check_effect_known(self, attribute: str) -> None:
        users = self.features.users(self.network, attribute)
        if not users:
            raise InputError(f"This model does not use {attribute}, so a change has no effect.")
        if loose := [feature for feature in users if feature in self.undetermined]:
            raise InputError(
                f"The data did not fix the weight of {loose[0]}, so the effect of changing "
                f"{attribute} is unknown. Refit with that weight held at a value."
            )
