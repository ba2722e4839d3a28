"""Tables as Markdown, LaTeX and HTML, in which a label is always text and never markup."""

import html
import math
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ulterior.core.text import aligned, number, printable

Columns: TypeAlias = Mapping[str, Any]
"""{header: values}, with a list or an array of one length in every column."""

_NO_NUMBER = "–"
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


def first_rows(columns: Columns, count: int) -> Columns:
    return {header: values[:count] for header, values in columns.items()}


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
    """Return a `<table>`, which is safe to place in a page as it is."""
    written = _written(columns, digits, html.escape, _typeset)
    kinds = [("number", "right") if column.is_numeric else ("label", "left") for column in written]

    def line(tag: str, row: tuple[str, ...]) -> str:
        cells = (
            f'<{tag} class="{kind}" style="text-align:{side}">{cell}</{tag}>'
            for cell, (kind, side) in zip(row, kinds, strict=True)
        )
        return f"<tr>{''.join(cells)}</tr>\n"

    header, *rows = _rows(written)
    body = "".join(line("td", row) for row in rows)
    return f"<table>\n<thead>{line('th', header)}</thead>\n<tbody>\n{body}</tbody>\n</table>"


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
