"""Reads and writes the tables that define an MDP: its transitions and its start."""

from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import numpy as np

from ulterior.core.arrays import segment_of
from ulterior.core.database import write_table
from ulterior.core.errors import InputError
from ulterior.core.files import FilePath
from ulterior.core.frames import is_frame
from ulterior.core.types import Floats
from ulterior.io.tables.columns import shared_columns
from ulterior.io.tables.sources import TableSource, is_path
from ulterior.io.tables.table import Table
from ulterior.model.checking.assembly import Rows, check_start, check_timing, rows_from_entries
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
    columns: Mapping[str, str] | None = None,
) -> MDP:
    """Return the MDP of a table `state, action, next_state, probability`, and perhaps `reward`.

    Repeated rows add up, and a pair with no row is unavailable.

    Args:
        terminal: The labels of the states that end an episode.
        start: A table `state, probability`, or a {state: probability} mapping.
        columns: Your own names for the columns, as {"state": "zone"}.
    """
    check_timing(discount, horizon)
    with shared_columns(columns) if is_table(start) else nullcontext():
        table = TransitionTable(transitions, columns)
        rows = table.rows(table.states, table.actions)
        first = read_start(start, rows.state_labels, columns)
    return MDP.from_rows(rows, discount=discount, horizon=horizon, start=first, terminal=terminal)


class TransitionTable:
    """A transitions table that has been read, with the `states` and `actions` that it names."""

    def __init__(self, source: TableSource, columns: Mapping[str, str] | None) -> None:
        table = Table(source, "transitions", [*_LABELS, "probability"], columns)
        numbers = ["probability", "reward"] if table.has("reward") else ["probability"]
        self._read = read = table.read(_LABELS, numbers, infinite_ok=["reward"])
        read.not_negative("probability")
        self.states = read.labels["state"].labels.union(read.labels["next_state"].labels)
        self.actions = read.labels["action"].labels

    def rows(self, states: Labels, actions: Labels) -> Rows:
        """Return its rows, under labels that include its own."""
        read, name = self._read, self._read.table.name
        rows = rows_from_entries(
            read.indices("state", states, name),
            read.indices("action", actions, name),
            read.indices("next_state", states, name),
            read.numbers["probability"],
            read.numbers.get("reward"),
            (states, actions),
        )
        return replace(rows, source=name, first_arrival=self._first_arrival)

    def _first_arrival(self, state: object) -> str | None:
        codes, labels = self._read.labels["next_state"]
        found = labels.find([state])[0]
        return self._read.place((codes == found).argmax()) if found >= 0 else None


def is_table(start: Any) -> bool:
    """Return whether a start is a table `state, probability`, and not something `MDP` takes."""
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


def write_transitions(mdp: MDP, path: FilePath) -> None:
    """Write the table from which `read_mdp` rebuilds the MDP, given its terminal states."""
    pairs, matrix = mdp.pairs, mdp.pair_transitions
    ends = pairs.actions == END
    if mdp.ending[~ends].any():
        raise InputError("A table cannot hold moves that end an episode outside a terminal state.")
    earning = np.flatnonzero(ends & (mdp.pair_rewards != 0))  # Written as a move to itself.
    owners = np.append(segment_of(matrix.indptr), earning)
    written = {
        "state": mdp.states.values[pairs.states[owners]],
        "action": mdp.actions.values[np.maximum(pairs.actions[owners], 0)],
        "next_state": mdp.states.values[np.append(matrix.indices, pairs.states[earning])],
        "probability": np.append(matrix.data, np.ones(len(earning))),
    }
    if mdp.pair_rewards.any():
        written["reward"] = mdp.pair_rewards[owners]
    write_table(written, path)
