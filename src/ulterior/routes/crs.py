"""Coordinate systems: what a code or a description stands for, and changes from one to another."""

import re
from importlib.util import find_spec
from typing import Any, NamedTuple

import numpy as np

from ulterior.core.errors import InputError
from ulterior.core.extras import geo
from ulterior.core.types import Floats

_WGS84 = "EPSG:4326"
_NAMES_OF_WGS84 = re.compile(r"degrees|(\D*|urn:.*:)4326|\D*wgs ?84|.*crs:? ?84")
# EPSG gives most codes from 4001 to 4999 to geographic systems, and a few later ones.
_GEOGRAPHIC = re.compile(
    r"(\D*|urn:.*:)(4\d{3}|6318|6668|7844)|(nad|etrs|gda) ?\d+|.*longlat.*|geog(cs|crs)\[.*",
    re.DOTALL,
)


class System(NamedTuple):
    """What coordinates are; see the attributes of `Network` that have these names."""

    degrees: bool | None = None
    crs: str | None = None


DEGREES = System(True)


def system_of(crs: Any) -> System:
    """Return the system that "degrees", "planar", a code, a description or pyproj's CRS names.

    Without pyproj, or if it does not know the system, all that is told is whether it is in degrees.
    """
    if crs is None or not (text := str(crs).strip()):
        return System()
    if _NAMES_OF_WGS84.fullmatch(key := text.lower()) or key == "planar":
        return System(key != "planar")
    if not re.search(r"\d", key):
        raise InputError(f"crs is {crs!r}. Give 'degrees', 'planar', or a code such as EPSG:4326.")
    if find_spec("pyproj"):
        import pyproj

        try:
            known = pyproj.CRS(int(text) if text.isdigit() else text).to_2d()
        except pyproj.exceptions.CRSError:
            pass
        else:
            if known.equals(_WGS84, ignore_axis_order=True):
                return DEGREES
            if known.is_geographic or known.is_projected:
                return System(known.is_geographic, known.to_string())
    return System(bool(_GEOGRAPHIC.fullmatch(key)))


def first_stated(*systems: System) -> System:
    """Return the first system that is stated, or a later one that agrees and says more."""
    stated = [system for system in systems if system.degrees is not None] or [System()]
    return max((s for s in stated if s.degrees == stated[0].degrees), key=lambda s: bool(s.crs))


def reprojected(points: Floats, source: str | None, target: str | None) -> Floats:
    """Return points in another coordinate system. None is WGS 84's longitude and latitude."""
    if source == target:
        return points
    pyproj = geo("pyproj", "A change of coordinate system")
    was_online = pyproj.network.is_network_enabled()
    pyproj.network.set_network_enabled(False)  # Or PROJ may fetch a datum's grid.
    try:
        change = pyproj.Transformer.from_crs(source or _WGS84, target or _WGS84, always_xy=True)
        return np.column_stack(change.transform(*points.T))
    except pyproj.exceptions.ProjError as error:
        raise InputError(
            f"There is no way from {source or _WGS84:.60} to {target or _WGS84:.60}. Give --crs "
            "with a code such as EPSG:32632 (crs= in Python)."
        ) from error
    finally:
        pyproj.network.set_network_enabled(was_online)
