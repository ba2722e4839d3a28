"""What if the weights, the features or the dynamics were different?"""

import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from scipy.special import expit, logit

from ulterior.analyse.results import Analysis
from ulterior.core.arrays import as_floats
from ulterior.core.errors import InputError
from ulterior.core.exports import Columns, interval_columns
from ulterior.core.progress import report
from ulterior.core.text import listing, number
from ulterior.core.types import Bools, Floats
from ulterior.estimate.fit import Fit
from ulterior.estimate.linear_fit import NUDGE, LinearFit
from ulterior.estimate.outcomes import Counterfactual, Outcome, Over
from ulterior.routes.model import RouteModel

_Numbers: TypeAlias = Callable[[Floats], Floats]

_MOST_WEIGHTS_FOR_INTERVALS = 200
_STEP_IN_ERRORS = 1e-3
_WHEN = {"long-run": "in the long run", "episode": "in an episode", "demand": "over all trips"}
_MEANINGS = {
    "long-run": "long-run rates for each decision, since episodes never end",
    "episode": "expected in one whole episode, with no step discounted",
    "demand": "over all the demand",
}


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class WhatIf(Analysis):
    """Totals before and after a change, and the difference, each with its interval.

    The value is the soft value at the start, or a trip's mean expected utility.

    Attributes:
        over: What the shares, totals and occupancies are taken over: the "long-run", as rates for
            each decision; one "episode"; or the "demand". Only an older file has "discounted".
        places: The same for each state's occupancy and value, or for each link's flow.
        policy: After the change, for a fit of steps; and `model`, for one of trips.
    """

    places: Analysis
    policy: Any = None
    model: RouteModel | None = None
    over: Over = "discounted"

    def shown_rows(self, table: Columns) -> Columns:
        """Each interval stands in one column, beside its figure."""
        rows = super().shown_rows(table)
        sure = next(header for header in rows if header.startswith("low_")).removeprefix("low_")
        shown = {"quantity": rows["quantity"]}
        for figure, prefix in (("before", "before_"), ("after", "after_"), ("change", "")):
            shown[figure] = [number(value, 4) for value in rows[figure]]
            if f"{prefix}low_{sure}" in rows:
                ends = zip(rows[f"{prefix}low_{sure}"], rows[f"{prefix}high_{sure}"], strict=True)
                shown[f"{figure}, {sure}%"] = [
                    "" if np.isnan(low) else f"{number(low, 3)} to {number(high, 3)}"
                    for low, high in ends
                ]
        return shown

    def change(self, quantity: str) -> float:
        """Return the change in a row of the table: "value", "share of ACTION", "total FEATURE"."""
        return float(self["change"][list(self.columns["quantity"]).index(quantity)])

    def as_json(self) -> dict[str, Any]:
        return super().as_json() | {"over": self.over, "places": self.places.table()}


