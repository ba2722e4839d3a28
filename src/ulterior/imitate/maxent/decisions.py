"""Observed choices, located in an MDP."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from ulterior.core.arrays import members, offsets_of, renumber, segment_of, sums_by
from ulterior.core.errors import InputError
from ulterior.core.text import suggestion
from ulterior.core.types import Floats, Ints
from ulterior.estimate.samples import Choices, Units
from ulterior.model.checking.binding import pairs_taken
from ulterior.model.demonstrations import Demonstrations, Occupancy
from ulterior.model.labels import LabelColumn
from ulterior.model.mdp import MDP
from ulterior.model.policies.tabular import TabularPolicy

_TINY = float(np.finfo(float).tiny)
_ROUNDING = 0.01  # As a share of the episodes.
_FEW_ENDINGS = 0.05


@dataclass(frozen=True)
class Decisions:
    """Weighted (time, pair) choices. A step in a terminal state is no choice, and is left out.

    Attributes:
        keys: time * pairs + pair. The time is 0 if the MDP has no horizon, or if it is unknown.
        timed: False if the MDP has a horizon, but the times of the decisions are unknown; and
            for visits to `states_only`, which are shared evenly among each state's pairs.
        shown: The demonstrations that they come from, and `rows` which of their rows.
    """

    mdp: MDP
    keys: Ints
    weights: Floats
    timed: bool = True
    shown: Demonstrations | None = None
    rows: Ints | slice | None = None
    states_only: bool = False

    @classmethod
    def of(cls, mdp: MDP, observed: Demonstrations | Occupancy) -> Self:
        """Return the decisions in demonstrations or an occupancy, checked against the MDP."""
        if isinstance(observed, Occupancy):
            return cls._of_occupancy(mdp, observed.over(mdp.states, mdp.actions).masses)
        pairs = pairs_taken(mdp, observed)
        rows = np.flatnonzero(~mdp.terminal[observed.states]) if mdp.can_end else slice(None)
        keys = pairs[rows].astype(np.int64)
        if mdp.horizon is not None and observed.ordered:
            keys += observed.steps[rows] * np.int64(len(mdp.pairs))
        if not (weights := observed.counted_weights(rows)).any():
            raise InputError("There is no decision to learn from outside the terminal states.")
        return cls(mdp, keys, weights, mdp.horizon is None or observed.ordered, observed, rows)

    @classmethod
    def _of_occupancy(cls, mdp: MDP, grid: Floats) -> Self:
        shape = (mdp.n_states, mdp.n_actions)
        if grid.shape == shape == (mdp.horizon, mdp.n_states) and _may_be_by_step(grid, mdp):
            raise InputError(
                f"The occupancy has shape {shape}, so it could be by state and action, or visits "
                f"by step and state. Give the visits as {(*shape, 1)}, or the occupancy of each "
                f"step as {(mdp.horizon, *shape)}."
            )
        if grid.shape != shape and grid.shape != (mdp.horizon, *shape):
            if grid.shape in (shape[:1], (mdp.horizon, shape[0]), (mdp.horizon, shape[0], 1)):
                return cls._of_visits(mdp, grid[..., 0] if grid.ndim == 3 else grid)
            by_step = f" For each step, put an axis of {mdp.horizon} first." * bool(mdp.horizon)
            raise InputError(
                f"The occupancy has shape {grid.shape}; give {shape}, or {shape[:1]} for visits "
                f"to states alone.{by_step}"
            )
        masses, timed = mdp.pairs.from_grid(grid), mdp.horizon is None or grid.ndim == 3
        if timed and mdp.offered is not None and len(bad := np.argwhere(masses * ~mdp.offered)):
            raise InputError(
                f"At step {bad[0, 0]}, {mdp.pairs.describe(bad[0, 1])} is unavailable, so its "
                "occupancy then must be 0."
            )
        if (n_episodes := _episodes_in(masses, mdp)) is None:
            _check_one_episode(mdp.pairs.sum_by_state(masses), mdp)
        masses /= n_episodes or 1
        if timed:
            masses[..., mdp.terminal[mdp.pairs.states]] = 0
        keys = np.flatnonzero(masses)
        return cls(mdp, keys, masses.ravel()[keys], timed)

    @classmethod
    def _of_visits(cls, mdp: MDP, visits: Floats) -> Self:
        firsts, n_episodes = mdp.pairs.offsets[states := mdp.pairs.states], None
        masses = (visits / np.diff(mdp.pairs.offsets))[..., states]
        if visits.ndim == 2:
            if not (n_episodes := visits[0].sum()):
                raise InputError("The occupancy has no visits at step 0, where episodes start.")
            _check_episodes_go_on(visits / n_episodes, mdp)
            mdp = mdp.replace(start=visits[0] / n_episodes)
            masses *= mdp.discount ** np.arange(len(masses))[:, None]
        elif mdp.horizon or np.allclose(mdp.discount * (mdp.ending - mdp.ending[firsts]), 0):
            n_episodes = _episodes_in(masses, mdp)
        if visits.ndim == 1:
            _check_discounted(visits, mdp)
        if not n_episodes:
            _check_one_episode(visits, mdp)
        if visits.ndim == 1 and not visits[mdp.terminal].any():
            _check_none_need_end(visits / (n_episodes or 1), mdp)
        keys = np.flatnonzero(masses)
        return cls(mdp, keys, masses.ravel()[keys] / (n_episodes or 1), False, states_only=True)

    def units(self, cluster: str | None = None) -> Units:
        """Return the independent units: the episodes, or the labels of the group `cluster`."""
        shown, name = self.shown, cluster or "episode"
        assert shown is not None
        if clustered := name in shown.groups:
            codes, labels = shown.groups[name]
        elif name == "episode":
            codes, labels = shown.episode_of, shown.episode_labels
            name = "episode" if shown.ordered else "draw"
        else:
            raise InputError(
                f"The demonstrations have no group {name!r} to cluster by."
                f"{suggestion(name, list(shown.groups))} Name it in groups= when you make or read "
                "them."
            )
        column, sampled = LabelColumn(self.column(codes), labels), shown.weight_kind == "sampling"
        return Units.of(name, column, self.weights, clustered=clustered, sampled=sampled)

    @property
    def has_times(self) -> bool:
        """Whether the keys give the times, as those of visits to states by step do too."""
        return self.timed or bool(self.keys.max() >= len(self.mdp.pairs))

    def split(self, keys: Ints) -> tuple[Ints, Ints]:
        """Return the times and the pairs of `keys`."""
        times = keys // len(self.mdp.pairs)
        return times, keys - times * len(self.mdp.pairs)

    def column(self, values: Any) -> Any:
        """Return the entries of a column of the demonstrations that belong to decisions."""
        return values[self.rows]

    @cached_property
    def tallied(self) -> "Decisions":
        """The distinct decisions in order, each with its total weight."""
        keys, totals = tally(self.keys, self.weights, (self.mdp.horizon or 1) * len(self.mdp.pairs))
        return Decisions(self.mdp, keys, totals, self.timed, states_only=self.states_only)

    def weighted(self, weights: Floats) -> "Decisions":
        """Return the same decisions with other weights. They share their `menus`."""
        made = replace(self, weights=weights)
        vars(made).update({"menus": self.menus} if self.timed else {})
        return made

    def cells(self, keys: Ints) -> Ints:
        """Return time * S + state for each of `keys`."""
        times, pairs = self.split(keys)
        return times * self.mdp.n_states + self.mdp.pairs.states[pairs]

    def never_vary(self) -> bool:
        """Return whether each state, at each time, shows only one action."""
        return bool(np.diff(self.cells(self.tallied.keys)).all())

    def log_likelihood(self, policy: TabularPolicy) -> float:
        """Return Σ weight × log π(a|s), or NaN if the decisions' times are unknown."""
        return float(np.sum(self.weights * self.logs_under(policy))) if self.timed else math.nan

    def logs_under(self, policy: TabularPolicy) -> Floats:
        """Return each one's log π(a|s)."""
        return np.log(np.maximum(policy.probabilities_of(*self.split(self.keys)), _TINY))

    @cached_property
    def menus(self) -> tuple[Choices, Ints, Ints]:
        """These as choices from menus, and the time and the pair of each entry."""
        mdp = self.mdp
        cells, menu = renumber(self.cells(self.keys), (mdp.horizon or 1) * mdp.n_states)
        times, states = np.divmod(cells, mdp.n_states)
        offsets, pairs = members(mdp.pairs.offsets, states)
        times = times[segment_of(offsets)]
        first_entry = offsets[:-1] - mdp.pairs.offsets[states]
        taken = first_entry[menu] + self.split(self.keys)[1]
        if mdp.offered is not None and self.timed:
            is_open = mdp.offered[times, pairs]
            before = offsets_of(is_open.view(np.int8))
            offsets, taken = before[offsets], before[taken]
            times, pairs = times[is_open], pairs[is_open]
        actions = LabelColumn(mdp.pairs.actions[pairs], mdp.actions)
        places = LabelColumn(mdp.pairs.states[pairs], mdp.states)
        kinds = (actions.codes, pairs, times * len(mdp.pairs) + pairs)[: 3 if mdp.horizon else 2]
        return Choices(offsets, kinds, taken, np.arange(len(taken)), actions, places), times, pairs

    def odds_against_best(self, policy: TabularPolicy) -> Floats:
        """Return each decision's probability over that of its state's most probable action."""
        choices, chances = self.menus[0], policy.probabilities_of(*self.menus[1:])
        best = np.maximum.reduceat(chances, choices.offsets[:-1])[choices.menu_of]
        return np.asarray((chances / best)[choices.taken])


