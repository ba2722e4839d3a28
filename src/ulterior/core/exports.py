"""What every result says of itself, and the exports that follow from it."""

import html
from typing import Any

from ulterior.core import markup
from ulterior.core.checks import check_count
from ulterior.core.errors import InputError
from ulterior.core.files import FilePath
from ulterior.core.markup import Columns
from ulterior.core.text import fact_lines, paragraphs, printable

_ROWS_SHOWN = 30


class Exportable:
    """A result with a table. Notebooks and reports show it, with the plain text of the other hooks.

    A subclass gives `table` and `title`, and whichever of `finding`, `facts` and `caveats` apply.
    """

    def table(self) -> Columns:
        """Return the result's main table as {header: values}: every row, at full precision."""
        raise NotImplementedError

    def shown_rows(self, table: Columns) -> Columns:
        """Return as much of `table()` as a reader is shown."""
        return markup.first_rows(table, _ROWS_SHOWN)

    def excerpt(self) -> tuple[Columns, str]:
        """Return the rows that are shown, and how few of the table's they are, or "" if all."""
        rows = self.shown_rows(table := self.table())
        shown, total = markup.n_rows(rows), markup.n_rows(table)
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
            f"{markup.plain_table(rows)}\n{remark}".rstrip(),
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
        return markup.markdown_table(self.table(), check_count("digits", digits))

    def to_latex(self, digits: int = 6) -> str:
        """Return `table()` as a LaTeX `tabular`, for use with the booktabs package."""
        return markup.latex_table(self.table(), check_count("digits", digits))

    def _repr_html_(self) -> str:
        def plain(text: str) -> str:
            return html.escape(printable(text))

        rows, remark = self.excerpt()
        facts = "<br>".join(plain(f"{name}: {fact}") for name, fact in self.facts().items())
        parts = [
            f"<p><strong>{plain(self.title())}</strong></p>",
            *(f"<p>{text}</p>" for text in (plain(self.finding()), facts) if text),
            markup.html_table(rows),
            *(f"<p>{plain(text)}</p>" for text in [remark, *self.caveats()] if text),
        ]
        # These classes keep MathJax from typesetting a label such as $x$.
        return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'
