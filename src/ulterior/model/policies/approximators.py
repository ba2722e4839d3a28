"""Functions of a flat vector of parameters: a table, a linear map and a neural network."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ulterior.core.archive.file import Saveable
from ulterior.core.errors import UlteriorError
from ulterior.core.types import Floats, Ints

# JAX compiles again for every new shape, so rows go through in blocks of one size.
_BLOCK_ROWS = 1024


class Jacobian(NamedTuple):
    """Products with J, the derivative of some outputs (rows, width) by the parameters.

    Attributes:
        push: The pushforward (JVP) v ↦ J v: how the outputs move when the parameters move by v.
        pull: The pullback (VJP) u ↦ Jᵀ u: the gradient of the sum of the outputs weighted by u.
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

    def at(self, parameters: Floats, row_by_row: bool = False) -> Callable[[Ints], Floats]:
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

    def at(self, parameters: Floats, row_by_row: bool = False) -> Callable[[Floats], Floats]:
        """Return the function from inputs to outputs; see `MLP.at`."""
        return _in_numpy(self.sizes, parameters, row_by_row)

    def jacobian(self, parameters: Floats, features: Floats) -> Jacobian:
        return Jacobian(
            lambda change: self.at(change)(features),
            lambda weights: np.append(features.T @ weights, weights.sum(axis=0)),
        )


@dataclass(frozen=True)
class MLP(Saveable):
    """A multilayer perceptron of tanh layers; `sizes` runs from the inputs to the outputs.

    JAX takes its derivatives. Its values come from NumPy, which answers a few observations far
    sooner than a compiled call can, and lets a saved policy act where JAX is not installed.
    """

    sizes: tuple[int, ...]

    def initial(self, rng: np.random.Generator) -> Floats:
        """Return random hidden layers under a last layer of zeros, so every output is zero."""
        require_jax()
        parameters = np.zeros(sum((n + 1) * m for n, m in itertools.pairwise(self.sizes)))
        for weights, biases in layers_of(self.sizes, parameters)[:-1]:
            weights[:] = rng.normal(0, 1 / math.sqrt(len(weights)), weights.shape)
            # With no biases the network is an odd function, and has no gradient toward an even one.
            biases[:] = rng.normal(0, 0.5, biases.shape)
        return parameters

    def at(self, parameters: Floats, row_by_row: bool = False) -> Callable[[Floats], Floats]:
        """Return the function from inputs to outputs.

        Args:
            row_by_row: Multiply each row alone. A matrix product is quicker for many rows, but
                rounds each according to how many there are.
        """
        return _in_numpy(self.sizes, parameters.astype(np.float32), row_by_row)

    def jacobian(self, parameters: Floats, features: Floats) -> Jacobian:
        jvp, vjp = _jax_products(self.sizes)
        point, blocks = parameters.astype(np.float32), _blocks(features)

        def push(change: Floats) -> Floats:
            moved = [jvp(point, block, change.astype(np.float32)) for block in blocks]
            return np.concatenate(moved, dtype=np.float64)[: len(features)]

        def pull(weights: Floats) -> Floats:
            gradients = [vjp(point, *pair) for pair in zip(blocks, _blocks(weights), strict=True)]
            return np.asarray(np.sum([np.asarray(part) for part in gradients], 0, np.float64))

        return Jacobian(push, pull)


Approximator: TypeAlias = Lookup | Linear | MLP


def layers_of(sizes: tuple[int, ...], parameters: Any) -> list[tuple[Any, Any]]:
    """Return each layer's weights and biases, as views of a NumPy or JAX vector."""
    layers, first = [], 0
    for n_in, n_out in itertools.pairwise(sizes):
        layer = parameters[first : (first := first + (n_in + 1) * n_out)].reshape(-1, n_out)
        layers.append((layer[:-1], layer[-1]))
    return layers


def forward(layers: list[tuple[Any, Any]], values: Any, activation: Callable[[Any], Any]) -> Any:
    """Return the last layer's outputs, in NumPy or JAX according to `activation`."""
    for weights, biases in layers[:-1]:
        values = activation(values @ weights + biases)
    weights, biases = layers[-1]
    return values @ weights + biases


def _in_numpy(sizes: tuple[int, ...], parameters: Any, row_by_row: bool) -> Callable[[Any], Any]:
    layers, kind = layers_of(sizes, parameters), parameters.dtype
    if not row_by_row:
        return lambda features: forward(layers, features.astype(kind, copy=False), np.tanh)
    layers = [(weights, biases[None, None]) for weights, biases in layers]
    return lambda features: forward(layers, features.astype(kind)[:, None], np.tanh)[:, 0]


@cache
def _jax_products(sizes: tuple[int, ...]) -> tuple[Any, Any]:
    """Return an MLP's compiled JVP and VJP, as functions of (parameters, features, vector)."""
    jax = require_jax()

    def outputs(features: Any, parameters: Any) -> Any:
        return forward(layers_of(sizes, parameters), features, jax.numpy.tanh)

    def jvp(parameters: Any, features: Any, change: Any) -> Any:
        return jax.jvp(partial(outputs, features), (parameters,), (change,))[1]

    def vjp(parameters: Any, features: Any, weights: Any) -> Any:
        return jax.vjp(partial(outputs, features), parameters)[1](weights)[0]

    return compiled(jvp), compiled(vjp)


def _blocks(rows: Floats) -> Any:
    padded = np.zeros((-(-len(rows) // _BLOCK_ROWS) * _BLOCK_ROWS, rows.shape[1]), np.float32)
    padded[: len(rows)] = rows
    return padded.reshape(-1, _BLOCK_ROWS, rows.shape[1])


def rescaled(function: Linear | MLP, parameters: Floats, shift: Floats, scale: Floats) -> Floats:
    """Return parameters with the same outputs once the first inputs are (x − shift) / scale."""
    changed = parameters.copy()
    layers = layers_of(function.sizes, changed)
    # Under a last layer of zeros any first layer will do, and its random start suits the new units.
    if layers[-1][0].any():
        weights, biases = layers[0]
        biases += shift @ weights[: len(shift)]
        weights[: len(shift)] *= scale[:, None]
    return changed


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile it for the CPU. JAX would take any GPU unasked, and round more coarsely there."""
    jax = require_jax()
    jitted, place = (
        jax.jit(function),
        "cpu" if "cpu" in (jax.config.jax_platforms or "cpu") else None,
    )

    def run(*arguments: Any) -> Any:
        with jax.default_device(place):
            return jitted(*arguments)

    return run


def has_jax() -> bool:
    return find_spec("jax") is not None


def require_jax() -> Any:
    if not has_jax():
        raise UlteriorError('Neural networks are trained with JAX: pip install "ulterior[neural]"')
    return import_module("jax")
