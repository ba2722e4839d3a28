"""What each estimator maximises, as a weighted sum of rewards, Q values and soft values.

The likelihood adds Q_h(s, a) − V_h(s) for each decision. Matching adds γ^h (r + γ V_{h+1}(s') −
V_h(s)) with the next state that was seen, which along a whole episode telescopes to its discounted
reward less V_0. Where an episode is cut, the value of its unseen remainder stays in the sum, so
like is compared with like.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import sparse

from ulterior.core.arrays import dense, renumber, sums_by
from ulterior.core.errors import InputError
from ulterior.core.resources import require_memory
from ulterior.core.types import Bools, Floats, Ints, Sparse
from ulterior.estimate.samples import Units
from ulterior.imitate.maxent.decisions import Decisions, tally
from ulterior.model.demonstrations import UNKNOWN, Demonstrations
from ulterior.model.features import Features
from ulterior.plan.soft.kernels import Cells
from ulterior.plan.soft.sweeps import Derivatives


class Terms(NamedTuple):
    """Weighted terms, each of which belongs to one of the `Decisions`."""

    owners: Ints
    keys: Ints
    weights: Floats


_NONE = Terms(np.zeros(0, np.int64), np.zeros(0, np.int64), np.zeros(0))


@dataclass(frozen=True)
class Contrast:
    """Σ rewards + Σ q − Σ values − (Σ start_shares) · E V_0.

    Attributes:
        rewards, q: Terms in r and in Q, keyed by time * pairs + pair.
        values: Terms in V, keyed alike, by any pair of the state.
        start_shares: For each decision, how much of an episode it stands for.
    """

    decisions: Decisions
    rewards: Terms = _NONE
    q: Terms = _NONE
    values: Terms = _NONE
    start_shares: Floats | None = None

    def collected(self) -> tuple[Floats, Cells]:
        """Rewrite each Q as r + γ P V, and gather the coefficients of r and of V."""
        decisions, mdp, q = self.decisions, self.decisions.mdp, self.q
        n_states, n_pairs, n_times = mdp.n_states, len(mdp.pairs), mdp.horizon or 1
        times, pairs = decisions.split(q.keys)
        totals = np.bincount(pairs, q.weights, n_pairs).astype(np.float64)
        totals += np.bincount(decisions.split(self.rewards.keys)[1], self.rewards.weights, n_pairs)
        keys, weights = [decisions.cells(self.values.keys)], [self.values.weights]
        if len(pairs) and mdp.discount:
            require_memory(40.0 * n_times, f"A horizon of {n_times:,}", "Use a shorter one.")
            shape = n_times, mdp.pair_transitions.shape[0]
            taken = sparse.csr_array((q.weights, (times, mdp.rows_at(times, pairs))), shape=shape)
            arrived = taken @ mdp.pair_transitions
            delay = int(mdp.horizon is not None)
            within = arrived.indptr[: n_times + 1 - delay]
            later = np.repeat(np.arange(delay, n_times) * n_states, np.diff(within))
            keys.append(later + arrived.indices[: len(later)])
            weights.append(-mdp.discount * arrived.data[: len(later)])
        if self.start_shares is not None:
            keys.append(np.arange(n_states))
            weights.append(self.start_shares.sum() * _opening_distribution(decisions))
        return totals, Cells(
            *tally(np.concatenate(keys), np.concatenate(weights), n_times * n_states)
        )

    def totals_by_step(self) -> Cells:
        """Return the coefficients of r where it varies, keyed by time * pairs + pair."""
        if not self.decisions.has_times:
            raise InputError(
                "The features vary with the step, so they cannot be added up over decisions whose "
                "times are unknown. Give each its step, or give the occupancy at each step."
            )
        mdp, rewards, q = self.decisions.mdp, self.rewards, self.q
        keys, weights = np.append(q.keys, rewards.keys), np.append(q.weights, rewards.weights)
        return Cells(*tally(keys, weights, (mdp.horizon or 1) * len(mdp.pairs)))

    def final_part(self) -> float:
        """Return what the final values add to the terms in Q. It depends on no reward."""
        if (mdp := self.decisions.mdp).final_values is None:
            return 0.0
        times, pairs = self.decisions.split(self.q.keys)
        last = times + 1 == mdp.horizon
        expected = mdp.transitions_at(-1) @ mdp.final_values
        return mdp.discount * float(np.sum(self.q.weights[last] * expected[pairs[last]]))

    @property
    def probes(self) -> Ints:
        """The keys at which `gradients` needs those of Q and V."""
        return self._probed[0]

    @cached_property
    def _probed(self) -> tuple[Ints, list[Ints], Floats]:
        """The probes; where among them Q's terms, the starts and V's terms are; and the starts."""
        mdp, q, values = self.decisions.mdp, self.q, self.values
        start = np.zeros(mdp.n_states)
        if self.start_shares is not None:
            start = _opening_distribution(self.decisions)
        start_keys = mdp.pairs.offsets[:-1][start > 0]
        asked = [q.keys, start_keys] if values is q else [q.keys, start_keys, values.keys]
        probes, index = renumber(np.concatenate(asked), (mdp.horizon or 1) * len(mdp.pairs))
        return probes, np.split(index, np.cumsum([len(q.keys), len(start_keys)])), start

    def gradients(self, units: Units, features: Features, found: Derivatives) -> Floats:
        """Return the gradient of each unit's terms in the weights, shape (units, d)."""
        require_memory(24.0 * len(units) * len(features), "The scores", "Use fewer clusters.")
        mdp, rewards, q, values = self.decisions.mdp, self.rewards, self.q, self.values
        probes, (of_q, of_starts, of_values), start = self._probed
        grad_q, grad_v = found.q_gradients, found.value_gradients

        def by_unit(terms: Terms, columns: Ints, n_columns: int = len(probes)) -> Sparse:
            places = units.codes[terms.owners], columns
            return sparse.coo_array((terms.weights, places), shape=(len(units), n_columns))

        if values is q and len(q.keys):  # A likelihood, which has no other terms.
            return np.asarray(by_unit(q, of_q) @ (grad_q - grad_v))
        times, pairs = self.decisions.split(rewards.keys)
        owned = pairs if features.by_pair else mdp.pairs.states[pairs]
        rows = dense(by_unit(rewards, owned, features.matrix.shape[0]) @ features.matrix)
        for at, added in features.by_step.items():
            earned = rewards.weights * added[times, owned]
            rows[:, at] += sums_by(units.codes[rewards.owners], earned, len(units))
        rows += by_unit(q, of_q) @ grad_q - by_unit(values, of_values) @ grad_v
        if self.start_shares is not None:
            rows -= np.outer(units.totals(self.start_shares), start[start > 0] @ grad_v[of_starts])
        return np.asarray(rows)


