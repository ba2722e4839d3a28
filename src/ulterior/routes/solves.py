"""Totals for pairs that share a few origins or destinations: a full solve for each of those."""

from functools import cached_property, partial

import numpy as np

from ulterior.core.threads import map_threads
from ulterior.core.types import Floats, Ints
from ulterior.routes import elimination
from ulterior.routes.arithmetic import from_logs
from ulterior.routes.elimination import DESTINATION, ORIGIN
from ulterior.routes.graph import Factors, Graph
from ulterior.routes.tree import WORK_FOR_ENTRY

_NUMBERS_IN_A_BATCH = 1_000_000
_FEWEST_ROWS, _MOST_ROWS = 4, 128
_BATCHES_AT_ONCE = 16


class Solves:
    """Finds whole columns of Z, for the destinations; or whole rows, if the origins are fewer.

    A solve is a climb through every block, and then a descent on the other side. One more solve,
    from the pairs' other ends, gives the flows without differentiating the elimination.
    """

    def __init__(self, graph: Graph, ends: Ints) -> None:
        self._graph, self._plan = graph, graph.plan
        ends = self._plan.rank[ends]
        distinct = [np.unique(states, return_inverse=True) for states in ends]
        n_origins, n_destinations = (len(states) for states, _ in distinct)
        self._side = ORIGIN if n_origins < n_destinations else DESTINATION
        (self._hubs, self._hub_of), self._others = distinct[self._side], ends[1 - self._side]
        rows = min(_NUMBERS_IN_A_BATCH // graph.n_states, -(-len(self._hubs) // 2))
        self._rows = int(np.clip(rows, _FEWEST_ROWS, _MOST_ROWS))

    @property
    def work(self) -> float:
        tree = self._plan.tree
        scattered = 2 * len(tree.boundary) + len(tree.arcs) + 2 * self._graph.n_states
        return len(self._hubs) * (3.0 * int(tree.factor_start[-1]) + scattered * WORK_FOR_ENTRY)

    def run(self, factors: Factors, counts: Floats | None) -> tuple[Floats, Floats]:
        logs = np.empty(len(self._others))
        flows = np.zeros(0 if counts is None else len(factors.weights))
        firsts = range(0, len(self._hubs), self._rows)
        run_batch = partial(self._run_batch, factors, counts, logs)
        for start in range(0, len(firsts), _BATCHES_AT_ONCE):
            flows += sum(map_threads(run_batch, firsts[start : start + _BATCHES_AT_ONCE]))
        return logs, flows

    def _run_batch(
        self, factors: Factors, counts: Floats | None, logs: Floats, first: int
    ) -> Floats:
        """Fill in the logs of the pairs at some hubs, and return their flows."""
        hubs = self._hubs[first : first + self._rows]
        pairs = np.flatnonzero((self._hub_of >= first) & (self._hub_of < first + len(hubs)))
        places = self._hub_of[pairs] - first, self._others[pairs]
        totals = np.zeros((len(hubs), self._graph.n_states), factors.kind)
        totals[np.arange(len(hubs)), hubs] = 1
        factors.solve(self._side, totals)
        logs[pairs] = found = factors.checked_logs(totals[places])
        if counts is None:
            return np.zeros(0)

        seeds = from_logs(np.where(np.isfinite(found), -found, -np.inf), factors.kind)
        with np.errstate(over="ignore"):
            seeds.real *= counts[pairs]
        visits = np.zeros(totals.shape, factors.kind)
        visits[places] = seeds
        factors.solve(1 - self._side, visits)
        before, after = (totals, visits) if self._side == ORIGIN else (visits, totals)
        flows = np.zeros(len(factors.weights))
        elimination.add_arc_flows(*self._arc_ends, factors.weights, before, after, flows)
        return flows

    @cached_property
    def _arc_ends(self) -> tuple[Ints, Ints]:
        rank = self._plan.rank.astype(np.uint32)
        return rank[self._graph.tails], rank[self._graph.heads]
