"""Runs every example: in the manual, in the docstrings, and in examples/."""

import doctest
import importlib
import re
import runpy
import shlex
import shutil
import sys
from pathlib import Path

import matplotlib
import pytest

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
SOURCES = [path for path in sorted(ROOT.glob("src/**/*.py")) if ">>>" in path.read_text()]

matplotlib.use("agg")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_examples_run_and_print_what_it_shows(
    page, demo, tmp_path, monkeypatch, cli, capsys
):
    monkeypatch.chdir(shutil.copytree(demo, tmp_path / "ulterior-demo"))
    text, names, printed = page.read_text(), {}, None
    for language, code in re.findall(r"^```(\w+)\n(.*?)^```", text, re.M | re.S):
        if language == "python":
            exec(code, names)
            printed = capsys.readouterr().out
        elif language == "sh":
            for line in code.replace("\\\n", "").splitlines():
                program, *arguments = shlex.split(line, comments=True)
                outcome = cli(*arguments)
                assert (program, outcome.code) == ("ulterior", 0), outcome.err
                printed = outcome.out
        elif language == "text":
            assert printed.split() == code.split()
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        linked = page.parent / (target or page.name)
        assert linked.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text().lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings]


def test_the_reference_and_the_table_of_algorithms_are_current():
    written = runpy.run_path(str(ROOT / "docs/write_reference.py"))["reference"]()
    assert written == (ROOT / "docs/reference.md").read_text(), "Run docs/write_reference.py."
    for name in re.findall(r"`(ul\.[\w.]+)`", (ROOT / "docs/algorithms.md").read_text()):
        assert callable(eval(name, {"ul": importlib.import_module("ulterior")}))


@pytest.mark.parametrize("source", SOURCES, ids=lambda path: f"{path.parent.name}.{path.stem}")
def test_docstrings(source):
    module = importlib.import_module(
        ".".join(source.relative_to(ROOT / "src").with_suffix("").parts)
    )
    outcome = doctest.testmod(module)
    assert (outcome.failed, outcome.attempted > 0) == (0, True)


@pytest.fixture
def example(tmp_path, monkeypatch, capsys):
    def run(name, *arguments):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(ROOT / "examples" / f"{name}.py"), run_name="__main__")
        return capsys.readouterr().out

    return run


def numbers(text):
    return [float(number) for number in re.findall(r"\d+\.?\d*", text)]


def test_errors_compound_for_a_clone_and_not_for_dagger(example, tmp_path):
    cloning, dagger = numbers(example("compounding_errors"))
    assert (cloning > 1.6, dagger < 1.1) == (True, True)
    assert (tmp_path / "compounding_errors.png").exists()


def test_only_exploration_opens_the_lock(example):
    assert numbers(example("combination_lock")) == [100, 0]


def test_a_reward_carries_over_and_a_clone_does_not(example):
    expert, recovered, clone = numbers(example("changed_dynamics"))
    assert (recovered > 0.95 * expert, clone < 0.1 * expert) == (True, True)


def test_the_bandit_experiment(example):
    assert "doubly robust" in example("bandit_experiment").lower()


def test_the_buses(example, real_data):
    printed = example("buses", real_data / "rust_bus")
    demand = numbers(printed.partition("in a year")[2])[1::2]
    assert "12.78" in printed
    assert (len(demand), demand) == (11, sorted(demand, reverse=True))
