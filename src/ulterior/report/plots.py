"""Every plot: of weights and choices, of curves along the way, on a grid and on a map."""

import re
from collections.abc import Iterator, Sequence
from typing import Any, Literal

import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.cm import ScalarMappable
from matplotlib.colors import LinearSegmentedColormap, Normalize
from matplotlib.ticker import EngFormatter, MaxNLocator

from ulterior.analyse.discount import DiscountProfile
from ulterior.analyse.populations.population import PopulationFit
from ulterior.analyse.prediction import ChoiceRates, choice_rates
from ulterior.analyse.scenarios import WhatIf
from ulterior.bandits.online.simulation import Simulation
from ulterior.core.arrays import members, sums_by
from ulterior.core.checks import check_choice
from ulterior.core.errors import InputError
from ulterior.core.intervals import critical_value
from ulterior.core.text import printable
from ulterior.core.types import Floats, Ints
from ulterior.estimate.estimates import Estimate
from ulterior.estimate.fit import Fit
from ulterior.estimate.linear_fit import LinearFit
from ulterior.imitate.sampled.irl import SampledFit
from ulterior.model.labels import Labels
from ulterior.model.mdp import MDP
from ulterior.plan.soft_values import soft_value_iteration
from ulterior.routes.fitting import RouteFit
from ulterior.routes.geometry import link_lines
from ulterior.routes.network import Network
from ulterior.routes.results import Flows

SIZE = (5.6, 3.3)
"""In inches: small enough that the lettering is still legible at the width of a phone."""

BLUE, ORANGE, GREY = "#1f63a8", "#d1600f", "#8a8f98"
COLOURS = (BLUE, ORANGE, "#2a8c62", "#9a4fa3", "#b08a00", "#c23b55", "#3aa0b5", "#555555")
MOST_VECTOR_MARKS = 1500
MOST_ARROWS = 1700
ABOVE: dict[str, Any] = {"loc": "lower left", "bbox_to_anchor": (0, 1), "borderaxespad": 0}
"""Where a legend hides nothing."""

_LONGEST_LABEL = 32
_MOST_BINS = 18
_FEWEST_STATES_FOR_A_CURVE = 8
_MOST_POINTS = 500
_ROW_AND_COLUMN = re.compile(r"\D*(\d{1,6})\D+(\d{1,6})\D*")
_MOST_CELLS_FOR_A_STATE = 20
_FLOWS = LinearSegmentedColormap.from_list("flows", ["#b9d3ea", BLUE, "#08203f"])
_CHANGES = LinearSegmentedColormap.from_list(
    "changes", [(0, BLUE), (0.42, "#a6c4e2"), (0.5, "#e6e6e6"), (0.58, "#f0bd96"), (1, ORANGE)]
)
_SHADES = 48
_LINKS_FOR_AN_OUTLIER = 200
_FEWEST_POINTS_IN_VIEW = 200
_RAISED = str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹")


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
    if len(text) > _LONGEST_LABEL:  # Its end often tells it from its neighbours: "… [class 2]".
        text = f"{text[: _LONGEST_LABEL - 13]}…{text[-12:]}"
    return text.replace("$", r"\$")


def draw_intervals(
    ax: Axes, labels: Sequence[str], points: Floats, ends: Any, faces: Any = BLUE
) -> Axes:
    """Draw a row for each label: its point, on the interval between its two `ends`."""
    rows = np.arange(len(labels))
    ax.axvline(0, color=GREY, linewidth=0.8)
    ax.hlines(rows, *ends, color=BLUE, linewidth=2)
    ax.scatter(points, rows, s=24, facecolors=faces, edgecolors=BLUE, zorder=3)
    ax.set_yticks(rows, labels)
    ax.set_ylim(len(rows) - 0.4, -0.6)
    if ax.get_xscale() == "linear":  # Long labels leave little room for numbers.
        ax.xaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 5, 10]))
    ax.grid(axis="y", color="#e8e8e8")
    ax.set_axisbelow(True)
    return ax


MOST_WEIGHTS = 30


