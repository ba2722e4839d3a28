"""MaxEnt IRL with a neural network for the reward (Wulfmeier, Ondrúška and Posner, 2015).

The sweeps give the objective's gradient with respect to each pair's reward, and the network
carries it back to its own parameters.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any, Literal

import numpy as np

from ulterior.core.arrays import as_floats
from ulterior.core.checks import check_count, check_positive
from ulterior.core.errors import InputError
from ulterior.core.exports import Columns
from ulterior.core.resources import require_memory
from ulterior.core.text import listing
from ulterior.core.types import Floats, Seed
from ulterior.estimate.estimation import estimate_network
from ulterior.estimate.objective import Point
from ulterior.estimate.optimiser import MAX_ITERATIONS, EarlyStopping
from ulterior.estimate.outcomes import Counterfactual, Over
from ulterior.imitate.maxent.counted_moves import CountedMoves, check_countable, has_counted_moves
from ulterior.imitate.maxent.counterfactuals import counterfactual
from ulterior.imitate.maxent.objective import Estimator, RewardObjective
from ulterior.imitate.maxent.on_device import evaluated
from ulterior.imitate.maxent.steps import MaxEntSpecification, StepFit, checked_decisions
from ulterior.imitate.maxent.unseen import check_unseen
from ulterior.model.changes import Changes
from ulterior.model.checking.alignment import by_header
from ulterior.model.demonstrations import Demonstrations, Occupancy
from ulterior.model.features import Features
from ulterior.model.mdp import MDP
from ulterior.model.policies.approximators import MLP, forward, layers_of
from ulterior.model.policies.encoding import Encoder
from ulterior.model.policies.parametric import HIDDEN
from ulterior.plan.soft.device.runtime import Device, Parametric, require_room, uses_gpu
from ulterior.plan.soft_values import leave_gpu, soft_policy, solve_or_raise, sweeps_for

_GAIN_THAT_COUNTS = 1e-5


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class NeuralReward(StepFit):
    """A reward r = f(φ) that was fitted to demonstrations.

    It is in `mdp`, and `policy` is soft-optimal for it. `StepFit` has the other attributes.
    """

    encoder: Encoder
    network: MLP
    parameters: Floats

    why_not = "a network has no weights that stand for features, and no standard errors"

    def reward(self, features: Any) -> Floats:
        """Return the reward at any features, by name or along the last axis as in `names`."""
        features = by_header("features", features, "feature", self.names)
        values, width = as_floats("features", features), len(self.names)
        if values.shape[-1:] != (width,):
            raise InputError(f"features has shape {values.shape}; its last axis must be {width}.")
        outputs = self.network.at(self.parameters)(self.encoder.features(values.reshape(-1, width)))
        return outputs.astype(np.float64).reshape(values.shape[:-1])

    def carried_to(self, mdp: MDP, features: Any) -> MDP:
        """Return another MDP with this reward. Named features are matched by name."""
        given = Features.of(features, mdp.pairs)
        matrix, unnamed = _dense(given), tuple(f"x{at}" for at in range(len(given)))
        if set(given.names) == set(self.names):
            matrix = matrix[:, [given.names.index(name) for name in self.names]]
        elif given.names != unnamed:
            raise InputError(f"Give the features that were fitted: {listing(self.names, 12)}.")
        return mdp.replace(pair_rewards=given.for_pairs(self.reward(matrix)))

    def refit(
        self, demonstrations: Any = None, *, mdp: MDP | None = None, **options: Any
    ) -> "NeuralReward":
        """Fit again with other data, dynamics or options of `neural_irl`; the seed is 0."""
        options.pop("errors", None)  # It has none.
        same = {k: vars(self.specification)[k] for k in ("l2", "estimator", "max_iterations")}
        same |= {"hidden": self.network.sizes[1:-1], "seed": 0}
        shown: Any = self.demonstrations if demonstrations is None else demonstrations
        if type(shown) is not type(self.demonstrations):  # Noise, or none, needs another penalty.
            del same["l2"]
        fit = neural_irl(mdp or self.mdp, self._kept_features, shown, **same | options)
        return replace(fit, step_format=self.step_format)

    def counterfactual(  # type: ignore[override]
        self,
        features: Any = None,
        transitions: Any = None,
        start: Any = None,
        change: Changes | None = None,
        close: Any = (),
        over: Over | None = None,
        steps: int | None = None,
    ) -> Counterfactual:
        def rewards(of: Features, _: Floats) -> Floats:
            return of.for_pairs(self.reward(_dense(of)))

        changes = {"features": features, "transitions": transitions, "start": start, "close": close}
        return counterfactual(
            self, rewards, np.zeros(0), **changes, change=change, over=over, steps=steps
        )

    def is_quick(self, job: Literal["solve", "refit"]) -> bool:
        return job == "solve" and super().is_quick(job)

    def table(self) -> Columns:
        pairs, rewards = self.mdp.pairs, self.mdp.pair_rewards
        steps, at = np.divmod(np.arange(rewards.size), len(pairs))
        return ({"step": steps} if rewards.ndim == 2 else {}) | {
            "state": self.mdp.states.values[pairs.states[at]],
            "action": pairs.action_names(pairs.actions[at]),
            "reward": rewards.ravel(),
        }

    def title(self) -> str:
        return "Maximum Entropy inverse RL, with a neural reward"

    def finding(self) -> str:
        chance = math.exp(self.log_likelihood / self.n_observations)
        return "The fit has not converged. " * (not self.converged) + (
            f"Under the learned reward, a typical observed decision has a chance of {chance:.1%}."
        )

    def facts(self) -> dict[str, str]:
        return {"Layers": " × ".join(map(str, self.network.sizes))} | super().facts()

    def caveats(self) -> list[str]:
        return [
            "Many rewards give the same policy, and a network has no standard errors. Judge it by "
            "the likelihood of held-out demonstrations, beside that of a linear reward."
        ]

    def __repr__(self) -> str:
        return f"NeuralReward({self.network.sizes}, log_likelihood={self.log_likelihood:.6g})"


def neural_irl(
    mdp: MDP,
    features: Any,
    demonstrations: Demonstrations | Occupancy,
    *,
    hidden: Sequence[int] = HIDDEN,
    l2: float | None = None,
    estimator: Estimator | None = None,
    max_iterations: int = MAX_ITERATIONS,
    seed: Seed = None,
    device: Device = "cpu",
) -> NeuralReward:
    """Find a network f such that the soft-optimal policy for r = f(φ) explains the demonstrations.

    Args:
        features, demonstrations, estimator, device: As for `maxent_irl`. Features are standardised.
        hidden: The sizes of the hidden layers.
        l2: Subtract ½ l2 ‖θ‖² from the objective; more gives a smoother reward. By default 1, or
            next to nothing for an exact occupancy, which has no noise to be learned.
    """
    is_on_gpu, given = uses_gpu(device), Features.of(features, mdp.pairs)
    observed, decisions = checked_decisions(mdp, given, demonstrations)
    if l2 is None:
        l2 = 1e-6 if isinstance(observed, Occupancy) else 1.0
    specification = MaxEntSpecification(
        estimator=estimator or ("likelihood" if decisions.timed else "matching"),
        l2=check_positive("l2", l2, or_zero=True),
        errors="none",
        max_iterations=max_iterations,
    )
    check_unseen(decisions)
    check_countable(decisions, specification.estimator)
    network = MLP((len(given), *(check_count("hidden", size) for size in hidden), 1))
    start = network.initial(np.random.default_rng(seed))
    if mdp.horizon is None and mdp.discount == 1:
        # A cost above each step's entropy is what keeps the soft values finite.
        start[-1] = -1 - math.log(mdp.n_actions)
    rewards = RewardObjective(decisions, specification.estimator, sweeps_for(decisions.mdp, device))
    objective = _NetworkObjective(rewards, given, network, specification.l2, is_on_gpu)
    solve_or_raise(rewards.sweeps, objective.pair_rewards(start))
    start = np.append(start, np.zeros(objective.moves.size if objective.moves else 0))
    patience = EarlyStopping(_GAIN_THAT_COUNTS)
    found, steps, converged = estimate_network(objective, start, patience, max_iterations)
    parameters, probabilities, _ = objective.split(found)
    pair_rewards = objective.pair_rewards(parameters)
    solved = solve_or_raise(rewards.sweeps, pair_rewards, probabilities=probabilities)
    fitted = solved.sweeps.mdp.replace(pair_rewards=pair_rewards)
    log_likelihood = decisions.log_likelihood(policy := soft_policy(fitted, solved))
    leave_gpu(policy)
    return NeuralReward(
        names=given.names,
        specification=specification,
        mdp=fitted,
        policy=policy,
        features=given,
        demonstrations=observed,
        log_likelihood=log_likelihood,
        n_observations=objective.n_decisions,
        converged=converged,
        iterations=steps,
        encoder=objective.encoder,
        network=network,
        parameters=parameters,
    )


class _NetworkObjective:
    """The penalised objective for each decision, in the network's parameters.

    The coordinates of any counted transitions, `moves`, follow those.
    """

    def __init__(
        self, rewards: RewardObjective, features: Features, network: MLP, l2: float, is_on_gpu: bool
    ) -> None:
        self._rewards, self._features, self._network, self._l2 = rewards, features, network, l2
        matrix = _dense(features, max(network.sizes))
        self.encoder = Encoder.for_data(matrix).having_seen(matrix)
        self._inputs = self.encoder.features(matrix)
        self.n_decisions = float(rewards.decisions.weights.sum())
        self.moves = CountedMoves(rewards.mdp) if has_counted_moves(rewards.mdp) else None
        self._is_resident = is_on_gpu and not self.moves  # Fitted transitions go to and fro anyway.

    def pair_rewards(self, parameters: Floats) -> Floats:
        outputs = self._network.at(parameters)(self._inputs)
        return self._features.for_pairs(outputs[:, 0].astype(np.float64))

    def split(self, weights: Floats) -> tuple[Floats, Floats | None, float]:
        """Return the parameters, any probabilities of transitions, and their log-likelihood."""
        if self.moves is None:
            return weights, None, 0.0
        return weights[: -self.moves.size], *self.moves.parameters(weights[-self.moves.size :])

    def at(self, weights: Floats) -> Point | None:
        parameters, probabilities, of_counts = self.split(weights)
        found = (
            self._on_gpu(weights) if self._is_resident else self._on_cpu(parameters, probabilities)
        )
        if found is None:
            return None
        value, gradient = found[:2]
        gradient[: len(parameters)] -= self._l2 * parameters
        value += of_counts - self._l2 * float(parameters @ parameters) / 2
        return Point.plain(weights, value / self.n_decisions, gradient / self.n_decisions)

    def _on_cpu(self, parameters: Floats, probabilities: Floats | None) -> Any:
        if (found := self._rewards.at(self.pair_rewards(parameters), probabilities)) is None:
            return None
        by_row = self._features.for_rows(found.by_reward)
        gradient = self._network.jacobian(parameters, self._inputs).pull(by_row[:, None])
        if self.moves and probabilities is not None:
            gradient = np.append(gradient, self.moves.gradient(probabilities, found.by_transition))
        return found.value, gradient

    def _on_gpu(self, parameters: Floats) -> Any:
        function = _as_function(self._network.sizes)
        return evaluated(self._rewards, Parametric(self._encoded, parameters, function))

    @cached_property
    def _encoded(self) -> Features:
        n_bytes = 24.0 * self._features.matrix.shape[0] * sum(self._network.sizes)
        require_room(n_bytes, "A neural reward", "Use smaller layers, or the CPU.")
        steps = np.split(self._inputs, self._features.n_steps or 1)
        return Features.of_steps(
            self._features.pairs, steps, self._features.names, self._features.by_pair
        )


@cache
def _as_function(sizes: tuple[int, ...]) -> Callable[[Any, Any], Any]:
    def rewards(parameters: Any, inputs: Any) -> Any:
        return forward(layers_of(sizes, parameters), inputs, inputs.__array_namespace__().tanh)[
            :, 0
        ]

    return rewards


def _dense(features: Features, widest_layer: int = 0) -> Floats:
    n_rows = features.matrix.shape[0] * (features.n_steps or 1)
    n_bytes = n_rows * (32.0 * len(features) + 12.0 * widest_layer)
    require_memory(n_bytes, "A neural reward", "Use fewer features, or the linear maxent_irl.")
    return features.dense()
