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


def from_mdp(mdp: MDP, step: int = 0) -> Problem:
    """Return views of the arrays of `mdp` at a step. A pair that is closed then earns −inf."""
    rewards = mdp.ruling_out(mdp.rewards_at(step), step)
    return from_parts(mdp.pairs.offsets, mdp.transitions_at(step), rewards, mdp)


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


def heading_for_end(problem: Problem, ending: Floats) -> Ints:
    """Return each state's pair toward the end, or −1 if none, given each one's chance of `ending`.

    Taking these pairs ends the episode surely if every state has one. Likely moves are preferred,
    since a policy that merely *can* end may need exponentially long to do so.
    """
    matrix, owners = problem.matrix(), problem.owners()
    distances = _tries_to_end(matrix, owners, ending)
    row = segment_of(matrix.indptr)
    nears = ending > 0
    nears[row[distances[matrix.indices] < distances[owners][row]]] = True
    beyond = 2 * distances.max(where=np.isfinite(distances), initial=1)
    expected = matrix @ np.minimum(distances, beyond)
    chosen = problem.best_pairs(np.where(nears, -expected, -np.inf))
    return np.where(nears[chosen], chosen, -1)


def _tries_to_end(matrix: Sparse, owners: Ints, ending: Floats) -> Floats:
    """Return each state's distance to the end, where a move of probability p has length 1 / p."""
    end = matrix.shape[1]
    arrivals, enders = matrix.T.tocsr(), np.flatnonzero(ending)
    # The nodes are the states and then the end. Edges run backward in time.
    tries = 1 / np.maximum(np.append(arrivals.data, ending[enders]), 1e-9)
    heads = owners[np.append(arrivals.indices, enders)]
    starts = np.append(arrivals.indptr, len(heads)).astype(np.int32)
    graph = sparse.csr_array((tries, heads, starts), shape=(end + 1, end + 1))
    return np.asarray(sparse.csgraph.dijkstra(graph, indices=end)[:end])
