"""`ulterior solve`."""

import csv

import pytest

import ulterior as ul

HEADER = "state,action,next_state,probability,reward\n"
TWO_STATES = "one,a,one,0.5,5\none,a,two,0.5,5\none,b,two,1,10\ntwo,a,two,1,-1\n"


@pytest.fixture
def table(tmp_path):
    def write(rows=TWO_STATES, header=HEADER):
        (path := tmp_path / "transitions.csv").write_text(header + rows)
        return path

    return write


def test_values_and_policy_come_back_by_label(cli, table, tmp_path):
    out = tmp_path / "best.ult"
    found = cli("solve", table(), "--discount", 0.95, "--json", "--out", out).json
    assert found["values"] == pytest.approx({"one": -60 / 7, "two": -20}, abs=found["error_bound"])
    assert found["policy"] == {"one": "a", "two": "a"}
    assert found["error_bound"] <= 1e-6
    assert ul.load(out).policy.act("one") == "a"


def test_a_horizon_gives_time_zero(cli, table):
    found = cli("solve", table(), "--horizon", 2, "--json").json
    assert (found["values"], found["policy"]["one"]) == ({"one": 9.5, "two": -2}, "a")


def test_total_reward_and_a_table_of_the_answer(cli, table, tmp_path):
    path, written = table("a,go,a,0.9,-10\na,go,end,0.1,-10\n"), tmp_path / "values.csv"
    outcome = cli("solve", path, "--discount", 1, "--terminal", "end", "--table", written)
    assert "(ends)" in outcome.out
    first, last = csv.DictReader(written.read_text().splitlines())
    assert (first["action"], float(first["value"])) == ("go", pytest.approx(-100))
    assert (last["state"], last["action"]) == ("end", "")


def test_the_long_run_average(cli, table):
    found = cli("solve", table("0,x,1,1,3\n1,x,0,1,0\n1,y,1,1,1\n"), "--average", "--json").json
    assert found["values"] == pytest.approx({"0": 1.5, "1": 1.5})
    assert found["relative_values"]["0"] - found["relative_values"]["1"] == pytest.approx(1.5)


def test_rounded_thirds_are_said(cli, table):
    path = table("".join(f"{s},x,{t},0.333,1\n" for s in "abc" for t in "abc"))
    assert "rescaled" in cli("solve", path, "--discount", 0.9).out
    assert "rescaled" in cli("solve", path, "--discount", 0.9, "--json").json["notes"][0]


def test_rewards_under_another_name(cli, table):
    arguments = "solve", table(header=HEADER.replace("reward", "profit")), "--horizon", 1, "--json"
    assert "--column reward=" in cli(*arguments).err
    assert cli(*arguments, "--column", "reward=profit").json["values"]["one"] == 10


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        (TWO_STATES, [], "Give a discount"),
        (TWO_STATES, ["--discount", 1], "can never end"),
        (TWO_STATES, ["--average", "--discount", 0.9], "--average has no discount"),
        (TWO_STATES, ["--horizon", 2, "--tol", 0], "tol is 0"),
        ("a,x,a,0.5,1\n", ["--discount", 0.9], "state 'a', action 'x' sum to 0.5"),
        ("a,x,a,1,NaN\n", ["--discount", 0.9], "row 2"),
    ],
)
def test_a_fault_is_one_message_and_leaves_no_file(cli, table, tmp_path, rows, options, message):
    outcome = cli("solve", table(rows), *options, "--out", tmp_path / "best.ult")
    assert (outcome.code, outcome.out, outcome.err.count("\n")) == (1, "", 1)
    assert message in outcome.err
    assert not (tmp_path / "best.ult").exists()


def test_the_input_is_never_overwritten(cli, table):
    path = table()
    assert cli("solve", path, "--discount", 0.9, "--table", path).code == 1
    assert path.read_text() == HEADER + TWO_STATES
