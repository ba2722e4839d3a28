"""The objective on a GPU, to which a pass sends only the weights."""

from typing import Any

import numpy as np

from ulterior.core.types import Floats
from ulterior.estimate.samples import Units
from ulterior.imitate.maxent.decisions import Decisions
from ulterior.imitate.maxent.objective import Estimator, RewardObjective, WeightObjective
from ulterior.model.features import Features
from ulterior.plan.soft.device.runtime import Device, Parametric
from ulterior.plan.soft.sweeps import SoftValues
from ulterior.plan.soft_values import sweeps_for


def weight_objective(
    decisions: Decisions,
    features: Features,
    device: Device,
    estimator: Estimator = "likelihood",
    units: Units | None = None,
) -> WeightObjective:
    """Return the objective of a linear reward, on either device."""
    sweeps = sweeps_for(decisions.mdp, device) if device == "gpu" else None
    kind = _DeviceObjective if sweeps else WeightObjective
    return kind(RewardObjective(decisions, estimator, sweeps), features, units)


def evaluated(
    objective: RewardObjective, at: Parametric
) -> tuple[float, Floats, SoftValues] | None:
    """Return the value, its gradient in the parameters and the soft values; None if V diverges."""
    sweeps: Any = objective.sweeps
    if (solved := sweeps.solve(at, (sources := objective.sources).keys)) is None:
        return None
    totals = objective.totals_by_step if at.features.by_step else objective.totals
    earned, gradient = sweeps.feature_gap(at, totals, sources)
    spent = np.einsum("i,i", sources.values, solved.values)
    return float(objective.final_part + earned - spent), gradient, solved


class _DeviceObjective(WeightObjective):
    """Rewards are still formed on the host for fitted transitions, and for very many features."""

    def _evaluated(self, weights: Floats) -> tuple[float, Floats, SoftValues] | None:
        if not self._is_resident(weights):
            return super()._evaluated(weights)
        return evaluated(self.rewards, Parametric(self.features, weights))

    def _split(self, weights: Floats) -> tuple[Any, Floats | None]:
        if not self._is_resident(weights):
            return super()._split(weights)
        return Parametric(self.features, weights), None

    def _is_resident(self, weights: Floats) -> bool:
        return self._has_matrix and len(weights) == len(self.features)
