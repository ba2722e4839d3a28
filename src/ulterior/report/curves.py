"""Plots of counterfactuals: changes in shares, curves with their bands, and elasticities."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from ulterior.analyse.responses import Elasticities
from ulterior.analyse.scenarios import OF_WORTH, Comparison, WhatIf
from ulterior.analyse.sweeps import Sweep
from ulterior.core.checks import as_list
from ulterior.core.errors import InputError
from ulterior.report.plots import ABOVE, COLOURS, GREY, axes, draw_intervals, literal

_MOST_ROWS = 30


def plot_shares(result: WhatIf, ax: Axes | None = None) -> Axes:
    """Draw the change in each action's share, with its interval; at most the 30 largest."""
    if not len(shown := changed_shares(result)):
        raise InputError("This needs a what-if with shares of actions, and not by step.")
    low, high = (header for header in result.columns if header.startswith(("low_", "high_")))
    ax = axes(ax, f"change, in points ({low.removeprefix('low_')}% interval)")
    labels = [literal(result.wording.get(name, name)) for name in result["quantity"][shown]]
    change, *ends = (100 * result[header][shown] for header in ("change", low, high))
    return draw_intervals(ax, labels, change, ends)


def changed_shares(result: Any) -> Any:
    """Return the rows that `plot_shares` draws."""
    if not isinstance(result, WhatIf) or result.along:
        return []
    return _largest(result["change"], np.char.startswith(result["quantity"], "share of"))


def plot_curves(
    result: Comparison, show: str | Sequence[str] | None = None, ax: Axes | None = None
) -> Axes:
    """Draw a sweep, or a what-if by step: dashed before the change and solid after, with bands.

    Args:
        show: The quantities to draw. By default those asked for, or else the one that moves most.
    """
    if not isinstance(result, Comparison) or result.along is None:
        raise InputError('Only a sweep, or a what-if with over="step", has curves to draw.')
    names = as_list(show) or list(result.leading)
    if not (is_sweep := isinstance(result, Sweep)):  # The value has no steps.
        names = [name for name in names if name not in OF_WORTH]
    if not 0 < len(names) <= len(COLOURS):
        raise InputError(f"Name from 1 to {len(COLOURS)} shares or totals to draw.")
    low, high = (header for header in result.columns if header.startswith(("low_", "high_")))
    worded = {name: literal(result.wording.get(name, name)) for name in names}
    ax, keys = axes(ax, literal(result.along), worded[names[0]] * (len(names) == 1)), {}
    for name, colour in zip(names, COLOURS, strict=False):
        curve = result.curve(name)
        order = np.argsort(curve[result.along], kind="stable")
        x, has_levels = curve[result.along][order], not np.isnan(curve["after"]).all()
        for when in ("before", "after") if has_levels else ("change",):
            is_old = when == "before"
            shade = GREY if is_old and len(names) == 1 else colour
            (line,) = ax.plot(x, curve[when][order], "--" if is_old else "-", color=shade)
            if not (is_old and is_sweep):
                ends = (curve[f"{when}_{end}".removeprefix("change_")] for end in (low, high))
                ax.fill_between(x, *(end[order] for end in ends), color=shade, alpha=0.2, lw=0)
            keys[when if len(names) == 1 else worded[name]] = line
    if len(names) > 1:
        keys["before"] = Line2D([], [], color=GREY, linestyle="--")
    words = {"before": "as fitted", "change": "predicted"}
    words["after"] = "predicted" if is_sweep else "after the change"
    has_band = np.isfinite(result[low]).any()
    title = f"with {low.removeprefix('low_')}% bands" if has_band else None
    handles, labels = list(keys.values()), [words.get(key, key) for key in keys]
    ax.legend(handles, labels, title=title, frameon=False, ncols=2, alignment="left", **ABOVE)
    ax.xaxis.set_major_locator(MaxNLocator(7, integer=not is_sweep, steps=[1, 2, 5, 10]))
    return ax


def plot_elasticities(result: Elasticities, ax: Axes | None = None) -> Axes:
    """Draw the elasticities of the shares, or else of the totals, each with its interval.

    If they are by step, those of the quantity that responds most are drawn as curves.
    """
    *labels, _, _, _, low, high = result.columns
    names, figures = result["quantity"], result["elasticity"]
    sizes, is_share = np.nan_to_num(np.abs(figures), nan=-1), np.char.startswith(names, "share of")
    wanted = is_share if is_share.any() else ~is_share
    if len(labels) > 1:
        name = names[np.where(wanted, sizes, -1).argmax()]
        ax = axes(ax, literal(labels[1]), f"elasticity of {literal(name)}")
        ax.axhline(0, color=GREY, linewidth=0.8)
        causes, lines = list(dict.fromkeys(result["to"]))[: len(COLOURS)], []
        for cause, colour in zip(causes, COLOURS, strict=False):
            rows = (names == name) & (result["to"] == cause)
            x, *ends = (result[header][rows] for header in (labels[1], low, high))
            lines += ax.plot(x, figures[rows], color=colour)
            ax.fill_between(x, *ends, color=colour, alpha=0.2, linewidth=0)
        ax.legend(lines, [f"to {literal(c)}" for c in causes], frameon=False, ncols=2, **ABOVE)
        return ax
    shown = largest(result)
    ax = axes(ax, f"elasticity ({low.removeprefix('low_')}% interval)")
    rows = [f"{literal(names[at])}\nto {literal(result['to'][at])}" for at in shown]
    return draw_intervals(ax, rows, figures[shown], (result[low][shown], result[high][shown]))


def largest(result: Elasticities) -> Any:
    """Return the rows that `plot_elasticities` draws."""
    is_share = np.char.startswith(result["quantity"], "share of")
    return _largest(result["elasticity"], is_share if is_share.any() else ~is_share)


def _largest(figures: Any, is_wanted: Any) -> Any:
    """Return the 30 largest of the wanted rows, in the table's order."""
    rows = np.flatnonzero(is_wanted)
    sizes = np.nan_to_num(np.abs(figures[rows]))
    return np.sort(rows[np.argsort(-sizes, kind="stable")[:_MOST_ROWS]])
