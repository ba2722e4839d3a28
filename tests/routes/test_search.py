"""Best routes among many destinations, where landmarks aim the search, against plain searches."""

import heapq

import networkx as nx
import numpy as np
import pytest

from ulterior.routes import Ends, Network, RouteModel, generate_city


def _one_way_city(seed):
    city, rng = generate_city(9, kept=0.9, seed=seed), np.random.default_rng(seed)
    kept = rng.random(len(city.links)) < 0.85
    lengths = rng.uniform(0.5, 2, kept.sum())
    return Network.of(city.tails[kept], city.heads[kept], {"length": lengths})


def _cheapest(graph, origin, goal, count, first_arrival):
    """Return the costs of the cheapest walks, by growing every walk in order of its cost."""
    frontier, costs, visits = [(0.0, origin)], [], dict.fromkeys(graph, 0)
    while frontier and len(costs) < count:
        cost, node = heapq.heappop(frontier)
        visits[node] += 1
        costs += [cost] * bool(node == goal)
        if visits[node] <= count and not (first_arrival and node == goal):
            for _, ahead, length in graph.out_edges(node, "length"):
                heapq.heappush(frontier, (cost + length, ahead))
    return costs


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("count", [1, 4])
@pytest.mark.parametrize("first_arrival", [False, True])
@pytest.mark.parametrize("turns", [{}, {"u_turn": 0.0}])
def test_routes_to_many_goals_are_the_cheapest(seed, count, first_arrival, turns):
    network, graph = _one_way_city(seed), nx.DiGraph()
    table = network.table()
    edges = zip(table["from_node"], table["to_node"], table["length"], strict=True)
    graph.add_weighted_edges_from(edges, "length")
    pairs = np.random.default_rng(seed).choice(list(graph), (300, 2))
    pairs[:40, 1] = pairs[0, 1]  # A goal that is worth a whole tree.
    pairs = np.array([(a, b) for a, b in pairs if a != b and nx.has_path(graph, a, b)])
    model = RouteModel.of(network, {"length": -3.0} | turns, Ends("node", "node", first_arrival))
    routes = model.likely_routes(*pairs.T, count)
    found = np.add.reduceat(table["length"][routes.links], routes.start[:-1])
    expected = [cost for pair in pairs for cost in _cheapest(graph, *pair, count, first_arrival)]
    np.testing.assert_allclose(found, expected)
