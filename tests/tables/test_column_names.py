"""A column is never passed over because of its name."""

import re

import pandas as pd
import pytest

import ulterior as ul

MOVES = {"state": ["s", "s"], "action": ["a", "b"], "next_state": ["s", "s"], "probability": [1, 1]}
MOVES |= {"reward": [0, 1], "profit": [5, 2]}


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"reward": "profits"}, "no column 'profits' to use as reward. Did you mean 'profit'"),
        ({"rewards": "profit"}, "no column 'rewards' to rename.*Did you mean 'reward'"),
        ({"profit": "reward"}, "Our name comes first: reward=profit"),
        ({"state": "zone"}, "no column 'zone'"),
    ],
)
def test_a_mapping_that_does_not_fit_is_refused(columns, message):
    with pytest.raises(ul.InputError, match=message):
        ul.read_mdp(MOVES, discount=0.9, columns=columns)


def test_a_mapping_picks_a_column_or_none():
    for theirs, value in [("profit", 50), ("", 0), (None, 0)]:
        mdp = ul.read_mdp(MOVES, discount=0.9, columns={"reward": theirs})
        assert ul.solve(mdp).values == pytest.approx([value])


def test_a_shared_mapping_needs_each_header_in_some_table(shop, tmp_path):
    clean = shop.weights()
    shop.edit("transitions", "next_state", "to")
    shop.edit("features", "state", "condition")
    names = ["--column", "next_state=to", "--column", "state=condition"]
    assert shop.fit(*names, "--out", tmp_path / "fit").json["weights"] == clean
    assert ul.io.read_like(ul.load(tmp_path / "fit"), shop.path("steps")).n_steps == 14
    assert "no column 'gain' to use as reward" in shop.error(*names, "--column", "reward=gain")
    assert "both 'to' and 'then'" in shop.error(*names, "--column", "next_state=then")
    columns = {"next_state": "to", "state": "condition"}
    with ul.io.shared_columns(columns):
        mdp = ul.read_mdp(shop.path("transitions"), discount=0.9, columns=columns)
        assert len(ul.read_features(shop.path("features"), mdp, columns=columns)) == 2


def test_a_what_if_needs_only_the_headers_of_the_tables_that_it_changes(shop, cli, tmp_path):
    plain = shop.write("plain", shop.text("features"))
    shop.edit("features", "state", "condition")
    assert shop.fit("--column", "state=condition", "--out", tmp_path / "fit").json
    assert cli("what-if", tmp_path / "fit", "--features", plain).code == 0
    refused = cli("what-if", tmp_path / "fit", "--features", plain, "--column", "action=job")
    assert "no column 'job'" in refused.err


def test_a_column_whose_name_is_taken_is_not_read_as_the_other():
    mdp = ul.MDP([[[1, 0]], [[0, 1]]], discount=0.9)
    table = {"zone": [0, 1], "state": ["Ohio", "Utah"], "x": [3, 4]}
    assert ul.read_features(table, mdp, columns={"state": "zone"}).names == ("x",)


def test_a_feature_without_a_header_is_refused(shop):
    shop.edit("features", "output", "")
    assert "row 2: column 3 has no header" in shop.error()


@pytest.mark.parametrize(
    "header", ["episode_id,t", "Episode No,Time Step", "trajectory,timestamp", "epsiode,steps"]
)
def test_a_column_that_is_plainly_ours_is_asked_about_and_the_answer_works(shop, header):
    clean, (_, *rows) = shop.weights("--horizon", 6), shop.text("steps").split()
    shop.write("steps", "\n".join([f"{header},state,action", *reversed(rows)]))
    options = ["--horizon", 6]
    for _ in range(2):
        options += ["--column", re.search("--column '?(.*?)'? \\(", shop.error(*options))[1]]
    assert shop.fit(*options).json["weights"] == clean


def test_a_column_that_is_not_ours_can_be_declared_so(shop):
    clean = shop.weights()
    shop.edit("steps", "step", "time")
    assert "--column step= " in shop.error()
    assert shop.fit("--column", "step=").json["weights"] == clean
    assert shop.fit("--group", "time").json["weights"] == clean


def test_moves_are_not_counted_from_one_person_to_the_next(shop):
    frame = pd.read_csv(shop.path("steps")).drop(columns="step")
    frame = frame.rename(columns={"episode": "user_id"})
    with pytest.raises(ul.InputError, match="episode=user_id"):
        ul.io.read_log(frame, discount=0.9)
    with pytest.raises(ul.InputError, match="episode=user_id"):
        ul.io.read_log(frame, discount=0.9, groups=["user_id"])
    with pytest.raises(ul.InputError, match="next_state=state_next"):
        ul.io.read_log(frame.assign(state_next="good"), discount=0.9)
    with pytest.raises(ul.InputError, match="episode=traj"):
        ul.io.read_examples(frame.rename(columns={"user_id": "traj"}))
