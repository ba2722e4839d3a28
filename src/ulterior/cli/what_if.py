"""The commands that ask what a change would do: what-ifs, sweeps and elasticities."""

from pathlib import Path
from typing import Annotated, Any, Literal, TypeAlias

from cyclopts import Parameter

import ulterior as ul
from ulterior.cli import options
from ulterior.cli.analyse import Saved
from ulterior.cli.options import Level, Places, Renames, assignments, listed, renamed
from ulterior.cli.outputs import check_outputs
from ulterior.cli.terminal import delivering
from ulterior.core.errors import InputError

Over: TypeAlias = Annotated[
    Literal["long-run", "episode", "step", "observed"] | None,
    Parameter(
        help="What shares and totals are taken over. By default the long run if episodes never "
        "end; or else an episode, or all the trips."
    ),
]
Steps: TypeAlias = Annotated[
    int | None,
    Parameter(help="How many steps to count, from the start or in the long run: 12 for a year."),
]
Show: TypeAlias = Annotated[
    tuple[str, ...], Parameter(help='A quantity to keep and draw: "share of 1". May be repeated.')
]
Picture: TypeAlias = Annotated[
    Path | None, Parameter(help="Draw the result in this .png, .svg or .pdf file.")
]
Travel: TypeAlias = Annotated[
    Path | None,
    Parameter(help="For trips, a table of origin, destination and demand, if not the fitted ones."),
]

_VALUES_IN_A_SWEEP = 21


@delivering
def what_if(
    fit: Saved,
    /,
    *,
    weight: tuple[str, ...] = (),
    scale: tuple[str, ...] = (),
    shift: tuple[str, ...] = (),
    change: Annotated[tuple[str, ...], Parameter(allow_leading_hyphen=True)] = (),
    features: Path | None = None,
    transitions: Path | None = None,
    demand: Travel = None,
    scenario: options.Scenario = options.UNCHANGED,
    routes: options.Routes = None,
    congestion: options.Congestion = options.FREE_FLOW,
    over: Over = None,
    steps: Steps = None,
    sweep: str | None = None,
    per: str | None = None,
    show: Show = (),
    plot: Picture = None,
    level: Level = 0.95,
) -> Any:
    """Predict how behaviour and value move after a change, with intervals: a counterfactual.

    Args:
        weight: A new weight: cost=-2. May be repeated.
        scale: A factor on a weight: price=1.1. May be repeated.
        shift: An amount to add to a weight: school=0.5. May be repeated.
        change: A new value of a column, a feature or an attribute: "cost * 1.1", or "cost = cost +
            toll". May be repeated.
        features: For steps, a features table with new values of some features.
        transitions: For steps, a new transitions table over the same states.
        sweep: NAME=LOW:HIGH[:COUNT], or NAME=1,2,5. Ask at each of these values of a weight or a
            column; or of a name that the changes use, as in --scale price=x --sweep x=0.5:2.
        per: Give the change in welfare too, in units of this feature.
    """
    check_outputs([fit, features, transitions, demand, *scenario.files], picture=plot)
    name, values = _swept(sweep) if sweep else (None, ())
    fitted = _load(fit)
    given = _read(fitted, features, transitions, demand, scenario)
    given |= {"weights": _numbers("--weight", weight, name), "change": change or None}
    given |= {"scale": _numbers("--scale", scale, name), "shift": _numbers("--shift", shift, name)}
    given |= {"over": over, "steps": steps, "per": per, "show": show, "level": level}
    given |= {"routes": routes} | congestion.chosen()
    if name is not None:
        return _drawn(ul.analyse.sweep(fitted, name, values, **given), plot)
    if plot and isinstance(base := fitted.base, ul.routes.RouteFit):
        ul.routes.link_lines(base.network, "A map")
    return _drawn(ul.analyse.what_if(fitted, **given), plot)


