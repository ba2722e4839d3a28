"""A `Study` of decisions in an MDP."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial

import numpy as np
from scipy import sparse

from ulterior.analyse.choices import Choices, Predictions
from ulterior.analyse.study import Study, require_kept
from ulterior.core.arrays import members, renumber, segment_of, sums_by
from ulterior.core.errors import InputError
from ulterior.core.types import Bools, Floats, Ints
from ulterior.estimate.conditioning import Conditioning
from ulterior.estimate.inference import Scores
from ulterior.imitate.maxent.counted_moves import CountedMoves, has_counted_moves
from ulterior.imitate.maxent.decisions import Decisions
from ulterior.imitate.maxent.fit import MaxEntFit
from ulterior.imitate.maxent.objective import RewardObjective, WeightObjective, conditioned
from ulterior.imitate.maxent.scores import clusters_of
from ulterior.model.counting import recount
from ulterior.model.demonstrations import Demonstrations
from ulterior.model.labels import LabelColumn, Labels
from ulterior.plan.soft_values import solve_or_raise, sweeps_for


class StudyOfSteps(Study):
    observation = "decision"

    def __init__(self, fit: MaxEntFit, data: Demonstrations | None, by: str | None) -> None:
        shown = fit.demonstrations if data is None else data
        if not isinstance(shown, Demonstrations):
            raise InputError(
                f"This needs a sample of decisions, and has a {type(shown).__name__}. Give "
                "Demonstrations, or what read_like returns."
            )
        self.fit, self.shown, self.decisions = fit, shown, Decisions.of(fit.mdp, shown)
        unit, codes = clusters_of(shown, by or (fit.cluster if data is None else None))
        clustered = unit in shown.groups
        labels = shown.groups[unit].labels if clustered else shown.episode_labels
        self._row_units, self._features = codes, fit.features
        self.moves = CountedMoves(fit.mdp) if has_counted_moves(fit.mdp) else None
        super().__init__(
            self.decisions.weights,
            unit,
            LabelColumn(self.decisions.column(codes), labels),
            clustered=clustered,
            sampled=shown.weight_kind == "sampling",
        )

    def column(self, name: str) -> LabelColumn:
        require_kept(name, groups := self.shown.groups)
        return LabelColumn(self.decisions.column(groups[name].codes), groups[name].labels)

    def refit(self, counts: Floats) -> MaxEntFit:
        shown, factors = self.shown, self.multipliers(counts)[self._row_units]
        shown = shown.replace(
            weights=factors if shown.weights is None else factors * shown.weights,
            weight_kind=shown.weight_kind or "frequency",
            episodes=shown.episodes or "cut",  # The whole log has been judged; a part need not be.
        )
        mdp = self.fit.mdp.as_declared()
        return self.fit.refit(
            shown, mdp=recount(mdp, shown) if self.has_own_counts else mdp, errors="none"
        )

    @property
    def has_own_counts(self) -> bool:
        return self._outcomes is not None

    @cached_property
    def _outcomes(self) -> Ints | None:
        return self.moves.seen_in(self.decisions) if self.moves else None

    def with_moves(self, choices: Scores, logs: Floats, by_unit: bool) -> Scores:
        assert self.moves is not None
        seen = self._outcomes if by_unit else None
        return self.moves.joined(choices, logs, seen, lambda each: self.terms(each, True))

    def nuisance(self) -> Callable[[], CountedMoves] | None:
        if (moves := self.moves) is None:
            return None
        solve_or_raise(sweeps := sweeps_for(self.fit.mdp), self.fit.mdp.pair_rewards)
        return partial(moves.steered, sweeps.values_ahead())

    def marks(self) -> Ints:
        actions = self.decisions.column(self.shown.actions)
        return np.flatnonzero(np.diff(actions))

    def condition(self, usable: Bools) -> Conditioning:
        self._features, conditioning = conditioned(self.fit.features, self.fit.mdp, usable)
        vars(self).pop("_whole", None)
        return conditioning

    def choices(self) -> Choices:
        return self._menus[0]

    def entries(self) -> tuple[Ints, Ints]:
        """Return the time and the pair of each entry of the menus."""
        return self._menus[1:]

    @cached_property
    def _menus(self) -> tuple[Choices, Ints, Ints]:
        decisions, mdp = self._timed, self.fit.mdp
        n_cells = (mdp.horizon or 1) * mdp.n_states
        cells, menu = renumber(decisions.cells(decisions.keys), n_cells)
        times, states = np.divmod(cells, mdp.n_states)
        offsets, pairs = members(mdp.pairs.offsets, states)
        times = times[segment_of(offsets)]
        first_entry = offsets[:-1] - mdp.pairs.offsets[states]
        taken = first_entry[menu] + decisions.split(decisions.keys)[1]
        kinds = (mdp.pairs.actions[pairs], pairs, times * len(mdp.pairs) + pairs)
        choices = Choices(offsets, kinds[: 3 if mdp.horizon else 2], taken, np.arange(len(taken)))
        return choices, times, pairs

    def predictions(self, fit: MaxEntFit, wanted: Floats) -> Predictions:
        return self.choices().predictions(fit.policy.probabilities_of(*self.entries()))

    def feature_counts(self) -> tuple[Floats, Floats]:
        """The gap is that of matching, with no step discounted. A true fit gives it mean 0."""
        mdp, shown, decisions = self.fit.mdp, self.shown, self.decisions
        times, pairs = decisions.split(decisions.keys)
        masses = sums_by(pairs, decisions.weights, len(mdp.pairs))
        if decisions.timed:
            ahead = decisions.column(shown.next_states)
            ends = (ahead >= 0) & mdp.terminal[ahead] & (times + 1 != mdp.horizon)
            masses += sums_by(mdp.pairs.offsets[ahead[ends]], self.weights[ends], len(masses))
            rows = np.arange(shown.n_steps + 1)
            apart = shown.replace(offsets=rows, ordered=True, episode_labels=Labels(shown.n_steps))
            decisions = replace(decisions, shown=apart)
        features = self.fit.features
        found = RewardObjective(decisions, "matching").evaluate(mdp.pair_rewards)
        assert found is not None  # The fit was solved at these rewards.
        return features.totals(masses), features.totals(masses - found[1])

    def objective(self, weights: Floats) -> WeightObjective:
        decisions = replace(self._timed, mdp=self.fit.mdp.as_counted(), weights=weights)
        return WeightObjective(RewardObjective(decisions, "likelihood"), self._features)

    def log_probabilities(self, at: Floats) -> Floats | None:
        keys, index = self._distinct
        logs = self._whole.log_probabilities(at, *self.decisions.split(keys))
        return None if logs is None else logs[index]

    def gradients(self, at: Floats, weights: Floats) -> Floats:
        whole, (keys, index) = self._whole, self._distinct
        whole.probes = keys
        whole.evaluate(at)
        whole.information(at)
        shape = len(self.copies), len(keys)
        counts = sparse.coo_array((weights, (self.units.codes, index)), shape=shape)
        return np.asarray(counts @ np.subtract(*whole.slopes))

    @cached_property
    def _whole(self) -> WeightObjective:
        return self.objective(self.weights)

    @cached_property
    def _distinct(self) -> tuple[Ints, Ints]:
        mdp = self.fit.mdp
        return renumber(self.decisions.keys, (mdp.horizon or 1) * len(mdp.pairs))

    @property
    def _timed(self) -> Decisions:
        if not self.decisions.timed:
            raise InputError(
                "With a horizon, a decision's probability depends on its time, which unordered "
                "draws do not give."
            )
        return self.decisions
