"""State variables and their moves, against tables counted by hand and simulated deciders."""

import functools
import itertools
import math

import numpy as np
import pandas as pd
import pytest
from scipy.special import logsumexp

import ulterior as ul
from benchmarks.panels import workloads
from ulterior.core.errors import TooLargeError

PRICES, SIZES = np.array([0, 0.5, 1]), np.array([0.0, 1.0])


def panel(*episodes, names=("x", "action")):
    rows = [(e, t, *row) for e, rows in enumerate(episodes) for t, row in enumerate(rows)]
    return pd.DataFrame(rows, columns=["episode", "step", *names])


def fitted(table, states, **keys):
    """Only the MDP matters here, so the weight is held."""
    model = {"discount": 0.9, "states": states, "features": {"f": "action == 1"}} | keys
    return ul.fit_panel(table, model, fixed={"f": 0}, episodes=keys.get("episodes", "cut"))


def moves(fit, state, action):
    mdp = fit.mdp.as_counted()
    places = np.array([[mdp.states.index(state, "")], [mdp.actions.index(action, "")]])
    row = mdp.pair_transitions[mdp.pairs.find(*places)].toarray()[0]
    return {mdp.states[at]: pytest.approx(row[at]) for at in np.flatnonzero(row)}


def test_variables_move_independently_by_their_counted_shares():
    rows = [("a", 0, 0), ("a", 1, 0), ("b", 1, 0), ("a", 0, 0), ("a", 0, 1), ("b", 1, 0)]
    states = {"x": {"given": "x"}, "y": {"given": ["action"]}}
    fit = fitted(panel(rows, names=["x", "y", "action"]), states)
    assert moves(fit, "x=a, y=0", 0) == {f"x={x}, y={y}": 0.25 for x in "ab" for y in (0, 1)}
    assert moves(fit, "x=b, y=0", 1) == {"x=a, y=1": 1}  # Reached, though never seen.
    variables = fit.step_format.variables
    assert (variables["x"].tolist(), variables["y"].tolist()) == (list("aabb"), [0, 1, 0, 1])


def test_increments_start_again_after_a_reset_and_stop_at_the_last_bin():
    rows = [(12, 0), (19, 0), (31, 1), (24, 0), (25, 0)]
    wear = {"low": 10, "width": 10, "bins": 5, "moves": "increments", "reset": "action == 1"}
    fit = fitted(panel(rows), {"x": wear})
    assert moves(fit, 40, 1) == moves(fit, 10, 0) == {10: 0.5, 20: 0.25, 30: 0.25}
    assert moves(fit, 40, 0) == {40: 0.5, 50: 0.5}


def test_moves_that_the_last_bin_cuts_short_do_not_shrink_the_increments():
    fit = ul.fit_panel(workloads.fleet(2000, 40, (4, 2, 2)), workloads.model(4))
    np.testing.assert_allclose(fit.mdp.factors.probabilities[:3], workloads.INCREMENTS, atol=0.01)


def test_bins_hold_equal_counts_or_begin_exactly_at_their_edges():
    table = panel([(x, x % 2) for x in [5, 1, 7, 3, 9, 11, 2, 4]])
    assert list(fitted(table, {"x": {"bins": 4, "given": []}}).mdp.states) == [1, 3, 5, 9]
    table = panel([(0.3, 0), (0.7 + 0.1, 1), (0.3, 0)])
    assert list(fitted(table, {"x": {"width": 0.1, "given": []}}).mdp.states) == [0.3, 0.8]


def test_only_reachable_states_are_built():
    table = panel([(0,), (1,), (1,)], [(1,), (0,), (0,)], names=["action"])
    counters = {n: {"initial": 0, "next": f"{n} + (action == {a})"} for a, n in enumerate("pq")}
    fit = fitted(table, counters, horizon=6)
    assert set(fit.mdp.states) == {f"p={p}, q={q}" for p in range(6) for q in range(6 - p)}


def test_a_rule_may_give_text_and_start_from_a_column():
    table = panel([("x", "a"), ("x", "b"), ("x", "b")], [("y", "b")], names=["home", "action"])
    states = {
        "last": {"initial": "none", "next": "action"},
        "at": {"initial": "home", "next": "at"},
    }
    fit = ul.fit_panel(
        table,
        {"discount": 0.5, "states": states, "features": {"f": "last == action"}},
        episodes="cut",
    )
    assert moves(fit, "last=none, at=y", "a") == {"last=a, at=y": 1}
    seen = fit.mdp.states.values[fit.demonstrations.states].tolist()
    assert seen == ["last=none, at=x", "last=a, at=x", "last=b, at=x", "last=none, at=y"]


