"""The linear system (I − γ P_π) x = b on a GPU, by restarted BiCGSTAB.

An iteration costs a GPU little, so it goes on far longer than `plan.chains` would. But no number
of them suits a chain that hardly mixes, such as a long cycle at a discount near 1. Its factors are
sparse, and so the CPU finds those.
"""

import math
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.sparse.linalg import bicgstab

from ulterior.core.arrays import EPSILON
from ulterior.plan.chains import BACKWARD_ERROR, ChainSystem
from ulterior.plan.equations import Array
from ulterior.plan.soft.device import programs
from ulterior.plan.soft.device.layout import Layout, Model, fetch, put

MOST_STALLS = 6
"""Rounds of one solve that may fail to cut the residual tenfold, before the CPU takes it over."""

_MOST_FAILURES = 3  # After these, the iteration is not tried again.


class DeviceChain:
    """Solves the system of any policy in one MDP. A singular system gives NaN."""

    def __init__(self, layout: Layout) -> None:
        self._layout, self._failures, self._factored = layout, 0, None

    def solve(
        self, policy: Array, rhs: Array, *, transposed: bool = False, slack: float = 0.0
    ) -> Array:
        """Solve for a vector or for each column. The residual may be `slack` times `rhs`."""
        if not self._layout.mdp.discount:
            return rhs
        if self._failures < _MOST_FAILURES:
            if (found := self._iterated(policy, rhs, transposed, slack)) is not None:
                return found
            self._failures += 1
        if self._factored is not policy:
            self._system.move(self._layout.mdp)
            self._system.set_policy(fetch(policy))
            self._factored = policy
        return put(self._system.solve(fetch(rhs), transposed=transposed, slack=slack))

    @cached_property
    def _system(self) -> ChainSystem:
        return ChainSystem(self._layout.mdp)

    def _iterated(self, policy: Array, rhs: Array, transposed: bool, slack: float) -> Array | None:
        models = self._layout.backward, self._layout.forward if transposed else None
        solution, least, stalls = jnp.zeros(rhs.shape), math.inf, 0
        while stalls < MOST_STALLS:
            solution, excess = _round(*models, policy, rhs, solution, np.float64(slack))
            if (excess := float(fetch(excess))) <= 1:
                return solution
            if not math.isfinite(excess):
                break
            least, stalls = min(least, excess), stalls + (excess > least / 10)
        return None


@jax.jit
def _round(
    back: Model, forth: Model | None, policy: Array, rhs: Array, solution: Array, slack: Array
) -> tuple[Array, Array]:
    """Return a better solution, and its residual as a multiple of the one that is allowed.

    The columns are solved as one system, so that they share each reading of P.
    """
    menus, norm = back.menus, partial(jnp.linalg.norm, axis=0)
    own = back.matrix_at(0).entries_at(menus.for_pairs(jnp.arange(menus.n_states, dtype=jnp.int32)))
    # Jacobi's preconditioner: a state that mostly stays put would otherwise slow all the others.
    diagonal = jnp.maximum(1 - back.discount * menus.sum_by_state(policy * own), EPSILON)
    policy, diagonal = (each.reshape(-1, *[1] * (rhs.ndim - 1)) for each in (policy, diagonal))

    def times(x: Array) -> Array:
        if forth is not None:
            return x - programs.arriving(forth, 0, policy * menus.for_pairs(x))
        return x - back.discount * menus.sum_by_state(policy * (back.matrix_at(0) @ x))

    def judged(x: Array) -> Any:
        allowed = jnp.maximum(slack * norm(rhs), BACKWARD_ERROR * (norm(rhs) + norm(x)))
        return (residual := rhs - times(x)), norm(residual) / jnp.maximum(allowed, 1e-300)

    residual, excess = judged(solution)
    sizes = norm(residual)
    # A guess like noise: a sparse first residual would make BiCGSTAB break down.
    guess = jnp.sin(jnp.arange(1.0, rhs.size + 1) ** 2 % 1009.7).reshape(rhs.shape)
    step, _ = bicgstab(
        times,
        residual / jnp.maximum(sizes, 1e-300),
        1e-3 / math.sqrt(rhs.size) * guess,
        tol=0,
        atol=jnp.clip(0.5 / excess.max(), 1e-10, 1e-2),
        maxiter=200 + 2 * math.isqrt(menus.n_states),
        M=lambda x: x / diagonal,
    )
    solution += sizes * step
    return solution, judged(solution)[1].max()
