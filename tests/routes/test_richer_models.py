"""Features of travellers and destinations, link size and nests, against slow dense solves."""

from collections import Counter
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from routes.oracles import EVERY_ENDS, Dense, random_network, random_pairs

import ulterior as ul
from ulterior.routes import Ends, RouteModel, Trips, equations
from ulterior.routes.varied.likelihood import likelihood_of

REFERENCE = {"length": -1.5, "constant": -1.0}
MODELS = {
    "traveller": {"length/income": -1.0, "constant": -1.2, 'u_turn*(hour == "peak")': -0.7},
    "joint": {"max(length - income, 0)": -0.8, "constant": -1.4, "signed*income": 0.2},
    "link size": {"length": -1.0, "constant": -1.2, "link_size*income": -0.4},
    "nested": {"length": -1.0, "constant": -1.6, "length [nest]": 0.3, "exits [nest]": -0.2},
    "all": {"length/income": -1.0, "constant": -1.6, "link_size": -0.3, "exits [nest]": -0.1},
}


class Journey:
    """One traveller's choices, by value iteration on a links × links matrix."""

    def __init__(self, network, weights, ends, origin, destination, income, hour, closed=()):
        tails, heads, length = network.tails, network.heads, network.link_attributes["length"]
        links, turns = np.arange(len(tails)), heads[:, None] == tails
        sizes = np.nan_to_num(Dense(network, REFERENCE, ends, origin, destination, closed).flows)
        node = destination if ends.destination == "node" else heads[destination]
        self.features = {
            "length": length,
            "length/income": length / income,
            "constant": 1.0 + 0 * length,
            "max(length - income, 0)": np.maximum(length - income, 0),
            "signed*income": is_signed(links, node) * income,
            "link_size": (sizes := sizes * ((ends.destination == "node") | (links != destination))),
            "link_size*income": sizes * income,
        }
        entering = sum(w * self.features[n] for n, w in weights.items() if n in self.features)
        entering[list(closed)] = -np.inf
        back = weights.get('u_turn*(hour == "peak")', 0) * (hour == "peak")
        rewards = np.where(turns, entering + back * (tails[:, None] == heads), -np.inf)
        arrived = (links if ends.destination == "link" else heads) == destination
        rewards[arrived & ends.first_arrival] = -np.inf
        logs = weights.get("length [nest]", 0) * length + weights.get(
            "exits [nest]", 0
        ) * turns.sum(1)
        scales, stop, values = np.exp(logs), np.where(arrived, 0, -np.inf), np.zeros(len(links))
        values, last = stop, values
        while not np.allclose(values, last, rtol=0, atol=1e-14):
            options = np.column_stack([rewards + values, stop]) / scales[:, None]
            values, last = scales * np.logaddexp.reduce(options, axis=1), values
        self.chances = np.exp(
            options - np.where(np.isinf(values), np.inf, values / scales)[:, None]
        )
        first = np.where(tails == origin, entering + values, -np.inf)
        self.value = values[origin] if ends.origin == "link" else np.logaddexp.reduce(first)
        self.first = np.zeros(len(links))
        if self.value > -np.inf:
            self.first = (
                1.0 * (links == origin) if ends.origin == "link" else np.exp(first - self.value)
            )
        self.flows = np.linalg.solve(np.eye(len(links)) - self.chances[:, :-1].T, self.first)

    def chance(self, route, stops=True):
        going = self.first[route[0]] * self.chances[route[:-1], route[1:]].prod()
        return going * (self.chances[route[-1], -1] if stops else 1)


def is_signed(links, nodes):
    return (links + 2 * nodes) % 3 == 0


@cache
def network_of(seed):
    plain = random_network(seed)
    links, nodes = np.nonzero(is_signed(np.arange(14)[:, None], np.arange(6)))
    signs = {"link_id": links, "destination_node": nodes, "signed": np.ones(len(links))}
    return ul.io.read_network(plain.table(), by_destination=signs)


def people(count, seed=0):
    generator = np.random.default_rng(seed)
    incomes, hours = generator.uniform(0.5, 1.5, count), generator.choice(["peak", "off"], count)
    return {"income": incomes, "hour": hours}


def model_of(network, name, ends):
    at = REFERENCE if "link_size" in str(MODELS[name]) else None
    return RouteModel.of(network, MODELS[name], ends, columns=people(20), link_size_at=at)


