"""Strategic exploration by optimism: UCBVI (Azar, Osband and Munos, 2017), and a test of it."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec

from ulterior.core.checks import check_count, check_positive
from ulterior.core.errors import InputError
from ulterior.core.exports import Columns, Exportable
from ulterior.core.native.jit import kernel, lean
from ulterior.core.progress import report
from ulterior.core.resources import require_memory
from ulterior.core.text import counted
from ulterior.core.types import Floats, Ints, Seed
from ulterior.learn.simulator import Recipe, time_limit
from ulterior.model.pairs import Pairs
from ulterior.model.policies.encoding import counting_from
from ulterior.model.policies.tabular import DeterministicPolicy
from ulterior.plan.hard.backups import maximising

_ENDED = -1
_GROWTH_BEFORE_REPLANNING = 1.1


@dataclass(frozen=True, eq=False, repr=False)
class Exploration(Exportable):
    """What `ucbvi` learned.

    Attributes:
        policy: The best policy in the counted model, with no bonus. It depends on time.
        values: That policy's value in the counted model at time 0, shape (S,).
        returns: The total reward of each episode played.
        visits: How often each action was tried in each state, shape (S, A).
    """

    policy: DeterministicPolicy
    values: Floats
    returns: Floats
    visits: Ints

    def table(self) -> Columns:
        return {"episode": np.arange(1, len(self.returns) + 1), "return": self.returns}

    def title(self) -> str:
        return "Exploration by UCBVI"

    def finding(self) -> str:
        last = self.returns[-max(len(self.returns) // 10, 1) :]
        played = counted(len(self.returns), "episode")
        return f"The last {len(last):,} of {played} earned {last.mean():.4g} on average."

    def __repr__(self) -> str:
        tried = f"{np.count_nonzero(self.visits):,} of {self.visits.size:,} pairs tried"
        return f"Exploration({counted(len(self.returns), 'episode')}, {tried})"


def ucbvi(
    env: gym.Env[Any, Any] | str | Callable[[], gym.Env[Any, Any]],
    episodes: int = 20_000,
    *,
    horizon: int | None = None,
    max_reward: float = 1.0,
    bonus: float = 1.0,
    seed: Seed = None,
) -> Exploration:
    """Learn to maximise an episode's total reward, in an environment that can only be reset.

    Each episode follows the best plan in the model counted so far, in which a pair that was tried
    n times earns, beside its mean reward,

        bonus × (√(variance of the outcome × log(episodes) / n) + (best possible − Q) / (n + 1)).

    An untried pair is worth the most that is possible. So the agent walks to whatever it knows
    least about, however far off. The constants are smaller than the regret proof needs.

    Args:
        env: A Gymnasium environment with `Discrete` observations and actions, or its id.
        horizon: The most steps in an episode. By default the environment's time limit.
        max_reward: The most that one step is thought to earn. Raised if more is seen.
        bonus: Scales the bonus: more explores for longer.

    Example:
        >>> from ulterior.learn import CombinationLock
        >>> float(ucbvi(CombinationLock(5, seed=0), 500, seed=0).values[0])
        1.0
    """
    env = Recipe(env) if isinstance(env, str) else env
    env = env() if callable(env) else env
    episodes, horizon = check_count("episodes", episodes), _horizon_of(env, horizon)
    bonus = check_positive("bonus", bonus, or_zero=True)
    rng = np.random.default_rng(seed)
    record = _Record(env, check_positive("max_reward", max_reward, or_zero=True))
    require_memory(
        4.0 * horizon * record.n_states, f"A plan for {horizon:,} steps", "Shorten the horizon."
    )
    plan = np.empty((horizon, record.n_states), np.int32)
    returns = np.empty(episodes)
    for episode in range(episodes):
        if record.has_news:
            record.plan(plan, bonus, math.log(episodes + 1), rng)
        returns[episode] = record.play(env, plan, None if episode else int(rng.integers(2**31)))
        report("Exploring", "", episode / episodes)
    values = record.plan(plan, None, 0.0, rng)
    visits = np.reshape(record.visits, (record.n_states, record.n_actions))
    return Exploration(DeterministicPolicy(record.pairs(), plan), values, returns, visits)


def _horizon_of(env: gym.Env[Any, Any], horizon: int | None) -> int:
    limit = time_limit(env)
    if horizon is None and limit is None:
        raise InputError("This environment states no time limit, so give horizon=.")
    horizon = check_count("horizon", limit if horizon is None else horizon)
    if limit is not None and horizon > limit:
        raise _too_long(horizon, limit)
    return horizon


def _too_long(horizon: int, limit: int) -> InputError:
    return InputError(
        f"horizon is {horizon}, but the environment stops after {limit} steps. "
        f"Give horizon={limit}, or raise its time limit."
    )


def _discrete(space: gym.Space[Any], what: str) -> tuple[int, int]:
    """Return the first value and the size of a space."""
    if not isinstance(space, gym.spaces.Discrete):
        raise InputError(f"UCBVI counts visits, so it needs Discrete {what}, not {space}.")
    return int(space.start), int(space.n)


class _Record:
    """Everything seen so far, in Python's own containers, which are quickest one step at a time."""

    def __init__(self, env: gym.Env[Any, Any], max_reward: float) -> None:
        self.first_state, self.n_states = _discrete(env.observation_space, "observations")
        self.first_action, self.n_actions = _discrete(env.action_space, "actions")
        n_pairs = self.n_states * self.n_actions
        require_memory(100.0 * n_pairs, f"Counting {n_pairs:,} pairs", "Use fewer states.")
        self.visits = [0] * n_pairs
        self.has_news = True
        self._replan_at = [1.0] * n_pairs
        self._reward_range = 0.0, max_reward
        self._slots: dict[tuple[int, int], int] = {}  # For each (pair, next state) seen.
        self._moves = np.empty((0, 2), np.int64)
        self._counts: list[int] = []
        self._earned: list[float] = []

    def play(self, env: gym.Env[Any, Any], plan: Ints, seed: int | None) -> float:
        """Follow `plan` for one episode, count what happens, and return the total reward."""
        state = self._index(env.reset(seed=seed)[0])
        total = 0.0
        for step in range(len(plan)):
            pair = plan.item(step, state)
            action = self.first_action + pair % self.n_actions
            observation, reward, terminated, truncated, _ = env.step(action)
            state = _ENDED if terminated else self._index(observation)
            self._count(pair, state, float(reward))
            total += float(reward)
            if terminated:
                break
            if truncated and step + 1 < len(plan):  # A limit that it did not state.
                raise _too_long(len(plan), step + 1)
        return total

    def _index(self, observation: Any) -> int:
        if not 0 <= (state := int(observation) - self.first_state) < self.n_states:
            raise InputError(f"The environment gave {observation!r}, outside its own space.")
        return state

    def _count(self, pair: int, reached: int, reward: float) -> None:
        lowest, highest = self._reward_range
        if not lowest <= reward <= highest:
            if not math.isfinite(reward):
                raise InputError(f"The reward of {self.pairs().describe(pair)} was {reward}.")
            self._reward_range = min(lowest, reward), max(highest, reward)
        slot = self._slots.setdefault((pair, reached), len(self._slots))
        if slot == len(self._counts):
            self._counts.append(0)
            self._earned.append(0.0)
            self.has_news = True
        self._counts[slot] += 1
        self._earned[slot] += reward
        self.visits[pair] += 1
        if self.visits[pair] >= self._replan_at[pair]:
            self._replan_at[pair] = _GROWTH_BEFORE_REPLANNING * self.visits[pair]
            self.has_news = True

    def plan(
        self, plan: Ints, bonus: float | None, log_term: float, rng: np.random.Generator
    ) -> Floats:
        """Fill `plan` and return its values. With no bonus, an untried pair is worth the least."""
        if len(self._moves) < len(self._slots):
            self._moves = np.array(list(self._slots))
        self.has_news = False
        return _plan_backward(
            self._moves,
            np.array(self._counts, np.float64),
            np.array(self._earned, np.float64),
            self._reward_range,
            -1.0 if bonus is None else bonus,
            log_term,
            rng.permutation(self.n_actions),
            plan,
        )

    def pairs(self) -> Pairs:
        return Pairs(
            np.arange(self.n_states + 1) * self.n_actions,
            np.tile(np.arange(self.n_actions, dtype=np.int32), self.n_states),
            counting_from(self.first_state, self.n_states),
            counting_from(self.first_action, self.n_actions),
        )


