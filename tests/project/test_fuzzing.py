"""Any model file, and any change to its columns, gives a result or an InputError.

Each `try_…` takes a `random.Random`, so a longer search need only call it with more seeds.
"""

import copy
import datetime
import functools
import math
from collections import Counter
from random import Random

import numpy as np
import pytest

import ulterior as ul

NUMBERS = [*"0123", "0.5", ".1", "1e-320", "1e18", "1e300", "1e999", str(2**53 + 1), "9" * 400]
TEXTS = ["'a'", '"b"', "''", "'renew'", "'keep'", "'1'", "'true'", "'nan'", "'é''s'", "'{}'"]
OPERATORS = ["+", "-", "*", "*", "/", "**", "==", "==", "!=", "<", "<=", ">", ">=", "and", "or"]
DEBRIS = [*"()()[]{},.'\"`=^&|!%:;\\\n\t\0 _e²٣é\ud800", " in ", " not ", "**", "(" * 40, "-" * 40]
ODD = [0, 1, -1, 2, 0.5, -0.5, 1.0, 7, 1e-300, 1e300, 2**63, 10**400, math.nan, math.inf, True]
ODD += [False, "", " ", "5", "cut", "ended", "fixed", "counted", "increments", "action", "step"]
ODD += ["wear", "site", "episode", [], [[]], [1, "a"], {}, {"a": {}}, datetime.date(2020, 1, 1)]


def expression(random, names, depth=3):
    def part():
        return expression(random, names, depth - 1)

    match random.randrange(10) if depth else random.randrange(3):
        case 0 | 1:
            return random.choice(names)
        case 2:
            return random.choice(random.choice([NUMBERS[:6], NUMBERS, TEXTS]))
        case 3:
            return random.choice(["-{}", "+{}", "(not {})", "({})"]).format(part())
        case 4:
            return f"{random.choice(['log', 'exp', 'sqrt', 'abs', 'category'])}({part()})"
        case 5:
            return f"{random.choice(['min', 'max'])}({part()}, {part()})"
        case 6:
            items = (expression(random, NUMBERS + TEXTS, random.randrange(2)) for _ in range(2))
            return f"({part()} {random.choice(['in', 'not in'])} ({', '.join(items)}))"
    return random.choice(["{} {} {}", "({} {} {})"]).format(
        part(), random.choice(OPERATORS), part()
    )


def mistyped(random, text):
    while random.random() < 0.15:
        at = random.randint(0, len(text))
        text = text[:at] + random.choice([*DEBRIS, ""]) + text[at + random.randrange(2) :]
    return text


def written(random, names):
    return mistyped(random, expression(random, names, random.randrange(4)))


