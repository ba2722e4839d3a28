"""The lecture's iteration for MaxEnt IRL (Ziebart and others, 2008), on sampled episodes.

    w ← w + η (E_expert[φ] − E_π[φ])
    π ← one natural gradient step on E_π[Σ γ^t (w·φ − ln π(a|s))], in place of the best response

The reward is the average of the w.
"""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from ulterior.core.archive.file import Saveable
from ulterior.core.types import Floats
from ulterior.imitate.sampled.matching import ENDING, LENGTH, Matching
from ulterior.learn.episodes import Episodes
from ulterior.learn.policy_gradient.training import Training
from ulterior.learn.simulator import Simulator
from ulterior.model.policies.parametric import ParametricPolicy

_STEP_SHARE = 0.5  # The first step of w, as a share of its reach.
_LEAST_REACH, _MOST_REACH = 2.0, 50.0
_OPTIMISM = 3.0  # How many steps of w the policy is shown ahead.
_AVERAGED_UPDATES = 5

_FEWEST_UPDATES, _PATIENT_UPDATES = 45, 600
_PROGRESS = 0.9  # A gap is shrinking if it is below this share of the one before.
_TOLERANCE = 0.25  # It is small if it is below this share of the first.


def no_reward(observations: Any, actions: Any, next_observations: Any) -> Floats:
    """Stands in for the environment's reward, so that nothing here can see it."""
    return np.zeros(len(observations))


@dataclass(frozen=True, eq=False)
class Iteration(Saveable):
    """The weights and the policy, part of the way through.

    Attributes:
        training: The inner solver, whose returns are by the reward of the moment.
        averaged: Its policy's parameters, averaged over the last few steps.
        closest: That average, when the gap was the smallest so far.
        iterates: The standardised weights at the start and after each batch.
        gaps, by_chance: For each batch, the feature gap's size, and that which chance would give.
        gradient_squares: The sum of the squares of w's gradients so far.
    """

    matching: Matching
    training: Training
    averaged: ParametricPolicy
    closest: ParametricPolicy
    iterates: Floats
    gaps: Floats
    by_chance: Floats
    gradient_squares: float = 0.0

    @classmethod
    def begun(cls, matching: Matching, training: Training) -> Self:
        zero, policy = np.zeros((1, len(matching.target))), training.policy
        return cls(matching, training, policy, policy, zero, np.zeros(0), np.zeros(0))

    def updated(self, simulator: Simulator) -> Self:
        """Return the state after one batch of episodes, one step of w, and one of π."""
        episodes, rng = self.training.next_batch(simulator, no_reward)
        matching = self.matching.having_seen(episodes)
        features = matching.features(*episodes.transitions)
        rows = matching.standardised(episodes, features)
        totals = matching.totals(episodes, rows)

        # A gap that the expert's own luck could explain is not chased (Dudík and others, 2007).
        gap, spread = matching.target - totals.mean(axis=0), totals.std(axis=0, ddof=1)
        luck = _luck(matching, spread)
        gradient = gap - np.clip(gap, -luck, luck)
        gradient_squares = self.gradient_squares + float(gradient @ gradient)
        change = self._step_size(gradient_squares) * gradient
        weights = self.iterates[-1] + change

        # The policy lags w, so it is shown where w is heading. Otherwise the two go in circles.
        rewards = rows @ (weights + _OPTIMISM * change)
        if matching.can_end and matching.shuns_ending:
            rewards -= min(rewards.mean(), 0)  # Or it would first learn to end the cost by falling.
        training = self.training.learned_from(replace(episodes, rewards=rewards), rng)

        errors = np.hypot(luck, spread / np.sqrt(len(totals)))
        gaps = np.append(self.gaps, matching.size(gap))
        return replace(
            self,
            matching=matching.with_network_ascended(episodes, features, weights, rng),
            training=training,
            averaged=_averaged_with(self.averaged, training.learner, episodes),
            closest=self.averaged if _is_closest(gaps) else self.closest,
            iterates=np.vstack([self.iterates, weights]),
            gaps=gaps,
            by_chance=np.append(self.by_chance, matching.size_by_chance(gap, errors)),
            gradient_squares=gradient_squares,
        )

    def _step_size(self, gradient_squares: float) -> float:
        """Return η in proportion to how far w has gone (Ivgi and others, 2023).

        That reach is bounded. Else, for an expert who never errs, w would follow only late gaps.
        """
        reach = np.clip(np.linalg.norm(self.iterates, axis=1).max(), _LEAST_REACH, _MOST_REACH)
        return float(_STEP_SHARE * reach / np.sqrt(gradient_squares or 1))

    @property
    def average(self) -> Floats:
        """The mean direction of the w, at the length that they have come to.

        The early ones are short, but it is they that lead a new policy toward the expert.
        """
        lengths = np.linalg.norm(iterates := self.iterates[1:], axis=1)
        directions = iterates / np.where(lengths, lengths, 1)[:, None]
        return np.asarray(directions.mean(axis=0) * lengths[len(lengths) // 2 :].mean())

    @property
    def is_close(self) -> bool:
        """Whether the last quarter of the gaps are small, or little more than chance would give."""
        lately, chance = (each[3 * len(each) // 4 :].mean() for each in (self.gaps, self.by_chance))
        return bool(lately <= np.hypot(1.5 * chance, _TOLERANCE * min(self.gaps[0], 1)))

    @property
    def settled(self) -> bool:
        """Whether the gap has stopped shrinking. A gap that is still wide is given much longer."""
        if len(self.gaps) < _FEWEST_UPDATES:
            return False
        *_, before, lately = (quarter.mean() for quarter in np.array_split(self.gaps, 4))
        has_stalled = bool(lately >= _PROGRESS * before)
        return has_stalled and (self.is_close or len(self.gaps) >= _PATIENT_UPDATES)


def _luck(matching: Matching, spread: Floats) -> Floats:
    """Return the standard error of the expert's mean totals, by the `spread` of the policy's."""
    luck = spread / np.sqrt(len(matching.expert))
    luck[ENDING] = 0  # Neither a goal nor lasting to the end is put down to luck.
    if not matching.ended.any():
        luck[LENGTH] = 0
    return np.asarray(luck)


def _averaged_with(
    averaged: ParametricPolicy, learner: ParametricPolicy, episodes: Episodes
) -> ParametricPolicy:
    """Return the running average of the policies, in which the noise of single steps cancels."""
    old = averaged.having_seen(episodes.observations).parameters  # Now in the learner's units.
    return learner.with_parameters(old + (learner.parameters - old) / _AVERAGED_UPDATES)


def _is_closest(gaps: Floats) -> bool:
    sums = np.convolve(gaps, np.ones(min(_AVERAGED_UPDATES, len(gaps))), "valid")
    return bool(sums[-1] <= sums.min())
