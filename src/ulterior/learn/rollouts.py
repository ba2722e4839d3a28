"""Whole episodes of a policy in an environment.

Each episode has a random stream of its own, for its reset and its policy's draws. So it turns out
the same whichever others run beside it, on whichever machine.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any, Self

import numpy as np
from gymnasium.spaces import Discrete
from numpy.typing import NDArray

from ulterior.core.arrays import offsets_of, segment_of
from ulterior.core.checks import check_count
from ulterior.core.cluster.parts import RayAddress
from ulterior.core.errors import InputError
from ulterior.core.exports import Columns, Exportable
from ulterior.core.text import counted, number
from ulterior.core.types import Bools, Floats, Ints, Seed
from ulterior.learn.simulator import Environment, Simulator, simulating
from ulterior.model.policies.adapters import PolicyLike, actions_of
from ulterior.model.policies.batches import SavesBatches, as_batch
from ulterior.model.policies.distributions import Categorical
from ulterior.model.policies.parametric import BatchedPolicy

_STEPS_AHEAD = 64


@dataclass(frozen=True, eq=False, repr=False)
class Episodes(SavesBatches, Exportable):
    """Episodes laid end to end: T observations, actions and rewards, and a last observation.

    Attributes:
        draws: The actions as the policy drew them, before any relabelling or clipping.
        lengths, last_observations: One entry for each episode.
        terminated: Whether each episode reached an end, and was not merely cut by a time limit.
    """

    observations: NDArray[Any]
    actions: NDArray[Any]
    draws: NDArray[Any]
    rewards: Floats
    lengths: Ints
    last_observations: NDArray[Any]
    terminated: Bools

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        return cls(*(np.concatenate([getattr(p, f.name) for p in parts]) for f in fields(cls)))

    def __len__(self) -> int:
        return len(self.lengths)

    @cached_property
    def offsets(self) -> Ints:
        """Episode e holds the rows `offsets[e]` to `offsets[e + 1]` − 1."""
        return offsets_of(self.lengths)

    @cached_property
    def episodes(self) -> Ints:
        """Each row's episode."""
        return segment_of(self.offsets)

    @cached_property
    def times(self) -> Ints:
        """Each row's step within its episode, from 0."""
        return np.arange(len(self.rewards)) - self.offsets[self.episodes]

    @property
    def returns(self) -> Floats:
        """Each episode's total reward, undiscounted."""
        return np.add.reduceat(self.rewards, self.offsets[:-1])

    def sum_ahead(self, values: Floats, decay: float) -> Floats:
        """Return Σ_k decay^k values[t + k] for each row t, up to the end of its episode."""
        sums, carried = values.astype(np.float64), np.full(len(values), float(decay))
        carried[self.offsets[1:] - 1] = 0
        reach = 1
        while reach < self.lengths.max():  # Each pass doubles the number of terms in every sum.
            sums[:-reach] += carried[:-reach] * sums[reach:]
            carried[:-reach] *= carried[reach:]
            reach *= 2
        return sums

    def table(self) -> Columns:
        """Return a row for each episode."""
        columns = {"episode": np.arange(1, len(self) + 1), "return": self.returns}
        return columns | {"length": self.lengths, "terminated": self.terminated}

    def title(self) -> str:
        return "A policy's episodes"

    def finding(self) -> str:
        return f"Mean return {number(self.returns.mean(), 5)} over {counted(len(self), 'episode')}."

    def __repr__(self) -> str:
        return f"Episodes({len(self):,} episodes, {len(self.rewards):,} steps)"


def collect_episodes(
    env: Environment,
    policy: PolicyLike,
    episodes: int,
    *,
    seed: Seed = None,
    greedy: bool = False,
    ray: RayAddress = None,
) -> Episodes:
    """Run `policy` for a number of whole episodes, each from a fresh reset.

    The result depends on the arguments alone, and never on what the environment did before.

    Args:
        env: A Gymnasium id, an environment, a vector environment, or a function that makes one.
        policy: A policy, or a plain function from an observation to an action.
        greedy: Take the policy's most probable action, and do not draw one.
        ray: The address of a Ray cluster, whose cores then share the episodes.
    """
    with simulating(env, ray) as simulator:
        return Episodes.joined(list(roll_out(simulator, policy, episodes, seed, greedy)))


def seed_number(seed: Seed) -> int:
    """Return a number from which every later draw of a long job can be derived, and saved."""
    if not (seed is None or isinstance(seed, np.random.Generator)):
        return check_count("seed", seed, 0)
    return int(np.random.default_rng(seed).integers(2**63))


