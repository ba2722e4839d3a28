"""The main job in one call: from tables to the reward behind them."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ulterior.core.errors import InputError
from ulterior.imitate.maxent.irl import MaxEntFit, maxent_irl
from ulterior.io.steps.features import read_features
from ulterior.io.steps.logs import StepFormat, StepTable, read_log
from ulterior.io.steps.mdp import read_mdp
from ulterior.io.tables.columns import shared_columns
from ulterior.io.tables.sources import TableSource


def fit_tables(
    steps: TableSource,
    *,
    features: TableSource,
    transitions: TableSource | None = None,
    discount: float | None = None,
    horizon: int | None = None,
    terminal: Any = None,
    start: Any = None,
    partial: TableSource | None = None,
    unavailable: TableSource | None = None,
    unseen_unavailable: bool = False,
    use: Sequence[str] | None = None,
    fill_zero: bool = False,
    **options: Any,
) -> MaxEntFit:
    """Read the tables, from files or data frames, and fit them: what `ulterior fit` does.

    With no `transitions`, they are counted from the steps. The arguments are those of `read_mdp`
    or `read_log`, `read_features` and `StepFormat`; any further `options` go to `maxent_irl`.
    """
    form = StepFormat.taken_from(options)
    columns = form.columns
    model: dict[str, Any] = {"discount": discount, "horizon": horizon}
    model |= {"terminal": terminal, "start": start}
    with shared_columns(columns):
        if transitions is None:
            model |= {"partial": partial, "unavailable": unavailable} | vars(form)
            mdp, shown = read_log(steps, **model, unseen_unavailable=unseen_unavailable)
        elif partial is not None or unavailable is not None or unseen_unavailable:
            raise InputError(
                "With a full transitions table, nothing is counted: give one or the other."
            )
        else:
            mdp, shown = read_mdp(transitions, **model, columns=columns), None
        table = read_features(features, mdp, use=use, fill_zero=fill_zero, columns=columns)
        if shown is None:
            matching = options.get("estimator") == "matching" or options.get("solver") == "gradient"
            shown = StepTable.of(steps, form, horizon, mdp, sequence=matching).against(mdp)
    return replace(maxent_irl(mdp, table, shown, **options), step_format=form)
