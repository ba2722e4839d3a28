"""REINFORCE, actor-critic and the natural policy gradient, for every family of policies.

J(θ) is the expected discounted return of the policy π_θ. `reinforce` and `actor_critic` estimate ∇J
from episodes, and `exact` computes it on a known MDP. Each gives a `Surrogate`, along which
`natural_policy_gradient` or `adam_step` then takes a step.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Protocol, Self

import numpy as np
from numpy.typing import NDArray
from scipy.sparse.linalg import LinearOperator, cg

from ulterior.core.checks import check_choice
from ulterior.core.errors import InputError
from ulterior.core.types import Bools, Floats, Ints
from ulterior.learn.adam import Adam
from ulterior.learn.episodes import Episodes
from ulterior.learn.policy_gradient.critics import ValueFunction
from ulterior.model.policies.masks import masks_at
from ulterior.model.policies.parametric import ParametricPolicy

ALGORITHMS = ("npg", "actor-critic", "reinforce")
KL_RADIUS = 0.05
_ROUNDING = 1e-10
_FISHER_ROWS = 1024
_STAKES_DECAY, _LEAST_STAKES = 0.8, 0.02
_CG_ITERATIONS, _DAMPING, _BACKTRACKS = 10, 0.01, 30


def reinforce(
    policy: ParametricPolicy, episodes: Episodes, discount: float, reward_to_go: bool = True
) -> "SampledSurrogate":
    """REINFORCE (Williams, 1992), with the whole return R(τ) or with the reward to go:

        ∇J = E_τ[R(τ) Σ_h ∇ln π(a_h|s_h)] = E_τ[Σ_h ∇ln π(a_h|s_h) Σ_{t≥h} γ^t r_t]

    The baseline is the mean over the other episodes, which lowers the variance at no bias.
    """
    times, n_others = episodes.times, max(len(episodes) - 1, 1)
    to_go = episodes.sum_ahead(episodes.rewards, discount)
    if reward_to_go:
        advantages = to_go - (np.bincount(times, to_go)[times] - to_go) / n_others
        weights = float(discount) ** times
    else:
        whole = to_go[episodes.offsets[:-1]]
        advantages = (whole - (whole.sum() - whole) / n_others)[episodes.episodes]
        weights = np.ones(len(times))
    return SampledSurrogate.of(policy, episodes, weights, _without_rounding(advantages, to_go))


def actor_critic(
    policy: ParametricPolicy,
    episodes: Episodes,
    critic: ValueFunction,
    discount: float,
    trace: float,
) -> "SampledSurrogate":
    """The policy gradient's Q-version (Sutton and others, 2000), with the critic's V as baseline:

        ∇J = 1 / (1 − γ) E_{s,a~d}[∇ln π(a|s) (Q(s, a) − b(s))]

    The discounted occupancy d / (1 − γ) gives the decision at time h the weight γ^h.
    """
    advantages = critic.advantages(episodes, discount, trace)
    weights = float(discount) ** episodes.times
    to_go = episodes.sum_ahead(episodes.rewards, discount)
    return SampledSurrogate.of(policy, episodes, weights, _without_rounding(advantages, to_go))


def entropy_terms(policy: ParametricPolicy, episodes: Episodes) -> Floats:
    """Return −ln π(a|s) for each decision, whose expected sum is the policy's causal entropy.

    A continuous action's density is taken relative to a normal that is as wide as its bounds. Its
    plain entropy could be raised without end by draws that are then clipped.
    """
    inputs, distribution = policy.inputs(episodes.observations), policy.distribution
    logs = policy.log_likelihood_for(inputs, episodes.draws, episodes.masks)
    if not distribution.n_shared:
        return -logs
    wide = np.zeros((len(logs), 2 * distribution.n_outputs))
    return distribution.log_likelihood(wide, episodes.draws)[0] - logs


def natural_policy_gradient(
    surrogate: "Surrogate",
    fisher: Callable[[Floats], Floats],
    kl_radius: float,
    most: float = math.inf,
) -> ParametricPolicy:
    """Return the policy after one step of NPG (Kakade, 2001): θ ← θ + η F⁻¹ ∇J.

    F⁻¹ ∇J comes from conjugate gradients on `fisher`, v ↦ F v, and η ≤ `most` from `line_search`.
    """
    if not (size := np.abs(gradient := surrogate.gradient()).max()):
        return surrogate.policy
    shape = len(gradient), len(gradient)
    damped = LinearOperator(shape, lambda v: fisher(v) + _DAMPING * v, dtype=np.float64)
    direction, _ = cg(damped, gradient / size, rtol=1e-10, maxiter=_CG_ITERATIONS)
    if most < math.inf:
        kl_radius = min(kl_radius, (most * size) ** 2 * float(direction @ fisher(direction)) / 2)
    return line_search(surrogate, direction, fisher, kl_radius)


def fisher_product(
    policy: ParametricPolicy, inputs: NDArray[Any], weights: Floats, outputs: Floats | None = None
) -> Callable[[Floats], Floats]:
    """Return v ↦ F v, without forming F = Σ_s weight(s) E_{a~π}[∇ln π(a|s) ∇ln π(a|s)ᵀ].

    Args:
        inputs: The states, from `policy.inputs`.
        outputs: In place of the policy's own, where some actions are ruled out.
    """
    push, pull = policy.jacobian(inputs)
    metric = policy.distribution.fisher(policy.outputs(inputs) if outputs is None else outputs)
    return lambda vector: pull(weights[:, None] * metric(push(vector)))


def ascent_direction(surrogate: "Surrogate") -> Floats:
    """Return ∇J with its largest entry scaled to 1, so that the rewards' units do not matter."""
    size = np.abs(gradient := surrogate.gradient()).max()
    return gradient / size if size > 0 else np.zeros_like(gradient)


