"""Searches of a graph that is given as a sparse matrix."""

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

from ulterior.core.types import Bools, Ints, Sparse


def reachable(arcs: Sparse, starts: Ints) -> Bools:
    """Return the nodes to which the stored entries of a CSR matrix lead from any of `starts`."""
    # One search, from an extra node that leads to them all.
    n, indices = arcs.shape[0], np.concatenate([arcs.indices, starts])
    rows = np.ones(len(indices)), indices, np.append(arcs.indptr, len(indices))
    found = np.zeros(n + 1, np.bool_)
    extended = sparse.csr_array(rows, (n + 1, n + 1))
    found[csgraph.breadth_first_order(extended, n, return_predecessors=False)] = True
    return found[:n]
