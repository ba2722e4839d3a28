"""Observations as an analysis sees them: in independent units, and as choices from menus."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from ulterior.core.arrays import positions_in, segment_of, sums_by
from ulterior.core.errors import InputError
from ulterior.core.types import Bools, Floats, Ints
from ulterior.estimate.conditioning import Conditioning
from ulterior.estimate.joint import Nuisance
from ulterior.estimate.objective import Objective, Point, Scores
from ulterior.model.labels import LabelColumn, Labels

_TIE = 1 - 1e-9
_STRENGTHS = 2.0 ** np.arange(-1, 13)


class UnansweredError(InputError):
    """A question that this kind of fit has no answer to."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Sample(ABC):
    """Weighted observations under a fit's model, which each kind of fit extends.

    Its methods take the weights of the conditioned features, then any nuisance's parameters.

    Attributes:
        observation: What one is called: "decision" or "trip".
        conditioner: Gives the `conditioning`. By default the features stay as they are.
    """

    observation: ClassVar[str]
    units: "Units"
    conditioner: Callable[[], Conditioning] = Conditioning

    @abstractmethod
    def objective(self, weights: Floats | None = None) -> Objective:
        """Return the log-likelihood of the observations, or of them with other `weights`."""

    @abstractmethod
    def log_probabilities(self, at: Floats) -> Floats | None:
        """Return each observation's, or None where the model's sums diverge."""

    @abstractmethod
    def gradients(self, at: Floats, weights: Floats) -> Floats:
        """Return the gradient of each unit's part of `objective(weights)`, shape (units, d)."""

    @abstractmethod
    def repeated(self, counts: Floats) -> Any:
        """Return the data as `Fit.refit` takes them, with each unit taken `counts` times."""

    @abstractmethod
    def marks(self) -> Ints:
        """Return something of the observations that shows their order, whatever the model."""

    def scaled(self, factors: Floats | float) -> Self:
        """Return it with each observation's weight multiplied, to count what a fit expects."""
        return replace(self, units=replace(self.units, weights=self.weights * factors))

    def part(self, wanted: Bools) -> Self:
        """Return it for when only some observations matter. The others' numbers may then be 0."""
        return self

    def gradients_beside(self, point: Point, weights: Floats) -> Floats:
        """Return `gradients` at a point of one of its objectives, whose curvature may have them."""
        return self.gradients(point.weights, weights)

    def alternatives(self) -> "tuple[Ints, Floats] | None":
        """If each observation is a plain logit, return the options that it passed over.

        They are where each observation's begin, and their features less those of the one taken.
        """
        return None

    def expanded(self, at: Floats) -> "Expansion | None":
        """Return each observation's log-probability with its derivatives, if that saves work."""
        return None

    def rivals(self, seen: "Sample", training: Floats, wanted: Floats) -> "list[Predictions]":
        """Return how cloning of `seen`, with these weights, and chance predict those `wanted`."""
        choices = self.choices
        chances = choices.cloned(seen.choices, training), choices.chance()
        return [choices.predictions(each) for each in chances]

    @property
    def plain(self) -> "Sample":
        """The same observations, under the model with one set of weights."""
        return self

    @property
    def is_exogenous(self) -> bool:
        """Whether the situations of the observations owe nothing to earlier choices."""
        return True

    @property
    def follows(self) -> Bools:
        """For each observation but the first, whether the choice before led to its situation."""
        return np.zeros(len(self.weights) - 1, np.bool_)

    @property
    def choices(self) -> "Choices":
        """The observations as choices from menus."""
        raise UnansweredError(f"This needs choices from menus, which {self.observation}s are not.")

    def column(self, name: str) -> LabelColumn:
        """Return each observation's label in a column that was kept with the data."""
        raise InputError(f"The fit kept no column {name!r}.")

    @property
    def nuisance(self) -> Nuisance | None:
        """What is fitted beside the weights, from counts of its own: the counted transitions."""
        return None

    @property
    def outcomes(self) -> Ints | None:
        """Rows of the counts that each observation added to, or −1; None if others were counted."""
        return None

    @property
    def weights(self) -> Floats:
        return self.units.weights

    @cached_property
    def conditioning(self) -> Conditioning:
        return self.conditioner()

    def log_probabilities_of(self, weights: Floats, nuisance: Floats | None) -> Floats:
        """Return `log_probabilities` at fitted weights of the features as they were given."""
        at = np.append(self.conditioning.inward(weights), [] if nuisance is None else nuisance)
        return np.asarray(self.log_probabilities(at))

    def terms(self, logs: Floats, parameters: Floats | None, by_unit: bool) -> Scores:
        """Return the observations' `logs`, apart or added up within the units, `with_outcomes`."""
        own = self.units.terms(logs) if by_unit else Scores(logs, self.observation, self.weights)
        return self.with_outcomes(own, parameters, by_unit)

    def with_outcomes(self, terms: Scores, parameters: Floats | None, by_unit: bool) -> Scores:
        """Include any nuisance's log-likelihood, at these parameters or at its own estimates."""
        if (nuisance := self.nuisance) is None:
            return terms
        logs = 0 * nuisance.counts if parameters is None else nuisance.logs(parameters)
        seen = self.outcomes if by_unit else None
        return self.units.with_outcomes(terms, logs, nuisance.counts, seen)

    def has_same_rows(self, other: "Sample") -> bool:
        """Return whether both seem to have the same observations, in the same order."""
        mine, theirs = ((each.weights, each.units.codes, each.marks()) for each in (self, other))
        return all(map(np.array_equal, mine, theirs))


