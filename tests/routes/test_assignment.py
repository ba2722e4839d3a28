"""Assignment, against every route listed one by one, and a general optimiser on that list."""

from dataclasses import replace
from fractions import Fraction

import numpy as np
import pytest
from routes.oracles import WITH_TURNS, Dense, random_network
from scipy.optimize import minimize
from scipy.special import logsumexp, softmax, xlogy

import ulterior as ul
from ulterior.routes import Demand, Ends, Network, RouteModel, Trips, assign

NODES = "node", "node"


def grid(seed, centroids=False):
    """Three by three, with ties that rounding hides, and free two-way connectors to two zones."""
    generator, corner = np.random.default_rng(seed), np.arange(9).reshape(3, 3)
    streets = np.hstack([[g[:, :-1].ravel(), g[:, 1:].ravel()] for g in (corner, corner.T)])
    streets = np.hstack([streets, [[9, 9, 10, 10], [0, 4, 8, 5]]])
    tails, heads = np.hstack([streets, streets[::-1]])
    time = generator.integers(1, 4, len(tails)) / 10 * (np.maximum(tails, heads) < 9)
    links = {"link_id": np.arange(len(tails)), "from_node": tails, "to_node": heads, "time": time}
    links |= {"capacity": generator.uniform(20, 40, len(time)), "toll": 1.0 * (tails == 4)}
    return ul.io.read_network(links | {"to_centroid": 1 * (centroids & (heads > 8))})


def demand_on(network, zones=(9, 10, 2, 6)):
    origins, destinations = np.repeat(zones, len(zones)), np.tile(zones, len(zones))
    return Demand(NODES, origins, destinations, 5.0 + np.arange(len(origins)))


def efficient_routes(network, costs, origin, goal, u_turn=0):
    """Dial's rule in exact arithmetic, by Bellman and Ford on (cost, links) to go from a link."""
    tails, heads, links = network.tails, network.heads, range(len(costs))
    exact = [Fraction(cost).limit_denominator(10**6) for cost in costs]
    onward = {a: [b for b in links if network.can_turn(*np.array([[a], [b]]))] for a in links}
    onward[None] = [b for b in links if tails[b] == origin]

    def step(a, b):
        return exact[b] + u_turn * int(a is not None and tails[a] == heads[b])

    to_go = {a: (0, 0) if a is not None and heads[a] == goal else (np.inf, 0) for a in onward}
    for _ in range(12):
        for a, ways in onward.items():
            to_go[a] = min([to_go[a], *((step(a, b) + to_go[b][0], 1 + to_go[b][1]) for b in ways)])

    def routes(a):
        if to_go[a] == (0, 0):
            return [()]
        return [(b, *rest) for b in onward[a] if to_go[b] < to_go[a] for rest in routes(b)]

    return routes(None)


class Listed:
    """Every efficient route of a demand, as a routes × links matrix."""

    def __init__(self, network, demand, costs):
        pairs = zip(demand.origins, demand.destinations, strict=True)
        each = [[()] if o == d else efficient_routes(network, costs, o, d) for o, d in pairs]
        self.routes = [route for routes in each for route in routes]
        self.pair = np.repeat(np.arange(len(each)), [*map(len, each)])
        self.uses = np.array([np.isin(np.arange(len(costs)), r) for r in self.routes], float)
        self.demands = demand.demands

    def by_pair(self, function, values):
        return [function(values[self.pair == at]) for at in range(len(self.demands))]

    def chances(self, costs):
        return np.concatenate(self.by_pair(softmax, -self.uses @ costs))

    def flows(self, costs):
        return self.demands[self.pair] * self.chances(costs)


def imbalance(network, demand, flows):
    n, ends = len(network.nodes), (demand.origins, demand.destinations)
    starts, goals = (np.bincount(network.indices("node", e), demand.demands, n) for e in ends)
    into, out = (np.bincount(nodes, flows, n) for nodes in (network.heads, network.tails))
    return np.abs(starts + into - out - goals).max()


def congested(network, flows, name="time"):
    own = {"b": 0.15, "power": 4} | network.link_attributes
    return own[name] * (1 + own["b"] * (flows / own["capacity"]) ** own["power"])


