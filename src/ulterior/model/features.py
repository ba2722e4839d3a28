"""The features φ(s, a), or φ_h(s, a), of which a reward is a weighted sum."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
from scipy import sparse

from ulterior.core.archive.file import Saveable
from ulterior.core.arrays import as_floats, dense, segment_of
from ulterior.core.errors import InputError
from ulterior.core.text import listing
from ulterior.core.types import Floats, Ints, Sparse
from ulterior.model.checking.alignment import by_label, columns_by_label, is_labelled
from ulterior.model.checking.timing import check_length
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
        by_step: For each column that varies with the step, what each step adds to it: (H, rows).
    """

    pairs: Pairs
    matrix: Floats | Sparse
    names: tuple[str, ...]
    by_pair: bool
    recipe: FeatureRecipe | None = None
    by_step: dict[int, Floats] = field(default_factory=dict)

    @classmethod
    def of(cls, values: Any, pairs: Pairs, names: Sequence[str] | None = None) -> Self:
        """Return the features that `values` gives for `pairs`.

        Args:
            values: An array (S, d) or (S, A, d); a sparse matrix (S, d), or (S·A, d) with row
                `s * A + a`; a mapping from each name to an array (S,) or (S, A); or a frame with a
                column for each feature. An index, or a column `state` or `action`, says whose
                each row is. Features that vary with the step are an array (H, S, A, d) or
                (H, S, 1, d); a list of H sparse matrices; or in a mapping, (H, S, A) or (H, S, 1).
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
            by_step = values.by_step
        elif is_labelled(values):
            own, matrix, by_pair, by_step = _stacked(values, pairs)
        else:
            own, (matrix, by_pair, by_step) = [], _unlabelled(values, pairs)
        if names is None:
            names = own or [f"x{column}" for column in range(matrix.shape[1])]
        elif sorted(names := list(map(str, names))) == sorted(own):
            matrix = matrix[:, [own.index(name) for name in names]]
            by_step = {names.index(own[at]): steps for at, steps in by_step.items()}
        elif moved := [old for old, new in zip(own, names, strict=False) if new != old in names]:
            raise InputError(
                f"names would give another column the name {moved[0]!r}. The features are called "
                f"{listing(map(repr, own))}: list them in any order, or give new names."
            )
        return cls.checked(pairs, matrix, names, by_pair, by_step=by_step)

    @classmethod
    def of_steps(
        cls,
        pairs: Pairs,
        matrices: Iterable[Any],
        names: Sequence[str],
        by_pair: bool,
        recipe: FeatureRecipe | None = None,
    ) -> Self:
        """Return features from a matrix for each step, each as `checked` takes it."""
        matrix, by_step = _what_varies(matrices)
        return cls.checked(pairs, matrix, names, by_pair, recipe, by_step)

    @classmethod
    def checked(
        cls,
        pairs: Pairs,
        matrix: Any,
        names: Sequence[str],
        by_pair: bool,
        recipe: FeatureRecipe | None = None,
        by_step: Mapping[int, Floats] | None = None,
    ) -> Self:
        """Return features from a matrix that already has one row for each pair or state."""
        names = tuple(map(str, names))
        if len(names) != matrix.shape[1] or not names:
            raise InputError(f"There are {matrix.shape[1]:,} features and {len(names):,} names.")
        if len(set(names)) < len(names):
            raise InputError(f"Two features are called {Counter(names).most_common(1)[0][0]!r}.")

        def refusal(value: float, row: int, column: int, when: str = "") -> InputError:
            where = pairs.describe(row) if by_pair else f"state {pairs.state_labels[row]!r}"
            fault = "missing (nan)" if np.isnan(value) else value
            return InputError(f"Feature {names[column]!r} is {fault} at {where}{when}.")

        entries = matrix.data if sparse.issparse(matrix) else matrix.ravel()
        if not np.isfinite(entries).all():
            at = int(np.isfinite(entries).argmin())
            if sparse.issparse(matrix):
                raise refusal(entries[at], segment_of(matrix.indptr)[at], matrix.indices[at])
            raise refusal(entries[at], *divmod(at, len(names)))
        for column, steps in (by_step := dict(by_step or {})).items():
            if not (finite := np.isfinite(steps)).all():
                step, row = divmod(int(finite.argmin()), steps.shape[1])
                raise refusal(steps[step, row], row, column, f", step {step}")
        return cls(pairs, matrix, names, by_pair, recipe, by_step)

    def __len__(self) -> int:
        return len(self.names)

    @property
    def n_steps(self) -> int | None:
        """The number of steps they cover if any varies with the step, and otherwise None."""
        return next(map(len, self.by_step.values()), None)

    def within(self, horizon: int | None) -> Self:
        """Return them, or raise if they vary over other steps than the horizon's."""
        if self.n_steps:
            check_length("features", self.n_steps, horizon)
        return self

    def at(self, step: int) -> Self:
        """Return the features of one step."""
        if not self.by_step:
            return self
        added = {at: steps[step] for at, steps in self.by_step.items()}
        return replace(self, matrix=_plus(self.matrix.copy(), added), by_step={})

    def mapped(self, function: Callable[[Any], Any]) -> Self:
        """Return the features whose matrix at each step is a function of that of these."""
        steps = (function(self.at(step).matrix) for step in range(self.n_steps or 1))
        matrix, by_step = _what_varies(steps)
        return replace(self, matrix=matrix, by_step=by_step)

    def dense(self) -> Floats:
        """Return `matrix` as a dense array; or if they vary, each step's below the one before."""
        if self.n_steps:
            return np.concatenate([self.at(step).dense() for step in range(self.n_steps)])
        return dense(self.matrix)

    def of_pairs(self, pairs: Ints | slice, steps: Ints | int = 0) -> Any:
        """Return a row of features for each of these pairs, at the matching one of `steps`."""
        return self.of_rows(pairs if self.by_pair else self.pairs.states[pairs], steps)

    def of_rows(self, rows: Ints | slice, steps: Ints | int = 0) -> Any:
        """Return these rows of `matrix`, each as it is at the matching one of `steps`."""
        added = {at: values[steps, rows] for at, values in self.by_step.items()}
        return _plus(self.matrix[rows].copy(), added) if added else self.matrix[rows]

    def rewards(self, weights: Floats) -> Floats:
        """Return each pair's reward w · φ; of shape (H, pairs) if the features vary."""
        weights = by_label("weights", weights, {"feature": self.names})
        by_row = self.matrix @ weights
        for at, steps in self.by_step.items():
            by_row, others = weights[at] * steps, by_row
            by_row += others
        return self.for_pairs(by_row)

    def for_pairs(self, by_row: Floats) -> Floats:
        """Return a number for each row of `dense()` as one for each pair, or step and pair."""
        by_row = by_row.reshape(self.n_steps, -1) if self.n_steps else by_row
        return by_row if self.by_pair else by_row.take(self.pairs.states, axis=-1)

    def for_rows(self, pair_masses: Floats) -> Floats:
        """Return a mass on each pair, or each step and pair, as one on each row of `dense()`."""
        if self.n_steps and pair_masses.ndim == 1:
            raise InputError("These features vary with the step, so give the masses at each step.")
        masses = pair_masses if self.n_steps or pair_masses.ndim == 1 else pair_masses.sum(axis=0)
        return (masses if self.by_pair else self.pairs.sum_by_state(masses)).ravel()

    def totals(self, pair_masses: Floats) -> Floats:
        """Return Σ mass · φ over the pairs, and over the steps if the masses have them: (d,)."""
        masses = self.for_rows(pair_masses)
        if not self.n_steps:
            return np.asarray(masses @ self.matrix)
        totals = np.asarray(masses.reshape(self.n_steps, -1).sum(axis=0) @ self.matrix)
        for at, steps in self.by_step.items():
            totals[at] += np.einsum("i,i", masses, steps.ravel())
        return totals

    def __repr__(self) -> str:
        by = ("pair" if self.by_pair else "state") + " and step" * bool(self.by_step)
        return f"Features({len(self):,}, by {by})"


