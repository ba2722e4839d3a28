"""Sweeps, elasticities, welfare and the spans of a what-if, against closed forms."""

import tomllib
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from scipy.special import logsumexp, softmax
from worlds import differences, grid

import ulterior as ul
from benchmarks.coverage import counterfactuals
from benchmarks.coverage.__main__ import outcomes
from benchmarks.coverage.counterfactuals import MODES, Shoppers
from ulterior import analyse
from ulterior.estimate.samples import UnansweredError

MODELS = Path(__file__).parents[2] / "examples" / "models"


@pytest.fixture(scope="module")
def shop():
    return Shoppers(np.random.default_rng(0), 800)


@pytest.fixture(scope="module")
def logit(shop):
    return shop.fit()


def test_own_and_cross_elasticities_are_the_logit_s(shop, logit):
    def closed_form(w):
        p = softmax(shop.utilities(w), axis=1)
        pulls = w[0] * shop.price[:, :, None] * p[:, None] * (np.eye(3) - p[:, :, None])
        return (pulls.sum(axis=0) / p.sum(axis=0)).ravel()

    shares = [f"share of {mode}" for mode in MODES]
    found = analyse.elasticities(logit, "price", by_action=True, show=shares)
    np.testing.assert_allclose(found["elasticity"], closed_form(logit.weights), 1e-5)
    slopes = differences(closed_form, logit.weights)
    errors = np.sqrt(np.einsum("iq,ij,jq->q", slopes, logit.covariance, slopes))
    np.testing.assert_allclose(found["std_error"], errors, 1e-2)
    assert found.of("share of bus", "price of bus") < 0 < found.of("share of bus", "price of car")
    by_weight = analyse.elasticities(logit).of("share of bus", "weight of price")
    assert by_weight == pytest.approx(closed_form(logit.weights)[::3].sum(), rel=1e-4)


@pytest.mark.parametrize("horizon", [None, 6])
def test_closing_an_action_is_the_limit_of_a_cost_on_it(horizon):
    rng = np.random.default_rng(0)
    world = ul.MDP(rng.dirichlet(np.ones(4), (4, 3)), discount=0.9, horizon=horizon)
    features = {"level": rng.normal(size=(4, 3)), "last": np.tile([0.0, 0, 1], (4, 1))}
    expert = ul.soft_value_iteration(world.replace(rewards=features["level"])).policy
    log = ul.simulate(world, expert, 200, steps=6, start=0, seed=0)
    fit = ul.maxent_irl(ul.count_mdp(log, discount=0.9, horizon=horizon), features, log)
    closed, costly = analyse.what_if(fit, close=2), analyse.what_if(fit, shift={"last": -40})
    for column in "after", "low_95", "after_high_95":
        np.testing.assert_allclose(closed[column], costly[column], atol=1e-5)


def test_a_column_that_makes_the_choices_jump_has_no_elasticity(shop):
    table = shop.table() | {"level": np.tile([0, 1, 1], len(shop.price))}
    model = shop.model | {"features": {"price": "price", "high": "level >= 1"}}
    with pytest.raises(UnansweredError, match="no derivative"):
        analyse.elasticities(ul.fit_panel(table, model), "level")


def test_welfare_is_the_change_in_logsum_over_the_price_s_weight(shop, logit):
    found = analyse.what_if(logit, change="price + 0.5 * (action == 'car')", per="price")
    before = shop.utilities(logit.weights)
    after = before + 0.5 * logit.weights[0] * np.eye(3)[1]
    loss = np.mean(logsumexp(after, axis=1) - logsumexp(before, axis=1)) / -logit.weights[0]
    assert found.change("welfare") == pytest.approx(loss)
    # A tax on everything costs just that, whatever its weight is.
    tax = analyse.what_if(logit, change="price + 0.3", per="price").curve("welfare")
    np.testing.assert_allclose([tax[key] for key in ("change", "low_95", "high_95")], -0.3, 1e-6)


def test_the_interval_of_welfare_is_fieller_s(logit):
    found = analyse.what_if(logit, change="quality + 1", per="price").curve("welfare")
    ratio = analyse.ratios(logit, "price")
    for ours, theirs in [("change", "ratio"), ("low_95", "high_95"), ("high_95", "low_95")]:
        assert found[ours][0] == pytest.approx(-ratio[theirs][0], rel=1e-4)
    vague = replace(logit, covariance=100 * logit.covariance, covariance_root=None)
    found = analyse.what_if(vague, change="quality + 1", per="price")
    assert found["high_95"][1] == np.inf