@pytest.mark.parametrize("centroids", [False, True])
@pytest.mark.parametrize(("seed", "weight"), [(0, -0.7), (1, -6.0), (2, -9000.0)])
def test_a_loading_is_the_logit_over_the_listed_routes(seed, weight, centroids):
    network = grid(seed, centroids)
    demand, time = demand_on(network), network.link_attributes["time"]
    listed, chosen = Listed(network, demand, time), [3, 8]
    taken = listed.flows(-weight * time)
    asked = {"skims": ["time", "toll"], "turns": True, "select": chosen}
    found = assign(network, demand, weights={"time": weight}, **asked)
    plain = assign(network, demand, weights={"time": weight})
    for each in found, plain:
        np.testing.assert_allclose(each.links["flow"], taken @ listed.uses, atol=1e-8)
        values = listed.by_pair(logsumexp, weight * listed.uses @ time)
        np.testing.assert_allclose(each.pairs["expected_utility"], values, atol=1e-9)
    for name in "time", "toll":
        totals = taken * (listed.uses @ network.link_attributes[name])
        skim = listed.by_pair(np.sum, totals) / demand.demands
        np.testing.assert_allclose(found.pairs[name], skim, atol=1e-6)
    using = taken * listed.uses[:, chosen].any(axis=1)
    selected = listed.by_pair(np.sum, using)
    np.testing.assert_allclose(found.pairs["selected_demand"], selected, atol=1e-8)
    np.testing.assert_allclose(found.links["selected_flow"], using @ listed.uses, atol=1e-8)
    turns = np.zeros((len(time),) * 2)
    for route, flow in zip(listed.routes, taken, strict=True):
        turns[route[:-1], route[1:]] += flow
    ends = found.turns["from_link"], found.turns["to_link"]
    np.testing.assert_allclose(found.turns["flow"], turns[ends], atol=1e-8)
    assert found.turns["flow"].sum() == pytest.approx(turns.sum())


def test_an_efficient_model_lists_scores_and_samples_only_its_own_routes():
    network = grid(3)
    time, weights = network.link_attributes["time"], {"time": -2.0, "u_turn": -1.0}
    model = RouteModel.of(network, weights, Ends(*NODES)).with_routes("efficient")
    routes = efficient_routes(network, 2 * time, 2, 6, u_turn=1)
    chances = dict(zip(routes, softmax([-2 * time[[*r]].sum() for r in routes]), strict=True))
    likely = model.likely_routes(2, 6, 1000)
    found = {tuple(likely[at]): p for at, p in enumerate(likely.columns["probability"])}
    assert len(routes) > 2
    assert found == pytest.approx(chances)
    np.testing.assert_allclose(np.exp(model.log_probabilities(likely)), [*found.values()])
    drawn = model.sample(2, 6, 200, seed=0)
    assert {tuple(drawn[at]) for at in range(200)} <= {*routes}
    detour = Trips.of(network, [[2, 1, 2, 5, 4, 3, 6]], "node")
    assert model.log_probabilities(detour) == [-np.inf]

    begun, goals = routes[0][:1], [6, 8, 0, 4]
    odds = []
    for goal in goals:
        own = efficient_routes(network, 2 * time, 2, goal, u_turn=1)
        odds.append(softmax([-2 * time[[*r]].sum() for r in own]) @ [r[:1] == begun for r in own])
    table = model.destination_probabilities(Trips.of(network, [begun]), goals)
    found = dict(zip(table["destination"].tolist(), table["probability"], strict=True))
    assert found == pytest.approx(dict(zip(goals, odds / np.sum(odds), strict=True)))


def test_skims_turns_and_users_over_all_routes_count_loops():
    network, ends = random_network(1), Ends("link", "node")
    demand = Demand(("link", "node"), np.array([0, 2]), np.array([3, 5]), np.array([2.0, 7.0]))
    model = RouteModel.of(network, WITH_TURNS, ends)
    found = assign(model, demand, skims=True, turns=True, select=[2, 9])
    flows, turns, using = np.zeros(14), np.zeros((14, 14)), []
    for at, count in enumerate(demand.demands):
        pair = demand.origins[at], demand.destinations[at]
        every, rest = (Dense(network, WITH_TURNS, ends, *pair, shut) for shut in [(), (2, 9)])
        kept = rest.total / every.total * (pair[0] != 2)
        using.append(count * (1 - kept))
        flows += count * (every.flows - (kept and kept * rest.flows))
        before, after = every.first @ every.sums, every.sums @ every.last
        turns += count * before[:, None] * every.arcs * after / every.total
        assert found.pairs["constant"][at] == pytest.approx(every.flows.sum() - 1, abs=1e-6)
    np.testing.assert_allclose(found.pairs["selected_demand"], using)
    np.testing.assert_allclose(found.links["selected_flow"], flows, atol=1e-10)
    np.testing.assert_allclose(found.turns["flow"], turns[*network.turns], atol=1e-12)


