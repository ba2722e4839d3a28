"""A spinning barrier: threads share a sweep of many short steps without leaving compiled code.

Each step is cut into parts. A thread takes the next (step, part) in order, and waits until every
part of the earlier steps is done. No thread ever waits for one that has not started, so any
number of them, down to one, finishes the job:

    barrier = new_barrier()  # in Python; then `together(kernel, n_parts)`
    for step, part in tasks(barrier, n_steps, n_parts):
        ...
"""

import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
from numba import types
from numba.extending import intrinsic

from ulterior.core.native.jit import inner
from ulterior.core.types import Ints

_TAKEN, _DONE = 0, 16  # Two counters, on separate cache lines.
_SPINS_BEFORE_YIELDING = 2000
_yield_core = types.ExternalFunction(
    "SwitchToThread" if sys.platform == "win32" else "sched_yield", types.int32()
)


def new_barrier() -> Ints:
    """Return the counters for one sweep."""
    return np.zeros(2 * _DONE, np.int64)


def _define_fetch_add(_typing: Any, counters: Any, index: Any, amount: Any) -> Any:
    def generate(context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        data = context.make_array(counters)(context, builder, args[0]).data
        return builder.atomic_rmw("add", builder.gep(data, [args[1]]), args[2], "acq_rel")

    return types.int64(counters, types.int64, types.int64), generate


_fetch_add = intrinsic(_define_fetch_add)


@inner
def tasks(barrier: Ints, n_steps: int, n_parts: int) -> Iterator[tuple[int, int]]:
    """Yield this thread's share of the (step, part) tasks. The loop over them must not break."""
    task = _fetch_add(barrier, _TAKEN, 1)
    while task < n_steps * n_parts:
        spins = 0
        while _fetch_add(barrier, _DONE, 0) < task - task % n_parts:
            spins += 1
            if spins > _SPINS_BEFORE_YIELDING:  # The thread that we wait for may need this core.
                _yield_core()
        yield task // n_parts, task % n_parts
        _fetch_add(barrier, _DONE, 1)
        task = _fetch_add(barrier, _TAKEN, 1)
