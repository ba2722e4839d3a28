"""Prints each job's seconds and peak gigabytes on each shape, and names any that was not timed."""

import importlib
import inspect
import sys

import ulterior as ul
from benchmarks.harness import chosen, run_process
from benchmarks.shapes.clock import name_of
from benchmarks.shapes.models import SHAPES
from benchmarks.shapes.sweep import OTHERS
from ulterior.cli.app import app

_WORTH_A_LINE = 0.5


def public_jobs() -> set[str]:
    packages = ["analyse", "bandits", "imitate", "io", "learn", "model", "plan", "report", "routes"]
    packages += ["panels"]
    modules = [ul, *(importlib.import_module(f"ulterior.{name}") for name in packages)]
    things = [getattr(module, name) for module in modules for name in module.__all__]
    jobs = {name_of(thing) for thing in things if inspect.isfunction(thing)}
    for command in (name for name in app if not name.startswith("-")):
        below = [name for name in app[command] if not name.startswith("-")]
        jobs |= {f"ulterior {command} {name}".strip() for name in below or [""]}
    return jobs


timed = set()
for name in chosen([*(shape.__name__ for shape in SHAPES), *OTHERS]):
    sizes = run_process([sys.executable, "-m", "benchmarks.shapes.sweep", name]).json
    print(f"\n{name:<44}" + "".join(f"{f'× {size}':>20}" for size in sizes))
    for job in dict.fromkeys(job for records in sizes.values() for job in records):
        timed |= {job, job.partition(" ")[0]}
        cells = [records.get(job) for records in sizes.values()]
        if max(cell[0] for cell in cells if cell) > _WORTH_A_LINE:
            shown = [f"{cell[0]:.2f} s {cell[1]:5.1f} GB" if cell else "" for cell in cells]
            print(f"{job:<44}" + "".join(f"{cell:>20}" for cell in shown), flush=True)
if not sys.argv[1:]:
    print("\nNot timed:", ", ".join(sorted(public_jobs() - timed)) or "nothing")
