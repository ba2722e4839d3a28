"""The likelihood of trips as a sum over shards, each of which stays with its own worker."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np

from ulterior.core.arrays import sums_by
from ulterior.core.errors import InputError, UnboundedError
from ulterior.core.parts import Held, RayAddress, hold, machines
from ulterior.core.types import Floats
from ulterior.estimate.inference import Scores
from ulterior.estimate.objective import Curvature
from ulterior.routes.features import RouteFeatures
from ulterior.routes.journeys import Ends
from ulterior.routes.likelihood import RouteLikelihood
from ulterior.routes.network import Network, Place
from ulterior.routes.trips import Trips

Loader: TypeAlias = Callable[[Network], Trips]
"""Gives one shard's trips, wherever it is called."""


class StoredTrips(Protocol):
    """Trips that have not been read yet, such as `io.open_trips` returns."""

    @property
    def network(self) -> Network: ...

    @property
    def given_as(self) -> Place: ...

    @property
    def reading(self) -> dict[str, Any]: ...

    def loaders(self, count: int) -> Sequence[Loader]:
        """Return at most `count` shards, among which every trip is whole in exactly one."""


class Tally(NamedTuple):
    """What a fit must know of its trips, even if it never holds them."""

    n_trips: int
    n_dropped: int
    destination_counts: Floats

    @classmethod
    def of(cls, trips: Trips, ends: Ends) -> "Tally":
        n_places = len(trips.network.labels(ends.destination))
        counts = sums_by(trips.destinations(ends.destination), trips.weights, n_places)
        return cls(len(trips), trips.n_dropped, counts)


class _Shard(NamedTuple):
    likelihood: RouteLikelihood
    tally: Tally


class ShardedLikelihood:
    """An `Objective`. Only weights go to the shards, and only sums come back."""

    def __init__(self, shards: Held[_Shard]) -> None:
        self._shards = shards
        self.tally = Tally(*shards.add(_tally))
        if not self.tally.destination_counts.any():
            raise InputError("Every trip has a weight of zero.")
        self.curvature_cost: float = shards.each(_curvature_cost)[0]

    def start(self, propose: Callable[[RouteLikelihood], Floats]) -> Floats:
        """Return weights that one shard proposes, and at which every shard's sums converge."""
        proposals: list[Floats] = self._shards.each(_ask, propose)
        if len(proposals) == 1:
            return proposals[0]
        for weights in proposals:
            if self._shards.add(_ask, RouteLikelihood.evaluate, weights) is not None:
                return weights
        raise UnboundedError(
            "No shard of trips has starting weights that suit the others: they seem to lie on "
            "separate networks. Fit each network's trips alone, or add the feature 'constant'."
        )

    def evaluate(self, weights: Floats) -> tuple[float, Floats] | None:
        total = self._shards.add(_ask, RouteLikelihood.evaluate, weights)
        return None if total is None else (total[0], total[1])

    def curvature(self, weights: Floats) -> Curvature:
        return Curvature(*self._shards.add(_ask, RouteLikelihood.curvature, weights))

    def information(self, weights: Floats) -> Curvature:
        return Curvature(*self._shards.add(_ask, RouteLikelihood.information, weights))

    def scores(self, weights: Floats) -> Scores:
        """Return a few rows that have the outer product of all the trips' gradients."""
        rows, n_trips = np.vstack(self._shards.each(_roots, weights)), self.n_observations
        copies = np.full(len(rows), n_trips / len(rows))
        return Scores(rows / np.sqrt(copies)[:, None], "trip", copies)

    @property
    def n_observations(self) -> float:
        return float(self.tally.destination_counts.sum())


@contextmanager
def sharded(
    trips: Trips | StoredTrips, features: RouteFeatures, ends: Ends, ray: RayAddress
) -> Iterator[ShardedLikelihood]:
    """Yield the likelihood, with a shard on each machine: each must eliminate the whole network."""
    count = len(machines(ray))
    loaders = _split(trips, count) if isinstance(trips, Trips) else trips.loaders(count)
    with hold(_load, (trips.network, features, ends), loaders, ray) as shards:
        yield ShardedLikelihood(shards)


def _split(trips: Trips, count: int) -> list[Loader]:
    """Trips to one destination share their work, so they go to one shard."""
    pieces = [trips]
    if count > 1:
        order = np.argsort(trips.destinations("link"), kind="stable")
        pieces = [trips.select(part) for part in np.array_split(order, min(count, len(trips)))]
        pieces[1:] = [replace(piece, n_dropped=0) for piece in pieces[1:]]
    # Without the network, which travels once for all.
    kept = ("ids", "start", "links", "weights", "given_as", "n_dropped")
    return [partial(_trips_on, {name: vars(piece)[name] for name in kept}) for piece in pieces]


def _trips_on(fields: dict[str, Any], network: Network) -> Trips:
    return Trips(network=network, **fields)


def _load(model: tuple[Network, RouteFeatures, Ends], loader: Loader) -> _Shard:
    network, features, ends = model
    trips = loader(network)
    return _Shard(RouteLikelihood.of(trips, features, ends), Tally.of(trips, ends))


def _ask(shard: _Shard, question: Callable[..., Any], *arguments: Any) -> Any:
    return question(shard.likelihood, *arguments)


def _tally(shard: _Shard) -> Tally:
    return shard.tally


def _curvature_cost(shard: _Shard) -> float:
    return shard.likelihood.curvature_cost


def _roots(shard: _Shard, weights: Floats) -> Floats:
    likelihood = shard.likelihood
    weighted = likelihood.scores(weights).rows * np.sqrt(likelihood.counts)[:, None]
    return np.asarray(np.linalg.qr(weighted, mode="r"))
