"""Training by policy gradients in an environment: REINFORCE, actor-critic and natural gradient."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import numpy as np

from ulterior.core.archive.file import Saveable
from ulterior.core.checks import check_choice, check_count, check_positive, check_share
from ulterior.core.cluster.parts import RayAddress
from ulterior.core.errors import ConvergenceWarning, InputError
from ulterior.core.exports import Columns, Exportable
from ulterior.core.files import FilePath
from ulterior.core.text import counted, number
from ulterior.core.types import Floats, Ints, Seed
from ulterior.learn.adam import Adam
from ulterior.learn.episodes import Episodes, OfSteps, UserFunction, WholeReward, check_reward
from ulterior.learn.policy_gradient.algorithms import (
    ALGORITHMS,
    KL_RADIUS,
    actor_critic,
    adam_step,
    entropy_terms,
    natural_policy_gradient,
    reinforce,
)
from ulterior.learn.policy_gradient.critics import Critic, NeuralCritic, ValueFunction
from ulterior.learn.rollouts import Evaluation, collect_episodes, confirm, seed_number
from ulterior.learn.runs import reopened, run_until_finished
from ulterior.learn.simulator import Environment, Recipe, Simulator, simulating
from ulterior.model.policies.parametric import HIDDEN, ParametricPolicy, make_policy

_LEARNING_RATES = {"tabular": 0.2, "linear": 0.1, "neural": 0.01}
_DEFAULT_STEPS, _DEFAULT_STEPS_WITH_TARGET = 100_000, 1_000_000
_FIRST_EPISODES = 4
_SOFT_STEP = 0.5
_EXPLORATION_HALF_LIFE = 20


@dataclass(frozen=True)
class Settings(Saveable):
    """How `train` learns.

    Attributes:
        discount: That of the return which is maximised. Reported returns are undiscounted.
        trace: The critic's λ, from 0 (trust the critic) to 1 (trust the sampled rewards).
        kl_radius: For NPG, the most that a step may change the policy, as a mean KL divergence.
        learning_rate: Adam's, for the other methods. By default one that suits the family.
        batch_steps: About how many steps each update learns from, in whole episodes.
            By default 1,000 at first, and later 10 times the root of the steps so far.
        reward_to_go: For REINFORCE, weight an action by later rewards, not the whole return.
        batch_episodes: The fewest episodes in a batch. No more cores than episodes can be used.
        entropy: The weight of −ln π(a|s), which is added to each reward: the temperature.
        exploration: A further bonus for entropy, as a share of the advantages' deviation. It
            halves every 20 updates.
        weighting: "even" counts every decision alike. "discounted" counts the one at time t by
            γ^t, as the gradient of the discounted return does, and so neglects late ones.
        bold_updates: After so many, NPG's radius shrinks in proportion, down to a tenth. With
            None it never does.
    """

    algorithm: str = "npg"
    discount: float = 0.99
    trace: float = 0.9
    kl_radius: float = KL_RADIUS
    learning_rate: float | None = None
    batch_steps: int | None = None
    reward_to_go: bool = True
    batch_episodes: int = 2
    entropy: float = 0.0
    exploration: float = 0.05
    weighting: str = "even"
    bold_updates: int | None = 80

    def __post_init__(self) -> None:
        check_choice("algorithm", self.algorithm, ALGORITHMS)
        for name in ("discount", "trace"):
            check_share(name, getattr(self, name), ends=True)
        check_positive("kl_radius", self.kl_radius)
        check_count("batch_episodes", self.batch_episodes, 2)
        for name in ("entropy", "exploration"):
            check_positive(name, getattr(self, name), or_zero=True)
        check_choice("weighting", self.weighting, ("even", "discounted"))
        if self.learning_rate is not None:
            check_positive("learning_rate", self.learning_rate)
            if self.algorithm == "npg":
                raise InputError("NPG has no learning rate: kl_radius sets the size of its steps.")
        for name in ("batch_steps", "bold_updates"):
            if getattr(self, name) is not None:
                check_count(name, getattr(self, name))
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
        reward: What it earns in place of the environment's reward, if anything.
    """

    policy: ParametricPolicy
    learner: ParametricPolicy
    critic: ValueFunction | None
    settings: Settings
    seed: int
    recipe: Recipe | None
    budget: int = 0
    target_return: float | None = None
    confirmation: Evaluation | None = None
    adam: Adam = field(default_factory=Adam)
    batches: Floats = field(default_factory=lambda: np.zeros((0, 4)))
    n_tests: int = 0
    reward: OfSteps | None = None

    @classmethod
    def begun(
        cls,
        simulator: Simulator,
        policy: str | ParametricPolicy,
        hidden: Sequence[int],
        settings: Settings,
        seed: Seed,
    ) -> Self:
        """Return a training that has not yet taken a step."""
        rng = np.random.default_rng([root := seed_number(seed), 0])
        if not isinstance(policy, ParametricPolicy):
            spaces = simulator.observation_space, simulator.action_space
            policy = make_policy(*spaces, policy, hidden=hidden, seed=rng)
        critic = (
            None if settings.algorithm == "reinforce" else Critic.untrained(policy.encoder, rng)
        )
        return cls(policy, policy, critic, settings, root, simulator.recipe)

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
        reward: OfSteps | None = None,
        checkpoint: FilePath | None = None,
        ray: RayAddress = None,
    ) -> Self:
        """Go on training. N steps and then N more give exactly the result of 2N at once.

        Args:
            env: Needed only if the environment was not given by its id.
            steps: How many more. By default, what is left of the earlier budget.
            target_return: A new target. An earlier one holds until it has been reached.
            reward: Needed only if it held a function, and this training was saved since.
        """
        if reward is not None and not _could_be(self.reward, reward):
            raise InputError(
                "This training began on another reward. To go on with this one, give train its "
                "policy=."
            )
        if target_return is None and not self.reached:
            target_return = self.target_return
        if target_return is not None and not math.isfinite(target_return):
            raise InputError(f"target_return is {target_return}; give a finite number.")
        budget = self._budget_after(steps, target_return)
        start = replace(self, budget=budget, target_return=target_return, confirmation=None)
        start = replace(start, reward=_held(reward) or self.reward)
        if target_return != self.target_return:
            start = replace(start, n_tests=0)
        with reopened(self.recipe, env, ray) as simulator:
            trained = run_until_finished(start, simulator, checkpoint)
        if target_return is not None and not trained.reached:
            warnings.warn(trained._verdict(), ConvergenceWarning, stacklevel=2)
        return trained

    def _budget_after(self, steps: int | None, target_return: float | None) -> int:
        if steps is None:
            if not self.finished:
                return self.budget
            steps = _DEFAULT_STEPS if target_return is None else _DEFAULT_STEPS_WITH_TARGET
        return min(self.budget, self.steps) + check_count("steps", steps)

    def updated(self, simulator: Simulator) -> Self:
        """Return the state after one more batch of episodes, and any test of the target."""
        episodes, rng = self.next_batch(simulator, self.reward)
        state, target = self.learned_from(episodes, rng), self.target_return
        if target is not None and episodes.returns.mean() >= target:
            seen, n_tests = confirm(
                simulator, state.learner, target, self.n_tests, rng, self.reward
            )
            kept = state.learner if seen else state.policy
            state = replace(state, policy=kept, confirmation=seen, n_tests=n_tests)
        return state

    def progress(self) -> tuple[str, str, float]:
        detail = f"{self.steps:,} steps, return {self.curve.returns[-1]:.5g}"
        return "Training", detail, min(self.steps / self.budget, 1)

    def next_batch(
        self, simulator: Simulator, reward: OfSteps | None
    ) -> tuple[Episodes, np.random.Generator]:
        """Return the learner's next episodes, and a generator that is fixed by their number."""
        rng = np.random.default_rng([self.seed, 1, len(self.batches)])
        count = self._n_episodes()
        return collect_episodes(simulator, self.learner, count, reward=reward, seed=rng), rng

    def learned_from(self, episodes: Episodes, rng: np.random.Generator) -> Self:
        """Return the state after one update on the rewards in the learner's `episodes`."""
        learner, critic, adam = self._improved(episodes, rng)
        returns = episodes.returns
        batch = [len(episodes.rewards), len(episodes), returns.mean(), returns.std(ddof=1)]
        batches = np.vstack([self.batches, batch])
        kept = self.learner if _is_near_best(batches) else self.policy
        return replace(
            self, policy=kept, learner=learner, critic=critic, adam=adam, batches=batches
        )

    def _improved(
        self, earned: Episodes, rng: np.random.Generator
    ) -> tuple[ParametricPolicy, ValueFunction | None, Adam]:
        settings, discount = self.settings, self.settings.discount
        policy, critic = self.learner.having_seen(earned.observations), self.critic
        entropies = entropy_terms(policy, earned)
        episodes = replace(earned, rewards=earned.rewards + settings.entropy * entropies)
        is_flat = not np.ptp(episodes.sum_ahead(episodes.rewards, discount)[episodes.offsets[:-1]])
        if critic is None:
            surrogate = reinforce(policy, episodes, discount, settings.reward_to_go)
        else:
            # A network fits better. But where nothing is earned at first, least squares explores.
            needs_network = policy.family == "neural" and not policy.encoder.suits_table
            if needs_network and not (self.steps or is_flat):
                critic = NeuralCritic.untrained(policy.encoder, rng)
            critic = critic.reading_by(policy.encoder).refitted(episodes, discount, settings.trace)
            surrogate = actor_critic(policy, episodes, critic, discount, settings.trace)
        # When every episode earns the same, a step can follow only the critic's errors. After a
        # gain that would undo what was learned. Before any, it explores: where steps cost, states
        # that were seldom seen look better than they are.
        if is_flat:
            if (self.curve.returns < earned.returns.min()).any():
                return policy, critic, self.adam
            # An error that all states share leads nowhere, and would only make it drift.
            surrogate = surrogate.centred(episodes.times)
        if settings.exploration:
            share = settings.exploration * 0.5 ** (len(self.batches) / _EXPLORATION_HALF_LIFE)
            surrogate = surrogate.with_bonus(share * entropies)
        if settings.weighting == "even":
            surrogate = surrogate.by_stakes(episodes)
        if settings.algorithm == "npg":
            # With entropy, η = 1 / temperature is a whole step of soft policy iteration (Cen and
            # others, 2022), and a longer one overshoots.
            scale = float(settings.entropy * surrogate.weights.sum())
            most = _SOFT_STEP / scale if scale else math.inf
            fisher = surrogate.fisher(rng)
            policy = natural_policy_gradient(surrogate, fisher, self._kl_radius(), most)
            return policy, critic, self.adam
        rate = settings.learning_rate or _LEARNING_RATES[policy.family]
        policy, adam = adam_step(surrogate, self.adam, rate)
        return policy, critic, adam

    def _kl_radius(self) -> float:
        bold = self.settings.bold_updates or math.inf
        return self.settings.kl_radius * min(max(bold / (len(self.batches) + 1), 0.1), 1)

    def _n_episodes(self) -> int:
        if not len(self.batches):
            return max(_FIRST_EPISODES, self.settings.batch_episodes)
        steps, episodes = self.batches[-1, :2]
        # Small batches learn quickly at first, and larger ones settle the policy later.
        wanted = self.settings.batch_steps or max(1000, 10 * math.sqrt(self.steps))
        return max(round(float(wanted * episodes / steps)), self.settings.batch_episodes)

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
        facts = {"Policy": self.policy.family, "Episodes": episodes, "Seed": str(self.seed)}
        facts |= self.recipe.facts() if self.recipe else {}
        return facts | ({} if self.reward is None else {"Reward": "given, not the environment's"})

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


