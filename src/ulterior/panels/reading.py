"""Reads the rows and columns of a panel that a model uses, and offers them to its expressions."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from ulterior.core.errors import InputError
from ulterior.core.text import listing, suggestion
from ulterior.core.types import Bools, Floats, Ints
from ulterior.io.steps.logs import StepFormat, ordering_columns
from ulterior.io.tables.records import Records
from ulterior.io.tables.sources import TableSource
from ulterior.io.tables.table import Table
from ulterior.model.expressions import Column, Expression, Rows, blanks, take
from ulterior.model.labels import BLANK, LabelColumn, Labels, label_key
from ulterior.model.recipe import check_spellings, check_texts
from ulterior.panels.model_file import TIMES, ModelFile, at_key

_BUILT_IN = ("action", *TIMES)


class PanelRows(NamedTuple):
    """The rows that `where` keeps, all the rows, and where the first are among the second."""

    read: Records
    whole: Records
    kept: Ints


def read_panel(
    source: TableSource,
    model: ModelFile,
    form: StepFormat,
    texts: Collection[str] | None = None,
    *,
    with_choices: bool = True,
) -> PanelRows:
    """Return a table's rows, in the columns that the model uses.

    Args:
        texts: For new rows, the columns that held text when the model was fitted.
        with_choices: False where the table need not say what was chosen, nor by whom.
    """
    answer = "chosen" if model.is_long else "action"
    keys = ["state", "action"] * model.is_long
    table = Table(source, "panel", keys + [answer] * with_choices, form.columns)
    conditions = _conditions(model, None if table.has(answer) else answer)
    names = _used(table, model, conditions)
    weights = [name for name in (form.frequency_weights, form.sampling_weights) if name]
    is_built = any(variable.initial for variable in model.variables)
    if (with_choices and not model.is_one_shot) or is_built:
        order = ordering_columns(table, form, ["episode", "step"], [answer, *names, *weights], True)
    else:
        everything = [*conditions, *(each for _, each in model.of_choices())]
        is_timed = model.horizon if model.variables else None
        order = ["episode"] * table.has("episode")
        order += ["step"] * bool(model.uses_step(*everything) or (is_timed and table.has("step")))
    had_steps = texts is not None and model.horizon and model.variables
    if had_steps and form.first_step is not None and "step" not in order:
        raise InputError(
            f"{table.name} has no column {form.columns.get('step', 'step')!r}, and with a horizon "
            "the time of each row matters. Add it."
        )
    labels = [*keys, *["action"] * (table.has("action") or is_built), *order[: "episode" in order]]
    words = [name for name in names if name in (texts or ()) or table.is_text(name)]
    numbers = [name for name in names if name not in words] + weights
    if model.is_long and table.has("chosen"):
        (labels if table.is_text("chosen") else numbers).append("chosen")
    read = whole = table.read(
        list(dict.fromkeys([*labels, *words, *form.groups])),
        list(dict.fromkeys(numbers)),
        times=["step"] * ("step" in order),
        within="episode" if "episode" in order else None,
        blank_ok=[*labels, *words, *form.groups, *numbers, "step"],
        infinite_ok=names,
    )
    read.numbers.update({n: _as_written(read.numbers[n]) for n in names if n not in words})
    of_rows = [*conditions, *(each for _, each in model.of_choices() if not model.variables)]
    if "step" in read.dated and model.uses_step(*of_rows):
        raise InputError(
            f"{next(each.text for each in of_rows if model.uses_step(each))}: "
            f"{table.header('step')} holds dates or times, which are no numbers. Number the "
            "steps, or put what is needed, such as the year, in a column of its own."
        )
    at: Ints = np.zeros(0, np.int64)
    with at_key("where"):
        for condition in conditions:
            if texts is None:
                check_texts(condition, table_rows(model, read))
            if not (kept := holds(condition, table_rows(model, read))).any():
                raise InputError(f"{condition.text} holds for no row of {table.name}.")
            if not kept.all():
                at = np.flatnonzero(kept) if read is whole else at[kept]
                read = whole.select(at)
                if texts is None and not model.is_long:
                    _check_blind_to_choices(condition, model, read)
    columns = columns_of(read)
    for name in {*keys, *order, *weights, *form.groups, "chosen"} & columns.keys():
        if (blank := blanks(columns[name])).any():
            raise read.fault(blank.argmax(), f"{table.header(name)} is blank.")
    if texts is None and not model.is_long:  # A slip would become an action or a state.
        for name in {"action", *(each.name for each in model.variables)} & read.labels.keys():
            check_spellings(table.header(name), read.labels[name], table_rows(model, read))
    return PanelRows(read, whole, at)


def _check_blind_to_choices(where: Expression, model: ModelFile, read: Records) -> None:
    """Raise if a row that was kept would have been left out after another choice.

    That selects on the outcome. Leaving out every row of an action does not, and an action under
    [available] may be left out only where it was not on offer.
    """
    codes, actions = read.labels["action"]
    for part in where.parts if where.kind == "and" else [where]:
        uses = {*map(model.meaning, part.names)}
        for code, action in enumerate(actions if "action" in uses and len(uses) > 1 else ()):
            if label_key(action) in model.available:
                continue
            otherwise = LabelColumn(np.where(codes == BLANK, BLANK, code), actions)
            rows = table_rows(model, replace(read, labels=read.labels | {"action": otherwise}))
            if not (kept := holds(part, rows)).all():
                raise InputError(
                    f"{part.text} keeps {read.place(kept.argmin())}, but would not had the action "
                    f"been {action!r}, and that would bias the weights. Choose rows whatever their "
                    "action; or if it was not on offer there, say so under [available]."
                )


def _as_written(numbers: Floats) -> Floats:
    """Return the decimals that single precision stood for: its 0.7 is below a bin's edge at 0.7."""
    with np.errstate(all="ignore"):
        for part in numbers[:: len(numbers) // 1000 + 1], numbers:
            # A half or a quarter is exact as it is.
            if (part.astype(np.float32) - part).any(where=np.isfinite(part)) or not (
                part % 2**-10
            ).any(where=np.isfinite(part)):
                return numbers
        found, sizes = numbers, np.floor(np.log10(np.abs(numbers)))
        for digits in 7, 6:
            scale = 10 ** np.maximum(digits - 1 - sizes, 0)
            rounded = np.rint(numbers * scale) / scale
            found = np.where(rounded.astype(np.float32) == numbers, rounded, found)
    return found


def _conditions(model: ModelFile, unknown: str | None) -> list[Expression]:
    """Return `where`; or if the choices are `unknown`, its parts that do not ask about them."""
    if model.where is None or unknown is None:
        return [model.where] if model.where else []
    absent = {unknown, model.columns.get(unknown)}
    parts = model.where.parts if model.where.kind == "and" else [model.where]
    return [part for part in parts if not absent & {*part.names, *map(model.meaning, part.names)}]


def _used(table: Table, model: ModelFile, conditions: Sequence[Expression]) -> list[str]:
    """Return the columns that the model uses, other than the action and the step."""
    used = [("where", name) for each in conditions for name in each.names]
    for variable in model.variables:
        if variable.initial is None:
            used.append((variable.key, variable.name))
        elif variable.initial.kind != "name" or table.has(variable.initial.value):
            used += [(f"{variable.key}.initial", name) for name in variable.initial.names]
    if not model.variables:
        used += [(key, name) for key, each in model.of_choices() for name in each.names]
    used = [(key, name) for key, name in used if model.meaning(name) not in _BUILT_IN]
    for key, name in used:
        if not table.has(name):
            raise InputError(
                f"{key}: {table.name} has no column {name!r}.{suggestion(name, table.headers)} "
                f"Its columns are {listing(map(repr, table.headers), 12)}."
            )
    return list(dict.fromkeys(model.meaning(name) for _, name in used))


def columns_of(read: Records) -> dict[str, Column]:
    """Return every column that was read; as numbers, if it was read both ways."""
    return {**read.labels, **read.numbers}


def table_rows(model: ModelFile, read: Records, at: Any = slice(None), step: Any = None) -> Rows:
    """Return some of a table's rows, for expressions. By default the step is found as written."""
    columns, rows = columns_of(read), range(read.n_rows)[at] if isinstance(at, slice) else at
    if step is None and "step" in read.numbers:
        step = read.numbers["step"][at] - (model.first_step or 0)
    action = take(columns["action"], at) if "action" in columns else None
    return rows_for(
        model,
        len(rows),
        lambda name: take(columns[name], at),
        action,
        step,
        lambda row: f"at {read.place(rows[row])}",
    )


def rows_for(
    model: ModelFile,
    count: int,
    column: Callable[[str], Column],
    action: Any,
    step: Any,
    place: Callable[[Any], str],
) -> Rows:
    """Return rows on which the action and the step go by our names, and by the user's."""

    @cache
    def named(name: str) -> Column:
        meaning = model.meaning(name)
        if meaning not in _BUILT_IN:
            return column(meaning)
        if (action if meaning == "action" else step) is None:
            raise InputError(f"{name} is not known here.")
        if meaning == "action":
            return _as_numbers_if_all(action)
        return np.broadcast_to(step + (meaning != "step") * float(model.first_step or 0), count)

    return Rows(count, named, place)


def _as_numbers_if_all(column: LabelColumn) -> LabelColumn:
    """Labels such as 0.5 are read as text."""
    try:
        numbers = column.labels.values.astype(np.float64)
    except ValueError:
        return column
    return LabelColumn(column.codes, Labels(len(numbers), numbers))


def some(rows: Rows, at: Ints) -> Rows:
    """Return only these rows."""
    if is_every_row(at, rows.count):
        return rows
    weights = None if rows.weights is None else rows.weights[at]
    column = cache(lambda name: take(rows.column(name), at))
    return Rows(len(at), column, lambda row: rows.place(at[row]), weights=weights)


def is_every_row(at: Ints, count: int) -> bool:
    """Return whether taking these rows would only copy them all."""
    return len(at) == count and bool((at[1:] > at[:-1]).all())


def holds(condition: Expression, rows: Rows) -> Bools:
    """Return where a condition is true."""
    return np.asarray(condition.numbers(rows) != 0)
