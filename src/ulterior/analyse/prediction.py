"""Does a fit predict? Its scores on unseen data, and what it expects beside what was observed."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ulterior.analyse.results import Analysis
from ulterior.core import text
from ulterior.core.arrays import sums_by
from ulterior.core.checks import check_count
from ulterior.core.cluster.parts import RayAddress, map_parts
from ulterior.core.errors import InputError
from ulterior.core.progress import report
from ulterior.core.text import counted, listing
from ulterior.core.types import Floats, Seed
from ulterior.estimate.estimation import quietly
from ulterior.estimate.fit import Fit
from ulterior.estimate.samples import Sample
from ulterior.routes.given import as_fit
from ulterior.routes.model import RouteModel

_MODELS = ("fitted reward", "behaviour cloning", "chance")


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Check(Analysis):
    """A row for the fitted reward, for behaviour cloning and for chance, on the same split.

    The columns are bits, the mean of log₂ of each observation's probability; accuracy, the share
    of observations that were the model's best guess; and log_likelihood, in all and in nats.
    """

    @property
    def log_likelihood(self) -> float:
        return float(self["log_likelihood"][0])

    @property
    def bits(self) -> float:
        return float(self["bits"][0])

    @property
    def accuracy(self) -> float:
        return float(self["accuracy"][0])


class _Fold(NamedTuple):
    sums: Floats
    loose: tuple[str, ...]


def check(
    fit: Fit | RouteModel,
    held_out: Any = None,
    *,
    folds: int = 5,
    by: str | None = None,
    seed: Seed = 0,
    ray: RayAddress = None,
) -> Check:
    """Score a fit on `held_out` steps or trips, or else by cross-validation on its own.

    Beside it stand chance, and behaviour cloning: the smoothed shares of the choices in each state
    (for trips, on each link toward each destination), from the same training data. Given weights
    have no such data, and stand beside chance alone.

    Args:
        folds: How many parts to split the episodes, or the trips, into.
        by: A kept column, such as the person, whose observations stay in one part.
        ray: The address of a Ray cluster, which then shares the folds.
    """
    fit = _covering(fit, held_out)
    if held_out is not None:
        other = fit.sample_of(held_out)
        own = fit.sample_of(by=by) if fit.has_sample else other
        sums = _sums(fit, own, own.weights, other, other.weights)
        sums = sums if fit.has_sample else sums[::2]  # Cloning has nothing to learn from.
        return _result(other, sums, "held out from the fit", [])
    own = fit.sample_of(by=by)
    own.units.require(check_count("folds", folds, 2), f"Cross-validation in {folds} folds")
    parts, done = _split(own.units.copies, folds, np.random.default_rng(seed)), []
    for fold in map_parts(_fold, (fit, own), parts, ray):
        done.append(fold)
        report("Cross-validating", fraction=len(done) / folds)
    loose = sorted({name for fold in done for name in fold.loose} - {*fit.loose()})
    notes = [
        f"Without some fold, the rest could not fix the weights of: {listing(loose)}. That fold's "
        "score means little."
    ] * bool(loose)
    sums = np.sum([fold.sums for fold in done], axis=0)
    return _result(own, sums, f"{folds}-fold cross-validation by {own.units.name}", notes)


def _covering(fit: Fit | RouteModel, data: Any) -> Fit:
    if isinstance(fit, RouteModel) and data is None:
        raise InputError("Given weights come with no trips. Give some to score them on.")
    return Fit.checked(as_fit(fit)).covering(data)


def _split(copies: Floats, folds: int, rng: np.random.Generator) -> list[Floats]:
    """Return how many copies of each unit each fold holds."""
    single = rng.permutation(np.flatnonzero(copies == 1))
    several = np.where(copies > 1, copies, 0).astype(np.int64)
    counts = rng.multinomial(several, np.full(folds, 1 / folds)).astype(np.float64)
    counts[single, np.arange(len(single)) % folds] = 1
    return [fold for fold in counts.T if fold.any()]


def _fold(whole: tuple[Fit, Sample], held_out: Floats) -> _Fold:
    fit, sample = whole
    rest = sample.units.copies - held_out
    training, testing = sample.units.weights_for(rest), sample.units.weights_for(held_out)
    with quietly():
        fit = fit.resampled(sample, rest)
    return _Fold(_sums(fit, sample, training, sample, testing), fit.loose())


def _sums(fit: Fit, seen: Sample, training: Floats, unseen: Sample, testing: Floats) -> Floats:
    """Return each model's total log-probability and its right guesses, shape (3, 2)."""
    rivals, used = unseen.plain.rivals(seen.plain, training, testing), testing > 0
    found = [fit.score_each(unseen, testing), *rivals]
    return np.array([[np.sum(testing[used] * part[used]) for part in each] for each in found])


