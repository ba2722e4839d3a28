"""Solves the soft Bellman equation toward eight destinations at once, each with its own rewards.

    V(k) = μ_k log(Σ_a exp((r[k, a] + V(a)) / μ_k) + [k is the goal])

With every scale μ at 1 this is the recursive logit, and otherwise the nested one. It serves where
one elimination cannot: where the equation is not linear in exp V, or few journeys share rewards.

The method is Newton's, which here is soft policy iteration. From the values of the best routes, it
finds the choice probabilities P and each state's gain g, solves (I − P) Δ = g, and adds Δ to V.
The solve is by Gauss-Seidel sweeps outward from the goals, so that one sweep follows every route
that keeps getting nearer. The flows F = demand + Pᵀ F take the same sweeps inward.
"""

from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

from ulterior.core.native.jit import inner, kernel
from ulterior.core.native.simd import (
    WIDTH,
    aligned_zeros,
    exp,
    larger,
    load,
    log,
    reduce_max,
    splat,
    store,
)
from ulterior.core.types import Bools, Floats, Ints
from ulterior.routes.engine.graph import DivergenceError, Graph

_NO_ROUTE = -1e200  # Finite, so that two of them cancel; and so large that no reward moves it.
_PRECISION, _PRECISION_OF_SLOPES = 1e-13, 1e-9  # As shares of the largest value, demand or rate.
_MOST_SWEEPS = 5_000
_LEAST_COST = 1e-6


class _Arcs(NamedTuple):
    """The graph with its states in the order of a sweep. Two more follow: the end, and nowhere."""

    start: Ints
    heads: Ints
    numbers: Ints


def sweep_order(graph: Graph, useful: Bools, rewards: Floats, goals: Ints) -> Ints:
    """Return the states that lead to any of `goals`, nearest first. It suits like rewards too."""
    costs = np.where(useful, np.clip(-rewards, _LEAST_COST, 1 / _LEAST_COST), np.inf)
    apart = csgraph.dijkstra(graph.matrix(costs).T.tocsr(), indices=goals, min_only=True)
    return np.argsort(apart, kind="stable")[: np.isfinite(apart).sum()].astype(np.int32)


class Solution:
    """The values and choice probabilities toward `WIDTH` goals, which are its *columns*.

    Stopping is a choice like any other: after the graph's own arcs comes one from each column's
    goal to a last state, whose value is 0.

    Args:
        order: From `sweep_order`.
        rewards: Those of each arc, in each column. Those of stopping are filled in here.
        scales: Each state's μ.

    Raises:
        DivergenceError: If the values do not settle: they are infinite, or all but.
    """

    def __init__(
        self, graph: Graph, order: Ints, goals: Ints, rewards: Floats, scales: Floats
    ) -> None:
        n = len(order)
        self.rewards, self.scales, self._order = rewards, scales, order
        self.tails = np.append(graph.tails, goals)
        self.heads = np.append(graph.heads, np.full(WIDTH, graph.n_states))
        rewards[-WIDTH:] = np.where(np.eye(WIDTH), 0, -np.inf)
        self._place = np.full(graph.n_states + 1, n + 1, np.int32)
        self._place[order], self._place[-1] = np.arange(n), n
        self._arcs = _Arcs(*_reordered(graph.arc_start, self.heads, goals, order, self._place))
        self._values, gains, rises = aligned_zeros(3, n + 2, WIDTH)
        self._values[:n] = self._values[n + 1] = _NO_ROUTE
        self._chances = aligned_zeros(len(self._arcs.heads), WIDTH)
        if not _solve(
            self._arcs, rewards, scales[order], self._values, self._chances, gains, rises
        ):
            raise DivergenceError

    def values(self, states: Ints, columns: Ints | int) -> Floats:
        """Return V at these states, which is −inf where no route leads to the goal."""
        found = self._values[self._place[states], columns]
        return np.where(found > _NO_ROUTE / 2, found, -np.inf)

    def log_chances(self, arcs: Ints, columns: Ints | int) -> Floats:
        """Return log P = (r + V(head) − V(tail)) / μ for these arcs."""
        here, gain = self.values(self.tails[arcs], columns), self.values(self.heads[arcs], columns)
        gain += self.rewards[arcs, columns] - np.where(here > -np.inf, here, np.inf)
        return np.asarray(gain / self.scales[self.tails[arcs]])

    def flows(self, states: Ints, columns: Ints, demands: Floats) -> Floats:
        """Return the arcs' flows, by column: the derivatives of Σ demands × V in their rewards."""
        waiting, visits = aligned_zeros(2, *self._values.shape)
        np.add.at(waiting, (self._place[states], columns), demands)
        least, flows = _PRECISION * np.abs(demands).max(initial=0), np.zeros(self.rewards.shape)
        if not _spread(self._arcs, self._chances, least, waiting, visits, flows):
            raise DivergenceError
        return flows

    def slopes(self, rewards: Floats, log_scales: Floats | None, among: Ints | None) -> Floats:
        """Return how fast V changes, by state and column, when r and log μ change at these rates.

        That solves dV = P (dr + dV) + μ × entropy × d log μ. It may be sought just `among` the
        states that a demand reaches, for the others have no effect on it.
        """
        gains, slopes = aligned_zeros(2, *self._values.shape)
        n = len(self._order)
        _expect(self._arcs, self._chances, rewards, slopes, gains)
        if log_scales is not None:
            gains[:n] += log_scales[self._order, None] * self._bonuses
        places = np.arange(n) if among is None else np.unique(self._place[among])
        enough = _PRECISION_OF_SLOPES * np.abs(gains[places]).max(initial=0)
        if _settle(self._arcs, places.astype(np.uint32), self._chances, gains, slopes, enough) < 0:
            raise DivergenceError
        return np.asarray(slopes.take(self._place, axis=0))

    def by_log_scale(self, flows: Floats) -> Floats:
        """Return the derivatives in each state's log μ that go with these `flows`."""
        n, found = len(self._order), np.zeros(len(self._place) - 1)
        visits = (
            sparse.csr_array(
                (np.ones(len(self._arcs.heads)), self._arcs.numbers, self._arcs.start),
                (n, len(flows)),
            )
            @ flows
        )
        found[self._order] = np.einsum("ij,ij->i", visits, self._bonuses)
        return found

    @cached_property
    def _bonuses(self) -> Floats:
        """∂V/∂log μ, which is V less the mean of r + V(head)."""
        values, means = self._values[:-2], np.empty(self._values.shape)
        _expect(self._arcs, self._chances, self.rewards, self._values, means)
        return np.where(values > _NO_ROUTE / 2, values - means[:-2], 0)


