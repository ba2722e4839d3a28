"""One self-contained page for any result: the finding, then the checks and the caveats."""

import base64
import io
import re
import warnings
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import jinja2

from ulterior import analyse
from ulterior.core.errors import InputError
from ulterior.core.exports import Columns, Exportable, html_table
from ulterior.core.files import FilePath, replacing
from ulterior.core.progress import report
from ulterior.core.text import printable
from ulterior.estimate.fit import Fit
from ulterior.estimate.samples import UnansweredError
from ulterior.report.figures import Plot, plots_of

_DIGITS = 4


@dataclass
class _Section:
    heading: str
    text: str = ""
    result: Exportable | None = None
    plots: list[Plot] = field(default_factory=list)


def write_page(
    result: Any, path: FilePath, *, held_out: Any = None, shape: tuple[int, int] | None = None
) -> None:
    """Write an HTML report that needs no other file and runs no script.

    A fit is checked on `held_out` steps or trips, or else by cross-validation unless it is large.

    Args:
        shape: (rows, columns), to draw states that form a grid; see `plot_grid`.
    """
    plots = plots_of(result, shape)
    leading = [plots.pop(kind) for kind in list(plots)[:1]]
    parts = [getattr(result, name, None) for name in ("membership", "places", "evaluation")]
    sections = [_section(part) for part in parts if isinstance(part, Exportable)]
    if isinstance(result, Fit):
        sections += _sections_of_fit(result, held_out, plots)
    elif held_out is not None:
        raise InputError("Only a fit of steps or of trips can be checked on held-out data.")
    else:
        leading += plots.values()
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
    templates.filters.update(prose=_prose, picture=_picture, table=_table)
    page = templates.get_template("page.html").render(opening=opening, sections=sections)
    with replacing(path) as draft:
        draft.write_text(page, encoding="utf-8")


def _section(result: Exportable, *plots: Plot | None) -> _Section:
    return _Section(result.title(), result.finding(), result, [plot for plot in plots if plot])


def _sections_of_fit(fit: Fit, held_out: Any, plots: dict[str, Plot]) -> Iterator[_Section]:
    has_data, can_solve = fit.has_sample, fit.is_quick("solve")
    if held_out is not None or (has_data and fit.is_quick("refit")):
        try:
            yield _section(analyse.check(fit, held_out))
        except InputError as error:
            if held_out is not None:
                raise
            yield _Section("Does it predict?", f"This could not be checked. {error}")
    elif has_data:
        advice = "Give the report held-out data, or run ulterior check."
        yield _Section("Does it predict?", f"This fit is too large to refit for a page. {advice}")
    if held_out is not None or (has_data and can_solve):
        report("Writing the report", "observed against expected")
        rates = None
        with suppress(UnansweredError):
            yield _section(analyse.feature_counts(fit, held_out))
        with suppress(UnansweredError):
            rates = plots_of(analyse.choice_rates(fit, data=held_out))["rates"]
        with suppress(UnansweredError):
            yield _section(analyse.action_shares(fit, held_out), rates)
    kinds = ("reward", "value", "flows") if can_solve else ()
    if pictures := [plots[kind] for kind in kinds if kind in plots]:
        yield _Section("What the fit implies", plots=pictures)
    if "convergence" in plots:
        yield _Section("Convergence", plots=[plots["convergence"]])


def _prose(text: str) -> str:
    return re.sub(r"(?<![^\s(])-(?=\d)", "−", printable(text))


def _picture(plot: Plot) -> str:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # The browser draws the letters.
        plot.write(drawn := io.BytesIO(), "svg")
    return "data:image/svg+xml;base64," + base64.b64encode(drawn.getvalue()).decode()


def _table(rows: Columns) -> str:
    spaced = {header.replace("_", " "): values for header, values in rows.items()}
    return html_table(spaced, _DIGITS)
