"""The Markov chain of a policy: whether it ends, and its linear system (I − γ P_π) x = b.

That system gives values and occupancies with no horizon. The two sparse methods fail on opposite
models. A well-connected chain mixes fast, so BiCGSTAB needs few iterations, while its LU factors
fill in. A grid or a queue mixes slowly, but its factors stay sparse. So a large system is tried
iteratively, and factored from then on if that drags. A chain that only moves a few states along has
a narrow band, whose factors cost next to nothing.
"""

import math
from collections.abc import Callable
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
from scipy import sparse
from scipy.linalg import lapack

from ulterior.core.arrays import EPSILON, reachable, segment_of, sums_by
from ulterior.core.errors import UnboundedError
from ulterior.core.threads import one_blas_thread
from ulterior.core.types import Bools, Floats, Ints, Sparse
from ulterior.model.mdp import MDP

_MOST_STATES_DENSE = 200
_MOST_STATES_FACTORED_AT_ONCE = 1500
_WIDEST_BAND = 24
_WORTH_DENSE = 1 / 8  # Factors fuller than this are faster without the bookkeeping.
_RESTART_AFTER = 100  # Iterations.
BACKWARD_ERROR = 2e-15


def chain_of(mdp: MDP, probabilities: Floats) -> Sparse:
    """Return P_π, the (S, S) transitions under each pair's probability."""
    shape = (mdp.n_states, len(probabilities))
    choices = sparse.csr_array((probabilities, np.arange(shape[1]), mdp.pairs.offsets), shape=shape)
    return choices @ mdp.pair_transitions


def recurrent_states(mdp: MDP, probabilities: Floats) -> Bools:
    """Return the states that, once entered, the policy revisits for ever."""
    chain = chain_of(mdp, probabilities).tocoo()
    chain.eliminate_zeros()
    n_classes, classes = sparse.csgraph.connected_components(chain, connection="strong")
    leaks = np.zeros(n_classes, np.bool_)
    leaks[classes[chain.row[classes[chain.row] != classes[chain.col]]]] = True
    leaks[classes[mdp.pairs.states[probabilities * mdp.ending > 0]]] = True
    return np.asarray(~leaks[classes])


def can_finish(mdp: MDP) -> Bools:
    """Return the states from which some way leads to the end of the episode."""
    if mdp.horizon is not None or not mdp.can_end:
        return np.full(mdp.n_states, mdp.horizon is not None)
    backward = chain_of(mdp, np.ones(len(mdp.pairs))).T.tocsr()
    return reachable(backward, mdp.pairs.states[mdp.ending > 0])


def require_ending(mdp: MDP, probabilities: Floats, start: Floats) -> Floats:
    """Raise unless episodes from `start` surely end; return the policy on the states they visit."""
    reached = reachable(chain_of(mdp, probabilities) > 0, np.flatnonzero(start))
    if (endless := reached & recurrent_states(mdp, probabilities)).any():
        raise UnboundedError(
            f"Episodes need not end: the policy can return to state "
            f"{mdp.states[endless.argmax()]!r} for ever. Give steps= or a horizon."
        )
    return np.asarray(probabilities * reached[mdp.pairs.states])


class ChainSystem:
    """I − γ P_π for one MDP and one policy after another. A singular system gives NaN."""

    def __init__(self, mdp: MDP) -> None:
        self._mdp, size = mdp, mdp.n_states
        self._dense = size <= _MOST_STATES_DENSE
        self._band = None if self._dense else _band_of(mdp)
        self._iterative = size > _MOST_STATES_FACTORED_AT_ONCE and self._band is None
        self._factored: Callable[[Floats, bool], Floats] | None = None

    def set_policy(self, probabilities: Floats) -> None:
        """Use the policy with these probabilities for each pair."""
        self._probabilities, self._factored = probabilities, None
        if not self._dense and self._band is None:
            chain = chain_of(self._mdp, probabilities * self._mdp.discount)
            self._matrix = sparse.eye_array(self._mdp.n_states, format="csr") - chain

    def move(self, mdp: MDP) -> None:
        """From the next policy on, use an MDP whose transitions have the same entries."""
        self._mdp = mdp

    def solve(
        self, rhs: Floats, *, transposed: bool = False, slack: float = 0.0, gain: float = 0.0
    ) -> Floats:
        """Solve for a vector or for each column.

        The residual may be `slack` times `rhs`, and an iteration starts from `gain` times it.
        """
        if self._iterative:
            with one_blas_thread():  # Waking threads takes longer than a dot product does.
                found = _iterated(self._matrix.T if transposed else self._matrix, rhs, slack, gain)
            if found is not None:
                return found
            self._iterative = False
        if self._factored is None and self._band is not None:
            self._factored = self._factor_band(self._band)
        elif self._factored is None:
            self._factored = self._factor_dense() if self._dense else self._factor_sparse()
        return self._factored(rhs, transposed)

    def visits(self, start: Floats, *, is_nearly_stationary: bool = False) -> Floats:
        """Return each state's discounted visits from `start`: none below 0, despite rounding."""
        gain = 1 / (1 - self._mdp.discount) if is_nearly_stationary else 0.0
        return np.maximum(self.solve(start, transposed=True, gain=gain), 0)

    @cached_property
    def _entries(self) -> tuple[Ints, Ints]:
        """Each transition's pair, and its flat position in a dense matrix or a banded one."""
        transitions = self._mdp.pair_transitions
        pairs = segment_of(transitions.indptr)
        rows, band = self._mdp.pairs.states[pairs].astype(np.int64), self._band
        if band is None:
            return pairs, rows * self._mdp.n_states + transitions.indices
        return pairs, rows * 3 * band + 2 * band + transitions.indices

    def _scattered(self, count: int) -> Floats:
        """Return −γ P_π as `count` numbers, laid out as `_entries` says."""
        pairs, positions = self._entries
        entries = -self._mdp.discount * self._probabilities[pairs] * self._mdp.pair_transitions.data
        return sums_by(positions, entries, count)

    def _factor_band(self, band: int) -> Callable[[Floats, bool], Floats]:
        rows = self._scattered(self._mdp.n_states * (3 * band + 1)).reshape(-1, 3 * band + 1)
        rows[:, 2 * band] += 1
        factors, pivots, singular = lapack.dgbtrf(rows.T, band, band, overwrite_ab=True)
        if singular:
            return _no_solution
        return lambda rhs, transposed: lapack.dgbtrs(
            factors, band, band, rhs, pivots, trans=not transposed
        )[0]

    def _factor_dense(self) -> Callable[[Floats, bool], Floats]:
        matrix = self._scattered((size := self._mdp.n_states) ** 2)
        matrix[:: size + 1] += 1
        # LAPACK reads by columns, so these are the factors of the transpose.
        factors, pivots, singular = lapack.dgetrf(matrix.reshape(size, size).T, overwrite_a=True)
        if singular:
            return _no_solution
        return lambda rhs, transposed: lapack.dgetrs(factors, pivots, rhs, trans=not transposed)[0]

    def _factor_sparse(self) -> Callable[[Floats, bool], Floats]:
        if (factors := sparse_factors(self._matrix)) is None:
            return _no_solution
        self._dense = factors.nnz > _WORTH_DENSE * self._mdp.n_states**2
        return lambda rhs, transposed: factors.solve(rhs, "T" if transposed else "N")


