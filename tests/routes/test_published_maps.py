"""Other projects' maps and traces, as they were published, from the command line."""

import networkx as nx
import numpy as np
import pytest

import ulterior as ul

geopandas = pytest.importorskip("geopandas")
FEATURES = "--features", "length_m,constant,u_turn"


@pytest.mark.parametrize("name", ["example_gps.csv", "example_sparse_gps.csv"])
def test_xians_traces_lie_along_their_routes(real_data, cli, tmp_path, name):
    traces, links = real_data / "xian" / name, real_data / "xian/modifiedConn_link.shp"
    out = tmp_path / "routes.geojson"
    found = cli("routes", "match", traces, "--links", links, "--out", out, "--json").json
    routes = geopandas.read_file(out).to_crs(32649).dissolve("trace_id").geometry
    fixes = geopandas.read_file(traces, X_POSSIBLE_NAMES="lng", Y_POSSIBLE_NAMES="lat")
    assert found["n_fixes"] == len(fixes)
    fixes = fixes.set_crs(4326).to_crs(32649)
    apart = fixes.distance(routes.reindex(fixes["agent_id"]).set_axis(fixes.index))
    assert (apart < 100).mean() > 0.95


@pytest.mark.parametrize("name", ["example_gps.csv", "example_sparse_gps.csv"])
def test_xians_traces_give_weights(real_data, cli, name):
    """They keep to routes with the fewest links, and so say little about anything else."""
    traces, links = real_data / "xian" / name, real_data / "xian/modifiedConn_link.shp"
    found = cli("routes", "fit", traces, "--gps", "--links", links, *FEATURES, "--json").json
    assert found["weights"]["constant"] < -1


def test_shanghais_shapefile_is_the_network_of_its_tables(real_data, cli):
    folder = real_data / "shanghai_taxi"
    drawn, listed = (
        cli("routes", "fit", folder / "published/path.csv", "--links", links, *FEATURES, "--json")
        for links in (folder / "published/network_shp.shp", folder / "links.csv")
    )
    # The table's lengths were measured on a sphere.
    assert drawn.json["weights"] == pytest.approx(listed.json["weights"], rel=0.01)


def test_routes_simulated_on_denvers_graphml_are_found_again(real_data, cli, tmp_path):
    network = ul.io.read_network(links := real_data / "denver/osmnx_drive_graph.graphml")
    attributes = network.link_attributes
    np.testing.assert_allclose(attributes["length_m"], attributes["length"], rtol=0.004)
    assert np.nanmedian(attributes["maxspeed"]) == pytest.approx(30 * 1.609344)
    truth = {"length_m": -0.02, "constant": -0.3, "u_turn": -2.0}
    graph = nx.DiGraph(zip(*network.nodes.values[[network.tails, network.heads]], strict=True))
    joined = sorted(max(nx.strongly_connected_components(graph), key=len))
    ends = np.random.default_rng(0).choice(joined, (2, 300))
    drivers = ul.routes.RouteModel.of(network, truth, ends=ul.routes.Ends("node", "node"))
    trips = drivers.sample(*ends[:, ends[0] != ends[1]], seed=0)
    traces = ul.routes.simulate_traces(trips, spacing=50, noise=5, seed=0)
    ul.io.write_table(traces.table(), gps := tmp_path / "gps.csv")
    out = tmp_path / "trips.csv"
    assert cli("routes", "match", gps, "--links", links, "--out", out).code == 0
    driven, found = (
        {*zip(table["trip_id"].astype(str), table["link_id"], strict=True)}
        for table in (trips.table(), ul.io.read_trips(out, network).table())
    )
    # By length, since the junctions have links that are shorter than the noise.
    metres = dict(zip(network.links, attributes["length_m"], strict=True))
    both, either = (sum(metres[link] for _, link in of) for of in (driven & found, driven | found))
    assert both > 0.95 * either
    fitted = cli("routes", "fit", out, "--links", links, *FEATURES, "--json").json
    assert fitted["weights"]["length_m"] == pytest.approx(truth["length_m"], rel=0.15)
