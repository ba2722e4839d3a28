"""A bare directed graph of states and arcs, and its factors at given rewards."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse

from ulterior.core.arrays import offsets_of, reachable
from ulterior.core.native.extended import PLAIN, Numbers, from_logs, to_logs
from ulterior.core.progress import report
from ulterior.core.resources import require_memory
from ulterior.core.threads import map_threads
from ulterior.core.types import Bools, Floats, Ints
from ulterior.routes.engine import elimination
from ulterior.routes.engine.dense import SMALLEST_PIVOT
from ulterior.routes.engine.elimination import Layout
from ulterior.routes.engine.tree import WIDEST_BLOCK, Plan, plan_elimination

LOWEST_PLAIN_LOG = -620.0
"""Floats reach down to e^−708, so whatever underflows is negligible beside a total above this…"""
_LARGEST_PLAIN_FACTOR = 1e15
"""…unless something huge would have multiplied it."""


class OutOfRangeError(ArithmeticError):
    """Plain numbers cannot hold this sum, so it must be done again with wide ones."""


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
    def plan(self) -> Plan:
        report("Ordering the network", f"{self.n_states:,} states")
        return plan_elimination(self.n_states, self.tails, self.heads)

    def arcs_between(self, origins: Ints, destinations: Ints) -> Bools:
        """Return which arcs lie on a route from any of `origins` to any of `destinations`."""
        arcs = sparse.csr_array(
            (np.ones(len(self.heads)), self.heads, self.arc_start), (self.n_states, self.n_states)
        )
        reached, reaching = reachable(arcs, origins), reachable(arcs.T.tocsr(), destinations)
        return reached[self.tails] & reaching[self.heads]


class Factors:
    """The eliminated graph in one kind of number. Its memory serves one `update` after another.

    Attributes:
        weights: exp(reward) for each arc.
        values: Every block's factors; see `elimination.factors_of`.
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
        self._workspace = np.empty(self.plan.workspace, kind)

    @cached_property
    def derivatives(self) -> Numbers:
        """Where the derivatives of `values` are added up, until `arc_flows` takes them."""
        return np.zeros(len(self.values), self.kind)

    def update(self, rewards: Floats) -> None:
        """Eliminate the graph with these rewards on its arcs."""
        self.weights = from_logs(rewards, self.kind)

        def eliminate(blocks: Ints) -> None:
            tree = self.plan.tree
            scratch = elimination.scratch_for(tree, self.kind, WIDEST_BLOCK)
            pivot = elimination.eliminate(
                tree, blocks, self.weights, self.values, self._workspace, scratch
            )
            if self.kind == PLAIN and not np.isfinite(pivot):
                raise OutOfRangeError
            if not pivot > SMALLEST_PIVOT:
                raise DivergenceError
            made = self.values[tree.factor_start[blocks[0]] : tree.factor_start[blocks[-1] + 1]]
            if self.kind == PLAIN and not made.max() < _LARGEST_PLAIN_FACTOR:
                raise OutOfRangeError

        self._sweep(eliminate, self.plan.waves)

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
        elimination.climb(tree, self.values, side, layout, rows, scratch)
        elimination.descend(
            tree, self.values, 1 - side, layout, rows, scratch, rows, self.values[:0]
        )

    def arc_flows(self) -> Floats:
        """Turn `derivatives` into the derivative with respect to each arc's reward."""
        flows = np.empty(len(self.weights))
        arrays = self.weights, self.values, self.derivatives, self._workspace, flows
        self._sweep(
            lambda blocks: elimination.restore(self.plan.tree, blocks, *arrays),
            self.plan.waves[::-1],
        )
        return flows

    @staticmethod
    def _sweep(run: Callable[[Ints], None], waves: list[list[Ints]]) -> None:
        for wave in waves:
            map_threads(run, wave)
