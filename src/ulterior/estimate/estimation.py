"""From an objective to named weights with errors: the steps that every kind of fit shares."""

import math
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cache
from numbers import Real
from typing import Any, Self

import numpy as np
from scipy import sparse

from ulterior.core.archive.file import Saveable
from ulterior.core.arrays import as_floats
from ulterior.core.checks import check_choice, check_count
from ulterior.core.errors import ConvergenceWarning, InputError, UnboundedError
from ulterior.core.files import FilePath
from ulterior.core.progress import watching
from ulterior.core.text import counted, suggestion
from ulterior.core.threads import one_blas_thread
from ulterior.core.types import Bools, Floats
from ulterior.estimate.estimates import Estimate
from ulterior.estimate.inference import (
    ERROR_KINDS,
    ErrorKind,
    covariance_of,
    identify,
    omitted_direction,
)
from ulterior.estimate.joint import JointLikelihood, Nuisance, fit_jointly
from ulterior.estimate.objective import Curvature, Objective, Point, Scores
from ulterior.estimate.optimiser import (
    AIM,
    MAX_ITERATIONS,
    CheckpointFile,
    EarlyStopping,
    Lead,
    Maximum,
    maximise,
)

_AIM_OF_A_MEAN = 2e-11  # A mean then has about 1e-11 left to gain.
_CLEARLY_NULL = 1.5
_TOO_LITTLE, _ROUNDING = 1e-4, 1e-9  # Information on an omitted weight: in all, and as a share.


@dataclass(frozen=True, kw_only=True)
class FitSpecification(Saveable):
    """The user's choices that every kind of fit has. A fit keeps them, and its refits repeat them.

    Attributes:
        fixed: Weights to hold at given values, by name. They are not penalised.
        l2: Subtract ½ l2 · w² from the objective; one number, or one for each weight.
        errors: None stands for the kind that is valid; see `error_kind`.
        cluster: The column by which robust errors are clustered.
    """

    fixed: Mapping[str, float] = field(default_factory=dict)
    l2: Any = 0.0
    errors: ErrorKind | None = None
    cluster: str | None = None
    max_iterations: int = MAX_ITERATIONS

    def __post_init__(self) -> None:
        if self.errors is not None:
            check_choice("errors", self.errors, ERROR_KINDS)
        if self.cluster and self.errors in ("hessian", "outer-product"):
            raise InputError(f"Only robust errors can be clustered, not {self.errors!r} ones.")
        check_count("max_iterations", self.max_iterations)

    def error_kind(self, is_likelihood: bool = True) -> ErrorKind:
        """Return the errors to compute. The inverse Hessian is valid only of a true likelihood."""
        return self.errors or ("hessian" if is_likelihood and not self.cluster else "robust")

    def with_fixed(self, weights: Floats, names: Sequence[str]) -> Floats:
        """Return `weights` with the fixed ones at their values."""
        weights = np.array(weights, np.float64)
        for name, value in self.fixed.items():
            if name not in names:
                hint = suggestion(str(name), names)
                raise InputError(f"There is no feature {name!r} to fix.{hint}")
            if not (isinstance(value, Real) and math.isfinite(value)):
                raise InputError(f"The weight of {name!r} cannot be fixed at {value}.")
            weights[names.index(name)] = value
        return weights

    def is_fitted(self, names: Sequence[str]) -> Bools:
        """Return which weights are not fixed."""
        return np.isnan(self.with_fixed(np.full(len(names), np.nan), names))

    def is_free(self, names: Sequence[str]) -> Bools:
        """Return which weights are neither fixed nor penalised."""
        return np.asarray(self.is_fitted(names) & (self.penalties(names) == 0))

    def penalties(self, names: Sequence[str]) -> Floats:
        """Return each weight's L2 penalty."""
        l2 = as_floats("l2", self.l2)
        if l2.shape not in [(), (len(names),)] or not ((l2 >= 0) & (l2 < np.inf)).all():
            raise InputError(f"l2 is {l2}; give a number of 0 or more, or one for each feature.")
        return np.asarray(l2 * self.is_fitted(names))


class NoMaximumError(UnboundedError):
    """The objective passed its ceiling, which proves that it rises without limit."""