@pytest.fixture(
    params=[
        (name, solver)
        for name in MODELS
        for solver in ("eliminated", "iterated")
        if solver == "iterated" or "[nest]" not in str(MODELS[name])  # Nests are always iterated.
    ],
    ids="-".join,
)
def name(request, monkeypatch):
    """A model's name, under each solver that can take it."""
    most = 0 if request.param[1] == "eliminated" else np.inf
    monkeypatch.setattr("ulterior.routes.varied.methods._SOLVES_FOR_AN_ELIMINATION", most)
    return request.param[0]


@cache
def slow_journey(seed, name, ends, closed, *row):
    with np.errstate(invalid="ignore"):
        return Journey(network_of(seed), MODELS[name], ends, *row, [closed])


@pytest.mark.filterwarnings("ignore:No route joins")
def test_values_flows_and_chances_are_those_of_value_iteration(name):
    for seed, ends in enumerate(EVERY_ENDS):
        network, columns, closed = network_of(seed), people(11, seed), [7 + seed % 3]
        model = model_of(network, name, ends).changed(close=closed)
        pairs, demands = random_pairs(network, ends, 11, seed, apart=True), np.arange(1.0, 12)
        rows = zip(*pairs, *columns.values(), strict=True)
        slow = [slow_journey(seed, name, ends, *closed, *row) for row in rows]
        found, served = (
            model.flows(*pairs, demands, columns=columns),
            [np.isfinite(j.value) for j in slow],
        )
        values = np.nan_to_num([each.value for each in slow], nan=-np.inf, neginf=-np.inf)
        np.testing.assert_allclose(found.pairs["expected_utility"], values, atol=1e-10)
        slow, demands = np.array(slow)[served], demands[served]
        flows = demands @ [each.flows for each in slow]
        np.testing.assert_allclose(found.links["flow"], flows, atol=1e-9)

        columns = {key: values[served] for key, values in columns.items()}
        likely = model.likely_routes(pairs[0][served], pairs[1][served], columns=columns)
        chances = [each.chance(route) for each, route in zip(slow, likely, strict=True)]
        np.testing.assert_allclose(likely.columns["probability"], chances, rtol=1e-9)
        np.testing.assert_allclose(model.log_probabilities(likely), np.log(chances), atol=1e-9)
        assert model.score(likely).exact == 1


def test_samples_follow_the_chances_and_the_likeliest_routes_are_the_commonest(name):
    network, ends, one = network_of(1), Ends("node", "link", True), {"income": 0.8, "hour": "peak"}
    model, slow = (
        model_of(network, name, ends),
        Journey(network, MODELS[name], ends, 0, 3, 0.8, "peak"),
    )
    counts = Counter(map(tuple, model.sample(0, 3, 3000, columns=one, seed=0)))
    chances = {route: slow.chance(list(route)) for route in counts}
    for route, chance in chances.items():
        assert abs(counts[route] - 3000 * chance) < 4 * np.sqrt(3000 * chance) + 2
    likely = model.likely_routes(0, 3, 3, columns=one).columns["probability"]
    np.testing.assert_allclose(likely, sorted(chances.values())[:-4:-1])


@pytest.mark.parametrize("name", MODELS)
def test_destinations_follow_by_bayes_rule_from_the_chances_of_a_beginning(name):
    network, ends = network_of(2), Ends("link", "node")
    begun = Trips.of(network, [[0, 1], [2, 3, 4]])
    begun.columns.update(people(2))
    found = model_of(network, name, ends).destination_probabilities(begun, range(6), range(1, 7))
    for trip, row in enumerate(zip(*begun.columns.values(), strict=True)):
        slow = [Journey(network, MODELS[name], ends, begun[trip][0], d, *row) for d in range(6)]
        shares = np.arange(1, 7) * [each.chance(begun[trip], stops=False) for each in slow]
        own = found["trip_id"] == trip
        expected = shares[found["destination"][own]] / shares.sum()
        np.testing.assert_allclose(found["probability"][own], expected, atol=1e-10)


