"""The likelihood of counted transitions, Σ N log P, as a `Nuisance` for a fit of the reward."""

import copy
from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np

from ulterior.core.arrays import members, offsets_of, positions_in, segment_of, sums_by
from ulterior.core.errors import InputError
from ulterior.core.native.jit import inline, kernel
from ulterior.core.types import Floats, Ints
from ulterior.estimate.objective import Scores
from ulterior.imitate.maxent.decisions import Decisions
from ulterior.imitate.maxent.objective import WeightObjective
from ulterior.model.checking.stopping import outcomes
from ulterior.model.demonstrations import ENDED, UNKNOWN
from ulterior.model.mdp import MDP
from ulterior.plan.soft.sweeps import SoftValues

_FELT_UPSTREAM = 0.3  # Roughly what earlier choices add to the stiffness from a state's own.


def has_counted_moves(mdp: MDP) -> bool:
    """Return whether chance in the counts behind the MDP's transitions can reach its choices."""
    return mdp.discount > 0 and has_uncertain_paths(mdp)


def has_uncertain_paths(mdp: MDP) -> bool:
    """Return whether chance in those counts bears on which states its decisions are made in."""
    if mdp.horizon == 1 and mdp.final_values is None:
        return False
    if mdp.factors is not None:
        counts = mdp.factors.counts
        return bool(((counts > 0) & (counts < mdp.factors.totals(counts))).any())
    return mdp.counts is not None and bool(len(_uncertain_pairs(mdp)))


def check_countable(decisions: Decisions, estimator: str) -> None:
    """Raise if counted transitions must be fitted with the reward, and cannot be."""
    if has_counted_moves(decisions.mdp) and (estimator != "likelihood" or decisions.shown is None):
        raise InputError(
            "These transitions were counted from a log. Only the likelihood of a sample of timed "
            "decisions can allow for chance in the counts: matching features, or an exact "
            "occupancy, would give weights that are too small. Use the likelihood, or give the "
            "true transitions (--transitions, or an MDP made from them)."
        )


def _uncertain_pairs(mdp: MDP) -> Ints:
    assert mdp.counts is not None
    n_outcomes = np.diff(mdp.pair_transitions.indptr) + (mdp.ending > 0)
    return np.flatnonzero((mdp.counts > 0) & (n_outcomes > 1))


class _Rows(NamedTuple):
    """Row k has the outcomes from `starts[k]` on. Its coordinates y give z = y − lean (lean · y).

    Attributes:
        entries: Each outcome's place among the MDP's `probabilities`, or −1 for the end.
        roots: The root of its count.
    """

    starts: Ints
    entries: Ints
    roots: Floats
    leans: Floats


