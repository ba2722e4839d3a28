"""Turns observations of any layout into what a policy's function takes: features, or a row."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from numbers import Real
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from ulterior.core.archive.file import Saveable
from ulterior.core.arrays import as_floats, distinct
from ulterior.core.errors import InputError
from ulterior.core.resources import require_memory
from ulterior.core.text import listing
from ulterior.core.types import Floats, Ints
from ulterior.model.labels import Labels, label_array
from ulterior.model.policies.batches import as_batch, counting_from, positions_among

_ROUNDING = 1e-9
_MOST_STATES_FOR_TABLE = 1_000_000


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

    def features(self, observations: Any) -> Floats:
        """Return a row of `width` numbers for each observation."""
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
