"""Observations as choices from menus, and the two baselines that need no reward."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ulterior.core.arrays import positions_in, segment_of, sums_by
from ulterior.core.types import Floats, Ints

_TIE = 1 - 1e-9
_STRENGTHS = 2.0 ** np.arange(-1, 13)


class Predictions(NamedTuple):
    """For each observation: its log-probability, and the chance that the best guess is right."""

    logs: Floats
    hits: Floats


@dataclass(frozen=True)
class Choices:
    """Each distinct situation has a menu, and the menus' entries lie end to end.

    Attributes:
        offsets: Where each menu starts.
        kinds: Keys for the entries, from coarse to fine, which say what counts as the same
            choice: the same action; in the same state; at the same time.
        taken: The entry that each choice took, and `owners` the observation that it is part of.
    """

    offsets: Ints
    kinds: tuple[Ints, ...]
    taken: Ints
    owners: Ints

    @cached_property
    def menu_of(self) -> Ints:
        return segment_of(self.offsets)

    def chance(self) -> Floats:
        """Return each entry's probability if every option is as likely as any other."""
        return np.asarray(1 / np.diff(self.offsets)[self.menu_of])

    def counts(self, weights: Floats) -> Floats:
        """Return how often each entry was taken, given the observations' weights."""
        return sums_by(self.taken, weights[self.owners], len(self.menu_of))

    def menu_totals(self, values: Floats) -> Floats:
        """Return, for each entry, the sum of `values` over its menu."""
        return np.asarray(np.add.reduceat(values, self.offsets[:-1])[self.menu_of])

    def cloned(self, seen: "Choices", weights: Floats) -> Floats:
        """Return each entry's probability under the shares of the choices `seen`.

        Each kind's shares are smoothed toward the coarser kind's, so that a situation that was
        never seen is predicted from those like it.
        """
        own, theirs, seen_counts = self.chance(), seen.chance(), seen.counts(weights)
        for wanted, keys in zip(self.kinds, seen.kinds, strict=True):
            distinct, index = np.unique(keys, return_inverse=True)
            totals = np.append(sums_by(index, seen_counts), 0)
            counts = totals[index]
            strength = _best_strength(seen_counts, counts, seen.menu_totals(counts), theirs)
            theirs = seen._smoothed(counts, theirs, strength)
            own = self._smoothed(totals[positions_in(distinct, wanted)], own, strength)
        return own

    def _smoothed(self, counts: Floats, prior: Floats, strength: float) -> Floats:
        return (counts + strength * prior) / (self.menu_totals(counts) + strength)

    def predictions(self, probabilities: Floats) -> Predictions:
        """Return how these probabilities of the entries fare. Tied guesses share the credit."""
        best = np.maximum.reduceat(probabilities, self.offsets[:-1])[self.menu_of]
        is_guess = (probabilities >= _TIE * best).astype(np.float64)
        with np.errstate(divide="ignore"):
            logs, log_hits = (
                sums_by(self.owners, np.log(values)[self.taken])
                for values in (probabilities, is_guess / self.menu_totals(is_guess))
            )
        return Predictions(logs, np.exp(log_hits))


def _best_strength(taken: Floats, counts: Floats, totals: Floats, prior: Floats) -> float:
    """Return how many made-up choices from the prior best predict each real one from the others."""
    used = taken > 0
    others, all_others = (np.maximum(each[used] - 1, 0) for each in (counts, totals))
    scores = [
        np.sum(taken[used] * np.log((others + strength * prior[used]) / (all_others + strength)))
        for strength in _STRENGTHS
    ]
    return float(_STRENGTHS[np.argmax(scores)])
