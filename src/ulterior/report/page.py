"""Writes a result as a picture, or as one self-contained page: the finding, checks and caveats."""

import base64
import io
import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ulterior import analyse
from ulterior.analyse.discount import DiscountProfile
from ulterior.analyse.populations.drifting import DriftFit, ForeseenDriftFit
from ulterior.analyse.populations.mixed_logit import RandomFit
from ulterior.analyse.populations.population import PopulationFit
from ulterior.analyse.prediction import ChoiceRates
from ulterior.analyse.responses import Elasticities
from ulterior.analyse.scenarios import Comparison, WhatIf
from ulterior.bandits.online.simulation import Simulation
from ulterior.core.checks import check_choice
from ulterior.core.errors import InputError, UlteriorError
from ulterior.core.exports import Columns, Exportable, html_table, n_rows
from ulterior.core.files import FilePath, replacing
from ulterior.core.progress import report
from ulterior.core.text import listing, printable
from ulterior.estimate.fit import Fit
from ulterior.estimate.linear_fit import LinearFit
from ulterior.estimate.samples import UnansweredError
from ulterior.imitate.sampled.irl import SampledFit
from ulterior.model.mdp import MDP
from ulterior.report import curves, plots, populations, traces
from ulterior.routes.fitting import RouteFit
from ulterior.routes.network import Network
from ulterior.routes.traffic.assignment import Assignment

_FORMATS = ("png", "svg", "pdf")
_DOTS_PER_INCH = 200
_DIGITS = 4
_WIDTH, _HEIGHT = plots.SIZE
_MOST_OPEN_ROWS = 15
_SOLVED = ("reward", "value", "flows")  # These plots take a solve.
# An SVG keeps its text as text, so its reader's fonts supply any letters that ours lack.
_STYLE: Any = {"svg.fonttype": "none", "svg.hashsalt": "ulterior", "agg.path.chunksize": 20_000}


class Plot(NamedTuple):
    """A plot that has not been drawn yet. `draw` takes `ax=`."""

    caption: str
    draw: Callable[..., Axes]
    height: float

    def write(self, file: Any, kind: str) -> None:
        with matplotlib.rc_context(_STYLE):
            figure = Figure((_WIDTH, self.height), layout="constrained")
            self.draw(ax=figure.add_subplot())
            # With no date, the same result gives the same file.
            undated = {"svg": {"Date": None}, "pdf": {"CreationDate": None}}.get(kind)
            figure.savefig(file, format=kind, dpi=_DOTS_PER_INCH, metadata=undated)


