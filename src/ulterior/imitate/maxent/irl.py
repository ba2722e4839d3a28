"""Maximum Entropy inverse RL: the weights of a reward under which observed decisions are likely.

The model is Ziebart's (2008, 2010), which economists know as dynamic discrete choice (Rust, 1987).
`plan.equations` states its mathematics.
"""

import math
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Literal, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from ulterior.core.arrays import as_floats
from ulterior.core.errors import InputError
from ulterior.core.files import FilePath
from ulterior.core.text import p_value
from ulterior.core.threads import one_blas_thread
from ulterior.core.types import Floats
from ulterior.estimate.conditioning import AS_GIVEN, Conditioning, Design
from ulterior.estimate.estimates import Estimate
from ulterior.estimate.estimation import NoMaximumError, estimate, quietly
from ulterior.estimate.inference import ErrorKind
from ulterior.estimate.linear_fit import LinearFit
from ulterior.estimate.objective import MOST_WEIGHTS_FOR_MATRIX, finite_at
from ulterior.estimate.optimiser import MAX_ITERATIONS
from ulterior.estimate.outcomes import Counterfactual, Over
from ulterior.imitate.maxent.constant import (
    ConstantTest,
    constant_in,
    needs_constant,
    with_constant,
)
from ulterior.imitate.maxent.counted_moves import (
    CountedMoves,
    check_countable,
    has_counted_moves,
    has_uncertain_paths,
)
from ulterior.imitate.maxent.counterfactuals import counterfactual, nudged_with_transitions
from ulterior.imitate.maxent.decisions import Decisions
from ulterior.imitate.maxent.gradient_ascent import Mixture, ascend
from ulterior.imitate.maxent.objective import (
    Estimator,
    RewardObjective,
    WeightObjective,
    conditioned,
    design_of,
)
from ulterior.imitate.maxent.on_device import weight_objective
from ulterior.imitate.maxent.steps import (
    MaxEntSpecification,
    StepFit,
    StepSample,
    StepsInNewStates,
    checked_decisions,
)
from ulterior.imitate.maxent.unseen import check_unseen
from ulterior.model.changes import Changes
from ulterior.model.checking.alignment import by_label
from ulterior.model.demonstrations import Demonstrations, Occupancy
from ulterior.model.features import Features
from ulterior.model.mdp import MDP
from ulterior.plan.soft.device.runtime import Device, uses_gpu
from ulterior.plan.soft_values import leave_gpu, soft_policy, soft_value_iteration

GRADIENT_ITERATIONS = 1000

_TAMING_PENALTY = 1e-3
_WEIGHTS_WORTH_BLAS_THREADS = 256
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
    constant: bool | None = None,
    initial: ArrayLike | None = None,
    solver: Literal["newton", "gradient"] = "newton",
    step_size: float | None = None,
    max_iterations: int | None = None,
    checkpoint: FilePath | None = None,
    device: Device = "cpu",
) -> "MaxEntFit":
    """Find w such that the soft-optimal policy for r = w · φ explains the demonstrations.

    The MDP's own rewards, if it has any, play no part; its final values do. If its transitions
    were counted, they are fitted too, by one likelihood of the counts and the choices.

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
        constant: Where choices decide how long episodes last and no features count the steps, True
            adds a constant for each step, and False holds it at 0. By default it is held at 0, and
            that is tested: see `MaxEntFit.constant_test`.
        initial: Weights to start from.
        solver: "gradient" takes `max_iterations` plain steps of `step_size` on the matching
            objective, and returns the last weights and the mixture of every iterate's policy.
        checkpoint: A file that is written after each step. If it exists, the fit goes on from it.
        device: "gpu" runs the sweeps on a GPU. A saved fit, a refit and an analysis need none.

    Example:
        >>> coin = MDP([[[1.0], [1.0]]], discount=0.9)
        >>> shown = Demonstrations(states=[[0, 0, 0, 0]], actions=[[1, 1, 1, 0]])
        >>> maxent_irl(coin, [[[0], [1]]], shown).weights.round(4)  # log 3
        array([1.0986])
    """
    uses_gpu(device)
    features = Features.of(features, mdp.pairs, names)
    observed, decisions = checked_decisions(mdp, features, demonstrations)
    if constant and needs_constant(mdp, features):
        features = with_constant(features)
    if solver == "gradient":
        if estimator == "likelihood" or errors not in (None, "none") or cluster or checkpoint:
            raise InputError(
                "The gradient solver only matches features, with no errors and no checkpoint."
            )
        estimator, errors = "matching", "none"
    if max_iterations is None:
        max_iterations = GRADIENT_ITERATIONS if solver == "gradient" else MAX_ITERATIONS
    by_name = {"feature": features.names}
    specification = MaxEntSpecification(
        estimator=estimator or ("likelihood" if decisions.timed else "matching"),
        errors=errors,
        cluster=cluster,
        fixed={} if fixed is None else dict(fixed.items()),
        l2=as_floats("l2", by_label("l2", l2, by_name, fill=0.0)).tolist(),
        solver=solver,
        step_size=step_size,
        constant=constant,
        max_iterations=max_iterations,
    )
    check_countable(decisions, specification.estimator)
    initial = by_label("initial", initial, by_name, fill=0.0)
    # The sweeps need the cores more than the products of a few weights do.
    with one_blas_thread() if len(features) < _WEIGHTS_WORTH_BLAS_THREADS else nullcontext():
        conditioning = AS_GIVEN  # The gradient solver steps in the features as they were given.
        if solver == "newton":
            usable = specification.is_free(features.names)
            conditioning = Conditioning.of(design_of(features, decisions.mdp), usable)
        problem = _Problem(features, observed, decisions, specification, conditioning, device)
        return _solved(problem, problem.feasible_start(initial), checkpoint)


