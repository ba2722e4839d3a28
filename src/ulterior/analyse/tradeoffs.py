"""Ratios of weights: how much of one feature is worth one unit of another."""

import numpy as np

from ulterior.analyse.results import Analysis
from ulterior.core.errors import InputError
from ulterior.core.exports import interval_columns
from ulterior.core.text import listing, number
from ulterior.estimate.fit import Fit
from ulterior.estimate.linear_fit import LinearFit


def ratios(fit: Fit, per: str, level: float = 0.95) -> Analysis:
    """Return every other weight divided by that of `per`: minutes for each left turn, say.

    The intervals are Fieller's, which stay right when the divisor is uncertain. They are infinite
    if it might be zero. The standard errors are by the delta method.
    """
    fit = LinearFit.checked(fit)
    fit.require_sound()
    at = fit.position(per)
    others, divisor = np.arange(len(fit.names)) != at, fit.weights[at]
    loose = fit.is_undetermined
    if (fit.l2.any() or fit.flat_directions is None) and (unseen := fit.unseen_direction()):
        loose = loose | unseen.moved
    if loose[at] or divisor == 0 or not others.any():
        why = "zero" if others.any() else "the only one"
        why = (fit.status(at) or "unidentified") if loose[at] else why
        raise InputError(f"Cannot divide by the weight of {per!r}: it is {why}.")
    if loose[others].all():
        raise InputError(f"The data fix no weight but that of {per!r}, so there is no ratio.")
    names, values = np.array(fit.names)[others], np.where(loose, np.nan, fit.weights)[others]
    ratio, (errors, low, high) = values / divisor, np.full((3, len(values)), np.nan)
    notes = [f"The data do not fix: {listing(names[loose[others]])}."] * bool(loose.any())
    if fit.covariance is not None:
        axes = fit.error_axes()
        gaps = axes[others] - ratio[:, None] * axes[at]  # The error in weight − ratio × divisor.
        errors = np.linalg.norm(gaps, axis=1) / abs(divisor)
        # The interval holds each r for which weight − r × divisor might be zero: a quadratic.
        reach = fit.critical_value(level) ** 2
        a = divisor**2 - reach * axes[at] @ axes[at]
        b, c = reach * gaps @ axes[at], reach * (errors * divisor) ** 2
        if a > 0:
            low, high = (ratio + (sign * np.sqrt(b**2 + a * c) - b) / a for sign in (-1, 1))
        else:
            low, high = ratio - np.inf, ratio + np.inf
            notes.append(f"The weight of {per} might be zero, so no finite interval holds a ratio.")
    worth = (f"{n} {number(r, 3)}" for n, r in zip(names, ratio, strict=True) if r == r)
    return Analysis(
        heading=f"Weights in units of {per}",
        statement=f"One unit of each feature counts as this much {per}: {listing(worth)}.",
        columns={"feature": names, "ratio": ratio, "std_error": errors}
        | interval_columns(low, high, level),
        notes=(*notes, *fit.caveats()),
    )
