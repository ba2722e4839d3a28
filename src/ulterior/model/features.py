"""The features φ(s, a) of which a reward is a weighted sum."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from scipy import sparse

from ulterior.core.archive import Saveable
from ulterior.core.arrays import as_floats, segment_of
from ulterior.core.errors import InputError
from ulterior.core.types import Floats, Ints, Sparse
from ulterior.model.pairs import Pairs


@dataclass(frozen=True, eq=False, repr=False)
class Features(Saveable):
    """Named features of an MDP's pairs, checked. Build one with `Features.of`.

    Attributes:
        matrix: Dense or CSR, with a column for each feature; and a row for each pair if
            `by_pair`, and otherwise for each state.
    """

    pairs: Pairs
    matrix: Floats | Sparse
    names: tuple[str, ...]
    by_pair: bool

    @classmethod
    def of(cls, values: Any, pairs: Pairs, names: Sequence[str] | None = None) -> Self:
        """Return the features that `values` gives for `pairs`.

        Args:
            values: An array (S, d) or (S, A, d); a sparse matrix (S, d), or (S·A, d) with row
                `s * A + a`; or a mapping from each name to an array (S,) or (S, A).
            names: By default a mapping's keys, a data frame's columns, or x0, x1, ...
        """
        if isinstance(values, cls):
            if not values.pairs.same_as(pairs):
                raise InputError(
                    "These features were made for an MDP with other states or actions."
                )
            return (
                values
                if names is None
                else cls.checked(pairs, values.matrix, names, values.by_pair)
            )
        if isinstance(values, Mapping):
            names, values = names or list(values), _stacked(values, pairs)
        elif hasattr(values, "columns"):
            names = names or list(values.columns)
        matrix, by_pair = _rows(values, pairs)
        default = [f"x{column}" for column in range(matrix.shape[1])]
        return cls.checked(pairs, matrix, default if names is None else names, by_pair)

    @classmethod
    def checked(cls, pairs: Pairs, matrix: Any, names: Sequence[str], by_pair: bool) -> Self:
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
            raise InputError(f"Feature {names[column]!r} is {entries[at]} at {where}.")
        return cls(pairs, matrix, names, by_pair)

    def __len__(self) -> int:
        return len(self.names)

    def dense(self) -> Floats:
        """Return `matrix` as a dense array."""
        return np.asarray(self.matrix.toarray() if sparse.issparse(self.matrix) else self.matrix)  # type: ignore[union-attr]

    def of_pairs(self, pairs: Ints) -> Any:
        """Return the rows of `matrix` for these pairs."""
        return self.matrix[pairs if self.by_pair else self.pairs.states[pairs]]

    def rewards(self, weights: Floats) -> Floats:
        """Return each pair's reward w · φ."""
        return self.for_pairs(self.matrix @ weights)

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


def _stacked(columns: Mapping[str, Any], pairs: Pairs) -> Floats:
    arrays = {name: as_floats(f"feature {name!r}", values) for name, values in columns.items()}
    grid = (pairs.n_states, pairs.n_actions)
    for name, array in arrays.items():
        if array.shape not in (grid, grid[:1]):
            raise InputError(
                f"Feature {name!r} has shape {array.shape}; give {grid[:1]} or {grid}."
            )
    if not arrays:
        raise InputError("There are no features.")
    if all(array.ndim == 1 for array in arrays.values()):
        return np.column_stack(list(arrays.values()))
    return np.stack([np.broadcast_to(a.reshape(grid[0], -1), grid) for a in arrays.values()], -1)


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
