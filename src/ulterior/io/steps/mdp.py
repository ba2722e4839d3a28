"""Reads and writes the tables that define an MDP: its transitions, start and final values."""

from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import numpy as np

from ulterior.core.arrays import grouped, segment_of
from ulterior.core.database import write_table
from ulterior.core.errors import InputError
from ulterior.core.files import FilePath
from ulterior.core.frames import is_frame
from ulterior.core.types import Floats, Ints
from ulterior.io.steps.timeline import times_in_model
from ulterior.io.tables.columns import shared_columns
from ulterior.io.tables.sources import TableSource, is_path
from ulterior.io.tables.table import Table
from ulterior.model.checking.assembly import (
    SUM_TOLERANCE,
    Rows,
    check_start,
    check_timing,
    rows_from_entries,
    terminal_mask,
)
from ulterior.model.labels import Labels
from ulterior.model.mdp import MDP
from ulterior.model.pairs import END

_LABELS = ("state", "action", "next_state")


def read_mdp(
    transitions: TableSource,
    *,
    discount: float | None = None,
    horizon: int | None = None,
    terminal: Any = None,
    start: Any = None,
    final_values: Any = None,
    first_step: int | None = None,
    columns: Mapping[str, str] | None = None,
) -> MDP:
    """Return the MDP of a table `state, action, next_state, probability`, and perhaps `reward`.

    Repeated rows add up, and a pair with no row is unavailable. If a pair is listed for several
    values of a column `step`, the table varies with the step; a blank there stands for the rest.

    Args:
        terminal: The labels of the states that end an episode.
        start: A table `state, probability`, or a {state: probability} mapping.
        final_values: A table `state, value`, or a {state: value} mapping. Other states have 0.
        first_step: The value of `step` that means time 0.
        columns: Your own names for the columns, as {"state": "zone"}.
    """
    discount, horizon = check_timing(discount, horizon)
    with shared_columns(columns) if is_table(start) or is_table(final_values) else nullcontext():
        table = TransitionTable(transitions, columns)
        rows = table.over_time(horizon, first_step, terminal)
        first = read_start(start, table.states, columns)
        final = read_final_values(final_values, table.states, columns)
    mdp = MDP.from_rows(rows, discount=discount, horizon=horizon, start=first, terminal=terminal)
    return mdp.replace(final_values=final)


class TransitionTable:
    """A transitions table that has been read, with the `states` and `actions` that it names."""

    def __init__(self, source: TableSource, columns: Mapping[str, str] | None) -> None:
        self._table = table = Table(source, "transitions", [*_LABELS, "probability"], columns)
        numbers = ["probability", "reward"] if table.has("reward") else ["probability"]
        self._read = read = table.read(_LABELS, numbers, infinite_ok=["reward"])
        read.not_negative("probability")
        self.states = read.labels["state"].labels.union(read.labels["next_state"].labels)
        self.actions = read.labels["action"].labels

    def rows(self, states: Labels, actions: Labels, terminal: Any) -> Rows:
        """Return its rows, under labels that include its own, to go beside counted ones."""
        rows = self._rows(self._entries(states, actions), states, actions)
        if self._table.has("step") and (repeated := _repeated(rows, terminal)):
            raise InputError(
                f"{self._table.name}: {repeated}. Beside counted transitions, they cannot vary "
                "with the step: give one step's, or a full transitions table."
            )
        return rows

    def over_time(
        self, horizon: int | None, first_step: int | None, terminal: Any
    ) -> Rows | Iterator[Rows]:
        """Return its rows; or each step's, if a pair has probabilities for more than one."""
        table, labels = self._table, (self.states, self.actions)
        rows = self._rows(self._entries(*labels), *labels)
        if not table.has("step"):
            spare = table.others(*_LABELS, "probability", "reward") if horizon else []
            if spare and (repeated := _repeated(rows, terminal)):
                raise InputError(
                    f"{table.name}: {repeated}. List every next state once; or if a column such as "
                    f"{spare[0]!r} is the step, call it step, or use --column step=YOURS "
                    "(columns= in Python)."
                )
            return rows
        if not (repeated := _repeated(rows, terminal)):
            if horizon is not None:
                table.say(
                    f"{table.name}: no pair is listed for two steps, so the column "
                    f"{table.header('step')!r} is ignored, and every row holds at every step."
                )
            return rows
        if horizon is None:
            raise InputError(
                f"{table.name}: {repeated}. If they vary with the step, give a horizon."
            )
        read = table.read(numbers=["step"], blank_ok=["step"])
        return self._by_step(times_in_model(read, horizon, first_step), horizon, first_step or 0)

    def _by_step(self, times: Ints, horizon: int, first_step: int) -> Iterator[Rows]:
        entries, width = self._entries(self.states, self.actions), np.int64(len(self.actions))
        keys = entries[0] * width + entries[1]
        # Entries of probability 0 give every step a row for the same pairs, and for every state.
        listed = np.union1d(keys, np.arange(len(self.states)) * width)
        padding = *np.divmod(listed, width), np.zeros_like(listed), *np.zeros((2, len(listed)))
        starts, order = grouped(times + 1, horizon + 1)
        at_any_time, *by_time = np.split(order, starts[1:-1])
        for own in by_time:
            used = np.append(own, at_any_time[~np.isin(keys[at_any_time], keys[own])])
            parts = [
                None if column is None else np.append(column[used], extra)
                for column, extra in zip(entries, padding, strict=True)
            ]
            yield replace(self._rows(parts, self.states, self.actions), first_step=first_step)

    def _entries(self, states: Labels, actions: Labels) -> Any:
        read, name = self._read, self._table.name
        indices = map(read.indices, _LABELS, (states, actions, states), [name] * 3)
        return *indices, read.numbers["probability"], read.numbers.get("reward")

    def _rows(self, entries: Any, states: Labels, actions: Labels) -> Rows:
        rows = rows_from_entries(*entries, labels=(states, actions))  # type: ignore[misc]
        return replace(rows, source=self._table.name, first_arrival=self._first_arrival)

    def _first_arrival(self, state: object) -> str | None:
        codes, labels = self._read.labels["next_state"]
        found = labels.find([state])[0]
        return self._read.place((codes == found).argmax()) if found >= 0 else None


