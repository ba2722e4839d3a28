"""Whole episodes of a policy in an environment, and their mean return with an interval.

Each episode has a random stream of its own, for its reset and its policy's draws. So it turns out
the same whichever others run beside it, on whichever machine.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeAlias

import numpy as np
from gymnasium.spaces import Discrete
from numpy.typing import NDArray

from ulterior.core import progress
from ulterior.core.checks import check_count, check_share
from ulterior.core.cluster.parts import RayAddress
from ulterior.core.errors import InputError
from ulterior.core.exports import Columns, Exportable
from ulterior.core.intervals import mean_interval
from ulterior.core.text import counted, number, paragraphs
from ulterior.core.threads import one_blas_thread
from ulterior.core.types import Bools, Floats, Ints, Seed
from ulterior.learn.episodes import Episodes, OfSteps, check_reward
from ulterior.learn.simulator import STEP_LIMIT, Environment, Simulator, simulating
from ulterior.model.policies.adapters import PolicyLike, actions_of
from ulterior.model.policies.baselines import BaselinesModel
from ulterior.model.policies.distributions import (
    MOST_COMBINATIONS,
    Categorical,
    distribution_for_space,
)
from ulterior.model.policies.encoding import as_batch
from ulterior.model.policies.masks import Masks, joined_masks, masks_at
from ulterior.model.policies.parametric import BatchedPolicy, ParametricPolicy

_STEPS_AHEAD = 64
_TRIAL_EPISODES = 20
_CONFIRMATION_SIZES = (40, 80, 160, 320, 640, 1280)
_UNBROKEN_EPISODES = 320
_RISK_OF_CONFIRMING = 0.05


def collect_episodes(
    env: Environment,
    policy: PolicyLike,
    episodes: int,
    *,
    seed: Seed = None,
    greedy: bool = False,
    reward: OfSteps | None = None,
    ray: RayAddress = None,
) -> Episodes:
    """Run `policy` for a number of whole episodes, each from a fresh reset.

    The result depends on the arguments alone, and never on what the environment did before.
    An environment given by its id runs on all cores, once that is seen to save time.
    Our own policies keep to an action mask, given as `info["action_mask"]` or by a method
    `action_masks()`. A plain function's action is passed on as it is.

    Args:
        env: A Gymnasium id, an environment, a vector environment, or a function that makes one.
        policy: A policy, a Stable-Baselines3 model, or a function from an observation to an action.
        greedy: Take the policy's most probable action, and do not draw one.
        reward: In place of the environment's: one that `sampled_irl` learned, or a function of
            arrays of observations, actions and next observations.
        ray: The address of a Ray cluster, whose cores then share the episodes.
    """
    with simulating(env, ray) as simulator:
        found = Episodes.joined(list(roll_out(simulator, policy, episodes, seed, greedy, reward)))
    if found.masks is None or simulator.mask_layout is None:
        return found
    masks = Masks(simulator.mask_layout, found.masks)
    if isinstance(policy, BatchedPolicy):
        return replace(found, masks=policy.allowed(masks))
    if len(sizes := masks.layout.sizes.tolist()) > 1 and math.prod(sizes) > MOST_COMBINATIONS:
        return replace(found, masks=None)
    choices: Any = distribution_for_space(simulator.action_space)
    return replace(found, draws=choices.to_draws(found.actions), masks=masks.over(choices.actions))


def seed_number(seed: Seed) -> int:
    """Return a number from which every later draw of a long job can be derived, and saved."""
    if not (seed is None or isinstance(seed, np.random.Generator)):
        return check_count("seed", seed, 0)
    return int(np.random.default_rng(seed).integers(2**63))


def roll_out(
    simulator: Simulator,
    policy: PolicyLike,
    episodes: int,
    seed: Seed,
    greedy: bool,
    reward: OfSteps | None,
) -> Iterator[Episodes]:
    """Yield the episodes in batches that ran side by side, here or on the simulator's workers.

    Their `masks` are still the environment's own flags.
    """
    episodes = check_count("episodes", episodes)
    check_reward(reward, simulator.observation_space)
    if isinstance(policy, BatchedPolicy):  # Whatever it could draw is checked once, beforehand.
        distribution, n = policy.distribution, policy.distribution.n_outputs
        draws: Any = np.arange(n) if isinstance(distribution, Categorical) else np.zeros((1, n))
        _check_actions(distribution.to_actions(draws), simulator.action_space)
    seeds = np.random.default_rng(seed_number(seed)).integers(2**63, size=episodes)
    play = partial(_batch, policy=policy, greedy=greedy, limit=simulator.step_limit)
    for played in simulator.shared_out(play, seeds, portable=type(policy) is ParametricPolicy):
        batch = played if reward is None else played.rewarded_by(reward)
        if len(faulty := batch.rewards[~np.isfinite(batch.rewards)]):
            source = "environment" if reward is None else "function"
            raise InputError(f"The {source} gave the reward {faulty[0]}.")
        yield batch


class _RandomStreams:
    """The generators of the episodes that are still running, as the `Noise` of their policy.

    Each step takes one draw.
    """

    def __init__(self, seeds: Ints) -> None:
        self.generators = [np.random.default_rng(seed) for seed in seeds.tolist()]
        self._ahead: Floats = np.empty((0, len(seeds)))
        self._used = 0

    def keep(self, going: Bools) -> None:
        self.generators = list(itertools.compress(self.generators, going))
        self._ahead, self._used = self._ahead[self._used :, going], 0

    def gumbel(self, *, size: tuple[int, ...]) -> Floats:
        return self._next("gumbel", size)

    def standard_normal(self, size: tuple[int, ...]) -> Floats:
        return self._next("standard_normal", size)

    def _next(self, kind: str, size: tuple[int, ...]) -> Floats:
        # A call for each episode at each step would cost more than the policy.
        if self._used == len(self._ahead):
            each = [getattr(rng, kind)(size=(_STEPS_AHEAD, *size[1:])) for rng in self.generators]
            self._ahead, self._used = np.stack(each, axis=1), 0
        self._used += 1
        noise: Floats = self._ahead[self._used - 1]
        return noise


_Decide: TypeAlias = Callable[[list[int], NDArray[Any], int, Masks | None], tuple[Any, Any]]
"""From the running episodes, their observations, time and masks, to actions and draws."""


def _deciding(policy: Any, streams: _RandomStreams, greedy: bool, space: Any) -> _Decide:
    if isinstance(policy, BatchedPolicy):
        draw, noise = policy.drawing(), None if greedy else streams
        to_actions = policy.distribution.to_actions

        def drawn(running: Any, observations: Any, time: int, masks: Masks | None) -> Any:
            draws: Any = draw(observations, noise, policy.allowed(masks) if masks else None)
            return to_actions(draws), draws

        return drawn

    model = BaselinesModel.of(policy)

    def asked(running: Any, observations: Any, time: int, masks: Masks | None) -> Any:
        if model:
            actions = model.actions(observations, streams.generators[0], greedy, masks, running)
        else:
            rngs, times = iter(streams.generators), itertools.repeat(time)
            given = actions_of(policy, observations, rngs, times, greedy=greedy, masks=masks)
            actions = as_batch(list(given))
        _check_actions(actions, space)
        return actions, actions

    return asked


def _batch(simulator: Simulator, seeds: Ints, policy: Any, greedy: bool, limit: int) -> Episodes:
    """Run an episode for each seed, side by side."""
    streams, running, log = _RandomStreams(seeds), list(range(len(seeds))), []
    decide = _deciding(policy, streams, greedy, simulator.action_space)
    with one_blas_thread() if isinstance(policy, ParametricPolicy) else nullcontext():
        observations = simulator.reset((seeds % (2**31 - 2**16)).tolist())
        last, terminated = observations.copy(), np.zeros(len(seeds), np.bool_)
        for step in range(limit):
            masks = simulator.masks(running)
            actions, draws = decide(running, observations, step, masks)
            following, rewards, ends, cuts = simulator.step(running, actions)
            log.append((running, masks and masks.flags, observations, actions, draws, rewards))
            observations = following
            if any(ends) or any(cuts) or step + 1 == limit:
                last = last.astype(np.result_type(last, observations), copy=False)
                last[running], terminated[running] = observations, ends
                going = ~np.logical_or(ends, cuts)
                running, observations = list(itertools.compress(running, going)), following[going]
                streams.keep(going)
                if not running:
                    break
    return _by_episode(log, last, terminated)


def _by_episode(log: list[Any], last: NDArray[Any], terminated: Bools) -> Episodes:
    """Return the episodes in a log that has an entry for each time."""
    running, flags, *columns = zip(*log, strict=True)
    owners = np.fromiter(itertools.chain.from_iterable(running), np.int64)
    order = np.argsort(owners, kind="stable")
    seen, taken, drawn, rewards = (np.concatenate(column)[order] for column in columns)
    masks = masks_at(joined_masks(flags, list(map(len, running))), order)
    return Episodes(seen, taken, drawn, rewards, np.bincount(owners), last, terminated, masks)


def _check_actions(actions: NDArray[Any], space: Any) -> None:
    """Raise unless these actions have the space's shape and, if it is discrete, lie within it."""
    if isinstance(space, Discrete):
        allowed = range(space.start, space.start + space.n)
        wrong = [a for a in actions.tolist() if not isinstance(a, int) or a not in allowed]
    else:
        wrong = actions.tolist() if space.shape not in (None, actions.shape[1:]) else []
    if wrong:
        raise InputError(f"The action {wrong[0]!r} is not one of the environment's: {space}.")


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
            f"The mean return is {number(self.mean, 5)} over "
            f"{counted(len(self.returns), 'episode')} "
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
    reward: OfSteps | None = None,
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
    n_cut, usual, total = 0, 0.0, 0.0
    rewards: list[Floats] = []
    with simulating(env, ray) as simulator:
        for batch in roll_out(simulator, policy, episodes, seed, greedy, reward):
            returns.extend(batch.returns)
            lengths.extend(batch.lengths)
            n_cut += int(np.sum(~batch.terminated & (batch.lengths == STEP_LIMIT)))
            # Medians of groups of one size, so that it is no matter how the episodes were shared.
            rewards += np.split(batch.rewards, batch.offsets[1:-1])
            while len(rewards) >= (1 if len(returns) == episodes else simulator.width):
                usual = min(usual, float(np.median(np.concatenate(rewards[: simulator.width]))))
                del rewards[: simulator.width]
            total, done = total + batch.rewards.sum(), len(returns)
            progress.report("Evaluating", f"mean {total / done:.5g}", done / episodes)
    n_cut, stalled = (0, usual * simulator.step_limit) if simulator.has_limit else (n_cut, 0.0)
    return Evaluation(np.array(returns), np.array(lengths), level, n_cut, stalled)


