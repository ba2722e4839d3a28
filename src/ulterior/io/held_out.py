"""Reads more data for a fit, in the way that its own were read."""

from collections.abc import Mapping
from functools import singledispatch
from typing import Any

from ulterior.core.errors import InputError
from ulterior.imitate.maxent.steps import StepFit
from ulterior.io.routes.trips import READING_OPTIONS, read_trips
from ulterior.io.steps.logs import StepFormat
from ulterior.io.tables.columns import shared_columns
from ulterior.io.tables.sources import TableSource
from ulterior.routes.fitting import RouteFit


def read_like(
    fit: Any, source: TableSource, *, columns: Mapping[str, str] | None = None, **changes: Any
) -> Any:
    """Return steps or trips, such as held-out ones, read with the options that `fit` was.

    `columns` adds to its names for columns, and `changes` replace its other options.
    """
    with shared_columns(columns):  # The fit's own entries may have been for its other tables.
        return read_for(fit, source, dict(columns or {}), changes)


@singledispatch
def read_for(fit: Any, source: TableSource, columns: dict[str, str], changes: Any) -> Any:
    """Each kind of fit that is read from tables registers its reader here."""
    raise InputError(f"A {type(fit).__name__} was not fitted to steps or to trips.")


@read_for.register
def _steps(fit: StepFit, source: TableSource, columns: dict[str, str], changes: Any) -> Any:
    form: Any = fit.step_format or StepFormat()  # A model file's record reads steps too.
    return form.steps_for(fit, source, columns, changes)


@read_for.register
def _trips(fit: RouteFit, source: TableSource, columns: dict[str, str], changes: Any) -> Any:
    options = {k: v for k, v in fit.reading.items() if k in READING_OPTIONS} | changes
    options["columns"] = {**options.get("columns", {}), **columns}
    return read_trips(source, fit.network, **options)
