"""A new road in a congested city. The truth is the answer at the true weights."""

from dataclasses import replace
from functools import partial

import numpy as np

import ulterior as ul
from benchmarks.coverage.counterfactuals import _covering


def new_road(rng):
    city, true = ul.routes.generate_city(5, kept=1.0, seed=1), np.array([-14, -0.8])
    model = ul.routes.RouteModel.of(city, {"length_km": true[0], "left_turn": true[1]})
    seen = model.sample(*rng.choice(city.links.values, (2, 200)), seed=rng)
    fit = ul.routes.fit(seen, "length_km,left_turn")
    demand = ul.routes.Demand(("node", "node"), *np.array([[0, 4, 1], [24, 20, 23]]), np.ones(3))
    road = ul.routes.Network.of([6], [18], {"length_km": [0.3]}, links=[999])
    busy = {"demand": demand, "add": road, "congested": "length_km", "capacity": "0.4"}
    ask = partial(ul.analyse.what_if, **busy, per="length_km", show="welfare")
    questions = {
        "welfare": (ask, "change"),
        "change in a flow": (partial(_of_links, ask), "change"),
    }
    truth = replace(fit, weights=true, model=replace(fit.model, weights=true))
    return _covering(fit, truth, questions)


def _of_links(ask, fit):
    return {key.removeprefix("flow_"): of for key, of in ask(fit).places.table().items()}


TRIALS = {"200 trips, and a new road under congestion": new_road}
