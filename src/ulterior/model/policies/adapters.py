"""The one way in for whatever a user gives as a policy or an expert.

A policy may state its probabilities, may only `act`, may be a plain function, a Stable-Baselines3
model, or data. Rollouts and DAgger ask it for `actions_of` some observations, off-policy estimates
for its `probabilities_of` each arm, and exact planning for the whole of it, `as_tabular`. Actions
are matched by label wherever they have one.
"""

import functools
import inspect
import itertools
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ulterior.core.arrays import as_floats
from ulterior.core.errors import InputError
from ulterior.core.frames import headers_of, is_frame, is_pandas
from ulterior.core.resources import require_memory
from ulterior.core.text import listing
from ulterior.core.types import Floats, Ints
from ulterior.model.checking.alignment import by_header, by_label, is_labelled
from ulterior.model.checking.assembly import SUM_TOLERANCE
from ulterior.model.labels import Labels, label_array
from ulterior.model.pairs import END, Pairs
from ulterior.model.policies.baselines import BaselinesModel, Predicts
from ulterior.model.policies.masks import Masks
from ulterior.model.policies.parametric import BatchedPolicy
from ulterior.model.policies.tabular import (
    DeterministicPolicy,
    Policy,
    StochasticPolicy,
    TabularPolicy,
)

PolicyLike: TypeAlias = Policy | Predicts | Callable[[Any], Any]
"""A policy, a Stable-Baselines3 model, or a plain function from an observation to an action."""


def actions_of(
    policy: PolicyLike,
    observations: NDArray[Any],
    rngs: Iterator[np.random.Generator | None],
    times: Iterable[int] | None = None,
    *,
    greedy: bool = False,
    batched: bool = False,
    masks: Masks | None = None,
) -> Iterator[Any]:
    """Yield an action for each observation, as it comes, so that none is lost if a later one fails.

    Args:
        rngs, times: Each observation's generator, and its time within its episode.
        batched: A plain function takes all the observations at once.
        masks: What each observation allows. Our own policies keep to them, and MaskablePPO.
    """
    each = observations.tolist() if observations.ndim == 1 else observations.copy()
    if isinstance(policy, BatchedPolicy):
        rng = None if greedy else np.random.default_rng(next(rngs))
        allowed = policy.allowed(masks)
        yield from policy.distribution.to_actions(policy.draw(observations, rng, allowed))
    elif callable(act := getattr(policy, "act", None)):
        times = times if _takes_step(act) else None
        whens: Iterable[dict[str, Any]]
        whens = itertools.repeat({}) if times is None else ({"step": time} for time in times)
        if masks and isinstance(policy, TabularPolicy):
            rows = masks.over(policy.pairs.action_labels.values)
            whens = ({**when, "mask": row} for when, row in zip(whens, rows, strict=False))
        for seen, when, rng in zip(each, whens, rngs, strict=False):
            yield act(seen, **when, greedy=greedy, seed=rng)
    elif model := BaselinesModel.of(policy):
        actions = model.actions(observations, next(rngs), greedy, masks)
        yield from actions.tolist() if actions.ndim == 1 else actions
    elif not callable(policy):
        remedy = " Use its .policy." if hasattr(policy, "policy") else ""
        raise InputError(f"A {type(policy).__name__} is not a policy, nor a function.{remedy}")
    elif batched:
        actions = policy(observations.copy())
        if (shape := np.shape(actions))[:1] != (len(each),):
            raise InputError(f"For {len(each):,} observations, the function gave shape {shape}.")
        yield from actions
    else:
        for seen in each:
            if (action := policy(seen)) is None:
                raise InputError(f"For the observation {seen}, the function returned no action.")
            yield action


def _takes_step(act: Callable[..., Any]) -> bool:
    """Only a policy that depends on time need take `step`."""
    try:
        return _names_step(getattr(act, "__func__", act))
    except (TypeError, ValueError):  # It cannot be hashed, or is compiled and has no signature.
        return True


@functools.lru_cache(16)  # Reading a signature takes longer than a step of most environments.
def _names_step(function: Callable[..., Any]) -> bool:
    parameters = inspect.signature(function).parameters
    return "step" in parameters or any(p.kind is p.VAR_KEYWORD for p in parameters.values())


def _stated(policy: Any, observations: NDArray[Any], what: str, labels: Labels) -> Floats:
    """Return the policy's own `action_probabilities`, with a column for each of `labels`."""
    name, rows = "The policy's probabilities", policy.action_probabilities(observations)
    table = as_floats(name, by_header(name, rows, what, labels))
    if isinstance(policy, BatchedPolicy):
        return _aligned(table, list(policy.action_labels()), labels)
    own = getattr(policy, "arms", None)
    return table if own is None or is_frame(rows) else _aligned(table, list(own), labels)


def _check_totals(totals: Floats, table: Floats, place: Callable[[int], str]) -> None:
    """Raise unless each row of `table` totals 1. A total is NaN if any of its terms is negative."""
    if len(bad := np.argwhere(~(np.abs(totals - 1) <= SUM_TOLERANCE))):
        raise InputError(
            f"The policy's probabilities in {place(bad[0, -1])} are "
            f"{listing(table[tuple(bad[0])], 10)}; they must be 0 or more and sum to 1."
        )


