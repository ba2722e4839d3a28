"""The soft sweeps at discount 0, where Q = r: a softmax in each state, McFadden's (1974) logit."""

from functools import cached_property
from itertools import pairwise

import numpy as np
from scipy import sparse

from ulterior.core.arrays import dense, sums_by
from ulterior.core.resources import require_memory
from ulterior.core.types import Floats, Ints
from ulterior.model.features import Features
from ulterior.model.mdp import MDP
from ulterior.plan.soft.kernels import Cells
from ulterior.plan.soft.sweeps import NO_KEYS, Derivatives, Likelihood, Precision, Sweeps, Weighting

_NUMBERS_AT_A_TIME = 1 << 15  # A block of features then stays in the cache.
_ONE_SHIFT_SERVES = 30.0  # Within this spread of rewards, no state needs its own to keep exp exact.


class MyopicSweeps(Sweeps):
    """For an MDP with no horizon. It reads no transitions, and compiles nothing."""

    @cached_property
    def _states(self) -> Ints:
        """Each pair's state, in the type that NumPy would otherwise convert it to at every use."""
        return self.mdp.pairs.states.astype(np.intp)

    def _move(self, mdp: MDP) -> None:
        self.mdp = mdp

    def _solve(self, pair_rewards: Floats, keys: Ints, precision: Precision) -> Floats | None:
        states, highest = self._states, pair_rewards.max()
        if not np.isfinite(spread := highest - pair_rewards.min()):
            return None
        if spread < _ONE_SHIFT_SERVES:
            odds = pair_rewards - highest
        else:
            np.maximum.at(highest := np.full(self.mdp.n_states, -np.inf), states, pair_rewards)
            odds = pair_rewards - highest.take(states)
        totals = np.bincount(states, np.exp(odds, out=odds))
        odds *= (1 / totals).take(states)
        self._policy, self._values = odds, highest + np.log(totals)
        return np.asarray(self._values[keys])

    def policy_at(self, step: int, pairs: slice = slice(None)) -> Floats:
        return np.asarray(self._policy[pairs])

    def policy_of(self, steps: Ints, pairs: Ints) -> Floats:
        return np.asarray(self._policy[pairs])

    def values_ahead(self) -> Floats:
        return np.asarray(self._values)

    def flows(self, sources: Cells) -> Floats:
        flows: Floats = sums_by(*sources, self.mdp.n_states).take(self._states)
        flows *= self._policy
        return flows

    def flows_by_step(self, sources: Cells) -> Floats:
        return self.flows(sources)[None]

    def likelihood(self, choices: Cells) -> Likelihood:
        taken, counts = choices
        expected = self.flows(Cells(self.mdp.pairs.states[taken], counts))
        return Likelihood(
            float(counts @ np.log(np.maximum(self._policy[taken], 1e-300))),
            sums_by(taken, counts, len(expected)) - expected,
            np.zeros(len(self.mdp.entries)),
        )

    def differentiate(
        self, features: Features, cells: Cells, by: Weighting, probes: Ints = NO_KEYS
    ) -> Derivatives:
        pairs, count = self.mdp.pairs, len(features)
        require_memory(16.0 * len(probes) * count, "The scores", "Use Hessian errors.")
        weights = sums_by(*cells, pairs.n_states)
        weights = np.maximum(weights, 0) if by == "positive masses" else weights
        found = Derivatives(
            np.zeros((count, count)), np.zeros(count), *np.empty((2, len(probes), count))
        )
        marks = np.arange(0, len(pairs), max(_NUMBERS_AT_A_TIME // count, 1024))
        for first, stop in pairwise([*np.unique(pairs.states[marks]), pairs.n_states]):
            low, high = pairs.offsets[[first, stop]]
            rows = dense(features.of_pairs(slice(low, high)))
            policy, owners = self._policy[low:high], self._states[low:high] - first
            shares = policy, np.arange(high - low), pairs.offsets[first : stop + 1] - low
            means = sparse.csr_array(shares, (stop - first, high - low)) @ rows
            asked = slice(*np.searchsorted(probes, [low, high]))
            found.q_gradients[asked] = rows[probes[asked] - low]
            found.value_gradients[asked] = means[owners[probes[asked] - low]]
            if (masses := weights[first:stop]).any():
                centred = means.take(owners, axis=0)
                centred -= rows
                found.covariance[:] += (centred.T * (policy * masses.take(owners))) @ centred
                found.sizes[:] += np.abs(masses) @ means**2
        return found._replace(covariance=(found.covariance + found.covariance.T) / 2)