@kernel
def _reordered(
    arc_start: Ints, heads: Ints, goals: Ints, order: Ints, place: Ints
) -> tuple[Ints, Ints, Ints]:
    start, count, last_goal = np.zeros(len(order) + 1, np.uint32), 0, 0
    onward, numbers = np.empty(len(heads), np.uint32), np.empty(len(heads), np.uint32)
    for goal in goals:
        last_goal = max(last_goal, place[goal])
    for at in range(len(order)):
        for arc in range(arc_start[order[at]], arc_start[order[at] + 1]):
            onward[count], numbers[count] = place[heads[arc]], arc
            count += place[heads[arc]] < len(order)
        for column in range(WIDTH if at <= last_goal else 0):
            if goals[column] == order[at]:
                onward[count], numbers[count] = len(order), arc_start[-1] + column
                count += 1
        start[at + 1] = count
    return start, onward[:count], numbers[:count]


@kernel
def _solve(
    arcs: _Arcs,
    rewards: Floats,
    scales: Floats,
    values: Floats,
    chances: Floats,
    gains: Floats,
    rises: Floats,
) -> bool:
    """Raise `values` to the solution, and leave its `chances`. Return whether they settled."""
    sweeps, states = 0, np.empty(len(scales), np.uint32)
    for state in range(len(states)):
        states[state] = state
    while _follow_best(arcs, rewards, values) > 1 and sweeps < _MOST_SWEEPS:
        sweeps += 1
    while sweeps < _MOST_SWEEPS:
        gain, size = _improve(arcs, rewards, scales, values, chances, gains, rises)
        if not gain > _PRECISION * size:
            return size < np.inf and gain < np.inf
        # Newton's step is itself wrong by about the square of the gain, so need not be finer.
        enough = max(0.02 * gain * min(gain, 1), _PRECISION * size / 4)
        taken = _settle(arcs, states, chances, gains, rises, enough)
        sweeps += taken if taken > 0 else _MOST_SWEEPS
        for at in range(0, values.size, WIDTH):
            store(values, at, load(values, at) + load(rises, at))
    return False


@inner
def _follow_best(arcs: _Arcs, rewards: Floats, values: Floats) -> float:
    """Sweep once with a maximum in place of the logsum. Return the largest rise."""
    change = splat(0.0)
    for state in range(len(arcs.start) - 1):
        best = splat(_NO_ROUTE)
        for arc in range(arcs.start[state], arcs.start[state + 1]):
            onward = load(values, arcs.heads[arc] * WIDTH)
            best = larger(load(rewards, arcs.numbers[arc] * WIDTH) + onward, best)
        change = larger(best - load(values, state * WIDTH), change)
        store(values, state * WIDTH, best)
    return float(reduce_max(change))


