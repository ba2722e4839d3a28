"""From one raw panel and a model file to the reward behind it, and on to new rows."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

from ulterior.analyse.results import Analysis
from ulterior.core.arrays import sums_by
from ulterior.core.errors import InputError
from ulterior.core.files import FilePath
from ulterior.core.text import listing
from ulterior.core.threads import one_blas_thread
from ulterior.core.types import Ints
from ulterior.estimate.linear_fit import LinearFit
from ulterior.estimate.outcomes import Member, Newcomers
from ulterior.imitate.maxent.constant import needs_constant
from ulterior.imitate.maxent.irl import MaxEntFit, maxent_irl
from ulterior.io.steps.logs import StepFormat
from ulterior.io.tables.columns import shared_columns
from ulterior.io.tables.sources import TableSource
from ulterior.io.tables.table import Table
from ulterior.model.expressions import is_text
from ulterior.model.labels import LabelColumn
from ulterior.panels.choice_sets import read_choices
from ulterior.panels.features import PanelFeatures
from ulterior.panels.model_file import ModelFile, contents_of
from ulterior.panels.reading import columns_of, read_panel
from ulterior.panels.record import Panel
from ulterior.panels.states import read_states
from ulterior.plan.soft_values import solve_or_raise, sweeps_for

_OVERRIDES = ("discount", "horizon", "first_step", "episodes", "terminal")
_CONSTANT = (
    "The choices decide how long an episode lasts, so a constant for each step was fitted. To "
    "remove it, write constant = false under [features]."
)


def fit_panel(panel: TableSource, model: FilePath | Mapping[str, Any], **options: Any) -> MaxEntFit:
    """Fit the model in a TOML file or a dictionary to a table: what `ulterior fit --model` does.

    The model says how the columns make states, how those move, and what the features are.

    Args:
        options: Those of `maxent_irl`; `frequency_weights`, `sampling_weights` and `groups`, as
            for `fit_tables`; `columns` to add to the model's; and a `discount`, `horizon`,
            `first_step`, `episodes` or `terminal` in place of the model's.

    Example:
        >>> trips = {"mode": ["bus", "bus", "bus", "car"]}
        >>> model = {"discount": 0, "columns": {"action": "mode"}, "features": {"bus": {"bus": 1}}}
        >>> fit_panel(trips, model).weights.round(4)  # log 3
        array([1.0986])
    """
    contents = contents_of(model)
    given = {key: options.pop(key, None) for key in _OVERRIDES}
    contents |= {key: value for key, value in given.items() if value not in (None, ())}
    if columns := options.pop("columns", None):
        contents["columns"] = ModelFile.of(contents).columns | dict(columns)
    if options.get("unordered"):
        raise InputError("A panel's rows are not unordered. Give their episodes under [columns].")
    checked = ModelFile.of(contents)
    options |= {key: getattr(checked, key) for key in ("columns", "first_step", "episodes")}
    form = StepFormat.taken_from(options)
    rows = read_panel(panel, checked, form)
    texts = tuple(name for name, each in columns_of(rows.read).items() if is_text(each))
    is_timed = bool(checked.horizon and checked.variables and "step" in rows.read.numbers)
    found = (read_states if checked.variables else read_choices)(rows, checked, form)
    if is_timed and not rows.read.dated:  # New rows are on the same clock, whenever they begin.
        form = replace(form, first_step=form.first_step or 0)
    del rows  # A long panel has no memory to spare.
    recipes = PanelFeatures.found(checked, found)
    features, notes = recipes.of(checked, found), recipes.remarks()
    if options.get("constant") is None and not checked.may_add_constant:
        options["constant"] = False
    may_add = options.get("constant") is not False and "constant" not in recipes.names
    if may_add and needs_constant(found.mdp, features):
        recipes, notes = recipes.with_constant(), [*notes, _CONSTANT]
        features = recipes.of(checked, found)
    record = Panel(contents=contents, form=form, texts=texts, space=found.space, features=recipes)
    fit = maxent_irl(found.mdp, features, found.log, **options)
    return replace(fit, step_format=record, notes=(*fit.notes, *notes))


@one_blas_thread()
def predict(
    fit: LinearFit, rows: TableSource, *, columns: Mapping[str, str] | None = None
) -> Analysis:
    """Return the probability of each option on offer in new rows of a panel.

    The rows need no choices, and may hold states or fixed values that the fit never saw. The
    columns are `row` (in the table, from 0); the table's own for the episode, step and choice set;
    `action`; and `probability`. Under latent classes or random weights it is the mean over the
    population; under groups or drift, the row's own.

    Args:
        columns: Names for columns, where they differ from those of the model.
    """
    base: Any = LinearFit.checked(fit).base
    if not isinstance(record := getattr(base, "step_format", None), Panel):
        raise InputError("Only a fit from a model file can read new rows. Fit one with --model.")
    unweighted = {"frequency_weights": None, "sampling_weights": None}
    form = record.form.with_changes(columns or {}, unweighted)
    with shared_columns(columns):  # The model's own entries may name columns that are not needed.
        found = record.read(base, rows, form, False)
        records, pairs, steps = found.asked
        table = Table(rows, "panel", [], form.columns)
        keys = [*filter(table.has, ["episode", "step", *["state"] * record.model.is_long])]
        named = {table.header(k): _written(v) for k, v in _labels_of(table, keys, records).items()}
        members = _members(fit, table, records)
    features, chances = base.extended(record.features.of(record.model, found)), np.zeros(len(pairs))
    sweeps = sweeps_for(found.mdp.replace(discount=base.mdp.discount))
    for parameters, share in members:
        solved = solve_or_raise(sweeps, features.rewards(parameters[: len(features)]))
        chances += share * solved.sweeps.policy_of(steps, pairs)
    actions = found.mdp.pairs.actions[pairs]
    shares, names = sums_by(actions, chances) / chances.sum(), found.mdp.actions
    largest = (f"{shares[at]:.1%} for {fit.action_name(names[at])}" for at in np.argsort(-shares))
    return Analysis(
        heading="Choice probabilities",
        statement=f"The expected shares of these rows' choices are {listing(largest, 8)}.",
        columns={"row": records}
        | named
        | {"row": records, "action": names.values[actions], "probability": chances},
        notes=tuple(fit.caveats()),
    )


def _labels_of(table: Table, names: list[str], records: Ints) -> dict[str, LabelColumn]:
    """Return some columns at these records."""
    if not names:
        return {}
    read = table.read(names, blank_ok=names, may_go_unused=True)
    at = np.searchsorted(read.records(np.arange(read.n_rows)), records)
    return {name: LabelColumn(codes[at], labels) for name, (codes, labels) in read.labels.items()}


def _written(column: LabelColumn) -> Any:
    values = column.labels.values
    return (np.append(values.astype(str), "") if column.codes.min() < 0 else values)[column.codes]


def _members(fit: LinearFit, table: Table, records: Ints) -> list[Member]:
    """Return the kinds of decider, each with its share of all, or of each of these records."""

    @cache
    def column(name: str) -> LabelColumn:
        if name not in fit.needed_columns:
            raise InputError(
                f"This fit's weights go by the {name} of each episode, which these rows are not "
                "read for. To score rows that show their choices, use check."
            )
        if (found := _labels_of(table, [name], records)[name]).codes.min() < 0:
            raise InputError(f"{name} is blank in some of these rows, and the weights go by it.")
        return found

    return list(fit.members_among(Newcomers(np.ones(len(records)), column), fit.weights))