@lean
def _q(rank: Any, given: Any) -> float:
    """Return a pair's mean outcome plus its Bernstein bonus."""
    first, (action_order, visits, sums, squares, least, most, bonus, log_term) = given
    pair = first + action_order[rank]
    n = visits[pair]
    if n == 0:
        return np.inf if bonus >= 0 else least - 1
    share = 1 / n
    q: float = sums[pair] * share
    if bonus > 0:
        variance = max(squares[pair] * share - q * q, 0.0)
        q += bonus * (np.sqrt(variance * log_term * share) + (most - q) / (n + 1))
    return q


_best_q = maximising(_q)


@kernel
def _plan_backward(
    moves: Ints,
    counts: Floats,
    earned: Floats,
    reward_range: tuple[float, float],
    bonus: float,
    log_term: float,
    action_order: Ints,
    plan: Ints,
) -> Floats:
    """Backward induction on the counted moves: optimistic, or cautious if `bonus` is negative."""
    horizon, n_states = plan.shape
    n_actions = len(action_order)
    lowest, highest = reward_range
    visits = np.zeros(n_states * n_actions)
    for slot in range(len(moves)):
        visits[moves[slot, 0]] += counts[slot]
    rewards = earned / counts
    sums, squares = np.empty_like(visits), np.empty_like(visits)
    values = np.zeros(n_states + 1)  # The last is that of having ended.
    for step in range(horizon - 1, -1, -1):
        sums[:] = squares[:] = 0.0
        for slot in range(len(moves)):
            outcome = rewards[slot] + values[moves[slot, 1]]
            sums[moves[slot, 0]] += counts[slot] * outcome
            squares[moves[slot, 0]] += counts[slot] * outcome**2
        least, most = (horizon - step) * lowest, (horizon - step) * highest
        terms = action_order, visits, sums, squares, least, most, bonus, log_term
        for state in range(n_states):
            first = state * n_actions
            # Comparing before the cap sends ties at the cap to the pair that is known least.
            best, rank = _best_q(0, n_actions, (first, terms))
            plan[step, state] = first + action_order[rank]
            values[state] = min(max(best, least), most)
    return values[:-1]


