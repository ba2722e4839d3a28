"""A mixture: each person's weights are one of several sets, and nobody saw which.

    log L = Σ_n log Σ_k share_k · P(person n's choices | weights_k)

Its gradient is that of the likelihood in which each person is shared out by the posterior (Fisher's
identity), and its Hessian is that one's less the information that is lost (Louis, 1982).
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from typing import Any, NamedTuple, Self

import numpy as np
from scipy.special import logsumexp, softmax

from ulterior.analyse.populations.population import PopulationFit
from ulterior.analyse.populations.stack import whole
from ulterior.core.errors import InputError
from ulterior.core.progress import report
from ulterior.core.resources import require_memory
from ulterior.core.types import Bools, Floats, Ints
from ulterior.estimate.estimates import Estimate
from ulterior.estimate.estimation import FitSpecification, estimate
from ulterior.estimate.linear_fit import LinearFit
from ulterior.estimate.objective import Curvature, Objective, Point, Scores
from ulterior.estimate.outcomes import Member
from ulterior.estimate.samples import Predictions, Sample, UnansweredError, Units

SHARE_OF_KNOWN = 1e-3
"""How much of the curvature with known members is added, to steer where a mixture's has none."""

_LEAST_SHARE = 1e-12
_MOST_STEPS = 100
_MANY = 16


class Components(NamedTuple):
    """K sets of d weights with their shares, and their derivatives in p parameters.

    Attributes:
        rows: The one weight that each parameter moves, (p,).
        slopes: How fast it does, (K, p); and `share_slopes`, how fast it moves the log share.
        bend: Given the gradient in each set, (K, d), and each one's size, returns the part of the
            Hessian that comes from second derivatives of the weights and the log shares.
    """

    weights: Floats
    log_shares: Floats
    rows: Ints
    slopes: Floats
    share_slopes: Floats
    bend: Callable[[Floats, Floats], Floats]


class Derivatives(NamedTuple):
    """Each unit's gradient; the curvature if members were known; and what not knowing loses."""

    scores: Floats
    known: Curvature
    lost: Floats


def point_of(
    at: Floats,
    value: float,
    gradient: Floats,
    units: Units,
    derivatives: Callable[[bool | None], Derivatives],
    curvature_cost: float,
) -> Point:
    """Return a mixture's point. `derivatives` is told whether they must be exact.

    None asks for the scores alone.
    """

    def information() -> Curvature:
        _, known, lost = derivatives(True)
        return Curvature(known.matrix - lost, known.noise)

    def curvature() -> Curvature:
        """The information, with every direction made to curve down."""
        _, (known, noise), lost = derivatives(False)
        scales = np.sqrt(np.where(known.diagonal() > 0, known.diagonal(), 1))
        sizes, axes = np.linalg.eigh((known - lost) / scales / scales[:, None])
        axes *= scales[:, None]
        return Curvature((axes * np.abs(sizes)) @ axes.T + SHARE_OF_KNOWN * known, noise)

    def scores() -> Scores:
        return units.scores(units.factors[:, None] * derivatives(None).scores)

    return Point(at, value, gradient, curvature, information, scores, curvature_cost)


