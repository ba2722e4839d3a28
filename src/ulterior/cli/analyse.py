"""The commands that ask questions of a saved fit, whether of steps or of trips."""

from collections import Counter
from pathlib import Path
from typing import Annotated, Any, TypeAlias

from cyclopts import Parameter

import ulterior as ul
from ulterior.cli.options import (
    Json,
    Level,
    Places,
    Ray,
    Renames,
    Seed,
    listed,
    numeric_assignments,
    renamed,
)
from ulterior.cli.terminal import check_cluster, check_out, deliver
from ulterior.core.errors import InputError

Saved: TypeAlias = Annotated[Path, Parameter(help="A file from `fit --out` or `routes fit --out`.")]
Out: TypeAlias = Annotated[
    Path | None, Parameter(help="Save the result, for `export`, `plot` or `report`.")
]
By: TypeAlias = Annotated[
    str | None, Parameter(help="A kept column, such as the person, whose rows stay together.")
]
Vary: TypeAlias = Annotated[
    tuple[str, ...], Parameter(help="The features whose weights differ: a,b. By default, all.")
]


def check(
    fit: Saved,
    held_out: Path | None = None,
    /,
    *,
    folds: int = 5,
    by: By = None,
    seed: Seed = 0,
    columns: Renames = (),
    ray: Ray = None,
    json: Json = False,
    out: Out = None,
) -> None:
    """Say how well a fit predicts, beside behaviour cloning and chance.

    Args:
        held_out: Other steps or trips, read as the fitted ones were. By default, cross-validate.
        folds: How many parts to cross-validate in.
    """
    fitted = _opened(fit, out, held_out, ray=ray)
    data = held_out and ul.io.read_like(fitted, held_out, columns=renamed(columns))
    result = ul.analyse.check(fitted, data, folds=folds, by=by, seed=seed, ray=ray)
    deliver(result, json, out)


def counts(
    fit: Saved,
    held_out: Path | None = None,
    /,
    *,
    actions: bool = False,
    rate_of: str | None = None,
    columns: Renames = (),
    json: Json = False,
    out: Out = None,
) -> None:
    """Set the observed totals of the features beside those that a fit expects.

    Args:
        held_out: Other steps or trips. By default, the fitted ones.
        actions: Compare the share of each action, or the use of each link, instead.
        rate_of: Compare how often this action is taken in each state, instead.
    """
    if actions and rate_of is not None:
        raise InputError("Give --actions or --rate-of, not both.")
    fitted = _opened(fit, out, held_out)
    data = held_out and ul.io.read_like(fitted, held_out, columns=renamed(columns))
    if rate_of is not None:
        deliver(ul.analyse.choice_rates(fitted, rate_of, data), json, out)
    else:
        compared = ul.analyse.action_shares if actions else ul.analyse.feature_counts
        deliver(compared(fitted, data), json, out)


def compare(*fits: Path, test: bool = False, json: Json = False, out: Out = None) -> None:
    """Put several fits of the same data in one table, with AIC and BIC.

    Args:
        fits: Saved fits, which are named after their files.
        test: Test the simpler of two against the other by their likelihood ratio, instead.
    """
    check_out(out, *fits)
    stems = Counter(path.stem for path in fits)
    named = {path.stem if stems[path.stem] == 1 else str(path): ul.load(path) for path in fits}
    if test and len(named) != 2:
        raise InputError("A likelihood-ratio test takes two different fits.")
    result = ul.analyse.likelihood_ratio(*named.values()) if test else ul.analyse.compare(named)
    deliver(result, json, out)


def ratios(
    fit: Saved, /, *, per: str, level: Level = 0.95, json: Json = False, out: Out = None
) -> None:
    """Give every weight in units of one of them, with intervals.

    Args:
        per: The feature to divide by, such as minutes or a price.
    """
    deliver(ul.analyse.ratios(_opened(fit, out), per, level), json, out)


def bootstrap(
    fit: Saved,
    /,
    *,
    replicates: int = 200,
    by: By = None,
    level: Level = 0.95,
    seed: Seed = 0,
    ray: Ray = None,
    json: Json = False,
    out: Out = None,
) -> None:
    """Refit to resampled episodes or trips, with any counted transitions counted again.

    Args:
        replicates: How many samples to draw.
    """
    fitted = _opened(fit, out, ray=ray)
    result = ul.analyse.bootstrap(fitted, replicates, by=by, level=level, seed=seed, ray=ray)
    deliver(result, json, out)


