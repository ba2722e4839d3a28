"""Estimates transitions by counting what followed each (state, action) in a log."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse

from ulterior.core.arrays import as_floats, renumber
from ulterior.core.errors import InputError
from ulterior.core.text import counted
from ulterior.core.types import Bools, Floats, Ints, Sparse
from ulterior.model.checking.assembly import Rows, terminal_mask
from ulterior.model.checking.matrices import rows_from_arrays
from ulterior.model.checking.stopping import check_ends_countable, check_stops, outcomes
from ulterior.model.demonstrations import ENDED, UNKNOWN, Demonstrations
from ulterior.model.labels import Labels
from ulterior.model.mdp import MDP

REMEDIES_FOR_UNSEEN = (
    "Where those were on offer, give where they lead in a table of transitions for them alone "
    "(--partial-transitions, or partial= in Python), or merge rare states. Where they were not, "
    "list them in a table of state, action (--unavailable, or unavailable= in Python)."
)

_ROWS_AT_A_TIME = 1 << 21


def count_mdp(
    log: Demonstrations,
    *,
    rewards: ArrayLike | None = None,
    partial: Any = None,
    unavailable: Iterable[tuple[Any, Any]] = (),
    unseen_unavailable: bool = False,
    discount: float | None = None,
    horizon: int | None = None,
    final_values: Any = None,
    start: Any = None,
    terminal: Any = None,
    states: Iterable[Any] | None = None,
    actions: Iterable[Any] | None = None,
) -> MDP:
    """Return the MDP whose transitions are the shares seen in `log`, with its `counts`.

    P̂(s' | s, a) = N(s, a, s') / N(s, a), over the steps whose next state is known. No dynamics are
    invented: a pair with no such step is an error, unless given, unavailable or terminal.

    Args:
        rewards: The reward on each row of the log. A pair earns their mean.
        partial: Transitions that are known, laid out as for `MDP`, with zeros in the other rows.
            They take the place of the counts.
        unavailable: The (state, action) pairs that are not on offer.
        unseen_unavailable: Take every pair that the log never takes to be unavailable. A fit
            refuses this where absences by chance could move its weights.
        states, actions: Labels for the log's indices. Other arguments are those of `MDP`.

    Example:
        >>> log = Demonstrations(states=[[0, 0, 1, 0, 0]], actions=[[0, 0, 0, 0]])
        >>> count_mdp(log, discount=0.9).pair_transitions.toarray().round(2)
        array([[0.67, 0.33],
               [1.  , 0.  ]])
    """
    if partial is not None and not isinstance(partial, Rows):
        partial = _filled(rows_from_arrays(partial, states, actions))
    labels = _labels(log, partial, states, actions)
    is_terminal = terminal_mask(terminal, labels[0])
    _check_indices(log, labels, is_terminal)
    check_ends_countable(log, is_terminal)
    rows, counts = _counted_rows(log, rewards, labels, is_terminal, horizon)
    if partial is not None:
        rows, counts = _overlaid(rows, counts, partial)
    given = np.zeros(0, np.int64) if partial is None else _keys(partial)
    known = (counts > 0) | np.isin(_keys(rows), given)
    unseen = _unseen(rows, _declared(unavailable, rows, is_terminal), is_terminal)
    if gaps := _gaps(rows, known, is_terminal, None if unseen_unavailable else unseen):
        raise InputError(f"Cannot count the transitions. {' '.join(gaps)}")
    mdp = MDP.from_rows(rows, discount=discount, horizon=horizon, start=start, terminal=is_terminal)
    pair_counts, found = np.zeros(len(mdp.pairs)), mdp.pairs.find(rows.states, rows.actions)
    pair_counts[found[found >= 0]] = counts[found >= 0]
    vars(mdp).update(counts=pair_counts, n_unseen=int(unseen.by_state.sum()))
    check_stops(log, mdp := mdp.replace(final_values=final_values))
    return mdp


def recount(mdp: MDP, log: Demonstrations) -> MDP:
    """Return a counted MDP with its rows counted afresh from `log`, where that has their pairs."""
    mdp = mdp.as_counted()
    if mdp.factors is not None:
        return mdp.with_factors(mdp.factors.recounted(log.counted_weights(slice(None))))
    if mdp.counts is None:
        return mdp
    rows, counts = _counted_rows(log, None, (mdp.states, mdp.actions), mdp.terminal, mdp.horizon)
    pairs = mdp.pairs.find(rows.states, rows.actions)
    fresh = np.flatnonzero((pairs >= 0) & (counts > 0) & (mdp.counts[pairs] > 0))
    source = np.arange(len(mdp.pairs))
    source[pairs[fresh]] = len(source) + fresh
    matrix = sparse.vstack([mdp.pair_transitions, rows.matrix], "csr")[source]
    changes = {"pair_transitions": matrix, "counts": np.append(mdp.counts, counts)[source]}
    return MDP.from_saved_fields(mdp.saved_fields() | changes)


def _keys(rows: Rows) -> Ints:
    return rows.states.astype(np.int64) * len(rows.action_labels) + rows.actions


def _filled(rows: Rows) -> Rows:
    kept = np.diff(rows.matrix.indptr) > 0
    parts = rows.states[kept], rows.actions[kept], rows.matrix[kept], rows.rewards[kept]
    return Rows(*parts, rows.state_labels, rows.action_labels, source="partial")


def _labels(
    log: Demonstrations, partial: Rows | None, states: Any, actions: Any
) -> tuple[Labels, Labels]:
    if partial is not None:
        return partial.state_labels, partial.action_labels

    def labels(given: Any, largest: int, what: str) -> Labels:
        if isinstance(given, Labels):
            return given
        names = None if given is None else list(given)
        return Labels.of(names, largest + 1 if names is None else len(names), what)

    last_state = int(max(log.states.max(), log.next_states.max()))
    return labels(states, last_state, "state"), labels(actions, int(log.actions.max()), "action")


def _check_indices(log: Demonstrations, labels: tuple[Labels, Labels], terminal: Bools) -> None:
    n_states, n_actions = map(len, labels)
    wrong = (log.states < 0) | (np.maximum(log.states, log.next_states) >= n_states)
    if not wrong.any():
        wrong = ((log.actions < 0) | (log.actions >= n_actions)) & ~terminal[log.states]
    if wrong.any():
        raise InputError(
            f"{log.describe(wrong.argmax())}: an index is out of range for "
            f"{counted(n_states, 'state')} and {counted(n_actions, 'action')}."
        )


def _counted_rows(
    log: Demonstrations,
    rewards: Any,
    labels: tuple[Labels, Labels],
    terminal: Bools,
    horizon: int | None,
) -> tuple[Rows, Floats]:
    """Return a row for each pair that the log takes, and the steps behind it, which may be none."""
    n_states, n_actions = map(len, labels)
    deciding = ~terminal[log.states] if terminal.any() else slice(None)
    keys = log.states[deciding] * np.int64(n_actions) + log.actions[deciding]
    keys, row_of = renumber(keys, n_states * n_actions)
    ahead = outcomes(log, horizon, terminal)[deciding]
    weights = (ahead != UNKNOWN) * log.counted_weights(deciding)
    counts = np.bincount(row_of, weights).astype(np.float64)
    shares = 1 / np.where(counts > 0, counts, 1)
    means = np.zeros(len(keys))
    if rewards is not None:
        earned = as_floats("rewards", rewards)
        if earned.shape != log.states.shape or not np.isfinite(earned).all():
            raise InputError(f"rewards must be {log.n_steps:,} finite numbers, one for each step.")
        means = np.bincount(row_of, weights * earned[deciding]) * shares
    matrix = _tallied(row_of, ahead, weights, (len(keys), n_states))
    matrix.data *= np.repeat(shares, np.diff(matrix.indptr))
    ended = ahead == ENDED
    ending = np.bincount(row_of, weights * ended) * shares if ended.any() else None
    states, actions = np.divmod(keys, n_actions)
    return Rows(states, actions, matrix, means, *labels, ending, "the log"), counts


def _tallied(rows: Ints, columns: Ints, weights: Floats, shape: tuple[int, int]) -> Sparse:
    matrix = sparse.csr_array(shape)
    for first in range(0, len(rows), _ROWS_AT_A_TIME):
        block = slice(first, first + _ROWS_AT_A_TIME)
        moved = columns[block] >= 0
        places = rows[block][moved], columns[block][moved]
        matrix += sparse.csr_array((weights[block][moved], places), shape=shape)
    return matrix


def _overlaid(rows: Rows, counts: Floats, partial: Rows) -> tuple[Rows, Floats]:
    """Return `partial`'s rows and, for the other pairs, the counted ones."""
    keys, chosen = np.unique(np.append(_keys(partial), _keys(rows)), return_index=True)
    ending = None
    if rows.ending is not None:
        ending = np.append(np.zeros(len(partial.states)), rows.ending)[chosen]
    merged = Rows(
        *np.divmod(keys, len(rows.action_labels)),
        sparse.vstack([partial.matrix, rows.matrix], "csr")[chosen],
        np.append(partial.rewards, rows.rewards)[chosen],
        rows.state_labels,
        rows.action_labels,
        ending,
        partial.source,
    )
    return merged, np.append(np.zeros(len(partial.states)), counts)[chosen]


