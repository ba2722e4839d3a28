"""One-shot choices by many kinds of decider, added up in one pass, with a SIMD lane for each."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, islice, pairwise

import numpy as np

from ulterior.core.native.jit import kernel
from ulterior.core.native.simd import (
    WIDTH,
    aligned_zeros,
    exp,
    larger,
    load,
    log,
    padded,
    reduce_sum,
    splat,
    store,
)
from ulterior.core.threads import map_threads
from ulterior.core.types import Floats, Ints
from ulterior.estimate.outcomes import Amounts, Member
from ulterior.imitate.maxent.worlds import StepWorld

_WORK_IN_A_PART, _MOST_PARTS = 200_000, 16  # In options times members.


@dataclass(frozen=True, kw_only=True)
class LogitWorld(StepWorld):
    """A world whose rewards are linear in the features."""

    def added_up(self, members: Iterable[Member]) -> tuple[Amounts, list[float]]:
        first, features = list(islice(members := iter(members), WIDTH + 1)), self.features
        is_dense = features.by_pair and isinstance(features.matrix, np.ndarray)
        if len(first) <= WIDTH or not (is_dense and self._is_seen_whole) or self.span:
            return super().added_up(chain(first, members))
        states, _, chances, _ = self._sources
        sums = np.zeros(len(self.mdp.pairs)), np.zeros(len(states))
        values, everywhere = [], {}
        for at, (weights, share) in enumerate(chain(first, members)):
            if isinstance(share := self._shared(share), np.ndarray):  # A group has its own states.
                own = np.flatnonzero(share > 0)
                values.append(self._add([Member(weights, 1.0)], own, share[own], *sums)[0])
            else:
                everywhere[at] = Member(weights, share)
                values.append(0.0)
        found = np.array(values)
        if everywhere:
            found[[*everywhere]] = self._add([*everywhere.values()], states, chances, *sums)
        amounts = {"masses": sums[0], "value": found.sum(), "values": sums[1] / chances}
        return amounts, found.tolist()

    def _add(
        self, members: list[Member], states: Ints, chances: Floats, masses: Floats, values: Floats
    ) -> Floats:
        """Add to each pair's mass, and to each state's part of the value. Return each member's."""
        offsets, matrix = self.mdp.pairs.offsets, self._matrix
        lanes = aligned_zeros(self.n_weights + 1, padded(len(members)))
        lanes[:-1, : len(members)] = np.transpose([each.parameters for each in members])
        lanes[-1, : len(members)] = [each.share for each in members]
        work = len(matrix) * lanes.shape[1] * len(states) // len(values)
        cuts = np.linspace(0, len(states), min(work // _WORK_IN_A_PART + 1, _MOST_PARTS) + 1)

        def run(part: slice) -> Floats:
            odds, sums = aligned_zeros(2, WIDTH * self._most_options)
            own = aligned_zeros(lanes.shape[1])
            _add_up(
                offsets, matrix, states[part], chances[part], lanes, odds, sums, masses, values, own
            )
            return own[: len(members)]

        parts = [slice(*ends) for ends in pairwise(cuts.astype(int).tolist())]
        return np.asarray(np.sum(map_threads(run, parts), axis=0))

    @cached_property
    def _matrix(self) -> Floats:
        return np.ascontiguousarray(self.features.matrix)

    @cached_property
    def _most_options(self) -> int:
        return int(np.diff(self.mdp.pairs.offsets).max())


@kernel
def _add_up(
    offsets: Ints,
    features: Floats,
    states: Ints,
    chances: Floats,
    lanes: Floats,
    odds: Floats,
    sums: Floats,
    masses: Floats,
    values: Floats,
    member_values: Floats,
) -> None:
    """`lanes` has a column for each member: its weights, and then its share."""
    d, width = features.shape[1], lanes.shape[1]
    for at in range(len(states)):
        first, value = offsets[states[at]], splat(0.0)
        n_options = offsets[states[at] + 1] - first
        for lane in range(0, width, WIDTH):
            best, total = splat(-np.inf), splat(0.0)
            for option in range(n_options):
                reward = splat(0.0)
                for i in range(d):
                    reward += splat(features[first + option, i]) * load(lanes, i * width + lane)
                store(odds, option * WIDTH, reward)
                best = larger(best, reward)
            for option in range(n_options):
                own = exp(load(odds, option * WIDTH) - best)
                store(odds, option * WIDTH, own)
                total += own
            share = splat(chances[at]) * load(lanes, d * width + lane)
            logsum, scale = share * (best + log(total)), share / total
            store(member_values, lane, load(member_values, lane) + logsum)
            value += logsum
            for place in range(0, n_options * WIDTH, WIDTH):
                store(sums, place, load(sums, place) + scale * load(odds, place))
        values[states[at]] += reduce_sum(value)
        for option in range(n_options):
            masses[first + option] += reduce_sum(load(sums, option * WIDTH))
            store(sums, option * WIDTH, splat(0.0))
