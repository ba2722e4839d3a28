"""Other tools' networks: TNTP, GMNS, AequilibraE and GeoJSON, on small cases of known answer."""

import json

import networkx as nx
import numpy as np
import pandas as pd
import pytest

import ulterior as ul
from ulterior import InputError
from ulterior.core.errors import UnboundedError
from ulterior.io import read_changes, read_demand, read_network, read_trips
from ulterior.routes import Ends, Network, RouteModel, Trips

NODES = Ends("node", "node")
# Links 1 and 2 are two-way, and 2 is written against the way from node 1 to node 3.
STREETS = {
    "link_id": [1, 2, 3],
    "from_node_id": [1, 3, 1],
    "to_node_id": [2, 2, 3],
    "directed": [False, False, True],
    "km": [1.0, 1.0, 3.0],
    "grade": [2.0, 5.0, 1.0],
}


def by_link(network, values):
    values = network.link_attributes[values] if isinstance(values, str) else values
    return dict(zip(map(str, network.links), values.tolist(), strict=True))


def turns_of(network):
    return {tuple(map(str, turn)) for turn in network.links.values[network.turns.T].tolist()}


def lefts(network, *pair):
    return RouteModel.of(network, {"left_turn": -1}).flows(*pair).features["left_turn"]


def test_a_grade_changes_sign_on_the_way_back_and_a_slope_is_not_guessed():
    network = read_network(STREETS | {"slope": [1, 2, 3]})
    assert by_link(network, "grade") == {"1": 2, "2": 5, "3": 1, "1:reverse": -2, "2:reverse": -5}
    with pytest.raises(InputError, match="slope_ab and slope_ba"):
        RouteModel.of(network, {"slope": -1})


def test_a_direction_column_and_attributes_for_each_way():
    links = {
        "link_id": [1, 2, 3],
        "a_node": [1, 2, 3],
        "b_node": [2, 3, 1],
        "direction": [0, 1, -1],
    }
    network = read_network(links | {"lanes_ab": [1, 2, None], "lanes_ba": [3, None, 4]})
    assert by_link(network, "lanes") == {"1": 1, "2": 2, "3": 4, "1:reverse": 3}
    table = network.table()
    assert (table["from_node"].tolist(), table["to_node"].tolist()) == ([1, 2, 1, 2], [2, 3, 3, 1])
    for values in ["N", "S", "E"], [0, 90, 270]:
        assert len(read_network(links | {"direction": values}).links) == 3
    for values in [1, 2, 3], ["both", "AB", "BA"], [0, None, 1]:
        with pytest.raises(InputError, match="direction is"):
            read_network(links | {"direction": values})


def test_a_hint_of_two_way_links_is_asked_about_unless_both_ways_are_listed():
    links = {"link_id": [1, 2], "from_node": [1, 2], "to_node": [2, 3], "oneway": ["no", "yes"]}
    with pytest.raises(InputError, match="--column direction=oneway"):
        read_network(links)
    assert len(read_network(links, columns={"direction": "oneway"}).links) == 3
    assert len(read_network(links | {"to_node": [2, 1], "oneway": [0, 0]}).links) == 2


def test_links_stay_two_way_whatever_their_ends_are_called():
    links = {"from_node_" if k == "from_node_id" else k: v for k, v in STREETS.items()}
    assert len(read_network(links, columns={"to_node": "to_node_id"}).links) == 5


def test_a_trip_takes_a_two_way_link_the_way_that_it_must():
    network = read_network(STREETS)
    trips = Trips.of(network, [[1, 2], [2, 1], [3, 2, 1], [1, "2:reverse"], [1, 1, 3]])
    assert [trips[trip] for trip in range(5)] == [
        ["1", "2:reverse"],
        ["2", "1:reverse"],
        ["3", "2", "1:reverse"],
        ["1", "2:reverse"],
        ["1", "1:reverse", "3"],
    ]
    assert read_trips(trips.table(), network).links.tolist() == trips.links.tolist()
    with pytest.raises(InputError, match="'2:forward' cannot follow"):
        Trips.of(network, [[1, "2:forward"]])
    with pytest.raises(InputError, match="either way"):
        Trips.of(network, [[1, 1]])
    assert Trips.of(network, [[3, 1], [1, 2], [9, 2]], drop_broken=True).n_dropped == 2