def what_if(
    fit: Fit,
    *,
    weights: Mapping[str, float] | None = None,
    scale: Mapping[str, float] | None = None,
    level: float = 0.95,
    **changes: Any,
) -> WhatIf:
    """Solve the model again after a change, and say how behaviour and value move.

    Shares and totals are long-run rates where episodes never end, and otherwise for one episode.
    Intervals carry the error in the weights and in any counted transitions, by the delta method. A
    question whose answer depends on weights that the data did not fix is refused.

    Args:
        weights: New values for some weights, by name.
        scale: Factors on some weights: {"price": 2} doubles a price.
        columns: For a model file: new values of columns, as "cost * 1.1" or {"cost": "cost + 2"}.
        features: For steps: new values of some features by name, or of all as an array.
        transitions: For steps: an `MDP` with the same states, or an array laid out likewise.
        start: For steps: the start distribution, if not the MDP's or the episodes'.
        close, attributes: For trips: as for `RouteModel.changed`.
        demand: For trips: who travels where, if not the fitted trips.
    """
    fit = LinearFit.checked(fit)
    fit.require_sound()
    worlds = fit.counterfactual(**_checked_changes(fit, changes))
    weights, scale = ({} if each is None else dict(each.items()) for each in (weights, scale))
    changed = _reweighting(fit, weights, scale)

    def outcomes(at: Floats) -> tuple[Outcome, Outcome]:
        return worlds.before(at), worlds.after(changed(at))

    def numbers(at: Floats) -> Floats:
        return _numbers(*outcomes(at))

    like, afterwards = outcomes(worlds.parameters)
    here = _numbers(like, afterwards)
    is_loose = _loose_levels(fit, worlds, numbers, here, like)
    reach = fit.critical_value(level) * _errors(fit, worlds, numbers, here)
    names, levels = list(like.totals), np.where(is_loose, np.nan, here[:2])
    columns = {"before": levels[0], "after": levels[1], "change": here[2]}
    columns |= interval_columns(here[2] - reach[2], here[2] + reach[2], level)
    for when, values, its_reach in zip(("before", "after"), levels, reach, strict=False):
        ends = interval_columns(*_within_bounds(values, its_reach, like), level)
        columns |= {f"{when}_{header}": end for header, end in ends.items()}

    notes = list(dict.fromkeys(like.caveats + afterwards.caveats))
    notes += ["Where a level is blank, the data fix only its change."] * bool(is_loose.any())
    if fit.covariance is None or len(fit.names) > _MOST_WEIGHTS_FOR_INTERVALS:
        notes += [f"Intervals need a covariance, of at most {_MOST_WEIGHTS_FOR_INTERVALS} weights."]
    notes += [f"The intervals allow for error in {worlds.uncertain}, not in the model's form."]
    by_place = {header: values[len(names) :] for header, values in columns.items()}
    return WhatIf(
        heading="What if?",
        statement=_statement(names, here[0], here[2], reach[2], worlds.over),
        about={"Shares and totals": _MEANINGS[worlds.over]},
        columns={"quantity": names} | {k: v[: len(names)] for k, v in columns.items()},
        notes=(*notes, *fit.caveats()),
        over=worlds.over,
        places=_by_place(worlds.places, list(like.places), by_place),
        **worlds.behaviour(changed(worlds.parameters)),
    )


def _checked_changes(fit: Fit, changes: dict[str, Any]) -> dict[str, Any]:
    """Return the changes that were given, or raise if the fit does not take one."""
    given = {
        k: v for k, v in changes.items() if v is not None and not (k == "close" and not np.size(v))
    }
    taken = inspect.signature(fit.counterfactual).parameters
    if (unknown := [name for name in given if name not in taken]) and "changes" not in taken:
        raise InputError(
            f"A what-if on this fit cannot change {unknown[0]!r}. It takes "
            f"{listing(['weights', 'scale', *taken], 10)}."
        )
    return given


def _by_place(labels: Mapping[str, Any], kinds: list[str], columns: dict[str, Floats]) -> Analysis:
    """Return a row for each state or link, from columns in which the `kinds` lie end to end."""
    places = {
        f"{kind}_{header}": values.reshape(len(kinds), -1)[at]
        for at, kind in enumerate(kinds)
        for header, values in columns.items()
    }
    # A state's variables, if it has any, say what its label does.
    unshown = [header for header in places if "_before_" in header or "_after_" in header]
    return Analysis(
        heading="What if, place by place",
        statement="The largest changes:",
        columns={**labels, **places},
        ranked_by=f"{kinds[0]}_change" if kinds else None,
        unshown=(*unshown, *["state"] * (len(labels) > 1)),
    )


def _reweighting(
    fit: LinearFit, weights: Mapping[str, float], scale: Mapping[str, float]
) -> Callable[[Floats], Floats]:
    if both := sorted({*weights} & {*scale}):
        raise InputError(f"Give {both[0]!r} a new weight or a factor, not both.")
    factors, shifts = np.ones(len(fit.names)), np.zeros(len(fit.names))
    given = [fit.position(name) for name in weights]
    factors[given], shifts[given] = 0, as_floats("weights", list(weights.values()))
    factors[[fit.position(name) for name in scale]] = as_floats("scale", list(scale.values()))
    if not np.isfinite(factors + shifts).all():
        raise InputError("New weights and factors must be finite numbers.")
    return lambda at: np.append(factors * at[: len(factors)] + shifts, at[len(factors) :])


