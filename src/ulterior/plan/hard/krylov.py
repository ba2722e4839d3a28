"""Evaluates a slowly mixing policy, as closely as asked, by preconditioned BiCGSTAB.

Write I − discount × P as Δ − L − U: its diagonal, lower and upper parts. The preconditioner is the
incomplete factorisation M = (D − L) D⁻¹ (D − U), in which the diagonal D makes up for most of the
fill that is dropped. It is exact for a chain that moves one step at a time, or in one direction.
"""

from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from ulterior.core.errors import ConvergenceError
from ulterior.core.native.jit import inner, kernel, scalar
from ulterior.core.types import Floats, Ints
from ulterior.plan.chains import sparse_factors
from ulterior.plan.hard.backups import sparse_dot
from ulterior.plan.hard.problem import Problem

_MOST_ITERATIONS = 300
_WORK_PER_CALL = 100_000_000  # Between calls, Ctrl-C is heard.
_SMALLEST_PIVOT = 1e-13
_SHARE_OF_FILL = 0.9


class _Split(NamedTuple):
    """Row i holds L at `bounds[2i]:bounds[2i + 1]` and then U, both divided by D."""

    bounds: Ints
    columns: Ints
    weights: Floats
    diagonal: Floats
    pivots: Floats


class PolicySolver:
    """Solves (I − discount × P) x = b for one policy after another.

    Attributes:
        methods: What has been used. Once iteration has failed, the matrix is factored instead.
    """

    def __init__(self, problem: Problem) -> None:
        self.methods: list[str] = []
        self._problem = problem
        self._is_deterministic = len(problem.successors) < 1.2 * len(problem.rewards)

    def solve(self, chosen: Ints, right: Floats, accuracy: float, values: Floats) -> Floats:
        """Return x whose residuals are within `accuracy`, or as near as rounding lets them be.

        Rough `values` of the states say which way the chain tends to flow.
        """
        problem = self._problem
        if len(self.methods) < 2:
            if self._is_deterministic or not values.any():
                order = _downstream_first(problem, chosen)
            else:
                order = np.argsort(-values).astype(np.uint32)
            self.methods = ["BiCGSTAB"]
            if (found := _bicgstab(problem, chosen, order, right, accuracy)) is not None:
                return found
            self.methods.append("direct solves")
        chain = problem.discount * problem.matrix()[chosen]
        factors = sparse_factors(sparse.eye_array(len(right), format="csr") - chain)
        if factors is None:
            raise ConvergenceError(
                "Episodes last too long for their values to be computed. Lower the discount."
            )
        return np.asarray(factors.solve(right))


