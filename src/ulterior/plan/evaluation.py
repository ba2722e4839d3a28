"""Policy evaluation: the exact value function of any policy."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from ulterior.core.arrays import EPSILON
from ulterior.core.checks import check_positive
from ulterior.core.errors import UnboundedError
from ulterior.core.types import Floats
from ulterior.model.mdp import MDP
from ulterior.model.policies.tabular import TabularPolicy
from ulterior.plan.chains import ChainSystem, recurrent_states
from ulterior.plan.occupancies import policy_in
from ulterior.plan.solution import Solution


def evaluate_policy(mdp: MDP, policy: Any, temperature: float = 0.0) -> Solution:
    """Return the `values` and `q` that `policy` earns, at time 0.

    Solves V = r_π + γ P_π V: by a backward sweep with a horizon, and as a linear system with none.

    Args:
        policy: Any result's policy; probabilities (S, A) or (H, S, A); action indices (S,); or a
            function from state to action.
        temperature: If above 0, each step also earns this much times the policy's entropy.

    Raises:
        UnboundedError: At discount 1 with no horizon, if the policy earns or pays for ever.

    Example:
        >>> cycle = MDP([[[0, 1]], [[1, 0]]], [[3], [0]], discount=0.5)
        >>> evaluate_policy(cycle, [0, 0]).values
        array([4., 2.])
    """
    temperature = check_positive("temperature", temperature, or_zero=True)
    tabular = policy_in(mdp, policy)
    # The rounding of one backup, for each unit of the largest value.
    terms = np.diff(mdp.pair_transitions.indptr).max() + np.diff(mdp.pairs.offsets).max()
    rounding, bound = EPSILON * (terms + 2), 0.0
    largest_reward = np.abs(mdp.pair_rewards).max() + np.abs(mdp.values_at_end).max()
    for stage in evaluation_stages(mdp, tabular, temperature):
        error = stage.residual + rounding * (largest_reward + np.abs(stage.values).max())
        bound = float(mdp.discount * bound + stage.duration * error)
    iterations = mdp.horizon or 1
    return Solution(mdp, stage.values, stage.ahead, tabular, bound, iterations, "policy evaluation")


class Stage(NamedTuple):
    """V one step on, and each pair's Q and V.

    Attributes:
        residual: With no horizon, the most by which one more backup would move V.
        duration: For how many discounted steps an error in one backup adds up.
    """

    ahead: Floats
    q: Floats
    values: Floats
    residual: float = 0.0
    duration: float = 1.0


def evaluation_stages(mdp: MDP, policy: TabularPolicy, temperature: float = 0.0) -> Iterator[Stage]:
    """Yield each time's stage, from the last to the first. With no horizon there is one.

    This is `equations.expectation_backup`, on the available pairs alone.
    """

    def back_up(step: int, ahead: Floats) -> tuple[Floats, Floats]:
        probabilities = policy.pair_probabilities(step)
        earned = q = mdp.pair_q(ahead, step)
        if temperature:
            earned = q - temperature * np.log(np.maximum(probabilities, 1e-300))
        return q, mdp.pairs.sum_by_state(probabilities * earned)

    ahead = mdp.values_at_end
    if mdp.horizon is None:
        values, duration = _solve(mdp, policy.pair_probabilities(), back_up(0, ahead)[1])
        q, again = back_up(0, values)
        yield Stage(values, q, values, np.abs(again - values).max(), duration)
    for step in reversed(range(mdp.horizon or 0)):
        q, values = back_up(step, ahead)
        yield Stage(ahead, q, values)
        ahead = values


def _solve(mdp: MDP, probabilities: Floats, rewards: Floats) -> tuple[Floats, float]:
    """Return the values of each state's expected `rewards`, and the longest discounted episode."""
    system = ChainSystem(mdp)
    if mdp.discount < 1:
        system.set_policy(probabilities)
        return system.solve(rewards), 1 / (1 - mdp.discount)
    endless = recurrent_states(mdp, probabilities)
    if len(earning := np.flatnonzero(endless & (rewards != 0))):
        raise UnboundedError(
            f"The policy's total reward is not finite: it returns to state "
            f"{mdp.states[earning[0]]!r} for ever, and earns {rewards[earning[0]]:g} each time. "
            "Give a horizon or a discount below 1."
        )
    system.set_policy(probabilities * ~endless[mdp.pairs.states])
    values, lengths = system.solve(np.column_stack([rewards, np.ones(mdp.n_states)])).T
    if not 0.5 < lengths.min() <= lengths.max() < 0.1 / EPSILON:
        raise UnboundedError(
            f"From state {mdp.states[np.abs(lengths).argmax()]!r} the policy takes too long to end "
            "for its total reward to be computed. Give a horizon or a discount below 1."
        )
    return values.copy(), 2 * float(lengths.max())
