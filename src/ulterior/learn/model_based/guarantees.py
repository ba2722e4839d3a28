"""How far a plan made in a counted model can be from optimal in the true one.

With probability 1 − δ, three things hold for every pair at once. Its counted row is within a total
variation of the true one (Hoeffding's inequality, for each set of as many outcomes as were seen).
The outcomes that it never showed have little mass. Its mean reward is near the true one. Backups
that take the most that these allow then bound the optimal values from above, and backups that take
the least bound the policy's values from below.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ulterior.core.checks import check_count, check_positive, check_range, check_share
from ulterior.core.errors import InputError
from ulterior.core.native.jit import kernel, lean
from ulterior.core.progress import report
from ulterior.core.types import Floats, Ints
from ulterior.model.checking.assembly import check_timing
from ulterior.model.mdp import MDP
from ulterior.model.policies.tabular import DeterministicPolicy
from ulterior.plan.hard.backups import maximising
from ulterior.plan.hard.problem import from_mdp
from ulterior.plan.solution import Solution

_SLACK_WORTH_A_SWEEP = 0.01
# The bounds hold after any number of sweeps; more only tighten them.
_MOST_SWEEPS = 20_000
_MOST_WORK = 1e9


class Assumptions(NamedTuple):
    """What a guarantee rests on.

    Attributes:
        reward_range: The lowest and highest rewards that are possible.
        rewards_known: Whether the model's rewards are the true ones, and not means of draws.
        from_log: Whether the counts were left to chance, and the true model may have more states.
    """

    delta: float
    reward_range: tuple[float, float]
    rewards_known: bool
    from_log: bool


def duration(discount: float, horizon: int | None) -> float:
    """Return the sum of discount ** h over an episode that does not end early."""
    if discount == 1:
        return horizon or math.inf
    return (1 - (discount**horizon if horizon else 0)) / (1 - discount)


def draws_needed(
    epsilon: float,
    delta: float = 0.05,
    *,
    n_states: int,
    n_actions: int,
    discount: float | None = None,
    horizon: int | None = None,
    reward_range: tuple[float, float] = (0.0, 1.0),
    successors: int | None = None,
) -> int:
    """Return the draws for each pair with which `model_based_rl` proves `epsilon` in any model.

    That is 2 (R T (√c + discount × T √β) / ε)², for rewards that span R (with 0), a discounted
    episode of length T, and logarithms c and β of the number of things that could go wrong. It is
    the worst case: `model_based_rl(epsilon=...)` usually stops at a small share of it.

    Args:
        successors: The most outcomes that one pair can have, if that is fewer than all.

    Example:
        >>> draws_needed(1.0, n_states=10, n_actions=2, discount=0.8)
        21008
    """
    epsilon, delta = check_positive("epsilon", epsilon), check_share("delta", delta)
    n_outcomes = check_count("n_states", n_states) + 1
    most = n_outcomes if successors is None else check_count("successors", successors)
    discount, horizon = check_timing(discount, horizon)
    lowest, highest = check_range(reward_range)
    length = check_finite_duration(discount, horizon)
    risk = math.log(n_states * check_count("n_actions", n_actions) / delta)
    rows = math.sqrt(_row_risk(min(most, n_outcomes), n_outcomes, risk))
    step = math.sqrt(_reward_risk(risk)) + discount * length * rows
    return math.ceil(2 * ((max(highest, 0) - min(lowest, 0)) * length * step / epsilon) ** 2)


def check_finite_duration(discount: float, horizon: int | None) -> float:
    """Return `duration`, or raise where no number of draws could prove anything."""
    if math.isinf(length := duration(discount, horizon)):
        raise InputError(
            "With discount 1 and no horizon, an outcome too rare to be drawn could cost any "
            "amount, so no epsilon can be proved. Give a discount below 1 or a horizon."
        )
    return length


def value_bounds(found: Solution, counts: Floats, assumed: Assumptions) -> tuple[Floats, Floats]:
    """Return a floor under the true values of `found.policy`, and a ceiling on the optimal ones.

    `counts` holds the draws behind each pair of `found.mdp`, or 0 where it is known exactly.
    """
    mdp = found.mdp
    if math.isinf(duration(mdp.discount, mdp.horizon)):
        return np.full(mdp.n_states, -np.inf), np.full(mdp.n_states, np.inf)
    radii = _radii(mdp, counts, assumed)
    return _bound(found, radii, assumed, -1), _bound(found, radii, assumed, 1)


class _Radii(NamedTuple):
    """For each pair: the total variation, the mass of unseen outcomes, and the reward's error."""

    variation: Floats
    unseen: Floats
    reward: Floats


def _row_risk(n_seen: Any, n_candidates: Any, risk: Any) -> Any:
    """Return the log of (1 / chance) allowed to one set of up to `n_seen` of the candidates."""
    sets = np.minimum(n_candidates * math.log(2), n_seen * (1 + np.log(n_candidates / n_seen)))
    return sets + np.log(3.0 * n_seen * (n_seen + 1.0)) + risk


def _reward_risk(risk: Any) -> Any:
    return math.log(6) + risk


