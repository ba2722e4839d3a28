"""`solve`, for every kind of MDP; and the textbook algorithms, with every iterate on request."""

import math
import warnings
from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from ulterior.core.checks import check_count, check_positive
from ulterior.core.errors import ConvergenceError, ConvergenceWarning, InputError
from ulterior.core.progress import report
from ulterior.core.resources import require_memory
from ulterior.core.types import Floats, Ints
from ulterior.model.mdp import MDP
from ulterior.model.policies.adapters import as_tabular
from ulterior.model.policies.tabular import DeterministicPolicy
from ulterior.plan.hard.backups import Backup, Bellman
from ulterior.plan.hard.discounted import Answer, extrapolate, solve_discounted
from ulterior.plan.hard.improvement import improving_policies
from ulterior.plan.hard.problem import from_mdp
from ulterior.plan.hard.undiscounted import ShortestPath, solve_average, solve_total
from ulterior.plan.solution import Solution

_ROUNDING_PREVENTS = "Rounding allows no better with values this large and episodes this long."
_MOST_UNDISCOUNTED_SWEEPS = 10_000
_ITERATES_BETWEEN_MEMORY_CHECKS = 16


def solve(mdp: MDP, tol: float = 1e-6, *, average: bool = False) -> Solution:
    """Return the optimal values and a policy, by whichever methods suit the model.

    The values are within `error_bound` of the optimal ones, and of those that the policy really
    earns, in every state and with rounding counted. If that bound cannot be brought down to `tol`,
    a `ConvergenceWarning` says so.

    With discount 1 and no horizon, a value is the total reward until the episode ends, and
    earning nothing for ever counts as ending.

    Args:
        average: Maximise the long-run average reward for each step, whatever the discount.
            `values` then holds that average from each state.

    Raises:
        UnboundedError: The total reward is infinite or undefined. The message names a state.

    Example:
        >>> solve(MDP([[[1.0]]], [[1.0]], discount=0.999)).values.round(6)
        array([1000.])
    """
    tol = check_positive("tol", tol)
    if average:
        if mdp.horizon is not None:
            raise InputError(f"A long-run average has no horizon, but this one is {mdp.horizon}.")
        mdp = mdp.replace(discount=1.0)
        answer, relative = solve_average(from_mdp(mdp), mdp.states, tol)
        solution = replace(_solution(mdp, answer), relative_values=relative)
    elif mdp.horizon is not None:
        solution = backward_induction(mdp)
    elif mdp.discount < 1:
        solution = _solution(mdp, solve_discounted(from_mdp(mdp), tol))
    else:
        solution = _solution(mdp, solve_total(from_mdp(mdp), mdp.states, tol))
    return _checked(solution, tol)


def backward_induction(mdp: MDP, *, history: bool = False) -> Solution:
    """Return the optimal values at time 0 and the policy for every time, exact but for rounding.

    V_h(s) = max_a r_h(s, a) + discount × E V_{h+1}(next state), from V_H = the final values or 0
    (Bellman, 1957).

    Args:
        history: Keep the solution of each shorter horizon: `history[k]` has k + 1 steps to go.
    """
    if (horizon := mdp.horizon) is None:
        raise InputError("Backward induction needs a horizon: use mdp.replace(horizon=...).")
    require_memory(
        (4.0 + 8 * history) * horizon * mdp.n_states,
        f"A policy for each of {horizon:,} steps",
        "Shorten the horizon, or use a discount in its place.",
    )
    chosen = np.empty((horizon, mdp.n_states), np.int32)
    error_bound, stages, later, varies = 0.0, [], mdp.values_at_end, mdp.varies
    for left in range(1, horizon + 1):
        report("Planning backward", "", left / horizon)
        if left == 1 or varies:
            bellman = Bellman(from_mdp(mdp, horizon - left))
        if left == 1 and mdp.final_values is None:  # This only copies rewards.
            backup = bellman.first
        else:
            backup = bellman.improve(later)
            error_bound = mdp.discount * error_bound + backup.rounding
        chosen[-left] = bellman.chosen
        if history or left == horizon:
            answer = Answer(backup.values, chosen[-left:], error_bound, left, "backward induction")
            stages.append(_solution(mdp.last_steps(left), answer, later))
        later = backup.values
    return replace(stages[-1], mdp=mdp, history=tuple(stages) if history else ())


