"""The language of expressions, against Python's own arithmetic; and recipes on new rows."""

import math
import random
from pathlib import Path

import numpy as np
import pytest

import ulterior as ul
from ulterior.model.expressions import Rows, parse, split_outside, text_column
from ulterior.model.labels import LabelColumn
from ulterior.model.recipe import FeatureRecipe
from ulterior.routes import Network, RouteFeatures, RouteModel

NAN = math.nan


def rows(**columns):
    arrays = {name.replace("_", " "): np.array(values) for name, values in columns.items()}
    held = {n: text_column(a) if a.dtype.kind == "U" else a * 1.0 for n, a in arrays.items()}

    def column(name):
        if name not in held:
            raise ul.InputError(f"There is no column {name!r}.")
        return held[name]

    return Rows(len(next(iter(arrays.values()))), column, lambda row: f"at row {row}")


def recipe(table, **features):
    return FeatureRecipe.found(
        [(name, [(text, None)]) for name, text in features.items()], lambda _: table
    )


X, Y, MODE = [1, 2, 3, 0.5], [2, 2, -1, 4], ["bus", "car", "bus", "tram"]


@pytest.mark.parametrize(
    ("text", "python"),
    [
        ("x + y * 2 - 1 - x / 4 / y", lambda x, y, m: x + y * 2 - 1 - x / 4 / y),
        ("-x ** 2 + 2 ** -y + 2 ** x ** 2", lambda x, y, m: -(x**2) + 2**-y + 2**x**2),
        ("1 <= x < y", lambda x, y, m: 1 <= x < y),
        ("not x == 2 and y > 0 or x == 3", lambda x, y, m: (x != 2 and y > 0) or x == 3),
        ("(x != y) + (x > 1) - (2 == y)", lambda x, y, m: (x != y) + (x > 1) - (y == 2)),
        ("y in (-1, 4,) or x not  in (1, .5, 3)", lambda x, y, m: y in (-1, 4) or x == 2),
        ("x * (`the mode` in ('bus', \"tram\"))", lambda x, y, m: x * (m != "car")),
        ("'bus' != `the mode`", lambda x, y, m: m != "bus"),
        (
            "log(x) + exp(y) * sqrt(abs(y))",
            lambda x, y, m: math.log(x) + math.exp(y) * abs(y) ** 0.5,
        ),
        ("min(x, y, 1.5e0) - max(x, y)", lambda x, y, m: min(x, y, 1.5) - max(x, y)),
        ("7", lambda x, y, m: 7),
    ],
)
def test_values_are_pythons(text, python):
    found = parse(text).numbers(rows(x=X, y=Y, the_mode=MODE))
    np.testing.assert_allclose(found, list(map(python, X, Y, MODE)), rtol=1e-14)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("x > 0", [NAN, NAN, 1]),
        ("x != 1", [NAN, NAN, 0]),
        ("not x", [NAN, NAN, 0]),
        ("max(x, 0) * y", [NAN, NAN, 1]),
        ("y and x", [0, NAN, 1]),
        ("x or y", [NAN, 1, 1]),
        ("a == b", [NAN, 0, 1]),
        ("a not in ('q')", [NAN, 1, 0]),
        ("(x == '') + (a != '')", [1, 2, 1]),
    ],
)
def test_a_blank_is_neither_zero_nor_false(text, expected):
    table = rows(x=[NAN, NAN, 1], y=[0, 1, 1], a=["", "p", "q"], b=["p", "q", "q"])
    np.testing.assert_array_equal(parse(text).values(table), expected)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x = 1", "character 3.*Write =="),
        ("x ^ 2", r"Write \*\*"),
        ("lg(x)", "Did you mean 'log'"),
        ("__import__('os')", "is no function"),
        ("x.real", "'.' stands where"),
        ("(x", r"ends where \) should"),
        ("mode == 'bus", "never closed"),
        ("max(x)", "two or more"),
        ("x in (y)", "list only numbers"),
        ("mode + 1", "mode holds text"),
        ("x == 'one'", "x holds numbers, and 'one'"),
        ("1 + category(x)", "can only be a feature or multiply"),
        ("log(y)", "log.y. is not a finite number at row 2, where y is -1"),
        ("x + gap", "gap is blank at row 1 and 1 other"),
        ("mode == 'buss'", "never 'buss'. Did you mean 'bus'"),
        ("(" * 40 + "x" + ")" * 40, "nested more than"),
        ("-" * 3000 + "x", "nested more than"),
        ("x+" * 10**6, "2,000,000 characters"),
        ("*".join(["mode"] * 30), "would give 1,073,741,824 features"),
    ],
    ids=lambda text: text[:20],
)
def test_faults_are_named(text, message):
    table = rows(x=X, y=Y, mode=MODE, gap=[1, NAN, NAN, 1])
    with pytest.raises(ul.InputError, match=message):
        recipe(table, f=text).matrix(table)


