"""Options that several commands share, so that each is spelled and explained once."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, TypeAlias

from cyclopts import Parameter, validators

import ulterior as ul
from ulterior.core.errors import InputError

Json: TypeAlias = Annotated[bool, Parameter(help="Print the result as one JSON object.")]
Out: TypeAlias = Annotated[Path | None, Parameter(help="Save the result, to export, plot or load.")]
Seed: TypeAlias = Annotated[
    int, Parameter(help="Fixes the random draws.", validator=validators.Number(gte=0))
]
Level: TypeAlias = Annotated[float, Parameter(help="The confidence level of the intervals.")]
Discount: TypeAlias = Annotated[
    float | None, Parameter(help="From 0 to 1. Required unless there is a horizon.")
]
Horizon: TypeAlias = Annotated[
    int | None, Parameter(help="The number of decisions in an episode. By default, no limit.")
]
FinalValues: TypeAlias = Annotated[
    Path | None, Parameter(help="A table of state, value: what each is worth after the horizon.")
]
Terminal: TypeAlias = Annotated[
    tuple[str, ...],
    Parameter(help="A state that ends the episode. May be repeated.", allow_leading_hyphen=True),
]
NewOptions: TypeAlias = Annotated[
    Path | None, Parameter(help="For held-out one-shot choices, the table of their own options.")
]
Renames: TypeAlias = Annotated[
    tuple[str, ...],
    Parameter(
        name="--column",
        help="Your own name for a column: state=zone; or step= if there is none. May be repeated.",
    ),
]
Places: TypeAlias = Annotated[
    Literal["link", "node", "zone"] | None,
    Parameter(help="What the table's origins and destinations are, if that is not clear."),
]
Fill: TypeAlias = Annotated[
    tuple[str, ...], Parameter(help="A value for an attribute's blanks: lanes=1. May be repeated.")
]
Routes: TypeAlias = Annotated[
    Literal["efficient", "all"] | None,
    Parameter(
        help="Efficient routes lower the least cost to go at every step; all routes include loops. "
        "By default, given --weights take efficient ones, and a saved file keeps its own."
    ),
]
Ray: TypeAlias = Annotated[
    str | None,
    Parameter(help="Share the work out on the Ray cluster at this address: HOST:PORT, or auto."),
]


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class Fitting:
    """The fields of a `FitSpecification` as they are typed, and a checkpoint.

    Args:
        fixed: Hold weights at values: cost=-1,time=-2. May be repeated.
        l2: Subtract half this times the squared weights.
        errors: How to find standard errors. By default, whichever way is valid.
        cluster: The column by which robust errors are clustered. By default, the episode or trip.
        max_iterations: The most steps that the fit may take.
        checkpoint: Keep the fit's progress in this file, and go on from it if it exists.
    """

    fixed: Annotated[tuple[str, ...], Parameter(name="--fix")] = ()
    l2: Annotated[float, Parameter(name="--l2")] = 0.0
    errors: Literal["hessian", "outer-product", "robust", "none"] | None = None
    cluster: str | None = None
    max_iterations: int | None = None
    checkpoint: Path | None = None

    def chosen(self) -> dict[str, Any]:
        """Return them as the arguments of a fit, without those that were left to their defaults."""
        given = {name: value for name, value in vars(self).items() if value is not None}
        return given | {"fixed": numeric_assignments("--fix", self.fixed)}


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class Map:
    """The files of a network, and how they are read.

    Args:
        links: A table of link_id, from_node, to_node and attributes; a GMNS table or folder; or a
            GIS (such as a shapefile or GeoPackage), GraphML, OpenStreetMap or TNTP file.
        turns: A table of from_link, to_link and attributes, which are then the only turns; or
            GMNS movements.
        nodes: A table of node_id, with lon and lat or x and y for turn angles and maps, and perhaps
            zone_id and is_centroid.
        by_destination: A table of link_id, destination and numbers, for features that depend on
            where a traveller is going.
        crs: What the network's x and y are: degrees, planar, or a code such as EPSG:32632.
        layer: The layer of a GeoPackage or a zip archive that holds the links.
        mode: Whose streets to take from an OpenStreetMap extract. By default, drive.
        define: A new attribute: "minutes = 0.06 * length_m / maxspeed". May be repeated.
    """

    links: Path | None = None
    turns: Path | None = None
    nodes: Path | None = None
    by_destination: Path | None = None
    crs: str | None = None
    layer: str | None = None
    mode: Literal["drive", "bike", "walk"] | None = None
    fill: Fill = ()
    define: tuple[str, ...] = ()

    @property
    def files(self) -> tuple[Path | None, ...]:
        return self.links, self.turns, self.nodes, self.by_destination

    def read(self, columns: dict[str, str]) -> "ul.routes.Network":
        parsed: dict[str, Any] = {"fill": assignments("--fill", separated(self.fill))}
        parsed["define"] = assignments("--define", self.define, blank_ok=True)
        return ul.io.read_network(**vars(self) | parsed, columns=columns)


NO_MAP = Map()


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class Scenario:
    """What is changed in a network for a prediction, and how the tables are read.

    Args:
        close: Links to close: 12,13. One way of a two-way link is 12:forward or 12:reverse. For a
            what-if on decisions, actions to withdraw.
        changes: A network's new attributes, in a table by link_id or by from_link, to_link.
        add: New links, in a table of link_id, from_node, to_node and attributes.
        zones: A map of the demand's zones, or a table of zone_id, lon and lat.
    """

    close: Annotated[tuple[str, ...], Parameter(allow_leading_hyphen=True)] = ()
    changes: Path | None = None
    add: Path | None = None
    fill: Fill = ()
    zones: Path | None = None
    places: Places = None
    columns: Renames = ()

    @property
    def files(self) -> tuple[Path | None, ...]:
        return self.changes, self.add, self.zones

    def read(self, network: Any, table: Path | None) -> tuple[dict[str, Any], Any]:
        """Return the arguments of `RouteModel.changed`, and the demand in any `table`."""
        if self.changes and not self.changes.exists():
            raise InputError(
                f"--changes takes a table, and {self.changes} does not exist. For an expression, "
                "write what-if --change."
            )
        if self.zones and table is None:
            raise InputError("--zones places a table of demand. Give one, or leave it out.")
        changes: dict[str, Any] = {"close": listed(self.close)}
        changes["fill"] = assignments("--fill", separated(self.fill)) or None
        with ul.io.shared_columns(names := renamed(self.columns)):
            demand = table and ul.io.read_demand(
                table, network, places=self.places, zones=self.zones, columns=names
            )
            if self.add:
                from ulterior.routes.traffic.building import with_links

                changes["add"] = ul.io.read_network(self.add, columns=names)
                network = with_links(network, changes["add"])
            if self.changes:
                changes["attributes"] = ul.io.read_changes(self.changes, network, columns=names)
        return changes, demand


UNCHANGED = Scenario()


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class Congestion:
    """How links slow as they fill, and how nearly the equilibrium is found.

    Args:
        congested: An attribute t of the links, which becomes t × (1 + b × (flow / capacity)^power).
            b and power are columns, or else 0.15 and 4. The flows are then at equilibrium.
        capacity: A column or an expression, if it is not the column capacity: "capacity * lanes".
        gap: The most share of all link flow that may move, if it is loaded at its own delays. By
            default 1e-4, and far less for a what-if.
        max_loadings: The most that an equilibrium may take. By default, 1000.
        demand_factor: Multiplies the demand: 50, if the trips are one in 50 of an hour's.
    """

    congested: str | None = None
    capacity: str | None = None
    gap: float | None = None
    max_loadings: int | None = None
    demand_factor: float | None = None

    def chosen(self) -> dict[str, Any]:
        """Return those that were given, as arguments."""
        return {name: value for name, value in vars(self).items() if value is not None}


FREE_FLOW = Congestion()


def held_out_like(
    fit: Any, table: Path | None, columns: Sequence[str], features: Path | None
) -> Any:
    """Return held-out data, read as the fitted were; or None, if no `table` was given."""
    if table is not None:
        return ul.io.read_like(fit, table, columns=renamed(columns), features=features)
    if columns or features:
        option = "--features" if features else "--column"
        raise InputError(f"{option} is for a table of held-out data. Give one, or leave it out.")
    return None


def expressions(texts: Sequence[str]) -> list[str]:
    """Like `listed`, for items that may hold commas within brackets or quotes."""
    from ulterior.model.expressions import expressions_in

    return [part for text in texts for part in expressions_in(text) if part]


def listed(values: Sequence[str]) -> list[str]:
    """Return the items of an option that may be repeated, or list them with commas."""
    return [item.strip() for value in values for item in value.split(",") if item.strip()]


# A name may hold commas too, as "lanes=2,3" and "hours=300, site=north" do.
_END_OF_ASSIGNMENT = re.compile(r"((?<![=<>!])=[-+]?[\d.]+(?:[eE][-+]?\d+)?),(?=[^\W\d]|`)")


def separated(texts: Sequence[str]) -> list[str]:
    """Return ["a=1", "b=2"] for ["a=1,b=2"]."""
    return [part for text in texts for part in _END_OF_ASSIGNMENT.sub("\\1\0", text).split("\0")]


def assignments(option: str, texts: Sequence[str], *, blank_ok: bool = False) -> dict[str, str]:
    """Return {"a": "b"} for the values ["a=b"] of `option`."""
    found: dict[str, str] = {}
    for text in texts:
        name, _, value = map(str.strip, text.partition("=") if blank_ok else text.rpartition("="))
        if not (name and "=" in text and (value or blank_ok)):
            raise InputError(f"{option} {text}: write it as NAME=VALUE.")
        if found.setdefault(name, value) != value:
            raise InputError(f"{option} gives {name} both {found[name]!r} and {value!r}. Keep one.")
    return found


def renamed(columns: Sequence[str]) -> dict[str, str]:
    """Return the `columns=` that readers take, for the values of --column."""
    return assignments("--column", columns, blank_ok=True)


def numeric_assignments(option: str, texts: Sequence[str]) -> dict[str, float]:
    """Return {"a": 1.5} for the values ["a=1.5"] of `option`. Commas may part several."""
    values = assignments(option, separated(texts))
    try:
        return {name: float(value) for name, value in values.items()}
    except ValueError as error:
        raise InputError(f"{option} takes NAME=NUMBER: {error}.") from error
