"""Changes to columns, written as expressions: `cost = cost * 1.1`."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from ulterior.core.errors import InputError
from ulterior.core.text import name_key
from ulterior.model.expressions import Expression, parse, quoted, split_outside

Changes: TypeAlias = Mapping[str, Any] | Sequence[str] | str
"""As {"cost": "cost * 1.1"}, "cost = cost * 1.1", or just "cost * 1.1"."""

_IS = r"(?<![<>=!])=(?!=)"


def as_texts(given: Changes | None) -> list[str]:
    """Return each change as one piece of text."""
    if isinstance(given, Mapping):
        return [f"{quoted(name)} = {value}" for name, value in given.items()]
    return [given] if isinstance(given, str) else list(given or ())


def parse_changes(given: Changes) -> dict[str, Expression]:
    """Return each column's new value, which is worked out from the old values of all."""
    if isinstance(given, Mapping):
        return {name: parse(str(value)) for name, value in given.items()}
    changes: dict[str, Expression] = {}
    for text in as_texts(given):
        *written, value = split_outside(text, _IS)
        expression = parse(value.strip())
        names = [name.strip().strip("`") for name in written] or expression.names
        if len(names) != 1 or (not written and expression.kind == "comparison"):
            raise InputError(
                f"{text!r} does not say which column changes. Write cost = cost * 1.1."
            )
        if name_key(names[0]) in map(name_key, changes):
            raise InputError(f"{text!r} changes {names[0]} a second time. Join the two in one.")
        changes[names[0]] = expression
    return changes
