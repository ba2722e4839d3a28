"""Finds the loop that makes a sum over routes diverge, and says what is wrong with it."""

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

from ulterior.core.text import listing, number
from ulterior.core.types import Floats, Ints
from ulterior.routes.engine.journeys import Journeys

_POWER_STEPS, _LARGEST_REWARD, _FREE = 200, 300.0, -1e-6

MEND_A_FREE_LOOP = (
    "If a node on it stands for a zone, mark it is_centroid in the nodes table, so that no route "
    "passes through it. Otherwise correct those links' attributes, or remove one of the links."
)


def divergence(journeys: Journeys, rewards: Floats) -> str:
    """Return why the sums diverge at these rewards of the arcs, and what would mend that.

    It never suggests a cost for every link. One that is just enough to make the sums converge
    leaves the loop nearly free, so that traffic goes round and round it.
    """
    loop, reward = worst_loop(journeys, rewards)
    if reward > _FREE:
        gain = f"earns {number(reward, 3)}" if reward > -_FREE else "costs nothing"
        signs = " Check the signs of the weights." * (reward > -_FREE)
        return f"The sum over routes diverges: going round {loop} {gain}.{signs} {MEND_A_FREE_LOOP}"
    return (
        "The sum over routes diverges: routes with loops multiply faster than their cost grows, "
        f"most of all around {loop}, which costs only {number(-reward, 3)}. Check that the weights "
        "suit the attributes' units, and that any zone's node is marked is_centroid in the nodes "
        "table; or fit the weights to trips on this network."
    )


def worst_loop(journeys: Journeys, rewards: Floats) -> tuple[str, float]:
    """Return the loop that is nearest to diverging, or furthest past it, and its reward."""
    arcs, network = _worst_cycle(journeys, rewards), journeys.network
    links = journeys.arc_links[arcs]
    loop = f"the loop of link{'s' * (len(links) > 1)} {_named(network.links.values[links])}"
    if network.nodes is not None and network.heads is not None:
        nodes = _named(network.nodes.values[network.heads[links]])
        loop += f" (through node{'s' * (len(links) > 1)} {nodes})"
    return loop, float(rewards[arcs].sum())


def _named(labels: np.ndarray) -> str:
    return listing(map(repr, labels.tolist()), 8)


def _worst_cycle(journeys: Journeys, rewards: Floats) -> Ints:
    """Return the arcs of the cycle that endless routes are drawn to.

    Power iteration finds the leading eigenvector of M, which is what grows without limit. The
    likeliest arc under it is then followed until a state repeats.
    """
    graph = journeys.graph
    live = np.flatnonzero(journeys.sums.useful & (rewards > -np.inf))

    def matrix(arcs: Ints) -> sparse.csr_array:
        weights = np.exp(np.clip(rewards[arcs], -_LARGEST_REWARD, _LARGEST_REWARD))
        places = graph.tails[arcs], graph.heads[arcs]
        return sparse.csr_array((weights, places), (graph.n_states, graph.n_states))

    part = csgraph.connected_components(matrix(live), connection="strong")[1]
    live = live[part[graph.tails[live]] == part[graph.heads[live]]]
    moves, worth = matrix(live), np.ones(graph.n_states)
    for _ in range(_POWER_STEPS):
        worth += moves @ worth
        worth /= worth.max()
    scores = np.full(len(rewards), -np.inf)
    scores[live] = rewards[live] + np.log(np.maximum(worth[graph.heads[live]], 1e-300))
    state, taken = graph.tails[live[worth[graph.tails[live]].argmax()]], dict[int, int]()
    while state not in taken:
        first, end = graph.arc_start[state : state + 2]
        taken[state] = first + scores[first:end].argmax()
        state = graph.heads[taken[state]]
    return np.array(list(taken.values())[list(taken).index(state) :])