def probabilities_of(policy: Any, contexts: Floats, arms: Labels) -> Floats:
    """Return π(a|x), of shape (contexts, arms); see `bandits.evaluate` for what `policy` may be."""
    shape = len(contexts), len(arms)
    if isinstance(policy, str) and policy == "uniform":
        return np.broadcast_to(1 / len(arms), shape)
    if isinstance(policy, Mapping):
        table = _aligned(as_floats("policy", list(policy.values())), list(policy), arms)
    elif is_pandas(policy) and not is_frame(policy):
        table = as_floats("policy", by_label("policy", policy, {"arm": arms}, fill=0))
    else:
        table = _for_each_context(policy, contexts, arms)
    if table.shape not in (shape, shape[1:]):
        raise InputError(
            f"policy has shape {table.shape}; give probabilities of shape {shape} or {shape[1:]}."
        )
    rows = np.atleast_2d(table)
    totals = np.where((rows >= 0).all(axis=1), rows.sum(axis=1), np.nan)
    _check_totals(totals, rows, "row {}".format)
    return np.broadcast_to(rows if (totals == 1).all() else rows / totals[:, None], shape)


def _for_each_context(policy: Any, contexts: Floats, arms: Labels) -> Floats:
    require_table(len(contexts), len(arms))
    if hasattr(policy, "action_probabilities"):
        return _stated(policy, contexts, "arm", arms)
    if model := BaselinesModel.of(policy):
        table = model.probabilities(contexts)
        return _aligned(table, list(range(table.shape[1])), arms)
    if isinstance(policy, Policy) or callable(policy):
        # One draw for each context keeps the estimates unbiased, from a stream unlike the logger's.
        rng = np.random.default_rng([zlib.crc32(contexts.tobytes()), len(contexts), len(arms)])
        indices = arms.find(taken := list(actions_of(policy, contexts, itertools.repeat(rng))))
        if indices.min(initial=0) < 0:
            raise _unknown_arm(taken[indices.argmin()], arms)
        return one_hot(indices, len(arms))
    if isinstance(policy, str) or hasattr(policy, "decide"):
        raise InputError(
            f'policy is {policy!r}. Give "uniform", {{arm: probability}}, probabilities, '
            "a function from context to arm, or a policy from learn_policy."
        )
    return as_floats("policy", by_header("policy", policy, "arm", arms))


def one_hot(choices: Ints, n_arms: int) -> Floats:
    """Return the probabilities of a policy that takes the arm with this index in each context."""
    require_table(len(choices), n_arms)
    return np.asarray(choices[:, None] == np.arange(n_arms), np.float64)


def require_table(n_rows: int, n_arms: int) -> None:
    """Refuse a table of probabilities that would not fit in memory, with its working copies."""
    job = f"A policy's probabilities for {n_rows:,} rows and {n_arms:,} arms"
    require_memory(24.0 * n_rows * n_arms, job, "Use fewer rows.")


def _aligned(table: Floats, labels: list[Any], arms: Labels) -> Floats:
    """Return `table`, whose last axis runs over `labels`, with that axis running over `arms`."""
    indices = arms.find(labels)
    if np.array_equal(indices, np.arange(len(arms))):
        return table
    aligned = np.zeros((*table.shape[:-1], len(arms)))
    for column, index in enumerate(indices):
        if index >= 0:
            aligned[..., index] += table[..., column]
        elif table[..., column].any():
            raise _unknown_arm(labels[column], arms)
    return aligned


def _unknown_arm(label: Any, arms: Labels) -> InputError:
    return InputError(
        f"The policy takes the arm {label!r}, which is not among the log's arms "
        f"({listing(map(repr, arms))}).{arms.suggest(label)} If the label is right, list it in "
        "arms= (--arms) to get bounds on the policy's value."
    )


def as_tabular(policy: Any, pairs: Pairs, horizon: int | None) -> TabularPolicy:
    """Return any policy as a table over `pairs`, checked for use with `horizon`.

    Accepts a `TabularPolicy`; probabilities (S, A) or (H, S, A); action indices (S,); a function
    or mapping from state label to action label; probabilities in a frame, by label; a policy
    with `action_probabilities(observations)`; or a Stable-Baselines3 model.
    """
    tabular = _tabulated(policy, pairs)
    if tabular.horizon is not None and tabular.horizon != horizon:
        raise InputError(
            f"The policy covers {tabular.horizon} steps, but the MDP's horizon is {horizon}."
        )
    return tabular


