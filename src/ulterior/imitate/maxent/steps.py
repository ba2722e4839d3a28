"""What every fit to decisions in an MDP shares, whatever the form of its reward."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, Self

import numpy as np

from ulterior.core.archive.file import Saveable
from ulterior.core.arrays import dense, distinct, members, renumber, sums_by
from ulterior.core.checks import check_choice, check_positive
from ulterior.core.errors import InputError
from ulterior.core.resources import require_memory
from ulterior.core.text import counted, listing, number, suggestion
from ulterior.core.types import Bools, Floats, Ints
from ulterior.estimate.estimation import FitSpecification
from ulterior.estimate.fit import OTHER_CHOICES, OTHER_DATA, Fit, totals_agree
from ulterior.estimate.samples import Choices, Sample
from ulterior.imitate.maxent import contrasts
from ulterior.imitate.maxent.counted_moves import CountedMoves, has_counted_moves
from ulterior.imitate.maxent.decisions import Decisions
from ulterior.imitate.maxent.objective import (
    Estimator,
    RewardObjective,
    WeightObjective,
    conditioned,
)
from ulterior.model.checking.stopping import check_stops
from ulterior.model.counting import recount
from ulterior.model.demonstrations import Demonstrations, Occupancy
from ulterior.model.features import Features
from ulterior.model.labels import LabelColumn, Labels
from ulterior.model.mdp import MDP
from ulterior.model.pairs import Pairs
from ulterior.model.policies.tabular import TabularPolicy
from ulterior.plan.soft.sweeps import NO_CELLS
from ulterior.plan.soft_values import solve_or_raise, sweeps_for

# Sizes beyond which a job takes more than some seconds.
_MOST_SWEPT, _MOST_ROWS = 2e8, 3_000_000
_SWEEPS_FOR_NO_HORIZON, _OVERHEAD_OF_A_SWEEP = 300, 1500


@dataclass(frozen=True, kw_only=True)
class MaxEntSpecification(FitSpecification):
    """The choices of a fit to decisions; see `maxent_irl` for the fields."""

    estimator: Estimator = "likelihood"
    solver: Literal["newton", "gradient"] = "newton"
    step_size: float | None = None
    constant: bool | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("estimator", self.estimator, ("likelihood", "matching"))
        check_choice("solver", self.solver, ("newton", "gradient"))
        if self.step_size is not None:
            if self.solver != "gradient":
                raise InputError(
                    'Only solver="gradient" takes a step_size; the default needs none.'
                )
            check_positive("step_size", self.step_size)
        if self.errors == "outer-product" and self.estimator == "matching":
            raise InputError("Outer-product errors are for the likelihood; use robust ones.")


class StepsInNewStates(Demonstrations):
    """Decisions in more states than a fit has.

    Attributes:
        mdp, features: For the fit's states, in their order, and then the new ones.
        step_format: A model file's record for those states, if it has changed.
    """

    mdp: MDP
    features: Features
    step_format: Saveable | None

    @classmethod
    def of(cls, log: Demonstrations, mdp: MDP, features: Features, step_format: Any = None) -> Self:
        made = cls.from_rows(**log.saved_fields())
        vars(made).update(mdp=mdp, features=features, step_format=step_format)
        return made

    @classmethod
    def after(cls, fitted: Features, log: Demonstrations, features: Features) -> Self:
        """Return one-shot choices in sets of their own, which follow those that were `fitted`."""
        old, new = fitted.pairs, features.pairs
        actions = old.action_labels.followed_by(new.action_labels)
        codes = actions.find(new.action_labels.values).astype(np.int32)
        order = np.argsort(new.states * np.int64(len(actions)) + codes[new.actions], kind="stable")
        states = old.state_labels.followed_by(new.state_labels)
        count = old.n_states + new.n_states
        pairs = Pairs(
            np.append(old.offsets, len(old) + new.offsets[1:]),
            np.append(old.actions, codes[new.actions[order]]),
            states if len(states) == count else Labels(count),
            actions,
        )
        matrix = np.vstack([fitted.for_pairs(fitted.dense()), features.matrix[order]])
        log = log.replace(states=log.states + old.n_states, actions=codes[log.actions])
        return cls.of(log, MDP.one_shot(pairs), replace(features, pairs=pairs, matrix=matrix))

    def select(self, episodes: Any) -> Self:
        return self.of(super().select(episodes), self.mdp, self.features, self.step_format)

    def replace(self, **changes: Any) -> Self:
        return self.of(super().replace(**changes), self.mdp, self.features, self.step_format)


def checked_decisions(
    mdp: MDP, features: Features, given: Any
) -> tuple[Demonstrations | Occupancy, Decisions]:
    """Return a user's demonstrations and their decisions, if the MDP explains where they stop."""
    features.within(mdp.horizon)
    if isinstance(given, np.ndarray) and given.dtype.kind == "f":
        given = Occupancy(given)
    if isinstance(given, Occupancy):
        given = given.over(mdp.states, mdp.actions)
    elif not isinstance(given, Demonstrations):
        raise InputError(
            f"The demonstrations are a {type(given).__name__}. Give Demonstrations(states, "
            "actions), what read_steps returns, or an Occupancy."
        )
    decisions = Decisions.of(mdp.as_counted(), given)
    if isinstance(given, Demonstrations):
        check_stops(given, decisions.mdp)
    if decisions.states_only and features.by_pair:
        for step in range(features.n_steps or 1):
            _require_same_for_each_action(features.at(step))
    return given, decisions


