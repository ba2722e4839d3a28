"""Draws routes exactly, one arc at a time.

From state i toward destination d, the arc to j has probability M[i, j] Z[j, d] / Z[i, d]. A whole
column of Z would cost a pass over the network for each destination. Instead, a block's part of the
column is worked out when a route first comes near it, which needs only the block's ancestors.
"""

from typing import NamedTuple

import numpy as np

from ulterior.core.errors import UnboundedError
from ulterior.core.jit import inner, kernel
from ulterior.core.progress import report
from ulterior.core.threads import map_threads
from ulterior.core.types import Bools, Floats, Ints
from ulterior.routes.arithmetic import Numbers, as_float, over, times
from ulterior.routes.elimination import DESTINATION, ORIGIN, Layout, climb, descend
from ulterior.routes.journeys import Journeys
from ulterior.routes.tree import Tree

_STATES_IN_A_BATCH, _FEWEST_IN_A_BATCH, _MOST_IN_A_BATCH = 10_000_000, 100, 2_000
_LONGEST_ROUTE = 10_000_000


class _Arcs(NamedTuple):
    """The graph's arcs, and where its states stand in the tree."""

    start: Ints
    heads: Ints
    weights: Numbers
    rank: Ints
    block_of: Ints


def sample_routes(
    journeys: Journeys, rewards: Floats, which: Ints, generator: np.random.Generator
) -> list[Ints]:
    """Return the links of one random route for each journey in `which`."""
    graph, factors = journeys.graph, journeys.sums.factors(rewards)
    plan, layout = graph.plan, factors.whole_layout(1)
    arcs = _Arcs(graph.arc_start, graph.heads, factors.weights, plan.rank, plan.block_of)
    order = np.argsort(journeys.goals[which], kind="stable")
    size = np.clip(_STATES_IN_A_BATCH // graph.n_states, _FEWEST_IN_A_BATCH, _MOST_IN_A_BATCH)
    batches = np.split(order, range(size, len(order), size))
    generators = generator.spawn(len(batches))
    routes: list[Ints] = [order] * len(order)

    def draw(index: int) -> None:
        report("Sampling routes", fraction=index / len(batches))
        batch = which[batches[index]]
        ends = journeys.starts[batch].astype(np.int64), journeys.goals[batch].astype(np.int64)
        taken, stops = _walk(plan.tree, factors.values, layout, arcs, *ends, generators[index])
        if len(stops) < len(batch):
            raise UnboundedError(f"A route passed {_LONGEST_ROUTE:,} links: loops cost too little.")
        for place, journey, route in zip(
            batches[index], batch, np.split(taken, stops), strict=False
        ):
            routes[place] = _ended(journeys, journey, journeys.links_of(journey, route))

    map_threads(draw, range(len(batches)))
    return routes


def _ended(journeys: Journeys, journey: int, links: Ints) -> Ints:
    """Under first arrival, cut a route there: what follows is independent of what came before."""
    if not journeys.ends.first_arrival:
        return links
    places = links
    if journeys.ends.destination == "node":
        places = journeys.network.link_ends("A node destination")[1][links]
    return links[: np.argmax(places == journeys.destinations[journey]) + 1]


@kernel
def _walk(
    tree: Tree,
    factors: Numbers,
    layout: Layout,
    arcs: _Arcs,
    starts: Ints,
    goals: Ints,
    generator: np.random.Generator,
) -> tuple[Ints, Ints]:
    """Return the arcs of all the routes, and where each route stops."""
    totals = np.zeros((1, len(arcs.rank)), factors.dtype)  # Z[·, goal], in the blocks `known`.
    known = np.zeros(len(tree.parent), np.bool_)
    taken, stops = [0][:0], [0][:0]
    for trip, goal in enumerate(goals):
        if trip == 0 or goal != goals[trip - 1]:
            for block in np.flatnonzero(known):
                known[block] = False
                totals[0, tree.state_start[block] : tree.state_start[block + 1]] = 0
            totals[0, arcs.rank[goal]] = 1
            above_goal = _unknown_above(tree, known, arcs.block_of[arcs.rank[goal]])
            climb(tree, above_goal, factors, DESTINATION, layout, totals)
            descend(tree, above_goal, factors, ORIGIN, layout, totals, totals, factors[:0])
        state = starts[trip]
        for _ in range(_LONGEST_ROUTE):
            # Whatever chance the arcs leave over is that of stopping, which only the goal has.
            chance, chosen = generator.random(), -1
            for arc in range(arcs.start[state] - 1, arcs.start[state + 1]):
                here = arcs.rank[state if arc < arcs.start[state] else arcs.heads[arc]]
                if not known[arcs.block_of[here]]:
                    blocks = _unknown_above(tree, known, arcs.block_of[here])
                    descend(tree, blocks, factors, ORIGIN, layout, totals, totals, factors[:0])
                if arc >= arcs.start[state] and chance >= 0:
                    onward = times(arcs.weights[arc], totals[0, here])
                    share = as_float(over(onward, totals[0, arcs.rank[state]]))
                    chance -= share
                    chosen = arc if share > 0 else chosen
            if state == goal and chance >= 0:
                stops.append(len(taken))
                break
            taken.append(chosen)
            state = arcs.heads[chosen]
        else:
            break
    return np.array(taken), np.array(stops)


@inner
def _unknown_above(tree: Tree, known: Bools, block: int) -> Ints:
    """Return a block and its ancestors as far as the first that is known, and mark them known."""
    blocks = []
    while block >= 0 and not known[block]:
        known[block] = True
        blocks.append(block)
        block = tree.parent[block]
    return np.array(blocks)