def plot_weights(fit: LinearFit, level: float = 0.95, ax: Axes | None = None) -> Axes:
    """Draw each weight with its interval: the 30 largest, if there are more.

    A hollow mark is a weight that was held fixed, or that the data do not fix.
    """
    shown = np.sort(np.argsort(-np.abs(fit.weights), kind="stable")[:MOST_WEIGHTS])
    some = f"\nthe largest {len(shown)} of {len(fit.names):,}" * (len(shown) < len(fit.names))
    intervals = f" ({100 * level:g}% interval)" * (fit.covariance is not None)
    ax = axes(ax, f"weight{intervals}{some}")
    sizes = np.abs(fit.weights[shown][np.abs(np.nan_to_num(fit.statistics[shown])) > 2])
    if len(sizes) and sizes.max() > 50 * sizes.min():  # Else a weight for each metre looks like 0.
        ax.set_xscale("symlog", linthresh=10 ** np.floor(np.log10(sizes.min())))
        ax.xaxis.set_major_formatter("{x:g}")
        ax.tick_params("x", labelrotation=45 * (max(map(len, fit.names)) > 16))  # Or they collide.
        ax.set_xlabel(f"weight{intervals}, log scale{some}")
    faces = ["white" if fit.status(at) else BLUE for at in shown]
    labels = [literal(fit.names[at]) for at in shown]
    return draw_intervals(ax, labels, fit.weights[shown], fit.intervals(level)[shown].T, faces)


def plot_choice_rates(
    fit: Fit | ChoiceRates,
    action: Any = None,
    data: Any = None,
    ax: Axes | None = None,
    *,
    along: str | None = None,
) -> Axes:
    """Draw how often an action is taken, as fitted and as observed; see `analyse.choice_rates`.

    A variable of a panel, or states that count up one by one, give a curve. Other states are pooled
    by their fitted rate, which the observed rate should then equal.

    Args:
        along: The variable. By default, the one that tells most about the fitted rate.
    """
    rates = fit if isinstance(fit, ChoiceRates) else choice_rates(fit, action, data)
    visits, observed, fitted = rates["decisions"], rates["observed"], rates["fitted"]
    name = f"rate of {literal(rates.action_name or rates.action)}"
    if (along := scale_of(rates, along)) is not None:
        ax, place = axes(ax, literal(along), name), rates[along].astype(np.float64)
        ranks = np.unique(place, return_inverse=True)[1]
        bins = _evenly(ranks, _MOST_BINS)
        # Where few decisions share a value, the other variables would make the curve jump about.
        points = bins if len(rates.variables) > 1 and ranks.max() > 3 * _MOST_BINS else ranks
        curve = (
            sums_by(points, visits * each) / sums_by(points, visits) for each in (place, fitted)
        )
        ax.plot(*curve, color=BLUE, label="fitted", rasterized=points.max() > MOST_VECTOR_MARKS)
        _number_along(ax.xaxis, place)
    else:
        ax, place = axes(ax, f"fitted {name}", f"observed {name}"), fitted
        ax.axline((0, 0), slope=1, color=BLUE, label="a perfect fit")
        bins = (fitted / (fitted.max() or 1) * (_MOST_BINS - 1)).round().astype(int)
    bins = np.unique(bins, return_inverse=True)[1]
    counts = sums_by(bins, visits)
    where, seen = (np.bincount(bins, visits * each) / counts for each in (place, observed))
    reaches = np.abs(_wilson(seen, counts) - seen)
    style: dict[str, Any] = {"color": ORANGE, "markersize": 4, "elinewidth": 1}
    ax.errorbar(where, seen, reaches, fmt="o", label="observed (95% interval)", **style)
    ax.legend(frameon=False, ncols=2, **ABOVE)
    return ax