def _numbers(before: Outcome, after: Outcome) -> Floats:
    """Return every number before the change, after it, and their difference."""
    old, new = (
        np.concatenate([[*each.totals.values()], *each.places.values()]) for each in (before, after)
    )
    return np.array([old, new, new - old])


def _errors(fit: LinearFit, worlds: Counterfactual, numbers: _Numbers, here: Floats) -> Floats:
    """Return each number's standard error, from its change along each axis of the covariance."""
    if fit.covariance is None or len(fit.names) > _MOST_WEIGHTS_FOR_INTERVALS:
        return np.full(here.shape, np.nan)
    nudged: Iterable[Floats] = fit.weights + _STEP_IN_ERRORS * fit.error_axes().T
    if worlds.nudged:
        nudged = worlds.nudged(_STEP_IN_ERRORS)
    variances = np.zeros(here.shape)
    for done, at in enumerate(nudged):
        report("Finding intervals", f"direction {done + 1}")
        variances += ((numbers(at) - here) / _STEP_IN_ERRORS) ** 2
    return np.sqrt(variances)


def _within_bounds(values: Floats, reach: Floats, like: Outcome) -> tuple[Floats, Floats]:
    """Return intervals that keep a share between 0 and 1, and a count above 0.

    Those are symmetric in the log odds and in the log, where the delta method is also truer.
    """
    names = [*like.totals, *like.places]
    lengths = [1] * len(like.totals) + [len(column) for column in like.places.values()]
    is_share = np.repeat([name.startswith("share of") for name in names], lengths)
    is_count = np.repeat([name in ("decisions", "occupancy", "flow") for name in names], lengths)
    is_share, is_count = is_share & (values > 0) & (values < 1), is_count & (values > 0)
    ends = values + np.outer([-1, 1], reach)
    counts, shares = values[is_count], values[is_share]
    with np.errstate(over="ignore"):
        ends[:, is_count] = counts * np.exp(np.outer([-1, 1], reach[is_count] / counts))
    widths = np.outer([-1, 1], reach[is_share] / (shares * (1 - shares)))
    ends[:, is_share] = expit(logit(shares) + widths)
    return ends[0], ends[1]


def _loose_levels(
    fit: LinearFit, worlds: Counterfactual, numbers: _Numbers, here: Floats, like: Outcome
) -> Bools:
    """Return which numbers the data do not fix, and raise if any change is among them."""
    if (unseen := fit.unseen_direction()) is None:
        return np.zeros(here.shape[1], np.bool_)
    # A small entry of a column is judged against the column's largest.
    edges = np.cumsum([0, *[1] * len(like.totals), *map(len, like.places.values())])
    largest = np.fmax.reduceat(np.abs(here).max(axis=0), edges[:-1])
    tolerance = NUDGE * unseen.precision * np.repeat(largest + 1e-2, np.diff(edges))
    at = worlds.parameters.copy()
    at[: len(unseen.direction)] += NUDGE * unseen.direction
    moved = np.abs(numbers(at) - here) > tolerance
    if moved[2].any():
        raise unseen.refusal(fit)
    return np.asarray(moved[0])


def _statement(names: list[str], before: Floats, change: Floats, reach: Floats, over: Over) -> str:
    def movement(at: int) -> str:
        within = f" ± {number(reach[at], 2)}" * bool(reach[at] > 0)
        return f"{'rises' if change[at] > 0 else 'falls'} by {number(abs(change[at]), 4)}{within}"

    relative = np.abs(change / np.maximum(np.abs(before), np.abs(before + change)).clip(1e-300))
    relative[np.abs(change) < 1e-12] = 0  # Else rounding, in what is all but 0, would lead.
    moved = np.nan_to_num(relative[: len(names)]) > 1e-9
    if not moved.any():
        return "Nothing changes."
    said = f"The value {movement(0)}." if moved[0] else "The value stays the same."
    if moved[1:].any():
        most = 1 + int(np.nanargmax(relative[1 : len(names)]))
        was = number(before[most], 4)
        said += f" For its size, the {names[most]} {_WHEN[over]} moves most:"
        said += f" from {was} it {movement(most)}."
    return said
