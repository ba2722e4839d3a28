"""Other processes on this machine, which help with a job once they have started.

They are loky's: fresh interpreters that do not run the user's script again. So no script needs a
guard, and nothing is forked from a process with threads. As in `parts`, work may be repeated.
"""

import multiprocessing
import os
import signal
import struct
import sys
import threading
import time
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from contextlib import contextmanager
from multiprocessing.shared_memory import SharedMemory
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import cloudpickle
import loky
import psutil

from ulterior.core.resources import free_memory
from ulterior.core.threads import thread_count

T = TypeVar("T")

_LIBRARIES = "ULTERIOR", "OMP_NUM", "OPENBLAS_NUM", "MKL_NUM", "VECLIB_MAXIMUM"
_ONE_THREAD = {f"{library}_THREADS": "1" for library in _LIBRARIES}
_SECONDS_TO_SEND = 3e-4
_SECONDS_BETWEEN_CHECKS = 0.5
_COUNT = struct.Struct("q")


def _may_start_processes() -> bool:
    """Return False in another's worker, whose cores are taken, and where Python cannot be run."""
    is_worker = multiprocessing.parent_process() is not None or "RAY_RAYLET_PID" in os.environ
    # A program that embeds Python may give its own name, and would open again and never answer.
    is_python = Path(sys.executable or "").name.lower().startswith("python")
    return is_python and not (is_worker or getattr(sys, "frozen", False))


class _Counter:
    """The number of parts that have been taken, in memory that the processes share."""

    def __init__(self, lock: Any) -> None:
        self._lock, self._memory = lock, SharedMemory(create=True, size=_COUNT.size)
        weakref.finalize(self, self._memory.unlink)

    def take(self, stop: int, all_left: bool = False) -> int | None:
        """Return the next number below `stop`, or None if all have been taken."""
        buffer: Any = self._memory.buf
        with self._lock:
            (number,) = _COUNT.unpack_from(buffer)
            if number >= stop:
                return None
            _COUNT.pack_into(buffer, 0, stop if all_left else number + 1)
        return int(number)


class _Process(NamedTuple):
    executor: Any
    built: futures.Future[None]


