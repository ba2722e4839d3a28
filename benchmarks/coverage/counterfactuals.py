"""Elasticities, welfare, sweeps and steps. Each truth is the answer at the true weights."""

from dataclasses import replace
from functools import partial

import numpy as np

import ulterior as ul
from ulterior import analyse

MODES = "bus", "car", "train"


class Shoppers:
    """Simulated choices among three modes, by price and quality."""

    true = np.array([-1.0, 0.7])

    def __init__(self, rng, count, tastes=None):
        self.price, self.quality = rng.uniform(0.5, 2.5, (count, 3)), rng.normal(size=(count, 3))
        utilities = self.utilities(self.true if tastes is None else tastes)
        self.took = (utilities + rng.gumbel(size=(count, 3))).argmax(axis=1)
        self.model = {
            "discount": 0,
            "columns": {"episode": "person", "state": "trip", "action": "mode", "chosen": "took"},
            "features": {"price": "price", "quality": "quality"},
        }

    def utilities(self, weights):
        return weights[0] * self.price + weights[1] * self.quality

    def table(self):
        trips, modes = np.divmod(np.arange(self.price.size), 3)
        columns = {"person": trips // 8, "trip": trips, "mode": np.take(MODES, modes)}
        columns |= {"price": self.price.ravel(), "quality": self.quality.ravel()}
        return columns | {"took": self.took[trips] == modes}

    def fit(self):
        return ul.fit_panel(self.table(), self.model)


def _covering(fit, truth, questions):
    """Say, for each question, how many of its intervals hold the truth's answers."""
    found = {}
    for name, (ask, column) in questions.items():
        answer, right = ask(fit), ask(replace(truth, covariance=None))[column]
        prefix = "after_" * (column == "after")
        low, high = answer[f"{prefix}low_95"], answer[f"{prefix}high_95"]
        found[f"{name} covers"] = np.mean(((low <= right) & (right <= high))[high > low])
    return found


def _of_choices():
    own = {"by_action": True, "show": "share of bus"}
    tax = {"change": "price + 0.5 * (action == 'car')", "per": "price", "show": "welfare"}
    better = {"change": "quality + 1", "per": "price", "show": "welfare"}
    curve = {"scale": {"price": "x"}, "show": "total price"}
    return {
        "elasticity": (partial(analyse.elasticities, to="price", **own), "elasticity"),
        "welfare of a tax": (partial(analyse.what_if, **tax), "change"),
        "welfare of quality": (partial(analyse.what_if, **better), "change"),
        "sweep": (partial(analyse.sweep, name="x", values=[0.5, 2], **curve), "after"),
    }


def one_shot(rng, count=150):
    fit = Shoppers(rng, count).fit()
    return _covering(fit, fit.with_parameters(Shoppers.true), _of_choices())


def classes(rng, count=2400):
    """Seven people in ten mind the price a third as much as the others do."""
    prices = np.repeat(np.where(rng.random(count // 8) < 0.7, -1.0, -3.0), 8)[:, None]
    fit = analyse.latent_classes(Shoppers(rng, count, (prices, 0.7)).fit(), vary="price", starts=1)
    truth = replace(fit, weights=np.array([-1, -3, 0.7, np.log(3 / 7)]))
    return _covering(fit, truth, _of_choices())


def _machine():
    """It wears through six states, and can be renewed."""
    moves = np.zeros((6, 2, 6))
    for state in range(6):
        np.add.at(moves[state, 0], [state, min(state + 1, 5)], [0.5, 0.5])
        moves[state, 1, :2] = 0.8, 0.2
    features = {"wear": np.outer(np.arange(6), [-1, 0]), "cost": np.outer(np.ones(6), [0, -1])}
    return ul.MDP(moves, discount=0.9, start=0), features


def steps(rng, costs=(3.0, 3.0), is_counted=False):
    """Two depots, each with its own cost of a new machine."""
    (mdp, features), logs = _machine(), []
    for cost in costs:
        rewards = 0.4 * features["wear"] + cost * features["cost"]
        policy = ul.soft_value_iteration(mdp.replace(pair_rewards=rewards.ravel())).policy
        logs += ul.simulate(mdp, policy, 40, steps=40, seed=rng)
    log = ul.Demonstrations(*zip(*logs, strict=True), groups={"depot": np.repeat([0, 1], 40)})
    fit = exact = ul.maxent_irl(mdp, features, log)
    if is_counted:
        fit = ul.maxent_irl(ul.count_mdp(log, discount=0.9), features, log)
    truth = exact.with_parameters(np.array([0.4, costs[0]]))
    if costs[0] != costs[1]:
        fit, exact = (analyse.by_group(each, "depot", "cost") for each in (fit, exact))
        truth = replace(exact, weights=np.array([0.4, *costs]))
    what_if, renewals = partial(analyse.what_if, scale={"cost": 1.3}), {"show": "share of 1"}
    questions = {
        "step by step": (partial(what_if, over="step", steps=8, **renewals), "after"),
        "at the observed states": (partial(what_if, over="observed", **renewals), "change"),
        "welfare": (partial(what_if, per="cost", show="welfare"), "change"),
        "elasticity": (partial(analyse.elasticities, **renewals), "elasticity"),
        "sweep": (partial(analyse.sweep, name="cost", values=[2, 5], **renewals), "after"),
    }
    return _covering(fit, truth, questions)


def trips(rng):
    city, true = ul.routes.generate_city(6, kept=0.9, seed=1), np.array([-14, -0.8])
    model = ul.routes.RouteModel.of(city, {"length_km": true[0], "left_turn": true[1]})
    seen = model.sample(*rng.choice(city.links.values, (2, 200)), seed=rng)
    fit = ul.routes.fit(seen, "length_km,left_turn")
    fewer_turns = {"scale": {"left_turn": 2}, "per": "length_km", "show": "welfare"}
    questions = {
        "elasticity of a flow": (
            lambda f: analyse.elasticities(f, "length_km").places,
            "elasticity",
        ),
        "welfare": (partial(analyse.what_if, **fewer_turns), "change"),
    }
    truth = replace(fit, weights=true, model=replace(fit.model, weights=true))
    return _covering(fit, truth, questions)


TRIALS = {
    "150 one-shot choices": one_shot,
    "two latent classes of 300 people": classes,
    "3,200 steps": steps,
    "3,200 steps, counted": partial(steps, costs=(4.5, 4.5), is_counted=True),
    "two groups, counted": partial(steps, costs=(3.0, 4.5), is_counted=True),
    "200 trips": trips,
}
