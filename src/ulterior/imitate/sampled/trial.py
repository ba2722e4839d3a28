"""The test of a learned reward: does a policy that starts afresh learn the behaviour from it?"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ulterior.core.exports import Columns, Exportable
from ulterior.core.text import counted, number
from ulterior.core.types import Floats
from ulterior.imitate.cloning.behaviour import behavior_cloning
from ulterior.imitate.sampled.iteration import Iteration, no_reward
from ulterior.imitate.sampled.rewards import LearnedReward
from ulterior.learn.episodes import Episodes
from ulterior.learn.policy_gradient.training import Training, train
from ulterior.learn.rollouts import collect_episodes
from ulterior.learn.simulator import Simulator
from ulterior.model.policies.parametric import ParametricPolicy, make_policy

_N_EPISODES = 20
_FRESH, _FITTED, _CLONE, _RANDOM = "fresh, on the reward", "fitted", "clone", "random"
_SHORTFALL = 0.15


@dataclass(frozen=True, eq=False, repr=False)
class RewardTrial(Exportable):
    """How near some policies come to the expert, each over the same starts.

    Attributes:
        gaps, lengths: For each of `policies`, its feature gap and its episodes' mean length.
        fresh: The training that began anew, and was given only the reward.
    """

    policies: tuple[str, ...]
    gaps: Floats
    lengths: Floats
    expert_length: float
    fresh: Training

    @property
    def closed(self) -> dict[str, float]:
        """The share of a random policy's gap that each policy closes."""
        shares = 1 - self.gaps / (self.gaps[self.policies.index(_RANDOM)] or np.nan)
        return dict(zip(self.policies, shares.tolist(), strict=True))

    @property
    def teaches(self) -> bool:
        """Whether the fresh policy closes most of the gap, and nearly as much as the fitted one."""
        gap = dict(zip(self.policies, self.gaps, strict=True))
        return teaches(gap[_FRESH], gap[_FITTED], gap[_RANDOM])

    def table(self) -> Columns:
        columns = {"policy": self.policies, "feature_gap": self.gaps}
        return columns | {"share_closed": [*self.closed.values()], "mean_length": self.lengths}

    def title(self) -> str:
        return "Does the reward teach the behaviour?"

    def finding(self) -> str:
        gap = {name: number(gap, 2) for name, gap in zip(self.policies, self.gaps, strict=True)}
        verdict = "Yes" if self.teaches else "Not in this trial"
        clone = f", a clone's {gap[_CLONE]}" if _CLONE in gap else ""
        return (
            f"{verdict}. After {counted(self.fresh.steps, 'step')} on the reward alone, a fresh "
            f"policy's feature gap is {gap[_FRESH]}. The fitted policy's is {gap[_FITTED]}{clone}, "
            f"and a random one's {gap[_RANDOM]}."
        )

    def facts(self) -> dict[str, str]:
        where = self.fresh.recipe.facts() if self.fresh.recipe else {}
        return where | {"The expert's mean length": number(self.expert_length, 4)}

    def caveats(self) -> list[str]:
        said = ["The demonstrations have no actions, so there is no clone to compare with."]
        said *= _CLONE not in self.policies
        if not self.teaches:
            said += ["One training can stall, on any reward. Try another seed, or more steps."]
        return said

    def as_json(self) -> dict[str, Any]:
        return super().as_json() | {"teaches": self.teaches, "steps": self.fresh.steps}


def teaches(fresh: float, fitted: float, random: float) -> bool:
    """Return whether a fresh policy's feature gap is small, beside those of two others."""
    return bool(fresh <= min(fitted + _SHORTFALL * random, 0.5 * random))


def played(iteration: Iteration, simulator: Simulator, policy: Any, round: int) -> Episodes:
    """Return fresh episodes. In one `round`, they begin alike for every policy."""
    seed = np.random.default_rng([iteration.training.seed, 2, round])
    return collect_episodes(simulator, policy, _N_EPISODES, reward=no_reward, seed=seed)


def try_reward(
    iteration: Iteration,
    reward: LearnedReward,
    fitted: ParametricPolicy,
    simulator: Simulator,
    steps: int,
    rng: np.random.Generator,
) -> RewardTrial:
    """Train a fresh policy on `reward`, and set it beside the fitted one, a clone and chance."""
    matching, expert = iteration.matching, iteration.matching.expert
    reward.check_space(simulator.observation_space)
    runs = [played(iteration, simulator, fitted, 1)]  # First, in case its actions do not suit.
    form: dict[str, Any] = {"hidden": fitted.hidden, "seed": rng}
    fresh = train(simulator, policy=fitted.family, reward=reward, steps=steps, **form)
    policies: dict[str, Any] = {_FRESH: fresh.policy}
    if expert.actions is not None:
        clone = behavior_cloning(expert, policy=fitted.family, holdout=0, env=simulator, **form)
        policies[_CLONE] = clone.policy
    policies[_RANDOM] = make_policy(
        simulator.observation_space, simulator.action_space, fitted.family, **form
    )
    runs += [played(iteration, simulator, policy, 1) for policy in policies.values()]
    gaps = [matching.size(matching.target - matching.mean_totals(run)) for run in runs]
    lengths = [run.lengths.mean() for run in runs]
    return RewardTrial(
        (_FITTED, *policies), np.array(gaps), np.array(lengths), matching.mean_length, fresh
    )
