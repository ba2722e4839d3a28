"""Changes to columns, written as expressions: `cost = cost * 1.1`."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from ulterior.core.checks import as_list
from ulterior.core.errors import InputError
from ulterior.core.text import listing, name_key
from ulterior.model.expressions import Expression, parse, quoted, split_outside
from ulterior.model.labels import Labels, label_key

Changes: TypeAlias = Mapping[str, Any] | Sequence[str] | str
"""As {"cost": "cost * 1.1"}, "cost = cost * 1.1", or just "cost * 1.1"."""

EQUALS = r"(?<![<>=!])=(?!=)"
"""Matches the = that names something, and is no part of a comparison."""
_PLACES = ("action", "state", "link_id")  # They say where a column changes, and not which.


def as_texts(given: Changes | None) -> list[str]:
    """Return each change as one piece of text."""
    if isinstance(given, Mapping):
        return [f"{quoted(name)} = {value}" for name, value in given.items()]
    return as_list(given)


def parse_changes(given: Changes) -> dict[str, Expression]:
    """Return each column's new value, which is worked out from the old values of all."""
    if isinstance(given, Mapping):
        return {name: parse(str(value)) for name, value in given.items()}
    changes: dict[str, Expression] = {}
    for text in as_texts(given):
        *written, value = split_outside(text, EQUALS)
        expression = parse(value.strip())
        names = [name.strip().strip("`") for name in written]
        names = names or [name for name in expression.names if name not in _PLACES]
        if len(names) != 1 or (not written and expression.kind == "comparison"):
            raise InputError(
                f"{text!r} does not say which column changes. Write cost = cost * 1.1."
            )
        if name_key(names[0]) in map(name_key, changes):
            raise InputError(f"{text!r} changes {names[0]} a second time. Join the two in one.")
        changes[names[0]] = expression
    return changes


def with_value(change: str, symbol: str, value: float) -> str:
    """Return a change with a number in the place of a name."""
    return re.sub(
        rf"\"[^\"]*\"|'[^']*'|`[^`]*`|(?<![\w.])({re.escape(symbol)})(?!\w)",
        lambda found: f"({float(value)!r})" if found[1] else found[0],
        change,
    )


def check_matches(changes: Mapping[str, Expression], column: str, labels: Labels) -> None:
    """Raise if a change asks whether `column` has a label that it never has."""
    for name, expression in changes.items():
        for tested, value in expression.matches():
            key = label_key(value)
            if tested.value == column and labels.find_written([key])[0] < 0:
                raise InputError(
                    f"{name} = {expression.text}: there is no {column} {key!r}."
                    f"{labels.suggest(key)} There are {listing(map(repr, labels), 8)}."
                )
