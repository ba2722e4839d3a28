"""`plan.equations`, looped over a checkpoint segment and compiled: values, flows, derivatives.

Each program covers the steps from `first` on, and its arrays have the step as their first axis.
None of them returns to the host between steps.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from ulterior.plan import equations
from ulterior.plan.equations import Array, ArrayMDP
from ulterior.plan.soft.device.layout import Menus, Model, Padded, Table, at_step, take

_CHUNKS = 256  # One tall product would keep few of a GPU's processors busy, so it is split.


class Places(NamedTuple):
    """Cells of an array over time and states, or time and pairs. Padding has the time −1."""

    times: Array
    columns: Array


class _Transposed:
    """Stands for P in `x @ P`, given Pᵀ."""

    def __init__(self, arrivals: Padded) -> None:
        self._arrivals = arrivals

    def reshape(self, *_: int) -> "_Transposed":
        return self

    def __rmatmul__(self, flows: Array) -> Array:
        return self._arrivals @ flows


def q_values(model: Model, step: Array, rewards: Array, ahead: Array) -> Array:
    """Return Q for each pair; or given features and ∇V, ∇Q."""
    mdp = ArrayMDP(model.matrix_at(step), model.menus.for_pairs(rewards), model.discount)
    return equations.q_values(mdp, ahead)


def arriving(model: Model, step: Array, flows: Array) -> Array:
    """Return the discounted masses that each pair's flow leads to."""
    mdp = ArrayMDP(_Transposed(model.matrix_at(step)), flows, model.discount)
    return mdp.discount * equations.next_states(mdp, flows[:, None])


def backup(model: Model, step: Array, rewards: Array, ahead: Array) -> tuple[Array, Array]:
    """Return V for each state, and π for each pair."""
    menus, q = model.menus, q_values(model, step, at_step(rewards, step), ahead)
    if model.closed is not None:
        q = jnp.where(at_step(model.closed, step), -jnp.inf, q)
    values, policies = zip(*map(equations.soft_choice, menus.grids(q, -jnp.inf)), strict=True)
    return menus.from_groups(values), menus.from_grids(policies)


def _steps(length: int) -> Array:
    return jnp.arange(length, dtype=jnp.int32)


def _write(array: Array, at: Array, row: Array) -> Array:
    return lax.dynamic_update_index_in_dim(array, row, at, 0)


@partial(jax.jit, donate_argnames="room")
def backward(model: Model, rewards: Array, after: Array, first: Array, room: Any) -> Any:
    """Return V at the first step and whether it is finite; then V and π at every step.

    Those two are written over `room`, which spares clearing new arrays.
    """

    def step(carried: Any, at: Array) -> Any:
        values, policy = backup(model, first + at, rewards, carried[0])
        return (values, _write(carried[1], at, values), _write(carried[2], at, policy)), None

    values, *by_step = lax.scan(step, (after, *room), _steps(len(room[0])), reverse=True)[0]
    return values, jnp.isfinite(values).all(), *by_step


@partial(jax.jit, donate_argnames="sources")
def forward(model: Model, policies: Array, sources: Array, arrived: Array, first: Array) -> Any:
    """Return the masses that arrive after the segment, and in place of `sources`, its own."""

    def step(carried: Any, at: Array) -> Any:
        masses = _write(carried[1], at, carried[0] + at_step(carried[1], at))
        flows = at_step(policies, at) * model.menus.for_pairs(at_step(masses, at))
        return (arriving(model, first + at, flows), masses), None

    return lax.scan(step, (arrived, sources), _steps(len(sources)))[0]


@partial(jax.jit, static_argnames=("by_pair", "by_step"))
def flows(menus: Menus, policies: Array, masses: Array, by_pair: bool, by_step: bool) -> Array:
    """Return the flow through each pair or each state: at each step, or in all as one step."""
    found = policies * jax.vmap(menus.for_pairs)(masses) if by_pair else masses
    return found if by_step else found.sum(axis=0, keepdims=True)


class Surplus(NamedTuple):
    """What a likelihood carries forward, given x, the choices less the flows that were expected.

    Attributes:
        arrived: The masses that x leads to.
        by_transition: Σ γ x V(next state), for each entry of P.
    """

    arrived: Array
    by_transition: tuple[Array, ...]


@partial(jax.jit, static_argnames="by_step")
def surplus(
    models: tuple[Model, Model],
    solution: tuple[Array, Array, Array],
    taken: Array,
    carried: Surplus,
    first: Array,
    by_step: bool,
) -> tuple[Surplus, Array, Array]:
    """Return what is carried on, Σ taken · log π, and x. `solution` is V, π, and V after them."""
    (back, forth), (values, policies, after), menus = models, solution, models[0].menus

    def step(carried: Surplus, at: Array) -> Any:
        masses = menus.sum_by_state(taken[at]) - carried.arrived
        extra, time = taken[at] - policies[at] * menus.for_pairs(masses), first + at
        ahead = jnp.where(at + 1 < len(values), at_step(values, at + 1), after)
        gains = back.matrix_at(time).outer(back.discount * extra, ahead)
        layer = at_step(back.layers, time)
        totals = tuple(
            _write(total, layer, at_step(total, layer) + gain)
            for total, gain in zip(carried.by_transition, gains, strict=True)
        )
        return Surplus(arriving(forth, time, extra), totals), extra

    carried, extras = lax.scan(step, carried, _steps(len(taken)))
    value = equations.log_likelihood(jnp.maximum(policies, 1e-300), taken)
    return carried, value, extras if by_step else extras.sum(axis=0, keepdims=True)


