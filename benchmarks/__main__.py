"""Runs every suite, or those named: `python -m benchmarks irl routes`."""

import subprocess
import sys
from pathlib import Path

from benchmarks.harness import ROOT

suites = sys.argv[1:] or sorted(p.parent.name for p in Path(__file__).parent.glob("*/__main__.py"))
for suite in suites:
    print(f"\n## {suite}\n", flush=True)
    subprocess.run([sys.executable, "-m", f"benchmarks.{suite}"], check=True, cwd=ROOT)
