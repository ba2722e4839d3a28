"""Reads and writes a table of features."""

from collections.abc import Mapping, Sequence

import numpy as np

from ulterior.core.arrays import offsets_of, renumber
from ulterior.core.database import write_table
from ulterior.core.errors import InputError
from ulterior.core.files import FilePath
from ulterior.core.text import counted, name_key
from ulterior.core.types import Bools, Floats, Ints
from ulterior.io.steps.timeline import times_in_model
from ulterior.io.tables.records import Records
from ulterior.io.tables.sources import TableSource
from ulterior.io.tables.table import Table
from ulterior.model.checking.binding import listed_in
from ulterior.model.expressions import Rows, expressions_in, parse, quoted
from ulterior.model.features import Features, differing_at_terminal
from ulterior.model.labels import BLANK, LabelColumn
from ulterior.model.mdp import MDP
from ulterior.model.pairs import Pairs
from ulterior.model.recipe import FeatureRecipe


def read_features(
    source: TableSource,
    mdp: MDP | None,
    *,
    use: str | Sequence[str] | FeatureRecipe | None = None,
    fill_zero: bool = False,
    first_step: int | None = None,
    columns: Mapping[str, str] | None = None,
) -> Features:
    """Return the features in a table `state`, perhaps `action`, then a column for each feature.

    There must be exactly one row for each state, or for each available pair. If the MDP was
    counted from a log, rows for the states and pairs that it lacks are passed over. If any has
    several rows, a column `step` says when each holds; a blank there stands for the other steps.
    With no MDP, the rows are the options of one-shot choices; `MDP.one_shot` takes their `pairs`.

    Args:
        use: The columns that are features, or expressions of them. By default, all the others.
            Text gives a feature for each category but the commonest. A fit's `features.recipe`
            makes those of its features that depend on the table's columns.
        fill_zero: Read missing rows and blank cells as zero, where they would be errors.
        first_step: The value of `step` that means time 0.
        columns: Your own names for the columns, as {"state": "zone"}.
    """
    use = expressions_in(use) if isinstance(use, str) else use
    known = [mdp.states, mdp.actions] if mdp else []
    table = Table(source, "features", ["state"] if mdp else ["state", "action"], columns, known)
    keys = ["state", "action"] if table.has("action") else ["state"]
    by_pair, n_steps = len(keys) == 2, _steps_covered(table, mdp, keys)
    timed = ["step"] if n_steps else []
    if use is None or isinstance(use, FeatureRecipe):
        table.require_headers()
        wanted: Sequence[str] = table.others(*keys, *timed)
    else:
        wanted = use
    if not wanted:
        raise InputError(f"{table.name} has no column of features beside {' and '.join(keys)}.")
    texts = [quoted(table.header(each)) if table.has(each) else each for each in wanted]
    recipe = use if isinstance(use, FeatureRecipe) else None
    recipe = _part_for(table, wanted, recipe) if recipe and mdp else recipe
    used = recipe.uses() if recipe else [name for text in texts for name in parse(text).names]
    names = [name for name in dict.fromkeys(used) if name not in keys + timed]
    labels = [name for name in names if table.is_text(name)]
    numbers = [name for name in names if name not in labels]
    read = table.read(
        keys + labels, numbers + timed, blank_ok=["action", *timed, *names * fill_zero]
    )
    for name in labels if use is None and len(names) > 1 else ():
        if len(read.labels[name].labels) == read.n_rows:
            raise read.fault(
                0,
                f"{name} is {read.cell(0, name)!r}, and differs on every row, so it would hide "
                "the other features. Name the features with --use (use= in Python).",
            )
    for name in numbers if fill_zero else ():
        read.numbers[name][np.isnan(read.numbers[name])] = 0
    mdp = mdp or MDP.one_shot(_options(read))
    states, owners = _owners(read, mdp, by_pair)
    rows = np.flatnonzero(owners >= 0)
    if not len(rows):
        raise InputError(f"{table.name} has no row for state {mdp.states[0]!r}, nor for any other.")
    if len(rows) < read.n_rows:
        read, states, owners = read.select(rows), states[rows], owners[rows]
    cells = rows_of(read)
    recipe = recipe or FeatureRecipe.found(
        [(None, [(text, None)]) for text in texts], lambda _: cells
    )
    values = recipe.matrix(cells)
    slots = 1 + times_in_model(read, n_steps, first_step) if n_steps else 0
    row_of = np.full((1 + n_steps, len(mdp.pairs) if by_pair else mdp.n_states), -1)
    row_of[slots, owners] = np.arange(read.n_rows)
    _check_repeats(read, mdp, values, row_of[slots, owners], states, by_pair)
    row_of = np.where(row_of[1:] < 0, row_of[0], row_of[1:]) if n_steps else row_of
    missing = row_of < 0
    if mdp.offered is not None:  # What is not on offer needs no row, and takes another step's.
        needed = mdp.offered if by_pair else mdp.pairs.any_by_state(mdp.offered)
        missing &= needed if n_steps else needed.any(axis=0)
        row_of = np.where((row_of < 0) & ~missing, row_of.max(axis=0), row_of)
    if missing.any() and not fill_zero:
        (time, first), others = np.argwhere(missing)[0], int(missing.sum()) - 1
        where = mdp.pairs.describe(first) if by_pair else f"state {mdp.states[first]!r}"
        where += f" at step {time + (first_step or 0)}" * bool(n_steps)
        more = f" (nor for {counted(others, 'other')})" * (others > 0)
        raise InputError(
            f"{table.name} has no row for {where}{more}. Add the rows, or if their features are "
            "all zero, use --fill-zero (fill_zero= in Python)."
        )

    def matrix_of(rows: Ints) -> Floats:
        matrix = values[rows]
        matrix[rows < 0] = 0
        return matrix

    return Features.of_steps(mdp.pairs, map(matrix_of, row_of), recipe.names, by_pair, recipe)