@dataclass(frozen=True, eq=False)
class Units:
    """The independent units that weighted observations fall into, such as episodes or people.

    Attributes:
        codes: Each observation's unit, and `weights` its weight.
        factors: By how much each whole unit counts.
        copies: How many separate, identical units each one stands for.
        sampled: Whether the weights are sampling weights, and not counts.
        clusters: Larger units that hold these, and by which their `scores` are then added up.
    """

    name: str
    codes: Ints
    labels: Labels
    weights: Floats
    factors: Floats
    copies: Floats
    sampled: bool = False
    clusters: "Units | None" = None

    @classmethod
    def of(
        cls, name: str, column: LabelColumn, weights: Floats, *, clustered: bool, sampled: bool
    ) -> Self:
        """Return the units in `column`. One that is `clustered` is one, whatever its weights."""
        codes, labels = column
        totals = sums_by(codes, weights, len(labels))
        means = totals / np.maximum(np.bincount(codes, minlength=len(labels)), 1)
        factors = copies = (totals > 0).astype(np.float64)
        if sampled or (not clustered and np.allclose(means[codes], weights)):
            factors = means
            if not sampled and np.allclose(means, means.round(), rtol=0):
                copies = means.round()
        return cls(name, codes, labels, weights, factors, copies, sampled)

    @classmethod
    def separate(cls, name: str, counts: Floats) -> Self:
        """Return a unit for each observation, which stands for `counts` identical ones."""
        return cls(name, np.arange(len(counts)), Labels(len(counts)), counts, counts, counts)

    def __len__(self) -> int:
        return len(self.labels)

    @cached_property
    def within(self) -> Floats:
        """Each observation's weight within one copy of its unit."""
        return np.asarray(self.weights / np.where(self.factors > 0, self.factors, 1.0)[self.codes])

    @property
    def overstatement(self) -> float:
        """About the factor by which sampling weights make the data seem more than they are."""
        return float(self.factors @ self.factors / self.factors.sum()) if self.sampled else 1.0

    def totals(self, values: Floats) -> Floats:
        """Add up a value, or a row of them, for each observation within each unit."""
        return sums_by(self.codes, values, len(self))

    def homes_in(self, larger: "Units") -> Ints | None:
        """Return which of the `larger` units holds each one, or None if they split any."""
        homes = np.zeros(len(self), np.int64)
        homes[self.codes] = larger.codes
        return homes if (homes[self.codes] == larger.codes).all() else None

    def scores(self, gradients: Floats) -> Scores:
        """Return each unit's whole gradient in the form that robust errors take."""
        if self.clusters is not None:
            homes = self.homes_in(self.clusters)
            assert homes is not None
            return self.clusters.scores(sums_by(homes, gradients, len(self.clusters)))
        copies = self.copies if self.sampled else self.factors
        used = copies > 0
        return Scores((gradients[used].T / copies[used]).T, self.name, copies[used])

    def terms(self, logs: Floats) -> Scores:
        """Return each unit's log-likelihood in that form, given each observation's."""
        return self.scores(self.totals(self.weights * logs))

    def with_outcomes(
        self, choices: Scores, logs: Floats, counts: Floats, seen: Ints | None
    ) -> Scores:
        """Return the terms with outcomes that have these `logs` and `counts` included.

        If it is known which of them each observation has `seen`, it joins that one's unit.
        Otherwise each is a unit of its own.
        """
        if seen is not None:
            return choices._replace(
                rows=choices.rows + self.terms(sum(map(np.append(logs, 0).take, seen))).rows
            )
        assert choices.copies is not None
        rows, copies = np.append(choices.rows, logs), np.append(choices.copies, counts)
        return Scores(rows, choices.unit, copies)

    def multipliers(self, counts: Floats) -> Floats:
        """Return the factor on each unit's weights that takes it `counts` times."""
        return np.asarray(counts / np.maximum(self.copies, 1))

    def weights_for(self, counts: Floats) -> Floats:
        """Return the observations' weights when each unit is taken `counts` times."""
        return np.asarray(self.weights * self.multipliers(counts)[self.codes])

    def require(self, least: int, job: str) -> None:
        if (count := self.copies.sum()) < least:
            raise InputError(
                f"{job} needs at least {least} of the independent units ({self.name}), and there "
                f"are {count:,.0f}. If one long log's rows may be split, read it as unordered."
            )