def discount(fit: Saved, /, *, level: Level = 0.95, json: Json = False, out: Out = None) -> None:
    """Estimate the discount by profile likelihood."""
    deliver(ul.analyse.profile_discount(_opened(fit, out), level), json, out)


def what_if(
    fit: Saved,
    /,
    *,
    weight: tuple[str, ...] = (),
    scale: tuple[str, ...] = (),
    features: Path | None = None,
    transitions: Path | None = None,
    close: Annotated[tuple[str, ...], Parameter(allow_leading_hyphen=True)] = (),
    changes: Path | None = None,
    demand: Path | None = None,
    places: Places = None,
    columns: Renames = (),
    level: Level = 0.95,
    json: Json = False,
    out: Out = None,
) -> None:
    """Predict how behaviour and value move after a change, with intervals.

    Args:
        weight: A new weight: cost=-2. May be repeated.
        scale: A factor on a weight: price=1.1. May be repeated.
        features: For steps, a features table with new values of some features.
        transitions: For steps, a new transitions table over the same states.
        close: For trips, links to close: 12,13.
        changes: For trips, new attributes, in a table by link_id or by from_link, to_link.
        demand: For trips, a table of origin, destination and demand. By default, the fitted trips.
    """
    fitted = _opened(fit, out, features, transitions, changes, demand)
    if (features or transitions) and not hasattr(fitted, "mdp"):
        raise InputError("Only a fit of steps takes --features and --transitions.")
    if (changes or demand) and not hasattr(fitted, "model"):
        raise InputError("Only a fit of trips takes --changes and --demand.")
    with ul.io.shared_columns(renames := renamed(columns)):
        given = (
            _new_tables(fitted, features, transitions, renames) if features or transitions else {}
        )
        if changes:
            given["attributes"] = ul.io.read_changes(changes, fitted.network, columns=renames)
        if demand:
            given["demand"] = ul.io.read_demand(
                demand, fitted.network, places=places, columns=renames
            )
    result = ul.analyse.what_if(
        fitted,
        weights=numeric_assignments("--weight", weight),
        scale=numeric_assignments("--scale", scale),
        close=listed(close),
        level=level,
        **given,
    )
    deliver(result, json, out)


def groups(
    fit: Saved, column: str, /, *, vary: Vary = (), json: Json = False, out: Out = None
) -> None:
    """Let weights differ between the categories in a column.

    Args:
        column: One that the fit kept, by its `--group`.
    """
    deliver(ul.analyse.by_group(_opened(fit, out), column, listed(vary) or None), json, out)


def classes(
    fit: Saved,
    /,
    *,
    count: int = 2,
    vary: Vary = (),
    by: By = None,
    starts: int = 4,
    seed: Seed = 0,
    json: Json = False,
    out: Out = None,
) -> None:
    """Find latent classes of episodes or trips, each with weights of its own.

    Args:
        count: How many classes.
        starts: How many first guesses to climb from.
    """
    result = ul.analyse.latent_classes(
        _opened(fit, out), count, vary=listed(vary) or None, by=by, starts=starts, seed=seed
    )
    deliver(result, json, out)


def _opened(path: Path, out: Path | None, *inputs: Path | None, ray: str | None = None) -> Any:
    check_out(out, path, *inputs)
    check_cluster(ray)
    return ul.load(path)


def _new_tables(
    fit: Any, features: Path | None, transitions: Path | None, renames: dict[str, str]
) -> dict[str, Any]:
    mdp, columns = fit.mdp, getattr(fit.step_format, "columns", {}) | renames
    if transitions is not None:
        timing = {"discount": mdp.discount, "horizon": mdp.horizon}
        ends = mdp.states.values[mdp.terminal].tolist()
        mdp = ul.read_mdp(transitions, **timing, terminal=ends, columns=columns)
    return {
        "transitions": transitions and mdp,
        "features": features
        and ul.read_features(features, mdp, use=fit.features.recipe, columns=columns),
    }
