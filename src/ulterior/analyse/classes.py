"""Latent classes: weights that differ between kinds of decider that no column names."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from ulterior.analyse.class_likelihood import ClassLikelihood, FirstClimb
from ulterior.analyse.results import Analysis
from ulterior.analyse.stacking import Stack, StackedFit
from ulterior.analyse.studies import study_of
from ulterior.analyse.study import Study
from ulterior.core.checks import check_count
from ulterior.core.progress import report
from ulterior.core.text import counted, listing
from ulterior.core.types import Floats, Seed
from ulterior.estimate.estimation import estimate
from ulterior.estimate.results import Fit
from ulterior.model.labels import Labels

_MOST_STEPS = 100


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class ClassFit(StackedFit):
    """Weights named "feature [class k]", shared ones, and each class's log odds against the first.

    Attributes:
        shares: Of the classes, which are numbered from 1, the largest first.
        membership: A table of each episode or trip, its likeliest class, and its chance of each.
    """

    shares: Floats
    membership: Analysis

    def title(self) -> str:
        return f"{len(self.shares)} latent classes"

    def finding(self) -> str:
        sizes = (
            f"The classes hold {listing(f'{share:.1%}' for share in self.shares)} of the sample."
        )
        if np.isnan(gain := self.pooled.bic - self.bic):
            return sizes
        preferred = "them to one class" if gain > 0 else "one class to them"
        return f"{sizes} BIC prefers {preferred}, by {abs(gain):,.1f}."

    def caveats(self) -> list[str]:
        local = "A mixture can have several local maxima. This is the best of the starts tried."
        return [*super().caveats(), local]

    def as_json(self) -> dict[str, Any]:
        return super().as_json() | {"shares": self.shares, "membership": self.membership.table()}


def latent_classes(
    fit: Fit,
    n_classes: int = 2,
    *,
    vary: str | Sequence[str] | None = None,
    by: str | None = None,
    starts: int = 4,
    seed: Seed = 0,
) -> ClassFit:
    """Fit a mixture in which each episode, or trip, belongs to one of several unseen classes.

    Each start is a step of EM and a short climb. The best is then finished by Newton's method,
    which gives the errors.

    Args:
        vary: The features whose weights differ, by default all. The rest are shared.
        by: A kept column, such as the person, all of whose observations share a class.
    """
    study, n_classes = study_of(fit, by=by), check_count("n_classes", n_classes, 2)
    study.require_units(2 * n_classes, f"A mixture of {n_classes}")
    stack = Stack.of(fit, [f"class {k + 1}" for k in range(n_classes)], vary)
    conditioning, errors = stack.conditioning(fit, study), study.errors_like(fit)
    model = fit, study, stack, stack.start(fit, study, conditioning)
    mixture, tried = ClassLikelihood(*model), list[tuple[float, Floats]]()
    for split in _splits(mixture, check_count("starts", starts), np.random.default_rng(seed)):
        report("Finding classes", f"start {len(tried) + 1} of {starts}")
        tried.append(FirstClimb(*model).climb(split))
    start = max(tried, key=lambda found: found[0])[1]
    found = estimate(
        mixture,
        mixture.names,
        start,
        fixed=fit.fixed,
        l2=mixture.l2,
        errors=errors,
        max_iterations=_MOST_STEPS * (1 if study.moves is None else 3),
        scores=lambda at: study.scores(study.unit_weights[:, None] * mixture.unit_scores(at)[0]),
        nuisance=study.nuisance(),
        terms=partial(mixture.terms, robust=errors == "robust"),
    )
    shares = np.exp(mixture.log_shares(found.weights))
    order = np.argsort(-shares, kind="stable")
    found = conditioning.restored(found.mapped(mixture.reordering(order)))
    return ClassFit(
        **vars(found),
        log_likelihood=found.objective,
        n_observations=fit.n_observations,
        pooled=fit,
        labels=Labels(n_classes, np.arange(1, n_classes + 1)),
        index=stack.index,
        shares=shares[order],
        membership=_membership(study, mixture.posterior[:, order]),
    )


def _splits(mixture: ClassLikelihood, count: int, rng: np.random.Generator) -> Iterator[Floats]:
    """Yield first guesses of the classes, from how each unit pulls on the pooled weights.

    A random split would start beside the saddle at which all classes are alike.
    """
    study, n_classes, index = mixture.study, mixture.n_classes, mixture.stack.index
    pulls = study.gradients(mixture.pooled[index[0]], mixture.within)[:, index[0] != index[1]]
    pulls = pulls / np.maximum(pulls.std(axis=0), 1e-6)
    direction = np.linalg.eigh(pulls.T @ pulls)[1][:, -1]
    for _ in range(count):
        order = np.argsort(pulls @ direction, kind="stable")
        sizes, classes = study.unit_weights[order], np.empty(len(order), np.int64)
        share_below = (sizes.cumsum() - sizes / 2) / sizes.sum()
        classes[order] = np.minimum(n_classes * share_below, n_classes - 1)
        yield 0.9 * np.eye(n_classes)[classes] + 0.1 / n_classes
        direction = rng.normal(size=len(direction))


def _membership(study: Study, posterior: Floats) -> Analysis:
    used = study.copies > 0
    chances = posterior[used]
    return Analysis(
        heading="Membership of the classes",
        statement=(
            f"Of {counted(len(chances), study.unit)}, {np.mean(chances.max(axis=1) > 0.9):.0%} "
            "belong to one class with a chance above 90%."
        ),
        columns={study.unit: study.units.labels.values[used], "class": chances.argmax(axis=1) + 1}
        | {f"chance_{k}": column for k, column in enumerate(chances.T, 1)},
    )
