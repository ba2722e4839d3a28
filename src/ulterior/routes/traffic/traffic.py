"""A demand on a network: its flows, free or congested; and its skims, turns and a link's users."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np

from ulterior.core.arrays import sums_by
from ulterior.core.checks import check_count, check_share
from ulterior.core.errors import InputError, UnboundedError
from ulterior.core.text import number
from ulterior.core.types import ArrayColumns, Bools, Floats, Ints, Sparse
from ulterior.estimate.outcomes import Member
from ulterior.model.expressions import Expression, parse, quoted
from ulterior.routes.attributes import attribute_name, link_numbers, network_rows
from ulterior.routes.engine.graph import DivergenceError
from ulterior.routes.engine.journeys import NONE, divergence
from ulterior.routes.features import FeatureMatrices, RouteFeatures
from ulterior.routes.model import RouteModel
from ulterior.routes.network import TURN_KEYS, Network, by_attribute
from ulterior.routes.results import Demand
from ulterior.routes.traffic.efficient import EfficientTravel, fault_with_efficient
from ulterior.routes.traffic.equilibrium import GAP, MAX_LOADINGS, Delays, Equilibrium, equilibrate
from ulterior.routes.travel import Loading, Travel
from ulterior.routes.two_way import with_changes

_USUAL = {"b": 0.15, "power": 4.0}
_STEP_IN_REWARD, _DIGITS_OF_SKIMS, _RANGE_OF_A_PART = 1e-4, 7, 1000
_ROUNDING = 1e-11


@dataclass(frozen=True)
class Congestion:
    """An `attribute` t of the links becomes t × (1 + b × (flow / capacity)^power).

    Attributes:
        capacity: An expression. b and power are the links' columns, or else 0.15 and 4.
    """

    attribute: str
    capacity: str = "capacity"
    gap: float = GAP
    max_loadings: int = MAX_LOADINGS

    def __post_init__(self) -> None:
        check_share("gap", self.gap)
        check_count("max_loadings", self.max_loadings)

    @classmethod
    def of(cls, attribute: str | None, usual_gap: float = GAP, **options: Any) -> Self | None:
        """Return it, or None if there is no `attribute`. Options that are None are left out."""
        given = {name: value for name, value in options.items() if value is not None}
        if attribute is None and given:
            raise InputError(
                "Name the attribute that rises with the flow: --congested time (congested= in "
                "Python)."
            )
        if attribute is None:
            return None
        given.setdefault("gap", usual_gap)
        given["capacity"] = str(given.get("capacity", cls.capacity))  # A number is an expression.
        return cls(attribute, **given)

    def columns(self, network: Network) -> set[str]:
        """Return the attributes that shape the links' curves."""
        return {attribute_name(network, name) for name in [*self._capacity(network).names, *_USUAL]}

    def delays(self, network: Network) -> Delays:
        """Return each link's curve."""
        network = _with_usual(network)
        time, b, power = (link_numbers(network, name) for name in (self.attribute, *_USUAL))
        most = self._capacity(network).numbers(network_rows(network, False))
        names, columns = (self.attribute, self.capacity, *_USUAL), (time, most, b, power)
        faults = time < 0, (most <= 0) & (time * b * power > 0), b < 0, power < 0
        for name, values, is_wrong in zip(names, columns, faults, strict=True):
            if is_wrong.any():
                link, least = is_wrong.argmax(), "above 0" if values is most else "0 or more"
                raise InputError(
                    f"{name} is {number(values[link])} for link {network.links[link]!r}. With "
                    f"congestion it must be {least}; a link that never slows has a b of 0."
                )
        return Delays(time * b, np.where(most > 0, most, 1), power)

    def _capacity(self, network: Network) -> Expression:
        if _has(network, self.capacity):
            return parse(quoted(self.capacity))
        if self.capacity == "capacity":
            raise InputError(
                "Congestion needs each link's capacity. Add that column, or say what it is: "
                '--capacity "1800 * lanes" (capacity= in Python).'
            )
        return parse(self.capacity)


def changed_model(
    model: RouteModel,
    congestion: Congestion | None,
    *,
    close: Any = (),
    attributes: Any = None,
    add: Network | None = None,
    fill: Any = None,
) -> RouteModel:
    """Return `model.changed`. With congestion, the `columns` of the curves may change too."""
    if congestion is None:
        return model.changed(close=close, attributes=attributes, add=add, fill=fill)
    attribute_name(model.network, congestion.attribute)
    add = _with_usual(add) if isinstance(add, Network) else add
    model = replace(model, network=_with_usual(model.network))
    model = model.changed(close=close, add=add, fill=fill)
    for given, values in by_attribute(attributes):
        network, name = model.network, attribute_name(model.network, given)
        if name in congestion.columns(network) and not model.features.users(network, name):
            model = replace(model, network=with_changes(network, name, values))
        else:
            model = model.changed(attributes={name: values})
    return model


