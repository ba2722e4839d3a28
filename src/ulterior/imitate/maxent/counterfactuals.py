"""Counterfactuals in an MDP: what follows from some weights, before and after a change."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from ulterior.core.arrays import positions_in, segment_of, sums_by
from ulterior.core.errors import InputError
from ulterior.core.types import Bools, Floats, Ints
from ulterior.estimate.conditioning import Conditioning
from ulterior.estimate.joint import JointLikelihood
from ulterior.estimate.linear_fit import LinearFit
from ulterior.estimate.outcomes import Counterfactual, Outcome, Over, named
from ulterior.imitate.maxent.counted_moves import CountedMoves
from ulterior.imitate.maxent.decisions import tally
from ulterior.imitate.maxent.objective import WeightObjective
from ulterior.model.checking.alignment import is_labelled
from ulterior.model.demonstrations import Demonstrations, Occupancy
from ulterior.model.features import Features
from ulterior.model.labels import Labels
from ulterior.model.mdp import MDP
from ulterior.plan.chains import can_finish
from ulterior.plan.occupancies import LongRun, whole_episode
from ulterior.plan.soft.finite import FiniteSweeps
from ulterior.plan.soft.kernels import Cells
from ulterior.plan.soft.sweeps import SoftValues, Sweeps
from ulterior.plan.soft_values import soft_policy, solve_or_raise, sweeps_for

_ERROR_MOVES = 40  # They give the transitions' own part of a standard error to about a tenth.
_MOVES_FOR_DESIGN_EFFECT = 8
_UNSETTLED = (
    "The policy never, or all but never, moves between some parts of the model, so its rates "
    "depend on the start. They are those that hold for millions of steps from there."
)


class Start(NamedTuple):
    """The steps and the states at which episodes begin, and the chance of each such beginning."""

    steps: Ints
    states: Ints
    chances: Floats


def counterfactual(
    old: MDP, features: Features, weights: Floats, new_features: Any, transitions: Any, start: Start
) -> Counterfactual:
    """Return the fitted world, and that with some features or the transitions replaced."""
    new = _changed_mdp(old, transitions)
    order = np.arange(old.n_states) if new is old else new.states.find(old.states.values)
    if new.n_states != old.n_states or (order < 0).any():
        raise InputError("The new transitions must have the same states as the fitted ones.")
    new_start = start._replace(states=order[start.states])
    if (at_first := start.chances * (start.steps == 0)).any():
        # This also checks that each such state offers something.
        new = new.replace(start=sums_by(new_start.states, at_first, new.n_states) / at_first.sum())
    if new.final_values is None and old.final_values is not None:
        new = new.replace(final_values=old.final_values[order.argsort()])
    endless = _never_ends(start, can_finish(old)) or _never_ends(new_start, can_finish(new))
    over: Over = "long-run" if endless else "episode"
    both = old.actions.union(new.actions), over, (old.can_end or new.can_end) and not endless
    before = _World(old, features, start, np.arange(old.n_states), *both)
    changed = _changed_features(features, old.offered, new, order.argsort(), new_features)
    carried = None if transitions is None else _carried_over(old, new, order)
    after = _World(new, changed, new_start, order, *both, carried)
    places = {"state": old.states.values}
    return Counterfactual(before.outcome, after.outcome, over, weights, places, after.behaviour)


@dataclass(frozen=True)
class _World:
    """An MDP and its features. `order` puts its states in the order of the fitted MDP's.

    `actions` and `over` speak for both worlds, so that their outcomes have the same rows. If
    the transitions are new, `carried` gives their probabilities from the fitted ones.
    """

    mdp: MDP
    features: Features
    start: Start
    order: Ints
    actions: Labels
    over: Over
    can_end: bool
    carried: Callable[[Floats], Floats] | None = None
    _long_run: LongRun = field(default_factory=LongRun)

    def outcome(self, parameters: Floats) -> Outcome:
        mdp, solved, (keys, chances) = self.mdp, self._solved(parameters), self._sources
        masses, caveats = self._visits(solved.sweeps)
        deciding = mdp.pairs.actions >= 0
        if self.over == "long-run":
            masses = masses / masses[deciding].sum()
        feature_totals, masses = self.features.totals(masses), np.atleast_2d(masses).sum(axis=0)
        actions = self.actions.find(mdp.actions.values)[mdp.pairs.actions[deciding]]
        uses = sums_by(actions, masses[deciding], len(self.actions))
        totals = {"value": float(chances @ solved.values[np.searchsorted(self._cells, keys)])}
        totals |= {"decisions": float(uses.sum())} if self.can_end else {}
        totals |= named("share of", self.actions, uses / (uses.sum() or 1))
        totals |= named("total", self.features.names, feature_totals)
        places = {
            "occupancy": mdp.pairs.sum_by_state(masses),
            "value": solved.values[: mdp.n_states],
        }
        if mdp.built_from is not None:  # A state that comes only later has no value as a start.
            is_late = mdp.built_from > self.start.steps.min()
            places["value"] = np.where(is_late, np.nan, places["value"])
        return Outcome(totals, {k: v[self.order] for k, v in places.items()}, caveats)

    def behaviour(self, parameters: Floats) -> dict[str, Any]:
        solved, weights = self._solved(parameters), parameters[: len(self.features)]
        mdp = solved.sweeps.mdp.replace(pair_rewards=self.features.rewards(weights))
        return {"policy": soft_policy(mdp, solved)}

    def _solved(self, parameters: Floats) -> SoftValues:
        (weights, fitted), probabilities = np.split(parameters, [len(self.features)]), None
        if len(fitted):
            probabilities = self.carried(fitted) if self.carried else fitted
        return solve_or_raise(
            self._sweeps, self.features.rewards(weights), self._cells, probabilities
        )

    @cached_property
    def _sources(self) -> Cells:
        (steps, states, chances), width = self.start, np.int64(self.mdp.n_states)
        return Cells(*tally(steps * width + states, chances, (steps.max() + 1) * width))

    @cached_property
    def _cells(self) -> Ints:
        """Every state at the earliest start, and then the later starts."""
        width, keys = np.int64(self.mdp.n_states), self._sources.keys
        earliest = np.arange(width) + self.start.steps.min() * width
        return np.append(earliest, keys[keys > earliest[-1]])

    def _visits(self, sweeps: Sweeps) -> tuple[Floats, tuple[str, ...]]:
        """Return each pair's visits, of which none is discounted, and what limits their meaning."""
        mdp, finishing, steps = sweeps.mdp, self._can_finish, self.start.steps
        if isinstance(sweeps, FiniteSweeps):
            staggered = (
                f"Episodes begin as those in the data do, at times {steps.min():,} to "
                f"{steps.max():,}, and run to the horizon. Each counts from its own beginning."
            )
            flows = sweeps.flows(self._sources, discounted=False)
            return np.maximum(flows, 0), (staggered,) * bool(
                np.ptp(steps) and mdp.pair_transitions.nnz
            )
        start = sums_by(self.start.states, self.start.chances, mdp.n_states)
        if _never_ends(self.start, finishing):
            shares = self._long_run.shares(mdp, sweeps.policy_at(0), start)
            return shares, () if self._long_run.is_settled else (_UNSETTLED,)
        masses = whole_episode(mdp, sweeps.policy_at(0) * finishing[mdp.pairs.states], start)
        if finishing.all() or (trapped := 1 - float(masses @ mdp.ending)) <= 1e-9:
            return masses, ()
        return masses, (
            f"Some episodes ({trapped:.2%}) reach a state such as "
            f"{mdp.states[finishing.argmin()]!r}, from which none can end. Shares and totals "
            "count them only until then.",
        )

    @cached_property
    def _can_finish(self) -> Bools:
        return can_finish(self.mdp)

    @cached_property
    def _sweeps(self) -> Sweeps:
        """Kept, since each solve then starts from the last, at weights that are all but equal."""
        return sweeps_for(self.mdp)


