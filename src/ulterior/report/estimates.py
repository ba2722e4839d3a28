"""Plots of a fit: its weights, and its choices beside the observed ones."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes

from ulterior.analyse.residuals import ChoiceRates, choice_rates
from ulterior.core.arrays import sums_by
from ulterior.core.intervals import critical_value
from ulterior.core.types import Floats
from ulterior.estimate.fit import Fit
from ulterior.estimate.linear_fit import LinearFit
from ulterior.report.style import BLUE, GREY, MOST_VECTOR_MARKS, ORANGE, axes, literal

MOST_WEIGHTS = 30
_MOST_BINS = 18
_FEWEST_STATES_FOR_A_CURVE = 8


def plot_weights(fit: LinearFit, level: float = 0.95, ax: Axes | None = None) -> Axes:
    """Draw each weight with its interval: the 30 largest, if there are more.

    A hollow mark is a weight that was held fixed, or that the data do not fix.
    """
    shown = np.sort(np.argsort(-np.abs(fit.weights), kind="stable")[:MOST_WEIGHTS])
    some = f"; the largest {len(shown)} of {len(fit.names):,}" * (len(shown) < len(fit.names))
    intervals = f" ({100 * level:g}% interval)" * (fit.covariance is not None)
    ax, rows = axes(ax, f"weight{intervals}{some}"), np.arange(len(shown))
    sizes = np.abs(fit.weights[shown][np.abs(np.nan_to_num(fit.statistics[shown])) > 2])
    if len(sizes) and sizes.max() > 50 * sizes.min():  # Else a weight for each metre looks like 0.
        ax.set_xscale("symlog", linthresh=10 ** np.floor(np.log10(sizes.min())))
        ax.xaxis.set_major_formatter("{x:g}")
        ax.set_xlabel(f"{ax.get_xlabel()}, log scale")
    ax.axvline(0, color=GREY, linewidth=0.8)
    ax.hlines(rows, *fit.intervals(level)[shown].T, color=BLUE, linewidth=2)
    faces = ["white" if fit.status(at) else BLUE for at in shown]
    ax.scatter(fit.weights[shown], rows, s=24, facecolors=faces, edgecolors=BLUE, zorder=3)
    ax.set_yticks(rows, [literal(fit.names[at]) for at in shown])
    ax.set_ylim(len(shown) - 0.4, -0.6)
    ax.grid(axis="y", color="#e8e8e8")
    ax.set_axisbelow(True)
    return ax


def plot_choice_rates(
    fit: Fit | ChoiceRates, action: Any = None, data: Any = None, ax: Axes | None = None
) -> Axes:
    """Draw how often an action is taken, as fitted and as observed; see `analyse.choice_rates`.

    States that count up one by one, such as mileages, give a curve along them. Others are pooled
    by their fitted rate, which the observed rate should then equal.
    """
    rates = fit if isinstance(fit, ChoiceRates) else choice_rates(fit, action, data)
    states, visits, observed, fitted = map(rates.__getitem__, rates.columns)
    name = f"rate of {literal(rates.action)}"
    if _is_scale(states, fitted):
        ax, place = axes(ax, "state", name), states.astype(np.float64)
        order = np.argsort(place)
        many = len(order) > MOST_VECTOR_MARKS
        ax.plot(place[order], fitted[order], color=BLUE, label="fitted", rasterized=many)
        bins = np.argsort(order) * min(_MOST_BINS, len(order)) // len(order)
    else:
        ax, place = axes(ax, f"fitted {name}", f"observed {name}"), fitted
        ax.axline((0, 0), slope=1, color=BLUE, label="a perfect fit")
        bins = (fitted / (fitted.max() or 1) * (_MOST_BINS - 1)).round().astype(int)
    bins = np.unique(bins, return_inverse=True)[1]
    counts = sums_by(bins, visits)
    where, seen = (np.bincount(bins, visits * each) / counts for each in (place, observed))
    reaches = np.abs(_wilson(seen, counts) - seen)
    style: dict[str, Any] = {"color": ORANGE, "markersize": 4, "elinewidth": 1}
    ax.errorbar(where, seen, reaches, fmt="o", label="observed (95% interval)", **style)
    ax.legend(frameon=False, loc="lower left", bbox_to_anchor=(0, 1), ncols=2, borderaxespad=0)
    return ax


def _is_scale(states: Any, fitted: Floats) -> bool:
    """Numbered states form a scale if the fitted rate moves smoothly along them."""
    if states.dtype.kind not in "iuf" or len(states) < _FEWEST_STATES_FOR_A_CURVE:
        return False
    return bool(np.abs(np.diff(fitted[np.argsort(states)])).sum() <= 3 * np.ptp(fitted))


def _wilson(rates: Floats, counts: Floats) -> Floats:
    """Return intervals that keep their width where an action was never, or always, taken."""
    shrink = critical_value(0.95) ** 2 / counts
    reach = np.sqrt(shrink * np.maximum(rates * (1 - rates), 0) + shrink**2 / 4)
    return np.asarray((rates + shrink / 2 + np.outer([-1, 1], reach)) / (1 + shrink))
