"""The few machine operations that `arithmetic` and `dense` need and Numba does not offer.

An operation on floats takes either one float or a vector of eight (see `simd`).
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from numba.np.arrayobj import populate_array

from ulterior.core.native.simd import WIDTH, binary, constant, emit_larger, unary

_INTEGER, _DOUBLE, _INDEX = ir.IntType(64), ir.DoubleType(), ir.IntType(32)
_EXPONENT_OF_ZERO = -1e15


def _call(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


def _unless_zero(builder: Any, mantissa: Any, exponent: Any) -> Any:
    is_zero = builder.fcmp_ordered("==", mantissa, constant(mantissa, 0.0))
    return builder.select(is_zero, constant(exponent, _EXPONENT_OF_ZERO), exponent)


def _shuffle(builder: Any, x: Any, y: Any, order: list[int]) -> Any:
    return builder.shuffle_vector(x, y, ir.VectorType(_INDEX, len(order))(order))


def _fold(combine: Callable[..., Any]) -> Any:
    def emit(builder: Any, x: Any) -> Any:
        for step in (4, 2, 1):
            x = combine(builder, x, _shuffle(builder, x, x, [i ^ step for i in range(WIDTH)]))
        return builder.extract_element(x, _INDEX(0))

    return unary(emit, types.float64)


unless_zero = binary(_unless_zero)
largest_lane = _fold(emit_larger)
sum_of_lanes = _fold(ir.IRBuilder.fadd)


def _floats_in(matrix: Any) -> int:
    return 2 if isinstance(matrix.dtype, types.Complex) else 1


def _row_piece(context: Any, builder: Any, kind: Any, args: Any) -> tuple[Any, Any]:
    """Return the address of matrix[i, j : j + 8], and a mask of what lies inside the row."""
    matrix, i, j = context.make_array(kind)(context, builder, args[0]), args[1], args[2]
    count = WIDTH * _floats_in(kind)
    row = cgutils.pointer_add(
        builder, matrix.data, builder.mul(i, builder.extract_value(matrix.strides, 0))
    )
    address = builder.bitcast(builder.gep(row, [j]), ir.VectorType(_DOUBLE, count).as_pointer())
    left = builder.sub(builder.extract_value(matrix.shape, 1), j)
    columns = ir.VectorType(_INTEGER, count)([lane // _floats_in(kind) for lane in range(count)])
    lefts = builder.insert_element(columns, left, _INDEX(0))
    mask = builder.icmp_signed("<", columns, _shuffle(builder, lefts, lefts, [0] * count))
    return address, mask


def _define_read(_typing: Any, matrix: Any, i: Any, j: Any, lanes: Any) -> Any:
    """read(matrix, i, j, any_vector): eight elements, as a vector for each float in an element."""
    parts = _floats_in(matrix)

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address, mask = _row_piece(context, builder, matrix, args)
        vector = ir.VectorType(_DOUBLE, WIDTH * parts)
        name = f"llvm.masked.load.v{vector.count}f64.p0"
        floats = _call(builder, name, vector, address, _INDEX(8), mask, vector(None))
        orders = [list(range(part, vector.count, parts)) for part in range(parts)]
        vectors = [_shuffle(builder, floats, floats, order) for order in orders]
        return context.make_tuple(builder, signature.return_type, vectors)

    return types.UniTuple(lanes, parts)(matrix, types.int64, types.int64, lanes), generate


def _define_write(_typing: Any, matrix: Any, i: Any, j: Any, vectors: Any) -> Any:
    """write(matrix, i, j, vectors): the reverse of `read`."""

    def generate(context: Any, builder: Any, _signature: Any, args: Any) -> None:
        address, mask = _row_piece(context, builder, matrix, args)
        parts = cgutils.unpack_tuple(builder, args[3])
        order = [lane + WIDTH * part for lane in range(WIDTH) for part in range(len(parts))]
        floats = _shuffle(builder, parts[0], parts[-1], order)
        name = f"llvm.masked.store.v{len(order)}f64.p0"
        _call(builder, name, ir.VoidType(), floats, address, _INDEX(8), mask)

    return types.none(matrix, types.int64, types.int64, vectors), generate


def _matrix_at(context: Any, builder: Any, kind: Any, data: Any, shape: Any, pitch: Any) -> Any:
    matrix = context.make_array(kind)(context, builder)
    size = _INTEGER(kind.dtype.bitwidth // 8)
    strides = [builder.mul(pitch, size), size]
    populate_array(matrix, data, shape, strides, size, meminfo=None)
    return matrix._getvalue()


def _define_window(_typing: Any, array: Any, start: Any, rows: Any, columns: Any) -> Any:
    """window(array, start, rows, columns): a matrix that views a contiguous array from `start`.

    Unlike a slice it holds no reference, which threads would fight to count.
    """
    kind = types.Array(array.dtype, 2, "A")

    def generate(context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        data = builder.gep(context.make_array(array)(context, builder, args[0]).data, [args[1]])
        return _matrix_at(context, builder, kind, data, args[2:], args[3])

    return kind(array, types.int64, types.int64, types.int64), generate


def _define_spaced(_typing: Any, array: Any, rows: Any, columns: Any) -> Any:
    """spaced(array, rows, columns): a `window` whose rows are padded to whole vectors.

    A load must wait for any recent store that it overlaps, even in lanes that are masked.
    """
    kind = types.Array(array.dtype, 2, "A")

    def generate(context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        data = context.make_array(array)(context, builder, args[0]).data
        pitch = builder.and_(builder.add(args[2], _INTEGER(WIDTH - 1)), _INTEGER(-WIDTH))
        return _matrix_at(context, builder, kind, data, args[1:], pitch)

    return kind(array, types.int64, types.int64), generate


def _define_corner(_typing: Any, matrix: Any, i: Any, j: Any, rows: Any, columns: Any) -> Any:
    """corner(matrix, i, j, rows, columns): the slice from [i, j] of that shape, unchecked."""

    def generate(context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        whole, view = (context.make_array(matrix)(context, builder, of) for of in (args[0], None))
        strides = cgutils.unpack_tuple(builder, whole.strides)
        offset = builder.add(*map(builder.mul, args[1:3], strides))
        data = cgutils.pointer_add(builder, whole.data, offset)
        populate_array(view, data, args[3:], strides, whole.itemsize, meminfo=None)
        return view._getvalue()

    return matrix(matrix, *[types.int64] * 4), generate


def _define_on_stack(_typing: Any, like: Any, rows: Any, columns: Any) -> Any:
    """on_stack(like, rows, columns): an unset matrix of a constant size, for this call only."""
    kind = types.Array(like.dtype, 2, "A")

    def generate(context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        size = rows.literal_value * columns.literal_value
        data = cgutils.alloca_once(builder, context.get_data_type(like.dtype), size)
        data.align = 64
        return _matrix_at(context, builder, kind, data, args[1:], args[2])

    return kind(like, rows, columns), generate


def _hint(emit: Callable[[Any], Any]) -> Any:
    def generate(context: Any, builder: Any, _signature: Any, _args: Any) -> Any:
        emit(builder)
        return context.get_dummy_value()

    return intrinsic(lambda _typing: (types.none(), generate))


keep_scalar = _hint(lambda builder: builder.fence("acq_rel", "singlethread"))
"""Keeps LLVM from turning this loop into gathers and scatters, which are slower than it is."""

never_inline = _hint(lambda builder: builder.function.attributes.add("noinline"))
"""Keeps LLVM from copying this function into each caller, and compiling every copy."""

read = intrinsic(_define_read)
write = intrinsic(_define_write)
window = intrinsic(_define_window)
spaced = intrinsic(_define_spaced)
corner = intrinsic(_define_corner)
on_stack = intrinsic(prefer_literal=True)(_define_on_stack)
