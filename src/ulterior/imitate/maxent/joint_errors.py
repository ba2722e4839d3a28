"""The error in a fit's weights and its counted transitions together, to carry into a prediction."""

from collections.abc import Iterator
from itertools import chain, islice

import numpy as np

from ulterior.core.errors import InputError
from ulterior.core.types import Floats
from ulterior.estimate.nuisance import JointLikelihood
from ulterior.imitate.maxent.counted_moves import CountedMoves
from ulterior.imitate.maxent.decisions import Decisions
from ulterior.imitate.maxent.fit import MaxEntFit
from ulterior.imitate.maxent.objective import RewardObjective, WeightObjective, conditioned
from ulterior.imitate.maxent.scores import terms_by_cluster, terms_by_step

_WOBBLES = 40  # They give that part of a standard error to about a tenth.
_WOBBLES_FOR_DESIGN_EFFECT = 8


def nudged_with_transitions(fit: MaxEntFit, step: float) -> Iterator[Floats]:
    """Yield the weights and probabilities, moved by `step` along each axis of their covariance.

    Along the weights' own axes the transitions follow. The other axes move the transitions alone.
    """
    decisions, axes = Decisions.of(fit.mdp, fit.demonstrations), fit.error_axes()
    features, conditioning = conditioned(fit.features, fit.mdp, fit.is_free)
    objective = WeightObjective(RewardObjective(decisions, "likelihood"), features)
    objective.evaluate(origin := conditioning.inward(fit.weights))
    moves = CountedMoves(fit.mdp).steered(objective.rewards.sweeps.values_ahead())
    joint = JointLikelihood(objective, moves, origin, conditioning.inward(axes), fit.l2)
    top = joint.settled(
        np.append(np.zeros(joint.n_steps), moves.coordinates(fit.mdp.pair_transitions.data))
    )
    if (tangents := joint.tangents(top)) is None:
        raise InputError("This fit is at no clear maximum, so its answers have no intervals.")

    def nudged(move: Floats) -> Floats:
        at = joint.arguments(top.weights + step * move)
        return np.append(conditioning.outward(at[: len(origin)]), at[len(origin) :])

    yield from map(nudged, np.linalg.solve(tangents[:, : joint.n_steps], tangents))
    wobbles, widening = joint.wobbles(top, _WOBBLES), 1.0
    if fit.errors == "robust" and decisions.shown is not None:
        # Clusters and sampling weights make the counts noisier than their sizes say.
        first = np.array(list(islice(wobbles, _WOBBLES_FOR_DESIGN_EFFECT)))
        splits = (
            terms_by_cluster(objective, moves, decisions.shown, fit.cluster),
            terms_by_step(objective, moves),
        )
        by_cluster, by_step = (
            joint.scores(top.weights, first, terms).outer_product(np.eye(len(first))).trace()
            for terms in splits
        )
        wobbles, widening = chain(first, wobbles), np.sqrt(by_cluster / by_step)
    yield from (nudged(widening * wobble) for wobble in wobbles)
