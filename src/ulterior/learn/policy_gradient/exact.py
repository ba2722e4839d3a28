"""Policy gradients with no sampling, on a known MDP.

    ∇J = Σ_s d(s) Σ_a ∇π(a|s) A(s, a)

where d is the discounted occupancy and A = Q − V the advantage: the policy gradient theorem (Sutton
and others, 2000). This is the mean of REINFORCE's estimate and of the actor-critic's alike.
"""

import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ulterior.core import progress
from ulterior.core.checks import check_choice, check_count, check_positive
from ulterior.core.errors import ConvergenceWarning, InputError
from ulterior.core.exports import Columns, Exportable
from ulterior.core.frames import is_frame
from ulterior.core.resources import require_memory
from ulterior.core.text import counted, number
from ulterior.core.threads import one_blas_thread
from ulterior.core.types import Floats, Seed
from ulterior.learn.policy_gradient.algorithms import (
    ALGORITHMS,
    KL_RADIUS,
    ascent_direction,
    fisher_product,
    line_search,
    natural_policy_gradient,
)
from ulterior.model.checking.alignment import by_label, columns_by_label
from ulterior.model.labels import Labels
from ulterior.model.mdp import MDP
from ulterior.model.policies.distributions import Categorical
from ulterior.model.policies.encoding import Encoder, ObservationPart, as_batch
from ulterior.model.policies.parametric import HIDDEN, ParametricPolicy, make_policy
from ulterior.model.policies.tabular import StochasticPolicy
from ulterior.plan.evaluation import evaluation_stages
from ulterior.plan.occupancies import discounted_by_step

_RULED_OUT = -1e30
_DEEPEST_LOGIT = 40.0  # Such an action changes no sum, and can still come back in one step.
_LEAST_RADIUS = 1e-14


class _ExactSurrogate:
    """A policy's occupancy and advantages, with a row for each state, or each time and state."""

    def __init__(self, mdp: MDP, policy: ParametricPolicy, inputs: NDArray[Any]) -> None:
        self.mdp, self.policy, self.inputs = mdp, policy, inputs
        pairs, columns = mdp.pairs, policy.columns_of(mdp.pairs)
        if (missing := (columns < 0) & ~mdp.terminal[pairs.states]).any():
            raise InputError(f"The policy lacks {pairs.describe(missing.argmax())}.")
        self._choices = Categorical(Labels(policy.distribution.n_outputs))
        self._cells = pairs.states, np.maximum(columns, 0)
        self._ruled_out = np.full((len(inputs), self._choices.n_outputs), _RULED_OUT)
        self._by_time(self._ruled_out)[:, *self._cells] = 0
        if mdp.offered is not None:
            for step, rows in enumerate(self._by_time(self._ruled_out)):
                rows[self._cells] = mdp.ruling_out(rows[self._cells], step).clip(_RULED_OUT)
        self.logits = self._logits_of(policy)
        self._probabilities = np.exp(self.logits)
        table = self._by_time(self._probabilities)[:, *self._cells]
        self.tabular = StochasticPolicy(pairs, table if mdp.horizon else table[0])
        latest_first = []
        for stage in evaluation_stages(mdp, self.tabular):
            latest_first.append(stage.q - stage.values[pairs.states])
        self.advantages = np.zeros_like(self.logits)
        self._by_time(self.advantages)[::-1, *self._cells] = latest_first
        self.advantages[self._ruled_out < 0] = 0
        self.value = float(mdp.start_distribution() @ stage.values)
        self.occupancy = pairs.sum_by_state(discounted_by_step(mdp, self.tabular)).ravel()

    def _by_time(self, rows: Floats) -> Floats:
        return rows.reshape(-1, self.mdp.n_states, rows.shape[1])

    def _logits_of(self, policy: ParametricPolicy) -> Floats:
        return self._choices.log_probabilities(policy.outputs(self.inputs) + self._ruled_out)

    def gradient(self) -> Floats:
        weights = self.occupancy[:, None] * self._probabilities * self.advantages
        return self.policy.jacobian(self.inputs).pull(weights)

    def fisher(self) -> Callable[[Floats], Floats]:
        weights = self.occupancy / self.occupancy.sum()
        return fisher_product(self.policy, self.inputs, weights, self.logits)

    def gain_and_divergence(self, other: ParametricPolicy) -> tuple[float, float]:
        logits = self._logits_of(other)
        gains = ((np.exp(logits) - self._probabilities) * self.advantages).sum(axis=1)
        divergences = self._choices.divergence(self.logits, logits)
        return float(self.occupancy @ gains), float(np.average(divergences, weights=self.occupancy))

    @property
    def error_bound(self) -> float:
        """No policy gains more than the largest advantage at every step."""
        discount, largest = self.mdp.discount, max(float(self.advantages.max()), 0.0)
        length = min(self.mdp.horizon or math.inf, 1 / (1 - discount) if discount < 1 else math.inf)
        return largest * length if largest else 0.0


