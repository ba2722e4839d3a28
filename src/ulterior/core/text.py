"""Plain-text tables and paragraphs, for summaries."""

import math
import textwrap
from collections.abc import Iterable, Mapping, Sequence

_ESCAPES = {code: f"\\x{code:02x}" for code in [*range(0x20), *range(0x7F, 0xA0)]}


def printable(text: str) -> str:
    """Return `text` with control characters spelled out, so a label cannot steer a terminal."""
    return text.translate(_ESCAPES)


def number(value: float, digits: int = 6) -> str:
    """Return `value` to `digits` significant figures, or a dash where there is none."""
    return "-" if math.isnan(value) else f"{value + 0.0:.{digits}g}"


def table(header: Sequence[str], rows: Iterable[Sequence[str]], text_columns: int = 1) -> str:
    """Return aligned columns under a rule: the first `text_columns` to the left, the rest right."""
    lines = [[printable(cell) for cell in row] for row in [header, *rows]]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    sides = "<" * text_columns + ">" * (len(widths) - text_columns)
    template = "  ".join(f"{{:{side}{width}}}" for side, width in zip(sides, widths, strict=True))
    return "\n".join(template.format(*line).rstrip() for line in lines)


def fact_lines(facts: Mapping[str, str]) -> str:
    """Return a line for each fact, with the names in a column."""
    width = max(map(len, facts), default=0)
    return "\n".join(printable(f"{name:<{width}}  {fact}") for name, fact in facts.items())


def paragraphs(texts: Iterable[str]) -> str:
    """Return each text wrapped to the width of a terminal, with blank lines between."""
    return "\n\n".join(textwrap.fill(printable(text), 88, break_on_hyphens=False) for text in texts)
