"""Allows for link size's reference weights having been fitted to the same trips.

A trip then moves the weights twice: by its own gradient s, and by moving the reference. With s₀ its
gradient in the first fit, H₀ that fit's information, and C the derivative of the second fit's
gradient in the reference weights, its whole pull is s + C H₀⁻¹ s₀ (Murphy and Topel, 1985).
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np

from ulterior.core.types import Floats
from ulterior.estimate.conditioning import AS_GIVEN, Conditioning
from ulterior.estimate.objective import Point, finite_at
from ulterior.estimate.outcomes import Amounts, Counterfactual, Member, Outcome, World
from ulterior.estimate.samples import Units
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

    def joint_axes(self, trips: Trips, units: Units, weights: Floats, root: Floats) -> Floats:
        """Return the axes of the errors in the weights, and then in the reference.

        Only as many of them as it has weights move the reference, since that is costly to follow.

        Args:
            root: Columns whose outer products add up to the second fit's H⁻¹.
        """
        point = finite_at(likelihood_of(trips, self.features, self.ends), weights)
        n_own = len(weights)
        assert point.scores is not None
        pulls = self.pulls(trips, np.vstack([self.axes, self.slopes(trips, point)]))
        own = (point.scores().rows + pulls[:, -n_own:]) @ root @ root.T
        moves = np.hstack([pulls[:, :-n_own], own]) * trips.weights[:, None]
        scores = units.scores(units.totals(moves))
        assert scores.copies is not None
        sizes = np.sqrt(scores.copies * scores.n_units / (scores.n_units - 1))
        upper = np.linalg.qr(scores.rows * sizes[:, None], mode="r")
        return np.roll(np.transpose(upper), n_own, axis=0)

    @property
    def _step(self) -> float:
        return float(_STEP * self.n_trips**0.5)

    def _moved(self) -> Floats:
        return np.asarray(self.features.reference_weights + self._step * self.axes.T)


def following(
    worlds_at: Callable[[tuple[float, ...]], Counterfactual],
    reference: tuple[float, ...],
    axes: Callable[[], Floats],
) -> Counterfactual:
    """Return worlds whose last parameters are the reference weights, which err along `axes`."""
    found, moved = worlds_at(reference), lru_cache(1)(worlds_at)
    parameters = np.append(found.parameters, reference)

    def at(weights: tuple[float, ...]) -> Counterfactual:
        return found if weights == reference else moved(weights)

    return found._replace(
        before=_Following(lambda weights: at(weights).before, reference),
        after=_Following(lambda weights: at(weights).after, reference),
        parameters=parameters,
        nudged=lambda step: parameters + step * axes().T,
        uncertain="the weights and in link size's reference",
    )


@dataclass
class _Following(World):
    """Hands each question to the world that has the reference weights in its parameters."""

    world_at: Callable[[tuple[float, ...]], World]
    fitted: tuple[float, ...]

    def settle(self, members: Iterable[Member]) -> None:
        ((parameters, share),) = members
        world, own = self._split(parameters)
        world.settle([Member(own, share)])

    def amounts(self, member: Member) -> Amounts:
        world, own = self._split(member.parameters)
        return world.amounts(Member(own, member.share))

    def outcome(self, amounts: Amounts) -> Outcome:
        return self.world_at(self.fitted).outcome(amounts)

    def behaviour(self, parameters: Floats) -> dict[str, Any]:
        world, own = self._split(parameters)
        return world.behaviour(own)

    def _split(self, parameters: Floats) -> tuple[World, Floats]:
        own, reference = np.split(parameters, [-len(self.fitted)])
        return self.world_at(tuple(reference.tolist())), own
