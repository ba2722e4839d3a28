"""Plain threads for kernels, safe after a fork and when called from several threads.

Work is always cut into parts by the size of the problem, never by the number of threads, so
results do not depend on how many there are.
"""

import functools
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, TypeVar

from ulterior.core.errors import InputError
from ulterior.core.resources import allowed_cores

T = TypeVar("T")
R = TypeVar("R")


def thread_count() -> int:
    """Return how many threads to use: `ULTERIOR_THREADS`, or every core that is allowed."""
    if setting := os.environ.get("ULTERIOR_THREADS"):
        if not setting.isdecimal() or int(setting) < 1:
            raise InputError(f"ULTERIOR_THREADS is {setting!r}; give a whole number above 0.")
        return int(setting)
    return _allowed_cores()


_allowed_cores = functools.cache(allowed_cores)  # It reads files, and every kernel's call asks.


@functools.cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(max_workers=256, thread_name_prefix="ulterior")


if hasattr(os, "register_at_fork"):  # A forked child has none of its parent's threads.
    os.register_at_fork(after_in_child=_pool.cache_clear)
    os.register_at_fork(after_in_child=_allowed_cores.cache_clear)


def together(work: Callable[[], object], most: int) -> None:
    """Call `work` here and on up to `most` − 1 other threads, and wait for them all.

    The calls must share the job among themselves, such that one call alone would finish it.
    """
    others = (
        [_pool().submit(work) for _ in range(min(most, thread_count()) - 1)] if most > 1 else []
    )
    try:
        work()
    finally:
        for other in others:
            if not other.cancel():
                other.result()


def map_threads(function: Callable[[T], R], parts: Sequence[T]) -> list[R]:
    """Return `[function(part) for part in parts]`, computed on all threads."""
    results: dict[int, R] = {}
    waiting = iter(range(len(parts)))

    def work() -> None:
        try:
            for index in waiting:
                results[index] = function(parts[index])
        finally:
            for _ in waiting:  # After an error or Ctrl-C, leave the other threads nothing to start.
                pass

    together(work, len(parts))
    return [results[index] for index in range(len(parts))]


@contextmanager
def one_blas_thread() -> Iterator[None]:
    """Let NumPy's sums use one thread.

    They then do not depend on how many cores there are, and leave none spinning beside a kernel.
    The limit is the whole process's, so the last caller to leave lifts it, whichever came first.
    """
    with _limiting:
        _limits.append(_limits[0] if _limits else _thread_pools().limit(limits=1, user_api="blas"))
    try:
        yield
    finally:
        with _limiting:
            limit = _limits.pop()
            if not _limits:
                limit.restore_original_limits()


_limits: list[Any] = []
_limiting = threading.Lock()


@functools.cache
def _thread_pools() -> Any:
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController()
