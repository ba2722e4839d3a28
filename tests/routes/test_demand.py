"""A planner's own inputs: a demand by zone or by coordinates, and a map with few attributes."""

import json

import numpy as np
import pandas as pd
import pytest

import ulterior as ul

CITY = ul.routes.generate_city(5, seed=0)
NODES, POINTS = CITY.nodes.values, CITY.coordinates
NUDGE = 1e-4  # Degrees: some 10 m.
WEIGHTS = {"length_km": -14.0}


def rows(demand):
    return sorted(zip(demand.origins, demand.destinations, demand.demands, strict=True))


def by_points(origins, destinations, axes=("lon", "lat")):
    ends = {"origin": origins, "destination": destinations}
    return {
        f"{e}_{axis}": np.asarray(of)[:, at]
        for e, of in ends.items()
        for at, axis in enumerate(axes)
    }


@pytest.mark.parametrize("axes", [("lon", "lat"), ("x", "y")])
def test_points_go_to_the_nearest_junctions(axes):
    table = by_points(POINTS[[0, 7]] + NUDGE, POINTS[[20, 3]] - NUDGE, axes)
    demand = ul.io.read_demand(table | {"trips": [5, 6], "income": [1, 2]}, CITY)
    assert rows(demand) == [(NODES[0], NODES[20], 5), (NODES[7], NODES[3], 6)]
    assert list(demand.columns) == ["income"]


def test_a_point_passes_over_a_nearer_node_that_leads_nowhere():
    links = {"link_id": [1, 2, 3, 4], "from_node": [*"abcc"], "to_node": [*"bcad"]}
    nodes = {"node_id": [*"abcd"], "x": [0, 500, 500, 900], "y": [0, 0, 500, 500]}
    network = ul.io.read_network(links, nodes=nodes, crs="planar")
    demand = ul.io.read_demand(by_points([[890, 500]], [[0, 10]], "xy"), network)
    assert rows(demand) == [("c", "a", 1)]


def test_far_points_are_remarked_on_and_those_elsewhere_refused():
    with pytest.warns(ul.UlteriorWarning, match="row 1: the nearest junction is"):
        ul.io.read_demand(by_points(POINTS[:1] + 0.1, POINTS[1:2]), CITY)
    with pytest.raises(ul.InputError, match="more than 50 km from the network"):
        ul.io.read_demand(by_points(POINTS[:1], POINTS[1:2, ::-1] + 5), CITY)


@pytest.mark.parametrize("name", ["zones.shp", "zones.geojson", "zones.csv", "points"])
def test_a_matrix_between_the_zones_of_a_map(tmp_path, name):
    geopandas, shapely = pytest.importorskip("geopandas"), pytest.importorskip("shapely")
    centres = POINTS[[20, 0, 7]]  # Each zone's corners are nearer to other nodes.
    boxes = shapely.box(*(centres - 0.003).T, *(centres + 0.003).T)
    frame = geopandas.GeoDataFrame({"TAZ": [3, 1, 2]}, geometry=boxes, crs=4326)
    zones = tmp_path / name
    if name == "points":
        zones = {"zone_id": [3, 1, 2], "lon": centres[:, 0], "lat": centres[:, 1]}
    elif name == "zones.csv":
        frame.to_csv(zones, index=False)
    else:
        frame.to_crs(3857 if name == "zones.shp" else 4326).to_file(zones)
    (matrix := tmp_path / "od.csv").write_text("O/D,3,1,2,Total\n1,4,0,5,9\n2,,6,,6\n3,0,7,0,7\n")
    one, two, three = NODES[[0, 7, 20]]
    expected = sorted([(one, three, 4), (one, two, 5), (two, one, 6), (three, one, 7)])
    assert rows(ul.io.read_demand(matrix, CITY, zones=zones)) == expected
    listed = {"origin": [2], "destination": [3], "demand": [8]}
    assert rows(ul.io.read_demand(listed, CITY, zones=zones)) == [(two, three, 8)]
    with pytest.raises(ul.InputError, match="destination 9 is not in"):
        ul.io.read_demand(listed | {"destination": [9]}, CITY, zones=zones)


def test_a_frame_is_a_matrix_by_its_labels():
    a, b = NODES[[3, 9]]
    matrix = pd.DataFrame([[1, 0], [0, 2]], index=[a, b], columns=[b, a])
    assert rows(ul.io.read_demand(matrix, CITY, places="node")) == [(a, b, 1), (b, a, 2)]
    with pytest.raises(ul.InputError, match=r"negative|0 or more"):
        ul.io.read_demand(-matrix, CITY, places="node")


@pytest.fixture(scope="module")
def fit():
    lanes = np.where(np.arange(len(CITY.links)) % 2, 2, np.nan)
    model = ul.routes.RouteModel.of(CITY.with_attributes({"lanes": lanes}), WEIGHTS)
    ends = np.random.default_rng(0).choice(CITY.links.values, (2, 40))
    return ul.routes.fit(model.sample(*ends, seed=0), "length_km")


def test_the_fitted_trips_stand_for_more_and_blanks_are_filled_afterwards(fit, tmp_path):
    busy = {"congested": "length_km", "capacity": "60 * lanes"}
    found = ul.routes.assign(fit, demand_factor=30, fill={"lanes": 1}, **busy)
    whole = CITY.with_attributes({"lanes": 1 + np.arange(len(CITY.links)) % 2})
    own = fit.demand
    demand = ul.routes.Demand(own.places, own.origins, own.destinations, 30 * own.demands)
    weights = {"length_km": fit.weights[0]}
    by_hand = ul.routes.assign(whole, demand, weights=weights, routes="all", **busy)
    np.testing.assert_allclose(found.links["flow"], by_hand.links["flow"], 1e-9)
    assert found.links["flow_to_capacity"].max() > 1
    closed = ul.analyse.what_if(fit, close=3, demand_factor=30, fill={"lanes": 1}, **busy)
    np.testing.assert_allclose(closed.places["flow_before"], found.links["flow"], atol=0.1)
    ul.io.write_geojson(found, path := tmp_path / "flows.geojson")
    drawn = [each["properties"] for each in json.loads(path.read_text())["features"]]
    assert [each["flow_to_capacity"] for each in drawn] == [*found.links["flow_to_capacity"]]


def test_fill_reaches_an_added_link(fit):
    def flows(attributes, **fill):
        new = ul.routes.Network.of(NODES[:1], NODES[12:13], attributes, links=[-1])
        return ul.routes.assign(fit, add=new, **fill).links["flow"]

    filled = flows({}, fill={"length_km": 0.1})
    np.testing.assert_allclose(filled, flows({"length_km": [0.1]}))
    assert filled[-1] > 0


def test_attributes_are_defined_after_the_blanks_are_filled():
    links = {"link_id": [1, 2], "from_node": [*"ab"], "to_node": [*"ba"]}
    links |= {"km": [1, 3], "speed": [60, None]}
    define = {"minutes": "60 * km / speed", "delay": "minutes * u_turn"}
    network = ul.io.read_network(links, fill={"speed": 30}, define=define)
    assert network.link_attributes["minutes"].tolist() == [1, 6]
    assert network.turn_attributes["delay"].tolist() == [6, 1]
    with pytest.raises(ul.InputError, match="already has 'km'"):
        ul.io.read_network(links, define={"KM": "2"})
