"""Frames and Series are matched by their labels; trips may be in one row, or be timed."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import polars as pl
import pytest

from ulterior import InputError
from ulterior.io import read_network, read_trips, write_geojson
from ulterior.routes import Ends, Network, RouteModel, Trips

ROADS = Network.of("ppq", "qqr", {"km": [1.0, 2.0, 3.0]}, links=["a 1", "b_2", "c-3"])
MODEL = RouteModel.of(ROADS, {"km": -1}, Ends("node", "node"))
KM = pd.Series([6.0, 4.0, 5.0], ["c-3", "a 1", "b_2"], name="km")
FRAME = KM.rename_axis("link_id").reset_index()


@pytest.mark.parametrize(
    "given", [{"km": KM}, {"km": KM.to_dict()}, KM.to_frame(), FRAME, pl.from_pandas(FRAME)]
)
def test_attributes_of_links(given):
    for network in ROADS.with_attributes(given), MODEL.changed(attributes=given).network:
        assert network.link_attributes["km"].tolist() == [4, 5, 6]


def test_a_change_may_name_only_some_links_and_turns():
    assert MODEL.changed(attributes={"km": KM[:1]}).network.link_attributes["km"].tolist() == [
        1,
        2,
        6,
    ]
    waits = pd.Series({("b_2", "c-3"): 8.0, ("a 1", "c-3"): 7.0})
    model = RouteModel.of(ROADS.with_attributes({"wait": waits}, "turn"), pd.Series({"wait": -1}))
    assert model.network.turn_attributes["wait"].tolist() == [7, 8]
    changed = model.changed(attributes={"wait": waits[:1] * 2})
    assert changed.network.turn_attributes["wait"].tolist() == [7, 16]
    with pytest.raises(InputError, match="no value for link 'a 1'"):
        ROADS.with_attributes({"km": KM[:1]})


def test_a_network_from_columns_in_different_orders():
    frame = pd.DataFrame({"a": [*"ppq"], "b": [*"qqr"], "km": [1, 2, 3]}, index=[7, 8, 9])
    network = Network.of(frame["a"], frame["b"][::-1], {"km": frame["km"][::-1]})
    assert (network.heads.tolist(), network.link_attributes["km"].tolist()) == (
        [1, 1, 2],
        [1, 2, 3],
    )


def test_demands_and_priors():
    pairs = pd.DataFrame({"origin": [*"pq"], "destination": [*"qr"], "n": [10, 1]})
    by_pair = pairs.set_index(["origin", "destination"])["n"][::-1]
    for arguments in [
        (pairs["origin"], pairs["destination"][::-1], pairs["n"][::-1]),
        ([*"pq"], [*"qr"], by_pair),
        ([*"pq"], [*"qr"], by_pair.to_dict()),
    ]:
        assert MODEL.flows(*arguments).pairs["demand"].tolist() == [10, 1]
    shares = pd.Series({"r": 3, "q": 1})
    assert MODEL.flows("p", ["q", "r"], shares).pairs["demand"].tolist() == [1, 3]
    for destinations in None, ["q", "r"]:
        found = MODEL.destination_probabilities(Trips.of(ROADS, [["a 1"]]), destinations, shares)
        assert found["destination"].tolist() == ["r", "q"]
        np.testing.assert_allclose(found["probability"], [0.75, 0.25])


def test_weights_columns_and_masks_of_trips():
    trips, values = Trips.of(ROADS, {"x": ["a 1"], "y": ["b_2"]}), pd.Series({"y": 2, "x": 1})
    assert trips.weighted(values).weights.tolist() == [1, 2]
    assert replace(trips, columns={"n": values}).table()["n"].tolist() == [1, 2]
    assert trips.select(values > 1).ids.tolist() == ["y"]


def test_properties_of_a_map(tmp_path):
    network = replace(ROADS, coordinates=np.eye(3, 2), degrees=True)
    for properties in {"km": KM}, FRAME, KM.rename_axis("link_id").to_frame():
        write_geojson(network, tmp_path / "map.geojson", properties)
        lines = json.loads((tmp_path / "map.geojson").read_text())["features"]
        assert {f["properties"]["link_id"]: f["properties"]["km"] for f in lines} == KM.to_dict()


@pytest.mark.parametrize(
    "table",
    [
        {"path": ["a 1;c-3;", "b_2"]},
        {"links": ["['a 1', 'c-3']", "['b_2']"]},
        {"trip_id": [8, 7], "link_id": ["b_2", "a 1 > c-3"]},
        pd.DataFrame({"route": [["a 1", "c-3"], ["b_2"]]}),
        pl.DataFrame({"link_id": [["a 1", "c-3"], ["b_2"]]}),
    ],
)
def test_trips_with_one_row_each(table):
    trips = read_trips(table, ROADS)
    assert [trips[0], trips[1]] == [["a 1", "c-3"], ["b_2"]]


def test_a_list_is_of_links_or_nodes_and_that_is_never_guessed():
    ring, table = Network.of([0, 1, 2], [1, 2, 0]), {"path": ["0 1 2", "1 2"], "n": [5, 6]}
    with pytest.raises(InputError, match="--column nodes=path"):
        read_trips(table, ring)
    trips = read_trips(table, ring, columns={"nodes": "path"}, frequency_weights="n")
    assert (trips[0], trips.given_as, trips.weights.tolist()) == ([0, 1], "node", [5, 6])
    with pytest.raises(InputError, match=r"row 2 \(trip 1, step 1\): link '0' cannot follow"):
        read_trips({"links": ["0 1", "1 0"]}, ring)


@pytest.mark.parametrize(
    "times",
    [
        ["2024-03-01 00:00:05", "2024-02-29 23:59:59"],
        pd.to_datetime(["2024-03-01 10:00:00.5", "2024-03-01 10:00:00.25"]),
        ["10:02:00", "9:58:00"],
    ],
)
def test_a_step_may_be_a_time(times):
    table = pd.DataFrame({"trip_id": [1, 1], "step": times, "link_id": ["c-3", "a 1"]})
    assert read_trips(table, ROADS)[0] == ["a 1", "c-3"]


def test_a_column_that_is_plainly_the_step_or_is_mistyped_is_not_ignored():
    table = {"trip_id": [1, 1], "seq": [2, 1], "link_id": ["c-3", "a 1"]}
    with pytest.raises(InputError, match="--column step=seq"):
        read_trips(table, ROADS)
    with pytest.raises(InputError, match="sequ"):
        read_trips(table, ROADS, columns={"step": "sequ"})
    with pytest.raises(InputError, match="direktion"):
        read_network(ROADS.table(), columns={"direktion": "km"})
