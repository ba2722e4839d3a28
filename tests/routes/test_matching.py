"""Map matching: against enumeration, on traces with each usual fault, and through the command."""

import json
from dataclasses import replace
from itertools import combinations_with_replacement

import numpy as np
import pytest
from scipy.stats import norm

import ulterior as ul
from ulterior.core.arrays import segment_of
from ulterior.routes import Network, RouteModel, Traces, generate_city, match, simulate_traces
from ulterior.routes.traces import decoding

WEIGHTS = {"length_km": -10.0, "constant": -0.5, "u_turn": -3.0}


def streets(places, *names):
    """Return a network in metres with a link for each name: "ab" leads from a to b."""
    network = Network.of([name[0] for name in names], [name[1] for name in names], links=names)
    points = np.array([places[node] for node in network.nodes.values], float)
    lengths = np.hypot(*(points[network.heads] - points[network.tails]).T)
    return replace(network, coordinates=points, degrees=False).with_attributes({"m": lengths})


PLACES = {"a": (0, 0), "b": (500, 0), "c": (1000, 0), "d": (1500, 0), "e": (2000, 0)}
PLACES |= {"s": (500, 300), "t": (1000, 400)}
ROAD = ["ab", "bc", "cd", "de"]
TOWN = streets(PLACES, *ROAD, "ba", "cb", "dc", "ed", "bs", "sb", "st", "tc")
ALONG = np.arange(250, 1800, 100.0)


def trace(network, x, y=0.0, times=None):
    times = 10.0 * np.arange(len(x)) if times is None else times
    return Traces.of(network, ["car"] * len(x), times, x, np.broadcast_to(y, len(x)))


@pytest.fixture(scope="module")
def model():
    return RouteModel.of(generate_city(14, seed=0), WEIGHTS)


@pytest.fixture(scope="module")
def trips(model):
    ends = np.random.default_rng(0).integers(len(model.network.links), size=(2, 3000))
    drawn = model.sample(*ends, seed=1)
    return drawn.select(np.diff(drawn.start) > 5)


def is_right(truth, found):
    """Return whether each step of the routes that were found is on the true route."""
    n = len(truth.network.links)
    own = found.columns["trace_id"][segment_of(found.start)]
    return np.isin(own * n + found.links, truth.ids[segment_of(truth.start)] * n + truth.links)


def enumerated(model, points, noise):
    """Yield each route over a ladder with each placing of the fixes: links, cost, log-weight."""
    network = model.network
    tails, heads = (network.coordinates[ends] @ [1, 1j] for ends in (network.tails, network.heads))
    lengths, fixes = np.abs(heads - tails), points @ [1, 1j]
    turned = (fixes[:, None] - tails) * (heads - tails).conj() / lengths
    along = turned.real.clip(0, lengths)
    misfits = np.abs(turned - along) ** 2 / (2 * noise**2)
    shares = norm.cdf(lengths, turned.real, noise) - norm.cdf(0, turned.real, noise)
    summed = np.log(shares + 1e-300) - turned.imag**2 / (2 * noise**2)
    rates = 1 / (np.abs(np.diff(fixes)) + 2 * noise)
    first, last = network.indices("link", ["za", "hy"])
    routes, inner = [[first]], np.arange(1, len(fixes) - 1)
    while routes:
        route = routes.pop()
        routes += [[*route, link] for link in np.flatnonzero(tails == heads[route[-1]])]
        for steps in combinations_with_replacement(range(len(route)), len(inner)):
            if route[-1] != last or (misfits[inner, links := np.take(route, steps)] > 12.5).any():
                continue
            reached = np.cumsum([0, *lengths[route]])[[0, *steps, len(route) - 1]]
            gone = np.diff(reached + along[range(len(fixes)), [first, *links, last]])
            cost = rates @ np.abs(gone) + np.sum((np.minimum(gone, 0) / noise) ** 2) / 4
            cost -= model.weights @ [lengths[route].sum(), len(route)]
            yield route, cost + misfits[inner, links].sum(), summed[inner, links].sum() - cost


