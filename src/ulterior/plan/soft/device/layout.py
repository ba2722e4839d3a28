"""An MDP as rectangular arrays on the GPU, so that every sum is a gather and none is a scatter.

Rows of unequal length, such as a pair's successors or a state's actions, are padded. Where that
would waste much, as at a hub, they are first put into a few *groups* of about one length.
"""

from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import register_dataclass

from ulterior.core.errors import TooLargeError
from ulterior.core.types import Ints
from ulterior.model.features import Features
from ulterior.model.mdp import MDP
from ulterior.model.pairs import Pairs
from ulterior.plan.equations import Array
from ulterior.plan.soft.device.runtime import require_room

LEAST_SAVING = 1 << 16
"""A further group must save this much padding, since each takes time to compile and to launch."""

_MOST_INDEXED = 2**31 - 1


def put(array: Any, dtype: Any = np.float64) -> Array:
    """Copy an array to the GPU."""
    return jax.device_put(np.asarray(array, dtype))


def fetch(arrays: Any) -> Any:
    """Copy an array from the GPU, or a tuple of them."""
    return jax.tree.map(np.array, jax.device_get(arrays))


def take(array: Array, indices: Array, beyond: float | None = None) -> Array:
    """Return rows of `array`, with the value `beyond` for any index that is past its end."""
    if indices is None:
        return array
    if beyond is None:
        return array.at[indices].get(mode="promise_in_bounds", wrap_negative_indices=False)
    return array.at[indices].get(mode="fill", fill_value=beyond, wrap_negative_indices=False)


def at_step(array: Array, step: Array) -> Array:
    """Return one step of an array whose first axis is the step, or has length 1 for all steps."""
    return array[0] if len(array) == 1 else jax.lax.dynamic_index_in_dim(array, step, 0, False)


def _grouped(lengths: Ints) -> tuple[list[tuple[Ints | None, int]], Ints | None]:
    """Return each group's rows and width, and each row's place when they are put end to end.

    None stands for all the rows, in order.
    """
    counts = np.bincount(lengths)
    sizes, least = np.flatnonzero(counts), max(LEAST_SAVING, lengths.sum() / 8)

    def widths_of(sizes: Ints) -> list[int]:
        savings = np.cumsum(counts[sizes]) * (sizes[-1] - np.maximum(sizes, 1))
        if savings[cut := savings.argmax()] < least:
            return [max(int(sizes[-1]), 1)]
        return widths_of(sizes[: cut + 1]) + widths_of(sizes[cut + 1 :])

    if len(widths := widths_of(sizes)) == 1:
        return [(None, widths[0])], None
    group, places = np.searchsorted(widths, lengths), np.empty(len(lengths), np.int32)
    rows = [np.flatnonzero(group == at).astype(np.int32) for at in range(len(widths))]
    places[np.concatenate(rows)] = np.arange(len(lengths))
    return list(zip(rows, widths, strict=True)), places


@register_dataclass
@dataclass(frozen=True)
class Padded:
    """Layers of a sparse matrix, in the ELLPACK form.

    Attributes:
        columns, entries: For each group, shape (layers, width, rows), or without the first axis.
        rows: Each group's rows, and `places` their order; None if there is one group.
    """

    columns: tuple[Array, ...]
    entries: tuple[Array, ...]
    rows: tuple[Array, ...]
    places: Array

    @classmethod
    def of(cls, mdp: MDP, transposed: bool = False) -> Self:
        """Return the MDP's transitions. The GPU rearranges them, as the host would take longer."""
        matrix, n_layers = mdp.pair_transitions, len(mdp.by_layer)
        if max(matrix.nnz, matrix.shape[0]) >= _MOST_INDEXED:
            raise TooLargeError("A GPU takes at most two billion transitions. Use the CPU.")
        job = f"A model of {matrix.nnz:,} transitions"
        require_room((44.0 if transposed else 12.0) * matrix.nnz, job)
        given = (matrix.indices, matrix.data) if matrix.nnz else ([0], [0])
        csr = put(matrix.indptr, np.int32), put(given[0], np.int32), put(given[1])
        if transposed:
            csr = _transposed(*csr, n_layers=n_layers, n_columns=mdp.n_states)
        lengths = np.diff(fetch(csr[0]) if transposed else matrix.indptr).reshape(n_layers, -1)
        groups, places = _grouped(lengths.max(axis=0))
        size = sum(width * len(lengths[0] if rows is None else rows) for rows, width in groups)
        require_room(13.0 * n_layers * size, job)
        rows, widths = zip(*groups, strict=True)
        rows, places = jax.device_put((rows, places))
        columns, entries = _padded(*csr, rows, widths=widths, n_layers=n_layers)
        return cls(columns, entries, rows, places)

    def layer(self, layer: Array) -> Self:
        """Return one layer."""
        columns, entries = jax.tree.map(partial(at_step, step=layer), (self.columns, self.entries))
        return replace(self, columns=columns, entries=entries)

    def __matmul__(self, vectors: Array) -> Array:
        """Multiply one layer by a vector, or by each column of a matrix."""
        parts = [
            (entries.reshape(*entries.shape, *[1] * (vectors.ndim - 1)) * take(vectors, columns))
            for columns, entries in zip(self.columns, self.entries, strict=True)
        ]
        return take(jnp.concatenate([part.sum(axis=0) for part in parts]), self.places)

    def outer(self, left: Array, right: Array) -> tuple[Array, ...]:
        """Return left[row] · right[column] for each entry of one layer."""
        groups = zip(self.rows, self.columns, strict=True)
        return tuple(take(left, rows) * take(right, columns) for rows, columns in groups)

    def entries_at(self, wanted: Array) -> Array:
        """Return the entry of each row of one layer that stands in the row's `wanted` column."""
        groups = zip(self.rows, self.columns, self.entries, strict=True)
        parts = [(each * (at == take(wanted, rows))).sum(axis=0) for rows, at, each in groups]
        return take(jnp.concatenate(parts), self.places)