def _radii(mdp: MDP, counts: Floats, assumed: Assumptions) -> _Radii:
    drawn, n = counts > 0, np.maximum(counts, 1)
    n_seen = np.minimum(np.diff(mdp.pair_transitions.indptr) + (mdp.ending > 0), n)
    n_pairs = max(int(drawn.sum()), 1)
    risk: Any = math.log(n_pairs / assumed.delta)
    if assumed.from_log:
        # The bounds must hold at every count, however many pairs turn up. With no list of the
        # states, a set of outcomes is named by the draws that first showed them, which are spent.
        risk += np.log((n_pairs + 1.0) * n * (n + 1))
        row_risk, spent = _row_risk(n_seen, n, risk), n_seen
    else:
        row_risk, spent = _row_risk(n_seen, mdp.n_states + 1, risk), 0.0
    variation = np.minimum(np.sqrt(row_risk / (2 * n)) + spent / n, 1) * drawn
    unseen = np.minimum(row_risk / np.maximum(n - spent, 1), variation)
    if assumed.rewards_known:
        return _Radii(variation, unseen, np.zeros(len(n)))
    # Both follow from Chernoff's bound; the second is smaller for a mean near either end.
    (lowest, highest), c = assumed.reward_range, _reward_risk(risk) / n
    nearest = np.maximum(np.minimum(mdp.pair_rewards - lowest, highest - mdp.pair_rewards), 0)
    share = np.minimum(np.sqrt(c / 2), np.sqrt(2 * c * nearest / (highest - lowest)) + 2 * c)
    return _Radii(variation, unseen, share * (highest - lowest) * drawn)


def _bound(found: Solution, radii: _Radii, assumed: Assumptions, sign: int) -> Floats:
    """Bound the optimal values from above or, with `sign` −1, the policy's values from below.

    Values are multiplied by the sign throughout, so that both are ceilings.
    """
    mdp, offsets = found.mdp, found.mdp.pairs.offsets
    assert isinstance(found.policy, DeterministicPolicy)
    rewards, chosen = sign * mdp.pair_rewards, np.atleast_2d(found.policy.chosen)
    best = max(*(sign * end for end in assumed.reward_range), rewards.max())
    problem, ceilings = from_mdp(mdp), np.atleast_2d(np.minimum(rewards + radii.reward, best))
    best, ends = max(best, 0.0), mdp.ending > 0

    def back_up(values: Floats, most: float, step: int = 0) -> Floats:
        """Return a ceiling on the true backup of `values`, where no state is worth over `most`."""
        first = offsets[:-1] if sign > 0 else chosen[step].astype(np.int64)
        stop = offsets[1:] if sign > 0 else first + 1
        top = values.max(initial=most if assumed.from_log else 0.0)
        earning = problem.earning(ceilings[step % len(ceilings)])
        return _back_up(first, stop, (earning, radii, ends, values, top))

    ceiling, most = np.zeros(mdp.n_states), 0.0
    if mdp.horizon is None:
        ceiling = _stationary(mdp, back_up, sign * found.values, best / (1 - mdp.discount))
    for step in reversed(range(mdp.horizon or 0)):
        ceiling, most = back_up(ceiling, most, step), best + mdp.discount * most
    return sign * ceiling + 0.0


def _stationary(
    mdp: MDP, back_up: Callable[[Floats, float], Floats], planned: Floats, most: float
) -> Floats:
    """Any backup proves a ceiling: itself, plus its largest rise repeated for ever."""
    values, ceiling = planned, np.full(mdp.n_states, most)
    n_sweeps = np.clip(_MOST_WORK / (mdp.pair_transitions.nnz + len(mdp.pairs)), 20, _MOST_SWEEPS)
    for sweep in range(int(n_sweeps)):
        previous, values = values, back_up(values, most)
        slack = (values - previous).max(initial=0) * mdp.discount / (1 - mdp.discount)
        ceiling = np.minimum(ceiling, values + slack)
        if slack <= _SLACK_WORTH_A_SWEEP * max((values - planned).max(), 0):
            break
        report("Bounding the error", f"sweep {sweep + 1:,}")
    return ceiling


@lean
def _highest_q(pair: Any, given: Any) -> float:
    """Move `variation` from the worst outcome seen to the best, and `unseen` on to `top`."""
    problem, radii, ends, values, top = given
    _, row_starts, successors, probabilities, rewards, discount, _ = problem
    mean = 0.0
    worst, best = (0.0, 0.0) if ends[pair] else (np.inf, -np.inf)
    for entry in range(row_starts[pair], row_starts[pair + np.uint64(1)]):
        value = values[successors[entry]]
        mean += probabilities[entry] * value
        worst, best = min(worst, value), max(best, value)
    among_seen = min(mean + radii.variation[pair] * (best - worst), best)
    return float(rewards[pair] + discount * (among_seen + radii.unseen[pair] * (top - best)))


_highest_value = maximising(_highest_q)


@kernel
def _back_up(first: Ints, stop: Ints, given: Any) -> Floats:
    """Return each state's `_highest_q` among its pairs from `first` up to `stop`."""
    backed = np.empty(len(first))
    for state in range(len(first)):
        backed[state] = _highest_value(first[state], stop[state], given)[0]
    return backed
