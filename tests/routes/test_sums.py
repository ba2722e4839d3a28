"""Values and flows against a dense inverse, soft value iteration and closed forms."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from routes.oracles import (
    EVERY_ENDS,
    WITH_TURNS,
    WITHOUT_TURNS,
    Dense,
    random_network,
    random_pairs,
)

import ulterior as ul
from ulterior.core.errors import TooLargeError, UnboundedError
from ulterior.core.native.extended import EXTENDED, PLAIN
from ulterior.routes import Ends, Network, RouteModel, Trips, generate_city
from ulterior.routes.engine import sums, tree
from ulterior.routes.engine.graph import Factors, Graph

seeds = st.integers(0, 10_000)


@pytest.mark.parametrize("ends", EVERY_ENDS, ids=str)
@given(seed=seeds, weights=st.sampled_from([WITH_TURNS, WITHOUT_TURNS]))
def test_values_and_flows_agree_with_a_dense_inverse(ends, seed, weights):
    network = random_network(seed)
    pairs, demands = random_pairs(network, ends, 7, seed), np.arange(7.0)
    found = RouteModel.of(network, weights, ends).flows(*pairs, demands)
    dense = [Dense(network, weights, ends, *pair) for pair in zip(*pairs, strict=True)]
    with np.errstate(divide="ignore", invalid="ignore"):
        values = np.log([journey.total for journey in dense])
        travels = np.array([not journey.empty for journey in dense])  # Not within one zone.
        flows = (demands * travels) @ np.nan_to_num([journey.flows for journey in dense])
    np.testing.assert_allclose(found.pairs["expected_utility"], values * travels, atol=1e-12)
    np.testing.assert_allclose(found.links["flow"], flows, atol=1e-11)


@pytest.mark.parametrize("seed", range(3))
def test_values_agree_with_soft_value_iteration(seed):
    # A state is a link and an action is the next link; one more of each ends the trip.
    network, goal = random_network(seed), 3
    n, arcs = len(network.links), Dense(network, WITH_TURNS, Ends(), 0, goal).arcs
    rewards = np.full((n + 1, n + 1), -np.inf)
    rewards[:n, :n][arcs > 0] = np.log(arcs[arcs > 0])
    rewards[[goal, n], n] = 0
    mdp = ul.MDP(np.tile(np.eye(n + 1), (n + 1, 1, 1)), rewards, horizon=400)
    found = RouteModel.of(network, WITH_TURNS).flows(np.arange(n), goal).pairs["expected_utility"]
    np.testing.assert_allclose(found, ul.soft_value_iteration(mdp).values[:n], atol=1e-9)


@given(seed=seeds, weights=st.sampled_from([WITH_TURNS, WITHOUT_TURNS]), first=st.booleans())
def test_flows_are_conserved_at_every_node(seed, weights, first):
    network, ends = random_network(seed, 12, 26), Ends("node", "node", first)
    (origins, goals), demands = random_pairs(network, ends, 20, seed), np.arange(20.0)
    flows = RouteModel.of(network, weights, ends).flows(origins, goals, demands).links["flow"]
    arriving = np.bincount(network.heads, flows, 12) + np.bincount(origins, demands, 12)
    leaving = np.bincount(network.tails, flows, 12) + np.bincount(goals, demands, 12)
    np.testing.assert_allclose(arriving, leaving, atol=1e-10)


def _street_graph():
    city = generate_city(14, kept=0.9, seed=0)
    return Graph(len(city.links), *city.turns.astype(np.int32))


def _graph_without_cuts():
    tails, heads = np.random.default_rng(0).integers(600, size=(2, 6000), dtype=np.int32)
    ring = np.arange(600, dtype=np.int32)
    tails, heads = np.append(tails, ring), np.append(heads, np.roll(ring, 1))
    return Graph(600, np.sort(tails), heads[np.argsort(tails, kind="stable")])


@pytest.mark.parametrize("kind", [PLAIN, EXTENDED], ids=["plain", "extended"])
@pytest.mark.parametrize("method", [sums.TreeSolves, sums.FullSolves])
@pytest.mark.parametrize("make", [_street_graph, _graph_without_cuts])
def test_each_method_and_number_on_many_supernodes_and_batches(make, method, kind, monkeypatch):
    monkeypatch.setattr(sums, "_NUMBERS_IN_A_BATCH", 20_000)
    monkeypatch.setattr(sums, "_NUMBERS_IN_A_SHEET", 1)
    monkeypatch.setattr(sums, "_FEWEST_IN_A_SHEET", 30)
    monkeypatch.setattr(sums, "_LEAST_SHARED_WORK", 1e4)
    monkeypatch.setattr(tree, "_LEAST_SHARED_WORK", 1e4)
    graph, generator = make(), np.random.default_rng(1)
    n, rewards = graph.n_states, -generator.uniform(2.3, 3.5, len(graph.tails))
    ends = np.array(np.divmod(generator.choice(n * n, 500, replace=False), n))
    counts = generator.uniform(0, 3, 500)
    runner = method(graph, ends)
    factors = Factors(graph, kind)
    for _ in range(2):  # The second run uses the memory of the first.
        factors.update(rewards)
        logs, flows = runner.run(factors, counts)

    arcs = np.zeros((n, n))
    np.add.at(arcs, (graph.tails, graph.heads), np.exp(rewards))
    inverse = np.linalg.inv(np.eye(n) - arcs)
    totals = inverse[ends[0], ends[1]]
    through = inverse[ends[0]].T * (counts / totals) @ inverse[:, ends[1]].T
    assert len(graph.plan.levels) > 1
    np.testing.assert_allclose(logs, np.log(totals), atol=1e-10)
    expected = through[graph.tails, graph.heads] * np.exp(rewards)
    np.testing.assert_allclose(flows, expected, rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize("steepness", [1, 300], ids=["plain", "extended"])
def test_a_matrix_of_pairs_gives_what_a_list_of_them_does(steepness, monkeypatch):
    graph, generator = _street_graph(), np.random.default_rng(2)
    rewards = -steepness * generator.uniform(2.3, 3.5, len(graph.tails))
    ends = [generator.choice(generator.choice(graph.n_states, n), 20_000) for n in (300, 200)]
    counts = generator.uniform(0, 3, 20_000)
    listed = sums.RouteSums(graph, *ends).flows(rewards, counts)
    monkeypatch.setattr(sums, "_FEWEST_IN_A_MATRIX", 1)
    as_matrix = sums.RouteSums(graph, *ends)
    assert isinstance(as_matrix._method, sums.MatrixSolves)
    for found, expected in zip(as_matrix.flows(rewards, counts), listed, strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-9, atol=1e-9)


def test_results_do_not_depend_on_the_number_of_threads(monkeypatch):
    model = RouteModel.of(generate_city(45, seed=0), {"length_km": -14.0, "u_turn": -2.0})
    pairs, results = random_pairs(model.network, Ends(), 2500, 0), []
    for count in "13":
        monkeypatch.setenv("ULTERIOR_THREADS", count)
        results.append((model.flows(*pairs).links["flow"], model.sample(*pairs, seed=0).links))
    for one, other in zip(*results, strict=True):
        np.testing.assert_array_equal(one, other)


def test_parallel_links_a_loop_and_a_trip_of_one_link_match_summing_routes():
    # in, then a or b in parallel, then any number of rounds of loop, then out.
    lengths = {"length": [1.0, 2.0, 3.0, 0.5, 1.0]}
    network = Network.of("sppqq", "pqqqt", lengths, links=["in", "a", "b", "loop", "out"])
    trips = Trips.of(
        network, [["in", "a", "out"], ["in", "b", "loop", "loop", "out"], ["a"], ["loop"]]
    )
    take_a, go_round = 1 / (1 + np.exp(-1)), np.exp(-0.5)
    leave = 1 - go_round
    expected = [take_a * leave, (1 - take_a) * go_round**2 * leave, 1, leave]
    found = RouteModel.of(network, {"length": -1}).log_probabilities(trips)
    np.testing.assert_allclose(np.exp(found), expected)


@pytest.mark.parametrize("reward", [-3.0, 3.0, -1000.0, 1000.0])
def test_a_corridor_of_5000_links_neither_underflows_nor_overflows(reward):
    # Each of 5,000 steps has a second link beside it, worth 1 less.
    steps = np.repeat(np.arange(5000), 2)
    network = Network.of(steps, steps + 1, {"slow": np.tile([0.0, 1.0], 5000)})
    model = RouteModel.of(network, {"constant": reward, "slow": -1}, Ends("node", "node"))
    found = model.log_probabilities(Trips.of(network, [range(0, 10_000, 2)]))
    np.testing.assert_allclose(found, -5000 * np.log1p(np.exp(-1)), rtol=1e-10)
    np.testing.assert_allclose(model.flows(0, 5000).links["flow"][::2], 1 / (1 + np.exp(-1)))
    assert np.mean(model.sample(0, 5000, seed=0).links % 2) == pytest.approx(0.269, abs=0.02)


@pytest.mark.parametrize("weight", [0.0, 0.1, 800.0])
def test_a_divergent_sum_is_an_error_and_never_a_negative_total(weight):
    model = RouteModel.of(Network.of([0, 1], [1, 0]), {"constant": weight})
    with pytest.raises(UnboundedError, match="diverges"):
        model.flows(0, 1)


def test_a_free_cycle_that_lies_on_no_route_does_no_harm():
    network = Network.of([0, 1, 1, 3, 4], [1, 2, 3, 4, 3], {"length": [1, 2, 1, 0, 0]})
    found = RouteModel.of(network, {"length": -1}).flows(0, 1)
    np.testing.assert_allclose(found.pairs["expected_utility"], -2)
    np.testing.assert_allclose(found.links["flow"], [1, 1, 0, 0, 0])


def test_a_network_too_large_to_eliminate_is_refused(monkeypatch):
    monkeypatch.setattr("ulterior.core.resources.free_memory", lambda: 1e7)
    network = Network.of(*np.random.default_rng(0).integers(6000, size=(2, 60_000)))
    with pytest.raises(TooLargeError, match="GB"):
        RouteModel.of(network, {"constant": -4}, Ends("node", "node")).flows(0, 1)
