"""Each shape at two sizes: its slowest jobs, and whichever grows most at ten times the size."""

import sys

from benchmarks.harness import run_process, seconds
from benchmarks.shapes.models import SHAPES

for name in sys.argv[1:] or [shape.__name__ for shape in SHAPES]:
    command = [sys.executable, "-m", "benchmarks.shapes.jobs", name]
    runs = [run_process([*command, size]) for size in (1, 10)]
    print(file=sys.stderr)
    for size, run in zip((1, 10), runs, strict=True):
        slowest = sorted(run.json.items(), key=lambda item: -item[1])[:3]
        listed = ", ".join(f"{job} {seconds(spent)}" for job, spent in slowest)
        fit = seconds(run.json["maxent_irl"])
        print(f"{name} × {size}: {listed}; fit {fit}; {run.peak_gb:.1f} GB")
    small, large = (run.json for run in runs)
    growth, job = max((large[job] / max(small[job], 0.05), job) for job in small)
    print(f"  grows most: {job}, {growth:.0f}×", flush=True)