def _has(network: Network, name: str) -> bool:
    return name.casefold() in map(str.casefold, [*network.link_attributes, *network.unreadable])


def _with_usual(network: Network) -> Network:
    lacking = [name for name in _USUAL if not _has(network, name)]
    return network.with_attributes({n: np.full(len(network.links), _USUAL[n]) for n in lacking})


class Users(NamedTuple):
    """The demand of each pair that uses some links, and the flow that it makes on every link."""

    pairs: Floats
    flows: Floats


class Traffic:
    """A demand, planned once under a model. Its methods add up the `members` of a population.

    A member has all the model's weights, with any offsets.

    Args:
        by_turn: Whether each turn must be told apart, even if the model does not.
    """

    def __init__(self, model: RouteModel, demand: Demand, by_turn: bool = False) -> None:
        self.model = self._free = model.between(*demand.places)
        rows = demand.origins, demand.destinations, demand.demands
        starts, goals, self.counts = self.model.counted(*rows)
        self._plan, self._by_turn = (starts, goals, demand.columns), by_turn
        self.travel = self.model.planned(*self._plan, by_turn=by_turn)
        self._moving = np.where(self.travel.journeys.stays, 0, self.counts)
        self._last: Floats | None = None

    def keep(self) -> None:
        """Expect more than one loading."""
        if isinstance(self.travel, EfficientTravel):
            self.travel.keep()

    @contextmanager
    def diverging(self) -> Iterator[None]:
        """Explain any divergence, at the weights and the delays at which it came."""
        try:
            yield
        except DivergenceError:
            why = divergence(self.travel.journeys, self.travel.rewards(self.model.weights))
            if fault_with_efficient(self.model.features) is None:
                why += " Efficient routes cannot diverge: --routes efficient (routes= in Python)."
            raise UnboundedError(why) from None

    def served(self) -> Bools:
        """Return which pairs have a route."""
        self.keep()
        with self.diverging():
            return np.isfinite(self.travel.values(self.model.weights)) | self.travel.journeys.stays

    def change(self, network: Network, columns: ArrayColumns) -> None:
        """Go on with other attributes of the same links, and multiples of the demand's columns.

        The efficient routes stay as they are.
        """
        self._plan = *self._plan[:2], columns
        self._use(network)
        self._free = self.model

    def load(self, members: Sequence[Member], extra: Floats | float = 0.0) -> Loading:
        """Return each pair's mean value, and the flows and totals of them all."""
        sums: Any = None
        for weights, share in self._each(members):
            values, *flows = self.travel.load(weights, _part(share, self._moving), extra)
            sums = _added(sums, [_part(share, values), *flows])
        sums[0][self.travel.journeys.stays] = 0
        return Loading(*sums)

    def link_flows(self, loading: Loading, share: float | Floats = 1.0) -> Floats:
        """Return the flow on each link, where this share of the demand was loaded."""
        served = self.counts
        if self.model.ends.origin == "link":
            served = np.where(np.isfinite(loading.values), share * served, 0)
        return self.model.link_flows(self.travel, loading.flows, served)

    def equilibrate(self, members: Sequence[Member], congestion: Congestion) -> Equilibrium:
        """Find the equilibrium, from any earlier one. What is asked next is at its delays."""
        free, name = self._free.network, attribute_name(self._free.network, congestion.attribute)
        delays, time = congestion.delays(free), link_numbers(free, name)
        self._free.changed(attributes={name: time})  # Refuses a change whose effect is unknown.
        self.keep()

        def slow(by: Floats) -> None:
            self._use(free.with_attributes({name: time + by}))

        def load(at: Floats) -> Floats:
            slow(at)
            return self.link_flows(self.load(members))

        def reward(factor: float) -> float:
            slow((factor - 1) * time)
            rewards = self.travel.rewards(members[0].parameters)
            return float(np.sum(rewards[np.isfinite(rewards)]))

        entered = np.append(time, 0)[self.travel.journeys.arc_links].sum()
        sensitivity = abs(reward(1) - reward(2)) / (entered or 1) or 1.0
        limits = congestion.gap, congestion.max_loadings
        found = equilibrate(load, delays, sensitivity, *limits, self._last)
        slow(found.delays)
        self._last = found.flows
        return found

    def skims(self, members: Sequence[Member], features: RouteFeatures) -> ArrayColumns:
        """Return each pair's expected total of each feature; NaN where it has no route.

        That is the slope of its value in the feature's weight.
        """
        design, skims = self._design(features.matrices(self.model.network)).tocsc(), {}
        for at, name in enumerate(features.names):
            parts = _by_size(design[:, [at]].toarray()[:, 0])
            skim = sum(self._slopes(members, part) for part in parts)
            skims[name] = np.where(self.travel.journeys.stays, 0, skim)
        return skims

    def turn_flows(self, loading: Loading) -> ArrayColumns:
        """Return from_link, to_link and flow for every turn."""
        network, turns = self.model.network, self.travel.journeys.arc_turns
        flows = sums_by(turns - NONE, loading.flows, network.turns.shape[1] + 1)[1:]
        ends = dict(zip(TURN_KEYS, network.links.values[network.turns], strict=True))
        return ends | {"flow": np.maximum(flows, 0)}

    def users(self, members: Sequence[Member], links: Ints) -> Users:
        """Return those who use any of `links`: everybody, less those who use none.

        The chance of using none is the sum over routes with those links shut, over the whole sum.
        """
        journeys, pairs = self.travel.journeys, 0 * self.counts
        flows = np.zeros(len(journeys.arc_links))
        shut = np.where(np.isin(journeys.arc_links, links), -np.inf, 0)
        begins = np.isin(journeys.origins, links) & (journeys.ends.origin == "link")
        for weights, share in self._each(members):
            for which, travel in self._linear(weights):
                counts = _part(share, self._moving)[which]
                whole = travel.load(weights, counts)
                is_served = np.isfinite(whole.values)
                rest = travel.values(weights, shut) - np.where(is_served, whole.values, 0)
                chance = np.where(begins[which], 1, -np.expm1(rest)) * is_served
                using = counts * np.where(chance > _ROUNDING, chance, 0)
                own = whole.flows - travel.load(weights, counts - using, shut).flows
                pairs[which] += using
                flows += np.where(own > _ROUNDING * whole.flows, own, 0)
        return Users(pairs, self.model.link_flows(self.travel, flows, pairs))

    def _slopes(self, members: Sequence[Member], feature: Floats) -> Floats:
        """Take a central difference, and keep the digits that are sound."""
        step, slopes = _STEP_IN_REWARD / (size := np.abs(feature).max() or 1.0), 0 * self.counts
        for weights, share in self._each(members):
            ahead, behind = (self.travel.values(weights, by * feature) for by in (step, -step))
            with np.errstate(invalid="ignore"):
                slopes = slopes + share * (ahead - behind) / (2 * step)
        return np.round(slopes, _DIGITS_OF_SKIMS - int(np.ceil(np.log10(size))))

    def _linear(self, weights: Floats) -> Iterator[tuple[Any, Travel]]:
        """Yield the journeys in parts, each of whose values is a plain sum over routes."""
        if not self.model.features.n_nests:
            yield slice(None), self.travel
            return
        nothing = self.travel.journeys.design * 0
        for part in self.travel.parts(weights):
            yield part.which, Travel(part.journeys, nothing, part.rewards)

    def _each(self, members: Sequence[Member]) -> Iterator[Member]:
        """Leave the model at each one's weights in turn, in case its sums diverge."""
        for member in members:
            self.model = replace(self.model, weights=member.parameters)
            yield member

    def _design(self, matrices: FeatureMatrices) -> Sparse:
        journeys = copy.copy(self.travel.journeys)
        journeys.features = matrices
        vars(journeys).pop("design", None)
        return journeys.design

    def _use(self, network: Network) -> None:
        self.model = replace(self.model, network=network)
        plain = getattr(self.travel, "plain", self.travel)
        if plain.is_uniform:
            plain.design = self._design(self.model.features.matrices(network))
            return
        everywhere = replace(self.model, routes="all")
        plain = everywhere.planned(*self._plan, by_turn=self._by_turn)
        if isinstance(self.travel, EfficientTravel):
            self.travel.plain = plain
        else:
            self.travel = plain


def _by_size(feature: Floats) -> list[Floats]:
    """Return parts that add up to it, so that one barred link's 99999 costs the rest no digits."""
    if not (sizes := np.abs(feature)).any():
        return [feature]
    ratios = np.maximum(sizes / np.median(sizes[sizes > 0]), 1)
    part = np.log(ratios) // np.log(_RANGE_OF_A_PART)
    return [np.where(part == at, feature, 0) for at in np.unique(part)]


def _part(share: Any, amounts: Floats) -> Floats:
    """Return a share of each amount, which is 0 even of −inf."""
    if np.all(share == 1):
        return amounts
    return np.asarray(share * np.where(share > 0, amounts, 0))


def _added(sums: list[Floats] | None, more: list[Floats]) -> list[Floats]:
    return more if sums is None else [*map(np.add, sums, more)]
