"""The second stage of a fit with a nuisance: the maximum over both, and the weights' errors.

The inverse of the profile's curvature is too small where the nuisance's parameters are many beside
their data (Bekker, 1994). A sandwich of it with the scores along the profile is not.
"""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from ulterior.core.types import Floats
from ulterior.estimate.checkpoints import CheckpointFile
from ulterior.estimate.inference import Scores, covariance_of
from ulterior.estimate.nuisance import JointLikelihood
from ulterior.estimate.optimiser import maximise
from ulterior.estimate.results import Estimate

_AIM, _AIM_FOR_EACH = 1e-5, 1e-9  # A last Newton step then settles the weights.
_MOST_STEPS = 1000


def fit_jointly(
    joint: JointLikelihood,
    first: Estimate,
    max_iterations: int,
    terms: Callable[[Floats], Scores] | None,
    file: CheckpointFile | None,
) -> Estimate:
    """Go on from the `first` weights, which are the best for the nuisance's own estimates."""
    steps, aim = (
        min(max_iterations - first.iterations, _MOST_STEPS),
        max(_AIM, _AIM_FOR_EACH * joint.size),
    )
    top = maximise(
        joint, np.zeros(joint.size), steps, checkpoint=file and file.next_stage(), aim=aim
    )
    assert top is not None
    point, found, is_top = top.point, first, top.converged
    if top.converged and first.errors != "none" and first.flat_directions is not None:
        assert terms is not None
        if (tangents := joint.tangents(point := joint.point(point.weights))) is not None:
            axes = joint.basis @ tangents[:, : joint.n_steps].T
            found = _with_sandwich(first, axes, joint.scores(point.weights, tangents, terms))
            point = joint.point(point.weights + (tangents @ point.gradient) @ tangents)
        is_top = tangents is not None
    weights, nuisance = np.split(joint.arguments(point.weights), [len(first.names)])
    # Allowing for the noise that shows has moved the weights. The rest would move them on.
    bias, trace = (
        joint.hidden_noise * (weights - first.weights),
        np.append(first.trace, top.trace[1:]),
    )
    return replace(
        found,
        weights=weights,
        covariance=None if found.covariance is None else _widened(found.covariance, bias),
        nuisance=nuisance,
        possible_bias=bias,
        objective=point.value + 0.5 * float(first.l2 @ weights**2),
        converged=is_top,
        iterations=len(trace) - 1,
        trace=trace,
    )


def _with_sandwich(found: Estimate, axes: Floats, scores: Scores) -> Estimate:
    """Return it with errors, from scores along `axes`, in which the curvature is the identity."""
    identity = np.eye(axes.shape[1])
    if found.errors == "robust":
        spread = covariance_of("robust", identity, identity, scores)
        return found.with_errors(None if spread is None else axes @ spread @ axes.T, scores)
    spread = scores.outer_product(identity) + axes.T @ (found.l2[:, None] * axes)
    return found.with_errors(axes @ spread @ axes.T, None)


def _widened(covariance: Floats, bias: Floats) -> Floats:
    """Return the covariance in which the error along `bias` is greater by the size of that."""
    units = np.sqrt(np.where(covariance.diagonal() > 0, covariance.diagonal(), 1))
    scaled = np.linalg.pinv(covariance / units / units[:, None], hermitian=True)
    in_errors = math.sqrt(abs((bias / units) @ scaled @ (bias / units)))
    return covariance + (1 + 2 / max(in_errors, 1e-12)) * np.outer(bias, bias)
