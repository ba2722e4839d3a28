"""Weights that differ between known categories of episodes or trips."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ulterior.analyse.design_effects import tail_beyond
from ulterior.analyse.stacking import (
    Stack,
    StackedFit,
    StackedObjective,
    log_probabilities_by_group,
)
from ulterior.analyse.studies import study_of
from ulterior.core.arrays import sums_by
from ulterior.core.errors import InputError
from ulterior.core.text import listing, number
from ulterior.core.types import Floats
from ulterior.estimate.estimation import estimate
from ulterior.estimate.inference import Scores
from ulterior.estimate.results import Fit
from ulterior.model.labels import Labels


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class GroupFit(StackedFit):
    """Weights named "feature [category]", and shared ones. `column` holds the categories."""

    column: str

    def differences(self) -> dict[str, float]:
        """Return, for each feature that varies, the p-value of Wald's test that it does not."""
        found = {}
        for name, index in zip(self.pooled.names, self.index.T, strict=True):
            if index[0] != index[1] and np.isfinite(self.std_errors[index]).all():
                gaps, axes = np.diff(self.weights[index]), np.diff(self.error_axes()[index], axis=0)
                statistic = gaps @ np.linalg.pinv(axes @ axes.T) @ gaps
                found[name] = tail_beyond(statistic, len(gaps), self.degrees_of_freedom)
        return found

    def title(self) -> str:
        return f"Weights by {self.column}"

    def finding(self) -> str:
        tests = sorted((p, name) for name, p in self.differences().items())
        differing, alike = (
            listing(f"{name} (p = {number(p, 2)})" for p, name in tests if (p < 0.05) == differs)
            for differs in (True, False)
        )
        clauses = [
            f"The weight differs by {self.column} for {differing}." * bool(differing),
            f"The data show no difference in {alike}." * bool(alike),
        ]
        return " ".join(filter(None, clauses)) or "The data cannot compare the categories' weights."


def by_group(fit: Fit, column: str, vary: str | Sequence[str] | None = None) -> GroupFit:
    """Fit again by maximum likelihood, with weights of its own for each category in `column`.

    Args:
        column: One that was kept with the fit, by `groups=` when its data were read.
        vary: The features whose weights differ, by default all. The rest are shared.
    """
    study = study_of(fit)
    codes, labels = study.column(column)
    if len(seen := np.flatnonzero(sums_by(codes, study.weights))) < 2:
        raise InputError(f"Every {study.observation} has the same {column}, so none can differ.")
    stack = Stack.of(fit, [str(labels[code]) for code in seen], vary)

    conditioning, errors = stack.conditioning(fit, study), study.errors_like(fit)

    def weights_in(code: np.intp) -> Floats:
        return np.asarray(study.weights * (codes == code))

    def scores(at: Floats) -> Scores:
        gradients = np.zeros((len(study.copies), len(at)))
        for code, index in zip(seen, stack.index, strict=True):
            gradients[:, index] += study.gradients(at[index], weights_in(code))
        return study.scores(gradients)

    def terms(at: Floats) -> Scores:
        assert study.moves is not None
        probabilities, robust = at[len(stack.names) :], errors == "robust"
        logs = log_probabilities_by_group(study, codes, seen, at[stack.index], probabilities)
        return study.with_moves(study.terms(logs, robust), study.moves.logs(probabilities), robust)

    found = estimate(
        StackedObjective(stack, [study.objective(weights_in(code)) for code in seen]),
        stack.names,
        stack.start(fit, study, conditioning),
        fixed=fit.fixed,
        l2=fit.l2[stack.origin],
        errors=errors,
        scores=scores,
        nuisance=study.nuisance(),
        terms=terms,
    )
    return GroupFit(
        **vars(conditioning.restored(found)),
        log_likelihood=found.objective,
        n_observations=fit.n_observations,
        pooled=fit,
        labels=Labels(len(seen), labels.values[seen]),
        index=stack.index,
        column=column,
    )
