"""Attributes of links that depend on where a traveller is going, such as being signposted."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from ulterior.core.archive.file import Saveable
from ulterior.core.arrays import members, segment_of
from ulterior.core.types import Floats, Ints


@dataclass(frozen=True, eq=False, repr=False)
class ByDestination(Saveable):
    """A table by link and destination. Read one with `read_network(..., by_destination=)`.

    Attributes:
        place: Whether the destinations are links or nodes.
        start, links: Destination d has the rows `start[d]` to `start[d + 1]`, for these links.
        attributes: Each row's numbers.
        is_whole: Whether it lists every link for each of its destinations. If not, a link without
            a row has 0.
    """

    place: Literal["link", "node"]
    start: Ints
    links: Ints
    attributes: dict[str, Floats]
    is_whole: bool

    def block(self, name: str, n_links: int, destinations: Ints) -> Floats:
        """Return an attribute of every link, with a column for each of `destinations`."""
        last = len(self.start) - 1  # Stands for any destination that was added since.
        start, rows = members(np.append(self.start, self.start[-1]), np.minimum(destinations, last))
        block = np.full((n_links, len(destinations)), np.nan if self.is_whole else 0.0)
        block[self.links[rows], segment_of(start)] = self.attributes[name][rows]
        return block
