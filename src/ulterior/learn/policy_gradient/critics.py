"""Critics: a policy's value function V(s), learned from its episodes, and the advantages by it."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from ulterior.core.archive.file import Saveable
from ulterior.core.types import Floats
from ulterior.learn.adam import Adam
from ulterior.learn.episodes import Episodes
from ulterior.model.policies.approximators import MLP, compiled, forward, layers_of, require_jax
from ulterior.model.policies.encoding import Encoder

_N_FREQUENCIES = 128
_REFITS = 6
_RIDGE = 1.0
_BANDWIDTH = 2.0

# The network's.
_HIDDEN = (64, 64)
_EPOCHS, _TARGET_RENEWALS = 8, 4
_MINIBATCHES = (16, 128)  # JAX compiles again for every new shape, so each call takes this one.
_LEARNING_RATE = 0.002


class ValueFunction(Saveable, ABC):
    """An estimate of each state's discounted value, which reads observations with `encoder`."""

    encoder: Encoder

    @abstractmethod
    def values(self, observations: Any) -> Floats:
        """Return V for each observation."""

    @abstractmethod
    def refitted(self, episodes: Episodes, discount: float, trace: float) -> Self:
        """Return the critic moved toward the λ-returns of `episodes`, several times over."""

    def reading_by(self, encoder: Encoder) -> Self:
        """Return this critic with the policy's latest units. The next refit makes up for them."""
        return self.from_saved_fields(self.saved_fields() | {"encoder": encoder})

    def advantages(self, episodes: Episodes, discount: float, trace: float) -> Floats:
        """Return generalised advantage estimates (Schulman and others, 2016), with λ = `trace`."""
        values, last = map(self.values, (episodes.observations, episodes.last_observations))
        return _gae(episodes, values, last, discount, trace)


def _gae(episodes: Episodes, values: Floats, last: Floats, discount: float, trace: float) -> Floats:
    """Return A_t = Σ_k (γλ)^k δ_{t+k}, for the TD errors δ_t = r_t + γ V(s_{t+1}) − V(s_t)."""
    following = np.roll(values, -1)
    # An episode cut by a time limit would have gone on, so its last state keeps its value.
    following[episodes.offsets[1:] - 1] = np.where(episodes.terminated, 0.0, last)
    return episodes.sum_ahead(episodes.rewards + discount * following - values, discount * trace)


@dataclass(frozen=True, eq=False, repr=False)
class Critic(ValueFunction):
    """The learned baseline V(s): each state's discounted value, by least squares on λ-returns.

    It is a table where observations are discrete, and otherwise linear in random Fourier features
    (Rahimi and Recht, 2007). A fit is then one small linear system: it has no learning rate,
    ignores the scale of the rewards, and uses a batch fully where gradient steps would need many.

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
        return self._read(self._design(observations), self.weights) + self.level

    def refitted(self, episodes: Episodes, discount: float, trace: float) -> Self:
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


@dataclass(frozen=True, eq=False, repr=False)
class NeuralCritic(ValueFunction):
    """V(s) = `level` + `spread` × a ReLU network of s, by Adam on the λ-returns.

    The level and spread follow the returns, and the last layer is changed with them so that no
    value moves (PopArt; van Hasselt and others, 2016). So the rewards' units do not matter.
    """

    encoder: Encoder
    parameters: NDArray[Any]
    adam: Adam
    level: float = 0.0
    spread: float = 0.0

    @classmethod
    def untrained(cls, encoder: Encoder, rng: np.random.Generator) -> Self:
        parameters = np.float32(1.4) * MLP(_sizes(encoder)).initial(rng).astype(np.float32)
        return cls(encoder, parameters, Adam(0 * parameters, 0 * parameters))

    def values(self, observations: Any) -> Floats:
        return self._read(self._inputs(observations))

    def refitted(self, episodes: Episodes, discount: float, trace: float) -> Self:
        inputs, last = map(self._inputs, (episodes.observations, episodes.last_observations))
        rng, critic = np.random.default_rng(self.adam.count), self
        n_calls = max(round(_EPOCHS * len(inputs) / _TARGET_RENEWALS / math.prod(_MINIBATCHES)), 1)
        for _ in range(_TARGET_RENEWALS):
            values = critic._read(inputs)
            returns = values + _gae(episodes, values, critic._read(last), discount, trace)
            critic = critic._in_units_of(returns)
            if critic.spread:
                rows = rng.integers(len(inputs), size=(n_calls, *_MINIBATCHES))
                critic = critic._descended(inputs[rows], returns[rows])
        return critic

    def _descended(self, inputs: NDArray[Any], returns: Floats) -> Self:
        descend, adam = _compiled_descent(_sizes(self.encoder)), self.adam
        targets = ((returns - self.level) / self.spread).astype(np.float32)
        state = self.parameters, adam.mean, adam.square, np.int32(adam.count)
        for minibatches in zip(inputs, targets, strict=True):
            state = descend(state, *minibatches)
        parameters, mean, square, count = map(np.array, state)
        return replace(self, parameters=parameters, adam=Adam(mean, square, int(count)))

    def _inputs(self, observations: Any) -> Any:
        # Squashed, so that a state far from all others does not get a value to match.
        return np.arcsinh(self.encoder.features(observations).astype(np.float32))

    def _read(self, inputs: Any) -> Floats:
        layers = layers_of(_sizes(self.encoder), self.parameters)
        outputs = forward(layers, inputs, lambda x: np.maximum(x, 0, out=x))
        return np.asarray(self.level + self.spread * outputs[:, 0].astype(np.float64))

    def _in_units_of(self, returns: Floats) -> Self:
        level, spread = float(returns.mean()), float(returns.std())
        if not self.spread:
            return replace(self, level=level, spread=spread)
        # It moves gradually, and never so low that single precision would lose the level.
        spread = 0.7 * self.spread + 0.3 * max(spread, 1e-3 * abs(level - self.level))
        parameters = self.parameters.copy()
        weights, bias = layers_of(_sizes(self.encoder), parameters)[-1]
        weights *= self.spread / spread
        bias[:] = (self.level + self.spread * float(bias[0]) - level) / spread
        return replace(self, parameters=parameters, level=level, spread=spread)


def _sizes(encoder: Encoder) -> tuple[int, ...]:
    return encoder.width, *_HIDDEN, 1


@cache
def _compiled_descent(sizes: tuple[int, ...]) -> Any:
    """Return the function that takes a step of Adam on the squared error of each minibatch."""
    jax = require_jax()

    def gain(parameters: Any, inputs: Any, targets: Any) -> Any:
        outputs = forward(layers_of(sizes, parameters), inputs, jax.nn.relu)
        return -((outputs[:, 0] - targets) ** 2).mean()

    def step(state: Any, minibatch: Any) -> Any:
        parameters, *moments = state
        change, adam = Adam(*moments).following(jax.grad(gain)(parameters, *minibatch))
        moved = parameters + (_LEARNING_RATE * change).astype(parameters.dtype)
        return (moved, adam.mean, adam.square, adam.count), None

    return compiled(lambda state, *minibatches: jax.lax.scan(step, state, minibatches)[0])
