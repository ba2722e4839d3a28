"""Allows for link size's reference weights having been fitted to the same trips.

A trip then moves the weights twice: by its own gradient s, and by moving the reference. With s₀ its
gradient in the first fit, H₀ that fit's information, and C the derivative of the second fit's
gradient in the reference weights, its whole pull is s + C H₀⁻¹ s₀ (Murphy and Topel, 1985).
"""

from dataclasses import dataclass, replace

import numpy as np

from ulterior.core.types import Floats
from ulterior.estimate.conditioning import AS_GIVEN, Conditioning
from ulterior.estimate.objective import Point, finite_at
from ulterior.routes.features import RouteFeatures
from ulterior.routes.trips import Ends, Trips
from ulterior.routes.varied.likelihood import likelihood_of

_STEP = 1e-3  # In the standard errors that one trip would give.


@dataclass(frozen=True)
class FirstStage:
    """The fit that gave these `features` their reference.

    Attributes:
        axes: Columns whose outer products add up to H₀⁻¹.
        n_trips: The trips' total weight.
    """

    features: RouteFeatures
    ends: Ends
    axes: Floats
    n_trips: float
    conditioning: Conditioning = AS_GIVEN

    def slopes(self, trips: Trips, point: Point) -> Floats:
        """Return these trips' part of C × `axes`, at the second fit's `point`."""
        rises = []
        for moved in self._moved():
            features = replace(self.features, reference_weights=tuple(moved.tolist()))
            likelihood = likelihood_of(trips, features, self.ends, self.conditioning)
            rises.append(finite_at(likelihood, point.weights).gradient - point.gradient)
        return np.column_stack(rises) / self._step

    def pulls(self, trips: Trips, slopes: Floats) -> Floats:
        """Return C H₀⁻¹ s₀ for each trip, given the `slopes` of them all."""
        assert self.features.reference is not None
        first = likelihood_of(trips, self.features.reference, self.ends)
        here = np.array(self.features.reference_weights)
        logs = np.array([first.log_probabilities(weights) for weights in (here, *self._moved())])
        return np.asarray((slopes @ (logs[1:] - logs[0])).T / self._step)

    @property
    def _step(self) -> float:
        return float(_STEP * self.n_trips**0.5)

    def _moved(self) -> Floats:
        return np.asarray(self.features.reference_weights + self._step * self.axes.T)
