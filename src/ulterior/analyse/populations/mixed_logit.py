"""Random weights, or mixed logit: each person draws weights once, from a distribution."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from typing import Any, Literal, Self

import numpy as np
from scipy.special import ndtr, softmax

from ulterior.analyse.populations.mixture import MixtureFit, people_of
from ulterior.analyse.populations.population import (
    fields_for,
    varying,
)
from ulterior.analyse.populations.simulated_likelihood import FINER, Search
from ulterior.analyse.populations.tastes import Draws, Tastes, normal_draws
from ulterior.analyse.results import Analysis
from ulterior.core.checks import as_list, check_count
from ulterior.core.errors import InputError
from ulterior.core.text import counted, listing, number
from ulterior.core.threads import one_blas_thread
from ulterior.core.types import Bools, Floats, Ints, Seed
from ulterior.estimate.fit import Fit
from ulterior.estimate.linear_fit import LinearFit, Quotients
from ulterior.estimate.samples import Sample, UnansweredError

MOST_RANDOM = 40
MOST_DRAWS = 1 << 16

_PROMISED = 0.1  # In standard errors.
_NEARLY_ONE = 1 - 1e-9
_MOST_QUICK_MEMBERS = 2048
_QUICK = 2e7  # Choices times draws.


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class RandomFit(MixtureFit):
    """Each weight's mean, then "feature [sd]" for the random ones, then any correlations.

    Attributes:
        random: The features with random weights, and `log_normal` those of them that keep a sign.
        draws: How many stand for the distribution, and `seed` which ones.
        simulation_error: The most that four times as many would move a weight, in its errors.
        diverging: The draws that are left out, as the sums over routes diverge at or near them.
        people: A table of each person's weights given their choices: the mean and the deviation.
    """

    random: tuple[str, ...]
    log_normal: tuple[str, ...]
    correlated: bool
    draws: int
    shares_draws: bool
    seed: int
    simulation_error: float
    diverging: Bools
    people: Analysis

    @cached_property
    def tastes(self) -> Tastes:
        return _tastes(self.pooled, self.random, self.log_normal, self.correlated)

    @property
    def person(self) -> str:
        return next(iter(self.people.columns))

    @property
    def origin(self) -> Ints:
        return np.arange(len(self.pooled.names))

    @property
    def n_variances(self) -> int:
        return len(self.random)

    @property
    def _members(self) -> Draws:
        return normal_draws(len(self.diverging), len(self.random), self.seed)

    def mixed(self, weights: Floats) -> tuple[Floats, Floats]:
        points, log_shares = (each[~self.diverging] for each in self._members)
        return self.tastes.weights(self.tastes.parameters(weights), points), softmax(log_shares)

    def _search(self, pooled: LinearFit, sample: Sample, with_errors: bool) -> Search:
        tastes = _tastes(pooled, self.random, self.log_normal, self.correlated)
        return Search.of(pooled, sample, tastes, self.seed, with_errors)

    def person_logs(self, people: Sample) -> Floats:
        if self.shares_draws:
            return super().person_logs(people)
        search = self._search(self.pooled, people, with_errors=False)
        at = search.inward(self.weights)
        return search.likelihood(self.draws, at).posteriors(at).logs  # type: ignore[union-attr]

    def continued(self, pooled: LinearFit, sample: Sample) -> Self:
        search = self._search(pooled, sample, with_errors=False)
        found = search.maximum(self.draws, search.approached(search.inward(self.weights)))
        return replace(self, **fields_for(pooled, search.reported(found)))

    def refitted(self, pooled: LinearFit, with_errors: bool) -> Self:
        search = self._search(pooled, replace(self, pooled=pooled).people_of(), with_errors)
        return type(self)(**search.fit(None if with_errors else self.draws))

    def require_divisor(self, name: str) -> None:
        if name in self.random and name not in self.log_normal:
            raise UnansweredError(
                f"The weight of {name} is normal, so it is all but 0 for some people, and a ratio "
                "to it has no mean. Let it not vary, or make it log-normal."
            )
        self.pooled.require_divisor(name)

    def quotients(self, per: str) -> Quotients:
        """The mean and the deviation, among people, of each one's own ratio."""
        self.require_divisor(per)
        at, tastes = self.pooled.position(per), self.tastes
        others = np.arange(len(tastes.features)) != at
        spread = others & (np.isin(tastes.features, self.random) | (per in self.random))

        def tops(weights: Floats) -> Floats:
            means, deviations = tastes.ratio_moments(tastes.parameters(weights), at)
            return np.asarray(np.append(means[others], deviations[spread]) * weights[at])

        steps = 1e-6 * (np.nan_to_num(self.std_errors) + np.abs(self.weights)) + 1e-300
        moved = [tops(self.weights + step) - tops(self.weights - step) for step in np.diag(steps)]
        features, values = np.array(tastes.features), tops(self.weights)
        slopes = np.transpose(moved) / (2 * steps)
        slopes[np.abs(slopes * steps) < 1e-14 * np.abs(values)[:, None]] = 0  # Mere rounding.
        names = [*features[others].tolist(), *(f"{name} [sd]" for name in features[spread])]
        least = np.repeat([-np.inf, 0], [others.sum(), spread.sum()])
        return Quotients(names, values, slopes, np.full(len(names), at), least)

    def intervals(self, level: float = 0.95) -> Floats:
        ends, first = super().intervals(level), len(self.pooled.names)
        last = first + len(self.random)
        # A correlation's interval is symmetric in its atanh, where its error is far steadier.
        correlations = self.weights[last:, None].clip(-_NEARLY_ONE, _NEARLY_ONE)
        reach = (ends[last:] - self.weights[last:, None]) / (1 - correlations**2)
        bent = np.tanh(np.arctanh(correlations) + reach)
        return np.vstack([ends[:first], ends[first:last].clip(0), bent])

    def is_quick(self, job: Literal["solve", "refit"]) -> bool:
        if self.shares_draws:
            return super().is_quick(job)
        n_members = sum(1 for _ in islice(self.members(self.parameters), _MOST_QUICK_MEMBERS + 1))
        is_small = n_members <= _MOST_QUICK_MEMBERS and self.n_observations * n_members <= _QUICK
        return is_small and self.base.is_quick("refit")

    def title(self) -> str:
        return "Random weights (mixed logit)"

    def finding(self) -> str:
        def figures(name: str) -> tuple[float, float]:
            return self.weights[self.position(name)], self.weights[self.position(f"{name} [sd]")]

        def described(name: str) -> str:
            mean, deviation = figures(name)
            said = f"{name} (mean {number(mean, 3)}, deviation {number(deviation, 3)}"
            others = 0 if name in self.log_normal else ndtr(-abs(mean) / deviation)
            side = "below" if mean > 0 else "above"
            return said + f"; {side} 0 for {others:.0%} of them" * bool(others >= 0.05) + ")"

        lowest = self.intervals()[:, 0]
        varied = [name for name in self.random if lowest[self.position(f"{name} [sd]")] > 0]
        varied.sort(key=lambda name: abs(figures(name)[0]) / figures(name)[1])
        said = [f"People differ in the weight of {listing(map(described, varied), 3)}."]
        said *= bool(varied)
        if rest := listing(name for name in self.random if name not in varied):
            said.append(f"The data do not show that people differ in the weight of {rest}.")
        return " ".join(said) + self.against_pooled("equal weights for all")

    def facts(self) -> dict[str, str]:
        normal = [name for name in self.random if name not in self.log_normal]
        forms = {"normal": normal, "log-normal": self.log_normal}
        said = [f"{listing(names, 8)} {form}" for form, names in forms.items() if names]
        said += ["correlated" if self.correlated else "independent"] * (len(self.random) > 1)
        whose = "shared by all" if self.shares_draws else f"for each {self.person}"
        moves = f"; {FINER} times as many would move a weight by at most "
        moves += f"{number(self.simulation_error, 2)} of its error"
        people = f"{len(self.people[self.person]):,}, by {self.person}"
        draws = f"{self.draws:,} {whose}" + moves * math.isfinite(self.simulation_error)
        return {"Random": "; ".join(said), "People": people, "Draws": draws} | super().facts()

    def caveats(self) -> list[str]:
        said = super().caveats()
        if self.simulation_error > _PROMISED:
            said.append(
                f"With {self.draws:,} draws, simulation moves some weight by about "
                f"{number(self.simulation_error, 2)} of its error. Take more, or let fewer vary."
            )
        sizes = dict(zip(self.names, np.abs(self.weights), strict=True))
        if skewed := [name for name in self.log_normal if sizes[f"{name} [sd]"] > 2 * sizes[name]]:
            said.append(
                f"A long tail, which the data hardly show, makes most of the mean and deviation "
                f"of: {listing(skewed)}. Most people lie far nearer to 0, and ratios are frail too."
            )
        if self.diverging.any():
            share = np.exp(self._members.log_shares[self.diverging]).sum()
            said.append(
                f"For {share:.2%} of this distribution the sum over routes diverges, or nearly. "
                "Predictions leave those people out."
                + " A log-normal weight keeps its sign."
                * (self.random != self.log_normal)
            )
        return said

    def as_json(self) -> dict[str, Any]:
        names = "random", "log_normal", "correlated", "draws", "simulation_error"
        own = {name: getattr(self, name) for name in names}
        return super().as_json() | own | {"people": self.people.table()}


