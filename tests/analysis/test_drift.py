"""Weights that drift, against plain fits of features that are multiplied by time."""

import numpy as np
import pytest
from scipy.interpolate import CubicSpline
from scipy.special import expit
from worlds import expert, grid

import ulterior as ul
from ulterior import analyse

STEPS = 20


def course(steps):
    return -1 + np.sin(np.asarray(steps) / 6)


def episodes_under(walkers, policy_at, count=1000):
    rng, moves = np.random.default_rng(0), walkers.transitions.cumsum(axis=2)
    states, actions = np.zeros((2, count, STEPS), int)
    now = rng.integers(16, size=count)
    for step in range(STEPS):
        chosen = (policy_at(step).cumsum(axis=1)[now] > rng.random((count, 1))).argmax(axis=1)
        states[:, step], actions[:, step] = now, chosen
        now = (moves[now, chosen] > rng.random((count, 1))).argmax(axis=1)
    return list(zip(states, actions, strict=True))


def test_a_drift_that_is_not_foreseen_is_recovered(walkers):
    def policy_at(step, weights=None):
        weights = [1, course(step), 0.5] if weights is None else weights
        return expert(walkers.mdp, walkers.features, weights).probabilities(step)

    episodes = episodes_under(walkers, policy_at)
    plain = walkers.fit(episodes)
    fit = analyse.drift(plain, "mud", foreseen=False)
    truth = [1, *course(fit.labels.values), 0.5]
    assert (np.abs(fit.weights - truth) < 3 * fit.std_errors).all()
    assert fit.differences()["mud"] < 1e-6
    assert analyse.likelihood_ratio(plain, fit).degrees_of_freedom == 4
    states, actions = np.array(episodes).transpose(1, 2, 0)
    muds = CubicSpline(fit.labels.values, fit.weights[1:6], bc_type="natural")(range(STEPS))
    policies = (policy_at(t, [fit.weights[0], mud, fit.weights[6]]) for t, mud in enumerate(muds))
    total = sum(np.log(p[s, a]).sum() for p, s, a in zip(policies, states, actions, strict=True))
    assert fit.log_likelihood == pytest.approx(total)
    assert fit.weights_at(7)["mud"] == pytest.approx(muds[7])


def test_with_a_horizon_a_drift_is_foreseen():
    mdp = ul.MDP(grid(4), discount=0.9, horizon=STEPS)
    features = np.random.default_rng(0).normal(size=(16, 4, 2))
    line = np.linspace(0, 1, STEPS)[:, None, None]
    wide = np.stack([features[..., 0] * (1 - line), features[..., 0] * line], axis=-1)
    wide = np.concatenate([wide, np.broadcast_to(features[..., 1:], (STEPS, 16, 4, 1))], axis=-1)
    log = ul.simulate(mdp, expert(mdp, wide, [1, -1, 0.5]), 100, seed=0)
    fit = analyse.drift(ul.maxent_irl(mdp, features, log), "x0", knots=2)
    by_hand = ul.maxent_irl(mdp, wide, log)
    assert fit.names == ("x0 [step 0]", "x0 [step 19]", "x1")
    np.testing.assert_allclose(fit.weights, by_hand.weights, atol=1e-6)
    np.testing.assert_allclose(fit.std_errors, by_hand.std_errors, rtol=1e-5)
    middle = {name: column[50] for name, column in fit.curve.table().items()}
    reach = 1.96 * np.sqrt(by_hand.covariance[:2, :2].sum()) / 2
    assert middle["high_95"] == pytest.approx(by_hand.weights[:2].mean() + reach, abs=1e-4)


