"""Finds the arcs of the graph of states that observed trips took."""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from ulterior.core.native.jit import kernel
from ulterior.core.types import Ints, Sparse
from ulterior.routes.engine.journeys import NONE, Journeys
from ulterior.routes.trips import Trips


class Walks(NamedTuple):
    """Journey j takes the arcs `arcs[start[j] : start[j + 1]]`."""

    start: Ints
    arcs: Ints

    @classmethod
    def of(cls, journeys: Journeys, trips: Trips, *, whole: bool = True) -> "Walks":
        """Return a trip's for each journey. Unless `whole`, it stops short of the goal."""
        graph, first = journeys.graph, trips.start[:-1] + (journeys.ends.origin == "link")
        goals = journeys.goals if whole else np.full(len(trips), NONE)
        ends = np.array([first, trips.start[1:], journeys.starts, goals], np.int64)
        return cls(*_follow(graph.arc_start, graph.heads, journeys.arc_links, trips.links, ends))

    def matrix(self, n_arcs: int) -> Sparse:
        """Return how often each journey takes each arc."""
        shape = len(self.start) - 1, n_arcs
        return sparse.csr_array((np.ones(len(self.arcs)), self.arcs, self.start), shape)


@kernel
def _follow(
    arc_start: Ints, heads: Ints, arc_links: Ints, links: Ints, ends: Ints
) -> tuple[Ints, Ints]:
    n_trips, count = ends.shape[1], 0
    start, taken = np.zeros(n_trips + 1, np.int64), np.empty(len(links) + 2 * n_trips, np.int64)
    for trip in range(n_trips):
        step, end, state, goal = ends[0, trip], ends[1, trip], ends[2, trip], ends[3, trip]
        while step < end or (goal != NONE and state != goal):
            # An arc that enters no link leaves a source, or arrives at a sink.
            wanted, chosen, free = links[step] if step < end else NONE, NONE, NONE
            for arc in range(arc_start[state], arc_start[state + 1]):
                arrives = heads[arc] == goal and step + (wanted != NONE) == end
                if arc_links[arc] == wanted and (arrives or chosen == NONE):
                    chosen = arc
                elif arc_links[arc] == NONE and free == NONE:
                    free = arc
            step += chosen != NONE and wanted != NONE
            taken[count] = free if chosen == NONE else chosen
            if taken[count] == NONE:
                raise ValueError("A trip has left the graph.")
            state, count = heads[taken[count]], count + 1
        start[trip + 1] = count
    return start, taken[:count]