def test_no_move_is_counted_across_a_gap_and_weights_count():
    table = panel([(0, 0), (1, 0), (0, 1), (0, 0), (0, 0)]).assign(
        step=[0, 1, 2, 4, 5], n=[3, 1, 1, 1, 1]
    )
    model = {"discount": 0.9, "states": {"x": {"given": "x"}}, "features": {"f": "action"}}
    fit = ul.fit_panel(table.iloc[::-1], model, frequency_weights="n")
    assert moves(fit, 0, 0) == {0: 0.25, 1: 0.75}


def test_three_variables_are_recovered_with_intervals_that_cover():
    true, covered = np.array(list(workloads.TRUE.values())), []
    for seed in range(60):
        fit = ul.fit_panel(workloads.fleet(150, 20, seed=seed), workloads.model(10))
        low, high = fit.intervals().T
        covered.append((low < true) & (true < high))
    assert 0.91 < np.mean(covered) < 0.99


def test_a_saved_fit_predicts_for_fixed_values_that_it_never_saw(tmp_path):
    ul.fit_panel(workloads.fleet(3000, 30), workloads.model(10)).save(tmp_path / "fit")
    fit, sizes = ul.load(tmp_path / "fit"), np.array([0.25, 1.0, 3.0])
    grid = np.array(list(itertools.product([5, 42, 1000], PRICES, sizes)))
    found = ul.panels.predict(fit, dict(zip(["wear", "price", "size"], grid.T, strict=True)))
    assert found["row"].tolist() == np.repeat(range(27), 2).tolist()
    expected = workloads.chances_of_replacing(10, PRICES, sizes, fit.weights)[[0, 4, 9]].ravel()
    np.testing.assert_allclose(found["probability"][found["action"] == "new"], expected, atol=3e-3)

    people = pd.DataFrame(workloads.fleet(50, 10, (10, 3, 3), seed=1))
    chances = pd.DataFrame(ul.panels.predict(fit, people).table())
    taken = chances[chances.action.to_numpy() == people.action.to_numpy()[chances.row]]
    held_out = ul.io.read_like(fit, people)
    log_likelihood = np.log(taken.probability).sum()
    assert ul.analyse.check(fit, held_out).log_likelihood == pytest.approx(log_likelihood)
    assert fit.log_likelihood_of(held_out) == pytest.approx(log_likelihood)
    assert set(fit.covering(held_out).variables["size"]) == {0, 0.5, 1}
    assert ul.analyse.feature_counts(fit, held_out)["observed"][0] == (people.action == "new").sum()


def test_doubling_a_column_is_doubling_the_weight_of_its_feature(cli, tmp_path):
    fit = ul.fit_panel(workloads.fleet(100, 20), workloads.model(10))
    fit.save(tmp_path / "fit")
    scaled = ul.analyse.what_if(fit, scale={"wear_by_size": 2})
    for change in "size = size + size", {"Size": "2 * size"}:
        found = ul.analyse.what_if(fit, change=change)
        for column in "change", "low_95":
            np.testing.assert_allclose(found[column][:3], scaled[column][:3], rtol=1e-3)
    assert cli("what-if", tmp_path / "fit", "--change", "size * 2").code == 0
    said = cli("what-if", tmp_path / "fit", "--change", "prise * 2").err
    assert "no column 'prise'. Did you mean 'price'" in said


def test_features_moves_and_options_may_vary_with_the_step_and_end_in_given_values():
    """Savings x earn a bonus after step 2, on which a coin has a say; one cannot save at step 1."""
    rng, rows = np.random.default_rng(0), []
    for person in range(400):
        x, coin = 0, rng.integers(2)
        for step in range(4):
            rows.append((person, 20 + step, coin, save := int(step != 1 and rng.random() < 0.6)))
            x, coin = x + save * (1 + (step >= 2)), int(rng.random() < (0.2, 0.7)[step >= 2])
    table = pd.DataFrame(rows, columns=["episode", "age", "coin", "action"])
    states = {
        "x": {"initial": 0, "next": "x + action * (1 + (age >= 22))"},
        "coin": {"given": "step >= 2"},
    }
    model = {"horizon": 4, "discount": 0.9, "first_step": 20, "columns": {"step": "age"}}
    model |= {"states": states, "available": {"1": "step != 1"}, "final_values": "sqrt(x) * coin"}
    fit = ul.fit_panel(
        table, model | {"features": {"save": "action", "late": {"0": "x", "1": "step"}}}
    )
    assert fit.mdp.n_states <= 12
    heads = fit.mdp.factors.probabilities[1::2]

    @functools.cache
    def q(step, x, action):
        if step == 1 and action:
            return -np.inf
        x_next, chance = x + action * (1 + (step >= 2)), heads[int(step >= 2)]
        ahead = (
            math.sqrt(x_next) * chance
            if step == 3
            else logsumexp([q(step + 1, x_next, a) for a in (0, 1)])
        )
        return fit.weights @ [action, step if action else x] + 0.9 * ahead

    saved = (table.action * (1 + (table.age >= 22))).groupby(table.episode).cumsum()
    before = saved.groupby(table.episode).shift(fill_value=0)
    expected = [
        q(t, x, a) - logsumexp([q(t, x, 0), q(t, x, 1)])
        for t, x, a in zip(table.age - 20, before, table.action, strict=True)
    ]
    assert fit.log_likelihood_of(fit.demonstrations) == pytest.approx(sum(expected))
    assert fit.log_likelihood_of(ul.io.read_like(fit, table[:40])) == pytest.approx(
        sum(expected[:40])
    )
    assert ul.panels.predict(fit, table[:4])["row"].tolist() == [0, 0, 1, 2, 2, 3, 3]
    with pytest.raises(ul.InputError, match=r"row 2: action 1 is chosen, but available\.1"):
        ul.io.read_like(fit, table[:4].assign(action=1))