@functools.cache
def panel():
    rng = np.random.default_rng(0)
    renews, wear = rng.random((30, 8)) < 0.3, np.zeros((30, 8), int)
    for step in range(7):
        wear[:, step + 1] = wear[:, step] * ~renews[:, step] + rng.integers(2, size=30)
    rows = {"episode": np.arange(240) // 8, "step": np.arange(240) % 8, "wear": wear.ravel()}
    rows |= {"price": rng.integers(1, 3, 240), "site": np.repeat([*"ab"], 120)}
    rows |= {"took": np.arange(240) % 2, "pair": np.arange(240) // 2, "cost": rng.random(240)}
    rows["option"] = np.where(np.arange(240) % 2 == rng.integers(2, size=120).repeat(2), "a", "b")
    return rows | {"action": np.where(renews.ravel(), "renew", "keep")}


WEAR = {"width": 1, "bins": 3, "moves": "increments", "reset": "action == 'renew'"}
FEATURES = {"upkeep": {"keep": "wear"}, "outlay": "price * (action == 'renew')"}
STATES = {"wear": WEAR, "price": {"given": "price"}, "site": {"moves": "fixed"}}
COUNT = {"initial": 0, "next": "min(count + (action == 'renew'), 2)"}
LONG = {"state": "pair", "action": "option", "chosen": "took", "step": ""}
MODELS = [
    {"discount": 0.5, "episodes": "cut", "states": STATES, "features": FEATURES},
    {"horizon": 8, "states": STATES | {"count": COUNT}, "features": FEATURES},
    {"discount": 0.9, "episodes": "ended", "states": STATES, "features": FEATURES},
    {"discount": 0, "features": FEATURES, "available": {"renew": "price > 0"}},
    {"discount": 0, "columns": LONG, "features": {"cost": "cost", "of": "category(action)"}},
]
NAMES = ["wear", "wear", "price", "price", "site", "action"]
OF_A_VARIABLE = {
    "width": [1, 2, 0.5, 0.3, 100],
    "low": [0, -1, 1],
    "bins": [2, 3, 50],
    "moves": ["fixed", "counted", "increments"],
    **dict.fromkeys(["given", "reset", "next", "initial"]),
}
KEYS = {
    "discount": [0, 0.99, 1],
    "horizon": [1, 2, 8, 20],
    "first_step": [0, -2, 1],
    "episodes": ["cut", "ended"],
    **dict.fromkeys(["where", "terminal", "ends_given", "final_values", "features.new"]),
    **dict.fromkeys(["features.outlay", "features.upkeep.renew", "available.renew"]),
    **dict.fromkeys(["columns", "states", "features", "available", "states.wear"], ({},)),
    **{f"columns.{key}": ["", *NAMES, *LONG.values()] for key in ("episode", *LONG)},
    **{f"states.{name}.{key}": usual for name in STATES for key, usual in OF_A_VARIABLE.items()},
    "features.constant": [False, 1],
    "states.price": [{}, {"bins": 2}, {"width": 1}, {"next": "price", "initial": "price"}],
    "states.count": [COUNT, COUNT | {"width": 1, "bins": 2}],
    "states.count.next": None,
}
"""Each key's usual values, or None for an expression."""


def model_from(random):
    model = copy.deepcopy(random.choice(MODELS))
    for _ in range(random.choice([1, 1, 2, 3])):
        usual = KEYS[key := random.choice([*KEYS, *(key for key in KEYS if not KEYS[key])])]
        if key.startswith("states.") and "states" not in model:
            usual, key = None, "features.new"
        section, (*above, name) = model, key.split(".")
        for each in above:
            section = found if isinstance(found := section.setdefault(each, {}), dict) else {}
        if name in section and random.random() < 0.2:
            del section[name]
        elif usual or random.random() < 0.15:
            section[name] = copy.deepcopy(random.choice(random.choice([usual or ODD] * 2 + [ODD])))
        else:
            section[name] = written(random, NAMES + ["step", "count"] * ("horizon" in model))
    return model


def try_model(random):
    fit = ul.fit_panel(panel(), model_from(random))
    assert np.isfinite(fit.weights).all()
    assert fit.summary()
    return fit


@functools.cache
def fitted(number):
    return ul.fit_panel(panel(), MODELS[number])


def try_change(random):
    change = random.choice(["price = ", "price * ", "wear + ", "site = ", "outlay * ", ""])
    fit = fitted(random.choice([0, 3]))
    assert ul.analyse.what_if(fit, change=[change + written(random, NAMES)]).summary()


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(("attempt", "count"), [(try_model, 300), (try_change, 200)])
def test_the_outcome_is_a_result_or_an_input_error(attempt, count):
    outcomes = Counter()
    for seed in range(count):
        try:
            attempt(Random(seed))
            outcomes["result"] += 1
        except ul.InputError:
            outcomes["refusal"] += 1
    assert min(outcomes["result"], outcomes["refusal"]) > count / 20


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"features": {"outlay": {"renew": "exp(price * 200)"}}}, r"is 5\.22147e\+173"),
        ({"states": STATES | {"wear": WEAR | {"low": -1e18}}}, "cannot be told apart"),
        ({"states": STATES | {"wear": WEAR | {"width": 1e-300}}}, "cannot be told apart"),
        ({"states": STATES | {"wear": WEAR | {"width": 10**400}}}, "give a finite number"),
        ({"first_step": 2**63, "horizon": 8}, "give a whole number"),
    ],
)
def test_numbers_beyond_a_float_are_refused(change, message):
    with pytest.raises(ul.InputError, match=message):
        ul.fit_panel(panel(), MODELS[0] | change)


def test_a_huge_feature_is_refused_however_it_is_given():
    mdp, shown = ul.MDP([[[1], [1]]], horizon=1), ul.Demonstrations([[0]] * 3, [[0], [1], [1]])
    with pytest.raises(ul.InputError, match=r"reaches -1e\+200"):
        ul.maxent_irl(mdp, [[[0], [-1e200]]], shown)


@pytest.mark.parametrize(
    ("capacity", "error", "message"),
    [
        ("1 + left_turn", ul.InputError, "left_turn belongs to turns"),
        ("length_km ** 3", ul.ConvergenceError, "times its capacity"),
    ],
)
def test_a_capacity_that_cannot_serve_gets_a_message(capacity, error, message):
    city = ul.routes.generate_city(3, kept=1.0, seed=0)
    demand = ul.routes.Demand(("node", "node"), np.array([0, 2]), np.array([8, 6]), np.ones(2))
    options = {"congested": "length_km", "capacity": capacity, "max_loadings": 200}
    with pytest.raises(error, match=message):
        ul.routes.assign(city, demand, weights={"length_km": -15.0}, **options)
