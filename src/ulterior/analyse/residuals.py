"""What was observed, beside what a fit expects."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ulterior.analyse.results import Analysis
from ulterior.core import text
from ulterior.core.arrays import sums_by
from ulterior.estimate.fit import Fit


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class ChoiceRates(Analysis):
    """For each state seen: its decisions, and the observed and fitted share of `action`."""

    action: Any


def feature_counts(fit: Fit, data: Any = None) -> Analysis:
    """Return each feature's total over the fit's own data, or over `data`, and its expectation.

    The expectation is given where each trip began and ended, or where each episode began and was
    cut. On its own data a fit matches the totals closely by construction, and for trips exactly.
    """
    observed, expected = Fit.checked(fit).feature_counts(fit.sample_of(data))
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
    kind, labels, observed, expected = Fit.checked(fit).uses(fit.sample_of(data))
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
    return Analysis(
        heading="Observed and expected actions",
        statement=(
            f"The largest gap is for {labels[worst]}: {observed[worst]:.2%} of decisions, "
            f"where the fit expects {expected[worst]:.2%}."
        ),
        columns={"action": labels.values, "observed": observed, "expected": expected},
    )


def choice_rates(fit: Fit, action: Any = None, data: Any = None) -> ChoiceRates:
    """Return the observed and the fitted rate of `action`, by default the rarest, in each state."""
    sample = Fit.checked(fit).sample_of(data)
    observed, expected = fit.entry_counts(sample)
    if (actions := sample.choices.actions) is None or (states := sample.choices.states) is None:
        raise fit.refusal("give choice rates by state")
    totals = sums_by(actions.codes, observed)
    rarest = int(np.where(totals > 0, totals, np.inf).argmin())
    chosen = rarest if action is None else actions.labels.index(action, "action")
    is_chosen, visits = actions.codes == chosen, sums_by(states.codes, observed)
    seen = np.intersect1d(states.codes[is_chosen], np.flatnonzero(visits))
    columns = {"state": states.labels.values[seen], "decisions": visits[seen]}
    for header, counts in (("observed", observed), ("fitted", expected)):
        columns[header] = sums_by(states.codes, counts * is_chosen)[seen] / visits[seen]
    return ChoiceRates(
        heading=f"How often {actions.labels[chosen]} is chosen",
        statement="The observed and the fitted rate in each state that offers it.",
        columns=columns,
        action=actions.labels[chosen],
    )
