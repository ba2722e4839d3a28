"""The policy gradient and the Fisher matrix, written once for every family of policies.

With J(θ) the expected discounted return, every estimator here has the form

    ∇J = Σ_rows visits × credit × ∇ ln π(a|s)

and they differ only in the credit that an action is given.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from ulterior.core.checks import check_choice
from ulterior.core.errors import InputError
from ulterior.core.types import Floats, Ints
from ulterior.learn.policy_gradient.critic import Critic
from ulterior.learn.rollouts import Episodes
from ulterior.model.policies.parametric import ParametricPolicy

ESTIMATORS = ("whole-return", "reward-to-go", "advantage")
_ROUNDING = 1e-10
_FISHER_ROWS = 1024


@dataclass(frozen=True, eq=False)
class Experience:
    """A policy's decisions, each with its weight in the occupancy and the credit that it earned."""

    policy: ParametricPolicy
    inputs: NDArray[Any]
    draws: Any
    visits: Floats
    credits: Floats

    @classmethod
    def of(
        cls,
        policy: ParametricPolicy,
        episodes: Episodes,
        estimator: str,
        discount: float,
        critic: Critic | None = None,
        trace: float = 1.0,
    ) -> Self:
        """Return the experience in episodes that `policy` drew; see `sampled_gradient`."""
        check_choice("estimator", estimator, ESTIMATORS)
        times, ahead = episodes.times, episodes.sum_ahead(episodes.rewards, discount)
        visits = float(discount) ** times / len(episodes)
        if estimator == "advantage":
            if critic is None:
                raise InputError("The advantage estimator needs a critic.")
            credits = critic.advantages(episodes, discount, trace)
        elif estimator == "reward-to-go":
            credits = ahead - (np.bincount(times, ahead)[times] - ahead) / max(len(episodes) - 1, 1)
        else:
            whole = ahead[episodes.offsets[:-1]]
            credits = (whole - (whole.sum() - whole) / max(len(episodes) - 1, 1))[episodes.episodes]
            visits = np.full(len(times), 1 / len(episodes))
        # Steps are normalised, so rounding would otherwise be followed as if it were a signal.
        credits[np.abs(credits) <= _ROUNDING * np.abs(ahead).max()] = 0
        return cls(policy, policy.inputs(episodes.observations), episodes.draws, visits, credits)

    def centred(self, times: Ints) -> Self:
        """Return this experience with each credit less the mean of those at the same time."""
        credits = self.credits - (np.bincount(times, self.credits) / np.bincount(times))[times]
        credits[np.abs(credits) <= _ROUNDING * np.abs(self.credits).max()] = 0
        return replace(self, credits=credits)

    @cached_property
    def outputs(self) -> Floats:
        return self.policy.outputs(self.inputs)

    @cached_property
    def _likelihood(self) -> tuple[Floats, Floats]:
        return self.policy.distribution.log_likelihood(self.outputs, self.draws)

    def gradient(self) -> Floats:
        """Return ∇J."""
        weighted = self._likelihood[1] * (self.visits * self.credits)[:, None]
        return self.policy.jacobian(self.inputs).pull(weighted)

    def fisher(self, rng: np.random.Generator) -> Callable[[Floats], Floats]:
        """Return v ↦ F v. Curvature needs fewer rows than the gradient, so a sample serves."""
        inputs, weights = self.inputs, self.visits / self.visits.sum()
        n_rows = _FISHER_ROWS * (1 + len(inputs) // (4 * _FISHER_ROWS))
        if len(inputs) > n_rows:
            inputs = inputs[rng.choice(len(inputs), n_rows, p=weights)]
            weights = np.full(n_rows, 1 / n_rows)
        return fisher_product(self.policy, inputs, weights)

    def effect_of(self, other: ParametricPolicy) -> tuple[float, float]:
        """Return what `other` would gain, by importance weighting, and its mean KL divergence."""
        distribution, outputs = self.policy.distribution, other.outputs(self.inputs)
        log_ratios = distribution.log_likelihood(outputs, self.draws)[0] - self._likelihood[0]
        gain = self.visits @ (self.credits * np.expm1(np.minimum(log_ratios, 100)))
        divergence = np.average(distribution.divergence(self.outputs, outputs), weights=self.visits)
        return float(gain), float(divergence)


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
        estimator: What an action is credited with.
            "whole-return": its episode's return (Williams, 1992).
            "reward-to-go": the rewards from that step on.
            Both subtract the mean over the other episodes, which lowers the variance at no bias.
            "advantage": Q(s, a) − V(s) by the `critic`, over the discounted occupancy.
        trace: λ. At 1, and in episodes that terminate, Q is the sampled return and any critic is
            unbiased. Below 1 the variance is lower, and the bias is as small as the critic's error.
    """
    return Experience.of(policy, episodes, estimator, discount, critic, trace).gradient()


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
