"""Training by policy gradients in an environment: REINFORCE, actor-critic and natural gradient."""

import math
import time
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import numpy as np

from ulterior.core import progress
from ulterior.core.archive.file import Saveable
from ulterior.core.checks import check_choice, check_count, check_positive, check_share
from ulterior.core.cluster.parts import RayAddress
from ulterior.core.errors import ConvergenceWarning, InputError
from ulterior.core.exports import Columns, Exportable
from ulterior.core.files import FilePath, check_writable
from ulterior.core.text import counted, number
from ulterior.core.threads import one_blas_thread
from ulterior.core.types import Floats, Ints, Seed
from ulterior.learn.policy_gradient.algorithms import (
    ALGORITHMS,
    KL_RADIUS,
    Adam,
    Critic,
    actor_critic,
    natural_policy_gradient,
    reinforce,
)
from ulterior.learn.rollouts import Episodes, Evaluation, collect_episodes, confirm, seed_number
from ulterior.learn.simulator import Environment, Recipe, Simulator, simulating
from ulterior.model.policies.parametric import HIDDEN, ParametricPolicy, make_policy

_LEARNING_RATES = {"tabular": 0.2, "linear": 0.1, "neural": 0.01}
_DEFAULT_STEPS, _DEFAULT_STEPS_WITH_TARGET = 100_000, 1_000_000
_SECONDS_BETWEEN_CHECKPOINTS = 10.0
_FEWEST_EPISODES = 4


@dataclass(frozen=True)
class Settings(Saveable):
    """How `train` learns.

    Attributes:
        discount: That of the return which is maximised. Reported returns are undiscounted.
        trace: The critic's λ, from 0 (trust the critic) to 1 (trust the sampled rewards).
        kl_radius: For NPG, the most that a step may change the policy, as a mean KL divergence.
        learning_rate: Adam's, for the other methods. By default one that suits the family.
        batch_steps: About how many steps each update learns from, in at least 4 whole episodes.
            By default 1,000 at first, and later 10 times the root of the steps so far.
        reward_to_go: For REINFORCE, weight an action by later rewards, not the whole return.
    """

    algorithm: str = "npg"
    discount: float = 0.99
    trace: float = 0.9
    kl_radius: float = KL_RADIUS
    learning_rate: float | None = None
    batch_steps: int | None = None
    reward_to_go: bool = True

    def __post_init__(self) -> None:
        check_choice("algorithm", self.algorithm, ALGORITHMS)
        for name in ("discount", "trace"):
            check_share(name, getattr(self, name), ends=True)
        check_positive("kl_radius", self.kl_radius)
        if self.learning_rate is not None:
            check_positive("learning_rate", self.learning_rate)
            if self.algorithm == "npg":
                raise InputError("NPG has no learning rate: kl_radius sets the size of its steps.")
        if self.batch_steps is not None:
            check_count("batch_steps", self.batch_steps)
        if not self.reward_to_go and self.algorithm != "reinforce":
            raise InputError("Only REINFORCE can weight actions by the whole return.")


class LearningCurve(NamedTuple):
    """For each batch: the steps taken so far, and the number and mean return of its episodes."""

    steps: Ints
    episodes: Ints
    returns: Floats


