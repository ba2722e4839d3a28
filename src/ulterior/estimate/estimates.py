"""Fitted weights, and how well the data fix them."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from ulterior.core.archive.file import Saveable
from ulterior.core.errors import InputError
from ulterior.core.intervals import critical_value
from ulterior.core.text import suggestion
from ulterior.core.types import Bools, Floats
from ulterior.estimate.inference import ErrorKind
from ulterior.estimate.objective import Scores


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Estimate(Saveable):
    """Weights that maximise an objective, and how well the data fix them.

    Attributes:
        names: The features' names, in the order of every array.
        covariance: Shape (d, d), or None. It holds for any combination of the weights that does
            not change along `flat_directions`.
        flat_directions: Columns along which the weights can move without changing the fit; None
            if there are too many weights to check.
        l2: Each weight's penalty.
        objective: The value reached, without the penalty.
        trace: The penalised objective at the start and after each step.
        errors: How the covariance was found.
        error_unit: What robust or outer-product errors treat as independent, and
            `n_error_units` how many of those there are.
        covariance_root: What `error_axes` returns, where rounding would hide it in `covariance`.
        nuisance: Any other parameters that were fitted: the probabilities of counted transitions.
        possible_bias: How far the thin data behind those may leave each weight short. The
            errors are wider by that much.
        omitted_z: The score test of a feature that was left out, if one could be made.
    """

    names: tuple[str, ...]
    weights: Floats
    covariance: Floats | None = None
    flat_directions: Floats | None = None
    is_fixed: Bools
    is_unidentified: Bools
    is_unbounded: Bools
    l2: Floats
    objective: float
    converged: bool
    iterations: int
    trace: Floats
    errors: ErrorKind
    error_unit: str | None = None
    n_error_units: float | None = None
    covariance_root: Floats | None = None
    nuisance: Floats | None = None
    possible_bias: Floats | None = None
    omitted_z: float | None = None

    def _named(self, mask: Bools) -> tuple[str, ...]:
        return tuple(self.names[index] for index in np.flatnonzero(mask))

    def position(self, name: str) -> int:
        """Return where a feature stands in every array."""
        if name not in self.names:
            raise InputError(f"There is no feature {name!r}.{suggestion(str(name), self.names)}")
        return self.names.index(name)

    @property
    def parameters(self) -> Floats:
        """The weights, followed by any `nuisance`."""
        return self.weights if self.nuisance is None else np.append(self.weights, self.nuisance)

    @property
    def unidentified(self) -> tuple[str, ...]:
        """The features whose weights the data cannot tell from other values."""
        return self._named(self.is_unidentified)

    @property
    def unbounded(self) -> tuple[str, ...]:
        """The features whose weights would grow without limit."""
        return self._named(self.is_unbounded)

    @property
    def is_free(self) -> Bools:
        """Which weights are neither held fixed nor penalised."""
        return np.asarray(~self.is_fixed & (self.l2 == 0))

    @property
    def is_undetermined(self) -> Bools:
        """Which weights the data do not fix, for either reason."""
        return self.is_unidentified | self.is_unbounded

    @property
    def undetermined(self) -> tuple[str, ...]:
        """The unidentified features, and then the unbounded ones."""
        return self.unidentified + self.unbounded

    @property
    def fixed(self) -> dict[str, float]:
        """The weights that were held at given values."""
        held = self.weights[self.is_fixed].tolist()
        return dict(zip(self._named(self.is_fixed), held, strict=True))

    @property
    def std_errors(self) -> Floats:
        """Each weight's standard error, or NaN where it has none."""
        if self.covariance is None:
            return np.full(len(self.names), np.nan)
        without = self.is_fixed | self.is_undetermined
        return np.where(without, np.nan, np.sqrt(np.abs(self.covariance.diagonal())))

    @property
    def widening_for_bias(self) -> float:
        """About the largest factor by which `possible_bias` has raised a weight's variance."""
        if self.possible_bias is None:
            return 1.0
        shares = np.abs(np.nan_to_num(self.possible_bias / self.std_errors))
        return float(max(1 - shares.max(), 1e-6) ** -2)

    def error_axes(self) -> Floats:
        """Return columns whose outer products add up to the covariance."""
        if self.covariance_root is not None:
            return self.covariance_root
        assert self.covariance is not None
        units = np.sqrt(np.abs(self.covariance.diagonal()))
        units[units == 0] = 1
        sizes, axes = np.linalg.eigh(self.covariance / units / units[:, None])
        return np.asarray((units[:, None] * axes * np.sqrt(np.abs(sizes)))[:, sizes > 1e-13])

    def with_errors(self, covariance: Floats | None, units: Scores | None) -> Self:
        """Return it with this covariance, which treats any `units` as independent."""
        unit, count = (units.unit, units.n_units) if units else (None, None)
        return replace(self, covariance=covariance, error_unit=unit, n_error_units=count)

    def first(self, count: int) -> Self:
        """Return the estimate of the first `count` weights alone."""
        by_weight = "names weights flat_directions is_fixed is_unidentified is_unbounded l2"
        changes = {
            name: values[:count]
            for name in [*by_weight.split(), "possible_bias", "covariance_root"]
            if (values := getattr(self, name)) is not None
        }
        covariance = None if self.covariance is None else self.covariance[:count, :count]
        return replace(self, **changes, covariance=covariance)

    def mapped(self, linear: Callable[[Floats], Floats]) -> Self:
        """Return the estimate of a `linear` map of the weights, which also takes columns."""
        changes: dict[str, Any] = {
            name: linear(getattr(self, name))
            for name in ("weights", "flat_directions", "possible_bias")
            if getattr(self, name) is not None
        }
        if self.covariance is not None:
            axes = linear(self.error_axes())
            changes |= {"covariance": axes @ axes.T, "covariance_root": axes}
        for kind in ("is_unidentified", "is_unbounded") if self.flat_directions is not None else ():
            flat = self.flat_directions * getattr(self, kind)[:, None]
            sizes = abs(linear(np.eye(len(flat)))) @ abs(flat)
            changes[kind] = (abs(linear(flat)) > 1e-4 * sizes).any(axis=1)
        return replace(self, **changes)

    @property
    def degrees_of_freedom(self) -> float | None:
        """Those of Student's t, which robust errors use; None where the normal is used."""
        robust = self.errors == "robust" and self.covariance is not None
        return self.n_error_units - 1 if robust and self.n_error_units else None

    def critical_value(self, level: float = 0.95) -> float:
        """Return how many standard errors an interval of this level reaches to each side."""
        return critical_value(level, self.degrees_of_freedom)

    def intervals(self, level: float = 0.95) -> Floats:
        """Return each weight's confidence interval, shape (d, 2); NaN where it has no error."""
        reach = self.critical_value(level) * self.std_errors
        return np.column_stack([self.weights - reach, self.weights + reach])

    @property
    def statistics(self) -> Floats:
        """Each weight divided by its standard error."""
        errors = self.std_errors
        return np.asarray(self.weights / np.where(errors > 0, errors, np.nan))

    @property
    def p_values(self) -> Floats:
        """Two-sided p-values for each weight being zero."""
        sizes = np.abs(self.statistics)
        if self.degrees_of_freedom is None:
            return np.array([math.erfc(size / math.sqrt(2)) for size in sizes])
        from scipy.special import stdtr

        return np.asarray(2 * stdtr(self.degrees_of_freedom, -sizes))
