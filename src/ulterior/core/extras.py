"""Imports the libraries that only some jobs need."""

from importlib import import_module
from typing import Any

from ulterior.core.errors import UlteriorError


def geo(module: str, job: str) -> Any:
    """Return a library of the extra `geo`, or say in one line that `job` needs it."""
    try:
        return import_module(module)
    except ImportError as error:
        raise UlteriorError(f'{job} needs the geo extra: pip install "ulterior[geo]"') from error
