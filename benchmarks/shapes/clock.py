"""Times one job after another, each with the most memory that the process held during it."""

import re
import time
from collections.abc import Callable, Collection
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from ulterior.cli.app import app


class Clock:
    """`records` holds each job's seconds and gigabytes. Linux only."""

    def __init__(self, folder: Path, too_slow: Collection[str] = ()) -> None:
        self.folder, self._too_slow = folder, too_slow
        self.records: dict[str, tuple[float, float]] = {}

    def needed(self, job: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        """Time a function whose result later jobs use."""
        return self._timed(_name_of(job, options), job, *arguments, **options)

    def __call__(self, job: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        """Time a function, unless it was too slow at the last size. `note=` tells calls apart."""
        if (name := _name_of(job, options)) in self._too_slow:
            return None
        return self._timed(name, job, *arguments, **options)

    def command(self, words: str, *arguments: Any, needed: bool = False) -> None:
        """Time a command in this process, and so without the second that Python needs to start."""
        if needed or f"ulterior {words}" not in self._too_slow:
            with (self.folder / "printed").open("w") as printed, redirect_stdout(printed):
                self._timed(f"ulterior {words}", app, [*words.split(), *map(str, arguments)])

    def _timed(self, name: str, job: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
        Path("/proc/self/clear_refs").write_text("5")
        started = time.perf_counter()
        result = job(*arguments, **options)
        seconds = time.perf_counter() - started
        peak = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]
        self.records[name] = seconds, int(peak) * 1024 / 1e9
        return result


def name_of(job: Callable[..., Any]) -> str:
    """Return a name such as "plan.solve" or "routes.RouteModel.flows"."""
    return f"{job.__module__.split('.')[1]}.{job.__qualname__}"


def _name_of(job: Callable[..., Any], options: dict[str, Any]) -> str:
    return f"{name_of(job)} {options.pop('note', '')}".strip()
