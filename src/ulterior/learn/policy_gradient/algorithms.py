"""REINFORCE, actor-critic and the natural policy gradient, for every family of policies.

J(θ) is the expected discounted return of the policy π_θ. `reinforce` and `actor_critic` estimate ∇J
from episodes, and `exact` computes it on a known MDP. Each gives a `Surrogate`, along which
`natural_policy_gradient` or `Adam` then takes a step.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Protocol, Self

import numpy as np
from numpy.typing import NDArray
from scipy.sparse.linalg import LinearOperator, cg

from ulterior.core.archive.file import Saveable
from ulterior.core.checks import check_choice
from ulterior.core.errors import InputError
from ulterior.core.types import Floats, Ints
from ulterior.learn.rollouts import Episodes
from ulterior.model.policies.encoding import Encoder
from ulterior.model.policies.parametric import ParametricPolicy

ALGORITHMS = ("npg", "actor-critic", "reinforce")
KL_RADIUS = 0.05
_ROUNDING = 1e-10
_FISHER_ROWS = 1024
_CG_ITERATIONS, _DAMPING, _BACKTRACKS = 10, 0.01, 30

# The critic's.
_N_FREQUENCIES = 128
_REFITS = 6
_RIDGE = 1.0
_BANDWIDTH = 2.0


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
    policy: ParametricPolicy, episodes: Episodes, critic: "Critic", discount: float, trace: float
) -> "SampledSurrogate":
    """The policy gradient's Q-version (Sutton and others, 2000), with the critic's V as baseline:

        ∇J = 1 / (1 − γ) E_{s,a~d}[∇ln π(a|s) (Q(s, a) − b(s))]

    The discounted occupancy d / (1 − γ) gives the decision at time h the weight γ^h.
    """
    advantages = critic.advantages(episodes, discount, trace)
    weights = float(discount) ** episodes.times
    to_go = episodes.sum_ahead(episodes.rewards, discount)
    return SampledSurrogate.of(policy, episodes, weights, _without_rounding(advantages, to_go))


def natural_policy_gradient(
    surrogate: "Surrogate", fisher: Callable[[Floats], Floats], kl_radius: float
) -> ParametricPolicy:
    """Return the policy after one step of NPG (Kakade, 2001): θ ← θ + η F⁻¹ ∇J.

    F⁻¹ ∇J comes from conjugate gradients on `fisher`, v ↦ F v, and η from `line_search`.
    """
    gradient = ascent_direction(surrogate)
    shape = len(gradient), len(gradient)
    damped = LinearOperator(shape, lambda v: fisher(v) + _DAMPING * v, dtype=np.float64)
    natural_gradient, _ = cg(damped, gradient, rtol=1e-10, maxiter=_CG_ITERATIONS)
    return line_search(surrogate, natural_gradient, fisher, kl_radius)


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


@dataclass(frozen=True, eq=False)
class Adam(Saveable):
    """Running means of the gradient and of its square (Kingma and Ba, 2015)."""

    mean: Floats | float = 0.0
    square: Floats | float = 0.0
    count: int = 0

    def step(self, surrogate: "SampledSurrogate", rate: float) -> tuple[ParametricPolicy, Self]:
        """Return the policy after one step, and the new running means."""
        policy, weights = surrogate.policy, surrogate.weights
        # Dividing by the size of the advantages keeps the step the same as returns grow.
        size = math.sqrt(np.average(surrogate.advantages**2, weights=weights)) * weights.sum()
        if size == 0:
            return policy, self
        gradient, count = surrogate.gradient() / size, self.count + 1
        mean, square = 0.9 * self.mean + 0.1 * gradient, 0.999 * self.square + 0.001 * gradient**2
        change = mean / (1 - 0.9**count) / (np.sqrt(square / (1 - 0.999**count)) + 1e-8)
        moved = policy.with_parameters(policy.parameters + rate * change)
        return moved, type(self)(mean, square, count)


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

    @classmethod
    def of(
        cls, policy: ParametricPolicy, episodes: Episodes, weights: Any, advantages: Floats
    ) -> Self:
        """Return the mean over `episodes`, which `policy` drew."""
        inputs = policy.inputs(episodes.observations)
        return cls(policy, inputs, episodes.draws, weights / len(episodes), advantages)

    def centred(self, times: Ints) -> Self:
        """Return this with each advantage less the mean of those at the same time."""
        means = np.bincount(times, self.advantages) / np.bincount(times)
        centred = _without_rounding(self.advantages - means[times], self.advantages)
        return replace(self, advantages=centred)

    @cached_property
    def _outputs(self) -> Floats:
        return self.policy.outputs(self.inputs)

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
        if len(inputs) > n_rows:
            inputs = inputs[rng.choice(len(inputs), n_rows, p=weights)]
            weights = np.full(n_rows, 1 / n_rows)
        return fisher_product(self.policy, inputs, weights)

    def gain_and_divergence(self, other: ParametricPolicy) -> tuple[float, float]:
        """Return what `other` would gain, by importance weighting, and its mean KL divergence."""
        distribution, outputs = self.policy.distribution, other.outputs(self.inputs)
        log_ratios = distribution.log_likelihood(outputs, self.draws)[0] - self._likelihood[0]
        gain = self.weights @ (self.advantages * np.expm1(np.minimum(log_ratios, 100)))
        divergences = distribution.divergence(self._outputs, outputs)
        return float(gain), float(np.average(divergences, weights=self.weights))


def _without_rounding(differences: Floats, terms: Floats) -> Floats:
    """Steps are normalised, so rounding would otherwise be followed as if it were a signal."""
    return np.where(np.abs(differences) <= _ROUNDING * np.abs(terms).max(), 0.0, differences)


@dataclass(frozen=True, eq=False, repr=False)
class Critic(Saveable):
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
        """Return V for each observation."""
        return self._read(self._design(observations), self.weights) + self.level

    def advantages(self, episodes: Episodes, discount: float, trace: float) -> Floats:
        """Return generalised advantage estimates (Schulman and others, 2016), with λ = `trace`."""
        values, last = map(self.values, (episodes.observations, episodes.last_observations))
        return _gae(episodes, values, last, discount, trace)

    def refitted(self, episodes: Episodes, discount: float, trace: float) -> Self:
        """Return the critic moved toward the λ-returns of `episodes`, several times over."""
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


def _gae(episodes: Episodes, values: Floats, last: Floats, discount: float, trace: float) -> Floats:
    """Return A_t = Σ_k (γλ)^k δ_{t+k}, for the TD errors δ_t = r_t + γ V(s_{t+1}) − V(s_t)."""
    following = np.roll(values, -1)
    # An episode cut by a time limit would have gone on, so its last state keeps its value.
    following[episodes.offsets[1:] - 1] = np.where(episodes.terminated, 0.0, last)
    return episodes.sum_ahead(episodes.rewards + discount * following - values, discount * trace)


def sampled_gradient(
    policy: ParametricPolicy,
    episodes: Episodes,
    estimator: str = "reward-to-go",
    *,
    discount: float = 1.0,
    critic: Critic | None = None,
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
