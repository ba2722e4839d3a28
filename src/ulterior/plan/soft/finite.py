"""The soft sweeps over a finite horizon, in memory that grows only as its square root."""

import math
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np

from ulterior.core import progress
from ulterior.core.arrays import groups_of, unsigned
from ulterior.core.native.simd import WIDTH, aligned_zeros
from ulterior.core.resources import free_memory, require_memory
from ulterior.core.types import Floats, Ints
from ulterior.model.features import Features
from ulterior.model.mdp import MDP
from ulterior.plan.soft import kernels
from ulterior.plan.soft.kernels import Cells
from ulterior.plan.soft.layout import Layout
from ulterior.plan.soft.sweeps import Likelihood, Precision, Sweeps, Weighting

SEGMENT_BYTES = 2e8
_MOST_BYTES_WHOLE = 2e9
_NUMBERS_IN_CACHE = 1 << 15


class FiniteSweeps(Sweeps):
    """Holds one segment of steps at a time, and recomputes another from a checkpoint at its end.

    Usually one segment covers the whole horizon, and nothing is recomputed. A kernel reads one set
    of arrays, so where they vary with the step it is called for each run of steps that are alike.
    """

    def __init__(self, mdp: MDP, horizon: int, layout: Layout | None = None) -> None:
        super().__init__(mdp)
        self._layout = layout or Layout(mdp)
        width, n_slots = self._layout.width, self._layout.n_slots
        step_bytes, length = 8.0 * (n_slots + 3 * width), horizon
        whole = horizon * step_bytes
        if whole > SEGMENT_BYTES and whole > min(_MOST_BYTES_WHOLE, free_memory() / 2):
            length = max(int(SEGMENT_BYTES / step_bytes), math.isqrt(horizon // 3), 1)
        n_segments = -(-horizon // length)
        require_memory(
            length * step_bytes + 16.0 * n_segments * width + 30.0 * mdp.pair_transitions.nnz,
            f"A horizon of {horizon:,} over {mdp.n_states:,} states",
            "Use a shorter horizon, or a discount with none.",
        )
        self._segments = [
            range(k * length, min((k + 1) * length, horizon)) for k in range(n_segments)
        ]
        self._values = aligned_zeros(length + 1, width)
        self._policy = aligned_zeros(length, n_slots)
        self._masses, self._visits = aligned_zeros(length + 1, width), np.zeros((length, width))
        self._flows, self._total_flows = aligned_zeros(2, n_slots), aligned_zeros(n_slots)
        self._values_after = np.zeros((n_segments, width))
        self._values_after[-1, : mdp.n_states] = mdp.values_at_end
        self._masses_before = np.zeros((n_segments, width))
        self._held = self._held_masses = -1
        self._sources: Cells | None = None
        self._new_moves, self._new_offers = _changes(mdp.layers), _changes(mdp.offered)

    def shortened(self, horizon: int) -> "FiniteSweeps":
        return FiniteSweeps(self.mdp.replace(horizon=horizon), horizon, self._layout)

    def _solve(self, pair_rewards: Floats, keys: Ints, precision: Precision) -> Floats | None:
        self._pair_rewards, self._by_step = pair_rewards, pair_rewards.ndim == 2
        self._rewards = self._layout.to_slots(np.atleast_2d(pair_rewards)[0], -np.inf)
        self._held, self._sources = -1, None
        found = np.empty(len(keys))
        for index in self._visiting("Soft values", backward=True):
            if index:  # Its policy would not be held for long enough to be of use.
                self._back_up(index, np.empty((len(self._segments[index]), 0)))
                self._values_after[index - 1] = self._values[0]
            else:
                self._policy_in(0)
            within, steps, states = self._locate(keys, index)
            found[within] = self._values[steps, states]
        return found if np.isfinite(self._values[0]).all() else None

    def policy_at(self, step: int, pairs: slice = slice(None)) -> Floats:
        index, offset = divmod(step, len(self._policy))
        return np.asarray(self._policy_in(index)[offset, self._layout.slots[pairs]])

    def policy_of(self, steps: Ints, pairs: Ints) -> Floats:
        slots, found = self._layout.slots[pairs], np.empty(len(pairs))
        if len(self._segments) == 1:
            return np.asarray(
                self._policy_in(0).take(steps * np.int64(self._layout.n_slots) + slots)
            )
        for index, rows in groups_of(steps // len(self._policy)):
            found[rows] = self._policy_in(index)[
                steps[rows] - self._segments[index].start, slots[rows]
            ]
        return found

    def values_ahead(self) -> Floats:
        self._policy_in(0)
        return np.array(self._values[1, : self.mdp.n_states])

    def flows(self, sources: Cells, discounted: bool = True) -> Floats:
        if self._by_step:
            return self.flows_by_step(sources, discounted)
        self._total_flows.fill(0)
        for _ in self._pushing(sources, self.mdp.discount if discounted else 1.0):
            pass
        return np.asarray(self._total_flows[self._layout.slots])

    def flows_by_step(self, sources: Cells, discounted: bool = True) -> Floats:
        slots, states = self._layout.slots, self.mdp.pairs.states.astype(np.intp)
        flows = self._room_by_step()
        pushed = self._pushing(sources, self.mdp.discount if discounted else 1.0)
        for (policy, masses), segment in zip(pushed, self._segments, strict=True):
            own = np.take(policy, slots, 1, flows[segment.start : segment.stop], "clip")
            for first in range(0, len(own), block := _NUMBERS_IN_CACHE // len(slots) + 1):
                own[first : first + block] *= masses[first : first + block].take(states, 1)
        return flows

    def _room_by_step(self) -> Floats:
        shape = self._segments[-1].stop, len(self.mdp.pairs)
        job = f"A number for each of {shape[1]:,} pairs at each of {shape[0]:,} steps"
        require_memory(8.0 * math.prod(shape), job, "Use a shorter horizon, or fewer states.")
        return np.empty(shape)

    def likelihood(self, choices: Cells) -> Likelihood:
        layout, mdp, pairs = self._layout, self.mdp, self.mdp.pairs
        self._flows.fill(0)
        self._total_flows.fill(0)
        self._sources, self._held_masses = None, -1
        by_layer = [aligned_zeros(len(layer.entries)) for layer in layout.arrivals]
        by_step = self._room_by_step() if self._by_step else None
        work = kernels.Surplus(
            choices,
            pairs.offsets,
            unsigned(pairs.states),
            unsigned(layout.slots),
            self._masses[0],
            self._flows,
            self._total_flows,
            by_layer[0],
            np.zeros((len(layout.groups.parts), 2 * WIDTH)),
        )
        for index in self._visiting("Flows", backward=False):
            policy, start = self._policy_in(index), self._segments[index].start
            for steps, layer in self._arriving(index, singly=self._by_step):
                moves = layout.groups, layout.arrivals[layer], mdp.discount
                rest = start, self._values, policy, work._replace(gradients=by_layer[layer])
                layout.sweep(kernels.surplus, steps, *moves, *rest, reverse=False)
                if by_step is not None:
                    time = start + steps.start
                    by_step[time] = -self._flows[time % 2].take(layout.slots)
        gradients = np.empty(mdp.pair_transitions.nnz + 1)
        for numbers, found in zip(layout.entry_numbers("arrivals"), by_layer, strict=True):
            gradients[numbers] = found
        if mdp.final_values is not None:  # The kernel stops before the last moves arrive.
            matrix = mdp.transitions_at(last := self._segments[-1][-1])
            flows = np.repeat(self._flows[last % 2].take(layout.slots), np.diff(matrix.indptr))
            first = 1 + mdp.pair_transitions.indptr[mdp.layer_at(last) * len(pairs)]
            gradients[first : first + matrix.nnz] += flows * mdp.final_values[matrix.indices]
        by_reward = -self._total_flows[layout.slots] if by_step is None else by_step
        return Likelihood(float(work.logs.sum()), by_reward, -mdp.discount * gradients[1:])

    def _pushing(self, sources: Cells, discount: float) -> Iterator[tuple[Floats, Floats]]:
        """Push the sources through every segment in turn, and yield its policy and its masses."""
        for index in self._visiting("Flows", backward=False):
            masses = self._push(index, sources, discount)
            if index + 1 < len(self._segments):
                self._masses_before[index + 1] = masses[-1]
            yield self._policy_in(index), masses[:-1]
        self._sources = sources if discount == self.mdp.discount else None

    def _sweep_derivative(
        self, features: Features, work: kernels.Tangents, cells: Cells, by: Weighting
    ) -> None:
        fixed_parts = {at: features.matrix[:, [at]] @ np.ones(1) for at in features.by_step}

        def carry(index: int, policy: Floats, weights: Floats) -> None:
            start = self._segments[index].start
            for steps in self._runs(index, self._new_moves, singly=bool(features.by_step))[::-1]:
                for at, added in features.by_step.items():
                    np.add(fixed_parts[at], added[start + steps.start], out=work.features[:, at])
                self._derivative(start, policy, weights, work, steps)

        if by != "cells" and self._sources is not cells:
            for _ in self._pushing(cells, self.mdp.discount):
                pass
        for index in self._visiting("Curvature", backward=True):
            policy = self._policy_in(index)
            if by == "cells":
                within, steps, states = self._locate(cells.keys, index)
                self._visits[steps, states] = cells.values[within]
                carry(index, policy, self._visits)
                self._visits[steps, states] = 0
                continue
            if self._held_masses != index:
                self._push(index, cells, self.mdp.discount)
            if by == "positive masses":
                np.maximum(self._masses, 0, out=self._masses)
                self._held_masses = -1
            carry(index, policy, self._masses)

    def _policy_in(self, index: int) -> Floats:
        """Return a segment's policy, computing it and its values if they are not the ones held."""
        policy = self._policy[: len(self._segments[index])]
        if self._held != index:
            self._held = -1  # Stays so if the sweep is interrupted.
            self._back_up(index, policy)
            self._held = index
        return policy

    def _back_up(self, index: int, policy: Floats) -> None:
        self._values[len(policy)] = self._values_after[index]
        start, changes = self._segments[index].start, self._new_moves + self._new_offers
        for steps in self._runs(index, changes, singly=self._by_step)[::-1]:
            rewards = self._rewards_at(start + steps.start)
            self._backward(rewards, self._values, policy, steps, start)

    def _push(self, index: int, sources: Cells, discount: float) -> Floats:
        """Return a segment's masses, followed by those that arrive just after it."""
        policy, layout = self._policy_in(index), self._layout
        self._masses[0] = self._masses_before[index]
        for steps, layer in self._arriving(index, beyond=1):
            layout.sweep(
                kernels.forward,
                steps,
                layout.groups,
                layout.arrivals[layer],
                discount,
                self._segments[index].start,
                self.mdp.n_states,
                sources,
                policy,
                self._masses,
                self._flows,
                self._total_flows,
                reverse=False,
            )
        self._held_masses = index
        return self._masses[: len(policy) + 1]

    def _rewards_at(self, time: int) -> Floats:
        if self._by_step or self.mdp.offered is not None:
            rewards = self._pair_rewards[time] if self._by_step else self._pair_rewards
            self._rewards[self._layout.slots] = self.mdp.ruling_out(rewards, time)
        return self._rewards

    def _runs(
        self, index: int, changes: list[int], *, singly: bool = False, beyond: int = 0
    ) -> list[range]:
        """Return a segment's steps and some `beyond`, split at the times of `changes`."""
        segment = self._segments[index]
        length = len(segment) + beyond
        if not (singly or changes):
            return [range(length)]
        cuts = range(length) if singly else {time - segment.start for time in changes}
        inner = sorted(cut for cut in cuts if 0 < cut < length)
        return [range(*ends) for ends in pairwise([0, *inner, length])]

    def _arriving(self, index: int, **options: Any) -> Iterator[tuple[range, int]]:
        """Yield runs of a segment's steps, each with the layer of the moves that lead into them."""
        start = self._segments[index].start
        for steps in self._runs(index, [time + 1 for time in self._new_moves], **options):
            yield steps, self.mdp.layer_at(max(start + steps.start - 1, 0))

    def _locate(self, keys: Ints, index: int) -> tuple[slice, Ints, Ints]:
        """Return which of the sorted `keys` fall in a segment, and their steps in it and states."""
        segment, n_states = self._segments[index], self.mdp.n_states
        within = slice(*np.searchsorted(keys, [segment.start * n_states, segment.stop * n_states]))
        times = keys[within] // n_states
        return within, times - segment.start, keys[within] - times * n_states

    def _visiting(self, task: str, backward: bool) -> Iterator[int]:
        count = len(self._segments)
        for done in range(count):
            if count > 1:
                progress.report(task, fraction=done / count)
            yield count - 1 - done if backward else done


def _changes(by_step: Any) -> list[int]:
    """Return the times at which an array differs from what it was a step before."""
    if by_step is None:
        return []
    return [1 + at for at, both in enumerate(pairwise(by_step)) if not np.array_equal(*both)]
