"""What an analysis needs of a fit, so that each is written once for steps and for trips."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from ulterior.analyse.choices import Choices, Predictions
from ulterior.core.arrays import sums_by
from ulterior.core.errors import ConvergenceWarning, InputError
from ulterior.core.progress import watching
from ulterior.core.text import suggestion
from ulterior.core.types import Bools, Floats
from ulterior.estimate.conditioning import Conditioning
from ulterior.estimate.inference import ErrorKind, Scores
from ulterior.estimate.nuisance import Nuisance
from ulterior.estimate.objective import Objective
from ulterior.estimate.results import Fit
from ulterior.imitate.maxent.counted_moves import CountedMoves
from ulterior.model.labels import LabelColumn


@contextmanager
def quietly() -> Iterator[None]:
    """Silence a refit: its caller reports progress and convergence for all its refits at once."""
    with watching(None), warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        yield


def require_kept(name: str, kept: Collection[str]) -> None:
    """Raise unless a column of this name was kept with the data."""
    if name not in kept:
        raise InputError(
            f"The fit kept no column {name!r}.{suggestion(name, list(kept))} Fit again with "
            f"--group {name} (groups= in Python)."
        )


class Study(ABC):
    """A fitted model beside weighted observations, which fall into independent units.

    Attributes:
        observation: "decision" or "trip".
        weights: Each observation's.
        unit: What the units are called, and `units` the unit of each observation.
        unit_weights: The factor by which each whole unit counts.
        copies: How many separate, identical units each one stands for.
        moves: The counted transitions, if they are fitted too. Their probabilities may then follow
            the weights in what the objective and `log_probabilities` take.
    """

    observation: str
    moves: CountedMoves | None = None

    @property
    def has_own_counts(self) -> bool:
        """Whether the `moves` were counted from just these observations."""
        return False

    def __init__(
        self, weights: Floats, unit: str, units: LabelColumn, *, clustered: bool, sampled: bool
    ) -> None:
        self.weights, self.unit, self.units, self.sampled = weights, unit, units, sampled
        totals = self.by_unit(weights)
        means = totals / np.maximum(self.by_unit(np.ones(len(weights))), 1)
        self.unit_weights = self.copies = (totals > 0).astype(np.float64)
        if sampled:
            self.unit_weights = means
        elif not clustered and np.allclose(means[units.codes], weights):
            self.unit_weights = means
            if np.allclose(means, means.round(), rtol=0):
                self.copies = means.round()

    def by_unit(self, values: Floats) -> Floats:
        """Add up a value for each observation within each unit."""
        return sums_by(self.units.codes, values, len(self.units.labels))

    def scores(self, gradients: Floats) -> Scores:
        """Return each unit's whole gradient in the form that robust errors take."""
        used = self.copies > 0
        return Scores((gradients[used].T / self.copies[used]).T, self.unit, self.copies[used])

    def terms(self, logs: Floats, by_unit: bool) -> Scores:
        """Return the observations' log-probabilities, each on its own or added up within units."""
        if by_unit:
            return self.scores(self.by_unit(self.weights * logs))
        return Scores(logs, self.observation, self.weights)

    def with_moves(self, choices: Scores, logs: Floats, by_unit: bool) -> Scores:
        """Return terms with those of the counted outcomes, whose `logs` these are, included."""
        raise NotImplementedError

    def nuisance(self) -> Callable[[], Nuisance] | None:
        """Return what `estimate` takes, to fit the `moves`."""
        return None

    def has_same_rows(self, other: "Study") -> bool:
        """Return whether both seem to have the same observations, in the same order."""
        mine, theirs = ((each.weights, each.units.codes, each.marks()) for each in (self, other))
        return all(map(np.array_equal, mine, theirs))

    def errors_like(self, fit: Fit) -> ErrorKind:
        """Return the kind of errors for a likelihood that extends `fit`."""
        return "robust" if self.sampled or fit.errors == "robust" else "hessian"

    def require_units(self, least: int, job: str) -> None:
        if (count := self.copies.sum()) < least:
            raise InputError(
                f"{job} needs at least {least} of the independent units ({self.unit}), and there "
                f"are {count:,.0f}. If one long log's rows may be split, read it as unordered."
            )

    @abstractmethod
    def column(self, name: str) -> LabelColumn:
        """Return each observation's label in a column that was kept with the data."""

    @abstractmethod
    def marks(self) -> Any:
        """Return something of each observation that does not depend on the model."""

    @abstractmethod
    def condition(self, usable: Bools) -> Conditioning:
        """From now on, take weights of features that are well apart; see `Conditioning.of`."""

    @abstractmethod
    def refit(self, counts: Floats) -> Fit:
        """Fit the same model again, without errors, with each unit taken `counts` times."""

    @abstractmethod
    def choices(self) -> Choices:
        """Return the observations as choices from menus."""

    @abstractmethod
    def predictions(self, fit: Any, wanted: Floats) -> Predictions:
        """Return how `fit` predicts the observations: at least those whose `wanted` is not 0."""

    @abstractmethod
    def feature_counts(self) -> tuple[Floats, Floats]:
        """Return each feature's observed total, and the total that the fit expects."""

    @abstractmethod
    def objective(self, weights: Floats) -> Objective:
        """Return the log-likelihood of the observations, if they had these weights."""

    @abstractmethod
    def log_probabilities(self, at: Floats) -> Floats | None:
        """Return each observation's, at these weights of the features; None if they diverge."""

    @abstractmethod
    def gradients(self, at: Floats, weights: Floats) -> Floats:
        """Return the gradient of each unit's part of `objective(weights)`, shape (units, d)."""

    def multipliers(self, counts: Floats) -> Floats:
        """Return the factor on each unit's weights that takes it `counts` times."""
        return np.asarray(counts / np.maximum(self.copies, 1))

    def weights_for(self, counts: Floats) -> Floats:
        """Return the observations' weights when each unit is taken `counts` times."""
        return np.asarray(self.weights * self.multipliers(counts)[self.units.codes])