def line_search(
    surrogate: "Surrogate", direction: Floats, fisher: Callable[[Floats], Floats], kl_radius: float
) -> ParametricPolicy:
    """Return the policy moved by Δ along `direction`, where ½ Δᵀ F Δ = `kl_radius`.

    As in TRPO (Schulman and others, 2015), Δ is shortened until the surrogate gains and the mean KL
    divergence is within the radius. If that never happens, the policy stays as it is.
    """
    policy = surrogate.policy
    if not direction.any():
        return policy
    # Where the softmax is saturated, F is zero and only the damping bounds the step.
    curvature = max(direction @ fisher(direction), 0.01 * _DAMPING * direction @ direction)
    change = direction * math.sqrt(2 * kl_radius / curvature)
    for _ in range(_BACKTRACKS):
        moved = policy.with_parameters(policy.parameters + change)
        gain, divergence = surrogate.gain_and_divergence(moved)
        if gain > 0 and divergence <= kl_radius:
            return moved
        change *= 0.8
    return policy


def adam_step(
    surrogate: "SampledSurrogate", adam: Adam, rate: float
) -> tuple[ParametricPolicy, Adam]:
    """Return the policy after one step of Adam along ∇J, and the new running means."""
    policy, weights = surrogate.policy, surrogate.weights
    # Dividing by the size of the advantages keeps the step the same as returns grow.
    size = math.sqrt(np.average(surrogate.advantages**2, weights=weights)) * weights.sum()
    if size == 0:
        return policy, adam
    change, adam = adam.following(surrogate.gradient() / size)
    return policy.with_parameters(policy.parameters + rate * change), adam


class Surrogate(Protocol):
    """J near `policy`, with the occupancy and the advantages kept at that policy's own."""

    @property
    def policy(self) -> ParametricPolicy: ...

    def gradient(self) -> Floats: ...

    def gain_and_divergence(self, other: ParametricPolicy) -> tuple[float, float]: ...


