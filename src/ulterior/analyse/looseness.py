"""Finds a way for a fit's weights to move that its data cannot see, if there is one."""

import warnings
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import LinearOperator, minres

from ulterior.core.errors import InputError
from ulterior.core.progress import report
from ulterior.core.text import listing
from ulterior.core.types import Bools, Floats
from ulterior.estimate.conditioning import AS_GIVEN, Conditioning
from ulterior.estimate.directions import directions_of
from ulterior.estimate.objective import Curvature, Objective
from ulterior.estimate.results import Fit
from ulterior.imitate.maxent.decisions import Decisions
from ulterior.imitate.maxent.fit import MaxEntFit
from ulterior.imitate.maxent.objective import RewardObjective, WeightObjective, conditioned
from ulterior.routes.fitting import RouteFit
from ulterior.routes.likelihood import by_move
from ulterior.routes.model import RouteModel
from ulterior.routes.results import Demand, Flows

NUDGE = 0.01
"""How far to go along an unseen direction, to learn whether an answer changes."""

_STEP_IN_REWARD = 1e-4
_MOST_PRODUCTS = 2000
_PRECISE, _ITERATED = 1e-4, 1e-3


class Unseen(NamedTuple):
    """A move of the weights that changes a reward by about 1, and no fitted choice.

    Attributes:
        direction: For a route model with offsets, it goes on into those.
        moved: Which of the named weights it changes.
        precision: How much of it may be no more than rounding.
    """

    direction: Floats
    moved: Bools
    precision: float


def unseen_direction(fit: Fit) -> Unseen | None:
    """Return a mix of all the moves that the data cannot see, if there are any.

    A penalty picks a point along these, but that makes it no finding.
    """
    if not isinstance(fit, MaxEntFit | RouteFit):
        return None
    is_known = fit.flat_directions is not None and not fit.l2.any()
    if is_known and fit.flat_directions is not None and not fit.flat_directions.size:
        return None
    (conditioning, sizes), precision = _set_apart(fit), _PRECISE
    direction: Floats | None
    if isinstance(fit, RouteFit) and fit.model.features.offsets:
        conditioning, direction = AS_GIVEN, _into_offsets(fit, sizes)
    elif is_known and fit.flat_directions is not None:
        direction = _mixed(conditioning.inward(fit.flat_directions), sizes)
    else:
        free, objective = ~fit.is_fixed, _objective_of(fit, conditioning)
        objective.evaluate(at := conditioning.inward(fit.weights))
        matrix, noise = objective.curvature(at)
        if matrix.ndim == 1:
            direction, precision = _unseen_part(objective, at, sizes, free, matrix), _ITERATED
        else:
            own = Curvature(matrix[np.ix_(free, free)], noise[free])
            flat = np.eye(len(at))[:, free] @ directions_of(own, own, 0 * at[free]).null
            direction = _mixed(flat, sizes)
    if direction is None or not (moved := abs(direction[: len(sizes)]) * sizes > precision).any():
        return None
    return Unseen(
        conditioning.outward(direction),
        conditioning.outward(moved.astype(np.float64)) != 0,
        precision,
    )


def undetermined_answer(fit: Fit, unseen: Unseen) -> InputError:
    """Return the error for an answer that changes along `unseen`."""
    loose = fit.undetermined or np.array(fit.names)[unseen.moved]
    return InputError(
        f"The answer depends on weights that the data did not fix: {listing(loose)}. Hold them at "
        "values that you can defend (--fix, or fixed= in Python), and fit again."
    )


def require_fixed_flows(fit: RouteFit, model: RouteModel, demand: Demand, found: Flows) -> None:
    """Raise if the flows that were `found` under a change of `fit` rest on a loose weight."""
    if fit.kept_trips is None and fit.l2.any():  # The search would need the trips.
        return
    if unseen := unseen_direction(fit):
        nudged = replace(model, weights=model.weights + NUDGE * unseen.direction)
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            moved = nudged.flows(demand).links["flow"] - found.links["flow"]
        if np.abs(moved).max() > NUDGE * unseen.precision * found.links["flow"].max():
            raise undetermined_answer(fit, unseen)


def _mixed(columns: Floats, sizes: Floats) -> Floats | None:
    if not columns.shape[1]:
        return None
    scaled = columns / np.abs(sizes[:, None] * columns).max(axis=0)
    return np.asarray(scaled @ np.random.default_rng(0).uniform(0.5, 1, columns.shape[1]))


def _into_offsets(fit: RouteFit, sizes: Floats) -> Floats:
    """Return a move of the weights that offsets can stand in for, with the offsets undoing it."""
    recipe, count = fit.model.features, len(fit.names)
    loose = np.isin(fit.names, fit.specification.stand_ins(fit.network))
    move = loose * np.random.default_rng(0).uniform(0.5, 1, count) / sizes
    links, turns = recipe.matrices(fit.network)
    rewards = links[:, :count] @ move
    if recipe.offsets == "turn" and turns is not None:
        rewards = rewards[fit.network.turns[1]] + turns[:, :count] @ move
    return np.append(move, -rewards)


def _objective_of(fit: MaxEntFit | RouteFit, conditioning: Conditioning) -> Objective:
    """Return the fit's objective, without its penalty."""
    if isinstance(fit, RouteFit):
        return fit.specification.likelihood(fit.trips, conditioning)
    rewards = RewardObjective(Decisions.of(fit.mdp, fit.demonstrations), fit.estimator)
    return WeightObjective(rewards, conditioned(fit.features, fit.mdp, ~fit.is_fixed)[0])


def _unseen_part(
    objective: Objective, at: Floats, sizes: Floats, free: Bools, diagonal: Floats
) -> Floats:
    """Return a random move less the part that changes the gradient, with no Hessian ever formed."""
    units = np.where(free & (diagonal > 0), diagonal, np.inf) ** -0.5
    move = free * np.random.default_rng(0).normal(size=len(at)) / sizes

    def gradient(weights: Floats) -> Floats:
        found = objective.evaluate(weights)
        assert found is not None
        return found[1]

    def bend(direction: Floats) -> Floats:
        report("Looking for weights that the data do not fix")
        step = _STEP_IN_REWARD / max(np.abs(direction * sizes).max(), 1e-300)
        ahead, behind = (gradient(at + sign * step * direction) for sign in (1, -1))
        return np.asarray(units * (behind - ahead) / (2 * step))

    hessian = LinearOperator((len(at),) * 2, lambda vector: bend(units * vector), dtype=float)
    seen = minres(hessian, bend(move), rtol=1e-11, maxiter=_MOST_PRODUCTS)[0]
    return np.asarray(move - units * seen)


def _set_apart(fit: MaxEntFit | RouteFit) -> tuple[Conditioning, Floats]:
    """Return what sets the features well apart, and then each one's largest size, or else 1."""
    if isinstance(fit, MaxEntFit):
        features, conditioning = conditioned(fit.features, fit.mdp, ~fit.is_fixed)
        matrix = features.matrix
    else:
        conditioning = fit.specification.conditioning(fit.network, ~fit.is_fixed)
        given = replace(fit.model.features, offsets=None).matrices(fit.network)
        matrix = conditioning.features(by_move(given, fit.network, entering=False))
    largest = abs(matrix).max(axis=0)
    sizes = largest.toarray() if sparse.issparse(largest) else largest
    return conditioning, np.where(sizes > 0, sizes, 1)