def test_any_text_gives_finite_numbers_or_an_input_error():
    rng, table = random.Random(0), rows(x=X, y=[0, NAN, math.inf, 1], m=MODE, b=["", "", "a", "b"])
    atoms = ["x", "x", "y", "m", "b", "0", "2", "1e999", "'bus'", "''", "`x`", "(1, 'a')"]
    signs = [*"+-*/<", "**", "==", "!=", "and", "or", "in", "not in"]
    noise = [*"()'\"`,.=\\\0\n²é", "not", "9" * 400, ""]

    def text(depth):
        if depth == 0 or (draw := rng.random()) < 0.2:
            return rng.choice(atoms if rng.random() < 0.95 else noise)
        if draw < 0.5:
            call = rng.choice(["", "", "-", "not ", "log", "exp", "category", "min"])
            return f"{call}({', '.join(text(depth - 1) for _ in range(1 + (call == 'min')))})"
        return f"{text(depth - 1)} {rng.choice(signs)} {text(depth - 1)}"

    results = 0
    for _ in range(6000):
        try:
            assert np.isfinite(recipe(table, f=text(rng.randint(0, 4))).matrix(table)).all()
            results += 1
        except ul.InputError:
            pass
    assert 500 < results < 5500


def test_a_saved_recipe_is_followed_on_new_rows(tmp_path):
    table = rows(x=X, y=Y, mode=MODE)
    recipe(table, mode="mode", cost="-x * mode / 2", y="category(y)").save(tmp_path / "recipe")
    made = ul.load(tmp_path / "recipe")
    assert made.names == ("mode=car", "mode=tram", "cost*mode=car", "cost*mode=tram", "y=-1", "y=4")
    new = rows(x=[6, 8], y=[4, 2], mode=["tram", "tram"])
    assert made.matrix(new).tolist() == [[0, 1, 0, -3, 0, 1], [0, 1, 0, -4, 0, 0]]
    with pytest.raises(ul.InputError, match="mode is 'boat' at row 1, a category that was not"):
        made.matrix(rows(x=[6, 8], y=[4, 2], mode=["bus", "boat"]))


def test_a_spreadsheets_word_for_a_blank_is_the_blank_category():
    for cells in ["(blank)", "(blank)", "a", "a", "a"], ["", "(blank)", "a", "a", "a"]:
        made = recipe(table := rows(t=cells), t="t")
        assert made.names == ("t=(blank)",)
        assert made.matrix(table).ravel().tolist() == [1, 1, 0, 0, 0]
    assert recipe(rows(t=["", "", "(blank)", "(blank)", "a", "a", "a"]), t="t").names == ("t=a",)


