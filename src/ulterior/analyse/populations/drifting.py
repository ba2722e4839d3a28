"""Weights that drift: each is a natural cubic spline in the step, or in a kept number or date.

The fitted weights are the spline's values at its knots, which stand at quantiles of the data.
"""

import re
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from numbers import Real
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from ulterior.analyse.populations.groups import GroupFit, differences_in, fit_stack, verdicts
from ulterior.analyse.populations.population import fields_for, varying
from ulterior.analyse.populations.stack import Stack, StackedSample
from ulterior.analyse.results import Analysis
from ulterior.core.arrays import sums_by
from ulterior.core.checks import check_count
from ulterior.core.errors import InputError
from ulterior.core.exports import interval_columns
from ulterior.core.resources import require_memory
from ulterior.core.stamps import DAY, seconds_of_dates
from ulterior.core.types import Floats, Ints
from ulterior.estimate.fit import Fit
from ulterior.estimate.linear_fit import LinearFit
from ulterior.estimate.outcomes import Newcomers
from ulterior.estimate.samples import Sample, UnansweredError
from ulterior.imitate.maxent.irl import MaxEntFit
from ulterior.model.features import Features
from ulterior.model.labels import LabelColumn, Labels

_MOST_TIMES = 64  # Each takes a solve.
_POINTS_OF_A_CURVE = 101


class _Drifting(LinearFit):
    """What a drift says of itself, whether or not it is foreseen."""

    pooled: LinearFit
    labels: Labels
    index: Ints
    column: str

    opens_with_finding = True

    @property
    def vary(self) -> list[str]:
        """The features whose weights drift."""
        return Stack(self.names, self.index).varying(self.pooled.names)

    def weights_at(self, time: Any) -> dict[str, float]:
        """Return each feature's weight at a time or a date. Beyond the knots, it is constant."""
        at = np.array([time if isinstance(time, Real) else str(time)])
        blend = _splines(self.labels, _as_numbers(at, self.column, self.labels))[0]
        return dict(
            zip(self.pooled.names, (blend @ self.weights[self.index]).tolist(), strict=True)
        )

    def differences(self) -> dict[str, float]:
        """Return, for each feature that may drift, the p-value of Wald's test that it does not."""
        return differences_in(self, self.pooled.names, self.index)

    @property
    def curve(self) -> Analysis:
        """A table of each drifting weight over time, with its interval at each time."""
        knots = _as_numbers(self.labels.values)
        times: NDArray[Any] = np.linspace(knots[0], knots[-1], _POINTS_OF_A_CURVE)
        blends = _splines(self.labels, times)
        if _are_dates(self.labels.values):
            is_short = np.ptp(times) < _POINTS_OF_A_CURVE * DAY
            times = np.datetime_as_string(times.astype("M8[s]"), "s" if is_short else "D")
        places = self.index.T[[self.pooled.position(name) for name in self.vary]]
        weights = (self.weights[places] @ blends.T).ravel()
        reach = np.full(len(weights), np.nan)
        if self.covariance is not None:
            axes = np.where(self.is_undetermined[:, None], np.nan, self.error_axes())
            reach = self.critical_value() * np.linalg.norm(blends @ axes[places], axis=-1).ravel()
        names = np.repeat(self.vary, len(times))
        return Analysis(
            heading=f"The weights along {self.column}",
            statement=self.finding(),
            columns={"feature": names, "time": np.resize(times, len(names)), "weight": weights}
            | interval_columns(weights - reach, weights + reach, 0.95),
            about={"Time": self.column},
        )

    def title(self) -> str:
        return f"Weights that drift with {self.column}"

    def finding(self) -> str:
        said = verdicts(self, "drifts", "drift")
        return said or "The data cannot compare the weights at different times."


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class DriftFit(_Drifting, GroupFit):
    """A drift that is not foreseen: each choice is made as if the present weights would last.

    Attributes:
        labels: The knots.
        times: Those at which the model is solved, with dates in seconds from 1970. Each
            observation takes the nearest.
    """

    times: Floats

    def sorted_out(self, sample: Sample | Newcomers) -> tuple[Floats, Ints]:
        seen = _times_in(self._column_in(sample), self.column, self.labels)
        return _sorted_out(self.labels, self.times, seen)

    def refitted(self, pooled: LinearFit, with_errors: bool) -> Self:
        return self.checked(_unforeseen(pooled, self.vary, self.column, self.labels, with_errors))

    def facts(self) -> dict[str, str]:
        drift = f"not foreseen, and solved at {len(self.times)} times"
        return {"Drift": drift} | super().facts()


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class ForeseenDriftFit(_Drifting, MaxEntFit):
    """A drift that is planned for: a plain fit, whose features are others times splines.

    Attributes:
        pooled: The fit without drift.
        labels: The knots, and `index` where the weights at each stand.
    """

    pooled: LinearFit
    labels: Labels
    index: Ints
    column: str = "step"

    def extended(self, features: Features) -> Features:
        stack = Stack(self.names, self.index)
        return _with_splines(features, stack, self.labels, self.mdp.horizon or 1)

    def refit(self, *data: Any, **options: Any) -> MaxEntFit:
        fit = super().refit(*data, **options)
        return (
            _foreseen(fit, self.pooled, self.labels, self.index) if fit.names == self.names else fit
        )

    def facts(self) -> dict[str, str]:
        return {"Drift": "foreseen, from the first step to the horizon"} | super().facts()


