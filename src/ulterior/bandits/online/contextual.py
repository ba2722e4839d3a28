"""Bandits that learn which arm suits each context, a flat list of numbers."""

import math
from abc import abstractmethod
from collections.abc import Callable
from typing import Any, Self

import numpy as np

from ulterior.bandits.log import Arms, RewardVectors, check_contexts
from ulterior.bandits.offline.oracles import (
    Classifier,
    LinearOracle,
    LinearScores,
    Oracle,
    as_oracle,
    predicts_rewards,
    scores_of,
)
from ulterior.bandits.online.ledger import Ledger, Ticket
from ulterior.bandits.online.live import UNASKED, Bandit, T
from ulterior.bandits.online.rules import ACTIVE, COUNT, N_ACTIVE, PULLS, pick
from ulterior.bandits.ridge import OnlineRidge
from ulterior.core.checks import Range, check_count, check_positive, check_share
from ulterior.core.errors import InputError
from ulterior.core.types import Floats, Seed

_GROWTH_BETWEEN_FITS = 1.1


class Contextual(Bandit):
    """A bandit that scores the arms in each context, perhaps by a ridge regression kept current."""

    _ridge: float | None = None
    _model: OnlineRidge | None = None

    @abstractmethod
    def _plan(self, context: Floats) -> tuple[Floats, float]:
        """Return a fresh array of the arms' scores, and the chance of ignoring them."""

    @abstractmethod
    def _predicted(self, contexts: Floats) -> Floats:
        """Return each arm's reward in each context, scaled to [0, 1]; −∞ if it is unknown."""

    def predict(self, context: Any) -> dict[Any, float]:
        """Return each arm's predicted reward in a context, with no bonus for exploring.

        It is NaN for an arm that has had no reward to learn from. No decision is made, and no
        later one is changed.
        """
        return {arm: float(of[0]) for arm, of in self.predict_many([context]).items()}

    def predict_many(self, contexts: Any) -> dict[Any, Floats]:
        """Return, for each arm in play, what `predict` gives in each row of `contexts`."""
        low, high = self.reward_range
        with self._lock:
            rows, table = check_contexts(contexts, self._n_features, self._names), self._table
            found = np.full((len(rows), len(self._labels)), -np.inf)
            if table[COUNT].any() and len(rows):
                found = self._predicted(rows)
            is_known = np.isfinite(found) & (table[COUNT] > 0)
            rewards = np.where(is_known, low + (high - low) * found, np.nan)
            return {self._labels[arm]: rewards[:, arm] for arm in np.flatnonzero(table[ACTIVE])}

    def _pull(self, context: bytes, exact: bool) -> tuple[int, float]:
        scores, epsilon = self._plan(np.frombuffer(context))
        arm, propensity = pick(scores, self._table[ACTIVE], epsilon, self._stream)
        self._table[PULLS, arm] += 1
        return arm, propensity

    def _begin(self, n_features: int) -> None:
        if not n_features:
            raise InputError(f"{type(self).__name__} needs a context: choose(context).")
        if self._ridge is not None:
            self._model = OnlineRidge.start(len(self._labels), n_features, self._ridge)
        super()._begin(n_features)

    def _widen(self) -> None:
        super()._widen()
        if self._model is not None:
            self._model.add_arm()


class LinUCB(Contextual):
    """Plays the arm with the highest θ_a · x + alpha √(xᵀ A_a⁻¹ x) (Li and others, 2010).

    θ_a is the ridge regression of arm a's rewards, scaled to [−½, ½], on the contexts x with a 1
    appended, and A_a = ridge · I + Σ x xᵀ. Such rewards have a standard deviation of at most ½, so
    the default `alpha` is at least 1.5 standard errors. `Bandit` describes the other arguments.
    """

    _model: OnlineRidge

    def __init__(
        self,
        arms: Arms,
        *,
        alpha: float = 0.75,
        ridge: float = 1.0,
        reward_range: Range = (0.0, 1.0),
        log: bool = False,
        seed: Seed = None,
    ) -> None:
        super().__init__(arms, reward_range=reward_range, log=log, seed=seed)
        self._alpha = check_positive("alpha", alpha, or_zero=True)
        self._ridge = check_positive("ridge", ridge)

    def _plan(self, context: Floats) -> tuple[Floats, float]:
        return self._model.scores(context, self._alpha), 0.0

    def _predicted(self, contexts: Floats) -> Floats:
        return LinearScores(self._model.coefficients).scores(contexts) + 0.5

    def _unasked(self, arm: int, context: bytes | None) -> Ticket:
        if context is None:
            raise InputError(
                f"No choice of arm {self._labels[arm]!r} awaits a reward. To learn from earlier "
                "data, give the context too."
            )
        return UNASKED, arm, math.nan, context

    def _learn(self, ticket: Ticket, reward: float) -> None:
        super()._learn(ticket, reward)
        # Shrinking toward 0, not ½, would bury a good arm for ever after one unlucky reward.
        self._model.learn(ticket[1], np.frombuffer(ticket[3]), reward - 0.5, 1.0)


