"""The look that every plot shares."""

from matplotlib.axes import Axes

from ulterior.core.text import printable

SIZE = (5.6, 3.3)
"""In inches: small enough that the lettering is still legible at the width of a phone."""

BLUE, ORANGE, GREY = "#1f63a8", "#d1600f", "#8a8f98"
COLOURS = (BLUE, ORANGE, "#2a8c62", "#9a4fa3", "#b08a00", "#c23b55", "#3aa0b5", "#555555")
MOST_VECTOR_MARKS = 1500

_LONGEST_LABEL = 32


def axes(ax: Axes | None, x: str = "", y: str = "") -> Axes:
    """Return `ax`, or the axes of a new figure, with these labels and a light frame."""
    if ax is None:
        from matplotlib import pyplot

        ax = pyplot.subplots(figsize=SIZE, layout="constrained")[1]
    ax.spines[["top", "right"]].set_visible(False)
    ax.set(xlabel=x, ylabel=y)
    return ax


def literal(label: object) -> str:
    """Return a user's label in a form that is drawn as written, and never as mathematics."""
    text = printable(str(label))
    shortened = text if len(text) <= _LONGEST_LABEL else text[: _LONGEST_LABEL - 1] + "…"
    return shortened.replace("$", r"\$")
