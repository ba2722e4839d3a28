"""Maps of GPS traces over the routes that were found for them."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from ulterior.core.arrays import members
from ulterior.core.errors import InputError
from ulterior.core.types import Bools, Floats, Ints
from ulterior.model.labels import Labels
from ulterior.report.plots import BLUE, GREY, MOST_VECTOR_MARKS, ORANGE, axes, literal
from ulterior.routes.geometry import Lines
from ulterior.routes.projection import metric_lines
from ulterior.routes.traces.matching import MERGED, Match
from ulterior.routes.traces.traces import Traces

_SHOWN, _MOST_SHOWN = 4, 16
_CROWDED = 50  # More fixes would hide their route, at full size.
_ROUTE: dict[str, Any] = {"color": BLUE, "linewidth": 2.2, "solid_capstyle": "round"}
_FIX: dict[str, Any] = {"color": ORANGE, "ls": "", "marker": "o", "ms": 3.5, "mec": "w", "mew": 0.4}
_START: dict[str, Any] = {"color": "#222222", "ls": "", "marker": "o", "ms": 8, "mfc": "none"}
_LEFT_OUT: dict[str, Any] = {"color": "#222222", "ls": "", "marker": "x", "ms": 4}


def has_traces(result: Any) -> bool:
    return isinstance(getattr(result, "traces", None), Traces)


def plot_traces(result: Any, which: Iterable[Any] | None = None, ax: Axes | None = None) -> Axes:
    """Draw some traces' fixes over their routes, on a small map each.

    Args:
        result: A `Match`, or a fit to traces.
        which: The traces' ids. By default, four: evenly from the surest route to the least sure.
    """
    if not has_traces(result):
        raise InputError("A map of traces needs a match, or a fit to traces.")
    traces, trips, is_match = result.traces, result.trips, isinstance(result, Match)
    ids = Labels(len(traces), traces.ids)
    trace_of = ids.find(trips.columns["trace_id"] if is_match else trips.ids)
    confidence = trips.columns.get("confidence")
    if which is None:
        ranked = (
            trace_of if confidence is None else trace_of[np.argsort(-confidence, kind="stable")]
        )
        picks = np.linspace(0, len(ranked) - 1, _SHOWN).round().astype(int)
        chosen = list(dict.fromkeys(ranked[picks].tolist()))
    else:
        chosen = [ids.index(label, "trace") for label in which]
    if not 0 < len(chosen) <= _MOST_SHOWN:
        raise InputError(f"Name from 1 to {_MOST_SHOWN} traces.")
    is_kept = result.statuses <= MERGED if is_match else np.ones(len(traces.points), np.bool_)
    lines, ax, styles = metric_lines(trips.network, "A map")[0], axes(ax), dict[str, Any]()
    across = int(np.ceil(np.sqrt(len(chosen))))
    down = -(-len(chosen) // across)
    for number, trace in enumerate(chosen):
        row, column = divmod(number, across)
        box = column / across, 1 - (row + 1) / down, 0.97 / across, 1 / down - 0.06
        panel, own = ax.inset_axes(box), np.flatnonzero(trace_of == trace)
        fixes, route = slice(*traces.start[trace : trace + 2]), members(trips.start, own)[1]
        styles |= _draw(panel, lines, trips.links[route], traces.points[fixes], is_kept[fixes])
        title = f"Trace {literal(ids[trace])}"
        if confidence is not None and len(own):
            title += f", confidence {confidence[own].min():.0%}"
        panel.set_title(title, fontsize=9, loc="left", pad=3)
    keys = [Line2D([], [], label=name, **style) for name, style in styles.items()]
    ax.legend(handles=keys, loc="upper center", bbox_to_anchor=(0.5, 0), ncols=4, frameon=False)
    ax.set_axis_off()
    return ax


def _draw(ax: Axes, lines: Lines, route: Ints, fixes: Floats, is_kept: Bools) -> dict[str, Any]:
    """Draw one trace, and return the style of each thing that it shows."""

    def joined(links: Ints) -> Floats:
        offsets, chosen = members(lines.start, links)
        return np.insert(lines.points[chosen], offsets[1:], np.nan, axis=0)

    # A wild fix may be far off, so those that are left out do not decide the view.
    shown = np.vstack([joined(route), fixes[is_kept] if is_kept.any() else fixes])
    low, high = np.nanmin(shown, axis=0), np.nanmax(shown, axis=0)
    width, height = ax.get_window_extent().size
    half = np.array([width, height]) * 0.58 * ((high - low + 50) / [width, height]).max()
    low, high = (low + high) / 2 - half, (low + high) / 2 + half
    reach = [each.reduceat(lines.points, lines.start[:-1]) for each in (np.minimum, np.maximum)]
    near = np.flatnonzero(((reach[0] < high + half) & (reach[1] > low - half)).all(axis=1))
    ax.plot(*joined(near).T, color="#cfcfcf", linewidth=0.6, rasterized=True)
    marks = {
        "route": (joined(route), _ROUTE),
        "fix": (fixes[is_kept], _FIX | ({"ms": 1.5, "mew": 0} if len(fixes) > _CROWDED else {})),
        "start": (fixes[is_kept][:1], _START),
        "left out": (fixes[~is_kept], _LEFT_OUT),
    }
    for name, (points, style) in marks.items():
        ax.plot(*points.T, label=name, rasterized=len(points) > MOST_VECTOR_MARKS, **style)
    ax.set(xlim=(low[0], high[0]), ylim=(low[1], high[1]), xticks=[], yticks=[], aspect="equal")
    ax.spines[:].set_color("#cfcfcf")
    _draw_scale(ax, low, high)
    return {name: style for name, (points, style) in marks.items() if len(points)} | {"fix": _FIX}


def _draw_scale(ax: Axes, low: Floats, high: Floats) -> None:
    most = (high[0] - low[0]) / 4
    metres = max(n for n in np.array([1, 2, 5]) * 10 ** np.floor(np.log10(most)) if n <= most)
    x, y = low + 0.04 * (high - low)
    ax.plot([x, x + metres], [y, y], color=GREY, linewidth=2, solid_capstyle="butt")
    text = f"{metres:g} m" if metres < 1000 else f"{metres / 1000:g} km"
    ax.annotate(text, (x, y), (0, 3), textcoords="offset points", fontsize=8, color="#444444")