@pytest.mark.parametrize(
    ("cell", "typed"), [("True", "True"), ("1.0", "1.0"), (" a", "a"), ("e\u0301", "é")]
)
def test_a_category_is_matched_as_any_label_is(cell, typed):
    network = Network.of([0, 1, 2], [1, 2, 0], {"t": [cell, "other", "other"]})
    features = RouteFeatures.of(network, [f"t={typed}", f"t == '{typed}'"])
    assert features.matrices(network).links.toarray().tolist() == [[1, 1], [0, 0], [0, 0]]
    with pytest.raises(ul.InputError, match="no category follows the ="):
        RouteFeatures.of(network, "t=")
    with pytest.raises(ul.InputError, match="Spell them alike"):
        recipe(rows(t=["1", "1.0", "a"]), t="t")


def test_commas_inside_an_expression_do_not_split_a_list():
    assert split_outside("a,min(b,c),t=='x,(',it's,d") == ["a", "min(b,c)", "t=='x,('", "it's", "d"]


def test_routes_take_expressions_beside_plain_names():
    columns = {"Length (km)": [1.0, 2, 4], "type": list("aab"), "n": [1, 2, 2], "in": [7, 8, 9]}
    network = Network.of("pqr", "qrp", columns)
    text = "length (km)*TYPE, log(n)*type, n * (type in ('b', 'a')), -n, category(n), in, n*n+1"
    features = RouteFeatures.of(network, text)
    names = "Length (km)*type=b", "log(n)*type=b", "n*(type in ('b', 'a'))", "-n", "n=1", "in"
    assert features.names == (*names, "n*n+1")
    expected = [[0, 0, 1, -1, 1, 7, 2], [0, 0, 2, -2, 0, 8, 5], [4, math.log(2), 2, -2, 0, 9, 5]]
    np.testing.assert_allclose(features.matrices(network).links.toarray(), expected)
    again = RouteModel.of(network, dict.fromkeys(features.names, -1)).features
    np.testing.assert_allclose(again.matrices(network).links.toarray(), expected)


def test_text_in_a_features_table_gives_the_log_odds_of_its_category():
    moves = {"state": [0, 0], "action": ["a", "b"], "next_state": [0, 0], "probability": [1, 1]}
    brands = {"state": [0, 0], "action": ["a", "b"], "brand": ["north", "south"]}
    steps = {"state": [0] * 4, "action": list("aaab")}
    fit = ul.fit_tables(steps, transitions=moves, features=brands, discount=0)
    assert fit.names == ("brand=south",)
    assert fit.weights[0] == pytest.approx(-math.log(3))
    changed = brands | {"brand": ["south", "south"]}
    assert ul.read_features(changed, fit.mdp, use=fit.features.recipe).matrix.tolist() == [[1], [1]]


def test_a_released_route_model_keeps_its_odd_names_and_categories():
    model = ul.load(Path(__file__).with_name("route_categories.ul"))
    features = model.features
    assert features.names == ("in=(blank)", "in=b", "length `km`*in=a", "n=2")
    assert features.remarks() == ["The weights of in are relative to its commonest category, 'a'."]
    expected = [[0, 0, 1, 0], [0, 0, 2, 1], [0, 1, 0, 1], [1, 0, 0, 0]]
    assert features.matrices(model.network).links.toarray().tolist() == expected


def test_long_whole_numbers_are_matched_exactly_or_refused():
    ids = [2**53, 2**53 + 1]
    for column in LabelColumn.of(np.array(ids)), text_column(np.array(ids, str)):
        table = Rows(2, lambda _, column=column: column, str)
        for text in f"id == {ids[1]}", f"{ids[1]} == id", f"id in (1, {ids[1]})":
            assert parse(text).numbers(table).tolist() == [0, 1]
    with pytest.raises(ul.InputError, match="only about 15 digits"):
        parse(f"id == {ids[1]}").numbers(rows(id=ids))
    assert parse(f"{10**30} / x").numbers(rows(x=[1e30])).tolist() == [1]


def test_text_may_stand_in_brackets_and_has_no_order():
    assert parse("t == ('bus')").numbers(rows(t=MODE)).tolist() == [1, 0, 1, 0]
    with pytest.raises(ul.InputError, match="In t < 'b', < is given text, which has no order"):
        parse("t < 'b'").numbers(rows(t=MODE))
