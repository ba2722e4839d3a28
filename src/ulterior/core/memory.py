"""Refuses a job that cannot fit in memory, before it starts."""

import sys
from pathlib import Path

from ulterior.core.errors import TooLargeError

_ALWAYS_FITS = 64e6
_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


def free_memory() -> float:
    """Return the bytes that this process can still take, within any cap set on it."""
    import psutil

    free = [float(psutil.virtual_memory().available)]
    if sys.platform == "linux":
        process = psutil.Process()
        used = process.memory_info()
        if (cap := process.rlimit(psutil.RLIMIT_AS)[0]) != psutil.RLIM_INFINITY:
            free.append(cap - used.vms)
        if _CONTAINER_LIMIT.exists() and (limit := _CONTAINER_LIMIT.read_text().strip()) != "max":
            free.append(int(limit) - used.rss)
    return max(min(free), 0.0)


def require_memory(n_bytes: float, job: str, remedy: str) -> None:
    """Raise `TooLargeError` with the estimate unless `n_bytes` more can be had."""
    if n_bytes > _ALWAYS_FITS and n_bytes > (free := free_memory()):
        raise TooLargeError(
            f"{job} needs about {n_bytes / 1e9:,.1f} GB of memory, "
            f"and {free / 1e9:,.1f} GB is free. {remedy}"
        )
