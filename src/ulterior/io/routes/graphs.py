"""Reads a network from a NetworkX or OSMnx graph, or from a GraphML file."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np

from ulterior.core.errors import InputError
from ulterior.io.routes.columns import set_aside_signed
from ulterior.io.routes.gis import shapes_of
from ulterior.io.routes.tags import plain_values
from ulterior.io.tables.sources import reading
from ulterior.model.labels import label_array
from ulterior.routes.crs import system_of
from ulterior.routes.geometry import with_lines
from ulterior.routes.network import Attribute, Network, as_attribute

_WHOLE = re.compile(r"0|-?[1-9]\d{0,17}")
_TRUTHS = {"True": True, "true": True, "False": False, "false": False}


def from_networkx(graph: Any) -> Network:
    """Return a graph's edges as links labelled "u-v", or "u-v-key" in a multigraph.

    An undirected edge gives a link each way. The nodes' `x` and `y` are their coordinates, in
    the graph's `crs`, and an edge's `geometry` is its shape.
    """
    directed = graph if graph.is_directed() else graph.to_directed(as_view=True)
    edges = list(directed.edges(data=True, **{"keys": True} if graph.is_multigraph() else {}))
    return _network(dict(graph.nodes(data=True)), edges, graph.graph.get("crs"), directed is graph)


def read_graphml(path: Path) -> Network:
    """Return what `from_networkx` would of the graph in a file, whose edges' ids are their keys."""
    try:
        with reading(str(path)):
            root = ElementTree.parse(path).getroot()
    except ElementTree.ParseError as error:
        raise InputError(f"{path} is not a GraphML file ({error}).") from error
    if (graph := root.find("{*}graph")) is None:
        raise InputError(f"{path} is not a GraphML file: it holds no graph.")
    keys = root.findall("{*}key")
    names = {key.get("id"): key.get("attr.name") for key in keys}
    defaults = [(key, text) for key in keys if (text := key.findtext("{*}default"))]

    def data(element: ElementTree.Element, kind: str) -> dict[Any, Any]:
        cells = {key.get("id"): text for key, text in defaults if key.get("for") in (kind, "all")}
        cells |= {item.get("key"): item.text or "" for item in element if item.tag.endswith("data")}
        return {names[key]: _TRUTHS.get(v, v) for key, v in cells.items() if names.get(key) and v}

    nodes = {node.get("id", ""): data(node, "node") for node in graph.iterfind("{*}node")}
    edges: dict[tuple[str, ...], Any] = {}
    is_directed, by_default = True, str(graph.get("edgedefault") == "directed").lower()
    for edge in graph.iterfind("{*}edge"):
        ends = edge.get("source", ""), edge.get("target", "")
        is_one_way = edge.get("directed", by_default) == "true"
        is_directed &= is_one_way
        for way in [ends] if is_one_way else {ends: 0, ends[::-1]: 0}:
            label: tuple[str, ...] = (*way, key) if (key := edge.get("id")) else way
            while label in edges:  # Parallel edges need no ids.
                label = (*label, "1")
            edges[label] = data(edge, "edge")
            nodes.setdefault(way[0], {}), nodes.setdefault(way[1], {})
    kind = int if all(map(_WHOLE.fullmatch, nodes)) else str
    listed = [(kind(u), kind(v), *rest, cells) for (u, v, *rest), cells in edges.items()]
    places = {kind(node): cells for node, cells in nodes.items()}
    return _network(places, listed, data(graph, "graph").get("crs"), is_directed)


def _network(
    nodes: Mapping[Any, Mapping[str, Any]], edges: Sequence[Any], crs: Any, is_directed: bool
) -> Network:
    """Each of `edges` is its two nodes, perhaps a key, and its attributes."""
    if not edges:
        raise InputError("The graph has no edges.")
    labels = dict(zip(nodes, label_array(nodes).tolist(), strict=True))
    tails, heads = ([labels[edge[end]] for edge in edges] for end in (0, 1))
    links = ["-".join(map(str, edge[:-1])) for edge in edges]
    attributes, unreadable = {}, {}
    for name in dict.fromkeys(name for edge in edges for name in edge[-1] if name != "geometry"):
        try:
            attributes[str(name)] = _attribute(name, links, [edge[-1].get(name) for edge in edges])
        except InputError as error:
            unreadable[str(name)] = str(error)
    if not is_directed:
        unreadable |= set_aside_signed(attributes, list(attributes))
    network = replace(Network.of(tails, heads, attributes, links=links), unreadable=unreadable)

    by_label = {labels[node]: cells for node, cells in nodes.items()}
    for axes, stated in [(("x", "y"), crs), (("lon", "lat"), "degrees")]:
        points = [[by_label[label].get(axis) for axis in axes] for label in network.labels("node")]
        if (coordinates := as_attribute(np.array(points, object).ravel())).dtype.kind == "U":
            raise InputError(f"The nodes' {axes[0]} and {axes[1]} must be numbers.")
        if not np.isnan(coordinates).all():
            network = replace(network, coordinates=coordinates.reshape(-1, 2))
            network = replace(network, **system_of(stated)._asdict())
            break
    lines = shapes_of(
        [edge[-1].get("geometry") for edge in edges],
        lambda row: f"The geometry of edge {links[row]!r}",
    ).lines()
    if not len(lines.points):
        return network
    return with_lines(network, lines, np.full(len(links), is_directed))


def _attribute(name: Any, links: list[str], values: list[Any]) -> Attribute:
    """Return numbers, which OpenStreetMap often writes as text; or else text."""
    column = as_attribute(np.array(plain_values(str(name), values), object))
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
