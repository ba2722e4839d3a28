"""Finds the states that can be reached from those that were seen, and the moves among them."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from ulterior.core.arrays import combined, groups_of, offsets_of, positions_in
from ulterior.core.errors import TooLargeError
from ulterior.core.progress import report
from ulterior.core.types import Bools, Ints
from ulterior.model.pairs import END, Pairs
from ulterior.panels.dynamics import Dynamics

_MOST_NEW_VALUES = 1000  # That a rule without bins may add to those seen.
_NONE: Ints = np.zeros(0, np.int64)


class Moves(NamedTuple):
    """The terms of transitions: each one's pair, next state and outcomes; see `Factors`."""

    pairs: Ints
    ahead: Ints
    outcomes: Ints


class Found(NamedTuple):
    """Reachable states.

    Attributes:
        seeds: Where the seeds stand among them.
        moves: For each step, or one set for all; or none, if choices are one-shot.
        offered: Whether each pair is on offer at each step, if that varies.
        built_from: See `MDP`.
    """

    codes: Ints
    seeds: Ints
    pairs: Pairs
    moves: Iterable[Moves]
    offered: Bools | None
    built_from: Ints | None


class Search:
    """Finds the states that can be reached from those seen, breadth first.

    A state is keyed by its codes as the digits of a number. The fixed variables make one digit.

    Args:
        seeds, times: The states that were seen, and when.
    """

    def __init__(self, dynamics: Dynamics, seeds: Ints, times: Ints) -> None:
        self._dynamics, domains = dynamics, dynamics.domains
        self._moving = [at for at, each in enumerate(domains) if each.variable.moves != "fixed"]
        fixed = [seeds[:, at] for at in range(len(domains)) if at not in self._moving]
        examples, kinds = combined(fixed, len(seeds))
        self._kinds = seeds[examples]
        self._check_size(seeds)
        self._sizes = self._room()
        self._seeds, self._times = self._keys(kinds, list(seeds.T)), times

    def _check_size(self, seeds: Ints) -> None:
        """Variables that move at random and independently reach all of their combinations."""
        n_states, n_terms = float(len(self._kinds)), float(len(self._dynamics.actions))
        for at, domain in enumerate(self._dynamics.domains):
            moves = self._dynamics.counted.get(domain.variable.key)
            if moves and len(moves.outcomes) > len(moves.cells):
                reach = math.inf
                if horizon := self._dynamics.model.horizon:
                    reach = len(np.unique(seeds[:, at])) + horizon * int(np.ptp(moves.outcomes))
                n_states *= min(len(domain), reach)
                n_terms *= len(moves.outcomes) / len(moves.cells)
        self._dynamics.require_room(n_states * n_terms, n_states, "about")

    def _room(self) -> list[int]:
        """Return each digit's base, with room for the values that a rule may add."""
        domains = [self._dynamics.domains[at] for at in self._moving]
        grows = [bool(each.variable.next) and not each.is_binned for each in domains]
        if (size := math.prod(map(len, domains)) * len(self._kinds)) >= 2**62:
            self._dynamics.require_room(0, size, "up to")
        growth = (2**62 / size) ** (1 / max(sum(grows), 1))
        most_new = max(_MOST_NEW_VALUES, 4 * (self._dynamics.model.horizon or 0))
        return [
            int(min(len(each) * growth, len(each) + most_new)) if may_grow else len(each)
            for each, may_grow in zip(domains, grows, strict=True)
        ]

    def _keys(self, kinds: Ints, codes: Sequence[Ints]) -> Ints:
        keys = kinds.astype(np.int64)
        for at, size in zip(self._moving, self._sizes, strict=True):
            if len(domain := self._dynamics.domains[at]) > size:
                raise TooLargeError(
                    f"{domain.variable.key}.next reaches more than {size:,} values, such as "
                    f"{domain.values[-1]}. Cap it, as in min(x + 1, 20), or give a width and bins."
                )
            keys *= size
            keys += codes[at]
        return keys

    def _codes(self, keys: Ints) -> Ints:
        codes = self._kinds[keys // math.prod(self._sizes)]
        for at, size in zip(self._moving[::-1], self._sizes[::-1], strict=True):
            keys, codes[:, at] = np.divmod(keys, size)
        return codes

    def _step(self, keys: Ints, step: int) -> tuple[Ints, Ints, Ints, Ints, Ints]:
        """Return the pairs of these states, and each term's pair, next key and outcomes."""
        states, actions, _ = self._dynamics.options(codes := self._codes(keys), [step])
        states, actions = states[actions != END], actions[actions != END]
        owners, ahead, picked = self._dynamics.moves(codes[states], actions, step)
        kinds = (keys // math.prod(self._sizes))[states][owners]
        return states, actions, owners, self._keys(kinds, ahead), picked

    def _explore(self) -> tuple[Ints, dict[int, Ints], dict[int, Ints]]:
        """Return every state's key in order; and by step, those that move then, and the new."""
        model = self._dynamics.model
        last = 0 if model.is_one_shot else (model.horizon or math.inf) - (not model.final_values)
        arriving = {time: self._seeds[rows] for time, rows in groups_of(self._times)}
        known, frontier, step, moving = _NONE, _NONE, 0, {}
        found = {}
        while len(frontier) or arriving:
            frontier = np.unique(np.append(frontier, arriving.pop(step, _NONE)))
            new = found[step] = frontier[positions_in(known, frontier) < 0]
            known = np.insert(known, np.searchsorted(known, new), new)
            self._dynamics.require_room(0, len(known))
            report("Finding the states", f"{len(known):,} so far")  # Slow along a chain of bins.
            if model.moves_vary and last <= step < (model.horizon or 0):
                self._dynamics.options(self._codes(frontier), [step])  # Each must offer something.
            moving[step] = _NONE if step >= last else frontier if model.moves_vary else new
            frontier = self._step(moving[step], step)[3] if len(moving[step]) else _NONE
            step = step + 1 if len(frontier) else min(arriving, default=0)
        return known, moving, found

    def run(self, n_first: int = 0) -> Found:
        """Return the first `n_first` seeds, and then the other states in order of their values."""
        dynamics, model = self._dynamics, self._dynamics.model
        known, moving, new = self._explore()
        codes, seeds = self._codes(known), np.searchsorted(known, self._seeds)
        ranks = np.full(len(known), n_first)
        ranks[seeds[:n_first]] = np.arange(n_first)
        by_value = [
            each.values.argsort().argsort()[codes[:, at]]
            for at, each in enumerate(dynamics.domains)
        ]
        order = np.lexsort([ranks, *by_value][::-1])
        places, codes = order.argsort().astype(np.int32), codes[order]
        varies = model.uses_step(*model.available.values())
        steps = range(model.horizon or 0) if model.moves_vary else [0]
        states, actions, is_open = dynamics.options(codes, steps if varies else [0], not varies)
        labels = dynamics.labels(codes), dynamics.actions
        pairs = Pairs(offsets_of(np.bincount(states)), actions, *labels)

        def moves(keys: Ints, step: int) -> Moves:
            """Where the horizon leaves a state no time to move, it stays as it is."""
            own, taken, owners, ahead, picked = self._step(keys, step)
            moved = pairs.find(places[np.searchsorted(known, keys)][own], taken)
            idle = np.setdiff1d(np.flatnonzero(actions != END), moved, assume_unique=True)
            return Moves(
                np.append(moved[owners], idle),
                np.append(places[np.searchsorted(known, ahead)], states[idle]),
                np.pad(picked, [(0, len(idle)), (0, 0)], constant_values=-1),
            )

        if not model.moves_vary:
            moving = {0: np.concatenate([*moving.values()])}
        built_from = np.zeros(len(known), np.int32)
        for step, keys in new.items():
            built_from[places[np.searchsorted(known, keys)]] = step
        idle = self._codes(np.setdiff1d(known, moving.get(0, _NONE), assume_unique=True))
        is_whole = not model.moves_vary and dynamics.terminal(idle).all()
        found = (moves(moving.get(at, _NONE), at) for at in steps if not model.is_one_shot)
        offered = is_open if varies else None
        return Found(codes, places[seeds], pairs, found, offered, None if is_whole else built_from)
