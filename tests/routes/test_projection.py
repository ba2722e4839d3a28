"""The plane of metres, against PROJ's geodesics."""

from dataclasses import replace

import numpy as np
import pytest

import ulterior as ul
from ulterior.routes.crs import reprojected
from ulterior.routes.projection import Plane, lengths_of, metric_lines

pyproj = pytest.importorskip("pyproj")


def star(lon, lat):
    """Links of 100 m to 20 km in every direction from one point, and their true lengths."""
    metres = np.geomspace(100, 20_000, 12)
    ends = pyproj.Geod(ellps="WGS84").fwd([lon] * 12, [lat] * 12, np.arange(0, 360, 30), metres)
    points = np.vstack([[lon, lat], np.column_stack(ends[:2])])
    network = ul.routes.Network.of([0] * 12, range(1, 13))
    return replace(network, coordinates=points, degrees=True), metres


@pytest.mark.parametrize("place", [(0, 0), (6.6, 46.5), (179.99, -16.8), (-70, -55), (15, 78)])
def test_lengths_are_geodesics_and_points_come_back(place):
    network, metres = star(*place)
    lines, plane = metric_lines(network)
    np.testing.assert_allclose(lengths_of(lines), metres, rtol=1e-5)
    north, east = np.diff(lines.points, axis=0)[[0, 6]]
    assert north[1] > 99.9
    assert east[0] > 0.999 * metres[3]
    back = plane.to_degrees(plane.from_degrees(network.coordinates))
    np.testing.assert_allclose(back, network.coordinates, atol=1e-11, rtol=0)


@pytest.mark.parametrize("crs", ["EPSG:2263", "EPSG:3857", "EPSG:32618"])  # Feet, Mercator, UTM.
def test_any_projection_gives_the_same_metres(crs):
    network, metres = star(-73.98, 40.75)
    own = reprojected(network.coordinates, None, crs)
    lines, plane = metric_lines(replace(network, coordinates=own, degrees=False, crs=crs))
    np.testing.assert_allclose(lengths_of(lines), metres, rtol=1e-5)
    back = plane.to_degrees(plane.from_own(own))
    np.testing.assert_allclose(back, network.coordinates, atol=1e-9, rtol=0)


def test_units_and_places_are_never_guessed():
    network = star(6.6, 46.5)[0]
    with pytest.raises(ul.InputError, match="--crs degrees"):
        Plane.of(replace(network, degrees=None))
    with pytest.raises(ul.InputError, match="projection is unknown"):
        Plane.of(replace(network, degrees=False)).from_degrees(network.coordinates)