def drift(
    fit: Fit,
    vary: str | Sequence[str] | None = None,
    *,
    along: str = "step",
    knots: int = 5,
    foreseen: bool | None = None,
) -> DriftFit | ForeseenDriftFit:
    """Fit again, with weights that are smooth functions of time.

    Args:
        vary: The features whose weights drift, by default all. The rest are constant.
        along: The step, or a kept column of numbers or dates.
        knots: How many values each curve passes through. Two give a straight line.
        foreseen: Whether the decider plans for the weights to come, or takes the present ones to
            last. By default it plans where it can: along the step, toward a horizon.
    """
    fit = LinearFit.checked(fit)
    varies, sample = varying(fit, vary), fit.sample_of()
    seen, shares = sample.column(along), np.linspace(0, 1, check_count("knots", knots, 2))
    times = _times_in(seen, along)
    at = np.unique(np.quantile(times, shares, weights=sample.weights, method="inverted_cdf"))
    if len(at) < 2:
        raise InputError(f"Every {sample.observation} has the same {along}, so nothing can drift.")
    if _are_dates(written := _spelled_out(seen.labels.values)):
        at = written[seen.codes[[(times == knot).argmax() for knot in at]]]
    labels = Labels(len(at), at)
    can_plan = along == "step" and isinstance(fit, MaxEntFit) and bool(fit.horizon and fit.discount)
    if foreseen and not can_plan:
        raise UnansweredError(
            "A drift can be planned for only by a plain fit, along the steps toward a horizon."
        )
    if not can_plan or foreseen is False:
        return _unforeseen(fit, vary, along, labels)
    assert isinstance(fit, MaxEntFit)
    stack = _stack(fit, varies, along, labels)
    features = _with_splines(fit.features, stack, labels, fit.horizon or 1)
    start = (fit.weights * ~fit.is_unbounded)[stack.origin]
    wide = fit.refit(features=features, fixed=fit.fixed, l2=fit.l2[stack.origin], initial=start)
    return _foreseen(wide, fit, labels, stack.index)


