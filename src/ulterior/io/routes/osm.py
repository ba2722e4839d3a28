"""Reads the streets that are open to one mode of travel from an OpenStreetMap extract.

The tags are those of the project's wiki: Key:access, Key:oneway and Relation:restriction.
"""

import warnings
from array import array
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ulterior.core import progress
from ulterior.core.arrays import grouped, offsets_of, segment_of
from ulterior.core.checks import check_choice
from ulterior.core.errors import InputError, UlteriorWarning
from ulterior.core.extras import geo
from ulterior.core.text import counted
from ulterior.core.types import Floats, Ints
from ulterior.io.routes.junctions import pieces_of, ranks_within
from ulterior.io.routes.tags import quantity
from ulterior.routes.geometry import with_lines
from ulterior.routes.network import REVERSE, Network

SUFFIXES = ".osm", ".pbf", ".osm.gz", ".osm.bz2"

Tags: TypeAlias = Mapping[str, str]


class _Mode(NamedTuple):
    """Who travels, from the narrowest class to the widest; and what they may use unless told."""

    classes: list[str]
    highways: set[str]
    barriers: set[str]


_MAIN = [
    road + end for road in ("trunk", "primary", "secondary", "tertiary") for end in ("", "_link")
]
_STREETS = {*_MAIN, "unclassified", "residential", "living_street", "service", "road"}
_PATHS = {"footway", "pedestrian", "steps", "corridor", "path", "track", "cycleway", "bridleway"}
_WALLS = {"wall", "fence"}
_TO_CARS = {"bollard", "block", "cycle_barrier", "bus_trap", "jersey_barrier", "chain", "planter"}
_STILES = {"stile", "turnstile", "full-height_turnstile", "kissing_gate"}
_MODES = {
    "drive": _Mode(
        ["motorcar", "motor_vehicle", "vehicle"],
        _STREETS | {"motorway", "motorway_link"},
        _WALLS | _STILES | _TO_CARS,
    ),
    "bike": _Mode(
        ["bicycle", "vehicle"], _STREETS | {"cycleway", "path", "track"}, _WALLS | _STILES
    ),
    "walk": _Mode(["foot"], _STREETS | _PATHS, _WALLS),
}
_OPEN = {"yes", "designated", "permissive", "destination", "official", "dismount"}
_SHUT = {"no", "private", "agricultural", "forestry", "emergency", "military", "psv", "bus"}
_SHUT |= {"use_sidepath"}
_ONE_WAY = {"yes": 1, "true": 1, "1": 1, "-1": -1, "reverse": -1}
_TEXTS, _FLAGS = ("highway", "name", "surface"), ("bridge", "tunnel")
_CIRCLES = "roundabout", "circular"
_SIDES = "", ":left", ":right", ":both"


@dataclass
class _Extract:
    """What is kept of a file. Way n has `lengths[n]` of the `nodes`, and one row in `ways`."""

    nodes: "array[int]" = field(default_factory=lambda: array("q"))
    lengths: list[int] = field(default_factory=list)
    ways: list[tuple[Any, ...]] = field(default_factory=list)
    barriers: list[int] = field(default_factory=list)
    signals: list[int] = field(default_factory=list)
    restrictions: list[tuple[str, dict[tuple[str, str], list[int]]]] = field(default_factory=list)


def is_extract(path: Path) -> bool:
    return path.name.lower().endswith(SUFFIXES)


def read_osm(path: Path, mode: str) -> Network:
    """Return a link for each stretch of a way between junctions, labelled "way-1", "way-2"...

    The nodes keep their ids. Turns that a restriction or a barrier forbids are left out.
    """
    check_choice("mode", mode, tuple(_MODES))
    osmium = geo("osmium", f"Reading {path.name}")
    if not path.is_file():
        raise InputError(f"{path} does not exist.")
    progress.report(f"Reading {path}")
    try:
        file = str(path.absolute())  # Osmium would download a name that begins with http.
        found = _scan(osmium, file, mode)
        ids, node_of = np.unique(np.asarray(found.nodes), return_inverse=True)
        points = _locations(osmium, file, ids)
    except RuntimeError as error:
        raise InputError(f"Cannot read {path}: {error}.") from error
    if np.isnan(points).all():
        raise InputError(f"{path} holds no streets, with their nodes, for the mode {mode!r}.")
    network, way_ids, n_clipped = _links(found, ids[node_of], node_of, points[node_of])
    network, ignored = _restricted(network, way_ids, found)
    remarks = [
        f"{counted(n, 'turn restriction')} not applied ({why})" for why, n in ignored.items()
    ]
    remarks += [f"{counted(n_clipped, 'way')} cut short (nodes not in the file)"] * (n_clipped > 0)
    if remarks:
        warnings.warn(f"{path}: {'; '.join(remarks)}.", UlteriorWarning, stacklevel=3)
    return network


