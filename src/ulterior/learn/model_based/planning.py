"""Model-based RL: count a model, plan in it, and prove how good the plan is in the true one."""

import itertools
import math
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ulterior.core.checks import check_count, check_positive, check_range, check_share, reward_fault
from ulterior.core.cluster.parts import RayAddress
from ulterior.core.errors import ConvergenceWarning, InputError
from ulterior.core.exports import Columns, Exportable
from ulterior.core.text import counted
from ulterior.core.types import Floats, Seed
from ulterior.learn.model_based.guarantees import Assumptions, check_finite_duration, value_bounds
from ulterior.learn.model_based.sampling import GenerativeModel, Space, Tally, outline_of
from ulterior.model.mdp import MDP
from ulterior.model.policies.tabular import TabularPolicy
from ulterior.plan.solution import Solution
from ulterior.plan.solver import policy_iteration

_FIRST_DRAWS = 64


@dataclass(frozen=True, eq=False, repr=False)
class LearnedPlan(Exportable):
    """The optimal policy of a counted model, and what it is proved to earn in the true one.

    With probability 1 − `delta` or more, in every state at once,

        lower ≤ the policy's true value ≤ the true optimal value ≤ upper.

    Attributes:
        solution: The solution of the counted model.
        lower, upper: Shape (S,), at time 0. Infinite with discount 1 and no horizon.
        notes: What the guarantee assumes, in plain words.
    """

    solution: Solution
    lower: Floats
    upper: Floats
    delta: float
    notes: tuple[str, ...]

    @property
    def model(self) -> MDP:
        """The counted model. Its `counts` are the draws behind each pair."""
        return self.solution.mdp

    @property
    def policy(self) -> TabularPolicy:
        return self.solution.policy

    @property
    def values(self) -> Floats:
        """The policy's values in the counted model."""
        return self.solution.values

    @property
    def epsilon(self) -> float:
        """With probability 1 − `delta`, the policy is within this of optimal in every state."""
        return float((self.upper - self.lower).max())

    @property
    def draws(self) -> int:
        """The fewest draws behind any counted pair."""
        counts = _counts_of(self.model)
        return int(counts.min(where=counts > 0, initial=counts.max()))

    def table(self) -> Columns:
        bounds = {"value": self.values, "lower": self.lower, "upper": self.upper}
        return {**self.solution.state_columns(), **bounds}

    def title(self) -> str:
        return "The best policy of a counted model"

    def finding(self) -> str:
        if math.isinf(self.epsilon):
            return "With discount 1 and no horizon, no number of draws proves anything."
        return (
            f"With probability {1 - self.delta:.10g}, the policy is within {self.epsilon:.3g} of "
            f"optimal in every state (at least {counted(self.draws, 'draw')} for each pair)."
        )

    def caveats(self) -> list[str]:
        return [*self.notes, *self.model.notes]

    def __repr__(self) -> str:
        return f"LearnedPlan({self.model!r}, epsilon={self.epsilon:.3g}, delta={self.delta:g})"


def model_based_rl(
    sampler: Callable[..., Any],
    states: int | Iterable[Any],
    actions: int | Iterable[Any],
    draws: int | None = None,
    *,
    epsilon: float | None = None,
    delta: float = 0.05,
    discount: float | None = None,
    horizon: int | None = None,
    rewards: ArrayLike | None = None,
    reward_range: tuple[float, float] | None = None,
    available: ArrayLike | None = None,
    terminal: Any = None,
    start: Any = None,
    batched: bool = False,
    seed: Seed = None,
    ray: RayAddress = None,
) -> LearnedPlan:
    """Draw every (state, action) equally often, count the model, and run policy iteration on it.

    Args:
        sampler: `sampler(state, action)` returns (next state, reward) or (next state, reward,
            terminated); or, if `rewards` is given, the next state alone. If it has a parameter
            called `rng`, that receives a generator made from `seed`.
        states, actions: How many there are, or each of them.
        draws: The draws for each pair; or with `epsilon`, the most to take.
        epsilon: Double the draws until the policy is proved to be within this of optimal.
        delta: The chance that the guarantee may fail.
        rewards: Shape (S, A) or (S,), if they are known; −inf marks an unavailable action.
        reward_range: The lowest and highest rewards that can be drawn. By default 0 and 1.
        available: Whether each action may be taken in each state, of shape (S, A).
        batched: Call the sampler with arrays of states and actions, and get arrays back.
        discount, horizon, terminal, start: As for `MDP`.
        ray: The address of a Ray cluster, whose cores then share the draws.

    Example:
        >>> def coin(state, action, rng):
        ...     return 0, float(rng.random() < [0.3, 0.7][action])
        >>> learned = model_based_rl(coin, 1, 2, epsilon=0.5, discount=0.5, seed=0)
        >>> learned.policy.act(0), learned.epsilon <= 0.5
        (1, True)
    """
    spaces, delta = (Space(states, "state"), Space(actions, "action")), check_share("delta", delta)
    timing = {"discount": discount, "horizon": horizon}
    outline = outline_of(*spaces, rewards, available, terminal, start, timing)
    is_known = rewards is not None
    limits = _reward_limits(reward_range, outline.pair_rewards if is_known else None)
    source = GenerativeModel(sampler, outline, *spaces, None if is_known else limits, batched)
    tally = Tally(source, seed, ray)
    for n_draws, risk in _schedule(draws, epsilon, delta, outline):
        tally.draw_up_to(n_draws)
        learned = _planned(tally.model(), Assumptions(risk, limits, is_known, False), delta)
        if epsilon is None or learned.epsilon <= epsilon:
            return learned
    warnings.warn(
        f"{counted(tally.draws, 'draw')} for each pair prove epsilon = {learned.epsilon:.3g}, "
        f"not {epsilon:g}. Raise draws, or leave it out.",
        ConvergenceWarning,
        stacklevel=2,
    )
    return learned