def roll_out(
    simulator: Simulator, policy: PolicyLike, episodes: int, seed: Seed, greedy: bool = False
) -> Iterator[Episodes]:
    """Yield the episodes in batches that ran side by side, here or on the simulator's workers."""
    episodes = check_count("episodes", episodes)
    if isinstance(policy, BatchedPolicy):  # Whatever it could draw is checked once, beforehand.
        distribution, n = policy.distribution, policy.distribution.n_outputs
        draws: Any = np.arange(n) if isinstance(distribution, Categorical) else np.zeros((1, n))
        _check_actions(distribution.to_actions(draws), simulator.action_space)
    seeds = np.random.default_rng(seed_number(seed)).integers(2**63, size=episodes)
    return simulator.shared_out(_batches, seeds, policy, greedy)


class _RandomStreams:
    """The generators of some episodes that run side by side, as the `Noise` of their policy."""

    def __init__(self, seeds: Ints) -> None:
        self.generators = [np.random.default_rng(seed) for seed in seeds.tolist()]

    def of(self, running: Ints, step: int) -> Self:
        """Return the noise for these episodes. Steps must come in order, each with one draw."""
        self._running, self._step = running, step % _STEPS_AHEAD
        return self

    def gumbel(self, *, size: tuple[int, ...]) -> Floats:
        return self._next("gumbel", size[1:])

    def standard_normal(self, size: tuple[int, ...]) -> Floats:
        return self._next("standard_normal", size[1:])

    def _next(self, kind: str, shape: tuple[int, ...]) -> Floats:
        if self._step == 0:  # A call for each episode at each step would cost more than the policy.
            self._ahead: Floats = np.empty((_STEPS_AHEAD, len(self.generators), *shape))
            for episode in self._running.tolist():
                draw = getattr(self.generators[episode], kind)
                self._ahead[:, episode] = draw(size=(_STEPS_AHEAD, *shape))
        return np.asarray(self._ahead[self._step, self._running])


def _batches(simulator: Simulator, seeds: Ints, policy: Any, greedy: bool) -> Iterator[Episodes]:
    for first in range(0, len(seeds), simulator.width):
        yield _batch(simulator, seeds[first : first + simulator.width], policy, greedy)


def _batch(simulator: Simulator, seeds: Ints, policy: Any, greedy: bool) -> Episodes:
    observations = simulator.reset((seeds % (2**31 - 2**16)).tolist())
    last, terminated = observations.copy(), np.zeros(len(seeds), np.bool_)
    streams, running, log = _RandomStreams(seeds), np.arange(len(seeds)), []
    for step in range(simulator.step_limit):
        if isinstance(policy, BatchedPolicy):
            draws: Any = policy.draw(observations, None if greedy else streams.of(running, step))
            actions = policy.distribution.to_actions(draws)
        else:
            rngs = (streams.generators[episode] for episode in running)
            given = actions_of(policy, observations, rngs, itertools.repeat(step), greedy=greedy)
            actions = draws = as_batch(list(given))
            _check_actions(actions, simulator.action_space)
        outcome = simulator.step(running, actions)
        log.append((running, observations, actions, draws, outcome.rewards))
        observations = outcome.observations
        ended = outcome.terminated | outcome.truncated
        if ended.any() or step + 1 == simulator.step_limit:
            last = last.astype(np.result_type(last, observations), copy=False)
            last[running], terminated[running] = observations, outcome.terminated
            running, observations = running[~ended], observations[~ended]
            if not len(running):
                break
    owners, *columns = map(np.concatenate, zip(*log, strict=True))
    order = np.argsort(owners, kind="stable")
    seen, taken, drawn, rewards = (column[order] for column in columns)
    if not np.isfinite(rewards).all():
        raise InputError(f"The environment gave the reward {rewards[~np.isfinite(rewards)][0]}.")
    return Episodes(seen, taken, drawn, rewards, np.bincount(owners), last, terminated)


def _check_actions(actions: NDArray[Any], space: Any) -> None:
    """Raise unless these actions have the space's shape and, if it is discrete, lie within it."""
    if isinstance(space, Discrete):
        allowed = range(space.start, space.start + space.n)
        wrong = [a for a in actions.tolist() if not isinstance(a, int) or a not in allowed]
    else:
        wrong = actions.tolist() if space.shape not in (None, actions.shape[1:]) else []
    if wrong:
        raise InputError(f"The action {wrong[0]!r} is not one of the environment's: {space}.")
