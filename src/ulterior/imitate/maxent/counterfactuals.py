"""Counterfactuals in an MDP: the fitted world, that after a change, and the errors of both."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from typing import Any, cast

import numpy as np
from scipy import sparse

from ulterior.core.arrays import positions_in, segment_of, sums_by
from ulterior.core.checks import check_choice, check_count
from ulterior.core.errors import InputError
from ulterior.core.text import listing, name_key, suggestion
from ulterior.core.types import Bools, Floats, Ints
from ulterior.estimate.joint import JointLikelihood
from ulterior.estimate.linear_fit import LinearFit
from ulterior.estimate.outcomes import Counterfactual, Over
from ulterior.estimate.samples import UnansweredError
from ulterior.imitate.maxent.counted_moves import CountedMoves
from ulterior.imitate.maxent.logit_world import LogitWorld
from ulterior.imitate.maxent.objective import WeightObjective
from ulterior.imitate.maxent.steps import StepFit
from ulterior.imitate.maxent.worlds import Start, StepWorld, observed_states, start_of
from ulterior.model.changes import Changes, check_matches, parse_changes
from ulterior.model.checking.alignment import is_labelled
from ulterior.model.demonstrations import Demonstrations
from ulterior.model.expressions import Column, Expression, Rows, take
from ulterior.model.features import Features
from ulterior.model.labels import LabelColumn
from ulterior.model.mdp import MDP
from ulterior.plan.chains import can_finish
from ulterior.plan.occupancies import check_steps

_ERROR_MOVES = 40  # They give the transitions' own part of a standard error to about a tenth.
_MOVES_FOR_DESIGN_EFFECT = 8
_MOST_STEPS_UNASKED = 200


def counterfactual(
    fit: StepFit,
    rewards: Callable[[Features, Floats], Floats],
    weights: Floats,
    *,
    features: Any,
    transitions: Any,
    start: Any,
    change: Changes | None,
    close: Any,
    over: Over | None,
    steps: int | None,
) -> Counterfactual:
    """Return the fitted world, and that after a change; see `what_if` for the keywords.

    `rewards` gives each pair's, from any features and some `weights`.
    """
    old, fitted, shown = fit.mdp, fit.features, fit.demonstrations
    if fitted is None or shown is None:
        raise InputError("This file holds no features or demonstrations. Fit the reward again.")
    if changes := parse_changes(change or ()):
        if features is not None or transitions is not None:
            raise InputError("Columns cannot change beside new features or transitions.")
        features, transitions = _after_columns(fit, fitted, changes)
    if over == "observed" and (start is not None or steps is not None):
        raise InputError("The observed states leave no start or steps to choose.")
    begin = observed_states(old, shown) if over == "observed" else start_of(old, shown, start)
    new, order, new_begin = _changed_mdp(old, transitions, begin)
    features = _changed_features(fitted, old.offered, new, order.argsort(), features)
    if np.size(close):
        offered, new = new.offered, _without(new, np.ravel(close).tolist())
        features = _changed_features(features, offered, new, np.arange(new.n_states), None)
    endless = begin.never_ends(can_finish(old)) or new_begin.never_ends(can_finish(new))
    over, span = _checked_over(fit, begin, endless, over, steps)
    can_end = (old.can_end or new.can_end) and not (endless or old.is_one_shot)
    before = (LogitWorld if rewards is Features.rewards else StepWorld)(
        mdp=old,
        features=fitted,
        rewards=rewards,
        n_weights=len(weights),
        start=begin,
        order=np.arange(old.n_states),
        actions=old.actions.union(new.actions),
        over=over,
        span=span,
        counts_decisions=(over == "episode" and can_end)
        or (over == "step" and (can_end or bool(np.ptp(begin.steps)))),
        variables=_unchanged_variables(fit, changes) if over == "step" else {},
    )
    after = replace(
        before,
        mdp=new,
        features=features,
        start=new_begin,
        order=order,
        carried=_carried_over(old, new, order)
        if np.size(close) or transitions is not None
        else None,
    )
    places = {**fit.variables, "state": old.states.values}
    clock = _clock(fit, span) if span and over == "step" else {}
    return Counterfactual(
        before, after, over, weights, places, clock, newcomers=None, is_one_shot=old.is_one_shot
    )


def _checked_over(
    fit: StepFit, start: Start, endless: bool, over: Over | None, steps: int | None
) -> tuple[Over, range | None]:
    """Return what the totals are taken over, and the steps if those are limited."""
    mdp, shown, first = fit.mdp, fit.demonstrations, int(start.steps.min())
    over = over or ("long-run" if endless else "episode")
    check_choice("over", over, ("long-run", "episode", "step", "observed"))
    if over == "episode" and endless and steps is None:
        raise UnansweredError(
            "These episodes never end, so their totals are infinite. Ask for the long run, or for "
            "a number of steps."
        )
    if over == "step" and mdp.horizon is None and not mdp.pair_transitions.nnz:
        raise UnansweredError("A one-shot choice leads to no next state, so there is no next step.")
    if over == "long-run" and steps is not None:
        return over, range(check_count("steps", steps))
    if steps is None and over == "step":
        is_log = isinstance(shown, Demonstrations) and shown.ordered
        longest = int(np.diff(vars(shown)["offsets"]).max()) if is_log else _MOST_STEPS_UNASKED
        steps = mdp.horizon or min(longest, _MOST_STEPS_UNASKED)
    if steps is None:
        return over, None
    check_steps(mdp, steps)
    return over, range(first, min(first + steps, mdp.horizon or steps))


def _clock(fit: StepFit, span: range) -> dict[str, Ints]:
    """With a horizon, steps go by the log's own name and numbers: Age, from 16."""
    form = getattr(fit.step_format, "form", fit.step_format) if fit.mdp.horizon else None
    header = getattr(form, "columns", {}).get("step") or "step"
    return {header: np.array(span) + (getattr(form, "first_step", None) or 0)}


