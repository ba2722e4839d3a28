"""What every result says of itself, and its table as plain text, Markdown, LaTeX and HTML.

In each of these a label is always text, and never markup.
"""

import html
import math
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ulterior.core.archive.file import Saveable
from ulterior.core.checks import check_count
from ulterior.core.errors import InputError
from ulterior.core.files import FilePath
from ulterior.core.text import aligned, fact_lines, number, paragraphs, printable

Columns: TypeAlias = Mapping[str, Any]
"""{header: values}, with a list or an array of one length in every column."""

_ROWS_SHOWN = 30


class Exportable(Saveable):
    """A result: it can be saved, and has a table that notebooks and reports show.

    A subclass gives `table` and `title`, and whichever of `finding`, `facts` and `caveats` apply.
    """

    def table(self) -> Columns:
        """Return the result's main table as {header: values}: every row, at full precision."""
        raise NotImplementedError

    def shown_rows(self, table: Columns) -> Columns:
        """Return as much of `table()` as a reader is shown."""
        return {header: values[:_ROWS_SHOWN] for header, values in table.items()}

    def excerpt(self) -> tuple[Columns, str]:
        """Return the rows that are shown, and how few of the table's they are, or "" if all."""
        rows = self.shown_rows(table := self.table())
        shown, total = n_rows(rows), n_rows(table)
        return rows, f"({shown:,} of {total:,} rows)" * (shown < total)

    def title(self) -> str:
        """Return what kind of result this is, in a few words."""
        raise NotImplementedError

    def finding(self) -> str:
        """Return what was found, in a sentence or two."""
        return ""

    def facts(self) -> dict[str, str]:
        """Return the sizes and settings behind the result, by name."""
        return {}

    def caveats(self) -> list[str]:
        """Return, in plain words, whatever limits the meaning of the result."""
        return []

    def summary(self) -> str:
        """Return the finding, the table's first rows and any caveats, as plain text."""
        rows, remark = self.excerpt()
        parts = [
            printable(self.title()),
            paragraphs([self.finding()]),
            fact_lines(self.facts()),
            f"{plain_table(rows)}\n{remark}".rstrip(),
            paragraphs(self.caveats()),
        ]
        return "\n\n".join(filter(None, parts))

    def as_json(self) -> dict[str, Any]:
        """Return the finding, the table by column, and the caveats."""
        return {"finding": self.finding(), **self.table(), "caveats": self.caveats()}

    def __repr__(self) -> str:
        return self.summary()

    def to_frame(self) -> Any:
        """Return `table()` as a pandas data frame. Polars and Arrow take `table()` as it is."""
        try:
            import pandas as pd
        except ImportError as error:
            raise InputError("A data frame needs pandas: pip install pandas.") from error
        return pd.DataFrame(self.table())

    def to_csv(self, path: FilePath) -> None:
        """Write `table()` at full precision, so that a spreadsheet runs no label as a formula."""
        from ulterior.core.database import write_table

        write_table(self.table(), path)

    def to_markdown(self, digits: int = 6) -> str:
        """Return `table()` as Markdown, with numbers to `digits` significant figures."""
        return markdown_table(self.table(), check_count("digits", digits))

    def to_latex(self, digits: int = 6) -> str:
        """Return `table()` as a LaTeX `tabular`, for use with the booktabs package."""
        return latex_table(self.table(), check_count("digits", digits))

    def _repr_html_(self) -> str:
        def plain(text: str) -> str:
            return html.escape(printable(text))

        rows, remark = self.excerpt()
        facts = "<br>".join(plain(f"{name}: {fact}") for name, fact in self.facts().items())
        parts = [
            f"<p><strong>{plain(self.title())}</strong></p>",
            *(f"<p>{text}</p>" for text in (plain(self.finding()), facts) if text),
            html_table(rows),
            *(f"<p>{plain(text)}</p>" for text in [remark, *self.caveats()] if text),
        ]
        # These classes keep MathJax from typesetting a label such as $x$.
        return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'


_NO_NUMBER = "–"
_FIGURE = r"-?(\d+(\.\d+)?(e[-+]\d+)?|inf)"
_WORDED_FIGURES = re.compile(rf"-?|{_FIGURE}( (to|±) {_FIGURE})?")
# An underscore inside a word is no emphasis, and names are full of them.
_MARKDOWN_SIGNS = re.compile(r"[\\`*\[\]|$~]|(?<![^\W_])_|_(?![^\W_])")
_LATEX_SIGNS = str.maketrans(
    {sign: f"\\{sign}" for sign in "{}$&#_%"}
    | {sign: f"{{{sign}}}" for sign in "[]*-`"}  # Else options of \\, or parts of a ligature.
    | {
        "\\": r"\textbackslash{}",
        "^": r"\textasciicircum{}",
        "~": r"\textasciitilde{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
    }
)


class _Column(NamedTuple):
    cells: list[str]  # The header comes first.
    is_numeric: bool


def n_rows(columns: Columns) -> int:
    return len(next(iter(columns.values()), ()))