def estimate(
    objective: Objective,
    names: Sequence[str],
    start: Floats,
    specification: FitSpecification,
    *,
    ceiling: float = math.inf,
    checkpoint: FilePath | None = None,
    nuisance: Callable[[Floats], Nuisance] | None = None,
    terms: Callable[[Floats], Scores] | None = None,
    omitted: bool = False,
    aim: float = AIM,
    rough: Callable[[], Objective | None] = lambda: None,
) -> Estimate:
    """Maximise `objective` − ½ Σ l2 · w², and say how well the data fix each weight.

    Args:
        start: Weights at which the objective is finite, once the fixed ones are set.
        ceiling: A value that the objective exceeds only if it has no maximum; passing it raises
            `NoMaximumError`.
        checkpoint: A file that is written after each step. If it exists, the fit goes on from it.
        nuisance: Given the best weights without them, returns further parameters to fit, which the
            objective takes after the weights.
        terms: With those, gives the independent units' log-likelihoods.
        omitted: The objective has one more weight than `names`, for a feature of about unit size.
            It is held at 0, and `omitted_z` tests that, under the same kind of errors.
        aim: As for `maximise`.
        rough: May give a much cheaper objective with about the same top, to lead the way from 0.
    """
    if omitted:
        l2, fixed = np.append(specification.penalties(names), 0), {**specification.fixed, "": 0.0}
        names, start = [*names, ""], np.append(start, 0)
        specification = replace(specification, l2=l2, fixed=fixed)
    errors, most_steps = specification.error_kind(), specification.max_iterations
    restricted = Restricted.of(objective, names, start, specification)
    start = start[restricted.free].astype(np.float64)
    file = None if checkpoint is None else CheckpointFile(checkpoint)
    lead = None if start.any() or (file and file.earlier) else _lead(rough(), restricted, start)
    options: dict[str, Any] = {"checkpoint": file, "aim": aim, "lead": lead}
    top = maximise(restricted, start, most_steps, stop=lambda p: p.value > ceiling, **options)
    if top is None:
        raise UnboundedError("The model's values diverge at the starting weights.")
    if top.was_stopped:
        raise NoMaximumError("The objective rises without limit.")
    travel = top.point.weights - (file.start(start) if file else start)
    found, firm = _at_top(restricted, top, travel, names, errors)
    is_tested = omitted and top.converged
    if nuisance is not None and top.converged:
        tested = _omitted(top, restricted.free, None)[0] if is_tested else None
        basis = _whitened(restricted, top, firm)
        joint = JointLikelihood(objective, nuisance(found.weights), found.weights, basis, found.l2)
        with one_blas_thread():
            found = fit_jointly(joint, found, most_steps, terms, file, tested)
    elif nuisance is None and firm is not None and top.information and errors != "none":
        units = None
        if errors != "hessian":
            # Where the Hessian is from, since some objectives find both in one pass.
            assert top.informed.scores, "These errors need an objective that gives its scores."
            units = top.informed.scores()
        information = restricted.embed(restricted.embed(top.information.matrix).T)
        covariance = covariance_of(errors, information, restricted.embed(firm), units)
        found = found.with_errors(covariance, units)
        if is_tested and covariance is not None:
            spread = units if errors == "robust" else None
            found = replace(found, omitted_z=_omitted(top, restricted.free, spread)[1])
    if not found.converged:
        _warn_unconverged(found.iterations)
    return found.first(len(names) - 1) if omitted else found


def _lead(rough: Objective | None, restricted: "Restricted", start: Floats) -> Lead | None:
    return Lead.of(replace(restricted, whole=rough), start) if rough and len(start) else None


def _omitted(
    top: Maximum, fitted: Bools, scores: Scores | None
) -> tuple[Floats | None, float | None]:
    """Return one standard error's move of the last weight, and the slope along it, which is z.

    With no robust `scores`, the Hessian gives the variance for nothing. But it is noisy, and need
    not be that of a maximum in this weight, so any z that might reject is taken from the scores.
    """
    point, informed = top.point.whole, top.informed.whole
    assert point is not None
    assert point.scores is not None
    assert informed is not None
    move = omitted_direction(curvature := informed.information().matrix, fitted)
    slope, variance = float(point.gradient @ move), float(move @ curvature @ move)
    if scores or slope**2 >= _CLEARLY_NULL**2 * variance:
        variance = (scores or point.scores()).outer_product(move[:, None]).item()
    if variance < _TOO_LITTLE + _ROUNDING * abs(curvature[-1, -1]):
        return None, None
    return move / math.sqrt(variance), slope / math.sqrt(variance)


