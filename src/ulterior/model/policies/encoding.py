"""Observations and actions of any layout: as one array, and as features or rows of a table."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from functools import cached_property
from numbers import Real
from typing import Any, Self, TypeGuard

import numpy as np
from numpy.typing import NDArray

from ulterior.core.archive.file import Saveable
from ulterior.core.arrays import as_floats, distinct
from ulterior.core.errors import InputError
from ulterior.core.frames import (
    columns_of,
    index_of,
    is_frame,
    is_pandas,
    plain_array,
    without_row_numbers,
)
from ulterior.core.resources import require_memory
from ulterior.core.text import listing
from ulterior.core.types import Floats, Ints
from ulterior.model.labels import Labels, label_array, labels_of_rows

_FEW = 64
_ROUNDING = 1e-9
_MOST_STATES_FOR_TABLE = 1_000_000


def as_batch(items: Any, names: Sequence[str] = ()) -> NDArray[Any]:
    """Return an array with a row for each item.

    Dicts and tuples stay objects. A data frame, or a {name: column} mapping, gives named fields:
    `names` if there are any, and otherwise every column but a saved row number.
    """
    if type(items) is np.ndarray:
        return items
    if isinstance(items, list | tuple):
        if items and names and is_pandas(items[0]) and items[0].index.dtype.kind != "i":
            items = [dict(row.items()) for row in items]
        if items and isinstance(items[0], Mapping | tuple):
            return np.fromiter(items, object, len(items))
    elif isinstance(items, Mapping) or is_frame(items):
        return _with_fields(_chosen_columns(items, names))
    try:
        return plain_array(items)
    except ValueError as error:
        raise InputError(
            "Every row must have the same shape. Lay episodes of different lengths end to end."
        ) from error


def _chosen_columns(frame: Any, names: Sequence[str]) -> dict[str, NDArray[Any]]:
    columns = [(str(header), values) for header, values in columns_of(frame)]
    if names:
        levels = [(str(title), level) for title, level in index_of(frame)]
        columns += [level for level in levels if level[0] not in dict(columns)]
    chosen = (
        [each for each in columns if each[0] in names] if names else without_row_numbers(columns)
    )
    if len(dict(chosen)) < len(chosen):
        repeated = Counter(header for header, _ in chosen).most_common(1)[0][0]
        raise InputError(f"Two columns are called {repeated!r}; rename one.")
    if missing := [name for name in names if name not in dict(chosen)]:
        raise InputError(f"The observations have no column {listing(map(repr, missing))}.")
    return {header: as_column(header, values) for header, values in chosen}


def as_column(name: str, values: Any) -> NDArray[Any]:
    """Return `values` as numbers or as text, and never as objects. A missing one is an error."""
    column = as_batch(values)
    if column.dtype != object:
        return column
    if column.ndim != 1 or (len(column) and np.ndim(column[0])):
        return as_batch([np.asarray(row).tolist() for row in column])
    cells = [float(cell) if isinstance(cell, Decimal) else cell for cell in column]
    return labels_of_rows(name, cells)


def _with_fields(columns: Mapping[str, NDArray[Any]]) -> NDArray[Any]:
    lengths = {column.shape[:1] for column in columns.values()}
    if len(lengths) != 1 or lengths == {()}:
        raise InputError("There must be at least one column, and all of the same length.")
    layout = [(name, column.dtype, column.shape[1:]) for name, column in columns.items()]
    batch = np.empty(lengths.pop(), layout)
    for name, column in columns.items():
        batch[name] = column
    return batch


class SavesBatches(Saveable):
    """Saves each batch of dicts or tuples as a list, since a file holds no array of objects."""

    def saved_fields(self) -> dict[str, Any]:
        return {name: _listed(value) for name, value in super().saved_fields().items()}

    @classmethod
    def from_saved_fields(cls, fields: dict[str, Any]) -> Self:
        batches = {name: as_batch(rows) for name, rows in fields.items() if isinstance(rows, list)}
        return cls(**fields | batches)


def _listed(value: Any) -> Any:
    if getattr(value, "dtype", None) != np.dtype(object):
        return value
    return [
        tuple(row) if isinstance(row, np.ndarray) and row.dtype == object else row for row in value
    ]


def positions_among(labels: Labels, values: NDArray[Any]) -> Ints:
    """Return `labels.find(values)`, matching each distinct value only once."""
    if values.dtype.kind in "bu":
        values = values.astype(np.int64)
    if len(values) <= _FEW or values.dtype == object:
        return labels.find(values)
    seen, inverse = distinct(values)
    return labels.find(seen)[inverse]


def counting_from(start: Any, count: Any) -> Labels:
    """Return the labels of Gymnasium's `Discrete(count, start=start)`."""
    return Labels(int(count), np.arange(int(start), int(start + count)) if start else None)


