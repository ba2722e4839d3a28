"""A planner's own inputs: a demand by zone or by coordinates, and a map with few attributes."""

import json
from dataclasses import replace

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


@pytest.mark.parametrize(
    "text",
    [
        ",2,1\n1,4,0\n2,1,6\n",
        ";2;1;Total\r\n1;4;;4\r\n2;1;6;7\r\nTotal;5;6;11\r\n",
        '"","2","1"\n"1",4,0\n"2",1,6\n',
        "from,2,1,\n1,4,0,\n2,1,6,\n",
        ",2,1,\n1,4,0,\n2,1,6,\n",
    ],
)
def test_a_matrix_as_spreadsheets_write_it(tmp_path, text):
    (path := tmp_path / "od.csv").write_text(text)
    assert rows(ul.io.read_demand(path, CITY, places="node")) == [(1, 2, 4), (2, 1, 6), (2, 2, 1)]


def test_zones_are_not_taken_for_the_links_of_the_same_numbers():
    network = ul.routes.Network.of([*"abc"], [*"bca"], links=[1, 2, 3])
    matrix = {"O/D": [1, 2], "1": [0, 3], "2": [5, 0]}
    with pytest.raises(ul.InputError, match="--zones"):
        ul.io.read_demand(matrix, network)
    assert rows(ul.io.read_demand(matrix, network, places="link")) == [(1, 2, 5), (2, 1, 3)]


def test_a_matrix_s_amounts_are_never_taken_for_its_origins(tmp_path):
    (path := tmp_path / "od.csv").write_text(",1,2,3\n1,2,5,0\n2,3,0,7\n")
    expected, frame = [(1, 1, 2), (1, 2, 5), (2, 1, 3), (2, 3, 7)], pd.read_csv(path, index_col=0)
    for matrix in frame, frame.assign(Total=[7, 10]), frame.rename(columns=int), pd.read_csv(path):
        assert rows(ul.io.read_demand(matrix, CITY, places="node")) == expected
    with pytest.raises(ul.InputError, match="list the pairs"):
        ul.io.read_demand(pd.DataFrame([[1, 2, 3], [2, 1, 4], [3, 1, 9], [4, 1, 2]]), CITY)
    for text in "1,2,3\n2,5,0\n3,0,7\n", "to\\from,1,2\n1,0,9\n2,5,0\n":
        path.write_text(text)
        for matrix in path, pd.read_csv(path):
            with pytest.raises(ul.InputError, match="a row for each origin"):
                ul.io.read_demand(matrix, CITY, places="node")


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


@pytest.mark.parametrize(
    "wrong",
    [
        {"columns": {"income": [1, 2]}},
        {"columns": {"income": np.ones((40, 2))}},
        {"columns": {"income": [[1], [1, 2]]}},
        {"columns": [1, 2]},
        {"weights": np.ones(3), "demands": np.ones(3)},
        {"ids": np.arange(3), "origins": CITY.links.values[:3]},
    ],
)
def test_trips_and_demands_need_a_value_for_each(fit, wrong):
    for given in fit.trips, fit.demand:
        with pytest.raises(ul.InputError, match=r"^Give columns|Give one value"):
            replace(given, **{name: wrong[name] for name in wrong if name in vars(given)}).table()


def test_one_value_serves_every_pair():
    demand = ul.routes.Demand(("node", "node"), NODES[0], NODES[1:3], 5, {"hour": "peak"})
    assert rows(demand) == [(NODES[0], NODES[1], 5), (NODES[0], NODES[2], 5)]
    assert demand.table()["hour"].tolist() == ["peak", "peak"]


