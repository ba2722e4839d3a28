"""Bandits that learn one mean reward for each arm. Their formulas are the kernels in `rules`."""

import math
from typing import Any, ClassVar

import numpy as np

from ulterior.bandits.log import Arms
from ulterior.bandits.online import rules
from ulterior.bandits.online.live import Bandit
from ulterior.core.checks import Range, check_count, check_share
from ulterior.core.errors import InputError
from ulterior.core.native.jit import compiled_for
from ulterior.core.types import Floats, Seed


class MultiArmed(Bandit):
    """A bandit whose whole rule is compiled, so that the simulator can run it without Python."""

    _rule: ClassVar[int]

    def _pull(self, context: bytes, exact: bool) -> tuple[int, float]:
        pull, state = rules.PULL_BY_RULE[self._rule], (self._table, self._settings, self._stream)
        if not self._compiled:
            record = compiled_for(rules.record_reward, *state, 0, 0.0)
            self._compiled = compiled_for(pull, *state), record
        return pull(*state)

    # Where each reward follows its own choice, with no context or log, the bookkeeping for late
    # rewards would be half of a round's time. These two pass it by. Even `with` would add a tenth.

    def choose(self, context: Any = None) -> Any:
        self._lock.acquire()
        try:
            waiting, compiled = self._waiting, self._compiled
            if context is not None or self._n_features or self._journal is not None:
                return Bandit.choose(self, context)
            if waiting.lone or waiting.n_filed or not compiled:
                return Bandit.choose(self)
            arm, propensity = compiled[0](self._table, self._settings, self._stream)
            waiting.lone = self._n_decisions, arm, propensity, b""
            self._n_decisions += 1
            return self._labels[arm]
        finally:
            self._lock.release()

    def update(self, arm: Any, reward: float, context: Any = None) -> None:
        self._lock.acquire()
        try:
            ticket, compiled = self._waiting.lone, self._compiled
            if not (ticket and compiled and arm is self._labels[ticket[1]] and context is None):
                return Bandit.update(self, arm, reward, context)
            low, high = self.reward_range
            if type(reward) is not float or not low <= reward <= high:
                reward = self._checked(reward)
            scaled = (reward - low) / (high - low)
            compiled[1](self._table, self._settings, self._stream, ticket[1], scaled)
            self._waiting.lone = None
        finally:
            self._lock.release()

    def kernel_state(self) -> tuple[Floats, Floats]:
        """Return copies of the kernels' table, without the retired arms, and their settings."""
        with self._lock:
            settings = self._settings.copy()
            settings[rules.RULE] = self._rule
            return self._table.compress(self._table[rules.ACTIVE] > 0, axis=1), settings


class ExploreThenCommit(MultiArmed):
    """Tries each arm N times, then plays the one with the best mean over those N rewards.

    Unless `n_explore` gives it, N = (T √ln(K/δ) / 2K)^(2/3) for K arms and the horizon T, which
    makes the worst regret grow as T^(2/3). An arm added later gets its N tries too. `Bandit`
    describes the other arguments.
    """

    _rule = rules.EXPLORE_THEN_COMMIT

    def __init__(
        self,
        arms: Arms,
        horizon: int | None = None,
        *,
        n_explore: int | None = None,
        delta: float = 0.05,
        reward_range: Range = (0.0, 1.0),
        log: bool = False,
        seed: Seed = None,
    ) -> None:
        super().__init__(arms, reward_range=reward_range, log=log, seed=seed)
        if n_explore is None:
            if horizon is None:
                raise InputError("Explore-then-commit needs horizon= or n_explore=.")
            n_arms = len(self._labels)
            share = check_count("horizon", horizon) / n_arms
            level = math.log(n_arms / check_share("delta", delta))
            n_explore = max(1, min(round((share * math.sqrt(level) / 2) ** (2 / 3)), int(share)))
        self.n_explore = check_count("n_explore", n_explore)
        self._settings[rules.N_EXPLORE] = self.n_explore


class UCB(MultiArmed):
    """Plays the arm with the highest mean + √(ln(KT/δ) / pulls), on rewards scaled to [0, 1].

    K is the number of arms in play and T the horizon. With no horizon, or once past it, T is the
    number of the present round. The worst regret grows as √T. `Bandit` describes the other
    arguments.

    Example:
        >>> bandit = UCB(["red", "green"], horizon=1000, seed=0)
        >>> bandit.update(bandit.choose(), 1.0)
    """

    _rule = rules.UCB

    def __init__(
        self,
        arms: Arms,
        horizon: int | None = None,
        *,
        delta: float = 0.05,
        reward_range: Range = (0.0, 1.0),
        log: bool = False,
        seed: Seed = None,
    ) -> None:
        super().__init__(arms, reward_range=reward_range, log=log, seed=seed)
        self._settings[rules.DELTA] = check_share("delta", delta)
        self._settings[rules.HORIZON] = 0 if horizon is None else check_count("horizon", horizon)


class KLUCB(MultiArmed):
    """Plays the arm with the highest q for which pulls × KL(mean, q) ≤ ln t, after t pulls in all.

    From Garivier and Cappé (2011). It explores far less than `UCB` where rewards are rare.
    `Bandit` describes the arguments.
    """

    _rule = rules.KL_UCB


class ThompsonSampling(MultiArmed):
    """Plays each arm with the posterior probability that it is the best (Thompson, 1933).

    Posteriors are Beta, from a uniform prior; a reward r on the scale [0, 1] counts as r of a
    success and 1 − r of a failure. An arm added later is tried at once. Propensities come from
    quadrature, and only when they are asked for. `Bandit` describes the arguments.
    """

    _rule = rules.THOMPSON

    def _pull(self, context: bytes, exact: bool) -> tuple[int, float]:
        arm, propensity = super()._pull(context, exact)
        if exact and self._table[rules.SCORE, arm] < np.inf:
            propensity = rules.win_chance(self._table, arm)
        return arm, propensity
