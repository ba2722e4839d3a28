"""An MDP rearranged so that the sweeps can work on eight states at once.

A *group* is eight consecutive states. Its j-th *slice* holds the j-th action of each, in eight
*slots*; a state with fewer actions leaves its slot empty. Slices are ordered by j and then by
group, so neighbouring states are neighbours in memory under every action. The transitions are then
a sliced ELLPACK matrix, which suits SIMD.
"""

from collections.abc import Callable, Iterable
from functools import cached_property, partial

import numpy as np
from scipy import sparse

from ulterior.core.arrays import offsets_of, segment_of
from ulterior.core.native.barrier import new_barrier
from ulterior.core.native.jit import kernel
from ulterior.core.native.simd import WIDTH, aligned_zeros, padded
from ulterior.core.threads import thread_count, together
from ulterior.core.types import Floats, Ints, Sparse
from ulterior.model.mdp import MDP
from ulterior.plan.soft.kernels import TILE, Groups, Sliced

# Work is counted in transitions visited, each of which takes a fraction of a nanosecond.
_WORK_TO_DOUBLE_PARTS = (16_000, 130_000, 1_000_000, 4_000_000)
_WORK_WORTH_A_THREAD = 600_000
_WORK_OF_A_CALL = 300_000_000  # Ctrl-C is heard only between calls.


class Layout:
    """The slots of an MDP's pairs, and its transitions in that order.

    Attributes:
        slots: Each pair's slot.
        width: The number of states, padded to whole groups.
        work: A measure of the time that one step of a sweep takes.
        rooms: Each part's scratch space for `kernels.backward`.
    """

    def __init__(self, mdp: MDP) -> None:
        self.mdp, pairs = mdp, mdp.pairs
        self.width = padded(mdp.n_states)
        self._numbers: dict[str, list[Ints]] = {}
        first_states = np.arange(0, mdp.n_states, WIDTH)
        starts = offsets_of(np.maximum.reduceat(np.diff(pairs.offsets), first_states))
        owners = segment_of(starts)
        ranks = np.arange(starts[-1]) - starts[owners]
        slices = np.empty(starts[-1], np.int64)
        slices[np.argsort(ranks, kind="stable")] = np.arange(starts[-1])
        group, lane = np.divmod(pairs.states, WIDTH)
        rank = np.arange(len(pairs)) - pairs.offsets[pairs.states]
        self.slots = slices[starts[group] + rank] * WIDTH + lane
        self.n_slots = int(starts[-1]) * WIDTH

        pairs_before = pairs.offsets[np.append(first_states, mdp.n_states)]
        entries_before = np.max([layer.indptr[pairs_before] for layer in mdp.by_layer], axis=0)
        work_before = entries_before + 2 * pairs_before
        self.work = int(work_before[-1])
        # Parts of equal work. Few large ones stay in the cache of the thread that had them last.
        n_parts = 2 ** sum(self.work > least for least in _WORK_TO_DOUBLE_PARTS)
        parts = np.searchsorted(work_before, np.linspace(0, self.work, n_parts + 1))
        self.groups = Groups(starts, slices.astype(np.uint32), owners.astype(np.uint32), parts)
        in_a_tile = starts.take(np.arange(len(starts)) + TILE, mode="clip") - starts
        self.rooms = aligned_zeros(n_parts, (TILE + in_a_tile.max()) * WIDTH)

    @cached_property
    def transitions(self) -> list[Sliced]:
        """Each layer's P, from slots to states."""
        return _sharing(_sliced(layer, self.slots, self.n_slots) for layer in self.mdp.by_layer)

    @cached_property
    def arrivals(self) -> list[Sliced]:
        """Each layer's Pᵀ, from states to slots."""
        n_states, slots = self.mdp.n_states, self.slots.astype(np.int32)

        def transposed(layer: Sparse) -> Sliced:
            by_state = layer.tocsc()
            rows = (by_state.data, slots[by_state.indices], by_state.indptr)
            matrix = sparse.csr_array(rows, shape=(n_states, self.n_slots))
            return _sliced(matrix, np.arange(n_states), self.width)

        return _sharing(map(transposed, self.mdp.by_layer))

    def move(self, mdp: MDP) -> None:
        """Take the probabilities of an MDP whose transitions have the same entries."""
        probabilities = np.append(0.0, mdp.entries)
        for name in ["transitions", "arrivals"][: 1 if mdp.horizon is None else 2]:
            for layer, numbers in zip(getattr(self, name), self.entry_numbers(name), strict=True):
                np.take(probabilities, numbers, out=layer.entries, mode="clip")
                layer.places[:] = np.arange(len(layer.places))

    def entry_numbers(self, name: str) -> list[Ints]:
        """Return which transition, from 1, is in each entry of `transitions` or `arrivals`."""
        if name not in self._numbers:
            numbers = np.arange(1.0, self.mdp.pair_transitions.nnz + 1)
            numbered = getattr(Layout(self.mdp.with_entries(numbers)), name)
            self._numbers[name] = [layer.entries.astype(np.int64) for layer in numbered]
        return self._numbers[name]

    def to_slots(self, pair_values: Floats, empty: float) -> Floats:
        """Return one value for each pair as one for each slot."""
        values = aligned_zeros(self.n_slots)
        values.fill(empty)
        values[self.mdp.n_states : self.width] = 0  # A padding state gets one harmless action.
        values[self.slots] = pair_values
        return values

    def sweep(
        self,
        sweep_kernel: Callable[..., None],
        steps: range,
        *arguments: object,
        reverse: bool,
        cost: float = 1.0,
    ) -> None:
        """Run a kernel over `steps` on all threads. A step does `cost` times the usual work."""
        run, n_parts = max(int(_WORK_OF_A_CALL / (self.work * cost)), 1), len(self.groups.parts) - 1
        for first in steps[::run][:: -1 if reverse else 1]:
            stop = min(first + run, steps.stop)
            worth_threads = (stop - first) * self.work * cost > _WORK_WORTH_A_THREAD
            n_threads = min(n_parts, thread_count()) if worth_threads else 1
            barrier = new_barrier(n_parts, n_threads)
            together(partial(sweep_kernel, barrier, first, stop, *arguments), n_threads)


