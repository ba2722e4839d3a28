"""Reads and writes a log of decisions."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from ulterior.core.archive.file import Saveable
from ulterior.core.database import write_table
from ulterior.core.errors import InputError
from ulterior.core.files import FilePath
from ulterior.core.types import Bools, Ints
from ulterior.io.steps.mdp import TransitionTable, read_final_values, read_start
from ulterior.io.steps.timeline import timeline_of
from ulterior.io.tables.columns import shared_columns
from ulterior.io.tables.records import Records
from ulterior.io.tables.sources import TableSource
from ulterior.io.tables.table import Table
from ulterior.model.checking.assembly import check_timing, terminal_mask
from ulterior.model.checking.binding import listed_in, pairs_taken
from ulterior.model.counting import count_mdp
from ulterior.model.demonstrations import UNKNOWN, Demonstrations, Stopping, pick_weights
from ulterior.model.labels import BLANK, LabelColumn, Labels
from ulterior.model.mdp import MDP

_WHERE = "the transitions"


@dataclass(frozen=True, kw_only=True)
class StepFormat(Saveable):
    """How to read a table of steps. A fit keeps this, so that later logs are read alike.

    Attributes:
        columns: Your own names for the columns, as {"state": "zone"}.
        first_step: With a horizon, the value of `step` that means time 0.
        unordered: The rows are independent draws, whose episodes and times are unknown.
        frequency_weights: The column that says how many identical rows each one stands for.
        sampling_weights: The column of inverse probabilities of being in the sample.
        groups: Further columns of labels to keep, such as one to cluster errors by.
        episodes: "ended" if each episode came to its end with its last row, or "cut" if it went
            on unrecorded.
    """

    columns: dict[str, str] = field(default_factory=dict)
    first_step: int | None = None
    unordered: bool = False
    frequency_weights: str | None = None
    sampling_weights: str | None = None
    groups: Sequence[str] = ()
    episodes: Stopping | None = None

    @classmethod
    def taken_from(cls, options: dict[str, Any]) -> "StepFormat":
        """Remove these options from those of a fit, and keep any column that it clusters by."""
        given = {name: options.pop(name) for name in vars(cls()) if name in options}
        kept, cluster = list(cls(**given).groups), options.get("cluster")
        kept += [cluster] if cluster and cluster not in [*kept, "episode"] else []
        given.update(columns=dict(given.get("columns") or {}), groups=kept)
        return cls(**given)

    def __post_init__(self) -> None:
        if isinstance(self.groups, str):
            object.__setattr__(self, "groups", [self.groups])

    def with_changes(self, columns: Mapping[str, str], changes: Mapping[str, Any]) -> Self:
        """Return how to read a later table, which need not have the groups."""
        return replace(self, **{"groups": (), "columns": {**self.columns, **columns}, **changes})

    def steps_for(
        self, fit: Any, source: TableSource, columns: Mapping[str, str], changes: Mapping[str, Any]
    ) -> Demonstrations:
        """Return more steps for a fit; see `read_like`."""
        return read_steps(source, fit.mdp, **vars(self.with_changes(columns, changes)))


def read_steps(source: TableSource, mdp: MDP, **options: Any) -> Demonstrations:
    """Return the decisions in a table `state, action`, and perhaps `episode, step, next_state`.

    Every row is checked against the MDP. The options are the attributes of `StepFormat`.
    """
    return StepTable.of(source, StepFormat(**options), mdp.horizon, mdp).against(mdp)


def read_log(
    source: TableSource,
    *,
    discount: float | None = None,
    horizon: int | None = None,
    terminal: Any = None,
    start: Any = None,
    final_values: Any = None,
    partial: TableSource | None = None,
    unavailable: TableSource | None = None,
    unseen_unavailable: bool = False,
    rewards: str | None = None,
    **options: Any,
) -> tuple[MDP, Demonstrations]:
    """Return the MDP counted from a table of steps, and the steps; see `count_mdp`.

    Args:
        partial: A transitions table for the pairs that it lists, in place of their counts.
        unavailable: A table `state, action` of the pairs that are not on offer.
        rewards: The column of each step's reward, if the MDP is to have their means.
        options: The attributes of `StepFormat`.
    """
    form = StepFormat(**options)
    discount, horizon = check_timing(discount, horizon)
    with shared_columns(form.columns):
        steps = StepTable.of(source, form, horizon, sequence=True, rewards=rewards)
        given = None if partial is None else TransitionTable(partial, form.columns)
        listed = [] if unavailable is None else _listed_pairs(unavailable, form.columns)
        states = steps.states().union(*([given.states] if given else []))
        first = read_start(start, states, form.columns)
        final = read_final_values(final_values, states, form.columns, strict=False)
    is_terminal = terminal_mask(terminal, states)
    read = steps.choices(states, is_terminal)
    actions = read.labels["action"].labels.union(*([given.actions] if given else []))
    log, rows = steps.under(read, states, actions, is_terminal)
    mdp = count_mdp(
        log,
        rewards=None if rewards is None else read.numbers[rewards][rows],
        partial=given and given.rows(states, actions, terminal),
        unavailable=listed,
        unseen_unavailable=unseen_unavailable,
        discount=discount,
        horizon=horizon,
        final_values=final,
        start=first,
        terminal=terminal,
        states=states,
        actions=actions,
    )
    pairs_taken(mdp, log, _placer(read, rows))
    return mdp, log


def _listed_pairs(source: TableSource, columns: dict[str, str]) -> list[tuple[Any, ...]]:
    read = Table(source, "unavailable", ["state", "action"], columns).read(["state", "action"])
    named = (labels.values[codes].tolist() for codes, labels in read.labels.values())
    return list(zip(*named, strict=True))


def ordering_columns(
    table: Table, form: StepFormat, optional: Sequence[str], used: Sequence[str], follows: bool
) -> list[str]:
    """Return which of the `optional` columns to read, or raise if one goes by another name.

    Args:
        used: Columns that have another use.
        follows: Whether moves are counted from one row to the next, so that it matters whose
            rows they are.
    """
    for name in optional:
        by_person = follows and name == "episode"
        table.require_if_plain(name, *used, *([] if by_person else form.groups), or_who=by_person)
    # A saved fit's episode or step must be in a later log too.
    named = [name for name in optional if form.columns.get(name) and name != "next_state"]
    return [name for name in optional if table.has(name) or name in named]


class StepTable:
    """A table of steps that has been read, but not yet matched with an MDP's labels.

    Args:
        sequence: Whether the job needs to know what follows each row. If so, a table that says
            nothing about order is one episode; otherwise its rows are taken one by one.
    """

    def __init__(
        self, read: Records, form: StepFormat, horizon: int | None, sequence: bool = False
    ) -> None:
        self._weights, self._kind = pick_weights(form.frequency_weights, form.sampling_weights)
        if self._weights is not None:
            read.not_negative(self._weights)
        self._read, self._groups, self._stopping = read, list(form.groups), form.episodes
        if form.unordered and "episode" in read.labels:  # Errors are still clustered by it.
            self._groups.append("episode")
        self.time = timeline_of(read, horizon, form.first_step, form.unordered, sequence)

    @classmethod
    def of(
        cls,
        source: TableSource,
        form: StepFormat,
        horizon: int | None,
        mdp: MDP | None = None,
        *,
        sequence: bool = False,
        rewards: str | None = None,
    ) -> Self:
        """Read a table `state, action`, and whichever other columns `form` calls for."""
        known = [] if mdp is None else [mdp.states, mdp.actions]
        table = Table(source, "steps", ["state", "action"], form.columns, known)
        numbers = [
            name for name in (form.frequency_weights, form.sampling_weights, rewards) if name
        ]
        optional = ["next_state", "episode"] + ["step"] * (not form.unordered)
        follows = sequence and not (form.unordered or table.has("next_state"))
        present = ordering_columns(table, form, optional, ["state", "action", *numbers], follows)
        labels = ["state", "action", *(name for name in present if name != "step")]
        read = table.read(
            list(dict.fromkeys([*labels, *form.groups])),
            numbers,
            times=["step"] * ("step" in present),
            within="episode" if "episode" in present else None,
            blank_ok=["action", "next_state", rewards or ""],
        )
        return cls(read, form, horizon, sequence)

    def against(self, mdp: MDP) -> Demonstrations:
        """Return the steps as indices into the MDP's labels, checked against its transitions."""
        read = self.choices(mdp.states, mdp.terminal)
        if mdp.is_one_shot:
            read = replace(read, labels={n: c for n, c in read.labels.items() if n != "next_state"})
        log, rows = self.under(read, mdp.states, mdp.actions, mdp.terminal, listed_in(mdp))
        pairs_taken(mdp, log, _placer(read, rows))
        return log

    @property
    def may_take_every_pair(self) -> bool:
        """Whether it has as many rows as its states and actions make pairs."""
        states, actions = (self._read.labels[name].labels for name in ("state", "action"))
        return self._read.n_rows >= len(states) * len(actions)

    def states(self) -> Labels:
        """Return every state that the table names."""
        named = [self._read.labels.get(name) for name in ("state", "next_state")]
        return Labels.union(*(column.labels for column in named if column))

    def choices(self, states: Labels, terminal: Bools) -> Records:
        """Return the rows without whatever is written as the action of a terminal state."""
        if not terminal.any():
            return self._read
        ends = terminal[self._read.indices("state", states, _WHERE)]
        codes, labels = self._read.labels["action"]
        chosen = LabelColumn(np.where(ends, BLANK, codes), labels).compacted()
        return replace(self._read, labels=self._read.labels | {"action": chosen})

    def under(
        self,
        read: Records,
        state_labels: Labels,
        action_labels: Labels,
        terminal: Bools,
        where: str = _WHERE,
    ) -> tuple[Demonstrations, Ints | slice]:
        """Return `choices` as indices into these labels, and the row that each step came from.

        A last row with no action only arrives, and is no step.
        """
        time, rows, place = self.time, self.time.order, _placer(read, self.time.order)
        states = read.indices("state", state_labels, where)[rows]
        actions = read.indices("action", action_labels, where)[rows]
        ahead = np.where(time.continues, np.roll(states, -1), np.int32(UNKNOWN))
        if "next_state" in read.labels:
            written = read.indices("next_state", state_labels, _WHERE)[rows]
            if (clash := (written != ahead) & (written != BLANK) & (ahead != UNKNOWN)).any():
                said, found = (state_labels[each[clash.argmax()]] for each in (written, ahead))
                raise InputError(
                    f"{place(clash.argmax())}: {read.table.header('next_state')} is {said!r}, but "
                    f"the next step is in state {found!r}."
                )
            np.maximum(written, ahead, out=ahead)
            del written  # A long log has no memory to spare.
        kept: Any = slice(None)
        offsets = time.offsets
        if (arrivals := actions == BLANK).any():
            if (early := arrivals & time.continues & ~terminal[states]).any():
                raise InputError(
                    f"{place(early.argmax())}: {read.table.header('action')} is blank, which "
                    "it may be only in a terminal state or on an episode's last row."
                )
            kept = np.flatnonzero(~arrivals | terminal[states])
            rows, offsets = np.arange(read.n_rows)[rows][kept], np.searchsorted(kept, offsets)
        time.check_horizon(~arrivals, place)
        groups = {name: self._read.labels[name] for name in self._groups}
        log = Demonstrations.from_rows(
            states[kept],
            actions[kept],
            offsets,
            next_states=ahead[kept],
            steps=time.steps[kept],
            ordered=time.ordered,
            weights=None if self._weights is None else read.numbers[self._weights][rows],
            weight_kind=self._kind,
            groups={name: (codes[rows], labels) for name, (codes, labels) in groups.items()},
            episode_labels=time.episode_labels,
            episodes=self._stopping,
        )
        return log, rows


def _placer(read: Records, rows: Ints | slice) -> Callable[[Any], str]:
    """Return a function that says where in the table a step came from, for a message."""
    return read.place if isinstance(rows, slice) else lambda step: read.place(rows[step])


def write_steps(log: Demonstrations, mdp: MDP, path: FilePath) -> None:
    """Write the table that `read_steps` reads, with any groups and a column `weight`."""

    def named(indices: Ints, labels: Labels) -> Any:
        values = labels.values[np.maximum(indices, 0)]
        return values if indices.min() >= 0 else np.where(indices >= 0, values.astype(str), None)  # type: ignore[call-overload]

    written = {}
    if log.ordered:
        written = {"episode": log.episode_labels.values[log.episode_of], "step": log.steps}
    written |= {"state": named(log.states, mdp.states), "action": named(log.actions, mdp.actions)}
    if log.next_states.max() >= 0:
        written["next_state"] = named(log.next_states, mdp.states)
    if log.weights is not None:
        written["weight"] = log.weights
    write_table({name: named(*column) for name, column in log.groups.items()} | written, path)
