"""A bare directed graph of states and arcs, and its factors at given rewards."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse

from ulterior.core.arrays import grouped, offsets_of, reachable
from ulterior.core.native.extended import PLAIN, Numbers, from_logs, to_logs
from ulterior.core.progress import report
from ulterior.core.resources import require_memory
from ulterior.core.threads import map_threads
from ulterior.core.types import Bools, Floats, Ints, Sparse
from ulterior.routes.engine import elimination, ordering
from ulterior.routes.engine.dense import SMALLEST_PIVOT
from ulterior.routes.engine.elimination import Layout
from ulterior.routes.engine.tree import WIDEST_SUPERNODE, Plan, plan_elimination

LOWEST_PLAIN_LOG = -620.0
"""Floats reach down to e^−708, so whatever underflows is negligible beside a total above this…"""
_LARGEST_PLAIN_FACTOR = 1e15
"""…unless something huge would have multiplied it."""


class OutOfRangeError(ArithmeticError):
    """Plain floats cannot hold this sum, so it must be done again with extended floats."""


class DivergenceError(ArithmeticError):
    """Going round some cycles again and again adds up to an infinite weight."""


@dataclass(frozen=True, eq=False)
class Graph:
    """Arc a leads from state `tails[a]` to `heads[a]`. Arcs may be parallel, and are by tail."""

    n_states: int
    tails: Ints
    heads: Ints

    @cached_property
    def arc_start(self) -> Ints:
        """Where the arcs that leave each state begin."""
        return offsets_of(np.bincount(self.tails, minlength=self.n_states))

    @cached_property
    def into(self) -> tuple[Ints, Ints]:
        """Where the arcs that enter each state begin, and the arcs in order of their heads."""
        return grouped(self.heads, self.n_states)

    @cached_property
    def plan(self) -> Plan:
        if self.n_states > WIDEST_SUPERNODE and not ordering.is_compiled():
            _compile_on_two_cores()
        report("Ordering the network", f"{self.n_states:,} states")
        return plan_elimination(self.n_states, self.tails, self.heads)

    def matrix(self, entries: Floats) -> Sparse:
        """Return the states × states matrix with an entry for each arc."""
        return sparse.csr_array((entries, self.heads, self.arc_start), (self.n_states,) * 2)

    def arcs_between(self, origins: Ints, destinations: Ints) -> Bools:
        """Return which arcs lie on a route from any of `origins` to any of `destinations`."""
        arcs = self.matrix(np.ones(len(self.heads)))
        reached, reaching = reachable(arcs, origins), reachable(arcs.T.tocsr(), destinations)
        return reached[self.tails] & reaching[self.heads]


class Factors:
    """The eliminated graph in one kind of number. Its memory serves one `update` after another.

    Attributes:
        weights: exp(reward) for each arc.
        values: Every supernode's factors; see `elimination.factors_of`.
        derivatives: Those of `values`, added up until `arc_flows` takes them.
    """

    def __init__(self, graph: Graph, kind: np.dtype[Any]) -> None:
        self.plan, self.kind = graph.plan, kind
        size = self.plan.tree.factor_start[-1]
        require_memory(
            kind.itemsize * (2 * size + self.plan.workspace),
            f"Summing the routes among {graph.n_states:,} states",
            "Use a smaller part of the network.",
        )
        self.weights: Numbers = np.empty(0, kind)
        self.values: Numbers = np.empty(size, kind)
        self.derivatives: Numbers = np.zeros(size, kind)  # Takes no memory until it is written.
        self._workspace = np.empty(self.plan.workspace, kind)

    def update(self, rewards: Floats) -> None:
        """Eliminate the graph with these rewards on its arcs."""
        self.weights = from_logs(rewards, self.kind)
        tree, arrays = self.plan.tree, (self.weights, self.values, self._workspace)

        def eliminate(part: Ints) -> None:
            scratch = elimination.scratch_for(tree, self.kind, WIDEST_SUPERNODE)
            pivot = elimination.eliminate(tree, part, *arrays, scratch)
            if self.kind == PLAIN and not np.isfinite(pivot):
                raise OutOfRangeError
            if not pivot > SMALLEST_PIVOT:
                raise DivergenceError
            made = self.values[tree.factor_start[part[0]] : tree.factor_start[part[-1] + 1]]
            if self.kind == PLAIN and not made.max() < _LARGEST_PLAIN_FACTOR:
                raise OutOfRangeError

        for parts in self.plan.levels:
            map_threads(eliminate, parts)

    def checked_logs(self, totals: Numbers) -> Floats:
        """Return the logarithms of totals that came from these factors, if they can be trusted."""
        logs = to_logs(totals)
        if self.kind == PLAIN and not np.abs(logs).max() < -LOWEST_PLAIN_LOG:
            raise OutOfRangeError
        return logs

    def solve(self, side: int, rows: Numbers) -> None:
        """Replace each row x, in the tree's order, by x Z from the origins' side, or by Z x."""
        tree, n = self.plan.tree, len(self.plan.tree.parent)
        every_row = np.full(n, 0), np.full(n, len(rows))
        layout = Layout(np.arange(n), *every_row, tree.state_start, tree.boundary)
        scratch = elimination.scratch_for(tree, self.kind, len(rows))
        factors, arrays = self.values, (layout, rows, scratch)
        elimination.forward_solve(tree, factors, side, *arrays)
        elimination.backward_solve(tree, factors, 1 - side, *arrays, rows, factors[:0])

    def arc_flows(self) -> Floats:
        """Turn `derivatives` into the derivative with respect to each arc's reward."""
        tree, flows = self.plan.tree, np.empty(len(self.weights))
        arrays = self.weights, self.values, self.derivatives, self._workspace, flows
        for parts in self.plan.levels[::-1]:
            map_threads(lambda part: elimination.eliminate_adjoint(tree, part, *arrays), parts)
        return flows


def _compile_on_two_cores() -> None:
    """On a first run, compile the elimination here while another process compiles the ordering."""
    from ulterior.core.cluster.processes import aside

    report("Compiling", "for the first run only")
    with aside(ordering.rehearse) as wait:
        loop = np.zeros(1, np.int32)
        factors = Factors(Graph(1, loop, loop), PLAIN)
        factors.update(np.full(1, -1.0))
        factors.solve(elimination.ORIGIN, np.ones((1, 1)))
        wait()
