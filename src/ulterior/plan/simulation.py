"""Draws episodes from a policy in a known MDP."""

from typing import Any

import numpy as np

from ulterior.core import progress
from ulterior.core.arrays import offsets_of
from ulterior.core.checks import check_count
from ulterior.core.native.jit import inline, kernel
from ulterior.core.resources import require_memory
from ulterior.core.types import Floats, Ints, Seed
from ulterior.model.demonstrations import ENDED, Demonstrations
from ulterior.model.mdp import MDP
from ulterior.plan.chains import require_ending
from ulterior.plan.occupancies import check_steps, policy_in

_NUMBERS_IN_A_BLOCK = 1 << 21
_BYTES_FOR_A_STEP = 80.0


def simulate(
    mdp: MDP,
    policy: Any,
    episodes: int,
    *,
    steps: int | None = None,
    start: Any = None,
    seed: Seed = None,
) -> Demonstrations:
    """Return simulated episodes of `policy`, each with its arrival in any terminal state.

    Args:
        steps: Cut episodes after this many decisions. Needed with no horizon unless the policy
            is sure to end them. The discount never ends an episode.
        start: In place of the MDP's own; with neither, uniform over the non-terminal states.
    """
    episodes, rng = check_count("episodes", episodes), np.random.default_rng(seed)
    tabular, first = policy_in(mdp, policy), mdp.start_distribution(start)
    if (length := check_steps(mdp, steps)) is None:
        require_ending(mdp, tabular.pair_probabilities(), first)
    matrix, offsets = mdp.pair_transitions, mdp.pairs.offsets
    moves = _running_sums(matrix.indptr.astype(np.int64), matrix.data)
    choices = _running_sums(offsets, tabular.pair_probabilities(0))[None]
    _require_room(episodes * (1 if mdp.can_end else length or 1))
    alive, states = np.arange(episodes), rng.choice(mdp.n_states, episodes, p=first)
    blocks, time, n_rows = [], 0, 0
    while len(alive) and time != length:
        # Blocks double in length, since nothing says how soon the episodes will end.
        block = min(max(_NUMBERS_IN_A_BLOCK // len(alive), 1), time + 16, (length or 2**62) - time)
        if mdp.layers is not None:  # A block has one set of transitions.
            block = int(np.append(mdp.layers[time:][:block] != mdp.layers[time], True).argmax())
        if tabular.horizon is not None:
            block = min(block, max(_NUMBERS_IN_A_BLOCK // len(mdp.pairs), 1))
            policies = (tabular.pair_probabilities(step) for step in range(time, time + block))
            choices = np.array([_running_sums(offsets, shares) for shares in policies])
        taken = np.full((block, len(alive), 2), -1, np.int32)
        draws = rng.random(taken.shape)
        rows = slice(mdp.layer_at(time) * len(mdp.pairs), None)
        row_starts, ends = matrix.indptr[rows], mdp.ending[rows]
        _walk(offsets, choices, row_starts, matrix.indices, moves, ends, draws, states, taken)
        at, walker = np.nonzero(taken[..., 0] >= 0)
        blocks.append((alive[walker], time + at, taken[at, walker]))
        alive, states, time = alive[states >= 0], states[states >= 0], time + block
        _require_room(n_rows := n_rows + len(at))
        progress.report("Simulating", f"{n_rows:,} steps", length and time / length)
    return _gathered(mdp, episodes, *map(np.concatenate, zip(*blocks, strict=True)))


def _require_room(n_rows: int) -> None:
    require_memory(_BYTES_FOR_A_STEP * n_rows, "This simulation", "Draw fewer or shorter episodes.")


def _gathered(mdp: MDP, n_episodes: int, episode: Ints, time: Ints, taken: Ints) -> Demonstrations:
    offsets = offsets_of(np.bincount(episode, minlength=n_episodes))
    rows = np.empty_like(taken)
    rows[offsets[episode] + time] = taken
    pairs, next_states = rows.T
    return Demonstrations.from_rows(
        mdp.pairs.states[pairs], mdp.pairs.actions[pairs], offsets, next_states=next_states.copy()
    )


@kernel
def _running_sums(offsets: Ints, values: Floats) -> Floats:
    sums = np.empty(len(values))
    for segment in range(len(offsets) - 1):
        total = 0.0
        for at in range(offsets[segment], offsets[segment + 1]):
            total += values[at]
            sums[at] = total
    return sums


@inline
def _first_above(sums: Floats, low: Any, high: Any, level: float) -> Any:
    while low < high:
        middle = (low + high) // 2
        low, high = (low, middle) if sums[middle] > level else (middle + 1, high)
    return low


@kernel
def _walk(
    offsets: Ints,
    choices: Floats,
    row_starts: Ints,
    successors: Ints,
    moves: Floats,
    ends: Floats,
    draws: Floats,
    states: Ints,
    taken: Ints,
) -> None:
    """Advance `states`, writing each step's (pair, next state) into `taken`."""
    for step in range(len(taken)):
        shares = choices[min(step, len(choices) - 1)]
        for walker in range(len(states)):
            if states[walker] == ENDED:
                continue
            low, high = offsets[states[walker]], offsets[states[walker] + 1]
            pair = _first_above(shares, low, high - 1, draws[step, walker, 0] * shares[high - 1])
            low, high = np.int64(row_starts[pair]), np.int64(row_starts[pair + 1])
            level = draws[step, walker, 1] * (1.0 if ends[pair] else moves[high - 1])
            move = _first_above(moves, low, high, level)
            states[walker] = successors[move] if move < high else ENDED
            taken[step, walker, 0], taken[step, walker, 1] = pair, states[walker]