def value_iteration(
    mdp: MDP, tol: float = 1e-6, *, max_iterations: int | None = None, history: bool = False
) -> Solution:
    """Repeat Q ← r + discount × E max Q from Q = 0, until the values are proved within `tol`.

    The values returned are the last iterate's plus the constant that it is known to lack (MacQueen,
    1966). With a horizon this is backward induction. With discount 1 and no horizon no iterate
    proves anything, so policy iteration takes over at the end. `solve` is quicker.

    Args:
        max_iterations: Stop there, with a warning if `tol` is not met. By default, no limit.
        history: Keep every iterate: `history[k].q` is Q after k + 1 backups.
    """
    tol = check_positive("tol", tol)
    if max_iterations is not None:
        max_iterations = check_count("max_iterations", max_iterations)
    if mdp.horizon is not None:
        return _checked(backward_induction(mdp, history=history), tol)
    kept, discount = _History(history), mdp.discount
    paths = ShortestPath.with_free_roaming(from_mdp(mdp), mdp.states) if discount == 1 else None
    bellman = Bellman(paths.problem if paths else from_mdp(mdp))
    most = max_iterations or (_MOST_UNDISCOUNTED_SWEEPS if paths else math.inf)
    for count, later, backup in _backups_from_zero(bellman, most):
        report("Value iteration", f"sweep {count:,}, residual {backup.span:.1e}")
        kept.add(backup.values, later, bellman.chosen)
        # Exact arithmetic would have come this far, so whatever else is left is rounding.
        span = min(backup.span, bellman.first.span * discount ** (count - 1))
        is_narrow = not span > max(tol * (1 - discount) / 2, backup.rounding)
        if backup.largest <= tol if paths else is_narrow:
            break
    if paths:
        [last] = deque(paths.improve(bellman.chosen, backup.values), maxlen=1)
        answer = paths.prove(last, tol, "value iteration, then policy iteration")
        answer = answer._replace(iterations=count + last.number)
    else:
        values, error_bound = extrapolate(backup, discount)
        answer = Answer(values, bellman.chosen, error_bound, count, "value iteration")
    reason = _ROUNDING_PREVENTS if paths or is_narrow else "Raise max_iterations."
    return _checked(kept.solution(mdp, answer, paths), tol, reason)


def policy_iteration(
    mdp: MDP, tol: float = 1e-6, *, initial_policy: Any = None, history: bool = False
) -> Solution:
    """Evaluate a policy exactly, take the best action under its Q, and repeat until none changes.

    This is Howard's (1960) method. A state keeps its action on a tie, so it always stops. With a
    horizon it is backward induction. With discount 1 and no horizon it goes only through policies
    that surely end.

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
        return _checked(backward_induction(mdp, history=history), tol)
    problem, kept, method = from_mdp(mdp), _History(history), "policy iteration"
    paths = ShortestPath.with_free_roaming(problem, mdp.states) if mdp.discount == 1 else None
    if paths:
        rounds = paths.improve(paths.proper_policy)
    elif initial_policy is not None:
        given = as_tabular(initial_policy, mdp.pairs, None).pair_probabilities()
        rounds = improving_policies(problem, problem.best_pairs(given))
    else:
        rounds = improving_policies(problem, problem.best_pairs(problem.rewards))
    for last in rounds:
        kept.add(last.values, last.values, last.chosen)
    if paths:
        answer = paths.prove(last, tol, method)
    else:
        error_bound = last.residual / (1 - mdp.discount)
        answer = Answer(last.values, last.chosen, error_bound, last.number, method)
    return _checked(kept.solution(mdp, answer, paths), tol)


def _backups_from_zero(bellman: Bellman, most: float) -> Iterator[tuple[int, Floats, Backup]]:
    """Yield k, V_{k−1} and its backup V_k, from V_0 = 0, up to k = `most`."""
    count, backup = 1, bellman.first
    yield count, np.zeros(len(bellman.chosen)), backup
    while (count := count + 1) <= most:
        yield count, backup.values, (backup := bellman.improve(backup.values))


class _History:
    """Keeps each iterate's values, next values and pairs, if they were asked for."""

    def __init__(self, wanted: bool) -> None:
        self._wanted = wanted
        self._iterates: list[tuple[Floats, Floats, Ints]] = []

    def add(self, values: Floats, next_values: Floats, chosen: Ints) -> None:
        if self._wanted:
            if len(self._iterates) % _ITERATES_BETWEEN_MEMORY_CHECKS == 0:
                n_bytes = 2.0 * _ITERATES_BETWEEN_MEMORY_CHECKS * values.nbytes
                require_memory(n_bytes, "More of this history", "Do without it.")
            self._iterates.append((values, next_values, chosen.copy()))

    def solution(self, mdp: MDP, final: Answer, paths: ShortestPath | None = None) -> Solution:
        """Return `final` with the iterates, each bounded by way of its distance from it."""
        history = []
        for count, (values, later, chosen) in enumerate(self._iterates, 1):
            if paths:
                values, later = values[paths.quotient.block], later[paths.quotient.block]
                chosen = paths.quotient.expand(chosen)
            error = np.abs(values - final.values).max() + 2 * final.error_bound
            answer = Answer(values, chosen, error, count, final.method)
            history.append(_solution(mdp, answer, later))
        return replace(_solution(mdp, final), history=tuple(history))


def _solution(mdp: MDP, answer: Answer, next_values: Floats | None = None) -> Solution:
    values, chosen, error_bound, iterations, method = answer
    later = values if next_values is None else next_values
    policy = DeterministicPolicy(mdp.pairs, chosen)
    return Solution(mdp, values, later, policy, float(error_bound), iterations, method)


def _checked(solution: Solution, tol: float, reason: str = _ROUNDING_PREVENTS) -> Solution:
    """Return `solution`, with a warning to the caller's caller if it is not within `tol`."""
    if not np.isfinite(solution.values).all():
        raise ConvergenceError("The values are too large to hold. Scale the rewards down.")
    if not solution.error_bound <= tol:
        message = f"The values are proved only to within {solution.error_bound:.2g}, not {tol:g}."
        warnings.warn(f"{message} {reason}", ConvergenceWarning, stacklevel=3)
    return solution