class OracleBandit(Contextual):
    """A bandit that hands importance-weighted reward vectors to an oracle, and follows its answer.

    A saved file holds data and never code. So with any oracle but the built-in one, resume by
    `ulterior.load(path).with_oracle(oracle)`, which repeats the last fit.
    """

    _never_changed = "_oracle", "_classifier", "_predictor"
    _classifier: Classifier | None = None
    _predictor: tuple[tuple[int, int], Classifier] | None = None  # With the size of its fit.
    _upcoming: Any = None  # The contexts of a batch, until they are scored together.
    _scored: dict[bytes, Floats] | None = None

    def _adopt(self, oracle: Any) -> None:
        self._oracle: Oracle | None = as_oracle(oracle)
        self._examples = Ledger()
        self._fit_size = 0, 0  # The rows and the arms behind the present classifier.
        if isinstance(oracle, LinearOracle) and oracle.ridge != "auto":
            self._ridge = oracle.ridge

    def with_oracle(self, oracle: Any) -> Self:
        """Give a reloaded bandit its oracle again, and return the bandit."""
        with self._lock:
            if self._oracle is not None:
                raise InputError("This bandit already has its oracle.")
            self._oracle = as_oracle(oracle)
        return self

    def _fit_is_due(self, n_new: int) -> bool:
        return len(self._examples) >= _GROWTH_BETWEEN_FITS * self._fit_size[0]

    def _for_each(self, decide: Callable[[Any], T], contexts: Floats | list[None]) -> list[T]:
        # An estimator takes about as long for a thousand contexts as for one.
        self._upcoming = contexts
        try:
            return super()._for_each(decide, contexts)
        finally:
            self._upcoming, self._scored = None, None

    def _scores(self, context: Floats) -> Floats:
        if self._model is not None:
            return self._model.scores(context, 0.0)
        if self._upcoming is None:
            return self._classify(context[None])[0]  # type: ignore[no-any-return]
        if not self._scored:
            scores = self._classify(self._upcoming)
            self._scored = dict(zip(map(bytes, self._upcoming), scores, strict=True))
        return self._scored[bytes(context)].copy()

    def _classify(self, contexts: Floats) -> Floats:
        """Return the oracle's scores, calling it again first if that is due."""
        if (size := self._due_size()) != self._fit_size:
            self._fit_size, self._classifier = size, None
        scores = np.full((len(contexts), len(self._labels)), -np.inf)
        n_rows, n_arms = self._fit_size
        if n_rows:
            if self._classifier is None:
                self._classifier = self._fit(n_rows, n_arms)
            scores[:, :n_arms] = scores_of(self._classifier, contexts, n_arms)
        return scores

    def _due_size(self) -> tuple[int, int]:
        """Return the rows and the arms that the next decision's classifier rests on."""
        n_new = len(self._examples) - self._fit_size[0]
        is_due = n_new and self._fit_is_due(n_new)
        return (len(self._examples), len(self._labels)) if is_due else self._fit_size

    def _predicted(self, contexts: Floats) -> Floats:
        """An oracle that only picks arms has no rewards to give, so the built-in one gives them."""
        if self._model is not None:
            return LinearScores(self._model.coefficients).scores(contexts)
        scores = np.full((len(contexts), len(self._labels)), -np.inf)
        n_rows, n_arms = size = self._due_size()
        if n_rows:
            if self._predictor is None or self._predictor[0] != size:
                is_own = self._oracle is None or predicts_rewards(self._oracle)
                self._predictor = size, self._fit(*size, None if is_own else LinearOracle())
            scores[:, :n_arms] = scores_of(self._predictor[1], contexts, n_arms)
        return scores

    def _fit(self, n_rows: int, n_arms: int, instead: Oracle | None = None) -> Classifier:
        if (oracle := instead or self._oracle) is None:
            raise InputError(
                "This bandit's oracle is code, which a saved file never holds. Resume with "
                "ulterior.load(path).with_oracle(oracle)."
            )
        actions, rewards, propensities, contexts = self._examples.columns(n_rows)
        arms = self._all_arms(n_arms)
        return oracle.fit(RewardVectors(contexts, actions, rewards, 1 / propensities, arms))

    def _unasked(self, arm: int, context: bytes | None) -> Ticket:
        raise InputError(
            f"No choice of arm {self._labels[arm]!r} awaits a reward"
            f"{'' if context is None else ' in that context'}, and one cannot be weighted without "
            "its propensity. To learn from earlier data, use learn_policy."
        )

    def _teach(self, ticket: Ticket, reward: float) -> None:
        _, arm, propensity, context = ticket
        if self._model is None:
            self._examples.append(arm, propensity, reward, context)
        else:
            self._model.learn(arm, np.frombuffer(context), reward, 1 / propensity)

    def saved_fields(self) -> dict[str, Any]:
        oracle = self._oracle if isinstance(self._oracle, LinearOracle) else None
        return super().saved_fields() | {"_oracle": oracle}


