"""The GPU's sweeps over a finite horizon, in memory that grows only as its square root."""

import math
from collections.abc import Iterable, Iterator
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ulterior.core import progress
from ulterior.core.arrays import groups_of
from ulterior.core.types import Floats, Ints
from ulterior.model.mdp import MDP
from ulterior.plan.equations import Array
from ulterior.plan.soft.device import programs
from ulterior.plan.soft.device.layout import Table, fetch, put
from ulterior.plan.soft.device.programs import Places, Probes, Surplus, Tangents
from ulterior.plan.soft.device.runtime import free_room, on_gpu, require_room
from ulterior.plan.soft.device.sweeps import DeviceSweeps, places_of
from ulterior.plan.soft.kernels import Cells
from ulterior.plan.soft.sweeps import Likelihood, Weighting

SEGMENT_BYTES = 2e8
SHARE_FOR_WHOLE = 1 / 3
"""The horizon is held whole if that takes at most this share of the memory that is free."""


def segments_of(mdp: MDP, horizon: int, room: float) -> list[range]:
    """Return the checkpoint segments that suit this much memory, or raise if none fit the GPU."""
    n_states, n_pairs, length = mdp.n_states, len(mdp.pairs), horizon
    step_bytes, model_bytes = 8.0 * (n_pairs + 3 * n_states), 36.0 * len(mdp.entries)
    if horizon * step_bytes > SHARE_FOR_WHOLE * (room - model_bytes):
        length = min(max(int(SEGMENT_BYTES / step_bytes), math.isqrt(horizon // 3), 1), horizon)
    require_room(
        model_bytes + (length + 3) * step_bytes + 16.0 * -(-horizon // length) * n_states,
        f"A horizon of {horizon:,} over {n_states:,} states",
        "Use a shorter horizon, or the CPU.",
    )
    return [range(first, min(first + length, horizon)) for first in range(0, horizon, length)]


class _Held(NamedTuple):
    """One segment's solution, and its masses from the last sources if they have been found."""

    segment: int
    first_values: Array
    is_finite: Array
    values: Array
    policies: Array
    masses: Array = None


class DeviceFiniteSweeps(DeviceSweeps):
    """Holds one segment of steps at a time, and recomputes another from a checkpoint at its end."""

    @on_gpu()
    def __init__(self, mdp: MDP, horizon: int) -> None:
        super().__init__(mdp)
        self._segments = segments_of(mdp, horizon, free_room())
        self._values_after = {len(self._segments) - 1: put(mdp.values_at_end)}
        self._masses_before = {0: jnp.zeros(mdp.n_states)}
        self._held: _Held | None = None
        self._sources: Cells | None = None

    def shortened(self, horizon: int) -> "DeviceFiniteSweeps":
        shorter = DeviceFiniteSweeps(self.mdp.replace(horizon=horizon), horizon)
        shorter.layout = self.layout
        return shorter

    def _solve_for(self, rewards: Array, places: Places) -> Array | None:
        self._rewards, self._sources = rewards, None
        self._held = self._held and self._held._replace(segment=-1, masses=None)
        found = jnp.zeros(len(places.times))
        for index, first in self._visiting("Soft values", backward=True):
            self._values_after[index - 1] = self._solution(index).first_values
            found = programs.gathered(places, self._solution(index).values, first, found)
        return found if fetch(self._solution(0).is_finite) else None

    def _solution(self, index: int) -> _Held:
        """Return a segment's solution, whose arrays last only until another is asked for."""
        if self._held is None or self._held.segment != index:
            steps = self._segments[index]
            given = self.layout.backward, self._rewards, self._values_after[index]
            found = programs.backward(*given, np.int32(steps.start), self._room(len(steps)))
            self._held = _Held(index, *found)
        return self._held

    def _room(self, length: int) -> tuple[Array, Array]:
        """Give up the segment that is held, and return its arrays if they are of this length."""
        held, self._held = self._held, None
        if held and len(held.values) == length:
            return held.values, held.policies
        del held
        return jnp.zeros((length, self.mdp.n_states)), jnp.zeros((length, len(self.mdp.pairs)))

    def _push(self, index: int, sources: Cells) -> Array:
        """Return a segment's masses, given that those before it are known."""
        if (held := self._solution(index)).masses is None:
            steps = self._segments[index]
            self._masses_before[index + 1], masses = programs.forward(
                self.layout.forward,
                held.policies,
                self._spread(sources, steps, self.mdp.n_states),
                self._masses_before[index],
                np.int32(steps.start),
            )
            self._held = held = held._replace(masses=masses)
        return held.masses

    def _pushing(self, sources: Cells) -> Iterator[int]:
        """Push the sources through every segment in turn, and yield its index."""
        self._sources, self._held = None, self._held and self._held._replace(masses=None)
        for index, _ in self._visiting("Flows", backward=False):
            self._push(index, sources)
            yield index
        self._sources = sources

    def _flows(self, sources: Cells, by_pair: bool, by_step: bool) -> Array:
        if by_step:
            _require_room_by_step(self.mdp, self._segments[-1].stop)
        flows = partial(programs.flows, self.layout.forward.menus, by_pair=by_pair, by_step=by_step)
        parts = (flows(*self._solution(index)[-2:]) for index in self._pushing(sources))
        return _joined(parts, by_step)

    def _carry(
        self, table: Table, cells: Cells, by: Weighting, probes: Probes | None, start: Tangents
    ) -> Tangents:
        def weights(index: int) -> Array:
            if by == "cells":
                return self._spread(cells, self._segments[index], self.mdp.n_states)
            masses = self._push(index, cells)
            return masses if by == "masses" else jnp.maximum(masses, 0)

        if by != "cells" and self._sources is not cells:
            for _ in self._pushing(cells):
                pass
        sweep, carried = partial(programs.derivative, self.layout.backward, table), start
        for index, first in self._visiting("Curvature", backward=True):
            carried = sweep(self._solution(index).policies, weights(index), probes, carried, first)
        return carried

    @on_gpu()
    def likelihood(self, choices: Cells) -> Likelihood:
        models, logs = (self.layout.backward, self.layout.forward), []
        carried = Surplus(
            self._masses_before[0], tuple(map(jnp.zeros_like, models[0].matrix.entries))
        )

        def surplus(index: int, first: Array) -> Array:
            nonlocal carried
            held, after = self._solution(index), self._values_after[index]
            taken = self._spread(choices, self._segments[index], len(self.mdp.pairs))
            solution = held.values, held.policies, after
            carried, value, extra = programs.surplus(
                models, solution, taken, carried, first, self._by_step
            )
            logs.append(value)
            return extra

        parts = (surplus(*each) for each in self._visiting("Flows", backward=False))
        by_reward = fetch(_joined(parts, self._by_step))
        by_transition = fetch(self.layout.by_entry(carried.by_transition))
        value = float(sum(fetch(logs)))
        return Likelihood(value, by_reward if self._by_step else by_reward[0], by_transition)

    @on_gpu()
    def policy_at(self, step: int, pairs: slice = slice(None)) -> Floats:
        start, stop, _ = pairs.indices(n_pairs := len(self.mdp.pairs))
        if stop - start < n_pairs:
            return self.policy_of(np.full(stop - start, step), np.arange(start, stop))
        index, offset = divmod(step, len(self._segments[0]))
        return np.asarray(fetch(self._solution(index).policies[offset]))

    @on_gpu()
    def policy_of(self, steps: Ints, pairs: Ints) -> Floats:
        found = np.empty(len(pairs))
        for index, rows in groups_of(steps // len(self._segments[0])):
            places, first = places_of(steps[rows], pairs[rows]), self._segments[index].start
            chances = programs.gathered(
                places, self._solution(index).policies, np.int32(first), 0.0
            )
            found[rows] = fetch(chances)[: len(rows)]
        return found

    @on_gpu()
    def values_ahead(self) -> Floats:
        is_alone = len(self._segments[0]) == 1
        return np.asarray(fetch(self._values_after[0] if is_alone else self._solution(0).values[1]))

    def policies(self, length: int) -> Iterator[tuple[range, Array]]:
        """Yield each segment of the first `length` steps, with its policies."""
        for index, steps in enumerate(self._segments):
            if steps.start < length:
                yield steps[: length - steps.start], self._solution(index).policies

    def _visiting(self, task: str, backward: bool) -> Iterator[tuple[int, Array]]:
        """Yield each segment's index and first step."""
        count = len(self._segments)
        for done in range(count):
            if count > 1:
                jax.block_until_ready(self._held)  # Or the host would run ahead, and take memory.
                progress.report(task, fraction=done / count)
            index = count - 1 - done if backward else done
            yield index, np.int32(self._segments[index].start)


def _require_room_by_step(mdp: MDP, length: int) -> None:
    job = f"A number for each of {len(mdp.pairs):,} pairs at each of {length:,} steps"
    require_room(16.0 * length * len(mdp.pairs), job, "Use a shorter horizon, or the CPU.")


def _joined(parts: Iterable[Array], by_step: bool) -> Array:
    """Return the segments' arrays one after another, or else their sum."""
    first = next(parts := iter(parts))
    return jnp.concatenate([first, *parts]) if by_step else sum(parts, first)
