"""Transitions and rewards from arrays: dense or sparse; whole, or for each action or step."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from scipy import sparse

from ulterior.core.arrays import as_floats, offsets_of, segment_of
from ulterior.core.errors import InputError
from ulterior.core.frames import is_frame
from ulterior.core.text import counted
from ulterior.core.types import Bools, Floats, Sparse
from ulterior.model.checking.alignment import by_label, has_keys, is_labelled
from ulterior.model.checking.assembly import Rows
from ulterior.model.checking.timing import check_length
from ulterior.model.labels import Labels
from ulterior.model.pairs import END, Pairs

_Axes = Mapping[str, Labels]


def rows_from_arrays(
    transitions: Any, states: Iterable[Any] | None, actions: Iterable[Any] | None
) -> Rows:
    """Return the rows of one step's transitions, in a matrix of their own, with no rewards."""
    if by_action := _is_by_action(transitions):
        keys = transitions if isinstance(transitions, Mapping) else None
        first = next(iter(transitions if keys is None else keys.values()))
        n_states, n_actions = (np.shape(first) or (0,))[0], len(transitions)
        actions = keys if actions is None else actions
    else:
        matrix = _as_matrix(transitions)
        n_states, n_actions = matrix.shape[1], matrix.shape[0] // matrix.shape[1]
    labels = Labels.of(states, n_states, "state"), Labels.of(actions, n_actions, "action")
    axes = dict(zip(("state", "action"), labels, strict=True))
    if by_action:
        matrix = _interleaved("transitions", transitions, axes)
    state = np.repeat(np.arange(n_states, dtype=np.int32), n_actions)
    action = np.tile(np.arange(n_actions, dtype=np.int32), n_states)
    return Rows(state, action, matrix, np.zeros(len(state)), *labels)


def rows_over_time(
    transitions: Any, rewards: Any, states: Any, actions: Any, horizon: int | None
) -> tuple[Rows | Iterator[Rows], tuple[str, ...]]:
    """Return the rows of the arrays that `MDP` takes, or each step's if they vary; and notes."""
    if varies := _lists_steps(transitions):
        check_length("transitions", len(transitions), horizon)
    opening = transitions[0] if varies else transitions
    first, by_action = rows_from_arrays(opening, states, actions), _is_by_action(opening)
    labels = first.state_labels, first.action_labels
    n_states, n_actions = map(len, labels)
    rewards_vary, notes = _lists_steps(rewards), []
    if not rewards_vary and _is_dense(rewards):
        shape = (rewards := as_floats("rewards", rewards)).shape
        of_moves = [(n_states, n_actions, n_states)] + [(n_actions, n_states, n_states)] * by_action
        could_vary = shape[1:] in ((n_states, n_actions), (n_states, 1))
        rewards_vary = could_vary and shape not in of_moves
        if shape in of_moves and could_vary and shape[0] == horizon != 1:
            by_step = f"If the first axis is the step, add a last one: {(*shape, 1)}."
            if varies:
                raise InputError(
                    f"rewards has shape {shape}, which could be by step or by move. {by_step} If "
                    f"not, repeat them for each step: {(horizon, *shape)}."
                )
            notes = [f"The rewards, of shape {shape}, are read as those of moves. {by_step}"]
    if rewards_vary:
        check_length("rewards", len(rewards), horizon)
    elif not varies:
        return _earning(first, rewards, by_action), tuple(notes)

    def rows_at(step: int) -> Rows:
        try:
            rows = rows_from_arrays(transitions[step], *labels) if varies and step else first
            return _earning(rows, _squeezed(rewards[step]) if rewards_vary else rewards, by_action)
        except InputError as error:
            raise InputError(f"At step {step}: {error}") from None

    return map(rows_at, range(horizon or 0)), ()


def _lists_steps(values: Any) -> bool:
    """Return whether `values` lists, for each step, something that has an axis of next states."""
    if not isinstance(values, list | tuple | np.ndarray) or getattr(values, "ndim", 1) == 0:
        return False
    first: Any = values[0] if len(values) else None
    if sparse.issparse(first):  # A square one is that of an action.
        return len(first.shape) == 3 or first.shape[0] > first.shape[-1]
    depth = 0
    while isinstance(first, list | tuple) and first and not _is_by_action(first):
        first, depth = first[0], depth + 1
    return depth + getattr(first, "ndim", 0) == 3 or _is_by_action(first)


