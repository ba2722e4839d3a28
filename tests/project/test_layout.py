"""Imports run one way, and help needs none of the heavy libraries."""

import re
import subprocess
import sys
from pathlib import Path

import ulterior

LAYERS = [
    "core",
    "model",
    "plan estimate",
    "learn routes bandits",
    "imitate",
    "analyse",
    "io",
    "report",
    "cli",
]
HEIGHT = {package: height for height, layer in enumerate(LAYERS) for package in layer.split()}


def test_imports_run_one_way():
    upward = []
    for path in Path(ulterior.__file__).parent.glob("*/*.py"):
        own = path.parent.name
        for other in re.findall(
            r"^\s*(?:from|import) ulterior(?:\.| import )(\w+)", path.read_text(), re.M
        ):
            if other != own and HEIGHT[other] >= HEIGHT[own]:
                upward.append(f"{own}/{path.name} imports {other}")
    assert not upward


def test_help_imports_nothing_heavy():
    script = (
        "import sys; from ulterior.cli.app import main\n"
        "main(['--help']); main(['fit', '--help']); main(['what-if', '--help'])\n"
        "print({'numpy', 'scipy', 'numba', 'duckdb', 'matplotlib', 'jax'} & set(sys.modules))"
    )
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    )
    assert done.stdout.splitlines()[-1] == "set()"
