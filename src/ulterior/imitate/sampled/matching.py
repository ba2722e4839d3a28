"""The gap between the expert's features and a policy's, measured on sampled episodes."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from ulterior.core.archive.file import Saveable
from ulterior.core.errors import InputError
from ulterior.core.text import counted
from ulterior.core.types import Bools, Floats
from ulterior.imitate.sampled.rewards import Endings, NetworkFeatures, StepFeatures, default_units
from ulterior.imitate.sampled.trajectories import Trajectories
from ulterior.learn.episodes import EndToEnd, Episodes

_SHORT_LIMIT = 10
_CONSTANT = 1.5  # Lasting as long as the expert counts for a little more than any one feature.
_NUMBERS_IN_A_BLOCK = 1 << 20
_NETWORK_ROWS = 4096  # The most of the expert's steps that one step of a network reads.
ENDING, LENGTH = -2, -1  # The two columns that follow φ's, in a gap and in the weights.


@dataclass(frozen=True, eq=False)
class Matching(Saveable):
    """Compares each episode's total of φ, divided by the expert's mean length.

    An episode that has ended earns no features. So ending too soon or too late shows in the gap,
    and the reward must answer for it.

    Attributes:
        expert_means: Each feature's mean over the expert's steps within `step_limit`.
        scale: Each feature's unit in the comparison.
        has_constant: Whether a last feature counts the steps.
        said: "ended" or "cut", if the user said why demonstrations stop before `step_limit`.
        can_end: Whether the simulator has been seen to end an episode before that.
        endings: With the default features, the last observations of those that may have ended.
    """

    expert: Trajectories
    features: StepFeatures
    expert_means: Floats
    scale: Floats
    has_constant: bool
    step_limit: int
    said: str | None = None
    can_end: bool = False
    endings: Endings | None = None

    @classmethod
    def of(
        cls, expert: Trajectories, aimless: Episodes, features: StepFeatures, **rest: Any
    ) -> Self:
        """The user's features go into the expert's deviations, with a tenth of `aimless`'s."""
        means = _mean(features, expert, 1.0 * (expert.times < rest["step_limit"]))
        plain = cls(expert, features, means, np.ones(len(features.names)), **rest)
        if aimless.terminated.any() and plain.guesses_ends and plain._looks_cut:
            raise InputError(
                f"Every demonstration has {counted(expert.lengths[0], 'step')}, so they may have "
                "been cut there, and the simulator also ends episodes. Say which: --episodes cut "
                "or ended (episodes= in Python)."
            )
        matching = plain.having_seen(aimless)
        if (units := default_units(features)) is None:
            shown = features(*expert.transitions)
            distances = (features(*aimless.transitions) - shown.mean(axis=0)) ** 2
            scale = np.sqrt(shown.var(axis=0) + 0.01 * distances.mean(axis=0))
            varies = scale > 1e-9 * np.abs(shown).max(axis=0)
            return replace(matching, scale=np.where(varies, scale, 1.0))
        if not (may_end := replace(matching, can_end=True).ended).any():
            return matching
        last = np.unique(units.encoded(expert.last_observations[may_end]), axis=0)
        return replace(matching, endings=Endings(units, last))

    def having_seen(self, episodes: Episodes) -> Self:
        is_news = not self.can_end and episodes.terminated.any()
        return replace(self, can_end=True) if is_news else self

    @property
    def _is_short(self) -> Bools:
        # A log with a row for each decision lacks the last observation, and so one step.
        return self.expert.lengths + (self.step_limit > _SHORT_LIMIT) < self.step_limit

    @property
    def _looks_cut(self) -> bool:
        """Whether several demonstrations stop at the same time, but not in the same place."""
        lengths, last = self.expert.lengths, self.expert.last_observations
        return len(lengths) > 2 and not np.ptp(lengths) and len(set(map(str, last))) > 1

    @property
    def guesses_ends(self) -> bool:
        """Whether some demonstrations are short, and nothing says why."""
        return self.said is None and self.expert.terminated is None and bool(self._is_short.any())

    @cached_property
    def ended(self) -> Bools:
        """Which demonstrations reached an end within the time limit, where the others were cut."""
        if self.said is not None:
            return self._is_short & (self.said == "ended")
        if self.expert.terminated is not None:
            return self.expert.terminated & (self.expert.lengths <= self.step_limit)
        return self._is_short & (self.can_end and not self._looks_cut)

    @property
    def shuns_ending(self) -> bool:
        """Whether the expert never ends, and the reward has a constant by which to say so."""
        return self.has_constant and not self.ended.any()

    @property
    def mean_length(self) -> float:
        return float(np.minimum(self.expert.lengths, self.step_limit).mean())

    @cached_property
    def _watched(self) -> Floats:
        """For each time, the chance that the expert's record is not yet cut (Kaplan and Meier)."""
        lengths, size = np.minimum(self.expert.lengths, self.step_limit), self.step_limit + 1
        cut, done = (np.bincount(lengths[e], minlength=size) for e in (~self.ended, self.ended))
        going_on = np.maximum(len(lengths) - np.cumsum(cut + done) + cut, 1)
        return np.append(np.cumprod(1 - cut / going_on)[:-1], 0)

    def _shares(self, episodes: Episodes) -> Floats:
        """Return what each step counts for. A policy is watched only as long as the expert was."""
        return self._watched[np.minimum(episodes.times, self.step_limit)] / self.mean_length

    @property
    def _centre(self) -> Floats:
        # Uncentred, every feature would stand in for the constant while episodes end too soon.
        return self.expert_means * self.has_constant

    def _with_columns(self, features: Floats) -> Floats:
        rows = np.empty((*features.shape[:-1], features.shape[-1] + 2))
        np.subtract(features, self._centre, out=rows[..., :ENDING])
        rows[..., :ENDING] /= self.scale
        rows[..., ENDING:] = 0, _CONSTANT * self.has_constant
        return rows

    def _ending_column(self, episodes: Episodes) -> Floats:
        column = np.zeros(len(episodes.observations))
        if self.endings and (ended := episodes.terminated).any():
            unlikeness = self.endings.unlikeness(episodes.last_observations[ended])
            # An ending counts for as much as all the steps before it.
            column[episodes.last_rows[ended]] = unlikeness * self.mean_length
        return column

    def standardised(self, episodes: Episodes, features: Floats) -> Floats:
        """Return a policy's φ in the units of the comparison, and then `ENDING` and `LENGTH`."""
        rows = self._with_columns(features)
        rows[:, ENDING] = self._ending_column(episodes)
        return rows

    def in_own_units(self, weights: Floats) -> tuple[Floats, float, float]:
        """Return the weights of φ itself, the constant, and the weight of an unlike ending."""
        own = weights[:ENDING] / self.scale
        constant = _CONSTANT * weights[LENGTH] - own @ self._centre
        return own, float(constant), float(weights[ENDING] * self.mean_length)

    def totals(self, episodes: Episodes, standardised: Floats) -> Floats:
        """Return a row of totals for each episode."""
        watched = standardised * self._shares(episodes)[:, None]
        return np.add.reduceat(watched, episodes.offsets[:-1])

    def mean_totals(self, episodes: Episodes) -> Floats:
        shares = self._shares(episodes) / len(episodes)
        totals = self._with_columns(_mean(self.features, episodes, shares)) * shares.sum()
        totals[ENDING] = shares @ self._ending_column(episodes)
        return np.asarray(totals)

    @cached_property
    def target(self) -> Floats:
        """The expert's mean totals."""
        return self._with_columns(self.expert_means)

    @property
    def n_named(self) -> int:
        """How many features keep their meaning: all but a network's units."""
        return len((default_units(self.features) or self.features).names)

    def size(self, gap: Floats) -> float:
        """Return how unlike the expert a policy is: in its average step, and in how long it lasts.

        Totals alone would flatter a policy that ends at once, and so has no features to differ in.
        """
        lasts = 1 - gap[LENGTH] / _CONSTANT
        return float(np.hypot(self._typical(gap) / lasts, np.log(lasts)))

    def size_by_chance(self, gap: Floats, errors: Floats) -> float:
        """Return the size that such standard errors would give, to a policy with this gap."""
        lasts = 1 - gap[LENGTH] / _CONSTANT
        return float(np.hypot(self._typical(errors), errors[LENGTH] / _CONSTANT) / lasts)

    def _typical(self, gap: Floats) -> float:
        return float(np.linalg.norm([*gap[: self.n_named], gap[ENDING]]) / np.sqrt(self.n_named))

    def with_network_ascended(
        self, episodes: Episodes, features: Floats, weights: Floats, rng: np.random.Generator
    ) -> Self:
        """Return this with any network's hidden layers moved to widen the gap in reward."""
        if not isinstance(network := self.features, NetworkFeatures):
            return self
        if len(rows := np.flatnonzero(self.expert.times < self.step_limit)) > _NETWORK_ROWS:
            rows = rng.choice(rows, _NETWORK_ROWS)
        shown = None, None, self.expert.next_observations[rows]
        shares = np.append(np.ones(len(rows)) / len(rows), -self._shares(episodes) / len(episodes))
        moved = network.ascended(np.vstack([network(*shown), features]), shares, weights[:ENDING])
        means = self.expert_means[: self.n_named], moved(*shown).mean(axis=0)[self.n_named :]
        return replace(self, features=moved, expert_means=np.concatenate(means))


def _mean(features: StepFeatures, steps: EndToEnd, weights: Floats) -> Floats:
    """Return the weighted mean of φ, without holding it for every step at once."""
    total, size = np.zeros(len(features.names)), _NUMBERS_IN_A_BLOCK // len(features.names) + 1
    for first in range(0, len(weights), size):
        rows = slice(first, first + size)
        block = (None if each is None else each[rows] for each in steps.transitions)
        total += weights[rows] @ features(*block)
    return np.asarray(total / weights.sum())