def interval_columns(low: Any, high: Any, level: float) -> dict[str, Any]:
    """Return an interval's ends under the headers low_95 and high_95, or those of its level."""
    return {f"low_{100 * level:g}": low, f"high_{100 * level:g}": high}


def largest_rows(columns: Columns, sizes: Any, count: int) -> Columns:
    rows = np.argsort(-np.asarray(sizes), kind="stable")[:count]
    return {header: np.asarray(values)[rows] for header, values in columns.items()}


def plain_table(columns: Columns, digits: int = 6) -> str:
    """Return aligned columns for a terminal."""
    written = _written(columns, digits, str, str)
    header, *rows = _rows(written)
    n_text = next((at for at, column in enumerate(written) if column.is_numeric), len(written))
    return aligned(header, rows, n_text)


def markdown_table(columns: Columns, digits: int = 6) -> str:
    """Return a pipe table, with numbers to `digits` significant figures."""
    padded = []
    for (header, *cells), is_numeric in _written(columns, digits, _markdown_text, str):
        width = max(3, len(header), *map(len, cells))
        rule, pad = ("-" * (width - 1) + ":", str.rjust) if is_numeric else ("-" * width, str.ljust)
        padded.append([pad(cell, width) for cell in (header, rule, *cells)])
    return "".join(f"| {' | '.join(row)} |\n" for row in zip(*padded, strict=True))


def latex_table(columns: Columns, digits: int = 6) -> str:
    """Return a `tabular` with the rules of booktabs."""
    written = _written(columns, digits, lambda text: text.translate(_LATEX_SIGNS), _latex_number)
    header, *rows = (rf"{' & '.join(row)} \\" for row in _rows(written))
    sides = "".join("r" if column.is_numeric else "l" for column in written)
    opening = [r"% Needs \usepackage{booktabs}", rf"\begin{{tabular}}{{{sides}}}", r"\toprule"]
    return "\n".join([*opening, header, r"\midrule", *rows, r"\bottomrule", r"\end{tabular}", ""])


def html_table(columns: Columns, digits: int = 6) -> str:
    """Return a `<table>`, which is safe to place in a page as it is.

    A column of intervals, such as "change, 95%", stands under its figures, to fit a phone.
    """
    kept: list[_Column] = []
    for (header, *cells), is_numeric in _written(columns, digits, html.escape, _typeset):
        if kept and any(cells) and all(map(_WORDED_FIGURES.fullmatch, cells)):
            cells, is_numeric = [*map(_typeset, cells)], True
        if (
            kept
            and is_numeric
            and re.fullmatch(rf"{re.escape(kept[-1].cells[0])}, [\d.]+%", header)
        ):
            above, under = kept.pop().cells, [f"{header.rpartition(' ')[2]} interval", *cells]
            header, *cells = map("{}<br><small>{}</small>".format, above, under)
        kept.append(_Column([header, *cells], is_numeric))
    kinds = [("number", "right") if column.is_numeric else ("label", "left") for column in kept]

    def line(tag: str, row: tuple[str, ...]) -> str:
        cells = (
            f'<{tag} class="{kind}" style="text-align:{side}">{cell}</{tag}>'
            for cell, (kind, side) in zip(row, kinds, strict=True)
        )
        return f"<tr>{''.join(cells)}</tr>\n"

    headers, *rows = _rows(kept)
    body = "".join(line("td", row) for row in rows)
    return f"<table>\n<thead>{line('th', headers)}</thead>\n<tbody>\n{body}</tbody>\n</table>"


def _typeset(figure: str) -> str:
    """Return a written number with the signs that print uses."""
    return figure.replace("-", "−").replace("inf", "∞")


def _written(
    columns: Columns, digits: int, as_text: Callable[[str], str], as_number: Callable[[str], str]
) -> list[_Column]:
    def cell(value: Any) -> str:
        if isinstance(value, bool):
            return "yes" if value else "no"
        if isinstance(value, int):
            return as_number(str(value))
        if isinstance(value, float):
            return _NO_NUMBER if math.isnan(value) else as_number(_figure(value, digits))
        return "" if value is None else as_text(printable(str(value)))

    arrays = {str(header): np.asarray(values) for header, values in columns.items()}
    return [
        _Column([cell(header), *map(cell, values.tolist())], values.dtype.kind in "iuf")
        for header, values in arrays.items()
    ]


def _figure(value: float, digits: int) -> str:
    """A count or a log-likelihood keeps its whole part, where rounding would give 1.2e+06."""
    return f"{value:.0f}" if 10**digits - 0.5 <= abs(value) < 1e15 else number(value, digits)


def _rows(written: list[_Column]) -> list[tuple[str, ...]]:
    return list(zip(*(column.cells for column in written), strict=True))


def _markdown_text(text: str) -> str:
    return _MARKDOWN_SIGNS.sub(r"\\\g<0>", html.escape(text, quote=False))


def _latex_number(figure: str) -> str:
    mantissa, _, exponent = figure.replace("inf", r"\infty").partition("e")
    return rf"${mantissa} \times 10^{{{int(exponent)}}}$" if exponent else f"${mantissa}$"