def _plus(matrix: Any, added: Mapping[int, Floats]) -> Any:
    """Return a matrix with these added to its columns; a dense one is changed in place."""
    if not sparse.issparse(matrix):
        for at, column in added.items():
            matrix[:, at] += column
    elif added:
        places = sparse.eye_array(matrix.shape[1], format="csr")[list(added)]
        matrix = matrix + sparse.csr_array(np.column_stack([*added.values()])) @ places
    return matrix


def _what_varies(matrices: Iterable[Any]) -> tuple[Any, dict[int, Floats]]:
    """Return the columns that are the same at every step, with 0 in the others; and the others."""

    def column(matrix: Any, at: int) -> Floats:
        return np.array(matrix[:, [at]].toarray()[:, 0] if is_sparse else matrix[:, at])

    first, varying = next(matrices := iter(matrices)), dict[int, list[Floats]]()
    is_sparse = sparse.issparse(first)
    for step, matrix in enumerate(matrices, 1):
        if matrix.shape != first.shape:
            raise InputError(f"The features of step {step} differ in shape from those of step 0.")
        for at in {*np.flatnonzero((matrix != first).sum(axis=0)).tolist()} - {*varying}:
            varying[at] = [column(first, at)] * step
        for at, steps in varying.items():
            steps.append(column(matrix, at))
    if not varying:
        return first, {}
    by_step = {at: np.array(varying.pop(at)) for at in sorted(varying)}
    kept = np.isin(np.arange(first.shape[1]), [*by_step], invert=True)
    if is_sparse:
        return sparse.csr_array(first @ sparse.diags_array(1.0 * kept)), by_step
    return np.where(kept, first, 0.0), by_step