@dataclass(frozen=True, eq=False)
class ObservationPart(Saveable):
    """A part of an observation: numbers of some `shape` or, if there are `labels`, one of them.

    Attributes:
        path: The keys or positions that lead to it; empty if it is the whole observation.
        complete: Whether any other label is an error. Labels gathered from data are not complete.
    """

    path: tuple[Any, ...] = ()
    shape: tuple[int, ...] = ()
    labels: Labels | None = None
    complete: bool = True

    def numbers(self, batch: NDArray[Any]) -> Floats:
        """Return this part of each observation, flattened."""
        values = as_floats("An observation", self.taken_from(batch))
        if values.size != len(batch) * math.prod(self.shape):
            raise InputError(
                f"The policy takes observations of shape {self.shape}, not {values.shape[1:]}."
            )
        return values.reshape(len(batch), math.prod(self.shape))

    def codes(self, batch: NDArray[Any]) -> Ints:
        """Return each observation's position among the labels; a new label comes after them."""
        assert self.labels is not None
        values = np.asarray(self.taken_from(batch))
        if values.ndim != 1:
            raise InputError(f"The policy takes one state, not an array of {values.shape[1:]}.")
        codes = positions_among(self.labels, values)
        if self.complete and (codes < 0).any():
            self.labels.index(values.tolist()[codes.argmin()], "state")
        return np.where(codes < 0, len(self.labels), codes)

    def taken_from(self, batch: NDArray[Any]) -> Any:
        """Return this part of each observation, as it is."""
        taken: Any = batch
        try:
            for key in self.path:
                if isinstance(taken, list) or (taken.dtype == object and taken.ndim == 1):
                    taken = [item[key] for item in taken]
                elif fields := taken.dtype.names:
                    taken = taken[fields[key] if isinstance(key, int) else str(key)]
                else:
                    taken = taken[:, key]
        except (LookupError, TypeError, ValueError) as error:
            raise InputError(f"An observation lacks the part {list(self.path)}.") from error
        return taken.tolist() if getattr(taken, "dtype", None) == np.dtype(object) else taken


@dataclass(frozen=True, eq=False)
class Encoder(Saveable):
    """How a policy reads observations: numbers are standardised, and labels are one-hot.

    Attributes:
        names: A table's columns. An observation is then a mapping by them, or a row in their order.
        mean, variance: Those of each number, over the `n_seen` observations so far.
    """

    parts: tuple[ObservationPart, ...]
    names: tuple[str, ...] = ()
    mean: Floats | float = 0.0
    variance: Floats | float = 0.0
    n_seen: int = 0

    @classmethod
    def for_space(cls, space: Any) -> Self:
        """Return the encoder of a Gymnasium observation space."""
        return cls(tuple(_parts_of_space(space, ())))

    @classmethod
    def for_data(cls, batch: NDArray[Any]) -> Self:
        """Return an encoder for such observations. Text, or one whole number, is a label."""
        return cls(tuple(_parts_of_data(batch, ())), batch.dtype.names or ())

    @cached_property
    def _numeric(self) -> list[ObservationPart]:
        return [part for part in self.parts if part.labels is None]

    @cached_property
    def _labelled(self) -> list[tuple[ObservationPart, int]]:
        """Each part that is a label, with the number of codes that it can take."""
        return [(p, len(p.labels) + (not p.complete)) for p in self.parts if p.labels is not None]

    @property
    def n_numbers(self) -> int:
        return sum(math.prod(part.shape) for part in self._numeric)

    @property
    def width(self) -> int:
        """The length of a feature vector."""
        return self.n_numbers + sum(size for _, size in self._labelled)

    @property
    def n_states(self) -> int | None:
        """How many different observations there are, or None if they hold real numbers."""
        return None if self._numeric else math.prod(size for _, size in self._labelled)

    @property
    def suits_table(self) -> bool:
        """Whether a table will do: data seldom shows every combination of several columns."""
        covered = len(self.parts) == 1 or all(part.complete for part in self.parts)
        return covered and 0 < (self.n_states or 0) <= _MOST_STATES_FOR_TABLE

    @cached_property
    def scale(self) -> Floats:
        """Each number's standard deviation, or 1 if it has not varied."""
        deviation = np.sqrt(self.variance)
        return np.where(deviation > _ROUNDING * np.abs(self.mean), deviation, 1.0)

    @cached_property
    def _plain(self) -> tuple[str, tuple[int, ...]] | None:
        """The kind and shape of an observation, if it is one vector or one index from 0."""
        if self.names or len(self.parts) != 1 or (part := self.parts[0]).path:
            return None
        if part.labels is None:
            return ("f", part.shape) if len(part.shape) == 1 else None
        return ("i", ()) if part.complete and part.labels.names is None else None

    def _is_plain(self, batch: Any, kind: str) -> TypeGuard[NDArray[Any]]:
        """Most environments' observations can skip the general way, which is slower than a step."""
        is_array = type(batch) is np.ndarray and batch.ndim > 0 and batch.dtype.kind == kind
        return is_array and (kind, batch.shape[1:]) == self._plain

    @cached_property
    def _rows(self) -> tuple[Floats, Floats]:
        return np.atleast_2d(self.mean), np.atleast_2d(self.scale)

    def features(self, observations: Any) -> Floats:
        """Return a row of `width` numbers for each observation."""
        if self._is_plain(observations, "f") and math.isfinite(np.vdot(observations, observations)):
            mean, scale = self._rows
            return (observations.astype(np.float64, copy=False) - mean) / scale
        batch = self._batch(observations)
        blocks = [(self._numbers(batch) - self.mean) / self.scale] if self._numeric else []
        for part, size in self._labelled:
            require_memory(
                16.0 * len(batch) * size,
                f"Giving each of {size:,} labels a column",
                "Use a tabular policy, or describe the states by numbers.",
            )
            blocks.append(np.equal.outer(part.codes(batch), np.arange(size)).astype(np.float64))
        return blocks[0] if len(blocks) == 1 else np.hstack(blocks)

    def states(self, observations: Any) -> Ints:
        """Return each observation's index, from 0 to `n_states` − 1."""
        if self._is_plain(observations, "i") and 0 < len(observations) <= _FEW:
            listed = observations.tolist()
            if min(listed) >= 0 and max(listed) < self._labelled[0][1]:
                return observations.astype(np.int64)
        batch = self._batch(observations)
        codes, sizes = zip(*[(p.codes(batch), size) for p, size in self._labelled], strict=True)
        return np.asarray(np.ravel_multi_index(codes, sizes))

    def having_seen(self, observations: Any) -> Self:
        """Return this encoder with these observations counted in its means and variances."""
        if not self._numeric:
            return self
        numbers = self._numbers(self._batch(observations))
        share = len(numbers) / (self.n_seen + len(numbers))
        shift = numbers.mean(axis=0) - self.mean
        variance = (1 - share) * (self.variance + share * shift**2) + share * numbers.var(axis=0)
        mean = self.mean + share * shift
        return replace(self, mean=mean, variance=variance, n_seen=self.n_seen + len(numbers))

    def _batch(self, observations: Any) -> NDArray[Any]:
        batch = as_batch(observations, self.names)
        if not self.names:
            return batch
        try:
            if batch.dtype.names:
                return batch[list(self.names)]
            if batch.dtype == object and batch.ndim == 1:
                by_name = isinstance(batch[0], Mapping)
                rows = [[row[name] for name in self.names] if by_name else row for row in batch]
                batch = np.array(rows, object)
            return batch.reshape(len(batch), len(self.names))
        except (KeyError, ValueError) as error:
            wanted = listing(map(repr, self.names), 12)
            raise InputError(f"An observation must give {wanted}, by name or in order.") from error

    def _numbers(self, batch: NDArray[Any]) -> Floats:
        blocks = [part.numbers(batch) for part in self._numeric]
        numbers = blocks[0] if len(blocks) == 1 else np.hstack(blocks)
        if not math.isfinite(numbers.sum()):
            row = np.isfinite(numbers).all(axis=1).argmin()
            place = f"Observation {row}" if len(batch) > 1 else "The observation"
            raise InputError(f"{place} is {batch[row]}; every number must be finite.")
        return numbers


