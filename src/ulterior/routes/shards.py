"""The likelihood of trips as a sum over shards, each of which stays with its own worker."""

import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ulterior.core.arrays import renumber, segment_of, sums_by
from ulterior.core.cluster.parts import PlacedParts, RayAddress, machines, place_parts
from ulterior.core.errors import InputError, UnboundedError
from ulterior.core.types import Floats
from ulterior.estimate.objective import Curvature, Point, Scores
from ulterior.model.labels import label_key
from ulterior.routes.likelihood import RouteLikelihood
from ulterior.routes.network import Network, Place
from ulterior.routes.trips import Ends, Trips
from ulterior.routes.varied.reference import FirstStage

_ODD = np.uint64(0x9E3779B97F4A7C15)
_ROUNDING = 1e-11


def fingerprint(trips: Trips) -> Floats:
    """Return the total weight, and the weighted sums of four hashes of each route, in [−½, ½).

    It ignores the trips' order and ids, the order of the network's links, and whether identical
    trips are listed apart or counted in one row.
    """
    labels = trips.network.links
    used, which = renumber(trips.links, len(labels))
    keys = [zlib.crc32(label_key(label).encode()) for label in labels.values[used].tolist()]
    steps = (np.arange(len(which)) - trips.start[segment_of(trips.start)]).astype(np.uint64)
    hashes = _scrambled(np.array(keys, np.uint64)[which] + (steps << np.uint64(32)))
    routes = _scrambled(np.add.reduceat(hashes, trips.start[:-1]))
    quarters = routes.view(np.uint16).reshape(-1, 4) / 2**16 - 0.5
    return np.append(trips.weights.sum(), trips.weights @ quarters)


def fingerprints_match(first: Floats, second: Floats) -> bool:
    return bool(np.abs(first - second).max() <= _ROUNDING * first[0])


def _scrambled(words: NDArray[np.uint64]) -> NDArray[np.uint64]:
    for _ in range(3):
        words = words * _ODD
        words ^= words >> np.uint64(32)
    return words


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

    @property
    def sampled(self) -> bool: ...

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


class _Shard:
    def __init__(
        self, model: tuple[Network, Callable[[Trips], RouteLikelihood], str | None], loader: Loader
    ) -> None:
        network, likelihood, cluster = model
        self.trips = loader(network)
        self.clusters = None if cluster is None else self.trips.groups(cluster)
        self.likelihood = likelihood(self.trips)
        self._point: Point | None = None
        self._pulls: Floats | float = 0.0

    def evaluate(self, weights: Floats) -> tuple[float, Floats, float, int] | None:
        """A point cannot leave its worker, so the last is kept for the questions that follow."""
        if self._point is None or not np.array_equal(self._point.weights, weights):
            self._point = self.likelihood.at(weights)
        point = self._point
        return (point.value, point.gradient, point.curvature_cost, 1) if point else None

    def ask(self, weights: Floats, question: Literal["curvature", "information", "scores"]) -> Any:
        self.evaluate(weights)
        return getattr(self._point, question)()

    def slopes(self, weights: Floats, first: FirstStage) -> Floats:
        self.evaluate(weights)
        assert self._point is not None
        return first.slopes(self.trips, self._point)

    def allow_for(self, first: FirstStage, slopes: Floats) -> None:
        self._pulls = first.pulls(self.trips, slopes)

    def gradients(self, weights: Floats) -> Floats:
        return np.asarray(self.ask(weights, "scores").rows + self._pulls)

    def roots(self, weights: Floats, sampled: bool) -> tuple[Floats, float]:
        """Return a few rows with the outer product of the trips' gradients, and how many trips."""
        counts = self.trips.weights
        rows = self.gradients(weights) * (counts if sampled else np.sqrt(counts))[:, None]
        n_trips = np.sum(counts > 0 if sampled else counts)
        return np.asarray(np.linalg.qr(rows, mode="r")), float(n_trips)

    def by_cluster(self, weights: Floats) -> tuple[NDArray[Any], Floats]:
        """Return the label and the gradient of each cluster that has any weight."""
        assert self.clusters is not None
        (codes, labels), counts = self.clusters, self.trips.weights
        sums = sums_by(codes, self.gradients(weights) * counts[:, None])
        used = sums_by(codes, counts) > 0
        return labels.values[used], sums[used]


