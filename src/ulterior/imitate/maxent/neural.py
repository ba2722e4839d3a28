"""MaxEnt IRL with a neural network for the reward (Wulfmeier, Ondrúška and Posner, 2015).

The sweeps give the objective's gradient with respect to each pair's reward, and the network
carries it back to its own parameters.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ulterior.core.archive.file import Saveable
from ulterior.core.arrays import as_floats
from ulterior.core.checks import check_count, check_positive
from ulterior.core.errors import InputError
from ulterior.core.exports import Exportable
from ulterior.core.markup import Columns
from ulterior.core.resources import require_memory
from ulterior.core.text import counted, listing, number
from ulterior.core.types import Floats, Seed
from ulterior.imitate.descent import MOST_STEPS, Patience, descend
from ulterior.imitate.maxent.counted_moves import counted_moves
from ulterior.imitate.maxent.decisions import Decisions
from ulterior.imitate.maxent.irl import checked_decisions
from ulterior.imitate.maxent.objective import Estimator, RewardObjective
from ulterior.imitate.maxent.unseen import check_unseen
from ulterior.model.checking.alignment import by_header
from ulterior.model.demonstrations import Demonstrations, Occupancy
from ulterior.model.features import Features
from ulterior.model.mdp import MDP
from ulterior.model.policies.approximators import MLP
from ulterior.model.policies.encoding import Encoder
from ulterior.model.policies.parametric import HIDDEN
from ulterior.model.policies.tabular import TabularPolicy
from ulterior.plan.soft_values import solve_or_raise

_GAIN_THAT_COUNTS = 1e-5


@dataclass(frozen=True, eq=False, repr=False)
class NeuralReward(Saveable, Exportable):
    """A reward r = f(φ) that was fitted to demonstrations.

    Attributes:
        mdp: The MDP with the fitted rewards.
        policy: Its soft-optimal policy.
        log_likelihood: That of the demonstrations; NaN for unordered draws under a horizon.
    """

    mdp: MDP
    policy: TabularPolicy
    names: tuple[str, ...]
    encoder: Encoder
    network: MLP
    parameters: Floats
    log_likelihood: float
    n_observations: float
    iterations: int
    converged: bool

    @property
    def rewards(self) -> Floats:
        """The fitted reward of each (state, action), with −inf for unavailable actions."""
        return self.mdp.rewards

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

    def log_likelihood_of(self, demonstrations: Demonstrations) -> float:
        """Return the log-likelihood of other demonstrations, such as some that were held out."""
        return _log_likelihood(Decisions.of(self.mdp, demonstrations), self.policy)

    def table(self) -> Columns:
        pairs = self.mdp.pairs
        return {
            "state": self.mdp.states.values[pairs.states],
            "action": pairs.action_names(pairs.actions),
            "reward": self.mdp.pair_rewards,
        }

    def title(self) -> str:
        return "Maximum Entropy inverse RL, with a neural reward"

    def finding(self) -> str:
        return (
            f"{'Converged' if self.converged else 'Not converged'} after "
            f"{counted(self.iterations, 'step')}, with layers of "
            f"{' × '.join(map(str, self.network.sizes))}. The log-likelihood is "
            f"{number(self.log_likelihood, 8)}."
        )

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
    max_iterations: int = MOST_STEPS,
    seed: Seed = None,
) -> NeuralReward:
    """Find a network f such that the soft-optimal policy for r = f(φ) explains the demonstrations.

    Args:
        features, demonstrations, estimator: As for `maxent_irl`. Features are standardised.
        hidden: The sizes of the hidden layers.
        l2: Subtract ½ l2 ‖θ‖² from the objective; more gives a smoother reward. By default 1, or
            next to nothing for an exact occupancy, which has no noise to be learned.
    """
    if not isinstance(demonstrations, Demonstrations | Occupancy):
        kind = type(demonstrations).__name__
        raise InputError(f"The demonstrations are a {kind}. Give Demonstrations or an Occupancy.")
    if l2 is None:
        l2 = 1e-6 if isinstance(demonstrations, Occupancy) else 1.0
    given, decisions = (
        Features.of(features, mdp.pairs),
        checked_decisions(mdp.as_counted(), demonstrations),
    )
    check_unseen(decisions)
    network = MLP((len(given), *(check_count("hidden", size) for size in hidden), 1))
    start = network.initial(np.random.default_rng(seed))
    rewards = RewardObjective(decisions, estimator)
    loss = _Loss(rewards, given, network, check_positive("l2", l2, or_zero=True))
    if mdp.horizon is None and mdp.discount == 1:
        # A cost above each step's entropy is what keeps the soft values finite.
        start[-1] = -1 - math.log(mdp.n_actions)
    solve_or_raise(rewards.sweeps, loss.pair_rewards(start))
    n_parameters, start = (
        len(start),
        np.append(start, np.zeros(loss.moves.size if loss.moves else 0)),
    )
    steps = check_count("max_iterations", max_iterations)
    found = descend("Fitting a reward", loss, start, Patience(_GAIN_THAT_COUNTS), steps)
    parameters, coordinates = np.split(found.parameters, [n_parameters])
    if loss.moves:
        rewards.sweeps.move(loss.moves.parameters(coordinates)[0])
    solve_or_raise(rewards.sweeps, pair_rewards := loss.pair_rewards(parameters))
    fitted, policy = rewards.solved(pair_rewards)
    fit = _log_likelihood(decisions, policy), loss.n_decisions, found.steps, found.converged
    return NeuralReward(fitted, policy, given.names, loss.encoder, network, parameters, *fit)


class _Loss:
    """Minus the penalised objective for each decision, and its gradient in the parameters.

    The coordinates of any counted transitions, `moves`, follow those.
    """

    def __init__(
        self, objective: RewardObjective, features: Features, network: MLP, l2: float
    ) -> None:
        self._objective, self._features, self._network, self._l2 = objective, features, network, l2
        matrix = _dense(features, max(network.sizes))
        self.encoder = Encoder.for_data(matrix).having_seen(matrix)
        self._inputs = self.encoder.features(matrix)
        self.n_decisions = float(objective.decisions.weights.sum())
        self._highest = -math.inf
        self.moves = counted_moves(objective.decisions, objective.estimator)

    def pair_rewards(self, parameters: Floats) -> Floats:
        outputs = self._network.at(parameters)(self._inputs)
        return self._features.for_pairs(outputs[:, 0].astype(np.float64))

    def _evaluate(self, pair_rewards: Floats, at: Floats) -> tuple[float, Floats, Floats] | None:
        """Return the objective, and its gradient in the rewards and in the moves' coordinates."""
        if self.moves is None:
            return (found := self._objective.evaluate(pair_rewards)) and (*found, at)
        probabilities, own = self.moves.parameters(at)
        if (joint := self._objective.with_moves(pair_rewards, probabilities)) is None:
            return None
        return (
            joint.value + own,
            joint.by_reward,
            self.moves.gradient(probabilities, joint.by_transition),
        )

    def __call__(self, at: Floats) -> tuple[float, Floats]:
        parameters, coordinates = np.split(at, [len(at) - (self.moves.size if self.moves else 0)])
        if (result := self._evaluate(self.pair_rewards(parameters), coordinates)) is None:
            # The soft values diverge. A loss above any so far makes the line search step back.
            return self._highest + 1, np.zeros_like(at)
        value, by_pair, by_move = result
        by_row = self._features.for_rows(by_pair)
        gradient = self._network.jacobian(parameters, self._inputs).pull(by_row[:, None])
        loss = float(self._l2 * (parameters @ parameters) / 2 - value) / self.n_decisions
        self._highest = max(self._highest, loss)
        return loss, np.append(self._l2 * parameters - gradient, -by_move) / self.n_decisions


def _dense(features: Features, widest_layer: int = 0) -> Floats:
    n_bytes = features.matrix.shape[0] * (32.0 * len(features) + 12.0 * widest_layer)
    require_memory(n_bytes, "A neural reward", "Use fewer features, or the linear maxent_irl.")
    return features.dense()


def _log_likelihood(decisions: Decisions, policy: TabularPolicy) -> float:
    if not (tallied := decisions.tallied).timed:
        return math.nan
    return float(tallied.weights @ tallied.log_probabilities(policy))
