"""Simulated samples of trips, for the coverage of a route fit's intervals and its tests' size."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial

import numpy as np

import ulterior as ul
from ulterior.routes import Demand, Network, RouteFit, RouteModel, Trips

TRUTH = {"length_km": -14.0, "road=main": 0.3, "u_turn": -1.5}
_WEIGHTS = np.array(list(TRUTH.values()))
_FACTOR = 1.5


@cache
def _model() -> RouteModel:
    return RouteModel.of(ul.routes.generate_city(6, kept=1, seed=0), TRUTH)


def _draw(rng: np.random.Generator, count: int) -> Trips:
    model = _model()
    return model.sample(*rng.integers(len(model.network.links), size=(2, count)), seed=rng)


def _survey(rng: np.random.Generator) -> Trips:
    """Trips on a main road are sampled at a third of the rate, so an unweighted fit is biased."""
    trips = _draw(rng, 900)
    is_main = trips.network.link_attributes["road"][trips.links] == "main"
    chances = np.where(np.add.reduceat(is_main, trips.start[:-1]) > 2, 1 / 3, 1)
    return trips.weighted(100 / chances, "sampling").select(rng.random(len(trips)) < chances)


def _panel(rng: np.random.Generator) -> Trips:
    """Each of 300 people repeats one route, from once to five times."""
    people = np.repeat(np.arange(300), rng.integers(1, 6, 300))
    return replace(_draw(rng, 300).select(people), columns={"person": people})


def _counts(rng: np.random.Generator) -> Trips:
    """Trips between a few pairs, with one row for each route that was seen."""
    trips = _model().sample([0, 30, 77], [50, 101, 9], 200, seed=rng)
    routes = [str(trips[trip]) for trip in range(len(trips))]
    _, rows, counts = np.unique(routes, return_index=True, return_counts=True)
    return trips.select(rows).weighted(counts, "frequency")


def _holds(low: float, truth: float, high: float) -> bool:
    return bool(low <= truth <= high)


@cache
def _question() -> tuple[Demand, float]:
    """Return a demand, and the true change in its total length when length is costlier."""
    demand = Demand(("link", "link"), np.array([0, 30, 77]), np.array([50, 101, 9]), np.ones(3))
    costlier = RouteModel.of(_model().network, TRUTH | {"length_km": _FACTOR * _WEIGHTS[0]})
    after, before = (model.flows(demand).features["length_km"] for model in (costlier, _model()))
    return demand, after - before


def _intervals(fit: RouteFit) -> dict[str, bool]:
    found = {
        f"{name} covers": _holds(low, TRUTH[name], high)
        for name, (low, high) in zip(fit.names, fit.intervals(), strict=True)
    }
    ratios = ul.analyse.ratios(fit, "length_km")
    ratio = _WEIGHTS[1] / _WEIGHTS[0]
    found["ratio covers"] = _holds(ratios["low_95"][0], ratio, ratios["high_95"][0])
    demand, change = _question()
    answer = ul.analyse.what_if(fit, scale={"length_km": _FACTOR}, demand=demand)
    row = list(answer.columns["quantity"]).index("total length_km")
    return found | {"what-if covers": _holds(answer["low_95"][row], change, answer["high_95"][row])}


def _differs(fit: RouteFit) -> dict[str, bool]:
    p_value = ul.analyse.by_group(fit, "half", "length_km").differences()["length_km"]
    return {"Wald test of groups rejects": p_value < 0.05}


def _halved(trips: Trips) -> Trips:
    units = trips.columns.get("person", np.arange(len(trips)))
    return replace(trips, columns=trips.columns | {"half": units % 2})


def plain(rng: np.random.Generator) -> dict[str, bool]:
    fit = ul.routes.fit(_halved(_draw(rng, 500)), list(TRUTH))
    held = fit.refit(fixed={"road=main": TRUTH["road=main"]})
    rejects = ul.analyse.likelihood_ratio(fit, held).p_value < 0.05
    return _intervals(fit) | _differs(fit) | {"likelihood ratio rejects": rejects}


def frequency_weights(rng: np.random.Generator) -> dict[str, bool]:
    return _intervals(ul.routes.fit(_counts(rng), list(TRUTH)))


def sampling_weights(rng: np.random.Generator) -> dict[str, bool]:
    fit = ul.routes.fit(_halved(_survey(rng)), list(TRUTH))
    return _intervals(fit) | _differs(fit)


def clusters(rng: np.random.Generator) -> dict[str, bool]:
    fit = ul.routes.fit(_halved(_panel(rng)), list(TRUTH), cluster="person")
    return _intervals(fit) | _differs(fit)


def _bootstrap(kind: str, rng: np.random.Generator) -> dict[str, bool]:
    """Three parallel roads, since a bootstrap takes 200 refits."""
    km = np.array([1.0, 2.0, 3.0])
    network = Network.of("aaa", "bbb", {"km": km})
    taken = rng.choice(3, 200, p=np.exp(-km) / np.exp(-km).sum())
    trips, cluster = Trips.of(network, taken[:, None]), None
    if kind == "sampling weights":
        trips = trips.weighted(rng.uniform(50, 150, len(trips)), "sampling")
    elif kind == "clusters":
        people, cluster = np.repeat(np.arange(len(trips)), 3), "person"
        trips = replace(trips.select(people), columns={"person": people})
    fit = ul.routes.fit(trips, "km", origin="node", destination="node", cluster=cluster)
    found = ul.analyse.bootstrap(fit, seed=rng)
    return {"bootstrap covers": _holds(found["low_95"][0], -1, found["high_95"][0])}


TRIALS: dict[str, Callable[[np.random.Generator], dict[str, bool]]] = {
    "trips": plain,
    "trips, frequency weights": frequency_weights,
    "trips, sampling weights": sampling_weights,
    "trips, clusters": clusters,
    "trips, bootstrap": partial(_bootstrap, "plain"),
    "trips, bootstrap with sampling weights": partial(_bootstrap, "sampling weights"),
    "trips, bootstrap with clusters": partial(_bootstrap, "clusters"),
}
