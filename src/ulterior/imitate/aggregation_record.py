"""What DAgger has gathered and learned so far."""

import math
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from ulterior.core.archive import Saveable
from ulterior.core.exports import Exportable
from ulterior.core.markup import Columns
from ulterior.core.text import counted
from ulterior.core.types import Ints
from ulterior.imitate.cloning_data import Examples, SavesObservations
from ulterior.imitate.cloning_learners import Learner, error_of, fitted
from ulterior.learn.simulator import Recipe


@dataclass(frozen=True, eq=False, repr=False)
class Round(SavesObservations):
    """Some states that the learner visited, and the expert's actions for the first of them.

    Attributes:
        steps: Each state's time within its episode.
        mean_return: That of the learner's episodes in this round.
        error: The learner's error on these states before it learned from them, as in `Cloning`.
    """

    observations: NDArray[Any]
    steps: Ints
    actions: NDArray[Any]
    mean_return: float
    error: float = math.nan

    @property
    def n_waiting(self) -> int:
        return len(self.observations) - len(self.actions)


@dataclass(frozen=True, eq=False, repr=False)
class Aggregation(Saveable, Exportable):
    """DAgger's policy, with every label that it was given.

    Attributes:
        policy: Fitted to the demonstrations and the first `n_learned` rounds. It is None in the
            file of a session whose learner is a scikit-learn estimator.
        recipe: How to make the environment again, if it was given by its id.
    """

    policy: Learner
    demonstrations: Examples | None
    seed: int
    recipe: Recipe | None
    rounds: tuple[Round, ...] = ()
    n_learned: int = 0

    @property
    def n_labels(self) -> int:
        """How many actions the expert was asked for and gave."""
        return sum(len(round_.actions) for round_ in self.rounds)

    @property
    def n_waiting(self) -> int:
        """How many states of the last round have no label yet."""
        return self.rounds[-1].n_waiting if self.rounds else 0

    @property
    def examples(self) -> Examples:
        """The labelled states of every round, without the demonstrations."""
        rounds = [round_ for round_ in self.rounds if len(round_.actions)]
        seen = [round_.observations[: len(round_.actions)] for round_ in rounds]
        taken = [round_.actions for round_ in rounds]
        return Examples.of(*(np.concatenate(part) if rounds else [] for part in (seen, taken)))

    def caught_up(self) -> Self:
        """Return the record once the policy has learned from a last round that is complete."""
        if self.n_waiting or self.n_learned == len(self.rounds):
            return self
        *earlier, last = self.rounds
        if len(last.actions):
            distribution = self.policy.distribution
            guesses = self.policy.draw(last.observations, None)
            error = error_of(distribution, guesses, distribution.to_draws(last.actions))
            last = replace(last, error=error)
        record = replace(self, rounds=(*earlier, last), n_learned=len(self.rounds))
        return record.refitted([last])

    def refitted(self, unseen: list[Round] | None = None) -> Self:
        """Return the record with its policy fitted to all that it is due to have learned.

        Args:
            unseen: The rounds that the policy's units do not yet reflect. By default, everything.
        """
        parts = [self.demonstrations, *self.rounds[: self.n_learned]]
        labelled = [part for part in parts if part is not None and len(part.actions)]
        if not labelled:
            return self
        policy = self.policy
        for part in labelled:
            if unseen is None or part in unseen:
                policy = policy.having_seen(part.observations)
        inputs = np.concatenate([policy.inputs(part.observations) for part in labelled])
        draws = np.concatenate([policy.distribution.to_draws(part.actions) for part in labelled])
        return replace(self, policy=fitted(policy, inputs, draws))

    def table(self) -> Columns:
        return {
            "round": np.arange(1, len(self.rounds) + 1),
            "labels": [len(round_.actions) for round_ in self.rounds],
            "mean_return": [round_.mean_return for round_ in self.rounds],
            "error": [round_.error for round_ in self.rounds],
        }

    def title(self) -> str:
        return "DAgger"

    def finding(self) -> str:
        said = f"The policy has learned from {counted(self.n_labels, 'label')}"
        if self.demonstrations:
            said += f", after {counted(len(self.demonstrations), 'demonstrated decision')}"
        return f"{said}."

    def caveats(self) -> list[str]:
        return ["Each row describes the policy before it learned from that round."]

    def __repr__(self) -> str:
        sizes = counted(len(self.rounds), "round"), counted(self.n_labels, "label")
        return f"Aggregation({', '.join(sizes)})"