def nudged_with_transitions(
    fit: LinearFit, objective: WeightObjective, conditioning: Conditioning, step: float
) -> Iterator[Floats]:
    """Yield the weights and probabilities, moved by `step` along each axis of their covariance.

    Along the weights' own axes the transitions follow. The other axes move the transitions alone.
    """
    decisions, origin = objective.rewards.decisions, conditioning.inward(fit.weights)
    moves = CountedMoves(decisions.mdp).steered(objective.solved(origin))
    joint = JointLikelihood(objective, moves, origin, conditioning.inward(fit.error_axes()), fit.l2)
    coordinates = moves.coordinates(decisions.mdp.probabilities)
    top = joint.settled(np.append(np.zeros(joint.n_steps), coordinates))
    if (tangents := joint.tangents(top)) is None:
        raise InputError("This fit is at no clear maximum, so its answers have no intervals.")

    def nudged(move: Floats) -> Floats:
        at = joint.arguments(top.weights + step * move)
        return np.append(conditioning.outward(at[: len(origin)]), at[len(origin) :])

    yield from map(nudged, np.linalg.solve(tangents[:, : joint.n_steps], tangents))
    alone, widening = joint.error_moves(top, _ERROR_MOVES), 1.0
    if fit.errors == "robust" and decisions.shown is not None:
        # Clusters and sampling weights make the counts noisier than their sizes say.
        first = np.array(list(islice(alone, _MOVES_FOR_DESIGN_EFFECT)))
        clustered = WeightObjective(
            objective.rewards, objective.features, decisions.units(fit.cluster)
        )
        by_cluster, by_step = (
            joint.scores(top.weights, first, moves.terms(each))
            .outer_product(np.eye(len(first)))
            .trace()
            for each in (clustered, objective)
        )
        alone, widening = chain(first, alone), np.sqrt(by_cluster / by_step)
    yield from (nudged(widening * move) for move in alone)


