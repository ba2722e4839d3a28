"""Dense matrix operations for kernels, on plain or extended floats.

BLAS knows no extended floats, and its calls cost more than most of these products: the typical
supernode of a road network is ten links across. A matrix that is written to needs contiguous rows.
"""

from typing import Any

import numpy as np

from ulterior.core.native.extended import (
    Numbers,
    add_product,
    added_up,
    as_float,
    load,
    plus,
    repeated,
    store,
    times,
)
from ulterior.core.native.intrinsics import corner, keep_scalar, never_inline, on_stack
from ulterior.core.native.jit import inline, inner
from ulterior.core.native.simd import WIDTH

_TILE_ROWS, _TILE_COLUMNS = 4, 2 * WIDTH  # Eight running sums keep the multipliers busy.
_PANEL = 128  # A strip of this many rows stays in the first cache, and a square in the second.
_ROWS_WORTH_A_COPY = 64
SMALLEST_PIVOT = 1e-12
"""A pivot below this cannot be told from zero, at which the sum over routes diverges."""


@inner
def clear(out: Numbers) -> None:
    """out = 0."""
    zeros = load(out, 0, out.shape[1])
    for i in range(out.shape[0]):
        for j in range(0, out.shape[1], WIDTH):
            store(out, i, j, zeros)


@inner
def copy(out: Numbers, source: Numbers) -> None:
    """Copy `source`, which may be transposed, to the top left of `out`."""
    never_inline()
    if source.strides[1] == source.itemsize:
        for i in range(source.shape[0]):
            for j in range(0, source.shape[1], WIDTH):
                store(out, i, j, load(source, i, j))
    else:
        for j in range(source.shape[1]):
            for i in range(source.shape[0]):
                keep_scalar()
                out[i, j] = source[i, j]


@inline
def dot(left: Numbers, i: int, right: Numbers, j: int) -> Any:
    """Return left[i] · right[j]."""
    total = load(left, i, left.shape[1])
    for k in range(0, left.shape[1], WIDTH):
        total = add_product(total, load(left, i, k), load(right, j, k))
    return added_up(total)


@inline
def add_multiple(out: Numbers, i: int, factor: Any, source: Numbers, j: int) -> None:
    """out[i] += factor × source[j]."""
    factors = repeated(factor)
    for k in range(0, out.shape[1], WIDTH):
        store(out, i, k, add_product(load(out, i, k), factors, load(source, j, k)))


@inline
def multiply_add(out: Numbers, left: Numbers, right: Numbers) -> None:
    """out += left @ right. Either factor may be transposed."""
    _product(out, left, right, np.bool_(True))


@inline
def multiply(out: Numbers, left: Numbers, right: Numbers) -> None:
    """out = left @ right."""
    _product(out, left, right, np.bool_(False))


@inner
def _product(out: Numbers, left: Numbers, right: Numbers, adds: Any) -> None:
    never_inline()
    room = on_stack(out, _PANEL, _TILE_COLUMNS)
    (n_rows, n_columns), n_terms = out.shape, len(right)
    for i in range(0, n_rows, _PANEL):
        end = min(i + _PANEL, n_rows)
        for k in range(0, max(n_terms, 1), _PANEL):
            terms = corner(left, 0, k, end, min(n_terms - k, _PANEL))
            for j in range(0, n_columns, _TILE_COLUMNS):
                strip = corner(right, k, j, terms.shape[1], min(n_columns - j, _TILE_COLUMNS))
                if right.strides[1] != right.itemsize or end - i > _ROWS_WORTH_A_COPY:
                    copy(room, strip)
                    strip = corner(room, 0, 0, strip.shape[0], strip.shape[1])
                for row in range(i, end, _TILE_ROWS):
                    _tile(out, row, j, terms, strip, j if adds or k else n_columns)


@inline
def _tile(out: Numbers, a: int, j: int, left: Numbers, strip: Numbers, old: int) -> None:
    """out[a : a + 4, j : j + 16] = the same from column `old` + left[a : a + 4] @ strip."""
    last = len(left) - 1  # At the bottom edge, the last row stands in for missing ones.
    b, c, d = min(a + 1, last), min(a + 2, last), min(a + 3, last)
    sums_a, sums_b = _load_two(out, a, old), _load_two(out, b, old)
    sums_c, sums_d = _load_two(out, c, old), _load_two(out, d, old)
    for k in range(len(strip)):
        right = _load_two(strip, k, 0)
        sums_a = _add_two(sums_a, left[np.uint64(a), np.uint64(k)], right)
        sums_b = _add_two(sums_b, left[np.uint64(b), np.uint64(k)], right)
        sums_c = _add_two(sums_c, left[np.uint64(c), np.uint64(k)], right)
        sums_d = _add_two(sums_d, left[np.uint64(d), np.uint64(k)], right)
    _store_two(out, a, j, sums_a)
    _store_two(out, b, j, sums_b)
    _store_two(out, c, j, sums_c)
    _store_two(out, d, j, sums_d)


@inline
def _load_two(matrix: Numbers, i: int, j: int) -> Any:
    return load(matrix, i, j), load(matrix, i, j + WIDTH)


@inline
def _add_two(sums: Any, left: Any, right: Any) -> Any:
    factor = repeated(left)
    return add_product(sums[0], factor, right[0]), add_product(sums[1], factor, right[1])


@inline
def _store_two(matrix: Numbers, i: int, j: int, sums: Any) -> None:
    store(matrix, i, j, sums[0])
    store(matrix, i, j + WIDTH, sums[1])


@inner
def sum_powers(matrix: Numbers) -> float:
    """Replace a non-negative matrix M by I + M + M² + …, which is (I − M)⁻¹ if it converges.

    This is Kleene's algorithm: step k admits the routes that pass through k any number of times.
    It converges exactly when every pivot, 1 − M[k, k], is positive.

    Returns:
        The first pivot that is not positive, or else 1.
    """
    size = len(matrix)
    for k in range(size):
        pivot: float = 1 - as_float(matrix[k, k])
        if not pivot > SMALLEST_PIVOT:
            return pivot
        rounds = 1 / pivot
        for i in range(size):
            if i != k and matrix[i, k].real != 0:
                add_multiple(matrix, i, times(matrix[i, k], rounds), matrix, k)
        add_multiple(matrix, k, times(matrix[k, k], rounds), matrix, k)
    for k in range(size):
        keep_scalar()
        matrix[k, k] = plus(matrix[k, k], 1.0)
    return 1.0
