"""One-shot choices, long and wide, against the logit's formula."""

import numpy as np
import pandas as pd
import pytest
from scipy.optimize import minimize
from scipy.special import log_softmax

import ulterior as ul

MODES = ["bus", "car", "walk"]
WIDE = {
    "discount": 0,
    "columns": {"action": "mode", "episode": "person"},
    "features": {
        "cost": {"bus": "cost_bus", "car": "cost_car"},
        "brand": {mode: f"brand_{mode}" for mode in MODES},
        "walk_by_age": "(mode == 'walk') * age",
    },
    "available": {"car": "has_car"},
}
LONG = {
    "horizon": 1,
    "columns": {"state": "trip", "action": "mode", "chosen": "took", "episode": "person"},
    "features": {"cost": "cost", "brand": "brand", "walk_by_age": "(mode == 'walk') * age"},
}


class Survey:
    """Simulated people make three trips each. Without a car, its cost is blank."""

    def __init__(self, n, seed):
        rng = np.random.default_rng(seed)
        self.cost, self.age = rng.random((n, 3)) * [1, 2, 0], rng.random(n)
        self.is_red = rng.random((n, 3)) < [0.1, 0.7, 0.1]  # The commonest differs by mode.
        self.offered = rng.random((n, 3)) < [1, 0.7, 1]
        self.took = (self.logs([-1, 0.5, -1]) + rng.gumbel(size=(n, 3))).argmax(axis=1)

    def logs(self, weights):
        utilities = weights[0] * self.cost + weights[1] * self.is_red
        utilities[:, 2] += weights[2] * self.age
        return log_softmax(np.where(self.offered, utilities, -np.inf), axis=1)

    def log_likelihood(self, weights):
        return self.logs(weights)[np.arange(len(self.took)), self.took].sum()

    def wide(self):
        table = {"person": np.arange(len(self.age)) // 3, "mode": np.take(MODES, self.took)}
        for at, mode in enumerate(MODES):
            table[f"cost_{mode}"] = np.where(self.offered[:, at], self.cost[:, at], np.nan)
            table[f"brand_{mode}"] = np.where(self.is_red[:, at], "red", "blue")
        return pd.DataFrame(table | {"age": self.age, "has_car": self.offered[:, 1]})

    def long(self):
        trips, modes = self.offered.nonzero()
        table = {"person": trips // 3, "trip": trips % 3, "mode": np.take(MODES, modes)}
        table |= {"took": self.took[trips] == modes, "cost": self.cost[trips, modes]}
        table |= {"brand": np.where(self.is_red[trips, modes], "red", "blue")}
        return pd.DataFrame(table | {"age": self.age[trips]}).sample(frac=1, random_state=0)


@pytest.mark.parametrize(("shape", "model"), [("wide", WIDE), ("long", LONG)])
def test_fits_predictions_and_scores_are_the_logits(shape, model, tmp_path):
    survey, others = Survey(600, 0), Survey(90, 1)
    getattr(survey, shape)().to_csv(tmp_path / "survey.csv", index=False)
    ul.fit_panel(tmp_path / "survey.csv", model).save(tmp_path / "fit")
    fit, new = ul.load(tmp_path / "fit"), getattr(others, shape)()
    assert fit.names == ("cost", "brand=red", "walk_by_age")
    best = minimize(lambda weights: -survey.log_likelihood(weights), np.zeros(3))
    np.testing.assert_allclose(fit.weights, best.x, atol=1e-5)
    assert fit.demonstrations.n_episodes == 200

    score = ul.analyse.check(fit, ul.io.read_like(fit, new))
    assert score.log_likelihood == pytest.approx(others.log_likelihood(fit.weights))
    found = ul.panels.predict(fit, new.drop(columns="mode" if shape == "wide" else "took"))
    expected = np.exp(others.logs(fit.weights))[others.offered]
    np.testing.assert_allclose(
        found["probability"], expected[new.index if shape == "long" else ...]
    )
    assert (found["person"] == new["person"].to_numpy()[found["row"]]).all()
    assert ul.analyse.check(fit, by="person").bits == ul.analyse.check(fit).bits


def test_many_groups_are_fitted_and_changed_as_each_alone_would_be():
    survey, region = Survey(1200, 0), np.arange(1200) % 10
    table, model = (
        survey.wide().assign(region=region),
        WIDE | {"features": {"cost": WIDE["features"]["cost"]}},
    )
    fit = ul.analyse.by_group(ul.fit_panel(table, model, groups="region"), "region")
    alone = [ul.fit_panel(table[region == each], model) for each in range(10)]
    np.testing.assert_allclose(fit.weights, [each.weights[0] for each in alone], atol=1e-7)
    whole, *parts = (ul.analyse.what_if(each, change="cost_car + 1") for each in [fit, *alone])
    assert whole.title() == "What if cost_car becomes cost_car + 1?"
    np.testing.assert_allclose(
        whole["change"], np.mean([of["change"] for of in parts], axis=0), 1e-6
    )
    reaches = [of["high_95"] - of["change"] for of in [whole, *parts]]
    np.testing.assert_allclose(reaches[0], np.linalg.norm(reaches[1:], axis=0) / 10, 1e-2)
    np.testing.assert_allclose(
        whole.places["value_after"][::10], parts[0].places["value_after"], atol=1e-6
    )


def test_closing_an_option_costs_its_part_of_the_logsum():
    survey = Survey(300, 0)
    fit = ul.fit_panel(survey.long(), LONG | {"horizon": None, "discount": 0})
    chances, found = (
        np.exp(survey.logs(fit.weights)),
        ul.analyse.what_if(fit, close="car", per="cost"),
    )
    assert found.change("welfare") == pytest.approx(
        np.log1p(-chances[:, 1]).mean() / -fit.weights[0]
    )
    bus = np.mean(chances[:, 0] / (1 - chances[:, 1]))
    assert found.curve("share of bus")["after"] == pytest.approx([bus])
    with pytest.raises(ul.InputError, match="offers nothing"):
        ul.analyse.what_if(fit, close=["bus", "walk"])


def test_a_change_to_a_column_may_take_an_option_away():
    survey = Survey(300, 0)
    fit = ul.fit_panel(survey.wide(), WIDE)
    before = np.exp(survey.logs(fit.weights)).mean(axis=0)
    found = ul.analyse.what_if(fit, change=["cost_bus * 1.1", "has_car = 0"])
    survey.cost[:, 0] *= 1.1
    survey.offered[:, 1] = False
    changes = np.exp(survey.logs(fit.weights)).mean(axis=0) - before
    np.testing.assert_allclose([found.change(f"share of {mode}") for mode in MODES], changes)


def test_new_rows_may_offer_a_new_option_but_not_a_new_category():
    fit = ul.fit_panel(Survey(300, 0).long(), LONG)
    new = {"trip": [1, 1], "mode": ["tram", "bus"], "cost": [0, 1], "age": [1, 1]}
    found = ul.panels.predict(fit, new | {"brand": ["red", "red"]})
    assert found["action"].tolist() == ["tram", "bus"]
    assert found["probability"][0] == pytest.approx(1 / (1 + np.exp(fit.weights[0])))
    with pytest.raises(
        ul.InputError, match=r"brand is 'green' at .*row 2, a category that was not"
    ):
        ul.panels.predict(fit, new | {"brand": ["red", "green"]})


@pytest.mark.parametrize("words", [("yes", "no"), ("Y", "N"), ("TRUE", "FALSE")])
def test_words_may_mark_the_option_that_was_chosen(words, tmp_path):
    table, path = Survey(200, 0).long(), tmp_path / "survey.csv"
    (worded := table.assign(took=np.where(table.took, *words))).to_csv(path, index=False)
    expected = ul.fit_panel(table, LONG)
    for source in worded, path:
        np.testing.assert_allclose(ul.fit_panel(source, LONG).weights, expected.weights)
        held_out = ul.io.read_like(expected, source)
        assert expected.log_likelihood_of(held_out) == pytest.approx(expected.log_likelihood)


@pytest.mark.parametrize("option", ["frequency_weights", "sampling_weights", "groups"])
def test_a_weight_or_a_group_belongs_to_the_whole_choice(option):
    table = Survey(200, 0).long().eval("w = 1 + person % 2")
    given = {option: ["w"] if option == "groups" else "w"}
    long = ul.fit_panel(table, LONG, **given)
    wide = ul.fit_panel(Survey(200, 0).wide().eval("w = 1 + person % 2"), WIDE, **given)
    np.testing.assert_allclose(long.weights, wide.weights, rtol=1e-6)
    with pytest.raises(ul.InputError, match="w differs among the options of trip"):
        ul.fit_panel(table.assign(w=1 + table.took), LONG, **given)


@pytest.mark.parametrize(
    ("changes", "message"),
    [(["cost * 2", "Cost + 1"], "changes Cost a second time"), (["cost == 3"], "does not say")],
)
def test_a_change_that_would_be_lost_or_misread_is_refused(changes, message):
    with pytest.raises(ul.InputError, match=message):
        ul.analyse.what_if(ul.fit_panel(Survey(200, 0).long(), LONG), change=changes)


def test_where_may_not_select_on_the_choice():
    table = Survey(300, 0).wide()
    with pytest.raises(ul.InputError, match="would not had the action been 'walk'"):
        ul.fit_panel(table, WIDE | {"where": "age > 0.1 and (mode != 'walk' or age > 0.5)"})
    slips = table.query("not has_car").head(9).assign(mode="car")
    fit = ul.fit_panel(pd.concat([table, slips]), WIDE | {"where": "mode != 'car' or has_car"})
    np.testing.assert_allclose(fit.weights, ul.fit_panel(table, WIDE).weights)


def test_where_need_not_hold_of_choices_that_are_not_yet_made():
    table = Survey(300, 0).wide()
    table.loc[:9, "mode"] = None
    with pytest.raises(ul.InputError, match=r"row 1: mode is blank. To leave such rows out"):
        ul.fit_panel(table, WIDE)
    fit = ul.fit_panel(table, WIDE | {"where": "mode != '' and age > 0.5"})
    assert fit.n_observations == (table.age[10:] > 0.5).sum()
    rows = ul.panels.predict(fit, table.drop(columns="mode"))["row"]
    assert np.unique(rows).tolist() == np.flatnonzero(table.age > 0.5).tolist()


@pytest.mark.parametrize(
    ("took", "modes", "message"),
    [
        ([1, 1], ["bus", "walk"], "row 1: trip 7 has 2 options with took = 1"),
        ([0, 0], ["bus", "walk"], "trip 7 has 0 options"),
        ([2, 0], ["bus", "walk"], "took is 2; give 1 or 0"),
        (["yes", "maybe"], ["bus", "walk"], "row 2: took is maybe; give 1 or 0, or yes or no"),
        (["yes", None], ["bus", "walk"], "row 2: took is blank"),
        ([1, None], ["bus", "walk"], "row 2: took is blank"),
        ([1, 0], ["walk", "walk"], "row 2: this option of a choice is also at"),
    ],
)
def test_a_long_table_marks_one_option_of_each_choice(took, modes, message):
    table = pd.DataFrame({"person": 1, "trip": 7, "mode": modes, "took": took, "cost": [1, 2]})
    with pytest.raises(ul.InputError, match=message):
        ul.fit_panel(table, LONG | {"features": {"cost": "cost"}})


def test_the_commands_fit_check_and_predict(cli, tmp_path):
    survey, (table, model, fit, out) = (
        Survey(300, 0),
        map(tmp_path.joinpath, ["t.csv", "m", "f", "p.csv"]),
    )
    survey.wide().to_csv(table, index=False)
    model.write_text('discount = 0\n[features.walk]\nwalk = 1\n[available]\ncar = "has_car"')
    found = cli(
        "fit", table, "--model", model, "--column", "action=mode", "--out", fit, "--json"
    ).json
    assert (
        cli("check", fit, table, "--json").code
        == cli("predict", fit, table, "--out", out).code
        == 0
    )
    chances = pd.read_csv(out).query("action == 'walk'").probability
    assert chances.sum() == pytest.approx((survey.took == 2).sum())
    assert found["log_likelihood"] == pytest.approx(ul.load(fit).log_likelihood)
    assert "--use has no use with --model" in cli("fit", table, "--model", model, "--use", "x").err
    model.write_text("discount = 0\n[features]\nwalk = age * 2")
    assert "at line 3" in cli("fit", table, "--model", model).err
