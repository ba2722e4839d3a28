"""Plots of weights that differ: their distribution among people, and their course over time."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator
from scipy.special import ndtr

from ulterior.analyse.populations.drifting import DriftFit, ForeseenDriftFit
from ulterior.analyse.populations.mixed_logit import RandomFit
from ulterior.report.plots import BLUE, GREY, ORANGE, axes, literal

MOST_PANELS = 12

_Z = np.linspace(-3.2, 3.2, 201)


def height_of(n_panels: int) -> float:
    """Return the inches that a plot needs for this many weights."""
    return 1.2 + 1.4 * -(-min(n_panels, MOST_PANELS) // 2)


def _panels(ax: Axes | None, names: Sequence[str]) -> Iterator[tuple[str, Axes]]:
    """Share the axes' place among the weights, as each has units of its own."""
    ax, names = axes(ax), names[:MOST_PANELS]
    whole: Any = ax.get_subplotspec()
    cells = whole.subgridspec(-(-len(names) // 2), min(len(names), 2))
    ax.set_subplotspec(cells[0])
    for at, name in enumerate(names):
        panel = axes(ax.figure.add_subplot(cells[at])) if at else ax
        panel.xaxis.set_major_locator(MaxNLocator(4))
        yield name, panel


def plot_tastes(fit: RandomFit, ax: Axes | None = None) -> Axes:
    """Draw each random weight's fitted density, over a histogram of people's posterior means.

    Those are drawn toward the middle, the more so the fewer choices each person made.
    """
    tastes, first = fit.tastes, axes(ax)
    centre, root = tastes.split(tastes.parameters(fit.weights))
    for at, (name, panel) in enumerate(_panels(first, fit.random)):
        middle, spread = centre[tastes.random[at]], float(np.linalg.norm(root[at]))
        weights = middle * np.exp(spread * _Z) if tastes.is_log[at] else middle + spread * _Z
        if spread > 1e-4 * (1 if tastes.is_log[at] else fit.std_errors[tastes.random[at]]):
            density = np.abs(np.gradient(ndtr(_Z), weights))
            ends = tuple(np.sort(weights[[0, -20 if tastes.is_log[at] else -1]]))
            panel.hist(fit.people[name], 30, range=ends, density=True, color=ORANGE, alpha=0.35)
            panel.plot(weights, density, color=BLUE)
            panel.set_xlim(ends)
            if ends[0] < 0 < ends[1]:
                panel.axvline(0, color=GREY, linewidth=0.8)
                name = f"{name} ({ndtr(middle / spread):.0%} above 0)"
        else:
            panel.axvline(middle, color=BLUE)
        panel.set(xlabel=literal(name), yticks=[])
        panel.spines["left"].set_visible(False)
    return first


def plot_drift(fit: DriftFit | ForeseenDriftFit, ax: Axes | None = None) -> Axes:
    """Draw each weight that drifts, with its interval at each time. Dashes mark no drift."""
    curve, first = fit.curve, axes(ax)
    for name, panel in _panels(first, list(dict.fromkeys(curve["feature"].tolist()))):
        times, weights, *band = (
            curve[column][curve["feature"] == name]
            for column in ("time", "weight", "low_95", "high_95")
        )
        times = times.astype("M8[s]") if times.dtype.kind == "U" else times
        panel.fill_between(times, band[0], band[1], color=BLUE, alpha=0.2, linewidth=0)
        panel.plot(times, weights, color=BLUE)
        pooled = fit.pooled.weights[fit.pooled.position(name)]
        panel.axhline(pooled, color=GREY, linestyle="--", linewidth=1)
        panel.set(xlabel=literal(fit.column), ylabel=literal(name))
    return first
