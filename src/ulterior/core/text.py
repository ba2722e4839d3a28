"""Plain text for messages and summaries: lists, counts, numbers, tables and paragraphs."""

import difflib
import math
import re
import textwrap
import unicodedata
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import lru_cache
from typing import SupportsInt

_ESCAPES = {code: f"\\x{code:02x}" for code in [*range(0x20), *range(0x7F, 0xA0)]}


def printable(text: str) -> str:
    """Return `text` with control characters spelled out, so a label cannot steer a terminal."""
    return text.translate(_ESCAPES)


def number(value: float, digits: int = 6) -> str:
    """Return `value` to `digits` significant figures, or a dash where there is none."""
    written = "-" if math.isnan(value) else f"{value + 0.0:.{digits}g}"
    return f"{float(written):.0f}" if "e+" in written and abs(value) < 1e10 else written


def span(low: float, high: float) -> str:
    """Return "1.2 to 1.9", with enough figures to show how far apart the ends are."""
    sharpness = max(abs(low), abs(high)) / (high - low) if 0 < high - low < math.inf else 1
    digits = min(max(2 + round(math.log10(sharpness)), 3), 8)
    return f"{number(low, digits)} to {number(high, digits)}"


def p_value(p: float) -> str:
    """Return "p = 0.03", or "p < 0.001"."""
    return "p < 0.001" if p < 0.001 else f"p = {number(p, 2)}"


def aligned(header: Sequence[str], rows: Iterable[Sequence[str]], text_columns: int = 1) -> str:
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


def listing(items: Iterable[object], most: int = 5) -> str:
    """Return "a, b, c and 4 more": the first few items, for a message."""
    texts = [str(item) for item in items]
    if len(texts) > most:
        return f"{', '.join(texts[:most])} and {len(texts) - most:,} more"
    return " and ".join(filter(None, [", ".join(texts[:-1]), *texts[-1:]]))


def counted(count: SupportsInt, noun: str) -> str:
    """Return "1 state" or "1,200 states"."""
    return f"{int(count):,} {noun}{'' if int(count) == 1 else 's'}"


def suggestion(text: str, known: Sequence[str]) -> str:
    """Return " Did you mean 'x'?" for the nearest known text, or "" if none is near."""
    by_folded = {name.casefold(): name for name in known}
    nearest = difflib.get_close_matches(text.casefold(), by_folded, n=1, cutoff=0.5)
    return f" Did you mean {by_folded[nearest[0]]!r}?" if nearest else ""


@lru_cache(4096)
def name_key(name: str) -> str:
    """Return the form in which the names of columns are compared: "Next State" is next_state."""
    return re.sub(r"[\s_-]+", "", unicodedata.normalize("NFC", name)).casefold()


def spelling(name: str, known: Collection[str]) -> str | None:
    """Return the one of `known` that `name` stands for, if any."""
    if name in known:
        return name
    return next((other for other in known if name_key(other) == name_key(name)), None)
