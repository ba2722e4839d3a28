"""Maximum Entropy inverse RL: the weights of a reward under which observed decisions are likely."""

import math
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from ulterior.core.arrays import as_floats
from ulterior.core.checks import check_choice, check_count
from ulterior.core.errors import ConvergenceWarning, InputError
from ulterior.core.files import FilePath
from ulterior.core.types import Floats
from ulterior.estimate.conditioning import AS_GIVEN, Conditioning
from ulterior.estimate.estimation import (
    MAX_ITERATIONS,
    NoMaximumError,
    check_penalty,
    estimate,
    hold,
)
from ulterior.estimate.inference import ErrorKind
from ulterior.estimate.results import Estimate
from ulterior.imitate.maxent.counted_moves import CountedMoves, counted_moves
from ulterior.imitate.maxent.decisions import Decisions
from ulterior.imitate.maxent.fit import MaxEntFit
from ulterior.imitate.maxent.gradient_ascent import Mixture, ascend
from ulterior.imitate.maxent.objective import (
    Estimator,
    RewardObjective,
    WeightObjective,
    conditioned,
)
from ulterior.imitate.maxent.scores import (
    clusters_of,
    scores_by_cluster,
    scores_by_decision,
    terms_by_cluster,
    terms_by_step,
)
from ulterior.imitate.maxent.unseen import check_unseen
from ulterior.model.checking.alignment import by_label
from ulterior.model.checking.stopping import check_stops
from ulterior.model.demonstrations import Demonstrations, Occupancy
from ulterior.model.features import Features
from ulterior.model.mdp import MDP
from ulterior.plan.soft_values import solve_or_raise

GRADIENT_ITERATIONS = 1000

_MATCHED = 1e-6
_TAMING_PENALTY = 1e-3
_BEYOND_REACH = (
    "No policy matches these feature counts: by chance they lie beyond what any can earn on "
    "average, as happens with a deterministic expert under random dynamics. "
)


def maxent_irl(
    mdp: MDP,
    features: Any,
    demonstrations: Demonstrations | Occupancy | Floats,
    *,
    names: Sequence[str] | None = None,
    estimator: Estimator | None = None,
    errors: ErrorKind | None = None,
    cluster: str | None = None,
    fixed: Mapping[str, float] | None = None,
    l2: ArrayLike = 0.0,
    initial: ArrayLike | None = None,
    solver: Literal["newton", "gradient"] = "newton",
    step_size: float | None = None,
    max_iterations: int | None = None,
    checkpoint: FilePath | None = None,
) -> MaxEntFit:
    """Find w such that the soft-optimal policy for r = w · φ explains the demonstrations.

    The MDP's own rewards, if it has any, play no part. If its transitions were counted, they are
    fitted too, by one likelihood of the counts and the choices.

    Args:
        features: An array (S, d) or (S, A, d), dense or sparse, or whatever `Features.of` takes.
        demonstrations: Episodes, unordered draws, or an exact occupancy.
        names: The features' names.
        estimator: "likelihood" maximises Σ log π(a|s). "matching" equates the expert's feature
            counts with the policy's. The default is the first wherever the data allow it.
        errors: "hessian", "outer-product", "robust" or "none". The default is the inverse Hessian
            where that is valid, and robust errors for matching, sampling weights or a `cluster`.
        cluster: The group of the demonstrations by which robust errors are clustered, if not by
            episode.
        fixed: Weights to hold at given values, by name.
        l2: Subtract ½ l2 · w² from the objective; one number, or one for each feature.
        initial: Weights to start from.
        solver: "gradient" takes `max_iterations` plain steps of `step_size` on the matching
            objective, and returns the last weights and the mixture of every iterate's policy.
        checkpoint: A file that is written after each step. If it exists, the fit goes on from it.

    Example:
        >>> coin = MDP([[[1.0], [1.0]]], discount=0.9)
        >>> shown = Demonstrations(states=[[0, 0, 0, 0]], actions=[[1, 1, 1, 0]])
        >>> maxent_irl(coin, [[[0], [1]]], shown).weights.round(4)  # log 3
        array([1.0986])
    """
    check_choice("solver", solver, ("newton", "gradient"))
    features, observed = Features.of(features, mdp.pairs, names), _observed(demonstrations)
    if isinstance(observed, Occupancy):
        observed = observed.over(mdp.states, mdp.actions)
    mdp = mdp.as_counted()
    decisions = checked_decisions(mdp, observed)
    if solver == "gradient":
        if estimator == "likelihood" or errors not in (None, "none") or cluster or checkpoint:
            raise InputError(
                "The gradient solver only matches features, with no errors and no checkpoint."
            )
        estimator, errors = "matching", "none"
    elif step_size is not None:
        raise InputError('Only solver="gradient" takes a step_size; the default needs none.')
    steps = GRADIENT_ITERATIONS if solver == "gradient" else MAX_ITERATIONS
    steps = steps if max_iterations is None else check_count("max_iterations", max_iterations)
    by_name = {"feature": features.names}
    l2 = check_penalty(by_label("l2", l2, by_name, fill=0.0), len(features))
    fixed = None if fixed is None else dict(fixed.items())
    rewards = RewardObjective(decisions, estimator)
    moves = counted_moves(decisions, rewards.estimator)
    fitted, conditioning = features, AS_GIVEN
    if solver == "newton":  # The textbook's steps are in the features as they were given.
        usable = hold(l2, features.names, fixed)[1] & (l2 == 0)
        fitted, conditioning = conditioned(features, mdp, usable)
    job = _Job(features, observed, errors, cluster, fixed, l2, steps, conditioning, moves)
    objective = WeightObjective(rewards, fitted)
    start = _feasible_start(objective, job, by_label("initial", initial, by_name, fill=0.0))
    if solver == "gradient":
        mixture = ascend(objective, start, steps, step_size, fixed, l2)
        return job.result(objective, job.last_iterate(mixture), mixture)
    try:
        fit = job.result(objective, job.maximise(objective, start, checkpoint))
    except NoMaximumError:
        return _without_match(objective, job, start)
    if fit.estimator == "matching" and _may_be_deterministic(decisions, fit):
        # Luck in the moves can pass for noise in the choices, which hides such an expert.
        exact = _by_likelihood(
            objective, job, start, "Matching cannot see that the expert never errs. "
        )
        return exact if exact.reproduces_expert else fit
    return fit


