"""Takes a network from a NetworkX graph, such as OSMnx makes, without importing either."""

from dataclasses import replace
from typing import Any

import numpy as np

from ulterior.core.errors import InputError
from ulterior.io.routes.lines import lines_of, points_of
from ulterior.io.routes.links import set_aside_signed
from ulterior.io.routes.nodes import is_geographic
from ulterior.model.labels import label_array
from ulterior.routes.geometry import with_lines
from ulterior.routes.network import Attribute, Network, as_attribute


def from_networkx(graph: Any) -> Network:
    """Return a graph's edges as links labelled "u-v", or "u-v-key" in a multigraph.

    An undirected edge gives a link each way. The nodes' `x` and `y` are their coordinates, in
    the graph's `crs`, and an edge's `geometry` is its shape.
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
    if directed is not graph:
        unreadable |= set_aside_signed(attributes, list(attributes))
    network = replace(Network.of(tails, heads, attributes, links=links), unreadable=unreadable)

    nodes = {labels[node]: at for node, at in graph.nodes(data=True)}
    for axes, crs in [(("x", "y"), graph.graph.get("crs")), (("lon", "lat"), "degrees")]:
        points = [[nodes[label].get(axis) for axis in axes] for label in network.labels("node")]
        if not np.isnan(coordinates := np.array(points, np.float64)).all():
            network = replace(network, coordinates=coordinates, degrees=is_geographic(crs))
            break
    shapes = []
    for link, edge in zip(links, edges, strict=True):
        try:
            shapes.append(points_of(edge[-1].get("geometry")))
        except InputError as error:
            raise InputError(f"The geometry of edge {link!r} {error}") from error
    if not any(shapes):
        return network
    return with_lines(network, lines_of(shapes), np.full(len(links), directed is graph))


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
