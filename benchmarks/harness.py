"""Timing, peers' environments and reporting, shared by every suite. Standard library only."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).parent.parent
PEERS = Path(__file__).parent / ".peers"


def best_time(work: Callable[[], Any], repeats: int = 5, warm: bool = True) -> tuple[float, Any]:
    """Return the shortest of `repeats` timings in seconds, and the result, after one warm-up."""
    result = work() if warm else None
    best = float("inf")
    for _ in range(repeats):
        started = time.perf_counter()
        result = work()
        best = min(best, time.perf_counter() - started)
    return best, result


class Run(NamedTuple):
    seconds: float
    peak_gb: float
    output: str

    @property
    def json(self) -> Any:
        """The JSON on the last line of the output."""
        return json.loads(self.output.splitlines()[-1])


def run_process(command: Sequence[Any], env: Mapping[str, str] | None = None) -> Run:
    """Run a command from the project's root; return its wall time, peak memory and output."""
    # On Linux a child's peak starts from this process's own, unless that is cleared.
    if (peak := Path("/proc/self/clear_refs")).exists():
        peak.write_text("5")
    with tempfile.TemporaryFile("w+") as output:
        started = time.perf_counter()
        process = subprocess.Popen(
            list(map(str, command)), stdout=output, cwd=ROOT, env={**os.environ, **(env or {})}
        )
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - started
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode:
            raise subprocess.CalledProcessError(process.returncode, process.args)
        output.seek(0)
        return Run(seconds, usage.ru_maxrss * 1024 / 1e9, output.read())


def peer_python(name: str, version: str, *installs: Sequence[str]) -> Path:
    """Return the Python of a peer's own environment, made on first use by these pip installs."""
    folder = PEERS / name
    python = folder / "bin" / "python"
    if not (folder / "ready").exists():
        base = shutil.which(f"python{version}") or sys.exit(f"{name} needs python{version}.")
        # The variable lets pyenv's shims choose that version.
        env = {**os.environ, "PYENV_VERSION": version}
        subprocess.run([base, "-m", "venv", folder], check=True, env=env)
        for requirements in installs:
            subprocess.run([python, "-m", "pip", "install", "--quiet", *requirements], check=True)
        (folder / "ready").touch()
    return python


def real_data() -> Path | None:
    """Return the folder of real data, or say why its benchmarks are skipped."""
    if folder := os.environ.get("ULTERIOR_DATA"):
        return Path(folder)
    print("Skipped: ULTERIOR_DATA does not name the folder of real data.")
    return None


def seconds(value: float) -> str:
    return f"{value:.3g} s" if value >= 1 else f"{value * 1e3:.3g} ms"


def compare(work: str, ours: float, peer: str, theirs: float, target: float | None = None) -> None:
    """Print one side-by-side result, with whether it meets its target ratio."""
    ratio = theirs / ours
    line = f"{work}: {seconds(ours)}; {peer} {seconds(theirs)}; {ratio:,.{2 if ratio < 2 else 1}f}×"
    if target is not None:
        line += f" (target {target:g}×: {'met' if ratio >= target else 'MISSED'})"
    print(line, flush=True)


def chosen(names: Sequence[str]) -> Sequence[str]:
    """Return the names on the command line, or else all of them."""
    if set(sys.argv[1:]) - set(names):
        sys.exit(f"Name any of these, or none for all: {', '.join(names)}.")
    return sys.argv[1:] or names


def run_cases(cases: Sequence[Callable[[], None]]) -> None:
    """Run every case, or those whose function names are on the command line."""
    by_name = {case.__name__: case for case in cases}
    for name in chosen(list(by_name)):
        by_name[name]()
