"""Counterfactuals on a network: a demand, loaded before and after a change."""

import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ulterior.core.checks import check_choice
from ulterior.core.errors import InputError
from ulterior.core.text import spelling
from ulterior.core.types import Bools, Floats
from ulterior.estimate.outcomes import Amounts, Counterfactual, Member, Outcome, Over, World, named
from ulterior.estimate.samples import UnansweredError
from ulterior.model.changes import Changes, check_matches, parse_changes
from ulterior.model.expressions import Column, Expression, Rows, take, text_column
from ulterior.model.labels import LabelColumn
from ulterior.routes.attributes import attribute_name
from ulterior.routes.model import RouteModel
from ulterior.routes.network import Network
from ulterior.routes.results import Demand, Flows
from ulterior.routes.traffic.building import carried
from ulterior.routes.traffic.traffic import Congestion, Traffic, changed_model
from ulterior.routes.travellers import Travellers

WHAT_IF_GAP = 1e-6
"""Less than an assignment's, as a change is a small difference between two of them."""

_GAP_FOR_INTERVALS = 1e-8  # They rest on a step of a thousandth of a standard error.
_SLIGHT = 2e-3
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
    is_exact: bool = False,
    change: Changes | None = None,
    over: Over | None = None,
    congestion: Congestion | None = None,
) -> Counterfactual:
    """Return the traffic under both models. Values are averaged over the pairs that both serve.

    Args:
        is_observed: Whether the demand is that of the fitted trips, in their order.
        is_exact: Whether the weights have no errors.
    """
    if (over := over or "demand") in _NO_MEANING:
        raise UnansweredError(_NO_MEANING[over])
    check_choice("over", over, ("demand", "episode", "observed"))
    if over == "observed" and not is_observed:
        raise InputError("The observed trips leave no demand to choose.")
    changes = parse_changes(change) if change else {}
    changed, later = _with_columns(changed, demand, changes, congestion)
    if congestion and not is_exact:
        congestion = replace(congestion, gap=min(congestion.gap, _GAP_FOR_INTERVALS))
    before = Traffic(fitted, demand)
    if changed.routes == "efficient" and _is_marginal(fitted, changed, demand, later):
        after = Traffic(fitted, demand)
        after.change(changed.network, later.columns)
    else:
        after = Traffic(changed, later)
    served = before.served() & after.served()
    if not before.counts[served].any():
        raise InputError("After this change, no route serves any of the demand.")
    unit, links = before.counts.sum() if over == "episode" else 1.0, changed.network.links
    shared = fitted, served, unit, len(links), congestion, is_exact
    worlds = _World(fitted, before, demand, *shared), _World(changed, after, later, *shared)
    places = {"link_id": links.values}
    newcomers = None if is_observed else demand.newcomers
    return Counterfactual(*worlds, over, fitted.weights, places, newcomers=newcomers)


def _with_columns(
    model: RouteModel,
    demand: Demand,
    changes: Mapping[str, Expression],
    congestion: Congestion | None,
) -> tuple[RouteModel, Demand]:
    """Return both after `changes` to the network's attributes, or to the travellers' columns."""
    used = model.own_columns(demand.columns)
    theirs = {name: own for name in changes if (own := spelling(name, used))}
    if others := {name: change for name, change in changes.items() if name not in theirs}:
        model = changed_model(model, congestion, attributes=_attributes(model.network, others))
    if not theirs:
        return model, demand
    pairs = demand.origins, demand.destinations, demand.demands
    *ends, counts = model.between(*demand.places).counted(*pairs)
    travellers = Travellers.of(model.network, demand.places, (ends[0], ends[1]), demand.columns)
    rows = travellers.rows(np.arange(len(counts)))
    new = {own: _plain(changes[name].values(rows)) for name, own in theirs.items()}
    return model, replace(demand, columns=demand.columns | new)


def _plain(column: Column) -> Any:
    if isinstance(column, LabelColumn):
        return np.append(column.labels.values.astype(str), "")[column.codes]
    return np.array(column)


def _is_marginal(before: RouteModel, after: RouteModel, demand: Demand, later: Demand) -> bool:
    """Whether a change is as slight as an elasticity's. It must not break ties among routes."""
    if before.closed != after.closed or before.network.links is not after.network.links:
        return False
    if not all(_is_rescaled(demand.columns.get(name), of) for name, of in later.columns.items()):
        return False
    old, new = (m.network.link_attributes | m.network.turn_attributes for m in (before, after))
    return all(
        new[name] is values
        or (values.dtype.kind != "U" and np.allclose(new[name], values, _SLIGHT, 0, True))
        for name, values in old.items()
    )