def _never_ends(start: Start, finishing: Bools) -> bool:
    return not finishing[start.states].any()


def _carried_over(old: MDP, new: MDP, order: Ints) -> Callable[[Floats], Floats] | None:
    """Return what lets each row of new transitions that equals a counted one vary as that does."""
    before, after = old.pair_transitions, new.pair_transitions
    if not old.is_counted.any():
        return None
    states, actions = order.argsort(), old.actions.find(new.actions.values)[new.pairs.actions]
    pairs = np.where(
        actions < 0, -1, old.pairs.find(states[new.pairs.states], np.maximum(actions, 0))
    )
    if old.layers is not None or new.layers is not None:  # A layer is compared where it first is.
        layers = np.zeros(1, np.int64) if new.layers is None else new.layers
        steps = (layers == np.arange(len(new.by_layer))[:, None]).argmax(axis=1)
        pairs = np.concatenate([np.where(pairs < 0, -1, old.rows_at(h, pairs)) for h in steps])
    rows, width = segment_of(after.indptr), np.int64(old.n_states)
    keys = segment_of(before.indptr) * width + before.indices
    found = positions_in(keys, pairs[rows] * width + states[after.indices])
    alike = [np.isclose(after.data, m.entries[found], 1e-5, 0) for m in (old, old.as_counted())]
    n_alike = sums_by(rows, 1.0 * ((found >= 0) & (alike[0] | alike[1])), len(pairs))
    kept = ((n_alike == np.diff(after.indptr)) & (n_alike == np.diff(before.indptr)[pairs]))[rows]
    return lambda fitted: np.where(kept, old.with_probabilities(fitted).entries[found], after.data)