def checked_decisions(mdp: MDP, observed: Demonstrations | Occupancy) -> Decisions:
    """Return the decisions to fit, or raise if the MDP does not explain where they stop."""
    decisions = Decisions.of(mdp, observed)
    if isinstance(observed, Demonstrations):
        check_stops(observed, mdp)
    return decisions


def _observed(demonstrations: Any) -> Demonstrations | Occupancy:
    if isinstance(demonstrations, Demonstrations | Occupancy):
        return demonstrations
    if isinstance(demonstrations, np.ndarray) and demonstrations.dtype.kind == "f":
        return Occupancy(demonstrations)
    raise InputError(
        f"The demonstrations are a {type(demonstrations).__name__}. Give Demonstrations(states, "
        "actions), what read_steps returns, or an Occupancy."
    )


@dataclass(frozen=True)
class _Job:
    """The caller's choices, which hold for whichever objective is maximised."""

    features: Features
    observed: Demonstrations | Occupancy
    errors: ErrorKind | None
    cluster: str | None
    fixed: Mapping[str, float] | None
    l2: Floats
    max_iterations: int
    conditioning: Conditioning
    moves: CountedMoves | None
    notes: tuple[str, ...] = field(default=())

    def maximise(
        self, objective: WeightObjective, start: Floats, checkpoint: FilePath | None = None
    ) -> Estimate:
        errors, shown = self._error_kind(objective.rewards.estimator), self.observed
        scores = scores_by_decision(objective) if errors == "outer-product" else None
        moves, sweeps = self.moves, objective.rewards.sweeps
        terms = terms_by_step(objective, moves) if moves else None
        if errors == "robust" and isinstance(shown, Demonstrations) and moves:
            terms = terms_by_cluster(objective, moves, shown, self.cluster)
        elif errors == "robust" and isinstance(shown, Demonstrations):
            scores = scores_by_cluster(objective, shown, self.cluster)
        # Where features can be matched, the maximum is minus an entropy, and never above zero.
        capped = objective.rewards.estimator == "matching" and not (self.l2.any() or self.fixed)
        return estimate(
            objective,
            self.features.names,
            start,
            fixed=self.fixed,
            l2=self.l2,
            errors=errors,
            scores=scores,
            max_iterations=self.max_iterations,
            ceiling=1e-6 * objective.rewards.decisions.weights.sum() if capped else math.inf,
            checkpoint=checkpoint,
            nuisance=(lambda: moves.steered(sweeps.values_ahead())) if moves else None,
            terms=terms,
        )

    def _error_kind(self, estimator: Estimator) -> ErrorKind:
        if isinstance(shown := self.observed, Occupancy):
            if self.errors not in (None, "none") or self.cluster:
                raise InputError("An exact occupancy is no sample, so it has no standard errors.")
            return "none"
        if self.cluster:
            clusters_of(shown, self.cluster)
            if self.errors not in (None, "robust"):
                raise InputError(f"Only robust errors can be clustered, not {self.errors!r} ones.")
        if self.errors == "outer-product" and estimator == "matching":
            raise InputError("Outer-product errors are for the likelihood; use robust ones.")
        if self.errors == "outer-product" and self.moves:
            raise InputError(
                "With counted transitions, outer-product errors are too small. Use the default "
                "ones, or robust ones."
            )
        plain = estimator == "likelihood" and shown.weight_kind != "sampling" and not self.cluster
        return self.errors or ("hessian" if plain else "robust")

    def last_iterate(self, mixture: Mixture) -> Estimate:
        free = hold(mixture.iterates[-1], self.features.names, self.fixed)[1]
        gaps = np.abs(mixture.gaps)
        converged = bool((gaps[-1] <= _MATCHED * gaps.max(axis=0) + 1e-13).all())
        if not converged:
            message = (
                f"After {len(gaps):,} gradient steps, features differ by {gaps[-1].max():.2g}."
            )
            warnings.warn(message, ConvergenceWarning, stacklevel=3)
        return Estimate(
            names=self.features.names,
            weights=mixture.iterates[-1],
            covariance=None,
            flat_directions=None,
            is_fixed=~free,
            is_unidentified=np.zeros_like(free),
            is_unbounded=np.zeros_like(free),
            l2=self.l2 * free,
            objective=mixture.objective,
            converged=converged,
            iterations=len(gaps),
            trace=mixture.trace,
            errors="none",
            error_unit=None,
            n_error_units=None,
        )

    def result(
        self, objective: WeightObjective, found: Estimate, mixture: Mixture | None = None
    ) -> MaxEntFit:
        rewards, decisions = objective.rewards, objective.rewards.decisions
        if found.nuisance is not None:  # The search followed the values only as closely as needed.
            rewards.sweeps.move(found.nuisance)
            solve_or_raise(rewards.sweeps, objective.features.rewards(found.weights))
        check_unseen(replace(decisions, mdp=rewards.sweeps.mdp), (objective.features, found))
        found = self.conditioning.restored(found)
        mdp, policy = rewards.solved(self.features.rewards(found.weights))
        log_likelihood = math.nan
        if rewards.estimator == "likelihood":
            log_likelihood = min(found.objective, 0.0)
        elif decisions.timed:
            log_likelihood = float(np.sum(decisions.weights * decisions.log_probabilities(policy)))
        reproduced = bool(found.unbounded) and decisions.timed
        return MaxEntFit(
            **vars(found),
            log_likelihood=log_likelihood,
            n_observations=float(decisions.weights.sum()),
            notes=self.notes,
            mdp=mdp,
            features=self.features,
            demonstrations=self.observed,
            policy=policy if mixture is None else mixture.policy,
            estimator=rewards.estimator,
            cluster=self.cluster,
            reproduces_expert=reproduced
            and bool(decisions.odds_against_best(policy).min() > 0.999),
            iterates=None if mixture is None else mixture.iterates,
        )


