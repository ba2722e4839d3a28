"""The simulation lemma (Kearns and Singh, 2002): how a model's errors add up in a value."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from ulterior.core.errors import InputError
from ulterior.core.exports import Columns, Exportable
from ulterior.core.types import Floats, Ints, Sparse
from ulterior.learn.model_based.guarantees import duration
from ulterior.model.mdp import MDP
from ulterior.plan.evaluation import evaluate_policy, evaluation_stages
from ulterior.plan.occupancies import discounted_by_step, policy_in


@dataclass(frozen=True, eq=False, repr=False)
class ModelError(Exportable):
    """Both sides of the simulation lemma, where V̂, P̂ and r̂ are the model's.

    |difference| ≤ tight_bound ≤ bound. Each sum below is over (s, a), weighted by the policy's
    discounted visits in the true MDP, which add up to T = 1 / (1 − γ) if no episode ends. Errors in
    the final values count as errors in the last step's rewards, and their range adds to R T.

    Attributes:
        difference: V̂ − V at the start, from evaluating the policy in each.
        identity: Σ r̂ − r + γ (P̂ − P) V̂, which equals the difference.
        bound: Σ |r̂ − r| + γ R T ‖P̂ − P‖₁, where R is the range of the model's rewards.
            For known rewards from 0 to 1, that is γ / (1 − γ)² × E ‖P̂ − P‖₁.
        tight_bound: The same with half the range of V̂ in place of R T.
        terms: Each (s, a)'s part of the identity, shape (S, A): where the model misleads.
    """

    difference: float
    identity: float
    bound: float
    tight_bound: float
    terms: Floats

    def table(self) -> Columns:
        names = ["difference", "identity", "tight_bound", "bound"]
        return {"quantity": names, "value": [getattr(self, name) for name in names]}

    def title(self) -> str:
        return "The simulation lemma"

    def finding(self) -> str:
        way = "overstates" if self.difference > 0 else "understates"
        found = f"{way} the policy's value by {abs(self.difference):.4g}"
        found = found if self.difference else "gives the policy's true value"
        return f"The model {found}. The lemma allows an error of {self.bound:.4g}."


def simulation_lemma(true: MDP, model: MDP, policy: Any, *, start: Any = None) -> ModelError:
    """Return how far `model` misjudges the value of `policy` in `true`, and why.

    They need the same states, actions, discount and horizon. The end of an episode counts as one
    more next state. The policy may take only the pairs that both have.

    Args:
        policy: Anything that `evaluate_policy` takes.
        start: A state or a distribution. By default that of `true`, or else uniform.

    Example:
        >>> true = MDP([[[0.5, 0.5]], [[0, 1]]], [1, 0], discount=0.5)
        >>> model = MDP([[[1, 0]], [[0, 1]]], [1, 0], discount=0.5)
        >>> lemma = simulation_lemma(true, model, [0, 0], start=0)
        >>> round(lemma.difference, 6), round(lemma.identity, 6), round(lemma.bound, 6)
        (0.666667, 0.666667, 1.333333)
    """
    _check_alike(true, model)
    first = true.start_distribution(start)
    real = evaluate_policy(true, policy)
    stages = evaluation_stages(model, policy_in(model, real.policy))
    # Where the model lacks a pair, the policy never takes it, so any row may stand in.
    twins: Ints = model.pairs.find(true.pairs.states, true.pairs.actions)
    can_end = true.can_end or model.can_end

    @lru_cache(1)
    def errors_in_rows(ours: int, theirs: int) -> tuple[Sparse, Floats]:
        """Return P̂ − P for a layer of each, and the L1 norm of each row."""
        errors = model.by_layer[theirs][twins] - true.by_layer[ours]
        return errors, abs(errors).sum(axis=1) + np.abs(errors.sum(axis=1)) * can_end

    def spread(values: Floats) -> float:
        """Without endings, a constant added to every value changes no difference."""
        return float(np.ptp(np.append(values, [0] * can_end)))

    terms, in_rewards, in_rows, in_values = np.zeros(len(twins)), 0.0, 0.0, 0.0
    occupancies = reversed([*enumerate(discounted_by_step(true, real.policy, first))])
    for (step, visits), stage in zip(occupancies, stages, strict=True):
        row_errors, distances = errors_in_rows(true.layer_at(step), model.layer_at(step))
        reward_errors = model.rewards_at(step)[twins] - true.rewards_at(step)
        if step + 1 == true.horizon:
            final_errors = model.values_at_end - true.values_at_end
            reward_errors += true.discount * (true.transitions_at(step) @ final_errors)
        terms += visits * (reward_errors + true.discount * (row_errors @ stage.ahead))
        moved = true.discount * float(visits @ distances)
        in_rewards, in_rows = in_rewards + float(visits @ np.abs(reward_errors)), in_rows + moved
        in_values += moved * spread(stage.ahead) / 2
    scale = in_rows * spread(model.pair_rewards)
    in_final = in_rows * spread(model.values_at_end)
    return ModelError(
        float(first @ (stage.values - real.values)),
        float(terms.sum()),
        in_rewards + in_final + (scale and scale * duration(true.discount, true.horizon)),
        in_rewards + in_values,
        true.pairs.to_grid(terms, 0.0, share=True),
    )


def _check_alike(true: MDP, model: MDP) -> None:
    for name in "discount", "horizon":
        if (ours := getattr(true, name)) != (theirs := getattr(model, name)):
            raise InputError(
                f"The true {name} is {ours}, and the model's is {theirs}. "
                f"Use model.replace({name}={ours})."
            )
    for name in "states", "actions":
        if list(getattr(true, name)) != list(getattr(model, name)):
            raise InputError(f"The two MDPs must have the same {name}, in the same order.")
    if (differs := true.terminal != model.terminal).any():
        raise InputError(
            f"State {true.states[differs.argmax()]!r} is terminal in only one of the two MDPs. "
            "Declare the same terminal states in both."
        )
