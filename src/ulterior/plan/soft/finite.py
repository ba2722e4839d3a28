"""The soft sweeps over a finite horizon, in memory that grows only as its square root."""

import math
from collections.abc import Iterator

import numpy as np

from ulterior.core import progress
from ulterior.core.arrays import groups_of, unsigned
from ulterior.core.native.simd import WIDTH, aligned_zeros
from ulterior.core.resources import free_memory, require_memory
from ulterior.core.types import Floats, Ints
from ulterior.model.mdp import MDP
from ulterior.plan.soft import kernels
from ulterior.plan.soft.kernels import Cells
from ulterior.plan.soft.sweeps import Likelihood, Precision, Sweeps, Weighting

SEGMENT_BYTES = 2e8
_MOST_BYTES_WHOLE = 2e9


class FiniteSweeps(Sweeps):
    """Holds one segment of steps at a time, and recomputes another from a checkpoint at its end.

    Usually one segment covers the whole horizon, and nothing is recomputed.
    """

    def __init__(self, mdp: MDP, horizon: int) -> None:
        super().__init__(mdp)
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
        self._masses_before = np.zeros((n_segments, width))
        self._held = self._held_masses = -1
        self._sources: Cells | None = None

    def _solve(self, pair_rewards: Floats, keys: Ints, precision: Precision) -> Floats | None:
        self._rewards = self._layout.to_slots(pair_rewards, -np.inf)
        self._held, self._sources = -1, None
        found = np.empty(len(keys))
        for index in self._visiting("Soft values", backward=True):
            self._policy_in(index)
            if index:
                self._values_after[index - 1] = self._values[0]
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
        self._total_flows.fill(0)
        for _ in self._pushing(sources, self.mdp.discount if discounted else 1.0):
            pass
        return np.asarray(self._total_flows[self._layout.slots])

    def flows_by_step(self, sources: Cells) -> Floats:
        slots, states = self._layout.slots, self.mdp.pairs.states
        segments = [
            policy[:, slots] * masses[:, states]
            for policy, masses in self._pushing(sources, self.mdp.discount)
        ]
        return np.concatenate(segments)

    def likelihood(self, choices: Cells) -> Likelihood:
        layout, pairs, discount = self._layout, self.mdp.pairs, self.mdp.discount
        self._flows.fill(0)
        self._total_flows.fill(0)
        self._sources, self._held_masses = None, -1
        work = kernels.Surplus(
            choices,
            pairs.offsets,
            unsigned(pairs.states),
            unsigned(layout.slots),
            self._masses[0],
            self._flows,
            self._total_flows,
            aligned_zeros(len(layout.arrivals.entries)),
            np.zeros((len(layout.groups.parts), 2 * WIDTH)),
        )
        for index in self._visiting("Flows", backward=False):
            policy, start = self._policy_in(index), self._segments[index].start
            arguments = layout.groups, layout.arrivals, discount, start, self._values, policy, work
            layout.sweep(kernels.surplus, len(policy), *arguments, reverse=False)
        gradients = np.empty(self.mdp.pair_transitions.nnz + 1)
        gradients[layout.entry_numbers("arrivals")] = work.gradients
        return Likelihood(
            float(work.logs.sum()), -self._total_flows[layout.slots], -discount * gradients[1:]
        )

    def _pushing(self, sources: Cells, discount: float) -> Iterator[tuple[Floats, Floats]]:
        """Push the sources through every segment in turn, and yield its policy and its masses."""
        for index in self._visiting("Flows", backward=False):
            masses = self._push(index, sources, discount)
            if index + 1 < len(self._segments):
                self._masses_before[index + 1] = masses[-1]
            yield self._policy_in(index), masses[:-1]
        self._sources = sources if discount == self.mdp.discount else None

    def _sweep_derivative(self, work: kernels.Tangents, cells: Cells, by: Weighting) -> None:
        if by != "cells" and self._sources is not cells:
            self.flows(cells)
        for index in self._visiting("Curvature", backward=True):
            policy, start = self._policy_in(index), self._segments[index].start
            if by == "cells":
                within, steps, states = self._locate(cells.keys, index)
                self._visits[steps, states] = cells.values[within]
                self._derivative(start, policy, self._visits, work)
                self._visits[steps, states] = 0
                continue
            if self._held_masses != index:
                self._push(index, cells, self.mdp.discount)
            if by == "positive masses":
                np.maximum(self._masses, 0, out=self._masses)
                self._held_masses = -1
            self._derivative(start, policy, self._masses, work)

    def _policy_in(self, index: int) -> Floats:
        """Return a segment's policy, computing it and its values if they are not the ones held."""
        policy = self._policy[: len(self._segments[index])]
        if self._held != index:
            self._held = -1  # Stays so if the sweep is interrupted.
            self._values[len(policy)] = self._values_after[index]
            self._backward(self._rewards, self._values, policy)
            self._held = index
        return policy

    def _push(self, index: int, sources: Cells, discount: float) -> Floats:
        """Return a segment's masses, followed by those that arrive just after it."""
        policy, layout = self._policy_in(index), self._layout
        self._masses[0] = self._masses_before[index]
        layout.sweep(
            kernels.forward,
            len(policy) + 1,
            layout.groups,
            layout.arrivals,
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