@delivering
def elasticities(
    fit: Saved,
    /,
    *,
    to: tuple[str, ...] = (),
    weight: tuple[str, ...] = (),
    by_action: bool = False,
    by_link: Annotated[tuple[str, ...], Parameter(allow_leading_hyphen=True)] = (),
    demand: Travel = None,
    places: Places = None,
    columns: Renames = (),
    over: Over = None,
    steps: Steps = None,
    show: Show = (),
    plot: Picture = None,
    level: Level = 0.95,
) -> Any:
    """Say by how many percent shares, totals and flows move when something rises by 1%.

    Args:
        to: Columns of a model file, features, or attributes of links: cost,time.
        weight: Weights: cost,time. With neither these nor --to, all of them.
        by_action: Change each of --to for one action at a time: own and cross elasticities.
        by_link: Likewise for each of these links: 12,13.
    """
    check_outputs([fit, demand], picture=plot)
    fitted, reading = _load(fit), options.Scenario(places=places, columns=columns)
    found = ul.analyse.elasticities(
        fitted,
        listed(to),
        weights=listed(weight),
        by_action=by_action,
        by_link=listed(by_link),
        show=show,
        level=level,
        over=over,
        steps=steps,
        demand=_read(fitted, None, None, demand, reading)["demand"],
    )
    return _drawn(found, plot)


def _load(path: Path) -> Any:
    from ulterior.estimate.fit import Fit
    from ulterior.routes.given import as_fit

    return Fit.checked(as_fit(ul.load(path)))


def _drawn(result: Any, picture: Path | None) -> Any:
    if picture:
        ul.report.save_plot(result, picture)
    return result


def _swept(text: str) -> tuple[str, Any]:
    import numpy as np

    from ulterior.analyse.sweeps import MOST_VALUES

    ((name, values),) = assignments("--sweep", [text]).items()
    try:
        if ":" not in values:
            return name, [float(value) for value in values.split(",")]
        low, high, count = (values + f":{_VALUES_IN_A_SWEEP}" * (values.count(":") == 1)).split(":")
        return name, np.linspace(float(low), float(high), min(int(count), MOST_VALUES + 1))
    except ValueError as error:
        raise InputError(f"--sweep {text}: write NAME=LOW:HIGH[:COUNT], or NAME=1,2,5.") from error


def _numbers(option: str, texts: tuple[str, ...], swept: str | None) -> dict[str, Any]:
    """Return each weight's number, or the name that is `swept`."""
    given = assignments(option, options.separated(texts))
    numeric = [f"{name}={value}" for name, value in given.items() if value != swept]
    return given | options.numeric_assignments(option, numeric)


def _read(
    fit: Any,
    features: Path | None,
    transitions: Path | None,
    demand: Path | None,
    scenario: options.Scenario,
) -> dict[str, Any]:
    """Return the changes that these tables hold, read as the fit's own were."""
    base, of_steps = fit.base, features or transitions
    if of_steps and not hasattr(base, "mdp"):
        raise InputError("Only a fit of steps takes --features and --transitions.")
    if (any(scenario.files) or demand) and not hasattr(base, "model"):
        raise InputError("Only a fit of trips takes --changes, --add and --demand.")
    with ul.io.shared_columns(renames := renamed(scenario.columns)):
        given, travel = scenario.read(getattr(base, "network", None), demand)
        given |= _new_tables(base, features, transitions, renames) if of_steps else {}
    return given | {"demand": travel}


def _new_tables(
    fit: Any, features: Path | None, transitions: Path | None, renames: dict[str, str]
) -> dict[str, Any]:
    mdp, form = fit.mdp, fit.step_format
    reading: dict[str, Any] = {"columns": getattr(form, "columns", {}) | renames}
    reading["first_step"] = getattr(form, "first_step", None)
    if transitions is not None:
        timing = {"discount": mdp.discount, "horizon": mdp.horizon}
        ends = mdp.states.values[mdp.terminal].tolist()
        mdp = ul.read_mdp(transitions, **timing, terminal=ends, **reading)
    table = features and ul.read_features(features, mdp, use=fit.features.recipe, **reading)
    return {"transitions": transitions and mdp, "features": table}