@dataclass(frozen=True)
class Mixture:
    """An `Objective` in `size` parameters, and then any that all share: counted transitions.

    Attributes:
        samples: The observations: once for all the components, or a stand-in for each.
        may_diverge: Whether a component whose sums diverge is allowed. It explains nobody, which
            is the limit of its likelihood as they are about to.
    """

    samples: Sequence[Sample]
    components: Callable[[Floats], Components]
    size: int
    may_diverge: bool = False

    @property
    def units(self) -> Units:
        return self.samples[0].units

    def _sample(self, k: int) -> Sample:
        return self.samples[k % len(self.samples)]

    def _each(self, at: Floats, chosen: Bools | None = None) -> Iterator[tuple[int, Floats]]:
        """Yield each chosen component's number and its parameters."""
        weights = self.components(at[: self.size]).weights
        for k in range(len(weights)) if chosen is None else np.flatnonzero(chosen).tolist():
            if len(weights) > _MANY:
                report("Solving for each draw", fraction=k / len(weights))
            yield k, np.append(weights[k], at[self.size :])

    def joint_logs(self, at: Floats) -> Floats | None:
        """Return the log-probability of each component together with each unit's choices."""
        units, log_shares = self.units, self.components(at[: self.size]).log_shares
        require_memory(32.0 * len(units) * len(log_shares), "This mixture", "Use fewer draws.")
        joint = np.full((len(log_shares), len(units)), -np.inf)
        for k, own in self._each(at):
            if (logs := self._sample(k).log_probabilities(own)) is not None:
                joint[k] = log_shares[k] + units.totals(units.within * logs)
        converges = joint[:, 0] > -np.inf
        return joint if (converges.any() if self.may_diverge else converges.all()) else None

    def unit_logs(self, at: Floats) -> Floats:
        return np.asarray(logsumexp(self.joint_logs(at), axis=0))

    def at(self, weights: Floats) -> Point | None:
        if (joint := self.joint_logs(weights)) is None:
            return None
        units, parts = self.units, self.components(weights[: self.size])
        posterior, live = np.maximum(softmax(joint, axis=0), _LEAST_SHARE), joint[:, 0] > -np.inf
        pulls = np.zeros((len(joint), parts.weights.shape[1] + len(weights) - self.size))
        kept: dict[int, Point] = {}

        def part(k: int, own: Floats) -> Point | None:
            counts = units.weights * posterior[k, units.codes]
            return kept.get(k) or self._sample(k).objective(counts).at(own)

        for k, own in self._each(weights, live):
            if (point := part(k, own)) is None:
                return None
            pulls[k] = point.gradient
            kept |= {k: point} if len(joint) <= _MANY else {}  # A point may hold much memory.
        pulls, shared = np.hsplit(pulls, [parts.weights.shape[1]])
        sizes = posterior @ units.factors
        gradient = (pulls[:, parts.rows] * parts.slopes).sum(axis=0) + sizes @ parts.share_slopes
        bend = partial(parts.bend, pulls, sizes)
        derivatives = cache(partial(self._derivatives, weights, posterior, live, part, bend))
        # Among many components most information is lost, and Fisher's misjudges what is left.
        is_many = len(joint) > _MANY
        return point_of(
            weights,
            float(units.factors @ logsumexp(joint, axis=0)),
            np.append(gradient, shared.sum(axis=0)),
            units,
            lambda exact: derivatives(exact if exact is None else exact or is_many),
            curvature_cost=2.0,
        )

    def _derivatives(
        self,
        at: Floats,
        posterior: Floats,
        live: Bools,
        part: Callable[[int, Floats], Any],
        bend: Callable[[], Floats],
        exact: bool | None,
    ) -> Derivatives:
        units, parts = self.units, self.components(at)
        means, squares = np.zeros((len(units), self.size)), bend()
        known = Curvature(np.zeros_like(squares), np.zeros(self.size))
        for k, own in self._each(at, live):
            chances, slopes, odds = posterior[k], parts.slopes[k], parts.share_slopes[k]
            point = part(k, own)
            of_shares = chances @ units.factors * np.outer(odds, odds)
            if exact is not None:
                curvature = point.information() if exact else point.curvature()
                matrix = whole(curvature)[np.ix_(parts.rows, parts.rows)]
                known.matrix[:] += matrix * np.outer(slopes, slopes) + of_shares
                known.noise[:] += curvature.noise[parts.rows] * slopes**2
            rows = (
                self._sample(k).gradients_beside(point, units.within)[:, parts.rows] * slopes + odds
            )
            means += chances[:, None] * rows
            squares += rows.T @ ((units.factors * chances)[:, None] * rows) + of_shares
        return Derivatives(means, known, squares - means.T @ (units.factors[:, None] * means))


def people_of(fit: LinearFit, by: str | None, data: Any = None) -> Sample:
    """Return a sample whose units are people. Errors stay clustered by anything that holds them."""
    people = fit.sample_of(data, by)
    if data is not None or fit.cluster in (None, people.units.name):
        return people
    clusters = fit.sample_of().units
    if clusters.homes_in(people.units) is not None:
        return people
    if people.units.homes_in(clusters) is None:
        raise InputError(
            f"Errors are clustered by {fit.cluster}, which neither holds each {by} nor lies within "
            "one. Cluster by something that holds both."
        )
    return replace(people, units=replace(people.units, clusters=clusters))


