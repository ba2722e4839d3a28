"""Long computations say how far they are; whoever is watching decides how to show it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple


class Progress(NamedTuple):
    """What is being done, a short remark on its state and, where known, the share finished."""

    task: str
    detail: str
    fraction: float | None


_watcher: ContextVar[Callable[[Progress], None] | None] = ContextVar("watcher", default=None)


def report(task: str, detail: str = "", fraction: float | None = None) -> None:
    """Tell the watcher, if there is one."""
    if watcher := _watcher.get():
        watcher(Progress(task, detail, fraction))


@contextmanager
def watching(watcher: Callable[[Progress], None] | None) -> Iterator[None]:
    """Call `watcher` with the `Progress` of whatever runs in this block; None silences it."""
    token = _watcher.set(watcher)
    try:
        yield
    finally:
        _watcher.reset(token)