def scale_of(rates: ChoiceRates, wanted: str | None = None) -> str | None:
    """Return the column to draw the rates along, if there is one."""
    scales = [name for name in rates.variables if _is_numeric(rates[name])]
    if wanted is not None:
        if not scales:
            raise InputError(
                f"Cannot draw along {wanted!r}: these states have no numeric variable."
            )
        check_choice("along", wanted, scales)
        return wanted

    def explained(name: str) -> float:
        bins = _evenly(np.unique(rates[name], return_inverse=True)[1], _MOST_BINS)
        totals = sums_by(bins, rates["decisions"] * rates["fitted"])
        return float(np.sum(totals**2 / sums_by(bins, rates["decisions"])))

    if scales := [name for name in scales if len(np.unique(rates[name])) > 2]:
        return max(scales, key=explained)
    return "state" if not rates.variables and _is_scale(rates["state"], rates["fitted"]) else None


def _is_numeric(values: Any) -> bool:
    return bool(values.dtype.kind in "iuf" and np.isfinite(values).all())


def _evenly(ranks: Ints, most: int) -> Ints:
    """Return a bin for each rank, with about as many distinct ranks in each."""
    return np.asarray(ranks * min(most, ranks.max() + 1) // (ranks.max() + 1))


def _number_along(axis: Axis, values: Floats) -> None:
    """Write its numbers in full, and not as a multiple of a power of ten in the corner."""
    axis.set_major_locator(MaxNLocator(5, integer=not (values % 1).any()))
    axis.set_major_formatter("{x:,.10g}" if np.abs(values).max() >= 1e4 else "{x:.10g}")


def _is_scale(states: Any, fitted: Floats) -> bool:
    """Numbered states form a scale if the fitted rate moves smoothly along them."""
    if states.dtype.kind not in "iuf" or len(states) < _FEWEST_STATES_FOR_A_CURVE:
        return False
    return bool(np.abs(np.diff(fitted[np.argsort(states)])).sum() <= 3 * np.ptp(fitted))


def _wilson(rates: Floats, counts: Floats) -> Floats:
    """Return intervals that keep their width where an action was never, or always, taken."""
    shrink = critical_value(0.95) ** 2 / counts
    reach = np.sqrt(shrink * np.maximum(rates * (1 - rates), 0) + shrink**2 / 4)
    return np.asarray((rates + shrink / 2 + np.outer([-1, 1], reach)) / (1 + shrink))


LEARNING_CURVES = {
    "Training": ("steps", "mean_return"),
    "ExactTraining": ("step", "expected_return"),
    "Exploration": ("episode", "return"),
    "Aggregation": ("round", "mean_return"),
}
"""For each kind of result that has one, the columns of its table that make the curve."""


def plot_convergence(fit: Estimate, ax: Axes | None = None) -> Axes:
    """Draw how far the objective was below its best value, at each step of a fit."""
    ax, gaps = axes(ax, "step", "objective left to gain"), fit.trace.max() - fit.trace
    ax.plot(np.flatnonzero(gaps > 0), gaps[gaps > 0], color=BLUE, marker="." * (len(gaps) < 60))
    if gaps.any():
        ax.set_yscale("log")
        low, high = np.log10(ax.get_ylim())
        ax.set_ylim(10 ** np.floor(low), 10 ** np.ceil(high))
        # Matplotlib's own labels are typeset, which takes longer than the rest of the plot.
        ax.yaxis.set_major_formatter(lambda y, _: "10" + str(round(np.log10(y))).translate(_RAISED))
        ax.minorticks_off()
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    return ax


def plot_learning(result: Any, label: str | None = None, ax: Axes | None = None) -> Axes:
    """Draw the returns of a training, an exploration or DAgger. A long curve is averaged in blocks.

    Give several results the same `ax`, each with a `label`, to compare them.
    """
    if (headers := LEARNING_CURVES.get(type(result).__name__)) is None:
        raise InputError(f"A {type(result).__name__} has no learning curve.")
    ax, table = axes(ax, *(header.replace("_", " ") for header in headers)), result.table()
    blocks = np.arange(len(table[headers[0]])) // -(-len(table[headers[0]]) // _MOST_POINTS)
    x, y = (np.bincount(blocks, table[header]) / np.bincount(blocks) for header in headers)
    named = [line for line in ax.lines if line.get_gid()]
    colour = COLOURS[len(named) % len(COLOURS)]
    (line,) = ax.plot(x, y, color=colour, marker="." * (len(x) < 30), gid=label and literal(label))
    if (target := getattr(result, "target_return", None)) is not None:
        ax.axhline(target, color=GREY, linestyle="--", linewidth=1)
    if label:
        ax.legend([*named, line], [str(each.get_gid()) for each in [*named, line]], frameon=False)
    _count_along(ax)
    return ax


def plot_feature_gap(fit: SampledFit, ax: Axes | None = None) -> Axes:
    """Draw the feature gap of each batch, and where the fit was tested, that of other policies."""
    ax, curve = axes(ax, "steps", "feature gap"), fit.curve()
    ax.plot(curve["steps"], curve["feature_gap"], color=BLUE, linewidth=1, label="while fitting")
    if fit.trial:
        for name, gap, colour in zip(fit.trial.policies, fit.trial.gaps, COLOURS, strict=False):
            ax.axhline(gap, color=colour, linestyle="--", linewidth=1, label=name)
        ax.legend(frameon=False, ncols=3, columnspacing=1, **ABOVE)
    ax.set_ylim(bottom=0)
    _count_along(ax)
    return ax


def plot_regret(simulation: Simulation, ax: Axes | None = None) -> Axes:
    """Draw each bandit's mean regret, with the band for that mean."""
    ax, lines = axes(ax, "round", "regret"), []
    for at, curve in enumerate(simulation.curves.values()):
        colour = COLOURS[at % len(COLOURS)]
        lines += ax.plot(simulation.rounds, curve.mean, color=colour)
        ax.fill_between(simulation.rounds, *curve.band, color=colour, alpha=0.2, linewidth=0)
    ax.legend(lines, list(map(literal, simulation.curves)), frameon=False)
    _count_along(ax)
    return ax


def plot_discount(profile: DiscountProfile, ax: Axes | None = None) -> Axes:
    """Draw the best log-likelihood at each discount, and the level below which one is rejected."""
    ax = axes(ax, "discount", "log-likelihood")
    ax.plot(profile["discount"], profile["log_likelihood"], color=BLUE, marker=".")
    ax.axhline(profile.cutoff, color=ORANGE, linestyle="--", linewidth=1, label="rejected below")
    ax.ticklabel_format(useOffset=False)
    ax.legend(frameon=False)
    return ax


def _count_along(ax: Axes) -> None:
    ax.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    ax.xaxis.set_major_formatter(EngFormatter(sep=""))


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
    is averaged over the policy's choices. A population is drawn by its mean. A panel's states are
    drawn by the one or two variables that have the most values, as the mean over any others.

    Args:
        shape: (rows, columns), if the states run row by row. Otherwise each label must hold its
            row and its column, as "r3c12" or "(3, 12)" does.
    """
    check_choice("what", what, ("reward", "value"))
    result = getattr(result, "solution", result)
    if not isinstance(mdp := getattr(getattr(result, "base", result), "mdp", None), MDP):
        raise InputError(f"A {type(result).__name__} has no states to draw on a grid.")
    variables = {} if shape else variables_to_draw(result)
    if (cells := cells_of(mdp.states, shape)) is None and not variables:
        raise InputError("The states' labels do not give rows and columns. Give the grid's shape.")
    chances, colours = np.zeros(len(mdp.pairs)), np.zeros(mdp.n_states)
    for member, share in _members_of(result):
        chances += share * (own := member.policy.pair_probabilities(0))
        if what == "reward":
            colours += share * mdp.pairs.sum_by_state(own * member.mdp.rewards_at(0))
        else:
            solved = member if hasattr(member, "values") else soft_value_iteration(member.mdp)
            colours += share * solved.values
    if variables or cells is None:
        return _draw_by_variables(variables, colours, what, ax)
    ax = _draw_cells(axes(ax), cells, colours, what, cmap="viridis")
    if arrows and mdp.n_states <= MOST_ARROWS:
        _draw_moves(ax, mdp.at(0), chances, cells, colours)
    return ax


def plot_visits(
    result: WhatIf, shape: tuple[int, int] | None = None, ax: Axes | None = None
) -> Axes:
    """Colour each state of a grid by the change in its occupancy. `shape` is as for `plot_grid`."""
    if (cells := visited_cells(result, shape)) is None:
        raise InputError("This needs a what-if on states that form a grid. Give the grid's shape.")
    changes = result.places["occupancy_change"]
    most = float(np.abs(changes).max()) or 1.0
    style = {"cmap": _CHANGES, "vmin": -most, "vmax": most}
    return _draw_cells(axes(ax), cells, changes, "change in occupancy", **style)


def visited_cells(result: Any, shape: tuple[int, int] | None) -> Ints | None:
    """Return the cells of a what-if's states, unless a panel's variables name them."""
    if not isinstance(result, WhatIf) or "occupancy_change" not in result.places.columns:
        return None
    if shape is None and "state" in result.places.unshown:
        return None
    return cells_of(Labels(len(states := result.places["state"]), states), shape)


def _draw_cells(ax: Axes, cells: Ints, colours: Floats, label: str, **style: Any) -> Axes:
    image = np.full(cells.max(axis=0) + 1, np.nan)
    image[*cells.T] = colours
    ax.figure.colorbar(ax.imshow(image, **style), ax=ax, label=label, shrink=0.85)
    ax.set_axis_off()
    return ax


def _members_of(result: Any) -> Iterator[tuple[Any, float]]:
    """Yield it alone; or a population's members, each with its share of the decisions."""
    if not isinstance(result, PopulationFit):
        yield result, 1.0
        return
    counts = result.base.sample_of().weights
    for member, share in result.member_fits(None):
        yield member, float(np.sum(share * counts) / counts.sum())


def variables_to_draw(result: Any) -> dict[str, Any]:
    """Return the two variables of a dynamic panel's states that have the most values."""
    base: Any = getattr(result, "base", result)
    if not isinstance(result, Fit) or not result.variables or not base.mdp.discount:
        return {}
    return dict(sorted(result.variables.items(), key=lambda each: -len(np.unique(each[1])))[:2])


def _draw_by_variables(
    variables: dict[str, Any], heights: Floats, what: str, ax: Axes | None
) -> Axes:
    """Draw curves along the first variable, one for each value of the second; or a heat map."""
    (across, down, *_), columns = [*map(literal, variables), ""], [*variables.values(), 0 * heights]
    (xs, x), (ys, y) = (np.unique(column, return_inverse=True) for column in columns[:2])
    cells, size = y * len(xs) + x, len(xs) * len(ys)
    counts = np.bincount(cells, minlength=size)
    means = (sums_by(cells, heights, size) / np.where(counts, counts, np.nan)).reshape(len(ys), -1)
    places = [each if _is_numeric(each) else list(map(literal, each)) for each in (xs, ys)]
    if len(ys) > len(COLOURS):
        ax = axes(ax, across, down)
        mesh = ax.pcolormesh(*places, means, shading="nearest", cmap="viridis", rasterized=True)
        ax.figure.colorbar(mesh, ax=ax, label=what, shrink=0.85)
    else:
        ax, marker = axes(ax, across, what), "." * (len(xs) < 30)
        lines = [
            ax.plot(places[0], row, color=colour, marker=marker)[0]
            for row, colour in zip(means, COLOURS, strict=False)
        ]
        if down:
            names = [literal(f"{each:.10g}" if _is_numeric(ys) else each) for each in ys]
            ax.legend(lines, names, title=down, frameon=False)
    for axis, values in [(ax.xaxis, xs), (ax.yaxis, ys)][: 1 + (len(ys) > len(COLOURS))]:
        if _is_numeric(values):
            _number_along(axis, values)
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


def plot_flows(
    result: LinearFit | Flows | WhatIf, network: Network | None = None, ax: Axes | None = None
) -> Axes:
    """Draw each link as wide and as dark as its flow, or as its change in flow.

    A few links far busier than the rest do not set the scale. A local change is drawn close up.

    Args:
        result: A fit, for the flows that it expects of its own trips; a what-if; an assignment; or
            `Flows`, which need their `network`. A street shows the larger of its two directions.
    """
    network, values, is_change = _flows_of(result, network)
    start, points = link_lines(network, "A map")
    sizes = np.sort(np.abs(values))
    # The floor is for a few routes in a great network, whose other links carry next to nothing.
    usual = max(sizes[-1 - len(sizes) // _LINKS_FOR_AN_OUTLIER], sizes[-1] / 10)
    is_capped = not is_change and usual < sizes[-1] / 2
    largest = float(usual if is_capped else sizes[-1]) or 1.0
    colours = ScalarMappable(
        Normalize(-largest * is_change, largest), _CHANGES if is_change else _FLOWS
    )
    ax, share = axes(ax), 1.0
    if is_change and len(moved := np.flatnonzero(np.abs(values) > largest / 10)):
        share = _close_in(ax, points[members(start, moved)[1]], points)
    widest = float(np.clip(250 / np.sqrt(len(values)) / share, 1.5, 5))

    def draw(links: Ints, **style: Any) -> None:
        """As one line with a gap after each link: a line for each would take minutes in a city."""
        offsets, chosen = members(start, links)
        ax.plot(*np.insert(points[chosen], offsets[1:], np.nan, axis=0).T, rasterized=True, **style)

    draw(np.arange(len(values)), color="#d8d8d8", linewidth=widest / 8)
    shades = np.round(np.minimum(values / largest, 1) * _SHADES).astype(int)
    for shade in sorted(np.unique(shades[shades != 0]).tolist(), key=abs):
        colour = colours.to_rgba(np.array(shade / _SHADES * largest))
        width = widest * (0.15 + 0.85 * abs(shade) / _SHADES)
        draw(np.flatnonzero(shades == shade), color=colour, linewidth=width, solid_capstyle="round")
    ax.set_aspect(_stretch(network))
    label, extend = "change in flow" if is_change else "flow", "max" if is_capped else "neither"
    style: dict[str, Any] = {"location": "bottom", "shrink": 0.6, "aspect": 30, "pad": 0.01}
    ax.figure.colorbar(colours, ax=ax, label=label, extend=extend, **style)
    ax.margins(0.01)
    ax.set_axis_off()
    return ax


def _close_in(ax: Axes, wanted: Floats, points: Floats) -> float:
    """Show the wanted points with their surroundings, and return that share of the map's width."""
    low, whole = points.min(axis=0), np.ptp(points, axis=0)
    if not whole.all():
        return 1.0
    fewest = np.sqrt(_FEWEST_POINTS_IN_VIEW / len(points))
    if (share := float(max(2 * (np.ptp(wanted, axis=0) / whole).max(), fewest))) > 0.7:
        return 1.0
    size, middle = whole * share, (wanted.min(axis=0) + wanted.max(axis=0)) / 2
    x, y = np.clip(middle - size / 2, low, low + whole - size)
    ax.set(xlim=(x, x + size[0]), ylim=(y, y + size[1]))
    return share


def _stretch(network: Network) -> float:
    """Return the length of a unit northward, in units eastward."""
    coordinates: Any = network.coordinates
    return float(1 / np.cos(np.radians(coordinates[:, 1].mean()))) if network.degrees else 1.0


def map_height(network: Network) -> float:
    """Return the inches that a map needs to fill a plot's width."""
    across, up = np.ptp(np.asarray(network.coordinates), axis=0)
    return 0.8 + float(np.clip(SIZE[0] * _stretch(network) * up / (across or 1e-300), 2, 5))


def _flows_of(result: Any, network: Network | None) -> tuple[Network, Floats, bool]:
    if isinstance(result, LinearFit) and isinstance(result.base, RouteFit):
        return result.base.network, result.uses(result.sample_of()).expected, False
    if isinstance(result, WhatIf) and result.on_network is not None:
        return result.on_network, result.places["flow_change"], True
    network = getattr(result, "network", None) if network is None else network
    if not isinstance(result, Flows) or network is None:
        raise InputError("A map needs a fit of routes, a what-if on one, or flows and a network.")
    is_change = "flow_change" in result.links
    values = np.zeros(len(network.links))
    links = network.indices("link", result.links["link_id"])
    values[links] = result.links["flow_change" if is_change else "flow"]
    return network, values, is_change
