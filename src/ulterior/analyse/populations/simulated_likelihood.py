"""Maximum simulated likelihood for random weights (Train, 2009), with as many draws as it needs.

The likelihood is a `Mixture` over quasi-random draws. Where a draw needs a solve, all people share
it. One-shot choices need none, and have an engine of their own.
"""

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from typing import Any, Self

import numpy as np
from scipy.special import softmax

from ulterior.analyse.populations.mixture import Mixture, fit_mixture
from ulterior.analyse.populations.population import (
    fields_for,
    specification_for,
    tamed_weights,
)
from ulterior.analyse.populations.simulated_logit import SimulatedLogit
from ulterior.analyse.populations.stack import whole
from ulterior.analyse.populations.tastes import Tastes, normal_draws
from ulterior.analyse.results import Analysis
from ulterior.core.errors import ConvergenceWarning, InputError, UnboundedError
from ulterior.core.progress import report
from ulterior.core.threads import one_blas_thread
from ulterior.core.types import Bools, Floats
from ulterior.estimate.estimates import Estimate
from ulterior.estimate.estimation import FitSpecification, estimate, quietly
from ulterior.estimate.linear_fit import LinearFit
from ulterior.estimate.objective import Point, finite_at
from ulterior.estimate.samples import Sample

FINER = 4
"""Simulation error is measured against this many times the draws."""

_ENOUGH = 0.06  # In standard errors. It is under the promised tenth, as the finer draws err too.
_NEAR = 0.5  # Likewise.
_MOST_OWN_DRAWS, _MOST_SHARED_DRAWS = 1 << 14, 1 << 11
_FEWEST_MEMBERS = 256
_MOST_STEPS, _MOST_ROUNDS, _STEPS_IN_A_ROUND, _GAIN_OF_A_ROUND = 100, 40, 3, 1.0
_NOISY_FITS, _CLEARLY_BENT = 500, 1.5
_MOST_DIVERGING = 0.01
_MARGIN = 1.1  # Just short of diverging, routes circle for so long as to swamp any total.


@dataclass(frozen=True)
class Search:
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

    def _with_room(self, found: Estimate) -> Estimate:
        """Return it as `reported`, with wider errors for correlations where those are not linear.

        At ±1 a correlation does not move to first order, however loosely it is fixed.
        """
        reported, first = self.reported(found), len(self.tastes.features) + len(self.tastes.random)
        if found.covariance is None or first == len(found.names):
            return reported
        axes = found.error_axes()
        noise = np.random.default_rng(self.seed).normal(size=(_NOISY_FITS, axes.shape[1]))
        drawn = np.array([self.tastes.moments(at)[first:] for at in found.weights + noise @ axes.T])
        squares = np.mean((drawn - reported.weights[first:]) ** 2, axis=0)
        linear = np.sum(reported.error_axes()[first:] ** 2, axis=1)
        more = np.where(squares > _CLEARLY_BENT * linear, squares - linear, 0)
        root = np.pad(np.diag(np.sqrt(more))[:, more > 0], ((first, 0), (0, 0)))
        root = np.hstack([reported.error_axes(), root])
        return replace(reported, covariance=root @ root.T, covariance_root=root)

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

    def fit(self, draws: int | None) -> dict[str, Any]:
        """Return the fields of a `RandomFit`. The draws are doubled until enough, unless given."""
        if not (draws or self._own or self.pooled.base.is_quick("solve")):
            raise InputError(
                "Each draw needs a solve, and this model is so large that hundreds would take "
                "hours. Fit latent classes, or coarsen the model. To go on all the same, say how "
                "many draws: --draws 64 (draws= in Python)."
            )
        most = draws or (_MOST_OWN_DRAWS if self._own else _MOST_SHARED_DRAWS)
        count, at, steps = draws or self._first_count, self.approached(self._start()), 0
        plain = replace(self.chosen, errors="hessian", max_iterations=_MOST_STEPS)
        is_far = True
        while True:
            report("Random weights", f"with {count:,} draws")
            if is_far:
                with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
                    found = self._estimate(count, at, plain)
                steps, point_with = steps + found.iterations, cache(partial(self._point, found))
                self._require_convergent(count, found.weights)
            error, at, finer = self._simulation_error(found, count, point_with, is_far)
            # Too few draws can leave the likelihood with no clear top, so try once more.
            is_enough = error <= _ENOUGH or (math.isnan(error) and count > self._first_count)
            if is_enough or count >= most:
                break
            count = min(count * (2 if error < 4 * _ENOUGH else 4), most)
            # Where draws need solves, Newton's step from a near top stands in for a fit.
            at, is_far = finer if error < 1 else at, bool(self._own) or not error < _NEAR
        is_final = is_far and found.converged and self.chosen.errors != "robust"
        if self.sample.nuisance or not is_final:
            found = self.maximum(count, at)
            self._require_convergent(count, found.weights)
        names = np.array(self.tastes.features)[self.tastes.random]
        n_members = max(count, _FEWEST_MEMBERS) if self._own else count
        return dict(
            **fields_for(self.pooled, replace(self._with_room(found), iterations=steps)),
            random=tuple(names.tolist()),
            log_normal=tuple(names[self.tastes.is_log].tolist()),
            correlated=self.tastes.correlated,
            draws=count,
            shares_draws=not self._own,
            seed=self.seed,
            simulation_error=error,
            diverging=self._diverging(n_members, found.weights, _MARGIN),
            people=self._people(FINER * count, found.parameters),
        )

    def _estimate(self, count: int, at: Floats, chosen: FitSpecification) -> Estimate:
        with one_blas_thread():
            return estimate(self.likelihood(count, at), self.tastes.names, at, chosen)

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
            with quietly():
                found = self._estimate(self._first_count, at, short)
            at = found.weights
            if found.trace[-1] - found.trace[0] < _GAIN_OF_A_ROUND * scale:
                break
        return at

    def _point(self, found: Estimate, count: int) -> Point:
        return finite_at(self.likelihood(count), found.weights)

    def _simulation_error(
        self, found: Estimate, count: int, point_with: Callable[[int], Point], is_top: bool
    ) -> tuple[float, Floats, Floats]:
        """Return the largest move that finer draws ask for, in errors; and the top with each.

        Those are a Newton's step from `found`, unless it `is_top` with this `count` already.
        """
        at, covariance = found.weights, found.covariance
        if covariance is None or not found.converged:
            return math.nan, at, at
        point = point_with(FINER * count)
        coarse = at if is_top else at + covariance @ (point_with(count).gradient - found.l2 * at)
        fine = at + covariance @ (point.gradient - found.l2 * at)
        here, there = (self.reported(replace(found, weights=each)) for each in (coarse, fine))
        sizes = np.abs(there.weights - here.weights) / here.std_errors
        sizes /= math.sqrt(self.sample.units.overstatement)
        if self._own:  # Its Hessian comes free, so see that the intervals' widths are settled too.
            again = covariance @ (point.information().matrix + np.diag(found.l2)) @ covariance
            widths = self.reported(replace(found, covariance=again)).std_errors / here.std_errors
            sizes = np.maximum(sizes, 2 * np.abs(widths - 1))
        return float(np.max(sizes, where=np.isfinite(sizes), initial=0)), coarse, fine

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
