"""Counterfactuals on a network: a demand, loaded before and after a change."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from ulterior.core.checks import check_choice
from ulterior.core.errors import InputError
from ulterior.core.types import Bools, Floats
from ulterior.estimate.outcomes import Amounts, Counterfactual, Member, Outcome, Over, World, named
from ulterior.estimate.samples import UnansweredError
from ulterior.model.changes import Changes, check_matches, parse_changes
from ulterior.model.expressions import Column, Expression, Rows, take, text_column
from ulterior.model.labels import LabelColumn
from ulterior.routes.features import attribute_name
from ulterior.routes.model import RouteModel
from ulterior.routes.network import Network
from ulterior.routes.results import Demand, Flows
from ulterior.routes.travel import Travel

_NO_MEANING = {
    "long-run": "Every trip ends at its destination, so there is no long run. Ask for the demand.",
    "step": "A traveller chooses a whole route by its sum of rewards, with no clock, so trips have "
    "no steps in common to be added up. Ask for the demand, whose flows are by link.",
}


def counterfactual(
    fitted: RouteModel,
    changed: RouteModel,
    demand: Demand,
    *,
    is_observed: bool = True,
    columns: Changes | None = None,
    over: Over | None = None,
) -> Counterfactual:
    """Return the traffic under both models. Values are averaged over the pairs that both serve.

    `is_observed` says whether the demand is that of the fitted trips, in their order.
    """
    if (over := over or "demand") in _NO_MEANING:
        raise UnansweredError(_NO_MEANING[over])
    check_choice("over", over, ("demand", "episode", "observed"))
    if over == "observed" and not is_observed:
        raise InputError("The observed trips leave no demand to choose.")
    if columns:
        changed = changed.changed(attributes=_attributes(changed.network, parse_changes(columns)))
    before, after = (quiet_flows(model, demand).pairs for model in (fitted, changed))
    served = np.isfinite(before["expected_utility"] + after["expected_utility"])
    if not before["demand"][served].any():
        raise InputError("After this change, no route serves any of the demand.")
    ends = {"origins": before["origin"], "destinations": before["destination"]}
    demand = replace(demand, **ends, demands=before["demand"])
    unit = demand.demands.sum() if over == "episode" else 1.0
    return Counterfactual(
        _Traffic(fitted, demand, served, unit),
        _Traffic(changed, demand, served, unit),
        over,
        fitted.weights,
        places={"link_id": fitted.network.links.values},
        by_observation=is_observed,
    )


def _attributes(network: Network, changes: Mapping[str, Expression]) -> dict[str, Any]:
    """Return each changed attribute of the links, or of the turns. Links may go by `link_id`."""
    links, named = network.links, np.arange(len(network.links))
    two_way = np.flatnonzero(network.opposites >= 0)
    named[network.opposites[two_way]] = two_way  # One label stands for both directions.
    ids = LabelColumn(named, links).compacted()
    check_matches(changes, "link_id", ids.labels)

    def values(name: str, expression: Expression) -> Any:
        of_turns = attribute_name(network, name) in network.turn_attributes
        entered = network.turns[1] if of_turns else np.arange(len(links))

        def column(name: str) -> Column:
            if name == "link_id":
                return take(ids, entered)
            if of_turns and (name := attribute_name(network, name)) in network.turn_attributes:
                own = network.turn_attributes[name]
            elif (name := attribute_name(network, name)) in network.link_attributes:
                own = network.link_attributes[name][entered]
            else:
                raise InputError(f"{name} is built in or of turns, so this change cannot use it.")
            return text_column(own) if own.dtype.kind == "U" else own

        rows = Rows(len(entered), column, lambda row: f"for link {links[entered[row]]!r}")
        found = expression.values(rows)
        if isinstance(found, LabelColumn):
            return np.append(found.labels.values.astype(str), "")[found.codes]
        return np.array(found)

    return {name: values(name, expression) for name, expression in changes.items()}


@dataclass(frozen=True)
class _Traffic(World):
    """A demand on a network. Totals and flows are for each `unit` of it."""

    model: RouteModel
    demand: Demand
    served: Bools
    unit: float

    def amounts(self, member: Member) -> Amounts:
        demand, served = self.demand, self.served
        counts, model = member.share * demand.demands, self._at(member.parameters)
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            flows = model.between(*demand.places).loaded(self._travel, counts)
        value = flows.pairs["expected_utility"][served] @ counts[served]
        return {
            "value": value / demand.demands[served].sum(),
            "totals": np.array(list(flows.features.values())),
            "flow": flows.links["flow"],
        }

    def outcome(self, amounts: Amounts) -> Outcome:
        unserved = float(self.demand.demands[~self.served].sum())
        lost = f"No route serves a demand of {unserved:,.10g}."
        lost += " It makes no flow, and is not in the value."
        totals = named("total", self.model.features.rewarded, amounts["totals"] / self.unit)
        places = {"flow": amounts["flow"] / self.unit}
        return Outcome({"value": amounts["value"]} | totals, places, (lost,) * bool(unserved))

    def behaviour(self, parameters: Floats) -> dict[str, Any]:
        return {"model": self._at(parameters)}

    def _at(self, weights: Floats) -> RouteModel:
        return replace(self.model, weights=np.append(weights, self.model.weights[len(weights) :]))

    @cached_property
    def _travel(self) -> Travel:
        """Every member shares their plan of elimination."""
        demand, indices = self.demand, self.model.network.indices
        starts, goals = map(indices, demand.places, (demand.origins, demand.destinations))
        return self.model.between(*demand.places).planned(starts, goals, demand.columns)


def quiet_flows(model: RouteModel, demand: Demand) -> Flows:
    """Return the flows, with no warning of demand that is not served."""
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        return model.flows(demand)