def _declared(unavailable: Iterable[tuple[Any, Any]], rows: Rows, terminal: Bools) -> Ints:
    """Return the keys of the pairs that are declared unavailable, where the log could have them."""
    if not len(listed := list(unavailable)):
        return np.zeros(0, np.int64)
    if any(isinstance(pair, str) or np.shape(pair) != (2,) for pair in listed):
        raise InputError("unavailable must be a list of (state, action) pairs.")
    named_states, named_actions = zip(*listed, strict=True)
    states, actions = rows.state_labels.find(named_states), rows.action_labels.find(named_actions)
    inside = (states >= 0) & (actions >= 0) & ~terminal[states]
    keys = np.unique(states[inside] * np.int64(len(rows.action_labels)) + actions[inside])
    if (clash := np.isin(_keys(rows), keys)).any():
        raise InputError(
            f"{rows.describe(clash.argmax())} is declared unavailable, but the log takes it or "
            "the partial transitions give it."
        )
    return keys


class _Unseen(NamedTuple):
    """How many pairs of each state are neither taken, given nor declared; and one of them."""

    by_state: Ints
    example: str


def _unseen(rows: Rows, declared: Ints, terminal: Bools) -> _Unseen:
    n_actions = len(rows.action_labels)
    states, actions = np.divmod(np.append(_keys(rows), declared), n_actions)
    by_state = (n_actions - np.bincount(states, minlength=len(terminal))) * ~terminal
    state = (by_state > 0).argmax()
    action = np.isin(np.arange(n_actions), actions[states == state]).argmin()
    named = f"state {rows.state_labels[state]!r}, action {rows.action_labels[action]!r}"
    return _Unseen(by_state, named)