def confirm(
    simulator: Simulator,
    policy: PolicyLike,
    target: float,
    n_tests: int,
    rng: np.random.Generator,
    reward: OfSteps | None = None,
) -> tuple[Evaluation | None, int]:
    """Return fresh episodes that confirm `target`, or None; and the number of tests so far.

    Training asks again and again, so any one test would pass by chance sooner or later. Test k
    therefore takes 1 / (k (k + 1)) of the risk, and is run only if earlier episodes suggest that
    it will pass.
    """
    with progress.watching(None):
        seen = evaluate(simulator, policy, _TRIAL_EPISODES, reward=reward, seed=rng)
        for size in _CONFIRMATION_SIZES:
            level = 1 - 2 * _RISK_OF_CONFIRMING / ((n_tests + 1) * (n_tests + 2))
            expected = replace(seen, returns=np.resize(seen.returns - seen.std_error, size))
            if _reaches(expected, target, level):
                seen, n_tests = (
                    evaluate(simulator, policy, size, reward=reward, seed=rng),
                    n_tests + 1,
                )
                if _reaches(seen, target, level):
                    return seen, n_tests
    return None, n_tests


def _reaches(evaluation: Evaluation, target: float, level: float) -> bool:
    # If the target is the most that an episode can earn, no interval will ever lie above it.
    if len(evaluation.returns) >= _UNBROKEN_EPISODES and evaluation.returns.min() >= target:
        return True
    return evaluation.mean >= target and replace(evaluation, level=level).interval[0] >= target
