"""Cells and names that could pass for something else: each is read as meant, or refused."""

from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import polars as pl
import pyreadstat
import pytest

import ulterior as ul
from ulterior.io import read_changes, read_demand, read_features, read_network, read_steps


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def csv(*lines):
    Path("table.csv").write_text("\n".join(lines))
    return "table.csv"


def workbook(**sheets):
    book = openpyxl.Workbook(write_only=True)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save("book.xlsx")
    return "book.xlsx"


def world(states=(1, 2, 3)):
    return ul.MDP(np.ones((3, 2, 3)) / 3, discount=0.9, states=states, actions=["a", "b"])


def feature(source, states=(1, 2, 3), **options):
    return read_features(source, world(states), **options).dense().ravel().tolist()


@pytest.mark.parametrize(("cell", "shown"), [("#DIV/0!", "#DIV/0!"), ("=1+1", "#UNCALCULATED!")])
def test_a_formula_without_a_value_is_not_filled_with_zero(cell, shown):
    book = workbook(data=[["state", "x", "y"], [1, 4, "#N/A"], [2, cell, 5], [3, 6, 7]])
    with pytest.raises(ul.InputError, match=f"row 3: x is '{shown}'"):
        feature(book, fill_zero=True)
    assert feature(book, use=["y"], fill_zero=True) == [0, 5, 7]
    with pytest.raises(ul.InputError, match="is a formula that failed"):
        read_network(book, columns={"link_id": "state", "from_node": "x", "to_node": "state"})


def test_another_tables_sheet_is_not_taken_for_the_steps():
    book = workbook(transitions=[["state", "action"], [1, "a"]], data=[["state", "act"], [2, "b"]])
    with pytest.raises(ul.InputError, match="Did you mean 'act'"):
        read_steps(book, world())


def test_a_state_called_total_is_data_even_where_it_adds_up():
    rows = csv("state,x", "none,0", "part,1", "total,1")
    assert feature(rows, ["none", "part", "total"], fill_zero=True) == [0, 1, 1]
    rows = csv("state,action,step", "none,a,1", "none,a,2", "total,b,3")
    assert read_steps(rows, world(["none", "part", "total"])).states.tolist() == [0, 0, 2]


def test_a_point_among_hundreds_is_doubted_and_the_advice_settles_it():
    with pytest.raises(ul.InputError, match=r"row 3: in '1\.024', the mark"):
        feature(csv("state,x", "1,512", "2,1.024", "3,900"))
    assert feature(csv("state,x", "1,512", "2,1.0240", "3,900")) == [512, 1.024, 900]
    assert feature(csv("state;x", "1;512", "2;1.0240", "3;1.125")) == [512, 1.024, 1.125]
    assert feature(csv("state,x", "1,1", "2,1.024", "3,2")) == [1, 1.024, 2]
    assert feature(workbook(s=[["state", "x"], [1, 512], [2, 1.024], [3, 900]]))[1] == 1.024


def test_na_is_a_blank_among_numbers_and_a_label_among_words():
    rows = csv("state,action,next_state", "1,a,2", "2,b,NA")
    assert read_steps(rows, world()).next_states.tolist() == [1, -1]
    with pytest.raises(ul.InputError, match="row 3: episode is blank"):
        read_steps(csv("episode,state,action", "1,1,a", "NA,2,a"), world())
    assert feature(csv("state,x", "EU,1", "NA,2", "SA,3"), ["NA", "EU", "SA"]) == [2, 1, 3]


@pytest.mark.parametrize(
    "times",
    [
        [202511, 202512, 202601],
        [20260130, 20260131, 20260201],
        [2026013122, 2026013123, 2026020100],
        [202601312358, 202601312359, 202602010000],
        [20260131235800, 20260131235900, 20260201000000],
        800_000_000 + 60 * np.arange(3),
        1_700_000_000 + 60 * np.arange(3),
        1_801_010_100 + 3600 * np.arange(3),
        2_026_013_100 + 60 * np.arange(3),
        1_700_000_000_000 + 500 * np.arange(3),
        pd.period_range("2025-09", periods=3, freq="Q"),
        pd.period_range("2025-12-22", periods=3, freq="W"),
    ],
)
def test_no_move_is_lost_between_times_that_are_numbers_or_periods(times):
    log = pd.DataFrame({"episode": 0, "step": times, "state": [1, 2, 3], "action": "a"})
    assert read_steps(log[::-1], world()).next_states.tolist() == [1, 2, -1]


def test_the_advice_to_use_a_clock_as_the_step_works():
    log = {"episode": [0] * 3, "time": [1.7, 0.4, 0.9], "state": [3, 1, 2], "action": ["a"] * 3}
    with pytest.raises(ul.InputError, match="--column step=time"):
        read_steps(log, world())
    assert read_steps(log, world(), columns={"step": "time"}).next_states.tolist() == [1, 2, -1]


def test_large_steps_that_are_no_dates_stay_as_written():
    log = {"step": [202511, 202512, 202514], "state": [1, 2, 3], "action": ["a"] * 3}
    assert read_steps(log, world()).steps.tolist() == log["step"]