class ShardedLikelihood:
    """An `Objective`. Only weights go to the shards, and only sums come back."""

    first_stage: FirstStage | None = None

    def __init__(
        self, shards: PlacedParts[_Shard], ends: Ends, sampled: bool, cluster: str | None
    ) -> None:
        self._shards, self._sampled, self._cluster = shards, sampled, cluster
        self.tally = Tally(*shards.add(lambda shard: Tally.of(shard.trips, ends)))
        if not self.tally.destination_counts.any():
            raise InputError("Every trip has a weight of zero.")

    def start(self, propose: Callable[[RouteLikelihood], Floats]) -> Floats:
        """Return weights that one shard proposes, and at which every shard's sums converge."""
        proposals: list[Floats] = self._shards.each(lambda shard: propose(shard.likelihood))
        if len(proposals) == 1:
            return proposals[0]
        for weights in proposals:
            if self.at(weights):
                return weights
        raise UnboundedError(
            "No shard of trips has starting weights that suit the others: they seem to lie on "
            "separate networks. Fit each network's trips alone, or add the feature 'constant'."
        )

    def at(self, weights: Floats) -> Point | None:
        if (total := self._shards.add(_Shard.evaluate, weights)) is None:
            return None
        value, gradient, costs, n_shards = total

        def added(question: str) -> Curvature:
            return Curvature(*self._shards.add(_Shard.ask, weights, question))

        curvatures = partial(added, "curvature"), partial(added, "information")
        scores = partial(self._scores, weights)
        return Point(weights, value, gradient, *curvatures, scores, costs / n_shards)

    def _scores(self, weights: Floats) -> Scores:
        """Return the gradient of each cluster, or else rows that stand for those of the trips."""
        if (first := self.first_stage) is not None:
            slopes = np.sum(self._shards.each(_Shard.slopes, weights, first), axis=0)
            self._shards.each(_Shard.allow_for, first, slopes)
        if self._cluster is not None:
            labels, parts = zip(*self._shards.each(_Shard.by_cluster, weights), strict=True)
            keys = [label_key(label) for some in labels for label in some.tolist()]
            codes = np.unique(keys, return_inverse=True)[1]  # A cluster may span shards.
            return Scores(sums_by(codes, np.vstack(parts)), self._cluster)
        roots, counts = zip(*self._shards.each(_Shard.roots, weights, self._sampled), strict=True)
        rows = np.vstack(roots)
        copies = np.full(len(rows), sum(counts) / len(rows))
        return Scores(rows / np.sqrt(copies)[:, None], "trip", copies)

    def fingerprint(self) -> Floats:
        return np.asarray(self._shards.add(lambda shard: fingerprint(shard.trips)))


@contextmanager
def sharded(
    trips: Trips | StoredTrips,
    likelihood: Callable[[Trips], RouteLikelihood],
    ends: Ends,
    ray: RayAddress,
    *,
    sampled: bool = False,
    cluster: str | None = None,
    columns: Sequence[str] = (),
) -> Iterator[ShardedLikelihood]:
    """Yield the likelihood, with a shard on each machine: each must eliminate the whole network.

    Its scores are by `cluster`; or by trip, where one that is not `sampled` may be several. The
    shards keep those of the trips' `columns` that are named.
    """
    count = len(machines(ray))
    loaders = (
        _split(trips, count, cluster, columns) if isinstance(trips, Trips) else trips.loaders(count)
    )
    with place_parts(_Shard, (trips.network, likelihood, cluster), loaders, ray) as shards:
        yield ShardedLikelihood(shards, ends, sampled, cluster)


def _split(trips: Trips, count: int, cluster: str | None, names: Sequence[str]) -> list[Loader]:
    """Trips to one destination share their work, so they go to one shard."""
    columns = {} if cluster is None else {cluster: trips.groups(cluster).codes}
    columns |= {name: trips.column(name) for name in names if name in trips.columns}
    pieces = [trips := replace(trips, columns=columns)]
    if count > 1:
        order = np.argsort(trips.destinations("link"), kind="stable")
        pieces = [trips.select(part) for part in np.array_split(order, min(count, len(trips)))]
        pieces[1:] = [replace(piece, n_dropped=0) for piece in pieces[1:]]
    # Without the network, which travels once for all.
    kept = ("ids", "start", "links", "weights", "given_as", "columns", "n_dropped")
    return [partial(_trips_on, {name: vars(piece)[name] for name in kept}) for piece in pieces]


def _trips_on(fields: dict[str, Any], network: Network) -> Trips:
    return Trips(network=network, **fields)
