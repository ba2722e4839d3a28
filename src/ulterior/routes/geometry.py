"""Where links lie, and the angles at which they meet."""

import numpy as np

from ulterior.core.arrays import offsets_of, segment_of
from ulterior.core.errors import InputError
from ulterior.core.types import Floats, Ints
from ulterior.routes.network import Network


def link_lines(network: Network, need: str) -> tuple[Ints, Floats]:
    """Return where each link's points start, and the points. `need` is named in any error."""
    tails, heads = network.link_ends(need)
    if network.coordinates is None:
        raise InputError(f"{need} needs coordinates: give --nodes, with node_id, lon and lat.")
    if (unknown := np.isnan(network.coordinates).any(axis=1)).any():
        node = network.labels("node")[unknown.argmax()]
        raise InputError(f"{need} needs coordinates, and node {node!r} has none.")
    bend_start = np.zeros(len(tails) + 1, int) if network.bend_start is None else network.bend_start
    start = offsets_of(np.diff(bend_start) + 2)
    points = np.empty((start[-1], 2))
    points[start[:-1]] = network.coordinates[tails]
    points[start[1:] - 1] = network.coordinates[heads]
    if network.bends is not None:
        points[np.arange(len(network.bends)) + 2 * segment_of(bend_start) + 1] = network.bends
    return start, points


def in_degrees(points: Floats) -> bool:
    """Return whether points can be longitudes and latitudes, and so are taken to be."""
    return bool((np.abs(points) <= [180, 90]).all())


def turn_angles(network: Network, need: str) -> Floats:
    """Return each turn's angle in degrees: 0 is straight on, 90 is left and −90 is right."""
    start, points = link_lines(network, need)
    steps = np.diff(points, axis=0)
    if in_degrees(points):  # Meridians draw together toward the poles.
        steps[:, 0] = ((steps[:, 0] + 180) % 360 - 180) * np.cos(np.radians(points[1:, 1]))
    directions = steps[:, 0] + 1j * steps[:, 1]
    before, after = network.turns
    arriving, leaving = directions[start[before + 1] - 2], directions[start[after]]
    # A link of no length has no direction, and counts as straight on; + 0 clears a −0.
    return np.asarray(np.angle(leaving * arriving.conj() + 0, deg=True))
