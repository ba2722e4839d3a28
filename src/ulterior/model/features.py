"""The features φ(s, a) of which a reward is a weighted sum."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from scipy import sparse

from ulterior.core.archive.file import Saveable
from ulterior.core.arrays import as_floats, segment_of
from ulterior.core.errors import InputError
from ulterior.core.text import listing
from ulterior.core.types import Floats, Ints, Sparse
from ulterior.model.checking.alignment import by_label, columns_by_label, is_labelled
from ulterior.model.labels import label_array
from ulterior.model.pairs import Pairs
from ulterior.model.recipe import FeatureRecipe


@dataclass(frozen=True, eq=False, repr=False)
class Features(Saveable):
    """Named features of an MDP's pairs, checked. Build one with `Features.of`.

    Attributes:
        matrix: Dense or CSR, with a column for each feature; and a row for each pair if
            `by_pair`, and otherwise for each state.
        recipe: The expressions that made them from a table, if any did.
    """

    pairs: Pairs
    matrix: Floats | Sparse
    names: tuple[str, ...]
    by_pair: bool
    recipe: FeatureRecipe | None = None

    @classmethod
    def of(cls, values: Any, pairs: Pairs, names: Sequence[str] | None = None) -> Self:
        """Return the features that `values` gives for `pairs`.

        Args:
            values: An array (S, d) or (S, A, d); a sparse matrix (S, d), or (S·A, d) with row
                `s * A + a`; a mapping from each name to an array (S,) or (S, A); or a frame with a
                column for each feature. An index, or a column `state` or `action`, says whose
                each row is.
            names: By default a mapping's keys, a data frame's columns, or x0, x1, ... Where they
                are those same names, they give the order.
        """
        if isinstance(values, cls):
            if not values.pairs.same_as(pairs):
                raise InputError(
                    "These features were made for an MDP with other states or actions."
                )
            if names is None:
                return values
            own, matrix, by_pair = list(values.names), values.matrix, values.by_pair
        else:
            own, values = _stacked(values, pairs) if is_labelled(values) else ([], values)
            matrix, by_pair = _rows(values, pairs)
        if names is None:
            names = own or [f"x{column}" for column in range(matrix.shape[1])]
        elif sorted(names := list(map(str, names))) == sorted(own):
            matrix = matrix[:, [own.index(name) for name in names]]
        elif moved := [old for old, new in zip(own, names, strict=False) if new != old in names]:
            raise InputError(
                f"names would give another column the name {moved[0]!r}. The features are called "
                f"{listing(map(repr, own))}: list them in any order, or give new names."
            )
        return cls.checked(pairs, matrix, names, by_pair)

    @classmethod
    def checked(
        cls,
        pairs: Pairs,
        matrix: Any,
        names: Sequence[str],
        by_pair: bool,
        recipe: FeatureRecipe | None = None,
    ) -> Self:
        """Return features from a matrix that already has one row for each pair or state."""
        names = tuple(map(str, names))
        if len(names) != matrix.shape[1] or not names:
            raise InputError(f"There are {matrix.shape[1]:,} features and {len(names):,} names.")
        if len(set(names)) < len(names):
            raise InputError(f"Two features are called {Counter(names).most_common(1)[0][0]!r}.")
        entries = matrix.data if sparse.issparse(matrix) else matrix.ravel()
        if not np.isfinite(entries).all():
            at = np.isfinite(entries).argmin()
            if sparse.issparse(matrix):
                row, column = segment_of(matrix.indptr)[at], matrix.indices[at]
            else:
                row, column = divmod(at, len(names))
            where = pairs.describe(row) if by_pair else f"state {pairs.state_labels[row]!r}"
            value = "missing (nan)" if np.isnan(entries[at]) else entries[at]
            raise InputError(f"Feature {names[column]!r} is {value} at {where}.")
        return cls(pairs, matrix, names, by_pair, recipe)

    def __len__(self) -> int:
        return len(self.names)

    def dense(self) -> Floats:
        """Return `matrix` as a dense array."""
        return np.asarray(self.matrix.toarray() if sparse.issparse(self.matrix) else self.matrix)  # type: ignore[union-attr]

    def of_pairs(self, pairs: Ints | slice) -> Any:
        """Return the rows of `matrix` for these pairs."""
        return self.matrix[pairs if self.by_pair else self.pairs.states[pairs]]

    def rewards(self, weights: Floats) -> Floats:
        """Return each pair's reward w · φ."""
        return self.for_pairs(self.matrix @ by_label("weights", weights, {"feature": self.names}))

    def for_pairs(self, by_row: Floats) -> Floats:
        """Return a number for each row of `matrix` as one for each pair."""
        return by_row if self.by_pair else by_row[self.pairs.states]

    def for_rows(self, pair_masses: Floats) -> Floats:
        """Return a mass on each pair as one on each row of `matrix`."""
        return pair_masses if self.by_pair else self.pairs.sum_by_state(pair_masses)

    def totals(self, pair_masses: Floats) -> Floats:
        """Return Σ mass · φ over the pairs, shape (d,)."""
        return np.asarray(self.for_rows(pair_masses) @ self.matrix)

    def __repr__(self) -> str:
        return f"Features({len(self):,}, by {'pair' if self.by_pair else 'state'})"


