"""What follows from some weights, in the world as it was fitted or in a changed one."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

import numpy as np
from scipy import sparse

from ulterior.core.arrays import sums_by
from ulterior.core.errors import InputError
from ulterior.core.types import Bools, Floats, Ints
from ulterior.imitate.maxent_fit import MaxEntFit
from ulterior.model.demonstrations import Demonstrations
from ulterior.model.features import Features
from ulterior.model.labels import Labels
from ulterior.model.mdp import MDP
from ulterior.plan.soft import soft_value_iteration
from ulterior.plan.visits import occupancy
from ulterior.routes.model import RouteModel
from ulterior.routes.results import Demand


class Outcome(NamedTuple):
    """Named totals, columns with an entry for each state or link, and the policy or route model."""

    totals: dict[str, float]
    places: dict[str, Floats]
    behaviour: Any


class World(Protocol):
    def outcome(self, weights: Floats) -> Outcome: ...


@dataclass(frozen=True)
class WorldOfSteps:
    """An MDP and its features. `order` puts its states in the order of the fitted MDP's.

    `actions` and `can_end` speak for both worlds, so that their outcomes have the same rows.
    """

    mdp: MDP
    features: Features
    order: Ints
    actions: Labels
    can_end: bool

    @classmethod
    def pair(
        cls, fit: MaxEntFit, transitions: Any, features: Any, start: Any
    ) -> tuple["WorldOfSteps", "WorldOfSteps"]:
        """Return the fitted world and the changed one."""
        old = fit.mdp.replace(start=_start_of(fit) if start is None else start)
        new = _changed_mdp(old, transitions)
        order = np.arange(old.n_states) if new is old else new.states.find(old.states.values)
        if new.n_states != old.n_states or (order < 0).any():
            raise InputError("The new transitions must have the same states as the fitted ones.")
        new = new.replace(start=old.start_distribution()[order.argsort()])
        both = old.actions.union(new.actions), old.can_end or new.can_end
        return (
            cls(old, fit.features, np.arange(old.n_states), *both),
            cls(new, _changed_features(fit.features, new, order.argsort(), features), order, *both),
        )

    def outcome(self, weights: Floats) -> Outcome:
        mdp = self.mdp.replace(pair_rewards=self.features.rewards(weights))
        solution = soft_value_iteration(mdp)
        masses = occupancy(mdp, solution.policy, by_pair=True)
        deciding = mdp.pairs.actions >= 0
        actions = self.actions.find(mdp.actions.values)[mdp.pairs.actions[deciding]]
        uses = sums_by(actions, masses[deciding], len(self.actions))
        totals = {"value": float(mdp.start_distribution() @ solution.values)}
        totals |= {"decisions": float(uses.sum())} if self.can_end else {}
        totals |= _named("share of", self.actions, uses / (uses.sum() or 1))
        totals |= _named("total", self.features.names, self.features.totals(masses))
        places = {"occupancy": mdp.pairs.sum_by_state(masses), "value": solution.values}
        return Outcome(totals, {k: v[self.order] for k, v in places.items()}, solution.policy)


@dataclass(frozen=True)
class WorldOfTrips:
    """A route model and its demand. Values are averaged over the pairs that are `served`."""

    model: RouteModel
    demand: Demand
    served: Bools | None = None

    def flows(self, weights: Floats) -> tuple[RouteModel, Any]:
        model = replace(self.model, weights=np.append(weights, self.model.weights[len(weights) :]))
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            return model, model.flows(self.demand)

    def outcome(self, weights: Floats) -> Outcome:
        model, flows = self.flows(weights)
        values, demands = (
            flows.pairs[name][self.served] for name in ("expected_utility", "demand")
        )
        totals = {"value": float(np.average(values, weights=demands))}
        totals |= _named("total", flows.features, np.array(list(flows.features.values())))
        return Outcome(totals, {"flow": flows.links["flow"]}, model)


def _named(prefix: str, names: Any, values: Floats) -> dict[str, float]:
    return {f"{prefix} {name}": value for name, value in zip(names, values.tolist(), strict=True)}


def _start_of(fit: MaxEntFit) -> Floats:
    """Return the MDP's own start distribution, or else that of the observed episodes."""
    mdp, shown = fit.mdp, fit.demonstrations
    if mdp.start is not None or not isinstance(shown, Demonstrations):
        return mdp.start_distribution()
    first = shown.offsets[:-1][np.diff(shown.offsets) > 0]
    if mdp.horizon is not None:
        first = first[shown.steps[first] == shown.steps[first].min()]
    weights = np.ones(len(first)) if shown.weights is None else shown.weights[first]
    return np.asarray(sums_by(shown.states[first], weights, mdp.n_states) / weights.sum())


def _changed_mdp(old: MDP, transitions: Any) -> MDP:
    if transitions is None or isinstance(transitions, MDP):
        return transitions or old
    timing: dict[str, Any] = {"discount": old.discount, "horizon": old.horizon}
    return MDP(transitions, **timing, terminal=old.terminal, states=old.states, actions=old.actions)


def _changed_features(old: Features, mdp: MDP, old_states: Ints, given: Any) -> Features:
    """Return the fitted features on the new MDP's pairs, with those that are `given` replaced."""
    if given is None and old.pairs.same_as(mdp.pairs):
        return old
    pairs, parts = mdp.pairs, []
    replaced: tuple[str, ...] = ()
    if given is not None:
        unnamed = not isinstance(given, Features | Mapping) and not hasattr(given, "columns")
        new = Features.of(given, pairs, old.names if unnamed else None)
        if unknown := [name for name in new.names if name not in old.names]:
            raise InputError(f"The fit has no weight for the feature {unknown[0]!r}.")
        replaced, parts = new.names, [new.of_pairs(np.arange(len(pairs)))]
    if kept := [at for at, name in enumerate(old.names) if name not in replaced]:
        rows = old_states[pairs.states]
        if old.by_pair:
            actions = old.pairs.action_labels.find(mdp.actions.values)[pairs.actions]
            unknown_action = (actions < 0) & (pairs.actions >= 0)
            rows = np.where(unknown_action, -1, old.pairs.find(rows, np.maximum(actions, 0)))
        if (rows < 0).any():
            raise InputError(f"{pairs.describe(rows.argmin())} is new, so give all its features.")
        parts.append(old.matrix[rows][:, kept])
    is_sparse = any(map(sparse.issparse, parts))
    matrix = (
        sparse.hstack(list(map(sparse.csr_array, parts)), "csr") if is_sparse else np.hstack(parts)
    )
    position = {name: at for at, name in enumerate([*replaced, *(old.names[at] for at in kept)])}
    return Features.checked(pairs, matrix[:, [position[n] for n in old.names]], old.names, True)
