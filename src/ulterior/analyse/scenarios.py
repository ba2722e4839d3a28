"""What if the weights, the features or the dynamics were different?"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import expit, logit

from ulterior.analyse.looseness import NUDGE, undetermined_answer, unseen_direction
from ulterior.analyse.outcomes import Outcome, Over, World, WorldOfSteps, WorldOfTrips
from ulterior.analyse.results import Analysis
from ulterior.analyse.studies import require_fit
from ulterior.core.arrays import as_floats
from ulterior.core.errors import InputError
from ulterior.core.markup import Columns, interval_columns
from ulterior.core.progress import report
from ulterior.core.text import number
from ulterior.core.types import Bools, Floats
from ulterior.estimate.results import Fit
from ulterior.imitate.maxent.counted_moves import has_uncertain_paths
from ulterior.imitate.maxent.fit import MaxEntFit
from ulterior.imitate.maxent.joint_errors import nudged_with_transitions
from ulterior.routes.fitting import RouteFit
from ulterior.routes.model import RouteModel
from ulterior.routes.results import Demand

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
    features: Any = None,
    transitions: Any = None,
    start: Any = None,
    close: Any = (),
    attributes: Mapping[str, Any] | None = None,
    demand: Demand | None = None,
    level: float = 0.95,
) -> WhatIf:
    """Solve the model again after a change, and say how behaviour and value move.

    Shares and totals are long-run rates where episodes never end, and otherwise for one episode.
    Intervals carry the error in the weights and in any counted transitions, by the delta method. A
    question whose answer depends on weights that the data did not fix is refused.

    Args:
        weights: New values for some weights, by name.
        scale: Factors on some weights: {"price": 2} doubles a price.
        features: For steps: new values of some features by name, or of all as an array.
        transitions: For steps: an `MDP` with the same states, or an array laid out likewise.
        start: For steps: the start distribution, if not the MDP's or the episodes'.
        close, attributes: For trips: as for `RouteModel.changed`.
        demand: For trips: who travels where, if not the fitted trips.
    """
    base = require_fit(fit)
    base.require_sound()
    worlds: tuple[World, World]
    if isinstance(base, MaxEntFit):
        _refuse_any(attributes, demand, np.size(close) or None)
        worlds = WorldOfSteps.pair(base, transitions, features, start)
        labels, behaviour = {"state": base.mdp.states.values}, "policy"
    else:
        _refuse_any(transitions, features, start)
        worlds = WorldOfTrips.pair(
            base, base.model.changed(close=close, attributes=attributes), demand
        )
        labels, behaviour = {"link_id": base.network.links.values}, "model"
    changed = _reweighting(
        fit, *(dict({} if each is None else each.items()) for each in (weights, scale))
    )

    def numbers(at: Floats) -> Floats:
        """Return every number before the change, after it, and their difference."""
        old, new = _flat(worlds[0].outcome(at)), _flat(worlds[1].outcome(changed(at)))
        return np.array([old, new, new - old])

    fitted = _parameters(base)
    like, here = worlds[0].outcome(fitted), numbers(fitted)
    is_loose = _loose_levels(base, numbers, here, like)
    reach = fit.critical_value(level) * _errors(base, numbers, here)
    names, levels = list(like.totals), np.where(is_loose, np.nan, here[:2])
    columns = {"before": levels[0], "after": levels[1], "change": here[2]}
    columns |= interval_columns(here[2] - reach[2], here[2] + reach[2], level)
    for when, values, its_reach in zip(("before", "after"), levels, reach, strict=False):
        ends = interval_columns(*_within_bounds(values, its_reach, like), level)
        columns |= {f"{when}_{header}": end for header, end in ends.items()}

    notes = list(dict.fromkeys(note for world in worlds for note in world.caveats()))
    notes += ["Where a level is blank, the data fix only its change."] * bool(is_loose.any())
    if fit.covariance is None or len(fit.names) > _MOST_WEIGHTS_FOR_INTERVALS:
        notes += [f"Intervals need a covariance, of at most {_MOST_WEIGHTS_FOR_INTERVALS} weights."]
    allowed_for = "the weights" + " and the counted transitions" * _is_counted(fit)
    notes += [f"The intervals allow for error in {allowed_for}, not in the model's form."]
    afterwards: dict[str, Any] = {behaviour: worlds[1].behaviour(changed(fitted))}
    return WhatIf(
        heading="What if?",
        statement=_statement(names, here[0], here[2], reach[2], worlds[0].over),
        about={"Shares and totals": _MEANINGS[worlds[0].over]},
        columns={"quantity": names} | {k: v[: len(names)] for k, v in columns.items()},
        notes=(*notes, *fit.caveats()),
        over=worlds[0].over,
        places=_by_place(
            labels, list(like.places), {k: v[len(names) :] for k, v in columns.items()}
        ),
        **afterwards,
    )


def _refuse_any(*for_the_other_kind: Any) -> None:
    if any(given is not None for given in for_the_other_kind):
        raise InputError(
            "A fit of steps takes new features, transitions or a start. A fit of trips takes "
            "closed links, new attributes or a demand."
        )


def _by_place(labels: dict[str, Any], kinds: list[str], columns: dict[str, Floats]) -> Analysis:
    """Return a row for each state or link, from columns in which the `kinds` lie end to end."""
    places = {
        f"{kind}_{header}": values.reshape(len(kinds), -1)[at]
        for at, kind in enumerate(kinds)
        for header, values in columns.items()
    }
    return Analysis(
        heading="What if, place by place",
        statement="The largest changes:",
        columns=labels | places,
        ranked_by=f"{kinds[0]}_change",
        unshown=tuple(header for header in places if "_before_" in header or "_after_" in header),
    )


def _reweighting(
    fit: Fit, weights: Mapping[str, float], scale: Mapping[str, float]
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


def _flat(outcome: Outcome) -> Floats:
    return np.concatenate([list(outcome.totals.values()), *outcome.places.values()])


def _parameters(fit: MaxEntFit | RouteFit) -> Floats:
    """Return the weights, and then whatever was fitted with them: offsets or transitions."""
    if isinstance(fit, RouteFit):
        return fit.model.weights
    return np.append(fit.weights, fit.mdp.pair_transitions.data if _is_counted(fit) else [])


def _is_counted(fit: Fit) -> bool:
    return isinstance(fit, MaxEntFit) and has_uncertain_paths(fit.mdp)


def _errors(fit: MaxEntFit | RouteFit, numbers: Callable[[Floats], Floats], here: Floats) -> Floats:
    """Return each number's standard error, from its slope along each axis of the covariance."""
    if fit.covariance is None or len(fit.names) > _MOST_WEIGHTS_FOR_INTERVALS:
        return np.full(here.shape, np.nan)
    nudged: Iterable[Floats] = fit.weights + _STEP_IN_ERRORS * fit.error_axes().T
    if isinstance(fit, MaxEntFit) and _is_counted(fit):
        nudged = nudged_with_transitions(fit, _STEP_IN_ERRORS)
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
    fit: MaxEntFit | RouteFit, numbers: Callable[[Floats], Floats], here: Floats, like: Outcome
) -> Bools:
    """Return which numbers the data do not fix, and raise if any change is among them."""
    if (unseen := unseen_direction(fit)) is None:
        return np.zeros(here.shape[1], np.bool_)
    # A small entry of a column is judged against the column's largest.
    edges = np.cumsum([0, *[1] * len(like.totals), *map(len, like.places.values())])
    largest = np.maximum.reduceat(np.abs(here).max(axis=0), edges[:-1])
    tolerance = NUDGE * unseen.precision * np.repeat(largest + 1e-2, np.diff(edges))
    at = _parameters(fit).copy()
    at[: len(unseen.direction)] += NUDGE * unseen.direction
    moved = np.abs(numbers(at) - here) > tolerance
    if moved[2].any():
        raise undetermined_answer(fit, unseen)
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
