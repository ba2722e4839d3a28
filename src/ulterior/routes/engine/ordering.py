"""Orders a graph's states by nested dissection (George, 1973), with multilevel vertex separators.

Each round takes a small *separator* out of every connected part, and what is taken out earlier is
eliminated later. To find one, merge neighbours until the part is small, cut that, and refine the
cut at each step of undoing the merges. This is the scheme of METIS (Karypis and Kumar, 1998), whose
Python binding has no wheels for Windows or for Linux on arm64. Nothing here is random.
"""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from ulterior.core.arrays import segment_of
from ulterior.core.native.jit import awaits_compiling, inner, kernel, lean, lean_inner, lean_kernel
from ulterior.core.types import Floats, Ints, Sparse

_SEPARATOR = 2  # The two sides are 0 and 1.
_LEAF, _COARSEST = 10, 60  # The most vertices in a part that is not cut, and one not coarsened.
_LARGEST_SIDE = 0.7
_MOST_TRIES, _STATES_FOR_TRY = 3, 200  # First cuts of a coarsest part.
_RUNS, _LARGE_PART, _SHRUNK = 4, 8_000, 6  # Rival ways to coarsen a large part, once it has shrunk.
_PATIENCE = 300  # How many moves a pass makes beyond its best.
_VERTEX_BITS = 32  # A heap's key is a cost, followed by a vertex.


class _Level(NamedTuple):
    """A graph in compressed rows. Each array holds 32-bit integers, and the last two may run on.

    Attributes:
        part_start: Where the vertices of each connected part begin.
        sizes, strengths: How many of the original's each vertex, and each edge, stands for.
    """

    part_start: Ints
    sizes: Ints
    starts: Ints
    neighbours: Ints
    strengths: Ints


class _Room(NamedTuple):
    """What a pass over a separator works in.

    Attributes:
        mass: The size of each side, and of the separator.
        log: The vertices that have moved.
        heap: The number of offers, and then those as a binary heap.
    """

    mass: Ints
    costs: Ints
    log: Ints
    heap: Ints


def dissect(graph: Sparse) -> Ints:
    """Return each state's position in the order, given a symmetric matrix with no diagonal."""
    n = graph.shape[0]
    arrays = [0, n], np.ones(n), graph.indptr, graph.indices, np.ones(graph.nnz)
    level = _Level(*(np.asarray(array, np.int32) for array in arrays))
    states, side, taken = np.arange(n), np.zeros(n, np.int32), []
    while len(states):
        level, kept, leaves = _parts_left(level, side)
        taken += [states[side == _SEPARATOR], states[leaves]]
        # Every solve passes through the first few separators, so they are worth more search.
        runs = _RUNS if np.diff(level.part_start).max(initial=0) > _LARGE_PART else 1
        states, side = states[kept], _separate(level, runs)[0]
    return np.argsort(np.concatenate(taken)[::-1])


def is_compiled() -> bool:
    """Return whether compiling the ordering now would save nothing later."""
    return not awaits_compiling(_cut_parts)


def rehearse() -> None:
    """Compile the kernels, by ordering a few states."""
    dissect(sparse.csr_array(1 - np.eye(_LEAF + 1)))


def _separate(level: _Level, runs: int, turn: float = 0.0) -> tuple[Ints, Floats]:
    """Return each vertex's side, and each part's `_score`: the best of `runs`."""
    if runs > 1 and _SHRUNK * len(level.sizes) < level.sizes.sum():
        sides, rivals = zip(*(_separate(level, 1, run / runs) for run in range(runs)), strict=True)
        best = np.argmin(rivals, axis=0)[segment_of(level.part_start)]
        return np.choose(best, sides), np.min(rivals, axis=0)
    _match(level, turn, mate := np.arange(len(level.sizes)))
    coarser, into = _contract(level, mate)
    coarsest = len(coarser.sizes) >= 0.95 * len(level.sizes)
    side = np.zeros_like(level.sizes) if coarsest else _separate(coarser, runs, turn)[0][into]
    scores = np.full(len(level.part_start) - 1, np.inf)
    _cut_parts(level, side, coarsest, np.empty_like(side), _room_for(level), scores)
    return side, scores


def _room_for(level: _Level) -> _Room:
    n = len(level.sizes)
    mass, costs, log = (np.empty(size, np.int32) for size in (3, n, 2 * n))
    # A pass makes at most one offer for each vertex, and one for each edge.
    return _Room(mass, costs, log, np.empty(1 + n + int(level.starts[n]), np.int64))


@inner
def _zeros(n: int) -> Ints:
    return np.zeros(np.int64(n), np.int32)


@lean
def _size(sizes: Ints, low: int, high: int) -> int:
    total = 0
    for vertex in range(low, high):
        total += sizes[vertex]
    return total


