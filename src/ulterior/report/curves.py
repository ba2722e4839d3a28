"""Plots of something along the way: convergence, learning, regret, and the discount's profile."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import EngFormatter, MaxNLocator

from ulterior.analyse.discount import DiscountProfile
from ulterior.bandits.online.simulation import Simulation
from ulterior.core.errors import InputError
from ulterior.estimate.estimates import Estimate
from ulterior.report.style import BLUE, COLOURS, GREY, ORANGE, axes, literal

LEARNING_CURVES = {
    "Training": ("steps", "mean_return"),
    "ExactTraining": ("step", "expected_return"),
    "Exploration": ("episode", "return"),
    "Aggregation": ("round", "mean_return"),
}
"""For each kind of result that has one, the columns of its table that make the curve."""

_MOST_POINTS = 500


def plot_convergence(fit: Estimate, ax: Axes | None = None) -> Axes:
    """Draw how far the objective was below its best value, at each step of a fit."""
    ax, gaps = axes(ax, "step", "objective left to gain"), fit.trace.max() - fit.trace
    ax.plot(np.flatnonzero(gaps > 0), gaps[gaps > 0], color=BLUE, marker="." * (len(gaps) < 60))
    if gaps.any():
        ax.set_yscale("log")
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    return ax


def plot_learning(result: Any, label: str | None = None, ax: Axes | None = None) -> Axes:
    """Draw the returns of a training, an exploration or DAgger. A long curve is averaged in blocks.

    Give several results the same `ax`, each with a `label`, to compare them.
    """
    if (headers := LEARNING_CURVES.get(type(result).__name__)) is None:
        raise InputError(f"A {type(result).__name__} has no learning curve.")
    ax, table = axes(ax, *(header.replace("_", " ") for header in headers)), result.table()
    blocks = np.arange(len(table[headers[0]])) // -(-len(table[headers[0]]) // _MOST_POINTS)
    x, y = (np.bincount(blocks, table[header]) / np.bincount(blocks) for header in headers)
    named = [line for line in ax.lines if line.get_gid()]
    colour = COLOURS[len(named) % len(COLOURS)]
    (line,) = ax.plot(x, y, color=colour, marker="." * (len(x) < 30), gid=label and literal(label))
    if (target := getattr(result, "target_return", None)) is not None:
        ax.axhline(target, color=GREY, linestyle="--", linewidth=1)
    if label:
        ax.legend([*named, line], [str(each.get_gid()) for each in [*named, line]], frameon=False)
    _count_along(ax)
    return ax


def plot_regret(simulation: Simulation, ax: Axes | None = None) -> Axes:
    """Draw each bandit's mean regret, with the band for that mean."""
    ax, lines = axes(ax, "round", "regret"), []
    for at, curve in enumerate(simulation.curves.values()):
        colour = COLOURS[at % len(COLOURS)]
        lines += ax.plot(simulation.rounds, curve.mean, color=colour)
        ax.fill_between(simulation.rounds, *curve.band, color=colour, alpha=0.2, linewidth=0)
    ax.legend(lines, list(map(literal, simulation.curves)), frameon=False)
    _count_along(ax)
    return ax


def plot_discount(profile: DiscountProfile, ax: Axes | None = None) -> Axes:
    """Draw the best log-likelihood at each discount, and the level below which one is rejected."""
    ax = axes(ax, "discount", "log-likelihood")
    ax.plot(profile["discount"], profile["log_likelihood"], color=BLUE, marker=".")
    ax.axhline(profile.cutoff, color=ORANGE, linestyle="--", linewidth=1, label="rejected below")
    ax.ticklabel_format(useOffset=False)
    ax.legend(frameon=False)
    return ax


def _count_along(ax: Axes) -> None:
    ax.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    ax.xaxis.set_major_formatter(EngFormatter(sep=""))
