"""Rewards, values and policies drawn on a grid of states."""

import re
from typing import Any, Literal

import numpy as np
from matplotlib.axes import Axes

from ulterior.core.checks import check_choice
from ulterior.core.errors import InputError
from ulterior.core.types import Floats, Ints
from ulterior.model.labels import Labels
from ulterior.model.mdp import MDP
from ulterior.plan.soft_values import soft_value_iteration
from ulterior.report.style import axes

_ROW_AND_COLUMN = re.compile(r"\D*(\d{1,6})\D+(\d{1,6})\D*")
_MOST_ARROWS = 1700
_MOST_CELLS_FOR_A_STATE = 20


def plot_grid(
    result: Any,
    what: Literal["reward", "value"] = "reward",
    *,
    shape: tuple[int, int] | None = None,
    arrows: bool = True,
    ax: Axes | None = None,
) -> Axes:
    """Colour each state of a fit or a solution by its reward or its value, at time 0.

    On a small grid, arrows show the policy's mean move. Where a reward depends on the action, it
    is averaged over the policy's choices.

    Args:
        shape: (rows, columns), if the states run row by row. Otherwise each label must hold its
            row and its column, as "r3c12" or "(3, 12)" does.
    """
    check_choice("what", what, ("reward", "value"))
    result = getattr(result, "solution", result)
    if not isinstance(mdp := getattr(result, "mdp", None), MDP):
        raise InputError(f"A {type(result).__name__} has no states to draw on a grid.")
    if (cells := cells_of(mdp.states, shape)) is None:
        raise InputError("The states' labels do not give rows and columns. Give the grid's shape.")
    chances = result.policy.pair_probabilities(0)
    if what == "reward":
        colours = mdp.pairs.sum_by_state(chances * mdp.pair_rewards)
    else:
        colours = (result if hasattr(result, "values") else soft_value_iteration(mdp)).values
    image = np.full(cells.max(axis=0) + 1, np.nan)
    image[*cells.T] = colours
    ax = axes(ax)
    ax.figure.colorbar(ax.imshow(image, cmap="viridis"), ax=ax, label=what, shrink=0.85)
    if arrows and mdp.n_states <= _MOST_ARROWS:
        _draw_moves(ax, mdp, chances, cells, colours)
    ax.set_axis_off()
    return ax


def cells_of(states: Labels, shape: tuple[int, int] | None = None) -> Ints | None:
    """Return each state's row and column, or None if its label does not give them."""
    if shape is not None:
        if min(shape) < 1 or shape[0] * shape[1] != len(states):
            raise InputError(
                f"A grid of {shape[0]} × {shape[1]} does not hold {len(states):,} states."
            )
        return np.column_stack(np.divmod(np.arange(len(states)), shape[1]))
    if states.values.dtype.kind != "U":
        return None
    found = []
    for label in states.values.tolist():
        if not (match := _ROW_AND_COLUMN.fullmatch(label)):
            return None
        found.append((int(match[1]), int(match[2])))
    cells = np.array(found) - np.min(found, axis=0)
    rows, columns = cells.max(axis=0) + 1
    distinct = len(np.unique(cells[:, 0] * columns + cells[:, 1])) == len(cells)
    return cells if distinct and rows * columns <= _MOST_CELLS_FOR_A_STATE * len(cells) else None


def _draw_moves(ax: Axes, mdp: MDP, chances: Floats, cells: Ints, colours: Floats) -> None:
    moves = mdp.pair_transitions @ cells - (1 - mdp.ending)[:, None] * cells[mdp.pairs.states]
    down, right = mdp.pairs.sum_by_state(moves.T * chances)
    inks = np.where(colours > (colours.min() + colours.max()) / 2, "#222222", "white")
    longest = max(float(np.hypot(down, right).max()), 1e-12)
    style: dict[str, Any] = {"angles": "xy", "scale_units": "xy", "pivot": "middle", "minlength": 0}
    ax.quiver(*cells.T[::-1], right, down, color=inks.tolist(), scale=longest / 0.7, **style)
