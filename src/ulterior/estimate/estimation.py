"""From an objective to named weights with errors: the steps that every kind of fit shares."""

import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse

from ulterior.core.arrays import as_floats
from ulterior.core.checks import check_choice, check_count
from ulterior.core.errors import ConvergenceWarning, InputError, UnboundedError
from ulterior.core.files import FilePath
from ulterior.core.text import counted, suggestion
from ulterior.core.threads import one_blas_thread
from ulterior.core.types import Bools, Floats
from ulterior.estimate.checkpoints import CheckpointFile
from ulterior.estimate.inference import ERROR_KINDS, ErrorKind, Scores, covariance_of, identify
from ulterior.estimate.joint import fit_jointly
from ulterior.estimate.nuisance import JointLikelihood, Nuisance
from ulterior.estimate.objective import Curvature, Objective
from ulterior.estimate.optimiser import Maximum, maximise
from ulterior.estimate.results import Estimate

MOST_WEIGHTS_FOR_MATRIX = 1024
"""With more weights than this, an objective's curvature should be a diagonal."""

MAX_ITERATIONS = 5000


class NoMaximumError(UnboundedError):
    """The objective passed its ceiling, which proves that it rises without limit."""


def estimate(
    objective: Objective,
    names: Sequence[str],
    start: Floats,
    *,
    fixed: Mapping[str, float] | None = None,
    l2: ArrayLike = 0.0,
    errors: ErrorKind = "hessian",
    scores: Callable[[Floats], Scores] | None = None,
    max_iterations: int = MAX_ITERATIONS,
    ceiling: float = math.inf,
    checkpoint: FilePath | None = None,
    nuisance: Callable[[], Nuisance] | None = None,
    terms: Callable[[Floats], Scores] | None = None,
) -> Estimate:
    """Maximise `objective` − ½ Σ l2 · w², and say how well the data fix each weight.

    The objective's last evaluation is at the weights returned.

    Args:
        start: Weights at which the objective is finite, once `fixed` is applied; see `hold`.
        fixed: Weights held at given values, by name. They are not penalised.
        l2: One penalty for all weights, or one for each.
        scores: Gives the units' gradients at some weights, for outer-product or robust errors.
        ceiling: A value that the objective exceeds only if it has no maximum; passing it raises
            `NoMaximumError`.
        checkpoint: A file that is written after each step. If it exists, the fit goes on from it.
        nuisance: Gives further parameters to fit, which the objective takes after the weights. It
            is called once the weights are the best without them.
        terms: With those, gives the independent units' log-likelihoods, in place of `scores`.
    """
    check_choice("errors", errors, ERROR_KINDS)
    start, free = hold(start, names, fixed)
    penalty = check_penalty(l2, len(names)) * free
    restricted = _Restricted(objective, start, free, penalty[free])
    most_steps = check_count("max_iterations", max_iterations)
    file = None if checkpoint is None else CheckpointFile(checkpoint)
    top = maximise(restricted, start[free], most_steps, ceiling, file)
    if top is None:
        raise UnboundedError("The model's values diverge at the starting weights.")
    if top.passed_ceiling:
        raise NoMaximumError("The objective rises without limit.")
    travel = top.point.weights - (file.start(start[free]) if file else start[free])
    found, firm = _at_top(restricted, top, travel, names, errors)
    if nuisance is not None and top.converged:
        joint = JointLikelihood(
            objective, nuisance(), found.weights, _whitened(restricted, top, firm), penalty
        )
        with one_blas_thread():
            found = fit_jointly(joint, found, most_steps, terms, file)
    elif nuisance is None and firm is not None and top.information and errors != "none":
        units = scores(found.weights) if scores and errors != "hessian" else None
        information = restricted.embed(restricted.embed(top.information.matrix).T)
        covariance = covariance_of(errors, information, restricted.embed(firm), units)
        found = found.with_errors(covariance, units)
    if not found.converged:
        message = f"The fit stopped after {counted(found.iterations, 'step')} without converging."
        warnings.warn(message, ConvergenceWarning, stacklevel=3)
    return found


