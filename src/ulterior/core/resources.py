"""The memory and cores that this process has, and the refusal of a job that needs more."""

import errno
import gc
import math
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath

from ulterior.core.errors import TooLargeError

_PROC = Path("/proc/self")

# A control group's limit, its use, and the prefix of its totals: in version 2, and in version 1.
_MEMORY_FILES = [
    ("memory.max", "memory.current", ""),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
]
# Slurm, Grid Engine, PBS and LSF may grant cores without confining the job to them.
_GRANTED_CORES = "SLURM_CPUS_PER_TASK", "SLURM_CPUS_ON_NODE", "NSLOTS", "NCPUS", "LSB_DJOB_NUMPROC"


def allowed_cores() -> int:
    """Return how many cores this process can keep busy."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    limits: list[float] = [cores, *filter(None, map(_granted, _GRANTED_CORES))]
    for group in _control_groups("cpu"):
        match _words(group / "cpu.max") or [
            *_words(group / "cpu.cfs_quota_us"),
            *_words(group / "cpu.cfs_period_us"),
        ]:
            case [quota, period] if quota.isdecimal():
                limits.append(int(quota) / int(period))
    return math.ceil(min(limits))


def _room_in_memory() -> Iterator[float]:
    """Yield the bytes that are left on the machine, and under each limit on this process."""
    import psutil

    yield psutil.virtual_memory().available
    if sys.platform != "linux":
        return
    process = psutil.Process()
    used = process.memory_info()
    for kind, taken in ((psutil.RLIMIT_AS, used.vms), (psutil.RLIMIT_DATA, used.data)):
        if (cap := process.rlimit(kind)[0]) != psutil.RLIM_INFINITY:
            yield cap - taken
    for_each_core = _granted("SLURM_MEM_PER_CPU") * _granted("SLURM_CPUS_ON_NODE")
    if megabytes := _granted("SLURM_MEM_PER_NODE") or for_each_core:
        yield megabytes * 2**20 - used.rss
    for group in _control_groups("memory"):
        for limit_file, use_file, prefix in _MEMORY_FILES:
            match _words(group / limit_file) + _words(group / use_file):
                case [limit, use] if limit.isdecimal():
                    # The use includes cached files, which the kernel gives up when memory is short.
                    words = _words(group / "memory.stat")
                    totals = dict(zip(words[::2], words[1::2], strict=True))
                    cached = (
                        totals.get(f"{prefix}{age}_file", 0) for age in ("active", "inactive")
                    )
                    yield int(limit) - int(use) + sum(map(int, cached))


def _control_groups(controller: str) -> Iterator[Path]:
    """Yield the folder of this process's control group, and of each above it, which bind it too."""
    own: dict[str, PurePosixPath] = {}
    for line in _text(_PROC / "cgroup").splitlines():
        _, controllers, place = line.split(":", 2)
        own |= dict.fromkeys(controllers.split(","), PurePosixPath(place))
    for line in _text(_PROC / "mountinfo").splitlines():
        _, _, _, root, mount, *_, kind, _, options = line.split(" ")
        if kind == "cgroup2" or (kind == "cgroup" and controller in options.split(",")):
            # A container sees only its own part of the tree, which begins at `root`.
            path = own.get("" if kind == "cgroup2" else controller)
            if path and path.is_relative_to(root):
                within = path.relative_to(root)
                yield from (Path(mount, group) for group in (within, *within.parents))


def _granted(variable: str) -> int:
    return int(value) if (value := os.environ.get(variable, "")).isdecimal() else 0


def _words(path: Path) -> list[str]:
    return _text(path).split()


def _text(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""


_ALWAYS_FITS = 64e6
# How DuckDB, JAX, the loader of libraries, Python's threads and C++ say it, without a MemoryError.
_SHORTAGE = re.compile(
    "Out of Memory Error|RESOURCE_EXHAUSTED|.*: failed to map segment|can't start new thread"
    "|.*std::bad_alloc$"
)


def free_memory() -> float:
    """Return the bytes that this process can still take, within any limit set on it."""
    return float(max(min(_room_in_memory()), 0))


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


@contextmanager
def not_collecting() -> Iterator[None]:
    """Pause the garbage collector for a short job that makes millions of objects and keeps most."""
    if not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        if not gc.get_freeze_count():  # Ages them all at once, to wait for a full collection.
            gc.freeze()
            gc.unfreeze()
        gc.enable()
