"""The lecture's iteration on the compiled sweeps: gradient steps on w, and the policies' mixture.

`plan.equations` has the same loop in a few lines of array code.
"""

import itertools
import warnings
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ulterior.core import progress
from ulterior.core.errors import ConvergenceWarning, UnboundedError
from ulterior.core.resources import require_memory
from ulterior.core.types import Floats
from ulterior.estimate.estimates import Estimate
from ulterior.estimate.estimation import FitSpecification, Restricted
from ulterior.estimate.objective import Objective, Point, finite_at
from ulterior.imitate.maxent.objective import WeightObjective
from ulterior.model.policies.tabular import StochasticPolicy
from ulterior.plan.soft.kernels import Cells

_ROUNDING = 1e-10
_MATCHED = 1e-6


class Mixture(NamedTuple):
    """The iterates w_0 to w_{T−1}, and one Markov policy with the occupancy of their mixture."""

    iterates: Floats
    policy: StochasticPolicy


def ascend(
    objective: WeightObjective,
    start: Floats,
    specification: FitSpecification,
    step_size: float | None,
) -> tuple[Estimate, Mixture]:
    """Repeat w ← w + η (expert's features − learner's), with features averaged over the steps.

    The mixture draws one iterate for a whole episode. The Markov policy with the same occupancy
    weighs each π_t(a|s) by how often that iterate is in s at that time; a plain mean would not do.
    """
    names, count = objective.features.names, specification.max_iterations
    mdp, sources = objective.rewards.mdp, objective.rewards.sources
    n_bytes = 48.0 * (mdp.horizon or 1) * len(mdp.pairs) + 16.0 * count * len(names)
    require_memory(n_bytes, "The mixture of the iterates", "Use the default solver.")
    restricted = Restricted.of(objective, names, start, specification)
    n_decisions = objective.rewards.decisions.weights.sum()
    starts = Cells(sources.keys[sources.values > 0], sources.values[sources.values > 0])
    flows, iterates, gaps, trace = np.zeros((mdp.horizon or 1, len(mdp.pairs))), [], [], []
    size = step_size and step_size / n_decisions
    for point in itertools.islice(_gradient_steps(restricted, start[restricted.free], size), count):
        iterates.append(restricted.expand(point.weights))
        gaps.append(np.abs(restricted.embed(point.gradient)) / n_decisions)
        trace.append(point.value)
        solved = objective.solved(iterates[-1])
        flows += solved.sweeps.flows_by_step(starts)
        progress.report("Fitting", f"largest gap {gaps[-1].max():.2g}", len(gaps) / count)
    masses = mdp.pairs.sum_by_state(flows)[:, mdp.pairs.states]
    for step in np.flatnonzero((masses <= 0).any(axis=1)).tolist():  # Never reached: any will do.
        unreached = masses[step] <= 0
        flows[step, unreached] = solved.sweeps.policy_at(step)[unreached]
        masses[step, unreached] = 1
    policy = StochasticPolicy(mdp.pairs, flows / masses if mdp.horizon else (flows / masses)[0])
    if not (matched := bool((gaps[-1] <= _MATCHED * np.max(gaps, axis=0) + 1e-13).all())):
        message = f"After {count:,} gradient steps, features differ by {gaps[-1].max():.2g}."
        warnings.warn(message, ConvergenceWarning, stacklevel=3)
    found = restricted.estimate(names, point, np.array(trace), matched, "none")
    return replace(found, iterations=count), Mixture(np.array(iterates), policy)


def _gradient_steps(objective: Objective, start: Floats, size: float | None) -> Iterator[Point]:
    """Yield the iterates. By default η is one over the largest curvature, halved at overshoots."""
    point, is_given = finite_at(objective, start), size is not None
    if size is None:
        matrix = point.curvature().matrix
        curvatures = matrix if matrix.ndim == 1 else np.linalg.eigvalsh(matrix)
        size = 1 / (curvatures.max(initial=0) or 1)
    for done in itertools.count(1):
        yield point
        least = -np.inf if is_given else point.value - _ROUNDING * (1 + abs(point.value))
        while (
            not (trial := objective.at(point.weights + size * point.gradient))
            or trial.value < least
        ):
            if is_given:
                raise UnboundedError(f"The values diverged at step {done}; lower step_size.")
            size /= 2
        point = trial
