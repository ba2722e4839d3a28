"""Distributions over actions, given by a row of a function's outputs for each observation.

A *draw* is an action in the distribution's own terms: an index, or a standardised vector before it
is clipped to its bounds. Derivatives are with respect to the outputs.
"""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, ClassVar, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ulterior.core.archive.file import Saveable
from ulterior.core.arrays import as_floats
from ulterior.core.errors import InputError
from ulterior.core.text import listing
from ulterior.core.types import Floats, Ints
from ulterior.model.labels import Labels, label_key
from ulterior.model.policies.encoding import counting_from, positions_among

MOST_COMBINATIONS = 4096
_LEAST_DEVIATION = 0.01


class Noise(Protocol):
    """As much of a NumPy generator as a draw needs."""

    def gumbel(self, *, size: tuple[int, ...]) -> Floats: ...

    def standard_normal(self, size: tuple[int, ...]) -> Floats: ...


@dataclass(frozen=True, eq=False)
class Categorical(Saveable):
    """A softmax over finitely many actions.

    Attributes:
        vectors: Where an action is an array, the one that each label stands for.
    """

    labels: Labels
    vectors: Ints | None = None
    n_shared: ClassVar[int] = 0  # See `Gaussian.n_shared`.

    @property
    def n_outputs(self) -> int:
        return len(self.labels)

    @property
    def actions(self) -> NDArray[Any]:
        """The action for each draw."""
        return self.labels.values if self.vectors is None else self.vectors

    def to_actions(self, draws: Ints) -> NDArray[Any]:
        return self.actions[draws]

    def to_draws(self, actions: NDArray[Any]) -> Ints:
        if self.vectors is not None:
            known = {tuple(row.flat): at for at, row in enumerate(self.vectors)}
            distinct, inverse = np.unique(actions, axis=0, return_inverse=True)
            draws = np.array([known.get(tuple(np.ravel(row)), -1) for row in distinct])[inverse]
        elif actions.size == len(actions):
            draws = positions_among(self.labels, actions.ravel())
        else:
            draws = np.full(len(actions), -1)
        if draws[row := draws.argmin()] < 0:
            choices = listing(self.actions.tolist(), 8)
            raise InputError(f"Action {row} is {label_key(actions[row])}; choose from {choices}.")
        return draws

    def draw(self, outputs: Floats, rng: Noise | None) -> Ints:
        """Return a draw for each row, or without `rng` the mode."""
        noisy = outputs if rng is None else outputs + rng.gumbel(size=outputs.shape)
        return np.asarray(noisy.argmax(1))

    def drawing(self, shared: Floats) -> Callable[[Floats, Noise | None], Ints]:
        """See `Gaussian.drawing`."""
        return self.draw

    def log_probabilities(self, outputs: Floats) -> Floats:
        # NumPy reduces a short last axis slowly, so the actions go first.
        logits = np.array(outputs.T, np.float64, order="C")
        logits -= logits.max(axis=0)
        logits -= np.log(np.exp(logits).sum(axis=0))
        return logits.T

    def log_likelihood(self, outputs: Floats, draws: Ints) -> tuple[Floats, Floats]:
        """Return each draw's log-probability, and its derivative."""
        logs, taken = self.log_probabilities(outputs), (np.arange(len(draws)), draws)
        score = -np.exp(logs)
        score[taken] += 1
        return logs[taken], score

    def fisher(self, outputs: Floats) -> Callable[[Floats], Floats]:
        """Return the function that multiplies each row by that row's Fisher matrix."""
        chances = np.exp(self.log_probabilities(outputs))
        return lambda change: chances * (change - np.einsum("na,na->n", chances, change)[:, None])

    def divergence(self, old: Floats, new: Floats) -> Floats:
        """Return KL(old ‖ new) for each row."""
        logs = self.log_probabilities(old)
        return np.asarray((np.exp(logs) * (logs - self.log_probabilities(new))).sum(axis=1))