def _without_match(objective: WeightObjective, job: _Job, start: Floats) -> MaxEntFit:
    """Return the most useful finite weights when the matching objective rises without limit."""
    if objective.rewards.decisions.timed:
        return _by_likelihood(objective, job, start, _BEYOND_REACH)
    objective.evaluate(start)
    first = objective.curvature(start).matrix
    note = "A slight penalty keeps the weights finite; many others would do as well."
    l2 = _TAMING_PENALTY * (first if first.ndim == 1 else first.diagonal())
    job = replace(job, l2=l2, errors="none", cluster=None, notes=(_BEYOND_REACH + note,))
    return job.result(objective, job.maximise(objective, start))


def _by_likelihood(matching: WeightObjective, job: _Job, start: Floats, why: str) -> MaxEntFit:
    job = replace(job, notes=(why + "The likelihood was maximised in its place.",))
    rewards = RewardObjective(matching.rewards.decisions, "likelihood")
    objective = WeightObjective(rewards, matching.features)
    return job.result(objective, job.maximise(objective, start))


def _may_be_deterministic(decisions: Decisions, fit: MaxEntFit) -> bool:
    predictable = fit.log_likelihood > math.log(0.5) * fit.n_observations
    return predictable and not (fit.reproduces_expert or fit.l2.any()) and decisions.never_vary()


def _feasible_start(objective: WeightObjective, job: _Job, initial: ArrayLike | None) -> Floats:
    """Return weights at which the soft values are finite.

    With discount 1 and no horizon they seldom are at w = 0, since entropy alone adds up for ever.
    A discount keeps them finite, and as it nears 1 the best weights enter the feasible region.
    """
    names, rewards = job.features.names, objective.rewards
    given = np.zeros(len(names)) if initial is None else as_floats("initial", initial)
    if given.shape != (len(names),) or not np.isfinite(given).all():
        raise InputError(f"initial must be {len(names):,} finite weights, one for each feature.")
    start = hold(job.conditioning.inward(given), names, job.fixed)[0]
    if rewards.mdp.horizon is not None or rewards.mdp.discount < 1:
        return start
    for discount in 1 - np.logspace(-1, -7, 7):
        if objective.evaluate(start) is not None:
            return start
        eased = replace(rewards.decisions, mdp=rewards.mdp.replace(discount=discount))
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            start = estimate(
                WeightObjective(RewardObjective(eased, "likelihood"), objective.features),
                names,
                start,
                fixed=job.fixed,
                l2=job.l2,
                errors="none",
                max_iterations=100,
            ).weights
    solve_or_raise(rewards.sweeps, objective.features.rewards(start))
    return start
