"""A policy learned from a log, through a reward-sensitive classification oracle."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from ulterior.bandits.log import Feature, Log, check_contexts, in_order, names_in
from ulterior.bandits.offline.evaluation import OffPolicyValue, evaluate
from ulterior.bandits.offline.oracles import Classifier, LinearOracle, as_oracle, scores_of
from ulterior.core.arrays import as_floats
from ulterior.core.checks import check_share
from ulterior.core.errors import InputError
from ulterior.core.exports import Columns, Exportable, largest_rows
from ulterior.core.text import counted
from ulterior.core.types import Floats, Seed
from ulterior.model.labels import Labels, label_key

_ROWS_FOR_SHARES = 20_000


@dataclass(frozen=True, eq=False, repr=False)
class LearnedPolicy(Exportable):
    """A policy from contexts to arms. It can be saved if it came from the built-in oracle.

    Attributes:
        classifier: The oracle's answer.
        features: The features' sources, if the log named them.
        n_rows: How many decisions it was learned from.
        shares: How often it takes each arm in those decisions' contexts.
        fingerprint: Sums by which its log is recognised.
        evaluation: Its value on the decisions that were held out, if any were.
    """

    arms: Labels
    classifier: Classifier
    n_features: int
    features: tuple[Feature, ...] | None
    n_rows: int
    shares: Floats
    fingerprint: Floats
    evaluation: OffPolicyValue | None = None

    @property
    def policy(self) -> Self:
        """Itself, as every saved result with a policy has this attribute."""
        return self

    @property
    def columns(self) -> list[str]:
        """The names of the columns that a context consists of."""
        return list(dict.fromkeys(column for column, _ in self.features or ()))

    def act(
        self,
        observation: Any = (),
        *,
        step: int | None = None,
        greedy: bool = False,
        seed: Seed = None,
    ) -> Any:
        """Return the arm for one context: a list of numbers, or {column: value}."""
        if self.features and names_in([observation]):
            observation = self._encode(observation)
        chances = self.action_probabilities([observation])[0]
        if greedy or chances.max() == 1:
            return self.arms[chances.argmax()]
        return self.arms[np.random.default_rng(seed).choice(len(chances), p=chances)]

    def action_probabilities(self, observations: Any) -> Floats:
        """Return π(a|x), of shape (contexts, arms). Arms that tie for the best score share."""
        if self.features and names_in(observations):
            if isinstance(observations, list | tuple):
                observations = [self._encode(row) for row in observations]
            else:
                observations = self._encode(observations).T
        contexts = check_contexts(observations, self.n_features)
        return _greedy(self.classifier, contexts, len(self.arms))

    def contexts_of(self, log: Log) -> Floats:
        """Return another log's contexts with this policy's features, matched by name."""
        contexts = self._matched_contexts(log)
        if np.allclose(_fingerprint(log, contexts), self.fingerprint, rtol=1e-10, atol=0):
            raise InputError(
                "The policy was learned from this very log, on which it would look too good. "
                "Evaluate it on another, or go by the held-out estimate that came with it."
            )
        return contexts

    def _matched_contexts(self, log: Log) -> Floats:
        if not self.n_features:
            return log.contexts[:, :0]
        if self.features is None or log.features is None or self.features == log.features:
            return log.contexts
        positions = {feature: position for position, feature in enumerate(log.features)}
        has_text = {column for column, level in log.features if level is not None}
        contexts = np.zeros((len(log), self.n_features))
        for index, (column, level) in enumerate(self.features):
            if (column, level) in positions:
                contexts[:, index] = log.contexts[:, positions[column, level]]
            elif level is None or column not in has_text:
                kind = "numbers" if level is None else "categories"
                raise InputError(f"The policy needs the context column {column!r}, as {kind}.")
        return contexts

    def _encode(self, named: Any) -> Floats:
        """Return the features, along the first axis, for a value or an array in each column."""
        values = dict(zip(self.columns, in_order(named, self.columns), strict=True))
        features = self.features or ()
        with_text = {column for column, level in features if level is not None}
        keys = {column: np.vectorize(label_key)(values[column]) for column in with_text}
        return np.array(
            [
                as_floats(column, values[column]) if level is None else keys[column] == level
                for column, level in features
            ],
            np.float64,
        )

    def as_json(self) -> dict[str, Any]:
        """Return what the summary says, as plain values."""
        return {
            "n_rows": self.n_rows,
            "context": self.columns,
            "shares": dict(zip(self.arms, self.shares.tolist(), strict=True)),
            "evaluation": self.evaluation and self.evaluation.as_json(),
        }

    def table(self) -> Columns:
        every = {"arm": self.arms.values, "share_of_choices": self.shares}
        return largest_rows(every, self.shares, int(np.count_nonzero(self.shares)))

    def title(self) -> str:
        return "A policy learned from a log"

    def finding(self) -> str:
        return (
            f"The policy chooses {self.arms[int(self.shares.argmax())]} most often, in "
            f"{self.shares.max():.1%} of contexts. It was learned from "
            f"{counted(self.n_rows, 'decision')} with {counted(self.n_features, 'feature')}."
        )

    def summary(self) -> str:
        parts = [super().summary()]
        if self.evaluation is not None:
            parts += ["Its value on the decisions that were held out:", self.evaluation.summary()]
        return "\n\n".join(parts)

    def __repr__(self) -> str:
        sizes = counted(len(self.arms), "arm"), counted(self.n_features, "feature")
        return f"LearnedPolicy({', '.join(sizes)})"


def learn_policy(
    log: Log, oracle: Any = None, *, holdout: float = 0.25, level: float = 0.95, seed: Seed = 0
) -> LearnedPolicy:
    """Hand the log's importance-weighted reward vectors to an oracle, and return its policy.

    Args:
        log: The decisions to learn from.
        oracle: By default `LinearOracle()`. Otherwise a scikit-learn estimator, a list of policies
            to search, or any `Oracle`.
        holdout: The share of the rows kept from the oracle, on which its policy is evaluated. A
            policy looks too good on the rows that it was fitted to. With 0, it learns from all.
        level: The confidence level of that evaluation.
        seed: Fixes which rows are held out, and whatever is random in an estimator.
    """
    held, rest = log.split([check_share("holdout", holdout, ends=True)], seed)
    own = seed if isinstance(seed, int) else int(np.random.default_rng(seed).integers(2**32))
    solver = as_oracle(LinearOracle() if oracle is None else oracle, own)
    if not len(rest):
        raise InputError(
            f"With holdout={holdout}, none of {counted(len(log), 'decision')} is left to fit."
        )
    training = log.take(rest)
    classifier = solver.fit(training.reward_vectors())
    shares = _greedy(classifier, training.contexts[:_ROWS_FOR_SHARES], len(log.arms))
    policy = LearnedPolicy(
        arms=log.arms,
        classifier=classifier,
        n_features=log.contexts.shape[1],
        features=log.features,
        n_rows=len(training),
        shares=shares.mean(axis=0),
        fingerprint=_fingerprint(log, log.contexts),
    )
    if not len(held):
        return policy
    return replace(policy, evaluation=evaluate(log.take(held), policy, level=level))


def _fingerprint(log: Log, contexts: Floats) -> Floats:
    """Return sums that tell one log from another, whatever the order of its rows or arms."""
    by_arm = np.bincount(log.actions), np.bincount(log.actions, log.rewards)
    sums = [part @ other for part in by_arm for other in by_arm]
    return np.array([len(log), *sums, log.propensities.sum(), np.abs(contexts).sum()])


def _greedy(classifier: Classifier, contexts: Floats, n_arms: int) -> Floats:
    scores = scores_of(classifier, contexts, n_arms)
    best = scores == scores.max(axis=1, keepdims=True)
    return np.asarray(best / best.sum(axis=1, keepdims=True))
