"""The values of state variables, and the counted distributions by which they move."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from scipy.special import chdtrc

from ulterior.core.archive.file import Saveable
from ulterior.core.arrays import combined, distinct, offsets_of, positions_in, sums_by
from ulterior.core.errors import InputError
from ulterior.core.types import Bools, Floats, Ints
from ulterior.model.expressions import Column, Expression, Rows, blanks, is_text
from ulterior.model.labels import LabelColumn, Labels, label_key
from ulterior.panels.model_file import MOST_BINS, Variable

_SLACK = 1e-9  # Of a bin: 0.7 + 0.1 belongs in the bin that begins at 0.8.


class Domain:
    """A variable's values, or its bins' lower edges. A new value is added after the others."""

    def __init__(self, variable: Variable, values: NDArray[Any] | None = None) -> None:
        self.variable, self.is_set = variable, values is not None
        self.values: NDArray[Any] = np.zeros(0) if values is None else values

    def __len__(self) -> int:
        return len(self.values)

    @property
    def is_binned(self) -> bool:
        """Increments need even steps, so whole numbers are then bins of width 1."""
        return self.variable.is_binned or self.variable.moves == "increments"

    def column(self, codes: Ints) -> Column:
        """Return the values of these codes."""
        if self.values.dtype.kind == "U":
            return LabelColumn(codes, Labels(len(self), self.values))
        return self.values[codes]

    def codes(
        self, source: Expression, rows: Rows, say: Callable[[str], None] | None = None
    ) -> Ints:
        """Return the code of an expression's value on each row. `say` takes any remark."""
        values = None if self.is_binned else source.values(rows)
        if isinstance(values, LabelColumn) and is_text(values):
            if blanks(values).any():
                raise source.fault(rows, blanks(values))
            return self._added(*distinct(values.codes), values.labels)
        numbers = source.numbers(rows)
        if not self.is_binned:  # Rounding keeps a rule's 0.1 + 0.2 from being a new value.
            return self._added(*_distinct(np.round(numbers, 10) if self.variable.next else numbers))
        if not self.is_set:
            self.values, self.is_set = self._edges(numbers, rows), True
        slack = _SLACK * np.diff(self.values).min(initial=self.variable.width or 1)
        codes = np.searchsorted(self.values - slack, numbers, side="right").astype(np.int32) - 1
        if codes.min(initial=0) < 0 and not (self.variable.bins and not self.variable.width):
            raise InputError(
                f"{source.text} is {numbers[codes.argmin()]:g} {rows.places(codes < 0)}, below the "
                f"first bin, which begins at {self.values[0]:g}. Give a width and a smaller low."
            )
        if say and not self.variable.bins:
            last = self.values[-1]
            if (beyond := numbers >= last + (self.variable.width or 1)).any():
                say(
                    f"{source.text} is {numbers[beyond.argmax()]:g} {rows.places(beyond)}, above "
                    f"all that was fitted, and is taken as {last:g}. To reach it, fit again with "
                    f"a width and more bins under [{self.variable.key}]."
                )
        return np.maximum(codes, 0)

    def extend(self, source: Expression, rows: Rows) -> None:
        """Add the bins that new rows need, if the model sets no limit to them."""
        if self.is_set and self.variable.width and not self.variable.bins:
            self.values = self._edges(np.append(source.numbers(rows), self.values[-1]), rows)

    def check_reset(self, cells: Ints, outcomes: Ints, resets: Bools) -> None:
        """Raise if moves after a reset differ from the others, as when it starts elsewhere.

        Without bins, the first value is merely the smallest in the panel. This is a G-test.
        """
        if self.values[0] == 0:
            return

        def tally(*keys: Any) -> tuple[float, int]:
            counts = np.bincount(combined(keys, len(cells))[1])
            return float(counts @ np.log(counts)), len(counts)

        whole, apart = tally(cells, outcomes), tally(cells, resets, outcomes)
        sizes, sizes_apart = tally(cells), tally(cells, resets)
        gain = (apart[0] - sizes_apart[0]) - (whole[0] - sizes[0])
        if chdtrc(max(whole[1] - sizes[1], 1), 2 * max(gain, 0)) < 1e-4:
            raise InputError(
                f"reset starts from the first value, {texts_of(self.values[:1])[0]}, but in the "
                "panel the moves after it are unlike the others. Say where it starts, as in "
                'width = 1 and low = 0; or drop it, and add "action" to given.'
            )

    def _added(self, seen: NDArray[Any], codes: Ints, labels: Labels | None = None) -> Ints:
        if labels is None and self.values.dtype.kind != "U":
            order = np.argsort(self.values)
            found = np.append(order, -1)[positions_in(self.values[order], seen)]
        else:
            seen, self.values = (
                texts_of(seen if labels is None else labels.values[seen]),
                texts_of(self.values),
            )
            found = Labels(len(self), self.values).find(seen)
        new = np.flatnonzero(found < 0)
        found[new] = len(self) + np.arange(len(new))
        self.values = np.append(self.values, seen[new])
        return found.astype(np.int32)[codes]

    def _edges(self, numbers: Floats, rows: Rows) -> Floats:
        width, low, bins = self.variable.width, self.variable.low, self.variable.bins
        if width is None and bins:
            shares = np.arange(bins) / bins
            return np.unique(np.sort(numbers)[(shares * len(numbers) + _SLACK).astype(np.int64)])
        if width is None:
            if (fractions := numbers % 1 != 0).any():
                raise InputError(
                    f"it is {numbers[fractions.argmax()]:g} {rows.places(fractions)}, and "
                    "increments need whole numbers or bins. Give a width."
                )
            width, low = 1.0, numbers.min()
        if (count := bins or max((numbers.max() - low) / width + _SLACK, 0) // 1 + 1) > MOST_BINS:
            raise InputError(
                f"a width of {width:g} would need {count:,.0f} bins to reach {numbers.max():g}. "
                "Give a greater width, or a number of bins."
            )
        with np.errstate(all="ignore"):
            edges: Floats = np.round(low + width * np.arange(count), 11 - int(np.log10(width)))
        if not (np.isfinite(edges).all() and (np.diff(edges) > 0).all()):
            raise InputError(
                f"bins of width {width:g} from {low:g} cannot be told apart, as numbers hold only "
                "about 15 digits. Give a greater width, or a low nearer 0."
            )
        return edges


def _distinct(numbers: Floats) -> tuple[Floats, Ints]:
    """A search is quicker than the sort that would give each number's place."""
    found = np.unique(numbers)
    return found + 0.0, np.searchsorted(found, numbers)


def texts_of(values: NDArray[Any]) -> NDArray[np.str_]:
    """Return values as they are written in a label: 5000, not 5000.0."""
    return (
        values if values.dtype.kind == "U" else np.array(list(map(label_key, values.tolist())), str)
    )


@dataclass(frozen=True, eq=False)
class Counted(Saveable):
    """The outcomes that followed each combination of values. `Factors` holds their chances.

    Attributes:
        levels: The values seen of each thing that the distributions are given.
        cells: Each distribution's combination of those, as a flat index, in order.
        starts: Distribution k has the outcomes from `starts[k]` to `starts[k + 1] − 1`.
        outcomes: Each one's next code, or change of code; or for an ending, 1 if it ends.
    """

    levels: tuple[Floats, ...]
    cells: Ints
    starts: Ints
    outcomes: Ints

    @classmethod
    def of(cls, given: Sequence[Floats], cases: Ints, outcomes: Ints) -> tuple[Self, Ints]:
        """Return the distributions, and each observation's place among their outcomes.

        Each observation is one of the `cases`, and `given` holds each case's values.
        """
        levels = tuple(np.unique(values) for values in given)
        cells, cell_of = distinct(_cells(levels, given, cases.max(initial=0) + 1))
        examples, seen = combined([cell_of[cases], outcomes], len(cases))
        used, owners = distinct(cell_of[cases[examples]])
        starts = offsets_of(np.bincount(owners))
        return cls(levels, cells[used], starts, outcomes[examples]), seen

    def find(self, given: Sequence[Floats], count: int) -> Ints:
        """Return each case's distribution, or −1 if none like it was seen."""
        return positions_in(self.cells, _cells(self.levels, given, count))


def _cells(levels: Sequence[Floats], given: Sequence[Floats], count: Any) -> Ints:
    if np.prod([float(len(each)) for each in levels]) >= 2**62:
        raise InputError("it is given too many combinations of values. Give it fewer.")
    cells = np.zeros(len(given[0]) if given else count, np.int64)
    for seen, values in zip(levels, given, strict=True):
        found = positions_in(seen, values)
        cells = np.where((found < 0) | (cells < 0), -1, cells * len(seen) + found)
    return cells


def action_apart(cells: Ints, actions: Ints, outcomes: Ints) -> int | None:
    """Return an action that its moves all but give away, though they are pooled with others'.

    A G-test alone would also reject the slight differences that pooling is meant to pass over.
    """
    examples, alike = combined([cells, actions, outcomes], len(cells))
    counts, (cells, actions, outcomes) = (
        np.bincount(alike),
        (each[examples] for each in (cells, actions, outcomes)),
    )

    def totals(*keys: Ints) -> tuple[Floats, int]:
        found, codes = combined(keys, len(counts))
        return sums_by(codes, counts.astype(np.float64))[codes], len(found)

    (of_cell, n_cells), (of_outcome, n_outcomes) = totals(cells), totals(cells, outcomes)
    # How hard each action is to guess, in nats: before its move is seen, and after.
    before = np.bincount(actions, counts * np.log(of_cell / totals(cells, actions)[0]))
    after = np.bincount(actions, counts * np.log(of_outcome / counts))
    gains = np.where(after < 0.1 * before, before - after, 0)
    is_plain = chdtrc(max(n_outcomes - n_cells, 1), 2 * gains.max(initial=0)) < 1e-6
    return int(gains.argmax()) if is_plain else None


def uncensored(cells: Ints, before: Ints, after: Ints, n_bins: int) -> Bools:
    """Return the moves that began too far from the first and last bins for those to cut them short.

    Counting the others would shrink the increments, since the last bin takes all above it.
    """
    kept = np.ones(len(cells), np.bool_)
    for room, change in (n_bins - 1 - before, after - before), (before, before - after):
        furthest = np.zeros(cells.max(initial=0) + 1, change.dtype)
        np.maximum.at(furthest, cells, change)
        at_risk = furthest[cells] > room
        is_cut = np.bincount(cells[at_risk & (change == room)], minlength=len(furthest)) > 0
        kept &= ~(at_risk & is_cut[cells])
    if (lost := np.bincount(cells, kept)[cells] == 0).any():
        raise InputError(
            f"changes of up to {np.abs(after - before)[lost].max()} are cut short by the first or "
            f"last of its {n_bins} bins, wherever they start. Give more bins, or let moves = "
            '"counted".'
        )
    return kept
