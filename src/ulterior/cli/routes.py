"""`ulterior routes`: fit a model of route choice to trips, and predict with it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, TypeAlias

from cyclopts import App, Parameter

import ulterior as ul
from ulterior.cli import options
from ulterior.cli.options import Json, Places, Renames, Routes, Scenario, Seed, expressions, renamed
from ulterior.cli.outputs import check_outputs, is_map
from ulterior.cli.terminal import check_out, deliver, print_json, print_text
from ulterior.core.cluster.parts import machines
from ulterior.core.errors import InputError
from ulterior.core.text import aligned, counted, number

if TYPE_CHECKING:
    from ulterior.core.types import ArrayColumns
    from ulterior.routes import Network, Trips

Saved: TypeAlias = Annotated[Path, Parameter(help="A file from `routes fit` or `routes model`.")]
Pairs: TypeAlias = Annotated[
    Path | None, Parameter(help="A table of origin and destination, in place of one pair.")
]
End: TypeAlias = Annotated[
    str | None, Parameter(help="One end of a single pair.", allow_leading_hyphen=True)
]
TableOut: TypeAlias = Annotated[Path | None, Parameter(help="Write a .csv or .parquet table.")]
MapOut: TypeAlias = Annotated[
    Path | None, Parameter(help="Write a .csv or .parquet table, or a .geojson map.")
]

_ROWS_SHOWN, _LINKS_SHOWN = 15, 8
_OF_TRAFFIC = {
    "flows": "Predict the flow on each link, and how it moves if links close, change or are added.",
    "assign": "Load a demand under fitted or given weights, with or without congestion.",
    "model": "Save a network with given weights, to predict with and to ask what-ifs of.",
}

app = App(
    name="routes",
    help="Fit a model of route choice to trips, and predict routes and flows with it.",
)


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class _Fitting(options.Fitting):
    """The options that go to `routes.fit` as they are.

    Args:
        origin: Whether a trip's first link is given, or only its first node. By default, whichever
            the trips list.
        destination: Likewise for the end of a trip.
        first_arrival: A trip must end the first time that it reaches its destination.
        link_size_at: The weights whose flows are the feature link_size: a=-1,b=-2. By default,
            those of the fit without it.
        nest: Attributes of links, such as exits, that set the scale of the choice on each: the
            nested recursive logit.
        offsets: Also fit a penalised reward for each link, each turn, or each path: a stretch of
            road that is often driven.
        penalty: The L2 penalty on the offsets; auto chooses it on a fifth of the trips. By default
            it is 1, and auto for paths.
        longest_stretch: With --offsets path, the most links in a stretch. By default, chosen.
        fewest_trips: With --offsets path, how many trips must have driven a stretch for each way on
            from it to have an offset. By default, chosen.
        sensors: With --gaps, the attribute that gives each link's kind of sensor, or 0 for none. By
            default, they are found from the trips.
        noise: With --gps, the standard deviation of a fix's error in metres. By default, estimated.
        max_gap: With --gps, split a trace where it has no fix for more seconds than this.
    """

    origin: Literal["link", "node"] | None = None
    destination: Literal["link", "node"] | None = None
    first_arrival: bool = False
    link_size_at: tuple[str, ...] = ()
    nest: tuple[str, ...] = ()
    offsets: Literal["link", "turn", "path"] | None = None
    penalty: float | Literal["auto"] | None = None
    longest_stretch: int | None = None
    fewest_trips: int | None = None
    sensors: str | None = None
    noise: float | None = None
    max_gap: float | None = None
    ray: options.Ray = None

    def chosen(self) -> dict[str, Any]:
        at = options.numeric_assignments("--link-size-at", expressions(self.link_size_at))
        return super().chosen() | {"link_size_at": at or None, "nest": expressions(self.nest)}


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class _Reading:
    """The options that go to `read_trips` as they are.

    Args:
        gaps: The trips have holes, as cameras and sensors leave. Every route across is summed over.
        drop_broken: Leave out, and count, trips with a gap or an unknown label.
        parallel: Where several links join two nodes of a trip, take the least of this attribute.
        frequency_weights: The column that says how many identical trips each one stands for.
        sampling_weights: The column of inverse probabilities of being in the sample.
        weight: A column of weights of no stated kind, which are taken as sampling weights.
    """

    gaps: bool = False
    drop_broken: bool = False
    parallel: str | None = None
    frequency_weights: str | None = None
    sampling_weights: str | None = None
    weight: str | None = None


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class _Pair(Scenario):
    from_link: End = None
    from_node: End = None
    to_link: End = None
    to_node: End = None
    routes: Routes = None


_FITTING, _READING, _NO_PAIR = _Fitting(), _Reading(), _Pair()


@app.command(sort_key=0)
def fit(
    trips: Path,
    /,
    *,
    features: tuple[str, ...],
    map: options.Map = options.NO_MAP,
    gps: bool = False,
    gps_crs: str | None = None,
    fitting: _Fitting = _FITTING,
    columns: Renames = (),
    reading: _Reading = _READING,
    group: tuple[str, ...] = (),
    json: Json = False,
    out: options.Out = None,
) -> None:
    """Find what travellers trade off when they choose a route.

    Args:
        trips: A table of trip_id, step, and link_id or node_id; or a row for each trip, with a
            list under links or nodes.
        features: Attributes of links or turns; constant, u_turn, left_turn or right_turn; a
            category, as road=main; or a product, as length*road, which may use a column of the
            trips, as length*income; or link_size. Separate them with commas.
        gps: The trips are GPS traces: a table of trip_id, time, lon and lat, or GPX. Every route
            that could have given them is summed over.
        gps_crs: What the traces' x and y are, if they are not the network's own.
        group: A column of the trips to keep in the saved fit, to compare groups. May be repeated.
    """
    check_out(out, trips, *map.files)
    machines(fitting.ray)
    renames, chosen, given = renamed(columns), fitting.chosen(), dict(vars(reading))
    from ulterior.io.routes.trips import columns_in_features
    from ulterior.io.tables.sources import stored_format

    read: Any = ul.io.read_trips
    if gps:
        if used := [name for name in ("gaps", "drop_broken", "parallel") if given.pop(name)]:
            raise InputError(f"--{used[0].replace('_', '-')} is for lists of links, not for --gps.")
        read, given["crs"] = ul.io.read_traces, gps_crs
    elif gps_crs is not None:
        raise InputError("--gps-crs is for traces: add --gps.")
    groups, names = [*group, *filter(None, [fitting.cluster])], expressions(features)
    with ul.io.shared_columns(renames):
        network, every = map.read(renames), [*names, *(chosen["link_size_at"] or ())]
        if used := [] if gps else columns_in_features(trips, network, every, renames):
            given["attributes"] = used
        is_tuned = fitting.penalty == "auto" or fitting.offsets == "path"
        is_held = gps or group or used or reading.gaps or is_tuned
        if fitting.ray is not None and not is_held and stored_format(trips) == "parquet":
            read = ul.io.open_trips
        observed = read(trips, network, columns=renames, groups=groups, **given)
    deliver(ul.routes.fit(observed, names, **chosen), json, out)


app.command(
    "ulterior.cli.traces:match",
    name="match",
    help="Find the most likely route of each GPS trace.",
    sort_key=0.5,
)


@app.command(sort_key=1)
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
    fitted = load(fit, [trips], tables=[out], predicts=False, several=True)
    from ulterior.routes.populations import score_of

    result = score_of(fitted, ul.io.read_like(fitted, trips, columns=renamed(columns)), length)
    finish(result.trips, result.summary(), result.as_json() if json else None, out)


@app.command(sort_key=2)
def likely(
    fit: Saved,
    pairs: Pairs = None,
    /,
    *,
    pair: _Pair = _NO_PAIR,
    count: Annotated[int, Parameter(name=("--count", "-k"), help="Routes for each pair.")] = 3,
    json: Json = False,
    out: MapOut = None,
) -> None:
    """List the most likely routes between places, with their probabilities."""
    model, ends, columns = _between(fit, pairs, pair, out)
    _finish_routes(model.likely_routes(*ends, count, columns=columns), json, out)


@app.command(sort_key=3)
def sample(
    fit: Saved,
    pairs: Pairs = None,
    /,
    *,
    pair: _Pair = _NO_PAIR,
    count: Annotated[int, Parameter(help="Routes for each pair.")] = 1,
    seed: Seed = 0,
    json: Json = False,
    out: MapOut = None,
) -> None:
    """Draw random routes between places."""
    model, ends, columns = _between(fit, pairs, pair, out)
    _finish_routes(model.sample(*ends, count, columns=columns, seed=seed), json, out)


for _place, (_name, _help) in enumerate(_OF_TRAFFIC.items()):
    app.command(f"ulterior.cli.traffic:{_name}", name=_name, help=_help, sort_key=4 + _place / 4)


@app.command(sort_key=5)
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
    fitted = load(fit, [trips, candidates], tables=[out])
    unweighted = dict.fromkeys(["frequency_weights", "sampling_weights", "weight"])
    possible: Sequence[Any] = ()
    with ul.io.shared_columns(renames := renamed(columns)):
        model, begun = fitted.model, ul.io.read_like(fitted, trips, columns=renames, **unweighted)
        begun = fitted.routes_of(begun)
        if candidates is not None:
            kind, *possible = ul.io.read_destinations(
                candidates, model.network, places=places, columns=renames
            )
            model = model.between(model.ends.origin, kind)
    table = model.destination_probabilities(begun, *possible, top=top)
    dropped = f"\n{counted(begun.n_dropped, 'broken trip')} left out." * (begun.n_dropped > 0)
    content = table | {"n_dropped": begun.n_dropped} if json else None
    finish(table, _first_rows(table, len(table["trip_id"])) + dropped, content, out)


def load(
    path: Path,
    inputs: Sequence[Path | None],
    map_or_table: Path | None = None,
    tables: Sequence[Path | None] = (),
    *,
    predicts: bool = True,
    several: bool = False,
) -> Any:
    """Return the saved fit, or a model as one. With `several`, it may be of a population."""
    from ulterior.routes.given import as_fit

    check_outputs([path, *inputs], map_or_table, tables)
    fit = as_fit(ul.load(path))
    if not isinstance(base := getattr(fit, "base", None), ul.routes.RouteFit):
        raise InputError(f"{path} holds a {type(fit).__name__}, not a fit of routes.")
    if base is not fit and not several:
        raise InputError(
            f"{path} holds several sets of weights, and this command takes one. For them all, "
            "there are routes score, routes flows, routes assign and what-if."
        )
    if predicts:
        fit.require_sound()
    if is_map(map_or_table):
        ul.routes.link_lines(base.network, "A map")
    return fit


def _between(path: Path, table: Path | None, pair: _Pair, out: Path | None) -> tuple[Any, ...]:
    """Return the model between the right kinds of place, the pairs' ends, and their columns."""
    fit = load(path, [table, *pair.files], out)
    start, goal = (pair.from_link, pair.from_node), (pair.to_link, pair.to_node)
    if {start.count(None), goal.count(None)} != {1 if table is None else 2}:
        raise InputError(
            "Give a table of pairs, or else --from-link or --from-node and --to-link or --to-node."
        )
    if table and fit.needed_columns and "demand" not in renamed(pair.columns):
        pair = replace(pair, columns=(*pair.columns, "demand="))  # An income is no demand.
    changes, demand = pair.read(fit.network, table)
    model = fit.model.changed(**changes).with_routes(pair.routes)
    if demand is not None:
        return model.between(*demand.places), (demand.origins, demand.destinations), demand.columns
    model = model.between("link" if start[0] else "node", "link" if goal[0] else "node")
    return model, (start[0] or start[1], goal[0] or goal[1]), None


