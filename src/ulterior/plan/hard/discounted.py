"""Discounted planning by modified policy iteration (Puterman and Shin, 1978).

However the values V were found, one backup proves how good they are. If every residual TV − V
lies in [lowest, highest], the optimal values and those of the greedy policy both lie in
TV + discount / (1 − discount) × [lowest, highest] (MacQueen, 1966).
"""

import itertools
from typing import NamedTuple

import numpy as np

from ulterior.core.arrays import EPSILON
from ulterior.core.progress import report
from ulterior.core.types import Floats, Ints
from ulterior.plan.hard.backups import Backup, Bellman
from ulterior.plan.hard.gauss_seidel import outward_order, spread_from_goal, sweep_both_ways
from ulterior.plan.hard.krylov import PolicySolver
from ulterior.plan.hard.problem import Problem

_MOST_ENTRIES_FOR_GAUSS_SEIDEL = 40  # For each state. With more, its sweeps cost too much.
_ROUNDS_BEFORE_GAUSS_SEIDEL = 12
_INEXACT_ROUNDS = 40
_TIGHTENING = 0.15
_SLOW_RATE = 0.95  # A linear solve costs a hundred sweeps or so where successors lie far apart.
_SWEEPS_TO_JUDGE = 6
_PATIENCE = 8


class Answer(NamedTuple):
    """Values, each state's pair, and how far the values can be from its and the optimal ones."""

    values: Floats
    chosen: Ints
    error_bound: float
    iterations: int
    method: str


def solve_discounted(problem: Problem, tol: float) -> Answer:
    """Solve a problem whose discount is below 1."""
    search = ModifiedPolicyIteration(problem)
    backup = search.narrow(search.bellman.first, tol * (1 - problem.discount) / 2)
    values, error_bound = extrapolate(backup, problem.discount)
    return Answer(values, search.bellman.chosen, error_bound, search.rounds, search.method)


def extrapolate(backup: Backup, discount: float) -> tuple[Floats, float]:
    """Return the estimate of the optimal values that a greedy backup gives, and its error bound."""
    low, high = backup.lowest, backup.highest
    # Where 0 will do, the values of terminal and absorbing states stay exact.
    middle = 0.0 if low <= 0 <= high else (low + high) / 2
    shift = discount * middle / (1 - discount)
    # The shift takes rows to sum to 1, which they do only to the last place.
    rounding = backup.rounding + 2 * EPSILON * abs(shift)
    spread = discount * max(high - middle, middle - low)
    return backup.values + shift, (spread + rounding) / (1 - discount)


class ModifiedPolicyIteration:
    """Shrinks the span of the residual, by the cheapest means that is seen to work.

    Plain sweeps evaluate each policy while they contract quickly, and a linear solver otherwise.
    Gauss-Seidel spreads outward first if there is a goal, and later if news of the best states
    is travelling slowly; from then on, every other round sweeps both ways.

    With `relative`, the discount is so near 1 that only differences of values can be represented.
    """

    def __init__(self, problem: Problem, *, relative: bool = False) -> None:
        self.bellman = Bellman(problem)
        self._has_goal = self.bellman.has_goal and not relative
        is_local = len(problem.successors) <= _MOST_ENTRIES_FOR_GAUSS_SEIDEL * problem.n_states
        self._suits_gauss_seidel = is_local and not relative
        self.rounds = 1
        self._problem = problem
        self._solver = PolicySolver(problem)
        self._mixes_quickly = True
        self._used_gauss_seidel = False
        self._order: Ints | None = None

    @property
    def method(self) -> str:
        """What has been used so far."""
        ways = ["Gauss-Seidel"] * self._used_gauss_seidel + self._solver.methods
        return "modified policy iteration" + (f" with {' and '.join(ways)}" if ways else "")

    def narrow(self, backup: Backup, span: float, most_rounds: float = np.inf) -> Backup:
        """Return a greedy backup whose residuals lie within `span`, or as near as rounding lets."""
        n_states = self._problem.n_states
        outward_round = 0 if self._has_goal else _ROUNDS_BEFORE_GAUSS_SEIDEL
        narrowest, idle, laxity = np.inf, 0, 1.0
        for round_ in itertools.count():
            target = max(span, 2 * backup.rounding)
            if not backup.span > target or idle > _PATIENCE or round_ >= most_rounds:
                break
            report("Solving", f"residual {backup.span:.1e}")
            is_moving = self._suits_gauss_seidel and backup.n_switched > 0
            is_late = round_ >= _ROUNDS_BEFORE_GAUSS_SEIDEL and round_ % 2 == 0
            if is_moving and (round_ == outward_round or is_late):
                values = self._gauss_seidel(backup, target, outward=round_ == outward_round)
            else:
                # A policy that is about to change is not worth evaluating closely.
                share = laxity * min((backup.n_switched / n_states) ** 0.5, 0.1)
                values = self._evaluate(backup, max(target / 2, share * backup.span))
            backup = self.bellman.improve(values)
            self.rounds += 1
            only_noise = not backup.n_switched or backup.span < 1e4 * backup.rounding
            idle = idle + only_noise if backup.span > 0.9 * narrowest else 0
            if backup.span > narrowest or round_ >= _INEXACT_ROUNDS:
                laxity *= _TIGHTENING  # Rough values may be sending the policy in circles.
            narrowest = min(narrowest, backup.span)
        return backup

    def _gauss_seidel(self, backup: Backup, target: float, *, outward: bool) -> Floats:
        problem, chosen = self._problem, self.bellman.chosen
        # It works best from below, so start from MacQueen's lower bound.
        values = backup.values + problem.discount * backup.lowest / (1 - problem.discount)
        if outward:
            spread_from_goal(problem, values, chosen, target / 4)
        else:
            if self._order is None:
                self._order, _ = outward_order(problem, values)
            sweep_both_ways(problem, self._order, values, chosen)
        self._used_gauss_seidel = True
        return self._centred(values)

    def _evaluate(self, backup: Backup, span: float) -> Floats:
        """Return values whose residuals under the greedy policy lie within `span`."""
        spans = [np.inf] * (_SWEEPS_TO_JUDGE - 1) + [backup.span]
        while True:
            values, backup = backup.values, self.bellman.follow(backup.values)
            if not backup.span > span:
                return backup.values
            if backup.span > spans[-_SWEEPS_TO_JUDGE] * _SLOW_RATE**_SWEEPS_TO_JUDGE:
                self._mixes_quickly = False
            if not self._mixes_quickly:
                break
            spans.append(backup.span)
        residual = backup.values - values
        if not self._has_goal:
            residual -= (backup.lowest + backup.highest) / 2
        change = self._solver.solve(self.bellman.chosen, residual, span / 2, values)
        return self._centred(values + change)

    def _centred(self, values: Floats) -> Floats:
        """Drop a constant, which changes no choice and would only cost digits."""
        return values if self._has_goal else values - values[0]
