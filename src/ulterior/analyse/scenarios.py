"""What if the weights, the features or the dynamics were different?"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ulterior.analyse.outcomes import Outcome, World, WorldOfSteps, WorldOfTrips
from ulterior.analyse.results import Analysis
from ulterior.analyse.studies import require_fit
from ulterior.core.arrays import as_floats
from ulterior.core.errors import InputError
from ulterior.core.markup import interval_columns
from ulterior.core.progress import report
from ulterior.core.text import listing, number
from ulterior.core.types import Bools, Floats
from ulterior.estimate.results import Fit
from ulterior.imitate.maxent_fit import MaxEntFit
from ulterior.routes.fitting import RouteFit
from ulterior.routes.model import RouteModel
from ulterior.routes.results import Demand

_MOST_WEIGHTS_FOR_INTERVALS = 200
_STEP_IN_ERRORS = 1e-4
_STEP_IN_REWARD = 0.01
_UNMOVED = 1e-6


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class WhatIf(Analysis):
    """Totals before and after a change, with an interval for the difference.

    The value is the soft value at the start, or a trip's mean expected utility. A feature's total
    is discounted and for one episode, or over all the demand.

    Attributes:
        places: The same for each state's occupancy and value, or for each link's flow.
        policy: After the change, for a fit of steps; and `model`, for one of trips.
    """

    places: Analysis
    policy: Any = None
    model: RouteModel | None = None

    def change(self, quantity: str) -> float:
        """Return the change in a row of the table: "value", "share of ACTION", "total FEATURE"."""
        return float(self["change"][list(self.columns["quantity"]).index(quantity)])

    def as_json(self) -> dict[str, Any]:
        return super().as_json() | {"places": self.places.table()}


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

    Intervals carry the covariance of the weights, by the delta method. A question whose answer
    depends on weights that the data did not fix is refused.

    Args:
        weights: New values for some weights, by name.
        scale: Factors on some weights: {"price": 2} doubles a price.
        features: For steps: new values of some features by name, or of all as an array.
        transitions: For steps: an `MDP` with the same states, or an array laid out likewise.
        start: For steps: the start distribution, if not the MDP's or the episodes'.
        close, attributes: For trips: as for `RouteModel.changed`.
        demand: For trips: who travels where, if not the fitted trips.
    """
    base, notes = require_fit(fit), []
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
        if lost := worlds[0].unserved:
            notes += [
                f"No route serves a demand of {lost:,.10g}. It makes no flow, and is not in the "
                "value."
            ]
    changed = _reweighting(fit, weights or {}, scale or {})

    def numbers(at: Floats) -> Floats:
        return np.array([_flat(worlds[0].outcome(at)), _flat(worlds[1].outcome(changed(at)))])

    before = worlds[0].outcome(fit.weights)
    here = np.array([_flat(before), _flat(worlds[1].outcome(changed(fit.weights)))])
    is_loose = _loose_levels(base, numbers, here, before)
    change, reach = here[1] - here[0], fit.critical_value(level) * _errors(fit, numbers, here)
    old, new = np.where(is_loose, np.nan, here)
    columns = {"before": old, "after": new, "change": change}
    columns |= interval_columns(change - reach, change + reach, level)

    notes += ["The data fix only changes in value, not its level."] * bool(is_loose.any())
    if fit.covariance is None or len(fit.names) > _MOST_WEIGHTS_FOR_INTERVALS:
        notes += [f"Intervals need a covariance, of at most {_MOST_WEIGHTS_FOR_INTERVALS} weights."]
    names = list(before.totals)
    afterwards: dict[str, Any] = {behaviour: worlds[1].behaviour(changed(fit.weights))}
    return WhatIf(
        heading="What if?",
        statement=_statement(names, here[0], change, reach),
        columns={"quantity": names} | {k: v[: len(names)] for k, v in columns.items()},
        notes=(*notes, "The intervals allow for error in the weights, not in the model's form."),
        places=_by_place(
            labels, list(before.places), {k: v[len(names) :] for k, v in columns.items()}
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
    return lambda at: factors * at + shifts


def _flat(outcome: Outcome) -> Floats:
    return np.concatenate([list(outcome.totals.values()), *outcome.places.values()])


def _errors(fit: Fit, numbers: Callable[[Floats], Floats], here: Floats) -> Floats:
    """Return each change's standard error, from its slope along each axis of the covariance."""
    if fit.covariance is None or len(fit.names) > _MOST_WEIGHTS_FOR_INTERVALS:
        return np.full(here.shape[1], np.nan)
    units = np.sqrt(np.abs(fit.covariance.diagonal()))
    units[units == 0] = 1
    sizes, axes = np.linalg.eigh(fit.covariance / units / units[:, None])
    variances, steps = np.zeros(here.shape[1]), (axes * np.sqrt(np.abs(sizes))).T[sizes > 1e-12]
    for done, step in enumerate(steps):
        report("Finding intervals", fraction=done / len(steps))
        moved = numbers(fit.weights + _STEP_IN_ERRORS * units * step) - here
        variances += ((moved[1] - moved[0]) / _STEP_IN_ERRORS) ** 2
    return np.sqrt(variances)


def _loose_levels(
    fit: MaxEntFit | RouteFit, numbers: Callable[[Floats], Floats], here: Floats, like: Outcome
) -> Bools:
    """Return which numbers the data do not fix, and raise if any change is among them."""
    if fit.flat_directions is None or not fit.flat_directions.size:
        return np.zeros(here.shape[1], np.bool_)
    # A small entry of a column is judged against the column's largest.
    edges = np.cumsum([0, *[1] * len(like.totals), *map(len, like.places.values())])
    largest = np.maximum.reduceat(np.abs(here).max(axis=0), edges[:-1])
    tolerance = _UNMOVED * np.repeat(largest + 1e-2, np.diff(edges))
    mixed = fit.flat_directions / np.abs(_sizes(fit)[:, None] * fit.flat_directions).max(axis=0)
    direction = mixed @ np.random.default_rng(0).uniform(0.5, 1, mixed.shape[1])
    moved = numbers(fit.weights + _STEP_IN_REWARD * direction) - here
    if (np.abs(moved[1] - moved[0]) > tolerance).any():
        raise InputError(
            "The answer depends on weights that the data did not fix: "
            f"{listing(fit.undetermined)}. Hold them at values that you can defend "
            "(--fix, or fixed= in Python), and fit again."
        )
    return np.asarray(np.abs(moved[0]) > tolerance)


def _sizes(fit: MaxEntFit | RouteFit) -> Floats:
    """Return each feature's largest size, or 1 where it is always zero."""
    parts = (
        [fit.features.matrix]
        if isinstance(fit, MaxEntFit)
        else fit.model.features.matrices(fit.network)
    )
    largest = [abs(part).max(axis=0) for part in parts if part is not None]
    sizes = np.max(
        [each.toarray() if hasattr(each, "toarray") else each for each in largest], axis=0
    )
    return np.where(sizes > 0, sizes, 1)


def _statement(names: list[str], before: Floats, change: Floats, reach: Floats) -> str:
    def movement(at: int) -> str:
        within = f" ± {number(reach[at], 2)}" * bool(reach[at] > 0)
        return f"{'rises' if change[at] > 0 else 'falls'} by {number(abs(change[at]), 4)}{within}"

    relative = np.abs(change / np.maximum(np.abs(before), np.abs(before + change)).clip(1e-300))
    moved = np.nan_to_num(relative[: len(names)]) > 1e-9
    if not moved.any():
        return "Nothing changes."
    said = f"The value {movement(0)}." if moved[0] else "The value stays the same."
    if moved[1:].any():
        most = 1 + int(np.nanargmax(relative[1 : len(names)]))
        was = number(before[most], 4)
        said += f" For its size, the {names[most]} moves most: from {was} it {movement(most)}."
    return said