@pytest.mark.parametrize("seed", range(12))
def test_the_route_and_its_probabilities_are_those_of_an_enumeration(seed, monkeypatch):
    monkeypatch.setattr(decoding, "BEAMS", (40.0, 40.0))
    generator = np.random.default_rng(seed)
    corners = [(x, y) for x in (0, 150, 300, 450) for y in (0, 40)] + generator.normal(0, 6, (8, 2))
    places = dict(zip("abcdefgh", corners, strict=True)) | {"z": (-400, 0), "y": (850, 40)}
    rungs = [pair[:: generator.choice([1, -1])] for pair in ("cd", "ef")]
    names = "za", "ab", "ac", "ce", "eg", "bd", "df", "fh", "gh", "hy", "ad", "de", *rungs
    network = streets(places, *(name for name in names if name != "de" or "dc" not in rungs))
    model = RouteModel.of(network, {"m": -0.01, "constant": -0.3})
    x = np.array([-200, *generator.normal([100, 300], 25), 650])
    y = np.array([0, *generator.normal(20, 10, 2), 40])
    found = match(Traces.of(network, [0] * 4, None, x, y), noise=15, model=model)

    routes, costs, logs = zip(*enumerated(model, np.column_stack([x, y]), 15), strict=True)
    assert found.trips.links.tolist() == routes[np.argmin(costs)]
    chances = np.exp(logs) / np.exp(logs).sum()
    expected = [chances @ [link in route for route in routes] for link in found.trips.links]
    assert min(expected) < 0.95
    np.testing.assert_allclose(found.probabilities, expected, atol=2e-3)


def assert_calibrated(chances, right):
    for low, high, slack in [(0, 2, 0.015), (0.3, 0.7, 0.07), (0.7, 0.95, 0.07), (0.95, 2, 0.01)]:
        some = (low <= chances) & (chances < high)
        assert abs(np.average(chances - right, weights=some)) < slack


@pytest.mark.parametrize("spacing", [100, 400])
def test_under_the_true_model_links_are_right_as_often_as_they_say(model, trips, spacing):
    found = match(simulate_traces(trips, spacing, seed=2), model=model)
    # These trips set off in any direction, and sparse fixes cannot show that they did.
    is_end = found.trips.is_first | np.roll(found.trips.is_first, -1)
    judged = ~is_end | (spacing == 100)
    assert_calibrated(found.probabilities[judged], is_right(trips, found.trips)[judged])


@pytest.mark.parametrize(("spacing", "precision"), [(100, 0.99), (800, 0.96)])
def test_real_routes_are_found_as_often_as_their_confidence_says(real_data, spacing, precision):
    folder = real_data / "shanghai_taxi"
    network = ul.io.read_network(folder / "links.csv", nodes=folder / "nodes.csv")
    driven = ul.io.read_trips(folder / "trips_test.csv", network)
    found = match(simulate_traces(driven, spacing, seed=0))
    right, metres = is_right(driven, found.trips), network.link_attributes["length_m"]
    metres, trip = metres[found.trips.links], segment_of(found.trips.start)
    assert np.average(right, weights=metres) > precision
    shares = np.bincount(trip, metres * right) / np.bincount(trip, metres)
    for fifth in np.array_split(np.argsort(said := found.trips.columns["confidence"]), 5):
        assert said[fifth].mean() == pytest.approx(shares[fifth].mean(), abs=0.02)


@pytest.mark.parametrize("noise", [3, 10, 25])
def test_the_noise_is_estimated(trips, noise):
    traces = simulate_traces(trips.select(slice(300)), 120, noise, seed=3)
    assert match(traces).noise == pytest.approx(noise, rel=0.1)


def test_traces_that_end_at_nodes_gain_no_links_there(trips):
    some = trips.select(slice(300))
    found = match(simulate_traces(some, 60, 8, ends="node", seed=4)).trips
    assert np.mean(found.origins("link") == some.origins("link")) > 0.93
    assert np.mean(found.destinations("link") == some.destinations("link")) > 0.93


def test_neither_threads_nor_a_want_of_room_changes_the_result(trips, monkeypatch):
    traces = simulate_traces(trips.select(slice(400)), 500, seed=5)
    usual = match(traces)
    monkeypatch.setenv("ULTERIOR_THREADS", "1")
    monkeypatch.setattr(decoding, "_FIRST_ROOM", 32)
    cramped = match(traces)
    np.testing.assert_array_equal(cramped.trips.links, usual.trips.links)
    np.testing.assert_array_equal(cramped.probabilities, usual.probabilities)