@dataclass(frozen=True, eq=False, repr=False)
class Training(Exportable):
    """A trained policy, with all that is needed to go on exactly where training stopped.

    Attributes:
        policy: The one that confirmed the target; or else the latest whose own episodes were not
            clearly worse than an earlier one's. So a bad last step is never the result.
        learner: The policy after the last step, from which training goes on.
        critic: The learned values; None for REINFORCE.
        budget: The steps asked for. Training ends with the batch of episodes that reaches them.
        confirmation: The fresh episodes that confirmed `target_return`, if any did.
        recipe: How to make the environment again, if it was given by its id.
        batches: For each update, its steps, episodes, mean return and the returns' spread.
        n_tests: How many times fresh episodes have been tested against the target.
    """

    policy: ParametricPolicy
    learner: ParametricPolicy
    critic: Critic | None
    settings: Settings
    seed: int
    recipe: Recipe | None
    budget: int = 0
    target_return: float | None = None
    confirmation: Evaluation | None = None
    adam: Adam = field(default_factory=Adam)
    batches: Floats = field(default_factory=lambda: np.zeros((0, 4)))
    n_tests: int = 0

    @property
    def curve(self) -> LearningCurve:
        steps, episodes, returns, _ = self.batches.T
        return LearningCurve(steps.astype(np.int64).cumsum(), episodes.astype(np.int64), returns)

    @property
    def steps(self) -> int:
        """The environment steps learned from, which leaves out those that checked the target."""
        return int(self.batches[:, 0].sum())

    @property
    def reached(self) -> bool:
        """Whether fresh episodes confirmed `target_return`."""
        return self.confirmation is not None

    @property
    def finished(self) -> bool:
        """Whether it reached its target or used its budget, and was not interrupted."""
        return self.reached or self.steps >= self.budget

    def resume(
        self,
        env: Environment | None = None,
        *,
        steps: int | None = None,
        target_return: float | None = None,
        checkpoint: FilePath | None = None,
        ray: RayAddress = None,
    ) -> Self:
        """Go on training. N steps and then N more give exactly the result of 2N at once.

        Args:
            env: Needed only if the environment was not given by its id.
            steps: How many more. By default, what is left of the earlier budget.
            target_return: A new target. An earlier one holds until it has been reached.
        """
        if env is None and self.recipe is None:
            raise InputError("This training's environment was not given by an id; give it again.")
        if target_return is None and not self.reached:
            target_return = self.target_return
        if target_return is not None and not math.isfinite(target_return):
            raise InputError(f"target_return is {target_return}; give a finite number.")
        budget = self._budget_after(steps, target_return)
        start = replace(self, budget=budget, target_return=target_return, confirmation=None)
        if target_return != self.target_return:
            start = replace(start, n_tests=0)
        with simulating(self.recipe if env is None else env, ray) as simulator, one_blas_thread():
            if self.recipe and simulator.recipe:
                self.recipe.require_same(simulator.recipe)
            trained = start._run(simulator, checkpoint)
        if target_return is not None and not trained.reached:
            warnings.warn(trained._verdict(), ConvergenceWarning, stacklevel=2)
        return trained

    def _budget_after(self, steps: int | None, target_return: float | None) -> int:
        if steps is None:
            if not self.finished:
                return self.budget
            steps = _DEFAULT_STEPS if target_return is None else _DEFAULT_STEPS_WITH_TARGET
        return min(self.budget, self.steps) + check_count("steps", steps)

    def _run(self, simulator: Simulator, checkpoint: FilePath | None) -> Self:
        if checkpoint is not None:
            check_writable(checkpoint)
        state, due = self, time.monotonic() + _SECONDS_BETWEEN_CHECKPOINTS
        try:
            while not state.finished:
                state = state._updated(simulator)
                detail = f"{state.steps:,} steps, return {state.curve.returns[-1]:.5g}"
                progress.report("Training", detail, min(state.steps / state.budget, 1))
                if checkpoint is not None and time.monotonic() >= due:
                    state.save(checkpoint)
                    due = time.monotonic() + _SECONDS_BETWEEN_CHECKPOINTS
        finally:  # Also on Ctrl-C: `state` is only ever replaced whole.
            if checkpoint is not None and state.steps:
                state.save(checkpoint)
        return state

    def _updated(self, simulator: Simulator) -> Self:
        """Return the state after one batch of episodes, whose seed depends on its number alone."""
        rng = np.random.default_rng([self.seed, 1, len(self.batches)])
        episodes = collect_episodes(simulator, self.learner, self._n_episodes(), seed=rng)
        learner, critic, adam = self._learned_from(episodes, rng)
        returns, confirmation, n_tests = episodes.returns, None, self.n_tests
        if self.target_return is not None and returns.mean() >= self.target_return:
            confirmation, n_tests = confirm(simulator, learner, self.target_return, n_tests, rng)
        batch = [len(episodes.rewards), len(episodes), returns.mean(), returns.std(ddof=1)]
        batches = np.vstack([self.batches, batch])
        kept = self.learner if _is_near_best(batches) else self.policy
        return replace(
            self,
            policy=learner if confirmation else kept,
            learner=learner,
            critic=critic,
            adam=adam,
            batches=batches,
            confirmation=confirmation,
            n_tests=n_tests,
        )

    def _learned_from(
        self, episodes: Episodes, rng: np.random.Generator
    ) -> tuple[ParametricPolicy, Critic | None, Adam]:
        """Return the policy, the critic and Adam after one update on the rewards in `episodes`."""
        settings, critic, discount = self.settings, self.critic, self.settings.discount
        policy = self.learner.having_seen(episodes.observations)
        if critic is None:
            surrogate = reinforce(policy, episodes, discount, settings.reward_to_go)
        else:
            critic = replace(critic, encoder=policy.encoder)
            critic = critic.refitted(episodes, discount, settings.trace)
            surrogate = actor_critic(policy, episodes, critic, discount, settings.trace)
        # When every episode earns the same, a step can follow only the critic's errors. After a
        # gain that would undo what was learned. Before any, it explores: where steps cost, states
        # that were seldom seen look better than they are.
        if not np.ptp(episodes.sum_ahead(episodes.rewards, discount)[episodes.offsets[:-1]]):
            if (self.curve.returns < episodes.returns.min()).any():
                return policy, critic, self.adam
            # An error that all states share leads nowhere, and would only make it drift.
            surrogate = surrogate.centred(episodes.times)
        if settings.algorithm == "npg":
            policy = natural_policy_gradient(surrogate, surrogate.fisher(rng), settings.kl_radius)
            return policy, critic, self.adam
        rate = settings.learning_rate or _LEARNING_RATES[policy.family]
        policy, adam = self.adam.step(surrogate, rate)
        return policy, critic, adam

    def _n_episodes(self) -> int:
        if not len(self.batches):
            return _FEWEST_EPISODES
        steps, episodes = self.batches[-1, :2]
        # Small batches learn quickly at first, and larger ones settle the policy later.
        wanted = self.settings.batch_steps or max(1000, 10 * math.sqrt(self.steps))
        return max(round(float(wanted * episodes / steps)), _FEWEST_EPISODES)

    def _verdict(self) -> str:
        if self.confirmation is None:
            return (
                f"The target return of {self.target_return:g} was not reached in {self.steps:,} "
                "steps. Resume with more steps, or change the settings."
            )
        return f"Fresh episodes confirm the target of {self.target_return:g}."

    def table(self) -> Columns:
        return dict(zip(("steps", "episodes", "mean_return"), self.curve, strict=True))

    def shown_rows(self, table: Columns) -> Columns:
        rows = np.unique(np.linspace(0, len(self.batches) - 1, 10).round().astype(int))
        return {header: np.asarray(values)[rows] for header, values in table.items()}

    def title(self) -> str:
        where = f" on {self.recipe.id}" if self.recipe else ""
        return f"Training by {self.settings.algorithm}{where}"

    def finding(self) -> str:
        first, last = (number(mean, 4) for mean in self.curve.returns[[0, -1]])
        said = [f"The mean return went from {first} to {last} in {counted(self.steps, 'step')}."]
        said += [self._verdict()] if self.target_return is not None else []
        return " ".join(said + ([self.confirmation.finding()] if self.confirmation else []))

    def facts(self) -> dict[str, str]:
        episodes = f"{self.curve.episodes.sum():,}, in {len(self.batches):,} batches"
        return {"Policy": self.policy.family, "Episodes": episodes, "Seed": str(self.seed)}

    def caveats(self) -> list[str]:
        said = ["Training was interrupted, and can be resumed."] * (not self.finished)
        if not (self.reached or _is_near_best(self.batches)):
            said += [
                "The last batch did clearly worse than an earlier one, so `policy` is the latest "
                "that held up. `learner` is the last."
            ]
        return said + (self.confirmation.caveats() if self.confirmation else [])

    def as_json(self) -> dict[str, Any]:
        return {
            "algorithm": self.settings.algorithm,
            "policy": self.policy.family,
            "seed": self.seed,
            "steps": self.steps,
            "target_return": self.target_return,
            "reached": self.reached,
            "confirmation": self.confirmation and self.confirmation.as_json(),
            "curve": self.curve._asdict(),
        }

    def __repr__(self) -> str:
        return f"Training({self.settings.algorithm}, {self.policy!r}, {self.steps:,} steps)"