@pytest.mark.parametrize(
    ("close", "closed"),
    [(2, {"2", "2:reverse"}), ("2:forward", {"2"}), ("2:reverse", {"2:reverse"})],
)
def test_closing_a_two_way_link(close, closed):
    model = RouteModel.of(read_network(STREETS), {"km": -2}, NODES).changed(close=close)
    flows = by_link(model.network, model.flows(1, 3).links["flow"])
    assert {model.network.links[link] for link in model.closed} == closed
    assert all(flows[link] == 0 for link in closed)


def test_changing_a_two_way_link():
    model = RouteModel.of(read_network(STREETS), {"km": -2, "grade": -0.1})

    def after(name, changes):
        values = by_link(model.changed(attributes=changes).network, name)
        return values["2"], values["2:reverse"]

    assert after("km", {"km": {2: 7}}) == (7, 7)
    assert after("grade", {"grade": {2: 7}}) == (7, -7)
    assert after("km", {"km": {"2:forward": 7}}) == (7, 1)
    assert after("km", {"km": {2: 7, "2:reverse": 8}}) == (7, 8)
    assert after("km", read_changes({"link_id": [2], "km": [7]}, model.network)) == (7, 7)
    rows = {"link_id": ["2", "2:reverse"], "km": [7, None]}
    assert after("km", read_changes(rows, model.network)) == (7, 1)


def test_movements_by_lane_on_two_way_links():
    rows = [(1, 2, 1, 2, 1, 600, 5), (2, 2, 1, 2, 2, 400, 5), (3, 2, 1, 1, 1, 100, 9)]
    headers = ["mvmt_id", "node_id", "ib_link_id", "ob_link_id", "start_ib_lane", "capacity"]
    movements = pd.DataFrame(rows, columns=[*headers, "penalty"])
    network = read_network(STREETS | {"capacity": [1, 2, 3]}, movements)
    # The table says nothing of nodes 1 and 3, so only going straight back is barred there.
    assert turns_of(network) == {
        ("1", "2:reverse"),
        ("1", "1:reverse"),
        ("1:reverse", "3"),
        ("3", "2"),
    }
    turn = (
        pd.DataFrame(network.turn_table()).set_index(["from_link", "to_link"]).loc["1", "2:reverse"]
    )
    assert turn.to_dict() == {"turn_capacity": 1000, "penalty": 5}
    assert by_link(network, "capacity")["3"] == 3
    with pytest.raises(InputError, match="penalty differs among this turn's lanes"):
        RouteModel.of(read_network(STREETS, movements.assign(penalty=[1, 2, 3])), {"penalty": -1})
    kinds = read_network(STREETS, movements.assign(type=["thru", "left", "uturn"]))
    assert set(kinds.turn_attributes["type"]) == {"left|thru", "uturn", ""}
    with pytest.raises(InputError, match="does not end at node 3"):
        read_network(STREETS, movements.assign(node_id=3))
    assert ("1", "2:reverse") in turns_of(read_network(STREETS, {"from_link": [1], "to_link": [2]}))


BENT = {"link_id": [1, 2], "from_node_id": [1, 2], "to_node_id": [2, 3]}
CORNERS = {"node_id": [1, 2, 3], "x_coord": [1000, 1100, 1150], "y_coord": [1000, 1000, 1200]}
SHAPES = [
    "LINESTRING(1000 1000,1100 1000)",
    "LINESTRING Z (1150 1200 0, 1150 1000 0, 1100 1000 0, 1100 1000 0)",
]


def test_turn_angles_follow_the_geometry(tmp_path):
    assert lefts(read_network(BENT, nodes=CORNERS), 1, 2) == 1
    network = read_network(BENT | {"geometry": SHAPES}, nodes=CORNERS)
    assert lefts(network, 1, 2) == lefts(read_network(network.table()), 1, 2) == 0
    flagged = read_network(BENT | {"geometry": SHAPES, "dir_flag": [1, -1]})
    np.testing.assert_array_equal(flagged.coordinates, network.coordinates)

    pd.DataFrame(BENT | {"geometry_id": ["b", "a"]}).to_csv(tmp_path / "link.csv", index=False)
    pd.DataFrame(CORNERS).to_csv(tmp_path / "node.csv", index=False)
    with pytest.raises(InputError, match=r"Put geometry\.csv beside it"):
        lefts(read_network(tmp_path), 1, 2)
    shapes = pd.DataFrame({"geometry_id": ["b", "a"], "geometry": SHAPES})
    shapes.to_csv(tmp_path / "geometry.csv", index=False)
    assert lefts(read_network(tmp_path), 1, 2) == 0


