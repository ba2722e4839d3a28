"""A policy's mean return over fresh episodes, with an interval."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ulterior.core import progress
from ulterior.core.checks import check_count, check_share
from ulterior.core.cluster.parts import RayAddress
from ulterior.core.exports import Columns, Exportable
from ulterior.core.intervals import mean_interval
from ulterior.core.text import counted, number, paragraphs
from ulterior.core.types import Floats, Ints, Seed
from ulterior.learn.rollouts import roll_out
from ulterior.learn.simulator import STEP_LIMIT, Environment, Simulator, simulating
from ulterior.model.policies.adapters import PolicyLike

_TRIAL_EPISODES = 20
_CONFIRMATION_SIZES = (40, 80, 160, 320, 640, 1280)
_UNBROKEN_EPISODES = 320
_RISK_OF_CONFIRMING = 0.05


@dataclass(frozen=True, eq=False, repr=False)
class Evaluation(Exportable):
    """The undiscounted returns and the lengths of some episodes.

    Attributes:
        level: The confidence level of `interval`.
        n_cut: How many were cut short only because the environment has no time limit.
        stalled: The return of an episode that pays a usual step's cost until the time limit.
    """

    returns: Floats
    lengths: Ints
    level: float = 0.95
    n_cut: int = 0
    stalled: float = 0.0

    @property
    def mean(self) -> float:
        return float(self.returns.mean())

    @property
    def std_error(self) -> float:
        return float(self.returns.std(ddof=1)) / math.sqrt(len(self.returns))

    @property
    def interval(self) -> tuple[float, float]:
        """An interval for the mean return, which is infinite if every return is 0.

        It allows for an unseen episode that earns nothing, that stalls, or that is as extreme
        as any seen. A rare failure or success would otherwise often lie outside it.
        """
        if not self.returns.any():
            return -math.inf, math.inf
        least, most = self.returns.min(initial=self.stalled), self.returns.max(initial=0)
        return mean_interval(self.returns, least, most, self.level)

    def caveats(self) -> list[str]:
        notes = []
        if self.n_cut:
            notes.append(
                f"The environment has no time limit, and {counted(self.n_cut, 'episode')} had not "
                f"ended after {STEP_LIMIT:,} steps. Set the limit with max_episode_steps."
            )
        if not self.returns.any():
            unseen = 1 - (1 - self.level) ** (1 / len(self.returns))
            notes.append(
                f"Every episode returned 0. Up to {unseen:.1%} of episodes could return something "
                "else, and nothing shows how much. Run more of them."
            )
        return notes

    def table(self) -> Columns:
        episodes = np.arange(1, len(self.returns) + 1)
        return {"episode": episodes, "return": self.returns, "length": self.lengths}

    def title(self) -> str:
        return "A policy's returns"

    def finding(self) -> str:
        low, high = (number(end, 5) for end in self.interval)
        return (
            f"Mean return {number(self.mean, 5)} over {counted(len(self.returns), 'episode')} "
            f"({100 * self.level:g}% interval: {low} to {high})."
        )

    def summary(self) -> str:
        return paragraphs([self.finding(), *self.caveats()])

    def as_json(self) -> dict[str, Any]:
        return {
            "mean_return": self.mean,
            "std_error": self.std_error,
            "interval": self.interval,
            "level": self.level,
            "episodes": len(self.returns),
            "mean_length": float(self.lengths.mean()),
            "caveats": self.caveats(),
        }

    def __repr__(self) -> str:
        return f"Evaluation(mean={self.mean:.5g}, episodes={len(self.returns):,})"


def evaluate(
    env: Environment,
    policy: PolicyLike,
    episodes: int = 100,
    *,
    greedy: bool = False,
    level: float = 0.95,
    seed: Seed = None,
    ray: RayAddress = None,
) -> Evaluation:
    """Return the mean return of `policy` over fresh episodes, with an interval.

    The arguments are those of `collect_episodes`. On a known MDP, `evaluate_policy` is exact.
    """
    episodes = check_count("episodes", episodes, 2)
    check_share("level", level)
    returns: list[float] = []
    lengths: list[int] = []
    n_cut, stalled = 0, 0.0
    with simulating(env, ray) as simulator:
        for batch in roll_out(simulator, policy, episodes, seed, greedy):
            returns.extend(batch.returns)
            lengths.extend(batch.lengths)
            if simulator.has_limit:
                stalled = min(stalled, float(np.median(batch.rewards)) * simulator.step_limit)
            else:
                n_cut += int(np.sum(~batch.terminated & (batch.lengths == STEP_LIMIT)))
            progress.report("Evaluating", f"mean {np.mean(returns):.5g}", len(returns) / episodes)
    return Evaluation(np.array(returns), np.array(lengths), level, n_cut, stalled)


def confirm(
    simulator: Simulator, policy: PolicyLike, target: float, n_tests: int, rng: np.random.Generator
) -> tuple[Evaluation | None, int]:
    """Return fresh episodes that confirm `target`, or None; and the number of tests so far.

    Training asks again and again, so any one test would pass by chance sooner or later. Test k
    therefore takes 1 / (k (k + 1)) of the risk, and is run only if earlier episodes suggest that
    it will pass.
    """
    with progress.watching(None):
        seen = evaluate(simulator, policy, _TRIAL_EPISODES, seed=rng)
        for size in _CONFIRMATION_SIZES:
            level = 1 - 2 * _RISK_OF_CONFIRMING / ((n_tests + 1) * (n_tests + 2))
            expected = replace(seen, returns=np.resize(seen.returns - seen.std_error, size))
            if _reaches(expected, target, level):
                seen, n_tests = evaluate(simulator, policy, size, seed=rng), n_tests + 1
                if _reaches(seen, target, level):
                    return seen, n_tests
    return None, n_tests


def _reaches(evaluation: Evaluation, target: float, level: float) -> bool:
    # If the target is the most that an episode can earn, no interval will ever lie above it.
    if len(evaluation.returns) >= _UNBROKEN_EPISODES and evaluation.returns.min() >= target:
        return True
    return evaluation.mean >= target and replace(evaluation, level=level).interval[0] >= target
