"""`ulterior routes assign`, `flows` and `model`: a demand, under fitted or given weights."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Literal, TypeAlias

from cyclopts import Parameter

import ulterior as ul
from ulterior.cli import options
from ulterior.cli.options import Json, Renames, Routes, Scenario, expressions, listed, renamed
from ulterior.cli.outputs import check_outputs, is_map
from ulterior.cli.routes import MapOut, Saved, finish, load
from ulterior.cli.terminal import check_out, deliver
from ulterior.core.errors import InputError

Weights: TypeAlias = Annotated[
    tuple[str, ...],
    Parameter(help="Given weights, by feature: time=-0.5,toll=-0.1.", allow_leading_hyphen=True),
]


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class _Extras:
    """What else to find, and where to write it.

    Args:
        pairs_out: Write a table of each pair's expected utility and skims.
        skims: The attributes or expressions whose expected totals --pairs-out gives. By default,
            the features that are the same for every traveller.
        turns_out: Write a table of the flow on each turn.
        select: Links whose users are wanted: 12,13. It adds selected_flow to --out, and
            selected_demand to --pairs-out.
        plot: Draw the flows in this .png, .svg or .pdf file.
        save: Save the whole result, to report on, plot or load.
    """

    pairs_out: Path | None = None
    skims: tuple[str, ...] = ()
    turns_out: Path | None = None
    select: Annotated[tuple[str, ...], Parameter(allow_leading_hyphen=True)] = ()
    plot: Path | None = None
    save: Path | None = None


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class _Scenario(Scenario):
    """The map has --fill already, and it reaches a fit's network and new links too."""

    fill: Annotated[tuple[str, ...], Parameter(parse=False)] = ()


_NO_EXTRAS, _UNCHANGED = _Extras(), _Scenario()


def assign(
    demand: Path | None = None,
    /,
    *,
    fit: Path | None = None,
    map: options.Map = options.NO_MAP,
    weights: Weights = (),
    routes: Routes = None,
    congestion: options.Congestion = options.FREE_FLOW,
    scenario: _Scenario = _UNCHANGED,
    json: Json = False,
    out: MapOut = None,
    extras: _Extras = _NO_EXTRAS,
) -> None:
    """Load a demand under fitted or given weights, with or without congestion.

    Args:
        demand: A table of origin, destination and demand; an OD matrix; or a TNTP file of trips.
            By default, the fitted trips.
        fit: A file from `routes fit` or `routes model`, in place of --links and --weights.
    """
    is_given = replace(map, fill=()) != options.NO_MAP or bool(weights)
    if is_given == (fit is not None) or (is_given and not (weights and any(map.files))):
        raise InputError("Give --fit FILE; or else --links and --weights, such as time=-0.5.")
    if extras.skims and extras.pairs_out is None:
        raise InputError("--skims are written to a table of pairs. Name one with --pairs-out.")
    if is_given and demand is None:
        raise InputError("Given weights come with no trips. Give a table of demand.")
    tables, chosen = [extras.pairs_out, extras.turns_out], congestion.chosen()
    check_outputs([demand, fit, *map.files, *scenario.files], out, tables, extras.save, extras.plot)
    with ul.io.shared_columns(renames := renamed(scenario.columns)):
        source: Any = load(fit, [], out, several=True) if fit else map.read(renames)
        network = source.base.network if fit else source
        changes, wanted = replace(scenario, fill=map.fill).read(network, demand)
    if is_map(out) or extras.plot:
        ul.routes.link_lines(network, "A map")
    result = ul.routes.assign(
        source,
        wanted,
        weights=None if fit else _numbers(weights),
        routes=routes,
        skims=expressions(extras.skims) or extras.pairs_out is not None,
        turns=extras.turns_out is not None,
        select=listed(extras.select),
        **chosen,
        **changes,
    )
    if extras.save is not None:
        result.save(extras.save)
    for table, path in zip([result.pairs, result.turns or {}], tables, strict=True):
        if path is not None:
            ul.io.write_table(table, path)
    if extras.plot is not None:
        ul.report.save_plot(result, extras.plot, "flows")
    finish(result.links, result.summary(), result.as_json() if json else None, out, result.network)


def flows(
    fit: Saved,
    demand: Path | None = None,
    /,
    *,
    scenario: Scenario = options.UNCHANGED,
    routes: Routes = None,
    json: Json = False,
    out: MapOut = None,
    pairs_out: Annotated[Path | None, Parameter(help="Write each pair's expected utility.")] = None,
) -> None:
    """Predict the flow on each link, and how it moves if links close, change or are added.

    Args:
        demand: A table of origin, destination and demand, or a TNTP file of trips. By default,
            the fitted trips.
    """
    fitted = load(fit, [demand, *scenario.files], out, [pairs_out], several=True)
    changes, wanted = scenario.read(fitted.base.network, demand)
    result = ul.routes.assign(fitted, wanted, routes=routes, **changes)
    if scenario.close or scenario.changes or scenario.add:
        result = result.compared_with(ul.routes.assign(fitted, wanted, routes=routes))
    if pairs_out is not None:
        ul.io.write_table(result.pairs, pairs_out)
    finish(result.links, result.summary(), result.as_json() if json else None, out, result.network)


def model(
    *,
    weights: Weights,
    out: Annotated[Path, Parameter(help="The file, which any command takes in place of a fit.")],
    map: options.Map = options.NO_MAP,
    routes: Routes = None,
    origin: Literal["link", "node"] = "link",
    destination: Literal["link", "node"] = "link",
    demand: Path | None = None,
    places: options.Places = None,
    columns: Renames = (),
    json: Json = False,
) -> None:
    """Save a network with given weights, to predict with and to ask what-ifs of.

    Args:
        origin: For scoring, whether a trip's first link is given, or only its first node.
        destination: Likewise for the end of a trip.
        demand: An example of a demand, if the features use its columns. It sets the ends too.
    """
    from ulterior.routes.given import given_model

    check_out(out, demand, *map.files)
    with ul.io.shared_columns(renames := renamed(columns)):
        network = map.read(renames)
        example = Scenario(places=places, columns=columns).read(network, demand)[1]
    ends = ul.routes.Ends(origin, destination)
    deliver(given_model(network, _numbers(weights), routes, example, ends), json, out)


def _numbers(weights: tuple[str, ...]) -> dict[str, float]:
    return options.numeric_assignments("--weights", expressions(weights))