def _unchanged_variables(fit: StepFit, changes: Mapping[str, Expression]) -> dict[str, Floats]:
    """Return the numeric variables of the states, but those that the features see differently."""
    return {
        name: values
        for name, values in fit.variables.items()
        if values.dtype.kind in "iuf" and name_key(name) not in map(name_key, changes)
    }


def _after_columns(
    fit: StepFit, features: Features, changes: Mapping[str, Expression]
) -> tuple[Features, MDP | None]:
    """Return new features, and any new MDP. A name that is no model file's column is a feature."""
    check_matches(changes, "action", fit.mdp.actions)
    record: Any = fit.step_format
    columns = {*map(name_key, getattr(record, "changeable", ()))}
    if hasattr(record, "changed") and any(
        name_key(name) in columns or name not in features.names for name in changes
    ):
        mdp, features = record.changed(fit.mdp, changes)
        features = cast(Any, fit).extended(features)  # Only linear fits have model files.
        return features, None if mdp.pairs.same_as(fit.mdp.pairs) else mdp
    check_matches(changes, "state", fit.mdp.states)
    steps = (_evaluated(features.at(step), changes) for step in range(features.n_steps or 1))
    return Features.of_steps(features.pairs, steps, list(changes), True), None


def _evaluated(features: Features, changes: Mapping[str, Expression]) -> Floats:
    """Return each pair's new values of some features, from its old ones, its state and action."""
    pairs = features.pairs
    labelled = {
        "state": LabelColumn(pairs.states, pairs.state_labels),
        "action": LabelColumn(pairs.actions, pairs.action_labels),
    }

    def feature(name: str) -> Floats:
        if name not in (names := features.names):
            hint = suggestion(name, names)
            raise InputError(f"There is no feature {name!r}.{hint} They are {listing(names, 12)}.")
        return features.for_pairs(features.matrix[:, [names.index(name)]] @ np.ones(1))

    def column(name: str) -> Column:
        return labelled[name] if name in labelled and name not in features.names else feature(name)

    def values(name: str, expression: Expression) -> Floats:
        found = feature(name)
        # A terminal state has no action, and a rule that asks for one leaves it alone.
        at = np.flatnonzero((pairs.actions >= 0) | ("action" not in expression.names))
        rows = Rows(len(at), lambda of: take(column(of), at), lambda row: place(at[row]))
        found[at] = expression.numbers(rows)
        return found

    def place(pair: Any) -> str:
        return f"at {pairs.describe(pair)}"

    return np.column_stack([values(*change) for change in changes.items()])


def nudged_with_transitions(fit: LinearFit, step: float) -> Iterator[Floats]:
    """Yield the weights and probabilities, moved by `step` along each axis of their covariance.

    Along the weights' own axes the transitions follow. The other axes move the transitions alone.
    """
    objective: Any = fit.maximand(conditioning := fit.conditioning())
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


def _changed_mdp(old: MDP, transitions: Any, start: Start) -> tuple[MDP, Ints, Start]:
    """Return the new MDP, where each fitted state stands in it, and the start there."""
    new = old
    if isinstance(transitions, MDP):  # Whatever it was made from, it is taken as it is.
        new = MDP.from_saved_fields(transitions.saved_fields() | {"factors": None})
    elif transitions is not None:
        labels: dict[str, Any] = {"states": old.states, "actions": old.actions}
        new = MDP(
            transitions, discount=old.discount, horizon=old.horizon, terminal=old.terminal, **labels
        )
    order = np.arange(old.n_states) if new is old else new.states.find(old.states.values)
    if new.n_states != old.n_states or (order < 0).any():
        raise InputError("The new transitions must have the same states as the fitted ones.")
    start = start._replace(states=order[start.states])
    if (at_first := start.chances * (start.steps == 0)).any():
        # This also checks that each such state offers something.
        new = new.replace(start=sums_by(start.states, at_first, new.n_states) / at_first.sum())
    if new.final_values is None and old.final_values is not None:
        new = new.replace(final_values=old.final_values[order.argsort()])
    return new, order, start


def _without(mdp: MDP, closed: list[Any]) -> MDP:
    """Return the MDP in which these actions are on offer nowhere."""
    pairs = mdp.pairs
    is_kept = ~np.isin(pairs.actions, [mdp.actions.index(each, "action") for each in closed])
    offered = np.atleast_2d(np.ones(len(pairs), np.bool_) if mdp.offered is None else mdp.offered)
    for row in offered:
        if (bare := pairs.any_by_state(row) & ~pairs.any_by_state(row & is_kept)).any():
            raise InputError(
                f"Without {listing(closed)}, state {mdp.states[bare.argmax()]!r} offers nothing. "
                "Close fewer actions."
            )
    kept = np.flatnonzero(is_kept)
    rows = np.add.outer(np.arange(len(mdp.by_layer)) * len(pairs), kept).ravel()
    return MDP.of_pairs(
        replace(pairs, offsets=np.searchsorted(kept, pairs.offsets), actions=pairs.actions[kept]),
        mdp.pair_transitions[rows],
        mdp.discount,
        mdp.horizon,
        offered=None if mdp.offered is None else mdp.offered[:, kept],
        **{name: getattr(mdp, name) for name in ("start", "final_values", "layers", "built_from")},
    )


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
