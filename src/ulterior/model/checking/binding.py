"""Checks that demonstrations could have come from an MDP, and finds each row's pair."""

from collections.abc import Callable

import numpy as np

from ulterior.core.errors import InputError
from ulterior.core.types import Bools, Floats, Ints, Sparse
from ulterior.model.demonstrations import ENDED, UNKNOWN, Demonstrations
from ulterior.model.mdp import MDP

_ROWS_AT_A_TIME = 1 << 18
_LONGEST_SCAN = 200


def pairs_taken(
    mdp: MDP, demonstrations: Demonstrations, place: Callable[[int], str] | None = None
) -> Ints:
    """Return each row's pair, or raise an error that says where a row is, by `place`."""
    taken = np.empty(demonstrations.n_steps, np.int32)
    for first in range(0, len(taken), _ROWS_AT_A_TIME):
        rows = slice(first, first + _ROWS_AT_A_TIME)
        taken[rows] = _checked_pairs(mdp, demonstrations, rows, place or demonstrations.describe)
    return taken


def listed_in(mdp: MDP) -> str:
    """Return what lists an MDP's pairs, for a message."""
    return "the options on offer" if mdp.is_one_shot else "the transitions"


def _checked_pairs(
    mdp: MDP, shown: Demonstrations, rows: slice, place: Callable[[int], str]
) -> Ints:
    def refuse(wrong: Bools, message: Callable[[int], str]) -> None:
        if wrong.any():
            row = int(wrong.argmax())
            raise InputError(f"{place(rows.start + row)}: {message(row)}")

    states, actions, ahead = shown.states[rows], shown.actions[rows], shown.next_states[rows]
    refuse(
        (states < 0) | (states >= mdp.n_states),
        lambda row: f"state index {states[row]} is not from 0 to {mdp.n_states - 1}.",
    )
    refuse(
        (ahead < ENDED) | (ahead >= mdp.n_states),
        lambda row: f"the next state's index {ahead[row]} is not from 0 to {mdp.n_states - 1}.",
    )
    deciding, where = ~mdp.terminal[states], listed_in(mdp)
    refuse(
        deciding & ((actions < 0) | (actions >= mdp.n_actions)),
        lambda row: f"action index {actions[row]} is not from 0 to {mdp.n_actions - 1}.",
    )
    pairs = mdp.pairs.find(states, actions)
    refuse(
        pairs < 0,
        lambda row: (
            f"action {mdp.actions[actions[row]]!r} is unavailable in state "
            f"{mdp.states[states[row]]!r}: {where} have no row for it."
        ),
    )
    if mdp.horizon is not None and shown.ordered:
        steps, last = shown.steps[rows], mdp.horizon - 1
        refuse(
            deciding & ((steps < 0) | (steps >= mdp.horizon)),
            lambda row: (
                f"this decision is at time {steps[row]}, but a horizon of {mdp.horizon} has the "
                f"times 0 to {last}. Give a longer horizon."
            ),
        )
        if mdp.offered is not None:
            refuse(
                ~mdp.offered[steps.clip(0, last), pairs],
                lambda at: f"{mdp.pairs.describe(pairs[at])} is unavailable at time {steps[at]}.",
            )
    refuse(
        ~deciding & (ahead >= 0) & (ahead != states),  # Repeating the last state is mere padding.
        lambda row: (
            f"state {mdp.states[states[row]]!r} is terminal, but the episode goes on to "
            f"{mdp.states[ahead[row]]!r}. Start a new episode there."
        ),
    )
    if mdp.is_one_shot:  # Any choice set may come next.
        return pairs
    if mdp.layers is not None and not shown.ordered:  # Without its time, no move can be judged.
        return pairs
    used = mdp.rows_at(shown.steps[rows], pairs)
    chances = _entries(mdp.pair_transitions, used, np.maximum(ahead, 0))
    if (ended := ahead == ENDED).any():
        chances[ended] = mdp.ending[used[ended]]

    def impossible(row: int) -> str:
        outcome = "end the episode" if ended[row] else f"lead to {mdp.states[ahead[row]]!r}"
        outcome += f" at time {shown.steps[rows][row]}" * (mdp.layers is not None)
        return (
            f"the transitions say that {mdp.pairs.describe(pairs[row])} cannot {outcome}, but "
            "here it does. Correct the log or the transitions."
        )

    # Counted transitions say only what was seen, so other logs may well show more.
    given = deciding & ~mdp.is_counted[pairs] if mdp.is_counted.any() else deciding
    refuse(given & (ahead != UNKNOWN) & (chances == 0), impossible)
    return pairs


def _entries(matrix: Sparse, rows: Ints, columns: Ints) -> Floats:
    """Return `matrix[rows, columns]`. SciPy would scan a hub's whole row for each, so bisect."""
    low, stop = matrix.indptr[rows].astype(np.int64), matrix.indptr[rows + 1]
    if (longest := int((stop - low).max())) <= _LONGEST_SCAN:
        return np.asarray(matrix[rows, columns])
    for power in reversed(range(longest.bit_length())):
        trial = low + (1 << power)
        low = np.where(
            (trial < stop) & (matrix.indices.take(trial, mode="clip") <= columns), trial, low
        )
    found = (low < stop) & (matrix.indices.take(low, mode="clip") == columns)
    return np.where(found, matrix.data.take(low, mode="clip"), 0.0)
