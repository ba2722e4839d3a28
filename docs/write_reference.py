"""Writes reference.md from the docstrings: `python docs/write_reference.py`."""

import importlib
import inspect
from pathlib import Path

PACKAGES = [
    "",
    ".panels",
    ".analyse",
    ".report",
    ".routes",
    ".io",
    ".plan",
    ".learn",
    ".imitate",
    ".bandits",
]
OPENING = """# Reference

`ulterior COMMAND --help` lists a command's options, and `help(name)` the arguments of anything
below. A fault in the input raises `ul.InputError`; a command prints one line and exits with 1.
[Algorithms](algorithms.md) points to the equations.
"""


def reference() -> str:
    sections, seen = [OPENING], set()
    for package in PACKAGES:
        module, rows = importlib.import_module(f"ulterior{package}"), []
        for name in sorted(module.__all__, key=lambda name: (name[0].isupper(), name)):
            if callable(thing := getattr(module, name)) and thing not in seen:
                seen.add(thing)
                first = (inspect.getdoc(thing) or "").partition("\n\n")[0]
                rows.append(f"| `{name}` | {' '.join(first.split()).replace('|', '&#124;')} |\n")
        sections.append(f"## `ul{package}`\n\n| Name | |\n|---|---|\n{''.join(rows)}")
    return "\n".join(sections)


if __name__ == "__main__":
    Path(__file__).with_name("reference.md").write_text(reference(), encoding="utf-8")
