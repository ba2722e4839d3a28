"""Follows a panel's episodes: the time and state of each row, and the rows that `where` left out.

A row that is left out is not fitted, but it still happened. It takes a step, its episode did not
end before it, and a variable that is built along the episode remembers it.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple, Self

import numpy as np

from ulterior.core.arrays import combined
from ulterior.core.errors import InputError
from ulterior.core.types import Bools, Ints
from ulterior.io.steps.timeline import Timeline, timeline_of
from ulterior.io.tables.records import Records
from ulterior.model.expressions import blanks, parse, quoted
from ulterior.model.labels import BLANK, LabelColumn
from ulterior.panels.dynamics import Dynamics
from ulterior.panels.model_file import ModelFile, at_key
from ulterior.panels.reading import PanelRows, columns_of, table_rows

_LAST_PLAIN_STEP = 100_000  # A greater number may be a date, as 202601.
_FEW_EPISODES = 16  # For fewer, looking each move up is quicker than evaluating a rule on arrays.


class History(NamedTuple):
    """Rows in order of time, among which are those that are fitted.

    Attributes:
        order: The row of `read` at each position.
        fitted: Each position's place among the fitted rows, or −1.
        is_single: Whether no other row shares its episode and step.
    """

    read: Records
    time: Timeline
    order: Ints
    fitted: Ints
    is_single: Bools

    @classmethod
    def of(cls, rows: PanelRows, model: ModelFile, first_step: int | None) -> Self | None:
        """Return the fitted rows and those left out among them; or None if they add nothing."""
        steps = rows.read.numbers.get("step")
        if rows.read is rows.whole or (
            steps is not None
            and not (rows.read.dated or (steps % 1).any() or steps.max() > _LAST_PLAIN_STEP)
            and not (model.horizon and first_step is None and steps.min() > 0)
            and not (model.episodes == "ended" or any(each.initial for each in model.variables))
        ):
            return None
        whole, columns = rows.whole, columns_of(rows.whole)
        fitted = np.full(whole.n_rows, -1)
        fitted[rows.kept] = np.arange(len(rows.kept))
        usable = np.ones(whole.n_rows, np.bool_)
        for name in {"episode", "step"} & columns.keys():
            usable &= ~blanks(columns[name])
        is_single = usable.copy()
        if "step" in columns:  # `where` may well pick one of several rows for a step.
            keys: list[Any] = [whole.numbers["step"][usable]]
            keys += [whole.labels["episode"].codes[usable]] if "episode" in columns else []
            examples, alike = combined(keys, len(keys[0]))
            is_single[usable] = np.bincount(alike)[alike] == 1
            spare = examples[np.bincount(alike, fitted[usable] >= 0) == 0]
            usable[usable] = np.bincount(spare, minlength=len(alike)) > 0
        at = np.flatnonzero(usable | (fitted >= 0))
        read = whole.select(at)
        time = timeline_of(read, model.horizon, first_step, False, True)
        order = np.arange(read.n_rows)[time.order]
        return cls(read, time, order, fitted[at][order], is_single[at][order])

    def of_fitted(self, values: Any) -> Any:
        """Return the positions' values for the fitted rows, in the table's order."""
        found = np.empty((self.fitted.max() + 1, *values.shape[1:]), values.dtype)
        found[self.fitted[self.fitted >= 0]] = values[self.fitted >= 0]
        return found

    @property
    def has_action(self) -> Bools:
        return np.asarray(self.read.labels["action"].codes[self.order] != BLANK)

    def before_one(self, marked: Bools) -> Bools:
        """Return the positions after which their episode has a marked one."""
        counts, offsets = np.cumsum(marked), self.time.offsets
        return np.asarray(np.repeat(counts[offsets[1:] - 1], np.diff(offsets)) > counts)

    def going_on(self) -> Bools:
        """Return the fitted rows that a row left out follows, in an episode that goes on."""
        is_last = ~self.before_one(self.has_action)
        if not (is_last & (self.fitted >= 0)).any():
            raise InputError(
                'where leaves out the last choice of every episode, so with episodes = "ended" '
                "the chance of ending cannot be counted. Keep those rows, or leave their actions "
                "blank if they are no choices."
            )
        return np.asarray(self.of_fitted(np.roll(self.fitted < 0, -1) & ~is_last))


def observed(
    dynamics: Dynamics, read: Records, time: Timeline, history: History | None
) -> tuple[Ints, Ints, frozenset[str]]:
    """Return the distinct states of a panel's rows, and each row's, in the order of `time`.

    Last come the variables that are blank in some terminal rows.
    """
    model, order = dynamics.model, np.arange(read.n_rows)[time.order]
    codes = np.zeros((read.n_rows, len(model.variables)), np.int32, order="F")
    filled, carried = _carried_forward(model, read, time, order)
    for at, domain in enumerate(dynamics.domains):
        if (variable := domain.variable).initial is None:
            with at_key(variable.key):
                rows = table_rows(model, filled, time.order)
                if model.is_one_shot or variable.moves == "fixed":
                    domain.extend(parse(quoted(variable.name)), rows)
                codes[:, at] = domain.codes(parse(quoted(variable.name)), rows, read.table.say)
    if built := [at for at, variable in enumerate(model.variables) if variable.initial]:
        if history is None:
            _build(dynamics, codes, built, read, order, time.steps, time.offsets[:-1])
        else:
            codes[:, built] = _built_in(history, dynamics, built)[order][:, built]
    for name, rows_filled in carried.items():
        if (wrong := rows_filled[~dynamics.terminal(codes[rows_filled])]).size:
            raise read.fault(
                order[wrong[0]],
                f"{name} is blank, which it may be only in a terminal state. Fill it in.",
            )
    examples, states = combined(list(codes.T), len(codes))
    return np.ascontiguousarray(codes[examples]), states, frozenset(carried)


def _carried_forward(
    model: ModelFile, read: Records, time: Timeline, order: Ints
) -> tuple[Records, dict[str, Ints]]:
    """Fill the blanks in episodes' last rows from the rows before, and say where they were."""
    labels, numbers, carried = dict(read.labels), dict(read.numbers), {}
    lasts = time.offsets[1:][np.diff(time.offsets) > 1] - 1
    for name in sorted(model.beside_terminal & columns_of(read).keys()):
        column = columns_of(read)[name]
        if len(at := lasts[blanks(column)[order[lasts]]]):
            values: Any = (column.codes if isinstance(column, LabelColumn) else column).copy()
            values[order[at]], carried[name] = values[order[at - 1]], at
            if isinstance(column, LabelColumn):
                labels[name] = LabelColumn(values, column.labels)
            else:
                numbers[name] = values
    return replace(read, labels=labels, numbers=numbers), carried


