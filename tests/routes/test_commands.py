"""`ulterior routes`, on the files of the demonstration."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import ulterior as ul
from ulterior.cli.demo_data import demo_routes
from ulterior.core.errors import ConvergenceWarning


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    folder = tmp_path_factory.mktemp("city")
    fit, truth = demo_routes(folder, seed=0)
    fit.save(folder / "fit.ul")
    return folder, fit, truth


@pytest.fixture
def fit(demo, monkeypatch):
    monkeypatch.chdir(demo[0])
    return demo[1]


def test_the_demonstration_recovers_its_weights(demo):
    _, fit, truth = demo
    assert fit.names == tuple(truth)
    assert (np.abs(fit.weights - list(truth.values())) < 3 * fit.std_errors).all()


def test_fit_prints_and_saves_what_python_gives(cli, fit):
    network = "--links", "links.csv", "--nodes", "nodes.csv"
    command = "routes", "fit", "trips.csv", *network, "--features", ",".join(fit.names)
    found = cli(*command, "--json", "--out", "again.ul").json
    assert list(found["weights"].values()) == pytest.approx(fit.weights)
    assert list(found["std_errors"].values()) == pytest.approx(fit.std_errors)
    assert (found["converged"], found["unidentified"]) == (True, [])
    assert cli(*command).out.strip() == ul.load("again.ul").summary()


def test_held_out_trips_are_read_as_the_fitted_ones_were(cli, fit):
    steps = pd.read_csv("trips.csv").rename(columns={"trip_id": "journey"}).assign(n=2)
    steps.drop(index=2).to_csv("broken.csv", index=False)
    reading = "--column", "trip_id=journey", "--drop-broken", "--weight", "n"
    model = "--links", "links.csv", "--features", "length_km", "--offsets", "link", "--penalty", "9"
    fitted = cli("routes", "fit", "broken.csv", *reading, *model, "--out", "b.ul", "--json").json
    scored = cli("routes", "score", "b.ul", "broken.csv", "--out", "scores.csv", "--json").json
    assert fitted["n_dropped"] == scored["n_dropped"] == 1
    assert scored["log_probability"] * 2 * 1999 == pytest.approx(fitted["log_likelihood"])
    assert pd.read_csv("scores.csv")["exact"].mean() == pytest.approx(scored["exact"])


def test_flows_after_a_closure_as_tables_and_a_map(cli, fit):
    before = fit.model.flows(ul.io.read_demand("demand.csv", fit.network))
    busiest = before.links["flow"].argmax()
    command = "routes", "flows", "fit.ul", "demand.csv", "--close", busiest
    outcome = cli(*command, "--out", "map.geojson", "--pairs-out", "pairs.csv")
    assert "The flow changes most on link" in outcome.out
    with Path("map.geojson").open() as file:
        line = json.load(file)["features"][busiest]
    assert line["properties"]["flow"] == 0
    assert line["properties"]["flow_change"] == pytest.approx(-before.links["flow"][busiest])
    ends = [fit.network.tails[busiest], fit.network.heads[busiest]]
    np.testing.assert_allclose(line["geometry"]["coordinates"], fit.network.coordinates[ends])
    change = pd.read_csv("pairs.csv")["expected_utility_change"]
    assert change.min() < -0.1
    assert change.max() < 1e-9


def test_a_longer_link_loses_flow(cli, fit):
    ul.io.write_table({"link_id": [100], "length_km": [0.5]}, "changes.csv")
    links = cli("routes", "flows", "fit.ul", "--changes", "changes.csv", "--json").json["links"]
    assert links["flow"][100] < 0.5 * links["flow_before"][100]


def test_likely_and_sampled_routes(cli, fit):
    pair = "--from-link", 5, "--to-node", 300
    found = cli("routes", "likely", "fit.ul", *pair, "-k", 4, "--json", "--out", "k.geojson").json
    assert found["links"] == list(fit.model.between("link", "node").likely_routes(5, 300, 4))
    assert "probability" in cli("routes", "likely", "fit.ul", *pair).out
    assert cli("routes", "sample", "fit.ul", "demand.csv", "--count", 2, "--out", "s.csv").code == 0
    drawn = ul.io.read_trips("s.csv", fit.network)
    goals = fit.network.nodes.values[drawn.destinations("node")]
    assert goals.tolist() == pd.read_csv("demand.csv")["destination_node"].repeat(2).tolist()


def test_destinations(cli, fit):
    pd.read_csv("trips.csv").query("trip_id < 3 and step < 6").to_csv("begun.csv", index=False)
    ul.io.write_table({"destination_node": [31, 450, 868]}, "places.csv")
    command = "routes", "destinations", "fit.ul", "begun.csv", "--json"
    assert cli(*command, "--top", 2).json["trip_id"] == [0, 0, 1, 1, 2, 2]
    chances = cli(*command, "--candidates", "places.csv").json["probability"]
    np.testing.assert_allclose(np.reshape(chances, (3, 3)).sum(axis=1), 1)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("fit trips.csv --features length_km", "--links"),
        ("fit trips.csv --links links.csv --features lenght_km", "Did you mean 'length_km'"),
        ("fit trips.csv --links links.csv --features left_turn", "--nodes"),
        ("fit trips.csv --links links.csv --features constant --out links.csv", "would be lost"),
        ("fit trips.csv --links links.csv --features constant --fix constant=0", "No weights make"),
        ("flows links.csv", "not a saved ulterior result"),
        ("flows fit.ul --close 99999", "no link '99999'"),
        ("flows fit.ul --out x.csv --pairs-out x.csv", "two outputs"),
        ("score fit.ul trips.csv --out x.geojson", "no map"),
        ("likely fit.ul --from-link 5", "--to-link"),
    ],
)
def test_a_fault_is_one_line_with_its_cause(cli, fit, command, message):
    outcome = cli("routes", *command.split())
    assert (outcome.code, outcome.out, outcome.err.count("\n")) == (1, "", 1)
    assert message in outcome.err


def test_a_gmns_folder_from_trips_in_one_row_to_flows_between_zones(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("gmns").mkdir()
    tables = {
        "gmns/link.csv": "link_id,from_node_id,to_node_id,directed,km\n1,1,2,0,1\n2,2,1,0,2\n",
        "gmns/node.csv": "node_id,x_coord,y_coord,zone_id,node_type\n1,0,0,2,centroid\n"
        "2,1,0,1,centroid\n",
        "paths.csv": "via,n\n1,30\n2:reverse,10\n",
        "zones.csv": "o_zone_id,d_zone_id,volume\n2,1,100\n1,1,7\n",
    }
    for name, text in tables.items():
        Path(name).write_text(text)
    reading = "--links", "gmns", "--column", "links=via", "--frequency-weights", "n"
    model = "--features", "km", "--origin", "node", "--destination", "node"
    assert cli("routes", "fit", "paths.csv", *reading, *model, "--out", "gmns/node.csv").code == 1
    cli("routes", "fit", "paths.csv", *reading, *model, "--out", "gmns.ul")
    flows = cli("routes", "flows", "gmns.ul", "zones.csv", "--close", "1", "--json").json
    assert flows["links"]["link_id"] == ["1", "2", "1:reverse", "2:reverse"]
    assert flows["links"]["flow_before"] == pytest.approx([75, 0, 0, 25])
    assert (flows["links"]["flow"], flows["within_zones"]) == (pytest.approx([0, 0, 0, 100]), 7)


def test_a_fit_that_did_not_converge_predicts_nothing(cli, fit):
    with pytest.warns(ConvergenceWarning):
        ul.routes.fit(fit.trips, "length_km,u_turn", max_iterations=1).save("early.ul")
    assert "did not converge" in cli("routes", "flows", "early.ul").err
    assert cli("routes", "score", "early.ul", "trips.csv").code == 0
