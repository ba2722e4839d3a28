"""Imports run one way, public names stay, and help needs none of the heavy libraries."""

import ast
import graphlib
import importlib
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

import ulterior

ROOT = Path(ulterior.__file__).parent
SOURCES = {
    ".".join(path.relative_to(ROOT.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for path in sorted(ROOT.rglob("*.py")) + sorted(ROOT.rglob("*.pyi"))
}
"""Each module's file, which for a package with exports is the stub that lists them."""

TREES = {name: ast.parse(path.read_text("utf-8")) for name, path in SOURCES.items()}
PACKAGES = [name for name, path in SOURCES.items() if path.suffix == ".pyi"]
LAYERS = [
    "core",
    "model",
    "plan estimate",
    "learn routes bandits",
    "imitate",
    "analyse",
    "io",
    "panels",
    "report",
    "ulterior",
    "cli",
    "__main__",
]
HEIGHT = {package: height for height, layer in enumerate(LAYERS) for package in layer.split()}


def imports_of(module):
    """Yield the full name of all that a module imports: at its top, in functions, or for types."""
    for node in ast.walk(TREES[module]):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level or module in PACKAGES, f"{module} has a relative import"
            source = ".".join(filter(None, [node.level and module, node.module]))
            yield from (f"{source}.{alias.name}" for alias in node.names)


def own_imports(module):
    found = (name if name in SOURCES else name.rpartition(".")[0] for name in imports_of(module))
    return {name for name in found if name in SOURCES}


def test_imports_run_one_way():
    upward = []
    for module in SOURCES:
        for imported in own_imports(module):
            own, other = (name.split(".")[:2][-1] for name in (module, imported))
            if other != own and HEIGHT[other] >= HEIGHT[own]:
                upward.append(f"{module} imports {imported}")
    assert not upward


def test_no_modules_import_each_other_in_a_circle():
    graph = {module: own_imports(module) for module in SOURCES}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(SOURCES)


@pytest.mark.parametrize("package", PACKAGES)
def test_no_module_shadows_an_exported_name(package):
    """Importing such a module would put it in the place of the function."""
    exports = [node for node in TREES[package].body if getattr(node, "module", None)]
    names = {f"{package}.{alias.name}" for node in exports for alias in node.names}
    assert names
    assert not names & SOURCES.keys()


def test_only_the_native_package_imports_numba_or_llvm():
    users = {
        module.rpartition(".")[0]
        for module in SOURCES
        if any(re.match(r"(numba|llvmlite)\b", name) for name in imports_of(module))
    }
    assert users == {"ulterior.core.native"}


def test_every_warning_can_be_filtered_by_an_exported_category():
    plain = [
        f"{module}:{node.lineno}"
        for module, tree in TREES.items()
        for node in ast.walk(tree)
        if isinstance(node, ast.Call) and ast.unparse(node.func) == "warnings.warn"
        if ast.unparse(node.args[-1]) not in ulterior.__all__
        if module != "ulterior.core.cluster.workers"  # It passes on the workers' warnings.
    ]
    assert not plain


def test_every_error_and_warning_for_users_is_exported():
    errors = importlib.import_module("ulterior.core.errors")
    for name, kind in vars(errors).items():
        if isinstance(kind, type):
            assert getattr(ulterior, name) is kind
            assert issubclass(kind, ulterior.UlteriorError | ulterior.UlteriorWarning)


def test_every_released_name_is_still_its_objects_own():
    released = json.loads(Path(__file__).with_name("released_names.json").read_text())
    for package, names in released.items():
        module = importlib.import_module(package)
        assert [getattr(module, name).__name__ for name in names.split()] == names.split()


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
