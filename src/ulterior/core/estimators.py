"""What every user of a scikit-learn estimator needs."""

from typing import Any


def seeded_clone(estimator: Any, seed: int) -> Any:
    """Return an unfitted copy in which each `random_state` that was left open is `seed`."""
    from sklearn.base import clone

    parameters = estimator.get_params()
    unseeded = [
        key for key in parameters if key.endswith("random_state") and parameters[key] is None
    ]
    return clone(estimator).set_params(**dict.fromkeys(unseeded, seed))
