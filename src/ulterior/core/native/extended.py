"""Floats of extended range, and arithmetic that works on those and on plain floats alike.

The weight of a long route, exp(reward), is too small for a float once the reward is below −708.
An *extended* float is mantissa × 2^exponent, with an exponent of any size. It is stored as a
complex128: the real part is the mantissa and the imaginary part the exponent, so that any float
is also an extended one. *Plain* floats are several times quicker.

Kernels do all their arithmetic through this module, so each is written once and compiled for
whichever kind its arrays hold. The last group of operations takes eight numbers at a time.
"""

import math
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from numba import types
from numba.extending import overload
from numpy.typing import NDArray

from ulterior.core.native import simd
from ulterior.core.native.jit import inline
from ulterior.core.native.simd import exponent_of, larger, splat, two_to
from ulterior.core.types import Floats

Numbers: TypeAlias = NDArray[Any]
"""An array of plain or of extended floats."""

PLAIN, EXTENDED = np.dtype(np.float64), np.dtype(np.complex128)
_LOG_2 = math.log(2)
_LARGEST_LOG = 1e13  # Keeps sums of exponents exact, and above that of zero.
_EXPONENT_OF_ZERO = -1e15


def from_logs(logs: Floats, kind: np.dtype[Any]) -> Numbers:
    """Return exp(logs) as numbers of the given kind."""
    with np.errstate(over="ignore"):
        if kind == PLAIN:
            return np.exp(logs)
        exponents = np.floor(np.clip(logs, -_LARGEST_LOG, _LARGEST_LOG) / _LOG_2)
        numbers: Numbers = np.exp(logs - exponents * _LOG_2).astype(EXTENDED)
    numbers.imag = exponents
    return numbers


def to_logs(numbers: Numbers) -> Floats:
    """Return the logarithm of each number, which is −inf for zero."""
    with np.errstate(divide="ignore"):
        logs: Floats = np.log(numbers.real) + numbers.imag * _LOG_2
    return logs


def _by_kind(plain: Callable[..., Any], extended: Callable[..., Any]) -> Callable[..., Any]:
    """Return a function for kernels, which is `plain` or `extended` by its first argument."""

    def either(*arguments: Any) -> Any:
        raise TypeError("Only kernels can call this.")

    def choose(*arguments: Any) -> Any:
        first = arguments[0]
        element = first.dtype if isinstance(first, types.Array) else first
        return extended if isinstance(element, types.Complex | types.BaseTuple) else plain

    overload(either, strict=False, jit_options={"forceinline": True, "error_model": "numpy"})(
        choose
    )
    return either


# In a register, an extended float is a pair (mantissa, exponent), of floats or of vectors.


@simd.binary
def _unless_zero(builder: Any, mantissa: Any, exponent: Any) -> Any:
    is_zero = builder.fcmp_ordered("==", mantissa, simd.constant(mantissa, 0.0))
    return builder.select(is_zero, simd.constant(exponent, _EXPONENT_OF_ZERO), exponent)


@inline
def _pair(mantissa: Any, exponent: Any) -> Any:
    """Zero gets an exponent below all others, so that it never sets the scale of a sum."""
    return mantissa, _unless_zero(mantissa, exponent)


@inline
def _pair_sum(x: Any, y: Any) -> Any:
    top = larger(x[1], y[1])
    return x[0] * two_to(x[1] - top) + y[0] * two_to(y[1] - top), top


@inline
def _normalised(x: Any) -> Any:
    """Return the same number with a mantissa between 1 and 2."""
    shift = exponent_of(x[0])
    return x[0] * two_to(x[1] - x[1] - shift), x[1] + shift


@inline
def _stored(x: Any) -> complex:
    mantissa, exponent = _normalised(x)
    return complex(mantissa, exponent)


@inline
def _added_up(x: Any) -> complex:
    top = simd.reduce_max(x[1])
    return _stored((simd.reduce_sum(x[0] * two_to(x[1] - splat(top))), top))


plus = _by_kind(
    lambda x, y: x + y,
    lambda x, y: _stored(_pair_sum(_pair(x.real, x.imag), _pair(y.real, y.imag))),
)
times = _by_kind(lambda x, y: x * y, lambda x, y: _stored((x.real * y.real, x.imag + y.imag)))
over = _by_kind(lambda x, y: x / y, lambda x, y: _stored((x.real / y.real, x.imag - y.imag)))
as_float = _by_kind(lambda x: x, lambda x: x.real * two_to(min(x.imag, 1023.0)))

load = _by_kind(
    lambda matrix, i, j: simd.masked_load(matrix, i, j)[0],
    lambda matrix, i, j: _pair(*simd.masked_load(matrix, i, j)),
)
"""load(matrix, i, j): matrix[i, j : j + 8], with zeros past the end of the row."""

store = _by_kind(
    lambda matrix, i, j, eight: simd.masked_store(matrix, i, j, (eight,)),
    lambda matrix, i, j, eight: simd.masked_store(matrix, i, j, _normalised(eight)),
)
"""store(matrix, i, j, eight): the reverse of `load`."""

repeated = _by_kind(
    lambda x: splat(x), lambda x: (splat(x.real), splat(_unless_zero(x.real, x.imag)))
)
"""repeated(x): eight copies of one number."""

add_product = _by_kind(
    lambda total, x, y: total + x * y,
    lambda total, x, y: _pair_sum(total, (x[0] * y[0], x[1] + y[1])),
)
"""add_product(total, x, y): total + x × y, for each of the eight."""

added_up = _by_kind(lambda eight: simd.reduce_sum(eight), lambda eight: _added_up(eight))
"""added_up(eight): their sum, as one number."""