def _is_rescaled(old: Any, new: Any) -> bool:
    """Whether a column has one slight factor throughout, so that those who were alike still are."""
    if new is old or old is None or not {old.dtype.kind, new.dtype.kind} <= {*"iuf"}:
        return new is old
    factor = np.abs(new).sum() / (np.abs(old).sum() or 1)
    return bool(abs(factor - 1) <= _SLIGHT and np.allclose(new, factor * old, 1e-12, 0))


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
        return _plain(expression.values(rows))

    return {name: values(name, expression) for name, expression in changes.items()}


@dataclass
class _World(World):
    """A demand on a network. Totals and flows are for each `unit` of it.

    Flows are listed for `n_links`, which count any that are yet to be added.
    """

    model: RouteModel
    traffic: Traffic
    demand: Demand
    fitted: RouteModel
    served: Bools
    unit: float
    n_links: int
    congestion: Congestion | None
    is_exact: bool
    parts: dict[bytes, Traffic] = field(default_factory=dict)

    def settle(self, members: Iterable[Member]) -> None:
        if self.congestion is None and not (self.is_exact and self.model.routes == "efficient"):
            return
        members = [Member(self._weights(own), share) for own, share in members]
        weights = members[0].parameters
        if self.is_exact and not np.allclose(weights, self.model.weights, _SLIGHT, 0):
            self.model = replace(self.model, weights=weights)  # Other routes are now efficient.
            self.traffic = Traffic(self.model, self.demand)
        if self.congestion is not None:
            with self.traffic.diverging():
                self.traffic.equilibrate(members, self.congestion)

    def amounts(self, member: Member) -> Amounts:
        traffic, served, share = self.traffic, self.served, member.share
        everybody = traffic.counts[served].sum()
        is_apart = self.model.routes == "all" and not (traffic.travel.is_uniform or self.congestion)
        if is_apart and isinstance(share, np.ndarray) and 0 < (own := share > 0).mean() < 1:
            traffic, served, share = self._traffic_of(own), served[own], share[own]
        with traffic.diverging():
            loading = traffic.load([Member(self._weights(member.parameters), share)])
        flows = traffic.link_flows(loading, share)
        return {
            "value": loading.values[served] @ traffic.counts[served] / everybody,
            "totals": loading.totals[: len(self.model.features.rewarded)],
            "flow": np.pad(flows, (0, self.n_links - len(flows))),
        }

    def outcome(self, amounts: Amounts) -> Outcome:
        said = []
        if unserved := float(self.traffic.counts[~self.served].sum()):
            lost = f"No route serves a demand of {unserved:,.10g}."
            said.append(f"{lost} It makes no flow, and is not in the value.")
        if self.model.routes == "efficient":
            at = "free flow" + ", and at the fitted weights," * (not self.is_exact)
            said.append(f"Traffic keeps to the routes that are efficient at {at} in each case.")
        if self.congestion is not None:
            said.append(
                f"Before and after are each at equilibrium, to a gap of {self.congestion.gap:g}. "
                f"The value and the totals are at the congested {self.congestion.attribute}."
            )
        totals = named("total", self.model.features.rewarded, amounts["totals"] / self.unit)
        places = {"flow": amounts["flow"] / self.unit}
        return Outcome({"value": amounts["value"]} | totals, places, tuple(said))

    def behaviour(self, parameters: Floats) -> dict[str, Any]:
        return {"model": replace(self.model, weights=self._weights(parameters))}

    def _traffic_of(self, own: Bools) -> Traffic:
        """One group's weights need not even converge for the travellers of another."""
        if (key := own.tobytes()) not in self.parts:
            self.parts[key] = Traffic(self.model, self.demand.select(own))
        return self.parts[key]

    def _weights(self, parameters: Floats) -> Floats:
        """A member of a population has the pooled fit's offsets."""
        whole = np.append(parameters, self.fitted.weights[len(parameters) :])
        return carried(self.model.features, whole, self.fitted.network, self.model.network)


def quiet_flows(model: RouteModel, demand: Demand) -> Flows:
    """Return the flows, with no warning of demand that is not served."""
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        return model.flows(demand)
