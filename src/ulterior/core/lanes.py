"""Eight floats handled as one value inside kernels.

Numba vectorises long loops but not short ones, such as a loop over eight features. These
operations state the vector outright, and LLVM maps it to whatever the processor has.
"""

import operator
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

WIDTH = 8
_VECTOR = ir.VectorType(ir.DoubleType(), WIDTH)


class _Lanes(types.Type):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__(name="lanes")


_LANES = _Lanes()
register_model(_Lanes)(lambda manager, kind: models.PrimitiveModel(manager, kind, _VECTOR))


def padded(count: int) -> int:
    """Return `count` rounded up to a whole number of vectors."""
    return -(-count // WIDTH) * WIDTH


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


load = intrinsic(_define_load)
store = intrinsic(_define_store)
spread = intrinsic(_define_spread)


def _teach(instruction: str, *operators: Any) -> None:
    def define(_typing: Any, left: Any, right: Any) -> Any:
        def generate(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
            return getattr(builder, instruction)(*args, flags=["contract"])

        return _LANES(_LANES, _LANES), generate

    apply = intrinsic(define)

    def choose(left, right):  # type: ignore[no-untyped-def]  # Must match the lambda's signature.
        return (lambda left, right: apply(left, right)) if left == right == _LANES else None

    for symbol in operators:
        overload(symbol, jit_options={"forceinline": True})(choose)


_teach("fadd", operator.add, operator.iadd)
_teach("fsub", operator.sub, operator.isub)
_teach("fmul", operator.mul, operator.imul)
