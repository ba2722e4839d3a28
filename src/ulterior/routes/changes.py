"""Changes the attributes of some links or turns, for asking what would happen."""

from collections.abc import Mapping
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from ulterior.core.arrays import as_floats
from ulterior.core.errors import InputError
from ulterior.core.types import Ints
from ulterior.routes.network import Network, as_attribute


def with_changes(network: Network, name: str, values: Mapping[Any, Any] | ArrayLike) -> Network:
    """Return the network with an attribute's values replaced: all, or those in a mapping."""
    of: Literal["link", "turn"] = "link" if name in network.link_attributes else "turn"
    old = (network.turn_attributes | network.link_attributes).get(name)
    if old is None:
        raise InputError(f"{name} is built in, and cannot be changed.")
    new = as_attribute([*values.values()] if isinstance(values, Mapping) else values)
    if old.dtype.kind != "U":
        new = as_floats(name, new)
    elif len(unknown := np.setdiff1d(new.astype(str), old)):
        raise InputError(f"No {of} had {name} {unknown[0].item()!r}, so that has no weight.")
    if isinstance(values, Mapping):
        changed = network.indices("link", values) if of == "link" else _turns(network, name, values)
        new, some = old.copy(), new
        new[changed] = some
    return network.with_attributes({name: new}, of)


def _turns(network: Network, name: str, values: Mapping[Any, Any]) -> Ints:
    keys = list(values)
    if not all(isinstance(key, tuple) and len(key) == 2 for key in keys):
        raise InputError(f"{name} belongs to turns; name each by its from_link and to_link.")
    before, after = (network.indices("link", [key[end] for key in keys]) for end in (0, 1))
    found = network.find_turns(before, after)
    if (found < 0).any():
        raise InputError("There is no turn from {!r} to {!r}.".format(*keys[found.argmin()]))
    return found
