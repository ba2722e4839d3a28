"""Random weights, or mixed logit: each person draws weights once, from a distribution to be fitted.

The likelihood is a `Mixture` over quasi-random draws (Train, 2009). Where a draw needs a solve, all
people share it. One-shot choices need none, and have an engine of their own.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Literal, Self

import numpy as np
from scipy.special import softmax

from ulterior.analyse.populations.mixture import Mixture, MixtureFit, fit_mixture
from ulterior.analyse.populations.population import (
    fields_for,
    specification_for,
    tamed_weights,
    varying,
)
from ulterior.analyse.populations.simulated_logit import SimulatedLogit
from ulterior.analyse.populations.stack import whole
from ulterior.analyse.populations.tastes import Draws, Tastes, normal_draws
from ulterior.analyse.results import Analysis
from ulterior.core.checks import check_count
from ulterior.core.errors import InputError, UnboundedError
from ulterior.core.progress import report
from ulterior.core.text import counted, listing, number
from ulterior.core.threads import one_blas_thread
from ulterior.core.types import Bools, Floats, Ints, Seed
from ulterior.estimate.estimates import Estimate
from ulterior.estimate.estimation import FitSpecification, estimate, quietly
from ulterior.estimate.fit import Fit
from ulterior.estimate.linear_fit import LinearFit, Quotients
from ulterior.estimate.objective import finite_at
from ulterior.estimate.samples import Sample, UnansweredError

MOST_RANDOM = 40
MOST_DRAWS = 1 << 16

_MOST_OWN_DRAWS, _MOST_SHARED_DRAWS = 1 << 14, 1 << 11
_FINER = 4  # Simulation error is measured against this many times the draws.
_ENOUGH, _PROMISED = 0.06, 0.1  # In standard errors. The finer draws have some error too.
_FEWEST_MEMBERS = 256
_MOST_ROUNDS, _STEPS_IN_A_ROUND, _GAIN_OF_A_ROUND = 40, 3, 1.0
_MOST_DIVERGING, _MARGIN = 0.01, 1.1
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

    def _search(self, pooled: LinearFit, sample: Sample, with_errors: bool) -> "_Search":
        tastes = _tastes(pooled, self.random, self.log_normal, self.correlated)
        return _Search.of(pooled, sample, tastes, self.seed, with_errors)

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
        search = self._search(pooled, replace(self, pooled=pooled).sample_of(), with_errors)
        return self.checked(search.fit(self.draws if not with_errors else None))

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
        return Quotients(names, values, slopes, np.full(len(names), at))

    def intervals(self, level: float = 0.95) -> Floats:
        ends, first = super().intervals(level), len(self.pooled.names)
        deviations, correlations = np.split(ends[first:], [len(self.random)])
        return np.vstack([ends[:first], deviations.clip(0), correlations.clip(-1, 1)])

    def is_quick(self, job: Literal["solve", "refit"]) -> bool:
        if self.shares_draws:
            return super().is_quick(job)
        return self.n_observations * len(self.diverging) <= _QUICK and self.base.is_quick("refit")

    def title(self) -> str:
        return "Random weights (mixed logit)"

    def finding(self) -> str:
        spreads = (
            f"{name} {number(self.weights[self.position(name)], 3)} ± "
            + number(self.weights[self.position(f"{name} [sd]")], 3)
            for name in self.random
        )
        said = f"From one {self.person} to another, the weights' means and deviations are "
        return f"{said}{listing(spreads, 8)}.{self.against_pooled('equal weights')}"

    def facts(self) -> dict[str, str]:
        normal = [name for name in self.random if name not in self.log_normal]
        forms = {"normal": normal, "log-normal": self.log_normal}
        said = [f"{listing(names, 8)} {form}" for form, names in forms.items() if names]
        said += ["correlated" if self.correlated else "independent"] * (len(self.random) > 1)
        whose = "shared by all" if self.shares_draws else f"for each {self.person}"
        moves = f"; {_FINER} times as many would move a weight by at most "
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
        by: A kept column that names the person. By default, each episode or trip is one.
        draws: By default, enough that more would not move a weight by a tenth of its error.
        log_normal: Features whose weights are random and keep one sign. The others are normal.
        correlated: Whether to fit the correlations among the random weights too.
    """
    fit, logs = LinearFit.checked(fit), [log_normal] if isinstance(log_normal, str) else log_normal
    varies = varying(fit, vary) | (varying(fit, logs) if len(logs) else False)
    if (count := int(varies.sum())) > MOST_RANDOM:
        raise InputError(f"That makes {count:,} random weights, and the limit is {MOST_RANDOM}.")
    if draws is not None and check_count("draws", draws, 2 * count + 2) > MOST_DRAWS:
        raise InputError(f"draws is {draws:,}, and the limit is {MOST_DRAWS:,}.")
    tastes = _tastes(fit, np.array(fit.names)[varies].tolist(), logs, correlated)
    sample = fit.sample_of(by=by)
    sample.units.require(2 * count + 2, counted(count, "random weight"))
    own_seed = int(np.random.default_rng(seed).integers(1 << 31))
    return _Search.of(fit, sample, tastes, own_seed).fit(draws and int(draws))