def _band_of(mdp: MDP) -> int | None:
    """Return how many states along the farthest transition leads, or None if that is many."""
    starts, successors = mdp.pair_transitions.indptr, mdp.pair_transitions.indices
    moving = np.flatnonzero(np.diff(starts))
    ends = successors[starts[moving]], successors[starts[moving + 1] - 1]
    band = max(int(np.abs(end - mdp.pairs.states[moving]).max(initial=0)) for end in ends)
    return band if band <= _WIDEST_BAND else None


def sparse_factors(system: Sparse) -> Any:
    """Return the LU factors of I − γ P, given as CSR, or None if it is singular."""
    from scipy.sparse.linalg import splu

    matrix = system.tocsc()
    degree = max(np.diff(matrix.indptr).max(), np.diff(system.indptr).max())
    # Minimum degree gives the sparser factors, but takes quadratic time at a hub.
    ordering = "COLAMD" if degree > 10 * math.sqrt(matrix.shape[0]) else "MMD_AT_PLUS_A"
    try:  # The matrix is diagonally dominant, so it needs no pivoting.
        return splu(matrix, ordering, diag_pivot_thresh=0, options={"SymmetricMode": True})
    except RuntimeError:
        return None


def _no_solution(rhs: Floats, _transposed: bool) -> Floats:
    return np.full(rhs.shape, np.nan)


def _iterated(matrix: Sparse, rhs: Floats, slack: float, gain: float) -> Floats | None:
    """Return the solution for a vector or each column, or None if factoring would be quicker."""
    from scipy.sparse.linalg import LinearOperator

    # Jacobi's preconditioner: a state that mostly stays put would otherwise slow all the others.
    stays, columns = 1 / np.maximum(matrix.diagonal(), EPSILON), []
    system, scaling = (
        LinearOperator(matrix.shape, product, dtype=np.float64)
        for product in (matrix.__matmul__, stays.__mul__)
    )
    for column in np.atleast_2d(rhs.T):
        solution = _iterate(system, scaling, np.ascontiguousarray(column), slack, gain)
        if solution is None:
            return None
        columns.append(solution)
    return np.array(columns).T.reshape(rhs.shape)


@lru_cache(maxsize=1)
def _noise(size: int) -> Floats:
    """Return a guess of pure noise: a sparse first residual would make BiCGSTAB break down."""
    return np.random.default_rng(0).normal(size=size) * (1e-3 / math.sqrt(size))


def _iterate(matrix: Any, scaling: Any, rhs: Floats, slack: float, gain: float) -> Floats | None:
    """Return the solution by restarted BiCGSTAB, or None if that drags."""
    from scipy.sparse.linalg import bicgstab

    solution, size, guess = gain * rhs, np.linalg.norm(rhs), _noise(len(rhs))
    for _ in range(3 + math.isqrt(len(rhs)) // _RESTART_AFTER):
        residual = rhs - matrix @ solution
        allowed = max(slack * size, BACKWARD_ERROR * (size + np.linalg.norm(solution)))
        if (left := np.linalg.norm(residual)) <= allowed:
            return solution
        rtol = max(0.5 * allowed / left, 1e-10)
        with np.errstate(all="ignore"):
            step, _ = bicgstab(
                matrix, residual / left, guess, rtol=rtol, maxiter=_RESTART_AFTER, M=scaling
            )
        if not np.isfinite(step).all():
            break
        solution += left * step
    return None