def _unlabelled(values: Any, pairs: Pairs) -> tuple[Any, bool, dict[int, Floats]]:
    """Return the `matrix`, `by_pair` and `by_step` of an array, or of a list of them by step."""
    if isinstance(values, list | tuple) and any(map(sparse.issparse, values)):
        values = list(map(sparse.csr_array, values))
    else:
        values = values if sparse.issparse(values) else as_floats("features", values)
        if values.ndim != 4 or not len(values):
            return *_rows(values, pairs), {}
        values = values[:, :, 0] if values.shape[2] == 1 else values
    matrix, by_step = _what_varies(_rows(each, pairs)[0] for each in values)
    return matrix, _rows(values[0], pairs)[1], by_step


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


def _stacked(values: Any, pairs: Pairs) -> tuple[list[str], Any, bool, dict[int, Floats]]:
    """Return the names, `matrix`, `by_pair` and `by_step` of labelled features."""
    named = _named_columns(values, pairs)
    names = [str(name) for name, _ in named]
    arrays = [as_floats(f"Feature {name!r}", column) for name, column in named]
    grid = (pairs.n_states, pairs.n_actions)
    n_steps = max((len(array) for array in arrays if array.ndim == 3), default=0)
    timed = [(n_steps, *grid), (n_steps, grid[0], 1)] if n_steps else []
    for name, array in zip(names, arrays, strict=True):
        if array.shape not in (grid, grid[:1], *timed):
            raise InputError(
                f"Feature {name!r} has shape {array.shape}; give {grid[:1]} or {grid}, or if it "
                f"varies with the step, ({n_steps or 'H'}, {grid[0]}, {grid[1]} or 1)."
            )
    if not arrays:
        raise InputError("There are no features.")
    by_state = all(each.ndim == 1 or each.shape[2:] == (1,) for each in arrays)

    def rows(columns: list[Floats]) -> tuple[Floats, bool]:
        if by_state:
            return _rows(np.column_stack(columns), pairs)
        stacked = np.stack([np.broadcast_to(a.reshape(grid[0], -1), grid) for a in columns], -1)
        ends = stacked[pairs.terminal]  # A terminal state may be listed under just one action.
        stacked[pairs.terminal] = np.where(np.isnan(ends), np.fmax.reduce(ends, 1)[:, None], ends)
        return _rows(stacked, pairs)

    (matrix, by_pair), by_step = rows([a[0] if a.ndim == 3 else a for a in arrays]), {}
    for at in [at for at, each in enumerate(arrays) if each.ndim == 3]:
        steps = np.array([rows([each])[0][:, 0] for each in arrays[at]])
        if (steps != steps[0]).any():
            matrix[:, at], by_step[at] = 0, steps
    return names, matrix, by_pair, by_step


def _rows(values: Any, pairs: Pairs) -> tuple[Any, bool]:
    """Return a matrix of one's own with a row for each state or each pair, and which it is."""
    n_states, n_actions = pairs.n_states, pairs.n_actions
    matrix = values if sparse.issparse(values) else as_floats("features", values)
    if matrix.ndim == 3 and matrix.shape[:2] == (n_states, n_actions):
        matrix = matrix.reshape(n_states * n_actions, matrix.shape[2])
    if matrix.ndim != 2 or matrix.shape[0] not in (n_states, n_states * n_actions):
        raise InputError(
            f"features has shape {matrix.shape}. Give ({n_states}, d) for features of states, or "
            f"({n_states}, {n_actions}, d) for features of states and actions. If they vary with "
            f"the step, give (H, {n_states}, 1, d) or (H, {n_states}, {n_actions}, d)."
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