def _may_be_by_step(grid: Floats, mdp: MDP) -> bool:
    """Return whether a square occupancy starts and adds up as visits by step and state would."""
    if len(grid) == 1 or not grid[0].any():
        return False
    visits = grid / grid[0].sum()
    starts_so = mdp.start is None or np.allclose(visits[0], mdp.start, atol=0.1)
    return starts_so and _unexplained(visits, mdp) is None


def _unexplained(visits: Floats, mdp: MDP) -> int | None:
    """Return the first step with more or fewer episodes than the step before can have left."""
    for step in range(1, len(visits)):
        onward, before = mdp.transitions_at(step - 1).sum(axis=1), visits[step - 1]
        most = before @ mdp.pairs.any_by_state(onward > 0)
        least = before @ ~mdp.pairs.any_by_state(onward < 1 - _ROUNDING)
        if not least - _ROUNDING <= visits[step].sum() <= most + _ROUNDING:
            return step
    return None


def _check_episodes_go_on(visits: Floats, mdp: MDP) -> None:
    if step := _unexplained(visits, mdp):
        raise InputError(
            f"For each episode, the visits add up to {visits[step - 1].sum():.3g} at step "
            f"{step - 1} and {visits[step].sum():.3g} at step {step}, which no policy gives. Count "
            "each episode once at every step until it ends, with no discount, and once in the "
            "terminal state that it reaches."
        )


