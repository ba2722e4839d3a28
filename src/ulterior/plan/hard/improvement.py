"""Policy iteration (Howard, 1960): evaluate exactly, and switch where that is strictly better."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ulterior.core.progress import report
from ulterior.core.types import Floats, Ints
from ulterior.plan.hard.backups import Bellman
from ulterior.plan.hard.components import NONE, end_components
from ulterior.plan.hard.krylov import PolicySolver
from ulterior.plan.hard.problem import Problem

NOISE = 400
"""A difference of fewer roundings than this may be an error of evaluation."""

_MOST_REFINEMENTS = 6
_REDUCTION_PER_SOLVE = 1e-9


class Round(NamedTuple):
    """A policy, its values, and the most by which they fail either of the Bellman equations."""

    number: int
    chosen: Ints
    values: Floats
    residual: float


class EndlessGainError(Exception):
    """With no discount, some policy earns more and more while returning to the state `args[0]`."""


class Evaluator:
    """Solves V = r_π + γ P_π V for one deterministic policy after another, down to rounding.

    It refines a guess, as policy iteration needs. For any one policy, on a small or well-connected
    model, `chains.ChainSystem` is several times faster and needs no compiling.
    """

    def __init__(self, problem: Problem) -> None:
        self.bellman = Bellman(problem)
        self._solver = PolicySolver(problem)

    def values_of(self, chosen: Ints, guess: Floats | None = None) -> Floats:
        """Return the values of a policy, which with no discount must surely end."""
        self.bellman.chosen[:] = chosen
        # Toward values that are all 0, a guess would shrink for ever, and its remains break ties.
        earns = self.bellman.problem.rewards[chosen].any()
        values = guess if guess is not None and earns else np.zeros(len(chosen))
        for _ in range(_MOST_REFINEMENTS):
            backup = self.bellman.follow(values)
            if not backup.largest > backup.rounding:
                break
            accuracy = max(backup.rounding / 4, _REDUCTION_PER_SOLVE * backup.largest)
            residual = backup.values - values
            values = values + self._solver.solve(self.bellman.chosen, residual, accuracy, values)
        return values


def improving_policies(
    problem: Problem, chosen: Ints, guess: Floats | None = None
) -> Iterator[Round]:
    """Yield each policy from `chosen` to an optimal one.

    With no discount `chosen` must surely end, and then so do all the others.
    """
    evaluator = Evaluator(problem)
    bellman, values, caution = evaluator.bellman, guess, 4.0
    for number in itertools.count(1):
        values = evaluator.values_of(chosen, values)
        kept, greedy = bellman.follow(values), bellman.improve(values)
        yield Round(number, chosen, values, max(kept.largest, greedy.largest) + greedy.rounding)
        gains, noise = greedy.values - kept.values, NOISE * greedy.rounding
        if gains.max() < noise:
            caution *= 2  # So that ties cannot be traded back and forth for ever.
        better = np.where(gains > caution * greedy.rounding, bellman.chosen, chosen)
        if problem.discount == 1:
            _undo_cycles(problem, better, chosen, gains - noise)
        if not (n_switched := np.count_nonzero(better != chosen)):
            return
        report("Improving the policy", f"{n_switched:,} states switched")
        chosen = better


def _undo_cycles(problem: Problem, better: Ints, chosen: Ints, sure_gains: Floats) -> None:
    """Take back the switches that would never end; if one of them truly gains, raise."""
    while (better != chosen).any():
        taken = np.zeros(len(problem.rewards), np.bool_)
        taken[better] = True
        cycling = np.flatnonzero(end_components(problem, taken).of_state != NONE)
        if not len(cycling):
            return
        if sure_gains[cycling].max() > 0:
            raise EndlessGainError(cycling[sure_gains[cycling].argmax()])
        better[cycling] = chosen[cycling]
