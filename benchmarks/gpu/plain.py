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


def plain_fit(work, errors=True):
    """Return the weights, the number of passes, and errors from differences of the gradient."""
    moves = (each.reshape(-1, 4, 4) for each in (work.transitions.indices, work.transitions.data))
    data = jax.device_put((work.features, *moves, work.states[:, :-1].T, work.actions.T))

    def loss(weights):
        return jax.device_get(_loss(weights, *data))

    axes, options = np.eye(work.features.shape[1]), {"gtol": 1e-5, "ftol": 1e-13, "maxcor": 20}
    best = optimize.minimize(loss, 0 * axes[0], jac=True, method="L-BFGS-B", options=options)
    if not errors:
        return best.x, best.nfev, None
    hessian = [(loss(best.x + 1e-6 * axis)[1] - best.jac) / 1e-6 for axis in axes]
    return best.x, best.nfev, np.sqrt(np.linalg.inv(hessian).diagonal() / len(work.states))
