"""A network's derivatives, by JAX. Imported only when one is trained."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ulterior.core.types import Floats
from ulterior.model.policies.approximators import Jacobian, split_layers, through_layers

# JAX compiles again for every new shape, so rows go through in blocks of one size.
BLOCK_ROWS = 1024


def _outputs(sizes: tuple[int, ...], features: Any, parameters: Any) -> Any:
    return through_layers(split_layers(sizes, parameters), features, jnp.tanh)


@partial(jax.jit, static_argnums=0)
def _push(sizes: tuple[int, ...], parameters: Any, features: Any, change: Any) -> Any:
    return jax.jvp(partial(_outputs, sizes, features), (parameters,), (change,))[1]


@partial(jax.jit, static_argnums=0)
def _pull(sizes: tuple[int, ...], parameters: Any, features: Any, weights: Any) -> Any:
    return jax.vjp(partial(_outputs, sizes, features), parameters)[1](weights)[0]


def _blocks(rows: Floats) -> Any:
    padded = np.zeros((-(-len(rows) // BLOCK_ROWS) * BLOCK_ROWS, rows.shape[1]), np.float32)
    padded[: len(rows)] = rows
    return padded.reshape(-1, BLOCK_ROWS, rows.shape[1])


def network_jacobian(sizes: tuple[int, ...], parameters: Floats, features: Floats) -> Jacobian:
    """Return the Jacobian of a network's outputs at these features."""
    point, blocks = parameters.astype(np.float32), _blocks(features)

    def push(change: Floats) -> Floats:
        moved = [_push(sizes, point, block, change.astype(np.float32)) for block in blocks]
        return np.concatenate(moved, dtype=np.float64)[: len(features)]

    def pull(weights: Floats) -> Floats:
        gradients = [
            _pull(sizes, point, *pair) for pair in zip(blocks, _blocks(weights), strict=True)
        ]
        return np.asarray(np.sum([np.asarray(part) for part in gradients], 0, np.float64))

    return Jacobian(push, pull)