def _gaps(rows: Rows, known: Bools, terminal: Bools, unseen: _Unseen | None) -> list[str]:
    """Return, in words, each kind of thing that the log leaves unknown, and the remedies."""
    gaps, n_states = [], len(terminal)
    stuck = (np.bincount(rows.states[known], minlength=n_states) == 0) & ~terminal
    if unseen is not None and unseen.by_state.any():
        gaps.append(
            f"The log never takes {counted(unseen.by_state.sum(), 'pair')}, in "
            f"{np.count_nonzero(unseen.by_state):,} of {counted(n_states, 'state')} (such as "
            f"{unseen.example}). {REMEDIES_FOR_UNSEEN}"
        )
    unfollowed = []
    if stuck.any():
        unfollowed.append(
            f"{counted(int(stuck.sum()), 'state')} (such as {rows.state_labels[stuck.argmax()]!r})"
        )
    if (last := ~known & ~stuck[rows.states] & ~terminal[rows.states]).any():
        unfollowed.append(
            f"{counted(int(last.sum()), 'pair')} (such as {rows.describe(last.argmax())})"
        )
    if unfollowed:
        gaps.append(
            f"In the log, nothing ever follows {' or '.join(unfollowed)}, seen only last or before "
            "a gap. If episodes end on reaching a state, declare it terminal (--terminal). If they "
            "end with their last choice, say --episodes ended. If they go on, give where they lead "
            "(--partial-transitions). In Python, these are terminal=, episodes= and partial=."
        )
    return gaps