def _by_state(mdp: MDP, observations: Any) -> Any:
    """Return labelled observations in the states' order. A mapping may also be of columns."""
    axes = {"state": mdp.states}
    if is_frame(observations):
        return dict(columns_by_label("observations", observations, axes))
    if isinstance(observations, Mapping) and mdp.states.find(list(observations)).min(initial=0) < 0:
        return observations
    return by_label("observations", observations, axes)


def _inputs(mdp: MDP, policy: ParametricPolicy, observations: Any) -> NDArray[Any]:
    """Return the inputs of a policy that ignores time, for each state at each time."""
    seen = mdp.states.values if observations is None else _by_state(mdp, observations)
    inputs = policy.inputs(seen)
    if len(inputs) != mdp.n_states:
        raise InputError(f"There are {mdp.n_states:,} states but {len(inputs):,} observations.")
    return np.concatenate([inputs] * (mdp.horizon or 1))


def exact_gradient(mdp: MDP, policy: ParametricPolicy, observations: Any = None) -> Floats:
    """Return the gradient of the expected discounted return from the MDP's start distribution.

    Args:
        observations: What the policy sees in each state. By default the state's label.
    """
    return _ExactSurrogate(mdp, policy, _inputs(mdp, policy, observations)).gradient()


@dataclass(frozen=True, eq=False, repr=False)
class ExactTraining(Exportable):
    """What `train_exactly` found.

    Attributes:
        policy: The result as a table over the MDP's states.
        parametric: The same as a function of `observations`, where those were given.
        curve: The expected return from the start distribution, at first and after each step.
        error_bound: No policy at all earns this much more, from any state.
        converged: Whether it stopped at an optimum, which may be local, and not at the cap.
    """

    policy: StochasticPolicy
    parametric: ParametricPolicy | None
    curve: Floats
    error_bound: float
    converged: bool

    @property
    def value(self) -> float:
        return float(self.curve[-1])

    def table(self) -> Columns:
        return {"step": np.arange(len(self.curve)), "expected_return": self.curve}

    def title(self) -> str:
        return "Exact policy gradients"

    def finding(self) -> str:
        steps = counted(len(self.curve) - 1, "step")
        lines = [f"The expected return is {number(self.value)} after {steps}."]
        if self.error_bound < math.inf:
            lines += [f"That is within {self.error_bound:.3g} of the best policy's."]
        return " ".join(lines + ["It was still rising."] * (not self.converged))

    def __repr__(self) -> str:
        return f"ExactTraining(value={self.value:.6g}, error_bound={self.error_bound:.3g})"


