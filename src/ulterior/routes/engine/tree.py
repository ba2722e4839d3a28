"""The symbolic factorisation: the elimination tree (Liu, 1990), its supernodes and their fronts.

This depends on the graph's shape alone, so is done once. States are ordered by nested dissection.
Eliminating a state joins its later neighbours to one another, and its parent in the *elimination
tree* is the first of them. States with nearly the same later neighbours are amalgamated into
*supernodes*, which are eliminated as dense matrices.

A supernode's *boundary* is its later neighbours, all of which lie in its ancestors. Its *front* is
its own states followed by its boundary.
"""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from ulterior.core.arrays import grouped, offsets_of, segment_of
from ulterior.core.native.jit import kernel
from ulterior.core.resources import require_memory
from ulterior.core.types import Floats, Ints, Sparse
from ulterior.routes.engine.ordering import dissect

WIDEST_SUPERNODE = 128
_FREE_ZEROS = 15  # Handling a supernode at all costs about as much as this many entries.
_SHARE_OF_ZEROS = 0.1
WORK_FOR_ENTRY, _WORK_FOR_SUPERNODE = 30, 5_000  # In multiplications.
_LEAST_SHARED_WORK, _MOST_WORK_IN_A_PART, _PARTS = 1e7, 1e9, 8


class Tree(NamedTuple):
    """The supernodes, children before parents, with states numbered in the order of elimination.

    An array named `*_start` has an entry for each supernode and one more, and divides another
    array among the supernodes.

    Attributes:
        state_start: A supernode's own states.
        parent: Its parent, or −1.
        depth: How many states its ancestors hold.
        child_start, children: Its children.
        boundary_start, boundary: Its boundary, in order.
        place_in_parent: Where each state of `boundary` stands in the parent's front.
        arc_start, arcs: The arcs whose earlier end is in the supernode.
        arc_row, arc_column: Where the two ends of each of `arcs` stand in the front.
        factor_start: Where the supernode's factors are stored.
        front_at: Where its front lies in the workspace, while it is needed.
        longest_side: The most states in any supernode or boundary.
    """

    state_start: Ints
    parent: Ints
    depth: Ints
    child_start: Ints
    children: Ints
    boundary_start: Ints
    boundary: Ints
    place_in_parent: Ints
    arc_start: Ints
    arcs: Ints
    arc_row: Ints
    arc_column: Ints
    factor_start: Ints
    front_at: Ints
    longest_side: int


class Plan(NamedTuple):
    """A tree, and how to run over it.

    Attributes:
        rank: Each of the graph's states' number in the tree.
        supernode_of: The supernode of each state, by that number.
        first_below: The first supernode of each supernode's subtree.
        levels: Lists of parts, each an array of supernodes. A part needs only earlier
            levels, so the parts of one level can run side by side.
        workspace: How many numbers the fronts need.
    """

    tree: Tree
    rank: Ints
    supernode_of: Ints
    first_below: Ints
    levels: list[list[Ints]]
    workspace: int