@one_blas_thread()
def random_weights(
    fit: Fit,
    vary: str | Sequence[str] | None = None,
    *,
    by: str | None = None,
    draws: int | None = None,
    log_normal: str | Sequence[str] = (),
    correlated: bool = False,
    seed: Seed = 0,
) -> RandomFit:
    """Fit a mixed logit: each person has weights of their own, drawn once from a distribution.

    Args:
        vary: The features whose weights are random, by default all. The rest are shared.
        by: A kept column that names the person. By default it is the fit's cluster, if it has
            one, and otherwise each episode or trip is one.
        draws: By default, enough that more would not move a weight by a tenth of its error.
        log_normal: Features whose weights are random and keep one sign. The others are normal.
        correlated: Whether to fit the correlations among the random weights too.
    """
    fit, logs = LinearFit.checked(fit), as_list(log_normal)
    varies = varying(fit, vary) | (varying(fit, logs) if len(logs) else False)
    if (count := int(varies.sum())) > MOST_RANDOM:
        raise InputError(f"That makes {count:,} random weights, and the limit is {MOST_RANDOM}.")
    if loose := [name for name in fit.undetermined if varies[fit.position(name)]]:
        raise InputError(
            f"The data do not fix one weight for everyone of: {listing(loose)}, and so fix no "
            "distribution of it. Let it not vary, or fit again with it held or left out."
        )
    if draws is not None and check_count("draws", draws, 2 * count + 2) > MOST_DRAWS:
        raise InputError(f"draws is {draws:,}, and the limit is {MOST_DRAWS:,}.")
    tastes = _tastes(fit, np.array(fit.names)[varies].tolist(), logs, correlated)
    sample = people_of(fit, by)
    sample.units.require(2 * count + 2, counted(count, "random weight"))
    own_seed = int(np.random.default_rng(seed).integers(1 << 31))
    return RandomFit(**Search.of(fit, sample, tastes, own_seed).fit(draws and int(draws)))


def _tastes(fit: LinearFit, random: Sequence[str], logs: Sequence[str], correlated: bool) -> Tastes:
    places = np.array([fit.position(name) for name in random], np.int64)
    return Tastes(fit.names, places, np.isin(random, list(logs)), bool(correlated))
