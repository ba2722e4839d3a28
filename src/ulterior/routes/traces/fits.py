"""A fit of route choice to GPS traces, and the specification that makes one."""

from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import numpy as np

from ulterior.core.cluster.parts import RayAddress
from ulterior.core.errors import InputError
from ulterior.core.files import FilePath
from ulterior.core.progress import report
from ulterior.core.types import Floats
from ulterior.estimate.estimates import Estimate
from ulterior.estimate.estimation import quietly
from ulterior.estimate.inference import ErrorKind
from ulterior.estimate.objective import Curvature, Objective, Point
from ulterior.routes.fitting import RouteFit, Specification
from ulterior.routes.sighted.fits import SightedFit, SightedSpecification
from ulterior.routes.sighted.likelihood import Observer, SightedLikelihood
from ulterior.routes.traces.fixes import Fixes, Receivers
from ulterior.routes.traces.matching import match
from ulterior.routes.traces.spacing import corrected, to_simulate, traces_like
from ulterior.routes.traces.traces import Traces
from ulterior.routes.trips import Trips

_STEPS_TO_REFIT = 4


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class TraceFit(SightedFit):
    """Weights fitted to GPS traces. Its `trips` are the matcher's routes, and were not fitted."""

    specification: "TraceSpecification"

    @property
    def traces(self) -> Fixes:
        """The fixes that were used, with a trace for each of `trips`."""
        fixes: Fixes = self.seen
        return fixes

    def how_seen(self) -> tuple[dict[str, str], dict[str, Any]]:
        n_fixes, noise = len(self.traces.points), self.traces.noise
        source = "estimated" if self.specification.noise is None else "as given"
        facts = {
            "Each trip": "from its first fix to its last",
            "Fixes": f"{n_fixes:,} used, with every route between them summed over",
            "Noise": f"{noise:.3g} m, {source}",
        }
        more = {"n_fixes": n_fixes, "noise": noise, "left_out": self.traces.left_out}
        if self.bias is not None:
            most = np.bincount((paces := self.traces.paces).of_trace).argmax()
            facts["Spacing"] = (
                f"{1 / paces.rates[most]:,.0f} m ± {paces.unevenness[most]:.0%}"
                f"{' in most traces' * (len(paces.rates) > 1)}, for which the weights are corrected"
            )
            more["bias"] = dict(zip(self.names, self.bias.tolist(), strict=True))
        return facts, more

    def caveats(self) -> list[str]:
        return [*super().caveats(), *self.traces.notes]


@dataclass(frozen=True)
class TraceSpecification(SightedSpecification):
    """Everything that defines a fit but its traces; see `routes.fit` for the fields."""

    noise: float | None = field(default=None, kw_only=True)
    max_gap: float | None = field(default=None, kw_only=True)

    kind_of_fit: ClassVar[type[SightedFit]] = TraceFit

    def prepared(self, data: Any, fit: SightedFit | None = None) -> Fixes:
        """The matcher finds the noise, the outliers, and where to split. Its routes are no data."""
        if not isinstance(data, Traces):
            raise InputError("Give Traces, as were fitted; read_like reads them.")
        network, noise = (fit.network, fit.seen.noise) if fit else (data.network, self.noise)
        if isinstance(data, Fixes) and data.network is network:
            return data
        return Fixes.matched(match(data, network, noise=noise, max_gap=self.max_gap))

    def observer(self, seen: Any, fitted: Any) -> Observer:
        return Receivers(seen)

    def routes(self, seen: Any, likelihood: SightedLikelihood, weights: Floats) -> Trips:
        return self._matched(seen)

    def first_guess(self, seen: Any) -> Floats | None:
        """Return the fit to the matched routes, which is biased but near, and far quicker."""
        if self.features.offsets:
            return None
        with quietly():
            rough = self._plain("none").fit(self._matched(seen))
        return None if rough.unbounded or not rough.converged else rough.weights

    def fit(
        self,
        trips: Any,
        guess: Floats | None = None,
        *,
        checkpoint: FilePath | None = None,
        ray: RayAddress = None,
    ) -> RouteFit:
        fit, likelihood, information = self.maximised(trips, guess, checkpoint, ray)
        if not (information and fit.converged) or fit.is_fixed.all():
            return fit
        report("Simulating traces, to correct for their spacing")
        chosen, generator = to_simulate(fit.seen), np.random.default_rng(0)
        reached = np.cumsum(likelihood.shares(fit.weights, by_option=False)[1].ends)
        drawn = np.searchsorted(reached, chosen + generator.uniform(1e-6, 1 - 1e-6, len(chosen)))
        ends = likelihood.journeys.origins[drawn], likelihood.journeys.destinations[drawn]
        del likelihood  # To make room for another.
        routes = fit.model.sample(*fit.network.links.values[np.array(ends)], seed=generator)
        paces = fit.seen.paces._replace(of_trace=fit.seen.paces.of_trace[chosen])
        n_fixes = np.diff(fit.seen.start)[chosen]
        traces = traces_like(routes, n_fixes, paces, fit.seen.noise, generator)
        with quietly():
            seen = self._refitted(fit, self.prepared(traces, fit), information[0])
            found, bias = corrected(fit, seen, self._plain("hessian").fit(routes, fit.weights))
        return replace(fit.checked(found).with_parameters(found.weights), bias=bias)

    def _refitted(self, fit: SightedFit, fixes: Fixes, information: Curvature) -> Estimate:
        """Return the estimate for simulated fixes. The fit's own Hessian saves finding theirs."""
        conditioning, share = fit.conditioning(), len(fixes) / fit.seen.weights.sum()
        whole = SightedLikelihood.seen(fixes, Receivers(fixes), self.features)
        objective = _Steered(
            whole.conditioned(conditioning), Curvature(*(share * of for of in information))
        )
        start = np.append(conditioning.inward(fit.weights), fit.observer_parameters)
        chosen = replace(self, errors="hessian", cluster=None, max_iterations=_STEPS_TO_REFIT)
        return conditioning.restored(chosen.jointly(objective, start, whole.observer.penalties)[0])

    def _plain(self, errors: ErrorKind) -> Specification:
        return Specification(self.features, self.ends, fixed=self.fixed, l2=self.l2, errors=errors)

    @staticmethod
    def _matched(fixes: Fixes) -> Trips:
        routes = fixes.routes.weighted(fixes.weights, fixes.weight_kind)
        return replace(routes, columns=fixes.columns, reading=fixes.reading | {"gps": True})


@dataclass(frozen=True)
class _Steered:
    """An objective whose curvature is taken to be the same everywhere."""

    objective: Objective
    curvature: Curvature

    def at(self, weights: Floats) -> Point | None:
        point = self.objective.at(weights)
        known: dict[str, Any] = dict.fromkeys(["curvature", "information"], lambda: self.curvature)
        return point and point._replace(**known, curvature_cost=_STEPS_TO_REFIT + 1)