@kernel
def _parts_left(level: _Level, side: Ints) -> tuple[_Level, Ints, Ints]:
    """Remove the separators. Return the large parts, with their old numbers, and the leaves.

    Each part is numbered breadth first, so neighbours lie close in memory.
    """
    _, sizes, starts, neighbours, strengths = level
    n = len(side)
    kept, leaves, seen, number = _zeros(n), _zeros(n), _zeros(n), _zeros(n)
    part_start, new_starts, new_neighbours = _zeros(n + 1), _zeros(n + 1), _zeros(starts[n])
    n_kept = n_leaves = n_parts = 0
    for root in range(n):
        if side[root] == _SEPARATOR or seen[root]:
            continue
        at, end = n_kept, n_kept + 1
        kept[at], number[root], seen[root] = root, at, 1
        while at < end:
            filled = new_starts[at]
            for entry in range(starts[kept[at]], starts[kept[at] + 1]):
                other = neighbours[entry]
                if side[other] != _SEPARATOR:
                    if not seen[other]:
                        kept[end], number[other], seen[other] = other, end, 1
                        end += 1
                    new_neighbours[filled] = number[other]
                    filled += 1
            at += 1
            new_starts[at] = filled
        if end - n_kept > _LEAF:
            n_parts += 1
            n_kept = part_start[n_parts] = end
        for at in range(n_kept, end):
            leaves[n_leaves] = kept[at]
            n_leaves += 1
    rows = new_starts[: n_kept + 1], new_neighbours, strengths
    left = _Level(part_start[: n_parts + 1], sizes[:n_kept], *rows)
    return left, kept[:n_kept], leaves[:n_leaves]


@lean_kernel
def _match(level: _Level, turn: float, mate: Ints) -> None:
    """Change each vertex's mate from itself to the free neighbour most strongly tied to it.

    The first to choose lies `turn` of the way through its part.
    """
    part_start, sizes, starts, neighbours, strengths = level
    for part in range(len(part_start) - 1):
        low, high = part_start[part], part_start[part + 1]
        if high - low <= _COARSEST:
            continue
        mean = _size(sizes, low, high) // (high - low)
        first = low + int(turn * (high - low))
        for small in (True, False):  # The small choose first, which keeps the sizes even.
            for at in range(first, first + high - low):
                vertex = at if at < high else at - (high - low)
                if mate[vertex] != vertex or (sizes[vertex] <= mean) != small:
                    continue
                best, strongest = vertex, 0.0
                for entry in range(starts[vertex], starts[vertex + 1]):
                    other = neighbours[entry]
                    if mate[other] == other and strengths[entry] > strongest * sizes[other]:
                        best, strongest = other, strengths[entry] / sizes[other]
                mate[vertex], mate[best] = best, vertex


@kernel
def _contract(level: _Level, mate: Ints) -> tuple[_Level, Ints]:
    """Return the graph in which mates are one vertex, and each vertex's number there."""
    part_start, sizes, starts, neighbours, strengths = level
    into, new_part_start, n = _zeros(len(sizes)), _zeros(len(part_start)), 0
    for part in range(len(part_start) - 1):
        for vertex in range(part_start[part], part_start[part + 1]):
            if mate[vertex] >= vertex:
                into[vertex] = into[mate[vertex]] = n
                n += 1
        new_part_start[part + 1] = n
    new = _Level(new_part_start, _zeros(n), _zeros(n + 1), _zeros(starts[-1]), _zeros(starts[-1]))
    filled, end_of_edge = 0, _zeros(n)  # Just past the latest edge that leads to each vertex.
    for vertex in range(len(sizes)):
        merged = into[vertex]
        for member in range(vertex, mate[vertex] + 1, max(mate[vertex] - vertex, 1)):
            new.sizes[merged] += sizes[member]
            for entry in range(starts[member], starts[member + 1]):
                other = into[neighbours[entry]]
                if other != merged:
                    if end_of_edge[other] <= new.starts[merged]:
                        new.neighbours[filled] = other
                        filled = end_of_edge[other] = filled + 1
                    new.strengths[end_of_edge[other] - 1] += strengths[entry]
            new.starts[merged + 1] = filled
    return new, into


