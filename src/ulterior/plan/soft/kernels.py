"""The compiled sweeps of soft dynamic programming: values, flows and their derivatives.

They compute `plan.equations` with SIMD, eight states at a time. Each covers the steps `first` to
`stop` − 1 of a checkpoint segment, whose arrays have time as their first axis. Threads share each
step, and meet at a barrier before the next. `layout` explains groups, slices and slots.
"""

from typing import Any, NamedTuple

import numpy as np

from ulterior.core.native.barrier import tasks
from ulterior.core.native.jit import lean, lean_kernel
from ulterior.core.native.simd import WIDTH, exp, gather, larger, load, log, splat, store
from ulterior.core.types import Floats, Ints

TILE = 32
"""How many groups pass through each stage of a backup together, so that their work overlaps."""

QUEUE = 64
"""How many rows are gathered before their outer products are added up."""

_ONE = np.uint64(1)


class Groups(NamedTuple):
    """Group g owns `slices[starts[g]:starts[g + 1]]`; part p, the groups from `parts[p]` on.

    `owners` gives the group of each of `slices`.
    """

    starts: Ints
    slices: Ints
    owners: Ints
    parts: Ints


class Sliced(NamedTuple):
    """A sparse matrix in slices of eight rows, whose entries are interleaved and padded to terms.

    Attributes:
        starts: Each slice's first term.
        columns, entries: Eight of each for every term.
        runs: A term's first column if its eight are consecutive, as on a grid or a chain; else −1.
        places: The term whose entries a term reads: its own, or an earlier one's that are equal.
            Where chances repeat from state to state, few then need to come from memory.
    """

    starts: Ints
    runs: Ints
    columns: Ints
    places: Ints
    entries: Floats


class Rows(NamedTuple):
    """A CSR matrix, with unsigned indices."""

    starts: Ints
    columns: Ints
    entries: Floats


class Cells(NamedTuple):
    """A sparse array over (time, state): `keys` = time * S + state, in increasing order."""

    keys: Ints
    values: Floats


@lean
def _span(first: int, stop: int) -> range:
    return range(np.uint64(first), np.uint64(stop))


@lean
def _slice_times(matrix: Sliced, index: int | np.uint64, vector: Floats) -> Any:
    total = splat(0.0)
    for term in _span(matrix.starts[index], matrix.starts[index + _ONE]):
        at, run = np.int64(term) * WIDTH, matrix.runs[term]
        found = load(vector, run) if run >= 0 else gather(vector, matrix.columns, at)
        total += load(matrix.entries, matrix.places[term] * WIDTH) * found
    return total


@lean
def _first_at_least(keys: Ints, key: int) -> int:
    low, high = 0, len(keys)
    while low < high:
        middle = (low + high) // 2
        low, high = (middle + 1, high) if keys[middle] < key else (low, middle)
    return low


@lean_kernel
def backward(
    barrier: Ints,
    first: int,
    stop: int,
    groups: Groups,
    transitions: Sliced,
    discount: float,
    rewards: Floats,
    values: Floats,
    policy: Floats,
    rooms: Floats,
) -> None:
    """Soft value iteration: from values[stop], fill values[h] and policy[h] down to h = first.

    Q = r + γ P values[h + 1], values[h] = log Σ_a exp Q, and policy[h] = exp(Q − values[h]),
    unless its rows are empty. A part's room holds a tile's Σ_a exp Q, and then its slices' Q.
    """
    starts, slices, owners, parts = groups
    for done, part in tasks(barrier, stop - first, len(parts) - 1):
        step = stop - 1 - done
        ahead, here, shares, room = values[step + 1], values[step], policy[step], rooms[part]
        for low in range(parts[part], parts[part + 1], TILE):
            high, base = min(low + TILE, parts[part + 1]), starts[low] - TILE
            for group in _span(low, high):
                best = splat(-np.inf)
                for k in _span(starts[group], starts[group + _ONE]):
                    expected = _slice_times(transitions, slices[k], ahead)
                    q = load(rewards, slices[k] * WIDTH) + splat(discount) * expected
                    store(room, (np.int64(k) - base) * WIDTH, q)
                    best = larger(best, q)
                store(here, np.int64(group) * WIDTH, best)
                store(room, (np.int64(group) - low) * WIDTH, splat(0.0))
            for k in _span(starts[low], starts[high]):
                at, of_group = (np.int64(k) - base) * WIDTH, (owners[k] - low) * WIDTH
                odds = exp(load(room, at) - load(here, owners[k] * WIDTH))
                store(room, at, odds)
                store(room, of_group, load(room, of_group) + odds)
            for group in range(low, high):
                total = load(room, (group - low) * WIDTH)
                store(here, group * WIDTH, load(here, group * WIDTH) + log(total))
                store(room, (group - low) * WIDTH, splat(1.0) / total)
            for k in _span(starts[low], starts[high] if len(shares) else 0):
                odds = load(room, (np.int64(k) - base) * WIDTH)
                store(shares, slices[k] * WIDTH, odds * load(room, (owners[k] - low) * WIDTH))