def _bicgstab(
    problem: Problem, chosen: Ints, order: Ints, right: Floats, accuracy: float
) -> Floats | None:
    split = _Split(*_split(problem, chosen, order))
    residual = right[order]
    found, direction, image = np.zeros((3, len(right)))
    shadow = residual + accuracy  # The usual choice, but with no zeros to break down on.
    scalars = np.ones(3)
    at_once = max(min(_WORK_PER_CALL // (len(split.weights) + len(right)), _MOST_ITERATIONS), 1)
    for _ in range(_MOST_ITERATIONS // at_once):
        vectors = found, residual, shadow, direction, image
        if _iterate(split, vectors, scalars, accuracy, at_once):
            residual[order] = found
            return residual
    return None


@kernel
def _downstream_first(problem: Problem, chosen: Ints) -> Ints:
    """Order the states so that, but for cycles, each comes after its likeliest successor."""
    _, row_starts, successors, probabilities, _, _, _ = problem
    order, seen = np.empty(len(chosen), np.uint32), np.zeros(len(chosen), np.bool_)
    n_placed = 0
    for origin in range(len(chosen)):
        state, first = origin, n_placed
        while not seen[state]:
            seen[state], order[n_placed] = True, state
            n_placed += 1
            here, likeliest = state, 0.0
            for entry in range(row_starts[chosen[here]], row_starts[chosen[here] + 1]):
                if probabilities[entry] > likeliest and successors[entry] != here:
                    state, likeliest = successors[entry], probabilities[entry]
        for step in range((n_placed - first) // 2):
            low, high = first + step, n_placed - 1 - step
            order[low], order[high] = order[high], order[low]
    return order


@scalar
def _early_entry(bounds: Ints, columns: Ints, weights: Floats, row: int, column: int) -> float:
    """Return an entry of U / D if it is among the first few of its row, and otherwise 0."""
    start = bounds[2 * row + 1]
    for entry in range(start, min(start + 4, np.int64(bounds[2 * row + 2]))):
        if columns[entry] == column:
            return float(weights[entry])
    return 0.0


@kernel
def _split(problem: Problem, chosen: Ints, order: Ints) -> tuple[Any, ...]:
    _, row_starts, successors, probabilities, _, discount, _ = problem
    n_states, n_entries = len(order), np.int64(0)
    rank = np.empty(n_states, np.uint32)
    for row in range(n_states):
        rank[order[row]] = row
        n_entries += np.int64(row_starts[chosen[row] + 1] - row_starts[chosen[row]])
    bounds = np.zeros(2 * n_states + 1, np.uint32)
    columns, weights = np.empty(n_entries, np.uint32), np.empty(n_entries)
    diagonal, pivots, onward = np.ones(n_states), np.empty(n_states), np.empty(n_states)
    filled = 0
    for row in range(n_states):
        pair = chosen[order[row]]
        entries = range(np.uint64(row_starts[pair]), np.uint64(row_starts[pair + 1]))
        first, returning, upper = filled, 0.0, 0.0
        for entry in entries:
            column, weight = rank[successors[entry]], discount * probabilities[entry]
            if column < row:
                columns[filled], weights[filled] = column, weight
                filled += 1
                exact = _early_entry(bounds, columns, weights, column, row)
                returning += weight * (exact + _SHARE_OF_FILL * (onward[column] - exact))
            elif column == row:
                diagonal[row] -= weight
        bounds[2 * row + 1] = filled
        for entry in entries:
            column, weight = rank[successors[entry]], discount * probabilities[entry]
            if column > row:
                columns[filled], weights[filled] = column, weight
                filled += 1
                upper += weight
        bounds[2 * row + 2] = filled
        pivots[row] = max(diagonal[row] - returning, _SMALLEST_PIVOT)
        onward[row] = upper / pivots[row]
        for entry in range(first, filled):
            weights[entry] /= pivots[row]
    return bounds, columns, weights, diagonal, pivots


@scalar
def _part_sum(bounds: Ints, columns: Ints, weights: Floats, part: int, vector: Floats) -> float:
    start, stop = bounds[np.uint64(part)], bounds[np.uint64(part + 1)]
    return sparse_dot(weights, columns, start, stop, vector)


@inner
def _apply(split: _Split, vector: Floats, solved: Floats, image: Floats) -> None:
    """Set `solved` to M⁻¹ `vector`, and `image` to (Δ − L − U) `solved`."""
    bounds, columns, weights, diagonal, pivots = split
    for row in range(len(vector)):
        lower = _part_sum(bounds, columns, weights, 2 * row, solved)
        solved[row] = vector[row] / pivots[row] + lower
    for row in range(len(vector) - 1, -1, -1):
        image[row] = _part_sum(bounds, columns, weights, 2 * row + 1, solved)
        solved[row] += image[row]
    for row in range(len(vector)):
        moved = image[row] + _part_sum(bounds, columns, weights, 2 * row, solved)
        image[row] = diagonal[row] * solved[row] - pivots[row] * moved


@inner
def _dot(left: Floats, right: Floats) -> float:
    total = 0.0
    for row in range(len(left)):
        total += left[row] * right[row]
    return total


@inner
def _advance(
    found: Floats, residual: Floats, step: float, solved: Floats, image: Floats, accuracy: float
) -> bool:
    """Take a step, and return whether the residual is now within `accuracy`."""
    n_within = 0
    for row in range(len(found)):
        found[row] += step * solved[row]
        residual[row] -= step * image[row]
        n_within += abs(residual[row]) <= accuracy
    return n_within == len(found)


@kernel
def _iterate(
    split: _Split, vectors: tuple[Floats, ...], scalars: Floats, accuracy: float, n_iterations: int
) -> bool:
    """Continue BiCGSTAB (van der Vorst, 1992), and return whether it has converged."""
    found, residual, shadow, direction, image = vectors
    rho, alpha, omega = scalars[0], scalars[1], scalars[2]
    solved, second_image = np.empty_like(found), np.empty_like(found)
    for _ in range(n_iterations):
        previous, rho = rho, _dot(shadow, residual)
        beta = rho / previous * alpha / omega
        if not np.isfinite(beta):
            return False
        for row in range(len(found)):
            direction[row] = residual[row] + beta * (direction[row] - omega * image[row])
        _apply(split, direction, solved, image)
        alpha = rho / _dot(shadow, image)
        if _advance(found, residual, alpha, solved, image, accuracy):
            return True
        _apply(split, residual, solved, second_image)
        omega = _dot(second_image, residual) / _dot(second_image, second_image)
        if _advance(found, residual, omega, solved, second_image, accuracy):
            return True
    scalars[0], scalars[1], scalars[2] = rho, alpha, omega
    return False
