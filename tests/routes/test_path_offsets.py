"""Offsets for stretches of road, against a list of every route."""

from collections import Counter
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from routes.oracles import EVERY_ENDS
from scipy import stats

import ulterior as ul
from ulterior.routes import Ends, Network, RouteModel, Trips
from ulterior.routes.features import RouteFeatures
from ulterior.routes.stretches import Stretches

# A ring both ways, with a parallel link and a loop. Each link leads on to two or three.
TAILS, HEADS = [0, 1, 2, 3, 1, 2, 3, 0, 0, 2], [1, 2, 3, 0, 0, 1, 2, 3, 1, 2]
LENGTHS = np.linspace(0.2, 1.1, len(TAILS))
NETWORK = Network.of(TAILS, HEADS, {"length": LENGTHS})
MOST_LINKS = 10


def parts_of(route):
    return [route[i:j] for j in range(len(route) + 1) for i in range(j)]


def offsets_by_stretch(model):
    table = model.offsets()
    stretches = (tuple(map(int, text.split(" > "))) for text in table["stretch"])
    return dict(zip(stretches, table["offset"], strict=True))


def wandering(count, seed=0):
    generator, routes = np.random.default_rng(seed), []
    for _ in range(count):
        route = [generator.integers(len(TAILS))]
        for _ in range(generator.integers(7)):
            route.append(generator.choice(np.flatnonzero(np.equal(TAILS, HEADS[route[-1]]))))
        routes.append(tuple(map(int, route)))
    return routes


def model_with_offsets(ends):
    trips = Trips.of(NETWORK, wandering(40))
    stretches = Stretches.driven(NETWORK, trips.start, trips.links, trips.weights, 5, 2)
    features = replace(RouteFeatures.of(NETWORK, "length,constant", "path"), stretches=stretches)
    offsets = np.random.default_rng(1).uniform(-0.5, 0.5, len(stretches))
    weights = np.append([-1.0, -3.5], offsets)
    return RouteModel(network=NETWORK, features=features, weights=weights, ends=ends)


def listed(model, origin, destination):
    """Return exp(reward) for each route that is short enough to matter."""
    ends, network, offsets = model.ends, model.network, offsets_by_stretch(model)
    tails, heads, lengths = network.tails, network.heads, network.link_attributes["length"]
    found, links = {}, [link for link in range(len(tails)) if link not in model.closed]

    earned, longest = (
        (model.weights[0] * lengths + model.weights[1]).tolist(),
        max(map(len, offsets)),
    )
    onward = [[j for j in links if tails[j] == head] for head in heads]

    @cache
    def bonus(ending):
        return sum(offsets.get(ending[i:], 0) for i in range(len(ending)))

    def step(route, reward):
        return route, reward + earned[route[-1]] + bonus(route[-longest:])

    begun = [step((link,), 0) for link in links if tails[link] == origin]
    begun = [((origin,), 0)] if ends.origin == "link" else begun
    while begun:
        route, reward = begun.pop()
        if (
            arrived := (heads[route[-1]] if ends.destination == "node" else route[-1])
            == destination
        ):
            found[route] = np.exp(reward)
        if len(route) < MOST_LINKS and not (arrived and ends.first_arrival):
            begun += [step((*route, j), reward) for j in onward[route[-1]]]
    return found


def check_flows(model, pairs):
    flows, expected = model.flows(*zip(*pairs, strict=True)), 0
    for pair, value in zip(pairs, flows.pairs["expected_utility"], strict=True):
        total = sum((routes := listed(model, *pair)).values())
        assert value == pytest.approx(np.log(total), abs=1e-7)
        n_links = len(model.network.links)
        expected += sum(w / total * np.bincount(r, minlength=n_links) for r, w in routes.items())
    np.testing.assert_allclose(flows.links["flow"], expected, atol=1e-6)


def test_the_stretches_are_the_ways_on_from_those_that_are_often_driven():
    routes, counts = wandering(60), np.arange(60.0) % 3
    driven = Counter()
    for route, count in zip(routes, counts, strict=True):
        driven.update(dict.fromkeys(parts_of(route), count))
    links = [(link,) for link in range(len(TAILS))]
    often = [part for part, count in driven.items() if count >= 4 and len(part) < 5]
    ways = {(*p, j) for p in often + links for (j,) in links if TAILS[j] == HEADS[p[-1]]}
    trips = Trips.of(NETWORK, routes).weighted(counts, "frequency")
    fit = ul.routes.fit(
        trips, "constant", offsets="path", longest_stretch=5, fewest_trips=4, penalty=1
    )
    assert sorted(offsets_by_stretch(fit.model)) == sorted([*ways, *links])
    assert fit.model.offsets()["n_links"].max() == 5