def _tastes(fit: LinearFit, random: Sequence[str], logs: Sequence[str], correlated: bool) -> Tastes:
    places = np.array([fit.position(name) for name in random], np.int64)
    return Tastes(fit.names, places, np.isin(random, list(logs)), bool(correlated))


@dataclass(frozen=True)
class _Search:
    """The search over the parameters of `tastes`, in which the shared weights are conditioned."""

    pooled: LinearFit
    sample: Sample
    tastes: Tastes
    seed: int
    chosen: FitSpecification

    @classmethod
    def of(
        cls, fit: LinearFit, sample: Sample, tastes: Tastes, seed: int, with_errors: bool = True
    ) -> Self:
        is_shared = ~np.isin(np.arange(len(fit.names)), tastes.random)
        found = fit.conditioning(fit.is_free & is_shared)
        kept = replace(found, changes=tuple(each for each in found.changes if is_shared[each[0]]))
        l2 = np.pad(fit.l2, (0, len(tastes.names) - len(fit.names)))
        chosen = specification_for(fit, sample, l2, with_errors)
        return cls(fit, replace(sample, conditioner=lambda: kept), tastes, seed, chosen)

    def inward(self, moments: Floats) -> Floats:
        return self.sample.conditioning.inward(self.tastes.parameters(moments))

    def reported(self, found: Estimate) -> Estimate:
        """Return the estimate of the moments, by the delta method."""
        found = self.sample.conditioning.restored(found)
        linear = found.mapped(self.tastes.jacobian(found.weights).dot)
        found, pooled = replace(linear, weights=self.tastes.moments(found.weights)), self.pooled
        if not pooled.unbounded or pooled.flat_directions is None:
            return found
        # This search began where the last had run off to, and so cannot tell that it did.
        more = 0, len(found.names) - len(pooled.names)
        ran_off = np.pad(pooled.is_unbounded, more)
        flats: list[Any] = [found.flat_directions, np.pad(pooled.flat_directions, (more, (0, 0)))]
        return replace(
            found,
            is_unbounded=found.is_unbounded | ran_off,
            is_unidentified=found.is_unidentified & ~ran_off,
            flat_directions=max(flats, key=lambda flat: np.size(flat)),
        )

    @property
    def _first_count(self) -> int:
        return int(np.clip(16 << len(self.tastes.random), 32, 128))

    @cached_property
    def _own(self) -> list[SimulatedLogit]:
        """For one-shot choices, the engine with its draws where they were last centred."""
        engine = SimulatedLogit.of(self.sample, self.tastes, self._first_count, self.seed)
        return [engine] if engine else []

    def likelihood(self, count: int, at: Floats | None = None) -> Mixture | SimulatedLogit:
        """Return it with this many draws. People's own are first centred for any `at`."""
        if not self._own:
            draws = normal_draws(count, len(self.tastes.random), self.seed)
            components = partial(self.tastes.components, draws)
            return Mixture([self.sample], components, len(self.tastes.names), may_diverge=True)
        engine = replace(self._own[0], count=count)
        if at is not None:
            self._own[0] = engine = engine.centred(at)
        return engine

    def fit(self, draws: int | None) -> RandomFit:
        """Double the draws until they are enough, unless they are given."""
        most = _MOST_OWN_DRAWS if self._own else _MOST_SHARED_DRAWS
        count, at, steps = draws or self._first_count, self.approached(self._start()), 0
        plain = replace(self.chosen, errors="hessian", max_iterations=100)
        while True:
            report("Random weights", f"with {count:,} draws")
            with one_blas_thread():
                found = estimate(self.likelihood(count, at), self.tastes.names, at, plain)
            at, steps = found.weights, steps + found.iterations
            self._require_convergent(count, at)
            error, move = self._simulation_error(found, count)
            if draws or count >= most or not found.converged or not error > _ENOUGH:
                break
            count, at = (
                min(count * (4 if error > 4 * _ENOUGH else 2), most),
                at + move * (error < 1),
            )
        if self.sample.nuisance or self.chosen.errors == "robust":
            found = self.maximum(count, at)
        names = np.array(self.tastes.features)[self.tastes.random]
        n_members = max(count, _FEWEST_MEMBERS) if self._own else count
        return RandomFit(
            **fields_for(self.pooled, replace(self.reported(found), iterations=steps)),
            random=tuple(names.tolist()),
            log_normal=tuple(names[self.tastes.is_log].tolist()),
            correlated=self.tastes.correlated,
            draws=count,
            shares_draws=not self._own,
            seed=self.seed,
            simulation_error=error,
            diverging=self._diverging(n_members, found.weights, _MARGIN),
            people=self._people(_FINER * count, found.parameters),
        )

    def maximum(self, count: int, at: Floats) -> Estimate:
        mixture = self.likelihood(count, at)
        return fit_mixture(mixture, self.sample, self.tastes.names, at, self.chosen)

    def _start(self) -> Floats:
        """Spreads are guessed from how much more people's gradients vary than chance explains."""
        sample, tastes, units = self.sample, self.tastes, self.sample.units
        centre = sample.conditioning.inward(tamed_weights(self.pooled, sample))
        known = (point := finite_at(sample.objective(), centre)).curvature()
        pulls = sample.gradients_beside(point, units.within)
        usual = np.maximum(whole(known).diagonal() / units.factors.sum(), 1e-12)
        excess = np.maximum(np.average(pulls**2, 0, units.factors) - usual, 0.1 * usual)
        spreads, sizes = (np.sqrt(excess) / usual)[tastes.random], np.abs(centre[tastes.random])
        spreads = np.where(tastes.is_log, spreads / (sizes + spreads), spreads)
        return np.concatenate([centre, spreads, np.zeros(len(tastes.cells[0]) - len(spreads))])

    def approached(self, at: Floats) -> Floats:
        """People's own draws serve only near where they were centred, so follow by short stages."""
        short = replace(self.chosen, errors="none", max_iterations=_STEPS_IN_A_ROUND)
        scale = self.sample.units.overstatement
        for _ in range(_MOST_ROUNDS if self._own else 0):
            with quietly(), one_blas_thread():
                found = estimate(
                    self.likelihood(self._first_count, at), self.tastes.names, at, short
                )
            at = found.weights
            if found.trace[-1] - found.trace[0] < _GAIN_OF_A_ROUND * scale:
                break
        return at

    def _simulation_error(self, found: Estimate, count: int) -> tuple[float, Floats]:
        """Return the largest move that finer draws ask for, in errors; and Newton's step."""
        if found.covariance is None:
            return math.nan, 0 * found.weights
        finer, at = self.likelihood(_FINER * count), found.weights
        point, covariance = finite_at(finer, at), found.covariance
        move = covariance @ (point.gradient - found.l2 * at)
        here, there = self.reported(found), self.reported(replace(found, weights=at + move))
        sizes = np.abs(there.weights - here.weights) / here.std_errors
        sizes /= math.sqrt(self.sample.units.overstatement)
        if self._own:  # Its Hessian comes free, so see that the intervals' widths are settled too.
            again = covariance @ (point.information().matrix + np.diag(found.l2)) @ covariance
            widths = self.reported(replace(found, covariance=again)).std_errors / here.std_errors
            sizes = np.maximum(sizes, 2 * np.abs(widths - 1))
        return float(np.max(sizes, where=np.isfinite(sizes), initial=0)), move

    def _diverging(self, count: int, at: Floats, stretch: float = 1.0) -> Bools:
        points = normal_draws(count, len(self.tastes.random), self.seed).points
        if self._own:
            return np.zeros(count, np.bool_)
        sets = self.tastes.weights(at, stretch * points)
        return np.array([self.sample.log_probabilities(each) is None for each in sets])

    def _require_convergent(self, count: int, at: Floats) -> None:
        log_shares = normal_draws(count, len(self.tastes.random), self.seed).log_shares
        if (share := np.exp(log_shares[self._diverging(count, at)]).sum()) <= _MOST_DIVERGING:
            return
        tastes, centre = self.tastes, at[: len(self.tastes.features)]
        normal = [tastes.features[place] for place in tastes.random[~tastes.is_log]]
        without = np.where(np.isin(np.arange(len(centre)), tastes.random), 0, centre)
        advice = "Latent classes avoid that, as does a shared cost on every link (constant)."
        if normal:
            surely = self.sample.log_probabilities(without) is not None
            advice = (
                f"A normal weight takes both signs. A log-normal one keeps its own, which "
                f"{'avoids that' if surely else 'makes that far rarer'}: --log-normal "
                f"{','.join(normal)} (log_normal= in Python)."
            )
        raise UnboundedError(
            f"For {share:.1%} of the people in the best such distribution, loops would cost too "
            f"little, and the sum over routes would diverge. {advice}"
        )

    def _people(self, count: int, parameters: Floats) -> Analysis:
        engine, tastes, units = self.likelihood(count), self.tastes, self.sample.units
        if isinstance(engine, SimulatedLogit):
            means, squares = (found := engine.posteriors(parameters)).weights, found.squares
        else:
            sets = engine.components(parameters[: engine.size]).weights
            posterior = softmax(engine.joint_logs(parameters), axis=0).T
            means, squares = posterior @ sets, posterior @ sets**2
        used = units.copies > 0
        columns = {units.name: units.labels.values[used]}
        for at in tastes.random:
            name = tastes.features[at] + " [mean]" * (tastes.features[at] == units.name)
            deviations = np.sqrt(np.maximum(squares[used, at] - means[used, at] ** 2, 0))
            columns |= {name: means[used, at], f"{tastes.features[at]} [sd]": deviations}
        return Analysis(
            heading=f"Each {units.name}'s own weights",
            statement="The mean and the deviation of each weight, given that one's choices.",
            columns=columns,
        )
