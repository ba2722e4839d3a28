"""Reads and writes a log of decisions."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ulterior.core.archive.file import Saveable
from ulterior.core.database import write_table
from ulterior.core.errors import InputError
from ulterior.core.files import FilePath
from ulterior.core.types import Bools, Ints
from ulterior.io.steps.mdp import TransitionTable, read_start
from ulterior.io.steps.timeline import Timeline, timeline_of
from ulterior.io.tables.renames import shared_columns
from ulterior.io.tables.sources import TableSource
from ulterior.io.tables.table import Table
from ulterior.model.checking.assembly import check_timing, terminal_mask
from ulterior.model.checking.binding import pairs_taken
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


def read_steps(source: TableSource, mdp: MDP, **options: Any) -> Demonstrations:
    """Return the decisions in a table `state, action`, and perhaps `episode, step, next_state`.

    Every row is checked against the MDP. The options are the attributes of `StepFormat`.
    """
    return StepTable(source, StepFormat(**options), mdp.horizon, mdp).against(mdp)


def read_log(
    source: TableSource,
    *,
    discount: float | None = None,
    horizon: int | None = None,
    terminal: Any = None,
    start: Any = None,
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
        steps = StepTable(source, form, horizon, sequence=True, rewards=rewards)
        given = None if partial is None else TransitionTable(partial, form.columns)
        listed = [] if unavailable is None else _listed_pairs(unavailable, form.columns)
        states = steps.states().union(*([given.states] if given else []))
        first = read_start(start, states, form.columns)
    actions = steps.actions(states, terminal).union(*([given.actions] if given else []))
    log = steps.under(states, actions)
    mdp = count_mdp(
        log,
        rewards=None if rewards is None else steps.numbers(rewards),
        partial=given and given.rows(states, actions),
        unavailable=listed,
        unseen_unavailable=unseen_unavailable,
        discount=discount,
        horizon=horizon,
        start=first,
        terminal=terminal,
        states=states,
        actions=actions,
    )
    pairs_taken(mdp, log, steps.place)
    return mdp, log


def _listed_pairs(source: TableSource, columns: dict[str, str]) -> list[tuple[Any, ...]]:
    read = Table(source, "unavailable", ["state", "action"], columns).read(["state", "action"])
    named = (labels.values[codes].tolist() for codes, labels in read.labels.values())
    return list(zip(*named, strict=True))


class StepTable:
    """A table of steps that has been read, but not yet matched with an MDP's labels.

    Args:
        sequence: Whether the job needs to know what follows each row. If so, a table that says
            nothing about order is one episode; otherwise its rows are taken one by one.
    """

    def __init__(
        self,
        source: TableSource,
        form: StepFormat,
        horizon: int | None,
        mdp: MDP | None = None,
        *,
        sequence: bool = False,
        rewards: str | None = None,
    ) -> None:
        known = [] if mdp is None else [mdp.states, mdp.actions]
        table = Table(source, "steps", ["state", "action"], form.columns, known)
        self._weights, self._kind = pick_weights(form.frequency_weights, form.sampling_weights)
        self._groups = [form.groups] if isinstance(form.groups, str) else list(form.groups)

        numbers = [name for name in (self._weights, rewards) if name]
        optional = ["next_state", "episode"] + ["step"] * (not form.unordered)
        # Where moves are counted from one row to the next, it matters whose rows they are.
        follows = sequence and not (form.unordered or table.has("next_state"))
        for name in optional:
            by_person = follows and name == "episode"
            used = ["state", "action", *numbers, *([] if by_person else self._groups)]
            table.require_if_plain(name, *used, or_who=by_person)
        # A saved fit's episode or step must be in a later log too.
        named = [name for name in optional[1:] if form.columns.get(name)]
        present = [name for name in optional if table.has(name) or name in named]
        labels = ["state", "action", *(name for name in present if name != "step")]
        self._read = table.read(
            list(dict.fromkeys([*labels, *self._groups])),
            numbers,
            times=["step"] * ("step" in present),
            within="episode" if "episode" in present else None,
            blank_ok=["action", "next_state", rewards or ""],
        )
        if self._weights is not None:
            self._read.not_negative(self._weights)
        if form.unordered and "episode" in labels:  # Still the unit that errors are clustered by.
            self._groups.append("episode")
        self._time: Timeline = timeline_of(
            self._read, horizon, form.first_step, form.unordered, sequence
        )
        self._rows, self._stopping = self._time.order, form.episodes
        self._kept_groups = {name: self._read.labels[name] for name in self._groups}

    def against(self, mdp: MDP) -> Demonstrations:
        """Return the steps as indices into the MDP's labels, checked against its transitions."""
        self._blank_actions_in(mdp.states, mdp.terminal)
        log = self.under(mdp.states, mdp.actions)
        pairs_taken(mdp, log, self.place)
        return log

    def states(self) -> Labels:
        """Return every state that the table names."""
        named = [self._read.labels.get(name) for name in ("state", "next_state")]
        return Labels.union(*(column.labels for column in named if column))

    def actions(self, states: Labels, terminal: Any) -> Labels:
        """Return every action that is taken outside a terminal state."""
        self._blank_actions_in(states, terminal_mask(terminal, states))
        return self._read.labels["action"].labels

    def _blank_actions_in(self, states: Labels, terminal: Bools) -> None:
        """Whatever is written as the action of a terminal state is no choice."""
        self._terminal = terminal
        if terminal.any():
            ends = terminal[self._read.indices("state", states, _WHERE)]
            codes, labels = self._read.labels["action"]
            self._read.labels["action"] = LabelColumn(
                np.where(ends, BLANK, codes), labels
            ).compacted()

    def under(self, state_labels: Labels, action_labels: Labels) -> Demonstrations:
        """Return the steps as indices into these labels. A last row with no action arrives."""
        read, time = self._read, self._time
        states = read.indices("state", state_labels, _WHERE)[time.order]
        actions = read.indices("action", action_labels, _WHERE)[time.order]
        ahead = self._next_states(states, state_labels)
        kept: Any = slice(None)
        if (arrivals := actions == BLANK).any():
            if (early := arrivals & time.continues & ~self._terminal[states]).any():
                raise InputError(
                    f"{self.place(early.argmax())}: {read.table.header('action')} is blank, which "
                    "it may be only in a terminal state or on an episode's last row."
                )
            kept = np.flatnonzero(~arrivals | self._terminal[states])
        time.check_horizon(~arrivals, self.place)
        if not isinstance(kept, slice):
            self._rows = np.arange(read.n_rows)[time.order][kept]
        return Demonstrations.from_rows(
            states[kept],
            actions[kept],
            time.offsets if isinstance(kept, slice) else np.searchsorted(kept, time.offsets),
            next_states=ahead[kept],
            steps=time.steps[kept],
            ordered=time.ordered,
            weights=None if self._weights is None else self.numbers(self._weights),
            weight_kind=self._kind,
            groups={name: (at[self._rows], of) for name, (at, of) in self._kept_groups.items()},
            episode_labels=time.episode_labels,
            episodes=self._stopping,
        )

    def _next_states(self, states: Ints, labels: Labels) -> Ints:
        ahead = np.where(self._time.continues, np.roll(states, -1), np.int32(UNKNOWN))
        if "next_state" not in self._read.labels:
            return ahead
        written = self._read.indices("next_state", labels, _WHERE)[self._time.order]
        if (clash := (written != ahead) & (written != BLANK) & (ahead != UNKNOWN)).any():
            row = clash.argmax()
            raise InputError(
                f"{self.place(row)}: {self._read.table.header('next_state')} is "
                f"{labels[written[row]]!r}, but the next step is in state {labels[ahead[row]]!r}."
            )
        return np.maximum(written, ahead)

    def numbers(self, name: str) -> Any:
        """Return a column of numbers, in the order of the steps."""
        return self._read.numbers[name][self._rows]

    def place(self, row: Any) -> str:
        """Return where in the table a step came from, for a message."""
        return self._read.place(row if isinstance(self._rows, slice) else self._rows[row])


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