def plan_from_counts(
    model: MDP,
    *,
    delta: float = 0.05,
    rewards: ArrayLike | None = None,
    reward_range: tuple[float, float] | None = None,
) -> LearnedPlan:
    """Run policy iteration on a model counted from a log, by `read_log` or `count_mdp`.

    The guarantee holds whatever policy wrote the log, so long as the states are Markov and each
    step is counted once (no sampling weights). It allows for states that the log never reached.
    "Optimal" means among the policies that keep to the actions tried in each state of the log.

    Args:
        rewards: Shape (S, A), (S,) or (H, S, A), if they are known. Otherwise the model's own are
            taken to be the means of the log's rewards.
        reward_range: The lowest and highest possible rewards. By default those of `rewards`, or
            else 0 and 1.
    """
    if not isinstance(model, MDP):
        raise InputError(f"The model is a {type(model).__name__}; give the MDP that was counted.")
    if (_counts_of(model) % 1).any():
        raise InputError("The counts are not whole numbers. Count the log without its weights.")
    model, delta = model.as_counted(), check_share("delta", delta)
    if model.final_values is not None:
        raise InputError(
            "The guarantee allows for states that the log never reached, and their final values "
            "could be anything. Plan without final values, or without a guarantee: ulterior.solve."
        )
    if rewards is not None:
        model = model.replace(rewards=rewards)
    is_known = rewards is not None or model.varies  # A log's means are the same at every step.
    limits = _reward_limits(reward_range, model.pair_rewards if is_known else None)
    return _planned(model, Assumptions(delta, limits, is_known, True), delta)


def _counts_of(model: MDP) -> Floats:
    if model.counts is None:
        raise InputError(
            "This MDP was not counted from a log. Count one with ulterior.io.read_log or "
            "ulterior.model.count_mdp; if the model is known, use ulterior.solve."
        )
    return model.counts


def _schedule(
    draws: int | None, epsilon: float | None, delta: float, outline: MDP
) -> Iterable[tuple[int, float]]:
    """Return the draws at which to look, each with its share of `delta`."""
    if epsilon is None:
        if draws is None:
            raise InputError("Give draws (for each pair), or epsilon (the accuracy to prove).")
        return [(check_count("draws", draws), delta)]
    check_positive("epsilon", epsilon)
    check_finite_duration(outline.discount, outline.horizon)
    most = 2**53 if draws is None else check_count("draws", draws)
    doubling = (_FIRST_DRAWS << look for look in itertools.count())
    looks = [*itertools.takewhile(lambda n: n < most, doubling), most]
    return [(n, delta / (look * (look + 1))) for look, n in enumerate(looks, 1)]


def _reward_limits(reward_range: Any, known: Floats | None) -> tuple[float, float]:
    if reward_range is not None:
        return check_range(reward_range)
    return (0.0, 1.0) if known is None else (float(known.min()), float(known.max()))


def _planned(model: MDP, assumed: Assumptions, delta: float) -> LearnedPlan:
    counts, (lowest, highest) = _counts_of(model), assumed.reward_range
    margin = 1e-9 * max(-lowest, highest)  # A mean of equal rewards can round past them.
    outside = (model.pair_rewards < lowest - margin) | (model.pair_rewards > highest + margin)
    if len(bad := np.flatnonzero(outside & (counts > 0))):
        fault = reward_fault(model.pair_rewards.flat[bad[0]], (lowest, highest))
        raise InputError(f"On average in {model.pairs.describe(bad[0] % len(counts))}, {fault}")
    solution = policy_iteration(model)
    lower, upper = value_bounds(solution, counts, assumed)
    return LearnedPlan(solution, lower, upper, delta, _notes(model, assumed))


def _notes(model: MDP, assumed: Assumptions) -> tuple[str, ...]:
    notes = []
    if assumed.from_log or not assumed.rewards_known:
        notes += ["This takes every reward to lie from {:g} to {:g}.".format(*assumed.reward_range)]
    n_untried = (model.n_actions - np.diff(model.pairs.offsets))[~model.terminal].sum()
    if assumed.from_log and n_untried:
        notes += [
            f"The log never takes {counted(int(n_untried), 'pair')}, and a policy that takes any "
            "of them may do better."
        ]
    return tuple(notes)