def _scan(osmium: Any, file: str, mode: str) -> _Extract:
    found, who = _Extract(), _MODES[mode]
    keys = ["restriction", *(f"restriction:{name}" for name in who.classes)]
    timed = [f"{key}:conditional" for key in keys]
    wanted = osmium.filter.KeyFilter("highway", "barrier", *keys, *timed)
    for item in osmium.FileProcessor(file).with_filter(wanted):
        if item.deleted:
            continue
        tags = dict(item.tags)
        if item.is_way() and any(ways := _open_ways(tags, mode)):
            found.nodes.extend([node.ref for node in item.nodes])
            found.lengths.append(len(item.nodes))
            found.ways.append((item.id, *ways, *_attributes(tags, ways)))
        elif item.is_node():
            if "barrier" in tags and not _may(tags, who, tags["barrier"] not in who.barriers):
                found.barriers.append(item.id)
            if tags.get("highway") == "traffic_signals":
                found.signals.append(item.id)
        elif item.is_relation() and mode != "walk" and tags.keys() & {*keys, *timed}:
            rule = next((tags[key] for key in [*keys[1:], keys[0]] if key in tags), "conditional")
            members: dict[tuple[str, str], list[int]] = {}
            for member in item.members:
                members.setdefault((member.role, member.type), []).append(member.ref)
            if not {name.strip() for name in tags.get("except", "").split(";")} & {*who.classes}:
                found.restrictions.append((rule, members))
    return found


def _may(tags: Tags, who: _Mode, usually: bool, way: str = "") -> bool:
    """Return what the narrowest class that is named may do. A wide class cannot open a path."""
    for name in [*who.classes, "access"]:
        if value := tags.get(name + way) or tags.get(name):
            values = set(value.split(";"))
            if values <= _SHUT:
                return False
            is_narrow = name not in ("vehicle", "access") or "highway" not in tags
            return usually or (is_narrow and bool(values & _OPEN))
    return usually


def _open_ways(tags: Tags, mode: str) -> tuple[bool, bool]:
    """Return whether a way may be taken forward, and backward."""
    who, highway = _MODES[mode], tags.get("highway")
    if highway not in _MODES["drive"].highways and highway not in _PATHS and highway != "busway":
        return False, False
    usually = highway in who.highways
    if mode == "drive":
        usually &= tags.get("service") != "emergency_access" and tags.get("area") != "yes"
    else:
        usually &= tags.get("motorroad") != "yes"
    rule = next((tags[key] for n in who.classes if (key := f"oneway:{n}") in tags), None)
    if rule is None and mode == "bike" and _has_contraflow(tags):
        rule = "no"
    if rule is None and mode != "walk":
        rule = _oneway_tag(tags)
    only = _ONE_WAY.get(rule or "", 0)
    ahead, back = (_may(tags, who, usually, way) for way in (":forward", ":backward"))
    return ahead and only >= 0, back and only <= 0


def _oneway_tag(tags: Tags) -> str:
    is_implied = tags.get("highway") == "motorway" or tags.get("junction") in _CIRCLES
    return tags.get("oneway", "yes" if is_implied else "no")


def _has_contraflow(tags: Tags) -> bool:
    return any(
        tags.get(f"cycleway{side}", "").startswith("opposite")
        or tags.get(f"cycleway{side}:oneway") in ("-1", "no")
        for side in _SIDES
    )


def _attributes(tags: Tags, ways: tuple[bool, bool]) -> tuple[Any, ...]:
    """Return lanes forward and backward, the limits likewise, and what is the same both ways."""
    total = quantity(tags.get("lanes", ""))
    lanes = [quantity(tags.get(f"lanes:{way}", "")) for way in ("forward", "backward")]
    is_one_way = _oneway_tag(tags) in _ONE_WAY
    for side in (0, 1) if total == total else ():
        rest = total - lanes[1 - side] if lanes[1 - side] < total else total / 2
        lanes[side] = lanes[side] if lanes[side] >= 0 else total if is_one_way else max(rest, 1)
    usual = tags.get("maxspeed", "")
    limits = [quantity(tags.get(f"maxspeed:{way}", usual), True) for way in ("forward", "backward")]
    cycleway = next((tags[key] for side in _SIDES if (key := f"cycleway{side}") in tags), "no")
    texts = [tags.get(name, "") for name in _TEXTS]
    flags = [tags.get(name, "no") != "no" for name in _FLAGS]
    return (
        *lanes,
        *limits,
        *texts,
        cycleway,
        *flags,
        tags.get("junction") in _CIRCLES,
        not all(ways),
    )


def _locations(osmium: Any, file: str, ids: Ints) -> Floats:
    """Return each node's longitude and latitude, or NaN. Nodes may follow their ways in a file."""
    index, points = osmium.index.create_map("flex_mem"), np.full((len(ids), 2), np.nan)
    handler = osmium.NodeLocationsForWays(index)
    handler.ignore_errors()
    osmium.apply(file, handler)
    osmium.apply(osmium.io.Reader(file, osmium.osm.WAY), handler)  # A way makes it sort the nodes.
    drafts = {}
    if len(ids) and ids[0] < 0:  # An editor numbers new nodes so, and the index leaves them out.
        nodes = osmium.FileProcessor(file, osmium.osm.NODE)
        drafts = {node.id: (node.lon, node.lat) for node in nodes if node.id < 0}
    for at, node in enumerate(ids.tolist()):
        try:
            points[at] = drafts[node] if node < 0 else ((place := index.get(node)).lon, place.lat)
        except KeyError:
            continue
    return points