def test_a_travellers_column_may_have_another_header(cli, fit, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    trips = replace(fit.trips, columns={"income": np.arange(40) % 3})
    (rich := ul.routes.fit(trips, "length_km,length_km*income")).save("rich")
    for name, table in {"trips.csv": trips.table(), "od.csv": rich.demand.table()}.items():
        ul.io.write_table(table | {"HHINC": table["income"], "income": 0 * table["income"]}, name)
    named = "--column", "income=HHINC", "--json"
    scored = cli("routes", "score", "rich", "trips.csv", *named).json
    assert scored["log_probability"] == pytest.approx(rich.log_likelihood / 40)
    loaded = cli("routes", "flows", "rich", "od.csv", *named).json
    np.testing.assert_allclose(loaded["links"]["flow"], ul.routes.assign(rich).links["flow"])
    assert cli("routes", "flows", "rich", "od.csv", "--column", "income=WAGE").code == 1
    with pytest.raises(ul.InputError, match="no column 'WAGE'"):
        ul.io.read_demand(fit.demand.table(), CITY, columns={"income": "WAGE"})


def test_populations_are_scored(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    kind, truth = {"kind": np.arange(120) % 2}, {"length_km": -14, "left_turn*(kind - 0.2)": -3}
    ends = np.random.default_rng(0).choice(CITY.links.values, (2, 120))
    trips = ul.routes.RouteModel.of(CITY, truth, columns=kind).sample(*ends, columns=kind, seed=0)
    ul.io.write_table(trips.table(), "trips.csv")
    pooled = ul.routes.fit(trips, "length_km,left_turn")

    def scored(population):
        population.save("population")
        return cli("routes", "score", "population", "trips.csv", "--json").json

    found = scored(ul.analyse.by_group(pooled, "kind", vary="left_turn"))
    interacted = ul.routes.fit(trips, "length_km,left_turn,left_turn*kind").score(trips)
    assert found == pytest.approx(interacted.as_json(), 1e-5)
    classes = ul.analyse.latent_classes(pooled, 2, seed=0)
    assert scored(classes)["log_probability"] == pytest.approx(classes.log_likelihood / 120)


def test_weights_that_a_short_loop_has_set_are_not_trusted():
    # One in three takes a long detour, which length alone can match only by circling b-x-b.
    links = {"length": [1, 100, 500, 500, 0.01, 0.01, 1]}
    network = ul.routes.Network.of([*"abbcbxd"], [*"bdcdxbe"], links)
    trips = ul.routes.Trips.of(network, [[0, 1, 6], [0, 1, 6], [0, 2, 3, 6]])
    assert "the average trip takes link 4 " in " ".join(ul.routes.fit(trips, "length").caveats())
    assert "loop" not in " ".join(ul.routes.fit(trips, "length,constant").caveats())
    assert not ul.routes.fit(trips, "length,u_turn", fixed={"u_turn": -20}).caveats()


def test_a_capacity_may_be_a_number(fit):
    flows = (ul.routes.assign(fit, congested="length_km", capacity=c).links for c in (5, "5"))
    for links in flows:
        np.testing.assert_allclose(links["flow_to_capacity"], links["flow"] / 5)


def test_a_capacity_is_never_passed_over_in_silence(fit):
    for ask in ul.routes.assign, ul.analyse.what_if:
        with pytest.raises(ul.InputError, match="--congested"):
            ask(fit, close=3, capacity="900")


def test_the_command_takes_zones_blanks_and_new_attributes(cli, fit, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tables = {"links": fit.network.table(), "nodes": CITY.node_table()}
    tables["zones"] = {"taz": [*"ab"], "lon": POINTS[[0, 20], 0], "lat": POINTS[[0, 20], 1]}
    tables["od"] = {"from": [*"ab"], "a": [0, 3], "b": [5, 0]}
    tables["new"] = {"link_id": [-1], "from_node": NODES[:1], "to_node": NODES[20:21]}
    tables["new"] |= {"length_km": [0.2]}
    for name, table in tables.items():
        ul.io.write_table(table, f"{name}.csv")
    fit.save("fit")
    ask = "routes assign od.csv --zones zones.csv --demand-factor 20 --add new.csv --fill lanes=1"
    ask += " --congested length_km --capacity 60*lanes --json"
    given = f"--links links.csv --nodes nodes.csv --routes all --weights length_km={fit.weights[0]}"
    found = [cli(*ask.split(), *how.split()).json["links"] for how in ("--fit fit", given)]
    np.testing.assert_allclose(found[0]["flow"], found[1]["flow"], 1e-6)
    assert found[0]["flow"][-1] == pytest.approx(60 * found[0]["flow_to_capacity"][-1])
    assert 50 < found[0]["flow"][-1] < 101
    model = "routes model --links links.csv --weights metres=-0.014 --out model --define"
    cli(*model.split(), "metres = 1000 * length_km")
    attributes = ul.load("model").network.link_attributes
    np.testing.assert_allclose(attributes["metres"], 1000 * attributes["length_km"])
