"""The learned baseline V(s), fitted by least squares on λ-returns.

It is a table where observations are discrete, and otherwise linear in random Fourier features
(Rahimi and Recht, 2007). A fit is then one small linear system: it has no learning rate, ignores
the scale of the rewards, and uses a batch fully where gradient steps would need many.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from ulterior.core.archive.file import Saveable
from ulterior.core.types import Floats
from ulterior.learn.rollouts import Episodes
from ulterior.model.policies.encoding import Encoder

_N_FREQUENCIES = 128
_REFITS = 6
_RIDGE = 1.0
_BANDWIDTH = 2.0


@dataclass(frozen=True, eq=False, repr=False)
class Critic(Saveable):
    """An estimate of each state's discounted value.

    Attributes:
        frequencies: A column for each pair of Fourier features; None for a table.
        level: The part of the value that all states share.
    """

    encoder: Encoder
    frequencies: Floats | None
    weights: Floats
    level: float = 0.0

    @classmethod
    def untrained(cls, encoder: Encoder, rng: np.random.Generator) -> Self:
        if encoder.suits_table:
            return cls(encoder, None, np.zeros(encoder.n_states or 0))
        # A mix of low and high frequencies, since nothing says how smooth the values are.
        scales = rng.uniform(0, _BANDWIDTH, _N_FREQUENCIES) / np.sqrt(encoder.width)
        frequencies = rng.standard_normal((encoder.width, _N_FREQUENCIES)) * scales
        return cls(encoder, frequencies, np.zeros(2 * _N_FREQUENCIES))

    def values(self, observations: Any) -> Floats:
        """Return V for each observation."""
        return self._read(self._design(observations), self.weights) + self.level

    def advantages(self, episodes: Episodes, discount: float, trace: float) -> Floats:
        """Return generalised advantage estimates (Schulman and others, 2016), with λ = `trace`."""
        values, last = map(self.values, (episodes.observations, episodes.last_observations))
        return _gae(episodes, values, last, discount, trace)

    def refitted(self, episodes: Episodes, discount: float, trace: float) -> Self:
        """Return the critic moved toward the λ-returns of `episodes`, several times over."""
        design, last = map(self._design, (episodes.observations, episodes.last_observations))
        regress = self._regression(design)
        weights, level = self.weights, self.level
        for _ in range(_REFITS):
            values = [self._read(rows, weights) + level for rows in (design, last)]
            errors = _gae(episodes, values[0], values[1], discount, trace)
            shift = float(errors.mean())
            weights, level = weights + regress(errors - shift), level + shift
        return replace(self, weights=weights, level=level)

    def _design(self, observations: Any) -> Any:
        if self.frequencies is None:
            return self.encoder.states(observations)
        angles = (self.encoder.features(observations) @ self.frequencies).astype(np.float32)
        return np.concatenate([np.sin(angles), np.cos(angles)], axis=1, dtype=np.float64)

    def _read(self, design: Any, weights: Floats) -> Floats:
        return np.asarray(weights[design] if self.frequencies is None else design @ weights)

    def _regression(self, design: Any) -> Callable[[Floats], Floats]:
        """Return errors ↦ the change of weights that best removes them, small on thin data."""
        if self.frequencies is None:
            visits = np.bincount(design, minlength=len(self.weights)) + _RIDGE
            return lambda errors: np.bincount(design, errors, len(visits)) / visits
        inverse = np.linalg.inv(design.T @ design + _RIDGE * np.eye(len(self.weights)))
        return lambda errors: inverse @ (errors @ design)


def _gae(episodes: Episodes, values: Floats, last: Floats, discount: float, trace: float) -> Floats:
    """Return A_t = Σ_k (γλ)^k δ_{t+k}, for the TD errors δ_t = r_t + γ V(s_{t+1}) − V(s_t)."""
    following = np.roll(values, -1)
    # An episode cut by a time limit would have gone on, so its last state keeps its value.
    following[episodes.offsets[1:] - 1] = np.where(episodes.terminated, 0.0, last)
    return episodes.sum_ahead(episodes.rewards + discount * following - values, discount * trace)
