"""What deciders do in an MDP: in the long run, in an episode, by step, or where they were seen."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from ulterior.core.arrays import members, renumber, segment_of, sums_by
from ulterior.core.errors import InputError
from ulterior.core.resources import require_memory
from ulterior.core.types import Bools, Floats, Ints, Sparse
from ulterior.estimate.outcomes import Amounts, Member, Outcome, Over, World, named
from ulterior.estimate.samples import UnansweredError
from ulterior.imitate.maxent.decisions import Decisions
from ulterior.model.demonstrations import Demonstrations, Occupancy
from ulterior.model.features import Features
from ulterior.model.labels import Labels
from ulterior.model.mdp import MDP
from ulterior.plan.chains import can_finish
from ulterior.plan.occupancies import LongRun, whole_episode
from ulterior.plan.soft.finite import FiniteSweeps
from ulterior.plan.soft.kernels import Cells
from ulterior.plan.soft.sweeps import SoftValues, Sweeps
from ulterior.plan.soft_values import soft_policy, solve_or_raise, sweeps_for

_UNSETTLED = (
    "The policy never, or all but never, moves between some parts of the model, so its rates "
    "depend on the start. They are those that hold for millions of steps from there."
)
_RENEWED = "Where episodes end, the long run is that of one episode after another."


class Start(NamedTuple):
    """The steps and the states at which episodes begin, and the chance of each such beginning.

    Attributes:
        sharing: Gives a member's share of each beginning, from that of each observed decision.
    """

    steps: Ints
    states: Ints
    chances: Floats
    sharing: Callable[[Floats], Floats | float]

    def never_ends(self, can_finish: Bools) -> bool:
        return not can_finish[self.states].any()


def start_of(mdp: MDP, shown: Demonstrations | Occupancy, given: Any = None) -> Start:
    """Return the start that is given, or the MDP's own, or else those of the episodes."""
    if given is None and mdp.start is None and isinstance(shown, Demonstrations):
        return _beginnings(mdp, shown)
    chances = mdp.start_distribution(given)
    if mdp.built_from is not None and (late := (chances > 0) & (mdp.built_from > 0)).any():
        raise InputError(
            f"start: state {mdp.states[late.argmax()]!r} comes only later in the panel, so "
            "its future from the first step was not built. Start where some episode does."
        )

    def sharing(shares: Floats) -> float:
        """Its share of the episodes, since some kinds may make longer ones."""
        assert isinstance(shown, Demonstrations)
        seen = _beginnings(mdp, shown)
        return float(seen.chances @ np.asarray(seen.sharing(shares)))

    states = np.flatnonzero(chances)
    return Start(0 * states, states, chances[states], sharing)


def _beginnings(mdp: MDP, shown: Demonstrations) -> Start:
    first: Ints = np.arange(shown.n_steps)
    if goes_on := bool(mdp.pair_transitions.nnz):  # Otherwise each choice stands alone.
        first = shown.offsets[:-1][np.diff(shown.offsets) > 0]
    weights = np.ones(len(first)) if shown.weights is None else shown.weights[first]
    steps = shown.steps[first] * bool(mdp.horizon)
    kept = (weights > 0) & (steps < (mdp.horizon or 1))
    if goes_on and len(first) == shown.n_steps:  # Single draws: the later ones are no beginnings.
        kept &= steps == steps[kept].min()
    first, chances = first[kept], weights[kept] / weights[kept].sum()
    decisions = np.cumsum(~mdp.terminal[shown.states])[first] - 1
    return Start(steps[kept], shown.states[first], chances, partial(np.take, indices=decisions))


def observed_states(mdp: MDP, shown: Demonstrations | Occupancy) -> Start:
    """Return the time and the state of each observed decision, as if an episode began there."""
    if not (seen := Decisions.of(mdp, shown)).has_times and mdp.horizon:
        raise UnansweredError(
            "With a horizon, what is chosen in a state depends on the time, which these data do "
            "not give."
        )
    times, pairs = seen.split(seen.keys)
    return Start(times, mdp.pairs.states[pairs], seen.weights / seen.weights.sum(), np.asarray)