def _solved(problem: "_Problem", start: Floats, checkpoint: FilePath | None) -> "MaxEntFit":
    if (chosen := problem.specification).solver == "gradient":
        return problem.result(*ascend(problem.objective, start, chosen, chosen.step_size))
    try:
        fit = problem.fit(start, checkpoint)
    except NoMaximumError:
        return problem.without_match(start)
    if fit.estimator == "matching" and _may_be_deterministic(problem.decisions, fit):
        # Luck in the moves can pass for noise in the choices, which hides such an expert.
        exact = problem.by_likelihood(start, "Matching cannot see that the expert never errs. ")
        return exact if exact.reproduces_expert else fit
    return fit


class TransitionTest(NamedTuple):
    """How far the counts' log-likelihood fell to suit the choices. The p-value errs high."""

    fall: float
    degrees_of_freedom: int
    p_value: float


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class MaxEntFit(StepFit, LinearFit):
    """Fitted weights, with the model and the data that they belong to.

    Attributes:
        mdp: The MDP with the fitted rewards; and if they were counted, the fitted transitions.
        policy: Its soft-optimal policy; or from the gradient solver, the mixture of the iterates.
        reproduces_expert: Whether the weights ran off while making every observed action the best.
        iterates: From the gradient solver, the weights at each of its steps.
    """

    features: Features
    demonstrations: Demonstrations | Occupancy
    reproduces_expert: bool = False
    iterates: Floats | None = None

    def covering(self, data: Any) -> "MaxEntFit":
        if not isinstance(data, StepsInNewStates):
            return self
        if (features := self.extended(data.features)).names != self.names:
            raise InputError("These steps were read for another model. Use read_like on this fit.")
        rewards = features.rewards(self.weights)
        discount = 0 if data.mdp.is_one_shot else self.mdp.discount
        mdp = data.mdp.replace(discount=discount, pair_rewards=rewards)
        policy, record = soft_value_iteration(mdp).policy, data.step_format or self.step_format
        return replace(self, mdp=mdp, features=features, policy=policy, step_format=record)

    def extended(self, features: Features) -> Features:
        """Return its own features, given those that its tables or model file define."""
        return features

    def with_parameters(self, parameters: Floats) -> Self:
        weights, probabilities = np.split(parameters, [len(self.names)])
        mdp = self.mdp.with_probabilities(probabilities) if len(probabilities) else self.mdp
        mdp = mdp.replace(pair_rewards=self.features.rewards(weights))
        return replace(self, weights=weights, mdp=mdp, policy=soft_value_iteration(mdp).policy)

    def sample_of(self, data: Any = None, by: str | None = None) -> StepSample:
        return replace(super().sample_of(data, by), conditioner=self.conditioning)

    def refit(
        self,
        demonstrations: Demonstrations | Occupancy | Floats | None = None,
        *,
        mdp: MDP | None = None,
        features: Any = None,
        **options: Any,
    ) -> "MaxEntFit":
        """Fit again with other data, dynamics, features or options of `maxent_irl`."""
        if isinstance(demonstrations, StepsInNewStates) and mdp is None and features is None:
            wider = self.covering(demonstrations)
            return wider.refit(demonstrations, mdp=wider.mdp, **options)
        search: dict[str, Any] = {"solver": "newton", "step_size": None, "max_iterations": None}
        same = vars(self.specification) | search
        if "errors" in options:
            same["cluster"] = None
        if features is None:
            # Weights that ran off would be a start with no curvature left to steer by.
            afresh = self.unbounded or options.get("constant")
            features, same["initial"] = self.features, None if afresh else self.weights
            if np.ndim(same["l2"]):  # By name, since a constant may join them.
                same["l2"] = dict(zip(self.names, same["l2"], strict=True))
            if options.get("constant") is False and (name := constant_in(self.names)):
                options["fixed"] = {**(options.get("fixed", same["fixed"]) or {}), name: 0.0}
        else:
            same |= {"fixed": None, "l2": 0.0}
        shown = self.demonstrations if demonstrations is None else demonstrations
        fit = maxent_irl(mdp or self.mdp, features, shown, **same | options)
        return replace(fit, step_format=self.step_format)

    @property
    def discount(self) -> float:
        return self.mdp.discount

    @property
    def horizon(self) -> int | None:
        return self.mdp.horizon

    def discounted(self, discount: float, **changes: Any) -> "MaxEntFit":
        if self.mdp.is_one_shot:
            raise InputError("One-shot choices have no future, so they say nothing of a discount.")
        mdp = self.mdp.as_declared().replace(discount=float(discount))
        return self.refit(mdp=mdp, **{"initial": None} | changes)

    def design(self) -> Design:
        return design_of(self.features, self.mdp)

    def maximand(self, conditioning: Conditioning) -> WeightObjective:
        rewards = RewardObjective(Decisions.of(self.mdp, self.demonstrations), self.estimator)
        return WeightObjective(rewards, conditioned(self.features, self.mdp, conditioning))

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
        changes = {"features": features, "transitions": transitions, "start": start, "close": close}
        found = counterfactual(
            self, Features.rewards, self.weights, **changes, change=change, over=over, steps=steps
        )
        if not has_uncertain_paths(self.mdp):
            return found
        return found._replace(
            parameters=np.append(self.weights, self.mdp.probabilities),
            nudged=partial(nudged_with_transitions, self),
            uncertain="the weights and the counted transitions",
        )

    @cached_property
    def transition_test(self) -> TransitionTest | None:
        """Whether the choices agree with the counted transitions, if those were fitted too."""
        if self.nuisance is None or self.sampled or not self.converged:
            return None
        from scipy.special import chdtrc

        moves, seen = CountedMoves(self.mdp), Decisions.of(self.mdp, self.demonstrations).tallied
        states = np.unique(seen.cells(seen.keys)) % self.mdp.n_states
        offered = np.diff(self.mdp.pairs.offsets)[states]
        # The fall is part of the gap to a model with free choices, and of that to free moves.
        freedom = max(min(moves.n_free, int(np.sum(offered - 1)) - self.n_parameters), 1)
        fall = moves.fall(self.nuisance)
        return TransitionTest(fall, freedom, float(chdtrc(freedom, 2 * fall)))

    @property
    def constant_test(self) -> ConstantTest | None:
        """Whether a constant for each step is missing; None if none can be, or with no errors."""
        z = self.omitted_z
        return None if z is None else ConstantTest(z, math.erfc(abs(z) / math.sqrt(2)))

    @property
    def _took_counts_as_exact(self) -> bool:
        """True only of a fit from a file, since `maxent_irl` would have fitted them."""
        return self.converged and self.nuisance is None and has_counted_moves(self.mdp)

    def fault(self) -> str | None:
        if self._took_counts_as_exact:
            return "it takes its counted transitions as exact, which a new fit would not"
        return super().fault()

    def likelihood_fault(self) -> str | None:
        if self.estimator != "likelihood":
            return "it matches feature counts, and does not maximise the likelihood"
        if isinstance(self.demonstrations, Occupancy):
            return "an exact occupancy is no sample"
        return super().likelihood_fault()

    def title(self) -> str:
        by = "maximum likelihood" if self.estimator == "likelihood" else "matching feature counts"
        if self.mdp.is_one_shot:
            return f"Multinomial (conditional) logit, by {by}"
        name = "Dynamic discrete choice (MaxEnt IRL)" if self.variables else None
        return f"{name or 'Maximum Entropy inverse RL'}, by {by}"

    def _on_constant(self) -> list[str]:
        return [test.warning()] if (test := self.constant_test) and test.rejects else []

    def finding(self) -> str:
        return " ".join([*self._on_constant(), super().finding()])

    def facts(self) -> dict[str, str]:
        facts = super().facts()
        if missing := self.constant_test:
            weak = ", though matching seldom shows one" * (self.estimator == "matching")
            verdict = "seems to be MISSING" if missing.rejects else f"no sign of one{weak}"
            facts["Constant for each step"] = f"{verdict} (z = {missing.statistic:.2f})"
        if not (test := self.transition_test):
            return facts
        verdict = "DISAGREE" if test.p_value < 0.05 else "agree"
        said = f"the choices {verdict} with the counts ({p_value(test.p_value)})"
        above = {name: facts[name] for name in ("Model", "Data", "Transitions")}
        return above | {"Test of transitions": said} | facts

    def misfits(self) -> list[str]:
        said = self._on_constant()
        if (test := self.transition_test) and test.p_value < 0.05:
            said.append(
                "The transitions had to move further from their counts than chance explains "
                f"({p_value(test.p_value)}). The reward lacks a feature, or the "
                "discount is wrong, or the decider expects other moves than those that happen."
            )
        return said

    def caveats(self) -> list[str]:
        said = [*self.misfits(), *super().caveats()]
        if self.reproduces_expert:
            said.insert(
                0,
                "The expert looks deterministic. The fitted policy reproduces every observed "
                "decision, and many other weights would too, so read only the policy as a finding.",
            )
        if self.iterates is not None:
            said.append(
                "These are the gradient solver's last weights, and the policy is the mixture of "
                "all its iterates. It does not look for unidentified or unbounded weights."
            )
        if self.errors == "hessian" and self.estimator == "matching":
            said.append(
                "These errors are not valid with matching, unless moves are deterministic; robust "
                "ones are."
            )
        if self._took_counts_as_exact:
            said.append(f"These weights are too small, and so are their errors: {self.fault()}.")
        remarks = self.features.recipe.remarks() if self.features.recipe else []
        return [*said, *remarks, *self.mdp.notes]

    def as_json(self) -> dict[str, Any]:
        timing = {"discount": self.mdp.discount, "horizon": self.mdp.horizon}
        tests = {"transition_test": self.transition_test, "constant_test": self.constant_test}
        test = {name: found._asdict() for name, found in tests.items() if found}
        return super().as_json() | {"estimator": self.estimator} | timing | test


