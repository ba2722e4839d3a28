"""What was observed, beside what a fit expects."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ulterior.analyse.results import Analysis
from ulterior.analyse.studies import study_of
from ulterior.analyse.study_of_steps import StudyOfSteps
from ulterior.analyse.study_of_trips import StudyOfTrips
from ulterior.core import text
from ulterior.core.arrays import sums_by
from ulterior.core.errors import InputError
from ulterior.core.types import Floats, Ints
from ulterior.estimate.results import Fit


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class ChoiceRates(Analysis):
    """For each state seen: its decisions, and the observed and fitted share of `action`."""

    action: Any


def feature_counts(fit: Fit, data: Any = None) -> Analysis:
    """Return each feature's total over the fit's own data, or over `data`, and its expectation.

    The expectation is given where each trip began and ended, or where each episode began and was
    cut. On its own data a fit matches the totals closely by construction, and for trips exactly.
    """
    study = study_of(fit, data)
    observed, expected = study.feature_counts()
    sizes = np.maximum(np.abs(observed), np.abs(expected))
    gaps = np.abs(observed - expected) / np.where(sizes > 0, sizes, 1)
    worst = int(gaps.argmax())
    statement = (
        f"The largest relative gap is in {fit.names[worst]}: {text.number(observed[worst], 5)} "
        f"observed, {text.number(expected[worst], 5)} expected."
    )
    return Analysis(
        heading="Observed and expected features",
        statement=statement if gaps[worst] > 1e-5 else "Every total is what the fit expects.",
        columns={"feature": fit.names, "observed": observed, "expected": expected},
        notes=("A fit tends to match its own totals. Held-out data are a harder test.",)
        * (data is None),
    )


def action_shares(fit: Fit, data: Any = None) -> Analysis:
    """Return each action's share of the decisions, observed and expected in the same states.

    For trips the actions are links, and the table gives how often each is travelled.
    """
    study = study_of(fit, data)
    if isinstance(study, StudyOfTrips):
        observed, expected = study.link_counts()
        misplaced = np.abs(observed - expected).sum() / observed.sum()
        links = study.fit.network.links.values
        return Analysis(
            heading="Observed and expected use of links",
            statement=f"Link by link, the gaps come to {misplaced:.1%} of all traffic.",
            columns={"link_id": links, "observed": observed, "expected": expected}
            | {"gap": observed - expected},
            ranked_by="gap",
        )
    assert isinstance(study, StudyOfSteps)
    mdp, (pairs, *counts) = study.fit.mdp, _entry_counts(study)
    observed, expected = (
        sums_by(mdp.pairs.actions[pairs], each, mdp.n_actions) / each.sum() for each in counts
    )
    worst = int(np.abs(observed - expected).argmax())
    return Analysis(
        heading="Observed and expected actions",
        statement=(
            f"The largest gap is for {mdp.actions[worst]}: {observed[worst]:.2%} of decisions, "
            f"where the fit expects {expected[worst]:.2%}."
        ),
        columns={"action": mdp.actions.values, "observed": observed, "expected": expected},
    )


def choice_rates(fit: Fit, action: Any = None, data: Any = None) -> ChoiceRates:
    """Return the observed and the fitted rate of `action`, by default the rarest, in each state."""
    study = study_of(fit, data)
    if not isinstance(study, StudyOfSteps):
        raise InputError("Trips have no choice rates by state; action_shares compares their links.")
    mdp, (pairs, observed, expected) = study.fit.mdp, _entry_counts(study)
    actions = mdp.pairs.actions[pairs]
    totals = sums_by(actions, observed)
    rarest = int(np.where(totals > 0, totals, np.inf).argmin())
    chosen = rarest if action is None else mdp.actions.index(action, "action")
    states, is_chosen = mdp.pairs.states[pairs], actions == chosen
    visits = sums_by(states, observed)
    seen = np.intersect1d(states[is_chosen], np.flatnonzero(visits))
    rates = [
        sums_by(states, each * is_chosen)[seen] / visits[seen] for each in (observed, expected)
    ]
    return ChoiceRates(
        heading=f"How often {mdp.actions[chosen]} is chosen",
        statement="The observed and the fitted rate in each state that offers it.",
        columns={"state": mdp.states.values[seen], "decisions": visits[seen]}
        | dict(zip(("observed", "fitted"), rates, strict=True)),
        action=mdp.actions[chosen],
    )


def _entry_counts(study: StudyOfSteps) -> tuple[Ints, Floats, Floats]:
    """Return the pair of each entry of the menus, and its observed and expected count."""
    choices, (times, pairs) = study.choices(), study.entries()
    observed = choices.counts(study.weights)
    rates = study.fit.policy.probabilities_of(times, pairs)
    return pairs, observed, choices.menu_totals(observed) * rates
