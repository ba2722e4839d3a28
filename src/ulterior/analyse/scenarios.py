"""What if the weights, the features or the dynamics were different?"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ulterior.analyse.forecasts import (
    ByName,
    Forecast,
    Numbers,
    Reweighting,
    Sizes,
    largest_of_each,
    marked,
    within_bounds,
)
from ulterior.analyse.results import Analysis
from ulterior.core.checks import as_list
from ulterior.core.errors import InputError
from ulterior.core.exports import Columns, interval_columns, n_rows
from ulterior.core.intervals import fieller
from ulterior.core.text import counted, listing, number, span, suggestion
from ulterior.core.threads import one_blas_thread
from ulterior.core.types import Floats, Ints
from ulterior.estimate.fit import Fit
from ulterior.estimate.outcomes import Counterfactual, Outcome, Over
from ulterior.model.changes import parse_changes
from ulterior.routes.fitting import RouteFit
from ulterior.routes.given import as_fit
from ulterior.routes.model import RouteModel
from ulterior.routes.network import Network

_POINTS_SHOWN = 25
_ROUNDING = 1e-8
_WHEN = {
    "long-run": "in the long run",
    "episode": "on average",
    "observed": "in the observed situations",
    "demand": "over all trips",
}
_MEANINGS = {
    "long-run": "long-run rates for each decision",
    "episode": "expected in one whole episode or trip, with no step discounted",
    "step": "expected at each step; shares and means are among those who decide then",
    "observed": "for each observed decision in its own state, or over the observed trips",
    "demand": "over all the demand",
}
_IN_TABLES = {
    "features": "the features change",
    "transitions": "the transitions change",
    "attributes": "links change",
    "add": "links are added",
}
OF_WORTH = ("value", "welfare")


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Comparison(Analysis):
    """Quantities before and after a change, and the difference, each with its interval.

    Attributes:
        over: What the shares, totals and occupancies are taken over; see `what_if`. Only an older
            file has "discounted".
        along: If each quantity has many rows, the column that tells them apart; and `leading`, the
            quantities that a summary or a plot shows.
        wording: What a plot calls those quantities whose own names say too little.
    """

    over: Over = "discounted"
    along: str | None = None
    leading: tuple[str, ...] = ()
    wording: dict[str, str] = field(default_factory=dict)

    def curve(self, quantity: str) -> dict[str, Any]:
        """Return the table's rows for "value", "welfare", "share of ACTION", "total FEATURE"…"""
        rows = rows_of(self["quantity"], [quantity])
        return {header: self[header][rows] for header in self.columns}

    def shown_rows(self, table: Columns) -> Columns:
        """Each interval stands in one column, beside its figure."""
        rows = table
        if self.along is not None:
            curves = [rows_of(table["quantity"], [name]) for name in self.leading]
            strides = (each[:: -(-len(each) // _POINTS_SHOWN)] for each in curves)
            kept = np.concatenate([*strides])
            rows = {header: np.asarray(values)[kept] for header, values in table.items()}
        else:
            rows = super().shown_rows(table)
        sure = next(header for header in rows if header.startswith("low_")).removeprefix("low_")
        shown = {header: rows[header] for header in ("quantity", self.along) if header}
        for figure, prefix in (("before", "before_"), ("after", "after_"), ("change", "")):
            shown[figure] = [number(value, 4) for value in rows[figure]]
            if not np.isnan(rows.get(f"{prefix}low_{sure}", np.nan)).all():
                ends = zip(rows[f"{prefix}low_{sure}"], rows[f"{prefix}high_{sure}"], strict=True)
                shown[f"{figure}, {sure}%"] = [
                    "" if np.isnan(low) else span(low, high) for low, high in ends
                ]
        return shown

    def as_json(self) -> dict[str, Any]:
        return super().as_json() | {"over": self.over}


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class WhatIf(Comparison):
    """The result of `what_if`.

    The value is the value function at the start, or a trip's logsum, as a mean over deciders.

    Attributes:
        places: The same for each state's occupancy and value, or for each link's flow.
        policy: After the change, for a fit of steps; and `model`, for one of trips.
        members: In their place, the policy or model of each of a few groups or classes; and for
            any population of travellers, its `network`.
    """

    places: Analysis
    policy: Any = None
    model: RouteModel | None = None
    members: tuple[Any, ...] = ()
    network: Network | None = None

    @property
    def on_network(self) -> Network | None:
        """The network after the change, for any fit of trips."""
        return self.network if self.model is None else self.model.network

    def change(self, quantity: str) -> Any:
        """Return the change in a quantity, as `curve` names it: a number, or one for each step."""
        changes = self.curve(quantity)["change"]
        return changes if self.along and quantity not in OF_WORTH else float(changes[0])

    def as_json(self) -> dict[str, Any]:
        return super().as_json() | {"places": self.places.table()}


@one_blas_thread()
def what_if(
    fit: Fit | RouteModel,
    *,
    weights: Mapping[str, float] | None = None,
    scale: Mapping[str, float] | None = None,
    shift: Mapping[str, float] | None = None,
    per: str | None = None,
    show: str | Sequence[str] | None = None,
    level: float = 0.95,
    **changes: Any,
) -> WhatIf:
    """Solve the model again after a change, and say how behaviour and value move.

    In a population of groups, classes or random weights, each member is changed and solved for.
    Intervals carry the error in the weights and in any counted transitions, by the delta method. A
    question whose answer depends on weights that the data did not fix is refused.

    Args:
        fit: Any fit, or a route model with given weights.
        weights: New values for some weights, by name.
        scale: Factors on some weights: {"price": 2} doubles a price.
        shift: Amounts to add to some weights, as a subsidy does.
        per: A feature, such as a price, in whose units to give the change in "welfare": each
            member's change in value, over the size of its own weight. A gain is above 0.
        show: The quantities to keep in the table, by default all.
        over: What shares and totals are taken over: the "long-run", an "episode", each "step", or
            the "observed" states. By default the long run where episodes never end, or else an
            episode, or all the "demand".
        steps: How many steps to count: from the start, or in the long run.
        change: New values of a model file's columns, of features or of links' attributes, as
            "cost * 1.1" or {"cost": "cost + 2"}.
        features: For steps: new values of some features by name, or of all as an array.
        transitions: For steps: an `MDP` with the same states, or an array laid out likewise.
        start: For steps: the start distribution, if not the MDP's or the episodes'.
        close: Actions that are no longer on offer; or for trips, links.
        attributes, add: For trips: as for `RouteModel.changed`.
        routes, congested, capacity, gap: For trips: as for `routes.assign`. With congestion, the
            equilibrium is found before the change and after it.
        demand: For trips: who travels where, if not the fitted trips.
    """
    forecast = Forecast.of(as_fit(fit), changes, per)
    worlds, changed = forecast.worlds, Reweighting.of(forecast.fit, weights, scale, shift)

    def outcomes(at: Floats) -> list[Outcome]:
        return [forecast.outcome(worlds.before, at), forecast.outcome(worlds.after, at, changed)]

    def numbers(at: Floats) -> Floats:
        return np.array([each.numbers() for each in outcomes(at)])

    like, afterwards = outcomes(forecast.parameters)
    along, table = next(iter(worlds.steps), None), row_labels(like, worlds)
    kept, count = rows_of(table["quantity"], show), n_rows(table)
    here = np.array([like.numbers(), afterwards.numbers()])
    columns, notes = compared(forecast, numbers, here, like.sizes(), level)
    by_place = {header: values[count:] for header, values in columns.items()}
    table |= {header: values[:count] for header, values in columns.items()}
    wording = wording_of(forecast, like, changes.get("steps"))
    places = _by_place(worlds, list(like.places), by_place)
    statement = _statement(table, kept, worlds.over, along, per, level, wording)
    if "flow_change" in places.columns and places["flow_change"].any():
        statement = f"{places.finding()} {statement}"
    table = {header: np.asarray(values)[kept] for header, values in table.items()}
    return WhatIf(
        heading=_heading(forecast, weights, scale, shift, changes),
        statement=statement,
        about=meaning_of(forecast, changes.get("steps")),
        columns=table,
        notes=(*dict.fromkeys(like.caveats + afterwards.caveats), *notes),
        over=worlds.over,
        along=along,
        leading=leading_in(table, show) if along else (),
        wording=wording,
        places=places,
        **forecast.behaviour(changed),
    )


def _heading(
    forecast: Forecast, weights: ByName, scale: ByName, shift: ByName, changes: Mapping[str, Any]
) -> str:
    """Return the question that was asked: "What if price becomes price * 1.2?"."""
    texts = parse_changes(changes.get("change") or ())
    said = [f"{name} becomes {new.text}" for name, new in texts.items()]
    for verb, given in {"is": weights, "is scaled by": scale, "is shifted by": shift}.items():
        pairs = () if given is None else given.items()
        said += [f"the weight of {name} {verb} {number(float(value))}" for name, value in pairs]
    if (close := changes.get("close")) is not None and (closed := np.ravel(close).tolist()):
        are_many, fit = len(closed) > 1, forecast.fit.base
        kind = f"link{'s' * are_many} " if isinstance(fit, RouteFit) else ""
        names = listing((_action_name(fit, str(each)) for each in closed), 3)
        said += [f"{kind}{names} {'are' if are_many else 'is'} closed"]
    said += [words for key, words in _IN_TABLES.items() if changes.get(key) is not None]
    if (factor := changes.get("demand_factor")) not in (None, 1):
        said += [f"the demand is scaled by {number(factor)}"]
    return f"What if {listing(said, 3)}?" if said else "What if nothing changes?"


def row_labels(like: Outcome, worlds: Counterfactual) -> dict[str, Any]:
    """Return the quantity of each total and each point of a curve; and its step, if it has one."""
    labels: dict[str, Any] = {"quantity": [*like.totals]}
    for header, steps in worlds.steps.items():  # The value is that at the first step.
        labels[header] = np.append([steps[0]] * len(like.totals), [steps] * len(like.curves))
        labels["quantity"] += [name for name in like.curves for _ in steps]
    return labels


def compared(
    forecast: Forecast, numbers: Numbers, here: Floats, sizes: Sizes, level: float
) -> tuple[dict[str, Floats], list[str]]:
    """Return the columns of a `Comparison`, and its caveats.

    Args:
        numbers: Gives a row before the change and a row after it, which are `here` at the fit.
    """

    def with_change(rows: Floats) -> Floats:
        return np.array([*rows, rows[1] - rows[0]])

    def all_three(at: Floats) -> Floats:
        return with_change(numbers(at))

    here, is_welfare = with_change(here), marked(sizes, "welfare")
    is_loose = forecast.loose(all_three, here, largest_of_each(np.abs(here).max(axis=0), sizes))
    forecast.require_fixed(is_loose[2])
    levels = np.where(is_loose[0] | is_welfare, np.nan, here[:2])
    errors, sure = forecast.errors(all_three, here), forecast.critical_value(level)
    reach, notes = sure * errors.own, []
    ends = here[2] + np.outer([-1, 1], reach[2])
    welfare, own, shared = (of[2, is_welfare] for of in (here, errors.own, errors.with_divisor))
    ends[:, is_welfare] = fieller(welfare, own, shared, errors.of_divisor, sure)
    if sure * errors.of_divisor >= 1:
        notes += [f"The weight of {forecast.per} might be zero, so welfare has no finite interval."]
    # What cannot change, such as the share of an action that is always taken, shows no rounding.
    is_still = (np.abs(ends) <= _ROUNDING * np.abs(here[0])).all(axis=0)
    is_still &= np.abs(here[2]) <= _ROUNDING**1.5 * np.abs(here[0])
    here[2, is_still] = ends[:, is_still] = 0
    columns = {"before": levels[0], "after": levels[1], "change": here[2]}
    columns |= interval_columns(ends[0], ends[1], level)
    for when, values, its_reach in zip(("before", "after"), levels, reach, strict=False):
        low, high = within_bounds(values, its_reach, sizes)
        columns |= {f"{when}_{key}": end for key, end in interval_columns(low, high, level).items()}
    notes += ["Where a level is blank, the data fix only its change."] * bool(is_loose[0].any())
    return columns, [*notes, *forecast.caveats()]


def meaning_of(forecast: Forecast, steps: int | None) -> dict[str, str]:
    """Return the facts that say what a table's rows mean."""
    over = forecast.worlds.over
    limited = {
        "long-run": f"long-run rates, with totals and counts for {steps} decisions",
        "episode": f"expected in the first {steps} steps, with none discounted",
    }
    said = (limited if steps else {}).get(over, _MEANINGS[over])
    if forecast.worlds.is_one_shot and over == "episode":
        said = "for one choice, as a mean over the fitted ones"
    facts = {"Shares and totals": said}
    return facts | ({"Welfare": f"in units of {forecast.per}"} if forecast.per else {})


def _action_name(fit: Fit, label: str) -> str:
    return fit.action_name(int(label) if label.isdecimal() else label)


def wording_of(forecast: Forecast, like: Outcome, steps: int | None) -> dict[str, str]:
    """Return fuller names for quantities: "count of replace = 1 in 12 steps"."""
    fit, found = forecast.fit.base, {}
    period = f" in {counted(steps, 'step')}" if steps and not like.curves else ""
    for name in [*like.totals, *like.curves]:
        kind, _, action = name.partition(" of ")
        if kind in ("share", "count"):
            found[name] = f"{kind} of {_action_name(fit, action)}" + period * (kind == "count")
        elif name.startswith("total "):
            found[name] = name + period
    return found | ({"welfare": f"change in welfare, in {forecast.per}"} if forecast.per else {})


def rows_of(quantities: Any, wanted: str | Sequence[str] | None) -> Ints:
    """Return the rows that hold the wanted quantities, by default all."""
    if not (wanted := as_list(wanted)):
        return np.arange(len(quantities))
    known = [*map(str, dict.fromkeys(quantities))]
    if unknown := [name for name in wanted if name not in known]:
        raise InputError(
            f"There is no quantity {unknown[0]!r}.{suggestion(unknown[0], known)} They are "
            f"{listing(map(repr, known), 12)}."
        )
    return np.flatnonzero(np.isin(quantities, wanted))


def leading_in(table: Columns, show: str | Sequence[str] | None) -> tuple[str, ...]:
    """Return the quantities that were asked for, or else the share or total that moves most."""
    return tuple(as_list(show)) or (str(table["quantity"][_most_moved(table, by_curve=True)]),)


def _most_moved(table: Columns, by_curve: bool) -> int:
    """Return the row of the share that moves furthest, or of the total that moves most."""
    names, before, change = (np.asarray(table[key]) for key in ("quantity", "before", "change"))
    sizes = np.maximum(np.abs(before), np.abs(before + change)).clip(1e-300)
    # Rounding, in what is all but 0, must not lead.
    moves = np.nan_to_num(np.where(np.abs(change) < 1e-12, 0, np.abs(change) / sizes))
    moves[np.isin(names, OF_WORTH)] = -1
    is_share = np.char.startswith(names, "share of")
    # Shares lead, unless some total moves much more for its size.
    if is_share.any() and (by_curve or 2 * moves[is_share].max() > moves.max()):
        # Of two that move alike, as when there are only two, the rarer says more.
        moves = np.where(is_share, np.nan_to_num(np.abs(change)) * (1 + 1e-6 * moves), -0.5)
    return int(moves.argmax())


def _by_place(worlds: Counterfactual, kinds: list[str], columns: dict[str, Floats]) -> Analysis:
    """Return a row for each state or link, from columns in which the `kinds` lie end to end."""
    places = {
        f"{kind}_{header}": values.reshape(len(kinds), -1)[at]
        for at, kind in enumerate(kinds)
        for header, values in columns.items()
    }
    # A state's variables, if it has any, say what its label does.
    unshown = [header for header in places if "_before_" in header or "_after_" in header]
    statement, labels = "", worlds.places
    kinds = kinds[::-1] if worlds.is_one_shot else kinds  # No one moves between choice sets.
    if kinds:
        change, (header, names) = places[f"{kinds[0]}_change"], [*labels.items()][-1]
        noun = header.removesuffix("_id")
        ends = {"rises": change.argmax(), "falls": change.argmin()}
        moves = listing(
            f"{verb} most at {noun} {names[at]} (by {number(abs(change[at]), 3)})"
            for verb, at in ends.items()
            if change[at] * (1 if verb == "rises" else -1) > _ROUNDING * np.abs(change).max()
        )
        statement = f"The {kinds[0]} {moves or 'stays the same everywhere'}."
    return Analysis(
        heading="Where does it change?",
        statement=statement,
        columns={**labels, **places},
        ranked_by=f"{kinds[0]}_change" if kinds else None,
        unshown=(*unshown, *["state"] * (len(labels) > 1)),
    )


def _statement(
    table: Columns,
    kept: Ints,
    over: Over,
    along: str | None,
    per: str | None,
    level: float,
    wording: Mapping[str, str],
) -> str:
    """Say first how behaviour moves, and then what that is worth."""
    names, before, change = table["quantity"], table["before"], table["change"]
    low, high = (table[header] for header in interval_columns(0, 0, level))
    has_moved = np.abs(change) > np.maximum(1e-9 * np.nan_to_num(np.abs(before)), 1e-12)

    def movement(at: int) -> str:
        is_share, way = str(names[at]).startswith("share of"), np.sign(change[at])
        size, *ends = (100 if is_share else 1) * way * np.array([change[at], low[at], high[at]])
        said = f"{'rises' if way > 0 else 'falls'} by {number(size, 3)}" + " points" * is_share
        said += f" ({100 * level:g}% interval: {span(*sorted(ends))})" * bool(high[at] > low[at])
        if names[at] in OF_WORTH or np.isnan(before[at]):
            return said
        old, new = (
            f"{number(100 * each, 3)}%" if is_share else number(each, 4)
            for each in (before[at], table["after"][at])
        )
        return f"{said}, from {old} to {new}"

    shown = {key: np.asarray(table[key])[kept] for key in ("quantity", "before", "change")}
    most, said = int(kept[_most_moved(shown, by_curve=bool(along))]), []
    if has_moved[most] and names[most] not in OF_WORTH:
        when = f"at {along} {table[along][most]}, where it moves most" if along else _WHEN[over]
        name = wording.get(names[most], names[most])
        said.append(f"{when[0].upper()}{when[1:]}, the {name} {movement(most)}.")
    if has_moved[0]:
        worth = f"In units of {per}, welfare {movement(1)}." if per else ""
        said.append(worth or f"The expected utility (value) {movement(0)}.")
    return " ".join(said) or "Nothing changes."