@pytest.mark.parametrize("ends", [Ends(), Ends("node", "node"), Ends("link", "node", True)])
def test_the_gradient_the_hessian_and_the_scores_match_finite_differences(name, ends):
    model = model_of(network := network_of(3), name, ends)
    trips = model.sample(*random_pairs(network, ends, 12, 0, True), columns=people(12), seed=0)
    if not ends.first_arrival:  # With a trip round the ring, which is known to have left home.
        trips = replace(Trips.of(network, [*list(trips)[1:], range(6)]), columns=people(12))
    trips = trips.weighted(np.linspace(0.5, 2, 12))
    whole, at = likelihood_of(trips, model.features, ends), model.weights
    point, steps = whole.at(at), 1e-4 * np.eye(len(at))
    logs = [[whole.log_probabilities(at + side * step) for side in (1, -1)] for step in steps]
    scores = -np.diff(logs, axis=1)[:, 0].T / 2e-4
    bends = [(whole.at(at - step).gradient - whole.at(at + step).gradient) / 2e-4 for step in steps]
    assert point.value == pytest.approx(trips.weights @ model.log_probabilities(trips))
    np.testing.assert_allclose(point.gradient, trips.weights @ scores, atol=1e-5)
    np.testing.assert_allclose(point.scores().rows, scores, atol=1e-5)
    np.testing.assert_allclose(point.information().matrix, bends, rtol=1e-5, atol=1e-5)


def test_a_nested_round_trip_is_given_that_it_left_home():
    network, ends = network_of(3), Ends("node", "node")
    slow = Journey(network, MODELS["nested"], ends, 0, 0, 1.0, "off")  # It cannot stay.
    found = model_of(network, "nested", ends).log_probabilities(Trips.of(network, [range(6)]))
    assert found == pytest.approx(np.log(slow.chance(list(range(6)))))


def test_the_equations_give_the_same_link_sizes_and_nested_values():
    network = network_of(0)
    length, turns = network.link_attributes["length"], network.heads[:, None] == network.tails
    slow = Journey(network, MODELS["nested"], Ends(), 0, 3, 1.0, "off")
    sizes = equations.link_size(np.where(turns, -1.5 * length - 1, -np.inf), 0, 3)
    np.testing.assert_allclose(sizes, slow.features["link_size"], atol=1e-12)
    scales, rewards = (
        np.exp(0.3 * length - 0.2 * turns.sum(1)),
        np.where(turns, -length - 1.6, -np.inf),
    )
    assert equations.nested_value_function(rewards, scales, 3)[0] == pytest.approx(slow.value)


def test_two_routes_in_a_nest_share_their_chance_as_in_a_nested_logit():
    # From link 0, either link 1 straight to the end; or link 2, and then link 3 or link 4.
    attributes = {"length": [0, 2, 1, 1, 1.5, 0], "fork": [0, 0, 1, 0, 0, 0]}
    network = ul.routes.Network.of([0, 1, 1, 2, 2, 3], [1, 3, 2, 3, 3, 4], attributes)
    model = RouteModel.of(network, {"length": -1, "fork [nest]": np.log(0.3)})
    inside = np.exp(np.array([-2, -2.5]) / 0.3)
    nest = inside.sum() ** 0.3 / (inside.sum() ** 0.3 + np.exp(-2))
    flows = model.flows(0, 5).links["flow"]
    np.testing.assert_allclose(flows[[1, 3, 4]], [1 - nest, *(nest * inside / inside.sum())])


def test_long_trips_do_not_underflow_and_a_free_loop_is_named():
    network = network_of(0)
    steep = {"length": -900.0, "constant": -1.0}
    nested = RouteModel.of(network, steep | {"exits [nest]": 0.0}).flows(range(14), 3)
    plain = RouteModel.of(network, steep).flows(range(14), 3)
    assert plain.pairs["expected_utility"].min() < -1000
    np.testing.assert_allclose(
        nested.pairs["expected_utility"], plain.pairs["expected_utility"], atol=1e-9
    )
    for weights in {"length": 0.5}, {"length": -0.1}:
        with pytest.raises(ul.UnboundedError, match=r"diverges.*loop of link"):
            RouteModel.of(network, weights | {"exits [nest]": 0.0}).flows(0, 3)
    with pytest.raises(ul.UnboundedError, match="at its reference weights"):
        RouteModel.of(
            network, {"constant": -3, "link_size": -1}, link_size_at={"length": -0.1}
        ).flows(0, 3)
