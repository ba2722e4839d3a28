"""Ratios of weights: how much of one feature is worth one unit of another."""

import numpy as np

from ulterior.analyse.results import Analysis
from ulterior.core.errors import InputError
from ulterior.core.exports import interval_columns
from ulterior.core.intervals import fieller
from ulterior.core.text import listing, number, span
from ulterior.estimate.fit import Fit
from ulterior.estimate.linear_fit import LinearFit
from ulterior.routes.given import as_fit
from ulterior.routes.model import RouteModel


def ratios(fit: Fit | RouteModel, per: str, level: float = 0.95) -> Analysis:
    """Return every other weight divided by that of `per`: minutes for each left turn, say.

    The intervals are Fieller's, which stay right when the divisor is uncertain. They are infinite
    if it might be zero. The standard errors are by the delta method. Each group or class is
    divided by its own weight, and random weights give the mean and deviation of people's ratios.
    """
    fit = LinearFit.checked(as_fit(fit))
    fit.require_sound()
    fit.base.require_divisor(per)
    names, values, slopes, places, least = fit.quotients(per)
    if scales := fit.base.unrewarded:
        kept = np.flatnonzero([not any(scale in name for scale in scales) for name in names])
        least, names = np.broadcast_to(least, len(names))[kept], [names[at] for at in kept]
        values, slopes, places = values[kept], slopes[kept], places[kept]
    divisors, loose = fit.weights[places], fit.is_undetermined
    if (fit.l2.any() or fit.flat_directions is None) and (unseen := fit.unseen_direction()):
        loose = loose | unseen.moved
    if not names:
        raise InputError(f"Cannot divide by the weight of {per!r}: it is the only one.")
    if (is_unfit := loose[places] | (divisors == 0)).any():
        at = places[is_unfit.argmax()]
        why = (fit.status(at) or "unidentified") if loose[at] else "zero"
        raise InputError(f"Cannot divide by the weight of {fit.names[at]!r}: it is {why}.")
    if (is_loose := abs(slopes) @ loose > 0).all():
        raise InputError(f"The data fix no weight but that of {per!r}, so there is no ratio.")
    ratio = np.where(is_loose, np.nan, values) / divisors
    errors, low, high = np.full((3, len(ratio)), np.nan)
    notes = [f"The data do not fix: {listing(np.array(names)[is_loose])}."] * bool(is_loose.any())
    if fit.covariance is not None:
        axes = fit.error_axes()
        relative = axes[places] / divisors[:, None]  # The error in the log of each divisor.
        moves = slopes @ axes / divisors[:, None] - ratio[:, None] * relative
        errors, of_divisor = np.linalg.norm([moves, relative], axis=2)
        sure = fit.critical_value(level)
        low, high = fieller(ratio, errors, np.sum(moves * relative, axis=1), of_divisor, sure)
        if (sure * of_divisor >= 1).any():
            notes.append(f"The weight of {per} might be zero, so no finite interval holds a ratio.")
    worth = (
        f"{name} counts as {number(abs(r), 3)} {'less' if r < 0 else 'more'} {per}"
        + f" ({span(*sorted(np.sign(r) * np.array(ends)))})" * bool(np.isfinite(ends).all())
        for name, r, *ends in zip(names, ratio, low, high, strict=True)
        if r == r and not name.endswith(" [sd]")
    )
    if (divisors < 0).all():
        notes.append(f"With {per} as the cost, the willingness to pay is minus the ratio.")
    return Analysis(
        heading=f"Weights in units of {per}",
        statement=f"One more unit of {listing(worth, 4)}.",
        columns={"feature": np.array(names), "ratio": ratio, "std_error": errors}
        | interval_columns(np.maximum(low, least), high, level),
        notes=(*notes, *fit.caveats()),
    )
