"""Plans the elimination of a graph's states. This depends on its shape alone, so is done once.

States are ordered by nested dissection: a small set that cuts the graph in two comes last, and
likewise within each half. Eliminating a state joins its later neighbours to one another, and its
parent in the *elimination tree* is the first of them. States with nearly the same later
neighbours are merged into *blocks*, which are eliminated as dense matrices.

A block's *boundary* is its later neighbours, all of which lie in its ancestors. Its *front* is its
own states followed by its boundary.
"""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from ulterior.core.arrays import grouped, offsets_of, segment_of
from ulterior.core.native.jit import kernel
from ulterior.core.resources import require_memory
from ulterior.core.types import Floats, Ints, Sparse
from ulterior.routes.engine.ordering import dissect

WIDEST_BLOCK = 128
_FREE_ZEROS = 15  # Handling a block at all costs about as much as this many entries.
_SHARE_OF_ZEROS = 0.1
WORK_FOR_ENTRY, _WORK_FOR_BLOCK = 30, 5_000  # In multiplications.
_LEAST_SHARED_WORK, _MOST_WORK_IN_A_PART, _PARTS = 1e7, 1e9, 8


class Tree(NamedTuple):
    """The blocks, children before parents, with states numbered in the order of elimination.

    An array named `*_start` has an entry for each block and one more, and divides another array
    among the blocks.

    Attributes:
        state_start: A block's own states.
        parent: Its parent, or −1.
        depth: How many states its ancestors hold.
        child_start, children: Its children.
        boundary_start, boundary: Its boundary, in order.
        place_in_parent: Where each state of `boundary` stands in the parent's front.
        arc_start, arcs: The arcs whose earlier end is in the block.
        arc_row, arc_column: Where the two ends of each of `arcs` stand in the front.
        factor_start: Where the block's factors are stored.
        front_at: Where its front lies in the workspace, while it is needed.
        longest_side: The most states in any block or boundary.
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
        block_of: The block of each state, by that number.
        first_below: The first block of each block's subtree.
        waves: Lists of parts, each an array of blocks. A part needs only earlier waves, so the
            parts of one wave can run side by side.
        workspace: How many numbers the fronts need.
    """

    tree: Tree
    rank: Ints
    block_of: Ints
    first_below: Ints
    waves: list[list[Ints]]
    workspace: int


def plan_elimination(n_states: int, tails: Ints, heads: Ints) -> Plan:
    """Plan for the graph with an arc from each of `tails` to each of `heads`."""
    rank: Ints = np.arange(n_states)
    if n_states > WIDEST_BLOCK:
        rank = dissect(_neighbours(n_states, tails, heads))
    graph = _neighbours(n_states, rank[tails], rank[heads])
    block_of, parent, n_boundary = _find_blocks(graph.indptr, graph.indices, _FREE_ZEROS)
    widths = np.bincount(block_of)
    factor_start = offsets_of(widths * (widths + 2 * n_boundary))
    require_memory(
        16 * factor_start[-1],
        f"Eliminating a network of {n_states:,} states",
        "It has no small cuts, as roads do. Leave out turn features, or use part of it.",
    )
    order = np.argsort(block_of, kind="stable")
    renumbered = np.empty(n_states, np.int64)
    renumbered[order] = np.arange(n_states)
    boundary_start = offsets_of(n_boundary)
    boundary = _find_boundaries(
        graph.indptr, graph.indices, order, block_of, parent, boundary_start
    )
    rank, block_of, state_start = renumbered[rank], block_of[order], offsets_of(widths)

    owners = segment_of(boundary_start).astype(np.int64)
    keys = owners * n_states + boundary

    def place_in_front(blocks: Ints, states: Ints) -> Ints:
        places = states - state_start[blocks]
        later = np.flatnonzero(places >= widths[blocks])
        blocks = blocks[later]
        found = np.searchsorted(keys, blocks * n_states + states[later])
        places[later] = widths[blocks] + found - boundary_start[blocks]
        return places.astype(np.uint32)

    arc_blocks = block_of[np.minimum(rank[tails], rank[heads])]
    arc_start, arcs = grouped(arc_blocks, len(parent))
    child_start, children = grouped(parent + 1, len(parent) + 1)
    sizes = widths + n_boundary
    work = np.square(sizes, dtype=np.float64) * (widths + WORK_FOR_ENTRY) + _WORK_FOR_BLOCK
    light = min(max(work.sum() / _PARTS, _LEAST_SHARED_WORK), _MOST_WORK_IN_A_PART)
    depth, first_below, part_of, wave_of = _measure(parent, widths, work, light)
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
        arc_row=place_in_front(arc_blocks[arcs], rank[tails[arcs]]),
        arc_column=place_in_front(arc_blocks[arcs], rank[heads[arcs]]),
        factor_start=factor_start,
        front_at=front_at,
        longest_side=int(max(widths.max(), n_boundary.max())),
    )
    waves: list[list[Ints]] = [[] for _ in range(wave_of.max() + 1)]
    for part in np.split(np.arange(len(parent)), np.flatnonzero(np.diff(part_of)) + 1):
        waves[wave_of[part[0]]].append(part)
    return Plan(tree, rank, block_of, first_below, waves, workspace)