def _require_same_for_each_action(features: Features) -> None:
    pairs, matrix = features.pairs, features.matrix
    rows, columns = (matrix != matrix[pairs.offsets[pairs.states]]).nonzero()
    if len(rows):
        raise InputError(
            f"Feature {features.names[columns[0]]!r} depends on the action, as in "
            f"{pairs.describe(rows[0])}, so visits to states alone do not give its total. Give an "
            "occupancy of states and actions, or leave that feature out."
        )


@dataclass(frozen=True, eq=False, kw_only=True)
class StepSample(Sample):
    """Decisions in an MDP."""

    observation = "decision"
    shown: Demonstrations
    decisions: Decisions
    features: Features

    def objective(self, weights: Floats | None = None) -> WeightObjective:
        keys, index = self._distinct  # A mixture asks often, and they need sorting only once.
        totals = sums_by(index, self.weights if weights is None else weights, len(keys))
        decisions = Decisions(self.timed.mdp.as_counted(), keys, totals)
        if (
            self.is_exogenous
            and self.features.by_pair
            and 0 < 2 * np.count_nonzero(totals) < len(keys)
        ):
            return _among_those_seen(decisions.tallied, self._conditioned)
        sweeps = None if weights is None else self._whole.rewards.sweeps
        return WeightObjective(RewardObjective(decisions, sweeps=sweeps), self._conditioned)

    def log_probabilities(self, at: Floats) -> Floats | None:
        keys, index = self._distinct
        logs = self._whole.log_probabilities(at, *self.decisions.split(keys))
        return None if logs is None else logs[index]

    def gradients(self, at: Floats, weights: Floats) -> Floats:
        contrast = contrasts.likelihood(replace(self.decisions, weights=weights))
        features, sweeps = self._whole.features, self._whole.solved(at).sweeps
        found = sweeps.differentiate(features, NO_CELLS, "cells", contrast.probes)
        return contrast.gradients(self.units, features, found)

    def repeated(self, counts: Floats) -> Demonstrations:
        shown, name = self.shown, self.units.name
        codes = shown.groups[name].codes if name in shown.groups else shown.episode_of
        factors = self.units.multipliers(counts)[codes]
        return shown.replace(
            weights=factors if shown.weights is None else factors * shown.weights,
            weight_kind=shown.weight_kind or "frequency",
            episodes=shown.episodes or "cut",  # The whole log has been judged; a part need not be.
        )

    def scaled(self, factors: Floats | float) -> Self:
        decisions = self.decisions.weighted(self.weights * factors)
        return replace(super().scaled(factors), decisions=decisions)

    def alternatives(self) -> tuple[Ints, Floats] | None:
        if self.decisions.mdp.discount:
            return None
        choices, times, pairs = self.timed.menus
        offsets, entries = members(choices.offsets, choices.menu_of[choices.taken])
        require_memory(24.0 * len(entries) * len(self.features), "The options", "Use fewer rows.")
        taken = np.repeat(choices.taken, np.diff(offsets))
        rows = dense(self._conditioned.of_pairs(pairs, times))
        others = entries != taken
        return offsets - np.arange(len(offsets)), rows[entries[others]] - rows[taken[others]]

    @property
    def is_exogenous(self) -> bool:
        return self.decisions.mdp.is_one_shot

    @property
    def follows(self) -> Bools:
        if self.is_exogenous:
            return super().follows
        return np.asarray(np.diff(self.decisions.column(self.shown.episode_of)) == 0)

    @property
    def choices(self) -> Choices:
        return self.timed.menus[0]

    def column(self, name: str) -> LabelColumn:
        if name not in (groups := self.shown.groups):
            if name == "step" and self.shown.ordered:
                steps, codes = distinct(self.decisions.column(self.shown.steps))
                return LabelColumn(codes, Labels(len(steps), steps))
            raise InputError(
                f"The fit kept no column {name!r}.{suggestion(name, list(groups))} Fit again with "
                f"--group {name} (groups= in Python)."
            )
        return LabelColumn(self.decisions.column(groups[name].codes), groups[name].labels)

    def marks(self) -> Ints:
        return np.flatnonzero(np.diff(self.decisions.column(self.shown.actions)))

    @cached_property
    def nuisance(self) -> CountedMoves | None:
        if not has_counted_moves(mdp := self.decisions.mdp):
            return None
        return CountedMoves(mdp).steered(solve_or_raise(sweeps_for(mdp), mdp.pair_rewards))

    @cached_property
    def outcomes(self) -> Ints | None:
        return self.nuisance.seen_in(self.decisions) if self.nuisance else None

    @cached_property
    def _conditioned(self) -> Features:
        return conditioned(self.features, self.decisions.mdp, self.conditioning)

    @cached_property
    def _whole(self) -> WeightObjective:
        return self.objective()

    @cached_property
    def _distinct(self) -> tuple[Ints, Ints]:
        mdp = self.decisions.mdp
        return renumber(self.decisions.keys, (mdp.horizon or 1) * len(mdp.pairs))

    @property
    def timed(self) -> Decisions:
        if not self.decisions.timed:
            raise InputError(
                "With a horizon, a decision's probability depends on its time, which unordered "
                "draws do not give."
            )
        return self.decisions


