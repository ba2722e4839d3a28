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

WIDTH = 8
_INT64, _INT32, _DOUBLE = ir.IntType(64), ir.IntType(32), ir.DoubleType()
_DOUBLES = ir.VectorType(_DOUBLE, WIDTH)
_MANTISSA_BITS, _EXPONENT_BIAS = 52, 1023
# A whole number below 2^52, added to 2^52, appears in the low bits of the sum.
_SHIFTER = 2.0**_MANTISSA_BITS + _EXPONENT_BIAS
_BITS_OF_2_TO_52 = (_EXPONENT_BIAS + _MANTISSA_BITS) << _MANTISSA_BITS
_LN2 = math.log(2)
_LN2_HIGH, _LN2_LOW = 0.6931471803691238, 1.9082149292705877e-10  # The first has only 32 bits.


class _VectorType(types.Type):  # type: ignore[misc]
    """Numba's name for `_DOUBLES`."""


_VECTOR = _VectorType("float64x8")
register_model(_VectorType)(lambda manager, kind: models.PrimitiveModel(manager, kind, _DOUBLES))


def padded(count: int) -> int:
    """Return `count` rounded up to a whole number of vectors."""
    return -(-count // WIDTH) * WIDTH


def aligned_zeros(*shape: int) -> Floats:
    """Return zeros that start on a cache line, so that no vector straddles two."""
    size = math.prod(shape)
    room = np.zeros(size + WIDTH)
    first = -room.ctypes.data // room.itemsize % WIDTH
    return room[first : first + size].reshape(shape)


@inline
def exp(x: Any) -> Any:
    """exp(x) in each lane, as 2^k times Taylor's series at x − k ln 2 (Cody and Waite, 1980).

    It is 0 below −708.7, where subnormal floats would slow all that follows, and inf above 709.4.
    """
    x = _clamped(x)
    twos = _rounded(x * splat(1 / _LN2))
    rest = x - twos * splat(_LN2_HIGH) - twos * splat(_LN2_LOW)
    return _exp_series(rest) * two_to(twos)


@inline
def log(x: Any) -> Any:
    """log(x) in each lane, as k ln 2 + 2 atanh((x − 2^k) / (x + 2^k)), for the nearest 2^k.

    It is NaN unless x is between 2^−1022 and 2^1022.
    """
    twos = exponent_of(x * splat(math.sqrt(2)))
    power = two_to(twos)
    ratio = (_nan_unless_normal(x) - power) / (x + power)
    return twos * splat(_LN2) + ratio * _atanh_series(ratio * ratio)


# Writing LLVM's code


def operation(define: Callable[..., Any]) -> Any:
    """Make a function for kernels from `define`, which maps types to a signature and its code."""
    return intrinsic(define)


def unary(emit: Callable[..., Any], result: Any = None) -> Any:
    def define(_typing: Any, x: Any) -> Any:
        return (result or x)(x), lambda _context, builder, _signature, args: emit(builder, *args)

    return operation(define)


def binary(emit: Callable[..., Any]) -> Any:
    def define(_typing: Any, x: Any, y: Any) -> Any:
        return x(x, x), lambda _context, builder, _signature, args: emit(builder, *args)

    return operation(define)


def constant(like: Any, number: float) -> Any:
    return like.type([number] * like.type.count if isinstance(like.type, ir.VectorType) else number)


def address(context: Any, builder: Any, kind: Any, array: Any, start: Any) -> Any:
    """Return a pointer to the flat position `start` in a contiguous array of the type `kind`."""
    return builder.gep(context.make_array(kind)(context, builder, array).data, [start])


def call(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


def _shuffle(builder: Any, x: Any, y: Any, order: list[int]) -> Any:
    return builder.shuffle_vector(x, y, ir.VectorType(_INT32, len(order))(order))


def _splat(builder: Any, value: Any, count: int = WIDTH) -> Any:
    first = builder.insert_element(ir.VectorType(value.type, count)(None), value, _INT32(0))
    return _shuffle(builder, first, first, [0] * count)


# Arithmetic. `larger`, `two_to` and `exponent_of` take single floats too.


def _bits(builder: Any, x: Any) -> Any:
    return builder.bitcast(x, ir.VectorType(_INT64, WIDTH) if x.type == _DOUBLES else _INT64)


def _larger(builder: Any, x: Any, y: Any) -> Any:
    """The larger, and `y` if either is NaN."""
    return builder.select(builder.fcmp_ordered(">", x, y), x, y)


def _two_to(builder: Any, power: Any) -> Any:
    """2^power for a whole power up to 1024, which gives inf; zero below −1022."""
    power = _larger(builder, power, constant(power, -_EXPONENT_BIAS))
    bits = _bits(builder, builder.fadd(power, constant(power, _SHIFTER)))
    return builder.bitcast(builder.shl(bits, constant(bits, _MANTISSA_BITS)), power.type)


def _exponent_of(builder: Any, x: Any) -> Any:
    """floor(log2 |x|), as a float; −1023 for zero and subnormal floats."""
    bits = _bits(builder, x)
    field = builder.and_(builder.lshr(bits, constant(bits, _MANTISSA_BITS)), constant(bits, 2047))
    shifted = builder.bitcast(builder.or_(field, constant(bits, _BITS_OF_2_TO_52)), x.type)
    return builder.fsub(shifted, constant(x, _SHIFTER), flags=["contract"])


@unary
def _clamped(builder: Any, x: Any) -> Any:
    """x, or the nearest point at which `exp` has reached 0 or inf. NaN stays NaN."""
    x, high = _larger(builder, constant(x, -1023 * _LN2), x), constant(x, 1024 * _LN2)
    return builder.select(builder.fcmp_ordered("<", high, x), high, x)


@unary
def _nan_unless_normal(builder: Any, x: Any) -> Any:
    low = builder.fcmp_ordered(">=", x, constant(x, 2.0**-1022))
    inside = builder.and_(low, builder.fcmp_ordered("<=", x, constant(x, 2.0**1022)))
    return builder.select(inside, x, constant(x, math.nan))


def _reduction(combine: Callable[..., Any]) -> Any:
    def emit(builder: Any, x: Any) -> Any:
        for step in (4, 2, 1):
            x = combine(builder, x, _shuffle(builder, x, x, [i ^ step for i in range(WIDTH)]))
        return builder.extract_element(x, _INT32(0))

    return unary(emit, types.float64)


def _polynomial(coefficients: list[float]) -> Any:
    """Σ coefficient · x^k. After two terms, the even and the odd ones are summed side by side."""

    def emit(builder: Any, x: Any) -> Any:
        def horner(at: Any, terms: list[Any]) -> Any:
            if len(terms) == 1:
                return terms[0]
            product = builder.fmul(horner(at, terms[1:]), at, flags=["contract"])
            return builder.fadd(product, terms[0], flags=["contract"])

        terms, square = [constant(x, each) for each in coefficients], builder.fmul(x, x)
        return horner(x, [*terms[:2], horner(square, terms[2::2]), horner(square, terms[3::2])])

    return unary(emit)


def _overload(instruction: str, *operators: Any) -> None:
    # Stating the flags keeps out "reassoc", which would undo the split of ln 2 in `exp`.
    apply = binary(lambda builder, a, b: getattr(builder, instruction)(a, b, flags=["contract"]))

    def choose(left, right):  # type: ignore[no-untyped-def]  # Must match the lambda's signature.
        return (lambda left, right: apply(left, right)) if left == right == _VECTOR else None

    for symbol in operators:
        overload(symbol, jit_options={"forceinline": True})(choose)


_overload("fadd", operator.add, operator.iadd)
_overload("fsub", operator.sub, operator.isub)
_overload("fmul", operator.mul, operator.imul)
_overload("fdiv", operator.truediv, operator.itruediv)
larger = binary(_larger)
two_to = unary(_two_to)
exponent_of = unary(_exponent_of)
reduce_max = _reduction(_larger)
reduce_sum = _reduction(ir.IRBuilder.fadd)
_exp_series = _polynomial([1 / math.factorial(power) for power in range(14)])
_atanh_series = _polynomial([2 / power for power in range(1, 22, 2)])
_rounded = unary(lambda builder, x: call(builder, f"llvm.rint.v{WIDTH}f64", _DOUBLES, x))


# Memory


@operation
def splat(_typing: Any, value: Any) -> Any:
    """splat(value): the same float in every lane."""
    return _VECTOR(types.float64), lambda _context, builder, _, args: _splat(builder, *args)


@operation
def load(_typing: Any, array: Any, start: Any) -> Any:
    """load(array, start): eight floats from a flat position in a contiguous array."""

    def generate(context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        pointer = builder.bitcast(address(context, builder, array, *args), _DOUBLES.as_pointer())
        return builder.load(pointer, align=8, typ=_DOUBLES)

    return _VECTOR(array, types.int64), generate


@operation
def store(_typing: Any, array: Any, start: Any, vector: Any) -> Any:
    """store(array, start, vector): the reverse of `load`."""

    def generate(context: Any, builder: Any, _signature: Any, args: Any) -> None:
        pointer = address(context, builder, array, *args[:2])
        builder.store(args[2], builder.bitcast(pointer, _DOUBLES.as_pointer()), align=8)

    return types.none(array, types.int64, _VECTOR), generate


@operation
def gather(_typing: Any, array: Any, indices: Any, start: Any) -> Any:
    """gather(array, indices, start): array[indices[start : start + 8]], for unsigned indices."""

    def generate(context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        places, gathered = address(context, builder, indices, *args[1:]), _DOUBLES(None)
        for lane in map(_INT32, range(WIDTH)):
            index = builder.zext(builder.load(builder.gep(places, [lane])), _INT64)
            value = builder.load(address(context, builder, array, args[0], index))
            gathered = builder.insert_element(gathered, value, lane)
        return gathered

    return _VECTOR(array, indices, types.int64), generate


def _row_piece(context: Any, builder: Any, kind: Any, args: Any) -> tuple[Any, Any]:
    """Return the address of matrix[i, j : j + 8], and a mask of the floats inside the row."""
    matrix, i, j = context.make_array(kind)(context, builder, args[0]), args[1], args[2]
    columns = [column for column in range(WIDTH) for _ in range(kind.dtype.bitwidth // 64)]
    offset = builder.mul(i, builder.extract_value(matrix.strides, 0))
    first = builder.gep(cgutils.pointer_add(builder, matrix.data, offset), [j])
    left = _splat(builder, builder.sub(builder.extract_value(matrix.shape, 1), j), len(columns))
    mask = builder.icmp_signed("<", left.type(columns), left)
    return builder.bitcast(first, ir.VectorType(_DOUBLE, len(columns)).as_pointer()), mask


@operation
def masked_load(_typing: Any, matrix: Any, i: Any, j: Any) -> Any:
    """masked_load(matrix, i, j): matrix[i, j : j + 8], with zeros past the end of the row.

    It gives a tuple of vectors: one for floats, or the real and the imaginary parts.
    """
    parts = matrix.dtype.bitwidth // 64

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pointer, mask = _row_piece(context, builder, matrix, args)
        vector = ir.VectorType(_DOUBLE, WIDTH * parts)
        name = f"llvm.masked.load.v{vector.count}f64.p0"
        floats = call(builder, name, vector, pointer, _INT32(8), mask, vector(None))
        orders = [list(range(part, vector.count, parts)) for part in range(parts)]
        vectors = [_shuffle(builder, floats, floats, order) for order in orders]
        return context.make_tuple(builder, signature.return_type, vectors)

    return types.UniTuple(_VECTOR, parts)(matrix, types.int64, types.int64), generate


@operation
def masked_store(_typing: Any, matrix: Any, i: Any, j: Any, vectors: Any) -> Any:
    """masked_store(matrix, i, j, vectors): the reverse of `masked_load`."""

    def generate(context: Any, builder: Any, _signature: Any, args: Any) -> None:
        pointer, mask = _row_piece(context, builder, matrix, args)
        parts = cgutils.unpack_tuple(builder, args[3])
        order = [lane + WIDTH * part for lane in range(WIDTH) for part in range(len(parts))]
        floats = _shuffle(builder, parts[0], parts[-1], order)
        name = f"llvm.masked.store.v{len(order)}f64.p0"
        call(builder, name, ir.VoidType(), floats, pointer, _INT32(8), mask)

    return types.none(matrix, types.int64, types.int64, vectors), generate
