"""Every published TNTP and GMNS file, against totals and labels that the files state themselves."""

import os
from pathlib import Path

import networkx as nx
import numpy as np
import pandas as pd
import pytest

from ulterior.io import read_demand, read_network, read_trips
from ulterior.routes import RouteFeatures, RouteModel

DATA = Path(os.environ.get("ULTERIOR_DATA", ""))
pytestmark = pytest.mark.skipif("ULTERIOR_DATA" not in os.environ, reason="ULTERIOR_DATA is unset")


def tntp(name):
    return DATA / "tntp" / f"{name}.tntp"


@pytest.mark.parametrize(
    ("name", "n_zones", "weights", "between_zones"),
    [
        ("Anaheim", 38, {"free_flow_time": -5}, 104_694.4),
        ("ChicagoSketch", 387, {"free_flow_time": -1000}, 1_137_493.44),
        ("ChicagoSketch", 387, {"free_flow_time": -1, "constant": -0.5}, 1_137_493.44),
        ("Winnipeg", 147, {"free_flow_time": -50, "constant": -1}, 64_775),
        ("friedrichshain-center", 23, {"length": -0.1}, 11_205.1),
    ],
)
def test_each_trip_between_zones_enters_one_zone(name, n_zones, weights, between_zones):
    network = read_network(tntp(f"{name}_net"))
    for each in network, read_network(network.table()):
        flows = RouteModel.of(each, weights).flows(read_demand(tntp(f"{name}_trips"), each))
        into_zones = flows.links["flow"][each.table()["to_node"] <= n_zones]
        assert into_zones.sum() == pytest.approx(between_zones)


def test_traffic_passes_through_the_zones_of_sioux_falls():
    network = read_network(tntp("SiouxFalls_net"), nodes=tntp("SiouxFalls_node"), crs="degrees")
    demand = read_demand(tntp("SiouxFalls_trips"), network)
    flows = RouteModel.of(network, {"free_flow_time": -1}).flows(demand)
    assert (demand.demands.sum(), flows.unserved, network.given_turns) == (360_600, 0, None)


@pytest.mark.parametrize("name", ["Anaheim", "SiouxFalls", "Winnipeg"])
def test_published_costs_follow_from_the_links_and_the_flows(name):
    links, flows = (read_network(tntp(f"{name}_{kind}")).table() for kind in ("net", "flow"))
    delay = links["b"] * (flows["volume"] / links["capacity"]) ** links["power"]
    np.testing.assert_allclose(links["free_flow_time"] * (1 + delay), flows["cost"], rtol=1e-6)


def test_other_columns_blank_cells_and_planar_nodes():
    coast = read_network(tntp("Goldcoast_network_2016_01"), nodes=tntp("Goldcoast_nodes_2016_01"))
    first = {name: values[0] for name, values in coast.link_attributes.items()}
    assert (first["critical_speed"], first["lanes"], "toll" in first) == (42.9, 2, False)
    munich = pd.DataFrame(read_network(tntp("munich_net")).table())
    (blank,) = munich[munich["free_flow_time"].isna()].itertuples()
    assert (len(munich), blank.from_node, blank.b, blank.power) == (1872, 1000036, 0.15, 4)
    for name in "friedrichshain-center", "ChicagoSketch":
        network = read_network(tntp(f"{name}_net"), nodes=tntp(f"{name}_node"))
        assert not network.degrees
        assert np.isfinite(network.coordinates).all()


def test_anaheim_as_geojson_is_anaheim():
    drawn, listed = (
        read_network(DATA / "tntp" / "anaheim.geojson"),
        read_network(tntp("Anaheim_net")),
    )
    assert drawn.degrees
    for name in "link_id", "from_node", "to_node", "capacity", "free_flow_time":
        np.testing.assert_allclose(drawn.table()[name], listed.table()[name])


@pytest.mark.parametrize(
    ("name", "n_links", "degrees", "agreement"),
    [
        ("Freeway_Interchange", 12, True, 1),
        ("Cambridge_Intersection", 96, True, 1),
        ("Lima", 6095, False, 0.95),
    ],
)
def test_gmns_movements_and_their_angles(name, n_links, degrees, agreement):
    network, movements = (
        read_network(DATA / "gmns" / name),
        pd.read_csv(DATA / "gmns" / name / "movement.csv"),
    )
    assert (len(network.links), network.degrees) == (n_links, degrees)
    kinds = network.turn_table()
    listed = {
        *zip(movements["ib_link_id"].astype(str), movements["ob_link_id"].astype(str), strict=True)
    }
    assert listed <= {
        *zip(kinds["from_link"].astype(str), kinds["to_link"].astype(str), strict=True)
    }
    sides = RouteFeatures.of(network, "left_turn,right_turn").matrices(network).turns.toarray() @ [
        1,
        -1,
    ]
    turning = movements[movements["type"].isin(["left", "right"])]
    found = network.find_turns(
        *(network.indices("link", turning[key]) for key in ("ib_link_id", "ob_link_id"))
    )
    agrees = sides[found] * np.where(turning["type"] == "left", 1, -1)
    assert np.mean(agrees > 0) >= agreement


def test_cambridge_is_joined_where_it_lists_no_movements():
    model = RouteModel.of(read_network(DATA / "gmns" / "Cambridge_Intersection"), {"constant": -2})
    assert model.likely_routes(311, 4425)[0] == ["311", "1122", "7797", "4425"]


def test_limas_demand_is_between_its_zones():
    folder = DATA / "gmns" / "Lima"
    network, table = (
        read_network(folder / "link.csv", nodes=folder / "node.csv"),
        pd.read_csv(folder / "demand.csv"),
    )
    demand = read_demand(folder / "demand.csv", network)
    np.testing.assert_array_equal(demand.to_frame(), table)
    flows = RouteModel.of(network, {"length": -0.01, "constant": -1}).flows(demand)
    between = table[table["orig_taz"] != table["dest_taz"]]
    centroids = network.nodes.values[network.centroids]
    arriving = between["total"][between["dest_taz"].isin(centroids)].sum()
    assert (len(centroids), flows.unserved) == (392, 0)
    assert flows.links["flow"][network.centroids[network.heads]].sum() == pytest.approx(arriving)


def test_taxi_trips_as_they_were_published():
    folder = DATA / "shanghai_taxi"
    trips = read_trips(folder / "published" / "path.csv", read_network(folder / "links.csv"))
    table = pd.read_csv(folder / "published" / "path.csv")
    found = [(route[0], route[-1], len(route)) for route in map(trips.__getitem__, range(500))]
    np.testing.assert_array_equal(found, table[["ori", "des", "len"]])


def test_a_graph_that_osmnx_saved_keeps_its_shapes():
    graph = nx.read_graphml(DATA / "denver" / "osmnx_drive_graph.graphml")
    network = read_network(graph)
    assert network.degrees
    assert np.isfinite(network.tips[:, 0, 0]).sum() == len(
        nx.get_edge_attributes(graph, "geometry")
    )