def likelihood(decisions: Decisions) -> Contrast:
    """Return Σ log π_h(a|s)."""
    if decisions.states_only:
        raise InputError("Visits to states show no choices, and so have no likelihood. Match them.")
    if not decisions.timed:
        raise InputError(
            "With a horizon, the likelihood needs the time of each decision. For unordered draws "
            "or an occupancy summed over time, use the matching estimator."
        )
    every = Terms(np.arange(len(decisions.keys)), decisions.keys, decisions.weights)
    return Contrast(decisions, q=every, values=every)


def matching(decisions: Decisions) -> Contrast:
    """Return w · (the expert's features) − E V_0, whose gradient is the gap in feature counts."""
    mdp, shown = decisions.mdp, decisions.shown
    if mdp.is_one_shot and decisions.timed:  # Each choice is a whole episode.
        return likelihood(decisions)
    if shown is not None:
        return _of_episodes(decisions, shown) if shown.ordered else _of_draws(decisions)
    if decisions.timed:  # An exact occupancy's next states are just the expected ones.
        weights = decisions.weights * mdp.discount ** decisions.split(decisions.keys)[0]
        return likelihood(Decisions(mdp, decisions.keys, weights))
    _require_start(decisions, "An occupancy summed over time does")
    every = Terms(np.arange(len(decisions.keys)), decisions.keys, decisions.weights)
    return Contrast(decisions, every, start_shares=decisions.weights / decisions.weights.sum())