def plots_of(result: Any, shape: tuple[int, int] | None = None, **of_rates: Any) -> dict[str, Plot]:
    """Return every plot that can be drawn of `result`, by kind, with the most telling first."""
    found: dict[str, Plot] = {}
    base = getattr(result, "base", result)
    mdp = getattr(getattr(result, "solution", base), "mdp", None)
    is_linear = isinstance(result, LinearFit)

    def add(kind: str, caption: str, draw: Any, height: float = _HEIGHT, **options: Any) -> None:
        found[kind] = Plot(caption, partial(draw, result, **options), height)

    def add_map(kind: str, caption: str, network: Network | None, flows: Any = result) -> None:
        if network and network.coordinates is not None and not np.isnan(network.coordinates).any():
            found[kind] = Plot(caption, partial(plots.plot_flows, flows), plots.map_height(network))

    if isinstance(result, RandomFit):
        caption = "Each random weight's fitted distribution. The bars are people's own means."
        add("tastes", caption, populations.plot_tastes, populations.height_of(len(result.random)))
    if isinstance(result, DriftFit | ForeseenDriftFit):
        caption = "Each weight over time, with its 95% band. The dashes are the fit with no drift."
        add("drift", caption, populations.plot_drift, populations.height_of(len(result.vary)))
    if is_linear:
        caption = "The weights, each in its feature's units."
        height = _height_of_rows(min(len(result.names), plots.MOST_WEIGHTS))
        add("weights", caption, plots.plot_weights, height)
    if isinstance(result, ChoiceRates) or (is_linear and mdp and result.has_sample):
        add("rates", "Observed against fitted choices.", plots.plot_choice_rates, **of_rates)
    variables = {} if shape else plots.variables_to_draw(result)
    cells = plots.cells_of(mdp.states, shape) if isinstance(mdp, MDP) and not variables else None
    if variables or cells is not None:
        for what in ("reward", "value"):
            caption = f"Each state's {what}" + " under the policy" * (what == "reward")
            if cells is None:
                others = ", as the mean over the other variables" * (len(result.variables) > 2)
                caption += f", by {listing(variables)}{others}."
            else:
                caption += "." + " Arrows show the mean move." * (len(cells) <= plots.MOST_ARROWS)
            caption += " It is the mean over the population." * (base is not result)
            add(what, caption, plots.plot_grid, what=what, shape=shape)
    if isinstance(base, RouteFit) and base.has_sample:
        add_map("flows", "The flows that the fit expects of its own trips.", base.network)
    if traces.has_traces(result):
        caption = "Sample traces over the routes that were found for them."
        add("traces", caption, traces.plot_traces, _WIDTH)
    if isinstance(result, Comparison) and result.along:
        add("curves", "Before and after the change, with bands.", curves.plot_curves)
    if isinstance(result, Elasticities):
        height = (
            _HEIGHT if result.over == "step" else _height_of_rows(len(curves.largest(result)), 2)
        )
        add("elasticities", "The responses to 1% more.", curves.plot_elasticities, height)
    if isinstance(result, WhatIf):
        add_map("flows", "How the flows change.", result.on_network)
    if plots.visited_cells(result, shape) is not None:
        caption = "Which states are visited more, and which less."
        add("visits", caption, plots.plot_visits, shape=shape)
    if n_shares := len(curves.changed_shares(result)):
        add("shares", "How the choices change.", curves.plot_shares, _height_of_rows(n_shares))
    if isinstance(result, Assignment):
        add_map("flows", "The flow on each link.", result.network)
        if (users := result.selection) is not None:
            caption = "The flows of those who use the selected links."
            add_map("selected", caption, result.network, users)
    if is_linear and np.ptp(result.trace) > 0:
        add("convergence", "How the fit approached its best.", plots.plot_convergence, 2.4)
    if type(result).__name__ in plots.LEARNING_CURVES:
        has_target = getattr(result, "target_return", None) is not None
        caption = "The return while learning." + " The dashed line is the target." * has_target
        add("learning", caption, plots.plot_learning)
    if isinstance(result, SampledFit):
        caption = "How far the policy's features were from the expert's."
        add("learning", caption, plots.plot_feature_gap)
    if isinstance(result, Simulation):
        add("regret", "Mean regret over the seeds, with its band.", plots.plot_regret)
    if isinstance(result, DiscountProfile):
        add("discount", "The best log-likelihood at each discount.", plots.plot_discount)
    return found


def _height_of_rows(count: int, lines: int = 1) -> float:
    return 0.9 + count * (0.09 + 0.18 * lines)


def save_plot(
    result: Any,
    path: FilePath,
    kind: str | None = None,
    *,
    shape: tuple[int, int] | None = None,
    action: Any = None,
    along: str | None = None,
) -> None:
    """Write one plot of `result`, by default its most telling, as a .png, .svg or .pdf file."""
    suffix = Path(path).suffix.lower().lstrip(".")
    check_choice("The picture's suffix", suffix, _FORMATS)
    offered = plots_of(result, shape, action=action, along=along)
    if not offered or (kind and kind not in offered):
        hint = " A grid needs its shape." * (kind in ("reward", "value"))
        way = f"Its plots are: {listing(offered, 10)}." if offered else "Export its table instead."
        raise InputError(f"This {type(result).__name__} has no {kind or 'such'} plot. {way}{hint}")
    with replacing(path) as draft:
        offered[kind or next(iter(offered))].write(draft, suffix)


@dataclass
class _Section:
    heading: str
    text: str = ""
    result: Exportable | None = None
    plots: list[Plot] = field(default_factory=list)

    def folds(self, rows: Columns, is_opening: bool) -> bool:
        """Return whether its table is shut until asked for: a long one that is not the answer."""
        is_answer = is_opening and (not self.plots or isinstance(self.result, LinearFit))
        return n_rows(rows) > _MOST_OPEN_ROWS and not is_answer


def write_page(
    result: Any, path: FilePath, *, held_out: Any = None, shape: tuple[int, int] | None = None
) -> None:
    """Write an HTML report that needs no other file and runs no script.

    A fit is checked on `held_out` steps or trips, or else by cross-validation unless it is large.
    A reward from a simulator is `tested`, if it has not been.

    Args:
        shape: (rows, columns), to draw states that form a grid; see `plot_grid`.
    """
    untested = []
    if isinstance(result, SampledFit) and not result.trial and held_out is None:
        try:
            result = result.tested()
        except UlteriorError as error:
            advice = f"This could not be tried: report fit.tested(env) instead. {error}"
            untested = [_Section("Does the reward teach the behaviour?", advice)]
    pictures = plots_of(result, shape)
    names = "membership", "people", "places", "evaluation", "trial"
    parts = [getattr(result, name, None) for name in names]
    sections = [_section(part) for part in parts if isinstance(part, Exportable)] + untested
    if isinstance(result, Fit):
        leading, own = _parts_of_fit(result, held_out, pictures)
        sections += own
    elif held_out is not None:
        raise InputError("Only a fit of steps or of trips can be checked on held-out data.")
    else:  # A plan was given its reward, so its values are the news.
        leading = [pictures[kind] for kind in sorted(pictures, key="reward".__eq__)]
    if isinstance(result, Exportable):
        opening = _Section(result.title(), result.finding(), result, leading)
    else:
        opening = _Section(f"A saved {type(result).__name__}", repr(result), None, leading)
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("ulterior.report", ""),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters.update(prose=_prose, picture=_picture, table=partial(_table, result))
    page = templates.get_template("page.html").render(opening=opening, sections=sections)
    with replacing(path) as draft:
        draft.write_text(page, encoding="utf-8")


