"""The names that users give to states, actions, links and the like."""

import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from ulterior.core.archive.file import Saveable
from ulterior.core.arrays import distinct, positions_in, renumber
from ulterior.core.errors import InputError
from ulterior.core.frames import plain_array
from ulterior.core.text import suggestion
from ulterior.core.types import Ints

PADDED = r"^(?:(-?[0-9]+)[.,]0+|([0-9]{4}-[0-9]{2}-[0-9]{2})[ T]00:00:00)$"
"""Matches 12.0 and 12,0, which spreadsheets write for the label 12, and a date at midnight."""

TRUTHS = ("True", "False", "TRUE", "FALSE")
"""How Python and spreadsheets write the labels true and false."""

BLANK = -1
"""The code of a blank cell in a column of labels."""

_MOST_TO_SUGGEST_FROM, _MANY = 50_000, 16


def label_key(label: object) -> str:
    """Return the text by which a label is matched: 12, 12.0 and " 12" agree, 007 and 7 do not."""
    key = re.sub(PADDED, r"\1\2", unicodedata.normalize("NFC", str(label).strip()))
    return key.lower() if key in TRUTHS else key


def label_array(labels: Iterable[Any]) -> NDArray[Any]:
    """Return a flat array of numbers if every label is one, and otherwise of text."""
    if hasattr(labels, "__array__"):
        array = plain_array(labels)
        if array.ndim == 1 and array.dtype.kind in "iufU":
            return array
        labels = labels if array.dtype.kind in "mM" else array  # Dates keep their own spelling.
    items = list(labels)
    if all(isinstance(item, int | np.integer) and not isinstance(item, bool) for item in items):
        if all(-(2**63) <= item < 2**63 for item in items):
            return np.array(items, np.int64)
    elif all(isinstance(item, float) or _is_small_integer(item) for item in items):
        return np.array(items, np.float64)
    return np.array([str(item) for item in items], np.str_)


def labels_of_rows(name: str, values: Iterable[Any]) -> NDArray[Any]:
    """Return `label_array(values)`, or name a row that is missing, where that is no label."""
    cells = plain_array(values) if hasattr(values, "__array__") else np.fromiter(values, object)
    missing = cells != cells if cells.dtype != object else [*map(_is_missing, cells)]
    if np.any(missing):
        raise InputError(f"Row {np.argmax(missing)} of {name} is missing. Fill it in, or drop it.")
    return label_array(values if cells.dtype.kind in "mM" else cells)


def _is_missing(cell: Any) -> bool:
    return not isinstance(cell, str) and str(cell) in ("None", "nan", "<NA>", "NaT")


def _is_small_integer(item: Any) -> bool:
    return (
        isinstance(item, int | np.integer) and not isinstance(item, bool) and abs(int(item)) < 2**53
    )


