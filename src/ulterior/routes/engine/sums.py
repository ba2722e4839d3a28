"""Sums over all the routes between pairs of states, and the expected flow on each arc."""

from functools import cached_property, partial
from typing import Any, Protocol

import numpy as np

from ulterior.core.arrays import sums_by
from ulterior.core.native.extended import EXTENDED, PLAIN, from_logs
from ulterior.core.threads import map_threads
from ulterior.core.types import Floats, Ints
from ulterior.routes.engine import elimination
from ulterior.routes.engine.elimination import DESTINATION, ORIGIN
from ulterior.routes.engine.graph import LOWEST_PLAIN_LOG, Factors, Graph, OutOfRangeError
from ulterior.routes.engine.tree import WORK_FOR_ENTRY
from ulterior.routes.engine.tree_solves import Climbs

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


class Method(Protocol):
    """A way to get from the factors to the totals of some distinct pairs."""

    @property
    def work(self) -> float:
        """Roughly how many multiplications `run` costs, with counts."""

    def run(self, factors: Factors, counts: Floats | None) -> tuple[Floats, Floats]:
        """Return log Z for each pair, and the arcs' flows if there are `counts`."""


class RouteSums:
    """log Z[o, d] for a fixed list of pairs, at any rewards, where Z sums exp(reward) over routes.

    Arcs that lie on no route from an origin to a destination are ignored, so a cycle among them
    cannot make a sum diverge. Methods raise `DivergenceError` if one does. An instance keeps its
    working memory between calls, so it serves one thread at a time.
    """

    def __init__(self, graph: Graph, origins: Ints, destinations: Ints) -> None:
        self.graph = graph
        keys = origins.astype(np.int64) * graph.n_states + destinations
        distinct, self._pair_of = np.unique(keys, return_inverse=True)
        ends = np.array(np.divmod(distinct, graph.n_states))
        self.useful = graph.arcs_between(*ends)
        methods: list[Method] = [Climbs(graph.plan, ends), Solves(graph, ends)]
        self._method = min(methods, key=lambda method: method.work)
        self._factors: Factors | None = None
        self._kind: np.dtype[Any] = PLAIN

    def log_totals(self, rewards: Floats) -> Floats:
        """Return log Z for each pair, which is −inf where there is no route."""
        return self._run(rewards, None)[0]

    def flows(self, rewards: Floats, counts: Floats) -> tuple[Floats, Floats]:
        """Return log Z, and the gradient of counts · log Z with respect to the arcs' rewards.

        That is the expected number of times that each arc is taken, when `counts` trips are made
        between the pairs.
        """
        return self._run(rewards, sums_by(self._pair_of, counts))

    def factors(self, rewards: Floats) -> Factors:
        """Return the factors at `rewards`, in a kind of number that can hold every pair's total."""
        self.log_totals(rewards)
        assert self._factors is not None
        return self._factors

    def _run(self, rewards: Floats, counts: Floats | None) -> tuple[Floats, Floats]:
        rewards = np.where(self.useful, rewards, -np.inf)
        try:
            logs, flows = self._run_in(self._kind, rewards, counts)
        except OutOfRangeError:
            logs, flows = self._run_in(EXTENDED, rewards, counts)
        # The next rewards are likely to be close to these.
        self._kind = PLAIN if np.abs(logs).max() < -LOWEST_PLAIN_LOG else EXTENDED
        return logs[self._pair_of], flows

    def _run_in(
        self, kind: np.dtype[Any], rewards: Floats, counts: Floats | None
    ) -> tuple[Floats, Floats]:
        factors, self._factors = self._factors, None  # Half-done work is never used again.
        if factors is None or factors.kind != kind:
            del factors
            factors = Factors(self.graph, kind)
        factors.update(rewards)
        logs, flows = self._method.run(factors, counts)
        if kind == PLAIN and not np.isfinite(flows).all():
            raise OutOfRangeError
        self._factors = factors
        return logs, flows
