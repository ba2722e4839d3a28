"""The `ulterior routes` commands that use a saved fit."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeAlias

from cyclopts import Parameter

import ulterior as ul
from ulterior.cli.options import Json, Places, Renames, Seed, listed, renamed
from ulterior.cli.terminal import check_out, print_json, print_text
from ulterior.core.errors import InputError
from ulterior.core.formats import format_to_write
from ulterior.core.text import aligned, counted, number

if TYPE_CHECKING:
    from ulterior.core.types import ArrayColumns
    from ulterior.routes import Network, RouteFit, RouteModel, Trips

Saved: TypeAlias = Annotated[Path, Parameter(help="A file from `ulterior routes fit --out`.")]
Pairs: TypeAlias = Annotated[
    Path | None, Parameter(help="A table of origin and destination, in place of one pair.")
]
End: TypeAlias = Annotated[
    str | None, Parameter(help="One end of a single pair.", allow_leading_hyphen=True)
]
Close: TypeAlias = Annotated[
    tuple[str, ...],
    Parameter(
        help="Links to close: 12,13. One way of a two-way link is 12:forward or 12:reverse.",
        allow_leading_hyphen=True,
    ),
]
Changes: TypeAlias = Annotated[
    Path | None, Parameter(help="New attributes, in a table by link_id or by from_link, to_link.")
]
TableOut: TypeAlias = Annotated[Path | None, Parameter(help="Write a .csv or .parquet table.")]
MapOut: TypeAlias = Annotated[
    Path | None, Parameter(help="Write a .csv or .parquet table, or a .geojson map.")
]

_ROWS_SHOWN, _LINKS_SHOWN = 15, 8


def score(
    fit: Saved,
    trips: Path,
    /,
    *,
    length: str | None = None,
    columns: Renames = (),
    json: Json = False,
    out: TableOut = None,
) -> None:
    """Say how well a fit predicts other trips.

    Args:
        trips: Held-out trips, which are read as the fitted ones were.
        length: The attribute by which routes overlap. By default, every link counts alike.
    """
    fitted = _load(fit, [trips], tables=[out], predicts=False)
    result = fitted.model.score(_read_alike(trips, fitted, columns), length)
    _finish(result.trips, result.summary(), result.as_json() if json else None, out)


def likely(
    fit: Saved,
    pairs: Pairs = None,
    /,
    *,
    from_link: End = None,
    from_node: End = None,
    to_link: End = None,
    to_node: End = None,
    count: Annotated[int, Parameter(name=("--count", "-k"), help="Routes for each pair.")] = 3,
    close: Close = (),
    changes: Changes = None,
    places: Places = None,
    columns: Renames = (),
    json: Json = False,
    out: MapOut = None,
) -> None:
    """List the most likely routes between places, with their probabilities."""
    with ul.io.shared_columns(renamed(columns)):
        model = _changed(_load(fit, [pairs, changes], out).model, close, changes, columns)
        start, goal = (from_link, from_node), (to_link, to_node)
        model, ends = _pairs(model, pairs, start, goal, places, columns)
    _finish_routes(model.likely_routes(*ends, count), json, out)


def sample(
    fit: Saved,
    pairs: Pairs = None,
    /,
    *,
    from_link: End = None,
    from_node: End = None,
    to_link: End = None,
    to_node: End = None,
    count: Annotated[int, Parameter(help="Routes for each pair.")] = 1,
    seed: Seed = 0,
    close: Close = (),
    changes: Changes = None,
    places: Places = None,
    columns: Renames = (),
    json: Json = False,
    out: MapOut = None,
) -> None:
    """Draw random routes between places."""
    with ul.io.shared_columns(renamed(columns)):
        model = _changed(_load(fit, [pairs, changes], out).model, close, changes, columns)
        start, goal = (from_link, from_node), (to_link, to_node)
        model, ends = _pairs(model, pairs, start, goal, places, columns)
    _finish_routes(model.sample(*ends, count, seed=seed), json, out)


def flows(
    fit: Saved,
    demand: Path | None = None,
    /,
    *,
    close: Close = (),
    changes: Changes = None,
    places: Places = None,
    columns: Renames = (),
    json: Json = False,
    out: MapOut = None,
    pairs_out: Annotated[Path | None, Parameter(help="Write each pair's expected utility.")] = None,
) -> None:
    """Predict the flow on each link, and how it moves if links close or change.

    Args:
        demand: A table of origin, destination and demand, or a TNTP file of trips. By default,
            the fitted trips.
    """
    fitted = _load(fit, [demand, changes], out, [pairs_out])
    with ul.io.shared_columns(renames := renamed(columns)):
        if demand is None:
            wanted = fitted.demand
        else:
            wanted = ul.io.read_demand(demand, fitted.network, places=places, columns=renames)
        changed = _changed(fitted.model, close, changes, columns)
    result = changed.flows(wanted)
    from ulterior.analyse.looseness import require_fixed_flows

    require_fixed_flows(fitted, changed, wanted, result)
    if close or changes:
        result = result.compared_with(fitted.model.flows(wanted))
    if pairs_out is not None:
        ul.io.write_table(result.pairs, pairs_out)
    content = result.as_json() if json else None
    _finish(result.links, result.summary(), content, out, fitted.network)


def destinations(
    fit: Saved,
    trips: Path,
    /,
    *,
    candidates: Path | None = None,
    top: int | None = None,
    places: Places = None,
    columns: Renames = (),
    json: Json = False,
    out: TableOut = None,
) -> None:
    """Say where trips are going, from how they have begun.

    Args:
        trips: The beginnings of trips, which are read as the fitted ones were.
        candidates: A table of destination and an optional prior. By default, those of the fitted
            trips, in proportion to their counts.
        top: Keep only this many destinations for each trip.
    """
    fitted = _load(fit, [trips, candidates], tables=[out])
    unweighted = dict.fromkeys(["frequency_weights", "sampling_weights", "weight"])
    listed_destinations: Sequence[Any] = ()
    with ul.io.shared_columns(renames := renamed(columns)):
        model, begun = fitted.model, _read_alike(trips, fitted, columns, **unweighted)
        if candidates is not None:
            kind, *listed_destinations = ul.io.read_destinations(
                candidates, model.network, places=places, columns=renames
            )
            model = model.between(model.ends.origin, kind)
    table = model.destination_probabilities(begun, *listed_destinations, top=top)
    dropped = f"\n{counted(begun.n_dropped, 'broken trip')} left out." * (begun.n_dropped > 0)
    content = table | {"n_dropped": begun.n_dropped} if json else None
    _finish(table, _first_rows(table, len(table["trip_id"])) + dropped, content, out)


COMMANDS: list[Callable[..., None]] = [score, likely, sample, flows, destinations]


def _is_map(path: Path | None) -> bool:
    return path is not None and path.suffix.lower() in (".geojson", ".json")


def _load(
    path: Path,
    inputs: Sequence[Path | None],
    map_or_table: Path | None = None,
    tables: Sequence[Path | None] = (),
    predicts: bool = True,
) -> "RouteFit":
    """Return the saved fit, once it is clear that every output can be written."""
    outputs = [out for out in (map_or_table, *tables) if out is not None]
    for out in outputs:
        check_out(out, path, *inputs)
        if not _is_map(out):
            format_to_write(out)
    if len({out.resolve() for out in outputs}) < len(outputs):
        raise InputError(f"{outputs[0]} is named for two outputs. Give each its own file.")
    if (wrong := next(filter(_is_map, tables), None)) is not None:
        raise InputError(
            f"{wrong}: this result is a table and no map. Name a .csv or .parquet file."
        )
    if not isinstance(fit := ul.load(path), ul.routes.RouteFit):
        raise InputError(f"{path} holds a {type(fit).__name__}, not a fit of routes.")
    if predicts:
        fit.require_sound()
    if _is_map(map_or_table):
        ul.routes.link_lines(fit.network, "A map")
    return fit


def _read_alike(path: Path, fit: "RouteFit", columns: Sequence[str], **changes: Any) -> "Trips":
    trips: Trips = ul.io.read_like(fit, path, columns=renamed(columns), **changes)
    return trips


def _changed(
    model: "RouteModel", close: Sequence[str], changes: Path | None, columns: Sequence[str]
) -> "RouteModel":
    renames = renamed(columns)
    attributes = ul.io.read_changes(changes, model.network, columns=renames) if changes else {}
    return model.changed(close=listed(close), attributes=attributes)


def _pairs(
    model: "RouteModel",
    table: Path | None,
    start: tuple[str | None, str | None],
    goal: tuple[str | None, str | None],
    places: Places,
    columns: Sequence[str],
) -> tuple["RouteModel", tuple[Any, Any]]:
    """Return the model between the right kinds of place, and the origins and destinations."""
    if table is not None and start == goal == (None, None):
        renames = renamed(columns)
        demand = ul.io.read_demand(table, model.network, places=places, columns=renames)
        return model.between(*demand.places), (demand.origins, demand.destinations)
    if table is not None or start.count(None) != 1 or goal.count(None) != 1:
        raise InputError(
            "Give a table of pairs, or else --from-link or --from-node and --to-link or --to-node."
        )
    model = model.between("link" if start[0] else "node", "link" if goal[0] else "node")
    return model, (start[0] or start[1], goal[0] or goal[1])


def _first_rows(table: "ArrayColumns", n_rows: int) -> str:
    shown = zip(*(column[:_ROWS_SHOWN].tolist() for column in table.values()), strict=True)
    rows = [[number(v) if isinstance(v, float) else str(v) for v in row] for row in shown]
    more = f"\n... and {n_rows - len(rows):,} more; --out writes them all." * (n_rows > len(rows))
    return aligned(list(table), rows, text_columns=0) + more


def _finish_routes(routes: "Trips", json: bool, out: Path | None) -> None:
    import numpy as np

    def abridged(links: list[Any]) -> str:
        if len(links) > _LINKS_SHOWN:
            links = [
                *links[: _LINKS_SHOWN - 3],
                f"({len(links) - _LINKS_SHOWN + 1} more)",
                *links[-2:],
            ]
        return " ".join(map(str, links))

    shown = [abridged(routes[route]) for route in range(min(len(routes), _ROWS_SHOWN))]
    summary = _first_rows(routes.columns | {"links": np.array(shown)}, len(routes))
    content = routes.columns | {"links": [routes[r] for r in range(len(routes))]} if json else None
    _finish(routes.table() if out and not _is_map(out) else {}, summary, content, out, routes)


def _finish(
    table: "ArrayColumns",
    summary: str,
    content: dict[str, Any] | None,
    out: Path | None,
    shapes: "Network | Trips | None" = None,
) -> None:
    """Write `table` to `out`, as a map of `shapes` if it is named so, and print the result."""
    if out is not None and shapes is not None and _is_map(out):
        ul.io.write_geojson(shapes, out, table)
    elif out is not None:
        ul.io.write_table(table, out)
    if content is None:
        print_text(summary)
    else:
        print_json(content)
