"""A policy's mean return over fresh episodes, with an interval."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from ulterior.core import progress
from ulterior.core.archive import Saveable
from ulterior.core.checks import check_count, check_share
from ulterior.core.exports import Exportable
from ulterior.core.intervals import critical_value
from ulterior.core.markup import Columns
from ulterior.core.parts import RayAddress
from ulterior.core.text import counted, number, paragraphs
from ulterior.core.types import Floats, Ints, Seed
from ulterior.learn.rollouts import Behaviour, in_waves
from ulterior.learn.simulator import STEP_LIMIT, Environment, Simulator, simulating

_CONFIRMATION_SIZES = (20, 80, 320)


@dataclass(frozen=True, eq=False, repr=False)
class Evaluation(Saveable, Exportable):
    """The undiscounted returns and the lengths of some episodes.

    Attributes:
        level: The confidence level of `interval`.
        n_cut: How many were cut short only because the environment has no time limit.
    """

    returns: Floats
    lengths: Ints
    level: float = 0.95
    n_cut: int = 0

    @property
    def mean(self) -> float:
        return float(self.returns.mean())

    @property
    def std_error(self) -> float:
        return float(self.returns.std(ddof=1)) / math.sqrt(len(self.returns))

    @property
    def interval(self) -> tuple[float, float]:
        """Student's t interval for the mean return."""
        reach = critical_value(self.level, len(self.returns) - 1) * self.std_error
        return self.mean - reach, self.mean + reach

    def caveats(self) -> list[str]:
        notes = []
        if self.n_cut:
            notes.append(
                f"The environment has no time limit, and {counted(self.n_cut, 'episode')} had not "
                f"ended after {STEP_LIMIT:,} steps. Set the limit with max_episode_steps."
            )
        if np.ptp(self.returns) == 0:
            unseen = 1 - (1 - self.level) ** (1 / len(self.returns))
            notes.append(
                "Every episode had the same return, so the interval has no width. Other returns "
                f"could still occur in up to {unseen:.1%} of episodes."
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
    policy: Behaviour,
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
    n_cut = 0
    with simulating(env, ray) as simulator:
        for wave in in_waves(simulator, policy, episodes, seed, greedy):
            returns.extend(wave.returns)
            lengths.extend(wave.lengths)
            if not simulator.has_limit:
                n_cut += int(np.sum(~wave.terminated & (wave.lengths == STEP_LIMIT)))
            progress.report("Evaluating", f"mean {np.mean(returns):.5g}", len(returns) / episodes)
    return Evaluation(np.array(returns), np.array(lengths), level, n_cut)


def confirm(
    simulator: Simulator, policy: Behaviour, target: float, rng: np.random.Generator
) -> Evaluation | None:
    """Return fresh episodes whose whole interval reaches `target`, or None.

    A mean alone would pass by luck sooner or later, since training asks again and again.
    """
    for size in _CONFIRMATION_SIZES:
        with progress.watching(None):
            evaluation = evaluate(simulator, policy, size, seed=rng)
        if evaluation.mean < target:
            break
        if evaluation.interval[0] >= target:
            return evaluation
    return None
