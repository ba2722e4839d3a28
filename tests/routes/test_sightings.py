"""Fits to lists of links with holes, and to GPS traces."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
from routes.oracles import WITH_TURNS, Dense, random_network

import ulterior as ul
from ulterior import analyse
from ulterior.core.arrays import segment_of
from ulterior.routes import Ends, Network, RouteFeatures, RouteModel, Sightings, Trips
from ulterior.routes.projection import metric_lines
from ulterior.routes.sighted.likelihood import SightedLikelihood
from ulterior.routes.sighted.sensors import SensorKinds, Sensors
from ulterior.routes.traces.fixes import Fixes, Receivers

TRUTH = {"length_km": -14.0, "road=main": 0.4, "u_turn": -1.5}
WEIGHTS = np.array(list(TRUTH.values()))


@pytest.fixture(scope="module")
def trips():
    city = ul.routes.generate_city(7, kept=0.9, seed=0)
    ends = np.random.default_rng(0).integers(len(city.links), size=(2, 3000))
    drawn = RouteModel.of(city, TRUTH).sample(*ends, seed=1)
    return replace(drawn, columns={"half": drawn.ids % 2})


def lists_of(trips, is_seen, place="link"):
    labels = trips.network.labels(place).values[trips.arrivals(place)]
    lists = np.split(labels[is_seen], np.cumsum(np.bincount(segment_of(trips.start)[is_seen]))[:-1])
    return [each for each in lists if len(each)]


def with_holes(trips, seed=0):
    is_seen = (np.random.default_rng(seed).random(len(trips.links)) < 0.6) | trips.is_first
    found = Sightings.of(trips.network, lists_of(trips, is_seen))
    return replace(found, columns=trips.columns)


def likelihood_of(sightings, features=tuple(WITH_TURNS)):
    observer = Sensors(sightings, SensorKinds.of(sightings, None), own=False)
    return SightedLikelihood.seen(
        sightings, observer, RouteFeatures.of(sightings.network, features)
    )


def chance_of_reports(passed, reports, seen, again):
    """The chance that the places `passed` give just these reports, if the two ends give theirs."""
    ways = np.eye(len(reports) + 1)[0]
    for step, place in enumerate(passed):
        chance = 1 if step in (0, len(passed) - 1) else seen[place]
        onward = ways * (1 - chance)
        for first, end in itertools.combinations(range(len(ways)), 2):
            if set(reports[first:end]) == {place}:
                onward[end] += ways[first] * chance * again ** (end - first - 1) * (1 - again)
        ways = onward
    return ways[-1]


def assert_gradient(likelihood, at):
    steps = 1e-6 * np.eye(len(at))
    slopes = [(likelihood.at(at + h).value - likelihood.at(at - h).value) / 2e-6 for h in steps]
    np.testing.assert_allclose(likelihood.at(at).gradient, slopes, rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize(
    ("place", "lists"),
    [("link", [[0, 2, 4], [1, 3, 3, 5], [7, 0, 9], [2, 8]]), ("node", [[0, 2, 5], [1, 4, 4, 3]])],
)
def test_the_likelihood_of_sightings_is_a_sum_over_listed_routes(place, lists):
    network, weights = random_network(3), {name: 1.6 * w for name, w in WITH_TURNS.items()}
    likelihood = likelihood_of(Sightings.of(network, lists, place))
    chances = np.array([0.2, 0.7, 0.1])
    at = np.append(list(weights.values()), np.log(chances / (1 - chances)))
    inner = [each for reports in lists for each in reports[1:-1]]
    seen = chances[1 * np.isin(np.arange(len(network.links)), inner)]
    for reports, found in zip(lists, likelihood.log_probabilities(at), strict=True):
        routes = Dense(network, weights, Ends(place, place), reports[0], reports[-1]).routes(1e-8)
        total = 0
        for route, chance in routes.items():
            passed = route if place == "link" else [reports[0], *network.heads[list(route)]]
            total += chance * chance_of_reports(passed, reports, seen, chances[2])
        assert found == pytest.approx(np.log(total), abs=2e-3)
    assert_gradient(likelihood, at)


def test_the_likelihood_of_fixes_is_a_sum_over_listed_routes():
    """Each route is cut into half metres, and the fixes are put on those in every order."""
    city = ul.routes.generate_city(3, kept=1, seed=0)
    city = city.with_attributes({"length": 10 * city.link_attributes["length_km"]})
    weights, power, noise = {"length": -2.5, "u_turn": -0.5}, 0.3, 8.0
    route = RouteModel.of(city, weights).likely_routes(0, 11)
    fixes = Fixes.matched(
        ul.routes.match(ul.routes.simulate_traces(route, 60, noise, seed=2), noise=noise)
    )
    likelihood = SightedLikelihood.seen(fixes, Receivers(fixes), RouteFeatures.of(city, [*weights]))
    rate, tips = fixes.paces.rates[0], metric_lines(city)[0].tips()
    metres = np.linalg.norm(tips[:, 1] - tips[:, 0], axis=1)
    points = np.linspace(tips[:, 0], tips[:, 1], 401)[1::2].transpose(1, 0, 2)
    squares = ((points[None] - fixes.points[:, None, None]) ** 2).sum(axis=3) / noise**2
    density = np.exp(-squares / 2) / (2 * np.pi * noise**2) * metres[:, None] / 200
    total = prior = 0
    near = (np.flatnonzero(density[at].sum(axis=1) > 1e-7) for at in (0, -1))
    for first, last in itertools.product(*near):
        journey = Dense(city, weights, Ends(), first, last)
        prior += journey.total**power * density[0, first].sum() * density[-1, last].sum()
        for links, chance in journey.routes(1e-6).items():
            along = density[:, links].reshape(len(density), -1)
            gone = np.cumsum(np.repeat(metres[list(links)] / 200, 200))
            ways = along[0] * np.exp(rate * gone) * (np.arange(len(gone)) < 200)
            for each in along[1:]:
                ways = (np.cumsum(ways) - ways / 2) * each * rate
            total += (
                journey.total**power * chance * (ways * np.exp(-rate * gone))[-200:].sum() / rate
            )
    at = np.array([*weights.values(), power - 0.5])
    assert len(fixes.points) > 2
    assert likelihood.log_probabilities(at)[0] == pytest.approx(np.log(total / prior), abs=0.02)


def test_traces_at_two_paces_have_a_rate_each_and_a_true_gradient(trips):
    dense, sparse = (
        ul.routes.simulate_traces(trips.select(slice(60)), s, seed=0) for s in (70, 300)
    )
    labels = np.append(segment_of(dense.start), 60 + segment_of(sparse.start))
    degrees = dense.coordinates(np.vstack([dense.points, sparse.points])).values()
    traces = ul.routes.Traces.of(trips.network, labels, None, *degrees)
    fixes = Fixes.matched(ul.routes.match(traces, noise=10))
    assert 1 / fixes.paces.rates[[0, -1]] == pytest.approx([75, 300], rel=0.25)
    features = RouteFeatures.of(trips.network, list(TRUTH))
    assert_gradient(
        SightedLikelihood.seen(fixes, Receivers(fixes), features), np.append(WEIGHTS, 0.1)
    )


def test_a_hole_too_long_for_plain_floats_is_summed():
    chain = Network.of(range(40), range(1, 41), {"length": np.ones(40)})
    likelihood = likelihood_of(Sightings.of(chain, [[0, 35, 39]]), ["length"])
    found = likelihood.log_probabilities(np.array([-50.0, 0, 0, -50]))
    assert found == pytest.approx(38 * np.log(0.5))


@pytest.mark.parametrize("place", ["link", "node"])
def test_lists_without_holes_give_the_plain_fit(trips, place):
    lists = lists_of(trips, np.ones(len(trips.links), bool), place)[:500]
    lists = [each for each in lists if len(each) > 1]
    whole = ul.routes.fit(Trips.of(trips.network, lists, place), list(TRUTH))
    fit = ul.routes.fit(Sightings.of(trips.network, lists, place), list(TRUTH))
    assert np.abs((fit.weights - whole.weights) / whole.std_errors).max() < 0.02
    np.testing.assert_allclose(fit.std_errors, whole.std_errors, rtol=0.01)
    np.testing.assert_array_equal(fit.trips.links, whole.trips.links)


@pytest.mark.parametrize(
    "how", ["lost", "sensors", "named sensors", "known ends", "nodes", "twice"]
)
def test_the_weights_are_unbiased_however_links_go_unseen(trips, how):
    generator, network = np.random.default_rng(2), trips.network
    if how == "nodes":  # Trips between nodes, which a turn into their first link cannot sway.
        nodes = generator.choice(network.nodes.values, (2, 3000))
        model = RouteModel.of(network, TRUTH, Ends("node", "node"))
        trips = model.sample(*nodes[:, nodes[0] != nodes[1]], seed=generator)
    luck, sites = generator.random(len(trips.links)), generator.random(len(network.links)) < 0.4
    is_seen = (luck < 0.8) & (sites[trips.links] | (how in ("lost", "nodes", "twice")))
    if how == "known ends":
        is_seen |= trips.is_first | np.roll(trips.is_first, -1)
    place = "node" if how == "nodes" else "link"
    lists = lists_of(trips, is_seen, place)
    if how == "nodes":
        lists = lists_of(trips, is_seen | np.roll(trips.is_first, -1), place)
        lists = [np.append(*each) for each in zip(trips.columns["origin"], lists, strict=True)]
    if how == "twice":
        lists = [np.repeat(each, 1 + (generator.random(len(each)) < 0.2)) for each in lists]
    seen = Sightings.of(network.with_attributes({"camera": sites}), lists, place)
    fit = ul.routes.fit(seen, list(TRUTH), sensors="camera" if "named" in how else None)
    assert np.abs((fit.weights - WEIGHTS) / fit.std_errors).max() < 3
    assert list(fit.detection().values())[-1] == pytest.approx(0.8, abs=0.03)
    assert network.can_turn(fit.trips.links[:-1], fit.trips.links[1:])[
        ~fit.trips.is_first[1:]
    ].all()


def test_a_two_way_link_is_summed_over_both_directions():
    table = {"link_id": [1, 2, 3], "from_node_id": [1, 2, 3], "to_node_id": [2, 3, 4]}
    network = ul.io.read_network(table | {"directed": [False] * 3, "km": [1.0, 2.0, 1.0]})
    seen = Sightings.of(network, [[3, 1], [1, 3], ["3:reverse", 2, 1], [2, 2, 3]])
    fit = ul.routes.fit(seen, "km", fixed={"km": -3})
    assert fit.trips[0] == fit.trips[2] == ["3:reverse", "2:reverse", "1:reverse"]
    assert fit.trips[1] == ["1", "2", "3"]
    again = ul.io.read_trips(seen.table(), network, gaps=True)
    assert all(map(np.array_equal, again.marks(), seen.marks()))


def test_traces_give_the_weights_that_matched_routes_miss(trips):
    traces = ul.routes.simulate_traces(trips := trips.select(slice(1200)), 250, seed=0)
    fit, whole = (ul.routes.fit(each, list(TRUTH)) for each in (traces, trips))
    assert np.abs((fit.weights - whole.weights) / fit.std_errors).max() < 3
    matched = ul.routes.fit(fit.trips, list(TRUTH))
    assert np.abs((matched.weights - whole.weights) / matched.std_errors).max() > 6
    # Analyses start from the corrected weights, so those must be the top of the sample's objective.
    assert (
        np.abs(fit.sample_of().objective().at(fit.weights).gradient * fit.std_errors).max() < 1e-3
    )


@pytest.mark.parametrize("kind", ["gaps", "gps"])
def test_every_analysis_takes_such_a_fit(trips, kind, tmp_path):
    def observed(some):
        return (
            with_holes(some) if kind == "gaps" else ul.routes.simulate_traces(some, 200, 5, seed=0)
        )

    seen, held_out = observed(trips.select(slice(150))), observed(trips.select(slice(150, 250)))
    ul.routes.fit(seen, list(TRUTH)).save(tmp_path / "fit")
    fit = ul.load(tmp_path / "fit")
    logs = fit.log_probabilities(fit.sample_of())
    assert logs.sum() == pytest.approx(fit.log_likelihood)
    counts = analyse.feature_counts(fit)
    np.testing.assert_allclose(counts["observed"], counts["expected"], rtol=1e-5)
    assert analyse.action_shares(fit)["observed"].sum() == pytest.approx(trips.start[150], rel=0.1)
    for checked in analyse.check(fit, folds=2), analyse.check(fit, held_out):
        assert checked["bits"][0] > checked["bits"][2]
    score = fit.score(held_out, "length_km")
    assert score.log_probability == pytest.approx(checked.bits * np.log(2))
    assert score.exact == pytest.approx(checked.accuracy)
    assert analyse.bootstrap(fit, 8)["std_error"][0] == pytest.approx(fit.std_errors[0], rel=0.6)
    groups = analyse.by_group(fit, "half", "length_km")
    ends = sorted(groups.weights_of(half)["length_km"] for half in (0, 1))
    assert ends[0] < fit.weights[0] < ends[1]
    classes = analyse.latent_classes(fit, vary="length_km", starts=1)
    assert classes.log_likelihood > fit.log_likelihood - 1e-3
    assert analyse.likelihood_ratio(fit.refit(fixed={"road=main": -1}), fit).p_value < 1e-6
    assert analyse.what_if(fit, scale={"length_km": 2}).places["flow_change"].sum() < 0
    with pytest.raises(ul.InputError, match="different data"):
        analyse.compare({"seen": fit, "whole": ul.routes.fit(fit.trips, list(TRUTH))})


def test_weights_clusters_and_offsets_apply_to_sightings(trips):
    seen = with_holes(trips.select(slice(200)))
    doubled = seen.select(np.repeat(np.arange(200), 2))
    once, twice = (
        ul.routes.fit(each, list(TRUTH))
        for each in (seen.weighted([2] * 200, "frequency"), doubled)
    )
    np.testing.assert_allclose(
        [once.weights, once.std_errors], [twice.weights, twice.std_errors], 1e-4
    )
    paired = ul.routes.fit(
        replace(doubled, columns={"who": doubled.ids}), list(TRUTH), cluster="who"
    )
    np.testing.assert_allclose(paired.std_errors, twice.std_errors * np.sqrt(2), rtol=0.25)
    with_offsets = ul.routes.fit(doubled, list(TRUTH), offsets="link")
    assert with_offsets.converged
    assert with_offsets.log_likelihood > twice.log_likelihood + 10


def test_what_the_sightings_cannot_show_is_reported():
    ladder = Network.of("abbc", "bccd", {"km": [1.0, 1.0, 2.0, 1.0]})
    assert ul.routes.fit(Sightings.of(ladder, [[0, 3]] * 20), "km").unidentified == ("km",)


def test_the_command_fits_holes_and_names_each_fault(trips, cli, tmp_path):
    files = {name: tmp_path / f"{name}.csv" for name in ("links", "seen")}
    ul.io.write_table(trips.network.table(), files["links"])
    ul.io.write_table((seen := with_holes(trips.select(slice(200)))).table(), files["seen"])
    command = (
        "routes",
        "fit",
        files["seen"],
        "--links",
        files["links"],
        "--features",
        ",".join(TRUTH),
    )
    found = cli(*command, "--gaps", "--json", "--out", tmp_path / "fit").json
    assert [*found["weights"].values()] == pytest.approx(ul.routes.fit(seen, list(TRUTH)).weights)
    assert cli("routes", "score", tmp_path / "fit", files["seen"], "--json").json["n_trips"] == 200
    assert cli("routes", "destinations", tmp_path / "fit", files["seen"], "--top", 1).code == 0
    for options, words in {
        (): "--gaps",
        ("--gaps", "--gps"): "not for --gps",
        ("--gaps", "--noise", 5): "add --gps",
        ("--gaps", "--first-arrival"): "may have gone further",
        ("--gaps", "--sensors", "length_km"): "20 kinds at most",
    }.items():
        assert words in " ".join(cli(*command, *options).err.split())


def test_sightings_that_no_route_or_sensor_explains_are_refused():
    chain = Network.of("abc", "bcd", {"camera": [1, 0, 1]})
    with pytest.raises(ul.InputError, match="Trip 1, step 1: no route leads from link 2 to 0"):
        Sightings.of(chain, [[0, 2], [2, 0]])
    assert Sightings.of(chain, [[0, 2], [2, 0], [9]], drop_broken=True).n_dropped == 2
    with pytest.raises(ul.InputError, match="link 1, which has no sensor"):
        ul.routes.fit(Sightings.of(chain, [[0, 1, 2]]), "constant", sensors="camera")