def test_a_sparse_trace_loses_no_fixes_for_being_matched_alone(trips):
    traces = simulate_traces(
        trips.select(np.diff(trips.start) > 12).select(slice(150)), 700, seed=7
    )
    alone = [match(traces.select([n]), noise=10).left_out for n in range(len(traces))]
    assert sum(map(bool, alone)) <= 1


@pytest.mark.parametrize("where", [[0], [5], [5, 6], [15]])
@pytest.mark.parametrize("to", [(1000, 330), (3e5, -4e5)])
def test_outliers_are_passed_over_and_counted(where, to):
    x, y = ALONG.copy(), np.zeros(len(ALONG))
    x[where], y[where] = to[0], to[1] + 60 * np.arange(len(where))
    found = match(trace(TOWN, x, y), noise=10)
    assert [found.trips[0], len(found.trips)] == [ROAD, 1]
    assert np.flatnonzero(found.fixes()["status"] != "used").tolist() == where
    assert sum(found.left_out.values()) == len(where)


def test_a_detour_is_kept_if_there_was_time_for_it():
    x, y, times = np.insert(ALONG, 3, 500), np.insert(0 * ALONG, 3, 200), 10 * np.arange(17)
    assert match(trace(TOWN, x, y, times), noise=10).trips[0] == ROAD
    times += 15 * (times > 20) + 35 * (times > 30)
    assert match(trace(TOWN, x, y, times), noise=10).trips[0] == ["ab", "bs", "sb", *ROAD[1:]]


def test_standing_at_a_junction_adds_no_links_and_every_fix_is_placed():
    x = np.concatenate([np.arange(250, 500, 10), np.full(900, 500), np.arange(500, 1800, 10)])
    errors = np.random.default_rng(0).normal(0, 8, (2, len(x)))
    found = match(trace(TOWN, x + errors[0], errors[1], np.arange(len(x))))
    assert [found.trips[0], len(found.trips)] == [ROAD, 1]
    fixes = found.fixes()
    assert set(fixes["status"]) == {"used", "merged"}
    np.testing.assert_allclose(fixes["matched_x"], x + errors[0], atol=15)
    assert np.median(np.abs(fixes["matched_x"] - x - errors[0])) < 1e-6
    assert np.median(np.abs(fixes["distance_m"] - np.abs(errors[1]))) < 1e-6


def test_a_trace_is_split_at_a_long_gap():
    traces = trace(TOWN, ALONG, times=10 * np.arange(16) + 3600 * (ALONG > 1200))
    found = match(traces.weighted([3.0]), noise=10)
    assert found.trips.ids.tolist() == found.cleaned.ids.tolist() == ["car#1", "car#2"]
    assert [found.trips[0], found.trips[1]] == [ROAD[:3], ROAD[2:]]
    assert (found.n_gaps, found.n_breaks, found.trips.weights.tolist()) == (1, 0, [3, 3])
    assert found.cleaned.start.tolist() == [0, 10, 16]
    assert "1 gap of over 300 s" in found.summary()
    assert match(traces, noise=10, max_gap=np.inf).trips.ids.tolist() == ["car"]


def test_a_trace_is_split_where_it_leaves_the_map():
    y = np.where((ALONG > 700) & (ALONG < 1300), -90, 0)
    found = match(trace(TOWN, ALONG, y), noise=10)
    assert [found.trips[0], found.trips[1]] == [ROAD[:2], ROAD[2:]]
    assert (found.n_breaks, found.left_out) == (1, {"off the map": 6})
    assert np.isnan(found.fixes()["distance_m"][y != 0]).all()
    assert "6 off the map" in found.summary()