def _held(reward: OfSteps | None) -> OfSteps | None:
    """Return a reward in a form that can be saved with its training."""
    if reward is None or isinstance(reward, WholeReward | UserFunction):
        return reward
    return UserFunction("Give it again: resume(reward=).", reward)


def _could_be(earlier: OfSteps | None, given: OfSteps) -> bool:
    """Return whether a reward may be the one that a training began with. Functions cannot tell."""
    if isinstance(earlier, WholeReward):
        return isinstance(given, WholeReward) and np.array_equal(earlier.weights, given.weights)
    return earlier is not None and callable(given) and not isinstance(given, WholeReward)


def train(
    env: Environment,
    algorithm: str = "npg",
    *,
    policy: str | ParametricPolicy = "auto",
    hidden: Sequence[int] = HIDDEN,
    steps: int | None = None,
    target_return: float | None = None,
    reward: OfSteps | None = None,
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
        reward: In place of the environment's: one that `sampled_irl` learned, which brings its own
            `discount` and `entropy`; or a function of arrays of observations, actions and next
            observations. All returns are then in its terms.
        checkpoint: A file that is kept up to date, also on Ctrl-C; see `Training.resume`.
        ray: The address of a Ray cluster, whose cores then share the episodes.
        settings: The other fields of `Settings`, such as `discount`.

    Example:
        >>> train("CartPole-v1", policy="linear", target_return=475, seed=0).reached
        True
    """
    suited = reward.training_settings if isinstance(reward, WholeReward) else {}
    chosen = Settings(algorithm, **suited | settings)
    with simulating(env, ray) as simulator:
        check_reward(reward, simulator.observation_space)
        begun = replace(
            Training.begun(simulator, policy, hidden, chosen, seed), reward=_held(reward)
        )
        return begun.resume(
            simulator, steps=steps, target_return=target_return, checkpoint=checkpoint
        )
