"""What kernels need of LLVM besides SIMD: matrices that count no references, and three hints."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from numba.np.arrayobj import populate_array

from ulterior.core.native.simd import WIDTH, address, call, constant, operation


def _matrix_at(context: Any, builder: Any, kind: Any, data: Any, shape: Any, pitch: Any) -> Any:
    matrix = context.make_array(kind)(context, builder)
    size = constant(pitch, kind.dtype.bitwidth // 8)
    strides = [builder.mul(pitch, size), size]
    populate_array(matrix, data, shape, strides, size, meminfo=None)
    return matrix._getvalue()


@operation
def window(_typing: Any, array: Any, start: Any, rows: Any, columns: Any) -> Any:
    """window(array, start, rows, columns): a matrix that views a contiguous array from `start`.

    Unlike a slice it holds no reference, which threads would fight to count.
    """
    kind = types.Array(array.dtype, 2, "A")

    def generate(context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        data = address(context, builder, array, *args[:2])
        return _matrix_at(context, builder, kind, data, args[2:], args[3])

    return kind(array, types.int64, types.int64, types.int64), generate


@operation
def spaced(_typing: Any, array: Any, rows: Any, columns: Any) -> Any:
    """spaced(array, rows, columns): a `window` whose rows are padded to whole vectors.

    A load must wait for any recent store that it overlaps, even in lanes that are masked.
    """
    kind = types.Array(array.dtype, 2, "A")

    def generate(context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        data = context.make_array(array)(context, builder, args[0]).data
        pitch = builder.add(args[2], constant(args[2], WIDTH - 1))
        pitch = builder.and_(pitch, constant(pitch, -WIDTH))
        return _matrix_at(context, builder, kind, data, args[1:], pitch)

    return kind(array, types.int64, types.int64), generate


@operation
def corner(_typing: Any, matrix: Any, i: Any, j: Any, rows: Any, columns: Any) -> Any:
    """corner(matrix, i, j, rows, columns): the slice from [i, j] of that shape, unchecked."""

    def generate(context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        whole, view = (context.make_array(matrix)(context, builder, of) for of in (args[0], None))
        strides = cgutils.unpack_tuple(builder, whole.strides)
        offset = builder.add(*map(builder.mul, args[1:3], strides))
        data = cgutils.pointer_add(builder, whole.data, offset)
        populate_array(view, data, args[3:], strides, whole.itemsize, meminfo=None)
        return view._getvalue()

    return matrix(matrix, *[types.int64] * 4), generate


def _on_stack(_typing: Any, like: Any, rows: Any, columns: Any) -> Any:
    """on_stack(like, rows, columns): an unset matrix of a constant size, for this call only."""
    kind = types.Array(like.dtype, 2, "A")

    def generate(context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        size = rows.literal_value * columns.literal_value
        data = cgutils.alloca_once(builder, context.get_data_type(like.dtype), size)
        data.align = 64
        return _matrix_at(context, builder, kind, data, args[1:], args[2])

    return kind(like, rows, columns), generate


on_stack = intrinsic(prefer_literal=True)(_on_stack)


@operation
def prefetch(_typing: Any, array: Any, at: Any) -> Any:
    """prefetch(array, at): start to bring a flat position, even a bad one, into the cache."""

    def generate(context: Any, builder: Any, _signature: Any, args: Any) -> None:
        pointer = builder.bitcast(address(context, builder, array, *args), cgutils.voidptr_t)
        as_data_to_keep = map(cgutils.int32_t, (0, 3, 1))
        call(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, *as_data_to_keep)

    return types.none(array, types.int64), generate


def _hint(emit: Callable[[Any], Any]) -> Any:
    def generate(context: Any, builder: Any, _signature: Any, _args: Any) -> Any:
        emit(builder)
        return context.get_dummy_value()

    return operation(lambda _typing: (types.none(), generate))


keep_scalar = _hint(lambda builder: builder.fence("acq_rel", "singlethread"))
"""Keeps LLVM from turning this loop into gathers and scatters, which are slower than it is."""

never_inline = _hint(lambda builder: builder.function.attributes.add("noinline"))
"""Keeps LLVM from copying this function into each caller, and compiling every copy."""