def _section(result: Exportable, *pictures: Plot | None) -> _Section:
    return _Section(result.title(), result.finding(), result, [plot for plot in pictures if plot])


def _parts_of_fit(
    fit: Fit, held_out: Any, pictures: dict[str, Plot]
) -> tuple[list[Plot], list[_Section]]:
    """Return the pictures that open a fit's page, and the sections that follow."""
    can_solve, sections = fit.is_quick("solve"), list(_checked(fit, held_out))
    shown = {kind: plot for kind, plot in pictures.items() if can_solve or kind not in _SOLVED}
    shown.pop("rates", None)
    compares, rates = held_out is not None or (fit.has_sample and can_solve), None
    if compares:
        report("Writing the report", "observed against expected")
        with suppress(UnansweredError):
            sections += [_section(analyse.feature_counts(fit, held_out))]
        with suppress(UnansweredError):
            shown |= plots_of(rates := analyse.choice_rates(fit, data=held_out))
    leading = [shown.pop(kind) for kind in _leading_kinds(fit, shown, rates)]
    if compares:
        with suppress(UnansweredError):
            sections += [_section(analyse.action_shares(fit, held_out), shown.get("rates"))]
    if implied := [shown[kind] for kind in _SOLVED if kind in shown]:
        sections += [_Section("What the fit implies", plots=implied)]
    if "traces" in shown:
        sections += [_Section("Some of the traces", plots=[shown["traces"]])]
    if "convergence" in shown and not fit.converged:
        sections += [_Section("Convergence", plots=[shown["convergence"]])]
    return leading, sections


def _leading_kinds(fit: Fit, shown: dict[str, Plot], rates: ChoiceRates | None) -> list[str]:
    """Return the picture that answers this fit's question, and then that of its weights."""
    if isinstance(fit, PopulationFit | ForeseenDriftFit):  # Its question is how the weights differ.
        return list(shown)[:1]
    mdp, answer = getattr(fit, "mdp", None), "flows"
    if "reward" in shown and not plots.variables_to_draw(fit):
        answer = "reward"
    elif rates and mdp and mdp.n_actions == 2 and not mdp.is_one_shot and plots.scale_of(rates):
        answer = "rates"  # One curve is then the whole policy.
    return [kind for kind in (answer, "weights") if kind in shown]


def _checked(fit: Fit, held_out: Any) -> Iterator[_Section]:
    if held_out is not None or (fit.has_sample and fit.is_quick("refit")):
        try:
            yield _section(analyse.check(fit, held_out))
        except InputError as error:
            if held_out is not None:
                raise
            yield _Section("Does it predict?", f"This could not be checked. {error}")
    elif fit.has_sample:
        advice = "Give the report held-out data, or run ulterior check."
        yield _Section("Does it predict?", f"Refitting would take too long for a page. {advice}")


def _prose(text: str) -> str:
    return re.sub(r"(?<![^\s(])-(?=\d)", "−", printable(text)).replace(" ± ", "\u00a0±\u00a0")


def _picture(plot: Plot) -> str:
    # A phone shrinks the picture, and its lettering with it.
    with warnings.catch_warnings(), matplotlib.rc_context({"font.size": 11}):
        warnings.filterwarnings("ignore", "Glyph .* missing")  # The browser draws the letters.
        plot.write(drawn := io.BytesIO(), "svg")
    return "data:image/svg+xml;base64," + base64.b64encode(drawn.getvalue()).decode()


def _table(result: Any, rows: Columns) -> str:
    """Return a table with our own headers in words, and a user's names as they were given."""
    given = {*getattr(result, "names", ()), *getattr(result, "variables", ())}

    def worded(header: str) -> str:
        is_ours = re.fullmatch("[a-z0-9_]+", header) and header not in given
        return header.replace("_", " ") if is_ours else header

    return html_table({worded(header): values for header, values in rows.items()}, _DIGITS)