class EpsilonGreedy(OracleBandit):
    """Plays a random arm with chance `epsilon`, and otherwise the oracle's choice.

    Args:
        epsilon: None lets it fall as (K / t)^(1/3), for K arms in round t.
        oracle: By default `LinearOracle(ridge=1)`, which learns from every reward at once.
            Otherwise a scikit-learn estimator, a list of policies, or any `Oracle`.
        refit_every: How many new rewards prompt another call of such an oracle. By default it is
            called whenever the rewards have grown by a tenth.

    `Bandit` describes the other arguments.
    """

    def __init__(
        self,
        arms: Arms,
        *,
        epsilon: float | None = 0.1,
        oracle: Any = None,
        refit_every: int | None = None,
        reward_range: Range = (0.0, 1.0),
        log: bool = False,
        seed: Seed = None,
    ) -> None:
        super().__init__(arms, reward_range=reward_range, log=log, seed=seed)
        self._epsilon = None if epsilon is None else check_share("epsilon", epsilon, ends=True)
        self._refit_every = None if refit_every is None else check_count("refit_every", refit_every)
        self._adopt(LinearOracle(ridge=1.0) if oracle is None else oracle)

    def _plan(self, context: Floats) -> tuple[Floats, float]:
        if (epsilon := self._epsilon) is None:
            epsilon = min(1.0, math.cbrt(self._settings[N_ACTIVE] / (self._n_decisions + 1)))
        return self._scores(context), epsilon

    def _fit_is_due(self, n_new: int) -> bool:
        return n_new >= self._refit_every if self._refit_every else super()._fit_is_due(n_new)

    def _learn(self, ticket: Ticket, reward: float) -> None:
        super()._learn(ticket, reward)
        self._teach(ticket, reward)


class ContextualExploreThenCommit(OracleBandit):
    """Plays at random for N rounds, calls the oracle on those, and follows it from then on.

    Unless `n_explore` gives it, N = T^(2/3) K^(1/3) for K arms and the horizon T. If rewards from
    those rounds are late, the oracle is called again as they come. Adding an arm starts afresh
    with another N rounds. `oracle` is as for `EpsilonGreedy`, but by default `LinearOracle()`.
    `Bandit` describes the other arguments.
    """

    def __init__(
        self,
        arms: Arms,
        horizon: int | None = None,
        *,
        n_explore: int | None = None,
        oracle: Any = None,
        reward_range: Range = (0.0, 1.0),
        log: bool = False,
        seed: Seed = None,
    ) -> None:
        super().__init__(arms, reward_range=reward_range, log=log, seed=seed)
        if n_explore is None:
            if horizon is None:
                raise InputError("Explore-then-commit needs horizon= or n_explore=.")
            horizon = check_count("horizon", horizon)
            n_explore = min(round(math.cbrt(horizon**2 * len(self._labels))), horizon)
        self.n_explore = self._commit_at = check_count("n_explore", n_explore)
        self._adopt(LinearOracle() if oracle is None else oracle)

    def _plan(self, context: Floats) -> tuple[Floats, float]:
        if self._n_decisions >= self._commit_at:
            return self._scores(context), 0.0
        return np.zeros(len(self._labels)), 1.0

    def _fit_is_due(self, n_new: int) -> bool:
        return len(self._examples) >= self.n_explore or super()._fit_is_due(n_new)

    def _learn(self, ticket: Ticket, reward: float) -> None:
        super()._learn(ticket, reward)
        if self._commit_at - self.n_explore <= ticket[0] < self._commit_at:
            self._teach(ticket, reward)

    def add_arm(self, label: Any) -> None:
        with self._lock:
            super().add_arm(label)
            # The earlier vectors are 0 at this arm, and would count against it for ever.
            self._examples, self._fit_size, self._predictor = Ledger(), (0, 0), None
            self._commit_at = self._n_decisions + self.n_explore
