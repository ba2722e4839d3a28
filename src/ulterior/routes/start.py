"""Finds weights at which the sum over routes converges, whatever the features' units.

It converges when every cycle costs enough, which is seldom so at zero. Usually it is enough to
make every feature a cost. Failing that, a toll on each link makes any weights feasible, and is
then lowered to zero while the weights follow.
"""

import numpy as np

from ulterior.core.errors import UnboundedError
from ulterior.core.progress import report
from ulterior.core.types import Bools, Floats
from ulterior.estimate.optimiser import maximise
from ulterior.routes.engine.journeys import MEND_A_FREE_LOOP, worst_loop
from ulterior.routes.likelihood import RouteLikelihood

_COSTS_TO_TRY = 0.25 * 2 ** np.arange(7)
_SHARES_OF_TOLL = (0, 1 / 8, *(1 - 0.5 ** np.arange(1, 9)))
_SMALLEST_TOLL, _MOST_ROUNDS, _STEPS_IN_A_ROUND = 1e-5, 60, 3
_MARGIN = 1.25


def feasible_start(likelihood: RouteLikelihood, held: Floats, free: Bools) -> Floats:
    """Return `held` with its `free` weights set so that the likelihood is finite."""
    report("Finding starting weights")
    costs = _unit_costs(likelihood)
    for cost in _COSTS_TO_TRY:
        if likelihood.log_probabilities(np.where(free, cost * costs, held)) is not None:
            # Just inside the edge, routes circle for ever and Newton's steps are tiny.
            safer = np.where(free, _MARGIN * cost * costs, held)
            if likelihood.log_probabilities(safer) is not None:
                return safer
    return _lower_toll(likelihood, np.where(free, costs, held), free)


def _unit_costs(likelihood: RouteLikelihood) -> Floats:
    """Return weights that make each feature cost about 1 where it occurs; 0 if its sign varies."""
    useful = likelihood.journeys.sums.useful.astype(np.float64)
    design = likelihood.design
    total, size, count = useful @ design, useful @ abs(design), useful @ (design != 0)
    one_sign = np.abs(total) > 0.5 * size
    return np.where(one_sign, -count / np.where(one_sign, total, 1), 0.0)


def _lower_toll(likelihood: RouteLikelihood, weights: Floats, free: Bools) -> Floats:
    def converges(toll: float) -> bool:
        tolled = likelihood.restricted(free, weights, toll)
        return tolled.log_probabilities(weights[free]) is not None

    # At this toll, the weights of the arcs that leave any state add up to less than 1.
    most_choices = np.diff(likelihood.journeys.graph.arc_start).max()
    toll = max(likelihood.rewards(weights).max(), 0) + np.log(most_choices) + 1
    for _ in range(_MOST_ROUNDS):
        tolled = likelihood.restricted(free, weights, toll)
        if free.any() and (top := maximise(tolled, weights[free], _STEPS_IN_A_ROUND)):
            weights[free] = top.point.weights
        lower = next((toll * share for share in _SHARES_OF_TOLL if converges(toll * share)), toll)
        if lower == 0:
            return weights
        if lower == toll or lower < _SMALLEST_TOLL:
            break
        toll = lower
    loop = worst_loop(likelihood.journeys, likelihood.rewards(weights))[0]
    raise UnboundedError(
        f"No weights make the sum over routes converge: going round {loop} costs too little, as on "
        f"a cycle of zero length. {MEND_A_FREE_LOOP} If real trips go round it, add the feature "
        f"'constant'{'' if free.all() else ', or fix fewer weights'}."
    )