class CountedMoves:
    """The outcomes of each counted pair, or each distribution of a factor, that had several.

    An outcome that was seen N times has a probability in proportion to N exp(z / √N), so the
    counts give each z a variance of 1. The parameters are the MDP's `probabilities`.

    Attributes:
        counts: Each outcome's N.
    """

    def __init__(self, mdp: MDP) -> None:
        self._mdp = mdp = mdp.as_counted()
        if (factors := mdp.factors) is not None:
            totals = factors.totals(factors.counts)
            entries: Ints = np.flatnonzero((factors.counts > 0) & (factors.counts < totals))
            starts = offsets_of(
                np.unique(segment_of(factors.starts)[entries], return_counts=True)[1]
            )
            self._shares, self.counts = factors.probabilities[entries], factors.counts[entries]
            steps = totals[factors.starts[:-1]]
        else:
            assert mdp.counts is not None
            steps, self._pairs = mdp.counts, (pairs := _uncertain_pairs(mdp))
            starts, entries = members(mdp.pair_transitions.indptr, pairs)
            ends = starts[1:][can_end := mdp.ending[pairs] > 0]
            self._shares = np.insert(mdp.entries[entries], ends, mdp.ending[pairs[can_end]])
            starts, entries = offsets_of(np.diff(starts) + can_end), np.insert(entries, ends, -1)
            self.counts = self._shares * np.repeat(steps[pairs], np.diff(starts))
        self.size = len(entries)
        self._rows = _Rows(starts, entries, np.sqrt(self.counts), np.zeros(self.size))
        # N steps hide 1 / N of their outcomes' variance. In simulations, the bias that is left is
        # about twice what that alone accounts for.
        hidden = min(float(np.mean(1 / np.maximum(steps[steps > 0], 1))), 0.9)
        self.hidden_noise = 2 * hidden / (1 - hidden)

    @property
    def n_free(self) -> int:
        """How many probabilities are free to move."""
        return self.size - len(self._rows.starts) + 1

    def steered(self, solved: SoftValues) -> Self:
        """Return it in coordinates that suit these soft values.

        The choices feel a pair's probabilities only through its expected value. That one direction
        is the stiffer for it, and shortening it there halves the passes that a fit takes.
        """
        mdp, steered = self._mdp, copy.copy(self)
        if mdp.counts is None:  # Many pairs share a factor's distribution, and pull it many ways.
            return self
        ahead = mdp.discount * np.append(solved.sweeps.values_ahead(), 0)[self._places]
        leans = np.sqrt(self._shares) * (ahead - self._row_sums(self._shares * ahead))
        variances = self._row_sums(leans**2)
        visits = mdp.pairs.sum_by_state(mdp.counts)[mdp.pairs.states[self._pairs]]
        rivals = np.repeat(1 - mdp.counts[self._pairs] / visits, np.diff(self._rows.starts))
        shortening = 1 - (1 + variances * (rivals + _FELT_UPSTREAM)) ** -0.5
        leans *= np.sqrt(shortening / np.maximum(variances, 1e-300))
        steered._rows = self._rows._replace(leans=leans)
        return steered

    def _row_sums(self, values: Floats) -> Floats:
        starts = self._rows.starts
        return np.repeat(np.add.reduceat(values, starts[:-1]), np.diff(starts))

    @property
    def _places(self) -> Ints:
        """Each outcome's next state, or S for the end."""
        return np.append(self._mdp.pair_transitions.indices, self._mdp.n_states)[self._rows.entries]

    def parameters(self, coordinates: Floats) -> tuple[Floats, float]:
        probabilities = self._mdp.probabilities.copy()
        return probabilities, _tilt(self._rows, coordinates, probabilities)

    def gradient(self, parameters: Floats, by_parameter: Floats) -> Floats:
        return _chain_rule(self._rows, parameters, by_parameter)

    def logs(self, probabilities: Floats) -> Floats:
        """Return the log of each outcome's probability, over its counted share."""
        chances = np.append(probabilities, 0)[self._rows.entries]
        if (ends := self._rows.entries < 0).any():
            chances[ends] = 1 - self._row_sums(chances)[ends]
        return np.asarray(np.log(np.maximum(chances, 1e-300) / self._shares))

    def coordinates(self, probabilities: Floats) -> Floats:
        """Return the coordinates that give these probabilities."""
        z, leans = self._rows.roots * self.logs(probabilities), self._rows.leans
        return np.asarray(z + leans * self._row_sums(leans * z) / (1 - self._row_sums(leans**2)))

    def fall(self, probabilities: Floats) -> float:
        """Return how much less likely the counts are than at their own shares."""
        return max(-float(self.counts @ self.logs(probabilities)), 0.0)

    def seen_in(self, decisions: Decisions) -> Ints | None:
        """Return each decision's outcome of each factor, or −1; None if others were counted."""
        mdp, shown = self._mdp, decisions.shown
        if shown is None:
            return None
        if (factors := mdp.factors) is not None:
            if factors.seen.shape[1] != shown.n_steps:
                return None
            places = np.full(len(factors.counts) + 1, -1, np.int32)
            places[self._rows.entries] = np.arange(self.size)
            return self._if_counted(places[factors.seen[:, decisions.rows]], decisions.weights)
        ahead = decisions.column(outcomes(shown, mdp.horizon, mdp.terminal))
        width = np.int64(mdp.n_states + 1)
        keys = np.repeat(self._pairs, np.diff(self._rows.starts)) * width + self._places
        places = np.where(ahead == ENDED, mdp.n_states, ahead)
        wanted = decisions.split(decisions.keys)[1] * width + places
        found = np.where(ahead == UNKNOWN, -1, positions_in(keys, wanted))
        return self._if_counted(found[None], decisions.weights)

    def _if_counted(self, seen: Ints, weights: Floats) -> Ints | None:
        tally = sum(sums_by(each + 1, weights, self.size + 1)[1:] for each in seen)
        return seen if np.allclose(tally, self.counts) else None

    def terms(self, objective: WeightObjective) -> Callable[[Floats], Scores]:
        """Return what gives the log-likelihood of each of its units, with these outcomes'."""
        decisions, units = objective.scored()
        seen, places = self.seen_in(decisions), decisions.split(decisions.keys)

        def terms(at: Floats) -> Scores:
            logs = objective.log_probabilities(at, *places)
            assert logs is not None
            outcome_logs = self.logs(at[len(objective.features) :])
            return units.with_outcomes(units.terms(logs), outcome_logs, self.counts, seen)

        return terms


@inline
def _lean(leans: Floats, first: int, stop: int, vector: Floats) -> float:
    total = 0.0
    for outcome in range(first, stop):
        total += leans[outcome] * vector[outcome]
    return total


@kernel
def _tilt(rows: _Rows, at: Floats, probabilities: Floats) -> float:
    """Fill in the probabilities, and return Σ N log (probability / counted share)."""
    starts, entries, roots, leans = rows
    gain = 0.0
    for row in range(len(starts) - 1):
        first, stop = starts[row], starts[row + 1]
        steps, total, along = 0.0, 0.0, _lean(leans, first, stop, at)
        for outcome in range(first, stop):
            count, z = roots[outcome] ** 2, at[outcome] - along * leans[outcome]
            odds = count * np.exp(z / roots[outcome])
            steps, total, gain = steps + count, total + odds, gain + roots[outcome] * z
            if entries[outcome] >= 0:
                probabilities[entries[outcome]] = odds
        gain -= steps * np.log(total / steps)
        for outcome in range(first, stop):
            if entries[outcome] >= 0:
                probabilities[entries[outcome]] /= total
    return gain


@kernel
def _chain_rule(rows: _Rows, probabilities: Floats, by_entry: Floats) -> Floats:
    """Return the gradient of Σ N log P + Σ by_entry · P in the coordinates."""
    starts, entries, roots, leans = rows
    gradient = np.empty(len(roots))
    for row in range(len(starts) - 1):
        first, stop = starts[row], starts[row + 1]
        steps, mean, ending = 0.0, 0.0, 1.0
        for outcome in range(first, stop):
            steps += roots[outcome] ** 2
            entry = entries[outcome]
            if entry >= 0:
                ending -= probabilities[entry]
                mean += probabilities[entry] * by_entry[entry]
        for outcome in range(first, stop):
            entry = entries[outcome]
            chance = probabilities[entry] if entry >= 0 else ending
            by_chance = by_entry[entry] if entry >= 0 else 0.0
            gradient[outcome] = (
                roots[outcome] + chance * (by_chance - mean - steps) / roots[outcome]
            )
        along = _lean(leans, first, stop, gradient)
        for outcome in range(first, stop):
            gradient[outcome] -= along * leans[outcome]
    return gradient