def test_faulty_geometry_matters_only_where_it_is_used():
    network = read_network(BENT | {"geometry": [SHAPES[0], "0102000000"]}, nodes=CORNERS)
    assert RouteModel.of(network, {"constant": -1}).flows(1, 2).features == {"constant": 1}
    with pytest.raises(InputError, match="row 2: geometry is '0102000000'"):
        lefts(network, 1, 2)
    with pytest.warns(UserWarning, match="drawn straight"):
        ul.routes.link_lines(network, "A map")


@pytest.mark.parametrize("other", ["Café", "café.", "cafe\u0301"])
def test_a_category_with_two_spellings_is_not_taken_for_two(other):
    network = Network.of("abc", "bca", {"road": ["café", other, "main"]})
    for name in "road", "road=café":
        with pytest.raises(InputError, match="Spell them alike"):
            ul.routes.RouteFeatures.of(network, name)
    assert ul.routes.RouteFeatures.of(network, "road=main").names == ("road=main",)


def corner(axes, north, scale=1.0, **options):
    """On a plane, a left turn of 55°. At latitude 60 it is one of 36°, and so none."""
    x, y = 10 + scale * np.array([0, 0, -1]), north + scale * np.array([0, 1, 1.7])
    return read_network(BENT, nodes={"node_id": [1, 2, 3], axes[0]: x, axes[1]: y}, **options)


def test_coordinates_are_degrees_only_if_something_says_so():
    assert [lefts(corner("xy", north), 1, 2) for north in (0, 60, 80, 100)] == [1] * 4
    assert lefts(corner(("lon", "lat"), 60), 1, 2) == lefts(corner("xy", 60, crs=4326), 1, 2) == 0
    assert lefts(corner(("lon", "lat"), 60, crs="planar"), 1, 2) == 1
    with pytest.warns(UserWarning, match="--crs degrees"):
        assert lefts(corner("xy", 60, 0.001), 1, 2) == 1
    with pytest.raises(InputError, match="beyond the pole"):
        corner(("lon", "lat"), 120)
    for network in corner("xy", 60), corner("xy", 60, crs="EPSG:4326"):
        assert read_network(BENT, nodes=network.node_table()).degrees == network.degrees
    graph = nx.DiGraph([(1, 2)], crs="epsg:4326")
    graph.add_nodes_from((n, {"x": n, "y": n}) for n in (1, 2))
    assert read_network(graph).degrees


def test_geojson_links(tmp_path):
    lines = [[[10, 60], [10, 61]], [[10, 61], [9, 61.7]]]
    features = [
        {"properties": {"a_node": n, "b_node": n + 1, "km": 2.5}}
        | {"geometry": {"type": "LineString", "coordinates": line}}
        for n, line in enumerate(lines)
    ]
    (path := tmp_path / "links.geojson").write_text(json.dumps({"features": features}))
    network = read_network(path)
    assert (by_link(network, "km"), lefts(network, 1, 2)) == ({"1": 2.5, "2": 2.5}, 0)


SHORT_CUT = {"link_id": [1, 2, 3], "from_node": [1, 1, 9], "to_node": [2, 9, 2], "t": [5, 0, 0]}


@pytest.mark.parametrize(
    "mark",
    [{"node_type": ["", "", "centroid"]}, {"is_centroid": [0, 0, 1]}, {"zone_id": [9, None, 9]}],
)
def test_no_route_passes_through_a_centroid_even_after_a_round_trip(mark):
    network = read_network(SHORT_CUT, nodes={"node_id": [1, 2, 9]} | mark)
    for each in (
        network,
        read_network(network.table()),
        read_network(SHORT_CUT, nodes=network.node_table()),
    ):
        flows = RouteModel.of(each, {"t": -1}, NODES).flows(1, [2, 9], [100, 7])
        np.testing.assert_allclose(flows.links["flow"], [100, 7, 0])
    with pytest.raises(InputError, match="passes through a centroid"):
        Trips.of(network, [[2, 3]])


