"""Takes a network from a NetworkX graph, such as OSMnx makes, without importing either."""

from dataclasses import replace
from typing import Any

import numpy as np

from ulterior.core.arrays import offsets_of
from ulterior.core.errors import InputError
from ulterior.model.labels import label_array
from ulterior.routes.network import Attribute, Network, as_attribute


def from_networkx(graph: Any) -> Network:
    """Return a graph's edges as links labelled "u-v", or "u-v-key" in a multigraph.

    An undirected edge gives a link each way. The nodes' `x` and `y` are their coordinates, and an
    edge's `geometry` is its shape.
    """
    directed = graph if graph.is_directed() else graph.to_directed(as_view=True)
    edges = list(directed.edges(data=True, **{"keys": True} if graph.is_multigraph() else {}))
    if not edges:
        raise InputError("The graph has no edges.")
    labels = dict(zip(graph.nodes, label_array(graph.nodes).tolist(), strict=True))
    tails, heads = ([labels[edge[end]] for edge in edges] for end in (0, 1))
    links = ["-".join(map(str, edge[:-1])) for edge in edges]
    attributes, unreadable = {}, {}
    for name in dict.fromkeys(name for edge in edges for name in edge[-1] if name != "geometry"):
        try:
            attributes[str(name)] = _attribute(name, links, [edge[-1].get(name) for edge in edges])
        except InputError as error:
            unreadable[str(name)] = str(error)
    network = replace(Network.of(tails, heads, attributes, links=links), unreadable=unreadable)

    points = {labels[node]: (at.get("x"), at.get("y")) for node, at in graph.nodes(data=True)}
    coordinates = np.array([points[label] for label in network.labels("node")], np.float64)
    if np.isnan(coordinates).all():
        return network
    bends = [_bends(edge[-1], points[tail]) for edge, tail in zip(edges, tails, strict=True)]
    return replace(
        network,
        coordinates=coordinates,
        bend_start=offsets_of(np.array([len(link) for link in bends])),
        bends=np.array([point for link in bends for point in link]).reshape(-1, 2),
    )


def _attribute(name: str, links: list[str], values: list[Any]) -> Attribute:
    """Return numbers, which OpenStreetMap often writes as text; or else text."""
    cells = np.array([_merged(value) for value in values], object)
    column = as_attribute(cells)
    if column.dtype.kind != "U":
        return column
    is_number = {
        text: as_attribute(np.array([text], object)).dtype.kind != "U" for text in set(column)
    }
    words = [index for index, text in enumerate(column) if text and not is_number[text]]
    if 2 * len(words) < np.count_nonzero(column != ""):
        raise InputError(
            f"{name} is a number for most links, but {values[words[0]]!r} for {links[words[0]]!r}. "
            "Give each edge one number."
        )
    return column


def _merged(value: Any) -> Any:
    """OSMnx lists the values of the ways that it joined into one edge, in no set order."""
    return (
        "|".join(sorted(set(map(str, value)))) if isinstance(value, list | set | tuple) else value
    )


def _bends(edge: dict[str, Any], start: tuple[float, float]) -> list[tuple[float, float]]:
    line = [(x, y) for x, y, *_ in getattr(edge.get("geometry"), "coords", [])]
    backwards = line and line[0] != start and line[-1] == start  # An undirected edge's other way.
    return line[-2:0:-1] if backwards else line[1:-1]
