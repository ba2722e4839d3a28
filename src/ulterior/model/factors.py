"""Transitions that are products of a few counted distributions, one for each state variable."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from ulterior.core.archive.file import Saveable
from ulterior.core.arrays import segment_of, sums_by
from ulterior.core.native.jit import kernel
from ulterior.core.types import Floats, Ints


@dataclass(frozen=True, eq=False, repr=False)
class Factors(Saveable):
    """Each transition's probability is a sum of terms, and each term a product of outcomes'.

    A transition has several terms where several outcomes lead to one state, as in a last bin.

    Attributes:
        starts: Distribution k has the outcomes from `starts[k]` to `starts[k + 1] − 1`.
        counts: How often each outcome was seen.
        probabilities: Each outcome's: its share of the counts, until a fit has moved it.
        entries: Each term's place among the MDP's `entries`.
        outcomes: Those that each term multiplies, shape (terms, factors); −1 for none.
        seen: Those that each step of the log showed, shape (factors, steps); −1 for none.
    """

    starts: Ints
    counts: Floats
    probabilities: Floats
    entries: Ints
    outcomes: Ints
    seen: Ints

    def products(self, n_entries: int) -> Floats:
        """Return the transitions' probabilities."""
        return _products(self.entries, self.outcomes, np.append(self.probabilities, 1), n_entries)

    def gradient(self, by_entry: Floats) -> Floats:
        """Return a gradient in the transitions' probabilities as one in the outcomes'."""
        chances = np.append(self.probabilities, 1)
        shares = _shares(self.entries, self.outcomes, chances, by_entry)
        return np.asarray(shares / chances.clip(1e-300))[:-1]

    def totals(self, counts: Floats) -> Floats:
        """Return, for each outcome, the sum of `counts` over its distribution."""
        return np.asarray(np.add.reduceat(counts, self.starts[:-1])[segment_of(self.starts)])

    def tally(self, weights: Floats) -> Floats:
        """Return each outcome's count, if the log's steps had these weights."""
        size = len(self.counts) + 1
        return np.asarray(sum(sums_by(seen + 1, weights, size)[1:] for seen in self.seen))

    def recounted(self, weights: Floats) -> Self:
        """Return them counted with other weights. A distribution that has none keeps its counts."""
        counts = self.tally(weights)
        counts = np.where(self.totals(counts) > 0, counts, self.counts)
        return replace(self, counts=counts, probabilities=counts / self.totals(counts))


@kernel
def _products(entries: Ints, outcomes: Ints, chances: Floats, n_entries: int) -> Floats:
    totals = np.zeros(n_entries)
    for term in range(len(entries)):
        product = 1.0
        for factor in range(outcomes.shape[1]):
            product *= chances[outcomes[term, factor]]
        totals[entries[term]] += product
    return totals


@kernel
def _shares(entries: Ints, outcomes: Ints, chances: Floats, by_entry: Floats) -> Floats:
    """Return, for each outcome, Σ by_entry × term over the terms that it is a factor of."""
    totals = np.zeros(len(chances))
    for term in range(len(entries)):
        product = by_entry[entries[term]]
        for factor in range(outcomes.shape[1]):
            product *= chances[outcomes[term, factor]]
        for factor in range(outcomes.shape[1]):
            totals[outcomes[term, factor]] += product
    return totals