def _links(found: _Extract, ids: Ints, node_of: Ints, points: Floats) -> tuple[Network, Ints, int]:
    """Return the links, each one's way, and how many ways lack nodes.

    `ids`, `node_of` and `points` have an entry for each node of each way.
    """
    lengths = np.array(found.lengths)
    way_of, is_missing = segment_of(offsets_of(lengths)), np.isnan(points[:, 0])
    vias = [node for _, members in found.restrictions for node in members.get(("via", "n"), [])]
    is_cut = (np.bincount(node_of)[node_of] > 1) | np.isin(ids, found.barriers + vias)
    is_cut |= is_missing | np.roll(is_missing, 1) | np.roll(is_missing, -1)
    pieces = pieces_of(offsets_of(lengths[lengths > 0]), is_cut)
    is_stutter = (pieces.last == pieces.first + 1) & (ids[pieces.first] == ids[pieces.last])
    is_kept = ~(is_missing[pieces.first] | is_missing[pieces.last] | is_stutter)
    pieces = type(pieces)(*(part[is_kept] for part in pieces))
    ways, columns = way_of[pieces.first], [np.array(each) for each in zip(*found.ways, strict=True)]
    backwards, piece = np.nonzero([columns[1][ways], columns[2][ways]])
    way, is_back = ways[piece], backwards > 0

    labels = np.char.add(
        columns[0][way].astype(str), np.char.mod("-%d", ranks_within(ways)[piece] + 1)
    )
    labels = np.char.add(labels, np.where(is_back & columns[1][way], REVERSE, ""))
    ends = np.array([pieces.first, pieces.last])[:, piece]
    tails, heads = np.where(is_back, ends[::-1], ends)
    attributes = {
        name: np.where(is_back, columns[at + 1][way], columns[at][way])
        for name, at in [("lanes", 3), ("maxspeed", 5)]
    }
    names = *_TEXTS, "cycleway", *_FLAGS, "roundabout", "oneway"
    attributes |= {name: values[way] for name, values in zip(names, columns[7:], strict=True)}
    is_signal = np.isin(ids, found.signals)
    passed = np.cumsum(is_signal)
    attributes["signals"] = passed[ends[1] - 1] - passed[ends[0]] + is_signal[heads]
    network = Network.of(ids[tails], ids[heads], attributes, links=labels.tolist())
    network = with_lines(network, pieces.lines(points).take(piece, is_back), piece >= 0)
    return replace(network, degrees=True), columns[0][way], len(np.unique(way_of[is_missing]))


def _restricted(network: Network, way_ids: Ints, found: _Extract) -> tuple[Network, Counter[str]]:
    """Return the network without forbidden turns, and the rules that it lacks, by the reason."""
    (tails, heads), nodes, ignored = (
        network.link_ends("A turn"),
        network.labels("node"),
        Counter[str](),
    )
    if not (found.restrictions or found.barriers):
        return network, ignored
    before, after = network.turns
    start, at_node = grouped(heads[before], len(nodes))
    is_back = (heads[after] == tails[before]) & (way_ids[before] == way_ids[after])
    is_allowed = is_back | ~np.isin(nodes.values[heads[before]], found.barriers)
    known = set(way_ids.tolist())
    for rule, members in found.restrictions:
        froms, tos = members.get(("from", "w"), []), members.get(("to", "w"), [])
        if not (known.intersection(froms) and known.intersection(tos)):
            continue  # It is about streets that are closed to this mode, or not in the file.
        if rule == "conditional" or ("via", "w") in members:
            ignored["only at some times" if rule == "conditional" else "by way of a street"] += 1
            continue
        via = nodes.find(members.get(("via", "n"), []))
        turns = (
            at_node[start[via[0]] : start[via[0] + 1]] if len(via) == 1 and via[0] >= 0 else via[:0]
        )
        turns = turns[np.isin(way_ids[before[turns]], froms)]
        is_meant = np.isin(way_ids[after[turns]], tos)
        if froms == tos and rule.endswith("u_turn"):
            is_meant &= is_back[turns]
        # Each way must end at the junction, or the rule could be about either side of it.
        if rule.startswith(("no_", "only_")) and 0 < is_meant.sum() <= len(froms) * len(tos):
            is_allowed[turns[is_meant == rule.startswith("no_")]] = False
        elif is_meant.any() or not len(via) or rule.startswith("only_"):
            ignored["unclear"] += 1
    given = None if is_allowed.all() else network.turns.compress(is_allowed, axis=1)
    return replace(network, given_turns=given), ignored