class Expansion(NamedTuple):
    """Log-probabilities at some weights, with their derivatives: the third in each weight alone."""

    at: Floats
    logs: Floats
    gradients: Floats
    hessians: Floats
    thirds: Floats


class Predictions(NamedTuple):
    """For each observation: its log-probability, and the chance that the best guess is right."""

    logs: Floats
    hits: Floats


@dataclass(frozen=True)
class Choices:
    """Each distinct situation has a menu, and the menus' entries lie end to end.

    Attributes:
        offsets: Where each menu starts.
        kinds: Keys for the entries, from coarse to fine, which say what counts as the same
            choice: the same action; in the same state; at the same time.
        taken: The entry that each choice took, and `owners` the observation that it is part of.
        actions, states: Each entry's, where the options are actions that are taken in states.
    """

    offsets: Ints
    kinds: tuple[Ints, ...]
    taken: Ints
    owners: Ints
    actions: LabelColumn | None = None
    states: LabelColumn | None = None

    @cached_property
    def menu_of(self) -> Ints:
        return segment_of(self.offsets)

    def chance(self) -> Floats:
        """Return each entry's probability if every option is as likely as any other."""
        return np.asarray(1 / np.diff(self.offsets)[self.menu_of])

    def counts(self, weights: Floats) -> Floats:
        """Return how often each entry was taken, given the observations' weights."""
        return sums_by(self.taken, weights[self.owners], len(self.menu_of))

    def menu_totals(self, values: Floats) -> Floats:
        """Return, for each entry, the sum of `values` over its menu."""
        return np.asarray(np.add.reduceat(values, self.offsets[:-1])[self.menu_of])

    def cloned(self, seen: "Choices", weights: Floats) -> Floats:
        """Return each entry's probability under the shares of the choices `seen`.

        Each kind's shares are smoothed toward the coarser kind's, so that a situation that was
        never seen is predicted from those like it.
        """
        own, theirs, seen_counts = self.chance(), seen.chance(), seen.counts(weights)
        for wanted, keys in zip(self.kinds, seen.kinds, strict=True):
            distinct, index = np.unique(keys, return_inverse=True)
            totals = np.append(sums_by(index, seen_counts), 0)
            counts = totals[index]
            strength = _best_strength(seen_counts, counts, seen.menu_totals(counts), theirs)
            theirs = seen._smoothed(counts, theirs, strength)
            own = self._smoothed(totals[positions_in(distinct, wanted)], own, strength)
        return own

    def _smoothed(self, counts: Floats, prior: Floats, strength: float) -> Floats:
        return (counts + strength * prior) / (self.menu_totals(counts) + strength)

    def predictions(self, probabilities: Floats) -> Predictions:
        """Return how these probabilities of the entries fare. Tied guesses share the credit."""
        best = np.maximum.reduceat(probabilities, self.offsets[:-1])[self.menu_of]
        is_guess = (probabilities >= _TIE * best).astype(np.float64)
        with np.errstate(divide="ignore"):
            logs, log_hits = (
                sums_by(self.owners, np.log(values)[self.taken])
                for values in (probabilities, is_guess / self.menu_totals(is_guess))
            )
        return Predictions(logs, np.exp(log_hits))


def _best_strength(taken: Floats, counts: Floats, totals: Floats, prior: Floats) -> float:
    """Return how many made-up choices from the prior best predict each real one from the others."""
    used = (taken > 0) & (totals > 1)  # A lone choice has the prior's chance at any strength.
    others, all_others = (np.maximum(each[used] - 1, 0) for each in (counts, totals))
    taken, prior = taken[used], prior[used]
    scores = [
        np.sum(taken * np.log((others + strength * prior) / (all_others + strength)))
        for strength in _STRENGTHS
    ]
    return float(_STRENGTHS[np.argmax(scores)])