def stays(n_stays, seed=0):
    """Patients are treated, at a cost, until they go home or die. Each day costs 0.5."""
    moves = np.array(
        [[[0.8, 0.1, 0.1, 0], [0.5, 0, 0.5, 0]], [[0.1, 0.6, 0, 0.3], [0.3, 0.6, 0.05, 0.05]]]
    )
    rewards, values = np.array([-0.5, -1.5]), np.array([0, 0, 4.0, 0])
    for _ in range(500):
        q = rewards + 0.95 * moves @ values
        values[:2] = logsumexp(q, axis=1)
    rng, rows, names = np.random.default_rng(seed), [], ["mild", "grave", "home", "dead"]
    for stay in range(n_stays):
        state = rng.integers(2)
        while state < 2:
            action = int(rng.random() < np.exp(q[state, 1] - values[state]))
            rows.append((stay, names[state], action))
            state = rng.choice(4, p=moves[state, action])
        rows.append((stay, names[state], None))
    return pd.DataFrame(rows, columns=["episode", "x", "action"])


def test_a_constant_is_fitted_where_choices_decide_how_long_episodes_last():
    table, features = stays(4000), {"treat": "action == 1", "home": "x == 'home'"}
    model = {"discount": 0.95, "terminal": ["home", "dead"], "states": {"x": {}}}
    fit = ul.fit_panel(table, model | {"features": features}, fixed={"treat": -1})
    assert fit.names == ("treat", "home", "constant")
    assert (np.abs(fit.weights - [-1, 4, -0.5])[1:] < 3 * fit.std_errors[1:]).all()
    for more in {"constant": False}, {"wait": "action == 0"}:
        assert "constant" not in ul.fit_panel(table, model | {"features": features | more}).names


def test_an_action_that_always_ends_the_episode_needs_no_moves():
    table = panel([(0, 0), (1, 0), (2, 1)], [(0, 0), (1, 0), (2, 0), (2, 1)], [(2, 0), (2, 0)])
    fit = fitted(table, {"x": {}}, episodes="ended")
    assert moves(fit, 0, 1) == {}
    assert (moves(fit, 0, 0), moves(fit, 2, 0)) == ({1: 1}, {2: 2 / 3})
    assert moves(fitted(table, {"x": {}}, episodes="ended", ends_given=[]), 0, 0) == {1: 6 / 7}


def test_at_discount_zero_nothing_is_counted():
    table = panel([(1, 1), (7, 0), (2, 1), (3, 0)])
    fit = ul.fit_panel(
        table, {"discount": 0, "states": {"x": {"width": 5}}, "features": {"f": "(x < 5) * action"}}
    )
    assert fit.weights[0] == pytest.approx(math.log(2))


def test_too_many_states_are_refused_with_the_variable_to_coarsen():
    rng = np.random.default_rng(0)
    table = panel(
        rng.integers(0, 3, (50, 4)).cumsum(axis=0) % [999, 999, 999, 2], names=[*"xyz", "action"]
    )
    states = {
        n: {"width": 1, "bins": bins, "moves": "increments"}
        for n, bins in zip("xyz", [1000, 5000, 2000], strict=True)
    }
    with pytest.raises(TooLargeError, match=r"about 10,000,000,000 states.*Coarsen states\.y"):
        fitted(table, states)
    with pytest.raises(TooLargeError, match=r"states\.n\.next reaches more than.*Cap it"):
        fitted(table, {"n": {"initial": 0, "next": "n + 1"}})