def _at_top(
    restricted: "_Restricted", top: Maximum, travel: Floats, names: Sequence[str], errors: ErrorKind
) -> tuple[Estimate, Floats | None]:
    """Return the estimate without errors, and the directions that the data fix, if known."""
    weights, free = restricted.expand(top.point.weights), restricted.free
    unidentified, unbounded, penalty = np.zeros_like(free), np.zeros_like(free), np.zeros(len(free))
    penalty[free], flat, firm = restricted.penalty, None, None
    if top.information is not None:
        found = identify(
            top.information, top.first, travel, lambda: restricted.curvature(top.point.weights)
        )
        unidentified[free], unbounded[free] = found.unidentified, found.unbounded
        flat, firm = restricted.embed(found.flat), found.firm
    return Estimate(
        names=tuple(names),
        weights=weights,
        covariance=None,
        flat_directions=flat,
        is_fixed=~free,
        is_unidentified=unidentified,
        is_unbounded=unbounded,
        l2=penalty,
        objective=top.point.value + 0.5 * float(penalty @ weights**2),
        converged=top.converged,
        iterations=len(top.trace) - 1,
        trace=top.trace,
        errors=errors,
        error_unit=None,
        n_error_units=None,
    ), firm


def _whitened(restricted: "_Restricted", top: Maximum, firm: Floats | None) -> Any:
    """Return columns that span the directions worth following, each a standard error long."""
    if firm is not None and top.information is not None:
        sizes, axes = np.linalg.eigh(firm.T @ top.information.matrix @ firm)
        return restricted.embed(firm @ axes / np.sqrt(np.maximum(np.abs(sizes), 1e-15)))
    diagonal, noise = top.first
    lengths = np.zeros(len(restricted.free))
    lengths[restricted.free] = np.where(diagonal > noise, diagonal, np.inf) ** -0.5
    return sparse.diags_array(lengths, format="csr")


def hold(
    weights: Floats, names: Sequence[str], fixed: Mapping[str, float] | None
) -> tuple[Floats, Bools]:
    """Return `weights` with the fixed ones at their values, and which of them are free."""
    held, free = np.array(weights, np.float64), np.ones(len(names), np.bool_)
    for name, value in (fixed or {}).items():
        if name not in names:
            raise InputError(f"There is no feature {name!r} to fix.{suggestion(str(name), names)}")
        if not math.isfinite(value):
            raise InputError(f"The weight of {name!r} cannot be fixed at {value}.")
        held[names.index(name)], free[names.index(name)] = value, False
    return held, free


def check_penalty(l2: ArrayLike, n_weights: int) -> Floats:
    """Return one L2 penalty for each weight."""
    penalty = as_floats("l2", l2)
    if penalty.shape not in [(), (n_weights,)] or not ((penalty >= 0) & (penalty < np.inf)).all():
        raise InputError(f"l2 is {penalty}; give a number of 0 or more, or one for each feature.")
    return np.broadcast_to(penalty, n_weights)


@dataclass(frozen=True)
class _Restricted:
    """An objective as a function of its free weights alone, less their penalty."""

    whole: Objective
    held: Floats
    free: Bools
    penalty: Floats

    @property
    def curvature_cost(self) -> float:
        return self.whole.curvature_cost

    def expand(self, weights: Floats) -> Floats:
        expanded = self.held.copy()
        expanded[self.free] = weights
        return expanded

    def embed(self, columns: Floats) -> Floats:
        """Return `columns` with a row of zeros for each fixed weight."""
        embedded = np.zeros((len(self.free), columns.shape[1]))
        embedded[self.free] = columns
        return embedded

    def evaluate(self, weights: Floats) -> tuple[float, Floats] | None:
        if (result := self.whole.evaluate(self.expand(weights))) is None:
            return None
        pull = self.penalty * weights
        return result[0] - 0.5 * float(pull @ weights), result[1][self.free] - pull

    def curvature(self, weights: Floats) -> Curvature:
        return self._restrict(self.whole.curvature(self.expand(weights)))

    def information(self, weights: Floats) -> Curvature:
        return self._restrict(self.whole.information(self.expand(weights)))

    def _restrict(self, curvature: Curvature) -> Curvature:
        matrix, noise = curvature.matrix[self.free], curvature.noise[self.free]
        if matrix.ndim == 1:
            return Curvature(matrix + self.penalty, noise)
        return Curvature(matrix[:, self.free] + np.diag(self.penalty), noise)