@dataclass(frozen=True)
class _Problem:
    """What is to be fitted, and how."""

    features: Features
    observed: Demonstrations | Occupancy
    decisions: Decisions
    specification: MaxEntSpecification
    conditioning: Conditioning
    device: Device

    @cached_property
    def errors(self) -> ErrorKind:
        chosen, shown = self.specification, self.decisions.shown
        if shown is None:
            if chosen.errors not in (None, "none") or chosen.cluster:
                raise InputError("An exact occupancy is no sample, so it has no standard errors.")
            return "none"
        if chosen.errors == "outer-product" and has_counted_moves(self.decisions.mdp):
            raise InputError(
                "With counted transitions, outer-product errors are too small. Use the default "
                "ones, or robust ones."
            )
        return chosen.error_kind(
            chosen.estimator == "likelihood" and shown.weight_kind != "sampling"
        )

    @cached_property
    def objective(self) -> WeightObjective:
        decisions, chosen = self.decisions, self.specification
        features = conditioned(self.features, decisions.mdp, self.conditioning)
        matches = chosen.estimator == "matching" and self.errors != "none"
        by_unit = self.errors == "robust" or chosen.cluster or matches
        units = decisions.units(chosen.cluster) if by_unit else None
        return weight_objective(decisions, features, self.device, chosen.estimator, units)

    def feasible_start(self, initial: ArrayLike | None) -> Floats:
        """Return weights at which the soft values are finite.

        With discount 1 and no horizon they seldom are at w = 0, as entropy alone adds up for ever.
        A discount keeps them finite, and as it nears 1 the best weights enter the feasible region.
        """
        names, mdp, chosen = self.features.names, self.decisions.mdp, self.specification
        given = np.zeros(len(names)) if initial is None else as_floats("initial", initial)
        if given.shape != (len(names),) or not np.isfinite(given).all():
            raise InputError(
                f"initial must be {len(names):,} finite weights, one for each feature."
            )
        start = chosen.with_fixed(self.conditioning.inward(given), names)
        if mdp.horizon is not None or mdp.discount < 1:
            return start
        for discount in 1 - np.logspace(-1, -7, 7):
            if self.objective.at(start):
                return start
            # Any choices will do for this, even those that stand in for visits to states.
            changes: dict[str, Any] = {"timed": True, "states_only": False}
            decisions = replace(self.decisions, mdp=mdp.replace(discount=discount), **changes)
            eased = weight_objective(decisions, self.objective.features, self.device)
            rough = replace(chosen, errors="none", max_iterations=100)
            with quietly():
                start = estimate(eased, names, start, rough).weights
        self.objective.solved(start)
        return start

    def fit(self, start: Floats, checkpoint: FilePath | None = None) -> MaxEntFit:
        chosen, objective, mdp = self.specification, self.objective, self.decisions.mdp
        may_test = chosen.constant is None and self.errors != "none"
        may_test &= len(self.features) < MOST_WEIGHTS_FOR_MATRIX
        if is_tested := may_test and needs_constant(mdp, objective.features):
            objective = objective.widened(with_constant(objective.features))
        moves = CountedMoves(mdp) if has_counted_moves(mdp) else None
        # Where features can be matched, the maximum is minus an entropy, and never above zero.
        capped = chosen.estimator == "matching" and chosen.is_free(self.features.names).all()
        headroom = 1e-6 + np.ptp(np.append(mdp.values_at_end, 0))  # But for the final values.
        found = estimate(
            objective,
            self.features.names,
            start,
            replace(chosen, errors=self.errors),
            ceiling=headroom * self.decisions.weights.sum() if capped else math.inf,
            checkpoint=checkpoint,
            nuisance=(lambda weights: moves.steered(objective.solved(weights))) if moves else None,
            terms=moves.terms(objective) if moves else None,
            omitted=is_tested,
            rough=objective.short_sighted,
        )
        return self.result(found)

    def result(self, found: Estimate, mixture: Mixture | None = None) -> MaxEntFit:
        decisions = self.decisions
        solved = self.objective.solved(found.parameters)
        mdp = solved.sweeps.mdp
        check_unseen(replace(decisions, mdp=mdp), (self.objective.features, found))
        found = self.conditioning.restored(found)
        mdp = mdp.replace(pair_rewards=self.features.rewards(found.weights))
        policy = soft_policy(mdp, solved)
        is_likelihood = self.specification.estimator == "likelihood"
        ran_off = bool(found.unbounded) and decisions.timed
        fit = MaxEntFit(
            **vars(found),
            specification=self.specification,
            log_likelihood=min(found.objective, 0.0)
            if is_likelihood
            else decisions.log_likelihood(policy),
            n_observations=float(decisions.weights.sum()),
            mdp=mdp,
            features=self.features,
            demonstrations=self.observed,
            policy=policy if mixture is None else mixture.policy,
            reproduces_expert=ran_off and bool(decisions.odds_against_best(policy).min() > 0.999),
            iterates=None if mixture is None else mixture.iterates,
        )
        leave_gpu(policy)
        return fit

    def without_match(self, start: Floats) -> MaxEntFit:
        """Return the most useful finite weights when the matching objective rises without limit."""
        if self.decisions.timed:
            return self.by_likelihood(start, _BEYOND_REACH)
        note = "A slight penalty keeps the weights finite; many others would do as well."
        l2 = (_TAMING_PENALTY * finite_at(self.objective, start).curvature().diagonal).tolist()
        return self._instead(start, _BEYOND_REACH + note, l2=l2, errors="none", cluster=None)

    def by_likelihood(self, start: Floats, why: str) -> MaxEntFit:
        note = why + "The likelihood was maximised in its place."
        return self._instead(start, note, estimator="likelihood")

    def _instead(self, start: Floats, note: str, **changes: Any) -> MaxEntFit:
        """Any new penalty is on the conditioned weights, as was the curvature that it suits."""
        other = replace(self, specification=replace(self.specification, **changes))
        return replace(other.fit(start), notes=(note,))


def _may_be_deterministic(decisions: Decisions, fit: MaxEntFit) -> bool:
    predictable = fit.log_likelihood > math.log(0.5) * fit.n_observations
    return predictable and not (fit.reproduces_expert or fit.l2.any()) and decisions.never_vary()
