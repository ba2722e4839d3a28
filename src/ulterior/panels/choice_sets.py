"""One-shot choices, from a wide table (a row for each) or a long one (a row for each option)."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from ulterior.core.archive.file import Saveable
from ulterior.core.arrays import combined, offsets_of
from ulterior.core.errors import InputError
from ulterior.core.text import listing, spelling, suggestion
from ulterior.core.types import Bools, Ints
from ulterior.io.steps.logs import StepFormat, StepTable
from ulterior.io.tables.records import Records
from ulterior.model.demonstrations import UNKNOWN
from ulterior.model.expressions import Column, Expression, take
from ulterior.model.labels import BLANK, LabelColumn, Labels
from ulterior.model.mdp import MDP
from ulterior.model.pairs import Pairs
from ulterior.panels.features import Reading, actions_in, changed, offered, times_taken
from ulterior.panels.model_file import ModelFile
from ulterior.panels.reading import PanelRows, columns_of, is_every_row, rows_for, some
from ulterior.panels.states import mdp_of


@dataclass(frozen=True, eq=False)
class ChoiceSets(Saveable):
    """One-shot choices, each of which is a state.

    Attributes:
        columns: Those that the model uses, with a row for each choice; or for each option, if
            `options` gives the choice and the action of each.
    """

    columns: dict[str, Any]
    labels: Labels
    options: Ints | None

    def variables(self, model: ModelFile) -> dict[str, NDArray[Any]]:
        return {
            name: np.append(each[1].values, "")[each[0]] if isinstance(each, tuple) else each
            for name, each in self.columns.items()
            if self.options is None
        }

    def categories(self, model: ModelFile) -> dict[str, Labels]:
        """Return the values of the columns that hold text."""
        return {name: each[1] for name, each in self.columns.items() if isinstance(each, tuple)}

    def followed_by(self, later: Self, labels: Labels) -> Self:
        """Return a wide table's choices and then more, with these labels; a long one as it is."""
        if self.options is not None:
            return self

        def joined(name: str) -> Column:
            ours, theirs = self._column(name), later._column(name)
            if not (isinstance(ours, LabelColumn) and isinstance(theirs, LabelColumn)):
                return np.append(np.asarray(ours), np.asarray(theirs))
            known = ours.labels.followed_by(theirs.labels)
            codes = np.append(known.find(theirs.labels.values), BLANK)[theirs.codes]
            return LabelColumn(np.append(ours.codes, codes), known)

        shared = [name for name in self.columns if name in later.columns]
        return replace(self, columns={name: joined(name) for name in shared}, labels=labels)

    def _column(self, name: str) -> Column:
        if (found := spelling(name, self.columns)) is None:
            raise InputError(
                f"The model uses no column {name!r}.{suggestion(name, list(self.columns))} It uses "
                f"{listing(self.columns, 12)}."
            )
        column = self.columns[found]
        return LabelColumn(*column) if isinstance(column, tuple) else np.asarray(column)

    def after(self, model: ModelFile, mdp: MDP, changes: Mapping[str, Expression]) -> Reading:
        """Return the same choices, with other values in some columns."""
        states = np.arange(len(self.labels)) if self.options is None else self.options[0]
        labels = self.labels
        return self.offers(
            model, mdp.actions, lambda row: f"in choice {labels[states[row]]!r}", changes
        )[0]

    def offers(
        self,
        model: ModelFile,
        labels: Labels,
        place: Callable[[Any], str],
        changes: Mapping[str, Expression],
    ) -> tuple[Reading, Ints]:
        """Return the available options, and the row of `columns` that each comes from."""
        if self.options is None:
            source, actions = np.divmod(np.arange(len(self.labels) * len(labels)), len(labels))
            states = source
        else:
            (states, actions), source = self.options, np.arange(self.options.shape[1])
        step = self.columns.get("step")
        rows = rows_for(
            model,
            len(states),
            lambda name: take(self._column(name), source if self.options is None else slice(None)),
            LabelColumn(actions, labels),
            None if step is None else step[source] - (model.first_step or 0),
            lambda row: place(source[row]),
        )
        rows = changed(rows, changes)
        kept = np.flatnonzero(offered(model, labels, rows, states, actions))
        offsets = offsets_of(np.bincount(states[kept]))
        pairs = Pairs(offsets, actions[kept].astype(np.int32), self.labels, labels)
        return Reading(self, mdp_of(model, pairs), some(rows, kept)), source[kept]