def _tabulated(policy: Any, pairs: Pairs) -> TabularPolicy:
    states, actions = pairs.state_labels.values, pairs.action_labels
    if isinstance(policy, TabularPolicy):
        if policy.pairs.same_as(pairs):
            return policy
        return _from_probabilities(_relabelled(policy, pairs), pairs)
    if isinstance(policy, BatchedPolicy):
        return policy.over_pairs(pairs)
    if is_labelled(policy):
        return _from_labelled(policy, pairs)
    if hasattr(policy, "action_probabilities"):
        return _from_probabilities(_stated(policy, states, "action", actions), pairs)
    if model := BaselinesModel.of(policy):
        return _from_model(model, pairs)
    if callable(policy):  # Not its `act`, if it has one too: that may draw at random.
        taken = actions_of(policy.__call__, states[~pairs.terminal], itertools.repeat(None))
        return _from_decisions([actions.index(action, "action") for action in taken], pairs)
    if isinstance(policy, Policy):
        raise InputError(
            "An exact answer needs the policy's probabilities: give it a method "
            "action_probabilities(observations), or pass a function if it is deterministic."
        )
    table = as_floats("policy", policy)
    if table.shape == (pairs.n_states,) and not (table % 1).any():
        return _from_actions(table.astype(np.int64), pairs)
    return _from_probabilities(table, pairs)


def _from_model(model: BaselinesModel, pairs: Pairs) -> StochasticPolicy:
    """Return the policy of a model that observes the states' labels, and names actions' labels."""
    deciding, actions = ~pairs.terminal, pairs.action_labels
    table = model.probabilities(pairs.state_labels.values[deciding])
    grid = np.zeros((pairs.n_states, pairs.n_actions))
    if model.takes_masks:
        columns = actions.find(np.arange(table.shape[1]))
        available = pairs.to_grid(np.ones(len(pairs)), 0.0)[deciding][:, columns] * (columns >= 0)
        table = model.probabilities(pairs.state_labels.values[deciding], available > 0)
    grid[deciding] = _aligned(table, list(range(table.shape[1])), actions)
    return _from_probabilities(grid, pairs)


def _from_labelled(policy: Any, pairs: Pairs) -> TabularPolicy:
    """Return the policy of a frame or mapping: an action for each state, or probabilities."""
    lists_actions = is_frame(policy) and {*headers_of(policy)} - {"state"} == {"action"}
    axes = {"state": pairs.state_labels} if lists_actions else pairs.axes
    table = by_label("policy", policy, axes, fill=np.array(None))
    if table.ndim > 1:  # What is left out is never done; the sums are checked.
        return _from_probabilities(np.nan_to_num(as_floats("policy", table)), pairs)
    deciding = np.flatnonzero(~pairs.terminal)
    taken = label_array(table[deciding].tolist())
    found = pairs.action_labels.find(taken)
    if (indices := Labels(pairs.n_actions).find(taken)).min(initial=0) >= 0:
        if found.min(initial=0) >= 0 and (found != indices).any():
            raise InputError(
                "The policy's numbers could be the actions' labels or their indices. Give a "
                "function from state to label, or a plain array of indices."
            )
        found = indices
    if len(unknown := np.flatnonzero(found < 0)):
        state, action = pairs.state_labels[deciding[unknown[0]]], table[deciding[unknown[0]]]
        fault = "no action" if action is None else f"the unknown action {str(action)!r}"
        raise InputError(f"The policy has {fault} in state {state!r}.")
    return _from_decisions(found, pairs)


def _from_decisions(taken: Ints | list[int], pairs: Pairs) -> DeterministicPolicy:
    """Return the policy that takes these action indices in the states that are not terminal."""
    actions = np.full(pairs.n_states, END)
    actions[~pairs.terminal] = taken
    return _from_actions(actions, pairs)


def _relabelled(policy: TabularPolicy, pairs: Pairs) -> Floats:
    """Return the probabilities of a policy made for another MDP, matched up by label."""
    states = policy.pairs.state_labels.find(pairs.state_labels.values)
    actions = policy.pairs.action_labels.find(pairs.action_labels.values)
    if states.min() < 0:
        raise InputError(
            f"The policy does not cover state {pairs.state_labels[states.argmin()]!r}."
        )
    return policy.probabilities()[..., states, :][..., actions] * (actions >= 0)


def _from_actions(actions: Ints, pairs: Pairs) -> DeterministicPolicy:
    known = np.where((actions >= 0) & (actions < pairs.n_actions), actions, END)
    chosen = pairs.find(np.arange(pairs.n_states), known)
    if chosen[state := chosen.argmin()] < 0:
        raise InputError(
            f"The policy takes action index {actions[state]} in state "
            f"{pairs.state_labels[state]!r}, where it is unavailable."
        )
    return DeterministicPolicy(pairs, chosen)


def _from_probabilities(grid: Floats, pairs: Pairs) -> StochasticPolicy:
    expected = (pairs.n_states, pairs.n_actions)
    if grid.ndim not in (2, 3) or grid.shape[-2:] != expected:
        raise InputError(
            f"policy has shape {grid.shape}. Give probabilities of shape {expected}, with a "
            "leading axis for time if they depend on it, or one action index for each state."
        )
    table = pairs.from_grid(grid)
    table[..., pairs.actions == END] = 1
    totals = pairs.sum_by_state(np.where(table >= 0, table, np.nan))
    _check_totals(totals, grid, lambda state: f"state {pairs.state_labels[state]!r}")
    return StochasticPolicy(pairs, table / totals[..., pairs.states])
