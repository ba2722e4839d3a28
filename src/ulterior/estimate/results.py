"""Fitted weights, their errors, and the table and caveats that report them."""

import math
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from ulterior.core.archive.file import Saveable
from ulterior.core.errors import InputError
from ulterior.core.exports import Exportable
from ulterior.core.intervals import critical_value
from ulterior.core.markup import Columns
from ulterior.core.text import aligned, counted, fact_lines, listing, number, paragraphs, suggestion
from ulterior.core.types import Bools, Floats
from ulterior.estimate.inference import ErrorKind, Scores

_MOST_ROWS_SHOWN = 60
_WIDENING_WORTH_SAYING = 1.5
FEW_UNITS = 30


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
    """

    names: tuple[str, ...]
    weights: Floats
    covariance: Floats | None
    flat_directions: Floats | None
    is_fixed: Bools
    is_unidentified: Bools
    is_unbounded: Bools
    l2: Floats
    objective: float
    converged: bool
    iterations: int
    trace: Floats
    errors: ErrorKind
    error_unit: str | None
    n_error_units: float | None
    covariance_root: Floats | None = None
    nuisance: Floats | None = None
    possible_bias: Floats | None = None

    def _named(self, mask: Bools) -> tuple[str, ...]:
        return tuple(self.names[index] for index in np.flatnonzero(mask))

    def position(self, name: str) -> int:
        """Return where a feature stands in every array."""
        if name not in self.names:
            raise InputError(f"There is no feature {name!r}.{suggestion(str(name), self.names)}")
        return self.names.index(name)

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

    def mapped(self, matrix: Any) -> Self:
        """Return the estimate of `matrix` times the weights."""
        changes = {
            name: matrix @ getattr(self, name)
            for name in ("weights", "flat_directions", "possible_bias")
            if getattr(self, name) is not None
        }
        if self.covariance is not None:
            axes = matrix @ self.error_axes()
            changes |= {"covariance": axes @ axes.T, "covariance_root": axes}
        for kind in ("is_unidentified", "is_unbounded") if self.flat_directions is not None else ():
            flat = self.flat_directions * getattr(self, kind)[:, None]
            changes[kind] = (abs(matrix @ flat) > 1e-4 * (abs(matrix) @ abs(flat))).any(axis=1)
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


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Fit(Estimate, Exportable):
    """An estimate of a reward, with what is needed to report it. Each kind of fit extends this.

    Build one from an estimate as `Kind(**vars(estimate), ...)`.

    Attributes:
        log_likelihood: Of the observed decisions at these weights; NaN if the data define none.
        n_observations: The number of independent terms in the likelihood.
        notes: Remarks on the model and the data, which `caveats` adds to its own.
    """

    log_likelihood: float
    n_observations: float
    notes: tuple[str, ...] = ()

    def likelihood_fault(self) -> str | None:
        """Return why likelihood-ratio tests, AIC and BIC do not apply to this fit, if so."""
        if self.l2.any():
            return "it has a penalty"
        return self.fault()

    def fault(self) -> str | None:
        """Return why nothing should be concluded from these weights, if so."""
        return None if self.converged else "it did not converge"

    def require_sound(self) -> None:
        """Raise if the fit has a `fault`."""
        if fault := self.fault():
            raise InputError(f"No answer can rest on this fit, as {fault}. Fit it again.")

    @property
    def n_parameters(self) -> int:
        """How many weights were fitted, less any directions that change nothing."""
        n_flat = 0 if self.flat_directions is None else self.flat_directions.shape[1]
        return int(np.sum(~self.is_fixed)) - max(n_flat - len(self.unbounded), 0)

    @property
    def aic(self) -> float:
        """Akaike's criterion, where less is better; NaN unless the likelihood was maximised."""
        return self._criterion(2.0)

    @property
    def bic(self) -> float:
        """Schwarz's criterion, where less is better; NaN unless the likelihood was maximised."""
        return self._criterion(math.log(self.n_observations))

    def _criterion(self, price: float) -> float:
        if self.likelihood_fault():
            return math.nan
        return price * self.n_parameters - 2 * self.log_likelihood

    def title(self) -> str:
        return "Fitted weights"

    def finding(self) -> str:
        intervals, sizes = self.intervals(), np.nan_to_num(np.abs(self.statistics))
        if not (has_error := ~np.isnan(self.std_errors)).any():
            pairs = zip(self.names, self.weights, strict=True)
            named = listing(f"{name} {number(weight, 3)}" for name, weight in pairs)
            return f"The weights, which have no intervals, are {named}."

        def those(chosen: Bools) -> str:
            order = np.flatnonzero(chosen)[np.argsort(-sizes[chosen], kind="stable")]
            return listing(f"{self.names[at]} ({number(self.weights[at], 3)})" for at in order)

        rising, falling = intervals[:, 0] > 0, intervals[:, 1] < 0
        clauses = {
            "The reward puts a positive weight on {}.": rising,
            f"{'It' if rising.any() else 'The reward'} puts a negative weight on {{}}.": falling,
            "The data do not show the sign of {}.": has_error & ~rising & ~falling,
        }
        return " ".join(words.format(those(mask)) for words, mask in clauses.items() if mask.any())

    def table(self) -> Columns:
        low, high = self.intervals().T
        columns = {"feature": self.names, "weight": self.weights, "std_error": self.std_errors}
        columns |= {"p_value": self.p_values, "low_95": low, "high_95": high}
        without = self.is_fixed | self.is_undetermined
        if without.any():
            return columns | {"status": [self.status(at) for at in range(len(self.names))]}
        return columns

    def shown_rows(self, table: Columns) -> Columns:
        return {
            name: column for name, column in super().shown_rows(table).items() if name != "p_value"
        }

    def facts(self) -> dict[str, str]:
        """Return the lines above the summary's table. A subclass puts its own first."""
        outcome = "yes" if self.converged else "NO"
        return {
            "Log-likelihood": number(self.log_likelihood, 10),
            "Converged": f"{outcome}, after {counted(self.iterations, 'step')}",
            "Standard errors": self._error_method(),
        }

    def _error_method(self) -> str:
        if self.covariance is None:
            return "none"
        if self.errors == "robust":
            return f"robust, by {self.error_unit} ({self.n_error_units:,.0f} of them)"
        if self.nuisance is not None:
            return "sandwich, over the choices and the counted transitions"
        return "inverse Hessian" if self.errors == "hessian" else "outer product of the scores"

    def caveats(self) -> list[str]:
        """Return, in plain words, whatever limits the meaning of these weights."""
        said = []
        if not self.converged:
            said.append(
                "The fit did not converge, so these are not the best weights and their errors "
                "cannot be trusted. Allow more iterations, or add an L2 penalty."
            )
        if self.unidentified:
            said.append(self._on_unidentified())
        if self.unbounded:
            said.append(
                f"No finite weight is best for: {listing(self.unbounded, 10)}. The fit improves "
                "for ever as they grow, as happens when an option is always or never taken. The "
                "values shown are just large enough; any weight with an error is still right."
            )
        if self.l2.any():
            said.append(
                f"An L2 penalty of {self.l2.max():g} pulls weights toward zero, and alone decides "
                "any that the data leave open. Intervals do not allow for that bias."
            )
        return [*said, *self._caveats_on_errors(), *self.notes]

    def _on_unidentified(self) -> str:
        assert self.flat_directions is not None
        names, flat = self.unidentified, self.flat_directions[self.is_unidentified]
        cause = (
            "Other values fit exactly as well, as happens with a constant, a duplicate or a "
            "feature that no decision affects. Leave such a feature out, or hold it"
        )
        if len(names) > 1 and (np.ptp(flat, axis=0) <= 1e-3 * np.abs(flat).max()).all():
            cause = (
                "They fix only the differences between them: adding one number to all changes "
                "nothing. To measure the rest against one of them, hold it"
            )
        others = " The other weights and their errors are still right."
        return (
            f"The data cannot fix the weights of: {listing(names, 10)}. {cause} (--fix "
            f"{names[0]}=0, or fixed= in Python)."
            + others
            * bool(np.isfinite(self.std_errors).any())
        )

    def _caveats_on_errors(self) -> list[str]:
        if self.flat_directions is None and self.errors != "none":
            return [
                f"With {counted(len(self.names), 'weight')}, no standard errors were computed, and "
                "unidentified or unbounded weights were not looked for."
            ]
        if self.covariance is None and self.errors != "none":
            if self.n_error_units is None:
                return ["There are no standard errors: the Hessian here is not that of a maximum."]
            return [
                f"There are no standard errors: {self.errors} errors need more independent units "
                f"than weights, and there are {self.n_error_units:,.0f} (by {self.error_unit})."
            ]
        if (widening := self.widening_for_bias) > _WIDENING_WORTH_SAYING:
            return [
                "Many transitions rest on only a few steps, which leaves the weights too small. "
                f"The errors are up to {widening**0.5:.2g} times as wide, to allow for that. "
                "Fewer states, or more steps, would give a sharper answer."
            ]
        if (freedom := self.degrees_of_freedom) is not None and freedom < FEW_UNITS - 1:
            return [
                f"Robust errors rest on only {freedom + 1:,.0f} units (by {self.error_unit}), "
                "and with so few they tend to be too small."
            ]
        return []

    def summary(self, level: float = 0.95) -> str:
        """Return the facts of the fit, the table of weights, and then any caveat."""
        parts = [fact_lines(self.facts()), self._table(level), paragraphs(self.caveats())]
        return "\n\n".join(filter(None, [self.title(), *parts]))

    def status(self, index: int) -> str:
        """Return why a weight has no error ("fixed", "unbounded", "unidentified"), or ""."""
        kinds = {
            "fixed": self.is_fixed,
            "unbounded": self.is_unbounded,
            "unidentified": self.is_unidentified,
        }
        return next((kind for kind, mask in kinds.items() if mask[index]), "")

    def _table(self, level: float) -> str:
        letter = "z" if self.degrees_of_freedom is None else "t"
        header = ["feature", "weight", "std. error", letter, f"P>|{letter}|"]
        header += [f"[{(1 - level) / 2:.4g}", f"{(1 + level) / 2:.4g}]"]
        errors, statistics, p_values = self.std_errors, self.statistics, self.p_values
        intervals = self.intervals(level)
        rows = [
            [
                self.names[index],
                number(self.weights[index]),
                self.status(index) or number(errors[index], 5),
                "-" if math.isnan(statistics[index]) else f"{statistics[index]:.2f}",
                "<0.001" if p_values[index] < 0.001 else number(round(p_values[index], 3)),
                *(number(end, 5) for end in intervals[index]),
            ]
            for index in range(min(len(self.names), _MOST_ROWS_SHOWN))
        ]
        hidden = len(self.names) - len(rows)
        return aligned(header, rows) + f"\n... and {hidden:,} more" * (hidden > 0)

    def as_json(self) -> dict[str, Any]:
        """Return the findings as plain values, with None where there is no number."""

        def by_name(values: list[Any]) -> dict[str, Any]:
            return dict(zip(self.names, values, strict=True))

        def or_none(values: Floats) -> Any:
            return np.where(np.isnan(values), np.array(None), values).tolist()

        return {
            "weights": by_name(self.weights.tolist()),
            "std_errors": by_name(or_none(self.std_errors)),
            "intervals": by_name(or_none(self.intervals())),
            "log_likelihood": or_none(np.array(self.log_likelihood)),
            "aic": or_none(np.array(self.aic)),
            "bic": or_none(np.array(self.bic)),
            "n_observations": self.n_observations,
            "converged": self.converged,
            "iterations": self.iterations,
            "errors": self.errors,
            "unidentified": list(self.unidentified),
            "unbounded": list(self.unbounded),
            "fixed": self.fixed,
            "caveats": self.caveats(),
        }
