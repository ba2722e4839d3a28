"""Puts the rows of a table of steps in order, and works out the time of each."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ulterior.core.arrays import offsets_of, segment_of
from ulterior.core.errors import InputError
from ulterior.core.stamps import DAY, seconds_of_stamps
from ulterior.core.text import counted, name_key
from ulterior.core.types import Bools, Floats, Ints
from ulterior.io.tables.records import Records
from ulterior.model.labels import Labels

_SLACK = 0.15  # Of a step: months differ in length, clocks change for summer, and loggers drift.
_FIRST_STEP = "--first-step N (first_step= in Python)"


@dataclass(frozen=True)
class Timeline:
    """Rows sorted into episodes.

    Attributes:
        order: The table's row at each position.
        offsets: Where each episode starts.
        steps: Each position's time, or with no horizon its step as written.
        origin: The step that means time 0; None if the table has no steps.
    """

    order: Ints | slice
    offsets: Ints
    steps: Ints
    ordered: bool = True
    episode_labels: Labels | None = None
    horizon: int | None = None
    origin: int | None = None

    @cached_property
    def continues(self) -> Bools:
        """Whether the next position holds the very next step of the same episode."""
        continues = np.append(np.diff(self.steps) == 1, False)
        continues[self.offsets[1:] - 1] = False
        return continues

    def check_horizon(self, deciding: Bools, place: Callable[[Any], str]) -> None:
        """Raise if a step that was written as a decision falls outside the horizon."""
        if self.horizon is None or self.origin is None:
            return
        if (outside := deciding & ((self.steps < 0) | (self.steps >= self.horizon))).any():
            row = outside.argmax()
            raise InputError(
                f"{place(row)}: the step is {self.steps[row] + self.origin}, but a horizon of "
                f"{self.horizon} has the steps {self.origin} to {self.origin + self.horizon - 1}. "
                f"Give a longer horizon or, if steps are counted from N, {_FIRST_STEP}."
            )


def timeline_of(
    read: Records, horizon: int | None, first_step: int | None, unordered: bool, sequence: bool
) -> Timeline:
    """Return the order of a table's rows. `sequence` reads a table with no order as one episode."""
    n_rows, episodes = read.n_rows, read.labels.get("episode")
    if unordered or not (episodes or "step" in read.numbers):
        if horizon is not None and not unordered:
            raise InputError(
                f"{read.table.name} has neither a step nor an episode column, and with a horizon "
                "the time of a decision matters. Add one; or if the rows are independent draws, "
                "use --unordered with --start (unordered= and start= in Python)."
            )
        if sequence and not unordered and "next_state" not in read.labels:
            return Timeline(slice(None), np.array([0, n_rows]), np.arange(n_rows))
        return Timeline(slice(None), np.arange(n_rows + 1), np.zeros(n_rows, np.int32), False)
    codes, labels = episodes or (np.zeros(n_rows, np.int32), None)
    offsets = offsets_of(np.bincount(codes))
    if "step" not in read.numbers:
        places = np.arange(n_rows) - offsets[segment_of(offsets)]
        return Timeline(sort_rows(codes, None, offsets)[0], offsets, places, episode_labels=labels)
    if first_step is None and not read.dated and (seconds := _as_seconds(read)) is not None:
        read.numbers["step"] = seconds
        read.dated.add("step")
    if "step" in read.dated:
        read.numbers["step"] = _steps_from_dates(read, codes, first_step)
    origin = (first_step or 0) if horizon else 0
    steps = _times(read, origin)
    if horizon is not None and first_step is None and steps.min() > 0:
        raise InputError(
            f"{read.table.name} has no step 0: its steps run from {steps.min()} to {steps.max()}. "
            f"With a horizon, say which step is time 0, by {_FIRST_STEP}: {steps.min()} if "
            "episodes start there, or 0 if the log begins part of the way through."
        )
    order, twins = sort_rows(codes, steps, offsets)
    if twins:
        if labels is None:  # Rows that share a step, with no episodes, are draws at known times.
            return Timeline(slice(None), np.arange(n_rows + 1), steps, True, None, horizon, origin)
        repeated = twins[1]
        step = read.cell(repeated, "step") if read.dated else steps[repeated] + origin
        raise read.fault(
            repeated,
            f"episode {labels[codes[repeated]]!r} has step {step} twice. "
            "Give each episode its own label, and each step one row.",
        )
    return Timeline(order, offsets, steps[order], True, labels, horizon, origin)


