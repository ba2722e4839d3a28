"""The stretches of road that have offsets, and the automaton that finds them in a route.

A route earns the offset of every stretch that it drives, each time that it does. So a traveller's
state is the longest stretch that has just been driven and that some longer one goes on from: its
*context*. The contexts are the states of Aho and Corasick's automaton (1975), and on that larger
graph the model is again a recursive logit.
"""

from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Self

import numpy as np
from scipy import sparse

from ulterior.core.archive.file import Saveable
from ulterior.core.arrays import members, offsets_of, positions_in, segment_of, sums_by
from ulterior.core.text import counted
from ulterior.core.types import ArrayColumns, Floats, Ints, Sparse
from ulterior.routes.network import Network

NONE = -1


@dataclass(frozen=True, eq=False, repr=False)
class Stretches(Saveable):
    """Every link, every turn, and every way on from a longer stretch that is often driven.

    Stretch s is stretch `before[s]` and then link `links[s]`. They are in order of those two, so
    the shorter come first, and a link by itself has its own number. Links that are added to the
    network later are in no stretch.

    Attributes:
        longest: The most links that a stretch was allowed.
        fewest: How many trips had to drive a stretch for the ways on from it to be stretches too.
    """

    before: Ints
    links: Ints
    longest: int
    fewest: int

    @classmethod
    def driven(
        cls, network: Network, start: Ints, links: Ints, counts: Floats, longest: int, fewest: int
    ) -> Self:
        """Return those where `counts[t]` trips took `links[start[t] : start[t + 1]]`."""
        n_links, trip_of = len(network.links), segment_of(start)
        found = cls(np.full(n_links, NONE), np.arange(n_links), longest, fewest)
        steps: Ints = np.arange(len(links))
        contexts, ending = found.links, links
        for _ in range(longest - 1):
            ways, turns = _turns_from(network, found.links[contexts])
            before = np.append(found.before, contexts[segment_of(ways)])
            found = cls(before, np.append(found.links, network.turns[1, turns]), longest, fewest)
            steps, ending = found._extended(start, links, steps, ending)
            # A trip that goes round and round still counts once.
            visits = np.unique(_keys(ending, trip_of[steps]), return_index=True)[1]
            trips = sums_by(ending[visits], counts[trip_of[steps[visits]]])
            if not len(contexts := np.flatnonzero(trips >= fewest)):
                break
        return found

    def __len__(self) -> int:
        return len(self.links)

    def find(self, before: Ints, links: Ints) -> Ints:
        """Return the stretch that each of `before` makes with a further link, or `NONE`."""
        return positions_in(self._keys, _keys(before, links))

    @cached_property
    def levels(self) -> list[slice]:
        """The stretches of one link, those of two, and so on."""
        ends = [0]
        while ends[-1] < len(self):
            ends.append(int(np.searchsorted(self.before, ends[-1])))
        return [slice(*pair) for pair in pairwise(ends)]

    @cached_property
    def lengths(self) -> Ints:
        """How many links each has."""
        sizes = [level.stop - level.start for level in self.levels]
        return np.repeat(np.arange(len(sizes)) + 1, sizes)

    @cached_property
    def suffixes(self) -> Ints:
        """Each stretch without its first link, which is a stretch too; `NONE` for a lone link."""
        suffixes = np.full(len(self), NONE)
        for level in self.levels[1:]:
            suffixes[level] = self.find(suffixes[self.before[level]], self.links[level])
        return suffixes

    @cached_property
    def contexts(self) -> Ints:
        """The stretches of two links or more that a longer one goes on from."""
        return np.unique(self.before[self.lengths > 2])

    def state_links(self, network: Network) -> Ints:
        """Return each state's last link. The states are the links, and then the `contexts`."""
        return np.append(np.arange(len(network.links)), self.links[self.contexts])

    def moves(self, network: Network) -> tuple[Ints, Ints, Ints, Ints]:
        """Return every move's state before and state after, the link entered, and the turn."""
        start, turns = _turns_from(network, self.state_links(network))
        tails, entered = segment_of(start), network.turns[1, turns]
        longest = self.completed(network, tails, entered)
        return tails, self._states(network, longest, entered), entered, turns

    def completed(self, network: Network, states: Ints, links: Ints) -> Ints:
        """Return the longest stretch that ends when each state, or `NONE`, is left by a link."""
        old = np.arange(self.levels[0].stop)
        added = np.full(len(network.links) - len(old), NONE)
        found = self.find(np.concatenate([old, added, self.contexts, [NONE]])[states], links)
        return np.where(found == NONE, self.find(np.full(len(links), NONE), links), found)

    def earned(self, longest: Ints, n_weights: int) -> Sparse:
        """Return the features earned where each of these, or `NONE`, is the longest to end.

        That is 1 for it and for each suffix. The offsets are the last of the weights.
        """
        rows = [np.flatnonzero(longest != NONE)]
        columns = [longest[rows[0]]]
        while len(rows[-1]):
            goes_on = (shorter := self.suffixes[columns[-1]]) != NONE
            rows.append(rows[-1][goes_on])
            columns.append(shorter[goes_on])
        places = np.concatenate(rows), np.concatenate(columns) + (n_weights - len(self))
        return sparse.csr_array((np.ones(len(places[0])), places), (len(longest), n_weights))

    def along(self, start: Ints, links: Ints) -> Ints:
        """Return the longest stretch that ends at each step of these trips, or `NONE`."""
        longest = self.find(np.full(len(links), NONE), links)
        steps: Ints = np.flatnonzero(longest != NONE)
        while len(steps):
            steps, ending = self._extended(start, links, steps, longest[steps])
            longest[steps] = ending
        return longest

    def shaping(self) -> Sparse:
        """Return a column for each stretch with ways on: 1 for itself, and −1 for each of those."""
        ways = np.flatnonzero(self.before != NONE)
        stems, which = np.unique(self.before[ways], return_inverse=True)
        signs = np.repeat([1.0, -1.0], [len(stems), len(ways)])
        places = np.append(stems, ways), np.append(np.arange(len(stems)), which)
        return sparse.csr_array((signs, places), (len(self), len(stems)))

    def carried(self, other: "Stretches", offsets: Floats) -> Floats:
        """Return an offset for each stretch: the one that it has among `other`, or else 0."""
        same = np.full(len(self), NONE)
        for level in self.levels:
            before = np.append(same, NONE)[self.before[level]]
            is_lost = (before == NONE) & (self.before[level] != NONE)
            same[level] = np.where(is_lost, NONE, other.find(before, self.links[level]))
        return np.asarray(np.append(offsets, 0)[same])

    def table(self, network: Network) -> ArrayColumns:
        """Return each stretch as text, with its first and last links and its length."""
        labels = network.links.values
        firsts, texts = self.links.copy(), labels.astype(str).astype(object)[self.links]
        for level in self.levels[1:]:
            firsts[level] = firsts[self.before[level]]
            texts[level] = texts[self.before[level]] + " > " + texts[level]
        ends = {"from_link": labels[firsts], "to_link": labels[self.links]}
        return {"stretch": texts.astype(str), **ends, "n_links": self.lengths}

    def __repr__(self) -> str:
        sizes = f"{len(self):,} stretches of up to {counted(self.longest, 'link')}"
        return sizes + f", going on from those that {counted(self.fewest, 'trip')} drove" * (
            self.longest > 2
        )

    @cached_property
    def _keys(self) -> Ints:
        return _keys(self.before, self.links)

    def _extended(self, start: Ints, links: Ints, steps: Ints, ending: Ints) -> tuple[Ints, Ints]:
        """Given the stretches `ending` at some steps of trips, return those one link longer."""
        is_first = np.zeros(len(links) + 1, np.bool_)
        is_first[start] = True
        goes_on = ~is_first[steps + 1]
        steps = steps[goes_on] + 1
        ending = self.find(ending[goes_on], links[steps])
        return steps[ending != NONE], ending[ending != NONE]

    def _states(self, network: Network, longest: Ints, links: Ints) -> Ints:
        """Return the state after each link, given the `longest` stretch that ends with it."""
        states = self.links.copy()
        own = positions_in(self.contexts, np.arange(len(self)))
        for level in self.levels[1:]:
            shorter = states[self.suffixes[level]]
            states[level] = np.where(own[level] == NONE, shorter, len(network.links) + own[level])
        return np.where(longest == NONE, links, states[longest])


def _keys(first: Ints, second: Ints) -> Ints:
    return (first.astype(np.int64) << 32) + second


def _turns_from(network: Network, links: Ints) -> tuple[Ints, Ints]:
    """Return where the turns from each of `links` start, and the turns."""
    return members(offsets_of(np.bincount(network.turns[0], minlength=len(network.links))), links)