class Probes(NamedTuple):
    """The pairs at which ∇Q and ∇V are wanted, in order of time, after some padding.

    Attributes:
        stops: Where each step's pairs end.
        window: 0, 1, … for as many pairs as any step has, and as there is padding.
    """

    pairs: Array
    states: Array
    stops: Array
    window: Array


class Tangents(NamedTuple):
    """What the derivative carries backward: ∇V, and the fields of `Derivatives` so far."""

    gradients: Array
    covariance: Array
    sizes: Array
    probed_q: Array
    probed_values: Array


@partial(jax.jit, donate_argnames="carried")
def derivative(
    model: Model,
    table: Table,
    policies: Array,
    weights: Array,
    probes: Probes | None,
    carried: Tangents,
    first: Array,
) -> Tangents:
    """Carry ∇V backward, and add up weights · Cov_π(∇Q)."""
    menus = model.menus

    def step(carried: Tangents, at: Array) -> tuple[Tangents, None]:
        time, masses = first + at, at_step(weights, at)
        q = q_values(model, time, table.at(time), carried.gradients)
        own = [take(masses, rows) for rows in menus.rows]
        found = map(_in_chunks, menus.grids(at_step(policies, at)), own, menus.grids(q))
        means, covariances = zip(*found, strict=True)
        gradients, probed = menus.from_groups(means), list(carried[3:])
        sizes = carried.sizes + (jnp.abs(masses)[:, None] * gradients**2).sum(axis=0)
        if probes is not None:  # The window also covers some earlier steps', which they rewrite.
            start = at_step(probes.stops, time) - len(probes.window)
            pairs, states = (take(each, start + probes.window) for each in probes[:2])
            rows = take(q, pairs), take(gradients, states)
            write = partial(lax.dynamic_update_slice_in_dim, start_index=start, axis=0)
            probed = list(map(write, probed, rows))
        return Tangents(gradients, sum(covariances, carried.covariance), sizes, *probed), None

    return lax.scan(step, carried, _steps(len(policies)), reverse=True)[0]


def _in_chunks(policy: Array, masses: Array, q: Array) -> tuple[Array, Array]:
    n_states, n_features = len(masses), q.shape[-1]
    count = max(min(_CHUNKS, policy.size // (_CHUNKS * n_features), n_states // 8), 1)

    def split(array: Array) -> Array:
        padding = [(0, -n_states % count)] + [(0, 0)] * (array.ndim - 1)
        return jnp.pad(array, padding).reshape(count, -1, *array.shape[1:])

    means, covariances = equations.soft_derivatives(split(policy), split(masses), split(q))
    return means.reshape(-1, n_features)[:n_states], covariances.sum(axis=0)


def _within(places: Places, first: Array, length: int) -> tuple[Array, Array]:
    steps = places.times - first
    return jnp.where((places.times >= 0) & (steps >= 0), steps, length), places.columns


@partial(jax.jit, static_argnames="shape")
def scattered(places: Places, values: Array, first: Array, shape: tuple[int, int]) -> Array:
    """Return a segment's array, with `values` at those of the distinct places that it covers."""
    return jnp.zeros(shape).at[_within(places, first, shape[0])].set(values, mode="drop")


@jax.jit
def gathered(places: Places, array: Array, first: Array, so_far: Array) -> Array:
    """Return `so_far`, with a segment's entries at the places that it covers."""
    steps, columns = _within(places, first, len(array))
    return jnp.where(steps < len(array), array.at[steps, columns].get(mode="clip"), so_far)


@partial(jax.jit, static_argnames="function")
def rewards_of(function: Callable[[Any, Array], Array], parameters: Any, table: Table) -> Array:
    """Return function(parameters, φ) for each row, at each step that the table has."""
    return lax.map(lambda time: function(parameters, table.at(time)), _steps(table.n_steps))


@partial(jax.jit, static_argnames="function")
def feature_gap(
    function: Callable[[Any, Array], Array],
    parameters: Any,
    table: Table,
    expert: Array,
    own: Array,
) -> tuple[Array, Array]:
    """Return Σ expert · r, and Σ (expert − own) ∇r in the parameters, given those occupancies."""

    def step(time: Array) -> tuple[Array, Array]:
        rewards, pull = jax.vjp(lambda at: function(at, table.at(time)), parameters)
        return at_step(expert, time) @ rewards, pull(at_step(expert, time) - at_step(own, time))[0]

    earned, gradients = lax.map(step, _steps(table.n_steps))
    return earned.sum(), gradients.sum(axis=0)