def _repeated(rows: Rows, terminal: Any) -> str:
    """Return which pair has more than one step's probabilities, for a message; or ""."""
    counted = ~terminal_mask(terminal, rows.state_labels)[rows.states] & (rows.rewards > -np.inf)
    if not (over := counted & (rows.matrix.sum(axis=1) > 1 + SUM_TOLERANCE)).any():
        return ""
    return f"the probabilities of {rows.describe(over.argmax())} sum to more than 1"


def is_table(start: Any) -> bool:
    """Return whether a start or final values are a table, and not something `MDP` takes."""
    if isinstance(start, Mapping):
        return bool(np.ndim(next(iter(start.values()), 0)))
    return is_path(start) or is_frame(start)


def read_start(start: Any, states: Labels, columns: Mapping[str, str] | None) -> Floats | None:
    """Return the start probabilities, from a table or from anything that `MDP` takes."""
    if not is_table(start):
        return check_start(start, states)
    table = Table(start, "start", ["state", "probability"], columns, [states])
    read = table.read(["state"], ["probability"])
    read.not_negative("probability")
    named = read.indices("state", states, "the transitions")
    try:
        return check_start(np.bincount(named, read.numbers["probability"], len(states)), states)
    except InputError as error:
        raise InputError(f"{read.table.name}: {error}") from None


def read_final_values(
    values: Any, states: Labels, columns: Mapping[str, str] | None, *, strict: bool = True
) -> Any:
    """Return final values for `MDP`. Unless `strict`, a table may hold other states too."""
    if not is_table(values):
        return values
    table = Table(values, "final values", ["state", "value"], columns, [states])
    read = table.read(["state"], ["value"])
    codes, labels = read.labels["state"]
    read.distinct_order(codes, "state")
    if (named := states.find(labels.values)[codes]).max() < 0 or strict:
        named = read.indices("state", states, "the transitions")
    if named.min() < 0:
        row = named.argmin()
        table.say(
            f"{read.place(row)}: state {(label := labels[codes[row]])!r} is not in the log, so its "
            f"final value is left out, like that of any other such.{states.suggest(label)}"
        )
    return np.bincount(named + 1, read.numbers["value"], len(states) + 1)[1:]


def write_final_values(mdp: MDP, path: FilePath) -> None:
    """Write the table `state, value` that `read_mdp` takes as `final_values`."""
    write_table({"state": mdp.states.values, "value": mdp.values_at_end}, path)


def write_transitions(mdp: MDP, path: FilePath) -> None:
    """Write the table from which `read_mdp` rebuilds the MDP, given its terminal states."""
    if mdp.ending.reshape(-1, len(mdp.pairs))[:, mdp.pairs.actions != END].any():
        raise InputError("A table cannot hold moves that end an episode outside a terminal state.")
    steps = [_columns_at(mdp, step) for step in range(mdp.horizon or 1 if mdp.varies else 1)]
    written = {name: np.concatenate([each[name] for each in steps]) for name in steps[0]}
    if len(steps) == 1:
        del written["step"]
    if not mdp.pair_rewards.any():
        del written["reward"]
    write_table(written, path)


def _columns_at(mdp: MDP, step: int) -> dict[str, Any]:
    pairs, matrix, rewards = mdp.pairs, mdp.transitions_at(step), mdp.rewards_at(step)
    earning = np.flatnonzero((pairs.actions == END) & (rewards != 0))  # As a move to itself.
    owners = np.append(segment_of(matrix.indptr), earning)
    kept = slice(None) if mdp.offered is None else mdp.offered[step, owners]
    owners = owners[kept]
    return {
        "step": np.broadcast_to(step, len(owners)),
        "state": mdp.states.values[pairs.states[owners]],
        "action": mdp.actions.values[np.maximum(pairs.actions[owners], 0)],
        "next_state": mdp.states.values[np.append(matrix.indices, pairs.states[earning])[kept]],
        "probability": np.append(matrix.data, np.ones(len(earning)))[kept],
        "reward": rewards[owners],
    }
