"""Simulated trips under the richer route models, for the coverage of their intervals."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

import ulterior as ul
from ulterior.routes import Network, RouteModel, Trips

_COMMON = {"length_km": -14.0, "u_turn": -1.5}
_TRAVELLERS = {"length_km": -9.0, "length_km*income": -5.0, "u_turn": -1.5}
_SIZED, _NESTED = _COMMON | {"link_size": -0.8}, _COMMON | {"exits [nest]": -0.15}


@cache
def _city() -> Network:
    return ul.routes.generate_city(6, kept=0.9, seed=0)


def _draw(model: RouteModel, rng: np.random.Generator, count: int = 400, **columns: Any) -> Trips:
    ends = np.random.default_rng(0).choice(_city().links.values, (2, 40))
    return model.sample(*ends, count // 40, columns=columns, seed=rng)


def _covers(trips: Trips, truth: dict[str, float], **options: Any) -> dict[str, bool]:
    fit = ul.routes.fit(trips, [name for name in truth if "[" not in name], **options)
    intervals = zip(fit.names, fit.intervals(), strict=True)
    return {f"{name} covers": bool(low <= truth[name] <= high) for name, (low, high) in intervals}


def travellers(rng: np.random.Generator) -> dict[str, bool]:
    incomes = rng.uniform(0.5, 1.5, 40)
    model = RouteModel.of(_city(), _TRAVELLERS, columns={"income": incomes})
    return _covers(_draw(model, rng, income=incomes), _TRAVELLERS)


def nested(rng: np.random.Generator) -> dict[str, bool]:
    return _covers(_draw(RouteModel.of(_city(), _NESTED), rng), _NESTED, nest="exits")


def link_size_at_given_weights(rng: np.random.Generator) -> dict[str, bool]:
    return _covers(_draw(RouteModel.of(_city(), _SIZED), rng), _SIZED, link_size_at=_COMMON)


@cache
def _consistent() -> RouteModel:
    """Return the model whose reference is what a fit without link size finds in its own trips."""
    at = _COMMON
    for _ in range(5):
        model = RouteModel.of(_city(), _SIZED, link_size_at=at)
        plain = ul.routes.fit(_draw(model, np.random.default_rng(0), 200_000), list(_COMMON))
        at = dict(zip(plain.names, plain.weights.tolist(), strict=True))
    return RouteModel.of(_city(), _SIZED, link_size_at=at)


def link_size(rng: np.random.Generator) -> dict[str, bool]:
    return _covers(_draw(_consistent(), rng), _SIZED)


TRIALS: dict[str, Callable[[np.random.Generator], dict[str, bool]]] = {
    "trips, features of travellers": travellers,
    "trips, nested": nested,
    "trips, link size at given weights": link_size_at_given_weights,
    "trips, link size": link_size,
}
