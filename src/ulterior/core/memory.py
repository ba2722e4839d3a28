"""Refuses a job that cannot fit in memory before it starts, and knows one that has run out."""

import errno
import re

from ulterior.core.errors import TooLargeError
from ulterior.core.limits import room_in_memory

_ALWAYS_FITS = 64e6
# How DuckDB, JAX, the loader of libraries, Python's threads and C++ say it, without a MemoryError.
_SHORTAGE = re.compile(
    "Out of Memory Error|RESOURCE_EXHAUSTED|.*: failed to map segment|can't start new thread"
    "|.*std::bad_alloc$"
)


def free_memory() -> float:
    """Return the bytes that this process can still take, within any limit set on it."""
    return float(max(min(room_in_memory()), 0))


def ran_out(error: BaseException | None) -> bool:
    """Return whether a lack of memory is behind `error`, whichever library raised it."""
    if error is None or isinstance(error, TooLargeError):  # A refusal in good time.
        return False
    return (
        isinstance(error, MemoryError)
        or getattr(error, "errno", None) == errno.ENOMEM
        or bool(_SHORTAGE.match(str(error)))
        or ran_out(error.__cause__ or error.__context__)
    )


def require_memory(n_bytes: float, job: str, remedy: str) -> None:
    """Raise `TooLargeError` with the estimate unless `n_bytes` more can be had."""
    if n_bytes > _ALWAYS_FITS and n_bytes > (free := free_memory()):
        raise TooLargeError(
            f"{job} needs about {n_bytes / 1e9:,.1f} GB of memory, "
            f"and {free / 1e9:,.1f} GB is free. {remedy}"
        )