@pytest.mark.parametrize(
    ("name", "changes", "at"),
    [
        ("price", {}, lambda x: {"weights": {"price": x}}),
        ("x", {"shift": {"price": "x"}}, lambda x: {"shift": {"price": x}}),
        ("x", {"change": "price * x"}, lambda x: {"change": f"price * {x}"}),
    ],
)
def test_a_sweep_is_a_what_if_at_each_value(logit, name, changes, at):
    swept = analyse.sweep(logit, name, [-1, 0.5, 2], per="price", **changes)
    for value in (-1, 2):
        one = analyse.what_if(logit, per="price", **at(value))
        for column in ("before", "after", "low_95", "after_high_95"):
            np.testing.assert_allclose(swept[column][swept[name] == value], one[column], 1e-6, 1e-9)


def test_bad_questions_are_told_what_is_wrong(logit, walk_fit):
    for question, said in [
        (lambda: analyse.sweep(logit, "prise", [1, 2]), "Did you mean 'price'"),
        (lambda: analyse.sweep(logit, "price", [1]), "2 to 1,000"),
        (lambda: analyse.what_if(logit, show="share of buss"), "Did you mean 'share of bus'"),
        (lambda: analyse.what_if(logit, over="step"), "no next step"),
        (lambda: analyse.what_if(logit, change="price = (action == 'cab')"), "no action 'cab'"),
        (lambda: analyse.what_if(walk_fit, over="observed", start=0), "no start"),
        (lambda: analyse.what_if(logit.refit(fixed={"price": 0}), per="price"), "weight is 0"),
        (lambda: analyse.elasticities(logit, scale={"price": 2}), "take no scale"),
    ]:
        with pytest.raises(ul.InputError, match=said):
            question()


def test_step_by_step_agrees_with_the_occupancy(walkers, walk_fit):
    found = analyse.what_if(walk_fit, change="mud * 2", over="step", start=3, steps=6)
    masses = ul.occupancy(walk_fit.mdp, found.policy, "per-step", start=3, steps=6)
    np.testing.assert_allclose(found.curve("share of 1")["after"], masses[..., 1].sum(axis=1))
    totals = 2 * np.einsum("hsa,sa->h", masses, walkers.features[..., 1])
    np.testing.assert_allclose(found.curve("total mud")["after"], totals)
    whole = analyse.what_if(walk_fit, scale={"mud": 2}, over="episode", start=3, steps=6)
    assert whole.change("count of 1") == pytest.approx(found.change("share of 1").sum())
    if walk_fit.horizon is None:
        with pytest.raises(UnansweredError, match="infinite"):
            analyse.what_if(walk_fit, over="episode")


def test_at_the_observed_states_nobody_moves(walk_fit):
    found, shown = (
        analyse.what_if(walk_fit, scale={"mud": 3}, over="observed"),
        walk_fit.demonstrations,
    )
    steps = shown.steps * bool(walk_fit.horizon)
    table = np.array([found.policy.probabilities(step) for step in range(steps.max() + 1)])
    np.testing.assert_allclose(found["after"][1:5], table[steps, shown.states].mean(axis=0))
    np.testing.assert_allclose(
        found.places["occupancy_after"], np.bincount(shown.states) / len(steps)
    )


def test_the_elasticity_of_a_flow_is_that_of_a_logit_among_routes():
    network = ul.routes.Network.of(["A"] * 3, ["B"] * 3, {"km": [1.0, 2, 3]}, links=[*"abc"])
    trips = ul.routes.Trips.of(network, [["a"]] * 9 + [["b"]] * 4 + [["c"]] * 2)
    fit = ul.routes.fit(trips, "km", origin="node", destination="node")
    (w,), km = fit.weights, np.array([1, 2, 3])
    p = softmax(w * km)
    found = analyse.elasticities(fit, "km", by_link=["b"]).places["elasticity"]
    np.testing.assert_allclose(found, 2 * w * (np.array([0, 1, 0]) - p[1]), 1e-5)
    toll = {"change": "km = km + x * (link_id == 'b')", "show": "flow of b", "over": "episode"}
    assert analyse.sweep(fit, "x", [0, 5], **toll)["after"][1] == pytest.approx(
        softmax(w * (km + np.array([0, 5, 0])))[1]
    )
    for over in ("long-run", "step"):
        with pytest.raises(UnansweredError, match="Ask for the demand"):
            analyse.what_if(fit, over=over)


def test_a_neural_reward_is_carried_into_new_dynamics(walkers, walk_fit):
    shown, windy = walk_fit.demonstrations, grid(4, slip=0.5)
    fit = ul.imitate.neural_irl(walkers.mdp, walk_fit.features, shown, hidden=[2], l2=30, seed=0)
    found = analyse.what_if(fit, transitions=windy, change=None)
    mdp = ul.MDP(windy, fit.rewards, discount=0.9, horizon=fit.mdp.horizon)
    np.testing.assert_allclose(found.places["value_after"], ul.soft_value_iteration(mdp).values)
    assert np.isnan(found["low_95"]).all()
    assert analyse.elasticities(fit, "north").of("share of 0", "north") > 0
    with pytest.raises(UnansweredError, match="no weights"):
        analyse.what_if(fit, scale={"mud": 2})


