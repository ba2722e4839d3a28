"""Networks, trips and demand, from each kind of file and from graphs."""

from types import SimpleNamespace

import networkx as nx
import numpy as np
import pytest

from ulterior import InputError
from ulterior.io import read_changes, read_demand, read_network, read_trips
from ulterior.routes import Network, RouteFeatures, RouteModel, fit

# A crossroads at c: link "in" comes from the south, and "back" returns there.
LINKS = """link_id,from_node,to_node,length,road,lanes
in,s,c,1,main,2
west,c,w,2,side,
north,c,n,3,main,1
east,c,e,4,,1
back,c,s,5,main,1
"""
NODES = "node_id,lat,lon\ns,59.999,10\nc,60,10\nw,60,9.999\nn,60.001,10.001\ne,60,10.001\n"


@pytest.fixture
def write(tmp_path):
    def write_file(text, name="table.csv"):
        (tmp_path / name).write_text(text)
        return tmp_path / name

    return write_file


@pytest.fixture
def crossroads(write):
    return read_network(write(LINKS, "links.csv"), nodes=write(NODES, "nodes.csv"))


def _by_link(network, name):
    return dict(zip(network.links, network.link_attributes[name].tolist(), strict=True))


def _turns(network):
    return {tuple(turn) for turn in network.links.values[network.turns.T].tolist()}


def _reward_of_turning(network, weights, after):
    """The utility of going from "in" to the next link, when that must end the trip."""
    model = RouteModel.of(network, weights | {"constant": -100})
    return (model.flows("in", after).pairs["expected_utility"] + 100).round(9).tolist()


def test_turn_features_come_from_the_coordinates(crossroads):
    # At latitude 60, "north" bears 27° from north. Were degrees square, it would be a right turn.
    weights = {"left_turn": 1, "right_turn": 2, "u_turn": 4}
    assert _reward_of_turning(crossroads, weights, ["west", "north", "east", "back"]) == [
        1,
        0,
        2,
        4,
    ]


def test_text_gives_categories_and_products_multiply(crossroads):
    features = RouteFeatures.of(crossroads, "Road, length*road=main")
    assert features.names == ("road=(blank)", "road=side", "length*road=main")
    weights = dict(zip(features.names, [10, 20, 1], strict=True))
    assert _reward_of_turning(crossroads, weights, ["west", "north", "east"]) == [20, 3, 10]


def test_a_users_column_wins_over_a_built_in_feature(crossroads):
    network = crossroads.with_attributes({"u_turn": np.full(5, 7.0)})
    assert _reward_of_turning(network, {"u_turn": 1}, ["west", "back"]) == [7, 7]


def test_a_blank_is_never_zero(crossroads, write):
    with pytest.raises(InputError, match=r"lanes is blank for link 'west'.*--fill lanes"):
        RouteModel.of(crossroads, {"lanes": -1}).flows("in", "west")
    assert _by_link(read_network(write(LINKS), fill={"lanes": "3"}), "lanes")["west"] == 3


def test_a_faulty_column_matters_only_if_it_is_used(write):
    network = read_network(write(LINKS.replace("n,3,main,1", "n,3,main,two")))
    assert _by_link(network, "length") == {"in": 1, "west": 2, "north": 3, "east": 4, "back": 5}
    with pytest.raises(InputError, match="row 4: lanes is 'two'"):
        RouteFeatures.of(network, "lanes")


def test_a_turns_table_is_the_whole_graph(write):
    turns = write("From Link,to_link,wait\nin,west,5\nin,east,6\n", "turns.csv")
    for network in read_network(turns=turns), read_network(write(LINKS), turns):
        assert _turns(network) == {("in", "west"), ("in", "east")}
        assert _reward_of_turning(network, {"wait": -1}, ["west", "east"]) == [-5, -6]


def test_gmns_tables(write):
    links = "link_id,from_node_id,to_node_id,directed,length\n1,1,2,true,5\n2,2,3,false,7\n"
    nodes = write("node_id,x_coord,y_coord\n3,0,3\n1,0,1\n2,0,2\n", "node.csv")
    network = read_network(write(links), nodes=nodes)
    assert _by_link(network, "length") == {"1": 5, "2": 7, "2:reverse": 7}
    assert _turns(network) == {("1", "2"), ("2", "2:reverse"), ("2:reverse", "2")}
    assert network.coordinates[:, 1].tolist() == [1, 2, 3]
    movements = write("mvmt_id,node_id,ib_link_id,ob_link_id,type\n1,2,1,2,thru\n", "movement.csv")
    assert _turns(read_network(write(links), movements)) == {("1", "2")}


def test_tntp_files_and_no_route_passes_through_a_zone(write):
    rows = [(1, 2, 1), (2, 3, 1), (1, 4, 5), (4, 3, 5)]
    text = "<NUMBER OF LINKS> 4\n<FIRST THRU NODE> 4\n<END OF METADATA>\n\n~ init term ;\n"
    text += "".join(f"\t{a}\t{b}\t900\t{length}\t2\t0.15\t4\t0\t0\t1\t;\n" for a, b, length in rows)
    network = read_network(write(text, "net.tntp"))
    demand = (
        "<TOTAL OD FLOW> 30\n\nOrigin 1\n 1 : 0.0;  2 : 10.0;\n 3 : 20.0;\nOrigin 2\n 1 : 0.0;\n"
    )
    flows = RouteModel.of(network, {"length": -1}).flows(
        read_demand(write(demand, "od.tntp"), network)
    )
    np.testing.assert_allclose(flows.links["flow"], [10, 0, 20, 20])
    with pytest.raises(InputError, match="has 5 links, but has 4"):
        read_network(write(text.replace("LINKS> 4", "LINKS> 5"), "short.tntp"))