def _is_dense(values: Any) -> bool:
    return isinstance(values, np.ndarray | list | tuple) and not _is_by_action(values)


def _squeezed(rewards: Any) -> Any:
    """Return one step's rewards without any last axes of length 1, which say "whichever"."""
    if _is_dense(rewards):
        rewards = as_floats("rewards", rewards)
        while rewards.ndim > 1 and rewards.shape[-1] == 1:
            rewards = rewards[..., 0]
    return rewards


def _earning(rows: Rows, rewards: Any, by_action: bool) -> Rows:
    axes = {"state": rows.state_labels, "action": rows.action_labels}
    if _is_by_action(rewards):
        rewards = _interleaved("rewards", rewards, axes)
    elif by_action and _is_dense(rewards):
        rewards = _like_the_transitions(rewards, axes)
    return replace(rows, rewards=_expected_rewards(rewards, rows.matrix, axes))


def check_rewards(
    rewards: Any, pairs: Pairs, horizon: int | None, offered: Bools | None, *, by_pair: bool
) -> Floats:
    """Return new rewards, (pairs,) or (H, pairs), from those or from (S,), (S, A) or (H, S, A)."""
    by_pair = by_pair and not has_keys(rewards)
    given = as_floats("rewards", rewards) if by_pair else _dense_rewards(rewards, pairs.axes)
    grid = (pairs.n_states, pairs.n_actions)
    shapes: list[tuple[int, ...]] = [(len(pairs),)] if by_pair else [grid[:1], grid]
    if horizon:
        shapes += [(horizon, *shapes[-1])] + [(horizon, pairs.n_states, 1)] * (not by_pair)
    if given.shape not in shapes:
        raise InputError(f"rewards has shape {given.shape}; give {' or '.join(map(str, shapes))}.")
    if by_pair:
        values = given.copy()
    elif given.ndim == 1:
        values = given[pairs.states]
    else:
        given = np.broadcast_to(given, (*given.shape[:-1], pairs.n_actions))
        values, ends = given[..., pairs.states, pairs.actions], given[..., pairs.terminal, :]
        values[..., pairs.actions == END] = highest = np.fmax.reduce(ends, axis=-1)
        if (ends < highest[..., None]).any():
            raise InputError("A terminal state earns one reward: give all its actions the same.")
    if offered is not None and not np.isfinite(values).all():
        values[~(offered if values.ndim == 2 else offered.any(axis=0))] = 0
    if not (finite := np.isfinite(values)).all():
        step, pair = divmod(int(finite.argmin()), len(pairs))
        when = f" at step {step}" * (values.ndim == 2)
        raise InputError(
            f"The reward of {pairs.describe(pair)}{when} is {values.flat[finite.argmin()]}."
        )
    return np.ascontiguousarray(values)


def _is_by_action(values: Any) -> bool:
    """Return whether `values` lists sparse matrices, or maps each action to a matrix."""
    if isinstance(values, Mapping):
        return any(np.ndim(each) == 2 for each in values.values())
    is_list = isinstance(values, list | tuple) or (
        isinstance(values, np.ndarray) and values.dtype == object and values.ndim == 1
    )
    if is_list and any(map(is_frame, values)):
        raise InputError("A list of frames does not say whose each is. Give {action: frame}.")
    return is_list and any(map(sparse.issparse, values))


def _interleaved(name: str, matrices: Any, axes: _Axes) -> Sparse:
    """Return a matrix (S, S) for each action as one with row `s * A + a`."""
    states, actions = axes.values()
    if isinstance(matrices, Mapping):
        listed, numbered = list(matrices.values()), {key: at for at, key in enumerate(matrices)}
        matrices = [listed[at] for at in by_label(name, numbered, {"action": actions})]
    if len(matrices) != len(actions):
        raise InputError(
            f"{name} lists {len(matrices):,} matrices for {counted(len(actions), 'action')}."
        )
    parts = []
    for action, part in zip(actions, matrices, strict=True):
        place = f"{name} of action {action!r}"
        if not sparse.issparse(part):
            part = as_floats(place, by_label(place, part, {"state": states, "next state": states}))
        if part.shape != (len(states), len(states)) or not len(states):
            raise InputError(
                f"{place} has shape {part.shape}. Give one matrix for each action, with a row for "
                "each state and a column for each next state."
            )
        parts.append(sparse.csr_array(part, dtype=np.float64))
    rows = np.arange(len(actions) * len(states)).reshape(len(actions), -1).T.ravel()
    matrix = sparse.vstack(parts, "csr")[rows]
    matrix.eliminate_zeros()
    return matrix


