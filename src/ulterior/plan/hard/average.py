"""Long-run average reward, also where it depends on the starting state.

For any h, the best average lies between the lowest and highest entries of Th − h, and the greedy
policy earns at least the lowest (Odoni, 1969). Where all states share one average, a good h is the
solution for a discount near 1. Otherwise each end component is solved so, and what remains is to
choose the component to settle in, which is a problem of total reward.
"""

from collections import deque
from typing import NamedTuple

import numpy as np

from ulterior.core.arrays import offsets_of
from ulterior.core.types import Floats, Ints
from ulterior.model.labels import Labels
from ulterior.plan.hard.backups import Bellman
from ulterior.plan.hard.components import Components, Quotient, end_components
from ulterior.plan.hard.discounted import Answer, Search
from ulterior.plan.hard.improvement import Evaluator
from ulterior.plan.hard.problem import Problem, from_rows
from ulterior.plan.hard.total import EndingProblem

_FIRST_LEAK = 1e-3
_LEAST_LEAK = 1e-13
_ROUNDS_OF_A_TRIAL = 100  # Before it is known that all states share one average.


class _Shared(NamedTuple):
    """One average for all states, and the relative values that prove it."""

    gain: float
    relative: Floats
    chosen: Ints
    error_bound: float
    iterations: int


def solve_average(problem: Problem, states: Labels, tol: float) -> tuple[Answer, Floats]:
    """Return each state's best average, and relative values. After the end, nothing is earned."""
    shared = None if problem.can_end else _shared_gain(problem, tol, _ROUNDS_OF_A_TRIAL)
    if shared is None or shared.error_bound > tol:
        components = end_components(problem, np.ones(len(problem.rewards), np.bool_))
        if shared is None or components.size > 1:
            return _solve_by_components(problem, components, states, tol)
        shared = _shared_gain(problem, tol)
    gains, method = np.full(problem.n_states, shared.gain), "vanishing discount"
    answer = Answer(gains, shared.chosen, shared.error_bound, shared.iterations, method)
    return answer, shared.relative


def _shared_gain(problem: Problem, tol: float, most_rounds: float = np.inf) -> _Shared:
    """Raise the discount until one average is proved for all states, or that stops helping."""
    undiscounted = Bellman(problem)
    leak, rounds = _FIRST_LEAK, 0
    best: _Shared | None = None
    while True:
        search = Search(problem._replace(discount=1 - leak), relative=best is not None)
        start = search.bellman.first if best is None else search.bellman.improve(best.relative)
        values = search.narrow(start, tol / 2, most_rounds).values
        rounds += search.rounds
        backup = undiscounted.improve(relative := values - values[0])
        gain, error = (backup.lowest + backup.highest) / 2, backup.span / 2 + backup.rounding
        if best is not None and not error < best.error_bound / 2:
            return best._replace(iterations=rounds)
        best = _Shared(gain, relative, undiscounted.chosen.copy(), error, rounds)
        if not error > tol:
            return best
        leak = max(leak * tol / error / 4, _LEAST_LEAK)


def _solve_by_components(
    problem: Problem, components: Components, states: Labels, tol: float
) -> tuple[Answer, Floats]:
    gains, relative, staying, inner_error = _solve_each(problem, components, tol / 2)
    quotient = Quotient(problem.earning(np.zeros(len(problem.rewards))), components, gains)
    ending = EndingProblem(quotient, problem, states)
    [(count, last)] = deque(enumerate(ending.improve(*ending.head_start()), 1), maxlen=1)
    values, chosen = last.values[quotient.block], quotient.expand(last.chosen, staying)
    error = inner_error + ending.error_bound(last, tol / 2)
    # A state that moves on collects r − gain along the way, and then the value where it settles.
    settled = quotient.stays(last.chosen)
    everyone = np.arange(problem.n_states)
    moves = problem.matrix()[chosen].multiply(~settled[:, None]).tocsr()
    rewards = np.where(settled, relative, problem.rewards[chosen] - values)
    passage = from_rows(everyone, moves, rewards, quotient.problem)
    answer = Answer(values, chosen, error, count, "vanishing discount in each end component")
    return answer, Evaluator(passage).values_of(everyone)


def _solve_each(
    problem: Problem, components: Components, tol: float
) -> tuple[Floats, Floats, Ints, float]:
    """Return the gains of staying in the components; relative values, pairs and the worst error."""
    staying = problem.best_pairs(np.where(components.inner, problem.rewards, -np.inf))
    pairs = np.flatnonzero(components.inner)
    owners = problem.owners()[pairs]
    order = np.argsort(components.of_state[owners], kind="stable")
    pairs, owners = pairs[order], owners[order]
    bounds = offsets_of(np.bincount(components.of_state[owners], minlength=components.size))
    # This is already the answer for a component of one state.
    gains = problem.rewards[staying[owners[bounds[:-1]]]]
    relative, error = np.zeros(problem.n_states), 0.0
    matrix, closed = problem.matrix(), problem._replace(can_end=False)
    for component in np.flatnonzero(owners[bounds[:-1]] != owners[bounds[1:] - 1]):
        own = slice(*bounds[component : component + 2])
        members, local = np.unique(owners[own], return_inverse=True)
        rows, rewards = matrix[pairs[own]][:, members], problem.rewards[pairs[own]]
        shared = _shared_gain(from_rows(local, rows, rewards, closed), tol)
        gains[component], error = shared.gain, max(error, shared.error_bound)
        relative[members], staying[members] = shared.relative, pairs[own][shared.chosen]
    return gains, relative, staying, error
