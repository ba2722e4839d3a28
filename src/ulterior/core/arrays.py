"""Small array operations that several layers need."""

from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from ulterior.core.errors import InputError
from ulterior.core.frames import plain_array
from ulterior.core.types import Bools, Floats, Ints, Seed, Sparse

A = TypeVar("A", bound=NDArray[Any])

EPSILON = 2.0**-52
"""The gap between 1 and the next float."""

_BLOCK = 10


def as_floats(name: str, values: Any) -> Floats:
    """Return `values` as a float array (not a copy if it is one), or say why it is not one.

    Whatever is missing or masked becomes NaN. Labels play no part: see `model.checking`.
    """
    if type(values) is np.ndarray and values.dtype == np.float64:
        return values
    if hasattr(type(values), "toarray"):
        raise InputError(f"{name} is a sparse matrix; give a dense array (.toarray()).")
    try:
        array = plain_array(values)
        if array.dtype.kind in "cmM":
            raise TypeError(f"it holds {array.dtype}")
        return array.astype(np.float64, copy=False)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must be a rectangular array of numbers ({error}).") from error


def dense(matrix: Any) -> Floats:
    """Return a sparse array as a dense one, and a dense one as it is."""
    return np.asarray(matrix.toarray() if hasattr(matrix, "toarray") else matrix)


def frozen(array: A) -> A:
    """Return a read-only view of `array`."""
    view = array.view()
    view.flags.writeable = False
    return view


def unsigned(indices: Ints) -> Ints:
    """Return a view that spares kernels the check for negative indices."""
    return indices.view(f"u{indices.itemsize}")


def offsets_of(lengths: Ints) -> Ints:
    """Return where each segment starts, and the total last: [2, 3] gives [0, 2, 5]."""
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


def segment_of(offsets: Ints) -> Ints:
    """Return each element's segment: offsets [0, 2, 5] give [0, 0, 1, 1, 1]."""
    return np.repeat(np.arange(len(offsets) - 1, dtype=np.int32), np.diff(offsets))


def members(start: Ints, chosen: Ints) -> tuple[Ints, Ints]:
    """Return the offsets of the `chosen` segments when put end to end, and their elements."""
    offsets = offsets_of(np.diff(start)[chosen])
    return offsets, np.arange(offsets[-1]) + (start[chosen] - offsets[:-1])[segment_of(offsets)]


def grouped(groups: Ints, n_groups: int) -> tuple[Ints, Ints]:
    """Return where each group starts, and the members in order of their group."""
    return offsets_of(np.bincount(groups, minlength=n_groups)), np.argsort(groups, kind="stable")


def first_largest(values: Floats, offsets: Ints) -> Ints:
    """Return where each segment's largest value stands, the first on a tie."""
    largest = np.repeat(np.maximum.reduceat(values, offsets[:-1]), np.diff(offsets))
    winners = np.flatnonzero(values == largest)
    return winners[np.searchsorted(winners, offsets[:-1])]


def sums_by(keys: Ints, weights: Floats, n_keys: int = 0) -> Floats:
    """Return the total weight, or row of them, of each key from 0, and of `n_keys` at least."""
    if np.ndim(weights) == 2:
        return np.column_stack([sums_by(keys, column, n_keys) for column in weights.T])
    return np.asarray(np.bincount(keys, weights, n_keys), np.float64)


def groups_of(keys: Ints) -> Iterator[tuple[int, Ints]]:
    """Yield each distinct key in order, with the positions that hold it."""
    order = np.argsort(keys, kind="stable")
    for rows in np.split(order, np.flatnonzero(np.diff(keys[order])) + 1) if len(keys) else []:
        yield int(keys[rows[0]]), rows


def positions_in(ordered: NDArray[Any], wanted: NDArray[Any]) -> Ints:
    """Return where each of `wanted` stands in the sorted array `ordered`, or −1."""
    if len(ordered) == 0:
        return np.full(np.shape(wanted), -1)
    found = np.minimum(np.searchsorted(ordered, wanted), len(ordered) - 1)
    return np.where(ordered[found] == wanted, found, -1)


def distinct(values: NDArray[Any]) -> tuple[NDArray[Any], Ints]:
    """Return the distinct values of a flat array in order, and each one's position among them."""
    if values.dtype.kind in "iu" and len(values):
        low, high = int(values.min()), int(values.max())
        if low >= 0 and high <= 4 * len(values):
            found, positions = renumber(values, high + 1)
            return found.astype(values.dtype), positions
        if high - low <= 4 * len(values) and high < 2**63:
            found, positions = renumber(np.subtract(values, low, dtype=np.int64), high - low + 1)
            return (found + low).astype(values.dtype), positions
    return np.unique(values, return_inverse=True)


def renumber(keys: Ints, n_possible: int) -> tuple[Ints, Ints]:
    """Return the distinct `keys` in order, and each key's position among them.

    Keys lie in [0, n_possible). Where that range is small, a table replaces the sort.
    """
    if n_possible > 4 * len(keys) + 1024:
        return np.unique(keys, return_inverse=True)
    present = np.zeros(n_possible, np.bool_)
    present[keys] = True
    return np.flatnonzero(present), (np.cumsum(present, dtype=np.int32) - 1)[keys]


def combined(columns: Sequence[Any], count: int) -> tuple[Ints, Ints]:
    """Return a row that holds each distinct combination of values, in order, and each row's."""
    keys: Ints = np.zeros(count, np.int64)
    size = 1
    for column in columns:
        values, codes = distinct(column)
        if size * len(values) >= 2**62:
            found, keys = renumber(keys, size)
            size = len(found)
        keys, size = keys * np.int64(len(values)) + codes, size * len(values)
    found, keys = renumber(keys, size)
    examples = np.empty(len(found), np.int64)
    examples[keys] = np.arange(count)
    return examples, keys


def spread_order(count: int, seed: Seed) -> Ints:
    """Return 0 to `count` − 1 in a random order, any stretch of which is spread evenly over them.

    A file may be sorted by its outcome. A plain permutation with a fixed seed would then make the
    same error on every such file. Here each ten neighbours give a stretch its share of them.
    It sees positions alone, and never an outcome.
    """
    # A stream of its own: the data may have been simulated from this very seed.
    rng = np.random.default_rng(np.random.default_rng(seed).integers(2**63))
    ranks = rng.permuted(np.tile(np.arange(_BLOCK), (count // _BLOCK + 1, 1)), axis=1)
    return np.argsort(ranks.ravel()[:count] + rng.random(count))


def reachable(arcs: Sparse, starts: Ints) -> Bools:
    """Return the nodes to which the stored entries of a CSR matrix lead from any of `starts`."""
    from scipy import sparse
    from scipy.sparse import csgraph

    # One search, from an extra node that leads to them all.
    n, indices = arcs.shape[0], np.concatenate([arcs.indices, starts])
    rows = np.ones(len(indices)), indices, np.append(arcs.indptr, len(indices))
    found = np.zeros(n + 1, np.bool_)
    extended = sparse.csr_array(rows, (n + 1, n + 1))
    found[csgraph.breadth_first_order(extended, n, return_predecessors=False)] = True
    return found[:n]
