"""A generated city, for demonstrations, tests and benchmarks."""

from dataclasses import replace

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

from ulterior.core.checks import check_count
from ulterior.core.errors import InputError
from ulterior.core.types import Seed
from ulterior.routes.network import Network

_BLOCK_METRES = 100.0
_METRES_IN_A_DEGREE = 111_320.0
_JITTER = 0.2
_BLOCKS_BETWEEN_MAIN_ROADS = 5


def generate_city(size: int, *, kept: float = 0.7, seed: Seed = None) -> Network:
    """Return a `size` × `size` lattice of two-way streets, of which a random share is `kept`.

    Only the largest connected part remains. Links have `length_km` and `road`, "main" or "side".
    The city lies in the sea, at longitude 0 and latitude 0.
    """
    size, generator = check_count("size", size, 2), np.random.default_rng(seed)
    grid = np.arange(size * size).reshape(size, size)
    streets = np.hstack([[g[:, :-1].ravel(), g[:, 1:].ravel()] for g in (grid, grid.T)])
    streets = streets[:, generator.random(streets.shape[1]) < kept]
    if not streets.size:
        raise InputError(f"kept is {kept!r}, which leaves no streets.")
    joined = sparse.coo_array((np.ones(streets.shape[1]), streets), (grid.size, grid.size))
    part = csgraph.connected_components(joined, directed=False)[1]
    streets = streets[:, part[streets[0]] == np.bincount(part).argmax()]
    tails, heads = np.hstack([streets, streets[::-1]])

    corners = np.column_stack(np.divmod(grid.ravel(), size))
    metres = _BLOCK_METRES * (corners + generator.uniform(-_JITTER, _JITTER, corners.shape))
    on_main = corners % _BLOCKS_BETWEEN_MAIN_ROADS == 0
    along_main = (corners[tails] == corners[heads]) & on_main[tails]
    attributes = {
        "length_km": np.linalg.norm(metres[heads] - metres[tails], axis=1) / 1000,
        "road": np.where(along_main.any(axis=1), "main", "side"),
    }
    network = Network.of(tails, heads, attributes)
    coordinates = metres[network.labels("node").values] / _METRES_IN_A_DEGREE
    return replace(network, coordinates=coordinates, degrees=True)
