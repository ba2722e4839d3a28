"""Two one-core Ray workers against one, on simulated trips: `python -m benchmarks.cluster`."""

import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.cluster.nodes import can_isolate, isolated, quiet_environment
from benchmarks.harness import ROOT

if not can_isolate():
    print("Skipped: this needs a network namespace of its own (unshare and ip, on Linux).")
    sys.exit()
with tempfile.TemporaryDirectory() as home:
    command = isolated([sys.executable, "-m", "benchmarks.cluster.work", *sys.argv[1:]])
    subprocess.run(command, env=quiet_environment(Path(home)), cwd=ROOT, check=True)