@pytest.mark.parametrize("weight", [-1.0, -12.0])
def test_the_equilibrium_is_the_least_of_fisks_program(weight):
    network = grid(4, centroids=True)
    demand, own = demand_on(network, (9, 10, 2)), network.link_attributes
    demand = replace(demand, demands=3 * demand.demands)
    listed = Listed(network, demand, own["time"])

    def fisk(taken):
        flows = taken @ listed.uses
        integral = own["time"] @ (flows + 0.03 * own["capacity"] * (flows / own["capacity"]) ** 5)
        slopes = listed.uses @ congested(network, flows) - (np.log(taken) + 1) / weight
        return integral - xlogy(taken, taken).sum() / weight, slopes

    sums = np.eye(len(demand.demands))[listed.pair].T
    met = {"type": "eq", "fun": lambda f: sums @ f - demand.demands, "jac": lambda _: sums}
    start, bounds = listed.flows(0 * own["time"]), [(1e-12, None)] * len(listed.pair)
    best = minimize(fisk, start, jac=True, bounds=bounds, constraints=met, tol=1e-14).x
    found = assign(network, demand, weights={"time": weight}, congested="time", gap=1e-10)
    np.testing.assert_allclose(found.links["flow"], best @ listed.uses, atol=1e-4)
    assert (
        np.abs(found.links["flow"] - listed.flows(-weight * own["time"]) @ listed.uses).max() > 0.1
    )

    rough = assign(network, demand, weights={"time": weight}, congested="time", gap=1e-3)
    flows = rough.links["flow"]
    np.testing.assert_allclose(rough.links["congested_time"], congested(network, flows))
    again = listed.flows(-weight * congested(network, flows)) @ listed.uses
    assert rough.gap == pytest.approx(np.abs(again - flows).sum() / flows.sum(), rel=1e-4)
    assert rough.gap <= 1e-3
    assert imbalance(network, demand, flows) < 1e-10


@pytest.mark.parametrize("weight", [-5.0, 0.0])
def test_an_only_road_is_at_equilibrium_however_full(weight):
    network = Network.of("ab", "bc", {"time": [8.0, 2.0], "capacity": [100.0, 50.0]})
    demand = Demand(NODES, np.array(["a"]), np.array(["c"]), np.array([400.0]))
    found = assign(network, demand, weights={"time": weight}, congested="time", gap=1e-9)
    np.testing.assert_allclose(found.links["congested_time"], [315.2, 1230.8])
    assert found.loadings < 20


def test_a_barred_links_huge_time_costs_the_skims_no_digits():
    network = Network.of("aaa", "bbb", {"time": [9.0, 10.0, 999_999.0]})
    demand = Demand(NODES, np.array(["a"]), np.array(["b"]), np.ones(1))
    found = assign(network, demand, weights={"time": -0.5}, skims=True)
    assert found.pairs["time"] == pytest.approx(softmax([0, -0.5]) @ [9, 10], abs=1e-6)


def test_a_road_can_be_widened():
    network, weights = grid(9), {"time": -3.0}
    demand, busy = demand_on(network), {"congested": "time", "gap": 1e-9}
    capacity = network.link_attributes["capacity"] * np.where(np.arange(32) == 3, 3, 1)
    wider = assign(network.with_attributes({"capacity": capacity}), demand, weights=weights, **busy)
    model = RouteModel.of(network, weights).with_routes("efficient")
    found = assign(model, demand, attributes={"capacity": {3: capacity[3]}}, **busy)
    np.testing.assert_allclose(found.links["flow"], wider.links["flow"], atol=1e-6)
    change = 'capacity = capacity * (1 + 2 * (link_id == "3"))'
    for given in {"change": change}, {"attributes": {"capacity": capacity}}:
        places = ul.analyse.what_if(model, demand=demand, **given, **busy).places
        np.testing.assert_allclose(places["flow_after"], wider.links["flow"], atol=1e-6)
        assert places["flow_change"][3] > 1