def test_demand_between_zones_goes_to_their_nodes():
    links = {"link_id": list("abc"), "from_node": [1, 2, 3], "to_node": [2, 3, 4]}
    nodes = {"node_id": [1, 2, 3, 4], "zone_id": [None, None, 1, 2]}
    network, table = read_network(links, nodes=nodes), {"o_zone_id": [1], "d_zone_id": [2]}
    mapped = {"origin": "o_zone_id", "destination": "d_zone_id"}
    for columns in None, mapped:
        demand = read_demand(table | {"volume": [70]}, network, columns=columns)
        assert [part.tolist() for part in demand.table().values()] == [[3], [4], [70]]
    with pytest.raises(InputError, match="could be nodes or zones"):
        read_demand({"origin": [1], "destination": [2]}, network)
    with pytest.raises(InputError, match=r"zone 1 has no node.*--places node"):
        read_demand(table, read_network(links))
    assert read_demand(table, read_network(links), places="node").origins.tolist() == [1]
    crowded = nodes | {"zone_id": [7, 7, 8, 8]}
    table = {"o_zone_id": [7], "d_zone_id": [8]}
    with pytest.raises(InputError, match="zone 7 has several nodes"):
        read_demand(table, read_network(links, nodes=crowded))
    marked = read_network(links, nodes=crowded | {"is_centroid": [1, 0, 0, 1]})
    assert read_demand(table, marked).destinations.tolist() == [4]


def test_demand_within_a_zone_loads_no_links():
    model = RouteModel.of(Network.of("ab", "ba"), {"constant": -0.5}, NODES)
    flows = model.flows("a", ["a", "b"], [100, 1])
    np.testing.assert_allclose(flows.links["flow"], model.flows("a", "b").links["flow"])
    assert (flows.within_zones, flows.pairs["expected_utility"][0]) == (100, 0)


@pytest.mark.parametrize("more", [{}, {"u_turn": 0}])
def test_a_divergence_names_its_loop_and_its_advice_works(more):
    links = {"link_id": list("ixyob"), "from_node": list("sqzqt"), "to_node": list("qzqts")}
    links["t"], weights = [1, 0, 0, 1, 1], {"t": -1000} | more
    with pytest.raises(UnboundedError, match=r"('x' and 'y'|'y' and 'x').*is_centroid") as raised:
        RouteModel.of(read_network(links), weights, NODES).flows("s", "t")
    assert "constant" not in str(raised.value)
    network = read_network(links, nodes={"node_id": ["z"], "is_centroid": [True]})
    flows = RouteModel.of(network, weights, NODES).flows("s", "t").links["flow"]
    assert by_link(network, flows) == pytest.approx({"i": 1, "o": 1, "x": 0, "y": 0, "b": 0})


@pytest.mark.parametrize(
    "header",
    [
        "~\tinit_node\tterm_node\tlength\tfree_flow_time\tlanes\t;",
        "~ Init node Term node Length (ft) Free Flow Time (min) Lanes ;",
        "<ORIGINAL HEADER>~\tTail\tHead\tlength (km)\tfftt(min)\tlanes",
    ],
)
def test_tntp_columns_follow_the_header_and_a_cell_may_be_blank(header, tmp_path):
    text = (
        f"<NUMBER OF LINKS> 3\n{header}\n\t1\t2\t3\t4\t5\t;\n\t2\t3\t6\t\t7\t;\n\t3\t1\t8\t9\t\t;\n"
    )
    (path := tmp_path / "net.tntp").write_text(text)
    expected = {"length": [3, 6, 8], "free_flow_time": [4, np.nan, 9], "lanes": [5, 7, np.nan]}
    np.testing.assert_equal(read_network(path).link_attributes, expected)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("<TOTAL OD FLOW> 30\nOrigin 1\n2 : 10;\n", "total is 30, but lists 10"),
        ("Origin 1\n2 : 10; 3 20;\n", "line 2: '3 20'"),
    ],
)
def test_tntp_demand_is_whole_or_refused(text, message, tmp_path):
    (path := tmp_path / "trips.tntp").write_text(text)
    with pytest.raises(InputError, match=message):
        read_demand(path, Network.of([1, 2], [2, 3]))


def test_what_was_read_survives_saving(tmp_path):
    nodes = CORNERS | {"zone_id": ["a", "a", "b"], "is_centroid": [1, 0, 0]}
    network = read_network(BENT | {"geometry": SHAPES}, nodes=nodes)
    network.save(tmp_path / "network")
    again = ul.load(tmp_path / "network")
    for name in "table", "node_table", "turn_table":
        np.testing.assert_equal(getattr(again, name)(), getattr(network, name)())


@pytest.mark.parametrize("ways", [[1, None, 0], ["yes", None, "no"]])
def test_a_blank_direction_is_not_guessed(ways):
    links = {"link_id": [1, 2, 3], "from_node": [1, 2, 3], "to_node": [2, 3, 4], "direction": ways}
    with pytest.raises(InputError, match="row 2: direction is blank"):
        read_network(links)