class CombinationLock(gym.Env[Any, Any]):
    """A lock that opens only for one sequence of `length` actions.

    The state is the number of right actions in a row, and a wrong one sends it back to 0. Opening
    the lock earns 1 and ends the episode; nothing else earns anything. An episode is cut off after
    `length` steps, so a random policy opens it once in `n_actions ** length` episodes.

    Attributes:
        combination: The right action in each state, drawn from `seed`.
        P, initial_state_distrib: The model, in the form that `from_gymnasium` reads.

    Example:
        >>> lock = CombinationLock(length=3, n_actions=2, seed=0)
        >>> _ = lock.reset()
        >>> [lock.step(action)[1] for action in lock.combination]
        [0.0, 0.0, 1.0]
    """

    def __init__(self, length: int = 20, n_actions: int = 4, *, seed: Seed = None) -> None:
        self.length = length = check_count("length", length)
        n_actions = check_count("n_actions", n_actions)
        rng = np.random.default_rng(seed)
        self.combination = tuple(rng.integers(n_actions, size=length).tolist())
        self.observation_space = gym.spaces.Discrete(length + 1)
        self.action_space = gym.spaces.Discrete(n_actions)
        self.spec = EnvSpec("CombinationLock-v0", max_episode_steps=length)
        self.P = {
            state: {action: [(1.0, *self._outcome(state, action))] for action in range(n_actions)}
            for state in range(length + 1)
        }
        self.initial_state_distrib = np.eye(1, length + 1)[0]
        self._state = self._steps = 0

    def _outcome(self, state: int, action: int) -> tuple[int, float, bool]:
        if state == self.length:
            return state, 0.0, True
        reached = state + 1 if action == self.combination[state] else 0
        return reached, float(reached == self.length), reached == self.length

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[int, dict[str, Any]]:
        super().reset(seed=seed)
        self._state = self._steps = 0
        return 0, {}

    def step(self, action: int) -> tuple[int, float, bool, bool, dict[str, Any]]:
        if (outcomes := self.P[self._state].get(int(action))) is None:
            raise InputError(f"The action is {action!r}; give 0 to {len(self.P[0]) - 1}.")
        _, self._state, reward, opened = outcomes[0]
        self._steps += 1
        return self._state, reward, opened, self._steps >= self.length and not opened, {}