@dataclass(frozen=True, kw_only=True)
class StepWorld(World):
    """An MDP and its features. Both worlds of a counterfactual have outcomes with the same rows.

    Attributes:
        rewards: Gives each pair's, from the features and the first `n_weights` parameters.
        order: Puts its states in the order of the fitted MDP's.
        span: The steps that are counted, if not all; in the long run, how many.
        variables: Those of the fitted MDP's states whose means are wanted.
        carried: If the transitions are new, gives their probabilities from the fitted ones.
    """

    mdp: MDP
    features: Features
    rewards: Callable[[Features, Floats], Floats]
    n_weights: int
    start: Start
    order: Ints
    actions: Labels
    over: Over
    span: range | None
    counts_decisions: bool
    variables: Mapping[str, Floats]
    carried: Callable[[Floats], Floats] | None = None

    def amounts(self, member: Member) -> Amounts:
        solved, (keys, _, chances, found) = self._solved(member.parameters), self._sources
        share = self._shared(member.share)
        sources = Cells(keys, share if isinstance(share, np.ndarray) else share * chances)
        weight = sources.values.sum()
        presence = sources.values / chances if self._is_seen_whole else weight
        return self._visits(solved.sweeps, sources, weight) | {
            "value": np.einsum("i,i", sources.values, solved.values[found]),
            "values": presence * solved.values[: self.mdp.n_states],
        }

    def outcome(self, amounts: Amounts) -> Outcome:
        mdp, masses, value = self.mdp, amounts["masses"], {"value": float(amounts["value"])}
        summed = np.atleast_2d(masses).sum(axis=0)
        places = {"occupancy": mdp.pairs.sum_by_state(summed), "value": amounts["values"]}
        if mdp.built_from is not None:  # A state that comes only later has no value as a start.
            is_late = mdp.built_from > self.start.steps.min()
            places["value"] = np.where(is_late, np.nan, places["value"])
        places = {name: column[self.order] for name, column in places.items()}
        caveats = tuple(self._caveats(amounts))
        if self.over == "step":
            return Outcome(value, places, caveats, self._curves(masses))
        uses = summed @ self._taking
        totals = value | ({"decisions": uses.sum()} if self.counts_decisions else {})
        totals |= named("share of", self.actions, uses / (uses.sum() or 1))
        totals |= named("total", self.features.names, self.features.totals(masses))
        totals |= named("count of", self.actions, uses) if self.span else {}
        return Outcome(totals, places, caveats)

    def behaviour(self, parameters: Floats) -> dict[str, Any]:
        solved, rewards = self._solved(parameters), self._rewards(parameters)
        return {"policy": soft_policy(solved.sweeps.mdp.replace(pair_rewards=rewards), solved)}

    def _shared(self, share: Floats | float) -> Floats | float:
        """Return a member's share of all; or if that differs, its part of each source's chance."""
        share = self.start.sharing(share) if isinstance(share, np.ndarray) else share
        if not isinstance(share, np.ndarray):
            return share
        return sums_by(self._sources[1], self.start.chances * share, len(self._sources[0]))

    @cached_property
    def _is_seen_whole(self) -> bool:
        """Whether the states are choice sets, and it is known who faces each."""
        chances = self._sources[2]
        return self.mdp.is_one_shot and np.count_nonzero(chances) == self.mdp.n_states

    def _rewards(self, parameters: Floats) -> Floats:
        return self.rewards(self.features, parameters[: self.n_weights])

    def _solved(self, parameters: Floats) -> SoftValues:
        fitted, probabilities = parameters[self.n_weights :], None
        if len(fitted):
            probabilities = self.carried(fitted) if self.carried else fitted
        return solve_or_raise(self._sweeps, self._rewards(parameters), self._cells, probabilities)

    def _visits(self, sweeps: Sweeps, sources: Cells, weight: float) -> Amounts:
        """Return the "masses" on the pairs, of which none is discounted."""
        if self.over == "observed":
            return {"masses": self._on_the_spot(sweeps, sources)}
        if self.span and self.over != "long-run":
            masses = self._by_step(sweeps, sources, self.span)
            is_kept_apart = self.over == "step" or self.features.n_steps
            return {"masses": masses if is_kept_apart else masses.sum(axis=0)}
        found = self._in_all(sweeps, sources, weight)
        if self.over == "long-run" and weight:
            decisions = np.sum(found["masses"] * (self.mdp.pairs.actions >= 0))
            found["masses"] *= weight * len(self.span or range(1)) / decisions
        return found

    def _in_all(self, sweeps: Sweeps, sources: Cells, weight: float) -> Amounts:
        """Return the masses of a whole episode, or of the long run if it has no end."""
        mdp, finishing = sweeps.mdp, self._can_finish
        if isinstance(sweeps, FiniteSweeps):
            return {"masses": np.maximum(sweeps.flows(sources, discounted=False), 0)}
        if not mdp.pair_transitions.nnz:
            return {"masses": sweeps.flows(sources)}
        policy, start = sweeps.policy_at(0), sums_by(*sources, mdp.n_states)
        if self._is_endless:
            return {"masses": self._long_run.shares(mdp, policy, start) if weight else 0 * policy}
        masses = whole_episode(mdp, policy * finishing[mdp.pairs.states], start)
        return {"masses": masses, "trapped": 0 if finishing.all() else weight - masses @ mdp.ending}

    def _by_step(self, sweeps: Sweeps, sources: Cells, span: range) -> Floats:
        """Return each pair's chance at each step up to the horizon, or to the end of the span."""
        if isinstance(sweeps, FiniteSweeps):
            flows = np.maximum(sweeps.flows_by_step(sources, discounted=False), 0)
            flows[span.stop :] = 0
            return flows
        mdp, policy = sweeps.mdp, sweeps.policy_at(0)
        job = f"A number for each of {len(policy):,} pairs at each of {len(span):,} steps"
        require_memory(32.0 * len(span) * len(policy), job, "Ask for fewer steps.")
        flows, masses = np.empty((len(span), len(policy))), sums_by(*sources, mdp.n_states)
        for own in flows:
            masses = mdp.arrivals @ np.multiply(policy, masses[mdp.pairs.states], out=own)
        return flows

    def _on_the_spot(self, sweeps: Sweeps, sources: Cells) -> Floats:
        """Return each pair's chance if one decision is made at each of the sources."""
        (owners, times, pairs), width = self._menus, len(self.mdp.pairs)
        masses = sweeps.policy_of(times, pairs) * sources.values[owners]
        if n_steps := self.features.n_steps:
            return sums_by(times * width + pairs, masses, n_steps * width).reshape(n_steps, width)
        return sums_by(pairs, masses, width)

    def _curves(self, masses: Floats) -> dict[str, Floats]:
        """Shares and means are among those who decide at a step; totals are for each episode."""
        pairs, features, span = self.mdp.pairs, self.features, self.span
        assert span is not None
        masses = masses[(steps := slice(span.start, span.stop))]
        uses = masses @ self._taking
        deciding = np.where(uses.any(axis=1), uses.sum(axis=1), np.nan)
        rows = masses if features.by_pair else pairs.sum_by_state(masses)
        totals = np.array(rows @ features.matrix)
        for at, added in features.by_step.items():
            totals[:, at] += np.einsum("hi,hi->h", rows, added[steps])
        visits = pairs.sum_by_state(masses * (pairs.actions >= 0))[:, self.order]
        curves = {"decisions": uses.sum(axis=1)} if self.counts_decisions else {}
        curves |= named("share of", self.actions, uses.T / deciding)
        curves |= named("total", features.names, totals.T)
        return curves | {f"mean {n}": visits @ of / deciding for n, of in self.variables.items()}

    def _caveats(self, amounts: Amounts) -> list[str]:
        mdp, steps = self.mdp, self.start.steps
        said = [_UNSETTLED] * (not self._long_run.is_settled)
        said += [_RENEWED] * (self.over == "long-run" and not self._is_endless)
        if self.over != "observed" and np.ptp(steps) and mdp.pair_transitions.nnz:
            said.append(
                f"Episodes begin as those in the data do, at times {steps.min():,} to "
                f"{steps.max():,}, and run to the horizon. Each counts from its own beginning."
            )
        if (trapped := amounts.get("trapped", 0)) > 1e-9:
            said.append(
                f"Some episodes ({trapped:.2%}) reach a state such as "
                f"{mdp.states[self._can_finish.argmin()]!r}, from which none can end. Shares and "
                "totals count them only until then."
            )
        return said

    @cached_property
    def _sources(self) -> tuple[Ints, Ints, Floats, Ints]:
        """The start's cells, each beginning's, each cell's chance and its place in `_cells`."""
        (steps, states, chances, _), width = self.start, np.int64(self.mdp.n_states)
        keys, index = renumber(steps * width + states, int((steps.max() + 1) * width))
        offsets = keys - steps.min() * width
        found = np.where(offsets < width, offsets, width - 1 + np.cumsum(offsets >= width))
        return keys.astype(np.int64), index, sums_by(index, chances, len(keys)), found

    @cached_property
    def _cells(self) -> Ints:
        """Every state at the earliest start, and then the later starts."""
        width, keys = np.int64(self.mdp.n_states), self._sources[0]
        earliest = np.arange(width) + self.start.steps.min() * width
        return np.append(earliest, keys[keys > earliest[-1]])

    @cached_property
    def _menus(self) -> tuple[Ints, Ints, Ints]:
        """The source, the time and the pair of each option at the start."""
        times, states = np.divmod(self._sources[0], self.mdp.n_states)
        offsets, pairs = members(self.mdp.pairs.offsets, states)
        owners = segment_of(offsets)
        return owners, times[owners], pairs

    @cached_property
    def _taking(self) -> Sparse:
        """Which of the `actions` each pair takes; a terminal state's takes none."""
        own, deciding = self.mdp.pairs.actions, np.flatnonzero(self.mdp.pairs.actions >= 0)
        places = deciding, self.actions.find(self.mdp.actions.values)[own[deciding]]
        return sparse.csr_array((np.ones(len(deciding)), places), (len(own), len(self.actions)))

    @cached_property
    def _can_finish(self) -> Bools:
        return can_finish(self.mdp)

    @cached_property
    def _is_endless(self) -> bool:
        return self.start.never_ends(self._can_finish)

    @cached_property
    def _long_run(self) -> LongRun:
        return LongRun()

    @cached_property
    def _sweeps(self) -> Sweeps:
        """Kept, since each solve then starts from the last, at weights that are much alike."""
        return sweeps_for(self.mdp)
