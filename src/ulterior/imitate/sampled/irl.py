"""MaxEnt IRL from a simulator alone: the call, and its result."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from ulterior.core.checks import as_list, check_choice, check_count
from ulterior.core.cluster.parts import RayAddress
from ulterior.core.errors import ConvergenceWarning, InputError
from ulterior.core.exports import Columns, Exportable
from ulterior.core.files import FilePath
from ulterior.core.text import counted, listing, number
from ulterior.core.threads import one_blas_thread
from ulterior.core.types import Floats, Seed
from ulterior.imitate.sampled.iteration import Iteration, no_reward
from ulterior.imitate.sampled.matching import ENDING, Matching
from ulterior.imitate.sampled.rewards import (
    LearnedReward,
    aims_of,
    check_size,
    default_units,
    features_for,
)
from ulterior.imitate.sampled.trajectories import Trajectories
from ulterior.imitate.sampled.trial import RewardTrial, played, teaches, try_reward
from ulterior.learn.episodes import OfSteps
from ulterior.learn.policy_gradient.training import Settings, Training, train
from ulterior.learn.rollouts import collect_episodes
from ulterior.learn.runs import reopened, run_until_finished
from ulterior.learn.simulator import Environment, Recipe, Simulator, simulating
from ulterior.model.policies.encoding import Encoder
from ulterior.model.policies.parametric import HIDDEN, ParametricPolicy

_MOST_STEPS = 3_000_000
_MOST_STEPS_TO_TEST = 1_000_000
_AIMLESS_EPISODES = 8
_MOST_STEPS_TO_REHEARSE, _REHEARSALS, _IN_A_ROW = 300_000, 9, 3
_CORRECTION = 0.5  # Its length, as a share of the weights'.
_LEAST_LIMIT, _LIMIT_IN_DEMONSTRATIONS = 100, 4  # For an environment that has no time limit.


@dataclass(frozen=True, eq=False, repr=False)
class SampledFit(Exportable):
    """A reward and a policy that explain an expert's episodes, and all that is needed to go on.

    Attributes:
        at_random: The mean of each feature over an untrained policy's steps.
        budget: The most steps to take. If it `stops_early`, it takes fewer once it has settled.
        shortfall: The expert's standardised totals less those of `policy`; None if interrupted.
        correction: What was added to the standardised weights, so that a fresh policy learns.
        trial: What `tested` found, if that was called.
    """

    policy: ParametricPolicy
    iteration: Iteration
    at_random: Floats
    budget: int
    stops_early: bool
    shortfall: Floats | None = None
    trial: RewardTrial | None = None
    correction: Floats | float = 0.0

    @cached_property
    def reward(self) -> LearnedReward:
        """The average of the weights so far, as a reward that can be saved and trained on."""
        matching = self.iteration.matching
        weights, constant, ending = matching.in_own_units(self.iteration.average + self.correction)
        if matching.shuns_ending:
            # An expert who never ends shows only that ending is bad. It is made at least as bad
            # as acting at random, or a new policy would end its episodes to escape the cost.
            constant = max(constant, -float(self.at_random @ weights))
        discount = self.iteration.training.settings.discount
        return LearnedReward(
            matching.features, weights, constant, discount, matching.endings, ending
        )

    @property
    def names(self) -> tuple[str, ...]:
        return self.iteration.matching.features.names

    @property
    def weights(self) -> Floats:
        """The weight of each of `names`, in that feature's own units."""
        return self.reward.weights

    @property
    def gap(self) -> float:
        """The root mean square of the expert's features less the policy's, in standard units."""
        if self.shortfall is None:
            return float(self.iteration.gaps[-1])
        return self.iteration.matching.size(self.shortfall)

    @property
    def steps(self) -> int:
        """The simulator's steps that were learned from."""
        return self.iteration.training.steps

    @property
    def converged(self) -> bool:
        """Whether the feature gap is small, and has stopped shrinking."""
        return self.iteration.settled and self.iteration.is_close

    @property
    def finished(self) -> bool:
        """Whether it stopped by itself or used its budget, and was not interrupted."""
        return self.steps >= self.budget or (self.stops_early and self.iteration.settled)

    @property
    def recipe(self) -> Recipe | None:
        """How to make the environment again, if it was given by its id."""
        return self.iteration.training.recipe

    def resume(
        self,
        env: Environment | None = None,
        *,
        steps: int | None = None,
        features: OfSteps | None = None,
        checkpoint: FilePath | None = None,
        ray: RayAddress = None,
    ) -> Self:
        """Go on, to exactly the result of one unbroken run.

        Args:
            env: Needed only if the environment was not given by its id.
            steps: Take this many more. By default, go on as was first asked; or if that is done,
                until it settles.
            features: Needed only if they came from a function, and this was saved since.
        """
        start = self._with_features(features)
        if steps is not None:
            budget = min(self.budget, self.steps) + check_count("steps", steps)
            start = replace(start, budget=budget, stops_early=False)
        elif self.finished and self.shortfall is not None:
            start = replace(start, budget=self.steps + _MOST_STEPS, stops_early=True)
        with reopened(self.recipe, env, ray) as simulator:
            self._limit_steps(simulator)
            fit = run_until_finished(start, simulator, checkpoint)._concluded(simulator)
            if fit.stops_early and fit.converged and fit.steps <= _MOST_STEPS_TO_REHEARSE:
                fit = fit._rehearsed(simulator)
        if checkpoint is not None:
            fit.save(checkpoint)
        if fit.stops_early and not fit.converged:
            warnings.warn(fit._doubt(), ConvergenceWarning, stacklevel=2)
        return fit

    def tested(
        self,
        env: Environment | None = None,
        *,
        steps: int | None = None,
        features: OfSteps | None = None,
        seed: Seed = None,
        ray: RayAddress = None,
    ) -> Self:
        """Return this fit with a `trial`: a fresh policy trained on its reward, and a clone.

        Args:
            env: By default the fit's own. Give one with other dynamics to test whether the reward
                transfers there.
            steps: For the fresh policy. By default as many as the fit took, up to a million.
            seed: By default, one that follows from the fit's. The rest are as for `resume`.
        """
        fit = self._with_features(features)
        steps = min(self.steps, _MOST_STEPS_TO_TEST) if steps is None else steps
        rng = np.random.default_rng([self.iteration.training.seed, 4] if seed is None else seed)
        with reopened(self.recipe if env is None else None, env, ray) as simulator:
            self._limit_steps(simulator)
            trial = try_reward(fit.iteration, fit.reward, fit.policy, simulator, steps, rng)
        return replace(fit, trial=trial)

    def _limit_steps(self, simulator: Simulator) -> None:
        simulator.step_limit = min(simulator.step_limit, self.iteration.matching.step_limit)

    def _with_features(self, function: OfSteps | None) -> Self:
        if function is None:
            return self
        features = self.reward.with_features(function).features
        matching = replace(self.iteration.matching, features=features)
        return replace(self, iteration=replace(self.iteration, matching=matching))

    def updated(self, simulator: Simulator) -> Self:
        iteration = self.iteration.updated(simulator)
        return replace(
            self,
            policy=iteration.closest,
            iteration=iteration,
            shortfall=None,
            trial=None,
            correction=0.0,
        )

    def progress(self) -> tuple[str, str, float]:
        detail = f"{self.steps:,} steps, feature gap {self.gap:.2g}"
        return "Matching the expert", detail, min(self.steps / self.budget, 1)

    def _concluded(self, simulator: Simulator) -> Self:
        """Take the latest policy or the closest, whichever earns more of the learned reward."""
        iteration, policies = self.iteration, (self.iteration.averaged, self.iteration.closest)
        runs = [played(iteration, simulator, policy, 0) for policy in policies]
        totals = [iteration.matching.mean_totals(run) for run in runs]
        best = int(np.argmax(np.array(totals) @ iteration.average))
        return replace(
            self, policy=policies[best], shortfall=iteration.matching.target - totals[best]
        )

    def _rehearsed(self, simulator: Simulator) -> Self:
        """Correct the reward against fresh policies that it misleads (Abbeel and Ng, 2004).

        The learner was led by weights that moved, past local optima in which a fresh one can stall.
        """
        iteration, matching = self.iteration, self.iteration.matching
        fit, n_taught = self, 0
        # With no bonus for exploring they stall more readily, so a reward that passes has a margin.
        form: dict[str, Any] = {"policy": self.policy.family, "hidden": self.policy.hidden}
        form |= {"steps": self.steps // 2, "exploration": 0}
        for attempt in range(_REHEARSALS):
            rng = np.random.default_rng([iteration.training.seed, 5, attempt])
            fresh = train(simulator, reward=fit.reward, seed=rng, **form)
            gap = matching.target - matching.mean_totals(
                played(iteration, simulator, fresh.policy, 0)
            )
            if not teaches(matching.size(gap), self.gap, iteration.gaps[0]):
                step = _CORRECTION * np.linalg.norm(iteration.average) / np.linalg.norm(gap)
                fit, n_taught = replace(fit, correction=fit.correction + step * gap), 0
            elif (n_taught := n_taught + 1) == _IN_A_ROW:
                return fit
        return self

    def _doubt(self) -> str:
        if self.iteration.is_close:
            return "The feature gap may still be shrinking. Resume to let it settle."
        remedy = "Resume with more steps"
        if self.policy.family == "linear":
            remedy = "A linear policy may be too simple: try a neural one (the extra `neural`)"
        return (
            f"After {self.steps:,} steps the policy's features are still unlike the expert's, so "
            f"the reward does not yet explain them. {remedy}, or check that the demonstrations "
            "come from this environment."
        )

    def curve(self) -> Columns:
        """Return the steps so far and the feature gap, for each batch."""
        return {
            "steps": self.iteration.training.curve.steps,
            "feature_gap": self.iteration.gaps,
        }

    def table(self) -> Columns:
        """Return each weight, and the expert's total less the policy's in standard units."""
        gaps = np.nan * self.weights if self.shortfall is None else self.shortfall[:ENDING]
        return {"feature": self.names, "weight": self.weights, "gap": gaps}

    def title(self) -> str:
        return "A reward from a simulator" + (f": {self.recipe.id}" if self.recipe else "")

    def finding(self) -> str:
        matching = self.iteration.matching
        aims = aims_of(matching.features, self.weights * matching.scale)
        most = listing(sorted(filter(aims.get, aims), key=aims.__getitem__, reverse=True)[:3])
        seeks = f"Above all, the expert seeks {most}." if most else "No feature has any weight."
        return (
            f"{seeks} In {counted(self.steps, 'step')}, the feature "
            f"gap went from {number(self.iteration.gaps[0], 2)} to {number(self.gap, 2)}."
        )

    def facts(self) -> dict[str, str]:
        expert = self.iteration.matching.expert
        shown = f"{counted(len(expert), 'episode')}, {counted(len(expert.observations), 'step')}"
        facts = {"Demonstrations": shown, **self.reward.facts(), "Policy": self.policy.family}
        if np.any(self.correction):
            facts["Weights"] = "corrected, as fresh policies stalled on the plain average"
        facts |= self.recipe.facts() if self.recipe else {}
        return facts | {"Seed": str(self.iteration.training.seed)}

    def caveats(self) -> list[str]:
        matching, said = self.iteration.matching, []
        if self.shortfall is None:
            said += ["It was interrupted, and can be resumed."]
        elif not self.converged:
            said += [self._doubt()]
        if matching.guesses_ends:
            taken = "have ended" if matching.ended.any() else "have been cut"
            said += [
                f"Demonstrations that stop before the time limit are taken to {taken}. If that is "
                "wrong, say so by --episodes (episodes= in Python)."
            ]
        if (longest := matching.expert.lengths.max()) > matching.step_limit:
            said += [
                f"A demonstration has {longest:,} steps, and only the {matching.step_limit:,} "
                "within the time limit are used. If it is several episodes, number them."
            ]
        if (units := default_units(matching.features)) and units.encoder.n_numbers:
            said += ["The features are of the next observation, in the expert's own deviations."]
        return [
            *said,
            "The weights have no standard errors. Where the expert seldom errs they grow with the "
            "run, and only their ratios have a meaning.",
        ]

    def summary(self) -> str:
        return "\n\n".join([super().summary(), *([self.trial.summary()] if self.trial else [])])

    def as_json(self) -> dict[str, Any]:
        return super().as_json() | {
            "constant": self.reward.constant,
            "feature_gap": self.gap,
            "steps": self.steps,
            "converged": self.converged,
            "seed": self.iteration.training.seed,
            "trial": self.trial and self.trial.as_json(),
        }


def sampled_irl(
    env: Environment,
    demonstrations: Any,
    features: Any = None,
    *,
    observation_names: Sequence[str] = (),
    constant: bool = True,
    episodes: str | None = None,
    policy: str = "auto",
    hidden: Sequence[int] = HIDDEN,
    steps: int | None = None,
    checkpoint: FilePath | None = None,
    seed: Seed = None,
    ray: RayAddress = None,
    **settings: Any,
) -> SampledFit:
    """Find the reward behind an expert's episodes, given only a simulator: MaxEnt IRL by sampling.

    The environment's own reward is never read.

    Args:
        env: A Gymnasium id, an environment, a vector environment, or a function that makes one.
        demonstrations: Episodes from their start, with or without actions; see `Trajectories.of`.
        features: Expressions, in a list or by name; a function from arrays of observations, actions
            and next observations to {name: column}; or "neural". By default, each number of the
            next observation and its square, in the expert's units.
        observation_names: One for each number. By default a table's columns, or x0, x1, ….
        constant: Whether the reward has a constant, which sets what ending an episode is worth.
        episodes: Why some demonstrations stop before the time limit: "ended" or "cut".
        policy, hidden: A family, as for `make_policy`.
        steps: Take just this many. By default it stops by itself, after 3 million at most.
        checkpoint: A file that is kept up to date, also on Ctrl-C; see `SampledFit.resume`.
        ray: The address of a Ray cluster, whose cores then share the episodes.
        settings: Fields of `learn.Settings`, such as `discount`.

    Example:
        >>> still = np.tile([1.0, 0.0, 0.0], (201, 1))  # A pendulum that stays upright.
        >>> fit = sampled_irl("Pendulum-v1", [still], {"height": "x0"}, steps=5000, seed=0)
        >>> bool(fit.weights[0] > 0)
        True
    """
    if episodes is not None:
        check_choice("episodes", episodes, ("ended", "cut"))
    if "entropy" in settings:
        raise InputError("The entropy's weight is 1, which fixes the reward's units. Leave it out.")
    budget = _MOST_STEPS if steps is None else check_count("steps", steps)
    chosen = Settings(**settings, entropy=1.0)
    with simulating(env, ray) as simulator, one_blas_thread():
        space = simulator.observation_space
        check_size(features, encoder := Encoder.for_space(space))
        expert = Trajectories.of(demonstrations, space, simulator.action_space)
        training = Training.begun(simulator, policy, hidden, chosen, seed)
        rng, start = np.random.default_rng([training.seed, 3]), training.policy
        if not simulator.has_limit:
            ample = max(_LEAST_LIMIT, _LIMIT_IN_DEMONSTRATIONS * int(expert.lengths.max()))
            simulator.step_limit = min(ample, simulator.step_limit)
        aimless = collect_episodes(simulator, start, _AIMLESS_EPISODES, reward=no_reward, seed=rng)
        named = as_list(observation_names) or expert.names
        phi = features_for(features, expert, aimless, encoder, named, rng)
        rules = {"has_constant": constant, "step_limit": simulator.step_limit, "said": episodes}
        iteration = Iteration.begun(Matching.of(expert, aimless, phi, **rules), training)
        at_random = phi(*aimless.transitions).mean(axis=0)
        begun = SampledFit(start, iteration, at_random, budget, stops_early=steps is None)
        return begun.resume(simulator, checkpoint=checkpoint)
