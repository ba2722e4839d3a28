"""Type aliases shared by the whole package."""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Floats: TypeAlias = NDArray[np.float64]
Ints: TypeAlias = NDArray[np.integer[Any]]
Bools: TypeAlias = NDArray[np.bool_]

Sparse: TypeAlias = Any
"""A SciPy sparse array; SciPy ships no types of its own."""

Seed: TypeAlias = int | np.random.Generator | None
"""Whatever `numpy.random.default_rng` takes. None draws fresh entropy."""


ArrayColumns: TypeAlias = dict[str, NDArray[Any]]
"""A table as arrays by name. `write_table`, pandas and Polars all take one."""
