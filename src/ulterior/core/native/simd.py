"""SIMD for kernels: eight floats as one value, and the machine operations on one or eight.

Numba vectorises neither short loops, such as one over eight features, nor `exp` and `log`. These
operations state the vector outright, and LLVM maps it to whatever the processor has.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

from ulterior.core.native.jit import inline
from ulterior.core.types import Floats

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


WIDTH = 8
_VECTOR = ir.VectorType(ir.DoubleType(), WIDTH)
_INTS = ir.VectorType(ir.IntType(32), WIDTH)
_LN2 = math.log(2)
_EXP_SERIES = tuple(1 / math.factorial(power) for power in range(13, -1, -1))
_ATANH_SERIES = tuple(2 / power for power in range(21, 0, -2))


class _Lanes(types.Type):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__(name="lanes")


_LANES = _Lanes()
register_model(_Lanes)(lambda manager, kind: models.PrimitiveModel(manager, kind, _VECTOR))


def padded(count: int) -> int:
    """Return `count` rounded up to a whole number of vectors."""
    return -(-count // WIDTH) * WIDTH


def aligned_zeros(*shape: int) -> Floats:
    """Return zeros that start on a cache line, so that no vector straddles two."""
    size = math.prod(shape)
    room = np.zeros(size + WIDTH)
    first = -room.ctypes.data // room.itemsize % WIDTH
    return room[first : first + size].reshape(shape)


def _address(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    data = context.make_array(signature.args[0])(context, builder, args[0]).data
    return builder.bitcast(builder.gep(data, [args[1]]), _VECTOR.as_pointer())


def _define_load(_typing: Any, array: Any, start: Any) -> Any:
    """load(array, start): eight floats from a flat position in a contiguous array."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(_address(context, builder, signature, args), align=8, typ=_VECTOR)

    return _LANES(array, types.int64), generate


def _define_store(_typing: Any, array: Any, start: Any, lanes: Any) -> Any:
    """store(array, start, lanes): the reverse of `load`."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.store(args[2], _address(context, builder, signature, args), align=8)

    return types.none(array, types.int64, _LANES), generate


def _define_spread(_typing: Any, value: Any) -> Any:
    """spread(value): the same float in every lane."""

    def generate(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        first = builder.insert_element(_VECTOR(None), args[0], cgutils.int32_t(0))
        return builder.shuffle_vector(first, first, ir.VectorType(cgutils.int32_t, WIDTH)(None))

    return _LANES(types.float64), generate


def _define_gather(_typing: Any, array: Any, indices: Any, start: Any) -> Any:
    """gather(array, indices, start): array[indices[start : start + 8]], for unsigned indices."""

    def generate(context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        data = context.make_array(array)(context, builder, args[0]).data
        places = builder.gep(context.make_array(indices)(context, builder, args[1]).data, [args[2]])
        gathered = _VECTOR(None)
        for lane in map(cgutils.int32_t, range(WIDTH)):
            index = builder.zext(builder.load(builder.gep(places, [lane])), ir.IntType(64))
            value = builder.load(builder.gep(data, [index]))
            gathered = builder.insert_element(gathered, value, lane)
        return gathered

    return _LANES(array, indices, types.int64), generate


load = intrinsic(_define_load)
store = intrinsic(_define_store)
spread = intrinsic(_define_spread)
gather = intrinsic(_define_gather)


def _teach(instruction: str, *operators: Any) -> None:
    apply = binary(lambda builder, a, b: getattr(builder, instruction)(a, b, flags=["contract"]))

    def choose(left, right):  # type: ignore[no-untyped-def]  # Must match the lambda's signature.
        return (lambda left, right: apply(left, right)) if left == right == _LANES else None

    for symbol in operators:
        overload(symbol, jit_options={"forceinline": True})(choose)


_teach("fadd", operator.add, operator.iadd)
_teach("fsub", operator.sub, operator.isub)
_teach("fmul", operator.mul, operator.imul)
_teach("fdiv", operator.truediv, operator.itruediv)


@unary
def _truncate(builder: Any, lanes: Any) -> Any:
    return builder.sitofp(builder.fptosi(lanes, _INTS), _VECTOR)


@inline
def exp(x: Any) -> Any:
    """exp(x) for x ≤ 0, including −inf."""
    x = larger(x, spread(-1023 * _LN2))
    twos = _truncate(x * spread(1 / _LN2) - spread(0.5))
    rest, series = x - twos * spread(_LN2), spread(0.0)
    for coefficient in _EXP_SERIES:
        series = series * rest + spread(coefficient)
    return series * two_to(twos)


@inline
def log(x: Any) -> Any:
    """log(x) for finite x ≥ 1."""
    twos = exponent_of(x * spread(math.sqrt(2)))
    power = two_to(twos)
    ratio, series = (x - power) / (x + power), spread(0.0)
    for coefficient in _ATANH_SERIES:
        series = series * (ratio * ratio) + spread(coefficient)
    return twos * spread(_LN2) + ratio * series
