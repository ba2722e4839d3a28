"""A user's scikit-learn estimator: checked, seeded throughout, and named when it fails."""

import copy
import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from ulterior.core.errors import InputError


def is_classifier(name: str, estimator: Any) -> bool:
    """Return whether `estimator` is a classifier, and not a regressor. Anything else is refused."""
    from sklearn import base

    if isinstance(estimator, type):
        raise InputError(f"{name} is a class. Give an instance: {estimator.__name__}().")
    has_tags = hasattr(estimator, "__sklearn_tags__") and hasattr(estimator, "fit")
    if has_tags and base.is_classifier(estimator):
        return True
    # One that states no kind, as a user's own may not, is a regressor if it predicts.
    if not (has_tags and hasattr(estimator, "predict")) or (
        estimator.__sklearn_tags__().estimator_type not in (None, "regressor")
    ):
        raise InputError(
            f"{name} is a {type(estimator).__name__}, which is no scikit-learn classifier or "
            "regressor. Give one, such as RandomForestRegressor()."
        )
    return False


def seeded_clone(estimator: Any, seed: int) -> Any:
    """Return an unfitted copy, with `seed` for every `random_state` that was left open in it."""
    from sklearn.base import clone

    # A clone still shares any frozen estimator with the user's own.
    return _seeded(copy.deepcopy(clone(estimator)), seed % 2**32)


def _seeded(part: Any, seed: int) -> Any:
    """`get_params` does not look into a `cv`, a grid of estimators or a scoring function."""
    if type(part) in (list, tuple):
        return type(part)(_seeded(each, seed) for each in part)
    if type(part) is dict:
        return {key: _seeded(each, seed) for key, each in part.items()}
    if inspect.isfunction(part) or isinstance(part, partial):
        stated = inspect.signature(part).parameters.get("random_state")
        return partial(part, random_state=seed) if stated and stated.default is None else part
    if hasattr(part, "get_params") and not isinstance(part, type):
        for name, value in part.get_params(deep=False).items():
            is_open = name == "random_state" and value is None
            if (new := seed if is_open else _seeded(value, seed)) is not value:
                part.set_params(**{name: new})
    elif hasattr(part, "split") and getattr(part, "random_state", 0) is None:
        part.random_state = seed
    return part


@contextmanager
def asking(estimator: Any, rows: str) -> Iterator[None]:
    """Say which estimator refused which rows, as the user never sees those."""
    try:
        yield
    except ValueError as error:
        raise InputError(
            f"{type(estimator).__name__} cannot learn from {rows}: {str(error).strip()} "
            "Change its parameters, or choose another."
        ) from error