def test_a_population_predicts_new_rows_by_its_members(shop):
    sides = np.repeat(np.where(np.arange(len(shop.price)) % 2, "east", "west"), 3)
    fit = ul.fit_panel(table := shop.table() | {"side": sides}, shop.model, groups=["side"])
    groups = analyse.by_group(fit, "side", "price")
    west, east = (
        softmax(shop.utilities([*groups.weights_of(side).values()]), axis=1).ravel()
        for side in ("west", "east")
    )
    found = ul.panels.predict(groups, table)["probability"]
    np.testing.assert_allclose(found, np.where(sides == "east", east, west))


def test_the_commands_save_and_draw(logit, cli, tmp_path):
    logit.save(fit := tmp_path / "fit")
    swept = "what-if", fit, "--scale", "price=x", "--sweep", "x=0.5:2:4", "--per", "price"
    for command in swept, ("elasticities", fit, "--to", "price", "--by-action"):
        shown = cli(
            *command, "--json", "--plot", tmp_path / "a.svg", "--out", tmp_path / "out"
        ).json
        assert "share of" in (tmp_path / "a.svg").read_text()
        assert ul.load(tmp_path / "out")["quantity"].tolist() == shown["quantity"]
    assert "LOW:HIGH" in cli("what-if", fit, "--sweep", "price=1:two").err
    cli("what-if", fit, "--scale", "price=2", "--plot", tmp_path / "b.svg")
    assert "change, in points" in (tmp_path / "b.svg").read_text()


def test_one_command_draws_the_demand_for_bus_engines(real_data, cli, tmp_path):
    import pandas as pd

    # The published curve is for the fourth group, with that group's own increments of mileage.
    folder = real_data / "rust_bus"
    steps = pd.read_csv(folder / "steps.csv").query("group == 4")
    moves = pd.DataFrame(
        (state, action, min(state * (action == "keep") + increment, 89), share)
        for state in range(90)
        for action in ("keep", "replace")
        for increment, share in steps["increment"].value_counts(normalize=True).items()
    ).set_axis(["state", "action", "next_state", "probability"], axis=1)
    moves = moves.groupby(["state", "action", "next_state"], as_index=False).sum()
    tables = {"transitions": moves, "features": folder / "features.csv"}
    ul.fit_tables(steps, discount=0.9999, **tables).save(tmp_path / "fit")
    curve = "--sweep", "replacement_cost=2:13:100", "--steps", 12, "--show", "count of replace"
    found = cli("what-if", tmp_path / "fit", *curve, "--plot", tmp_path / "a.svg", "--json").json
    prices, engines = np.loadtxt(folder / "demand_curve.csv", delimiter=",", skiprows=1).T
    np.testing.assert_allclose(found["replacement_cost"], prices, atol=1e-6)
    np.testing.assert_allclose(found["after"], engines, rtol=0, atol=0.001)
    assert "count of replace in 12 steps" in (tmp_path / "a.svg").read_text()


def test_schooling_by_age_adds_up_to_the_years_of_school(real_data):
    model = tomllib.loads((MODELS / "careers.toml").read_text()) | {"horizon": 15}
    model["where"] += " and Age < 31"
    fit = ul.fit_panel(real_data / "careers" / "panel.csv", model, errors="none")
    found = analyse.what_if(fit, shift={"school": 0.5}, over="step", steps=10)
    rates, years = found.curve("share of 1"), found.curve("mean school")
    assert (rates["Age"].tolist(), (rates["change"] > 0).all()) == ([*range(16, 26)], True)
    np.testing.assert_allclose(years["after"][1:], rates["after"].cumsum()[:-1])


def test_the_intervals_cover():
    found = outcomes(counterfactuals.one_shot, 40)
    assert np.mean([np.mean(each) for each in found.values()]) > 0.9


def test_random_weights_are_averaged_over_their_draws(logit, shop):
    fit = analyse.random_weights(logit, vary="quality", draws=32)
    draws = list(fit.members(fit.weights))
    chances = sum(share * softmax(shop.utilities(own), axis=1) for own, share in draws)
    np.testing.assert_allclose(ul.panels.predict(fit, shop.table())["probability"], chances.ravel())
    found = analyse.what_if(fit, change="quality + 1", per="price")
    assert found.curve("share of car")["before"] == pytest.approx(chances[:, 1].mean())
    worth = sum(share * own[1] / -own[0] for own, share in draws)
    assert (found.change("welfare"), found.members) == (pytest.approx(worth), ())
