"""Reads more data for a fit, in the way that its own were read."""

from collections.abc import Mapping
from typing import Any

from ulterior.core.errors import InputError
from ulterior.imitate.maxent.fit import MaxEntFit
from ulterior.io.routes.trips import READING_OPTIONS, read_trips
from ulterior.io.steps.logs import StepFormat, read_steps
from ulterior.io.tables.columns import shared_columns
from ulterior.io.tables.sources import TableSource
from ulterior.routes.fitting import RouteFit


def read_like(
    fit: Any, source: TableSource, *, columns: Mapping[str, str] | None = None, **changes: Any
) -> Any:
    """Return steps or trips, such as held-out ones, read with the options that `fit` was.

    `columns` adds to its names for columns, and `changes` replace its other options.
    """
    options: dict[str, Any]
    if isinstance(fit, MaxEntFit):
        options = vars(fit.step_format or StepFormat()) | {"groups": ()} | changes
    elif isinstance(fit, RouteFit):
        options = {k: v for k, v in fit.reading.items() if k in READING_OPTIONS} | changes
    else:
        raise InputError(f"A {type(fit).__name__} was not fitted to steps or to trips.")
    options["columns"] = {**options.get("columns", {}), **(columns or {})}
    with shared_columns(columns):  # The fit's own entries may have been for its other tables.
        if isinstance(fit, RouteFit):
            return read_trips(source, fit.network, **options)
        return read_steps(source, fit.mdp, **options)