def _of_episodes(decisions: Decisions, shown: Demonstrations) -> Contrast:
    mdp, keys = decisions.mdp, decisions.keys
    times, pairs = decisions.split(keys)
    episodes, steps = decisions.column(shown.episode_of), decisions.column(shown.steps)
    ahead = decisions.column(shown.next_states)
    weights = decisions.weights
    if mdp.discount < 1:
        weights = weights * mdp.discount ** (steps - shown.steps[shown.offsets[episodes]])
    has_future = times + 1 != mdp.horizon if mdp.horizon else np.ones(len(keys), np.bool_)
    unknown = has_future & (ahead == UNKNOWN)
    expected = has_future & _outcome_unusable(decisions, mdp.rows_at(times, pairs), unknown)
    # Between linked steps, the value gained by one is exactly the value spent by the next.
    linked = np.zeros(len(keys), np.bool_)
    linked[:-1] = (episodes[1:] == episodes[:-1]) & (np.diff(steps) == 1) & ~expected[:-1]
    linked[:-1] &= decisions.weights[1:] == decisions.weights[:-1]
    opening = np.flatnonzero(~np.roll(linked, 1))
    closing = np.flatnonzero(has_future & ~linked & ~expected & (ahead >= 0))
    stride = len(mdp.pairs) if mdp.horizon else 0
    arrival = mdp.pairs.offsets[ahead[closing]] + (times[closing] + 1) * stride
    plain, guessed = np.flatnonzero(~expected), np.flatnonzero(expected)
    return Contrast(
        decisions,
        rewards=Terms(plain, keys[plain], weights[plain]),
        q=Terms(guessed, keys[guessed], weights[guessed]),
        values=Terms(
            np.append(opening, closing),
            np.append(keys[opening], arrival),
            np.append(weights[opening], -mdp.discount * weights[closing]),
        ),
    )


def _outcome_unusable(decisions: Decisions, rows: Ints, unknown: Bools) -> Bools:
    """Return the steps whose next state must be averaged over, and not taken as seen.

    A log that leaves out where episodes end hides some outcomes because of what they were. The
    outcomes that remain would then be a biased sample, so none is used where an end was possible.
    """
    mdp = decisions.mdp
    if mdp.can_end and unknown.any():
        may_end: Bools = mdp.may_end[rows]
        if (may_end & unknown).any():
            return unknown | may_end
    return unknown


def _of_draws(decisions: Decisions) -> Contrast:
    """Draws follow the normalised occupancy, so each stands for a known share of an episode."""
    mdp, pairs, weights = decisions.mdp, decisions.keys, decisions.weights
    _require_start(decisions, "Unordered draws do")
    owners = np.arange(len(pairs))
    if mdp.horizon is not None:
        if mdp.can_end or mdp.discount < 1:
            cause = "how long episodes last" if mdp.can_end else "how much to discount each one"
            raise InputError(
                f"Unordered draws within a horizon do not show {cause}, so their features cannot "
                "be matched. Give each draw its step, or use no horizon."
            )
        return Contrast(
            decisions, Terms(owners, pairs, weights), start_shares=weights / mdp.horizon
        )
    # Terminal states offer no decision to draw, so their features come in by expectation.
    ends = np.flatnonzero(mdp.terminal)
    into_ends = mdp.pair_transitions[:, ends]
    arrivals = into_ends[pairs].tocoo()
    rewards = Terms(
        np.append(owners, arrivals.row),
        np.append(pairs, mdp.pairs.offsets[ends[arrivals.col]]),
        np.append(weights, mdp.discount * arrivals.data * weights[arrivals.row]),
    )
    going_on = mdp.discount * (1 - mdp.ending - into_ends.sum(axis=1))
    return Contrast(decisions, rewards, start_shares=weights * (1 - going_on[pairs]))


def _require_start(decisions: Decisions, subject: str) -> None:
    if decisions.mdp.start is None:
        raise InputError(
            f"{subject} not show where episodes start. Give the start distribution "
            "(--start TABLE, or start= to the MDP)."
        )


def _opening_distribution(decisions: Decisions) -> Floats:
    """Return the start distribution that `Contrast.start_shares` refers to."""
    start = decisions.mdp.start_distribution()
    if decisions.shown is not None:  # An episode that starts at its end yields no draw.
        start = start * ~decisions.mdp.terminal
    return np.asarray(start / start.sum())