def _like_the_transitions(rewards: Any, axes: _Axes) -> Any:
    """Return dense rewards of moves, which beside a list of matrices may have the action first."""
    n_states, n_actions = map(len, axes.values())
    if (rewards := as_floats("rewards", rewards)).shape != (n_actions, n_states, n_states):
        return rewards
    if n_states == n_actions > 1:
        raise InputError(
            "With as many states as actions, the first axis of rewards could be either. Give a "
            "sparse matrix for each action, or {action: matrix}."
        )
    return _interleaved("rewards", rewards, axes)


def _as_matrix(transitions: Any) -> Sparse:
    if is_frame(transitions):
        raise InputError("transitions is a table; read it with ulterior.read_mdp.")
    if not sparse.issparse(transitions):
        transitions = as_floats("transitions", transitions)
    shape = transitions.shape
    if len(shape) == 3 and shape[0] == shape[2] and 0 not in shape:
        transitions = transitions.reshape(-1, shape[2])
    elif not (sparse.issparse(transitions) and len(shape) == 2 and 0 not in shape) or (
        shape[0] % shape[1]
    ):
        raise InputError(
            f"transitions has shape {shape}. Give an array with the axes (state, action, "
            "next state), a sparse matrix of shape (S·A, S) with row s * A + a, or a list of "
            "sparse matrices (S, S), one for each action. If they vary, list one of these for "
            "each step."
        )
    if sparse.issparse(transitions):
        matrix = sparse.csr_array(transitions, dtype=np.float64, copy=True)
        matrix.eliminate_zeros()
        return matrix
    # Several times faster than SciPy's own conversion, which goes by way of coordinates.
    present = transitions != 0
    columns = np.broadcast_to(np.arange(shape[2], dtype=np.int32), present.shape)[present]
    offsets = offsets_of(present.sum(axis=1))
    return sparse.csr_array((transitions[present], columns, offsets), shape=present.shape)


def _dense_rewards(rewards: Any, axes: _Axes) -> Floats:
    """Return rewards as an array in the order of `axes`, with NaN for any that is not given."""
    if sparse.issparse(rewards):
        rewards = rewards.toarray()
    return as_floats("rewards", by_label("rewards", rewards, axes, fill=np.nan))


def _expected_rewards(rewards: Any, matrix: Sparse, axes: _Axes) -> Floats:
    n_states, n_actions = map(len, axes.values())
    of_moves = (n_states, n_actions, n_states)
    if rewards is None:
        return np.zeros(n_states * n_actions)
    if sparse.issparse(rewards) and rewards.shape in (matrix.shape, of_moves):
        return _mean_over_moves(sparse.csr_array(rewards.reshape(matrix.shape)), matrix)
    given = _dense_rewards(rewards, axes)
    if given.shape == (n_states,):
        return np.repeat(given, n_actions)
    if given.shape == (n_states, n_actions):
        # A labelled table need not list the pairs that are unavailable.
        unlisted = np.isnan(given.ravel()) & (np.diff(matrix.indptr) == 0) & is_labelled(rewards)
        return np.where(unlisted, -np.inf, given.ravel())
    if given.shape == of_moves:
        return _mean_over_moves(given.reshape(matrix.shape), matrix)
    raise InputError(
        f"rewards has shape {given.shape}, but there are {counted(n_states, 'state')} and "
        f"{counted(n_actions, 'action')}. Give shape (S, A), (S,) or (S, A, S); or a sparse "
        "matrix, or a list of them, laid out as the transitions are. If they vary with the step, "
        "give (H, S, A), (H, S, 1) or (H, S, A, S)."
    )


def _mean_over_moves(rewards: Floats | Sparse, matrix: Sparse) -> Floats:
    """Only the moves that can happen are looked up, so the others' rewards may be anything."""
    rows, total = segment_of(matrix.indptr), matrix.sum(axis=1)
    earned = matrix.data * rewards[rows, matrix.indices] if matrix.nnz else np.zeros(0)
    return np.asarray(np.bincount(rows, earned, len(total)) / np.where(total > 0, total, 1))