def train_exactly(
    mdp: MDP,
    algorithm: str = "npg",
    *,
    policy: str = "auto",
    observations: Any = None,
    hidden: Sequence[int] = HIDDEN,
    kl_radius: float = KL_RADIUS,
    tol: float = 1e-8,
    max_iterations: int = 1000,
    seed: Seed = None,
) -> ExactTraining:
    """Ascend the exact gradient of the return, in steps of a given mean KL divergence.

    With a tabular softmax, NPG reaches the global optimum (Agarwal and others, 2021). Under a
    horizon that table has a row for each time; a policy of `observations` ignores time.

    Args:
        algorithm: "npg"; or "reinforce" or "actor-critic", which both follow the plain gradient.
        policy, hidden: A family, as for `make_policy`.
        observations: A row of features for each state, for a linear or a neural policy.
        tol: Stop when no advantage is above this or, except for tabular NPG, when no step adds
            this share of the return.

    Example:
        >>> choice = MDP([[[1], [1]]], [[0, 1]], discount=0.9)
        >>> round(train_exactly(choice).value, 6)
        10.0
    """
    check_choice("algorithm", algorithm, ALGORITHMS)
    radius, tol = check_positive("kl_radius", kl_radius), check_positive("tol", tol)
    max_iterations = check_count("max_iterations", max_iterations)
    with one_blas_thread():
        surrogate = _untrained(mdp, policy, observations, hidden, seed)
        curve, converged = [surrogate.value], surrogate.advantages.max() <= tol
        while not converged and len(curve) <= max_iterations:
            if algorithm == "npg" and observations is None:
                surrogate = _ExactSurrogate(mdp, _tabular_npg(surrogate, radius), surrogate.inputs)
            else:
                surrogate = _ascended(surrogate, radius, algorithm == "npg", tol)
                converged = surrogate.value == curve[-1]
            curve.append(surrogate.value)
            converged |= surrogate.advantages.max() <= tol
            progress.report("Training", f"step {len(curve) - 1:,}, return {curve[-1]:.6g}")
    if not converged:
        message = (
            f"The return was still rising after {max_iterations:,} steps. Raise max_iterations."
        )
        warnings.warn(message, ConvergenceWarning, stacklevel=2)
    parametric = None if observations is None else surrogate.policy
    table = surrogate.tabular
    if parametric and mdp.horizon and mdp.offered is None:
        table = replace(table, table=table.table[0])
    return ExactTraining(table, parametric, np.array(curve), surrogate.error_bound, bool(converged))


def _untrained(
    mdp: MDP, family: str, observations: Any, hidden: Sequence[int], seed: Seed
) -> _ExactSurrogate:
    n_rows, choices = mdp.n_states * (mdp.horizon or 1), Categorical(mdp.actions)
    require_memory(
        120.0 * n_rows * mdp.n_actions, "The exact gradient", "Use solve, or a shorter horizon."
    )
    if observations is not None:
        batch = as_batch(_by_state(mdp, observations))
        encoder = Encoder.for_data(batch).having_seen(batch)
        policy = make_policy(encoder, choices, family, hidden=hidden, seed=seed)
        return _ExactSurrogate(mdp, policy, _inputs(mdp, policy, batch))
    if family not in ("auto", "tabular"):
        raise InputError(f"policy is {family!r}, which needs observations: a row for each state.")
    policy = make_policy(Encoder((ObservationPart(labels=Labels(n_rows)),)), choices, "tabular")
    return _ExactSurrogate(mdp, policy, np.arange(n_rows))


def _tabular_npg(surrogate: _ExactSurrogate, radius: float) -> ParametricPolicy:
    """Return a table after one step of NPG: θ ← θ + η A, since F⁺∇J is A. Any such step gains."""
    rate = 2 * _DEEPEST_LOGIT / surrogate.advantages.max()
    while True:
        logits = surrogate.logits + rate * surrogate.advantages
        logits = np.maximum(logits - logits.max(axis=1, keepdims=True), -_DEEPEST_LOGIT)
        moved = surrogate.policy.with_parameters(logits.ravel())
        if surrogate.gain_and_divergence(moved)[1] <= max(radius, _LEAST_RADIUS):
            return moved
        rate *= 0.6


def _ascended(
    surrogate: _ExactSurrogate, radius: float, natural: bool, tol: float
) -> _ExactSurrogate:
    """Return the surrogate after a step that truly raises the return, or as it is if none does."""
    fisher = surrogate.fisher()
    while radius > _LEAST_RADIUS:
        if natural:
            policy = natural_policy_gradient(surrogate, fisher, radius)
        else:
            policy = line_search(surrogate, ascent_direction(surrogate), fisher, radius)
        moved = _ExactSurrogate(surrogate.mdp, policy, surrogate.inputs)
        if moved.value - surrogate.value > tol * abs(surrogate.value):
            return moved
        radius /= 10
    return surrogate
