"""The gap between the expert's features and a policy's, measured on sampled episodes."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from ulterior.core.archive.file import Saveable
from ulterior.core.errors import InputError
from ulterior.core.types import Bools, Floats
from ulterior.imitate.sampled.rewards import ExpertUnits, NetworkFeatures, StepFeatures
from ulterior.imitate.sampled.trajectories import Trajectories
from ulterior.learn.episodes import EndToEnd, Episodes

_CONSTANT = 1.5  # Lasting as long as the expert counts for a little more than any one feature.


@dataclass(frozen=True, eq=False)
class Matching(Saveable):
    """Compares each episode's total of φ, divided by the expert's mean length.

    An episode that has ended earns no features. So ending too soon or too late shows in the gap,
    and the reward must answer for it.

    Attributes:
        scale: Each feature's unit in the comparison.
        has_constant: Whether a last feature counts the steps.
        said: "ended" or "cut", if the user said why demonstrations stop before `step_limit`.
        can_end: Whether the simulator has been seen to end an episode before that.
    """

    expert: Trajectories
    features: StepFeatures
    expert_features: Floats
    scale: Floats
    has_constant: bool
    step_limit: int
    said: str | None = None
    can_end: bool = False

    @classmethod
    def of(cls, expert: Trajectories, features: StepFeatures, **rest: Any) -> Self:
        shown = features(expert.observations, expert.actions, expert.next_observations)
        return cls(expert, features, shown, np.ones(len(features.names)), **rest)

    def in_units_for(self, aimless: Episodes) -> Self:
        """Return this in the expert's deviations, with a tenth of an aimless policy's distance."""
        if isinstance(self.features, ExpertUnits | NetworkFeatures):
            return self
        shown = self.expert_features
        distances = (self.features_of(aimless) - shown.mean(axis=0)) ** 2
        scale = np.sqrt(shown.var(axis=0) + 0.01 * distances.mean(axis=0))
        return replace(self, scale=np.where(scale > 1e-9 * np.abs(shown).max(axis=0), scale, 1.0))

    def having_seen(self, episodes: Episodes) -> Self:
        return replace(self, can_end=True) if episodes.terminated.any() > self.can_end else self

    @property
    def guesses_ends(self) -> bool:
        """Whether some demonstrations are short, and nothing says why."""
        is_unsaid = self.said is None and self.expert.terminated is None
        return is_unsaid and bool((self.expert.lengths < self.step_limit).any())

    @cached_property
    def ended(self) -> Bools:
        """Which demonstrations reached an end, where the others were only cut."""
        lengths, last = self.expert.lengths, self.expert.last_observations
        if self.said is not None:
            return (lengths < self.step_limit) & (self.said == "ended")
        if self.expert.terminated is not None:
            return self.expert.terminated
        ended = (lengths < self.step_limit) & self.can_end
        if ended.sum() > 2 and not np.ptp(lengths) and len(set(map(str, last))) > 1:
            raise InputError(
                f"Every demonstration has {lengths[0]:,} steps, so they may have been cut there, "
                "and the simulator also ends episodes. Say which: --episodes cut or ended "
                "(episodes= in Python)."
            )
        return ended

    @cached_property
    def _watched(self) -> Floats:
        """For each time, the chance that the expert's record is not yet cut (Kaplan and Meier)."""
        lengths, size = np.minimum(self.expert.lengths, self.step_limit), self.step_limit + 1
        cut, done = (np.bincount(lengths[e], minlength=size) for e in (~self.ended, self.ended))
        going_on = np.maximum(len(lengths) - np.cumsum(cut + done) + cut, 1)
        return np.append(np.cumprod(1 - cut / going_on)[:-1], 0)

    def shares(self, episodes: EndToEnd) -> Floats:
        """Return what each step counts for. A policy is watched only as long as the expert was."""
        window = self._watched[np.minimum(episodes.times, self.step_limit)]
        counted = window > 0 if episodes is self.expert else window
        return np.asarray(counted / np.minimum(self.expert.lengths, self.step_limit).mean())

    def features_of(self, episodes: Episodes | Trajectories) -> Floats:
        return self.features(episodes.observations, episodes.actions, episodes.next_observations)

    @cached_property
    def _centre(self) -> Floats:
        # Uncentred, every feature would stand in for the constant while episodes end too soon.
        mean = np.average(self.expert_features, axis=0, weights=self.shares(self.expert))
        return np.asarray(mean * self.has_constant)

    def standardised(self, features: Floats) -> Floats:
        """Return φ in the units of the comparison, with the constant last."""
        constant = np.full((len(features), 1), _CONSTANT * self.has_constant)
        return np.hstack([(features - self._centre) / self.scale, constant])

    def in_own_units(self, weights: Floats) -> tuple[Floats, float]:
        """Return the weights of φ itself, and the constant, for weights of the standardised φ."""
        own = weights[:-1] / self.scale
        return own, float(_CONSTANT * weights[-1] - own @ self._centre)

    def totals(self, episodes: EndToEnd, features: Floats) -> Floats:
        """Return a row of standardised totals for each episode."""
        counted = self.standardised(features) * self.shares(episodes)[:, None]
        return np.add.reduceat(counted, episodes.offsets[:-1])

    def mean_totals(self, episodes: Episodes) -> Floats:
        return np.asarray(self.totals(episodes, self.features_of(episodes)).mean(axis=0))

    @cached_property
    def target(self) -> Floats:
        """The expert's mean totals."""
        return np.asarray(self.totals(self.expert, self.expert_features).mean(axis=0))

    @property
    def n_named(self) -> int:
        """How many features keep their meaning: all but a network's units."""
        features = self.features
        return len((features.inputs if isinstance(features, NetworkFeatures) else features).names)

    def size(self, gap: Floats) -> float:
        """Return a gap's root mean square, over the constant and the features that have names."""
        return float(np.sqrt(np.mean(np.append(gap[: self.n_named], gap[-1]) ** 2)))

    def with_network_ascended(self, episodes: Episodes, features: Floats, weights: Floats) -> Self:
        """Return this with any network's hidden layers moved to widen the gap in reward."""
        if not isinstance(self.features, NetworkFeatures):
            return self
        expert, rows = self.expert, np.vstack([self.expert_features, features])
        shares = np.append(
            self.shares(expert) / len(expert), -self.shares(episodes) / len(episodes)
        )
        moved = replace(self, features=self.features.ascended(rows, shares, weights[:-1]))
        return replace(moved, expert_features=moved.features_of(expert))