@pytest.mark.parametrize("written", [str, lambda date: int(date.replace("-", ""))])
def test_a_drift_along_dates_is_that_along_the_day_s_number(tmp_path, written):
    rng = np.random.default_rng(0)
    days = rng.integers(400, size=600)
    dates = (np.datetime64("2020-01-01") + days).astype(str)
    table = {"day": days, "date": list(map(written, dates))}
    table |= {"action": 1 * (rng.random(600) < 0.2 + days / 800), "name": np.tile(["a", "b"], 300)}
    model = {"discount": 0, "features": {"go": "action"}}
    plain = ul.fit_panel(table, model, groups=["day", "date", "name"])
    by_day = analyse.drift(plain, along="day", knots=3)
    analyse.drift(plain, along="date", knots=3).save(tmp_path / "fit")
    fit = ul.load(tmp_path / "fit")
    assert fit.names[0] == "go [date 2020-01-01]"
    np.testing.assert_allclose(fit.weights, by_day.weights, atol=1e-6)
    for date in "2020-02-01", 20200201, np.datetime64("2020-02-01"):
        assert fit.weights_at(date) == pytest.approx(by_day.weights_at(31), abs=1e-6)
    chances = (ul.panels.predict(each, table)["probability"] for each in (fit, by_day))
    np.testing.assert_allclose(*chances, atol=1e-6)
    assert fit.curve["time"][0] == "2020-01-01"
    for refused in lambda: fit.weights_at(31), lambda: analyse.drift(plain, along="name"):
        with pytest.raises(ul.InputError, match="numbers, or dates"):
            refused()


def test_a_foreseen_drift_reads_more_rows_of_a_panel():
    rng = np.random.default_rng(0)
    table = {"episode": np.arange(600) // 6, "step": np.arange(600) % 6}
    table["action"] = 1 * (rng.random(600) < 0.2 + table["step"] / 10)
    model = {"discount": 0.9, "horizon": 6, "features": {"go": "action", "on": "action * last"}}
    model["states"] = {"last": {"initial": 0, "next": "action"}}
    fit = analyse.drift(ul.fit_panel(table, model), "go", knots=2)
    scored = analyse.check(fit, ul.io.read_like(fit, table))
    assert scored.log_likelihood == pytest.approx(fit.log_likelihood)


def test_many_distinct_times_are_as_good_as_solving_at_each():
    rng = np.random.default_rng(0)
    x, day = rng.normal(size=3000), rng.random(3000) * 100
    table = {"x": x, "day": day, "action": 1 * (x * (2 - day / 25) + rng.logistic(size=3000) > 0)}
    plain, by_hand = (
        ul.fit_panel(table, {"discount": 0, "features": features}, groups=["day"])
        for features in ({"x": {1: "x"}}, {"x": {1: "x"}, "trend": {1: "x * day"}})
    )
    fit = analyse.drift(plain, along="day", knots=2)
    ends = np.column_stack([[1, 1], fit.labels.values])
    assert len(fit.times) == 64
    assert (np.abs(fit.weights - ends @ by_hand.weights) < 0.1 * fit.std_errors).all()


def test_answers_keep_each_row_with_the_weights_of_its_own_time():
    rng = np.random.default_rng(0)
    day = rng.integers(10, size=2000)
    x = rng.normal(size=2000) + day / 3 - 1.5
    table = {"x": x, "day": day, "action": 1 * (x * (day / 2 - 2) + rng.logistic(size=2000) > 0)}
    plain = ul.fit_panel(table, {"discount": 0, "features": {"x": {1: "x"}}}, groups=["day"])
    fit = analyse.drift(plain, along="day", knots=2)
    rewards = np.interp(day, [0, 9], fit.weights) * x
    change = np.mean(expit(1.5 * rewards) - expit(rewards))
    assert analyse.what_if(fit, change="x * 1.5").change("share of 1") == pytest.approx(change)
    found = ul.panels.predict(fit, {"x": x, "day": day})
    np.testing.assert_allclose(found["probability"][found["action"] == 1], expit(rewards))


def test_trips_drift_along_a_column(drivers):
    lefts = np.linspace(-2, 0, 8)
    plain = drivers.fit(*(drivers.trips(-14, left, 150, seed=at) for at, left in enumerate(lefts)))
    fit = analyse.drift(plain, "left_turn", along="part", knots=2)
    assert (np.abs(fit.weights - [-14, -2, 0, -3]) < 3 * fit.std_errors).all()
    with pytest.raises(ul.InputError, match="no column 'step'"):
        analyse.drift(plain)
    plain.trips.columns["kind"] = np.resize(["a", "b"], 1200)
    with pytest.raises(ul.InputError, match="along numbers"):
        analyse.drift(plain, along="kind")
