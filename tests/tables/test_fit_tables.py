"""`ulterior fit` on tables as people write them."""

import random
import re

import numpy as np
import pandas
import polars
import pytest

import ulterior as ul

NAMES = ["steps", "transitions", "features"]


def shuffled(text):
    header, *rows = text.splitlines()
    random.Random(0).shuffle(rows)
    return "\n".join([header, *rows])


def with_header(change):
    return lambda text: change(text.partition("\n")[0]) + "\n" + text.partition("\n")[2]


SAVED_AS = {
    "shuffled": shuffled,
    "semicolons": lambda text: text.replace(",", ";").replace(".", ","),
    "tabs": lambda text: text.replace(",", "\t"),
    "byte-order mark": lambda text: "\ufeff" + text,
    "windows": lambda text: text.replace("\n", "\r\n"),
    "headers": with_header(lambda line: line.replace("_", " ").replace("state", " State ")),
    "blank rows": lambda text: text.replace("\n", "\n\n,,,\n", 3),
    "title": lambda text: "Workshop study, 2026\n\n" + text,
    "columns reversed": lambda text: "\n".join(",".join(r.split(",")[::-1]) for r in text.split()),
    "quoted": lambda text: re.sub(r"[^,\n]+", r'"\g<0>"', text),
    "spaces": lambda text: text.replace(",", ", "),
}


def test_tables_give_what_arrays_give(shop):
    moves = [[[0.7, 0.3, 0], [1, 0, 0]], [[0, 0.6, 0.4], [1, 0, 0]], [[0, 0, 1], [1, 0, 0]]]
    features = [[[1, 0], [0, 1]], [[0.5, 0], [0, 1]], [[0, 0], [0, 1.5]]]
    shown = ul.Demonstrations(
        [[0, 1, 2, 0, 0], [1, 0, 1, 1], [2, 2, 0, 0, 0]],
        [[0, 0, 1, 0, 1], [1, 0, 0, 0], [0, 1, 1, 0, 0]],
    )
    for options, model in [((), {"discount": 0.9}), (("--horizon", 6), {"horizon": 6})]:
        for estimator in ("likelihood", "matching"):
            fit = ul.maxent_irl(ul.MDP(moves, **model), features, shown, estimator=estimator)
            expected = dict(zip(["output", "repair"], fit.weights, strict=True))
            assert expected == shop.weights(*options, "--estimator", estimator)


@pytest.mark.parametrize("form", SAVED_AS)
def test_files_as_people_save_them(shop, form):
    clean = shop.weights("--horizon", 6)
    for name in NAMES:
        shop.write(name, SAVED_AS[form](shop.text(name)))
    assert shop.fit("--horizon", 6).json["weights"] == clean


@pytest.mark.parametrize(
    "labels",
    [
        ["007", "7", "07"],
        ["9007199254740992001", "9007199254740992002", "9007199254740992003"],
        ["1", "1.5", "NA"],
        ["it's", "=1+1", "<b>[red]"],
    ],
)
def test_labels_stay_distinct_and_come_back_as_written(shop, labels, tmp_path):
    clean = shop.weights()
    for name in NAMES:
        for old, new in zip(["good", "worn", "broken"], labels, strict=True):
            shop.edit(name, old, new)
    assert shop.fit("--out", tmp_path / "fit").json["weights"] == clean
    assert sorted(map(str, ul.load(tmp_path / "fit").mdp.states)) == sorted(labels)


def test_twelve_point_zero_is_twelve(shop):
    clean = shop.weights()
    for name, suffix in zip(NAMES, [".0", "", ".00"], strict=True):
        for number, old in enumerate(["good", "worn", "broken"], 12):
            shop.edit(name, old, f"{number}{suffix}")
    assert shop.fit().json["weights"] == clean


def test_frames_and_parquet_give_what_csv_gives(shop, tmp_path):
    def parquet(path):
        pandas.read_csv(path).to_parquet(path.with_suffix(".parquet"))
        return path.with_suffix(".parquet")

    clean = shop.weights()
    for read in (
        pandas.read_csv,
        polars.read_csv,
        lambda p: polars.read_csv(p).to_arrow(),
        parquet,
    ):
        steps, transitions, features = (read(shop.path(name)) for name in NAMES)
        fit = ul.fit_tables(steps, transitions=transitions, features=features, discount=0.9)
        assert fit.as_json()["weights"] == clean


def test_other_column_names_and_steps_counted_from_one(shop):
    clean = shop.weights("--horizon", 6)
    shop.write("steps", re.sub(r",(\d),", lambda m: f",{int(m[1]) + 1},", shop.text("steps")))
    shop.edit("steps", "episode,step,state", "machine,week,condition")
    names = ["--column", "episode=machine", "--column", "step=week", "--column", "state=condition"]
    assert "--first-step" in shop.error("--horizon", 6, *names)
    assert shop.fit("--horizon", 6, *names, "--first-step", 1).json["weights"] == clean
    assert "no column 'weak'" in shop.error("--column", "state=condition", "--column", "step=weak")


