"""The error in a fit's weights and its counted transitions together, to carry into a prediction."""

from collections.abc import Iterator

import numpy as np

from ulterior.core.errors import InputError
from ulterior.core.types import Floats
from ulterior.estimate.nuisance import JointLikelihood
from ulterior.imitate.counted_moves import CountedMoves
from ulterior.imitate.decisions import Decisions
from ulterior.imitate.maxent_fit import MaxEntFit
from ulterior.imitate.objective import RewardObjective, WeightObjective, conditioned

_WOBBLES = 40  # They give that part of a standard error to about a tenth.


def nudged_with_transitions(fit: MaxEntFit, step: float) -> Iterator[Floats]:
    """Yield the weights and probabilities, moved by `step` along each axis of their covariance.

    Along the weights' own axes the transitions follow. The other axes move the transitions alone.
    """
    assert fit.nuisance is not None
    decisions, axes = Decisions.of(fit.mdp, fit.demonstrations), fit.error_axes()
    features, conditioning = conditioned(fit.features, fit.mdp, fit.is_free)
    objective = WeightObjective(RewardObjective(decisions, "likelihood"), features)
    objective.evaluate(origin := conditioning.inward(fit.weights))
    moves = CountedMoves(fit.mdp).steered(objective.rewards.sweeps.values_ahead())
    joint = JointLikelihood(objective, moves, origin, conditioning.inward(axes), fit.l2)
    top = joint.point(np.append(np.zeros(joint.n_steps), moves.coordinates(fit.nuisance)))
    if (tangents := joint.tangents(top)) is None:
        raise InputError("This fit is at no clear maximum, so its answers have no intervals.")

    def nudged(move: Floats) -> Floats:
        at = joint.arguments(top.weights + step * move)
        return np.append(conditioning.outward(at[: len(origin)]), at[len(origin) :])

    yield from map(nudged, np.linalg.solve(tangents[:, : joint.n_steps], tangents))
    # Unequal sampling weights make the counts noisier than their sizes say (Kish's factor).
    weights = decisions.weights[decisions.weights > 0]
    unevenness = np.sqrt(np.mean(weights**2)) if fit.sampled else 1.0
    yield from (nudged(unevenness * wobble) for wobble in joint.wobbles(top, _WOBBLES))
