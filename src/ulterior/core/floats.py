"""Machine operations for kernels, each of which takes either one float or a vector of them."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba.extending import intrinsic

_INTEGER = ir.IntType(64)
_MANTISSA_BITS, _EXPONENT_BIAS = 52, 1023
# A whole number below 2^52, added to 2^52, appears in the low bits of the sum.
_SHIFTER = 2.0**_MANTISSA_BITS + _EXPONENT_BIAS
_BITS_OF_2_TO_52 = (_EXPONENT_BIAS + _MANTISSA_BITS) << _MANTISSA_BITS


def _like(value: Any, element: Any) -> Any:
    """Return the type `element`, or a vector of it if `value` is a vector."""
    is_vector = isinstance(value.type, ir.VectorType)
    return ir.VectorType(element, value.type.count) if is_vector else element


def constant(like: Any, number: float) -> Any:
    return like.type([number] * like.type.count if isinstance(like.type, ir.VectorType) else number)


def unary(emit: Callable[..., Any], result: Any = None) -> Any:
    def define(_typing: Any, x: Any) -> Any:
        return (result or x)(x), lambda _context, builder, _signature, args: emit(builder, *args)

    return intrinsic(define)


def binary(emit: Callable[..., Any]) -> Any:
    def define(_typing: Any, x: Any, y: Any) -> Any:
        return x(x, x), lambda _context, builder, _signature, args: emit(builder, *args)

    return intrinsic(define)


def emit_larger(builder: Any, x: Any, y: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", x, y), x, y)


def _two_to(builder: Any, power: Any) -> Any:
    """2^power for a whole power up to 1023; zero where that would underflow."""
    power = emit_larger(builder, power, constant(power, -_EXPONENT_BIAS))
    bits = builder.bitcast(builder.fadd(power, constant(power, _SHIFTER)), _like(power, _INTEGER))
    return builder.bitcast(builder.shl(bits, constant(bits, _MANTISSA_BITS)), power.type)


def _exponent_of(builder: Any, x: Any) -> Any:
    """floor(log2 |x|), as a float."""
    bits = builder.bitcast(x, _like(x, _INTEGER))
    field = builder.and_(builder.lshr(bits, constant(bits, _MANTISSA_BITS)), constant(bits, 2047))
    shifted = builder.bitcast(builder.or_(field, constant(bits, _BITS_OF_2_TO_52)), x.type)
    return builder.fsub(shifted, constant(x, _SHIFTER), flags=["contract"])


larger = binary(emit_larger)
two_to = unary(_two_to)
exponent_of = unary(_exponent_of)