def read_choices(
    panel: PanelRows,
    model: ModelFile,
    form: StepFormat,
    actions: Labels | None = None,
    with_choices: bool = True,
) -> Reading:
    """Return the choices in a table, and their options. For new rows, `actions` are the fit's."""
    read = panel.read
    if with_choices and (blank := read.labels["action"].codes == BLANK).any():
        remedy = "To leave such rows out, give where = 'action != \"\"'."
        raise read.fault(blank.argmax(), f"{read.table.header('action')} is blank. {remedy}")
    used = {model.meaning(name) for _, each in model.of_choices() for name in each.names}
    columns = {name: each for name, each in columns_of(read).items() if name in used - {"action"}}
    columns |= {"step": read.numbers.pop("step")} if "step" in read.numbers else {}
    actions = actions or actions_in(read, model)
    order: Ints = np.arange(read.n_rows)
    sets, chosen = ChoiceSets(columns, Labels(read.n_rows), None), read
    if model.is_long:
        actions = actions.followed_by(read.labels["action"].labels)
        (states, labels), taken = _choices(read), read.indices("action", actions, "the fit")
        order = read.distinct_order(states * np.int64(len(actions)) + taken, "option of a choice")
        if not is_every_row(order, read.n_rows):
            columns = {name: take(each, order) for name, each in columns.items()}
        sets = ChoiceSets(columns, labels, np.array([states[order], taken[order]]))
        if with_choices:
            _check_alike_within(read, form, states)
        chosen = (
            read.select(order[_is_chosen(read, model, states)[order]]) if with_choices else read
        )
    found, source = sets.offers(model, actions, lambda row: f"at {read.place(order[row])}", {})
    if not with_choices:
        options = np.argsort(order[source], kind="stable")
        return found._replace(asked=(read.records(order[source][options]), options, 0 * options))
    pairs, numbered = found.mdp.pairs, Labels(chosen.n_rows)
    chosen.labels["state"] = LabelColumn(np.arange(chosen.n_rows), numbered)
    log, _ = StepTable(chosen, form, None).under(chosen, numbered, actions, pairs.terminal)
    log = log.replace(next_states=np.full_like(log.states, UNKNOWN))
    counts = times_taken(model, found.mdp, log, lambda row: chosen.place(log.states[row]))
    rows = found.rows if model.is_long else replace(found.rows, weights=counts)
    return found._replace(rows=rows, log=log)


def _choices(read: Records) -> LabelColumn:
    """Return the choice that each row is an option of. Each episode may number its own."""
    choices, people = read.labels["state"], read.labels.get("episode")
    if people is None:
        return choices
    owners = np.empty(len(choices.labels), np.int32)
    owners[choices.codes] = people.codes
    if (owners.take(choices.codes) == people.codes).all():
        return choices
    examples, states = combined([choices.codes, people.codes], read.n_rows)
    whose, which = (
        labels.values.astype(str)[codes[examples]] for codes, labels in (people, choices)
    )
    return LabelColumn(states, Labels(len(examples), whose + ":" + which))


def _check_alike_within(read: Records, form: StepFormat, states: Ints) -> None:
    """A weight or a group that went with the option taken would select on the outcome."""
    columns: dict[str, Any] = {name: read.labels[name].codes for name in form.groups}
    for name in filter(None, (form.frequency_weights, form.sampling_weights)):
        columns[name] = read.numbers[name]
    for name, values in columns.items():
        of_choice = np.empty(states.max() + 1, values.dtype)
        of_choice[states] = values
        if (differs := of_choice[states] != values).any():
            raise read.fault(
                row := differs.argmax(),
                f"{read.table.header(name)} differs among the options of "
                f"{read.table.header('state')} {read.cell(row, 'state')}. A weight or a group "
                "belongs to the whole choice, so give each of its rows the same one.",
            )


def _is_chosen(read: Records, model: ModelFile, states: Ints) -> Bools:
    marks, header = read.flags("chosen"), read.table.header("chosen")
    if (odd := (marks != 0) & (marks != 1)).any():
        cell = read.cell(row := odd.argmax(), "chosen")
        raise read.fault(row, f"{header} is {cell}; give 1 or 0, or yes or no.")
    if (wrong := (totals := np.bincount(states, marks)[states]) != 1).any():
        raise read.fault(
            row := wrong.argmax(),
            f"{read.table.header('state')} {read.cell(row, 'state')} has {totals[row]:g} options "
            f"with {header} = 1. Mark exactly one{', and let where keep it' * bool(model.where)}.",
        )
    return np.asarray(marks == 1)
