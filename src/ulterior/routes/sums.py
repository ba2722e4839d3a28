"""Sums over all the routes between pairs of states, and the expected flow on each arc."""

from typing import Any, Protocol

import numpy as np

from ulterior.core.arrays import sums_by
from ulterior.core.types import Floats, Ints
from ulterior.routes.arithmetic import PLAIN, WIDE
from ulterior.routes.climbs import Climbs
from ulterior.routes.graph import LOWEST_PLAIN_LOG, Factors, Graph, OutOfRangeError
from ulterior.routes.solves import Solves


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
            logs, flows = self._run_in(WIDE, rewards, counts)
        # The next rewards are likely to be close to these.
        self._kind = PLAIN if np.abs(logs).max() < -LOWEST_PLAIN_LOG else WIDE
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