def _result(sample: Sample, sums: Floats, how: str, notes: list[str]) -> Check:
    total, each = sample.weights.sum(), sample.observation
    nats, accuracy = sums.T / total
    bits = nats / math.log(2)
    models = _MODELS if len(sums) == len(_MODELS) else _MODELS[::2]
    verdict = f"{'better' if nats[0] > nats[1] else 'worse'} than {models[1]}"
    verdict = verdict if nats[0] > nats[-1] else "no better than chance"
    rivals = listing(
        f"{score:.4g} for {name}" for score, name in zip(bits[1:], models[1:], strict=True)
    )
    if math.isinf(nats[0]):
        notes.append(f"The fit holds at least one {each} to be impossible.")
    return Check(
        heading="Does it predict?",
        statement=(
            f"On unseen {each}s the fit predicts {verdict}. Its best guess is right for "
            f"{accuracy[0]:.1%} of them. It scores {bits[0]:.4g} bits for each, against "
            f"{rivals}; nearer zero is better."
        ),
        about={"Scored on": f"{counted(round(total), each)}, {how}"},
        columns={
            "model": models,
            "bits": bits,
            "accuracy": accuracy,
            "log_likelihood": sums[:, 0],
        },
        notes=tuple(notes),
    )


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class ChoiceRates(Analysis):
    """For each state seen: its decisions, and the observed and fitted share of `action`.

    Attributes:
        variables: The columns that hold the variables which the states are made of.
        action_name: What a reader knows the action by.
    """

    action: Any
    variables: tuple[str, ...] = ()
    action_name: str = ""


def feature_counts(fit: Fit | RouteModel, data: Any = None) -> Analysis:
    """Return each feature's total over the fit's own data, or over `data`, and its expectation.

    The expectation is given where each trip began and ended, or where each episode began and was
    cut. On its own data a fit matches the totals closely by construction, and for trips exactly,
    unless they are nested.
    """
    fit = _covering(fit, data)
    observed, expected = fit.feature_counts(fit.sample_of(data))
    names = fit.base.names[: len(fit.base.names) - len(fit.base.unrewarded)]
    observed, expected = observed[: len(names)], expected[: len(names)]
    sizes = np.maximum(np.abs(observed), np.abs(expected))
    gaps = np.abs(observed - expected) / np.where(sizes > 0, sizes, 1)
    worst = int(gaps.argmax())
    statement = (
        f"The largest relative gap is in {names[worst]}: {text.number(observed[worst], 5)} "
        f"observed, {text.number(expected[worst], 5)} expected."
    )
    return Analysis(
        heading="Observed and expected features",
        statement=statement if gaps[worst] > 1e-5 else "Every total is what the fit expects.",
        columns={"feature": names, "observed": observed, "expected": expected},
        notes=("A fit tends to match its own totals. Held-out data are a harder test.",)
        * (data is None),
    )


def action_shares(fit: Fit | RouteModel, data: Any = None) -> Analysis:
    """Return each action's share of the decisions, observed and expected in the same states.

    For trips the actions are links, and the table gives how often each is travelled.
    """
    fit = _covering(fit, data)
    kind, labels, observed, expected = fit.uses(fit.sample_of(data))
    if kind == "link":
        misplaced = np.abs(observed - expected).sum() / observed.sum()
        return Analysis(
            heading="Observed and expected use of links",
            statement=f"Link by link, the gaps come to {misplaced:.1%} of all traffic.",
            columns={"link_id": labels.values, "observed": observed, "expected": expected}
            | {"gap": observed - expected},
            ranked_by="gap",
        )
    observed, expected = observed / observed.sum(), expected / expected.sum()
    worst = int(np.abs(observed - expected).argmax())
    name = fit.action_name(labels[worst])
    statement = (
        f"The largest gap is for {name}: {observed[worst]:.2%} of decisions, "
        f"where the fit expects {expected[worst]:.2%}."
    )
    if abs(observed[worst] - expected[worst]) < 1e-4:
        statement = "Every action is taken as often as the fit expects."
    return Analysis(
        heading="Observed and expected actions",
        statement=statement,
        columns={"action": labels.values, "observed": observed, "expected": expected},
    )


def choice_rates(fit: Fit, action: Any = None, data: Any = None) -> ChoiceRates:
    """Return the observed and the fitted rate of `action`, by default the rarest, in each state."""
    fit = Fit.checked(fit).covering(data)
    sample = fit.sample_of(data)
    observed, expected = fit.entry_counts(sample)
    if (actions := sample.choices.actions) is None or (states := sample.choices.states) is None:
        raise fit.refusal("give choice rates by state")
    totals = sums_by(actions.codes, observed)
    rarest = int(np.where(totals > 0, totals, np.inf).argmin())
    chosen = rarest if action is None else actions.labels.index(action, "action")
    is_chosen, visits = actions.codes == chosen, sums_by(states.codes, observed)
    seen = np.flatnonzero(visits * sums_by(states.codes, 1.0 * is_chosen))
    columns = {"state": states.labels.values[seen], "decisions": visits[seen]}
    for header, counts in (("observed", observed), ("fitted", expected)):
        columns[header] = sums_by(states.codes, counts * is_chosen)[seen] / visits[seen]
    variables = {k: values[seen] for k, values in fit.variables.items() if k not in columns}
    name = fit.action_name(actions.labels[chosen])
    seen_rate, fitted = np.average(columns["observed"], weights=visits[seen]), columns["fitted"]
    return ChoiceRates(
        heading=f"How often {name} is chosen",
        statement=(
            f"It is chosen in {seen_rate:.2%} of the decisions that offer it. From state to state, "
            f"the fitted rate runs from {fitted.min():.2%} to {fitted.max():.2%}."
        ),
        columns=columns | variables,
        action=actions.labels[chosen],
        variables=tuple(variables),
        action_name=name,
    )