@lean_kernel
def _cut_parts(
    level: _Level, side: Ints, afresh: bool, trial: Ints, room: _Room, scores: Floats
) -> None:
    """Refine each part's cut in `side`; or if `afresh`, keep the best of a few new ones.

    Lowers each of `scores` to its part's `_score`.
    """
    for part in range(len(scores)):
        low, high = level.part_start[part], level.part_start[part + 1]
        if not afresh:
            scores[part] = _refine(level, low, high, side, room)
            continue
        size = _size(level.sizes, low, high)
        tries = min(1 + size // _STATES_FOR_TRY, _MOST_TRIES)
        for attempt in range(tries):
            for vertex in range(low, high):
                trial[vertex] = 1
            _grow(level, high - 1 - attempt * (high - low) // tries, size // 2, trial, room.log)
            score = _refine(level, low, high, trial, room)
            if score < scores[part]:
                scores[part] = score
                for vertex in range(low, high):
                    side[vertex] = trial[vertex]


@lean_inner
def _grow(level: _Level, root: int, room: int, side: Ints, queue: Ints) -> None:
    """Spread side 0 breadth first from `root` into side 1. Its frontier is the separator."""
    queue[0], side[root] = root, _SEPARATOR
    at, end = 0, 1
    while level.sizes[queue[at]] <= room:
        vertex = queue[at]
        side[vertex], room, at = 0, room - level.sizes[vertex], at + 1
        for entry in range(level.starts[vertex], level.starts[vertex + 1]):
            other = level.neighbours[entry]
            if side[other] == 1:
                queue[end], side[other] = other, _SEPARATOR
                end += 1


@lean_inner
def _refine(level: _Level, low: int, high: int, side: Ints, room: _Room) -> float:
    """Push a part's separator each way in turn, until neither helps, and return its score."""
    mass = room.mass
    mass[0] = mass[1] = mass[_SEPARATOR] = 0
    for vertex in range(low, high):
        mass[side[vertex]] += level.sizes[vertex]
    near, failures = int(mass[1] < mass[0]), 0
    while failures < 2:
        failures = 0 if _push(level, low, high, near, side, room) else failures + 1
        near = 1 - near
    return _score(mass)


@lean_inner
def _push(level: _Level, low: int, high: int, near: int, side: Ints, room: _Room) -> bool:
    """Make one Fiduccia-Mattheyses pass, and return whether it found a better cut.

    A vertex of the separator that joins the `near` side draws in its neighbours from the far one,
    and its cost is how much that adds to the separator. The cheapest goes each time, even uphill,
    and all that follows the best cut is undone.
    """
    _, sizes, starts, neighbours, _ = level
    mass, costs, log, heap = room
    far, heap[0] = 1 - near, 0
    for vertex in range(low, high):
        if side[vertex] == _SEPARATOR:
            _offer(heap, costs, vertex, _cost(level, side, vertex, far))
    most, least = _LARGEST_SIDE * (mass[0] + mass[1] + mass[2]), _score(mass)
    patience, n_idle, n_moves, n_kept = min(3 * heap[0], _PATIENCE), 0, 0, 0
    while heap[0] and n_idle <= patience:
        vertex = _take_cheapest(heap)
        if side[vertex] != _SEPARATOR:  # Costs only fall, so its latest offer came first.
            continue
        if mass[near] + sizes[vertex] > most:
            break
        _move(sizes, side, mass, vertex, near)
        log[n_moves], n_moves, n_idle = vertex, n_moves + 1, n_idle + 1
        for entry in range(starts[vertex], starts[vertex + 1]):
            drawn = neighbours[entry]
            if side[drawn] == far:
                _move(sizes, side, mass, drawn, _SEPARATOR)
                log[n_moves], n_moves = drawn, n_moves + 1
                _offer(heap, costs, drawn, _cost(level, side, drawn, far))
                for onward in range(starts[drawn], starts[drawn + 1]):
                    other = neighbours[onward]
                    if side[other] == _SEPARATOR:
                        _offer(heap, costs, other, costs[other] - sizes[drawn])
        if _score(mass) < least:
            least, n_kept, n_idle = _score(mass), n_moves, 0
    for at in range(n_moves - 1, n_kept - 1, -1):
        _move(sizes, side, mass, log[at], _SEPARATOR if side[log[at]] == near else far)
    return n_kept > 0


@lean
def _cost(level: _Level, side: Ints, vertex: int, far: int) -> int:
    cost = -int(level.sizes[vertex])
    for entry in range(level.starts[vertex], level.starts[vertex + 1]):
        other = level.neighbours[entry]
        cost += level.sizes[other] * (side[other] == far)
    return cost


@lean_inner
def _offer(heap: Ints, costs: Ints, vertex: int, cost: int) -> None:
    costs[vertex], key = cost, (cost << _VERTEX_BITS) + vertex
    at = heap[0] = heap[0] + 1
    while at > 1 and heap[at >> 1] > key:
        heap[at], at = heap[at >> 1], at >> 1
    heap[at] = key


@lean
def _take_cheapest(heap: Ints) -> int:
    """Remove the cheapest offer, and return its vertex."""
    cheapest, last, at = heap[1], heap[heap[0]], 1
    heap[0] -= 1
    while 2 * at <= heap[0]:
        child = 2 * at
        child += heap[child + 1] < heap[child]  # Just past the end lies `last`, which is harmless.
        if last <= heap[child]:
            break
        heap[at], at = heap[child], child
    heap[at] = last
    return int(cheapest & (1 << _VERTEX_BITS) - 1)


@lean
def _move(sizes: Ints, side: Ints, mass: Ints, vertex: int, to: int) -> None:
    mass[side[vertex]] -= sizes[vertex]
    mass[to] += sizes[vertex]
    side[vertex] = to


@lean
def _score(mass: Ints) -> float:
    """Return the separator's size for each pair of states that it parts."""
    return float(mass[_SEPARATOR] / ((mass[0] + 1.0) * (mass[1] + 1.0)))
