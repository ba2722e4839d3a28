"""`solve`: one call for every kind of MDP, and backward induction for those with a horizon."""

import warnings
from dataclasses import replace
from typing import Any

import numpy as np

from ulterior.core.checks import check_positive
from ulterior.core.errors import ConvergenceError, ConvergenceWarning, InputError
from ulterior.core.progress import report
from ulterior.core.resources import require_memory
from ulterior.model.mdp import MDP
from ulterior.model.policies.tabular import DeterministicPolicy
from ulterior.plan.hard.average import solve_average
from ulterior.plan.hard.backups import Bellman
from ulterior.plan.hard.discounted import Answer, solve_discounted
from ulterior.plan.hard.problem import from_mdp
from ulterior.plan.hard.total import solve_total
from ulterior.plan.solution import Solution

_ROUNDING_PREVENTS = "Rounding allows no better with values this large and episodes this long."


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
        solution = as_solution(mdp, answer, relative_values=relative)
    elif mdp.horizon is not None:
        solution = backward_induction(mdp)
    elif mdp.discount < 1:
        solution = as_solution(mdp, solve_discounted(from_mdp(mdp), tol))
    else:
        solution = as_solution(mdp, solve_total(from_mdp(mdp), mdp.states, tol))
    return checked(solution, tol)


def backward_induction(mdp: MDP, *, history: bool = False) -> Solution:
    """Return the optimal values at time 0 and the policy for every time, exact but for rounding.

    V_H = 0, and V_h(s) = max_a r(s, a) + discount × E V_{h+1}(next state).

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
    bellman = Bellman(from_mdp(mdp))
    chosen = np.empty((horizon, mdp.n_states), np.int32)
    later, values, error_bound = np.zeros(mdp.n_states), bellman.first.values, 0.0
    stages = []
    for left in range(1, horizon + 1):
        if left > 1:
            backup = bellman.improve(later := values)
            values, error_bound = backup.values, mdp.discount * error_bound + backup.rounding
            report("Planning backward", "", left / horizon)
        chosen[-left] = bellman.chosen
        if history or left == horizon:
            shorter = mdp.replace(horizon=left)
            policy = DeterministicPolicy(mdp.pairs, chosen[-left:])
            stages.append(
                Solution(shorter, values, later, policy, error_bound, left, "backward induction")
            )
    return replace(stages[-1], mdp=mdp, history=tuple(stages) if history else ())


def as_solution(mdp: MDP, answer: Answer, **extras: Any) -> Solution:
    """Return a stationary answer as the result that users see."""
    values, chosen, error_bound, iterations, method = answer
    policy = DeterministicPolicy(mdp.pairs, chosen)
    return Solution(mdp, values, values, policy, float(error_bound), iterations, method, **extras)


def checked(solution: Solution, tol: float, reason: str = _ROUNDING_PREVENTS) -> Solution:
    """Return `solution`, with a warning to the caller's caller if it is not within `tol`."""
    if not np.isfinite(solution.values).all():
        raise ConvergenceError("The values are too large to hold. Scale the rewards down.")
    if not solution.error_bound <= tol:
        warnings.warn(
            f"The values are proved only to within {solution.error_bound:.2g}, not {tol:g}. "
            + reason,
            ConvergenceWarning,
            stacklevel=3,
        )
    return solution
