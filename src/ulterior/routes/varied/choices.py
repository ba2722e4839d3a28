"""The log-likelihood of trips as a sum over their choices, with its first and second derivatives.

In the nested model the values do not cancel along a route, so each choice counts for itself:

    L = log P(a | k) = (r[k, a] + V(a) − V(k)) / μ_k.

Let x = ∇log μ_k and ψ = ∇L. Differentiating Σ_a P = 1 twice gives a Bellman equation for ∇²V, whose
reward on an arc is μ (ψψᵀ − L xxᵀ). So the flows that give the gradient give the Hessian too.
"""

from collections.abc import Iterable

import numpy as np

from ulterior.core.arrays import segment_of, sums_by
from ulterior.core.native.simd import WIDTH
from ulterior.core.types import Floats, Ints
from ulterior.routes.engine.iteration import Solution
from ulterior.routes.engine.journeys import Journeys
from ulterior.routes.engine.walks import Walks


class Choices:
    """What some trips chose, each in its column of a solution. The last choice is to stop.

    Attributes:
        values: Each trip's reward less its log-probability.
        begun: Its log-probability but for stopping.
    """

    def __init__(self, solution: Solution, journeys: Journeys, columns: Ints, walks: Walks) -> None:
        n_trips, self._solution = len(columns), solution
        self._origins = journeys.starts, columns
        self._trip = np.append(segment_of(walks.start), np.arange(n_trips))
        self._arcs = np.append(walks.arcs, len(journeys.arc_links) + columns)
        self._columns = columns[self._trip]
        self._logs = solution.log_chances(self._arcs, self._columns)
        self.begun = sums_by(self._trip[:-n_trips], self._logs[:-n_trips], n_trips)
        with np.errstate(invalid="ignore"):  # A trip that the model forbids has no value.
            # A round trip is known to have left home, which adds a function of V to its value.
            given, self._factors = journeys.of_trips(first := solution.values(*self._origins))
            rewards = solution.rewards[self._arcs, self._columns]
            self.values = sums_by(self._trip, rewards - self._logs) + (given - first)

    def derivatives(self, counts: Floats, is_nested: bool) -> tuple[Floats, Floats | None]:
        """Return those of counts · `values`: in the arcs' rewards, and in each state's log μ."""
        solution, flows, each = self._solution, self._flows(counts), counts[self._trip]
        if not is_nested:
            return flows, None
        by_scale, tails = solution.by_log_scale(flows), solution.tails[self._arcs]
        np.add.at(by_scale, tails, each * self._logs)
        np.add.at(flows, (self._arcs, self._columns), each - each / solution.scales[tails])
        return flows, by_scale

    def bends(
        self, counts: Floats, rates: Iterable[Floats], nests: Floats | None
    ) -> tuple[Floats, Floats]:
        """Return minus the Hessian, and each trip's gradient, along some directions.

        Args:
            rates: How fast the rewards change along each.
            nests: How fast each state's log μ does, with a column for each; None if it never does.
        """
        solution, n_taken = self._solution, len(self._arcs)
        used = np.flatnonzero(flows := self._flows(counts))
        # The choices that were made come first, and then those that have any flow.
        arcs, columns = np.divmod(np.append(self._arcs * WIDTH + self._columns, used), WIDTH)
        tails, heads, entries = solution.tails[arcs], solution.heads[arcs], arcs * WIDTH + columns
        scales, here, there = (
            solution.scales[tails],
            tails * WIDTH + columns,
            heads * WIDTH + columns,
        )
        among = np.flatnonzero(np.bincount(tails[n_taken:])) if nests is None else None
        rows, firsts = [], []
        for at, rate in enumerate(rates):
            slopes = solution.slopes(rate, None if nests is None else nests[:, at], among)
            rows.append((rate.take(entries) + slopes.take(there) - slopes.take(here)) / scales)
            firsts.append(slopes[self._origins])
        psi, first, extra = np.array(rows), np.array(firsts), self._factors - 1
        masses, each = flows.take(used) * scales[n_taken:], counts[self._trip]
        matrix = -(first * counts * extra * self._factors) @ first.T
        if nests is not None:
            x, logs = nests[tails].T, solution.log_chances(arcs, columns)
            psi -= x * logs
            cross = (x[:, :n_taken] * each) @ psi[:, :n_taken].T
            matrix += cross + cross.T + (x * logs * np.append(each, -masses)) @ x.T
        matrix += (psi[:, n_taken:] * masses) @ psi[:, n_taken:].T
        return matrix, sums_by(self._trip, psi[:, :n_taken].T) - (first * extra).T

    def _flows(self, counts: Floats) -> Floats:
        """Return the flows of the signed demand that the V's in counts · `values` amount to."""
        solution, (origins, columns) = self._solution, self._origins
        tails, heads = solution.tails[self._arcs], solution.heads[self._arcs]
        steep = counts[self._trip] / solution.scales[tails]
        return solution.flows(
            np.concatenate([tails, heads, origins]),
            np.concatenate([self._columns, self._columns, columns]),
            np.concatenate([steep, -steep, counts * (self._factors - 1)]),
        )