@pytest.mark.parametrize("rule", ["one way", "turns", "closed"])
def test_a_route_goes_round_what_is_forbidden(rule):
    network, model = TOWN, None
    if rule == "one way":
        network = streets(PLACES, *(name for name in TOWN.links.values if name != "bc"))
    elif rule == "turns":
        network = replace(TOWN, given_turns=TOWN.turns[:, TOWN.links.values[TOWN.turns[1]] != "bc"])
    else:
        model = RouteModel.of(TOWN, {"m": -0.01}).changed(close=["bc"])
    traces = trace(TOWN, [250, 1250], times=[0, 150])
    assert match(traces, noise=10).trips[0] == ["ab", "bc", "cd"]
    assert match(traces, network, noise=10, model=model).trips[0] == ["ab", "bs", "st", "tc", "cd"]


def test_no_route_passes_through_a_centroid():
    nodes = TOWN.node_table() | {"is_centroid": TOWN.nodes.values == "c"}
    network = ul.io.read_network(TOWN.table(), nodes=nodes, crs="planar")
    found = match(trace(network, ALONG), noise=10)
    assert [found.trips[0], found.trips[1], found.n_breaks] == [ROAD[:2], ROAD[2:], 1]


def test_a_model_decides_between_fixes_even_where_a_link_is_a_gain():
    network = TOWN.with_attributes({"view": TOWN.links.values == "st"})
    model = RouteModel.of(network, {"m": -0.01, "view": 12.0})
    found = match(trace(TOWN, [250, 1250], times=[0, 150]), noise=10, model=model)
    assert found.trips[0] == ["ab", "bs", "st", "tc", "cd"]


def test_traces_without_a_route_are_named():
    x = [*ALONG, 700, 702, 9e4, 9.1e4]
    found = match(Traces.of(TOWN, [1] * 16 + [2, 2, 3, 3], None, x, np.zeros(20)), noise=10)
    assert found.unmatched.tolist() == [2, 3]
    assert (found.left_out, found.trips.n_dropped) == ({"off the map": 2, "alone": 2}, 2)
    assert "No route was found for 2 traces: 2 and 3." in found.caveats()


@pytest.mark.parametrize(
    ("x", "options", "message"),
    [
        (ALONG + 1e5, {}, "do not run along the network"),
        (ALONG + 1e5, {"noise": 10}, r"first fix is at \(100250.0, 0.0\)"),
        ([300], {}, "two fixes that are apart"),
        (ALONG, {"noise": 1e-5}, "give metres"),
        (ALONG, {"max_gap": 0}, "max_gap"),
        (ALONG, {"model": RouteModel.of(TOWN, {"m": 0.01})}, "circles"),
        (ALONG, {"model": RouteModel.of(streets(PLACES, *ROAD), {"m": -1})}, "no link 'ba'"),
    ],
)
def test_what_cannot_be_matched_is_refused(x, options, message):
    with pytest.raises(ul.InputError, match=message):
        match(trace(TOWN, x), **options)


def test_the_command_writes_trips_that_can_be_fitted_and_matches_under_that_fit(
    cli, trips, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    some = trips.select(slice(200))
    simulate_traces(some, 50, 5, seed=6).to_csv("gps.csv")
    ul.io.write_table(some.network.table(), "links.csv")
    ul.io.write_table(some.network.node_table(), "nodes.csv")
    given = "--links", "links.csv", "--nodes", "nodes.csv"
    outputs = "--out", "trips.csv", "--fixes-out", "fixes.csv", "--save", "match.ul"
    said = cli("routes", "match", "gps.csv", *given, *outputs, "--json").json
    assert (said["n_trips"], said["left_out"]) == (200, {})
    assert len((tmp_path / "fixes.csv").read_text().splitlines()) == said["n_fixes"] + 1
    written = ul.io.read_trips("trips.csv", some.network, groups=["trace_id"])
    assert is_right(some, written).mean() > 0.98
    np.testing.assert_array_equal(ul.load("match.ul").trips.links, written.links)

    assert not cli("routes", "fit", "trips.csv", *given, "--features=length_km", "--out=f.ul").code
    assert not cli("routes", "match", "gps.csv", "--fit", "f.ul", "--out", "map.geojson").code
    lines = json.loads((tmp_path / "map.geojson").read_text())["features"]
    assert np.median([line["properties"]["confidence"] for line in lines]) > 0.95
    assert "gps.csv" in cli("routes", "match", "gps.csv", *given, "--out", "gps.csv").err
