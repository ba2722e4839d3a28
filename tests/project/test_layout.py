"""Imports run one way, and help needs none of the heavy libraries."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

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
    for path in Path(ulterior.__file__).parent.glob("*/**/*.py"):
        own = path.relative_to(Path(ulterior.__file__).parent).parts[0]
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


def test_every_package_in_the_manual_is_there_after_a_bare_import():
    pages = (Path(__file__).parents[2] / "docs").glob("*.md")
    used = {name for page in pages for name in re.findall(r"\bul\.\w+", page.read_text("utf-8"))}
    assert {name.removeprefix("ul.") for name in used} <= set(ulterior.__all__)


@pytest.mark.parametrize("command", ["demo", "bandit simulate --means 0.1,0.2", "clone steps.csv"])
def test_a_negative_seed_is_refused_by_name(command, tmp_path):
    words = [sys.executable, "-m", "ulterior", *command.split(), "--seed=-1"]
    ended = subprocess.run(words, capture_output=True, text=True, cwd=tmp_path)
    assert ended.returncode == 2
    assert "--seed" in ended.stderr
    assert "Traceback" not in ended.stderr