def _as_seconds(read: Records) -> Floats | None:
    """Return numbers that are times and no count. A fraction under the header `step` is a slip."""
    numbers = read.numbers["step"]
    seconds = seconds_of_stamps(numbers)
    is_clock = name_key(read.table.header("step")) != "step" and (numbers[:1000] % 1).any()
    return numbers if seconds is None and is_clock else seconds


def _steps_from_dates(read: Records, episodes: Ints, first_step: int | None) -> Floats:
    """Return steps that count from each episode's first row.

    If the times keep to a clock, a tick without a row is a missing step. Days that are never at a
    weekend are working days. Irregular times give only the order.
    """
    if first_step:
        raise InputError(
            f"{read.table.name} has dates or times for steps, so each episode's first row is time "
            f"0. Leave out {_FIRST_STEP}, or number the steps."
        )
    order = np.lexsort((read.numbers["step"], episodes))
    times, within = read.numbers["step"][order], np.diff(episodes[order]) == 0
    leaps, seconds = _ticks(np.where(within, np.diff(times), 0))
    if abs(seconds / DAY - 1) < _SLACK and leaps.max() > 1:
        days = (times // DAY).astype("M8[D]")
        if np.is_busday(days).all():
            leaps = np.where(leaps > 1, np.busday_count(days[:-1], days[1:]), leaps)
    ticks, steps = np.append(0, np.cumsum(leaps)), np.empty(len(order))
    steps[order] = ticks - np.maximum.accumulate(np.where(np.append(False, within), 0, ticks))
    if len(gaps := order[1:][leaps > 1]):
        read.table.say(
            f"{read.place(gaps[0])}: steps are {timedelta(seconds=round(seconds, 3))} apart, so "
            f"some are taken to be missing before this one ({counted(len(gaps), 'such gap')}). If "
            "none is missing, number the steps."
        )
    return steps


def _ticks(waits: Floats) -> tuple[Ints, float]:
    """Return how many ticks each wait is, and the tick's length; 0 if there is no regular one."""
    moved: Bools = waits > 0
    if moved.any():
        single = moved & (waits < (1 + 2 * _SLACK) * waits[moved].min())
        ticks = waits / (unit := float(waits[single].mean()))
        on_time = np.abs(ticks - np.round(ticks)) <= _SLACK * np.maximum(ticks / 3, 1)
        if 2 * single.sum() >= moved.sum() and on_time.all():
            return np.round(ticks).astype(np.int64), unit
    return moved.astype(np.int64), 0.0


def times_in_model(read: Records, horizon: int, first_step: int | None) -> Ints:
    """Return the times in the `step` column of a model's table, with −1 for a blank: any time."""
    origin, blank = first_step or 0, np.isnan(written := read.numbers["step"])
    filled = replace(read, numbers={"step": np.where(blank, origin, written)})
    times = filled.whole_numbers("step") - origin
    Timeline(slice(None), times[:0], times, horizon=horizon, origin=origin).check_horizon(
        ~blank, read.place
    )
    return np.where(blank, -1, times)


def _times(read: Records, origin: int) -> Ints:
    steps = read.whole_numbers("step")
    del read.numbers["step"]  # A long log has no memory to spare.
    steps -= origin
    return steps.astype(np.int32) if max(-steps.min(), steps.max()) < 2**30 else steps


def sort_rows(
    episodes: Ints, steps: NDArray[Any] | None, offsets: Ints
) -> tuple[Ints | slice, list[int]]:
    """Return the order of the rows by episode and step, and any two rows that share both."""

    def rising(ordered_steps: NDArray[Any]) -> Bools:
        rises = ordered_steps[1:] > ordered_steps[:-1]
        rises[offsets[1:-1] - 1] = True
        return rises

    is_grouped = (episodes[1:] >= episodes[:-1]).all()
    is_whole = steps is not None and steps.dtype.kind == "i"
    if is_grouped or not is_whole:  # Each episode's rows are usually in order as they stand.
        order: Ints | slice = slice(None) if is_grouped else np.argsort(episodes, kind="stable")
        if steps is None or rising(steps[order]).all():
            return order, []
    assert steps is not None
    if is_whole and (span := int(steps.max()) - int(steps.min()) + 1) * len(offsets) < 2**62:
        order = np.argsort(episodes * np.int64(span) + steps)  # Several times faster than two keys.
    else:
        order = np.lexsort((steps, episodes))
    rises = rising(steps[order])
    return order, [] if rises.all() else sorted(order[rises.argmin() :][:2].tolist())