def _is_near_best(batches: Floats) -> bool:
    """Return whether the last batch's mean return is within chance of the best batch's."""
    _, counts, means, spreads = batches.T
    # A few lucky episodes may show no spread at all, so the latest spread is allowed for too.
    best = np.argmax(means - 2 * np.maximum(spreads, spreads[-1]) / np.sqrt(counts))
    chance = 2 * spreads[best] * math.sqrt(1 / counts[best] + 1 / counts[-1])
    return bool(means[-1] >= means[best] - chance)


def train(
    env: Environment,
    algorithm: str = "npg",
    *,
    policy: str | ParametricPolicy = "auto",
    hidden: Sequence[int] = HIDDEN,
    steps: int | None = None,
    target_return: float | None = None,
    checkpoint: FilePath | None = None,
    seed: Seed = None,
    ray: RayAddress = None,
    **settings: Any,
) -> Training:
    """Learn a policy that maximises the discounted return, by acting in an environment.

    Args:
        env: A Gymnasium id, an environment, a vector environment, or a function that makes one.
        algorithm: "npg", "actor-critic" or "reinforce".
        policy, hidden: A family, as for `make_policy`; or a policy to start from, such as a clone.
        steps: Stop after this many. By default 100,000, or 1,000,000 if there is a target.
        target_return: Stop once fresh episodes confirm this mean return, with 95% confidence.
        checkpoint: A file that is kept up to date, also on Ctrl-C; see `Training.resume`.
        ray: The address of a Ray cluster, whose cores then share the episodes.
        settings: The other fields of `Settings`, such as `discount`.

    Example:
        >>> train("CartPole-v1", policy="linear", target_return=475, seed=0).reached
        True
    """
    chosen, root = Settings(algorithm, **settings), seed_number(seed)
    rng = np.random.default_rng([root, 0])
    with simulating(env, ray) as simulator:
        if not isinstance(policy, ParametricPolicy):
            spaces = simulator.observation_space, simulator.action_space
            policy = make_policy(*spaces, policy, hidden=hidden, seed=rng)
        critic = None if algorithm == "reinforce" else Critic.untrained(policy.encoder, rng)
        return Training(policy, policy, critic, chosen, root, simulator.recipe).resume(
            simulator, steps=steps, target_return=target_return, checkpoint=checkpoint
        )
