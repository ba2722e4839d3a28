"""Options of the commands that work with Gymnasium environments and learned policies."""

import json
from collections.abc import Sequence
from typing import Annotated, Any, Literal, TypeAlias

from cyclopts import Parameter

from ulterior.cli.options import assignments
from ulterior.core.errors import InputError

Family: TypeAlias = Annotated[
    Literal["tabular", "linear", "neural"] | None,
    Parameter(help="By default tabular if observations are discrete, and otherwise neural."),
]
Hidden: TypeAlias = Annotated[
    str | None, Parameter(help="The sizes of a network's hidden layers. By default 32,32.")
]
EnvOptions: TypeAlias = Annotated[
    tuple[str, ...],
    Parameter(
        name="--option", help="An argument of the environment: map_name=8x8. May be repeated."
    ),
]


def policy_arguments(family: str | None, hidden: str | None) -> dict[str, Any]:
    """Return `policy=` and `hidden=`, as far as they were given."""
    if hidden is None:
        return {"policy": family} if family else {}
    if family not in (None, "neural"):
        raise InputError(f"A {family} policy has no hidden layers. Leave out --hidden.")
    try:
        return {"policy": "neural", "hidden": [int(size) for size in hidden.split(",")]}
    except ValueError as error:
        raise InputError(f"--hidden {hidden}: give whole numbers, such as 64,64.") from error


def env_options(texts: Sequence[str]) -> dict[str, Any]:
    """Return the arguments for `gymnasium.make`. A value is read as JSON if it can be."""
    return {name: _value(text) for name, text in assignments("--option", texts).items()}


def _value(text: str) -> Any:
    try:  # Python's spellings too: as text, "False" would count as true.
        return json.loads({"True": "true", "False": "false", "None": "null"}.get(text, text))
    except ValueError:
        return text