@pytest.mark.parametrize("ends", EVERY_ENDS, ids=str)
def test_predictions_agree_with_a_list_of_every_route(ends):
    model = model_with_offsets(ends)
    check_flows(model, [(0, 2), (3, 1)])
    check_flows(model.changed(close=[4, 8]), [(0, 2)])
    total = sum((routes := listed(model, 0, 2)).values())
    best = sorted(routes, key=routes.get, reverse=True)[:200]
    chances = np.array([routes[route] / total for route in best])
    logs = model.log_probabilities(Trips.of(NETWORK, best))
    np.testing.assert_allclose(logs, np.log(chances), atol=1e-7)
    likely = model.likely_routes(0, 2, 8)
    assert [tuple(likely[at]) for at in range(8)] == best[:8]
    np.testing.assert_allclose(likely.columns["probability"], chances[:8], rtol=1e-6)
    drawn = model.sample(0, 2, 4000, seed=0)
    counts = Counter(tuple(drawn[at]) for at in range(4000))
    assert set(counts) <= set(routes)
    for route, chance in zip(best[:5], chances, strict=False):
        assert stats.binomtest(counts[route], 4000, chance).pvalue > 1e-4


@pytest.mark.parametrize("ends", [Ends(), Ends("node", "node", True)], ids=str)
def test_a_destination_is_judged_by_the_whole_beginning(ends):
    model, beginning, goals = model_with_offsets(ends), (4, 0, 1), [3, 2][: 1 + (ends == Ends())]
    goals, origin = [*goals, 6 if ends == Ends() else 2], 4 if ends == Ends() else 1
    chances = []
    for goal in goals:
        routes = listed(model, origin, goal)
        chances.append(
            sum(w for r, w in routes.items() if r[:3] == beginning) / sum(routes.values())
        )
    found = model.destination_probabilities(Trips.of(NETWORK, [beginning]), goals)
    found = dict(zip(found["destination"].tolist(), found["probability"], strict=True))
    np.testing.assert_allclose([found[g] for g in goals], chances / np.sum(chances), rtol=1e-4)


def test_an_added_link_is_in_no_stretch():
    new = Network.of([1], [3], {"length": [0.1]}, links=[10])
    check_flows(model_with_offsets(Ends("node", "node")).changed(add=new), [(0, 2), (1, 0)])


@pytest.mark.parametrize("ends", [Ends(), Ends("node", "link", True)], ids=str)
def test_at_the_fit_each_offset_is_its_stretchs_surplus_over_its_penalty(ends):
    truth = model_with_offsets(ends)
    truth = replace(truth, weights=np.append([-1, -2.0], truth.weights[2:]))
    trips = truth.sample([0, 3], [2, 1], 300, seed=0)
    sizes = {"longest_stretch": 4, "fewest_trips": 3, "penalty": 2.0, "fixed": {"constant": -3.5}}
    model = (
        fit := ul.routes.fit(trips, "length,constant", offsets="path", **vars(ends), **sizes)
    ).model
    surplus, log_likelihood = Counter(), 0
    for first, pair in (0, (0, 2)), (300, (3, 1)):
        total = sum((routes := listed(model, *pair)).values())
        seen = Counter(tuple(trips[at]) for at in range(first, first + 300))
        log_likelihood += sum(count * np.log(routes[r] / total) for r, count in seen.items())
        for route, weight in routes.items():
            for part in parts_of(route):
                surplus[part] += seen[route] - 300 * weight / total
    assert fit.converged
    assert fit.log_likelihood == pytest.approx(log_likelihood, abs=0.05)
    for stretch, offset in offsets_by_stretch(model).items():
        assert surplus[stretch] / 2 / len(stretch) ** 0.5 == pytest.approx(offset, abs=0.03)


@pytest.fixture(scope="module")
def habits():
    """Three forks in a row. Nine in ten leave the last by the side on which they left the first."""
    network = Network.of(
        [0, 1, 1, 2, 3, 3, 4],
        [1, 2, 2, 3, 4, 4, 5],
        {"x": [0, 1, 2, 0, 1, 2, 0], "side": [0, 1, 0, 0, 0, 0, 0]},
    )
    routes = [[0, first, 3, last, 6] for first in (1, 2) for last in (4, 5)]
    return Trips.of(network, routes).weighted([450, 50, 50, 450], "frequency")


