"""The commands that ask questions of a saved fit, whether of steps or of trips."""

from collections import Counter
from pathlib import Path
from typing import Annotated, Any, TypeAlias

from cyclopts import Parameter

import ulterior as ul
from ulterior.cli import options
from ulterior.cli.options import (
    Level,
    NewOptions,
    Ray,
    Renames,
    Seed,
    listed,
    numeric_assignments,
    renamed,
)
from ulterior.cli.terminal import delivering
from ulterior.core.errors import InputError

Saved: TypeAlias = Annotated[Path, Parameter(help="A file from `fit --out` or `routes fit --out`.")]
By: TypeAlias = Annotated[
    str | None, Parameter(help="A kept column, such as the person, whose rows stay together.")
]
Vary: TypeAlias = Annotated[
    tuple[str, ...], Parameter(help="The features whose weights differ: a,b. By default, all.")
]


@delivering
def check(
    fit: Saved,
    held_out: Path | None = None,
    /,
    *,
    features: NewOptions = None,
    folds: int = 5,
    by: By = None,
    seed: Seed = 0,
    columns: Renames = (),
    ray: Ray = None,
) -> Any:
    """Say how well a fit predicts, beside behaviour cloning and chance.

    Args:
        held_out: Other steps or trips, read as the fitted ones were. By default, cross-validate.
        folds: How many parts to cross-validate in.
    """
    fitted = ul.load(fit)
    data = held_out and ul.io.read_like(
        fitted, held_out, columns=renamed(columns), features=features
    )
    return ul.analyse.check(fitted, data, folds=folds, by=by, seed=seed, ray=ray)


@delivering
def counts(
    fit: Saved,
    held_out: Path | None = None,
    /,
    *,
    features: NewOptions = None,
    actions: bool = False,
    rate_of: str | None = None,
    columns: Renames = (),
) -> Any:
    """Set the observed totals of the features beside those that a fit expects.

    Args:
        held_out: Other steps or trips. By default, the fitted ones.
        actions: Compare the share of each action, or the use of each link, instead.
        rate_of: Compare how often this action is taken in each state, instead.
    """
    if actions and rate_of is not None:
        raise InputError("Give --actions or --rate-of, not both.")
    fitted = ul.load(fit)
    data = held_out and ul.io.read_like(
        fitted, held_out, columns=renamed(columns), features=features
    )
    if rate_of is not None:
        return ul.analyse.choice_rates(fitted, rate_of, data)
    return (ul.analyse.action_shares if actions else ul.analyse.feature_counts)(fitted, data)


@delivering
def compare(*fits: Path, test: bool = False) -> Any:
    """Put several fits of the same data in one table, with AIC and BIC.

    Args:
        fits: Saved fits, which are named after their files.
        test: Test the simpler of two against the other by their likelihood ratio, instead.
    """
    stems = Counter(path.stem for path in fits)
    named = {path.stem if stems[path.stem] == 1 else str(path): ul.load(path) for path in fits}
    if test and len(named) != 2:
        raise InputError("A likelihood-ratio test takes two different fits.")
    return ul.analyse.likelihood_ratio(*named.values()) if test else ul.analyse.compare(named)


@delivering
def ratios(fit: Saved, /, *, per: str, level: Level = 0.95) -> Any:
    """Give every weight in units of one of them, with intervals.

    Args:
        per: The feature to divide by, such as minutes or a price.
    """
    return ul.analyse.ratios(ul.load(fit), per, level)


@delivering
def bootstrap(
    fit: Saved,
    /,
    *,
    replicates: int = 200,
    by: By = None,
    level: Level = 0.95,
    seed: Seed = 0,
    ray: Ray = None,
) -> Any:
    """Refit to resampled episodes or trips, with any counted transitions counted again.

    Args:
        replicates: How many samples to draw.
    """
    return ul.analyse.bootstrap(ul.load(fit), replicates, by=by, level=level, seed=seed, ray=ray)


@delivering
def discount(fit: Saved, /, *, level: Level = 0.95) -> Any:
    """Estimate the discount by profile likelihood."""
    return ul.analyse.profile_discount(ul.load(fit), level)


@delivering
def what_if(
    fit: Saved,
    /,
    *,
    weight: tuple[str, ...] = (),
    scale: tuple[str, ...] = (),
    change: Annotated[tuple[str, ...], Parameter(allow_leading_hyphen=True)] = (),
    features: Path | None = None,
    transitions: Path | None = None,
    demand: Path | None = None,
    scenario: options.Scenario = options.UNCHANGED,
    level: Level = 0.95,
) -> Any:
    """Predict how behaviour and value move after a change, with intervals.

    Args:
        weight: A new weight: cost=-2. May be repeated.
        scale: A factor on a weight: price=1.1. May be repeated.
        change: For a model file, a column's new value: "cost * 1.1", or "cost = cost + toll". May
            be repeated.
        features: For steps, a features table with new values of some features.
        transitions: For steps, a new transitions table over the same states.
        demand: For trips, a table of origin, destination and demand. By default, the fitted trips.
    """
    fitted, of_steps = ul.load(fit), features or transitions
    if of_steps and not hasattr(fitted, "mdp"):
        raise InputError("Only a fit of steps takes --features and --transitions.")
    if (scenario.changes or demand) and not hasattr(fitted, "model"):
        raise InputError("Only a fit of trips takes --changes and --demand.")
    with ul.io.shared_columns(renames := renamed(scenario.columns)):
        given, travel = scenario.read(fitted, demand)
        given.update(demand=travel, columns=change or None)
        given |= _new_tables(fitted, features, transitions, renames) if of_steps else {}
    weights = numeric_assignments("--weight", weight)
    factors = numeric_assignments("--scale", scale)
    return ul.analyse.what_if(fitted, weights=weights, scale=factors, level=level, **given)


@delivering
def groups(fit: Saved, column: str, /, *, vary: Vary = ()) -> Any:
    """Let weights differ between the categories in a column.

    Args:
        column: One that the fit kept, by its `--group`.
    """
    return ul.analyse.by_group(ul.load(fit), column, listed(vary) or None)


@delivering
def classes(
    fit: Saved,
    /,
    *,
    count: int = 2,
    vary: Vary = (),
    by: By = None,
    starts: int = 4,
    seed: Seed = 0,
) -> Any:
    """Find latent classes of episodes or trips, each with weights of its own.

    Args:
        count: How many classes.
        starts: How many starting points to optimise from.
    """
    fitted, names = ul.load(fit), listed(vary) or None
    return ul.analyse.latent_classes(fitted, count, vary=names, by=by, starts=starts, seed=seed)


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
