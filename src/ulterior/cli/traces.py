"""`ulterior routes match`: the route behind each GPS trace."""

from pathlib import Path

import ulterior as ul
from ulterior.cli import options
from ulterior.cli.options import Json, Renames, renamed
from ulterior.cli.outputs import check_outputs, is_map
from ulterior.cli.terminal import print_json, print_text
from ulterior.core.errors import InputError


def match(
    traces: Path,
    /,
    *,
    streets: options.Map = options.NO_MAP,
    fit: Path | None = None,
    noise: float | None = None,
    max_gap: float | None = None,
    gps_crs: str | None = None,
    columns: Renames = (),
    group: tuple[str, ...] = (),
    json: Json = False,
    out: Path | None = None,
    fixes_out: Path | None = None,
    save: Path | None = None,
) -> None:
    """Find the most likely route of each GPS trace, with a confidence.

    Args:
        traces: A table of trip_id, time, lon and lat; a map of points; or a GPX file or folder.
        fit: A fit of routes, to say which are likely between fixes. It can stand in for --links.
        noise: The standard deviation of a fix's error, in metres. By default it is estimated.
        max_gap: Split a trace where it has no fix for more seconds than this. By default, five
            minutes, or five of the usual intervals if that is longer.
        gps_crs: The coordinate system of the fixes, such as EPSG:32632, if it is not plain.
        group: A column of the traces, such as a traveller or a weight, to copy to the trips. May
            be repeated.
        out: Write the routes as a .csv or .parquet table of trips, or as a map.
        fixes_out: Write a .csv or .parquet table of where each fix was placed.
        save: Save the whole result, to report on, plot or load.
    """
    check_outputs([traces, fit, *streets.files], out, [fixes_out], save)
    from ulterior.routes.given import as_fit

    fitted = fit and as_fit(ul.load(fit))
    if fit and not isinstance(fitted, ul.routes.RouteFit):
        raise InputError(f"{fit} holds a {type(fitted).__name__}, not a fit of routes.")
    with ul.io.shared_columns(renames := renamed(columns)):
        network = fitted.network if fitted and not any(streets.files) else streets.read(renames)
        fixes = ul.io.read_traces(traces, network, crs=gps_crs, columns=renames, groups=group)
    found = ul.routes.match(fixes, noise=noise, model=fitted, max_gap=max_gap)
    if save is not None:
        found.save(save)
    if fixes_out is not None:
        ul.io.write_table(found.fixes(), fixes_out)
    if out is not None and is_map(out):
        ul.io.write_geojson(found.trips, out)
    elif out is not None:
        ul.io.write_table(found.table(), out)
    if json:
        print_json(found.as_json())
    else:
        print_text(found.summary())
