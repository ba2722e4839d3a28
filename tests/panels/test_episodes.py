"""Rows left out, ends, late entry and horizons, against panels that say the same another way."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import logsumexp, softmax

import ulterior as ul
from ulterior.panels.variables import action_apart

FEATURES = {"upkeep": "-age * (action == 0)", "new": "-action"}
RULE = {"next": "action + (1 - action) * min(age + 1, 9)"}
INCREMENTS = {"moves": "increments", "reset": "action == 1"}


def machines(count=60, length=12):
    """A machine ages by 1 at each step, from 0 when it is replaced."""
    rng, rows = np.random.default_rng(0), []
    for machine in range(count):
        age = 1
        for step in range(length):
            rows.append((machine, step, age, action := int(rng.random() < 0.1 + 0.15 * age)))
            age = 1 if action else age + 1
    return pd.DataFrame(rows, columns=["episode", "step", "age", "action"])


def fit_of(table, age, **keys):
    return ul.fit_panel(
        table, {"discount": 0.9, "states": {"age": age}, "features": FEATURES} | keys
    )


def assert_alike(one, other):
    np.testing.assert_allclose(one.weights, other.weights, rtol=1e-6)
    np.testing.assert_allclose(one.std_errors, other.std_errors, rtol=1e-5)


@pytest.mark.parametrize("timing", [{}, {"horizon": 12}])
@pytest.mark.parametrize("kept", ["t > 2", "t not in (1, 4, 5, 8, 10)"])
def test_a_row_that_is_left_out_still_takes_its_step(kept, timing):
    table, age = machines().eval("t = step"), INCREMENTS | {"width": 1, "bins": 10}
    expected = fit_of(table.query(kept), age, first_step=0, **timing)
    dates = pd.Timestamp("2020-01-01") + pd.to_timedelta(table.step, "D")
    for each in table, table.drop(columns="step"), table.assign(step=dates).iloc[::-1]:
        assert_alike(fit_of(each, age, where=kept, **timing), expected)
    twice = pd.concat([table.assign(t=1, action=0), table])
    assert_alike(fit_of(twice, age, where=kept, **timing), expected)


@pytest.mark.parametrize("shape", [(60, 12), (3, 200)])
@pytest.mark.parametrize("kept", ["step >= 0", "step > 4", "step not in (0, 3, 4)"])
def test_a_built_variable_remembers_the_rows_that_are_left_out(kept, shape):
    table = machines(*shape).sample(frac=1, random_state=0)
    built = fit_of(table.drop(columns="age"), RULE | {"initial": 1}, where=kept)
    assert_alike(built, expected := fit_of(table, RULE, where=kept))
    chances = (ul.panels.predict(each, table)["probability"] for each in (built, expected))
    np.testing.assert_allclose(*chances, rtol=1e-5)


@pytest.mark.parametrize(
    ("age", "message"),
    [
        ({"reset": None}, "after action . are quite unlike the others, but the model pools"),
        ({"reset": "action == 0"}, "the model pools them"),
        ({"moves": "counted", "given": "age", "reset": None}, "the model pools them"),
        ({"reset": "action == 2"}, "states.age.reset: there is no action '2'"),
        ({"reset": "action in (1, 2)"}, "there is no action '2'"),
        ({"width": None}, "increments need bins of one width"),
    ],
)
def test_moves_that_the_panel_plainly_contradicts_are_refused(age, message):
    with pytest.raises(ul.InputError, match=message):
        fit_of(machines(), INCREMENTS | {"width": 1, "bins": 10} | age)


def test_moves_that_the_action_does_not_affect_are_never_refused():
    """Among these are tables so sparse that every move happens once."""
    rng = np.random.default_rng(0)
    for _ in range(500):
        count, share = int(10 ** rng.uniform(0.5, 3)), rng.uniform(0.02, 0.5)
        cells, outcomes = (rng.integers(int(10 ** rng.uniform(0, n)), size=count) for n in (1, 4))
        assert action_apart(cells, 1 * (rng.random(count) < share), outcomes) is None


def test_steps_that_never_follow_one_another_are_named_as_the_cause():
    with pytest.raises(ul.InputError, match="let the steps rise by 1"):
        fit_of(machines().eval("step = 12 * step"), INCREMENTS)


def test_dates_are_not_taken_for_numbers_of_steps():
    table = machines().assign(step=lambda t: pd.Timestamp(0) + pd.to_timedelta(t.step, "D"))
    with pytest.raises(ul.InputError, match="step > 3: step holds dates or times"):
        fit_of(table, RULE, where="step > 3")


def test_a_late_entrant_with_no_history_is_remarked_on():
    table = machines().query("episode > 0 or step > 2")
    with pytest.warns(UserWarning, match=r"begins at time 3, and states\.age is taken to be 1"):
        fit_of(table, RULE | {"initial": 1}, horizon=12)


def test_an_episode_does_not_end_where_its_rows_are_left_out():
    rows = [(e, t, 0, t % 2) for e, length in enumerate([1, 2, 5, 6]) for t in range(length)]
    table = pd.DataFrame(rows, columns=["episode", "step", "age", "action"])
    model = {"discount": 0.9, "episodes": "ended", "states": {"age": {}}}
    model |= {"features": {"f": "action", "constant": False}}
    fit = ul.fit_panel(table, model | {"where": "step < 3"}, fixed={"f": 0})
    np.testing.assert_allclose(fit.mdp.as_counted().ending, [1 / 6, 1 / 3])
    aged = ul.fit_panel(table, model | {"features": {"f": "action + age"}}, fixed={"f": 0})
    with pytest.raises(ul.InputError, match="ends_given depends on age"):
        ul.analyse.what_if(aged, change="age + 1")
    with pytest.raises(ul.InputError, match="leaves out the last choice of every episode"):
        ul.fit_panel(table[3:], model | {"where": "step < 3"})


@pytest.mark.parametrize("filler", [None, 0, "last"])
def test_a_terminal_row_s_fillers_are_not_counted_as_moves(filler):
    table = machines().assign(age=lambda t: t.age.clip(upper=3))
    table = table[table.step <= 2 + table.episode % 9].assign(status="in")
    ends = table.groupby("episode").tail(1).assign(status="out", action=None)
    ends = ends.assign(step=ends.step + 1, age=ends.age if filler == "last" else filler)
    features = {"upkeep": "-age" if filler is None else "-age * (status == 'in')", "new": "-action"}
    model = {"discount": 0.9, "features": features | {"constant": False}}
    states = {"age": {}, "status": {"given": ["age", "action"]}}
    fit = ul.fit_panel(
        pd.concat([table, ends]).astype({"age": float, "action": float}),
        model | {"states": states, "terminal": "status == 'out'"},
        fixed={"upkeep": 0.5},
    )
    model |= {"features": FEATURES | {"upkeep": "-age", "constant": False}, "states": {"age": {}}}
    assert_alike(fit, ul.fit_panel(table, model, episodes="ended", fixed={"upkeep": 0.5}))


def test_a_blank_is_allowed_only_in_a_terminal_row():
    table = machines().assign(status="in", age=lambda t: t.age.mask(t.index == 11))
    with pytest.raises(ul.InputError, match="row 12: age is blank, which it may be only in a term"):
        fit_of(table, {}, states={"age": {}, "status": {}}, terminal="status == 'out'")


def test_a_reset_to_the_smallest_value_must_suit_the_panel():
    with pytest.raises(ul.InputError, match=r"states\.age: reset starts from the first value, 1"):
        fit_of(machines(), INCREMENTS)
    shifted = machines().eval("age = age + 1")  # Now the step after a reset does start from 1.
    fit_of(pd.concat([shifted, shifted[:1].assign(episode=-1, age=1)]), INCREMENTS, episodes="cut")


def test_single_precision_falls_in_the_bins_that_its_decimals_do():
    table = machines().eval("age = (age + 3) / 10")
    for age in INCREMENTS | {"width": 0.1, "low": 0.3}, {"given": "action"}:
        assert_alike(fit_of(table.astype({"age": "f4"}), age), fit_of(table, age))


@pytest.mark.parametrize(
    "keys",
    [
        {"available": {"1": "site != 'suoth'"}},
        {"terminal": "site == 'suoth'"},
        {"final_values": "site == 'suoth'", "horizon": 12},
    ],
)
def test_a_condition_on_text_that_never_occurs_is_a_slip(keys):
    table = machines().assign(site=lambda t: np.where(t.episode % 2, "north", "south"))
    with pytest.raises(ul.InputError, match=f"{next(iter(keys))}.*Did you mean 'south'"):
        fit_of(table, {}, states={"age": RULE, "site": {"moves": "fixed"}}, **keys)


def test_new_rows_above_the_fitted_bins_gain_bins_or_a_warning():
    table = machines().eval("size = 10 * (episode % 3)")
    states = {"age": INCREMENTS | {"width": 1}, "size": {"moves": "fixed", "width": 10}}
    fit = fit_of(table, {}, states=states, features={"f": "size * action / 100", "g": "action"})
    found = ul.panels.predict(fit, {"age": [1], "size": [95]})["probability"]
    np.testing.assert_allclose(found, softmax([0, fit.weights @ [0.9, 1]]))
    new = table.assign(size=40)
    again = fit.refit(ul.io.read_like(fit, new), fixed={"f": 0})
    assert again.weights[1] == pytest.approx(np.log(new.action.mean() / (1 - new.action.mean())))
    with pytest.warns(UserWarning, match="age is 50 .* above all that was fitted"):
        ul.panels.predict(fit, {"age": [50], "size": [0]})


def test_a_model_looks_no_further_ahead_than_it_was_built_to(tmp_path):
    age = {"next": "action + (1 - action) * (age + 1)"}
    fit_of(machines(), age, horizon=12).save(tmp_path / "fit")
    fit = ul.load(tmp_path / "fit")
    ahead = [{"horizon": 13}, {"horizon": None}, {"final_values": np.ones(fit.mdp.n_states)}]
    for change in ahead:
        with pytest.raises(ul.InputError, match="cannot look further ahead"):
            fit.mdp.replace(**change)
    with pytest.raises(ul.InputError, match="cannot look further ahead"):
        fit_of(machines(), age, discount=0).mdp.replace(discount=0.9)
    with pytest.raises(ul.InputError, match="state 12 comes only later"):
        ul.analyse.what_if(fit, scale={"new": 2}, start=12)
    whole = fit_of(machines(), RULE, horizon=12)  # Its nine states are all reached in time.
    longer = whole.refit(mdp=whole.mdp.replace(horizon=20))
    assert_alike(longer, fit_of(machines(), RULE, horizon=20))


def test_a_what_if_takes_in_those_who_enter_later():
    """Two machines begin at step 0 and the other 58 at step 4, all at age 1."""
    table = machines(length=6).eval("step = step + 4 * (episode > 1)")
    fit = fit_of(table, {"next": "action + (1 - action) * (age + 1)"}, horizon=10)
    found = ul.analyse.what_if(fit, scale={"new": 2})
    for when, (upkeep, new) in {"before": fit.weights, "after": fit.weights * [1, 2]}.items():
        values, renewals, ages, by_length = np.zeros(13), np.zeros(13), np.arange(13), {}
        for length in range(1, 11):
            q = [-upkeep * ages + 0.9 * np.roll(values, -1), np.full(13, -new + 0.9 * values[1])]
            values, (kept, renewed) = logsumexp(q, axis=0), softmax(q, axis=0)
            renewals = kept * np.roll(renewals, -1) + renewed * (1 + renewals[1])
            by_length[length] = np.array([values[1], -renewals[1]])
        np.testing.assert_allclose(found[when][[0, -1]], (by_length[10] + 29 * by_length[6]) / 30)
    assert "at times 0 to 4" in found.caveats()[0]


@pytest.mark.parametrize("timing", [{}, {"horizon": 12}])
def test_at_discount_zero_a_what_if_is_over_every_row(timing):
    table = machines()
    found = ul.analyse.what_if(fit_of(table, RULE, discount=0, **timing), scale={"new": 2})
    assert found["before"][-1] == pytest.approx(-table.action.mean())


@pytest.mark.parametrize("features", [FEATURES, {"late": "action * step"}])
def test_an_endless_horizon_is_refused_at_once(features):
    with pytest.raises(ul.InputError, match="horizon is 1,000,000,000; give at most 1,000,000"):
        fit_of(machines(), RULE, horizon=1e9, features=features)
    fit = fit_of(machines(), RULE, horizon=12)
    with pytest.raises(ul.TooLargeError, match="A horizon of 1,000,000,000,000"):
        fit.refit(mdp=fit.mdp.replace(horizon=10**12))


def test_a_what_if_starts_when_the_panel_does():
    age = {"next": "action + (1 - action) * (age + 1)"}
    fit = fit_of(machines(length=6).eval("step = step + 4"), age, horizon=10, first_step=0)
    (upkeep, new), values, ages = fit.weights, np.zeros(9), np.arange(9)
    for _ in range(6):
        q = [-upkeep * ages + 0.9 * np.roll(values, -1), np.full(9, -new + 0.9 * values[1])]
        values = logsumexp(q, axis=0)
    found = ul.analyse.what_if(fit, scale={"new": 2})
    assert found["before"][0] == pytest.approx(values[1])
    assert found.places["occupancy_before"].sum() == pytest.approx(6)
    assert np.isnan(found.places["value_before"]).tolist() == [False] + [True] * 5


def test_held_out_one_shot_choices_bring_their_variables():
    table = machines().assign(site=lambda t: np.array(["b", "a", "c"])[t.episode % 3])
    features = {"age": {"1": "age"}, "site": {"1": "site"}}
    fit = ul.fit_panel(table[:360], {"discount": 0, "features": features})
    new = table[360:].query("site != 'a'")
    variables = fit.covering(ul.io.read_like(fit, new)).variables
    for name in "age", "site":
        assert variables[name].tolist() == [*table[name][:360], *new[name]]


def test_new_rows_are_on_the_fit_s_clock_whenever_they_begin():
    fit = fit_of(table := machines(), RULE, horizon=12)
    found = ul.panels.predict(fit, {"step": [11], "age": [3]})["probability"]
    np.testing.assert_allclose(found, softmax(-fit.weights * [3, 1]))
    parts = (ul.io.read_like(fit, table.query(each)) for each in ("step < 5", "step >= 5"))
    assert sum(map(fit.log_likelihood_of, parts)) == pytest.approx(fit.log_likelihood)
    with pytest.raises(ul.InputError, match="no column 'step', and with a horizon"):
        ul.panels.predict(fit, {"episode": [0], "age": [3]})


@pytest.mark.parametrize("states", [{}, {"site": {"moves": "fixed"}}])
def test_a_category_in_another_spelling_is_not_a_new_one(states):
    table = machines().assign(site=lambda t: np.where(t.episode % 2, "north", "south"))
    features = {"f": "action * (site == 'north')"}
    fit = ul.fit_panel(table, {"discount": 0, "states": states, "features": features})
    assert ul.panels.predict(fit, {"site": ["east"]})["probability"].tolist() == [0.5, 0.5]
    with pytest.raises(ul.InputError, match=r"site is 'North' at .*row 2, but the fit has 'north'"):
        ul.panels.predict(fit, {"site": ["south", "North"]})
    with pytest.raises(ul.InputError, match=r"never has that value\. Did you mean 'north'"):
        ul.analyse.what_if(fit, change="site = 'nort'")