def _first_rows(table: "ArrayColumns", n_rows: int) -> str:
    shown = zip(*(column[:_ROWS_SHOWN].tolist() for column in table.values()), strict=True)
    rows = [[number(v) if isinstance(v, float) else str(v) for v in row] for row in shown]
    more = f"\n... and {n_rows - len(rows):,} more; --out writes them all." * (n_rows > len(rows))
    return aligned(list(table), rows, text_columns=0) + more


def _finish_routes(routes: "Trips", json: bool, out: Path | None) -> None:
    import numpy as np

    def abridged(links: list[Any]) -> str:
        if len(links) > _LINKS_SHOWN:
            skipped = f"({len(links) - _LINKS_SHOWN + 1} more)"
            links = [*links[: _LINKS_SHOWN - 3], skipped, *links[-2:]]
        return " ".join(map(str, links))

    shown = [abridged(routes[route]) for route in range(min(len(routes), _ROWS_SHOWN))]
    summary = _first_rows(routes.columns | {"links": np.array(shown)}, len(routes))
    content = routes.columns | {"links": [routes[r] for r in range(len(routes))]} if json else None
    finish(routes.table() if out and not is_map(out) else {}, summary, content, out, routes)


def finish(
    table: "ArrayColumns",
    summary: str,
    content: dict[str, Any] | None,
    out: Path | None,
    shapes: "Network | Trips | None" = None,
) -> None:
    """Write `table` to `out`, as a map of `shapes` if it is named so, and print the result."""
    if out is not None and shapes is not None and is_map(out):
        ul.io.write_geojson(shapes, out, table)
    elif out is not None:
        ul.io.write_table(table, out)
    if content is None:
        print_text(summary)
    else:
        print_json(content)