def estimate_network(
    objective: Objective,
    start: Floats,
    patience: EarlyStopping | None,
    max_iterations: int = MAX_ITERATIONS,
) -> tuple[Floats, int, bool]:
    """Maximise a mean over observations; return the parameters, the steps, and if they sufficed."""
    with one_blas_thread():
        top = maximise(objective, start, max_iterations, stop=patience, aim=_AIM_OF_A_MEAN)
    assert top is not None
    steps = len(top.trace) - 1
    if not (converged := top.was_stopped or steps < max_iterations):
        _warn_unconverged(steps)
    return patience.kept if patience else top.point.weights, steps, converged


@contextmanager
def quietly() -> Iterator[None]:
    """Silence a refit: its caller reports progress and convergence for all its refits at once."""
    with watching(None), warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        yield


def _warn_unconverged(steps: int) -> None:
    message = f"The fit stopped after {counted(steps, 'step')} without converging."
    warnings.warn(message, ConvergenceWarning, stacklevel=4)


def _at_top(
    restricted: "Restricted", top: Maximum, travel: Floats, names: Sequence[str], errors: ErrorKind
) -> tuple[Estimate, Floats | None]:
    """Return the estimate without errors, and the directions that the data fix, if known."""
    found = restricted.estimate(names, top.point, top.trace, top.converged, errors)
    if top.information is None:
        return found, None
    known = identify(top.information, top.first, travel, top.point.curvature)
    return replace(
        found,
        flat_directions=restricted.embed(known.flat),
        is_unidentified=restricted.embed(known.unidentified),
        is_unbounded=restricted.embed(known.unbounded),
    ), known.firm


def _whitened(restricted: "Restricted", top: Maximum, firm: Floats | None) -> Any:
    """Return columns that span the directions worth following, each a standard error long."""
    if firm is not None and top.information is not None:
        sizes, axes = np.linalg.eigh(firm.T @ top.information.matrix @ firm)
        basis = restricted.embed(firm @ axes / np.sqrt(np.maximum(np.abs(sizes), 1e-15)))
        # Differences are taken along these one way only, so rounding must not choose the way.
        return basis * np.sign(basis[np.abs(basis).argmax(axis=0), np.arange(len(sizes))])
    diagonal, noise = top.first
    lengths = restricted.embed(np.where(diagonal > noise, diagonal, np.inf) ** -0.5)
    return sparse.diags_array(lengths, format="csr")


@dataclass(frozen=True)
class Restricted:
    """An objective as a function of the weights that are not fixed, less their penalty."""

    whole: Objective
    fixed_values: Floats
    free: Bools
    penalty: Floats

    @classmethod
    def of(
        cls, whole: Objective, names: Sequence[str], start: Floats, chosen: FitSpecification
    ) -> Self:
        free = chosen.is_fitted(names)
        return cls(whole, chosen.with_fixed(start, names), free, chosen.penalties(names)[free])

    def expand(self, weights: Floats) -> Floats:
        expanded = self.fixed_values.copy()
        expanded[self.free] = weights
        return expanded

    def embed(self, rows: Any) -> Any:
        """Return `rows` with one of zeros for each fixed weight."""
        embedded = np.zeros((len(self.free), *rows.shape[1:]), rows.dtype)
        embedded[self.free] = rows
        return embedded

    def at(self, weights: Floats) -> Point | None:
        if (point := self.whole.at(self.expand(weights))) is None:
            return None
        pull, point = self.penalty * weights, point._replace(information=cache(point.information))
        return point._replace(
            weights=weights,
            value=point.value - 0.5 * float(pull @ weights),
            gradient=point.gradient[self.free] - pull,
            curvature=lambda: self._restrict(point.curvature()),
            information=lambda: self._restrict(point.information()),
            whole=point,
        )

    def estimate(
        self, names: Sequence[str], last: Point, trace: Floats, converged: bool, errors: ErrorKind
    ) -> Estimate:
        """Return the estimate at the `last` point of a search, as yet without errors."""
        return Estimate(
            names=tuple(names),
            weights=self.expand(last.weights),
            is_fixed=~self.free,
            is_unidentified=np.zeros_like(self.free),
            is_unbounded=np.zeros_like(self.free),
            l2=self.embed(self.penalty),
            objective=last.value + 0.5 * float(self.penalty @ last.weights**2),
            converged=converged,
            iterations=len(trace) - 1,
            trace=trace,
            errors=errors,
        )

    def _restrict(self, curvature: Curvature) -> Curvature:
        matrix, noise = curvature.matrix[self.free], curvature.noise[self.free]
        if matrix.ndim == 1:
            return Curvature(matrix + self.penalty, noise)
        return Curvature(matrix[:, self.free] + np.diag(self.penalty), noise)
