"""The likelihood as anyone would write it in JAX, with `jax.grad` and SciPy's L-BFGS."""

import jax
import jax.numpy as jnp
import numpy as np
from scipy import optimize


@jax.jit
@jax.value_and_grad
def _loss(weights, features, successors, chances, states, actions):
    rewards = features @ weights

    def step(values, shown):
        q = rewards[:, None] + (chances * values[successors]).sum(axis=-1)
        values = jax.nn.logsumexp(q, axis=-1)
        return values, (values[shown[0]] - q[shown]).mean()

    return jax.lax.scan(step, jnp.zeros(len(rewards)), (states, actions), reverse=True)[1].sum()


def plain_fit(work):
    """Return the weights, without errors, and the number of passes."""
    moves = (each.reshape(-1, 4, 4) for each in (work.transitions.indices, work.transitions.data))
    data = jax.device_put((work.features, *moves, work.states[:, :-1].T, work.actions.T))
    best = optimize.minimize(
        lambda weights: jax.device_get(_loss(weights, *data)),
        np.zeros(work.features.shape[1]),
        jac=True,
        method="L-BFGS-B",
        options={"gtol": 1e-5, "ftol": 1e-13, "maxcor": 20},
    )
    return best.x, best.nfev
