"""The usual method: one sparse LU of I − M, then two full solves for each destination."""

import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import splu

from ulterior.core.threads import thread_count
from ulterior.core.types import Floats, Ints
from ulterior.routes.engine.graph import Graph

_COLUMNS_AT_ONCE = 4


class Answer(NamedTuple):
    """log Z for each pair, the arcs' flows, and the seconds spent on each stage."""

    log_totals: Floats
    flows: Floats
    factoring: float
    solving: float


def evaluate(
    graph: Graph, rewards: Floats, origins: Ints, destinations: Ints, plain: bool = False
) -> Answer:
    """Return the likelihood's sums and their gradient.

    The solves go several at a time, on all cores; or if `plain`, one by one, as is usual.
    """
    at_once, threads = (1, 1) if plain else (_COLUMNS_AT_ONCE, thread_count())
    started = time.perf_counter()
    n, weights = graph.n_states, np.exp(rewards)
    arcs = sparse.csc_array((weights, (graph.tails, graph.heads)), (n, n))
    factors = splu(
        sparse.eye_array(n, format="csc") - arcs,
        permc_spec="MMD_AT_PLUS_A",
        diag_pivot_thresh=0,
        options={"SymmetricMode": True},
    )
    factored = time.perf_counter()
    goals, goal_of = np.unique(destinations, return_inverse=True)
    log_totals = np.empty(len(origins))

    def solve(first: int) -> Floats:
        some = goals[first : first + at_once]
        trips = np.flatnonzero((goal_of >= first) & (goal_of < first + len(some)))
        places = origins[trips], goal_of[trips] - first
        sides = np.zeros((n, len(some)), order="F")
        sides[some, np.arange(len(some))] = 1
        totals = factors.solve(sides)
        log_totals[trips] = np.log(totals[places])
        sides.fill(0)
        np.add.at(sides, places, 1 / totals[places])
        visits = factors.solve(sides, trans="T")
        columns = zip(visits.T, totals.T, strict=True)
        return sum(before.take(graph.tails) * after.take(graph.heads) for before, after in columns)

    with ThreadPoolExecutor(threads) as pool:
        flows = weights * sum(pool.map(solve, range(0, len(goals), at_once)))
    return Answer(log_totals, flows, factored - started, time.perf_counter() - factored)