@lean_kernel
def forward(
    barrier: Ints,
    first: int,
    stop: int,
    groups: Groups,
    arrivals: Sliced,
    discount: float,
    segment_start: int,
    n_states: int,
    sources: Cells,
    policy: Floats,
    masses: Floats,
    flows: Floats,
    total_flows: Floats,
) -> None:
    """Push mass through a policy: masses[h] = sources[h] + γ Pᵀ flows[h − 1], flows = π · masses.

    masses[0] holds what has arrived on entry, and one step past the policy's last only gathers
    what arrives next. `flows` holds two steps, by parity, and `total_flows` gains every step's.
    """
    starts, slices, owners, parts = groups
    for done, part in tasks(barrier, stop - first, len(parts) - 1):
        step, low, high = first + done, parts[part], parts[part + 1]
        before, now, here = flows[1 - step % 2], flows[step % 2], masses[step]
        for group in range(low, high if step else low):
            arrived = _slice_times(arrivals, np.uint64(group), before)
            store(here, group * WIDTH, splat(discount) * arrived)
        if step == len(policy):
            continue
        time, shares = segment_start + step, policy[step]
        for cell in range(
            _first_at_least(sources.keys, time * n_states + low * WIDTH),
            _first_at_least(sources.keys, time * n_states + min(high * WIDTH, n_states)),
        ):
            here[sources.keys[cell] - time * n_states] += sources.values[cell]
        for k in _span(starts[low], starts[high]):
            at = slices[k] * WIDTH
            flow = load(here, owners[k] * WIDTH) * load(shares, at)
            store(now, at, flow)
            store(total_flows, at, load(total_flows, at) + flow)


class Surplus(NamedTuple):
    """What the sweep of a likelihood reads and writes.

    Attributes:
        choices: How often each (time, pair) was chosen.
        offsets, states, slots: Each state's first pair; each pair's state, and its slot.
        masses: Room for one step's.
        flows: The flow of each slot less its choices, at two steps, by the parity of the time.
        total_flows: The same, summed over time.
        gradients: For each entry of the arrivals, Σ that flow × the value where it arrives.
        logs: Each part's Σ choices · log π, a cache line apart.
    """

    choices: Cells
    offsets: Ints
    states: Ints
    slots: Ints
    masses: Floats
    flows: Floats
    total_flows: Floats
    gradients: Floats
    logs: Floats


@lean_kernel
def surplus(
    barrier: Ints,
    first: int,
    stop: int,
    groups: Groups,
    arrivals: Sliced,
    discount: float,
    segment_start: int,
    values: Floats,
    policy: Floats,
    work: Surplus,
) -> None:
    """Push forward the flows that were expected less those that were chosen.

    This is `forward` for the sources of Σ choices · log π, which change with the transitions.
    """
    starts, slices, owners, parts = groups
    (keys, counts), offsets, states, slots, masses, flows, total_flows, gradients, logs = work
    for done, part in tasks(barrier, stop - first, len(parts) - 1):
        step, low, high = first + done, parts[part], parts[part + 1]
        time, shares = segment_start + step, policy[step]
        before, now, base = flows[1 - time % 2], flows[time % 2], time * len(slots)
        for group in range(low, high):
            arrived, value = splat(0.0), load(values[step], group * WIDTH)
            for term in _span(arrivals.starts[group], arrivals.starts[group + 1]):
                at, run = np.int64(term) * WIDTH, arrivals.runs[term]
                flow = load(before, run) if run >= 0 else gather(before, arrivals.columns, at)
                arrived += load(arrivals.entries, at) * flow
                store(gradients, at, load(gradients, at) + flow * value)
            store(masses, group * WIDTH, splat(discount) * arrived)
        chosen = _span(
            _first_at_least(keys, base + offsets[min(low * WIDTH, len(offsets) - 1)]),
            _first_at_least(keys, base + offsets[min(high * WIDTH, len(offsets) - 1)]),
        )
        for cell in chosen:
            masses[states[keys[cell] - base]] += counts[cell]
        for k in _span(starts[low], starts[high]):
            at = slices[k] * WIDTH
            flow = load(masses, owners[k] * WIDTH) * load(shares, at)
            store(now, at, flow)
            store(total_flows, at, load(total_flows, at) + flow)
        total = 0.0
        for cell in chosen:
            slot = slots[keys[cell] - base]
            now[slot] -= counts[cell]
            total_flows[slot] -= counts[cell]
            total += counts[cell] * np.log(shares[slot])
        logs[part, 0] += total


class Tangents(NamedTuple):
    """What the derivative sweep reads and writes. D is the number of features, padded for SIMD.

    Attributes:
        features: Shape (rows, D), and `feature_rows` the row of each pair.
        gradients: ∇V at two steps, by the parity of the time; shape (2, S, D).
        queues: Each part's room for rows of ∇Q; shape (parts, QUEUE + most actions, D).
        queue_weights: The weight of each queued row.
        covariances: Each part's Σ weight · Cov(∇Q), in the lower triangle; shape (parts, D, D).
        sizes: Each part's Σ |weight| · (∇V)², which sets the scale of rounding; shape (parts, D)
            and some padding, which keeps the parts of different threads out of one cache line.
        probes: Sorted keys time * pairs + pair, at which `probed` (n, 2, D) takes ∇Q and ∇V.
    """

    features: Floats
    feature_rows: Ints
    gradients: Floats
    queues: Floats
    queue_weights: Floats
    covariances: Floats
    sizes: Floats
    probes: Ints
    probed: Floats


