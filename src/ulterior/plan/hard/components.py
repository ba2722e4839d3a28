"""End components (de Alfaro, 1997): sets of states that a policy can stay in and roam for ever."""

from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from ulterior.core.arrays import segment_of
from ulterior.core.native.jit import kernel
from ulterior.core.types import Bools, Floats, Ints
from ulterior.plan.hard.problem import Problem, from_rows, heading_for_end

NONE = -1


class Components(NamedTuple):
    """The maximal end components of a problem.

    Attributes:
        of_state: Each state's component, or `NONE`.
        inner: Whether each pair surely stays within its state's component.
    """

    size: int
    of_state: Ints
    inner: Bools


def end_components(problem: Problem, allowed: Bools) -> Components:
    """Return the maximal end components that use only the `allowed` pairs."""
    owners, matrix, n_states = problem.owners(), problem.matrix(), problem.n_states
    inner = allowed & (problem.ending() == 0)
    labels = np.zeros(n_states, np.int32)
    while len(pairs := np.flatnonzero(inner)):
        rows = matrix[pairs]
        row = segment_of(rows.indptr)
        sources = owners[pairs]
        graph = sparse.csr_array((rows.data, (sources[row], rows.indices)), (n_states, n_states))
        _, labels = connected_components(graph, connection="strong")
        kept = np.ones(len(pairs), np.bool_)
        kept[row[labels[sources[row]] != labels[rows.indices]]] = False
        if kept.all():
            break
        moves = np.bincount(row, rows.indices != sources[row]) > 0
        arrivals = rows.T.tocsr()
        exits = np.bincount(sources[kept & moves], minlength=n_states)
        _drop_dead_ends(arrivals.indptr, arrivals.indices, sources, exits, kept)
        inner[pairs] = kept
    of_state = np.full(n_states, NONE)
    members = np.unique(owners[inner])
    found, of_state[members] = np.unique(labels[members], return_inverse=True)
    return Components(len(found), of_state, inner)


@kernel
def _drop_dead_ends(bounds: Ints, arrivals: Ints, owners: Ints, exits: Ints, kept: Bools) -> None:
    """Drop every row that may enter a state with no `exits` left, and whatever follows from that.

    Without this, a chain of n states would take n searches to peel.
    """
    waiting = [state for state in range(len(exits)) if exits[state] == 0]
    while waiting:
        state = waiting.pop()
        for entry in range(bounds[state], bounds[state + 1]):
            row = arrivals[entry]
            if kept[row] and owners[row] != state:
                kept[row] = False
                exits[owners[row]] -= 1
                if exits[owners[row]] == 0:
                    waiting.append(owners[row])


class Quotient:
    """A problem in which each end component is one state, since moving within it is free.

    Attributes:
        problem: The merged problem. A component's own pairs are those that may leave it and, if
            `rewards_of_staying` is given, one that ends the episode with that reward.
        block: The state of `problem` that each original state became.
    """

    def __init__(
        self, original: Problem, components: Components, rewards_of_staying: Floats | None
    ) -> None:
        self._original, self._components = original, components
        alone = components.of_state == NONE
        self.block = np.where(alone, components.size + np.cumsum(alone) - 1, components.of_state)
        staying = np.empty(0) if rewards_of_staying is None else rewards_of_staying
        outer = np.flatnonzero(~components.inner)
        rows = original.matrix()[outer]
        starts = np.concatenate([np.zeros(len(staying), np.int32), rows.indptr])
        shape = len(staying) + len(outer), components.size + np.count_nonzero(alone)
        merged = sparse.csr_array((rows.data, self.block[rows.indices], starts), shape)
        owners = np.concatenate([np.arange(len(staying)), self.block[original.owners()[outer]]])
        order = np.argsort(owners, kind="stable")
        rewards = np.concatenate([staying, original.rewards[outer]])[order]
        self._origin = np.concatenate([np.full(len(staying), NONE), outer])[order]
        like = original._replace(can_end=True)
        self.problem = from_rows(owners[order], merged[order], rewards, like)

    def stays(self, chosen: Ints) -> Bools:
        """Return which original states never leave their component, under a merged policy."""
        return np.asarray(self._origin[chosen][self.block] == NONE)

    def expand(self, chosen: Ints, staying: Ints | None = None) -> Ints:
        """Return the original policy that does what a merged one does.

        Where it leaves a component, all of that component's states head for the way out.
        Elsewhere they take the pairs `staying`, by default any that stay.
        """
        original, inner = self._original, self._components.inner
        exits = self._origin[chosen]
        exits = exits[exits != NONE]
        expanded = original.best_pairs(inner.astype(float)) if staying is None else staying.copy()
        if inner.any():
            kept = np.union1d(np.flatnonzero(inner), exits)
            heading = heading_for_end(original.keeping(kept), np.where(inner[kept], 0.0, 1.0))
            expanded = np.where(heading == NONE, expanded, kept[heading])
        expanded[original.owners()[exits]] = exits
        return expanded