X = {"x": {"given": []}}


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"discont": 1}, "discont is 1, but there is no such key. Did you mean 'discount'"),
        ({"discount": 2}, "discount is 2; give a number from 0 to 1"),
        ({"columns": {"where": "x"}}, "columns.where is 'x'.*above the first section"),
        ({"columns": {"action": "act"}}, "no column 'act'"),
        ({"columns": {"state": "x"}}, "columns.state is 'x', which needs columns.chosen"),
        ({"states": {}}, r"no \[states\]"),
        ({"states": {"x": 5}}, r"states.x is 5; give a section"),
        ({"states": {"y": {}}}, "states.y: the panel table has no column 'y'"),
        ({"states": {"x": {"widht": 5}}}, "states.x.widht is 5.*Did you mean 'width'"),
        ({"states": {"x": {"width": 0}}}, "states.x.width is 0; give a finite number above 0"),
        ({"states": {"x": {"bins": 1.5}}}, "states.x.bins is 1.5; give a whole number"),
        ({"states": {"x": {"width": 1e-9}}}, "states.x: a width of 1e-09 would need"),
        ({"states": {"x": {"width": 1, "low": 1}}}, "x is 0 at .*row 1.*smaller low"),
        ({"states": {"x": {"moves": "random"}}}, "states.x.moves is 'random'; choose from"),
        (
            {"states": {"x": {"moves": "fixed"}}},
            "states.x: after .*row 1 it should be 0, but it is 1",
        ),
        ({"states": {"x": {"next": "x + 1"}}}, "row 2 it should be 2, but it is 0"),
        ({"states": {"x": {"initial": 0}}}, "states.x.initial is 0, but has no use"),
        ({"states": {"x": {}}}, "states.x: given x and action, .*state x=0, action 1"),
        ({"states": {"x": {"given": "cost"}}}, "states.x.given is 'cost', but cost is no state"),
        ({"features": {}}, r"no \[features\]"),
        ({"features": {"f": [1]}}, r"features.f is \[1\]; give an expression"),
        ({"features": {"f": "x +"}}, r"features.f: In 'x \+', at character 4"),
        ({"features": {"f": "open('f')"}}, "features.f: .*open is no function"),
        ({"features": {"f": "step"}}, "features.f is 'step'. To use the step, give a horizon"),
        (
            {"features": {"f": "log(x)"}},
            "features.f: log.x. is not a finite number in the state x=0",
        ),
        ({"features": {"f": {"2": "x"}}}, "features.f.2: there is no action '2'"),
        ({"available": {"1": "x == 0"}}, "row 2: action 1 is chosen, but available.1 is 'x == 0'"),
        ({"available": {"0": "x", "1": "x"}}, "available: no action is on offer in the state x=0"),
        ({"terminal": "x >= 0"}, "terminal is 'x >= 0', which holds in every row"),
        ({"where": "x > 5"}, "where: x > 5 holds for no row"),
        ({"where": "cost > 0"}, "where: cost is blank at .*row 3"),
    ],
)
def test_a_fault_names_the_key_the_value_and_the_remedy(keys, message):
    table = panel([(0, 0), (1, 1), (0, 0), (1, 0), (1, 0)]).assign(cost=[1, 1, None, 1, 1])
    with pytest.raises(ul.InputError, match=message):
        ul.fit_panel(table, {"discount": 0.9, "states": X, "features": {"f": "action"}} | keys)


def test_a_rule_is_not_built_across_a_gap():
    table = panel([(0, 0), (1, 1), (0, 0)]).assign(step=[0, 1, 3])
    with pytest.raises(ul.InputError, match=r"row 2: the next step is missing, so states.n cannot"):
        fitted(table, {"n": {"initial": 0, "next": "action"}})


def test_a_slip_does_not_become_an_action_in_silence():
    table = pd.DataFrame(workloads.fleet(30, 12))
    with pytest.raises(ul.InputError, match=r"but 'keep\.' at .*row 1\. Spell them alike"):
        ul.fit_panel(table.assign(action=["keep.", *table.action[1:]]), workloads.model(10))
    with pytest.warns(UserWarning, match="row 1: the action 'kep' is taken nowhere else"):
        ul.fit_panel(table.assign(action=["kep", *table.action[1:]]), workloads.model(10))


def test_an_episode_column_is_not_passed_over():
    table = panel([(0, 0), (1, 1)], [(0, 0), (1, 1)]).rename(columns={"episode": "person_id"})
    with pytest.raises(ul.InputError, match="no column 'episode', but it has 'person_id'"):
        fitted(table.drop(columns="step"), X)