def _sharing(layers: Iterable[Sliced]) -> list[Sliced]:
    """Return the layers, with one copy of a pattern that neighbours have in common."""
    found: list[Sliced] = []
    for layer in layers:
        is_alike = found and all(map(np.array_equal, layer[:3], found[-1][:3]))
        found.append(Sliced(*found[-1][:3], layer.places, layer.entries) if is_alike else layer)
    return found


def _sliced(matrix: Sparse, places: Ints, n_places: int) -> Sliced:
    """Return a CSR matrix in slices, with its rows moved to `places`."""
    lengths = np.zeros(n_places, np.int32)
    lengths[places] = np.diff(matrix.indptr)
    starts = offsets_of(np.maximum.reduceat(lengths, np.arange(0, n_places, WIDTH)))
    n_terms = int(starts[-1])
    sliced = Sliced(
        starts,
        np.empty(n_terms, np.int32),
        np.zeros(n_terms * WIDTH, np.uint32),
        np.arange(n_terms, dtype=np.uint32),
        aligned_zeros(n_terms * WIDTH),
    )
    _interleave(matrix.indptr, matrix.indices, matrix.data, places, sliced)
    return sliced


@kernel
def _interleave(starts: Ints, columns: Ints, entries: Floats, places: Ints, into: Sliced) -> None:
    for row in range(len(places)):
        at = into.starts[places[row] // WIDTH] * WIDTH + places[row] % WIDTH
        for entry in range(starts[row], starts[row + 1]):
            into.columns[at], into.entries[at] = columns[entry], entries[entry]
            at += WIDTH
    for term in range(len(into.runs)):
        into.runs[term] = first = into.columns[term * WIDTH]
        for lane in range(1, WIDTH):
            if into.columns[term * WIDTH + lane] != first + lane:
                into.runs[term] = -1
    for index in range(1, len(into.starts) - 1):  # Compare each slice with the one before it.
        length = into.starts[index] - into.starts[index - 1]
        for term in range(into.starts[index], into.starts[index + 1]):
            is_same = True
            for at in range(term * WIDTH, (term + 1) * WIDTH):
                is_same &= into.entries[at] == into.entries[at - length * WIDTH]
            if is_same:
                into.places[term] = into.places[term - length]