def _unforeseen(
    fit: LinearFit, vary: Any, column: str, knots: Labels, with_errors: bool = True
) -> DriftFit:
    stack = _stack(fit, varying(fit, vary), column, knots)
    inner = stack.conditioned(fit, fit.sample_of())
    seen = _times_in(inner.column(column), column, knots)
    times, codes = np.unique(seen, return_inverse=True)
    if len(times) > _MOST_TIMES:  # Equally many between each two knots, each at its mean time.
        ranks = np.interp(
            seen, _as_numbers(knots.values), np.linspace(0, _MOST_TIMES - 1, len(knots))
        )
        codes = np.unique(ranks.round(), return_inverse=True)[1]
        times = sums_by(codes, seen) / np.bincount(codes)
    sample = StackedSample.of(inner, stack, *_sorted_out(knots, times, seen))
    found = fields_for(fit, fit_stack(fit, sample, with_errors))
    return DriftFit(**found, labels=knots, index=stack.index, column=column, times=times)


def _foreseen(wide: MaxEntFit, pooled: LinearFit, knots: Labels, index: Ints) -> ForeseenDriftFit:
    own = {field.name: getattr(wide, field.name) for field in fields(MaxEntFit)}
    return ForeseenDriftFit(**own, pooled=pooled, labels=knots, index=index)


def _stack(fit: LinearFit, varies: Any, column: str, knots: Labels) -> Stack:
    written = knots if _are_dates(knots.values) else (f"{knot:.10g}" for knot in knots)
    return Stack.of(fit.names, [f"{column} {knot}" for knot in written], varies)


def _times_in(seen: LabelColumn, column: str, knots: Labels | None = None) -> Floats:
    return _as_numbers(seen.labels.values, column, knots)[seen.codes]


def _are_dates(times: NDArray[Any]) -> bool:
    return re.match(r"\d{4}-\d\d", str(times[0])) is not None


def _spelled_out(times: NDArray[Any]) -> NDArray[Any]:
    """Return dates such as 20260131 as text. As numbers, they would leap at each month's end."""
    if times.dtype.kind not in "iuf" or (seconds := seconds_of_dates(1.0 * times)) is None:
        return times
    return np.datetime_as_string(seconds.astype("M8[s]"), "s" if (seconds % DAY).any() else "D")


def _as_numbers(times: NDArray[Any], column: str = "", knots: Labels | None = None) -> Floats:
    """Return numbers as they are, and dates in seconds. They must be of any `knots`' kind."""
    if knots is None or _are_dates(knots.values):
        times = _spelled_out(times)
    are_dates = _are_dates(times if knots is None else knots.values)
    try:
        if are_dates != _are_dates(times):
            raise ValueError(f"{times[0]} is unlike the fitted times")
        with warnings.catch_warnings(action="ignore"):  # That a time zone becomes UTC.
            found = times.astype("M8[ms]") - np.datetime64(0, "ms") if are_dates else times
        return np.asarray(found / np.timedelta64(1, "s") if are_dates else found, np.float64)
    except ValueError as error:
        raise InputError(
            f"A drift is along numbers, or dates written as 2026-01-31 08:30. In {column}: {error}."
        ) from None


def _splines(knots: Labels, times: Floats) -> Floats:
    """Return each knot's part in the curve at each time, shape (times, knots)."""
    from scipy.interpolate import CubicSpline

    splines = CubicSpline(at := _as_numbers(knots.values), np.eye(len(at)), bc_type="natural")
    return np.asarray(splines(times.clip(at[0], at[-1])))


def _sorted_out(knots: Labels, times: Floats, seen: Floats) -> tuple[Floats, Ints]:
    return _splines(knots, times), np.searchsorted((times[1:] + times[:-1]) / 2, seen)


def _with_splines(features: Features, stack: Stack, knots: Labels, horizon: int) -> Features:
    size = 16.0 * horizon * features.matrix.shape[0] * len(knots) * stack.varies.sum()
    require_memory(size, "Features for each step", "Let fewer weights drift, or use fewer knots.")
    matrices = (
        features.at(step).matrix @ stack.blended(blend)
        for step, blend in enumerate(_splines(knots, np.arange(horizon, dtype=np.float64)))
    )
    matrices = (each.tocsr() if sparse.issparse(each) else each for each in matrices)
    made = Features.of_steps(features.pairs, matrices, stack.names, features.by_pair)
    return replace(made, recipe=features.recipe)
