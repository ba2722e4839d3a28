"""The textbook solver: gradient steps on the weights, each answered by soft value iteration."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from ulterior.core import progress
from ulterior.core.checks import check_positive
from ulterior.core.errors import UnboundedError
from ulterior.core.resources import require_memory
from ulterior.core.types import Floats
from ulterior.estimate.estimation import check_penalty, hold
from ulterior.imitate.maxent.objective import WeightObjective
from ulterior.model.policies.tabular import StochasticPolicy
from ulterior.plan.soft.kernels import Cells

_ROUNDING = 1e-10


class Mixture(NamedTuple):
    """The iterates w_0 to w_{T−1}, and one Markov policy with the occupancy of their mixture.

    Attributes:
        gaps: The expert's features less the learner's, for each step, at each iterate.
        trace: The penalised value at each iterate.
        objective: The value at the last iterate.
    """

    iterates: Floats
    policy: StochasticPolicy
    gaps: Floats
    trace: Floats
    objective: float


def ascend(
    objective: WeightObjective,
    start: Floats,
    iterations: int,
    step_size: float | None,
    fixed: Mapping[str, float] | None,
    l2: ArrayLike,
) -> Mixture:
    """Repeat w ← w + η (expert's features − learner's), with features averaged over the steps.

    The mixture draws one iterate for a whole episode. The Markov policy with the same occupancy
    weighs each π_t(a|s) by how often that iterate is in s at that time; a plain mean would not do.
    With no `step_size`, η is one over the largest curvature, and halves whenever it overshoots.
    """
    rewards, pairs = objective.rewards, objective.rewards.mdp.pairs
    weights, free = hold(start, objective.features.names, fixed)
    penalty, n_steps = check_penalty(l2, len(free)) * free, rewards.decisions.weights.sum()
    n_times = rewards.mdp.horizon or 1
    require_memory(
        48.0 * n_times * len(pairs) + 16.0 * iterations * len(free),
        "The mixture of the iterates",
        "Use the default solver.",
    )

    def evaluate(at: Floats) -> tuple[float, Floats]:
        value, gradient = objective.evaluate(at) or (-np.inf, 0 * at)
        return value - 0.5 * float(penalty @ at**2), free * (gradient - penalty * at) / n_steps

    value, gap = evaluate(weights)
    size = step_size or _safe_step(objective, weights, penalty, n_steps)
    check_positive("step_size", size if step_size is None else step_size)
    opening = rewards.sources.values > 0
    starts = Cells(rewards.sources.keys[opening], rewards.sources.values[opening])
    flows, iterates, gaps, trace = np.zeros((n_times, len(pairs))), [], [], []
    for done in range(iterations):
        while done:
            reached, slope = evaluate(trial := weights + size * gap)
            if step_size is not None and reached == -np.inf:
                raise UnboundedError(f"The values diverged at step {done}; lower step_size.")
            if step_size is not None or reached >= value - _ROUNDING * (1 + abs(value)):
                weights, value, gap = trial, reached, slope
                break
            size /= 2
        iterates.append(weights)
        gaps.append(gap)
        trace.append(value)
        flows += rewards.sweeps.flows_by_step(starts)
        progress.report("Fitting", f"largest gap {np.abs(gap).max():.2g}", done / iterations)
    masses = pairs.sum_by_state(flows)[:, pairs.states]
    for step in np.flatnonzero((masses <= 0).any(axis=1)).tolist():  # Never reached: any will do.
        unreached = masses[step] <= 0
        flows[step, unreached] = rewards.sweeps.policy_at(step)[unreached]
        masses[step, unreached] = 1
    table = flows / masses
    policy = StochasticPolicy(pairs, table if rewards.mdp.horizon else table[0])
    unpenalised = value + 0.5 * float(penalty @ weights**2)
    return Mixture(np.array(iterates), policy, np.array(gaps), np.array(trace), unpenalised)


def _safe_step(objective: WeightObjective, at: Floats, penalty: Floats, n_steps: float) -> float:
    matrix = objective.curvature(at).matrix
    largest = matrix.max() if matrix.ndim == 1 else np.linalg.eigvalsh(matrix)[-1]
    return float(n_steps / ((largest + penalty.max()) or 1))
