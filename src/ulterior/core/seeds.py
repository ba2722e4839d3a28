"""Two random choices that a seed must fix: which data are held out, and an estimator's draws."""

from typing import Any

import numpy as np

from ulterior.core.types import Ints, Seed

_BLOCK = 10


def spread_order(count: int, seed: Seed) -> Ints:
    """Return 0 to `count` − 1 in a random order, any stretch of which is spread evenly over them.

    A file may be sorted by its outcome. A plain permutation with a fixed seed would then make the
    same error on every such file. Here each ten neighbours give a stretch its share of them.
    It sees positions alone, and never an outcome.
    """
    # A stream of its own: the data may have been simulated from this very seed.
    rng = np.random.default_rng(np.random.default_rng(seed).integers(2**63))
    ranks = rng.permuted(np.tile(np.arange(_BLOCK), (count // _BLOCK + 1, 1)), axis=1)
    return np.argsort(ranks.ravel()[:count] + rng.random(count))


def seeded_clone(estimator: Any, seed: int) -> Any:
    """Return an unfitted copy of a scikit-learn estimator, with `seed` for each open seed."""
    from sklearn.base import clone

    parameters = estimator.get_params()
    unseeded = [
        key for key in parameters if key.endswith("random_state") and parameters[key] is None
    ]
    return clone(estimator).set_params(**dict.fromkeys(unseeded, seed))