def plan_elimination(n_states: int, tails: Ints, heads: Ints) -> Plan:
    """Plan for the graph with an arc from each of `tails` to each of `heads`."""
    rank: Ints = np.arange(n_states)
    if n_states > WIDEST_SUPERNODE:
        rank = dissect(_neighbours(n_states, tails, heads))
    graph = _neighbours(n_states, rank[tails], rank[heads])
    adjacent = graph.indptr, graph.indices
    supernode_of, parent, n_boundary = _find_supernodes(*adjacent)
    widths = np.bincount(supernode_of)
    factor_start = offsets_of(widths * (widths + 2 * n_boundary))
    require_memory(
        16 * factor_start[-1],
        f"Eliminating a network of {n_states:,} states",
        "It has no small cuts, as roads do. Leave out turn features, or use part of it.",
    )
    order = np.argsort(supernode_of, kind="stable")
    renumbered = np.empty(n_states, np.int64)
    renumbered[order] = np.arange(n_states)
    boundary_start = offsets_of(n_boundary)
    boundary = _find_boundaries(*adjacent, order, supernode_of, parent, boundary_start)
    rank, supernode_of, state_start = renumbered[rank], supernode_of[order], offsets_of(widths)

    owners = segment_of(boundary_start).astype(np.int64)
    keys = owners * n_states + boundary

    def place_in_front(supernodes: Ints, states: Ints) -> Ints:
        places = states - state_start[supernodes]
        later = np.flatnonzero(places >= widths[supernodes])
        supernodes = supernodes[later]
        found = np.searchsorted(keys, supernodes * n_states + states[later])
        places[later] = widths[supernodes] + found - boundary_start[supernodes]
        return places.astype(np.uint32)

    arc_supernodes = supernode_of[np.minimum(rank[tails], rank[heads])]
    arc_start, arcs = grouped(arc_supernodes, len(parent))
    child_start, children = grouped(parent + 1, len(parent) + 1)
    sizes = widths + n_boundary
    work = np.square(sizes, dtype=np.float64) * (widths + WORK_FOR_ENTRY) + _WORK_FOR_SUPERNODE
    light = min(max(work.sum() / _PARTS, _LEAST_SHARED_WORK), _MOST_WORK_IN_A_PART)
    depth, first_below, part_of, level_of = _measure(parent, widths, work, light)
    front_at, workspace = _place_fronts(parent, sizes**2, part_of)
    tree = Tree(
        state_start=state_start,
        parent=parent,
        depth=depth,
        child_start=child_start[1:],
        children=children,
        boundary_start=boundary_start,
        boundary=boundary.astype(np.uint32),
        place_in_parent=place_in_front(parent[owners], boundary),
        arc_start=arc_start,
        arcs=arcs,
        arc_row=place_in_front(arc_supernodes[arcs], rank[tails[arcs]]),
        arc_column=place_in_front(arc_supernodes[arcs], rank[heads[arcs]]),
        factor_start=factor_start,
        front_at=front_at,
        longest_side=int(max(widths.max(), n_boundary.max())),
    )
    levels: list[list[Ints]] = [[] for _ in range(level_of.max() + 1)]
    for part in np.split(np.arange(len(parent)), np.flatnonzero(np.diff(part_of)) + 1):
        levels[level_of[part[0]]].append(part)
    return Plan(tree, rank, supernode_of, first_below, levels, workspace)


def _neighbours(n_states: int, tails: Ints, heads: Ints) -> Sparse:
    apart = tails != heads
    ends = np.array([tails[apart], heads[apart]], np.int32)
    arcs = sparse.csr_array((np.ones(ends.shape[1], np.bool_), ends), shape=(n_states, n_states))
    return arcs + arcs.T


@kernel
def _find_supernodes(starts: Ints, neighbours: Ints) -> tuple[Ints, Ints, Ints]:
    """Return each state's supernode, and each supernode's parent and the size of its boundary."""
    n = len(starts) - 1
    parent, n_later, seen_from = np.full(n, -1), np.full(n, 0), np.full(n, -1)
    for state in range(n):
        # It is a later neighbour of everything on the way up from its earlier neighbours.
        for entry in range(starts[state], starts[state + 1]):
            below = neighbours[entry]
            while below < state and seen_from[below] != state:
                seen_from[below] = state
                n_later[below] += 1
                if parent[below] < 0:
                    parent[below] = state
                below = parent[below]

    # A state is the top of its supernode until that is merged into its parent's.
    width, n_supernodes_below = np.full(n, 1), np.full(n, 0)
    n_supernodes = n
    for state in range(n):
        above = parent[state]
        if above >= 0 and width[state] + width[above] <= WIDEST_SUPERNODE:
            zeros = width[state] * (width[above] + n_later[above] - n_later[state])
            if zeros <= _FREE_ZEROS + _SHARE_OF_ZEROS * width[above] * n_later[state]:
                width[above] += width[state]
                width[state], n_supernodes = 0, n_supernodes - 1
        n_supernodes_below[state] += width[state] > 0
        if above >= 0:
            n_supernodes_below[above] += n_supernodes_below[state]

    # Number them in postorder: each subtree takes a range that its root ends.
    supernode_of = np.full(n, 0)
    parents, n_boundary = np.full(n_supernodes, 0), np.full(n_supernodes, 0)
    unused = np.full(n_supernodes + 1, n_supernodes)  # Each range's end; the last is the roots'.
    for state in range(n - 1, -1, -1):
        above = supernode_of[parent[state]] if parent[state] >= 0 else -1
        supernode_of[state] = above
        if width[state] > 0:
            supernode = supernode_of[state] = unused[above] - 1
            unused[above] -= n_supernodes_below[state]
            unused[supernode], parents[supernode] = supernode, above
            n_boundary[supernode] = n_later[state]
    return supernode_of, parents, n_boundary


