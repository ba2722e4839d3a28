"""Routes as arcs of the graph of states, found in batches that share their destinations."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ulterior.core.arrays import members, offsets_of, segment_of
from ulterior.core.progress import report
from ulterior.core.resources import require_memory
from ulterior.core.threads import map_threads
from ulterior.core.types import Ints
from ulterior.routes.engine.journeys import NONE, Journeys

_STATES_IN_A_BATCH, _FEWEST_GOALS, _MOST_JOURNEYS = 5_000_000, 8, 2_000
_BYTES_FOR_ROUTE = 1_000


class Paths(NamedTuple):
    """Path p serves journey `journeys[p]`, by the arcs `arcs[start[p] : start[p + 1]]`."""

    journeys: Ints
    start: Ints
    arcs: Ints

    def links(self, journeys: Journeys) -> tuple[Ints, Ints]:
        """Return the same as links: where each route starts, and the links."""
        links, start = journeys.arc_links[self.arcs], self.start
        if journeys.ends.origin == "link":
            links = np.insert(links, start[:-1], journeys.origins[self.journeys])
            start = start + np.arange(len(start))
        real = links != NONE
        lengths = np.bincount(segment_of(start)[real], minlength=len(start) - 1)
        return offsets_of(lengths), links[real]


def check_room(n_routes: float) -> None:
    require_memory(_BYTES_FOR_ROUTE * n_routes, f"Listing {n_routes:,.0f} routes", "Ask for fewer.")


def find_paths(
    task: str, journeys: Journeys, which: Ints, find: Callable[[int, Ints], Paths]
) -> Paths:
    """Return the paths of the journeys `which`, in order, from `find(batch number, journeys)`."""
    which = which[np.argsort(journeys.goals[which], kind="stable")]
    goal_number = np.cumsum(np.diff(journeys.goals[which], prepend=NONE) != 0)
    most_goals = max(_STATES_IN_A_BATCH // journeys.graph.n_states, _FEWEST_GOALS)
    batch_of = goal_number // most_goals + np.arange(len(which)) // _MOST_JOURNEYS
    batches = np.split(which, np.flatnonzero(np.diff(batch_of)) + 1)

    def run(number: int) -> Paths:
        report(task, fraction=number / len(batches))
        return find(number, batches[number])

    found = map_threads(run, range(len(batches)))
    served = np.concatenate([paths.journeys for paths in found])
    order = np.argsort(served, kind="stable")
    lengths = np.concatenate([np.diff(paths.start) for paths in found])
    start, steps = members(offsets_of(lengths), order)
    return Paths(served[order], start, np.concatenate([paths.arcs for paths in found])[steps])