def start_of(mdp: MDP, shown: Demonstrations | Occupancy, given: Any = None) -> Start:
    """Return the start that is given, or the MDP's own, or else those of the episodes."""
    if given is not None or mdp.start is not None or not isinstance(shown, Demonstrations):
        chances = mdp.start_distribution(given)
        if mdp.built_from is not None and (late := (chances > 0) & (mdp.built_from > 0)).any():
            raise InputError(
                f"start: state {mdp.states[late.argmax()]!r} comes only later in the panel, so "
                "its future from the first step was not built. Start where some episode does."
            )
        states = np.flatnonzero(chances)
        return Start(0 * states, states, chances[states])
    first: Ints = np.arange(shown.n_steps)
    if goes_on := bool(mdp.pair_transitions.nnz):  # Otherwise each choice stands alone.
        first = shown.offsets[:-1][np.diff(shown.offsets) > 0]
    weights = np.ones(len(first)) if shown.weights is None else shown.weights[first]
    steps = shown.steps[first] * bool(mdp.horizon)
    kept = (weights > 0) & (steps < (mdp.horizon or 1))
    if goes_on and len(first) == shown.n_steps:  # Single draws: the later ones are no beginnings.
        kept &= steps == steps[kept].min()
    return Start(steps[kept], shown.states[first[kept]], weights[kept] / weights[kept].sum())


def _changed_mdp(old: MDP, transitions: Any) -> MDP:
    if isinstance(transitions, MDP):  # Whatever it was made from, it is taken as it is.
        return MDP.from_saved_fields(transitions.saved_fields() | {"factors": None})
    if transitions is None:
        return old
    timing: dict[str, Any] = {"discount": old.discount, "horizon": old.horizon}
    return MDP(transitions, **timing, terminal=old.terminal, states=old.states, actions=old.actions)


def _changed_features(
    old: Features, was_offered: Bools | None, mdp: MDP, old_states: Ints, given: Any
) -> Features:
    """Return the fitted features on the new MDP's pairs, with those that are `given` replaced."""
    if given is None and old.pairs.same_as(mdp.pairs) and was_offered is mdp.offered:
        return old.within(mdp.horizon)
    pairs, parts = mdp.pairs, list[Callable[[int], Any]]()
    n_steps = old.within(mdp.horizon).n_steps
    replaced: tuple[str, ...] = ()
    if given is not None:
        unnamed = not isinstance(given, Features) and not is_labelled(given)
        new = Features.of(given, pairs, old.names if unnamed else None)
        if unknown := [name for name in new.names if name not in old.names]:
            raise InputError(f"The fit has no weight for the feature {unknown[0]!r}.")
        replaced, n_steps = new.names, new.within(mdp.horizon).n_steps or n_steps
        parts.append(partial(new.of_pairs, np.arange(len(pairs))))
    if kept := [at for at, name in enumerate(old.names) if name not in replaced]:
        rows = old_states[pairs.states]
        if old.by_pair:
            actions = old.pairs.action_labels.find(mdp.actions.values)[pairs.actions]
            unknown_action = (actions < 0) & (pairs.actions >= 0)
            rows = np.where(unknown_action, -1, old.pairs.find(rows, np.maximum(actions, 0)))
        if (rows < 0).any():
            raise InputError(f"{pairs.describe(rows.argmin())} is new, so give all its features.")
        if was_offered is not None and {*old.by_step} & {*kept}:
            known = was_offered if old.by_pair else old.pairs.any_by_state(was_offered)
            opened = ~known[:, rows] & (True if mdp.offered is None else mdp.offered)
            if opened.any():
                step, pair = np.argwhere(opened)[0]
                raise InputError(
                    f"{pairs.describe(pair)} is new at step {step}, so give the features that "
                    "vary with the step."
                )
        parts.append(lambda step: old.of_rows(rows, step)[:, kept])
    position = {name: at for at, name in enumerate([*replaced, *(old.names[at] for at in kept)])}

    def matrix_at(step: int) -> Any:
        blocks = [part(step) for part in parts]
        if any(map(sparse.issparse, blocks)):
            matrix = sparse.hstack(list(map(sparse.csr_array, blocks)), "csr")
        else:
            matrix = np.hstack(blocks)
        return matrix[:, [position[name] for name in old.names]]

    return Features.of_steps(pairs, map(matrix_at, range(n_steps or 1)), old.names, True)