def fit_mixture(
    mixture: Objective,
    sample: Sample,
    names: Sequence[str],
    start: Floats,
    chosen: FitSpecification,
) -> Estimate:
    """Maximise its likelihood, together with any counted transitions."""

    def terms(at: Floats) -> Scores:
        assert isinstance(mixture, Mixture)
        choices = sample.units.scores(sample.units.factors * mixture.unit_logs(at))
        return sample.with_outcomes(choices, at[len(names) :], chosen.errors == "robust")

    nuisance = sample.nuisance
    return estimate(
        mixture,
        names,
        start,
        replace(chosen, max_iterations=_MOST_STEPS * (3 if nuisance else 1)),
        nuisance=(lambda _: nuisance) if nuisance else None,
        terms=terms,
    )


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class MixtureFit(PopulationFit):
    """A population in which nobody saw who is of which kind."""

    @property
    def person(self) -> str:
        """What keeps one set of weights: the episode, the trip, or the label in a kept column."""
        raise NotImplementedError

    def mixed(self, weights: Floats) -> tuple[Floats, Floats]:
        """Return sets of the pooled fit's weights, shape (K, d), and their shares."""
        raise NotImplementedError

    def continued(self, pooled: LinearFit, sample: Sample) -> Self:
        """Go on from these weights to the best for a sample of another pooled fit."""
        raise NotImplementedError

    @property
    def unit_column(self) -> str:
        return self._of_people[0]

    @cached_property
    def _of_people(self) -> tuple[str, bool]:
        """What errors go by, and whether any weight counts repeats by one person."""
        units = self.people_of().units
        return (units.clusters or units).name, bool(units.within.max() > 1 + 1e-9)

    @cached_property
    def sorted_by(self) -> str | None:
        is_usual = self.person != self.cluster and self.base.sample_of().units.name == self.person
        return None if is_usual else self.person

    def variable(self) -> Bools:
        raise UnansweredError(
            "A mixture's likelihood is no product over the observations, so it cannot be split "
            "again. Fit groups or drift first and mix those, or take more classes."
        )

    def people_of(self, data: Any = None) -> Sample:
        """Return `data`, or its own, with people as the units."""
        return people_of(self.pooled, self.sorted_by, data)

    def sample_of(self, data: Any = None, by: str | None = None) -> Sample:
        people = self.people_of(data)
        if by is None and people.units.clusters is not None:
            by = self.cluster
        if by in (None, self.person):
            return people
        sample = self.pooled.sample_of(data, by)
        if people.units.homes_in(sample.units) is None:
            raise InputError(f"Each {self.person} keeps its weights, so {by} must not split one.")
        return sample

    def _people_in(self, sample: Sample) -> Sample:
        if sample.units.name == self.person:
            return sample
        return self.people_of(sample.repeated(sample.units.copies))

    def joint_logs(self, parameters: Floats, sample: Sample) -> Floats:
        """Return the log-probability of each set of weights with each person's choices."""
        (own, shared), units = np.split(parameters, [len(self.names)]), sample.units
        sets, shares = self.mixed(own)
        fits = (self.pooled.with_parameters(np.append(weights, shared)) for weights in sets)
        logs = [units.totals(units.within * fit.log_probabilities(sample)) for fit in fits]
        return np.asarray(logs + np.log(shares)[:, None])

    def kinds(self, parameters: Floats, sample: Sample | None) -> Iterator[Member]:
        """Where earlier choices led to a state, it tells of the kind: so use the posterior."""
        own, shared = np.split(parameters, [len(self.names)])
        sets, shares = self.mixed(own)
        each: Any = shares.tolist()
        if sample is not None and not sample.plain.is_exogenous:
            people = self._people_in(sample)
            posterior = softmax(self.joint_logs(parameters, people), axis=0)
            each = (chances[people.units.codes] for chances in posterior)
        for weights, share in zip(sets, each, strict=True):
            yield Member(np.append(weights, shared), share)

    def person_logs(self, people: Sample) -> Floats:
        """Return the log-probability of each person's choices."""
        return np.asarray(logsumexp(self.joint_logs(self.parameters, people), axis=0))

    def log_probabilities(self, sample: Sample) -> Floats:
        """Each observation has an equal part of its person's."""
        units = (people := self._people_in(sample)).units
        sizes = units.totals(units.within)
        return np.asarray((self.person_logs(people) / np.where(sizes > 0, sizes, 1))[units.codes])

    def score_each(self, sample: Sample, wanted: Floats) -> Predictions:
        """The best guess is that of someone with the mean weights."""
        sets, shares = self.mixed(self.weights)
        mean = self.pooled.with_parameters(
            np.append(shares @ sets, self.parameters[len(self.names) :])
        )
        return Predictions(self.log_probabilities(sample), mean.score_each(sample, wanted).hits)

    def resampled(self, sample: Sample, counts: Floats) -> Self:
        """One who is drawn twice is two people, and not one with twice the choices."""
        pooled, units = self.pooled.resampled(sample, counts), self._people_in(sample).units
        times = np.zeros(len(units))
        times[units.codes] = sample.units.multipliers(counts)[sample.units.codes]
        again = replace(self, pooled=pooled).people_of()
        # Read off the new weights, since sampling weights have been scaled afresh.
        factors = units.totals(again.weights) / units.totals(units.within).clip(1e-300)
        drawn = replace(again.units, factors=factors, copies=units.copies * times)
        return self.continued(pooled, replace(again, units=drawn))

    @property
    def usual_over(self) -> str | None:
        return self.pooled.usual_over

    def require_over(self, over: str) -> None:
        self.pooled.require_over(over)

    def caveats(self) -> list[str]:
        said = super().caveats()
        if self.has_sample and not self.sampled and self._of_people[1]:
            said.append(f"A frequency weight counts repeats by the same {self.person}.")
        return said

    def against_pooled(self, what: str) -> str:
        """Return which BIC prefers, as a sentence to add to the finding."""
        if np.isnan(gain := self.pooled.bic - self.bic):
            return ""
        preferred = f"this model to {what}" if gain > 0 else f"{what} to this model"
        return f" BIC prefers {preferred}, by {abs(gain):,.1f}."
