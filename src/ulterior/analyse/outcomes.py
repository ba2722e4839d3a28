"""What follows from some weights, in the world as it was fitted or in a changed one."""

import warnings
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias

import numpy as np
from scipy import sparse

from ulterior.core.arrays import positions_in, segment_of, sums_by
from ulterior.core.errors import InputError
from ulterior.core.types import Bools, Floats, Ints
from ulterior.imitate.maxent.fit import MaxEntFit
from ulterior.model.checking.alignment import is_labelled
from ulterior.model.demonstrations import Demonstrations
from ulterior.model.features import Features
from ulterior.model.labels import Labels
from ulterior.model.mdp import MDP
from ulterior.model.policies.tabular import TabularPolicy
from ulterior.plan.occupancies import LongRun, can_finish, whole_episode
from ulterior.plan.soft.finite import FiniteSweeps
from ulterior.plan.soft.kernels import Cells
from ulterior.plan.soft.sweeps import Sweeps
from ulterior.plan.soft_values import soft_policy, solve_or_raise, sweeps_for
from ulterior.routes.fitting import RouteFit
from ulterior.routes.model import RouteModel
from ulterior.routes.results import Demand, Flows

Over: TypeAlias = Literal["long-run", "episode", "demand", "discounted"]
"""What shares and totals are taken over."""


_UNSETTLED = (
    "The policy never, or all but never, moves between some parts of the model, so its rates "
    "depend on the start. They are those that hold for millions of steps from there."
)


class Outcome(NamedTuple):
    """Named totals, and columns with an entry for each state or link."""

    totals: dict[str, float]
    places: dict[str, Floats]


class World(Protocol):
    """Takes the weights, followed by any other parameters that were fitted with them."""

    @property
    def over(self) -> Over: ...

    def outcome(self, weights: Floats) -> Outcome: ...

    def caveats(self) -> list[str]:
        """Return whatever limits the meaning of the outcomes so far."""

    def behaviour(self, weights: Floats) -> Any:
        """Return the policy, or the route model, at these weights. Ask for nothing after this."""


@dataclass(frozen=True)
class WorldOfSteps:
    """An MDP and its features. `order` puts its states in the order of the fitted MDP's.

    `actions` and `over` speak for both worlds, so that their outcomes have the same rows. If
    the transitions are new, `kept` says which fitted entry each one is, or −1 in a changed row.
    """

    mdp: MDP
    features: Features
    order: Ints
    actions: Labels
    over: Over
    can_end: bool
    kept: Ints | None = None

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
        endless = any(_never_ends(mdp) for mdp in (old, new))
        over: Over = "long-run" if endless else "episode"
        both = old.actions.union(new.actions), over, (old.can_end or new.can_end) and not endless
        return (
            cls(old, fit.features, np.arange(old.n_states), *both),
            cls(
                new,
                _changed_features(fit.features, new, order.argsort(), features),
                order,
                *both,
                None if transitions is None else _kept_entries(old, new, order),
            ),
        )

    def outcome(self, weights: Floats) -> Outcome:
        mdp, states, start = self.mdp, np.arange(self.mdp.n_states), self.mdp.start_distribution()
        values = solve_or_raise(self._sweeps, self._set(weights), states)
        masses = self._visits(start)
        deciding = mdp.pairs.actions >= 0
        actions = self.actions.find(mdp.actions.values)[mdp.pairs.actions[deciding]]
        uses = sums_by(actions, masses[deciding], len(self.actions))
        totals = {"value": float(start @ values)}
        totals |= {"decisions": float(uses.sum())} if self.can_end else {}
        totals |= _named("share of", self.actions, uses / (uses.sum() or 1))
        totals |= _named("total", self.features.names, self.features.totals(masses))
        places = {"occupancy": mdp.pairs.sum_by_state(masses), "value": values}
        return Outcome(totals, {k: v[self.order] for k, v in places.items()})

    def _set(self, at: Floats) -> Floats:
        """Take any fitted transitions that follow the weights, and return each pair's reward."""
        if len(fitted := at[len(self.features) :]):
            own, kept = self.mdp.pair_transitions.data, self.kept
            self._sweeps.move(fitted if kept is None else np.where(kept < 0, own, fitted[kept]))
        return self.features.rewards(at[: len(self.features)])

    def _visits(self, start: Floats) -> Floats:
        """Return each pair's visits, in one episode or for each decision. None is discounted."""
        sweeps, mdp = self._sweeps, self._sweeps.mdp
        if isinstance(sweeps, FiniteSweeps):
            masses = np.maximum(sweeps.visits(Cells(np.arange(len(start)), start)), 0)
        elif not self._can_finish[start > 0].any():
            masses = self._long_run.shares(mdp, sweeps.policy_at(0), start)
        else:
            masses = whole_episode(
                mdp, sweeps.policy_at(0) * self._can_finish[mdp.pairs.states], start
            )
            if not self._can_finish.all():
                self._trapped.append(1 - float(masses @ mdp.ending))
        return masses if self.over == "episode" else masses / masses[mdp.pairs.actions >= 0].sum()

    def caveats(self) -> list[str]:
        said = [] if self._long_run.is_settled else [_UNSETTLED]
        if self._trapped and self._trapped[0] > 1e-9:
            said.append(
                f"Some episodes ({self._trapped[0]:.2%}) reach a state such as "
                f"{self.mdp.states[self._can_finish.argmin()]!r}, from which none can end. Shares "
                "and totals count them only until then."
            )
        return said

    @cached_property
    def _trapped(self) -> list[float]:
        """For each outcome so far, the share of episodes that could end and never do."""
        return []

    @cached_property
    def _long_run(self) -> LongRun:
        return LongRun()

    @cached_property
    def _can_finish(self) -> Bools:
        return can_finish(self.mdp)

    def behaviour(self, weights: Floats) -> TabularPolicy:
        rewards = self._set(weights)
        mdp = self._sweeps.mdp.replace(pair_rewards=rewards)
        solve_or_raise(self._sweeps, mdp.pair_rewards)
        return soft_policy(mdp, self._sweeps)

    @cached_property
    def _sweeps(self) -> Sweeps:
        """Kept, since each solve then starts from the last, at weights that are all but equal."""
        return sweeps_for(self.mdp)