def test_value_labels_of_every_kind():
    frame = pd.DataFrame({"state": np.float32([0.1, 0.2, 0.3]), "x": [0, 1, 2]})
    frame.to_stata("x.dta", value_labels={"x": {0: "10", 1: "20", 2: "50"}})
    assert feature("x.dta", [0.1, 0.2, 0.3]) == [10, 20, 50]
    log = pd.DataFrame({"state": [1, 2], "action": ["2", "1"]})
    names = {"state": {1: "low", 2: "high"}, "action": {"1": "a", "2": "b"}}
    pyreadstat.write_sav(log, "log.sav", variable_value_labels=names)
    assert read_steps("log.sav", world(["high", "low", "other"])).actions.tolist() == [1, 0]
    with pytest.raises(ul.InputError, match=r"'low' is not in .* the value label of 1"):
        read_steps("log.sav", world())


def test_an_arrow_stream_under_the_usual_suffix():
    pl.DataFrame({"state": [1, 2, 3], "x": [4, 5, 6]}).write_ipc_stream("x.arrow")
    assert feature("x.arrow") == [4, 5, 6]


@pytest.mark.parametrize(("name", "separator"), [("t.csv", ","), ("t.tsv.gz", "\t")])
def test_a_table_is_written_whole_and_as_its_name_says(name, separator):
    frame = pd.DataFrame({"T": [1, 2], "t": [0.1, 1 / 3]}, pd.Index(["a,b", "c"], name="state"))
    ul.io.write_table(frame, name)
    pd.testing.assert_frame_equal(pd.read_csv(name, sep=separator, index_col=0), frame)


@pytest.mark.parametrize("name", ["t.xlsx", "t.json", "t.parquet.gz", "t.parquet"])
def test_a_table_that_would_not_be_what_it_seems_is_not_written(name, tmp_path):
    with pytest.raises(ul.InputError, match=r"the name with \.(parquet|csv)"):
        ul.io.write_table({"T": [1], "t": [2]}, name)
    assert not list(tmp_path.iterdir())


LINKS = {"link_id": [1, 2], "from_node": ["a", "b"], "to_node": ["b", "c"]}


def test_a_node_is_one_however_each_column_spells_it():
    network = read_network(csv("link_id,from_node,to_node", "1,x,2.0", "2,2,y"))
    assert (list(network.nodes), network.turns.tolist()) == (["2", "x", "y"], [[0], [1]])


def test_a_mapped_column_wins_over_one_with_another_of_our_names():
    nodes = {"node_id": list("abc"), "lon": [1] * 3, "lat": [2] * 3, "E": [7] * 3, "N": [8] * 3}
    network = read_network(LINKS, nodes=nodes, columns={"x": "E", "y": "N"})
    assert network.coordinates[0].tolist() == [7, 8]
    pairs = {"origin_node": ["a"], "o": ["b"], "destination": ["c"], "who": [5]}
    demand = read_demand(pairs, network, columns={"origin": "o", "demand": ""})
    assert (demand.origins.tolist(), demand.demands.tolist()) == (["b"], [1])


@pytest.mark.parametrize(
    ("more", "columns", "message"),
    [
        ({"direction": [1, -1], "to_node": ["b", "a"]}, {}, "also have a row for the way back"),
        ({"direction": ["FT", "TF"]}, {}, "direction is 'FT'"),
        ({"way": ["hin", "beide"]}, {"direction": "way"}, "way is 'hin'"),
    ],
)
def test_a_direction_is_neither_guessed_nor_passed_over(more, columns, message):
    with pytest.raises(ul.InputError, match=message):
        read_network(LINKS | more, columns=columns)


def test_a_direction_is_found_beside_a_compass_point_and_despite_a_slip():
    assert len(read_network(LINKS | {"direction": ["N", "S"], "dir": [0, 1]}).links) == 3
    with pytest.raises(ul.InputError, match="row 4: dir is '9'"):
        read_network(csv("link_id,from_node,to_node,dir", "1,a,b,0", "2,b,c,1", "3,c,d,9"))


def test_coordinates_keep_their_system_and_their_sign():
    nodes = {"node_id": list("abc"), "x": [1, 2, 3], "y": [4, 5, 6]}
    for crs, degrees in {
        "NAD83": True,
        "urn:ogc:def:crs:EPSG:6.6:4326": True,
        32632: False,
    }.items():
        assert read_network(LINKS, nodes=nodes, crs=crs).degrees is degrees
    with pytest.raises(ul.InputError, match="minus sign"), pytest.warns(UserWarning, match="unit"):
        read_network(LINKS, nodes=nodes | {"x": ["1 W", "2 W", "3 W"]})


@pytest.mark.filterwarnings("error")
def test_durations_are_no_categories_and_unused_names_need_no_remark():
    more = {"time": pd.to_timedelta([1, 2], "min"), "name": ["High St", "HIGH ST"]}
    network = read_network(pd.DataFrame(LINKS | more))
    assert (list(network.link_attributes), list(network.unreadable)) == (["name"], ["time"])


def test_changes_are_of_their_attributes_kind_and_remarks_are_none():
    network = read_network(LINKS | {"km": [1, 2]})
    network = network.with_attributes({"road": np.array(["1", "2a"])}, "link")
    rows = csv("link_id,km,road,Remarks", "2,3,1,new bridge")
    assert read_changes(rows, network) == {"km": {2: 3}, "road": {2: "1"}}
    with pytest.raises(ul.InputError, match="row 2: km is 'closed'"):
        read_changes(csv("link_id,km", "1,closed"), network)
