"""Travel over efficient routes alone; `dial` defines them, and has the sums."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any, Literal, TypeAlias

import numpy as np

from ulterior.core.arrays import members, segment_of
from ulterior.core.errors import InputError
from ulterior.core.resources import require_memory
from ulterior.core.text import counted
from ulterior.core.types import Bools, Floats, Ints
from ulterior.routes.attributes import LINK_SIZE
from ulterior.routes.engine.journeys import NONE, Journeys
from ulterior.routes.engine.walks import Walks
from ulterior.routes.features import RouteFeatures
from ulterior.routes.traffic.dial import EfficientSums
from ulterior.routes.travel import Loading, Part, Travel
from ulterior.routes.trips import Trips
from ulterior.routes.varied.travel import VariedTravel

Routes: TypeAlias = Literal["all", "efficient"]
ROUTES = "efficient", "all"


def fault_with_efficient(features: RouteFeatures) -> str | None:
    """Return why a model with these features must go by all routes, if it must."""
    if features.n_nests or LINK_SIZE in features.variables:
        return f"Nests and {LINK_SIZE} are defined over all routes"
    return "Offsets were fitted over all routes" if features.offsets else None


class EfficientTravel(Travel):
    """The journeys of some `plain` travel, over the routes that are efficient at given weights.

    Those routes stay the same at any other weights, and with any extra reward.
    """

    def __init__(self, plain: Travel, weights: Floats) -> None:
        super().__init__(plain.journeys, plain.design, plain.base)
        self.is_uniform, self.plain = plain.is_uniform, plain
        self._groups: list[Any] = [slice(None)]
        if isinstance(plain, VariedTravel):
            of = plain.segments.of
            self._groups = np.split(np.argsort(of, kind="stable"), np.bincount(of).cumsum()[:-1])
            kinds = (
                f"Finding efficient routes for {counted(len(self._groups), 'kind')} of traveller"
            )
            size = 60.0 * len(self._groups) * len(self.journeys.arc_links)
            require_memory(size, kinds, "Round their columns, or give --routes all.")
        self.choices = [
            _Choices(self.journeys, which, self._rewards(which, weights, 0.0))
            for which in self._groups
        ]

    def keep(self) -> None:
        """Remember the routes that are found, for a caller who will load them again."""
        for choices in self.choices:
            choices.sums.keep(1 / len(self.choices))

    def rewards(self, weights: Floats, extra: Floats | float = 0.0) -> Floats:
        return self.plain.rewards(weights, extra)

    def values(self, weights: Floats, extra: Floats | float = 0.0) -> Floats:
        values = np.empty(len(self.journeys.starts))
        for which, choices in zip(self._groups, self.choices, strict=True):
            values[which] = choices.flows(self._rewards(which, weights, extra), None)[0]
        return values

    def load(self, weights: Floats, counts: Floats, extra: Floats | float = 0.0) -> Loading:
        values, flows, totals = np.empty(len(counts)), np.zeros(self.design.shape[0]), 0 * weights
        for which, choices in zip(self._groups, self.choices, strict=True):
            values[which], own = choices.flows(self._rewards(which, weights, extra), counts[which])
            flows += own
            if isinstance(self.plain, VariedTravel):
                totals += self.plain.loading(which[:1], values, own[:, None]).totals
        return Loading(values, flows, flows @ self.plain.design if self.is_uniform else totals)

    def parts(self, weights: Floats) -> Iterator[Part]:
        values = self.values(weights)
        for which, choices in zip(self._groups, self.choices, strict=True):
            rewards = self._rewards(which, weights, 0.0)
            for own, is_efficient in choices.by_destination():
                offered = np.where(is_efficient, rewards, -np.inf)
                yield Part(own, self.journeys.only(own), offered, values[own])

    def follow(self, trips: Trips) -> Any:
        return self.plain.follow(trips)

    def forbids(self, trips: Trips) -> Bools:
        return self._strays(Walks.of(self.journeys, trips))

    def beginnings(self, weights: Floats, walks: Walks) -> Floats:
        """Return the log-probability that each journey begins with its walk."""
        logs, graph = np.full(len(walks.start) - 1, -np.inf), self.journeys.graph
        kept = ~self._strays(walks)
        last = np.append(graph.heads[walks.arcs], 0)[walks.start[1:] - 1]
        last = np.where(np.diff(walks.start), last, self.journeys.starts)
        taken, whole = walks.matrix(len(graph.heads)), self.values(weights)
        for which in self._groups:
            own, rewards = np.arange(len(logs))[which], self._rewards(which, weights, 0.0)
            if len(own := own[kept[own] & np.isfinite(whole[own])]):
                onward = self.journeys.only(own)
                onward.starts = last[own]
                to_go = _Choices(onward, slice(None), rewards).flows(rewards, None)[0]
                logs[own] = taken[own] @ rewards + to_go - whole[own]
        return logs

    def _strays(self, walks: Walks) -> Bools:
        strays = np.zeros(len(walks.start) - 1, np.bool_)
        for choices in self.choices:
            for own, is_efficient in choices.by_destination():
                start, steps = members(walks.start, own)
                strays[own[segment_of(start)[~is_efficient[walks.arcs[steps]]]]] = True
        return strays

    def _rewards(self, which: Any, weights: Floats, extra: Floats | float) -> Floats:
        if isinstance(self.plain, VariedTravel):
            return self.plain.shared_rewards(which[:1], weights, extra)
        return self.plain.rewards(weights, extra)


class _Choices:
    """The routes of some journeys that are efficient at these rewards of the arcs.

    An arc that earns something counts as free, so that no loop can have less than no cost.
    """

    def __init__(self, journeys: Journeys, which: Any, rewards: Floats) -> None:
        if np.sum(rewards > 0) > np.sum(rewards < 0):
            raise InputError(
                "Efficient routes are those that keep lowering the cost to go, but at these "
                "weights most links earn a reward. Check the signs: a cost has a negative weight."
            )
        self._journeys, self._which, self._costs = journeys, which, np.maximum(-rewards, 0)
        self._arcs, self.sums = self._sums(_stand_ins(journeys))

    def flows(self, rewards: Floats, counts: Floats | None) -> tuple[Floats, Floats]:
        """Return the values and flows. A stand-in's arcs carry the flow of all it stands for."""
        flows = np.zeros(len(rewards))
        values, flows[self._arcs] = self.sums.flows(rewards[self._arcs], counts)
        return values, flows

    def by_destination(self) -> Iterator[tuple[Ints, Bools]]:
        """Yield the journeys toward each destination, and which arcs they may take."""
        (arcs, sums), numbers = self._in_full, np.arange(len(self._journeys.starts))[self._which]
        for number, pairs in enumerate(np.split(sums.pairs, sums.pair_start[1:-1])):
            is_efficient = np.zeros(len(self._costs), np.bool_)
            is_efficient[arcs[sums.efficient(number)]] = True
            yield numbers[pairs], is_efficient

    @cached_property
    def _in_full(self) -> tuple[Ints, EfficientSums]:
        return self._sums(np.arange(self._journeys.graph.n_states))

    def _sums(self, stand_ins: Ints) -> tuple[Ints, EfficientSums]:
        """Return the open arcs that leave the stand-ins, and the sums on their graph."""
        journeys, graph = self._journeys, self._journeys.graph
        arcs = np.flatnonzero((stand_ins[graph.tails] == graph.tails) & np.isfinite(self._costs))
        kept, states = np.unique(stand_ins, return_inverse=True)
        states = states.astype(np.int32)
        ends = states[journeys.starts[self._which]], states[journeys.goals[self._which]]
        tails, heads = states[graph.tails[arcs]], states[graph.heads[arcs]]
        return arcs, EfficientSums(len(kept), tails, heads, self._costs[arcs], *ends)


def _stand_ins(journeys: Journeys) -> Ints:
    """Return, for each state, one with the same ways on and the same rewards.

    Where turns earn nothing, any link that may turn into every link at its node stands for all
    such links into that node. That leaves a third of the states.
    """
    network, states = journeys.network, np.arange(journeys.graph.n_states)
    by_link = (journeys.arc_turns != NONE).any()
    if not by_link or journeys.features.turns is not None or network.heads is None:
        return states
    tails, heads = network.link_ends("A node")
    n_exits = np.bincount(tails, minlength=len(network.labels("node")))
    is_free = np.bincount(network.turns[0], minlength=len(heads)) == n_exits[heads]
    is_free[network.turns[0, heads[network.turns[0]] != tails[network.turns[1]]]] = False
    if journeys.ends.destination == "link":
        is_free[journeys.goals] = False
    free, at_node = np.flatnonzero(is_free), np.zeros(len(n_exits), np.int64)
    at_node[heads[free]] = free
    states[free] = at_node[heads[free]]
    return states
