"""`ulterior routes`: fit a model of route choice to trips, and predict with it."""

from pathlib import Path
from typing import Annotated, Literal

from cyclopts import App, Parameter

import ulterior as ul
from ulterior.cli import routes_predictions as predictions
from ulterior.cli.options import (
    Checkpoint,
    Errors,
    Fixed,
    Json,
    Out,
    Ray,
    Renames,
    assignments,
    numeric_assignments,
    renamed,
)
from ulterior.cli.terminal import check_cluster, check_out, deliver

app = App(
    name="routes",
    help="Fit a model of route choice to trips, and predict routes and flows with it.",
)


@app.command(sort_key=0)
def fit(
    trips: Path,
    /,
    *,
    features: tuple[str, ...],
    links: Path | None = None,
    turns: Path | None = None,
    nodes: Path | None = None,
    crs: str | None = None,
    origin: Literal["link", "node"] | None = None,
    destination: Literal["link", "node"] | None = None,
    first_arrival: bool = False,
    offsets: Literal["link", "turn"] | None = None,
    penalty: float | Literal["auto"] = 1.0,
    fixed: Fixed = (),
    l2: Annotated[float, Parameter(name="--l2")] = 0.0,
    errors: Errors = None,
    cluster: str | None = None,
    max_iterations: int = 5000,
    columns: Renames = (),
    fill: tuple[str, ...] = (),
    drop_broken: bool = False,
    parallel: str | None = None,
    frequency_weights: str | None = None,
    sampling_weights: str | None = None,
    weight: str | None = None,
    group: tuple[str, ...] = (),
    checkpoint: Checkpoint = None,
    ray: Ray = None,
    json: Json = False,
    out: Out = None,
) -> None:
    """Find what travellers trade off when they choose a route.

    Args:
        trips: A table of trip_id, step, and link_id or node_id; or a row for each trip, with a
            list under links or nodes.
        features: Attributes of links or turns; constant, u_turn, left_turn or right_turn; a
            category, as road=main; or an expression, as log(length)*road. Separate them by commas.
        links: A table of link_id, from_node, to_node and attributes; or a GMNS table or folder,
            or a TNTP or GeoJSON file.
        turns: A table of from_link, to_link and attributes, which are then the only turns; or
            GMNS movements.
        nodes: A table of node_id, with lon and lat or x and y for turn angles and maps, and perhaps
            zone_id and is_centroid.
        crs: What x and y are: degrees, planar, or a code such as EPSG:4326.
        origin: Whether a trip's first link is given, or only its first node. By default, whichever
            the trips list.
        destination: Likewise for the end of a trip.
        first_arrival: A trip must end the first time that it reaches its destination.
        offsets: Also fit a penalised reward for each link, or for each turn.
        penalty: The L2 penalty on the offsets; auto chooses it on a fifth of the trips.
        l2: An L2 penalty on the features' weights.
        cluster: The column by which robust errors are clustered. By default, the trip.
        max_iterations: The most steps that the fit may take.
        fill: A value for an attribute's blanks: lanes=1. May be repeated.
        drop_broken: Leave out, and count, trips with a gap or an unknown label.
        parallel: Where several links join two nodes of a trip, take the least of this attribute.
        frequency_weights: The column that says how many identical trips each one stands for.
        sampling_weights: The column of inverse probabilities of being in the sample.
        weight: A column of weights of no stated kind, which are taken as sampling weights.
        group: A column of the trips to keep in the saved fit, to compare groups. May be repeated.
    """
    in_folder = links.glob("*.csv") if links and links.is_dir() else ()
    check_out(out, trips, links, turns, nodes, *in_folder)
    check_cluster(ray)
    renames, held = renamed(columns), numeric_assignments("--fix", fixed)
    from ulterior.io.tables.sources import is_parquet

    is_held = ray is None or group or penalty == "auto" or not is_parquet(trips)
    with ul.io.shared_columns(renames):
        network = ul.io.read_network(
            links, turns, nodes, crs=crs, columns=renames, fill=assignments("--fill", fill)
        )
        observed = (ul.io.read_trips if is_held else ul.io.open_trips)(
            trips,
            network,
            columns=renames,
            drop_broken=drop_broken,
            parallel=parallel,
            frequency_weights=frequency_weights,
            sampling_weights=sampling_weights,
            weight=weight,
            groups=[*group, cluster] if cluster else group,
        )
    result = ul.routes.fit(
        observed,
        ",".join(features),
        origin=origin,
        destination=destination,
        first_arrival=first_arrival,
        offsets=offsets,
        penalty=penalty,
        fixed=held,
        l2=l2,
        errors=errors,
        cluster=cluster,
        max_iterations=max_iterations,
        checkpoint=checkpoint,
        ray=ray,
    )
    deliver(result, json, out)


for _place, _command in enumerate(predictions.COMMANDS, 1):
    app.command(_command, sort_key=_place)
