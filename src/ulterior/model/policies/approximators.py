"""Functions of a flat vector of parameters: a table, a linear map and a neural network."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ulterior.core.archive.file import Saveable
from ulterior.core.errors import UlteriorError
from ulterior.core.types import Floats, Ints


class Jacobian(NamedTuple):
    """Products with J, the derivative of some outputs (rows, width) by the parameters.

    Attributes:
        push: v ↦ J v, how the outputs move when the parameters move by v.
        pull: u ↦ Jᵀ u, the gradient of the sum of the outputs weighted by u.
    """

    push: Callable[[Floats], Floats]
    pull: Callable[[Floats], Floats]


@dataclass(frozen=True)
class Lookup(Saveable):
    """A row of outputs for each state index."""

    n_states: int
    n_outputs: int

    def initial(self, rng: np.random.Generator) -> Floats:
        """Return parameters at which every output is zero."""
        return np.zeros(self.n_states * self.n_outputs)

    def at(self, parameters: Floats) -> Callable[[Ints], Floats]:
        """Return the function from inputs to outputs."""
        return parameters.reshape(self.n_states, self.n_outputs).__getitem__

    def jacobian(self, parameters: Floats, states: Ints) -> Jacobian:
        cells = (states[:, None] * self.n_outputs + np.arange(self.n_outputs)).ravel()
        return Jacobian(
            lambda change: self.at(change)(states),
            lambda weights: np.bincount(cells, weights.ravel(), len(parameters)).astype(float),
        )


@dataclass(frozen=True)
class Linear(Saveable):
    """Features times a matrix, plus a bias."""

    n_inputs: int
    n_outputs: int

    @property
    def sizes(self) -> tuple[int, ...]:
        return self.n_inputs, self.n_outputs

    def initial(self, rng: np.random.Generator) -> Floats:
        """Return parameters at which every output is zero."""
        return np.zeros((self.n_inputs + 1) * self.n_outputs)

    def at(self, parameters: Floats) -> Callable[[Floats], Floats]:
        """Return the function from inputs to outputs."""
        layers = split_layers(self.sizes, parameters)
        return lambda features: through_layers(layers, features, np.tanh)

    def jacobian(self, parameters: Floats, features: Floats) -> Jacobian:
        return Jacobian(
            lambda change: self.at(change)(features),
            lambda weights: np.append(features.T @ weights, weights.sum(axis=0)),
        )


@dataclass(frozen=True)
class Network(Saveable):
    """Fully connected tanh layers; `sizes` runs from the inputs to the outputs.

    JAX takes its derivatives. Its values come from NumPy, which answers a few observations far
    sooner than a compiled call can, and lets a saved policy act where JAX is not installed.
    """

    sizes: tuple[int, ...]

    def initial(self, rng: np.random.Generator) -> Floats:
        """Return random hidden layers under a last layer of zeros, so every output is zero."""
        require_jax()
        parameters = np.zeros(sum((n + 1) * m for n, m in itertools.pairwise(self.sizes)))
        for weights, biases in split_layers(self.sizes, parameters)[:-1]:
            weights[:] = rng.normal(0, 1 / math.sqrt(len(weights)), weights.shape)
            # With no biases the network is an odd function, and has no gradient toward an even one.
            biases[:] = rng.normal(0, 0.5, biases.shape)
        return parameters

    def at(self, parameters: Floats) -> Callable[[Floats], Floats]:
        """Return the function from inputs to outputs."""
        layers = split_layers(self.sizes, parameters.astype(np.float32))
        return lambda features: through_layers(layers, features.astype(np.float32), np.tanh)

    def jacobian(self, parameters: Floats, features: Floats) -> Jacobian:
        require_jax()
        from ulterior.model.policies.autodiff import network_jacobian

        return network_jacobian(self.sizes, parameters, features)


Approximator: TypeAlias = Lookup | Linear | Network


def split_layers(sizes: tuple[int, ...], parameters: Any) -> list[tuple[Any, Any]]:
    """Return each layer's weights and biases, as views of a NumPy or JAX vector."""
    layers, first = [], 0
    for n_in, n_out in itertools.pairwise(sizes):
        layer = parameters[first : (first := first + (n_in + 1) * n_out)].reshape(-1, n_out)
        layers.append((layer[:-1], layer[-1]))
    return layers


def through_layers(layers: list[tuple[Any, Any]], values: Any, tanh: Callable[[Any], Any]) -> Any:
    """Return the last layer's outputs, in NumPy or JAX according to `tanh`."""
    for weights, biases in layers[:-1]:
        values = tanh(values @ weights + biases)
    weights, biases = layers[-1]
    return values @ weights + biases


def rescaled(
    function: Linear | Network, parameters: Floats, shift: Floats, scale: Floats
) -> Floats:
    """Return parameters with the same outputs once the first inputs are (x − shift) / scale."""
    changed = parameters.copy()
    layers = split_layers(function.sizes, changed)
    # Under a last layer of zeros any first layer will do, and its random start suits the new units.
    if layers[-1][0].any():
        weights, biases = layers[0]
        biases += shift @ weights[: len(shift)]
        weights[: len(shift)] *= scale[:, None]
    return changed


def has_jax() -> bool:
    return find_spec("jax") is not None


def require_jax() -> None:
    if not has_jax():
        raise UlteriorError('Neural networks are trained with JAX: pip install "ulterior[neural]"')