@inner
def _improve(
    arcs: _Arcs,
    rewards: Floats,
    scales: Floats,
    values: Floats,
    chances: Floats,
    gains: Floats,
    totals: Floats,
) -> tuple[float, float]:
    """Find the `chances` and `gains` at these values. Return the largest gain, and value.

    exp and log have loops of their own, as they are several times slower among short ones.
    """
    n_states, zero, one = len(arcs.start) - 1, splat(0.0), splat(1.0)
    for state in range(n_states):
        own, best = range(arcs.start[state], arcs.start[state + 1]), splat(_NO_ROUTE / 2)
        for arc in own:
            worth = load(rewards, arcs.numbers[arc] * WIDTH) + load(values, arcs.heads[arc] * WIDTH)
            store(chances, arc * WIDTH, worth)
            best = larger(worth, best)
        sharpness = splat(1 / scales[state])
        for arc in own:
            store(chances, arc * WIDTH, (load(chances, arc * WIDTH) - best) * sharpness)
        store(gains, state * WIDTH, best)
    for at in range(0, chances.size, WIDTH):
        store(chances, at, exp(load(chances, at)))
    for state in range(n_states):
        own, total = range(arcs.start[state], arcs.start[state + 1]), zero
        for arc in own:
            total += load(chances, arc * WIDTH)
        total = larger(total, one)  # It is less only where there is no route.
        store(totals, state * WIDTH, total)
        share = one / total
        for arc in own:
            store(chances, arc * WIDTH, load(chances, arc * WIDTH) * share)
    gain, size = zero, one
    for at in range(0, n_states * WIDTH, WIDTH):
        value = load(values, at)
        has_route = larger(one - value * splat(2 / _NO_ROUTE), zero)
        logsum = load(gains, at) + splat(scales[at // WIDTH]) * log(load(totals, at))
        rise = (logsum - value) * has_route
        store(gains, at, rise)
        gain = larger(larger(rise, zero - rise), gain)
        size = larger(larger(value, zero - value * has_route), size)
    return float(reduce_max(gain)), float(reduce_max(size))


@kernel
def _settle(
    arcs: _Arcs, states: Ints, chances: Floats, gains: Floats, rises: Floats, enough: float
) -> int:
    """Solve Δ = g + P Δ at some states, until it moves by `enough`. Return the sweeps, or −1."""
    zero = splat(0.0)
    for state in states:
        store(rises, state * WIDTH, zero)
    for sweep in range(_MOST_SWEEPS):
        change = zero
        for state in states:
            rise = load(gains, state * WIDTH)
            for arc in range(arcs.start[state], arcs.start[state + 1]):
                rise += load(chances, arc * WIDTH) * load(rises, arcs.heads[arc] * WIDTH)
            step = rise - load(rises, state * WIDTH)
            change = larger(larger(step, zero - step), change)
            store(rises, state * WIDTH, rise)
        if not reduce_max(change) > enough:
            return sweep + 1
    return -1


@kernel
def _spread(
    arcs: _Arcs, chances: Floats, least: float, waiting: Floats, visits: Floats, flows: Floats
) -> bool:
    """Move those `waiting` on, counting their `visits`, until no state holds more than `least`."""
    zero, n_states, sweeps, is_done = splat(0.0), len(arcs.start) - 1, 0, False
    while not is_done and sweeps < _MOST_SWEEPS:
        sweeps, is_done = sweeps + 1, True
        for state in range(n_states - 1, -1, -1):
            here = load(waiting, state * WIDTH)
            if reduce_max(larger(here, zero - here)) > least:
                is_done = False
                store(waiting, state * WIDTH, zero)
                store(visits, state * WIDTH, load(visits, state * WIDTH) + here)
                for arc in range(arcs.start[state], arcs.start[state + 1]):
                    at = arcs.heads[arc] * WIDTH
                    store(waiting, at, load(waiting, at) + here * load(chances, arc * WIDTH))
    for state in range(n_states):
        for arc in range(arcs.start[state], arcs.start[state + 1]):
            flow = load(visits, state * WIDTH) * load(chances, arc * WIDTH)
            store(flows, arcs.numbers[arc] * WIDTH, flow)
    return is_done


@kernel
def _expect(arcs: _Arcs, chances: Floats, rewards: Floats, values: Floats, means: Floats) -> None:
    """Find each state's mean of the reward, and the value that follows, over its choices."""
    for state in range(len(arcs.start) - 1):
        mean = splat(0.0)
        for arc in range(arcs.start[state], arcs.start[state + 1]):
            reward = larger(load(rewards, arcs.numbers[arc] * WIDTH), splat(_NO_ROUTE))
            onward = load(values, arcs.heads[arc] * WIDTH)
            mean += load(chances, arc * WIDTH) * (reward + onward)
        store(means, state * WIDTH, mean)