def _neighbours(n_states: int, tails: Ints, heads: Ints) -> Sparse:
    apart = tails != heads
    ends = np.array([tails[apart], heads[apart]], np.int32)
    arcs = sparse.csr_array((np.ones(ends.shape[1], np.bool_), ends), shape=(n_states, n_states))
    return arcs + arcs.T


@kernel
def _find_blocks(starts: Ints, neighbours: Ints, free_zeros: int) -> tuple[Ints, Ints, Ints]:
    """Return each state's block, and each block's parent and the size of its boundary."""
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

    # A state is the top of its block until that is merged into its parent's.
    width, n_blocks_below = np.full(n, 1), np.full(n, 0)
    for state in range(n):
        above = parent[state]
        if above >= 0 and width[state] + width[above] <= WIDEST_BLOCK:
            zeros = width[state] * (width[above] + n_later[above] - n_later[state])
            if zeros <= free_zeros + _SHARE_OF_ZEROS * width[above] * n_later[state]:
                width[above] += width[state]
                width[state] = 0
        n_blocks_below[state] += width[state] > 0
        if above >= 0:
            n_blocks_below[above] += n_blocks_below[state]

    # Number the blocks from the top down, so that each subtree takes a range that its root ends.
    n_blocks = np.count_nonzero(width)
    block_of, block_parent, n_boundary = np.full(n, 0), np.full(n_blocks, 0), np.full(n_blocks, 0)
    unused = np.full(n_blocks + 1, n_blocks)  # The end of each range; the last is for the roots.
    for state in range(n - 1, -1, -1):
        above = block_of[parent[state]] if parent[state] >= 0 else -1
        block_of[state] = above
        if width[state] > 0:
            block = block_of[state] = unused[above] - 1
            unused[above] -= n_blocks_below[state]
            unused[block], block_parent[block], n_boundary[block] = block, above, n_later[state]
    return block_of, block_parent, n_boundary


@kernel
def _find_boundaries(
    starts: Ints, neighbours: Ints, order: Ints, block_of: Ints, parent: Ints, boundary_start: Ints
) -> Ints:
    """Return every block's boundary, as positions in `order`."""
    boundary = np.full(boundary_start[-1], 0)
    filled, seen_from = np.full(len(parent), 0), np.full(len(parent), -1)
    for position, state in enumerate(order):
        for entry in range(starts[state], starts[state + 1]):
            block = block_of[neighbours[entry]]
            while block < block_of[state] and seen_from[block] != state:
                seen_from[block] = state
                boundary[boundary_start[block] + filled[block]] = position
                filled[block] += 1
                block = parent[block]
    return boundary


@kernel
def _measure(
    parent: Ints, widths: Ints, work: Floats, light: float
) -> tuple[Ints, Ints, Ints, Ints]:
    """Return each block's depth, first descendant, part and wave.

    The first wave's parts are runs of subtrees whose work is `light`. Any other block is a part.
    """
    n = len(parent)
    depth, first_below = np.full(n, 0), np.full(n, n)
    part_of, wave_of, work_below = np.full(n, 0), np.full(n, 0), np.full(n, 0.0)
    part, work_in_part = 0, 0.0
    for block in range(n):
        above = parent[block]
        first_below[block] = min(first_below[block], block)
        work_below[block] += work[block]
        if work_below[block] > light:
            wave_of[block] += 1
        if above >= 0:
            first_below[above] = min(first_below[above], first_below[block])
            wave_of[above] = max(wave_of[above], wave_of[block])
            work_below[above] += work_below[block]
    for block in range(n):
        if wave_of[block] > 0 and block > 0 and part_of[block - 1] == part:
            part, work_in_part = part + 1, 0.0
        part_of[block] = part
        work_in_part += work[block]
        ends_subtree = parent[block] < 0 or wave_of[parent[block]] > 0
        if wave_of[block] > 0 or (ends_subtree and work_in_part > light / 2):
            part, work_in_part = part + 1, 0.0
    for block in range(n - 1, -1, -1):
        if parent[block] >= 0:
            depth[block] = depth[parent[block]] + widths[parent[block]]
    return depth, first_below, part_of, wave_of


@kernel
def _place_fronts(parent: Ints, sizes: Ints, part_of: Ints) -> tuple[Ints, int]:
    """Return where each front lies in a shared workspace, and the size of that.

    A front is needed until its parent's is made. Alternate generations go on two stacks, so that
    a block's children are always on top of the stack that it is not on. Parts that may run at the
    same time have separate ranges of each stack.
    """
    n = len(parent)
    stack_of, front_at, children_size = np.full(n, 0), np.full(n, 0), np.full(n, 0)
    for block in range(n - 1, -1, -1):
        stack_of[block] = 1 - stack_of[parent[block]] if parent[block] >= 0 else 0
    top, highest = np.full(2, 0), np.full(2, 0)
    for block in range(n):
        stack, above = stack_of[block], parent[block]
        if block > 0 and part_of[block] != part_of[block - 1]:
            top[0], top[1] = highest[0], highest[1]
        front_at[block] = top[stack]
        top[stack] += sizes[block]
        highest[stack] = max(highest[stack], top[stack])
        top[1 - stack] -= children_size[block]
        if above >= 0 and part_of[above] == part_of[block]:
            children_size[above] += sizes[block]
    for block in range(n):
        front_at[block] += stack_of[block] * highest[0]
    return front_at, highest[0] + highest[1]
