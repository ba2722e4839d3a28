"""Dense matrix operations for kernels, on plain or wide numbers.

BLAS knows no wide numbers, and its calls cost more than most of these products: the typical block
of a road network is ten links across. A matrix that is written to must have contiguous rows.
"""

from typing import Any

from ulterior.core.jit import inline, inner
from ulterior.core.lanes import WIDTH
from ulterior.routes.arithmetic import (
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
from ulterior.routes.intrinsics import on_stack

_TILE_ROWS, _TILE_COLUMNS = 4, 2 * WIDTH  # Eight running sums keep the multipliers busy.
_PANEL = 128  # A strip of this many rows stays in the first cache, and a square in the second.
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
    if source.strides[1] == source.itemsize:
        for i in range(source.shape[0]):
            for j in range(0, source.shape[1], WIDTH):
                store(out, i, j, load(source, i, j))
    else:
        for j in range(source.shape[1]):
            for i in range(source.shape[0]):
                out[i, j] = source[i, j]


@inline
def dot(left: Numbers, i: int, right: Numbers, j: int, count: int) -> Any:
    """Return left[i, :count] · right[j, :count]."""
    left, right = left[:, :count], right[:, :count]
    total = load(left, i, count)
    for k in range(0, count, WIDTH):
        total = add_product(total, load(left, i, k), load(right, j, k))
    return added_up(total)


@inline
def add_multiple(out: Numbers, i: int, factor: Any, source: Numbers, j: int) -> None:
    """out[i] += factor × source[j]."""
    factors = repeated(factor)
    for k in range(0, out.shape[1], WIDTH):
        store(out, i, k, add_product(load(out, i, k), factors, load(source, j, k)))


@inner
def multiply_add(out: Numbers, left: Numbers, right: Numbers) -> None:
    """out += left @ right. Either factor may be transposed."""
    strip = on_stack(out, _PANEL, _TILE_COLUMNS)
    for i in range(0, left.shape[0], _PANEL):
        for k in range(0, left.shape[1], _PANEL):
            square = left[i : i + _PANEL, k : k + _PANEL]
            for j in range(0, out.shape[1], _TILE_COLUMNS):
                copy(strip, right[k : k + _PANEL, j : j + _TILE_COLUMNS])
                for row in range(0, len(square), _TILE_ROWS):
                    _add_tile(out, i + row, j, square, row, strip)


@inner
def multiply(out: Numbers, left: Numbers, right: Numbers) -> None:
    """out = left @ right."""
    clear(out)
    multiply_add(out, left, right)


@inline
def _add_tile(out: Numbers, i: int, j: int, left: Numbers, row: int, strip: Numbers) -> None:
    """out[i : i + 4, j : j + 16] += left[row : row + 4] @ strip, summed in registers."""
    last = len(left) - 1 - row  # At the bottom edge, the last row stands in for missing ones.
    b, c, d = min(1, last), min(2, last), min(3, last)
    sums_a, sums_b = _load_two(out, i, j), _load_two(out, i + b, j)
    sums_c, sums_d = _load_two(out, i + c, j), _load_two(out, i + d, j)
    for k in range(left.shape[1]):
        right = _load_two(strip, k, 0)
        sums_a = _add_two(sums_a, left, row, k, right)
        sums_b = _add_two(sums_b, left, row + b, k, right)
        sums_c = _add_two(sums_c, left, row + c, k, right)
        sums_d = _add_two(sums_d, left, row + d, k, right)
    _store_two(out, i, j, sums_a)
    _store_two(out, i + b, j, sums_b)
    _store_two(out, i + c, j, sums_c)
    _store_two(out, i + d, j, sums_d)


@inline
def _load_two(matrix: Numbers, i: int, j: int) -> Any:
    return load(matrix, i, j), load(matrix, i, j + WIDTH)


@inline
def _add_two(sums: Any, left: Numbers, i: int, k: int, right: Any) -> Any:
    factor = repeated(left[i, k])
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
        for step in range(1, size + 1):
            i = k + step - (size if k + step >= size else 0)  # Row k last: the others read it.
            add_multiple(matrix, i, times(matrix[i, k], 1 / pivot), matrix, k)
    for k in range(size):
        matrix[k, k] = plus(matrix[k, k], 1.0)
    return 1.0