def _among_those_seen(seen: Decisions, features: Features) -> WeightObjective:
    """Return the likelihood of a few one-shot choices, such as a group's, in their own sets."""
    pairs = seen.mdp.pairs
    states = np.unique(pairs.states[seen.keys])
    offsets, kept = members(pairs.offsets, states)
    own = Pairs(offsets, pairs.actions[kept], Labels(len(states)), pairs.action_labels)
    decisions = Decisions(MDP.one_shot(own), np.searchsorted(kept, seen.keys), seen.weights)
    features = replace(features, pairs=own, matrix=features.matrix[kept])
    return WeightObjective(RewardObjective(decisions), features)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class StepFit(Fit):
    """A fitted reward, with the model and the data that it belongs to.

    Attributes:
        mdp: The MDP with the fitted rewards; and if they were counted, the fitted transitions.
        policy: Its soft-optimal policy.
        features, demonstrations: None only in a neural reward's file of format 1.
        step_format: How the table of steps was read, if there was one.
    """

    specification: MaxEntSpecification
    mdp: MDP
    policy: TabularPolicy
    features: Features | None = None
    demonstrations: Demonstrations | Occupancy | None = None
    step_format: Saveable | None = None

    @property
    def rewards(self) -> Floats:
        """The fitted reward of each (state, action), with −inf for unavailable actions."""
        return self.mdp.rewards

    @property
    def estimator(self) -> Estimator:
        return self.specification.estimator

    @property
    def sampled(self) -> bool:
        return getattr(self.demonstrations, "weight_kind", None) == "sampling"

    @property
    def has_sample(self) -> bool:
        shown = self.demonstrations
        return isinstance(shown, Demonstrations) and (shown.ordered or self.mdp.horizon is None)

    @property
    def _kept_features(self) -> Features:
        if self.features is None:
            raise InputError("This file holds no features or demonstrations. Fit the reward again.")
        return self.features

    def sample_of(self, data: Any = None, by: str | None = None) -> StepSample:
        features, shown = self._kept_features, self.demonstrations if data is None else data
        if not isinstance(shown, Demonstrations):
            raise _no_sample(shown)
        if by not in shown.groups and by == self._columns.get("episode", "episode"):
            by = "episode"
        decisions = Decisions.of(self.mdp, shown)
        units = decisions.units(by or (self.cluster if data is None else None))
        return StepSample(units=units, shown=shown, decisions=decisions, features=features)

    def log_likelihood_of(self, demonstrations: Demonstrations) -> float:
        """Return the log-likelihood of other demonstrations, such as some that were held out."""
        if not isinstance(demonstrations, Demonstrations | Occupancy):
            raise _no_sample(demonstrations)
        fit = self.covering(demonstrations)
        return Decisions.of(fit.mdp, demonstrations).log_likelihood(fit.policy)

    @property
    def variables(self) -> Mapping[str, Any]:
        named = getattr(self.step_format, "variables", {})
        return {name: values for name, values in named.items() if len(values) == self.mdp.n_states}

    @property
    def _columns(self) -> dict[str, str]:
        """The user's own names for columns."""
        return getattr(self.step_format, "columns", {})

    def action_name(self, action: Any) -> str:
        column = self._columns.get("action")
        return f"{column} = {action}" if column and not isinstance(action, str) else str(action)

    def difference_from(self, other: Fit) -> str:
        if not isinstance(other, StepFit):
            return OTHER_DATA
        same_states = set(self.mdp.states) == set(other.mdp.states)
        ours, theirs = (fit._totals(by_state=same_states) for fit in (self, other))
        for mine, its, why in zip(ours, theirs, (OTHER_DATA, OTHER_CHOICES), strict=True):
            if not totals_agree(mine, its):
                return why
        # Choices at discount 0 leave any transitions at their counted shares.
        looks_ahead = self.mdp.discount > 0 and other.mdp.discount > 0
        if looks_ahead and (has_counted_moves(self.mdp) or has_counted_moves(other.mdp)):
            counts = [getattr(fit.mdp.factors, "counts", fit.mdp.counts) for fit in (self, other)]
            if counts[0] is None or counts[1] is None or not totals_agree(counts[0], counts[1]):
                return "differ in which transitions they count, and their likelihoods include those"
        return ""

    def _totals(self, by_state: bool) -> tuple[Floats, Floats]:
        """Return how often each action, or each pair, was taken; and how often it was on offer."""
        assert self.demonstrations is not None
        seen, pairs = Decisions.of(self.mdp, self.demonstrations).tallied, self.mdp.pairs
        taken = sums_by(seen.split(seen.keys)[1], seen.weights, len(pairs))
        offered = pairs.sum_by_state(taken)[pairs.states]
        if self.mdp.offered is not None and seen.timed:
            choices, _, entries = seen.menus
            offered = sums_by(
                entries, choices.menu_totals(choices.counts(seen.weights)), len(pairs)
            )
        if by_state:
            return taken, offered
        return sums_by(pairs.actions + 1, taken), sums_by(pairs.actions + 1, offered)

    def resampled(self, sample: Sample, counts: Floats) -> Self:
        shown, mdp = sample.repeated(counts), self.mdp.as_declared()
        mdp = mdp if sample.outcomes is None else recount(mdp, shown)
        return self.checked(self.refit(shown, mdp=mdp, errors="none"))

    def chances(self, sample: Any) -> Floats:
        return self.policy.probabilities_of(*sample.timed.menus[1:])

    def log_probabilities(self, sample: Any) -> Floats:
        """By its own policy, as a refit may have counted other transitions than the sample's."""
        return np.asarray(sample.timed.logs_under(self.policy))

    def feature_counts(self, sample: Any) -> tuple[Floats, Floats]:
        """The gap is that of matching, with no step discounted. A true fit gives it mean 0."""
        mdp, shown, decisions = self.mdp, sample.shown, sample.decisions
        times, pairs = decisions.split(decisions.keys)
        stride, size = len(mdp.pairs) * (mdp.pair_rewards.ndim - 1), mdp.pair_rewards.size
        masses = sums_by(times * stride + pairs, decisions.weights, size)
        if decisions.timed:
            ahead = decisions.column(shown.next_states)
            ends = (ahead >= 0) & mdp.terminal[ahead] & (times + 1 != mdp.horizon)
            arrivals = (times[ends] + 1) * stride + mdp.pairs.offsets[ahead[ends]]
            masses += sums_by(arrivals, sample.weights[ends], size)
            rows = np.arange(shown.n_steps + 1)
            apart = shown.replace(offsets=rows, ordered=True, episode_labels=Labels(shown.n_steps))
            decisions = replace(decisions, shown=apart)
        features, masses = sample.features, masses.reshape(mdp.pair_rewards.shape)
        found = RewardObjective(decisions, "matching").at(mdp.pair_rewards)
        assert found is not None  # The fit was solved at these rewards.
        return features.totals(masses), features.totals(masses - found.by_reward)

    def is_quick(self, job: Literal["solve", "refit"]) -> bool:
        sweeps = self.mdp.horizon or _SWEEPS_FOR_NO_HORIZON
        sweeps *= len(self.names) if job == "refit" else 1
        swept = sweeps * (self.mdp.transitions_at(0).nnz + _OVERHEAD_OF_A_SWEEP)
        return swept <= _MOST_SWEPT and getattr(self.demonstrations, "n_steps", 0) <= _MOST_ROWS

    def facts(self) -> dict[str, str]:
        mdp, shown = self.mdp, self.demonstrations
        model = [counted(mdp.n_states, "state"), counted(mdp.n_actions, "action")]
        model += [f"discount {number(mdp.discount, 10)}"]
        model += [f"horizon {mdp.horizon:,}" if mdp.horizon else "no horizon"]
        model += ["varying by step"] * mdp.varies
        model += ["final values"] * (mdp.final_values is not None)
        if mdp.is_one_shot:
            model = [f"one-shot choices in {counted(mdp.n_states, 'choice set')}", model[1]]
        data = counted(round(self.n_observations), "decision")
        if isinstance(shown, Occupancy):
            data = "an exact occupancy"
        elif shown is not None:
            episodes = f" in {counted(shown.n_episodes, 'episode')}"
            data += episodes if shown.ordered else ", unordered"
            data += f", with {shown.weight_kind} weights" * (shown.weight_kind is not None)
        facts = {"Model": ", ".join(model), "Data": data}
        if self.variables and (mdp.discount or mdp.horizon):
            facts["States"] = "; ".join(map(_described, self.variables, self.variables.values()))
        if mdp.counts is not None and (counts := mdp.counts[mdp.counts > 0]).size:
            facts["Transitions"] = (
                f"counted from the log, with a median of {np.median(counts):,.0f} steps a pair"
            )
        elif mdp.factors is not None:
            facts["Transitions"] = (
                f"from {counted(len(mdp.factors.starts) - 1, 'distribution')}, counted from the log"
            )
        return facts | super().facts()


def _no_sample(given: Any) -> InputError:
    return InputError(
        f"This needs a sample of decisions, and has a {type(given).__name__}. Give Demonstrations; "
        "or for a table, ul.io.read_like(fit, table)."
    )


def _described(name: str, values: Any) -> str:
    seen = np.unique(values).tolist()
    if isinstance(seen[0], str) or len(seen) <= 3:
        written = (each if isinstance(each, str) else f"{each:,.10g}" for each in seen)
        return f"{name}: {listing(written)}"
    return f"{name}: {seen[0]:,.10g} to {seen[-1]:,.10g}, in {len(seen):,} values"
