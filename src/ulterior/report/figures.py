"""Which plots suit a result, and how one is written to a file."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ulterior.analyse.comparison import DiscountProfile
from ulterior.analyse.prediction import ChoiceRates
from ulterior.analyse.scenarios import WhatIf
from ulterior.bandits.online.simulation import Simulation
from ulterior.core.checks import check_choice
from ulterior.core.errors import InputError
from ulterior.core.files import FilePath, replacing
from ulterior.core.text import listing
from ulterior.estimate.linear_fit import LinearFit
from ulterior.model.mdp import MDP
from ulterior.report import plots
from ulterior.routes.fitting import RouteFit
from ulterior.routes.network import Network

_FORMATS = ("png", "svg", "pdf")
_DOTS_PER_INCH = 200
_HEIGHT, _MAP_HEIGHT = plots.SIZE[1], 4.4
# An SVG keeps its text as text, so its reader's fonts supply any letters that ours lack.
_STYLE: Any = {"svg.fonttype": "none", "svg.hashsalt": "ulterior", "agg.path.chunksize": 20_000}


class Plot(NamedTuple):
    """A plot that has not been drawn yet. `draw` takes `ax=`."""

    caption: str
    draw: Callable[..., Axes]
    height: float

    def write(self, file: Any, kind: str) -> None:
        with matplotlib.rc_context(_STYLE):
            figure = Figure((plots.SIZE[0], self.height), layout="constrained")
            self.draw(ax=figure.add_subplot())
            # With no date, the same result gives the same file.
            undated = {"svg": {"Date": None}, "pdf": {"CreationDate": None}}.get(kind)
            figure.savefig(file, format=kind, dpi=_DOTS_PER_INCH, metadata=undated)


def plots_of(
    result: Any, shape: tuple[int, int] | None = None, action: Any = None
) -> dict[str, Plot]:
    """Return every plot that can be drawn of `result`, by kind, with the most telling first."""
    found: dict[str, Plot] = {}
    mdp = getattr(getattr(result, "solution", result), "mdp", None)
    is_linear = isinstance(result, LinearFit)

    def add(kind: str, caption: str, draw: Any, height: float = _HEIGHT, **options: Any) -> None:
        found[kind] = Plot(caption, partial(draw, result, **options), height)

    if is_linear:
        caption = "The fitted weights, each in its own feature's units."
        height = 0.8 + 0.27 * min(len(result.names), plots.MOST_WEIGHTS)
        add("weights", caption, plots.plot_weights, height)
    if isinstance(result, ChoiceRates) or (is_linear and mdp and result.has_sample):
        add("rates", "Observed against fitted choices.", plots.plot_choice_rates, action=action)
    if isinstance(mdp, MDP) and plots.cells_of(mdp.states, shape) is not None:
        for what in ("reward", "value"):
            caption = f"Each state's {what}. Any arrows show the policy's mean move."
            add(what, caption, plots.plot_grid, what=what, shape=shape)
    if isinstance(result, RouteFit) and result.kept_trips and _has_map(result.network):
        caption = "The flows that the fit expects of its own trips."
        add("flows", caption, plots.plot_flows, _MAP_HEIGHT)
    if isinstance(result, WhatIf) and result.model and _has_map(result.model.network):
        add("flows", "How the flows change.", plots.plot_flows, _MAP_HEIGHT)
    if is_linear and np.ptp(result.trace) > 0:
        add("convergence", "How the fit approached its best.", plots.plot_convergence, 2.4)
    if type(result).__name__ in plots.LEARNING_CURVES:
        caption = "The return while learning. Any dashed line is the target."
        add("learning", caption, plots.plot_learning)
    if isinstance(result, Simulation):
        add("regret", "Mean regret over the seeds, with its band.", plots.plot_regret)
    if isinstance(result, DiscountProfile):
        add("discount", "The best log-likelihood at each discount.", plots.plot_discount)
    return found


def save_plot(
    result: Any,
    path: FilePath,
    kind: str | None = None,
    *,
    shape: tuple[int, int] | None = None,
    action: Any = None,
) -> None:
    """Write one plot of `result`, by default its most telling, as a .png, .svg or .pdf file."""
    suffix = Path(path).suffix.lower().lstrip(".")
    check_choice("The picture's suffix", suffix, _FORMATS)
    offered = plots_of(result, shape, action)
    if not offered or (kind and kind not in offered):
        hint = " A grid needs its shape." * (kind in ("reward", "value"))
        way = f"Its plots are: {listing(offered, 10)}." if offered else "Export its table instead."
        raise InputError(f"This {type(result).__name__} has no {kind or 'such'} plot. {way}{hint}")
    with replacing(path) as draft:
        offered[kind or next(iter(offered))].write(draft, suffix)


def _has_map(network: Network) -> bool:
    return network.coordinates is not None and not np.isnan(network.coordinates).any()
