"""Tables with a column `step`, and tables of final values."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from timed_worlds import WORLDS, H, S

import ulterior as ul
from ulterior.core.errors import InputError

MOVES = """step,state,action,next_state,probability,reward
,low,wait,low,1,1
,low,grow,high,1,0
,high,wait,high,1,2
2021,low,grow,high,0.5,0
2021,low,grow,low,0.5,0
2022,high,sell,low,1,9
"""
TIMING = {"horizon": 3, "first_step": 2020}


@pytest.fixture
def write(tmp_path):
    def written(text, name="moves.csv"):
        (tmp_path / name).write_text(text)
        return tmp_path / name

    return written


@pytest.mark.parametrize("world", WORLDS, ids=lambda world: "+".join(world.parts))
def test_written_tables_give_the_fit_of_the_copied_states(world, tmp_path, cli):
    mdp, (steps, moves, table, final) = world.mdp, (tmp_path / f"{name}.csv" for name in "smtf")
    log = ul.simulate(mdp, ul.soft_value_iteration(mdp).policy, 200, seed=0)
    ul.io.write_steps(log, mdp, steps)
    ul.io.write_transitions(mdp, moves)
    ul.io.write_features(ul.Features.of(world.features, mdp.pairs), table)
    ul.io.write_final_values(mdp, final)
    options = ["--horizon", H, "--discount", world.discount, "--final-values", final]
    options += [part for state in world.terminal for part in ("--terminal", state)]
    values = cli("solve", moves, *options, "--json").json["values"]
    assert_allclose(list(values.values()), ul.solve(world.copied).values[:S])
    saved = tmp_path / "fit"
    cli("fit", steps, "--transitions", moves, "--features", table, *options, "--out", saved)
    copies = world.copied, world.copied_features(world.features), world.copied_log(log)
    assert_allclose(
        ul.load(saved).weights, ul.maxent_irl(*copies, fixed={"x3": 1}).weights[:3], 1e-5
    )
    cli("what-if", saved, "--transitions", moves, "--features", table, "--out", tmp_path / "same")
    assert_allclose(ul.load(tmp_path / "same")["change"], 0, atol=1e-9)


def test_a_blank_step_stands_for_the_steps_that_a_pair_does_not_list(write):
    mdp = ul.read_mdp(write(MOVES), **TIMING, final_values={"state": ["high"], "value": [20]})
    # By hand, (high, low) is worth (22, 20) in 2022 and (24, 21) in 2021.
    assert ul.solve(mdp).as_json()["values"] == {"high": 26, "low": 24}
    selling = ul.solve(mdp.replace(final_values=None))
    assert [selling.policy.act("high", step=step) for step in range(3)] == ["wait", "wait", "sell"]
    renamed = write(MOVES.replace("step,", "year,"))
    assert_array_equal(ul.read_mdp(renamed, **TIMING, columns={"step": "year"}).layers, [0, 1, 2])


def test_a_table_need_list_only_the_states_that_can_be_reached(write):
    text = "step,state,action,next_state,probability\n0,0,work,1,1\n0,0,rest,0,1\n"
    moves = write(text + "1,0,work,1,1\n1,0,rest,0,1\n1,1,work,2,1\n")
    mdp = ul.read_mdp(moves, horizon=2, final_values={1: 1, 2: 5})
    assert ul.solve(mdp).values[0] == 5
    table = {"step": [0, 1, 1], "state": [0, 0, 1], "pay": [3, 3, 4]}
    assert not ul.read_features(table, mdp).by_step
    with pytest.raises(InputError, match="state 0, action 'work' leads to state 1, which has no"):
        ul.read_mdp(write(text + "1,0,work,1,1\n"), horizon=2)


def test_features_by_step_with_text_and_expressions(write):
    mdp = ul.read_mdp(write(MOVES), **TIMING)
    table = write("state,step,price,kind\nlow,,1,a\nhigh,,2,a\nhigh,2022,5,b\n", "features.csv")
    features = ul.read_features(table, mdp, first_step=2020)
    assert features.names == ("price", "kind=b")
    assert_array_equal(features.dense().T, [[2, 1, 2, 1, 5, 1], [0, 0, 0, 0, 1, 0]])
    full = pd.DataFrame(
        {"state": ["high", "low"] * 3, "step": np.repeat(range(3), 2), "x": [1, 2] * 3}
    )
    features = ul.read_features(full, mdp, use="x,x*step")
    assert_array_equal(features.by_step[1], [[0, 0], [1, 2], [2, 4]])
    assert list(features.by_step) == [1]
    with pytest.raises(InputError, match="no row for state 'low' at step 2"):
        ul.read_features(full[:-1], mdp)
    assert ul.read_features(full[:-1], mdp, fill_zero=True).by_step[0][2].tolist() == [1, 0]
    with pytest.raises(InputError, match="this repeats"):
        ul.read_features(pd.concat([full, full[-1:]]), mdp)


def test_a_step_column_that_tells_no_rows_apart_keeps_its_meaning(write):
    moves = write("step,state,action,next_state,probability\n0,a,go,b,1\nlast,b,go,b,1\n")
    with pytest.warns(ul.UlteriorWarning, match="no pair is listed for two steps"):
        mdp = ul.read_mdp(moves, horizon=2)
    assert not mdp.varies
    features = ul.read_features({"state": ["a", "b"], "step": [1, 0], "x": [2, 3]}, mdp)
    assert (features.names, features.by_step) == (("step", "x"), {})
    timed = ul.Features.of({"step": np.arange(4).reshape(2, 2, 1)}, mdp.pairs)
    with pytest.raises(InputError, match="rename"):
        ul.io.write_features(timed, moves)


def test_final_values_with_counted_transitions(tmp_path):
    log = ul.simulate(world := WORLDS[-1].mdp, ul.soft_value_iteration(world).policy, 3000, seed=0)
    ul.io.write_steps(log, world, steps := tmp_path / "steps.csv")
    ul.io.write_features(
        ul.Features.of(WORLDS[-1].features, world.pairs), table := tmp_path / "f.csv"
    )
    final = {"state": [*range(S), 99], "value": [*world.final_values, 7]}
    with pytest.warns(ul.UlteriorWarning, match="state 99 is not in the log"):
        fit = ul.fit_tables(steps, features=table, horizon=H, discount=0.9, final_values=final)
    assert_array_equal(fit.mdp.final_values, world.final_values)
    assert (np.abs(fit.weights - [0.7, -0.5, 0.4]) < 3 * fit.std_errors).all()


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (MOVES, {"discount": 0.9}, "If they vary with the step, give a horizon"),
        (MOVES, {"horizon": 3}, "row 5: the step is 2021, but a horizon of 3 has the steps 0 to 2"),
        (MOVES.replace("2022", "2021.5"), TIMING, "row 7: step is 2021.5"),
        (MOVES.replace("low,0.5", "low,0.4"), TIMING, "moves.csv, step 2021: the probabilities"),
        (MOVES, TIMING | {"final_values": {"state": ["hihg"], "value": [1]}}, "'hihg' is not in"),
        (MOVES, TIMING | {"final_values": {"state": ["low"] * 2, "value": [1, 2]}}, "also at"),
    ],
)
def test_refusals(write, text, options, message):
    with pytest.raises(InputError, match=message):
        ul.read_mdp(write(text), **options)


def test_steps_that_cannot_be_used_get_their_own_remedy(write):
    with pytest.raises(InputError, match="such as 'year' is the step"):
        ul.read_mdp(write(MOVES.replace("step", "year")), horizon=3)
    log = {"step": [0, 1], "state": ["low", "high"], "action": ["grow", "wait"]}
    with pytest.raises(InputError, match="Beside counted transitions, they cannot vary"):
        ul.io.read_log(log, horizon=3, partial=write(MOVES))


def test_one_shot_choices_get_their_own_remedies():
    options = {"state": [1, 1, 2, 2], "action": list("abab"), "cost": [1, 2, 3, 1]}
    chosen = {"state": [1, 1, 2], "action": list("abb")}
    with pytest.raises(InputError, match="needs a state of its own"):
        ul.fit_tables(chosen, features=options | {"state": [1] * 4}, discount=0)
    fit = ul.fit_tables(chosen, features=options, discount=0)
    with pytest.raises(InputError, match="new choice sets, give their options: --features"):
        ul.io.read_like(fit, {"state": [3], "action": ["a"]})
