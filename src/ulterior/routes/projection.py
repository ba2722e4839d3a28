"""Coordinate systems, and a plane on which a network's distances are metres.

Points are arrays of shape (n, 2), with the longitude or the easting first.
"""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from ulterior.core.arrays import segment_of, sums_by
from ulterior.core.errors import InputError
from ulterior.core.types import Floats
from ulterior.routes.crs import System, reprojected
from ulterior.routes.geometry import Lines, link_lines, might_be_degrees
from ulterior.routes.network import Network

_RADIUS, _ECCENTRICITY = 6_378_137.0, 0.0818191908426215  # Of the WGS 84 ellipsoid.


@dataclass(frozen=True)
class Plane:
    """Metres east and north of a network's middle, whatever coordinates the network is in.

    It is a stereographic projection of the ellipsoid (Snyder, 1987, chapter 21), so angles are
    true. Lengths are off by about 0.01% at 100 km from the middle, and 0.2% at 500 km.

    Attributes:
        middle: Its longitude and latitude; None if the network's place on Earth is unknown. The
            network's own coordinates are then taken as metres.
        crs: The network's coordinate system; see `Network`.
    """

    middle: tuple[float, float] | None
    crs: str | None = None

    @classmethod
    def of(cls, network: Network, need: str = "Measuring distances") -> Self:
        """Return a network's plane, which is always the same. `need` is named in any error."""
        if network.coordinates is None or np.isnan(network.coordinates).any():
            link_lines(network, need)  # Says what is missing.
        assert network.coordinates is not None
        if network.degrees or network.crs:
            lon, lat = np.radians(reprojected(network.coordinates, network.crs, None)).T
            east = np.angle(np.exp(1j * lon).mean())  # Right across the 180th meridian too.
            middle = np.degrees([east, lat.mean()]).round(3).tolist()
            return cls((middle[0], middle[1]), network.crs)
        if network.degrees is None and might_be_degrees(link_lines(network, need)):
            raise InputError(
                f"{need} needs the units of the network's x and y. Give --crs degrees, or --crs "
                "planar if they are metres (crs= in Python)."
            )
        return cls(None)

    def from_degrees(self, points: Floats) -> Floats:
        """Return longitudes and latitudes (WGS 84) as metres."""
        lon, centre, scale = self._constants()
        # From the polar projection, by the Möbius map that turns the sphere to its new centre.
        polar = np.exp(1j * np.radians(points[:, 0] - lon) - _isometric(np.radians(points[:, 1])))
        turned = scale * (polar - centre) / (1 + centre * polar)
        return np.column_stack([turned.imag, -turned.real])

    def to_degrees(self, metres: Floats) -> Floats:
        """Return metres as longitudes and latitudes (WGS 84)."""
        lon, centre, scale = self._constants()
        turned = (1j * metres[:, 0] - metres[:, 1]) / scale
        polar = (turned + centre) / (1 - centre * turned)
        isometric, lat = -np.log(np.abs(polar)), np.zeros(len(polar))
        for _ in range(7):  # Each round gains two digits.
            flattening = _ECCENTRICITY * np.arctanh(_ECCENTRICITY * np.sin(lat))
            lat = np.arctan(np.sinh(isometric + flattening))
        east = (lon + np.angle(polar, deg=True) + 180) % 360 - 180
        return np.column_stack([east, np.degrees(lat)])

    def from_own(self, points: Floats) -> Floats:
        """Return points in the network's own coordinates as metres."""
        if self.middle is None:
            return points
        return self.from_degrees(reprojected(points, self.crs, None))

    def from_system(self, points: Floats, system: System) -> Floats:
        """Return points as metres. If their system is not stated, it is the network's."""
        if system.degrees or system.crs:
            return self.from_degrees(reprojected(points, system.crs, None))
        return self.from_own(points)

    def _constants(self) -> tuple[float, float, float]:
        """Return the middle's longitude, its place in the polar projection, and the scale."""
        if self.middle is None:
            raise InputError(
                "Longitudes and latitudes cannot be placed on a network whose projection is "
                "unknown. Give --crs with its code, such as EPSG:32632 (crs= in Python), with the "
                'geo extra installed: pip install "ulterior[geo]"'
            )
        centre = float(np.exp(-_isometric(lat := np.radians(self.middle[1]))))
        parallel = _RADIUS * np.cos(lat) / np.sqrt(1 - (_ECCENTRICITY * np.sin(lat)) ** 2)
        return self.middle[0], centre, float(parallel * (centre + 1 / centre))


def _isometric(lat: Any) -> Any:
    """Return the isometric latitude, which is Mercator's northing."""
    return np.arcsinh(np.tan(lat)) - _ECCENTRICITY * np.arctanh(_ECCENTRICITY * np.sin(lat))


def metric_lines(network: Network, need: str = "Measuring distances") -> tuple[Lines, Plane]:
    """Return each link's line in metres, from its tail to its head, and the plane that it is on.

    A link without geometry runs straight between its nodes. Every line has at least two points,
    which may be the same.
    """
    (start, points), plane = link_lines(network, need), Plane.of(network, need)
    return Lines(start, plane.from_own(points)), plane


def lengths_of(lines: Lines) -> Floats:
    """Return the length of each of some planar lines."""
    line = segment_of(lines.start)
    steps = np.hypot(*np.diff(lines.points, axis=0).T) * (line[1:] == line[:-1])
    return sums_by(line[1:], steps, len(lines.start) - 1)
