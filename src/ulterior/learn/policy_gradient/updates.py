"""Ways to step along a policy gradient: Adam, and the natural gradient within a KL radius."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol, Self

import numpy as np
from scipy.sparse.linalg import LinearOperator, cg

from ulterior.core.archive.file import Saveable
from ulterior.core.types import Floats
from ulterior.learn.policy_gradient.gradients import Experience
from ulterior.model.policies.parametric import ParametricPolicy

_CONJUGATE_STEPS = 10
_DAMPING = 0.01
_BACKTRACKS = 30


@dataclass(frozen=True, eq=False)
class Adam(Saveable):
    """Running means of the gradient and of its square (Kingma and Ba, 2015)."""

    mean: Floats | float = 0.0
    square: Floats | float = 0.0
    count: int = 0

    def step(self, experience: Experience, rate: float) -> tuple[ParametricPolicy, Self]:
        """Return the policy after one step, and the new running means."""
        policy, visits = experience.policy, experience.visits
        # Dividing by the size of the credits keeps the step the same as returns grow.
        size = math.sqrt(np.average(experience.credits**2, weights=visits)) * visits.sum()
        if size == 0:
            return policy, self
        gradient, count = experience.gradient() / size, self.count + 1
        mean, square = 0.9 * self.mean + 0.1 * gradient, 0.999 * self.square + 0.001 * gradient**2
        change = mean / (1 - 0.9**count) / (np.sqrt(square / (1 - 0.999**count)) + 1e-8)
        moved = policy.with_parameters(policy.parameters + rate * change)
        return moved, type(self)(mean, square, count)


class Evidence(Protocol):
    """What is known about the return near a policy: from episodes, or exactly from a model."""

    @property
    def policy(self) -> ParametricPolicy: ...

    def gradient(self) -> Floats: ...

    def effect_of(self, other: ParametricPolicy) -> tuple[float, float]: ...


def step_within(
    radius: float, evidence: Evidence, fisher: Callable[[Floats], Floats], natural: bool = True
) -> ParametricPolicy:
    """Return the policy moved along F⁻¹∇J, or plain ∇J, until its mean KL divergence is `radius`.

    The step is that of Kakade (2001), shortened as by Schulman and others (2015) until it is
    within the radius and gains on the evidence. If no step does, the policy stays as it is.
    """
    policy, gradient = evidence.policy, evidence.gradient()
    if not (size := np.abs(gradient).max()) > 0:
        return policy
    direction = gradient / size
    if natural:
        shape = len(direction), len(direction)
        damped = LinearOperator(shape, lambda v: fisher(v) + _DAMPING * v, dtype=np.float64)
        direction = cg(damped, direction, rtol=1e-10, maxiter=_CONJUGATE_STEPS)[0]
    # Where the softmax is saturated, F is zero and only the damping bounds the step.
    curvature = max(direction @ fisher(direction), 0.01 * _DAMPING * direction @ direction)
    change = direction * math.sqrt(2 * radius / curvature)
    for _ in range(_BACKTRACKS):
        moved = policy.with_parameters(policy.parameters + change)
        gain, divergence = evidence.effect_of(moved)
        if gain > 0 and divergence <= radius:
            return moved
        change *= 0.8
    return policy
