"""An upgrade never runs old kernels, and an edit elsewhere compiles nothing again."""

import dis
import importlib
import inspect
import pkgutil
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from numba.extending import is_jitted

import ulterior
from ulterior.core.native import cache as kernel_cache

SOURCES = {
    "sizes": "SIZE = 10",
    "pairs": "from typing import NamedTuple\nclass Pair(NamedTuple):\n first: int\n second: int",
    "deep": "from ulterior.core.native.jit import inline\n@inline\ndef deep(): return 100",
    "helper": (
        "from ulterior.core.native.jit import inner\nfrom ulterior import deep\n"
        "@inner\ndef helper(): return deep.deep()"
    ),
    "special": (
        "from numba.extending import overload\ndef special(): ...\n"
        "@overload(special)\ndef _(): return lambda: 1000"
    ),
    "words": "def describe(): return 'old'",
    "top": (
        "from ulterior.core.native.jit import kernel\nfrom ulterior.helper import helper\n"
        "from ulterior.pairs import Pair\nfrom ulterior.sizes import SIZE\n"
        "from ulterior.special import special\nfrom ulterior.words import describe\n"
        "@kernel\ndef top(pair): return pair.first + SIZE + helper() + special()"
    ),
}
EDITS = [
    ("words", "old", "new", "1111 1"),
    ("sizes", "SIZE", "# Only a remark.\nSIZE", "1111 1"),
    ("sizes", "10", "20", "1121 0"),
    ("deep", "100", "200", "1221 0"),
    ("special", "1000", "2000", "2221 0"),
    ("pairs", "first: int\n second", "second: int\n first", "2222 0"),
    ("core/native/jit", '"reassoc", ', "", "2222 0"),
]


def test_a_kernel_is_compiled_again_just_when_something_in_it_changes(tmp_path, monkeypatch):
    monkeypatch.delenv("NUMBA_CACHE_DIR", raising=False)
    copy = tmp_path / "ulterior"
    shutil.copytree(Path(ulterior.__file__).parent, copy, ignore=shutil.ignore_patterns("__pyc*"))
    for name, source in SOURCES.items():
        (copy / f"{name}.py").write_text(source)

    def answer_and_hits():
        script = "from ulterior.top import *; print(top(Pair(1, 2)), len(top.stats.cache_hits))"
        return subprocess.check_output([sys.executable, "-Bc", script], cwd=tmp_path, text=True)

    assert answer_and_hits() == "1111 0\n"
    for name, old, new, expected in EDITS:
        path = copy / f"{name}.py"
        path.write_text(path.read_text("utf-8").replace(old, new), "utf-8")
        assert answer_and_hits().strip() == expected, name
    assert sorted(path.suffix for path in copy.glob("__pycache__/top.*")) == [".nbc", ".nbi"]


@pytest.fixture(scope="module")
def kernels():
    names = [found.name for found in pkgutil.walk_packages(ulterior.__path__, "ulterior.")]
    with_kernels = [
        importlib.import_module(name)
        for name in names
        if b"core.native.jit" in Path(importlib.util.find_spec(name).origin).read_bytes()
    ]
    found = {
        value for module in with_kernels for value in vars(module).values() if is_jitted(value)
    }
    return [each for each in found if isinstance(each._cache, kernel_cache.KernelCache)]


def reached_from(function, seen):
    """Add to `seen` each of the package's functions that this one's bytecode leads to."""
    function = inspect.unwrap(getattr(function, "_defn", function))
    if inspect.isfunction(function) and "ulterior" in function.__module__ and function not in seen:
        seen.add(function)
        codes = [function.__code__]
        for code in codes:
            codes += filter(inspect.iscode, code.co_consts)
            for step in dis.get_instructions(code):
                if step.opname == "LOAD_GLOBAL":
                    reached_from(function.__globals__.get(step.argval), seen)
        for cell in function.__closure__ or ():
            reached_from(cell.cell_contents, seen)
    return seen


def test_the_key_of_every_kernel_reads_each_file_that_its_code_leads_to(kernels, monkeypatch):
    assert len(kernels) > 40
    uncached, read = kernel_cache.key_of.__wrapped__, set()
    monkeypatch.setattr(kernel_cache, "key_of", lambda name: read.add(name) or uncached(name))
    for kernel in kernels:
        read.clear()
        kernel_cache.key_of(kernel.__module__)
        assert {each.__module__ for each in reached_from(kernel, set())} <= read, kernel