@partial(jax.jit, static_argnames=("n_layers", "n_columns"))
def _transposed(
    starts: Array, columns: Array, entries: Array, n_layers: int, n_columns: int
) -> Any:
    """Transpose each layer of a CSR matrix that has one below another."""
    numbers = jnp.arange(len(entries), dtype=jnp.int32)
    rows = jnp.searchsorted(starts, numbers, "right") - 1
    layers, rows = jnp.divmod(rows, (len(starts) - 1) // n_layers)
    keys, order = jax.lax.sort((layers * n_columns + columns, numbers), num_keys=1)
    starts = jnp.searchsorted(keys, jnp.arange(n_layers * n_columns + 1, dtype=jnp.int32))
    return starts, take(rows, order), take(entries, order)


@partial(jax.jit, static_argnames=("widths", "n_layers"))
def _padded(
    starts: Array, columns: Array, entries: Array, rows: Any, widths: Any, n_layers: int
) -> tuple[tuple[Array, ...], tuple[Array, ...]]:
    firsts, stops = (ends.reshape(n_layers, -1).T for ends in (starts[:-1], starts[1:]))
    numbers = []
    for own, width in zip(rows, widths, strict=True):
        at = take(firsts, own).T[:, None] + jnp.arange(width, dtype=jnp.int32)[:, None]
        numbers.append(jnp.where(at < take(stops, own).T[:, None], at, len(entries)))
    return tuple(take(columns, at, 0) for at in numbers), tuple(
        take(entries, at, 0) for at in numbers
    )


@register_dataclass
@dataclass(frozen=True)
class Menus:
    """Which pairs each state has. If all have equally many, the two counts say all.

    Attributes:
        pairs: For each group, shape (states, width), padded with an index past the last pair.
        rows, places: Each group's states, and their order, as for `Padded`.
        states, slots: Each pair's state, and its place when the groups are put end to end.
    """

    n_states: int = field(metadata={"static": True})
    n_pairs: int = field(metadata={"static": True})
    pairs: tuple[Array, ...] = (None,)
    rows: tuple[Array, ...] = (None,)
    places: Array = None
    states: Array = None
    slots: Array = None

    @classmethod
    def of(cls, pairs: Pairs) -> Self:
        counts = np.diff(pairs.offsets)
        if counts.min() == counts.max():
            return cls(pairs.n_states, len(pairs))
        (groups, places), grids = _grouped(counts), []
        for rows, width in groups:
            own, ranks = slice(None) if rows is None else rows, np.arange(width, dtype=np.int32)
            grid = pairs.offsets[:-1][own, None].astype(np.int32) + ranks
            grids.append(np.where(ranks < counts[own, None], grid, np.int32(len(pairs))))
        listed, slots = np.concatenate(grids, axis=None), np.empty(len(pairs) + 1, np.int32)
        slots[listed] = np.arange(len(listed))
        arrays = tuple(grids), tuple(rows for rows, _ in groups), places, pairs.states, slots[:-1]
        return cls(pairs.n_states, len(pairs), *jax.device_put(arrays))

    def grids(self, by_pair: Array, empty: float = 0.0) -> list[Array]:
        """Return an array (pairs, ...) as one of shape (states, width, ...) for each group."""
        if self.slots is None:
            return [by_pair.reshape(self.n_states, -1, *by_pair.shape[1:])]
        return [take(by_pair, pairs, empty) for pairs in self.pairs]

    def from_grids(self, grids: Any) -> Array:
        """Return each group's (states, width) as one number for each pair."""
        return take(jnp.concatenate([grid.ravel() for grid in grids]), self.slots)

    def from_groups(self, parts: Any) -> Array:
        """Return each group's (states, ...) as one array, in the order of the states."""
        return take(jnp.concatenate(parts), self.places)

    def sum_by_state(self, by_pair: Array) -> Array:
        return self.from_groups([grid.sum(axis=1) for grid in self.grids(by_pair)])

    def for_pairs(self, by_row: Array) -> Array:
        """Return a row for each pair, given one for each state or already one for each pair."""
        if len(by_row) == self.n_pairs:
            return by_row
        if self.states is None:
            return jnp.repeat(by_row, self.n_pairs // self.n_states, axis=0)
        return take(by_row, self.states)


class Table(NamedTuple):
    """Features on the GPU.

    Attributes:
        fixed: Shape (rows, d), with a row for each state or for each pair.
        added: What each step adds to the features that vary, (H, rows, k); or None.
        sources: Which of those k each feature is, or k if it does not vary.
    """

    fixed: Array
    added: Array = None
    sources: Array = None

    @classmethod
    def of(cls, features: Features) -> Self:
        n_rows, count, varying = features.matrix.shape[0], len(features), [*features.by_step]
        n_bytes = 8.0 * n_rows * (count + len(varying) * (features.n_steps or 0))
        require_room(n_bytes, f"A table of {count:,} features", "Use fewer, or the CPU.")
        fixed = put(replace(features, by_step={}).dense())
        if not varying:
            return cls(fixed)
        sources = np.full(count, len(varying))
        sources[varying] = np.arange(len(varying))
        return cls(fixed, put(np.stack([*features.by_step.values()], -1)), put(sources, np.int32))

    @property
    def n_steps(self) -> int:
        return 1 if self.added is None else len(self.added)

    def at(self, step: Array) -> Array:
        if self.added is None:
            return self.fixed
        return self.fixed + take(at_step(self.added, step).T, self.sources, 0).T


class Model(NamedTuple):
    """What a sweep in one direction needs of an MDP.

    Attributes:
        matrix: P, of shape (pairs, S); or to go forward in time, its transpose.
        layers: Each step's layer of it, or just one for all.
        closed: Which pairs are unavailable at each step, or None.
    """

    menus: Menus
    matrix: Padded
    discount: Array
    layers: Array
    closed: Array

    def matrix_at(self, step: Array) -> Padded:
        return self.matrix.layer(at_step(self.layers, step))


class Layout:
    """Puts each part of an MDP on the GPU when it is first needed."""

    def __init__(self, mdp: MDP) -> None:
        self.mdp = mdp

    @cached_property
    def backward(self) -> Model:
        return self._model(Padded.of(self.mdp))

    @cached_property
    def forward(self) -> Model:
        return self._model(Padded.of(self.mdp, transposed=True))

    def _model(self, matrix: Padded) -> Model:
        return self._without_matrix._replace(matrix=matrix)

    @cached_property
    def _without_matrix(self) -> Model:
        mdp, closed = self.mdp, None
        if mdp.offered is not None:
            closed = put([mdp.closed_at(step) for step in range(len(mdp.offered))], np.bool_)
        layers = put([0] if mdp.layers is None else mdp.layers, np.int32)
        nothing: Any = None
        return Model(Menus.of(mdp.pairs), nothing, put(mdp.discount), layers, closed)

    def move(self, mdp: MDP) -> None:
        """Take the probabilities of an MDP whose transitions have the same entries."""
        self.mdp, entries = mdp, put(np.append(0.0, mdp.entries))
        for name, numbers in self.entry_numbers.items():
            model = getattr(self, name)
            moved = replace(model.matrix, entries=_taken(entries, numbers))
            vars(self)[name] = model._replace(matrix=moved)

    @cached_property
    def entry_numbers(self) -> dict[str, tuple[Array, ...]]:
        """Which transition, counted from 1, is in each entry of `backward` and of `forward`."""
        numbered = self.mdp.with_entries(np.arange(1.0, len(self.mdp.entries) + 1))
        return {
            "backward": Padded.of(numbered).entries,
            "forward": Padded.of(numbered, True).entries,
        }

    def by_entry(self, padded: tuple[Array, ...]) -> Array:
        """Return a number for each of `backward`'s entries as one for each transition."""
        return _in_order(padded, self.entry_numbers["backward"], len(self.mdp.entries))


@jax.jit
def _taken(entries: Array, numbers: tuple[Array, ...]) -> tuple[Array, ...]:
    return tuple(take(entries, each.astype(jnp.int32)) for each in numbers)


@partial(jax.jit, static_argnums=2)
def _in_order(padded: tuple[Array, ...], numbers: tuple[Array, ...], count: int) -> Array:
    found = jnp.zeros(count + 1)
    for values, places in zip(padded, numbers, strict=True):
        found = found.at[places.astype(jnp.int32)].set(values)
    return found[1:]