@dataclass(frozen=True, eq=False)
class Gaussian(Saveable):
    """Independent normals, clipped to [`low`, `high`], whose spread is the same in every state.

    The outputs are the means and then the logs of the deviations, in units of `scale` about
    `centre`. A deviation stays above a hundredth of that unit, so every likelihood is finite.
    """

    low: NDArray[Any]
    high: NDArray[Any]
    centre: Floats
    scale: Floats

    @property
    def n_outputs(self) -> int:
        return self.low.size

    @property
    def n_shared(self) -> int:
        """How many further outputs are parameters themselves, the same in every state."""
        return self.low.size

    def to_actions(self, draws: Floats) -> NDArray[Any]:
        centre, scale, low, high = self._rows
        actions, kind = centre + scale * draws, self.low.dtype
        actions = np.minimum(
            np.maximum(actions if kind.kind == "f" else actions.round(), low), high
        )
        return actions.astype(kind).reshape(len(draws), *self.low.shape)

    @cached_property
    def _rows(self) -> list[Floats]:
        """NumPy is twice as quick on a single draw if it need neither broadcast nor convert."""
        fields = self.centre, self.scale, self.low, self.high
        return [np.asarray(field, np.float64).reshape(1, -1) for field in fields]

    def to_draws(self, actions: NDArray[Any]) -> Floats:
        numbers = as_floats("actions", actions)
        if numbers.size != len(numbers) * self.low.size:
            raise InputError(
                f"An action must have shape {self.low.shape}, not {numbers.shape[1:]}."
            )
        return (_finite(numbers.reshape(len(numbers), -1)) - self.centre) / self.scale

    def _moments(self, outputs: Floats) -> tuple[Floats, Floats]:
        n = self.low.size
        return outputs[:, :n], _LEAST_DEVIATION + np.exp(np.minimum(outputs[:, n:], 20))

    def draw(self, outputs: Floats, rng: Noise | None) -> Floats:
        """Return a draw for each row, or without `rng` the mode."""
        mean, deviation = self._moments(outputs)
        return _normal(deviation, mean, rng)

    def drawing(self, shared: Floats) -> Callable[[Floats, Noise | None], Floats]:
        """Return `draw` as a function of the outputs that are not `shared`."""
        return partial(_normal, self._moments(np.tile(shared, (1, 2)))[1])

    def log_likelihood(self, outputs: Floats, draws: Floats) -> tuple[Floats, Floats]:
        """Return each draw's log-density, in the actions' own units, and its derivative."""
        mean, deviation = self._moments(outputs)
        z = (draws - mean) / deviation
        logs = -0.5 * z**2 - np.log(deviation * self.scale * math.sqrt(2 * math.pi))
        by_spread = (z**2 - 1) * (1 - _LEAST_DEVIATION / deviation)
        return logs.sum(axis=1), np.hstack([z / deviation, by_spread])

    def fisher(self, outputs: Floats) -> Callable[[Floats], Floats]:
        """Return the function that multiplies each row by that row's Fisher matrix."""
        _, deviation = self._moments(outputs)
        diagonal = np.hstack([deviation**-2, 2 * (1 - _LEAST_DEVIATION / deviation) ** 2])
        return lambda change: diagonal * change

    def divergence(self, old: Floats, new: Floats) -> Floats:
        """Return KL(old ‖ new) for each row."""
        (mean, deviation), (new_mean, new_deviation) = self._moments(old), self._moments(new)
        spread = (deviation**2 + (mean - new_mean) ** 2) / new_deviation**2
        return np.asarray((np.log(new_deviation / deviation) + (spread - 1) / 2).sum(axis=1))


def _normal(deviation: Floats, mean: Floats, rng: Noise | None) -> Floats:
    mean = mean.astype(np.float64, copy=False)
    return mean if rng is None else mean + deviation * rng.standard_normal(mean.shape)


Distribution: TypeAlias = Categorical | Gaussian


def distribution_for_space(space: Any) -> Distribution:
    """Return the distribution over a Gymnasium action space."""
    from gymnasium import spaces

    match space:
        case spaces.Discrete():
            return Categorical(counting_from(space.start, space.n))
        case spaces.MultiDiscrete():
            return _combinations(space, space.start, space.nvec)
        case spaces.MultiBinary():
            return _combinations(space, np.zeros(space.shape, int), np.full(space.shape, 2))
        case spaces.Box():
            bounded = space.bounded_below & space.bounded_above & (space.low < space.high)
            bounded &= space.high < np.finfo(np.float32).max  # The usual stand-in for no bound.
            near = np.clip(0.0, space.low, space.high).astype(np.float64)
            low = np.where(bounded, space.low, near - 1).ravel()
            high = np.where(bounded, space.high, near + 1).ravel()
            return Gaussian(space.low, space.high, (low + high) / 2, (high - low) / 2)
    raise InputError(
        f"Actions of the kind {space} are not supported. Wrap the environment so that they are "
        "Discrete, MultiDiscrete, MultiBinary or a Box."
    )


def distribution_for_data(actions: NDArray[Any], continuous: bool | None = None) -> Distribution:
    """Return a distribution that covers `actions`, and stays within the range that they span.

    Unless `continuous` says otherwise, text and single whole numbers are labels, rows of integers
    are combinations, and anything else is continuous.
    """
    if continuous is None:
        continuous = actions.dtype.kind == "f" and bool(
            actions.ndim > 1 or (_finite(actions) % 1).any()
        )
    if continuous:
        numbers = _finite(as_floats("actions", actions))
        flat, kind = numbers.reshape(len(numbers), -1), np.result_type(actions.dtype, np.float32)
        low, high = (np.asarray(bound, kind) for bound in (numbers.min(0), numbers.max(0)))
        return Gaussian(
            low, high, flat.mean(axis=0), np.where((low < high).ravel(), flat.std(axis=0), 1)
        )
    if actions.size > len(actions):
        vectors = np.unique(actions, axis=0)
        return Categorical(Labels(len(vectors)), vectors)
    distinct = np.unique(actions + 0 if actions.dtype == bool else actions)
    if distinct.dtype.kind == "f" and not (_finite(distinct) % 1).any():
        distinct = distinct.astype(np.int64)
    return Categorical(Labels(len(distinct), distinct))


def _combinations(space: Any, starts: Ints, sizes: Ints) -> Categorical:
    if (count := math.prod(sizes.ravel().tolist())) > MOST_COMBINATIONS:
        raise InputError(
            f"{space} has {count:,} different actions, and the limit is {MOST_COMBINATIONS:,}."
        )
    offsets = np.reshape(list(itertools.product(*map(range, sizes.flat))), (count, *sizes.shape))
    return Categorical(Labels(count), (starts + offsets).astype(space.dtype))


def _finite(actions: Floats) -> Floats:
    if not (finite := np.isfinite(actions).reshape(len(actions), -1).all(axis=1)).all():
        row = finite.argmin()
        raise InputError(f"Action {row} is {actions[row]}; every number must be finite.")
    return actions