def test_the_chosen_stretches_are_as_long_as_the_habit_and_are_saved(habits, tmp_path):
    fit = ul.routes.fit(habits, "x", offsets="path")
    assert fit.as_json()["longest_stretch"] == 3
    assert "stretches of up to 3 links" in fit.summary()
    fit.save(tmp_path / "fit.ulterior")
    opened = ul.load(tmp_path / "fit.ulterior")
    for each in fit, opened, opened.refit():
        chances = np.exp(each.model.log_probabilities(habits))
        np.testing.assert_allclose(chances, [0.45, 0.05, 0.05, 0.45], atol=0.01)
    closed = ul.analyse.what_if(opened, close=[1]).places
    assert closed["flow_after"][4:6] == pytest.approx([100, 900], abs=15)


def test_the_command_takes_the_sizes_and_its_fit_scores(habits, cli, tmp_path):
    links, trips, saved = (tmp_path / name for name in ("links.csv", "trips.csv", "fit"))
    ul.io.write_table(habits.network.table(), links)
    ul.io.write_table(replace(habits, columns={"n": habits.weights}).table(), trips)
    given = "--links", links, "--features", "x", "--frequency-weights", "n", "--offsets", "path"
    given += "--longest-stretch", 4, "--fewest-trips", 20
    found = cli("routes", "fit", trips, *given, "--json", "--out", saved).json
    assert (found["longest_stretch"], found["fewest_trips"]) == (4, 20)
    score = cli("routes", "score", saved, trips, "--json").json["log_probability"]
    assert score == pytest.approx(-stats.entropy(habits.weights), abs=0.01)


def test_stretches_that_tell_nothing_are_left_out(habits):
    fit = ul.routes.fit(habits.weighted([400, 400, 100, 100], "frequency"), "x", offsets="path")
    assert fit.specification.longest_stretch == 2


def test_what_is_given_is_kept(habits):
    short = ul.routes.fit(habits, "x", offsets="path", longest_stretch=2, penalty=3)
    assert (short.specification.longest_stretch, short.specification.penalty) == (2, 3)
    assert np.exp(short.model.log_probabilities(habits)) == pytest.approx([0.25] * 4, abs=0.01)
    longer = short.refit(longest_stretch=3)
    assert np.exp(longer.model.log_probabilities(habits))[0] > 0.43


def test_cross_validation_sees_the_habit(habits):
    fit = ul.routes.fit(habits, "x", offsets="path")
    found = ul.analyse.check(fit, seed=0).table()["log_likelihood"][0] / 1000
    assert found == pytest.approx(-stats.entropy([0.45, 0.05, 0.05, 0.45]), abs=0.01)


def test_a_travellers_own_feature_is_fitted_beside_the_habit(habits):
    """The hurried prefer the first side of the first fork, by odds of four."""
    trips = habits.select([0, 1, 2, 3] * 2)
    counts = np.array([450, 50, 50, 450, 720, 80, 20, 180])
    trips = replace(trips.weighted(counts, "frequency"), columns={"hurry": np.repeat([0, 1.0], 4)})
    fit = ul.routes.fit(trips, ["x", "hurry*side"], offsets="path")
    assert np.exp(fit.model.log_probabilities(trips)) == pytest.approx(counts / 1000, abs=0.01)
    assert fit.weights[1] == pytest.approx(np.log(4), abs=0.05)


def test_refusals(habits):
    sightings = ul.routes.Sightings.of(habits.network, [[0, 3, 6]])
    for trips, options, why in [
        (sightings, {"offsets": "path"}, "whole trips"),
        (habits, {"offsets": "path", "nest": "exits"}, "Nests cannot be fitted with offsets"),
        (habits, {"offsets": "turn", "longest_stretch": 3}, "are for path offsets"),
        (habits, {"offsets": "path", "longest_stretch": 1}, "longest_stretch is 1"),
        (habits, {"offsets": "path", "fewest_trips": 0}, "fewest_trips is 0"),
        (habits, {"offsets": "path", "penalty": 0}, "penalty is 0"),
    ]:
        with pytest.raises(ul.InputError, match=why):
            ul.routes.fit(trips, "x", **options)
