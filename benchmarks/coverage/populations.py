"""Simulated people who differ, or who drift: the intervals of their fits under default settings."""

from functools import cache, partial

import numpy as np

import ulterior as ul
from benchmarks.coverage.steps import world
from ulterior import analyse

_SETS = {"episode": "person", "state": "set", "action": "option", "chosen": "taken"}


def _covers(fit, truth):
    rows = zip(fit.names, truth, fit.intervals(), strict=True)
    return {f"{name} covers": low <= true <= high for name, true, (low, high) in rows}


def _shoppers(rng, tastes, choices):
    x = rng.normal(size=(len(tastes), choices, 3, 2))
    rewards = np.einsum("ntad,nd->nta", x, tastes) + rng.gumbel(size=x.shape[:3])
    rows, taken = np.arange(rewards.size), rewards == rewards.max(axis=2, keepdims=True)
    table = {"person": rows // (3 * choices), "set": rows // 3, "option": rows % 3}
    table |= {"taken": 1 * taken.ravel(), "price": x[..., 0].ravel(), "size": x[..., 1].ravel()}
    features = {"price": "price", "size": "size"}
    return ul.fit_panel(table, {"discount": 0, "columns": _SETS, "features": features})


def one_shot(people, choices, rng):
    """A log-normal price and a normal size, correlated."""
    z = rng.multivariate_normal([0, 0], [[1, 0.5], [0.5, 1]], people)
    tastes = np.column_stack([-np.exp(0.5 * z[:, 0]), 1 + 0.8 * z[:, 1]])
    plain = _shoppers(rng, tastes, choices)
    fit = analyse.random_weights(plain, log_normal="price", correlated=True)
    mean = np.exp(0.125)
    found = _covers(fit, [-mean, 1, mean * np.expm1(0.25) ** 0.5, 0.8, 0.5])
    ratios, ratio = analyse.ratios(fit, "price"), -mean * (1 - 0.5 * 0.8 * 0.5)
    return found | {"mean ratio covers": ratios["low_95"][0] <= ratio <= ratios["high_95"][0]}


def alike(rng):
    plain = _shoppers(rng, np.tile([-1.0, 1.0], (200, 1)), 8)
    tests = (
        analyse.likelihood_ratio(plain, analyse.random_weights(plain, v)) for v in ("size", None)
    )
    return {
        f"test of {n} variances rejects": test.p_value < 0.05 for n, test in enumerate(tests, 1)
    }


def _steps(rng, own, policies):
    """Return 25 steps for each person. `policies(step)` has shape (people, states, actions)."""
    moves = own.mdp.pair_transitions.toarray().cumsum(axis=1)
    people = np.arange(len(policies(0)))
    states, actions = [rng.integers(own.mdp.n_states, size=len(people))], []
    for step in range(25):
        actions.append(1 * (rng.random(len(people)) < policies(step)[people, states[-1], 1]))
        ahead = moves[2 * states[-1] + actions[-1]] > rng.random((len(people), 1))
        states.append(ahead.argmax(axis=1))
    return ul.Demonstrations(np.transpose(states), np.transpose(actions), episodes="cut")


@cache
def _policies():
    """At each of many weights for switching, between which a person's is interpolated."""
    from scipy.interpolate import CubicSpline

    grid = np.linspace(-7, 6, 131)
    return CubicSpline(grid, [world(8).solved([2, w]).policy.probabilities(0) for w in grid])


def dynamic(counted, rng):
    own, policies = world(8), _policies()(rng.normal(-0.5, 1, 200))
    fit = analyse.random_weights(own.fit(_steps(rng, own, lambda _: policies), counted), "switch")
    found = _covers(fit, [2, -0.5, 1])
    if not counted:
        answer = analyse.what_if(fit, shift={"switch": 1}, show="share of 1")
        found["what-if covers"] = answer["low_95"][0] <= _true_change() <= answer["high_95"][0]
    return found


@cache
def _true_change():
    z, shares = np.polynomial.hermite_e.hermegauss(16)
    before, after = ([world(8).outcome([2, mean + each])[1] for each in z] for mean in (-0.5, 0.5))
    return np.subtract(after, before) @ shares / shares.sum()


def drifting(slope, rng):
    def course(step):
        return -0.5 + slope * np.sin(step / 8)

    own = world(8)
    log = _steps(rng, own, lambda step: _policies()(np.full(200, course(step))))
    fit = analyse.drift(own.fit(log), "switch")
    curve, truth = fit.curve, course(fit.curve["time"])
    inside = (curve["low_95"] <= truth) & (truth <= curve["high_95"])
    found = {"curve at a random time covers": rng.choice(inside)}
    return found | {
        f"drift {'found' if slope else 'test rejects'}": fit.differences()["switch"] < 0.05
    }


@cache
def _city():
    return ul.routes.generate_city(5, kept=1, seed=0)


def travellers(rng):
    """100 people make 10 trips each, with a log-normal cost of length."""
    routes = []
    for length in -8 * np.exp(0.5 * rng.normal(size=100)):
        model = ul.routes.RouteModel.of(_city(), {"length_km": length, "constant": -1.5})
        routes += model.sample(*rng.integers(len(_city().links), size=(2, 10)), seed=rng)
    trips = ul.routes.Trips.of(_city(), routes)
    trips.columns["person"] = np.arange(1000) // 10
    plain = ul.routes.fit(trips, "length_km,constant")
    fit = analyse.random_weights(plain, "length_km", log_normal="length_km", by="person")
    mean = 8 * np.exp(0.125)
    return _covers(fit, [-mean, -1.5, mean * np.expm1(0.25) ** 0.5])


TRIALS = {
    "one-shot, 300 people, 10 choices each": partial(one_shot, 300, 10),
    "one-shot, 40 people, 300 choices each": partial(one_shot, 40, 300),
    "one-shot, all alike": alike,
    "dynamic, 200 people, 25 steps each": partial(dynamic, False),
    "dynamic, counted transitions": partial(dynamic, True),
    "travellers": travellers,
    "a drift": partial(drifting, 1.0),
    "no drift": partial(drifting, 0.0),
}