def _check_one_episode(visits: Floats, mdp: MDP) -> None:
    total, ended = visits.sum(), visits[mdp.terminal].sum()
    too_few = total < 1 + 1e-6 and _longest(mdp) > 1
    if too_few or max(ended, total / _longest(mdp)) > 1 + 1e-6:
        raise InputError(
            f"These visits add up to {total:g}, with {ended:g} in terminal states, so they are not "
            "those of one episode. In this MDP they do not show how long an episode lasts. Divide "
            "discounted counts by the number of episodes; or multiply an average over H steps by H."
        )


def _check_discounted(visits: Floats, mdp: MDP) -> None:
    """Raise if a sum over time is plainly of whole counts, or of each step's whole chance."""
    if mdp.discount in (0, 1) or mdp.horizon == 1 or np.isclose(visits.sum(), _longest(mdp)):
        return
    if not (visits % 1).any() or np.isclose(visits.sum(), mdp.horizon or np.nan):
        raise InputError(
            f"These visits, which add up to {visits.sum():g}, look like plain counts. At a "
            f"discount of {mdp.discount:g}, one at step h must count as {mdp.discount:g}^h"
            f"{'; or give the visits at each step' * bool(mdp.horizon)}. If they are weighted so "
            "already, give those of an average episode."
        )


def _check_none_need_end(visits: Floats, mdp: MDP) -> None:
    """Raise if many episodes must have reached a terminal state, though none was visited."""
    if mdp.varies or not mdp.terminal.any():
        return
    least = np.minimum.reduceat(mdp.pair_transitions @ (1.0 * mdp.terminal), mdp.pairs.offsets[:-1])
    too_late = mdp.discount ** (mdp.horizon - 1) * least.max() if mdp.horizon else 0
    if mdp.discount * (visits @ least - too_late) > _FEW_ENDINGS:
        raise InputError(
            "The occupancy has no visits to a terminal state, though episodes from these states "
            "reach one whatever is chosen. Count each episode once in the state where it ends."
        )


def _episodes_in(masses: Floats, mdp: MDP) -> float | None:
    """Return how many episodes an occupancy of pairs stands for, if that can be told.

    Tolerances and penalties expect the scale of one.
    """
    if mdp.horizon is None:
        return float(masses @ (1 - mdp.discount * (1 - mdp.ending)) or masses.sum())
    if masses.ndim == 2:
        return float(masses.sum(axis=1).max())
    return None if mdp.can_end and mdp.discount else float(masses.sum() / _longest(mdp))


def _longest(mdp: MDP) -> float:
    """Return the discounted length of an episode that nothing ends but the horizon."""
    if mdp.discount == 1:
        return mdp.horizon or math.inf
    return float((1 - mdp.discount ** (mdp.horizon or math.inf)) / (1 - mdp.discount))


def tally(keys: Ints, weights: Floats, n_possible: int) -> tuple[Ints, Floats]:
    """Return the distinct keys in order and their total weights, without any that total zero."""
    if len(keys) <= n_possible and (keys[1:] > keys[:-1]).all():
        kept = np.flatnonzero(weights)
        return keys[kept].astype(np.int64, copy=False), weights[kept].astype(np.float64, copy=False)
    if n_possible <= 4 * len(keys) + 1024:
        totals = sums_by(keys, weights)
        distinct = np.flatnonzero(totals)
        return distinct, totals[distinct]
    distinct, index = np.unique(keys, return_inverse=True)
    totals = sums_by(index, weights)
    return distinct[totals != 0], totals[totals != 0]