class Processes:
    """Workers that each keep a state, and take a job's parts in turn with this process.

    Attributes:
        failed: Whether workers may not or could not be started, or one was lost. None helps then.
    """

    def __init__(self) -> None:
        self.failed = not _may_start_processes()
        self._all: list[_Process] = []
        self._counter: Any = None
        self._n_parts = 0
        self._warned: dict[Any, Any] = {}

    def start(self, count: int, build: Callable[[], Any]) -> None:
        """Begin to start workers, up to `count` in all, whose state is `build()`. Do not wait."""
        if self.failed or count <= len(self._all):
            return
        affordable = int(free_memory() / 2 / psutil.Process().memory_info().rss)
        try:
            packed, context = cloudpickle.dumps(build), loky.backend.get_context("loky")
            # This also starts the resource trackers, which would undo `_deaf_to_interrupts`.
            self._counter = self._counter or _Counter(context.Lock())
            for _ in range(min(count - len(self._all), affordable)):
                executor = loky.ProcessPoolExecutor(
                    1,
                    context=context,
                    initializer=_begin,
                    initargs=(self._counter, os.getpid()),
                    env=_ONE_THREAD,
                )
                with _deaf_to_interrupts():
                    self._all.append(_Process(executor, executor.submit(_build, packed)))
        except Exception:  # Pickling can raise anything, and this process can do the job alone.
            self._give_up()

    def count_ready(self, patience: float = 0.0) -> int:
        """Return how many workers have their state, after waiting at most so many seconds."""
        done = futures.wait([process.built for process in self._all], patience).done
        if any(built.exception() for built in done):
            self._give_up()
        return 0 if self.failed else len(done)

    def map(self, function: Callable[[Any, Any], Any], own: Any, parts: Sequence[Any]) -> list[Any]:
        """Return `function(state, part)` for each part, with `own` as this process's state.

        Whichever process is free takes the next part. A worker's errors and warnings are raised
        here, and what a lost one had taken is done again.
        """
        first, self._n_parts = self._n_parts, self._n_parts + len(parts)
        ready = [p for p in self._all if p.built.done() and not p.built.exception()]
        asked = (p.executor.submit(_help, function, parts, first) for p in ready[: len(parts) - 1])
        answers: dict[int, Any] = {}
        try:
            replies = list(asked)
            time.sleep(_SECONDS_TO_SEND)  # loky's threads need the GIL, which the work would keep.
            answers |= _take_parts(self._counter, function, own, parts, first)
            waiting = futures.as_completed(replies)
            while len(answers) < len(parts) and (reply := next(waiting, None)):
                theirs, cautions = reply.result()
                answers |= theirs
                for message, category, file, line in cautions:
                    warnings.warn_explicit(message, category, file, line, registry=self._warned)
        except loky.BrokenProcessPool:
            self._give_up()
        finally:  # After an error or Ctrl-C, leave the workers nothing to begin.
            if not self.failed:
                self._counter.take(self._n_parts, all_left=True)
        return [answers[at] if at in answers else function(own, p) for at, p in enumerate(parts)]

    def states(self) -> list[Any]:
        """Wait for the workers' states, and return copies of them; or none, if any failed."""
        try:
            return [process.executor.submit(_state).result() for process in self._all]
        except Exception:
            self._give_up()
            return []

    def _give_up(self) -> None:
        self.failed = True
        self.close()

    def close(self) -> None:
        """End the workers at once, whatever they are doing."""
        while self._all:
            self._all.pop().executor.shutdown(kill_workers=True)


@contextmanager
def aside(job: Callable[[], T]) -> Iterator[Callable[[], T]]:
    """Begin `job` in another process, and yield a function that waits for its answer.

    With one core, or if the worker fails, that function does the job here, and raises its errors.
    """
    processes = Processes()
    try:
        processes.start(min(thread_count() - 1, 1), job)
        yield lambda: (processes.states() or [job()])[0]
    finally:
        processes.close()


@contextmanager
def _deaf_to_interrupts() -> Iterator[None]:
    """Start processes that Ctrl-C cannot reach, even before they can be told to ignore it."""
    if sys.platform == "win32":
        yield
        return
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _take_parts(
    counter: _Counter,
    function: Callable[[Any, Any], Any],
    state: Any,
    parts: Sequence[Any],
    first: int,
) -> dict[int, Any]:
    """Do parts until none is left. The count runs on from job to job, so a latecomer takes none."""
    answers: dict[int, Any] = {}
    while (number := counter.take(first + len(parts))) is not None:
        answers[number - first] = function(state, parts[number - first])
    return answers


# What follows runs on the workers.

_kept: dict[str, Any] = {}


def _begin(counter: _Counter, parent: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    _kept["counter"] = counter
    threading.Thread(target=_end_with, args=(parent,), daemon=True).start()


def _end_with(parent: int) -> None:
    """A parent that is killed cannot end its workers."""
    try:
        process = psutil.Process(parent)
        while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
            time.sleep(_SECONDS_BETWEEN_CHECKS)
    finally:
        os._exit(1)


def _build(packed: bytes) -> None:
    with warnings.catch_warnings(record=True):  # The parent gave them when it built its own.
        _kept["state"] = cloudpickle.loads(packed)()


def _state() -> Any:
    return _kept["state"]


def _help(function: Callable[[Any, Any], Any], parts: Sequence[Any], first: int) -> tuple[Any, Any]:
    with warnings.catch_warnings(record=True, action="default") as caught:
        answers = _take_parts(_kept["counter"], function, _kept["state"], parts, first)
    return answers, [(str(w.message), w.category, w.filename, w.lineno) for w in caught]
