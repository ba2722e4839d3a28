"""The commands that ask questions of a saved fit, whether of steps or of trips."""

from collections import Counter
from pathlib import Path
from typing import Annotated, Any, TypeAlias

from cyclopts import Parameter

import ulterior as ul
from ulterior.cli.options import (
    Level,
    NewOptions,
    Ray,
    Renames,
    Seed,
    held_out_like,
    listed,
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
    data = held_out_like(fitted, held_out, columns, features)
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
    data = held_out_like(fitted, held_out, columns, features)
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


@delivering
def random(
    fit: Saved,
    /,
    *,
    vary: Vary = (),
    by: By = None,
    draws: int | None = None,
    log_normal: tuple[str, ...] = (),
    correlated: bool = False,
    seed: Seed = 0,
) -> Any:
    """Fit a mixed logit: each person draws weights once, from a distribution.

    Args:
        draws: By default, enough that more would not move a weight by a tenth of its error.
        log_normal: Features whose weights are random and keep one sign: a,b. Others are normal.
        correlated: Fit the correlations among the random weights too.
    """
    form: dict[str, Any] = {"log_normal": listed(log_normal), "correlated": correlated}
    names = listed(vary) or None
    return ul.analyse.random_weights(ul.load(fit), names, by=by, draws=draws, seed=seed, **form)


@delivering
def drift(
    fit: Saved,
    /,
    *,
    vary: Vary = (),
    along: str = "step",
    knots: int = 5,
    unforeseen: bool = False,
) -> Any:
    """Let weights be smooth functions of time.

    Args:
        along: The step, or a kept column of numbers or dates.
        knots: How many values each curve passes through. Two give a straight line.
        unforeseen: Though there is a horizon, the decider takes the present weights to last.
    """
    names, foreseen = listed(vary) or None, False if unforeseen else None
    return ul.analyse.drift(ul.load(fit), names, along=along, knots=knots, foreseen=foreseen)
