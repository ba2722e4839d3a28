"""The main job in one call: from tables to the reward behind them."""

import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np

from ulterior.core.errors import InputError
from ulterior.imitate.maxent.irl import MaxEntFit, maxent_irl
from ulterior.io.steps.features import read_features
from ulterior.io.steps.logs import StepFormat, StepTable, read_log
from ulterior.io.steps.mdp import read_mdp, read_start
from ulterior.io.tables.columns import shared_columns
from ulterior.io.tables.sources import TableSource
from ulterior.model.checking.assembly import check_timing
from ulterior.model.demonstrations import Demonstrations
from ulterior.model.features import Features
from ulterior.model.mdp import MDP

_Tables: TypeAlias = tuple[MDP, Features, Demonstrations]


def fit_tables(
    steps: TableSource,
    *,
    features: TableSource,
    transitions: TableSource | None = None,
    discount: float | None = None,
    horizon: int | None = None,
    terminal: Any = None,
    start: Any = None,
    final_values: Any = None,
    partial: TableSource | None = None,
    unavailable: TableSource | None = None,
    unseen_unavailable: bool = False,
    use: Sequence[str] | None = None,
    fill_zero: bool = False,
    **options: Any,
) -> MaxEntFit:
    """Read the tables, from files or data frames, and fit them: what `ulterior fit` does.

    With no `transitions`, they are counted from the steps. At discount 0 or horizon 1 none are
    needed, and `features` lists the options on offer. The arguments are those of `read_mdp` or
    `read_log`, `read_features` and `StepFormat`; any further `options` go to `maxent_irl`.
    """
    form = StepFormat.taken_from(options)
    reading: dict[str, Any] = {"columns": form.columns, "first_step": form.first_step}
    model: dict[str, Any] = {"discount": discount, "horizon": horizon}
    model |= {"terminal": terminal, "start": start, "final_values": final_values}
    counting: dict[str, Any] = {
        "partial": partial,
        "unavailable": unavailable,
        "unseen_unavailable": unseen_unavailable,
    }
    is_counted = partial is not None or unavailable is not None or unseen_unavailable

    def features_of(mdp: MDP | None) -> Features:
        return read_features(features, mdp, use=use, fill_zero=fill_zero, **reading)

    def counted() -> _Tables:
        mdp, shown = read_log(steps, **model, **counting, **vars(form))
        return mdp, features_of(mdp), shown

    with shared_columns(form.columns):
        if transitions is not None:
            if is_counted:
                raise InputError(
                    "With a full transitions table, nothing is counted: give one or the other."
                )
            table = features_of(mdp := read_mdp(transitions, **model, **reading))
            matching = options.get("estimator") == "matching" or options.get("solver") == "gradient"
            shown = StepTable.of(steps, form, horizon, mdp, sequence=matching).against(mdp)
        elif is_counted or np.size(() if terminal is None else terminal) or _looks_ahead(model):
            mdp, table, shown = counted()
        else:
            mdp, table, shown = _myopic(StepTable.of(steps, form, None), features_of, counted)
            mdp = mdp.replace(start=read_start(start, mdp.states, form.columns))
    return replace(maxent_irl(mdp, table, shown, **options), step_format=form)


def _looks_ahead(model: dict[str, Any]) -> bool:
    discount, horizon = check_timing(model["discount"], model["horizon"])
    return discount > 0 and (horizon != 1 or model["final_values"] is not None)


def _myopic(
    steps: StepTable, features_of: Callable[[MDP | None], Features], counted: Callable[[], _Tables]
) -> _Tables:
    """Return one-shot choices among the options that the features list.

    If the log shows where every one of those leads, its moves are counted too. They change no
    weight, but let a what-if follow the choices into the long run.
    """
    found = None
    if steps.may_take_every_pair:
        with suppress(InputError), warnings.catch_warnings(action="ignore"):
            found = counted()
    if found and (found[1].by_step or not found[1].by_pair):
        return found
    pairs = (table := features_of(None)).pairs
    if found:
        in_log = found[0].states.find(pairs.state_labels.values)[pairs.states] >= 0
        if found[0].actions.find(pairs.action_labels.values)[pairs.actions[in_log]].min() >= 0:
            return found
    return (mdp := MDP.one_shot(pairs)), table, steps.against(mdp)