def _parts_of_space(space: Any, path: tuple[Any, ...]) -> Iterator[ObservationPart]:
    from gymnasium import spaces

    match space:
        case spaces.Discrete():
            yield ObservationPart(path, labels=counting_from(space.start, space.n))
        case spaces.MultiDiscrete():
            for at in np.ndindex(space.shape):
                labels = counting_from(space.start[at], space.nvec[at])
                yield ObservationPart(path + at, labels=labels)
        case spaces.Box() | spaces.MultiBinary():
            yield ObservationPart(path, space.shape)
        case spaces.Dict() | spaces.Tuple():
            inner = space.items() if isinstance(space, spaces.Dict) else enumerate(space)
            for key, subspace in inner:
                yield from _parts_of_space(subspace, (*path, key))
        case _:
            raise InputError(
                f"Observations of the kind {space} have no fixed size. Wrap the environment so "
                "that they are a Box, Discrete, MultiDiscrete, or a Dict or Tuple of those."
            )


def _parts_of_data(batch: NDArray[Any], path: tuple[Any, ...]) -> Iterator[ObservationPart]:
    if keys := _keys_within(batch):
        for key in keys:
            column = as_batch(ObservationPart((key,)).taken_from(batch))
            yield from _parts_of_data(column, (*path, key))
    elif np.ndim(batch[0]) == 0 and batch.dtype.kind in ("OU" if path else "iuOU"):
        seen, _ = distinct(label_array(batch))
        yield ObservationPart(path, labels=Labels(len(seen), seen), complete=False)
    else:
        yield ObservationPart(path, np.shape(batch[0]))


def _keys_within(batch: NDArray[Any]) -> Sequence[Any]:
    """Return the keys of an observation's parts, or none if it is one label or all numbers."""
    first = batch[0]
    if isinstance(first, Mapping):
        return list(first)
    mixed = batch.dtype.kind in "OU" and isinstance(first, tuple | np.ndarray)
    if batch.dtype.names or (mixed and not all(isinstance(item, Real) for item in first)):
        return range(len(first))
    return []