@dataclass(frozen=True, eq=False)
class Labels(Saveable):
    """Distinct labels for the indices 0 to `count` − 1. With no `names`, each index is its own."""

    count: int
    names: NDArray[Any] | None = None

    @classmethod
    def of(cls, labels: Iterable[Any] | None, count: int, what: str) -> Self:
        """Return a user's labels for `count` things called `what`, checked."""
        if labels is None:
            return cls(count)
        if isinstance(labels, cls) and len(labels) == count:
            return labels
        made = cls(count, label_array(labels).copy())
        if len(made.values) != count:
            raise InputError(f"There are {count:,} {what}s but {len(made.values):,} labels.")
        repeats = np.flatnonzero(made.find(made.values) != np.arange(count))
        if len(repeats):
            raise InputError(f"Two {what}s have the label {made[repeats[0]]!r}.")
        return made

    @cached_property
    def values(self) -> NDArray[Any]:
        """Every label, as an array of numbers or of text."""
        return np.arange(self.count) if self.names is None else self.names

    def __len__(self) -> int:
        return self.count

    def __iter__(self) -> Iterator[Any]:
        labels: list[Any] = self.values.tolist()
        return iter(labels)

    def __getitem__(self, index: int | np.integer[Any]) -> Any:
        return int(index) if self.names is None else self.names[index].item()

    def find(self, labels: Iterable[Any]) -> Ints:
        """Return the index of each label, or −1 where there is no such label."""
        wanted = label_array(labels)
        if wanted.dtype.kind == "i" and self.values.dtype.kind == "i":
            if self.names is None:
                return np.where((wanted >= 0) & (wanted < self.count), wanted, -1)
            if len(wanted) > _MANY * self.count:  # Search for each label once.
                labels, which = distinct(wanted)
                if len(labels) < len(wanted):
                    return self.find(labels)[which]
            order, ordered = self._sorted
            found = positions_in(ordered, wanted)
            return np.where(found >= 0, order[found], -1) if self.count else found
        known = self._by_key
        keys = (label if label in known else label_key(label) for label in wanted.tolist())
        return np.array([known.get(key, -1) for key in keys], np.int64)

    def find_written(self, keys: Sequence[str]) -> Ints:
        """Like `find`, for labels in an expression or a model file, where true is 1."""
        truths = [{"0": "false", "1": "true"}.get(key, key) for key in keys]
        return np.maximum(self.find(keys), self.find(truths))

    def index(self, label: object, what: str) -> int:
        """Return the index of one label, or raise an error that suggests the nearest."""
        if self.names is None and isinstance(label, int | np.integer) and 0 <= label < self.count:
            return int(label)
        if (found := self._by_key.get(label_key(label))) is None:
            raise InputError(f"There is no {what} {label!r}.{self.suggest(label)}")
        return found

    def suggest(self, label: object, among: Ints | None = None) -> str:
        """Return " Did you mean 'x'?" for the label nearest to a mistyped one, or ""."""
        candidates = self.values if among is None else self.values[among]
        return suggestion(str(label), candidates[:_MOST_TO_SUGGEST_FROM].astype(str).tolist())

    def union(self, *others: "Labels") -> "Labels":
        """Return these labels and the others', once each. Numbers come in order of size."""
        merged = self
        for other in others:
            parts = merged.values, other.values[merged.find(other.values) < 0]
            if len(parts[1]):
                if parts[0].dtype.kind == parts[1].dtype.kind != "U":
                    names = np.sort(np.concatenate(parts))
                else:
                    names = np.concatenate([part.astype(str) for part in parts])
                merged = Labels(len(names), names)
        return merged

    def followed_by(self, other: "Labels") -> "Labels":
        """Return these labels at their own indices, and then any that only the other has."""
        parts = [self.values, other.values[self.find(other.values) < 0]]
        if not len(parts[1]):
            return self
        if parts[0].dtype.kind != parts[1].dtype.kind:
            parts = [part.astype(str) for part in parts]
        return Labels(sum(map(len, parts)), np.concatenate(parts))

    @cached_property
    def _sorted(self) -> tuple[Ints, NDArray[Any]]:
        order = np.argsort(self.values, kind="stable")
        return order, self.values[order]

    @cached_property
    def _by_key(self) -> dict[str, int]:
        return {label_key(label): index for index, label in enumerate(self)}


class LabelColumn(NamedTuple):
    """Each row's index into `labels`, or `BLANK`. The labels are distinct and sorted."""

    codes: Ints
    labels: Labels

    @classmethod
    def of(cls, values: Iterable[Any], name: str = "the groups") -> "LabelColumn":
        """Return the column that holds these labels, one for each row."""
        names, codes = np.unique(labels_of_rows(name, values), return_inverse=True)
        return cls(codes.astype(np.int32), Labels(len(names), names))

    def compacted(self) -> "LabelColumn":
        """Return the same column, without the labels that no row holds."""
        used, codes = renumber(self.codes + 1, len(self.labels) + 1)
        has_blank = int(used[0] == 0)
        names = self.labels.values[used[has_blank:] - 1]
        return LabelColumn(codes - has_blank, Labels(len(names), names))