@kernel
def _find_boundaries(
    starts: Ints,
    neighbours: Ints,
    order: Ints,
    supernode_of: Ints,
    parent: Ints,
    boundary_start: Ints,
) -> Ints:
    """Return every supernode's boundary, as positions in `order`."""
    boundary = np.full(boundary_start[-1], 0)
    filled, seen_from = np.full(len(parent), 0), np.full(len(parent), -1)
    for position, state in enumerate(order):
        for entry in range(starts[state], starts[state + 1]):
            supernode = supernode_of[neighbours[entry]]
            while supernode < supernode_of[state] and seen_from[supernode] != state:
                seen_from[supernode] = state
                boundary[boundary_start[supernode] + filled[supernode]] = position
                filled[supernode] += 1
                supernode = parent[supernode]
    return boundary


@kernel
def _measure(
    parent: Ints, widths: Ints, work: Floats, light: float
) -> tuple[Ints, Ints, Ints, Ints]:
    """Return each supernode's depth, first descendant, part and level.

    The first level's parts are runs of subtrees whose work is `light`. Any other is one supernode.
    """
    n = len(parent)
    depth, first_below = np.full(n, 0), np.full(n, n)
    part_of, level_of, work_below = np.full(n, 0), np.full(n, 0), np.full(n, 0.0)
    part, work_in_part = 0, 0.0
    for supernode in range(n):
        above = parent[supernode]
        first_below[supernode] = min(first_below[supernode], supernode)
        work_below[supernode] += work[supernode]
        if work_below[supernode] > light:
            level_of[supernode] += 1
        if above >= 0:
            first_below[above] = min(first_below[above], first_below[supernode])
            level_of[above] = max(level_of[above], level_of[supernode])
            work_below[above] += work_below[supernode]
    for supernode in range(n):
        if level_of[supernode] > 0 and supernode > 0 and part_of[supernode - 1] == part:
            part, work_in_part = part + 1, 0.0
        part_of[supernode] = part
        work_in_part += work[supernode]
        ends_subtree = parent[supernode] < 0 or level_of[parent[supernode]] > 0
        if level_of[supernode] > 0 or (ends_subtree and work_in_part > light / 2):
            part, work_in_part = part + 1, 0.0
    for supernode in range(n - 1, -1, -1):
        if parent[supernode] >= 0:
            depth[supernode] = depth[parent[supernode]] + widths[parent[supernode]]
    return depth, first_below, part_of, level_of


@kernel
def _place_fronts(parent: Ints, sizes: Ints, part_of: Ints) -> tuple[Ints, int]:
    """Return where each front lies in a shared workspace, and the size of that.

    A front is needed until its parent's is made. Alternate generations go on two stacks, so that
    a supernode's children are always on top of the stack that it is not on. Parts that may run at
    the same time have separate ranges of each stack.
    """
    n = len(parent)
    stack_of, front_at, children_size = np.full(n, 0), np.full(n, 0), np.full(n, 0)
    for supernode in range(n - 1, -1, -1):
        stack_of[supernode] = 1 - stack_of[parent[supernode]] if parent[supernode] >= 0 else 0
    top, highest = np.full(2, 0), np.full(2, 0)
    for supernode in range(n):
        stack, above = stack_of[supernode], parent[supernode]
        if supernode > 0 and part_of[supernode] != part_of[supernode - 1]:
            top[0], top[1] = highest[0], highest[1]
        front_at[supernode] = top[stack]
        top[stack] += sizes[supernode]
        highest[stack] = max(highest[stack], top[stack])
        top[1 - stack] -= children_size[supernode]
        if above >= 0 and part_of[above] == part_of[supernode]:
            children_size[above] += sizes[supernode]
    return front_at + stack_of * highest[0], highest[0] + highest[1]
