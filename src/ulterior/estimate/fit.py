"""What every analysis asks of a fit: to score data, refit, predict and change.

A kind of fit answers the questions that it can. The others are refused here, with its reason.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, Literal, NamedTuple, Self

import numpy as np

from ulterior.core.arrays import sums_by
from ulterior.core.errors import InputError
from ulterior.core.exports import Exportable
from ulterior.core.text import counted, number
from ulterior.core.types import Floats
from ulterior.estimate.estimation import FitSpecification
from ulterior.estimate.outcomes import Counterfactual, Member, Newcomers
from ulterior.estimate.samples import Predictions, Sample, UnansweredError
from ulterior.model.labels import Labels

OTHER_DATA, OTHER_CHOICES = "were fitted to different data", "have different choices on offer"


class Uses(NamedTuple):
    """How often each "action" or "link" was taken, and how often the fit expects it to be."""

    kind: Literal["action", "link"]
    labels: Labels
    observed: Floats
    expected: Floats


def totals_agree(ours: Any, theirs: Any) -> bool:
    """Return whether two fits' counts agree, in whatever order their labels were."""
    ours, theirs = np.sort(ours[ours > 0]), np.sort(theirs[theirs > 0])
    return bool(ours.shape == theirs.shape and np.allclose(ours, theirs, rtol=1e-9))


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Fit(Exportable):
    """A reward that was fitted to observed choices. One with named weights is a `LinearFit`.

    Attributes:
        names: The features' names.
        specification: What was fitted, and how.
        log_likelihood: Of the observations; NaN if the data define none.
        n_observations: The number of independent terms in the likelihood.
        notes: Remarks on the model and the data, which `caveats` adds to its own.
    """

    names: tuple[str, ...]
    specification: FitSpecification
    log_likelihood: float
    n_observations: float
    converged: bool
    iterations: int
    notes: tuple[str, ...] = ()

    why_not: ClassVar[str] = "it does not say how"
    """Why this kind of fit refuses a question that it has no method for."""

    @classmethod
    def checked(cls, given: Any) -> Self:
        """Return what a user gave as a fit, or raise if it is none of this kind."""
        if isinstance(given, cls):
            return given
        if isinstance(given, Fit):
            raise given.refusal("answer this")
        raise InputError(f"This needs a result of fit or routes fit, not a {type(given).__name__}.")

    def refusal(self, question: str) -> UnansweredError:
        return UnansweredError(f"A {type(self).__name__} cannot {question}: {self.why_not}.")

    @property
    def base(self) -> Self:
        """The fit that holds the model and the data: of groups or classes, the pooled one."""
        return self

    # Scoring data.

    def covering(self, data: Any) -> Self:
        """Return this fit, on a model wide enough for `data` if those bring states of their own."""
        return self

    def sample_of(self, data: Any = None, by: str | None = None) -> Sample:
        """Return `data`, or its own, under its model. `by` is a column to take as the units."""
        raise self.refusal("score data")

    @property
    def has_sample(self) -> bool:
        """Whether it holds its own data, and can give each observation's probability."""
        return True

    @property
    def sampled(self) -> bool:
        """Whether those data have sampling weights."""
        return False

    @property
    def cluster(self) -> str | None:
        """The column by which errors are clustered, if any."""
        return self.specification.cluster

    @property
    def needed_columns(self) -> tuple[str, ...]:
        """The kept columns that other data must have too, to be scored."""
        return ()

    @property
    def unrewarded(self) -> tuple[str, ...]:
        """The last weights, if they are not those of features in the reward: a nest's, say."""
        return ()

    @property
    def variables(self) -> Mapping[str, Any]:
        """Each state's value of each variable that the states are made of, in its own units."""
        return {}

    def action_name(self, action: Any) -> str:
        """Return what a reader knows an action by."""
        return str(action)

    def difference_from(self, other: "Fit") -> str:
        """Return why its likelihood does not compare with the other's, or "" if it does."""
        is_alike = type(other) is type(self) and self.sample_of().has_same_rows(other.sample_of())
        return "" if is_alike else OTHER_DATA

    # Refitting.

    def refit(self, data: Any = None, /, **changes: Any) -> "Fit":
        """Fit again: to other data, or with `changes` to the specification."""
        raise self.refusal("be refitted")

    def resampled(self, sample: Sample, counts: Floats) -> Self:
        """Fit again without errors, with each unit of its own `sample` taken `counts` times."""
        return self.checked(self.refit(sample.repeated(counts), errors="none"))

    # Predicting.

    def chances(self, sample: Sample) -> Floats:
        """Return the probability of each entry of the sample's menus."""
        raise self.refusal("give the chance of each option")

    def score_each(self, sample: Sample, wanted: Floats) -> Predictions:
        """Return how it predicts the observations: at least those whose `wanted` is not 0."""
        return sample.choices.predictions(self.chances(sample))

    def entry_counts(self, sample: Sample) -> tuple[Floats, Floats]:
        """Return how often each entry of the menus was taken, and is expected to be."""
        chances, taken = self.chances(sample), sample.choices.counts(sample.weights)
        return taken, sample.choices.menu_totals(taken) * chances

    def uses(self, sample: Sample) -> Uses:
        """Return those counts for each action."""
        if (actions := sample.choices.actions) is None:
            raise self.refusal("count actions")
        codes, labels = actions
        counts = (sums_by(codes, each, len(labels)) for each in self.entry_counts(sample))
        return Uses("action", labels, *counts)

    def feature_counts(self, sample: Sample) -> tuple[Floats, Floats]:
        """Return each feature's observed total, and the total that the fit expects."""
        raise self.refusal("count features")

    # Changing.

    def counterfactual(self, **changes: Any) -> Counterfactual:
        """Return the world before and after `changes`, which are its keyword arguments."""
        raise self.refusal("answer a what-if")

    def worlds(self, **changes: Any) -> Counterfactual:
        """Return the `counterfactual` with every source of error that its intervals allow for."""
        return self.counterfactual(**changes)

    @property
    def usual_over(self) -> str | None:
        """What a what-if is taken over by default, if the model alone does not settle that."""
        return None

    def require_over(self, over: str) -> None:
        """Raise if a what-if cannot be taken over this, for those who make up the population."""

    def members(self, parameters: Floats, observed: bool = False) -> Iterable[Member]:
        """Return the kinds of decider that make up the population. By default all are alike.

        If `observed`, shares are given what each was seen to do, and not only who they are.
        """
        return [Member(parameters, 1.0)]

    def mean_share(self, share: float | Floats) -> float:
        """Return a member's share of the whole population, given any for each observation."""
        return float(np.average(share, weights=self._counts) if np.ndim(share) else share)

    @cached_property
    def _counts(self) -> Floats:
        return self.base.sample_of().weights

    def members_among(self, newcomers: Newcomers, parameters: Floats) -> Iterable[Member]:
        """Like `members`, with their shares of other deciders than the fitted ones."""
        return self.members(parameters)

    # Reporting.

    def is_quick(self, job: Literal["solve", "refit"]) -> bool:
        """Return whether a report can do this within some seconds."""
        return True

    def fault(self) -> str | None:
        """Return why nothing should be concluded from this fit, if so."""
        return None if self.converged else "it did not converge"

    def loose(self) -> tuple[str, ...]:
        """Return the features whose part in the reward it has not settled."""
        return () if self.converged else self.names

    def require_sound(self) -> None:
        """Raise if the fit has a `fault`."""
        if fault := self.fault():
            raise InputError(f"No answer can rest on this fit, as {fault}. Fit it again.")

    def facts(self) -> dict[str, str]:
        """Return the lines above the summary's table. A subclass puts its own first."""
        outcome = "yes" if self.converged else "NO"
        return {
            "Log-likelihood": number(self.log_likelihood, 10),
            "Converged": f"{outcome}, after {counted(self.iterations, 'step')}",
        }
