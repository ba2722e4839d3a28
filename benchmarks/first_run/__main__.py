"""Whole commands with no kernel compiled yet, and then again: `python -m benchmarks.first_run`."""

import compileall
import sys
import tempfile
from pathlib import Path
from typing import Any

import ulterior as ul
from benchmarks.harness import real_data, run_cases, run_process, seconds

ULTERIOR = sys.executable, "-m", "ulterior"


def cold_and_warm(work: str, *command: Any, target: float | None = None) -> None:
    compileall.compile_dir(Path(ul.__file__).parent, quiet=1)  # As pip does when it installs.
    with tempfile.TemporaryDirectory() as cache:
        cold, warm = (run_process(command, {"NUMBA_CACHE_DIR": cache}) for _ in range(2))
    line = f"{work}: {seconds(cold.seconds)} at first, then {seconds(warm.seconds)}"
    if target is not None:
        line += f" (target {target:g} s: {'met' if cold.seconds <= target else 'MISSED'})"
    print(line, flush=True)


def demo() -> None:
    with tempfile.TemporaryDirectory() as folder:
        cold_and_warm("ulterior demo", *ULTERIOR, "demo", "--folder", folder, target=10)


def readme() -> None:
    from ulterior.cli.demo_data import demo_panel

    with tempfile.TemporaryDirectory() as name:
        demo_panel(folder := Path(name), seed=0)
        files = folder / "machines.csv", "--model", folder / "machines.toml"
        cold_and_warm("The README's first fit", *ULTERIOR, "fit", *files)


def buses() -> None:
    if data := real_data():
        steps, transitions, features = (
            data / "rust_bus" / f"{name}.csv" for name in ("steps", "transitions", "features")
        )
        options = "--transitions", transitions, "--features", features, "--discount", 0.9999
        cold_and_warm("ulterior fit on Rust's buses", *ULTERIOR, "fit", steps, *options)


def shanghai() -> None:
    if data := real_data():
        trips, links = (data / "shanghai_taxi" / f"{name}.csv" for name in ("trips_train", "links"))
        options = "--links", links, "--features", "length_m,constant,u_turn"
        cold_and_warm(
            "ulterior routes fit on Shanghai", *ULTERIOR, "routes", "fit", trips, *options
        )


run_cases([demo, readme, buses, shanghai])
