"""Chooses the offsets' penalty, and the stretches' sizes, by predicting held-out trips."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from ulterior.core.arrays import spread_order
from ulterior.core.cluster.parts import RayAddress
from ulterior.core.errors import InputError
from ulterior.core.progress import report
from ulterior.core.types import Floats
from ulterior.estimate.estimation import quietly
from ulterior.routes.fitting import Specification
from ulterior.routes.path_offsets import PathSpecification
from ulterior.routes.trips import TripRecords, Trips

_ONE_HELD_OUT_IN = 5
_PENALTIES_TO_TRY = 64 * 0.25 ** np.arange(7)

_SIZES_TO_TRY = (2, 24), (3, 24), (4, 12), (6, 6), (8, 3), (12, 2), (16, 2)  # Longest, and fewest.
_FIRST_PENALTY, _MOST_DOUBLINGS = 2.0, 6
_STEPS_IN_A_TRIAL = 30
_WORTHWHILE = 1e-3  # A gain in a held-out trip's log-probability.
# A cut through n links has about √n of them, and elimination costs the cube of the states there.
_STATES_IN_A_CUT, _WITH_FIRST_ARRIVAL = 1000, 250
_SLOW = 1 / 3  # As a share of those states.


def best_penalty(
    specification: Specification, trips: Any, ray: RayAddress
) -> tuple[Specification, Floats]:
    """Lower the penalty until held-out trips are predicted worse; return the best so far."""
    if not isinstance(trips, TripRecords):
        raise InputError("Choose the penalty on a sample that read_trips can hold, and give it.")
    specification = specification.from_simpler(trips, ray)[0]
    held = _held_out(trips, specification.cluster)
    parts: Any = (trips.weighted(w).select(w > 0) for w in (trips.weights - held, held))
    (rest, held_out), best, best_score = parts, None, -np.inf
    for penalty in (_typical_weight(trips) * _PENALTIES_TO_TRY).tolist():
        report("Choosing the penalty", f"trying {penalty:g}")
        guess = None if best is None else best.model.weights
        tried = replace(specification, penalty=penalty).fit(rest, guess, ray=ray)
        score = float(held_out.weights @ tried.log_probabilities_of(held_out))
        if best is not None and not score > best_score:
            break
        best, best_score = tried, score
    assert best is not None
    return best.specification, best.model.weights


def best_stretches(
    specification: Specification,
    trips: Trips,
    longest: int | None,
    fewest: int | None,
    penalty: float | None,
    ray: RayAddress,
) -> tuple[Specification, Floats | None]:
    """Choose whichever of the three is None. Return the best, and any weights to start from."""
    first = PathSpecification(
        **vars(replace(specification, penalty=penalty or _FIRST_PENALTY * _typical_weight(trips))),
        longest_stretch=2 if longest is None else longest,
        fewest_trips=1 if fewest is None else fewest,
    )
    if longest and fewest and penalty:
        return first, None
    held = _held_out(trips, first.cluster)
    # The held-out trips stay, with no weight, so that one graph serves to fit and to score.
    rest = trips.weighted(trips.weights - held, "sampling" if trips.sampled else "frequency")
    first = replace(first, max_iterations=_STEPS_IN_A_TRIAL)
    best = _Search(rest, held, longest, fewest, penalty is None, ray).run(first)
    return replace(best.specification, max_iterations=specification.max_iterations), best.weights


class _Trial(NamedTuple):
    """A fit to some trips, and the mean log-probability of the others."""

    score: float
    specification: Any
    weights: Floats | None


@dataclass(frozen=True)
class _Search:
    """Tries ever longer and rarer stretches. Each fit starts from the best so far."""

    trips: Trips
    held_out: Floats
    longest: int | None
    fewest: int | None
    chooses_penalty: bool
    ray: RayAddress

    def run(self, first: PathSpecification) -> _Trial:
        best, misses = _Trial(-math.inf, first, None), 0
        for sizes, is_slow in self._sizes(first):
            trial, is_first = self._tried(best, **sizes), best.weights is None
            if self.chooses_penalty:  # More offsets call for a heavier penalty, if anything.
                trial = self._with_best_penalty(trial, (2, 0.5) if is_first else (2,))
            if is_first or trial.score > best.score + _WORTHWHILE:
                best, misses = trial, 0
            elif (misses := misses + 1) == 2 or is_slow:
                break
        return best

    def _sizes(self, first: PathSpecification) -> Iterator[tuple[dict[str, int], bool]]:
        """Yield each size that is quick to eliminate, and whether it is among the slowest."""
        n_links, seen = len(self.trips.network.links), set[int]()
        in_a_cut = _WITH_FIRST_ARRIVAL if first.ends.first_arrival else _STATES_IN_A_CUT
        limit = max(in_a_cut * math.sqrt(n_links), n_links)
        for longest, fewest in _SIZES_TO_TRY:
            longest, fewest = self.longest or longest, self.fewest or fewest
            while True:
                sizes: Any = {"longest_stretch": longest, "fewest_trips": fewest}
                count = len(replace(first, **sizes).stretches(self.trips).contexts)
                if count <= limit or self.fewest:
                    break
                fewest = math.ceil(1.5 * fewest)
            if count > limit and seen:
                return
            if count not in seen:
                seen.add(count)
                yield sizes, count > _SLOW * limit

    def _with_best_penalty(self, first: _Trial, factors: tuple[float, ...]) -> _Trial:
        best = first
        for factor in factors:
            for _ in range(_MOST_DOUBLINGS):
                trial = self._tried(best, penalty=factor * best.specification.penalty)
                if not trial.score > best.score + _WORTHWHILE / 10:
                    break
                best = trial
            if best is not first:
                break
        return best

    def _tried(self, earlier: _Trial, **changes: Any) -> _Trial:
        chosen = replace(earlier.specification, **changes)
        doing = f"up to {chosen.longest_stretch} links, with a penalty of {chosen.penalty:g}"
        report("Choosing the stretches", doing)
        with quietly():
            fit = chosen.fit(self.trips, earlier.weights, ray=self.ray)
        score = np.average(fit.log_probabilities_of(self.trips), weights=self.held_out)
        return _Trial(float(score), fit.specification, fit.model.weights)


def _typical_weight(trips: TripRecords) -> float:
    """Expansion factors multiply the likelihood, and tell no more than the trips do."""
    return float(trips.weights[trips.weights > 0].mean()) if trips.sampled else 1.0


def _held_out(trips: TripRecords, cluster: str | None) -> Floats:
    """Return each trip's weight in a fifth of the independent units.

    A row that counts several trips is shared out. Held out whole, its route would be unseen.
    """
    if cluster is None and not trips.sampled:
        order, held = spread_order(len(trips), seed=0), np.zeros(len(trips))
        held[order] = np.diff(np.cumsum(trips.weights[order]) // _ONE_HELD_OUT_IN, prepend=0)
        held = np.minimum(held, trips.weights)
    else:
        units = np.arange(len(trips)) if cluster is None else trips.groups(cluster).codes
        order = spread_order(int(units.max()) + 1, seed=0)
        held = trips.weights * np.isin(units, order[: len(order) // _ONE_HELD_OUT_IN])
    if not held.any():
        raise InputError(
            f"Choosing a penalty needs {_ONE_HELD_OUT_IN} or more independent units (by "
            f"{cluster or 'trip'}); give one."
        )
    return held