@dataclass(frozen=True)
class WorldOfTrips:
    """A route model and its demand. Values are averaged over the pairs that are `served`."""

    model: RouteModel
    demand: Demand
    served: Bools | None = None
    unserved: float = 0.0
    over: Over = "demand"

    @classmethod
    def pair(
        cls, fit: RouteFit, changed: RouteModel, demand: Demand | None
    ) -> tuple["WorldOfTrips", "WorldOfTrips"]:
        """Return the fitted world and the changed one. `served` is what both of them serve."""
        demand = fit.demand if demand is None else demand
        old, new = cls(fit.model, demand), cls(changed, demand)
        before, after = (world._flows(fit.weights).pairs for world in (old, new))
        served = np.isfinite(before["expected_utility"] + after["expected_utility"])
        if not before["demand"][served].any():
            raise InputError("After this change, no route serves any of the demand.")
        unserved = float(before["demand"][~served].sum())
        return cls(fit.model, demand, served, unserved), cls(changed, demand, served, unserved)

    def behaviour(self, weights: Floats) -> RouteModel:
        return replace(self.model, weights=np.append(weights, self.model.weights[len(weights) :]))

    def caveats(self) -> list[str]:
        lost = f"No route serves a demand of {self.unserved:,.10g}."
        return [f"{lost} It makes no flow, and is not in the value."] * bool(self.unserved)

    def _flows(self, weights: Floats) -> Flows:
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            return self.behaviour(weights).flows(self.demand)

    def outcome(self, weights: Floats) -> Outcome:
        flows = self._flows(weights)
        values, demands = (
            flows.pairs[name][self.served] for name in ("expected_utility", "demand")
        )
        totals = {"value": float(np.average(values, weights=demands))}
        totals |= _named("total", flows.features, np.array(list(flows.features.values())))
        return Outcome(totals, {"flow": flows.links["flow"]})


def _never_ends(mdp: MDP) -> bool:
    return not can_finish(mdp)[mdp.start_distribution() > 0].any()


def _kept_entries(old: MDP, new: MDP, order: Ints) -> Ints | None:
    """Return each new transition's place among the counted ones, or −1 if its row was changed."""
    before, after = old.pair_transitions, new.pair_transitions
    if old.counts is None:
        return None
    states, actions = order.argsort(), old.actions.find(new.actions.values)[new.pairs.actions]
    pairs = np.where(
        actions < 0, -1, old.pairs.find(states[new.pairs.states], np.maximum(actions, 0))
    )
    rows, width = segment_of(after.indptr), np.int64(old.n_states)
    keys = segment_of(before.indptr) * width + before.indices
    found = positions_in(keys, pairs[rows] * width + states[after.indices])
    alike = [
        np.isclose(after.data, m.pair_transitions.data[found], 1e-5, 0)
        for m in (old, old.as_counted())
    ]
    n_alike = sums_by(rows, 1.0 * ((found >= 0) & (alike[0] | alike[1])), len(pairs))
    is_kept = (n_alike == np.diff(after.indptr)) & (n_alike == np.diff(before.indptr)[pairs])
    return np.where(is_kept[rows], found, -1)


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
        unnamed = not isinstance(given, Features) and not is_labelled(given)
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
