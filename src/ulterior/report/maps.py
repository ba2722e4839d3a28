"""Flows, and their changes, drawn on a map of the network."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import LinearSegmentedColormap, Normalize

from ulterior.analyse.scenarios import WhatIf
from ulterior.core.arrays import members
from ulterior.core.errors import InputError
from ulterior.core.types import Floats, Ints
from ulterior.report.style import BLUE, ORANGE, axes
from ulterior.routes.fitting import RouteFit
from ulterior.routes.geometry import link_lines
from ulterior.routes.network import Network
from ulterior.routes.results import Flows

_FLOWS = LinearSegmentedColormap.from_list("flows", ["#b9d3ea", BLUE, "#08203f"])
_CHANGES = LinearSegmentedColormap.from_list("changes", [BLUE, "#dddddd", ORANGE])
_SHADES = 48


def plot_flows(
    result: RouteFit | Flows | WhatIf, network: Network | None = None, ax: Axes | None = None
) -> Axes:
    """Draw each link as wide and as dark as its flow, or as its change in flow.

    Args:
        result: A fit, for the flows that it expects of its own trips; a what-if; or `Flows`, which
            need their `network`. A street shows the larger of its two directions.
    """
    network, values, is_change = _flows_of(result, network)
    start, points = link_lines(network, "A map")
    largest = float(np.abs(values).max()) or 1.0
    colours = ScalarMappable(
        Normalize(-largest * is_change, largest), _CHANGES if is_change else _FLOWS
    )
    widest, ax = float(np.clip(250 / np.sqrt(len(values)), 1.5, 5)), axes(ax)
    # One broken line for each shade: a line for each link would take minutes on a large network.
    ax.plot(
        *_broken_line(start, points, np.arange(len(values))),
        color="#d8d8d8",
        linewidth=widest / 8,
        rasterized=True,
    )
    shades = np.round(values / largest * _SHADES).astype(int)
    for shade in sorted(np.unique(shades[shades != 0]).tolist(), key=abs):
        ax.plot(
            *_broken_line(start, points, np.flatnonzero(shades == shade)),
            color=colours.to_rgba(np.array(shade / _SHADES * largest)),
            linewidth=widest * (0.15 + 0.85 * abs(shade) / _SHADES),
            solid_capstyle="round",
            rasterized=True,
        )
    ax.set_aspect(1 / np.cos(np.radians(points[:, 1].mean())) if network.degrees else 1)
    ax.figure.colorbar(colours, ax=ax, shrink=0.7, label="change in flow" if is_change else "flow")
    ax.set_axis_off()
    return ax


def _flows_of(result: Any, network: Network | None) -> tuple[Network, Floats, bool]:
    if isinstance(result, RouteFit):
        result, network = result.model.flows(result.demand), result.network
    if isinstance(result, WhatIf) and result.model is not None:
        return result.model.network, result.places["flow_change"], True
    if not isinstance(result, Flows) or network is None:
        raise InputError("A map needs a fit of routes, a what-if on one, or flows and a network.")
    is_change = "flow_change" in result.links
    values = np.zeros(len(network.links))
    links = network.indices("link", result.links["link_id"])
    values[links] = result.links["flow_change" if is_change else "flow"]
    return network, values, is_change


def _broken_line(start: Ints, points: Floats, links: Ints) -> Floats:
    """Return the x and the y of these links' points, with a gap after each link."""
    offsets, chosen = members(start, links)
    return np.insert(points[chosen], offsets[1:], np.nan, axis=0).T