@lean_kernel
def derivative(
    barrier: Ints,
    first: int,
    stop: int,
    parts: Ints,
    offsets: Ints,
    slots: Ints,
    transitions: Rows,
    discount: float,
    segment_start: int,
    policy: Floats,
    weights: Floats,
    work: Tangents,
) -> None:
    """Carry ∇V backward, by ∇Q = φ + γ P ∇V and ∇V = E_π ∇Q, and add up weights · Cov_π(∇Q).

    Here a SIMD vector holds features, not states, and `parts` are ranges of states.
    """
    features, _, gradients, queues, queue_weights, covariances, sizes, probes, probed = work
    n_pairs, width = len(slots), features.shape[1]
    for done, part in tasks(barrier, stop - first, len(parts) - 1):
        step = stop - 1 - done
        time, shares, queue, queued = segment_start + step, policy[step], queues[part], 0
        ahead, here, size = gradients[1 - time % 2], gradients[time % 2], sizes[part]
        row_weights, state_weights = queue_weights[part], weights[step]
        probe = _first_at_least(probes, time * n_pairs + offsets[parts[part]])
        for state in _span(parts[part], parts[part + 1]):
            low, high, weight = offsets[state], offsets[state + _ONE], state_weights[state]
            for column in range(0, width, WIDTH):
                # Welford's recurrence: each action after the first needs one outer product.
                total, mean, so_far, row = splat(0.0), splat(0.0), 0.0, np.uint64(queued)
                for pair in _span(low, high):
                    gradient = _q_gradient(work, transitions, discount, ahead, pair, column)
                    share = shares[slots[pair]]
                    inverse = 1 / (so_far + share + 1e-300)
                    store(queue, np.int64(row) * width + column, gradient - mean)
                    row_weights[row] = weight * (so_far * inverse) * share
                    row += np.uint64(pair != np.uint64(low))
                    total, so_far = total + splat(share) * gradient, so_far + share
                    mean = total * splat(inverse)
                store(here, np.int64(state) * width + column, total)
                store(size, column, load(size, column) + splat(abs(weight)) * total * total)
            while probe < len(probes) and probes[probe] < time * n_pairs + high:
                asked = np.uint64(probes[probe] - time * n_pairs)
                for column in range(0, width, WIDTH):
                    gradient = _q_gradient(work, transitions, discount, ahead, asked, column)
                    at = 2 * probe * width + column
                    store(probed, at, gradient)
                    store(probed, at + width, load(here, np.int64(state) * width + column))
                probe += 1
            queued += (high - low - 1) * (weight != 0)
            if queued >= QUEUE:
                _add_outer_products(covariances, part, queue, row_weights, queued)
                queued = 0
        _add_outer_products(covariances, part, queue, row_weights, queued)


@lean
def _q_gradient(
    work: Tangents, moves: Rows, discount: float, ahead: Floats, pair: Any, column: int
) -> Any:
    """Return φ + γ P ∇V of one pair, for the eight features from `column` on."""
    total, width = splat(0.0), ahead.shape[1]
    for at in _span(moves.starts[pair], moves.starts[pair + _ONE]):
        total += splat(moves.entries[at]) * load(ahead, moves.columns[at] * width + column)
    return load(work.features, work.feature_rows[pair] * width + column) + splat(discount) * total


@lean
def _add_outer_products(sums: Floats, part: int, rows: Floats, weights: Floats, count: int) -> None:
    """Add Σ weight · row rowᵀ to the lower triangle of sums[part], eight by eight in registers."""
    width = rows.shape[1]
    for i in _span(0, width // WIDTH if count else 0):
        for j in range(0, np.int64(i) * WIDTH + 1, WIDTH):
            a = b = c = d = e = f = g = h = splat(0.0)
            for row in _span(0, count):
                vector = splat(weights[row]) * load(rows, np.int64(row) * width + j)
                left = i * np.uint64(WIDTH)
                a += splat(rows[row, left]) * vector
                b += splat(rows[row, left + np.uint64(1)]) * vector
                c += splat(rows[row, left + np.uint64(2)]) * vector
                d += splat(rows[row, left + np.uint64(3)]) * vector
                e += splat(rows[row, left + np.uint64(4)]) * vector
                f += splat(rows[row, left + np.uint64(5)]) * vector
                g += splat(rows[row, left + np.uint64(6)]) * vector
                h += splat(rows[row, left + np.uint64(7)]) * vector
            at = (part * width + np.int64(i) * WIDTH) * width + j
            for vector in (a, b, c, d, e, f, g, h):
                store(sums, at, load(sums, at) + vector)
                at += width
