"""Picks the `Study` that suits a fit."""

from typing import Any

from ulterior.analyse.study import Study
from ulterior.analyse.study_of_steps import StudyOfSteps
from ulterior.analyse.study_of_trips import StudyOfTrips
from ulterior.core.errors import InputError
from ulterior.imitate.maxent.fit import MaxEntFit
from ulterior.routes.fitting import RouteFit


def require_fit(fit: Any) -> MaxEntFit | RouteFit:
    """Return `fit`, or raise unless it is a fit of steps or of trips."""
    if isinstance(fit, MaxEntFit | RouteFit):
        return fit
    raise InputError(f"This needs a result of fit or routes fit, not a {type(fit).__name__}.")


def study_of(fit: Any, data: Any = None, by: str | None = None) -> Study:
    """Return `fit` beside `data`, or its own. The units are episodes or trips, or a column `by`."""
    if isinstance(fit := require_fit(fit), MaxEntFit):
        return StudyOfSteps(fit, data, by)
    return StudyOfTrips(fit, data, by)