@pytest.mark.parametrize(("old", "new"), [({"b": [1.0]}, {}), ({}, {"b": 1.0})])
def test_links_that_lack_a_column_of_the_curve_have_the_usual_one(old, new):
    network = Network.of("a", "b", {"time": [1.0], "capacity": [5.0]} | old)
    demand = Demand(NODES, np.array(["a"]), np.array(["b"]), np.array([12.0]))
    link = _link("a", "b", time=1, capacity=5, **new)
    model, asked = RouteModel.of(network, {"time": -1.0}), {"add": link, "congested": "time"}
    links = assign(model, demand, gap=1e-6, **asked).links
    moved = ul.analyse.what_if(model, demand=demand, **asked).places
    np.testing.assert_allclose(moved["flow_after"], links["flow"], atol=1e-4)
    b = np.array([1, 0.15] if old else [0.15, 1])
    np.testing.assert_allclose(links["congested_time"], 1 + b * (links["flow"] / 5) ** 4)


def test_a_new_link_cannot_be_of_a_kind_that_has_no_weight():
    network = Network.of("aa", "bb", {"road": ["main", "side"], "name": ["High St", "Low Rd"]})
    model = RouteModel.of(network, {"road=side": -1.0})
    assert len(model.changed(add=_link("a", "b", road="main", name="New Rd")).network.links) == 3
    with pytest.raises(ul.UlteriorError, match="No link had road 'Side'"):
        model.changed(add=_link("a", "b", road="Side"))


def test_a_line_without_node_ids_is_not_joined_at_nodes_1_and_2():
    network, line = grid(0), {"link_id": [70], "geometry": ["LINESTRING (2 0, 0 2)"]}
    mapped = replace(network, coordinates=np.column_stack(np.divmod(np.arange(11.0), 3))[:, ::-1])
    drawn = ul.io.read_network(line | {"directed": [1]})
    for each in network, mapped:
        with pytest.raises(ul.UlteriorError, match="own from_node and to_node"):
            RouteModel.of(each, {"time": -1.0}).changed(add=drawn)
        joined = ul.io.read_network(line | {"from_node": [2], "to_node": [6]})
        assert RouteModel.of(each, {"time": -1.0}).changed(add=joined).network.heads[-1] == 6


def test_an_elasticity_to_a_travellers_column_breaks_no_tie():
    # Node m is as far from t as s is, so the link to it is efficient at any lower income.
    network = Network.of("ssm", "tmt", {"time": [1.0, 1.0, 0.0], "toll": [0.0, 0.0, 1.0]})
    demand = Demand(NODES, np.array(["s"]), np.array(["t"]), np.ones(1), {"income": np.ones(1)})
    model = assign(network, demand, weights={"time / income": -1.0, "toll": -1.0}).model
    found = ul.analyse.elasticities(model, "income", demand=demand).places["elasticity"]
    assert found[0] == pytest.approx(0, abs=1e-9)


def test_travellers_who_differ_share_one_equilibrium():
    network = grid(5)
    one = demand_on(network, (0, 8, 2))
    both = [np.tile(values, 2) for values in (one.origins, one.destinations, one.demands)]
    demand = Demand(NODES, *both, {"income": np.repeat([1.0, 4.0], len(one.demands))})
    weights = {"time*income": -2.0, "toll": -0.3}
    flows = assign(network, demand, weights=weights, congested="time", gap=1e-9).links["flow"]
    time, toll = (network.link_attributes[name] for name in ("time", "toll"))
    again = 0
    for income in 1, 4:
        listed = Listed(network, one, 2 * income * time + 0.3 * toll)
        again += listed.flows(2 * income * congested(network, flows) + 0.3 * toll) @ listed.uses
    np.testing.assert_allclose(flows, again, atol=1e-5)

    model = assign(network, demand, weights=weights).model
    richer = replace(demand, columns={"income": 2 * demand.columns["income"]})
    found = ul.analyse.what_if(model, demand=demand, change="income * 2").places["flow_after"]
    np.testing.assert_allclose(found, model.flows(richer).links["flow"])


