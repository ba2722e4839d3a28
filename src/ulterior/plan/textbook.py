"""Value iteration and policy iteration as they are taught, with every step on request."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ulterior.core.checks import check_count, check_positive
from ulterior.core.errors import InputError
from ulterior.core.progress import report
from ulterior.core.resources import require_memory
from ulterior.core.types import Floats, Ints
from ulterior.model.mdp import MDP
from ulterior.model.policies.adapters import as_tabular
from ulterior.model.policies.tabular import DeterministicPolicy
from ulterior.plan.hard.backups import Backup, Bellman
from ulterior.plan.hard.components import Quotient
from ulterior.plan.hard.discounted import Answer, extrapolate
from ulterior.plan.hard.improvement import improving_policies
from ulterior.plan.hard.problem import from_mdp
from ulterior.plan.hard.total import EndingProblem
from ulterior.plan.solution import Solution
from ulterior.plan.solver import as_solution, backward_induction, checked

_MOST_UNDISCOUNTED_SWEEPS = 10_000
_STEPS_BETWEEN_MEMORY_CHECKS = 16


class _Iterate(NamedTuple):
    values: Floats
    next_values: Floats
    chosen: Ints


class _History:
    """Keeps the iterates if they were asked for."""

    def __init__(self, wanted: bool) -> None:
        self._wanted = wanted
        self._iterates: list[_Iterate] = []

    def add(self, values: Floats, next_values: Floats, chosen: Ints) -> None:
        if self._wanted:
            if len(self._iterates) % _STEPS_BETWEEN_MEMORY_CHECKS == 0:
                n_bytes = 2.0 * _STEPS_BETWEEN_MEMORY_CHECKS * values.nbytes
                require_memory(n_bytes, "More of this history", "Do without it.")
            self._iterates.append(_Iterate(values, next_values, chosen.copy()))

    def attach(self, final: Solution, quotient: Quotient | None = None) -> Solution:
        """Return `final` with the iterates, each bounded by way of its distance from it."""
        steps = []
        for count, (values, later, chosen) in enumerate(self._iterates, 1):
            if quotient is not None:
                values, later = values[quotient.block], later[quotient.block]
                chosen = quotient.expand(chosen)
            error = float(np.abs(values - final.values).max()) + 2 * final.error_bound
            policy = DeterministicPolicy(final.mdp.pairs, chosen)
            steps.append(Solution(final.mdp, values, later, policy, error, count, final.method))
        return replace(final, history=tuple(steps))


def value_iteration(
    mdp: MDP, tol: float = 1e-6, *, max_iterations: int | None = None, history: bool = False
) -> Solution:
    """Repeat Q ← r + discount × E max Q from Q = 0, until the values are proved within `tol`.

    The values returned are the last iterate's plus the constant that it is known to lack. With a
    horizon this is backward induction. With discount 1 and no horizon no iterate proves anything,
    so policy iteration takes over at the end. `solve` gives the same answer sooner.

    Args:
        max_iterations: Stop there, with a warning if `tol` is not met. By default, no limit.
        history: Keep every iterate: `history[k].q` is Q after k + 1 backups.
    """
    tol = check_positive("tol", tol)
    most = None if max_iterations is None else check_count("max_iterations", max_iterations)
    if mdp.horizon is not None:
        return checked(backward_induction(mdp, history=history), tol)
    kept, discount = _History(history), mdp.discount
    if discount == 1:
        return checked(_undiscounted_value_iteration(mdp, tol, most, kept), tol)
    bellman = Bellman(from_mdp(mdp))
    for count, backup in enumerate(_sweeps(bellman, most, kept), 1):
        # Exact arithmetic would have come this far, so whatever else is left is rounding.
        span = min(backup.span, bellman.first.span * discount ** (count - 1))
        if done := not span > max(tol * (1 - discount) / 2, backup.rounding):
            break
    values, error_bound = extrapolate(backup, discount)
    answer = Answer(values, bellman.chosen, error_bound, count, "value iteration")
    solution = kept.attach(as_solution(mdp, answer))
    return checked(solution, tol) if done else checked(solution, tol, "Raise max_iterations.")


def _sweeps(bellman: Bellman, most: int | None, kept: _History) -> Iterator[Backup]:
    values, backup = np.zeros(len(bellman.chosen)), bellman.first
    for count in itertools.count(1):
        kept.add(backup.values, values, bellman.chosen)
        yield backup
        if count == most:
            return
        report("Value iteration", f"sweep {count:,}, residual {backup.span:.1e}")
        backup = bellman.improve(values := backup.values)


def _undiscounted_value_iteration(
    mdp: MDP, tol: float, most: int | None, kept: _History
) -> Solution:
    ending = EndingProblem.with_free_roaming(from_mdp(mdp), mdp.states)
    bellman, count = Bellman(ending.problem), 0
    for backup in _sweeps(bellman, most or _MOST_UNDISCOUNTED_SWEEPS, kept):
        count += 1
        if backup.largest <= tol:
            break
    steps = ending.improve(bellman.chosen, backup.values)
    answer = ending.prove(steps, tol, "value iteration, then policy iteration")
    answer = answer._replace(iterations=count + answer.iterations)
    return kept.attach(as_solution(mdp, answer), ending.quotient)


def policy_iteration(
    mdp: MDP, tol: float = 1e-6, *, initial_policy: Any = None, history: bool = False
) -> Solution:
    """Evaluate a policy exactly, take the best action under its Q, and repeat until none changes.

    A state keeps its action on a tie, so this always stops. With a horizon it is backward
    induction. With discount 1 and no horizon it goes only through policies that surely end.

    Args:
        tol: Warn if the error bound, which only rounding sets, is above this.
        initial_policy: Its most probable actions are the first policy; for a discount below 1.
            By default, the actions with the best immediate rewards.
        history: Keep every policy, with its own `values` and `q`.
    """
    tol = check_positive("tol", tol)
    if initial_policy is not None and (mdp.horizon is not None or mdp.discount == 1):
        raise InputError("initial_policy needs a discount below 1 and no horizon.")
    if mdp.horizon is not None:
        return checked(backward_induction(mdp, history=history), tol)
    problem, kept, method = from_mdp(mdp), _History(history), "policy iteration"
    ending = EndingProblem.with_free_roaming(problem, mdp.states) if mdp.discount == 1 else None
    if ending is not None:
        steps = ending.improve(ending.surely_ending)
    elif initial_policy is not None:
        given = as_tabular(initial_policy, mdp.pairs, None).pair_probabilities()
        steps = improving_policies(problem, problem.best_pairs(given))
    else:
        steps = improving_policies(problem, problem.best_pairs(problem.rewards))
    count = 0
    for step in steps:
        count += 1
        kept.add(step.values, step.values, step.chosen)
    if ending is None:
        answer = Answer(step.values, step.chosen, step.residual / (1 - mdp.discount), count, method)
        return checked(kept.attach(as_solution(mdp, answer)), tol)
    answer = ending.prove([step], tol, method)._replace(iterations=count)
    return checked(kept.attach(as_solution(mdp, answer), ending.quotient), tol)