def test_weights_are_used_only_when_named(shop):
    clean, (header, *rows) = shop.weights(), shop.text("steps").split()
    shop.write("steps", "\n".join([header, *rows, *(row.replace("c,", "d,") for row in rows[9:])]))
    repeated = shop.weights()
    shop.write(
        "steps", "\n".join([f"{header},weight", *(f"{r},{1 + (r[0] == 'c')}" for r in rows)])
    )
    assert shop.fit().json["weights"] == clean
    assert shop.fit("--frequency-weights", "weight").json["weights"] == repeated
    assert shop.fit("--sampling-weights", "weight").json["errors"] == "robust"


@pytest.mark.parametrize(
    ("name", "old", "new", "expected"),
    [
        ("transitions", "run,worn,0.3", "run,wron,0.3", ["row 3", "'wron'", "mean 'worn'"]),
        ("transitions", "0.7", "0.2", ["state 'good', action 'run'", "sum to 0.5"]),
        ("transitions", "0.7", "-0.7", ["row 2", "-0.7"]),
        ("transitions", "0.7", "70%", ["row 2", "'70%'"]),
        (
            "features",
            "worn,mend,0,1\n",
            "",
            ["no row for state 'worn', action 'mend'", "--fill-zero"],
        ),
        ("features", "worn,run,0.5", "worn,run,", ["row 4", "output is blank"]),
        ("features", "worn,mend", "worn,run", ["row 5", "repeats", "row 4"]),
        ("features", "worn,run", "warn,run", ["row 4", "'warn' is not in the transitions"]),
        ("steps", "a,1,worn", "a,1,broken", ["row 2", "cannot lead to 'broken'"]),
        ("steps", "b,1,good", "b,1,Good", ["row 8", "'Good'", "Did you mean 'good'"]),
        ("steps", "b,1,good,run", "b,1,good,", ["row 8", "action is blank"]),
        ("steps", "b,1,", "b,0,", ["row 8", "episode 'b' has step 0 twice"]),
        ("steps", "b,1,", "b,1.5,", ["row 8", "whole number"]),
        ("steps", "action", "act", ["no column 'action'", "--column"]),
    ],
)
def test_a_fault_is_reported_with_its_place(shop, name, old, new, expected, tmp_path):
    earlier = shop.write("earlier", "precious")
    shop.edit(name, old, new)
    message = shop.error("--out", earlier)
    assert [words for words in [f"{name}.csv", *expected] if words not in message] == []
    assert earlier.read_text() == "precious"


def test_a_horizon_needs_to_know_the_time(shop):
    assert "row 6: the step is 4" in shop.error("--horizon", 4)
    shop.write("steps", re.sub(r",(\d),", lambda m: f",{int(m[1]) + 6},", shop.text("steps")))
    assert "no step 0" in shop.error("--horizon", 20)
    assert shop.fit("--horizon", 11, "--first-step", 0).json["weights"] == shop.weights(
        "--horizon", 5, "--first-step", 6
    )
    shop.write("steps", re.sub(r"(?m)^\w+,\w+,", "", shop.text("steps")))
    assert "--unordered" in shop.error("--horizon", 5)
    assert "--start" in shop.error("--horizon", 5, "--unordered")
    start = shop.write("start", "state,probability\ngood,0.333\nworn,0.333\nbroken,0.333\n")
    assert shop.fit("--horizon", 5, "--unordered", "--start", start).json["estimator"] == "matching"


def test_rounded_probabilities_are_rescaled_and_that_is_said(shop):
    shop.edit("transitions", "0.7", "0.699")
    assert "summed to 0.999" in " ".join(shop.fit().json["caveats"])


def test_filling_with_zero_is_an_option(shop):
    clean = shop.weights()
    shop.edit("features", "broken,run,0,0\n", "")
    shop.edit("features", ",0\n", ",\n")
    assert shop.fit("--fill-zero").json["weights"] == clean


def test_an_input_is_never_overwritten(shop):
    assert "would be lost" in shop.error("--out", shop.path("features"))


def test_every_way_to_write_an_arrival_gives_the_same_fit(shop):
    shop.write("features", "state,step,wear\ngood,1,0\nworn,1,1\nbroken,0,0\n")
    rows = (
        "a,good,mend\na,good,run\na,worn,run\n{}b,worn,mend\nb,good,run\nb,good,run\nb,worn,run\n"
    )
    fits = []
    for arrival in ["a,broken,\n", "a,broken,none\n", "a,broken,run\na,broken,run\n"]:
        shop.write("steps", "episode,state,action\n" + rows.format(arrival))
        fits.append(shop.fit("--terminal", "broken").json)
    assert fits[0] == fits[1] == fits[2]
    assert fits[0]["n_observations"] == 7
    shop.write("steps", "episode,state,action\n" + rows.format("a,broken,mend\na,good,run\n"))
    assert "row 5: state 'broken' is terminal" in shop.error("--terminal", "broken")