def test_a_demand_with_the_groups_column_gives_each_row_its_own_weights():
    """Of 100 at work, 10 take the slow road; of 300 at leisure, 120 do."""
    roads = ul.routes.Network.of([0, 0], [1, 1], {"slow": [0, 1]})
    seen = {"trip_id": range(4), "link_id": [0, 1, 0, 1], "n": [90, 10, 180, 120]}
    trips = ul.io.read_trips(
        seen | {"why": [1, 1, 2, 2]}, roads, frequency_weights="n", groups="why"
    )
    fit = ul.analyse.by_group(
        ul.routes.fit(trips, "slow", origin="node", destination="node"), "why"
    )
    rows = {"origin_node": [0, 0], "destination_node": [1, 1], "demand": [50, 10]}
    for more, slow in ({}, 60 * 130 / 400), ({"Why": [1.0, 2.0]}, 9), ({"why": [2, 2]}, 24):
        demand = ul.io.read_demand(rows | more, roads)
        assert assign(fit, demand).links["flow"][1] == pytest.approx(slow)
        moved = ul.analyse.what_if(fit, demand=demand, close=[1]).places
        assert moved["flow_before"][1] == pytest.approx(slow)
    for why, fault in ([1, 3], "no weights for why 3"), ([1, None], "why is blank in row 2"):
        with pytest.raises(ul.InputError, match=fault):
            assign(fit, ul.io.read_demand(rows | {"why": why}, roads))


@pytest.mark.parametrize("more", [{}, {"link_size": -0.3}, {"exits [nest]": -0.1}], ids=str)
def test_a_model_over_all_routes_is_loaded_by_its_own_sums_at_its_own_delays(more):
    network = random_network(2).with_attributes({"capacity": np.full(14, 6.0)})
    model = RouteModel.of(network, {"log(1 + length)": -2.0, "constant": -1.2} | more)
    demand = Demand(("link", "link"), np.arange(4), np.arange(4) + 5, np.full(4, 3.0))
    found = assign(model, demand, congested="length", gap=1e-7, select=7)
    slowed = model.changed(attributes={"length": congested(network, found.links["flow"], "length")})
    np.testing.assert_allclose(slowed.flows(demand).links["flow"], found.links["flow"], atol=1e-5)
    assert found.links["selected_flow"][7] == pytest.approx(found.links["flow"][7])
    drawn = slowed.sample(demand.origins, demand.destinations, 2000, seed=0)
    share = np.mean([7 in drawn[at] for at in range(len(drawn))])
    assert found.pairs["selected_demand"].sum() / 12 == pytest.approx(share, abs=0.02)


def test_a_new_road_can_slow_everybody():
    # Braess's paradox: 4,000 take 65 minutes by two routes, and 80 once a free link joins them.
    attributes = {"time": [1e-3, 45, 45, 1e-3], "b": [10, 0, 0, 10], "capacity": [1] * 4}
    network = Network.of("ssab", "abtt", attributes | {"power": [1] * 4})
    link = Network.of("a", "b", {"time": [0], "b": [0], "capacity": [1], "power": [1]}, links=[9])
    demand = Demand(NODES, np.array(["s"]), np.array(["t"]), np.array([4000.0]))
    model = RouteModel.of(network, {"time": -5.0})
    found = ul.analyse.what_if(model, demand=demand, add=link, congested="time", per="time")
    times = found.curve("total time")
    assert [times["before"][0], times["after"][0]] == pytest.approx([260_000, 320_000], rel=1e-4)
    assert found.change("welfare") == pytest.approx(-15 - np.log(2) / 5, abs=1e-2)
    np.testing.assert_allclose(found.places["flow_before"], [2000] * 4 + [0], atol=0.01)
    np.testing.assert_allclose(found.places["flow_after"], [4000, 0, 0, 4000, 4000], atol=0.01)


@pytest.mark.parametrize("centroids", [False, True])
def test_added_links_load_as_if_they_had_been_there(centroids):
    network = grid(6, centroids)
    new = {"link_id": [70, 71, 72], "from_node": [2, 11, 10], "to_node": [11, 6, 6]}
    new |= {"time": [0.1, 0.1, 0.0], "capacity": [9.0] * 3, "toll": [0.0] * 3}
    table = network.table()
    whole = ul.io.read_network({k: np.append(v, new.get(k, [0] * 3)) for k, v in table.items()})
    weights, demand = {"time": -3.0, "u_turn": -1.0}, demand_on(network)
    found = assign(network, demand, weights=weights, add=ul.io.read_network(new))
    np.testing.assert_allclose(
        found.links["flow"], assign(whole, demand, weights=weights).links["flow"]
    )
    assert found.links["flow"][-3:].min() > 1


