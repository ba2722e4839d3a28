"""A spinning barrier: threads share a sweep of many short steps without leaving compiled code.

Each step is cut into parts. A thread takes whichever are free, and then waits until all are done.
It tries its own parts first, whose numbers are still in its cache. No thread ever waits for one
that has not started, so any number of them, down to one, finishes the job:

    barrier = new_barrier(n_parts, n_threads)  # in Python; then `together(kernel, n_threads)`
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

_LINE = 16  # Each part's counter has a cache line to itself.
_N_THREADS, _N_STARTED = 0, 1
_SPINS_BEFORE_YIELDING = 2000
_yield_core = types.ExternalFunction(
    "SwitchToThread" if sys.platform == "win32" else "sched_yield", types.int32()
)


def new_barrier(n_parts: int, n_threads: int) -> Ints:
    """Return a sweep's counters. A part's is 2 × its steps done, plus 1 while it is taken."""
    counters = np.zeros((1 + n_parts) * _LINE, np.int64)
    counters[_N_THREADS] = n_threads
    return counters


def _address(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    data = context.make_array(signature.args[0])(context, builder, args[0]).data
    return builder.gep(data, [args[1]])


def _define_read(_typing: Any, counters: Any, index: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load_atomic(_address(context, builder, signature, args), "acquire", 8)

    return types.int64(counters, types.int64), generate


def _define_advance(_typing: Any, counters: Any, index: Any, old: Any) -> Any:
    """Add 1 to a counter if it is still `old`, and return whether it was."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address, old = _address(context, builder, signature, args), args[2]
        swapped = builder.cmpxchg(address, old, builder.add(old, old.type(1)), "acq_rel", "acquire")
        return builder.extract_value(swapped, 1)

    return types.boolean(counters, types.int64, types.int64), generate


_read, _advance = intrinsic(_define_read), intrinsic(_define_advance)


@inner
def tasks(barrier: Ints, n_steps: int, n_parts: int) -> Iterator[tuple[int, int]]:
    """Yield this thread's share of the (step, part) tasks. The loop over them must not break."""
    thread = 0
    while not _advance(barrier, _N_STARTED, thread):
        thread += 1
    home = thread * n_parts // barrier[_N_THREADS]
    for step in range(n_steps):
        for turn in range(n_parts):
            part = (home + turn) % n_parts
            at = (1 + part) * _LINE
            if (turn == 0 or _read(barrier, at) == 2 * step) and _advance(barrier, at, 2 * step):
                yield step, part
                _advance(barrier, at, 2 * step + 1)
        for part in range(n_parts):
            spins = 0
            while _read(barrier, (1 + part) * _LINE) < 2 * step + 2:
                spins += 1
                if spins > _SPINS_BEFORE_YIELDING:  # The thread we wait for may need this core.
                    _yield_core()
