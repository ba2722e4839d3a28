"""An MDP stripped to the arrays that planning kernels read, and problems derived from it."""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from ulterior.core.arrays import first_largest, frozen, offsets_of, segment_of, unsigned
from ulterior.core.types import Floats, Ints, Sparse
from ulterior.model.mdp import MDP, chance_of_ending


class Problem(NamedTuple):
    """Pairs in order of state, with a CSR row of sorted successors for each.

    Attributes:
        offsets: State s owns the pairs `offsets[s]` to `offsets[s + 1] − 1`.
        can_end: Whether any row may sum to less than 1.
    """

    offsets: Ints
    row_starts: Ints
    successors: Ints
    probabilities: Floats
    rewards: Floats
    discount: float
    can_end: bool

    @property
    def n_states(self) -> int:
        return len(self.offsets) - 1

    def matrix(self) -> Sparse:
        """Return the transitions as a sparse matrix (pairs, S) that shares these arrays."""
        parts = self.probabilities, self.successors.view(np.int32), self.row_starts.view(np.int32)
        return sparse.csr_array(parts, shape=(len(self.rewards), self.n_states))

    def owners(self) -> Ints:
        """Return each pair's state."""
        return segment_of(self.offsets)

    def ending(self) -> Floats:
        """Return each pair's chance of ending the episode."""
        return chance_of_ending(self.matrix())

    def earning(self, rewards: Floats) -> "Problem":
        """Return this problem with other rewards."""
        return self._replace(rewards=frozen(rewards))

    def keeping(self, pairs: Ints) -> "Problem":
        """Return the problem with only these pairs, given in order."""
        owners = self.owners()[pairs]
        return from_rows(owners, self.matrix()[pairs], self.rewards[pairs], self)

    def best_pairs(self, scores: Floats) -> Ints:
        """Return each state's pair with the highest score, the first on a tie."""
        return first_largest(scores, self.offsets).astype(np.int32)


def from_mdp(mdp: MDP) -> Problem:
    """Return views of the arrays of `mdp`."""
    return from_parts(mdp.pairs.offsets, mdp.pair_transitions, mdp.pair_rewards, mdp)


def from_rows(owners: Ints, matrix: Sparse, rewards: Floats, like: Problem) -> Problem:
    """Return the problem with these rows, which are in the order of their `owners`."""
    matrix.sum_duplicates()
    offsets = offsets_of(np.bincount(owners, minlength=matrix.shape[1]))
    return from_parts(offsets, matrix, rewards, like)


def from_parts(offsets: Ints, matrix: Sparse, rewards: Floats, like: MDP | Problem) -> Problem:
    """Return a problem with the usual array types, so that each kernel is compiled once."""
    return Problem(
        offsets,
        unsigned(matrix.indptr.astype(np.int32, copy=False)),
        unsigned(matrix.indices.astype(np.int32, copy=False)),
        matrix.data,
        frozen(rewards),
        like.discount,
        like.can_end,
    )