def test_a_what_if_with_given_weights_is_the_difference_of_two_assignments():
    network = grid(7)
    model = RouteModel.of(network, {"time": -3.0, "toll": -0.1}).with_routes("efficient")
    demand, busy = demand_on(network), {"congested": "time", "gap": 1e-9}
    found = ul.analyse.what_if(model, demand=demand, close=0, scale={"toll": 20}, **busy)
    before = assign(model, demand, **busy)
    after = assign(network, demand, weights={"time": -3.0, "toll": -2.0}, close=0, **busy)
    change = after.compared_with(before).links["flow_change"]
    np.testing.assert_allclose(found.places["flow_change"], change, atol=1e-5)

    # A tie among routes is not broken by the small step of a derivative.
    listed, time = Listed(network, demand, 3 * network.link_attributes["time"]), "time"
    model = RouteModel.of(network, {time: -3.0}).with_routes("efficient")
    found = ul.analyse.elasticities(model, time, by_link=[1], demand=demand).places["elasticity"]
    costs = [3 * network.link_attributes[time] * (1 + by * np.eye(32)[1]) for by in (1e-6, -1e-6)]
    more, less = (listed.flows(each) @ listed.uses for each in costs)
    used = less > 1
    np.testing.assert_allclose(found[used], np.log(more[used] / less[used]) / 2e-6, atol=1e-5)


@pytest.fixture(scope="module")
def fit():
    network = random_network(3).with_attributes({"capacity": np.full(14, 60.0)})
    ends = np.random.default_rng(0).integers(14, size=(2, 300))
    kinds = [RouteModel.of(network, {"length": w, "constant": -1.2}) for w in (-0.5, -3)]
    drawn = [model.sample(*ends, seed=1) for model in kinds]
    trips = Trips.of(network, [each[at] for each in drawn for at in range(300)])
    trips = replace(trips, columns={"kind": np.repeat(["a", "b"], 300)})
    return ul.routes.fit(trips, ["length", "constant"])


@pytest.mark.filterwarnings("ignore:No route joins")
def test_the_interval_of_a_congested_what_if_is_the_delta_methods(fit):
    def change(weights):
        model, asked = replace(fit.model, weights=weights), {"congested": "length", "gap": 1e-11}
        after, before = (assign(model, fit.demand, close=shut, **asked) for shut in (8, ()))
        return after.links["flow"] - before.links["flow"]

    steps = 1e-4 * np.eye(2)
    slopes = np.array([change(fit.weights + by) - change(fit.weights - by) for by in steps]) / 2e-4
    errors = np.sqrt(np.einsum("ia,ij,ja->a", slopes, fit.covariance, slopes))
    found = ul.analyse.what_if(fit, close=8, congested="length").places
    np.testing.assert_allclose(found["flow_change"], change(fit.weights), atol=1e-4)
    reach = found["flow_high_95"] - found["flow_change"]
    np.testing.assert_allclose(reach, 1.96 * errors, rtol=0.02, atol=0.01)


def test_the_groups_of_a_population_crowd_each_other(fit):
    groups = ul.analyse.by_group(fit, "kind")
    demand = Demand(("link", "link"), np.arange(4), np.arange(4) + 5, np.full(4, 40.0))
    flows = assign(groups, demand, congested="length", gap=1e-9).links["flow"]
    slowed = fit.model.changed(attributes={"length": congested(fit.network, flows, "length")})
    members = groups.members(groups.parameters)
    each = [s.mean() * replace(slowed, weights=w).flows(demand).links["flow"] for w, s in members]
    np.testing.assert_allclose(flows, sum(each), atol=1e-5)
    found = ul.analyse.what_if(groups, demand=demand, close=8, congested="length")
    np.testing.assert_allclose(found.places["flow_before"], flows, atol=1e-4)


def _link(tail, head, label=99, **attributes):
    return Network.of([tail], [head], {k: [v] for k, v in attributes.items()}, links=[label])


