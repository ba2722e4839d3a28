"""Checks the parts of an MDP that vary with the step, and keeps each distinct part once."""

import hashlib
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from ulterior.core.arrays import as_floats, frozen
from ulterior.core.errors import InputError
from ulterior.core.text import counted
from ulterior.core.types import Bools, Floats, Ints, Sparse
from ulterior.model.checking import assembly
from ulterior.model.checking.alignment import by_label
from ulterior.model.checking.assembly import Rows
from ulterior.model.labels import Labels
from ulterior.model.pairs import END, Pairs


class Assembled(NamedTuple):
    """These attributes of an `MDP`."""

    pairs: Pairs
    pair_transitions: Sparse
    pair_rewards: Floats
    notes: tuple[str, ...]
    layers: Ints | None = None
    offered: Bools | None = None


def check_length(name: str, n_steps: int, horizon: int | None) -> None:
    """Raise unless something that varies with the step has an entry for each."""
    if n_steps != horizon:
        raise InputError(
            f"There are {name} for {counted(n_steps, 'step')}, but "
            f"{f'the horizon is {horizon:,}' if horizon else 'there is no horizon'}. Give them "
            f"for each step of the horizon, or give horizon={n_steps}."
        )


def check_final_values(values: Any, states: Labels, horizon: int | None) -> Floats | None:
    """Return V_H of shape (S,), from an array or by label. A state that is not named has 0."""
    if values is None:
        return None
    if horizon is None:
        raise InputError("Final values are earned when the horizon ends, so give a horizon.")
    final = as_floats("final_values", by_label("final_values", values, {"state": states}, fill=0.0))
    if final.shape != (len(states),):
        raise InputError(
            f"final_values has shape {final.shape}; give one value for each of the "
            f"{counted(len(states), 'state')}."
        )
    if len(bad := np.flatnonzero(~np.isfinite(final))):
        raise InputError(
            f"final_values: state {states[bad[0]]!r} has {final[bad[0]]}. Give a finite number."
        )
    return frozen(final.copy())


def assemble_steps(steps: Iterable[Rows], terminal: Any) -> Assembled:
    """Return the checked parts of an MDP, from each step's rows. All list the same pairs."""
    distinct, layers, rewards = _gathered(steps, terminal)
    first = distinct[0]
    is_terminal = assembly.terminal_mask(terminal, first.state_labels)
    offered = np.array([np.diff(rows.matrix.indptr) > 0 for rows in distinct])[layers]
    offered &= (rewards > -np.inf) & ~is_terminal[first.states]
    kept = np.asarray(offered.any(axis=0))
    # A state that only the last step leads to has no action, but it needs a pair.
    idle = np.flatnonzero(np.bincount(first.states, kept, len(is_terminal)) == 0)
    kept[np.searchsorted(first.states, idle)] = True
    parts = [
        assembly.assemble(_filled(rows, offered[layers == layer], kept), is_terminal)
        for layer, rows in enumerate(distinct)
    ]
    pairs, width = parts[0][0], np.int64(len(first.action_labels))
    rows = np.searchsorted(
        first.states * width + first.actions, pairs.states * width + np.maximum(pairs.actions, 0)
    )
    offered, rewards = offered[:, rows] | (pairs.actions == END), rewards[:, rows]
    matrices = [matrix for _, matrix, *_ in parts]
    notes = [note for *_, notes in parts for note in notes][:1]
    notes += _check_arrivals(first, pairs, [matrices[layer] for layer in layers], offered)
    usual = rewards[offered.argmax(axis=0), np.arange(len(pairs))]
    usual[~offered.any(axis=0)] = 0
    np.copyto(rewards, usual, where=~offered)
    assembly.check_size(sum(matrix.nnz for matrix in matrices))
    return Assembled(
        pairs,
        sparse.vstack(matrices, "csr"),
        usual if (rewards == usual).all() else rewards,
        tuple(notes),
        layers if len(distinct) > 1 else None,
        None if offered.all() else offered,
    )


def _gathered(steps: Iterable[Rows], terminal: Any) -> tuple[list[Rows], Ints, Floats]:
    """Return the rows of each distinct set of transitions; and each step's set, and its rewards."""
    distinct: dict[bytes, tuple[int, Rows]] = {}
    layers, rewards, matrix = [], [], None
    for step, rows in enumerate(steps):
        rows = replace(rows, source=f"{rows.source}, step {step + rows.first_step}")
        if step == 0:
            is_terminal = assembly.terminal_mask(terminal, rows.state_labels)
        assembly.check_finite_rewards(rows)
        at_ends = assembly.terminal_rewards(rows, is_terminal)
        rewards.append(np.where(is_terminal[rows.states], at_ends[rows.states], rows.rewards))
        if rows.matrix is not matrix:
            matrix, digest = rows.matrix, hashlib.sha256()
            matrix.sum_duplicates()
            matrix.eliminate_zeros()
            for part in matrix.indptr, matrix.indices, matrix.data:
                digest.update(np.ascontiguousarray(part).data)
            layer, _ = distinct.setdefault(digest.digest(), (len(distinct), rows))
        layers.append(layer)
    return [rows for _, rows in distinct.values()], np.array(layers), np.array(rewards)


def _filled(rows: Rows, offered: Bools, kept: Bools) -> Rows:
    """Return the rows, where a pair that is `kept` only for other steps stays where it is."""
    matrix, count = rows.matrix, len(kept)
    if (idle := kept & ~offered.any(axis=0)).any():
        stays = sparse.csr_array((np.ones(count), rows.states, np.arange(count + 1)), matrix.shape)
        matrix = sparse.vstack([matrix, stays], "csr")[np.arange(count) + count * idle]
    return replace(rows, matrix=matrix, rewards=np.where(kept, 0.0, -np.inf))


def _check_arrivals(rows: Rows, pairs: Pairs, matrices: list[Sparse], offered: Bools) -> list[str]:
    """Raise if a move leads to a state that then has no action. Note any that has none at first."""
    stuck = ~pairs.any_by_state(offered)
    for step in np.flatnonzero(stuck[1:].any(axis=1)):
        if (arriving := offered[step] & (matrices[step] @ stuck[step + 1] > 0)).any():
            ahead = matrices[step][[pair := arriving.argmax()]].indices
            raise InputError(
                f"{rows.source.rpartition(', step ')[0]}: at step {step + rows.first_step}, "
                f"{pairs.describe(pair)} leads to state "
                f"{pairs.state_labels[ahead[stuck[step + 1, ahead].argmax()]]!r}, which has no "
                "action at the next step. Give it one; or if episodes end there, declare it "
                "terminal (--terminal; terminal= in Python)."
            )
    if not stuck[0].any():
        return []
    return [
        f"No episode can start in {counted(int(stuck[0].sum()), 'state')} (such as "
        f"{pairs.state_labels[stuck[0].argmax()]!r}), where the first step offers no action. "
        "Values and actions at time 0 mean nothing there."
    ]
