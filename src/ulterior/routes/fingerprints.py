"""Tells samples of trips apart by a few numbers, which add up over shards."""

import zlib

import numpy as np
from numpy.typing import NDArray

from ulterior.core.arrays import renumber, segment_of
from ulterior.core.types import Floats
from ulterior.model.labels import label_key
from ulterior.routes.trips import Trips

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