def shares(mdp, state, action):
    pair = mdp.pairs.find(mdp.states.find([state]), mdp.actions.find([action]))
    row = mdp.pair_transitions[pair].toarray()[0]
    return {mdp.states[at]: pytest.approx(row[at]) for at in np.flatnonzero(row)}


def test_transitions_are_counted_but_never_across_a_gap_or_between_episodes(shop):
    mdp, _ = ul.io.read_log(shop.path("steps"), discount=0.9)
    assert shares(mdp, "good", "run") == {"good": 0.5, "worn": 0.5}
    assert shares(mdp, "good", "mend") == {"good": 1}
    fit = ul.fit_tables(shop.path("steps"), features=shop.path("features"), discount=0.9)
    assert "counted from the log" in " ".join(fit.facts().values())
    shop.edit("steps", "c,4", "c,5")
    mdp, _ = ul.io.read_log(shop.path("steps"), discount=0.9)
    assert shares(mdp, "good", "run") == {"good": 1 / 3, "worn": 2 / 3}


def test_counting_invents_nothing_and_each_remedy_works(shop, tmp_path):
    shop.edit("steps", "c,0,broken,run\n", "")
    assert "never takes 1 pair, in 1 of 3 states" in shop.error(counted=True)
    assert "cannot be taken as unavailable" in shop.error("--unseen-unavailable", counted=True)
    declared = ["--unavailable", shop.write("unavailable", "state,action\nbroken,run\n")]
    assert shop.fit(*declared, counted=True).json["converged"]
    partial = shop.write("partial", "state,action,next_state,probability\nbroken,run,worn,1\n")
    assert shop.fit("--partial-transitions", partial, "--out", tmp_path / "fit", counted=True).json
    assert shares(ul.load(tmp_path / "fit").mdp, "broken", "run") == {"worn": 1}

    shop.edit("steps", "c,4,good,run", "c,4,sold,")
    shop.edit("features", "repair\n", "repair\nsold,,0,0\n")
    assert "nothing ever follows 1 state (such as 'sold')" in shop.error(counted=True)
    assert shop.fit(*declared, "--terminal", "sold", counted=True).json["converged"]


def test_a_fit_keeps_why_its_episodes_stop(shop, tmp_path):
    assert (
        shop.fit("--episodes", "cut", "--out", tmp_path / "fit").json["weights"] == shop.weights()
    )
    assert ul.io.read_like(ul.load(tmp_path / "fit"), shop.path("steps")).episodes == "cut"


def test_written_tables_read_back_the_same(tmp_path):
    mdp = ul.from_gymnasium("FrozenLake-v1", discount=0.9)
    log = ul.simulate(mdp, np.full((16, 4), 0.25), 20, steps=6, seed=0)
    ul.io.write_transitions(mdp, tmp_path / "transitions.csv")
    ul.io.write_steps(log, mdp, tmp_path / "steps.csv")
    again = ul.read_mdp(tmp_path / "transitions.csv", discount=0.9, terminal=[5, 7, 11, 12, 15])
    np.testing.assert_allclose(again.pair_transitions.toarray(), mdp.pair_transitions.toarray())
    np.testing.assert_allclose(again.rewards, mdp.rewards)
    read = ul.read_steps(tmp_path / "steps.csv", again)
    for name in ("states", "actions", "steps", "offsets"):
        np.testing.assert_array_equal(getattr(read, name), getattr(log, name))


@pytest.mark.parametrize(
    ("content", "cause"),
    [(b"state,action\r\n0,0\n0,0\r\n", "line ends"), (b"state,action\n\xe9,0\n", "not UTF-8")],
)
def test_an_unreadable_file_gets_its_own_cause(tmp_path, content, cause):
    (tmp_path / "steps.csv").write_bytes(content)
    with pytest.raises(ul.InputError, match=cause):
        ul.read_steps(tmp_path / "steps.csv", ul.MDP([[[1.0]]], discount=0.5))


def test_a_column_of_remarks_among_the_features_names_the_remedy():
    mdp = ul.MDP([[[1, 0]], [[0, 1]]], discount=0.9)
    table = {"state": [0, 1], "size": [1.5, 2.5], "remark": ["new", "old"]}
    with pytest.raises(ul.InputError, match=r"remark is 'new'.*--use"):
        ul.read_features(table, mdp)
    assert ul.read_features(table, mdp, use=["size"]).matrix.tolist() == [[1.5], [2.5]]
