"""`assign`: loads a demand under fitted or given weights, with or without congestion."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from ulterior.core.errors import InputError
from ulterior.core.text import counted, listing, number
from ulterior.core.types import ArrayColumns
from ulterior.estimate.linear_fit import LinearFit
from ulterior.estimate.outcomes import Member
from ulterior.routes.attributes import attribute_name
from ulterior.routes.features import RouteFeatures
from ulterior.routes.fitting import RouteFit
from ulterior.routes.given import as_fit, given_model
from ulterior.routes.model import RouteModel
from ulterior.routes.network import Network
from ulterior.routes.results import Demand, Flows
from ulterior.routes.traffic.efficient import Routes
from ulterior.routes.traffic.traffic import Congestion, Traffic, changed_model
from ulterior.routes.travellers import Travellers

_CIRCLING = 1.01  # No link can carry more than all the demand, unless some go round and round.


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Assignment(Flows):
    """The result of `assign`.

    With congestion, `links` also has congested_NAME and flow_to_capacity. `pairs` has any skims.
    With a selection, `links` has selected_flow and `pairs` selected_demand.

    Attributes:
        model: What was loaded, at free flow. For a population, it has the pooled weights.
        turns: from_link, to_link and flow, if they were asked for.
        congested: The attribute that rises with the flow, if any.
        gap: The share of all link flow that would move, if it were loaded at its own delays.
        loadings: How many the equilibrium took.
    """

    model: RouteModel
    turns: ArrayColumns | None = None
    congested: str | None = None
    gap: float | None = None
    loadings: int = 1

    @property
    def network(self) -> Network:
        return self.model.network

    @property
    def selection(self) -> Self | None:
        """It with the flows of the selected links' users alone, if any were selected."""
        if (flows := self.links.get("selected_flow")) is None:
            return None
        return replace(self, links={"link_id": self.links["link_id"], "flow": flows})

    def title(self) -> str:
        return "Stochastic user equilibrium" if self.congested else super().title()

    def finding(self) -> str:
        if not self.congested:
            return super().finding()
        over = np.count_nonzero(self.links["flow_to_capacity"] > 1)
        where = counted(over, "link") if over else "no link"
        return f"{super().finding()} The flow exceeds capacity on {where}."

    def facts(self) -> dict[str, str]:
        facts = {"Routes": self.model.routes + " (Dial)" * (self.model.routes == "efficient")}
        if self.gap is not None:
            facts["Gap"] = f"{number(self.gap, 2)}, after {counted(self.loadings, 'loading')}"
        if "selected_demand" in self.pairs:
            facts["Selected demand"] = f"{self.pairs['selected_demand'].sum():,.8g}"
        totals = (f"{name} {total:,.8g}" for name, total in self.features.items())
        return facts | {"Totals": listing(totals, 8)}

    def caveats(self) -> list[str]:
        flows = self.links["flow"]
        if flows.max() <= _CIRCLING * self.pairs["demand"].sum():
            return []
        return [
            f"Link {self.links['link_id'][flows.argmax()].item()!r} carries more than the whole "
            "demand, so traffic is going round a loop that costs too little. Efficient routes "
            "have no loops."
        ]

    def as_json(self) -> dict[str, Any]:
        found = {key: value for key, value in super().as_json().items() if key != "model"}
        return found | {"routes": self.model.routes, "caveats": self.caveats()}


