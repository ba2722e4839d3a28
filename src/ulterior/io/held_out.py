"""Reads more data for a fit, in the way that its own were read."""

from collections.abc import Mapping
from functools import singledispatch
from typing import Any

from ulterior.core.checks import as_list
from ulterior.core.errors import InputError
from ulterior.estimate.fit import Fit
from ulterior.imitate.maxent.irl import MaxEntFit
from ulterior.imitate.maxent.steps import StepFit, StepsInNewStates
from ulterior.io.routes.traces import TRACE_OPTIONS, read_traces
from ulterior.io.routes.trips import READING_OPTIONS, read_trips
from ulterior.io.steps.features import read_features
from ulterior.io.steps.logs import StepFormat, read_steps
from ulterior.io.tables.columns import shared_columns
from ulterior.io.tables.sources import TableSource
from ulterior.model.checking.binding import listed_in
from ulterior.model.mdp import MDP
from ulterior.routes.fitting import RouteFit
from ulterior.routes.given import as_fit

_OWN_OPTIONS = "If these are new choice sets, give their options: --features (features= in Python)."
_NO_FEATURES = (
    "Held-out data bring a table of features only if the fit is of one-shot choices, from such a "
    "table. Leave it out."
)


def read_like(
    fit: Any, source: TableSource, *, columns: Mapping[str, str] | None = None, **changes: Any
) -> Any:
    """Return steps, trips or traces, such as held-out ones, read with the options that `fit` was.

    `columns` adds to its names for columns, and `changes` replace its other options. One-shot
    choices in new choice sets come with a table of `features=`, and perhaps `fill_zero=`.
    """
    if needed := (fit := Fit.checked(as_fit(fit))).needed_columns:
        changes["groups"] = [*dict.fromkeys([*as_list(changes.get("groups")), *needed])]
    with shared_columns(columns):  # The fit's own entries may have been for its other tables.
        return read_for(fit.base, source, dict(columns or {}), changes)


@singledispatch
def read_for(fit: Any, source: TableSource, columns: dict[str, str], changes: Any) -> Any:
    """Each kind of fit that is read from tables registers its reader here."""
    raise InputError(f"A {type(fit).__name__} was not fitted to steps or to trips.")


@read_for.register
def _steps(fit: StepFit, source: TableSource, columns: dict[str, str], changes: Any) -> Any:
    form: Any = fit.step_format or StepFormat()  # A model file's record reads steps too.
    if (table := changes.pop("features", None)) is None:
        try:
            return form.steps_for(fit, source, columns, changes)
        except InputError as error:
            if not (fit.mdp.is_one_shot and listed_in(fit.mdp) in str(error)):
                raise
            raise InputError(f"{error} {_OWN_OPTIONS}") from None
    is_myopic = fit.mdp.discount == 0 or fit.mdp.horizon == 1
    if not (is_myopic and isinstance(fit, MaxEntFit) and isinstance(form, StepFormat)):
        raise InputError(_NO_FEATURES)
    use, fill_zero = fit.features.recipe or fit.names, changes.pop("fill_zero", False)
    form = form.with_changes(columns, changes)
    features = read_features(table, None, use=use, fill_zero=fill_zero, columns=form.columns)
    log = read_steps(source, MDP.one_shot(features.pairs), **vars(form))
    return StepsInNewStates.after(fit.features, log, features)


@read_for.register
def _trips(fit: RouteFit, source: TableSource, columns: dict[str, str], changes: Any) -> Any:
    if changes.pop("features", None) is not None:
        raise InputError(_NO_FEATURES)
    is_gps = changes.pop("gps", fit.reading.get("gps"))
    read, kept = (read_traces, TRACE_OPTIONS) if is_gps else (read_trips, READING_OPTIONS)
    options = {k: v for k, v in fit.reading.items() if k in kept} | changes
    if not is_gps:  # Given weights have no way of reading of their own.
        read_so = fit.reading.get("attributes", ()) if fit.reading else fit.needed_columns
        options.setdefault("attributes", fit.model.own_columns(read_so))
    options["columns"] = {**options.get("columns", {}), **columns}
    return read(source, fit.network, **options)