@pytest.mark.parametrize(
    ("given", "said"),
    [
        ({"weights": {"time": 1.0}}, "Check the signs"),
        ({"weights": None}, "Give a network and weights"),
        ({"routes": "all"}, "diverges.*--routes efficient"),
        ({"routes": "some"}, "choose from"),
        ({"congested": "toll"}, "does not use toll"),
        ({"congested": "time", "capacity": "capacity * toll"}, "is 0 for link 0.*above 0"),
        ({"congested": "time", "gap": 0}, "gap is 0"),
        ({"congested": "time", "gap": 1e-9, "max_loadings": 3}, "still about"),
        ({"add": _link(0, 8, 3, time=1)}, "already has a link 3"),
        ({"add": _link(0, 88, time=1)}, "node 88, which is not in the network"),
        ({"add": _link(0, 8, tme=1)}, "time is blank.* 99"),
        ({"select": 77}, "no link 77"),
        ({"skims": "link_size"}, "cannot use link_size"),
        ({"attributes": {"capacity": {0: 9}}}, "does not use capacity"),
    ],
)
def test_a_fault_is_named(given, said):
    network = grid(0)
    with pytest.raises(ul.UlteriorError, match=said):
        assign(network, demand_on(network), **{"weights": {"time": -1.0}} | given)


def test_the_commands_take_given_weights(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    network = grid(8, centroids=True)
    demand, weights = demand_on(network), {"time": -2.0, "max(toll, 0)": -0.5}
    ul.io.write_table(network.table(), "links.csv")
    demand.to_csv("od.csv")
    (tmp_path / "new.csv").write_text("link_id,from_node,to_node,time,toll\nring,2,6,0.1,0\n")
    given = "--links", "links.csv", "--weights", "time=-2,max(toll, 0)=-0.5"
    files = ["--out", "f.csv", "--pairs-out", "p.csv", "--turns-out", "t.csv", "--save", "a.ul"]
    said = cli("routes", "assign", "od.csv", *given, "--congested", "time", *files, "--json").json
    expected = assign(network, demand, weights=weights, congested="time")
    written = np.genfromtxt("f.csv", delimiter=",", names=True)
    assert written.dtype.names == ("link_id", "flow", "congested_time", "flow_to_capacity")
    np.testing.assert_allclose(written["flow"], expected.links["flow"], atol=1e-6)
    assert (said["routes"], said["gap"] <= 1e-4) == ("efficient", True)
    assert (
        (tmp_path / "p.csv")
        .read_text()
        .startswith("origin,destination,demand,expected_utility,time")
    )
    assert "after" in ul.load("a.ul").facts()["Gap"]

    assert cli("routes", "model", *given, "--out", "m.ul").code == 0
    after = assign(network, demand, weights=weights, add=ul.io.read_network("new.csv"))
    flows = cli("routes", "flows", "m.ul", "od.csv", "--add", "new.csv", "--json").json["links"]
    np.testing.assert_allclose(flows["flow"], after.links["flow"])
    moved = cli("what-if", "m.ul", "--demand", "od.csv", "--add", "new.csv", "--json").json
    np.testing.assert_allclose(moved["places"]["flow_change"], flows["flow_change"], atol=1e-9)
    pair = ["m.ul", "--from-node", "9", "--to-node", "10"]
    assert cli("routes", "sample", *pair, "--count", 9, "--out", "trips.csv").code == 0
    assert cli("routes", "likely", *pair, "--json").json["rank"][0] == 1
    assert cli("routes", "score", "m.ul", "trips.csv", "--json").json["log_probability"] <= 0
    assert cli("ratios", "m.ul", "--per", "time", "--json").json["ratio"] == [0.25]
    assert "come with no trips" in cli("routes", "flows", "m.ul").err
    assert "--links and --weights" in cli("routes", "assign", "od.csv", *given[:2]).err


@pytest.mark.parametrize(
    "name", ["SiouxFalls", "Anaheim", "ChicagoSketch", "Winnipeg", "friedrichshain-center", "Lima"]
)
def test_published_networks_load_and_balance(real_data, name):
    files, minutes = (real_data / "gmns/Lima", real_data / "gmns/Lima/demand.csv"), "free_flow_time"
    if name == "Lima":
        minutes = "length / free_speed / 88"
    else:
        files = [real_data / "tntp" / f"{name}_{part}.tntp" for part in ("net", "trips")]
    demand = ul.io.read_demand(files[1], network := ul.io.read_network(files[0]))
    for weight in -0.1, -20:
        found = assign(network, demand, weights={minutes: weight})
        assert found.unserved == 0
        assert imbalance(network, demand, found.links["flow"]) < 1e-10 * demand.demands.sum()
        if network.centroids is not None:
            arrivals = found.links["flow"][network.centroids[network.heads]].sum()
            assert arrivals <= (1 + 1e-10) * (demand.demands.sum() - found.within_zones)