def _built_in(history: History, dynamics: Dynamics, built: Sequence[int]) -> Ints:
    """Return the fitted rows' codes of the `built` variables, from all the choices before them."""
    model, time, is_fitted = dynamics.model, history.time, history.fitted >= 0
    earlier = history.before_one(is_fitted) & history.has_action
    earlier &= (time.steps >= time.steps[is_fitted].min(initial=0)) | (not model.horizon)
    if (twins := earlier & ~is_fitted & ~history.is_single).any():
        raise history.read.fault(
            history.order[twins.argmax()],
            f"another row has this episode and step, so {model.variables[built[0]].key} cannot be "
            "built along it. Remove one from the table.",
        )
    needed = np.flatnonzero(is_fitted | earlier)
    order, episodes = history.order[needed], np.searchsorted(time.offsets, needed, "right")
    codes = np.zeros((len(history.order), len(model.variables)), np.int32)
    own, rules = codes[needed], [model.variables[at].next for at in built]
    used = {model.meaning(name) for rule in rules if rule for name in rule.names}
    for at, domain in enumerate(dynamics.domains):
        if at not in built and (name := domain.variable.name) in used:
            with at_key(domain.variable.key):
                rows = table_rows(model, history.read, order)
                own[:, at] = domain.codes(parse(quoted(name)), rows)
    firsts = np.flatnonzero(np.diff(episodes, prepend=-1))
    _build(dynamics, own, built, history.read, order, time.steps[needed], firsts)
    codes[needed] = own
    return np.asarray(history.of_fitted(codes))


def _build(
    dynamics: Dynamics,
    codes: Ints,
    built: Sequence[int],
    read: Records,
    order: Ints,
    steps: Ints,
    firsts: Ints,
) -> None:
    """Fill in the codes of the `built` variables, for episodes that begin at `firsts`."""
    model, continues = dynamics.model, np.ones(len(order), np.bool_)
    continues[firsts - 1] = False
    if len(gaps := np.flatnonzero(continues[:-1] & (np.diff(steps) != 1))):
        raise read.fault(
            order[gaps[0]],
            f"the next step is missing, so {model.variables[built[0]].key} cannot be built "
            "along this episode. Give it a column in place of initial, or end the episode.",
        )
    for at in built:
        variable = model.variables[at]
        source = variable.initial
        assert source is not None
        if source.kind == "name" and model.meaning(source.value) not in columns_of(read):
            source = source._replace(kind="constant")  # A word that names no column is text.
        if model.horizon and not source.names and (late := firsts[steps[firsts] > 0]).size:
            read.table.say(
                f"{read.place(order[late[0]])}: this episode begins at time {steps[late[0]]}, and "
                f"{variable.key} is taken to be {source.text} then. If it may have moved before, "
                "let initial name a column."
            )
        with at_key(variable.key):
            rows = table_rows(model, read, order[firsts], steps[firsts])
            codes[firsts, at] = dynamics.domains[at].codes(source, rows)
    actions, labels = read.labels["action"]
    as_read, actions = replace(dynamics, actions=labels), actions[order]

    def following(before: Ints, taken: Ints, when: Any) -> list[Ints]:
        found = []
        for at in built:
            with at_key(f"{model.variables[at].key}.next"):
                found.append(as_read.by_rule(at, before, taken, when))
        return found

    now = firsts
    while len(now := now[continues[now]]) > _FEW_EPISODES:  # One step of every episode at a time.
        codes[(now + 1)[:, None], built] = np.transpose(
            following(codes[now], actions[now], steps[now])
        )
        now = now + 1

    @cache
    def after(state: tuple[int, ...], action: int, step: int) -> list[int]:
        return [int(each[0]) for each in following(np.array([state]), np.array([action]), step)]

    lasts = np.flatnonzero(~continues)
    for first, last in zip(now, lasts[np.searchsorted(lasts, now)], strict=True):
        states, times = codes[first : last + 1].tolist(), steps[first:last] * model.moves_vary
        for row, case in enumerate(zip(actions[first:last].tolist(), times.tolist(), strict=True)):
            for at, code in zip(built, after(tuple(states[row]), *case), strict=True):
                states[row + 1][at] = code
        codes[first : last + 1] = states