def _steps_covered(table: Table, mdp: MDP | None, keys: list[str]) -> int:
    """Return the horizon if a column `step` tells rows apart, or 0: it may be a feature's name."""
    if mdp is None or mdp.horizon is None or not table.has("step"):
        return 0
    states, owners = _owners(table.read(keys, blank_ok=["action"]), mdp, len(keys) == 2)
    owners = owners[(owners >= 0) & ~(mdp.terminal[states] & (len(keys) == 2))]
    return mdp.horizon if np.bincount(owners).max(initial=0) > 1 else 0


def rows_of(read: Records) -> Rows:
    """Return a table's rows, for expressions."""
    columns = read.numbers | read.labels
    return Rows(read.n_rows, columns.__getitem__, lambda row: f"at {read.place(row)}")


def _part_for(table: Table, headers: Sequence[str], recipe: FeatureRecipe) -> FeatureRecipe:
    """Return the features of a recipe that depend on these columns of a table."""
    uses = [
        {table.header(n) for n in recipe.uses(at) if table.has(n)}
        for at in range(len(recipe.names))
    ]
    if unused := [header for header in headers if not any(header in each for each in uses)]:
        raise InputError(f"The fit has no weight for the feature {unused[0]!r}.")
    return recipe.only([at for at, each in enumerate(uses) if each & {*headers}])


def _options(read: Records) -> Pairs:
    """Return the pairs that a table has rows for."""
    (states, state_labels), (actions, labels) = read.labels["state"], read.labels["action"]
    if (blank := actions == BLANK).any():
        raise read.fault(blank.argmax(), f"{read.table.header('action')} is blank.")
    keys = renumber(states * np.int64(len(labels)) + actions, len(state_labels) * len(labels))[0]
    states, actions = np.divmod(keys, len(labels))
    return Pairs(offsets_of(np.bincount(states)), actions.astype(np.int32), state_labels, labels)


def _owners(read: Records, mdp: MDP, by_pair: bool) -> tuple[Ints, Ints]:
    """Return each row's state, and its state or pair; −1 for a row to pass over."""
    strict, where = mdp.counts is None, listed_in(mdp)
    codes, labels = read.labels["state"]
    states = read.indices("state", mdp.states, where) if strict else None
    states = mdp.states.find(labels.values)[codes] if states is None else states
    if not by_pair:
        return states, states
    ignored = mdp.terminal[states] | (states < 0)
    codes, labels = read.labels["action"]
    if (blank := (codes == BLANK) & ~ignored).any():
        raise read.fault(blank.argmax(), f"{read.table.header('action')} is blank.")
    read.labels["action"] = LabelColumn(np.where(ignored, BLANK, codes), labels).compacted()
    if strict:
        actions = read.indices("action", mdp.actions, where)
    else:
        actions = mdp.actions.find(labels.values)[codes]
    pairs = np.where(states >= 0, mdp.pairs.find(np.maximum(states, 0), actions), -1)
    if strict and pairs.min() < 0:
        row = pairs.argmin()
        raise read.fault(
            row,
            f"action {mdp.actions[actions[row]]!r} is unavailable in state "
            f"{mdp.states[states[row]]!r}: {where} have no row for it. Add it there, or "
            "remove it here.",
        )
    return states, pairs


def _check_repeats(
    read: Records, mdp: MDP, values: Floats, kept: Ints, states: Ints, by_pair: bool
) -> None:
    """Raise if another row was `kept` in any's place, unless a like row of a terminal state."""
    pairs = mdp.pairs
    rows = np.flatnonzero(kept != np.arange(len(kept)))
    kept, states = kept[rows], states[rows]
    excused: Bools = pairs.terminal[states] & by_pair
    if not excused.all():
        at = excused.argmin()
        by_step = "Features that vary with the step need a horizon, and a column step."
        if mdp.is_one_shot:
            by_step = "Each set of options on offer needs a state of its own."
        raise read.fault(
            kept[at],
            f"this repeats {read.place(rows[at])}, for state {pairs.state_labels[states[at]]!r}. "
            f"Give one row for each {'pair' if by_pair else 'state, or add an action column'}. "
            + by_step,
        )
    if (differs := (values[rows] != values[kept]).any(axis=1)).any():
        at = differs.argmax()
        raise read.fault(rows[at], str(differing_at_terminal(pairs.state_labels[states[at]])))


def write_features(features: Features, path: FilePath) -> None:
    """Write the table that `read_features` reads."""
    pairs = features.pairs
    keys = {"state": pairs.state_labels.values}
    if features.by_pair:
        actions = pairs.action_labels.values[np.maximum(pairs.actions, 0)]
        keys = {"state": keys["state"][pairs.states], "action": actions}
    if n_steps := features.n_steps:
        if "step" in map(name_key, features.names):
            raise InputError("These features need a column step, so rename the one of that name.")
        steps = np.repeat(np.arange(n_steps), len(keys["state"]))
        keys = {"step": steps} | {name: np.tile(labels, n_steps) for name, labels in keys.items()}
    write_table(keys | dict(zip(features.names, features.dense().T, strict=True)), path)