def test_a_graph_as_osmnx_makes_it():
    graph = nx.MultiDiGraph()
    graph.add_nodes_from((n, {"x": 0.0, "y": n / 100}) for n in (1, 2, 3))
    bent = SimpleNamespace(coords=[(0.0, 0.02), (-0.01, 0.02), (0.0, 0.03)])
    graph.add_edge(1, 2, length=1.0, highway="primary", lanes="2")
    graph.add_edge(2, 3, length=2.0, highway=["tertiary", "primary"], lanes="1")
    graph.add_edge(2, 3, length=3.0, highway="primary", lanes="1", geometry=bent)
    network = read_network(graph)
    assert _by_link(network, "lanes") == {"1-2-0": 2, "2-3-0": 1, "2-3-1": 1}
    assert _by_link(network, "highway")["2-3-0"] == "primary|tertiary"
    found = RouteModel.of(network, {"left_turn": -1}).flows("1-2-0", ["2-3-0", "2-3-1"])
    assert found.pairs["expected_utility"].tolist() == [0, -1]

    steps = {"trip_id": [0, 0, 0], "node_id": [1, 2, 3]}
    with pytest.raises(InputError, match=r"several links lead from node 2 to 3.*--parallel"):
        read_trips(steps, network)
    assert read_trips(steps, network, parallel="length")[0] == ["1-2-0", "2-3-0"]


def test_pages_and_clicks_need_no_turns():
    network = read_network(nx.DiGraph([("home", "shop"), ("home", "help"), ("help", "shop")]))
    pages = ["home", "shop"] * 3 + ["home", "help", "shop"]
    trips = read_trips({"trip_id": [0, 0, 1, 1, 2, 2, 3, 3, 3], "node_id": pages}, network)
    assert fit(trips, "constant").weights[0] == pytest.approx(np.log(1 / 3))
    assert "turns" not in vars(network)


def test_trips_in_any_order_with_weights_and_columns(crossroads, write):
    rows = "trip,step,link_id,n,band\nb,11,west,2,low\na,0,back,3,high\nb,9,in,2,low\n"
    trips = read_trips(
        write(rows), crossroads, columns={"trip_id": "trip"}, weight="n", groups=["band"]
    )
    assert (trips.ids.tolist(), trips[0], trips[1]) == (["a", "b"], ["back"], ["in", "west"])
    assert (trips.weights.tolist(), trips.columns["band"].tolist()) == ([3, 2], ["high", "low"])
    assert trips.select([1]).columns["band"].tolist() == ["low"]


def test_a_gap_names_the_trip_and_step_or_is_dropped_and_counted(crossroads, write):
    path = write("trip_id,step,link_id\n7,0,in\n7,1,west\n8,0,in\n8,1,west\n8,2,east\n")
    message = r"row 6 \(trip 8, step 2\): link 'east' cannot follow link 'west'.*--drop-broken"
    with pytest.raises(InputError, match=message):
        read_trips(path, crossroads)
    trips = read_trips(path, crossroads, drop_broken=True)
    assert (trips.ids.tolist(), trips.n_dropped) == ([7], 1)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("trip_id,step,link_id\n1,0,in\n1,1,wets\n", "no link 'wets'. Did you mean 'west'"),
        ("trip_id,step,link_id\n1,0,in\n1,0,west\n", "row 3: this trip and step are also at"),
        ("trip_id,step,link_id\n1,0,in\n1,1,\n", "row 3: link_id is blank"),
        ("trip_id,step,node_id\n1,0,s\n1,1,w\n", "node 'w' cannot follow node 's'"),
        ("trip_id,step,node_id\n1,0,s\n", "only one node"),
        ("trip_id,step,edge\n1,0,in\n", "no column 'link_id'"),
    ],
)
def test_faulty_trips(crossroads, write, rows, message):
    with pytest.raises(InputError, match=message):
        read_trips(write(rows), crossroads)


@pytest.mark.parametrize(
    ("links", "turns", "message"),
    [
        (LINKS + "in,c,s,1,main,1\n", None, "row 7: this link_id is also at"),
        (LINKS, "from_link,to_link\nwest,east\n", "'east' does not begin where 'west' ends"),
        (LINKS, "from_link,to_link\nin,east\nin,east\n", "this turn is also at"),
        (LINKS, "from_link,to_link\nin,south\n", "'south' is not in the links"),
    ],
)
def test_faulty_networks(write, links, turns, message):
    with pytest.raises(InputError, match=message):
        read_network(write(links), turns and write(turns, "turns.csv"))


def test_demand_is_between_links_or_nodes_and_that_is_never_guessed(crossroads, write):
    assert read_demand(write("origin,destination\ns,w\n"), crossroads).places == ("node", "node")
    assert read_demand(write("origin_link,destination\nin,w\n"), crossroads).places == (
        "link",
        "node",
    )
    numbered, either = Network.of([0, 1], [1, 0]), write("origin,destination,demand\n0,1,5\n")
    with pytest.raises(InputError, match="could be links or nodes"):
        read_demand(either, numbered)
    assert read_demand(either, numbered, places="node").demands.tolist() == [5]
    with pytest.raises(InputError, match="--column demand=cars"):
        read_demand(write("origin,destination,cars\ns,w,4\n"), crossroads)


def test_a_blank_in_a_table_of_changes_changes_nothing(crossroads, write):
    changes = read_changes(write("link_id,length,road\nwest,9,\neast,,main\n"), crossroads)
    assert changes == {"length": {"west": 9}, "road": {"east": "main"}}
    turns = read_changes(write("from_link,to_link,wait\nin,west,2\n"), crossroads)
    assert turns == {"wait": {("in", "west"): 2}}
