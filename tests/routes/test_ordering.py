"""Nested dissection, judged by what SciPy's LU makes of its order."""

import networkx as nx
import numpy as np
import pytest
from scipy import sparse
from scipy.sparse.linalg import splu

from ulterior.routes.engine.ordering import dissect
from ulterior.routes.engine.tree import plan_elimination


def shuffled(graph):
    nodes = list(graph)
    order = [nodes[at] for at in np.random.default_rng(0).permutation(len(nodes))]
    return nx.to_scipy_sparse_array(graph, order, dtype=float)


def filled(graph, order=None):
    """Count the entries below the diagonal of the Cholesky factor, by default in our order."""
    order = order or np.argsort(dissect(graph))
    matrix = (sparse.diags_array(graph.sum(axis=0) + 1e-3) - graph)[order][:, order]
    factors = splu(matrix.tocsc(), "NATURAL", diag_pivot_thresh=0, options={"SymmetricMode": True})
    return factors.L.count_nonzero() - len(order)


AWKWARD = {
    "no arcs": lambda: nx.empty_graph(300),
    "clique": lambda: nx.complete_graph(200),
    "star": lambda: nx.star_graph(10_000),
    "wheel": lambda: nx.wheel_graph(10_000),
    "two ranks": lambda: nx.complete_bipartite_graph(3, 500),
    "islands": lambda: nx.disjoint_union_all(nx.path_graph(n) for n in range(1, 80)),
    "random": lambda: nx.gnm_random_graph(2_000, 3_000, seed=0),
    "hubs": lambda: nx.barabasi_albert_graph(10_000, 2, seed=0),
}


@pytest.mark.parametrize("name", AWKWARD)
def test_every_state_gets_one_place_and_the_same_each_time(name):
    graph = shuffled(AWKWARD[name]())
    rank = dissect(graph)
    np.testing.assert_array_equal(np.sort(rank), np.arange(graph.shape[0]))
    np.testing.assert_array_equal(dissect(graph), rank)


def test_a_star_fills_nothing():
    assert filled(shuffled(nx.star_graph(500))) == 500


def test_the_one_bridge_between_two_towns_comes_last():
    towns = nx.disjoint_union(nx.grid_2d_graph(20, 20), nx.grid_2d_graph(20, 20))
    towns.add_edges_from(("bridge", node) for node in (205, 210, 215, 605, 610, 615))
    assert dissect(nx.to_scipy_sparse_array(towns))[-1] == 800


@pytest.mark.parametrize("side", [40, 127])
def test_a_grid_fills_less_than_when_it_is_cut_along_its_middle_lines(side):
    def by_middle_lines(cells):
        cells = cells if len(cells) >= cells.shape[1] else cells.T
        if not cells.size:
            return []
        half = len(cells) // 2
        return [*by_middle_lines(cells[:half]), *by_middle_lines(cells[half + 1 :]), *cells[half]]

    grid = nx.grid_2d_graph(side, side)
    order = by_middle_lines(np.arange(side**2).reshape(side, side))
    assert filled(shuffled(grid)) < filled(nx.to_scipy_sparse_array(grid, dtype=float), order)


def test_a_long_road_makes_a_shallow_tree():
    # Eliminating it from one end fills nothing, but then a solve would pass through every state.
    plan = plan_elimination(20_000, *shuffled(nx.path_graph(20_000)).nonzero())
    assert plan.tree.depth.max() < 20_000 / 100
