"""Arrays that are cut into segments by an array of offsets."""

import numpy as np

from ulterior.core.arrays import offsets_of, segment_of
from ulterior.core.types import Ints


def members(start: Ints, chosen: Ints) -> tuple[Ints, Ints]:
    """Return the offsets of the `chosen` segments when put end to end, and their elements."""
    offsets = offsets_of(np.diff(start)[chosen])
    return offsets, np.arange(offsets[-1]) + (start[chosen] - offsets[:-1])[segment_of(offsets)]


def grouped(groups: Ints, n_groups: int) -> tuple[Ints, Ints]:
    """Return where each group starts, and the members in order of their group."""
    return offsets_of(np.bincount(groups, minlength=n_groups)), np.argsort(groups, kind="stable")