@dataclass(frozen=True, eq=False)
class SampledSurrogate:
    """A policy's decisions, each with its weight in the occupancy and its estimated advantage."""

    policy: ParametricPolicy
    inputs: NDArray[Any]
    draws: Any
    weights: Floats
    advantages: Floats
    masks: Bools | None = None

    @classmethod
    def of(
        cls, policy: ParametricPolicy, episodes: Episodes, weights: Any, advantages: Floats
    ) -> Self:
        """Return the mean over `episodes`, which `policy` drew."""
        inputs = policy.inputs(episodes.observations)
        return cls(
            policy, inputs, episodes.draws, weights / len(episodes), advantages, episodes.masks
        )

    def centred(self, times: Ints) -> Self:
        """Return this with each advantage less the mean of those at the same time."""
        means = np.bincount(times, self.advantages) / np.bincount(times)
        centred = _without_rounding(self.advantages - means[times], self.advantages)
        return replace(self, advantages=centred)

    def with_bonus(self, bonus: Floats) -> Self:
        """Return this with `bonus` added to the advantages, in units of their deviation."""
        extra = self.advantages.std() * (bonus - bonus.mean())
        return replace(self, advantages=self.advantages + extra)

    def by_stakes(self, episodes: Episodes) -> Self:
        """Return this with every decision equal in the gradient, however late it comes.

        In the KL divergence, each counts by its stakes: the mean square of the advantages just
        ahead. Where only a few decisions matter, they would otherwise take the whole radius, and
        the policy would harden there long before it is right.
        """
        advantages = _without_rounding(self.advantages - self.advantages.mean(), self.advantages)
        if not (size := advantages.std()):
            return replace(self, advantages=advantages)
        ahead = partial(episodes.sum_ahead, decay=_STAKES_DECAY)
        stakes = ahead((advantages / size) ** 2) / ahead(np.ones(len(advantages))) + _LEAST_STAKES
        return replace(self, weights=stakes / len(episodes), advantages=advantages / stakes)

    @cached_property
    def _outputs(self) -> Floats:
        return self.policy.outputs(self.inputs, self.masks)

    @cached_property
    def _likelihood(self) -> tuple[Floats, Floats]:
        return self.policy.distribution.log_likelihood(self._outputs, self.draws)

    def gradient(self) -> Floats:
        """Return ∇J = Σ weight × advantage × ∇ln π(a|s)."""
        _, scores = self._likelihood
        weighted = scores * (self.weights * self.advantages)[:, None]
        return self.policy.jacobian(self.inputs).pull(weighted)

    def fisher(self, rng: np.random.Generator) -> Callable[[Floats], Floats]:
        """Return v ↦ F v. Curvature needs fewer rows than the gradient, so a sample serves."""
        inputs, weights = self.inputs, self.weights / self.weights.sum()
        n_rows = _FISHER_ROWS * (1 + len(inputs) // (4 * _FISHER_ROWS))
        masks = self.masks
        if len(inputs) > n_rows:
            rows = rng.choice(len(inputs), n_rows, p=weights)
            inputs, masks = inputs[rows], masks_at(masks, rows)
            weights = np.full(n_rows, 1 / n_rows)
        return fisher_product(self.policy, inputs, weights, self.policy.outputs(inputs, masks))

    def gain_and_divergence(self, other: ParametricPolicy) -> tuple[float, float]:
        """Return what `other` would gain, by importance weighting, and its mean KL divergence."""
        distribution, outputs = self.policy.distribution, other.outputs(self.inputs, self.masks)
        log_ratios = distribution.log_likelihood(outputs, self.draws)[0] - self._likelihood[0]
        gain = self.weights @ (self.advantages * np.expm1(np.minimum(log_ratios, 100)))
        divergences = distribution.divergence(self._outputs, outputs)
        return float(gain), float(np.average(divergences, weights=self.weights))


def _without_rounding(differences: Floats, terms: Floats) -> Floats:
    """Steps are normalised, so rounding would otherwise be followed as if it were a signal."""
    return np.where(np.abs(differences) <= _ROUNDING * np.abs(terms).max(), 0.0, differences)


def sampled_gradient(
    policy: ParametricPolicy,
    episodes: Episodes,
    estimator: str = "reward-to-go",
    *,
    discount: float = 1.0,
    critic: ValueFunction | None = None,
    trace: float = 1.0,
) -> Floats:
    """Return an estimate of the gradient of the discounted return, from `policy`'s own episodes.

    Args:
        estimator: "whole-return" or "reward-to-go", for REINFORCE with the other episodes' mean as
            its baseline; or "advantage", for actor-critic with Q(s, a) − V(s) by the `critic`.
        trace: λ. At 1, and in episodes that terminate, Q is the sampled return and any critic is
            unbiased. Below 1 the variance is lower, and the bias is as small as the critic's error.
    """
    check_choice("estimator", estimator, ("whole-return", "reward-to-go", "advantage"))
    if estimator != "advantage":
        return reinforce(policy, episodes, discount, estimator == "reward-to-go").gradient()
    if critic is None:
        raise InputError("The advantage estimator needs a critic.")
    return actor_critic(policy, episodes, critic, discount, trace).gradient()
