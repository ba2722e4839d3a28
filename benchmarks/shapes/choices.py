"""Counterfactuals and people who differ, on simulated surveys and panels of awkward shapes."""

from typing import Any

import numpy as np

import ulterior as ul
from benchmarks.shapes.clock import Clock
from ulterior import analyse


def survey(timed: Clock, size: float) -> None:
    """Many people with a few choices each, in 50 regions."""
    _every_job(timed, *_offers(int(2000 * size), 8, 5, 5))


def catalogue(timed: Clock, size: float) -> None:
    """Each choice is among 100 of 5,000 products."""
    _every_job(timed, *_offers(int(500 * size), 4, 100, 5000))


def diaries(timed: Clock, size: float) -> None:
    """Fifty people with very many choices each."""
    _every_job(timed, *_offers(50, int(400 * size), 3, 3))


def pantry(timed: Clock, size: float) -> None:
    """Households stock up when the price is low: a dynamic model of 500 states, or 5,000."""
    people, weeks, room, rng = int(1000 * size), 40, int(50 * size), np.random.default_rng(0)
    stock, price = rng.integers(room, size=people), rng.integers(10, size=people)
    thrift, rows = rng.lognormal(-1, 0.3, people), []
    for week in range(weeks):
        urge = 2 - 3 * stock / room - thrift * price
        bought = (urge + rng.logistic(size=people) > 0).astype(int)
        rows.append([np.arange(people), np.full(people, week), stock, price, bought])
        stock = np.clip(stock + 3 * bought - 1, 0, room - 1)
        price = np.clip(price + rng.integers(-2, 3, people), 0, 9)
    table = dict(zip(["episode", "step", "stock", "price", "action"], np.hstack(rows), strict=True))
    rule = f"max(min(stock + 3 * action - 1, {room - 1}), 0)"
    model = {
        "discount": 0.98,
        "episodes": "cut",
        "states": {"stock": {"next": rule}, "price": {"given": ["price"]}},
        "features": {"cost": "price * action", "buy": "action", "storage": f"stock / {room}"},
    }
    _every_job(timed, table | {"region": table["episode"] % 50, "day": table["step"]}, model)


def _offers(people: int, each: int, width: int, products: int) -> tuple[Any, Any]:
    rng, choices = np.random.default_rng(0), people * each
    choice, names = np.repeat(np.arange(choices), width), ["price", "a", "b", "c", "d"]
    person, values = choice // each, rng.random((5, len(choice)))
    tastes = rng.normal([-2, 1, 1, -1, 0.5], [0.5, 1, 0, 0, 0], (people, 5))
    utility = (tastes[person].T * values).sum(axis=0) + rng.gumbel(size=len(choice))
    utility = utility.reshape(choices, width)
    product = (rng.integers(products, size=(choices, 1)) + np.arange(width)) % products
    table = {"episode": person, "state": choice, "action": product.ravel()}
    table |= {"took": (utility == utility.max(axis=1, keepdims=True)).ravel().astype(int)}
    table |= {"region": person % 50, "day": choice % 365, **dict(zip(names, values, strict=True))}
    features = {"cost": "price"} | {name: name for name in names[1:]}
    return table, {"discount": 0, "columns": {"chosen": "took"}, "features": features}


def _every_job(timed: Clock, table: Any, model: Any) -> None:
    fit = timed.needed(ul.fit_panel, table, model, groups=["region", "day"])
    timed(ul.panels.predict, fit, table)
    timed(analyse.what_if, fit, change="price * 1.1")
    timed(analyse.sweep, fit, "x", np.linspace(0.5, 1.5, 21), change="price * x")
    timed(analyse.elasticities, fit, "price")
    vary = fit.names[:2]
    for note, kind in {
        "groups": timed(analyse.by_group, fit, "region", vary),
        "drift": timed(analyse.drift, fit, vary, along="day"),
        "classes": timed(analyse.latent_classes, fit, 2, vary=vary),
        "random": timed(analyse.random_weights, fit, vary),
    }.items():
        if kind is not None:
            timed(ul.panels.predict, kind, table, note=note)
            timed(analyse.what_if, kind, change="price * 1.1", note=note)
