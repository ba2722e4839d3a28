"""OpenStreetMap's values as attributes: lanes and speed limits as numbers, and merged values."""

import re
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

import numpy as np

from ulterior.core.text import name_key

_IN_KMH = {"": 1.0, "km/h": 1.0, "kmh": 1.0, "kph": 1.0, "mph": 1.609344, "knots": 1.852}
_QUANTITY = re.compile(rf"(?:[a-z]{{2}}:zone:?)?(\d+(?:\.\d+)?) ?({'|'.join(_IN_KMH)})")
_SPEEDS_IN_WORDS = {"none": 130.0, "walk": 7.0}  # Python's None, in a file, is a blank.
_LIST = re.compile(r"""\[(?:'[^']*'|"[^"]*"|[\w.-]+)(?:, (?:'[^']*'|"[^"]*"|[\w.-]+))+\]""")
_ITEM = re.compile(r"""'([^']*)'|"([^"]*)"|([\w.-]+)""")


def plain_values(name: str, values: Iterable[Any]) -> list[Any]:
    """Return a column with one value in each cell, and numbers if it is `lanes` or `maxspeed`."""
    cells = [_merged(value) for value in values]
    if name_key(name) not in ("lanes", "maxspeed"):
        return cells
    return [quantity(str(cell), name_key(name) == "maxspeed") for cell in cells]


def _merged(value: Any) -> Any:
    """OSMnx lists the values of the ways that it joined into one edge, in no set order."""
    if isinstance(value, str) and value.startswith("[") and _LIST.fullmatch(value):
        value = ["".join(item) for item in _ITEM.findall(value)]
    is_several = isinstance(value, list | set | tuple | np.ndarray)
    return "|".join(sorted(set(map(str, value)))) if is_several else value


@lru_cache(4096)
def quantity(text: str, is_speed: bool = False) -> float:
    """Return a number, or the mean of several, with a speed in km/h; NaN if the text has none."""
    found = []
    for part in re.split(r"\s*[;|]\s*", text.strip()):
        if match := _QUANTITY.fullmatch(part.lower()):
            found.append(float(match[1]) * _IN_KMH[match[2]])
        elif is_speed and part in _SPEEDS_IN_WORDS:
            found.append(_SPEEDS_IN_WORDS[part])
    found = [number for number in found if number or not is_speed]  # A limit of 0 is unknown.
    return sum(found) / len(found) if found else np.nan
