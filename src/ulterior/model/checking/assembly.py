"""Checks the parts of an MDP, from any source, and puts them in the form that kernels read."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse

from ulterior.core.arrays import as_floats, frozen, offsets_of, renumber
from ulterior.core.checks import check_count, check_share
from ulterior.core.errors import InputError
from ulterior.core.frames import is_pandas, plain_array
from ulterior.core.text import counted
from ulterior.core.types import Bools, Floats, Ints, Sparse
from ulterior.model.checking.alignment import by_label
from ulterior.model.labels import Labels
from ulterior.model.pairs import END, Pairs

SUM_TOLERANCE = 0.005 + 1e-12
"""How far from 1 probabilities may sum, as when thirds are typed as 0.333."""

_WORTH_SAYING = 1e-6  # Less than this is the rounding of single precision.
_EXACT = 3e-16
_ROWS_AT_A_TIME = 1 << 16
_MOST_TRANSITIONS = 2**31 - 1


@dataclass(frozen=True)
class Rows:
    """Transitions not yet checked: one row for each pair, in order of state and then action.

    Attributes:
        matrix: CSR probabilities (rows, S), which `assemble` may change in place.
        ending: Each row's probability of ending the episode at once, if any has one.
        source: What to call the input in a message.
        first_arrival: Says where in the input a state is first a next state, for a message.
        first_step: What the input calls time 0, for a message.
    """

    states: Ints
    actions: Ints
    matrix: Sparse
    rewards: Floats
    state_labels: Labels
    action_labels: Labels
    ending: Floats | None = None
    source: str = "transitions"
    first_arrival: Callable[[object], str | None] = lambda _: None
    first_step: int = 0

    def describe(self, row: int | np.integer[Any]) -> str:
        state, action = self.state_labels[self.states[row]], self.action_labels[self.actions[row]]
        return f"state {state!r}, action {action!r}"


def rows_from_entries(
    states: Ints,
    actions: Ints,
    next_states: Ints,
    probabilities: Floats,
    rewards: Floats | None,
    labels: tuple[Labels, Labels],
) -> Rows:
    """Gather single transitions, in any order, given as indices into the (state, action) labels.

    Repeats add up, and rewards are weighted by their probabilities. A next state of `END` ends
    the episode.
    """
    n_states, n_actions = map(len, labels)
    keys, row = renumber(states.astype(np.int64) * n_actions + actions, n_states * n_actions)
    ends = next_states == END
    matrix = sparse.csr_array(
        (np.where(ends, 0.0, probabilities), (row, np.maximum(next_states, 0))),
        shape=(len(keys), n_states),
    )
    expected = np.zeros(len(keys))
    if rewards is not None:
        total = np.bincount(row, probabilities)
        earned = np.bincount(row, probabilities * np.where(probabilities > 0, rewards, 0))
        np.divide(earned, total, out=expected, where=total > 0)
    ending = np.bincount(row, probabilities * ends).astype(np.float64) if ends.any() else None
    return Rows(keys // n_actions, keys % n_actions, matrix, expected, *labels, ending)


def assemble(rows: Rows, terminal: Any) -> tuple[Pairs, Sparse, Floats, tuple[str, ...]]:
    """Return the checked pairs, their transitions and rewards, and notes on what was adjusted."""
    is_terminal = terminal_mask(terminal, rows.state_labels)
    check_finite_rewards(rows)
    matrix = rows.matrix
    matrix.sum_duplicates()
    matrix.eliminate_zeros()
    offered = np.diff(matrix.indptr) > 0
    if rows.ending is not None:
        offered |= rows.ending > 0
    kept = offered & (rows.rewards > -np.inf) & ~is_terminal[rows.states]
    notes = _normalise(rows, kept)
    states, actions, rewards = rows.states, rows.actions, rows.rewards
    if not kept.all():
        states, actions, rewards, matrix = states[kept], actions[kept], rewards[kept], matrix[kept]
    n_offered = np.bincount(states, minlength=len(is_terminal))
    _check_no_dead_end(rows, (n_offered == 0) & ~is_terminal, n_offered > 0)
    row_starts = matrix.indptr
    if len(ends := np.flatnonzero(is_terminal)):
        at = np.searchsorted(states, ends)
        actions = np.insert(actions, at, END)
        rewards = np.insert(rewards, at, terminal_rewards(rows, is_terminal)[ends])
        row_starts = np.insert(row_starts, at, row_starts[at])
    check_size(matrix.nnz)
    matrix = sparse.csr_array(
        (matrix.data, matrix.indices.astype(np.int32, copy=False), row_starts.astype(np.int32)),
        shape=(len(actions), len(is_terminal)),
    )
    offsets = offsets_of(n_offered + is_terminal)
    pairs = Pairs(offsets, actions.astype(np.int32), rows.state_labels, rows.action_labels)
    return pairs, matrix, rewards, notes


def check_finite_rewards(rows: Rows) -> None:
    """Raise if a reward is NaN or +inf."""
    if not rows.rewards.max(initial=0) < np.inf:
        bad = np.flatnonzero(~(rows.rewards < np.inf))
        raise InputError(
            f"{rows.source}: the reward of {rows.describe(bad[0])} is {rows.rewards[bad[0]]}. "
            "Give a finite number, or -inf for an unavailable action."
        )


def check_size(n_transitions: int) -> None:
    """Raise if 32-bit indices cannot number the transitions."""
    if n_transitions > _MOST_TRANSITIONS:
        raise InputError(f"There are {n_transitions:,} transitions; the limit is 2³¹ − 1.")


def _normalise(rows: Rows, kept: Bools) -> tuple[str, ...]:
    """Rescale each kept row to sum to exactly 1, or raise if it is not nearly there."""
    matrix = rows.matrix
    if not matrix.data.min(initial=0) >= 0:
        entries = np.flatnonzero(~(matrix.data >= 0))
        owners = np.searchsorted(matrix.indptr, entries, side="right") - 1
        if len(bad := np.flatnonzero(kept[owners])):
            raise InputError(
                f"{rows.source}: {rows.describe(owners[bad[0]])} has the probability "
                f"{matrix.data[entries[bad[0]]]:g}. Probabilities lie between 0 and 1."
            )
    totals = matrix @ np.ones(matrix.shape[1])
    if rows.ending is not None:
        totals += rows.ending
    totals[~kept] = 1
    gaps = totals - 1
    np.abs(gaps, out=gaps)
    if len(bad := np.flatnonzero(gaps > SUM_TOLERANCE)):
        others = f" (nor do those of {counted(len(bad) - 1, 'other pair')})" * (len(bad) > 1)
        raise InputError(
            f"{rows.source}: the probabilities of {rows.describe(bad[0])} sum to "
            f"{totals[bad[0]]:.6g}, not 1{others}. List every next state once."
        )
    for first in range(0, len(totals), _ROWS_AT_A_TIME):
        block = slice(first, first + _ROWS_AT_A_TIME)
        if gaps[block].max() > _EXACT:
            starts = matrix.indptr[first : block.stop + 1]
            matrix.data[starts[0] : starts[-1]] /= np.repeat(totals[block], np.diff(starts))
    if n_rescaled := int(np.count_nonzero(gaps > _WORTH_SAYING)):
        worst = gaps.argmax()
        return (
            f"The probabilities of {counted(n_rescaled, 'pair')} were rescaled to sum to 1; the "
            f"furthest off, {rows.describe(worst)}, summed to {totals[worst]:.6g}.",
        )
    return ()


def _check_no_dead_end(rows: Rows, dead: Bools, alive: Bools) -> None:
    if dead.any():
        label = rows.state_labels[dead.argmax()]
        others = f" (nor {counted(int(dead.sum()) - 1, 'other state')})" * (int(dead.sum()) > 1)
        named = rows.state_labels.names is not None
        hint = rows.state_labels.suggest(label, np.flatnonzero(alive)) if named else ""
        raise InputError(
            f"{rows.first_arrival(label) or rows.source}: state {label!r} has no action{others}."
            f"{hint} If episodes end there, declare it terminal (--terminal; terminal= in Python)."
        )


def terminal_rewards(rows: Rows, is_terminal: Bools) -> Floats:
    """Return the one reward of each terminal state, which its rows must agree on."""
    own = np.flatnonzero(is_terminal[rows.states] & (rows.rewards > -np.inf))
    rewards = np.zeros(len(is_terminal))
    rewards[rows.states[own]] = rows.rewards[own]
    if len(bad := own[~np.isclose(rewards[rows.states[own]], rows.rewards[own], 1e-12, 0)]):
        state = rows.states[bad[0]]
        raise InputError(
            f"Terminal state {rows.state_labels[state]!r} has different rewards under different "
            f"actions ({rows.rewards[bad[0]]:g} and {rewards[state]:g}). It offers no choice and "
            "earns one reward, so give all its actions the same one."
        )
    return rewards


def terminal_mask(terminal: Any, states: Labels) -> Bools:
    """Return whether each state is terminal, from one label, several, or a boolean mask."""
    mask = np.zeros(len(states), np.bool_)
    if terminal is None:
        return mask
    given: Any = [terminal] if np.isscalar(terminal) else terminal
    if isinstance(given, Mapping) or (is_pandas(given) and given.dtype.kind == "b"):
        given = by_label("terminal", given, {"state": states}, fill=False).astype(np.bool_)
    given = plain_array(given) if hasattr(given, "__array__") else list(given)
    if len(given) and isinstance(given[0], bool | np.bool_):
        if len(given) != len(states):
            raise InputError(f"terminal marks {len(given):,} states, but there are {len(mask):,}.")
        if np.isnan(marks := as_floats("terminal", given)).any():
            raise InputError(f"terminal is missing for state {states[marks.argmax()]!r}.")
        return marks.astype(np.bool_)
    if len(given) == len(states) > 2 and {*given} <= {0, 1}:
        raise InputError(
            "terminal has a 0 or a 1 for each state, which could be labels or a mask. Give the "
            "terminal states once each, or a mask of True and False."
        )
    found = states.find(given)
    if len(found) and found.min() < 0:
        states.index(np.asarray(given, object)[found.argmin()], "terminal state")
    mask[found] = True
    return mask


def check_timing(discount: Any, horizon: Any) -> tuple[float, int | None]:
    """Return the discount and the horizon, with the discount's default filled in."""
    if horizon is not None:
        horizon = check_count("horizon", horizon)
    elif discount is None:
        raise InputError(
            "Give a discount (--discount, or discount= in Python), a horizon, or both. "
            "Discount 1 with no horizon means total reward until the episode ends."
        )
    discount = 1.0 if discount is None else discount
    return check_share("discount", discount, ends=True), horizon


def check_start(start: Any, states: Labels) -> Floats | None:
    """Return start probabilities (S,) from an array, a {state: probability} mapping or a state."""
    if start is None:
        return None
    if np.isscalar(start):
        start = {start: 1.0}
    if isinstance(start, Mapping):
        probabilities = np.zeros(len(states))
        for label, probability in start.items():
            probabilities[states.index(label, "start state")] += probability
    else:
        probabilities = as_floats("start", by_label("start", start, {"state": states}, fill=0))
    if probabilities.shape != (len(states),):
        raise InputError(
            f"start has shape {probabilities.shape}; give one probability for each of the "
            f"{counted(len(states), 'state')}, or one state."
        )
    if len(bad := np.flatnonzero(~(probabilities >= 0))):
        raise InputError(f"start: state {states[bad[0]]!r} has {probabilities[bad[0]]:g}.")
    if abs((total := probabilities.sum()) - 1) > SUM_TOLERANCE:
        raise InputError(f"The start probabilities sum to {total:.6g}, not 1.")
    return frozen(np.asarray(probabilities / total))