def _named_columns(values: Any, pairs: Pairs) -> list[tuple[Any, Any]]:
    """Return each feature with its name, in the order of the states and actions."""
    if isinstance(values, Mapping) and not _is_table(values, pairs):
        return [
            (name, by_label(f"Feature {name!r}", each, pairs.axes, fill=np.nan))
            for name, each in values.items()
        ]
    columns = columns_by_label("features", values, pairs.axes, fill=np.nan)
    grid = (pairs.n_states, pairs.n_actions)
    if pairs.n_actions > 1 and columns[0][1].shape == (math.prod(grid),):
        return [(name, column.reshape(grid)) for name, column in columns]
    return [("x0" if name is None else name, column) for name, column in columns]


def _is_table(columns: Mapping[str, Any], pairs: Pairs) -> bool:
    """Return whether a mapping's entry "state" labels its rows, and is not a feature."""
    states: Any = columns.get("state")
    if len(columns) < 2 or np.ndim(states) != 1 or (given := label_array(states)).dtype.kind == "f":
        return False
    return given.dtype.kind == "U" or bool((pairs.state_labels.find(given) >= 0).all())


def _stacked(values: Any, pairs: Pairs) -> tuple[list[str], Floats]:
    named = _named_columns(values, pairs)
    names = [str(name) for name, _ in named]
    arrays = [as_floats(f"Feature {name!r}", column) for name, column in named]
    grid = (pairs.n_states, pairs.n_actions)
    for name, array in zip(names, arrays, strict=True):
        if array.shape not in (grid, grid[:1]):
            raise InputError(
                f"Feature {name!r} has shape {array.shape}; give {grid[:1]} or {grid}."
            )
    if not arrays:
        raise InputError("There are no features.")
    if all(array.ndim == 1 for array in arrays):
        return names, np.column_stack(arrays)
    stacked = np.stack([np.broadcast_to(a.reshape(grid[0], -1), grid) for a in arrays], -1)
    ends = stacked[pairs.terminal]  # A terminal state may be listed under just one action.
    stacked[pairs.terminal] = np.where(np.isnan(ends), np.fmax.reduce(ends, 1)[:, None], ends)
    return names, stacked


def _rows(values: Any, pairs: Pairs) -> tuple[Any, bool]:
    """Return a matrix of one's own with a row for each state or each pair, and which it is."""
    n_states, n_actions = pairs.n_states, pairs.n_actions
    matrix = values if sparse.issparse(values) else as_floats("features", values)
    if matrix.ndim == 3 and matrix.shape[:2] == (n_states, n_actions):
        matrix = matrix.reshape(n_states * n_actions, matrix.shape[2])
    if matrix.ndim != 2 or matrix.shape[0] not in (n_states, n_states * n_actions):
        raise InputError(
            f"features has shape {matrix.shape}. Give ({n_states}, d) for features of states, or "
            f"({n_states}, {n_actions}, d) for features of states and actions."
        )
    if sparse.issparse(matrix):
        matrix = sparse.csr_array(matrix, dtype=np.float64)
    if matrix.shape[0] == n_states:
        return matrix.copy(), False
    first_rows = np.flatnonzero(pairs.terminal) * n_actions
    for action in range(1, n_actions if len(first_rows) else 0):
        row, _ = (abs(matrix[first_rows + action] - matrix[first_rows]) > 0).nonzero()
        if len(row):
            raise differing_at_terminal(pairs.state_labels[first_rows[row[0]] // n_actions])
    return matrix[pairs.states.astype(np.int64) * n_actions + np.maximum(pairs.actions, 0)], True


def differing_at_terminal(state: object) -> InputError:
    """Return the error for a terminal state whose features depend on the action."""
    return InputError(
        f"Terminal state {state!r} has different features under different actions. It offers no "
        "choice and earns its features once, so give all its actions the same ones."
    )