def assign(
    model: Network | RouteModel | LinearFit,
    demand: Demand | None = None,
    *,
    demand_factor: float = 1.0,
    weights: Mapping[str, float] | None = None,
    routes: Routes | None = None,
    congested: str | None = None,
    capacity: str | float | None = None,
    gap: float | None = None,
    max_loadings: int | None = None,
    skims: bool | str | Sequence[str] = False,
    turns: bool = False,
    select: Any = (),
    **changes: Any,
) -> Assignment:
    """Load a demand on a network: a logit traffic assignment.

    Args:
        model: A network, with `weights`; a model; or a fit, perhaps of classes or random weights.
        demand: As `read_demand` returns it. For a fit, by default its own trips.
        demand_factor: Multiplies the demand: 50, if the trips are one in 50 of an hour's.
        weights: By feature: {"free_flow_time": -0.5}.
        routes: "efficient" ones lower the least cost to go at every step, so they never loop;
            or "all". By default a network's are efficient, and a model or a fit keeps its own.
        congested: An attribute t, which becomes t × (1 + b × (flow / capacity)^power). The flows
            are then the stochastic user equilibrium. b and power are columns, or 0.15 and 4.
        capacity: The column or the expression that gives it, if not the column `capacity`.
        gap: The most share of all link flow that may move, if it is loaded at its own delays.
            By default 1e-4, within `max_loadings` of 1,000.
        skims: Attributes or expressions whose expected totals are wanted for each pair; or True,
            for those of the model's features that are the same for every traveller.
        turns: Whether to find the flow on each turn.
        select: Links whose users are wanted: those who take any of them.
        changes: `close`, `attributes`, `add` and `fill`, as for `RouteModel.changed`. With
            congestion, the capacity, b and power may change too.
    """
    if isinstance(model, Network) != (weights is not None):
        raise InputError("Give a network and weights=; or a model or a fit, which has its own.")
    if isinstance(model, Network):
        model = given_model(model, weights or {}, routes, Demand.checked(demand))
    base, members = _population(as_fit(model), None if demand is None else Demand.checked(demand))
    demand = (base.demand if demand is None else demand).times(demand_factor)
    congestion = Congestion.of(congested, capacity=capacity, gap=gap, max_loadings=max_loadings)
    loaded = changed_model(base.model, congestion, **changes).with_routes(routes)
    base.require_fixed_flows(loaded, demand)
    offsets = loaded.weights[len(base.names) :]
    members = [Member(np.append(named, offsets), share) for named, share in members]
    skimmed, selected = _skimmed(loaded, skims, demand), loaded.links_named(select)
    by_turn = turns or bool(skimmed and skimmed.matrices(loaded.network).turns is not None)
    traffic = Traffic(loaded, demand, by_turn)
    if skimmed or len(selected) or len(members) > 1:
        traffic.keep()
    with traffic.diverging():
        more = _congested(traffic, members, congestion) if congestion else {}
        flows = traffic.model.reported(
            traffic.travel, loading := traffic.load(members), traffic.counts
        )
        links, pairs = flows.links | more.pop("links", {}), flows.pairs
        if skimmed:
            found = traffic.skims(members, skimmed)
            pairs = pairs | {name + "_skim" * (name in pairs): found[name] for name in found}
        if len(selected):
            pairs["selected_demand"], links["selected_flow"] = traffic.users(members, selected)
    more["turns"] = traffic.turn_flows(loading) if turns else None
    return Assignment(links, pairs, flows.features, flows.within_zones, model=loaded, **more)


def _population(fit: Any, demand: Demand | None) -> tuple[RouteFit, list[Member]]:
    """Return the fit that holds the model, and each kind of traveller with its share."""
    if not isinstance(base := getattr(fit, "base", None), RouteFit):
        raise InputError(f"This needs a model or a fit of routes, not a {type(fit).__name__}.")
    fit.require_sound()
    at = fit.parameters
    members = fit.members(at) if demand is None else fit.members_among(demand.newcomers, at)
    return base, [Member(own[: len(base.names)], share) for own, share in members]


def _skimmed(
    model: RouteModel, skims: bool | str | Sequence[str], demand: Demand
) -> RouteFeatures | None:
    if not skims:
        return None
    if skims is True:
        features = model.features
        plain = np.flatnonzero(~features.differs[: len(features.rewarded)])
        return RouteFeatures(**vars(features.only(plain.tolist()))) if len(plain) else None
    travellers = Travellers.anywhere(model.network, demand.places, demand.columns)
    features = RouteFeatures.of(model.network, skims, travellers=travellers)
    if features.variables:
        raise InputError(
            "A skim is a total of the network's own attributes, so it cannot use "
            f"{listing(features.variables)}."
        )
    return features


def _congested(traffic: Traffic, members: list[Member], congestion: Congestion) -> dict[str, Any]:
    """Bring the traffic to its equilibrium, and return what an `Assignment` says of that."""
    network = traffic.model.network
    name, delays = attribute_name(network, congestion.attribute), congestion.delays(network)
    found = traffic.equilibrate(members, congestion)
    links = {f"congested_{name}": network.link_attributes[name] + delays.at(found.flows)}
    links["flow_to_capacity"] = found.flows / delays.capacity
    return {"links": links, "congested": name, "gap": found.gap, "loadings": found.loadings}
