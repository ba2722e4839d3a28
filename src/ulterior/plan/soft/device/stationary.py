"""The GPU's sweeps with no horizon: Newton's method on the Bellman equation, and linear systems."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ulterior.core.types import Floats, Ints
from ulterior.model.mdp import MDP
from ulterior.plan.equations import Array
from ulterior.plan.soft.device import programs
from ulterior.plan.soft.device.chains import DeviceChain
from ulterior.plan.soft.device.layout import Menus, Model, Table, fetch, put
from ulterior.plan.soft.device.programs import Places, Probes, Surplus, Tangents
from ulterior.plan.soft.device.runtime import on_gpu, require_room
from ulterior.plan.soft.device.sweeps import DeviceSweeps
from ulterior.plan.soft.kernels import Cells
from ulterior.plan.soft.newton import NewtonSweeps, first_policy
from ulterior.plan.soft.sweeps import Likelihood, Weighting

_ONLY_STEP = range(1)
_FIRST = np.int32(0)


class DeviceStationarySweeps(DeviceSweeps, NewtonSweeps):
    """Each solve starts from the last one's policy."""

    @on_gpu()
    def __init__(self, mdp: MDP) -> None:
        super().__init__(mdp)
        n_bytes = 36.0 * len(mdp.entries) + 48.0 * len(mdp.pairs) + 120.0 * mdp.n_states
        require_room(n_bytes, f"A model of {mdp.n_states:,} states")
        self._chain, self._policy = DeviceChain(self.layout), put(first_policy(mdp))

    def _solve_for(self, rewards: Array, places: Places) -> Array | None:
        self._rewards, self._values = rewards, jnp.zeros(self.mdp.n_states)
        gain = _gain(self.layout.backward.menus, rewards, self._policy)
        if (policy := self._iterate(self._policy, gain)) is None:
            return None
        self._policy = policy
        return programs.gathered(places, self._values[None], _FIRST, 0.0)

    def _improve(self, policy: Array, gain: Array, slack: float) -> Any:
        model, step = self.layout.backward, self._chain.solve(policy, gain, slack=slack)
        self._values, policy, gain, sizes = _improved(model, self._rewards, self._values, step)
        return policy, gain, *map(float, fetch(sizes))

    def _episode_lengths(self, policy: Array, slack: float) -> Any:
        steps = self._chain.solve(policy, jnp.ones(self.mdp.n_states), slack=slack)
        return fetch((steps.min(), steps.max()))

    def _highest_state(self) -> int:
        return int(fetch(self._values).argmax())

    def _weights(self, cells: Cells, by: Weighting) -> Array:
        given = self._spread(cells, _ONLY_STEP, self.mdp.n_states)
        if by == "cells":
            return given
        masses = self._chain.solve(self._policy, given[0], transposed=True)[None]
        return masses if by == "masses" else jnp.maximum(masses, 0)

    def _flows(self, sources: Cells, by_pair: bool, by_step: bool) -> Array:
        menus, masses = self.layout.backward.menus, self._weights(sources, "masses")
        return programs.flows(menus, self._policy[None], masses, by_pair, True)

    def _carry(
        self, table: Table, cells: Cells, by: Weighting, probes: Probes | None, start: Tangents
    ) -> Tangents:
        model, policy = self.layout.backward, self._policy
        gradients = self._chain.solve(policy, _expected(model.menus, policy, table.fixed))
        weights, start = self._weights(cells, by), start._replace(gradients=gradients)
        found: Tangents = programs.derivative(
            model, table, policy[None], weights, probes, start, _FIRST
        )
        return found

    @on_gpu()
    def likelihood(self, choices: Cells) -> Likelihood:
        models = self.layout.backward, self.layout.forward
        taken = self._spread(choices, _ONLY_STEP, len(self.mdp.pairs))
        solution = self._values[None], self._policy[None], self._values
        zeros = tuple(map(jnp.zeros_like, models[0].matrix.entries))
        # One step of `surplus` from what arrives at its fixed point gives all that is wanted.
        start = Surplus(jnp.zeros(self.mdp.n_states), zeros)
        once = programs.surplus(models, solution, taken, start, _FIRST, False)[0].arrived
        start = Surplus(self._chain.solve(self._policy, once, transposed=True), zeros)
        carried, value, by_reward = programs.surplus(models, solution, taken, start, _FIRST, False)
        by_transition = self.layout.by_entry(carried.by_transition)
        return Likelihood(float(fetch(value)), fetch(by_reward)[0], fetch(by_transition))

    @on_gpu()
    def policy_at(self, step: int, pairs: slice = slice(None)) -> Floats:
        return np.asarray(fetch(self._policy)[pairs])

    def policy_of(self, steps: Ints, pairs: Ints) -> Floats:
        return np.asarray(self.policy_at(0)[pairs])

    @on_gpu()
    def values_ahead(self) -> Floats:
        return np.asarray(fetch(self._values))


@jax.jit
def _expected(menus: Menus, policy: Array, features: Array) -> Array:
    return menus.sum_by_state(policy[:, None] * menus.for_pairs(features))


@jax.jit
def _gain(menus: Menus, rewards: Array, policy: Array) -> Array:
    """Return each state's expected reward and entropy."""
    surprise = -jnp.log(jnp.maximum(policy, 1e-300))
    return menus.sum_by_state(policy * (menus.for_pairs(rewards[0]) + surprise))


@jax.jit
def _improved(model: Model, rewards: Array, values: Array, step: Array) -> Any:
    """Return V after a step, its π and T V − V; and the largest of those, with their scale."""
    backed_up, policy = programs.backup(model, 0, rewards, values := values + step)
    gain, size = backed_up - values, 1 + jnp.abs(rewards).max() + jnp.abs(values).max()
    return values, policy, gain, (jnp.abs(gain).max(), size)
